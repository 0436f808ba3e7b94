"""The geometry of one horizontal dim: windows, boundaries, and where their cells come from."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

PAD_MODES = {"periodic": "wrap", "edge": "edge", "reflect": "reflect", "symmetric": "symmetric"}


class Window(NamedTuple):
    """The model reads the positions [low, high) to give [start, stop). 0 is the first real cell."""

    low: int
    start: int
    stop: int
    high: int

    @property
    def size(self) -> int:
        return self.high - self.low


def inner_cells(windows: Sequence[Window], shrunk: Sequence[int] = ()) -> Any:
    """The index of a tile's own cells, in an array over its windows that has `shrunk` each side."""
    origins = [
        window.low + by for window, by in zip(windows, shrunk or [0] * len(windows), strict=True)
    ]
    return (
        ...,
        *(slice(w.start - at, w.stop - at) for w, at in zip(windows, origins, strict=True)),
    )


class Run(NamedTuple):
    """Cells of a window that are one slice of one piece of data, or the constant boundary."""

    cells: slice
    piece: int | None
    source: slice


@dataclass(frozen=True)
class Halo:
    """`edges` are those of the dim's chunks. A `width` of None keeps the dim whole."""

    dim: str
    width: int | None
    boundary: str | float
    align: int
    edges: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.edges[-1]

    @property
    def padding(self) -> int:
        return 0 if self.boundary == "none" else self.width or 0

    def window(self, start: int, stop: int) -> Window:
        reach, origin = self.width or 0, -self.padding
        low = origin + (start - reach - origin) // self.align * self.align
        high = origin - (origin - stop - reach) // self.align * self.align
        if self.boundary == "none":
            low, high = max(low, 0), min(high, self.size)
        return Window(low, start, stop, high)

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The ranges of real cells, each within one chunk, that the chunk [start, stop) needs."""
        cells = np.unique(self._sources(self.window(start, stop)))
        cells = cells[cells >= 0]
        cuts = np.flatnonzero((np.diff(cells) > 1) | np.isin(cells[1:], self.edges)) + 1
        return [(int(run[0]), int(run[-1]) + 1) for run in np.split(cells, cuts)]

    def runs(self, window: Window, pieces: list[tuple[int, int]]) -> list[Run]:
        """How to fill a window from `pieces`."""
        lows = [low for low, _ in pieces]
        runs, done = [], 0
        cells = self._sources(window).tolist()
        for rank, group in itertools.groupby(cells, lambda cell: bisect.bisect(lows, cell)):
            local = [cell - lows[rank - 1] for cell in group]
            for length, source in _slices(local):
                runs.append(Run(slice(done, done + length), rank - 1 if rank else None, source))
                done += length
        return runs

    def _sources(self, window: Window) -> np.ndarray:
        """The real cell behind each position, or -1 for a constant."""
        padded = _padded(self.size, self.padding, self.align, PAD_MODES.get(str(self.boundary)))
        return padded[window.low + self.padding : window.high + self.padding]


@functools.lru_cache(32)
def _padded(size: int, padding: int, align: int, mode: Any) -> np.ndarray:
    widths = (padding, padding + -(size + 2 * padding) % align)
    cells = np.arange(size)
    return np.pad(cells, widths, mode) if mode else np.pad(cells, widths, constant_values=-1)


def _slices(cells: list[int]) -> list[tuple[int, slice]]:
    """`cells` as lengths and slices. A repeated cell is a slice of one, to be broadcast."""
    slices, at = [], 0
    while at < len(cells):
        end = at + 1
        step = cells[end] - cells[at] if end < len(cells) else 0
        while abs(step) <= 1 and end < len(cells) and cells[end] - cells[end - 1] == step:
            end += 1
        first, last = cells[at], cells[end - 1]
        source = (
            slice(first, last + 1)
            if last >= first
            else slice(first, last - 1 if last else None, -1)
        )
        slices.append((end - at, source))
        at = end
    return slices
