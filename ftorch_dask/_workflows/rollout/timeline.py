"""A rollout's steps in time: where each start begins in the data, and the labels of the steps."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ftorch_dask._engine.planning.ensembles import label_numbers
from ftorch_dask._grids.time_labels import VALID_TIME, Times, is_dated, later, read_times
from ftorch_dask._spec.errors import OptionError, whole_number

_Variables = Mapping[Hashable, xr.Variable]
_REFERENCE_TIME = "forecast_reference_time"
_LEEWAY = 0.02  # of a step. Hours that a file holds as float32 days are off by up to that
_DAY, _MONTH = 86400e3, 30.44 * 86400e3


class Pace(NamedTuple):
    """Steps of so many `seconds`, or else of `months`, labelled a `share` of the way into each."""

    seconds: float
    months: int = 0
    share: float = 0.0

    def moved(self, labels: xr.Variable, steps: np.ndarray) -> xr.Variable | None:
        """Move labels on by some steps, or give None if they are not times that can move so."""
        times = read_times(labels)
        if times is None or (self.months and not times.calendar):
            return None
        if not self.months:
            return later(labels, 1e3 * self.seconds * steps, times.unit)
        now = times.months()
        by = times.in_months(now + self.months * steps, self.share)
        return later(labels, by - times.in_months(now, self.share), times.unit)


class Earlier(NamedTuple):
    """What a final state says of the run that made it.

    That run kept `every` so many steps, and would have kept the next after `skip` more. If it
    stopped short of the end of unlabelled forcing, `length` is the length of that. `last` is the
    number of its last step's label, for where the next could not be told.
    """

    pace: Sequence[Any] | None = None
    every: int = 1
    skip: int = 0
    length: int = 0
    last: int | None = None


@dataclass(frozen=True)
class Timeline:
    """The `steps` along `dim`. Each start's first is at its index in `first`, in the data.

    `starts` are the dims that have start dates. The data has as many steps as are `covered`, and
    a `hindcast` reads it by date but counts lead times. `known` has labels for the first few steps
    or for all, and `fixed` those that do not move with the steps.
    """

    dim: str
    first: xr.Variable
    starts: tuple[Hashable, ...]
    steps: int
    covered: int
    hindcast: bool
    pace: Pace | None
    known: _Variables
    fixed: _Variables

    def labels(self, steps: Sequence[int]) -> dict[Hashable, xr.Variable]:
        """Label some steps. Past the data's end, times go on at their pace, and others stop."""
        found, dim = dict[Hashable, xr.Variable](), self.dim
        for name, known in self.known.items():
            inside = np.minimum(steps, known.sizes[dim] - 1)
            x: Any = known.to_base_variable().isel({dim: inside}).transpose(..., dim)
            if (beyond := np.array(steps) - inside).any():
                x = self.pace and self.pace.moved(x, beyond)
            found |= {} if x is None else {name: x}
        return found


class _Start(NamedTuple):
    """A start's `label` along the dim, and its `date`, which has that `name` among its `coords`."""

    label: xr.Variable | None
    name: Hashable
    date: xr.Variable | None
    coords: _Variables


