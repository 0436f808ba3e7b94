"""Trying a model or a function on dummy values, and what its recordings show."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import Generator

from ftorch_dask._engine import reach, shapes
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.passes import ForwardPass, GradientPass, Tensors, model_dtype
from ftorch_dask._grids.geometry import Window
from ftorch_dask._models.compare import attempt, mixes_samples, repeats_itself
from ftorch_dask._models.devices import CPU, arithmetic
from ftorch_dask._models.dispatch import BiasWatcher
from ftorch_dask._models.formats import exported
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.loaded import Keys, LoadedModel, attributes, without_gradients
from ftorch_dask._models.program import Program, attention_rows, widest_inside
from ftorch_dask._models.recorder import record, with_batch_axes
from ftorch_dask._models.shadow import is_elementwise
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.errors import LoadError, first_line
from ftorch_dask._spec.functions import FrozenFunction

# The core shape and the dtype of each of a function's arguments.
ArgumentShapes = Sequence[tuple[tuple[int, ...], np.dtype | None]]
_Span = tuple[float, float]
IN_A_TRIAL = "a trial with dummy values"
ORDINARY = (0.25, 0.75)  # which roots and logarithms accept
# What a model that does its own scaling meets: winds, temperatures, pressures and trace gases.
PHYSICAL = ((-30.0, 30.0), (200.0, 320.0), (5e4, 1.05e5), (0.0, 2e-9))
_LARGE_SAMPLE = 1 << 14  # values, past which trials take as few rows as they can
_IF_ONLY_ON_REAL_DATA = "If it runs only on real data, declare every output's size and dtype."


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run a model here without gradients, and without moving the caller's random numbers on."""
    with without_gradients(), torch.random.fork_rng(devices=[]), arithmetic(None, CPU):
        yield


def trial_key(job: Job) -> tuple[Hashable, ...]:
    """Give what a job's tensors depend on, apart from their rows and windows."""
    layouts = [
        (layout.shape, layout.permute, str(layout.dtype), layout.scaled, layout.spatial)
        for layout in job.inputs
    ]
    dtypes = [variable.dtype for variable in job.input_variables]
    return (*layouts, *dtypes, job.signature, job.fixed_batch, len(job.halos), job.has_noise)


def dummy_windows(job: Job, cells: int, whole: bool = True) -> tuple[Window, ...]:
    """Make windows of about `cells`. Dims that are never split keep their length if `whole`."""
    unsplit = [halo.size if whole else 32 * (1 + axis) for axis, halo in enumerate(job.halos)]
    lengths = [
        min(halo.size, unsplit[axis] if halo.width is None else cells + axis * halo.stride)
        for axis, halo in enumerate(job.halos)
    ]
    return tuple(halo.window(0, n) for halo, n in zip(job.halos, lengths, strict=True))


def dummy_tensors(
    job: Job, model: LoadedModel, rows: int, over: Sequence[Window], span: _Span = ORDINARY
) -> list[torch.Tensor]:
    """Make the model's arguments, of values in `span`."""
    random, made = np.random.default_rng(rows), []
    for index, layout in enumerate(job.inputs):
        shape = layout.tensor_shape(rows, [window.size for window in over])
        dtype = model_dtype(job, model, index)
        made.append(torch.tensor(_values(random, shape, span, dtype)).to(model.device, dtype))
    return made


def dummy_variables(
    forward: ForwardPass, rows: int, over: Sequence[Window], span: _Span = ORDINARY
) -> list[torch.Tensor]:
    """Make a batch of data that packing takes to values in `span`."""
    job, random, made = forward.job, np.random.default_rng(rows), []
    pairs = zip(job.inputs, forward.model_dtypes, strict=True)
    dtypes = [dtype for layout, dtype in pairs for _ in layout.reads]
    dtypes += [torch.float64] * (len(job.reads) - len(dtypes))  # extras, maps and cotangents
    for variable, seen, dtype in zip(job.reads, dtypes, forward.dtypes, strict=True):
        seen = torch_dtype(variable.argument_dtype or seen)
        x = _values(random, (rows, *variable.shape, *variable.cells(over)), span, seen)
        if variable.scale:
            mean, std = (np.reshape(each, each.shape + (1,) * len(over)) for each in variable.scale)
            x = x * std + mean
        for axis, order in variable.orders:
            x = x.take(np.argsort(order), 1 + axis)
        made.append(torch.tensor(x).to(forward.home, torch_dtype(dtype)))
    return made


