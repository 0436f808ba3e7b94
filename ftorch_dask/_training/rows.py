"""A chunk of training data as rows of the model's inputs and targets, with the batch axis first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ftorch_dask._kernel.chunk import Chunk, Place
from ftorch_dask._kernel.columns import columns
from ftorch_dask._kernel.engines import Batch, Scratch, tensors_of
from ftorch_dask._kernel.sizing import Sizing
from ftorch_dask._kernel.tiles import tiles
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._runtime.allocator import keep_batch_memory
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.signature import Signature
from ftorch_dask._step.halo import inner_cells
from ftorch_dask._step.job import Job, Slot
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
        usual = next(floats, torch.get_default_dtype())
        made = [usual if x.dtype is None else torch_dtype(x.dtype) for x in slots[count:]]
        # A target's NaN is for the loss to mask.
        wanted = replace(job, inputs=tuple(map(_keeping_nan, slots[count:])), missing="propagate")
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
                given, wanted = (_packed(x, tensors_of(batch, x, memory)[0]) for x, memory in pairs)
            targets = zip(wanted, self._packers[1].job.inputs, strict=True)
            inner = (y[inner_cells(batch.windows)] if slot.spatial else y for y, slot in targets)
            yield [x.cpu() for x in (*given, *inner)]


def _keeping_nan(slot: Slot) -> Slot:
    """Make a std of 0 infinite, which gives 0 too but leaves NaN as it is."""
    fields = (
        replace(x, scale=(x.scale[0], np.where(x.scale[1], x.scale[1], np.inf))) if x.scale else x
        for x in slot.fields
    )
    return replace(slot, fields=tuple(fields))


def _packed(packer: Packer, data: Rows) -> Rows:
    """Pack, and refuse NaN or infinity that a function makes of a sample that had none."""
    tensors = packer.pack(data)
    for slot, y in zip(packer.job.inputs, tensors, strict=True):
        if (names := [x.name for x in slot.fields if x.function]) and not y.isfinite().all():
            whole = torch.stack([x.isfinite().reshape(len(x), -1).all(1) for x in data]).all(0)
            if not y[whole].isfinite().all():
                raise ValueError(
                    f"The function of {' or '.join(map(repr, names))} gives NaN or infinity on "
                    "finite data, as the log of 0 does."
                )
    return tensors
