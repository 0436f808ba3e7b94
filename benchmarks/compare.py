"""Compare ftorch_dask with hand-written recipes, end to end. Linux only.

    python benchmarks/compare.py [--quick] [--workloads yog cnn] [--rounds 11] [--output compare]
    python benchmarks/compare.py --gpu

Each contender has a fresh process. They take turns, with the others paused, so that a machine whose
speed drifts treats them alike. This writes OUTPUT.json, and for the CPU OUTPUT.png.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import report
import torch
from contender import TUNED_PEERS
from torch._inductor import aoti_compile_and_package
from workloads import WORKLOADS, for_device

import ftorch_dask as fd


class Process(contextlib.AbstractContextManager):
    """A contender that runs only while it is being asked something."""

    def __init__(self, work, name, folder, *device):
        command = [
            sys.executable,
            str(Path(__file__).with_name("contender.py")),
            work.name,
            name,
            folder,
            *device,
        ]
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = psutil.Popen(command, env=environment, **pipes)

    def ask(self, *command):
        self._signal("resume")
        time.sleep(0.1)  # for a cluster's overdue timers
        print(json.dumps(command), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline())
        self._signal("suspend")
        return reply

    def _signal(self, action):
        for each in [self.process, *self.process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(each, action)()

    def __exit__(self, *error):
        self._signal("kill")
        self.process.wait()


def save_models(work, folder):
    """Write the model as TorchScript, which is all that ftorch_dask needs."""
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(work.network()).save(f"{folder}/{work.name}.pt")


def export_for_peers(work, names, folder):
    """Write the peers' files. AOTInductor takes up to minutes, so one that is there is kept."""
    net, cells = work.network(), [32, 32] if work.horizontal else []
    dtype = getattr(torch, work.dtype)
    examples = [torch.ones(2, len(work.scales(t)[0]), *cells, dtype=dtype) for t in work.inputs]
    free = {
        f"x{i}": {axis: f"n{axis}" for axis in range(x.ndim) if axis != 1}
        for i, x in enumerate(examples)
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net,
            tuple(examples),
            f"{folder}/{work.name}.onnx",
            input_names=list(free),
            dynamic_axes=free,
            dynamo=False,
        )
    if "inductor" in names and not Path(package := f"{folder}/{work.name}.pt2").exists():
        # It tunes its code for the example's size, and takes any other.
        size = (2, 200, 200) if work.horizontal else (16 if work.over_levels else 1024,)
        examples = [x.new_ones(size[0], x.shape[1], *size[1:]) for x in examples]
        shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free.values()]
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(net, tuple(examples), dynamic_shapes=shapes)
            options = {"freezing": True, "cpp.threads": 1}
            aoti_compile_and_package(program, package_path=package, inductor_configs=options)


def contenders(work, quick):
    """List those that can run a workload. OpenVINO would compute a float64 model in float32."""
    if work.jacobian:
        return ["ftorch_dask", "jacrev", "jacfwd"]
    names = ["ftorch_dask", "onnx", *["openvino"] * (work.dtype == "float32"), "inductor"]
    slower = [] if quick else ["xbatcher", *["map_overlap"] * work.horizontal]
    return [*names, "batched", *slower, "apply_ufunc"]


def race(work, names, sizes, scheduler, rounds, folder):
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(Process(work, name, folder)) for name in names}
        rows = {name: {"size": sizes.get(name), "seconds": []} for name in names}
        if scheduler == "threads":
            for name, process in running.items():
                rows[name]["scratch_bytes"] = process.ask("scratch", sizes.get(name))
        values = {
            name: np.array(p.ask("start", sizes.get(name), scheduler))
            for name, p in running.items()
        }
        for name, got in values.items():
            expected = values[names[-1]]
            np.testing.assert_allclose(
                got, expected, rtol=0, atol=1e-5 * abs(expected).max(), err_msg=name
            )
        dense = []
        for turn in range(rounds):
            for name in np.roll(names, turn):  # so that none always follows the dense product
                rows[name]["seconds"].append(running[name].ask("time"))
            dense.append(running[names[1]].ask("dense"))
        total = work.flops() * work.chunks * math.prod(work.grid.values()) / 1e9
        for name, row in rows.items():
            row["median"] = statistics.median(row["seconds"])
            row["peak_bytes"] = running[name].ask("peak")
            row["share_of_dense"] = total / row["median"] / statistics.median(dense)
        return {"dense_gflops": statistics.median(dense), "contenders": rows}


