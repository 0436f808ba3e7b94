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
from ftorch_dask._kernel.engines import FusedEngine, Shared, Tally, run_in_place
from ftorch_dask._kernel.streams import run_on_streams
from ftorch_dask._kernel.tiles import tiles
from ftorch_dask._model import cache
from ftorch_dask._model.calling import without_gradients
from ftorch_dask._runtime.allocator import keep_batch_memory
from ftorch_dask._runtime.devices import out_of_memory
from ftorch_dask._runtime.precision import arithmetic
from ftorch_dask._runtime.threads import torch_threads
from ftorch_dask._step.forward import Forward, ModelError
from ftorch_dask._step.gradients import Gradient
from ftorch_dask._step.job import Job
from ftorch_dask._trials.dummy import CPU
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
    runner = Runner(job, archive, arrays, place, device, threads)
    with modes(job, device):
        runner.run()
    return runner.finish(runner.chunk.results())


class Runner:
    """Fills a chunk's results, under `modes`. A rollout changes its arrays, and runs it again."""

    def __init__(
        self,
        job: Job,
        archive: Archive,
        arrays: Sequence[Any],
        place: Place,
        device: torch.device,
        threads: int,
    ) -> None:
        self.chunk, self._tally = Chunk(job, arrays, place), Tally()
        self._archive = archive.with_dropout() if job.keep_dropout else archive
        self._device, self._threads, self._halvings = device, threads, 0
        self._ready: tuple[Forward, Path] | None = None
        self._fused: object = None
        self._drive: Callable[[], Tally] | None = None

    def run(self) -> None:
        chunk, job = self.chunk, self.chunk.job
        if job.missing == "raise":
            chunk.refuse_nan()
        if not chunk.count:
            return
        with self._tally.timing("load"):
            step, path = self._ready = self._ready or self._load()
        with _naming_faults(chunk), step.model.kernels(job.options.precision, bool(job.derivative)):
            with self._tally.timing("load"):
                real_rows.verify(chunk, path, step)
            while not self._attempt(step, path):
                # Each chunk starts at full size again, since memory may be free by then.
                self._halvings, self._drive = self._halvings + 1, None
        self._tally.samples += chunk.count * len(chunk.faces)

    def finish(self, results: list[Any]) -> Outcome:
        if not self._ready:
            return Outcome(results, self._tally)
        step, path = self._ready
        if not path.fused:
            step.model.check_state()
        return Outcome(results, self._tally, str(path))

    def _load(self) -> tuple[Forward, Path]:
        keep_batch_memory()
        chunk, job, model = self.chunk, self.chunk.job, cache.load(self._archive, self._device)
        path = path_for(job, model, None if self._device == CPU else cache.load(self._archive, CPU))
        path.tune()
        chunk.seeded = path.seeded(job)
        kind = Gradient if job.derivative else Forward
        return kind(job, model, _home(chunk, self._device), chunk, path.call), path

    def _attempt(self, step: Forward, path: Path) -> bool:
        """False if memory ran out and smaller batches are worth a try."""
        size = partial(sizing.size, step.job, step.model, path, self.chunk.place)
        if self._drive is None or path.fused is not self._fused:
            self._fused = path.fused
            self._drive = _driver(self.chunk, step, path, size(self._halvings), self._threads)
        try:
            self._tally.add(self._drive())
        except (RuntimeError, MemoryError) as error:
            if _is_full(error) and size(self._halvings + 1) != size(self._halvings):
                return False
            raise
        return True


def _is_full(error: BaseException) -> bool:
    return out_of_memory(error.__cause__ if isinstance(error, ModelError) else error)


@contextmanager
def _naming_faults(chunk: Chunk) -> Iterator[None]:
    """Blame the model for a kernel's fault, which comes out at the next wait for the GPU."""
    try:
        yield
    except RuntimeError as error:
        if not _is_full(error) and (fault := re.search(r"CUDA error: [^\n]*", str(error))):
            raise ModelError(
                f"{chunk.job.name} raised {fault[0].rstrip('.')}, on {chunk} or one beside it. "
                "This process cannot use its GPU again, so restart it. Look for an index out of "
                "range: device='cpu' gives the line."
            ) from error
        raise


def why_packed(step: Forward, path: Path, index: int) -> str | None:
    """Say why an argument cannot reach the model as a view of any chunk, if it cannot."""
    job, slot, dtype = step.job, step.job.inputs[index], step.model_dtypes[index]
    if slot.noise:
        return "it has noise drawn into it"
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
def modes(job: Job, device: torch.device) -> Iterator[None]:
    with without_gradients(), arithmetic(job.options.precision, device):
        yield


def _home(chunk: Chunk, device: torch.device) -> torch.device:
    """Where batches are packed and scaled. Other accelerators than CUDA's may lack float64."""
    if chunk.xp is not np:
        return torch.from_dlpack(chunk.xp.empty(1)).device
    return device if device.type == "cuda" else torch.device("cpu")


def _has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def _driver(
    chunk: Chunk, step: Forward, path: Path, size: sizing.Sizing, threads: int
) -> Callable[[], Tally]:
    """Choose the engine and its batches, and give what runs them all."""
    job, device, rows = step.job, step.model.device, size.rows
    packed = [bool(why_packed(step, path, index)) for index in range(len(job.inputs))]
    batches: Callable[[], Iterator[Any]]
    if fused := path.fused if chunk.xp is np else None:
        share = math.ceil(chunk.count / threads / 4) if threads > 1 else chunk.count
        rows = job.options.batch_size or fused.batch(share)
        batches = partial(cuts, range(chunk.count), rows)
        engine: Engine = FusedEngine(chunk, step, fused, sum(packed))
    else:
        lone = [slot.fields[0] for slot, copy in zip(job.inputs, packed, strict=True) if not copy]
        batches = partial(tiles, chunk, size) if job.halos else partial(columns, chunk, size, lone)
        move: Engine = partial(run_in_place, step=step, xp=chunk.xp, packed=packed)
        if chunk.xp is np and _has_streams(device):
            move = partial(run_on_streams, step=step, modes=partial(modes, job, device))
        # Tiles share torch's threads. Columns get threads of our own, a batch each.
        engine = torch_threads(threads if job.halos else 1)(move)
    serial = job.halos or device.type != "cpu" or _has_streams(device)
    lanes = 1 if serial else min(threads, chunk.count // rows)

    def drive() -> Tally:
        if not fused:
            chunk.clear()
        if lanes > 1:
            return _in_parallel(Shared(batches()), engine, step, lanes)
        return engine(batches())

    return drive


def _in_parallel(batches: Shared, engine: Engine, step: Forward, threads: int) -> Tally:
    def lane() -> Tally:
        try:
            with modes(step.job, step.model.device):
                return engine(batches)
        finally:
            batches.abandon()

    with ThreadPoolExecutor(threads - 1, "ftorch") as pool:
        others = [pool.submit(lane) for _ in range(threads - 1)]
        tally = lane()
        for other in others:
            tally.add(other.result())
    return tally
