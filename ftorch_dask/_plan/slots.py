"""A spec's entries as a job's slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ftorch_dask._plan.levels import Levels
from ftorch_dask._spec.entries import Concat, Entry, Stack, Var, members, permutation
from ftorch_dask._step.job import Field, Slot

Conversions = Mapping[Var, tuple[float, float]]


def slot(
    entry: Entry, names: Sequence[str], levels: Levels, conversions: Conversions | None = None
) -> Slot:
    """`names` are those of the job's operands. `conversions` take the data to the model's units."""
    fields = tuple(_field(var, names, levels, conversions or {}) for var in members(entry))
    widest = max(fields, key=lambda field: len(field.dims))
    shape = widest.shape
    if isinstance(entry, Concat):
        shape = (sum(field.size for field in fields),)
    elif isinstance(entry, Stack):
        shape = (len(fields), *shape)
    kind = "var" if isinstance(entry, Var) else entry.kind
    dtype = next((var.dtype for var in members(entry) if var.dtype is not None), None)
    return Slot(kind, fields, widest.dims, shape, permutation(entry), dtype)


def _field(var: Var, names: Sequence[str], levels: Levels, conversions: Conversions) -> Field:
    factor, offset = conversions.get(var, (1.0, 0.0))
    mean, std = (levels.scale(var, "mean") - offset) / factor, levels.scale(var, "std") / factor
    reordered = [(axis, dim) for axis, dim in enumerate(var.dims) if dim in levels.orders]
    return Field(
        names.index(var.name),
        var.dims,
        tuple(levels.sizes.get(dim, 0) for dim in var.dims),  # unknown, in the file for Fortran
        factor,
        offset,
        (mean, std) if mean.any() or (std != 1).any() else None,
        tuple((axis, tuple(levels.orders[dim].tolist())) for axis, dim in reordered),
    )
