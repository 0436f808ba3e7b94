"""Recording a TorchScript, exported or live model as a Program, by watching it run."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from ftorch_dask._models.dispatch import Interceptor, arguments, draws, overload
from ftorch_dask._models.program import Operation, Program, Value, flattened, needed, replaced

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_aten = torch.ops.aten
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_ESCAPES = ("numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__")
SELECTS_ROWS = "the shape that index gives depends on the data"
Composites = Mapping[str, Callable[..., Any] | None]


def record(
    function: Function,
    tensors: Sequence[Tensor],
    skipped: Container[str] = (),
    composites: Composites | None = None,
    masks: bool = True,
) -> tuple[Program, Sequence[Tensor]]:
    """Run `function` on copies of `tensors`, and return what it did and its results.

    The `skipped` layers are not computed, so that a large tile is cheap to record.

    The fused kernel gives `composites`: operations to record as those that a function does in their
    place, or for None those of torch's own decomposition. A mask that depends on the data is then
    taken to hold `masks` in every row, since the kernel computes all. So the results are not the
    model's.
    """
    recorder, copies = _Recorder(skipped, composites, masks), [x.clone() for x in tensors]
    inputs = tuple(map(recorder.made, copies))
    recorder.varying.update(value.storage for value in inputs)
    with _EscapeWatcher(recorder), recorder:
        results = function(copies)
    if composites and recorder.selects:  # Python can read the length of x[mask] unseen
        both = [record(function, tensors, skipped, {}, each)[0] for each in (True, False)]
        drawn = [[x.results[0].shape for x in each.operations if x.draws] for each in both]
        if drawn[0] != drawn[1] or with_batch_axes(*map(_outside_selections, both)).obstacle:
            recorder.give_up("its operations change with the number of rows that a mask selects")
    outputs = tuple(map(recorder.read, results))
    visible = {x.storage for x in (*outputs, *inputs, *recorder.constants)}

    def has_effect(each: Operation) -> bool:
        """Whether it draws, asserts, is a custom operator, or writes to what the caller sees."""
        custom, written = each.operator.namespace != "aten", (x.storage for x in each.writes)
        return each.draws or not each.results or custom or not visible.isdisjoint(written)

    operations = needed(recorder.operations, outputs, has_effect)
    used = {*outputs, *flattened([list(each.args.values()) for each in operations], Value)}
    constants = {value: x for value, x in recorder.constants.items() if value in used}
    varying = frozenset(recorder.varying)
    return Program(inputs, operations, outputs, constants, varying, recorder.obstacle), results


def _outside_selections(program: Program) -> Program:
    """Leave out the work on rows that a mask selects, since torch takes short cuts for none."""
    selected, kept = set[int](), []
    for each in program.computing():
        inside = any(x.storage in selected for x in each.reads) and each.name != "index_put"
        if inside or (each.name == "index" and _has_mask(each.args, program.varying)):
            selected.update(x.storage for x in each.results)
        else:
            kept.append(each)
    read = {x.storage for each in kept for x in each.reads}
    constants = {value: x for value, x in program.constants.items() if value.storage in read}
    return replace(program, operations=tuple(kept), constants=constants)


def _has_mask(args: dict[str, Any], varying: Container[int]) -> bool:
    return any(x and x.dtype.itemsize == 1 and x.storage in varying for x in args["indices"])


def with_batch_axes(first: Program, second: Program) -> Program:
    """Return `first` with its batch axes, from a recording of other values and batch size.

    It gains an obstacle if anything but lengths differs between the two.
    """
    if [x.operator for x in first.operations] != [x.operator for x in second.operations]:
        reason = "its operations change with the batch size"
        return replace(first, obstacle=first.obstacle or reason)
    obstacle = first.obstacle or second.obstacle
    pairs = dict(zip(first.inputs, second.inputs, strict=False))
    for a, b in zip(first.operations, second.operations, strict=True):
        pairs |= zip(a.results, b.results, strict=False)
        if _scalar_arguments(a) != _scalar_arguments(b):
            obstacle = obstacle or f"it gives {a.name} another number at each call or batch size"
    constants = list(first.constants.values()), list(second.constants.values())
    if len(constants[0]) != len(constants[1]) or not all(map(_same, *constants)):
        obstacle = obstacle or "it makes tensors outside torch"
    axes = {
        a: tuple(axis for axis, n in enumerate(a.shape) if b.shape[axis : axis + 1] != (n,))
        for a, b in pairs.items()
    }
    return replace(first, obstacle=obstacle, batch_axes=axes)


class _Recorder(Interceptor):
    def __init__(self, skipped: Container[str], composites: Composites | None, masks: bool) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.constants: dict[Value, Tensor] = {}
        self.varying: set[int] = set()
        self.obstacle: str | None = None
        self._skipped, self._composites, self._depth = skipped, composites, 0
        self.selects, self._masks = False, masks
        # A weak reference frees a storage's memory, and keeps another from taking its identity.
        self._storages: dict[StorageWeakRef, int] = {}
        self._known: set[Value] = set()
        self._computed: set[int] = set()  # the storages that are not constants
        self._unfilled: dict[int, Tensor] = {}  # made by `empty`, and not yet read

    def value(self, x: Tensor) -> Value:
        reference = StorageWeakRef(x.untyped_storage())
        storage = self._storages.setdefault(reference, len(self._storages))
        if x.is_conj() or x.is_neg() or x.is_quantized:
            self.give_up("it has quantized or lazily conjugated tensors")
        return Value(storage, x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def made(self, x: Tensor) -> Value:
        """Note a tensor that is an input or an operation's result."""
        count = len(self._storages)
        self._known.add(value := self.value(x))
        if value.storage == count:
            self._computed.add(count)
        return value

    def read(self, x: Tensor) -> Value:
        """Note a tensor that is read. If no operation made it, it is a constant, like a weight."""
        value = self.value(x)
        if (unfilled := self._unfilled.pop(value.storage, None)) is not None:
            # TorchScript's torch.tensor fills an empty tensor behind the dispatcher's back.
            fill = {"src": unfilled.clone(), "non_blocking": False} if unfilled.any() else {}
            operator = _aten.copy_.default if fill else _aten.zero_.default
            self.run(operator, {"self": unfilled, **fill})
        if value not in self._known:
            if value.storage in self._computed:
                self.give_up("it makes a view by no operation")
            self._known.add(value)
            self.constants[value] = x.detach()
        return value

    def give_up(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        name, written = _describe(operator)
        if name == "lift_fresh":  # a literal, which is new at each call and may be written to
            return self.run(_aten.clone.default, {"self": args["self"], "memory_format": None})
        if name == "_convolution":  # tracing's form, with cuDNN's switches baked in
            plain = {x.name: args[x.name] for x in arguments(_aten.convolution.default)}
            return self.run(_aten.convolution.default, plain)
        if self._depth:  # autograd, which takes such as matmul apart, has been passed already
            parts = self._inside(lambda: _in_order(operator.decompose, operator, args))
            if parts is not NotImplemented:
                return parts
        if name in (self._composites or ()) and not (written or draws(operator, args)):
            return self._in_parts(operator, name, args)
        recorded = replaced(args, Tensor, self.read)
        if self._composites is not None and name in ("index", "index_put"):
            args = args | {"indices": replaced(args["indices"], Tensor, self._every_row)}
        template = name.endswith("_like") or name.startswith("new_")
        reads = () if template else tuple(flattened(recorded.values(), Value))
        if name == "native_batch_norm" and args["training"]:  # its schema omits these writes
            written = ("running_mean", "running_var")
        writes = tuple(flattened([recorded[key] for key in written], Value))
        varies = any(value.storage in self.varying for value in reads)
        random = draws(operator, args)
        kept = {key: args[key].clone() for key in written if self._is_constant(recorded[key])}
        skip = name in self._skipped and reads[0].storage in self.varying
        result = _empty_results(operator, args) if skip else super().run(operator, args)
        if kept and not (varies or random) and all(_same(x, args[key]) for key, x in kept.items()):
            return result  # a traced model repeats an edit that its constant already has
        results = tuple(map(self.made, flattened([result], Tensor)))
        if torch.Tag.inplace_view in operator.tags:
            if name in ("resize", "resize_as", "set"):
                self.give_up("it resizes a tensor in place")
            operator, writes = overload(operator, name) or operator, ()
        # The kernel can flag each sample that fails a check such as that of a cast to integers.
        checks = self._composites is not None and name == "equal" and result
        if (random or varies) and not checks:
            self.varying.update(value.storage for value in results + writes)
            self._check_independence(operator, name, recorded, result)
        if results or checks or (result is None and name != "_assert_tensor_metadata"):
            operation = Operation(operator, name, recorded, reads, writes, results, random)
            self.operations.append(operation)
        if name in _EMPTY:
            self._unfilled[results[0].storage] = result.zero_()
        return result

    def _inside(self, function: Callable[[], Any]) -> Any:
        self._depth += 1
        try:
            with self:
                return function()
        finally:
            self._depth -= 1

    def _in_parts(self, operator: Any, name: str, args: dict[str, Any]) -> Any:
        """Record a composite. Its results get the operation's own layout, which views rely on."""
        from torch._decomp import decomposition_table

        ours, whole = (self._composites or {})[name], operator(**args)
        results = [whole] if isinstance(whole, Tensor) else list(whole)

        def in_parts() -> None:
            parts = (
                ours(**args) if ours else _in_order(decomposition_table[operator], operator, args)
            )
            for i, part in enumerate([parts] if isinstance(parts, Tensor) else parts):
                if part is not None and (x := results[i]) is not None and x.numel():
                    results[i] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(part)

        self._inside(in_parts)
        return results[0] if isinstance(whole, Tensor) else tuple(results)

    def _every_row(self, index: Tensor) -> Tensor:
        selects = index.dtype == torch.bool and self.value(index).storage in self.varying
        self.selects |= selects
        return torch.full_like(index, self._masks) if selects else index

    def _is_constant(self, arg: Any) -> bool:
        return isinstance(arg, Value) and arg.storage not in self._computed

    def _check_independence(self, operator: Any, name: str, args: Any, result: Any) -> None:
        """Give up where the data's values can steer Python or TorchScript."""
        if isinstance(result, bool | int | float | complex):
            self.give_up("it branches on its data")
        elif torch.Tag.dynamic_output_shape in operator.tags:
            if name != "index":
                self.give_up(f"the shape that {name} gives depends on the data")
            elif self._composites is None and _has_mask(args, self.varying):
                self.give_up(SELECTS_ROWS)


def _in_order(function: Callable[..., Any], operator: Any, args: dict[str, Any]) -> Any:
    """Call a function that takes an operator's arguments, but under other names."""
    keywords = {x.name: args[x.name] for x in arguments(operator) if x.kwarg_only}
    return function(*(x for name, x in args.items() if name not in keywords), **keywords)


def _empty_results(operator: Any, args: dict[str, Any]) -> Any:
    """Give results of the right shapes for a layer whose first argument is a batch of images."""
    (key, x), *_ = args.items()
    if _describe(operator)[1] or x.ndim != 4 or args.get("training"):
        return x if _describe(operator)[1] == (key,) else operator(**args)
    if key == "input" and "stride" in args:  # a convolution, whose shape an empty batch tells
        return x.new_empty(len(x), *operator(**args | {key: x[:0]}).shape[1:])
    small = operator(**args | {key: x.new_zeros(1, x.shape[1], 1, 1)})
    y = torch.empty_like(x, dtype=flattened([small], Tensor)[0].dtype)
    return y if isinstance(small, Tensor) else (y, *small[1:])


class _EscapeWatcher(TorchFunctionMode):
    """Notices values that leave torch by a way that the dispatcher does not see."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _ESCAPES:
            self._recorder.give_up(f"it takes values out of torch, with {name}")
        elif name.startswith("one_hot"):
            func = _one_hot
        return func(*args, **(kwargs or {}))


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Do as torch does, but check the classes in the scatter, and not by a branch on the data."""
    if num_classes < 1 or input.dtype != torch.int64:
        return torch.nn.functional.one_hot(input, num_classes)
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input[..., None], 1)


@functools.cache
def _describe(operator: Any) -> tuple[str, tuple[str, ...]]:
    """Give an operator's plain name, and those of the arguments that it writes to."""
    written = (x.name for x in arguments(operator) if x.alias_info and x.alias_info.is_write)
    return operator.overloadpacket.__name__.removesuffix("_"), tuple(written)


def _scalar_arguments(operation: Operation) -> str:
    """Return as text the arguments that take part in the arithmetic, unlike lengths and indices."""
    names = [x.name for x in arguments(operation.operator) if "int" not in str(x.type)]
    names = [name for name in names if (operation.name, name) != ("arange", "end")]
    args = replaced(operation.args, Value, lambda value: None)
    return repr([args[name] for name in names])


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (
        a.data_ptr() == b.data_ptr() or bool(((a == b) | (a.isnan() & b.isnan())).all())
    )
