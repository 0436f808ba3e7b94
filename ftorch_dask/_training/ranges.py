"""Where data lies outside the range that a model was trained on."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr

from ftorch_dask._plan import features
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

_ROUNDING = 1e-12  # a Derived's last bits may differ from those that the range was fitted to


def out_of_range(spec: Spec, data: Any, provenance: Mapping[str, str]) -> xr.Dataset:
    if not (ranged := [var for var in spec.inputs.everything if var.training_range]):
        raise ValueError(
            f"No input of {spec.name} has a training_range. Give one, or use fit_scaling."
        )
    plan, flags = features.by_cell(spec, spec.inputs.members, data), []
    for number, var in enumerate(ranged):
        low, high = (plan.levels.scale(var, role) for role in ("low", "high"))
        limits = low * (1 - _ROUNDING * np.sign(low)), high * (1 + _ROUNDING * np.sign(high))
        outside = functools.partial(_outside, np.asarray(limits[0]), np.asarray(limits[1]))
        flags.append(
            Var(
                f"({number})", var.dims, levels=var.levels, transform=outside, dtype=bool, at=var.at
            )
        )
    whole, results = features.passed_through(plan, list(map(features.physical, ranged)), flags)
    found: dict[str, xr.Variable] = {}
    for var, operand, values in zip(ranged, whole.job.produced, results, strict=False):
        # A coordinate's flags cannot take the name that its labels have.
        name = f"{var.name}_out_of_range" if var.name in plan.data.coords else var.name
        flag = whole.frame.to_data(operand, values)
        found[name] = found[name] | flag if name in found else flag
    return plan.dataset(found, provenance)


def _outside(low: np.ndarray, high: np.ndarray, x: torch.Tensor) -> torch.Tensor:
    return (x < torch.tensor(low)) | (x > torch.tensor(high))
