"""Checks that run the model on dummy values or a few real rows, and say what a call will cost."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import torch
from dask.utils import format_bytes

from ftorch_dask._checks.findings import CannotCheckError, Finding
from ftorch_dask._engine import trials
from ftorch_dask._engine.backend import backend_for, require_dropout_as_asked, require_independent
from ftorch_dask._engine.graph.chunks import chunk_bytes, chunks_of, common_chunks
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.kernel.batches import batch_sizing, why_copied
from ftorch_dask._engine.kernel.chunk import Chunk
from ftorch_dask._engine.kernel.run import verify_on_real_rows, why_packed
from ftorch_dask._engine.passes import GradientPass, Tape, Tensors
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.reach import Reach, measure, misfit
from ftorch_dask._engine.trials import ORDINARY, PHYSICAL, Inspection, dummy_variables, inspect
from ftorch_dask._grids.geometry import Halo, Window
from ftorch_dask._models.compare import agree, attempt, close, differing
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.loaded import LoadedModel, call_module
from ftorch_dask._models.program import Program, across_samples
from ftorch_dask._models.recorder import record
from ftorch_dask._spec.errors import LoadError, OptionError, UnseedableError, first_line

_OR_ACCEPT = "Or accept the risk of seams, with allow_seams=True."


def require_inspection(plan: Plan) -> Inspection:
    """Give the model's inspection, or skip the check if it cannot run on dummy values here."""
    assert plan.archive
    inspection = trials.inspect_here(plan.job, plan.archive)
    if not inspection.trials:
        raise CannotCheckError(inspection.why_not_tried(plan.job))
    return inspection


def check_compiled(plan: Plan) -> None:
    """Refuse a live module whose TorchScript computes something other than its Python does."""
    if not (plan.archive and (original := plan.archive.original)):
        return
    job, trial, model = plan.job, require_inspection(plan).trials[-1], plan.model

    def is_faithful() -> bool:
        try:
            python = original.open(CPU, job.keep_dropout)
        except LoadError as error:
            raise CannotCheckError(f"Its Python cannot be copied: {first_line(error)}.") from error
        return gives_the_same(job, model, python, trial.rows, trial.windows)

    if not model.remember(("faithful", original.sha256, *trials.trial_key(job)), is_faithful):
        raise ValueError(
            f"{job.name} gives other results once TorchScript has compiled it, as a decorator, a "
            "global hook, torch.jit.is_scripting() or **= can cause. For Python's results, pass "
            "torch.export.export(module, examples)."
        )


def gives_the_same(
    job: Job, model: LoadedModel, other: Any, rows: int, windows: Sequence[Window]
) -> bool:
    """Tell whether the module `other` gives what `model` does, on dummy values that both take."""
    draws = inspect(job, model).draws
    ours, theirs = (
        lambda given, each=each: call_module(each, given, job.signature)[0]
        for each in (model.module, other)
    )
    spans = (ORDINARY, (-0.5, 0.5), (210.0, 330.0))
    dummies = (trials.dummy_tensors(job, model, rows, windows, span) for span in spans)
    # The tolerance is wide because some layers, such as attention, take other kernels in Python.
    share = max(1e-3, 8 * torch.finfo(model.dtype or torch.float32).eps)
    return all(
        agree(ours, theirs, given, draws=draws, share=share)
        or not (attempt(ours, given, draws) and attempt(theirs, given, draws))
        for given in dummies
    )


def check_mixing(plan: Plan) -> None:
    """Refuse a model that mixes dummy samples. Each worker tests some real ones too."""
    inspection, backend = require_inspection(plan), backend_for(plan.job, plan.model)

    def try_dummy_samples() -> None:
        trial = inspection.trials[-1 if plan.job.halos else 0]
        data = dummy_variables(backend.saved, trial.rows, trial.windows)
        require_independent(backend.saved, inspection, data, trial.windows)
        if inspection.program and across_samples(inspection.program):
            # Something reads along the batch, and that may show only on values of other sizes.
            run = partial(backend.saved.unmasked, windows=trial.windows)
            for span in PHYSICAL:
                data = dummy_variables(backend.saved, trial.rows, trial.windows, span)
                results = attempt(run, data, inspection.draws)
                if results and all(y.isfinite().all() for y in results):
                    require_independent(backend.saved, inspection, data, trial.windows)

    plan.model.remember(("mixing", backend), try_dummy_samples)


