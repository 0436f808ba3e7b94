"""Checking that a model's results are what the spec says, and explaining when they are not."""

import itertools
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeVar

import torch

from ftorch_dask._engine.job import Job, Layout
from ftorch_dask._grids.geometry import Halo, Window
from ftorch_dask._models.loaded import Keys
from ftorch_dask._spec.arguments import Const
from ftorch_dask._spec.errors import first_line

T = TypeVar("T")


def in_order(model: str, results: list[T], names: Keys, keys: Keys, count: int) -> list[T]:
    """Put a model's results in the order of the spec's `count` outputs, or of its `keys`."""
    if keys is not None:
        if names is None or set(names) != set(keys):
            got = f"the keys {list(names)}" if names else f"{len(results)} unnamed results"
            raise ValueError(f"outputs has the keys {list(keys)}, but {model} returns {got}.")
        return [results[names.index(key)] for key in keys]
    if len(results) != count:
        raise ValueError(
            f"{model} returns {len(results)} tensors, but outputs has {count} entries. Give one "
            "entry for each tensor, with a Concat or Stack for one that holds several variables."
        )
    if names is not None and count > 1:
        raise ValueError(f"{model} returns the keys {list(names)}, so make outputs a dict.")
    return results


def conformed(
    job: Job, found: tuple[list[torch.Tensor], Keys], rows: int, windows: Sequence[Window]
) -> list[torch.Tensor]:
    """Turn what a call of the model `found` into one tensor for each of the job's outputs."""
    results = in_order(job.name, *found, job.output_keys, len(job.outputs))
    return [conform(job, x, y, rows, windows) for x, y in zip(job.outputs, results, strict=True)]


def conform(
    job: Job, layout: Layout, y: torch.Tensor, rows: int, windows: Sequence[Window]
) -> torch.Tensor:
    """Shape a result as (rows, *layout.shape, *own cells). Axes of length 1 may come or go."""
    shrunk = shrinkage(job, layout, y.shape, rows, windows)
    pairs = list(zip(windows, shrunk, strict=True))
    y = y.reshape(layout.tensor_shape(rows, [int((x.size - 2 * by) * x.scale) for x, by in pairs]))
    y = y.permute(inverse(layout.permute)) if layout.permute else y
    if not layout.spatial:
        return y.reshape(*y.shape, *[1] * len(windows))
    starts = ((int((x.start - x.low - by) * x.scale), x.cells) for x, by in pairs)
    index: Any = (..., *(slice(i, i + cells) for i, cells in starts))
    return y[index] if windows else y


def shrinkage(
    job: Job, layout: Layout, shape: tuple[int, ...], rows: int, windows: Sequence[Window]
) -> tuple[int, ...]:
    """Give the cells that a result has lost at each end of each window, or explain its misfit."""
    pairs = zip(job.halos, windows, strict=True)
    choices = (possible_shrinkage(*x, shape) if layout.spatial else [0] for x in pairs)
    for shrunk in itertools.product(*choices):
        cells = [int((x.size - 2 * by) * x.scale) for x, by in zip(windows, shrunk, strict=True)]
        if [n for n in shape if n != 1] == [n for n in layout.tensor_shape(rows, cells) if n != 1]:
            return shrunk
    raise ValueError(_misfit(job, layout, tuple(shape), rows, windows))


