"""Whether each boundary suits the data."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ftorch_dask._checks.plausibility import TYPICAL
from ftorch_dask._checks.report import Finding
from ftorch_dask._checks.values import host
from ftorch_dask._plan.plan import Plan
from ftorch_dask._plan.sample import sample
from ftorch_dask._spec.variables import Derived, Noise

_ENDS = 4  # cells to read at each end, which is the most ghost cells that can be seen


def of_boundaries(plan: Plan) -> Iterator[Finding]:
    for halo in (halo for halo in plan.job.halos if halo.width):
        if isinstance(halo.boundary, float):
            yield from _constant(plan, halo.dim, halo.boundary)
        elif halo.boundary == "periodic" and halo.size >= 2 * _ENDS:
            yield from _periodic(plan, halo.dim)


def _constant(plan: Plan, dim: str, value: float) -> Iterator[Finding]:
    for var in plan.spec.inputs.members:
        if (
            isinstance(var, Derived | Noise) or var.transform is not None
        ):  # its scaling is of other values
            continue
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
    ends = sample(plan, {dim: np.r_[:_ENDS, -_ENDS:0]})
    # A coordinate, such as the longitude itself, need not meet.
    for name in (
        x for x in plan.spec.inputs.names if x in plan.data.data_vars and dim in ends[x].dims
    ):
        x = np.ma.masked_invalid(host(ends[name].transpose(dim, ...).data).real.astype("f8"))
        steps = [abs(x[i] - x[i - 1]).mean() for i in (-1, 0, 1)]
        if any(step is np.ma.masked for step in steps) or not (steps[0] and steps[2]):
            continue
        if ghosts := [k for k in range(1, _ENDS + 1) if not abs(x[:k] - x[-k:]).filled(0).any()]:
            yield Finding(
                "problem",
                f"{name!r} ends with its first {ghosts[0]} cells along {dim!r} again, so a "
                "periodic boundary would repeat them. Drop those ghost cells.",
            )
            return
        if steps[1] > 5 * max(steps[0], steps[2]):
            yield Finding(
                "warning",
                f"The ends of {name!r} along {dim!r} do not meet: the step across them is "
                f"{steps[1] / max(steps[0], steps[2]):.0f} times those beside it. Is it periodic?",
            )
