"""What a model does with a job's tensors, read from recordings of it on dummy values."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ftorch_dask._formats import exported
from ftorch_dask._model import state
from ftorch_dask._model.calling import Keys
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._program import footprint
from ftorch_dask._program.program import Program
from ftorch_dask._program.recorder import generalized, record
from ftorch_dask._step import shapes
from ftorch_dask._step.forward import Call
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Job
from ftorch_dask._trials import dummy

_LARGE_SAMPLE = 1 << 14  # values, past which trials take as few rows as they can
_ONLY_REAL = (
    "If it runs only on real data, declare every output's size and dtype to skip this trial."
)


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
    """`obstacle` says why the model must run as saved, and the defaults assume the worst.

    `cell_bytes` is the size of its widest layer, for one sample or one horizontal cell. For as
    much, `inner_bytes` is what one operation may take inside, and `sequences` what an attention is
    given.
    """

    trials: tuple[Trial, ...] = ()
    obstacle: str | None = None
    program: Program | None = None
    draws: bool = False
    may_write_input: bool = True
    needs_contiguous: bool = True
    cell_bytes: int = 1 << 10
    failure: tuple[list[torch.Size], Exception] | None = None
    inner_bytes: int = 0
    sequences: float = 0

    def require_trials(self, job: Job) -> tuple[Trial, ...]:
        """Give the trials, or raise the model's reason for refusing them."""
        if self.failure:
            message = shapes.failure(job, *self.failure, dummy.WHERE, _ONLY_REAL)
            raise ValueError(message) from self.failure[1]
        return self.trials

    def guard(self, call: Call) -> Call:
        """Wrap a call of the model, so that it gets memory that it may treat as it does."""
        if self.may_write_input:
            return lambda xs: call([x.clone(memory_format=torch.contiguous_format) for x in xs])
        return (lambda xs: call([x.contiguous() for x in xs])) if self.needs_contiguous else call


class _RefusedError(Exception):
    """The model raised on dummy values. The arguments are their shapes and its error."""


def inspect(job: Job, model: Loaded) -> Inspection:
    """Record the model at two batch sizes, or recall that. A model that keeps state is refused."""
    key = ("inspection", *dummy.signature(job), *dummy.windows(job, 32))
    return model.remember(key, functools.partial(_inspect, job, model))


def longest(job: Job, model: Loaded, axis: int) -> int:
    """Give the most that an exported model takes along the batch axis, 0, or a halo's, from -1."""
    found = [sys.maxsize]
    for i, slot in enumerate(job.inputs):
        key = job.signature.places[i]
        rank, example = 1 + len(slot.shape) + len(job.halos), model.examples.get(key)
        rank -= 0 if slot.spatial else len(job.halos)
        if example is not None and example.ndim == rank and (slot.spatial or not axis):
            length = shapes.unpermuted(tuple(example.shape), slot.permute)[axis]
            found.append(exported.bounds(model.exported, length)[1])
    return min(found)


def _inspect(job: Job, model: Loaded) -> Inspection:
    few = job.halos or sum(field.size for field in job.input_fields) > _LARGE_SAMPLE
    counts = [job.fixed_batch] * 2 if job.fixed_batch else [3, 2] if few else [5, 3]
    try:
        trials = tuple(_on_any_window(job, model, rows) for rows in counts)
    except _RefusedError as error:
        return Inspection((), "it fails on dummy values", draws=job.has_noise, failure=error.args)
    other, last = trials
    if not (other.program and last.program):
        return Inspection(trials, "its operations cannot be recorded", draws=job.has_noise)
    program = generalized(last.program, other.program)
    if model.source and model.source.escapes:
        program = replace(program, obstacle="it takes values out of torch, or forks")
    # A branch on a shape shows in no recording, and Python's own could hide anything.
    hidden = model.format == "pickle" or (model.source and model.source.may_write_in_a_branch)
    views = (each for each in program.operations if each.name in ("view", "as_strided"))
    cells = last.rows * math.prod(each.size for each in last.windows)
    return Inspection(
        tuple(replace(trial, program=None) for trial in trials),
        program.obstacle,
        program,
        program.draws or job.has_noise,
        bool(program.writes_input or program.obstacle or hidden),
        any(each.results[0].storage in program.varying for each in views),
        max(1, program.widest // cells),
        inner_bytes=footprint.widest_inside(program) // cells,
        sequences=footprint.attention_rows(program) / cells,
    )


def _on_any_window(job: Job, model: Loaded, rows: int) -> Trial:
    """A whole field is slow to try, and many models take any size."""
    cells = 32 if len(job.halos) < 3 else 12
    small, whole = (dummy.windows(job, cells, whole) for whole in (False, True))
    if small != whole:
        pairs = zip(small, job.halos, strict=True)
        sizes = {window.size * halo.scale for window, halo in pairs if halo.width is None}
        try:
            trial = _trial(job, model, rows, small)
        except _RefusedError:
            return _trial(job, model, rows, whole)
        if all(sizes <= set(result.shape) for result in trial.results):
            return trial
    return _trial(job, model, rows, whole)


def _trial(job: Job, model: Loaded, rows: int, windows: tuple[Window, ...]) -> Trial:
    tensors, names = dummy.tensors(job, model, rows, windows), None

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


def _refuse_writes(model: Loaded, program: Program) -> None:
    written = program.written
    if found := [_memory(x) for value, x in program.constants.items() if value.storage in written]:
        own = state.attributes(model.module).items()
        names = (name for name, x in own if isinstance(x, torch.Tensor) and _memory(x) in found)
        raise state.StatefulModelError.of(model.name, next(names, "a constant"))


def _written_first(changed: dict[str, torch.Tensor], first: Program, second: Program) -> set[str]:
    """Name the attributes that one call set, and that made no difference to the next."""
    read = set(map(_memory, second.constants.values()))
    alike = not generalized(first, second).obstacle
    return {name for name, x in changed.items() if alike and _memory(x) not in read}


def _memory(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else id(x)
