"""Whether the model keeps the promises that chunking relies on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import dask
import dask.array as da
import numpy as np

from ftorch_dask._checks.report import Finding
from ftorch_dask._dask.layers import compute
from ftorch_dask._formats.archive import Archive
from ftorch_dask._model import cache
from ftorch_dask._model.inspection import Conduct
from ftorch_dask._plan.plan import Plan
from ftorch_dask._step.job import Job
from ftorch_dask._trials.probe import CPU, Prober
from ftorch_dask._trials.receptive_field import reach


def of_model(job: Job, few: Plan, archive: Archive) -> Iterator[Finding]:
    prober = Prober(job, archive)
    trial = prober.trials()[0]
    # The graph shows a write that made-up values do not set off, such as an in-place ReLU.
    conduct = cache.load(archive, CPU).conduct
    if prober.writes_input(trial) or (conduct.writes_input and conduct != Conduct()):
        yield Finding(
            "warning", "The model writes to its input, so it is given a copy of each batch."
        )
    if prober.is_random(trial):
        yield Finding(
            "warning",
            "The model is random: each compute gives other numbers, and neither its halo nor its "
            "use of the batch can be checked. If that is not meant, look for dropout that was "
            "traced in training mode.",
        )
        return
    prober.require_independent()
    yield Finding("ok", "The model is deterministic, and treats each sample on its own.")
    findings = list(_halos(job, archive))
    yield from findings
    if findings and all(finding.level == "ok" for finding in findings):
        yield _seams(few, archive)


def _halos(job: Job, archive: Archive) -> Iterator[Finding]:
    for axis, halo in enumerate(job.halos):
        if halo.width is None:
            continue
        needed = reach(job, archive, axis)
        reads = f"Along {halo.dim!r} the model reads"
        if needed is None:
            advice = f"so it needs halo={{{halo.dim!r}: None}}, not {halo.width}."
            yield Finding("problem", f"{reads} as far as could be tested, {advice}")
        elif needed > halo.width:
            advice = f"so the halo of {halo.width} is too short. It needs {needed}."
            yield Finding("problem", f"{reads} {needed} neighbours, {advice}")
        else:
            yield Finding("ok", f"{reads} {needed} neighbours, within its halo of {halo.width}.")


def _seams(few: Plan, archive: Archive) -> Finding:
    """Catches what reach cannot: pooling without `align`, and a use of absolute position."""
    longest = max(halo.size for halo in few.job.halos)
    job = replace(few.job, options=replace(few.job.options, tile_size=longest))
    whole = compute(job, archive, None, few.arrays, few.sizes)
    lazy = compute(job, archive, None, _cut(few), few.sizes)
    tiled = dask.compute(*lazy, scheduler="synchronous")
    for output, a, b in zip(few.job.produced, whole, tiled, strict=True):
        scale = abs(np.nan_to_num(a * 1.0, posinf=0, neginf=0)).max() if a.size else 0
        if not np.allclose(a, b, rtol=0, atol=1e-4 * float(scale), equal_nan=True):
            return Finding(
                "problem",
                f"{output.name!r} has seams when the sample is cut into tiles. If the model pools, "
                "set align. If it wraps round or uses position, use a halo of None.",
            )
    return Finding("ok", "The sample gives the same result whole and in tiles.")


def _cut(few: Plan) -> list[da.Array]:
    """The sample's arrays, cut at an odd cell, which no pooling lines up with."""
    sides = {halo.dim: halo.size // 2 | 1 for halo in few.job.halos}
    return [
        da.from_array(array, tuple(sides.get(str(dim), -1) for dim in source.dims))
        for source, array in zip(few.job.sources, few.arrays, strict=True)
    ]
