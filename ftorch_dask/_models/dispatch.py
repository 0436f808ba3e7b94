"""Intercepting a model's ATen operations, whatever its format.

This and the recorder use torch's private dispatch stack. If that fails, a model runs as saved.
"""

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
# Returns the model's next draw, given its shape and whether it is normal or uniform in [0, 1).
Supply = Callable[[Sequence[int], bool], Tensor]
_DRAW_SWITCHES = ("dropout", "dropout_p", "train", "training")
_NORMAL = ("randn", "normal", "log_normal")
# How to make each distribution from such a draw and the operator's arguments.
_DISTRIBUTIONS: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "randn": lambda z, args: z,
    "rand": lambda u, args: u,
    "normal": lambda z, args: _affine(z, args["std"], args["mean"]),
    "log_normal": lambda z, args: _affine(z, args["std"], args["mean"]).exp(),
    "uniform": lambda u, args: _affine(u, args["to"] - args["from"], args["from"]),
    "bernoulli": lambda u, args: u < args["p" if "p" in args else "self"],
    "exponential": lambda u, args: -(u + 2.0**-25).clamp(max=1 - 2.0**-24).log() / args["lambd"],
    "randint": lambda u, args: _integers(u, args.get("low", 0), args["high"]),
}


class Interceptor:
    """A context in which each of this thread's operations goes through `run`.

    Random operations use a private generator, so a trial repeats exactly and leaves the caller's
    random state alone. This is not a TorchDispatchMode, since that imports torch's compiler, which
    takes seconds, and sets flags that threads share.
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
        """Run one operation, with all its arguments by name. Subclasses override this."""
        if not draws(operator, args) or args.get("generator"):
            return operator(**args)
        name = operator.overloadpacket.__name__
        if name == "native_dropout":  # which takes no generator
            x, kept = args["input"], 1 - args["p"]
            draw = {"self": x, "p": kept, "generator": None}
            mask = Interceptor.run(self, torch.ops.aten.bernoulli.p, draw)
            return x * mask * (1 / kept if kept else 0.0), mask.bool()
        if seeded := operator if "generator" in args else overload(operator, name, "generator"):
            devices = (x.device for x in flattened(args.values(), Tensor))
            device = args.get("device") or next(devices, torch.device("cpu"))
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(0)
            return seeded(**args | {"generator": self._generators[device]})
        return operator(**args)


class ConvolutionTF32(Interceptor):
    """Tells each convolution whether it may use `tf32`.

    Otherwise a traced one would always use it, and others would read a switch that threads share.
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


class BiasWatcher(Interceptor):
    """Notices an additive mask on an encoder layer's fast path, which takes it as a boolean one."""

    found = False

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        if operator.overloadpacket.__name__ == "_transformer_encoder_layer_fwd":
            mask = args["mask"]
            if mask is not None and mask.is_floating_point():
                self.found |= bool(((mask != 0) & (mask > -1e3)).any())
        return super().run(operator, args)