def check_dropout(plan: Plan) -> None:
    """Refuse dropout that does not suit `keep_dropout`. Each worker looks for that too."""
    assert plan.archive
    job, program = plan.job, None

    def record_physical_values() -> Program | None:
        rows, windows = job.fixed_batch or 3, trials.dummy_windows(job, 32)
        for given in (trials.dummy_tensors(job, plan.model, rows, windows, x) for x in PHYSICAL):
            with contextlib.suppress(Exception):
                return record(lambda xs: plan.model(xs, job.signature)[0], given)[0]
        return None

    if isinstance(trials.inspect_here(job, plan.archive).failure, tuple):  # it refused its trial
        program = plan.model.remember(("recording", *trials.trial_key(job)), record_physical_values)
    if not (program := program or require_inspection(plan).program):
        raise CannotCheckError("Its operations cannot be recorded.")
    require_dropout_as_asked(job, program)


def check_draws(plan: Plan) -> Iterator[Finding]:
    """Refuse members that would all be the same, and draws that cannot follow the seed."""
    assert plan.archive
    job, inspection = plan.job, trials.inspect_here(plan.job, plan.archive)
    # A model that cannot be recorded gets the benefit of the doubt.
    if job.options.members and inspection.random in ("no", inspection.program and "maybe"):
        raise OptionError(
            f"{job.name} draws no random numbers, so its members would all be the same. Give "
            "it a Noise input, or keep_dropout=True.",
            "members",
        )
    if job.options.seed is not None and inspection.random != "no":
        if isinstance(inspection.failure, LoadError):
            raise CannotCheckError(inspection.why_not_tried(job))
        try:
            seeded = backend_for(job, plan.model).seeded(job)
        except UnseedableError as error:
            if not job.call_id:  # the seed is the user's
                raise
            raise UnseedableError(
                f"{job.name} draws numbers that its tiles cannot share, so they would have seams. "
                "Give it a Noise input or a halo of None, or pass allow_seams=True."
            ) from error
        if seeded and (count := len(seeded.draws)):
            yield Finding("ok", f"The model's {count:,} draws in each pass follow the seed.")


def check_reach(plan: Plan) -> Iterator[Finding]:
    """Refuse a model whose result could depend on how the field is cut into tiles."""
    job = plan.job
    if plan.spec.allow_seams or not (tiled := [x for x in job.halos if x.width is not None]):
        return
    try:
        reaches = measure(job, plan.model)
    except LoadError as error:
        fault = f"could not be measured, since it cannot be loaded here ({first_line(error)})"
        reaches = dict.fromkeys(job.halo_dims, Reach(fault=fault))
    if advice := misfit(job, reaches):
        yield Finding("problem", advice)
        return
    for halo in tiled:
        reach = reaches[halo.dim]
        if problem := _halo_problem(plan, halo, reach):
            yield Finding("problem", f"Along {halo.dim!r} the model {problem}")
        else:
            reads = f"reads {reach.width(halo.width)} neighbours, within its halo of {halo.width}."
            yield Finding("ok", f"Along {halo.dim!r} the model {reads}")


def _halo_problem(plan: Plan, halo: Halo, reach: Reach) -> str | None:
    assert halo.width is not None
    whole = f"halo={{{halo.dim!r}: None}}, which keeps that dim whole. {_OR_ACCEPT}"
    if reach.fault:
        return f"{reach.fault}. So it needs {whole}"
    # A roll is only a way to write a stencil, and what it brings round stays within the halo.
    joined = plan.job.grid.faces or {"periodic", "valid"} & set(halo.rules) or reach.rolls
    if reach.wraps and ("none" in halo.rules or not joined):
        return f"wraps round, as circular padding does. It needs a periodic boundary, or {whole}"
    if (needed := reach.width(halo.width)) > halo.width:
        short = f"the halo of {halo.width} is too short"
        return f"reads {needed} neighbours, so {short}. It needs {needed}."
    # With no trial, a worker cannot tell where the blocks start unless both places are the same.
    block = reach.scale.denominator if inspect(plan.job, plan.model).trials else halo.stride
    if reach.keeps_size and halo.padding % block:
        wider = halo.width + -halo.width % block
        return f"works in blocks of {block} cells, so it needs a halo of {wider}, not {halo.width}."
    return None


