"""Rules that make a frozen graph faster on the CPU without changing what it computes.

Each depends on the graph and the processor alone, never on a timing, so that one machine always
runs the same kernels. Each returns how many operations it changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ftorch_dask._model.internals import Graph, Op, is_value, producer

_ACTIVATIONS = tuple(
    f"aten::{name}"
    for name in """
    relu leaky_relu elu selu celu gelu silu mish tanh sigmoid hardtanh
    """.split()
)
_NEW_MEMORY = (
    *("aten::linear", "aten::conv1d", "aten::conv2d", "aten::conv3d", "aten::_convolution"),
    *("aten::batch_norm", "aten::layer_norm", "aten::matmul", "aten::addmm"),
)


def _fixed_weights(op: Op, dtype: torch.dtype) -> bool:
    _, weight, bias, *_ = op.args
    return isinstance(weight, torch.Tensor) and weight.dtype == dtype and not is_value(bias)


def activations_in_place(graph: Graph) -> int:
    """Overwrite a layer's result where the activation is all that reads it."""
    count = 0
    for op in graph.ops(*_ACTIVATIONS):
        source = producer(op.args[0]) if is_value(op.args[0]) else None
        if source and source.kind in _NEW_MEMORY and len(source.users) == 1 and op.beside(source):
            graph.replace(op, graph.emit(op, f"{op.kind}_", *op.args))
            count += 1
    return count


def onednn_linear(graph: Graph) -> int:
    """Run float32 layers in oneDNN, with weights packed once."""
    layers = [op for op in graph.ops("aten::linear") if _fixed_weights(op, torch.float32)]
    layers = [op for op in layers if _suits_onednn(op.args[1])]
    for op in layers:
        graph.replace(op, graph.onednn_linear(op, *op.args))
    return len(layers)


def _suits_onednn(weight: torch.Tensor) -> bool:
    return weight.ndim == 2 and weight.numel() >= 4096


def channels_last(graph: Graph) -> int:
    """Run float32 convolutions in oneDNN, channels last, with weights packed once."""
    count = 0
    for op in graph.ops("aten::conv2d", "aten::_convolution"):
        if _fixed_weights(op, torch.float32) and (how := _convolution(op)):
            x, weight, bias, *_ = op.args
            x = graph.emit(op, "aten::contiguous", x, torch.channels_last)
            weight = weight.contiguous(memory_format=torch.channels_last)
            graph.replace(op, graph.onednn_conv(op, x, weight, bias, *how))
            count += 1
    return count


def _convolution(op: Op) -> tuple[Any, ...] | None:
    """Padding, stride, dilation and groups, if this is an ordinary 2-D convolution."""
    _, weight, _, stride, padding, dilation, *rest = op.args
    transposed, groups = (rest[0], rest[2]) if len(rest) > 1 else (False, rest[0])
    if weight.ndim != 4 or transposed or any(map(is_value, op.args[3:])):
        return None
    if isinstance(padding, str):
        spans = [step * (n - 1) for step, n in zip(dilation, weight.shape[2:], strict=True)]
        if padding == "same" and any(span % 2 for span in spans):
            return None
        padding = [span // 2 * (padding == "same") for span in spans]
    return padding, stride, dilation, groups


def rules() -> dict[str, Callable[[Graph], int]]:
    """The rules for this processor, in the order that they apply."""
    chosen: dict[str, Callable[[Graph], int]] = {"activations in place": activations_in_place}
    if torch.backends.mkldnn.is_available():
        chosen |= {
            "oneDNN linear layers": onednn_linear,
            "channels-last convolutions": channels_last,
        }
    return chosen
