"""From physical variables to a model's tensors, and back.

Calls, gradients, training, the fused kernel and the file for FTorch all run these modules, so they
keep to what TorchScript can compile. Each is built from a job's Variable or Layout.

A variable's values are (sample, *core dims, *halo dims), and `halo` counts the last of those. One
that is not spatial has length 1 along them. `sizes` has the whole length of each core dim, whatever
levels are selected.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ftorch_dask._engine.job import Layout, Variable
from ftorch_dask._spec.dtypes import torch_dtype

_Tensors = list[Tensor]
_Sizes = dict[str, int]


class PackingContext(NamedTuple):
    """What the modules of one packing share. `runnable` gives what to call for a function."""

    halo: int
    device: torch.device
    fill: bool = False
    runnable: Callable[[Any], Any] = lambda function: function


class Pack(nn.Module):
    """Makes the model's tensors, of these `dtypes`, from a job's input variables and their maps."""

    def __init__(
        self, layouts: Sequence[Layout], dtypes: Sequence[Any], context: PackingContext
    ) -> None:
        super().__init__()
        pairs = zip(layouts, dtypes, strict=True)
        self.tensors = nn.ModuleList(_Join(layout, dtype, context) for layout, dtype in pairs)
        self.halo = context.halo

    def forward(self, data: _Tensors, maps: _Tensors, sizes: _Sizes) -> _Tensors:
        """Make the tensors. Each variable pops its values from the front of `data` and `maps`."""
        like, cells = data[0], cells_of(data, self.halo)
        return [join.forward(data, maps, sizes, like, cells) for join in self.tensors]


class Unpack(nn.Module):
    """Makes the output variables from the model's results, whose batch axis is first.

    `dtypes` has one for each variable. None keeps the model's.
    """

    def __init__(
        self, layouts: Sequence[Layout], dtypes: Sequence[Any], context: PackingContext
    ) -> None:
        super().__init__()
        pairs = zip((x for layout in layouts for x in layout.variables), dtypes, strict=True)
        self.outputs = nn.ModuleList(_Output(x, dtype, context) for x, dtype in pairs)
        self.tensors = nn.ModuleList(Split(x.variables, context.halo) for x in layouts)

    def forward(self, results: _Tensors, maps: _Tensors, sizes: _Sizes) -> _Tensors:
        parts: _Tensors = []
        for i, split in enumerate(self.tensors):
            parts += split.forward(results[i], sizes)
        return [output.forward(parts.pop(0), maps, sizes) for output in self.outputs]


class _Join(nn.Module):
    """Makes one of the model's tensors. Noise has the rows of `like`, and these `cells`."""

    dims: list[list[str]]
    stack_dims: list[str]
    permute: list[int]

    def __init__(self, layout: Layout, dtype: torch.dtype | None, context: PackingContext) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(_Input(x, dtype, context) for x in layout.variables)
        self.kind, self.spatial = layout.kind, layout.spatial
        self.dims = [list(x.core_dims) for x in layout.variables]
        self.stack_dims, self.permute = max(self.dims, key=len), list(layout.permute or ())

    def forward(
        self, data: _Tensors, maps: _Tensors, sizes: _Sizes, like: Tensor, cells: list[int]
    ) -> Tensor:
        parts = [each.forward(data, maps, sizes, like, cells)[0] for each in self.inputs]
        parts = _broadcast(parts, cells) if self.spatial else parts
        x = parts[0]
        if self.kind == "concat":
            x = join_features(parts, len(cells))
        elif self.kind == "stack":
            parts = [align(part, self.dims[i], self.stack_dims) for i, part in enumerate(parts)]
            shape = [max([part.size(axis) for part in parts]) for axis in range(parts[0].dim())]
            x = torch.stack([part.expand(shape) for part in parts], 1)
        x = x if self.spatial else x.reshape(x.shape[: x.dim() - len(cells)])
        return x.permute(self.permute) if len(self.permute) > 0 else x


class Split(nn.Module):
    """Cuts a tensor, whose batch axis is first, into these variables."""

    dims: list[list[str]]
    levels: list[list[int]]

    def __init__(self, variables: Sequence[Variable], halo: int) -> None:
        super().__init__()
        self.dims, self.halo = [list(x.core_dims) for x in variables], halo
        self.levels = [level_span(x) for x in variables]

    def forward(self, y: Tensor, sizes: _Sizes) -> _Tensors:
        shapes = core_shapes(self.dims, self.levels, sizes)
        features = product(list(y.shape[1 : y.dim() - self.halo]))  # -1 fails with no rows
        flat = y.reshape(shape_of(y.size(0), [features], y, self.halo))
        parts: _Tensors = []
        start = 0
        for shape in shapes:
            part = flat.narrow(1, start, product(shape))
            parts.append(part.reshape(shape_of(y.size(0), shape, y, self.halo)))
            start += part.size(1)
        return parts


