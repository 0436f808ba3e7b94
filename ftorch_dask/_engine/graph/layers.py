"""A job as lazy arrays: one task a chunk runs the model, and a cheap one picks out each result.

The model is one key in the graph. A key, unlike scattered data, is rebuilt when its worker dies;
unlike a plain argument, it is not repeated in every task; and unlike a worker plugin, it works on
every scheduler.
"""

import functools
import math
import pickle
import re
import threading
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import cloudpickle
import dask.array as da
import dask.config
import distributed
import numpy as np
from dask.base import tokenize
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode
from dask.utils import format_bytes

from ftorch_dask._engine.graph import exchange
from ftorch_dask._engine.graph.chunks import Chunks, chunks_of, common_chunks, in_chunks, rechunked
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.kernel.chunk import namespace
from ftorch_dask._engine.worker import current_client, run_chunk
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec.errors import warn

_MANY_CHUNKS = 1000  # past this, culling early matters more than fusing with in-memory roots
_LARGE = 10**7  # bytes, where Dask starts to warn of a large graph
_HINTED: set[str] = set()  # the large models that the user has been told to persist


def compute(
    job: Job, archive: ModelArchive | None, arrays: Sequence[Any], sizes: Mapping[Hashable, int]
) -> list[Any]:
    """Give the job's results, lazy if any array is. `sizes` are the batch and halo dims'."""
    assert archive
    if not any(isinstance(array, da.Array) for array in arrays):
        results = run_chunk(job, archive, arrays, {dim: range(n) for dim, n in sizes.items()})
        return [result[0] for result in results] if job.adds_overlaps else results
    chunks = common_chunks(job, arrays, sizes)
    job, count = in_chunks(job, chunks), math.prod(map(len, chunks.values()))
    model = model_key(archive, apart=count > _MANY_CHUNKS)
    blocks = [rechunked(job, *pair, chunks) for pair in zip(job.sources, arrays, strict=True)]
    forward, dims = _forward(_ChunkTask(job, tuple(chunks), count), model, blocks, chunks)
    xp = namespace(*map(da.utils.meta_from_array, blocks))
    return [_result(job, number, forward, dims, chunks, xp) for number in range(len(job.results))]


@dataclass(frozen=True)
class _ChunkTask:
    """Runs the job on one chunk, of so many `tasks`, whose `cells` lie along `dims`."""

    job: Job
    dims: tuple[Hashable, ...]
    tasks: int

    def __call__(self, model: np.ndarray, cells: Sequence[slice], *blocks: Any) -> tuple[Any, ...]:
        place = {dim: range(s.start, s.stop) for dim, s in zip(self.dims, cells, strict=True)}
        return tuple(run_chunk(self.job, np.asarray(model).item(), blocks, place, self.tasks))


