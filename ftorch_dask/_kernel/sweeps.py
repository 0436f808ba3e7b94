"""Moving long batches of columns through a tuned model, a cache-sized pass at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ftorch_dask._base.tensors import view, why_not_viewable
from ftorch_dask._kernel.columns import Columns
from ftorch_dask._kernel.engines import Scratch, Tally, run_in_place
from ftorch_dask._kernel.forward import Forward
from ftorch_dask._kernel.job import Field, Slot
from ftorch_dask._kernel.packing import Packer, Unpacker
from ftorch_dask._kernel.passes import Passes, Read, Write
from ftorch_dask._kernel.samples import Samples
from ftorch_dask._model.calling import steadied

_FLOATS = (np.dtype("float32"), np.dtype("float64"))


def can_sweep(step: Forward) -> bool:
    """Whether the model is tuned, and scaling is all that lies between it and the data."""
    job = step.job
    slots, inputs = job.inputs + job.outputs, range(len(job.inputs))
    return (
        step.runner.tuned
        and not job.halos
        and job.missing != "fill"
        and all(slot.order is None and slot.permute is None for slot in slots)
        and all(packer.dtype.is_floating_point for packer in step.packers)
        and all(result.dtype in _FLOATS for result in job.results)
        # A pass copies its arguments, where the model could otherwise compute on the chunk.
        and (step.runner.by_feature or all(step.why_copied(index) for index in inputs))
    )


def run_in_sweeps(batches: Iterable[Columns], step: Forward, passes: Passes, rows: int) -> Tally:
    """Run on the host. What is not whole passes of `rows` goes the usual way."""
    tally, sweep = Tally(), _Sweep(step, passes, rows)
    for batch in batches:
        if len(batch.samples) % rows or not sweep(batch, tally):
            tally.add(run_in_place(batch.split(rows), step, np))
    return tally


class _Sweep:
    """One thread's buffers, and the scales of each variable."""

    def __init__(self, step: Forward, passes: Passes, rows: int) -> None:
        self._passes, self._rows, self._scratch = passes, rows, Scratch()
        self._by_sample = not step.runner.by_feature
        self._inputs = [(f, each.working) for each in step.packers for f in each.slot.fields]
        self._outputs = [field for slot in step.job.outputs for field in slot.fields]
        self._arguments = [
            steadied(
                torch.empty(rows, *each.slot.shape, dtype=each.dtype, device="cpu"),
                not self._by_sample,
            )
            for each in step.packers
        ]
        self._reads = [
            _read(packer, field, argument)
            for packer, argument in zip(step.packers, self._arguments, strict=True)
            for field in packer.slot.fields
        ]
        self._writes = [
            Write(pick, field.start, field.size, _scale(unpacker, field))
            for unpacker, pick in zip(step.unpackers, passes.picks, strict=True)
            for field in unpacker.slot.fields
        ]

    def __call__(self, batch: Columns, tally: Tally) -> bool:
        """False if the model raised: the usual way can fall back on the saved one, or say why."""
        with tally.timing("transfer"):
            sources = [self._source(batch, i, *each) for i, each in enumerate(self._inputs)]
            results = [batch.chunk.result(field) for field in self._outputs]
            views = [self._view(batch, result) for result in results]
            targets = [
                self._buffer(batch, ~i, field, result.array.dtype) if direct is None else direct
                for i, (field, result, direct) in enumerate(
                    zip(self._outputs, results, views, strict=True)
                )
            ]
        try:
            with tally.timing("forward"):
                self._passes(
                    [view(x) for x in sources],
                    self._reads,
                    self._arguments,
                    self._writes,
                    [view(x) for x in targets],
                )
        except Exception:
            return False
        with tally.timing("transfer"):
            for result, direct, target in zip(results, views, targets, strict=True):
                if direct is None:
                    result.write(batch.samples, target)
        tally.copies += batch.rows // self._rows * (len(self._arguments) - len(batch.viewed))
        return True

    def _source(self, batch: Columns, key: int, field: Field, working: np.dtype) -> np.ndarray:
        source = batch.chunk.source(field)
        if (array := self._view(batch, source)) is None:
            array = self._buffer(batch, key, field, working)
            source.read(batch.samples, array)
        return array

    def _view(self, batch: Columns, samples: Samples) -> np.ndarray | None:
        """A batch where it lies, if torch can work on it there."""
        if not (isinstance(batch.samples, range) and samples.in_one_run(batch.samples)):
            return None
        array = samples.view(batch.samples)
        fits = array.dtype in _FLOATS and not why_not_viewable(array, reading=True)
        return array if fits else None

    def _buffer(self, batch: Columns, key: int, field: Field, dtype: np.dtype) -> np.ndarray:
        return self._scratch.batch(key, (batch.rows, *field.shape), dtype, self._by_sample)


def _read(packer: Packer, field: Field, argument: torch.Tensor) -> Read:
    constant = None if packer.constant is None else _of(packer.slot, packer.constant, field)
    return Read(packer.slot.part(argument, field), _scale(packer, field), constant)


def _scale(each: Packer | Unpacker, field: Field) -> tuple[torch.Tensor, torch.Tensor] | None:
    if each.mean is None or each.std is None:
        return None
    return _of(each.slot, each.mean, field), _of(each.slot, each.std, field)


def _of(slot: Slot, features: torch.Tensor, field: Field) -> Any:
    """With a batch axis, since torch does not promote a tensor's dtype to a 0-d tensor's."""
    return slot.part(features[None], field)
