"""Refusing a model in which one sample's result depends on the others in its batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ftorch_dask._model.calling import call
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._step import shapes
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Job
from ftorch_dask._trials import dummy


def require_independent(job: Job, model: Loaded, windows: Sequence[Window]) -> None:
    permutes = [slot.permute for slot in job.outputs]
    key = ("mixes", *dummy.signature(job), *windows, job.output_keys, *permutes)
    if model.remember(key, functools.partial(_mixes, job, model, windows)):
        model.check_state()  # the likelier cause, and the more useful message
        raise ValueError(
            f"{job.name} mixes the samples in a batch: one's result changed with the others, so "
            "results would depend on the chunking. Look for a mean, softmax or normalisation over "
            "the batch axis, or a recurrent layer without batch_first=True. A dim that the model "
            "should see whole is a core dim."
        )


def _mixes(job: Job, model: Loaded, windows: Sequence[Window]) -> bool:
    rows = job.fixed_batch or min(3 if job.halos else 5, model.most_rows)
    kept = rows // 2  # in the middle, which a recurrence reaches from either end
    base = dummy.tensors(job, model, rows, windows)
    other = [x + 0.24 if x.is_floating_point() else x.clone() for x in base]
    for slot, ours, theirs in zip(job.inputs, base, other, strict=True):
        axis = slot.permute.index(0) if slot.permute else 0
        theirs.select(axis, kept).copy_(ours.select(axis, kept))
    try:
        before, after, again = (_results(job, model, x, rows, windows) for x in (base, other, base))
    except Exception:  # it takes real data only, or is about to fail on that with a better message
        return False
    random = any(_moved(a, b, kept) for a, b in zip(before, again, strict=True))
    return not random and any(_moved(a, b, kept) for a, b in zip(before, after, strict=True))


def _results(
    job: Job, model: Loaded, tensors: list[torch.Tensor], rows: int, windows: Sequence[Window]
) -> list[torch.Tensor]:
    found = call(model.module, [x.clone() for x in tensors], job.input_keys)
    return [y.clone() for y in shapes.conformed(job, found, rows, windows)]


def _moved(before: torch.Tensor, after: torch.Tensor, row: int) -> bool:
    """Whether a row changed by more than rounding, each feature on the scale of its own spread."""
    if not before.is_floating_point():
        return not torch.equal(before[row], after[row])
    spread = before.amax(0) - before.amin(0)
    tolerance = 1e-3 * spread + 2 * torch.finfo(before.dtype).eps * before[row].abs()
    return bool(((before[row] - after[row]).abs() > tolerance).any())
