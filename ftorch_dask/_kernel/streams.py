"""Host chunks through a GPU, with copies and compute overlapped.

Each device has a few lanes, which all of a process's tasks share. A lane is a thread with its own
stream and pinned buffers, and takes one batch at a time from the chunk to the result. So even one
task keeps several batches in flight, and more tasks take no more pinned memory, nor more of the
workspaces that cuBLAS keeps for each thread and stream. No memory passes between streams.
"""

from __future__ import annotations

import collections
import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from ftorch_dask._kernel.engines import Batch, Scratch, Tally, drawing, stage
from ftorch_dask._spec.dtypes import numpy_dtype
from ftorch_dask._step.forward import Forward
from ftorch_dask._step.job import Job

LANES = 4
Modes = Callable[[], AbstractContextManager[None]]


class _Pinned(Scratch):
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

    def run(self, batch: Batch, step: Forward, adding: AbstractContextManager[object]) -> Tally:
        job, tally = step.job, Tally(copies=len(step.job.inputs))
        try:
            with tally.timing("transfer"):
                staged = [stage(batch, i, step, self._pinned) for i in range(len(job.reads))]
            with tally.timing("forward"):
                results = self._computed(staged, batch, step)
        except BaseException:
            self._pinned = _Pinned(self.device)  # they may be those of a batch that was too big
            raise
        with tally.timing("transfer"), adding:
            for field, values in zip(job.writes, results, strict=True):
                batch.write(field, values)
        return tally

    def _computed(self, staged: list[np.ndarray], batch: Batch, step: Forward) -> list[np.ndarray]:
        try:
            with self.stream, drawing(batch):
                moved = (torch.from_numpy(x).to(self.device, non_blocking=True) for x in staged)
                results = step([x.contiguous() for x in moved], batch.windows)
                return [self._fetch(step.job, i, y) for i, y in enumerate(results)]
        finally:
            self.stream.synchronize()  # after a failure too, before the buffers are freed

    def _fetch(self, job: Job, index: int, result: torch.Tensor) -> np.ndarray:
        layout = job.by_sample(job.writes[index], job.results)
        buffer = self._pinned.batch(~index, tuple(result.shape), numpy_dtype(result.dtype), layout)
        target = torch.from_numpy(buffer)
        # With equal strides on both sides, the transfer is one asynchronous memcpy.
        alike = torch.empty_like(target, device=self.device).copy_(result)
        target.copy_(alike, non_blocking=True)
        return buffer


_THREAD, _STARTING = threading.local(), threading.Lock()


@functools.cache
def _pool(device: torch.device, process: int) -> ThreadPoolExecutor:
    """A forked `process` has none of its parent's threads."""
    return ThreadPoolExecutor(LANES, f"ftorch-{device}")


def run_on_streams(batches: Iterable[Batch], step: Forward, modes: Modes) -> Tally:
    """Run host batches on the model's device. A lane enters the caller's `modes` too."""
    tally, device, flying = Tally(), step.model.device, collections.deque[Future[Tally]]()
    adding = threading.Lock() if step.job.spreads else nullcontext()
    with _STARTING:
        pool = _pool(device, os.getpid())
    step.prepare()
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # weights and scales went up on this one

    def run(batch: Batch) -> Tally:
        _THREAD.lane = getattr(_THREAD, "lane", None) or _Lane(device)
        with modes():
            return _THREAD.lane.run(batch, step, adding)

    try:
        for batch in batches:
            flying.append(pool.submit(run, batch))
            if len(flying) > 2 * LANES:  # so that other tasks get their turns
                tally.add(flying.popleft().result())
        while flying:
            tally.add(flying.popleft().result())
    finally:
        wait([future for future in flying if not future.cancel()])
        flying.clear()  # or an error's traceback would keep other failed batches on the device
    return tally
