"""A rollout's arguments and data, checked against the spec, and its labelled result."""

import itertools
import json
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
from ftorch_dask._engine.planning.ensembles import MEMBER, label_numbers
from ftorch_dask._engine.planning.masks import Mask, masked
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._grids.staggering import centred
from ftorch_dask._grids.time_labels import VALID_TIME, read_times
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec.errors import OptionError, whole_number
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec
from ftorch_dask._workflows.rollout.stepping import ROUNDING, Stepper, carried_inputs, time_step
from ftorch_dask._workflows.rollout.timeline import Earlier, Timeline, plan_steps

_KEPT_ATTRS = ("units", "long_name", "standard_name")  # of an advanced input
_EARLIER = "ftorch_rollout"  # the attribute in which a final state has its Earlier
_LEAST_CHAINS = 64  # that start dates are spread over, before any share a task


@dataclass(frozen=True)
class Rollout:
    """A planned rollout. `step` is the plan for its first step, and `data` labels the result.

    `arrays` are the step's, but each that is forced has a first axis of time, from the earliest
    start on. A task takes up to `length` steps, if that is given.
    """

    step: Plan
    data: xr.Dataset
    timeline: Timeline
    stepper: Stepper
    steps: int
    arrays: Sequence[Any]
    members: bool
    final: bool
    length: int | None = None

    @cached_property
    def chunks(self) -> chunks.Chunks:
        """A call's chunks, but whole along halo dims, since tasks cannot trade state each step."""
        step, job, starts = self.step, self.stepper.job, self.timeline.starts
        found = chunks.common_chunks(step.job, step.arrays, step.sizes | dict.fromkeys(starts, 1))
        found |= {dim: edges[-1:] for dim, edges in job.grid.edges.items()}
        for dim in (dim for dim in starts if len(found[dim]) == 1):
            each = chunks.chunk_bytes(job, self.stepper.variables, found | {dim: (1,)})
            most = min(step.sizes[dim] // _LEAST_CHAINS, int(chunks.chunk_limit() / each))
            (found[dim],) = da.core.normalize_chunks(max(1, most), (step.sizes[dim],))
        return found

    @cached_property
    def runs(self) -> list[range]:
        """The steps that each task takes, which give the result regular chunks of bounded size."""
        stepper = self.stepper
        job, dim, every, forced = stepper.job, stepper.dim, stepper.every, stepper.forced
        read = chunks.chunk_bytes(job, [job.sources[n] for n in forced], self.chunks)
        each = read + chunks.chunk_bytes(job, stepper.variables, self.chunks) / every
        lazy = (self.arrays[n] for n in forced if isinstance(self.arrays[n], da.Array))
        given = min(max((x.chunksize[0] for x in lazy), default=self.steps), self.steps)
        excess = given * each / chunks.chunk_limit()
        length = self.length or chunks.shortened({dim: given}, [dim], excess)[dim]
        length -= length % every if every < length < self.steps else 0
        return [range(self.steps)[i : i + length] for i in range(0, self.steps, length)]

    def labelled(self, results: Sequence[Any], keep: Sequence[str] | None = None) -> xr.Dataset:
        """Give the kept steps of the stepper's variables as a Dataset."""
        spec, stepper, found = self.step.spec, self.stepper, {}
        attrs = [self.step.attrs_of(var) for var in spec.outputs.variables]
        for name in (variable.name for variable in stepper.variables[len(attrs) :]):
            stated, given = spec.inputs.listings[name].units, self.step.data.variables[name].attrs
            kept = {key: given[key] for key in _KEPT_ATTRS if key in given}
            attrs.append(({"units": stated} if stated else {}) | kept)
        members = [MEMBER] * (self.members or bool(self.timeline.starts and MEMBER in self.chunks))
        leading = dict.fromkeys([*members, *self.timeline.starts, stepper.dim])
        for variable, values, own in zip(stepper.variables, results, attrs, strict=True):
            x = self.step.horizontal.to_data(variable, values, own, stepper.dim)
            found[variable.name] = x.transpose(*leading, ...)
        return self._plan_of_kept_steps(keep).dataset(found, "rollout of", keep=keep)

    def state(self, results: Sequence[Any]) -> xr.Dataset:
        """Give the carried arrays after the last step, labelled to start the next run."""
        step, stepper, timeline, found = self.step, self.stepper, self.timeline, {}
        short = stepper.forced and timeline.steps < timeline.covered
        skip = (stepper.skip - timeline.steps) % stepper.every
        last = label_numbers(timeline.labels([timeline.steps - 1])[stepper.dim]).item()
        earlier = Earlier(timeline.pace, stepper.every, skip, timeline.covered * bool(short), last)
        for number, (x, values) in enumerate(zip(stepper.finals, results, strict=True)):
            attrs = {"long_name": "rounding error of a sum that is kept in double precision"}
            if number < len(stepper.carried):
                attrs = step.data.variables[x.name].attrs | {_EARLIER: json.dumps(earlier)}
            found[x.name] = step.horizontal.to_data(x, values, attrs)
        labels = timeline.labels([timeline.steps])
        coords = step.coords(list({dim: None for x in found.values() for dim in x.dims}), found)
        state = xr.Dataset(found, coords)
        return state.assign_coords({k: x.isel({stepper.dim: 0}) for k, x in labels.items()})

    def _plan_of_kept_steps(self, keep: Sequence[str] | None) -> Plan:
        """Label the kept steps, with whatever else the data has along them."""
        step, data, timeline, dim = self.step, self.data, self.timeline, self.stepper.dim
        kept, timed = self.stepper.kept(range(timeline.steps)), dict[Hashable, xr.Variable]()
        if kept and kept[-1] < timeline.covered:
            timed = {name: x for name, x in data.variables.items() if dim in x.dims}
            first = int(timeline.first.min())
            index: Any = slice(first + kept.start, first + kept.stop, kept.step)
            if timeline.hindcast:  # each start would take a copy of every variable
                timed = {name: x for name, x in timed.items() if name in (keep or ())}
                index = timeline.first + xr.Variable(dim, np.array(kept))
            timed = {name: x.isel({dim: index}) for name, x in timed.items()}
        own = timeline.labels(kept)
        timed = timed | own if timeline.hindcast else own | timed
        coords = {name: x for name, x in timed.items() if name in own or name in data.coords}
        whole = step.data.drop_vars(timed, errors="ignore").assign(timed).set_coords(list(coords))
        whole.encoding = dict(data.encoding)
        labels = step.labels.to_dataset().drop_vars(coords, errors="ignore").assign_coords(coords)
        return replace(step, data=whole, labels=labels.coords, sizes={dim: len(kept), **step.sizes})


def plan_rollout(
    spec: Spec,
    archive: ModelArchive,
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
    dt, every = time_step(spec, tendencies, dt), whole_number(every, "every")
    if not (names := list(dict.fromkeys([*spec.state.values(), *tendencies.values()]))):
        raise ValueError(
            f"Nothing passes from step to step: {spec.name} has no state, and there are no "
            "tendencies. A plain call runs all the steps at once."
        )
    if not isinstance(dim, str) or dim in (*spec.core_dims, *spec.halo, *spec.outputs.names):
        raise ValueError(f"A rollout runs along a batch dim, such as 'time', and {dim!r} is none.")
    initial = _initial_dataset(initial, dim, names)
    read = [name for name in spec.inputs.names if name not in initial.data_vars]
    if isinstance(data, xr.DataArray) and len(own := set(read) - set(data.coords)) == 1:
        data = data.to_dataset(name=own.pop())
    data = masked(spec, inputs.as_dataset(data, spec), mask)
    if absent := [name for name in names if name not in initial and name not in data.variables]:
        raise OptionError(
            f"{absent[0]!r} has no start: it is in neither the data nor initial. To start from "
            f"zero, pass initial={{{absent[0]!r}: 0}}.",
            "initial",
        )
    timed = {x: x not in names for x in read if dim in inputs.find_input(data, x, spec.name).dims}
    notes = [(initial if x in initial else data).variables[x].attrs.get(_EARLIER) for x in names]
    earlier = Earlier(*json.loads(next(filter(None, notes), "[]")))
    timeline = plan_steps(
        data, initial, dim, steps, dt, advancing=bool(tendencies), timed=timed, earlier=earlier
    )
    if timeline.pace is None and (tendencies or (final and read_times(timeline.known[dim]))):
        raise OptionError(f"Give dt, the time step in seconds: the labels of {dim!r} do not.", "dt")
    first = _first_step(spec, data, initial, timeline, names, mask)
    if members := bool(options.members):  # which an earlier run's state has already
        continuing = any(first[name].sizes.get(MEMBER) == options.members for name in names)
        options = replace(options, members=None) if continuing else options
    step = enforce(make_plan(spec, archive, first, boundary, options))
    if step.for_outputs() is not step:
        raise ValueError("A state must keep its grid, so a rollout takes no scale, nor 'valid'.")
    forced = {x.array: x for x in step.job.sources if timed.get(x.name)}
    seconds = timeline.pace.seconds if timeline.pace else 0
    job, carried = carried_inputs(step, tendencies, seconds, forced, timeline.first.dims)
    skip = earlier.skip * (earlier.every == every)
    stepper = Stepper(job, dim, every, skip, tuple(forced), carried)
    # The steps after the last that is kept would go unseen.
    kept, arrays = stepper.kept(range(timeline.steps)), list(step.arrays)
    needed = kept[-1] + 1 if kept and not final else timeline.steps
    span = slice(int(timeline.first.min()), int(timeline.first.max()) + needed)
    for number, source in forced.items():
        along = step.horizontal.to_model(data.variables[source.name])
        arrays[number] = inputs.array_of(source.name, along.transpose(dim, *source.dims)[span])
    for source in (job.sources[number] for number in stepper.advanced):
        holder = initial if source.name in initial else data
        x, rounding = step.data.variables[source.name], holder.variables.get(source.name + ROUNDING)
        if rounding is not None and set(rounding.dims) <= set(x.dims):
            # The start gets its last digits back, except where it has been changed since.
            exact = (x - rounding).transpose(*x.dims)
            exact = exact.where(exact.astype(x.dtype) == x, x)
            arrays[source.array] = step.horizontal.to_model(exact).data
    return Rollout(step, data, timeline, stepper, needed, arrays, members, final)


def _initial_dataset(given: Any, dim: str, names: Sequence[str]) -> xr.Dataset:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError("initial must be a Dataset, or a dict of DataArrays or numbers by name.")
    if isinstance(given, xr.Dataset) and VALID_TIME in given.data_vars:  # as some files have it
        given = given.set_coords(VALID_TIME)
    usable = [*names, *(name + ROUNDING for name in names)]
    if not isinstance(given, xr.Dataset) and (unknown := [x for x in given if x not in usable]):
        raise ValueError(f"initial has {unknown}, but only {list(names)} are carried along.")
    found = {name: given[name] for name in usable if name in given}
    if isinstance(given, xr.Dataset) and not found:
        raise ValueError(f"initial has none of {list(names)}, but only {list(given.data_vars)}.")
    for name, x in found.items():
        if not isinstance(x, xr.DataArray) and np.ndim(x):
            raise TypeError(f"The initial {name!r} needs named dims: make it a DataArray.")
        if getattr(x, "sizes", {}).get(dim, 1) != 1:
            raise ValueError(
                f"The initial {name!r} has {dim!r}. Select one step, or for several starts "
                "give that dim another name."
            )
    arrays = (xr.DataArray(x).isel({dim: 0}, missing_dims="ignore") for x in found.values())
    aligned = dict(zip(found, xr.align(*arrays, join="exact", copy=False), strict=True))
    # Merging would drop or refuse labels that differ, without saying that they are dates.
    for name in {str(name) for x in aligned.values() for name in x.coords}:
        first, *others = (x[name].variable for x in aligned.values() if name in x.coords)
        if (name == dim or read_times(first)) and not all(map(first.equals, others)):
            raise ValueError(f"The variables in initial differ in {name!r}. Give them one start.")
    return xr.Dataset(aligned)


def _first_step(
    spec: Spec,
    data: xr.Dataset,
    initial: xr.Dataset,
    timeline: Timeline,
    names: Sequence[str],
    mask: Mask,
) -> xr.Dataset:
    """Give the first step's inputs, where those that are carried have every batch dim."""
    dim, inputs_, started = timeline.dim, spec.inputs.names, [x for x in names if x in initial]
    # A label that moves with the steps would be stale after the first.
    moving = {dim, VALID_TIME, *(name for name, x in data.variables.items() if dim in x.dims)}
    initial = initial[started].drop_vars(moving - set(started), errors="ignore")
    scalars = [name for name, x in initial.coords.items() if not x.ndim and name not in inputs_]
    first = data.drop_vars([*moving - set(inputs_), *started, *scalars], errors="ignore")
    read = {d for name in inputs_ if name in first.variables for d in first.variables[name].dims}
    if clash := [name for name in scalars if name in read]:
        raise ValueError(
            f"initial is at one {clash[0]!r}, but inputs in the data lie along all of it. To step "
            f"through them, run along {clash[0]!r} and not {dim!r}. Otherwise select the same one "
            "from the data, or drop that label to start each of them from initial."
        )
    # Labels that no input reads, as of the archive that the start came from, need not match.
    unread = (x for x in data.dims if x not in read)
    spare = [x for x in unread if x in scalars or read_times(initial.variables.get(x))]
    first = first.drop_dims(spare, errors="ignore")
    first = first.drop_indexes(dim, errors="ignore")  # if the labels themselves are forcing
    try:
        first, initial = xr.align(first, initial, join="exact", copy=False)
        for name, x in initial.coords.variables.items():  # such as the latitude of each column
            other = first.variables.get(name, x)
            comparable = other is not x and x.dims and set(x.dims) == set(other.dims)
            if comparable and not x.broadcast_equals(other):
                raise ValueError(f"its {name!r} differs")
    except ValueError as error:
        raise ValueError(f"initial does not lie on the data's grid: {error}") from error
    unstarted = (x for x in names if x in moving and x not in started)
    own = {x: first.variables[x].isel({dim: timeline.first}) for x in unstarted}
    first = first.assign(own).isel({dim: int(timeline.first.min())}, missing_dims="ignore")
    first = first.reset_coords(moving & first.coords.keys())
    first = first.assign(initial.drop_vars([x for x in initial.coords if x in first.variables]))
    first = first.assign_coords(timeline.fixed)
    first = first.assign(_broadcast_starts(spec, first, started, names, timeline.starts))
    if mask is None:
        return first

    def at_the_start(x: Any) -> Any:
        x = data[x] if isinstance(x, str) and x in data.variables else x
        moves = isinstance(x, xr.DataArray) and x.sizes.get(dim, -1) == data.sizes.get(dim)
        return x.isel({dim: timeline.first}, drop=True) if moves else x

    if isinstance(mask, Mapping):
        mask = {name: at_the_start(x) for name, x in mask.items() if name in started}
    wet = masked(spec, first, mask if isinstance(mask, Mapping) else at_the_start(mask))
    return first.assign({name: wet.variables[name] for name in started})


def _broadcast_starts(
    spec: Spec,
    first: xr.Dataset,
    started: Sequence[str],
    names: Sequence[str],
    dated: Sequence[Hashable],
) -> dict[str, xr.Variable]:
    """Give each carried input every batch dim, since a step may change it along all of them."""
    given = {name: inputs.find_input(first, name, spec.name) for name in spec.inputs.names}
    outer = _outer_sizes(spec, {name: centred(spec, x) for name, x in given.items()}, names, dated)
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
        if not x.ndim and name in started and _EARLIER not in x.attrs:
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
    spec: Spec, given: Mapping[str, xr.Variable], names: Sequence[str], dated: Sequence[Hashable]
) -> dict[Hashable, int]:
    """Give the batch and halo dims. Only a start may bring its own, such as that of start dates."""
    forcing = {name: x for name, x in given.items() if name not in names}
    if forcing:
        inputs.fullest(spec, forcing)  # raises unless one of them has every batch dim
    core, starts = spec.inputs.dims, [given[name] for name in names]
    known = {d: n for x in forcing.values() for d, n in x.sizes.items() if d not in core}
    brought = {d: n for x in starts for d, n in x.sizes.items()}
    for (new, n), (dim, m) in itertools.product(brought.items(), known.items()):
        own = new not in known and new not in core and new not in (*dated, MEMBER)
        if own and n == m > 1 and not any({new, dim} <= set(x.dims) for x in starts):
            raise ValueError(
                f"A start has {new!r} where the data has {dim!r}, of the same length. Rename it if "
                "they are one dim, or broadcast it if you mean every pair."
            )
    ordered = sorted(given.values(), key=lambda x: -x.ndim)
    return {d: n for x in ordered for d, n in x.sizes.items() if d not in core}
