"""Times as the numbers that files hold, as dates, and the way from each to the other.

Files are joined by their numbers. A decoded time remembers those numbers in its encoding, so that
a result is written with the very values that were read.
"""

import contextlib
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.planning import metadata
from ftorch_dask._grids.time_labels import is_dated, is_time

Variables = dict[Hashable, xr.Variable]
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_GREGORIAN = {"standard", "proleptic_gregorian"}  # which have the same dates from _REFORM on
_REFORM = np.datetime64("1582-10-15")
_CLOCK = ("units", "calendar")  # the attributes that say which date a number means
_FINER_UNITS = ("seconds", "microseconds", "nanoseconds")
_NO_DATE = np.iinfo("int64").min  # as which xarray stores NaT among integers
_ROUND_SECONDS = (1e-3, 1, 60, 600, 900, 1800, 3600)
_MOST_TO_LOAD = 1 << 22  # values; a field of dates is left to xarray, which decodes it lazily
_CODER = xr.coders.CFDatetimeCoder(time_unit="us")  # nanoseconds end in 2262
TIMEDELTAS = xr.coders.CFTimedeltaCoder(decode_via_units=False)  # other durations stay numbers


def calendar(variable: xr.Variable) -> str:
    """Give the usual name of a time's calendar. In CF, one that is not stated is the standard."""
    name = str(variable.attrs.get("calendar", "standard")).strip().lower()
    return _CALENDARS.get(name, name)


def dates(variable: xr.Variable) -> xr.Variable:
    """Decode a variable that `is_dated`, or raise a ValueError."""
    values = np.asarray(variable.values)
    attrs = {"units": variable.attrs.get("units"), "calendar": calendar(variable)}
    with warnings.catch_warnings(action="ignore"):
        try:
            if values.dtype.kind == "f" and is_dated(variable):
                values, attrs["units"] = _whole_numbers(values, attrs)
            return _CODER.decode(xr.Variable(variable.dims, values, attrs)).load()
        except (KeyError, OverflowError) as error:
            raise ValueError(f"{attrs['units']!r} gives no dates") from error


def _whole_numbers(values: np.ndarray, attrs: Mapping[str, Any]) -> tuple[np.ndarray, str]:
    """Restate floats as integers, each at the roundest time that its precision allows.

    No float is exactly 1/24 of a day, so hourly steps would otherwise differ in length.
    """
    start, end = _CODER.decode(xr.Variable("n", [0, 1], attrs)).values
    step = pd.Timedelta(end - start) / pd.Timedelta(1, "us")
    given = values.astype("float64") * step
    if not (abs(given) < 2.0**62).all():
        raise ValueError("some times are missing")
    slack = abs(np.spacing(values)) * step * (2 if values.dtype == "float64" else 0.5)
    # A late float32 has hours of slack, and must not take 01:30 for the rounding of 02:00.
    found, slack = np.rint(given), slack * (given % 1.8e9 != 0)
    for length in (1e6 * each for each in _ROUND_SECONDS):
        near = np.rint(given / length) * length
        found = np.where(abs(near - given) <= slack, near, found)
    origin = attrs["units"].partition(" since ")[2]
    if (found % 1e6).any():
        return np.asarray(found, "int64"), f"microseconds since {origin}"
    return np.asarray(found / 1e6, "int64"), f"seconds since {origin}"


def decoded(data: xr.Dataset) -> xr.Dataset:
    """Decode each time and its bounds. One that gives no dates, such as months, stays numbers."""
    changed = {}
    for name, time in data.variables.items():
        if is_dated(time) and time.size > _MOST_TO_LOAD:
            changed[name] = _CODER.decode(time)
        elif is_dated(time) and name not in changed:
            with contextlib.suppress(ValueError):
                for each, numbers in _with_clock(data, name).items():
                    changed[each] = _decoded(numbers, data.variables[each].attrs)
    return data.assign(changed)


def _decoded(numbers: xr.Variable, attrs: Mapping[str, Any]) -> xr.Variable:
    """Decode a time. "as_stored" keeps its distinct numbers, and its own units and calendar."""
    distinct = xr.Variable("n", np.unique(numbers.values), numbers.attrs)
    # Without a calendar, xarray would write these dates in the proleptic Gregorian one.
    encoding = {"units": numbers.attrs["units"], "calendar": calendar(numbers)}
    encoding |= {"dtype": numbers.dtype, "as_stored": (distinct, _clock(attrs))}
    kept = {key: value for key, value in attrs.items() if key not in _CLOCK}
    return xr.Variable(numbers.dims, dates(numbers).data, kept, encoding)


