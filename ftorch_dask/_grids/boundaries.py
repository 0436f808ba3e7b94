"""The boundary that a user gives, joined with the model's halo to make a Grid."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._grids.geometry import FOLDS, MIRRORS, Grid, Halo, Link, Placement, Rule, Topology
from ftorch_dask._grids.labels import goes_round, pole_at
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.horizontal import by_dim, ratio
from ftorch_dask._spec.spec import Spec

Connections = dict[int, dict[str, tuple[Any, Any]]]
_FORM = (
    "Faces takes 'fv3', or xgcm's face_connections, as in "
    "{'face': {0: {'X': (None, (1, 'X', False))}, 1: {'X': ((0, 'X', False), None)}}}"
)


class Faces:
    """A `boundary` that joins the edges of a grid's faces, as on a cubed sphere.

    A halo's corner is reached by crossing the edge in x, and then an edge of that neighbour. Where
    four faces meet, that is the diagonal neighbour. At a cube's corner, which has no such cells, it
    repeats those of the third face that meets there.

    Parameters
    ----------
    dim : str
        The data's dim of faces. They are counted by position, from 0.
    connections : "fv3" or dict
        FV3's six tiles, or xgcm's ``face_connections`` along the axes "X" and "Y".
    outside : float or {"edge", "reflect", "symmetric"}, default NaN
        The rule for an edge that meets no face.

    Examples
    --------
    >>> Faces("tile", "fv3")
    Faces('tile', 'fv3')
    """

    def __init__(self, dim: str, connections: Any, outside: float | str = math.nan) -> None:
        self.dim, self.outside = dim, outside
        self._name = connections if isinstance(connections, str) else None
        try:
            given = _fv3() if self._name == "fv3" else connections.get(dim, connections)
            self.connections = _checked({int(face): axes for face, axes in given.items()})
        except (AttributeError, TypeError, ValueError, KeyError) as error:
            raise ValueError(f"{_FORM}, for its dim {dim!r}: {error}.") from error

    def links(self, axes: str, count: int) -> tuple[tuple[tuple[Link | None, ...], ...], ...]:
        """Give the links by face, axis and end. `axes` is "YX" or "XY", in the halo's order."""
        if count != (needed := max(self.connections) + 1):
            raise ValueError(f"{self!r} joins {needed} faces, but {self.dim!r} has {count}.")

        def link(given: Any) -> Link | None:
            return given and Link(given[0], axes.index(given[1]), given[2])

        faces = (self.connections.get(face, {}) for face in range(count))
        return tuple(tuple(tuple(map(link, x.get(a, (None, None)))) for a in axes) for x in faces)

    def __repr__(self) -> str:
        outside = f", outside={self.outside!r}" * (self.outside == self.outside)
        shown = repr(self._name) if self._name else f"<{len(self.connections)} faces>"
        return f"Faces({self.dim!r}, {shown}{outside})"


def _fv3() -> Connections:
    def ends(tile: int, *neighbours: tuple[int, str]) -> Any:
        return tuple(((tile + step) % 6, axis, False) for step, axis in neighbours)

    even = {
        t: {"X": ends(t, (-2, "Y"), (1, "X")), "Y": ends(t, (-1, "Y"), (2, "X"))} for t in (0, 2, 4)
    }
    odd = {
        t: {"X": ends(t, (-1, "X"), (2, "Y")), "Y": ends(t, (-2, "X"), (1, "Y"))} for t in (1, 3, 5)
    }
    return even | odd


def _checked(given: Mapping[int, Mapping[str, Any]]) -> Connections:
    def link(end: Any) -> Any:
        face, axis, reverse = end or (0, "", False)
        return (int(face), axis.upper(), bool(reverse)) if end else None

    found = {
        face: {axis.upper(): (link(low), link(high)) for axis, (low, high) in axes.items()}
        for face, axes in sorted(given.items())
    }
    if min(found) < 0 or {axis for axes in found.values() for axis in axes} - {"X", "Y"}:
        raise ValueError("faces count from 0, and the axes are X and Y")
    for face, axis, end in ((f, a, end) for f in found for a in found[f] for end in (0, 1)):
        if found[face][axis][end]:
            other, along, reverse = found[face][axis][end]
            back = found.get(other, {}).get(along, (None, None))[end if reverse else 1 - end]
            if back != (face, axis, reverse):
                raise ValueError(f"face {face} meets face {other}, which does not meet it there")
    return found


Boundary = Mapping[str, Rule | tuple[Rule, Rule]] | Rule | tuple[Rule, Rule] | Faces | None
_WALLS = ("edge", "reflect", "symmetric")
_RULES = ("periodic", *_WALLS, *FOLDS, "pole", "valid", "none")
_CHOICES = f"{', '.join(map(repr, _RULES))}, a number, or a pair of those for the two ends"


