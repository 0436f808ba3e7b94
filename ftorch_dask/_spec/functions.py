"""A user's torch function, as a value that goes to workers."""

from __future__ import annotations

import functools
import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
from torch.overrides import TorchFunctionMode


def name_of(function: Any) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


@dataclass(frozen=True)
class Frozen:
    """A function as it was when a call was made. It takes a list of tensors."""

    token: str
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, function: Callable[..., Any], evidence: bytes = b"") -> Frozen:
        """A function in a module pickles as its name, so its code and `evidence` tell an edit."""
        data, code = cloudpickle.dumps(function), getattr(function, "__code__", None)
        numbers = [x for x in code.co_consts if isinstance(x, int | float)] if code else []
        marks = (data, code.co_code if code else b"", repr(numbers).encode(), evidence)
        return cls(hashlib.sha256(b"".join(marks)).hexdigest(), data)

    @property
    def function(self) -> Any:
        return _loaded(self)

    def __call__(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        flowing: list[torch.Tensor] = []  # the latest gradient of the result
        for x in (x for x in tensors if x.requires_grad):
            x.register_hook(functools.partial(_flat_where_unused, flowing))
        if (device := tensors[0].device).type == "cpu":
            y = self.function(*tensors)
        else:
            with device, _Moved(device):
                y = self.function(*tensors)
        if y.requires_grad:
            y = y.clone()
            y.register_hook(lambda gradient: flowing.__setitem__(slice(None), [gradient]))
        return y

    def __dask_tokenize__(self) -> str:
        return self.token


@functools.lru_cache(256)
def _loaded(frozen: Frozen) -> Callable[..., torch.Tensor]:
    return pickle.loads(frozen.data)


def _flat_where_unused(flowing: list[torch.Tensor], gradient: torch.Tensor) -> torch.Tensor:
    """Take 0 times an infinite slope for 0, as where a clip bounds the log of 0."""
    if not flowing or flowing[0].shape != gradient.shape:
        return gradient
    return gradient.masked_fill(gradient.isnan() & (flowing[0] == 0), 0)


class _Moved(TorchFunctionMode):
    """Brings the tensors that a function holds, such as a profile, to the device of its data."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._move(args), **{k: self._move(x) for k, x in (kwargs or {}).items()})

    def _move(self, arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(map(self._move, arg))
        return arg.to(self._device) if isinstance(arg, torch.Tensor) else arg
