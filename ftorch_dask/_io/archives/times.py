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

_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_GREGORIAN = {"standard", "proleptic_gregorian"}  # which have the same dates from _REFORM on
_REFORM = np.datetime64("1582-10-15")
_CLOCK = ("units", "calendar")  # the attributes that say which date a number means
_RANGES = ("actual_range", "valid_range", "valid_min", "valid_max")
_FINER_UNITS = ("hours", "minutes", "seconds", "microseconds", "nanoseconds")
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
    found = np.rint(given)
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
                for each, numbers in _with_bounds(data, name):
                    changed[each] = _decoded(numbers, data.variables[each].attrs)
    return data.assign(changed)


def _decoded(numbers: xr.Variable, attrs: Mapping[str, Any]) -> xr.Variable:
    """Decode a time. "as_stored" keeps its distinct numbers, and its own units and calendar."""
    distinct = xr.Variable("n", np.unique(numbers.values), numbers.attrs)
    # Without a calendar, xarray would write these dates in the proleptic Gregorian one.
    encoding = {"units": numbers.attrs["units"], "calendar": calendar(numbers)}
    encoding |= {"dtype": numbers.dtype, "as_stored": (distinct, _clock(attrs))}
    return xr.Variable(numbers.dims, dates(numbers).data, _without_clock(attrs), encoding)


def as_numbers(data: xr.Dataset) -> xr.Dataset:
    """Give the times that `decoded` made the numbers, units and calendar of their files."""
    changed = {}
    for name, variable in data.variables.items():
        numbers, attrs = variable.encoding.get("as_stored", (None, {}))
        if numbers is None or variable.dtype.kind not in "MO" or not numbers.size:
            continue
        units = numbers.attrs["units"]
        if _clock(variable.encoding) != {"units": units, "calendar": calendar(numbers)}:
            continue  # the user has asked for others
        known, wanted = dates(numbers).values, np.asarray(variable.values)
        places = np.minimum(known.searchsorted(wanted), len(known) - 1)
        values = numbers.values[places]
        if (new := known[places] != wanted).any():  # such as steps past the data's end
            values = np.where(new, _encoded(wanted, units, calendar(numbers)), values)
            if np.array_equal(narrow := np.nan_to_num(values).astype(numbers.dtype), values):
                values = narrow
        changed[name] = xr.Variable(variable.dims, values, variable.attrs | attrs)
    return data.assign(changed)


def _clock(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    return {key: attrs[key] for key in _CLOCK if key in attrs}


def _without_clock(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in attrs.items() if key not in _CLOCK}


def bounds(data: xr.Dataset, name: Hashable) -> list[str]:
    """Name the variables that hold a time's bounds, where the data has them."""
    named = metadata.references(data.variables[name], metadata.BOUNDS).values()
    return [each for names in named for each in names if each in data.variables]


def _with_bounds(data: xr.Dataset, name: Hashable) -> Iterator[tuple[Hashable, xr.Variable]]:
    """Yield a time and then its bounds, which take from it any units and calendar they lack."""
    time = data.variables[name]
    for each in [name, *bounds(data, name)]:
        if (old := data.variables[each]).dtype.kind in "iuf":
            yield each, xr.Variable(old.dims, old.values, _clock(time.attrs) | _clock(old.attrs))


def in_common_units(files: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Convert each time, and its bounds, to the units and calendar of the first file with it."""
    files = dict(files)
    dated = [(x, name) for x in files.values() for name, y in x.variables.items() if is_dated(y)]
    edges = {each for x, name in dated for each in bounds(x, name)}  # which go with their time
    for name in dict.fromkeys(name for _, name in dated if name not in edges):
        found = {file: x.variables[name] for file, x in files.items() if name in x.variables}
        found = {file: variable for file, variable in found.items() if is_dated(variable)}
        (first, like), *others = found.items()
        own = ([files[file][x] for x in (name, *bounds(files[file], name))] for file in found)
        clocks = [[(_clock(x.attrs), x.dtype == "float32") for x in each] for each in own]
        if all(each == clocks[0] for each in clocks):
            continue
        for file, variable in others:
            if not _have_the_same_dates(like, variable):
                raise ValueError(
                    f"{name!r} has the calendar {calendar(like)!r} in {first} but "
                    f"{calendar(variable)!r} in {file}. Apply the model to each on its own."
                )
        try:
            units, dtype = _common_units(list(found.values()))
            files |= {file: with_units(files[file], name, units, dtype, like) for file in found}
        except ValueError as error:
            labels = " and ".join(dict.fromkeys(repr(x.attrs["units"]) for x in found.values()))
            raise ValueError(
                f"{name!r} is in {labels}, the first in {first}, and those cannot be read as "
                "dates. Apply the model to each file on its own."
            ) from error
    return files


def _have_the_same_dates(a: xr.Variable, b: xr.Variable) -> bool:
    if {calendar(a), calendar(b)} != _GREGORIAN:
        return calendar(a) == calendar(b)
    with contextlib.suppress(ValueError):
        return all(x.dtype.kind == "M" and (x.values >= _REFORM).all() for x in map(dates, (a, b)))
    return False


def with_units(
    data: xr.Dataset,
    name: Hashable,
    units: str,
    dtype: Any = "float64",
    like: xr.Variable | None = None,
) -> xr.Dataset:
    """Convert one of a dataset's times, and its bounds, to other units and `like`'s calendar."""
    like, changed = data.variables[name] if like is None else like, {}
    for each, numbers in _with_bounds(data, name):
        values = _in_units(numbers, units, calendar(like), dtype if each == name else "float64")
        attrs = data.variables[each].attrs
        clock = _clock(like.attrs) | {"units": units} if each == name else {}
        # One file's range would have readers mask the numbers of the others.
        kept = {key: x for key, x in _without_clock(attrs).items() if key not in _RANGES}
        changed[each] = xr.Variable(numbers.dims, values, kept | clock)
    return data.assign(changed)


def _in_units(variable: xr.Variable, units: str, name: str, dtype: Any = "float64") -> np.ndarray:
    """Give a variable's times in these `units`, of the calendar with this `name`."""
    if (variable.attrs["units"], calendar(variable)) != (units, name):
        return _encoded(dates(variable).values, units, name, dtype)
    # Floats go by their dates too, or the rounding that they have now would count as real.
    with contextlib.suppress(ValueError):
        if variable.dtype.kind == "f":
            return _encoded(dates(variable).values, units, name).astype(dtype)
    return variable.values.astype(dtype)


def _encoded(values: np.ndarray, units: str, calendar: str, dtype: Any = "float64") -> np.ndarray:
    encoding = {"units": units, "calendar": calendar, "dtype": np.dtype(dtype)}
    with warnings.catch_warnings(action="ignore"):
        numbers = _CODER.encode(xr.Variable("n", values.ravel(), encoding=encoding)).values
    return numbers.astype(dtype).reshape(values.shape)


def _common_units(variables: Sequence[xr.Variable]) -> tuple[str, Any]:
    """Choose units and a dtype for all these times. Integers stay exact, in finer units."""
    first, name = variables[0].attrs["units"], calendar(variables[0])
    if all((x.attrs["units"], calendar(x)) == (first, name) for x in variables):
        return first, np.result_type(*(x.dtype for x in variables))
    step, _, origin = first.partition(" since ")
    if all(each.dtype.kind in "iu" for each in variables):
        for units in (f"{each} since {origin}" for each in (step, *_FINER_UNITS)):
            if not any((_in_units(each, units, name) % 1).any() for each in variables):
                return units, "int64"
    return first, "float64"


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
