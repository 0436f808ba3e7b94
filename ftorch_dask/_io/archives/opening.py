"""Opening input files, lazily decoded, and joining them as one Dataset."""

import functools
import math
import os
import uuid
import warnings
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import xarray as xr
from netCDF4 import default_fillvals

from ftorch_dask._engine.graph.chunks import given_lengths, reading_lengths
from ftorch_dask._engine.planning import metadata
from ftorch_dask._engine.planning.inputs import find_input
from ftorch_dask._grids.time_labels import is_time
from ftorch_dask._io.archives import conventions, lazy, times
from ftorch_dask._io.archives.files import UNFINISHED, InputFile, can_list, expand, is_store
from ftorch_dask._io.archives.joining import Files, MisfitError, joined
from ftorch_dask._io.location import Location
from ftorch_dask._spec.errors import OptionError, warn
from ftorch_dask._spec.spec import Spec

_TYPE_BYTES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)  # by the type's number in a classic header
_Path = str | os.PathLike[str]


def open_archive(
    paths: _Path | Iterable[_Path],
    variables: str | Iterable[str] | None = None,
    *,
    group: str | None = None,
    concat_dim: str | None = None,
    chunks: Mapping[str, int | str] | int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    units: Mapping[str, str] | None = None,
) -> xr.Dataset:
    """Open NetCDF files or Zarr stores as one lazy Dataset, joined by their labels.

    Every step is accounted for. A time that a restart repeats is kept once if its values are the
    same, and is refused if they are not. Cells that were never written are NaN.

    Parameters
    ----------
    paths : path, URL or glob, or a list of those
        The files. They may split any labelled dim, hold a variable each, or describe the grid.
    variables : str or list of str, optional
        The variables to read, with the coordinates, bounds and cell measures that place them. By
        default all are read, and one with no time dim that does not fit is left out with a warning.
    group : str, optional
        The NetCDF or Zarr group to read in each file.
    concat_dim : str, optional
        Join the files along this dim, in the order given. It is for files with no labels to order
        them by. A glob is sorted by name, with numbers taken as numbers.
    chunks : dict, int or "auto", optional
        Chunk lengths by dim: a number, -1 for the whole dim, or "auto", which is the default.
    storage_options : dict, optional
        Options for fsspec, for the URLs.
    units : dict, optional
        Units by variable, in place of the files' own wrong labels.

    Returns
    -------
    xarray.Dataset
        Dask arrays, with decoded times. Times that are no dates, such as months since a date, stay
        numbers.

    Examples
    --------
    >>> import tempfile, xarray as xr
    >>> folder = tempfile.TemporaryDirectory()
    >>> for name, days in {"first": [0, 1, 2], "restart": [2, 3]}.items():
    ...     time = ("time", days, {"units": "days since 2000-01-01"})
    ...     xr.Dataset({"T": ("time", days)}, {"time": time}).to_netcdf(f"{folder.name}/{name}.nc")
    >>> with open_archive(f"{folder.name}/*.nc") as data:
    ...     data.time.dt.day.values
    array([1, 2, 3, 4])
    >>> folder.cleanup()
    """
    locations = expand([paths] if isinstance(paths, str | os.PathLike) else paths, storage_options)
    names = [variables] if isinstance(variables, str) else variables
    if (names := None if names is None else list(names)) == []:
        raise ValueError("variables is empty. Name some, or pass None to read them all.")
    opened = open_all(locations, names, group, units or {})
    require_variables(opened, [*(names or ()), *(units or ())])
    data = times.decoded(combined(conventions.with_nemo_names(opened, names), names, concat_dim))
    if not isinstance(chunks, Mapping):
        chunks = dict.fromkeys(map(str, data.dims), "auto" if chunks is None else chunks)
    lengths = reading_lengths(data, given_lengths(chunks, data.sizes))
    data = lazy.chunked(data, lengths, [names, group, concat_dim, dict(units or {})])
    data.set_close(functools.partial(_close, list(opened.values())))
    return data


