"""A spec's entries as the kernel's slots."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ftorch_dask._plan.levels import Levels
from ftorch_dask._spec.entries import Concat, Entry, Stack, Var, members, permutation
from ftorch_dask._step.job import Field, Slot


def slot(
    entry: Entry,
    names: Sequence[str],
    levels: Levels,
    conversions: Mapping[Var, tuple[float, float]] | None = None,
) -> Slot:
    """`names` are those of the job's operands. `conversions` take the data to the model's units."""
    fields, means, stds, orders, start = [], [], [], [], 0
    for var in members(entry):
        dims = entry.dims if isinstance(entry, Stack) else var.dims
        shape = tuple(levels.sizes[dim] for dim in dims)
        factor, offset = conversions[var] if conversions else (1.0, 0.0)
        fields.append(Field(names.index(var.name), dims, shape, start, factor, offset))
        means.append((_flat(levels.scale(var, "mean"), var, dims, shape) - offset) / factor)
        stds.append(_flat(levels.scale(var, "std"), var, dims, shape) / factor)
        orders.append(start + _flat_order(dims, shape, levels))
        start += math.prod(shape)
    mean, std, order = map(np.concatenate, (means, stds, orders))
    scaled = mean.any() or (std != 1).any()
    return Slot(
        tuple(fields),
        _shape(entry, fields, start),
        permutation(entry),
        next((var.dtype for var in members(entry) if var.dtype is not None), None),
        mean if scaled else None,
        std if scaled else None,
        None if (order == np.arange(start)).all() else order,
    )


def lone(array: int, dims: Sequence, sizes: Mapping) -> Slot:
    """A slot for one variable, as it is."""
    shape = tuple(sizes[dim] for dim in dims)
    return Slot((Field(array, tuple(dims), shape),), shape)


def _shape(entry: Entry, fields: list[Field], features: int) -> tuple[int, ...]:
    if isinstance(entry, Concat):
        return (features,)
    return (len(fields), *fields[0].shape) if isinstance(entry, Stack) else fields[0].shape


def _flat(scale: np.ndarray, var: Var, dims: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
    if scale.ndim:
        scale = scale[tuple(slice(None) if dim in var.dims else None for dim in dims)]
    return np.broadcast_to(scale, shape).ravel()


def _flat_order(dims: tuple[str, ...], shape: tuple[int, ...], levels: Levels) -> np.ndarray:
    order = np.arange(math.prod(shape)).reshape(shape)
    for axis, dim in enumerate(dims):
        order = order.take(levels.orders[dim], axis) if dim in levels.orders else order
    return order.ravel()
