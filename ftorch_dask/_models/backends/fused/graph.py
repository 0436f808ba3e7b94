"""What one sample goes through, as steps over numbered cells.

A tensor is an array of ids, one for each element. An id of 0 or less is a constant, and any other
is a cell of one sample. Views and joins only rearrange ids, so they cost nothing at run time, and
an operation that would mix samples shows at once, wherever the batch axis is.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ftorch_dask._models.backends import UnsupportedError

Ids = np.ndarray
_MOST_OPERANDS = 1 << 24  # in all steps, each of which is an address to be read for every tile


class Operand(NamedTuple):
    column: int


class Expression(NamedTuple):
    """A function of Operands, Expressions and literals, worked out in floats of `kind`."""

    name: str
    kind: str
    result: str
    args: tuple[Any, ...]


@dataclass(eq=False)
class Step:
    """Makes `cells` of `kind` from `operands`, a row of each at a time. Constants are 0 or less.

    A product has `weights`, with the bias as their first column, and may end in an `expression`.
    A step with neither is an input.
    """

    kind: str
    operands: np.ndarray
    cells: np.ndarray
    expression: Expression | None = None
    weights: np.ndarray | None = None

    @property
    def computes(self) -> bool:
        return self.expression is not None or self.weights is not None


class Graph:
    def __init__(self, samples: int) -> None:
        self.steps: list[Step] = []
        self.count, self.constants = 1, [0.0]
        self._shared = samples  # the label of a cell that is the same for every sample
        self._starts: list[int] = []
        self._numbers = {0: 0}  # of the constants, by their bits
        self._weights: dict[Any, np.ndarray] = {}
        self._operands = 0

    def constant(self, values: Any) -> Ids:
        bits, places = np.unique(np.asarray(values, "f8").view("i8"), return_inverse=True)
        for each, value in zip(bits.tolist(), bits.view("f8").tolist(), strict=True):
            if self._numbers.setdefault(each, len(self.constants)) == len(self.constants):
                self.constants.append(value)
        return -np.array([self._numbers[each] for each in bits.tolist()], "i8")[places]

    def maker(self, cell: int) -> Step:
        return self.steps[bisect.bisect(self._starts, cell) - 1]

    def input(self, shape: tuple[int, ...], kind: str) -> tuple[Step, Ids]:
        """Add cells that are read from outside, for a tensor whose first axis is the batch."""
        step = self._add(kind, np.empty((np.prod(shape[1:], dtype=int), 0), "i8"), 1)
        ids = step.cells.T * (self._shared + 1) + np.arange(self._shared)[:, None]
        return step, self.map("identity", kind, ids.reshape(shape))

    def output(self, ids: Ids, kind: str) -> Step:
        """Add cells that are written outside, for a tensor whose first axis is the batch."""
        cells, samples = self._decode(ids.reshape(len(ids), -1))
        own = (samples == self._shared) | (samples == np.arange(len(ids))[:, None])
        if not (own.all() and (cells == cells[0]).all()):
            raise UnsupportedError("it does not treat each sample alike")
        step = self._add(kind, self._as_cells(cells[0], kind)[:, None], 1)
        step.expression = Expression("identity", kind, kind, (Operand(0),))
        return step

    def map(self, name: str, kind: str, *args: Any, result: str | None = None) -> Ids:
        """Apply an elementwise function to ids, which are broadcast, and to literals."""
        arrays = np.broadcast_arrays(*(x for x in args if isinstance(x, np.ndarray | np.integer)))
        rows, places, samples = self._distinct(np.stack([x.ravel() for x in arrays], 1), name)
        for column in rows.T:
            if column.min() <= 0 < column.max():
                column[:] = self._as_cells(column, self.maker(column.max()).kind)
        step, columns = self._add(result or kind, rows, 1), map(Operand, range(len(arrays)))
        terms = (next(columns) if isinstance(x, np.ndarray | np.integer) else x for x in args)
        step.expression = Expression(name, kind, step.kind, tuple(terms))
        return (step.cells[places, 0] * (self._shared + 1) + samples).reshape(arrays[0].shape)

    def product(self, kind: str, x: Ids, weights: np.ndarray, bias: np.ndarray | None) -> Ids:
        """Multiply the last axis of `x` by `weights`, which are (made, taken)."""
        rows, places, samples = self._distinct(x.reshape(-1, x.shape[-1]), "a product")
        step = self._add(kind, self._as_cells(rows, kind), len(weights))
        joined = np.column_stack([np.zeros_like(weights[:, 0]) if bias is None else bias, weights])
        # A recurrent layer has the same weights at every level.
        step.weights = self._weights.setdefault((kind, joined.shape, joined.tobytes()), joined)
        ids = step.cells[places] * (self._shared + 1) + samples[:, None]
        return ids.reshape(*x.shape[:-1], -1)

    def _add(self, kind: str, operands: np.ndarray, width: int) -> Step:
        self._operands += operands.size
        if self._operands > _MOST_OPERANDS:
            raise UnsupportedError("one sample is too large")
        cells = self.count + np.arange(len(operands) * width).reshape(-1, width)
        self._starts.append(self.count)
        self.steps.append(Step(kind, operands, cells))
        self.count += cells.size
        return self.steps[-1]

    def _decode(self, ids: Ids) -> tuple[np.ndarray, np.ndarray]:
        cells, samples = np.divmod(ids, self._shared + 1)
        return np.where(ids > 0, cells, ids), np.where(ids > 0, samples, self._shared)

    def _distinct(self, rows: Ids, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the distinct rows of cells, which of them each row is, and each row's sample."""
        cells, samples = self._decode(rows)
        sample = samples.min(1)
        if ((samples != sample[:, None]) & (samples != self._shared)).any():
            raise UnsupportedError(f"{name} reads across samples")
        keys = np.ascontiguousarray(cells.astype(">i4")).view(f"V{4 * cells.shape[1]}").ravel()
        _, first, places = np.unique(keys, return_index=True, return_inverse=True)
        return cells[first], places, sample

    def _as_cells(self, cells: np.ndarray, kind: str) -> np.ndarray:
        """Put the constants among these in cells of their own."""
        cells, constant = cells.copy(), cells <= 0
        if constant.any():
            cells[constant] = self._decode(self.map("identity", kind, cells[constant]))[0]
        return cells
