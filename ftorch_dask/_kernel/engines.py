"""Moving batches through a step, on the host or through a GPU."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ftorch_dask._kernel.columns import Columns
from ftorch_dask._kernel.tiles import Tile
from ftorch_dask._model.calling import ALIGNMENT
from ftorch_dask._step.forward import Forward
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
        if self._xp is not np:
            return self._xp.empty(size, "uint8")
        spare = np.empty(size + ALIGNMENT, "uint8")
        return spare[-spare.ctypes.data % ALIGNMENT :]


def batch_shape(batch: Batch, index: int) -> tuple[int, ...]:
    slot = batch.chunk.job.reads[index]
    return (batch.rows, *slot.shape, *(window.size for window in batch.windows))


def stage(batch: Batch, index: int, buffer: Any, tally: Tally) -> Any:
    """Copy one tensor's data into `buffer`. Padding repeats a sample that is real."""
    batch.read(batch.chunk.job.reads[index], buffer)
    if (count := len(batch.samples)) < batch.rows:
        buffer[count:] = buffer[count - 1 : count].copy()
    tally.copies += 1
    return buffer


def run_in_place(batches: Iterable[Batch], step: Forward, xp: Any) -> Tally:
    """Run where the chunk lives: NumPy's on the host, CuPy's on its GPU."""
    tally, scratch, by_sample = Tally(), Scratch(xp), not step.runner.by_feature
    for batch in batches:
        with tally.timing("transfer"):
            data = []
            for index, dtype in enumerate(step.dtypes):
                if (array := batch.view(index)) is None:
                    buffer = scratch.batch(index, batch_shape(batch, index), dtype, by_sample)
                    array = stage(batch, index, buffer, tally)
                data.append(view(array))
        with tally.timing("forward"):
            results = step(data, batch.windows)
        with tally.timing("transfer"):
            for slot, result in zip(step.job.writes, results, strict=True):
                batch.write(
                    slot, result.numpy(force=True) if xp is np else xp.from_dlpack(result.detach())
                )
    return tally


class Shared:
    """Batches for several threads to take from, until they run out or one thread gives up."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches, self._lock = batches, threading.Lock()

    def __iter__(self) -> Shared:
        return self

    def __next__(self) -> Batch:
        with self._lock:
            return next(self._batches)

    def abandon(self) -> None:
        self._batches = iter(())
