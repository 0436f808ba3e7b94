"""A graph's steps as plain data: the memory of each cell, and the calls that fill it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ftorch_dask._models.backends.fused import steps
from ftorch_dask._models.backends.fused.graph import Graph, Step
from ftorch_dask._models.backends.fused.ir import BYTES
from ftorch_dask._models.backends.fused.steps import Call, Column, Tile

_PIECE = 5 * steps.VECTORS  # rows of a product, which are often levels


def in_pieces(graph: Graph, work: Sequence[Step], outputs: Sequence[Step]) -> list[Step]:
    """Cut the steps up, so that a few levels go through many layers while they are in the cache.

    A product with constant weights runs a few rows at a time. Any other step's rows run just
    before the first piece that reads them.
    """
    makers, rows = np.full(graph.count, -1), np.zeros(graph.count, "i8")  # -1 once it is planned
    for number, step in enumerate(work):
        makers[step.cells], rows[step.cells] = number, np.arange(len(step.cells))[:, None]
    pieces, waiting = [], list[Any](step.cells.ravel() for step in outputs[::-1])
    while waiting:
        if isinstance(cells := waiting.pop(), Step):
            pieces.append(cells)
        elif len(cells := cells[makers[cells] >= 0]):
            step = work[number := makers[cells].min()]
            taken: Any = np.unique(rows[cells[makers[cells] == number]])
            if step.weights is not None:
                first = taken[0] - taken[0] % _PIECE
                taken = (
                    slice(first, first + _PIECE) if step.weights.dtype.kind == "f" else slice(None)
                )
            piece = replace(step, operands=step.operands[taken], cells=step.cells[taken])
            makers[piece.cells] = -1
            waiting += [cells, piece, piece.reads]
    return pieces


class Schedule:
    """Lays out the `work` for a tile, whose inputs and outputs are the `ends`.

    Each value of an end has a row of `block` samples, and `rows` has the byte at which each end's
    rows start, and then their total. The other cells take `cell_bytes`.
    """

    def __init__(
        self, graph: Graph, work: Sequence[Step], ends: Sequence[Step], tile: Tile, block: int
    ) -> None:
        self.tile, self.block, self._graph, self._work = tile, block, graph, work
        sizes = (block * step.cells.size * BYTES[step.kind] for step in ends)
        self.rows, self._addresses = np.cumsum([0, *sizes]).tolist(), np.full(graph.count, -1)
        for step, start in zip(ends, self.rows, strict=False):
            pitch = block * BYTES[step.kind]
            self._addresses[step.cells[:, 0]] = start + pitch * np.arange(len(step.cells))
        self._in_rows, self._constants = self._addresses >= 0, np.array(graph.constants)
        self.cell_bytes = self._allocate()

    def calls(self) -> Iterator[Call]:
        """Yield the calls that take one tile from its rows of inputs to those of its outputs."""
        addresses, panels = self._addresses, dict[Any, np.ndarray]()
        for step in self._work:
            if (weights := step.weights) is not None:
                weights = addresses[weights] if weights.dtype.kind == "i" else weights
                given = step.kind, weights, addresses[step.operands], addresses[step.cells]
                if step.picks:
                    yield steps.lookup_call(*given, self.tile)
                else:
                    yield from steps.product_calls(*given, self.tile, step.expression, panels)
            elif step.expression:
                columns = map(self._column, [*step.operands.T, step.cells[:, 0]])
                yield steps.map_call(step.expression, list(columns), self.tile)

    def _column(self, cells: np.ndarray) -> Column:
        if cells[0] > 0:
            place = "row" if self._in_rows[cells[0]] else "cell"
            return place, self._graph.maker(cells[0]).kind, self._addresses[cells]
        values = self._constants[-cells]
        with np.errstate(over="ignore"):
            kind = "float" if (values.astype("f4") == values).all() else "double"
        return "constant", kind, values

    def _allocate(self) -> int:
        """Give each cell an address, which is reused after the last step that reads it."""
        last, addresses = np.zeros(self._graph.count, "i8"), self._addresses
        for number, step in enumerate(self._work):
            last[step.cells] = last[step.reads] = number
        free = {kind: np.empty(0, "i8") for kind in ("float", "double")}
        dying: list[list[tuple[str, np.ndarray]]] = [[] for _ in self._work]
        size = 0
        for number, step in enumerate(self._work):
            cells = step.cells[~self._in_rows[step.cells]]
            new = max(0, len(cells) - len(free[step.kind]))
            pitch = self.tile.samples * BYTES[step.kind]
            stack = np.concatenate([size + pitch * np.arange(new), free[step.kind]])
            size += pitch * new
            free[step.kind], taken = np.split(stack, [len(stack) - len(cells)])
            addresses[cells] = np.sort(taken)
            for end in np.unique(last[cells]):
                dying[end].append((step.kind, addresses[cells[last[cells] == end]]))
            for kind, freed in dying[number]:
                free[kind] = np.concatenate([free[kind], freed])
        return size