def possible_shrinkage(halo: Halo, window: Window, shape: Sequence[int]) -> list[int]:
    """List the cells that a window may lose at each end, for a result with one of these lengths.

    A model that pads only some of its layers loses less than its halo.
    """
    lengths, scale = {1, *shape}, window.scale
    some = [int(window.size - n // scale) // 2 for n in shape] if scale >= 1 else []
    return [
        by
        for by in dict.fromkeys([0, halo.padding, *some])
        if 0 <= by <= halo.padding
        and (window.size - 2 * by) * scale in lengths
        and not (window.start - window.low - by) * scale % 1
    ]


def unpermuted(shape: tuple[int, ...], permute: tuple[int, ...] | None) -> tuple[int, ...]:
    """Undo `permute` on a shape, unless the shape has another number of axes."""
    fits = permute is not None and len(permute) == len(shape)
    return tuple(shape[axis] for axis in inverse(permute or ())) if fits else shape


def check_rows(
    model: str, shape: tuple[int, ...], permute: tuple[int, ...] | None, rows: int
) -> None:
    if rows > 1 and unpermuted(shape, permute)[:1] != (rows,):
        raise ValueError(
            f"{model} returned shape {shape} for a batch of {rows} samples, where it must give one "
            f"row for each. If it was traced for a fixed number of rows, say so with fixed_batch. "
            "If batch is not its first axis, use permute_dims."
        )


def inverse(permute: tuple[int, ...]) -> list[int]:
    return sorted(range(len(permute)), key=permute.__getitem__)


def _contents(layout: Layout) -> str:
    """Say what a tensor is made of, as in "'T': 30 along 'lev', 'ps': 1"."""
    parts = []
    for x in layout.variables:
        axes = [f"{n} along {dim!r}" for dim, n in zip(x.core_dims, x.shape, strict=True)]
        parts.append(f"{x.name!r}: {' x '.join(axes) or 1}")
    return ", ".join(parts)


def _misfit(
    job: Job, layout: Layout, shape: tuple[int, ...], rows: int, windows: Sequence[Window]
) -> str:
    """Explain why a result's shape does not fit, and name the halo or scale that would."""
    check_rows(job.name, shape, layout.permute, rows)
    wanted = layout.tensor_shape(rows, [int(window.size * window.scale) for window in windows])
    output = f"its output ({_contents(layout)})"
    message = f"{job.name} returned shape {shape}, but {output} needs {wanted}."
    lengths = unpermuted(shape, layout.permute) if layout.spatial else ()
    for halo, window, got in zip(job.halos[::-1], windows[::-1], lengths[::-1], strict=False):
        lost = window.size - got / Fraction(halo.scale)
        seen = f"{message} Along {halo.dim!r} it gave {got} cells for {window.size}"
        if not lost and (halo.padding * halo.scale) % 1:
            return f"{seen}, so its halo must be a multiple of {halo.scale.denominator}."
        if lost not in (0, 2 * halo.padding):
            for inner in (window.size - 2 * halo.padding, window.size):
                ratio = Fraction(got, max(inner, 1))
                if ratio != 1 and ratio != halo.scale and 1 in ratio.as_integer_ratio():
                    return f"{seen}, so it seems to need scale={ratio}, or else another halo."
            if lost < 0 or lost % 2:
                return f"{seen}, which no halo explains. Check align and scale."
            if lost // 2 == halo.width:
                return f"{seen}. A model that shrinks cannot have the boundary 'none'."
            return f"{seen}, so it seems to have a halo of {lost // 2}, not {halo.width}."
    return f"{message} Check the outputs' dims and sizes, and the number of levels."


def failure(
    job: Job, shapes: Sequence[Sequence[int]], error: Exception, where: str, otherwise: str = ""
) -> str:
    """Tell the user why the model raised, and the likeliest remedy, or else `otherwise`."""
    cause, lines = f"{type(error).__name__}: {first_line(error)}", str(error).strip().splitlines()
    if "TorchScript interpreter" in cause:  # which lists the model's source first
        cause = next((x for x in lines if re.match(r"[\w.]*(Error|Exception): ", x)), lines[-1])
    pairs = zip(shapes, job.inputs, strict=True)
    given = "; ".join(f"{tuple(shape)} from {_contents(layout)}" for shape, layout in pairs)
    rows = unpermuted(tuple(shapes[0]), job.inputs[0].permute)[0]
    remedy = _remedy(job, cause, rows) or otherwise
    text = f"{job.name} raised {cause.rstrip('. ')}. It was given {given}, on {where}. {remedy}"
    return text.strip()


def _remedy(job: Job, cause: str, rows: int) -> str | None:
    """Suggest a remedy from the words of torch's error, for a batch of `rows`."""
    if re.search(r"List\[Tensor\]' for argument", cause):
        return "For a list of tensors, put a list inside inputs, as in inputs=[[a, b], c]."
    if re.search(r"(List|Tuple|Dict)\[.*' for argument", cause):
        return "Each entry of inputs is one tensor, so wrap the model in a module that takes those."
    if re.search(r"'(float|int|bool|str)' for argument|missing value for argument", cause):
        return "An argument that is the same for every sample, such as a time step, is a Const."
    if re.search(r"'Tensor.*' for argument .* found type '(float|int|bool)'", cause):
        return "It takes that Const as a tensor, as in Const(torch.tensor(1800.0))."
    along_batch = rf"size \[{rows}\b.* at dimension 0|0 with size {rows}$|singleton dimension 0"
    if re.search(rf"{along_batch}|list but found {rows}$", cause):
        return "If it was traced for a fixed number of rows, say so with fixed_batch."
    if job.halos and re.search(r"must match except in|at non-singleton dimension [2-9]", cause):
        return "If it pools, as a U-Net does, set align to the factor by which it coarsens."
    mismatch = r"\(\d+x(\d+) and (\d+)x\d+\)|a \((\d+)\) must match .* b \((\d+)\)"
    if found := re.search(mismatch, cause):
        sizes = [int(n) for n in found.groups() if n]
        ours = {math.prod(layout.shape) for layout in job.inputs}
        if not job.halos and not any(layout.shape for layout in job.inputs):
            return "Each sample is one value. Name the dims that it sees, as in Var('T', 'lev')."
        if job.halos and not ours.intersection(sizes):
            return "If it takes a field of one size only, give those dims a halo of None."
        given, taken = sizes if sizes[0] in ours or sizes[1] not in ours else sizes[::-1]
        return (
            f"It seems to take {taken} features where these give {given}. Select or interpolate "
            "to the levels that the model was trained on."
        )
    if re.search(r"same device|'CUDA' backend|NVIDIA driver|with CUDA|support for cuda", cause):
        return (
            "A device seems to be baked into it, as tracing does. Script the model instead, or "
            "run it on that device, with every output's size and dtype declared."
        )
    consts = any(isinstance(x, Const) for x in job.signature.items.values())
    if consts and re.search(r"Guard failed: (?!.*size)|Expected input at \S+ to be equal", cause):
        return (
            "Exporting bakes a Const's number in. To change it later, annotate that argument, as "
            "in dt: float, and save the module again; or make it a tensor."
        )
    if re.search(r"Guard failed|Expected input at|is invalid for input of size", cause):
        return (
            "It seems to be traced or exported for other shapes. If it takes a fixed number of "
            "rows, say so with fixed_batch, or export it with a dynamic batch dim."
        )
    if re.search(r"(?i)scalar type|dtype|boolean tensor|must be long|int32 or int64", cause):
        return "An index or a mask needs dtype= in its Var."
    return None
