"""Calling a model, and reading what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Keys = tuple[str, ...] | None


def call(
    module: Callable[..., Any], tensors: Sequence[torch.Tensor], keys: Keys = None
) -> tuple[list[torch.Tensor], Keys]:
    """A module's results as a list, with their names if they have any."""
    # TorchScript's profiling executor is slow to start, and changes kernels after a few calls.
    with torch.jit.optimized_execution(False):
        result = module(**dict(zip(keys, tensors, strict=True))) if keys else module(*tensors)
    names = tuple(result) if isinstance(result, Mapping) else None
    results = list(result.values()) if isinstance(result, Mapping) else result
    results = list(results) if isinstance(results, tuple | list) else [results]
    if others := [type(each).__name__ for each in results if not isinstance(each, torch.Tensor)]:
        raise TypeError(
            f"The model returned a {others[0]} where a tensor should be. It must return a "
            "tensor, or a flat tuple, list or dict of them."
        )
    return results, names


def deliver(
    model: str,
    results: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor] | None,
    requires_grad: bool,
) -> tuple[torch.Tensor, ...]:
    """Hand results to a caller: with their graph, in the caller's `outputs`, or as copies."""
    if outputs is not None:
        _check_outputs(model, results, outputs)
    if requires_grad:
        return tuple(results)
    # A result may be a view of the weights, or of an input that is also an output.
    copies = tuple(result.detach().clone() for result in results)
    if outputs is None:
        return copies
    for output, result in zip(outputs, copies, strict=True):
        output.detach().copy_(result)
    return tuple(outputs)


def _check_outputs(
    model: str, results: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> None:
    if len(results) != len(outputs):
        raise ValueError(
            f"{model} returns {len(results)} tensors, but {len(outputs)} outputs were given."
        )
    for number, (result, output) in enumerate(zip(results, outputs, strict=True)):
        if result.shape != output.shape or not torch.can_cast(result.dtype, output.dtype):
            raise ValueError(
                f"Result {number} of {model} has shape {tuple(result.shape)} and {result.dtype}, "
                f"which does not fit an output of shape {tuple(output.shape)} and {output.dtype}."
            )
