"""The machine code for one step on one tile of samples, and the records that it reads.

Addresses come from a table, so one routine serves every step with the same expression, whatever its
size. Each takes the step's record, the tile's cells, the block's rows, the tile's place in the
block, and a queue of addresses to prefetch. A record holds the routine's address, the table's, the
table's length, and three more numbers that only a product uses.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ftorch_dask._models.backends.fused import ir
from ftorch_dask._models.backends.fused.functions import FUNCTIONS, fma
from ftorch_dask._models.backends.fused.graph import Expression, Operand
from ftorch_dask._models.backends.fused.ir import BYTES, Local, Routine, Term, where

_ARGUMENTS = "ptr", "ptr", "ptr", "i64", "ptr"
RECORD = 6  # 64-bit numbers in a step's record
_PREFETCHES = 12  # for each panel of weights, which is about as many as can be under way at once
_WEIGHTS_AHEAD = 1024  # bytes
VECTORS = 3  # of samples, in a tile
# An operand: where it is ("constant", "cell" or "row"), its kind, and its values or byte offsets.
Column = tuple[str, str, np.ndarray]


class Records:
    """Compiles steps and lists their records. The records point into arrays that this holds."""

    def __init__(self, target: ir.Target, lanes: int) -> None:
        self._target, self._lanes = target, lanes
        self._kept: dict[Any, np.ndarray] = {}
        self._records: list[list[int]] = []

    def take(self) -> np.ndarray:
        """Give the records that were added since the last call."""
        records, self._records = self._records, []
        return np.array(records, "i8")

    def map(self, expression: Expression, columns: Sequence[Column], vectors: int) -> None:
        """Add an elementwise step. The last column is its result."""
        kinds = tuple(column[:2] for column in columns)
        how = expression, kinds, self._lanes, vectors
        code = ir.compiled(self._target, elementwise, *how)
        dtypes = [f"f{BYTES[kind]}" if place == "constant" else "i4" for place, kind in kinds]
        table = np.rec.fromarrays([x.ravel() for *_, x in columns], formats=dtypes)
        self._records.append([code, self._keep(table), len(table), 0, 0, 0])

    def product(
        self,
        weights: np.ndarray,
        operands: np.ndarray,
        results: np.ndarray,
        vectors: int,
        then: Expression | None = None,
    ) -> None:
        """Add a matrix product. Its weights go in panels of as many rows as the registers hold."""
        most, (made, width) = self._target.registers // 4, weights.shape
        kind = "float" if weights.dtype == "f4" else "double"
        for start, stop in ((0, made - made % most), (made - made % most, made)):
            if height := min(most, stop - start):
                key = (id(weights), start)  # a recurrent layer's steps share their panels
                panels = self._kept.get(key, weights[start:stop].reshape(-1, height, width).mT)
                table = self._keep(np.hstack([operands, results[:, start:stop]]).astype("i4"))
                how = kind, height, then, self._lanes, vectors
                code = ir.compiled(self._target, product, *how)
                sizes = len(operands), width - 1, len(panels)
                self._records.append([code, table, *sizes, self._keep(panels, key)])

    def _keep(self, array: np.ndarray, key: Any = None) -> int:
        kept = self._kept.setdefault(key or len(self._kept), np.ascontiguousarray(array))
        return kept.ctypes.data


def aligned(size: int) -> np.ndarray:
    """Allocate zeros, as bytes that start on a cache line."""
    spare = np.zeros(size + 64, "u1")
    return spare[-spare.ctypes.data % 64 :][:size]


def elementwise(
    expression: Expression, columns: tuple[tuple[str, str], ...], lanes: int, vectors: int
) -> Routine:
    """Write a routine that evaluates `expression` for each row of its table.

    `columns` has the place and kind of each operand, and then of the result. The table holds the
    value of a "constant", and the offset of a "cell" or of a "row" of the block.
    """
    code = Routine(*_ARGUMENTS)
    record, cells, rows, first, _ = code.arguments
    sizes = [BYTES[kind] if place == "constant" else 4 for place, kind in columns]
    table, count = record.load("ptr", 1), record.load("i64", 2)
    with code.loop(count) as index:
        found = []
        for number, (place, kind) in enumerate(columns):
            entry = table.at(index * sum(sizes) + sum(sizes[:number]))
            base = rows.at(first, kind) if place == "row" else cells
            fixed = place == "constant"
            found.append(entry.load(kind).splat(lanes) if fixed else base.at(entry.load("i32")))
        results = []
        for lane in range(0, vectors * lanes, lanes):
            pairs = zip(found, columns[:-1], strict=False)
            operands = [x if x.lanes else x.load(kind, lane, lanes) for x, (_, kind) in pairs]
            results.append(_evaluate(expression, operands))
        for number, y in enumerate(results):
            found[-1].store(y, number * lanes)
    return code


def product(
    kind: str, height: int, activation: Expression | None, lanes: int, vectors: int
) -> Routine:
    """Write a routine that sums `height` results at a time, from the bias through each operand.

    The record ends with the number of operands, the number of panels, and the panels' address. A
    panel is (1 + operands, `height`) weights. A table row has the operands' and results' offsets.
    """
    code = Routine(*_ARGUMENTS)
    record, cells, _, _, queue = code.arguments
    count, depth, panels = (record.load("i64", i) for i in (2, 3, 4))
    table, weights = record.load("ptr", 1), record.load("ptr", 5)
    offsets = range(0, vectors * lanes, lanes)
    with code.loop(count) as row, code.loop(panels) as panel:
        entries = table.at(row * (depth + panels * height), "i32")
        bias = weights.at(panel * (depth + 1) * height, kind)
        sums = [[Local(bias.load(kind, i).splat(lanes)) for _ in offsets] for i in range(height)]
        # The next block's data comes in from memory while this one is multiplied.
        waiting = queue.load("i64", 1) - (head := queue.load("i64"))
        with code.loop(where(waiting < _PREFETCHES, waiting, _PREFETCHES)) as i:
            queue.load("ptr", head + i).prefetch(2)
            queue.store(head + i + 1)
        with code.loop(depth) as k:
            cell, factors = cells.at(entries.load("i32", k)), bias.at((k + 1) * height, kind)
            factors.at(_WEIGHTS_AHEAD).prefetch(1)
            xs = [cell.load(kind, lane, lanes) for lane in offsets]
            for n, totals in enumerate(sums):
                factor = factors.load(kind, n).splat(lanes)
                for x, total in zip(xs, totals, strict=True):
                    total.set(fma(factor, x, total.get()))
        for n, totals in enumerate(sums):
            cell = cells.at(entries.load("i32", depth + panel * height + n))
            for lane, total in zip(offsets, totals, strict=True):
                cell.store(_evaluate(activation or Operand(0), [total.get()]), lane)
    return code


def _evaluate(term: Any, operands: Sequence[Term]) -> Any:
    if not isinstance(term, Expression):
        return operands[term.column] if isinstance(term, Operand) else term
    args = [_evaluate(each, operands) for each in term.args]
    args = [each.to(term.kind) if isinstance(each, Term) else each for each in args]
    return FUNCTIONS[term.name](*args).to(term.result)