class PickledOnce:
    """A function that many tasks share, and that travels as bytes until a worker calls it.

    The scheduler pickles each task that it sends, which would take longer with every output.
    """

    def __init__(self, function: Any, token: str | None = None, data: bytes = b"") -> None:
        self.function, self._token, self._data = function, token, data

    def __call__(self, *args: Any) -> Any:
        return (self.function or _unpickled(self._data))(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        self._data = self._data or zlib.compress(cloudpickle.dumps(self.function), 1)
        return PickledOnce, (None, self._token, self._data)

    def __dask_tokenize__(self) -> Any:
        return self._token or self.__reduce__()[1]


@functools.lru_cache(32)
def _unpickled(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


def _forward(
    task: _ChunkTask, model: da.Array, blocks: list[da.Array], chunks: Chunks
) -> tuple[da.Array, list[Hashable]]:
    """Make an array whose blocks are tuples of results, and give its dims too.

    It keeps the inputs' core dims: Dask copies blocks to contract a dim, and stops fusing there.
    """
    job = task.job
    dims = list(dict.fromkeys([*chunks, *(dim for source in job.sources for dim in source.dims)]))
    pairs: list[Any] = [model, (), ArraySliceDep(tuple(chunks.values())), _index(chunks, dims)]
    for source, array in zip(job.sources, blocks, strict=True):
        split = any(len(chunks[dim]) > 1 for dim in job.grid.dims if dim in source.dims)
        if split and source.extent == "window":
            own = exchange.gathered_dims(job.grid, source)
            pairs += [exchange.gather(array, job.grid, source), _index(own, dims)]
        else:
            pairs += [array, _index(source.dims, dims)]
    token = tokenize(job, model.name, [array.name for array in blocks])
    name = f"ftorch_{task_name(PurePath(job.name).stem)}-{token}"
    meta = np.empty((0,) * len(dims), object)
    run, index = PickledOnce(task, token), _index(dims, dims)
    array = da.blockwise(run, index, *pairs, name=name, meta=meta, align_arrays=False)
    return array, dims


def _result(
    job: Job, number: int, forward: da.Array, dims: list[Hashable], chunks: Chunks, xp: Any
) -> da.Array:
    """Pick one of the results out of the blocks of `forward`."""
    result = job.results[number]
    new = [dim for dim in result.dims if dim not in dims]
    own = chunks_of(job, result, chunks)
    array = da.blockwise(
        _Pick(number),
        _index(result.dims, dims + new),
        *(forward, _index(dims, dims)),
        new_axes={len(dims) + i: job.core_sizes[dim] for i, dim in enumerate(new)},
        adjust_chunks={dims.index(dim): own[dim] for dim in job.halo_dims if dim in own},
        name=f"{task_name(result.name)}-{tokenize(forward.name, number)}",
        meta=xp.empty((0,) * len(result.dims), result.dtype),
        align_arrays=False,
    )
    array = exchange.scatter(array, job.grid, result) if job.adds_overlaps else array
    # The last chunk of a symmetric grid has one more point, and Zarr takes no such chunks.
    longer = {
        result.dims.index(dim): x[0]
        for dim, x in own.items()
        if len(set(x[:-1])) == 1 and x[-1] > x[0] and chunks[dim][-1] <= chunks[dim][0]
    }
    return array.rechunk(longer) if longer else array


@dataclass(frozen=True)
class _Pick:
    number: int

    def __call__(self, results: Any) -> Any:
        while isinstance(results, list):  # one level for each dim that this result lacks
            (results,) = results
        return results[self.number]


def source_of(array: da.Array) -> tuple[tuple[str, tuple[int, ...]], int | None]:
    """Give the name and counts of the blocks that hold an array's, in its order, in fewest tasks.

    An unchanged result is a numbered item in the model's own blocks. Any other array is itself.
    """
    layer: Any = array.dask.layers.get(array.name)
    if isinstance(pick := _function_of(layer), _Pick):
        ((name, index),) = layer.indices
        counts = layer.numblocks[name]
        split = [i for i, n in zip(index, counts, strict=True) if n > 1]
        if split == [i for i in layer.output_indices if i in split]:
            return (name, tuple(counts)), pick.number
    return (array.name, array.numblocks), None


def job_of(layer: Any) -> Job | None:
    """Give the job that a layer of a graph runs, if it is a call's."""
    run = _function_of(layer)
    return getattr(run.function, "job", None) if isinstance(run, PickledOnce) else None


def _function_of(layer: Any) -> Any:
    return layer.task.func if isinstance(layer, Blockwise) else None


def _index(some: Any, dims: list[Hashable]) -> tuple[int, ...]:
    return tuple(dims.index(dim) for dim in some)


def task_name(name: str) -> str:
    """Replace what is not a word in a name, since Dask's dashboard would cut it at a hyphen."""
    return re.sub(r"\W+", "_", name, flags=re.ASCII)


def model_key(archive: ModelArchive, *, apart: bool = False) -> da.Array:
    """Make a 0-d array that holds the model, or points at the cluster's copy.

    Dask fuses a layer with the roots that only it uses, and to do so builds all of its tasks before
    it culls any. It leaves alone a root with an annotation of its own, which `apart` adds.
    """
    annotations = {"ftorch": "model"} if apart else None
    if persisted := _held_by_cluster(archive):
        return _as_array(archive, _PersistedLayer(persisted, annotations))
    if len(archive.data) > _LARGE and archive.sha256 not in _HINTED and current_client():
        _HINTED.add(archive.sha256)
        warn(
            f"{archive.name} is {format_bytes(len(archive.data))}, and goes to the cluster with "
            "every compute. Use fd.Model(...).persist() to send it once.",
        )
    return _as_array(archive, MaterializedLayer({_key(archive): _node(archive)}, annotations))


def persist(archive: ModelArchive) -> ModelArchive:
    """Send a model to the current cluster, unless that has it already or there is none."""
    client = current_client()
    if client is None or _held_by_cluster(archive):
        return archive
    return replace(archive, persisted=_Persisted(replace(archive, persisted=None), client))


def _held_by_cluster(archive: ModelArchive) -> "_Persisted | None":
    persisted = archive.persisted
    return persisted if persisted and persisted.client is current_client() else None


def _as_array(archive: ModelArchive, layer: MaterializedLayer) -> da.Array:
    (name,) = _key(archive)
    return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, (), dtype=object)


def _key(archive: ModelArchive) -> tuple[str]:
    return (f"ftorch_model-{archive.sha256[:32]}",)


def _node(archive: ModelArchive) -> DataNode:
    holder = np.empty((), object)
    holder[()] = archive
    return DataNode(_key(archive), holder)


class _Persisted(Mapping):
    """The key of a model that a cluster's scheduler holds.

    It is looked up at each compute, since a lazy result can outlive a future.
    """

    def __init__(self, archive: ModelArchive, client: distributed.Client) -> None:
        self.archive, self.client, self._lock = archive, client, threading.Lock()
        self._future = self._send()

    def __getitem__(self, key: Any) -> distributed.Future | DataNode:
        if key != _key(self.archive):
            raise KeyError(key)
        return self.future() if self.client is current_client() else _node(self.archive)

    def future(self) -> distributed.Future:
        with self._lock:
            if self._future.cancelled():  # as after client.restart()
                self._future = self._send()
            return self._future

    def __iter__(self) -> Iterator[tuple[str]]:
        return iter([_key(self.archive)])

    def __len__(self) -> int:
        return 1

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _send(self) -> distributed.Future:
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            layer = MaterializedLayer({_key(self.archive): _node(self.archive)})
            (future,) = distributed.futures_of(self.client.persist(_as_array(self.archive, layer)))
        return future


class _PersistedLayer(MaterializedLayer):
    has_legacy_tasks = True  # Dask counts a future as a legacy task, and caches its own answer
