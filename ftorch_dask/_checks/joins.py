"""Whether the grid has the fold, the poles or the faces that its boundary says."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ftorch_dask._checks import edges
from ftorch_dask._checks.edges import distance
from ftorch_dask._checks.report import Finding
from ftorch_dask._plan.boundaries import goes_round, pole_at
from ftorch_dask._plan.plan import Plan
from ftorch_dask._spec.horizontal import POINTS
from ftorch_dask._spec.variables import Var
from ftorch_dask._step.grid import FOLDS, MIRRORS
from ftorch_dask._step.halo import Rule

_ROWS = 8  # read below the last, to tell a fold from a field that happens to be symmetric


class Fold(NamedTuple):
    """A fold as some values show it, if they lie `at` this point, and its ghost cells."""

    pivot: str
    at: str
    sign: int
    rows: int
    columns: int


def of_joins(plan: Plan) -> Iterator[Finding]:
    grid = plan.job.grid
    if grid.faces:
        yield from _faces(plan)
    elif len(grid.plane) == 2 and (y := grid.halos[grid.plane[0]]).width:
        rules, x = y.rules[:: -1 if y.dim in plan.frame.orders else 1], grid.halos[grid.plane[1]]
        large = min(y.size, x.size) >= _ROWS and rules[1] not in ("valid", "periodic")
        findings = list(_fold(plan, y.dim, x.dim, rules[1])) if large else []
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


def _fold(plan: Plan, y: str, x: str, rule: Rule) -> Iterator[Finding]:
    top, fields = {y: slice(-_ROWS, None)}, list(_top_rows(plan, y, x))
    positions, seen = edges.positions(plan, (y, x)), list[tuple[Hashable, Fold | None]]()
    for names in positions:
        # With one pair of dims for all points, a latitude may be an input's, or named for its own.
        others = (
            POINTS if re.search("(?i)^u|_[uvf]$", str(names[0])) else (var.at for var, _ in fields)
        )
        points = ["T", *(() if plan.spec.staggered else others)]
        seen.append((names[0], _fitting(edges.on_sphere(plan, names, (y, x), top), points, [1])))
    halo = plan.job.halos[list(plan.spec.halo).index(x)]
    # A short row, or one that does not go round, can fit by chance.
    if not positions and "periodic" in halo.rules and halo.size >= 3 * _ROWS:
        seen = [(var.name, _fitting(rows, [var.at], [1, -1])) for var, rows in fields]
    folds = sorted(((name, x) for name, x in seen if x), key=lambda pair: pair[1].pivot != rule)
    if not folds:
        if rule in FOLDS:
            yield from _absent(y, str(rule), positions, fields)
        return
    name, fold = folds[0]
    if fold.rows or fold.columns:
        cuts = [f"{y}=slice(None, -{fold.rows})"] * bool(fold.rows)
        cuts += [f"{x}={_inside(fold.columns)}".replace(", None)", ")")] * bool(fold.columns)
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
    for var, values in edges.fields(plan):
        values = plan.frame.to_model(values) if not plan.frame.orders else values
        points = dict(zip(plan.spec.halo, plan.frame.points(var), strict=True))
        if {y, x} <= set(values.dims) and points[y].first + points[y].length >= plan.sizes[y]:
            rows, n = edges.read(plan, values, (y, x), {y: slice(-_ROWS, None)}), plan.data.sizes[x]
            yield var, np.roll(rows, plan.frame.faces.get(x, [0])[0] * points[x].between, 1)[:, :n]


def _inside(ghosts: int) -> slice:
    return slice(ghosts // 2, -(ghosts - ghosts // 2) or None)


def _opposite(row: np.ndarray, pivot: str, at: str, by: int = 0) -> np.ndarray:
    return row[(MIRRORS[pivot][0] - 1 - ("x" in POINTS[at]) + by - np.arange(len(row))) % len(row)]


def _fitting(given: np.ndarray, points: Sequence[str], signs: Sequence[int]) -> Fold | None:
    """Find the fold that some last rows show. A row that is stored twice is the best evidence."""
    columns = edges.ghosts(given.swapaxes(0, 1))
    rows, near = given[:, _inside(columns)], None
    step = distance(rows[-1], rows[-2]) or distance(rows[-1], rows[-3])
    for at, sign, pivot, extra in itertools.product(dict.fromkeys(points), signs, FOLDS, range(3)):
        twin = 2 * extra + MIRRORS[pivot][1] + ("y" in POINTS[at])
        others = (
            _opposite(rows[-max(twin, 1)], pivot, at, by) for by in (0, -1, 1, len(rows[0]) // 4)
        )
        beyond, left, right, far = (sign * row for row in others)
        gap = distance(rows[-1], beyond)
        below = distance(rows[0], sign * _opposite(rows[0], pivot, at))
        if below < 0.1 * step:  # the whole field is symmetric
            continue
        # A row on a pole is the same all round.
        if twin and gap < 1e-3 * min(step, below) < distance(rows[-1, 1:], rows[-1, :-1]):
            return Fold(pivot, at, sign, extra, columns)
        # Otherwise the last row faces itself across the fold, where its slope leads.
        close = gap < min(1.6 * step, below / 3, distance(rows[-1], far) / 2.5)
        misses = [distance(2 * rows[-1] - rows[-2], row) for row in (beyond, left, right)]
        if not twin and close and misses[0] < 1.1 * min(misses[1:]):
            near = near or Fold(pivot, at, sign, extra, columns)
    return near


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
        beyond = _opposite(rows[-1 - MIRRORS[pivot][1] - ("y" in POINTS[var.at])], pivot, var.at)
        if (
            min(distance(rows[-1], s * beyond) for s in (1, -1))
            > 4 * distance(rows[-1], rows[-2])
            > 0
        ):
            yield Finding("warning", f"{var.name!r} does not meet itself across the fold. {advice}")


def _across(plan: Plan, var: Var, rows: np.ndarray, pivot: str) -> Iterator[Finding]:
    """Hold a field's point and sign against a fold that is known."""
    fold = _fitting(rows, [var.at], [1, -1]) or _fitting(rows, list(POINTS), [1, -1])
    if fold is None or fold.pivot != pivot or fold.rows:
        return
    if (fold.sign < 0) != any(var.name in pair for pair in plan.spec.vectors or ()):
        what = (
            "changes sign across the fold, so list it in"
            if fold.sign < 0
            else (
                "keeps its sign across the fold, as an eastward or northward part does, so take "
                "it out of"
            )
        )
        yield Finding("problem", f"{var.name!r} {what} vectors.")
    if fold.at != var.at:
        yield Finding(
            "warning", f"Across the fold, {var.name!r} seems to be at {fold.at}, not {var.at}."
        )


