"""A column model as one compiled function, from the chunk to the result.

Each SIMD lane holds one sample, and a tile of samples goes through every layer while it is in the
cache. `lowering` turns a Program into a `graph` of steps, `steps` writes the machine code for each,
and `driver` is the loop around them.
"""

import copy
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused import driver, ir, steps
from ftorch_dask._models.backends.fused.graph import Graph, Step, allocate, simplify, split
from ftorch_dask._models.backends.fused.lowering import Draw, Lowering
from ftorch_dask._models.backends.fused.steps import Column, Records, aligned
from ftorch_dask._models.dispatch import Supply, sample
from ftorch_dask._models.program import Program

_MOST_SAMPLE_BYTES = 1 << 19  # in one tensor. A tile of more would not stay near the processor
_MOST_CELL_BYTES = 1 << 26  # in all that a tile holds at once
_MOST_WEIGHT_BYTES = 1 << 25  # each tile reads them all, so they must fit in the last cache
_BLOCK_BYTES, _MOST_TILES = 1 << 17, 6  # in a block, which is read and written at once
_RUN_FLOPS, _RUN_BYTES = 1 << 33, 1 << 24  # in one call from Python
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6, *[ctypes.c_int64] * 5)


class Strided(NamedTuple):
    """An array whose first `axes` count through the samples, from the one numbered `first`."""

    array: np.ndarray
    axes: int = 1
    first: int = 0


class Fused:
    """Runs a Program whose inputs and outputs each have the batch as their first axis."""

    def __init__(self, program: Program) -> None:
        rows = program.inputs[0].shape[0]
        moved = sum(x.nbytes for x in program.inputs + program.outputs)
        if max(program.widest, 8 * moved) > _MOST_SAMPLE_BYTES * rows:
            raise UnsupportedError("one sample is too large")
        if sum({x.storage: x.nbytes for x in program.constants}.values()) > _MOST_WEIGHT_BYTES:
            raise UnsupportedError("its weights are too large")
        self._target, self._outputs, lowered = ir.host(), program.outputs, Lowering(program)
        graph, inputs, self.draws = lowered.graph, lowered.inputs, lowered.draws
        work, count = simplify(graph, lowered.outputs), len(program.inputs)
        # For an ensemble: the steps that depend on no draw, and the rest, which read those results.
        self.halves: tuple[Fused, Fused] | None = None
        self._assemble(graph, work, inputs, lowered.outputs)
        if self.draws and (found := split(graph, work, inputs[count:], lowered.outputs)):
            (before, writes), (after, reads) = found
            shared, own = copy.copy(self), copy.copy(self)
            shared.draws = []
            shared._assemble(graph, before, inputs[:count], writes)
            own._assemble(graph, after, [*reads, *inputs[count:]], lowered.outputs)
            self.halves = shared, own

    def _assemble(
        self, graph: Graph, work: list[Step], inputs: list[Step], outputs: list[Step]
    ) -> None:
        """Lay out the memory for these steps, and compile them."""
        products, ends = [step for step in work if step.weights is not None], inputs + outputs
        self._lanes = self._target.width // max([4, *(ir.BYTES[step.kind] for step in products)])
        self._flops = sum(step.flops for step in work)
        self.written = [(len(x.cells), np.dtype(f"f{ir.BYTES[x.kind]}")) for x in outputs]

        # A block is a few tiles, with a row for each value that is read or written.
        tile = steps.VECTORS * self._lanes
        sizes = np.cumsum([0, *(step.cells.size * ir.BYTES[step.kind] for step in ends)]).tolist()
        self._bytes, self._kinds = sizes[-1], [step.kind for step in ends]
        self._block = tile * min(1 + _BLOCK_BYTES // (tile * self._bytes), _MOST_TILES)
        self._rows, addresses = [size * self._block for size in sizes], np.full(graph.count, -1)
        for step, start in zip(ends, self._rows, strict=False):
            pitch = self._block * ir.BYTES[step.kind]
            addresses[step.cells[:, 0]] = start + pitch * np.arange(len(step.cells))
        in_rows, cells = addresses >= 0, allocate(graph, work, addresses, tile)
        if cells > _MOST_CELL_BYTES:
            raise UnsupportedError("one sample is too large")
        room = driver.room(self._block, self._lanes, self._bytes // 4)
        self._memory = np.cumsum([0, cells, self._rows[-1], room]).tolist()

        self._records = Records(self._target, self._lanes)
        for step in work:
            self._add(step, graph, addresses, in_rows)
        self._table = self._records.take()
        self._run = _SIGNATURE(ir.compiled(self._target, driver.driver, self._lanes))
        self.summary = f"{len(work)} steps on {tile} samples at a time"

    def _add(self, step: Step, graph: Graph, addresses: np.ndarray, in_rows: np.ndarray) -> None:
        def column(cells: np.ndarray) -> Column:
            if cells[0] > 0:
                place = "row" if in_rows[cells[0]] else "cell"
                return place, graph.maker(cells[0]).kind, addresses[cells]
            numbers = [graph.constants[i] for i in (-cells).tolist()]
            values = torch.tensor(numbers, dtype=torch.float64)
            kind = "float" if values.float().double().equal(values) else "double"
            return "constant", kind, values.numpy()

        if step.weights is not None:
            offsets = addresses[step.operands], addresses[step.cells]
            self._records.product(step.weights, *offsets, steps.VECTORS, step.expression)
        elif step.expression:
            columns = map(column, [*step.operands.T, step.cells[:, 0]])
            self._records.map(step.expression, list(columns), steps.VECTORS)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        rows = len(tensors[0])
        results = [torch.empty(rows, *x.shape[1:], dtype=x.dtype) for x in self._outputs]
        sources, targets = ([Strided(x.numpy()) for x in each] for each in (tensors, results))
        self.run(sources, targets, range(rows), self.scratch())
        return results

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
        self.bound([*sources, *drawn], targets, scratch, skip)(samples)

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
        for end, (array, axes, first) in reversed(list(enumerate(arrays, start))):
            kind, lanes = self._kinds[end], self._lanes
            assert array.dtype == f"f{ir.BYTES[kind]}"
            offsets = _offsets(array.shape[axes:], array.strides[axes:])
            record = [ir.compiled(self._target, driver.mover, x, kind, lanes) for x in actions]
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
