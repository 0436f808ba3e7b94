"""One forward pass: a batch of data in, a batch of data out."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from ftorch_dask._kernel.packing import Packer, Unpacker
from ftorch_dask._kernel.sizing import steady
from ftorch_dask._model.calling import steadied
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._model.runner import Runner
from ftorch_dask._model.winograd import FEWEST_CELLS
from ftorch_dask._step import shapes
from ftorch_dask._step.halo import Window, inner_cells
from ftorch_dask._step.job import Field, Job, Slot
from ftorch_dask._trials import dummy

Tensors = Sequence[torch.Tensor]


class ModelError(RuntimeError):
    """The model itself raised. The cause has its traceback."""


def runner_for(job: Job, model: Loaded) -> Runner:
    """The tuned or the plain model, as this job calls for."""
    if not job.options.optimize:
        return model.plain("optimize=False")
    if job.derivative:
        return model.plain("the tuned kernels have no gradients")
    if job.options.precision != "native":
        return model.plain(f"precision={job.options.precision!r}")
    rows = job.fixed_batch or min(2 if job.halos else 64, model.most_rows)
    windows = dummy.windows(job, math.isqrt(FEWEST_CELLS), whole=False)
    probe = functools.partial(dummy.tensors, job, model, rows, windows)
    # By the dims' order, not the chunk's strides, so that every chunking takes the same kernels.
    matrices = all(len(slot.shape) == 1 and not slot.permute for slot in job.inputs)
    by_feature = matrices and not job.by_sample(job.inputs[0], job.sources)
    return model.tuned(dummy.signature(job), probe, job.input_keys, by_feature)


class Forward:
    """Takes one tensor for each of `job.reads`, of these `dtypes` and on `home`.

    Gives one for each of `job.writes`. `where` names the data in an error.
    """

    def __init__(self, job: Job, model: Loaded, home: torch.device, where: object) -> None:
        self.job, self.model, self._where = job, model, where
        self.runner = runner_for(job, model)
        self.packers = [Packer(job, model, index, home) for index in range(len(job.inputs))]
        self.unpackers = [Unpacker(job, slot, home) for slot in job.outputs]
        self._steady = steady(job, model)
        self.dtypes: list[np.dtype] = [packer.working for packer in self.packers]

    def __call__(self, data: Tensors, windows: Sequence[Window]) -> Tensors:
        masks = self.masks(data, windows)  # first, since the model may write to its input
        results = self.unmasked(data, windows)
        return [y.masked_fill(m, math.nan) for y, m in zip(results, masks, strict=False)] or results

    def unmasked(self, data: Tensors, windows: Sequence[Window]) -> list[torch.Tensor]:
        job, rows = self.job, len(data[0])
        tensors = [pack(x) for pack, x in zip(self.packers, data, strict=False)]
        if self._steady:
            tensors = [steadied(x, self.runner.by_feature) for x in tensors]
        elif self.model.conduct.needs_contiguous:
            tensors = [x.contiguous() for x in tensors]
        try:
            found = self.runner(tensors, job.input_keys)
        except Exception as error:
            message = shapes.failure(job, [x.shape for x in tensors], error, str(self._where))
            raise ModelError(message) from error
        results = shapes.conformed(job, found, rows, windows)
        return [unpack(y) for unpack, y in zip(self.unpackers, results, strict=True)]

    def masks(self, data: Tensors, windows: Sequence[Window]) -> list[torch.Tensor]:
        """For missing="fill", where each output tensor is to be NaN."""
        if self.job.missing != "fill":
            return []
        inner = inner_cells(windows)
        gaps = [(slot, x[inner].isnan()) for slot, x in zip(self.job.inputs, data, strict=False)]
        parts = [(field, slot.part(gap, field)) for slot, gap in gaps for field in slot.fields]
        return [_mask(slot, parts) for slot in self.job.outputs]

    def why_copied(self, index: int) -> str | None:
        """Why an input cannot reach the model as a view of any chunk, if it cannot."""
        job, packer, slot = self.job, self.packers[index], self.job.inputs[index]
        source = job.sources[slot.fields[0].array]
        reasons = {
            f"the model runs on {self.model.device}": self.model.device.type != "cpu",
            "it is packed from several variables": len(slot.fields) > 1,
            "it is scaled or converted": slot.mean is not None,
            "it is reordered to match coords": slot.order is not None,
            f"it is {source.dtype}, and the model takes {packer.dtype}": (
                str(packer.dtype) != f"torch.{source.dtype}"
            ),
            "it is padded into tiles": bool(job.halos),
            f"missing={job.missing!r} takes out its NaN": job.missing in ("skip", "fill"),
            "the model may write to it": self.model.conduct.writes_input,
            "the model needs contiguous memory": self.model.conduct.needs_contiguous,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)


def _mask(slot: Slot, gaps: list[tuple[Field, torch.Tensor]]) -> torch.Tensor:
    first, sample = gaps[0]
    halo = sample.shape[1 + len(first.dims) :]
    mask = sample.new_zeros((len(sample), *slot.shape, *halo))
    for output in slot.fields:
        for field, gap in gaps:
            slot.part(mask, output).logical_or_(_onto(gap, field, output))
    return mask


def _onto(gap: torch.Tensor, field: Field, output: Field) -> torch.Tensor:
    """An input's gaps over an output's dims. Along one that it lacks, all must be gaps."""
    lacking = [1 + axis for axis, dim in enumerate(field.dims) if dim not in output.dims]
    gap = gap.all(lacking) if lacking else gap
    kept = [dim for dim in field.dims if dim in output.dims]
    axes = [1 + kept.index(dim) for dim in output.dims if dim in kept]
    gap = gap.permute(0, *axes, *range(1 + len(kept), gap.ndim))
    return gap[(slice(None), *(slice(None) if dim in kept else None for dim in output.dims))]
