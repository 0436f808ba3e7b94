"""A job's slots as the modules that pack and unpack them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ftorch_dask._model.loaded import Loaded
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.packing import Application, Layout, Pack, Unpack, Variable
from ftorch_dask._step.job import Field, Job, Slot


def model_dtype(job: Job, model: Loaded | None, index: int) -> torch.dtype:
    """Choose an input tensor's dtype: the spec's, else the model's, else the data's."""
    slot = job.inputs[index]
    if model is None:  # as a new module's weights will be
        return torch.get_default_dtype() if slot.dtype is None else torch_dtype(slot.dtype)
    names = " or ".join(repr(field.name) for field in slot.reads)
    data = np.result_type(
        *[job.sources[field.array].dtype for field in slot.reads] or [np.dtype("f4")]
    )
    data = np.dtype("float32") if (slot.scaled or slot.noise) and data.kind not in "fc" else data
    expected = model.input_dtype(job.signature.places[index])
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


class Builder:
    """Makes packing's constants on a `device`. `runnable` gives what runs for a function."""

    def __init__(
        self, halo: int, device: torch.device, runnable: Callable[[Any], Any] = lambda x: x
    ) -> None:
        self._halo, self._device, self._runnable = halo, device, runnable

    def pack(self, slots: Sequence[Slot], dtypes: Sequence[torch.dtype | None], fill: bool) -> Pack:
        """`dtypes` has one for each slot."""
        noise = [
            (list(map(str, x.dims)), x.distribution == "normal") for s in slots for x in s.noise
        ]
        count = sum(len(slot.reads) for slot in slots) + len(noise)
        reads, draws = iter(range(count)), iter(range(count - len(noise), count))
        applications: list[Application] = []

        def variable(field: Field, dtype: torch.dtype | None) -> Variable:
            if not field.of:
                return self.variable(field, next(draws if field.distribution else reads), dtype)
            given = [variable(x, torch_dtype(x.dtype or np.dtype("f8"))) for x in field.of]
            result = self.variable(field, count + len(applications), dtype)
            applications.append(self._application(field, given, result))
            return result

        maps: list[Variable] = []
        layouts = [
            _layout(slot, [self._mapped(variable(x, dtype), x, maps) for x in slot.fields])
            for slot, dtype in zip(slots, dtypes, strict=True)
        ]
        return Pack(layouts, noise, applications, maps, self._halo, fill)

    def unpack(self, slots: Sequence[Slot], dtypes: Sequence[torch.dtype | None]) -> Unpack:
        """`dtypes` has one for each field."""
        layouts, applications, ends = [], list[Application](), list[Variable]()
        maps: list[Variable] = []
        for slot in slots:
            variables = []
            for field in slot.fields:
                end = self.variable(field, len(ends), dtypes[len(ends)], output=True)
                variables.append(self._mapped(end, field, maps))
                if field.function:
                    plain = replace(field, scale=None, orders=(), clip=())
                    given = self.variable(plain, len(ends), torch.float64)
                    end = end._replace(source=len(dtypes) + len(applications))
                    applications.append(self._application(field, [given], end))
                ends.append(end)
            layouts.append(_layout(slot, variables))
        return Unpack(layouts, applications, ends, maps, self._halo)

    def variable(
        self, field: Field, source: int, dtype: torch.dtype | None, *, output: bool = False
    ) -> Variable:
        return _variable(field, source, dtype, self._halo, self._device, output)

    def _mapped(self, variable: Variable, field: Field, maps: list[Variable]) -> Variable:
        """Add a field's maps to the others, and give its variable their numbers."""
        first = len(maps)
        maps += [self.variable(each, 0, None) for each in field.maps]
        return variable._replace(maps=list(range(first, len(maps))))

    def _application(self, field: Field, given: list[Variable], result: Variable) -> Application:
        function, title = self._runnable(field.function), f"The function of {field.name!r}"
        return Application(function, title, given, result, field.narrowed, self._halo)


def _layout(slot: Slot, variables: list[Variable]) -> Layout:
    dims = list(map(str, slot.dims))
    return Layout(slot.kind, variables, dims, list(slot.permute or ()), slot.spatial)


def _variable(
    field: Field,
    source: int,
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
    overflow = f"{field.name!r} has NaN, fractions or other values that {dtype} cannot hold."
    dims, levels = list(map(str, field.dims)), list(field.levels.span if field.levels else ())
    return Variable(
        source, dims, levels, scale, narrow, zero, orders, list(field.clip), dtype, overflow, []
    )
