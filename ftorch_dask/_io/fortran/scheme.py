"""A parameterization as one Program from whole arrays to whole arrays, with rows to test it on."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr

from ftorch_dask import _checks
from ftorch_dask._checks.values import training_limits
from ftorch_dask._engine.backend import Backend, backend_for
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.packing import align, on_levels
from ftorch_dask._engine.passes import ForwardPass, Packer, Tensors
from ftorch_dask._engine.planning import features, make_plan
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.trials import ORDINARY, PHYSICAL, dummy_variables, saved_pass
from ftorch_dask._io.model_file import runnable_plans
from ftorch_dask._models.backends.fused.c_steps import TILE, StepsInC
from ftorch_dask._models.backends.fused.composites import COMPOSITES
from ftorch_dask._models.backends.fused.lowering import Draw
from ftorch_dask._models.compare import attempt
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.dispatch import Redraw
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.loaded import load_model
from ftorch_dask._models.program import Program
from ftorch_dask._models.recorder import record, with_batch_axes
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.units import conversion
from ftorch_dask._spec.variables import Var

TEST_SEED, TEST_STEP = 27, 3
TEST_COLUMNS = TILE.lanes + 1  # a whole tile and a lone column, which take different code
_OPTIONS = features.OPTIONS | {"optimize": True}
_ELSE = "Use to_torchscript, which runs any model under FTorch."


class Argument(NamedTuple):
    """An array of the scheme, with its `values` in the self-test as (column, *core dims)."""

    var: Var
    values: np.ndarray


class Scheme:
    """Records what an offline call does to arrays of `dtype`, and lays that out as `steps`.

    The Program takes the `inputs`, and then random numbers for each of the `draws`: whether it is
    normal, and its groups of four. It gives the `outputs`, and then the `flags`. `dims` name the
    step and the column, as offline data would.
    """

    def __init__(self, archive: ModelArchive, spec: Spec, dtype: str, dims: Sequence[str]) -> None:
        if spec.halo:
            raise ValueError(f"{spec.name} has a halo, and only columns can be source. {_ELSE}")
        _require_state_alike(spec)
        spec.inputs.require_units_for_a_host()
        self.spec, self.dtype, self.dims, self._archive = spec, np.dtype(dtype), dims, archive
        sizes, listings = _sizes(archive, spec), spec.inputs.listings.values()
        given = [np.ones([TEST_COLUMNS, *(sizes[dim] for dim in x.dims)], dtype) for x in listings]
        self.inputs = list(map(Argument, listings, given))
        plan = _checks.enforce(self._plan())
        # The backend may have been made for a call with other names, so its own pass is not used.
        backend, forward = backend_for(plan.job, plan.model), saved_pass(plan.job, plan.model)
        backend.tune()
        _require_fused(backend, plan)
        self._fill_test_columns(backend, forward)
        found = self._plan()
        results = found.labelled(compute(found.job, archive, found.arrays, found.sizes))
        _require_fused(backend, plan)  # which may have failed on those columns
        self.outputs = [
            Argument(var, results[var.name].transpose(..., *var.dims).values[0].astype(dtype))
            for var in spec.outputs.variables
        ]
        self._forward, self._ranges = forward, _ranges(plan)
        self._draws = backend.fused.draws if backend.fused else []
        self.draws = [(x.distribution == "normal", -(-_count(x) // 4)) for x in self._draws]
        wanted = {"outside": self._ranges, "nan": spec.missing in ("raise", "skip")}
        self.flags = [name for name in wanted if wanted[name]]
        program = with_batch_axes(*(self._recorded(x.rows) for x in backend.inspection.trials))
        if program.obstacle:
            raise ValueError(f"{spec.name} cannot be source: {program.obstacle}. {_ELSE}")
        self.steps = StepsInC(program)
        self.flags += ["index"] * (len(self.steps.outputs) > len(program.outputs))

    def _plan(self, seeded: bool = False) -> Plan:
        """Plan the offline call on the test's columns. A model that draws gets a seed."""
        step, column = self.dims if seeded else ("(step)", "(column)")
        data = xr.Dataset(coords={step: [TEST_STEP]})
        for var, x in self.inputs:
            attrs = {"units": var.units} if var.units else {}
            data[var.name] = (step, column, *var.dims), x[None], attrs
        options = Options.read(**_OPTIONS, seed=TEST_SEED if seeded else None)
        plan = make_plan(self.spec, self._archive, data, None, options)
        if not plan.job.call_id:
            return plan
        names = {*self.spec.core_dims, *(var.name for var in self.spec.variables)}
        if names & set(self.dims):
            fault = f"draw_dims is {self.dims!r}, but {self.spec.name} itself uses {sorted(names)}."
            raise OptionError(f"{fault} Name the offline data's steps and columns.", "draw_dims")
        return self._plan(seeded=True)

    def _fill_test_columns(self, backend: Backend, forward: ForwardPass) -> None:
        """Give the inputs ordinary values, and those of each physical size that the model takes."""
        job, draws = forward.job, backend.inspection.draws
        rows, spans = job.fixed_batch or TEST_COLUMNS, (ORDINARY, *PHYSICAL)
        ordinary, *others = (dummy_variables(forward, rows, (), span) for span in spans)
        batches = [ordinary, *(x for x in others if attempt(backend.fused or forward, x, draws))]
        views = self._views(job, [torch.from_numpy(x.values) for x in self.inputs])
        for column in range(TEST_COLUMNS):
            # Every other column is ordinary, since the rest may saturate the model.
            data = batches[column % 2 and column // 2 % len(batches)]
            # A variable that is listed twice may be an index, so whole numbers are written last.
            pairs = reversed(list(zip(views, data, strict=True)))
            for view, x in sorted(pairs, key=lambda pair: not pair[1].double().frac().any()):
                view[column] = x[column % rows]

    def _views(self, job: Job, arrays: Tensors) -> list[torch.Tensor]:
        """View the arguments as a job reads them: on its levels, and in its order of dims."""
        listings = self.spec.inputs.listings.values()
        named = {x.name: (array, x.dims) for x, array in zip(listings, arrays, strict=False)}
        return [on_levels(align(*named[x.name], x.core_dims), x) for x in job.reads]

    def _recorded(self, rows: int) -> Program:
        # The first column is ordinary, so that no check of the data's values fails.
        arrays = [torch.tensor(x.values[[0] * rows]) for x in self.inputs]
        arrays += [torch.full([rows, 4 * blocks], 0.5) for _, blocks in self.draws]
        self._run(arrays)  # or the recording would hold the making of packing's constants
        program = record(self._run, arrays, (), COMPOSITES)[0]
        # Torch still makes each draw, for its shape, and the supplied numbers overwrite it.
        return replace(program, operations=tuple(x for x in program.operations if not x.draws))

    def _run(self, arrays: Tensors) -> list[torch.Tensor]:
        """Do in torch all that the scheme does, including what a call leaves to its driver."""
        pairs = zip(self._draws, arrays[len(self.inputs) :], strict=True)
        drawn = [(x.axis, numbers[:, : _count(x)].to(x.value.dtype)) for x, numbers in pairs]

        def supply(shape: Sequence[int], normal: bool) -> torch.Tensor:
            axis, numbers = drawn.pop(0)
            return numbers.reshape(-1, *shape[:axis], *shape[axis + 1 :]).movedim(0, axis)

        batch = self._read(self._forward, arrays)
        flags = {"nan": (gaps := _any([x.isnan() for x in batch]))}
        with Redraw(supply) if drawn else contextlib.nullcontext():
            found = [y.to(torch_dtype(self.dtype)) for y in self._forward(batch)]
        if self.spec.missing == "skip":
            found = [y.masked_fill(gaps.view(-1, *[1] * (y.ndim - 1)), math.nan) for y in found]
        if self._ranges:
            packer, (low, high) = self._ranges
            with Redraw(lambda shape, normal: torch.full(shape, 0.0 if normal else 0.5)):
                values = packer.packed(self._read(packer, arrays))[0][0]  # with Noise at its mean
            values = values[:, : len(low)]  # extras follow
            flags["outside"] = _any([(values < low) | (values > high)])
        return [*found, *(flags[name].float() for name in self.flags)]

    def _read(self, packer: Packer, arrays: Tensors) -> list[torch.Tensor]:
        """Give the batch as it is recorded offline, since layout can choose torch's operations."""
        pairs = zip(self._views(packer.job, arrays), map(torch_dtype, packer.dtypes), strict=True)
        return [x.to(dtype).clone(memory_format=torch.contiguous_format) for x, dtype in pairs]


def _ranges(plan: Plan) -> tuple[Packer, torch.Tensor] | None:
    """Give what packs the inputs that have a training range into one tensor, and its limits."""
    if not (ranged := plan.spec.inputs.ranged):
        return None
    job, limits = features.by_cell(plan.spec, [*map(features.physical, ranged)], plan.data).job, []
    for var in ranged:
        shape = var.shape(plan.levels.sizes)
        limits.append([np.broadcast_to(x, shape).ravel() for x in training_limits(var, plan)])
    return Packer(job, [torch.float64], CPU), torch.tensor(np.hstack(limits))


def _sizes(archive: ModelArchive, spec: Spec) -> dict[str, int]:
    """Give the lengths of the inputs' core dims. The model can tell one that the spec does not."""
    sizes = {dim: n for dim, (n, _) in spec.declared_sizes().items()}
    if not (unknown := [dim for dim in spec.inputs.dims if dim not in sizes]):
        return sizes
    plans = runnable_plans(spec, load_model(archive, CPU)) if len(unknown) == 1 else []
    if len(plans) != 1:
        raise OptionError(
            f"Source is for fixed lengths, and {spec.name} does not say those of {unknown}. Give "
            "them with .replace(sizes=...).",
            "sizes",
        )
    return plans[0].levels.sizes


def _require_state_alike(spec: Spec) -> None:
    """Refuse a state that a rollout converts between steps, since a host only copies it."""
    for new in (var for var in spec.outputs.variables if var.name in spec.state):
        old = spec.inputs.listings[spec.state[new.name]]
        if new.dims != old.dims or conversion(new.name, {"units": new.units}, old.units) != (1, 0):
            raise ValueError(
                f"A host copies the state {new!r} to {old!r}, so they need the same units and "
                "order of dims. To convert it in the host, export .replace(state={})."
            )


def _require_fused(backend: Backend, plan: Plan) -> None:
    """Refuse a model whose offline bits are not the fused kernel's."""
    if not (backend.fused or backend.only_copies):
        raise ValueError(
            f"{plan.job.name} can be source only if it runs in the fused kernel. It runs as "
            f"{backend}. {_ELSE}"
        )


def _count(draw: Draw) -> int:
    """Count the numbers that a draw has for each sample."""
    return math.prod(draw.value.shape) // draw.value.shape[draw.axis]


def _any(conditions: Tensors) -> torch.Tensor:
    """Find the samples in which any of these conditions holds anywhere."""
    return torch.cat([x.reshape(len(x), -1) for x in conditions], 1).any(1)
