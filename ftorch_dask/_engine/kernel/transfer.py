"""Moving batches through the model: where the chunk lies, in the fused kernel, or on a GPU.

Each GPU has a few lanes, which all of a process's tasks share. A lane is a thread with its own
stream and pinned buffers, and takes one batch at a time from the chunk to the result. So even one
task keeps several batches in flight, and more tasks take no more pinned memory, nor more of the
workspaces that cuBLAS keeps for each thread and stream. No memory passes between streams.
"""

import collections
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from ftorch_dask._engine.job import Job
from ftorch_dask._engine.kernel.batches import Columns, Tile
from ftorch_dask._engine.kernel.chunk import Chunk, view
from ftorch_dask._engine.passes import ForwardPass, Packer
from ftorch_dask._models.backends.fused.columns import Fused, Strided
from ftorch_dask._models.dispatch import Redraw
from ftorch_dask._spec.dtypes import numpy_dtype

Batch = Columns | Tile
_Modes = Callable[[], AbstractContextManager[None]]
LANES = 4  # for each GPU
_THREAD, _STARTING = threading.local(), threading.Lock()


@dataclass
class Tally:
    """Work done: `samples`, the input batches that were `copies`, and seconds in each activity."""

    samples: int = 0
    copies: int = 0
    load: float = 0.0
    transfer: float = 0.0
    forward: float = 0.0

    def add(self, other: Self) -> None:
        for name, amount in vars(other).items():
            setattr(self, name, getattr(self, name) + amount)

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

    def get(self, key: Any, shape: tuple[int, ...], dtype: np.dtype, by_sample: bool) -> Any:
        """Give a buffer whose first axis is outermost in memory if `by_sample`, else innermost."""
        size = math.prod(shape) * dtype.itemsize
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers[key] = self._allocate(size)
        flat = self._buffers[key][:size].view(dtype)
        if by_sample:
            return flat.reshape(shape)
        return flat.reshape((*shape[1:], shape[0])).transpose(-1, *range(len(shape) - 1))

    def _allocate(self, size: int) -> Any:
        return self._xp.empty(size, "uint8")


def _stage(batch: Batch, index: int, job: Job, dtype: np.dtype, scratch: Scratch) -> Any:
    """Copy one variable into a buffer that is laid out as it is. Padding repeats a real sample."""
    variable = job.reads[index]
    shape = (batch.rows, *variable.shape, *variable.cells(batch.windows))
    buffer = scratch.get(index, shape, dtype, job.stored_by_sample(variable))
    batch.read(variable, buffer)
    if (count := len(batch.samples)) < batch.rows:
        buffer[count:] = buffer[count - 1 : count].copy()
    return buffer


def tensors_of(
    batch: Batch, forward: Packer, scratch: Scratch
) -> tuple[list[torch.Tensor], list[Any]]:
    """Give a tensor of each variable, and the identities of those that had to be copied."""
    data, copied = [], []
    for index, variable in enumerate(forward.job.reads):
        if (array := batch.view(variable)) is None or array.dtype != forward.dtypes[index]:
            array = _stage(batch, index, forward.job, forward.dtypes[index], scratch)
            copied.append(id(variable))
        data.append(view(array))
    return data, copied


@contextmanager
def _seeded_draws(batch: Batch) -> Iterator[None]:
    """Make a batch's random numbers follow the job's seed, if it has one."""
    numbers = batch.chunk.supply(batch.samples, batch.rows, batch.windows, batch.face)
    with numbers as supply, Redraw(supply) if supply else nullcontext():
        yield


def run_in_place(
    batches: Iterable[Batch], forward: ForwardPass, xp: Any, packed: list[bool]
) -> Tally:
    """Run where the chunk lives: NumPy's on the host, CuPy's on its GPU.

    `packed` says of each argument whether packing copies it.
    """
    tally, scratch = Tally(), Scratch(xp)
    for batch in batches:
        with tally.timing("transfer"):
            data, copied = tensors_of(batch, forward, scratch)
        staged = (id(layout.variables[0]) in copied for layout in forward.job.inputs)
        tally.copies += sum(map(max, packed, staged))
        with tally.timing("forward"), _seeded_draws(batch):
            results = forward(data, batch.windows)
        with tally.timing("transfer"):
            for variable, y in zip(forward.job.results, results, strict=True):
                values = y.numpy(force=True) if xp is np else xp.from_dlpack(y.detach())
                batch.write(variable, values)
    return tally


