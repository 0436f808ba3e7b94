"""Running a Program as torch operations, with faster kernels for convolutions and products.

Stacks of convolutions use our own kernel, and the rest use oneDNN's, which are private API. If they
fail, the model runs as saved.
"""

import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused import convolutions, ir
from ftorch_dask._models.backends.fused.convolutions import ACTIVATIONS
from ftorch_dask._models.dispatch import unintercepted
from ftorch_dask._models.program import Operation, Program, Value, flattened, replaced
from ftorch_dask._models.recorder import Function, record

_PLAIN: Any = "none", [], ""  # asks for no fused activation, since oneDNN's ReLU turns NaN into 0
_MOST_OPERATIONS = 500  # past this, Python's cost for each outweighs what tuning saves
_NORMS = {"native_batch_norm", "_native_batch_norm_legit_no_training"}
_SKIPPED = {"convolution", *_NORMS, *ACTIVATIONS}  # a recording needs only their shapes
# Other operations get their tensors in the recorded layout. Channels-last group_norm, for one,
# loses the variance of a field with a large mean.
_ANY_LAYOUT = set(
    "convolution cat slice select constant_pad_nd reflection_pad2d replication_pad2d copy fill "
    "zero avg_pool2d max_pool2d_with_indices upsample_nearest2d upsample_bilinear2d".split()
)


