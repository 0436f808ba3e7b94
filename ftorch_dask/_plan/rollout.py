"""A rollout's data, checked against the spec, and its labelled result."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ftorch_dask._dask.rollout import Rollout
from ftorch_dask._formats.archive import Archive
from ftorch_dask._plan import carrying, inputs
from ftorch_dask._plan.boundaries import Boundary
from ftorch_dask._plan.plan import MEMBER, Plan, make_plan
from ftorch_dask._runtime.config import Options, whole_number
from ftorch_dask._spec.spec import Spec
from ftorch_dask._step.job import Job
from ftorch_dask._step.stepping import Carried, Stepping, Term
from ftorch_dask._trials import probe


@dataclass(frozen=True)
class Course:
    """The arguments of `Parameterization.rollout` that are about time, in the data's names."""

    dim: str
    initial: Any = None
    steps: int | None = None
    tendencies: Mapping[str, str] | None = None
    dt: Any = None
    every: int = 1


@dataclass(frozen=True)
class RolloutPlan:
    """`step` is the plan for the first step, and `whole` has the labels of those that are kept."""

    step: Plan
    whole: Plan
    rollout: Rollout

    def labelled(
        self,
        results: Sequence[Any],
        provenance: Mapping[str, str],
        keep: Sequence[str] | None = None,
    ) -> xr.Dataset:
        dim, variables = self.rollout.stepping.dim, {}
        attrs = [
            x.attrs | ({"units": x.units} if x.units else {})
            for x in self.step.spec.outputs.variables
        ]
        for operand in self.rollout.operands[len(attrs) :]:
            given = self.step.data.variables[operand.name].attrs
            stated = carrying.listing(self.step.spec, operand.name).units
            attrs.append(
                {key: given[key] for key in ("units", "long_name", "standard_name") if key in given}
            )
            attrs[-1] = ({"units": stated} if stated else {}) | attrs[-1]
        first = [MEMBER] * bool(self.step.job.options.members)
        for operand, values, own in zip(self.rollout.operands, results, attrs, strict=True):
            variables[operand.name] = self.step.frame.to_data(operand, values, own, dim).transpose(
                *first, ...
            )
        return self.whole.dataset(variables, provenance, keep=keep)


def plan_rollout(
    spec: Spec, archive: Archive, data: Any, course: Course, boundary: Boundary, options: Options
) -> RolloutPlan:
    """Raises every error that can be seen without computing the data."""
    dim, tendencies = course.dim, dict(course.tendencies or {})
    dt = carrying.seconds(spec, tendencies, course.dt)
    if not (names := list(dict.fromkeys([*spec.state.values(), *tendencies.values()]))):
        raise ValueError(
            f"Nothing passes from step to step: {spec.name} has no state, and there are no "
            "tendencies. A plain call runs all the steps at once."
        )
    if not isinstance(dim, str) or dim in (*spec.core_dims, *spec.halo, *spec.outputs.names):
        raise ValueError(f"A rollout runs along a batch dim, such as 'time', and {dim!r} is none.")
    initial = _initial(course, names)
    data = _as_dataset(data, spec, list(initial.data_vars))
    forced = [
        x
        for x in spec.inputs.names
        if x not in names and dim in inputs.find(data, x, spec.name).dims
    ]
    steps, every = _steps(course, data, forced), whole_number(course.every, "every")
    first = _first_step(spec, data, initial, dim, names)
    step = make_plan(spec, archive, first, boundary, options)
    if step.for_outputs() is not step:
        raise ValueError("A state must keep its grid, so a rollout takes no scale, nor 'valid'.")
    job, carried = _carried(step, archive, tendencies, dt)
    # The steps after the last that is kept would go unseen.
    needed, arrays = steps - (steps - 1) % every, list(step.arrays)
    for number, source in enumerate(job.sources):
        if source.name in forced:
            along = step.frame.to_model(data.variables[source.name])
            along = along.transpose(dim, *source.dims)[:needed]
            arrays[number] = inputs.array(source.name, along)
        elif source.name in names and options.members:
            xp = da if isinstance(arrays[number], da.Array) else np
            arrays[number] = xp.broadcast_to(
                arrays[number], (options.members, *arrays[number].shape)
            )
    numbers = tuple(spec.inputs.names.index(name) for name in forced)
    rollout = Rollout(job, Stepping(dim, every, numbers, carried), needed, arrays, step.sizes)
    return RolloutPlan(step, _whole(step, data, dim, range(0, steps, every)), rollout)


