"""A spec as JSON. docs/model-file.md describes the format; a change to it needs a new version."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftorch_dask._spec.entries import Concat, Entry, Stack, Var
from ftorch_dask._spec.spec import Side, Spec

_GROUPS = {group.kind: group for group in (Concat, Stack)}
_DEEPEST, _SPARE_BYTES = 100, 1 << 24


@dataclass(frozen=True)
class _Unsavable:
    """A value that a call can carry, and a file cannot."""

    value: Any

    def refuse(self) -> None:
        raise TypeError(
            f"{self.value!r} cannot be saved. Attrs and labels must be text, numbers or arrays."
        )


def dumps(record: dict[str, Any]) -> str:
    _array_bytes(record.get("spec"))  # which refuses what is too deep to be read back
    return json.dumps(record, allow_nan=False, default=_Unsavable.refuse)


def sha256(spec: Spec) -> str:
    """Hash all of a spec but its name."""
    text = json.dumps(encode(spec) | {"name": None}, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def encode(spec: Spec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "inputs": _encode_side(spec.inputs),
        "outputs": _encode_side(spec.outputs),
        "sizes": {dim: int(n) for dim, n in spec.sizes.items()},
        "coords": {dim: _encode_value(labels) for dim, labels in spec.coords.items()},
        "missing": spec.missing,
        "halo": [[dim, None if width is None else int(width)] for dim, width in spec.halo.items()],
        "align": int(spec.align),
        "fixed_batch": spec.fixed_batch and int(spec.fixed_batch),
    }


def decode(record: dict[str, Any], size: int) -> dict[str, Any]:
    """Give the keyword arguments of a Parameterization, from JSON that was `size` bytes long."""
    if (taken := _array_bytes(record)) > _SPARE_BYTES + 16 * size:
        raise ValueError(f"its arrays would take {taken:,} bytes")
    return {
        **{key: record[key] for key in ("name", "sizes", "missing", "align", "fixed_batch")},
        "inputs": _decode_side(record["inputs"]),
        "outputs": _decode_side(record["outputs"]),
        "coords": {dim: _decode_value(labels) for dim, labels in record["coords"].items()},
        "halo": dict(record["halo"]),
    }


def _array_bytes(value: Any, depth: int = 0, itemsize: int = 0) -> int:
    """Add up what the arrays in some JSON would take, without making them."""
    if depth > _DEEPEST:
        raise ValueError(f"The spec is nested over {_DEEPEST} deep.")
    if isinstance(value, dict) and "dtype" in value and value.keys() & {"array", "scalar"}:
        with contextlib.suppress(TypeError):  # they are the names of attrs
            itemsize = np.dtype(value["dtype"] if isinstance(value["dtype"], str) else "").itemsize
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    nested = (each for each in items if isinstance(each, dict | list))
    return itemsize * len(items) + sum(_array_bytes(x, depth + 1, itemsize) for x in nested)


def _encode_side(side: Side) -> dict[str, Any]:
    return {"keys": side.keys, "entries": [_encode_entry(entry) for entry in side.entries]}


def _decode_side(record: dict[str, Any]) -> Any:
    entries = [_decode_entry(entry) for entry in record["entries"]]
    return entries if record["keys"] is None else dict(zip(record["keys"], entries, strict=True))


def _encode_entry(entry: Entry) -> dict[str, Any]:
    if not isinstance(entry, Var):
        variables = [_encode_entry(variable) for variable in entry.variables]
        return {"kind": entry.kind, "variables": variables, "permute_dims": entry.permute_dims}
    return {
        "kind": "var",
        "name": entry.name,
        "dims": entry.dims,
        "units": entry.units,
        "dtype": None if entry.dtype is None else entry.dtype.name,
        **{key: _encode_value(getattr(entry, key)) for key in ("mean", "std", "labels", "attrs")},
    }


def _decode_entry(record: dict[str, Any]) -> Entry:
    if record["kind"] != "var":
        variables: Any = map(_decode_entry, record["variables"])
        return _GROUPS[record["kind"]](*variables, permute_dims=record["permute_dims"])
    values = {key: _decode_value(record[key]) for key in ("mean", "std", "attrs")}
    var = Var(
        record["name"], record["dims"], units=record["units"], dtype=record["dtype"], **values
    )
    var.labels = _decode_value(record["labels"])
    return var


def _encode_value(value: Any) -> Any:
    """JSON's own types stand as they are. Any other is an object whose key says what it is."""
    if isinstance(value, np.ndarray | np.generic):
        plain = value.astype("int64") if value.dtype.kind in "Mm" else value
        plain = plain.astype("U") if value.dtype.kind == "S" else plain
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: _encode_value(plain.tolist()), "dtype": value.dtype.str}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encode_value(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": _encode_value(list(value))}
    if isinstance(value, list):
        return [_encode_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value if isinstance(value, str | int | float | None) else _Unsavable(value)


def _decode_value(value: Any) -> Any:
    match value:
        case {"array": items, "dtype": str() as dtype}:
            return np.array(_decode_value(items), dtype)
        case {"scalar": item, "dtype": str() as dtype}:
            return np.array(_decode_value(item), dtype)[()]
        case {"dict": items}:
            return {key: _decode_value(item) for key, item in items.items()}
        case {"tuple": items}:
            return tuple(_decode_value(items))
        case {"float": text}:
            return float(text)
        case list():
            return [_decode_value(item) for item in value]
    return value
