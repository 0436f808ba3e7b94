"""Writing the chunks of a Zarr store that has no metadata yet, and finding those that it lacks."""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Hashable, Sequence
from typing import Any

import dask.array as da
import numcodecs
import numpy as np
import xarray as xr
import zarr
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep
from zarr.codecs import BloscCodec
from zarr.storage import MemoryStore, StorePath

from ftorch_dask._cli.running import Run
from ftorch_dask._runtime.location import Location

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

    def __init__(self, out: xr.Dataset, zarr_format: int) -> None:
        out, files = out.copy(), dict[str, Any]()
        self.arrays = {
            str(name): x.data for name, x in out.variables.items() if x.chunks is not None
        }
        self.dims = {name: out.variables[name].dims for name in self.arrays}
        for name in self.arrays:
            out.variables[name].encoding.setdefault("compressors", (_BLOSC[zarr_format],))
        format: Any = zarr_format
        out.to_zarr(MemoryStore(files), compute=False, consolidated=True, zarr_format=format)
        content = {key: buffer.to_bytes() for key, buffer in files.items()}
        self.documents = {
            key: text.decode() for key, text in content.items() if key.endswith(_DOCUMENTS)
        }
        self.small = {key: x for key, x in content.items() if key not in self.documents}
        self._document = ".zarray" if zarr_format == 2 else "zarr.json"

    def target(self, folder: Location, name: str) -> Any:
        metadata = json.loads(self.documents[f"{name}/{self._document}"])
        place = StorePath(folder.store(), name)
        return zarr.Array(zarr.AsyncArray(metadata, place, {"write_empty_chunks": True}))

    def blocks(self) -> Blocks:
        return {
            name: list(np.ndindex(x.numblocks))
            for name, x in self.arrays.items()
            if math.prod(x.shape)
        }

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

    def fill(self, folder: Location, blocks: Blocks, run: Run) -> None:
        """Compute and write these blocks."""
        layers = {name: _writer(self.arrays[name], self.target(folder, name)) for name in blocks}
        keys = [(layers[name].name, *block) for name, each in blocks.items() for block in each]
        if keys:
            graph = HighLevelGraph.merge(*(each.dask for each in layers.values()))
            run(da.optimize(graph, keys), keys)
        # Zarr makes any folder that it lacks, and reads an absent chunk as NaN.
        if absent := self.missing(folder, blocks, read=False):
            raise RuntimeError(
                f"Chunks of {list(absent)} were computed but are not in {folder}. Every worker "
                "must see that folder at that path."
            )


def _writer(array: da.Array, target: Any) -> da.Array:
    axes = tuple(range(array.ndim))
    pairs = (array, axes, ArraySliceDep(array.chunks), axes, target, None)
    # A name of its own each time: a cluster may still hold the keys of a run that was killed.
    name, meta = f"write-{uuid.uuid4().hex}", da.utils.meta_from_array(array)
    return da.blockwise(_put, axes, *pairs, name=name, meta=meta, align_arrays=False)


def _put(block: np.ndarray, cells: Sequence[slice], target: Any) -> None:
    target[tuple(cells)] = block
