"""One chunking for all of a job's arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import dask.config
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from ftorch_dask._step.job import Job, Operand

Chunks = dict[Hashable, tuple[int, ...]]


def common_chunks(job: Job, arrays: Sequence[Any], sizes: Mapping[Hashable, int]) -> Chunks:
    """Chunks for the batch and halo dims: the largest lazy input's, split as far as needed."""
    lazy = [pair for pair in zip(job.sources, arrays, strict=True) if isinstance(pair[1], da.Array)]
    chunks: Chunks = {dim: (size,) for dim, size in sizes.items()}
    # The largest input comes last and so wins, as does the first among equals.
    for source, array in reversed(sorted(lazy, key=lambda pair: -pair[1].size)):  # noqa: C413
        chunks |= {d: c for d, c in zip(source.dims, array.chunks, strict=True) if d in sizes}
    for halo in job.halos:
        # An input may be longer than the result, and a coarse cell lies in one chunk.
        step = halo.scale.denominator
        ends = (
            ()
            if halo.width is None
            else itertools.accumulate(n + -n % step for n in chunks[halo.dim])
        )
        edges = {min(n, halo.size) for n in ends} | {0, halo.size}
        chunks[halo.dim] = tuple(high - low for low, high in itertools.pairwise(sorted(edges)))
    if faces := job.grid.faces:
        chunks[faces.dim] = tuple(filter(None, chunks[faces.dim]))
    given = max([1, *(math.prod(array.chunksize) * array.itemsize for _, array in lazy)])
    growth = max([0, *(chunk_bytes(job, [source], chunks) for source, _ in lazy)]) / given
    finer = any(halo.scale > 1 for halo in job.halos)
    if (
        job.derivative or job.options.members or finer
    ):  # the result is many times the size of the input
        limit = parse_bytes(dask.config.get("array.chunk-size"))
        growth = max(growth, math.ceil(chunk_bytes(job, job.results, chunks) / limit))
    # Members stay together, so that they share one read.
    return _shrunk(chunks, job.batch[bool(job.options.members) :], growth)


def in_chunks(job: Job, chunks: Chunks) -> Job:
    """Return a job whose grid knows where these chunks meet."""
    grid, faces = job.grid, job.grid.faces
    edges = {dim: (0, *itertools.accumulate(chunks[dim])) for dim in grid.dims}
    halos = tuple(replace(halo, edges=edges[halo.dim]) for halo in grid.halos)
    faces = faces and faces._replace(edges=edges[faces.dim])
    return replace(job, grid=replace(grid, halos=halos, faces=faces))


def chunks_of(job: Job, operand: Operand, chunks: Chunks) -> Chunks:
    """Give an array's own chunks along the batch and halo dims, where its points differ."""
    own = {dim: chunks[dim] for dim in operand.dims if dim in chunks}
    for halo, points in zip(job.halos, operand.points, strict=False):
        if halo.dim in own:
            spans = itertools.pairwise(itertools.accumulate(own[halo.dim], initial=0))
            own[halo.dim] = tuple(len(halo.stored(points, range(*span))) for span in spans)
    return own


def rechunked(
    job: Job, source: Operand, array: Any, chunks: Chunks, *, hashed: bool = True
) -> da.Array:
    """Give `array` in these chunks, and whole along every other dim.

    One in memory is named by its content if it is `hashed`, which takes a pass over it.
    """
    own = chunks_of(job, source, chunks)
    wanted = tuple(own.get(dim, (n,)) for dim, n in zip(source.dims, array.shape, strict=True))
    if isinstance(array, da.Array):
        return array.rechunk(wanted)
    return da.from_array(array, wanted, name=None if hashed else False)


def chunk_bytes(job: Job, operands: Sequence[Operand], chunks: Chunks) -> int:
    largest = job.core_sizes | {dim: max(sizes) for dim, sizes in chunks.items()}
    cells = (
        math.prod([*map(largest.__getitem__, x.dims), *(p.scale for p in x.points)])
        for x in operands
    )
    return math.ceil(sum(n * x.dtype.itemsize for n, x in zip(cells, operands, strict=True)))


def _shrunk(chunks: Chunks, batch: Sequence[Hashable], growth: float) -> Chunks:
    for dim in batch:
        largest = max(chunks[dim])
        if growth >= 1.5 and largest > 1:
            size = _near_divisor(largest, max(1, round(largest / growth)))
            chunks = chunks | {dim: _split(chunks[dim], size)}
            growth *= size / largest
    return chunks


def _near_divisor(whole: int, most: int) -> int:
    """A size that cuts no chunk unevenly, if there is one not far below `most`."""
    return next((size for size in range(most, most // 2, -1) if whole % size == 0), most)


def _split(sizes: tuple[int, ...], size: int) -> tuple[int, ...]:
    # Regular chunks stay regular, since Zarr stores no others.
    regular = len(set(sizes[:-1])) <= 1 and sizes[-1] <= sizes[0]
    spans = [sum(sizes)] if regular else [n for n in sizes if n]
    return tuple(n for span in spans for n in normalize_chunks(size, (span,))[0])
