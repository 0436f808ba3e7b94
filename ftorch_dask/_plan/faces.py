"""The boundary of a grid that is made of several faces, such as a cubed sphere."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ftorch_dask._step.grid import Link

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
