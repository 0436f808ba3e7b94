"""Whether the grid has the fold, the poles or the faces that its boundary says."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ftorch_dask._checks import edges
from ftorch_dask._checks.edges import distance
from ftorch_dask._checks.folds import of_fold
from ftorch_dask._checks.report import Finding
from ftorch_dask._plan.boundaries import goes_round, pole_at
from ftorch_dask._plan.plan import Plan
from ftorch_dask._step.grid import FOLDS, MIRRORS
from ftorch_dask._step.halo import Rule


def of_joins(plan: Plan) -> Iterator[Finding]:
    grid = plan.job.grid
    if grid.faces:
        yield from _faces(plan)
    elif len(grid.plane) == 2 and (y := grid.halos[grid.plane[0]]).width:
        rules, x = y.rules[:: -1 if y.dim in plan.frame.orders else 1], grid.halos[grid.plane[1]]
        findings = list(of_fold(plan, y.dim, x.dim, rules[1]))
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
