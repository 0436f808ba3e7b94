"""Writing a lazy result as Zarr or NetCDF."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask.config
import xarray as xr

from ftorch_dask._cli import store
from ftorch_dask._cli.destination import Destination
from ftorch_dask._cli.running import Run, on_threads
from ftorch_dask._spec import spec_json
from ftorch_dask.parameterization import Parameterization


def provenance(
    param: Parameterization, paths: Sequence[Path], out: xr.Dataset, options: dict[str, Any]
) -> dict[str, str]:
    """Digests of all that a resumed run must share with the first."""
    files = (
        file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
    )
    parts = {
        "model": [param.model.sha256, spec_json.encode(param._spec)],
        "inputs": [[str(f), f.stat().st_size, f.stat().st_mtime_ns] for f in files if f.is_file()],
        "options": [options, [each.chunks for each in out.data_vars.values()]],
    }
    return {
        name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:16]
        for name, part in parts.items()
    }


def write(
    out: xr.Dataset, destination: Destination, record: dict[str, str], run: Run
) -> tuple[int, int]:
    """Returns how many chunks were computed, and how many there are."""
    out = _clean(out)
    if destination.is_zarr:
        return store.write(out, destination, record, run)
    return _write_netcdf(out, destination, run)


def _write_netcdf(out: xr.Dataset, destination: Destination, run: Run) -> tuple[int, int]:
    labelled: list[Any] = [out, *out.variables.values()]
    for each in labelled:
        each.attrs = {key: _netcdf_attribute(value) for key, value in each.attrs.items()}
    destination.discard_partial()
    try:
        # Only this process opens the file: xarray's lock between workers fails now and then.
        out = out if run is on_threads else store.staged(out, destination.staging, run)
        with dask.config.set(scheduler="threads"):
            writes = out.to_netcdf(destination.partial, engine="netcdf4", compute=False)
            on_threads(writes.dask, [writes.key])
    except BaseException:
        destination.discard_partial()
        raise
    destination.finish()
    count = next(iter(out.data_vars.values())).data.npartitions
    return count, count


def _netcdf_attribute(value: Any) -> Any:
    """Zarr's attributes may be any JSON, and NetCDF's may not."""
    return json.dumps(value, default=str) if isinstance(value, dict | bool | None) else value


def _clean(out: xr.Dataset) -> xr.Dataset:
    """Coordinates in memory and free of their input's storage, and data in regular chunks."""
    out = out.assign_coords(out.coords.to_dataset().compute().coords).copy()
    out.attrs.pop(store.RECORD, None)
    for coord in out.coords.values():
        coord.encoding = _encoding(coord)
        coord.attrs.pop("bounds", None)  # the variable that it names is not carried over
    lazy = {name: out[name].variable.chunk() for name in out.data_vars}
    return out.assign(
        {
            name: v.chunk({d: max(1, *c) for d, c in v.chunksizes.items()})
            for name, v in lazy.items()
        }
    )


def _encoding(coord: xr.DataArray) -> dict[str, Any]:
    """A time keeps its units and calendar, in a dtype wide enough for the later files too."""
    kept = {key: coord.encoding[key] for key in ("units", "calendar") if key in coord.encoding}
    if "units" in kept:
        kept["dtype"] = "int64" if coord.encoding.get("dtype") == "int64" else "float64"
    return kept | ({"_FillValue": None} if kept or coord.dtype.kind == "f" else {})
