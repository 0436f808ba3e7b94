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
import warnings
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import torch
import xarray as xr
from distributed import Client, LocalCluster
from torch import nn

import ftorch_dask as fd

LEVELS = 64
WORKERS, WORKER_LIMIT = 2, 800 * 10**6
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


class Nowhere:
    """A store that drops what it is given."""

    def __setitem__(self, index, block):
        pass


def drain(out):
    arrays = [each.data for each in out.data_vars.values()]
    da.store(arrays, [Nowhere() for _ in arrays], lock=False)


@contextmanager
def cluster(workers=WORKERS, memory_limit=WORKER_LIMIT):
    options = {"threads_per_worker": 1, "dashboard_address": None, "silence_logs": logging.ERROR}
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


def scheduler(client, chunks=1000):
    """The scheduler shares this process. Its cost is that of every thread but the main one.

    The target is twice what Dask alone takes for as many tasks.
    """

    def counters():
        tasks = client.cluster.scheduler.n_tasks
        return np.array([time.process_time() - time.thread_time(), time.thread_time(), tasks])

    def cost(out):
        before = counters()
        drain(out)
        return (counters() - before) / chunks

    print(f"The scheduler's cost a chunk, over {chunks:,} tiny chunks, from source to store")
    data = ones(chunks, 2)
    drain(xr_alone(ones(8, 2), 1))
    plain = cost(xr_alone(data, 1))[0]
    report("Dask alone, one task a chunk: scheduler CPU", plain, "s")
    for outputs in (1, 5):
        param = parameterization(outputs)
        drain(param(ones(8, 2)))
        seconds, here, tasks = cost(param(data))
        report(f"{outputs} out: tasks", tasks, most=1.01 if outputs == 1 else outputs + 1.01)
        report(f"{outputs} out: scheduler CPU", seconds, "s", most=2 * plain * tasks)
        report(f"{outputs} out: client CPU", here, "s")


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
    seconds, _ = timed(lambda: param(data).to_zarr(folder / "out.zarr", consolidated=False))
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
    known = ["graph", "scheduler", "memory", "zarr", "persist"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(known)}; by default, all")
    parts = set(parser.parse_args().parts or known)
    if unknown := parts - set(known):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if "graph" in parts:
            graph(Path(folder))
        if parts & {"scheduler", "memory", "zarr"}:
            with cluster() as client:
                if "scheduler" in parts:
                    scheduler(client)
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
