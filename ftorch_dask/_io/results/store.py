"""A Zarr store, written or added to so that a run that was cut short can go on.

Its metadata goes in last, so no reader can open it before it is whole, even where nothing can be
renamed. Until then the file `UNFINISHED` holds the run's record.

Chunks past a store's end are invisible, so readers see the old steps until the metadata changes.
"""

import contextlib
import json
import sys
import uuid
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import dask.array as da
import dask.threaded
import numcodecs
import numpy as np
import xarray as xr
import zarr
from dask.diagnostics import ProgressBar
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep
from distributed import Client, progress
from zarr.codecs import BloscCodec
from zarr.storage import MemoryStore, StorePath

from ftorch_dask._engine.planning import metadata
from ftorch_dask._engine.worker import local_threads
from ftorch_dask._io.archives import times
from ftorch_dask._io.archives.opening import UNFINISHED
from ftorch_dask._io.archives.times import TIMEDELTAS
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import destination
from ftorch_dask._io.results.destination import (
    ROOT_DOCUMENTS,
    Destination,
    Record,
    changed_parts,
    stored_record,
)
from ftorch_dask._spec.errors import warn

Blocks = dict[str, list[tuple[int, ...]]]
_DOCUMENTS = (".zarray", ".zattrs", ".zgroup", ".zmetadata", "zarr.json")
# Blosc's header has the chunk's length, which shows a chunk that was cut short.
_BLOSC = {
    2: numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE),
    3: BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"),
}


class Skeleton:
    """A dataset as xarray lays it out in Zarr: metadata `documents`, and the chunks of the rest.

    Variables in memory are `small`, and ready. Lazy `arrays` are written by `fill`.
    """

    def __init__(self, out: xr.Dataset, record: Record) -> None:
        out, version = out.copy(), record["zarr_format"]
        out.attrs[destination.RECORD_ATTRIBUTE] = json.dumps(record)
        self.arrays = {str(n): x.data for n, x in out.variables.items() if x.chunks is not None}
        self.dims = {name: out.variables[name].dims for name in self.arrays}
        for name in self.arrays:
            out.variables[name].encoding.setdefault("compressors", (_BLOSC[version],))
        files: dict[str, Any] = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            out.to_zarr(MemoryStore(files), compute=False, consolidated=True, zarr_format=version)
        content = {key: buffer.to_bytes() for key, buffer in files.items()}
        self.documents = {key: x.decode() for key, x in content.items() if key.endswith(_DOCUMENTS)}
        self.small = {key: x for key, x in content.items() if key not in self.documents}
        self._document = ".zarray" if version == 2 else "zarr.json"

    def target(self, folder: Location, name: str) -> Any:
        metadata = json.loads(self.documents[f"{name}/{self._document}"])
        place = StorePath(folder.store(), name)
        return zarr.Array(zarr.AsyncArray(metadata, place, {"write_empty_chunks": True}))

    def blocks(self) -> Blocks:
        return {name: list(np.ndindex(x.numblocks)) for name, x in self.arrays.items() if x.size}

    def missing(self, folder: Location, among: Blocks, *, read: bool) -> Blocks:
        """Find the blocks that are absent. With `read`, find those that are cut short too."""
        missing = {}
        for name, blocks in among.items():
            files, encode = (folder / name).files(), self.target(folder, name).metadata
            keys = {block: encode.encode_chunk_key(block) for block in blocks}
            sizes = {x: files[x]["size"] for x in keys.values() if x in files and files[x]["size"]}
            if read and sizes:
                paths = [(folder / name / key).path for key in sizes]
                headers = folder.fs.cat_ranges(paths, 12, 16, on_error="raise")
                stated = (int.from_bytes(header, "little") for header in headers)
                sizes = {x: n for (x, n), m in zip(sizes.items(), stated, strict=True) if n == m}
            missing[name] = [block for block, key in keys.items() if key not in sizes]
        return {name: blocks for name, blocks in missing.items() if blocks}

    def remove(self, folder: Location, blocks: Blocks) -> None:
        for name, each in blocks.items():
            keys = map(self.target(folder, name).metadata.encode_chunk_key, each)
            for key in (folder / name).files().keys() & keys:
                (folder / name / key).remove()

    def places(self, blocks: Blocks) -> set[frozenset[tuple[Hashable, int]]]:
        """Tell which chunks of the data these blocks come from. Core dims have only block 0."""
        return {self._place(name, block) for name, each in blocks.items() for block in each}

    def with_siblings(self, blocks: Blocks) -> Blocks:
        """Add the other variables' blocks from the same chunks of the data."""
        places = self.places(blocks)
        every = self.blocks().items()
        found = {name: [b for b in each if self._place(name, b) in places] for name, each in every}
        return {name: each for name, each in found.items() if each}

    def _place(self, name: str, block: tuple[int, ...]) -> frozenset[tuple[Hashable, int]]:
        return frozenset((dim, i) for dim, i in zip(self.dims[name], block, strict=True) if i)

    def fill(self, folder: Location, blocks: Blocks, client: Client | None) -> None:
        """Compute and write these blocks."""
        graphs, keys = [], []
        for name, each in blocks.items():
            array, axes = self.arrays[name], tuple(range(self.arrays[name].ndim))
            cells, target = ArraySliceDep(array.chunks), self.target(folder, name)
            # A new name each time, since a cluster may still hold the keys of a killed run.
            key, meta = f"write-{uuid.uuid4().hex}", da.utils.meta_from_array(array)
            pairs = (array, axes, cells, axes, target, None)
            writes = da.blockwise(_put, axes, *pairs, name=key, meta=meta, align_arrays=False)
            graphs.append(writes.dask)
            keys += [(key, *block) for block in each]
        if keys:
            run(da.optimize(HighLevelGraph.merge(*graphs), keys), keys, client)
        # Zarr makes any folder that it lacks, and reads an absent chunk as NaN.
        if absent := self.missing(folder, blocks, read=False):
            raise RuntimeError(
                f"Chunks of {list(absent)} were computed but are not in {folder}. Every worker "
                "must see that folder at that path."
            )


