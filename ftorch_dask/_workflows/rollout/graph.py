"""A rollout as lazy arrays: for each chunk, a chain of tasks that each take a run of steps.

Left alone, Dask would run a whole chain before it passed any result on. So where the tasks that
write the results are known, each run waits for them. Elsewhere `_pause` tells Dask to take results
first.
"""

import bisect
import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import dask.array as da
import dask.core
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, DataNode, List, Task, TaskRef
from dask.utils import cached_cumsum

from ftorch_dask._engine.graph.chunks import Chunks, chunks_of, rechunked
from ftorch_dask._engine.graph.layers import job_of, model_key, task_name
from ftorch_dask._engine.job import Job, Variable
from ftorch_dask._engine.kernel.chunk import Place, namespace, unmask
from ftorch_dask._engine.planning.ensembles import label_numbers
from ftorch_dask._workflows.rollout.planning import Rollout

Block = tuple[int, ...]
# The keys of the tasks that write a chunk's results, by the chunk's index and the row of steps.
Writes = Mapping[tuple[Block, int], Sequence[Any]]
_MOST_READS = 64  # behind one block. More is a computation, which Dask should spread out


class Unfinished(NamedTuple):
    """The `results` of a run that was cut short. Each chunk that lacks some has so many `rows`."""

    results: Sequence[da.Array]
    rows: Mapping[Block, int]


class RolloutLayer(MaterializedLayer):
    """A rollout's steps. Until it is pickled, it knows how it was made.

    `results` has the name and dims of each variable, by the name of its array.
    """

    rollout: Rollout
    earlier: Unfinished | None
    results: dict[str, tuple[str, tuple[Hashable, ...]]]

    def __reduce__(self) -> tuple[Any, ...]:
        return MaterializedLayer, (self.mapping, self.annotations)


def jobs_of(arrays: Iterable[Any]) -> list[Job]:
    """List the calls and rollouts that these lazy arrays are computed from."""
    layers = {name: layer for x in arrays for name, layer in x.dask.layers.items()}.values()
    found = (x.rollout.step.job if isinstance(x, RolloutLayer) else job_of(x) for x in layers)
    return [job for job in found if job]


def run_rollout(
    rollout: Rollout,
    keep: Sequence[str] | None = None,
    earlier: Unfinished | None = None,
    writes: Writes | None = None,
) -> Any:
    """Give a rollout's lazy result, and if it is `final` its last state too.

    It goes on from the stored steps of any `earlier` run, and keeps pace with any `writes`.
    """
    chains = _Chains(rollout, earlier, writes)
    stepper, kept = rollout.stepper, (tuple(map(len, chains.kept)),)
    results = [chains.array(n, x, *kept) for n, x in enumerate(stepper.variables)]
    out = rollout.labelled(results, keep)
    chains.layer.rollout, chains.layer.earlier = rollout, earlier
    named = ((x.name, out.variables[x.name]) for x in stepper.variables)
    chains.layer.results = {x.data.name: (name, x.dims) for name, x in named}
    if not rollout.final:
        return out
    return out, rollout.state([chains.array(*x) for x in enumerate(stepper.finals, len(results))])


