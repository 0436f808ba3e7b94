"""Refusing a model in which one sample's result depends on the others in its batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ftorch_dask._program.mixing import across_samples, recurs
from ftorch_dask._step.forward import Forward, Tensors
from ftorch_dask._step.halo import Window
from ftorch_dask._trials import dummy
from ftorch_dask._trials.compare import attempt
from ftorch_dask._trials.inspection import Inspection


def require_independent(
    step: Forward,
    inspection: Inspection,
    data: Tensors | None = None,
    windows: Sequence[Window] = (),
) -> None:
    """Raise if the recording proves mixing, or if some rows of `data` or dummy ones show it."""
    if data is None:
        if not inspection.trials:
            return
        trial = inspection.trials[-1 if step.job.halos else 0]
        data, windows = dummy.variables(step, trial.rows, trial.windows), trial.windows
    suspect = inspection.program and across_samples(inspection.program)
    # The middle row is reached from either end. If it holds the batch's extreme, another does not.
    rows = {len(data[0]) // 2, *([0] if suspect or inspection.obstacle else [])}
    moves = (_mixes(step, data, windows, row, inspection.draws) for row in rows)
    if (suspect and recurs(suspect)) or any(moves):
        step.model.check_state()  # the likelier cause, and the more useful message
        raise ValueError(
            f"{step.job.name} mixes the samples in a batch"
            + (f", in aten.{suspect.name}" if suspect else "")
            + ", so results would depend on the chunking. Look for a mean, softmax or "
            "normalisation over the batch axis, or a recurrent layer without batch_first=True. A "
            "dim that the model should see whole is a core dim."
        )


def _mixes(step: Forward, data: Tensors, windows: Sequence[Window], row: int, draws: bool) -> bool:
    """Give one row copies of itself for neighbours, which any model accepts, and compare."""
    if (rows := len(data[0])) < 2:
        return False
    run = functools.partial(attempt, functools.partial(step.unmasked, windows=windows), draws=draws)
    before, after = run(data), run([x[[row] * rows] for x in data])
    moved = functools.partial(_moved, row)
    if not (before and after and any(map(moved, before, after))):
        return False
    # What differs from run to run, as NumPy's draws would, says nothing of mixing.
    return not any(map(moved, before, run(data) or after))


def _moved(row: int, before: torch.Tensor, after: torch.Tensor) -> bool:
    """Whether a row changed by more than rounding, on the scale of each feature's own spread."""
    a, b = before[row], after[row]
    if not before.is_floating_point():
        return not torch.equal(a, b)
    finite = before.nan_to_num(0, 0, 0)
    tolerance = 1e-3 * (finite.amax(0) - finite.amin(0)) + 32 * torch.finfo(a.dtype).eps * a.abs()
    return bool((((a - b).abs() > tolerance) | (a.isnan() != b.isnan())).any())
