"""A rollout as lazy arrays: for each chunk, a chain of tasks that each take a run of steps.

Left alone, Dask's idle threads would read all the forcing ahead of the chain, and Dask would run
the whole chain before it passed any result on. `_Reads`, `_pause` and `_promoted` prevent both.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, List, Task, TaskRef

from ftorch_dask._engine.graph.chunks import chunks_of, rechunked
from ftorch_dask._engine.graph.layers import model_key, task_name
from ftorch_dask._engine.kernel.chunk import namespace
from ftorch_dask._workflows.rollout.planning import Rollout


class Unfinished(NamedTuple):
    """The `results` of a run that was cut short, and the blocks that each of them is `missing`."""

    results: Sequence[da.Array]
    missing: Sequence[Sequence[tuple[int, ...]]]


def run_rollout(
    rollout: Rollout, keep: Sequence[str] | None = None, earlier: Unfinished | None = None
) -> xr.Dataset:
    """Give a rollout's lazy result. It goes on from the stored steps of any `earlier` run."""
    chunks, runs, archive = rollout.chunks, rollout.runs, rollout.step.archive
    stepper = replace(rollout.stepper, tasks=math.prod(map(len, chunks.values())))
    job, variables = stepper.job, stepper.variables
    assert archive
    model, sources = model_key(archive), []
    with_steps = chunks | {stepper.dim: tuple(map(len, runs))}
    for number, (source, array) in enumerate(zip(job.sources, rollout.arrays, strict=True)):
        source = replace(source, dims=(stepper.dim,) * (number in stepper.forced) + source.dims)
        sources.append(rechunked(job, source, array, with_steps, hashed=False))
    stored = [x.name for x in earlier.results] if earlier else []
    token = tokenize(stepper, runs, model.name, [x.name for x in sources], stored)
    names = [f"{task_name(x.name)}-{tokenize(token, i)}" for i, x in enumerate(variables)]
    prefix = f"ftorch_{task_name(job.name)}"
    reads = _Reads([sources[n] for n in stepper.forced], f"ftorch_forcing-{token}")
    kept = [each for run in runs if (each := stepper.kept(run))]
    finished = finished_chunks(rollout, earlier) if earlier else {}
    edges = {dim: [0, *itertools.accumulate(sizes)] for dim, sizes in chunks.items()}
    carried = [each.source for each in stepper.carried]
    picks: list[list[Any]] = [[] for _ in variables]  # the tasks that take out each result

    def chain(index: tuple[int, ...]) -> Iterator[list[Task]]:
        """Yield the tasks of one chunk, for each run of steps in turn."""
        block = dict(zip(chunks, index, strict=True))
        place = {dim: range(*edges[dim][i : i + 2]) for dim, i in block.items()}

        def source(number: int, run: int = 0) -> TaskRef:
            own = [block.get(dim, 0) for dim in job.sources[number].dims]
            own = [run, *own] if number in stepper.forced else own
            return TaskRef(reads.key((sources[number].name, *own)))

        def key(name: str, result: int, row: int) -> Any:
            return name, row, *(block.get(dim, 0) for dim in variables[result].dims)

        # A row is one chunk of kept steps. An earlier run's rows are reused, and give the state.
        row = finished.get(index, len(kept)) if earlier else 0
        start, states = kept[row - 1][-1] + 1 if row else 0, list[Any]()
        state: Any = List(*map(source, carried))
        if row:
            for old, (n, name) in itertools.product(range(row), enumerate(stored)):
                picks[n].append(Alias(key(names[n], n, old), key(name, n, old)))
            last = (TaskRef(key(name, n, row - 1)) for n, name in enumerate(stored))
            state = Task(None, stepper.restart, List(*last))
        for number, run in enumerate(runs if row < len(kept) else ()):
            if not (steps := range(max(start, run.start), run.stop)):
                yield []
                continue
            given = List(*(source(n, number) for n in range(len(sources)) if n not in carried))
            # One run's forcing is read while the run before it is computed.
            reads.hold_back(given.dependencies, states[-2] if len(states) > 1 else None)
            own: Any = (f"{prefix}-{token}", number, *index)
            pause_key = (f"{prefix}_pause-{token}", number, *index)
            pause = _pause(pause_key, first=not states) if len(runs) > 2 else []
            waits = [x.ref() for x in pause[-1:]]
            task = Task(own, stepper, TaskRef((model.name,)), place, steps, state, given, *waits)
            if stepper.kept(steps):
                for n, name in enumerate(names):
                    pick = Task(key(name, n, row), operator.getitem, task.ref(), n)
                    picks[n] += _promoted(pick, waits)
                row += 1
            # The state is a task of its own, so that the next run does not hold these results.
            states.append((f"{prefix}_state-{token}", number, *index))
            state = TaskRef(states[-1])
            yield [*pause, task, Task(states[-1], operator.getitem, task.ref(), -1)]

    # A run at a time, so that a read which several chunks share waits only for the earliest.
    chains = map(chain, np.ndindex(*map(len, chunks.values())))
    by_run = itertools.zip_longest(*chains, fillvalue=[])
    tasks = {task.key: task for run in by_run for each in run for task in each} | reads.tasks
    needs: list[Any] = [model, *sources, *(earlier.results if earlier else ())]
    graph = HighLevelGraph.from_collections(layer := f"ftorch_rollout-{token}", tasks, needs)
    xp, results = namespace(*(x._meta for x in sources)), []
    for name, x, own in zip(names, variables, picks, strict=True):
        layers = {**graph.layers, name: {task.key: task for task in own}}
        dependencies = {**graph.dependencies, name: {layer, *(y.name for y in needs)}}
        whole = HighLevelGraph(layers, dependencies)
        sizes = {dim: (n,) for dim, n in job.core_sizes.items()} | chunks_of(job, x, chunks)
        shape = (tuple(map(len, kept)), *(sizes[dim] for dim in x.dims))
        results.append(da.Array(whole, name, shape, meta=xp.empty((0,) * len(shape), x.dtype)))
    return rollout.labelled(results, keep)


