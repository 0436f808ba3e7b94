"""Moving batches through a step, where the chunk lives."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from ftorch_dask._backends.fused.columns import Fused, Strided
from ftorch_dask._kernel.chunk import Chunk
from ftorch_dask._kernel.columns import Columns
from ftorch_dask._kernel.tiles import Tile
from ftorch_dask._program.draws import Redraw
from ftorch_dask._step.forward import Forward
from ftorch_dask._step.packer import Packer
from ftorch_dask.tensors import view

Batch = Columns | Tile


@dataclass
class Tally:
    """Work done. `copies` counts input batches that were copied, and the rest are seconds."""

    samples: int = 0
    copies: int = 0
    load: float = 0.0
    transfer: float = 0.0
    forward: float = 0.0

    def add(self, other: Tally) -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        setattr(self, name, getattr(self, name) + time.perf_counter() - start)


class Scratch:
    """Buffers that are reused from batch to batch."""

    def __init__(self, xp: Any = np) -> None:
        self._xp = xp
        self._buffers: dict[Any, Any] = {}

    def get(self, key: Any, shape: Sequence[int], dtype: np.dtype) -> Any:
        size = math.prod(shape) * dtype.itemsize
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers[key] = self._allocate(size)
        return self._buffers[key][:size].view(dtype).reshape(shape)

    def batch(self, key: Any, shape: tuple[int, ...], dtype: np.dtype, by_sample: bool) -> Any:
        """A buffer of `shape`, whose first axis is outermost in memory or else innermost."""
        if by_sample:
            return self.get(key, shape, dtype)
        return self.get(key, (*shape[1:], shape[0]), dtype).transpose(-1, *range(len(shape) - 1))

    def _allocate(self, size: int) -> Any:
        return self._xp.empty(size, "uint8")


def stage(batch: Batch, index: int, step: Packer, scratch: Scratch) -> Any:
    """Copy one variable into a buffer that is laid out as it is. Padding repeats a real sample."""
    job, field = step.job, step.job.reads[index]
    shape = (batch.rows, *field.shape, *field.cells(batch.windows))
    buffer = scratch.batch(index, shape, step.dtypes[index], job.by_sample(field, job.sources))
    batch.read(field, buffer)
    if (count := len(batch.samples)) < batch.rows:
        buffer[count:] = buffer[count - 1 : count].copy()
    return buffer


def tensors_of(
    batch: Batch, step: Packer, scratch: Scratch
) -> tuple[list[torch.Tensor], list[Any]]:
    """Give a tensor of each variable, and the fields of those that had to be copied."""
    data, copied = [], []
    for index, field in enumerate(step.job.reads):
        if (array := batch.view(field)) is None or array.dtype != step.dtypes[index]:
            array = stage(batch, index, step, scratch)
            copied.append(id(field))
        data.append(view(array))
    return data, copied


@contextmanager
def drawing(batch: Batch) -> Iterator[None]:
    """Make a batch's random numbers follow the job's seed, if it has one."""
    with (
        batch.chunk.supply(batch.samples, batch.rows, batch.windows, batch.face) as supply,
        Redraw(supply) if supply else nullcontext(),
    ):
        yield


def run_in_place(batches: Iterable[Batch], step: Forward, xp: Any, packed: list[bool]) -> Tally:
    """Run where the chunk lives: NumPy's on the host, CuPy's on its GPU.

    `packed` says of each argument whether packing copies it.
    """
    tally, scratch = Tally(), Scratch(xp)
    for batch in batches:
        with tally.timing("transfer"):
            data, copied = tensors_of(batch, step, scratch)
        staged = (id(slot.fields[0]) in copied for slot in step.job.inputs)
        tally.copies += sum(map(max, packed, staged))
        with tally.timing("forward"), drawing(batch):
            results = step(data, batch.windows)
        with tally.timing("transfer"):
            for field, y in zip(step.job.writes, results, strict=True):
                batch.write(field, y.numpy(force=True) if xp is np else xp.from_dlpack(y.detach()))
    return tally


class FusedEngine:
    """Runs from a chunk straight into its results. Only data of an odd dtype is staged."""

    def __init__(self, chunk: Chunk, step: Forward, fused: Fused, copies: int) -> None:
        self._chunk, self._step, self._fused, self._copies = chunk, step, fused, copies
        job = step.job
        given = [x.array.dtype for x in map(chunk.source, job.reads)]
        self._staged = [i for i, dtype in enumerate(step.dtypes) if given[i] != dtype]
        # Whether every batch has the same arrays, which a rollout then links only once.
        self._steady = not (self._staged or fused.draws or any(x.levels for x in job.reads))
        self._idle: list[Callable[[range], None]] = []

    def __call__(self, batches: Iterable[range]) -> Tally:
        tally = Tally()
        try:
            run = self._idle.pop()
        except IndexError:
            with tally.timing("transfer"):
                run = self._for_one_thread()
        for samples in batches:
            with tally.timing("forward"):
                run(samples)
            tally.copies += self._copies
        self._idle += [run] * self._steady
        return tally

    def _for_one_thread(self) -> Callable[[range], None]:
        chunk, step, fused, job = self._chunk, self._step, self._fused, self._step.job
        given = [Strided(x.array, x.axes) for x in map(chunk.source, job.reads)]
        targets = [Strided(x.array, x.axes) for x in map(chunk.result, job.writes)]
        scratch, memory, skip = Scratch(), fused.scratch(), job.missing == "skip"

        def run(samples: range) -> None:
            batch, sources = Columns(chunk, samples, len(samples)), list(given)
            for index in self._staged:
                sources[index] = Strided(stage(batch, index, step, scratch), 1, samples.start)
            with chunk.supply(samples, len(samples)) as supply:
                fused.run(sources, targets, samples, memory, skip, supply)

        return fused.bound(given, targets, memory, skip) if self._steady else run


class Shared:
    """Batches for several threads to take from, until they run out or one thread gives up."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches, self._lock = batches, threading.Lock()

    def __iter__(self) -> Shared:
        return self

    def __next__(self) -> Any:
        with self._lock:
            return next(self._batches)

    def abandon(self) -> None:
        self._batches = iter(())
