"""A dataset as the files of a Zarr store: its metadata, and the chunks that it has or lacks."""

import functools
import json
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numcodecs
import numpy as np
import xarray as xr
import zarr
from tlz import partition_all
from xarray.conventions import encode_dataset_coordinates
from zarr.codecs import BloscCodec
from zarr.core.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, StorePath

from ftorch_dask._engine.planning.metadata import RANGES
from ftorch_dask._io.archives.times import TIMEDELTAS
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import tasks
from ftorch_dask._io.results.destination import Destination
from ftorch_dask._io.results.tasks import Chunk
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._workflows.rollout.resuming import continued

_DOCUMENTS = (".zarray", ".zattrs", ".zgroup", ".zmetadata", "zarr.json")
# Blosc's header has the chunk's length, which shows a chunk that was cut short.
_BLOSC = {
    2: numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE),
    3: BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"),
}


class Skeleton:
    """A dataset as xarray lays it out in Zarr: metadata `documents`, and the chunks of the rest.

    Variables in memory are `small`, and ready. Lazy `arrays` are written by `fill`. The documents
    that are `kept`, from a store that is added to, go where the dataset has none of its own.
    """

    def __init__(
        self, out: xr.Dataset, zarr_format: Any, kept: Mapping[str, str] | None = None
    ) -> None:
        self._out, out, buffer = out, out.copy(), default_buffer_prototype().buffer
        self._document, kept = ".zarray" if zarr_format == 2 else "zarr.json", dict(kept or {})
        self.arrays = {str(n): x.data for n, x in out.variables.items() if x.chunks is not None}
        for name, array in self.arrays.items():
            variable, lengths = out.variables[name], tuple(max(n, 1) for n in array.chunksize)
            if math.prod(lengths) * array.itemsize > numcodecs.Blosc.max_buffer_size:
                message = f"{name!r} has chunks of {lengths}. Zarr needs them to be under 2 GiB."
                raise OptionError(message, "chunks")
            variable.encoding |= {"compressors": (_BLOSC[zarr_format],), "chunks": lengths}
            # Or xarray would build a graph of its own, for every block.
            variable.data = da.empty(array.shape, dtype=array.dtype, chunks=-1)
            if (key := f"{name}/{self._document}") in kept:
                for each in {key, f"{name}/.zattrs"} & kept.keys():
                    found = json.loads(kept[each]) | ({"shape": array.shape} if each == key else {})
                    for stale in set(RANGES) - variable.attrs.keys():
                        found.get("attributes", found).pop(stale, None)
                    kept[each] = json.dumps(found)
                out = out.drop_vars(name)
        store = MemoryStore(files := dict[str, Any]())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            how: Any = {"compute": False, "consolidated": False, "safe_chunks": False}
            how |= {"zarr_format": zarr_format, "write_empty_chunks": True}
            variables, attrs = encode_dataset_coordinates(out)
            # A few at a time, since xarray looks at all the arrays so far as it adds each.
            for some in list(partition_all(8, variables.items())) or [()]:
                part = MemoryStore(written := dict[str, Any]())
                xr.Dataset(dict(some), attrs=attrs).to_zarr(part, **how)
                files |= written
            files |= {k: buffer.from_bytes(x.encode()) for k, x in kept.items() if k not in files}
            zarr.consolidate_metadata(store, zarr_format=zarr_format)
        content = {key: each.to_bytes() for key, each in files.items()}
        self.documents = {key: x.decode() for key, x in content.items() if key.endswith(_DOCUMENTS)}
        self.small = {key: x for key, x in content.items() if key not in self.documents}
        self.every = {x for array in self.arrays.values() for x in tasks.blocks(array)}

    def differs(self, documents: Mapping[str, str], *, shapes: bool = False) -> bool:
        """Tell whether a store with these documents would misread any of our chunks."""

        def layout(text: str) -> Any:
            found = json.loads(text)
            found |= found.pop("attributes", {})
            names = "chunks chunk_grid dtype data_type compressor codecs filters units calendar"
            return [found.get(name) for name in (*names.split(), *["shape"] * shapes)]

        inner = (key for key in self.documents if "/" in key)
        return any(layout(self.documents[x]) != layout(documents.get(x, "{}")) for x in inner)

    def chunks_after(self, dim: str, count: int) -> set[Chunk]:
        """Find the chunks with any step past the first `count`. Some may hold earlier ones too."""
        found = set()
        for name, array in self.arrays.items():
            axis = self._out.variables[name].get_axis_num(dim)
            first = count // max(array.chunksize[axis], 1)
            found |= {x for x, block in tasks.blocks(array).items() if block[axis] >= first}
        return found

    def unwritten(self, folder: Location, among: set[Chunk]) -> set[Chunk]:
        """Find the chunks that a resumed run must write. A rollout now goes on from the others."""
        if not (missing := self._missing(folder, among, read=True)) or missing == among:
            return missing
        blocks = {name: tasks.blocks(array) for name, array in self.arrays.items()}
        lacking = {name: [x[k] for k in missing & x.keys()] for name, x in blocks.items()}
        if found := continued(self._out, self.stored(self._out, folder), lacking):
            self.arrays = {name: found[0].variables[name].data for name in self.arrays}
            for name, again in ((name, set(each)) for name, each in found[1].items()):
                missing |= {chunk for chunk, block in blocks[name].items() if block in again}
        return missing

    def remove(self, folder: Location, chunks: set[Chunk]) -> None:
        for name, keys in self._keys(chunks):
            there = (f"{name}/{key}" for key in (folder / name).files() if key in keys)
            folder.for_each(lambda key: folder.fs.rm_file((folder / key).path), there)

    def fill(self, to: Destination, chunks: set[Chunk]) -> None:
        """Compute and write these chunks."""
        named = self.arrays.items()
        tasks.write(
            [(x, _Target(n, self._metadata(n), to.folder, to.own)) for n, x in named], chunks
        )
        if self._missing(to.folder, chunks, read=False):  # which Zarr would read as NaN
            raise RuntimeError(
                f"Chunks were computed but are not in {to.partial}. Every worker must see that "
                "folder at that path."
            )

    def stored(self, out: xr.Dataset, folder: Location) -> xr.Dataset:
        """Return `out` with its lazy variables read from the chunks in a folder."""
        out = out.copy()
        for name, x in self.arrays.items():
            array = _opened(self._metadata(name), folder.store(read_only=True), name)
            lazy = da.from_array(array, x.chunks, name=False)
            # Zarr's dtype spells out its byte order, and netCDF4 warns of that.
            out.variables[name].data = lazy.map_blocks(np.asarray, x.dtype, meta=x._meta)
        return out

    def _metadata(self, name: str) -> str:
        return self.documents[f"{name}/{self._document}"]

    def _missing(self, folder: Location, among: set[Chunk], *, read: bool) -> set[Chunk]:
        """Find the chunks that lack a block. With `read`, a block that is cut short counts too."""
        missing: set[Chunk] = set()
        for name, keys in self._keys(among):
            sizes = {key: info["size"] for key, info in (folder / name).files().items()}
            sizes = {key: sizes[key] for key in keys if sizes.get(key)}
            if read and sizes:
                paths = [(folder / name / key).path for key in sizes]
                headers = folder.fs.cat_ranges(paths, 12, 16, on_error="raise")
                stated = (int.from_bytes(header, "little") for header in headers)
                sizes = {x: n for (x, n), m in zip(sizes.items(), stated, strict=True) if n == m}
            missing |= {chunk for key, chunk in keys.items() if key not in sizes}
        return missing

    def _keys(self, chunks: set[Chunk]) -> Iterator[tuple[str, dict[str, Chunk]]]:
        """Yield each variable's name, and the files that it has in these chunks."""
        for name, array in self.arrays.items():
            key = _parsed(self._metadata(name)).encode_chunk_key
            yield name, {key(block): x for x, block in tasks.blocks(array).items() if x in chunks}


