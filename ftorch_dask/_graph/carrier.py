"""The model as one key in a graph.

A key, unlike scattered data, is rebuilt when its worker dies; unlike a plain argument, it is not
repeated in every task; and unlike a worker plugin, it works on every scheduler.
"""

from __future__ import annotations

import warnings

import dask.array as da
import dask.config
import distributed
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode
from dask.utils import format_bytes

from ftorch_dask._model.archive import Archive

_LARGE = 10**7  # where Dask starts to warn of a large graph
_HINTED: set[str] = set()


def carried(
    archive: Archive, persisted: Persisted | None = None, *, apart: bool = False
) -> da.Array:
    """A 0-d array that holds the model, or points at the cluster's copy.

    Dask fuses a layer with the roots that only it uses, and to do so builds all of its tasks before
    it culls any. It leaves alone a root with an annotation of its own, which `apart` adds.
    """
    name = f"ftorch_model-{archive.sha256[:32]}"
    holder = np.empty((), object)
    holder[()] = archive
    node = persisted.future() if persisted else DataNode((name,), holder)
    layer = MaterializedLayer({(name,): node}, annotations={"ftorch": "model"} if apart else None)
    return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, (), dtype=object)


def current_client() -> distributed.Client | None:
    try:
        return distributed.get_client()
    except ValueError:
        return None


class Persisted:
    """A model that a cluster's scheduler holds."""

    def __init__(self, archive: Archive, client: distributed.Client) -> None:
        self._archive, self.client = archive, client
        self._send()

    def future(self) -> distributed.Future:
        if self._future.cancelled():  # as after client.restart()
            self._send()
        return self._future

    def _send(self) -> None:
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            (self._future,) = distributed.futures_of(self.client.persist(carried(self._archive)))


def hint_if_large(archive: Archive) -> None:
    if len(archive.data) > _LARGE and archive.sha256 not in _HINTED and current_client():
        _HINTED.add(archive.sha256)
        warnings.warn(
            f"{archive.name} is {format_bytes(len(archive.data))}, and goes to the cluster with "
            "every compute. Use fd.Model(...).persist() to send it once.",
            stacklevel=2,
        )
