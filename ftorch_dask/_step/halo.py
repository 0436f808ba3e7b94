"""The geometry of one horizontal dim: its windows, and where an array's points lie along it.

Everything is counted in positions, where 0 is the first cell that has a result. A point on a cell's
east or north face has that cell's position.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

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