class _Conversion(nn.Module):
    """Holds the constants with which an input or an output is converted."""

    dims: list[str]
    levels: list[int]
    clip: list[float]
    dtype: torch.dtype | None
    scale: tuple[Tensor, Tensor] | None
    constant: Tensor | None  # where an input's std is 0
    orders: list[tuple[int, Tensor]]
    map_orders: list[tuple[int, Tensor]]

    def __init__(
        self, variable: Variable, dtype: torch.dtype | None, context: PackingContext, output: bool
    ) -> None:
        def constant(values: np.ndarray) -> Tensor:
            # With every axis, since torch does not promote a tensor's dtype to a 0-d tensor's.
            shape = (1, *(values.shape or (1,) * len(self.dims)), *(1,) * context.halo)
            return torch.tensor(np.reshape(values, shape), device=context.device)

        def indices(orders: Any, inverse: bool) -> list[tuple[int, Tensor]]:
            found = ((1 + axis, np.argsort(x) if inverse else x) for axis, x in orders)
            return [(axis, torch.tensor(x, device=context.device)) for axis, x in found]

        super().__init__()
        self.dims, self.levels = list(variable.core_dims), level_span(variable)
        self.dtype, self.clip, self.has_maps = dtype, list(variable.clip), bool(variable.maps)
        self.orders = indices(variable.orders, output)
        self.map_orders = indices(variable.maps[0].orders if variable.maps else (), False)
        self.function = _Function(variable, context) if variable.function else None
        self.scale, self.constant, self.fits_float32 = None, None, True
        if variable.scale:
            mean, std = variable.scale
            sizes = abs(np.append(mean, std))
            self.fits_float32 = bool(((sizes == 0) | ((sizes > 1e-30) & (sizes < 1e30))).all())
            if not output:
                # Rounding the mean would show in x - mean.
                self.fits_float32 &= bool((mean.astype("float32") == mean).all())
                self.constant, std = None if std.all() else constant(std == 0), std + (std == 0)
            self.scale = constant(mean), constant(std)
        self.overflow = (
            f"{variable.name!r} has NaN, fractions or other values that {dtype} cannot hold."
        )

    def working_dtype(self, x: Tensor, result: torch.dtype) -> torch.dtype:
        """Choose the narrowest dtype in which scaling loses nothing."""
        small = [torch.float32, torch.float16, torch.bfloat16]
        narrow = self.fits_float32 and x.dtype in small and result in small
        return torch.float32 if narrow else torch.float64

    def finished(self, x: Tensor, dtype: torch.dtype, truncate: bool) -> Tensor:
        """Clip and cast. Raise where torch would make up an integer for NaN or an overflow."""
        if len(self.clip) > 0:
            x = (x if x.is_floating_point() else x.double()).clamp(self.clip[0], self.clip[1])
        cast = x.to(dtype)
        if x.dtype != dtype and not _is_inexact(cast):
            whole = x.trunc() if truncate and x.is_floating_point() else x
            if not torch.equal(cast.to(x.dtype), whole):
                raise ValueError(self.overflow)
        return cast


