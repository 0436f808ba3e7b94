"""Moving long batches of columns through a tuned model, a cache-sized pass at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ftorch_dask._kernel.columns import Columns
from ftorch_dask._kernel.engines import Scratch, Tally, run_in_place
from ftorch_dask._kernel.packing import Packer, Unpacker
from ftorch_dask._kernel.passes import Passes, Read, Write
from ftorch_dask._kernel.samples import Samples, Selection
from ftorch_dask._model.calling import steadied
from ftorch_dask._step.forward import Forward
from ftorch_dask._step.job import Field
from ftorch_dask.tensors import view, why_not_viewable

_FLOATS = (np.dtype("float32"), np.dtype("float64"))


def can_sweep(step: Forward) -> bool:
    """Whether the model is tuned, and scaling is all that lies between it and the data."""
    job = step.job
    return (
        step.runner.tuned
        and not job.halos
        and job.missing != "fill"
        and all(slot.order is None and slot.permute is None for slot in job.inputs + job.outputs)
        and all(packer.dtype in (torch.float32, torch.float64) for packer in step.packers)
        and all(result.dtype in _FLOATS for result in job.results)
        and not _computes_on_the_chunk(step)
    )


def _computes_on_the_chunk(step: Forward) -> bool:
    """Whether the model could take its widest input where it lies, which a pass would copy."""
    job = step.job
    index, slot = max(enumerate(job.inputs), key=lambda each: math.prod(each[1].shape))
    return job.by_sample(slot, job.sources) and not (
        step.runner.by_feature or step.why_copied(index)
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
        self._step, self._passes, self._rows, self._scratch = step, passes, rows, Scratch()
        self._arguments = [self._argument(packer) for packer in step.packers]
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
            sources, (targets, buffered) = self._sources(batch), self._targets(batch)
        try:
            with tally.timing("forward"):
                self._passes(sources, self._reads, self._arguments, self._writes, targets)
        except Exception:
            return False
        with tally.timing("transfer"):
            for result, buffer in buffered:
                result.write(batch.samples, buffer)
        tally.copies += batch.rows // self._rows * (len(self._arguments) - len(batch.viewed))
        return True

    def _argument(self, packer: Packer) -> torch.Tensor:
        empty = torch.empty(self._rows, *packer.slot.shape, dtype=packer.dtype, device="cpu")
        return steadied(empty, self._step.runner.by_feature)

    def _sources(self, batch: Columns) -> list[torch.Tensor]:
        sources: list[torch.Tensor] = []
        for packer in self._step.packers:
            for field in packer.slot.fields:
                source = batch.chunk.source(field)
                if (array := _in_place(source, batch.samples)) is None:
                    array = self._buffer(len(sources), batch, field, packer.working)
                    source.read(batch.samples, array)
                sources.append(view(array))
        return sources

    def _targets(self, batch: Columns) -> tuple[list[torch.Tensor], list[tuple[Samples, Any]]]:
        """A tensor for each result, and the buffers of those that are not written in place."""
        targets: list[torch.Tensor] = []
        buffered = []
        for field in (field for slot in self._step.job.outputs for field in slot.fields):
            result = batch.chunk.result(field)
            if (array := _in_place(result, batch.samples)) is None:
                array = self._buffer(~len(targets), batch, field, result.array.dtype)
                buffered.append((result, array))
            targets.append(view(array))
        return targets, buffered

    def _buffer(self, key: int, batch: Columns, field: Field, dtype: np.dtype) -> np.ndarray:
        by_sample = not self._step.runner.by_feature
        return self._scratch.batch(key, (batch.rows, *field.shape), dtype, by_sample)


def _in_place(variable: Samples, samples: Selection) -> np.ndarray | None:
    """The samples where they lie, if torch can work on them there."""
    if not (isinstance(samples, range) and variable.in_one_run(samples)):
        return None
    array = variable.view(samples)
    return array if array.dtype in _FLOATS and not why_not_viewable(array, reading=True) else None


def _read(packer: Packer, field: Field, argument: torch.Tensor) -> Read:
    constant = None if packer.constant is None else packer.slot.part(packer.constant, field)
    return Read(packer.slot.part(argument, field), _scale(packer, field), constant)


def _scale(each: Packer | Unpacker, field: Field) -> tuple[torch.Tensor, torch.Tensor] | None:
    if each.mean is None or each.std is None:
        return None
    return each.slot.part(each.mean, field), each.slot.part(each.std, field)
