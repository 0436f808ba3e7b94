"""From physical variables to a model's tensors, and back.

Calls, gradients, training, the fused kernel and the file for Fortran all run this code, so it keeps
to what TorchScript can compile. A variable is (batch, *its core dims, *halo dims), and `halo`
counts those. One that is not spatial has length 1 along them. `sizes` has the whole length of each
core dim, whatever levels are chosen.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Variable(NamedTuple):
    """`source` numbers its values. `scale` is the mean and std in float64, with every axis.

    `narrow` says that they may be rounded to float32, and `constant` is where the std is 0.
    `orders` has an index for each axis whose levels the model takes in another order. `levels` is
    a start, stop and step, and `clip` a low and high, or they are empty. `overflow` is the message
    for values that an integer `dtype` cannot hold. `maps` numbers a mean and std that are maps.
    """

    source: int
    dims: list[str]
    levels: list[int]
    scale: tuple[Tensor, Tensor] | None
    narrow: bool
    constant: Tensor | None
    orders: list[tuple[int, Tensor]]
    clip: list[float]
    dtype: torch.dtype | None
    overflow: str
    maps: list[int]


class Layout(NamedTuple):
    """How variables make up one tensor. `kind` is "var", "concat" or "stack"."""

    kind: str
    variables: list[Variable]
    dims: list[str]
    permute: list[int]
    spatial: bool


class Application(torch.nn.Module):
    """A transform or a Derived's function, whose `result` joins the values.

    The function sees each horizontal cell as a sample. If it is `narrowed`, it gives only the
    result's levels.
    """

    arguments: list[Variable]
    result: Variable

    def __init__(
        self,
        function: Any,
        title: str,
        arguments: list[Variable],
        result: Variable,
        narrowed: bool,
        halo: int,
    ) -> None:
        super().__init__()
        self.function, self.arguments, self.result = function, arguments, result
        self.narrowed, self.halo = narrowed, halo
        self.misfit = f"{title} must give a tensor of (batch, *{result.dims})"

    def forward(self, values: list[Tensor], gaps: list[Tensor], sizes: dict[str, int]) -> None:
        given = [_scale(values[x.source], x, None, values[:0]) for x in self.arguments]
        given = _spread(given, cells_of(given, self.halo))
        y = self.function([self._folded(x) for x in given])
        levels, cells = self.result.levels, shape_of(given[0].size(0), [1], given[0], self.halo)
        y = y.squeeze(-1) if y.dim() == 2 + len(self.result.dims) else y
        if y.dim() != 1 + len(self.result.dims):
            raise ValueError(self.misfit)
        for axis, dim in enumerate(self.result.dims):
            whole = sizes.setdefault(dim, y.size(1 + axis))
            if y.size(1 + axis) != (count(levels, whole) if self.narrowed else whole):
                raise ValueError(self.misfit)
        y = y if self.narrowed else chosen(y, levels)
        y = y.to(torch.float64).reshape(cells[:1] + cells[2:] + list(y.shape[1:]))
        values.append(y.permute([0] + list(range(1 + self.halo, y.dim())) + self._axes(1)))
        if len(gaps) > 0:
            gaps.append(self._inherited(gaps, values[-1]))

    def _axes(self, first: int) -> list[int]:
        return list(range(first, first + self.halo))

    def _folded(self, x: Tensor) -> Tensor:
        """Join the halo dims to the batch, in a copy that the function may write to."""
        core = x.dim() - self.halo
        x = x.permute([0] + self._axes(core) + list(range(1, core)))
        return x.clone(memory_format=torch.contiguous_format).flatten(0, self.halo)

    def _inherited(self, gaps: list[Tensor], y: Tensor) -> Tensor:
        """Find the NaN that comes from gaps. Any other is a fault, which filling must not hide."""
        found = torch.zeros_like(y, dtype=torch.bool)
        for x in self.arguments:
            gap = _ordered(gaps[x.source], x)
            if x.dims == self.result.dims and not self.narrowed and len(x.levels) == 0:
                gap = chosen(gap, self.result.levels)
            elif x.dims != self.result.dims or x.levels != self.result.levels:
                kept: list[str] = []
                for axis in range(len(x.dims), 0, -1):
                    if (
                        x.dims[axis - 1] in self.result.dims
                        and len(x.levels + self.result.levels) == 0
                    ):
                        kept.insert(0, x.dims[axis - 1])
                    else:
                        gap = gap.any(axis)
                gap = align(gap, kept, self.result.dims)
            found = found | gap
        return found & y.isnan()


class Pack(torch.nn.Module):
    """Makes the model's tensors from the data, on its chosen levels. With `fill`, NaN becomes 0.

    `noise` has the core dims of each input that is drawn, and whether it is normal or uniform.
    `maps` are those that some variables are scaled by.
    """

    layouts: list[Layout]
    noise: list[tuple[list[str], bool]]
    maps: list[Variable]

    def __init__(
        self,
        layouts: list[Layout],
        noise: list[tuple[list[str], bool]],
        applications: list[Application],
        maps: list[Variable],
        halo: int,
        fill: bool,
    ) -> None:
        super().__init__()
        self.layouts, self.noise, self.halo, self.fill = layouts, noise, halo, fill
        self.applications, self.maps = torch.nn.ModuleList(applications), maps

    def forward(
        self, data: list[Tensor], maps: list[Tensor], sizes: dict[str, int]
    ) -> list[Tensor]:
        values, like, cells = data.copy(), data[0], cells_of(data, self.halo)
        maps = [_ordered(maps[i], x) for i, x in enumerate(self.maps)]
        for dims, normal in self.noise:
            shape = [like.size(0)] + [sizes[dim] for dim in dims] + cells
            drawn = torch.empty(shape, dtype=torch.float32, device=like.device)
            values.append(drawn.normal_() if normal else drawn.uniform_())
        gaps = [x.isnan() for x in values[: len(values) if self.fill else 0]]
        for application in self.applications:
            application(values, gaps, sizes)
        tensors: list[Tensor] = []
        for layout in self.layouts:
            parts: list[Tensor] = []
            for x in layout.variables:
                gap = gaps[x.source] if self.fill else None
                parts.append(_scale(values[x.source], x, gap, maps))
            tensors.append(join(parts, layout, cells))
        return tensors


class Unpack(torch.nn.Module):
    """Makes physical variables from the model's results, whose batch axis is first.

    Each is unscaled as its layout says, goes through any application, and ends as one of `ends`.
    """

    layouts: list[Layout]
    ends: list[Variable]
    maps: list[Variable]

    def __init__(
        self,
        layouts: list[Layout],
        applications: list[Application],
        ends: list[Variable],
        maps: list[Variable],
        halo: int,
    ) -> None:
        super().__init__()
        self.layouts, self.ends, self.halo = layouts, ends, halo
        self.applications, self.maps = torch.nn.ModuleList(applications), maps

    def forward(
        self, results: list[Tensor], maps: list[Tensor], sizes: dict[str, int]
    ) -> list[Tensor]:
        maps = [_ordered(maps[i], x) for i, x in enumerate(self.maps)]
        values: list[Tensor] = []
        dtypes: list[torch.dtype] = []
        for i, layout in enumerate(self.layouts):
            for j, y in enumerate(split(results[i], layout, sizes, self.halo)):
                x, end = layout.variables[j], self.ends[len(values)]
                y = y * maps[x.maps[1]] + maps[x.maps[0]] if len(x.maps) > 0 else y
                changed = x.scale is not None or end.source != len(values) or len(end.clip) > 0
                dtype = end.dtype
                if dtype is None:
                    dtype = torch.float64 if changed and not _is_inexact(y) else y.dtype
                values.append(_unscale(y, x, dtype if end.source == len(values) else torch.float64))
                dtypes.append(dtype)
        for application in self.applications:
            application(values, values[:0], sizes)
        outputs: list[Tensor] = []
        for i, end in enumerate(self.ends):
            y = _clipped(values[end.source], end.clip)
            if len(end.levels) > 0:
                y = widen(y, places(end.levels, sizes[end.dims[0]]))
            outputs.append(_cast(_ordered(y, end), dtypes[i], end.overflow, True))
        return outputs


def join(values: list[Tensor], layout: Layout, cells: list[int]) -> Tensor:
    """Make one tensor of a layout's variables. If it is spatial, it has these `cells`."""
    parts: list[Tensor] = []
    values, halo = _spread(values, cells) if layout.spatial else values, len(cells)
    for i, variable in enumerate(layout.variables):
        x = values[i]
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
    x = x if layout.spatial else x.reshape(x.shape[: x.dim() - halo])
    return x.permute(layout.permute) if len(layout.permute) > 0 else x


