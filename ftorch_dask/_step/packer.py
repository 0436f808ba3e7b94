"""A batch of physical variables, as a model's tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ftorch_dask._spec.dtypes import storable
from ftorch_dask._spec.packing import Pack
from ftorch_dask._step.job import Job, Operand
from ftorch_dask._step.layouts import Builder


class Packer:
    """Takes a tensor for each of `job.input_fields` and `job.maps`, of `dtypes` and on `home`."""

    def __init__(self, job: Job, model_dtypes: Sequence[torch.dtype], home: torch.device) -> None:
        self.job, self.model_dtypes, self.home = job, model_dtypes, home
        self.sizes = {str(dim): n for dim, n in job.core_sizes.items()}
        self.dtypes = [
            self._read_as(job.sources[field.array], storable(dtype), field.offset)
            for slot, dtype in zip(job.inputs, self.model_dtypes, strict=True)
            for field in slot.reads
        ]
        self._count = len(self.dtypes)
        self.dtypes += [job.sources[field.array].dtype for field in job.maps]

    def pack(self, data: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Make the model's tensors. A lone, unscaled variable is passed as it is."""
        return self._pack.forward(list(data[: self._count]), list(data[self._count :]), self.sizes)

    @functools.cached_property
    def _pack(self) -> Pack:
        builder = Builder(len(self.job.halos), self.home)
        return builder.pack(self.job.inputs, self.model_dtypes, self.job.missing == "fill")

    def _read_as(self, operand: Operand, model: np.dtype, offset: float) -> np.dtype:
        """Choose a dtype that holds the data, a constant boundary and a gradient without loss."""
        source = operand.dtype
        if (vector := operand.component) and vector.other is not None:
            source = np.result_type(source, self.job.sources[vector.other].dtype)
        if self.job.grid.constants or vector:
            return np.result_type(
                source, model if model.kind == source.kind == "f" and not offset else "f8"
            )
        if model.kind != "f":
            return source
        least = "float64" if source.kind in "iub" else model if self.job.derivative else "float32"
        return np.result_type(source, least)
