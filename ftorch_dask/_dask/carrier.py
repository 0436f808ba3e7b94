"""The model as one key in a graph.

A key, unlike scattered data, is rebuilt when its worker dies; unlike a plain argument, it is not
repeated in every task; and unlike a worker plugin, it works on every scheduler.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import dask.array as da
import dask.config
import distributed
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode
from dask.utils import format_bytes

from ftorch_dask._formats.archive import Archive
from ftorch_dask._runtime.warning import warn

_LARGE = 10**7  # where Dask starts to warn of a large graph
_HINTED: set[str] = set()


def carried(
    archive: Archive, persisted: Persisted | None = None, *, apart: bool = False
) -> da.Array:
    """A 0-d array that holds the model, or points at the cluster's copy.

    Dask fuses a layer with the roots that only it uses, and to do so builds all of its tasks before
    it culls any. It leaves alone a root with an annotation of its own, which `apart` adds.
    """
    name = _key(archive)[0]
    annotations = {"ftorch": "model"} if apart else None
    if persisted:
        layer: MaterializedLayer = _PersistedLayer(_Pointer(persisted), annotations)
    else:
        layer = MaterializedLayer({_key(archive): _node(archive)}, annotations)
    return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, (), dtype=object)


def _key(archive: Archive) -> tuple[str]:
    return (f"ftorch_model-{archive.sha256[:32]}",)


def _node(archive: Archive) -> DataNode:
    holder = np.empty((), object)
    holder[()] = archive
    return DataNode(_key(archive), holder)


def current_client() -> distributed.Client | None:
    try:
        return distributed.get_client()
    except ValueError:
        return None


class Persisted:
    """A model that a cluster's scheduler holds."""

    def __init__(self, archive: Archive, client: distributed.Client) -> None:
        self.archive, self.client = archive, client
        self._lock = threading.Lock()
        self._future = self._send()

    def future(self) -> distributed.Future:
        with self._lock:
            if self._future.cancelled():  # as after client.restart()
                self._future = self._send()
            return self._future

    def _send(self) -> distributed.Future:
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            (future,) = distributed.futures_of(self.client.persist(carried(self.archive)))
        return future


class _Pointer(Mapping):
    """The model's key, looked up at each compute: a lazy result can outlive a future."""

    def __init__(self, persisted: Persisted) -> None:
        self._persisted, self._key = persisted, _key(persisted.archive)

    def __getitem__(self, key: Any) -> distributed.Future | DataNode:
        if key != self._key:
            raise KeyError(key)
        held = self._persisted
        return held.future() if held.client is current_client() else _node(held.archive)

    def __iter__(self) -> Iterator[tuple[str]]:
        return iter([self._key])

    def __len__(self) -> int:
        return 1

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _PersistedLayer(MaterializedLayer):
    has_legacy_tasks = True  # a future counts as one, and Dask would look only once


def hint_if_large(archive: Archive) -> None:
    if len(archive.data) > _LARGE and archive.sha256 not in _HINTED and current_client():
        _HINTED.add(archive.sha256)
        warn(
            f"{archive.name} is {format_bytes(len(archive.data))}, and goes to the cluster with "
            "every compute. Use fd.Model(...).persist() to send it once.",
        )