def _over_the_pole(plan: Plan, y: str, x: str, end: int) -> Iterator[Finding]:
    """Near a pole, a vector's component has the other sign half a turn round."""
    for var, values in edges.fields(plan):
        if var.at == "T" and {y, x} <= set(values.dims):
            row, inside = edges.read(plan, values, (y, x), {y: [-1, -2] if end else [0, 1]})
            across = np.roll(row, len(row) // 2, 0)
            listed = any(var.name in pair for pair in plan.spec.vectors or ())
            right, wrong = (distance(row, s * across) for s in ((-1, 1) if listed else (1, -1)))
            if right > 4 * max(wrong, 2 * distance(row, inside)):
                yield Finding(
                    "warning",
                    f"{var.name!r} {'keeps its' if listed else 'changes'} sign across the pole at "
                    f"the {'end' if end else 'start'} of {y!r}, which disagrees with vectors.",
                )


def _pole(plan: Plan, y: str, x: str, end: int, rule: Rule) -> Iterator[Finding]:
    latitudes, data = np.zeros(0), plan.data
    if y in data.indexes and edges.axis_of(y, data.variables[y]) == "latitude":
        latitudes = data.variables[y].values
    for name, _ in edges.positions(plan, (y, x))[:1]:
        found = edges.read(plan, data.variables[name], (y, x), {y: [0, 1, -2, -1]})[..., 0]
        latitudes = found[:, 0] if np.allclose(found, found[:, :1]) else np.zeros(0)
    pairs = ((plan.spec.halo_dims(var), values) for var, values in edges.fields(plan))
    rows = (
        edges.read(plan, values, dims, {y: [-end]})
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
    for var, given in edges.fields(plan):
        source = plan.job.sources[plan.spec.inputs.names.index(var.name)]
        if (
            source.component
            or not set(grid.dims) <= set(given.dims)
            or min(x.size for x in grid.halos) < 4
        ):
            continue
        values, broken = edges.read(plan, given, grid.dims, {}), []
        for face, axis, end in np.ndindex(len(values), 2, 2):
            if grid.faces.links[face][axis][end]:
                spans = [range(halo.size) for halo in grid.halos]
                spans[axis] = range(len(spans[axis]), len(spans[axis]) + 1) if end else range(-1, 0)
                (region,) = grid.regions(source.points, face, spans)
                other = values[region.face].swapaxes(0, int(region.turned))
                last, before = (values[face].take(i, axis) for i in ((-1, -2) if end else (0, 1)))
                inside = distance(last, before) + distance(last[1:], last[:-1])
                across = distance(last, other[np.ix_(*region.cells)].squeeze(axis))
                broken += [face] * (across > 3 * inside > 0)
        if len(broken) > 2:
            yield Finding(
                "warning",
                f"{var.name!r} jumps across the edges of the faces {sorted(set(broken))}. Check "
                "their order, which dim is x, and what vectors lists.",
            )
