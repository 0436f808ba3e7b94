"""Boundary rules, and where in the data each cell of a padded window comes from.

A position counts cells from the first that has a result. A point on a cell's east or north face has
that cell's position. Positions past an end of the data are moved by that end's rule, again and
again, until they lie on stored cells or on a constant.

The command's --help imports this module, so it must not import torch.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

Rule = str | float  # one of RULES, or a constant
# Each of these takes indices along `n` cells to those that numpy.pad repeats.
WALLS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "edge": lambda i, n: i.clip(0, n - 1),
    "reflect": lambda i, n: n - 1 - abs(i % max(2 * n - 2, 1) - (n - 1)),
    "symmetric": lambda i, n: np.minimum(i % (2 * n), (-1 - i) % (2 * n)),
}
# Each of these mirrors the grid, and then moves it by so many columns and rows.
FOLDS = {"fold-T": (1, 1), "fold-F": (0, 0)}
MIRRORS = FOLDS | {"pole": (0, 0), "row on the pole": (0, 1)}  # the latitudes tell which pole
RULES = ("periodic", *WALLS, *FOLDS, "pole", "valid", "none")  # those that users may give


class Window(NamedTuple):
    """The model reads the positions [low, high) and gives results for [start, stop)."""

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
        """The number of results, which lie on a grid that is `scale` times as fine."""
        return int((self.stop - self.start) * self.scale)

    def moved(self, by: int) -> "Window":
        return Window(self.low + by, self.start + by, self.stop + by, self.high + by, self.scale)


def inner_cells(windows: Sequence[Window]) -> Any:
    """Give the index that cuts the halo off an array that covers these windows."""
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
    """One horizontal dim, with the `rules` at its low and high ends and its chunks' `edges`.

    A `width` of None keeps the dim whole. `lead` is 1 if some output starts on the west or south
    face of the first cell, at position -1, and otherwise 0.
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
        """The smallest shift of a window that leaves pooled and coarsened blocks in place."""
        return math.lcm(self.align, self.scale.denominator)

    def window(self, start: int, stop: int, keeps_size: bool = False) -> Window:
        """Widen [start, stop) by the halo, and then to whole blocks of `align` cells.

        Blocks start where they did in training. That is the data's first cell for a model that
        `keeps_size`, and the padded field's for one that shrinks.
        """
        reach, (bare_low, bare_high) = self.width or 0, (x == "none" for x in self.rules)
        keeps_size = keeps_size or not self.padding
        origin = 0 if keeps_size and self.rules[0] != "valid" else -reach
        align = self.stride if keeps_size else self.align
        stop += -stop % self.scale.denominator
        low = origin + (start - reach - origin) // align * align
        high = origin - (origin - stop - reach) // align * align
        low, high = max(low, 0) if bare_low else low, min(high, self.size) if bare_high else high
        return Window(low, start, stop, high, self.scale)

    def computed(self, cells: range) -> range:
        """Give the positions that a chunk computes, with any face before its first cell."""
        return range(cells.start - self.lead, cells.stop)

    def stored(self, points: Points, cells: range) -> range:
        """Give an array's indices in a chunk. The last chunk takes any extra face."""
        stop = points.length if cells.stop == self.size else int(cells.stop * points.scale)
        return range(int(cells.start * points.scale), stop)


class Link(NamedTuple):
    """The `face` and `axis` that an edge meets. With `reverse`, two low or two high ends meet."""

    face: int
    axis: int
    reverse: bool


class Topology(NamedTuple):
    """Faces along `dim`, in chunks with these `edges`. `links` go by face, halo axis and end."""

    dim: Hashable
    edges: tuple[int, ...]
    links: tuple[tuple[tuple[Link | None, ...], ...], ...]


class Region(NamedTuple):
    """A block of the positions asked for, all read from one `face` or all one `constant`.

    For each halo axis, `places` says which of the positions these are, `cells` where they are read,
    and `signs` what a vector's component is multiplied by. A `turned` face has its two axes
    swapped. A region is `lacking` if the data does not have the cells that it needs.
    """

    places: tuple[range, ...]
    cells: tuple[np.ndarray, ...]
    face: int
    signs: tuple[int, ...]
    turned: bool = False
    constant: float | None = None
    lacking: bool = False


