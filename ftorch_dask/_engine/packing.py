"""From physical variables to a model's tensors, and back.

Calls, gradients, training and the fused kernel all run this code on tensors. The file for FTorch
runs it once on `torch.fx` proxies, and keeps the calls that it made. So a length may be a proxy
too, and only a function that is marked `one_step` may branch on a tensor, its shape or its dtype.

A variable's values are (sample, *core dims, *halo dims), and `halo` counts the last of those. One
that is not spatial has length 1 along them. `sizes` has the whole length of each core dim, whatever
levels are selected.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, fx

from ftorch_dask._engine.job import Job, Layout, Variable
from ftorch_dask._spec.dtypes import torch_dtype

_Tensors = list[Tensor]
_Sizes = dict[str, Any]
_Masker = Callable[[Variable, Tensor], Tensor]
_F = TypeVar("_F", bound=Callable[..., Any])


class PackingContext(NamedTuple):
    halo: int
    device: torch.device
    fill: bool = False


class Pack:
    """Makes the model's tensors, of these `dtypes`, and the extras that derived outputs take."""

    def __init__(self, job: Job, dtypes: Sequence[Any], context: PackingContext) -> None:
        self.inputs, self.halo = [], context.halo
        self.extras = [_Input.argument(x, context) for x in job.extras]
        for layout, dtype in zip(job.inputs, dtypes, strict=True):
            whole = layout.whole and _Input(layout.whole, dtype, context)
            own = torch.float64 if whole else dtype
            self.inputs.append((layout, [_Input(x, own, context) for x in layout.variables], whole))

    def __call__(self, data: _Tensors, maps: _Tensors, sizes: _Sizes) -> tuple[_Tensors, _Tensors]:
        """Pack a batch. Each variable pops its values from the front of `data` and `maps`."""
        cells, tensors = cells_of(data, self.halo), []
        batch = data, maps, sizes, data[0], cells, dict[str, Tensor]()
        for layout, inputs, whole in self.inputs:
            parts = [each(*batch)[0] for each in inputs]
            parts = [_broadcast(x, cells) for x in parts] if cells and layout.spatial else parts
            x = _joined(layout, parts, sizes, self.halo)
            x = whole.scaled(x, None, []) if whole else x
            x = x.squeeze(list(range(-self.halo, 0))) if cells and not layout.spatial else x
            tensors.append(x.permute(layout.permute) if layout.permute else x)
        return tensors, [each(*batch)[0] for each in self.extras]


class Unpack:
    """Makes the output variables from the model's results, which are (sample, *shape, *halo dims).

    `dtypes` has one for each of the job's `made`. None keeps the model's.
    """

    def __init__(self, job: Job, dtypes: Sequence[Any], context: PackingContext) -> None:
        self.outputs = [_Output(x, y, context) for x, y in zip(job.made, dtypes, strict=True)]
        self.tensors: Any = [(x, x.whole and _Output(x.whole, None, context)) for x in job.outputs]

    def __call__(
        self, results: _Tensors, extras: _Tensors, maps: _Tensors, sizes: _Sizes, masked: _Masker
    ) -> _Tensors:
        """Give the outputs that have arrays, in order. Functions take them as they are `masked`."""
        made: _Tensors = []
        for (layout, whole), y in zip(self.tensors, results, strict=True):
            for part in split(layout, whole([y], y, [], sizes) if whole else y, sizes):
                made.append(self.outputs[len(made)]([part], part, maps, sizes))

        def argument(x: Variable) -> Tensor:
            if x.output is None:
                return extras.pop(0)
            source = self.outputs[x.output]
            y = _ordered(masked(source.variable, made[x.output]), source.model_orders)
            return on_levels(y, x).to(torch.float64)

        for output in self.outputs[len(made) :]:
            like = next((made[x.output] for x in output.variable.of if x.output is not None), None)
            made.append(output(list(map(argument, output.variable.of)), like, maps, sizes))
        arrays = {each.variable.array: y for each, y in zip(self.outputs, made, strict=True)}
        return [arrays[number] for number in sorted(arrays) if number >= 0]