def finished_chunks(rollout: Rollout, earlier: Unfinished) -> dict[tuple[int, ...], int]:
    """For each chunk of the data that lacks some steps, count the whole chunks of steps it has."""
    found: dict[tuple[int, ...], int] = {}
    for variable, missing in zip(rollout.stepper.variables, earlier.missing, strict=True):
        for row, *index in missing:
            block = dict(zip(variable.dims, index, strict=True))
            key = tuple(block.get(dim, 0) for dim in rollout.chunks)
            found[key] = min(row, found.get(key, row))
    return found


def _pause(key: tuple[Any, ...], *, first: bool) -> list[Task]:
    """Make empty tasks, the last of which one run of steps should wait for.

    Dask would otherwise start the next run before it had passed on the results of the last, and
    memory would fill. It puts a task with an unstarted dependency behind those that are ready, but
    only after it has met a fork in the graph. So the `first` run waits for a small tree of tasks.
    """

    def tree(key: tuple[Any, ...], depth: int) -> list[Task]:
        below = [tree((*key, side), depth - 1) for side in (0, 1)] if depth else []
        own = Task(key, _first, None, List(*(each[-1].ref() for each in below)))
        return [*(task for each in below for task in each), own]

    return tree(key, 2 * first)


def _promoted(task: Task, done: Sequence[TaskRef]) -> list[Task]:
    """Make Dask run a task that takes out a result early, and with it whatever follows from that.

    Dask favours a task that has several dependencies, all of them met. So this adds a second task,
    which also depends on a pause that is `done` already.
    """
    if not done:
        return [task]
    name, *index = cast(tuple[Any, ...], task.key)
    first = task.substitute({}, (f"taken_{name}", *index))
    return [first, Task(task.key, _first, first.ref(), *done)]


class _Reads:
    """A private copy of some arrays' tasks, in which each read can be made to wait."""

    def __init__(self, arrays: Sequence[da.Array], name: str) -> None:
        self.tasks: dict[Any, Any] = {}
        self._keys: dict[Any, Any] = {}
        self._seen: set[Any] = set()
        for array in arrays:
            graph: Any = da.optimize(array.dask, list(flatten(array.__dask_keys__())))
            # What a cluster holds is no task, and is in memory already.
            if all(isinstance(x, Task | Alias | DataNode) for x in graph.values()):
                own = [key for key, x in graph.items() if not isinstance(x, DataNode)]
                keys = {key: (name, len(self._keys) + i) for i, key in enumerate(own)}
                self._keys |= {(array.name, key): new for key, new in keys.items()}
                self.tasks |= {key: x for key, x in graph.items() if key not in keys}
                self.tasks |= {new: graph[key].substitute(keys, new) for key, new in keys.items()}

    def key(self, block: tuple[Any, ...]) -> Any:
        return self._keys.get((block[0], block), block)

    def hold_back(self, keys: Iterable[Any], until: Any) -> None:
        """Make the reads behind these keys wait for a task, unless they are needed earlier."""
        waiting = list(keys)
        while waiting:
            if (key := waiting.pop()) in self._seen or key not in self.tasks:
                continue
            self._seen.add(key)
            task = self.tasks[key]
            before = [x for x in task.dependencies if not isinstance(self.tasks.get(x), DataNode)]
            waiting += before
            if until and not before and isinstance(task, Task):
                self.tasks[key] = Task(key, _first, task, TaskRef(until))


def _first(value: Any, other: Any) -> Any:
    return value
