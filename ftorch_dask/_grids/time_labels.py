"""Dates and lead times, whether NumPy holds them, or cftime, or they are still CF's numbers."""

import datetime
import re
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

VALID_TIME = "valid_time"
SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hr": 3600}
SECONDS |= {"hour": 3600, "d": 86400, "day": 86400}
_NUMPY = "proleptic_gregorian"


def is_dated(variable: xr.Variable) -> bool:
    """Tell whether a variable holds numbers that count from a date, as times in a file do."""
    return variable.dtype.kind in "iuf" and " since " in str(variable.attrs.get("units"))


def holds_dates(variable: xr.Variable) -> bool:
    """Tell whether a variable holds NumPy's or cftime's dates."""
    if variable.dtype.kind == "O" and variable.size and variable.chunks is None:
        return hasattr(np.ravel(variable.values)[0], "calendar")
    return variable.dtype.kind == "M"


def is_time(name: Hashable, labels: xr.Variable | None) -> bool:
    """Tell whether a dim is time, from its name or its labels."""
    if (named := bool(re.match("(?i)time", str(name)))) or labels is None:
        return named
    return is_dated(labels) or holds_dates(labels) or labels.attrs.get("axis") == "T"


class Times(NamedTuple):
    """Times as whole milliseconds: since 1970 in a `calendar`, or with none as lead times.

    Rounding makes a time the same however it was decoded. Labels that are numbers have a `unit`.
    """

    ticks: np.ndarray
    calendar: str | None
    unit: float | None = None

    def comparable(self, other: "Times") -> bool:
        """Tell whether two times count from one instant, as the real world's calendars do."""
        pair = {self.calendar, other.calendar}
        return len(pair) == 1 or pair == {"standard", _NUMPY}

    def text(self, tick: float) -> str:
        """Format one time for a message."""
        if np.isnan(tick):
            return "NaT"
        if self.calendar is None:
            return str(datetime.timedelta(milliseconds=tick))
        return str(self._dates(np.array([tick]))[0]).removesuffix(".000").replace("T", " ")

    def months(self) -> np.ndarray:
        """Number each date's month, from January 1970."""
        dates = self._dates(self.ticks)
        if self.calendar == _NUMPY:
            return dates.astype("M8[M]").astype(int)
        return np.vectorize(lambda x: 12 * (x.year - 1970) + x.month - 1)(dates)

    def in_months(self, months: np.ndarray, share: float) -> np.ndarray:
        """Give the ticks that lie a `share` of the way through these months."""
        both = np.stack([months, months + 1])
        if self.calendar == _NUMPY:
            firsts = both.astype("M8[M]").astype("M8[s]")
        else:
            epoch = self._dates(np.zeros(1))[0]
            first = np.vectorize(lambda n: epoch.replace(year=1970 + n // 12, month=n % 12 + 1))
            firsts = first(both)
        start, end = _since_1970(firsts)[0]
        return start + share * (end - start)

    def _dates(self, ticks: np.ndarray) -> np.ndarray:
        if self.calendar == _NUMPY:
            return ticks.astype("int64").astype("M8[ms]")
        import cftime

        return cftime.num2date(ticks, "milliseconds since 1970-01-01", str(self.calendar))


def read_times(labels: xr.Variable | None) -> Times | None:
    """Read labels as dates or lead times, or give None if they are neither."""
    if labels is None or not labels.size:
        return None
    units, kind = str(labels.attrs.get("units", "")).strip(), labels.dtype.kind
    if is_dated(labels):
        attrs = {key: labels.attrs[key] for key in ("units", "calendar") if key in labels.attrs}
        try:
            with warnings.catch_warnings(action="ignore"):
                coder = xr.coders.CFDatetimeCoder(time_unit="us")
                pair = coder.decode(xr.Variable("n", [0, 1], attrs)).values
        except (ValueError, KeyError):  # such as months, which have no fixed length
            return None
        (origin, _), calendar = _since_1970(pair)
        unit = _milliseconds(np.diff(pair)).item()
        return Times(np.round(origin + labels.values.astype(float) * unit), calendar, unit)
    if kind in "iuf":
        unit = 1e3 * SECONDS.get(units.lower(), SECONDS.get(units.lower().removesuffix("s"), 0))
        return Times(np.round(labels.values.astype(float) * unit), None, unit) if unit else None
    if kind not in "mMO":  # whose values may be lazy
        return None
    if (values := _values(labels)).dtype.kind == "m":
        return Times(np.round(_milliseconds(values)), None)
    if values.dtype.kind == "M" or hasattr(values.flat[0], "calendar"):
        ticks, calendar = _since_1970(values)
        return Times(np.round(ticks), calendar)
    return None


def later(labels: xr.Variable, by: np.ndarray, unit: float | None) -> xr.Variable:
    """Move times on `by` so many milliseconds, in the form that they have."""
    values, microseconds = _values(labels), np.round(1e3 * by).astype("int64").astype("m8[us]")
    if values.dtype.kind == "O":
        return labels.copy(data=values + microseconds.astype(object))
    # Microseconds last for ages, where nanoseconds would wrap round in 2262.
    kind = values.dtype.kind
    moved = values + by / unit if unit else values.astype(f"{kind}8[us]") + microseconds
    narrow = moved.astype(values.dtype)
    return labels.copy(data=narrow if (narrow.astype(moved.dtype) == moved).all() else moved)


def _values(labels: xr.Variable) -> np.ndarray:
    """Give pandas' and Python's times as NumPy's: in UTC, and a period by its start."""
    values = np.asarray(labels.data, "M8[us]") if hasattr(labels.dtype, "tz") else labels.values
    if isinstance(first := np.ravel(values)[0], pd.Period):
        return pd.PeriodIndex(np.ravel(values)).start_time.to_numpy().reshape(labels.shape)
    if isinstance(first, datetime.date | datetime.timedelta):
        return np.asarray(values, "M8[us]" if isinstance(first, datetime.date) else "m8[us]")
    return np.asarray(values)


def _since_1970(dates: np.ndarray) -> tuple[np.ndarray, str]:
    if dates.dtype.kind == "M":
        return _milliseconds(dates - np.datetime64(0, "s")), _NUMPY
    first = dates.flat[0]
    epoch = first.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
    return _milliseconds(np.asarray(dates - epoch)), first.calendar


def _milliseconds(spans: np.ndarray) -> np.ndarray:
    return (spans.astype("m8[us]") if spans.dtype.kind == "O" else spans) / np.timedelta64(1, "ms")
