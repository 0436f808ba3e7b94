"""A mean and std that are maps, as more arrays for a job to read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._plan import levels, slots
from ftorch_dask._plan.frame import Frame
from ftorch_dask._spec.variables import Var
from ftorch_dask._step.job import Component, Field, Job, Operand

_ROLES = ("mean", "std")


def with_maps(
    job: Job, variables: Sequence[Var], frame: Frame, matched: levels.Levels, data: xr.Dataset
) -> tuple[Job, list[Any]]:
    """Add the maps of a job's outputs, or of its inputs if it has none yet. Give their arrays.

    `variables` has one for each field on that side.
    """
    output, each = bool(job.outputs), iter(variables)
    sources, arrays = list(job.sources), list[Any]()
    mapped = [var for var in variables if var.maps]

    def component(var: Var, role: str) -> Component | None:
        """A vector's climatology crosses a join as the vector does."""
        own = next((x.component for x in job.sources if x.name == var.name), None)
        turning = any(x.component for x in job.sources if x.name in {y.name for y in var.walk()})
        if turning and not output and (own is None or var.transform is not None):
            raise ValueError(
                f"{var.name!r} is a function of a vector, so its maps cannot follow it across a "
                "fold, a pole or a face's edge. Scale it in the data, or by numbers."
            )
        if output or own is None or role not in var.maps:
            return None
        if own.other is None:
            return own._replace(signed=role == "mean")
        others = [i for i, x in enumerate(mapped) if x.name == job.sources[own.other].name]
        if [_form(mapped[i]) for i in others] != [_form(var)]:
            raise ValueError(
                f"{var.name!r} turns into its other component between faces, so the two need maps "
                "and units alike."
            )
        number = len(job.sources) + 2 * others[0] + _ROLES.index(role)
        return Component(own.axis, number, role == "mean")

    def changed(field: Field) -> Field:
        if not (var := next(each)).maps:
            return field
        maps = []
        for role in _ROLES:
            x = frame.to_model(_on_the_data(var, role, frame, matched, data))
            extent: Any = "own" if output else "window"
            maps.append(replace(slots.as_read(var, matched), array=len(sources), extent=extent))
            points = frame.points(var, output=output)
            operand = Operand(var.describe(role), x.dims, x.dtype, points=points, extent=extent)
            sources.append(replace(operand, component=component(var, role), is_map=True))
            arrays.append(x.data)
        return replace(field, maps=tuple(maps))

    side = tuple(
        replace(x, fields=tuple(map(changed, x.fields))) for x in job.outputs or job.inputs
    )
    job = replace(job, outputs=side) if output else replace(job, inputs=side)
    return replace(job, sources=tuple(sources)), arrays


def _form(var: Var) -> tuple[dict[str, set[str]], str | None]:
    return {role: set(dims) for role, dims in var.maps.items()}, var.units


def _on_the_data(
    var: Var, role: str, frame: Frame, matched: levels.Levels, data: xr.Dataset
) -> xr.Variable:
    """Give a mean or std with the dims, lengths and order of the data, or of an output."""
    values, title = matched.ordered(var, role, getattr(var, role)), f"T{var.describe(role)[1:]}"
    if not values.ndim:
        return xr.Variable((), values)
    own, output = frame.spec.halo_dims(var), any(var is x for x in frame.spec.outputs.variables)
    points = frame.points(var, output=output)
    sizes = {dim: each.length for dim, each in zip(own, points, strict=True)}
    sizes |= {str(faces.dim): faces.edges[-1]} if (faces := frame.grid.faces) else {}
    named = dict(zip(frame.spec.halo, own, strict=True))
    given = (var.maps[role] or tuple(frame.spec.halo)) if role in var.maps else ()
    dims = [named.get(dim, dim) for dim in given]
    for axis, (theirs, dim) in enumerate(zip(given, dims, strict=True), len(var.dims)):
        if sizes.get(dim) != values.shape[axis]:
            raise ValueError(
                f"{title} has {values.shape[axis]} points along {dim!r}, but a map of it lies over "
                f"{sizes}. Scaling that varies over the batch belongs in the data."
            )
        stated = frame.spec.coords.get(dim) if not output or frame.spec.scale == 1 else None
        labels = data.variables[dim].values if dim in data.indexes else stated
        if theirs in var.labels[role] and labels is not None:
            order = levels.order_of(labels, var.labels[role][theirs])
            if order is None:
                raise ValueError(
                    f"{title} is labelled otherwise than the data along {dim!r}. Interpolate it, "
                    "or pass its .values to match by position."
                )
            values = values.take(order, axis) if (np.diff(order) != 1).any() else values
        elif dim in frame.orders:  # with no labels of its own, it is in the model's order
            back = frame.orders[dim]
            values = (
                np.flip(values, axis)
                if isinstance(back, slice)
                else values.take(back.argsort(), axis)
            )
    x = xr.Variable((*var.dims, *dims), values)
    for dim, n in zip(var.dims, var.shape(matched.sizes), strict=True):
        if x.sizes[dim] == 1:
            x = x.isel({dim: 0})
        elif var.levels or dim in matched.orders:
            cells = matched.orders.get(dim, np.arange(matched.sizes[dim]))[
                var.levels or slice(None)
            ]
            index = np.zeros(matched.sizes[dim], int)
            index[cells] = np.arange(n)
            x = x.isel({dim: index})
    return x
