"""Whether the data looks like what the model was trained on, and what comes out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xarray as xr

from ftorch_dask._checks.report import Finding
from ftorch_dask._dask.layers import compute
from ftorch_dask._formats.archive import Archive
from ftorch_dask._plan.metadata import valid_range
from ftorch_dask._plan.plan import Plan
from ftorch_dask._spec import units
from ftorch_dask._spec.entries import Var

_USUAL_FILLS = (-99999, -32768, -32767, -9999, -999.9, -999, 9999, 32767, 65535, 99999)
# In units of the spec's std: how far a level's typical value, or any one value, may be.
TYPICAL, _RARE, _ABSURD = 10, 25, 200


def of_inputs(plan: Plan, few: Plan) -> Iterator[Finding]:
    for var in plan.spec.inputs.variables:
        variable = plan.data.variables[var.name]
        factor, offset = units.conversion(var.name, variable.attrs, var.units)
        yield _described(var, variable, factor, offset)
        values = _by_sample(var, few)
        yield from _missing(var, values, plan.spec.missing)
        yield from _fill_values(var, values)
        yield from _against_valid_range(var, values, valid_range(variable))
        if var.scaled:
            yield from _against_scaling(var, values * factor + offset, few)


def of_outputs(plan: Plan, few: Plan, archive: Archive) -> Iterator[Finding]:
    with torch.random.fork_rng(devices=[]):
        results = compute(few.job, archive, None, few.arrays, few.sizes)
    sizes = plan.job.core_sizes | plan.sizes
    for output, result in zip(plan.job.produced, map(host, results), strict=True):
        finite = np.isfinite(result)
        good = result[finite]
        span = f"{good.min():.4g} to {good.max():.4g}" if good.size else "nothing but NaN"
        shape = _shape({dim: sizes[dim] for dim in output.dims})
        yield Finding(
            "ok", f"Output {output.name!r} is {output.dtype} {shape}; the sample gives {span}."
        )
        if (xr.Variable(output.dims, ~finite) & ~_tainted(few)).any():
            yield Finding(
                "problem", f"{output.name!r} has NaN or infinity, though no input does there."
            )


def _tainted(few: Plan) -> xr.Variable:
    """Where an input explains a result that is not finite. With a halo, NaN may spread."""
    job = few.job
    tainted = xr.Variable((), any(halo.boundary != halo.boundary for halo in job.halos))
    apart = job.batch + (job.halo_dims if job.missing == "fill" and not tainted else ())
    for source, array in zip(job.sources, few.arrays, strict=True):
        gaps = xr.Variable(source.dims, ~np.isfinite(host(array)))
        tainted = tainted | gaps.any([dim for dim in source.dims if dim not in apart])
    return tainted


def host(array: Any) -> np.ndarray:
    return array.get() if hasattr(array, "__cuda_array_interface__") else np.asarray(array)


def _shape(sizes: Any) -> str:
    return f"({', '.join(f'{dim}: {n}' for dim, n in sizes.items())})"


def _described(var: Var, variable: Any, factor: float, offset: float) -> Finding:
    label = variable.attrs.get("units")
    text = f"Input {var.name!r} is {variable.dtype} {_shape(variable.sizes)}"
    if var.units and not label:
        return Finding(
            "warning", f"{text} and has no units, so it is taken to be in {var.units!r}."
        )
    text += f" in {label!r}" if label else ""
    if (factor, offset) != (1, 0):
        text += f", converted to {var.units!r} as {factor:.9g} * x" + f" {offset:+.9g}" * bool(
            offset
        )
    return Finding("ok", f"{text}.")


def _by_sample(var: Var, few: Plan) -> np.ndarray:
    """The sample as (point, *core dims), in the model's order."""
    values = host(few.data.variables[var.name].transpose(..., *var.dims).data)
    values = values.real.astype("float64").reshape(-1, *(few.levels.sizes[d] for d in var.dims))
    for axis, dim in enumerate(var.dims, 1):
        values = values.take(few.levels.orders[dim], axis) if dim in few.levels.orders else values
    return values