def _initial(course: Course, names: Sequence[str]) -> xr.Dataset:
    given = {} if course.initial is None else course.initial
    if not isinstance(given, Mapping):
        raise TypeError("initial must be a Dataset, or a dict of DataArrays or numbers by name.")
    if not isinstance(given, xr.Dataset) and (unknown := [x for x in given if x not in names]):
        raise ValueError(f"initial has {unknown}, but only {list(names)} are carried along.")
    found = {name: given[name] for name in names if name in given}
    if isinstance(given, xr.Dataset) and not found:
        raise ValueError(f"initial has none of {list(names)}, but only {list(given.data_vars)}.")
    for name, x in found.items():
        if not isinstance(x, xr.DataArray) and np.ndim(x):
            raise TypeError(f"The initial {name!r} needs named dims: make it a DataArray.")
        if getattr(x, "sizes", {}).get(course.dim, 1) > 1:
            raise ValueError(
                f"The initial {name!r} has {course.dim!r}. Select one step, or for several starts "
                "give that dim another name."
            )
    aligned = xr.align(*map(xr.DataArray, found.values()), join="exact", copy=False)
    return _at_start(xr.Dataset(dict(zip(found, aligned, strict=True))), course.dim)


def _as_dataset(data: Any, spec: Spec, given: Sequence[Hashable]) -> xr.Dataset:
    others = [name for name in spec.inputs.names if name not in given]
    if (
        isinstance(data, xr.DataArray)
        and len(names := [x for x in others if x not in data.coords]) == 1
    ):
        return data.to_dataset(name=names[0])
    return inputs.as_dataset(data, spec)


def _at_start(data: xr.Dataset, dim: str) -> xr.Dataset:
    data = data.isel({dim: 0}) if dim in data.dims else data
    return data.drop_vars(dim, errors="ignore")


def _steps(course: Course, data: xr.Dataset, forced: Sequence[str]) -> int:
    length = data.sizes.get(course.dim)
    if length == 0 or (course.steps is None and not length):
        raise ValueError(
            f"The data has no steps along {course.dim!r}. Its dims are {list(data.dims)}; to run "
            "with no forcing, give steps=."
        )
    steps = whole_number(length if course.steps is None else course.steps, "steps")
    if forced and steps > (length or 0):
        raise ValueError(f"steps is {steps:,}, but {forced[0]!r} has only {length:,}.")
    return steps


def _first_step(
    spec: Spec, data: xr.Dataset, initial: xr.Dataset, dim: str, names: Sequence[str]
) -> xr.Dataset:
    """Give the first step's inputs, where those that are carried have every batch dim."""
    if absent := [name for name in names if name not in initial and name not in data.variables]:
        raise ValueError(
            f"{absent[0]!r} has no start: it is in neither the data nor initial. To start from "
            f"zero, pass initial={{{absent[0]!r}: 0}}."
        )
    if dim in spec.inputs.names:  # the labels themselves are forcing
        data = data.drop_indexes(dim, errors="ignore")
    first = data.isel({dim: 0}) if dim in data.dims else data
    stale = [
        name
        for name in first.coords
        if dim in data.variables[name].dims and name not in spec.inputs.names
    ]
    first = first.drop_vars([*stale, *initial.data_vars], errors="ignore")
    try:
        first, initial = xr.align(first, initial, join="exact", copy=False)
        for name, x in initial.coords.variables.items():  # such as the latitude of each column
            other = first.variables.get(name)
            if (
                other is not None
                and x.dims
                and set(x.dims) == set(other.dims)
                and not x.broadcast_equals(other)
            ):
                raise ValueError(f"its {name!r} differs")
    except ValueError as error:
        raise ValueError(f"initial does not lie on the data's grid: {error}") from error
    first = first.assign(initial.drop_vars([x for x in initial.coords if x in first.variables]))
    given = {name: inputs.find(first, name, spec.name) for name in spec.inputs.names}
    outer = _outer_sizes(spec, {name: inputs.centred(spec, x) for name, x in given.items()}, names)
    core = {d: n for d, (n, _) in spec.declared_sizes().items()} | dict(first.sizes)
    floats = [x.dtype for x in given.values() if x.dtype.kind == "f" and x.ndim]
    starts = {}
    for name in names:
        x, var = given[name], carrying.listing(spec, name)
        if x.ndim and (lacking := [d for d in var.dims if d not in x.dims]):
            raise ValueError(
                f"The start of {name!r} lacks its core dims {lacking}. Give those, or one number."
            )
        if unknown := [d for d in var.dims if d not in core]:
            raise ValueError(
                f"To start {name!r} from a number, give the lengths of {unknown} in sizes=."
            )
        if not x.ndim and name in initial:
            x = x.astype(var.dtype or np.result_type(*floats or ["float32"]))
        own = dict(zip(spec.halo, spec.halo_dims(var), strict=False))
        sizes = {
            own.get(str(d), d): first.sizes.get(own.get(str(d), d), first.sizes.get(d, n))
            for d, n in outer.items()
            if var.spatial or d not in spec.halo
        }
        order = [
            *(d for d in sizes if d not in x.dims),
            *x.dims,
            *(d for d in var.dims if d not in x.dims),
        ]
        starts[name] = x.set_dims({d: (core | sizes)[d] for d in order})
    return first.assign(starts)