def _joined(layout: Layout, parts: _Tensors, sizes: _Sizes, halo: int) -> Tensor:
    if layout.kind == "concat":
        return join_features(parts, layout.variables)
    if layout.kind == "var":
        return parts[0]
    widest = max(layout.variables, key=lambda x: len(x.core_dims))
    shape, pairs = core_shape(widest, sizes), zip(parts, layout.variables, strict=True)
    parts = [align(part, x.core_dims, widest.core_dims) for part, x in pairs]
    return torch.stack([part.expand([-1, *shape, *[-1] * halo]) for part in parts], 1)


def join_features(values: _Tensors, variables: Sequence[Variable]) -> Tensor:
    """Flatten each variable's core dims, and join them along that axis."""
    pairs = zip(values, (len(x.core_dims) for x in variables), strict=True)
    parts = [x if n == 1 else x.flatten(1, n) if n else x.unsqueeze(1) for x, n in pairs]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def split(layout: Layout, y: Tensor, sizes: _Sizes) -> _Tensors:
    """Cut a tensor into its variables."""
    if layout.kind != "concat":
        return [y] if layout.kind == "var" else [y[:, i] for i in range(len(layout.variables))]
    parts, start = [], 0
    for shape in (core_shape(x, sizes) for x in layout.variables):
        part = y.narrow(1, start, math.prod(shape)) if shape else y.select(1, start)
        parts.append(part.unflatten(1, shape) if len(shape) > 1 else part)
        start += math.prod(shape)
    return parts


class _Conversion:
    """Holds the constants with which an input or an output is converted."""

    def __init__(self, variable: Variable, dtype: Any, context: PackingContext) -> None:
        self.variable, self.dtype, self.context = variable, dtype, context
        self.overflow = (
            f"{variable.name!r} has NaN, fractions or other values that {dtype} cannot hold."
        )
        self.model_orders = self.indices(variable.orders)
        self.map_orders = self.indices(variable.maps[0].orders if variable.maps else ())
        sizes = abs(np.append(*variable.scale or (0, 1)))
        self.fits_float32 = bool(((sizes == 0) | ((sizes > 1e-30) & (sizes < 1e30))).all())

    def indices(self, orders: Any) -> list[tuple[int, Tensor]]:
        return [(1 + axis, torch.tensor(x, device=self.context.device)) for axis, x in orders]

    def constant(self, values: np.ndarray) -> Tensor:
        # With every axis, since torch does not promote a tensor's dtype to a 0-d tensor's.
        core = values.shape or (1,) * len(self.variable.core_dims)
        shape = (1, *core, *(1,) * self.context.halo)
        return torch.tensor(np.reshape(values, shape), device=self.context.device)

    def own_maps(self, maps: _Tensors) -> _Tensors:
        return [_ordered(maps.pop(0), self.map_orders) for _ in self.variable.maps]

    def applied(self, given: _Tensors, sizes: _Sizes) -> Tensor:
        """Call a transform or a Derived's function, which sees each horizontal cell as a sample."""
        variable, halo = self.variable, self.context.halo
        dims, cells = variable.core_dims, cells_of(given, halo)
        last, first = list(range(-halo, 0)), list(range(1, 1 + halo))
        copies = [_broadcast(x, cells).movedim(last, first) for x in given] if halo else given
        # The function may write to them.
        copies = [x.clone(memory_format=torch.contiguous_format).flatten(0, halo) for x in copies]
        misfit = f"The function of {variable.name!r} must give a tensor of (batch, *{list(dims)})"
        y = _of_rank(variable.function(copies), 1 + len(dims), misfit)  # type: ignore[misc]
        whole = [sizes.setdefault(dim, y.size(axis)) for axis, dim in enumerate(dims, 1)]
        for axis, n in enumerate(core_shape(variable, sizes) if variable.narrowed else whole, 1):
            require(y.size(axis) == n, misfit)
        y = (y if variable.narrowed else on_levels(y, variable)).to(torch.float64)
        return y.unflatten(0, [given[0].size(0), *cells]).movedim(first, last) if halo else y

    def finished(self, x: Tensor, dtype: torch.dtype, truncate: bool) -> Tensor:
        """Clip and cast."""
        if clip := self.variable.clip:
            x = _clipped(x, *clip)
        return _cast(x, dtype, truncate, self.overflow)


