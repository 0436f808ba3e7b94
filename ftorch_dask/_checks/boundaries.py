"""Whether each constant or periodic boundary suits the data."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ftorch_dask._checks import edges
from ftorch_dask._checks.plausibility import TYPICAL
from ftorch_dask._checks.report import Finding
from ftorch_dask._plan.plan import Plan
from ftorch_dask._spec.variables import Derived, Noise

_ENDS = np.r_[: edges.MOST_GHOSTS, -edges.MOST_GHOSTS : 0]


def of_boundaries(plan: Plan) -> Iterator[Finding]:
    for halo in (halo for halo in plan.job.halos if halo.width):
        for value in {rule for rule in halo.rules if isinstance(rule, float)}:
            yield from _constant(plan, halo.dim, value)
        if "periodic" in halo.rules and halo.size >= len(_ENDS):
            yield from _periodic(plan, halo.dim)


def _constant(plan: Plan, dim: str, value: float) -> Iterator[Finding]:
    for var in plan.spec.inputs.members:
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


def _periodic(plan: Plan, dim: str) -> Iterator[Finding]:
    for name, x in _ends(plan, dim):
        x = x.reshape(len(x), -1, x.shape[-1])
        if ghosts := edges.ghosts(x):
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
    for var, x in edges.fields(plan):
        own = dict(zip(spec.halo, spec.halo_dims(var), strict=True))
        if own[dim] in x.dims:
            dims = sorted((each for each in own.values() if each in x.dims), key=own[dim].__ne__)
            # A symmetric grid has its first face twice.
            cells = np.where(_ENDS < 0, _ENDS, _ENDS + x.sizes[own[dim]] - plan.sizes[dim])
            yield var.name, edges.read(plan, x, dims, {own[dim]: cells})
    if dim in spec.axes.values() and len(dims := sorted(spec.axes.values(), key=dim.__ne__)) == 2:
        for names in edges.positions(plan, dims)[:1]:
            yield names[1], edges.on_sphere(plan, names, dims, {dim: _ENDS})