def split(y: Tensor, layout: Layout, sizes: dict[str, int], halo: int) -> list[Tensor]:
    """Undo `join`, for a tensor whose batch axis is first."""
    flat = y.reshape(shape_of(y.size(0), [-1], y, halo))
    results: list[Tensor] = []
    start = 0
    for variable in layout.variables:
        length = features(variable, sizes)
        shape = shape_of(y.size(0), core_shape(variable, sizes), y, halo)
        results.append(flat.narrow(1, start, length).reshape(shape))
        start += length
    return results


def masked(
    values: list[Tensor],
    dims: list[list[str]],
    indices: list[Tensor | None],
    onto: list[str],
    fill: bool,
) -> Tensor:
    """Find where the inputs' NaN masks an output that has the core dims `onto`.

    With `fill`, an input must be NaN all along a dim that the output lacks. Without, one NaN masks
    its whole sample. One with chosen levels has the index that would `widen` it.
    """
    found: list[Tensor] = []
    for i, x in enumerate(values):
        gap, index = x.isnan(), indices[i]
        for axis in range(len(dims[i]), 0, -1):
            if not fill:
                gap = gap.any(axis)
            elif dims[i][axis - 1] not in onto:
                gap = gap.all(axis)
            elif index is not None:
                gap = widen(gap, index)
        kept: list[str] = []
        for dim in dims[i]:
            if fill and dim in onto:
                kept.append(dim)
        gap = align(gap, kept, onto)
        found = [gap if i == 0 else found[0] | gap]
    return found[0]


