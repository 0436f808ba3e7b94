"""Calling a model, and reading what it returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ftorch_dask._formats.torchscript import interpreted
from ftorch_dask._program.dispatch import error_texts
from ftorch_dask._spec.signature import Signature

Keys = tuple[str, ...] | None


@contextmanager
def without_gradients() -> Iterator[None]:
    """Not inference_mode, even if the caller is in it: that fails on a scripted module that has
    once run with gradients, and makes tensors that can never be differentiated through."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def call(
    module: Callable[..., Any], tensors: Sequence[torch.Tensor], signature: Signature | None = None
) -> tuple[list[torch.Tensor], Keys]:
    """Call a module, and return its results as a list, with their names if they have any."""
    positional, named = signature.bound(tensors) if signature else (tensors, {})
    with interpreted(), error_texts():
        result = module(*positional, **named)
    names = tuple(result) if isinstance(result, Mapping) else None
    results = list(result.values()) if isinstance(result, Mapping) else _flat(result)
    if others := [type(each).__name__ for each in results if not isinstance(each, torch.Tensor)]:
        raise TypeError(
            f"The model returned {others[0]} where a tensor should be. It must return a "
            "tensor, or a tuple, list or flat dict of them."
        )
    return results, names


def _flat(result: Any) -> list[Any]:
    """Nested tuples, such as an LSTM's (output, (h, c)), in order."""
    return (
        [x for each in result for x in _flat(each)]
        if isinstance(result, tuple | list)
        else [result]
    )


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