def measure(work, schedulers, rounds, folder, quick):
    names, sizes = contenders(work, quick), {}
    save_models(work, folder)
    export_for_peers(work, names, folder)
    for name in (name for name in names if name in TUNED_PEERS):
        if name == "xbatcher" and work.horizontal:  # its own cost is nothing beside a tile's
            sizes[name] = sizes["batched"]
            continue
        with Process(work, name, folder) as process:
            sizes[name] = process.ask("best_size")
    return {each: race(work, names, sizes, each, rounds, folder) for each in schedulers}


def race_on_gpu(work, device, rounds, folder):
    """Time each contender, and work out the time that copies or products alone must take."""
    Path(f"{folder}/{work.name}.pt").write_bytes(fd.Model(work.network())._archive.data)
    names, work = ["ftorch_dask", "streams", "recipe"], for_device(work, device)
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(Process(work, name, folder, device)) for name in names}
        sizes = {"streams": running["streams"].ask("best_size")}
        values = {
            name: np.array(x.ask("start", sizes.get(name), "threads"))
            for name, x in running.items()
        }
        rows = {name: {"size": sizes.get(name), "seconds": []} for name in names}
        for name, got in values.items():
            expected = values["recipe"]
            np.testing.assert_allclose(got, expected, 0, 1e-5 * abs(expected).max(), err_msg=name)
            running[name].ask("time")  # for its buffers, and cuDNN's choices at these shapes
        for turn in range(rounds):
            for name in np.roll(names, turn):
                rows[name]["seconds"].append(running[name].ask("time"))
        limits = running["streams"].ask("limits")
    samples, itemsize = work.chunks * math.prod(work.grid.values()), np.dtype(work.dtype).itemsize
    read, written = (
        samples * itemsize * len(work.scales(x)[0]) for x in (work.levels, work.outputs)
    )
    bounds = {
        "copies": max(read / limits["to_device"], written / limits["to_host"]),
        "products": samples * work.flops() / limits["dense"],
    }
    for row in rows.values():
        row["median"] = statistics.median(row["seconds"])
        row["share_of_bound"] = max(bounds.values()) / row["median"]
    return {"limits": limits, "bound": max(bounds, key=bounds.get), "contenders": rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--schedulers", nargs="+", choices=["threads", "cluster"])
    parser.add_argument(
        "--rounds", type=int, help="by default 11, or 7 with --quick; 5 for the CNN"
    )
    parser.add_argument("--folder", help="where to keep the peers' compiled models between runs")
    parser.add_argument("--output", default="compare")
    parser.add_argument(
        "--quick", action="store_true", help="without xbatcher and map_overlap, and on threads"
    )
    parser.add_argument(
        "--gpu", nargs="?", const="cuda", metavar="DEVICE", help="race on a GPU; 'cpu' is a dry run"
    )
    args = parser.parse_args()
    if args.gpu:
        with tempfile.TemporaryDirectory() as folder:
            races = {}
            for name in (x for x in args.workloads if not WORKLOADS[x].jacobian):
                races[name] = race_on_gpu(WORKLOADS[name], args.gpu, args.rounds or 5, folder)
                report.show_gpu(name, races[name])
        Path(args.output).with_suffix(".json").write_text(json.dumps(races, indent=1))
        return
    schedulers = args.schedulers or (["threads"] if args.quick else ["threads", "cluster"])
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for work in map(WORKLOADS.get, args.workloads):
            rounds = min(args.rounds or (7 if args.quick else 11), 5 if work.horizontal else 999)
            results[work.name] = measure(
                work, schedulers, rounds, args.folder or folder, args.quick
            )
            report.show(work.name, results[work.name])
    report.finish(results, Path(args.output))


if __name__ == "__main__":
    main()
