"""A spec's entries, resolved against the data into a job's variables."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._engine.job import Job, Layout, LevelSelection, Variable
from ftorch_dask._engine.planning.inputs import Levels
from ftorch_dask._engine.trials import ArgumentShapes, try_function
from ftorch_dask._grids.geometry import Component
from ftorch_dask._grids.labels import order_of
from ftorch_dask._grids.staggering import HorizontalDims
from ftorch_dask._spec import units
from ftorch_dask._spec.arguments import EntryList
from ftorch_dask._spec.entries import Entry, Stack, members, tensor_shape, widest
from ftorch_dask._spec.functions import FrozenFunction
from ftorch_dask._spec.outputs import Outputs
from ftorch_dask._spec.variables import Derived, Noise, OutputArgument, Var


def with_derived(levels: Levels, side: EntryList) -> Levels:
    """Add the lengths of the dims that only a Derived has, by trying its function."""
    sizes = dict(levels.sizes)
    for var in side.all_variables:
        if isinstance(var, Noise) and (unknown := [dim for dim in var.dims if dim not in sizes]):
            raise ValueError(f"The Noise {var.name!r} needs the lengths of {unknown} in sizes=.")
        if isinstance(var, Derived) and not sizes.keys() >= set(var.dims):
            title = f"The function of {var.name!r}"
            _, shape = try_function(var.function, title, argument_shapes(var.of, sizes))
            sizes = dict.fromkeys(var.dims, 1) | dict(zip(var.dims, shape, strict=False)) | sizes
    return replace(levels, sizes=sizes)


def argument_shapes(given: Sequence[Var], sizes: Mapping[str, int]) -> ArgumentShapes:
    return [(each.shape(sizes), each.dtype) for each in given]


def input_layouts(
    inputs: EntryList,
    levels: Levels,
    stored: Mapping[str, Mapping[str, Any]],
    attrs: Mapping[str, Mapping[Any, Any]],
) -> tuple[tuple[Layout, ...], tuple[Variable, ...]]:
    """Lay out the model's arguments, and describe the extras that derived outputs take.

    For each of the data's variables, `stored` has those fields of a Variable that describe its
    array, and `attrs` has its attributes.
    """

    def physical(var: Var, is_argument: bool = False) -> Variable:
        """Describe a variable in the spec's units, on its levels and in the model's order."""
        if isinstance(var, Noise):
            return _plain(var, levels, distribution=var.distribution)
        if isinstance(var, Derived):
            return _derived(var, levels, of=tuple(map(argument, var.of)))
        # Data with no units, and a function's argument with none, take the spec's first for it.
        first, own = inputs.first_units[var.name], attrs[var.name]
        wanted = var.units or (first if is_argument else None)
        label = own if own.get("units") else {"units": first}
        factor, offset = units.conversion(var.name, label, wanted)
        read = _read(var, levels, factor=factor, offset=offset, **stored[var.name])
        return _scaled(read, np.array(0.0), np.array(1.0))

    def argument(var: Var) -> Variable:
        return replace(physical(var, True), argument_dtype=var.dtype)

    def as_seen(var: Var) -> Variable:
        """Describe a variable as the model sees it: transformed, scaled and clipped."""
        variable = physical(var)
        if var.transform is not None:
            variable = _plain(var, levels, function=_transform(var, levels), of=(variable,))
        return _scaled_and_clipped(variable, var, levels)

    layouts = tuple(_layout(x, list(map(as_seen, members(x))), levels) for x in inputs.entries)
    return layouts, tuple(map(argument, inputs.extras))


def output_layouts(
    outputs: Outputs, levels: Levels, stored: Sequence[Mapping[str, Any]]
) -> tuple[tuple[Layout, ...], tuple[Variable, ...]]:
    """Lay out the model's results, and describe the derived outputs.

    `stored` has more fields for each variable, in the order that they are made.
    """
    remaining, arrays = iter(stored), {name: i for i, name in enumerate(outputs.names)}
    replaced = [var.name for var in outputs.derived]

    def ordered(var: Var) -> Any:
        return tuple((axis, tuple(order.tolist())) for axis, order in _orders(var, levels))

    def argument(var: Var) -> Variable:
        number = var.number if isinstance(var, OutputArgument) else None
        return _plain(var, levels, orders=ordered(var), output=number)

    def variable(var: Var) -> Variable:
        if isinstance(var, Derived):
            replaced.remove(var.name)
        array = -1 if var.name in replaced else arrays[var.name]
        fields = {"array": array, "orders": ordered(var), **next(remaining)}
        if isinstance(var, Derived):
            plain = _derived(var, levels, of=tuple(map(argument, var.of)), **fields)
        else:
            function = None if var.transform is None else _transform(var, levels)
            plain = _plain(var, levels, function=function, **fields)
        return _scaled_and_clipped(plain, var, levels)

    entries = outputs.tensors.unflattened(levels.sizes).entries
    layouts = tuple(_layout(x, list(map(variable, members(x))), levels) for x in entries)
    return layouts, tuple(map(variable, outputs.derived))


def _derived(var: Derived, levels: Levels, **fields: Any) -> Variable:
    plain = _plain(var, levels, narrowed=var.narrowed, **fields)
    shape = plain.shape if var.narrowed else plain.whole_shape
    function = _frozen(var, "function", argument_shapes(var.of, levels.sizes), shape)
    return replace(plain, function=function)


def _plain(var: Var, levels: Levels, **fields: Any) -> Variable:
    """Describe a variable's core dims and levels, with any other `fields`."""
    if var.levels is not None:
        whole, span = levels.sizes[var.dims[0]], var.levels
        indices = levels.orders.get(var.dims[0], np.arange(whole))[span]
        if not len(indices):
            raise ValueError(
                f"The levels of {var.name!r}, {span}, are none of the {whole} along "
                f"{var.dims[0]!r}. They are positions, and not labels."
            )
        ends = span.start or 0, sys.maxsize if span.stop is None else span.stop, span.step or 1
        fields["levels"] = LevelSelection(whole, ends, tuple(sorted(indices.tolist())))
    fields = {"name": var.name, "extent": "window" if var.spatial else "point"} | fields
    return Variable(core_dims=var.dims, shape=var.shape(levels.sizes), **fields)


