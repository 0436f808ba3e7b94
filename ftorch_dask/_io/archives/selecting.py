"""Selecting part of the data, by labels or positions that are given as text."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.planning import metadata
from ftorch_dask._grids.time_labels import holds_dates, is_dated
from ftorch_dask._io.archives import lazy, times
from ftorch_dask._spec.horizontal import horizontal_axis

LEAD_TIME = re.compile(r"(?i)\d ?[dhmsw]")
_SLACK = 5e-5  # degrees, which is float32's rounding near 360
_EXTENTS = re.compile(r"time_coverage_(start|end|duration)|geospatial_\w+_(min|max)")


class NothingSelectedError(ValueError):
    """The data has none of the labels that are asked for."""


def by_position(data: xr.Dataset, texts: Mapping[str, str], kept: Collection[Any]) -> xr.Dataset:
    """Select as Python's slices do. One position drops its dim, unless that is `kept`."""
    picks: dict[Hashable, Any] = {}
    for dim, text in texts.items():
        if dim not in data.dims:
            raise ValueError(f"--isel has {dim!r}, but the inputs' dims are {list(data.dims)}.")
        try:
            ends: Any = [int(each) if each.strip() else None for each in text.split(":")]
            single, cells = len(ends) == 1, np.arange(data.sizes[dim])
            cells = cells[ends if single else slice(*ends)]
        except (ValueError, TypeError):
            raise ValueError(f"--isel takes N or START:STOP[:STEP], not {dim}={text}.") from None
        except IndexError:
            cells = cells[:0]
        if not len(cells):
            raise ValueError(f"--isel {dim}={text} selects none of its {data.sizes[dim]} points.")
        picks[dim] = cells[0] if single and dim not in kept else lazy.as_slice(cells)
    return taken(data, picks)


def positions(
    data: xr.Dataset, texts: Mapping[str, str], kept: Collection[Any]
) -> dict[Hashable, Any]:
    """Find what labels select. One label drops its dim, unless it is a date or that is `kept`."""
    picks: dict[Hashable, Any] = {}
    for name, text in texts.items():
        labels = data.variables.get(name)
        dated = labels is not None and labels.ndim == 1 and holds_dates(labels)
        if labels is None or not (dated or name in data.indexes):
            raise ValueError(
                f"--sel has {name!r}, but the labelled dims are {list(data.indexes)}. To select by "
                "position, use --isel."
            )
        if not labels.size:
            raise NothingSelectedError(f"--sel {name}={text} selects nothing: {name!r} is empty.")
        try:
            cells, single = _cells(data, name, text)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"--sel cannot read {name}={text}: {error}") from error
        if not len(cells):
            ends = " to ".join(times.label(labels, x) for x in labels.values[[0, -1]])
            fault = f"--sel {name}={text} selects nothing: {name!r} runs from {ends}."
            raise NothingSelectedError(fault)
        if (dim := labels.dims[0]) in picks:
            raise ValueError(f"--sel names {dim!r} twice. Give it one label, or one range.")
        dropped = single and len(cells) == 1 and dim not in kept
        picks[dim] = cells[0] if dropped else lazy.as_slice(cells)
    return picks


def taken(data: xr.Dataset, picks: Mapping[Hashable, Any]) -> xr.Dataset:
    """Index the data, and drop the attributes that describe the extent of the whole."""
    if not picks:
        return data
    cut = [name for name, x in data.variables.items() if picks.keys() & set(x.dims)]
    data = data.isel(picks).copy()
    data.attrs = {key: x for key, x in data.attrs.items() if not _EXTENTS.fullmatch(str(key))}
    for name in cut:
        data.variables[name].attrs.pop("actual_range", None)
    return data


def with_rising_longitudes(out: xr.Dataset, dims: Iterable[str]) -> xr.Dataset:
    """Relabel longitudes that a selection took across their seam, so that 330 becomes -30.

    It is for a result, since the model and its seeds must see the data's own labels.
    """
    for dim in (dim for dim in dims if dim in out.indexes and is_longitude(out, dim)):
        labels, steps = out.variables[dim], np.diff(out[dim].values.astype("float64"))
        if (steps < -180).any() or ((steps < 0).any() and (steps > 0).any()):
            turns = 360 * np.r_[0, np.cumsum(steps < 0)]
            shift = xr.Variable(dim, turns - 360 * (labels.values[-1] + turns[-1] > 360))
            names = [dim, *metadata.references(labels).get("bounds", ())]
            for name, x in ((name, out.variables[name]) for name in names if name in out.variables):
                attrs = {k: v for k, v in x.attrs.items() if not str(k).startswith("valid_")}
                dtype = np.result_type(x.dtype, "int8")
                out = out.assign({name: (x.dims, (x + shift).data.astype(dtype), attrs)})
    return out


