"""Finding a spec's inputs in the data, and checking their dims."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ftorch_dask._spec.horizontal import POINTS
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

_ENCODING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_LAYOUTS = {
    "MOM6": {"x": ("xh", "xq"), "y": ("yh", "yq")},
    "MITgcm": {"x": ("XC", "XG"), "y": ("YC", "YG")},
    "MITgcm, by index": {"x": ("i", "i_g"), "y": ("j", "j_g")},
    "FV3": {"x": ("grid_xt", "grid_x"), "y": ("grid_yt", "grid_y")},
}


def as_dataset(data: Any, spec: Spec) -> xr.Dataset:
    if isinstance(data, xr.Dataset):
        return data
    if isinstance(data, xr.DataTree):
        raise TypeError("Only a call takes a DataTree. Pass one node, as tree[path].to_dataset().")
    if not isinstance(data, xr.DataArray):
        raise TypeError(
            f"Expected a Dataset or a DataArray, not {type(data).__name__}. For bare Dask arrays, "
            "use ftorch_dask.map_blocks."
        )
    names = spec.inputs.names
    names = [name for name in names if name not in data.coords] if len(names) > 1 else names
    if len(names) != 1:
        raise ValueError(f"{spec.name} takes {spec.inputs.names}, so it needs a Dataset.")
    return xr.Dataset(
        {names[0]: data.variable}, data.coords.to_dataset().drop_vars(names, errors="ignore").coords
    )


def find(data: xr.Dataset, name: str, model: str) -> xr.Variable:
    """A variable that is fit to be a model's input."""
    if name not in data.variables:
        names = [str(each) for each in data.variables]
        near = difflib.get_close_matches(name, names, 1) or ["<its name here>"]
        raise ValueError(
            f"{model} needs {name!r}, but the data has only {names}. If it goes by another name, "
            f"pass rename={{{name!r}: {near[0]!r}}}."
        )
    variable = data.variables[name]
    if not isinstance(variable.dtype, np.dtype) or variable.dtype.kind not in "biufc":
        raise TypeError(f"{name!r} has dtype {variable.dtype}. Convert it to plain numbers.")
    if undecoded := [key for key in _ENCODING if _matters(variable.attrs.get(key))]:
        raise ValueError(
            f"{name!r} is not decoded: its attributes still have {undecoded}. Open it with "
            "mask_and_scale=True, or pass it through xarray.decode_cf."
        )
    if len(set(variable.dims)) < variable.ndim:
        raise ValueError(f"{name!r} repeats a dim in {variable.dims}. Give each axis its own name.")
    return variable


def _matters(value: Any) -> bool:
    return value is not None and not (np.asarray(value).dtype.kind == "f" and np.isnan(value).all())


def centred(spec: Spec, variable: xr.Variable) -> xr.Variable:
    """Give any dim of cell faces the name of its centres."""
    names: dict[Hashable, str] = {face: centre for centre, face in spec.staggered.items()}
    if names.keys().isdisjoint(variable.dims):
        return variable
    variable = variable.to_base_variable()
    variable.dims = tuple(names.get(dim, dim) for dim in variable.dims)
    return variable


def array(name: str, variable: xr.Variable) -> Any:
    """The NumPy, CuPy or Dask array inside a variable."""
    data = variable.data
    block = da.utils.meta_from_array(data) if isinstance(data, da.Array) else data
    if not (
        isinstance(block, np.ndarray | np.generic) or hasattr(block, "__cuda_array_interface__")
    ):
        raise TypeError(
            f"{name!r} holds a {type(block).__name__}, not a NumPy, CuPy or Dask array. Unwrap it "
            "first; for units, dequantify it so that they become an attribute."
        )
    return data


def spread_sizes(spec: Spec, data: xr.Dataset) -> dict[Hashable, int]:
    """The lengths of the batch and halo dims, in the order of the template."""
    for var in spec.inputs.variables:
        _check_core(spec, var, data.variables[var.name])
        _check_point(spec, var, data.variables[var.name])
    dims = [dim for dim in template(spec, data)[1].dims if dim not in spec.inputs.dims]
    if absent := [dim for dim in dims if dim not in data.dims]:
        raise ValueError(f"rename has {absent[0]!r} for the cells' centres, but the data lacks it.")
    return {dim: data.sizes[dim] for dim in dims}