def run(graph: Any, keys: list[Any], client: Client | None) -> None:
    """Compute these keys on a cluster, or on threads here. A terminal gets a progress bar."""
    if client is None:
        bar = ProgressBar(out=sys.stderr) if sys.stderr.isatty() else contextlib.nullcontext()
        # A pool of our own, so that no task is still writing once an error has been reported.
        with ThreadPoolExecutor(local_threads()) as pool, bar:
            dask.threaded.get(graph, keys, pool=pool)
        return
    futures = client.get(graph, keys, sync=False)
    if sys.stderr.isatty():
        with contextlib.redirect_stdout(sys.stderr):
            progress(futures, notebook=False)
        print(file=sys.stderr)
    client.gather(futures)


@dataclass(frozen=True)
class Earlier:
    """A store that a run left."""

    folder: Location
    record: Record
    finished: bool


def read(folder: Location) -> xr.Dataset:
    """Open a finished store lazily, with its times as numbers."""
    store = folder.store(read_only=True)
    return xr.open_zarr(store, consolidated=True, decode_times=False, decode_timedelta=TIMEDELTAS)


def marker(folder: Location) -> dict[str, Any] | None:
    text = (folder / UNFINISHED).read() if folder.is_dir() else None
    return json.loads(text) if text else None


def has_metadata(folder: Location) -> bool:
    return folder.is_dir() and any((folder / name).exists() for name in (".zmetadata", "zarr.json"))


def _earlier(folder: Location) -> Earlier | None:
    if found := marker(folder):
        return Earlier(folder, found["record"], False)
    try:
        record = has_metadata(folder) and destination.stored_record(read(folder))
    except (ValueError, KeyError):  # some other store, or one whose start was cut short
        return None
    return Earlier(folder, record, folder.suffix != ".partial") if record else None


