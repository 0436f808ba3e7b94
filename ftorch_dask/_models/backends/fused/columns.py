"""A column model as one compiled function, from the chunk to the result.

Each SIMD lane holds one sample, and a tile of samples goes through every layer while it is in the
cache. `lowering` turns a Program into a `graph` of steps, `schedule` gives those their memory,
`steps` writes the routine for each, and `driver` is the loop around them.
"""

import copy
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ftorch_dask._models.backends import OutOfRangeError, UnsupportedError
from ftorch_dask._models.backends.fused import driver, ir, steps
from ftorch_dask._models.backends.fused.graph import Graph, Step, simplify, split
from ftorch_dask._models.backends.fused.lowering import Draw, Lowering
from ftorch_dask._models.backends.fused.schedule import Schedule, in_pieces
from ftorch_dask._models.backends.fused.steps import VECTORS, Tile, aligned
from ftorch_dask._models.dispatch import Supply, sample
from ftorch_dask._models.program import Program

_MOST_SAMPLE_BYTES = 1 << 20  # in one tensor. A tile of more would not stay near the processor
_MOST_CELL_BYTES = 1 << 26  # in all that a tile holds at once
_MOST_WEIGHT_BYTES = 513 << 20  # with room for biases. The kernel keeps a copy of its own
_CACHED_WEIGHT_BYTES = 1 << 23  # past this, a longer tile makes more use of each that is fetched
_CACHED_CELL_BYTES = 1 << 20  # past this, a shorter tile stays nearer to the processor
_BLOCK_BYTES, _MOST_TILES = 1 << 17, 6  # in a block, which is read and written at once
_RUN_FLOPS, _RUN_BYTES = 1 << 33, 1 << 24  # in one call from Python
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6, *[ctypes.c_int64] * 5)


class Strided(NamedTuple):
    """An array whose first `axes` count through the samples, from the one numbered `first`.

    A result is NaN for a skipped sample, or else `zero`.
    """

    array: np.ndarray
    axes: int = 1
    first: int = 0
    zero: bool = False


