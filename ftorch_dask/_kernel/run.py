"""A job on one chunk. Eager calls, Dask tasks and coupled models all come through here."""

from __future__ import annotations

import math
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
from ftorch_dask._kernel import real_rows, sizing
from ftorch_dask._kernel.chunk import Chunk, Place
from ftorch_dask._kernel.columns import columns, cuts
from ftorch_dask._kernel.engines import Shared, Tally, run_fused, run_in_place
from ftorch_dask._kernel.streams import run_on_streams
from ftorch_dask._kernel.tiles import tiles
from ftorch_dask._model import cache
from ftorch_dask._model.calling import without_gradients
from ftorch_dask._runtime.allocator import keep_batch_memory
from ftorch_dask._runtime.precision import arithmetic
from ftorch_dask._runtime.threads import torch_threads
from ftorch_dask._step.forward import Forward, ModelError
from ftorch_dask._step.gradients import Gradient
from ftorch_dask._step.job import Job
from ftorch_dask._trials.path import Path, path_for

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
    with _modes(job, device):
        with tally.timing("load"):
            model = cache.load(archive, device)
            path = path_for(job, model)
            path.tune()
            kind = Gradient if job.derivative else Forward
            step = kind(job, model, _home(chunk, device), chunk, path.call)
            real_rows.verify(chunk, path, step)
        # Each chunk starts at full size again, since memory that ran out once may be free now.
        halvings = 0
        while not _attempt(chunk, step, path, threads, halvings, tally):
            chunk, halvings = Chunk(job, arrays, place), halvings + 1
    if not path.fused:
        model.check_state()
    tally.samples = chunk.count
    return Outcome(chunk.results(), tally, str(path))


def why_packed(step: Forward, path: Path, index: int) -> str | None:
    """Say why an argument cannot reach the model as a view of any chunk, if it cannot."""
    job, slot, dtype = step.job, step.job.inputs[index], step.model_dtypes[index]
    source = job.sources[slot.reads[0].array]
    reasons = {
        f"the model runs on {step.model.device}": step.model.device.type != "cpu",
        "it is packed from several variables": len(slot.fields) > 1 or slot.kind == "stack",
        "it is derived or transformed": slot.fields[0].function,
        "it is scaled or converted": slot.scaled,
        "it is reordered to match coords": slot.fields[0].orders,
        f"it is {source.dtype}, and the model takes {dtype}": str(dtype) != f"torch.{source.dtype}",
        "it is padded into tiles": job.halos,
        f"missing={job.missing!r} takes out its NaN": job.missing in ("skip", "fill"),
        "the model may write to it": path.inspection.may_write_input,
        "the model needs contiguous memory": path.inspection.needs_contiguous,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@contextmanager
def _modes(job: Job, device: torch.device) -> Iterator[None]:
    with without_gradients(), arithmetic(job.options.precision, device):
        yield


def _home(chunk: Chunk, device: torch.device) -> torch.device:
    """Where batches are packed and scaled. Other accelerators than CUDA's may lack float64."""
    if chunk.xp is not np:
        return torch.from_dlpack(chunk.xp.empty(1)).device
    return device if device.type == "cuda" else torch.device("cpu")


def _attempt(
    chunk: Chunk, step: Forward, path: Path, threads: int, halvings: int, tally: Tally
) -> bool:
    """Fill the chunk's results. False if memory ran out and smaller batches are worth a try."""
    job, model = step.job, step.model
    size = sizing.size(job, model, path, chunk.place, halvings)
    try:
        tally.add(_drive(chunk, step, path, size, threads))
    except (RuntimeError, MemoryError) as error:
        smaller = sizing.size(job, model, path, chunk.place, halvings + 1)
        if not _out_of_memory(error) or smaller == size:
            raise
        return False
    return True


def _out_of_memory(error: BaseException) -> bool:
    cause = error.__cause__ if isinstance(error, ModelError) else error
    # TorchScript reports it as a plain RuntimeError, after a listing of the model's source.
    text = str(cause).rpartition("<--- HERE")[2]
    said = re.search(r"out of memory|can't allocate memory|ALLOC_FAILED", text)
    return isinstance(cause, torch.OutOfMemoryError | MemoryError) or bool(said)


def _drive(chunk: Chunk, step: Forward, path: Path, size: sizing.Sizing, threads: int) -> Tally:
    job, device, rows = step.job, step.model.device, size.rows
    packed = [bool(why_packed(step, path, index)) for index in range(len(job.inputs))]
    batches: Iterator[Any]
    if (fused := path.fused) and chunk.xp is np:
        share = math.ceil(chunk.count / threads / 4) if threads > 1 else chunk.count
        rows = job.options.batch_size or fused.batch(share)
        batches = cuts(range(chunk.count), rows)
        engine: Engine = partial(run_fused, chunk=chunk, step=step, fused=fused, copies=sum(packed))
    else:
        chunk.clear()
        lone = [slot.fields[0] for slot, copy in zip(job.inputs, packed, strict=True) if not copy]
        batches = tiles(chunk, size) if job.halos else columns(chunk, size, lone)
        move: Engine = partial(run_in_place, step=step, xp=chunk.xp, packed=packed)
        if chunk.xp is np and device.type == "cuda":
            move = partial(run_on_streams, step=step)
        # Tiles share torch's threads. Columns get threads of our own, a batch each.
        engine = torch_threads(threads if job.halos else 1)(move)
    threads = min(threads, chunk.count // rows) if device.type == "cpu" and not job.halos else 1
    return _in_parallel(Shared(batches), engine, step, threads) if threads > 1 else engine(batches)


def _in_parallel(batches: Shared, engine: Engine, step: Forward, threads: int) -> Tally:
    def lane() -> Tally:
        try:
            with _modes(step.job, step.model.device):
                return engine(batches)
        finally:
            batches.abandon()

    with ThreadPoolExecutor(threads - 1, "ftorch") as pool:
        others = [pool.submit(lane) for _ in range(threads - 1)]
        tally = lane()
        for other in others:
            tally.add(other.result())
    return tally