class _Input(_Conversion):
    """Reads, draws or computes one variable, and scales it. It gives that, and its gaps.

    The gaps are where its data was NaN, and are found only with ``missing="fill"``. They become 0,
    unless the variable is a function's argument.
    """

    def __init__(
        self, variable: Variable, dtype: Any, context: PackingContext, fills: bool = True
    ) -> None:
        super().__init__(variable, dtype, context)
        self.arguments, self.fills = [self.argument(x, context) for x in variable.of], fills
        self.scale = self.unvarying = None
        if variable.scale:
            mean, std = variable.scale
            # Rounding the mean would show in x - mean.
            self.fits_float32 &= bool((mean.astype("float32") == mean).all())
            self.scale = self.constant(mean), self.constant(std + (std == 0))
            self.unvarying = None if std.all() else self.constant(std == 0)

    @classmethod
    def argument(cls, variable: Variable, context: PackingContext) -> "_Input":
        return cls(variable, torch_dtype(variable.argument_dtype or "f8"), context, fills=False)

    def __call__(
        self, data: _Tensors, maps: _Tensors, sizes: _Sizes, like: Tensor, cells: Any, drawn: dict
    ) -> tuple[Tensor, Any]:
        """Noise has the rows of `like` and these `cells`, and is `drawn` once for each name."""
        variable = self.variable
        given = [each(data, maps, sizes, like, cells, drawn) for each in self.arguments]
        if given:
            x = self.applied([values for values, _ in given], sizes)
        elif variable.distribution:
            if variable.name not in drawn:
                shape = [like.size(0), *core_shape(variable, sizes), *cells]
                x = like.new_empty(shape, dtype=torch.float32)
                normal = variable.distribution == "normal"
                drawn[variable.name] = x.normal_() if normal else x.uniform_()
            x = drawn[variable.name]
        else:
            x = _ordered(data.pop(0), self.model_orders)
        gaps = x.isnan() if self.context.fill else None
        if given and gaps is not None:  # Filling must not hide NaN that the function made.
            inherited = map(self.inherited, variable.of, (each for _, each in given))
            gaps = gaps & functools.reduce(operator.or_, inherited)
        return self.scaled(x, gaps if self.fills else None, maps), gaps

    def inherited(self, argument: Variable, gap: Tensor) -> Tensor:
        """Find the places in a function's result that the gaps in an argument can reach."""
        own, dims = self.variable, self.variable.core_dims
        if argument.core_dims == dims and not own.narrowed and not argument.levels:
            return on_levels(gap, own)
        if argument.core_dims == dims and argument.levels == own.levels:
            return gap
        kept = () if argument.levels or own.levels else dims
        return _reduced(gap, argument.core_dims, kept, dims, torch.any)

    def scaled(self, x: Tensor, gaps: Tensor | None, maps: _Tensors) -> Tensor:
        dtype = self.dtype
        if dtype is None:
            dtype = (
                _inexact_dtype(x, torch.float32) if self.scale or self.variable.clip else x.dtype
            )
        if self.scale:
            x = _scaled(x, *self.scale, self.fits_float32, dtype)
        if self.unvarying is not None:
            x = x.masked_fill(self.unvarying, 0)
        if self.variable.maps:
            mean, std = self.own_maps(maps)
            # An infinite divisor gives 0, with a gradient of 0.
            x = (x - mean) / std.masked_fill((std == 0) | std.isnan(), math.inf)
            x = x.masked_fill(mean.isnan() | std.isnan(), math.nan if gaps is None else 0.0)
        return self.finished(x if gaps is None else x.masked_fill(gaps, 0), dtype, False)


