"""Smaller measurements that need no peer. Linux only.

python benchmarks/details.py
"""

import statistics
import tempfile
import warnings

import numpy as np
from compare import Process, save_models
from contender import seconds
from workloads import WORKLOADS

import ftorch_dask as fd


def in_turn(runs, rounds=7):
    """The median seconds of each lazy Dataset, timed in turn."""
    times = [[seconds(out) for out in runs] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def scratch(folder):
    for work in WORKLOADS.values():
        sizes = []
        for times in (1, 10):
            with Process(work, "ftorch_dask", folder) as process:
                sizes.append(process.ask("scratch", None, times) / 1e6)
        print(f"{work.name}: scratch {sizes[0]:.1f} MB; {sizes[1]:.1f} MB for ten times the chunk")


def tuning(folder):
    for work in WORKLOADS.values():
        firsts = []
        for optimize in (False, True):
            with Process(work, "ftorch_dask", folder) as process:
                firsts.append(process.ask("first_task", optimize))
        print(f"{work.name}: first task {firsts[0]:.2f} s plain, {firsts[1]:.2f} s tuned")


def land(folder):
    for work in (WORKLOADS["yog"], WORKLOADS["pointwise"]):
        param = work.parameterization(f"{folder}/{work.name}.pt", missing="skip")
        sea = work.data(6).persist()
        height = np.sin(sea.lon / 17) * np.cos(sea.lat / 11) + np.sin(sea.lon / 90 + sea.lat / 40)
        ocean = sea.where(height < float(height.quantile(0.6))).persist()
        without, with_land = in_turn([param(sea), param(ocean)])
        print(f"{work.name}: {without / with_land:.2f} times as fast with 40% land")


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


def workers(folder):
    work = WORKLOADS["yog"]
    param = work.parameterization(f"{folder}/yog.pt")
    for scaling in ("strong", "weak"):
        runs = [
            fd.benchmark(param, work.data(12), workers=(1, 2), scaling=scaling) for _ in range(2)
        ]
        print(
            f"yog, {scaling} scaling from 1 worker to 2:",
            *(f"{2 * float(r.efficiency[1]):.2f}" for r in runs),
        )
    out = param(work.data().persist())
    ratios = [seconds(out, num_workers=1) / seconds(out, num_workers=2) for _ in range(3)]
    print(f"yog, from 1 thread to 2: {statistics.median(ratios):.2f}")


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for work in WORKLOADS.values():
            save_models(work, folder)
        for measure in (scratch, tuning, land, bfloat16, workers):
            measure(folder)


if __name__ == "__main__":
    main()
