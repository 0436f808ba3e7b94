"""Cutting a chunk into horizontal tiles, padded as they are read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ftorch_dask._kernel.chunk import Chunk
from ftorch_dask._kernel.sizing import Sizing
from ftorch_dask._step.halo import Halo, Window
from ftorch_dask._step.job import Field, Operand
from ftorch_dask._step.patches import Patch

Slices = tuple[slice, ...]


@dataclass(frozen=True)
class Tile:
    """One window along each halo dim, of some samples of a chunk on one face, padded to `rows`."""

    chunk: Chunk
    samples: range
    rows: int
    face: int
    windows: tuple[Window, ...]

    def view(self, field: Field) -> None:
        return None

    def read(self, field: Field, out: Any) -> None:
        operand, out = self.chunk.job.sources[field.array], out[: len(self.samples)]
        if operand.extent != "window":
            own, stored = self._own(operand)
            out[...] = 0  # where another chunk has the point
            self.chunk.source(field).read(self.samples, self._part(out, own), stored)
            return
        for patch in self.chunk.reading(operand).patches(self.face, self._spans):
            part = self._part(out, patch.target, patch.turned)
            if patch.constant is not None:
                part[...] = (patch.constant - field.offset) / field.factor
                continue
            array, flipped = _component(operand, field, patch)
            self.chunk.source(field, patch.piece, array).read(self.samples, part, patch.source)
            if flipped:
                part *= -1

    def write(self, field: Field, values: Any) -> None:
        operand = self.chunk.job.results[field.array]
        if operand.extent == "window":
            self._spread(operand, field, values)
        else:
            own, stored = self._own(operand)
            part, add = self._part(values, own), self.chunk.job.spreads
            self.chunk.result(field).write(self.samples, part, stored, add=add)

    def all_land(self) -> bool:
        """Whether each output is masked by an input that is NaN in every cell of the tile."""
        job, reads = self.chunk.job, self.chunk.job.reads
        land = {i: None for field in job.output_fields for i in field.masks}
        empty = [i for i in land if self._all_nan(reads[i])]
        # An input with chosen levels masks only those.
        return all(
            any(
                i in empty and not (reads[i].levels and reads[i].dims[0] in x.dims) for i in x.masks
            )
            for x in job.output_fields
        )

    def blank(self) -> None:
        """Stand in for the model on a tile that is all land. Gradients there stay zero."""
        job = self.chunk.job
        for field in () if job.spreads else job.writes:
            _, stored = self._own(job.results[field.array])
            for block, _ in self.chunk.result(field).blocks(self.samples):
                block[(..., *stored)] = math.nan

    @property
    def _spans(self) -> tuple[range, ...]:
        return tuple(range(window.low, window.high) for window in self.windows)

    def _part(self, values: Any, cells: Slices, turned: bool = False) -> Any:
        """View some cells of a batch with the axes that a chunk has."""
        part = values[(..., *[None] * bool(self.chunk.job.grid.faces), *cells)]
        return part.swapaxes(-1, -2) if turned else part

    def _own(self, operand: Operand) -> tuple[Slices, Slices]:
        """Match the tile's results with the chunk's part of an array that is not padded."""
        grid, own, stored = self.chunk.job.grid, [], []
        held = operand.indices(grid, self.chunk.place)
        if grid.faces:
            face = self.face - held[grid.faces.dim].start if grid.faces.dim in held else 0
            stored.append(slice(face, face + 1))
        for halo, window, points in zip(grid.halos, self.windows, operand.points, strict=True):
            if operand.extent == "point":
                own.append(slice(1))
                stored.append(slice(1))
                continue
            cells = halo.stored(points, self.chunk.place[halo.dim])
            first = int((window.start - points.first) * points.scale)
            low = max(first, cells.start)
            high = max(low, min(first + window.cells, cells.stop))
            own.append(slice(low - first, high - first))
            stored.append(
                slice(low - cells.start, high - cells.start) if halo.dim in held else slice(1)
            )
        return tuple(own), tuple(stored)

    def _spread(self, operand: Operand, field: Field, values: Any) -> None:
        """The transpose of reading: each position adds to the cell that it was read from."""
        for patch in self.chunk.reading(operand).patches(self.face, self._spans):
            if patch.constant is None:
                part = self._part(values, patch.target, patch.turned)
                ends = zip(range(-len(patch.source), 0), patch.source, strict=True)
                repeats = tuple(axis for axis, x in ends if x.stop == x.start + 1)
                part = part.sum(repeats, keepdims=True) if repeats else part
                array, flipped = _component(operand, field, patch)
                result = self.chunk.result(field, patch.piece, array)
                result.write(self.samples, -part if flipped else part, patch.source, add=True)

    def _all_nan(self, field: Field) -> bool:
        chunk, operand = self.chunk, self.chunk.job.sources[field.array]
        if operand.extent != "window":
            return False
        spans = tuple(range(window.start, window.stop) for window in self.windows)
        for patch in chunk.reading(operand).patches(self.face, spans):
            blocks = chunk.source(field, patch.piece).blocks(self.samples)
            parts = (block[(..., *patch.source)] for block, _ in blocks)
            if patch.constant is None:
                if not all(chunk.xp.isnan(x).all() for x in parts):
                    return False
            elif not math.isnan(patch.constant):
                return False
        return True


def _component(operand: Operand, field: Field, patch: Patch) -> tuple[int, bool]:
    """Give the array that a patch of a variable lies in, and whether its sign changes."""
    if (vector := operand.component) is None:
        return field.array, False
    array = vector.other if patch.turned and vector.other is not None else field.array
    return array, vector.signed and patch.signs[vector.axis] < 0


def tiles(chunk: Chunk, sizing: Sizing) -> Iterator[Tile]:
    """The chunk's tiles, less those that need no computing."""
    pairs = zip(chunk.job.halos, sizing.sides, strict=True)
    axes = [_windows(halo, halo.computed(chunk.place[halo.dim]), side) for halo, side in pairs]
    for first in range(0, chunk.count, sizing.rows):
        samples = range(first, min(first + sizing.rows, chunk.count))
        for face, windows in itertools.product(chunk.faces, itertools.product(*axes)):
            tile = Tile(chunk, samples, sizing.padded(len(samples)), face, windows)
            if chunk.job.missing == "fill" and tile.all_land():
                tile.blank()
            else:
                yield tile


def _windows(halo: Halo, cells: range, side: int) -> list[Window]:
    """Windows of about equal size, so that none is mostly halo."""
    step = math.ceil(len(cells) / math.ceil((len(cells) - halo.lead) / side))
    step += -step % halo.stride
    return [halo.window(start, min(start + step, cells.stop)) for start in cells[::step]]
