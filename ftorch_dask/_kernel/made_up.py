"""Small made-up arguments, for trying a model before there is data."""

from collections.abc import Sequence

import torch

from ftorch_dask._kernel.halo import Window
from ftorch_dask._kernel.job import Job
from ftorch_dask._kernel.packing import model_dtype
from ftorch_dask._model.loaded import Loaded


def windows(job: Job, cells: int, whole: bool = True) -> tuple[Window, ...]:
    """Windows of about `cells`. Dims that are never split keep their length if `whole`."""
    lengths = [
        halo.size if halo.width is None and whole else min(halo.size, cells + axis * halo.align)
        for axis, halo in enumerate(job.halos)
    ]
    return tuple(halo.window(0, n) for halo, n in zip(job.halos, lengths, strict=True))


def tensors(
    job: Job, model: Loaded, rows: int, over: Sequence[Window], seed: int = 0
) -> list[torch.Tensor]:
    """Values between 0.25 and 0.75, which roots and logarithms accept. Integers are 0."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for index, slot in enumerate(job.inputs):
        shape = slot.permuted((rows, *slot.shape, *(window.size for window in over)))
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        made.append((0.25 + values / 2).to(model.device, model_dtype(job, model, index)))
    return made
