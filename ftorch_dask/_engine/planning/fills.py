"""Fill values that no attribute declares: NetCDF's defaults, and those that people choose."""

from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

# What NetCDF leaves in cells that were never written, by their type. Bytes have no such value.
FLOAT_FILL = 9.969209968386869e36
_INTEGER_FILLS = {
    **{"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2},
}
_USUAL = (
    *(-1e10, -(2**31), -1e9, -9.99e8, -999999, -99999, -32768, -32767, -9999.9, -9999, -999.99),
    *(-999.9, -999, -99.99, -99.9, 999.9, 9999, 9999.9, 32767, 65535, 99999),
)
_HUGE = 1e19


def without_default_fill(name: str, array: Any, encoding: Mapping[Any, Any]) -> Any:
    """Put NaN in the cells that NetCDF never wrote. xarray does so only for a declared _FillValue.

    A chunk that has none is passed on as it is. Integers cannot be NaN, so there they are an error.
    """
    if (fill := _default_fill(array.dtype, encoding)) is None:
        return array
    if isinstance(array, da.Array):
        meta = da.utils.meta_from_array(array)
        return da.map_blocks(_unfilled, array, fill, name, meta=meta, token="unfilled")
    return _unfilled(array, fill, name)


def _default_fill(dtype: np.dtype, encoding: Mapping[Any, Any]) -> Any:
    """Give NetCDF's default fill value as it looks once it is decoded to `dtype`, if it has one.

    That of floats is no real value wherever it comes from. That of integers may be one, so it
    counts only in data from a NetCDF file that declares no other. Zarr's encoding has "chunks".
    """
    stored = np.dtype(encoding.get("dtype", "f8"))
    fill = FLOAT_FILL if stored.kind == "f" else _INTEGER_FILLS.get(stored.str[1:])
    packing = {key: encoding[key] for key in ("scale_factor", "add_offset") if key in encoding}
    undeclared = fill is not None and not {"_FillValue", "_Unsigned", "chunks"} & set(encoding)
    if undeclared and (packing or stored.kind != "f"):
        encoded = xr.Dataset({"x": ("cell", np.array([fill], stored), packing)})
        return xr.decode_cf(encoded).x[0].item()
    return FLOAT_FILL if dtype.kind == "f" and dtype.itemsize >= 4 else None


def _unfilled(block: Any, fill: float, name: str) -> Any:
    # One pass for the largest value needs no array of booleans, and settles it for clean data.
    quick = fill == FLOAT_FILL and isinstance(block, np.ndarray)
    if quick and np.fmax.reduce(np.asarray(block), None, initial=0) < fill:
        return block
    if not (gaps := block == fill).any():
        return block
    if block.dtype.kind != "f":
        raise ValueError(
            f"{name!r} has cells that were never written, where it is {fill}, and its integers "
            "cannot be NaN. Give it that _FillValue, to have it read as floats."
        )
    block = np.array(block) if isinstance(block, np.generic) else block.copy()
    block[gaps] = np.nan
    return block


def likely_fills(candidates: np.ndarray, values: Any) -> list[float]:
    """Pick the `candidates` that look like fill values among `values`, an array or a Variable.

    A quantity that is simply huge has many such values, and one that passes 99999 has neighbours.
    """
    usual = np.isin(candidates.clip(-_HUGE, _HUGE).astype("float32"), np.array(_USUAL, "float32"))
    distinct = np.unique(candidates[usual | (abs(candidates) >= _HUGE)]).tolist()

    def has_neighbours(value: float) -> bool:
        ratio, near = values / np.float64(value), 1.01 if abs(value) < _HUGE else 1000
        return bool(((ratio > 1 / near) & (ratio < near) & (abs(ratio - 1) > 1e-6)).any())

    return [x for x in distinct if len(distinct) <= 3 and (np.isinf(x) or not has_neighbours(x))]
