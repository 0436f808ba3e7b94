"""How ftorch_dask holds up at scale: ``python benchmarks/scale.py [PART ...]``.

Prints each figure beside its target, and exits with 1 if any is missed. It needs Zarr, about 6 GB
of memory and 1 GB of temporary disk.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
import uuid
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import psutil
import torch
import xarray as xr
from distributed import Client, LocalCluster, SubprocessCluster, Worker
from torch import nn

import ftorch_dask as fd

LEVELS = 64
WORKERS, WORKER_LIMIT = 2, 800 * 10**6
ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
NO_PROFILER = {"distributed.worker.profile.enabled": False}  # whose cost goes by time, not by task
MISSED = []


def report(label, value, unit="", *, most=None, least=None):
    met = (most is None or value <= most) and (least is None or value >= least)
    bounds = [f"{sign} {n:.3g}" for sign, n in ((">=", least), ("<=", most)) if n is not None]
    verdict = f"target {' and '.join(bounds)}: {'met' if met else 'MISSED'}" if bounds else ""
    print(f"  {label:<58} {value:>9.3g} {unit:<3} {verdict}".rstrip(), flush=True)
    if not met:
        MISSED.append(label)


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def network(outputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(LEVELS, 32), nn.ReLU(), nn.Linear(32, LEVELS * outputs))


def parameterization(outputs):
    results = fd.Concat(*(fd.Var(f"y{n}", "lev") for n in range(outputs)))
    return fd.Parameterization(network(outputs), fd.Var("u", "lev"), results)


def columns(chunks, rows):
    """Lazy data that compresses well, in which no chunk equals its neighbour."""

    def block(values, block_id):
        return values * np.linspace(0, 1, LEVELS, dtype="float32") + block_id[0] % 7

    lazy = ones(chunks, rows).u.data.map_blocks(block, dtype="float32")
    return xr.Dataset({"u": (("x", "lev"), lazy)})


def ones(chunks, rows):
    lazy = da.ones((chunks * rows, LEVELS), chunks=(rows, LEVELS), dtype="float32")
    return xr.Dataset({"u": (("x", "lev"), lazy)})


@contextmanager
def cluster(workers=WORKERS, memory_limit=WORKER_LIMIT):
    options = {"threads_per_worker": 1, "silence_logs": logging.ERROR, **ON_LOOPBACK}
    with (
        LocalCluster(n_workers=workers, memory_limit=memory_limit, **options) as local,
        Client(local) as client,
    ):
        yield client


@contextmanager
def cluster_apart(config):
    """A cluster whose scheduler has a process of its own, so that its CPU time can be told."""
    options = {"threads_per_worker": 1, "silence_logs": logging.ERROR, **ON_LOOPBACK}
    options |= {"worker_kwargs": {"memory_limit": 0}}
    with dask.config.set(config | NO_PROFILER | {"logging.distributed": "error"}):
        inherited = {"DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config)}
    with (
        mock.patch.dict(os.environ, inherited),
        SubprocessCluster(n_workers=WORKERS, **options) as apart,
        Client(apart) as client,
    ):
        client.wait_for_workers(WORKERS)
        yield client


def spent(client, hosts):
    """Give the time, and the CPU time of the scheduler, this process and the workers' `hosts`."""
    scheduler = client.run_on_scheduler(lambda: time.process_time())
    workers = sum(client.run(lambda: time.process_time(), workers=hosts).values())
    return np.array([time.perf_counter(), scheduler, time.process_time(), workers])


def graph(folder):
    print("100,000 chunks")
    lazy = ones(100_000, 2)
    lazy.to_zarr(folder / "many.zarr", compute=False, consolidated=False)
    inputs = {"lazy": lazy, "Zarr": xr.open_zarr(folder / "many.zarr", consolidated=False)}
    for outputs in (1, 5):
        param = parameterization(outputs)
        param(ones(2, 2)).compute()
        for kind, data in inputs.items():
            case = f"{kind}, {outputs} out"
            own, like = timed(xr_alone, data, outputs)
            call, out = timed(param, data)
            report(f"{case}: the call, beyond xarray's own", call - own, "s", most=1)
            beyond = timed(two_chunks, out)[0] - timed(two_chunks, like)[0]
            report(f"{case}: a 2-chunk slice, beyond xarray's own", beyond, "s", most=1)


def xr_alone(data, outputs):
    return xr.Dataset({f"y{n}": data.u + n for n in range(outputs)})


def two_chunks(out):
    return out.isel(x=slice(4)).compute(scheduler="threads")


