"""A spec as JSON. docs/model-file.md describes the format; a change to it needs a new version."""

import base64
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ftorch_dask._spec.arguments import Const, EntryList
from ftorch_dask._spec.entries import Concat, Entry, Stack
from ftorch_dask._spec.functions import FrozenFunction, StoredFunction
from ftorch_dask._spec.json_values import Unsavable, array_bytes, decode_value, encode_value
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Derived, Noise, OutputArgument, Var

_Record = dict[str, Any]
_GROUPS = {group.kind: group for group in (Concat, Stack)}
_VARIABLES = {"var": Var, "derived": Derived, "noise": Noise, "output": OutputArgument}
_SPARE_BYTES = 1 << 24
# These keys are left out where they have these values, as they are in files of version 1.
_OPTIONAL: _Record = {"keep_dropout": False, "state": {}, "vectors": None, "scale": 1}
_OPTIONAL |= {"allow_seams": False}
_GRID_DEFAULTS: _Record = {"at": "T", "spatial": True, "mask": None}
_FUNCTIONS = ("function", "transform", "inverse")


def dumps(record: _Record) -> str:
    array_bytes(record.get("spec"))  # This refuses a spec that is nested too deeply to be read.
    return json.dumps(record, allow_nan=False, default=Unsavable.refuse)


def sha256(spec: Spec) -> str:
    """Hash all of a spec but its name. A function counts the same before and after it is stored."""
    # Whether a mean of 0 was stated changes no result.
    unstated = spec.mapped(lambda var: var.changed(_scaling_stated=False))
    record = encode(unstated, identity) | {"name": None}
    return hashlib.sha256(json.dumps(record, sort_keys=True, default=repr).encode()).hexdigest()


def identity(function: Any) -> str:
    """Give a token for a function, which is the same before and after it is stored."""
    stored = isinstance(function, StoredFunction)
    return function.record["id"] if stored else FrozenFunction.of(function).token


def encode(spec: Spec, function: Callable[[Any], Any] = lambda stored: stored.record) -> _Record:
    """Encode a spec. Its functions must be stored, unless `function` takes them as they are."""
    optional = {key: getattr(spec, key) for key in _OPTIONAL}
    optional["scale"] = _numbers(spec.scale, float)
    return {
        "name": spec.name,
        "inputs": _encode_side(spec.inputs, function),
        "outputs": _encode_side(spec.outputs, function),
        "sizes": {dim: int(n) for dim, n in spec.sizes.items()},
        "coords": {dim: encode_value(labels) for dim, labels in spec.coords.items()},
        "missing": spec.missing,
        "halo": [[dim, None if width is None else int(width)] for dim, width in spec.halo.items()],
        "align": _numbers(spec.align, int),
        "fixed_batch": spec.fixed_batch and int(spec.fixed_batch),
        **{key: value for key, value in optional.items() if value != _OPTIONAL[key]},
    }


def _numbers(value: Any, kind: type) -> Any:
    return {k: kind(x) for k, x in value.items()} if isinstance(value, Mapping) else kind(value)


def decode(record: _Record, size: int) -> dict[str, Any]:
    """Give the keyword arguments of a Parameterization, from JSON that was `size` bytes long."""
    if (taken := array_bytes(record)) > _SPARE_BYTES + 16 * size:
        raise ValueError(f"its arrays would take {taken:,} bytes")
    halo = dict(record["halo"])
    if any(isinstance(width, str) for width in halo.values()):  # "auto" would run the model
        raise ValueError("a halo's width must be a number")
    return {
        **{key: record[key] for key in ("name", "sizes", "missing", "align", "fixed_batch")},
        "inputs": _decode_side(record["inputs"]),
        "outputs": _decode_side(record["outputs"]),
        "coords": {dim: decode_value(labels) for dim, labels in record["coords"].items()},
        "halo": halo,
        **{key: record[key] for key in _OPTIONAL if key in record},
    }


def _encode_side(side: EntryList, function: Callable[[Any], Any]) -> _Record:
    record = {"keys": side.keys, "entries": [_encode_entry(x, function) for x in side.entries]}
    if side.arguments:
        numbers = range(len(side.entries))
        arguments = side.signature.filled(numbers, lambda x: {"const": encode_value(x.value)})
        return record | {"arguments": arguments}
    return record


