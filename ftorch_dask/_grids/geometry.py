"""What lies at each position of a window: the one mechanism under every boundary.

Everything is counted in positions, where 0 is the first cell that has a result. A point on a cell's
east or north face has that cell's position.

A block of positions that is past an end of the data is carried over that end by its rule, until it
lies on stored cells or on a constant. A fold, a pole and a face's edge move both horizontal axes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

Rule = str | float


class Window(NamedTuple):
    """The model reads the positions [low, high) to give [start, stop), `scale` times as fine."""

    low: int
    start: int
    stop: int
    high: int
    scale: Fraction | int = 1

    @property
    def size(self) -> int:
        return self.high - self.low

    @property
    def cells(self) -> int:
        """How many results it gives."""
        return int((self.stop - self.start) * self.scale)

    def moved(self, by: int) -> Window:
        return Window(self.low + by, self.start + by, self.stop + by, self.high + by, self.scale)


def inner_cells(windows: Sequence[Window]) -> Any:
    """Give the index of a tile's own cells, in an input over its windows."""
    return (..., *(slice(each.start - each.low, each.stop - each.low) for each in windows))


class Points(NamedTuple):
    """An array has `length` points along a dim, `scale` in each cell, from the position `first`.

    They lie `between` the cells' centres, or on them.
    """

    first: int
    length: int
    between: bool = False
    scale: Fraction | int = 1


@dataclass(frozen=True)
class Halo:
    """`rules` are for the low and high ends, and `edges` are those of the dim's chunks.

    A `width` of None keeps the dim whole. With a `lead` of 1, some output starts on the west or
    south face of the first cell, at position -1.
    """

    dim: str
    width: int | None
    rules: tuple[Rule, Rule]
    align: int
    edges: tuple[int, ...]
    scale: Fraction | int = 1
    lead: int = 0

    @property
    def size(self) -> int:
        return self.edges[-1]

    @property
    def padding(self) -> int:
        """How much the model may shrink a window by, at each end."""
        return 0 if "none" in self.rules else self.width or 0

    @property
    def stride(self) -> int:
        """Windows that are this far apart are alike to the model."""
        return math.lcm(self.align, self.scale.denominator)

    def window(self, start: int, stop: int) -> Window:
        reach, (bare_low, bare_high) = self.width or 0, (x == "none" for x in self.rules)
        origin, align = 0 if bare_low else -reach, self.align if self.padding else self.stride
        stop += -stop % self.scale.denominator
        low = origin + (start - reach - origin) // align * align
        high = origin - (origin - stop - reach) // align * align
        low, high = max(low, 0) if bare_low else low, min(high, self.size) if bare_high else high
        return Window(low, start, stop, high, self.scale)

    def computed(self, cells: range) -> range:
        """Give the positions that a chunk computes. It stores each array's points by index."""
        return range(cells.start - self.lead, cells.stop)

    def stored(self, points: Points, cells: range) -> range:
        """Give the indices of an array that lie in a chunk. The last has all that are left."""
        stop = points.length if cells.stop == self.size else int(cells.stop * points.scale)
        return range(int(cells.start * points.scale), stop)


FOLDS = ("fold-T", "fold-F")
# How far the point opposite to a cell is from that cell's mirror image, in columns and rows.
MIRRORS = {"fold-F": (0, 0), "fold-T": (1, 1), "pole": (0, 0), "row on the pole": (0, 1)}


class Link(NamedTuple):
    """An edge meets this `axis` of a `face`: at the opposite end, or in `reverse` at the same."""

    face: int
    axis: int
    reverse: bool


class Topology(NamedTuple):
    """Faces along `dim`, in chunks with these `edges`. `links` go by face, halo axis and end."""

    dim: Hashable
    edges: tuple[int, ...]
    links: tuple[tuple[tuple[Link | None, ...], ...], ...]


