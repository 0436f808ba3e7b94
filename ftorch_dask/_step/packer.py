"""A batch of physical variables, as a model's tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ftorch_dask._spec.dtypes import storable
from ftorch_dask._spec.packing import Pack
from ftorch_dask._step.job import Job
from ftorch_dask._step.layouts import Builder


class Packer:
    """Takes one tensor for each of `job.input_fields`, of these `dtypes` and on `home`."""

    def __init__(self, job: Job, model_dtypes: Sequence[torch.dtype], home: torch.device) -> None:
        self.job, self.model_dtypes, self.home = job, model_dtypes, home
        self.sizes = {str(dim): n for dim, n in job.core_sizes.items()}
        self.dtypes = [
            self._read_as(job.sources[field.array].dtype, storable(dtype), field.offset)
            for slot, dtype in zip(job.inputs, self.model_dtypes, strict=True)
            for field in slot.reads
        ]

    def pack(self, data: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Make the model's tensors. A lone, unscaled variable is passed as it is."""
        return self._pack.forward(list(data[: self._count]), self.sizes)

    @functools.cached_property
    def _count(self) -> int:
        return len(self.job.input_fields)

    @functools.cached_property
    def _pack(self) -> Pack:
        builder = Builder(len(self.job.halos), self.home)
        return builder.pack(self.job.inputs, self.model_dtypes, self.job.missing == "fill")

    def _read_as(self, source: np.dtype, model: np.dtype, offset: float) -> np.dtype:
        """Choose a dtype that holds the data, a constant boundary and a gradient without loss."""
        if any(isinstance(halo.boundary, float) for halo in self.job.halos):
            return np.result_type(
                source, model if model.kind == source.kind == "f" and not offset else "f8"
            )
        if model.kind != "f":
            return source
        least = "float64" if source.kind in "iub" else model if self.job.derivative else "float32"
        return np.result_type(source, least)
