"""From a Graph to the fewest steps, with an address for every cell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ftorch_dask._models.backends.fused.graph import Expression, Graph, Operand, Step
from ftorch_dask._models.backends.fused.ir import BYTES

_MOST_OPERANDS = 12  # in one expression, which should stay in registers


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
            np.add.at(uses, step.operands[step.operands > 0], 1)
            steps.append(step)
    for step in reversed(steps):
        if step.expression:
            _merge(graph, step, uses)
            _finish_product(graph, step, uses)
    return [step for step in reversed(steps) if step.computes and uses[step.cells].any()]


def _rows(graph: Graph, cells: np.ndarray, uses: np.ndarray) -> tuple[Step, np.ndarray] | None:
    """Find the step that makes `cells` and their places in it, if nothing else reads them."""
    if cells[0] <= 0 or (uses[cells] != 1).any():
        return None
    maker = graph.maker(cells[0])
    places = np.searchsorted(maker.cells.ravel(), cells).clip(max=maker.cells.size - 1)
    return (maker, places) if (maker.cells.ravel()[places] == cells).all() else None


def _merge(graph: Graph, step: Step, uses: np.ndarray) -> None:
    """Put the expressions behind a step's operands in their places."""
    columns: list[np.ndarray] = []
    terms = []
    for number, cells in enumerate(step.operands.T):
        maker, places = _rows(graph, cells, uses) or (step, ())
        room = _MOST_OPERANDS - len(columns) - (step.operands.shape[1] - number - 1)
        if (
            len(places)
            and maker.expression
            and maker.weights is None
            and maker.operands.shape[1] <= room
        ):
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


def _finish_product(graph: Graph, step: Step, uses: np.ndarray) -> None:
    """Let a product apply a cheap activation itself, while its sums are still in registers."""
    assert step.expression
    if step.expression.name in ("relu", "leaky_relu") and step.expression.args[0] == Operand(0):
        maker, places = _rows(graph, step.operands[:, 0], uses) or (step, ())
        if maker.weights is not None and not maker.expression and maker.cells.size == len(places):
            maker.cells = step.cells[np.argsort(places)].reshape(maker.cells.shape)
            maker.expression, step.expression = step.expression, None


def allocate(graph: Graph, steps: Sequence[Step], fixed: np.ndarray, samples: int) -> int:
    """Fill in the addresses that `fixed` has as -1, and return the bytes that they span.

    A cell is `samples` numbers. Its memory goes to the next one as soon as it has been read.
    """
    last = np.zeros(graph.count, "i8")
    for number, step in enumerate(steps):
        last[step.cells] = number
        last[step.operands[step.operands > 0]] = number
    free = {kind: np.empty(0, "i8") for kind in ("float", "double")}
    dying: list[list[tuple[str, np.ndarray]]] = [[] for _ in steps]
    size = 0
    for number, step in enumerate(steps):
        cells, pitch = step.cells[fixed[step.cells] < 0], samples * BYTES[step.kind]
        new = max(0, len(cells) - len(free[step.kind]))
        stack = np.concatenate([size + pitch * np.arange(new), free[step.kind]])
        size += pitch * new
        free[step.kind], taken = np.split(stack, [len(stack) - len(cells)])
        fixed[cells] = np.sort(taken)
        for end in np.unique(last[cells]):
            dying[end].append((step.kind, fixed[cells[last[cells] == end]]))
        for kind, addresses in dying[number]:
            free[kind] = np.concatenate([free[kind], addresses])
    return size