class Jitter(Interceptor):
    """Adds a rounding error of a few units in the last place to each inexact operation.

    All errors have one `sign`, since one direction may take a square root's argument below zero.
    """

    def __init__(self, sign: int, seed: int = 0) -> None:
        super().__init__()
        self._sign, self._noise = sign, torch.Generator().manual_seed(seed)

    def _perturb(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            noise = torch.rand(x.shape, generator=self._noise, dtype=x.dtype).to(x.device)
            noise *= (x != x.round()) | (x.abs() > 1024)  # masks and indices are exact
            x.mul_(1 + self._sign * 16 * torch.finfo(x.dtype).eps * noise)
        return x

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        if operator.is_view or name.removesuffix("_") in EXACT or "unsafe" in name:
            return super().run(operator, args)
        if torch.Tag.pointwise not in operator.tags and not operator._schema.is_mutable:
            # A sum's rounding error follows its terms, which may be far larger than the sum.
            args = replaced(args, Tensor, lambda x: self._perturb(x.clone()))
        result = super().run(operator, args)
        if name.startswith("gelu"):  # torch's GELU loses precision for negative arguments
            result += self._sign * 4 * torch.finfo(result.dtype).eps
        for x in flattened([result], Tensor):
            self._perturb(x)
        return result


class AverageDropout(Interceptor):
    """Gives each dropout mask its mean, so that it drops nothing, and sums the rates in `dropped`.

    A uniform draw counts too, since dropout that is written by hand starts from one.
    """

    dropped = 0.0

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        result = super().run(operator, args)
        if name == "native_dropout" and draws(operator, args):
            self.dropped += args["p"]
            return args["input"].clone(), torch.ones_like(result[1])
        if name == "bernoulli":
            kept = torch.as_tensor(args["p" if "p" in args else "self"], dtype=torch.float64)
            self.dropped += 1 - float(kept.mean())
            return result.copy_(kept)
        self.dropped += name in ("rand", "uniform")
        return result


class Redraw(Interceptor):
    """While it is entered, every random operation takes its numbers from `supply`."""

    def __init__(self, supply: Supply) -> None:
        super().__init__()
        self._supply = supply

    def run(self, operator: Any, args: dict[str, Any]) -> Any:
        if not draws(operator, args):
            return operator(**args)
        name = operator.overloadpacket.__name__
        if name == "native_dropout":
            x, kept = args["input"], 1 - args["p"]
            mask = self._supply(x.shape, False).to(x.device) < kept
            return x * mask * (1 / kept if kept else 0.0), mask
        # Torch's own call gives the result's shape, strides and dtype, and checks the arguments.
        # It is not given a generator that the model holds, whose state would change.
        unseeded = args | {"generator": None} if "generator" in args else args
        result = args["self"] if name.endswith("_") else super().run(operator, unseeded)
        if name == "multinomial" and (args["replacement"] or args["num_samples"] == 1):
            edges = args["self"].double().cumsum(-1)
            picks = self._supply(result.shape, False).to(edges.device) * edges[..., -1:]
            return result.copy_(torch.searchsorted(edges, picks.contiguous(), right=True))
        if not isinstance(result, Tensor) or result.is_complex():
            raise UnseedableError(f"aten.{name} has no seeded form")
        dtype = torch.float64 if result.dtype == torch.float64 else torch.float32

        def supply(shape: Sequence[int], normal: bool) -> Tensor:
            return self._supply(shape, normal).to(result.device, dtype)

        return result.copy_(sample(name.removesuffix("_"), args, result.shape, supply))


@contextlib.contextmanager
def unintercepted() -> Iterator[None]:
    """Suspend this thread's interceptors."""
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


def draws(operator: Any, args: dict[str, Any]) -> bool:
    """Whether this call draws random numbers. Torch's tag says only that the operator may."""
    may_draw = torch.Tag.nondeterministic_seeded in operator.tags
    return may_draw and all(args.get(name) not in (0, False) for name in _DRAW_SWITCHES)


def version(tensor: Tensor) -> int:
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
def overload(operator: Any, name: str, *more: str) -> Any:
    """Find the operator of this name that takes `operator`'s arguments and `more`, if any does."""
    packet, wanted = getattr(torch.ops.aten, name, None), {*_defaults(operator), *more}
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return next((each for each in overloads if set(_defaults(each)) == wanted), None)


def sample(name: str, args: dict[str, Any], shape: Sequence[int], supply: Supply) -> Tensor:
    """Sample the distribution of the random operation of this name, with numbers from `supply`."""
    if (name := name.removesuffix("_like")) not in _DISTRIBUTIONS:
        raise UnseedableError(f"aten.{name} has no seeded form")
    return _DISTRIBUTIONS[name](supply(shape, name in _NORMAL), args)


def _affine(x: Tensor, factor: Any, offset: Any) -> Tensor:
    plain = not isinstance(factor, Tensor) and not isinstance(offset, Tensor)
    return x if plain and (factor, offset) == (1, 0) else x * factor + offset


def _integers(u: Tensor, low: int, high: int) -> Tensor:
    if high - low > 1 << 16:  # past this, 24 random bits would favour some
        raise UnseedableError("aten.randint has no seeded form for over 65,536 values")
    return (u.double() * (high - low)).long() + low
