"""A model in memory, on one device."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ftorch_dask._formats import exported, torchscript
from ftorch_dask._formats.archive import Archive
from ftorch_dask._formats.quiet import quietly
from ftorch_dask._model import state
from ftorch_dask._model.calling import Keys, call
from ftorch_dask._program.dispatch import Convolutions, can_intercept
from ftorch_dask._runtime.precision import in_tf32, without_cudnn
from ftorch_dask._spec.signature import Place, Signature

T = TypeVar("T")
_MOST_REMEMBERED = 64


class Loaded:
    """Shared by every thread of a process, so nothing here may change the model."""

    def __init__(self, archive: Archive, device: torch.device) -> None:
        self.name, self.format, self.device = archive.name, archive.format, device
        opened = archive.open(device)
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
        self._convolves, self._recurs = (
            self._cudnn_layers() if _has_cudnn(device) else (False, False)
        )
        self.lock = threading.RLock()
        self.scratch: set[str] = set()  # attributes that each call writes before it reads them
        self._known: dict[Hashable, Any] = {}
        attributes = state.attributes(self.module)
        self._state = {name: state.fingerprint(value) for name, value in attributes.items()}
        # TorchScript's own objects cannot be watched, so the code must not assign to them.
        assigned = self.source.assigned if self.source else ()
        for name, value in attributes.items():
            plain = isinstance(value, torch.Tensor | int | float | str | list | tuple | dict | None)
            if not plain and any(hasattr(value, each) for each in assigned):
                raise state.StatefulModelError.of(self.name, name)

    def __call__(
        self, tensors: Sequence[torch.Tensor], signature: Signature | None = None
    ) -> tuple[list[torch.Tensor], Keys]:
        """Run the model as saved. Threads take turns at one that has scratch attributes."""
        with contextlib.ExitStack() as stack:
            if self.scratch:
                stack.enter_context(self.lock)
            if self._convolves and can_intercept():
                stack.enter_context(Convolutions(in_tf32()))
            return call(self.module, tensors, signature)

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

    def _cudnn_layers(self) -> tuple[bool, bool]:
        """Whether it may have convolutions, and whether it has recurrent layers."""
        if not (self.source or self.exported):
            return True, any(isinstance(x, torch.nn.RNNBase) for x in self.module.modules())
        names = " ".join(
            self.source.operators if self.source else exported.operators(self.exported)
        )
        return "conv" in names, bool(re.search(r"\b(lstm|gru|rnn_tanh|rnn_relu)\b", names))

    def input_dtype(self, argument: Place) -> torch.dtype | None:
        """Give the dtype that an argument should have, if the model has a say."""
        return self.examples[argument].dtype if argument in self.examples else self.dtype

    def weights(self) -> list[torch.Tensor]:
        found = list(self.module.parameters())
        if not found and self.source:  # a frozen module has neither parameters nor buffers
            found = [each for each in torchscript.constants(self.module) if each.ndim]
        found = found or list(self.module.buffers())
        if not found:
            plain = state.attributes(self.module).values() if self.format != "pickle" else ()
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
                for name, value in state.attributes(self.module).items()
                if name not in self.scratch and state.fingerprint(value) != self._state.get(name)
            }

    def check_state(self) -> None:
        """Raise if running the model has changed it."""
        for name in self.changes():
            raise state.StatefulModelError.of(self.name, name)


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
