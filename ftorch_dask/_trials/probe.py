"""The trials that a call makes on this process's CPU, to fail before any compute."""

from __future__ import annotations

from ftorch_dask._formats.archive import Archive
from ftorch_dask._model import cache
from ftorch_dask._step.gradients import Gradient
from ftorch_dask._step.job import Job
from ftorch_dask._trials import dummy, fidelity
from ftorch_dask._trials.dummy import CPU, unobserved
from ftorch_dask._trials.inspection import Inspection, Trial, inspect
from ftorch_dask._trials.path import path_for


def inspected(job: Job, archive: Archive) -> Inspection:
    """Inspect the model, and compare one that was compiled from a live module with that."""
    model = cache.load(archive, CPU)
    with unobserved():
        inspection = inspect(job, model)
        if archive.original:
            fidelity.require_faithful(job, model, archive.original)
    return inspection


def trials(job: Job, archive: Archive) -> tuple[Trial, ...]:
    """Try two batch sizes, so that no other axis can pass for the batch."""
    return inspected(job, archive).require_trials(job)


def require_independent(job: Job, archive: Archive) -> None:
    """Refuse a model that mixes samples. `job` must have its outputs."""
    with unobserved():
        path_for(job, cache.load(archive, CPU))


def try_gradient(job: Job, archive: Archive) -> None:
    """Raise now if the model cannot be differentiated as the job asks."""
    trial, model = trials(job, archive)[-1], cache.load(archive, CPU)
    with unobserved():
        step = Gradient(job, model, CPU, dummy.WHERE, path_for(job, model).saved)
        step(dummy.variables(step, trial.rows, trial.windows), trial.windows)