class _Chains:
    """The `layer` of tasks that take the steps, and arrays of what those give.

    A row is one chunk of kept steps. `kept` lists the steps in each.
    """

    def __init__(self, rollout: Rollout, earlier: Unfinished | None, writes: Writes | None) -> None:
        chunks, timeline, archive = rollout.chunks, rollout.timeline, rollout.step.archive
        stepper = replace(rollout.stepper, tasks=math.prod(map(len, chunks.values())))
        assert archive
        self._rollout, self._stepper, self._model = rollout, stepper, model_key(archive)
        self.kept = [each for run in rollout.runs if (each := stepper.kept(run))]
        self._sources = [self._source(number) for number in range(len(rollout.arrays))]
        self._stored = list(earlier.results) if earlier else []
        self._finished = earlier.rows if earlier else None
        self._first = timeline.first - timeline.first.min()
        self._labels: Any = range(rollout.steps)
        if stepper.job.options.seed is not None:
            numbers = label_numbers(timeline.labels(self._labels)[stepper.dim])
            self._labels = numbers if len(np.unique(numbers)) == len(numbers) else self._labels
        self._needs: list[Any] = [self._model, *self._sources, *self._stored]
        plan = stepper, chunks, rollout.runs, self._first.values, self._labels, self._finished
        self._token, self._writes = tokenize(plan, [x.name for x in self._needs], writes), writes
        read = [*(self._sources[n] for n in stepper.forced), *self._stored]
        # With no seed, a second pass of a random model would not give the forcing that others see.
        read = [x for x in read if not any(job.call_id for job in jobs_of([x]))]
        self._reads = Reads(read, f"ftorch_forcing-{self._token}")
        self._variables = [*stepper.variables, *stepper.finals]
        self._picks: list[list[Any]] = [[] for _ in self._variables]  # which take out each result
        self._states = {x: list[Any]() for x in np.ndindex(*map(len, chunks.values()))}
        tasks = [task for index in self._states for task in self._chain(index)]
        self.layer = RolloutLayer({x.key: x for x in (*tasks, *self._reads.tasks(self._states))})

    def array(self, number: int, variable: Variable, *rows: tuple[int, ...]) -> da.Array:
        """Give one of the stepper's variables, in these `rows`, or one of its last states."""
        job, name, steps = self._stepper.job, self._name(number), f"ftorch_rollout-{self._token}"
        sizes: Chunks = {dim: (n,) for dim, n in job.core_sizes.items()}
        sizes |= chunks_of(job, variable, self._rollout.chunks)
        chunks = (*(x or (0,) for x in rows), *(sizes[dim] for dim in variable.dims))
        if rows == ((),):  # a segment that ends before the next step that is kept
            return da.zeros(tuple(map(sum, chunks)), chunks=chunks, dtype=variable.dtype)
        graph = HighLevelGraph.from_collections(steps, self.layer, self._needs)
        layers = {**graph.layers, name: {task.key: task for task in self._picks[number]}}
        dependencies = {**graph.dependencies, name: {steps, *(x.name for x in self._stored)}}
        xp = namespace(*(x._meta for x in self._sources))
        meta = xp.empty((0,) * len(chunks), variable.dtype)
        return da.Array(HighLevelGraph(layers, dependencies), name, chunks, meta=meta)

    def _name(self, number: int) -> str:
        return f"{task_name(self._variables[number].name)}-{number}{self._token}"

    def _source(self, number: int) -> da.Array:
        """Give an array in the rollout's chunks. Lazy forcing keeps its own along time."""
        rollout, dim, chunks = self._rollout, self._stepper.dim, self._rollout.chunks
        source, array = rollout.step.job.sources[number], rollout.arrays[number]
        if number in self._stepper.forced:
            own: Any = array.chunks[0] if isinstance(array, da.Array) else len(rollout.runs[0])
            source, chunks = replace(source, dims=(dim, *source.dims)), chunks | {dim: own}
        return rechunked(rollout.step.job, source, array, chunks)

    def _chain(self, index: Block) -> Iterator[Any]:
        """Yield the tasks of one chunk, for each run of steps in turn."""
        rollout, stepper, states = self._rollout, self._stepper, self._states[index]
        block, prefix = dict(zip(rollout.chunks, index, strict=True)), task_name(stepper.job.name)
        spans = ((dim, sum(x[: block[dim]]), x[block[dim]]) for dim, x in rollout.chunks.items())
        place = {dim: range(start, start + n) for dim, start, n in spans}
        carried, count = [each.source for each in stepper.carried], len(stepper.variables)

        def key(role: str) -> Any:
            return f"ftorch_{prefix}{role}-{self._token}", len(states), *index

        def result(number: int, *row: int, name: str = "") -> Any:
            own = (block.get(dim, 0) for dim in self._variables[number].dims)
            return name or self._name(number), *row, *own

        def source(number: int, steps: range = range(0)) -> Any:
            own = [block.get(dim, 0) for dim in rollout.step.job.sources[number].dims]
            if number in stepper.forced:
                return self._forcing(number, own, index, place, steps)
            return TaskRef((self._sources[number].name, *own))

        state: Any = List(*map(source, carried))
        row, from_the_start = self._stored_rows(index)
        for old, (n, array) in itertools.product(range(row), enumerate(self._stored)):
            self._picks[n].append(Alias(result(n, old), result(n, old, name=array.name)))
        if row == len(self.kept) and self._stored:
            return
        for old in range(row)[0 if from_the_start else -1 :]:
            keys = (result(n, old, name=x.name) for n, x in enumerate(self._stored))
            stored = List(*(self._reads.block(x, index, len(states)) for x in keys))
            before = state if from_the_start else None
            yield Task(key("_state"), stepper.replay, place, before, stored)
            states.append(key("_state"))
            state = TaskRef(states[-1])
        start = self.kept[row - 1][-1] + 1 if row else 0
        runs = [range(max(start, run.start), run.stop) for run in rollout.runs if run.stop > start]
        for steps in runs:
            read = List(*(source(n, steps) for n in range(len(self._sources)) if n not in carried))
            pausing = self._writes is None and len(runs) > 2
            pause = _pause(key("_pause"), first=steps is runs[0]) if pausing else []
            waits, labels = [x.ref() for x in pause[-1:]], self._labels[steps.start : steps.stop]
            # One row is written while the next is computed.
            after = [*waits, *map(TaskRef, (self._writes or {}).get((index, row - 2), ()))]
            model = TaskRef((self._model.name,))
            task = Task(key(""), stepper, model, place, steps, labels, state, read, *after)
            if stepper.kept(steps):
                for n in range(count):
                    pick = Task(result(n, row), operator.getitem, task.ref(), n)
                    self._picks[n] += _promoted(pick, waits)
                row += 1
            # The state is a task of its own, so that the next run does not hold these results.
            yield from [*pause, task, Task(key("_state"), operator.getitem, task.ref(), -1)]
            states.append(key("_state"))
            state = TaskRef(states[-1])
        for n in range(count, len(self._variables)) if rollout.final else ():
            self._picks[n].append(Task(result(n), stepper.final, state, n - count))

    def _stored_rows(self, index: Block) -> tuple[int, bool]:
        """Count the rows that a chunk takes from an earlier run. Say if its state needs them all.

        A stored step lacks the last digits of a sum. Those come back if every step's tendencies
        were stored. Otherwise the run starts again, unless it is a draw that cannot be repeated.
        """
        stepper = self._stepper
        rows = 0 if self._finished is None else self._finished.get(index, len(self.kept))
        rounded = any(x.dtype != stepper.job.sources[x.array].dtype for x in stepper.states)
        if not rounded or stepper.job.call_id or rows == len(self.kept):
            return rows, False
        return rows * (stepper.every == 1), True

    def _forcing(
        self, number: int, own: list[int], index: Block, place: Place, steps: range
    ) -> Task:
        """Make the part of a task that gathers one input's steps, for each of a chunk's starts."""
        array, dims = self._sources[number], self._stepper.job.sources[number].dims
        starts = {dim: slice(place[dim].start, place[dim].stop) for dim in self._first.dims}
        rows = self._first.isel(starts).set_dims(dims).values + steps.start
        edges = cached_cumsum(array.chunks[0], initial_zero=True)
        spans = (
            (bisect.bisect(edges, x), bisect.bisect_left(edges, x + len(steps))) for x in rows.flat
        )
        blocks = sorted({i - 1 for low, high in spans for i in range(low, high + 1)})
        run = len(self._states[index])
        pieces = List(*(self._reads.block((array.name, i, *own), index, run) for i in blocks))
        return Task(None, _gathered, pieces, [edges[i] for i in blocks], rows, len(steps))


