"""How a result is encoded for storage: its chunks, its attributes, and its times as numbers."""

import json
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.planning import metadata
from ftorch_dask._grids.time_labels import holds_dates, is_dated, is_time
from ftorch_dask._io.archives import times
from ftorch_dask._spec.errors import OptionError

_SMALL_BYTES = 1 << 24
_PACKING = {"scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"}
_CHUNK_BYTES, _RUN_BYTES = 1 << 22, 1 << 16  # in a NetCDF file
_COARSE = ("day", "hour", "minute")


def require_storable(out: xr.Dataset) -> None:
    for name, x in out.variables.items():
        if isinstance(out.indexes.get(name), pd.MultiIndex):
            raise TypeError(f"A file cannot hold the MultiIndex {name!r}. Use reset_index first.")
        if not isinstance(x.dtype, np.dtype):
            raise TypeError(
                f"A file cannot hold {name!r}, which is {x.dtype}. Make it plain numbers, text, or "
                "dates with no time zone."
            )
    for name in (*out.variables, *out.dims):
        plain = isinstance(name, str) and not name.startswith((".", "__"))
        if not plain or name in ("", "zarr.json") or {"/", "\\"} & set(str(name)):
            raise OptionError(f"A file cannot hold the name {name!r}. Rename it.", "rename")


def encoded(out: xr.Dataset) -> xr.Dataset:
    """Drop the inputs' packing, make chunks regular, load the labels, and count the times."""
    out = out.copy()
    packed = {n: x for n, x in out.variables.items() if _PACKING & x.attrs.keys()}
    if packed := {name: x for name, x in packed.items() if name not in out.indexes}:
        how: Any = dict.fromkeys(("decode_times", "decode_timedelta", "decode_coords"), False)
        out = out.assign(xr.decode_cf(xr.Dataset(packed), **how).variables)
    named = set(metadata.named(out.variables.values()))
    small = {}
    for name, x in out.variables.items():
        placing = name in out.coords or name in named
        if x.dtype.kind in "iuf" and {"source", "preferred_chunks"} & x.encoding.keys():  # a file's
            metadata.unpack_range(x)
        if x.dtype.kind not in "biufc" or (x.nbytes < _SMALL_BYTES and (placing or not x.chunks)):
            small[name] = x
        elif name not in out.indexes:
            array = x.data if x.chunks else x.chunk("auto").data
            # Zarr needs chunks of one length, but for a shorter last one.
            x.data = array.rechunk(tuple(max(1, n) for n in array.chunksize))
    for name, x in xr.Dataset(small).compute().variables.items():
        if name not in out.indexes:
            out.variables[name].data = x.data
    # A time that no longer has its file's numbers takes its bounds with it.
    for name, x in times.as_numbers(out).variables.items():
        out = _counted(out, name) if holds_dates(x) and name not in named else out
    out = times.as_numbers(out)
    for name in [name for name, x in out.variables.items() if holds_dates(x)]:
        out = _counted(out, name)
    for name, x in out.variables.items():
        placing = name in out.coords or name in named
        x.encoding = _encoding(x, placing, name in out.data_vars and placing)
    return out


def _encoding(variable: xr.Variable, placing: bool, plain: bool) -> dict[str, Any]:
    """Choose an encoding. CF forbids a fill value on coordinates, and coordinates on bounds."""
    # Attributes that name other variables, which xarray may have moved to the encoding.
    kept = {
        k: variable.encoding[k] for k in metadata.references(variable) if k in variable.encoding
    }
    if variable.dtype.kind == "m":  # in seconds, so that a later step's lead time fits too
        whole = not (variable.values % np.timedelta64(1, "s")).any()
        kept |= {"units": "seconds", "dtype": "int64"} if whole else {}
    floats = variable.dtype.kind == "f" and "_FillValue" not in variable.attrs
    if placing and floats and not (variable.chunks or np.isnan(variable.values).any()):
        kept["_FillValue"] = None
    return kept | ({"coordinates": None} if plain else {})


