"""The copies, rechunking and memory that a call would cost."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from ftorch_dask._checks.findings import Finding
from ftorch_dask._engine.backend import backend_for
from ftorch_dask._engine.graph.chunks import chunk_bytes, chunks_of, common_chunks
from ftorch_dask._engine.inspection import saved_pass
from ftorch_dask._engine.job import Variable
from ftorch_dask._engine.kernel import sizing
from ftorch_dask._engine.kernel.batches import why_copied
from ftorch_dask._engine.kernel.chunk import Chunk
from ftorch_dask._engine.kernel.run import why_packed
from ftorch_dask._engine.planning.plan import Plan


def check_copies(plan: Plan, sample: Plan) -> Iterator[Finding]:
    job, place, backend = plan.job, _largest(plan), backend_for(plan.job, plan.model)
    size = sizing.size(job, plan.model, backend, place)
    for index, layout in enumerate(job.inputs):
        names = ", ".join(repr(variable.name) for variable in layout.variables)
        if not (reason := why_packed(saved_pass(job, plan.model), backend, index)):
            arrays = [_block(*pair, plan) for pair in zip(job.sources, plan.arrays, strict=True)]
            chunk = Chunk(replace(job, outputs=()), arrays, place)
            reason = why_copied(chunk, layout.variables[0], size)
        how = f"copied a batch at a time, because {reason}" if reason else "zero-copy"
        yield Finding("ok", f"The tensor of {names} is {how}.")


def check_memory(plan: Plan, sample: Plan) -> Iterator[Finding]:
    job, chunks = plan.job, common_chunks(plan.job, plan.arrays, plan.sizes)
    for source, array in zip(job.sources, plan.arrays, strict=True):
        largest = job.core_sizes | {
            dim: max(x) for dim, x in chunks_of(job, source, chunks).items()
        }
        wanted = tuple(largest[dim] for dim in source.dims)
        if isinstance(array, da.Array) and array.chunksize != wanted:
            change = f"from {array.chunksize} to {wanted} over {source.dims}"
            yield Finding("warning", f"{source.name!r} will be rechunked {change}.")
    backend = backend_for(job, plan.model)
    size = sizing.size(job, plan.model, backend, _largest(plan))
    fused = backend.fused and (job.options.batch_size or backend.fused.batch(1))
    tiles = f", in tiles of up to {' x '.join(map(str, size.sides))}" if size.sides else ""
    read, written = (
        format_bytes(chunk_bytes(job, each, chunks)) for each in (job.sources, job.output_variables)
    )
    count = math.prod(map(len, chunks.values()))
    yield Finding(
        "ok",
        f"{count:,} chunk{'s' * (count > 1)}. Each thread needs memory for {read} of "
        f"input and {written} of output, and for one batch of {fused or size.rows:,}{tiles}.",
    )


def _largest(plan: Plan) -> dict[Hashable, range]:
    chunks = common_chunks(plan.job, plan.arrays, plan.sizes)
    return {dim: range(max(sizes)) for dim, sizes in chunks.items()}


def _block(source: Variable, array: Any, plan: Plan) -> Any:
    """An array with the layout of one chunk, taken to be C order. Untouched, it takes no memory."""
    place = _largest(plan)
    if not isinstance(array, da.Array):
        return array[(*(slice(len(place[d]) if d in place else None) for d in source.dims), ...)]
    shape = [
        len(place[d]) if d in place else n for d, n in zip(source.dims, array.shape, strict=True)
    ]
    return np.empty(shape, array.dtype)
