"""A rollout's arguments and data, checked against the spec, and its labelled result."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ftorch_dask._checks import enforce
from ftorch_dask._engine.graph import chunks
from ftorch_dask._engine.planning import inputs, make_plan
from ftorch_dask._engine.planning.masks import Mask, masked
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._grids.staggering import centred
from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._spec.errors import OptionError, whole_number
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec
from ftorch_dask._workflows.rollout.stepping import Stepper, carried_inputs, time_step

_KEPT_ATTRS = ("units", "long_name", "standard_name")  # of an advanced input


@dataclass(frozen=True)
class Rollout:
    """A planned rollout. `step` is the plan for its first step, and `whole` labels the result.

    `arrays` are the step's, with a first axis of `steps` for each that is forced. A task takes up
    to `length` steps, if that is given.
    """

    step: Plan
    whole: Plan
    stepper: Stepper
    steps: int
    arrays: Sequence[Any]
    length: int | None = None

    @cached_property
    def chunks(self) -> chunks.Chunks:
        """A call's chunks, but whole along halo dims, since tasks cannot trade state each step."""
        job, forced = self.stepper.job, self.stepper.forced
        first = [x[0, ...] if n in forced else x for n, x in enumerate(self.arrays)]
        whole = {dim: edges[-1:] for dim, edges in job.grid.edges.items()}
        return chunks.common_chunks(job, first, self.step.sizes) | whole

    @cached_property
    def runs(self) -> list[range]:
        """The steps that each task takes, which give the result regular chunks of bounded size."""
        stepper = self.stepper
        job, dim, every, forced = stepper.job, stepper.dim, stepper.every, stepper.forced
        read = chunks.chunk_bytes(job, [job.sources[n] for n in forced], self.chunks)
        each = read + chunks.chunk_bytes(job, stepper.variables, self.chunks) / every
        lazy = (self.arrays[n] for n in forced if isinstance(self.arrays[n], da.Array))
        given = max((x.chunksize[0] for x in lazy), default=self.steps)
        excess = given * each / chunks.chunk_limit()
        length = self.length or chunks.shortened({dim: given}, [dim], excess)[dim]
        length -= length % every if every < length < self.steps else 0
        return [range(self.steps)[i : i + length] for i in range(0, self.steps, length)]

    def labelled(self, results: Sequence[Any], keep: Sequence[str] | None = None) -> xr.Dataset:
        spec, stepper, found = self.step.spec, self.stepper, {}
        attrs = [var.result_attrs for var in spec.outputs.variables]
        for name in (variable.name for variable in stepper.variables[len(attrs) :]):
            stated, given = spec.inputs.listings[name].units, self.step.data.variables[name].attrs
            kept = {key: given[key] for key in _KEPT_ATTRS if key in given}
            attrs.append(({"units": stated} if stated else {}) | kept)
        for variable, values, own in zip(stepper.variables, results, attrs, strict=True):
            x = self.step.horizontal.to_data(variable, values, own, stepper.dim)
            found[variable.name] = x.transpose(*(each.name for each in stepper.job.members), ...)
        return self.whole.dataset(found, "rollout of", keep=keep)


def plan_rollout(
    spec: Spec,
    archive: Archive,
    data: Any,
    boundary: Boundary,
    options: Options,
    *,
    dim: str,
    initial: Any,
    steps: int | None,
    tendencies: Mapping[str, str] | None,
    dt: Any,
    every: int,
    mask: Mask = None,
    final: bool = False,
) -> Rollout:
    """Plan a rollout, and raise every error that can be seen without computing the data."""
    tendencies = dict(tendencies or {})
    dt = time_step(spec, tendencies, dt)
    if not (names := list(dict.fromkeys([*spec.state.values(), *tendencies.values()]))):
        raise ValueError(
            f"Nothing passes from step to step: {spec.name} has no state, and there are no "
            "tendencies. A plain call runs all the steps at once."
        )
    if not isinstance(dim, str) or dim in (*spec.core_dims, *spec.halo, *spec.outputs.names):
        raise ValueError(f"A rollout runs along a batch dim, such as 'time', and {dim!r} is none.")
    initial = _initial_dataset(initial, dim, names)
    data = _as_dataset(data, spec, list(initial.data_vars))
    data = masked(spec, data, mask)
    others = (name for name in spec.inputs.names if name not in names)
    forced = [name for name in others if dim in inputs.find_input(data, name, spec.name).dims]
    steps, every = _step_count(steps, dim, data, forced), whole_number(every, "every")
    first = _first_step(spec, data, initial, dim, names)
    step = enforce(make_plan(spec, archive, first, boundary, options))
    if step.for_outputs() is not step:
        raise ValueError("A state must keep its grid, so a rollout takes no scale, nor 'valid'.")
    job, carried = carried_inputs(step, tendencies, dt)
    # The steps after the last that is kept would go unseen.
    needed, arrays = steps - (steps - 1) % every, list(step.arrays)
    for number, source in enumerate(job.sources):
        if source.name in forced:
            along = step.horizontal.to_model(data.variables[source.name])
            along = along.transpose(dim, *source.dims)[:needed]
            arrays[number] = inputs.array_of(source.name, along)
        elif source.name in names and options.members:
            xp = da if isinstance(start := arrays[number], da.Array) else np
            arrays[number] = xp.broadcast_to(start, (options.members, *start.shape))
    stepper = Stepper(job, dim, every, tuple(map(spec.inputs.names.index, forced)), carried)
    whole = _plan_of_kept_steps(step, data, dim, range(0, steps, every))
    return Rollout(step, whole, stepper, needed, arrays)


