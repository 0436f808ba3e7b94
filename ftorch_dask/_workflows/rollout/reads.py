"""Reading a rollout's forcing only just before it is needed.

Dask starts any task that waits for nothing, so its idle threads would read a whole archive ahead of
a chain of steps. The tasks of other layers may not be changed, since a key must name one task. So
the few that make a block are run, as they are, inside a task of ours that waits for a step.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import dask.array as da
import dask.core
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

_MOST_READS = 64  # behind one block. More is a computation, which Dask should spread out


class Reads:
    """Makes `tasks` that give some arrays' blocks, each once, when the steps get near them."""

    def __init__(self, arrays: Sequence[da.Array], name: str) -> None:
        blocks = [key for x in arrays for key in flatten(x.__dask_keys__())]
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
                empty = [Task((f"turn_{self._name}", x.key), given, None, x) for x in waits]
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


def given(value: Any, *after: Any) -> Any:
    """Give the value. A task of this waits until those that it comes `after` are done."""
    return value