def many_outputs():
    print("A call with many outputs, on 100 chunks")
    data, times = ones(100, 2), {}
    for count in (128, 1280):
        names = fd.Concat(*(f"y{n}" for n in range(count)))
        param = fd.Parameterization(nn.Linear(LEVELS, count), fd.Var("u", "lev"), names)
        param(ones(2, 2))
        times[count] = timed(param, data)[0]
        report(f"{count:,} out", times[count], "s")
    report("ten times the outputs", times[1280] / times[128], "x", most=12)


def scheduler(client, folder, chunks=500, rounds=3):
    """The scheduler's CPU time while idle is taken off, since more outputs take longer to write.

    Workers send their messages in batches, so a longer task costs the scheduler more, in Dask
    alone too. The target is against the shortest.
    """

    def cost(run, *args):
        before = spent(client, hosts)
        run(*args)
        return spent(client, hosts) - before

    def write(data, param):
        fd.write(param(data), folder / "tiny.zarr", overwrite=True)

    def alone(data, seconds=0):
        def slowly(block):
            time.sleep(seconds)
            return block

        lazy = data.u.data.map_blocks(slowly, meta=data.u.data._meta)
        data.copy(data={"u": lazy}).to_zarr(folder / "alone.zarr", mode="w", zarr_format=2)

    def tasks():
        return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)

    print(f"The scheduler's cost a chunk, over {chunks:,} tiny chunks, from source to store")
    runs = {f"{n} out": partial(write, param=parameterization(n)) for n in (1, 5, 20)}
    runs = {"Dask alone": alone, "Dask alone, 10 ms longer": partial(alone, seconds=0.01)} | runs
    hosts = list(client.nthreads())
    for run in runs.values():
        run(ones(8, 2))
    idle, costs = cost(time.sleep, 2), {name: [] for name in runs}
    for name, run in [*runs.items()] * rounds:
        before, (seconds, cpu, here, _) = tasks(), cost(run, ones(chunks, 2))
        costs[name].append([cpu - idle[1] * seconds / idle[0], here, tasks() - before])
    costs = {name: np.median(each, 0) / chunks for name, each in costs.items()}
    for name, (cpu, here, count) in costs.items():
        report(f"{name}: tasks", count, most=1.01)
        report(f"{name}: client CPU", here * 1e3, "ms")
        report(f"{name}: scheduler CPU", cpu * 1e3, "ms")
        if name.endswith("out"):
            report(f"{name}: that, over Dask alone", cpu / costs["Dask alone"][0], "x", most=1.3)


class Sleeper(nn.Module):
    """Takes a second over real data, and no time over a trial's dummy values."""

    def forward(self, u):
        if u.numpy()[0, 0] > 100:
            time.sleep(1)
        return u


async def add_workers(count, dask_worker):
    """Start more workers inside a worker's process."""
    for _ in range(count):
        await Worker(dask_worker.scheduler.address, nthreads=1, memory_limit=0, **ON_LOOPBACK)
    logging.disable(logging.INFO)


def nap(block):
    time.sleep(int(block[0, 0] > 100))
    return block


