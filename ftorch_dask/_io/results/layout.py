"""A result as it is to be stored: its encoding, and regular chunks."""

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
    """Replace the inputs' chunks and encoding, and load small variables other than `results`."""
    out = out.copy()
    references = (metadata.references(x) for x in out.variables.values())
    named = {name for each in references for names in each.values() for name in names}
    lengths = {d: max(1, *c) for name in results for d, c in out.variables[name].chunksizes.items()}
    rest = ((n, x) for n, x in out.variables.items() if n not in results and n not in out.indexes)
    small = {n: x for n, x in rest if x.nbytes < _SMALL_BYTES or x.dtype.kind not in "iuf"}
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
    """Choose an encoding. CF forbids a fill value on coordinates, and coordinates on bounds."""
    # Decoded times, of a core dim, get a dtype wide enough for the later files too.
    kept = {key: x for key, x in variable.encoding.items() if key in ("units", "calendar")}
    if "units" in kept:
        kept["dtype"] = "int64" if variable.encoding.get("dtype") == "int64" else "float64"
    gaps = variable.dtype.kind == "f" and (variable.chunks or np.isnan(variable.values).any())
    if placing and not gaps and (kept or variable.dtype.kind == "f"):
        kept["_FillValue"] = None
    return kept | ({"coordinates": None} if plain else {})
