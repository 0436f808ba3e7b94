"""One contender on one workload, in a process of its own. It obeys commands on standard input."""

import faulthandler
import json
import math
import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import distributed
import gpu_peers
import numpy as np
import peers
import psutil
import torch
import xarray as xr
from dask.system import CPU_COUNT
from workloads import BOUNDARY, WORKLOADS, for_device

import ftorch_dask as fd
from ftorch_dask._engine.kernel.run import keep_batch_memory

TUNED_PEERS = ("onnx", "openvino", "inductor", "batched", "xbatcher", "jacrev", "jacfwd")
PATIENCE = 600  # seconds for one command, after which the process says where it is stuck and ends


def discard(block):
    return np.zeros((1,) * block.ndim, bool)


def seconds(out, **options):
    """The time to compute a Dataset, dropping each chunk once it is made."""
    ends = [x.data.map_blocks(discard, chunks=(1,) * x.ndim, dtype=bool) for x in out.values()]
    start = time.perf_counter()
    da.compute(*ends, **options)
    return time.perf_counter() - start


def peak_bytes():
    """This process's high-water mark. Unlike getrusage's, it is not inherited from the parent."""
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


class Contender:
    def __init__(self, workload, name, folder):
        self.work, self.name, self.size, self.client = WORKLOADS[workload], name, None, None
        self.path = f"{folder}/{workload}"
        self.param = (
            self.work.parameterization(f"{self.path}.pt") if name == "ftorch_dask" else None
        )
        self.tiny = self.work.data(
            1, dict.fromkeys(self.work.grid, 32 if self.work.horizontal else 8)
        )
        if name in TUNED_PEERS:  # an expert would find the allocator's setting too
            keep_batch_memory()

    def apply(self, data):
        if self.param and self.work.jacobian:
            names = list(self.work.outputs), list(self.work.levels)
            return self.param.jacobian(data, *names, device="cpu", threads=1)
        if self.param:
            # One thread a task, as the peers have, also where there is only one chunk.
            return self.param(
                data, boundary=BOUNDARY if self.work.horizontal else None, device="cpu", threads=1
            )
        if self.name == "map_overlap":
            return peers.map_overlap(self.work, data, self.path)
        return peers.apply_ufunc(self.work, data, self.path, self.size, engine=self.name)

    def best_size(self):
        """The fastest batch or tile size, by trial with a part of a chunk on every core."""
        work = self.work
        first = next(iter(work.grid))
        part = (
            {"lat": 360, "lon": 720}
            if work.horizontal
            else {**work.grid, first: work.grid[first] // (3 if work.name == "climsim" else 2)}
        )
        data, times = work.data(CPU_COUNT, part).persist(), {}
        seconds(self.apply(self.tiny))
        count = math.prod(part.values())
        most = 256 if work.over_levels or work.jacobian else count  # past which each is far slower
        sizes = (
            [90, 120, 180, 240, 360, 720]
            if work.horizontal
            else [2**n for n in range(1, 18) if count / 2048 <= 2**n <= min(count, most)]
        )
        for rounds, kept in ((1, 4), (2 if work.horizontal else 6, 1)):  # all, and then the best
            for self.size in sizes * rounds:
                times.setdefault(self.size, []).append(seconds(self.apply(data)))
            sizes = sorted(sizes, key=lambda size: np.median(times[size]))[:kept]
        (best,) = sizes
        return 1440 if work.horizontal and best == 720 else best

    def scratch(self, size, times=1):
        """Memory that one task needs beyond its input and output. Call this first."""
        self.size, first = size, next(iter(self.work.grid))
        seconds(self.apply(self.tiny), scheduler="sync")
        grid = {**self.work.grid, first: int(self.work.grid[first] * times)}
        out = self.apply(self.work.data(1, grid).persist(scheduler="sync"))
        before = psutil.Process().memory_info().rss
        seconds(out, scheduler="sync")
        return max(0, peak_bytes() - before - out.nbytes)

    def first_task(self, optimize):
        """The seconds that a chunk of a few batches takes on a cold cache, beyond a warm one."""
        sides = dict.fromkeys(self.work.grid, 140 if len(self.work.grid) > 1 else 480)
        with dask.config.set({"ftorch.optimize": optimize}):
            out = self.apply(self.work.data(1, sides).persist(scheduler="sync"))
        fd.clear_cache()
        return seconds(out, scheduler="sync") - seconds(out, scheduler="sync")

    def start(self, size, scheduler):
        """Hold the data in memory, warm every worker, and return some values to compare."""
        self.size = size
        if scheduler == "cluster":
            self.client = distributed.Client(
                n_workers=CPU_COUNT,
                threads_per_worker=1,
                memory_limit=0,
                dashboard_address=None,
                silence_logs=50,
            )
            self.client.run(warnings.simplefilter, "ignore")
            if self.name in TUNED_PEERS:
                self.client.run(keep_batch_memory)
        self.data = self.work.data().persist()
        if self.client:
            distributed.wait(self.data)
        warm = self.work.data(
            4 * CPU_COUNT, dict.fromkeys(self.work.grid, 8 if self.work.jacobian else 64)
        )
        out = self.apply(warm).transpose("time", *self.work.grid, ...).compute()
        if self.param and self.work.jacobian:  # whose blocks are joined as the peers' are
            blocks = [x.values.reshape(*x.shape[:4], -1) for x in out.values()]
            out = {
                "": xr.Variable([*"tyxrc"], np.block([blocks[i : i + 3] for i in range(0, 15, 3)]))
            }
        seconds(self.apply(self.data))  # for whatever a peer compiles at these shapes
        return np.concatenate([x.values.ravel()[::97] for x in out.values()]).tolist()

    def time(self):
        """Building the graph counts too."""
        start = time.perf_counter()
        seconds(self.apply(self.data))
        return time.perf_counter() - start

    def peak(self):
        return sum(self.client.run(peak_bytes).values()) if self.client else peak_bytes()

    def dense(self):
        """GFLOP/s on all cores of the best library's square matrix product."""
        a = torch.rand(1536, 1536, dtype=getattr(torch, self.work.dtype))
        products = [lambda: a @ a, lambda: a.numpy() @ a.numpy()]
        if self.work.dtype == "float32":
            packed = a.to_mkldnn()
            products.append(lambda: torch.nn.functional.linear(packed, packed))
        torch.set_num_threads(1)
        rates = []
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            for product in products:
                start = time.perf_counter()
                list(pool.map(lambda _, product=product: product(), range(2 * CPU_COUNT)))
                rates.append(4 * CPU_COUNT * 1536**3 / (time.perf_counter() - start) / 1e9)
        return max(rates)


class GpuContender(Contender):
    """With the device "cpu", everything is tiny: that shows only that the benchmark runs."""

    def __init__(self, workload, name, folder, device):
        super().__init__(workload, name, folder)
        self.device = device
        self.work = for_device(self.work, device)
        keep_batch_memory()

    def apply(self, data):
        if self.param:
            return self.param(
                data, boundary=BOUNDARY if self.work.horizontal else None, device=self.device
            )
        function = getattr(gpu_peers, self.name)
        return peers.apply_ufunc(
            self.work, data, f"{self.path}.pt", self.size, function, device=self.device
        )

    def best_size(self):
        data, times = self.work.data(CPU_COUNT).persist(), {}
        count = math.prod(self.work.grid.values())
        sizes = [1] if self.work.horizontal else [math.ceil(count / n) for n in (1, 2, 4, 8, 16)]
        for self.size in sizes * 3:
            times[self.size] = seconds(self.apply(data))  # the last, once its buffers exist
        return min(times, key=times.get)

    def limits(self):
        """Measure pinned copies each way in bytes a second, and a dense product in FLOP/s."""
        real, module = self.device != "cpu", torch.get_device_module(self.device)

        def rate(work, function):
            times = []
            for _ in range(5):
                start = time.perf_counter()
                function()
                module.synchronize()
                times.append(time.perf_counter() - start)
            return work / min(times)

        host = torch.zeros(1 << (28 if real else 20), dtype=torch.uint8, pin_memory=real)
        there, n = host.to(self.device, copy=True), 8192 if real else 256
        a = torch.rand(n, n, dtype=getattr(torch, self.work.dtype), device=self.device)
        return {
            "card": torch.cuda.get_device_name(self.device) if real else "no GPU: a dry run",
            "to_device": rate(len(host), lambda: there.copy_(host, non_blocking=True)),
            "to_host": rate(len(host), lambda: host.copy_(there, non_blocking=True)),
            "dense": rate(2 * n**3, lambda: a @ a),
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dask.config.set({"distributed.scheduler.worker-ttl": None})  # it is paused between turns
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    contender = (GpuContender if len(sys.argv) > 4 else Contender)(*sys.argv[1:])
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        reply = getattr(contender, command)(*arguments)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)
    if contender.client:
        contender.client.shutdown()