def _gathered(pieces: list[Any], edges: list[int], rows: np.ndarray, count: int) -> Any:
    """Give `count` steps from each of `rows` on, out of blocks that begin at these `edges`."""
    xp, lacking = namespace(*pieces), (None,) * (1 + rows.ndim - pieces[0].ndim)

    def steps(row: int) -> Any:
        pairs = zip(pieces, edges, strict=True)
        parts = (x[max(row - edge, 0) : max(row + count - edge, 0)] for x, edge in pairs)
        found = [unmask(x)[:, *lacking] for x in parts if len(x)]
        return found[0] if len(found) == 1 else xp.concatenate(found)

    if rows.size == 1:
        return steps(rows.item())
    shape = (count, *np.broadcast_shapes(rows.shape, pieces[0].shape[1:]))
    whole = xp.empty(shape, np.result_type(*(unmask(x).dtype for x in pieces)))
    for start, row in np.ndenumerate(rows):
        own = [i if n > 1 else slice(None) for i, n in zip(start, rows.shape, strict=True)]
        whole[:, *own] = xp.broadcast_to(steps(row), shape)[:, *own]
    return whole


def _pause(key: tuple[Any, ...], *, first: bool) -> list[Task]:
    """Make empty tasks, the last of which one run of steps should wait for.

    Dask would otherwise start the next run before it had passed on the results of the last, and
    memory would fill. It puts a task with an unstarted dependency behind those that are ready, but
    only after it has met a fork in the graph. So the `first` run waits for a small tree of tasks.
    """

    def tree(key: tuple[Any, ...], depth: int) -> list[Task]:
        below = [tree((*key, side), depth - 1) for side in (0, 1)] if depth else []
        own = Task(key, _given, None, List(*(each[-1].ref() for each in below)))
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
    return [first, Task(task.key, _given, first.ref(), *done)]


