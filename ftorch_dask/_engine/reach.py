"""Measuring how far a model reads along each halo dim, and the blocks in which it pools.

The model's shadow runs on a strip that is long in one dim. One changed cell shows how far it reads.
A shorter strip, cut from the first, must give the same results away from its ends, and the least
shift for which it does is the model's alignment.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftorch_dask._engine.job import Job
from ftorch_dask._engine.passes import model_dtype
from ftorch_dask._grids.geometry import Halo
from ftorch_dask._models.loaded import LoadedModel
from ftorch_dask._models.program import Program, flattened, needed
from ftorch_dask._models.shadow import Shadow, is_steered, straight_recording
from ftorch_dask._spec.errors import first_line

_VALUES = (0.5, 0.0, 280.0, 1e5, 35.0, 1e-9)  # a model that checks its inputs may take only some
_SIDES = (32, 48, 64, 60, 80, 96, 128, 112, 144, 256, 512, 4096, 16, 8)
_MOST_CELLS, _LONGEST_STEP = 1 << 18, 512
_SHIFTS = ("pad", "padding", "shifts", "start", "end")  # the arguments that move cells
_UNMEASURED = "could not be measured, since"
_EVERYWHERE = "reads as far as could be tested"
_MOVES = (
    "reads differently as a tile's size or position changes, which align_corners=True, adaptive "
    "pooling or coordinates of its own can cause"
)


class Reach(NamedTuple):
    """What a model needs along one dim, or the `fault` for which no halo is enough.

    Each of the `extents` is for one result. It has the cells by which that is shorter than its
    input, and those that it reads before and after its own, if both are counted from their start.
    A model `wraps` if one end of a tile reads the other, which it may do since it `rolls`.
    """

    align: int = 1
    extents: tuple[tuple[int, int, int], ...] = ()
    scale: Fraction = Fraction(1)
    wraps: bool = False
    rolls: bool = False
    fault: str | None = None

    @property
    def keeps_size(self) -> bool:
        return not any(lost for lost, _, _ in self.extents)

    def width(self, halo: int | None = None) -> int:
        """Give the least halo. How a strided layer shrinks a tile depends on the `halo` it has."""
        widths, step = [0], self.scale.denominator
        for lost, before, after in self.extents:
            shrink = math.ceil(lost / 2)
            if lost and step > 1:
                shrink = min(shrink, math.ceil((after - before) / 2)) if halo is None else halo
            width = max(before + shrink, after - shrink)
            widths.append(width if lost else width + -width % step)
        return max(widths)


def measure(job: Job, model: LoadedModel) -> dict[str, Reach]:
    """Measure the model along each dim that may be cut into tiles, or recall that."""
    inputs = enumerate(job.inputs)
    layouts = [(x.shape, x.permute, x.spatial, model_dtype(job, model, i)) for i, x in inputs]
    halos = [x.size if x.width is None else -_unusual_block(x) for x in job.halos]
    key = ("reach", *layouts, job.signature, job.fixed_batch, *halos)
    found = model.remember(key, functools.partial(_measure, job, model))
    return {x.dim: reach for x, reach in zip(job.halos, found, strict=True) if x.width is not None}


def least_align(reaches: dict[str, Reach], given: dict[str, int]) -> int | dict[str, int]:
    """Give the `align` that suits a model and any that is `given`, apart from the scale's own."""
    aligns = {dim: 1 if x.align == x.scale.denominator else x.align for dim, x in reaches.items()}
    aligns |= {dim: math.lcm(n, aligns.get(dim, 1)) for dim, n in given.items()}
    return aligns if len(set(aligns.values())) > 1 else max(aligns.values())


def misfit(job: Job, reaches: dict[str, Reach]) -> str | None:
    """Say what to set, if tiles would split the model's blocks or it shrinks by another halo."""
    local = {dim: x for dim, x in reaches.items() if not x.fault}
    for halo in job.halos:
        if (reach := local.get(halo.dim)) is None or reach.scale != halo.scale:
            continue
        if halo.stride % reach.align:
            widths = {dim: x.width() for dim, x in local.items()}
            return (
                f"Along {halo.dim!r} the model works in blocks of {reach.align} cells, so set "
                f"align={least_align(local, {})}. The least halo for it is {widths}."
            )
        if not reach.keeps_size and reach.width(halo.width) != halo.width:
            return (
                f"Along {halo.dim!r} the model shrinks its input, and seems to have a halo of "
                f"{reach.width()}, not {halo.width}."
            )
    return None