def _outer_sizes(
    spec: Spec, given: Mapping[str, xr.Variable], names: Sequence[str]
) -> dict[Hashable, int]:
    """Give the batch and halo dims. Only a start may bring its own, such as that of start dates."""
    forcing = {name: x for name, x in given.items() if name not in names}
    if forcing:
        inputs.fullest(spec, forcing)
    known = {
        d: n for x in forcing.values() for d, n in x.sizes.items() if d not in spec.inputs.dims
    }
    starts = [given[name] for name in names]
    for (new, n), (dim, m) in itertools.product(
        {d: n for x in starts for d, n in x.sizes.items()}.items(), known.items()
    ):
        own = new not in known and new not in spec.inputs.dims
        if own and n == m > 1 and not any({new, dim} <= set(x.dims) for x in starts):
            raise ValueError(
                f"A start has {new!r} where the data has {dim!r}, of the same length. Rename it if "
                "they are one dim, or broadcast it if you mean every pair."
            )
    ordered = sorted(given.values(), key=lambda x: -x.ndim)
    return {d: n for x in ordered for d, n in x.sizes.items() if d not in spec.inputs.dims}


def _carried(
    step: Plan, archive: Archive, tendencies: Mapping[str, str], dt: float
) -> tuple[Job, tuple[Carried, ...]]:
    """Give the job with its state's dims and dtypes, and how each step renews that state."""
    spec, job, carried, sources = step.spec, step.job, [], list(step.job.sources)
    outputs = spec.outputs.variables
    for number, source in enumerate(job.sources[: len(spec.inputs.names)]):
        old, start = carrying.listing(spec, source.name), step.data.variables[source.name]
        new = [i for i, var in enumerate(outputs) if spec.state.get(var.name) == source.name]
        rates = [i for i, var in enumerate(outputs) if tendencies.get(var.name) == source.name]
        terms = [Term(i, *carrying.as_state(outputs[i], old, start)) for i in new]
        terms += [Term(i, dt * carrying.per_second(outputs[i], old, start)) for i in rates]
        if not terms:
            continue
        made = np.result_type(*(job.produced[term.result].dtype for term in terms))
        if new and made not in (source.dtype, *probe.taken_dtypes(job, archive, number)):
            raise ValueError(
                f"The state {outputs[new[0]].name!r} is {made}, but it becomes {source.name!r}, "
                f"which is {source.dtype}. Give the two Vars one dtype."
            )
        whole = new and made.kind in "iub" and terms[0][1:] == (1, 0)
        dtype = np.result_type(source.dtype, made, *(() if whole else ["float32"]))
        sources[number] = replace(
            source, dims=(*job.batch[: bool(job.options.members)], *source.dims), dtype=dtype
        )
        carried.append(Carried(number, tuple(terms), bool(rates)))
    return replace(job, sources=tuple(sources)), tuple(carried)


def _whole(step: Plan, data: xr.Dataset, dim: str, kept: range) -> Plan:
    """Label the kept steps as the data does, or else by their numbers."""
    if data.sizes.get(dim, 0) > kept[-1]:
        along = data.isel({dim: slice(0, kept.stop, kept.step)})
    else:
        along = data.drop_dims(dim, errors="ignore").drop_vars(dim, errors="ignore")
    if dim not in along.coords:
        along = along.assign_coords({dim: np.array(kept)})
    timed = {name: x for name, x in along.variables.items() if dim in x.dims}
    coords = {name: x for name, x in timed.items() if name in along.coords}
    whole = step.data.drop_vars(timed, errors="ignore").assign(timed).set_coords(list(coords))
    whole.encoding = dict(data.encoding)
    labels = step.labels.to_dataset().drop_vars(coords, errors="ignore").assign_coords(coords)
    return replace(step, data=whole, labels=labels.coords, sizes={dim: len(kept), **step.sizes})
