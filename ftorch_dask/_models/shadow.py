"""Finding what each element of a model's results depends on, whatever its weights and data.

A shadow repeats a Program with checksums in place of values. Each operation's checksum comes from
all the elements that it reads, so no small weight, threshold or clip can hide one. Two elements
have equal checksums if they were computed in the same way from the same cells, and a NaN among the
inputs comes out in every element that reads it.
"""

import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ftorch_dask._models.dispatch import Interceptor, draws, overload, unintercepted
from ftorch_dask._models.program import Operation, Program, Value, flattened, replaced
from ftorch_dask._models.recorder import Function, record

_PRIME = 4093  # checksums are whole numbers modulo this, so that float64 sums of them are exact
# These work element by element, though torch does not tag them so.
_ELEMENTWISE = (
    "_to_copy _prelu_kernel floor_divide hardswish log_sigmoid_forward masked_fill".split()
)
# These read all along some dims. Run as they are, they would drop a NaN, overflow or cancel.
_ALONG_DIMS = re.compile(
    r"a(ll|ny|rgm..)|count_nonzero|cum(m..|prod)|gather|kthvalue|mode|multinomial|nan(median|sum)"
    r"|prod|scatter.*|sort|(std|var)(_mean)?|topk|_fft.*|_.*softmax|.*(group|layer|rms)_norm"
)
_BY_CHANNEL = re.compile(r"pool|upsample|(reflection|replication)_pad")
_TABLES = ("embedding", "bucketize")
_CHOOSERS = ("index", "indices", "grid")  # the arguments that say where an operation reads
_Held = dict[int, tuple[Value, Tensor]]  # by storage: the value that made it, and its checksums


class _Straightener(Interceptor):
    """Keeps the data's values from steering a model, so that one recording holds for any data.

    A mask selects every element. Numbers that the model takes out of its data, as an assertion
    does, are listed in `answers`, and the model is given the `forced` ones in their place.
    """

    def __init__(self, inputs: Sequence[Tensor], forced: Mapping[int, Any], quick: bool) -> None:
        super().__init__()
        self.answers: list[Any] = []
        self._forced, self._quick = forced, quick
        self._inputs, self._varying = inputs, set[StorageWeakRef]()

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        self._varying = self._varying or _storages(self._inputs)
        if self._varying.isdisjoint(_storages(args.values())) and not draws(operator, args):
            return operator(**args)
        name, indices = operator.overloadpacket.__name__, args.get("indices")
        if name in ("_local_scalar_dense", "allclose", "equal"):
            with unintercepted():
                self.answers.append(operator(**args))
            return self._forced.get(len(self.answers) - 1, self.answers[-1])
        given = flattened(indices, Tensor) if isinstance(indices, list) else []
        if [x.dtype for x in given] == [torch.bool] and _storages(given) <= self._varying:
            result = _selecting_all(operator, args)
        else:
            result = operator(**args)
        if self._quick and name.endswith("convolution"):  # which the recorder has not computed
            with unintercepted():
                result.fill_(0.5)
        self._varying |= _storages([result])
        return result


def _storages(items: Any) -> set[StorageWeakRef]:
    return {StorageWeakRef(x.untyped_storage()) for x in flattened(items, Tensor)}


def _selecting_all(operator: Any, args: dict[str, Any]) -> Tensor:
    """Run ``x[mask]`` or ``x[mask] = values`` on every element."""
    x, (*skipped, mask) = args["self"], args["indices"]
    with unintercepted():
        args = args | {"indices": [*skipped, torch.ones_like(mask)]}
    if "values" not in args:
        return operator(**args)
    mask = mask.reshape(*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim))
    before, after = x.clone(), operator(**args)
    return after.copy_(torch.where(mask, after, before))


