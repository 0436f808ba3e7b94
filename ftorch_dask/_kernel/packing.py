"""Between the data's values and the model's: order, scaling, filling and dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from ftorch_dask._model.loaded import Loaded
from ftorch_dask._spec.dtypes import storable, torch_dtype
from ftorch_dask._step.job import Job, Slot


def model_dtype(job: Job, model: Loaded, index: int) -> torch.dtype:
    """An input tensor's dtype: the spec's, else the model's, else the data's."""
    slot = job.inputs[index]
    data = np.result_type(*(job.sources[field.array].dtype for field in slot.fields))
    data = data if slot.mean is None or data.kind in "fc" else np.dtype("float32")
    expected = model.input_dtype(job.input_keys[index] if job.input_keys else index)
    dtype = torch_dtype(slot.dtype) if slot.dtype is not None else expected or torch_dtype(data)
    if (
        slot.dtype is None
        and slot.mean is None
        and data == "float64"
        and model.partly_double
        and dtype != torch.float64
    ):
        raise TypeError(
            f"{_names(job, slot)} is float64, and {job.name} has both float64 and {dtype} weights, "
            "so it may rely on that precision. Say which it takes, with dtype= in the Var."
        )
    if data.kind == "c" and not dtype.is_complex:
        raise TypeError(f"{_names(job, slot)} is complex, but {job.name} takes {dtype}.")
    return dtype


def working_dtype(slot: Slot, data: Sequence[np.dtype], target: np.dtype) -> np.dtype:
    """The narrowest dtype in which fields of dtypes `data` can be scaled with no loss."""
    if slot.mean is None or slot.std is None:
        return target if target.kind in "fc" else np.result_type(*data)
    changes = (slot.mean != 0) | (slot.std != 1)
    scaled = [
        d for d, field in zip(data, slot.fields, strict=True) if changes[field.features].any()
    ]
    return np.result_type(target, scaling_dtype(slot.mean, slot.std), *scaled)


def scaling_dtype(mean: np.ndarray, std: np.ndarray) -> np.dtype:
    """float32, unless rounding these to it would show in ``(x - mean) / std``."""
    fits = _in_range(mean) and _in_range(std) and (mean.astype("float32") == mean).all()
    return np.dtype("float32" if fits else "float64")


def _in_range(values: np.ndarray) -> bool:
    return bool(((values == 0) | ((abs(values) > 1e-30) & (abs(values) < 1e30))).all())


def _names(job: Job, slot: Slot) -> str:
    return " or ".join(repr(job.sources[field.array].name) for field in slot.fields)


def _whole(values: torch.Tensor, dtype: torch.dtype, names: str) -> torch.Tensor:
    """Cast to an integer dtype, where torch would make up a number for NaN or an overflow."""
    cast = values.to(dtype)
    if values.dtype != dtype and not torch.equal(cast.to(values.dtype), values):
        raise ValueError(f"{names} has NaN, fractions or other values that {dtype} cannot hold.")
    return cast


class _Scaling:
    def __init__(self, job: Job, slot: Slot, dtype: np.dtype, device: torch.device) -> None:
        self.slot, self.working = slot, dtype
        # With a batch axis, since torch does not promote a tensor's dtype to a 0-d tensor's.
        shape = (1, *slot.shape, *(1 for _ in job.halos))
        self.mean, self.std = (
            None if each is None else torch.tensor(each.reshape(shape).astype(dtype), device=device)
            for each in (slot.mean, slot.std)
        )

    def _take(self, batch: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        halo = batch.shape[1 + len(self.slot.shape) :]
        flat = batch.reshape(len(batch), math.prod(self.slot.shape), *halo)
        return flat.index_select(1, order).reshape(batch.shape)


class Packer(_Scaling):
    """Makes one of the model's arguments from a batch of data, of dtype `working`, on `home`."""

    def __init__(self, job: Job, model: Loaded, index: int, home: torch.device) -> None:
        slot = job.inputs[index]
        self.dtype, self.device = model_dtype(job, model, index), model.device
        data = [job.sources[field.array].dtype for field in slot.fields]
        working = working_dtype(slot, data, storable(self.dtype))
        if working.kind not in "fc" and any(isinstance(h.boundary, float) for h in job.halos):
            working = np.dtype("float64")
        super().__init__(job, slot, working, home)
        self._order = None if slot.order is None else torch.tensor(slot.order, device=home)
        self.constant = None if self.std is None or self.std.all() else self.std == 0
        if self.std is not None and self.constant is not None:
            self.std = self.std + self.constant
        self._fill, self._names = job.missing == "fill", _names(job, slot)

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        x = data = data if self._order is None else self._take(data, self._order)
        if self.mean is not None and self.std is not None:
            x = (x - self.mean).div_(self.std)
        if self.constant is not None:
            x = x.masked_fill(self.constant, 0)
        if self._fill:
            x = x.masked_fill(data.isnan(), 0)
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            x = _whole(x, self.dtype, self._names)
        x = x.to(self.dtype).to(self.device)
        return x.permute(self.slot.permute) if self.slot.permute else x


class Unpacker(_Scaling):
    """Makes a batch of data on `home` from one of the model's results, laid out as its slot."""

    def __init__(self, job: Job, slot: Slot, home: torch.device) -> None:
        self._results = [job.produced[field.array] for field in slot.fields]
        working = np.result_type(*(result.dtype for result in self._results))
        if slot.mean is not None and slot.std is not None:
            narrow = _in_range(slot.mean) and _in_range(slot.std)
            working = np.result_type(working, "float32" if narrow else "float64")
        super().__init__(job, slot, working, home)
        self._home, self._dtype = home, torch_dtype(working)
        self._order = (
            None if slot.order is None else torch.tensor(slot.order.argsort(), device=home)
        )

    def __call__(self, y: torch.Tensor) -> torch.Tensor:
        y = y.to(self._home)
        if self.mean is not None and self.std is not None:
            y = (y * self.std).add_(self.mean)
        y = y if self._order is None else self._take(y, self._order)
        for field, result in zip(self.slot.fields, self._results, strict=True):
            if result.dtype.kind in "iub":
                part = self.slot.part(y, field)
                whole = part.trunc() if part.is_floating_point() else part
                _whole(whole, torch_dtype(result.dtype), repr(result.name))
        return y.to(self._dtype)
