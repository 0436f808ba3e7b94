"""Scaling and training ranges, fitted in one pass, and where data leaves those ranges."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import torch
import xarray as xr

from ftorch_dask._checks.labels import check_half_levels, check_inverses
from ftorch_dask._checks.values import ABSURD_STDS, fill_advice, training_limits
from ftorch_dask._engine.kernel.chunk import host
from ftorch_dask._engine.planning import features, inputs
from ftorch_dask._engine.planning.fills import likely_fills
from ftorch_dask._engine.planning.masks import Mask, masked
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec import units
from ftorch_dask._spec.arguments import EntryList
from ftorch_dask._spec.entries import Group, members
from ftorch_dask._spec.errors import one_of
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Derived, Noise, Var

_PIECE_BYTES = 1 << 27
_BLOCK = 1 << 17  # values that are summed at once, and stay in the cache meanwhile
_FLOAT32_STEP = float(np.finfo("float32").eps)


class _Moments(NamedTuple):
    """Each feature's statistics, without NaN. `squares` sums squared distances from the mean."""

    samples: Any
    mean: Any
    squares: Any
    low: Any
    high: Any


def fitted(spec: Spec, names: Mapping[str, Any] | None, data: Any, method: str, mask: Mask) -> Spec:
    """Fill in the scaling, ranges and units that a spec lacks. `names` renames it to the data's."""
    one_of(method, ("standard", "range"), "method")
    theirs = spec.renamed(names).without_derived_outputs()
    data = inputs.as_dataset(masked(spec.renamed(names), data, mask, targets=True), theirs)
    given = [var for var in theirs.inputs.members if not isinstance(var, Noise)]
    targets = [x for x in _unscaled(theirs.outputs) if x.name in data.variables]
    # What a Derived is made from gets no scaling, but a fill value in it would spoil that of both.
    arguments = [theirs.inputs.with_units(x) for x in theirs.inputs.variables if x not in given]
    given += [features.physical(var) for var in arguments]
    variables = [*given, *map(target, targets)]
    plan = features.by_cell(theirs, variables, data)
    check_inverses(replace(plan, spec=theirs))
    check_half_levels(plan)
    moments: dict[Var, tuple[_Moments, _Moments]] = {}
    read = dict(zip([*given, *targets], variables, strict=True))
    # On a staggered grid, each point has its own number of cells.
    for at in dict.fromkeys(var.at if theirs.staggered else None for var in read):
        there = [var for var in read if at in (var.at, None)]
        moments |= zip(there, _moments(plan, [read[var] for var in there]), strict=True)
    unscaled = [*_unscaled(theirs.inputs), *targets]
    for var, (physical, _) in moments.items():
        _refuse_fills(read[var], physical, plan)

    def with_fit(own: Any, renamed: EntryList) -> Any:
        twins = iter(renamed.members)

        def changed(var: Var) -> Var:
            if var in spec.outputs.derived or (twin := next(twins)) not in moments:
                return var
            physical, seen = moments[twin]
            profile = functools.partial(_profile, var=var, twin=twin, plan=plan)
            if twin in unscaled:
                var = var.with_scaling(*map(profile, _scaling(twin, physical, seen, method)))
            if own is spec.inputs and not var.training_range:
                # A level that was all NaN gets a low above its high, so that nothing is in range.
                # with_range would refuse that pair, so each end goes through it alone.
                ends = [var.with_range((profile(x), None)) for x in (physical.low, physical.high)]
                labels = var.labels | dict.fromkeys(("low", "high"), ends[0].labels["low"])
                limits = tuple(x.profiles()["low"] for x in ends)
                var = var.changed(training_range=limits, labels=labels)
            if not (var.units or isinstance(var, Derived) or "units" in var.attrs):
                var = var.changed(units=data.variables[twin.name].attrs.get("units"))
            return var

        return own.mapped(changed)

    new_inputs = with_fit(spec.inputs, theirs.inputs)
    return replace(spec, inputs=new_inputs, outputs=with_fit(spec.outputs, theirs.outputs))


