"""The model file: a model's own archive, with the spec as one more extra file."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import math
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from ftorch_dask._checks.findings import CannotCheckError
from ftorch_dask._checks.models import check_compiled, gives_the_same
from ftorch_dask._engine import reach, trials
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.planning.inputs import Levels, match_levels
from ftorch_dask._engine.planning.plan import Plan, plan_inputs
from ftorch_dask._engine.planning.variables import argument_shapes, with_derived
from ftorch_dask._engine.trials import ArgumentShapes, inspect, unobserved
from ftorch_dask._models.compare import agree, attempt
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.formats import dropout, exported, torchscript
from ftorch_dask._models.formats.archive import SPEC_MEMBER, ModelArchive
from ftorch_dask._models.loaded import LoadedModel, call_module, load_model
from ftorch_dask._spec import spec_json
from ftorch_dask._spec.arguments import Signature, dims_of
from ftorch_dask._spec.errors import first_line, quietly
from ftorch_dask._spec.functions import StoredFunction, name_of
from ftorch_dask._spec.horizontal import by_dim, ratio
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Derived, Var

VERSION = 4
_END, _END_BYTES = b"PK\x05\x06", 22  # the record that ends a zip file
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_TRIAL_LENGTH = 16  # how far a dim of unknown length is tried beyond its shortest


def write(archive: ModelArchive, spec: Spec) -> bytes:
    """Give the bytes of a model file that holds this model and its spec."""
    archive = storable_model(archive, spec)
    spec = with_stored_functions(spec, ("function", "transform", "inverse"))
    model = {"name": archive.name, "sha256": archive.sha256}
    record = {"version": VERSION, "model": model, "spec": spec_json.encode(spec)}
    buffer = io.BytesIO(archive.data)
    with zipfile.ZipFile(buffer, "a") as file:
        root = file.namelist()[0].partition("/")[0]
        file.filelist = [info for info in file.filelist if not _is_spec(info)]
        file.NameToInfo.pop(f"{root}/{SPEC_MEMBER}", None)
        # Write after the old zip directory, and not over it, so that the model's bytes survive.
        file.start_dir = len(archive.data)
        file.writestr(zipfile.ZipInfo(f"{root}/{SPEC_MEMBER}"), spec_json.dumps(record))
    return buffer.getvalue()


def read(whole: ModelArchive) -> tuple[ModelArchive, dict[str, Any]]:
    """Split a model file into the model and the other arguments of its Parameterization."""
    if (found := find_spec(whole)) is None:
        raise ValueError(
            f"{whole.name} is a plain model with no spec in it. Describe its variables with "
            "ftorch_dask.Parameterization(...), and write that with .save()."
        )
    text, offset = found
    try:
        record = json.loads(text)
        if record["version"] <= VERSION:
            model = _bare_model(whole, offset, **record["model"])
            return model, spec_json.decode(record["spec"], len(text))
    except _PARSE_ERRORS as error:
        message = f"The spec in {whole.name} is damaged ({error!r}). Save it again."
        raise ValueError(message) from error
    raise ValueError(
        f"{whole.name} has format version {record['version']}, which is newer than this "
        f"ftorch_dask reads ({VERSION}). Upgrade ftorch_dask."
    )


def find_spec(archive: ModelArchive) -> tuple[bytes, int] | None:
    """Give the spec's text and its offset in the archive, or None for a plain model."""
    with zipfile.ZipFile(io.BytesIO(archive.data)) as file:
        # A truncated file still opens, at the model's own zip directory, with any older spec.
        if not archive.data[-_END_BYTES - len(file.comment) :].startswith(_END):
            raise ValueError(f"{archive.name} is truncated or damaged. Copy or save it again.")
        info = next(filter(_is_spec, file.infolist()), None)
        return (file.read(info), info.header_offset) if info else None


def has_spec(archive: ModelArchive) -> bool:
    if archive.format == "pickle":
        return False
    with zipfile.ZipFile(io.BytesIO(archive.data)) as file:
        return any(map(_is_spec, file.infolist()))


def _is_spec(info: zipfile.ZipInfo) -> bool:
    return info.filename.partition("/")[2] == SPEC_MEMBER


