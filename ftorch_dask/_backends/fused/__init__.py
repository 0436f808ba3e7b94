"""A column model as one compiled function, from the chunk to the result.

Each SIMD lane holds one sample, and a tile of samples goes through every layer while it is in the
cache. `lowering` turns a Program into a `graph` of steps, `schedule` merges them and places their
cells, `steps` writes their machine code, and `driver` that of the loop around them.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ftorch_dask._backends import UnsupportedError
from ftorch_dask._backends.fused import driver, ir, schedule, steps
from ftorch_dask._backends.fused.graph import Step
from ftorch_dask._backends.fused.lowering import Lowering
from ftorch_dask._program.program import Program
from ftorch_dask._program.recorder import Function

_MOST_SAMPLE_BYTES = 1 << 19  # in one tensor. A tile of more would not stay near the processor
_MOST_WEIGHT_BYTES = 1 << 25  # each tile reads them all, and beyond the cache torch is faster
_BLOCK_BYTES = 1 << 19
_RUN_FLOPS, _RUN_BYTES = 1 << 33, 1 << 24
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6, *[ctypes.c_int64] * 5)
_DTYPES = {"float": "f4", "double": "f8"}


class Strided(NamedTuple):
    """An array whose first `axes` count through the samples, from the one numbered `first`."""

    array: np.ndarray
    axes: int = 1
    first: int = 0


class Fused:
    """Runs a Program whose inputs and outputs each have the batch as their first axis."""

    def __init__(self, program: Program, function: Function) -> None:
        if program.widest > _MOST_SAMPLE_BYTES * program.inputs[0].shape[0]:
            raise UnsupportedError("one sample is too large")
        if sum({x.storage: x.nbytes for x in program.constants}.values()) > _MOST_WEIGHT_BYTES:
            raise UnsupportedError("its weights are too large")
        self._target, self._outputs = ir.host(), program.outputs
        lowered = Lowering(program)
        self._graph, self._draws = lowered.graph, lowered.draws
        work = schedule.simplify(self._graph, lowered.outputs)
        products = [step for step in work if step.weights is not None]
        self._lanes = self._target.width // max([4, *(ir.BYTES[step.kind] for step in products)])
        self._flops = sum(2 * step.operands.size * step.cells.shape[1] for step in products)
        self._flops += sum(32 * step.cells.size for step in work)

        ends, tile = lowered.inputs + lowered.outputs, steps.VECTORS * self._lanes
        self._sample_bytes = sum(step.cells.size * ir.BYTES[step.kind] for step in ends)
        self._block = tile * min(max(_BLOCK_BYTES // (tile * self._sample_bytes), 1), 16)
        self._addresses, self._in_rows = (
            np.full(self._graph.count, -1),
            np.zeros(self._graph.count, bool),
        )
        self._ends, rows = [], 0
        for step in ends:
            pitch = self._block * ir.BYTES[step.kind]
            self._addresses[step.cells[:, 0]] = rows + pitch * np.arange(len(step.cells))
            self._in_rows[step.cells] = True
            self._ends.append((step.kind, rows))
            rows += pitch * len(step.cells)
        cells = schedule.allocate(self._graph, work, self._addresses, tile)
        self._room = np.cumsum([0, cells, rows, 8 * driver.BOOKKEEPING * self._block])
        self._kept: dict[Any, np.ndarray] = {}  # what the records point at
        self._constants = np.array(self._graph.constants)
        records = [
            x
            for step in work
            for x in (self._elementwise(step) if step.weights is None else self._product(step))
        ]
        self._records = np.array(records, "i8")
        self._run = _SIGNATURE(_address(self._target, driver.driver, self._lanes))
        self.summary = f"{len(work)} steps, {tile} samples at a time"
        del self._graph, self._addresses, self._in_rows

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        rows = len(tensors[0])
        results = [torch.empty(rows, *x.shape[1:], dtype=x.dtype) for x in self._outputs]
        sources, targets = ([Strided(x.numpy()) for x in each] for each in (tensors, results))
        self.run(sources, targets, range(rows), self.scratch())
        return results

    def batch(self, most: int) -> int:
        """Choose the samples in one run: enough to hide Python's cost, few enough to interrupt."""
        count = min(_RUN_FLOPS // self._flops, _RUN_BYTES // self._sample_bytes, most)
        return -(-max(count, 1) // self._block) * self._block

    def scratch(self) -> np.ndarray:
        """Allocate the memory that one thread needs for any number of runs."""
        spare = np.empty(self._room[-1] + 64, "u1")
        return spare[-spare.ctypes.data % 64 :]

    def run(
        self,
        sources: Sequence[Strided],
        targets: Sequence[Strided],
        samples: range,
        scratch: np.ndarray,
        skip: bool = False,
    ) -> None:
        """Fill these samples of `targets`, without the interpreter's lock.

        With `skip`, a sample that has a NaN is not computed, and its results are NaN.
        """
        sources = [*sources, *(_draw(*each, samples) for each in self._draws)]
        inputs = self._link(sources, self._ends[: len(sources)], "read", skip and "scan")
        outputs = self._link(targets, self._ends[len(sources) :], "write", skip and "blank")
        memory = (scratch.ctypes.data + self._room[:-1]).tolist()
        pointers = [each.ctypes.data for each in (inputs[0], outputs[0], self._records)]
        self._run(
            *pointers, *memory, len(self._records), self._block, samples.start, samples.stop, skip
        )

    def _link(self, arrays: Sequence[Strided], ends: Any, action: str, missing: Any) -> list[Any]:
        """Make a linked list of records for the driver, with its head first."""
        records: list[np.ndarray] = []
        for (array, axes, first), (kind, rows) in reversed(list(zip(arrays, ends, strict=True))):
            assert array.dtype == _DTYPES[kind]
            offsets = _offsets(array.shape[axes:], array.strides[axes:])
            movers = [
                _address(self._target, driver.mover, x or action, kind, self._lanes)
                for x in (action, missing)
            ]
            following = records[0].ctypes.data if records else 0
            head = [
                *movers,
                following,
                array.ctypes.data,
                first,
                rows,
                len(offsets),
                offsets.ctypes.data,
                axes,
            ]
            lead = [
                n
                for axis in reversed(range(axes))
                for n in (array.shape[axis], array.strides[axis])
            ]
            records[:0] = [np.array(head + lead, "i8"), offsets]
        return records

    def _keep(self, array: np.ndarray, key: Any = None) -> int:
        return self._kept.setdefault(
            key or len(self._kept), np.ascontiguousarray(array)
        ).ctypes.data

    def _elementwise(self, step: Step) -> list[list[int]]:
        columns, entries = [], []
        for cells in [*step.operands.T, step.cells[:, 0]]:
            if cells[0] <= 0:
                values = self._constants[-cells]
                with np.errstate(over="ignore"):
                    kind = "float" if np.array_equal(values.astype("f4"), values) else "double"
                columns.append(("constant", kind))
                entries.append(values.astype(_DTYPES[kind]))
            else:
                columns.append(
                    ("row" if self._in_rows[cells[0]] else "cell", self._graph.maker(cells[0]).kind)
                )
                entries.append(self._addresses[cells].astype("i4"))
        code = _address(
            self._target, steps.elementwise, step.expression, tuple(columns), self._lanes
        )
        return [[code, self._keep(np.rec.fromarrays(entries)), len(step.cells), 0, 0, 0]]

    def _product(self, step: Step) -> list[list[int]]:
        """Make the records of a product's whole panels, and of the shorter one that is left."""
        assert step.weights is not None
        records, most, made = [], self._target.registers // 4, len(step.weights)
        for start, stop in ((0, made - made % most), (made - made % most, made)):
            if height := min(most, stop - start):
                key = (id(step.weights), start)
                panels = self._kept.get(
                    key, step.weights[start:stop].reshape(-1, height, step.weights.shape[1]).mT
                )
                table = self._addresses[np.hstack([step.operands, step.cells[:, start:stop]])]
                code = _address(
                    self._target, steps.product, step.kind, height, step.expression, self._lanes
                )
                sizes = len(table), step.operands.shape[1], len(panels)
                records.append(
                    [code, self._keep(table.astype("i4")), *sizes, self._keep(panels, key)]
                )
        return records


@functools.cache
def _address(target: ir.Target, write: Any, *args: Any) -> int:
    return ir.compiled(write(*args), target)


@functools.lru_cache(256)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Give the byte offset of each of a sample's values."""
    return np.array(strides, "i8") @ np.indices(shape, "i8").reshape(
        len(shape), int(np.prod(shape))
    )


def _draw(value: Any, axis: int, method: str, numbers: list[float], samples: range) -> Strided:
    """Draw what the model would for this batch, from torch's generator and in the same order."""
    shape = [len(samples) if i == axis else n for i, n in enumerate(value.shape)]
    order = sorted(range(len(shape)), key=lambda i: -value.strides[i])
    drawn = getattr(torch.empty_permuted(shape, order, dtype=value.dtype), method)(*numbers)
    return Strided(drawn.movedim(axis, 0).numpy(), 1, samples.start)
