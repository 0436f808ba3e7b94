"""Comparing a model's gradient with a finite difference, which sees past no_grad and detach."""

from __future__ import annotations

import torch

from ftorch_dask._step.forward import Tensors
from ftorch_dask._step.gradients import Gradient, Tape
from ftorch_dask._trials import dummy
from ftorch_dask._trials.compare import attempt
from ftorch_dask._trials.inspection import Inspection


def missed_outputs(step: Gradient, inspection: Inspection) -> list[str]:
    """Name the outputs that change with the inputs by more than autograd says."""
    asked, trial = step.job.derivative, inspection.trials[0]
    assert asked
    missed = set()
    for low, high in (dummy.ORDINARY, *dummy.PHYSICAL):
        data = dummy.variables(step, trial.rows, trial.windows, (low, high))
        # Towards other dummy values, which keeps within the model's domain.
        towards = [x.roll(1, 0) if len(x) > 1 else x.flip(-1) for x in data]
        moves = {i: (towards[i] - data[i]) / 32 for i in step.varied}
        for output in asked.paired or asked.of:
            if _differs(step, data, moves, trial.windows, output, inspection.draws):
                missed.add(step.job.produced[output].name)
    return sorted(missed)


def _differs(
    step: Gradient,
    data: Tensors,
    moves: dict[int, torch.Tensor],
    windows: tuple,
    output: int,
    draws: bool,
) -> bool:
    def moved(by: float) -> Tensors | None:
        given = [x + by * moves[i] if i in moves else x for i, x in enumerate(data)]
        return attempt(lambda xs: step.unmasked(xs, windows)[output : output + 1], given, draws)

    ends = [moved(by) for by in (1, -1, 0.25, -0.25)]
    if not all(ends):
        return False
    far, back, near, near_back = (each[0].double() for each in ends if each)
    # Weights with the signs of the change, so that nothing cancels in the sums.
    seed = (far - back).sign().nan_to_num(0)

    def slopes(given: Tensors) -> Tensors:
        tape = Tape(step, given, windows, step.varied)
        gradients = tape.backward({output: seed.to(tape.results[output].dtype)})
        return [_by_sample(2 * x * moves[i]) for i, x in gradients.items()]

    wide, narrow = _by_sample((far - back) * seed), 4 * _by_sample((near - near_back) * seed)
    rounding = 8 * torch.finfo(torch.float32).eps * _by_sample(far.abs())
    smooth = ((wide - narrow).abs() < 0.05 * wide) & (wide > 10 * rounding)
    found = attempt(slopes, data, draws)
    return bool(
        found and (smooth & ((sum(found) - narrow).abs() > 0.2 * wide)).double().mean() > 0.5
    )


def _by_sample(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(len(x), -1).sum(1)
