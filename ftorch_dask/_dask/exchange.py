"""Passing strips of halo between neighbouring chunks.

Dask's own overlap merges thin chunks, cannot wrap a short axis twice, and copies each chunk into
a larger one. Here a task gets its own chunk untouched, and the strips around it, as a list.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import List, Task, TaskRef

from ftorch_dask._step.halo import Halo

Block = tuple[int, ...]
Tasks = dict[Any, Task]


def gather(array: da.Array, dims: Sequence[Hashable], halos: Sequence[Halo]) -> da.Array:
    """Turn each block into the list of pieces that its windows are read from."""
    return _exchanged(array, dims, halos, _Gather)


def scatter(array: da.Array, dims: Sequence[Hashable], halos: Sequence[Halo]) -> da.Array:
    """The transpose of `gather`: add each listed piece into the block that it belongs to."""
    return _exchanged(array, dims, halos, _Scatter)


def _exchanged(
    array: da.Array, dims: Sequence[Hashable], halos: Sequence[Halo], kind: type[_Exchange]
) -> da.Array:
    axes = {dims.index(halo.dim): halo for halo in halos if halo.dim in dims}
    name = f"ftorch_halo-{tokenize(kind.__name__, array.name, list(axes.items()))}"
    layer = kind(name, array, axes)
    graph = HighLevelGraph.from_collections(name, layer, dependencies=[array])  # type: ignore[list-item]
    return da.Array(graph, name, array.chunks, meta=da.utils.meta_from_array(array))


class _Exchange(Layer):
    """A layer that makes tasks only for the blocks that are wanted."""

    has_legacy_tasks = False

    def __init__(self, name: str, source: da.Array, axes: dict[int, Halo]) -> None:
        super().__init__()
        self.name, self.source, self.chunks = name, source.name, source.chunks
        self.axes = list(axes)
        self.pieces = [_pieces(halo) for halo in axes.values()]

    def tasks(self, block: Block) -> Tasks:
        raise NotImplementedError

    def cull(self, keys: Any, all_hlg_keys: Any) -> tuple[Layer, Any]:
        tasks = self._made(key for key in keys if isinstance(key, tuple) and key[0] == self.name)
        needs = {key: set(task.dependencies) - tasks.keys() for key, task in tasks.items()}
        return MaterializedLayer(tasks, annotations=self.annotations), needs

    def get_output_keys(self) -> set[Any]:
        return set(itertools.product([self.name], *(range(len(c)) for c in self.chunks)))

    def is_materialized(self) -> bool:
        return "_all" in vars(self)

    def __getitem__(self, key: Any) -> Task:
        return self._all[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    @functools.cached_property
    def _all(self) -> Tasks:
        return self._made(self.get_output_keys())

    def _made(self, keys: Any) -> Tasks:
        return {name: task for key in keys for name, task in self.tasks(key[1:]).items()}

    def _along(self, base: Sequence[Any], values: Sequence[Any]) -> tuple[Any, ...]:
        """`base` with `values` in the places of the halo's axes."""
        replaced = dict(zip(self.axes, values, strict=True))
        return tuple(replaced.get(axis, value) for axis, value in enumerate(base))

    def _strip(self, block: Block, n: int, cut: Callable[..., Any], of: Block, index: Any) -> Task:
        key = (self.name.replace("halo", "strip"), *block, n)
        return Task(key, cut, TaskRef((self.source, *self._along(block, of))), index)


def _pieces(halo: Halo) -> list[list[tuple[int, slice]]]:
    """For each chunk along a dim, the chunk and slice that each of its pieces comes from."""

    def located(low: int, high: int) -> tuple[int, slice]:
        chunk = bisect.bisect(halo.edges, low) - 1
        return chunk, slice(low - halo.edges[chunk], high - halo.edges[chunk])

    spans = itertools.pairwise(halo.edges)
    return [[located(*piece) for piece in halo.pieces(*span)] for span in spans]


class _Gather(_Exchange):
    def tasks(self, block: Block) -> Tasks:
        own = tuple(block[axis] for axis in self.axes)
        tasks, pieces = {}, []
        for n, choice in enumerate(itertools.product(*map(operator.getitem, self.pieces, own))):
            chunks, cells = zip(*choice, strict=True)
            if chunks == own:
                pieces.append(TaskRef((self.source, *block)))
            else:
                index = self._along([slice(None)] * len(block), cells)
                strip = self._strip(block, n, _copied, chunks, index)
                tasks[strip.key] = strip
                pieces.append(TaskRef(strip.key))
        return {**tasks, (self.name, *block): Task((self.name, *block), list, List(*pieces))}


class _Scatter(_Exchange):
    @functools.cached_property
    def _givers(self) -> list[dict[int, list[tuple[int, int, slice]]]]:
        """For each axis and chunk: who holds a piece of it, as which piece, over which cells."""
        tables: list[Any] = [defaultdict(list) for _ in self.axes]
        for table, chunks in zip(tables, self.pieces, strict=True):
            for giver, pieces in enumerate(chunks):
                for rank, (owner, cells) in enumerate(pieces):
                    table[owner].append((giver, rank, cells))
        return tables

    def tasks(self, block: Block) -> Tasks:
        own = [block[axis] for axis in self.axes]
        tasks, indices = {}, []
        for n, choice in enumerate(itertools.product(*map(operator.getitem, self._givers, own))):
            givers, ranks, cells = zip(*choice, strict=True)
            counts = [len(pieces[giver]) for pieces, giver in zip(self.pieces, givers, strict=True)]
            position = int(np.ravel_multi_index(ranks, counts))
            strip = self._strip(block, n, operator.getitem, givers, position)
            tasks[strip.key] = strip
            indices.append(self._along([slice(None)] * len(block), cells))
        shape = tuple(map(operator.getitem, self.chunks, block))
        total = Task((self.name, *block), _summed, List(*map(TaskRef, tasks)), indices, shape)
        return {**tasks, total.key: total}


def _copied(block: Any, index: tuple[slice, ...]) -> Any:
    return block[index].copy()  # a view would keep the whole neighbour in memory


def _summed(pieces: list[Any], indices: list[tuple[slice, ...]], shape: tuple[int, ...]) -> Any:
    total = np.zeros_like(pieces[0], shape=shape)
    for piece, index in zip(pieces, indices, strict=True):
        total[index] += piece
    return total
