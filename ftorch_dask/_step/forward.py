"""One forward pass: a batch of physical variables in, and a batch out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ftorch_dask._model.calling import Keys
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._spec import packing
from ftorch_dask._spec.dtypes import storable, torch_dtype
from ftorch_dask._step import shapes
from ftorch_dask._step.halo import Window, inner_cells
from ftorch_dask._step.job import Job
from ftorch_dask._step.layouts import layout, model_dtype

Tensors = Sequence[torch.Tensor]
Call = Callable[[Tensors], tuple[list[torch.Tensor], Keys]]


class ModelError(RuntimeError):
    """The model itself raised. The cause has its traceback."""


class Forward:
    """Takes one tensor for each of `job.reads`, of these `dtypes` and on `home`.

    Gives one for each of `job.writes`. `where` names the data in an error, and `call` runs the
    model on its packed arguments.
    """

    def __init__(
        self, job: Job, model: Loaded, home: torch.device, where: object, call: Call
    ) -> None:
        self.job, self.model, self.home, self._where, self._call = job, model, home, where, call
        self.model_dtypes = [model_dtype(job, model, index) for index in range(len(job.inputs))]
        self._sizes = {str(dim): n for dim, n in job.core_sizes.items()}
        self.dtypes = [
            self._read_as(job.sources[field.array].dtype, storable(dtype), field.offset)
            for slot, dtype in zip(job.inputs, self.model_dtypes, strict=True)
            for field in slot.fields
        ]

    @functools.cached_property
    def _inputs(self) -> list[packing.Layout]:
        names, halo = [repr(each.name) for each in self.job.sources], len(self.job.halos)
        return [
            layout(slot, names, [dtype] * len(slot.fields), halo, self.home, output=False)
            for slot, dtype in zip(self.job.inputs, self.model_dtypes, strict=True)
        ]

    @functools.cached_property
    def _outputs(self) -> list[packing.Layout]:
        names, halo = [repr(each.name) for each in self.job.produced], len(self.job.halos)
        dtypes = (torch_dtype(each.dtype) for each in self.job.produced)
        return [
            layout(slot, names, [next(dtypes) for _ in slot.fields], halo, self.home, output=True)
            for slot in self.job.outputs
        ]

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

    def __call__(self, data: Tensors, windows: Sequence[Window] = ()) -> Tensors:
        results, masks = self.unmasked(data, windows), self.masks(data, windows)
        return [y.masked_fill(m, math.nan) for y, m in zip(results, masks, strict=False)] or results

    def unmasked(self, data: Tensors, windows: Sequence[Window]) -> list[torch.Tensor]:
        job, tensors = self.job, self.pack(data)
        try:
            found = self._call(tensors)
        except Exception as error:
            message = shapes.failure(job, [x.shape for x in tensors], error, str(self._where))
            raise ModelError(message) from error
        results = shapes.conformed(job, found, len(data[0]), windows)
        return [
            variable
            for y, each in zip(results, self._outputs, strict=True)
            for variable in packing.unpack(y.to(self.home), each, self._sizes, len(job.halos))
        ]

    def pack(self, data: Tensors) -> list[torch.Tensor]:
        """Make the model's arguments. A lone, unscaled variable is passed as it is."""
        values, halo, fill = iter(data), len(self.job.halos), self.job.missing == "fill"
        parts = (([next(values) for _ in each.variables], each) for each in self._inputs)
        return [packing.pack(*part, halo, fill).to(self.model.device) for part in parts]

    def masks(self, data: Tensors, windows: Sequence[Window]) -> list[torch.Tensor]:
        """For missing="fill", find where each output variable is to be NaN."""
        if self.job.missing != "fill":
            return []
        dims = [variable.dims for each in self._inputs for variable in each.variables]
        inner = [x[inner_cells(windows)] for x in data[: len(dims)]]
        outputs = [tuple(variable.dims) for each in self._outputs for variable in each.variables]
        found = {x: packing.gaps(inner, dims, list(x), True) for x in dict.fromkeys(outputs)}
        return [found[each] for each in outputs]
