"""Checks that need only the spec, the run options and the data's labels."""

import re
from collections.abc import Iterator

import numpy as np
import xarray as xr

from ftorch_dask._checks.findings import Finding
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.trials import function_examples, unobserved
from ftorch_dask._models.compare import attempt, differing
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.horizontal import GEOGRAPHIC, horizontal_axis

_HALF_LEVELS = r"(?i)^(ilev|depthw|z_?[ilw]|k_[lu]|s_w)$|half|interface|_stag$"
_VERTICAL = r"(?i)lev|depth|height|pres|alt|^z"
_JUMP = 1.75  # times the steps on both sides. One cell that is left out makes it 2.


def check_clashes(plan: Plan) -> None:
    spec, batch_size = plan.spec, plan.job.options.batch_size
    dims = {*plan.sizes, *spec.outputs.dims, *spec.staggered.values()}
    if clash := [name for name in spec.outputs.names if name in dims]:
        raise OptionError(
            f"The output {clash[0]!r} has the name of a dim. Use rename to change it.", "rename"
        )
    if spec.fixed_batch and batch_size not in (None, spec.fixed_batch):
        raise ValueError(
            f"batch_size is {batch_size}, but {spec.name} has fixed_batch={spec.fixed_batch}. "
            "Leave batch_size as 'auto'."
        )


def check_state_dims(plan: Plan) -> None:
    """Refuse a state that lacks a batch dim, which usually means that a rollout was intended."""
    spec, job = plan.spec, plan.job
    batch = [dim for dim in job.batch[len(job.members) :] if plan.sizes[dim] > 1]
    for source in (x for x in job.sources if x.name in spec.state.values()):
        if lacking := [dim for dim in batch if dim not in source.dims]:
            raise OptionError(
                f"{source.name!r} is the state of {spec.name}, but lacks {lacking}, so every step "
                "would start from the same one. To carry it along a dim, use rollout(). For one "
                "step from each sample, broadcast it first.",
                "rollout",
            )


def check_half_levels(plan: Plan) -> None:
    """Refuse a dim that may be the half levels of one that is reordered, and would not follow it.

    Its length alone cannot tell half levels from, say, spectral bands, so it is never turned over.
    """
    job, levels, given = plan.job, plan.levels, plan.spec.inputs.dims
    variables = job.input_variables + job.output_variables  # a Derived's own dims stay inside
    for dim, n in {dim: job.core_sizes[dim] for x in variables for dim in x.core_dims}.items():
        if n == 1 or (dim in levels.stated and (dim in plan.data.coords or dim not in given)):
            continue
        for full, order in levels.orders.items():
            extra, named = abs(n - levels.sizes[full]), re.search(_HALF_LEVELS, dim)
            # Levels that are shuffled have no order for a new dim to run against.
            at_risk = dim in given or (np.diff(order) < 0).all()
            if (named and extra <= 1) or (at_risk and extra == 1):
                also = " and in the data" * (dim in given)
                raise ValueError(
                    f"{full!r} is reordered for {job.name}, but {dim!r} would not be. If those are "
                    f"its half levels, they would run against it. Give the model's labels for "
                    f"{dim!r} too, in coords={{{dim!r}: ...}}{also}, "
                    f"or put {full!r} in the model's order first."
                )


def check_spacing(plan: Plan) -> Iterator[Finding]:
    """Check that cells which follow each other along a halo dim are neighbours, by their labels."""
    for halo in plan.job.halos:
        if not halo.width or halo.dim in plan.spec.coords or re.search(_VERTICAL, halo.dim):
            continue
        periodic = "periodic" in halo.rules
        for name, x in plan.data.coords.variables.items():
            # Along a lone dim that has ends, such as a ship's track, a latitude may turn back.
            on_a_grid = periodic or len(plan.job.halos) > 1
            geographic = horizontal_axis(name, x.attrs) in GEOGRAPHIC
            counts = name == halo.dim or (on_a_grid and geographic)
            if counts and x.dims == (halo.dim,) and x.chunks is None and "positive" not in x.attrs:
                yield from _check_labels(name, x, periodic)


