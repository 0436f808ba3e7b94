"""The routines that run one step on one tile of samples, and the tables that they read.

Addresses come from a table, so one routine serves every step with the same expression, whatever its
size. Each takes the step's record, the tile's cells, the block's rows, the tile's place in the
block, and a queue of addresses to prefetch. A record holds the routine's address, the table's, a
Call's three sizes, and the address of its weights.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ftorch_dask._models.backends.fused import ir
from ftorch_dask._models.backends.fused.functions import FUNCTIONS, fma
from ftorch_dask._models.backends.fused.graph import Expression, Operand
from ftorch_dask._models.backends.fused.ir import BYTES, Local, Routine, Term, where

ARGUMENTS = "ptr", "ptr", "ptr", "i64", "ptr"
RECORD = 6  # 64-bit numbers in a step's record
_PREFETCHES = 12  # for each panel of weights, which is about as many as can be under way at once
_WEIGHTS_AHEAD = _TABLE_AHEAD = 1024  # bytes. A large model's tables do not fit in the cache either
_OPERAND_BYTES = 3 << 17  # that a product reads again for each panel, and so must stay in the cache
VECTORS = 3  # of samples that a routine works on at once, to hide the latency of its arithmetic
# An operand: where it is ("constant", "cell" or "row"), its kind, and its values or byte offsets.
Column = tuple[str, str, np.ndarray]


class Tile(NamedTuple):
    """So many `vectors` of `lanes` samples, on a processor with so many vector `registers`."""

    lanes: int
    vectors: int
    registers: int
    height: int = 0  # of a product's panels, if not a quarter of the registers

    @property
    def samples(self) -> int:
        return self.lanes * self.vectors

    @property
    def at_once(self) -> int:
        """The vectors that a routine holds in registers."""
        return self.vectors if self.vectors % VECTORS else VECTORS


class Call(NamedTuple):
    """A call of the routine `write(*how)`, with what its record holds."""

    write: Callable[..., Routine]
    how: tuple[Any, ...]
    table: np.ndarray
    sizes: tuple[int, int, int]
    weights: np.ndarray = np.empty(0)


def linked(calls: Sequence[Call], target: ir.Target) -> np.ndarray:
    """Compile the calls and give their records, which point into them. Keep the calls alive."""
    records = (
        [ir.compiled(target, x.write, *x.how), x.table.ctypes.data, *x.sizes, x.weights.ctypes.data]
        for x in calls
    )
    return np.array(list(records), "i8")


def aligned(size: int) -> np.ndarray:
    """Allocate zeros, as bytes that start on a cache line."""
    spare = np.zeros(size + 64, "u1")
    return spare[-spare.ctypes.data % 64 :][:size]


def map_call(expression: Expression, columns: Sequence[Column], tile: Tile) -> Call:
    """Evaluate an expression for each row of these columns. The last column is its result."""
    dtypes = [f"f{BYTES[kind]}" if place == "constant" else "i4" for place, kind, _ in columns]
    parts = (x.astype(t).reshape(-1, 1) for (*_, x), t in zip(columns, dtypes, strict=True))
    table = np.hstack([x.view("i4") for x in parts])
    how = expression, tuple(column[:2] for column in columns), tile
    return Call(elementwise, how, table, (len(table), 0, 0))


def product_calls(
    kind: str,
    weights: np.ndarray,
    operands: np.ndarray,
    results: np.ndarray,
    tile: Tile,
    then: Expression | None,
    panels: dict[Any, np.ndarray],
) -> Iterator[Call]:
    """Multiply each row of `operands` by `weights`, in parts whose sums fit in the registers.

    Weights that are integers are the offsets of cells. `panels` holds the weights that have been
    laid out, which the steps of a recurrent layer share.
    """
    most, of_cells = tile.registers // 4, weights.dtype.kind == "i"
    at_once, depth = 1 if of_cells else tile.at_once, operands.shape[1]
    deepest = _OPERAND_BYTES // (tile.samples * BYTES[kind])
    edges = np.linspace(0, depth, -(-depth // deepest) + 1).astype(int).tolist()
    for (low, high), (made, height) in itertools.product(
        itertools.pairwise(edges), _parts(len(weights), tile.height or most)
    ):
        if (key := (id(weights), made.start, low)) not in panels or of_cells:
            part = weights[made, low : high + 1].reshape(-1, height, high - low + 1)
            panels[key] = np.ascontiguousarray(part.mT, "i4" if of_cells else None)
        table = np.hstack([operands[:, low:high], results[:, made]])
        many = max(min(VECTORS * most // height, 2 * VECTORS) // at_once, 1)
        for taken, rows in _parts(len(operands), many):
            entries = np.ascontiguousarray(table[taken].reshape(-1, rows, table.shape[1]).mT, "i4")
            how = kind, height, rows, then if high == depth else None, tile, low > 0, of_cells
            sizes = len(entries), high - low, len(panels[key])
            yield Call(product, how, entries, sizes, panels[key])


def _parts(count: int, most: int) -> list[tuple[slice, int]]:
    """Cut `count` things into groups of `most` and one smaller. Give each part and its size."""
    whole = count - count % most
    parts = (slice(0, whole), most), (slice(whole, count), count - whole)
    return [(part, size) for part, size in parts if part.stop > part.start]


def lookup_call(
    kind: str, choices: np.ndarray, indices: np.ndarray, results: np.ndarray, tile: Tile
) -> Call:
    """Give each sample the one of `choices` that its index names. Integers are cells' offsets."""
    of_cells, table = choices.dtype.kind == "i", np.hstack([indices, results]).astype("i4")
    choices = np.ascontiguousarray(choices, "i4" if of_cells else None)
    return Call(lookup, (kind, tile.samples, of_cells), table, (len(table), 0, 0), choices)


