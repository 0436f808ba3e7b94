"""A chunk's window over one array, as slices of that chunk and of strips from its neighbours."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ftorch_dask._grids.geometry import Grid, Placement, Region

Box = tuple[range, ...]  # an array's indices along each of the grid's dims


class Strip(NamedTuple):
    """Positions along a halo axis, read from the index `first` on, by steps of 1, -1 or 0."""

    positions: range
    first: int
    step: int

    @property
    def cells(self) -> range:
        last = self.first + self.step * (len(self.positions) - 1)
        return range(min(self.first, last), max(self.first, last) + 1)

    def source(self, origin: int) -> slice:
        """Slice a piece that starts at `origin`. A repeated cell is left to be broadcast."""
        low, high = self.cells.start - origin, self.cells.stop - origin
        return slice(high - 1, low - 1 if low else None, -1) if self.step < 0 else slice(low, high)

    def within(self, span: range) -> Strip:
        kept = range(max(span.start, self.positions.start), min(span.stop, self.positions.stop))
        return Strip(kept, self.first + self.step * (kept.start - self.positions.start), self.step)


class Patch(NamedTuple):
    """Part of a window, which is the slices `source` of a `piece`, or the `constant`.

    `target` slices the window. If the patch is `turned`, the source has its last two axes swapped.
    """

    target: tuple[slice, ...]
    piece: int
    source: tuple[slice, ...]
    signs: tuple[int, ...]
    turned: bool
    constant: float | None


def reading(grid: Grid, placement: Placement, place: Mapping[Hashable, range]) -> Reading:
    """Work a reading out, or recall it: chunks that differ only along the batch share one."""
    along = [(place[dim], dim in placement.dims) for dim in grid.dims]
    # As text, since a boundary of NaN equals no other.
    key = repr((grid, along, placement.points, placement.extent, placement.is_map))
    return _recalled(_Asked(key, (grid, placement, place)))


@dataclass(frozen=True)
class _Asked:
    key: str
    arguments: tuple[Grid, Placement, Mapping[Hashable, range]] = field(compare=False)


@functools.lru_cache(256)
def _recalled(asked: _Asked) -> Reading:
    return Reading(*asked.arguments)


class Reading:
    """How the chunk at `place` reads an array. Its own part is the first of the `pieces`.

    Each piece lies in one chunk. Along a dim that the array lacks, it is ``range(1)``.
    """

    def __init__(self, grid: Grid, placement: Placement, place: Mapping[Hashable, range]) -> None:
        self._grid, self._placement = grid, placement
        self._faces = place[grid.faces.dim] if grid.faces else range(1)
        own = placement.indices(grid, place)
        self.pieces: list[Box] = [tuple(own.get(dim, range(1)) for dim in grid.dims)]
        self.patches = functools.lru_cache(256)(lambda *key: list(self._patches(*key)))
        self._parts: dict[int, list[tuple[Region, tuple[Strip, ...], int]]] = {}
        if placement.extent != "window":
            return
        cells = (halo.computed(place[halo.dim]) for halo in grid.halos)
        windows = [h.window(x.start, x.stop) for h, x in zip(grid.halos, cells, strict=True)]
        spans, walls = [range(w.low, w.high) for w in windows], "edge" if placement.is_map else None
        for face in self._faces:
            self._parts[face] = [
                (region, runs, self._piece(region, runs))
                for region in grid.regions(placement.points, face, spans, walls)
                for runs in itertools.product(*self._runs(region, spans))
            ]

    def _patches(self, face: int, spans: tuple[range, ...]) -> Iterator[Patch]:
        """Cover these positions, which lie within the chunk's window."""
        for region, whole, piece in self._parts[face]:
            runs = tuple(map(Strip.within, whole, spans))
            if all(run.positions for run in runs):
                target = tuple(
                    slice(run.positions.start - span.start, run.positions.stop - span.start)
                    for run, span in zip(runs, spans, strict=True)
                )
                pairs = zip(self._by_dim(region, runs), self.pieces[piece], strict=True)
                source = tuple(run.source(box.start) if run else slice(None) for run, box in pairs)
                yield Patch(target, piece, source, region.signs, region.turned, region.constant)

    def _by_dim(self, region: Region, runs: Sequence[Strip]) -> list[Strip | None]:
        """Give the run along each of the grid's dims, where the array has that dim."""
        faces = [Strip(range(1), region.face, 0)] * bool(self._grid.faces)
        every = zip(self._grid.dims, [*faces, *runs[:: -1 if region.turned else 1]], strict=True)
        return [run if dim in self._placement.dims else None for dim, run in every]

    def _runs(self, region: Region, spans: Sequence[range]) -> Iterator[list[Strip]]:
        """Cut each axis of a region into evenly spaced cells of one chunk."""
        for axis, (places, cells) in enumerate(zip(region.places, region.cells, strict=True)):
            halo = self._grid.halos[self._grid.source_axis(region, axis)]
            positions = spans[axis][places.start : places.stop]
            if region.constant is not None or halo.dim not in self._placement.dims:
                yield [Strip(positions, 0, 0)]
                continue
            steps = np.diff(cells)
            chunks = np.searchsorted(halo.edges[:-1], cells, "right")
            cut = (abs(steps) > 1) | (np.diff(chunks) != 0)
            cut[1:] |= (np.diff(steps) != 0) & ~cut[:-1]
            ends = itertools.pairwise([0, *(np.flatnonzero(cut) + 1).tolist(), len(cells)])
            yield [
                Strip(
                    positions[low:high], int(cells[low]), int(steps[low]) if high - low > 1 else 0
                )
                for low, high in ends
            ]

    def _piece(self, region: Region, runs: Sequence[Strip]) -> int:
        if region.constant is not None:
            return 0
        box = tuple(run.cells if run else range(1) for run in self._by_dim(region, runs))
        for number, piece in enumerate(self.pieces):
            if all(
                x.start in whole and x[-1] in whole for x, whole in zip(box, piece, strict=True)
            ):
                return number
        self.pieces.append(box)
        return len(self.pieces) - 1
