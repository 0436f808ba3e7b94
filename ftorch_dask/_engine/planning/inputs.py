"""Finding a spec's inputs in the data, and matching their dims, lengths and labels."""

import difflib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ftorch_dask._engine.planning.fills import without_default_fill
from ftorch_dask._grids import staggering
from ftorch_dask._grids.labels import format_labels, order_of, required_order
from ftorch_dask._grids.staggering import centred, layout_advice, with_roms_dims
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

_ENCODING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


def as_dataset(data: Any, spec: Spec) -> xr.Dataset:
    """Give the data as a Dataset, naming a lone DataArray after the spec's input."""
    if isinstance(data, xr.Dataset):
        return with_roms_dims(spec, data)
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
    coords = data.coords.to_dataset().drop_vars(names, errors="ignore").coords
    return with_roms_dims(spec, xr.Dataset({names[0]: data.variable}, coords))


def find_input(data: xr.Dataset, name: str, model: str) -> xr.Variable:
    """Find a variable in the data, and check that it is fit to be a model's input."""
    if name not in data.variables:
        names = [str(each) for each in data.variables]
        near = difflib.get_close_matches(name, names, 1) or ["<its name here>"]
        raise OptionError(
            f"{model} needs {name!r}, but the data has only {names}. If it goes by another name, "
            f"pass rename={{{name!r}: {near[0]!r}}}.",
            "rename",
            name,
        )
    variable = data.variables[name]
    if not isinstance(variable.dtype, np.dtype) or variable.dtype.kind not in "biufc":
        raise TypeError(f"{name!r} has dtype {variable.dtype}. Convert it to plain numbers.")
    if undecoded := [key for key in _ENCODING if _is_set(variable.attrs.get(key))]:
        raise ValueError(
            f"{name!r} is not decoded: its attributes still have {undecoded}. Open it with "
            "mask_and_scale=True, or pass it through xarray.decode_cf."
        )
    if len(set(variable.dims)) < variable.ndim:
        raise ValueError(f"{name!r} repeats a dim in {variable.dims}. Give each axis its own name.")
    return variable


def _is_set(value: Any) -> bool:
    return value is not None and not (np.asarray(value).dtype.kind == "f" and np.isnan(value).all())


def array_of(name: str, variable: xr.Variable) -> Any:
    """Give the NumPy, CuPy or Dask array inside a variable, with NaN where none was written."""
    data = variable.data
    block = da.utils.meta_from_array(data) if isinstance(data, da.Array) else data
    on_gpu = hasattr(block, "__cuda_array_interface__")
    if not (on_gpu or isinstance(block, np.ndarray | np.generic)):
        raise TypeError(
            f"{name!r} holds a {type(block).__name__}, not a NumPy, CuPy or Dask array. Unwrap it "
            "first; for units, dequantify it so that they become an attribute."
        )
    return without_default_fill(name, data, variable.encoding)


def outer_sizes(spec: Spec, data: xr.Dataset) -> dict[Hashable, int]:
    """Check the inputs' dims, and give the lengths of the batch and halo dims, in order."""
    staggering.require_face_dims(spec, data)
    for var in spec.inputs.variables:
        _check_core_dims(spec, var, data.variables[var.name])
        staggering.require_grid_point(spec, var, data.variables[var.name])
    dims = [dim for dim in template(spec, data)[1].dims if dim not in spec.inputs.dims]
    if absent := [dim for dim in dims if dim not in data.dims]:
        raise ValueError(f"rename has {absent[0]!r} for the cells' centres, but the data lacks it.")
    return {dim: data.sizes[dim] for dim in dims}


