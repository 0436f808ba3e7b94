"""One forward pass: a batch of physical variables in, and a batch out."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from ftorch_dask._engine import packing, shapes
from ftorch_dask._engine.job import Job, LevelSelection, Variable
from ftorch_dask._grids.geometry import Window, inner_cells
from ftorch_dask._models.loaded import Keys, LoadedModel
from ftorch_dask._spec.dtypes import storable, torch_dtype
from ftorch_dask._spec.errors import ModelError

Tensors = Sequence[torch.Tensor]
Call = Callable[[Tensors], tuple[list[torch.Tensor], Keys]]


def model_dtype(job: Job, model: LoadedModel | None, index: int) -> torch.dtype:
    """Choose an input tensor's dtype: the spec's, else the model's, else the data's."""
    layout = job.inputs[index]
    if layout.dtype is not None:
        dtype: torch.dtype | None = torch_dtype(layout.dtype)
    elif model:
        dtype = model.input_dtype(job.signature.places[index])
    else:  # with no model yet, use what a new module's weights will have
        dtype = torch.get_default_dtype()
    names = " or ".join(repr(x.name) for x in layout.reads)
    data = np.result_type(*[x.dtype for x in layout.reads] or [np.dtype("f4")])
    if (layout.scaled or layout.has_noise) and data.kind not in "fc":
        data = np.dtype("float32")
    dtype = dtype or torch_dtype(data)
    narrowed = layout.dtype is None and data == "float64" and dtype != torch.float64
    if narrowed and model and model.partly_double and not layout.scaled:
        raise TypeError(
            f"{names} is float64, and {job.name} has both float64 and {dtype} weights, "
            "so it may rely on that precision. Say which it takes, with dtype= in the Var."
        )
    if data.kind == "c" and not dtype.is_complex:
        raise TypeError(f"{names} is complex, but {job.name} takes {dtype}.")
    return dtype


class Packer:
    """Makes a model's tensors, of `model_dtypes`, from a batch of physical variables.

    The batch has a tensor for each of `job.reads`, of `dtypes` and on the device `home`.
    """

    def __init__(self, job: Job, model_dtypes: Sequence[torch.dtype], home: torch.device) -> None:
        self.job, self.model_dtypes, self.home = job, model_dtypes, home
        self.sizes = {str(dim): n for dim, n in job.core_sizes.items()}
        self.context = packing.PackingContext(len(job.halos), home, job.missing == "fill")
        self.dtypes = [
            self._read_as(variable, storable(dtype))
            for layout, dtype in zip(job.inputs, model_dtypes, strict=True)
            for variable in layout.reads
        ]
        self.dtypes += [each.dtype for each in job.maps]

    @cached_property
    def pack(self) -> packing.Pack:
        return packing.Pack(self.job.inputs, self.model_dtypes, self.context)

    def packed(self, data: Tensors) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Give the model's tensors, and the outputs' maps. An unscaled variable is not copied."""
        count = len(self.job.input_variables)
        maps = list(data[count:])
        return self.pack.forward(list(data[:count]), maps, self.sizes), maps

    def _read_as(self, variable: Variable, model: np.dtype) -> np.dtype:
        """Choose a dtype that holds the data, a constant boundary and a gradient without loss."""
        stored = variable.dtype
        if vector := variable.component:  # which may be read from its other component
            others = (x.dtype for x in self.job.reads if x.array == vector.other)
            stored = np.result_type(stored, *others)
        if self.job.grid.constants or vector:
            exact = model.kind == stored.kind == "f" and not variable.offset
            return np.result_type(stored, model if exact else "f8")
        if model.kind != "f":
            return stored
        least = "float64" if stored.kind in "iub" else model if self.job.derivative else "float32"
        return np.result_type(stored, least)


class ForwardPass(Packer):
    """Turns a batch of `job.reads` into a tensor for each of the job's output variables.

    `call` runs the model on its packed arguments, and `where` names the data in an error.
    """

    def __init__(
        self, job: Job, model: LoadedModel, home: torch.device, where: object, call: Call
    ) -> None:
        super().__init__(job, [model_dtype(job, model, i) for i in range(len(job.inputs))], home)
        self.model, self._where, self._call = model, where, call

    def __call__(self, data: Tensors, windows: Sequence[Window] = (), mask: bool = True) -> Tensors:
        """Run the model on tiles with these `windows`. With `mask`, land is NaN in the results."""
        job, (tensors, maps) = self.job, self.packed(data)
        tensors = [x.to(self.model.device) for x in tensors]
        try:
            found = self._call(tensors)
        except Exception as error:
            message = shapes.failure(job, [x.shape for x in tensors], error, str(self._where))
            raise ModelError(message) from error
        results = [y.to(self.home) for y in shapes.conformed(job, found, len(data[0]), windows)]
        results = self.unpack.forward(results, maps, self.sizes)
        if mask and (masks := self.masks(data, windows)):
            return [y.masked_fill(m, math.nan) for y, m in zip(results, masks, strict=True)]
        return results

    def unmasked(self, data: Tensors, windows: Sequence[Window] = ()) -> Tensors:
        """Give the outputs with the model's own values on land, and never a gradient."""
        return ForwardPass.__call__(self, data, windows, mask=False)

    @cached_property
    def unpack(self) -> packing.Unpack:
        dtypes = [torch_dtype(each.dtype) for each in self.job.output_variables]
        return packing.Unpack(self.job.outputs, dtypes, self.context)

    @cached_property
    def widening(self) -> list[torch.Tensor | None]:
        """For each read with selected levels, the index that widens it to the data's."""
        return [_widening_index(x.levels) if x.levels else None for x in self.job.reads]

    def prepare(self) -> tuple[object, ...]:
        """Make packing's constants now, and not on whichever CUDA stream needs them first."""
        return self.pack, self.unpack, self.widening

    def masks(self, data: Tensors, windows: Sequence[Window]) -> list[torch.Tensor]:
        """For missing="fill", find where each output variable is to be NaN."""
        if self.job.missing != "fill":
            return []
        reads, found, outputs = self.job.reads, {}, self.job.output_variables
        for output in outputs:
            if (key := (output.core_dims, output.masks, output.extent)) not in found:
                whole = [(data[i], reads[i].extent == "window") for i in output.masks]
                inner = [x[inner_cells(windows)] if padded else x for x, padded in whole]
                dims = [list(reads[i].core_dims) for i in output.masks]
                indices = [self.widening[i] for i in output.masks]
                mask = packing.output_mask(inner, dims, indices, list(output.core_dims), True)
                found[key] = packing.rescaled(mask, list(output.cells(windows)))
        return [found[x.core_dims, x.masks, x.extent] for x in outputs]


def _widening_index(levels: LevelSelection) -> torch.Tensor:
    index = torch.full([levels.whole], len(levels.indices))
    index[list(levels.indices)] = torch.arange(len(levels.indices))
    return index
