"""Small dummy arguments, for trying a model or a function before there is data."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ftorch_dask._engine.forward import ForwardPass, model_dtype
from ftorch_dask._engine.job import Job
from ftorch_dask._grids.geometry import Window
from ftorch_dask._models.compare import attempt, mixes_samples, repeats_itself
from ftorch_dask._models.devices import CPU, arithmetic
from ftorch_dask._models.loaded import LoadedModel, without_gradients
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.errors import first_line
from ftorch_dask._spec.functions import FrozenFunction

# The core shape and the dtype of each of a function's arguments.
ArgumentShapes = Sequence[tuple[tuple[int, ...], np.dtype | None]]
WHERE = "a trial with dummy values"
ORDINARY = (0.25, 0.75)  # which roots and logarithms accept
# What a model that does its own scaling meets: winds, temperatures, pressures and trace gases.
PHYSICAL = ((-30.0, 30.0), (200.0, 320.0), (5e4, 1.05e5), (0.0, 2e-9))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run a model here without gradients, and without moving the caller's random numbers on."""
    with without_gradients(), torch.random.fork_rng(devices=[]), arithmetic(None, CPU):
        yield


def signature(job: Job) -> tuple[Hashable, ...]:
    """Give what a job's tensors depend on, apart from their rows and windows."""
    layouts = [
        (layout.shape, layout.permute, str(layout.dtype), layout.scaled, layout.spatial)
        for layout in job.inputs
    ]
    dtypes = [variable.dtype for variable in job.input_variables]
    return (*layouts, *dtypes, job.signature, job.fixed_batch, len(job.halos), job.has_noise)


def windows(job: Job, cells: int, whole: bool = True) -> tuple[Window, ...]:
    """Make windows of about `cells`. Dims that are never split keep their length if `whole`."""
    unsplit = [halo.size if whole else 32 * (1 + axis) for axis, halo in enumerate(job.halos)]
    lengths = [
        min(halo.size, unsplit[axis] if halo.width is None else cells + axis * halo.stride)
        for axis, halo in enumerate(job.halos)
    ]
    return tuple(halo.window(0, n) for halo, n in zip(job.halos, lengths, strict=True))


def tensors(job: Job, model: LoadedModel, rows: int, over: Sequence[Window]) -> list[torch.Tensor]:
    """Make the model's arguments, of ordinary values."""
    random, made = np.random.default_rng(rows), []
    for index, layout in enumerate(job.inputs):
        shape = layout.tensor_shape(rows, [window.size for window in over])
        dtype = model_dtype(job, model, index)
        made.append(torch.tensor(_values(random, shape, ORDINARY, dtype)).to(model.device, dtype))
    return made


def variables(
    forward: ForwardPass, rows: int, over: Sequence[Window], span: tuple[float, float] = ORDINARY
) -> list[torch.Tensor]:
    """Make a batch of data that packing takes to values in `span`."""
    job, random, made = forward.job, np.random.default_rng(rows), []
    pairs = zip(job.inputs, forward.model_dtypes, strict=True)
    dtypes = [dtype for layout, dtype in pairs for _ in layout.reads]
    dtypes += [torch.float64] * (len(job.reads) - len(dtypes))  # maps and cotangents
    for variable, seen, dtype in zip(job.reads, dtypes, forward.dtypes, strict=True):
        x = _values(random, (rows, *variable.shape, *variable.cells(over)), span, seen)
        if variable.scale:
            mean, std = (np.reshape(each, each.shape + (1,) * len(over)) for each in variable.scale)
            x = x * std + mean
        for axis, order in variable.orders:
            x = x.take(np.argsort(order), 1 + axis)
        made.append(torch.tensor(x).to(forward.home, torch_dtype(dtype)))
    return made


def _values(
    random: np.random.Generator, shape: Sequence[int], span: tuple[float, float], dtype: torch.dtype
) -> np.ndarray:
    """Draw values in `span`. Integers are 1, which suits an index that counts from 0 or 1."""
    return random.uniform(*span, shape) if dtype.is_floating_point else np.ones(shape)


def function_examples(arguments: ArgumentShapes, rows: int) -> Iterator[list[torch.Tensor]]:
    """Make arguments of ordinary values, and then of each physical size."""
    random = np.random.default_rng(rows)
    dtypes = [torch_dtype(dtype or np.dtype("f8")) for _, dtype in arguments]
    for span in (ORDINARY, *PHYSICAL):
        pairs = zip(arguments, dtypes, strict=True)
        yield [torch.tensor(_values(random, (rows, *x), span, t)).to(t) for (x, _), t in pairs]


def try_function(
    function: Callable[..., Any], title: str, arguments: ArgumentShapes
) -> tuple[FrozenFunction, tuple[int, ...]]:
    """Freeze a function, and give its result's core shape. It must depend on one sample alone."""
    with unobserved(), np.errstate(all="ignore"):
        examples = (next(function_examples(arguments, rows)) for rows in (3, 7))
        shapes = {_result_shape(function, title, given) for given in examples}
        if len(shapes) > 1:
            raise ValueError(f"{title} gives a shape that depends on the number of samples.")
        trials = [*function_examples(arguments, 5), *_awkward(arguments)]
        results = [_independent(function, title, given) for given in trials]
    try:
        return FrozenFunction.of(function, b"".join(results)), shapes.pop()
    except Exception as error:
        raise TypeError(f"{title} cannot be sent to workers: {error}") from error


def _awkward(arguments: ArgumentShapes) -> Iterator[list[torch.Tensor]]:
    """Make arguments whose middle sample is NaN, and then 0, which a function may treat apart."""
    for value in (torch.nan, 0.0):
        given, row = next(function_examples(arguments, 5)), torch.tensor(2)
        yield [x.index_fill(0, row, value) if x.is_floating_point() else x for x in given]


def _result_shape(function: Callable, title: str, given: list[torch.Tensor]) -> tuple[int, ...]:
    shown = ", ".join(str(tuple(x.shape)) for x in given)
    try:
        y = function(*given)
    except Exception as error:
        raise ValueError(
            f"{title} raised {type(error).__name__}: {first_line(error)}. It was given float64 "
            f"tensors of {shown} with dummy values, which are (batch, *core dims). A variable with "
            "no core dims needs [:, None] to meet a profile."
        ) from error
    if not isinstance(y, torch.Tensor) or y.is_complex():
        raise TypeError(f"{title} must give one real tensor, not {y!r:.60}. Write it in torch.")
    if y.shape[:1] != given[0].shape[:1]:
        raise ValueError(
            f"{title} gave the shape {tuple(y.shape)} for {shown}, where it must give one row for "
            "each sample."
        )
    return tuple(y.shape[1:])


def _independent(function: Callable[..., Any], title: str, given: list[torch.Tensor]) -> bytes:
    """Give the function's result, if it depends on neither chance nor the other samples."""

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [function(*tensors).double()]

    if not (results := attempt(run, given, draws=False)):  # it refuses such values
        return b""
    if not repeats_itself(run, given):
        raise ValueError(f"{title} gives other values each time. It may not draw, or keep state.")
    if mixes_samples(run, given, (0, 2, 4), draws=False, share=1e-9):
        raise ValueError(
            f"{title} mixes the samples in a batch, so results would depend on the chunking. "
            "Axis 0 is the batch: give a mean, a maximum or a sum its dim=."
        )
    return results[0].detach().contiguous().numpy().tobytes()
