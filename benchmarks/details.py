"""Smaller measurements that need no peer. Linux only.

python benchmarks/details.py [scratch tuning switched_off land fold bfloat16 workers]
"""

import contextlib
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from compare import Process, save_models
from contender import seconds
from workloads import BOUNDARY, WORKLOADS

import ftorch_dask as fd
from ftorch_dask._engine import backend
from ftorch_dask._engine.backend import Backend
from ftorch_dask._models import backends
from ftorch_dask._models.backends import torch_ops
from ftorch_dask._models.backends.fused import columns, ir, steps, winograd

# 208 MB of weights, which no cache holds.
WIDE = replace(WORKLOADS["yog"], name="wide", grid={"ncol": 768}, widths=(61, *[4096] * 4, 148))


def in_turn(runs, rounds=15):
    """The median seconds of each lazy Dataset, timed in turn."""
    times = [[seconds(out) for out in runs] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def fresh(work, folder, *command):
    """The median of an answer from three new processes, or from one for the slow CNN."""
    answers = []
    for _ in range(1 if work.horizontal else 3):
        with Process(work, "ftorch_dask", folder) as process:
            answers.append(process.ask(*command))
    return statistics.median(answers)


def scratch(folder):
    for work in WORKLOADS.values():
        small, large = (fresh(work, folder, "scratch", None, times) / 1e6 for times in (1, 10))
        print(f"{work.name}: scratch {small:.1f} MB; {large:.1f} MB for ten times the chunk")


def tuning(folder):
    for work in WORKLOADS.values():
        plain, tuned = (fresh(work, folder, "first_task", optimize) for optimize in (False, True))
        print(f"{work.name}: a first task takes {plain:.2f} s more plain, and {tuned:.2f} s tuned")


def switched_off(folder):
    """What each speed-up buys, against the same code without it."""

    def no_fusing(*args):
        raise backends.UnsupportedError("switched off")

    no_stacks, unfused = (
        (torch_ops, "_stacks", lambda program: []),
        (Backend, "_build_fused", no_fusing),
    )
    switches = [
        ("cnn", "Winograd's forms", [], [(winograd, "_LEAST_DENSITY", 1e9)]),
        ("unet", "Winograd's forms", [], [(winograd, "_LEAST_DENSITY", 1e9)]),
        ("cnn", "stacks, against oneDNN", [], [no_stacks]),
        ("cnn", "oneDNN channels-last, against as saved", [no_stacks], None),
        ("pointwise", "prefetching the next block", [], [(steps, "_PREFETCHES", 0)]),
        ("cgdrag", "prefetching weights", [], [(steps, "_WEIGHTS_AHEAD", 0)]),
        ("transformer", "a short tile in pieces", [], [(columns, "_CACHED_CELL_BYTES", 1e12)]),
        ("transformer", "pieces", [], [(columns, "in_pieces", lambda graph, work, outputs: work)]),
        ("transformer", "prefetching tables", [], [(steps, "_TABLE_AHEAD", 0)]),
        ("wide", "a long tile", [], [(columns, "_CACHED_WEIGHT_BYTES", 1e12)]),
        ("wide", "operands in parts", [], [(steps, "_OPERAND_BYTES", 10**12)]),
        ("wide", "the fused kernel, against torch's operations", [], [unfused]),
        ("yog_jacobian", "columns, against rows", [], [(backend, "_BOUNDED_SLOPES", ())]),
        ("yog", "the fused kernel, against torch's operations", [], [unfused]),
        ("yog", "torch's operations, against as saved", [unfused], None),
    ]
    for name, what, *settings in switches:
        work, runs = WORKLOADS.get(name, WIDE), []
        data = work.data(2, {"lat": 240, "lon": 480} if work.horizontal else None).persist()
        model = fd.Model(f"{folder}/{name}.pt" if name in WORKLOADS else work.network())
        for number, patches in enumerate(settings):
            param = work.parameterization(model, name=f"{what} {number}")
            options = {"boundary": BOUNDARY} if work.horizontal else {}
            with contextlib.ExitStack() as stack:
                for patch in patches or ():
                    stack.enter_context(mock.patch.object(*patch))
                ir.compiled.cache_clear()
                call = (
                    partial(param.jacobian, of=list(work.outputs), wrt=list(work.levels))
                    if work.jacobian
                    else param
                )
                runs.append(call(data, optimize=patches is not None, threads=1, **options))
                seconds(runs[-1])  # which builds its path under the patches
        with_it, without = in_turn(runs, 9)
        print(f"{name}: {without / with_it:.2f} times as fast with {what}")


def land(folder):
    for work in (WORKLOADS["yog"], WORKLOADS["pointwise"]):
        param = work.parameterization(f"{folder}/{work.name}.pt", missing="skip")
        sea = work.data(6).persist()
        height = np.sin(sea.lon / 17) * np.cos(sea.lat / 11) + np.sin(sea.lon / 90 + sea.lat / 40)
        ocean = sea.where(height < float(height.quantile(0.6))).persist()
        without, with_land = in_turn([param(sea), param(ocean)])
        print(f"{work.name}: {without / with_land:.2f} times as fast with 40% land")


def fold(folder):
    """A fold against "edge", for the eddy CNN and for a stencil so small that reading shows."""
    work = WORKLOADS["cnn"]
    cnn = work.parameterization(f"{folder}/cnn.pt")
    cnn = cnn.replace(vectors=[tuple(work.levels)])
    small = torch.nn.Conv2d(2, len(work.outputs), 3)
    stencil = cnn.replace(model=small, halo=dict.fromkeys(cnn.halo, 1))
    for name, param, times, n in (("cnn", cnn, 2, 120), ("a 3 x 3 stencil", stencil, 16, 360)):
        data = work.data(times, {"lat": n, "lon": 2 * n})
        for how, chunks in (("whole fields", {}), ("quarters", {"lat": n // 2, "lon": n})):
            chunked = data.chunk(chunks).persist()
            ends = ({"lon": "periodic", "lat": ("edge", top)} for top in ("edge", "fold-F"))
            edge, folded = in_turn([param(chunked, boundary=each) for each in ends])
            print(f"{name}, in {how}: a fold takes {folded / edge:.3f} times as long as an edge")


def bfloat16(folder):
    for work in (WORKLOADS["yog"], WORKLOADS["climsim"]):
        param = work.parameterization(f"{folder}/{work.name}.pt")
        data = work.data(2, dict.fromkeys(work.grid, 96 if len(work.grid) > 1 else 1152)).persist()
        runs = [param(data), param(data, precision="bfloat16")]
        native, reduced = in_turn(runs, 3)
        exact, rough = (out.heating.values for out in runs)
        mean = work.scales(work.outputs)[0][: exact.shape[1]].reshape(-1, *[1] * len(work.grid))
        error = abs(rough - exact).max() / abs(exact - mean).max()
        print(
            f"{work.name}: bfloat16 runs at {native / reduced:.2f} times the speed, "
            f"with an error of {error:.1e} of the largest unscaled output"
        )


def bare_products(threads):
    """Seconds for matrix products alone, which shows how well this machine can scale at all."""
    weights, batches = torch.rand(128, 128), torch.rand(8, 128, 1728)
    start = time.perf_counter()
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        list(pool.map(lambda _: (weights @ batches).shape, range(400)))
    return time.perf_counter() - start


def workers(folder):
    work = WORKLOADS["yog"]
    param = work.parameterization(f"{folder}/yog.pt")
    out = param(work.data().persist())

    def on_a_cluster(scaling):
        table = fd.benchmark(param, work.data(12), workers=(1, 2), scaling=scaling)
        return 2 * float(table.efficiency[1])

    gains = {
        "yog, strong scaling on workers": lambda: on_a_cluster("strong"),
        "yog, weak scaling on workers": lambda: on_a_cluster("weak"),
        "yog, on threads": lambda: seconds(out, num_workers=1) / seconds(out, num_workers=2),
        "bare products, on threads": lambda: bare_products(1) / bare_products(2),
    }
    rounds = [[gain() for gain in gains.values()] for _ in range(5)]
    for name, each in zip(gains, zip(*rounds, strict=True), strict=True):
        spread = f"{min(each):.2f} to {max(each):.2f}"
        print(f"{name}: two are {statistics.median(each):.2f} times as fast as one ({spread})")


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for work in WORKLOADS.values():
            save_models(work, folder)
        for measure in (scratch, tuning, switched_off, land, fold, bfloat16, workers):
            if measure.__name__ in sys.argv or len(sys.argv) == 1:
                measure(folder)


if __name__ == "__main__":
    main()
