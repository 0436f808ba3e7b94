"""Numbers, arrays and attributes as JSON, exactly."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_MAX_DEPTH = 100


@dataclass(frozen=True)
class Unsavable:
    """A value that a call can carry, and a file cannot."""

    value: Any

    def refuse(self) -> None:
        raise TypeError(
            f"{self.value!r} cannot be saved. Attrs and labels must be text, numbers or arrays."
        )


def encode_value(value: Any) -> Any:
    """Encode a value for JSON. A type that JSON lacks becomes an object whose key names it."""
    if isinstance(value, np.ndarray | np.generic):
        plain = value.astype("int64") if value.dtype.kind in "Mm" else value
        plain = plain.astype("U") if value.dtype.kind == "S" else plain
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: encode_value(plain.tolist()), "dtype": value.dtype.str}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode_value(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": encode_value(list(value))}
    if isinstance(value, list):
        return [encode_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value if isinstance(value, str | int | float | None) else Unsavable(value)


def decode_value(value: Any) -> Any:
    match value:
        case {"array": items, "dtype": str() as dtype}:
            return np.array(decode_value(items), dtype)
        case {"scalar": item, "dtype": str() as dtype}:
            return np.array(decode_value(item), dtype)[()]
        case {"dict": items}:
            return {key: decode_value(item) for key, item in items.items()}
        case {"tuple": items}:
            return tuple(decode_value(items))
        case {"float": text}:
            return float(text)
        case list():
            return [decode_value(item) for item in value]
    return value


def array_bytes(value: Any, depth: int = 0, itemsize: int = 0) -> int:
    """Add up what the arrays in some JSON would take, without making them."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"The spec is nested over {_MAX_DEPTH} deep.")
    if isinstance(value, dict) and "dtype" in value and value.keys() & {"array", "scalar"}:
        with contextlib.suppress(TypeError):  # "array" and "dtype" may be a user's own attrs.
            itemsize = np.dtype(value["dtype"] if isinstance(value["dtype"], str) else "").itemsize
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    nested = (each for each in items if isinstance(each, dict | list))
    return itemsize * len(items) + sum(array_bytes(x, depth + 1, itemsize) for x in nested)
