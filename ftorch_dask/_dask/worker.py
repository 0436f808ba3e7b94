"""Running the kernel in this process: on which device, with how many threads, and the record."""

from __future__ import annotations

import multiprocessing
import os
import socket
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import dask.config
import distributed
import numpy as np
import torch
from dask.system import CPU_COUNT
from distributed.metrics import context_meter

from ftorch_dask._formats.archive import Archive
from ftorch_dask._kernel.chunk import Place
from ftorch_dask._kernel.engines import Tally
from ftorch_dask._kernel.run import Outcome, run
from ftorch_dask._model.cache import cache_info
from ftorch_dask._runtime import devices
from ftorch_dask._runtime.threads import current_threads
from ftorch_dask._step.job import Job


@dataclass
class _Record:
    tally: Tally = field(default_factory=Tally)
    device: str | None = None
    path: str | None = None


_RECORDS: dict[str | None, _Record] = defaultdict(_Record)
_WORKERS: dict[str, weakref.ref[distributed.Worker]] = {}
_SEEDS: dict[int, int] = {}
_LOCK = threading.Lock()


def execute(
    job: Job,
    archive: Archive,
    arrays: Sequence[Any],
    place: Place,
    tasks: int = 1,
    kernel: Callable[..., Outcome] | None = None,
) -> list[Any]:
    """One chunk's results. `tasks` is the number of chunks that might be running beside it.

    A rollout brings a `kernel` of its own.
    """
    worker = _current_worker()
    device = _device(job.options.device, worker)
    if job.draw and (worker or multiprocessing.parent_process()):
        _reseed()
    outcome = (kernel or run)(
        job, archive, arrays, place, device, job.options.threads or _threads(worker, tasks)
    )
    with _LOCK:
        record = _RECORDS[worker.id if worker else None]
        record.tally.add(outcome.tally)
        record.device, record.path = str(device), outcome.path or record.path
    for activity in ("load", "transfer", "forward"):
        context_meter.digest_metric(
            f"ftorch-{activity}", getattr(outcome.tally, activity), "seconds"
        )
    return outcome.results


def describe(dask_worker: distributed.Worker | None = None) -> dict[str, Any]:
    """A row of the workers' table. ``client.run`` fills in the argument."""
    with _LOCK:
        record = _RECORDS[dask_worker.id if dask_worker else None]
        tally = asdict(record.tally)
    return {
        "host": socket.gethostname(),
        "device": record.device,
        "threads": dask_worker.state.nthreads if dask_worker else _local_threads(),
        "models_loaded": cache_info().loads,
        "samples": tally.pop("samples"),
        "copies": tally.pop("copies"),
        **{f"{activity}_seconds": seconds for activity, seconds in tally.items()},
        "path": record.path,
    }


def _reseed() -> None:
    """Give this process random numbers of its own, if anything else has seeded it since.

    Workers that were forked, or given one seed by a start-up script, would all draw the same.
    """
    with _LOCK:
        if _SEEDS.get(os.getpid()) != torch.initial_seed():
            _SEEDS[os.getpid()] = torch.seed()
            np.random.seed()  # noqa: NPY002 (a live module may draw from NumPy)


def _current_worker() -> distributed.Worker | None:
    try:
        return distributed.get_worker()
    except ValueError:
        return None


def _device(request: str, worker: distributed.Worker | None) -> torch.device:
    if worker is None:
        # The processes of Dask's multiprocessing scheduler share out the GPUs as workers do.
        return devices.resolve(request, "process" if multiprocessing.parent_process() else None)
    _free_closed_slots(worker)
    dask_cuda = any("dask_cuda" in str(preload.name) for preload in worker.preloads)
    return devices.resolve(request, worker.id, dask_cuda=dask_cuda)


def _free_closed_slots(newcomer: distributed.Worker) -> None:
    """With processes=False, a worker can close while its process and its lock live on."""
    with _LOCK:
        _WORKERS[newcomer.id] = weakref.ref(newcomer)
        for name, reference in list(_WORKERS.items()):
            if (worker := reference()) is None or worker.status.name == "closed":
                devices.release_slot(name)
                del _WORKERS[name]


def _local_threads() -> int:
    return dask.config.get("num_workers", None) or CPU_COUNT


def _threads(worker: distributed.Worker | None, tasks: int) -> int:
    """This task's share of the cores. A worker has been given one for each of its threads."""
    if worker or (tasks > 1 and multiprocessing.parent_process()):
        return 1
    alone = threading.current_thread() is threading.main_thread()
    return max(
        1, min(current_threads(), CPU_COUNT // (1 if alone else min(tasks, _local_threads())))
    )
