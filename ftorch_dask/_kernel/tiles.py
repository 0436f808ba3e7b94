"""Cutting a chunk into horizontal tiles, padded as they are read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ftorch_dask._kernel.chunk import Chunk
from ftorch_dask._kernel.sizing import Sizing
from ftorch_dask._step.halo import Halo, Run, Window
from ftorch_dask._step.job import Field


@dataclass(frozen=True)
class Tile:
    """One window along each halo dim, of some samples of a chunk, padded to `rows`."""

    chunk: Chunk
    samples: range
    rows: int
    windows: tuple[Window, ...]
    runs: tuple[list[Run], ...]

    def view(self, field: Field) -> None:
        return None

    def read(self, field: Field, out: Any) -> None:
        for runs in itertools.product(*self.runs):
            self._read(field, runs, out[(..., *(run.cells for run in runs))])

    def write(self, field: Field, values: Any) -> None:
        if self.chunk.job.spreads:
            self._spread(field, values)
        else:
            self.chunk.result(field).write(self.samples, values, self._cells)

    def all_land(self) -> bool:
        """Whether some input is NaN in every cell of the tile, which masks every output."""
        return any(map(self._all_nan, self.chunk.job.input_fields))

    def blank(self) -> None:
        """Stand in for the model on a tile that is all land. Gradients there stay zero."""
        job = self.chunk.job
        for field in () if job.spreads else job.writes:
            for block, _ in self.chunk.result(field).blocks(self.samples):
                block[(..., *self._cells)] = math.nan

    @property
    def _cells(self) -> tuple[slice, ...]:
        origins = (self.chunk.place[dim].start for dim in self.chunk.job.halo_dims)
        pairs = zip(self.windows, origins, strict=True)
        return tuple(slice(window.start - at, window.stop - at) for window, at in pairs)

    def _own(self, field: Field, slices: list[slice]) -> tuple[slice, ...]:
        """`slices`, less those along dims that the field is broadcast over."""
        job = self.chunk.job
        pairs = zip(job.halo_dims, slices, strict=True)
        return tuple(s if dim in job.sources[field.array].dims else slice(None) for dim, s in pairs)

    def _read(self, field: Field, runs: tuple[Run, ...], out: Any) -> None:
        halos: Any = self.chunk.job.halos
        constants = [h.boundary for h, run in zip(halos, runs, strict=True) if run.piece is None]
        if constants:  # dims are padded in turn, so in a corner the last constant wins
            out[...] = (constants[-1] - field.offset) / field.factor
        else:
            source = self.chunk.source(field, tuple(run.piece or 0 for run in runs))
            source.read(self.samples, out, self._own(field, [run.source for run in runs]))

    def _spread(self, field: Field, values: Any) -> None:
        """The transpose of reading: each position adds to the cell that it was read from."""
        for runs in itertools.product(*self.runs):
            if all(run.piece is not None for run in runs):
                part = values[(..., *(run.cells for run in runs))]
                axes = range(-len(runs), 0)
                repeats = tuple(a for a in axes if runs[a].source.stop == runs[a].source.start + 1)
                part = part.sum(repeats, keepdims=True) if repeats else part
                result = self.chunk.result(field, tuple(run.piece or 0 for run in runs))
                result.write(self.samples, part, tuple(run.source for run in runs), add=True)

    def _all_nan(self, field: Field) -> bool:
        chunk = self.chunk
        own = [(chunk.place[dim].start, chunk.place[dim].stop) for dim in chunk.job.halo_dims]
        source = chunk.source(field, tuple(map(list.index, chunk.pieces, own)))
        cells = (..., *self._own(field, list(self._cells)))
        blocks = (block[cells] for block, _ in source.blocks(self.samples))
        return all(chunk.xp.isnan(block).all() for block in blocks)


def tiles(chunk: Chunk, sizing: Sizing) -> Iterator[Tile]:
    """The chunk's tiles, less those that need no computing."""
    axes = []
    for halo, pieces, side in zip(chunk.job.halos, chunk.pieces, sizing.sides, strict=True):
        windows = _windows(halo, chunk.place[halo.dim], side)
        axes.append([(window, halo.runs(window, pieces)) for window in windows])
    for first in range(0, chunk.count, sizing.rows):
        samples = range(first, min(first + sizing.rows, chunk.count))
        for choice in itertools.product(*axes):
            tile = Tile(chunk, samples, sizing.padded(len(samples)), *zip(*choice, strict=True))
            if chunk.job.missing == "fill" and tile.all_land():
                tile.blank()
            else:
                yield tile


def _windows(halo: Halo, cells: range, side: int) -> list[Window]:
    """Windows of about equal size, so that none is mostly halo."""
    step = math.ceil(len(cells) / math.ceil(len(cells) / side))
    step += -step % halo.align
    return [halo.window(start, min(start + step, cells.stop)) for start in cells[::step]]
