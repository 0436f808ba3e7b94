"""Choosing the backend for a job, and comparing it with the model as saved."""

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ftorch_dask._engine.job import Job
from ftorch_dask._engine.passes import ForwardPass, GradientPass, Tensors
from ftorch_dask._engine.seeds import DrawAxes, SeededDraws, find_draw_axes
from ftorch_dask._engine.trials import (
    IN_A_TRIAL,
    ORDINARY,
    PHYSICAL,
    Inspection,
    dummy_variables,
    dummy_windows,
    inspect,
    longest_exported,
    saved_pass,
    trial_key,
    unobserved,
)
from ftorch_dask._grids.geometry import Window
from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused.columns import Fused
from ftorch_dask._models.backends.fused.composites import COMPOSITES
from ftorch_dask._models.backends.fused.convolutions import ACTIVATIONS
from ftorch_dask._models.backends.torch_ops import TorchOps
from ftorch_dask._models.compare import agree, attempt, close, mixes_samples
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.loaded import Keys, LoadedModel
from ftorch_dask._models.program import EXACT, Program, across_samples, is_recurrent
from ftorch_dask._models.recorder import SELECTS_ROWS, Composites, record, with_batch_axes
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.errors import first_line

_TRIAL_BYTES = 1 << 22  # in the widest layer
_MOST_OPERATIONS = 6000  # of the model, in all of a Jacobian's passes. More are slow to lower
_BOUNDED_SLOPES = {*EXACT, *ACTIVATIONS, *"mm addmm bmm convolution native_batch_norm".split()}
_DROPOUT = ("aten.bernoulli_.float", "aten.native_dropout.default")


def backend_for(job: Job, model: LoadedModel, on_cpu: LoadedModel | None = None) -> "Backend":
    """Give the backend that this process uses for jobs like this one.

    A model on a GPU is tried `on_cpu`, since a bad dummy index would end that GPU's context.
    """
    reading = (
        job.grid.has_constants,
        [bool(x.component) for x in job.sources],
        job.missing == "fill",
    )
    halos = [(halo.align, halo.width is None, halo.padding) for halo in job.halos]
    asked, listed = job.derivative, job.reads + job.results if job.derivative else ()
    derivative = asked and [
        asked.of,
        asked.wrt,
        [(x.array, x.core_dims, x.levels, x.dtype) for x in listed],
    ]
    rest = repr([reading, halos, derivative, job.output_keys, _why_not_tuned(job, model)])
    key = ("backend", job.name, *trial_key(job), *dummy_windows(job, 32), job.packing_key, rest)
    return model.remember(key, functools.partial(Backend, job, model, on_cpu or model))


