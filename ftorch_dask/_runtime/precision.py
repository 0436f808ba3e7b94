"""The arithmetic that a model runs in.

cuDNN's own TF32 switch is never set. It starts in a state that no setter can bring back, and half
of the ways to set it make `torch.export` raise in every thread.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_AUTOCAST = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@contextmanager
def arithmetic(precision: str | None, device: torch.device) -> Iterator[None]:
    """Run in `precision`, whatever the process is set to, and leave it set as it was.

    None is "native", unless this thread is in TF32 already.
    """
    with _GATE.held(precision and ("tf32" if precision == "tf32" else "ieee"), device.type):
        dtype = _AUTOCAST.get(precision or "native")
        # Autocast's cache would hand weights cast on one CUDA stream to another, with no wait.
        with torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            yield


def in_tf32() -> bool:
    """Whether a thread that is inside `arithmetic` may use TF32."""
    return _GATE.mode == "tf32"


class _Gate:
    """Torch's float32 switches are global, so threads that disagree on them take turns."""

    def __init__(self) -> None:
        self.mode = ""
        self._changed = threading.Condition()
        self._holders: list[int] = []
        self._found: list[tuple[Any, str]] = []
        self._older: str | None = None

    @contextmanager
    def held(self, mode: str | None, device_type: str) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            mode = mode or (self.mode if thread in self._holders else "ieee")
            if thread in self._holders and self.mode != mode:  # it would wait for itself
                raise RuntimeError("A model that runs inside another must agree with it on TF32.")
            self._changed.wait_for(lambda: not self._holders or self.mode == mode)
            self._set(mode, device_type)
            self._holders.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._holders.remove(thread)
                if not self._holders:
                    self._restore()
                    self._changed.notify_all()

    def _set(self, mode: str, device_type: str) -> None:
        self.mode, backends = mode, _backends()
        products = [backends.cuda.matmul, backends.mkldnn.matmul]
        layers = [] if device_type == "cuda" else [backends.mkldnn.conv, backends.mkldnn.rnn]
        if _differs(products[device_type != "cuda"], mode):
            self._found += [(switch, switch.fp32_precision) for switch in products]
            # Torch's older setting must agree with these two, or reading it raises.
            with suppress(RuntimeError):  # as it does already, if the process has set only these
                self._older = self._older or torch.get_float32_matmul_precision()
                torch.set_float32_matmul_precision("high" if mode == "tf32" else "highest")
            for switch in products:
                switch.fp32_precision = mode
        for switch in (each for each in layers if _differs(each, mode)):
            self._found.append((switch, switch.fp32_precision))
            switch.fp32_precision = mode

    def _restore(self) -> None:
        if self._older:
            torch.set_float32_matmul_precision(self._older)
        self._older = None
        while self._found:
            switch, found = self._found.pop()
            # A switch reads as its parent's value while it inherits, and should go on inheriting.
            switch.fp32_precision = "none"
            if switch.fp32_precision != found:
                switch.fp32_precision = found


def _backends() -> Any:
    return torch.backends


def _differs(switch: Any, mode: str) -> bool:
    return switch.fp32_precision.replace("none", "ieee") != mode


_GATE = _Gate()
_WITHOUT_CUDNN: list[bool] = []  # for each thread that is inside, the setting that the first found
_LOCK = threading.Lock()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Use torch's own CUDA kernels, which have every backward pass, and no TF32 of their own."""
    with _LOCK:
        _WITHOUT_CUDNN.append(_WITHOUT_CUDNN[0] if _WITHOUT_CUDNN else _backends().cudnn.enabled)
        _backends().cudnn.enabled = False
    try:
        yield
    finally:
        with _LOCK:
            found = _WITHOUT_CUDNN.pop()
            if not _WITHOUT_CUDNN:
                _backends().cudnn.enabled = found