def _bare_model(whole: ModelArchive, offset: int, name: str, sha256: str) -> ModelArchive:
    """Recover the model as it was before `write`, so that it keeps its hash."""
    original = whole.data[:offset]
    if hashlib.sha256(original).hexdigest() == sha256:
        return ModelArchive(sha256, original, whole.format, name)
    return whole  # Another tool has zipped it again. Its checksums have passed.


def fitting_arguments(archive: ModelArchive, signature: Signature) -> ModelArchive:
    """Fall back to the live module, if its compiled form would refuse these arguments.

    TorchScript takes an argument with no annotation for a tensor.
    """
    if not archive.original or all(isinstance(each, int) for each in signature.arguments):
        return archive
    types = torchscript.argument_types(load_model(archive, CPU).module)
    values = signature.filled([torch.empty(0)] * len(signature.places), lambda x: x.on(CPU))
    keys: Any = signature.keys or range(len(values))
    pairs = zip(keys, values, strict=True)
    fits = all(isinstance(x, torch.Tensor) or types.get(key) != "Tensor" for key, x in pairs)
    return archive if fits else archive.original


def storable_model(archive: ModelArchive, spec: Spec) -> ModelArchive:
    """Give a model that a file can hold.

    A live module that compiled is checked against its Python original. Any other is exported.
    """
    if archive.format != "pickle" and not archive.original:
        return archive
    model = load_model(archive, CPU)
    with unobserved():
        plans = runnable_plans(spec, model)
        if archive.original:
            if not plans and runnable_plans(spec, load_model(archive.original, CPU)):
                return storable_model(archive.original, spec)  # only its compiled form fails
            for plan in plans[:1]:
                with contextlib.suppress(CannotCheckError):
                    check_compiled(replace(plan, archive=archive))
            return archive
        if not (jobs := [plan.job for plan in plans]):
            raise ValueError(
                f"{archive.name} cannot be saved until it has run on dummy values, to be exported. "
                "Give the lengths of its core dims in sizes=."
            )
        if spec.keep_dropout:
            inspect(jobs[0], dropping := load_model(archive, CPU, keep_dropout=True))
            if lost := dropout.in_training(dropping.module) - {"RNN", "LSTM", "GRU"}:
                raise ValueError(
                    f"{archive.name} cannot be saved with keep_dropout: TorchScript cannot compile "
                    f"it, and exporting it would lose the dropout in {sorted(lost)}. Make it "
                    "scriptable, or call F.dropout(x, p, self.training) outside any `if`."
                )
        try:
            return ModelArchive.of(
                exported.write(_export(jobs, archive, model)), archive.name, "pt2"
            )
        except Exception as error:
            raise ValueError(
                f"{archive.name} cannot be saved: TorchScript cannot compile it, nor torch.export "
                f"follow it ({inspect(jobs[0], model).obstacle or 'see the cause above'}). Write "
                "branches on its data with torch.where, and give any fixed lengths in sizes=."
            ) from error


def runnable_plans(spec: Spec, model: LoadedModel) -> list[Plan]:
    """Plan calls on dummy data that the model accepts: two if it takes core dims of any length."""
    plans = dummy_plans(spec, model, lambda job: not inspect(job, model).failure)
    likely = list(next(plans))
    if len(likely) == 2 or (others := next(plans, None)) is None:
        return likely
    found = list(itertools.islice(others, 2))
    return found if len(found) == 1 else []