def make_grid(
    spec: Spec,
    boundary: Boundary,
    data: xr.Dataset,
    reordered: Mapping[str, Any],
    leads: Iterable[str],
) -> Grid:
    """The model takes the `reordered` dims another way round. Some output `leads` along others."""
    if boundary is not None and not spec.halo:
        raise ValueError(f"{spec.name} has no halo, so it takes no boundary.")
    plane = tuple(list(spec.halo).index(spec.axes[axis]) for axis in "yx" if axis in spec.axes)
    faces = None
    if isinstance(boundary, Faces):
        faces = _topology(spec, boundary, data, plane)
        boundary = boundary.outside
    given = dict(boundary) if isinstance(boundary, Mapping) else dict.fromkeys(spec.halo, boundary)
    if unknown := [dim for dim in given if dim not in spec.halo]:
        raise ValueError(f"boundary has {unknown}, but the halo's dims here are {list(spec.halo)}.")
    stated = {dim: _ends(dim, rule) for dim, rule in given.items() if rule is not None}
    if mirrored := [dim for dim, ends in stated.items() if MIRRORS.keys() & set(ends)]:
        y, x = _plane(spec, stated, mirrored[0])
        stated |= {y: _at_poles(stated[y], data, y, x), x: ("periodic", "periodic")}
        plane = (list(spec.halo).index(y), list(spec.halo).index(x))
    for dim, order in reordered.items():
        ends = stated.get(dim, ())
        flipped = isinstance(order, slice)
        folded = any(rule in FOLDS for each in stated.values() for rule in each)
        if (
            faces
            or folded
            or dim in spec.staggered
            or any(dim in spec.between(x.at) for x in spec.variables)
        ):
            raise ValueError(
                f"coords would reorder {dim!r}, which a fold, faces or staggered points rule out. "
                "Give the model the data's order."
            )
        if not flipped and (set(ends) - {"periodic"} or by_dim(spec.scale, dim) != 1):
            raise ValueError(
                f"coords would shuffle {dim!r}. Put the data in the model's order first."
            )
        stated |= {dim: ends[::-1]} if ends else {}
    halos = (_halo(spec, dim, stated.get(dim), data.sizes[dim], dim in leads) for dim in spec.halo)
    grid = Grid(tuple(halos), plane, faces)
    if grid.turns_vectors and spec.vectors is None:
        raise ValueError(
            "A vector's components change across a fold, a pole or a face's edge, so say which of "
            f"the inputs of {spec.name} they are: vectors=[('u', 'v')], or vectors=[] for none."
        )
    return grid


def _ends(dim: str, given: Any) -> tuple[Rule, Rule]:
    ends = tuple(given) if isinstance(given, tuple | list) else (given, given)
    known = (
        x in _RULES
        if isinstance(x, str)
        else isinstance(x, numbers.Real) and not isinstance(x, bool)
        for x in ends
    )
    if len(ends) != 2 or not all(known):
        raise ValueError(f"The boundary along {dim!r} is {given!r}. Use {_CHOICES}.")
    low, high = (x if isinstance(x, str) else float(x) for x in ends)
    if (low == "periodic") != (high == "periodic"):
        raise ValueError(f"The boundary along {dim!r} must be 'periodic' at both ends, or neither.")
    if low in FOLDS:
        raise ValueError(
            f"A fold lies at the high end of {dim!r}, so give the low end a rule of its own, as in "
            f"(np.nan, {low!r})."
        )
    return low, high


def _plane(spec: Spec, stated: Mapping[str, tuple[Rule, Rule]], y: str) -> tuple[str, str]:
    """Give the dim that ends in a fold or pole, and the one that goes round it."""
    others = [dim for dim in spec.axes.values() if dim != y]
    staggered = any(var.at != "T" for var in spec.variables)
    if len(others) != 1 or y not in spec.axes.values() or (staggered and y != spec.axes["y"]):
        raise ValueError(
            f"A fold or pole ends the y of two horizontal dims, but it is given for {y!r}, and "
            f"those of {spec.name} are {dict(spec.axes)}."
        )
    if stated.get(others[0], ["periodic"])[0] != "periodic":
        raise ValueError(f"{y!r} ends in a fold or pole, so {others[0]!r} must be 'periodic'.")
    return y, others[0]


def _at_poles(ends: tuple[Rule, Rule], data: xr.Dataset, y: str, x: str) -> tuple[Rule, Rule]:
    """Tell from the labels whether a row lies on each pole."""
    if "pole" not in ends:
        return ends
    if data.sizes[x] % 2:
        raise ValueError(f"Half a turn round a pole needs an even number of points along {x!r}.")
    if x in data.indexes and not goes_round(data.variables[x].values):
        raise ValueError(
            f"Across a pole, the labels of {x!r} must go once round in even steps, in degrees. "
            "Drop any column that is repeated."
        )
    latitudes = data.variables[y].values if y in data.indexes else np.zeros(0)
    low, high = (pole_at(latitudes, i) if rule == "pole" else rule for i, rule in enumerate(ends))
    if low is None or high is None:
        raise ValueError(
            f"The boundary 'pole' needs {y!r} labelled with latitudes in degrees, whose "
            f"{'last' if low is not None else 'first'} row lies on a pole or about half a row from "
            "it."
        )
    return low, high


