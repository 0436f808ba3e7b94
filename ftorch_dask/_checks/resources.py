"""The copies, rechunking and memory that a call would cost."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from ftorch_dask._checks.report import Finding
from ftorch_dask._dask.chunks import chunk_bytes, chunks_of, common_chunks
from ftorch_dask._formats.archive import Archive
from ftorch_dask._kernel import columns, sizing
from ftorch_dask._kernel.chunk import Chunk
from ftorch_dask._kernel.run import why_packed
from ftorch_dask._model import cache
from ftorch_dask._plan.plan import Plan
from ftorch_dask._step.forward import Forward
from ftorch_dask._step.job import Operand
from ftorch_dask._trials.dummy import CPU, unobserved
from ftorch_dask._trials.path import Path, path_for


def copies(plan: Plan, archive: Archive) -> Iterator[Finding]:
    job, place, (step, path, size) = plan.job, _largest(plan), _prepared(plan, archive)
    for index, slot in enumerate(job.inputs):
        names = ", ".join(repr(field.name) for field in slot.fields)
        if not (reason := why_packed(step, path, index)):
            arrays = [_block(*pair, plan) for pair in zip(job.sources, plan.arrays, strict=True)]
            chunk = Chunk(replace(job, produced=()), arrays, place)
            reason = columns.why_copied(chunk, slot.fields[0], size)
        how = f"copied a batch at a time, because {reason}" if reason else "zero-copy"
        yield Finding("ok", f"The tensor of {names} is {how}.")


def memory(plan: Plan, archive: Archive) -> Iterator[Finding]:
    job, chunks = plan.job, common_chunks(plan.job, plan.arrays, plan.sizes)
    for source, array in zip(job.sources, plan.arrays, strict=True):
        largest = job.core_sizes | {
            dim: max(x) for dim, x in chunks_of(job, source, chunks).items()
        }
        wanted = tuple(largest[dim] for dim in source.dims)
        if isinstance(array, da.Array) and array.chunksize != wanted:
            change = f"from {array.chunksize} to {wanted} over {source.dims}"
            yield Finding("warning", f"{source.name!r} will be rechunked {change}.")
    _, path, size = _prepared(plan, archive)
    fused = path.fused and (job.options.batch_size or path.fused.batch(1))
    tiles = f", in tiles of up to {' x '.join(map(str, size.sides))}" if size.sides else ""
    read, written = (
        format_bytes(chunk_bytes(job, each, chunks)) for each in (job.sources, job.produced)
    )
    count = math.prod(map(len, chunks.values()))
    yield Finding(
        "ok",
        f"{count:,} chunk{'s' * (count > 1)}. Each thread needs memory for {read} of "
        f"input and {written} of output, and for one batch of {fused or size.rows:,}{tiles}.",
    )


def _prepared(plan: Plan, archive: Archive) -> tuple[Forward, Path, sizing.Sizing]:
    job, model = plan.job, cache.load(archive, CPU)
    with unobserved():
        path = path_for(job, model)
    step = Forward(job, model, CPU, "the sample", path.saved)
    return step, path, sizing.size(job, model, path, _largest(plan))


def _largest(plan: Plan) -> dict[Hashable, range]:
    chunks = common_chunks(plan.job, plan.arrays, plan.sizes)
    return {dim: range(max(sizes)) for dim, sizes in chunks.items()}


def _block(source: Operand, array: Any, plan: Plan) -> Any:
    """An array with the layout of one chunk, taken to be C order. Untouched, it takes no memory."""
    place = _largest(plan)
    if not isinstance(array, da.Array):
        return array[(*(slice(len(place[d]) if d in place else None) for d in source.dims), ...)]
    shape = [
        len(place[d]) if d in place else n for d, n in zip(source.dims, array.shape, strict=True)
    ]
    return np.empty(shape, array.dtype)
