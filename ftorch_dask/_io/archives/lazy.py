"""Variables that read from their files only when they are sliced.

Files are joined before they are chunked. So chunks can be sized by the result, and one that spans
files is still one task.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.base import tokenize
from xarray.core import indexing

from ftorch_dask._engine.graph.chunks import stored_chunks
from ftorch_dask._engine.planning.fills import without_default_fill
from ftorch_dask._grids.labels import lat_lon_names
from ftorch_dask._grids.time_labels import is_time
from ftorch_dask._io.archives.files import InputFile
from ftorch_dask._io.location import Location

_Key = tuple[slice, ...]
_LARGEST_GRID = 1 << 26  # bytes of latitudes that are loaded: a twelfth of a degree, in float32


class _LazyArray(xr.backends.BackendArray):
    """An array whose values come from `read`, which takes slices with positive steps."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, read: Callable[[_Key], Any]) -> None:
        self.shape, self.dtype, self._read = shape, dtype, read

    def __getitem__(self, key: Any) -> np.ndarray:
        basic = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, basic, self._block)

    def _block(self, key: tuple[int | slice, ...]) -> np.ndarray:
        block = self._read(tuple(k if isinstance(k, slice) else slice(k, k + 1) for k in key))
        kept = (slice(None) if isinstance(k, slice) else 0 for k in key)
        return np.asarray(block, self.dtype)[(*kept, ...)]


@dataclass(frozen=True, eq=False)
class _Reader:
    """A variable as Dask slices it. It has a key in the graph, where its `files` can be found."""

    variable: xr.Variable
    files: Sequence[InputFile]
    shape: tuple[int, ...]
    dtype: np.dtype
    ndim: int

    def __getitem__(self, key: Any) -> np.ndarray:
        return self.variable[key].values


def chunked(data: xr.Dataset, lengths: Mapping[Hashable, int], options: Any) -> xr.Dataset:
    """Chunk a dataset that was joined and selected with these `options`. Other dims are whole.

    The arrays' names are the same in every process, for the same options and unchanged files.
    """
    files, variables = data.encoding["input_files"], {}
    token = tokenize([(str(each.location), each.stamp) for each in files], options)
    # A call looks for a wrong fold or ghost cells only in positions that Dask need not compute.
    grid = {name for pair in lat_lon_names(data) for name in pair}
    steps = {dim for dim in data.dims if is_time(dim, data.variables.get(dim))}
    for name, x in data.variables.items():
        if name in grid and x.nbytes <= _LARGEST_GRID and steps.isdisjoint(x.dims):
            variables[name] = x.compute()
        elif name not in data.indexes and x.ndim and "as_stored" not in x.encoding:
            wanted = {dim: lengths.get(dim, n) or -1 for dim, n in x.sizes.items()}
            stored = wanted | {d: n for d, n in stored_chunks(x).items() if d in lengths}
            compressed = "chunks" in x.encoding or x.encoding.get("zlib") or x.encoding.get("zstd")
            # A compressed chunk is read once and then split, and not once for each part.
            split = compressed and all(stored[d] >= wanted[d] for d in wanted)
            chunks = [(stored if split else wanted)[dim] for dim in x.dims]
            array = da.from_array(
                _Reader(x, files, x.shape, x.dtype, x.ndim),
                tuple(chunks),
                name=f"ftorch_read-{tokenize(token, name, x.dims, x.shape, chunks)}",
                fancy=False,
                meta=np.empty((0,) * x.ndim, x.dtype),
            )
            array = array.rechunk(tuple(wanted[dim] for dim in x.dims))
            variables[name] = xr.Variable(x.dims, array, x.attrs, x.encoding)
    data = data.assign(variables)
    data.encoding = {key: x for key, x in data.encoding.items() if key != "input_files"}
    return data


