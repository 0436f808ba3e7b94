"""Run trained PyTorch parameterizations over xarray and Dask data."""

import importlib
from typing import TYPE_CHECKING, Any

# These add .ftorch to xarray, and our defaults to Dask's config.
from ftorch_dask import _accessor  # noqa: F401
from ftorch_dask._spec import options as _options  # noqa: F401
from ftorch_dask._spec.version import __version__ as __version__

# Names are imported on first use, so that the command's --help does not wait for torch.
_HOMES = {
    "_spec.entries": ("Concat", "Stack"),
    "_spec.arguments": ("Const",),
    "_spec.variables": ("Derived", "Noise", "Var"),
    "_grids.boundaries": ("Faces",),
    "tensors": ("from_array", "from_blob"),
    "_map_blocks": ("map_blocks",),
    "model": ("Model",),
    "_io.archives.opening": ("open_archive",),
    "_io.results.writing": ("write",),
    "_workflows.scoring.scores": ("score",),
    "_io.report": ("report",),
    "parameterization": ("Parameterization", "load"),
    "_benchmark": ("benchmark",),
    "_engine.worker": ("worker_table",),
    "_spec.errors": ("ModelError",),
    "_models.loaded": ("cache_info", "clear_cache"),
}

if TYPE_CHECKING:
    from ftorch_dask._benchmark import benchmark as benchmark
    from ftorch_dask._engine.worker import worker_table as worker_table
    from ftorch_dask._grids.boundaries import Faces as Faces
    from ftorch_dask._io.archives.opening import open_archive as open_archive
    from ftorch_dask._io.report import report as report
    from ftorch_dask._io.results.writing import write as write
    from ftorch_dask._map_blocks import map_blocks as map_blocks
    from ftorch_dask._models.loaded import cache_info as cache_info, clear_cache as clear_cache
    from ftorch_dask._spec.arguments import Const as Const
    from ftorch_dask._spec.entries import Concat as Concat, Stack as Stack
    from ftorch_dask._spec.errors import ModelError as ModelError
    from ftorch_dask._spec.variables import Derived as Derived, Noise as Noise, Var as Var
    from ftorch_dask._workflows.scoring.scores import score as score
    from ftorch_dask.model import Model as Model
    from ftorch_dask.parameterization import Parameterization as Parameterization, load as load
    from ftorch_dask.tensors import from_array as from_array, from_blob as from_blob
else:
    __all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    if name in ("ftorch", "sympl"):
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals()["__all__"], "__version__"]
