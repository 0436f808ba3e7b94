"""Comparing runs of a model or a function: with another, with itself, and in another batch."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ftorch_dask._models.dispatch import Interceptor, Jitter, Redraw
from ftorch_dask._models.recorder import Function


def differing(expected: Tensor, got: Tensor, rtol: float, atol: Tensor | float = 0) -> Tensor:
    """Mark the elements that differ by more than these tolerances. Integers must be equal.

    NaN counts as equal to infinity, since torch's own kernels disagree on which to give.
    """
    if not (expected.is_floating_point() or expected.is_complex()):
        return expected != got
    near = (got - expected).abs() <= rtol * _magnitude(expected) + atol
    neither_finite = ~(expected.isfinite() | got.isfinite()) & (expected != -got)
    return ~(near | neither_finite)


def close(
    expected: Tensor,
    got: Tensor,
    share: float,
    over: Sequence[int] | None = None,
    jittered: Sequence[Tensor] = (),
) -> bool:
    """Whether two results differ by at most a `share` of the largest value `over` these axes.

    `jittered` results show how far rounding moves the expected one, and widen the tolerance.
    """
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return False
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(expected, got)

    def largest(x: Tensor) -> Tensor:
        return _magnitude(x).amax(list(over or ()), keepdim=True)

    tolerance = share * largest(expected) + sum(4 * largest(each - expected) for each in jittered)
    tolerance += 1e6 * torch.finfo(torch.float32).tiny  # where kernels underflow differently
    return not differing(expected, got, 0, tolerance).any()


def attempt(function: Function, tensors: Sequence[Tensor], draws: bool) -> Sequence[Tensor] | None:
    """Run `function` on copies, or give None if it raises.

    If it `draws` random numbers from torch, every attempt gets the same ones.
    """
    try:
        with Interceptor() if draws else contextlib.nullcontext():
            return function([x.clone() for x in tensors])
    except Exception:  # a model may refuse dummy values
        return None


def agree(
    reference: Function,
    other: Function,
    tensors: Sequence[Tensor],
    *,
    draws: bool,
    share: float,
    over: Sequence[int] | None = None,
) -> bool:
    """Whether both raise on `tensors`, or give results that differ by rounding alone.

    A model can magnify rounding without limit. So if the results are not `close`, its effect is
    measured, by running `reference` with a small error added to every operation.
    """
    expected, got = attempt(reference, tensors, draws), attempt(other, tensors, draws)
    if expected is None or got is None or len(expected) != len(got):
        return expected is got
    if all(close(a, b, share, over) for a, b in zip(expected, got, strict=True)):
        return True
    results = zip(expected, got, *_jittered(reference, tensors, seeds=1), strict=True)
    return all(close(a, b, share, over, others) for a, b, *others in results)


def _jittered(function: Function, tensors: Sequence[Tensor], seeds: int) -> list[Sequence[Tensor]]:
    """Give the results of runs in which every operation rounds badly, down and then up."""
    found = []
    for seed, sign in itertools.product(range(seeds), (-1, 1)):
        with contextlib.suppress(Exception), Jitter(sign, seed):
            found.append(function([x.clone() for x in tensors]))
    return found


def repeats_itself(function: Function, tensors: Sequence[Tensor], *, draws: bool = False) -> bool:
    """Whether two runs on the same tensors give the same results."""
    first, second = (attempt(function, tensors, draws) or () for _ in range(2))
    return len(first) == len(second) and all(map(close, first, second, [0] * len(first)))


def mixes_samples(
    function: Function,
    tensors: Sequence[Tensor],
    rows: Collection[int],
    *,
    draws: bool,
    share: float,
) -> bool:
    """Whether the result for one of these `rows` depends on the other rows of the batch.

    Each is run again in a batch of copies of itself, which any model accepts. A change counts if it
    is over a `share` of that feature's spread in the batch, and more than rounding can explain.

    A trigger, ``y[on] = net(x[on])``, gives its network another number of rows in that batch. The
    network's sums then round differently, and any draws fall on other rows.
    """
    if (count := len(tensors[0])) < 2 or not (together := attempt(function, tensors, draws)):
        return False
    jittered = functools.cache(lambda: _jittered(function, tensors, seeds=4))
    for row in rows:
        alone = attempt(function, [x[[row] * count] for x in tensors], draws) or ()
        for i, (before, after) in enumerate(zip(together, alone, strict=False)):
            rounding, spread = 0.0, torch.zeros(())
            if before.is_floating_point():
                finite, rounding = before.nan_to_num(0, 0, 0), 32 * torch.finfo(before.dtype).eps
                spread = finite.amax(0) - finite.amin(0)
            if not differing(before[row], after[row], rounding, share * spread).any():
                continue
            if draws and attempt(steady := functools.partial(_steady, function), tensors, False):
                return mixes_samples(steady, tensors, rows, draws=False, share=share)
            moved = [each[i][row] - before[row] for each in jittered() if rounding]
            noise = _magnitude(torch.stack(moved)).amax(0) if moved else 0
            if differing(before[row], after[row], rounding, share * spread + noise).any():
                # A result that changes from run to run, as with NumPy's draws, proves nothing.
                return repeats_itself(function, tensors, draws=draws)
    return False


def _steady(function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run `function` with one number for all its draws. It is small, so that dropout keeps all."""
    with _Steady(lambda shape, normal: torch.full(tuple(shape), 1 / 16)):
        return function(tensors)


class _Steady(Redraw):
    """Gives a gamma or Poisson draw its mean. One row's parameters shift the next row's numbers."""

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        if operator.overloadpacket.__name__ in ("_standard_gamma", "poisson", "_sample_dirichlet"):
            return args["self"].clone()
        return super().run(operator, args)


def _magnitude(x: Tensor) -> Tensor:
    return x.abs().nan_to_num(0, 0, 0)
