"""The time stepper: what passes from one step to the next, and the loop over a chunk's steps."""

import datetime
import functools
import itertools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.job import Job, Variable
from ftorch_dask._engine.kernel.chunk import Place, namespace, unmask
from ftorch_dask._engine.kernel.run import Runner, on_threads
from ftorch_dask._engine.passes import model_dtype
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.worker import device_and_threads, record_work
from ftorch_dask._grids.time_labels import SECONDS
from ftorch_dask._models.backends.fused.sums import adder
from ftorch_dask._spec import units
from ftorch_dask._spec.dtypes import storage_dtype
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

ROUNDING = "_rounding"  # ends the name of how far a final state lies above its sum in float64
_LEAST_COLUMNS = 512  # for a thread of its own, below which Python's lock would be the limit


class _Carried(NamedTuple):
    """An input that each step renews from its outputs. `source` is the number of its array.

    Each of `terms` is an output's number, and the factor and offset that convert it. An input that
    is `advanced` has their sum added to it. Any other is a state, and is replaced by its one term.
    """

    source: int
    terms: tuple[tuple[int, float, float], ...]
    advanced: bool


@dataclass(frozen=True)
class Stepper:
    """Takes one chunk through some steps along `dim`. `job` is that of one step.

    `forced` numbers the sources that have `dim` as a first axis. Only `every` so many steps are
    kept, after the first `skip`. `tasks` is the number of chunks that may run at once.
    """

    job: Job
    dim: str
    every: int
    skip: int
    forced: tuple[int, ...]
    carried: tuple[_Carried, ...]
    tasks: int = 1

    @property
    def advanced(self) -> list[int]:
        return [each.source for each in self.carried if each.advanced]

    @property
    def variables(self) -> list[Variable]:
        """What each kept step gives: the outputs, and then the advanced inputs."""
        return [*self.job.output_variables, *(self.job.sources[n] for n in self.advanced)]

    @property
    def states(self) -> list[Variable]:
        """The carried inputs, as they pass between steps.

        An advanced one is a sum in double precision, or increments below its own would be lost.
        """
        pairs = ((self.job.sources[each.source], each.advanced) for each in self.carried)
        return [replace(x, dtype=np.result_type(x.dtype, "f8")) if sums else x for x, sums in pairs]

    @property
    def finals(self) -> list[Variable]:
        """What a run ends with: the carried inputs, and then by how much any sums are rounded."""
        own = [self.job.sources[each.source] for each in self.carried]
        sums = (x for x, shown in zip(self.states, own, strict=True) if x.dtype != shown.dtype)
        return [*own, *(replace(x, name=x.name + ROUNDING) for x in sums)]

    def final(self, state: Sequence[Any], number: int) -> Any:
        """Give one of the `finals`, from the last state."""
        variable = self.finals[number]
        exact = state[[each.source for each in self.carried].index(variable.array)]
        with np.errstate(over="ignore", invalid="ignore"):
            own, xp = exact.astype(self.job.sources[variable.array].dtype), namespace(exact)
            return own if number < len(state) else xp.where(xp.isfinite(own), own - exact, 0)

    def kept(self, steps: range) -> range:
        return steps[(self.skip - steps.start) % self.every :: self.every]

    def __call__(
        self,
        model: np.ndarray,
        place: Place,
        steps: range,
        labels: Sequence[int],
        state: Any,
        given: Any,
        *after: Any,
    ) -> tuple[Any, ...]:
        """Give the kept steps of each of `variables`, and then the list of next `states`.

        `state` has the carried arrays, and `given` the others. Seeded draws follow the numbers of
        the steps' `labels`. `after` only makes Dask wait.
        """
        job, xp, others = self.job, namespace(*state, *given), iter(given)
        carried = [each.source for each in self.carried]
        state = self._own(state, place, xp)
        arrays = [
            state[carried.index(n)] if n in carried else xp.asarray(unmask(next(others)))
            for n in range(len(job.sources))
        ]
        stored = [self._empty(x, place, xp, len(self.kept(steps))) for x in self.variables]

        # Columns never meet, so each thread takes its own share of them through all the steps.
        device, threads = device_and_threads(job, self.tasks)
        dim, lanes = max(job.batch, key=lambda dim: len(place[dim]), default=None), 1
        if dim and not job.halos and device.type == "cpu":
            columns = math.prod(map(len, place.values()))
            lanes = max(1, min(threads, len(place[dim]), columns // _LEAST_COLUMNS))

        def lane(number: int) -> Runner:
            ends = (len(place[dim]) * n // lanes for n in (number, number + 1))
            own = {dim: slice(*ends)} if dim else {}

            def part(x: Any, variable: Variable) -> Any:
                return x[(..., *(own.get(each, slice(None)) for each in variable.dims))]

            cells = {each: x[own.get(each, slice(None))] for each, x in place.items()}
            parts = list(map(part, arrays, job.sources))
            now = list(parts)
            for n in (*self.forced, *self.advanced):  # the model reads these from one buffer each
                now[n] = self._empty(job.sources[n], cells, xp)
            runner = Runner(job, np.asarray(model).item(), now, cells, device, threads // lanes)
            rows = list(map(part, stored, self.variables))
            runner.run(self._take_steps(runner, steps, labels, parts, now, rows))
            return runner

        for runner in on_threads(lane, lanes):
            record_work(runner)
        return *stored, state

    def replay(self, place: Place, state: Any, stored: list[Any], *after: Any) -> list[Any]:
        """Give the state after some stored steps of `variables`, without running the model.

        Given the `state` before them, it adds up every step's tendencies as the run did. Given
        None, it takes the advanced inputs from the last step.
        """
        count, outputs = len(stored[0]), len(self.job.output_variables)
        steps = range(count) if state else [count - 1]
        advanced = (x[-1, ...] for x in stored[outputs:])
        state = state or [next(advanced) if each.advanced else 0 for each in self.carried]
        state = self._own(state, place, np)
        for step, (each, x) in itertools.product(steps, zip(self.carried, state, strict=True)):
            for renew in self._renewals(each, x, x, [rows[step, ...] for rows in stored]):
                renew()
        return state

    def _empty(self, variable: Variable, place: Place, xp: Any, *first: int) -> Any:
        cells = {**place, **variable.indices(self.job.grid, place)}
        sizes = self.job.core_sizes | {dim: len(x) for dim, x in cells.items()}
        return xp.empty([*first, *(sizes[dim] for dim in variable.dims)], variable.dtype)

    def _own(self, state: Sequence[Any], place: Place, xp: Any) -> list[Any]:
        """Copy the carried arrays, since steps change them in place. Each member gets its own."""
        copies = [self._empty(variable, place, xp) for variable in self.states]
        for copy, x in zip(copies, state, strict=True):
            copy[...] = xp.asarray(unmask(x))
        return copies

    def _take_steps(
        self,
        runner: Runner,
        steps: range,
        labels: Sequence[int],
        given: list[Any],
        now: list[Any],
        stored: list[Any],
    ) -> Iterator[None]:
        """Take the steps, and yield for the runner to run each on the arrays in `now`."""
        chunk, results, kept = runner.chunk, runner.chunk.results(), self.kept(steps)
        shown = [*results, *(now[number] for number in self.advanced)]
        sums = {n: given[n].copy() for n in self.advanced}  # which lie together in memory
        with np.errstate(over="ignore"):
            for n, total in sums.items():
                now[n][...] = total
        pairs = ((x, sums.get(x.source, now[x.source]), now[x.source]) for x in self.carried)
        renewals = [renew for each in pairs for renew in self._renewals(*each, results)]
        for i, step in enumerate(steps):
            for number in self.forced:
                now[number][...] = given[number][i]
            chunk.refresh()
            chunk.step[self.dim], chunk.at[self.dim] = step, labels[i]
            yield
            for rows, x in zip(stored, shown, strict=True) if step in kept else ():
                rows[kept.index(step)] = x
            for renew in renewals:
                renew()
        for n, total in sums.items():
            given[n][...] = total

    def _renewals(
        self, carried: _Carried, state: Any, shown: Any, results: Sequence[Any]
    ) -> Iterator[Callable[[], None]]:
        """Yield functions that take a carried input on by one step, in place.

        An advanced one moves by forward Euler, and is then `shown` in its own dtype.
        """
        dims = self.job.sources[carried.source].dims
        for number, factor, offset in carried.terms:
            own = self.job.output_variables[number].dims
            x = results[number].transpose([own.index(dim) for dim in dims])
            if carried.advanced:
                yield adder(state, shown, x, factor)
            else:
                yield functools.partial(_replace, state, x, factor, offset)


def _replace(state: Any, new: Any, factor: float, offset: float) -> None:
    if (factor, offset) != (1, 0):
        with np.errstate(over="ignore", invalid="ignore"):  # a run that blows up is a result
            new = new * state.dtype.type(factor)
            new = new + offset if offset else new
    state[...] = new


def carried_inputs(
    step: Plan, tendencies: Mapping[str, str], dt: float, forced: Iterable[int], dims: tuple
) -> tuple[Job, tuple[_Carried, ...]]:
    """Say how each step renews the carried inputs, and give the job their dims and dtypes.

    The sources that are `forced` get the `dims` along which each start reads other dates.
    """
    spec, job, carried, changes = step.spec, step.job, [], dict[int, Any]()
    for number in forced:
        own = job.sources[number].dims
        changes[number] = {"dims": (*(dim for dim in dims if dim not in own), *own)}
    outputs = spec.outputs.variables
    for source, old in zip(job.sources, spec.inputs.listings.values(), strict=False):
        start = step.data.variables[source.name]
        new = [i for i, var in enumerate(outputs) if spec.state.get(var.name) == source.name]
        rates = [i for i, var in enumerate(outputs) if tendencies.get(var.name) == source.name]
        terms = [(i, *as_state(outputs[i], old, start)) for i in new]
        terms += [(i, dt * _per_second(outputs[i], old, start), 0.0) for i in rates]
        if not terms:
            continue
        made = np.result_type(*(job.output_variables[i].dtype for i in new + rates))
        taking = (i for i, x in enumerate(job.inputs) if source.name in (y.name for y in x.reads))
        taken = (storage_dtype(model_dtype(job, step.model, i)) for i in taking)
        if new and made != source.dtype and made not in taken:
            raise ValueError(
                f"The state {outputs[new[0]].name!r} is {made}, but it becomes {source.name!r}, "
                f"which is {source.dtype}. Give the two Vars one dtype."
            )
        for x in (x for i in new for x in _carriers(job, job.output_variables[i], source.name)):
            if (
                x.dtype.kind == source.dtype.kind == "f"
                and x.dtype.itemsize < source.dtype.itemsize
            ):
                raise ValueError(
                    f"{x.name!r} is {x.dtype}, so each step would round small changes of "
                    f"{source.name!r} away. Give that Derived dtype='{source.dtype}'."
                )
        whole = new and made.kind in "iub" and terms[0][1:] == (1, 0)
        made = made if new or made.kind == "c" else source.dtype  # a sum is shown in its own dtype
        changes[source.array] = {
            "dims": (*job.batch[: len(job.members)], *source.dims),
            "dtype": np.result_type(source.dtype, made, *(() if whole else ["float32"])),
        }
        carried.append(_Carried(source.array, tuple(terms), bool(rates)))
    return job.with_inputs(lambda x: replace(x, **changes.get(x.array, {}))), tuple(carried)


def _carriers(job: Job, output: Variable, name: str) -> list[Variable]:
    """List the derived outputs through which the input `name` reaches this one, and that too."""
    earlier = (job.made[x.output] for x in output.of if x.output is not None)
    found = [x for each in earlier for x in _carriers(job, each, name)]
    reads = any(x.name == name and x.output is None for each in output.of for x in each.walk())
    return [*found, output] if found or reads else []


def time_step(spec: Spec, tendencies: Mapping[str, str], dt: Any) -> float | None:
    """Check a rollout's tendencies against the spec, and give any time step in seconds."""
    outputs = {var.name: var for var in spec.outputs.variables}
    for rate, name in tendencies.items():
        if rate not in outputs or name not in spec.inputs.names:
            raise ValueError(
                f"tendencies has {rate!r}: {name!r}. Each key must be one of the outputs "
                f"{list(outputs)}, and its value the input that it advances, among "
                f"{spec.inputs.names}."
            )
        if name in spec.state.values() or name in outputs:
            raise ValueError(f"{name!r} cannot be advanced: it is a state or an output already.")
        output, given = outputs[rate], spec.inputs.listings[name]
        if set(output.dims) != set(given.dims):
            raise ValueError(
                f"{rate!r} has the core dims {output.dims}, but {name!r} has {given.dims}."
            )
        if spec.halo_dims(output) != spec.halo_dims(given) or output.at != given.at:
            raise ValueError(f"{rate!r} advances {name!r}: give them one at= and spatial=.")
    if isinstance(dt, datetime.timedelta | np.timedelta64):
        dt = pd.Timedelta(dt).total_seconds()
    if not (dt is None or (isinstance(dt, numbers.Real) and math.isfinite(dt))):
        raise TypeError(f"dt must be a number of seconds, or a timedelta, not {dt!r}.")
    return None if dt is None else float(dt)


def as_state(output: Var, old: Var, start: xr.Variable) -> tuple[float, float]:
    """Give the factor and offset that take an output to the units that its input started in."""
    # Convert from the data and invert that, since only the data has attrs to explain its units.
    attrs = _attrs_with_units(old, start)
    factor, offset = units.conversion(old.name, attrs, output.units or old.units)
    return 1 / factor, -offset / factor


def _per_second(rate: Var, old: Var, start: xr.Variable) -> float:
    """Give the factor that takes a tendency to its input's units in each second."""
    attrs = _attrs_with_units(old, start)
    quantity, period = _split_rate(rate.units) if rate.units else (old.units, 1)
    if not (period or attrs["units"]):
        raise ValueError(
            f"The tendency {rate.name!r} is in {rate.units!r}. Give {old.name!r} units too."
        )
    try:
        if period:
            return 1 / (units.conversion(old.name, attrs, quantity)[0] * period)
        held = old.units or attrs["units"]
        factor = units.conversion(rate.name, {"units": rate.units}, f"({held})/s")[0]
        return factor / units.conversion(old.name, attrs, held)[0]
    except ValueError as error:
        raise ValueError(
            f"The tendency {rate.name!r} is in {rate.units!r}, which is no rate of {old.name!r} in "
            f"{attrs['units']!r}."
        ) from error


def _attrs_with_units(old: Var, start: xr.Variable) -> dict[Any, Any]:
    return start.attrs | {"units": start.attrs.get("units") or old.units}


def _split_rate(label: str) -> tuple[str | None, int | None]:
    """Read a rate's label as a quantity, and the seconds in the unit of time that it ends in."""
    time, power = "|".join(SECONDS), r"(?:\^|\*\*)?"
    per_time = rf"(.*?) ?(?:/ ?({time})|(?:^|[ .*])({time}){power}-1)"
    if found := re.fullmatch(per_time, label.strip()):
        return found[1] or "1", SECONDS[found[2] or found[3]]
    found = re.fullmatch(rf"(.+?)(?:[ .*]s{power}-2|/s{power}2)", label.strip())
    return (f"{found[1]} s-1", 1) if found else (None, None)