def is_longitude(data: xr.Dataset, name: Hashable) -> bool:
    labels = data.variables[name]
    in_degrees = str(labels.attrs.get("units", "deg")).lower().startswith("deg")
    named = horizontal_axis(name, labels.attrs) == "longitude"
    return named and in_degrees and labels.dtype.kind in "iuf"


def _cells(data: xr.Dataset, name: str, text: str) -> tuple[np.ndarray, bool]:
    """Find the positions that `text` names, and whether it is one label."""
    labels = data.variables[name]
    if holds_dates(labels):
        if re.match(r":?\d{4}", text):
            return _by_period(data, labels, text.replace("_", "T")), False
        if labels.size and xr.DataArray(labels.values).dt.year.min() < 1000:
            raise ValueError("write a year with four digits, as in 0850, or use --isel")
        labels = times.as_numbers(xr.Dataset({name: labels})).variables[name]
    elif is_dated(labels) and re.search(r"(^|:)\d{4}($|[-:])", text):
        raise ValueError(
            f"its times, in {labels.attrs['units']}, cannot be decoded, so a year cannot be found. "
            "For the file's own numbers write a decimal point, as in 1995.0, or use --isel"
        )
    values, (low, colon, high) = labels.values, text.partition(":")
    if values.dtype.kind not in "iufm":
        if holds_dates(labels):
            raise ValueError("a date is written as 2000-01-31T12:00, or any start of that")
        return np.flatnonzero(values.astype(str) == text), True
    number: Any = values.dtype.type if values.dtype.kind == "f" else float  # finds a float32 0.1
    if values.dtype.kind == "m" or LEAD_TIME.search(text):
        values, number = _lead_seconds(labels), _seconds
    start = number(low) if low else -np.inf
    stop = number(high) if high else np.inf if colon else start
    if is_longitude(data, name) and np.isfinite([start, stop]).all():
        return _eastward(values, float(start), float(stop)), not colon
    if start > stop and values[0] < values[-1]:
        raise ValueError("a range goes from low to high, and does not wrap round")
    return np.flatnonzero((values >= min(start, stop)) & (values <= max(start, stop))), not colon


def _eastward(longitudes: np.ndarray, start: float, stop: float) -> np.ndarray:
    """Find the longitudes from `start` east to `stop`, whichever convention each is in."""
    values = longitudes.astype("float64")
    east = (values - start + _SLACK) % 360
    width = stop - start if stop >= start else (stop - start) % 360
    cells = np.flatnonzero(east <= width + 2 * _SLACK)
    if ((values[cells] >= start - _SLACK) & (values[cells] <= stop + _SLACK)).all():
        return cells
    cells = cells[east[cells].argsort(kind="stable")]
    return cells[np.diff(east[cells], prepend=-1) > 2 * _SLACK]  # 0 and 360 are one column


def _lead_seconds(labels: xr.Variable) -> np.ndarray:
    units: Any = None if labels.dtype.kind == "m" else str(labels.attrs.get("units"))
    if units and not re.fullmatch("(day|hour|minute|second)s?|h|hr|min|s", units):
        raise ValueError(f"its labels are in {units}, and so are no lead times")
    return pd.to_timedelta(labels.values, unit=units).round("ms").total_seconds().to_numpy()


def _seconds(text: str) -> float:
    if text.strip() != "0" and not re.search("(?i)[a-z]", text):
        raise ValueError("a lead time has a unit, as in 6h:2d")
    return pd.Timedelta(re.sub(r"d(?![a-z])", "D", text.lower())).total_seconds()


def _by_period(data: xr.Dataset, labels: xr.Variable, text: str) -> np.ndarray:
    """Find the steps in a range of dates. A mean over a period counts where its middle lies.

    Many models stamp such a mean with its end, which would put December in the next year.
    """
    # A colon before two digits alone is inside a time of day.
    ends = re.split(r":(?!\d\d(?![\d-]))", text)
    if len(ends) > 2:
        raise ValueError("a range has two ends")
    start, stop = ends[0] or None, ends[-1] or None
    bounds = data.variables.get(metadata.references(labels).get("bounds", [""])[0])
    points = metadata.are_snapshots(data, data.data_vars)
    if bounds is None or points:
        return _between(labels.values, start, stop)
    if bounds.shape != (labels.size, 2) or not holds_dates(bounds) or bounds.isnull().any():
        raise ValueError("its bounds are not two dates for each step. Correct them, or use --isel")
    low, high = bounds.values.min(1), bounds.values.max(1)
    cells = _between(low + (high - low) / 2, start, stop)
    if len(ends) == 1 and not len(cells):  # a day that lies within a month's mean
        inside = high - (high - low) / 10**6
        return np.intersect1d(_between(low, None, stop), _between(inside, start, None))
    return cells


def _between(dates: np.ndarray, start: str | None, stop: str | None) -> np.ndarray:
    order = dates.argsort(kind="stable")
    places = xr.DataArray(order, {"date": dates[order]}, "date")
    return np.sort(places.sel(date=slice(start, stop)).values)
