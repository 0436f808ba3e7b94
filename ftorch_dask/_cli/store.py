"""Writing a Zarr store chunk by chunk, so that a run that was cut short can go on."""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep

from ftorch_dask._cli.destination import Destination
from ftorch_dask._cli.running import Run

RECORD = "ftorch_run"
Blocks = dict[str, list[tuple[int, ...]]]


def write(
    out: xr.Dataset, destination: Destination, record: dict[str, str], run: Run
) -> tuple[int, int]:
    """Returns how many chunks were computed, and how many there are."""
    store = _resumable(destination, record) if destination.resume else None
    store = store or _start(out, destination, record)
    arrays = {str(name): out[name].data for name in out.data_vars}
    missing = _missing(store, arrays)
    if store == destination.path and missing:
        store = store.rename(destination.partial)
    if store == destination.partial:
        _complete(store, arrays, missing, run)
        destination.finish()
    total = next(iter(arrays.values())).npartitions
    return _chunk_count(out, missing), total


def staged(out: xr.Dataset, folder: Path, run: Run) -> xr.Dataset:
    """`out`, computed into a store and read lazily from there."""
    import zarr

    arrays = {str(name): out[name].data for name in out.data_vars}
    for name, x in arrays.items():
        zarr.create_array(
            folder / name, shape=x.shape, chunks=x.chunksize, dtype=x.dtype, zarr_format=2
        )
    _fill(folder, arrays, _missing(folder, arrays), run)
    # With the result's own dtype: Zarr's spells out its byte order, and netCDF4 warns of that.
    stored = {
        name: da.from_zarr(str(folder / name)).map_blocks(
            np.asarray, meta=da.utils.meta_from_array(x)
        )
        for name, x in arrays.items()
    }
    return out.copy(data=stored)


def _chunk_count(out: xr.Dataset, missing: Blocks) -> int:
    """How many chunks of the data these blocks come from. Core dims have only block 0."""
    places = set()
    for name, blocks in missing.items():
        dims = out[name].dims
        for block in blocks:
            places.add(frozenset((dim, i) for dim, i in zip(dims, block, strict=True) if i))
    return len(places)


def _start(out: xr.Dataset, destination: Destination, record: dict[str, str]) -> Path:
    import zarr

    destination.discard_partial()
    out.to_zarr(destination.partial, compute=False, consolidated=False, zarr_format=2)
    # Last, so that a store with a record has all of its coordinates and metadata.
    text = json.dumps(record | {"overwrite": destination.overwrite})
    zarr.open_group(destination.partial, mode="r+").attrs[RECORD] = text
    zarr.consolidate_metadata(destination.partial)
    return destination.partial


def _record(store: Path) -> dict[str, Any] | None:
    try:
        metadata = json.loads((store / ".zmetadata").read_text())["metadata"]
        return json.loads(metadata[".zattrs"][RECORD])
    except (FileNotFoundError, NotADirectoryError, KeyError):
        return None


def _resumable(destination: Destination, record: dict[str, str]) -> Path | None:
    """The store to go on with, if there is one."""
    path, partial = destination.path, destination.partial
    store = partial if _record(partial) else path
    found = _record(store)
    # Finishing replaces the output, which only a run that began with --overwrite may do.
    if path.exists() and not (found and (store == path or found.get("overwrite"))):
        raise FileExistsError(
            f"{path} was not written by this run. Move it away, or pass --overwrite to replace it."
        )
    if found is None:
        return None
    if changed := [name for name in record if found.get(name) != record[name]]:
        raise ValueError(
            f"Cannot resume: the {' and '.join(changed)} changed since {store.name} was "
            "started. Run it as it was, or pass --overwrite to start again."
        )
    return store


def _missing(store: Path, arrays: dict[str, da.Array]) -> Blocks:
    """Zarr writes a chunk's file under another name and renames it, so one that exists is whole."""
    missing = {}
    for name, array in arrays.items():
        # A crash of the machine can leave a file with a name and no content.
        present = {file.name for file in (store / name).iterdir() if file.stat().st_size}
        blocks = np.ndindex(array.numblocks) if math.prod(array.shape) else ()
        missing[name] = [b for b in blocks if (".".join(map(str, b)) or "0") not in present]
    return {name: blocks for name, blocks in missing.items() if blocks}


def _complete(store: Path, arrays: dict[str, da.Array], missing: Blocks, run: Run) -> None:
    try:
        _fill(store, arrays, missing, run)
    except OSError as error:
        error.add_note(f"What was written is kept in {store.name}: pass --resume to go on.")
        raise
    for leftover in list(store.rglob("*.partial")):  # of writes that a kill cut short
        leftover.unlink()


def _fill(store: Path, arrays: dict[str, da.Array], missing: Blocks, run: Run) -> None:
    if missing:
        run(*_writes(store, arrays, missing))
    # Zarr makes any folder that it lacks, and reads an absent chunk as NaN.
    if absent := _missing(store, arrays):
        raise RuntimeError(
            f"Chunks of {list(absent)} were computed but are not in {store}. Every worker must "
            "see that folder at that path."
        )


def _writes(store: Path, arrays: dict[str, da.Array], missing: Blocks) -> tuple[Any, list[Any]]:
    """A graph, and the keys in it that write the missing chunks."""
    layers = {name: _writer(arrays[name], store / name) for name in missing}
    keys = [(layers[name].name, *block) for name, blocks in missing.items() for block in blocks]
    return da.optimize(HighLevelGraph.merge(*(each.dask for each in layers.values())), keys), keys


def _writer(array: da.Array, folder: Path) -> da.Array:
    import zarr

    with zarr.config.set({"array.write_empty_chunks": True}):
        target = zarr.open_array(folder, mode="r+")
    axes = tuple(range(array.ndim))
    pairs = (array, axes, ArraySliceDep(array.chunks), axes, target, None)
    # A name of its own each time: a cluster may still hold the keys of a run that was killed.
    name, meta = f"write-{uuid.uuid4().hex}", da.utils.meta_from_array(array)
    return da.blockwise(_put, axes, *pairs, name=name, meta=meta, align_arrays=False)


def _put(block: np.ndarray, cells: Sequence[slice], target: Any) -> None:
    target[tuple(cells)] = block
