"""Cutting a chunk into batches: of columns, or of tiles that are padded as they are read."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ftorch_dask._engine.job import Variable
from ftorch_dask._engine.kernel.chunk import Chunk, Selection, why_not_viewable
from ftorch_dask._engine.kernel.sizing import Sizing
from ftorch_dask._grids.geometry import Halo, Window
from ftorch_dask._grids.patches import Patch

_Slices = tuple[slice, ...]
_SHORTEST_VIEW = 256  # below this many samples a call, copying into full batches is faster
_PASSES_IN_A_RUN = 4  # the same limit, in batches, for data that is copied anyway
_SEARCHED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Columns:
    """Some samples of a chunk, padded to `rows`."""

    chunk: Chunk
    samples: Selection
    rows: int
    windows: tuple[Window, ...] = ()
    face: int = 0

    def view(self, variable: Variable) -> Any:
        """Give a variable's samples where they lie, if torch can read them there."""
        source, samples = self.chunk.source(variable), self.samples
        if not (isinstance(samples, range) and len(samples) == self.rows):
            return None
        whole = source.array.shape[source.axes :] == variable.shape  # a cotangent may be broadcast
        viewable = whole and source.in_one_run(samples)
        viewable = viewable and not why_not_viewable(source.array, reading=True)
        return source.view(samples) if viewable else None

    def read(self, variable: Variable, out: Any) -> None:
        self.chunk.source(variable).read(self.samples, out)

    def write(self, variable: Variable, values: Any) -> None:
        self.chunk.result(variable).write(self.samples, values)


def columns(chunk: Chunk, sizing: Sizing, viewable: list[Variable]) -> Iterator[Columns]:
    """Cut the chunk's batches. The model could take the `viewable` variables as they are."""
    runs = [chunk.source(x).run for x in viewable if not why_copied(chunk, x, sizing)]
    widest = chunk.source(max(chunk.job.reads, key=lambda variable: variable.size)).run
    run = min(runs, default=widest if widest >= _PASSES_IN_A_RUN * sizing.rows else chunk.count)
    even = (x for whole in cuts(range(chunk.count), run) for x in cuts(whole, sizing.rows))
    for samples in _without_nan(chunk, sizing.rows) if chunk.job.missing == "skip" else even:
        yield Columns(chunk, samples, sizing.padded(len(samples)))


def why_copied(chunk: Chunk, variable: Variable, sizing: Sizing) -> str | None:
    """Say why this chunk's memory rules out views of a variable, if it does."""
    samples = chunk.source(variable)
    if samples.run < min(sizing.rows, chunk.count, _SHORTEST_VIEW):
        return f"only {samples.run} samples in a row lie evenly spaced in memory"
    return why_not_viewable(samples.array, reading=True)


def cuts(samples: range, step: int) -> Iterator[range]:
    return (samples[first : first + step] for first in range(0, len(samples), step))


def _without_nan(chunk: Chunk, rows: int) -> Iterator[Selection]:
    """Cut full batches of the samples that have no NaN."""
    xp, sources = chunk.xp, [chunk.source(variable) for variable in chunk.job.input_variables]
    waiting = xp.empty(0, "intp")
    for span in cuts(range(chunk.count), _SEARCHED_AT_ONCE):
        missing = xp.zeros(len(span), bool)
        for source in sources:
            if source.array.dtype.kind in "fc":
                missing |= source.missing(span)
        waiting = xp.concatenate([waiting, span.start + xp.flatnonzero(~missing)])
        while len(waiting) >= (1 if span.stop == chunk.count else rows):
            numbers, waiting = waiting[:rows], waiting[rows:]
            first, last = int(numbers[0]), int(numbers[-1])
            yield range(first, last + 1) if last - first < len(numbers) else numbers


