"""Opening one input file lazily. Its values are decoded, but its times stay numbers."""

import functools
import math
import uuid
import warnings
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import xarray as xr
from netCDF4 import default_fillvals

from ftorch_dask._engine.planning import metadata
from ftorch_dask._io.archives import lazy, times
from ftorch_dask._io.location import Location
from ftorch_dask._spec.spec import Spec

UNFINISHED = ".unfinished"  # the file that marks a store which `apply` is still writing
_TYPE_BYTES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)  # by the type's number in a classic header


def decoded(
    location: Location, group: str | None, spec: Spec, units: Mapping[str, str]
) -> xr.Dataset:
    """Open a file, mask its missing values and unpack the rest. `units` replace its own."""
    data, is_zarr = raw(location, group), location.is_dir()
    for name, variable in data.variables.items():
        variable.attrs |= {"units": units[str(name)]} if name in units else {}
        variable.encoding["source"] = location.name
        if not is_zarr:
            _declare_default_fill(variable)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has multiple fill values")
        # Times along a core dim are decoded, since they must match any labels that the spec has.
        core: Any = {name: name in spec.inputs.dims for name in data.variables}
        data = xr.decode_cf(data, decode_times=core, decode_timedelta=times.TIMEDELTAS)
    for variable in data.variables.values():
        _unpack_valid_range(variable)
    for name in set(spec.inputs.names) & set(() if is_zarr else data.data_vars):
        if (variable := data.variables[name]).dtype.kind == "i" and variable.dtype.itemsize > 1:
            message = (
                f"{name!r} has cells in {location.name} that were never written, and its integers "
                "cannot be NaN. Give it that _FillValue, to have it read as floats."
            )
            data[name] = lazy.refusing(variable, default_fillvals[variable.dtype.str[1:]], message)
    # MOM6's grid file has a time dim that no variable uses, and that would count as a step.
    spanned = {d for name, x in data.variables.items() if name not in data.indexes for d in x.dims}
    idle = [d for d in data.indexes if d not in spanned and times.is_time(d, data.variables[d])]
    return data.drop_vars(idle)


def raw(location: Location, group: str | None) -> xr.Dataset:
    """Open a file with nothing decoded. Refuse one that is unfinished or truncated."""
    if location.suffix == ".partial" or (location / UNFINISHED).exists():
        raise ValueError(f"{location} is the output of a run that did not finish.")
    try:
        if not location.is_dir():
            size, needed = location.fs.size(location.path), _classic_bytes(location)
            if size < needed:
                raise ValueError(f"it is truncated, to {size:,} of its {needed:,} bytes")
            if needed and not (location.is_local or group):
                return lazy.reopening(functools.partial(_download, location, uuid.uuid4()))
        source, options = _source(location)
        options |= {"group": group} if group else {}
        return xr.open_dataset(source, **options)
    except (OSError, ValueError, KeyError, IndexError, TypeError) as error:
        if group:
            raw(location, None)  # which raises if the fault is not the group's
            raise ValueError(
                f"{location.name} has no group {group!r}. Its groups are {groups(location)}."
            ) from error
        raise ValueError(f"Cannot read {location} as NetCDF or Zarr: {error}") from error


def groups(location: Location) -> list[str]:
    if not location.is_dir() and _classic_bytes(location):
        return []
    source, options = _source(location)
    return [path for path in xr.open_groups(source, **options) if path != "/"]


def _source(location: Location) -> tuple[Any, dict[str, Any]]:
    options: dict[str, Any] = {"decode_cf": False, "cache": False}
    if location.is_dir():
        return location.store(read_only=True), options | {"engine": "zarr", "consolidated": False}
    if location.is_local:
        return location.path, options | {"engine": "netcdf4"}
    return location.fs.open(location.path), options


@functools.lru_cache(2)
def _download(location: Location, run: uuid.UUID) -> xr.Dataset:
    """Load a classic file from an object store, where only SciPy can read it, and only whole.

    `run` keeps the cache from serving a file's old content to a later run.
    """
    with location.fs.open(location.path) as file:
        return xr.load_dataset(file, engine="scipy", decode_cf=False)


def _classic_bytes(location: Location) -> int:
    with location.fs.open(location.path, block_size=1 << 16) as file:
        return classic_bytes_needed(file)


def _declare_default_fill(variable: xr.Variable) -> None:
    """Have NetCDF's default fill value masked, since it marks cells that were never written."""
    dtype, attrs = variable.dtype, variable.attrs
    becomes_float = dtype.kind == "f" or {"scale_factor", "add_offset", "missing_value"} & {*attrs}
    # Bytes have no default fill value, and with _Unsigned it lies in the middle of the range.
    if becomes_float and dtype.kind in "iuf" and dtype.itemsize > 1 and "_Unsigned" not in attrs:
        attrs.setdefault("_FillValue", dtype.type(default_fillvals[dtype.str[1:]]))


def _unpack_valid_range(variable: xr.Variable) -> None:
    """Restate a range in decoded values, since the next file may be packed otherwise."""
    packing = {"scale_factor", "add_offset", "_Unsigned"} & set(variable.encoding)
    limits = metadata.valid_range(variable)
    if limits and (packing or variable.encoding.get("dtype", variable.dtype) != variable.dtype):
        for key in ("valid_range", "valid_min", "valid_max"):
            variable.attrs.pop(key, None)
        ends = zip(("valid_min", "valid_max"), limits, strict=True)
        variable.attrs |= {key: variable.dtype.type(x) for key, x in ends if np.isfinite(x)}
    for key in packing:
        del variable.encoding[key]


def classic_bytes_needed(file: BinaryIO) -> int:
    """Give the size that a classic NetCDF file's header implies, or 0 for other formats.

    The NetCDF library would read the missing end of a truncated file as zeros.
    """
    magic = file.read(4)
    if magic not in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
        return 0
    width = 8 if magic[3] == 5 else 4

    def number(size: int = width) -> int:
        if len(data := file.read(size)) < size:
            raise ValueError("it is truncated inside its header")
        return int.from_bytes(data, "big")

    def items() -> range:
        number(4)  # the list's tag
        return range(number())

    def skip(itemsize: int = 1) -> None:
        file.seek(_padded(itemsize * number()), 1)

    def skip_attributes() -> None:
        for _ in items():
            skip()
            skip(_TYPE_BYTES[number(4)])

    records, lengths = number(), []
    for _ in items():
        skip()
        lengths.append(number())  # 0 for the unlimited dim
    skip_attributes()
    fixed: list[tuple[int, int]] = []
    in_records: list[tuple[int, int]] = []
    for _ in items():
        skip()
        shape = [lengths[number()] for _ in range(number())]
        skip_attributes()
        size = _TYPE_BYTES[number(4)] * math.prod(n for n in shape if n)
        number()  # the same size, unless it overflowed
        (in_records if 0 in shape else fixed).append((number(4 if magic[3] == 1 else 8), size))
    # Records are not padded if they hold only one variable.
    stride = sum(_padded(size) if len(in_records) > 1 else size for _, size in in_records)
    if 0 < records < 256**width - 1:  # all ones is a count that was never filled in
        fixed += [(start + (records - 1) * stride, size) for start, size in in_records]
    return max((start + size for start, size in fixed), default=0)


def _padded(size: int) -> int:
    return size + -size % 4
