"""A job on one chunk. Eager calls, Dask tasks and coupled models all come through here."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ftorch_dask._formats.archive import Archive
from ftorch_dask._kernel import sizing
from ftorch_dask._kernel.chunk import Chunk, Place
from ftorch_dask._kernel.columns import columns
from ftorch_dask._kernel.engines import Batch, Shared, Tally, run_in_place
from ftorch_dask._kernel.passes import passes_of
from ftorch_dask._kernel.streams import run_on_streams
from ftorch_dask._kernel.sweeps import can_sweep, run_in_sweeps
from ftorch_dask._kernel.tiles import tiles
from ftorch_dask._model import cache
from ftorch_dask._model.calling import without_gradients
from ftorch_dask._runtime.allocator import keep_batch_memory
from ftorch_dask._runtime.precision import arithmetic
from ftorch_dask._runtime.threads import torch_threads
from ftorch_dask._step.forward import Forward, ModelError
from ftorch_dask._step.gradients import Gradient
from ftorch_dask._step.job import Job
from ftorch_dask._trials import dummy
from ftorch_dask._trials.mixing import require_independent

Engine = Callable[[Iterator[Any]], Tally]


@dataclass(frozen=True)
class Outcome:
    """One array for each of `job.results`, the work that it took, and which path ran."""

    results: list[Any]
    tally: Tally
    path: str | None = None


def run(
    job: Job,
    archive: Archive,
    arrays: Sequence[Any],
    place: Place,
    device: torch.device,
    threads: int,
) -> Outcome:
    """Compute the results at `place` from `arrays`, one for each of `job.sources`."""
    chunk, tally = Chunk(job, arrays, place), Tally()
    if job.missing == "raise":
        chunk.refuse_nan()
    if not chunk.count:
        return Outcome(chunk.results(), tally)
    keep_batch_memory()
    # A column model gets threads of our own, a batch each: torch's would change its bits.
    with _modes(job, device, threads if job.halos else 1):
        with tally.timing("load"):
            model = cache.load(archive, device)
            # The plan did this too, unless the spec declares its outputs.
            require_independent(job, model, dummy.windows(job, 8, whole=False))
            kind = Gradient if job.derivative else Forward
            step = kind(job, model, _home(chunk, device), chunk)
        while not _attempt(chunk, step, 1 if job.halos else threads, tally):
            chunk = Chunk(job, arrays, place)
    model.check_state()
    tally.samples = chunk.count
    return Outcome(chunk.results(), tally, str(step.runner))


def size_for(step: Forward, place: Place, halvings: int = 0) -> sizing.Sizing:
    how = {"swept": can_sweep(step), "banded": step.runner.banded}
    return sizing.size(step.job, step.model, place, halvings, **how)


@contextmanager
def _modes(job: Job, device: torch.device, threads: int) -> Iterator[None]:
    with torch_threads(threads), without_gradients(), arithmetic(job.options.precision, device):
        yield


def _home(chunk: Chunk, device: torch.device) -> torch.device:
    """Where batches are packed and scaled. Other accelerators than CUDA's may lack float64."""
    if chunk.xp is not np:
        return torch.from_dlpack(chunk.xp.empty(1)).device
    return device if device.type == "cuda" else torch.device("cpu")


def _attempt(chunk: Chunk, step: Forward, threads: int, tally: Tally) -> bool:
    """Fill the chunk's results. False if memory ran out and smaller batches are worth a try."""
    job, model = step.job, step.model
    key = (*(slot.shape for slot in job.reads + job.writes), job.options)
    halvings = model.halvings.get(key, 0)
    size = size_for(step, chunk.place, halvings)
    try:
        tally.add(_drive(chunk, step, size, threads))
    except (RuntimeError, MemoryError) as error:
        smaller = size_for(step, chunk.place, halvings + 1)
        if not _out_of_memory(error) or smaller == size:
            raise
        model.halvings[key] = max(model.halvings.get(key, 0), halvings + 1)
        return False
    return True


def _out_of_memory(error: BaseException) -> bool:
    cause = error.__cause__ if isinstance(error, ModelError) else error
    # TorchScript reports it as a plain RuntimeError, after a listing of the model's source.
    text = str(cause).rpartition("<--- HERE")[2]
    said = re.search(r"out of memory|can't allocate memory|ALLOC_FAILED", text)
    return isinstance(cause, torch.OutOfMemoryError | MemoryError) or bool(said)


def _drive(chunk: Chunk, step: Forward, size: sizing.Sizing, threads: int) -> Tally:
    job, device = step.job, step.model.device
    threads = min(threads, chunk.count // size.rows) if device.type == "cpu" else 1
    engine, size = _engine(chunk, step, size, threads)
    viewable = [index for index in range(len(job.inputs)) if not step.why_copied(index)]
    batches: Iterator[Batch] = tiles(chunk, size) if job.halos else columns(chunk, size, viewable)
    return _in_parallel(Shared(batches), engine, step, threads) if threads > 1 else engine(batches)


def _engine(
    chunk: Chunk, step: Forward, size: sizing.Sizing, threads: int
) -> tuple[Engine, sizing.Sizing]:
    """What moves batches through the step, and the batches that it takes."""
    if chunk.xp is np and step.model.device.type == "cuda":
        return partial(run_on_streams, step=step), size
    worth_a_loop = chunk.xp is np and chunk.count >= 2 * size.rows and can_sweep(step)
    if worth_a_loop and (passes := passes_of(step, size.rows)):
        engine = partial(run_in_sweeps, step=step, passes=passes, rows=size.rows)
        return engine, sizing.in_sweeps(step.job, size, chunk.count, threads)
    return partial(run_in_place, step=step, xp=chunk.xp), size


def _in_parallel(batches: Shared, engine: Engine, step: Forward, threads: int) -> Tally:
    def lane() -> Tally:
        try:
            with _modes(step.job, step.model.device, 1):
                return engine(batches)
        finally:
            batches.abandon()

    with ThreadPoolExecutor(threads - 1, "ftorch") as pool:
        others = [pool.submit(lane) for _ in range(threads - 1)]
        tally = lane()
        for other in others:
            tally.add(other.result())
    return tally
