"""Checks of a small sample: that it is like the training data, and what the model makes of it."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._checks.findings import Finding
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.job import Variable
from ftorch_dask._engine.kernel.chunk import host
from ftorch_dask._engine.planning import features, inputs
from ftorch_dask._engine.planning.fills import likely_fills
from ftorch_dask._engine.planning.inputs import Levels
from ftorch_dask._engine.planning.metadata import valid_range
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._grids.geometry import MIRRORS
from ftorch_dask._grids.labels import lat_lon_names
from ftorch_dask._spec import units
from ftorch_dask._spec.variables import Derived, Noise, Var

# The most that a sample has: points in all, chunks read, and cells along a halo dim.
_SAMPLES, _CHUNKS, _SIDE = 4096, 4, 128
# In stds from the mean: the limit for a level's median, and for a warning or problem at any value.
TYPICAL_STDS, _RARE_STDS, ABSURD_STDS = 10, 25, 200
# In widths of the training range: what counts as clearly outside it, and as far outside.
_CLEARLY, _FAR = 0.01, 3
_REVERSE = "Reverse it, or give the model's labels in coords."
_LOOK = "Look at its units, its levels, and for a fill value."


def read_sample(plan: Plan, boundary: Boundary) -> tuple[xr.Dataset, Boundary]:
    """Read points spread along the batch dims, and the middle of the halo dims, from few chunks.

    Return a boundary for them too, since a piece of a grid has no fold, pole or faces to join.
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
        picks[dim], read = _pick_indices(chunks.get(dim, (plan.sizes[dim],)), count, reads)
        samples, reads = samples // max(len(picks[dim]), 1), reads // read
    dims = [*spec.inputs.dims, *spec.halo, *spec.staggered.values()]
    names: list[Hashable] = [*(dim for dim in dims if dim in data.coords), *spec.inputs.names]
    # Latitudes and longitudes may be all that says on which side the faces lie.
    names += [*itertools.chain(*lat_lon_names(data, lazy=False))] if spec.staggered else []
    found = xr.Dataset({name: data.variables[name] for name in names})
    for dim in spec.halo.keys() - found.dims:  # where every input lies on the faces
        found[f"({dim})"] = dim, np.zeros(data.sizes[dim])
    if grid.turns_vectors and not whole_grid:
        boundary = {
            x.dim: (*("edge" if grid.faces or rule in MIRRORS else rule for rule in x.rules),)  # type: ignore[misc]
            for x in grid.halos
        }
    return found.isel(picks, missing_dims="ignore").compute(), boundary


def _pick_indices(chunks: tuple[int, ...], count: int, reads: int) -> tuple[np.ndarray, int]:
    """Pick about `count` indices from at most `reads` chunks, and count the chunks used."""
    edges = sorted({0, *itertools.accumulate(chunks)})
    spans = list(itertools.pairwise(edges)) or [(0, 0)]
    chosen = [spans[i] for i in _evenly(len(spans), min(reads, count))]
    cells = np.concatenate([np.arange(*span) for span in chosen])
    return cells[_evenly(len(cells), count)], len(chosen)


def _evenly(length: int, count: int) -> np.ndarray:
    count = min(length, count)
    return (2 * np.arange(count) + 1) * length // max(2 * count, 1)


def check_inputs(plan: Plan, sample: Plan) -> Iterator[Finding]:
    """Check the values of each input, and of each argument of a Derived."""
    cells = features.by_cell(sample.spec, sample.spec.inputs.members, sample.data)
    real_parts = {name: x.data.real for name, x in cells.data.items()}
    real = replace(cells, data=cells.data.copy(data=real_parts))
    for var in plan.spec.inputs.all_variables:
        if isinstance(var, Noise):
            continue
        seen, var = var in plan.spec.inputs.members, plan.spec.inputs.with_units(var)
        physical = features.physical(var)
        if isinstance(var, Derived):
            values, *given = _packed([physical, *map(features.physical, var.of)], cells)
            whole = np.all([np.isfinite(x).reshape(len(x), -1).all(1) for x in given], 0)
            last = seen and var.transform is None
            yield from _not_finite(var, "function", values[whole], last, sample)
        else:
            values, raw = _packed([physical, physical.changed(units=None)], real)
            yield _describe_input(var, plan.data.variables[var.name])
            yield from _missing(var, raw, plan.spec.missing)
            yield from _fill_values(var, raw, values, sample)
            yield from _land_as_zeros(var, raw, plan.data)
            yield from _against_valid_range(var, raw, valid_range(plan.data.variables[var.name]))
        transformed = values
        if seen and var.transform is not None:
            (transformed,) = _packed([features.unscaled(var)], cells)
            from_finite = np.where(np.isfinite(values), transformed, 0)
            yield from _not_finite(var, "transform", from_finite, True, sample)
        if var.training_range:
            yield from _against_range(var, values, sample)
        elif seen and var.scaled and not var.maps:
            yield from _against_scaling(var, transformed, sample.levels)