def as_numbers(data: xr.Dataset) -> xr.Dataset:
    """Give the times that `decoded` made the numbers, units and calendar of their files."""
    changed, owners = {}, {each: x for n, x in data.variables.items() for each in bounds(data, n)}
    for name, variable in data.variables.items():
        numbers, attrs = variable.encoding.get("as_stored", (None, {}))
        if numbers is None or variable.dtype.kind not in "MO" or not numbers.size:
            continue
        units = numbers.attrs["units"]
        if _clock(variable.encoding) != {"units": units, "calendar": calendar(numbers)}:
            continue  # the user has asked for others
        if name not in owners or _clock(owners[name].encoding) != _clock(variable.encoding):
            attrs = numbers.attrs  # bounds that have left their time need its units
        known, wanted = dates(numbers).values, np.asarray(variable.values)
        places = np.minimum(known.searchsorted(wanted), len(known) - 1)
        values = numbers.values[places]
        if (new := known[places] != wanted).any():  # such as steps past the data's end
            try:
                exact = numbers.dtype.kind != "f"
                later = _encoded(wanted, units, calendar(numbers), "float64", exact)
            except ValueError:
                continue  # they need finer units
            values = np.where(new, later, values)
            if np.array_equal(narrow := np.nan_to_num(values).astype(numbers.dtype), values):
                values = narrow
        changed[name] = xr.Variable(variable.dims, values, variable.attrs | attrs)
    return data.assign(changed)


