"""One forward pass as plain data, and the facts that can be read from it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

# Operations that give the same bits in any layout, batch or kernel.
EXACT = frozenset(
    "add sub rsub mul div neg abs relu clamp where isnan gt ge lt le eq ne _to_copy clone copy cat "
    "stack index_select masked_fill".split()
)
_ATTENTION_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")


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

    @cached_property
    def mean_result_bytes(self) -> float:
        """The bytes that an operation on the data gives, on average, or 0 if there is none."""
        sizes = [sum(x.nbytes for x in each.results[:1]) for each in self.computing()]
        return max(sum(sizes) / len(sizes), 1) if sizes else 0

    @cached_property
    def weight_bytes(self) -> int:
        return sum({x.storage: x.nbytes for x in self.constants}.values())

    def computing(self) -> list[Operation]:
        """The operations that do work on the data: neither views nor arithmetic on constants."""
        work = (each for each in self.operations if not each.is_view)
        return [each for each in work if any(x.storage in self.varying for x in each.reads)]


def replaced(arg: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to an argument of this `kind`, or to each such item of a list or dict."""
    if isinstance(arg, kind):
        return function(arg)
    if isinstance(arg, dict):
        return {name: replaced(each, kind, function) for name, each in arg.items()}
    return [replaced(each, kind, function) for each in arg] if isinstance(arg, list) else arg


def flattened(items: Iterable[Any], kind: Any) -> list[Any]:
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


def across_samples(program: Program) -> Operation | None:
    """Find the first operation that works along the batch axis and leads to an output.

    Its effect may cancel, as the batch's maximum does in a softmax. Slices along that axis are not
    followed, so finding none proves nothing.
    """
    used = set(needed(program.operations, program.outputs, lambda each: False))
    found = [each for each in program.computing() if each in used and _along_batch(each, program)]
    return next((each for each in found if is_recurrent(each)), found[0] if found else None)


def is_recurrent(operation: Operation) -> bool:
    """Whether it is a recurrent layer, whose effect along the batch cannot cancel."""
    return operation.name == "mkldnn_rnn_layer"


def _along_batch(operation: Operation, program: Program) -> bool:
    axes, args = program.batch_axes, operation.args
    batched = [x for x in operation.reads if axes.get(x) and x.storage in program.varying]
    if not batched or not operation.results:
        return False
    x = batched[0]
    if is_recurrent(operation) or (operation.name == "native_batch_norm" and args["training"]):
        return 0 in axes[x]
    dims = args.get("dim", args.get("dims")) if args.get("self") == x else None
    along = {dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims or ())}
    return len(axes.get(operation.results[0], ())) != 1 or not along.isdisjoint(axes[x])


def widest_inside(program: Program) -> int:
    """Give the bytes of the largest temporary tensor inside an attention or a recurrent layer."""
    sizes = [0]
    for each in program.operations:
        if scores := _attention_shape(each):
            wide = each.args["ffn_weight_1"].shape[0] if "ffn_weight_1" in each.args else 0
            count = max(math.prod(scores), scores[0] * scores[-2] * wide)
            sizes.append(count * each.results[0].dtype.itemsize)
        elif is_recurrent(each):  # four gates, of two directions at once
            sizes.append(8 * each.results[0].nbytes)
    return max(sizes)


def attention_rows(program: Program) -> int:
    """Give the most sequences that any attention takes, each head counted as one."""
    shapes = filter(None, map(_attention_shape, program.operations))
    return max((math.prod(shape[:2]) for shape in shapes), default=0)


def _attention_shape(operation: Operation) -> tuple[int, ...]:
    """Give the shape of an attention's weights: batch, heads, queries and keys."""
    args = operation.args
    if "scaled_dot_product" in operation.name:
        return (*args["query"].shape[:-1], args["key"].shape[-2])
    if operation.name in _ATTENTION_LAYERS:
        batch, length, *_ = (args.get("src") or args["query"]).shape
        return batch, args.get("num_heads", args.get("num_head", 1)), length, length
    return ()