def resumable(destination: Destination, record: Record) -> Earlier | None:
    """Find the store to go on with, if there is one."""
    path = destination.path
    found = _earlier(destination.partial) or _earlier(path)
    # Finishing replaces the output, which only a run that began with --overwrite may do.
    if path.exists() and not (found and (found.folder == path or found.record.get("overwrite"))):
        raise FileExistsError(
            f"{path} was not written by this run. Move it away, or pass --overwrite to replace it."
        )
    if found and (changed := changed_parts(found.record, record)):
        raise ValueError(
            f"Cannot resume: the {changed} changed since {found.folder.name} was started. Run it "
            "as it was, or pass --overwrite to start again."
        )
    return found


def write(
    out: xr.Dataset,
    destination: Destination,
    record: Record,
    found: Earlier | None,
    client: Client | None,
    resuming: Callable[[Skeleton, Location, Blocks], tuple[xr.Dataset | None, Blocks]],
) -> tuple[int, int]:
    """Write a new store, or what `found` lacks. Returns the chunks computed, and their total.

    `resuming` says which blocks a resumed run must write, and may give another result for them.
    """
    path, partial = destination.path, destination.partial
    record = record | {"overwrite": found.record["overwrite"] if found else destination.overwrite}
    skeleton = Skeleton(out, record)
    missing = every = skeleton.blocks()
    if found:
        folder, missing = found.folder, skeleton.missing(found.folder, every, read=True)
    else:
        destination.discard_partial()
        folder = partial if path.is_local or path.exists() else path
    if missing or not (found and found.finished):
        if folder == path and path.is_local:
            path.fs.mv(path.path, partial.path)
            folder = partial
        _withdraw(folder, record)
        if found and missing:
            resumed, missing = resuming(skeleton, folder, missing)
            skeleton = skeleton if resumed is None else Skeleton(resumed, record)
        fill(skeleton, folder, missing, client)
        destination.confirm()
        if folder == partial and not path.is_local:
            _copy_over(partial, path, record)
            folder = path
        publish(folder, skeleton.documents)
        if folder == partial:
            destination.rename_partial()
    destination.discard_partial()
    return len(skeleton.places(missing)), len(skeleton.places(every))


def mark(folder: Location, **content: Any) -> None:
    _upload(folder, {UNFINISHED: json.dumps(content).encode()})


def fill(skeleton: Skeleton, folder: Location, blocks: Blocks, client: Client | None) -> None:
    try:
        _upload(folder, skeleton.small)
        skeleton.fill(folder, blocks, client)
    except OSError as error:
        error.add_note(f"What was written is kept in {folder.name}: pass --resume to go on.")
        raise
    for name in folder.files() if folder.is_local else ():
        if name.endswith(".partial"):  # of a write that a kill cut short
            (folder / name).remove()


def publish(folder: Location, documents: dict[str, str]) -> None:
    """Write the metadata, ending with what readers open first."""
    inner = {key: text.encode() for key, text in documents.items() if key not in ROOT_DOCUMENTS}
    _upload(folder, inner)
    for key in (key for key in ROOT_DOCUMENTS[::-1] if key in documents):
        (folder / key).replace(documents[key].encode())
    (folder / UNFINISHED).remove()


def _withdraw(folder: Location, record: Record) -> None:
    """Mark a store as unfinished, and make it unreadable."""
    mark(folder, record=record)
    for name in ROOT_DOCUMENTS:
        (folder / name).remove()


def _upload(folder: Location, files: dict[str, bytes]) -> None:
    for name in files if folder.is_local else ():
        folder.fs.makedirs((folder / name).parent.path, exist_ok=True)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda name: (folder / name).replace(files[name]), files))


