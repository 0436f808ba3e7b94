"""Weighted means of a result, which leave out land but not a model's own NaN."""

import functools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import xarray as xr

from ftorch_dask._engine.planning import metadata
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.time_labels import holds_dates, is_time
from ftorch_dask._io.archives.selecting import is_longitude
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.horizontal import horizontal_axis
from ftorch_dask._workflows.weights import BAD_WEIGHTS, is_horizontal, mean_weights


def masked_cells(plan: Plan, out: xr.Dataset, name: str) -> xr.Variable:
    """Mark the cells where missing inputs account for a NaN in one of a plan's results."""
    spec, result = plan.spec, out.variables[name]
    given, fills = spec.inputs.variables, spec.missing == "fill"
    if fills:  # then the other inputs' gaps are filled, and account for nothing
        var = next(each for each in (*spec.outputs.variables, *given) if each.name == name)
        given = [given[i] for i in spec.masking(var)]
    found = xr.Variable((), False)
    for variable in (plan.data.variables[each.name] for each in given):
        if variable.dtype.kind in "fc":
            gaps = _on_the_grid_of(result, variable.to_base_variable().isnull(), plan)
            # Unless it is filled, a gap at one level takes the whole column with it.
            own = [d for d, n in gaps.sizes.items() if result.sizes.get(d) != n]
            column = [] if fills else [d for d in gaps.dims if d in spec.inputs.dims]
            found = gaps.any(list(dict.fromkeys([*own, *column]))) | found
    return found


def _on_the_grid_of(result: xr.Variable, gaps: xr.Variable, plan: Plan) -> xr.Variable:
    """Mark the result's cells that touch a gap, where it is staggered, trimmed or rescaled."""
    for halo in plan.job.halos:
        pair = (halo.dim, plan.spec.staggered.get(halo.dim))
        source, target = (next((d for d in x.dims if d in pair), None) for x in (gaps, result))
        if source and target and (source, gaps.sizes[source]) != (target, result.sizes[target]):
            first = (np.arange(result.sizes[target]) / float(halo.scale)).astype(int)
            first += (halo.width or 0) * (halo.rules[0] == "valid")
            shifts = range(-(source != target), math.ceil(1 / halo.scale) + (source != target))
            cells = (np.clip(first + shift, 0, gaps.sizes[source] - 1) for shift in shifts)
            gaps = functools.reduce(operator.or_, (gaps.isel({source: each}) for each in cells))
            gaps = xr.Variable([target if dim == source else dim for dim in gaps.dims], gaps.data)
    return gaps


def mean(
    out: xr.Dataset, dims: Sequence[str], masked: Mapping[str, xr.Variable], weights: Sequence[str]
) -> xr.Dataset:
    """Take a weighted mean in float64.

    Each result's NaN is left out only where it is `masked`. That of any other variable always is.
    """
    present = list(dict.fromkeys(dim for name in masked for dim in out[name].dims))
    if unknown := [dim for dim in dims if dim not in present]:
        raise ValueError(f"The mean is over {unknown}, but the result's dims are {present}.")
    if empty := [dim for dim in dims if not out.sizes[dim]]:
        raise ValueError(f"The mean is over {empty}, along which the inputs have no points.")
    # The mean of a cell's bounds or area says nothing about the larger cell.
    keys = (*metadata.BOUNDS, "cell_measures", "edges")
    cells = set(metadata.named(out.variables.values(), keys=keys))
    for given in (name for name in weights if name != "none"):
        if not set(out[given].dims) <= set(present):
            fault = f"The weights {given!r} have {out[given].dims}, but the result has {present}."
            raise OptionError(fault, "weights")
        cells.add(given)
    changed = [name for name, x in out.variables.items() if set(x.dims) & set(dims)]
    averaged = {}
    for name in (name for name in changed if name in out.data_vars and name not in cells):
        if (variable := out.variables[name]).dtype.kind in "biufc":
            over = [dim for dim in variable.dims if dim in dims]
            factors = mean_weights(out, name, over, weights)
            averaged[name] = _averaged(variable, over, factors, masked.get(str(name), True))
            averaged[name].attrs = _with_method(out, variable, over)
    reduced = out.drop_vars(changed).assign(averaged).assign_coords(_fixed_positions(out, dims))
    for dim in (dim for dim in dims if _has_span(out, dim)):
        reduced = _with_span(reduced, out, dim)
    reduced.encoding = {"unlimited_dims": set(out.encoding.get("unlimited_dims", ())) - set(dims)}
    return metadata.without_absent(reduced)


