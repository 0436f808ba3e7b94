"""Many small, alike branches from one tensor, as one product for each layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ftorch_dask._model.calling import ALIGNMENT
from ftorch_dask._model.inspection import ACTIVATIONS, NEW_MEMORY, owner, tensor_writes
from ftorch_dask._model.internals import Graph, Op, Value

_FEWEST = 3
_WIDEST = 320  # features in a merged layer, past which it would spill out of the cache


def merge_branches(graph: Graph, by_rows: Container[torch.dtype]) -> int:
    """`by_rows` has the dtypes whose linear layers a later rule runs with features innermost."""
    count = 0
    while chains := _siblings(graph):
        _merge(graph, chains, chains[0][0].args[1].dtype in by_rows)
        count += len(chains)
    return count


def _siblings(graph: Graph) -> list[list[Op]]:
    groups: dict[Any, list[list[Op]]] = defaultdict(list)
    for op in graph.ops("aten::linear"):
        if _step(op):
            chain = _chain(op)
            groups[op.args[0].unique(), *map(_step, chain)].append(chain)
    fitting = (chains[: _WIDEST // len(chains[0][0].args[1])] for chains in groups.values())
    alike = (chains for chains in fitting if len(chains) >= _FEWEST)
    return next((chains for chains in alike if _can_run_early(graph, chains)), [])


def _step(op: Op) -> tuple[Any, ...] | None:
    """What an operation must share with its twins in other branches, if it can be merged."""
    if op.kind != "aten::linear" and op.kind.rstrip("_") not in ACTIVATIONS:
        return None
    if not op.has_constants():
        return None
    fixed = op.args[1:]
    if op.kind != "aten::linear":
        return (op.kind.rstrip("_"), *fixed)
    return (fixed[0].shape, fixed[0].dtype) if fixed[0].ndim == 2 else None


def _chain(first: Op) -> list[Op]:
    chain = [first]
    while len(users := chain[-1].users) == 1 and users[0].beside(first) and _step(users[0]):
        chain.append(users[0])
    return chain


def _can_run_early(graph: Graph, chains: list[list[Op]]) -> bool:
    """Whether every branch would read the same values if it ran where the first one does."""
    first, last = chains[0][0], chains[-1][0]
    source = owner(first.args[0])
    if not all(chain[0].beside(first) for chain in chains):
        return False
    ops = graph.ops()
    written = [owner(value) for value in tensor_writes(ops[ops.index(first) : ops.index(last)])]
    known = source.kind in NEW_MEMORY | ACTIVATIONS | {"prim::Param"}
    return all(known and each.kind in NEW_MEMORY and each != source for each in written)


def _merge(graph: Graph, chains: list[list[Op]], by_rows: bool) -> None:
    at = chains[0][0]
    x = at.args[0]
    hidden = _first_layers(graph, [chain[0] for chain in chains], by_rows)
    for twins in list(zip(*chains, strict=True))[1:]:
        if twins[0].kind == "aten::linear":
            hidden = graph.inline(at, _layer, hidden, *_stacked(list(twins)))
        else:
            hidden = graph.emit(at, f"{twins[0].kind.rstrip('_')}_", hidden, *twins[0].args[1:])
    hidden = graph.inline(at, _by_branch, hidden, x)
    results = [graph.emit(at, "aten::select", hidden, 0, number) for number in range(len(chains))]
    for chain, result in zip(chains, results, strict=True):
        for op in reversed(chain):
            graph.replace(op, result)


def _first_layers(graph: Graph, layers: list[Op], by_rows: bool) -> Value:
    """Their results, as (branch, features, sample)."""
    at, (weights, biases) = layers[0], _stacked(layers)
    # MKL runs the next layers, and rounds a row by where it starts.
    if by_rows and not biases.nbytes % ALIGNMENT:
        rows = graph.emit(at, "aten::linear", at.args[0], weights.flatten(0, 1), biases.flatten())
        return graph.inline(at, _turned, rows, *weights.shape[:2])
    return graph.inline(at, _fan_out, at.args[0], weights, biases)


def _stacked(layers: list[Op]) -> tuple[Tensor, Tensor]:
    weights = [op.args[1] for op in layers]
    biases = [
        w.new_zeros(len(w)) if op.args[2] is None else op.args[2]
        for op, w in zip(layers, weights, strict=True)
    ]
    return torch.stack(weights), torch.stack(biases)[..., None]


def _turned(rows: Tensor, branches: int, features: int) -> Tensor:
    return rows.reshape(-1, branches, features).permute(1, 2, 0)


def _fan_out(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """(..., features) to (branch, features, sample)."""
    by_feature = x.reshape(-1, x.size(-1)).t().contiguous()
    product = torch.mm(weights.flatten(0, 1), by_feature).add_(biases.flatten(0, 1))
    return product.view(weights.size(0), weights.size(1), -1)


def _layer(hidden: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    return torch.baddbmm(biases, weights, hidden)


def _by_branch(hidden: Tensor, x: Tensor) -> Tensor:
    """(branch, features, sample) to (branch, ..., features)."""
    shape = [hidden.size(0)] + list(x.size()[:-1]) + [hidden.size(1)]  # noqa: RUF005
    return hidden.transpose(1, 2).contiguous().view(shape)