def _check_labels(name: object, x: xr.Variable, periodic: bool) -> Iterator[Finding]:
    dim, dates = str(x.dims[0]), getattr(x.to_index(), "asi8", None)
    labels = x.values if dates is None else dates
    if labels.dtype.kind not in "iuf" or len(labels) < 3:
        return
    steps = np.diff(labels.astype(float) if dates is None else dates).astype(float)
    if not steps.any() and name != dim:  # as the latitude along a parallel
        return
    # Longitudes may pass a date line, and any periodic dim may have been rolled.
    angles = bool(re.match(r"(?i)deg|rad|1?$", str(x.attrs.get("units", ""))))
    wraps = angles & (abs(abs(steps) - 360) < 180) & (abs(steps) > 2 * np.median(abs(steps)))
    steps = np.where(wraps, steps - np.copysign(360, steps), steps)
    steps *= np.sign(np.median(steps))
    if periodic and (steps < 0).sum() == 1 and steps.sum() < 0:
        steps = np.diff(np.sort(np.append(0, steps.cumsum())))
    cell = int((steps <= 0).argmax()) if (steps <= 0).any() else first_jump(steps[:, None])
    longitude = horizontal_axis(name, x.attrs) == "longitude"
    if cell is not None:
        yield jump_found(name, dim, cell)
    elif periodic and angles and (longitude or (steps != 1).any()):  # indices tell of no turn
        for ghosts in 1 + (steps.sum() - np.array([360, 2 * np.pi])) / steps[0]:
            if abs(ghosts - ghosts.round()) < 0.02 and 1 <= ghosts.round() <= 1 + 3 * longitude:
                yield ghosts_found(name, dim, round(ghosts))


def first_jump(steps: np.ndarray) -> int | None:
    """Find the first of some (step, line) distances that is a jump in every line that can tell.

    A stretched grid's steps grow too, but do not shrink again at once.
    """
    if len(steps) < 2:
        return None
    beside = np.concatenate([steps[1:2], steps, steps[-2:-1]])
    known = (np.minimum(beside[:-2], beside[2:]) > 0) & (steps > 0)
    jumps = known & (steps > _JUMP * np.maximum(beside[:-2], beside[2:]))
    found = (jumps == known).all(1) & (2 * known.sum(1) > steps.shape[1])
    return int(found.argmax()) if found.any() else None


def jump_found(name: object, dim: str, cell: int) -> Finding:
    return Finding(
        "problem",
        f"{name!r} jumps, repeats or turns back after index {cell} of {dim!r}, so the model would "
        "take cells for neighbours that are not. Put the cells in order, or run each piece on its "
        f"own. If they are neighbours, drop {name!r} from the data, with drop_vars or --drop.",
    )


def ghosts_found(name: object, dim: str, ghosts: int) -> Finding:
    return Finding(
        "problem",
        f"{name!r} ends with its first {ghosts} cells along {dim!r} again, so a periodic boundary "
        f"would repeat them. Drop those ghost cells, with isel({ghost_cut(dim, ghosts)}).",
    )


def ghost_cut(dim: str, ghosts: int) -> str:
    return f"{dim}=slice({ghosts // 2}, -{(ghosts + 1) // 2})"


def check_inverses(plan: Plan) -> None:
    """Refuse an `inverse` that undoes its transform on neither ordinary nor tiny dummy values."""
    sizes = plan.levels.sizes | {str(dim): n for dim, n in plan.job.core_sizes.items()}
    for var in plan.spec.outputs.members:
        if not (var.transform and var.inverse and sizes.keys() >= set(var.dims)):
            continue
        undone = []
        with unobserved():
            for given in function_examples([(var.shape(sizes), None)], 5):
                back = attempt(lambda xs, v=var: [v.transform(v.inverse(*xs))], given, draws=False)  # type: ignore[misc]
                for x in back or ():
                    if x.shape == given[0].shape and (finite := x.isfinite()).any():
                        undone.append(not differing(given[0], x.double(), 1e-4)[finite].all())
        # On large values an error of 1, as log for log1p gives, would pass for rounding.
        if undone and not (undone[0] or undone[-1]):
            raise ValueError(f"The inverse of {var.name!r} does not undo its transform.")
