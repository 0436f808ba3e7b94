"""Writing a lazy result as Zarr or NetCDF, and resuming a Zarr store."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep

from ftorch_dask._base import spec_json
from ftorch_dask._cli.destination import Destination
from ftorch_dask._cli.running import Run
from ftorch_dask._front.parameterization import Parameterization

_RECORD = "ftorch_run"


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
        return _write_zarr(out, destination, record, run)
    destination.discard_partial()
    try:
        writes = out.to_netcdf(destination.partial, engine="netcdf4", compute=False)
        run(writes.dask, [writes.key])
    except BaseException:
        destination.discard_partial()
        raise
    destination.finish()
    count = next(iter(out.data_vars.values())).data.npartitions
    return count, count


def _clean(out: xr.Dataset) -> xr.Dataset:
    """Coordinates in memory and free of their input's storage, and data in regular chunks."""
    out = out.assign_coords(out.coords.to_dataset().compute().coords).copy()
    out.attrs.pop(_RECORD, None)
    for coord in out.coords.values():
        kept = {key: coord.encoding[key] for key in ("units", "calendar") if key in coord.encoding}
        coord.encoding = kept | ({"_FillValue": None} if coord.dtype.kind == "f" else {})
        coord.encoding |= {"dtype": "float64", "_FillValue": None} if "units" in kept else {}
        coord.attrs.pop("bounds", None)  # the variable that it names is not carried over
    lazy = {name: out[name].variable.chunk() for name in out.data_vars}
    return out.assign(
        {
            name: v.chunk({d: max(1, *c) for d, c in v.chunksizes.items()})
            for name, v in lazy.items()
        }
    )


def _write_zarr(
    out: xr.Dataset, destination: Destination, record: dict[str, str], run: Run
) -> tuple[int, int]:
    import zarr

    store = (destination.resume and _resumable(destination, record)) or _start(
        out, destination, record
    )
    arrays = {str(name): out[name].data for name in out.data_vars}
    missing = {name: _missing(store / name, array) for name, array in arrays.items()}
    if store == destination.path and any(missing.values()):
        store = store.rename(destination.partial)
    if store == destination.partial:
        try:
            with zarr.config.set({"array.write_empty_chunks": True}):
                targets = {name: zarr.open_array(store / name, mode="r+") for name in arrays}
            _fill(arrays, targets, missing, run)
        except OSError as error:
            error.add_note(f"What was written is kept in {store.name}: pass --resume to go on.")
            raise
        for leftover in list(store.rglob("*.partial")):  # of writes that a kill cut short
            leftover.unlink()
        destination.finish()
    total = next(iter(arrays.values())).npartitions
    return max(map(len, missing.values())), total


def _start(out: xr.Dataset, destination: Destination, record: dict[str, str]) -> Path:
    import zarr

    destination.discard_partial()
    out.to_zarr(destination.partial, compute=False, consolidated=False, zarr_format=2)
    # Last, so that a store with a record has all of its coordinates and metadata.
    zarr.open_group(destination.partial, mode="r+").attrs[_RECORD] = json.dumps(record)
    zarr.consolidate_metadata(destination.partial)
    return destination.partial


def _resumable(destination: Destination, record: dict[str, str]) -> Path | None:
    """The store to go on with, if there is one."""
    for store in (destination.partial, destination.path):
        found = None
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, KeyError):
            found = json.loads(
                json.loads((store / ".zmetadata").read_text())["metadata"][".zattrs"][_RECORD]
            )
        if found is None and store == destination.path and store.exists():
            raise FileExistsError(
                f"{store} was not written by this command. Pass --overwrite to replace it."
            )
        if found is not None:
            if changed := [name for name in record if found.get(name) != record[name]]:
                raise ValueError(
                    f"Cannot resume: the {' and '.join(changed)} changed since {store.name} was "
                    "started. Run it as it was, or pass --overwrite to start again."
                )
            return store
    return None


def _missing(folder: Path, array: da.Array) -> list[tuple[int, ...]]:
    """Zarr writes a chunk's file under another name and renames it, so one that exists is whole."""
    present = {file.name for file in folder.iterdir()}
    blocks = np.ndindex(array.numblocks) if math.prod(array.shape) else ()
    return [block for block in blocks if (".".join(map(str, block)) or "0") not in present]


def _fill(
    arrays: dict[str, da.Array],
    targets: dict[str, Any],
    missing: dict[str, list[tuple[int, ...]]],
    run: Run,
) -> None:
    graphs, keys = [], []
    for name, array in arrays.items():
        axes = tuple(range(array.ndim))
        label = f"write-{dask.base.tokenize(array.name, str(targets[name].store_path))}"
        pairs = (array, axes, ArraySliceDep(array.chunks), axes, targets[name], None)
        writes = da.blockwise(
            _put, axes, *pairs, name=label, meta=da.utils.meta_from_array(array), align_arrays=False
        )
        graphs.append(writes.dask)
        keys += [(label, *block) for block in missing[name]]
    if keys:
        run(da.optimize(HighLevelGraph.merge(*graphs), keys), keys)


def _put(block: np.ndarray, cells: Sequence[slice], target: Any) -> None:
    target[tuple(cells)] = block
