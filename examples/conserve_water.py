"""A network that can neither dry a level below zero nor lose water, whatever its weights."""

import numpy as np
import torch
import xarray as xr

import ftorch_dask as fd

STEP, GRAVITY, LEVELS = 1800, 9.80616, 20


def limited(dq, q):
    return torch.maximum(dq, -q / STEP)


def rain(dq, dp):
    return -(dq * dp).sum(1) / GRAVITY


def main():
    torch.manual_seed(0)
    layers = torch.nn.Linear(2 * LEVELS, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2 * LEVELS)
    inputs = fd.Concat(
        fd.Var("T", "lev", mean=250, std=20, units="K"),
        fd.Var("q", "lev", std=5e-3, units="kg kg-1"),
    )
    # The network is float32. Its moistening is kept in float64, so that the budget closes in that.
    tendencies = fd.Concat(
        fd.Var("dT", "lev", std=1e-4, units="K s-1"),
        fd.Var("dq", "lev", std=1e-7, units="kg kg-1 s-1", dtype="float64"),
    )
    drying = fd.Derived("dq", limited, of=["dq", "q"], dims="lev")
    falling = fd.Derived(
        "rain", rain, of=["dq", fd.Var("dp", "lev", units="Pa")], units="kg m-2 s-1"
    )
    free = fd.Parameterization(torch.nn.Sequential(*layers), inputs, [tendencies, falling])
    schemes = {"Free": free, "Limited": free.replace(outputs=[tendencies, drying, falling])}

    random, sigma = np.random.default_rng(0), np.linspace(0.05, 1, LEVELS)
    start = xr.Dataset(
        {
            "T": (("x", "lev"), 210 + 85 * sigma + random.normal(0, 2, (500, LEVELS))),
            "q": (("x", "lev"), 0.015 * sigma**3 * random.uniform(0.5, 1, (500, LEVELS))),
            "dp": ("lev", np.full(LEVELS, 1e5 / LEVELS)),
        }
    )
    for name, scheme in schemes.items():
        stepping = {"steps": 96, "dt": STEP, "tendencies": {"dT": "T", "dq": "q"}}
        run = scheme.rollout(start, "step", **stepping).compute()
        water = (run.q * start.dp).sum("lev") / GRAVITY
        lost = water.diff("step", label="lower") + STEP * run.rain.isel(step=slice(-1))
        print(
            f"{name}: the least humidity is {float(run.q.min()):.1e} kg/kg, and a step loses at "
            f"most {float(abs(lost / water.isel(step=0)).max()):.1e} of a column's water."
        )


if __name__ == "__main__":
    main()
