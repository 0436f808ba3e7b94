"""Checks that a model reads no further than its halo, so that tiles leave no seams."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import dask
import dask.array as da
import torch

from ftorch_dask._checks.findings import CannotCheckError, Finding
from ftorch_dask._checks.models import require_inspection
from ftorch_dask._engine import shapes
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.trials import dummy_tensors, dummy_windows, inspect, trial_key
from ftorch_dask._grids.geometry import Window
from ftorch_dask._models.compare import attempt, close, differing
from ftorch_dask._models.loaded import LoadedModel


def check_reach(plan: Plan) -> Iterator[Finding]:
    job = plan.job
    for axis, halo in enumerate(job.halos):
        if halo.width is None:
            continue
        inspection = require_inspection(plan)
        if inspection.random == "yes" and not inspection.draws:
            raise CannotCheckError("It takes random numbers from outside torch.")
        halos = [(x.width, x.padding, x.align, x.scale) for x in job.halos]
        key = ("reach", axis, *halos, *trial_key(job))
        needed = plan.model.remember(key, partial(_reach, job, plan.model, axis))
        reads = f"Along {halo.dim!r} the model reads"
        if needed is None:
            advice = f"so it needs halo={{{halo.dim!r}: None}}, not {halo.width}."
            yield Finding("problem", f"{reads} as far as could be tested, {advice}")
        elif needed > halo.width:
            advice = f"so the halo of {halo.width} is too short. It needs {needed}."
            yield Finding("problem", f"{reads} {needed} neighbours, {advice}")
        else:
            yield Finding("ok", f"{reads} {needed} neighbours, within its halo of {halo.width}.")


def check_seams(plan: Plan, sample: Plan) -> Iterator[Finding]:
    """Compare the sample whole and in tiles, to find a lack of `align` or a use of position."""
    job = sample.job
    if {finding.level for finding in check_reach(plan)} != {"ok"}:
        return  # it has no tiles, or is known to leave seams
    if inspect(job, plan.model).random == "yes" and job.options.seed is None:
        raise CannotCheckError("It is random, and has no seed.")
    job = replace(job, options=replace(job.options, tile_size=max(x.size for x in job.halos)))
    # The cut is at an odd cell, which no pooling lines up with.
    sides: dict[Any, int] = {halo.dim: halo.size // 2 | 1 for halo in job.halos}
    cut = [
        da.from_array(array, tuple(sides.get(dim, -1) for dim in source.dims))
        for source, array in zip(job.sources, sample.arrays, strict=True)
    ]
    whole, lazy = (compute(job, plan.archive, x, sample.sizes) for x in (sample.arrays, cut))
    tiled = dask.compute(*lazy, scheduler="synchronous")
    for output, a, b in zip(job.output_variables, whole, tiled, strict=True):
        if not close(torch.as_tensor(a), torch.as_tensor(b), 1e-4):
            raise ValueError(
                f"{output.name!r} has seams when the sample is cut into tiles. If the model pools, "
                "set align. If it wraps round or uses position, use a halo of None."
            )
    yield Finding("ok", "The sample gives the same result whole and in tiles.")


def _reach(job: Job, model: LoadedModel, axis: int) -> int | None:
    """Find the furthest that a change to one input cell spreads, or None if it has no limit."""
    halo = job.halos[axis]
    for margin in (16, 64, 256):
        half = (halo.width or 0) + margin + halo.stride
        length = 2 * half + -2 * half % halo.stride
        length += -(length + 2 * halo.padding) % halo.align
        windows = list(dummy_windows(job, 8))
        windows[axis] = Window(-halo.padding, 0, length, length + halo.padding, halo.scale)
        # A model that pools reads further from some cells of a block than from others.
        furthest = max(_reach_from(job, model, windows, axis, half + i) for i in range(halo.stride))
        if furthest < half - halo.stride - 1:
            return furthest
    return None


def _reach_from(job: Job, model: LoadedModel, windows: list[Window], axis: int, cell: int) -> int:
    """Change one input cell, and measure how far away the furthest changed result is."""
    rows, along = job.fixed_batch or 1, axis - len(windows)
    runs, draws = [], inspect(job, model).draws

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return shapes.conformed(job, model(tensors, job.signature), rows, windows)

    # NaN passes through a weight however small; a jump passes through a model that cleans NaN.
    for jump in (0.0, 100.0, torch.nan):
        tensors = dummy_tensors(job, model, rows, windows)
        for layout, x in zip(job.inputs, tensors, strict=True):
            if x.is_floating_point() and layout.spatial:
                where = layout.permute.index(along % x.ndim) if layout.permute else along
                x.select(where, cell - windows[axis].low).add_(jump)
        if results := attempt(run, tensors, draws):
            runs.append(results)
        elif jump == 0:  # the model may refuse either change, and then the other will do
            raise CannotCheckError("It does not run on a window wider than its halo.")
    pairs = (pair for each in runs[1:] for pair in zip(runs[0], each, strict=True))
    moved = (differing(before, after, 1e-6).movedim(along, 0) for before, after in pairs)
    changed = [i for x in moved for i in x.flatten(1).any(1).nonzero().flatten().tolist()]
    # The first and last of the input's cells that each result covers.
    scale = Fraction(windows[axis].scale)
    spans = ((i // scale, math.ceil((i + 1) / scale) - 1) for i in changed)
    return max((max(first - cell, cell - last, 0) for first, last in spans), default=0)
