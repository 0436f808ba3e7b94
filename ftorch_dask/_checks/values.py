"""Checks of a small sample: that it is like the training data, and what the model makes of it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._checks.findings import Finding
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.job import Variable
from ftorch_dask._engine.kernel.chunk import host
from ftorch_dask._engine.planning import features, inputs
from ftorch_dask._engine.planning.inputs import Levels
from ftorch_dask._engine.planning.metadata import valid_range
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._grids.geometry import MIRRORS
from ftorch_dask._spec import units
from ftorch_dask._spec.variables import Derived, Noise, Var

_SAMPLES, _CHUNKS, _SIDE = 4096, 4, 128


def sample_of(plan: Plan, boundary: Boundary) -> tuple[xr.Dataset, Boundary]:
    """Read points spread along the batch dims, and the middle of the halo dims, from few chunks.

    Give them with a boundary that suits them, since they have no fold, pole or faces to join.
    """
    if empty := [dim for dim, n in plan.sizes.items() if not n]:
        raise ValueError(f"The data has no points along {empty}, so there is nothing to try.")
    maps = any(var.maps for var in plan.spec.variables)
    whole_grid = maps or not plan.spec.coords.keys().isdisjoint(plan.spec.halo)
    spec, data, grid = plan.spec, plan.data, plan.job.grid
    chunks, cells = inputs.template(spec, data)[1].chunksizes, 1
    picks: dict[Hashable, Any] = {}
    for halo in grid.halos:
        whole = halo.width is None or whole_grid
        side = halo.size if whole else min(halo.size, _SIDE + -_SIDE % halo.stride)
        start, cells = (halo.size - side) // 2, cells * side
        for own in {halo.dim, spec.staggered.get(halo.dim)} & data.sizes.keys():
            picks[own] = slice(start, start + side + data.sizes[own] - halo.size)
    samples, reads = _SAMPLES // cells, _CHUNKS
    batch = [x for x in plan.job.batch if x not in grid.dims or not whole_grid]
    for done, dim in enumerate(sorted(batch, key=plan.sizes.__getitem__)):
        count = max(2, int(max(samples, 1) ** (1 / (len(batch) - done))))
        picks[dim], read = _spread(chunks.get(dim, (plan.sizes[dim],)), count, reads)
        samples, reads = samples // max(len(picks[dim]), 1), reads // read
    dims = [*spec.inputs.dims, *spec.halo, *spec.staggered.values()]
    names = [*(dim for dim in dims if dim in data.coords), *spec.inputs.names]
    found = xr.Dataset({name: data.variables[name] for name in names})
    for dim in spec.halo.keys() - found.dims:  # where every input lies on the faces
        found[f"({dim})"] = dim, np.zeros(data.sizes[dim])
    if grid.turns_vectors and not whole_grid:
        boundary = {
            x.dim: (*("edge" if grid.faces or rule in MIRRORS else rule for rule in x.rules),)  # type: ignore[misc]
            for x in grid.halos
        }
    return found.isel(picks, missing_dims="ignore").compute(), boundary


def _spread(chunks: tuple[int, ...], count: int, reads: int) -> tuple[np.ndarray, int]:
    """About `count` indices from at most `reads` chunks, and how many chunks that is."""
    edges = sorted({0, *itertools.accumulate(chunks)})
    spans = list(itertools.pairwise(edges)) or [(0, 0)]
    chosen = [spans[i] for i in _evenly(len(spans), min(reads, count))]
    cells = np.concatenate([np.arange(*span) for span in chosen])
    return cells[_evenly(len(cells), count)], len(chosen)


def _evenly(length: int, count: int) -> np.ndarray:
    count = min(length, count)
    return (2 * np.arange(count) + 1) * length // max(2 * count, 1)


_USUAL_FILLS = (-99999, -32768, -32767, -9999, -999.9, -999, 9999, 32767, 65535, 99999)


def check_inputs(plan: Plan, sample: Plan) -> Iterator[Finding]:
    for var in plan.spec.inputs.everything:
        yield from _of_input(var, var in plan.spec.inputs.members, plan, sample)


def _of_input(var: Var, seen: bool, plan: Plan, sample: Plan) -> Iterator[Finding]:
    """Judge a variable. Unless the model has `seen` it, it is only a function's argument."""
    if isinstance(var, Noise):
        return
    if isinstance(var, Derived):
        values, *given = _computed([features.physical(x) for x in (var, *var.of)], sample)
        whole = np.all([np.isfinite(x).reshape(len(x), -1).all(1) for x in given], 0)
        yield from _not_finite(
            var, "function", values[whole], seen and var.transform is None, sample
        )
    else:
        variable = plan.data.variables[var.name]
        factor, offset = units.conversion(var.name, variable.attrs, var.units)
        yield _described(var, variable, factor, offset)
        raw = _by_sample(var, sample)
        values = raw * factor + offset
        yield from _missing(var, raw, plan.spec.missing)
        listings = (
            x
            for x in plan.spec.inputs.variables
            if (x.name, x.dims, x.levels, x.units) == (var.name, var.dims, var.levels, var.units)
        )
        known = np.any([inside_range(x, values, sample.levels) for x in listings], 0)
        yield from _fill_values(var, raw, known)
        yield from _against_valid_range(var, raw, valid_range(variable))
    transformed = values
    if seen and var.transform is not None:
        values, transformed = _computed([features.physical(var), features.unscaled(var)], sample)
        yield from _not_finite(
            var, "transform", np.where(np.isfinite(values), transformed, 0), True, sample
        )
    if var.training_range:
        yield from against_range(var, values, sample.levels)
    elif seen and var.scaled and not var.maps:
        yield from against_scaling(var, transformed, sample.levels)


