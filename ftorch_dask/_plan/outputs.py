"""The sizes, dtypes and dim order of a model's outputs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch

from ftorch_dask._formats.archive import Archive
from ftorch_dask._plan.frame import Frame
from ftorch_dask._plan.levels import Levels
from ftorch_dask._plan.slots import output_slots
from ftorch_dask._spec.dtypes import storable
from ftorch_dask._spec.entries import Entry, fitting_lengths, is_spatial, members
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var
from ftorch_dask._step import shapes
from ftorch_dask._step.job import Job, Operand
from ftorch_dask._trials import probe
from ftorch_dask._trials.inspection import Trial


def declared(spec: Spec, levels: Levels) -> bool:
    """Whether the spec leaves nothing for a probe to find."""
    sized = all(dim in levels.sizes for dim in spec.outputs.dims)
    return sized and all(var.dtype is not None for var in spec.outputs.variables)


def completed(
    job: Job, spec: Spec, frame: Frame, levels: Levels, archive: Archive, order: Sequence[Hashable]
) -> tuple[Job, Levels]:
    """Add a job's outputs, which keep the template's dim `order`, and the lengths of their dims."""
    trials = () if declared(spec, levels) else probe.trials(job, archive)
    if archive.original and not trials:
        probe.inspected(job, archive)
    tensors = [_results(spec, trial) for trial in trials]
    if trials:
        levels = replace(levels, sizes=_inferred(spec, levels.sizes, tensors[0]))
    side = spec.outputs.unflattened(levels.sizes)
    produced = [
        Operand(
            var.name,
            ordered([x for x in order if var.spatial or x not in spec.halo], var.dims, job),
            _dtype(spec, var, tensors[0][i] if trials else None),
            points=frame.points(var, output=True),
            extent="own" if var.spatial else "point",
        )
        for i, entry in enumerate(side.entries)
        for var in members(entry)
    ]
    masks = (_masks(job, spec, var) for var in side.members)
    outputs = tuple(
        replace(slot, fields=tuple(replace(x, masks=next(masks)) for x in slot.fields))
        for slot in output_slots(side, levels)
    )
    job = replace(job, produced=tuple(produced), outputs=outputs, output_keys=spec.outputs.keys)
    for trial, results in zip(trials, tensors, strict=True):
        for each, result in zip(outputs, results, strict=True):
            shapes.conform(job, each, result, trial.rows, trial.windows)
    return job, levels


def _masks(job: Job, spec: Spec, output: Var) -> tuple[int, ...]:
    """Number the reads that mask an output: some of the inputs, and any maps that scale those."""
    found = spec.masking(output, [x.name for x in job.sources if set(spec.halo) - set(x.dims)])
    chosen, number = [job.input_fields[i] for i in found], len(job.input_fields)
    for field in (field for slot in job.inputs for field in slot.fields):
        if any(each is other for each in field.walk() for other in chosen):
            found += range(number, number + len(field.maps))
        number += len(field.maps)
    return tuple(found)


def ordered(
    template: Sequence[Hashable], core: Sequence[Hashable], job: Job
) -> tuple[Hashable, ...]:
    """The template's dims, with an output's own core dims in the places of those that it lacks."""
    kept = {*job.batch, *job.halo_dims, *core}
    new = [dim for dim in core if dim not in template]
    dims = [dim if dim in kept else new.pop(0) for dim in template if dim in kept or new]
    return (*dims, *new)


def _results(spec: Spec, trial: Trial) -> list[torch.Tensor]:
    entries = spec.outputs.entries
    results = shapes.in_order(
        spec.name, trial.results, trial.names, spec.outputs.keys, len(entries)
    )
    for entry, result in zip(entries, results, strict=True):
        shapes.check_rows(spec.name, tuple(result.shape), entry.permute_dims, trial.rows)
    return results


def _dtype(spec: Spec, var: Var, result: torch.Tensor | None) -> np.dtype:
    native = np.dtype(var.dtype) if result is None else storable(result.dtype)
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


def _inferred(spec: Spec, known: dict[str, int], results: list[torch.Tensor]) -> dict[str, int]:
    sizes = dict(known)
    for number, dim in spec.inference_order(known):
        entry, shape = spec.outputs.entries[number], tuple(results[number].shape)
        sizes[dim] = _solved(spec, entry, dim, sizes, shape)
    return sizes


def _solved(
    spec: Spec, entry: Entry, dim: str, sizes: dict[str, int], shape: tuple[int, ...]
) -> int:
    """The length of `dim` that makes an entry's variables fill a tensor of this shape."""
    axes = shapes.unpermuted(shape, entry.permute_dims)
    features = math.prod(axes[1 : len(axes) - len(spec.halo) * is_spatial(entry)])
    if not (lengths := fitting_lengths(entry, dim, sizes, features)):
        raise ValueError(
            f"{spec.name} returned {features} features a sample, and no length of {dim!r} fits "
            f"{entry} to that, given {sizes}. Check the outputs' dims, and the levels."
        )
    return lengths[0]