def _values(random: Generator, shape: Sequence[int], span: _Span, dtype: torch.dtype) -> np.ndarray:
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
        trials, row = list(function_examples(arguments, 5)), torch.tensor(2)
        for value in (torch.nan, 0.0):  # a function may treat such a sample apart
            given = (x.index_fill(0, row, value) if x.is_floating_point() else x for x in trials[0])
            trials.append(list(given))
        results = [_independent(function, title, given) for given in trials]
    try:
        return FrozenFunction.of(function, b"".join(results)), shapes.pop()
    except Exception as error:
        raise TypeError(f"{title} cannot be sent to workers: {error}") from error


def _result_shape(function: Callable, title: str, given: list[torch.Tensor]) -> tuple[int, ...]:
    shown = ", ".join(str(tuple(x.shape)) for x in given)
    try:
        y = function(*given)
    except Exception as error:
        raise ValueError(
            f"{title} raised {type(error).__name__}: {first_line(error)}. It was given float64 "
            f"tensors of {shown} with dummy values, which are (batch, *core dims). A variable with "
            "no core dims needs [:, None] to meet a profile, and an index needs dtype='int64'."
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


@dataclass(frozen=True)
class Trial:
    """One pass over dummy values. `results` have shapes and dtypes, and no data."""

    rows: int
    windows: tuple[Window, ...]
    results: list[torch.Tensor]
    names: Keys
    program: Program | None


@dataclass(frozen=True)
class Inspection:
    """What is known of a model. `obstacle` says why it must run as saved, if it must.

    The sizes are for one sample, or one horizontal cell. `cell_bytes` is that of the widest layer,
    and `inner_bytes` the most that one operation takes inside. `sequences` counts those that an
    attention layer is given.
    """

    trials: tuple[Trial, ...] = ()
    obstacle: str | None = None
    program: Program | None = None
    draws: bool = False  # whether the recorded pass took random numbers from torch
    random: Literal["yes", "maybe", "no"] = "maybe"
    may_write_input: bool = True
    needs_contiguous: bool = True
    cell_bytes: int = 1 << 10
    failure: tuple[list[torch.Size], Exception] | LoadError | None = None
    inner_bytes: int = 0
    sequences: float = 0

    @property
    def windows(self) -> tuple[Window, ...]:
        return self.trials[-1].windows if self.trials else ()

    def why_not_tried(self, job: Job, remedy: str = "") -> str:
        """Explain the `failure`, with the `remedy` unless a likelier one is known."""
        if isinstance(self.failure, tuple):
            return shapes.failure(job, *self.failure, IN_A_TRIAL, remedy)
        return str(self.failure)

    def require_trials(self, job: Job) -> tuple[Trial, ...]:
        """Give the trials, or raise the reason that there are none."""
        if isinstance(self.failure, tuple):
            raise ValueError(self.why_not_tried(job, _IF_ONLY_ON_REAL_DATA)) from self.failure[1]
        if self.failure:
            raise self.failure
        return self.trials

    def kept_dims(self, job: Job) -> tuple[str, ...]:
        """Name the halo dims along which every result is known to be as long as its window."""
        if not (self.trials and job.halos):
            return ()
        trial, lost = self.trials[0], []
        results = shapes.in_order(
            job.name, trial.results, trial.names, job.output_keys, len(job.outputs)
        )
        for layout, y in zip(job.outputs, results, strict=True):
            lost.append(shapes.shrinkage(job, layout, y.shape, trial.rows, trial.windows))
        return tuple(dim for dim, *each in zip(job.halo_dims, *lost, strict=True) if not any(each))

    def shares_draws(self, job: Job) -> bool:
        """Whether one random number may reach several cells, which may lie in different tiles."""
        if not (self.program and self.draws) or all(x.width is None for x in job.halos):
            return False
        cells, drawn = self.program.outputs[0].shape[-len(job.halos) :], set[int]()
        for each in self.program.operations:
            if each.results and (each.draws or not drawn.isdisjoint(x.storage for x in each.reads)):
                by_cell = each.is_view or each.name in ("cat", "stack") or is_elementwise(each)
                if not by_cell or each.results[0].shape[1:][-len(cells) :] != cells:
                    return True
                drawn.update(x.storage for x in each.results)
        return job.has_noise

    def safe(self, tensors: Tensors) -> Tensors:
        """Copy tensors that the model may write to, or that it needs to be contiguous."""
        if self.may_write_input:
            return [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        return [x.contiguous() for x in tensors] if self.needs_contiguous else tensors


class _RefusedError(Exception):
    """The model raised on dummy values. The arguments are their shapes and its error."""


def inspect(job: Job, model: LoadedModel) -> Inspection:
    """Record the model at two batch sizes, or recall that. A model that keeps state is refused."""
    key = ("inspection", *trial_key(job), *dummy_windows(job, 32))
    return model.remember(key, functools.partial(_inspect, job, model))


def inspect_here(job: Job, archive: ModelArchive) -> Inspection:
    """Inspect the model on this process's CPU, which may be unable to load it."""
    try:
        model = job.load(archive)
    except LoadError as error:
        return Inspection(obstacle="it cannot be loaded here", failure=error)
    with unobserved():
        found = inspect(job, model)
        # A wrong halo or align often shows first as a failure or an odd shape, which names neither.
        fits = _fits_its_tiles(job, found)
        if not fits and (advice := reach.misfit(job, reach.measure(job, model))):
            cause = found.why_not_tried(job) if found.failure else ""
            raise ValueError(f"{cause} {advice}".strip())
        return found


def _fits_its_tiles(job: Job, inspection: Inspection) -> bool:
    results = [y for trial in inspection.trials[-1:] for y in trial.results]
    return all(
        results
        and all(shapes.possible_shrinkage(x, inspection.windows[i], y.shape) for y in results)
        for i, x in enumerate(job.halos)
        if x.width is not None
    )


def saved_pass(job: Job, model: LoadedModel, where: str = IN_A_TRIAL) -> ForwardPass:
    """Make a pass for trials, which runs the model as saved. It is backward if the job is."""
    inspection, kind = inspect(job, model), GradientPass if job.derivative else ForwardPass
    return kind(job, model, CPU, where, lambda xs: model(inspection.safe(xs), job.signature))


def longest_exported(job: Job, model: LoadedModel, axis: int) -> int:
    """Give the most that an exported model takes along the batch axis, 0, or a halo's, from -1."""
    found = [sys.maxsize]
    for i, layout in enumerate(job.inputs):
        key = job.signature.places[i]
        rank, example = 1 + len(layout.shape) + len(job.halos), model.examples.get(key)
        rank -= 0 if layout.spatial else len(job.halos)
        if example is not None and example.ndim == rank and (layout.spatial or not axis):
            length = shapes.unpermuted(tuple(example.shape), layout.permute)[axis]
            found.append(exported.bounds(model.exported, length)[1])
    return min(found)


def _inspect(job: Job, model: LoadedModel) -> Inspection:
    few = job.halos or sum(variable.size for variable in job.input_variables) > _LARGE_SAMPLE
    counts = [job.fixed_batch] * 2 if job.fixed_batch else [3, 2] if few else [5, 3]
    # Unless a recording shows all that the model does, it may draw wherever its code allows.
    random: Any = "yes" if job.has_noise else "maybe" if model.may_draw else "no"
    unknown = Inspection(draws=job.has_noise, random=random)
    try:
        trials = tuple(_on_any_window(job, model, rows) for rows in counts)
    except _RefusedError as error:
        return replace(unknown, obstacle="it fails on dummy values", failure=error.args)
    other, last = trials
    if not (other.program and last.program):
        return replace(unknown, trials=trials, obstacle="its operations cannot be recorded")
    program = with_batch_axes(last.program, other.program)
    if attention_rows(program):
        _refuse_lost_bias(job, model, dummy_tensors(job, model, last.rows, last.windows))
    if model.source and model.source.escapes:
        program = replace(program, obstacle="it takes values out of torch, or forks")
    # While it is recorded, such an encoder leaves its fast path, which gives 0 for padding.
    encoders = (x for x in model.module.modules() if isinstance(x, torch.nn.TransformerEncoder))
    if any(x.use_nested_tensor and not x.mask_check for x in encoders):
        program = replace(program, obstacle="it has a TransformerEncoder with mask_check=False")
    # A recording shows only the branches that were taken, and another may write to an input.
    hidden = model.format == "pickle" or (model.source and model.source.may_write_in_a_branch)
    views = (each for each in program.operations if each.name in ("view", "as_strided"))
    draws = program.draws or job.has_noise
    if draws or not program.obstacle:
        random = "yes" if draws else "no"
    elif random == "maybe":  # NumPy's draws, for one, show only in the results
        tensors = dummy_tensors(job, model, last.rows, last.windows)
        same = repeats_itself(lambda xs: model(xs, job.signature)[0], tensors)
        random = "maybe" if same else "yes"
    cells = last.rows * math.prod(each.size for each in last.windows)
    return Inspection(
        tuple(replace(trial, program=None) for trial in trials),
        program.obstacle,
        program,
        draws,
        random,
        bool(program.writes_input or program.obstacle or hidden),
        any(each.results[0].storage in program.varying for each in views),
        max(1, program.widest // cells),
        inner_bytes=widest_inside(program) // cells,
        sequences=attention_rows(program) / cells,
    )


def _on_any_window(job: Job, model: LoadedModel, rows: int) -> Trial:
    """Try the model on a small window if it takes one, since a whole field is slow to try."""
    cells = 32 if len(job.halos) < 3 else 12
    small, whole = (dummy_windows(job, cells, whole) for whole in (False, True))
    if small != whole:
        pairs = zip(small, job.halos, strict=True)
        sizes = {window.size * halo.scale for window, halo in pairs if halo.width is None}
        with contextlib.suppress(_RefusedError):
            trial = _trial(job, model, rows, small)
            if all(sizes <= set(result.shape) for result in trial.results):
                return trial
    return _trial(job, model, rows, whole)


def _trial(job: Job, model: LoadedModel, rows: int, windows: tuple[Window, ...]) -> Trial:
    tensors, names = dummy_tensors(job, model, rows, windows), None

    def function(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        nonlocal names
        results, names = model(given, job.signature)
        return results

    try:
        program, results = record(function, tensors)
    except Exception:  # the model's fault or the recorder's, which only running without it tells
        try:
            program, results = None, function(tensors)
        except Exception as error:
            raise _RefusedError([x.shape for x in tensors], error) from None
    if program:
        _refuse_writes(model, program)
        changed = model.changes()
        if changed and all(isinstance(x, torch.Tensor) for x in changed.values()):
            model.scratch |= _written_first(changed, program, record(function, tensors)[0])
    model.check_state()
    return Trial(rows, windows, [result.to("meta") for result in results], names, program)


def _refuse_writes(model: LoadedModel, program: Program) -> None:
    """Refuse a model whose recording writes to one of its own tensors."""
    written = program.written
    if found := [_address(x) for value, x in program.constants.items() if value.storage in written]:
        own = attributes(model.module).items()
        names = (name for name, x in own if isinstance(x, torch.Tensor) and _address(x) in found)
        raise model.stateful_error(next(names, "a constant"))


def _refuse_lost_bias(job: Job, model: LoadedModel, tensors: Tensors) -> None:
    """Run the model once more, since a live module leaves its fast path while it is recorded."""
    with BiasWatcher() as watcher:
        attempt(lambda xs: model(xs, job.signature)[0], tensors, draws=False)
    if watcher.found:
        raise ValueError(
            f"{job.name} gives a TransformerEncoderLayer an additive mask, such as ALiBi. Without "
            "gradients, torch's fast path takes that as a boolean mask, so results would differ "
            "from those in training. Set `activation_relu_or_gelu = 0` on each such layer, which "
            "keeps it off that path."
        )


def _written_first(changed: dict[str, torch.Tensor], first: Program, second: Program) -> set[str]:
    """Name the attributes that one call set, and that made no difference to the next."""
    read = set(map(_address, second.constants.values()))
    alike = not with_batch_axes(first, second).obstacle
    return {name for name, x in changed.items() if alike and _address(x) not in read}


def _address(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else id(x)
