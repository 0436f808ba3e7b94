"""Checks that the data has the ends, fold, poles or faces that its boundary says."""

import itertools
import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ftorch_dask._checks.findings import Finding
from ftorch_dask._checks.labels import first_jump, ghost_cut, ghosts_found, jump_found
from ftorch_dask._checks.values import TYPICAL_STDS
from ftorch_dask._engine.kernel.chunk import host
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.geometry import FOLDS, MIRRORS, Rule, columns_across_fold
from ftorch_dask._grids.labels import goes_round, lat_lon_names, on_sphere, pole_at
from ftorch_dask._spec.horizontal import GEOGRAPHIC, POINTS, horizontal_axis
from ftorch_dask._spec.variables import Derived, Noise, Var

_LEVELS = 4  # read of each field
_ROWS = 8  # read below a fold, to tell it from a field that happens to be symmetric
_LINES = 32  # read of the latitudes and longitudes, along a dim
_MOST_GHOSTS = 4
_ENDS = np.r_[:_MOST_GHOSTS, -_MOST_GHOSTS:0]  # the cells read at the two ends of a periodic dim


def check_constants(plan: Plan) -> Iterator[Finding]:
    """Warn of a constant boundary that was probably meant as a value after scaling."""
    ends = ((x.dim, rule) for x in plan.job.halos if x.width for rule in x.rules)
    constants = dict.fromkeys((dim, rule) for dim, rule in ends if isinstance(rule, float))
    for (dim, value), var in itertools.product(constants, plan.spec.inputs.members):
        if isinstance(var, Derived | Noise) or var.transform is not None or not var.spatial:
            continue  # the boundary's value is not what its mean and std scale
        mean, std = (plan.levels.scale(var, role) for role in ("mean", "std"))
        distance = np.max(abs(value - mean) / np.where(std == 0, np.inf, abs(std)))
        if (std != 1).any() and distance > TYPICAL_STDS:
            yield Finding(
                "warning",
                f"The boundary of {value:g} along {dim!r} is {distance:.3g} std from the mean of "
                f"{var.name!r}. It is in the spec's units, before scaling. To give the model each "
                "variable's mean there, use NaN with missing='fill'.",
            )


def check_positions(plan: Plan) -> Iterator[Finding]:
    """Compare the boundary with any 2-D latitudes and longitudes that need no compute."""
    if not (pairs := plan.job.halos and lat_lon_names(plan.data, lazy=False)):
        return
    coords = {name: plan.data.variables[name] for pair in pairs for name in pair}
    plan = replace(plan, data=xr.Dataset(coords=coords))
    # With no fields, the checks of values have only these to go by.
    found = [*check_joins(plan), *check_periodic(plan)]
    yield from (finding for finding in found if finding.level == "problem")
    for dim in (halo.dim for halo in plan.job.halos if halo.width):
        for name, places in _positions_along(plan, dim, slice(None)):
            if (cell := first_jump(np.linalg.norm(np.diff(places, axis=0), axis=-1))) is not None:
                yield jump_found(name, dim, cell)


def check_periodic(plan: Plan, sample: Plan | None = None) -> Iterator[Finding]:
    """Look for ghost cells along each periodic dim, and for ends that do not meet."""
    halos = (x for x in plan.job.halos if x.width and "periodic" in x.rules)
    for dim in (halo.dim for halo in halos if halo.size >= len(_ENDS)):
        for name, x in _read_ends(plan, dim):
            x = x.reshape(len(x), -1, x.shape[-1])
            if ghosts := _count_ghosts(x):
                yield ghosts_found(name, dim, ghosts)
                break
            steps = [np.ma.masked_invalid(abs(x[i] - x[i - 1])).mean() for i in (-1, 0, 1)]
            before, across, after = (np.ma.filled(step, np.nan) for step in steps)
            if before > 0 and after > 0 and across > 5 * max(before, after):
                yield Finding(
                    "warning",
                    f"The ends of {name!r} along {dim!r} do not meet: the step across them is "
                    f"{across / max(before, after):.0f} times those beside it. Is it periodic?",
                )