def is_runnable(job: Job, model: LoadedModel) -> bool:
    """Whether the model takes this job's tensors on some field of dummy values."""
    return not _Search(job, model).find_field()


def _unusual_block(halo: Halo) -> int:
    """Give a declared block that the search might not find for itself, or else 1."""
    return halo.stride if 64 % halo.stride else 1


def _measure(job: Job, model: LoadedModel) -> list[Reach]:
    tries: list[list[Reach]] = []
    for sides in (None, [16], [8]):  # a model may be exported for small tiles only
        search = _Search(job, model, sides)
        if obstacle := search.settle():
            tries.append([Reach(fault=f"{_UNMEASURED} {obstacle}")] * len(job.halos))
            if sides:
                continue
            break
        found = [Reach() if x.width is None else search.reach(i) for i, x in enumerate(job.halos)]
        if not any(x.fault for x in found):
            return found
        tries.append(found)
        if not search.failed:
            break
    return tries[0]


class _Search:
    """Looks for a small field that a model takes, and then for strips that hold its reach."""

    def __init__(self, job: Job, model: LoadedModel, sides: list[int] | None = None) -> None:
        self._job, self._model, self.failed = job, model, False
        self._call = lambda tensors: model(tensors, job.signature)[0]
        self._choices = sides or ([16, 24, *_SIDES] if len(job.halos) > 2 else _SIDES)
        self._sides: Sequence[int] = ()
        self._value, self._quick = _VALUES[0], True
        # The step that the last dim needed, which the next is likely to need too.
        self._base = sides[0] // 4 if sides else 8

    def find_field(self) -> str | None:
        """Find a small field that the model takes, or give the first error if there is none."""
        first = None
        for field in self._fields():
            self._value, self._quick, self._sides = field
            try:
                given = self._dummies(self._sides)
                self._small, self._answers = straight_recording(self._call, given, self._quick)
                return None
            except Exception as error:
                first = first or f"{type(error).__name__}: {first_line(error)}"
        return first

    def settle(self) -> str | None:
        """Choose the strips' sides, or say why the model cannot be followed."""
        if error := self.find_field():
            return f"it cannot be followed on dummy values ({error})"
        if self._model.source and self._model.source.escapes:
            return "it takes values out of torch, or forks"
        if is_steered(self._call, self._dummies(self._sides), self._quick, self._answers):
            return "it branches on its data, which differs from tile to tile"
        factor = 1 + _diagonal_shift(self._small)
        wider = [n * factor for n in self._sides]
        if factor > 1 and len(wider) > 1 and math.prod(wider) <= _MOST_CELLS:
            with contextlib.suppress(Exception):
                self._small, self._sides = self._record(wider), wider
        return self._small.obstacle

    def _fields(self) -> Iterator[tuple[float, bool, list[int]]]:
        """Yield a value, whether to skip convolutions, and sides. The likeliest come first."""
        halos = self._job.halos
        fields: list[list[int]] = []
        for side in self._choices:
            sides = [side + -side % _unusual_block(x) for x in halos]
            whole = [x.size if x.width is None else n for x, n in zip(halos, sides, strict=True)]
            if math.prod(sides) <= _MOST_CELLS or not fields:
                fields += [sides, whole][: 1 + (sides != whole)]
        yield from ((_VALUES[0], True, sides) for sides in fields)
        yield from itertools.product(_VALUES, [False], fields[:3])

    def reach(self, axis: int) -> Reach:
        """Lengthen the strip until the model's reach fits, trying each common size of block."""
        block, fault = _unusual_block(self._job.halos[axis]), None
        base, last = self._base, _LONGEST_STEP
        while base <= last:
            odd = (n << max(0, math.ceil(math.log2(base / n))) for n in (3, 5, 9, 7, 15))
            for step in dict.fromkeys([base + -base % block, *odd]):
                try:
                    found = self._on_strip(axis, step)
                except Exception as error:
                    cause = f"it fails on a longer tile ({first_line(error)})"
                    fault, self.failed = fault or f"{_UNMEASURED} {cause}", self.failed or not fault
                    continue
                if not found:
                    fault, last = _EVERYWHERE, _LONGEST_STEP
                    break
                if found.fault != _MOVES:
                    self._base = base
                    return found
                fault, last = _MOVES, min(last, max(64, 2 * base))
            base *= 2
        return Reach(fault=fault)

    def _on_strip(self, axis: int, step: int) -> Reach | None:
        """Measure on a strip of 8 steps, or give None if that is too short."""
        length, middle = 8 * step, 4 * step
        if length < 2 * self._sides[axis]:
            return None
        whole = self._record(self._strip(axis, length))
        pairs = list(zip(whole.outputs, self._small.outputs, strict=True))
        axes = [changed_axes(a.shape, b.shape) for a, b in pairs]
        if any(len(each) != 1 for each in axes):
            return Reach(fault=_EVERYWHERE)
        if _is_cramped(whole, self._small, step):
            return None
        long, short = (each.shape[axes[0][0]] for each in pairs[0])
        ratio = (long - short) / (length - self._sides[axis])
        scale = Fraction(round(ratio)) if ratio > 0.7 else Fraction(1, round(1 / ratio))
        layouts, marked = self._job.inputs, self._strip(axis, -1)  # to find the axis in each tensor
        inputs = [x.tensor_shape(0, marked).index(-1) if x.spatial else None for x in layouts]
        strip = _Strip(whole, inputs, [x for (x,) in axes], scale)
        lost = [length - int(len(y) / scale) for y in strip.results]
        spreads = [strip.spreads(strip.changed_by(middle), middle)]
        sides = (max(a + n / 2, b - n / 2) for (a, b), n in zip(*spreads, lost, strict=True))
        if max(sides) > 2 * step:
            name = _global_operation(whole, self._small)
            return Reach(fault=f"reads all of a tile, in aten.{name}") if name else None

        def differing_from(start: int) -> list[tuple[list[int], list[int]]] | None:
            # This is off centre, or a model that flips its input would give the same in both.
            part = self._record(self._strip(axis, 6 * step - start))
            return strip.differing_ends(part, start, 6 * step, step)

        if not (ends := differing_from(step)):
            return Reach(fault=_MOVES)
        align = step
        for prime in (n for n in range(2, step + 1) if all(n % m for m in range(2, n))):
            with contextlib.suppress(Exception):  # it may refuse a length that splits a block
                while not align % prime and differing_from(align // prime):
                    align //= prime
        if all(lost) and scale >= 1 and align > 1:
            # A model that shrinks gets whole blocks, so only results that its ends spoil count.
            spreads = []
        else:  # it reads further from some cells of a block than from others
            cells = range(middle + 1, middle + align)
            spreads += [strip.spreads(strip.changed_by(i), i) for i in cells]
        # It may also treat a tile's last cells apart, without reading any more.
        low, high = zip(*ends, strict=True)
        spreads += [strip.spreads(low, -1), strip.spreads(high, 5 * step)]
        extents = [(n, a, b) for n, (a, b) in zip(lost, np.max(spreads, 0).tolist(), strict=True)]
        by_low, by_high = (strip.changed_by(i * step, 2 * step) for i in (0, 6))
        triples = zip(strip.results, by_low, by_high, strict=True)
        wraps = any(len(y) - 1 in a or 0 in b for y, a, b in triples)
        rolls = any(x.name == "roll" for x in whole.operations)
        return Reach(align, tuple(extents), scale, wraps, rolls)

    def _strip(self, axis: int, length: int) -> list[int]:
        return [*self._sides[:axis], length, *self._sides[axis + 1 :]]

    def _dummies(self, sides: Sequence[int]) -> list[Tensor]:
        job, made = self._job, []
        for index, layout in enumerate(job.inputs):
            shape = layout.tensor_shape(job.fixed_batch or 1, sides)
            dtype = model_dtype(job, self._model, index)
            values = self._value * torch.linspace(1, 1.01, shape[-1])
            values = values if dtype.is_floating_point else torch.ones(())
            made.append(values.to(dtype).expand(shape))
        return made

    def _record(self, sides: Sequence[int]) -> Program:
        program = straight_recording(self._call, self._dummies(sides), self._quick)[0]
        if program.obstacle:
            raise ValueError(program.obstacle)
        return program


class _Strip:
    """A shadow's `results` for random checksums, on a strip that runs along the given axes."""

    def __init__(
        self, program: Program, inputs: list[int | None], outputs: list[int], scale: Fraction
    ) -> None:
        self._shadow, self._outputs, self._scale = Shadow(program), outputs, scale
        options: Any = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
        drawn = (torch.randint(-2000, 2000, x.shape, **options) for x in program.inputs)
        self._inputs = list(zip(drawn, inputs, strict=True))
        self.results = self._run(self._shadow, [x for x, _ in self._inputs])

    def changed_by(self, start: int, count: int = 1) -> list[list[int]]:
        """List the cells of each result that read any of these input cells."""
        cells = torch.arange(start, start + count)
        given = [x if i is None else x.index_fill(i, cells, math.nan) for x, i in self._inputs]
        return list(map(_differing, self.results, self._run(self._shadow, given)))

    def differing_ends(
        self, part: Program, start: int, stop: int, central: int
    ) -> list[tuple[list[int], list[int]]] | None:
        """List the cells that differ at each end of a part of the strip, unless `central` do."""
        given = [x if i is None else x.narrow(i, start, stop - start) for x, i in self._inputs]
        first, middle, found = start * self._scale, central * self._scale, []
        for x, y in zip(self.results, self._run(Shadow(part), given), strict=True):
            cells = _differing(x[int(first) :][: len(y)], y)
            n = len(y)
            if first % 1 or n < middle or any(abs(2 * i + 1 - n) <= middle for i in cells):
                return None
            found.append(([i for i in cells if 2 * i < n], [i for i in cells if 2 * i >= n]))
        return found

    def spreads(self, changed: Sequence[list[int]], cell: int) -> list[tuple[int, int]]:
        """Give how far before and after their own cells these results read, to reach `cell`."""
        scale = self._scale
        spans = (
            (x[-1] // scale, math.ceil((x[0] + 1) / scale) - 1) if x else (cell, cell)
            for x in changed
        )
        return [(max(last - cell, 0), max(cell - first, 0)) for last, first in spans]

    def _run(self, shadow: Shadow, given: list[Tensor]) -> list[Tensor]:
        return [y.movedim(i, 0) for y, i in zip(shadow(given), self._outputs, strict=True)]


def _differing(expected: Tensor, got: Tensor) -> list[int]:
    return (expected != got).reshape(len(got), -1).any(1).nonzero()[:, 0].tolist()


def changed_axes(shape: Sequence[int], other: Sequence[int]) -> list[int]:
    return [axis for axis, (n, m) in enumerate(zip(shape, other, strict=False)) if n != m]


def _diagonal_shift(program: Program) -> int:
    """Count the widths of a field by which the model pads it, so that a cell could fall off it."""
    widths = [0]
    for each in program.computing():
        # A kernel of odd sides has a middle row, which reads as far as its corners do.
        if each.name != "convolution" or not all(n % 2 for n in each.args["weight"].shape[2:]):
            amounts = flattened([each.args.get("pad"), each.args.get("padding")], int)
            side = max(min(each.reads[0].shape[-2:], default=1), 1)
            widths.append(max(amounts, default=0) // side)
    return max(widths)


def _is_cramped(strip: Program, small: Program, step: int) -> bool:
    """Whether the model moves cells so far that they could fall off the strip's end unseen."""
    shares = [0.0]
    for a, b in zip(strip.operations, small.operations, strict=False):
        axes = changed_axes(a.reads[0].shape, b.reads[0].shape) if a.reads and b.reads else []
        if axes and (a.name != "slice" or a.args["dim"] % len(a.reads[0].shape) in axes):
            fixed = (a.args.get(key) for key in _SHIFTS if a.args.get(key) == b.args.get(key))
            shift = max((abs(n) for n in flattened(fixed, int) if n < 1 << 31), default=0)
            shares.append(shift / max(a.reads[0].shape[axes[-1]], 1))
    return max(shares) > 1 / 4 or (sum(shares) > 1 / 2 and step < 64)


def _global_operation(strip: Program, small: Program) -> str | None:
    """Name an operation that works on a strip's whole length, however long that is."""
    used = (needed(x.operations, x.outputs, lambda each: False) for x in (strip, small))
    for a, b in zip(*used, strict=False):
        if a.name != b.name or not (a.reads and a.results) or a.is_view or a.writes:
            continue
        axes, last = changed_axes(a.reads[0].shape, b.reads[0].shape), a.results[-1]
        transforms = a.name.startswith("_fft") and set(axes) & set(a.args["dim"])
        reduces = axes and last.nbytes and last.shape == b.results[-1].shape
        if transforms or (reduces and not a.name.startswith("index")):
            return a.name
    return None