class Reads:
    """Makes `tasks` that give some arrays' blocks, each once, when the steps get near them.

    Dask starts any task that waits for nothing, so its idle threads would read a whole archive
    ahead of the steps. The tasks of other layers may not be changed, since a key must name one
    task. So the few that make a block are run, as they are, inside one of ours that waits.
    """

    def __init__(self, arrays: Sequence[da.Array], name: str) -> None:
        blocks = [key for x in arrays for key in dask.core.flatten(x.__dask_keys__())]
        graph = blocks and da.optimize(HighLevelGraph.merge(*(x.dask for x in arrays)), blocks)
        # With fusion off Dask keeps annotations, which our tasks would not have.
        self._name, self._graph = name, graph if isinstance(graph, dict) else {}
        needs = {key: x.dependencies & self._graph.keys() for key, x in self._graph.items()}
        self._users = Counter([*blocks, *(key for keys in needs.values() for key in keys)])
        self._reads: dict[Any, float] = {}  # how many lie behind each key
        for key in dask.core.toposort(self._graph, needs):
            task, count = self._graph[key], max(1, sum(self._reads[x] for x in needs[key]))
            # A cluster finds the barrier of a rechunk by its key, so that must stay a task.
            count *= type(task) is not DataNode
            self._reads[key] = math.inf if task.block_fusion else count
        self._parts: dict[Any, tuple[dict[Any, Any], list[Any]]] = {}
        self._needed: dict[Any, dict[Any, int]] = defaultdict(dict)

    def block(self, key: Any, chain: Any, run: int) -> TaskRef:
        """Refer to a block, which one `chain` of tasks needs in this `run` of steps."""
        waiting = [key] * self._is_read(key)
        for each in waiting:
            if run < self._needed[each].get(chain, run + 1):
                self._needed[each][chain] = run
                waiting += filter(self._is_read, self._split(each)[1])
        return self._ref(key)

    def tasks(self, states: dict[Any, list[Any]]) -> Iterable[Task]:
        """Make the tasks, given the keys of each chain's `states` after each run.

        One run's forcing is read while the run before it is computed. A block that several chains
        share waits for them all, or one could run ahead and leave the archive in memory.
        """
        for key, chains in self._needed.items():
            (inner, outer), run = self._split(key), min(chains.values()) - 2
            waits = [TaskRef(states[chain][run]) for chain in chains] if run >= 0 else []
            if len(waits) > 1:  # so that the states are not all sent to one worker
                empty = [Task((f"turn_{self._name}", x.key), _given, None, x) for x in waits]
                waits = [x.ref() for x in empty]
                yield from empty
            read = functools.partial(_read, inner, key, outer)
            yield Task(self._ref(key).key, read, List(*map(self._ref, outer)), *waits)

    def _is_read(self, key: Any) -> bool:
        return 0 < self._reads.get(key, 0) <= _MOST_READS

    def _ref(self, key: Any) -> TaskRef:
        return TaskRef((self._name, key) if self._is_read(key) else key)

    def _split(self, key: Any) -> tuple[dict[Any, Any], list[Any]]:
        """Give the tasks that only this key needs, and the other keys that those need."""
        if key not in self._parts:
            inner, outer = [key], set()
            for each in inner:
                for below in sorted(self._graph[each].dependencies, key=str):
                    alone = self._users[below] == 1 and self._is_read(below)
                    inner.append(below) if alone else outer.add(below)
            self._parts[key] = {x: self._graph[x] for x in inner}, sorted(outer, key=str)
        return self._parts[key]


def _read(tasks: dict[Any, Any], key: Any, keys: list[Any], values: list[Any], *after: Any) -> Any:
    known = {name: DataNode(name, value) for name, value in zip(keys, values, strict=True)}
    return dask.core.get(tasks | known, [key])[0]


def _given(value: Any, *after: Any) -> Any:
    """Give the value. A task of this waits until those that it comes `after` are done."""
    return value
