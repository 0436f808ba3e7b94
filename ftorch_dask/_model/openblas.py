"""float64 layers in NumPy's OpenBLAS, which uses AVX-512 where torch's MKL does not.

A product is cut into blocks of one small shape. OpenBLAS multiplies those where they lie and on the
calling thread, and rounds a sample alike in a batch of any size.
"""

from os import environ

import numpy as np
import torch
from torch import Tensor

from ftorch_dask._model import processor
from ftorch_dask._model.internals import Graph, Op

_ROWS, _COLUMNS = 24, 32  # of a block of the result
_DEEPEST = 10**6 // (_ROWS * _COLUMNS)  # past this, OpenBLAS no longer takes a block as small
_LEAST_DENSITY = 24  # products for each feature read or written, below which MKL is as fast
_WIDENING = 4  # of a layer whose bias joins its weights
_OLDEST = (0, 3, 31)  # some earlier releases multiply wrongly with AVX-512


def beats_mkl() -> bool:
    """Whether this is an AMD processor with AVX-512, and NumPy's own OpenBLAS is free to use it."""
    blas = np.show_config(mode="dicts")["Build Dependencies"]["blas"]
    return (
        processor.has_avx512()
        and processor.made_by(processor.AMD)
        and blas["name"] == "scipy-openblas"
        and tuple(map(int, blas["version"].split(".")[:3])) >= _OLDEST
        and "OPENBLAS_CORETYPE" not in environ
    )


def pays(graph: Graph) -> bool:
    """Whether the layers are wide enough. They are judged together, since layouts mix badly."""
    shapes = [op.args[1].shape for op in _layers(graph)]
    return sum(a * b - _LEAST_DENSITY * (a + b) for a, b in shapes) > 0 and beats_mkl()


def in_blocks(graph: Graph) -> int:
    layers = _layers(graph)
    for op in layers:
        x, weight, bias = op.args
        made, taken = weight.shape
        if bias is not None and made >= _WIDENING * taken:
            # Copying the input beside a column of ones costs less than a pass over the result.
            x = graph.emit(op, "aten::constant_pad_nd", x, [0, 1], 1.0)
            weight, bias = torch.column_stack([weight, bias.expand(made)]), None
        graph.replace(op, graph.inline(op, _layer, x, _panels(weight), made, bias))
    return len(layers)


def _layers(graph: Graph) -> list[Op]:
    return [op for op in graph.ops("aten::linear") if op.has_constants() and _fits(op.args[1])]


def _fits(weight: Tensor) -> bool:
    return weight.dtype == torch.float64 and weight.ndim == 2 and weight.shape[1] < _DEEPEST


def _panels(weight: Tensor) -> Tensor:
    """(made, taken) to (panel, taken, made), with zeros to fill the last."""
    whole = torch.constant_pad_nd(weight, [0, 0, 0, -len(weight) % _COLUMNS])
    return whole.unflatten(0, [-1, _COLUMNS]).mT.contiguous()


def _layer(x: Tensor, panels: Tensor, width: int, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.size(-1)).contiguous()
    y = _product(rows, panels)[: len(rows), :width].contiguous()
    y = y.view(list(x.size()[:-1]) + [width])  # noqa: RUF005
    return y if bias is None else y.add_(bias)


@torch.jit.ignore
def _product(rows: Tensor, panels: Tensor) -> Tensor:
    """In whole blocks. NumPy loops over them without Python's lock."""
    left, right = rows.numpy(), panels.numpy()
    if spare := -len(left) % _ROWS:
        left = np.pad(left, [(0, spare), (0, 0)])
    result = rows.new_empty(len(left), len(right) * _COLUMNS)  # aligned, unlike NumPy's
    blocks = result.numpy().reshape(-1, _ROWS, len(right), _COLUMNS).swapaxes(1, 2)
    with np.errstate(all="ignore"):
        np.matmul(left.reshape(-1, 1, _ROWS, left.shape[1]), right, out=blocks, casting="no")
    return result
