"""A small sample of a plan's data, which reads few chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._plan import inputs
from ftorch_dask._plan.plan import Plan

_SAMPLES, _CHUNKS, _SIDE = 4096, 4, 128


def sample(plan: Plan, cells: dict[Hashable, Any] | None = None) -> xr.Dataset:
    """Read points spread along the batch dims, and these `cells` or the middle of the halo dims."""
    variables = {name: plan.data.variables[name] for name in plan.spec.inputs.names}
    chunks = variables[inputs.template(plan.spec, variables)].chunksizes
    picks: dict[Hashable, Any] = {}
    for halo in plan.job.halos:
        side = halo.size if halo.width is None else min(halo.size, _SIDE + -_SIDE % halo.align)
        picks[halo.dim] = slice((halo.size - side) // 2, (halo.size - side) // 2 + side)
    samples, reads = _SAMPLES // math.prod(s.stop - s.start for s in picks.values()), _CHUNKS
    for done, dim in enumerate(sorted(plan.job.batch, key=plan.sizes.__getitem__)):
        count = max(2, int(max(samples, 1) ** (1 / (len(plan.job.batch) - done))))
        picks[dim], read = _spread(chunks.get(dim, (plan.sizes[dim],)), count, reads)
        samples, reads = samples // max(len(picks[dim]), 1), reads // read
    labels = {
        dim: plan.data.variables[dim] for dim in plan.spec.inputs.dims if dim in plan.data.coords
    }
    return xr.Dataset(labels | variables).isel(picks | (cells or {})).compute()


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
