"""A chunk's window over one array, as slices of that chunk and of strips from its neighbours."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ftorch_dask._grids.geometry import Grid, Placement, Region

_Box = tuple[range, ...]  # an array's indices along each of the grid's dims


class _Strip(NamedTuple):
    """Positions along a halo axis, read from the index `first` on, by steps of 1, -1 or 0."""

    positions: range
    first: int
    step: int

    @property
    def cells(self) -> range:
        last = self.first + self.step * (len(self.positions) - 1)
        return range(min(self.first, last), max(self.first, last) + 1)

    def source(self, origin: int) -> slice:
        """Slice a piece that starts at `origin`. With a step of 0, its one cell is broadcast."""
        low, high = self.cells.start - origin, self.cells.stop - origin
        return slice(high - 1, low - 1 if low else None, -1) if self.step < 0 else slice(low, high)

    def within(self, span: range) -> "_Strip":
        kept = range(max(span.start, self.positions.start), min(span.stop, self.positions.stop))
        return _Strip(kept, self.first + self.step * (kept.start - self.positions.start), self.step)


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


def reading(grid: Grid, placement: Placement, place: Mapping[Hashable, range]) -> "Reading":
    """Give a chunk's Reading of an array. Chunks that differ only along the batch share one."""
    along = [(place[dim], dim in placement.dims) for dim in grid.dims]
    # The key is text, since a grid with a boundary of NaN would never equal its own copy.
    key = repr((grid, along, placement.points, placement.extent, placement.is_map))
    return _cached_reading(_CacheKey(key, (grid, placement, place)))


@dataclass(frozen=True)
class _CacheKey:
    text: str
    arguments: tuple[Grid, Placement, Mapping[Hashable, range]] = field(compare=False)


@functools.lru_cache(256)
def _cached_reading(key: _CacheKey) -> "Reading":
    return Reading(*key.arguments)


class Reading:
    """Which boxes of an array the chunk at `place` needs, and how they fill its windows.

    Each of the `pieces` is a box within one chunk, and the first is this chunk's own. Along a dim
    that the array lacks, a box has ``range(1)``. `patches` is a cached `_patches`.
    """

    def __init__(self, grid: Grid, placement: Placement, place: Mapping[Hashable, range]) -> None:
        self._grid, self._placement = grid, placement
        self._faces = place[grid.faces.dim] if grid.faces else range(1)
        own = placement.indices(grid, place)
        self.pieces: list[_Box] = [tuple(own.get(dim, range(1)) for dim in grid.dims)]
        self.patches = functools.lru_cache(256)(lambda *key: list(self._patches(*key)))
        self._parts: dict[int, list[tuple[Region, tuple[_Strip, ...], int]]] = {}
        if placement.extent != "window":
            return
        cells = (halo.computed(place[halo.dim]) for halo in grid.halos)
        spans, walls = [], "edge" if placement.is_map else None
        for halo, span in zip(grid.halos, cells, strict=True):
            # Only the worker may be able to tell whether the model keeps its size, so cover both.
            a, b = (halo.window(span.start, span.stop, keeps) for keeps in (False, True))
            spans.append(range(min(a.low, b.low), max(a.high, b.high)))
        for face in self._faces:
            self._parts[face] = [
                (region, strips, self._piece(region, strips))
                for region in grid.regions(placement.points, face, spans, walls)
                for strips in itertools.product(*self._strips(region, spans))
            ]

    def _patches(self, face: int, spans: tuple[range, ...]) -> Iterator[Patch]:
        """Yield the patches that fill a tile's window, which has these positions."""
        for region, whole, piece in self._parts[face]:
            strips = tuple(map(_Strip.within, whole, spans))
            if all(strip.positions for strip in strips):
                target = tuple(
                    slice(strip.positions.start - span.start, strip.positions.stop - span.start)
                    for strip, span in zip(strips, spans, strict=True)
                )
                pairs = zip(self._by_dim(region, strips), self.pieces[piece], strict=True)
                source = tuple(
                    strip.source(box.start) if strip else slice(None) for strip, box in pairs
                )
                yield Patch(target, piece, source, region.signs, region.turned, region.constant)

    def _by_dim(self, region: Region, strips: Sequence[_Strip]) -> list[_Strip | None]:
        """Give the strip along each of the grid's dims, or None where the array lacks it."""
        faces = [_Strip(range(1), region.face, 0)] * bool(self._grid.faces)
        every = zip(self._grid.dims, [*faces, *strips[:: -1 if region.turned else 1]], strict=True)
        return [strip if dim in self._placement.dims else None for dim, strip in every]

    def _strips(self, region: Region, spans: Sequence[range]) -> Iterator[list[_Strip]]:
        """Cut each axis of a region into evenly spaced cells of one chunk."""
        for axis, (places, cells) in enumerate(zip(region.places, region.cells, strict=True)):
            halo = self._grid.halos[self._grid.source_axis(region, axis)]
            positions = spans[axis][places.start : places.stop]
            if region.constant is not None or halo.dim not in self._placement.dims:
                yield [_Strip(positions, 0, 0)]
                continue
            steps = np.diff(cells)
            chunks = np.searchsorted(halo.edges[:-1], cells, "right")
            cut = (abs(steps) > 1) | (np.diff(chunks) != 0)
            cut[1:] |= (np.diff(steps) != 0) & ~cut[:-1]
            ends = itertools.pairwise([0, *(np.flatnonzero(cut) + 1).tolist(), len(cells)])
            steps = np.append(np.where(cut, 0, steps), 0)  # a strip of one cell has no step
            yield [_Strip(positions[i:j], int(cells[i]), int(steps[i])) for i, j in ends]

    def _piece(self, region: Region, strips: Sequence[_Strip]) -> int:
        """Give the number of the piece that holds these strips, adding one if none does."""
        if region.constant is not None:
            return 0
        box = tuple(strip.cells if strip else range(1) for strip in self._by_dim(region, strips))
        for number, piece in enumerate(self.pieces):
            pairs = zip(box, piece, strict=True)
            if all(x.start in whole and x[-1] in whole for x, whole in pairs):
                return number
        self.pieces.append(box)
        return len(self.pieces) - 1