def _computed(variables: list[Var], sample: Plan) -> list[np.ndarray]:
    """Give the sample of each variable as (point, *core dims), as packing works it out."""
    flat, parts = features.features(
        features.by_cell(sample.spec, sample.spec.inputs.members, sample.data), variables
    )
    rows, pairs = host(flat.data).reshape(-1, flat.shape[-1]), zip(variables, parts, strict=True)
    return [rows[:, part].reshape(-1, *var.shape(sample.levels.sizes)) for var, part in pairs]


def _not_finite(
    var: Var, role: str, values: np.ndarray, last: bool, sample: Plan
) -> Iterator[Finding]:
    """Report NaN or infinity from finite data. After the `last` function, a clip may bound it."""
    if last and var.clip:
        values = (values * np.sign(sample.levels.scale(var, "std"))).clip(*var.clip)
    if bad := (~np.isfinite(values)).sum():
        yield Finding(
            "problem",
            f"The {role} of {var.name!r} gives NaN or infinity on finite data, as the log of 0 "
            f"does, for {bad:,} values of the sample.",
        )


def check_outputs(plan: Plan, sample: Plan) -> Iterator[Finding]:
    results = compute(sample.job, sample.archive, sample.arrays, sample.sizes)
    for output, result in zip(plan.job.output_variables, map(host, results), strict=True):
        finite = np.isfinite(result)
        good = result[finite]
        span = f"{good.min():.4g} to {good.max():.4g}" if good.size else "nothing but NaN"
        shape = _shape(plan.sizes_of(output))
        yield Finding(
            "ok", f"Output {output.name!r} is {output.dtype} {shape}; the sample gives {span}."
        )
        if (xr.Variable(output.dims, ~finite) & ~_tainted(sample, output)).any():
            yield Finding(
                "problem", f"{output.name!r} has NaN or infinity, though no input does there."
            )


def _tainted(sample: Plan, output: Variable) -> xr.Variable:
    """Where an input explains a result that is not finite. With a halo, NaN may spread."""
    job = sample.job
    tainted = xr.Variable((), any(x != x for halo in job.halos for x in halo.rules))
    alike = all(x.points == output.points for x in job.reads) and output.extent == "own"
    apart = job.batch + (job.halo_dims if job.missing == "fill" and alike and not tainted else ())
    apart = tuple(dim for dim in apart if not job.grid.faces or dim != job.grid.faces.dim)
    for source in job.reads:
        gaps = xr.Variable(source.dims, ~np.isfinite(host(sample.arrays[source.array])))
        if source.levels:
            gaps = gaps.isel(
                {source.core_dims[0]: list(source.levels.indices)}, missing_dims="ignore"
            )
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


def _by_sample(var: Var, sample: Plan) -> np.ndarray:
    """The sample as (point, *core dims), in the model's order."""
    values = host(sample.data.variables[var.name].transpose(..., *var.dims).data)
    values = values.real.astype("float64").reshape(-1, *(sample.levels.sizes[d] for d in var.dims))
    for axis, dim in enumerate(var.dims, 1):
        values = (
            values.take(sample.levels.orders[dim], axis) if dim in sample.levels.orders else values
        )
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


