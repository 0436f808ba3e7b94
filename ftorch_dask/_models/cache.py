"""The models that this process has loaded."""

import threading
from collections import Counter, OrderedDict
from typing import NamedTuple

import torch

from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._models.loaded import LoadedModel
from ftorch_dask._spec.errors import whole_number
from ftorch_dask._spec.options import setting

_Key = tuple[str, torch.device, bool]  # a model's hash, its device, and whether dropout is on
_MODELS: OrderedDict[_Key, LoadedModel] = OrderedDict()
_COUNTS: Counter[str] = Counter()
_LOCK, _LOADING = threading.Lock(), threading.Lock()  # two, so that a slow load delays no hit


class CacheInfo(NamedTuple):
    loads: int
    hits: int
    size: int


def load(archive: Archive, device: torch.device, keep_dropout: bool = False) -> LoadedModel:
    """Return the model on `device`. It is loaded once, however many threads ask."""
    key = (archive.sha256, device, keep_dropout)
    if found := _find(key):
        return found
    # Weights made under a caller's inference_mode could never be differentiated through.
    with _LOADING, torch.inference_mode(False):
        if found := _find(key):
            return found
        model = LoadedModel(archive, device, keep_dropout)
        limit = whole_number(setting("cache_size"), "ftorch.cache_size")
        with _LOCK:
            _COUNTS["loads"] += 1
            _MODELS[key] = model
            # The limit is for each device, since a GPU's model is also loaded on the CPU.
            for old in [each for each in _MODELS if each[1] == device][:-limit]:
                del _MODELS[old]
        return model


def _find(key: _Key) -> LoadedModel | None:
    with _LOCK:
        if key in _MODELS:
            _COUNTS["hits"] += 1
            _MODELS.move_to_end(key)
        return _MODELS.get(key)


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
    with _LOCK:
        return CacheInfo(_COUNTS["loads"], _COUNTS["hits"], len(_MODELS))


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
    with _LOCK:
        _MODELS.clear()
        _COUNTS.clear()
