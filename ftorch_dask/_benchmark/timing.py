"""Timing a user's own model and data at several worker counts."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import dask.array as da
import distributed
import numpy as np
import xarray as xr

from ftorch_dask._benchmark.peak_memory import watched
from ftorch_dask._benchmark.plot import plotter
from ftorch_dask._dask.carrier import current_client
from ftorch_dask._dask.chunks import common_chunks
from ftorch_dask._dask.layers import compute
from ftorch_dask._plan.plan import Plan
from ftorch_dask._plan.sample import sample, sample_boundary
from ftorch_dask._runtime.config import one_of, whole_number
from ftorch_dask._step.job import Job
from ftorch_dask.model import Model
from ftorch_dask.parameterization import Data, Parameterization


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
    >>> import torch
    >>> scheme = Parameterization(torch.nn.Tanh(), "u", "y")
    >>> u = xr.DataArray(np.ones(1000), dims="x").chunk(250)
    >>> with distributed.LocalCluster(1, processes=False, dashboard_address=None) as cluster:
    ...     benchmark(scheme, u, workers=[1], cluster=cluster).samples.values
    array([1000])
    """
    plan = _planned(param, data, call_options)
    shares = _shares(plan, workers, scaling)
    draw = None if plot is None else plotter(plot)
    for_sample = call_options | {"boundary": sample_boundary(plan, call_options.get("boundary"))}
    rows = {}
    with _connected(cluster) as (cluster, client):
        param = copy.copy(param)
        param.model = model = Model(param.model).persist()  # so that no timing includes sending it
        for count, share in shares.items():
            addresses = _scaled(cluster, client, count, timeout)
            few = _planned(param, sample(plan), for_sample)  # reading it needs a worker
            _warm(client, addresses, model, few, timeout)
            samples = math.prod(share.sizes[dim] for dim in plan.job.batch)
            out = param(share, **call_options)
            rows[len(addresses)] = (samples, *_timed(client, addresses, out))
    result = _table(rows).assign_attrs(model=param.name, scaling=scaling)
    if draw:
        draw(result)
    return result


def _planned(param: Parameterization, data: Data, call_options: dict[str, Any]) -> Plan:
    options = dict(call_options)
    return param._plan(data, options.pop("rename", None), options.pop("boundary", None), options)


def _shares(plan: Plan, workers: Sequence[int], scaling: str) -> dict[int, xr.Dataset]:
    """The data to run at each count."""
    counts = sorted({whole_number(count, "Each of workers") for count in workers})
    if not counts or not any(isinstance(array, da.Array) for array in plan.arrays):
        raise ValueError("benchmark needs a worker count, and chunked data: call .chunk() on it.")
    if one_of(scaling, ("strong", "weak"), "scaling") == "strong":
        return dict.fromkeys(counts, plan.data)
    chunks, most = common_chunks(plan.job, plan.arrays, plan.sizes), counts[-1]
    dim = max(
        (x for x in plan.job.batch if x not in plan.job.grid.dims),
        key=lambda dim: len(chunks[dim]),
        default=None,
    )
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
    """The workers' addresses. A cluster whose jobs hold several workers may round `count` up."""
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


def _warm(
    client: distributed.Client, cold: list[str], model: Model, few: Plan, timeout: float
) -> None:
    """Have each of these workers load and tune the model."""
    persisted, deadline = model._on_cluster(), time.monotonic() + timeout
    assert persisted is not None
    task = functools.partial(_run_once, few.job, few.arrays, few.sizes)
    # A task that is tied to a dead worker would wait for ever. So these are loosely tied, and one
    # for a worker that is not yet ready may run on another.
    submit = functools.partial(client.submit, task, pure=False, allow_other_workers=True)
    while cold:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The workers {cold} took no task in {timeout} s.")
        warm = client.gather([submit(persisted.future(), workers=[each]) for each in cold])
        cold = sorted(set(cold).intersection(client.nthreads()).difference(warm))


def _run_once(job: Job, arrays: list[Any], sizes: dict[Any, int], model: np.ndarray) -> str:
    compute(job, model.item(), None, arrays, sizes)
    return distributed.get_worker().address


def _dropped(block: Any) -> np.ndarray:
    return np.zeros((1,) * block.ndim, bool)


def _timed(client: distributed.Client, addresses: list[str], out: xr.Dataset) -> tuple[float, int]:
    """The seconds that `out` takes, and the fullest worker's peak memory."""
    ends = [
        x.data.map_blocks(_dropped, chunks=(1,) * x.ndim, meta=np.empty((0,) * x.ndim, bool))
        for x in out.data_vars.values()
    ]
    with watched(client) as peaks:
        start = time.perf_counter()
        da.compute(*ends, scheduler=client)
        seconds = time.perf_counter() - start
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
