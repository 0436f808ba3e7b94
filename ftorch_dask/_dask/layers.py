"""A job as lazy arrays: one forward task a chunk, and a cheap one to pick each result from it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.layers import ArraySliceDep

from ftorch_dask._dask import exchange
from ftorch_dask._dask.carrier import Persisted, carried, hint_if_large
from ftorch_dask._dask.chunks import Chunks, common_chunks, rechunked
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
    edges = {dim: (0, *itertools.accumulate(chunks[dim])) for dim in job.halo_dims}
    job = replace(job, halos=tuple(replace(halo, edges=edges[halo.dim]) for halo in job.halos))
    count = math.prod(map(len, chunks.values()))
    if persisted is None:
        hint_if_large(archive)
    model = carried(archive, persisted, apart=count > _MANY_CHUNKS)
    blocks = [_blocks(job, number, array, chunks) for number, array in enumerate(arrays)]
    forward, dims = _forward(_Forward(job, tuple(chunks), count), model, blocks, chunks)
    xp = next((xp for b in blocks if (xp := namespace(da.utils.meta_from_array(b))) is not np), np)
    return [_result(job, number, forward, dims, xp) for number in range(len(job.results))]


@dataclass(frozen=True)
class _Forward:
    job: Job
    dims: tuple[Hashable, ...]
    tasks: int

    def __call__(self, model: np.ndarray, cells: Sequence[slice], *blocks: Any) -> tuple[Any, ...]:
        place = {dim: range(s.start, s.stop) for dim, s in zip(self.dims, cells, strict=True)}
        return tuple(execute(self.job, np.asarray(model).item(), blocks, place, self.tasks))


def _blocks(job: Job, number: int, array: Any, chunks: Chunks) -> da.Array:
    source = job.sources[number]
    blocks = rechunked(array, source, chunks)
    split = any(len(chunks[dim]) > 1 for dim in job.halo_dims if dim in source.dims)
    return exchange.gather(blocks, source.dims, job.halos) if split else blocks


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
        pairs += [array, _index(source.dims, dims)]
    token = tokenize(job, model.name, [array.name for array in blocks])
    name = f"ftorch_{task_name(PurePath(job.name).stem)}-{token}"
    meta = np.empty((0,) * len(dims), object)
    return da.blockwise(
        task, _index(dims, dims), *pairs, name=name, meta=meta, align_arrays=False
    ), dims


def _result(job: Job, number: int, forward: da.Array, dims: list[Hashable], xp: Any) -> da.Array:
    result = job.results[number]
    new = [dim for dim in result.dims if dim not in dims]
    array = da.blockwise(
        _pick,
        _index(result.dims, dims + new),
        *(forward, _index(dims, dims), number, None),
        new_axes={len(dims) + i: job.core_sizes[dim] for i, dim in enumerate(new)},
        name=f"{task_name(result.name)}-{tokenize(forward.name, number)}",
        meta=xp.empty((0,) * len(result.dims), result.dtype),
        align_arrays=False,
    )
    return exchange.scatter(array, result.dims, job.halos) if job.spreads else array


def _pick(results: Any, number: int) -> Any:
    while isinstance(results, list):  # one level for each dim that this result lacks
        (results,) = results
    return results[number]


def _index(some: Any, dims: list[Hashable]) -> tuple[int, ...]:
    return tuple(dims.index(dim) for dim in some)


def task_name(name: str) -> str:
    """Dask's dashboard cuts a task's name at a hyphen."""
    return re.sub(r"\W+", "_", name, flags=re.ASCII)
