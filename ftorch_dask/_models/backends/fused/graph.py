"""The steps that one sample goes through: building them, and merging them.

A cell holds one number for each sample. A tensor is an array of ids, one for each element: an id of
0 or less is a constant, and any other names a cell and a sample. Views and joins only rearrange
ids, so they cost nothing at run time, and an operation that mixes samples shows at once.
"""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ftorch_dask._models.backends import UnsupportedError

Ids = np.ndarray
_MOST_OPERANDS = 1 << 24  # in all steps, each of which is an address to be read for every tile
_MOST_MERGED = 12  # operands in one expression, which should stay in registers
_PASSING_FLOPS = 128  # what it costs to write a value to memory, and to read it again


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
    """Computes each row of `cells` from that row of `operands`, where 0 or less is a constant.

    A product has `weights`, with the bias as their first column, and may end in an `expression`. A
    lookup has them too: it `picks` the one that its operand names. Weights that are integers are
    cells, and so differ between samples. A step with no weights or expression is an input.
    """

    kind: str
    operands: np.ndarray
    cells: np.ndarray
    expression: Expression | None = None
    weights: np.ndarray | None = None
    picks: bool = False

    @property
    def reads(self) -> np.ndarray:
        """The cells that it reads."""
        cells = self.operands[self.operands > 0]
        if self.weights is None or self.weights.dtype.kind == "f":
            return cells
        return np.append(cells, self.weights)

    @property
    def computes(self) -> bool:
        return self.expression is not None or self.weights is not None

    @property
    def flops(self) -> int:
        products = 0 if self.weights is None else 2 * self.operands.size * self.cells.shape[1]
        return 32 * self.cells.size + products