class _Input(_Conversion):
    """Reads, draws or computes one variable, and scales it. It gives that, and its gaps.

    The gaps are where its data was NaN, and are found only with ``missing="fill"``. They become 0,
    unless the variable is a function's `argument`.
    """

    def __init__(
        self, variable: Variable, dtype: Any, context: PackingContext, argument: bool = False
    ) -> None:
        super().__init__(variable, dtype, context, output=False)
        self.distribution = variable.distribution or ""
        self.finds_gaps, self.fills = context.fill, context.fill and not argument
        self.arguments = nn.ModuleList(
            _Input(x, torch_dtype(x.argument_dtype or np.dtype("f8")), context, argument=True)
            for x in variable.of
        )

    def forward(
        self, data: _Tensors, maps: _Tensors, sizes: _Sizes, like: Tensor, cells: list[int]
    ) -> tuple[Tensor, Tensor | None]:
        gaps: Tensor | None = None
        if self.function is not None:
            given = [each.forward(data, maps, sizes, like, cells) for each in self.arguments]
            x = self.function.forward([values for values, _ in given], sizes)
            if self.finds_gaps:
                gaps = self.function.inherited_gaps([each for _, each in given], x)
        else:
            if self.distribution:
                shape = [like.size(0)] + [sizes[dim] for dim in self.dims] + cells
                x = torch.empty(shape, dtype=torch.float32, device=like.device)
                x = x.normal_() if self.distribution == "normal" else x.uniform_()
            else:
                x = _ordered(data.pop(0), self.orders)
            if self.finds_gaps:
                gaps = x.isnan()
        return self.scaled(x, gaps if self.fills else None, maps), gaps

    def scaled(self, x: Tensor, gaps: Tensor | None, maps: _Tensors) -> Tensor:
        scale, constant, dtype = self.scale, self.constant, self.dtype
        if dtype is None:
            changed = scale is not None or len(self.clip) > 0
            dtype = torch.float32 if changed and not _is_inexact(x) else x.dtype
        if scale is not None:
            working = self.working_dtype(x, dtype)
            x = x if _is_inexact(x) else x.to(working)
            x = (x - scale[0].to(x.device, working)).div_(scale[1].to(x.device, working))
        if constant is not None:
            x = x.masked_fill(constant.to(x.device), 0)
        if self.has_maps:
            mean, std = [_ordered(maps.pop(0), self.map_orders) for _ in range(2)]
            # An infinite divisor gives 0, with a gradient of 0.
            x = (x - mean) / std.masked_fill((std == 0) | std.isnan(), float("inf"))
            x = x.masked_fill(mean.isnan() | std.isnan(), float("nan") if gaps is None else 0.0)
        if gaps is not None:
            x = x.masked_fill(gaps, 0)
        return self.finished(x, dtype, False)


class _Output(_Conversion):
    """Unscales and transforms one variable, and puts it on the data's levels."""

    def __init__(self, variable: Variable, dtype: Any, context: PackingContext) -> None:
        super().__init__(variable, dtype, context, output=True)
        self.changes = bool(variable.scale or variable.function or variable.clip)

    def forward(self, y: Tensor, maps: _Tensors, sizes: _Sizes) -> Tensor:
        if self.has_maps:
            mean, std = [_ordered(maps.pop(0), self.map_orders) for _ in range(2)]
            y = y * std + mean
        scale, dtype = self.scale, self.dtype
        if dtype is None:
            dtype = torch.float64 if self.changes and not _is_inexact(y) else y.dtype
        if scale is not None:
            working = self.working_dtype(y, dtype if self.function is None else torch.float64)
            y = (y * scale[1].to(y.device, working)).add_(scale[0].to(y.device, working))
        if self.function is not None:
            y = self.function.forward([y.to(torch.float64)], sizes)
        y = self.finished(y, dtype, True)
        if len(self.levels) > 0:
            y = widen(y, widening_index(self.levels, sizes[self.dims[0]]))
        return _ordered(y, self.orders)


class _Function(nn.Module):
    """Calls a transform or a Derived's function, which sees each horizontal cell as a sample."""

    dims: list[str]
    levels: list[int]
    argument_dims: list[list[str]]
    argument_levels: list[list[int]]

    def __init__(self, variable: Variable, context: PackingContext) -> None:
        super().__init__()
        self.call, self.halo = context.runnable(variable.function), context.halo
        self.dims, self.levels = list(variable.core_dims), level_span(variable)
        self.argument_dims = [list(x.core_dims) for x in variable.of]
        self.argument_levels = [level_span(x) for x in variable.of]
        self.narrowed = variable.narrowed
        self.misfit = (
            f"The function of {variable.name!r} must give a tensor of (batch, *{self.dims})"
        )

    def forward(self, given: _Tensors, sizes: _Sizes) -> Tensor:
        cells = cells_of(given, self.halo)
        y = self.call([self.cells_as_samples(x) for x in _broadcast(given, cells)])
        y = y.squeeze(-1) if y.dim() == 2 + len(self.dims) else y
        if y.dim() != 1 + len(self.dims):
            raise ValueError(self.misfit)
        for axis, dim in enumerate(self.dims):
            whole = sizes.setdefault(dim, y.size(1 + axis))
            if y.size(1 + axis) != (_level_count(self.levels, whole) if self.narrowed else whole):
                raise ValueError(self.misfit)
        y = y if self.narrowed else on_levels(y, self.levels)
        y = y.to(torch.float64).reshape([given[0].size(0)] + cells + list(y.shape[1:]))
        return y.movedim(list(range(1, 1 + self.halo)), list(range(-self.halo, 0)))

    def cells_as_samples(self, x: Tensor) -> Tensor:
        """Join the halo dims to the batch, in a copy that the function may write to."""
        x = x.movedim(list(range(-self.halo, 0)), list(range(1, 1 + self.halo)))
        return x.clone(memory_format=torch.contiguous_format).flatten(0, self.halo)

    def inherited_gaps(self, gaps: list[Tensor | None], y: Tensor) -> Tensor:
        """Find the NaN in `y` that its arguments' gaps explain. Filling must not hide any other."""
        found = torch.zeros_like(y, dtype=torch.bool)
        for i, gap in enumerate(gaps):
            assert gap is not None
            dims, levels = self.argument_dims[i], self.argument_levels[i]
            if dims == self.dims and not self.narrowed and len(levels) == 0:
                gap = on_levels(gap, self.levels)
            elif dims != self.dims or levels != self.levels:
                kept: list[str] = []
                for axis in range(len(dims), 0, -1):
                    if dims[axis - 1] in self.dims and len(levels + self.levels) == 0:
                        kept.insert(0, dims[axis - 1])
                    else:
                        gap = gap.any(axis)
                gap = align(gap, kept, self.dims)
            found = found | gap
        return found & y.isnan()


