"""A job as lazy arrays: one forward task a chunk, and a cheap one to pick each result from it."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.layers import ArraySliceDep

from ftorch_dask._dask import exchange
from ftorch_dask._dask.carrier import Persisted, carried, hint_if_large
from ftorch_dask._dask.chunks import Chunks, chunks_of, common_chunks, in_chunks, rechunked
from ftorch_dask._dask.worker import execute
from ftorch_dask._formats.archive import Archive
from ftorch_dask._kernel.samples import namespace
from ftorch_dask._step.job import Job

_MANY_CHUNKS = 1000  # past this, culling early matters more than fusing with in-memory roots


def compute(
    job: Job,
    archive: Archive,
    persisted: Persisted | None,
    arrays: Sequence[Any],
    sizes: Mapping[Hashable, int],
) -> list[Any]:
    """The job's results, lazy if any array is. `sizes` are those of the batch and halo dims."""
    if not any(isinstance(array, da.Array) for array in arrays):
        results = execute(job, archive, arrays, {dim: range(n) for dim, n in sizes.items()})
        return [result[0] for result in results] if job.spreads else results
    chunks = common_chunks(job, arrays, sizes)
    job = in_chunks(job, chunks)
    count = math.prod(map(len, chunks.values()))
    if persisted is None:
        hint_if_large(archive)
    model = carried(archive, persisted, apart=count > _MANY_CHUNKS)
    blocks = [rechunked(job, *pair, chunks) for pair in zip(job.sources, arrays, strict=True)]
    forward, dims = _forward(_Forward(job, tuple(chunks), count), model, blocks, chunks)
    xp = next((xp for b in blocks if (xp := namespace(da.utils.meta_from_array(b))) is not np), np)
    return [_result(job, number, forward, dims, chunks, xp) for number in range(len(job.results))]


@dataclass(frozen=True)
class _Forward:
    job: Job
    dims: tuple[Hashable, ...]
    tasks: int

    def __call__(self, model: np.ndarray, cells: Sequence[slice], *blocks: Any) -> tuple[Any, ...]:
        place = {dim: range(s.start, s.stop) for dim, s in zip(self.dims, cells, strict=True)}
        return tuple(execute(self.job, np.asarray(model).item(), blocks, place, self.tasks))


def _forward(
    task: _Forward, model: da.Array, blocks: list[da.Array], chunks: Chunks
) -> tuple[da.Array, list[Hashable]]:
    """An array whose blocks are tuples of results, and its dims.

    It keeps the inputs' core dims: Dask copies blocks to contract a dim, and stops fusing there.
    """
    job = task.job
    dims = list(dict.fromkeys([*chunks, *(dim for source in job.sources for dim in source.dims)]))
    pairs: list[Any] = [model, (), ArraySliceDep(tuple(chunks.values())), _index(chunks, dims)]
    for source, array in zip(job.sources, blocks, strict=True):
        split = any(len(chunks[dim]) > 1 for dim in job.grid.dims if dim in source.dims)
        if split and source.extent == "window":
            own = exchange.gathered_dims(job.grid, source)
            pairs += [exchange.gather(array, job.grid, source), _index(own, dims)]
        else:
            pairs += [array, _index(source.dims, dims)]
    token = tokenize(job, model.name, [array.name for array in blocks])
    name = f"ftorch_{task_name(PurePath(job.name).stem)}-{token}"
    meta = np.empty((0,) * len(dims), object)
    return da.blockwise(
        task, _index(dims, dims), *pairs, name=name, meta=meta, align_arrays=False
    ), dims


def _result(
    job: Job, number: int, forward: da.Array, dims: list[Hashable], chunks: Chunks, xp: Any
) -> da.Array:
    result = job.results[number]
    new = [dim for dim in result.dims if dim not in dims]
    own = chunks_of(job, result, chunks)
    array = da.blockwise(
        _pick,
        _index(result.dims, dims + new),
        *(forward, _index(dims, dims), number, None),
        new_axes={len(dims) + i: job.core_sizes[dim] for i, dim in enumerate(new)},
        adjust_chunks={dims.index(dim): own[dim] for dim in job.halo_dims if dim in own},
        name=f"{task_name(result.name)}-{tokenize(forward.name, number)}",
        meta=xp.empty((0,) * len(result.dims), result.dtype),
        align_arrays=False,
    )
    array = exchange.scatter(array, job.grid, result) if job.spreads else array
    # The last chunk of a symmetric grid has one more point, and Zarr takes no such chunks.
    longer = {
        result.dims.index(dim): x[0]
        for dim, x in own.items()
        if len(set(x[:-1])) == 1 and x[-1] > x[0] and chunks[dim][-1] <= chunks[dim][0]
    }
    return array.rechunk(longer) if longer else array


def _pick(results: Any, number: int) -> Any:
    while isinstance(results, list):  # one level for each dim that this result lacks
        (results,) = results
    return results[number]


def _index(some: Any, dims: list[Hashable]) -> tuple[int, ...]:
    return tuple(dims.index(dim) for dim in some)


def task_name(name: str) -> str:
    """Dask's dashboard cuts a task's name at a hyphen."""
    return re.sub(r"\W+", "_", name, flags=re.ASCII)
