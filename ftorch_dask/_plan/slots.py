"""A spec's entries as a job's slots."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ftorch_dask._plan.levels import Levels
from ftorch_dask._spec import units
from ftorch_dask._spec.entries import Entry, Stack, members, tensor_shape, widest
from ftorch_dask._spec.functions import Frozen
from ftorch_dask._spec.side import Side
from ftorch_dask._spec.variables import Derived, Function, Noise, Var
from ftorch_dask._step.job import Chosen, Field, Slot
from ftorch_dask._trials.functions import Arguments, tried


def with_derived(levels: Levels, inputs: Side) -> Levels:
    """Add the lengths of the dims that only a Derived has, by trying its function."""
    sizes = dict(levels.sizes)
    for var in inputs.everything:
        if isinstance(var, Noise) and (unknown := [dim for dim in var.dims if dim not in sizes]):
            raise ValueError(f"The Noise {var.name!r} needs the lengths of {unknown} in sizes=.")
        if isinstance(var, Derived) and not sizes.keys() >= set(var.dims):
            _, shape = tried(
                var.function, f"The function of {var.name!r}", arguments(var.of, sizes)
            )
            sizes = dict.fromkeys(var.dims, 1) | dict(zip(var.dims, shape, strict=False)) | sizes
    return replace(levels, sizes=sizes)


def arguments(given: Sequence[Var], sizes: Mapping[str, int]) -> Arguments:
    return [(each.shape(sizes), each.dtype) for each in given]


def input_slots(inputs: Side, levels: Levels, attrs: Mapping[str, Mapping]) -> tuple[Slot, ...]:
    """`attrs` are those of each of the data's variables, in the order of the job's sources."""

    stated = {var.name: var.units for var in inputs.variables[::-1] if var.units}

    def physical(var: Var, argument: bool = False) -> Field:
        """Make the field that is in the spec's units, on its levels and in the model's order.

        Unlabelled data is in the first units stated for it, as is a function's bare `argument`.
        """
        plain = _plain(var, levels)
        if isinstance(var, Noise):
            return replace(plain, distribution=var.distribution)
        if isinstance(var, Derived):
            shape = plain.shape if var.narrowed else plain.whole
            function = _frozen(
                var.function, var, "function", arguments(var.of, levels.sizes), shape
            )
            given = tuple(replace(physical(each, True), dtype=each.dtype) for each in var.of)
            return replace(plain, function=function, of=given, narrowed=var.narrowed)
        first, own = stated.get(var.name), attrs[var.name]
        label = own if own.get("units") else {"units": first}
        factor, offset = units.conversion(
            var.name, label, var.units or (first if argument else None)
        )
        array = list(attrs).index(var.name)
        read = replace(as_read(var, levels), array=array, factor=factor, offset=offset)
        return _scaled(read, np.array(0.0), np.array(1.0))

    def seen(var: Var) -> Field:
        field = physical(var)
        if var.transform is not None:
            field = replace(_plain(var, levels), function=_transform(var, levels), of=(field,))
        return _finished(field, var, levels)

    return tuple(_slot(entry, list(map(seen, members(entry))), levels) for entry in inputs.entries)


def as_read(var: Var, levels: Levels) -> Field:
    """Make the field that takes an array's chosen levels, in the model's order."""
    orders = [(i, order[var.levels or slice(None)]) for i, order in _orders(var, levels)]
    ranks = [(axis, tuple(order.argsort().argsort().tolist())) for axis, order in orders]
    return replace(_plain(var, levels), orders=tuple(ranks))


def output_slots(outputs: Side, levels: Levels) -> tuple[Slot, ...]:
    def field(var: Var) -> Field:
        orders = tuple((axis, tuple(order.tolist())) for axis, order in _orders(var, levels))
        plain = replace(_plain(var, levels), array=outputs.names.index(var.name), orders=orders)
        plain = replace(plain, extent="own") if var.spatial else plain
        function = None if var.transform is None else _transform(var, levels)
        return _finished(replace(plain, function=function), var, levels)

    return tuple(
        _slot(entry, list(map(field, members(entry))), levels) for entry in outputs.entries
    )


def _slot(entry: Entry, fields: Sequence[Field], levels: Levels) -> Slot:
    main = widest(entry)
    lengths = dict(zip(main.dims, main.shape(levels.sizes), strict=True))
    for field in fields if isinstance(entry, Stack) else ():
        if field.shape != tuple(lengths[str(dim)] for dim in field.dims):
            raise ValueError(
                f"A Stack needs as many levels of each variable, but {field.name!r} has "
                f"{field.shape} and {main.name!r} has {main.shape(levels.sizes)}."
            )
    kind = "var" if isinstance(entry, Var) else entry.kind
    dtype = next((var.dtype for var in members(entry) if var.dtype is not None), None)
    shape = tensor_shape(entry, levels.sizes)
    return Slot(kind, tuple(fields), main.dims, shape, entry.permute_dims, dtype)


def _plain(var: Var, levels: Levels) -> Field:
    field = Field(-1, var.dims, var.shape(levels.sizes), name=var.name)
    field = field if var.spatial else replace(field, extent="point")
    if var.levels is None:
        return field
    whole, span = levels.sizes[var.dims[0]], var.levels
    cells = levels.orders.get(var.dims[0], np.arange(whole))[span]
    if not len(cells):
        raise ValueError(
            f"The levels of {var.name!r}, {span}, are none of the {whole} along {var.dims[0]!r}. "
            "They are positions, and not labels."
        )
    ends = span.start or 0, sys.maxsize if span.stop is None else span.stop, span.step or 1
    return replace(field, levels=Chosen(whole, ends, tuple(sorted(cells.tolist()))))


def _orders(var: Var, levels: Levels) -> list[tuple[int, np.ndarray]]:
    return [(axis, levels.orders[dim]) for axis, dim in enumerate(var.dims) if dim in levels.orders]


def _scaled(field: Field, mean: np.ndarray, std: np.ndarray) -> Field:
    mean, std = (mean - field.offset) / field.factor, std / field.factor
    return replace(field, scale=(mean, std) if mean.any() or (std != 1).any() else None)


def _finished(field: Field, var: Var, levels: Levels) -> Field:
    field = _scaled(field, levels.scale(var, "mean"), levels.scale(var, "std"))
    if var.clip is None or var.clip == (None, None):
        return field
    low, high = var.clip
    return replace(
        field, clip=(-math.inf if low is None else low, math.inf if high is None else high)
    )


def _transform(var: Var, levels: Levels) -> Frozen:
    assert var.transform is not None
    shape = var.shape(levels.sizes)
    return _frozen(var.transform, var, "transform", [(shape, None)], shape)


def _frozen(
    function: Function, var: Var, role: str, given: Arguments, shape: tuple[int, ...]
) -> Frozen:
    frozen, found = tried(function, f"The {role} of {var.name!r}", given)
    if found not in (shape, (*shape, 1)):
        raise ValueError(
            f"The {role} of {var.name!r} gives {found} for each sample, but its dims {var.dims} "
            f"need {shape}. Check its dims= and levels=."
        )
    return frozen
