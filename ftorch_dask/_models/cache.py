"""The models that this process has loaded."""

import threading
from collections import OrderedDict
from typing import NamedTuple

import torch

from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._models.loaded import LoadedModel
from ftorch_dask._spec.errors import whole_number
from ftorch_dask._spec.options import setting


class CacheInfo(NamedTuple):
    loads: int
    hits: int
    size: int


_Key = tuple[str, torch.device, bool]  # a model's hash, its device, and whether dropout is on


class _Cache:
    def __init__(self) -> None:
        self.models: OrderedDict[_Key, LoadedModel] = OrderedDict()
        self.loads = self.hits = 0
        self.lock = threading.Lock()
        self.loading = threading.Lock()  # apart, so that a slow load delays no hit

    def find(self, key: _Key) -> LoadedModel | None:
        with self.lock:
            if key in self.models:
                self.hits += 1
                self.models.move_to_end(key)
            return self.models.get(key)

    def add(self, key: _Key, model: LoadedModel) -> LoadedModel:
        limit = whole_number(setting("cache_size"), "ftorch.cache_size")
        with self.lock:
            self.loads += 1
            self.models[key] = model
            # For each device, since a GPU's model is on the CPU too, for its trials.
            for old in [each for each in self.models if each[1] == key[1]][:-limit]:
                del self.models[old]
        return model


_CACHE = _Cache()


def load(archive: Archive, device: torch.device, keep_dropout: bool = False) -> LoadedModel:
    """The model on `device`, loaded once however many threads ask."""
    key = (archive.sha256, device, keep_dropout)
    if found := _CACHE.find(key):
        return found
    # Weights made under a caller's inference_mode could never be differentiated through.
    with _CACHE.loading, torch.inference_mode(False):
        return _CACHE.find(key) or _CACHE.add(key, LoadedModel(archive, device, keep_dropout))


def cache_info() -> CacheInfo:
    """Count what this process's cache of models has done.

    ``client.run(fd.cache_info)`` asks every worker.

    Returns
    -------
    CacheInfo
        A named tuple of the models that were loaded (``loads``), the uses of one that was loaded
        already (``hits``), and the models that are held now (``size``).

    See Also
    --------
    clear_cache, worker_table

    Examples
    --------
    >>> from ftorch_dask import Model
    >>> model = Model(torch.nn.ReLU())
    >>> clear_cache()
    >>> for _ in range(3):
    ...     _ = model.forward([torch.ones(1)])
    >>> cache_info()
    CacheInfo(loads=1, hits=2, size=1)
    """
    with _CACHE.lock:
        return CacheInfo(_CACHE.loads, _CACHE.hits, len(_CACHE.models))


def clear_cache() -> None:
    """Drop this process's models, and start its counts again.

    See Also
    --------
    cache_info

    Examples
    --------
    >>> clear_cache()
    >>> cache_info()
    CacheInfo(loads=0, hits=0, size=0)
    """
    with _CACHE.lock:
        _CACHE.models.clear()
        _CACHE.loads = _CACHE.hits = 0