@contextmanager
def _vectors(code: Routine, tile: Tile, at_once: int) -> Iterator[list[Any]]:
    """Go through a tile, and give the first sample of each of so many vectors at once."""
    firsts = [i * tile.lanes for i in range(at_once)]
    if at_once == tile.vectors:
        yield firsts
    else:
        with code.loop(tile.samples, at_once * tile.lanes) as first:
            yield [first + each for each in firsts]


def elementwise(
    expression: Expression, columns: tuple[tuple[str, str], ...], tile: Tile
) -> Routine:
    """Write a routine that evaluates `expression` for each row of its table.

    `columns` has the place and kind of each operand, and then of the result. The table holds the
    value of a "constant", and the offset of a "cell" or of a "row" of the block.
    """
    code, lanes = Routine(*ARGUMENTS), tile.lanes
    record, cells, block, first, _ = code.arguments
    sizes = [BYTES[kind] if place == "constant" else 4 for place, kind in columns]
    table, count = record.load("ptr", 1), record.load("i64", 2)
    with code.loop(count) as index, _vectors(code, tile, tile.at_once) as firsts:
        entries, found, results = table.at(index * sum(sizes)), [], []
        entries.at(_TABLE_AHEAD).prefetch(1)
        for number, (place, kind) in enumerate(columns):
            entry, fixed = entries.at(sum(sizes[:number])), place == "constant"
            base = block.at(first, kind) if place == "row" else cells
            found.append(entry.load(kind).splat(lanes) if fixed else base.at(entry.load("i32")))
        for lane in firsts:
            pairs = zip(found, columns[:-1], strict=False)
            operands = [x if at == "constant" else x.load(k, lane, lanes) for x, (at, k) in pairs]
            results.append(evaluate(expression, operands))
        for lane, y in zip(firsts, results, strict=True):
            found[-1].store(y, lane)
    return code


