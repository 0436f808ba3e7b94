"""One forward pass: a batch of physical variables in, and a batch out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from ftorch_dask._model.calling import Keys
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._spec import packing
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._step import shapes
from ftorch_dask._step.halo import Window, inner_cells
from ftorch_dask._step.job import Job
from ftorch_dask._step.layouts import Builder, model_dtype
from ftorch_dask._step.packer import Packer

Tensors = Sequence[torch.Tensor]
Call = Callable[[Tensors], tuple[list[torch.Tensor], Keys]]


class ModelError(RuntimeError):
    """The model itself raised an error, during a compute.

    The message gives the inputs' shapes and the chunk's place, and ``__cause__`` has the model's
    own traceback. Bad input is a ValueError or a TypeError instead.

    Examples
    --------
    >>> import xarray as xr
    >>> from ftorch_dask import Parameterization, Var
    >>> table = Parameterization(torch.nn.Embedding(3, 1), Var("kind", dtype="int64"), "y")
    >>> try:
    ...     table(xr.DataArray([0, 7], dims="x"))
    ... except ModelError as error:
    ...     print("out of range" in str(error))
    True
    """


class Forward(Packer):
    """Takes one tensor for each of `job.reads`, of these `dtypes` and on `home`.

    Gives one for each of `job.writes`. `where` names the data in an error, and `call` runs the
    model on its packed arguments.
    """

    def __init__(
        self, job: Job, model: Loaded, home: torch.device, where: object, call: Call
    ) -> None:
        super().__init__(job, [model_dtype(job, model, i) for i in range(len(job.inputs))], home)
        self.model, self._where, self._call = model, where, call

    @functools.cached_property
    def _unpack(self) -> packing.Unpack:
        dtypes = [torch_dtype(each.dtype) for each in self.job.produced]
        return Builder(len(self.job.halos), self.home).unpack(self.job.outputs, dtypes)

    @functools.cached_property
    def indices(self) -> list[torch.Tensor | None]:
        """For each input with chosen levels, the index that widens it to the data's."""
        found: list[torch.Tensor | None] = []
        for levels in (field.levels for field in self.job.reads):
            found.append(None)
            if levels:
                found[-1] = index = torch.full([levels.whole], len(levels.cells))
                index[list(levels.cells)] = torch.arange(len(levels.cells))
        return found

    def prepare(self) -> tuple[object, ...]:
        """Make packing's constants now, and not on whichever stream needs them first."""
        return self._pack, self._unpack, self.indices

    def __call__(self, data: Tensors, windows: Sequence[Window] = ()) -> Tensors:
        results, masks = self.unmasked(data, windows), self.masks(data, windows)
        return [y.masked_fill(m, math.nan) for y, m in zip(results, masks, strict=False)] or results

    def unmasked(self, data: Tensors, windows: Sequence[Window]) -> list[torch.Tensor]:
        job, tensors = self.job, [x.to(self.model.device) for x in self.pack(data)]
        try:
            found = self._call(tensors)
        except Exception as error:
            message = shapes.failure(job, [x.shape for x in tensors], error, str(self._where))
            raise ModelError(message) from error
        results = shapes.conformed(job, found, len(data[0]), windows)
        maps = list(data[self._count + len(self._pack.maps) :])
        return self._unpack.forward([y.to(self.home) for y in results], maps, self.sizes)

    def masks(self, data: Tensors, windows: Sequence[Window]) -> list[torch.Tensor]:
        """For missing="fill", find where each output variable is to be NaN."""
        if self.job.missing != "fill":
            return []
        reads, found, outputs = self.job.reads, {}, self.job.output_fields
        for field in outputs:
            if (key := (field.dims, field.masks, field.extent)) not in found:
                whole = [(data[i], reads[i].extent == "window") for i in field.masks]
                inner = [x[inner_cells(windows)] if padded else x for x, padded in whole]
                dims = [list(map(str, reads[i].dims)) for i in field.masks]
                indices, onto = [self.indices[i] for i in field.masks], list(map(str, field.dims))
                mask = packing.masked(inner, dims, indices, onto, True)
                found[key] = packing.rescaled(mask, list(field.cells(windows)))
        return [found[field.dims, field.masks, field.extent] for field in outputs]
