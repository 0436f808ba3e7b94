"""A result as it is to be stored: its encoding, and regular chunks."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._engine.planning import metadata

_SMALL_BYTES = 1 << 24


def require_plain_names(out: xr.Dataset) -> None:
    for name in map(str, out.variables):
        if "/" in name or "\\" in name or name.startswith((".", "__")) or name == "zarr.json":
            raise ValueError(f"A file cannot hold a variable named {name!r}. Use --rename.")


def stored(out: xr.Dataset, results: Collection[Hashable]) -> xr.Dataset:
    """Free each variable of its input's storage, and read small ones that are not `results`."""
    out = out.copy()
    named = {
        n for x in out.variables.values() for ns in metadata.references(x).values() for n in ns
    }
    lengths = {d: max(1, *c) for name in results for d, c in out.variables[name].chunksizes.items()}
    small = {
        name: variable
        for name, variable in out.variables.items()
        if name not in results
        and name not in out.indexes
        and (variable.nbytes < _SMALL_BYTES or variable.dtype.kind not in "iuf")
    }
    read = xr.Dataset(small).compute(scheduler="threads").variables
    for name, variable in out.variables.items():
        if name in small:
            variable.data = read[name].data
        elif name not in out.indexes:
            variable.data = variable.chunk({d: lengths.get(d, -1) for d in variable.dims}).data
        if name not in results:
            placing = name in out.coords or name in named
            variable.encoding = _encoding(variable, placing, name in out.data_vars and placing)
    return out


def _encoding(variable: xr.Variable, placing: bool, plain: bool) -> dict[str, Any]:
    """CF lets no coordinate or bound have a fill value, nor a bound have coordinates."""
    # Decoded times, of a core dim, get a dtype wide enough for the later files too.
    kept = {
        key: variable.encoding[key] for key in ("units", "calendar") if key in variable.encoding
    }
    if "units" in kept:
        kept["dtype"] = "int64" if variable.encoding.get("dtype") == "int64" else "float64"
    gaps = variable.dtype.kind == "f" and (variable.chunks or np.isnan(variable.values).any())
    if placing and not gaps and (kept or variable.dtype.kind == "f"):
        kept["_FillValue"] = None
    return kept | ({"coordinates": None} if plain else {})
