"""A stack of convolutions, a band of rows at a time.

Each layer keeps the last rows that it read for the next band, so no row is computed twice, and the
wide layers inside never exist for a whole tile. Tiles can then be larger, and have less halo.
"""

import torch
from torch import Tensor

from ftorch_dask._model.convolutions import Convolution, convolution, convolutions
from ftorch_dask._model.inspection import ACTIVATIONS
from ftorch_dask._model.internals import Graph, Op

_BAND_BYTES = 1 << 22  # in the widest layer
_FEWEST_ROWS = 16
_NARROWING = 4  # how much wider than its ends a stack must be, for its bands to save memory


def in_bands(graph: Graph) -> int:
    """Rewrite a model whose layers are all in one stack."""
    layers = convolutions(graph)
    stack = _stack(layers)
    weights = sum(each.numel() > max(each.shape, default=1) for each in graph.tensors())
    if not stack or weights > len(layers):
        return 0
    first, last = layers[0], layers[-1]
    widest = max(len(layer.weight) for layer in layers)
    if widest < _NARROWING * max(first.weight.shape[1] * first.groups, len(last.weight)):
        return 0
    cells, reach = _BAND_BYTES // (widest * first.weight.itemsize), sum(x.span for x in layers)
    result = graph.inline(first.op, _bands, first.op.args[0], cells, _FEWEST_ROWS, reach)
    _move(graph, stack, into=graph.ops("prim::PythonOp")[0])
    for op in reversed(stack):
        graph.replace(op, result)
    return len(layers)


def _stack(layers: list[Convolution]) -> list[Op]:
    """The operations from the first layer to the last, if each feeds only the next, row by row."""
    if len(layers) < 2 or any(x.stride[0] != 1 or x.padding[0] > x.span for x in layers):
        return []
    stack = [layers[0].op]
    while stack[-1] != layers[-1].op:
        # A norm checks its input's rank, which the whole stack's result shares.
        users = [user for user in stack[-1].users if user.kind != "aten::dim"]
        if len(users) != 1 or not users[0].beside(stack[0]):
            return []
        if not (convolution(users[0]) or _cell_by_cell(users[0])):
            return []
        stack.append(users[0])
    return stack if all(layer.op in stack for layer in layers) else []


def _cell_by_cell(op: Op) -> bool:
    # A norm that is in training mode is never tuned.
    return op.kind.rstrip("_") in ACTIVATIONS | {"aten::batch_norm"} and op.has_constants()


def _move(graph: Graph, stack: list[Op], into: Op) -> None:
    """Copy the stack to where `_layers` is called."""
    x, *state = into.args
    for op in stack:
        if layer := convolution(op):
            x = graph.inline(into, _continued, x, *state, layer.span, layer.padding[0])
            how = layer.stride, [0, layer.padding[1]], layer.dilation, layer.groups
            x = graph.emit(into, "aten::conv2d", x, layer.weight, layer.bias, *how)
        else:
            x = graph.emit(into, op.kind, x, *op.args[1:])
    graph.replace(into, x)


@torch.jit.ignore
def _layers(band: Tensor, kept: list[Tensor], first: bool, last: bool) -> Tensor:
    raise NotImplementedError("The stack takes the place of this call.")


def _bands(x: Tensor, cells: int, fewest_rows: int, reach: int) -> Tensor:
    rows = max(cells // x.size(3) // 2 * 2, fewest_rows)
    kept: list[Tensor] = []
    results: list[Tensor] = []
    start = 0
    while start < x.size(2):
        stop = start + rows + (0 if start else reach)
        results.append(_layers(x[:, :, start:stop], kept, start == 0, stop >= x.size(2)))
        start = stop
    return torch.cat(results, 2)


def _continued(
    band: Tensor, kept: list[Tensor], first: bool, last: bool, span: int, padding: int
) -> Tensor:
    """A band, after the rows that its layer kept. `kept` is a queue, with an entry for each."""
    if not first:
        band = torch.cat([kept.pop(0), band], 2)
    if padding > 0 and (first or last):
        band = torch.constant_pad_nd(band, [0, 0, padding if first else 0, padding if last else 0])
    kept.append(band.narrow(2, band.size(2) - span, span).clone())
    return band
