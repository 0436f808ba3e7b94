"""Source that scales the arguments and packs them into the model's tensors, ``t0...``."""

from __future__ import annotations

import numpy as np
import torch

from ftorch_dask._kernel.packing import scaling_dtype
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._saving.scope import Lines, Scope, listed, require_fit
from ftorch_dask._spec import units
from ftorch_dask._spec.dtypes import storable, torch_dtype
from ftorch_dask._spec.entries import Concat, Entry, Stack, Var, members, permutation


def lines(scope: Scope, model: Loaded) -> Lines:
    side = scope.spec.inputs
    for number, entry in enumerate(side.entries):
        dtype = _dtype(entry, model, side.keys[number] if side.keys else number)
        parts = [f"t{number}_{index}" for index in range(len(members(entry)))]
        for part, var in zip(parts, members(entry), strict=True):
            yield from _prepared(scope, part, var, dtype)
        yield f"t{number} = {_joined(scope, entry, parts)}"
        if order := permutation(entry):
            yield f"t{number} = t{number}.permute({listed(order)})"
        # Fortran's arrays arrive column-major, and they are the caller's.
        yield f"t{number} = t{number}.contiguous()"
        if model.conduct.writes_input:
            yield f"t{number} = t{number}.clone()"


def _dtype(entry: Entry, model: Loaded, argument: int | str) -> torch.dtype | None:
    """The spec's, else the model's. None leaves it to the caller's data."""
    declared = next((var.dtype for var in members(entry) if var.dtype is not None), None)
    return model.input_dtype(argument) if declared is None else torch_dtype(declared)


def _prepared(scope: Scope, part: str, var: Var, dtype: torch.dtype | None) -> Lines:
    """One variable as the model sees it."""
    yield f"raw = {scope.aligned(scope.inputs[var.name], scope.dims(var.name), var.dims)}"
    yield f"{part} = raw"
    mean, std = _scales(scope, var)
    if mean.any() or (std != 1).any():
        yield from _scaled(scope, part, var, mean, std, dtype)
    if scope.masked:
        yield f"{part} = {part}.masked_fill(raw.isnan(), 0)"
    if dtype:
        yield from require_fit(part, dtype, var.name)
        yield f"{part} = {part}.to({dtype})"


def _scales(scope: Scope, var: Var) -> tuple[np.ndarray, np.ndarray]:
    """For a variable that is listed twice, the argument is in the first units that it was given."""
    listings = (each for each in scope.spec.inputs.variables if each.name == var.name)
    given = next((each.units for each in listings if each.units), None)
    factor, offset = units.conversion(var.name, given, var.units)
    mean, std = scope.scales(var)
    return (mean - offset) / factor, std / factor


def _scaled(
    scope: Scope, part: str, var: Var, mean: np.ndarray, std: np.ndarray, dtype: torch.dtype | None
) -> Lines:
    working = np.result_type(scaling_dtype(mean, std), storable(dtype or torch.float64))
    shift, divisor = (scope.constant(each, var, working) for each in (mean, std + (std == 0)))
    yield "inexact = raw.is_floating_point() or raw.is_complex()"
    yield f"{part} = ((raw if inexact else raw.double()) - {shift}) / {divisor}"
    if not std.all():
        yield f"{part} = {part}.masked_fill({scope.constant(std == 0, var, bool)}, 0)"
    if dtype is None:
        yield f"{part} = {part}.to(raw.dtype) if inexact else {part}.float()"


def _joined(scope: Scope, entry: Entry, parts: list[str]) -> str:
    if isinstance(entry, Concat):
        flat = [f"{part}.reshape({scope.shape([-1])})" for part in parts]
        return f"torch.cat({listed(flat)}, 1)"
    if isinstance(entry, Stack):
        shape = scope.shape(scope.core(entry.dims))
        full = [
            f"{scope.aligned(part, var.dims, entry.dims)}.expand({shape})"
            for part, var in zip(parts, entry.variables, strict=True)
        ]
        return f"torch.stack({listed(full)}, 1)"
    return parts[0]