class Region(NamedTuple):
    """The `places` among some positions that are read from one face, or else are a `constant`.

    Along each halo axis it has the `cells` to read, and a sign for a vector's component. If it is
    `turned`, the face's two axes are swapped. It is `lacking` if the data has no such cells.
    """

    places: tuple[range, ...]
    cells: tuple[np.ndarray, ...]
    face: int
    signs: tuple[int, ...]
    turned: bool = False
    constant: float | None = None
    lacking: bool = False


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where an array lies on the grid.

    Its `dims` have the centres' name for each halo dim, and `points` say where it lies along those.
    An array that `is_map` repeats its edge where the data's boundary is a constant.
    """

    dims: tuple[Hashable, ...] = ()
    points: tuple[Points, ...] = ()
    extent: Extent = "window"
    component: Component | None = None
    is_map: bool = False

    def indices(self, grid: Grid, place: Mapping[Hashable, range]) -> dict[Hashable, range]:
        """Give the array's indices in the chunk at `place`, along each batch and halo dim."""
        found = {dim: place[dim] for dim in self.dims if dim in place}
        pairs = zip(grid.halos, self.points, strict=False)
        return found | {h.dim: h.stored(x, place[h.dim]) for h, x in pairs if h.dim in found}

    def cells(self, windows: Sequence[Window]) -> tuple[int, ...]:
        """Give the lengths of the array's halo axes, in a tile with these windows."""
        return tuple({"window": x.size, "own": x.cells, "point": 1}[self.extent] for x in windows)