def _close(files: Iterable[xr.Dataset]) -> None:
    for data in files:
        data.close()


def open_all(
    locations: Sequence[Location],
    variables: Collection[str] | None,
    group: str | None,
    units: Mapping[str, str],
) -> Files:
    """Open each file lazily, under the shortest name that tells it from the others."""
    names = [each.name for each in locations]
    pairs = zip(names if len(set(names)) == len(names) else locations, locations, strict=True)
    return {str(name): _decoded(each, variables, group, units) for name, each in pairs}


def require_variables(files: Files, names: Sequence[str], model: str | None = None) -> None:
    """Check that some file has each of these variables, which may be the inputs of a `model`."""
    absent = [name for name in names if not any(name in x.variables for x in files.values())]
    if not absent and any(x.variables for x in files.values()):
        return
    found = xr.Dataset({name: 0 for data in files.values() for name in data.variables})
    first = input_file(next(iter(files.values()))).location
    lack = f"{absent} are asked for, which no input has" if absent else "There is nothing to read"
    if inside := groups(first):
        raise OptionError(f"{lack}. {first.name} has the groups {inside}: choose one.", "group")
    if model and absent:
        find_input(found, absent[0], model)
    raise ValueError(f"{lack}. The files have {list(found.variables)}.")


def input_file(data: xr.Dataset) -> InputFile:
    """Give the file that one of `open_all`'s datasets is from."""
    return data.encoding["input_files"][0]


def combined(files: Files, variables: Sequence[str] | None, along: str | None) -> xr.Dataset:
    """Join these variables, and what places them on Earth and in time. Times stay numbers."""
    required = list(dict.fromkeys(_fields(files, along) if variables is None else variables))
    stepped = any(along in x[name].dims for x in files.values() for name in required if name in x)
    for file, data in files.items() if stepped else ():
        if along in data.dims and not any(name in data.variables for name in required):
            raise MisfitError(f"{file} lacks {required}, but has steps along {along!r}.")
    read = dict(files)
    for file, x in () if stepped else files.items():  # a field may lack the dim of its one date
        if along in x.encoding["idle"] and any(name in x for name in required):
            read[file] = x.assign_coords({along: x.encoding["idle"][along]})
    if variables is not None:
        placing = {name for x in files.values() for name in metadata.grid_variables(x, required)}
        wanted = placing | set(required) | {along}
        read = {file: x.drop_vars(x.variables.keys() - wanted) for file, x in read.items()}
    data, joins = joined(times.in_common_units(read), required, along), [along] * bool(along)
    for dim in data.indexes:
        lengths = [each[dim].size for each in read.values() if dim in each.variables]
        if dim in _time_dims(data) or any(n < data.sizes[dim] for n in lengths):
            joins.append(str(dim))
            for text in times.irregularities(dim, data.variables[dim]):
                warn(text)
    data.encoding["input_files"] = [
        replace(input_file(x), steps={dim: x.variables[dim] for dim in joins if dim in x.variables})
        for x in files.values()
    ]
    return data


def _fields(files: Files, along: str | None) -> list[str]:
    """Name the variables that must join when all are read: those with steps, if any has them."""
    found: dict[str, set[Hashable]] = {}
    steps: set[Hashable] = {along}
    for data in files.values():
        edges = {each for name in data.variables for each in times.bounds(data, name)}
        own = {str(name): x for name, x in data.data_vars.items() if name not in edges}
        found |= {name: set(x.dims) for name, x in own.items() if x.dtype.kind in "biufc"}
        steps |= set() if along else set(_time_dims(data))
    return [name for name, dims in found.items() if dims & steps] or list(found)