def _read(var: Var, levels: Levels, **fields: Any) -> Variable:
    """Describe a variable that is read on its levels alone, and then put in the model's order."""
    orders = [(i, order[var.levels or slice(None)]) for i, order in _orders(var, levels)]
    ranks = tuple((axis, tuple(order.argsort().argsort().tolist())) for axis, order in orders)
    return _plain(var, levels, orders=ranks, **fields)


def _layout(entry: Entry, variables: Sequence[Variable], levels: Levels) -> Layout:
    main = widest(entry)
    lengths = dict(zip(main.dims, main.shape(levels.sizes), strict=True))
    for x in variables if isinstance(entry, Stack) else ():
        if x.shape != tuple(lengths[dim] for dim in x.core_dims):
            raise ValueError(
                f"A Stack needs as many levels of each variable, but {x.name!r} has "
                f"{x.shape} and {main.name!r} has {main.shape(levels.sizes)}."
            )
    kind = "var" if isinstance(entry, Var) else entry.kind
    dtype = next((var.dtype for var in members(entry) if var.dtype is not None), None)
    shape = tensor_shape(entry, levels.sizes)
    return Layout(kind, tuple(variables), shape, entry.permute_dims, dtype)


def _orders(var: Var, levels: Levels) -> list[tuple[int, np.ndarray]]:
    return [(axis, levels.orders[dim]) for axis, dim in enumerate(var.dims) if dim in levels.orders]


def _scaled(variable: Variable, mean: np.ndarray, std: np.ndarray) -> Variable:
    """Give a variable this scaling, with its conversion of units folded in."""
    mean, std = (mean - variable.offset) / variable.factor, std / variable.factor
    return replace(variable, scale=(mean, std) if mean.any() or (std != 1).any() else None)


def _scaled_and_clipped(variable: Variable, var: Var, levels: Levels) -> Variable:
    variable = _scaled(variable, levels.scale(var, "mean"), levels.scale(var, "std"))
    if var.clip is None or var.clip == (None, None):
        return variable
    low, high = var.clip
    clip = -math.inf if low is None else low, math.inf if high is None else high
    return replace(variable, clip=clip)


def _transform(var: Var, levels: Levels) -> FrozenFunction:
    shape = var.shape(levels.sizes)
    return _frozen(var, "transform", [(shape, None)], shape)


def _frozen(var: Var, role: str, given: ArgumentShapes, shape: tuple[int, ...]) -> FrozenFunction:
    """Freeze a variable's function or transform, and check that it gives this `shape`."""
    frozen, found = try_function(getattr(var, role), f"The {role} of {var.name!r}", given)
    if found not in (shape, (*shape, 1)):
        raise ValueError(
            f"The {role} of {var.name!r} gives {found} for each sample, but its dims {var.dims} "
            f"need {shape}. Check its dims= and levels=."
        )
    return frozen


