"""Seeded random numbers that follow each sample and cell, however the data is chunked."""

import contextlib
import hashlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ftorch_dask._engine.passes import ForwardPass, Tensors
from ftorch_dask._engine.reach import changed_axes
from ftorch_dask._engine.trials import Inspection, Trial, dummy_variables
from ftorch_dask._grids.geometry import Grid, Points, Window
from ftorch_dask._models.backends.fused.philox import generate
from ftorch_dask._models.compare import close
from ftorch_dask._models.dispatch import Redraw, Supply
from ftorch_dask._spec.errors import ModelError, UnseedableError, first_line

_Shape = tuple[int, ...]


def identities(dim: Hashable, indices: np.ndarray) -> np.ndarray:
    """Give the terms that these indices, or numbers of labels, add to a sample's identity.

    0 adds nothing, so an unlabelled dim of length 1 is as good as none. The hash is SplitMix64's.
    """
    x = np.append(indices, 0).astype("uint64") * 0x9E3779B97F4A7C15 + hashed(str(dim))
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    x ^= x >> 31
    return (x[:-1] - x[-1:]).view("int64")


def hashed(text: str) -> int:
    """Hash text to 64 bits, alike in every process."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


@dataclass(frozen=True)
class DrawAxes:
    """A draw has its samples along `axis`, which may hold several values of each in a row.

    `cells` gives each tiled halo's number, its axis, and how many input cells one step spans.
    """

    rank: int
    axis: int
    cells: tuple[tuple[int, int, Fraction], ...] = ()


@dataclass(frozen=True)
class SeededDraws:
    """The numbers for each draw of a forward pass."""

    seed: int
    draws: tuple[DrawAxes, ...]
    grid: Grid

    @contextlib.contextmanager
    def supply(
        self, samples: np.ndarray, windows: Sequence[Window] = (), face: int = 0, once: bool = False
    ) -> Iterator[Supply]:
        """Supply numbers for the samples with these identities, for whole passes or `once`."""
        fitting: list[bool] = []

        def supply(shape: Sequence[int], normal: bool) -> torch.Tensor:
            number = len(fitting) % max(len(self.draws), 1)
            axes = self.draws[number] if self.draws else DrawAxes(-1, 0)
            fitting.append(len(shape) == axes.rank and not shape[axes.axis] % len(samples))
            if not fitting[-1]:  # an error here would come out as the model's
                return _halves(shape, normal)
            cells = self._cells(axes, shape, windows, face)
            return self._draw(number, axes, list(shape), normal, np.add.outer(samples, cells))

        yield supply
        count = len(self.draws)
        if not all(fitting) or (len(fitting) != count if once else len(fitting) % max(count, 1)):
            raise UnseedableError(
                "The model cannot take a seed: which draws it makes depends on its data. Draw them "
                "all, and choose with torch.where."
            )

    def _cells(
        self, axes: DrawAxes, shape: Sequence[int], windows: Sequence[Window], face: int
    ) -> np.ndarray:
        """Identify the cells of a draw. Past a join of the grid, they are the real ones there."""
        halos, count = self.grid.halos, len(self.grid.halos)
        positions, steps = [np.zeros(1, int)] * count, [1] * count
        within = list(positions)  # for a draw that is finer than the input
        for index, axis, step in axes.cells:
            window, n = windows[index], shape[axis]
            # A layer that shrinks the window does so equally at both ends.
            fine = step.numerator * (np.arange(n) + (window.size // step - n) // 2)
            cells, within[index] = np.divmod(fine, step.denominator)
            positions[index], steps[index] = window.low + cells, step.numerator
        found = np.zeros([len(x) for x in positions], "int64")
        centres = [Points(0, x.size) for x in halos]
        for region in self.grid.regions(centres, face, positions, "open"):
            block: Any = (..., *(slice(x.start, x.stop) for x in region.places))
            part = found[block]
            if self.grid.faces:
                part += identities(self.grid.faces.dim, np.array([region.face]))
            for i, (cells, places) in enumerate(zip(region.cells, region.places, strict=True)):
                dim = halos[self.grid.source_axis(region, i)].dim
                own = identities(dim, cells - (cells - positions[i][0]) % steps[i])
                own += identities(f"within {dim}", within[i][places.start : places.stop])
                part += own.reshape(-1, *[1] * (count - 1 - i))
        return found.reshape([shape[axis] for _, axis, _ in axes.cells])

    def _draw(
        self, number: int, axes: DrawAxes, shape: list[int], normal: bool, found: np.ndarray
    ) -> torch.Tensor:
        """Generate a draw, from the identities that were `found` for its samples and cells."""
        split = list(shape)
        split[axes.axis : axes.axis + 1] = len(found), shape[axes.axis] // len(found)
        identified = [axes.axis, *(axis + (axis > axes.axis) for _, axis, _ in axes.cells)]
        order = [axis for axis in range(len(split)) if axis not in identified]
        each = math.prod(split[axis] for axis in order)
        values = generate(self.seed, number, found.ravel(), each, normal)
        values = values.reshape([split[axis] for axis in order + identified])
        return torch.from_numpy(values.transpose(np.argsort(order + identified)).reshape(shape))


def find_draw_axes(forward: ForwardPass, inspection: Inspection) -> tuple[DrawAxes, ...]:
    """Learn from dummy passes of several sizes which axes of each draw are samples and cells."""
    try:
        if not inspection.trials:
            raise UnseedableError("it fails on dummy values, from which its draws are learnt")
        draws, trial = _draw_axes(forward, inspection), inspection.trials[0]
        _verify_samples(forward, draws, trial)
        for index, halo in enumerate(forward.job.halos):
            if draws and halo.width is not None:
                _verify_tiles(forward, draws, trial, index)
    except (UnseedableError, ModelError) as error:
        cause = first_line(error.__cause__ or error)
        raise UnseedableError(
            f"{forward.job.name} cannot take a seed: {cause}. Give it its random numbers as a "
            "Noise input, or leave the seed out."
        ) from error
    return draws


def _draw_axes(forward: ForwardPass, inspection: Inspection) -> tuple[DrawAxes, ...]:
    """Find each draw's axes, as those that grow with the batch and with each window."""
    (rows, other), windows = (x.rows for x in inspection.trials), inspection.trials[0].windows
    first, second = (_draw_shapes(forward, n, windows) for n in (rows, other))
    strides = {i: x.stride for i, x in enumerate(forward.job.halos) if x.width is not None}
    wider = [_draw_shapes(forward, rows, _with_longer(windows, *x)) for x in strides.items()]
    if any([len(x) for x in each] != [len(x) for x in first] for each in (second, *wider)):
        raise UnseedableError("its draws change with the size of a batch")
    draws = []
    for shape, shorter, *longer in zip(first, second, *wider, strict=True):
        axes = changed_axes(shape, shorter)
        if rows == other:  # a fixed batch, whose axis only its length tells
            multiples = [i for i, n in enumerate(shape) if not n % rows]
            axes = ([i for i in multiples if shape[i] == rows] or multiples)[:1]
        its_draw = f"its draw of shape {shape}"
        if len(axes) != 1 or shape[axes[0]] * other != shorter[axes[0]] * rows:
            raise UnseedableError(f"{its_draw}, for {rows} samples, is not one for each")
        cells: list[tuple[int, int, Fraction]] = []
        for index, each in zip(strides, longer, strict=True):
            halo, found = forward.job.halos[index], changed_axes(shape, each)
            gained = each[found[0]] - shape[found[0]] if found else 1
            taken = [axes[0], *(axis for _, axis, _ in cells)]
            uneven = gained < 1 or (halo.stride % gained and gained % halo.stride)
            if found and (len(found) > 1 or found[0] in taken or uneven):
                raise UnseedableError(f"{its_draw} has no axis of its own for {halo.dim!r}")
            cells += [(index, axis, Fraction(halo.stride, gained)) for axis in found]
        draws.append(DrawAxes(len(shape), axes[0], tuple(cells)))
    return tuple(draws)


