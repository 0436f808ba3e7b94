"""A live module and a spec's functions, in forms that a file can hold."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from ftorch_dask._checks.findings import CannotCheckError
from ftorch_dask._checks.models import check_compiled, gives_the_same
from ftorch_dask._engine import dummy
from ftorch_dask._engine.dummy import ArgumentShapes, function_examples, try_function
from ftorch_dask._engine.inspection import inspect
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.planning.inputs import Levels, match_levels
from ftorch_dask._engine.planning.plan import Plan, plan_inputs
from ftorch_dask._engine.planning.variables import argument_shapes, with_derived
from ftorch_dask._models import cache
from ftorch_dask._models.compare import agree, attempt
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.formats import exported, torchscript
from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._models.loaded import LoadedModel, call_module
from ftorch_dask._spec import spec_json
from ftorch_dask._spec.arguments import Signature, dims_of
from ftorch_dask._spec.errors import first_line, quietly
from ftorch_dask._spec.functions import StoredFunction, name_of
from ftorch_dask._spec.horizontal import by_dim, ratio
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Derived, Var


def suited(archive: Archive, signature: Signature) -> Archive:
    """Give a live module as Python has it, if its TorchScript would refuse these arguments.

    TorchScript takes an argument with no annotation for a tensor.
    """
    plain = all(isinstance(each, int) for each in signature.arguments)
    if plain or not archive.original:
        return archive
    types = torchscript.argument_types(cache.load(archive, CPU).module)
    values = signature.filled([torch.empty(0)] * len(signature.places), lambda x: x.on(CPU))
    keys: Any = signature.keys or range(len(values))
    pairs = zip(keys, values, strict=True)
    fits = all(isinstance(x, torch.Tensor) or types.get(key) != "Tensor" for key, x in pairs)
    return archive if fits else archive.original


def storable_model(archive: Archive, spec: Spec) -> Archive:
    """Give a model that a file can hold. A live module is checked if compiled, or else exported."""
    if archive.format != "pickle" and not archive.original:
        return archive
    model = cache.load(archive, CPU)
    with dummy.unobserved():
        plans = _runnable_plans(spec, model)
        if archive.original:
            for plan in plans[:1]:
                with contextlib.suppress(CannotCheckError):
                    check_compiled(replace(plan, archive=archive))
            return archive
        jobs = [plan.job for plan in plans]
        if not jobs:
            raise ValueError(
                f"{archive.name} cannot be saved until it has run on dummy values, to be exported. "
                "Give the lengths of its core dims in sizes=."
            )
        try:
            return Archive.of(exported.write(_export(jobs, archive, model)), archive.name, "pt2")
        except Exception as error:
            raise ValueError(
                f"{archive.name} cannot be saved: TorchScript cannot compile it, nor torch.export "
                f"follow it ({inspect(jobs[0], model).obstacle or 'see the cause above'}). Write "
                "branches on its data with torch.where, and give any fixed lengths in sizes=."
            ) from error


def _runnable_plans(spec: Spec, model: LoadedModel) -> list[Plan]:
    """Find plans that the model runs. There are two if it takes a core dim at any length."""
    known = {dim: n for dim, (n, _) in spec.declared_sizes().items()}
    weighted = "float32" if model.dtype else "float64"
    known |= {dim: len(spec.coords[dim]) for dim in spec.halo if dim in spec.coords}
    known = {dim: 96 * ratio(by_dim(spec.scale, dim)).denominator for dim in spec.halo} | known
    # The model's tensors are the same without maps, which would tie them to one grid.
    unmapped = spec.inputs.mapped(lambda x: x.with_scaling(1, None) if x.maps else x)
    spec = replace(spec, inputs=unmapped)

    def sized(n: int) -> Plan | None:
        def variable(name: str) -> xr.Variable:
            var = spec.inputs.listings[name]
            dims = (*var.dims, *spec.halo_dims(var))
            shape = [known.get(dim, n) for dim in dims]
            return xr.Variable(dims, np.broadcast_to(np.zeros((), weighted), shape))

        data = xr.Dataset({name: variable(name) for name in spec.inputs.names})
        try:
            return plan_inputs(spec, data, "edge" if spec.halo else None, Options.read())
        except ValueError:
            if known.keys() >= set(spec.inputs.dims):
                raise
            return None  # its levels, scaling or functions do not take that length

    def running(*lengths: int) -> Iterator[Plan]:
        return (x for x in map(sized, lengths) if x and not inspect(x.job, model).failure)

    if known.keys() >= set(spec.inputs.dims):
        return list(running(0))
    least = shortest_length(spec)
    if len(pair := list(running(least + 15, least + 23))) == 2:
        return pair
    # Otherwise a tensor is as wide as one of the layers, which tells the length.
    lengths = {n for weight in model.weights() for n in weight.shape}
    short, longer = sized(least), sized(least + 1)
    for one, two in (
        zip(short.job.inputs, longer.job.inputs, strict=True) if short and longer else ()
    ):
        first, step = math.prod(one.shape), math.prod(two.shape) - math.prod(one.shape)
        lengths |= {least + (n - first) // step for n in lengths if step and n >= first}
    found = list(itertools.islice(running(*sorted(lengths)), 2))
    return found if len(found) == 1 else []


def _export(jobs: list[Job], archive: Archive, model: LoadedModel) -> torch.export.ExportedProgram:
    job = jobs[0]
    shapes: Any = torch.export.ShapesCollection()
    trial = inspect(job, model).trials[0]
    tensors = dummy.tensors(job, model, trial.rows, trial.windows)
    for x, layout in zip(tensors, job.inputs, strict=True):
        batch = torch.export.Dim.STATIC if job.fixed_batch else torch.export.Dim.DYNAMIC
        shapes[x] = dict(
            enumerate(layout.permuted((batch, *[torch.export.Dim.AUTO] * (x.ndim - 1))))
        )
    with quietly():
        given = job.signature.bound(tensors)
        program = torch.export.export(archive.open(CPU), *given, dynamic_shapes=shapes)
        module = program.module()
    # Export fixes a length, or a value that Python worked out, without saying so.
    for each in jobs:
        trial = inspect(each, model).trials[-1]
        pairs = zip(each.halos, trial.windows, strict=True)
        windows = [
            w if h.width is None else replace(h, edges=(0, 999)).window(0, 40) for h, w in pairs
        ]
        call_module(module, dummy.tensors(each, model, trial.rows, windows), each.signature)
        if not gives_the_same(each, model, module, trial.rows, windows):
            raise ValueError("The exported program gives other results than the module.")
    return program


_ANY_LENGTH = 16
_NEEDS_SIZES = "Give the lengths of {} in sizes=."


def shortest_length(spec: Spec) -> int:
    """Give a short length of dim that has some of every variable's levels."""
    spans = [var.levels for var in spec.variables if var.levels]
    return 1 + max((abs(x.start or 0) + abs(min(x.stop or 0, 0)) for x in spans), default=0)


