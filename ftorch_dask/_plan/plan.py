"""A spec and a dataset, checked against each other, and the labelled result."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._formats.archive import Archive
from ftorch_dask._plan import boundaries, inputs, levels, metadata, outputs
from ftorch_dask._plan.cautions import half_levels
from ftorch_dask._plan.frame import Frame
from ftorch_dask._plan.maps import with_maps
from ftorch_dask._plan.slots import input_slots, with_derived
from ftorch_dask._runtime.config import Options
from ftorch_dask._runtime.warning import warn
from ftorch_dask._spec.spec import Spec
from ftorch_dask._step.job import Job, Operand
from ftorch_dask._trials import probe

MEMBER = "member"


@dataclass(frozen=True)
class Plan:
    """`spec` is in the data's names. `sizes` are those of the batch and halo dims."""

    spec: Spec
    data: xr.Dataset
    job: Job
    arrays: list[Any]
    sizes: dict[Hashable, int]
    levels: levels.Levels
    labels: xr.Coordinates  # as given: a DataArray may have one that is named like its Var
    frame: Frame

    @property
    def shared(self) -> set[Hashable]:
        """The dims that a result has from the data."""
        return {*self.sizes, *self.spec.inputs.dims, *self.spec.staggered.values()}

    def sizes_of(self, operand: Operand) -> dict[Hashable, int]:
        """Give the lengths of an operand's dims, by the data's names."""
        own = operand.indices(self.job.grid, {dim: range(n) for dim, n in self.sizes.items()})
        sizes = self.job.core_sizes | {dim: len(cells) for dim, cells in own.items()}
        return {
            new: sizes[x] for new, x in zip(self.frame.dims(operand), operand.dims, strict=True)
        }

    def for_outputs(self) -> Plan:
        """Return a plan whose data and labels lie on the outputs' grid."""
        if all(x.scale == 1 and "valid" not in x.rules for x in self.job.halos):
            return self
        labels = self.frame.for_outputs(self.labels.to_dataset()).coords
        return replace(self, data=self.frame.for_outputs(self.data), labels=labels)

    def coords(self, dims: Sequence[Hashable], without: Sequence[Hashable] = ()) -> xr.Coordinates:
        """The coordinates that lie on `dims`. A new dim takes nothing from the data."""
        new = [dim for dim in dims if dim not in self.shared]
        surviving = set(dims) - set(new)
        dropped = [
            name
            for name, coord in self.labels.variables.items()
            if not set(coord.dims) <= surviving or name in new or name in without
        ]
        kept = self.labels.to_dataset().drop_vars(dropped)
        stated: Mapping[Any, Any] = self.spec.coords
        return kept.assign_coords({dim: stated[dim] for dim in new if dim in stated}).coords

    def dataset(
        self,
        variables: Mapping[str, xr.Variable],
        provenance: Mapping[str, str],
        own: Collection[Hashable] = (),
        keep: Sequence[str] | None = None,
    ) -> xr.Dataset:
        """Label results with all that the data says of their dims, but for dims of their `own`."""
        dims = dict.fromkeys(dim for x in variables.values() for dim in x.dims if dim not in own)
        attrs = metadata.result_attrs(self.data.attrs, provenance)
        attrs |= {} if (seed := self.job.options.seed) is None else {"ftorch_seed": seed}
        out = xr.Dataset(variables, self.coords(list(dims), list(variables)), attrs)
        shared = [dim for dim in dims if dim in self.shared]
        given = [name for name in self.spec.inputs.names if name in self.data.variables]
        return metadata.located(out, self.data, given, shared, keep)

    def labelled(
        self, results: Sequence[Any], provenance: Mapping[str, str], keep: Sequence[str] | None
    ) -> xr.Dataset:
        """Give the model's outputs as a Dataset. A file has a list of variables to `keep`."""
        scaled = {halo.dim for halo in self.job.halos if halo.scale != 1}
        kept = {x: inputs.centred(self.spec, self.data.variables[x]) for x in keep or ()}
        if lost := [name for name, x in kept.items() if scaled & set(x.dims)]:
            raise ValueError(f"{lost} cannot be kept: with a scale, the result has another grid.")
        triples = zip(self.spec.outputs.variables, self.job.produced, results, strict=True)
        variables = {
            var.name: self.frame.to_data(
                operand, values, var.attrs | ({"units": var.units} if var.units else {})
            )
            for var, operand, values in triples
        }
        return self.for_outputs().dataset(variables, provenance, keep=keep)


