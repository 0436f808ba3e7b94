"""Finding input files, and combining those variables of theirs that a model needs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

from ftorch_dask._engine.planning import metadata
from ftorch_dask._engine.planning.inputs import find_input
from ftorch_dask._io.archives import opening, times
from ftorch_dask._io.archives.joining import Files, MisfitError, joined
from ftorch_dask._io.location import Location
from ftorch_dask._spec.errors import warn
from ftorch_dask._spec.spec import Spec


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
    files = {str(name): opening.decoded(each, group, spec, units) for name, each in pairs}
    try:
        _require_inputs(files, spec)
    except ValueError as error:
        if groups := opening.groups(locations[0]):
            error.add_note(f"{locations[0].name} has the groups {groups}: pass --group.")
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
    placing = {name for data in files.values() for name in metadata.placing(data, required)}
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