def product(
    kind: str,
    height: int,
    rows: int,
    activation: Expression | None,
    tile: Tile,
    resumes: bool,
    of_cells: bool,
) -> Routine:
    """Write a routine that sums `height` results for so many `rows` at a time.

    Each sum runs from the bias, or from the stored result if it `resumes`, through each operand in
    turn. The sizes count the groups of rows, the operands and the panels. A group's entries in the
    table are (operands + results, `rows`) offsets. A panel is (1 + operands, `height`) weights with
    the bias first, or `of_cells`, their offsets.
    """
    code, lanes, stored = Routine(*ARGUMENTS), tile.lanes, "i32" if of_cells else kind
    record, cells, _, _, queue = code.arguments
    count, depth, panels = (record.load("i64", i) for i in (2, 3, 4))
    table, weights = record.load("ptr", 1), record.load("ptr", 5)
    # What the outer loop holds stays in the nearest cache, and a panel of cells is the larger.
    with (
        code.loop(panels if of_cells else count) as outer,
        code.loop(count if of_cells else panels) as inner,
        _vectors(code, tile, 1 if of_cells else tile.at_once) as firsts,
    ):
        group, panel = (inner, outer) if of_cells else (outer, inner)
        entries = table.at(group * (depth + panels * height) * rows, "i32")
        bias = weights.at(panel * (depth + 1) * height, stored)

        def places(entry: Term) -> list[Term]:
            offsets = (entries.load("i32", entry * rows + row) for row in range(rows))
            return [x.at(lane, kind) for x in map(cells.at, offsets) for lane in firsts]

        def factor(row: Term, n: int) -> Term:
            x = row.load(stored, n)
            return cells.at(x).load(kind, firsts[0], lanes) if of_cells else x.splat(lanes)

        made = depth + panel * height
        sums = [
            [
                Local(x.load(kind, 0, lanes) if resumes else factor(bias, n))
                for x in places(made + n)
            ]
            for n in range(height)
        ]
        # The next block's data comes in from memory while this one is multiplied.
        waiting = queue.load("i64", 1) - (head := queue.load("i64"))
        with code.loop(where(waiting < _PREFETCHES, waiting, _PREFETCHES)) as i:
            queue.load("ptr", head + i).prefetch(2)
            queue.store(head + i + 1)
        with code.loop(depth) as k:
            factors = bias.at((k + 1) * height, stored)
            factors.at(_WEIGHTS_AHEAD).prefetch(1)
            xs = [x.load(kind, 0, lanes) for x in places(k)]
            for n, totals in enumerate(sums):
                weight = factor(factors, n)
                for x, total in zip(xs, totals, strict=True):
                    total.set(fma(weight, x, total.get()))
        for n, totals in enumerate(sums):
            for place, total in zip(places(made + n), totals, strict=True):
                place.store(evaluate(activation or Operand(0), [total.get()]))
    return code


def lookup(kind: str, samples: int, of_cells: bool) -> Routine:
    """Write a routine that takes each sample's own choice, from constants or else `of_cells`.

    A row of the table has the offsets of an index, which is a double within range, and a result.
    """
    code = Routine(*ARGUMENTS)
    record, cells, *_ = code.arguments
    table, choices = record.load("ptr", 1), record.load("ptr", 5)
    with code.loop(record.load("i64", 2)) as row:
        indices, result = (cells.at(table.load("i32", 2 * row + i)) for i in range(2))
        with code.loop(samples) as i:
            n = indices.load("double", i).convert("fptosi", "i64")
            source = cells.at(choices.load("i32", n)) if of_cells else choices
            result.store(source.load(kind, i if of_cells else n), i)
    return code


def evaluate(term: Any, operands: Sequence[Term]) -> Any:
    if not isinstance(term, Expression):
        return operands[term.column] if isinstance(term, Operand) else term
    args = [evaluate(each, operands) for each in term.args]
    args = [each.to(term.kind) if isinstance(each, Term) else each for each in args]
    return FUNCTIONS[term.name](*args).to(term.result)