def trial_levels(spec: Spec) -> tuple[Levels, list[str]]:
    """Choose a length for every core dim, and list the dims for which it is only a guess."""
    matched = match_levels(spec, None, {})  # type: ignore[arg-type]
    known = matched.sizes
    guessed = [dim for dim in spec.inputs.dims if dim not in known]
    guess = shortest_length(spec) + _ANY_LENGTH
    try:
        matched = with_derived(
            replace(matched, sizes=dict.fromkeys(guessed, guess) | known), spec.inputs
        )
    except ValueError as error:
        raise hinted(error, guessed) from error.__cause__
    new = [dim for dim in spec.outputs.dims if dim not in matched.sizes]
    return replace(matched, sizes=dict.fromkeys(new, guess) | matched.sizes), guessed + new


def hinted(error: Exception, guessed: Collection[str]) -> Exception:
    return ValueError(f"{error} {_NEEDS_SIZES.format(list(guessed))}") if guessed else error


def with_stored_functions(spec: Spec, roles: Collection[str]) -> Spec:
    """Return a spec whose functions in these `roles` are stored, or name one that cannot be."""
    if not any(_live(var, roles) for var in spec.variables):
        return spec
    matched, guessed = trial_levels(spec)

    def changed(var: Var) -> Var:
        found = {}
        for role, function in _live(var, roles).items():
            given = (
                var.of
                if isinstance(var, Derived) and role == "function"
                else (var.changed(dtype=None),)
            )
            shapes = argument_shapes(given, matched.sizes)
            free = [dim for dim in dims_of(given) if dim in guessed]
            try:
                found[role] = _stored(function, f"The {role} of {var.name!r}", shapes, bool(free))
            except ValueError as error:
                raise hinted(error, free) from error.__cause__
        return var.changed(**found)

    inputs, outputs = (side.mapped(changed, deep=True) for side in (spec.inputs, spec.outputs))
    return replace(spec, inputs=inputs, outputs=outputs)


def _live(var: Var, roles: Collection[str]) -> dict[str, Any]:
    functions = {role: getattr(var, role, None) for role in roles}
    return {role: x for role, x in functions.items() if not isinstance(x, StoredFunction | None)}


class _Wrapper(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.function(*tensors)


def _stored(function: Any, title: str, shapes: ArgumentShapes, guessed: bool) -> StoredFunction:
    """If some lengths are `guessed`, the stored function may not depend on them."""
    try_function(function, title, shapes)
    given, name = tuple(next(function_examples(shapes, 5))), name_of(function)
    axes = (
        {0: torch.export.Dim.DYNAMIC} | dict.fromkeys(range(1, x.ndim), torch.export.Dim.AUTO)
        for x in given
    )
    refusal = f"{title}, {name}, cannot be saved"
    try:
        with dummy.unobserved(), quietly():
            program = torch.export.export(_Wrapper(function), given, dynamic_shapes=(tuple(axes),))
            taken = exported.examples(program).values()
            bounds = [[exported.bounds(program, n) for n in x.shape] for x in taken]
            module = exported.scriptable(program)
            stored = StoredFunction.of(module, bounds, name, spec_json.identity(function))
    except Exception as error:
        raise ValueError(
            f"{refusal}: torch.export cannot follow it ({first_line(error):.160}). Write it in "
            "torch alone, without NumPy, and with torch.where for a branch on its data."
        ) from error
    if not _alike(function, stored, shapes):
        raise ValueError(f"{refusal}: its exported program gives other results.")
    # Export follows one side of a branch on a length, and may not say so.
    longer = [(tuple(n + 1 for n in shape), dtype) for shape, dtype in shapes]
    if not _alike(function, stored, longer):
        if guessed:
            raise ValueError(f"{refusal} for every length of its dims.")
        exact = [
            [ends[0], *((n, n) for n in x)] for ends, (x, _) in zip(bounds, shapes, strict=True)
        ]
        return StoredFunction.of(module, exact, name, stored.record["id"])
    return stored


def _alike(function: Any, stored: StoredFunction, shapes: ArgumentShapes) -> bool:
    """Whether the two agree, on those dummy values that the function takes."""
    ours, theirs = (functools.partial(_listed, each) for each in (function, stored))
    with dummy.unobserved():
        return all(
            not attempt(ours, given, draws=False)
            or agree(ours, theirs, given, draws=False, share=1e-9)
            for rows in (1, 9)
            for given in function_examples(shapes, rows)
        )


def _listed(function: Any, tensors: Any) -> list[torch.Tensor]:
    return [function(*tensors)]
