"""Run trained PyTorch parameterizations over xarray and Dask data."""

import importlib
from typing import TYPE_CHECKING, Any

from ftorch_dask._base import config as _config  # noqa: F401 (adds our defaults to Dask's config)
from ftorch_dask._front import accessor as _accessor  # noqa: F401 (adds .ftorch to xarray)

if TYPE_CHECKING:
    from ftorch_dask._base.entries import Concat, Stack, Var
    from ftorch_dask._base.tensors import from_array, from_blob
    from ftorch_dask._front.blocks import map_blocks
    from ftorch_dask._front.model import Model
    from ftorch_dask._front.parameterization import Parameterization, load
    from ftorch_dask._front.scaling import benchmark
    from ftorch_dask._front.workers import worker_table
    from ftorch_dask._kernel.forward import ModelError
    from ftorch_dask._model.cache import cache_info, clear_cache

__version__ = "0.1.0"
__all__ = [
    "Concat",
    "Model",
    "ModelError",
    "Parameterization",
    "Stack",
    "Var",
    "benchmark",
    "cache_info",
    "clear_cache",
    "from_array",
    "from_blob",
    "load",
    "map_blocks",
    "worker_table",
]

# Names are imported on first use, so that the command's --help does not wait for torch.
_HOMES = {
    "_base.entries": ("Concat", "Stack", "Var"),
    "_base.tensors": ("from_array", "from_blob"),
    "_front.blocks": ("map_blocks",),
    "_front.model": ("Model",),
    "_front.parameterization": ("Parameterization", "load"),
    "_front.scaling": ("benchmark",),
    "_front.workers": ("worker_table",),
    "_kernel.forward": ("ModelError",),
    "_model.cache": ("cache_info", "clear_cache"),
}


def __getattr__(name: str) -> Any:
    if name in ("ftorch", "sympl"):
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
