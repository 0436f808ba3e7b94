"""A chunk of training data as rows of the model's inputs and targets, with the batch axis first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ftorch_dask._kernel.chunk import Chunk, Place
from ftorch_dask._kernel.columns import columns
from ftorch_dask._kernel.engines import Batch, Scratch, tensors_of
from ftorch_dask._kernel.sizing import Sizing
from ftorch_dask._kernel.tiles import tiles
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._runtime.allocator import keep_batch_memory
from ftorch_dask._spec.signature import Signature
from ftorch_dask._step.halo import inner_cells
from ftorch_dask._step.job import Job
from ftorch_dask._step.layouts import model_dtype
from ftorch_dask._step.packer import Packer
from ftorch_dask._trials.dummy import CPU

Rows = Sequence[torch.Tensor]
_PACKED_BYTES = 1 << 23  # at once: enough to hide Python's cost, and still near the cache


class RowMaker:
    """`job` has the model's tensors, which `signature` counts, and then those of the targets.

    A row has `nbytes`.
    """

    def __init__(self, job: Job, signature: Signature, model: Loaded | None) -> None:
        count, slots = len(signature.places), [replace(x, permute=None) for x in job.inputs]
        given = replace(job, inputs=tuple(slots[:count]), signature=signature)
        taken = [model_dtype(given, model, index) for index in range(count)]
        floats = (x for x in (model and model.dtype, *taken) if x and x.is_floating_point)
        made = [next(floats, torch.get_default_dtype())] * (len(slots) - count)
        # A target's NaN is for the loss to mask.
        wanted = replace(job, inputs=tuple(slots[count:]), missing="propagate")
        self._packers = Packer(given, taken, CPU), Packer(wanted, made, CPU)
        # With "fill", tiles of nothing but land would be passed over.
        self._job = replace(job, missing="propagate") if job.missing == "fill" else job
        self._kinds = [(x.shape, dtype) for x, dtype in zip(slots, taken + made, strict=True)]
        cells = math.prod(halo.window(0, halo.size).size for halo in job.halos)
        self.nbytes = cells * sum(math.prod(x) * dtype.itemsize for x, dtype in self._kinds)

    def __call__(self, arrays: Sequence[Any], place: Place) -> Iterator[Rows]:
        chunk = Chunk(self._job, arrays, place, as_named=True)
        if self._job.missing == "raise":
            chunk.refuse_nan()
        keep_batch_memory()
        sides = tuple(halo.size for halo in self._job.halos)
        sizing = Sizing(max(1, _PACKED_BYTES // self.nbytes), 1, sides)
        batches: Iterator[Batch] = tiles(chunk, sizing) if sides else columns(chunk, sizing, [])
        scratch = Scratch(chunk.xp), Scratch(chunk.xp)
        for batch in batches:
            with torch.no_grad():
                pairs = zip(self._packers, scratch, strict=True)
                given, wanted = (x.pack(tensors_of(batch, x, memory)[0]) for x, memory in pairs)
            yield [x.cpu() for x in (*given, *(y[inner_cells(batch.windows)] for y in wanted))]
