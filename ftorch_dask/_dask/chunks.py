"""One chunking for all of a job's arrays."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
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
        whole = halo.width is None
        chunks[halo.dim] = (halo.size,) if whole else tuple(n for n in chunks[halo.dim] if n)
    given = max([1, *(math.prod(array.chunksize) * array.itemsize for _, array in lazy)])
    growth = max([0, *(chunk_bytes(job, [source], chunks) for source, _ in lazy)]) / given
    if job.derivative or job.options.members:  # the result is many times the size of the input
        limit = parse_bytes(dask.config.get("array.chunk-size"))
        growth = max(growth, math.ceil(chunk_bytes(job, job.results, chunks) / limit))
    # Members stay together, so that they share one read.
    return _shrunk(chunks, job.batch[bool(job.options.members) :], growth)


def rechunked(array: Any, source: Operand, chunks: Chunks, *, hashed: bool = True) -> da.Array:
    """Give `array` in these chunks, and whole along every other dim.

    One in memory is named by its content if it is `hashed`, which takes a pass over it.
    """
    wanted = tuple(chunks.get(dim, (n,)) for dim, n in zip(source.dims, array.shape, strict=True))
    if isinstance(array, da.Array):
        return array.rechunk(wanted)
    return da.from_array(array, wanted, name=None if hashed else False)


def chunk_bytes(job: Job, operands: Sequence[Operand], chunks: Chunks) -> int:
    largest = job.core_sizes | {dim: max(sizes) for dim, sizes in chunks.items()}
    return sum(math.prod(largest[d] for d in each.dims) * each.dtype.itemsize for each in operands)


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