def _draw_shapes(forward: ForwardPass, rows: int, windows: Sequence[Window]) -> list[_Shape]:
    shapes: list[_Shape] = []

    def supply(shape: Sequence[int], normal: bool) -> torch.Tensor:
        shapes.append(tuple(shape))
        return _halves(shape, normal)

    data = dummy_variables(forward, rows, windows)
    with Redraw(supply):
        forward.unmasked(data, windows)
    return shapes


def _halves(shape: Sequence[int], normal: bool) -> torch.Tensor:
    """Stand in for a draw with a constant, which both distributions could give."""
    return torch.full(list(shape), 0.5)


def _with_longer(windows: Sequence[Window], index: int, by: int) -> list[Window]:
    longer = windows[index]._replace(stop=windows[index].stop + by, high=windows[index].high + by)
    return [*windows[:index], longer, *windows[index + 1 :]]


def _verify_samples(forward: ForwardPass, draws: tuple[DrawAxes, ...], trial: Trial) -> None:
    """Check that a sample's result repeats, and follows it to another place in the batch."""
    rows, windows = trial.rows, trial.windows
    seeded, data = SeededDraws(0, draws, forward.job.grid), dummy_variables(forward, rows, windows)

    def run(order: np.ndarray) -> Tensors:
        with seeded.supply(identities("", order), windows) as supply, Redraw(supply):
            results = forward.unmasked([x[order] for x in data], windows)
        return [y[np.argsort(order)] for y in results]

    first, again, moved = (run(np.roll(np.arange(rows), by)) for by in (0, 0, 1))
    if not _alike(first, again):
        raise UnseedableError("it takes random numbers from outside torch")
    if not _alike(first, moved):
        raise UnseedableError("a draw has the samples out of order, or joined to a dim before them")