class _Output(_Conversion):
    """Unscales, transforms or derives one variable, and puts it on the data's levels."""

    def __init__(self, variable: Variable, dtype: Any, context: PackingContext) -> None:
        super().__init__(variable, dtype, context)
        self.data_orders = self.indices((axis, np.argsort(x)) for axis, x in variable.orders)
        self.scale = (x := variable.scale) and (self.constant(x[0]), self.constant(x[1]))

    def __call__(
        self, given: _Tensors, like: Tensor | None, maps: _Tensors, sizes: _Sizes
    ) -> Tensor:
        """Unless it has a dtype of its own, it takes that of `like`."""
        variable, y, dtype = self.variable, given[0], self.dtype
        if variable.maps:
            mean, std = self.own_maps(maps)
            y = y * std + mean
        if dtype is None and (self.scale or variable.function or variable.clip):
            dtype = torch.float64 if like is None else _inexact_dtype(like, torch.float64)
        if self.scale:
            wanted = torch.float64 if variable.function else dtype
            y = _unscaled(y, *self.scale, self.fits_float32, wanted)
        if variable.function:
            y = self.applied(given if variable.of else [y.to(torch.float64)], sizes)
        y = y if dtype is None else self.finished(y, dtype, True)
        if variable.levels:
            y = widen(y, widening_index(sizes[variable.core_dims[0]], list(variable.levels.span)))
        return _ordered(y, self.data_orders)


def output_mask(
    data: Sequence[Tensor], job: Job, output: Variable, widening: Callable[[int], Any]
) -> Tensor:
    """Find where NaN masks an output, in the `data` of the reads that its `masks` number.

    With "fill", a read must be NaN all along a dim that the output lacks. Otherwise one NaN masks
    its whole sample. `widening` gives the index that would `widen` a read with selected levels.
    """
    kept, reduce = (output.core_dims, torch.all) if job.missing == "fill" else ((), torch.any)
    gaps = []
    for i, x in zip(output.masks, data, strict=True):
        dims, gap = job.reads[i].core_dims, x.isnan()
        gap = widen(gap, widening(i)) if job.reads[i].levels and dims[0] in kept else gap
        gaps.append(_reduced(gap, dims, kept, output.core_dims, reduce))
    return functools.reduce(operator.or_, gaps)


def _reduced(
    gap: Tensor, dims: Sequence[str], kept: Sequence[str], onto: Sequence[str], reduce: Any
) -> Tensor:
    """Reduce all core dims but those that are `kept`, and line the rest up with `onto`."""
    for axis in range(len(dims), 0, -1):
        gap = gap if dims[axis - 1] in kept else reduce(gap, axis)
    return align(gap, [dim for dim in dims if dim in kept], onto)


def align(x: Tensor, dims: Sequence[str], wanted: Sequence[str]) -> Tensor:
    """Put a variable's core dims in the `wanted` order, with length 1 along those it lacks."""
    order = [1 + dims.index(dim) for dim in wanted if dim in dims]
    x = x if order == sorted(order) else x.movedim(order, sorted(order))
    for axis, dim in enumerate(wanted, 1):
        x = x if dim in dims else x.unsqueeze(axis)
    return x


def on_levels(x: Tensor, variable: Variable) -> Tensor:
    return x[:, slice(*variable.levels.span)] if variable.levels else x


def core_shape(variable: Variable, sizes: _Sizes) -> list[int]:
    """Give the lengths that the model has of a variable's core dims."""
    whole = [sizes[dim] for dim in variable.core_dims]
    return [_level_count(whole[0], list(variable.levels.span))] if variable.levels else whole


def cells_of(values: _Tensors, halo: int) -> list[int]:
    """Give the lengths of the halo axes, in those of these variables that are spatial."""
    return [functools.reduce(_larger, (x.size(axis) for x in values)) for axis in range(-halo, 0)]