@dataclass(frozen=True)
class Grid:
    """The halo's dims, and how the data's ends are joined. `plane` numbers those for y and x."""

    halos: tuple[Halo, ...] = ()
    plane: tuple[int, ...] = ()
    faces: Topology | None = None

    @property
    def dims(self) -> tuple[Hashable, ...]:
        """Any dim of faces, and then the halo's."""
        return tuple(self.edges)

    @property
    def edges(self) -> dict[Hashable, tuple[int, ...]]:
        return {x.dim: x.edges for x in ([self.faces] if self.faces else []) + [*self.halos]}

    @property
    def constants(self) -> bool:
        return any(isinstance(rule, float) for halo in self.halos for rule in halo.rules)

    @property
    def turns_vectors(self) -> bool:
        return bool(self.faces) or any(x in MIRRORS for halo in self.halos for x in halo.rules)

    def regions(
        self,
        points: Sequence[Points],
        face: int,
        positions: Sequence[range | np.ndarray],
        walls: Rule | None = None,
    ) -> Iterator[Region]:
        """Find where an array with these `points` has every combination of some positions.

        `walls` replaces the constants. With "open", it replaces every rule that joins no cells,
        and positions past such an end stay as they are.
        """
        places = tuple(range(len(each)) for each in positions)
        waiting = [Region(places, tuple(map(np.asarray, positions)), face, (1,) * len(places))]
        while waiting:
            region = waiting.pop()
            sides = [self._sides(points, region, axis) for axis in range(len(places))]
            if mixed := [axis for axis, x in enumerate(sides) if x.min() != x.max()]:
                waiting += _split(region, mixed[0], sides[mixed[0]])
                continue
            past = [(axis, int(x[0] > 0)) for axis, x in enumerate(sides) if x[0]]
            rules = {end: self._rule(region, *end, walls) for end in past}
            rules = {end: rule for end, rule in rules.items() if rule != "open"}
            if rules and region.constant is None:
                end = max(rules, key=lambda end: self._rank(region, end[0], rules[end]))
                waiting.append(self._crossed(points, region, *end, rules[end]))
            else:
                own = (points[self.source_axis(region, axis)] for axis in range(len(places)))
                cells = (x - each.first for x, each in zip(region.cells, own, strict=True))
                yield region._replace(cells=tuple(cells))

    def source_axis(self, region: Region, axis: int) -> int:
        return 1 - axis if region.turned else axis

    def _inside(self, points: Sequence[Points], axis: int) -> tuple[int, int]:
        """Give the positions that are read as stored. A periodic dim may store an end twice."""
        halo, (first, length, *_) = self.halos[axis], points[axis]
        return first + (length - halo.size) * (halo.rules[0] == "periodic"), first + length

    def _sides(self, points: Sequence[Points], region: Region, axis: int) -> np.ndarray:
        low, high = self._inside(points, self.source_axis(region, axis))
        return (region.cells[axis] >= high).astype(int) - (region.cells[axis] < low)

    def _rule(self, region: Region, axis: int, end: int, walls: Rule | None) -> Rule | Link:
        axis = self.source_axis(region, axis)
        if self.faces and (link := self.faces.links[region.face][axis][end]):
            return link
        rule = self.halos[axis].rules[end]
        joins = rule == "periodic" or rule in MIRRORS
        return (
            walls if walls and not joins and (walls == "open" or isinstance(rule, float)) else rule
        )

    def _rank(self, region: Region, axis: int, rule: Rule | Link) -> tuple[int, int]:
        """In a corner, cross a join first, and x's before y's. Otherwise the later dim wins."""
        if isinstance(rule, Link):
            return 1, self.plane.index(axis)
        return int(rule in MIRRORS), axis

    def _crossed(
        self, points: Sequence[Points], region: Region, axis: int, end: int, rule: Rule | Link
    ) -> Region:
        if isinstance(rule, Link):
            return self._across_edge(region, axis, end, rule)
        if isinstance(rule, float):
            return region._replace(constant=rule)
        if rule in MIRRORS:
            return self._mirrored(points, region, axis, end, rule)
        low, high = self._inside(points, self.source_axis(region, axis))
        cells = low + _padded(region.cells[axis] - low, high - low, rule)
        lacking = region.lacking or rule in ("none", "valid")
        return region._replace(cells=_with(region.cells, axis, cells), lacking=lacking)

    def _mirrored(
        self, points: Sequence[Points], region: Region, y: int, end: int, rule: str
    ) -> Region:
        """Cross a fold or a pole, which turns the grid half round."""
        x, (columns, rows) = self.plane[1], MIRRORS[rule]
        size, around = self.halos[y].size, self.halos[x].size
        mirror = (2 * size - 1 - rows if end else rows - 1) - points[y].between
        opposite = mirror - region.cells[y]
        low, high = self._inside(points, y)
        lacking = region.lacking or opposite.min() < low or opposite.max() >= high
        cells = _with(region.cells, y, opposite.clip(low, high - 1))
        if rule in FOLDS:
            cells = _with(cells, x, columns - 1 - points[x].between - cells[x])
        else:
            cells = _with(cells, x, cells[x] + around // 2)
        signs = tuple(-s if axis in self.plane else s for axis, s in enumerate(region.signs))
        return region._replace(cells=cells, signs=signs, lacking=bool(lacking))

    def _across_edge(self, region: Region, normal: int, end: int, link: Link) -> Region:
        """Go on to the next face, by xgcm's convention."""
        cells, signs, along = list(region.cells), list(region.signs), 1 - normal
        own = self.source_axis(region, normal)
        depth = cells[normal] - self.halos[own].size if end else -1 - cells[normal]
        cells[normal] = depth if end != link.reverse else self.halos[link.axis].size - 1 - depth
        signs[normal] *= -1 if link.reverse else 1
        if link.axis != own and not link.reverse:
            cells[along], signs[along] = self.halos[own].size - 1 - cells[along], -signs[along]
        turned = region.turned != (link.axis != own)
        return region._replace(
            cells=tuple(cells), signs=tuple(signs), face=link.face, turned=turned
        )


def _padded(cells: np.ndarray, n: int, rule: str) -> np.ndarray:
    """Give the cell that numpy.pad repeats at each of these. Any other rule takes the edge."""
    if rule == "periodic":
        return cells % n
    if rule == "symmetric":
        return np.minimum(cells % (2 * n), (-1 - cells) % (2 * n))
    if rule == "reflect" and n > 1:
        return np.minimum(cells % (2 * n - 2), -cells % (2 * n - 2))
    return cells.clip(0, n - 1)


def _split(region: Region, axis: int, sides: np.ndarray) -> list[Region]:
    cuts = [0, *(np.flatnonzero(np.diff(sides)) + 1).tolist(), len(sides)]
    return [
        region._replace(
            places=_with(region.places, axis, region.places[axis][low:high]),
            cells=_with(region.cells, axis, region.cells[axis][low:high]),
        )
        for low, high in itertools.pairwise(cuts)
    ]


def _with(items: tuple, axis: int, value: object) -> tuple:
    return (*items[:axis], value, *items[axis + 1 :])


# What a tile has of an array: its whole window, its own results' cells, or one value for them all.
Extent = Literal["window", "own", "point"]


class Component(NamedTuple):
    """An array is a vector's component along a halo `axis`. `other` numbers its partner's source.

    A spread, such as a std, is swapped as a component is, but is not `signed`.
    """

    axis: int
    other: int | None
    signed: bool = True
