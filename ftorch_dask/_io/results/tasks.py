"""The graph that writes lazy arrays, with one task a chunk, and running it.

Dask fuses only chains, so a model with five outputs would cost the scheduler six tasks a chunk.
"""

import contextlib
import functools
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.array as da
import dask.threaded
import numpy as np
from dask.base import get_scheduler
from dask.diagnostics import ProgressBar
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, List, Task, TaskRef
from distributed import Client, futures_of, progress

from ftorch_dask._engine.graph.layers import PickledOnce, source_of
from ftorch_dask._engine.worker import local_threads
from ftorch_dask._workflows.rollout.resuming import paced

Block = tuple[int, ...]
# Arrays that are cut alike share their tasks. A chunk is that `cut`, and a place in it.
Chunk = tuple[Block, Block]
Put = Callable[[tuple[slice, ...], Any], None]  # writes one of an array's blocks to these cells


def blocks(array: da.Array) -> dict[Chunk, Block]:
    """Give an array's blocks, by the chunk that each is part of."""
    cut, every = _cut(array), np.ndindex(array.numblocks) if array.size else ()
    return {(cut, place): x for place, x in zip(np.ndindex(cut), every, strict=False)}


def _cut(array: da.Array) -> Block:
    """Count an array's blocks along each axis that has several."""
    return tuple(n for n in array.numblocks if n > 1)


def _block_at(numblocks: Block, place: Block) -> Block:
    rest = iter(place)
    return tuple(next(rest) if n > 1 else 0 for n in numblocks)


def write(arrays: Sequence[tuple[da.Array, Put]], chunks: Collection[Chunk]) -> None:
    """Compute these chunks of regular arrays on the current scheduler, and put them away."""
    # A new name each time, since a cluster may still hold the keys of a killed run.
    name, writes = f"ftorch_write-{uuid.uuid4().hex}", dict[Any, Task]()
    keys = {chunk: (name, i) for i, chunk in enumerate(sorted(chunks))}
    if not keys:
        return

    def writer(array: da.Array, block: Block) -> Any:
        place = tuple(i for i, n in zip(block, array.numblocks, strict=True) if n > 1)
        return keys.get((_cut(array), place))

    waiting = paced([array for array, _ in arrays], writer)
    sources: dict[Block, dict[tuple[str, Block], int]] = {}
    puts: dict[Block, list[Any]] = {}
    for array, put in ((x, put) for x, (_, put) in zip(waiting, arrays, strict=True) if x.size):
        (source, number), known = source_of(array), sources.setdefault(_cut(array), {})
        where = known.setdefault(source, len(known)), number, array.numblocks, array.chunksize
        puts.setdefault(_cut(array), []).append((put, *where))
    writers = {cut: PickledOnce(functools.partial(_write_chunk, x)) for cut, x in puts.items()}
    for (cut, place), key in keys.items():
        given = (TaskRef((layer, *_block_at(counts, place))) for layer, counts in sources[cut])
        writes[key] = Task(key, writers[cut], place, *given)
    # The scheduler would tell the client of every key that it waits for, so it waits for one.
    done = Task((name.replace("write", "written"), 0), len, List(*map(TaskRef, writes)))
    needed = list({key for task in writes.values() for key in task.dependencies})
    whole = HighLevelGraph.merge(*(array.dask for array in waiting))
    graph = da.optimize(whole.cull_layers({key[0] for key in needed}), needed)
    if isinstance(graph, HighLevelGraph):  # fusion is switched off, to keep annotations
        below = {name: {key[0] for key in needed} & graph.layers.keys()}
        layers = {**graph.layers, name: {**writes, done.key: done}}
        graph = HighLevelGraph(layers, {**graph.dependencies, **below})
    else:
        _fuse(graph, list(writes.values()))
        graph[done.key] = done
    run(graph, [done.key])


def _write_chunk(puts: list[Any], place: Block, *given: Any) -> None:
    """Put away each array's block, which is one of those given, or one of the results in it."""
    for put, source, number, numblocks, lengths in puts:
        block = given[source] if number is None else given[source][number]
        starts = (i * n for i, n in zip(_block_at(numblocks, place), lengths, strict=True))
        put(tuple(slice(i, i + n) for i, n in zip(starts, np.shape(block), strict=True)), block)


def _fuse(graph: dict[Any, Any], writes: list[Task]) -> None:
    """Add each write to the graph, as one task with all that only it needs.

    It takes at most one block of any array, or a whole reduction would run in one task.
    """
    users = Counter(key for task in (*graph.values(), *writes) for key in task.dependencies)
    users.update(write.key for write in writes)  # which a rollout's step may wait for
    for write in writes:
        inner, seen, taken = [write], Counter[Any](), set()
        for task in inner:
            seen.update(task.dependencies)
            blocks = [key for key in task.dependencies if isinstance(key, tuple)]
            names = Counter(key[0] for key in blocks)
            for key in blocks:
                node, alone = graph.get(key), names[key[0]] == 1 and key[0] not in taken
                if alone and node is not None and seen[key] == users[key] and not node.block_fusion:
                    taken.add(key[0])
                    inner.append(graph.pop(key))
        # Dask spreads tasks that make data over all workers, and not just those with the model.
        first = not any(isinstance(graph.get(key), Task | Alias) for key in seen)
        inner[0] = Task(write.key, write.func, *write.args, _data_producer=first)
        graph[write.key] = Task.fuse(*inner)


def runs_here() -> bool:
    """Tell whether the current scheduler runs its tasks in this process."""
    return get_scheduler(cls=da.Array) in (dask.threaded.get, dask.get)


def run(graph: Any, keys: list[Any]) -> Any:
    """Compute these keys on the current scheduler. A terminal gets a progress bar."""
    get, shown = get_scheduler(cls=da.Array), sys.stderr.isatty()
    if not isinstance(getattr(get, "__self__", None), Client):
        bar = ProgressBar(out=sys.stderr) if shown else contextlib.nullcontext()
        # A pool of our own, so that no task is still writing once an error has been reported.
        with ThreadPoolExecutor(local_threads()) as pool, bar:
            options: Mapping[str, Any] = {"pool": pool} if get is dask.threaded.get else {}
            return get(graph, keys, **options)
    if isinstance(graph, dict):  # which the client would first hash, task by task
        graph = HighLevelGraph({"tasks": graph}, {"tasks": set()})
    futures = get(graph, keys, sync=False)
    try:
        if shown:
            with contextlib.redirect_stdout(sys.stderr):
                progress(futures, notebook=False)
            print(file=sys.stderr)
        return get.__self__.gather(futures)
    finally:
        for future in futures_of(futures):  # or the rest would run on, while the error is kept
            future.release()
