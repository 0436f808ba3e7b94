"""Whether the model keeps the promises that chunking relies on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import dask
import dask.array as da
import torch

from ftorch_dask._checks.report import Finding
from ftorch_dask._dask.layers import compute
from ftorch_dask._formats.archive import Archive
from ftorch_dask._kernel import real_rows
from ftorch_dask._kernel.chunk import Chunk
from ftorch_dask._model import cache
from ftorch_dask._plan.plan import Plan
from ftorch_dask._program.mixing import across_samples
from ftorch_dask._step.forward import Forward
from ftorch_dask._step.job import Job
from ftorch_dask._trials.compare import close
from ftorch_dask._trials.dummy import CPU, unobserved
from ftorch_dask._trials.path import path_for
from ftorch_dask._trials.probe import differs_each_time
from ftorch_dask._trials.receptive_field import reach


def of_model(job: Job, few: Plan, archive: Archive) -> Iterator[Finding]:
    model = cache.load(archive, CPU)
    with unobserved():
        path = path_for(job, model)
        path.tune()
        step = Forward(few.job, model, CPU, "the sample", path.saved)
        chunk = Chunk(few.job, few.arrays, {dim: range(n) for dim, n in few.sizes.items()})
        real_rows.verify(chunk, path, step, again=True)
        program = path.inspection.program
        random = path.inspection.draws or differs_each_time(step, path.inspection)
    yield Finding("warning" if path.fallbacks else "ok", f"On a CPU the model runs {path}.")
    if program and program.writes_input:
        yield Finding(
            "warning", "The model writes to its input, so it is given a copy of each batch."
        )
    if program and (suspect := across_samples(program)):
        yield Finding(
            "warning",
            f"aten.{suspect.name} reads across the samples of a batch. That changed no result "
            "here, but on other data results may depend on the chunking.",
        )
    if random and (seeded := path.seeded(job)):
        random = False
        yield Finding("ok", f"The model's {len(seeded.ties):,} draws in each pass follow the seed.")
    elif random:
        yield Finding(
            "warning",
            "The model is random: without a seed, each compute gives other numbers. If that is not "
            "meant, look for dropout that was traced in training mode.",
        )
    else:
        yield Finding("ok", "The model is deterministic, and treats each sample on its own.")
    # Our trials hold torch's draws fixed, and cannot hold NumPy's.
    findings = list(_halos(job, archive)) if path.inspection.draws or not random else []
    yield from findings
    if findings and not random and all(finding.level == "ok" for finding in findings):
        yield _seams(few, archive)


def _halos(job: Job, archive: Archive) -> Iterator[Finding]:
    for axis, halo in enumerate(job.halos):
        if halo.width is None:
            continue
        with unobserved():
            needed = reach(job, cache.load(archive, CPU), axis)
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
        if not close(torch.as_tensor(a), torch.as_tensor(b), 1e-4):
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
