"""Finding a graph's ordinary two-dimensional convolutions."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ftorch_dask._model.internals import Graph, Op


@dataclass(frozen=True)
class Convolution:
    """A float32 convolution with constant weights. Each list is for rows, then columns."""

    op: Op
    weight: torch.Tensor
    bias: torch.Tensor | None
    padding: list[int]
    stride: list[int]
    dilation: list[int]
    groups: int

    @property
    def span(self) -> int:
        """How many more rows it reads than it makes, padding included."""
        return self.dilation[0] * (self.weight.shape[2] - 1)


def convolutions(graph: Graph) -> list[Convolution]:
    return [each for each in map(convolution, graph.ops()) if each]


def convolution(op: Op) -> Convolution | None:
    if op.kind not in ("aten::conv2d", "aten::_convolution") or not op.has_constants():
        return None
    _, weight, bias, stride, padding, dilation, *rest = op.args
    transposed, groups = (rest[0], rest[2]) if len(rest) > 1 else (False, rest[0])
    if transposed or weight.ndim != 4 or weight.dtype != torch.float32:
        return None
    if isinstance(padding, str):
        pairs = zip(_both(dilation), weight.shape[2:], strict=True)
        spans = [step * (n - 1) for step, n in pairs]
        if padding == "same" and any(span % 2 for span in spans):
            return None
        padding = [span // 2 * (padding == "same") for span in spans]
    return Convolution(op, weight, bias, _both(padding), _both(stride), _both(dilation), groups)


def _both(values: list[int]) -> list[int]:
    return [values[0], values[-1]]
