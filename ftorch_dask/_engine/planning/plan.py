"""A spec and a dataset, matched to each other, and the labelled result."""

import json
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import xarray as xr

from ftorch_dask._engine import shapes
from ftorch_dask._engine.job import Job, Variable
from ftorch_dask._engine.planning import inputs, metadata, variables
from ftorch_dask._engine.trials import Trial, inspect_here
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._grids.staggering import HorizontalDims, centred, with_roms_dims
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.loaded import LoadedModel
from ftorch_dask._spec import spec_json
from ftorch_dask._spec.dtypes import numpy_dtype, storage_dtype
from ftorch_dask._spec.entries import fitting_lengths, is_spatial, members
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import OutputArgument, Var
from ftorch_dask._spec.version import __version__


@dataclass(frozen=True)
class Plan:
    """A job, with the model and the `arrays` that it takes, and all that labels its result.

    `spec` is in the data's names. `sizes` are those of the batch and halo dims.
    """

    spec: Spec
    archive: ModelArchive | None
    data: xr.Dataset
    job: Job
    arrays: list[Any]
    sizes: dict[Hashable, int]
    levels: inputs.Levels
    labels: xr.Coordinates  # as given: a DataArray may have one that is named like its Var
    horizontal: HorizontalDims

    @property
    def model(self) -> LoadedModel:
        """The model on this process's CPU, where it is tried on dummy values."""
        assert self.archive
        return self.job.load(self.archive)

    @property
    def place(self) -> dict[Hashable, range]:
        """All the data, as the place of one chunk."""
        return {dim: range(n) for dim, n in self.sizes.items()}

    @property
    def shared_dims(self) -> set[Hashable]:
        """The dims that a result has from the data."""
        return {*self.sizes, *self.spec.inputs.dims, *self.spec.staggered.values()}

    def sizes_of(self, variable: Variable) -> dict[Hashable, int]:
        """Give the lengths of a variable's dims, by the data's names."""
        own = variable.indices(self.job.grid, self.place)
        sizes = self.job.core_sizes | {dim: len(cells) for dim, cells in own.items()}
        pairs = zip(self.horizontal.dims(variable), variable.dims, strict=True)
        return {theirs: sizes[ours] for theirs, ours in pairs}

    def for_outputs(self) -> Self:
        """Return a plan whose data and labels lie on the outputs' grid."""
        if all(x.scale == 1 and "valid" not in x.rules for x in self.job.halos):
            return self
        labels = self.horizontal.for_outputs(self.labels.to_dataset()).coords
        return replace(self, data=self.horizontal.for_outputs(self.data), labels=labels)

    def coords(
        self, dims: Sequence[Hashable], without: Collection[Hashable] = ()
    ) -> xr.Coordinates:
        """Give the coordinates that lie on `dims`. A new dim takes nothing from the data."""
        new = [dim for dim in dims if dim not in self.shared_dims]
        surviving = set(dims) - set(new)
        dropped = [
            name
            for name, coord in self.labels.variables.items()
            if not set(coord.dims) <= surviving or name in new or name in without
        ]
        kept = self.labels.to_dataset().drop_vars(dropped)
        stated: Mapping[Any, Any] = self.spec.coords
        return kept.assign_coords({dim: stated[dim] for dim in new if dim in stated}).coords

    def attrs_of(self, output: Var) -> dict[str, Any]:
        """Give an output's attributes. A state is marked, or it could be scored a step early."""
        old = self.spec.state.get(output.name)
        return output.result_attrs | ({metadata.NEXT_VALUE: old} if old else {})

    def provenance(self) -> dict[str, Any]:
        """Give what appended steps must share. It has no date, so that two calls are identical."""
        found: dict[str, Any] = {"ftorch_model_sha256": self.archive.sha256} if self.archive else {}
        found["ftorch_spec_sha256"] = spec_json.sha256(self.spec.original or self.spec)
        seed = None if self.job.call_id else self.job.options.seed  # only one that the user gave
        found |= {} if seed is None else {"ftorch_seed": seed}
        # The model takes these inputs in any units, so steps are appended only in the same ones.
        plain = (x.name for x in self.spec.inputs.variables if not x.units and x.name in self.data)
        units = {name: str(x) for name in plain if (x := self.data[name].attrs.get("units"))}
        return found | ({"ftorch_input_units": json.dumps(units)} if units else {})

    def dataset(
        self,
        results: Mapping[str, xr.Variable],
        what: str,
        new_dims: Collection[Hashable] = (),
        keep: Sequence[str] | None = None,
    ) -> xr.Dataset:
        """Label results with all that the data says of their dims, apart from `new_dims`.

        The history says `what` they are, as in "results of". A file has variables to `keep`.
        """
        dims = dict.fromkeys(d for x in results.values() for d in x.dims if d not in new_dims)
        history = f"ftorch_dask {__version__}: {what} {self.spec.name}"
        provenance = dict(self.job.provenance) or self.provenance()  # a large spec is slow to hash
        own: dict[str, Any] = {"ftorch_model": self.spec.name, **provenance, "history": history}
        attrs = metadata.result_attrs(self.data.attrs, own)
        attrs |= {"ftorch_allow_seams": "true"} if self.spec.allow_seams else {}
        out = xr.Dataset(results, self.coords(list(dims), results), attrs)
        shared = [dim for dim in dims if dim in self.shared_dims]
        given = [name for name in self.spec.inputs.names if name in self.data.variables]
        return metadata.with_grid_variables(out, self.data, given, shared, keep)

    def labelled(self, results: Sequence[Any], keep: Sequence[str] | None = None) -> xr.Dataset:
        """Give the model's outputs as a Dataset."""
        scaled = {halo.dim for halo in self.job.halos if halo.scale != 1}
        kept = {x: centred(self.spec, self.data.variables[x]) for x in keep or ()}
        if lost := [name for name, x in kept.items() if scaled & set(x.dims)]:
            raise ValueError(f"{lost} cannot be kept: with a scale, the result has another grid.")
        triples = zip(self.spec.outputs.variables, self.job.results, results, strict=True)
        found = {
            var.name: self.horizontal.to_data(variable, values, self.attrs_of(var))
            for var, variable, values in triples
        }
        return self.for_outputs().dataset(found, "results of", keep=keep)