def straight_recording(
    function: Function,
    tensors: Sequence[Tensor],
    quick: bool,
    forced: Mapping[int, Any] | None = None,
) -> tuple[Program, list[Any]]:
    """Record `function`, and list the numbers that it took out of its data.

    A `quick` recording does not compute convolutions.
    """
    answers: list[Any] = []

    def straight(given: Sequence[Tensor]) -> Sequence[Tensor]:
        with _Straightener(given, forced or {}, quick) as straightener:
            results = function(given)
        answers[:] = straightener.answers
        return results

    skipped = ["convolution"] * quick
    program = record(straight, tensors, skipped)[0]
    if any(x.name == "clone" and x.reads[0] in program.constants for x in program.operations):
        # Noise from NumPy looks like a constant that varies over the grid, until it is drawn again.
        again = record(straight, tensors, skipped)[0].constants.values()
        pairs = zip(program.constants.items(), again, strict=True)
        same = {key: x.where(x == y, 0) if x.is_floating_point() else x for (key, x), y in pairs}
        program = replace(program, constants=same)
    return program, answers


def is_steered(
    function: Function, tensors: Sequence[Tensor], quick: bool, answers: list[Any]
) -> bool:
    """Whether other `answers` would make `function` do something else, apart from raising."""

    def steps(forced: Mapping[int, Any]) -> str | None:
        try:
            program = straight_recording(function, tensors, quick, forced)[0]
        except Exception:
            return None
        return repr([program.outputs, *((x.operator, x.args) for x in program.operations)])

    for number, answer in enumerate(answers):
        others = [not answer] if isinstance(answer, bool) else [-(1 << 40), 1 << 40]
        found = [steps({number: type(answer)(x)}) for x in others]
        # If neither extreme of a number is refused, the values in between could do anything.
        if any(x and x != steps({}) for x in found) or (len(found) > 1 and all(found)):
            return True
    return False