class TorchOps:
    """Records the model at each new input shape, and replays that with the faster kernels.

    `widest` is the bytes in the largest tensor that it holds whole.
    """

    def __init__(self, program: Program, function: Function) -> None:
        stacks = _stacks(program)
        stacked = {each for stack in stacks for each in stack}
        rules = ((_tuned_kernel(x, program), x in stacked) for x in program.operations)
        counts = Counter("fused convolutions" if fused else rule for rule, fused in rules if rule)
        if not counts:
            raise UnsupportedError("it has no float32 layer to tune")
        if len(program.operations) > _MOST_OPERATIONS:
            raise UnsupportedError("its operations are too many to gain from replaying")
        if any("convolutions" in rule for rule in counts) and _needs_aliases(program):
            raise UnsupportedError("it writes through views that depend on the layout")
        self.summary = ", ".join(f"{rule} ({count})" for rule, count in counts.items())
        inside = {each.results[0].storage for stack in stacks for each in stack}
        inside -= {stack[-1].results[0].storage for stack in stacks}
        self.widest = replace(program, varying=program.varying - inside).widest
        self._function, self._lock = function, threading.Lock()
        self._replays: dict[Any, _Replay] = {}
        self._packed: dict[Any, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = [x.contiguous() for x in tensors]
        key = tuple(x.shape for x in tensors)
        with self._lock:
            if key not in self._replays:
                with unintercepted():  # or it would take a seeded batch's random numbers
                    program, _ = record(self._function, tensors, _SKIPPED)
                if program.obstacle or program.written & {x.storage for x in program.constants}:
                    raise UnsupportedError(program.obstacle or "it writes to its weights")
                self._replays = dict(list(self._replays.items())[-15:])  # drops the oldest
                self._replays[key] = _Replay(program, self._pack)
            replay = self._replays[key]
        return replay(tensors)

    def _pack(self, weight: Tensor, pack: Callable[[Tensor], Tensor], *how: Any) -> Tensor:
        """Pack weights once for all shapes. Holding them keeps their address from being reused."""
        key = (weight.data_ptr(), weight.shape, weight.stride(), repr(how))
        if key not in self._packed:
            self._packed[key] = weight, pack(weight)
        return self._packed[key][1]


def _tuned_kernel(operation: Operation, program: Program) -> str | None:
    """Name the tuned kernel for an operation, if it has one."""
    args, weights = operation.args, {value.storage for value in program.constants}
    weight = args.get("mat2", args.get("weight"))
    if not isinstance(weight, Value) or weight.storage not in weights or operation.writes:
        return None
    if weight.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return None
    if operation.name == "convolution" and len(weight.shape) == 4 and not args["transposed"]:
        return "channels-last convolutions"
    plain = operation.name == "mm" or (
        operation.name == "addmm"
        and args["alpha"] == args["beta"] == 1
        and args["self"].shape == weight.shape[1:]
    )
    # With AVX2, MKL's products are as fast as oneDNN's.
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "packed linear layers" if plain and wide else None


def _stacks(program: Program) -> list[list[Operation]]:
    """Find the runs of convolutions, activations and batch norms where each feeds only the next."""
    try:
        ir.host()
    except (ImportError, UnsupportedError):
        return []
    readers: dict[int, list[Any]] = defaultdict(list, {x.storage: [None] for x in program.outputs})
    for each in program.operations:
        for value in flattened(each.args.values(), Value):
            readers[value.storage].append(each)
    fixed = {x.storage for x in program.constants}

    def belongs(each: Operation) -> bool:
        if each.name == "convolution":
            known = _tuned_kernel(each, program) and convolutions.fits(each)
        else:
            known = each.name in ACTIVATIONS | _NORMS and "out" not in each.args
        constant = fixed.issuperset(x.storage for x in each.reads[1:])
        return bool(known and constant and not each.args.get("training"))

    stacks, taken = [], set()
    for first in (x for x in program.operations if x.name == "convolution" and belongs(x)):
        stack = [first]
        while first not in taken:
            y = stack[-1].results[0]
            later = [each for each in readers[y.storage] if each not in stack]
            # An activation in place comes before the other readers, which see only its result.
            after = later[0] if later else None
            alone = after and (len(later) == 1 or after.writes)
            if after and alone and belongs(after) and after.reads[0] == y:
                stack.append(after)
            else:
                stacks.append(stack)
                taken.update(stack)
    return list(filter(convolutions.pays, stacks))


def _any_layout(operation: Operation) -> bool:
    if operation.name in _NORMS:
        return not operation.args.get("training")
    if torch.Tag.pointwise in operation.operator.tags:
        return operation.name != "clone"
    return operation.name in _ANY_LAYOUT or not (operation.reads or operation.draws)


def _needs_aliases(program: Program) -> bool:
    """Whether the result relies on shared memory that a change of layout would turn into a copy."""
    viewed = {x.storage for each in program.operations if each.is_view for x in each.results}
    strict = [each for each in program.operations if not _any_layout(each)]
    copied = {x.storage for each in strict for x in each.results}
    return bool(viewed & program.written & copied) or any(x.name == "as_strided" for x in strict)


class _Replay:
    """One recording as a list of calls, which frees each tensor after its last use."""

    def __init__(self, program: Program, pack: Callable[..., Tensor]) -> None:
        self._program, self._pack = program, pack
        last = {
            value.storage: each
            for each in program.operations
            for value in flattened([*each.args.values(), each.results], Value)
        }
        for value in (*program.inputs, *program.outputs, *program.constants):
            last.pop(value.storage, None)
        self._steps, stacks = [], {each: stack for stack in _stacks(program) for each in stack}
        for each in program.operations:
            stack = stacks.get(each, [each])
            dead = {storage for storage, user in last.items() if user in stack}
            if each not in stacks:
                self._steps.append((each, *self._kernel(each, dead), dead))
            elif each is stack[0]:
                whole = replace(each, args={"x": each.reads[0]}, results=stack[-1].results[:1])
                kernel = convolutions.ConvolutionStack(stack, lambda x: self._constant(x).numpy())
                self._steps.append((whole, kernel, True, dead))

    def _constant(self, value: Value) -> Tensor:
        constants = self._program.constants.items()
        return value.view(next(x for each, x in constants if each.storage == value.storage))

    def _kernel(self, operation: Operation, dead: set[int]) -> tuple[Callable[..., Any], bool]:
        """Choose the function for an operation, and say whether it takes any layout."""
        rule, args = _tuned_kernel(operation, self._program), operation.args
        if rule:
            make = _convolution if operation.name == "convolution" else _linear
            return make(self._constant(args.get("mat2") or args["weight"]), args, self._pack), True
        if operation.name in ACTIVATIONS - {"softplus"} and operation.reads[0].storage in dead:
            x, (y,) = operation.reads[0], operation.results
            if x[1:] == y[1:] and not operation.writes:  # so none of its elements is repeated
                return getattr(torch.ops.aten, f"{operation.name}_").default, True
        return operation.operator, _any_layout(operation)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        found = self._program.constants | dict(zip(self._program.inputs, tensors, strict=True))
        for operation, function, any_layout, dead in self._steps:
            find = found.__getitem__ if any_layout else functools.partial(_as_recorded, found)
            results = flattened([function(**replaced(operation.args, Value, find))], Tensor)
            found.update(zip(operation.results, results, strict=True))
            if dead:
                found = {value: x for value, x in found.items() if value.storage not in dead}
        return [found[value] for value in self._program.outputs]


def _as_recorded(found: dict[Value, Tensor], value: Value) -> Tensor:
    """Look up a tensor, and copy it into the recorded layout if it has another."""
    x = found[value]
    if all(a == b or n == 1 for a, b, n in zip(x.stride(), value.strides, x.shape, strict=True)):
        return x
    return torch.empty_strided(value.shape, value.strides, dtype=x.dtype).copy_(x)


def _convolution(weight: Tensor, args: dict[str, Any], pack: Callable[..., Tensor]) -> Any:
    how = [[args[key][0], args[key][-1]] for key in ("padding", "stride", "dilation")]
    size = [1, weight.shape[1] * args["groups"], 128, 128]

    def reorder(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._reorder_convolution_weight(x, *how, args["groups"], size)

    def convolve(input: Tensor, bias: Tensor | None, groups: int, **rest: Any) -> Tensor:
        x = input.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *how, groups, *_PLAIN)

    packed = pack(weight, reorder, how)
    return convolve


def _linear(weight: Tensor, args: dict[str, Any], pack: Callable[..., Tensor]) -> Any:
    def multiply(**given: Any) -> Tensor:
        x, bias = (given["mat1"], given["self"]) if "mat1" in given else (given["self"], None)
        return torch.ops.mkldnn._linear_pointwise(x, packed, bias, *_PLAIN)

    packed = pack(weight, lambda x: torch.ops.mkldnn._reorder_linear_weight(x.T.contiguous(), 1024))
    return multiply