def _counted(out: xr.Dataset, name: Hashable) -> xr.Dataset:
    """Turn a time and its bounds into numbers, as their file had them if that is exact."""
    group = {each: x for each, x in times.with_bounds(out, name).items() if holds_dates(x)}
    dates, own = [np.asarray(x.values) for x in group.values()], group[name].encoding
    usual = xr.coders.CFDatetimeCoder().encode(xr.Variable("n", dates[0].ravel()[:1])).attrs
    units = own.get("units", f"seconds since {usual['units'].partition(' since ')[2]}")
    # With no calendar a file means the standard one, where xarray would take the proleptic.
    real = "units" in own and dates[0].dtype.kind == "M"
    calendar = own.get("calendar", "standard" if real else usual["calendar"])
    calendar = calendar if times.can_hold(calendar, usual["calendar"]) else usual["calendar"]
    floats = "units" in own and np.dtype(own.get("dtype", "int64")).kind == "f"
    numbers, units = times.counted(dates, units, calendar, floats)
    stated = "calendar" in own or calendar != "standard"
    clock, changed = {"units": units} | ({"calendar": calendar} if stated else {}), {}
    for (each, x), values in zip(group.items(), numbers, strict=True):
        with np.errstate(invalid="ignore"):
            narrow = values.astype(x.encoding.get("dtype", values.dtype))
        fits = units == own.get("units") and narrow.tolist() == values.tolist()
        values = narrow if fits else values
        attrs = x.attrs | (clock if each == name else {})
        changed[each] = xr.Variable(x.dims, values, attrs, x.encoding)
    return out.assign(changed)


def appendable(out: xr.Dataset) -> xr.Dataset:
    """Store times so that later steps fit: in a long chunk, and as doubles if they count days."""
    out = out.copy()
    for name in [name for name, x in out.variables.items() if is_dated(x) and not x.chunks]:
        if out.variables[name].attrs["units"].startswith(_COARSE):
            if any(x.dtype == "float32" for x in times.with_bounds(out, name).values()):
                out = times.restated({"": out}, name)[""]  # as a double, its rounding would count
            for each, x in times.with_bounds(out, name).items():
                out[each] = x.copy(data=x.values.astype("float64"))
                out.variables[each].encoding.setdefault("_FillValue", None)
    timed = {dim for dim in out.dims if is_time(dim, out.variables.get(dim))}
    for x in out.variables.values():
        if not x.chunks and 0 < x.size <= 4 * max((x.sizes.get(d, 0) for d in timed), default=0):
            x.encoding["chunks"] = tuple(max(n, 4096 * (d in timed)) for d, n in x.sizes.items())
    return out


def for_netcdf(out: xr.Dataset, unlimited: set[Any], compress: bool) -> xr.Dataset:
    """Choose chunks that each task writes whole. The library's own would be read back.

    No chunks at all is quicker still, where the file allows it and each task writes long runs.
    """
    out = out.copy()
    for name, x in out.variables.items():
        if not (x.ndim and x.size) or name in out.indexes or x.dtype.kind not in "biuf":
            continue
        x.encoding |= {"zlib": True, "complevel": 1, "shuffle": True} if compress else {}
        if x.chunks:
            sizes = list(x.data.chunksize)
            cut = max((axis for axis, n in enumerate(x.data.numblocks) if n > 1), default=0)
            long = math.prod(sizes[cut:]) * x.dtype.itemsize >= _RUN_BYTES
            for axis in range(len(sizes) - 1):
                if math.prod(sizes) * x.dtype.itemsize > _CHUNK_BYTES:
                    sizes[axis] = 1
            if compress or unlimited & set(x.dims) or not long:
                x.encoding["chunksizes"] = tuple(sizes)
        elif unlimited & set(x.dims):
            x.encoding["chunksizes"] = x.shape
    return out


def with_attributes(out: xr.Dataset, zarr: bool) -> xr.Dataset:
    """Return `out` with attributes that a Zarr store, or else a NetCDF file, can hold."""
    out = out.copy()
    labelled: list[Any] = [out, *out.variables.values()]
    for each in labelled:
        each.attrs = {key: _attribute(x, zarr) for key, x in each.attrs.items()}
    return out


def _attribute(value: Any, zarr: bool) -> Any:
    """Give any value as JSON for Zarr. For NetCDF, make text of all but numbers and flat lists."""
    if isinstance(value, np.ndarray | np.number) and value.dtype.kind in "iuf" and value.ndim < 2:
        return value
    value = json.loads(text := json.dumps(value, default=_as_json))
    items = value if isinstance(value, list) else [value]
    kinds = set(map(type, items))
    numbers = kinds and kinds <= {int, float} and np.array(items).dtype.kind in "iuf"
    return value if zarr or numbers or kinds == {str} else text


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    plain = isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "Mm"
    return value.tolist() if plain else str(value)
