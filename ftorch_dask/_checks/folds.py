"""Reading a tripolar fold from a grid's last rows."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ftorch_dask._checks import edges
from ftorch_dask._checks.edges import distance
from ftorch_dask._checks.report import Finding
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


def of_fold(plan: Plan, y: str, x: str, rule: Rule) -> Iterator[Finding]:
    """Hold the `rule` at the high end of `y` against 2-D positions, or else against the fields."""
    if min(plan.sizes[y], plan.sizes[x]) < _ROWS or rule in ("valid", "periodic"):
        return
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
            yield (
                var,
                np.roll(rows, plan.frame.staggers.get(x, [0])[0] * points[x].between, 1)[:, :n],
            )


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
        across = min(distance(rows[-1], sign * beyond) for sign in (1, -1))
        if across > 4 * distance(rows[-1], rows[-2]) > 0:
            yield Finding("warning", f"{var.name!r} does not meet itself across the fold. {advice}")


def _across(plan: Plan, var: Var, rows: np.ndarray, pivot: str) -> Iterator[Finding]:
    """Hold a field's point and sign against a fold that is known."""
    fold = _fitting(rows, [var.at], [1, -1]) or _fitting(rows, list(POINTS), [1, -1])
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
