"""A rollout as lazy arrays: for each chunk, a chain of tasks that each take a run of steps."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import dask.array as da
import dask.config
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, List, Task, TaskRef
from dask.utils import parse_bytes

from ftorch_dask._dask.carrier import Persisted, carried, hint_if_large
from ftorch_dask._dask.chunks import Chunks, chunk_bytes, chunks_of, common_chunks, rechunked
from ftorch_dask._dask.layers import task_name
from ftorch_dask._dask.pacing import Reads, handed_on, pause
from ftorch_dask._dask.worker import execute
from ftorch_dask._formats.archive import Archive
from ftorch_dask._kernel.rollout import renew, run_steps
from ftorch_dask._kernel.samples import namespace
from ftorch_dask._step.job import Job, Operand
from ftorch_dask._step.stepping import Stepping

Block = dict[Hashable, int]


class Unfinished(NamedTuple):
    """The `results` of a run that was cut short, and the blocks that each of them is `missing`."""

    results: Sequence[da.Array]
    missing: Sequence[Sequence[tuple[int, ...]]]


@dataclass(frozen=True)
class Rollout:
    """A job for one step, and its `arrays`. `sizes` are those of that job's batch and halo dims.

    A task takes up to `length` steps, if that is given.
    """

    job: Job
    stepping: Stepping
    steps: int
    arrays: Sequence[Any]
    sizes: Mapping[Hashable, int]
    length: int | None = None

    @property
    def operands(self) -> list[Operand]:
        """What each step gives."""
        return [*self.job.produced, *(self.job.sources[n] for n in self.stepping.advanced)]

    @functools.cached_property
    def chunks(self) -> Chunks:
        """Halo dims are whole, since neighbours would have to trade state at every step."""
        first = [x[0, ...] if n in self.stepping.forced else x for n, x in enumerate(self.arrays)]
        whole = {dim: edges[-1:] for dim, edges in self.job.grid.edges.items()}
        return common_chunks(self.job, first, self.sizes) | whole

    @functools.cached_property
    def runs(self) -> list[range]:
        """Cut the steps so that the results have regular chunks, of bounded size."""
        every, room = self.stepping.every, parse_bytes(dask.config.get("array.chunk-size")) // 2
        forced = [self.job.sources[number] for number in self.stepping.forced]
        each: float = chunk_bytes(self.job, forced, self.chunks)
        each += chunk_bytes(self.job, self.operands, self.chunks) / every
        lazy = (
            self.arrays[n] for n in self.stepping.forced if isinstance(self.arrays[n], da.Array)
        )
        given = max((x.chunksize[0] for x in lazy), default=self.steps)
        length = self.length or max(1, min(given, int(room / max(each, 1))))
        length -= length % every if every < length < self.steps else 0
        return [range(self.steps)[i : i + length] for i in range(0, self.steps, length)]

    def compute(
        self, archive: Archive, persisted: Persisted | None, earlier: Unfinished | None = None
    ) -> list[da.Array]:
        """Give each of `operands`, with the kept steps as a first dim."""
        if persisted is None:
            hint_if_large(archive)
        model, sources = carried(archive, persisted), self._sources()
        stored = [x.name for x in earlier.results] if earlier else None
        token = tokenize(
            self.job, self.stepping, self.runs, model.name, [x.name for x in sources], stored
        )
        names = [f"{task_name(x.name)}-{tokenize(token, i)}" for i, x in enumerate(self.operands)]
        chain = _Chain(
            self, f"ftorch_{task_name(self.job.name)}", token, model, sources, names, earlier
        )
        blocks = (
            dict(zip(self.chunks, x, strict=True))
            for x in np.ndindex(*map(len, self.chunks.values()))
        )
        # A run at a time, so that a read which several share waits only for the earliest.
        runs = itertools.zip_longest(*map(chain.tasks, blocks), fillvalue=[])
        tasks = {
            task.key: task for run in runs for each in run for task in each
        } | chain.reads.tasks
        needs: list[Any] = [model, *sources, *(earlier.results if earlier else ())]
        graph = HighLevelGraph.from_collections(f"ftorch_rollout-{token}", tasks, needs)
        kept = tuple(filter(None, (len(self.stepping.kept(run)) for run in self.runs)))
        xp = next((xp for x in sources if (xp := namespace(x._meta)) is not np), np)
        core = {dim: (n,) for dim, n in self.job.core_sizes.items()}
        results = []
        for number, (name, x) in enumerate(zip(names, self.operands, strict=True)):
            picks = {task.key: task for task in chain.picks[number]}
            layers = {**graph.layers, name: picks}
            own = HighLevelGraph(
                layers,
                {
                    **graph.dependencies,
                    name: {f"ftorch_rollout-{token}"} | {each.name for each in needs},
                },
            )
            chunks = core | chunks_of(self.job, x, self.chunks)
            meta = xp.empty((0,) * (1 + len(x.dims)), x.dtype)
            results.append(da.Array(own, name, (kept, *(chunks[dim] for dim in x.dims)), meta=meta))
        return results

    def done(self, earlier: Unfinished) -> dict[tuple[int, ...], int]:
        """Count the whole chunks along the steps, for each chunk of the data that lacks some."""
        found: dict[tuple[int, ...], int] = {}
        for operand, missing in zip(self.operands, earlier.missing, strict=True):
            for row, *index in missing:
                key = tuple(
                    dict(zip(operand.dims, index, strict=True)).get(x, 0) for x in self.chunks
                )
                found[key] = min(row, found.get(key, row))
        return found

    def _sources(self) -> list[da.Array]:
        dim, found = self.stepping.dim, []
        chunks = self.chunks | {dim: tuple(map(len, self.runs))}
        for number, (source, array) in enumerate(zip(self.job.sources, self.arrays, strict=True)):
            if number in self.stepping.forced:
                source = replace(source, dims=(dim, *source.dims))
            found.append(rechunked(self.job, source, array, chunks, hashed=False))
        return found


class _Chain:
    """Makes the tasks of each chunk, and gathers the `picks` that take each result from them."""

    def __init__(
        self,
        rollout: Rollout,
        name: str,
        token: str,
        model: da.Array,
        sources: Sequence[da.Array],
        results: Sequence[str],
        earlier: Unfinished | None,
    ) -> None:
        self._rollout, self._model, self._sources = rollout, model, sources
        self._names = f"{name}-{token}", f"{name}_state-{token}", f"{name}_pause-{token}"
        self._results, self._earlier = results, earlier
        self._done = rollout.done(earlier) if earlier else {}
        self.picks: list[list[Any]] = [[] for _ in results]
        counts = math.prod(map(len, rollout.chunks.values()))
        self._run = _Run(rollout.job, rollout.stepping, counts)
        self.reads = Reads([sources[n] for n in rollout.stepping.forced], f"ftorch_forcing-{token}")

    def tasks(self, block: Block) -> Iterator[list[Task]]:
        """Yield the tasks of each run in turn."""
        rollout, stepping, index = self._rollout, self._rollout.stepping, tuple(block.values())
        edges = {dim: [0, *itertools.accumulate(sizes)] for dim, sizes in rollout.chunks.items()}
        place = {dim: range(*edges[dim][i : i + 2]) for dim, i in block.items()}
        kept = [each for run in rollout.runs if (each := stepping.kept(run))]
        done = self._done.get(index, len(kept)) if self._earlier else 0
        start, row, states = kept[done - 1][-1] + 1 if done else 0, done, list[Any]()
        state: Any = List(*(self._block(each.source, block) for each in stepping.carried))
        if self._earlier and done:
            stored = [x.name for x in self._earlier.results]
            for old, (n, name) in itertools.product(range(done), enumerate(stored)):
                own = self._key(n, old, block)
                self.picks[n].append(Alias(own, (name, *own[1:])))
            keys: list[Any] = [
                (name, *self._key(n, done - 1, block)[1:]) for n, name in enumerate(stored)
            ]
            state = Task(None, self._run.restart, List(*map(TaskRef, keys)))
        for number, run in enumerate(rollout.runs if done < len(kept) else ()):
            if not (steps := range(max(start, run.start), run.stop)):
                yield []
                continue
            given = List(*(self._block(n, block, number) for n in self._run.given))
            # One run's forcing is read while the run before it is computed.
            self.reads.hold_back(given.dependencies, states[-2] if len(states) > 1 else None)
            paced = len(rollout.runs) > 2
            tasks = pause((self._names[2], number, *index), first=not states) if paced else []
            key: Any = (self._names[0], number, *index)
            model, waits = TaskRef((self._model.name,)), [x.ref() for x in tasks[-1:]]
            tasks.append(Task(key, self._run, model, place, steps, state, given, *waits))
            if stepping.kept(steps):
                for n, picks in enumerate(self.picks):
                    own = self._key(n, row, block)
                    picks += handed_on(Task(own, operator.getitem, TaskRef(key), n), waits)
                row += 1
            # Apart, so that the next task does not hold on to this one's results.
            states.append((self._names[1], number, *index))
            state = TaskRef(states[-1])
            yield [*tasks, Task(states[-1], operator.getitem, TaskRef(key), -1)]

    def _block(self, number: int, block: Block, run: int = 0) -> TaskRef:
        dims, forced = self._rollout.job.sources[number].dims, self._rollout.stepping.forced
        index = [run] * (number in forced) + [block.get(dim, 0) for dim in dims]
        key: Any = (self._sources[number].name, *index)
        return TaskRef(self.reads.key(key))

    def _key(self, result: int, row: int, block: Block) -> tuple[Any, ...]:
        dims = self._rollout.operands[result].dims
        return (self._results[result], row, *(block.get(dim, 0) for dim in dims))


@dataclass(frozen=True)
class _Run:
    job: Job
    stepping: Stepping
    tasks: int

    @property
    def given(self) -> list[int]:
        """The sources that are not carried from step to step."""
        carried = {each.source for each in self.stepping.carried}
        return [number for number in range(len(self.job.sources)) if number not in carried]

    def __call__(
        self,
        model: np.ndarray,
        place: Any,
        steps: range,
        state: list[Any],
        given: list[Any],
        *after: Any,
    ) -> tuple[Any, ...]:
        found = dict(zip(self.given, given, strict=True))
        found |= {number: found[number][-len(steps) :] for number in self.stepping.forced}
        found |= zip((each.source for each in self.stepping.carried), state, strict=True)
        arrays = [found[number] for number in range(len(found))]
        kernel = functools.partial(run_steps, self.stepping, steps)
        return tuple(execute(self.job, np.asarray(model).item(), arrays, place, self.tasks, kernel))

    def restart(self, stored: list[Any]) -> list[Any]:
        """Give the state that follows the last of some stored steps."""
        last, states = [x[-1, ...] for x in stored], []
        advanced = iter(last[len(self.job.produced) :])
        for each in self.stepping.carried:
            source, like = self.job.sources[each.source], self.job.produced[each.terms[0].result]
            sizes = dict(zip(like.dims, last[each.terms[0].result].shape, strict=True))
            states.append(np.empty([sizes[dim] for dim in source.dims], source.dtype))
            if each.advanced:
                states[-1][...] = next(advanced)
            renew(self.job, each, states[-1], last)
        return states