def template(spec: Spec, data: xr.Dataset) -> tuple[str, xr.Variable]:
    """Give the first input of highest rank among those with every batch and halo dim, centred."""
    variables = {name: centred(spec, data.variables[name]) for name in spec.inputs.names}
    everything = {dim for x in variables.values() for dim in x.dims if dim not in spec.inputs.dims}
    if absent := [dim for dim in spec.halo if dim not in everything]:
        raise ValueError(
            f"The halo is along {absent}, but the inputs have only {sorted(map(str, everything))}. "
            f"Use rename to match them. {_likely_layout(spec, everything) or ''}".strip()
        )
    name = fullest(spec, variables)
    return name, variables[name]


def fullest(spec: Spec, variables: Mapping[str, xr.Variable]) -> str:
    """Name the first variable of highest rank, among those with all the others' batch dims."""
    core = spec.inputs.dims
    outer = {name: [d for d in x.dims if d not in core] for name, x in variables.items()}
    everything = {dim for dims in outer.values() for dim in dims}
    full = [name for name, dims in outer.items() if set(dims) == everything]
    if not full:
        listed = ", ".join(f"{name!r} has {tuple(dims)}" for name, dims in outer.items() if dims)
        advice = _likely_layout(spec, everything) or (
            "If they are staggered, interpolate them to one grid, or with a halo give each its "
            "at=, and rename a pair of dims. If you mean their outer product, broadcast them first."
        )
        raise ValueError(f"No input has every batch dim: {listed}. {advice}")
    return max(full, key=lambda name: variables[name].ndim)


def _likely_layout(spec: Spec, dims: Collection[Hashable]) -> str | None:
    """Say what to do with dims that are those of a known model."""
    if depths := sorted(str(dim) for dim in dims if dim in ("depthu", "depthv")):
        return (
            f"NEMO names the same levels deptht, depthu and depthv. Give them one name before "
            f"merging its files, as with .rename({depths[0]}='deptht')."
        )
    if any(re.fullmatch("[xy]_grid_[TUVF]", str(dim)) for dim in dims):
        return (
            "NEMO's x_grid_U, x_grid_V and so on are one index. Rename them all to x, and so for y."
        )
    for model, pairs in _LAYOUTS.items():
        if any(set(pair) <= set(dims) for pair in pairs.values()) and spec.halo:
            names = {axis: pairs[axis] for axis in "xy" if axis in spec.axes}
            return (
                f"That looks like the C-grid of {model}. Give each Var its point, as in at='U', "
                f"and pass rename={names}, with the spec's own names as the keys."
            )
    return None


def _check_point(spec: Spec, var: Var, variable: xr.Variable) -> None:
    horizontal = [dim for dim in variable.dims if dim in (*spec.halo, *spec.staggered.values())]
    if not (wrong := [dim for dim in horizontal if dim not in spec.halo_dims(var)]):
        return
    if not var.spatial:
        raise ValueError(f"{var.name!r} has spatial=False, but lies along {wrong}.")
    fitting = (at for at in POINTS if set(horizontal) <= set(spec.halo_dims(var.changed(at=at))))
    advice = f"It seems to need at={at!r}." if (at := next(fitting, None)) else ""
    raise ValueError(
        f"{var.name!r} is at {var.at}, whose dims are {spec.halo_dims(var)}, but it has "
        f"{horizontal}. {advice} A pair in rename is (centres, faces)."
    )


def _check_core(spec: Spec, var: Var, variable: xr.Variable) -> None:
    if absent := [dim for dim in var.dims if dim not in variable.dims]:
        raise ValueError(
            f"{spec.name} needs {var.name!r} to have the dim {absent[0]!r}, but it has "
            f"{variable.dims}. If the dim goes by another name, pass "
            f"rename={{{absent[0]!r}: ...}}. "
            f"{_likely_layout(spec, variable.dims) or ''}".strip()
        )
    core = spec.core_dims
    if unlisted := [dim for dim in variable.dims if dim in core and dim not in var.dims]:
        other = next(each.name for each in spec.variables if unlisted[0] in each.dims)
        raise ValueError(
            f"{unlisted[0]!r} is a core dim of {other!r} but would be batch in {var.name!r}. List "
            f"it in Var({var.name!r}, ...), select one point along it, or rename it."
        )