def _read_ends(plan: Plan, dim: str) -> Iterator[tuple[object, np.ndarray]]:
    """Yield the ends of each field, and of any 2-D positions, with `dim` first."""
    spec = plan.spec
    for var, x in _fields(plan):
        own = dict(zip(spec.halo, spec.halo_dims(var), strict=True))
        if own[dim] in x.dims:
            dims = sorted((each for each in own.values() if each in x.dims), key=own[dim].__ne__)
            # A symmetric grid has its first face twice.
            cells = np.where(_ENDS < 0, _ENDS, _ENDS + x.sizes[own[dim]] - plan.sizes[dim])
            yield var.name, _read(plan, x, dims, {own[dim]: cells})
    yield from _positions_along(plan, dim, _ENDS)


def _positions_along(plan: Plan, dim: str, cells: Any) -> Iterator[tuple[object, np.ndarray]]:
    """Yield the name of any 2-D longitude, and some `cells` of a few lines along `dim`."""
    variables = plan.data.variables
    for names in [x for x in lat_lon_names(plan.data) if dim in variables[x[0]].dims][:1]:
        *_, (other, n) = (x for x in variables[names[0]].sizes.items() if x[0] != dim)
        picks = {dim: cells, other: slice(None, None, math.ceil(n / _LINES))}
        yield names[1], _on_sphere(plan, names, (dim, other), picks)


def check_joins(plan: Plan, sample: Plan | None = None) -> Iterator[Finding]:
    """Compare the boundary with the faces, fold or poles that the data shows."""
    grid = plan.job.grid
    if grid.faces:
        yield from _check_faces(plan)
    elif len(grid.plane) == 2 and (y := grid.halos[grid.plane[0]]).width:
        x = grid.halos[grid.plane[1]]
        rules = y.rules[:: -1 if y.dim in plan.horizontal.orders else 1]
        findings = list(_check_fold(plan, y.dim, x.dim, rules[1]))
        yield from findings
        labels = plan.data.indexes.get(x.dim)
        circle = labels is not None and labels.dtype.kind == "f" and goes_round(labels.values)
        for end, rule in enumerate(rules[: 1 if findings or rules[1] in FOLDS else 2]):
            if rule in MIRRORS and y.size > 1:
                yield from _check_pole_signs(plan, y.dim, x.dim, end)
            elif rule not in (*MIRRORS, "valid") and (circle or "periodic" in x.rules):
                yield from _check_unused_pole(plan, y.dim, x.dim, end, rule)


