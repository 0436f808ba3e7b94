"""Trying a transform or a Derived's function on dummy values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.functions import Frozen
from ftorch_dask._trials import dummy
from ftorch_dask._trials.compare import attempt, close

Arguments = Sequence[tuple[tuple[int, ...], np.dtype | None]]  # each one's core shape and dtype


def examples(arguments: Arguments, rows: int) -> Iterator[list[torch.Tensor]]:
    """Make arguments of ordinary values, and then of each physical size."""
    random = np.random.default_rng(rows)
    dtypes = [torch_dtype(dtype or np.dtype("f8")) for _, dtype in arguments]
    for span in (dummy.ORDINARY, *dummy.PHYSICAL):
        pairs = zip(arguments, dtypes, strict=True)
        yield [torch.tensor(dummy.draw(random, (rows, *x), span, t)).to(t) for (x, _), t in pairs]


def tried(
    function: Callable[..., Any], title: str, arguments: Arguments
) -> tuple[Frozen, tuple[int, ...]]:
    """Freeze a function, and give its result's core shape. It must depend on one sample alone."""
    with dummy.unobserved(), np.errstate(all="ignore"):
        shapes = {_shape(function, title, next(examples(arguments, rows))) for rows in (3, 7)}
        if len(shapes) > 1:
            raise ValueError(f"{title} gives a shape that depends on the number of samples.")
        trials = [*examples(arguments, 5), *_awkward(arguments)]
        results = [_independent(function, title, given) for given in trials]
    try:
        return Frozen.of(function, b"".join(results)), shapes.pop()
    except Exception as error:
        raise TypeError(f"{title} cannot be sent to workers: {error}") from error


def _awkward(arguments: Arguments) -> Iterator[list[torch.Tensor]]:
    """Make arguments whose middle sample is one that a function may treat apart."""
    for value in (torch.nan, 0.0):
        given = next(examples(arguments, 5))
        yield [
            x.index_fill(0, torch.tensor(2), value) if x.is_floating_point() else x for x in given
        ]


def _shape(function: Callable[..., Any], title: str, given: list[torch.Tensor]) -> tuple[int, ...]:
    shown = ", ".join(str(tuple(x.shape)) for x in given)
    try:
        y = function(*given)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"{title} raised {type(error).__name__}: {cause}. It was given float64 tensors of "
            f"{shown} with dummy values, which are (batch, *core dims). A variable with no core "
            "dims needs [:, None] to meet a profile."
        ) from error
    if not isinstance(y, torch.Tensor) or y.is_complex():
        raise TypeError(f"{title} must give one real tensor, not {y!r:.60}. Write it in torch.")
    if y.shape[:1] != given[0].shape[:1]:
        raise ValueError(
            f"{title} gave the shape {tuple(y.shape)} for {shown}, where it must give one row for "
            "each sample."
        )
    return tuple(y.shape[1:])


def _independent(function: Callable[..., Any], title: str, given: list[torch.Tensor]) -> bytes:
    """Give the function's result, if it depends on neither chance nor the other samples."""

    def run(tensors: list[torch.Tensor]) -> torch.Tensor | None:
        found = attempt(lambda xs: [function(*xs).double()], tensors, draws=False)
        return found[0] if found else None

    if (first := run(given)) is None:  # it refuses such values
        return b""
    if (again := run(given)) is None or not close(first, again, 0):
        raise ValueError(f"{title} gives other values each time. It may not draw, or keep state.")
    for row in (0, 2, 4):
        alone = run([x[[row] * len(x)] for x in given])
        if alone is not None and not close(first[row], alone[row], 1e-9):
            raise ValueError(
                f"{title} mixes the samples in a batch, so results would depend on the chunking. "
                "Axis 0 is the batch: give a mean, a maximum or a sum its dim=."
            )
    return first.detach().contiguous().numpy().tobytes()