def _topology(spec: Spec, faces: Faces, data: xr.Dataset, plane: tuple[int, ...]) -> Topology:
    if len(spec.halo) != 2:
        raise ValueError(f"Faces need a halo in two dims, and {spec.name} has {list(spec.halo)}.")
    if staggered := [var.name for var in spec.variables if var.at != "T"]:
        raise ValueError(
            f"{staggered} are staggered, which Faces does not support. Interpolate them to the "
            "cells' centres."
        )
    given = {dim for name in spec.inputs.names for dim in data.variables[name].dims}
    if faces.dim not in given - {*spec.halo, *spec.core_dims}:
        raise ValueError(f"Faces has {faces.dim!r}, which is no batch dim of the inputs.")
    labels = data.indexes.get(faces.dim)
    if labels is not None and labels.dtype.kind in "iuf" and not labels.is_monotonic_increasing:
        raise ValueError(f"Faces are counted by position, so sort the data by {faces.dim!r}.")
    if isinstance(faces.outside, str) and faces.outside not in _WALLS:
        raise ValueError(f"Past an edge that meets no face lies a number, or one of {_WALLS}.")
    count = data.sizes[faces.dim]
    links = faces.links("YX" if plane == (0, 1) else "XY", count)
    turns = any(x and x.axis != i for face in links for i, ends in enumerate(face) for x in ends)
    if turns and len(sides := {data.sizes[dim] for dim in spec.halo}) > 1:
        raise ValueError(f"Faces that meet at a turn must be square, but their sides are {sides}.")
    return Topology(faces.dim, (0, count), links)


def _halo(spec: Spec, dim: str, rules: tuple[Rule, Rule] | None, stored: int, leads: bool) -> Halo:
    width, align = spec.halo[dim], int(by_dim(spec.align, dim))
    if rules is None and width:
        raise OptionError(
            f"{spec.name} reads {width} neighbours along {dim!r}, so say what lies past its ends: "
            f"boundary={{{dim!r}: ...}} with {_CHOICES}.",
            "boundary",
        )
    rules, scale = rules or ("none", "none"), ratio(by_dim(spec.scale, dim))
    size = stored - rules.count("valid") * (width or 0)
    if size < 1:
        what = "no points" if not stored else "no points besides its 'valid' padding"
        raise ValueError(f"The data has {what} along {dim!r}, so there is nothing to pad.")
    if rules[1] == "none" and width is not None and (size + width * (rules[0] != "none")) % align:
        raise ValueError(
            f"{dim!r} has {size} points, which with any padding is not a multiple of "
            f"align={align}, and the boundary 'none' cannot pad it. Give another boundary."
        )
    if size % scale.denominator:
        raise ValueError(f"{dim!r} has {size} points, which a scale of {scale} does not divide.")
    if rules.count("none") == 1 and (width or 0) % scale.denominator:
        raise ValueError(f"With 'none' at one end, the halo must be a multiple of {1 / scale}.")
    if leads and (rules[0] == "none" or width is None):
        face = spec.staggered[dim]
        raise ValueError(
            f"The first point of {face!r} lies before the first cell of {dim!r}. For a result "
            f"there, {dim!r} needs a boundary other than 'none', and a halo other than None. Or "
            f"drop that point, with isel({face}=slice(1, None))."
        )
    return Halo(
        dim, width, rules, align, (0, size), int(scale) if scale >= 1 else scale, int(leads)
    )


def require_cells(grid: Grid, name: str, source: Placement) -> None:
    """Refuse an array that lacks cells which the model would read."""
    for halo, points in zip(grid.halos, source.points, strict=True):
        if points.between and "row on the pole" in halo.rules:
            raise ValueError(
                f"{name!r} lies between rows that end on a pole, which is not supported."
            )
    for axis, halo in enumerate(grid.halos):
        if source.extent != "window" or {*MIRRORS, "valid", "none"}.isdisjoint(halo.rules):
            continue
        low, high = (0 if rule == "none" else halo.width or 0 for rule in halo.rules)
        spans = [range(1)] * len(grid.halos)
        spans[axis] = range(-halo.lead - low, halo.size + high)
        if halo.dim in source.dims and any(
            x.lacking for x in grid.regions(source.points, 0, spans)
        ):
            staggered = source.points[axis].between or halo.lead
            cause = (
                "Staggered points need their last row on a fold, both rows on the poles, and to "
                "start east or north of the first cell for 'valid' or 'none'."
            )
            raise ValueError(
                f"{name!r} lacks cells along {halo.dim!r} that the boundary {halo.rules} "
                f"needs. {cause if staggered else 'The halo is wider than the grid.'}"
            )