def _check_pole_signs(plan: Plan, y: str, x: str, end: int) -> Iterator[Finding]:
    """Check that vectors' components, and no other fields, change sign across a pole."""
    for var, values in _fields(plan):
        if var.at == "T" and {y, x} <= set(values.dims):
            row, inside = _read(plan, values, (y, x), {y: [-1, -2] if end else [0, 1]})
            across = np.roll(row, len(row) // 2, 0)
            listed = any(var.name in pair for pair in plan.spec.vectors or ())
            across *= -1 if listed else 1
            right, wrong = _difference(row, across), _difference(row, -across)
            if right > 4 * max(wrong, 2 * _difference(row, inside)):
                yield Finding(
                    "warning",
                    f"{var.name!r} {'keeps its' if listed else 'changes'} sign across the pole at "
                    f"the {'end' if end else 'start'} of {y!r}, which disagrees with vectors.",
                )


def _check_unused_pole(plan: Plan, y: str, x: str, end: int, rule: Rule) -> Iterator[Finding]:
    """Warn if an end of `y` is at a pole, is not all land, and has a rule other than "pole"."""
    latitudes, data = np.zeros(0), plan.data
    if y in data.indexes and horizontal_axis(y, data.variables[y].attrs) == "latitude":
        latitudes = data.variables[y].values
    for name, _ in _lat_lon_names(plan, (y, x))[:1]:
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


def _check_faces(plan: Plan) -> Iterator[Finding]:
    """Compare the step in position and in each scalar across the faces' edges with the one inside.

    Grid lines bend at a cube's edges, so a vector's components do jump there.
    """
    grid = plan.job.grid
    if not grid.faces or min(x.size for x in grid.halos) < 4:
        return
    vectors, points = {x.name for x in plan.job.sources if x.component}, plan.job.sources[0].points
    positions = {
        x[0]: _on_sphere(plan, x, grid.dims, {}) for x in _lat_lon_names(plan, grid.dims)[:1]
    }
    scalars = (
        (var.name, _read(plan, x, grid.dims, {}))
        for var, x in _fields(plan)
        if var.name not in vectors and set(grid.dims) <= set(x.dims)
    )
    for name, values in itertools.chain(positions.items(), scalars):
        broken = []
        for face, axis, end in np.ndindex(len(values), 2, 2):
            if grid.faces.links[face][axis][end]:
                spans = [range(halo.size) for halo in grid.halos]
                spans[axis] = range(len(spans[axis]), len(spans[axis]) + 1) if end else range(-1, 0)
                (region,) = grid.regions(points, face, spans)
                other = values[region.face].swapaxes(0, int(region.turned))
                last, before = (values[face].take(i, axis) for i in ((-1, -2) if end else (0, 1)))
                inside = _difference(last, before) + _difference(last[1:], last[:-1])
                across = _difference(last, other[np.ix_(*region.cells)].squeeze(axis))
                broken += [face] * (across > 3 * inside > 0)
        if len(broken) > 2:
            yield Finding(
                "problem" if name in positions else "warning",
                f"{name!r} jumps across the edges of the faces {sorted(set(broken))}. Check "
                "their order, which dim is x, and what vectors lists.",
            )


def _check_fold(plan: Plan, y: str, x: str, rule: Rule) -> Iterator[Finding]:
    """Check that the high end of `y` has a fold if and only if its `rule` says so.

    The evidence is the 2-D latitudes and longitudes, or the fields if there are none.
    """
    if min(plan.sizes[y], plan.sizes[x]) < _ROWS or rule in ("valid", "periodic"):
        return
    top, fields = {y: slice(-_ROWS, None)}, list(_top_rows(plan, y, x))
    positions, seen = [], list[tuple[Hashable, _Fold | None]]()
    for names in _lat_lon_names(plan, (y, x)):
        if np.isnan(places := _on_sphere(plan, names, (y, x), top))[-2:].mean() > 0.4:
            continue  # too much of it is left out as land to tell
        positions.append(names)
        # Where all grid points share their dims, a latitude need not be that of the centres.
        off_centre = re.search("(?i)^u|_[uvf]$", str(names[0]))
        others = POINTS if off_centre else [var.at for var in plan.spec.inputs.variables]
        points = ["T", *(() if plan.spec.staggered else others)]
        seen.append((names[0], _find_fold(places, points, [1])))
    halo = plan.job.halos[list(plan.spec.halo).index(x)]
    # A short row, or one that does not go round, can fit by chance.
    if not positions and "periodic" in halo.rules and halo.size >= 3 * _ROWS:
        seen = [(var.name, _find_fold(rows, [var.at], [1, -1])) for var, rows in fields]
    folds = sorted(((name, x) for name, x in seen if x), key=lambda pair: pair[1].pivot != rule)
    if not folds:
        if rule in FOLDS:
            yield from _missing_fold(y, str(rule), positions, fields)
        return
    name, fold = folds[0]
    if fold.rows or fold.columns:
        cuts = [f"{y}=slice(None, -{fold.rows})"] * bool(fold.rows)
        cuts += [ghost_cut(x, fold.columns)] * bool(fold.columns)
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
            f"{fold.pivot!r}, and not {rule!r}. If you mean that, drop {name!r} from the data, "
            "with drop_vars or --drop.",
        )
    else:
        yield Finding("ok", f"{name!r} shows the {rule!r} at the end of {y!r}.")
        for var, rows in fields:
            yield from _check_symmetry(plan, var, rows, fold.pivot)


