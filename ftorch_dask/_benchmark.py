"""Timing a user's own model and data at several worker counts."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dask.array as da
import distributed
import numpy as np
import psutil
import xarray as xr

from ftorch_dask._checks import enforce
from ftorch_dask._checks.values import read_sample
from ftorch_dask._engine.graph.chunks import common_chunks
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.worker import current_client
from ftorch_dask._spec.errors import one_of, whole_number
from ftorch_dask.parameterization import Data, Parameterization

_MEMORY: dict[str, list[int]] = {}  # readings by worker, since several may share a process


def benchmark(
    param: Parameterization,
    data: Data,
    *,
    workers: Sequence[int] = (1, 2, 4),
    scaling: str = "strong",
    cluster: Any = None,
    plot: str | os.PathLike[str] | None = None,
    timeout: float = 600,
    **call_options: Any,
) -> xr.Dataset:
    """Time a parameterization on chunked data at each worker count.

    A timing covers reading and computing, once every worker has loaded the model. Results are
    dropped as they are made.

    Parameters
    ----------
    param : Parameterization
        The model to time.
    data : Dataset or DataArray
        Its inputs, in Dask chunks.
    workers : sequence of int, default (1, 2, 4)
        The worker counts to try.
    scaling : {"strong", "weak"}
        Strong runs all the data at every count. Weak gives each worker the same number of chunks
        at every count: as many as the data has for the largest.
    cluster : optional
        Any cluster that can ``scale``, and is not adaptive; it is scaled back afterwards. By
        default, a local one with one thread in each worker.
    plot : path, optional
        Where to save a plot of the result. This needs matplotlib.
    timeout : float, default 600
        Seconds to wait for the cluster to reach each count.
    **call_options
        As for calling `param`.

    Returns
    -------
    xarray.Dataset
        Over `workers`: `samples`, `seconds`, `samples_per_second`, `efficiency` (speed for each
        worker, against the smallest count) and `peak_memory` (bytes, in the fullest worker).

    See Also
    --------
    worker_table

    Examples
    --------
    >>> scheme = Parameterization(torch.nn.Tanh(), "u", "y")
    >>> u = xr.DataArray(np.ones(1000), dims="x").chunk(250)
    >>> with distributed.LocalCluster(1, processes=False, dashboard_address=None) as cluster:
    ...     benchmark(scheme, u, workers=[1], cluster=cluster).samples.values
    array([1000])
    """
    plan = enforce(param._plan(data, **call_options))
    shares = _shares(plan, workers, scaling)
    figure = None if plot is None else _empty_figure(Path(plot))
    rows = {}
    with _connected(cluster) as (cluster, client):
        param = param.replace(model=param.model.persist())  # so that no timing includes sending it
        for count, share in shares.items():
            addresses = _scaled(cluster, client, count, timeout)
            options = dict(call_options)
            sample, options["boundary"] = read_sample(plan, options.get("boundary"))  # on a worker
            _warm(client, addresses, param._plan(sample, **options), timeout)
            samples = math.prod(share.sizes[dim] for dim in plan.job.batch)
            out = param(share, **call_options)
            rows[len(addresses)] = (samples, *_timed(client, addresses, out))
    result = _table(rows).assign_attrs(model=param.name, scaling=scaling)
    if figure:
        _draw(result, figure).savefig(plot)
    return result


def _shares(plan: Plan, workers: Sequence[int], scaling: str) -> dict[int, xr.Dataset]:
    """Give the data to run at each worker count."""
    counts = sorted({whole_number(count, "Each of workers") for count in workers})
    if not counts or not any(isinstance(array, da.Array) for array in plan.arrays):
        raise ValueError("benchmark needs a worker count, and chunked data: call .chunk() on it.")
    if one_of(scaling, ("strong", "weak"), "scaling") == "strong":
        return dict.fromkeys(counts, plan.data)
    chunks, most = common_chunks(plan.job, plan.arrays, plan.sizes), counts[-1]
    batch = [dim for dim in plan.job.batch if dim not in plan.job.grid.dims]
    dim = max(batch, key=lambda dim: len(chunks[dim]), default=None)
    if dim is None or len(chunks[dim]) < most:
        raise ValueError(f"Weak scaling to {most} workers needs {most} chunks along a batch dim.")
    each = len(chunks[dim]) // most
    return {n: plan.data.isel({dim: slice(sum(chunks[dim][: each * n]))}) for n in counts}


@contextlib.contextmanager
def _connected(cluster: Any) -> Iterator[tuple[Any, distributed.Client]]:
    with contextlib.ExitStack() as stack:
        own = cluster is None
        if own:
            cluster = distributed.LocalCluster(
                n_workers=0, threads_per_worker=1, memory_limit=0, dashboard_address=None
            )
            stack.enter_context(cluster)
        client = current_client()
        if client is None or client.cluster is not cluster:
            client = stack.enter_context(distributed.Client(cluster))
        if not own:
            stack.callback(cluster.scale, len(getattr(cluster, "plan", ()) or client.nthreads()))
        yield cluster, client


def _scaled(cluster: Any, client: distributed.Client, count: int, timeout: float) -> list[str]:
    """Scale the cluster, and give its workers' addresses. A job queue may round `count` up."""
    cluster.scale(count)
    wanted, deadline = max(count, len(getattr(cluster, "plan", ()))), time.monotonic() + timeout
    while len(addresses := list(client.nthreads())) != wanted:
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"The cluster has {len(addresses)} workers, not {wanted}, after {timeout} s. If "
                "its jobs are waiting in a queue, raise timeout."
            )
        time.sleep(0.1)
    return addresses


