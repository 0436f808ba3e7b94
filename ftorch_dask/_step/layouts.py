"""A job's slots as the constants that packing takes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ftorch_dask._model.loaded import Loaded
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.packing import Layout, Variable
from ftorch_dask._step.job import Field, Job, Slot


def model_dtype(job: Job, model: Loaded, index: int) -> torch.dtype:
    """Choose an input tensor's dtype: the spec's, else the model's, else the data's."""
    slot = job.inputs[index]
    names = " or ".join(repr(job.sources[field.array].name) for field in slot.fields)
    data = np.result_type(*(job.sources[field.array].dtype for field in slot.fields))
    data = np.dtype("float32") if slot.scaled and data.kind not in "fc" else data
    expected = model.input_dtype(job.input_keys[index] if job.input_keys else index)
    dtype = torch_dtype(slot.dtype) if slot.dtype is not None else expected or torch_dtype(data)
    narrowed = slot.dtype is None and data == "float64" and dtype != torch.float64
    if narrowed and model.partly_double and not slot.scaled:
        raise TypeError(
            f"{names} is float64, and {job.name} has both float64 and {dtype} weights, "
            "so it may rely on that precision. Say which it takes, with dtype= in the Var."
        )
    if data.kind == "c" and not dtype.is_complex:
        raise TypeError(f"{names} is complex, but {job.name} takes {dtype}.")
    return dtype


def layout(
    slot: Slot,
    names: Sequence[str],
    dtypes: Sequence[torch.dtype | None],
    halo: int,
    device: torch.device,
    *,
    output: bool,
) -> Layout:
    """`names` are those of the operands, and `dtypes` has one for each of the slot's fields."""
    pairs = zip(slot.fields, dtypes, strict=True)
    variables = [_variable(x, names[x.array], dtype, halo, device, output) for x, dtype in pairs]
    return Layout(slot.kind, variables, list(map(str, slot.dims)), list(slot.permute or ()))


def _variable(
    field: Field,
    name: str,
    dtype: torch.dtype | None,
    halo: int,
    device: torch.device,
    output: bool,
) -> Variable:
    def constant(values: np.ndarray) -> torch.Tensor:
        # With every axis, since torch does not promote a tensor's dtype to a 0-d tensor's.
        shape = (1, *(values.shape or (1,) * len(field.dims)), *(1,) * halo)
        return torch.tensor(np.reshape(values, shape), device=device)

    scale, narrow, zero = None, True, None
    if field.scale:
        mean, std = field.scale
        sizes = abs(np.append(mean, std))
        narrow = bool(((sizes == 0) | ((sizes > 1e-30) & (sizes < 1e30))).all())
        if not output:
            # Rounding the mean would show in x - mean.
            narrow = narrow and bool((mean.astype("float32") == mean).all())
            zero, std = None if std.all() else constant(std == 0), std + (std == 0)
        scale = constant(mean), constant(std)
    orders = [
        (1 + axis, torch.tensor(np.argsort(order) if output else order, device=device))
        for axis, order in field.orders
    ]
    overflow = f"{name} has NaN, fractions or other values that {dtype} cannot hold."
    return Variable(list(map(str, field.dims)), scale, narrow, zero, orders, dtype, overflow)