def _top_rows(plan: Plan, y: str, x: str) -> Iterator[tuple[Var, np.ndarray]]:
    """Yield each field's last rows, with column i at the centre or east face of cell i."""
    for var, values in _fields(plan):
        values = plan.horizontal.to_model(values) if not plan.horizontal.orders else values
        points = dict(zip(plan.spec.halo, plan.horizontal.points(var), strict=True))
        if {y, x} <= set(values.dims) and points[y].first + points[y].length >= plan.sizes[y]:
            rows, n = _read(plan, values, (y, x), {y: slice(-_ROWS, None)}), plan.data.sizes[x]
            first = points[x].between and plan.horizontal.staggers.get(x, [0])[0]
            yield var, np.roll(rows, first, 1)[:, :n]


def _missing_fold(
    y: str, pivot: str, positions: Sequence[Any], fields: Sequence[tuple[Var, np.ndarray]]
) -> Iterator[Finding]:
    """Report a fold that the boundary has, but that the data does not show."""
    advice = (
        f"Is the grid whole and tripolar, with {y!r} running north, and ghost columns dropped at "
        "both ends?"
    )
    if positions:
        yield Finding("problem", f"{positions[0][0]!r} shows no fold at the end of {y!r}. {advice}")
        return
    for var, rows in fields:
        beyond = _opposite_row(rows[-1 - _repeated_rows(pivot, var.at)], pivot, var.at)
        across = min(_difference(rows[-1], sign * beyond) for sign in (1, -1))
        if across > 4 * _difference(rows[-1], rows[-2]) > 0:
            yield Finding("warning", f"{var.name!r} does not meet itself across the fold. {advice}")


def _check_symmetry(plan: Plan, var: Var, rows: np.ndarray, pivot: str) -> Iterator[Finding]:
    """Check that a field is symmetric across a known fold, for its grid point and sign."""
    fold = _find_fold(rows, [var.at], [1, -1]) or _find_fold(rows, list(POINTS), [1, -1])
    if fold is None or fold.pivot != pivot or fold.rows:
        return
    if (fold.sign < 0) != any(var.name in pair for pair in plan.spec.vectors or ()):
        changes = "changes sign across the fold, so list it in vectors."
        keeps = "keeps its sign across the fold, so take it out of vectors."
        yield Finding("problem", f"{var.name!r} {changes if fold.sign < 0 else keeps}")
    if fold.at != var.at:
        fault = f"Across the fold, {var.name!r} seems to be at {fold.at}, not {var.at}."
        yield Finding("warning", fault)


def _read(
    plan: Plan, x: xr.Variable, dims: Sequence[Hashable], picks: Mapping[Any, Any]
) -> np.ndarray:
    """Read `picks` of one sample as (*dims, a few levels). Zeros may be land, so become NaN."""
    others = {dim: n for dim, n in x.sizes.items() if dim not in dims}
    levels = {dim: slice(None, None, math.ceil(n / _LEVELS)) for dim, n in others.items()}
    few = {dim: levels[dim] if dim in plan.spec.inputs.dims else 0 for dim in others}
    values = host(x.isel(few | dict(picks)).transpose(*dims, ...).compute().data).real
    values = values.reshape(*values.shape[: len(dims)], -1).astype(float)
    return np.where(np.isfinite(values) & (values != 0), values, np.nan)


def _fields(plan: Plan) -> Iterator[tuple[Var, xr.Variable]]:
    """Yield each spatial input, but no coordinate: a longitude jumps at a periodic boundary."""
    for var in {x.name: x for x in plan.spec.inputs.variables if x.spatial}.values():
        if var.name in plan.data.data_vars:
            x = plan.data.variables[var.name]
            if horizontal_axis(var.name, x.attrs) not in GEOGRAPHIC:
                yield var, x


def _lat_lon_names(plan: Plan, dims: Sequence[Hashable]) -> list[tuple[Hashable, Hashable]]:
    """Give the names of each latitude and longitude that lie over these dims, in pairs.

    They may lie over batch dims too, as WRF's lie over time.
    """
    spare = set(plan.job.batch) - set(plan.job.grid.dims) - set(dims)
    pairs = lat_lon_names(plan.data)
    return [x for x in pairs if set(plan.data.variables[x[0]].dims) - spare == set(dims)]