def rescaled(mask: Tensor, cells: list[int]) -> Tensor:
    """Take a mask to a finer or coarser grid. A coarse cell is masked if all of it is."""
    for i, wanted in enumerate(cells):
        axis = mask.dim() - len(cells) + i
        if mask.size(axis) > wanted:
            mask = mask.unflatten(axis, [wanted, -1]).all(axis + 1)
        elif mask.size(axis) < wanted:
            mask = mask.repeat_interleave(wanted // mask.size(axis), axis)
    return mask


def cells_of(values: list[Tensor], halo: int) -> list[int]:
    """Give the lengths of the halo axes, in those of these variables that are spatial."""
    return [max([x.size(axis) for x in values]) for axis in range(-halo, 0)]


def _spread(values: list[Tensor], cells: list[int]) -> list[Tensor]:
    if len(cells) == 0:
        return values
    return [x.expand(list(x.shape[: x.dim() - len(cells)]) + cells) for x in values]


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


def chosen(x: Tensor, levels: list[int]) -> Tensor:
    return x[:, levels[0] : levels[1] : levels[2]] if len(levels) > 0 else x


def count(levels: list[int], whole: int) -> int:
    return len(list(range(whole))[levels[0] : levels[1] : levels[2]]) if len(levels) > 0 else whole


def places(levels: list[int], whole: int) -> Tensor:
    """Give the index that takes the chosen levels back to the whole dim, in `widen`."""
    index = [count(levels, whole)] * whole
    for i, level in enumerate(list(range(whole))[levels[0] : levels[1] : levels[2]]):
        index[level] = i
    return torch.tensor(index)


def widen(x: Tensor, index: Tensor) -> Tensor:
    """Pick levels by `index`, where one past the last gives 0."""
    return torch.cat([x, torch.zeros_like(x[:, :1])], 1).index_select(1, index.to(x.device))


def shape_of(rows: int, core: list[int], like: Tensor, halo: int) -> list[int]:
    """Give the shape (rows, *core, *the halo's lengths in `like`)."""
    return [rows] + core + list(like.shape[like.dim() - halo :])


def core_shape(variable: Variable, sizes: dict[str, int]) -> list[int]:
    """Give the lengths that the model has, with 1 for a dim whose length is unknown."""
    return [count(variable.levels, sizes[dim]) if dim in sizes else 1 for dim in variable.dims]


def features(variable: Variable, sizes: dict[str, int]) -> int:
    """Count a variable's values in one sample or cell."""
    total = 1
    for length in core_shape(variable, sizes):
        total *= length
    return total


def _ordered(x: Tensor, variable: Variable) -> Tensor:
    for axis, order in variable.orders:
        x = x.index_select(axis, order.to(x.device))
    return x


def _scale(data: Tensor, variable: Variable, gaps: Tensor | None, maps: list[Tensor]) -> Tensor:
    x, scale, constant = _ordered(data, variable), variable.scale, variable.constant
    dtype = variable.dtype
    if dtype is None:
        changed = scale is not None or len(variable.clip) > 0
        dtype = torch.float32 if changed and not _is_inexact(data) else data.dtype
    if scale is not None:
        working = _working(data, variable.narrow, dtype)
        x = x if _is_inexact(x) else x.to(working)
        x = (x - scale[0].to(x.device, working)).div_(scale[1].to(x.device, working))
    if constant is not None:
        x = x.masked_fill(constant.to(x.device), 0)
    if len(variable.maps) > 0:
        mean, std = maps[variable.maps[0]], maps[variable.maps[1]]
        # An infinite divisor gives 0, with a gradient of 0.
        x = (x - mean) / std.masked_fill((std == 0) | std.isnan(), float("inf"))
        x = x.masked_fill(mean.isnan() | std.isnan(), float("nan") if gaps is None else 0.0)
    if gaps is not None:
        x = x.masked_fill(_ordered(gaps, variable), 0)
    return _cast(_clipped(x, variable.clip), dtype, variable.overflow, False)


def _unscale(y: Tensor, variable: Variable, dtype: torch.dtype) -> Tensor:
    scale = variable.scale
    if scale is not None:
        working = _working(y, variable.narrow, dtype)
        y = (y * scale[1].to(y.device, working)).add_(scale[0].to(y.device, working))
    return y


def _clipped(x: Tensor, clip: list[float]) -> Tensor:
    if len(clip) == 0:
        return x
    return (x if x.is_floating_point() else x.double()).clamp(clip[0], clip[1])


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
