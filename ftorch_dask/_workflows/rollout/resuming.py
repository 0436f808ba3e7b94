"""Going on with a rollout from the steps that a store has."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ftorch_dask._workflows.rollout.graph import (
    Block,
    RolloutLayer,
    Unfinished,
    finished_chunks,
    run_rollout,
)

_LOSSY = {"scale_factor", "add_offset", "filters"}  # in an encoding


def continued(
    result: xr.Dataset, stored: xr.Dataset, missing: Mapping[Any, Collection[Block]]
) -> tuple[xr.Dataset, dict[Any, list[Block]]] | None:
    """Give a result that goes on from each chunk's last stored step, and the blocks to write.

    That is None unless `result` is a rollout's, unchanged. A random model with no seed takes
    another course from there, so then all that follows is to be written: remove it first.
    """
    if (layer := _unchanged(result, stored)) is None:
        return None
    rollout, orders, arrays, absent = replace(layer.rollout, final=False), {}, [], []
    horizontal, dim = rollout.step.horizontal, rollout.stepper.dim
    for x in rollout.stepper.variables:
        like = result.variables[x.name]
        orders[x.name] = order = [like.dims.index(each) for each in (dim, *horizontal.dims(x))]
        found = horizontal.to_model(stored.variables[x.name].chunk(like.chunksizes))
        arrays.append(found.transpose(dim, *x.dims).data)
        absent.append([tuple(block[i] for i in order) for block in missing.get(x.name, ())])
    earlier, blocks = Unfinished(arrays, absent), {name: list(x) for name, x in missing.items()}
    finished = finished_chunks(rollout, earlier)
    for x in rollout.stepper.variables if rollout.step.job.call_id else ():
        blocks[x.name] = []
        for block in np.ndindex(result.variables[x.name].data.numblocks):
            row, *index = (block[i] for i in orders[x.name])
            own = dict(zip(x.dims, index, strict=True))
            if row >= finished.get(tuple(own.get(each, 0) for each in rollout.chunks), math.inf):
                blocks[x.name].append(block)
    rest = run_rollout(rollout, None, earlier)
    data = {name: result.variables[name].copy(data=rest.variables[name].data) for name in orders}
    return result.assign(data), blocks


def _unchanged(result: xr.Dataset, stored: xr.Dataset) -> RolloutLayer | None:
    """Find the rollout whose variables are all stored as they are, with none computed from them."""
    variables: Mapping[Hashable, Any] = result.variables
    lazy = {
        name: x.data for name, x in variables.items() if x.chunks and isinstance(x.data, da.Array)
    }
    layers = {id(y): y for x in lazy.values() for y in x.dask.layers.values()}
    for layer in (x for x in layers.values() if isinstance(x, RolloutLayer)):
        users = {k: x.name for k, x in lazy.items() if id(layer) in map(id, x.dask.layers.values())}
        if users == layer.results and users.keys() <= stored.variables.keys():
            encodings = ((variables[name].dtype, variables[name].encoding) for name in users)
            if not any(_LOSSY & x.keys() or x.get("dtype", own) != own for own, x in encodings):
                return layer
    return None
