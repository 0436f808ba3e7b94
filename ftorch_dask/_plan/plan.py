"""A spec and a dataset, checked against each other, and the labelled result."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xarray as xr

from ftorch_dask._formats.archive import Archive
from ftorch_dask._plan import boundaries, inputs, levels, metadata, outputs
from ftorch_dask._plan.cautions import half_levels
from ftorch_dask._plan.slots import input_slots, with_derived
from ftorch_dask._runtime.config import Options
from ftorch_dask._runtime.warning import warn
from ftorch_dask._spec.spec import Spec
from ftorch_dask._step.job import Job
from ftorch_dask._trials import probe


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

    def coords(self, dims: Sequence[Hashable], without: Sequence[Hashable] = ()) -> xr.Coordinates:
        """The coordinates that lie on `dims`. A new dim takes nothing from the data."""
        new = [dim for dim in dims if dim not in self.sizes and dim not in self.spec.inputs.dims]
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
        out = xr.Dataset(variables, self.coords(list(dims), list(variables)), attrs)
        shared = [dim for dim in dims if dim in self.sizes or dim in self.spec.inputs.dims]
        return metadata.located(out, self.data, self.spec.inputs.names, shared, keep)

    def labelled(
        self, results: Sequence[Any], provenance: Mapping[str, str], keep: Sequence[str] | None
    ) -> xr.Dataset:
        """Give the model's outputs as a Dataset. A file has a list of variables to `keep`."""
        triples = zip(self.spec.outputs.variables, self.job.produced, results, strict=True)
        variables = {
            var.name: xr.Variable(
                operand.dims, values, var.attrs | ({"units": var.units} if var.units else {})
            )
            for var, operand, values in triples
        }
        return self.dataset(variables, provenance, keep=keep)


def plan_inputs(spec: Spec, data: Any, boundary: boundaries.Boundary, options: Options) -> Plan:
    """A plan whose job has no outputs yet. The model is not touched."""
    data, labels = inputs.as_dataset(data, spec), data.coords
    names = spec.inputs.names
    variables = {name: inputs.find(data, name, spec.name) for name in names}
    sizes = inputs.spread_sizes(spec, variables)
    matched = with_derived(levels.match(spec, data, variables), spec.inputs)
    if (shared_out := spec.inputs.unflattened(matched.sizes)).entries != spec.inputs.entries:
        spec = replace(spec, inputs=shared_out)
    job = Job(
        name=spec.name,
        batch=tuple(dim for dim in sizes if dim not in spec.halo),
        halos=boundaries.halos(spec, boundary, sizes),
        missing=spec.missing,
        fixed_batch=spec.fixed_batch,
        options=options,
        sources=tuple(inputs.operand(*item) for item in variables.items()),
        inputs=input_slots(spec.inputs, matched, {name: x.attrs for name, x in variables.items()}),
        signature=spec.inputs.signature,
    )
    _check_call(spec, job, sizes)
    return Plan(
        spec, data, job, [inputs.array(*item) for item in variables.items()], sizes, matched, labels
    )


def plan_outputs(plan: Plan, archive: Archive) -> Plan:
    """The whole plan. Unless the spec declares every output, this tries the model."""
    spec, variables = plan.spec, plan.data.variables
    order = variables[
        inputs.template(spec, {name: variables[name] for name in spec.inputs.names})
    ].dims
    return replace(plan, job=outputs.completed(plan.job, spec, plan.levels, archive, order))


def make_plan(
    spec: Spec, archive: Archive, data: Any, boundary: boundaries.Boundary, options: Options
) -> Plan:
    """Raises every error that can be seen without computing the data."""
    plan = plan_outputs(plan_inputs(spec, data, boundary, options), archive)
    job, cautions = plan.job, list(half_levels(plan.job, plan.levels))
    if outputs.declared(spec, plan.levels) and not archive.original:
        random = archive.may_draw()
    else:
        inspection = probe.inspected(job, archive)
        # What cannot be recorded could draw in a branch, or from NumPy.
        random = inspection.draws or bool(inspection.obstacle and archive.may_draw())
        if not outputs.declared(spec, plan.levels):
            probe.require_independent(job, archive)
        cautions += probe.cautions(job, archive)
    for text in cautions:
        warn(text)
    return replace(plan, job=replace(job, draw=uuid.uuid4().hex)) if random else plan


def _check_call(spec: Spec, job: Job, sizes: Mapping[Hashable, int]) -> None:
    dims = {*sizes, *spec.outputs.dims}
    if clash := [name for name in spec.outputs.names if name in dims]:
        raise ValueError(f"The output {clash[0]!r} has the name of a dim. Use rename to change it.")
    if spec.fixed_batch and job.options.batch_size not in (None, spec.fixed_batch):
        raise ValueError(
            f"batch_size is {job.options.batch_size}, but {spec.name} has fixed_batch="
            f"{spec.fixed_batch}. Leave batch_size as 'auto'."
        )