def weak(folder, counts, each):
    """Time `write`, and beside it Dask alone with one sleeping task a chunk, and no files.

    The workers share two processes. Efficiency is the share of the whole time that they sleep.
    """

    def ours(data):
        fd.write(param(data, optimize=False), folder / f"{uuid.uuid4().hex}.zarr")

    def alone(data):
        data.u.data.map_blocks(nap, meta=data.u.data._meta).compute()

    print(f"Weak scaling, with {each} chunks of 1 s for each worker")
    param = fd.Parameterization(Sleeper(), fd.Var("u", "lev"), fd.Var("y", "lev"))
    # A worker's watch over its own process would be kept many times over.
    rare = ["tick.interval", "tick.limit", "system-monitor.interval"]
    with cluster_apart({f"distributed.admin.{name}": "1h" for name in rare}) as client:
        hosts = list(client.nthreads())
        for count in counts:
            client.run(add_workers, (count - len(client.nthreads())) // WORKERS, workers=hosts)
            for name, run in {"Dask alone": alone, "write": ours}.items():
                run(ones(2 * count, 2))
                before, case = spent(client, hosts), f"{count} workers, {name}"
                run(1000 * ones(count * each, 2))
                seconds, *cpu = spent(client, hosts) - before
                for part, used in zip(("scheduler", "client", "workers"), cpu, strict=True):
                    report(f"{case}: CPU a chunk, {part}", 1e3 * used / count / each, "ms")
                target = 90 if run is ours else None
                report(f"{case}: efficiency", 100 * each / seconds, "%", least=target)


def memory(chunks=2000):
    def noted(block):
        return np.array([[time.time(), os.getpid(), psutil.Process().memory_info().rss]])

    print(f"Worker memory over {chunks:,} chunks of 1 MiB")
    y = parameterization(1)(columns(chunks, 4096)).y0.data
    notes = y.map_blocks(noted, chunks=(1, 3), meta=np.empty((0, 0))).compute()
    notes = notes[notes[:, 0].argsort()]
    tenths = [np.array_split(notes[notes[:, 1] == pid, 2], 10) for pid in set(notes[:, 1])]
    growth = max(np.median(each[-1]) - np.median(each[1]) for each in tenths)
    report("growth from the second tenth to the last, worst worker", growth / 1e6, "MB", most=30)


def zarr(client, folder, chunks=300, rows=65536):
    print(f"Zarr to Zarr, on {WORKERS} workers limited to {WORKER_LIMIT / 1e6:.0f} MB each")
    workers = set(client.nthreads())
    columns(chunks, rows).to_zarr(folder / "in.zarr", consolidated=False)
    data, param = xr.open_zarr(folder / "in.zarr", consolidated=False), parameterization(1)
    seconds, _ = timed(lambda: fd.write(param(data), folder / "out.zarr"))
    some = {"x": slice(rows - 1, None, rows * 37)}
    written = xr.open_zarr(folder / "out.zarr", consolidated=False).y0.isel(some).values
    with torch.no_grad():
        expected = network(1)(torch.tensor(data.u.isel(some).values)).numpy()
    ratio = data.nbytes / WORKERS / WORKER_LIMIT
    report("input, over the sum of the limits", ratio, "x", least=3)
    report("time", seconds, "s")
    report("workers lost", len(workers - set(client.nthreads())), most=0)
    report("largest error in a sample of the output", abs(written - expected).max(), most=1e-5)


def persist(width=11_120):
    print("A 500 MB model")
    torch.manual_seed(0)
    layers = nn.Linear(LEVELS, width), nn.Linear(width, width), nn.Linear(width, LEVELS)
    model = fd.Model(nn.Sequential(*layers))
    with cluster(1, 0) as client, warnings.catch_warnings(record=True, action="always") as caught:
        sizes = graph_sizes(client)
        first, out = timed(lambda: large_result(model.persist()))
        more, expected = timed(out.compute)
        report("persist and the first compute", first + more, "s")
        report("a later compute", timed(out.compute)[0], "s")
        psutil.Process(*client.run(os.getpid).values()).kill()
        seconds, result = timed(out.compute)
        report("a compute after its only holder is killed", seconds, "s")
    report("values that differ after that", int((result != expected).sum()), most=0)
    report("sent by the client in all three", sum(sizes) / 1e6, "MB", least=500, most=510)
    report("large-graph warnings", sum("large graph" in str(w.message) for w in caught), most=0)


def large_result(model):
    result = fd.Var("y", "lev", dtype="float32")
    param = fd.Parameterization(model, fd.Var("u", "lev"), result)
    return param(columns(2, 64), optimize=False).y  # tuning would be timed along with sending


def graph_sizes(client):
    """A list that gains the size of each graph that the client sends."""
    sizes, send = [], client._send_to_scheduler

    def counting(message):
        if message["op"] == "update-graph":
            sizes.append(sum(memoryview(frame).nbytes for frame in message["expr_ser"].frames))
        send(message)

    client._send_to_scheduler = counting
    return sizes


def main():
    known = ["graph", "outputs", "scheduler", "weak", "memory", "zarr", "persist"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(known)}; by default, all")
    parser.add_argument("--workers", type=int, nargs="+", default=[64, 256], help="for weak")
    parser.add_argument("--each", type=int, default=30, help="chunks for each of those workers")
    parts = set((given := parser.parse_args()).parts or known)
    if unknown := parts - set(known):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if "graph" in parts:
            graph(Path(folder))
        if "outputs" in parts:
            many_outputs()
        if "weak" in parts:
            weak(Path(folder), given.workers, given.each)
        if "scheduler" in parts:
            with cluster_apart({}) as client:
                scheduler(client, Path(folder))
        if parts & {"memory", "zarr"}:
            with dask.config.set(NO_PROFILER), cluster() as client:
                if "memory" in parts:
                    memory()
                if "zarr" in parts:
                    zarr(client, Path(folder))
    if "persist" in parts:
        persist()
    print(f"{len(MISSED)} targets missed, in {time.perf_counter() - start:.0f} s")
    return bool(MISSED)


if __name__ == "__main__":
    sys.exit(main())