def check_seams(plan: Plan, sample: Plan) -> Iterator[Finding]:
    """Compare the sample whole and in tiles, which confirms the measured reach on real data."""
    job = sample.job
    if {finding.level for finding in check_reach(plan)} != {"ok"}:
        return  # it has no tiles, or is known to leave seams
    if inspect(job, plan.model).random == "yes" and job.options.seed is None:
        raise CannotCheckError("It is random, and has no seed.")
    job = replace(job, options=replace(job.options, tile_size=max(x.size for x in job.halos)))
    # The cut is at an odd cell, which no pooling lines up with.
    sides: dict[Any, int] = {halo.dim: halo.size // 2 | 1 for halo in job.halos}
    cut = [
        da.from_array(array, tuple(sides.get(dim, -1) for dim in source.dims))
        for source, array in zip(job.sources, sample.arrays, strict=True)
    ]
    whole, lazy = (compute(job, plan.archive, x, sample.sizes) for x in (sample.arrays, cut))
    tiled = dask.compute(*lazy, scheduler="synchronous")
    for output, a, b in zip(job.output_variables, whole, tiled, strict=True):
        if not close(torch.as_tensor(a), torch.as_tensor(b), 1e-4):
            raise ValueError(
                f"{output.name!r} has seams when the sample is cut into tiles. If the model pools, "
                "set align. If it wraps round or uses position, use a halo of None."
            )
    yield Finding("ok", "The sample gives the same result whole and in tiles.")


def check_real_rows(plan: Plan, sample: Plan) -> Iterator[Finding]:
    """Run the model on the sample as a worker would, and describe what it does."""
    backend = backend_for(plan.job, plan.model)
    backend.tune()
    chunk = Chunk(sample.job, sample.arrays, sample.place)
    saved = trials.saved_pass(sample.job, plan.model, "the sample")
    verify_on_real_rows(chunk, backend, saved, again=True)
    yield Finding("warning" if backend.fallbacks else "ok", f"On a CPU the model runs {backend}.")
    program = backend.inspection.program
    if program and program.writes_input:
        yield Finding(
            "warning", "The model writes to its input, so it is given a copy of each batch."
        )
    if program and (suspect := across_samples(program)):
        yield Finding(
            "warning",
            f"aten.{suspect.name} reads across the samples of a batch. That changed no result "
            "here, but on other data results may depend on the chunking.",
        )
    if backend.inspection.random != "yes":
        yield Finding("ok", "The model is deterministic, and treats each sample on its own.")
    elif plan.job.options.seed is None:
        yield Finding(
            "warning",
            "The model is random: without a seed, each compute gives other numbers.",
        )


def check_gradients(plan: Plan) -> None:
    """Refuse a model that cannot be differentiated as asked, or can be only in part."""
    if not (asked := plan.job.derivative):
        return
    job, inspection, model = plan.job, require_inspection(plan), plan.model
    gradient, trial = trials.saved_pass(job, model), inspection.trials[-1]
    assert isinstance(gradient, GradientPass)
    gradient(dummy_variables(gradient, trial.rows, trial.windows), trial.windows)
    wanted = *gradient.varied, asked.of, bool(asked.cotangents)
    key = ("differences", backend_for(job, model), *wanted)
    if missed := model.remember(key, lambda: _missed_outputs(gradient, inspection, asked.of)):
        names = ", ".join(repr(job.output_variables[number].name) for number in missed)
        raise ValueError(
            f"The gradient of {names} differs from a finite difference, so it leaves out part of "
            f"{job.name}. Take any no_grad or detach out of the model."
        )


def _missed_outputs(
    gradient: GradientPass, inspection: Inspection, outputs: Sequence[int]
) -> list[int]:
    """Find those `outputs` whose finite differences disagree with autograd in most samples."""
    trial, missed = inspection.trials[0], set()
    for span, output in itertools.product((ORDINARY, *PHYSICAL), outputs):
        data = dummy_variables(gradient, trial.rows, trial.windows, span)
        if _share_missed(gradient, data, trial.windows, output, inspection.draws) > 0.5:
            missed.add(output)
    return sorted(missed)


def _share_missed(
    gradient: GradientPass, data: Tensors, windows: Sequence[Window], output: int, draws: bool
) -> float:
    """Give the share of samples where an output is smooth, and yet its gradient is wrong."""
    # Each input moves towards other dummy values, which keeps it within the model's domain.
    towards = [x.roll(1, 0) if len(x) > 1 else x.flip(-1) for x in data]
    moves = {i: (towards[i] - data[i]) / 32 for i in gradient.varied}

    def moved(by: float) -> Tensors | None:
        given = [x + by * moves[i] if i in moves else x for i, x in enumerate(data)]
        return attempt(lambda xs: gradient.unmasked(xs, windows)[output : output + 1], given, draws)

    def slopes(given: Tensors) -> Tensors:
        tape = Tape(gradient, given, windows, gradient.varied)
        gradients = tape.backward({output: weights.to(tape.results[output].dtype)})
        return [sum((_row_sums(2 * x * moves[i]) for i, x in gradients.items()), torch.zeros(()))]

    ends = [moved(by) for by in (1, -1, 0.25, -0.25)]
    if not all(ends):
        return 0
    far, back, near, near_back = (each[0].double() for each in ends if each)
    weights = (far - back).sign().nan_to_num(0)  # so that nothing cancels in the sums
    wide, narrow = _row_sums((far - back) * weights), 4 * _row_sums((near - near_back) * weights)
    rounding = 8 * torch.finfo(torch.float32).eps * _row_sums(far.abs())
    smooth = ~differing(wide, narrow, 0.05) & (wide > 10 * rounding)
    nudged = [x + moves[i] / 64 if i in moves else x for i, x in enumerate(data)]
    here, beside = (attempt(slopes, given, draws) for given in (data, nudged))
    if not (here and beside):
        return 0
    # Where attention is saturated, autograd's own answer is rounding noise, which is not steady.
    steady = here[0].isfinite() & ~differing(here[0], beside[0], 0.02, 0.02 * wide)
    return float((smooth & steady & differing(narrow, here[0], 0, 0.2 * wide)).double().mean())


def _row_sums(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(len(x), -1).sum(1)


def check_copies(plan: Plan, sample: Plan) -> Iterator[Finding]:
    job, place, backend = plan.job, _largest_chunk(plan), backend_for(plan.job, plan.model)
    size = batch_sizing(job, plan.model, backend, place)
    arrays = []
    for source, array in zip(job.sources, plan.arrays, strict=True):
        cut = array[(*(slice(len(place[d]) if d in place else None) for d in source.dims), ...)]
        # An empty array in C order stands for a lazy chunk. Untouched, it takes no memory.
        arrays.append(np.empty(cut.shape, cut.dtype) if isinstance(cut, da.Array) else cut)
    for index, layout in enumerate(job.inputs):
        names = ", ".join(repr(variable.name) for variable in layout.variables)
        if not (reason := why_packed(trials.saved_pass(job, plan.model), backend, index)):
            chunk = Chunk(replace(job, outputs=()), arrays, place)
            reason = why_copied(chunk, layout.variables[0], size)
        how = f"copied a batch at a time, because {reason}" if reason else "zero-copy"
        yield Finding("ok", f"The tensor of {names} is {how}.")


def check_memory(plan: Plan, sample: Plan) -> Iterator[Finding]:
    job, chunks = plan.job, common_chunks(plan.job, plan.arrays, plan.sizes)
    for source, array in zip(job.sources, plan.arrays, strict=True):
        own = chunks_of(job, source, chunks)
        largest = job.core_sizes | {dim: max(x) for dim, x in own.items()}
        wanted = tuple(largest[dim] for dim in source.dims)
        if isinstance(array, da.Array) and array.chunksize != wanted:
            change = f"from {array.chunksize} to {wanted} over {source.dims}"
            yield Finding("warning", f"{source.name!r} will be rechunked {change}.")
    backend = backend_for(job, plan.model)
    size = batch_sizing(job, plan.model, backend, _largest_chunk(plan))
    fused = backend.fused and (job.options.batch_size or backend.fused.batch(1))
    tiles = f", in tiles of up to {' x '.join(map(str, size.sides))}" if size.sides else ""
    read, written = (
        format_bytes(chunk_bytes(job, each, chunks)) for each in (job.sources, job.output_variables)
    )
    count = math.prod(map(len, chunks.values()))
    yield Finding(
        "ok",
        f"{count:,} chunk{'s' * (count > 1)}. Each thread needs memory for {read} of "
        f"input and {written} of output, and for one batch of {fused or size.rows:,}{tiles}.",
    )


def _largest_chunk(plan: Plan) -> dict[Hashable, range]:
    chunks = common_chunks(plan.job, plan.arrays, plan.sizes)
    return {dim: range(max(sizes)) for dim, sizes in chunks.items()}