def _fixed_positions(out: xr.Dataset, dims: Sequence[str]) -> dict[Hashable, xr.Variable]:
    """Give the positions that every step repeats, as WRF's do. A cell that moves gets NaN."""
    steps, found = {dim for dim in dims if is_time(dim, out.variables.get(dim))}, {}
    for name, x in out.coords.variables.items():
        over = [dim for dim in x.dims if dim in dims]
        if over and steps.issuperset(over) and horizontal_axis(attrs=x.attrs):
            first = x.isel(dict.fromkeys(over, 0))
            found[name] = first.where((x == first).all(over))
    return found


def _averaged(
    variable: xr.Variable,
    over: list[Hashable],
    factors: list[xr.Variable],
    masked: xr.Variable | bool,
) -> xr.Variable:
    weight = (~(variable.isnull() & masked)).astype("float64")
    for factor in factors:
        weight = weight * factor.fillna(0)
    weight = xr.apply_ufunc(_not_negative, weight, dask="parallelized", output_dtypes=[float])
    total = (variable.where(weight != 0, 0) * weight).sum(over, skipna=False)
    weight = weight.sum(over, skipna=False)
    dtype = variable.dtype if variable.dtype.kind in "fc" else np.dtype("float64")
    return (total / weight.where(weight != 0)).astype(dtype)


def _not_negative(weights: np.ndarray) -> np.ndarray:
    if (weights < 0).any():  # as from a fill value that no attribute declares
        raise OptionError(BAD_WEIGHTS, "weights")
    return weights


def _with_method(out: xr.Dataset, variable: xr.Variable, over: list[Hashable]) -> dict:
    """Add the mean to `cell_methods`, where CF lets it name only a coordinate, or the "area"."""
    names = [str(dim) for dim in over if _has_span(out, dim)]
    horizontal = [dim for dim in variable.dims if is_horizontal(out, dim)]
    if set(horizontal) <= set(over) and not set(horizontal) <= set(names):
        names = [*(dim for dim in names if dim not in horizontal), "area"]
    attrs = {key: x for key, x in variable.attrs.items() if key != "actual_range"}
    method = f"{attrs.get('cell_methods', '')} {': '.join(names)}: mean"
    return attrs | ({"cell_methods": method.strip()} if names else {})


def _has_span(out: xr.Dataset, dim: Hashable) -> bool:
    return dim in out.indexes and (out[dim].dtype.kind in "iufm" or holds_dates(out.variables[dim]))


def _with_span(reduced: xr.Dataset, out: xr.Dataset, dim: str) -> xr.Dataset:
    """Keep the dim as one point, with bounds that span all that was averaged."""
    labels = out.variables[dim]
    own = metadata.references(labels).get("bounds", [dim])[0]
    edges = out.variables.get(own, labels)
    edges = edges if holds_dates(edges) == holds_dates(labels) else labels
    if is_longitude(out, dim) and labels.size > 1:  # a cell's bounds may be 337.5 and 22.5
        edges = edges - 360 * ((edges - labels) / 360).round()
    span = np.array([edges.values.min(), edges.values.max()])
    span = span.astype("float64") if span.dtype.kind in "iuf" else span
    stale = {*metadata.references(labels), "actual_range"}
    attrs = {key: x for key, x in labels.attrs.items() if key not in stale}
    if "formula_terms" in labels.attrs:  # whose standard name would call for them
        attrs.pop("standard_name", None)
    clock = {k: x for k, x in labels.encoding.items() if k in ("units", "calendar", "as_stored")}
    clock |= {"dtype": "float64"} if clock else {}
    middle = span[0] + (span[1] - span[0]) / 2
    point = xr.Variable((), middle, attrs | {"bounds": f"{dim}_span"}, clock)
    ends = xr.Variable("ends", span, encoding=clock)
    return reduced.assign_coords({dim: point}).assign({f"{dim}_span": ends})
