"""How a result is encoded for storage, and writing it as a NetCDF file."""

import contextlib
import json
import math
import tempfile
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import dask.array as da
import dask.config
import numpy as np
import xarray as xr
from distributed import Client

from ftorch_dask._engine.planning import metadata
from ftorch_dask._io.location import Location
from ftorch_dask._io.results.destination import Destination
from ftorch_dask._io.results.store import Skeleton, run

_SMALL_BYTES = 1 << 24
_CHUNK_BYTES = 1 << 22


def require_plain_names(out: xr.Dataset) -> None:
    for name in map(str, out.variables):
        if "/" in name or "\\" in name or name.startswith((".", "__")) or name == "zarr.json":
            raise ValueError(f"A file cannot hold a variable named {name!r}. Use --rename.")


def encoded(out: xr.Dataset, results: Collection[Hashable]) -> xr.Dataset:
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


def write_netcdf(
    out: xr.Dataset, destination: Destination, client: Client | None, compress: bool
) -> None:
    out = out.copy()
    labelled: list[Any] = [out, *out.variables.values()]
    for each in labelled:
        each.attrs = {key: _attribute(value) for key, value in each.attrs.items()}
    unlimited = set(out.encoding.get("unlimited_dims", ())) & set(out.dims)
    for name, variable in out.variables.items():
        if variable.ndim and variable.size and name not in out.indexes:
            _choose_storage(variable, unlimited, compress)
    destination.discard_partial()
    try:
        # xarray's lock between workers fails now and then, so they write to a Zarr store first.
        out = out if client is None else _staged(out, destination.staging, client)
        with _local_file(destination) as file, dask.config.set(scheduler="threads"):
            writes = out.to_netcdf(file, engine="netcdf4", compute=False, unlimited_dims=unlimited)
            run(writes.dask, [writes.key], None)
    finally:
        destination.discard_partial()


@contextlib.contextmanager
def _local_file(destination: Destination) -> Iterator[str]:
    """Give a path to write, and then put that file in its place."""
    if destination.path.is_local:
        yield destination.partial.path
        destination.rename_partial()
        return
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/result.nc"
        destination.confirm()
        destination.path.fs.put_file(f"{folder}/result.nc", destination.path.path)


def _choose_storage(variable: xr.Variable, unlimited: set[Any], compress: bool) -> None:
    """Choose chunks that each task writes whole. The library's own would be read back."""
    if variable.dtype.kind not in "biuf":
        return
    variable.encoding |= {"zlib": True, "complevel": 1, "shuffle": True} if compress else {}
    if variable.chunks:
        sizes = list(variable.data.chunksize)
        for axis in range(len(sizes) - 1):
            if math.prod(sizes) * variable.dtype.itemsize > _CHUNK_BYTES:
                sizes[axis] = 1
        variable.encoding["chunksizes"] = tuple(sizes)
    elif unlimited & set(variable.dims):
        variable.encoding["chunksizes"] = variable.shape


def _staged(out: xr.Dataset, folder: Location, client: Client) -> xr.Dataset:
    """Compute `out` into a store, and give it as read lazily from there."""
    lazy = {name: (x.dims, x.data) for name, x in out.variables.items() if x.chunks is not None}
    skeleton, out = Skeleton(xr.Dataset(lazy), {"zarr_format": 2}), out.copy()
    skeleton.fill(folder, skeleton.blocks(), client)
    for name, x in skeleton.arrays.items():
        # With the result's own dtype: Zarr's spells out its byte order, and netCDF4 warns of that.
        stored = da.from_array(skeleton.target(folder, name), x.chunks, name=False)
        out.variables[name].data = stored.map_blocks(np.asarray, meta=da.utils.meta_from_array(x))
    return out


def _attribute(value: Any) -> Any:
    """Zarr's attributes may be any JSON, and NetCDF's may not."""
    return json.dumps(value, default=str) if isinstance(value, dict | bool | None) else value