class FusedRunner:
    """Runs the fused kernel from a chunk into its results, copying only data of another dtype.

    A batch of the first member's samples stands for those of so many `members`. They read the same
    data, and so share the steps that depend on no draw.
    """

    def __init__(self, chunk: Chunk, forward: ForwardPass, fused: Fused, copies: int) -> None:
        self._chunk, self._forward, self._fused, self._copies = chunk, forward, fused, copies
        job = forward.job
        given = enumerate(map(chunk.source, job.reads))
        self._staged = [i for i, x in given if x.array.dtype != fused.dtypes[i]]
        self._cast = [i for i, x in enumerate(job.results) if x.dtype != fused.written[i][1]]
        # Whether every batch has the same arrays, so that a rollout can bind them only once.
        copied = self._staged or self._cast or any(x.levels for x in job.reads)
        self._steady = not (copied or fused.draws or fused.flags)
        self._idle: list[Callable[[range], None]] = []
        alike = [x.name for x in job.members if not any(x.name in y.dims for y in job.reads)]
        sharing = alike and fused.halves and job.missing != "skip"
        self.members = len(chunk.place[alike[0]]) if sharing else 1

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
        chunk, fused, job = self._chunk, self._fused, self._forward.job
        given = []
        for x, read in zip(map(chunk.source, job.reads), job.reads, strict=True):
            shape = (*x.array.shape[: x.axes], *read.shape)  # a cotangent may lack its core dims
            given.append(Strided(np.broadcast_to(x.array, shape), x.axes))
        results = ((chunk.result(x), x.blank == 0) for x in job.results)
        targets = [Strided(x.array, x.axes, 0, zero) for x, zero in results]
        shared, own = fused.halves if fused.halves and self.members > 1 else (None, fused)
        scratch, skip = Scratch(), job.missing == "skip"
        memory = max((x.scratch() for x in (shared, own) if x), key=len)

        def run(samples: range) -> None:
            batch, sources = Columns(chunk, samples, len(samples)), list(given)
            for index in self._staged:
                staged = _stage(batch, index, job, fused.dtypes[index], scratch)
                sources[index] = Strided(staged, 1, samples.start)
            if shared:
                shapes = (((len(samples), n), dtype) for n, dtype in shared.written)
                between = [scratch.get(~i, *x, by_sample=False) for i, x in enumerate(shapes)]
                shared.run(
                    sources, [Strided(x, 1, samples.start) for x in between], samples, memory
                )
            for first in range(samples.start, chunk.count, chunk.count // self.members):
                sources = [Strided(x, 1, first) for x in between] if shared else sources
                member = range(first, first + len(samples))
                for i in self._cast:  # integers and booleans, which the kernel holds as floats
                    shape = len(member), *job.results[i].whole_shape
                    targets[i] = Strided(
                        np.empty(shape, fused.written[i][1]), 1, first, targets[i].zero
                    )
                with chunk.supply(member, len(member)) as supply:
                    own.run(sources, targets, member, memory, skip, supply)
                for i in self._cast:
                    chunk.result(job.results[i]).write(member, targets[i].array)

        return fused.bound(given, targets, memory, skip) if self._steady else run


class _Pinned(Scratch):
    """Buffers in page-locked memory, which a GPU copies while the host goes on."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._pin = device.type == "cuda"

    def _allocate(self, size: int) -> np.ndarray:
        # Torch knows a block by its first byte, and on freeing it records an event on each stream
        # that copied it. After a GPU fault that aborts the process. A lane waits for its own.
        return torch.empty(64 + size, dtype=torch.uint8, pin_memory=self._pin).numpy()[64:]


class _Lane:
    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":  # or leaving a stream would make a context on GPU 0 as well
            torch.cuda.set_device(device)
        self.device, self.stream, self._pinned = device, torch.Stream(device), _Pinned(device)

    def run(
        self, batch: Batch, forward: ForwardPass, adding: AbstractContextManager[object]
    ) -> Tally:
        job, tally = forward.job, Tally(copies=len(forward.job.inputs))
        try:
            with tally.timing("transfer"):
                staged = [
                    _stage(batch, i, job, x, self._pinned) for i, x in enumerate(forward.dtypes)
                ]
            with tally.timing("forward"):
                results = self._on_stream(staged, batch, forward)
        except BaseException:
            self._pinned = _Pinned(self.device)  # they may be those of a batch that was too big
            raise
        with tally.timing("transfer"), adding:
            for variable, values in zip(job.results, results, strict=True):
                batch.write(variable, values)
        return tally

    def _on_stream(
        self, staged: list[np.ndarray], batch: Batch, forward: ForwardPass
    ) -> list[np.ndarray]:
        try:
            with self.stream, _seeded_draws(batch):
                moved = (torch.from_numpy(x).to(self.device, non_blocking=True) for x in staged)
                results = forward([x.contiguous() for x in moved], batch.windows)
                return [self._fetch(forward.job, i, y) for i, y in enumerate(results)]
        finally:
            self.stream.synchronize()  # after a failure too, before the buffers are freed

    def _fetch(self, job: Job, index: int, result: torch.Tensor) -> np.ndarray:
        by_sample, dtype = job.stored_by_sample(job.results[index]), numpy_dtype(result.dtype)
        buffer = self._pinned.get(~index, tuple(result.shape), dtype, by_sample)
        target = torch.from_numpy(buffer)
        # With equal strides on both sides, the transfer is one asynchronous memcpy.
        alike = torch.empty_like(target, device=self.device).copy_(result)
        target.copy_(alike, non_blocking=True)
        return buffer


@functools.cache
def _pool(device: torch.device, process: int) -> ThreadPoolExecutor:
    """Give a device's lanes. A forked `process` needs its own: it inherits no threads."""
    return ThreadPoolExecutor(LANES, f"ftorch-{device}")


def run_on_streams(batches: Iterable[Batch], forward: ForwardPass, modes: _Modes) -> Tally:
    """Run host batches on the model's device. A lane enters the caller's `modes` too."""
    tally, device, in_flight = Tally(), forward.model.device, collections.deque[Future[Tally]]()
    adding = threading.Lock() if forward.job.adds_overlaps else nullcontext()
    with _STARTING:
        pool = _pool(device, os.getpid())
    forward.prepare()
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # weights and scales went up on this one

    def run(batch: Batch) -> Tally:
        _THREAD.lane = getattr(_THREAD, "lane", None) or _Lane(device)
        with modes():
            return _THREAD.lane.run(batch, forward, adding)

    try:
        for batch in batches:
            in_flight.append(pool.submit(run, batch))
            if len(in_flight) > 2 * LANES:  # so that other tasks get their turns
                tally.add(in_flight.popleft().result())
        while in_flight:
            tally.add(in_flight.popleft().result())
    finally:
        wait([future for future in in_flight if not future.cancel()])
        in_flight.clear()  # or an error's traceback would keep other failed batches on the device
    return tally
