"""Writing a rollout: going on from the steps that a store has, and keeping pace with the writes."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ftorch_dask._workflows.rollout.graph import Block, RolloutLayer, Unfinished, run_rollout

_LOSSY = {"scale_factor", "add_offset", "filters"}  # in an encoding


def continued(
    result: xr.Dataset, stored: xr.Dataset, missing: Mapping[Any, Collection[Block]]
) -> tuple[xr.Dataset, dict[Any, list[Block]]] | None:
    """Give a result that goes on from each chunk's last stored step, and the blocks to write.

    That is None unless `result` is a rollout's, unchanged. A random model with no seed takes
    another course from there, so then all that follows is to be written: remove it first.
    """
    if (layer := unchanged_rollout(x.data for x in result.variables.values() if x.chunks)) is None:
        return None
    rollout, arrays, finished = replace(layer.rollout, final=False), [], dict[Block, int]()
    horizontal, dim = rollout.step.horizontal, rollout.stepper.dim
    for x, array in zip(rollout.stepper.variables, layer.results, strict=True):
        like = result.variables.get(x.name)
        if like is None or not like.chunks or like.data.name != array or x.name not in stored:
            return None
        if _LOSSY & like.encoding.keys() or like.encoding.get("dtype", x.dtype) != x.dtype:
            return None
        found = horizontal.to_model(stored.variables[x.name].chunk(like.chunksizes))
        arrays.append(found.transpose(dim, *x.dims).data)
        for index, row in (_place(layer, like.dims, block) for block in missing.get(x.name, ())):
            finished[index] = min(row, finished.get(index, row))
    rest = run_rollout(rollout, None, Unfinished(arrays, finished))
    blocks = {name: list(x) for name, x in missing.items()}
    for name, dims in layer.results.values() if rollout.step.job.call_id else ():
        places = ((x, *_place(layer, dims, x)) for x in np.ndindex(rest[name].data.numblocks))
        blocks[name] = [x for x, index, row in places if row >= finished.get(index, math.inf)]
    names = (name for name, _ in layer.results.values())
    return result.assign({x: result.variables[x].copy(data=rest[x].data) for x in names}), blocks


def paced(arrays: Sequence[da.Array], writer: Callable[[da.Array, Block], Any]) -> list[da.Array]:
    """Make the steps of a rollout among these arrays wait until its earlier ones are written.

    Then results cannot pile up, in whatever order Dask takes tasks. `writer` gives the key of the
    task that writes one of an array's blocks, or None if none does.
    """
    if (layer := unchanged_rollout(arrays)) is None:
        return list(arrays)
    writes = defaultdict(list)
    for array in (x for x in arrays if x.name in layer.results):
        for block in np.ndindex(array.numblocks):
            if (key := writer(array, block)) is not None:
                writes[_place(layer, layer.results[array.name][1], block)].append(key)
    out = run_rollout(replace(layer.rollout, final=False), None, layer.earlier, dict(writes))
    return [out[layer.results[x.name][0]].data if x.name in layer.results else x for x in arrays]


def _place(layer: RolloutLayer, dims: Sequence[Any], block: Block) -> tuple[Block, int]:
    """Give the chunk of the data, and the row of steps, that a result's block comes from."""
    own = dict(zip(dims, block, strict=True))
    return tuple(own.get(dim, 0) for dim in layer.rollout.chunks), own[layer.rollout.stepper.dim]


def unchanged_rollout(arrays: Iterable[da.Array]) -> RolloutLayer | None:
    """Find a rollout whose results are among these arrays, with none computed from them."""
    users: dict[int, tuple[RolloutLayer, set[str]]] = {}
    for array in arrays:
        for layer in (x for x in array.dask.layers.values() if isinstance(x, RolloutLayer)):
            users.setdefault(id(layer), (layer, set()))[1].add(array.name)
    return next((layer for layer, names in users.values() if names <= layer.results.keys()), None)
