"""Giving a model's own random operations numbers of our choosing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ftorch_dask._program.dispatch import Interceptor, draws

# Gives the pass's next draw: of this shape, and standard normal or else uniform in [0, 1).
Supply = Callable[[Sequence[int], bool], Tensor]
_NORMAL = ("randn", "normal", "log_normal")
# Each distribution, from its standard values and the operator's arguments.
_FORMS: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "randn": lambda z, args: z,
    "rand": lambda u, args: u,
    "normal": lambda z, args: _affine(z, args["std"], args["mean"]),
    "log_normal": lambda z, args: _affine(z, args["std"], args["mean"]).exp(),
    "uniform": lambda u, args: _affine(u, args["to"] - args["from"], args["from"]),
    "bernoulli": lambda u, args: u < args["p" if "p" in args else "self"],
    "exponential": lambda u, args: -(u + 2.0**-25).clamp(max=1 - 2.0**-24).log() / args["lambd"],
    "randint": lambda u, args: _whole(u, args.get("low", 0), args["high"]),
}


class UnseedableError(ValueError):
    """A draw cannot be made to follow a seed. The text says why."""


def shaped(name: str, args: dict[str, Any], shape: Sequence[int], supply: Supply) -> Tensor:
    """Give what the operation of this name would draw."""
    if (name := name.removesuffix("_like")) not in _FORMS:
        raise UnseedableError(f"aten.{name} has no seeded form")
    return _FORMS[name](supply(shape, name in _NORMAL), args)


class Redraw(Interceptor):
    """While it is entered, every random operation takes its numbers from `supply`."""

    def __init__(self, supply: Supply) -> None:
        super().__init__()
        self._supply = supply

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        if not draws(operator, args):
            return operator(**args)
        full = operator.overloadpacket.__name__
        if full == "native_dropout":
            x, kept = args["input"], 1 - args["p"]
            mask = self._supply(x.shape, False).to(x.device) < kept
            return x * mask * (1 / kept if kept else 0.0), mask
        # Torch's own call gives the result's shape, strides and dtype, and checks the arguments.
        result = (
            args["self"] if full.endswith("_") else super().run(operator, args | self._own(args))
        )
        if full == "multinomial" and (args["replacement"] or args["num_samples"] == 1):
            edges = args["self"].double().cumsum(-1)
            picks = self._supply(result.shape, False).to(edges.device) * edges[..., -1:]
            return result.copy_(torch.searchsorted(edges, picks.contiguous(), right=True))
        if not isinstance(result, Tensor) or result.is_complex():
            raise UnseedableError(f"aten.{full} has no seeded form")

        def supply(shape: Sequence[int], normal: bool) -> Tensor:
            return self._supply(shape, normal).to(result.device, widened(result.dtype))

        return result.copy_(shaped(full.removesuffix("_"), args, result.shape, supply))

    def _own(self, args: dict[str, Any]) -> dict[str, Any]:
        """Leave a generator that the model holds as it is, like the caller's."""
        return {"generator": None} if "generator" in args else {}


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _affine(x: Tensor, factor: Any, offset: Any) -> Tensor:
    plain = not isinstance(factor, Tensor) and not isinstance(offset, Tensor)
    return x if plain and (factor, offset) == (1, 0) else x * factor + offset


def _whole(u: Tensor, low: int, high: int) -> Tensor:
    if high - low > 1 << 16:  # past this, 24 random bits would favour some
        raise UnseedableError("aten.randint has no seeded form for over 65,536 values")
    return (u.double() * (high - low)).long() + low
