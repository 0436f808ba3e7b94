"""Passing strips of halo between neighbouring chunks.

Dask's own overlap merges thin chunks, cannot wrap a short axis twice, and copies each chunk into
a larger one. Here a task gets its own chunk untouched, and the strips around it, as a list. One
task cuts all the strips that a chunk gives, so a chunk costs two tasks however many neighbours it
has.
"""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import List, Task, TaskRef

from ftorch_dask._engine.job import Variable
from ftorch_dask._grids.geometry import Grid
from ftorch_dask._grids.patches import reading

_Block = tuple[int, ...]
_Tasks = dict[Any, Task]


def gathered_dims(grid: Grid, variable: Variable) -> tuple[Hashable, ...]:
    """Give the dims of a gathered array. Across a fold, its strips vary along every grid dim."""
    return (*variable.dims, *(dim for dim in grid.dims if dim not in variable.dims))


def gather(array: da.Array, grid: Grid, variable: Variable) -> da.Array:
    """Turn each block into the list of pieces that its windows are read from."""
    return _Gather(array, grid, variable).after(array)


def scatter(array: da.Array, grid: Grid, variable: Variable) -> da.Array:
    """Undo `gather` for gradients: add each listed piece into the block that it belongs to."""
    return _Scatter(array, grid, variable).after(array)


class _Transfer(NamedTuple):
    """The chunk `reader` has as its `number`th piece these `cells` of the chunk `owner`."""

    reader: _Block
    number: int
    owner: _Block
    cells: tuple[slice, ...]


class _Exchange(Layer):
    """A layer that makes tasks only for the blocks that are wanted.

    A strip names chunks by their place along the grid's dims alone.
    """

    has_legacy_tasks = False

    def __init__(self, source: da.Array, grid: Grid, variable: Variable) -> None:
        super().__init__()
        self.name = f"ftorch_halo-{tokenize(type(self).__name__, source.name, grid, variable)}"
        self.source, self.grid, self.variable = source.name, grid, variable
        self.dims = gathered_dims(grid, variable)
        lacking = (tuple(np.diff(grid.edges[dim]).tolist()) for dim in self.dims[source.ndim :])
        self.chunks = (*source.chunks, *lacking)

    def after(self, source: Any) -> da.Array:
        """Give this layer's array, on top of the graph of its `source`."""
        graph = HighLevelGraph.from_collections(self.name, self, dependencies=[source])
        meta = np.empty_like(source._meta, shape=(0,) * len(self.chunks))
        return da.Array(graph, self.name, self.chunks, meta=meta)

    def tasks(self, block: _Block) -> _Tasks:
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
    def _all(self) -> _Tasks:
        return self._made(self.get_output_keys())

    def _made(self, keys: Any) -> _Tasks:
        return {name: task for key in keys for name, task in self.tasks(key[1:]).items()}

    @functools.cached_property
    def _strips(self) -> tuple[Mapping[_Block, list[_Transfer]], Mapping[_Block, list[_Transfer]]]:
        """List every strip by its reader, and by its owner."""
        read, owned, edges = defaultdict(list), defaultdict(list), self.grid.edges
        spans = (enumerate(itertools.starmap(range, itertools.pairwise(x))) for x in edges.values())
        for choice in itertools.product(*spans):
            reader, cells = zip(*choice, strict=True)
            pieces = reading(self.grid, self.variable, dict(zip(edges, cells, strict=True))).pieces
            for number, box in enumerate(pieces[1:], 1):
                owner, index = [], {}
                for (dim, ends), x in zip(edges.items(), box, strict=True):
                    owner.append(bisect.bisect(ends[:-1], x.start) - 1)
                    index[dim] = slice(x.start - ends[owner[-1]], x.stop - ends[owner[-1]])
                part = tuple(index.get(dim, slice(None)) for dim in self.variable.dims)
                strip = _Transfer(reader, number, tuple(owner), part)
                read[reader].append(strip)
                owned[strip.owner].append(strip)
        return read, owned

    def _place(self, block: _Block) -> _Block:
        return tuple(block[self.dims.index(dim)] for dim in self.grid.dims)

    def _key(self, name: str, block: _Block, place: _Block) -> Any:
        """Name the source's block, or its strips, at another place on the grid."""
        moved = dict(zip((*self.dims, *self.grid.dims), (*block, *place), strict=True))
        return (name, *(moved[dim] for dim in self.variable.dims))

    def _strips_task(self, block: _Block, place: _Block, function: Any) -> Task:
        key = self._key(self.name.replace("halo", "strips"), block, place)
        return Task(key, function, TaskRef(self._key(self.source, block, place)))


class _Gather(_Exchange):
    def tasks(self, block: _Block) -> _Tasks:
        (read, owned), place = self._strips, self._place(block)
        cutters = {x.owner: functools.partial(_cut_strips, owned[x.owner]) for x in read[place]}
        cuts = {owner: self._strips_task(block, owner, cut) for owner, cut in cutters.items()}
        own = TaskRef(self._key(self.source, block, place))
        given = List(*(x.ref() for x in cuts.values()))
        listed = Task((self.name, *block), functools.partial(_with_strips, place), own, given)
        return {task.key: task for task in (*cuts.values(), listed)}


class _Scatter(_Exchange):
    def tasks(self, block: _Block) -> _Tasks:
        strips = self._strips[1][self._place(block)]
        cuts = {x.reader: self._strips_task(block, x.reader, _only_strips) for x in strips}
        own, given = TaskRef((self.source, *block)), List(*(cuts[x.reader].ref() for x in strips))
        total = Task((self.name, *block), functools.partial(_add_strips, strips), own, given)
        return {task.key: task for task in (*cuts.values(), total)}


def _cut_strips(strips: list[_Transfer], block: Any) -> dict[_Block, dict[int, Any]]:
    found: dict[_Block, dict[int, Any]] = defaultdict(dict)
    for strip in strips:
        # A view would keep the whole neighbour in memory.
        found[strip.reader][strip.number] = block[strip.cells].copy()
    return dict(found)


def _with_strips(place: _Block, own: Any, given: list[dict[_Block, dict[int, Any]]]) -> list[Any]:
    strips = {number: x for each in given for number, x in each[place].items()}
    return [own, *(strips[number] for number in sorted(strips))]


def _only_strips(pieces: list[Any]) -> list[Any]:
    return [None, *pieces[1:]]


def _add_strips(strips: list[_Transfer], own: list[Any], given: list[list[Any]]) -> Any:
    total = own[0].copy() if strips else own[0]
    for strip, pieces in zip(strips, given, strict=True):
        total[strip.cells] += pieces[strip.number]
    return total
