"""Checking that a live module computes the same once it is compiled or exported."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ftorch_dask._formats.archive import Archive
from ftorch_dask._model.calling import call
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._step.job import Job
from ftorch_dask._trials import dummy
from ftorch_dask._trials.compare import agree, attempt
from ftorch_dask._trials.inspection import inspect


def require_faithful(job: Job, model: Loaded, original: Archive) -> None:
    """Refuse a module whose TorchScript, `model`, is not what its Python is."""
    key = ("faithful", original.sha256, *dummy.signature(job))
    if not model.remember(key, functools.partial(_faithful, job, model, original)):
        raise ValueError(
            f"{job.name} gives other results once TorchScript has compiled it, as a decorator, a "
            "global hook, torch.jit.is_scripting() or **= can cause. For Python's results, pass "
            "torch.export.export(module, examples)."
        )


def _faithful(job: Job, model: Loaded, original: Archive) -> bool:
    try:
        python = original.open(model.device)
    except RuntimeError:  # it pickled, but does not load, so there is nothing to compare with
        return True
    trials = inspect(job, model).trials
    return not trials or alike(job, model, python, trials[-1].rows, trials[-1].windows)


def alike(job: Job, model: Loaded, other: Any, rows: int, windows: Sequence[Any]) -> bool:
    """Whether `other` gives what `model` does, on the dummy values that both take."""
    tensors, inspection = dummy.tensors(job, model, rows, windows), inspect(job, model)
    ours, theirs = (
        lambda given, each=each: call(each, given, job.signature)[0]
        for each in (model.module, other)
    )
    spans = [(0.0, 1.0), (1.0, -2.0), (150.0, 240.0)]
    scaled = ([a + b * x if x.is_floating_point() else x for x in tensors] for a, b in spans)
    # Attention, for one, takes other kernels in Python.
    share = max(1e-3, 8 * torch.finfo(model.dtype or torch.float32).eps)
    return all(
        agree(ours, theirs, given, draws=inspection.draws, share=share)
        or not (attempt(ours, given, inspection.draws) and attempt(theirs, given, inspection.draws))
        for given in scaled
    )
