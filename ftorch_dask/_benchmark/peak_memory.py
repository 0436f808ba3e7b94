"""The most memory that each worker's process holds while something runs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import distributed
import psutil


@contextmanager
def watched(client: distributed.Client) -> Iterator[dict[str, int]]:
    """Gives a dict that, on leaving, has each worker's peak resident bytes by its address."""
    peaks: dict[str, int] = {}
    client.run(_start)
    try:
        yield peaks
    finally:
        peaks.update(client.run(_stop, on_error="ignore"))


class _Watch(threading.Thread):
    """Dask's own monitor looks twice a second, which misses most chunks."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.done, self.peak = threading.Event(), psutil.Process().memory_info().rss

    def run(self) -> None:
        process = psutil.Process()
        while not self.done.wait(0.02):
            self.peak = max(self.peak, process.memory_info().rss)


_WATCHES: dict[str, _Watch] = {}


def _start(dask_worker: distributed.Worker) -> None:
    _WATCHES[dask_worker.id] = _Watch()
    _WATCHES[dask_worker.id].start()


def _stop(dask_worker: distributed.Worker) -> int:
    watch = _WATCHES.pop(dask_worker.id, None) or _Watch()  # a restarted worker has none
    watch.done.set()
    return watch.peak
