"""Many passes of a tuned model in one TorchScript loop, which needs no interpreter lock.

A pass scales each variable straight out of its array, and each result straight into its own. It
rounds exactly as `Packer` and `Unpacker` do, so a sample's bits do not depend on which it met.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch_dask._model.calling import executing, steadied
from ftorch_dask._model.tuning import close
from ftorch_dask._step import shapes
from ftorch_dask._step.forward import Forward
from ftorch_dask._trials import dummy


class Read(NamedTuple):
    """How a variable gets into its `part` of an argument. `constant` features become 0."""

    part: Tensor
    scale: tuple[Tensor, Tensor] | None = None
    constant: Tensor | None = None


class Write(NamedTuple):
    """Where a variable is among the flattened features of one of the model's results."""

    result: int
    start: int
    length: int
    scale: tuple[Tensor, Tensor] | None = None


@torch.jit.ignore
def _model(arguments: list[Tensor]) -> list[Tensor]:
    raise NotImplementedError("The model's graph takes the place of this call.")


def _loop(
    sources: list[Tensor],
    reads: list[Read],
    arguments: list[Tensor],
    expected: list[list[int]],
    writes: list[Write],
    targets: list[Tensor],
) -> None:
    rows = arguments[0].size(0)
    for start in range(0, sources[0].size(0), rows):
        for i, read in enumerate(reads):
            _read(sources[i].narrow(0, start, rows), read)
        results = _model(arguments)
        _require(results, expected)
        for i, write in enumerate(writes):
            _write(results[write.result], write, targets[i].narrow(0, start, rows))


def _read(values: Tensor, read: Read) -> None:
    scale, constant = read.scale, read.constant
    if scale is None:
        read.part.copy_(values)
    else:
        torch.div(values - scale[0], scale[1], out=read.part)
    if constant is not None:
        read.part.masked_fill_(constant, 0)


def _require(results: list[Tensor], expected: list[list[int]]) -> None:
    if len(results) != len(expected):
        raise ValueError("The model gave another number of results than was checked.")
    for i, result in enumerate(results):
        if result.size() != expected[i]:
            raise ValueError("The model gave another shape than was checked.")


def _write(result: Tensor, write: Write, target: Tensor) -> None:
    flat, scale = result.reshape(target.size(0), -1), write.scale
    values = flat.narrow(1, write.start, write.length).reshape(target.size())
    if scale is None:
        target.copy_(values)
    else:
        torch.add(values * scale[1], scale[0], out=target)


@dataclass(frozen=True)
class Passes:
    """The loop for one model and size of pass. `picks` finds each output among the results."""

    loop: Callable[..., None]
    expected: list[list[int]]
    picks: list[int]

    def __call__(
        self,
        sources: Sequence[Tensor],
        reads: Sequence[Read],
        arguments: Sequence[Tensor],
        writes: Sequence[Write],
        targets: Sequence[Tensor],
    ) -> None:
        with executing():
            self.loop(sources, reads, arguments, self.expected, writes, targets)


def passes_of(step: Forward, rows: int) -> Passes | None:
    """The loop for passes of `rows`, unless it cannot be built or differs from the step's model."""
    job = step.job
    outputs = (job.output_keys, *(slot.shape for slot in job.outputs))
    key = ("passes", dummy.signature(job), outputs, step.runner.by_feature, rows)
    return step.model.remember(key, lambda: _verified(step, rows))


def _verified(step: Forward, rows: int) -> Passes | None:
    job = step.job
    probe = [steadied(x, step.runner.by_feature) for x in dummy.tensors(job, step.model, rows, ())]
    try:
        results, names = step.runner(probe, job.input_keys)
        shapes.conformed(job, (results, names), rows, ())
        numbers = list(range(len(results)))
        passes = Passes(
            step.model.inside(_loop, job.input_keys, len(probe), names),
            [list(y.shape) for y in results],
            shapes.in_order(job.name, numbers, names, job.output_keys, len(job.outputs)),
        )
        if _gives(passes, probe, results):
            return passes
        fault = "gave other results"
    except Exception as error:  # private API; any fault of the model's is raised by its first batch
        fault = f"raised {type(error).__name__}"
    step.runner.setbacks.add(f"a batch at a time, since a sweep {fault}")
    return None


def _gives(passes: Passes, probe: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    arguments = [torch.empty_like(x) for x in probe]
    flat = [y.reshape(len(probe[0]), -1) for y in results]
    got = [torch.empty_like(y) for y in flat]
    writes = [Write(number, 0, y.shape[1]) for number, y in enumerate(flat)]
    passes(probe, [Read(x) for x in arguments], arguments, writes, got)
    return all(close(a, b, 0) for a, b in zip(flat, got, strict=True))