def plan_inputs(spec: Spec, data: Any, boundary: Boundary, options: Options) -> Plan:
    """Make a plan that has no model, and whose job has no outputs yet."""
    spec.check_limits()
    data, labels = inputs.as_dataset(data, spec), with_roms_dims(spec, data.coords.to_dataset())
    given = {name: inputs.find_input(data, name, spec.name) for name in spec.inputs.names}
    sizes = inputs.outer_sizes(spec, data)
    levels = variables.with_derived(inputs.match_levels(spec, data, given), spec.inputs)
    horizontal = HorizontalDims.of(spec, data, boundary)
    if (unflattened := spec.inputs.unflattened(levels.sizes)).entries != spec.inputs.entries:
        spec = replace(spec, inputs=unflattened, original=spec.original or spec)
    sizes |= {halo.dim: halo.size for halo in horizontal.grid.halos}
    given = {name: horizontal.to_model(x) for name, x in given.items()}
    stored = {
        name: vars(placement) | {"array": i, "dtype": numpy_dtype(given[name].dtype)}
        for i, (name, placement) in enumerate(horizontal.placements(given).items())
    }
    attrs = {name: x.attrs for name, x in given.items()}
    layouts, extras = variables.input_layouts(spec.inputs, levels, stored, attrs)
    job = Job(
        name=spec.name,
        batch=tuple(dim for dim in sizes if dim not in spec.halo),
        grid=horizontal.grid,
        missing=spec.missing,
        fixed_batch=spec.fixed_batch,
        keep_dropout=spec.keep_dropout,
        options=options,
        signature=spec.inputs.signature,
        inputs=layouts,
        extras=extras,
        level_hashes=metadata.hashes(data, [d for d in spec.inputs.dims if d not in spec.coords]),
        meanings=tuple(
            (f"the {key!r} of the input {name!r}", text)
            for name, x in given.items()
            for key, text in metadata.meaning(x).items()
        ),
    )
    job, maps = variables.with_maps(job, spec.inputs.members, horizontal, levels, data)
    arrays = [*(inputs.array_of(*item) for item in given.items()), *maps]
    return Plan(spec, None, data, job, arrays, sizes, levels, labels.coords, horizontal)


def plan_outputs(plan: Plan, archive: ModelArchive) -> Plan:
    """Add the model and its outputs. A trial on dummy values tells their lengths and dtypes.

    If the model cannot be tried here, the spec must declare all of those.
    """
    spec, job, levels, own = plan.spec, plan.job, plan.levels, plan.spec.outputs.tensors
    inspection = inspect_here(job, archive)
    # TorchScript compiles some code that it cannot run, such as an index that is a list of tensors.
    # Arguments of the wrong type are the spec's fault, which Python might not notice.
    inside = inspection.failure and "Expected a value of type" not in str(inspection.failure)
    if inside and archive.original and inspect_here(job, archive.original).trials:
        return plan_outputs(plan, archive.original)
    if set(own.dims) - levels.sizes.keys() or any(var.dtype is None for var in own.members):
        inspection.require_trials(job)
    tensors = [_trial_results(spec, trial) for trial in inspection.trials]
    if tensors:
        levels = replace(levels, sizes=_inferred_sizes(spec, levels.sizes, tensors[0]))
    levels = variables.with_derived(levels, spec.outputs)
    order, made = inputs.template(spec, plan.data)[1].dims, spec.outputs.all_variables
    stored = [
        {
            "dims": _result_dims(
                [d for d in order if x.spatial or d not in spec.halo], x.dims, job
            ),
            "dtype": dtype,
            "points": plan.horizontal.points(x, output=True),
            "extent": "own" if x.spatial else "point",
            "masks": _masks(job, spec, x) if spec.missing == "fill" else (),
        }
        for x, dtype in zip(made, _result_dtypes(spec, job, tensors[:1]), strict=True)
    ]
    outputs, derived = variables.output_layouts(spec.outputs, levels, stored)
    job = replace(job, outputs=outputs, derived=derived, output_keys=own.keys)
    for trial, results in zip(inspection.trials, tensors, strict=True):
        for layout, result in zip(outputs, results, strict=True):
            shapes.conform(job, layout, result, trial.rows, trial.windows)
    data = plan.for_outputs().data
    job, maps = variables.with_maps(job, own.members, plan.horizontal, levels, data)
    return replace(plan, archive=archive, job=job, arrays=[*plan.arrays, *maps])