def _why_not_tuned(job: Job, model: LoadedModel) -> str | None:
    """Say why a job's options rule out the tuned backends, if they do."""
    too_long = (job.options.batch_size or 0) > longest_exported(job, model, 0)
    reasons = {
        "optimize=False": not job.options.optimize,
        "the tuned kernels have no gradients across cells": job.derivative and job.halos,
        f"precision={job.options.precision!r}": job.options.precision != "native",
        "the tuned kernels are for the CPU": model.device.type != "cpu",
        "it was not exported for this batch_size": too_long,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Backend:
    """Runs a model in the fused kernel, in torch's tuned operations, or as saved. Threads share it.

    `rows` is how many samples a trial takes, and `rows_verified` how many real ones have passed.
    """

    def __init__(self, job: Job, model: LoadedModel, on_cpu: LoadedModel) -> None:
        self._job, self.model, self._on_cpu = replace(job, derivative=None), model, on_cpu
        self.inspection, self.saved = inspect(job, on_cpu), saved_pass(self._job, on_cpu)
        self._whole = saved_pass(job, on_cpu) if job.derivative else self.saved  # with gradients
        model.scratch |= on_cpu.scratch
        cells = math.prod(each.size for each in self.inspection.windows)
        self._sample_bytes = self.inspection.cell_bytes * cells
        fitting = min(max(_TRIAL_BYTES // self._sample_bytes, 2), 2 if job.halos else 16)
        self.rows = job.fixed_batch or min(fitting, longest_exported(job, model, 0))
        self.rows_verified = 0
        self.fused: Fused | None = None
        self._ops: TorchOps | None = None
        obstacle = self.inspection.obstacle
        selects = obstacle == SELECTS_ROWS and not job.halos  # which only the fused kernel can take
        self._why = _why_not_tuned(job, model) or (None if selects else obstacle)
        self._by_columns = True  # whether a Jacobian may be found so, and then whether it is
        self._draws: tuple[DrawAxes, ...] | None = None
        self.fallbacks: set[str] = set()

    def __call__(self, tensors: Tensors, tuned: bool = True) -> tuple[list[torch.Tensor], Keys]:
        """Run the model on its packed arguments. The fused kernel does not come through here."""
        fault = None
        if tuned and (ops := self._ops):
            try:
                return self._run_torch_ops(ops, tensors)
            except Exception as error:
                # Either this shape cannot be tuned, or the user needs the model's own traceback.
                fault = f"plain for batches where that raised {type(error).__name__}"
        found = self.model(self.inspection.safe(tensors), self._job.signature)
        self.fallbacks.update([fault] if fault else ())
        return found

    def __str__(self) -> str:
        text = f"{'tuned' if self.fused or self._ops else 'plain'}: {self._why}"
        return "; but ".join([text, *sorted(self.fallbacks - {self._why})])

    @property
    def cell_bytes(self) -> int:
        """The size of the widest layer that is held whole, for one sample or horizontal cell."""
        if self._ops and (program := self.inspection.program):
            return max(1, self.inspection.cell_bytes * self._ops.widest // program.widest)
        return self.inspection.cell_bytes

    @property
    def only_copies(self) -> bool:
        """Whether the model does no arithmetic that rounds, nor do the spec's functions."""
        job, program = self._whole.job, self.inspection.program
        exact = program is not None and all(each.name in EXACT for each in program.computing())
        return exact and not (job.has_functions or job.has_noise or job.derivative)

    def tune(self) -> None:
        """Build the fastest backend that takes the model and agrees with it on dummy values."""
        if self._why is None:
            with self._on_cpu.lock:
                self._why = self._why or self._tune()

    def seeded(self, job: Job) -> SeededDraws | None:
        """Give the numbers for a job's draws, if it has a seed and may draw any."""
        if job.options.seed is None or self.inspection.random == "no":
            return None
        with self._on_cpu.lock, unobserved():
            if self._draws is None:
                self._draws = find_draw_axes(self.saved, self.inspection)
        return SeededDraws(job.options.seed, self._draws, job.grid)

    def verify(self, data: Tensors, windows: Sequence[Window]) -> None:
        """Refuse mixing or stray dropout on these real rows, and drop a backend that is wrong."""
        whole, data = data, data[: len(self._job.reads)]
        saved = functools.partial(self, tuned=False)
        forward = ForwardPass(self._job, self.model, data[0].device, "some real rows", saved)
        if program := self.inspection.program or self._recorded_on(forward, data):
            require_dropout_as_asked(self._job, program)
        require_independent(forward, self.inspection, data, windows)
        if self.fused or self._ops:
            self._why = self._compare([x.cpu() for x in whole], windows, "real rows") or self._why

    def _recorded_on(self, forward: ForwardPass, data: Tensors) -> Program | None:
        """Record a model that refused dummy values on real rows."""
        programs: list[Program] = []

        def run(given: Tensors) -> Sequence[torch.Tensor]:
            tensors = [x.to(self.model.device) for x in forward.packed(given)[0]]
            program, results = record(lambda xs: self.model(xs, self._job.signature)[0], tensors)
            programs.append(program)
            return results

        if self.inspection.failure:
            attempt(run, data, self.inspection.draws)
        return programs[0] if programs else None

    def _tune(self) -> str:
        """Build a tuned backend if one takes the model. Describe it, and why none faster did."""
        job, program = self._job, self.inspection.program
        assert program
        if self.only_copies:
            return "it has nothing to tune"  # it is as fast on a view
        reasons: list[str] = []
        builders = [("not fused", self._build_fused), ("not replayed", self._build_torch_ops)]
        builders = builders[:1] if self._whole.job.derivative or program.obstacle else builders
        for refusal, build in builders[1:] if job.halos else builders:  # only columns are fused
            try:
                reasons.insert(0, build(program))
                break
            except UnsupportedError as error:
                reasons.append(f"{refusal} ({error})")
            except Exception as error:  # llvmlite is absent, or private API has changed
                reasons.append(f"{refusal} ({type(error).__name__}: {first_line(error)})")
        for label, data in self._dummy_data(program) if self.fused or self._ops else ():
            if self.fused and self.fused.flags and not attempt(self.fused, data, True):
                continue  # the kernel leaves such values to torch
            if fault := self._compare(data, self.inspection.windows, label):
                if not (self._whole.job.derivative and self._by_columns):
                    return fault
                self._by_columns, self.fallbacks = False, set()  # by rows, NaN spreads as in torch
                return self._tune()
        return "; ".join(reasons)

    def _build_fused(self, program: Program) -> str:
        """Record packing together with the model, and compile them as one."""
        forward, counts = self._whole, [x.rows for x in self.inspection.trials[::-1]]
        if self._sample_bytes * counts[0] > 4 * _TRIAL_BYTES:
            raise UnsupportedError("its batches are too large")
        if isinstance(forward := copy.copy(forward), GradientPass):
            forward.checks_constants = False  # a branch, which the trials of the saved model take
            if (rows := forward.passes) > 1:
                saved = self._recorded(self.saved, counts, {})
                forward = _for_jacobian(forward, saved, self._by_columns)
            self._by_columns = forward.passes < rows
        fused = Fused(self._recorded(forward, counts, COMPOSITES))
        # Any other model could branch on the batch size, and do something else in a large batch.
        if not (self._on_cpu.exported or self._job.fixed_batch):
            many = min(max(_TRIAL_BYTES // self._sample_bytes, 8), 1 << 14)
            self._recorded(self.saved, [counts[0], many], {})
        self.fused = fused
        return f"fused kernel, {fused.summary}"

    def _recorded(self, forward: ForwardPass, counts: list[int], composites: Composites) -> Program:
        forward.prepare()  # or the recording would hold the making of packing's constants
        batches = (dummy_variables(forward, rows, ()) for rows in counts)
        program = with_batch_axes(*(record(forward, x, (), composites)[0] for x in batches))
        if program.obstacle:
            raise UnsupportedError(program.obstacle)
        return program

    def _build_torch_ops(self, program: Program) -> str:
        self._ops = TorchOps(program, lambda given: self._on_cpu(given, self._job.signature)[0])
        return f"torch operations, {self._ops.summary}"

    def _run_torch_ops(self, ops: TorchOps, tensors: Tensors) -> tuple[list[torch.Tensor], Keys]:
        return list(ops(self.inspection.safe(tensors))), self.inspection.trials[0].names

    def _dummy_data(self, program: Program) -> Iterator[tuple[str, Tensors]]:
        if self._sample_bytes * 2 > _TRIAL_BYTES:  # real rows will have to do
            return
        rows = self._job.fixed_batch or min(self.rows, 7)
        make = functools.partial(dummy_variables, self._whole, rows, self.inspection.windows)
        for span in (ORDINARY, *PHYSICAL):
            yield "values from {:g} to {:g}".format(*span), make(span)
        if self._whole.job.derivative and {"elu", "celu"} & {x.name for x in program.operations}:
            return  # torch's own slope of these at NaN changes with the tensor's length
        data = make(ORDINARY)
        for x in (x.view(-1) for x in data if x.is_floating_point()):
            x[0], x[len(x) // 2], x[-1] = math.nan, math.inf, -math.inf
        yield "NaN and infinity", data

    def _compare(self, data: Tensors, windows: Sequence[Window], label: str) -> str | None:
        """Drop the tuned backend if it differs from the saved model on `data`, and say so."""
        tuned: Any = self.fused
        if self._ops:
            call = functools.partial(self._run_torch_ops, self._ops)
            forward = ForwardPass(self._job, self._on_cpu, CPU, IN_A_TRIAL, call)
            tuned = functools.partial(forward, windows=windows)
        dtypes = {self._on_cpu.dtype or torch.float64, *self.saved.model_dtypes}
        dtypes |= {torch_dtype(each.dtype) for each in self._job.made}
        share, over = 1e-11 if dtypes == {torch.float64} else 5e-5, [0, *range(-len(windows), 0)]
        # A single derivative is often near 0 by chance, so it is held against the largest.
        over = [] if self._whole.job.derivative else over
        saved = functools.partial(self._whole, windows=windows)
        if agree(saved, tuned, data, draws=self.inspection.draws, share=share, over=over):
            return None
        # Where attention saturates, autograd's own answer is rounding noise, and so proves nothing.
        nudged = [x * (1 + 1e-6) if x.is_floating_point() else x for x in data]
        near = [attempt(saved, x, True) or () for x in (data, nudged) if self._whole.job.derivative]
        if near and not all(map(close, *near, [0.01] * len(near[0]))):
            return None
        self.fused = self._ops = None
        self.fallbacks.add(fault := f"the tuned model differed from the saved one on {label}")
        return fault


def _for_jacobian(gradient: GradientPass, forward: Program, by_columns: bool) -> GradientPass:
    """Choose whether the kernel finds a Jacobian by rows or by columns, from the `forward` pass."""
    work = forward.computing()
    divisors = {x.reads[1].storage for x in work if x.name == "div" and x.reads[1:]}
    # By columns, a tangent of 0 that met an infinite slope would turn every column into NaN.
    bounded = all(x.name in _BOUNDED_SLOPES for x in work) and not divisors & forward.varying
    if by_columns and bounded:
        gradient = gradient.in_fewest_passes()
    levels = sum(x.results[0].shape[0] for x in work if is_recurrent(x))
    if gradient.passes * (len(work) + 8 * levels) > _MOST_OPERATIONS:
        raise UnsupportedError("its Jacobian takes too many operations")
    return gradient


def require_dropout_as_asked(job: Job, program: Program) -> None:
    """Refuse dropout that is on without `keep_dropout`, and `keep_dropout` with none to keep."""
    if job.keep_dropout and not program.draws:
        raise ValueError(
            f"keep_dropout finds no dropout in {job.name}. Freezing removes it, and tracing or "
            "exporting removes any that is in an attention layer or behind `if self.training`. "
            "Pass the nn.Module."
        )
    dropping = any(x.draws and str(x.operator) in _DROPOUT for x in program.operations)
    if dropping and not job.keep_dropout:
        raise ValueError(
            f"{job.name} has dropout switched on, so its results are random. Call .eval() before "
            "tracing or exporting it, and pass training= to F.dropout. If it is meant, as in Monte "
            "Carlo dropout, pass keep_dropout=True."
        )


def require_independent(
    forward: ForwardPass, inspection: Inspection, data: Tensors, windows: Sequence[Window]
) -> None:
    """Refuse a model that mixes samples, if its recording proves that or these rows show it."""
    suspect = inspection.program and across_samples(inspection.program)
    # Test the middle row, which a scan in either direction reaches. Where mixing is likelier,
    # test the first too: the middle one may hold the batch's maximum, and so not feel the others.
    rows = {len(data[0]) // 2, *([0] if suspect or inspection.obstacle else [])}
    run = functools.partial(forward.unmasked, windows=windows)
    proven = suspect and is_recurrent(suspect)
    if proven or mixes_samples(run, data, rows, draws=inspection.draws, share=1e-3):
        forward.model.check_state()  # the likelier cause, and the more useful message
        raise ValueError(
            f"{forward.job.name} mixes the samples in a batch"
            + (f", in aten.{suspect.name}" if suspect else "")
            + ", so results would depend on the chunking. Look for a mean, softmax or "
            "normalisation over the batch axis, or a recurrent layer without batch_first=True. A "
            "dim that the model should see whole is a core dim."
        )
