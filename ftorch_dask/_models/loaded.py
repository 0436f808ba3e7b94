"""A model in memory on one device: calling it, and noticing if that changes it."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from ftorch_dask._models.devices import in_tf32, without_cudnn
from ftorch_dask._models.dispatch import Convolutions, can_intercept, original_errors, version
from ftorch_dask._models.formats import exported, torchscript
from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._models.formats.torchscript import interpreted
from ftorch_dask._spec.arguments import Position, Signature
from ftorch_dask._spec.errors import StatefulModelError, quietly

Keys = tuple[str, ...] | None


@contextmanager
def without_gradients() -> Iterator[None]:
    """Not inference_mode, even if the caller is in it: that fails on a scripted module that has
    once run with gradients, and makes tensors that can never be differentiated through."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def call_module(
    module: Callable[..., Any], tensors: Sequence[torch.Tensor], signature: Signature | None = None
) -> tuple[list[torch.Tensor], Keys]:
    """Call a module, and return its results as a list, with their names if they have any."""
    positional, named = signature.bound(tensors) if signature else (tensors, {})
    with interpreted(), original_errors():
        result = module(*positional, **named)
    names = tuple(result) if isinstance(result, Mapping) else None
    results = list(result.values()) if isinstance(result, Mapping) else _flat(result)
    if others := [type(each).__name__ for each in results if not isinstance(each, torch.Tensor)]:
        raise TypeError(
            f"The model returned {others[0]} where a tensor should be. It must return a "
            "tensor, or a tuple, list or flat dict of them."
        )
    return results, names


def _flat(result: Any) -> list[Any]:
    """Nested tuples, such as an LSTM's (output, (h, c)), in order."""
    return (
        [x for each in result for x in _flat(each)]
        if isinstance(result, tuple | list)
        else [result]
    )


def deliver(
    model: str,
    results: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor] | None,
    requires_grad: bool,
) -> tuple[torch.Tensor, ...]:
    """Hand results to a caller: with their graph, in the caller's `outputs`, or as copies."""
    if outputs is not None:
        _check_outputs(model, results, outputs)
    if requires_grad:
        return tuple(results)
    # A result may be a view of the weights, or of an input that is also an output.
    copies = tuple(result.detach().clone() for result in results)
    if outputs is None:
        return copies
    for output, result in zip(outputs, copies, strict=True):
        output.detach().copy_(result)
    return tuple(outputs)