class Fused:
    """Runs a Program whose inputs and outputs each have the batch as their first axis."""

    def __init__(self, program: Program) -> None:
        rows = program.inputs[0].shape[0]
        moved = sum(x.nbytes for x in program.inputs + program.outputs)
        if max(program.widest, 4 * moved) > _MOST_SAMPLE_BYTES * rows:
            raise UnsupportedError("one sample is too large")
        if program.weight_bytes > _MOST_WEIGHT_BYTES:
            raise UnsupportedError("its weights are too large")
        self._target, self.program, lowered = ir.host(), program, Lowering(program)
        graph, inputs, self.draws = lowered.graph, lowered.inputs, lowered.draws
        self.flags = lowered.flags
        work, count = simplify(graph, lowered.outputs), len(program.inputs)
        # For an ensemble: the steps that depend on no draw, and the rest, which read those results.
        self.halves: tuple[Fused, Fused] | None = None
        self._assemble(graph, work, inputs, lowered.outputs)
        if self.draws and (found := split(graph, work, inputs[count:], lowered.outputs)):
            (before, writes), (after, reads) = found
            shared, own = copy.copy(self), copy.copy(self)
            shared.draws, shared.flags = [], False
            shared._assemble(graph, before, inputs[:count], writes)
            own._assemble(graph, after, [*reads, *inputs[count:]], lowered.outputs)
            self.halves = shared, own

    def _assemble(
        self, graph: Graph, work: list[Step], inputs: list[Step], outputs: list[Step]
    ) -> None:
        """Lay out the memory for these steps, and compile them."""
        ends, self._flops = inputs + outputs, sum(step.flops for step in work)
        self.dtypes = [np.dtype(f"f{ir.BYTES[x.kind]}") for x in inputs]
        self.written = [(len(x.cells), np.dtype(f"f{ir.BYTES[x.kind]}")) for x in outputs]
        self._bytes = sum(step.cells.size * ir.BYTES[step.kind] for step in ends)
        schedule = self._schedule(graph, work, inputs, outputs)
        if schedule.cell_bytes > _MOST_CELL_BYTES:
            raise UnsupportedError("one sample is too large")
        self._kinds, self._lanes = [step.kind for step in ends], schedule.tile.lanes
        self._block, self._rows = schedule.block, schedule.rows
        room = driver.room(self._block, self._lanes, self._bytes // 4)
        self._memory = np.cumsum([0, schedule.cell_bytes, self._rows[-1], room]).tolist()
        self._calls = list(schedule.calls())
        self._table = steps.linked(self._calls, self._target)
        self._run = _SIGNATURE(ir.compiled(self._target, driver.driver, schedule.tile))
        self.summary = f"{len(work)} steps on {schedule.tile.samples} samples at a time"

    def _schedule(
        self, graph: Graph, work: list[Step], inputs: list[Step], outputs: list[Step]
    ) -> Schedule:
        """Choose the tile that suits these steps. No choice changes the bits of a result."""
        products = [step for step in work if step.weights is not None and not step.picks]
        lanes = self._target.width // max([4, *(ir.BYTES[step.kind] for step in products)])

        def lay_out(vectors: int, work: list[Step] = work) -> Schedule:
            tile = Tile(lanes, vectors, self._target.registers)
            tiles = min(1 + _BLOCK_BYTES // (tile.samples * self._bytes), _MOST_TILES)
            return Schedule(graph, work, inputs + outputs, tile, tiles * tile.samples)

        # A layer that runs at many levels can fill the registers with those, in place of samples.
        lone = [step for step in products if len(step.operands) < VECTORS]
        if 8 * sum(step.flops for step in lone) < self._flops:
            usual = lay_out(VECTORS)
            fits = usual.cell_bytes <= _CACHED_CELL_BYTES
            return usual if fits else lay_out(1, in_pieces(graph, work, outputs))
        weights = {id(step.weights): np.asarray(step.weights).nbytes for step in lone}
        if sum(weights.values()) > _CACHED_WEIGHT_BYTES:
            long = lay_out(4 * VECTORS)
            if long.cell_bytes <= _MOST_CELL_BYTES // 4:
                return long
        return lay_out(VECTORS)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        rows, outputs = len(tensors[0]), self.program.outputs
        sources = [x.numpy().astype(t, copy=False) for x, t in zip(tensors, self.dtypes)]  # noqa: B905
        targets = [np.empty((rows, *x.shape[1:]), t) for x, (_, t) in zip(outputs, self.written)]  # noqa: B905
        self.run([*map(Strided, sources)], [*map(Strided, targets)], range(rows), self.scratch())
        return [torch.from_numpy(y).to(x.dtype) for x, y in zip(outputs, targets, strict=True)]

    def batch(self, most: int) -> int:
        """Choose the samples in one run: enough to hide Python's cost, few enough to interrupt."""
        count = min(_RUN_FLOPS // self._flops, _RUN_BYTES // self._bytes, most)
        return math.ceil(max(count, 1) / self._block) * self._block

    def scratch(self) -> np.ndarray:
        """Allocate the memory that one thread needs for any number of runs."""
        return aligned(self._memory[-1])

    def run(
        self,
        sources: Sequence[Strided],
        targets: Sequence[Strided],
        samples: range,
        scratch: np.ndarray,
        skip: bool = False,
        supply: Supply | None = None,
    ) -> None:
        """Fill these samples of `targets`, without the interpreter's lock.

        With `skip`, a sample that has a NaN is not computed, and its results are NaN. Random
        numbers come from the `supply`, or else from torch.
        """
        drawn = [_draw(each, samples, supply) for each in self.draws]
        flags = [Strided(np.empty(len(samples), "f4"), 1, samples.start)] if self.flags else []
        self.bound([*sources, *drawn], [*targets, *flags], scratch, skip)(samples)
        if flags and (flags[0].array == 1).any():
            raise OutOfRangeError

    def bound(
        self, sources: Sequence[Strided], targets: Sequence[Strided], memory: np.ndarray, skip: bool
    ) -> Callable[[range], None]:
        """Return a function that runs any samples of these arrays. Keep them alive meanwhile."""
        inputs = self._link(sources, 0, "read", "scan" if skip else "read")
        outputs = self._link(targets, len(sources), "write", "blank" if skip else "write")
        pointers = [each.ctypes.data for each in (inputs[0], outputs[0], self._table)]
        pointers += [memory.ctypes.data + start for start in self._memory[:-1]]

        def run(samples: range, alive: object = (inputs, outputs, memory)) -> None:
            self._run(*pointers, len(self._table), self._block, samples.start, samples.stop, skip)

        return run

    def _link(self, arrays: Sequence[Strided], start: int, *actions: str) -> list[np.ndarray]:
        """Make the driver's linked list of arrays. Return its head, and all that it points to."""
        records: list[np.ndarray] = []
        for end, (array, axes, first, zero) in reversed(list(enumerate(arrays, start))):
            kind, lanes = self._kinds[end], self._lanes
            offsets = _offsets(array.shape[axes:], array.strides[axes:])
            size = (self._rows[end + 1] - self._rows[end]) // self._block
            assert array.dtype == f"f{ir.BYTES[kind]}" and len(offsets) * array.itemsize == size
            moves = ("zero" if zero and x == "blank" else x for x in actions)
            record = [ir.compiled(self._target, driver.mover, x, kind, lanes) for x in moves]
            record += [records[0].ctypes.data if records else 0, array.ctypes.data, first]
            record += [self._rows[end], len(offsets), offsets.ctypes.data, axes]
            for axis in reversed(range(axes)):
                record += [array.shape[axis], array.strides[axis]]
            records[:0] = [np.array(record, "i8"), offsets]
        return records


@functools.lru_cache(256)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Give the byte offset of each of a sample's values."""
    return np.array(strides, "i8") @ np.indices(shape, "i8").reshape(len(shape), math.prod(shape))


def _draw(draw: Draw, samples: range, supply: Supply | None) -> Strided:
    """Draw what the model would for this batch, and in the same order."""
    value, axis, distribution, parameters = draw
    shape = [len(samples) if i == axis else n for i, n in enumerate(value.shape)]
    if supply:
        drawn = sample(distribution, parameters, shape, lambda *x: supply(*x).to(value.dtype))
    else:
        order = sorted(range(len(shape)), key=lambda i: -value.strides[i])
        drawn = torch.empty_permuted(shape, order, dtype=value.dtype)
        getattr(drawn, f"{distribution}_")(*parameters.values())
    return Strided(drawn.to(value.dtype).movedim(axis, 0).numpy(), 1, samples.start)