def plan_steps(
    data: xr.Dataset,
    initial: xr.Dataset,
    dim: str,
    steps: int | None,
    dt: float | None,
    *,
    advancing: bool,
    timed: Mapping[str, bool],
    earlier: Earlier,
) -> Timeline:
    """Match the start's labels to the data's, and refuse steps that are not evenly spaced.

    `timed` names the inputs that lie along `dim`, and says whether each is read at every step.
    """
    along = {name: x for name, x in data.coords.variables.items() if x.dims == (dim,)}
    label, name, date, _ = start = _start(data, initial, along, dim)
    clock = _clock(along, dim, dated=date is not None)
    times, forced = read_times(along.get(clock)), [x for x in timed if timed[x]]
    starts = () if date is None else date.dims
    by_date = date is not None and _is_date(along.get(clock))
    # Forecasts are told apart by a start date of another name than the steps' own.
    leads = bool(starts) or name not in (None, dim, VALID_TIME, clock) or _is_lead(label)
    leads |= label is not None and clock == dim and not _is_date(label)

    first: xr.Variable | None = xr.Variable((), 0)
    if by_date:
        began = name not in (dim, VALID_TIME, clock) and label is not None
        first = _find(_valid_time(date, label) if began else date, along[clock], dim, bool(timed))
    elif label is not None and dim in along:
        first = _find(label, along[dim], dim, bool(timed))
    elif earlier.last is not None and dim in along and not times:
        taken = np.flatnonzero(label_numbers(along[dim])[:-1] == earlier.last)
        first = xr.Variable((), taken.max(initial=-1) + 1)
    if first is None:  # a run with no forcing, which has left the data behind
        pace = times and _find_pace(dim, times, times.ticks[None, :1], dt, advancing)
        data, earlier = data.drop_dims(dim), earlier._replace(pace=pace or earlier.pace)
        return plan_steps(
            data, initial, dim, steps, dt, advancing=advancing, timed={}, earlier=earlier
        )
    if times and date is not None and not by_date:  # lead times, which may count from other dates
        ours, lead = _dates({name: date})[name], times.ticks[first.values]
        theirs = _dates(data.coords.to_dataset().isel({dim: first}).variables).values()
        if theirs and not any(ours.broadcast_equals(x + n) for x in theirs for n in (0, lead)):
            raise ValueError(
                f"initial has another {name!r} than the data's lead times count from. Select the "
                f"forecasts that it belongs to, and label it with its lead time as {dim!r}."
            )
    if forced and earlier.length == data.sizes[dim] and not along.keys() & {dim, clock}:
        raise ValueError(
            f"initial is part of the way along {dim!r}, but the data has no labels to say where "
            f"to go on. Give it some, or select the steps that are left, as with isel({dim}=...)."
        )
    covered = data.sizes.get(dim, 0) - int(first.max())
    steps = _step_count(steps, dim, data, covered, forced)
    index = first + xr.Variable(dim, np.arange(min(steps, covered)))
    used = times and times.ticks[index.values.reshape(first.size, -1)]
    pace = times and _find_pace(dim, times, np.asarray(used), dt, advancing)
    if not times and dim in along and is_dated(along[dim]):  # as "months since", of no set length
        gaps = np.diff(along[dim].values[index.values])
        if not ((gaps > 0).all() and np.allclose(gaps, gaps[:1], _LEEWAY)):
            raise ValueError(f"{dim!r} has a gap, a repeat or a step backwards. Is a file missing?")
    pace = pace or (Pace(dt) if dt is not None else Pace(*earlier.pace) if earlier.pace else None)

    known: dict[Hashable, xr.Variable] = {}
    if hindcast := leads and by_date:
        known[VALID_TIME] = along[clock].to_base_variable().isel({dim: index})
    for each in () if hindcast else data.coords.keys() & {dim, clock, VALID_TIME}:
        if dim in (x := data.variables[each]).dims:
            # A label that is no time cannot be guessed, so the data's next one labels the state.
            count = steps + (each == dim and read_times(x[:1]) is None)
            known[each] = x.isel({dim: slice(int(first), int(first) + count)})
    known, fixed = _own_labels(known, start, dim, steps, pace, leads, 0 if leads else int(first))
    fixed = {name: x for name, x in fixed.items() if name not in data.indexes}
    return Timeline(dim, first, starts, steps, covered, hindcast, pace, known, fixed)