def _decode_side(record: _Record) -> Any:
    entries = [_decode_entry(entry) for entry in record["entries"]]

    def argument(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(argument, item))
        return entries[item] if isinstance(item, int) else Const(decode_value(item["const"]))

    items = argument(record["arguments"]) if "arguments" in record else entries
    if record["keys"] is not None:
        return dict(zip(record["keys"], items, strict=True))
    return entries[0] if items is entries and len(entries) == 1 else items


def _encode_entry(entry: Entry, function: Callable[[Any], Any]) -> _Record:
    if not isinstance(entry, Var):
        variables = [_encode_entry(variable, function) for variable in entry.variables]
        flat = {role: encode_value(values) for role, values in entry.flat.items()}
        group = {"kind": entry.kind, "variables": variables, "permute_dims": entry.permute_dims}
        return group | flat
    record = {
        "kind": next(kind for kind, cls in reversed(_VARIABLES.items()) if isinstance(entry, cls)),
        "name": entry.name,
        "dims": entry.dims,
        "units": entry.units,
        "dtype": None if entry.dtype is None else entry.dtype.name,
        **{role: _encode_scaling(entry, role) for role in ("mean", "std")},
        **{key: encode_value(getattr(entry, key)) for key in ("labels", "attrs")},
    }
    levels = entry.levels and [entry.levels.start, entry.levels.stop, entry.levels.step]
    optional = {key: encode_value(getattr(entry, key)) for key in ("clip", "training_range")}
    optional |= {"levels": levels, "permute_dims": entry.permute_dims}
    optional |= {x: function(f) for x in _FUNCTIONS if (f := getattr(entry, x, None)) is not None}
    optional |= {k: x for k, usual in _GRID_DEFAULTS.items() if (x := getattr(entry, k)) != usual}
    # A stated mean of 0 or std of 1 keeps `fit_scaling` from fitting the variable.
    unscaled = entry.has_scaling and not (entry.scaled or isinstance(entry, Noise))
    optional |= {"maps": entry.maps or None, "unscaled": unscaled or None}
    if isinstance(entry, Noise):
        record["distribution"] = entry.distribution
    if isinstance(entry, Derived):
        optional["of"] = [_encode_entry(each, function) for each in entry.of]
    return record | {key: value for key, value in optional.items() if value is not None}


def _encode_scaling(var: Var, role: str) -> Any:
    """Encode a mean or std. A map may have millions of values, so it goes as bytes."""
    values = getattr(var, role)
    if role not in var.maps:
        return encode_value(values)
    text = base64.b64encode(values.astype("<f8").tobytes()).decode()
    return {"shape": values.shape, "float64": text}


def _decode_entry(record: _Record) -> Any:
    given = {key: decode_value(record.get(key)) for key in ("mean", "std", "permute_dims")}
    if record["kind"] not in _VARIABLES:
        # The group has given its variables their part of its scaling already, and takes it once.
        variables = tuple(map(_decode_entry, record["variables"]))
        group = _GROUPS[record["kind"]](*(x.with_scaling(None, None) for x in variables), **given)
        return group.changed(variables=variables)
    given |= {key: decode_value(record[key]) for key in ("mean", "std", "attrs")}
    given |= {key: record[key] for key in ("name", "dims", "units", "dtype")}
    given |= {key: record[key] for key in _GRID_DEFAULTS if key in record}
    maps = {role: tuple(dims) for role, dims in record.get("maps", {}).items()}
    stored = {role: given.pop(role) for role in maps}
    given["clip"] = decode_value(record.get("clip"))
    given |= {key: StoredFunction(record[key]) for key in _FUNCTIONS if key in record}
    given |= {"levels": slice(*record["levels"])} if "levels" in record else {}
    if record["kind"] == "derived":
        var: Var = Derived(of=list(map(_decode_entry, record["of"])), **given)
    elif record["kind"] == "noise":
        var = Noise(record["name"], record["dims"], record["distribution"])
        var = var.with_scaling(given.get("mean"), given.get("std"))
    else:
        var = _VARIABLES[record["kind"]](**given)
    # The ends are read one at a time, since without their labels the low may seem above the high.
    ends = decode_value(record.get("training_range", []))
    limits = tuple(var.with_range((end, None)).profiles()["low"] for end in ends)
    labels = decode_value(record["labels"])
    for role, x in stored.items():
        stored[role] = np.frombuffer(base64.b64decode(x["float64"]), "<f8").reshape(x["shape"])
    stated = record.get("unscaled", isinstance(var, Noise))
    return var.changed(
        labels=labels, training_range=limits or None, _scaling_stated=stated, maps=maps, **stored
    )
