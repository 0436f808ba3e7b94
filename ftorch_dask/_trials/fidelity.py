"""Checking that a live module computes the same once TorchScript has compiled it."""

from collections.abc import Sequence

import torch

from ftorch_dask._formats.archive import Archive
from ftorch_dask._model.calling import call
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._model.tuning import close
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Job
from ftorch_dask._trials import dummy

_SHARE = 1e-3  # of the largest result. Attention, for one, takes other kernels in Python.


def require_faithful(
    job: Job, model: Loaded, original: Archive, rows: int, windows: Sequence[Window]
) -> None:
    if model.conduct.random:
        return
    key = ("faithful", original.sha256, *dummy.signature(job))
    if not model.remember(key, lambda: _agree(job, model, original, rows, windows)):
        raise ValueError(
            f"{job.name} gives other results once TorchScript has compiled it, as a decorator, a "
            "global hook, torch.jit.is_scripting() or **= can cause. For Python's results, pass "
            "torch.jit.trace(module, example); for TorchScript's, torch.jit.script(module)."
        )


def _agree(job: Job, model: Loaded, original: Archive, rows: int, over: Sequence[Window]) -> bool:
    probe = dummy.tensors(job, model, rows, over)
    try:
        modules = original.open(model.device), model.module
    except RuntimeError:  # it pickled, but does not load, so there is nothing to compare with
        return True
    for tensors in (probe, [1 - 2 * x if x.is_floating_point() else x for x in probe]):
        results = []
        for module in modules:
            try:
                with torch.random.fork_rng(devices=[]):
                    results.append(call(module, [x.clone() for x in tensors], job.input_keys)[0])
            except Exception:  # a model may refuse made-up values
                return True
        if len(results[0]) != len(results[1]) or not all(map(_close, *results)):
            return False
    return True


def _close(expected: torch.Tensor, got: torch.Tensor) -> bool:
    rounding = torch.finfo(got.dtype).eps if got.is_floating_point() else 0
    return close(expected, got, max(_SHARE, 8 * rounding))