def plan_inputs(spec: Spec, data: Any, boundary: boundaries.Boundary, options: Options) -> Plan:
    """A plan whose job has no outputs yet. The model is not touched."""
    data, labels = inputs.as_dataset(data, spec), data.coords
    names = spec.inputs.names
    variables = {name: inputs.find(data, name, spec.name) for name in names}
    sizes = inputs.spread_sizes(spec, data)
    matched = with_derived(levels.match(spec, data, variables), spec.inputs)
    if (shared_out := spec.inputs.unflattened(matched.sizes)).entries != spec.inputs.entries:
        spec = replace(spec, inputs=shared_out)
    frame = Frame.of(spec, data, boundary)
    sizes |= {halo.dim: halo.size for halo in frame.grid.halos}
    variables = {name: frame.to_model(x) for name, x in variables.items()}
    job = Job(
        name=spec.name,
        batch=tuple(dim for dim in sizes if dim not in spec.halo),
        grid=frame.grid,
        missing=spec.missing,
        fixed_batch=spec.fixed_batch,
        options=options,
        sources=frame.sources(variables),
        inputs=input_slots(spec.inputs, matched, {name: x.attrs for name, x in variables.items()}),
        signature=spec.inputs.signature,
        keep_dropout=spec.keep_dropout,
    )
    _check_call(spec, job, sizes)
    job, maps = with_maps(job, spec.inputs.members, frame, matched, data)
    arrays = [*(inputs.array(*item) for item in variables.items()), *maps]
    return Plan(spec, data, job, arrays, sizes, matched, labels, frame)


def plan_outputs(plan: Plan, archive: Archive) -> Plan:
    """The whole plan. Unless the spec declares every output, this tries the model."""
    spec, order = plan.spec, inputs.template(plan.spec, plan.data)[1].dims
    job, matched = outputs.completed(plan.job, spec, plan.frame, plan.levels, archive, order)
    job, maps = with_maps(job, spec.outputs.members, plan.frame, matched, plan.for_outputs().data)
    return replace(plan, job=job, arrays=[*plan.arrays, *maps])


def make_plan(
    spec: Spec, archive: Archive, data: Any, boundary: boundaries.Boundary, options: Options
) -> Plan:
    """Raises every error that can be seen without computing the data."""
    archive = archive.with_dropout() if spec.keep_dropout else archive
    plan = plan_outputs(plan_inputs(spec, data, boundary, options), archive)
    job, cautions = plan.job, list(half_levels(plan.job, plan.levels))
    declared = outputs.declared(spec, plan.levels)
    if declared and not (archive.original or spec.keep_dropout or options.members):
        draws = random = archive.may_draw() or job.has_noise
    else:
        inspection = probe.inspected(job, archive)
        # What cannot be recorded could draw in a branch, or from NumPy.
        draws = inspection.draws or (inspection.program is None and archive.may_draw())
        random = draws or bool(inspection.obstacle and archive.may_draw())
        if not declared:
            probe.require_independent(job, archive)
        cautions += probe.cautions(job, archive)
        if spec.keep_dropout and inspection.program and not inspection.program.draws:
            raise ValueError(
                f"keep_dropout finds no dropout in {spec.name}. Freezing removes it, and so does "
                "tracing or exporting an attention layer. One behind `if self.training` stays off."
            )
    for text in cautions:
        warn(text)
    if options.members:
        if not (draws or (random and probe.varies(job, archive))):
            raise ValueError(
                f"{spec.name} draws no random numbers, so its members would all be the same. Give "
                "it a Noise input, or keep_dropout=True."
            )
        plan = _with_members(plan, options.members)
    if random and options.seed is not None:
        probe.require_seedable(job, archive)
    elif random:
        plan = replace(plan, job=replace(plan.job, draw=uuid.uuid4().hex))
    return plan


def _with_members(plan: Plan, count: int) -> Plan:
    """Add a first batch dim, which only an array of its own has."""
    job, numbers = plan.job, np.arange(count)
    if MEMBER in {*plan.sizes, *plan.spec.core_dims, *plan.spec.outputs.names}:
        raise ValueError(f"members adds the dim {MEMBER!r}, and that name is taken. Rename it.")
    job = replace(
        job,
        batch=(MEMBER, *job.batch),
        sources=(*job.sources, Operand(MEMBER, (MEMBER,), numbers.dtype, extent="point")),
        produced=tuple(replace(x, dims=(MEMBER, *x.dims)) for x in job.produced),
    )
    labels = plan.labels.to_dataset()
    labels = labels.drop_dims(MEMBER, errors="ignore").drop_vars(MEMBER, errors="ignore")
    labels = labels.assign_coords({MEMBER: (MEMBER, numbers, {"standard_name": "realization"})})
    sizes = {MEMBER: count, **plan.sizes}
    return replace(plan, job=job, arrays=[*plan.arrays, numbers], sizes=sizes, labels=labels.coords)


def _check_call(spec: Spec, job: Job, sizes: Mapping[Hashable, int]) -> None:
    for source in (x for x in job.sources if x.name in spec.state.values()):
        if lacking := [dim for dim in job.batch if dim not in source.dims and sizes[dim] > 1]:
            raise ValueError(
                f"{source.name!r} is the state of {spec.name}, but lacks {lacking}, so every step "
                "would start from the same one. To carry it along a dim, use rollout(). For one "
                "step from each sample, broadcast it first."
            )
    dims = {*sizes, *spec.outputs.dims, *spec.staggered.values()}
    if clash := [name for name in spec.outputs.names if name in dims]:
        raise ValueError(f"The output {clash[0]!r} has the name of a dim. Use rename to change it.")
    if spec.fixed_batch and job.options.batch_size not in (None, spec.fixed_batch):
        raise ValueError(
            f"batch_size is {job.options.batch_size}, but {spec.name} has fixed_batch="
            f"{spec.fixed_batch}. Leave batch_size as 'auto'."
        )
