"""From physical variables to a model's tensors, and back.

Calls, gradients, the fused kernel and the file for Fortran all run this code, so it keeps to what
TorchScript can compile. A variable is (batch, *its core dims, *halo dims), and `halo` counts those.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Variable(NamedTuple):
    """`scale` is the mean and std in float64 and in the model's order, with every axis.

    `narrow` says that they may be rounded to float32, and `constant` is where the std is 0.
    `orders` has an index for each axis whose levels the model takes in another order. `overflow`
    is the message for values that an integer `dtype` cannot hold.
    """

    dims: list[str]
    scale: tuple[Tensor, Tensor] | None
    narrow: bool
    constant: Tensor | None
    orders: list[tuple[int, Tensor]]
    dtype: torch.dtype | None
    overflow: str


class Layout(NamedTuple):
    """How variables make up one tensor. `kind` is "var", "concat" or "stack"."""

    kind: str
    variables: list[Variable]
    dims: list[str]
    permute: list[int]


def pack(values: list[Tensor], layout: Layout, halo: int, fill: bool) -> Tensor:
    """Make one of the model's arguments. With `fill`, NaN becomes 0."""
    parts: list[Tensor] = []
    for i, variable in enumerate(layout.variables):
        x = _scale(values[i], variable, fill)
        if layout.kind == "concat":
            x = x.flatten(1, x.dim() - 1 - halo) if len(variable.dims) > 0 else x.unsqueeze(1)
        elif layout.kind == "stack":
            x = align(x, variable.dims, layout.dims)
        parts.append(x)
    x = parts[0]
    if layout.kind == "stack":
        shape = [max([part.size(axis) for part in parts]) for axis in range(x.dim())]
        x = torch.stack([part.expand(shape) for part in parts], 1)
    elif len(parts) > 1:
        x = torch.cat(parts, 1)
    return x.permute(layout.permute) if len(layout.permute) > 0 else x


def unpack(y: Tensor, layout: Layout, sizes: dict[str, int], halo: int) -> list[Tensor]:
    """Split one of the model's results, with its batch axis first, into physical variables."""
    flat = y.reshape(shape_of(y.size(0), [-1], y, halo))
    results: list[Tensor] = []
    start = 0
    for variable in layout.variables:
        count = features(variable, sizes)
        shape = shape_of(y.size(0), [sizes[dim] for dim in variable.dims], y, halo)
        results.append(_unscale(flat.narrow(1, start, count).reshape(shape), variable))
        start += count
    return results


def gaps(values: list[Tensor], dims: list[list[str]], onto: list[str], fill: bool) -> Tensor:
    """Find where the inputs' NaN masks an output that has the core dims `onto`.

    With `fill`, an input must be NaN all along a dim that the output lacks. Without, one NaN masks
    its whole sample.
    """
    found: list[Tensor] = []
    for i, x in enumerate(values):
        gap = x.isnan()
        for axis in range(len(dims[i]), 0, -1):
            if not fill:
                gap = gap.any(axis)
            elif dims[i][axis - 1] not in onto:
                gap = gap.all(axis)
        kept: list[str] = []
        for dim in dims[i]:
            if fill and dim in onto:
                kept.append(dim)
        gap = align(gap, kept, onto)
        found = [gap if i == 0 else found[0] | gap]
    return found[0]


def align(x: Tensor, dims: list[str], wanted: list[str]) -> Tensor:
    """Put a variable's core dims in the `wanted` order, with length 1 along those it lacks."""
    order = [0]
    for dim in wanted:
        if dim in dims:
            order.append(1 + dims.index(dim))
    x = x.permute(order + list(range(len(order), x.dim())))
    for axis, dim in enumerate(wanted):
        if dim not in dims:
            x = x.unsqueeze(1 + axis)
    return x


def shape_of(rows: int, core: list[int], like: Tensor, halo: int) -> list[int]:
    """Give the shape (rows, *core, *the halo's lengths in `like`)."""
    return [rows] + core + list(like.shape[like.dim() - halo :])  # noqa: RUF005


def features(variable: Variable, sizes: dict[str, int]) -> int:
    """Count a variable's values in one sample or cell, leaving out dims of unknown length."""
    count = 1
    for dim in variable.dims:
        count *= sizes.get(dim, 1)
    return count


def _scale(data: Tensor, variable: Variable, fill: bool) -> Tensor:
    for axis, order in variable.orders:
        data = data.index_select(axis, order.to(data.device))
    x, scale, constant, dtype = data, variable.scale, variable.constant, variable.dtype
    if scale is not None:
        if dtype is None:
            dtype = data.dtype if _is_inexact(data) else torch.float32
        working = _working(data, variable.narrow, dtype)
        x = x if _is_inexact(x) else x.to(working)
        x = (x - scale[0].to(x.device, working)).div_(scale[1].to(x.device, working))
    if constant is not None:
        x = x.masked_fill(constant.to(x.device), 0)
    if fill:
        x = x.masked_fill(data.isnan(), 0)
    return x if dtype is None else _cast(x, dtype, variable.overflow, False)


def _unscale(y: Tensor, variable: Variable) -> Tensor:
    scale, dtype = variable.scale, variable.dtype
    if scale is not None:
        if dtype is None:
            dtype = y.dtype if _is_inexact(y) else torch.float64
        working = _working(y, variable.narrow, dtype)
        y = (y * scale[1].to(y.device, working)).add_(scale[0].to(y.device, working))
    for axis, order in variable.orders:
        y = y.index_select(axis, order.to(y.device))
    return y if dtype is None else _cast(y, dtype, variable.overflow, True)


def _working(x: Tensor, narrow: bool, result: torch.dtype) -> torch.dtype:
    """Choose the narrowest dtype in which scaling loses nothing."""
    small = [torch.float32, torch.float16, torch.bfloat16]
    return torch.float32 if narrow and x.dtype in small and result in small else torch.float64


def _cast(x: Tensor, dtype: torch.dtype, overflow: str, truncate: bool) -> Tensor:
    """Cast, or raise where torch would make up an integer for NaN or an overflow."""
    cast = x.to(dtype)
    if x.dtype != dtype and not _is_inexact(cast):
        whole = x.trunc() if truncate and x.is_floating_point() else x
        if not torch.equal(cast.to(x.dtype), whole):
            raise ValueError(overflow)
    return cast


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