def _masks(job: Job, spec: Spec, output: Var) -> tuple[int, ...]:
    """Number the reads that mask an output: some of the inputs, and any maps that scale those."""
    found = spec.masking(output, [x.name for x in job.sources if set(spec.halo) - set(x.dims)])
    masking, number = [job.input_variables[i] for i in found], len(job.input_variables)
    for variable in (x for layout in job.inputs for x in layout.variables if x.maps):
        if any(each is other for each in variable.walk() for other in masking):
            found += range(number, number + len(variable.maps))
        number += len(variable.maps)
    return tuple(found)


def _result_dims(
    template: Sequence[Hashable], core: Sequence[Hashable], job: Job
) -> tuple[Hashable, ...]:
    """Give the template's dims, with an output's own core dims in place of those that it lacks."""
    kept = {*job.batch, *job.halo_dims, *core}
    new = [dim for dim in core if dim not in template]
    dims = [dim if dim in kept else new.pop(0) for dim in template if dim in kept or new]
    return (*dims, *new)


def _trial_results(spec: Spec, trial: Trial) -> list[torch.Tensor]:
    entries, keys = spec.outputs.tensors.entries, spec.outputs.tensors.keys
    results = shapes.in_order(spec.name, trial.results, trial.names, keys, len(entries))
    for entry, result in zip(entries, results, strict=True):
        shapes.check_rows(spec.name, tuple(result.shape), entry.permute_dims, trial.rows)
    return results


def _result_dtypes(spec: Spec, job: Job, trials: list[list[torch.Tensor]]) -> list[np.dtype]:
    """Choose each output's dtype. A derived one goes by the first output that it is of."""
    found: list[np.dtype] = []
    for i, entry in enumerate(spec.outputs.tensors.entries):
        native = storage_dtype(trials[0][i].dtype) if trials else None
        found += [_result_dtype(spec, x, native or np.dtype(x.dtype)) for x in members(entry)]
    inputs = [x.dtype for each in job.extras for x in each.walk()]
    for var in spec.outputs.derived:
        given = [found[x.number] for x in var.of if isinstance(x, OutputArgument)]
        if any(dtype.kind == "c" for dtype in given + inputs):
            raise TypeError(f"The derived outputs of {spec.name} cannot be of complex variables.")
        usual = given[0] if given and given[0].kind == "f" else np.dtype("float64")
        found.append(_result_dtype(spec, var, usual))
    return found


def _result_dtype(spec: Spec, var: Var, native: np.dtype) -> np.dtype:
    """Choose an output's dtype: the spec's, or else one that holds what it is made from."""
    masked = spec.missing in ("skip", "fill")
    if var.dtype is None:
        changed = masked or var.scaled or var.transform is not None or var.clip
        return np.dtype("float64") if native.kind in "iub" and changed else native
    if masked and var.dtype.kind in "iub":
        raise ValueError(
            f"{var.name!r} is to be {var.dtype}, which cannot hold the NaN that "
            f"missing={spec.missing!r} gives. Use a float dtype."
        )
    if native.kind == "c" and var.dtype.kind != "c":
        raise ValueError(f"{var.name!r} is to be {var.dtype}, but {spec.name} gives {native}.")
    return var.dtype


def _inferred_sizes(
    spec: Spec, known: dict[str, int], results: list[torch.Tensor]
) -> dict[str, int]:
    """Find the length of each new dim at which the outputs fill the model's `results`."""
    sizes = dict(known)
    for number, dim in spec.inference_order(known):
        entry = spec.outputs.tensors.entries[number]
        axes = shapes.unpermuted(tuple(results[number].shape), entry.permute_dims)
        features = math.prod(axes[1 : len(axes) - len(spec.halo) * is_spatial(entry)])
        if not (lengths := fitting_lengths(entry, dim, sizes, features)):
            raise ValueError(
                f"{spec.name} returned {features} features a sample, and no length of {dim!r} fits "
                f"{entry} to that, given {sizes}. Check the outputs' dims, and the levels."
            )
        sizes[dim] = lengths[0]
    return sizes
