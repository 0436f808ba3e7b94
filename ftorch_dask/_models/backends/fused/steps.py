"""The machine code for a step, on one tile of samples.

Addresses come from a table, so one function serves every step with the same expression, whatever
its size. Each takes the step's record, the tile's cells, the block's rows, the tile's place in the
block, and a queue of addresses to prefetch. A record is the function, its table, the rows in that,
and then what a product needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ftorch_dask._models.backends.fused.functions import FUNCTIONS, fma
from ftorch_dask._models.backends.fused.graph import Expression, Operand
from ftorch_dask._models.backends.fused.ir import BYTES, Function, Term, Variable, where

ARGUMENTS = "ptr", "ptr", "ptr", "i64", "ptr"
RECORD = 6  # numbers of 8 bytes
_PREFETCHES = 12  # for each panel of weights, which is about as many as can be under way at once
_WEIGHTS_AHEAD = 1024  # bytes
VECTORS = 3  # of samples, in a tile


def _evaluate(term: Any, operands: Sequence[Term]) -> Any:
    if not isinstance(term, Expression):
        return operands[term.column] if isinstance(term, Operand) else term
    args = [_evaluate(each, operands) for each in term.args]
    args = [each.to(term.kind) if isinstance(each, Term) else each for each in args]
    return FUNCTIONS[term.name](*args).to(term.result)


def elementwise(
    expression: Expression, columns: tuple[tuple[str, str], ...], lanes: int, vectors: int
) -> Function:
    """`columns` has the place and kind of each operand, and then of the result.

    The table has a "constant" itself, and the offset of a "cell" or of a "row" of the block.
    """
    code = Function(*ARGUMENTS)
    record, cells, rows, first, _ = code.arguments
    sizes = [BYTES[kind] if place == "constant" else 4 for place, kind in columns]
    table, count = record.load("ptr", 1), record.load("i64", 2)
    with code.loop(count) as index:
        found = []
        for number, (place, kind) in enumerate(columns):
            entry = table.at(index * sum(sizes) + sum(sizes[:number]))
            base = rows.at(first, kind) if place == "row" else cells
            found.append(
                entry.load(kind).splat(lanes) if place == "constant" else base.at(entry.load("i32"))
            )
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
) -> Function:
    """Make `height` cells at a time, each summed from its bias through its operands in order.

    The record goes on with the number of operands, that of panels, and the panels: (1 + operands,
    `height`) weights each. A row of the table has the operands' offsets, and then the results'.
    """
    code = Function(*ARGUMENTS)
    record, cells, _, _, queue = code.arguments
    count, depth, panels = (record.load("i64", i) for i in (2, 3, 4))
    table, weights = record.load("ptr", 1), record.load("ptr", 5)
    offsets = range(0, vectors * lanes, lanes)
    with code.loop(count) as row, code.loop(panels) as panel:
        entries = table.at(row * (depth + panels * height), "i32")
        bias = weights.at(panel * (depth + 1) * height, kind)
        sums = [[Variable(bias.load(kind, i).splat(lanes)) for _ in offsets] for i in range(height)]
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
