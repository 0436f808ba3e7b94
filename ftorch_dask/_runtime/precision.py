"""The arithmetic that a model runs in."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_AUTOCAST = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@contextmanager
def arithmetic(precision: str, device: torch.device) -> Iterator[None]:
    """Run in `precision`, whatever the process is set to, and leave it set as it was."""
    with _GATE.held("tf32" if precision == "tf32" else "ieee", device.type):
        dtype = _AUTOCAST.get(precision)
        # Autocast's cache would hand weights cast on one CUDA stream to another, with no wait.
        with torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            yield


def _switches(device_type: str) -> list[Any]:
    backends: Any = torch.backends
    if device_type == "cuda":
        return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    return [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]


class _Gate:
    """Torch's float32 switches are global, so threads that disagree on them take turns."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._mode = ""
        self._holders: list[int] = []
        self._found: list[tuple[Any, str]] = []

    @contextmanager
    def held(self, mode: str, device_type: str) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            if thread in self._holders and self._mode != mode:  # it would wait for itself
                raise RuntimeError("A model that runs inside another must agree with it on TF32.")
            self._changed.wait_for(lambda: not self._holders or self._mode == mode)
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
        self._mode = mode
        for switch in _switches(device_type):
            found = switch.fp32_precision
            if found.replace("none", "ieee") != mode:
                self._found.append((switch, found))
                switch.fp32_precision = mode

    def _restore(self) -> None:
        while self._found:
            switch, found = self._found.pop()
            # A switch reads as its parent's value while it inherits, and should go on inheriting.
            switch.fp32_precision = "none"
            if switch.fp32_precision != found:
                switch.fp32_precision = found


_GATE = _Gate()
