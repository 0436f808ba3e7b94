"""A job on one chunk, and the threads that it runs on. Every kind of call comes through here."""

import ctypes
import functools
import itertools
import math
import platform
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from ftorch_dask._engine.backend import Backend, backend_for
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.kernel import transfer
from ftorch_dask._engine.kernel.batches import (
    REUSED_BYTES,
    Columns,
    Sizing,
    batch_sizing,
    columns,
    cuts,
    tiles,
)
from ftorch_dask._engine.kernel.chunk import Chunk, Place
from ftorch_dask._engine.kernel.transfer import Batch, Scratch, Tally
from ftorch_dask._engine.passes import ForwardPass, GradientPass
from ftorch_dask._models.backends import OutOfRangeError
from ftorch_dask._models.devices import CPU, arithmetic, out_of_memory
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.loaded import without_gradients
from ftorch_dask._spec.errors import LoadError, ModelError
from ftorch_dask._spec.options import setting

_CANDIDATES = 8  # rows that are read for each one that is wanted, since some will be land
T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # the numbers of mallopt's parameters
_LOCK = threading.Lock()
# By the words of CUDA's error. Only a kernel that failed while it ran ends the process's context.
_CUDA_ADVICE = {
    "assert|illegal|misaligned|launch failure|timed out|ECC|stack error|program counter": (
        "This process cannot use its GPU again, so restart it."
    ),
    "assert|illegal memory": "Look for an index out of range: device='cpu' gives the line.",
    "invalid configuration|too many resources": "A smaller batch_size may fit the kernel.",
    "no kernel image": "This build of torch does not support this GPU. Install one that does.",
}


