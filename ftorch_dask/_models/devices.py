"""The device that a model runs on, and the precision of its arithmetic.

cuDNN's own TF32 switch is never set. It starts in a state that no setter can bring back, and half
of the ways to set it make `torch.export` raise in every thread.
"""

import getpass
import hashlib
import os
import re
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch

from ftorch_dask._spec.errors import ModelError, whole_number
from ftorch_dask._spec.options import setting

CPU = torch.device("cpu")
_SLOTS: dict[str, tuple[int, filelock.BaseFileLock]] = {}
_SLOTS_LOCK = threading.Lock()
_BACKENDS: Any = torch.backends  # whose switches have no type annotations
_AUTOCAST = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_WITHOUT_CUDNN: list[bool] = []  # the setting to restore, once for each thread that turned it off
_CUDNN_LOCK = threading.Lock()


def resolve(request: str, worker: str | None = None, *, dask_cuda: bool = False) -> torch.device:
    """Find this process's device for a request. Outside a `worker`, the default GPU is 0."""
    if request != "auto" and not request.startswith("cuda"):
        if request != "cpu" and not torch.get_device_module(torch.device(request)).is_available():
            raise RuntimeError(f"The device {request!r} was asked for, but torch finds none here.")
        return torch.device(request)
    gpus, index = torch.cuda.device_count() if torch.cuda.is_available() else 0, setting("gpu")
    index = None if index is None else whole_number(index, "ftorch.gpu", least=0)
    if request == "auto" and not gpus:
        return CPU
    index = int(request.partition(":")[2]) if ":" in request else index
    if (index or 0) >= gpus:
        wanted = request if index is None else f"cuda:{index}"
        raise RuntimeError(
            f"The device {wanted!r} was asked for, but torch {torch.__version__} sees "
            f"{gpus} CUDA GPUs here. Use device='auto' to run on what each worker has."
        )
    # dask-cuda rotates CUDA_VISIBLE_DEVICES, so that each of its workers owns index 0.
    if index is None and worker and gpus > 1 and not dask_cuda:
        index = _slot(worker) % gpus
    return torch.device("cuda", index or 0)


def out_of_memory(error: BaseException | None) -> bool:
    """Whether an error says so, in the words of torch, cuBLAS or cuDNN."""
    error = error.__cause__ if isinstance(error, ModelError) else error
    # TorchScript reports it as a plain RuntimeError, after a listing of the model's source.
    text = str(error).rpartition("<--- HERE")[2]
    words = (
        r"(out of|not enough|can't allocate|Cannot allocate) memory|ALLOC(ATION)?_FAILED|bad_alloc"
    )
    said = re.search(words, text)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)


def _slot(worker: str) -> int:
    """Claim the lowest rank that no live worker holds. The system frees a dead process's lock."""
    with _SLOTS_LOCK:
        rank = 0
        while worker not in _SLOTS:
            lock = filelock.FileLock(_slot_folder() / f"{rank}.lock", thread_local=False)
            try:
                lock.acquire(blocking=False)
                _SLOTS[worker] = rank, lock
            except filelock.Timeout:
                rank += 1
        return _SLOTS[worker][0]


def release_slot(worker: str) -> None:
    """Give up the rank of a worker that closes while its process lives on."""
    with _SLOTS_LOCK:
        if worker in _SLOTS:
            _SLOTS.pop(worker)[1].release()


def _slot_folder() -> Path:
    # Workers compete only with those that see the same cards. Inside a SLURM job's cgroup the
    # visible cards always count from 0, so SLURM's own list tells such jobs apart.
    names = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    scope = repr([socket.gethostname(), *map(os.getenv, names)])
    # Batch systems give each job its own TMPDIR, while /dev/shm is the node's.
    root = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())
    folder = root / f"ftorch-dask-{user}-{hashlib.sha256(scope.encode()).hexdigest()[:12]}"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


@contextmanager
def arithmetic(precision: str | None, device: torch.device) -> Iterator[None]:
    """Run in `precision`, whatever the process is set to, and leave it set as it was.

    None is "native", unless this thread is in TF32 already.
    """
    with _PRECISION.held(precision and ("tf32" if precision == "tf32" else "ieee"), device.type):
        dtype = _AUTOCAST.get(precision or "native")
        # Autocast's cache would hand weights cast on one CUDA stream to another, with no wait.
        with torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            yield


def in_tf32() -> bool:
    """Whether a thread that is inside `arithmetic` may use TF32."""
    return _PRECISION.mode == "tf32"


class _PrecisionLock:
    """Torch's float32 switches are global, so threads that disagree on them take turns."""

    def __init__(self) -> None:
        self.mode = ""
        self._changed = threading.Condition()
        self._holders: list[int] = []
        self._saved: list[tuple[Any, str]] = []
        self._saved_matmul: str | None = None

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
        self.mode = mode
        products = [_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul]
        layers = [] if device_type == "cuda" else [_BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn]
        if _differs(products[device_type != "cuda"], mode):
            self._saved += [(switch, switch.fp32_precision) for switch in products]
            # Torch's older setting must agree with these two, or reading it raises.
            with suppress(RuntimeError):  # as it does already, if the process has set only these
                self._saved_matmul = self._saved_matmul or torch.get_float32_matmul_precision()
                torch.set_float32_matmul_precision("high" if mode == "tf32" else "highest")
            for switch in products:
                switch.fp32_precision = mode
        for switch in (each for each in layers if _differs(each, mode)):
            self._saved.append((switch, switch.fp32_precision))
            switch.fp32_precision = mode

    def _restore(self) -> None:
        if self._saved_matmul:
            torch.set_float32_matmul_precision(self._saved_matmul)
        self._saved_matmul = None
        while self._saved:
            switch, found = self._saved.pop()
            # A switch reads as its parent's value while it inherits, and should go on inheriting.
            switch.fp32_precision = "none"
            if switch.fp32_precision != found:
                switch.fp32_precision = found


def _differs(switch: Any, mode: str) -> bool:
    return switch.fp32_precision.replace("none", "ieee") != mode


_PRECISION = _PrecisionLock()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Use torch's own CUDA kernels, which have every backward pass and obey our TF32 setting."""
    with _CUDNN_LOCK:
        _WITHOUT_CUDNN.append(_WITHOUT_CUDNN[0] if _WITHOUT_CUDNN else _BACKENDS.cudnn.enabled)
        _BACKENDS.cudnn.enabled = False
    try:
        yield
    finally:
        with _CUDNN_LOCK:
            found = _WITHOUT_CUDNN.pop()
            if not _WITHOUT_CUDNN:
                _BACKENDS.cudnn.enabled = found