@dataclass(frozen=True)
class _Target:
    """Writes one variable's blocks into `folder`, by way of the run's `own` folder."""

    name: str
    document: str
    folder: Location
    own: Location

    def __call__(self, cells: Sequence[slice], block: np.ndarray) -> None:
        _put(block, cells, self)


def _put(block: np.ndarray, cells: Sequence[slice], target: _Target) -> None:
    files: dict[str, Any] = {}
    _opened(target.document, MemoryStore(files), target.name)[tuple(cells)] = block
    for key, content in files.items():
        (target.folder / key).replace(content.as_numpy_array().data, by_way_of=target.own)


def _opened(document: str, store: Any, name: str) -> Any:
    """Open an array whose metadata is not in its store."""
    config: Any = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(_parsed(document), StorePath(store, name), config))


@functools.lru_cache(1024)
def _parsed(document: str) -> Any:
    return zarr.AsyncArray(json.loads(document), StorePath(MemoryStore())).metadata


def read(folder: Location, *, consolidated: bool = True) -> xr.Dataset:
    """Open a finished store lazily, with its times as numbers and its attributes as they are."""
    how: Any = {"decode_times": False, "decode_timedelta": TIMEDELTAS, "decode_coords": False}
    store = folder.store(read_only=True)
    data = xr.open_zarr(store, consolidated=consolidated, chunks=None, **how)
    for variable in data.variables.values():
        variable.encoding.setdefault("_FillValue", None)
    return data


def documents(folder: Location) -> dict[str, str]:
    """Read the metadata of every array and group in a store, whoever put it there."""
    root = zarr.open_group(folder.store(read_only=True), mode="r", use_consolidated=False)
    with warnings.catch_warnings(action="ignore"):  # of files that are not Zarr's
        members = root.members(max_depth=None)
    return {
        f"{path}/{key}": text.to_bytes().decode()
        for path, node in members
        for key, text in node.metadata.to_buffer_dict(default_buffer_prototype()).items()
    }
