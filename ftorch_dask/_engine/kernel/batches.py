"""Cutting a chunk into batches of columns or tiles, whose sizes follow from shapes alone."""

import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ftorch_dask._engine.backend import Backend
from ftorch_dask._engine.job import Job, Variable
from ftorch_dask._engine.kernel.chunk import Chunk, Place, Selection, why_not_viewable
from ftorch_dask._engine.trials import Inspection, longest_exported
from ftorch_dask._grids.geometry import Halo, Window
from ftorch_dask._grids.patches import Patch
from ftorch_dask._models.loaded import LoadedModel

# Bytes in a batch's widest layer: a core's share of the last-level cache, or enough to fill a GPU.
_CPU_BYTES, _GPU_BYTES, _TILE_BYTES = 1 << 21, 1 << 27, 1 << 22
# The fewest rows for which a matrix product is efficient, and the most that still gain speed.
_CPU_ROWS, _GPU_ROWS = (768, 15360), (1, 65535)
_OPERATION_BYTES = 1 << 20  # in a result, beside which an operation's fixed cost is small
# A chunk makes this many batches, so that copies overlap compute, if each moves enough both ways.
_GPU_BATCHES, _LEAST_MOVED_BYTES, _MOST_MOVED_BYTES = 8, 1 << 21, 1 << 25
# The least side of a tile, in halo widths, by the number of tiled dims. Halos are computed twice.
_SIDE_IN_HALOS = {1: 64, 2: 24}
_Slices = tuple[slice, ...]
_SHORTEST_VIEW = 256  # below this many samples a call, copying into full batches is faster
_PASSES_IN_A_RUN = 4  # the same limit, in batches, for data that is copied anyway
_SEARCHED_AT_ONCE = 1 << 18
REUSED_BYTES = 32 << 20  # the largest block that glibc will keep


@dataclass(frozen=True)
class Sizing:
    """A batch has at most `rows` samples, and is padded to `least`. Tiles are within `sides`.

    `kept` names the halo dims along which the model keeps a tile's size.
    """

    rows: int
    least: int = 1
    sides: tuple[int, ...] = ()
    kept: tuple[str, ...] = ()

    def padded(self, count: int) -> int:
        return max(count, self.least)


def batch_sizing(
    job: Job, model: LoadedModel, backend: Backend, place: Place, halvings: int = 0
) -> Sizing:
    """Size the batches of the chunk at `place`. `halvings` counts the times memory has run out."""
    on_cpu, sides = model.device.type == "cpu", tuple[int, ...]()
    cost = max(backend.cell_bytes, *(4 * variable.size for variable in job.reads + job.results))
    cost, window = cost if on_cpu else max(cost, backend.inspection.inner_bytes), 1
    if job.halos:
        room = _TILE_BYTES if on_cpu else _GPU_BYTES * 4
        most = REUSED_BYTES / cost if on_cpu else math.inf
        sides = _sides(job, model, place, room // cost, most, halvings)
        window = math.prod(n + 2 * h.padding for n, h in zip(sides, job.halos, strict=True))
        auto = room // cost // window
    else:
        room, (fewest, most) = (_CPU_BYTES, _CPU_ROWS) if on_cpu else (_GPU_BYTES, _GPU_ROWS)
        fewest = min(fewest, REUSED_BYTES // 2 // cost, _enough_rows(backend.inspection, cost))
        auto = min(max(room // cost, fewest), int(most))
        auto -= auto % 64 if auto > 64 else 0
    auto = auto if on_cpu else min(auto, _most_on_gpu(job, backend, place, window))
    kept = backend.inspection.kept_dims(job)
    if job.fixed_batch:
        return Sizing(job.fixed_batch, job.fixed_batch, sides, kept)
    # A bare squeeze() inside a model would drop the batch axis of a single column.
    least = 1 if job.halos else 2
    auto = min(max(auto, least), longest_exported(job, model, 0))
    rows = max(1, (job.options.batch_size or auto) >> halvings)
    return Sizing(rows, min(least, rows), sides, kept)


def _enough_rows(inspection: Inspection, cost: int) -> int:
    """Give the rows past which neither reading the weights nor starting an operation costs much.

    A layer that runs at every level gets there with a few dozen, which then stay in the cache.
    """
    if not (program := inspection.program) or not program.mean_result_bytes:
        return sys.maxsize
    rows = _OPERATION_BYTES * inspection.trials[-1].rows / program.mean_result_bytes
    return int(max(rows, program.weight_bytes / cost))


def _most_on_gpu(job: Job, backend: Backend, place: Place, window: int) -> int:
    """Limit a batch to what attention and a lane's buffers can take, and to a lane's share."""
    moved = 4 * window * sum(variable.size for variable in job.reads + job.results)
    count = math.prod(len(place[dim]) for dim in job.batch if dim not in job.grid.dims)
    share = max(math.ceil(count / _GPU_BATCHES), _LEAST_MOVED_BYTES // moved)
    sequences = max(1, math.ceil(backend.inspection.sequences * window))
    return min(share, _MOST_MOVED_BYTES // moved, _GPU_ROWS[1] // sequences)


def _sides(
    job: Job, model: LoadedModel, place: Place, cells: int, most: float, halvings: int
) -> tuple[int, ...]:
    """Choose tiles of about `cells`.

    A wide halo makes them larger, though windows stay within `most` cells where they can.
    """
    sides = {halo.dim: len(place[halo.dim]) for halo in job.halos}
    tiled = sorted((h for h in job.halos if h.width is not None), key=lambda h: sides[h.dim])
    taken = math.prod(halo.size for halo in job.halos if halo.width is None)
    for done, halo in enumerate(tiled):
        reach, left = max(halo.width or 0, halo.stride), len(tiled) - done
        side = max((cells / taken) ** (1 / left), _SIDE_IN_HALOS.get(len(tiled), 8) * reach)
        if left == 1:
            side = min(side, max(most / taken - 2 * reach, 8 * reach))
        exported = longest_exported(job, model, job.halos.index(halo) - len(job.halos))
        side = min(side, exported - 2 * (halo.width or 0) - 3 * (halo.stride - 1) - halo.lead)
        side = min(job.options.tile_size or side, sides[halo.dim]) / 2 ** (halvings / len(tiled))
        sides[halo.dim] = max(1, int(side))
        taken *= sides[halo.dim] + 2 * halo.padding
    return tuple(sides.values())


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
            part, add = self._part(values, own), self.chunk.job.adds_overlaps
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
        for variable in () if job.adds_overlaps else job.results:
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
            if patch.constant is not None or not all(chunk.xp.isnan(x).all() for x in parts):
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
    axes = [_windows(x, x.computed(chunk.place[x.dim]), n, x.dim in sizing.kept) for x, n in pairs]
    for first in range(0, chunk.count, sizing.rows):
        samples = range(first, min(first + sizing.rows, chunk.count))
        for face, windows in itertools.product(chunk.faces, itertools.product(*axes)):
            tile = Tile(chunk, samples, sizing.padded(len(samples)), face, windows)
            if chunk.job.missing == "fill" and tile.all_land():
                tile.blank()
            else:
                yield tile


def _windows(halo: Halo, cells: range, side: int, keeps_size: bool) -> list[Window]:
    """Cut `cells` into windows of about equal size, so that none is mostly halo."""
    step = math.ceil(len(cells) / math.ceil((len(cells) - halo.lead) / side))
    step += -step % halo.stride
    return [halo.window(i, min(i + step, cells.stop), keeps_size) for i in cells[::step]]
