"""Host chunks through a GPU, with copies and compute overlapped.

Each task thread has two lanes, each a stream with its own pinned buffers. While the GPU works on
one lane's batch, the thread empties and refills the other. No memory passes between streams.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ftorch_dask._kernel.engines import Batch, Scratch, Tally, drawing, stage
from ftorch_dask._spec.dtypes import numpy_dtype
from ftorch_dask._step.forward import Forward
from ftorch_dask._step.job import Job


class _Pinned(Scratch):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._pin = device.type == "cuda"

    def _allocate(self, size: int) -> np.ndarray:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._pin).numpy()


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.Stream(device)
        self._pinned = _Pinned(device)
        self._pending: tuple[Batch, list[np.ndarray]] | None = None

    def start(self, batch: Batch, step: Forward, tally: Tally) -> None:
        job = step.job
        with tally.timing("transfer"):
            indices = range(len(job.reads))
            staged = [torch.from_numpy(stage(batch, i, step, self._pinned)) for i in indices]
        tally.copies += len(job.inputs)
        with tally.timing("forward"), self.stream:
            data = [x.to(self.device, non_blocking=True).contiguous() for x in staged]
            with drawing(batch):
                results = step(data, batch.windows)
            self._pending = batch, [self._fetch(job, i, y) for i, y in enumerate(results)]

    def finish(self, tally: Tally) -> None:
        if self._pending is None:
            return
        (batch, results), self._pending = self._pending, None
        with tally.timing("forward"):
            self.stream.synchronize()
        with tally.timing("transfer"):
            for field, values in zip(batch.chunk.job.writes, results, strict=True):
                batch.write(field, values)

    def abandon(self) -> None:
        """Wait for the GPU to let go of the buffers, before they are reused or freed."""
        self._pending = None
        self.stream.synchronize()

    def _fetch(self, job: Job, index: int, result: torch.Tensor) -> np.ndarray:
        layout = job.by_sample(job.writes[index], job.results)
        buffer = self._pinned.batch(~index, tuple(result.shape), numpy_dtype(result.dtype), layout)
        target = torch.from_numpy(buffer)
        # With equal strides on both sides, the transfer is one asynchronous memcpy.
        alike = torch.empty_like(target, device=self.device).copy_(result)
        target.copy_(alike, non_blocking=True)
        return buffer


_THREAD = threading.local()


def run_on_streams(batches: Iterable[Batch], step: Forward) -> Tally:
    """Run host batches on the model's device, two at a time."""
    tally, device = Tally(), step.model.device
    with _entered(device), _lanes(device) as lanes:
        for batch, lane in zip(batches, itertools.cycle(lanes)):
            lane.finish(tally)
            lane.start(batch, step, tally)
        for lane in lanes:
            lane.finish(tally)
    return tally


@contextmanager
def _entered(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    # Leaving a stream goes back to the current device, which would give each worker a context on
    # GPU 0 as well as on its own.
    with torch.cuda.device(device):
        torch.cuda.current_stream(device).synchronize()  # weights and scales went up on this one
        yield


@contextmanager
def _lanes(device: torch.device) -> Iterator[tuple[_Lane, _Lane]]:
    """This thread's lanes. A failure drops them, and so the buffers of a batch that was too big."""
    kept = vars(_THREAD).setdefault("lanes", {})
    lanes = kept.pop(device, None) or (_Lane(device), _Lane(device))
    try:
        yield lanes
    except BaseException:
        for lane in lanes:
            lane.abandon()
        raise
    kept[device] = lanes
