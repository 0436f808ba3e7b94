"""How ftorch_dask holds up at scale: ``python benchmarks/scale.py [PART ...]``.

Prints each figure beside its target, and exits with 1 if any is missed. It needs Zarr, about 6 GB
of memory and 1 GB of temporary disk.
"""

import argparse
import logging
import os
import shutil
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
import torch
import xarray as xr
from distributed import Client, LocalCluster, Worker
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


def scheduler(client, folder, chunks=500):
    """The scheduler shares this process. Its cost is that of every thread but the main one.

    What it uses while idle is taken off, since more outputs keep the workers busy for longer.
    """

    def counters():
        tasks = client.cluster.scheduler.n_tasks
        return np.array([time.process_time() - time.thread_time(), time.thread_time(), tasks])

    def cost(write, out):
        before = counters()
        seconds, _ = timed(write, out)
        return (counters() - before - [idle * seconds, 0, 0]) / chunks

    def write(out):
        fd.write(out, folder / "tiny.zarr", overwrite=True)

    def alone(out):
        out.to_zarr(folder / "alone.zarr", mode="w", zarr_format=2)

    print(f"The scheduler's cost a chunk, over {chunks:,} tiny chunks, from source to store")
    data = ones(chunks, 2)
    alone(xr_alone(ones(8, 2), 1))
    before = counters()
    time.sleep(3)
    idle = (counters() - before)[0] / 3
    plain = cost(alone, xr_alone(data, 1))[0]
    report("Dask alone, one task a chunk: scheduler CPU", plain * 1e3, "ms")
    for count in (1, 5, 20):
        param = parameterization(count)
        write(param(ones(8, 2)))
        seconds, here, tasks = cost(write, param(data))
        report(f"{count} out: tasks", tasks, most=1.01)
        report(f"{count} out: scheduler CPU", seconds * 1e3, "ms")
        report(f"{count} out: that, over Dask's own", seconds / plain, "x", most=1.3)
        report(f"{count} out: client CPU", here * 1e3, "ms")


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


def spare_the_cores():
    """Have a task only sleep and make its file. Its kernel and Zarr would fill the shared cores."""
    from ftorch_dask._engine.graph import layers
    from ftorch_dask._io.results import store

    def run_chunk(job, archive, blocks, *place):
        time.sleep(int(blocks[0][0, 0] > 100))
        return blocks

    def put(block, cells, target):
        key = f"{target.name}/{cells[0].start // len(block)}.0"
        (target.folder / key).replace(b"0", by_way_of=target.own)

    layers.run_chunk, store._put = run_chunk, put


def weak(folder, spared, each=15, counts=(64, 256)):
    """The workers share two processes, and the scheduler is in this one."""
    what = "only sleep and make a file" if spared else "also run the kernel and Zarr"
    print(f"Weak scaling through write: {each} chunks of 1 s a worker, whose tasks {what}")
    param = fd.Parameterization(Sleeper(), fd.Var("u", "lev"), fd.Var("y", "lev"))
    # A worker's watch over its own process would be kept many times over.
    rare = ["tick.interval", "tick.limit", "system-monitor.interval"]
    watches = {f"distributed.admin.{name}": "1h" for name in rare} | NO_PROFILER
    times, path = {}, folder / "weak.zarr"
    with dask.config.set(watches), cluster(memory_limit=0) as client:
        hosts = list(client.nthreads())
        if spared:
            client.run(spare_the_cores)
        for count in (WORKERS, *counts):
            more = (count - len(client.cluster.scheduler.workers)) // WORKERS
            client.run(add_workers, more, workers=hosts)
            fd.write(param(ones(2 * count, 2), optimize=False), path, overwrite=True)
            shutil.rmtree(path)
            out, cpu = param(1000 * ones(count * each, 2), optimize=False), time.process_time()
            times[count], _ = timed(fd.write, out, path)
            cpu = (time.process_time() - cpu) / (count * each)
            report(f"{count} workers: time", times[count], "s")
            if count > WORKERS:
                report(f"{count} workers: scheduler and client CPU a chunk", cpu * 1e3, "ms")
                share = 100 * times[WORKERS] / times[count]
                report(f"{count} workers: efficiency", share, "%", least=90)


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
    parts = set(parser.parse_args().parts or known)
    if unknown := parts - set(known):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if "graph" in parts:
            graph(Path(folder))
        if "outputs" in parts:
            many_outputs()
        if "weak" in parts:
            weak(Path(folder), spared=True)
            weak(Path(folder), spared=False)
        if parts & {"scheduler", "memory", "zarr"}:
            with dask.config.set(NO_PROFILER), cluster() as client:
                if "scheduler" in parts:
                    scheduler(client, Path(folder))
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
