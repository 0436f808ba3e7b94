"""A Zarr store, written so that a run that was cut short can go on.

Its metadata goes in last, so no reader can open it before it is whole, even where nothing can be
renamed. Until then the file `UNFINISHED` holds the run's record.
"""

import contextlib
import json
import sys
import uuid
import warnings
from collections.abc import Callable, Hashable, Sequence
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

from ftorch_dask._engine.worker import local_threads
from ftorch_dask._io.archives.opening import UNFINISHED
from ftorch_dask._io.archives.times import TIMEDELTAS
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import destination as records
from ftorch_dask._io.results.destination import ROOT_DOCUMENTS, Destination, Record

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
        out.attrs[records.RECORD_ATTRIBUTE] = json.dumps(record)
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
        record = has_metadata(folder) and records.stored_record(read(folder))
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
    if found and (changed := records.changed_parts(found.record, record)):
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