class Graph:
    def __init__(self, samples: int) -> None:
        self.steps: list[Step] = []
        self.count, self.constants = 1, [0.0]
        self._shared = samples  # the sample number in an id that is the same for all samples
        self._starts: list[int] = []
        self._numbers = {0: 0}  # of the constants, by their bits
        self._weights: dict[Any, np.ndarray] = {}
        self._maps: dict[tuple[str, bytes], Step] = {}
        self._operands = 0

    def constant(self, values: Any) -> Ids:
        bits, places = np.unique(np.asarray(values, "f8").view("i8"), return_inverse=True)
        for each, value in zip(bits.tolist(), bits.view("f8").tolist(), strict=True):
            if self._numbers.setdefault(each, len(self.constants)) == len(self.constants):
                self.constants.append(value)
        return -np.array([self._numbers[each] for each in bits.tolist()], "i8")[places]

    def maker(self, cell: int) -> Step:
        """Find the step that computes a cell."""
        return self.steps[bisect.bisect(self._starts, cell) - 1]

    def follow_products(self, ids: Ids) -> bool:
        """Whether each of these is a constant, or is computed from the result of a product."""
        found = np.zeros(self.count, bool)
        for step in self.steps:
            product = step.weights is not None and not step.picks
            found[step.cells] = product or found[step.operands.clip(0)].any(1)[:, None]
        return bool(found[self._decode(ids[ids > 0])[0]].all())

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

    def in_every_sample(self, ids: Ids) -> Ids:
        """Give the distinct cells among `ids`, in a row for each sample."""
        cells = self._as_cells(np.unique(self._decode(ids)[0]), "float")
        return cells * (self._shared + 1) + np.arange(self._shared)[:, None]

    def map(self, name: str, kind: str, *args: Any, result: str | None = None) -> Ids:
        """Apply an elementwise function to ids, which are broadcast, and to literals."""
        arrays = np.broadcast_arrays(*(x for x in args if isinstance(x, np.ndarray | np.integer)))
        rows, places, samples = self._distinct(np.stack([x.ravel() for x in arrays], 1), name)
        for column in rows.T:
            if column.min() <= 0 < column.max():
                column[:] = self._as_cells(column, self.maker(column.max()).kind)
        columns = map(Operand, range(len(arrays)))
        terms = (next(columns) if isinstance(x, np.ndarray | np.integer) else x for x in args)
        expression = Expression(name, kind, result or kind, tuple(terms))
        # A model may work out one mask twice, as in y[x > 0] = net(x[x > 0]).
        if not (step := self._maps.get(key := (repr(expression), rows.tobytes()))):
            step = self._maps[key] = self._add(result or kind, rows, 1)
            step.expression = expression
        return (step.cells[places, 0] * (self._shared + 1) + samples).reshape(arrays[0].shape)

    def product(self, kind: str, x: Ids, weights: np.ndarray, bias: np.ndarray | None) -> Ids:
        """Multiply the last axis of `x` by constant `weights`, which are (outputs, inputs)."""
        joined = np.empty((len(weights), 1 + weights.shape[1]), weights.dtype)
        joined[:, 0], joined[:, 1:] = 0 if bias is None else bias, weights
        # A recurrent layer has the same weights at every level.
        key = kind, joined.shape, hashlib.sha256(joined.data).digest()
        return self._weighted(kind, x, self._weights.setdefault(key, joined), self._shared, False)

    def contract(self, kind: str, x: Ids, y: Ids, picks: bool = False) -> Ids:
        """Multiply data by data: each matrix of `x` by the transpose of that matrix of `y`.

        If it `picks`, `x` has a column of indices, each of which names one of the row in `y`.
        """
        y = y if picks else np.pad(y, [(0, 0), (0, 0), (1, 0)])  # a bias of 0
        matrices, places, samples = self._distinct(y.reshape(len(y), -1), "a product")
        result = np.empty((*x.shape[:2], y.shape[1]), "i8")
        for number, cells in enumerate(self._as_cells(matrices, kind)):
            own, weights = places == number, cells.reshape(y.shape[1:])
            result[own] = self._weighted(kind, x[own], weights, samples[own, None], picks)
        return result

    def look_up(self, kind: str, indices: Ids, choices: np.ndarray) -> Ids:
        """Give the constants that `indices` name."""
        return self._weighted(kind, indices[..., None], choices[None], self._shared, True)[..., 0]

    def _weighted(self, kind: str, x: Ids, weights: np.ndarray, owners: Any, picks: bool) -> Ids:
        """Add a step with `weights`, which belong to the samples `owners`, for each row of `x`."""
        rows, places, samples = self._distinct(x.reshape(-1, x.shape[-1]), "a product")
        owners = np.broadcast_to(owners, x.shape[:-1]).ravel()
        samples = self._sample(np.column_stack([samples, owners]), "a product")
        step = self._add(kind, self._as_cells(rows, "double" if picks else kind), len(weights))
        step.weights, step.picks = weights, picks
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
        # Sorting one hash for each row is many times faster than sorting the rows.
        hashes = cells @ np.random.default_rng(0).integers(1 << 63, size=cells.shape[1])
        _, first, places = np.unique(hashes, return_index=True, return_inverse=True)
        if (cells[first][places] != cells).any():
            first = places = np.arange(len(cells))
        order = np.lexsort(cells[first].T[2::-1])  # so that a step goes through memory in order
        return cells[first[order]], np.argsort(order)[places], self._sample(samples, name)

    def _sample(self, samples: np.ndarray, name: str) -> np.ndarray:
        """Give the one sample that each row belongs to."""
        sample = samples.min(1)
        if ((samples != sample[:, None]) & (samples != self._shared)).any():
            raise UnsupportedError(f"{name} reads across samples")
        return sample

    def _as_cells(self, cells: np.ndarray, kind: str) -> np.ndarray:
        """Put the constants among these in cells of their own."""
        cells, constant = cells.copy(), cells <= 0
        if constant.any():
            cells[constant] = self._decode(self.map("identity", kind, cells[constant]))[0]
        return cells


def simplify(graph: Graph, outputs: Sequence[Step]) -> list[Step]:
    """Drop what no output needs, and merge each step into the only one that reads it."""
    uses = np.zeros(graph.count, "i8")
    for step in outputs:
        uses[step.cells] = -1  # read from outside, and so by no step
    steps = []
    for step in reversed(graph.steps):
        needed = uses[step.cells].any(1)
        if step.computes and needed.any():
            step.operands, step.cells = step.operands[needed], step.cells[needed]
            np.add.at(uses, step.reads, 1)
            steps.append(step)
    for step in reversed(steps):
        if step.expression:
            _merge(graph, step, uses)
            _merge_activation(graph, step, uses)
    return [step for step in reversed(steps) if step.computes and uses[step.cells].any()]


