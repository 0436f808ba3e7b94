"""Finding and opening input files, lazily decoded, and joining the variables that a model needs."""

import functools
import math
import uuid
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import xarray as xr
from netCDF4 import default_fillvals

from ftorch_dask._engine.planning import metadata
from ftorch_dask._engine.planning.inputs import find_input
from ftorch_dask._io.archives import lazy, times
from ftorch_dask._io.archives.joining import Files, MisfitError, joined
from ftorch_dask._io.location import Location
from ftorch_dask._spec.errors import warn
from ftorch_dask._spec.spec import Spec

UNFINISHED = ".unfinished"  # the file that marks a store which `apply` is still writing
_TYPE_BYTES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)  # by the type's number in a classic header


def expand(patterns: Sequence[str], options: Mapping[str, Any]) -> list[Location]:
    """List the files that these paths, URLs and globs name, each once."""
    found: list[Location] = []
    for pattern in patterns:
        given = Location.of(pattern, options)
        paths = [given.path] if given.exists() else sorted(given.fs.glob(given.path))
        if not paths:
            kind = "local file" if given.is_local else "file"
            raise FileNotFoundError(f"No {kind} or folder matches {pattern!r}.")
        found += [Location.of(x) if given.is_local else replace(given, path=x) for x in paths]
    return list(dict.fromkeys(found))


def open_all(
    locations: Sequence[Location], spec: Spec, group: str | None, units: Mapping[str, str]
) -> Files:
    """Open each file lazily, under the shortest name that tells it from the others."""
    names = [each.name for each in locations]
    pairs = zip(names if len(set(names)) == len(names) else locations, locations, strict=True)
    files = {str(name): decoded(each, group, spec, units) for name, each in pairs}
    try:
        _require_inputs(files, spec)
    except ValueError as error:
        if found := groups(locations[0]):
            error.add_note(f"{locations[0].name} has the groups {found}: pass --group.")
        raise
    if unknown := _absent(units, files):
        raise ValueError(f"--units has {unknown}, which no input has.")
    return files


def combined(files: Files, spec: Spec, keep: Sequence[str], along: str | None) -> xr.Dataset:
    """Join the inputs, the variables to `keep`, and what places them on Earth and in time."""
    _require_inputs(files, spec)
    files = {file: _with_nemo_names(data, spec, keep) for file, data in files.items()}
    if unknown := _absent(keep, files):
        raise ValueError(f"--keep has {unknown}, which no input has.")
    required = list(dict.fromkeys([*spec.inputs.names, *keep]))
    stepped = any(along in x[name].dims for x in files.values() for name in required if name in x)
    for file, data in files.items() if stepped else ():
        if along in data.dims and not any(name in data.variables for name in required):
            raise MisfitError(f"{file} lacks {required}, but has steps along {along!r}.")
    placing = {name for data in files.values() for name in metadata.grid_variables(data, required)}
    wanted = placing | set(required) | {along}
    files = {file: data.drop_vars(data.variables.keys() - wanted) for file, data in files.items()}
    data = joined(times.in_common_units(files), required, along)
    for name in spec.inputs.names:
        if times.is_dated(data.variables[name]):
            raise TypeError(f"{name!r} holds dates. Convert it to plain numbers.")
    for dim in data.indexes:
        lengths = [each[dim].size for each in files.values() if dim in each.variables]
        if dim in _time_dims(data) or any(n < data.sizes[dim] for n in lengths):
            for text in times.irregularities(dim, data.variables[dim]):
                warn(text)
    return data


def split(files: Files, spec: Spec) -> dict[str, Files]:
    """Group each file that has steps with all the files that have none, such as a grid."""
    everything = [x for data in files.values() for x in data.variables.items()]
    inputs = [(name, x) for name, x in everything if name in spec.inputs.names]
    timed = {dim for data in files.values() for dim in _time_dims(data)}
    main, _ = max(inputs, key=lambda pair: (bool(timed & set(pair[1].dims)), pair[1].ndim))
    own = [file for file, data in files.items() if main in data or _time_dims(data)]
    shared = {file: data for file, data in files.items() if file not in own}
    return {file: {file: files[file]} | shared for file in own}


def _absent(names: Iterable[str], files: Files) -> list[str]:
    return [name for name in names if not any(name in x.variables for x in files.values())]


def _require_inputs(files: Files, spec: Spec) -> None:
    names = xr.Dataset({name: 0 for data in files.values() for name in data.variables})
    for name in spec.inputs.names:
        find_input(names, name, spec.name)


def _with_nemo_names(data: xr.Dataset, spec: Spec, keep: Sequence[str]) -> xr.Dataset:
    """Rename the coordinates in one of NEMO's U, V or F files, so that it joins with the T file.

    Each has its own values under the name nav_lat, and its own name for the same depths.
    """
    points = {var.at for var in spec.inputs.variables if var.name in data.data_vars}
    if spec.staggered or len(points) != 1 or (at := points.pop()) == "T":
        return data
    plane, wanted = set(spec.axes.values()), {*spec.inputs.names, *keep, *data.indexes}
    own = (name for name, x in data.variables.items() if plane <= set(x.dims))
    names: dict[Hashable, str] = {name: f"{name}_{at}" for name in own if name not in wanted}
    depth = f"depth{at.lower()}"
    names |= {depth: "deptht"} if depth in data.dims and depth not in spec.core_dims else {}
    return metadata.without_absent(data.rename(names))


def _time_dims(data: xr.Dataset) -> list[Hashable]:
    return [dim for dim in data.dims if times.is_time(dim, data.variables.get(dim))]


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