def _packed(variables: list[Var], cells: Plan) -> list[np.ndarray]:
    """Give each variable as (point, *core dims), in the order and units that packing gives it."""
    flat, parts = features.features(cells, variables)
    rows, pairs = host(flat.data).reshape(-1, flat.shape[-1]), zip(variables, parts, strict=True)
    return [rows[:, part].reshape(-1, *var.shape(cells.levels.sizes)) for var, part in pairs]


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
        title = f"Output {output.name!r} is {output.dtype} {_shape(plan.sizes_of(output))}"
        yield Finding("ok", f"{title}; the sample gives {span}.")
        if (xr.Variable(output.dims, ~finite) & ~_explained_nan(sample, output)).any():
            yield Finding(
                "problem", f"{output.name!r} has NaN or infinity, though no input does there."
            )


def _explained_nan(sample: Plan, output: Variable) -> xr.Variable:
    """Mark the results that an input's NaN or infinity can reach. A halo lets it spread."""
    job = sample.job
    explained = xr.Variable((), any(x != x for halo in job.halos for x in halo.rules))
    alike = all(x.points == output.points for x in job.reads) and output.extent == "own"
    apart = job.batch + (job.halo_dims if job.missing == "fill" and alike and not explained else ())
    apart = tuple(dim for dim in apart if not job.grid.faces or dim != job.grid.faces.dim)
    for source in job.reads:
        gaps = xr.Variable(source.dims, ~np.isfinite(host(sample.arrays[source.array])))
        if source.levels:
            levels = {source.core_dims[0]: list(source.levels.indices)}
            gaps = gaps.isel(levels, missing_dims="ignore")
        explained = explained | gaps.any([dim for dim in source.dims if dim not in apart])
    return explained


def _shape(sizes: Any) -> str:
    return f"({', '.join(f'{dim}: {n}' for dim, n in sizes.items())})"


def _describe_input(var: Var, variable: xr.Variable) -> Finding:
    label = variable.attrs.get("units")
    factor, offset = units.conversion(var.name, variable.attrs, var.units)
    text = f"Input {var.name!r} is {variable.dtype} {_shape(variable.sizes)}"
    if var.units and not label:
        text += f" and has no units, so it is taken to be in {var.units!r}."
        return Finding("warning", text)
    text += f" in {label!r}" if label else ""
    if (factor, offset) != (1, 0):
        text += f", converted to {var.units!r} as {factor:.9g} * x"
        text += f" {offset:+.9g}" if offset else ""
    return Finding("ok", f"{text}.")


def _missing(var: Var, values: np.ndarray, missing: str) -> Iterator[Finding]:
    if not np.isnan(values).any():
        return
    share = f"{np.isnan(values).mean():.2%} of the sample of {var.name!r} is NaN"
    if np.isnan(values).all() and missing != "raise":
        yield Finding("warning", f"{share}, so its values were not checked. Check another region.")
    elif missing == "propagate":
        advice = "Consider missing='skip' or 'fill'."
        yield Finding("warning", f"{share}, and goes to the model. {advice}")
    else:
        text = f"{share}, with missing={missing!r}."
        yield Finding("problem" if missing == "raise" else "ok", text)


def _fill_values(var: Var, raw: np.ndarray, values: np.ndarray, sample: Plan) -> Iterator[Finding]:
    """Look for fill values in the `raw` data, except where its `values` are in a training range."""
    known = np.zeros(values.shape, bool)
    for x in sample.spec.inputs.ranged:
        if (x.name, x.dims, x.levels, x.units) == (var.name, var.dims, var.levels, var.units):
            low, high = training_limits(x, sample)
            known |= (values >= low) & (values <= high)
    for value in likely_fills(raw[~known], raw):
        yield Finding("problem", fill_advice(var.name, value))