def _copy_over(partial: Location, path: Location, record: Record) -> None:
    """Replace a store by copying on the server. After a kill, `partial` is still whole."""
    _withdraw(path, record)
    old, new = ([name for name in x.files() if name != UNFINISHED] for x in (path, partial))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda name: path.fs.rm_file((path / name).path), old))
        list(pool.map(lambda name: path.fs.cp_file((partial / name).path, (path / name).path), new))


def _put(block: np.ndarray, cells: Sequence[slice], target: Any) -> None:
    target[tuple(cells)] = block


def appendable(out: xr.Dataset) -> xr.Dataset:
    """Store times so that later steps fit: in a long chunk, and as doubles if they count days."""
    for dim in out.indexes:
        labels = out.variables[dim]
        coarse = str(labels.attrs.get("units")).startswith(("day", "hour", "minute"))
        inexact = labels.dtype == "float32" or (labels.dtype.kind != "f" and coarse)
        if times.is_dated(labels) and inexact:
            out = times.with_units(out, dim, labels.attrs["units"])
            out.variables[dim].encoding["_FillValue"] = None
        if times.is_time(dim, labels) and labels.dtype.kind in "iuf":
            out.variables[dim].encoding["chunks"] = (max(labels.size, 4096),)
    return out


def is_there(destination: Destination) -> bool:
    """Whether there is a finished store to add to. An append that was all but done is completed."""
    path = destination.path
    if documents := (marker(path) or {}).get("documents"):
        publish(path, documents)
    found = marker(path)
    return path.exists() and (not found or "append" in found)


def append(
    out: xr.Dataset,
    results: Collection[Hashable],
    dim: str,
    destination: Destination,
    record: Record,
    client: Client | None,
    random: bool,
) -> tuple[int, int]:
    """Add the steps that the store lacks. Give the count of chunks computed, and the total."""
    path = destination.path
    old = read(path) if has_metadata(path) else None
    if old is None or not (found := stored_record(old)):
        raise FileExistsError(f"{path} was not written by this command, so it cannot add to it.")
    if changed := changed_parts(found, record, ("model", "method")):
        raise ValueError(f"Cannot append: the {changed} changed since {path.name} was written.")
    new = _later_steps(out, old, dim, path.name)
    zarr_format = 3 if (path / "zarr.json").exists() else 2
    record = record | {"overwrite": False, "zarr_format": zarr_format}
    skeleton = Skeleton(_extended(old, new, results, dim), record)
    total = len(skeleton.places(every := skeleton.blocks()))
    if not new.sizes[dim]:
        return 0, total
    past, shared = {}, {}
    for name in (name for name in every if dim in old.variables[name].dims):
        axis = old.variables[name].get_axis_num(dim)
        first, filled = divmod(old.sizes[dim], skeleton.arrays[name].chunksize[axis])
        # The last chunk may hold old steps too. It is always written again, with them.
        shared[name] = [b for b in every[name] if b[axis] == first and filled]
        past[name] = [b for b in every[name] if b[axis] >= first + bool(filled)]
    if destination.resume and (marker(path) or {}).get("record") == record:
        past = skeleton.missing(path, past, read=True)
        past = skeleton.with_siblings(past) if random else past
    else:
        skeleton.remove(path, past)  # any that another attempt left
    blocks = {name: shared[name] + past.get(name, []) for name in shared}
    mark(path, record=record, append=dim)
    fill(skeleton, path, blocks, client)
    destination.confirm()
    mark(path, record=record, append=dim, documents=skeleton.documents)
    publish(path, skeleton.documents)
    return len(skeleton.places(blocks)), total


