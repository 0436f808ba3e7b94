"""Tying each of a model's draws to its samples and cells, so that a seed settles it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ftorch_dask._engine import dummy
from ftorch_dask._engine.forward import ForwardPass, Tensors
from ftorch_dask._engine.inspection import Inspection
from ftorch_dask._grids.geometry import Grid, Points, Window
from ftorch_dask._models.backends.fused.philox import generate
from ftorch_dask._models.compare import close
from ftorch_dask._models.dispatch import Redraw, Supply
from ftorch_dask._spec.errors import ModelError, UnseedableError, first_line

Shape = tuple[int, ...]


def identities(dim: Hashable, indices: np.ndarray) -> np.ndarray:
    """Give the terms that these indices along a dim add to a sample's identity.

    Index 0 adds nothing, so a dim of length 1 is as good as none. The hash is SplitMix64's.
    """
    x = np.append(indices, 0).astype("uint64") * 0x9E3779B97F4A7C15 + _hashed(dim)
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    x ^= x >> 31
    return (x[:-1] - x[-1:]).view("int64")


@functools.cache
def _hashed(dim: Hashable) -> int:
    return int.from_bytes(hashlib.sha256(str(dim).encode()).digest()[:8])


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
        self,
        samples: np.ndarray,
        windows: Sequence[Window] = (),
        face: int = 0,
        *,
        once: bool = False,
    ) -> Iterator[Supply]:
        """Supply whole passes over the samples with these identities, or just one."""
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
        found, centres = (
            np.zeros([len(x) for x in positions], "int64"),
            [Points(0, x.size) for x in halos],
        )
        for region in self.grid.regions(centres, face, positions, "open"):
            block: Any = (..., *(slice(x.start, x.stop) for x in region.places))
            part = found[block]
            part += (
                identities(self.grid.faces.dim, np.array([region.face])) if self.grid.faces else 0
            )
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
        split = [
            *shape[: axes.axis],
            len(found),
            shape[axes.axis] // len(found),
            *shape[axes.axis + 1 :],
        ]
        tied = [axes.axis, *(axis + (axis > axes.axis) for _, axis, _ in axes.cells)]
        order = [axis for axis in range(len(split)) if axis not in tied]
        values = generate(
            self.seed, number, found.ravel(), math.prod(split[x] for x in order), normal
        )
        values = values.reshape([split[axis] for axis in order + tied])
        return torch.from_numpy(values.transpose(np.argsort(order + tied)).reshape(shape))


def find_draw_axes(forward: ForwardPass, inspection: Inspection) -> tuple[DrawAxes, ...]:
    """Learn from dummy passes of several sizes which axes of each draw are samples and cells."""
    try:
        if not inspection.trials:
            raise UnseedableError("it fails on dummy values, from which its draws are learnt")
        draws = _draw_axes(forward, inspection)
        _verify(forward, draws, inspection.trials[0].rows, inspection.trials[0].windows)
        for index, halo in enumerate(forward.job.halos):
            if draws and halo.width is not None:
                _verify_tiles(
                    forward, draws, inspection.trials[0].rows, inspection.trials[0].windows, index
                )
    except (UnseedableError, ModelError) as error:
        cause = first_line(error.__cause__ or error)
        raise UnseedableError(
            f"{forward.job.name} cannot take a seed: {cause}. Give it its random numbers as a "
            "Noise input, or leave the seed out."
        ) from error
    return draws


def _draw_axes(forward: ForwardPass, inspection: Inspection) -> tuple[DrawAxes, ...]:
    (rows, other), windows = (x.rows for x in inspection.trials), inspection.trials[0].windows
    first, second = (_shapes(forward, n, windows) for n in (rows, other))
    tiled = [i for i, halo in enumerate(forward.job.halos) if halo.width is not None]
    wider = [
        _shapes(forward, rows, _widened(windows, i, forward.job.halos[i].stride)) for i in tiled
    ]
    if any([len(x) for x in each] != [len(x) for x in first] for each in (second, *wider)):
        raise UnseedableError("its draws change with the size of a batch")
    draws = []
    for shape, shorter, *longer in zip(first, second, *wider, strict=True):
        axes = _changed(shape, shorter)
        if rows == other:  # a fixed batch, whose axis only its length tells
            axes = [i for i, n in enumerate(shape) if n == rows] or [
                i for i, n in enumerate(shape) if not n % rows
            ]
            axes = axes[:1]
        if len(axes) != 1 or shape[axes[0]] * other != shorter[axes[0]] * rows:
            raise UnseedableError(
                f"its draw of shape {shape}, for {rows} samples, is not one for each"
            )
        cells: list[tuple[int, int, Fraction]] = []
        for index, each in zip(tiled, longer, strict=True):
            halo, found = forward.job.halos[index], _changed(shape, each)
            gained = each[found[0]] - shape[found[0]] if found else 1
            taken = [axes[0], *(axis for _, axis, _ in cells)]
            uneven = gained < 1 or (halo.stride % gained and gained % halo.stride)
            if found and (len(found) > 1 or found[0] in taken or uneven):
                raise UnseedableError(
                    f"its draw of shape {shape} has no axis of its own for {halo.dim!r}"
                )
            cells += [(index, axis, Fraction(halo.stride, gained)) for axis in found]
        draws.append(DrawAxes(len(shape), axes[0], tuple(cells)))
    return tuple(draws)


def _shapes(forward: ForwardPass, rows: int, windows: Sequence[Window]) -> list[Shape]:
    shapes: list[Shape] = []

    def supply(shape: Sequence[int], normal: bool) -> torch.Tensor:
        shapes.append(tuple(shape))
        return _halves(shape, normal)

    data = dummy.variables(forward, rows, windows)
    with Redraw(supply):
        forward.unmasked(data, windows)
    return shapes


def _halves(shape: Sequence[int], normal: bool) -> torch.Tensor:
    return torch.full(list(shape), 0.5)


def _widened(windows: Sequence[Window], index: int, by: int) -> list[Window]:
    longer = windows[index]._replace(stop=windows[index].stop + by, high=windows[index].high + by)
    return [*windows[:index], longer, *windows[index + 1 :]]


def _changed(shape: Shape, other: Shape) -> list[int]:
    return [axis for axis, (n, m) in enumerate(zip(shape, other, strict=True)) if n != m]


def _verify(
    forward: ForwardPass, draws: tuple[DrawAxes, ...], rows: int, windows: Sequence[Window]
) -> None:
    """A sample's result must follow it to another place in the batch."""
    seeded, data = SeededDraws(0, draws, forward.job.grid), dummy.variables(forward, rows, windows)

    def run(order: np.ndarray) -> Tensors:
        with seeded.supply(identities("", order), windows) as supply, Redraw(supply):
            results = forward.unmasked([x[order] for x in data], windows)
        return [y[np.argsort(order)] for y in results]

    first, again, moved = (run(np.roll(np.arange(rows), by)) for by in (0, 0, 1))
    for other, reason in (
        (again, "it takes random numbers from outside torch"),
        (
            moved,
            "a draw has the samples out of order, or joined to a dim before them",
        ),
    ):
        if not all(close(a, b, 1e-3) for a, b in zip(first, other, strict=True)):
            raise UnseedableError(reason)


def _verify_tiles(
    forward: ForwardPass,
    draws: tuple[DrawAxes, ...],
    rows: int,
    windows: Sequence[Window],
    index: int,
) -> None:
    """Two tiles that overlap must agree there, if they do when every draw is a constant."""
    halo, seeded, stride = (
        forward.job.halos[index],
        SeededDraws(0, draws, forward.job.grid),
        forward.job.halos[index].stride,
    )
    data = dummy.variables(forward, rows, _widened(windows, index, stride))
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
        with (
            seeded.supply(identities("", np.arange(rows)), moved) as supply,
            Redraw(supply if random else _halves),
        ):
            results = forward.unmasked(given, moved)
        first, length = (int(n * halo.scale) for n in (edge + stride - by, shared))
        return [y.narrow(axis, first, length) for y in results]

    def agree(random: bool) -> bool:
        return all(map(functools.partial(close, share=1e-3), run(0, random), run(stride, random)))

    if not agree(True) and agree(False):
        raise UnseedableError(
            f"its noise moves with the tiles along {halo.dim!r}, as coarse noise does unless align "
            "is the factor by which it is coarser"
        )
