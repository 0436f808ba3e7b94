"""Times as the numbers that files hold. They are decoded only to be compared."""

import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import xarray as xr

from ftorch_dask._engine.planning import metadata

_CALENDARS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}
_FINER_UNITS = ("hours", "minutes", "seconds", "microseconds", "nanoseconds")
_CODER = xr.coders.CFDatetimeCoder(time_unit="us")  # nanoseconds end in 2262
TIMEDELTAS = xr.coders.CFTimedeltaCoder(decode_via_units=False)  # other durations stay numbers


def is_dated(variable: xr.Variable) -> bool:
    return variable.dtype.kind in "iuf" and " since " in str(variable.attrs.get("units"))


def is_time(name: Hashable, variable: xr.Variable | None) -> bool:
    marked = variable is not None and (is_dated(variable) or variable.attrs.get("axis") == "T")
    return marked or bool(re.match("(?i)time", str(name)))


def dates(variable: xr.Variable) -> xr.Variable:
    """Decode a variable that `is_dated`, or raise a ValueError."""
    with warnings.catch_warnings(action="ignore"):
        plain = xr.Variable(variable.dims, variable.values, variable.attrs)
        try:
            return _CODER.decode(plain).load()
        except KeyError as error:
            raise ValueError(f"{error} is no fixed length of time") from error


def calendar(variable: xr.Variable) -> str:
    name = str(variable.attrs.get("calendar", "standard")).lower()
    return _CALENDARS.get(name, name)


def in_common_units(files: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Convert each time, and its bounds, to the same units in all the files."""
    files = dict(files)
    names = (name for x in files.values() for name, each in x.variables.items() if is_dated(each))
    for name in dict.fromkeys(names):
        found = {file: x.variables[name] for file, x in files.items() if name in x.variables}
        found = {file: variable for file, variable in found.items() if is_dated(variable)}
        (first, like), *others = found.items()
        for file, variable in others:
            if calendar(variable) != calendar(like):
                raise ValueError(
                    f"{name!r} has the calendar {calendar(like)!r} in {first} but "
                    f"{calendar(variable)!r} in {file}. Apply the model to each on its own."
                )
        if all(variable.attrs["units"] == like.attrs["units"] for _, variable in others):
            continue
        try:
            units, dtype = _common_units(list(found.values()))
            files |= {file: with_units(files[file], name, units, dtype) for file in found}
        except (ValueError, OverflowError) as error:
            labels = list(dict.fromkeys(each.attrs["units"] for each in found.values()))
            raise ValueError(
                f"{name!r} is in {labels[0]!r} in {first} but {labels[1]!r} elsewhere, and those "
                "cannot be read as dates. Apply the model to each file, with --each."
            ) from error
    return files


def with_units(data: xr.Dataset, name: Hashable, units: str, dtype: str = "float64") -> xr.Dataset:
    """Convert one of a dataset's times, and its bounds, to other units."""
    time, changed = data.variables[name], {}
    inherited = {key: time.attrs[key] for key in ("units", "calendar") if key in time.attrs}
    bounds = [x for names in metadata.references(time, metadata.BOUNDS).values() for x in names]
    for each in (each for each in [name, *bounds] if each in data.variables):
        old = data.variables[each]
        labelled = xr.Variable(old.dims, old.values, inherited | old.attrs)
        values = _in_units(labelled, units, dtype if each == name else "float64")
        attrs = old.attrs | ({"units": units} if "units" in old.attrs else {})
        changed[each] = xr.Variable(old.dims, values, attrs)
    return data.assign(changed)


def _in_units(variable: xr.Variable, units: str, dtype: str = "float64") -> np.ndarray:
    """Give a variable's times in other `units` of its calendar."""
    if variable.attrs["units"] == units:
        return variable.values.astype(dtype)
    decoded = dates(variable)
    decoded.encoding |= {"units": units, "dtype": np.dtype(dtype)}
    with warnings.catch_warnings(action="ignore"):
        return _CODER.encode(decoded).values


def _common_units(variables: Sequence[xr.Variable]) -> tuple[str, str]:
    """Choose units and a dtype for all these times. Integers stay exact, in finer units."""
    step, _, origin = variables[0].attrs["units"].partition(" since ")
    if all(each.dtype.kind in "iu" for each in variables):
        for units in (f"{each} since {origin}" for each in (step, *_FINER_UNITS)):
            if not any((_in_units(each, units) % 1).any() for each in variables):
                return units, "int64"
    return variables[0].attrs["units"], "float64"


def label(variable: xr.Variable, value: object) -> str:
    """Format one of a coordinate's values for a message, as a date if it is one."""
    try:
        return str(dates(xr.Variable((), value, variable.attrs)).values).removesuffix(".000000")
    except (ValueError, OverflowError):
        return str(value)


def irregularities(dim: Hashable, labels: xr.Variable) -> Iterator[str]:
    """Give a warning's text for each kind of fault in labels: repeats, blanks and gaps."""
    values = labels.values
    distinct, counts = np.unique(values, return_counts=True)
    if (counts > 1).any():
        yield (
            f"{dim!r} repeats {label(labels, distinct[counts > 1][0])}, as after a restart. The "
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
