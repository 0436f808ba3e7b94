"""This process as a worker: its device, its share of the cores, and what it has done."""

import multiprocessing
import os
import socket
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import dask.config
import distributed
import numpy as np
import pandas as pd
import torch
from dask.system import CPU_COUNT
from distributed.metrics import context_meter

from ftorch_dask._engine.job import Job
from ftorch_dask._engine.kernel.chunk import Place
from ftorch_dask._engine.kernel.run import Runner, current_threads
from ftorch_dask._engine.kernel.transfer import Tally
from ftorch_dask._models import devices
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.loaded import cache_info


@dataclass
class _Record:
    tally: Tally = field(default_factory=Tally)
    device: str | None = None
    path: str | None = None


_RECORDS: dict[str | None, _Record] = defaultdict(_Record)
_WORKERS: dict[str, weakref.ref[distributed.Worker]] = {}
_SEEDS: dict[int, int] = {}
_LOCK = threading.Lock()


def run_chunk(
    job: Job,
    archive: ModelArchive,
    arrays: Sequence[Any],
    place: Place,
    tasks: int = 1,
    at: Mapping[str, int] | None = None,
) -> list[Any]:
    """Compute one chunk's results. `tasks` is the number of chunks that may run beside it.

    `at` gives indices along dims that the data lacks, such as a step's, for seeded draws.
    """
    runner = Runner(job, archive, arrays, place, *device_and_threads(job, tasks))
    runner.chunk.at.update(at or {})
    runner.run()
    record_work(runner)
    return runner.chunk.results()


def device_and_threads(job: Job, tasks: int) -> tuple[torch.device, int]:
    """Choose where one of a job's `tasks` runs in this process, and on how many threads."""
    worker, child, options = _current_worker(), multiprocessing.parent_process(), job.options
    if job.call_id and (worker or child):
        _reseed()
    if worker:  # which has one core for each of its threads
        _free_closed_slots(worker)
        dask_cuda = any("dask_cuda" in str(preload.name) for preload in worker.preloads)
        return devices.resolve(options.device, worker.id, dask_cuda=dask_cuda), options.threads or 1
    # The processes of Dask's multiprocessing scheduler share out the GPUs and cores as workers do.
    device = devices.resolve(options.device, "process" if child else None)
    alone = threading.current_thread() is threading.main_thread()
    share = 1 if child and tasks > 1 else CPU_COUNT // (1 if alone else min(tasks, local_threads()))
    return device, options.threads or max(1, min(current_threads(), share))


def record_work(runner: Runner) -> None:
    """Check that a runner left the model as it was, and add its work to this worker's record."""
    worker = _current_worker()
    if runner.backend and not runner.backend.fused:
        runner.backend.model.check_state()
    with _LOCK:
        record = _RECORDS[worker.id if worker else None]
        record.tally.add(runner.tally)
        record.device, record.path = str(runner.device), str(runner.backend or "") or record.path
    for activity in ("load", "transfer", "forward"):
        seconds = getattr(runner.tally, activity)
        context_meter.digest_metric(f"ftorch-{activity}", seconds, "seconds")


def worker_table(client: distributed.Client | None = None) -> pd.DataFrame:
    """Tabulate what each worker has done since it started.

    Parameters
    ----------
    client : distributed.Client, optional
        By default, the current one. With no cluster, the one row is for this process.

    Returns
    -------
    pandas.DataFrame
        A row for each worker: `host`, `threads`, `models_loaded`, `samples`, `copies` (input
        batches that were not views), seconds spent in load, transfer and forward, and the `device`
        and `path` (tuned or plain, and why) of its latest task.

    See Also
    --------
    benchmark, cache_info

    Examples
    --------
    >>> {"device", "samples", "forward_seconds"} <= set(worker_table().columns)
    True
    """
    client = client or current_client()
    rows = client.run(_table_row) if client else {"local": _table_row()}
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=list(_table_row()))
    return table.rename_axis("worker").sort_index()


def _table_row(dask_worker: distributed.Worker | None = None) -> dict[str, Any]:
    """Give a row of the workers' table. ``client.run`` fills in the argument."""
    with _LOCK:
        record = _RECORDS[dask_worker.id if dask_worker else None]
        tally = asdict(record.tally)
    return {
        "host": socket.gethostname(),
        "device": record.device,
        "threads": dask_worker.state.nthreads if dask_worker else local_threads(),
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


def current_client() -> distributed.Client | None:
    try:
        return distributed.get_client()
    except ValueError:
        return None


def _current_worker() -> distributed.Worker | None:
    try:
        return distributed.get_worker()
    except ValueError:
        return None


def _free_closed_slots(newcomer: distributed.Worker) -> None:
    """Release the GPUs of closed workers. With processes=False, their locks outlive them."""
    with _LOCK:
        _WORKERS[newcomer.id] = weakref.ref(newcomer)
        for name, reference in list(_WORKERS.items()):
            if (worker := reference()) is None or worker.status.name == "closed":
                devices.release_slot(name)
                del _WORKERS[name]


def local_threads() -> int:
    return dask.config.get("num_workers", None) or CPU_COUNT