def _missing(var: Var, values: np.ndarray, missing: str) -> Iterator[Finding]:
    if not np.isnan(values).any():
        return
    share = f"{np.isnan(values).mean():.2%} of the sample of {var.name!r} is NaN"
    if np.isnan(values).all() and missing != "raise":
        yield Finding("warning", f"{share}, so its values were not checked. Check another region.")
    elif missing == "propagate":
        yield Finding(
            "warning", f"{share}, and goes to the model. Consider missing='skip' or 'fill'."
        )
    else:
        yield Finding(
            "problem" if missing == "raise" else "ok", f"{share}, with missing={missing!r}."
        )


def _fill_values(var: Var, values: np.ndarray) -> Iterator[Finding]:
    rounded = values.clip(-1e19, 1e19).astype("float32")
    usual = np.isin(rounded, np.array(_USUAL_FILLS, "float32"))
    distinct = np.unique(values[usual | (abs(values) >= 1e19)])
    # A quantity that is simply huge has many such values, and one that passes 99999 has neighbours.
    for value in distinct if len(distinct) <= 3 else ():
        others = values[np.isfinite(values) & (values != value)]
        if not np.isclose(others, value, rtol=0.01).any():
            yield Finding(
                "problem",
                f"{var.name!r} has the value {value:.6g}, which looks like an undeclared fill "
                "value. Turn it into NaN with .where().",
            )


def _against_valid_range(
    var: Var, values: np.ndarray, limits: tuple[float, float] | None
) -> Iterator[Finding]:
    """Real files often have a wrong range, so it is reported, and nothing is masked by it."""
    if limits is None:
        return
    (low, high), span = limits, "{:.6g} to {:.6g}".format(*limits)
    # Unpacking rounds the values, and not the limits.
    slack = 1e-6 * max(abs(each) for each in limits if np.isfinite(each))
    outside = values[(values < low - slack) | (values > high + slack)]
    if low > high:
        yield Finding("ok", f"The valid range of {var.name!r}, {span}, is empty, and is ignored.")
    elif outside.size:
        yield Finding(
            "warning",
            f"{outside.size / values.size:.2%} of the sample of {var.name!r} is outside its valid "
            f"range of {span}, such as {outside[0]:.6g}, and goes to the model. If those are "
            "flags, turn them into NaN with .where().",
        )


def _against_scaling(var: Var, values: np.ndarray, few: Plan) -> Iterator[Finding]:
    mean, std = (few.levels.scale(var, role) for role in ("mean", "std"))

    def distance(x: np.ndarray) -> np.ma.MaskedArray:
        return abs(np.ma.masked_invalid(x) - mean) / np.ma.masked_equal(abs(std), 0)

    if not (z := distance(values)).count():
        return
    typical = np.ma.median(z, axis=0)
    for axis, dim in enumerate(var.dims, 1):
        flipped = np.ma.median(distance(np.flip(values, axis)), axis=0)
        if np.ma.mean(typical) > max(0.5, 3 * np.ma.mean(flipped)):
            advice = "Reverse it, or give the model's labels in coords."
            yield Finding(
                "problem",
                f"{var.name!r} fits its scaling far better reversed along {dim!r}. {advice}",
            )
            return
    # Without a std, the scaling says nothing about how far is far.
    if (std != 1).any() and (np.ma.max(typical) > TYPICAL or z.max() > _RARE):
        worst = values.flat[z.argmax()]
        yield Finding(
            "problem" if np.ma.max(typical) > TYPICAL or z.max() > _ABSURD else "warning",
            f"{var.name!r} is far outside its scaling: {worst:.6g} is {z.max():.3g} std from the "
            "mean. Look at its units, its levels, and for a fill value.",
        )