def _refuse_fills(var: Var, physical: _Moments, plan: Plan) -> None:
    """Refuse a level's lowest or highest value that looks like a fill value.

    One is taken as real where a stated training range or scaling allows for it.
    """
    if isinstance(var, Derived):
        return
    ends = np.reshape([physical.low, physical.high], (2, *var.shape(plan.levels.sizes)))
    doubted = np.isfinite(ends)
    if var.training_range:
        low, high = training_limits(var, plan)
        doubted &= (ends < low) | (ends > high)
    if var.scaled and var.transform is None:
        mean, std = (plan.levels.scale(var, role) for role in ("mean", "std"))
        doubted &= abs(ends - mean) > ABSURD_STDS * abs(std)
    stored = plan.data.variables[var.name]
    factor, offset = units.conversion(var.name, stored.attrs, var.units)
    for value in likely_fills((ends[doubted] - offset) / factor, stored):
        raise ValueError(fill_advice(var.name, value))


def _unscaled(side: EntryList) -> list[Var]:
    """List the variables with no scaling, apart from those of a tensor of integers."""
    entries = (x for x in side.entries if not (isinstance(x, Group) and x.flat))
    variables = (var for entry in entries for var in members(entry))
    return [x for x in variables if not x.has_scaling and (x.dtype is None or x.dtype.kind == "f")]


def _moments(plan: Plan, variables: Sequence[Var]) -> list[tuple[_Moments, _Moments]]:
    """Give each variable's moments in physical units, and after its transform."""
    if empty := [dim for dim, n in plan.sizes.items() if not n]:
        raise ValueError(f"The data has no points along {empty}, so there is nothing to fit.")
    transformed = [features.unscaled(var) for var in variables if var.transform is not None]
    wanted = [*map(features.physical, variables), *transformed]
    if any(isinstance(array, da.Array) for array in plan.arrays):
        values, parts = features.features(plan, wanted)
        sums = [dask.delayed(_chunk_moments)(x) for x in values.data.to_delayed().ravel()]
        while len(sums) > 1:
            sums = [dask.delayed(_merged)(sums[i : i + 16]) for i in range(0, len(sums), 16)]
        whole = sums[0].compute()
    else:
        sums = []
        for piece in _pieces(plan, sum(var.size(plan.levels.sizes) for var in wanted)):
            values, parts = features.features(replace(plan, data=piece), wanted)
            sums.append(_chunk_moments(values.data))
        whole = _merged(sums)
    each = [_Moments(*whole[:, part]) for part in parts]
    later = iter(each[len(variables) :])
    pairs = zip(variables, each, strict=False)
    return [(own, own if var.transform is None else next(later)) for var, own in pairs]


def _pieces(plan: Plan, features: int) -> Iterator[xr.Dataset]:
    """Cut data that is in memory, since all its features in float64 might not fit there."""
    if not plan.job.batch:
        yield plan.data
        return
    count = math.ceil(8 * features * math.prod(plan.sizes.values()) / _PIECE_BYTES)
    dim = max(plan.job.batch, key=lambda dim: min(plan.sizes[dim], count))
    step = math.ceil(plan.sizes[dim] / count)
    for start in range(0, plan.sizes[dim], step):
        yield plan.data.isel({dim: slice(start, start + step)})