class Shadow:
    """A Program as a function of checksums.

    A tensor of checksums has length 1 along any axis where they are all the same, as they are
    along a convolution's channels. That is what makes a wide network cheap to follow.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self._steps: list[tuple[Operation, dict[Value, Tensor]]] = []
        self._last_use = {x.storage: each for each in program.operations for x in each.reads}
        self._pools = {x.results[-1].storage: x for x in program.operations if "_pool" in x.name}
        # A plain convolution mixes all its channels, so a join that only it reads can be summed.
        real, varying = dict(program.constants), program.varying
        self._by_channel = {x.storage for x in program.outputs}
        for each in program.operations:
            if not (each.args.get("groups") == 1 and _is_layer(each, varying)):
                self._by_channel.update(x.storage for x in each.reads)
        reached = {x.storage for x in program.inputs}  # those of `varying` that vary by now

        def tensor(x: Value) -> Tensor:  # only its shape matters if it is not a constant
            return real[x] if x in real else torch.empty_strided(x.shape, x.strides, dtype=x.dtype)

        for each in program.operations:
            if not each.draws and reached.isdisjoint(x.storage for x in each.reads):
                results = each.operator(**replaced(each.args, Value, tensor))
                real |= zip(each.results, flattened([results], Tensor), strict=True)
                # A tensor such as that of `zeros` starts as a constant, and is then written to.
                made = [x for x in each.results if x.storage in varying and not each.is_view]
                self._steps += [(each, {x: _checksums(real[x]) for x in made})] if made else []
            elif not each.is_view:
                reached.update(x.storage for x in each.results + each.writes)
                indices = flattened([each.args.get("index"), each.args.get("indices")], Value)
                reads = each.reads[:1] if _is_layer(each, varying) else each.reads
                fixed = (x for x in reads if x.storage not in varying)
                constants = {x: real[x] if x in indices else _checksums(real[x]) for x in fixed}
                self._steps.append((each, constants))
        self._fixed = {x: _checksums(real[x]) for x in program.outputs if x.storage not in varying}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Give the results' checksums, from float64 ones for the inputs."""
        held = {x.storage: (x, y) for x, y in zip(self.program.inputs, inputs, strict=True)}
        kept = {x.storage for x in self.program.outputs}
        for each, constants in self._steps:

            def read(x: Value, constants: dict[Value, Tensor] = constants) -> Tensor:
                return constants[x] if x in constants else _read(held, x)

            try:
                found = self._follow(each, read, constants)
                found[0].expand(each.results[0].shape)
            except Exception:  # with no rule for it, assume that it reads everything
                given = (held[x.storage][1].sum() for x in each.reads if x.storage in held)
                found = [_mixed(sum(given, torch.zeros(())))]
            for number, x in enumerate(each.results or each.writes):
                _write(held, x, found[min(number, len(found) - 1)])
            for storage in {x.storage for x in each.reads} - kept:
                if self._last_use[storage] is each:
                    held.pop(storage, None)
        outputs, fixed = self.program.outputs, self._fixed
        return [fixed[x] if x in fixed else _read(held, x).expand(x.shape) for x in outputs]

    def _follow(
        self, step: Operation, read: Callable[[Value], Tensor], constants: Mapping[Value, Tensor]
    ) -> list[Tensor]:
        """Give the checksums of one operation's results. It raises if they cannot be told."""
        name, args, first, varying = step.name, step.args, step.results[0], self.program.varying
        chosen = flattened([args.get(key) for key in _CHOOSERS], Value)
        if first in constants or name == "copy":
            return [read(args["src"] if name == "copy" else first)]
        if _is_layer(step, varying):
            x = read(step.reads[0])
            return [_mixed(_convolved(step, x)) if name == "convolution" else x]
        if _ALONG_DIMS.fullmatch(name) and varying.issuperset(x.storage for x in chosen):
            dims = args.get("dim", -1 if step.draws else None)
            if "input" in args:  # a norm
                count = len(args.get("normalized_shape") or first.shape[1:])
                dims = list(range(-count, 0))
            given = (x for x in step.reads if len(x.shape) == len(step.reads[0].shape))
            y: Any = sum(read(x).expand(x.shape).sum(dims, keepdim=True) for x in given)
            return [_mixed(y if y.ndim == len(first.shape) else y.reshape(first.shape))]
        if name == "cat" and args["dim"] == 1 and first.storage not in self._by_channel:
            sums = (i * read(x).sum(1, keepdim=True) for i, x in enumerate(step.reads, 1))
            return [sum(sums, torch.zeros(()))]
        if is_elementwise(step):
            # A number may come from a tile's size, as in x / x.shape[-1].
            numbers = repr([x for x in args.values() if isinstance(x, int | float)]).encode()
            terms = (i * read(x) for i, x in enumerate(step.reads, 1))
            return [_mixed(sum(terms, torch.tensor(float(zlib.crc32(numbers) % _PRIME))))]
        if name.startswith("max_unpool"):
            pool = self._pools[args["indices"].storage].args
            spread = getattr(torch.ops.aten, f"avg_pool{name[-2:]}_backward")
            x = (read(args["self"]) + 2 * read(args["indices"])).expand(args["self"].shape)
            window = (pool[key] for key in ("kernel_size", "stride", "padding", "ceil_mode"))
            return [_mixed(spread(x, x.new_empty(first.shape), *window, True, 1))]
        looks_up = len(args["indices"]) == 1 if name == "index" else name in _TABLES
        if looks_up and step.reads[name == "bucketize"] in constants:  # in a table that is fixed
            (x,) = (read(x) for x in step.reads if x not in constants)
            return [x.reshape(*x.shape, *[1] * (len(first.shape) - x.ndim))]
        if step.operator.namespace != "aten" or "grid" in args or set(chosen) - set(constants):
            raise NotImplementedError("Where it reads is hidden, or depends on the data.")
        return _run_on_checksums(step, read)


def _is_layer(step: Operation, varying: frozenset[int]) -> bool:
    """Whether it is a convolution, or a batch norm in evaluation mode, with fixed weights."""
    known = step.name == "convolution" or "batch_norm" in step.name
    fixed = varying.isdisjoint(x.storage for x in step.reads[1:])
    return known and fixed and not step.args.get("training")


