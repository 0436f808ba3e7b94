"""Small dummy arguments, for trying a model before there is data."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch

from ftorch_dask._model.calling import without_gradients
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._runtime.precision import arithmetic
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._step.forward import Forward
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Job
from ftorch_dask._step.layouts import model_dtype

CPU = torch.device("cpu")
WHERE = "a trial with dummy values"
ORDINARY = (0.25, 0.75)  # which roots and logarithms accept
# What a model that does its own scaling meets: winds, temperatures, pressures and trace gases.
PHYSICAL = ((-30.0, 30.0), (200.0, 320.0), (5e4, 1.05e5), (0.0, 2e-9))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run a model here without gradients, and without moving the caller's random numbers on."""
    with without_gradients(), torch.random.fork_rng(devices=[]), arithmetic(None, CPU):
        yield


def signature(job: Job) -> tuple[Hashable, ...]:
    """Give what a job's tensors depend on, apart from their rows and windows."""
    slots = [
        (slot.shape, slot.permute, str(slot.dtype), slot.scaled, slot.spatial)
        for slot in job.inputs
    ]
    dtypes = [job.sources[field.array].dtype for field in job.input_fields]
    return (*slots, *dtypes, job.signature, job.fixed_batch, len(job.halos), job.has_noise)


def windows(job: Job, cells: int, whole: bool = True) -> tuple[Window, ...]:
    """Make windows of about `cells`. Dims that are never split keep their length if `whole`."""
    unsplit = [halo.size if whole else 32 * (1 + axis) for axis, halo in enumerate(job.halos)]
    lengths = [
        min(halo.size, unsplit[axis] if halo.width is None else cells + axis * halo.stride)
        for axis, halo in enumerate(job.halos)
    ]
    return tuple(halo.window(0, n) for halo, n in zip(job.halos, lengths, strict=True))


def tensors(job: Job, model: Loaded, rows: int, over: Sequence[Window]) -> list[torch.Tensor]:
    """Make the model's arguments, of ordinary values."""
    random, made = np.random.default_rng(rows), []
    for index, slot in enumerate(job.inputs):
        shape = slot.over(rows, [window.size for window in over])
        dtype = model_dtype(job, model, index)
        made.append(torch.tensor(draw(random, shape, ORDINARY, dtype)).to(model.device, dtype))
    return made


def variables(
    step: Forward, rows: int, over: Sequence[Window], span: tuple[float, float] = ORDINARY
) -> list[torch.Tensor]:
    """Make a batch of data that packing takes to values in `span`."""
    job, random, made = step.job, np.random.default_rng(rows), []
    pairs = zip(job.inputs, step.model_dtypes, strict=True)
    dtypes = [dtype for slot, dtype in pairs for _ in slot.reads]
    dtypes += [torch.float64] * (len(job.reads) - len(dtypes))  # maps and cotangents
    for field, seen, dtype in zip(job.reads, dtypes, step.dtypes, strict=True):
        x = draw(random, (rows, *field.shape, *field.cells(over)), span, seen)
        if field.scale:
            mean, std = (np.reshape(each, each.shape + (1,) * len(over)) for each in field.scale)
            x = x * std + mean
        for axis, order in field.orders:
            x = x.take(np.argsort(order), 1 + axis)
        made.append(torch.tensor(x).to(step.home, torch_dtype(dtype)))
    return made


def draw(
    random: np.random.Generator, shape: Sequence[int], span: tuple[float, float], dtype: torch.dtype
) -> np.ndarray:
    """Integers are 1, which suits an index that counts from either 0 or 1."""
    return random.uniform(*span, shape) if dtype.is_floating_point else np.ones(shape)
