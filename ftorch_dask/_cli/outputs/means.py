"""``--mean``: a result averaged over some dims, and described as CF asks."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from ftorch_dask._plan import metadata
from ftorch_dask._runtime.warning import warn


def mean(out: xr.Dataset, dims: Sequence[str], results: Sequence[Hashable]) -> xr.Dataset:
    """Each point counts the same, NaN is skipped, and sums are in float64."""
    present = list(dict.fromkeys(dim for name in results for dim in out[name].dims))
    if unknown := [dim for dim in dims if dim not in present]:
        raise ValueError(f"--mean has {unknown}, but the result's dims are {present}.")
    variables = out.variables.values()
    latitudes = (x for x in variables if metadata.horizontal_axis(x) == "latitude" and x.size > 1)
    if across := [dim for x in latitudes for dim in x.dims if dim in dims] or [
        dim for dim in dims if dim in ("lat", "latitude")
    ]:
        warn(f"The mean over {across[0]!r} is not weighted by area.")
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