def _on_sphere(
    plan: Plan, names: Sequence[Hashable], dims: Sequence[Hashable], picks: Mapping[Any, Any]
) -> np.ndarray:
    lat, lon = (plan.data.variables[name] for name in names)
    return on_sphere(_read(plan, lat, dims, picks), _read(plan, lon, dims, picks), lat.attrs)


class _Fold(NamedTuple):
    """A fold's rule, a field's grid point and sign across it, and its ghost rows and columns."""

    pivot: str
    at: str
    sign: int
    rows: int
    columns: int


def _find_fold(given: np.ndarray, points: Sequence[str], signs: Sequence[int]) -> _Fold | None:
    """Find a fold in a field's last rows, trying each of these grid points and signs.

    A last row that repeats another, mirrored, settles it. Otherwise, the field must run on
    smoothly from its last row into that row's own mirror image.
    """
    columns = _count_ghosts(given.swapaxes(0, 1))
    rows, smooth = given[:, columns // 2 : given.shape[1] - (columns + 1) // 2], None
    last, shifts = rows[-1], (0, -1, 1, rows.shape[1] // 4)
    step = _difference(last, rows[-2]) or _difference(last, rows[-3])
    for at, sign, pivot, extra in itertools.product(dict.fromkeys(points), signs, FOLDS, range(3)):
        asymmetry = _difference(rows[0], sign * _opposite_row(rows[0], pivot, at))
        if asymmetry < 0.1 * step:  # a field that is symmetric far from the fold proves nothing
            continue
        twin = 2 * extra + _repeated_rows(pivot, at)  # rows[-twin] is the last row's mirror image
        mirrored = sign * _opposite_row(rows[-max(twin, 1)], pivot, at)
        beyond, left, right, far = (np.roll(mirrored, by, 0) for by in shifts)
        gap = _difference(last, beyond)
        # The row must vary along its length, or one that lies on a pole would pass.
        if twin and gap < 1e-3 * min(step, asymmetry) < _difference(last[1:], last[:-1]):
            return _Fold(pivot, at, sign, extra, columns)
        close = gap < min(1.6 * step, asymmetry / 3, _difference(last, far) / 2.5)
        misses = [_difference(2 * last - rows[-2], row) for row in (beyond, left, right)]
        if not twin and close and misses[0] < 1.1 * min(misses[1:]):
            smooth = smooth or _Fold(pivot, at, sign, extra, columns)
    return smooth


def _opposite_row(row: np.ndarray, pivot: str, at: str) -> np.ndarray:
    """Mirror a row of the grid point `at`, as it looks from across a fold."""
    return row[columns_across_fold(np.arange(len(row)), pivot, "x" in POINTS[at]) % len(row)]


def _repeated_rows(pivot: str, at: str) -> int:
    """Count the last rows that a fold maps onto stored rows, and so skips when it pads."""
    return MIRRORS[pivot][1] + ("y" in POINTS[at])


def _difference(a: np.ndarray, b: np.ndarray) -> float:
    """Give the median difference of two (cell, level) rows, or NaN if few cells have values."""
    counts = (finite := np.isfinite(gaps := abs(a - b))).sum(-1)
    gaps = gaps.sum(-1, where=finite)[counts > 0] / counts[counts > 0]
    return float(np.median(gaps)) if gaps.size >= 4 else np.nan


def _count_ghosts(x: np.ndarray) -> int:
    """Count the cells at the end of the first axis that repeat those at its start."""
    step = _difference(x[0], x[1])
    flat = not (step > 0 and _difference(x[-1], x[-2]) > 0)
    # The ends of a flat or symmetric field are equal without being ghost cells.
    if flat or _difference(x[1], x[-2]) < 1e-4 * step:
        return 0
    for k in range(1, _MOST_GHOSTS + 1):
        gaps = abs(x[:k] - x[-k:])
        if np.isfinite(gaps).any() and np.nanmax(gaps) <= 1e-4 * step:
            return k
    return 0
