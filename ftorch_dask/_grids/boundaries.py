"""The boundary that a user gives, joined with the model's halo to make a Grid."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._grids import geometry
from ftorch_dask._grids.geometry import FOLDS, MIRRORS, RULES, Grid, Halo, Link, Rule, Topology
from ftorch_dask._grids.labels import goes_round, pole_at
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.horizontal import by_dim, ratio
from ftorch_dask._spec.spec import Spec

_Connections = dict[int, dict[str, tuple[Any, Any]]]
_CHOICES = f"{', '.join(map(repr, RULES))}, a number, or a pair of those for the two ends"
_FACES_USAGE = (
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
            self.connections = _parse_connections({int(face): axes for face, axes in given.items()})
        except (AttributeError, TypeError, ValueError, KeyError) as error:
            raise ValueError(f"{_FACES_USAGE}, for its dim {dim!r}: {error}.") from error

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


Boundary = Mapping[str, Rule | tuple[Rule, Rule]] | Rule | tuple[Rule, Rule] | Faces | None


def make_grid(
    spec: Spec,
    boundary: Boundary,
    data: xr.Dataset,
    reordered: Mapping[str, Any],
    leads: Iterable[str],
) -> Grid:
    """Check a boundary against the spec and the data, and make the grid that it describes.

    `reordered` has an index for each halo dim that the model takes in another order. Along the dims
    in `leads`, some output has a point before the first cell.
    """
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
    stated = {dim: _parse_rules(dim, rule) for dim, rule in given.items() if rule is not None}
    if mirrored := [dim for dim, ends in stated.items() if MIRRORS.keys() & set(ends)]:
        y, x = _fold_dims(spec, stated, mirrored[0])
        stated |= {y: _resolve_poles(stated[y], data, y, x), x: ("periodic", "periodic")}
        plane = (list(spec.halo).index(y), list(spec.halo).index(x))
    folded = any(rule in FOLDS for ends in stated.values() for rule in ends)
    staggered = {*spec.staggered, *(dim for x in spec.variables for dim in spec.between(x.at))}
    for dim, order in reordered.items():
        ends, flipped = stated.get(dim, ()), isinstance(order, slice)
        if faces or folded or dim in staggered:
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


def _parse_rules(dim: str, given: Any) -> tuple[Rule, Rule]:
    ends = tuple(given) if isinstance(given, tuple | list) else (given, given)
    numeric = (isinstance(x, numbers.Real) and not isinstance(x, bool) for x in ends)
    known = (ok or (isinstance(x, str) and x in RULES) for x, ok in zip(ends, numeric, strict=True))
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


def _fold_dims(spec: Spec, stated: Mapping[str, tuple[Rule, Rule]], y: str) -> tuple[str, str]:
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


def _resolve_poles(ends: tuple[Rule, Rule], data: xr.Dataset, y: str, x: str) -> tuple[Rule, Rule]:
    """Tell from the latitudes whether each "pole" end has a row on the pole itself."""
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
    if isinstance(faces.outside, str) and faces.outside not in (walls := tuple(geometry.WALLS)):
        raise ValueError(f"Past an edge that meets no face lies a number, or one of {walls}.")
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
    if rules[1] == "none" and width is not None and (size + width * (rules[0] == "valid")) % align:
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
    step = int(scale) if scale >= 1 else scale
    return Halo(dim, width, rules, align, (0, size), step, int(leads))


def _fv3() -> _Connections:
    # The west, east, south and north neighbours of an even and an odd tile, as (step, its axis).
    even, odd = zip((-2, 1, -1, 2), "YXYX", strict=True), zip((-1, 2, -2, 1), "XYXY", strict=True)
    found = {}
    for tile, neighbours in enumerate([list(even), list(odd)] * 3):
        west, east, south, north = (((tile + step) % 6, axis, False) for step, axis in neighbours)
        found[tile] = {"X": (west, east), "Y": (south, north)}
    return found


def _parse_connections(given: Mapping[int, Mapping[str, Any]]) -> _Connections:
    """Normalize xgcm's connections, and check that each link has its link back."""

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
