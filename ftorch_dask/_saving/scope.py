"""The identifiers and constants of the generated `forward`, and phrases that its sections share.

Users' names reach the source only as quoted text, or with every symbol removed. Beside those named
here, it has ``rows`` for the batch, ``t0...`` for the model's arguments and ``y0...`` for results.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ftorch_dask._plan.levels import Levels
from ftorch_dask._spec.entries import Var
from ftorch_dask._spec.spec import Spec

Lines = Iterator[str]


class Scope:
    """`inputs`, `outputs` and `lengths` go from the spec's names to identifiers."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.inputs = _identifiers("x", spec.inputs.names)
        self.outputs = _identifiers("out", spec.outputs.names)
        self.lengths = _identifiers("n", dict.fromkeys(spec.inputs.dims + spec.outputs.dims))
        self.halo_axes = range(-len(spec.halo), 0)
        self.constants: dict[str, torch.Tensor] = {}
        self.masked = spec.missing in ("skip", "fill")

    def dims(self, name: str) -> tuple[str, ...]:
        """An argument's core dims. A variable that is listed twice comes as it was listed first."""
        return next(var.dims for var in self.spec.inputs.variables if var.name == name)

    def shape(self, middle: Iterable[Any], like: str | None = None) -> str:
        """``[rows, *middle, *halo]``, with the halo lengths of `like` or of the first argument."""
        like = like or next(iter(self.inputs.values()))
        return listed(["rows", *middle, *(f"{like}.size({axis})" for axis in self.halo_axes)])

    def core(self, dims: Iterable[str]) -> list[str]:
        return [self.lengths[dim] for dim in dims]

    def aligned(self, x: str, have: Sequence[str], wanted: Sequence[str]) -> str:
        """`x` with its core dims in the `wanted` order, and length 1 along those that it lacks."""
        order = [1 + have.index(dim) for dim in wanted if dim in have]
        if order != sorted(order):
            x += f".permute({listed([0, *order, *self.halo_axes])})"
        absent = [axis for axis, dim in enumerate(wanted, 1) if dim not in have]
        return x + "".join(f".unsqueeze({axis})" for axis in absent)

    def scales(self, var: Var) -> tuple[np.ndarray, np.ndarray]:
        """A variable's mean and std, in the model's order."""
        levels = Levels({}, {}, dict(self.spec.coords), frozenset(self.spec.coords))
        return levels.scale(var, "mean"), levels.scale(var, "std")

    def constant(self, values: npt.ArrayLike, var: Var, dtype: npt.DTypeLike) -> str:
        """Keep `values`, which lie over a variable's core dims, as a buffer."""
        array = np.array(values, dtype)
        # Of full rank, since torch does not promote a tensor's dtype to a 0-d tensor's.
        shape = (1, *(array.shape or (1,) * len(var.dims)), *(1 for _ in self.halo_axes))
        name = f"scale{len(self.constants)}"
        self.constants[name] = torch.tensor(array.reshape(shape))
        return f"self.{name}"


def listed(items: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, items))}]"


def require(condition: str, message: str) -> str:
    return f"assert {condition}, {json.dumps(message.encode('ascii', 'replace').decode())}"


def require_fit(x: str, dtype: torch.dtype, name: str) -> Lines:
    """Stop before a cast to integers, where torch would make up a number."""
    if not (dtype.is_floating_point or dtype.is_complex):
        message = f"{name} has NaN, fractions or other values that {dtype} cannot hold"
        yield require(f"torch.equal({x}.to({dtype}).to({x}.dtype), {x})", message)


def _identifiers(prefix: str, names: Iterable[str]) -> dict[str, str]:
    return {
        name: f"{prefix}{number}_{re.sub('[^A-Za-z0-9]', '_', name)}"
        for number, name in enumerate(names)
    }
