"""How packed tensors and constants make up a model's arguments."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ftorch_dask._spec.dtypes import numpy_dtype

Place = int | str | tuple[int | str, int]  # an argument's position or key, and an index in a list


class Const:
    """An argument that is the same for every sample, and has no batch axis.

    Parameters
    ----------
    value : number, bool, str, tensor or array
        It is copied. An array reaches the model as a tensor of its own dtype.

    Examples
    --------
    >>> Const(1800.0)
    Const(1800.0)
    >>> Const(torch.zeros(2, 5, dtype=torch.int64))
    Const(<int64 tensor of shape (2, 5)>)
    """

    def __init__(self, value: Any) -> None:
        self.value: Any = value.item() if isinstance(value, np.generic) else value
        if not isinstance(self.value, bool | int | float | str):
            array = np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
            if array.dtype.kind not in "biuf" or not hasattr(value, "dtype"):
                raise TypeError(
                    "A Const is a number, a bool, a string, or a tensor or array of real numbers, "
                    f"not {value!r:.60}."
                )
            self.value = np.array(array, numpy_dtype(array.dtype), order="C")
        content = self.value.tobytes() if isinstance(self.value, np.ndarray) else b""
        self._token = hashlib.sha256(repr(self).encode() + content).hexdigest()

    def on(self, device: torch.device) -> Any:
        """Give the argument. A tensor is new each time, since a model may write to it."""
        value = self.value
        return torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._token == other._token

    def __hash__(self) -> int:
        return hash(self._token)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __repr__(self) -> str:
        if isinstance(self.value, np.ndarray):
            return f"Const(<{self.value.dtype} tensor of shape {self.value.shape}>)"
        return f"Const({self.value!r})"


Argument = int | Const | tuple[int | Const, ...]


@dataclass(frozen=True)
class Signature:
    """Each argument is a tensor's number, a Const, or a list of those. `keys` name them."""

    arguments: tuple[Argument, ...]
    keys: tuple[str, ...] | None = None

    @property
    def items(self) -> dict[Place, int | Const]:
        """Give each tensor's number and each Const, by its place."""
        found: dict[Place, int | Const] = {}
        places: Sequence[int | str] = self.keys or range(len(self.arguments))
        for key, each in zip(places, self.arguments, strict=True):
            if isinstance(each, tuple):
                found |= {(key, i): item for i, item in enumerate(each)}
            else:
                found[key] = each
        return found

    @property
    def places(self) -> list[Place]:
        return [place for place, each in self.items.items() if isinstance(each, int)]

    def filled(self, tensors: Sequence[Any], constant: Callable[[Const], Any]) -> list[Any]:
        """List the arguments, from an item for each tensor and what `constant` gives."""

        def fill(each: Argument) -> Any:
            if isinstance(each, tuple):
                return list(map(fill, each))
            return tensors[each] if isinstance(each, int) else constant(each)

        return list(map(fill, self.arguments))

    def bound(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Give the positional and the keyword arguments of a call."""
        values = self.filled(tensors, lambda const: const.on(tensors[0].device))
        return ((), dict(zip(self.keys, values, strict=True))) if self.keys else (tuple(values), {})
