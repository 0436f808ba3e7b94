"""Noticing that a module has changed, where its graph cannot rule that out."""

from collections.abc import Iterator
from typing import Any

import torch

from ftorch_dask._model import internals

_LARGEST_SUMMED = 1 << 20
_TORCH_OWNS = frozenset(vars(torch.nn.Module()))


def fingerprint(module: torch.nn.Module) -> dict[str, Any]:
    """A cheap summary of each parameter, buffer and plain attribute."""
    return {name: _summary(value) for name, value in _state(module)}


def _state(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    yield from module.named_parameters()
    yield from module.named_buffers()
    for path, each in module.named_modules():
        for name, value in list(vars(each).items()):
            if name not in _TORCH_OWNS and not name.startswith("__") and not callable(value):
                yield f"{path}.{name}".lstrip("."), value


def _summary(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # The version misses writes through `.data`, and the sum misses writes that were undone.
        small = value.layout == torch.strided and value.numel() <= _LARGEST_SUMMED
        content = value.detach().contiguous().view(-1).view(torch.uint8) if small else None
        total = None if content is None else int(content.sum())
        return value.shape, internals.version(value), total
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [_summary(item) for item in value]
    if hasattr(value, "tobytes"):
        return hash(value.tobytes())
    return repr(value) if isinstance(value, int | float | str | None) else None
