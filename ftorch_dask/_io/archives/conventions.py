"""What NEMO, WRF and grid files do in their own way, restated so that their files join."""

import contextlib
import functools
import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._engine.planning import metadata
from ftorch_dask._grids.time_labels import is_dated, is_time
from ftorch_dask._io.archives.joining import Files
from ftorch_dask._spec.horizontal import horizontal_axis

TEXT_DATES = ("Times", "xtime")  # in WRF and in MPAS, along the dim "Time"
_TEXT_DATE = re.compile(r"(-?\d{1,6})-(\d\d)-(\d\d)(?:[_T ](\d\d):(\d\d)(?::(\d\d)[.\d]*)?)?")
_MPAS_CALENDARS = {"noleap": "noleap", "gregorian_noleap": "noleap", "360day": "360_day"}
# NEMO's names for one index, in the files of each grid point and in its mesh file.
_NEMO_DIMS = {
    "x": r"x(_grid_[TUVWF]\w*)?",
    "y": r"y(_grid_[TUVWF]\w*)?",
    "deptht": r"depth[tuv]|nav_lev|grid_[TUV]_3D_inner",
}
_NEMO_POINT = r"depth([tuv])|[xy]_grid_([TUVF])\w*"


def with_dated_steps(data: xr.Dataset) -> xr.Dataset:
    """Label the steps of a file that has its dates only as text."""
    import cftime

    stated = str(data.attrs.get("config_calendar_type")).strip()
    calendar = _MPAS_CALENDARS.get(stated, "proleptic_gregorian")
    attrs = {"units": "seconds since 1970-01-01", "calendar": calendar}
    date: Any = functools.partial(cftime.datetime, calendar=calendar)
    for text in (data.variables[name] for name in TEXT_DATES if name in data.variables):
        if text.dims[:1] == ("Time",) and "Time" not in data.variables:
            with contextlib.suppress(ValueError, AttributeError):  # such as 30 February, or a blank
                rows = text.values.astype(str).reshape(text.shape[0], -1)  # of words or letters
                found: Any = (_TEXT_DATE.fullmatch("".join(row).strip()) for row in rows)
                dates = [date(*map(int, each.groups("0"))) for each in found]
                numbers = cftime.date2num(dates, attrs["units"], calendar)
                return data.assign_coords(Time=("Time", numbers, attrs))
    return data


def without_idle_time(data: xr.Dataset) -> xr.Dataset:
    """Drop a grid file's time axis, which would count as a step. Its encoding keeps the date."""
    if {"tmask", "e1t"} & set(data.variables):  # NEMO's mesh has one record, with no date
        undated = not any(map(is_dated, data.variables.values()))
        own = [dim for dim in ("time_counter", "t") if undated and data.sizes.get(dim) == 1]
        data = data.drop_vars("time_counter" if own else [], errors="ignore")
        data = data.isel(dict.fromkeys(own, 0), drop=True)
        if "z" in data.dims and "nav_lev" in data.data_vars:  # before NEMO 4
            data = data.swap_dims(z="nav_lev")
    # MOM6's has a time dim that no variable uses.
    spanned = {d for name, x in data.variables.items() if name not in data.indexes for d in x.dims}
    idle = [d for d in data.indexes if d not in spanned and is_time(d, data.variables[d])]
    kept = data.drop_vars(idle)
    kept.encoding["idle"] = {d: data.variables[d][0] for d in idle if data.sizes[d] == 1}
    return kept


def with_nemo_names(
    files: Files,
    required: Collection[Hashable] | None,
    named: Collection[Hashable] = (),
    points: Mapping[str, str] | None = None,
) -> Files:
    """Give NEMO's T, U, V and mesh files the same dims, and tell their coordinates apart.

    A dim takes the name that the caller has `named`, or else x, y or deptht. Files that agree are
    left as they are. `points` has the grid points of variables, where the caller knows them.
    """
    read = {
        file: [x for name, x in data.data_vars.items() if required is None or name in required]
        for file, data in files.items()
    }
    found = {file: _nemo_point(variables, points or {}) for file, variables in read.items()}
    known = set((points or {}).values()) - {"T"} or len(set(found.values()) - {None}) > 1
    dims = {str(dim) for variables in read.values() for x in variables for dim in x.dims}
    if required is None:  # one file's own two names for an index keep no files from joining
        dims = {dim for dim in dims if not dim.endswith("_inner")}
    targets = {}
    for usual, pattern in _NEMO_DIMS.items():
        used = {dim for dim in dims if re.fullmatch(pattern, dim)}
        asked = [str(dim) for dim in named if re.fullmatch(pattern, str(dim))]
        if len(used | set(asked)) > 1:
            targets[pattern] = asked[0] if asked else usual
    renamed = {}
    for file, data in files.items():
        if known and (at := found[file]) not in (None, "T"):
            data = _with_suffix(data, read[file], required or (), f"_{at}")
        for pattern, target in targets.items():
            own = [d for d in data.dims if re.fullmatch(pattern, str(d)) and d not in named]
            data = _as_one_dim(data, own, target)
        renamed[file] = data
    return renamed


