"""Ensembles and rollouts, against one unseeded pass and against bare torch loops.

python benchmarks/stepping.py [--quick]

Each contender is a fresh process, and they take turns, three times or with --quick once. Rollouts
and loops keep every step.
"""

import itertools
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np
import torch
import xarray as xr
from torch import nn

import ftorch_dask as fd
from ftorch_dask._models.backends.fused import philox

ROUNDS, STEPS = 3, 1000


class Stochastic(nn.Module):
    """YOG's shape, with Gaussian noise on its 148 outputs."""

    def __init__(self):
        super().__init__()
        self.net = perceptron(61, 128, 128, 128, 128, 148)

    def forward(self, x):
        y = self.net(x)
        return y * (1 + 0.1 * torch.randn_like(y))


def perceptron(*widths):
    layers = [x for a, b in itertools.pairwise(widths) for x in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def random(**sizes):
    values = np.random.default_rng(0).random(tuple(sizes.values()), "float32")
    return xr.DataArray(values, dims=list(sizes))


def ensemble(ours):
    from contender import seconds

    param = fd.Parameterization(Stochastic(), fd.Var("x", "lev"), fd.Var("y", "k"))
    data = random(time=8, lev=61, ncol=24576).chunk(time=1).persist()
    return lambda: seconds(param(data, seed=0, members=8) if ours else param(data))


def generator(ours):
    """That ensemble, with the generator compiled and in NumPy."""
    if not ours:
        philox.generate = lambda *x: philox._in_numpy(*x[:3], -(-x[3] // 4), x[4])[: x[3]]
    return ensemble(True)


def column(ours):
    """2,048 columns of 30 levels, with 4 forcings and a memory of 8."""
    net, start, forcing = (
        perceptron(42, 64, 64, 38),
        random(ncol=2048, lev=30),
        random(time=STEPS, ncol=2048, k=4),
    )
    inputs = fd.Concat(fd.Var("T", "lev"), fd.Var("f", "k"), fd.Var("h", "slot"))
    outputs = fd.Concat(fd.Var("rate", "lev"), fd.Var("h_new", "slot"))
    param = fd.Parameterization(net, inputs, outputs, sizes={"slot": 8}, state={"h_new": "h"})
    options = {"initial": {"h": 0}, "tendencies": {"rate": "T"}, "dt": 1e-3}

    @torch.inference_mode()
    def loop():
        T, h = torch.tensor(start.values), torch.zeros(2048, 8)
        kept = [torch.empty(STEPS, 2048, n) for n in (30, 38)]
        for step, f in enumerate(torch.from_numpy(forcing.values)):
            kept[0][step], kept[1][step] = T, (y := net(torch.cat([T, f, h], 1)))
            T, h = T + 1e-3 * y[:, :30], y[:, 30:]
        return kept[0][-1].numpy()

    data = xr.Dataset({"T": start, "f": forcing})
    return (
        (lambda: param.rollout(data, "time", **options).persist()["T"][-1].values) if ours else loop
    )


def emulator(ours):
    """Two fields on 64 x 128 cells, through three convolutions."""
    layers = nn.Conv2d(2, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 2, 3)
    net, start = nn.Sequential(*layers).eval(), random(c=2, y=64, x=128)
    var = fd.Var("u", "c")
    param = fd.Parameterization(net, var, var, halo={"y": 3, "x": 3}, state={"u": "u"})

    @torch.inference_mode()
    def loop():
        u, kept = torch.tensor(start.values)[None], torch.empty(STEPS, *start.shape)
        for step in range(STEPS):
            kept[step] = u = net(nn.functional.pad(u, [3] * 4, "circular"))
        return kept[-1].numpy()

    options = {"steps": STEPS, "boundary": "periodic"}
    return (
        (lambda: param.rollout(start, "time", **options).persist().u[-1].values) if ours else loop
    )


def timed(case, ours):
    """Print the seconds of a second run, and a number that shows what it gave."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    run = globals()[case](ours)
    run()
    start, result = time.perf_counter(), run()
    print(time.perf_counter() - start, 1 if np.isscalar(result) else abs(result).mean())


def main(rounds):
    for case, peer in {
        "ensemble": "one unseeded pass",
        "generator": "that with NumPy's Philox",
        "column": "a loop",
        "emulator": "a loop",
    }.items():
        lines = [[sys.executable, __file__, case, who] for who in ("ours", "peer")] * rounds
        found = np.array([subprocess.check_output(line).split() for line in lines], float)
        np.testing.assert_allclose(found[:, 1], found[0, 1], rtol=1e-3)
        ours, theirs = (statistics.median(found[first::2, 0]) for first in (0, 1))
        print(f"{case}: {ours:.2f} s, which is {ours / theirs:.2f} times {peer}")


if __name__ == "__main__":
    if sys.argv[2:]:
        timed(sys.argv[1], sys.argv[2] == "ours")
    else:
        main(1 if "--quick" in sys.argv else ROUNDS)
