"""How far along a horizontal dim a model really reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import torch

from ftorch_dask._model.loaded import Loaded
from ftorch_dask._step import shapes
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Job
from ftorch_dask._trials import dummy
from ftorch_dask._trials.compare import attempt
from ftorch_dask._trials.inspection import inspect


def reach(
    job: Job, model: Loaded, axis: int, margins: tuple[int, ...] = (16, 64, 256)
) -> int | None:
    """Find the furthest that a change to one input cell spreads.

    Give None if that is past the halo by more than each of the `margins`.
    """
    halo = job.halos[axis]
    for margin in margins:
        half = (halo.width or 0) + margin + halo.stride
        length = 2 * half + -2 * half % halo.stride
        length += -(length + 2 * halo.padding) % halo.align
        windows = list(dummy.windows(job, 8))
        windows[axis] = Window(-halo.padding, 0, length, length + halo.padding, halo.scale)
        # A model that pools reads further from some cells of a block than from others.
        furthest = max(_spread(job, model, windows, axis, half + i) for i in range(halo.stride))
        if furthest < half - halo.stride - 1:
            return furthest
    return None


def _spread(job: Job, model: Loaded, windows: list[Window], axis: int, cell: int) -> int:
    rows, along = job.fixed_batch or 1, axis - len(windows)
    runs, draws = [], inspect(job, model).draws

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return shapes.conformed(job, model(tensors, job.signature), rows, windows)

    # NaN passes through a weight however small; a jump passes through a model that cleans NaN.
    for jump in (0.0, 100.0, torch.nan):
        tensors = dummy.tensors(job, model, rows, windows)
        for slot, x in zip(job.inputs, tensors, strict=True):
            if x.is_floating_point() and slot.spatial:
                where = slot.permute.index(along % x.ndim) if slot.permute else along
                x.select(where, cell - windows[axis].low).add_(jump)
        if results := attempt(run, tensors, draws):
            runs.append(results)
        elif jump == 0:  # for a change, the model may refuse such values, and the other will do
            run(tensors)
    changed = [
        _changed(a, b, along) for each in runs[1:] for a, b in zip(runs[0], each, strict=True)
    ]
    # The first and last of the input's cells that each result covers.
    scale = Fraction(windows[axis].scale)
    spans = ((i // scale, math.ceil((i + 1) / scale) - 1) for indices in changed for i in indices)
    return max((max(first - cell, cell - last, 0) for first, last in spans), default=0)


def _changed(before: torch.Tensor, after: torch.Tensor, along: int) -> list[int]:
    differs = ~torch.isclose(before, after, rtol=1e-6, atol=0, equal_nan=True)
    return differs.movedim(along, 0).flatten(1).any(1).nonzero().flatten().tolist()
