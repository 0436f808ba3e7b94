"""Keeping Dask in step with a chain of tasks, so that memory does not grow along it.

Left alone, Dask's idle threads read all the input ahead of the chain, and it runs the whole chain
before it takes any result away.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, cast

import dask.array as da
from dask.core import flatten
from dask.task_spec import Alias, DataNode, List, Task, TaskRef


def pause(key: tuple[Any, ...], *, first: bool) -> list[Task]:
    """Make empty tasks, the last of which one link of a chain should wait for.

    A root of its own puts the link behind whatever takes the results of the link before. Dask's
    ordering looks for those only once it has met a fork, which the `first` link brings.
    """

    def tree(key: tuple[Any, ...], depth: int) -> list[Task]:
        below = [tree((*key, side), depth - 1) for side in (0, 1)] if depth else []
        own = Task(key, _first, None, List(*(each[-1].ref() for each in below)))
        return [*(task for each in below for task in each), own]

    return tree(key, 2 * first)


def handed_on(task: Task, done: Sequence[TaskRef]) -> list[Task]:
    """Give a task that takes a link's result, as two if the link has waited for one that is `done`.

    Dask orders a task early if it completes a join, and then whatever follows from it alone.
    """
    if not done:
        return [task]
    name, *index = cast(tuple[Any, ...], task.key)
    first = task.substitute({}, (f"taken_{name}", *index))
    return [first, Task(task.key, _first, first.ref(), *done)]


class Reads:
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