def output_mask(
    values: _Tensors,
    dims: list[list[str]],
    indices: list[Tensor | None],
    onto: list[str],
    fill: bool,
) -> Tensor:
    """Find where the inputs' NaN masks an output that has the core dims `onto`.

    With `fill`, an input must be NaN all along a dim that the output lacks. Without, one NaN masks
    its whole sample. An input with selected levels has the index that would `widen` it.
    """
    found: _Tensors = []
    for i, x in enumerate(values):
        gap, index = x.isnan(), indices[i]
        kept: list[str] = []
        for axis in range(len(dims[i]), 0, -1):
            if not fill:
                gap = gap.any(axis)
            elif dims[i][axis - 1] not in onto:
                gap = gap.all(axis)
            else:
                gap = gap if index is None else widen(gap, index)
                kept.insert(0, dims[i][axis - 1])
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


def join_features(values: _Tensors, halo: int) -> Tensor:
    """Flatten each variable's core dims, and join them along that axis."""
    parts = [x.flatten(1, -1 - halo) if x.dim() > 1 + halo else x.unsqueeze(1) for x in values]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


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


def level_span(variable: Variable) -> list[int]:
    """Give the start, stop and step of a variable's levels, or an empty list for all of them."""
    return list(variable.levels.span if variable.levels else ())


def on_levels(x: Tensor, levels: list[int]) -> Tensor:
    return x[:, levels[0] : levels[1] : levels[2]] if len(levels) > 0 else x


def widening_index(levels: list[int], whole: int) -> Tensor:
    """Give the index with which `widen` puts the selected levels back on the whole dim."""
    index = [_level_count(levels, whole)] * whole
    for i, level in enumerate(list(range(whole))[levels[0] : levels[1] : levels[2]]):
        index[level] = i
    return torch.tensor(index)


def widen(x: Tensor, index: Tensor) -> Tensor:
    """Pick levels by `index`, where one past the last gives 0."""
    return torch.cat([x, torch.zeros_like(x[:, :1])], 1).index_select(1, index.to(x.device))


def cells_of(values: _Tensors, halo: int) -> list[int]:
    """Give the lengths of the halo axes, in those of these variables that are spatial."""
    return [max([x.size(axis) for x in values]) for axis in range(-halo, 0)]


def shape_of(rows: int, core: list[int], like: Tensor, halo: int) -> list[int]:
    """Give the shape (rows, *core, *the halo's lengths in `like`)."""
    return [rows] + core + list(like.shape[like.dim() - halo :])


def core_shapes(dims: list[list[str]], levels: list[list[int]], sizes: _Sizes) -> list[list[int]]:
    """Give the lengths that the model has of each variable. An unknown length counts as 1."""
    return [
        [_level_count(levels[i], sizes[dim]) if dim in sizes else 1 for dim in own]
        for i, own in enumerate(dims)
    ]


def product(shape: list[int]) -> int:
    total = 1
    for length in shape:
        total *= length
    return total


def _level_count(levels: list[int], whole: int) -> int:
    """Count the selected levels of a dim that is `whole` long."""
    return len(list(range(whole))[levels[0] : levels[1] : levels[2]]) if len(levels) > 0 else whole


def _broadcast(values: _Tensors, cells: list[int]) -> _Tensors:
    if len(cells) == 0:
        return values
    return [x.expand(list(x.shape[: x.dim() - len(cells)]) + cells) for x in values]


def _ordered(x: Tensor, orders: list[tuple[int, Tensor]]) -> Tensor:
    for axis, order in orders:
        x = x.index_select(axis, order.to(x.device))
    return x


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
