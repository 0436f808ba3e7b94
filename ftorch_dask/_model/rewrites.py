"""Rules that make a frozen graph faster on the CPU without changing what it computes.

Each depends on the graph and the processor alone, never on a timing, so that one machine always
runs the same kernels. Each returns how many operations it changed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ftorch_dask._model import openblas, processor
from ftorch_dask._model.bands import in_bands
from ftorch_dask._model.branches import merge_branches
from ftorch_dask._model.calling import ALIGNMENT
from ftorch_dask._model.convolutions import convolutions
from ftorch_dask._model.inspection import ACTIVATIONS, NEW_MEMORY, Conduct
from ftorch_dask._model.internals import Graph, Op, is_value, producer
from ftorch_dask._model.winograd import fewer_products

EITHER_LAYOUT = "linear layers in the data's layout"
IN_BANDS = "convolutions in bands"


def rules(graph: Graph, conduct: Conduct) -> dict[str, Callable[[Graph], int]]:
    """The rules for this processor and model, in the order that they apply."""
    onednn = torch.backends.mkldnn.is_available()
    any_layout = onednn and not conduct.sees_layout
    # With AVX-512, oneDNN beats MKL on rows. MKL uses AVX-512 only on Intel's processors, and there
    # it wins on a batch that would first have to be turned into rows.
    packed = onednn and processor.has_avx512()
    worth_turning = conduct.needs_contiguous or not processor.made_by(processor.INTEL)
    instead_of_mkl = {
        torch.float32: packed and worth_turning,
        torch.float64: openblas.pays(graph),
    }
    by_rows = [dtype for dtype, replaced in instead_of_mkl.items() if replaced]
    table: list[tuple[str, Callable[[Graph], int], bool]] = [
        ("activations in place", activations_in_place, True),
        ("branches merged", partial(merge_branches, by_rows=by_rows), True),
        (IN_BANDS, in_bands, any_layout),
        ("oneDNN linear layers", onednn_linear, torch.float32 in by_rows),
        ("OpenBLAS linear layers", openblas.in_blocks, torch.float64 in by_rows),
        ("linear layers on aligned rows", _blas_rule(_by_rows), conduct.needs_contiguous),
        (EITHER_LAYOUT, _blas_rule(_in_either_layout, packed), not conduct.needs_contiguous),
        ("oneDNN for rows", onednn_linear, packed),
        ("Winograd convolutions", fewer_products, any_layout),
        ("channels-last convolutions", channels_last, any_layout),
    ]
    return {name: rule for name, rule, applies in table if applies}


def activations_in_place(graph: Graph) -> int:
    """Overwrite a layer's result where the activation is all that reads it."""
    count = 0
    for op in graph.ops(*ACTIVATIONS):
        source = producer(op.args[0]) if is_value(op.args[0]) else None
        if source and source.kind in NEW_MEMORY and len(source.users) == 1 and op.beside(source):
            graph.replace(op, graph.emit(op, f"{op.kind}_", *op.args))
            count += 1
    return count


def _linear_layers(graph: Graph) -> list[Op]:
    """Those whose weights are a constant matrix."""
    return [op for op in graph.ops("aten::linear") if op.has_constants() and op.args[1].ndim == 2]


def onednn_linear(graph: Graph) -> int:
    """Run float32 layers in oneDNN, with weights packed once."""
    layers = [op for op in _linear_layers(graph) if op.args[1].dtype == torch.float32]
    for op in layers:
        graph.replace(op, graph.onednn_linear(op, *op.args))
    return len(layers)


def _views_as_reshapes(graph: Graph) -> None:
    for op in graph.ops("aten::view"):
        if not isinstance(op.args[1], int):  # which would be a dtype
            graph.replace(op, graph.emit(op, "aten::reshape", *op.args))


def _blas_rule(product: Callable[..., Tensor], packed: bool = False) -> Callable[[Graph], int]:
    """A rule that puts `product` in the place of each linear layer.

    If oneDNN will take float32 rows with `packed` weights, they need no padding.
    """

    def rule(graph: Graph) -> int:
        layers = _linear_layers(graph)
        for op in layers:
            x, weight, bias = op.args
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            in_mkl = not (packed and weight.dtype == torch.float32)
            extra = -weight.shape[1] % (ALIGNMENT // weight.itemsize) if in_mkl else 0
            wide = torch.nn.functional.pad(weight, [0, extra]) if extra else weight
            graph.replace(op, graph.inline(op, product, x, weight, wide, bias, extra))
        return len(layers)

    return rule


def _by_rows(x: Tensor, weight: Tensor, wide: Tensor, bias: Tensor, extra: int) -> Tensor:
    """MKL rounds a row by where it starts, so each is padded with zeros to start alike."""
    return torch.nn.functional.linear(
        torch.nn.functional.pad(x, [0, extra]) if extra > 0 else x, wide, bias
    )


def _in_either_layout(x: Tensor, weight: Tensor, wide: Tensor, bias: Tensor, extra: int) -> Tensor:
    """A batch that has its samples innermost, as most model output does, stays that way.

    In float64 that way is faster by more than it costs to turn the batch. The bias is added
    afterwards, which is faster than the copy of it that ``addmm`` starts from.
    """
    if x.dim() == 2 and (weight.element_size() == 8 or (x.stride(0) == 1 and x.stride(1) != 1)):
        return torch.mm(weight, x.t().contiguous()).t().add_(bias)
    return _by_rows(x, weight, wide, bias, extra)


def channels_last(graph: Graph) -> int:
    """Run float32 convolutions in oneDNN, channels last, with weights packed once."""
    layers = convolutions(graph)
    for layer in layers:
        op, how = layer.op, (layer.padding, layer.stride, layer.dilation, layer.groups)
        x = graph.emit(op, "aten::contiguous", op.args[0], torch.channels_last)
        weight = layer.weight.contiguous(memory_format=torch.channels_last)
        graph.replace(op, graph.onednn_conv(op, x, weight, layer.bias, *how))
    if layers:
        _views_as_reshapes(graph)
    return len(layers)