def _nemo_point(variables: list[xr.DataArray], points: Mapping[str, str]) -> str | None:
    """Tell the one grid point that a file's variables lie at, if they do."""
    found = {points[str(x.name)] for x in variables if x.name in points}
    matches = (re.fullmatch(_NEMO_POINT, str(dim)) for x in variables for dim in x.dims)
    if found <= {"T"}:
        found = {(each[1] or each[2]).upper() for each in matches if each}
    return found.pop() if len(found) == 1 else None


def _with_suffix(
    data: xr.Dataset, read: list[xr.DataArray], required: Collection[Hashable], suffix: str
) -> xr.Dataset:
    """Rename a file's own latitudes and areas, since each point has other values by one name."""
    steps = {dim for dim in data.dims if is_time(dim, data.variables.get(dim))}
    plane = set([dim for dim in max(read, key=np.ndim).dims if dim not in steps][-2:])
    kept = {*required, *data.indexes, *(x.name for x in read if steps & set(x.dims))}
    own = (name for name, x in data.variables.items() if plane and plane <= set(x.dims))
    names = {x: f"{x}{suffix}" for x in own if x not in kept and f"_grid{suffix}" not in str(x)}
    return metadata.without_absent(data.rename(names))


def _as_one_dim(data: xr.Dataset, dims: list[Hashable], target: Hashable) -> xr.Dataset:
    """Rename these dims to one. The first that has labels gives them."""
    dims = sorted(dims, key=lambda dim: (dim != target, str(dim).endswith("_inner")))
    for dim in (dim for dim in dims if dim != target):
        if target not in data.dims:
            data = data.rename({dim: target})
        elif data.sizes[dim] == data.sizes[target]:
            moved = {}
            for name, variable in data.variables.items():
                if dim in variable.dims and name != dim:
                    moved[name] = variable.to_base_variable()
                    moved[name].dims = tuple(target if x == dim else x for x in variable.dims)
            data = data.drop_vars([dim], errors="ignore").assign(moved)
    return data


def on_the_inputs_grid(files: Files, inputs: Collection[str], others: Collection[str]) -> Files:
    """Give the inputs' dims to a grid file that has only `others`, such as a mask.

    Its dims are matched by their lengths, or where two are equally long by their names. Joining
    then compares any labels. A single step of its own serves all the inputs' steps.
    """
    given = [(x, x[name]) for x in files.values() for name in inputs if name in x.variables]
    sizes = {d: n for x, each in given for d, n in each.sizes.items()}
    space = {d for x, each in given for d in each.dims if not is_time(d, x.variables.get(d))}
    files = dict(files)
    for name in others:
        holders = [file for file, data in files.items() if name in data.variables]
        if len(holders) != 1 or any(x in files[holders[0]].variables for x in inputs):
            continue
        data = files[file := holders[0]]
        single = [d for d, n in data[name].sizes.items() if n == 1 and d not in space]
        stale = [n for n, x in data.variables.items() if x.dims and set(x.dims) <= set(single)]
        data = data.drop_vars(set(stale) - {*others}).isel(dict.fromkeys(single, 0))
        for dim in [dim for dim in data[name].dims if dim not in sizes]:
            fitting = [d for d in space - set(data[name].dims) if sizes[d] == data.sizes[dim]]
            fitting = [d for d in fitting if len({_axis(d), _axis(dim)} - {None}) < 2]
            if len(fitting) == 1:  # any other is refused where it is used
                data = _as_one_dim(data, [dim], fitting[0])
        files[file] = data
    return files


def _axis(dim: Hashable) -> str | None:
    found = horizontal_axis(dim)
    return {"latitude": "y", "longitude": "x"}.get(str(found), found)
