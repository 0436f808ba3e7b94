"""Intercepting a model's ATen operations, whatever its format.

This and the recorder use torch's private dispatch stack. If that fails, a model runs as saved.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ftorch_dask._models.devices import without_cudnn
from ftorch_dask._models.program import EXACT, flattened, replaced
from ftorch_dask._spec.errors import UnseedableError

_RAISED = threading.local()  # the latest error that left an interceptor


class Interceptor:
    """While it is entered, this thread's operations come to `run`.

    Random ones draw from a generator of its own, so a trial repeats exactly and leaves the
    caller's random state alone. It is no TorchDispatchMode, since that imports torch's compiler,
    which takes seconds, and sets flags that threads share.
    """

    def __init__(self) -> None:
        self._generators: dict[torch.device, torch.Generator] = {}

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        try:
            return self._dispatch(operator, args, kwargs or {})
        except Exception as error:
            _RAISED.error = error
            raise

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        defaults = _defaults(operator)
        with torch._C.DisableTorchFunction():
            return self.run(operator, defaults | dict(zip(defaults, args, strict=False)) | kwargs)

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        if not draws(operator, args) or args.get("generator"):
            return operator(**args)
        name = operator.overloadpacket.__name__
        if name == "native_dropout":  # which takes no generator
            x, kept = args["input"], 1 - args["p"]
            mask = Interceptor.run(
                self, torch.ops.aten.bernoulli.p, {"self": x, "p": kept, "generator": None}
            )
            return x * mask * (1 / kept if kept else 0.0), mask.bool()
        if seeded := operator if "generator" in args else overload(operator, name, "generator"):
            devices = (x.device for x in flattened(args.values(), torch.Tensor))
            device = args.get("device") or next(devices, torch.device("cpu"))
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(0)
            return seeded(**args | {"generator": self._generators[device]})
        return operator(**args)


@contextlib.contextmanager
def unintercepted() -> Iterator[None]:
    """Set aside this thread's interceptors, so that they see nothing of what is done meanwhile."""
    count = torch._C._len_torch_dispatch_stack()
    entered = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
    try:
        yield
    finally:
        for each in reversed(entered):
            torch._C._push_on_torch_dispatch_stack(each)


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """Restore an error from an interceptor, whose type and text TorchScript drops."""
    vars(_RAISED).pop("error", None)
    try:
        yield
    except RuntimeError as error:
        original = vars(_RAISED).pop("error", None)
        if isinstance(original, UnseedableError):
            raise original from None
        if original and (text := str(error).rstrip()).endswith("\nRuntimeError:"):
            error.args = (f"{text} {original}",)
        raise


def can_intercept() -> bool:
    return hasattr(torch._C, "_push_on_torch_dispatch_stack")


class Convolutions(Interceptor):
    """Tells each convolution whether it may use `tf32`.

    Tracing bakes that in, as True, and anything else would ask a switch that threads share.
    """

    supports_higher_order_operators = True

    def __init__(self, tf32: bool) -> None:
        super().__init__()
        self._tf32 = tf32

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not hasattr(operator, "overloadpacket"):  # such as torch.cond, whose branches are hidden
            with contextlib.nullcontext() if self._tf32 else without_cudnn():
                return operator(*args, **kwargs)
        if operator.overloadpacket.__name__ in ("convolution", "_convolution"):
            return super()._dispatch(operator, args, kwargs)
        return operator(*args, **kwargs)

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        cudnn = torch.backends.cudnn
        switches = {
            "benchmark": cudnn.benchmark,
            "deterministic": cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
            "cudnn_enabled": cudnn.enabled,
            "allow_tf32": self._tf32,
        }
        return torch.ops.aten._convolution.default(**args | switches)


class Jitter(Interceptor):
    """Moves what each inexact operation takes and gives, by a few units in the last place.

    All move one way, by the `sign`, since a model may be at the edge of a root's domain.
    """

    def __init__(self, sign: int) -> None:
        super().__init__()
        self._sign, self._noise = sign, torch.Generator().manual_seed(0)

    def _shake(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point():
            noise = torch.rand(x.shape, generator=self._noise, dtype=x.dtype)
            noise *= (x != x.round()) | (x.abs() > 1024)  # masks and indices are exact
            x.mul_(1 + self._sign * 16 * torch.finfo(x.dtype).eps * noise)
        return x

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        if operator.is_view or name.removesuffix("_") in EXACT or "unsafe" in name:
            return super().run(operator, args)
        if torch.Tag.pointwise not in operator.tags and not operator._schema.is_mutable:
            # A sum rounds as its terms do, which may be far larger than it is.
            args = {
                k: replaced(x, torch.Tensor, lambda x: self._shake(x.clone()))
                for k, x in args.items()
            }
        result = super().run(operator, args)
        if name.startswith("gelu"):  # torch's own cancels in the lower tail
            result += self._sign * 4 * torch.finfo(result.dtype).eps
        for x in flattened([result], torch.Tensor):
            self._shake(x)
        return result


def draws(operator: Any, args: dict[str, Any]) -> bool:
    """Whether this call draws random numbers. Torch's tag says only that the operator may."""
    return _may_draw(operator) and all(
        args.get(name) not in (0, False) for name in ("dropout", "dropout_p", "train", "training")
    )


def version(tensor: torch.Tensor) -> int:
    """Count the writes to a tensor, or give 0 if torch will not say."""
    return getattr(tensor, "_version", 0)


def arguments(operator: Any) -> list[Any]:
    return operator._schema.arguments


@functools.cache
def _defaults(operator: Any) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in arguments(operator)}
    if "memory_format" in defaults:  # schemas give these as numbers
        defaults["memory_format"] = None
    return defaults


@functools.cache
def _may_draw(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


@functools.cache
def overload(operator: Any, name: str, *more: str) -> Any:
    """Find the operator of this name that takes `operator`'s arguments and `more`, if any does."""
    packet, wanted = getattr(torch.ops.aten, name, None), {*_defaults(operator), *more}
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return next((each for each in overloads if set(_defaults(each)) == wanted), None)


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
