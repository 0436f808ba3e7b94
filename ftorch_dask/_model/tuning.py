"""Rewriting a model, and checking the result against the original."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ftorch_dask._model import rewrites
from ftorch_dask._model.calling import Keys, call, steadied
from ftorch_dask._model.inspection import Conduct
from ftorch_dask._model.internals import Graph

_TOLERANCE = {torch.float64: 1e-11, torch.float32: 5e-5}


def tune(graph: Graph, conduct: Conduct) -> tuple[Callable[..., Any], dict[str, int]]:
    """The rewritten model, and how many operations each rule changed, if any."""
    counts = {name: rule(graph) for name, rule in rewrites.rules(graph, conduct).items()}
    return graph.finish(), {name: count for name, count in counts.items() if count}


def disagreement(
    plain: Callable[..., Any],
    tuned: Callable[..., Any],
    probe: Sequence[torch.Tensor],
    keys: Keys,
    by_feature: bool,
) -> str | None:
    """How the two differ on `probe` and on spoiled copies of it, if they do."""
    for label, tensors in _variants(probe):
        expected = _attempt(plain, [x.clone() for x in tensors], keys)
        got = _attempt(tuned, [steadied(x.clone(), by_feature) for x in tensors], keys)
        if expected is None and tensors is probe:
            return "the model fails on made-up values, so tuning cannot be checked"
        if not _agree(expected, got):
            return f"the tuned model differed from the saved one on {label}"
    return None


def _variants(probe: Sequence[torch.Tensor]) -> Iterable[tuple[str, Sequence[torch.Tensor]]]:
    yield "ordinary values", probe
    yield "negative values", [1 - 2 * x if x.is_floating_point() else x for x in probe]
    yield "NaN", [_spoiled(x, torch.nan, torch.nan) for x in probe]
    yield "infinity", [_spoiled(x, torch.inf, -torch.inf) for x in probe]


def _spoiled(tensor: torch.Tensor, first: float, last: float) -> torch.Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)
    if copy.is_floating_point():
        copy.view(-1)[0], copy.view(-1)[-1] = first, last
    return copy


def _attempt(
    module: Callable[..., Any], tensors: Sequence[torch.Tensor], keys: Keys
) -> list[torch.Tensor] | None:
    try:
        return call(module, tensors, keys)[0]
    except Exception:  # a model may refuse NaN, and then its tuned twin must too
        return None


def _agree(expected: list[torch.Tensor] | None, got: list[torch.Tensor] | None) -> bool:
    if expected is None or got is None:
        return expected is got
    return len(expected) == len(got) and all(map(close, expected, got))


def close(expected: torch.Tensor, got: torch.Tensor, share: float | None = None) -> bool:
    """Equal to within a `share` of the largest finite value; by default, the dtype's rounding."""
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, got)
    share = _TOLERANCE.get(expected.dtype, 0) if share is None else share
    tolerance = share * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, expected, rtol=0, atol=tolerance, equal_nan=True)
