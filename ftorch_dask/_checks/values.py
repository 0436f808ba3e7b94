"""Whether the data looks like what the model was trained on, and what comes out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xarray as xr

from ftorch_dask._checks import plausibility
from ftorch_dask._checks.report import Finding
from ftorch_dask._dask.layers import compute
from ftorch_dask._formats.archive import Archive
from ftorch_dask._kernel.samples import host
from ftorch_dask._plan import features
from ftorch_dask._plan.metadata import valid_range
from ftorch_dask._plan.plan import Plan
from ftorch_dask._spec import units
from ftorch_dask._spec.variables import Derived, Noise, Var
from ftorch_dask._step.job import Operand

_USUAL_FILLS = (-99999, -32768, -32767, -9999, -999.9, -999, 9999, 32767, 65535, 99999)


def of_inputs(plan: Plan, few: Plan) -> Iterator[Finding]:
    seen, said = plan.spec.inputs.members, set()
    for var in plan.spec.inputs.everything:
        for finding in _of_input(var, var in seen, plan, few):
            if finding not in said:  # of a variable that is listed twice
                said.add(finding)
                yield finding


def _of_input(var: Var, seen: bool, plan: Plan, few: Plan) -> Iterator[Finding]:
    """Judge a variable. Unless the model has `seen` it, it is only a function's argument."""
    if isinstance(var, Noise):
        return
    if isinstance(var, Derived):
        values, *given = _computed([features.physical(x) for x in (var, *var.of)], few)
        whole = np.all([np.isfinite(x).reshape(len(x), -1).all(1) for x in given], 0)
        yield from _not_finite(var, "function", values[whole], seen and var.transform is None, few)
    else:
        variable = plan.data.variables[var.name]
        factor, offset = units.conversion(var.name, variable.attrs, var.units)
        yield _described(var, variable, factor, offset)
        raw = _by_sample(var, few)
        values = raw * factor + offset
        yield from _missing(var, raw, plan.spec.missing)
        listings = (
            x
            for x in plan.spec.inputs.variables
            if (x.name, x.dims, x.levels, x.units) == (var.name, var.dims, var.levels, var.units)
        )
        known = np.any([plausibility.inside_range(x, values, few.levels) for x in listings], 0)
        yield from _fill_values(var, raw, known)
        yield from _against_valid_range(var, raw, valid_range(variable))
    transformed = values
    if seen and var.transform is not None:
        values, transformed = _computed([features.physical(var), features.unscaled(var)], few)
        yield from _not_finite(
            var, "transform", np.where(np.isfinite(values), transformed, 0), True, few
        )
    if var.training_range:
        yield from plausibility.against_range(var, values, few.levels)
    elif seen and var.scaled and not var.maps:
        yield from plausibility.against_scaling(var, transformed, few.levels)


def _computed(variables: list[Var], few: Plan) -> list[np.ndarray]:
    """Give the sample of each variable as (point, *core dims), as packing works it out."""
    flat, parts = features.features(
        features.by_cell(few.spec, few.spec.inputs.members, few.data), variables
    )
    rows, pairs = host(flat.data).reshape(-1, flat.shape[-1]), zip(variables, parts, strict=True)
    return [rows[:, part].reshape(-1, *var.shape(few.levels.sizes)) for var, part in pairs]


def _not_finite(
    var: Var, role: str, values: np.ndarray, last: bool, few: Plan
) -> Iterator[Finding]:
    """Report NaN or infinity from finite data. After the `last` function, a clip may bound it."""
    if last and var.clip:
        values = (values * np.sign(few.levels.scale(var, "std"))).clip(*var.clip)
    if bad := (~np.isfinite(values)).sum():
        yield Finding(
            "problem",
            f"The {role} of {var.name!r} gives NaN or infinity on finite data, as the log of 0 "
            f"does, for {bad:,} values of the sample.",
        )


def of_outputs(plan: Plan, few: Plan, archive: Archive) -> Iterator[Finding]:
    with torch.random.fork_rng(devices=[]):
        results = compute(few.job, archive, None, few.arrays, few.sizes)
    for output, result in zip(plan.job.produced, map(host, results), strict=True):
        finite = np.isfinite(result)
        good = result[finite]
        span = f"{good.min():.4g} to {good.max():.4g}" if good.size else "nothing but NaN"
        shape = _shape(plan.sizes_of(output))
        yield Finding(
            "ok", f"Output {output.name!r} is {output.dtype} {shape}; the sample gives {span}."
        )
        if (xr.Variable(output.dims, ~finite) & ~_tainted(few, output)).any():
            yield Finding(
                "problem", f"{output.name!r} has NaN or infinity, though no input does there."
            )


def _tainted(few: Plan, output: Operand) -> xr.Variable:
    """Where an input explains a result that is not finite. With a halo, NaN may spread."""
    job = few.job
    tainted = xr.Variable((), any(x != x for halo in job.halos for x in halo.rules))
    alike = (
        all(job.sources[x.array].points == output.points for x in job.reads)
        and output.extent == "own"
    )
    apart = job.batch + (job.halo_dims if job.missing == "fill" and alike and not tainted else ())
    apart = tuple(dim for dim in apart if not job.grid.faces or dim != job.grid.faces.dim)
    for field in job.reads:
        source = job.sources[field.array]
        gaps = xr.Variable(source.dims, ~np.isfinite(host(few.arrays[field.array])))
        if field.levels:
            gaps = gaps.isel({field.dims[0]: list(field.levels.cells)}, missing_dims="ignore")
        tainted = tainted | gaps.any([dim for dim in source.dims if dim not in apart])
    return tainted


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
    return values[:, var.levels] if var.levels else values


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


def _fill_values(var: Var, values: np.ndarray, known: np.ndarray) -> Iterator[Finding]:
    """Look for fill values, but not among those that are `known` from training."""
    rounded = values.clip(-1e19, 1e19).astype("float32")
    usual = np.isin(rounded, np.array(_USUAL_FILLS, "float32"))
    distinct = np.unique(values[~known & (usual | (abs(values) >= 1e19))])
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
