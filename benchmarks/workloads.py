"""The workloads: models with random weights, and data for them."""

import itertools
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import dask.array as da
import numpy as np
import torch
import xarray as xr
from architectures import OverLevels, ScalesItself, Squeezeformer, Transformer, UNet
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import ftorch_dask as fd

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

HALO = 10
_OVER_LEVELS = {
    "lstm": OverLevels,
    "transformer": Transformer,
    "squeezeformer": Squeezeformer,
    "unet": UNet,
}


@dataclass(frozen=True)
class Workload:
    """Each input tensor and the one output tensor map variables to their levels; 0 for none."""

    name: str
    inputs: tuple[dict[str, int], ...]
    outputs: dict[str, int]
    grid: dict[str, int]
    chunks: int
    widths: tuple[int, ...] = ()
    dtype: str = "float32"
    scaled_inside: bool = False
    jacobian: bool = False

    @property
    def levels(self):
        return {name: n for tensor in self.inputs for name, n in tensor.items()}

    @property
    def horizontal(self):
        return self.name == "cnn"

    @property
    def over_levels(self):
        return self.name in _OVER_LEVELS

    def network(self):
        torch.manual_seed(0)
        if self.name == "cgdrag":
            from published import GravityWaveDrag

            return GravityWaveDrag().double().eval()
        if self.over_levels:
            return _OVER_LEVELS[self.name](*self.widths).eval()
        pairs = list(itertools.pairwise(self.widths))
        if self.horizontal:
            layers = [nn.Conv2d(a, b, 5 if i < 2 else 3) for i, (a, b) in enumerate(pairs)]
        else:
            layers = [nn.Linear(a, b) for a, b in pairs]
        net = nn.Sequential(*[x for layer in layers for x in (layer, nn.ReLU())][:-1])
        if self.scaled_inside:
            net = ScalesItself(net, self.scales(self.inputs[0]), self.scales(self.outputs))
        return net.eval()

    def flops(self):
        """For one sample or cell, counting nothing that is computed twice."""
        uses = 60 if self.name == "lstm" else self.widths[0] if self.jacobian else 1
        net = self.network()
        if self.name in ("transformer", "squeezeformer", "unet"):
            with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
                net(torch.ones(1, 60 * self.widths[0]))
            return counter.get_total_flops()
        return sum(2 * uses * w.numel() for w in net.parameters() if w.ndim > 1)

    def scales(self, tensor):
        """The mean and std of each of a tensor's features."""
        count = sum(max(n, 1) for n in tensor.values())
        return np.linspace(0, 1, count, dtype=self.dtype), np.linspace(
            1, 2, count, dtype=self.dtype
        )

    def spans(self, tensor):
        edges = itertools.pairwise([0, *itertools.accumulate(max(n, 1) for n in tensor.values())])
        return {name: slice(*edge) for name, edge in zip(tensor, edges, strict=True)}

    def parameterization(self, model, **spec):
        def entry(tensor):
            mean, std = self.scales(tensor)
            if self.scaled_inside:
                mean, std = 0 * mean, 1 + 0 * std
            spans = self.spans(tensor).items()
            return fd.Concat(
                *(fd.Var(v, dims(tensor[v]), mean=mean[s], std=std[s]) for v, s in spans)
            )

        return fd.Parameterization(
            model,
            [entry(tensor) for tensor in self.inputs],
            entry(self.outputs),
            halo=dict.fromkeys(self.grid, HALO) if self.horizontal else None,
            **spec,
        )

    def data(self, chunks=None, grid=None):
        """Lazy (time, lev, *grid) variables, a time step to a chunk."""
        grid, variables = grid or self.grid, {}
        for seed, (name, n) in enumerate(self.levels.items()):
            sizes = {"time": chunks or self.chunks, **dict.fromkeys(dims(n), n), **grid}
            shape = tuple(sizes.values())
            values = da.random.default_rng(seed).random(shape, self.dtype, chunks=(1, *shape[1:]))
            variables[name] = (list(sizes), values)
        return xr.Dataset(variables)


def for_device(work, device):
    """Give a GPU more chunks than a CPU has, or a dry run a few small ones."""
    if device == "cpu":
        return replace(work, grid=dict.fromkeys(work.grid, 48), chunks=2)
    return replace(work, chunks=8 * work.chunks)


def dims(levels):
    return [f"lev{levels}"] if levels else []


_SCALARS = {f"flux{i}": 0 for i in range(8)}
_YOG = Workload(
    "yog",
    ({"T": 30, "q": 30, "distance": 0},),
    {"heating": 30, "t_flux": 29, "q_flux": 29, "autoconversion": 30, "sedimentation": 30},
    {"lat": 256, "lon": 512},
    chunks=6,
    widths=(61, 128, 128, 128, 128, 148),
)
_LSTM = Workload(
    "lstm",
    (dict.fromkeys(["T", "q", "cloud", "ice", "u", "v", "ozone", "p"], 60),),
    dict.fromkeys(["heating", "moistening"], 60),
    {"ncol": 2304},
    chunks=4,
    widths=(8, 128, 2),
)
WORKLOADS = {
    each.name: each
    for each in [
        _YOG,
        replace(_YOG, name="yog_inside", scaled_inside=True),
        Workload(
            "climsim",
            ({"T": 60, "q": 60, "ps": 0, "sun": 0, "latent": 0, "sensible": 0},),
            {"heating": 60, "moistening": 60, **_SCALARS},
            {"ncol": 24576},
            chunks=4,
            widths=(124, 768, 640, 512, 640, 640, 128, 128),
        ),
        Workload(
            "cgdrag",
            ({"u": 40}, {"ps": 0}, {"latitude": 0}),
            {"drag": 40},
            {"lat": 128, "lon": 256},
            chunks=4,
            dtype="float64",
        ),
        Workload(
            "pointwise",
            ({"shear": 9, "normal": 9, "vorticity": 9},),
            {"Txy": 0, "Txx": 0, "Tyy": 0},
            {"lat": 768, "lon": 1024},
            chunks=8,
            widths=(27, 32, 32, 3),
        ),
        _LSTM,
        replace(_LSTM, name="transformer", grid={"ncol": 768}),
        replace(_LSTM, name="squeezeformer", grid={"ncol": 1152}),
        replace(_LSTM, name="unet", widths=(8, 64, 2)),
        Workload(
            "cnn",
            ({"u": 0, "v": 0},),
            {"su": 0, "sv": 0, "su_scale": 0, "sv_scale": 0},
            {"lat": 720, "lon": 1440},
            chunks=2,
            widths=(2, 128, 64, 32, 32, 32, 32, 32, 4),
        ),
        replace(_YOG, name="yog_jacobian", grid={"lat": 48, "lon": 64}, jacobian=True),
    ]
}
BOUNDARY = {"lat": "edge", "lon": "periodic"}