@dataclass(frozen=True)
class Tile:
    """One window along each halo dim, of some samples of a chunk on one face, padded to `rows`."""

    chunk: Chunk
    samples: range
    rows: int
    face: int
    windows: tuple[Window, ...]

    def view(self, variable: Variable) -> None:
        return None

    def read(self, variable: Variable, out: Any) -> None:
        out = out[: len(self.samples)]
        if variable.extent != "window":
            own, stored = self._overlap(variable)
            out[...] = 0  # where another chunk has the point
            self.chunk.source(variable).read(self.samples, self._part(out, own), stored)
            return
        for patch in self.chunk.reading(variable).patches(self.face, self._spans):
            part = self._part(out, patch.target, patch.turned)
            if patch.constant is not None:
                part[...] = (patch.constant - variable.offset) / variable.factor
                continue
            array, flipped = _component(variable, patch)
            self.chunk.source(variable, patch.piece, array).read(self.samples, part, patch.source)
            if flipped:
                part *= -1

    def write(self, variable: Variable, values: Any) -> None:
        if variable.extent == "window":
            self._add_back(variable, values)
        else:
            own, stored = self._overlap(variable)
            part, add = self._part(values, own), self.chunk.job.spreads
            self.chunk.result(variable).write(self.samples, part, stored, add=add)

    def all_land(self) -> bool:
        """Whether each output is masked by an input that is NaN in every cell of the tile."""
        job, reads = self.chunk.job, self.chunk.job.reads
        masking = {i for variable in job.output_variables for i in variable.masks}
        empty = {i: reads[i] for i in masking if self._all_nan(reads[i])}

        def covers(read: Variable, output: Variable) -> bool:
            # An input with chosen levels masks only those.
            return not (read.levels and read.core_dims[0] in output.core_dims)

        outputs = job.output_variables
        return all(any(i in empty and covers(empty[i], y) for i in y.masks) for y in outputs)

    def blank(self) -> None:
        """Stand in for the model on a tile that is all land. Gradients there stay zero."""
        job = self.chunk.job
        for variable in () if job.spreads else job.results:
            _, stored = self._overlap(variable)
            for block, _ in self.chunk.result(variable).blocks(self.samples):
                block[(..., *stored)] = math.nan

    @property
    def _spans(self) -> tuple[range, ...]:
        return tuple(range(window.low, window.high) for window in self.windows)

    def _part(self, values: Any, cells: _Slices, turned: bool = False) -> Any:
        """View some cells of a batch with the axes that a chunk has."""
        part = values[(..., *[None] * bool(self.chunk.job.grid.faces), *cells)]
        return part.swapaxes(-1, -2) if turned else part

    def _overlap(self, variable: Variable) -> tuple[_Slices, _Slices]:
        """Give the cells that the tile shares with an unpadded array, as slices of each."""
        grid, own, stored = self.chunk.job.grid, [], []
        held = variable.indices(grid, self.chunk.place)
        if grid.faces:
            face = self.face - held[grid.faces.dim].start if grid.faces.dim in held else 0
            stored.append(slice(face, face + 1))
        for halo, window, points in zip(grid.halos, self.windows, variable.points, strict=True):
            if variable.extent == "point":
                own.append(slice(1))
                stored.append(slice(1))
                continue
            cells = halo.stored(points, self.chunk.place[halo.dim])
            first = int((window.start - points.first) * points.scale)
            low = max(first, cells.start)
            high = max(low, min(first + window.cells, cells.stop))
            own.append(slice(low - first, high - first))
            within = slice(low - cells.start, high - cells.start)
            stored.append(within if halo.dim in held else slice(1))
        return tuple(own), tuple(stored)

    def _add_back(self, variable: Variable, values: Any) -> None:
        """Add each value of a padded window to the cell that it was read from."""
        for patch in self.chunk.reading(variable).patches(self.face, self._spans):
            if patch.constant is None:
                part = self._part(values, patch.target, patch.turned)
                ends = zip(range(-len(patch.source), 0), patch.source, strict=True)
                repeats = tuple(axis for axis, x in ends if x.stop == x.start + 1)
                part = part.sum(repeats, keepdims=True) if repeats else part
                array, flipped = _component(variable, patch)
                result = self.chunk.result(variable, patch.piece, array)
                result.write(self.samples, -part if flipped else part, patch.source, add=True)

    def _all_nan(self, variable: Variable) -> bool:
        chunk = self.chunk
        if variable.extent != "window":
            return False
        spans = tuple(range(window.start, window.stop) for window in self.windows)
        for patch in chunk.reading(variable).patches(self.face, spans):
            blocks = chunk.source(variable, patch.piece).blocks(self.samples)
            parts = (block[(..., *patch.source)] for block, _ in blocks)
            if patch.constant is None:
                if not all(chunk.xp.isnan(x).all() for x in parts):
                    return False
            elif not math.isnan(patch.constant):
                return False
        return True


def _component(variable: Variable, patch: Patch) -> tuple[int, bool]:
    """Give the array that a patch of a variable lies in, and whether its sign changes."""
    if (vector := variable.component) is None:
        return variable.array, False
    array = vector.other if patch.turned and vector.other is not None else variable.array
    return array, vector.signed and patch.signs[vector.axis] < 0


def tiles(chunk: Chunk, sizing: Sizing) -> Iterator[Tile]:
    """Yield the chunk's tiles. Those that are all land are filled with NaN instead."""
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
    """Cut `cells` into windows of about equal size, so that none is mostly halo."""
    step = math.ceil(len(cells) / math.ceil((len(cells) - halo.lead) / side))
    step += -step % halo.stride
    return [halo.window(start, min(start + step, cells.stop)) for start in cells[::step]]
