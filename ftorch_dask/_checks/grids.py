"""Checks that the data has the ends, fold, poles or faces that its boundary says."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._checks.findings import Finding
from ftorch_dask._checks.values import TYPICAL
from ftorch_dask._engine.kernel.chunk import host
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.folds import (
    MOST_GHOSTS,
    Fold,
    count_ghost_cells,
    find_fold,
    opposite_row,
    typical_difference,
    without_ghost_cells,
)
from ftorch_dask._grids.geometry import FOLDS, MIRRORS, Rule
from ftorch_dask._grids.labels import goes_round, pole_at
from ftorch_dask._spec.horizontal import GEOGRAPHIC, POINTS, horizontal_axis
from ftorch_dask._spec.variables import Derived, Noise, Var

_LEVELS = 4


def _read(
    plan: Plan, x: xr.Variable, dims: Sequence[Hashable], picks: Mapping[Any, Any]
) -> np.ndarray:
    """Give these `picks` of one sample as (*dims, level), with a few levels. Land, or 0, is NaN."""
    others = {dim: n for dim, n in x.sizes.items() if dim not in dims}
    few = {
        dim: slice(None, None, -(-n // _LEVELS)) if dim in plan.spec.inputs.dims else 0
        for dim, n in others.items()
    }
    values = host(x.isel(few | dict(picks)).transpose(*dims, ...).compute().data).real
    values = values.reshape(*values.shape[: len(dims)], -1).astype(float)
    return np.where(np.isfinite(values) & (values != 0), values, np.nan)


def _fields(plan: Plan) -> Iterator[tuple[Var, xr.Variable]]:
    """Yield each input that is a field. A coordinate, such as a longitude, need not meet itself."""
    for var in {x.name: x for x in plan.spec.inputs.variables if x.spatial}.values():
        x = plan.data.variables[var.name]
        if var.name in plan.data.data_vars and horizontal_axis(var.name, x.attrs) not in GEOGRAPHIC:
            yield var, x


def _positions(plan: Plan, dims: Sequence[Hashable]) -> list[tuple[Hashable, Hashable]]:
    """Name each latitude over these dims, with its longitude."""
    found: dict[str | None, list[Hashable]] = {axis: [] for axis in GEOGRAPHIC}
    for name, x in sorted(plan.data.variables.items(), key=lambda pair: str(pair[0])):
        if set(x.dims) == set(dims) and x.dtype.kind == "f":
            found.get(horizontal_axis(name, x.attrs), []).append(name)
    return list(zip(found["latitude"], found["longitude"], strict=False))


def _on_sphere(
    plan: Plan, names: Sequence[Hashable], dims: Sequence[Hashable], picks: Mapping[Any, Any]
) -> np.ndarray:
    """Read a latitude and longitude as unit vectors, which have no jump at the date line."""
    given = [plan.data.variables[name] for name in names]
    angles = np.array([_read(plan, x, dims, picks) for x in given])
    # Where land is left out, both are NaN or 0. Elsewhere a 0 is the equator or Greenwich.
    angles = np.where(np.isnan(angles).all(0), np.nan, np.nan_to_num(angles))
    lat, lon = angles if "rad" in str(given[0].attrs.get("units")) else np.radians(angles)
    return np.concatenate([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)


_ENDS = np.r_[:MOST_GHOSTS, -MOST_GHOSTS:0]


def check_constants(plan: Plan) -> Iterator[Finding]:
    """Warn of a constant boundary that was probably meant as a value after scaling."""
    ends = ((x.dim, rule) for x in plan.job.halos if x.width for rule in x.rules)
    constants = dict.fromkeys((dim, rule) for dim, rule in ends if isinstance(rule, float))
    for (dim, value), var in itertools.product(constants, plan.spec.inputs.members):
        if isinstance(var, Derived | Noise) or var.transform is not None or not var.spatial:
            continue  # its scaling is of other values
        mean, std = (plan.levels.scale(var, role) for role in ("mean", "std"))
        distance = np.max(abs(value - mean) / np.where(std == 0, np.inf, abs(std)))
        if (std != 1).any() and distance > TYPICAL:
            yield Finding(
                "warning",
                f"The boundary of {value:g} along {dim!r} is {distance:.3g} std from the mean of "
                f"{var.name!r}. It is in the spec's units, before scaling. To give the model each "
                "variable's mean there, use NaN with missing='fill'.",
            )


def check_periodic(plan: Plan, sample: Plan) -> Iterator[Finding]:
    for halo in plan.job.halos:
        if halo.width and "periodic" in halo.rules and halo.size >= len(_ENDS):
            yield from _periodic(plan, halo.dim)


def _periodic(plan: Plan, dim: str) -> Iterator[Finding]:
    for name, x in _ends(plan, dim):
        x = x.reshape(len(x), -1, x.shape[-1])
        if ghosts := count_ghost_cells(x):
            cut = f"slice({ghosts // 2}, -{ghosts - ghosts // 2})"
            yield Finding(
                "problem",
                f"{name!r} ends with its first {ghosts} cells along {dim!r} again, so a periodic "
                f"boundary would repeat them. Drop those ghost cells, with isel({dim}={cut}).",
            )
            return
        steps = [np.ma.masked_invalid(abs(x[i] - x[i - 1])).mean() for i in (-1, 0, 1)]
        if any(step is np.ma.masked for step in steps) or not (steps[0] and steps[2]):
            continue
        if steps[1] > 5 * max(steps[0], steps[2]):
            yield Finding(
                "warning",
                f"The ends of {name!r} along {dim!r} do not meet: the step across them is "
                f"{steps[1] / max(steps[0], steps[2]):.0f} times those beside it. Is it periodic?",
            )


def _ends(plan: Plan, dim: str) -> Iterator[tuple[object, np.ndarray]]:
    """Yield the ends of each field, and of any 2-D positions, with `dim` first."""
    spec = plan.spec
    for var, x in _fields(plan):
        own = dict(zip(spec.halo, spec.halo_dims(var), strict=True))
        if own[dim] in x.dims:
            dims = sorted((each for each in own.values() if each in x.dims), key=own[dim].__ne__)
            # A symmetric grid has its first face twice.
            cells = np.where(_ENDS < 0, _ENDS, _ENDS + x.sizes[own[dim]] - plan.sizes[dim])
            yield var.name, _read(plan, x, dims, {own[dim]: cells})
    if dim in spec.axes.values() and len(dims := sorted(spec.axes.values(), key=dim.__ne__)) == 2:
        for names in _positions(plan, dims)[:1]:
            yield names[1], _on_sphere(plan, names, dims, {dim: _ENDS})


def check_joins(plan: Plan, sample: Plan) -> Iterator[Finding]:
    grid = plan.job.grid
    if grid.faces:
        yield from _faces(plan)
    elif len(grid.plane) == 2 and (y := grid.halos[grid.plane[0]]).width:
        rules, x = (
            y.rules[:: -1 if y.dim in plan.horizontal.orders else 1],
            grid.halos[grid.plane[1]],
        )
        findings = list(_fold(plan, y.dim, x.dim, rules[1]))
        yield from findings
        labels = plan.data.indexes.get(x.dim)
        whole = "periodic" in x.rules or (
            labels is not None and labels.dtype.kind == "f" and goes_round(labels.values)
        )
        for end, rule in enumerate(rules[: 1 if findings or rules[1] in FOLDS else 2]):
            if rule in MIRRORS and y.size > 1:
                yield from _over_the_pole(plan, y.dim, x.dim, end)
            elif rule not in (*MIRRORS, "valid") and whole:
                yield from _pole(plan, y.dim, x.dim, end, rule)


def _over_the_pole(plan: Plan, y: str, x: str, end: int) -> Iterator[Finding]:
    """Near a pole, a vector's component has the other sign half a turn round."""
    for var, values in _fields(plan):
        if var.at == "T" and {y, x} <= set(values.dims):
            row, inside = _read(plan, values, (y, x), {y: [-1, -2] if end else [0, 1]})
            across = np.roll(row, len(row) // 2, 0)
            listed = any(var.name in pair for pair in plan.spec.vectors or ())
            right, wrong = (
                typical_difference(row, s * across) for s in ((-1, 1) if listed else (1, -1))
            )
            if right > 4 * max(wrong, 2 * typical_difference(row, inside)):
                yield Finding(
                    "warning",
                    f"{var.name!r} {'keeps its' if listed else 'changes'} sign across the pole at "
                    f"the {'end' if end else 'start'} of {y!r}, which disagrees with vectors.",
                )


def _pole(plan: Plan, y: str, x: str, end: int, rule: Rule) -> Iterator[Finding]:
    latitudes, data = np.zeros(0), plan.data
    if y in data.indexes and horizontal_axis(y, data.variables[y].attrs) == "latitude":
        latitudes = data.variables[y].values
    for name, _ in _positions(plan, (y, x))[:1]:
        found = _read(plan, data.variables[name], (y, x), {y: [0, 1, -2, -1]})[..., 0]
        latitudes = found[:, 0] if np.allclose(found, found[:, :1]) else np.zeros(0)
    pairs = ((plan.spec.halo_dims(var), values) for var, values in _fields(plan))
    rows = (
        _read(plan, values, dims, {y: [-end]})
        for dims, values in pairs
        if y in dims and set(dims) <= set(values.dims)
    )
    if pole_at(latitudes, end) and not any(np.isnan(row).all() for row in rows):
        yield Finding(
            "warning",
            f"{y!r} {'ends' if end else 'starts'} at a pole, whose boundary is 'pole', and not "
            f"{rule!r}. Keep that only if the model was trained with it.",
        )


def _faces(plan: Plan) -> Iterator[Finding]:
    """Compare each scalar's step across the faces' edges with the one just inside them.

    Grid lines bend at a cube's edges, so a vector's components do jump there.
    """
    grid = plan.job.grid
    assert grid.faces
    for var, given in _fields(plan):
        source = plan.job.sources[plan.spec.inputs.names.index(var.name)]
        if (
            source.component
            or not set(grid.dims) <= set(given.dims)
            or min(x.size for x in grid.halos) < 4
        ):
            continue
        values, broken = _read(plan, given, grid.dims, {}), []
        for face, axis, end in np.ndindex(len(values), 2, 2):
            if grid.faces.links[face][axis][end]:
                spans = [range(halo.size) for halo in grid.halos]
                spans[axis] = range(len(spans[axis]), len(spans[axis]) + 1) if end else range(-1, 0)
                (region,) = grid.regions(source.points, face, spans)
                other = values[region.face].swapaxes(0, int(region.turned))
                last, before = (values[face].take(i, axis) for i in ((-1, -2) if end else (0, 1)))
                inside = typical_difference(last, before) + typical_difference(last[1:], last[:-1])
                across = typical_difference(last, other[np.ix_(*region.cells)].squeeze(axis))
                broken += [face] * (across > 3 * inside > 0)
        if len(broken) > 2:
            yield Finding(
                "warning",
                f"{var.name!r} jumps across the edges of the faces {sorted(set(broken))}. Check "
                "their order, which dim is x, and what vectors lists.",
            )


_ROWS = 8  # read below the last, to tell a fold from a field that happens to be symmetric


def _fold(plan: Plan, y: str, x: str, rule: Rule) -> Iterator[Finding]:
    """Hold the `rule` at the high end of `y` against 2-D positions, or else against the fields."""
    if min(plan.sizes[y], plan.sizes[x]) < _ROWS or rule in ("valid", "periodic"):
        return
    top, fields = {y: slice(-_ROWS, None)}, list(_top_rows(plan, y, x))
    positions, seen = _positions(plan, (y, x)), list[tuple[Hashable, Fold | None]]()
    for names in positions:
        # With one pair of dims for all points, a latitude may be an input's, or named for its own.
        others = (
            POINTS if re.search("(?i)^u|_[uvf]$", str(names[0])) else (var.at for var, _ in fields)
        )
        points = ["T", *(() if plan.spec.staggered else others)]
        seen.append((names[0], find_fold(_on_sphere(plan, names, (y, x), top), points, [1])))
    halo = plan.job.halos[list(plan.spec.halo).index(x)]
    # A short row, or one that does not go round, can fit by chance.
    if not positions and "periodic" in halo.rules and halo.size >= 3 * _ROWS:
        seen = [(var.name, find_fold(rows, [var.at], [1, -1])) for var, rows in fields]
    folds = sorted(((name, x) for name, x in seen if x), key=lambda pair: pair[1].pivot != rule)
    if not folds:
        if rule in FOLDS:
            yield from _absent(y, str(rule), positions, fields)
        return
    name, fold = folds[0]
    if fold.rows or fold.columns:
        cuts = [f"{y}=slice(None, -{fold.rows})"] * bool(fold.rows)
        cuts += [f"{x}={without_ghost_cells(fold.columns)}".replace(", None)", ")")] * bool(
            fold.columns
        )
        yield Finding(
            "problem",
            f"{name!r} shows a tripolar fold with its ghost cells left in. Drop them, with "
            f"isel({', '.join(cuts)}), and end {y!r} with {fold.pivot!r}.",
        )
    elif fold.pivot != rule:
        rule = "pole" if rule == "row on the pole" else rule
        yield Finding(
            "problem",
            f"{name!r} shows a tripolar fold at the end of {y!r}, whose boundary is "
            f"{fold.pivot!r}, and not {rule!r}.",
        )
    else:
        yield Finding("ok", f"{name!r} shows the {rule!r} at the end of {y!r}.")
        yield from (each for var, rows in fields for each in _across(plan, var, rows, fold.pivot))


def _top_rows(plan: Plan, y: str, x: str) -> Iterator[tuple[Var, np.ndarray]]:
    """Yield each field's last rows, with its columns on the model's index."""
    for var, values in _fields(plan):
        values = plan.horizontal.to_model(values) if not plan.horizontal.orders else values
        points = dict(zip(plan.spec.halo, plan.horizontal.points(var), strict=True))
        if {y, x} <= set(values.dims) and points[y].first + points[y].length >= plan.sizes[y]:
            rows, n = _read(plan, values, (y, x), {y: slice(-_ROWS, None)}), plan.data.sizes[x]
            yield (
                var,
                np.roll(rows, plan.horizontal.staggers.get(x, [0])[0] * points[x].between, 1)[
                    :, :n
                ],
            )


def _absent(
    y: str,
    pivot: str,
    positions: Sequence[Sequence[Hashable]],
    fields: Sequence[tuple[Var, np.ndarray]],
) -> Iterator[Finding]:
    advice = (
        f"Is the grid whole and tripolar, with {y!r} running north, and ghost columns dropped at "
        "both ends?"
    )
    if positions:
        yield Finding("problem", f"{positions[0][0]!r} shows no fold at the end of {y!r}. {advice}")
        return
    for var, rows in fields:
        beyond = opposite_row(rows[-1 - MIRRORS[pivot][1] - ("y" in POINTS[var.at])], pivot, var.at)
        across = min(typical_difference(rows[-1], sign * beyond) for sign in (1, -1))
        if across > 4 * typical_difference(rows[-1], rows[-2]) > 0:
            yield Finding("warning", f"{var.name!r} does not meet itself across the fold. {advice}")


def _across(plan: Plan, var: Var, rows: np.ndarray, pivot: str) -> Iterator[Finding]:
    """Hold a field's point and sign against a fold that is known."""
    fold = find_fold(rows, [var.at], [1, -1]) or find_fold(rows, list(POINTS), [1, -1])
    if fold is None or fold.pivot != pivot or fold.rows:
        return
    if (fold.sign < 0) != any(var.name in pair for pair in plan.spec.vectors or ()):
        advice = {
            -1: "changes sign across the fold, so list it in vectors.",
            1: "keeps its sign across the fold, so take it out of vectors.",
        }
        yield Finding("problem", f"{var.name!r} {advice[fold.sign]}")
    if fold.at != var.at:
        yield Finding(
            "warning", f"Across the fold, {var.name!r} seems to be at {fold.at}, not {var.at}."
        )