def is_elementwise(step: Operation) -> bool:
    tags = *step.operator.tags, *(overload(step.operator, step.name) or step.operator).tags
    is_noise = step.draws and "query" not in step.args  # attention has dropout inside it
    return is_noise or step.name in _ELEMENTWISE or torch.Tag.pointwise in tags


def _convolved(step: Operation, x: Tensor) -> Tensor:
    """Convolve the sum of each group's channels, with a kernel that has no zeros."""
    args, (rows, _, *cells) = step.args, step.reads[0].shape
    groups, kernel = args["groups"] if x.shape[1] > 1 else 1, args["weight"].shape[2:]
    x = x.unflatten(1, (groups, -1)).sum(2).expand(rows, groups, *cells)
    weight = torch.arange(1.0, 1 + groups * math.prod(kernel), dtype=x.dtype).view(-1, 1, *kernel)
    y = step.operator(**args | {"input": x, "weight": weight, "bias": None, "groups": groups})
    return y.repeat_interleave(step.results[0].shape[1] // groups, 1) if groups > 1 else y


def _run_on_checksums(step: Operation, read: Callable[[Value], Tensor]) -> list[Tensor]:
    """Run the operation itself, which moves or sums checksums as it does values."""
    cells = re.search(r"(\d)d", step.name) if _BY_CHANNEL.search(step.name) else None

    def whole(value: Value) -> Tensor:
        x, shape = read(value), list(value.shape)
        if cells and len(shape) == 2 + int(cells[1]):
            shape[1] = x.shape[1]
        x = x.float() if step.name == "mkldnn_rnn_layer" else x  # which has no float64 form
        return x.expand(shape).clone() if value in step.writes else x.expand(shape).contiguous()

    args = replaced(step.args, Value, whole) | ({"dtype": None} if "dtype" in step.args else {})
    found = flattened([step.operator(**args)], Tensor)
    # An index, such as that of a maximum, depends on what the first result does.
    found = [x if x.is_floating_point() else found[0] for x in found]
    return found if step.name == "cat" else [_mixed(x) for x in found]


def _mixed(x: Tensor) -> Tensor:
    """Round to a whole number modulo the prime. The offset keeps simple fractions from a tie."""
    x = x.double().mul(37).add_(1 / math.pi).floor_()
    return x.sub_(x.div(_PRIME).round_(), alpha=_PRIME)


def _checksums(constant: Tensor) -> Tensor:
    """Make checksums of the leading bits of a constant, since rounding may change the last."""
    x = constant.real + constant.imag if constant.is_complex() else constant
    return _mixed((x.float().contiguous().view(torch.int32) + 1536) >> 10)


def _stored(first: Value, x: Tensor) -> Tensor:
    return torch.empty_strided(first.shape, first.strides, dtype=torch.float64).copy_(x)


def _read(held: _Held, value: Value) -> Tensor:
    first, x = held[value.storage]
    if value == first:
        return x
    if value.dtype != first.dtype:
        raise NotImplementedError("It views a tensor as another dtype.")
    if (x.shape, x.stride(), x.storage_offset()) != (first.shape, first.strides, 0):
        held[value.storage] = first, (x := _stored(first, x))
    return value.view(x)


def _write(held: _Held, value: Value, y: Tensor) -> None:
    """Store checksums, in a new tensor since several storages may share the old one."""
    lengths = zip(y.shape[::-1], value.shape[::-1], strict=False)
    if y.ndim > len(value.shape) or any(n not in (1, wanted) for n, wanted in lengths):
        y = y.sum()
    first, x = held.get(value.storage, (value, y))
    if value == first:
        held[value.storage] = value, y[(None,) * (len(value.shape) - y.ndim)]
    else:
        held[value.storage] = first, (x := _stored(first, x))
        value.view(x).copy_(y)
