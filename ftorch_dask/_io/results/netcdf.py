"""Writing a result as one NetCDF file."""

import contextlib
import math
import tempfile
from typing import Any

import dask.config
import xarray as xr

from ftorch_dask._io.results import tasks
from ftorch_dask._io.results.destination import Destination
from ftorch_dask._io.results.store import Skeleton

_CHUNK_BYTES, _RUN_BYTES = 1 << 22, 1 << 16


def write(out: xr.Dataset, to: Destination, compress: bool, verify: Any) -> None:
    """Write the file beside its place, call `verify`, and then put it there."""
    out = out.copy()
    unlimited = set(out.encoding.get("unlimited_dims", ())) & set(out.dims)
    for name, variable in out.variables.items():
        if variable.ndim and variable.size and name not in out.indexes:
            _choose_storage(variable, unlimited, compress)
    with contextlib.ExitStack() as stack:
        stack.callback(to.discard)
        to.begin()
        if not tasks.runs_here():
            # xarray's lock between workers fails now and then, so they write a Zarr store first.
            lazy = {
                name: (x.dims, x.data) for name, x in out.variables.items() if x.chunks is not None
            }
            skeleton = Skeleton(xr.Dataset(lazy), 2)
            skeleton.fill(to, skeleton.every)
            out = skeleton.stored(out, to.folder)
            stack.enter_context(dask.config.set(scheduler="threads"))
        here = (
            to.own.path if to.path.is_local else stack.enter_context(tempfile.TemporaryDirectory())
        )
        file = f"{here}/result.nc"
        writes = out.to_netcdf(file, engine="netcdf4", compute=False, unlimited_dims=unlimited)
        tasks.run(writes.dask, [writes.key])
        verify()
        to.publish_file(file)


def _choose_storage(variable: xr.Variable, unlimited: set[Any], compress: bool) -> None:
    """Choose chunks that each task writes whole. The library's own would be read back.

    No chunks at all is quicker still, where the file allows it and each task writes long runs.
    """
    if variable.dtype.kind not in "biuf":
        return
    variable.encoding |= {"zlib": True, "complevel": 1, "shuffle": True} if compress else {}
    if variable.chunks:
        sizes = list(variable.data.chunksize)
        cut = max((axis for axis, n in enumerate(variable.data.numblocks) if n > 1), default=0)
        long = math.prod(sizes[cut:]) * variable.dtype.itemsize >= _RUN_BYTES
        if long and not compress and not unlimited & set(variable.dims):
            return
        for axis in range(len(sizes) - 1):
            if math.prod(sizes) * variable.dtype.itemsize > _CHUNK_BYTES:
                sizes[axis] = 1
        variable.encoding["chunksizes"] = tuple(sizes)
    elif unlimited & set(variable.dims):
        variable.encoding["chunksizes"] = variable.shape
