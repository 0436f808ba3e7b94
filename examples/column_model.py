"""Train a small scheme, export it, step it in a Fortran column model, and compare with rollout.

It needs gfortran, and writes in the folder column_model.
"""

import subprocess
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import nn

import ftorch_dask as fd

LEVELS, STEPS, DT = 20, 480, 1800  # as in column_model.f90


def atmosphere(columns, seed):
    """Make profiles, and their heating: relaxation over five days, and sunlight near the ground."""
    random, height = (
        np.random.default_rng(seed),
        xr.DataArray(np.linspace(0, 1, LEVELS), dims="lev"),
    )
    noise = xr.DataArray(random.normal(0, 5, (columns, LEVELS)), dims=("ncol", "lev"))
    sunlight = xr.DataArray(random.uniform(0, 400, columns), dims="ncol")
    heating = (sunlight / 40 * np.exp(-3 * height) - noise) / (5 * 86400)
    return xr.Dataset({"T": noise + 290 - 70 * height, "sunlight": sunlight, "heating": heating})


def trained(data):
    inputs = fd.Concat(fd.Var("T", "lev", units="K"), fd.Var("sunlight", units="W m-2"))
    spec = fd.Parameterization(None, inputs, fd.Var("heating", "lev", units="K s-1"))
    spec = spec.fit_scaling(data)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(LEVELS + 1, 64), nn.Tanh(), nn.Linear(64, LEVELS))
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    for (x,), (y,) in spec.batches(data, 64):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(x), y).backward()
        optimizer.step()
    return spec.replace(model=network.eval())


def main():
    folder, radiation = Path("column_model"), trained(atmosphere(30_000, seed=0))
    radiation.to_fortran(folder, "radiation")
    sources = ["radiation_kernel.c", "radiation.f90", Path(__file__).resolve().with_suffix(".f90")]
    subprocess.run(["gfortran", "-O2", *sources, "-o", "model"], cwd=folder, check=True)

    start = atmosphere(100, seed=1)[["T", "sunlight"]]
    (folder / "start.bin").write_bytes(b"".join(x.values.tobytes("F") for x in start.values()))
    subprocess.run(["./model"], cwd=folder, check=True)
    online = np.fromfile(folder / "end.bin").reshape(-1, LEVELS, order="F")

    stepping = {"steps": STEPS, "dt": DT, "tendencies": {"heating": "T"}}
    _, state = radiation.rollout(start, "time", final=True, **stepping)
    offline = state["T"].transpose("ncol", "lev").values
    moved, apart = abs(online - start["T"].values).max(), abs(online - offline).max()
    print(f"In ten days T moved by up to {moved:.1f} K. Fortran and rollout differ by {apart} K.")


if __name__ == "__main__":
    main()
