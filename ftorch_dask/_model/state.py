"""Noticing that a module has changed."""

from typing import Any

import torch

from ftorch_dask._formats import torchscript
from ftorch_dask._program.dispatch import version

_LARGEST_HASHED = 1 << 14
_TORCH_OWNS = frozenset(vars(torch.nn.Module()))


class StatefulModelError(ValueError):
    """The model's result depends on the calls before it."""

    @classmethod
    def of(cls, model: str, attribute: str) -> "StatefulModelError":
        return cls(
            f"{model} changes its own state ({attribute!r}) when it runs, so its results would "
            "depend on the order of chunks. Pass that state in and out, with state=. If the "
            "model was traced or exported in training mode, call .eval() first."
        )


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Give each parameter, buffer and plain attribute by name."""
    found: dict[str, Any] = dict(module.named_parameters()) | dict(module.named_buffers())
    for path, each in module.named_modules():
        own = torchscript.attributes(each) if torchscript.is_compiled(each) else dict(vars(each))
        for name, value in own.items():
            if name not in _TORCH_OWNS and not name.startswith("__") and not callable(value):
                found[f"{path}.{name}".lstrip(".")] = value
    return found


def fingerprint(value: Any) -> Any:
    """Summarize a value cheaply, so that a change to it shows."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized:
            return version(value)
        # The version misses writes through `.data`, and the content misses writes that were undone.
        flat = value.detach().reshape(-1)
        some = flat[:: 1 + len(flat) // _LARGEST_HASHED].clone(
            memory_format=torch.contiguous_format
        )
        return value.shape, version(value), fingerprint(some.view(torch.uint8).numpy(force=True))
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [fingerprint(item) for item in value]
    if hasattr(value, "tobytes"):
        return hash(value.tobytes())
    return repr(value) if isinstance(value, int | float | str | None) else None
