"""Checks that a model reads no further than its halo, so that tiles leave no seams."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import torch

from ftorch_dask._checks.findings import CannotCheckError, Finding
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.reach import Reach, measure, misfit
from ftorch_dask._engine.trials import inspect
from ftorch_dask._grids.geometry import Halo
from ftorch_dask._models.compare import close
from ftorch_dask._spec.errors import LoadError, first_line

_OR_ACCEPT = "Or accept the risk of seams, with allow_seams=True."


def check_reach(plan: Plan) -> Iterator[Finding]:
    """Refuse a model whose result could depend on how the field is cut into tiles."""
    job = plan.job
    if plan.spec.allow_seams or not (tiled := [x for x in job.halos if x.width is not None]):
        return
    try:
        reaches = measure(job, plan.model)
    except LoadError as error:
        fault = f"could not be measured, since it cannot be loaded here ({first_line(error)})"
        reaches = dict.fromkeys(job.halo_dims, Reach(fault=fault))
    if advice := misfit(job, reaches):
        yield Finding("problem", advice)
        return
    for halo in tiled:
        reach = reaches[halo.dim]
        if problem := _problem(plan, halo, reach):
            yield Finding("problem", f"Along {halo.dim!r} the model {problem}")
        else:
            reads = f"reads {reach.width(halo.width)} neighbours, within its halo of {halo.width}."
            yield Finding("ok", f"Along {halo.dim!r} the model {reads}")


def _problem(plan: Plan, halo: Halo, reach: Reach) -> str | None:
    assert halo.width is not None
    whole = f"halo={{{halo.dim!r}: None}}, which keeps that dim whole. {_OR_ACCEPT}"
    if reach.fault:
        return f"{reach.fault}. So it needs {whole}"
    # A roll is only a way to write a stencil, and what it brings round stays within the halo.
    joined = plan.job.grid.faces or {"periodic", "valid"} & set(halo.rules) or reach.rolls
    if reach.wraps and ("none" in halo.rules or not joined):
        return f"wraps round, as circular padding does. It needs a periodic boundary, or {whole}"
    if (needed := reach.width(halo.width)) > halo.width:
        short = f"the halo of {halo.width} is too short"
        return f"reads {needed} neighbours, so {short}. It needs {needed}."
    # With no trial, a worker cannot tell where the blocks start unless both places are the same.
    block = reach.scale.denominator if inspect(plan.job, plan.model).trials else halo.stride
    if reach.keeps_size and halo.padding % block:
        wider = halo.width + -halo.width % block
        return f"works in blocks of {block} cells, so it needs a halo of {wider}, not {halo.width}."
    return None


def check_seams(plan: Plan, sample: Plan) -> Iterator[Finding]:
    """Compare the sample whole and in tiles, which confirms the measured reach on real data."""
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