class Component(NamedTuple):
    """Marks an array as a vector's component along a halo `axis`.

    `other` numbers the array with the other component. A std swaps with it too, but is not
    `signed`.
    """

    axis: int
    other: int | None
    signed: bool = True


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where an array lies on the grid. Its `dims` name each halo dim as the centres do.

    `extent` says what a tile has of it: its whole window, its own cells, or one value. A map of
    means or stds (`is_map`) repeats its edge where the data's boundary is a constant.
    """

    dims: tuple[Hashable, ...] = ()
    points: tuple[Points, ...] = ()
    extent: Literal["window", "own", "point"] = "window"
    component: Component | None = None
    is_map: bool = False

    def indices(self, grid: "Grid", place: Mapping[Hashable, range]) -> dict[Hashable, range]:
        """Give the array's indices in the chunk at `place`, along each batch and halo dim."""
        found = {dim: place[dim] for dim in self.dims if dim in place}
        pairs = zip(grid.halos, self.points, strict=False)
        return found | {h.dim: h.stored(x, place[h.dim]) for h, x in pairs if h.dim in found}

    def cells(self, windows: Sequence[Window]) -> tuple[int, ...]:
        """Give the lengths of the array's halo axes, in a tile with these windows."""
        return tuple({"window": x.size, "own": x.cells, "point": 1}[self.extent] for x in windows)


@dataclass(frozen=True)
class Grid:
    """The halo's dims, and how their ends are joined. `plane` has the indices of y and x."""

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
    def has_constants(self) -> bool:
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
        """Split the outer product of `positions` into regions, and find where each is stored.

        `walls` is a rule to use in place of any constant. If it is "open", only ends that join
        other cells are crossed, and positions past any other end stay as they are.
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
                end = max(rules, key=lambda end: self._priority(region, end[0], rules[end]))
                waiting.append(self._crossed(points, region, *end, rules[end]))
            else:
                own = (points[self.source_axis(region, axis)] for axis in range(len(places)))
                cells = (x - each.first for x, each in zip(region.cells, own, strict=True))
                yield region._replace(cells=tuple(cells))

    def source_axis(self, region: Region, axis: int) -> int:
        return 1 - axis if region.turned else axis

    def _stored_span(self, points: Sequence[Points], axis: int) -> tuple[int, int]:
        """Give the positions that are read as stored. A periodic dim may store an end twice."""
        halo, (first, length, *_) = self.halos[axis], points[axis]
        return first + (length - halo.size) * (halo.rules[0] == "periodic"), first + length

    def _sides(self, points: Sequence[Points], region: Region, axis: int) -> np.ndarray:
        """Give -1 for each cell before the stored ones, 1 for each after them, and else 0."""
        low, high = self._stored_span(points, self.source_axis(region, axis))
        return (region.cells[axis] >= high).astype(int) - (region.cells[axis] < low)

    def _rule(self, region: Region, axis: int, end: int, walls: Rule | None) -> Rule | Link:
        axis = self.source_axis(region, axis)
        if self.faces and (link := self.faces.links[region.face][axis][end]):
            return link
        rule = self.halos[axis].rules[end]
        if walls == "open" and rule != "periodic" and rule not in MIRRORS:
            return walls
        return walls if walls and isinstance(rule, float) else rule

    def _priority(self, region: Region, axis: int, rule: Rule | Link) -> tuple[int, int]:
        """Rank a corner's ends: a fold, pole or face's edge is crossed first, then later dims."""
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
        low, high = self._stored_span(points, self.source_axis(region, axis))
        source = np.mod if rule == "periodic" else WALLS.get(rule, WALLS["edge"])
        cells = low + source(region.cells[axis] - low, high - low)
        lacking = region.lacking or rule in ("valid", "none")
        return region._replace(cells=_with(region.cells, axis, cells), lacking=lacking)

    def _mirrored(
        self, points: Sequence[Points], region: Region, y: int, end: int, rule: str
    ) -> Region:
        """Cross a fold or a pole, which turns the grid half round."""
        x, rows = self.plane[1], MIRRORS[rule][1]
        size, around = self.halos[y].size, self.halos[x].size
        mirror = (2 * size - 1 - rows if end else rows - 1) - points[y].between
        opposite = mirror - region.cells[y]
        low, high = self._stored_span(points, y)
        lacking = region.lacking or opposite.min() < low or opposite.max() >= high
        cells = _with(region.cells, y, opposite.clip(low, high - 1))
        if rule in FOLDS:
            cells = _with(cells, x, columns_across_fold(cells[x], rule, points[x].between))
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
        crossed = region._replace(cells=tuple(cells), signs=tuple(signs))
        return crossed._replace(face=link.face, turned=turned)


def columns_across_fold(columns: np.ndarray, fold: str, between: bool) -> np.ndarray:
    """Give the columns that face these across a fold, before they are wrapped round the grid."""
    return MIRRORS[fold][0] - 1 - between - columns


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