def template(spec: Spec, data: xr.Dataset) -> tuple[str, xr.Variable]:
    """Give the first input of highest rank among those with every batch and halo dim, centred."""
    variables = {name: centred(spec, data.variables[name]) for name in spec.inputs.names}
    everything = {dim for x in variables.values() for dim in x.dims if dim not in spec.inputs.dims}
    if absent := [dim for dim in spec.halo if dim not in everything]:
        raise OptionError(
            f"The halo is along {absent}, but the inputs have only {sorted(map(str, everything))}. "
            f"Use rename to match them. {layout_advice(spec, everything) or ''}".strip(),
            "rename",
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
        advice = layout_advice(spec, everything) or (
            "If they are staggered, interpolate them to one grid, or with a halo give each its "
            "at=, and rename a pair of dims. If you mean their outer product, broadcast them first."
        )
        option = "rename" if spec.halo else None
        raise OptionError(f"No input has every batch dim: {listed}. {advice}", option)
    return max(full, key=lambda name: variables[name].ndim)


def _check_core_dims(spec: Spec, var: Var, variable: xr.Variable) -> None:
    if absent := [dim for dim in var.dims if dim not in variable.dims]:
        raise OptionError(
            f"{spec.name} needs {var.name!r} to have the dim {absent[0]!r}, but it has "
            f"{variable.dims}. If the dim goes by another name, pass "
            f"rename={{{absent[0]!r}: ...}}. "
            f"{layout_advice(spec, variable.dims) or ''}".strip(),
            "rename",
        )
    core = spec.core_dims
    if unlisted := [dim for dim in variable.dims if dim in core and dim not in var.dims]:
        other = next(each.name for each in spec.variables if unlisted[0] in each.dims)
        raise ValueError(
            f"{unlisted[0]!r} is a core dim of {other!r} but would be batch in {var.name!r}. List "
            f"it in Var({var.name!r}, ...), select one point along it, or rename it."
        )


@dataclass(frozen=True)
class Levels:
    """The core dims' lengths, orders and labels. The spec has coords for those that are `stated`.

    Along `dim`, the model's point i is the data's point ``orders[dim][i]``, where they differ.
    `labels` are in the model's order: the spec's, else the data's, else those of a scale.
    """

    sizes: dict[str, int]
    orders: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]
    stated: frozenset[str]

    def scale(self, var: Var, role: str) -> np.ndarray:
        """Give a variable's profile of this role, in the model's order."""
        values = var.profiles()[role]
        return values if var.maps and role in ("mean", "std") else self.ordered(var, role, values)

    def ordered(self, var: Var, role: str, values: np.ndarray) -> np.ndarray:
        """Put a profile or a map in the model's order along its core dims."""
        title, fitting = f"T{var.describe(role)[1:]}", (var.size(self.sizes), int(role in var.maps))
        if var.levels and values.ndim and len(values) not in fitting:
            raise ValueError(
                f"{title} has {len(values)} values, but its levels are {var.size(self.sizes)} of "
                f"the {self.sizes[var.dims[0]]} along {var.dims[0]!r}. Give it for those alone."
            )
        for dim, own in var.labels[role].items():
            if dim not in var.dims or dim not in self.labels or not (values.ndim or var.levels):
                continue
            labels = self.labels[dim][var.levels or slice(None)]
            order = order_of(labels, own)
            same = order is not None and (order == np.arange(len(order))).all()
            if order is None or not (same or dim in self.stated):
                raise ValueError(
                    f"{title} has {dim!r} as {format_labels(own)}, but elsewhere it is "
                    f"{format_labels(labels)}. If only the order differs, give the model's in "
                    f"coords={{{dim!r}: ...}}. To match by position, pass its .values."
                )
            values = values.take(order, var.dims.index(dim)) if values.ndim else values
        return values


def match_levels(spec: Spec, data: xr.Dataset, variables: Mapping[str, xr.Variable]) -> Levels:
    """Match a spec to its input `variables`. With none, give what the spec alone says."""
    declared = spec.declared_sizes()
    sizes = {dim: n for dim, (n, _) in declared.items()}
    orders: dict[str, np.ndarray] = {}
    labels = dict(spec.coords)
    for dim in spec.inputs.dims if variables else ():
        name = next(var.name for var in spec.inputs.variables if dim in var.dims)
        n = variables[name].sizes[dim]
        if not n or sizes.setdefault(dim, n) != n:
            wanted = "{} (from {})".format(*declared[dim]) if dim in declared else "at least one"
            raise ValueError(
                f"{name!r} has {n} points along {dim!r}, but {spec.name} takes {wanted}. Select "
                "or interpolate to the levels that the model was trained on."
            )
        if dim in data.coords and data.variables[dim].dims == (dim,):
            found = data.variables[dim].values
            order = required_order(spec, name, dim, found) if dim in labels else np.arange(n)
            labels.setdefault(dim, found)
            orders |= {dim: order} if (order != np.arange(n)).any() else {}
    for scale in (each for var in spec.variables if not var.levels for each in var.labels.values()):
        labels = scale | labels
    return Levels(sizes, orders, labels, frozenset(spec.coords))
