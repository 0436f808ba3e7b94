"""The trials that a call makes on this process's CPU, to fail before any compute."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from ftorch_dask._formats.archive import Archive
from ftorch_dask._model import cache
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._runtime.warning import warn
from ftorch_dask._spec.dtypes import storable
from ftorch_dask._step.forward import Forward
from ftorch_dask._step.gradients import Gradient
from ftorch_dask._step.job import Job
from ftorch_dask._step.layouts import model_dtype
from ftorch_dask._trials import dummy, fidelity
from ftorch_dask._trials.compare import agree
from ftorch_dask._trials.differences import missed_outputs
from ftorch_dask._trials.dummy import CPU, unobserved
from ftorch_dask._trials.inspection import Inspection, Trial, inspect
from ftorch_dask._trials.path import path_for
from ftorch_dask._trials.receptive_field import reach

_DROPOUT = ("aten.bernoulli_.float", "aten.native_dropout.default")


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


def taken_dtypes(job: Job, archive: Archive, source: int) -> list[np.dtype]:
    """List the dtypes of the model's tensors that a source goes into."""
    model = cache.load(archive.with_dropout() if job.keep_dropout else archive, CPU)
    slots = (i for i, slot in enumerate(job.inputs) if any(x.array == source for x in slot.reads))
    return [storable(model_dtype(job, model, index)) for index in slots]


def varies(job: Job, archive: Archive) -> bool:
    """Whether two passes over the same dummy values differ, as NumPy's draws make them."""
    model = cache.load(archive, CPU)
    with unobserved():
        path = path_for(job, model)
        return differs_each_time(Forward(job, model, CPU, dummy.WHERE, path.saved), path.inspection)


def differs_each_time(step: Forward, inspection: Inspection) -> bool:
    for trial in inspection.trials[-1:]:
        run = functools.partial(step.unmasked, windows=trial.windows)
        data = dummy.variables(step, trial.rows, trial.windows)
        return not agree(run, run, data, draws=False, share=1e-5)
    return False


def require_seedable(job: Job, archive: Archive) -> None:
    """Refuse a model whose draws cannot follow the job's seed."""
    with unobserved():
        path_for(job, cache.load(archive, CPU)).seeded(job)


def cautions(job: Job, archive: Archive) -> Iterator[str]:
    """Say what the model does that is seldom meant. `job` must have its outputs."""
    inspection, model = inspected(job, archive), cache.load(archive, CPU)
    operations = inspection.program.operations if inspection.program else ()
    if not job.keep_dropout and any(x.draws and str(x.operator) in _DROPOUT for x in operations):
        yield (
            f"{job.name} has dropout switched on, so its results are random. If that is not meant, "
            "call .eval() before tracing or exporting it, and pass training= to F.dropout."
        )
    for axis, halo in enumerate(job.halos):
        if halo.width is not None and inspection.trials and _reads_past(job, model, axis):
            yield (
                f"{job.name} reads further along {halo.dim!r} than its halo of {halo.width}, so "
                "tiles and chunks will leave seams. check() gives the width that it needs; a norm "
                f"or a mean over space needs halo={{{halo.dim!r}: None}}."
            )


def _reads_past(job: Job, model: Loaded, axis: int) -> bool:
    def find() -> bool:
        with contextlib.suppress(Exception):  # it does not take windows of that size
            needed = reach(job, model, axis, margins=(4,))
            return needed is None or needed > (job.halos[axis].width or 0)
        return False

    with unobserved():
        halos = [(halo.width, halo.padding, halo.align, halo.scale) for halo in job.halos]
        return model.remember(("reach", axis, *halos, *dummy.signature(job)), find)


def try_gradient(job: Job, archive: Archive) -> None:
    """Raise now if the model cannot be differentiated as the job asks, or warn if only in part."""
    archive = archive.with_dropout() if job.keep_dropout else archive
    trial, model, asked = trials(job, archive)[-1], cache.load(archive, CPU), job.derivative
    assert asked
    with unobserved():
        path = path_for(job, model)
        step = Gradient(job, model, CPU, dummy.WHERE, path.saved)
        step(dummy.variables(step, trial.rows, trial.windows), trial.windows)
        key = ("differences", path, *step.varied, asked.of, asked.paired, *job.produced)
        missed = model.remember(key, lambda: missed_outputs(step, path.inspection))
    if missed:
        warn(
            f"The gradient of {', '.join(map(repr, missed))} differs from a finite difference, so "
            f"it leaves out part of {job.name}. Look for no_grad, detach or rounding."
        )
