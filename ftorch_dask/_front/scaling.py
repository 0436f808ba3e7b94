"""Timing a user's own model and data at several worker counts."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import dask.array as da
import distributed
import numpy as np
import psutil
import xarray as xr

from ftorch_dask._base.config import one_of, whole_number
from ftorch_dask._front.parameterization import Data, Parameterization
from ftorch_dask._graph.chunks import common_chunks
from ftorch_dask._plan.plan import Plan
from ftorch_dask._plan.sample import sample


def benchmark(
    param: Parameterization,
    data: Data,
    *,
    workers: Sequence[int] = (1, 2, 4),
    scaling: str = "strong",
    cluster: Any = None,
    plot: str | os.PathLike[str] | None = None,
    **call_options: Any,
) -> xr.Dataset:
    """Time a parameterization on chunked data at each worker count.

    A timing covers reading and computing, once every worker has loaded the model. Results are
    dropped as they are made.

    Parameters
    ----------
    param : Parameterization
    data : Dataset or DataArray
    workers : sequence of int
    scaling : {"strong", "weak"}
        Strong runs all the data at every count. Weak runs all of it at the largest, and a share in
        proportion at the others.
    cluster : optional
        Any cluster that can ``scale``; it is scaled back afterwards. By default, a local one with
        one thread in each worker.
    plot : path, optional
        Where to save a plot of the result. This needs matplotlib.
    **call_options
        As for calling `param`.

    Returns
    -------
    xarray.Dataset
        Over `workers`: `samples`, `seconds`, `samples_per_second`, `efficiency` (speed for each
        worker, against the smallest count) and `peak_memory` (bytes, in the fullest worker).
    """
    counts = sorted({whole_number(count, "Each of workers") for count in workers})
    options = dict(call_options)
    plan = param._plan(data, options.pop("rename", None), options.pop("boundary", None), options)
    if not counts or not any(isinstance(array, da.Array) for array in plan.arrays):
        raise ValueError("benchmark needs a worker count, and chunked data: call .chunk() on it.")
    weak = one_of(scaling, ("strong", "weak"), "scaling") == "weak"
    shares = {count: _share(plan, count, counts[-1]) if weak else plan.data for count in counts}
    figure = None if plot is None else _figure()
    rows = {}
    with _connected(cluster) as (cluster, client):
        few = sample(plan)
        for count, share in shares.items():
            addresses = _scaled(cluster, client, count)
            client.gather(
                [
                    client.submit(_warm, param, few, call_options, workers=[a], pure=False)
                    for a in addresses
                ]
            )
            samples = math.prod(share.sizes[dim] for dim in plan.job.batch)
            rows[len(addresses)] = (samples, *_timed(client, param(share, **call_options)))
    result = _table(rows).assign_attrs(model=param.name, scaling=scaling)
    if figure is not None:
        _draw(result, figure).savefig(plot)
    return result


def _share(plan: Plan, count: int, most: int) -> xr.Dataset:
    chunks = common_chunks(plan.job, plan.arrays, plan.sizes)
    dim = max(plan.job.batch, key=lambda dim: len(chunks[dim]), default=None)
    if dim is None or len(chunks[dim]) < most:
        raise ValueError(f"Weak scaling to {most} workers needs {most} chunks along a batch dim.")
    return plan.data.isel({dim: slice(sum(chunks[dim][: len(chunks[dim]) // most * count]))})


@contextlib.contextmanager
def _connected(cluster: Any) -> Iterator[tuple[Any, distributed.Client]]:
    with contextlib.ExitStack() as stack:
        own = cluster is None
        if own:
            cluster = distributed.LocalCluster(
                n_workers=0, threads_per_worker=1, memory_limit=0, dashboard_address=None
            )
            stack.enter_context(cluster)
        client = stack.enter_context(distributed.Client(cluster))
        if not own:
            stack.callback(cluster.scale, len(getattr(cluster, "plan", ()) or client.nthreads()))
        yield cluster, client


def _scaled(cluster: Any, client: distributed.Client, count: int) -> list[str]:
    """A cluster whose jobs hold several workers may round `count` up."""
    cluster.scale(count)
    while len(client.nthreads()) != max(count, len(getattr(cluster, "plan", ()))):
        time.sleep(0.1)
    return list(client.nthreads())


def _warm(param: Parameterization, few: xr.Dataset, call_options: dict[str, Any]) -> None:
    param(few, **call_options)


def _dropped(block: Any) -> np.ndarray:
    return np.zeros((1,) * block.ndim, bool)


def _timed(client: distributed.Client, out: xr.Dataset) -> tuple[float, int]:
    arrays = [each.data for each in out.data_vars.values()]
    ends = [
        x.map_blocks(_dropped, chunks=(1,) * x.ndim, meta=np.empty((0,) * x.ndim, bool))
        for x in arrays
    ]
    client.run(_start_watch)
    start = time.perf_counter()
    try:
        da.compute(*ends, scheduler=client)
    finally:
        seconds, peaks = time.perf_counter() - start, client.run(_stop_watch)
    return seconds, max(peaks.values())


class _Watch(threading.Thread):
    """Dask's own monitor looks twice a second, which misses most chunks."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.done, self.peak = threading.Event(), psutil.Process().memory_info().rss

    def run(self) -> None:
        process = psutil.Process()
        while not self.done.wait(0.02):
            self.peak = max(self.peak, process.memory_info().rss)


_WATCHES: dict[str, _Watch] = {}


def _start_watch(dask_worker: distributed.Worker) -> None:
    _WATCHES[dask_worker.id] = _Watch()
    _WATCHES[dask_worker.id].start()


def _stop_watch(dask_worker: distributed.Worker) -> int:
    watch = _WATCHES.pop(dask_worker.id, None) or _Watch()  # a restarted worker has none
    watch.done.set()
    return watch.peak


def _table(rows: dict[int, tuple[int, float, int]]) -> xr.Dataset:
    columns = zip(
        ("samples", "seconds", "peak_memory"), zip(*rows.values(), strict=True), strict=True
    )
    table = xr.Dataset(
        {name: ("workers", list(values)) for name, values in columns}, {"workers": list(rows)}
    )
    speed = table.samples / table.seconds
    each = speed / table.workers
    table.peak_memory.attrs["units"] = "bytes"
    return table.assign(samples_per_second=speed, efficiency=each / each.values[0])


def _figure() -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(8, 3.2), layout="constrained")


def _draw(result: xr.Dataset, figure: Any) -> Any:
    speed, efficiency = figure.subplots(1, 2)
    counts = result.workers.values
    speed.plot(
        counts, result.samples_per_second / result.efficiency, "--", color="grey", label="ideal"
    )
    speed.plot(counts, result.samples_per_second, "o-", label="measured")
    speed.set(xlabel="workers", ylabel="samples a second", xticks=counts, ylim=(0, None))
    speed.legend()
    efficiency.plot(counts, result.efficiency, "o-")
    top = 1.1 * float(result.efficiency.max())
    efficiency.set(xlabel="workers", ylabel="parallel efficiency", xticks=counts, ylim=(0, top))
    figure.suptitle(f"{result.attrs['model']}: {result.attrs['scaling']} scaling", parse_math=False)
    return figure
