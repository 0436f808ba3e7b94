"""Choosing the weights of a mean: cells' lengths in time, and their areas or volumes in space."""

import re
from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from ftorch_dask._engine.planning import metadata
from ftorch_dask._grids.time_labels import is_time
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.horizontal import GEOGRAPHIC, horizontal_axis, in_radians

BAD_WEIGHTS = "The weights must be finite, and not negative. If NaN marks land, use fillna(0)."
_UNSTRUCTURED = re.compile(r"(?i)n?_?(col|cell|node|nod2|elem|edge|vertice)s?(_d)?|south_north")
_MONTH = (29, 29.5, 30.5, 31)  # days between monthly labels, but for those of 4 weeks or 30 days
_ROTATED = {"grid_latitude": "latitude", "grid_longitude": "longitude"}


def mean_weights(
    data: xr.Dataset, name: Hashable, dims: Sequence[Hashable], given: Sequence[str]
) -> list[xr.Variable]:
    """Give the factors that weight a mean of one of the data's variables over `dims`.

    They are not multiplied, since their product is as large as the variable. Weights that are
    `given` replace the cell measures, and ["none"] asks for a plain mean. Where neither they nor
    the labels say how large the cells are, it raises.
    """
    if list(given) == ["none"]:
        return []
    own = data.variables[name].dims
    over = [dim for dim in dims if dim in own]
    names = given or _cell_measure(data, name, [dim for dim in over if not _is_time(data, dim)])
    factors = [data.variables[x] for x in names if set(data.variables[x].dims) & set(over)]
    if extra := [dim for each in factors for dim in each.dims if dim not in own]:
        raise OptionError(f"The weights have {extra[0]!r}, but {name!r} has {own}.", "weights")
    # A volume that changes with time still says nothing of how long each step is.
    covered = {d for x in factors for d in x.dims if x.ndim == 1 or not _is_time(data, d)}
    widths = {d: _widths(data, d) for d in over if d not in covered and data.sizes[d] > 1}
    return [*factors, *(xr.Variable((dim,), x) for dim, x in widths.items() if x is not None)]


def is_horizontal(data: xr.Dataset, dim: Hashable) -> bool:
    named = horizontal_axis(dim) or _UNSTRUCTURED.fullmatch(str(dim))
    return not _is_time(data, dim) and bool(named or _sphere_along(data, dim))


def _is_time(data: xr.Dataset, dim: Hashable) -> bool:
    return is_time(dim, data.variables.get(dim))


def _cell_measure(data: xr.Dataset, name: Hashable, over: list[Hashable]) -> list[Hashable]:
    """Name the cell measure that spans most of the dims. A variable with none borrows one."""
    variable = data.variables[name]
    for owners in ([variable], data.variables.values()) if over else ():
        named = metadata.named(owners, keys=["cell_measures"])
        found = {n: set(data.variables[n].dims) for n in named if n in data.variables}
        if fitting := [each for each, dims in found.items() if dims <= set(variable.dims)]:
            return [max(fitting, key=lambda each: len(found[each] & set(over)))]
    return []


def _sphere_along(data: xr.Dataset, dim: Hashable) -> list[tuple[str, xr.Variable]]:
    """Give a rotated grid's own axis, from which its areas follow, or else the true positions."""
    if dim in data.indexes and (axis := _ROTATED.get(data[dim].attrs.get("standard_name", ""))):
        return [(axis, data.variables[dim])]
    return positions_along(data, dim)


def positions_along(data: xr.Dataset, dim: Hashable) -> list[tuple[str, xr.Variable]]:
    """List the latitudes and longitudes that vary along a dim, each with which of the two it is."""
    bounds = set(metadata.named(data.variables.values(), keys=["bounds"]))
    along = {n: x for n, x in data.variables.items() if dim in x.dims and n not in bounds}
    along = {n: x for n, x in along.items() if x.attrs.get("standard_name") not in _ROTATED}
    found = ((horizontal_axis(n if n in data.coords else "", x.attrs), x) for n, x in along.items())
    return [(str(axis), x) for axis, x in found if axis in GEOGRAPHIC]