def _find_pace(
    dim: str, clock: Times, used: np.ndarray, dt: float | None, advancing: bool
) -> Pace | None:
    """Give the pace of the labels that are `used`, which have a row for each start.

    Steps that are `advancing` inputs need one length, but a state may also pass between months.
    """
    gaps = np.diff(used)

    def between(wrong: np.ndarray) -> str:
        start, step = np.argwhere(wrong)[0]
        return " to ".join(map(clock.text, used[start, step : step + 2]))

    if (wrong := ~(gaps > 0)).any():
        fault = "repeats a label" if gaps[wrong][0] == 0 else "steps backwards"
        raise ValueError(
            f"{dim!r} {fault}, from {between(wrong)}, and a rollout takes its steps in "
            "order. Sort the data and drop the repeats, as with sortby and drop_duplicates."
        )
    # One step alone could be a gap, so a very short run goes by all the data's labels.
    sample = clock._replace(ticks=used if gaps.shape[1] > (dt is None) else clock.ticks[None])
    if not (steps := np.sort(np.diff(sample.ticks)[np.diff(sample.ticks) > 0])).size:
        return None if dt is None else Pace(dt)
    usual = float(steps[(steps.size - 1) // 2])
    # A few rounded labels or months may be even by chance, so all the data's labels tell that.
    alike = np.diff(clock.ticks)[abs(np.diff(clock.ticks) - usual) < usual / 8]
    length, even = usual if dt is None else 1e3 * dt, bool(np.ptp(alike) <= 1)
    monthly = _monthly(sample, usual, even)
    if monthly and dt is None and not (advancing and even):
        pace, wrong = monthly, np.diff(clock._replace(ticks=used).months()) != monthly.months
    else:
        wrong = abs(gaps - length) > _LEEWAY * length
        pace = Pace(usual / 1e3 if dt is None else dt)
    if monthly and not even and (advancing or dt is not None):
        raise ValueError(
            f"{dim!r} counts months, which differ in length, so there is no one time step dt. "
            "Only a model with state alone can step by them. For tendencies, interpolate the data "
            "to even steps, or convert it to the 360_day calendar."
        )
    if abs(length - usual) > (min(1, _LEEWAY * usual) if even else _LEEWAY * usual):
        raise OptionError(
            f"dt is {dt:,.10g} s, but {dim!r} has a step of {usual / 1e3:,.10g} s. Leave dt out, "
            "or select or interpolate the data to that step.",
            "dt",
        )
    if wrong.any():
        raise ValueError(
            f"{dim!r} has a gap or an uneven step, from {between(wrong)}, where its time step is "
            f"{length / 1e3:,.10g} s. Is a file missing? Fill that in, or run each part on its own."
        )
    drift = abs(used - used[:, :1] - length * np.arange(used.shape[1])).max()
    if advancing and ((drift > 1 or not even) if dt is None else drift > _LEEWAY * length):
        raise OptionError(
            f"The steps along {dim!r} are uneven, from {alike.min() / 1e3:,.10g} to "
            f"{alike.max() / 1e3:,.10g} s. If its labels are only rounded, give the true dt.",
            "dt",
        )
    return pace


def _monthly(sample: Times, usual: float, even: bool) -> Pace | None:
    """Give the pace of dates that lie at the start, middle or end of every so many months."""
    count = round(usual / _MONTH)
    if not (sample.calendar and count) or sample.calendar == "360_day":
        return None
    if np.isnan(sample.ticks).any() or abs(usual - count * _MONTH) > 3 * _DAY:
        return None
    months = sample.months()
    spread = {x: np.ptp(sample.ticks - sample.in_months(months, x)) for x in (0.0, 1.0, 0.5)}
    share = min(spread, key=spread.__getitem__)
    # Even steps of 30 days are no months, though for a while they keep near them.
    return Pace(usual / 1e3, count, share) if spread[share] <= (0 if even else _DAY) else None


def _own_labels(
    known: _Variables, start: _Start, dim: str, steps: int, pace: Pace | None, leads: bool, at: int
) -> tuple[dict[Hashable, xr.Variable], _Variables]:
    """Add the labels that the data lacks, from the start's, or else count the steps from `at`."""
    (label, name, date, given), known, fixed = start, dict(known), {}
    anonymous = date is not None and name in (dim, VALID_TIME) and (label is None or name == dim)
    if date is not None and anonymous and date.ndim == 1 and date.dims[0] not in given:
        fixed[date.dims[0]] = date.to_base_variable()
    if label is None and leads and pace and not pace.months:
        label = xr.Variable((), np.timedelta64(0, "ns"), {"standard_name": "forecast_period"})
    if dim not in known and label is not None and pace and read_times(label):
        known[dim] = label.set_dims(dim)
    if dim not in known or (known[dim].size < steps and not (pace and read_times(known[dim]))):
        if label is not None and label.dtype.kind in "iu" and not read_times(label):
            at = int(label)
        elif date is not None and anonymous and not date.ndim and not known:
            fixed[_REFERENCE_TIME] = date  # or the runs from every date would draw alike
        known[dim] = xr.Variable(dim, np.arange(at, at + steps + 1))
    if date is not None and VALID_TIME not in known:
        if _is_date(given.get(VALID_TIME)):
            known[VALID_TIME] = given[VALID_TIME].set_dims((dim, *given[VALID_TIME].dims))
        elif (name != dim or date.ndim) and _is_lead(known[dim][0]):
            known[VALID_TIME] = _valid_time(date, known[dim][0]).set_dims((dim, *date.dims))
    return known, fixed


def _is_lead(labels: xr.Variable | None) -> bool:
    return bool((times := read_times(labels)) and not times.calendar)


def _is_date(labels: xr.Variable | None) -> bool:
    return bool((times := read_times(labels)) and times.calendar)


def _start(data: xr.Dataset, initial: xr.Dataset, along: _Variables, dim: str) -> _Start:
    """Find the start's label and date, in `initial` or else among the data's scalars."""
    given: dict[Hashable, xr.Variable] = dict(initial.coords.variables)
    if dim not in given and not any(map(_is_date, given.values())):
        own = (x for x in (dim, VALID_TIME) if x in data.coords and dim not in data[x].dims)
        given |= {name: data.variables[name] for name in own}
    ticks = _dates(given)
    names = [x for x in (dim, VALID_TIME, *along) if x in ticks][:1]
    names = names or [x for x in ticks if ticks[x].ndim] or list(ticks)
    # A forecast's state is valid later than the date that the forecast began on.
    if names == [dim] and _is_date(along.get(dim)) and VALID_TIME in ticks.keys() - along.keys():
        names.append(VALID_TIME)
    if any(not ticks[name].broadcast_equals(ticks[names[0]]) for name in names):
        raise ValueError(f"initial has other dates in each of {names}. Keep those it is valid at.")
    name, label = next(iter(names), None), given.get(dim)
    for key in (x for x in given if x != dim and x not in data.coords and len(ticks) == 1):
        if name != VALID_TIME and _is_lead(given[key]) and given[key].values.any():
            raise ValueError(
                f"initial has the date {name!r} and the lead time {key!r}. Label it only with the "
                "date that it is valid at."
            )
    several = label is not None and label.ndim
    if several and dim not in ticks and dim in initial.coords:
        raise ValueError(f"initial has several {dim!r}, which are no dates. Run each on its own.")
    return _Start(None if several else label, name, given.get(name), given)


def _dates(coords: _Variables) -> dict[Hashable, xr.Variable]:
    """Give the ticks of those coordinates that hold dates."""
    times = {name: read_times(x) for name, x in coords.items()}
    return {k: xr.Variable(coords[k].dims, x.ticks) for k, x in times.items() if x and x.calendar}


def _clock(along: _Variables, dim: str, dated: bool) -> Hashable:
    """Name the coordinate that tells the data's time. A `dated` start needs one of dates."""
    if _is_date(along.get(dim)):
        return dim
    # Another coordinate may have the dates, as WRF's XTIME does, or only repeat a run's first.
    names = (x for x in (VALID_TIME, *along) if _is_date(along.get(x)))
    other = next((x for x in names if len(set(along[x].values[:2])) == along[x][:2].size), None)
    return dim if _is_lead(along.get(dim)) and not (dated and other) else other


def _valid_time(date: Any, lead: Any) -> xr.Variable:
    """Add a lead time to the dates on which some forecasts began."""
    if (times := read_times(lead)) is None and lead != 0:
        raise ValueError(f"initial is {lead.item()} steps past its date. Give it a {VALID_TIME}.")
    pace = Pace(float(times.ticks) / 1e3 if times else 0)
    found: Any = pace.moved(date.to_base_variable(), np.ones(date.shape))
    found.attrs = {key: x for key, x in date.attrs.items() if key in ("units", "calendar")}
    return found


def _find(wanted: Any, labels: xr.Variable, dim: str, needed: bool) -> xr.Variable | None:
    """Give the index of each wanted label. One that is absent is an error if data is `needed`."""
    ours, theirs = read_times(wanted), read_times(labels)
    if ours and theirs and ours.comparable(theirs):
        order = theirs.ticks.argsort(kind="stable")
        # Only rounded labels and months match loosely, by as much as their steps differ.
        steps = np.unique(np.diff(np.unique(theirs.ticks)))
        spread = steps - steps[:1]
        near = np.minimum(spread, _LEEWAY * steps[:1])[spread < steps / 8].max(initial=1)
        places = theirs.ticks[order].searchsorted(ours.ticks - near).clip(max=len(order) - 1)
        index = order[places]
        there = abs(theirs.ticks[index] - ours.ticks) <= near
        absent = ours.text(np.ravel(ours.ticks)[np.argmin(there)])
    elif ours or theirs:
        raise ValueError(
            f"initial is labelled with {_kind(ours)}, but the data's {dim!r} has {_kind(theirs)}. "
            "Convert one of them, or drop the label to start at the data's first step."
        )
    else:
        same = labels.values == wanted.values
        index, there, absent = same.argmax(), same.sum() == 1, repr(wanted.item())
    if np.all(there) or not needed:
        return xr.Variable(wanted.dims, index) if np.all(there) else None
    ends = map(theirs.text, theirs.ticks[[0, -1]]) if theirs else map(str, labels.values[[0, -1]])
    raise ValueError(
        f"initial starts at {absent}, but the data has no one such step: its {dim!r} runs from "
        f"{' to '.join(ends)}. To go on from an earlier run, take the state that final=True gives. "
        "To start at the data's first step, drop the label."
    )


def _kind(times: Times | None) -> str:
    if times is None:
        return "no times"
    return f"dates of the {times.calendar} calendar" if times.calendar else "lead times"


def _step_count(
    steps: int | None, dim: str, data: xr.Dataset, covered: int, forced: Sequence[str]
) -> int:
    if data.sizes.get(dim) == 0 or (steps is None and not covered):
        raise ValueError(
            f"The data has no steps along {dim!r} from the start on. Its dims are "
            f"{list(data.dims)}; to run with no forcing, give steps=."
        )
    steps = whole_number(covered if steps is None else steps, "steps")
    if forced and steps > covered:
        rest = " from the last start on" * (covered < data.sizes[dim])
        raise ValueError(f"steps is {steps:,}, but {forced[0]!r} has only {covered:,}{rest}.")
    return steps
