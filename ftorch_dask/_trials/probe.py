"""Trying a model on made-up values, to learn its outputs and to fail before any compute."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ftorch_dask._formats.archive import Archive
from ftorch_dask._model import cache
from ftorch_dask._model.calling import Keys, call, without_gradients
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._model.tuning import close
from ftorch_dask._runtime.precision import arithmetic
from ftorch_dask._step import shapes
from ftorch_dask._step.gradients import Gradient
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Job, Slot
from ftorch_dask._trials import dummy
from ftorch_dask._trials.fidelity import require_faithful
from ftorch_dask._trials.mixing import require_independent

CPU = torch.device("cpu")
_WAYS_ROUND = (
    "An index or a mask needs dtype= in its Var. If the model runs only on real data, declare "
    "every output's size and dtype, and there is no trial."
)


@dataclass(frozen=True)
class Trial:
    """One pass over made-up values. `results` have shapes and dtypes, and no data."""

    rows: int
    windows: tuple[Window, ...]
    results: list[torch.Tensor]
    names: Keys


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run a model here without gradients, and without moving the caller's random numbers on."""
    with without_gradients(), torch.random.fork_rng(devices=[]), arithmetic("native", CPU):
        yield


class Prober:
    """Tries a model on the inputs of a job, on this process's CPU."""

    def __init__(self, job: Job, archive: Archive) -> None:
        self._job, self._model = job, cache.load(archive, CPU)
        self._original = archive.original

    def trials(self) -> list[Trial]:
        """At two batch sizes, so that no other axis can pass for the batch."""
        job = self._job
        counts = [job.fixed_batch] if job.fixed_batch else [3, 2] if job.halos else [5, 3]
        key = ("trials", *dummy.signature(job), *dummy.windows(job, 32))
        trials = self._model.remember(key, lambda: [self._trial(rows) for rows in counts])
        self.require_faithful(trials[-1].windows)
        return trials

    def require_faithful(self, windows: tuple[Window, ...] | None = None) -> None:
        """This needs no trial, and passes a model that refuses made-up values."""
        job = self._job
        if self._original:
            over = windows or dummy.windows(job, 32, whole=False)
            with unobserved():
                require_faithful(job, self._model, self._original, job.fixed_batch or 3, over)

    def is_random(self, trial: Trial) -> bool:
        tensors = dummy.tensors(self._job, self._model, trial.rows, trial.windows)
        with unobserved():  # once around both, or they would draw the same numbers
            runs = [
                call(self._model.module, [x.clone() for x in tensors], self._job.input_keys)[0]
                for _ in "ab"
            ]
        return not all(close(a, b, 1e-5) for a, b in zip(*runs, strict=True))

    def writes_input(self, trial: Trial) -> bool:
        tensors = dummy.tensors(self._job, self._model, trial.rows, trial.windows)
        given = [x.clone() for x in tensors]
        with unobserved():
            call(self._model.module, given, self._job.input_keys)
        return not all(map(torch.equal, tensors, given))

    def require_independent(self) -> None:
        """`job` must have its outputs."""
        windows = self.trials()[0].windows
        with unobserved():
            require_independent(self._job, self._model, windows)

    def _trial(self, rows: int) -> Trial:
        cells = 32 if len(self._job.halos) < 3 else 12
        small, whole = (dummy.windows(self._job, cells, whole) for whole in (False, True))
        if small != whole:  # a whole field is slow to try, and many models take any size
            with contextlib.suppress(ValueError):
                trial = self._over(rows, small)
                sizes = {
                    window.size - 2 * h.padding
                    for window, h in zip(small, self._job.halos, strict=True)
                    if h.width is None
                }
                if all(sizes <= set(result.shape) for result in trial.results):
                    return trial
        return self._over(rows, whole)

    def _over(self, rows: int, windows: tuple[Window, ...]) -> Trial:
        results, names = self._run(dummy.tensors(self._job, self._model, rows, windows))
        return Trial(rows, windows, [result.to("meta") for result in results], names)

    def _run(self, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], Keys]:
        model: Loaded = self._model
        try:
            with unobserved():
                results = call(model.module, [x.clone() for x in tensors], self._job.input_keys)
        except Exception as error:
            where = "a trial with made-up values"
            message = shapes.failure(self._job, [x.shape for x in tensors], error, where)
            raise ValueError(message.replace("\n", f" {_WAYS_ROUND}\n", 1)) from error
        model.check_state()
        return results


def try_gradient(job: Job, archive: Archive) -> None:
    """Raise now if the model cannot be differentiated as the job asks."""
    model = cache.load(archive, CPU)
    trial = Prober(job, archive).trials()[-1]
    cells = [window.size for window in trial.windows]
    with unobserved():
        step = Gradient(job, model, CPU, "a trial with made-up values")
        pairs = zip(job.reads, step.dtypes, strict=True)
        arrays = [_typical(slot, trial.rows, cells).astype(dtype) for slot, dtype in pairs]
        step([torch.from_numpy(array) for array in arrays], trial.windows)


def _typical(slot: Slot, rows: int, cells: list[int]) -> np.ndarray:
    """Data that the slot's scaling takes to 0.4, or to 1 where that has to be whole."""
    value = 1.0 if slot.dtype is not None and slot.dtype.kind in "iub" else 0.4
    flat = np.full(math.prod(slot.shape), value)
    flat = flat if slot.mean is None or slot.std is None else flat * slot.std + slot.mean
    flat = flat if slot.order is None else flat[slot.order.argsort()]
    return np.broadcast_to(
        flat.reshape(slot.shape + (1,) * len(cells)), (rows, *slot.shape, *cells)
    )
