"""A live module as a file: its TorchScript, once that is checked, or else its export."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from ftorch_dask._formats import exported, torchscript
from ftorch_dask._formats.archive import Archive
from ftorch_dask._formats.quiet import quietly
from ftorch_dask._model import cache
from ftorch_dask._model.calling import call
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._plan.plan import plan_inputs
from ftorch_dask._runtime.config import Options
from ftorch_dask._saving.functions import shortest_length
from ftorch_dask._spec.horizontal import by_dim, ratio
from ftorch_dask._spec.signature import Signature
from ftorch_dask._spec.spec import Spec
from ftorch_dask._step.job import Job
from ftorch_dask._trials import dummy, fidelity, probe
from ftorch_dask._trials.inspection import inspect

Seen = tuple[Mapping[str, int], Mapping[str, Any]]  # the last call's lengths and dtypes, by name


def suited(archive: Archive, signature: Signature) -> Archive:
    """Give a live module as Python has it, if its TorchScript would refuse these arguments.

    TorchScript takes an argument with no annotation for a tensor.
    """
    plain = all(isinstance(each, int) for each in signature.arguments)
    if plain or not archive.original:
        return archive
    types = torchscript.argument_types(cache.load(archive, dummy.CPU).module)
    values = signature.filled([torch.empty(0)] * len(signature.places), lambda x: x.on(dummy.CPU))
    keys: Any = signature.keys or range(len(values))
    pairs = zip(keys, values, strict=True)
    fits = all(isinstance(x, torch.Tensor) or types.get(key) != "Tensor" for key, x in pairs)
    return archive if fits else archive.original


def storable(archive: Archive, spec: Spec, seen: Seen) -> Archive:
    if archive.format != "pickle" and not archive.original:
        return archive
    model = cache.load(archive, dummy.CPU)
    with dummy.unobserved():
        jobs = _jobs(spec, model, seen)
        if archive.original:
            for job in jobs[:1]:
                probe.inspected(job, archive)
            return archive
        if not jobs:
            raise ValueError(
                f"{archive.name} cannot be saved until it has run on dummy values, to be exported. "
                "Give the lengths of its core dims in sizes=, or call it on data first."
            )
        try:
            return Archive.of(exported.write(_export(jobs, archive, model)), archive.name, "pt2")
        except Exception as error:
            raise ValueError(
                f"{archive.name} cannot be saved: TorchScript cannot compile it, nor torch.export "
                f"follow it ({inspect(jobs[0], model).obstacle or 'see the cause above'}). Write "
                "branches on its data with torch.where, and give any fixed lengths in sizes=."
            ) from error


def _jobs(spec: Spec, model: Loaded, seen: Seen) -> list[Job]:
    """Find jobs that the model runs. There are two if it takes a core dim at any length."""
    known = dict(seen[0]) | {dim: n for dim, (n, _) in spec.declared_sizes().items()}
    weighted = "float32" if model.dtype else "float64"
    known |= {dim: len(spec.coords[dim]) for dim in spec.halo if dim in spec.coords}
    known = {dim: 96 * ratio(by_dim(spec.scale, dim)).denominator for dim in spec.halo} | known
    # The model's tensors are the same without maps, which would tie them to one grid.
    unmapped = spec.inputs.mapped(lambda x: x.with_scaling(1, None) if x.maps else x)
    spec = replace(spec, inputs=unmapped)

    def sized(n: int) -> Job | None:
        def variable(name: str) -> xr.Variable:
            var = next(var for var in spec.inputs.variables if var.name == name)
            dims = (*var.dims, *spec.halo_dims(var))
            shape = [known.get(dim, n) for dim in dims]
            return xr.Variable(
                dims, np.broadcast_to(np.zeros((), seen[1].get(name, weighted)), shape)
            )

        data = xr.Dataset({name: variable(name) for name in spec.inputs.names})
        try:
            return plan_inputs(spec, data, "edge" if spec.halo else None, Options.read()).job
        except ValueError:
            if known.keys() >= set(spec.inputs.dims):
                raise
            return None  # its levels, scaling or functions do not take that length

    def running(*lengths: int) -> Iterator[Job]:
        return (job for job in map(sized, lengths) if job and not inspect(job, model).failure)

    if known.keys() >= set(spec.inputs.dims):
        return list(running(0))
    least = shortest_length(spec)
    if len(pair := list(running(least + 15, least + 23))) == 2:
        return pair
    # Otherwise a tensor is as wide as one of the layers, which tells the length.
    lengths = {n for weight in model.weights() for n in weight.shape}
    short, longer = sized(least), sized(least + 1)
    for one, two in zip(short.inputs, longer.inputs, strict=True) if short and longer else ():
        first, step = math.prod(one.shape), math.prod(two.shape) - math.prod(one.shape)
        lengths |= {least + (n - first) // step for n in lengths if step and n >= first}
    found = list(itertools.islice(running(*sorted(lengths)), 2))
    return found if len(found) == 1 else []


def _export(jobs: list[Job], archive: Archive, model: Loaded) -> torch.export.ExportedProgram:
    job = jobs[0]
    shapes: Any = torch.export.ShapesCollection()
    trial = inspect(job, model).trials[0]
    tensors = dummy.tensors(job, model, trial.rows, trial.windows)
    for x, slot in zip(tensors, job.inputs, strict=True):
        batch = torch.export.Dim.STATIC if job.fixed_batch else torch.export.Dim.DYNAMIC
        shapes[x] = dict(enumerate(slot.permuted((batch, *[torch.export.Dim.AUTO] * (x.ndim - 1)))))
    with quietly():
        given = job.signature.bound(tensors)
        program = torch.export.export(archive.open(dummy.CPU), *given, dynamic_shapes=shapes)
        module = program.module()
    # Export fixes a length, or a value that Python worked out, without saying so.
    for each in jobs:
        trial = inspect(each, model).trials[-1]
        pairs = zip(each.halos, trial.windows, strict=True)
        windows = [
            w if h.width is None else replace(h, edges=(0, 999)).window(0, 40) for h, w in pairs
        ]
        call(module, dummy.tensors(each, model, trial.rows, windows), each.signature)
        if not fidelity.alike(each, model, module, trial.rows, windows):
            raise ValueError("The exported program gives other results than the module.")
    return program
