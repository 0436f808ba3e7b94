"""One forward pass as plain data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

# Operations that give the same bits in any layout, batch or kernel.
EXACT = frozenset(
    "add sub rsub mul div neg abs relu clamp where isnan gt ge lt le eq ne _to_copy clone copy cat "
    "stack index_select masked_fill".split()
)


class Value(NamedTuple):
    """A tensor, as a view of a numbered storage. Values of one storage alias each other."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this view of the storage behind `tensor`."""
        return tensor.as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True, eq=False)
class Operation:
    """A call of an ATen operator, with every argument by name and a Value for each tensor.

    `name` leaves out the overload, and the underscore of an in-place form. `reads` has the
    arguments whose values matter, which the first of ``zeros_like`` does not.
    """

    operator: Any
    name: str
    args: dict[str, Any]
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    results: tuple[Value, ...]
    draws: bool = False

    @property
    def is_view(self) -> bool:
        read = {value.storage for value in self.reads}
        return not self.writes and {x.storage in read for x in self.results} == {True}

    def bound(self, find: Callable[[Value], Any]) -> dict[str, Any]:
        """Return the arguments, with what `find` gives for each Value."""
        return {name: replaced(arg, Value, find) for name, arg in self.args.items()}


@dataclass(frozen=True, eq=False)
class Program:
    """What a model did with tensors of one shape.

    `varying` has the storages that depend on the inputs or on a draw. `obstacle` says why other
    data might take other operations; no backend may run such a Program. `batch_axes` has the axes
    of each value whose length changed with the batch, where it was recorded at two sizes.
    """

    inputs: tuple[Value, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Value, ...]
    constants: dict[Value, torch.Tensor]
    varying: frozenset[int]
    obstacle: str | None = None
    batch_axes: dict[Value, tuple[int, ...]] = field(default_factory=dict)

    @property
    def written(self) -> set[int]:
        """The storages that are changed in place."""
        return {value.storage for each in self.operations for value in each.writes}

    @property
    def writes_input(self) -> bool:
        return not self.written.isdisjoint(value.storage for value in self.inputs)

    @property
    def draws(self) -> bool:
        return any(each.draws for each in self.operations)

    @property
    def widest(self) -> int:
        """The bytes in the largest tensor that depends on the data."""
        made = (x for each in self.operations if not each.is_view for x in each.results)
        return max(x.nbytes for x in (*self.inputs, *made) if x.storage in self.varying)

    def computing(self) -> list[Operation]:
        """The operations that do work on the data: neither views nor arithmetic on constants."""
        return [
            each
            for each in self.operations
            if not each.is_view and any(x.storage in self.varying for x in each.reads)
        ]


def replaced(arg: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to an argument of this `kind`, or to those in a list."""
    if isinstance(arg, kind):
        return function(arg)
    return [replaced(each, kind, function) for each in arg] if isinstance(arg, list) else arg


def flattened(items: Iterable[Any], kind: type) -> list[Any]:
    """List the items of this `kind`, with those in nested lists and tuples."""
    found = []
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += flattened(item, kind)
    return found


def needed(
    operations: Sequence[Operation], values: Iterable[Value], keep: Callable[[Operation], bool]
) -> tuple[Operation, ...]:
    """Select the operations that lead to `values`, or to one that `keep` asks for."""
    live, kept = {value.storage for value in values}, []
    for each in reversed(operations):
        if keep(each) or not live.isdisjoint(x.storage for x in each.results + each.writes):
            kept.append(each)
            live.update(value.storage for value in flattened(each.args.values(), Value))
    return tuple(reversed(kept))