def _chunk_moments(chunk: Any) -> np.ndarray:
    """Give the _Moments of a chunk whose last axis is the features, as rows."""
    rows = host(chunk).reshape(-1, chunk.shape[-1])
    step = max(1, _BLOCK // rows.shape[1])
    return _merged([_row_moments(rows[i : i + step]) for i in range(0, max(len(rows), 1), step)])


def _row_moments(x: np.ndarray) -> np.ndarray:
    present = x == x
    with np.errstate(all="ignore"):  # infinity is refused later, by name
        mean = x.sum(0, where=present) / np.maximum(samples := present.sum(0), 1)
        squares = np.square(x - mean).sum(0, where=present)
    ends = np.fmin.reduce(x, initial=np.inf), np.fmax.reduce(x, initial=-np.inf)
    return np.stack([samples, mean, squares, *ends])


def _merged(summaries: Sequence[np.ndarray]) -> np.ndarray:
    """Merge about the common mean, so that nothing cancels as it would in a sum of squares."""
    each = _Moments(*np.stack(summaries, 1))
    with np.errstate(all="ignore"):
        mean = (each.samples * each.mean).sum(0) / np.maximum(samples := each.samples.sum(0), 1)
        squares = (each.squares + each.samples * (each.mean - mean) ** 2).sum(0)
    return np.stack([samples, mean, squares, each.low.min(0), each.high.max(0)])


def _scaling(var: Var, physical: _Moments, seen: _Moments, method: str) -> tuple[np.ndarray, ...]:
    """Give a mean and std from the moments that the model has `seen`, after any transform."""
    if not physical.samples.any():
        raise ValueError(f"{var.name!r} is NaN everywhere, so it has no mean.")
    if (seen.samples < physical.samples).any() or not np.isfinite(seen.squares).all():
        cause = "gives NaN or infinity once transformed, as the log of 0 does"
        cause = "has infinity in it" if seen is physical else cause
        raise ValueError(f"{var.name!r} {cause}, so its scaling cannot be fitted.")
    spread = np.sqrt(seen.squares / np.maximum(seen.samples, 1))
    spread = spread if method == "standard" else seen.high - seen.low
    mean = np.where(seen.low == seen.high, seen.low, seen.mean)
    # A constant or a trace must have a std of exactly 0. Any other would blow its rounding, or a
    # host model's floor of 1e-12, up into a huge input.
    varies = _varies(physical) & (seen.low < seen.high)
    largest = np.max(spread, where=varies, initial=0)
    trace = spread < np.clip(_FLOAT32_STEP * largest, 1e-30, 1e-10)
    # A level that float32 could not resolve keeps its signal, but not at a scale that blows up.
    return mean, np.where(varies & ~trace, np.maximum(spread, 2e-9 * abs(mean)), 0)


def _varies(moments: _Moments) -> np.ndarray:
    """Tell the levels whose values differ by more than the rounding of their own precision."""
    ends = np.array([moments.low, moments.high])
    with np.errstate(over="ignore"):
        step = np.where((ends.astype("float32") == ends).all(0), _FLOAT32_STEP, 1e-14)
    return moments.high - moments.low > 3 * step * abs(moments.mean)


def _profile(values: np.ndarray, var: Var, twin: Var, plan: Plan) -> xr.DataArray:
    """Label a profile, so that data on other levels is refused. `twin` has the data's names."""
    known, span = plan.levels.labels, twin.levels or slice(None)
    pairs = zip(var.dims, twin.dims, strict=True)
    labels = {dim: known[theirs][span] for dim, theirs in pairs if theirs in known}
    return xr.DataArray(values.reshape(twin.shape(plan.levels.sizes)), labels, var.dims)


def out_of_range(spec: Spec, archive: ModelArchive | None, data: Any) -> xr.Dataset:
    """Flag the values of each input that are outside its training range."""
    if not (ranged := spec.inputs.ranged):
        raise ValueError(
            f"No input of {spec.name} has a training_range. Give one, or use fit_scaling."
        )
    plan, flags = features.by_cell(spec, spec.inputs.members, data), []
    for number, var in enumerate(ranged):
        outside = functools.partial(_outside, *training_limits(var, plan))
        marker = Var(f"({number})", var.dims, levels=var.levels, transform=outside, dtype=bool)
        flags.append(marker.changed(at=var.at))
    whole, results = features.passed_through(plan, list(map(features.physical, ranged)), flags)
    found: dict[str, xr.Variable] = {}
    for var, variable, values in zip(ranged, whole.job.output_variables, results, strict=False):
        # A coordinate's flags cannot take the name that its labels have.
        name = f"{var.name}_out_of_range" if var.name in plan.data.coords else var.name
        flag = whole.horizontal.to_data(variable, values)
        found[name] = found[name] | flag if name in found else flag
    return replace(plan, archive=archive).dataset(found, "inputs out of the range of")


def _outside(low: np.ndarray, high: np.ndarray, x: torch.Tensor) -> torch.Tensor:
    return (x < torch.tensor(low)) | (x > torch.tensor(high))


def target(output: Var) -> Var:
    """Return the input that packs to what the model should give for an output."""
    if output.transform is not None and output.inverse is None:
        raise ValueError(
            f"The output {output.name!r} has a transform, so training needs its inverse=, which "
            "takes the data back to what the model gives."
        )
    # Whole numbers are for a loss that takes classes.
    plain = not (output.scaled or output.transform is not None)
    whole = output.dtype is not None and output.dtype.kind in "iu"
    dtype = output.dtype if plain and whole else None
    units = output.units or output.attrs.get("units")
    return output.changed(
        transform=output.inverse, inverse=None, clip=None, dtype=dtype, units=units, mask=None
    )