def fill_advice(name: str, value: float) -> str:
    return (
        f"{name!r} has the value {value:.6g}, which looks like an undeclared fill value. Turn it "
        "into NaN with .where(), or give a mask. If it is real, state a training_range that has it."
    )


def _land_as_zeros(var: Var, raw: np.ndarray, data: xr.Dataset) -> Iterator[Finding]:
    """Look for zeros that the other values do not lead up to, as those of rain or clouds do."""
    others, zeros = np.unique(raw[np.isfinite(raw) & (raw != 0)]), raw == 0
    is_field = var.name in data.data_vars and (var.dtype is None or var.dtype.kind == "f")
    if not (is_field and zeros.any() and others.size) or others.tolist() == [1] or raw.size < 16:
        return
    if others[0] < 0 < others[-1]:  # a velocity, which is hardly ever 0 at every level at once
        found = zeros.reshape(len(raw), -1).all(1).mean() > 0.02
    else:
        nearest = np.sort(abs(others))[:9]
        found = nearest[0] > 2 * np.ptp(nearest)
    if found:
        mask = next((str(name) for name in data.variables if "mask" in str(name).lower()), "NAME")
        yield Finding(
            "warning",
            f"{zeros.mean():.2%} of the sample of {var.name!r} is exactly 0, as NEMO and ICON "
            "store land, and goes to the model as data. If that is land, say where the data is, "
            f"with mask={mask!r}, or --mask {mask} for the command.",
        )


def _against_valid_range(
    var: Var, values: np.ndarray, limits: tuple[float, float] | None
) -> Iterator[Finding]:
    """Report values outside `valid_range`. Files often get it wrong, so it masks nothing."""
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


def training_limits(var: Var, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Give the lowest and highest values that count as inside a variable's training range.

    The range is widened by float32's rounding in the data's own units. Otherwise a float32 copy of
    float64 training data would be outside it.
    """
    attrs = {} if isinstance(var, Derived | Noise) else plan.data.variables[var.name].attrs
    factor, offset = units.conversion(var.name, attrs, var.units)
    low, high = (plan.levels.scale(var, role) for role in ("low", "high"))
    sizes = (np.nan_to_num(np.maximum(abs(x), abs(x - offset)), posinf=0) for x in (low, high))
    below, above = (2e-7 * size + 1e-45 * abs(factor) for size in sizes)
    return low - below, high + above


def _against_range(var: Var, values: np.ndarray, sample: Plan) -> Iterator[Finding]:
    """Report values outside the training range, and levels that would fit it better reversed."""
    if not (count := (~np.isnan(values)).sum()):
        return
    levels, (lowest, highest) = sample.levels, training_limits(var, sample)
    if not (outside := (values < lowest) | (values > highest)).any():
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
            fault = f"{var.name!r} fits its training range far better reversed along {dim!r}."
            yield Finding("problem", f"{fault} {_REVERSE}")
            return
    ends = [x.flat[worst % x.size] for x in (low, high)]
    serious = share > 0.5 or excess(values).max() > _FAR * span > 0
    yield Finding(
        "problem" if serious else "warning",
        f"{outside.sum() / count:.2%} of the sample of {var.name!r} is outside its training range, "
        f"such as {values.flat[worst]:.6g} where that is {ends[0]:.6g} to {ends[1]:.6g}. "
        + (_LOOK if serious else "out_of_range() shows where."),
    )


def _against_scaling(var: Var, values: np.ndarray, levels: Levels) -> Iterator[Finding]:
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
            fault = f"{var.name!r} fits its scaling far better reversed along {dim!r}."
            yield Finding("problem", f"{fault} {_REVERSE}")
            return
    # Without a std, the scaling says nothing about how far is far.
    furthest = 0 if var.clip else z.max()  # a clip says that rare values are expected
    if (std != 1).any() and (np.ma.max(typical) > TYPICAL_STDS or furthest > _RARE_STDS):
        worst = values.flat[z.argmax()]
        yield Finding(
            "problem" if np.ma.max(typical) > TYPICAL_STDS or furthest > ABSURD_STDS else "warning",
            f"{var.name!r} is far outside its scaling: {worst:.6g} is {z.max():.3g} std from the "
            f"mean. {_LOOK}",
        )