def _warm(client: distributed.Client, cold: list[str], sample: Plan, timeout: float) -> None:
    """Have each of these workers load and tune the model."""
    assert sample.archive
    persisted, deadline = sample.archive.persisted, time.monotonic() + timeout
    task = functools.partial(_run_once, sample.job, sample.arrays, sample.sizes)
    # A task that only a dead worker may run would wait for ever. So any worker may take these, and
    # they are sent again until each worker has run one.
    submit = functools.partial(client.submit, task, pure=False, allow_other_workers=True)
    while cold:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The workers {cold} took no task in {timeout} s.")
        warm = client.gather([submit(persisted.future(), workers=[each]) for each in cold])
        cold = sorted(set(cold).intersection(client.nthreads()).difference(warm))


def _run_once(job: Job, arrays: list[Any], sizes: dict[Any, int], model: np.ndarray) -> str:
    compute(job, model.item(), arrays, sizes)
    return distributed.get_worker().address


def _dropped(block: Any) -> np.ndarray:
    return np.zeros((1,) * block.ndim, bool)


def _timed(client: distributed.Client, addresses: list[str], out: xr.Dataset) -> tuple[float, int]:
    """Compute `out`, and give the seconds taken and the fullest worker's peak memory."""
    ends = [
        x.data.map_blocks(_dropped, chunks=(1,) * x.ndim, meta=np.empty((0,) * x.ndim, bool))
        for x in out.data_vars.values()
    ]
    client.run(_start_watch)
    try:
        start = time.perf_counter()
        da.compute(*ends, scheduler=client)
        seconds = time.perf_counter() - start
    finally:
        peaks = client.run(_stop_watch, on_error="ignore")
    if set(peaks) != set(addresses):
        raise RuntimeError(
            f"Workers came or went during the run on {len(addresses)}, so its time means nothing. "
            "The cluster must not be adaptive, and its workers must have enough memory."
        )
    return seconds, max(peaks.values())


def _table(rows: dict[int, tuple[int, float, int]]) -> xr.Dataset:
    samples, seconds, peaks = (("workers", list(each)) for each in zip(*rows.values(), strict=True))
    table = xr.Dataset({"samples": samples, "seconds": seconds}, {"workers": list(rows)})
    speed = table.samples / table.seconds
    each = speed / table.workers
    return table.assign(
        samples_per_second=speed,
        efficiency=each / each.values[0],
        peak_memory=(*peaks, {"units": "bytes"}),
    )


def _start_watch(dask_worker: distributed.Worker) -> None:
    """Read a worker's memory until it is stopped. Dask's own monitor would miss most chunks."""
    readings, process = _MEMORY.setdefault(dask_worker.id, []), psutil.Process()

    def watch() -> None:
        while _MEMORY.get(dask_worker.id) is readings:
            readings.append(process.memory_info().rss)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()


def _stop_watch(dask_worker: distributed.Worker) -> int:
    readings = _MEMORY.pop(dask_worker.id, [])  # a restarted worker has none
    return max([psutil.Process().memory_info().rss, *readings])


def _empty_figure(file: Path) -> Any:
    """Make a figure, and refuse a path that it cannot be saved to before any time is spent."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"The plot's folder, {str(file.parent)!r}, does not exist.")
    if file.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"The plot's name, {file.name!r}, needs an ending such as .png or .pdf.")
    return figure


def _draw(result: xr.Dataset, figure: Any) -> Any:
    speed, efficiency = figure.subplots(1, 2)
    counts, ideal = result.workers.values, result.samples_per_second / result.efficiency
    speed.plot(counts, ideal, "--", color="grey", label="ideal")
    speed.plot(counts, result.samples_per_second, "o-", label="measured")
    speed.set(xlabel="workers", ylabel="samples a second", xticks=counts, ylim=(0, None))
    speed.legend()
    efficiency.axhline(1, linestyle="--", color="grey")
    efficiency.plot(counts, result.efficiency, "o-")
    top = 1.1 * float(result.efficiency.max())
    efficiency.set(xlabel="workers", ylabel="parallel efficiency", xticks=counts, ylim=(0, top))
    figure.suptitle(f"{result.attrs['model']}: {result.attrs['scaling']} scaling", parse_math=False)
    return figure