# In units of the spec's std: how far a level's typical value, or any one value, may be.
TYPICAL, _RARE, _ABSURD = 10, 25, 200
# In widths of the training range: what counts as outside it, and as far outside.
_CLEARLY, _FAR = 0.01, 3
_REVERSE = "Reverse it, or give the model's labels in coords."
_LOOK = "Look at its units, its levels, and for a fill value."


def inside_range(var: Var, values: np.ndarray, levels: Levels) -> np.ndarray:
    """Find the values, (point, *core dims) in the spec's units, that training had the like of."""
    if not var.training_range:
        return np.zeros(values.shape, bool)
    low, high = (levels.scale(var, role) for role in ("low", "high"))
    # The range may be of float64 data, and these values a float32 copy of it.
    return (values >= low * (1 - 2e-7 * np.sign(low))) & (
        values <= high * (1 + 2e-7 * np.sign(high))
    )


def against_range(var: Var, values: np.ndarray, levels: Levels) -> Iterator[Finding]:
    if not (count := (present := ~np.isnan(values)).sum()):
        return
    if not (outside := present & ~inside_range(var, values, levels)).any():
        yield Finding("ok", f"The sample of {var.name!r} is within its training range.")
        return
    low, high = (np.broadcast_to(levels.scale(var, x), values.shape[1:]) for x in ("low", "high"))
    finite = np.ma.masked_invalid([low, high])
    # A constant, such as a well-mixed gas, has no width. Then its size is the measure.
    span = float(np.ptp(finite) or abs(finite).max()) if finite.count() else 0.0
    margin = _CLEARLY * np.nan_to_num(np.where(high > low, high - low, abs(low)), posinf=0)

    def excess(x: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(np.fmax(low - x, x - high), posinf=np.inf)

    share, worst = (excess(values) > margin).sum() / count, excess(values).argmax()
    for axis, dim in enumerate(var.dims, 1):
        if share > 0.2 and (excess(np.flip(values, axis)) > margin).sum() / count < share / 4:
            yield Finding(
                "problem",
                f"{var.name!r} fits its training range far better reversed along {dim!r}. "
                + _REVERSE,
            )
            return
    ends, far = (
        [x.flat[worst % x.size] for x in (low, high)],
        excess(values).max() > _FAR * span > 0,
    )
    yield Finding(
        "problem" if share > 0.5 or far else "warning",
        f"{outside.sum() / count:.2%} of the sample of {var.name!r} is outside its training range, "
        f"such as {values.flat[worst]:.6g} where that is {ends[0]:.6g} to {ends[1]:.6g}. "
        + (_LOOK if share > 0.5 or far else "out_of_range() shows where."),
    )


def against_scaling(var: Var, values: np.ndarray, levels: Levels) -> Iterator[Finding]:
    """Judge an input with no training range, by its `values` after any transform."""
    mean, std = (levels.scale(var, role) for role in ("mean", "std"))

    def distance(x: np.ndarray) -> np.ma.MaskedArray:
        return abs(np.ma.masked_invalid(x) - mean) / np.ma.masked_equal(abs(std), 0)

    if not (z := distance(values)).count():
        return
    typical = np.ma.median(z, axis=0)
    for axis, dim in enumerate(var.dims, 1):
        flipped = np.ma.median(distance(np.flip(values, axis)), axis=0)
        if np.ma.mean(typical) > max(0.5, 3 * np.ma.mean(flipped)):
            yield Finding(
                "problem",
                f"{var.name!r} fits its scaling far better reversed along {dim!r}. {_REVERSE}",
            )
            return
    # Without a std, the scaling says nothing about how far is far.
    furthest = 0 if var.clip else z.max()  # a clip says that rare values are expected
    if (std != 1).any() and (np.ma.max(typical) > TYPICAL or furthest > _RARE):
        worst = values.flat[z.argmax()]
        yield Finding(
            "problem" if np.ma.max(typical) > TYPICAL or furthest > _ABSURD else "warning",
            f"{var.name!r} is far outside its scaling: {worst:.6g} is {z.max():.3g} std from the "
            f"mean. {_LOOK}",
        )
