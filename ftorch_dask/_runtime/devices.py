"""Which device a worker uses."""

from __future__ import annotations

import getpass
import hashlib
import itertools
import os
import re
import socket
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch

from ftorch_dask._runtime.config import setting, whole_number


@dataclass(frozen=True)
class Visible:
    """What a worker sees. `slot` gives its rank among the workers that share those GPUs."""

    gpus: int
    override: int | None = None
    dask_cuda: bool = False
    slot: Callable[[], int] = lambda: 0


def choose(request: str, visible: Visible) -> str:
    """The device for a request of "auto", "cuda" or "cuda:N"."""
    if request == "auto" and not visible.gpus:
        return "cpu"
    index = int(request.partition(":")[2]) if ":" in request else visible.override
    if not visible.gpus or (index or 0) >= visible.gpus:
        wanted = request if index is None else f"cuda:{index}"
        raise RuntimeError(
            f"The device {wanted!r} was asked for, but torch {torch.__version__} sees "
            f"{visible.gpus} CUDA GPUs here. Use device='auto' to run on what each worker has."
        )
    if index is None:
        # dask-cuda rotates CUDA_VISIBLE_DEVICES, so that each of its workers owns index 0.
        index = 0 if visible.dask_cuda or visible.gpus == 1 else visible.slot() % visible.gpus
    return f"cuda:{index}"


def resolve(request: str, worker: str | None = None, *, dask_cuda: bool = False) -> torch.device:
    """The device for a request in this process. Outside a `worker`, the first GPU is ours."""
    if request == "auto" or request.startswith("cuda"):
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        override = setting("gpu")
        override = None if override is None else whole_number(override, "ftorch.gpu", least=0)
        visible = Visible(gpus, override, dask_cuda, lambda: _slot(worker) if worker else 0)
        return torch.device(choose(request, visible))
    device = torch.device(request)
    if device.type != "cpu" and not torch.get_device_module(device).is_available():
        raise RuntimeError(f"The device {request!r} was asked for, but torch finds none here.")
    return device


def out_of_memory(error: BaseException | None) -> bool:
    """Whether an error says so, in the words of torch, cuBLAS or cuDNN."""
    # TorchScript reports it as a plain RuntimeError, after a listing of the model's source.
    text = str(error).rpartition("<--- HERE")[2]
    said = re.search(r"out of memory|can't allocate memory|ALLOC(ATION)?_FAILED", text)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)


_SLOTS: dict[str, tuple[int, filelock.BaseFileLock]] = {}
_SLOTS_LOCK = threading.Lock()


def _slot(worker: str) -> int:
    """The lowest rank that no live worker holds. The system frees a dead process's lock."""
    with _SLOTS_LOCK:
        if worker not in _SLOTS:
            _SLOTS[worker] = _claim(_slot_folder())
        return _SLOTS[worker][0]


def release_slot(worker: str) -> None:
    """Give up the rank of a worker that closes while its process lives on."""
    with _SLOTS_LOCK:
        if worker in _SLOTS:
            _SLOTS.pop(worker)[1].release()


def _claim(folder: Path) -> tuple[int, filelock.BaseFileLock]:
    ranks = itertools.count()
    while True:
        rank = next(ranks)
        lock = filelock.FileLock(folder / f"{rank}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            continue
        return rank, lock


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