def split(
    graph: Graph, steps: Sequence[Step], draws: Sequence[Step], outputs: Sequence[Step]
) -> list[tuple[list[Step], list[Step]]] | None:
    """Part the steps that depend on no draw from the rest, unless they are too few to pay for it.

    Each part comes with its ends: outputs for the first, which are inputs for the second.
    """
    late, before, after = np.zeros(graph.count, bool), list[Step](), list[Step]()
    for step in (*draws, *steps):
        if step in (*draws, *outputs) or late[step.reads].any():
            late[step.cells] = True
        (after if late[step.cells.flat[0]] else before).extend([step] * step.computes)
    read = np.unique(np.concatenate([step.reads for step in after]))
    passed = [cell for cell in read.tolist() if not late[cell]]
    if not passed or sum(step.flops for step in before) < _PASSING_FLOPS * len(passed):
        return None
    # The cells in one column of a step must be of one kind, and all inputs or none.
    groups, made = defaultdict(list), np.concatenate([step.cells.ravel() for step in before])
    for cell, computed in zip(passed, np.isin(passed, made), strict=True):
        groups[graph.maker(cell).kind, computed].append(cell)
    writes, reads = [], []
    for (kind, _), cells in groups.items():
        column, same = np.array(cells)[:, None], Expression("identity", kind, kind, (Operand(0),))
        writes.append(graph._add(kind, column, 1))
        writes[-1].expression = same
        reads.append(graph._add(kind, column[:, :0], 1))
        after.insert(0, Step(kind, reads[-1].cells, column, same))
    return [([*before, *writes], writes), (after, reads)]


def _source(graph: Graph, cells: np.ndarray, uses: np.ndarray) -> tuple[Step, np.ndarray] | None:
    """Find the step that makes `cells` and their places in it, if nothing else reads them."""
    if cells[0] <= 0 or (uses[cells] != 1).any():
        return None
    maker = graph.maker(cells[0])
    places = np.searchsorted(maker.cells.ravel(), cells).clip(max=maker.cells.size - 1)
    return (maker, places) if (maker.cells.ravel()[places] == cells).all() else None


def _merge(graph: Graph, step: Step, uses: np.ndarray) -> None:
    """Replace each operand by the expression that computes it, if nothing else reads it."""
    columns: list[np.ndarray] = []
    terms = []
    for number, cells in enumerate(step.operands.T):
        maker, places = _source(graph, cells, uses) or (step, ())
        room = _MOST_MERGED - len(columns) - (step.operands.shape[1] - number - 1)
        elementwise = maker.expression and maker.weights is None
        if len(places) and elementwise and maker.operands.shape[1] <= room:
            fresh = [Operand(len(columns) + i) for i in range(maker.operands.shape[1])]
            terms.append(_substituted(maker.expression, fresh))
            columns += list(maker.operands[places].T)
            uses[cells] = 0
        else:
            terms.append(Operand(len(columns)))
            columns.append(cells)
    step.expression, step.operands = _substituted(step.expression, terms), np.stack(columns, 1)


def _substituted(term: Any, operands: Sequence[Any]) -> Any:
    if isinstance(term, Expression):
        return term._replace(args=tuple(_substituted(each, operands) for each in term.args))
    return operands[term.column] if isinstance(term, Operand) else term


def _merge_activation(graph: Graph, step: Step, uses: np.ndarray) -> None:
    """Let a product apply a cheap activation itself, while its sums are still in registers."""
    assert step.expression
    if step.expression.name in ("relu", "leaky_relu") and step.expression.args[0] == Operand(0):
        maker, places = _source(graph, step.operands[:, 0], uses) or (step, ())
        bare = maker.weights is not None and not (maker.expression or maker.picks)
        if bare and maker.cells.size == len(places):
            maker.cells = step.cells[np.argsort(places)].reshape(maker.cells.shape)
            maker.expression, step.expression = step.expression, None