def _widths(data: xr.Dataset, dim: Hashable) -> np.ndarray | None:
    """Give the cells' relative sizes along one dim, or None if they are all alike."""
    timed, labels = _is_time(data, dim), data.variables[dim] if dim in data.indexes else None
    if timed and labels is None:  # its dates may be another coordinate, as NEMO's time_centered
        dated = (x for x in data.coords.variables.values() if x.dims == (dim,) and is_time("", x))
        labels = max(dated, key=lambda x: _bounds(data, x) is not None, default=None)
    if not timed and (positions := _sphere_along(data, dim)):
        # MOM6 labels its tripolar grid with "nominal" latitudes and longitudes.
        curved = (x.ndim > 1 or "nominal" in str(x.attrs.get("long_name")) for _, x in positions)
        if len({axis for axis, _ in positions}) > 1 or any(curved):
            raise _unknown(dim, "the grid is not regular, and has no cell_measures")
        return _on_a_sphere(data, dim, *positions[0])
    units = "" if labels is None else str(labels.attrs.get("units", ""))
    measured = units not in ("", "1")
    length = measured and not re.match("(?i)deg|rad", units)
    if is_horizontal(data, dim) and horizontal_axis(dim) not in ("x", "longitude") and not length:
        raise _unknown(dim, "it has neither latitudes nor cell_measures")
    if labels is None or (labels.dtype.kind not in "iufMm" and not timed):
        return None
    if (bounds := _bounds(data, labels)) is not None:
        return abs(_numbers(bounds[:, 1] - bounds[:, 0]))
    vertical = re.search(
        "pressure|height|depth|alti|_coord", str(labels.attrs.get("standard_name"))
    )
    spatial = (
        measured or vertical or {"axis", "positive"} & {*labels.attrs} or is_horizontal(data, dim)
    )
    if labels.dtype.kind not in "SU" and (timed or spatial or labels.dtype.kind == "m"):
        steps = _numbers(np.diff(labels.values))
        # Two or three labels may be evenly spaced, and months always are, yet differ in length.
        usual = (*_MONTH, 28) if len(steps) == 1 else _MONTH
        months = timed and (steps[0] / 86400 in usual or bool(re.search("months? since|%Y", units)))
        months &= "360" not in str((labels.encoding | labels.attrs).get("calendar"))
        if months or not np.allclose(steps, steps[0], rtol=1e-3, atol=0):
            raise _unknown(dim, "its steps are uneven, and have no bounds")
    return None


def _on_a_sphere(data: xr.Dataset, dim: Hashable, axis: str, labels: xr.Variable) -> np.ndarray:
    """Give the areas of a regular grid's rows or columns. Without bounds, cells meet halfway."""
    to_radians = np.asarray if in_radians(labels.attrs) else np.deg2rad
    centres = np.unwrap(to_radians(labels.values.astype("float64")))
    steps = np.diff(centres)
    share = abs(centres).max() / (np.pi / 2) if axis == "latitude" else np.ptp(centres) / 2 / np.pi
    if share > 1 + 1e-6 or not ((steps > 0).all() or (steps < 0).all()):
        raise _unknown(dim, f"its {axis}s are not those of a regular grid")
    if (bounds := _bounds(data, labels)) is not None:
        bounds = np.unwrap(to_radians(bounds.astype("float64")))
    elif (abs(steps[1:-1]) > 1.5 * np.maximum(abs(steps[:-2]), abs(steps[2:]))).any():
        raise _unknown(dim, f"its {axis}s have a gap, and no bounds")
    else:
        halves = np.pad(steps / 2, 1, "edge")
        bounds = np.stack([centres - halves[:-1], centres + halves[1:]], 1)
    if axis == "latitude":
        bounds = np.sin(bounds.clip(-np.pi / 2, np.pi / 2))
    widths = abs(bounds[:, 1] - bounds[:, 0])
    if axis == "longitude" and share > 1 - 1e-6 and widths.sum() > 2 * np.pi + 1e-5:
        widths[[0, -1]] /= 2  # 0 and 360 are one column
    return widths


def _bounds(data: xr.Dataset, labels: xr.Variable) -> np.ndarray | None:
    """Give each cell's two ends, unless they are lacking or the cells are mere points."""
    for name in metadata.references(labels).get("bounds", ()):
        if name in data.variables and data.variables[name].shape == (labels.size, 2):
            ends = data.variables[name].values
            widths = _numbers(ends[:, 1] - ends[:, 0])
            return ends if np.isfinite(widths).all() and widths.any() else None
    return None


def _numbers(differences: np.ndarray) -> np.ndarray:
    if differences.dtype.kind in "mO":
        return differences.astype("m8[us]") / np.timedelta64(1, "s")
    return differences.astype("float64")


def _unknown(dim: Hashable, why: str) -> OptionError:
    return OptionError(
        f"The mean over {dim!r} needs the cells' sizes, but {why}. Name a variable of weights, or "
        "pass weights='none' for a plain mean.",
        "weights",
    )
