"""Whether an input's values are like those that the model was trained on."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ftorch_dask._checks.report import Finding
from ftorch_dask._plan.levels import Levels
from ftorch_dask._spec.variables import Var

# In units of the spec's std: how far a level's typical value, or any one value, may be.
TYPICAL, _RARE, _ABSURD = 10, 25, 200
# In widths of the training range: what counts as outside it, and as far outside.
_CLEARLY, _FAR = 0.01, 3
_REVERSE = "Reverse it, or give the model's labels in coords."
_LOOK = "Look at its units, its levels, and for a fill value."


def inside_range(var: Var, values: np.ndarray, levels: Levels) -> np.ndarray:
    """Find the values, (point, *core dims) in the spec's units, that training had the like of."""
    if not var.training_range:
        return np.zeros(values.shape, bool)
    low, high = (levels.scale(var, role) for role in ("low", "high"))
    # The range may be of float64 data, and these values a float32 copy of it.
    return (values >= low * (1 - 2e-7 * np.sign(low))) & (
        values <= high * (1 + 2e-7 * np.sign(high))
    )


def against_range(var: Var, values: np.ndarray, levels: Levels) -> Iterator[Finding]:
    if not (count := (present := ~np.isnan(values)).sum()):
        return
    if not (outside := present & ~inside_range(var, values, levels)).any():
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
            yield Finding(
                "problem",
                f"{var.name!r} fits its training range far better reversed along {dim!r}. "
                + _REVERSE,
            )
            return
    ends, far = (
        [x.flat[worst % x.size] for x in (low, high)],
        excess(values).max() > _FAR * span > 0,
    )
    yield Finding(
        "problem" if share > 0.5 or far else "warning",
        f"{outside.sum() / count:.2%} of the sample of {var.name!r} is outside its training range, "
        f"such as {values.flat[worst]:.6g} where that is {ends[0]:.6g} to {ends[1]:.6g}. "
        + (_LOOK if share > 0.5 or far else "out_of_range() shows where."),
    )


def against_scaling(var: Var, values: np.ndarray, levels: Levels) -> Iterator[Finding]:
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
            yield Finding(
                "problem",
                f"{var.name!r} fits its scaling far better reversed along {dim!r}. {_REVERSE}",
            )
            return
    # Without a std, the scaling says nothing about how far is far.
    furthest = 0 if var.clip else z.max()  # a clip says that rare values are expected
    if (std != 1).any() and (np.ma.max(typical) > TYPICAL or furthest > _RARE):
        worst = values.flat[z.argmax()]
        yield Finding(
            "problem" if np.ma.max(typical) > TYPICAL or furthest > _ABSURD else "warning",
            f"{var.name!r} is far outside its scaling: {worst:.6g} is {z.max():.3g} std from the "
            f"mean. {_LOOK}",
        )