class Runner:
    """Fills a chunk's results. A rollout changes the chunk's arrays, and runs it again."""

    def __init__(
        self,
        job: Job,
        archive: ModelArchive,
        arrays: Sequence[Any],
        place: Place,
        device: torch.device,
        threads: int,
    ) -> None:
        self.chunk, self.tally, self.device = Chunk(job, arrays, place), Tally(), device
        self.backend: Backend | None = None
        self._job, self._archive, self._threads = job, archive, threads
        # Each chunk starts with full batches again, since memory may be free by then.
        self._halvings = 0
        self._prepared_for: object = None
        self._may_fuse = self.chunk.xp is np

    def run(self, steps: Iterable[object] = (None,)) -> None:
        """Compute the chunk's results, once after each of the `steps` has set its arrays.

        The thread's modes are set only once, since that takes longer than a small step.
        """
        with modes(self._job, self.device), _blaming_cuda_faults(self.chunk), ExitStack() as stack:
            for backend in self._verified(steps, stack):
                done = None
                while done is None:  # if memory runs out, start again with smaller batches
                    self._prepare(backend)
                    try:
                        with self._torch_threads():
                            many = self._lanes > 1
                            done = self._on_lanes() if many else self._move(self._batches())
                    except OutOfRangeError:  # torch will give the result, or the model's own error
                        self._may_fuse, self._prepared_for = False, None
                        backend.fallbacks.add("plain for chunks with an integer out of range")
                    except (RuntimeError, MemoryError) as error:
                        smallest = self._size(backend, 1) == self._size(backend)
                        if smallest or not out_of_memory(error):
                            raise
                        self._halvings += 1
                self.tally.add(done)

    def _verified(self, steps: Iterable[object], stack: ExitStack) -> Iterator[Backend]:
        """Yield the backend for each step that has samples, once it has passed on real rows."""
        job, chunk, backend = self._job, self.chunk, None
        for _ in steps:
            if job.missing == "raise":
                chunk.refuse_nan()
            if not chunk.count:
                continue
            if backend is None:
                backend = self.backend = self.backend or self._load()
                gradients = bool(job.derivative)
                stack.enter_context(backend.model.kernels(job.options.precision, gradients))
            with self.tally.timing("load"):
                verify_on_real_rows(chunk, backend, self._forward)
            yield backend
            self.tally.samples += chunk.count * len(chunk.faces)

    def _load(self) -> Backend:
        job, chunk, device = self._job, self.chunk, self.device
        with self.tally.timing("load"):
            keep_batch_memory()
            model = job.load(self._archive, device)
            backend = backend_for(job, model, None if device == CPU else job.load(self._archive))
            backend.tune()
            chunk.seeded = backend.seeded(job)
            kind = GradientPass if job.derivative else ForwardPass
            self._forward = kind(job, model, _packing_device(chunk, device), chunk, backend)
        return backend

    def _size(self, backend: Backend, more_halvings: int = 0) -> Sizing:
        halvings = self._halvings + more_halvings
        return batch_sizing(self._job, backend.model, backend, self.chunk.place, halvings)

    def _prepare(self, backend: Backend) -> None:
        """Get ready for a pass over the chunk. A rollout's later steps keep their batches."""
        if self._prepared_for != (backend.fused, self._halvings):
            self._choose_batches(backend)
        if not self._fused:
            self.chunk.clear()

    def _choose_batches(self, backend: Backend) -> None:
        """Choose how the chunk is cut into batches, what moves them, and on how many lanes."""
        job, chunk, forward, size = self._job, self.chunk, self._forward, self._size(backend)
        packed = [bool(why_packed(forward, backend, index)) for index in range(len(job.inputs))]
        self._prepared_for, rows = (backend.fused, self._halvings), size.rows
        self._fused = backend.fused if self._may_fuse else None
        self._batches: Callable[[], Iterator[Any]]
        self._move: Callable[[Iterator[Any]], Tally]
        count = chunk.count
        if self._fused:
            self._move = runner = transfer.FusedRunner(chunk, forward, self._fused, sum(packed))
            count //= runner.members
            share = math.ceil(count / self._threads / 4) if self._threads > 1 else count
            rows = job.options.batch_size or self._fused.batch(share)
            self._batches = partial(cuts, range(count), rows)
        else:
            lone = [x.variables[0] for x, copy in zip(job.inputs, packed, strict=True) if not copy]
            cut = partial(tiles, chunk, size) if job.halos else partial(columns, chunk, size, lone)
            self._batches = cut
            self._move = partial(transfer.run_in_place, forward=forward, xp=chunk.xp, packed=packed)
            if chunk.xp is np and _has_streams(self.device):
                in_modes = partial(modes, job, self.device)
                self._move = partial(transfer.run_on_streams, forward=forward, modes=in_modes)
        serial = job.halos or self.device.type != "cpu" or _has_streams(self.device)
        self._lanes = 1 if serial else min(self._threads, count // rows)

    def _torch_threads(self) -> AbstractContextManager[None]:
        """Let torch use all the threads on a tile, but one on columns, which run in lanes."""
        count = self._threads if self._job.halos else 1
        return nullcontext() if self._fused else torch_threads(count)

    def _on_lanes(self) -> Tally:
        """Let several threads take batches, until those run out or one thread fails."""
        batches, lock, stopped = self._batches(), threading.Lock(), threading.Event()

        def take() -> Any:
            with lock:
                return None if stopped.is_set() else next(batches, None)

        def lane(number: int) -> Tally:
            try:
                with modes(self._job, self.device), self._torch_threads():
                    return self._move(iter(take, None))
            finally:
                stopped.set()

        total, *others = on_threads(lane, self._lanes)
        for tally in others:
            total.add(tally)
        return total


@contextmanager
def modes(job: Job, device: torch.device) -> Iterator[None]:
    """Set this thread to run the job's model: with no gradients, and in the job's precision."""
    with without_gradients(), arithmetic(job.options.precision, device):
        yield


@contextmanager
def _blaming_cuda_faults(chunk: Chunk) -> Iterator[None]:
    """Blame the model for a CUDA kernel's fault, which comes out at the next wait for the GPU."""
    try:
        yield
    except RuntimeError as error:
        fault = not isinstance(error, LoadError) and re.search(r"CUDA error: [^\n]*", str(error))
        if fault and not out_of_memory(error):
            advice = (text for words, text in _CUDA_ADVICE.items() if re.search(words, fault[0]))
            said = f"{chunk.job.name} raised {fault[0].rstrip('.')}, on {chunk} or one beside it."
            raise ModelError(" ".join([said, *advice])) from error
        raise


def why_packed(forward: ForwardPass, backend: Backend, index: int) -> str | None:
    """Say why an argument cannot reach the model as a view of any chunk, if it cannot."""
    job, layout, dtype = forward.job, forward.job.inputs[index], forward.model_dtypes[index]
    if layout.has_noise:
        return "it has noise drawn into it"
    first, stored = layout.variables[0], layout.reads[0].dtype
    reasons = {
        f"the model runs on {forward.model.device}": forward.model.device.type != "cpu",
        "it is packed from several variables": len(layout.variables) > 1 or layout.kind == "stack",
        "it is derived or transformed": first.function,
        "it is scaled or converted": layout.scaled,
        "it is reordered to match coords": first.orders,
        f"it is {stored}, and the model takes {dtype}": str(dtype) != f"torch.{stored}",
        "it is padded into tiles": job.halos,
        f"missing={job.missing!r} takes out its NaN": job.missing in ("skip", "fill"),
        "the model may write to it": backend.inspection.may_write_input,
        "the model needs contiguous memory": backend.inspection.needs_contiguous,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _packing_device(chunk: Chunk, device: torch.device) -> torch.device:
    """Choose where batches are packed and scaled. Accelerators other than CUDA may lack float64."""
    if chunk.xp is not np:
        return torch.from_dlpack(chunk.xp.empty(1)).device
    return device if device.type == "cuda" else CPU


def _has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def verify_on_real_rows(
    chunk: Chunk, backend: Backend, forward: ForwardPass, *, again: bool = False
) -> None:
    """Verify a backend on a few rows of this chunk, unless it has passed on as many already."""
    job, wanted = chunk.job, min(backend.rows, chunk.count, 16)
    if backend.rows_verified >= wanted and not again:
        return
    least = 1 if job.halos else 2  # as in any batch, for a model that squeezes
    with forward.model.lock:
        needed = backend.rows_verified < wanted or again  # another thread may have done it by now
        for batch in _trial_batches(chunk, backend) if needed else ():
            data, _ = transfer.tensors_of(batch, forward, Scratch(chunk.xp))
            finite = torch.cat([x.isfinite().reshape(len(x), -1).cpu() for x in data], 1)
            finite = finite.any(1) if job.halos or job.missing == "fill" else finite.all(1)
            if usable := finite.nonzero()[:, 0].tolist():
                count = job.fixed_batch or min(backend.rows, max(len(usable), least))
                picks = [usable[i * len(usable) // count] for i in range(count)]
                backend.verify([x[picks].to(forward.home) for x in data], batch.windows)
                backend.rows_verified = wanted if len(usable) > 1 else max(backend.rows_verified, 1)
                return


def _trial_batches(chunk: Chunk, backend: Backend) -> Iterator[Batch]:
    """Yield batches in which to look for real rows: small tiles, or evenly spaced columns."""
    job = chunk.job
    if job.halos:
        sides = [x.stop - x.start for x in backend.inspection.windows] or [32] * len(job.halos)
        sides = [h.size if h.width is None else n for h, n in zip(job.halos, sides, strict=True)]
        yield from itertools.islice(tiles(chunk, Sizing(backend.rows, 1, tuple(sides))), 64)
    else:
        count = min(chunk.count, _CANDIDATES * backend.rows if backend.rows > 2 else 4)
        numbers = np.linspace(0, chunk.count - 1, count).astype("intp")
        yield Columns(chunk, chunk.xp.asarray(numbers), count)


def on_threads(function: Callable[[int], T], count: int) -> list[T]:
    """Call `function` with each number up to `count` at once. This thread takes number 0."""
    if count < 2:
        return [function(0)]
    with ThreadPoolExecutor(count - 1, "ftorch") as pool:
        others = pool.map(function, range(1, count))
        return [function(0), *others]


def current_threads() -> int:
    """Count the threads that torch would use from this one."""
    with _LOCK:
        return torch.get_num_threads()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Let torch use `count` threads from this one, and leave every other thread as it is."""
    found = current_threads()
    if found == count:  # setting it would also empty oneDNN's cache
        yield
        return
    _set_here(count)
    try:
        yield
    finally:
        _set_here(found)


def _set_here(count: int) -> None:
    # torch.set_num_threads also sets the default that new threads adopt. Only a new thread can
    # read that default, and only another thread can put it back without undoing ours.
    with _LOCK:
        default = _on_new_thread(torch.get_num_threads)
        torch.set_num_threads(count)
        if default != count:
            _on_new_thread(torch.set_num_threads, default)


def _on_new_thread(function: Callable[..., Any], *args: Any) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def keep_batch_memory() -> None:
    """Let freed activations be reused, where the next batch would fault their pages in again.

    Dask's Nanny sets MALLOC_TRIM_THRESHOLD_ to 64 kB, under which a batched network spends most of
    its time in page faults. Blocks above 32 MiB, such as large chunks, still go back at once.
    """
    if setting("tune_malloc"):
        _raise_thresholds()


@functools.cache
def _raise_thresholds() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
