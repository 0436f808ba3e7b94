"""Chunks for the command's inputs, sized by what goes into the model and what comes out."""

from __future__ import annotations

import math
import uuid
from collections.abc import Hashable, Mapping
from typing import Any

import dask.config
import xarray as xr
from dask.utils import parse_bytes

from ftorch_dask._dask.chunks import chunk_bytes
from ftorch_dask._plan import inputs
from ftorch_dask._plan.plan import Plan

_FOR_EACH_THREAD = 4  # chunks, so that all finish at about the same time
_LEAST_BYTES = 1 << 22  # below which a task's own cost shows
# Of Dask's array.chunk-size. Reading and compressing each hold a copy beside the chunk.
_SHARE = 0.5


def requested(chunks: Mapping[str, Any], data: xr.Dataset) -> dict[Hashable, int]:
    """Check ``--chunks``, and give the lengths that it fixes."""
    for dim, n in chunks.items():
        if n not in ("auto", -1) and not (isinstance(n, int) and n > 0):
            raise ValueError(f"--chunks takes a whole number, -1 or auto, not {dim}={n}.")
    if unknown := [dim for dim in chunks if dim not in data.dims]:
        raise ValueError(f"--chunks has {unknown}, but the inputs' dims are {list(data.dims)}.")
    return {dim: data.sizes[dim] if n == -1 else n for dim, n in chunks.items() if n != "auto"}


def choose(plan: Plan, fixed: Mapping[Hashable, int], threads: int) -> dict[Hashable, int]:
    """Give a length for each batch and halo dim: a divisor or multiple of the files' own chunks.

    Outer dims are cut first, and halo dims last, so that a chunk lies together in its file.
    """
    job, sizes = plan.job, {dim: max(n, 1) for dim, n in plan.sizes.items()}
    stored = _stored(plan.data.variables[inputs.template(plan.spec, plan.data)[0]])
    cell = chunk_bytes(job, job.sources + job.produced, dict.fromkeys(sizes, (1,)))
    most = _SHARE * parse_bytes(dask.config.get("array.chunk-size"))
    share = cell * math.prod(sizes.values()) / (_FOR_EACH_THREAD * threads)
    cells = max(1, int(min(most, max(share, _LEAST_BYTES)) / cell))
    chunk = {dim: min(n, fixed.get(dim) or stored.get(dim, n)) for dim, n in sizes.items()}
    chunk |= {dim: sizes[dim] for dim in job.halo_dims if dim not in fixed}
    whole = [halo.dim for halo in job.halos if halo.width is None]
    free = [dim for dim in (*job.batch, *job.halo_dims) if dim not in fixed and dim not in whole]
    for dim in free:
        # Up to a half over is better than cutting a stored chunk in two.
        if (over := math.prod(chunk.values()) / cells) > 1.5:
            chunk[dim] = _divided(chunk[dim], math.ceil(over))
    for dim in reversed(free):
        times = cells // math.prod(chunk.values())
        chunk[dim] = min(sizes[dim], chunk[dim] * max(times, 1))
    return chunk


def chunked(data: xr.Dataset, lengths: Mapping[Hashable, int]) -> xr.Dataset:
    """Chunk a lazy dataset. Other dims are whole."""
    token, variables = uuid.uuid4().hex, {}  # a hash would go through every file's handle
    for name, variable in data.variables.items():
        if name not in data.indexes and variable.ndim:
            wanted = {dim: lengths.get(dim, n) or -1 for dim, n in variable.sizes.items()}
            stored = wanted | {d: n for d, n in _stored(variable).items() if d in lengths}
            # A compressed chunk is read once and then split, and not once for each part.
            split = _compressed(variable) and all(stored[d] >= wanted[d] for d in wanted)
            read = variable.chunk(stored if split else wanted, name=f"read-{name}-{token}")
            variables[name] = read.chunk(wanted)
    return data.assign(variables)


def _stored(variable: xr.Variable) -> dict[Hashable, int]:
    found = variable.encoding.get("preferred_chunks", {})
    return {dim: n for dim, n in found.items() if dim in variable.dims}


def _compressed(variable: xr.Variable) -> bool:
    return "chunks" in variable.encoding or any(map(variable.encoding.get, ("zlib", "zstd")))


def _divided(length: int, parts: int) -> int:
    """Cut a length into at least `parts`, evenly where few more will do."""
    counts = range(parts, min(2 * parts, length + 1))
    return math.ceil(length / next((n for n in counts if length % n == 0), parts))
