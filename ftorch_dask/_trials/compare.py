"""Whether two runs agree: the one comparison behind tuning, compiling, exporting and `check`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ftorch_dask._program.dispatch import Interceptor, Jitter
from ftorch_dask._program.recorder import Function


def attempt(function: Function, tensors: Sequence[Tensor], draws: bool) -> Sequence[Tensor] | None:
    """Run `function` on copies, or give None if it raises. One that `draws` repeats exactly."""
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

    Rounding is a `share` of the largest value, `over` these axes or all. A model can magnify it
    without limit, so past that it is measured, by running `reference` with every operation shaken.
    """
    expected, got = attempt(reference, tensors, draws), attempt(other, tensors, draws)
    if expected is None or got is None or len(expected) != len(got):
        return expected is got
    if all(close(a, b, share, over) for a, b in zip(expected, got, strict=True)):
        return True
    shaken = []
    for jitter in map(Jitter, (-1, 1)):
        with contextlib.suppress(Exception), jitter:
            shaken.append(reference([x.clone() for x in tensors]))
    results = zip(expected, got, *shaken, strict=True)
    return all(close(a, b, share, over, others) for a, b, *others in results)


def close(
    expected: Tensor,
    got: Tensor,
    share: float,
    over: Sequence[int] | None = None,
    shaken: Sequence[Tensor] = (),
) -> bool:
    """Whether two results are within a `share` of the largest value, or a few times the shaking.

    They must be finite in the same places. Torch's own kernels differ on NaN against infinity.
    """
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return False
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(expected, got)

    def largest(x: Tensor) -> Tensor:
        return x.abs().nan_to_num(0, 0, 0).amax(list(over or ()), keepdim=True)

    tolerance = share * largest(expected) + sum(4 * largest(each - expected) for each in shaken)
    tolerance += 1e6 * torch.finfo(torch.float32).tiny  # where kernels underflow differently
    neither = ~(expected.isfinite() | got.isfinite()) & (expected != -got)
    return bool((((got - expected).abs() <= tolerance) | neither).all())
