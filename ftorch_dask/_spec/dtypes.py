"""The dtypes that NumPy and torch share."""

from typing import Any

import numpy as np
import torch

_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_TORCH = {np.dtype(name): getattr(torch, name) for name in _NAMES}
_NUMPY = {theirs: ours for ours, theirs in _TORCH.items()}


def numpy_dtype(dtype: Any) -> np.dtype:
    """Convert a NumPy or torch dtype to a NumPy one in native byte order."""
    found = _NUMPY.get(dtype) if isinstance(dtype, torch.dtype) else np.dtype(dtype)
    if found is None or (found := found.newbyteorder("=")) not in _TORCH:
        raise TypeError(f"NumPy and torch do not share {dtype}. Use one of {', '.join(_NAMES)}.")
    return found


def torch_dtype(dtype: Any) -> torch.dtype:
    """Convert a NumPy or torch dtype to a torch one."""
    return dtype if isinstance(dtype, torch.dtype) else _TORCH[numpy_dtype(dtype)]


def storage_dtype(dtype: torch.dtype) -> np.dtype:
    """Give the NumPy dtype for a tensor's values, or float32 for the floats that NumPy lacks."""
    return _NUMPY.get(dtype, np.dtype("float32"))
