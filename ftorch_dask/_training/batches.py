"""Training data as the tensors that a model takes and should give."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import numpy as np
import torch
from dask.utils import parse_bytes

from ftorch_dask._dask.chunks import common_chunks
from ftorch_dask._formats.archive import Archive
from ftorch_dask._model import cache
from ftorch_dask._plan import features, inputs
from ftorch_dask._plan.boundaries import Boundary
from ftorch_dask._plan.plan import plan_inputs
from ftorch_dask._runtime.config import Options, whole_number
from ftorch_dask._spec.entries import mapped, members
from ftorch_dask._spec.horizontal import by_dim
from ftorch_dask._spec.side import Side
from ftorch_dask._spec.spec import Spec
from ftorch_dask._training.pool import batched
from ftorch_dask._training.rows import RowMaker, Rows
from ftorch_dask._training.targets import require_inverse, target
from ftorch_dask._trials.dummy import CPU

# The pool holds at least this many pieces of the data. A lazy one costs a read of its whole chunk.
_PIECES_IN_A_POOL = {"lazy": 16, "in memory": 64}
_MOST_WORKERS = 1024


class Batches(torch.utils.data.IterableDataset):
    """What `Parameterization.batches` gives. Each pass over it is an epoch."""

    def __init__(
        self,
        spec: Spec,
        archive: Archive | None,
        data: Any,
        size: int,
        *,
        shuffle: bool,
        seed: int | None,
        buffer: int | str,
        boundary: Boundary,
    ) -> None:
        self._size, self._shuffle = whole_number(size, "batch_size"), shuffle
        self._seed = np.random.SeedSequence(seed).entropy
        data = inputs.as_dataset(data, spec)
        if absent := [name for name in spec.outputs.names if name not in data.variables]:
            raise ValueError(f"Training needs the outputs in the data too, and it lacks {absent}.")
        if any(by_dim(spec.scale, dim) != 1 for dim in spec.halo):
            raise ValueError("batches takes inputs and targets on one grid, so it takes no scale.")
        targets = spec.outputs.mapped(target)
        # A tensor of several variables has the model's dtype.
        entries = (
            x if len(members(x)) == 1 else mapped(x, lambda y: y.changed(dtype=None))
            for x in targets.entries
        )
        both = Side((*spec.inputs.entries, *entries))
        reading = replace(spec, inputs=both, outputs=Side(()), fixed_batch=None, state={})
        plan = plan_inputs(reading, data, boundary, Options.read(**features.OPTIONS))
        for output in spec.outputs.members:
            for halo, points in zip(plan.job.halos, plan.frame.points(output), strict=True):
                if points.first + points.length < halo.size and "periodic" not in halo.rules:
                    raise ValueError(f"{output.name!r} lacks the last face along {halo.dim!r}.")
            require_inverse(output, plan.levels.sizes)
        self._arrays, self._job, self._sizes = plan.arrays, plan.job, plan.sizes
        self._signature = spec.inputs.signature
        self._samples = math.prod(plan.sizes[dim] for dim in plan.job.batch)
        model = cache.load(archive, CPU) if archive else None
        self._rows = RowMaker(plan.job, self._signature, model)
        self._room = max(1, parse_bytes(buffer) // self._rows.nbytes)
        # One count for each worker of a DataLoader, which iterates over a copy of this object.
        self._epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()

    def __iter__(self) -> Iterator[tuple[tuple[Any, ...], tuple[torch.Tensor, ...]]]:
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        epoch = int(self._epochs[number % _MOST_WORKERS])
        self._epochs[number % _MOST_WORKERS] += 1
        room = max(1, self._room // workers)
        edges = self._edges(room, workers)
        pieces, random = np.arange(math.prod(len(x) - 1 for x in edges.values())), None
        if self._shuffle:
            # Workers share the pieces out by the seed alone, so they need not agree on the epoch.
            pieces = np.random.default_rng(self._seed).permutation(pieces)
            random = np.random.default_rng(
                np.random.SeedSequence(self._seed, spawn_key=(epoch, number))
            )
        own = random.permutation(pieces[number::workers]) if random else pieces[number::workers]
        stream = (rows for piece in own for rows in self._packed(edges, piece, bool(worker)))
        return map(self._arranged, batched(stream, self._size, min(room, self._samples), random))

    def _edges(self, room: int, workers: int) -> dict[Hashable, list[int]]:
        """Cut the batch dims into pieces that each lie in one chunk, outer dims first."""
        chunks = common_chunks(self._job, self._arrays, self._sizes)
        lazy = any(isinstance(array, da.Array) for array in self._arrays)
        pieces = _PIECES_IN_A_POOL["lazy" if lazy else "in memory"] if self._shuffle else 2
        most, edges = max(1, room // pieces), {}
        if not lazy:
            most = max(1, min(most, self._samples // workers))
        batch = [dim for dim in self._job.batch if dim not in self._job.grid.dims]
        most = max(1, most // math.prod(self._sizes[x] for x in self._job.batch if x not in batch))
        for done, dim in enumerate(batch, 1):
            step = max(1, most // max(1, math.prod(max(chunks[x]) for x in batch[done:])))
            spans = itertools.pairwise(itertools.accumulate(chunks[dim], initial=0))
            parts = ((low, high - low, -((low - high) // step)) for low, high in spans)
            edges[dim] = [low + n * i // count for low, n, count in parts for i in range(count)]
            edges[dim].append(self._sizes[dim])
        return edges

    def _packed(self, edges: dict[Hashable, list[int]], piece: int, forked: bool) -> Iterator[Rows]:
        job, place = self._job, {dim: range(n) for dim, n in self._sizes.items()}
        index = np.unravel_index(piece, [len(each) - 1 for each in edges.values()]) if edges else ()
        place |= {
            dim: range(x[i], x[i + 1]) for (dim, x), i in zip(edges.items(), index, strict=True)
        }
        cells = {dim: slice(each.start, each.stop) for dim, each in place.items() if dim in edges}
        arrays = [
            array[(*(cells.get(dim, slice(None)) for dim in source.dims), ...)]
            for source, array in zip(job.sources, self._arrays, strict=True)
        ]
        if any(isinstance(array, da.Array) for array in arrays):
            # A DataLoader's worker has neither its parent's threads nor its cluster.
            arrays = list(dask.compute(*arrays, scheduler="synchronous" if forked else None))
        return self._rows(arrays, place)

    def _arranged(self, rows: list[torch.Tensor]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        pairs = zip(rows, self._job.inputs, strict=True)
        tensors = [x.permute(slot.permute).contiguous() if slot.permute else x for x, slot in pairs]
        given = self._signature.filled(tensors, lambda const: const.on(CPU))
        return tuple(given), tuple(tensors[len(self._signature.places) :])