def _ordered(x: Tensor, orders: list[tuple[int, Tensor]]) -> Tensor:
    for axis, order in orders:
        x = x.index_select(axis, order)
    return x


def one_step(function: _F) -> _F:
    """Record a function that is given a proxy as one call. It must be valid TorchScript."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        for x in args:
            if isinstance(x, fx.Proxy):
                return x.tracer.create_proxy("call_function", function, args, {})
        return function(*args)

    return call  # type: ignore[return-value]


@one_step
def require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


@one_step
def widen(x: Tensor, index: Tensor) -> Tensor:
    """Pick levels by `index`, where one past the last gives 0."""
    return torch.cat([x, torch.zeros_like(x[:, :1])], 1).index_select(1, index.to(x.device))


@one_step
def rescaled(mask: Tensor, cells: list[int]) -> Tensor:
    """Take a mask to a finer or coarser grid. A coarse cell is masked if all of it is."""
    for i, wanted in enumerate(cells):
        axis = mask.dim() - len(cells) + i
        if mask.size(axis) > wanted:
            mask = mask.unflatten(axis, [wanted, -1]).all(axis + 1)
        elif mask.size(axis) < wanted:
            mask = mask.repeat_interleave(wanted // mask.size(axis), axis)
    return mask


@one_step
def _scaled(x: Tensor, mean: Tensor, std: Tensor, fits: bool, result: torch.dtype) -> Tensor:
    working = _working_dtype(x, fits, result)
    x = x if _is_inexact(x) else x.to(working)
    return (x - mean.to(working)).div_(std.to(working))


@one_step
def _unscaled(y: Tensor, mean: Tensor, std: Tensor, fits: bool, result: torch.dtype) -> Tensor:
    working = _working_dtype(y, fits, result)
    return (y * std.to(working)).add_(mean.to(working))


@one_step
def _clipped(x: Tensor, low: float, high: float) -> Tensor:
    return (x if x.is_floating_point() else x.double()).clamp(low, high)


@one_step
def _cast(x: Tensor, dtype: torch.dtype, truncate: bool, message: str) -> Tensor:
    """Cast, and raise where torch would make up an integer for NaN or an overflow."""
    if x.dtype == dtype:
        return x
    cast = x.to(dtype)
    whole = x.trunc() if truncate and x.is_floating_point() and not _is_inexact(cast) else x
    if not (_is_inexact(cast) or torch.equal(cast.to(x.dtype), whole)):
        raise ValueError(message)
    return cast


@one_step
def _of_rank(y: Tensor, rank: int, message: str) -> Tensor:
    """Drop a last axis of length 1 that a function's result has to spare."""
    y = y.squeeze(-1) if y.dim() == rank + 1 else y
    if y.dim() != rank:
        raise ValueError(message)
    return y


@one_step
def _inexact_dtype(x: Tensor, otherwise: torch.dtype) -> torch.dtype:
    return x.dtype if _is_inexact(x) else otherwise


@one_step
def _broadcast(x: Tensor, cells: list[int]) -> Tensor:
    return x.expand([-1] * (x.dim() - len(cells)) + cells)


@one_step
def _larger(a: int, b: int) -> int:
    return max(a, b)


@one_step
def _level_count(whole: int, span: list[int]) -> int:
    return len(list(range(whole))[span[0] : span[1] : span[2]])


@one_step
def widening_index(whole: int, span: list[int]) -> Tensor:
    """Give the index with which `widen` puts the selected levels back on the whole dim."""
    levels = list(range(whole))[span[0] : span[1] : span[2]]
    return torch.tensor([levels.index(i) if i in levels else len(levels) for i in range(whole)])


def _working_dtype(x: Tensor, fits_float32: bool, result: torch.dtype) -> torch.dtype:
    """Choose the narrowest dtype in which scaling loses nothing."""
    small = [torch.float32, torch.float16, torch.bfloat16]
    narrow = fits_float32 and x.dtype in small and result in small
    return torch.float32 if narrow else torch.float64


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
