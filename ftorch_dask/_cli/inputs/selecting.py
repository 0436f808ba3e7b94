"""``--sel``: a part of the data, by label."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._cli.inputs import times


def selected(data: xr.Dataset, texts: Mapping[str, str], kept: Collection[Hashable]) -> xr.Dataset:
    """A single label drops its dim, as in xarray, unless it is a date or the dim is `kept`."""
    picks: dict[str, Any] = {}
    for dim, text in texts.items():
        if dim not in data.indexes:
            raise ValueError(f"--sel has {dim!r}, but the labelled dims are {list(data.indexes)}.")
        labels = data.variables[dim]
        try:
            cells, single = _cells(labels, text)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"--sel cannot read {dim}={text}: {error}") from error
        if not len(cells):
            ends = " to ".join(times.label(labels, x) for x in labels.values[[0, -1]])
            raise ValueError(f"--sel {dim}={text} selects nothing: {dim!r} runs from {ends}.")
        together = cells[-1] - cells[0] + 1 == len(cells)
        picks[dim] = slice(cells[0], cells[-1] + 1) if together else cells
        if single and len(cells) == 1 and dim not in kept:
            picks[dim] = cells[0]
    return data.isel(picks)


def _cells(labels: xr.Variable, text: str) -> tuple[np.ndarray, bool]:
    """Find the positions that `text` names, and whether it is one label."""
    values = labels.values
    if values.dtype.kind not in "iuf":
        return np.flatnonzero(values.astype(str) == text), True
    if times.is_dated(labels) and re.match(r":?\d{4}", text):
        try:
            dates = times.dates(labels).values
        except ValueError:  # such as months since a date, which are selected as numbers
            pass
        else:
            return _by_date(dates, text), False
    low, colon, high = text.partition(":")
    # In the labels' own precision, so that 0.1 finds a float32 0.1.
    number = values.dtype.type if values.dtype.kind == "f" else float
    ends = [number(low or "-inf"), number(high or "inf") if colon else number(low)]
    if ends[0] > ends[1] and values[0] < values[-1]:
        raise ValueError("a range goes from low to high, and does not wrap round")
    return np.flatnonzero((values >= min(ends)) & (values <= max(ends))), not colon


def _by_date(dates: np.ndarray, text: str) -> np.ndarray:
    # A colon before two digits alone is inside a time of day.
    ends = re.split(r":(?!\d\d(?![\d-]))", text)
    order = dates.argsort(kind="stable")
    places = xr.DataArray(order, {"date": dates[order]}, "date")
    return np.sort(places.sel(date=slice(ends[0] or None, ends[-1] or None)).values)