def _later_steps(out: xr.Dataset, old: xr.Dataset, dim: str, name: str) -> xr.Dataset:
    """Select the steps that the store lacks, with their times in its units."""
    if dim not in old.indexes:
        raise ValueError(f"{name} has no labels along {dim!r}, to tell which steps are new.")
    for each in [each for each in out.variables if each in old.variables]:
        given, stored = out.variables[each], old.variables[each]
        if times.is_dated(given) and times.is_dated(stored):
            if times.calendar(given) != times.calendar(stored):
                raise ValueError(f"Cannot append: {each!r} has another calendar in {name}.")
            if given.attrs["units"] != stored.attrs["units"]:
                out = times.with_units(out, each, stored.attrs["units"])
        elif given.attrs.get("units") != stored.attrs.get("units"):
            raise ValueError(f"Cannot append: {each!r} has other units in {name}.")
    labels, have = out.variables[dim], old.variables[dim].values
    values = labels.values.astype(have.dtype) if have.dtype.kind == "f" else labels.values
    if have.dtype.kind == "f" and not np.array_equal(values, labels.values, equal_nan=True):
        raise ValueError(
            f"Cannot append: {dim!r} is {have.dtype} in {name}, too coarse for the new steps."
        )
    if have.dtype.kind in "iuf" and (np.diff(values) < 0).any():
        raise ValueError(f"Cannot append: the new steps are not in rising order along {dim!r}.")
    out = out.isel({dim: np.flatnonzero(fresh := ~np.isin(values, have))})
    if have.dtype.kind in "iuf" and len(early := values[fresh & ~(values > have.max())]):
        raise ValueError(
            f"Cannot append: {name} ends at {times.label(labels, have.max())}, and lacks the "
            f"earlier {times.label(labels, early[0])}. Write it again, with --overwrite."
        )
    if not fresh.all():
        count = (~fresh).sum()
        warn(f"{name} has {count:,} of these steps already, and they are left as they are.")
    joined = xr.Variable(dim, np.concatenate([have[-3:], values[fresh]]), labels.attrs)
    for text in times.irregularities(dim, joined) if fresh.any() else ():
        warn(text)
    return out


def _extended(
    old: xr.Dataset, new: xr.Dataset, results: Collection[Hashable], dim: str
) -> xr.Dataset:
    """Join old and new lazily, in the store's own chunks and encoding."""
    variables: dict[Hashable, xr.Variable] = {}
    if extra := [name for name in results if name not in old.variables]:
        raise ValueError(f"Cannot append: the store has no {extra}.")
    for name, stored in old.variables.items():
        given = new.variables.get(name)
        if dim not in stored.dims:
            if given is not None and not given.equals(stored.compute()):
                raise ValueError(f"Cannot append: {name!r} differs from that in the store.")
            variables[name] = stored.compute()
            continue
        others = {d: n for d, n in stored.sizes.items() if d != dim}
        if given is None or dict(given.sizes) != others | {dim: new.sizes[dim]}:
            raise ValueError(f"Cannot append: the new steps lack a {name!r} like the store's.")
        given, axis = given.transpose(*stored.dims), stored.get_axis_num(dim)
        data: Any
        if name in results or given.chunks:
            if given.dtype != stored.dtype:
                raise ValueError(f"Cannot append: {name!r} is {stored.dtype} in the store.")
            parts = [stored.chunk().data, given.chunk().data]
            data = da.concatenate(parts, axis).rechunk(stored.encoding["chunks"])
        else:
            data = np.concatenate([stored.values, given.values], axis)
            if stored.dtype.kind in "iuSU" and (data.astype(stored.dtype) != data).any():
                raise ValueError(
                    f"Cannot append: the store's {name!r} is {stored.dtype}, which cannot hold "
                    "the new values."
                )
            data = data.astype(stored.dtype)
        variables[name] = xr.Variable(stored.dims, data, stored.attrs, stored.encoding)
    for variable in variables.values():
        variable.encoding.setdefault("_FillValue", None)
    attrs = old.attrs | {"history": metadata.with_line(old.attrs, f"ftorch-dask: --append {dim}")}
    return xr.Dataset(variables, attrs=attrs).set_coords(list(old.coords))