def _clock(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    return {key: attrs[key] for key in _CLOCK if key in attrs}


def bounds(data: xr.Dataset, name: Hashable) -> list[str]:
    """Name the variables that hold a time's bounds, where the data has them."""
    named = metadata.references(data.variables[name], metadata.BOUNDS).values()
    return [each for names in named for each in names if each in data.variables]


def with_bounds(data: xr.Dataset, name: Hashable) -> Variables:
    """Give a time, and then any variables that hold its bounds."""
    return {each: data.variables[each] for each in (name, *bounds(data, name))}


def _with_clock(data: xr.Dataset, name: Hashable) -> Variables:
    """Give the numbers of a time and its bounds, which take any units and calendar they lack."""
    clock = _clock(data.variables[name].attrs)
    origin, found = str(clock.get("units")).partition(" since ")[2], Variables()
    for each, x in with_bounds(data, name).items():
        if x.dtype.kind in "iuf":
            found[each] = xr.Variable(x.dims, x.values, clock | _clock(x.attrs))
            if origin and not is_dated(found[each]):  # GFDL's models give bounds in plain "days"
                found[each].attrs["units"] = f"{x.attrs['units']} since {origin}"
    return found


def in_common_units(files: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Convert each time, and its bounds, to the units and calendar of the first file with it."""
    files = dict(files)
    dated = [(f, name) for f, x in files.items() for name, y in x.variables.items() if is_dated(y)]
    edges = {each for f, name in dated for each in bounds(files[f], name)}  # go with their time
    for name in dict.fromkeys(name for _, name in dated if name not in edges):
        found = {file: files[file].variables[name] for file, each in dated if each == name}
        (first, like), *others = found.items()
        own = (with_bounds(files[file], name).values() for file in found)
        clocks = [[(_clock(x.attrs), x.dtype == "float32") for x in each] for each in own]
        if all(each == clocks[0] for each in clocks) and not _has_twins([*found.values()]):
            continue
        for file, variable in others:
            if not _have_the_same_dates(like, variable):
                raise ValueError(
                    f"{name!r} has the calendar {calendar(like)!r} in {first} but "
                    f"{calendar(variable)!r} in {file}. Apply the model to each on its own."
                )
        try:
            files |= restated({file: files[file] for file in found}, name)
        except ValueError as error:
            if len(labels := dict.fromkeys(repr(x.attrs["units"]) for x in found.values())) > 1:
                raise ValueError(
                    f"{name!r} is in {' and '.join(labels)}, the first in {first}, and those "
                    "cannot be read as dates. Apply the model to each file on its own."
                ) from error
    return files


def _has_twins(times: Sequence[xr.Variable]) -> bool:
    """Tell whether two floats in the same units are one date, as 5 / 24 and 5 * (1 / 24) are."""
    if times[0].dtype.kind == "f" and times[0].ndim < 2:
        values = np.unique(np.concatenate([x.values for x in times], None))
        with contextlib.suppress(ValueError):
            found = _dates_with_gaps(xr.Variable("n", values, times[0].attrs))
            return bool((found[1:] == found[:-1]).any())
    return False


def can_hold(name: str, other: str) -> bool:
    """Tell whether the calendar with this `name` has the dates of an `other`."""
    names = {calendar(xr.Variable((), 0, {"calendar": each})) for each in (name, other)}
    return len(names) == 1 or names == _GREGORIAN


def _have_the_same_dates(a: xr.Variable, b: xr.Variable) -> bool:
    if {calendar(a), calendar(b)} != _GREGORIAN:
        return calendar(a) == calendar(b)
    with contextlib.suppress(ValueError):
        found = (_dates_with_gaps(x) for x in (a, b))
        return all(x.dtype.kind == "M" and not (x < _REFORM).any() for x in found)
    return False


def restated(files: Mapping[str, xr.Dataset], name: Hashable) -> dict[str, xr.Dataset]:
    """Count one time, and its bounds, in every file as the first does.

    Floats go by their dates too, or the rounding that they have now would count as real.
    """
    given = {(f, n): x for f, data in files.items() for n, x in _with_clock(data, name).items()}
    like, changed = next(iter(given.values())), {file: Variables() for file in files}
    floats = any(x.dtype.kind == "f" for x in given.values())
    moved = len({(x.attrs["units"], calendar(x)) for x in given.values()}) > 1
    found = [_dates_with_gaps(x) for x in given.values()]
    numbers, units = counted(found, like.attrs["units"], calendar(like), floats, exact=moved)
    for (file, each), values in zip(given, numbers, strict=True):
        old = files[file].variables[each]
        # One file's range would have readers mask the numbers of the others.
        attrs = {key: x for key, x in old.attrs.items() if key not in (*_CLOCK, *metadata.RANGES)}
        attrs |= like.attrs | {"units": units} if each == name else {}
        changed[file][each] = xr.Variable(old.dims, values, attrs)
    return {file: data.assign(changed[file]) for file, data in files.items()}


def _dates_with_gaps(variable: xr.Variable) -> np.ndarray:
    gaps = np.isnan(values := variable.values) | (values == _NO_DATE)
    found = dates(variable.copy(data=np.where(gaps, values[~gaps].max(initial=0), values))).values
    return np.where(gaps, np.datetime64("NaT"), found)


def counted(
    arrays: Sequence[np.ndarray], units: str, calendar: str, floats: bool, *, exact: bool = True
) -> tuple[list[np.ndarray], str]:
    """Turn dates into numbers, and give their units too.

    These are finer than `units` where xarray would not read back the `exact` dates, as for ten
    minutes in days. The numbers are integers, unless `floats` are asked for or a date is missing.
    """
    gaps = any(pd.isna(each).any() for each in arrays)
    finer = [f"{step} since {units.partition(' since ')[2]}" for step in _FINER_UNITS]
    tried = [(units, "float64" if floats else "int64"), *((x, "int64") for x in finer)]
    for each, dtype in [(x, "float64") for x in (units, *finer) if gaps] + tried:
        with contextlib.suppress(ValueError, OverflowError, KeyError):
            return [_encoded(x, each, calendar, dtype, exact) for x in arrays], each
    raise ValueError(f"Some dates cannot be stored as {units}, in the {calendar} calendar.")


def _encoded(dates: np.ndarray, units: str, calendar: str, dtype: str, exact: bool) -> np.ndarray:
    clock, known = {"units": units, "calendar": calendar}, ~np.asarray(pd.isna(dates))
    numbers = np.full(dates.shape, np.nan if dtype == "float64" else _NO_DATE, dtype)
    if known.any():
        # Where nanoseconds reach, xarray reads in those, and so shows a float's rounding.
        near = (
            dates.dtype.kind == "M" and (abs(dates[known].astype("M8[Y]").astype(int)) < 290).all()
        )
        coder = xr.coders.CFDatetimeCoder(dates.dtype.kind == "O" or None, "ns" if near else "us")
        with warnings.catch_warnings(action="ignore"):
            given = xr.Variable("n", dates[known], encoding=clock | {"dtype": np.dtype(dtype)})
            numbers[known] = coder.encode(given).values
            if exact and not coder.decode(xr.Variable("n", numbers[known], clock)).equals(given):
                raise ValueError(f"{units} are too coarse")
    return numbers


def label(variable: xr.Variable, value: object) -> str:
    """Format one of a coordinate's values for a message, as a date if it is one."""
    if is_dated(variable):
        with contextlib.suppress(ValueError):
            value = dates(xr.Variable((), value, variable.attrs)).values
    elif variable.dtype.kind == "m":
        value = pd.Timedelta(value)
    return str(value).removesuffix(".000000")


def irregularities(dim: Hashable, labels: xr.Variable) -> Iterator[str]:
    """Give a warning's text for each kind of fault in labels: repeats, blanks and gaps."""
    values = labels.values
    distinct, counts = np.unique(values, return_counts=True)
    if (counts > 1).any():
        yield (
            f"{dim!r} repeats {label(labels, distinct[counts > 1][0])}. The "
            f"result has every step, so {len(values) - len(distinct):,} more than its labels."
        )
    if values.dtype.kind not in "iuf":
        return
    if np.isnan(values).any():
        yield f"{dim!r} has {np.isnan(values).sum():,} steps whose labels were never written."
    steps = np.diff(distinct := distinct[~np.isnan(distinct)]).astype("float64")
    usual = np.sort(steps)[(len(steps) - 1) // 2] if len(steps) else 0
    # Months differ in length, and levels need not be evenly spaced at all.
    even = is_time(dim, labels) or np.isclose(steps, usual, 1e-3).sum() > max(1, len(steps) / 2)
    if even and len(gaps := np.flatnonzero(steps > 1.5 * usual)):
        before, after = (label(labels, x) for x in distinct[gaps[0] : gaps[0] + 2])
        more = f", and {len(gaps) - 1:,} more" * (len(gaps) > 1)
        yield f"{dim!r} has a gap between {before} and {after}{more}. Is a file missing?"