def split(files: Files, spec: Spec) -> dict[str, Files]:
    """Group each file that has steps with all the files that have none, such as a grid."""
    everything = [x for data in files.values() for x in data.variables.items()]
    inputs = [(name, x) for name, x in everything if name in spec.inputs.names]
    timed = {dim for data in files.values() for dim in _time_dims(data)}
    main, _ = max(inputs, key=lambda pair: (bool(timed & set(pair[1].dims)), pair[1].ndim))
    own = [file for file, data in files.items() if main in data or _time_dims(data)]
    shared = {file: data for file, data in files.items() if file not in own}
    return {file: {file: files[file]} | shared for file in own}


def _time_dims(data: xr.Dataset) -> list[Hashable]:
    return [dim for dim in data.dims if is_time(dim, data.variables.get(dim))]


def _decoded(
    location: Location,
    variables: Collection[str] | None,
    group: str | None,
    units: Mapping[str, str],
) -> xr.Dataset:
    """Open a file, mask its missing values and unpack the rest. `units` replace its own."""
    folder = f"{group.strip('/')}/" if group else ""
    folders = None if variables is None else tuple(folder + name for name in variables)
    file = InputFile.of(location, folders)
    data, is_zarr = (opened := raw(location, group)), is_store(location)
    for name, variable in data.variables.items():
        variable.attrs |= {"units": units[str(name)]} if name in units else {}
        variable.encoding["source"] = location.name
        if not is_zarr:
            _declare_default_fill(variable, labels=name in data.indexes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has multiple fill values")
        data = xr.decode_cf(data, decode_times=False, decode_timedelta=times.TIMEDELTAS)
    for name, variable in list(data.variables.items()):
        read = variable.ndim and name in (data.data_vars if variables is None else variables)
        if read and variable.dtype.kind in "iu" and name not in data.indexes:
            data[name] = lazy.refusing_unwritten(variable, f"{location.name}/{name}")
        _forget_packing(data.variables[name])
    data = conventions.without_idle_time(conventions.with_dated_steps(data))
    data.encoding["input_files"] = [file]
    data.set_close(opened.close)
    return data


def raw(location: Location, group: str | None) -> xr.Dataset:
    """Open a file with nothing decoded. Refuse one that is unfinished or truncated."""
    if location.suffix == ".partial" or (location / UNFINISHED).exists():
        raise ValueError(f"{location} is the output of a run that did not finish. Resume that run.")
    try:
        if not is_store(location):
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
        kind = "Zarr" if can_list(location) else "Zarr with consolidated metadata"
        raise ValueError(f"Cannot read {location} as NetCDF or {kind}: {error}") from error


def groups(location: Location) -> list[str]:
    if not is_store(location) and _classic_bytes(location):
        return []
    source, options = _source(location)
    return [path for path in xr.open_groups(source, **options) if path != "/"]


def _source(location: Location) -> tuple[Any, dict[str, Any]]:
    options: dict[str, Any] = {"decode_cf": False, "cache": False}
    if is_store(location):
        # Consolidated metadata can be stale, so it is used only where nothing can be listed.
        options |= {"engine": "zarr", "consolidated": not can_list(location)}
        return location.store(read_only=True), options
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


def _declare_default_fill(variable: xr.Variable, *, labels: bool) -> None:
    """Have NetCDF's default fill value masked, since it marks cells that were never written."""
    dtype, attrs = variable.dtype, variable.attrs
    # Bytes have no default fill value, and with _Unsigned it lies in the middle of the range.
    if dtype.kind in "iuf" and dtype.itemsize > 1 and "_Unsigned" not in attrs:
        fill = dtype.type(default_fillvals[dtype.str[1:]])
        floats = dtype.kind == "f" or {"scale_factor", "add_offset", "missing_value"} & {*attrs}
        if floats or (labels and (variable.values == fill).any()):
            attrs.setdefault("_FillValue", fill)


def _forget_packing(variable: xr.Variable) -> None:
    """Restate a range in decoded values, and drop the packing, which other files may not share."""
    metadata.unpack_range(variable)
    for key in ("scale_factor", "add_offset", "_Unsigned", "dtype", "_FillValue", "missing_value"):
        if variable.dtype.kind != "m":
            variable.encoding.pop(key, None)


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