def dummy_plans(
    spec: Spec, model: LoadedModel, accepts: Callable[[Job], bool]
) -> Iterator[Iterator[Plan]]:
    """Plan calls on dummy data, and keep those that the model `accepts`.

    The first group has the spec's lengths of core dims, or else two arbitrary ones. If the spec
    lacks any, a second has those that make an input as wide as one of the model's layers.
    """
    spec.check_limits()
    known = {dim: n for dim, (n, _) in spec.declared_sizes().items()}
    if replace(spec.inputs, extras=()).names:  # or only a derived output says what the samples are
        spec = spec.without_derived_outputs()
    known |= {dim: len(spec.coords[dim]) for dim in spec.halo if dim in spec.coords}
    known = {dim: 96 * ratio(by_dim(spec.scale, dim)).denominator for dim in spec.halo} | known
    all_known = known.keys() >= set(spec.inputs.dims)
    zero = np.zeros((), "float32" if model.dtype else "float64")
    # Scaling by maps would tie the data to one grid, and does not change the tensors' shapes.
    unmapped = spec.inputs.mapped(lambda x: x.with_scaling(1, None) if x.maps else x)
    spec = replace(spec, inputs=unmapped)

    def plan_at(length: int) -> Plan | None:
        variables = {}
        for name, var in spec.inputs.listings.items():
            dims = (*var.dims, *spec.halo_dims(var))
            variables[name] = dims, np.broadcast_to(zero, [known.get(dim, length) for dim in dims])
        data = xr.Dataset(variables)
        try:
            return plan_inputs(spec, data, "edge" if spec.halo else None, Options.read())
        except ValueError:
            if all_known:
                raise
            return None  # the spec's levels, scaling or functions do not take that length

    def accepted(*lengths: int) -> Iterator[Plan]:
        return (x for x in map(plan_at, lengths) if x and accepts(x.job))

    if all_known:
        yield accepted(0)
        return
    least = _shortest_length(spec)
    yield accepted(least + 15, least + 23)
    lengths = {n for weight in model.weights() for n in weight.shape}
    if (short := plan_at(least)) and (longer := plan_at(least + 1)):
        for one, two in zip(short.job.inputs, longer.job.inputs, strict=True):
            first, step = math.prod(one.shape), math.prod(two.shape) - math.prod(one.shape)
            lengths |= {least + (n - first) // step for n in lengths if step and n >= first}
    yield accepted(*sorted(lengths))


def with_measured_halo(spec: Spec, archive: ModelArchive, dims: Collection[str]) -> Spec:
    """Give the spec the least halo and `align` that the model needs along these dims."""
    model = load_model(archive, CPU, spec.keep_dropout)
    with unobserved():
        groups = dummy_plans(spec, model, lambda job: reach.is_runnable(job, model))
        if not (plan := next(itertools.chain.from_iterable(groups), None)):
            raise ValueError(
                f"halo='auto' needs {spec.name} to run on dummy values. Check its inputs, and give "
                "the lengths of its core dims in sizes=, and the labels of any dim that it takes "
                "whole in coords=. Or give the halo as a number."
            )
        reaches = {dim: x for dim, x in reach.measure(plan.job, model).items() if dim in dims}
    for dim, found in reaches.items():
        if found.fault:
            raise ValueError(
                f"Along {dim!r} the model {found.fault}. So it needs halo={{{dim!r}: None}}, which "
                "keeps that dim whole, or else a number and allow_seams=True."
            )
    aligns = {dim: by_dim(spec.align, dim) for dim, x in spec.halo.items() if x is not None}
    halo = dict(spec.halo) | {dim: x.width() for dim, x in reaches.items()}
    return replace(spec, halo=halo, align=reach.least_align(reaches, aligns))


def _export(
    jobs: list[Job], archive: ModelArchive, model: LoadedModel
) -> torch.export.ExportedProgram:
    """Export the model for the first job, and check that it gives the same results for all."""
    job, trial = jobs[0], inspect(jobs[0], model).trials[0]
    tensors = trials.dummy_tensors(job, model, trial.rows, trial.windows)
    batch = torch.export.Dim.STATIC if job.fixed_batch else torch.export.Dim.DYNAMIC
    shapes: Any = torch.export.ShapesCollection()
    for x, layout in zip(tensors, job.inputs, strict=True):
        axes = (batch, *[torch.export.Dim.AUTO] * (x.ndim - 1))
        shapes[x] = dict(enumerate(layout.permuted(axes)))
    with quietly():
        given = job.signature.bound(tensors)
        program = torch.export.export(archive.open(CPU), *given, dynamic_shapes=shapes)
        module = program.module()
    # torch.export may silently bake in a length, or a value that Python computed. So try others.
    for each in jobs:
        trial = inspect(each, model).trials[-1]
        pairs = zip(each.halos, trial.windows, strict=True)
        windows = [
            w if h.width is None else replace(h, edges=(0, 999)).window(0, 40) for h, w in pairs
        ]
        call_module(module, trials.dummy_tensors(each, model, trial.rows, windows), each.signature)
        if not gives_the_same(each, model, module, trial.rows, windows):
            raise ValueError("The exported program gives other results than the module.")
    return program


def _shortest_length(spec: Spec) -> int:
    """Give a length of core dim at which every variable's `levels` select something."""
    spans = [var.levels for var in spec.variables if var.levels]
    return 1 + max((abs(x.start or 0) + abs(min(x.stop or 0, 0)) for x in spans), default=0)


def trial_levels(spec: Spec) -> tuple[Levels, list[str]]:
    """Choose a length for every core dim, and list the dims for which it is only a guess."""
    matched = match_levels(spec, None, {})  # type: ignore[arg-type]
    guessed = [dim for dim in spec.inputs.dims if dim not in matched.sizes]
    guess = _shortest_length(spec) + _TRIAL_LENGTH
    matched = replace(matched, sizes=dict.fromkeys(guessed, guess) | matched.sizes)
    with suggesting_sizes(guessed):
        matched = with_derived(matched, spec.inputs)
    new = [dim for dim in spec.outputs.tensors.dims if dim not in matched.sizes]
    matched = replace(matched, sizes=dict.fromkeys(new, guess) | matched.sizes)
    with suggesting_sizes(guessed + new):
        return with_derived(matched, spec.outputs), guessed + new


@contextlib.contextmanager
def suggesting_sizes(guessed: list[str]) -> Iterator[None]:
    """Add advice to a ValueError that a `guessed` length may have caused."""
    try:
        yield
    except ValueError as error:
        if not guessed:
            raise
        raise ValueError(f"{error} Give the lengths of {guessed} in sizes=.") from error.__cause__


def with_stored_functions(spec: Spec, roles: Collection[str]) -> Spec:
    """Replace the spec's Python functions in these `roles` by their exported programs."""
    levels = functools.cache(lambda: trial_levels(spec))  # which only a Python function needs

    def stored(var: Var) -> Var:
        found = {}
        for role in roles:
            if isinstance(function := getattr(var, role, None), StoredFunction | None):
                continue
            matched, guessed = levels()
            given: Any = (var.changed(dtype=None),)
            if isinstance(var, Derived) and role == "function":
                given = var.of
            shapes = argument_shapes(given, matched.sizes)
            free = [dim for dim in dims_of(given) if dim in guessed]
            with suggesting_sizes(free):
                found[role] = _store(function, f"The {role} of {var.name!r}", shapes, bool(free))
        return var.changed(**found)

    return spec.mapped(stored)


class _FunctionModule(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.function(*tensors)


def _store(function: Any, title: str, shapes: ArgumentShapes, guessed: bool) -> StoredFunction:
    """Export a function. If some of its lengths are `guessed`, it must work at others too."""
    trials.try_function(function, title, shapes)
    given, name = tuple(next(trials.function_examples(shapes, 5))), name_of(function)
    batch, other = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    axes = tuple({i: other if i else batch for i in range(x.ndim)} for x in given)
    refusal = f"{title}, {name}, cannot be saved"
    try:
        with unobserved(), quietly():
            program = torch.export.export(_FunctionModule(function), given, dynamic_shapes=(axes,))
            taken = exported.examples(program).values()
            bounds = [[exported.bounds(program, n) for n in x.shape] for x in taken]
            module = exported.scriptable(program)
            stored = StoredFunction.of(module, bounds, name, spec_json.identity(function))
    except Exception as error:
        raise ValueError(
            f"{refusal}: torch.export cannot follow it ({first_line(error):.160}). Write it in "
            "torch alone, without NumPy, and with torch.where for a branch on its data."
        ) from error
    if not _same_results(function, stored, shapes):
        raise ValueError(f"{refusal}: its exported program gives other results.")
    # torch.export may silently follow one side of a branch on a length.
    longer = [(tuple(n + 1 for n in shape), dtype) for shape, dtype in shapes]
    if _same_results(function, stored, longer):
        return stored
    if guessed:
        raise ValueError(f"{refusal} for every length of its dims.")
    exact = [[ends[0], *((n, n) for n in x)] for ends, (x, _) in zip(bounds, shapes, strict=True)]
    return StoredFunction.of(module, exact, name, stored.record["id"])


def _same_results(function: Any, stored: StoredFunction, shapes: ArgumentShapes) -> bool:
    """Compare a function with its stored form, on those dummy values that it accepts."""
    live, saved = (lambda given: [function(*given)]), (lambda given: [stored(*given)])
    with unobserved():
        return all(
            agree(live, saved, given, draws=False, share=1e-9)
            for rows in (1, 9)
            for given in trials.function_examples(shapes, rows)
            if attempt(live, given, draws=False)
        )
