"""Small made-up arguments, for trying a model before there is data."""

from collections.abc import Sequence

import torch

from ftorch_dask._kernel.packing import model_dtype
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Job


def signature(job: Job) -> tuple[object, ...]:
    """What a job's tensors depend on, apart from their rows and windows."""
    slots = [(slot.shape, slot.permute, str(slot.dtype), slot.mean is None) for slot in job.inputs]
    dtypes = [job.sources[field.array].dtype for slot in job.inputs for field in slot.fields]
    return (*slots, *dtypes, job.input_keys, job.fixed_batch, len(job.halos))


def windows(job: Job, cells: int, whole: bool = True) -> tuple[Window, ...]:
    """Windows of about `cells`. Dims that are never split keep their length if `whole`."""
    unsplit = [halo.size if whole else 32 * (1 + axis) for axis, halo in enumerate(job.halos)]
    lengths = [
        min(halo.size, unsplit[axis] if halo.width is None else cells + axis * halo.align)
        for axis, halo in enumerate(job.halos)
    ]
    return tuple(halo.window(0, n) for halo, n in zip(job.halos, lengths, strict=True))


def tensors(job: Job, model: Loaded, rows: int, over: Sequence[Window]) -> list[torch.Tensor]:
    """Values between 0.25 and 0.75, which roots and logarithms accept. Integers are 1."""
    generator = torch.Generator().manual_seed(0)
    made = []
    for index, slot in enumerate(job.inputs):
        shape = slot.permuted((rows, *slot.shape, *(window.size for window in over)))
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        dtype = model_dtype(job, model, index)
        values = 0.25 + values / 2 if dtype.is_floating_point else torch.ones_like(values)
        made.append(values.to(model.device, dtype))
    return made
