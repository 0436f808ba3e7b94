"""Selecting part of the data by label, and taking means over it."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._engine.planning import metadata
from ftorch_dask._io.archives import times
from ftorch_dask._spec.errors import warn
from ftorch_dask._spec.horizontal import horizontal_axis


def selected(data: xr.Dataset, texts: Mapping[str, str], kept: Collection[Hashable]) -> xr.Dataset:
    """Select by label. One label drops its dim, unless it is a date or the dim is `kept`."""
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


def mean(out: xr.Dataset, dims: Sequence[str], results: Sequence[Hashable]) -> xr.Dataset:
    """Take an unweighted mean in float64, skipping NaN."""
    present = list(dict.fromkeys(dim for name in results for dim in out[name].dims))
    if unknown := [dim for dim in dims if dim not in present]:
        raise ValueError(f"--mean has {unknown}, but the result's dims are {present}.")
    variables = out.variables.values()
    latitudes = (x for n, x in out.variables.items() if horizontal_axis(n, x.attrs) == "latitude")
    across = {dim for x in latitudes if x.size > 1 for dim in x.dims}
    if curved := [dim for dim in dims if dim in across or horizontal_axis(dim) == "latitude"]:
        warn(f"The mean over {curved[0]!r} is not weighted by area.")
    # The mean of a cell's bounds or area says nothing about the larger cell.
    keys = (*metadata.BOUNDS, "cell_measures", "edges")
    cells = {n for x in variables for ns in metadata.references(x, keys).values() for n in ns}
    changed = [name for name, x in out.variables.items() if set(x.dims) & set(dims)]
    averaged = {
        name: _averaged(out.variables[name], dims)
        for name in changed
        if name in out.data_vars and name not in cells and out[name].dtype.kind in "biuf"
    }
    reduced = out.drop_vars(changed).assign(averaged)
    for dim in (dim for dim in dims if dim in out.indexes and out[dim].dtype.kind in "iuf"):
        reduced = _with_span(reduced, out, dim)
    unlimited = set(out.encoding.get("unlimited_dims", ())) - set(dims)
    reduced.encoding = {"unlimited_dims": unlimited}
    return metadata.without_absent(reduced)


def _averaged(variable: xr.Variable, dims: Sequence[str]) -> xr.Variable:
    over = [dim for dim in dims if dim in variable.dims]
    dtype = variable.dtype if variable.dtype.kind == "f" else np.dtype("float64")
    result = variable.mean(over, skipna=True, dtype="float64").astype(dtype)
    method = f"{variable.attrs.get('cell_methods', '')} {': '.join(over)}: mean"
    result.attrs = variable.attrs | {"cell_methods": method.strip()}
    return result


def _with_span(reduced: xr.Dataset, out: xr.Dataset, dim: str) -> xr.Dataset:
    """Keep the dim as one point, with bounds that span all that was averaged."""
    labels = out.variables[dim]
    own = metadata.references(labels).get("bounds", [dim])[0]
    span = np.array([out.variables[own].values.min(), out.variables[own].values.max()], "float64")
    attrs = {k: x for k, x in labels.attrs.items() if k not in metadata.references(labels)}
    if "formula_terms" in labels.attrs:  # whose standard name would call for them
        attrs.pop("standard_name", None)
    point = xr.Variable((), span.mean(), attrs | {"bounds": f"{dim}_span"})
    return reduced.assign_coords({dim: point}).assign({f"{dim}_span": ("ends", span)})
