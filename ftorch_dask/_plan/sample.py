"""A small sample of a plan's data, which reads few chunks."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._plan import inputs
from ftorch_dask._plan.boundaries import Boundary
from ftorch_dask._plan.plan import Plan
from ftorch_dask._step.grid import MIRRORS
from ftorch_dask._step.halo import Rule

_SAMPLES, _CHUNKS, _SIDE = 4096, 4, 128


def sample(plan: Plan) -> xr.Dataset:
    """Read points spread along the batch dims, and the middle of the halo dims."""
    spec, data, grid = plan.spec, plan.data, plan.job.grid
    chunks, cells = inputs.template(spec, data)[1].chunksizes, 1
    picks: dict[Hashable, Any] = {}
    for halo in grid.halos:
        whole = halo.width is None or _needs_whole_grid(plan)
        side = halo.size if whole else min(halo.size, _SIDE + -_SIDE % halo.stride)
        start, cells = (halo.size - side) // 2, cells * side
        for own in {halo.dim, spec.staggered.get(halo.dim)} & data.sizes.keys():
            picks[own] = slice(start, start + side + data.sizes[own] - halo.size)
    samples, reads = _SAMPLES // cells, _CHUNKS
    batch = [x for x in plan.job.batch if x not in grid.dims or not _needs_whole_grid(plan)]
    for done, dim in enumerate(sorted(batch, key=plan.sizes.__getitem__)):
        count = max(2, int(max(samples, 1) ** (1 / (len(batch) - done))))
        picks[dim], read = _spread(chunks.get(dim, (plan.sizes[dim],)), count, reads)
        samples, reads = samples // max(len(picks[dim]), 1), reads // read
    dims = [*spec.inputs.dims, *spec.halo, *spec.staggered.values()]
    names = [*(dim for dim in dims if dim in data.coords), *spec.inputs.names]
    found = xr.Dataset({name: data.variables[name] for name in names})
    for dim in spec.halo.keys() - found.dims:  # where every input lies on the faces
        found[f"({dim})"] = dim, np.zeros(data.sizes[dim])
    return found.isel(picks, missing_dims="ignore").compute()


def sample_boundary(plan: Plan, boundary: Boundary) -> Boundary:
    """Give a boundary for the `sample`, which has no fold, pole or faces to join."""
    if _needs_whole_grid(plan) or not plan.job.grid.turns_vectors:
        return boundary

    def wall(rule: Rule) -> Rule:
        return "edge" if plan.job.grid.faces or rule in MIRRORS else rule

    return {x.dim: (wall(x.rules[0]), wall(x.rules[1])) for x in plan.job.halos}


def _needs_whole_grid(plan: Plan) -> bool:
    spec = plan.spec
    return any(var.maps for var in spec.variables) or not spec.coords.keys().isdisjoint(spec.halo)


def _spread(chunks: tuple[int, ...], count: int, reads: int) -> tuple[np.ndarray, int]:
    """About `count` indices from at most `reads` chunks, and how many chunks that is."""
    edges = sorted({0, *itertools.accumulate(chunks)})
    spans = list(itertools.pairwise(edges)) or [(0, 0)]
    chosen = [spans[i] for i in _evenly(len(spans), min(reads, count))]
    cells = np.concatenate([np.arange(*span) for span in chosen])
    return cells[_evenly(len(cells), count)], len(chosen)


def _evenly(length: int, count: int) -> np.ndarray:
    count = min(length, count)
    return (2 * np.arange(count) + 1) * length // max(2 * count, 1)
