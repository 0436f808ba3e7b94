"""Finding a spec's inputs in the data, and checking their dims."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Mapping
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ftorch_dask._spec.dtypes import numpy_dtype
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var
from ftorch_dask._step.job import Operand

_ENCODING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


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


def operand(name: str, variable: xr.Variable) -> Operand:
    return Operand(name, variable.dims, numpy_dtype(variable.dtype))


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


def spread_sizes(spec: Spec, variables: Mapping[str, xr.Variable]) -> dict[Hashable, int]:
    """The lengths of the batch and halo dims, in the order of the template."""
    for var in spec.inputs.variables:
        _check_core(spec, var, variables[var.name])
    main = variables[template(spec, variables)]
    return {dim: n for dim, n in main.sizes.items() if dim not in spec.inputs.dims}


def template(spec: Spec, variables: Mapping[str, xr.Variable]) -> str:
    """Name the first input of highest rank, among those with every batch and halo dim."""
    everything = {dim for x in variables.values() for dim in x.dims if dim not in spec.inputs.dims}
    if absent := [dim for dim in spec.halo if dim not in everything]:
        raise ValueError(
            f"The halo is along {absent}, but the inputs have only {sorted(map(str, everything))}. "
            "Use rename to match them."
        )
    return fullest(spec, variables)


def fullest(spec: Spec, variables: Mapping[str, xr.Variable]) -> str:
    """Name the first variable of highest rank, among those with all the others' batch dims."""
    core = spec.inputs.dims
    outer = {name: [d for d in x.dims if d not in core] for name, x in variables.items()}
    everything = {dim for dims in outer.values() for dim in dims}
    full = [name for name, dims in outer.items() if set(dims) == everything]
    if not full:
        listed = ", ".join(f"{name!r} has {tuple(dims)}" for name, dims in outer.items() if dims)
        raise ValueError(
            f"No input has every batch dim: {listed}. If they are staggered, interpolate them to "
            "one grid. If you mean their outer product, broadcast them first."
        )
    return max(full, key=lambda name: variables[name].ndim)


def _check_core(spec: Spec, var: Var, variable: xr.Variable) -> None:
    if absent := [dim for dim in var.dims if dim not in variable.dims]:
        raise ValueError(
            f"{spec.name} needs {var.name!r} to have the dim {absent[0]!r}, but it has "
            f"{variable.dims}. If the dim goes by another name, pass rename={{{absent[0]!r}: ...}}."
        )
    core = spec.core_dims
    if unlisted := [dim for dim in variable.dims if dim in core and dim not in var.dims]:
        other = next(each.name for each in spec.variables if unlisted[0] in each.dims)
        raise ValueError(
            f"{unlisted[0]!r} is a core dim of {other!r} but would be batch in {var.name!r}. List "
            f"it in Var({var.name!r}, ...), select one point along it, or rename it."
        )