def _verify_tiles(
    forward: ForwardPass, draws: tuple[DrawAxes, ...], trial: Trial, index: int
) -> None:
    """Check that two tiles agree where they overlap, if they do when every draw is a constant."""
    rows, windows, halo = trial.rows, trial.windows, forward.job.halos[index]
    seeded, stride = SeededDraws(0, draws, forward.job.grid), halo.stride
    data = dummy_variables(forward, rows, _with_longer(windows, index, stride))
    axis, window = index - len(windows), windows[index]
    edge = (halo.width or 0) - halo.padding  # where a model's own padding shows
    edge += -edge % stride
    if (shared := window.stop - window.start - stride - 2 * edge) < 1:
        return

    def run(by: int, random: bool) -> Tensors:
        moved = [*windows[:index], window.moved(by), *windows[index + 1 :]]
        firsts = {"window": by, "own": int(by * halo.scale), "point": 0}
        pairs = zip(data, forward.job.reads, strict=True)
        given = [x.narrow(axis, firsts[each.extent], each.cells(moved)[index]) for x, each in pairs]
        numbers = seeded.supply(identities("", np.arange(rows)), moved)
        with numbers as supply, Redraw(supply if random else _halves):
            results = forward.unmasked(given, moved)
        first, length = (int(n * halo.scale) for n in (edge + stride - by, shared))
        return [y.narrow(axis, first, length) for y in results]

    if not _alike(run(0, True), run(stride, True)) and _alike(run(0, False), run(stride, False)):
        raise UnseedableError(
            f"its noise moves with the tiles along {halo.dim!r}, as coarse noise does unless align "
            "is the factor by which it is coarser"
        )


def _alike(first: Tensors, second: Tensors) -> bool:
    return all(close(a, b, 1e-3) for a, b in zip(first, second, strict=True))
