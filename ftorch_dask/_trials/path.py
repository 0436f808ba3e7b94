"""Choosing the backend for a job, and holding it to the model as saved."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ftorch_dask._backends import Backend, UnsupportedError
from ftorch_dask._backends.fused.columns import Fused
from ftorch_dask._backends.torch_ops import TorchOps
from ftorch_dask._model.calling import Keys
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._program.program import EXACT
from ftorch_dask._program.recorder import Function, generalized, record
from ftorch_dask._step.forward import Call, Forward, Tensors
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Job
from ftorch_dask._trials import dummy
from ftorch_dask._trials.compare import agree, attempt
from ftorch_dask._trials.inspection import inspect, longest
from ftorch_dask._trials.mixing import require_independent
from ftorch_dask._trials.seeding import Seeded, Tie, find_ties

_TRIAL_BYTES = 1 << 22  # in the widest layer


def path_for(job: Job, model: Loaded, on_cpu: Loaded | None = None) -> Path:
    """Give the path that this process takes for jobs like this one.

    A model on a GPU is tried `on_cpu`, since a bad dummy index would end that GPU's context.
    """
    slots = [
        (x.kind, x.permute, *(field.key for field in x.fields)) for x in job.inputs + job.outputs
    ]
    wide = job.grid.constants, [bool(x.component) for x in job.sources], job.missing == "fill"
    aligns = [(halo.align, halo.width is None, halo.padding) for halo in job.halos]
    rest = repr(
        [wide, aligns, [x.dtype for x in job.produced], job.output_keys, _why_saved(job, model)]
    )
    key = ("path", job.name, *dummy.signature(job), *dummy.windows(job, 32), *slots, rest)
    return model.remember(key, functools.partial(Path, job, model, on_cpu or model))


def _why_saved(job: Job, model: Loaded) -> str | None:
    reasons = {
        "optimize=False": not job.options.optimize,
        "the tuned kernels have no gradients": job.derivative,
        f"precision={job.options.precision!r}": job.options.precision != "native",
        "the tuned kernels are for the CPU": model.device.type != "cpu",
        "it was not exported for this batch_size": (
            (job.options.batch_size or 0) > longest(job, model, 0)
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Path:
    """The fused kernel, torch's operations, or the model as saved. Threads share it.

    `rows` is how many samples a trial takes, and `rows_verified` how many real ones have passed.
    """

    def __init__(self, job: Job, model: Loaded, on_cpu: Loaded) -> None:
        self._job, self._model, self._running = replace(job, derivative=None), on_cpu, model
        self.inspection = inspect(job, on_cpu)
        model.scratch |= on_cpu.scratch
        self.saved, self._tried = (
            self.inspection.guard(functools.partial(each, signature=job.signature))
            for each in (model, on_cpu)
        )
        self._windows = self.inspection.trials[-1].windows if self.inspection.trials else ()
        self._bytes = self.inspection.cell_bytes * math.prod(each.size for each in self._windows)
        fitting = min(max(_TRIAL_BYTES // self._bytes, 2), 2 if job.halos else 16)
        self.rows = job.fixed_batch or min(fitting, longest(job, model, 0))
        self.rows_verified = 0
        self.fused: Fused | None = None
        self._ops: TorchOps | None = None
        self._why = _why_saved(job, model) or self.inspection.obstacle
        self._ties: tuple[Tie, ...] | None = None
        self.fallbacks: set[str] = set()
        require_independent(self._step(self._tried), self.inspection)

    def __str__(self) -> str:
        text = f"{'tuned' if self.fused or self._ops else 'plain'}: {self._why}"
        return "; but ".join([text, *sorted(self.fallbacks - {self._why})])

    @property
    def cell_bytes(self) -> int:
        """The size of the widest layer that is held whole, for one sample or horizontal cell."""
        if self._ops and (program := self.inspection.program):
            return max(1, self.inspection.cell_bytes * self._ops.widest // program.widest)
        return self.inspection.cell_bytes

    def tune(self) -> None:
        """Build the fastest backend that takes the model and agrees with it on dummy values."""
        if self._why is None:
            with self._model.lock:
                if self._why is None:
                    self._why = self._tune()

    def _tune(self) -> str:
        program = self.inspection.program
        assert program
        if all(each.name in EXACT for each in program.computing()) and not (
            self._job.has_functions or self._job.has_noise
        ):
            return "it has nothing to tune"  # it is as fast on a view
        reasons: list[str] = []
        builders = {"not fused": self._fuse, "not replayed": self._replay}
        for refusal, build in list(builders.items())[bool(self._job.halos) :]:
            try:
                reasons.insert(0, build())
                break
            except UnsupportedError as error:
                reasons.append(f"{refusal} ({error})")
            except Exception as error:  # llvmlite is absent, or private API has changed
                gist = str(error).strip().partition("\n")[0]
                reasons.append(f"{refusal} ({type(error).__name__}: {gist})")
        if self.fused or self._ops:
            for label, data in self._dummy_data():
                if fault := self._compare(data, self._windows, label):
                    return fault
        return "; ".join(reasons)

    def _fuse(self) -> str:
        """Record packing together with the model, and compile them as one."""
        step, trials = self._step(self.saved), self.inspection.trials[::-1]
        if self._bytes * trials[0].rows > 4 * _TRIAL_BYTES:
            raise UnsupportedError("its batches are too large")
        # Once unrecorded, to make the constants of packing.
        attempt(step, dummy.variables(step, trials[0].rows, ()), self.inspection.draws)
        first, second = (record(step, dummy.variables(step, x.rows, ()))[0] for x in trials)
        if (program := generalized(first, second)).obstacle:
            functions = self._job.has_functions and f"in packing, {program.obstacle}"
            raise UnsupportedError(functions or "a variable is cast to integers")
        fused = Fused(program, step)
        if not (self._model.exported or self._job.fixed_batch):  # which cannot branch on it
            many = dummy.variables(step, min(max(_TRIAL_BYTES // self._bytes, 8), 1 << 14), ())
            if obstacle := generalized(first, record(step, many)[0]).obstacle:
                raise UnsupportedError(obstacle)
        self.fused = fused
        return f"fused kernel, {fused.summary}"

    def _replay(self) -> str:
        program = self.inspection.program
        assert program
        self._ops = TorchOps(program, lambda given: self._model(given, self._job.signature)[0])
        return f"torch operations, {self._ops.summary}"

    def _dummy_data(self) -> Iterator[tuple[str, Tensors]]:
        if self._bytes * 2 > _TRIAL_BYTES:  # real rows will have to do
            return
        rows = self._job.fixed_batch or min(self.rows, 7)
        make = functools.partial(dummy.variables, self._step(self.saved), rows, self._windows)
        for span in (dummy.ORDINARY, *dummy.PHYSICAL):
            yield "values from {:g} to {:g}".format(*span), make(span)
        data = make(dummy.ORDINARY)
        for x in (x.view(-1) for x in data if x.is_floating_point()):
            x[0], x[len(x) // 2], x[-1] = math.nan, math.inf, -math.inf
        yield "NaN and infinity", data

    def seeded(self, job: Job) -> Seeded | None:
        """Give the numbers for a job's draws, if it has a seed and may draw any."""
        if job.options.seed is None or not (self.inspection.draws or self.inspection.obstacle):
            return None
        with self._model.lock, dummy.unobserved():
            if self._ties is None:
                self._ties = find_ties(self._step(self._tried), self.inspection)
        return Seeded(job.options.seed, self._ties, job.grid)

    def call(self, tensors: Tensors) -> tuple[list[torch.Tensor], Keys]:
        """Run the model on packed arguments, in torch's operations where those are tuned."""
        if ops := self._ops:
            try:
                return self._through(ops)(tensors)
            except Exception as error:
                # Either this shape cannot be tuned, or the user needs the model's own traceback.
                fault = type(error).__name__
            found = self.saved(tensors)
            self.fallbacks.add(f"plain for batches where that raised {fault}")
            return found
        return self.saved(tensors)

    def verify(self, data: Tensors, windows: Sequence[Window]) -> None:
        """Refuse a model that mixes these real rows, and drop a backend that is wrong on them."""
        data = data[: len(self._job.reads)]  # without any cotangents
        step = Forward(self._job, self._running, data[0].device, "some real rows", self.saved)
        require_independent(step, self.inspection, data, windows)
        if self.fused or self._ops:
            self._why = self._compare([x.cpu() for x in data], windows, "real rows") or self._why

    def _compare(self, data: Tensors, windows: Sequence[Window], label: str) -> str | None:
        saved = self._step(self.saved)
        tuned: Backend | Function | None = self.fused
        if self._ops:
            tuned = functools.partial(self._step(self._through(self._ops)), windows=windows)
        assert tuned
        double = {self._model.dtype or torch.float64, *saved.model_dtypes} == {torch.float64}
        double = double and all(each.dtype == "float64" for each in self._job.produced)
        share, over = 1e-11 if double else 5e-5, [0, *range(-len(windows), 0)]
        reference = functools.partial(saved, windows=windows)
        if agree(reference, tuned, data, draws=self.inspection.draws, share=share, over=over):
            return None
        self.fused = self._ops = None
        self.fallbacks.add(fault := f"the tuned model differed from the saved one on {label}")
        return fault

    def _through(self, ops: Backend) -> Call:
        names = self.inspection.trials[0].names
        return self.inspection.guard(lambda tensors: (list(ops(tensors)), names))

    def _step(self, call: Call) -> Forward:
        return Forward(self._job, self._model, dummy.CPU, dummy.WHERE, call)