def with_maps(
    job: Job, variables: Sequence[Var], horizontal: HorizontalDims, levels: Levels, data: xr.Dataset
) -> tuple[Job, list[Any]]:
    """Add any mean and std that are maps, as more arrays for a job to read. Give those arrays too.

    `variables` are the job's outputs, or its inputs if it has no outputs yet.
    """
    output, arrays = bool(job.outputs), list[Any]()
    mapped, remaining = [var for var in variables if var.maps], iter(variables)

    def with_own_maps(variable: Variable) -> Variable:
        var, maps = next(remaining), []
        for role in ("mean", "std") if var.maps else ():
            x = horizontal.to_model(_map_on_the_data(var, role, horizontal, levels, data))
            stored = {
                "array": len(job.sources) + len(arrays),
                "dims": x.dims,
                "points": horizontal.points(var, output=output),
                "extent": "own" if output else "window",
                "component": None if output else _map_component(job, mapped, var, role),
            }
            maps.append(_read(var, levels, name=var.describe(role), is_map=True, **stored))
            arrays.append(x.data)
        return replace(variable, maps=tuple(maps))

    if mapped:
        old = job.outputs or job.inputs
        new = tuple(replace(x, variables=tuple(map(with_own_maps, x.variables))) for x in old)
        job = replace(job, outputs=new) if output else replace(job, inputs=new)
    return job, arrays


def _map_component(job: Job, mapped: list[Var], var: Var, role: str) -> Component | None:
    """Make a vector's climatology cross a fold, a pole or a face's edge as the vector does."""
    own = next((x.component for x in job.sources if x.name == var.name), None)
    turning = any(x.component for x in job.sources if x.name in {y.name for y in var.walk()})
    if turning and (own is None or var.transform is not None):
        raise ValueError(
            f"{var.name!r} is a function of a vector, so its maps cannot follow it across a "
            "fold, a pole or a face's edge. Scale it in the data, or by numbers."
        )
    if own is None or role not in var.maps:
        return None
    if own.other is None:
        return own._replace(signed=role == "mean")
    others = [i for i, x in enumerate(mapped) if x.name == job.sources[own.other].name]
    forms = [
        ({role: set(dims) for role, dims in x.maps.items()}, x.units)
        for x in (var, *(mapped[i] for i in others))
    ]
    if forms[1:] != forms[:1]:
        raise ValueError(
            f"{var.name!r} turns into its other component between faces, so the two need maps "
            "and units alike."
        )
    return Component(own.axis, len(job.sources) + 2 * others[0] + (role == "std"), role == "mean")


def _map_on_the_data(
    var: Var, role: str, horizontal: HorizontalDims, levels: Levels, data: xr.Dataset
) -> xr.Variable:
    """Give a mean or std with the dims, lengths and order of the data, or of an output."""
    values, title = levels.ordered(var, role, getattr(var, role)), f"T{var.describe(role)[1:]}"
    if not values.ndim:
        return xr.Variable((), values)
    spec = horizontal.spec
    own, output = spec.halo_dims(var), var in spec.outputs.members
    points = horizontal.points(var, output=output)
    sizes = {dim: each.length for dim, each in zip(own, points, strict=True)}
    sizes |= {str(faces.dim): faces.edges[-1]} if (faces := horizontal.grid.faces) else {}
    named = dict(zip(spec.halo, own, strict=True))
    given = (var.maps[role] or tuple(spec.halo)) if role in var.maps else ()
    dims = [named.get(dim, dim) for dim in given]
    for axis, (theirs, dim) in enumerate(zip(given, dims, strict=True), len(var.dims)):
        if sizes.get(dim) != values.shape[axis]:
            raise ValueError(
                f"{title} has {values.shape[axis]} points along {dim!r}, but a map of it lies over "
                f"{sizes}. Scaling that varies over the batch belongs in the data."
            )
        stated = spec.coords.get(dim) if not output or spec.scale == 1 else None
        labels = data.variables[dim].values if dim in data.indexes else stated
        if theirs in var.labels[role] and labels is not None:
            order = order_of(labels, var.labels[role][theirs])
            if order is None:
                raise ValueError(
                    f"{title} is labelled otherwise than the data along {dim!r}. Interpolate it, "
                    "or pass its .values to match by position."
                )
            values = values.take(order, axis) if (np.diff(order) != 1).any() else values
        elif dim in horizontal.orders:  # with no labels of its own, it is in the model's order
            back = horizontal.orders[dim]
            if isinstance(back, slice):
                values = np.flip(values, axis)
            else:
                values = values.take(back.argsort(), axis)
    x = xr.Variable((*var.dims, *dims), values)
    for dim, n in zip(var.dims, var.shape(levels.sizes), strict=True):
        if x.sizes[dim] == 1:
            x = x.isel({dim: 0})
        elif var.levels or dim in levels.orders:
            cells = levels.orders.get(dim, np.arange(levels.sizes[dim]))[var.levels or slice(None)]
            index = np.zeros(levels.sizes[dim], int)
            index[cells] = np.arange(n)
            x = x.isel({dim: index})
    return x