def _check_outputs(
    model: str, results: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> None:
    if len(results) != len(outputs):
        raise ValueError(
            f"{model} returns {len(results)} tensors, but {len(outputs)} outputs were given."
        )
    for number, (result, output) in enumerate(zip(results, outputs, strict=True)):
        if result.shape != output.shape or not torch.can_cast(result.dtype, output.dtype):
            raise ValueError(
                f"Result {number} of {model} has shape {tuple(result.shape)} and {result.dtype}, "
                f"which does not fit an output of shape {tuple(output.shape)} and {output.dtype}."
            )


T = TypeVar("T")
_MOST_REMEMBERED = 64
_RECURRENT = re.compile(r"\b(lstm|gru|rnn_tanh|rnn_relu)\b")
_RANDOM = re.compile(
    r"rand|dropout|bernoulli|normal_?\b|uniform|multinomial|poisson|binomial|exponential|geometric"
    r"|cauchy|_gamma|dirichlet|rrelu"
)


class LoadedModel:
    """Shared by every thread of a process, so nothing here may change the model."""

    def __init__(self, archive: Archive, device: torch.device, keep_dropout: bool = False) -> None:
        self.name, self.format, self.device = archive.name, archive.format, device
        opened = archive.open(device, keep_dropout)
        self.exported: Any = opened if archive.format == "pt2" else None
        with quietly():
            self.module = opened.module() if self.exported else opened
        self.source = torchscript.Source(opened) if archive.format == "torchscript" else None
        if self.source and self.source.autocast:  # only the profiling executor heeds it
            raise ValueError(
                f"{self.name} has a torch.autocast block, which its TorchScript would ignore here. "
                "Pass the result of torch.export.export, or remove the block and use the precision "
                "option."
            )
        weights = self.weights()
        self.dtype = next((each.dtype for each in weights if each.is_floating_point()), None)
        scales = (each for each in [*weights, *self.module.buffers()] if each.ndim)
        self.partly_double = not self.exported and any(x.dtype == torch.float64 for x in scales)
        given = exported.by_argument(opened).items() if self.exported else ()
        self.examples = {place: x for place, x in given if isinstance(x, torch.Tensor)}
        if self.source or self.exported:
            names = " ".join(self.source.operators if self.source else exported.operators(opened))
            convolves, recurs = "conv" in names, bool(_RECURRENT.search(names))
        else:  # Python's code could call anything
            names, convolves = "rand", True
            recurs = any(isinstance(x, torch.nn.RNNBase) for x in self.module.modules())
        self.may_draw = bool(_RANDOM.search(names))  # if only in a branch that no recording takes
        self._convolves, self._recurs = (
            (convolves, recurs) if _has_cudnn(device) else (False, False)
        )
        self.lock = threading.RLock()
        self.scratch: set[str] = set()  # attributes that each call writes before it reads them
        self._known: dict[Hashable, Any] = {}
        own = attributes(self.module)
        self._state = {name: fingerprint(value) for name, value in own.items()}
        # TorchScript's own objects cannot be watched, so the code must not assign to them.
        assigned = self.source.assigned if self.source else ()
        for name, value in own.items():
            plain = isinstance(value, torch.Tensor | int | float | str | list | tuple | dict | None)
            if not plain and any(hasattr(value, each) for each in assigned):
                raise stateful(self.name, name)

    def __call__(
        self, tensors: Sequence[torch.Tensor], signature: Signature | None = None
    ) -> tuple[list[torch.Tensor], Keys]:
        """Run the model as saved. Threads take turns at one that has scratch attributes."""
        with contextlib.ExitStack() as stack:
            if self.scratch:
                stack.enter_context(self.lock)
            if self._convolves and can_intercept():
                stack.enter_context(Convolutions(in_tf32()))
            return call_module(self.module, tensors, signature)

    def kernels(self, precision: str, gradients: bool) -> contextlib.AbstractContextManager[None]:
        """Keep from cuDNN what it cannot do as asked.

        It has no backward pass for a recurrent layer in evaluation mode, and autocast gives it
        float16 for bfloat16. That layer, and the backward pass of a convolution, cannot be told to
        leave TF32 alone.
        """
        untold = self._convolves and (gradients or not can_intercept())
        exact = precision == "native" and (self._recurs or untold)
        if (
            exact
            and not can_intercept()
            and self.source
            and "_convolution" in self.source.operators
        ):
            raise RuntimeError(
                f"Tracing baked TF32 into the convolutions of {self.name}, and torch "
                f"{torch.__version__} gives no way to undo it. Script it, or pass precision='tf32'."
            )
        unable = self._recurs and (gradients or precision == "bfloat16")
        return without_cudnn() if exact or unable else contextlib.nullcontext()

    def input_dtype(self, argument: Position) -> torch.dtype | None:
        """Give the dtype that an argument should have, if the model has a say."""
        return self.examples[argument].dtype if argument in self.examples else self.dtype

    def weights(self) -> list[torch.Tensor]:
        found = list(self.module.parameters())
        if not found and self.source:  # a frozen module has neither parameters nor buffers
            found = [each for each in torchscript.constants(self.module) if each.ndim]
        found = found or list(self.module.buffers())
        if not found:
            plain = attributes(self.module).values() if self.format != "pickle" else ()
            found = [each for each in plain if isinstance(each, torch.Tensor) and each.ndim]
        return sorted(found, key=lambda each: each.ndim < 2)  # layers before scales

    def remember(self, key: Hashable, find: Callable[[], T]) -> T:
        """Keep something that is found by running this model. One thread finds it, once."""
        if (known := self._known.get(key)) is None:
            with self.lock:
                known = self._known[key] = self._known.get(key) or [find()]
                if len(self._known) > _MOST_REMEMBERED:
                    del self._known[next(iter(self._known))]
        return known[0]

    def changes(self) -> dict[str, Any]:
        """Give the attributes that differ from those loaded, apart from the scratch ones."""
        with self.lock:
            return {
                name: value
                for name, value in attributes(self.module).items()
                if name not in self.scratch and fingerprint(value) != self._state.get(name)
            }

    def check_state(self) -> None:
        """Raise if running the model has changed it."""
        for name in self.changes():
            raise stateful(self.name, name)


@contextlib.contextmanager
def native_kernels(device: torch.device) -> Iterator[None]:
    """Keep all layers from cuDNN, for a module that is not Loaded, and so is not known."""
    with contextlib.ExitStack() as stack:
        if _has_cudnn(device):
            stack.enter_context(without_cudnn())
            if can_intercept():
                stack.enter_context(Convolutions(tf32=False))
        yield


def _has_cudnn(device: torch.device) -> bool:
    return device.type == "cuda"


_LARGEST_HASHED = 1 << 14
_TORCH_OWNS = frozenset(vars(torch.nn.Module()))


def stateful(model: str, attribute: str) -> StatefulModelError:
    return StatefulModelError(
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