def _initial_dataset(given: Any, dim: str, names: Sequence[str]) -> xr.Dataset:
    given = {} if given is None else given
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
        if getattr(x, "sizes", {}).get(dim, 1) > 1:
            raise ValueError(
                f"The initial {name!r} has {dim!r}. Select one step, or for several starts "
                "give that dim another name."
            )
    aligned = xr.align(*map(xr.DataArray, found.values()), join="exact", copy=False)
    initial = xr.Dataset(dict(zip(found, aligned, strict=True)))
    return initial.isel({dim: 0}, missing_dims="ignore").drop_vars(dim, errors="ignore")


def _as_dataset(data: Any, spec: Spec, given: Sequence[Hashable]) -> xr.Dataset:
    others = [name for name in spec.inputs.names if name not in given]
    if isinstance(data, xr.DataArray):
        names = [name for name in others if name not in data.coords]
        if len(names) == 1:
            return data.to_dataset(name=names[0])
    return inputs.as_dataset(data, spec)


def _step_count(steps: int | None, dim: str, data: xr.Dataset, forced: Sequence[str]) -> int:
    length = data.sizes.get(dim)
    if length == 0 or (steps is None and not length):
        raise ValueError(
            f"The data has no steps along {dim!r}. Its dims are {list(data.dims)}; to run "
            "with no forcing, give steps=."
        )
    steps = whole_number(length if steps is None else steps, "steps")
    if forced and steps > (length or 0):
        raise ValueError(f"steps is {steps:,}, but {forced[0]!r} has only {length:,}.")
    return steps


def _first_step(
    spec: Spec, data: xr.Dataset, initial: xr.Dataset, dim: str, names: Sequence[str]
) -> xr.Dataset:
    """Give the first step's inputs, where those that are carried have every batch dim."""
    if absent := [name for name in names if name not in initial and name not in data.variables]:
        raise OptionError(
            f"{absent[0]!r} has no start: it is in neither the data nor initial. To start from "
            f"zero, pass initial={{{absent[0]!r}: 0}}.",
            "initial",
        )
    if dim in spec.inputs.names:  # the labels themselves are forcing
        data = data.drop_indexes(dim, errors="ignore")
    first = data.isel({dim: 0}) if dim in data.dims else data
    along = (name for name in first.coords if dim in data.variables[name].dims)
    stale = [name for name in along if name not in spec.inputs.names]
    first = first.drop_vars([*stale, *initial.data_vars], errors="ignore")
    try:
        first, initial = xr.align(first, initial, join="exact", copy=False)
        for name, x in initial.coords.variables.items():  # such as the latitude of each column
            other = first.variables.get(name, x)
            comparable = other is not x and x.dims and set(x.dims) == set(other.dims)
            if comparable and not x.broadcast_equals(other):
                raise ValueError(f"its {name!r} differs")
    except ValueError as error:
        raise ValueError(f"initial does not lie on the data's grid: {error}") from error
    first = first.assign(initial.drop_vars([x for x in initial.coords if x in first.variables]))
    return first.assign(_broadcast_starts(spec, first, initial, names))


def _broadcast_starts(
    spec: Spec, first: xr.Dataset, initial: xr.Dataset, names: Sequence[str]
) -> dict[str, xr.Variable]:
    """Give each carried input every batch dim, since a step may change it along all of them."""
    given = {name: inputs.find_input(first, name, spec.name) for name in spec.inputs.names}
    outer = _outer_sizes(spec, {name: centred(spec, x) for name, x in given.items()}, names)
    core = {d: n for d, (n, _) in spec.declared_sizes().items()} | dict(first.sizes)
    floats = [x.dtype for x in given.values() if x.dtype.kind == "f" and x.ndim]
    starts = {}
    for name in names:
        x, var = given[name], spec.inputs.listings[name]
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
        order = [*(d for d in sizes if d not in x.dims), *x.dims]
        order += [d for d in var.dims if d not in x.dims]
        starts[name] = x.set_dims({d: (core | sizes)[d] for d in order})
    return starts


def _outer_sizes(
    spec: Spec, given: Mapping[str, xr.Variable], names: Sequence[str]
) -> dict[Hashable, int]:
    """Give the batch and halo dims. Only a start may bring its own, such as that of start dates."""
    forcing = {name: x for name, x in given.items() if name not in names}
    if forcing:
        inputs.fullest(spec, forcing)  # raises unless one of them has every batch dim
    core, starts = spec.inputs.dims, [given[name] for name in names]
    known = {d: n for x in forcing.values() for d, n in x.sizes.items() if d not in core}
    brought = {d: n for x in starts for d, n in x.sizes.items()}
    for (new, n), (dim, m) in itertools.product(brought.items(), known.items()):
        own = new not in known and new not in core
        if own and n == m > 1 and not any({new, dim} <= set(x.dims) for x in starts):
            raise ValueError(
                f"A start has {new!r} where the data has {dim!r}, of the same length. Rename it if "
                "they are one dim, or broadcast it if you mean every pair."
            )
    ordered = sorted(given.values(), key=lambda x: -x.ndim)
    return {d: n for x in ordered for d, n in x.sizes.items() if d not in core}


def _plan_of_kept_steps(step: Plan, data: xr.Dataset, dim: str, kept: range) -> Plan:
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
