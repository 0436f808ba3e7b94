"""Convolutions five rows tall, in six products for two rows where the definition takes ten.

This is Winograd's F(2, 5). Unlike its larger forms, it computes a row from that row's own five
alone, so no value reaches further than it does in the saved model.
"""

import numpy as np
import torch
from torch import Tensor

from ftorch_dask._model.convolutions import Convolution, convolutions
from ftorch_dask._model.internals import Graph

FEWEST_CELLS = 24 * 24  # in a smaller image, the extra calls cost more than they save
# Products for each channel read or written, below which mixing the rows costs too much.
_LEAST_DENSITY = 640
_BAND_BYTES = 1 << 23
# Where the polynomials are evaluated, besides infinity. These round least, of those tried.
_POINTS = (0, 1, -1, 0.5, -2)


def fewer_products(graph: Graph) -> int:
    layers = [layer for layer in convolutions(graph) if _pays(layer)]
    for layer in layers:
        _rewrite(graph, layer)
    return len(layers)


def _pays(layer: Convolution) -> bool:
    made, taken, height, _ = layer.weight.shape
    dense = layer.weight.numel() >= _LEAST_DENSITY * (made + taken)
    return dense and height == 5 and {*layer.stride, *layer.dilation, layer.groups} == {1}


def _rewrite(graph: Graph, layer: Convolution) -> None:
    op, weight, bias, padding = layer.op, layer.weight, layer.bias, layer.padding
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    of_rows, of_weights = _mixtures()
    mixed = torch.einsum("ik,ockw->iocw", of_weights, weight.double()).to(weight.dtype)
    # Lists are made here, so that later rules see ordinary convolutions with constant arguments.
    how = padding, [0, padding[1]], [1, 1], FEWEST_CELLS, _BAND_BYTES
    constants = weight, bias, of_rows.to(weight.dtype), *(each[:, :, None] for each in mixed)
    graph.replace(op, graph.inline(op, _convolution, op.args[0], *how, *constants))


def _mixtures() -> tuple[Tensor, Tensor]:
    """How six rows of the image, and five of the kernel, are mixed for each product."""
    others = [np.poly([q for q in _POINTS if q != p]) for p in _POINTS]
    of_rows = [*(np.append(each[::-1], 0) for each in others), np.poly(_POINTS)[::-1]]
    pairs = zip(_POINTS, others, strict=True)
    of_weights = [*(p ** np.arange(5) / np.polyval(each, p) for p, each in pairs), np.eye(5)[-1]]
    return torch.from_numpy(np.array(of_rows)), torch.from_numpy(np.array(of_weights))


def _convolution(
    x: Tensor,
    padding: list[int],
    sideways: list[int],
    ones: list[int],
    fewest_cells: int,
    band_bytes: int,
    weight: Tensor,
    bias: Tensor,
    of_rows: Tensor,
    w0: Tensor,
    w1: Tensor,
    w2: Tensor,
    w3: Tensor,
    w4: Tensor,
    w5: Tensor,
) -> Tensor:
    height = x.size(2) + 2 * padding[0] - 4
    width = x.size(3) + 2 * padding[1] - weight.size(3) + 1
    if height < 8 or height * width < fewest_cells:
        return torch.conv2d(x, weight, bias, ones, padding, ones)
    y = x.new_empty([x.size(0), height, width, weight.size(0)]).permute(0, 3, 1, 2)
    pairs = band_bytes // (6 * x.size(1) * x.size(3) * x.element_size())
    tall = 2 * min(max(1, pairs), height // 2)
    for n in range(x.size(0)):
        image = _by_row(x[n], padding[0])
        # Mixing would spread NaN, and turn infinity into it.
        finite = bool(image.sum().isfinite())
        for start in range(0, height if finite else 0, tall):
            stop = min(start + tall, height)
            first = start - (stop - start) % 2  # an odd last row is paired with one that is done
            rows = _mixed(image[first : stop + 4], of_rows)
            products = [
                torch.conv2d(rows[0], w0, None, ones, sideways, ones),
                torch.conv2d(rows[1], w1, bias, ones, sideways, ones),
                torch.conv2d(rows[2], w2, None, ones, sideways, ones),
                torch.conv2d(rows[3], w3, None, ones, sideways, ones),
                torch.conv2d(rows[4], w4, None, ones, sideways, ones),
                torch.conv2d(rows[5], w5, None, ones, sideways, ones),
            ]
            finite = _combined(products, y[n : n + 1, :, first:stop]) and finite
        if not finite:
            y[n : n + 1] = torch.conv2d(x[n : n + 1], weight, bias, ones, padding, ones)
    return y


def _by_row(image: Tensor, padding: int) -> Tensor:
    """(channel, row, column) to (row, column, channel), with rows of zeros at both ends."""
    turned = image.permute(1, 2, 0)
    padded = torch.constant_pad_nd(turned, [0, 0, 0, 0, padding, padding]) if padding else turned
    return padded.contiguous()


def _mixed(band: Tensor, of_rows: Tensor) -> Tensor:
    """Six images, each with one row for every pair of the result's."""
    sixes = band.flatten(1).unfold(0, 6, 2).transpose(1, 2)
    mixed = band.new_empty([6, sixes.size(0), sixes.size(2)])
    torch.bmm(of_rows.expand(sixes.size(0), 6, 6), sixes, out=mixed.transpose(0, 1))
    return mixed.reshape(6, 1, -1, band.size(1), band.size(2)).permute(0, 1, 4, 2, 3)


def _combined(p: list[Tensor], band: Tensor) -> bool:
    """Fill `band`, and say whether it is finite. The factors are 1, and then `_POINTS`."""
    torch.add(p[0], p[1], out=band[:, :, 0::2]).add_(p[2]).add_(p[3]).add_(p[4])
    odd = torch.sub(p[1], p[2], out=band[:, :, 1::2])
    odd.add_(p[3], alpha=0.5).add_(p[4], alpha=-2).add_(p[5])
    return bool(band.sum().isfinite())