def input_files(data: xr.Dataset) -> list[InputFile | None]:
    """Find the files that a lazy dataset is computed from. None stands for any that we cannot.

    The name of an array from xarray's or Dask's own readers stays as its file is rewritten.
    """
    layers, found = getattr(data.__dask_graph__(), "layers", {}), list[InputFile | None]()
    arrays = [x.get(name) for name, x in layers.items() if str(name).startswith("original-")]
    # With inline_array=True, the array is an argument of each task, and has no layer of its own.
    inline = (x for each in layers.values() for x, _ in getattr(each, "indices", ()))
    arrays += [x for x in inline if isinstance(x, indexing.ImplicitToExplicitIndexingAdapter)]
    paths = set()
    for array in [*arrays, *(x._data for x in data.variables.values() if not x._in_memory)]:
        while hasattr(array, "array"):  # each of xarray's wrappers
            array = array.array
        if isinstance(array, _Reader):
            found += array.files
        elif isinstance(stored := getattr(array, "_array", array), zarr.Array):
            paths.add(getattr(stored.store, "root", None))
        elif not isinstance(array, np.ndarray | da.Array):
            opener = getattr(getattr(array, "datastore", None), "_manager", None)
            paths.add(str(getattr(opener, "_args", [None])[0]))
    for path in paths:
        local = isinstance(path, str | Path) and Path(path).exists()
        found.append(InputFile.of(Location.of(str(path))) if local else None)
    return list(dict.fromkeys(found))


def as_slice(cells: np.ndarray) -> slice | np.ndarray:
    """Give positions as a slice if they are consecutive, since that is quicker to read."""
    return slice(cells[0], cells[-1] + 1) if (np.diff(cells) == 1).all() else cells


def concatenated(variables: Sequence[xr.Variable], dim: Hashable) -> xr.Variable:
    first, axis = variables[0], variables[0].get_axis_num(dim)
    edges = [0, *itertools.accumulate(each.sizes[dim] for each in variables)]
    pieces = [x if x.dims == first.dims else x.transpose(*first.dims) for x in variables]
    read = functools.partial(_read_pieces, pieces, edges, axis)
    dtype = np.result_type(*(each.dtype for each in variables))
    return _like(first, read, {**first.sizes, dim: edges[-1]}, dtype)


def repeated(variable: xr.Variable, dim: Hashable, count: int) -> xr.Variable:
    """Broadcast along a new first dim."""
    read = functools.partial(_read_repeated, variable, count)
    return _like(variable, read, {dim: count, **variable.sizes})


def refusing_unwritten(variable: xr.Variable, name: str) -> xr.Variable:
    """Wrap a file's integers, so that reading a cell which was never written is an error."""
    return _like(variable, functools.partial(_read_written, variable.copy(deep=False), name))


def reopening(open: Callable[[], xr.Dataset]) -> xr.Dataset:
    """Give a dataset that holds only labels, and calls `open` again in the process that reads."""
    data, variables = open(), {}
    for name, x in data.variables.items():
        read = functools.partial(_read_reopening, open, name)
        variables[name] = x if name in data.indexes else _like(x, read)
    out = xr.Dataset(variables, attrs=data.attrs).copy()
    out.encoding = dict(data.encoding)
    return out


def _like(variable: xr.Variable, read: Any, sizes: Any = None, dtype: Any = None) -> xr.Variable:
    """Give a variable whose values come from `read`, with any other `sizes` and `dtype`."""
    dims, shape = (
        (tuple(sizes), tuple(sizes.values())) if sizes else (variable.dims, variable.shape)
    )
    array = indexing.LazilyIndexedArray(_LazyArray(shape, dtype or variable.dtype, read))
    return xr.Variable(dims, array, variable.attrs, variable.encoding)


def _read_pieces(pieces: list[xr.Variable], edges: list[int], axis: int, key: _Key) -> np.ndarray:
    wanted, blocks = np.arange(edges[-1])[key[axis]], []
    owners = np.searchsorted(edges, wanted, "right") - 1
    for number in np.unique(owners):
        cells = wanted[owners == number] - edges[number]
        own = slice(cells[0], cells[-1] + 1, key[axis].step)
        blocks.append(pieces[number][(*key[:axis], own, *key[axis + 1 :])].values)
    blocks = blocks or [pieces[0][(*key[:axis], slice(0), *key[axis + 1 :])].values]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)


def _read_repeated(variable: xr.Variable, count: int, key: _Key) -> np.ndarray:
    block = variable[key[1:]].values
    return np.broadcast_to(block, (len(range(count)[key[0]]), *block.shape))


def _read_reopening(open: Callable[[], xr.Dataset], name: Hashable, key: _Key) -> np.ndarray:
    return open().variables[name][key].values.copy()  # a view would keep the whole file


def _read_written(variable: xr.Variable, name: str, key: _Key) -> np.ndarray:
    return without_default_fill(name, variable[key].values, variable.encoding)
