"""Emulate climt's grey longwave scheme: fit it, score it offline with Dask, then couple it.

Run ``python examples/climt_emulator.py``. It needs climt and matplotlib, and writes longwave.fd.pt
and climt_emulator.png to the current directory.
"""

from datetime import timedelta

import climt
import matplotlib.pyplot as plt
import numpy as np
import sympl
import torch
import xarray as xr

import ftorch_dask as fd
from ftorch_dask.sympl import TendencyComponent

LEVELS, STEP = 20, timedelta(hours=6)
SCHEME = climt.GrayLongwaveRadiation()


def random_state(columns, seed):
    """A climt state of columns that are warm or cold, steep or shallow, and a little rough."""
    grid = climt.get_grid(nx=columns, ny=1, nz=LEVELS)
    state = climt.get_default_state([SCHEME], grid_state=grid)
    rng = np.random.default_rng(seed)
    sigma = (state["air_pressure"] / state["surface_air_pressure"]).values
    surface = rng.uniform(260, 310, (1, columns))
    lowest = surface - rng.uniform(0, 45, surface.shape)
    highest = rng.uniform(190, 260, surface.shape)
    profile = highest + (lowest - highest) * sigma ** rng.uniform(0.4, 1.5, surface.shape)
    state["surface_temperature"].values[:] = surface
    state["air_temperature"].values[:] = profile + rng.normal(0, 3, sigma.shape)
    return state


def examples(columns, seed):
    """The scheme's inputs and its heating, over (lon, mid_levels)."""
    state = random_state(columns, seed)
    variables = {name: state[name] for name in ("air_temperature", "surface_temperature")}
    variables["heating"] = SCHEME(state)[0]["air_temperature"]
    return xr.Dataset(variables).squeeze("lat").transpose("lon", ...)


def fit(data, iterations):
    """A trained network, together with the scaling that it was trained with."""
    mean, std = data.mean("lon"), data.std("lon")
    scaled = ((data - mean) / std).astype("float32")
    x = torch.tensor(np.column_stack([scaled.air_temperature, scaled.surface_temperature]))
    y = torch.tensor(scaled.heating.values)

    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Linear(LEVELS + 1, 64), torch.nn.SiLU(), torch.nn.Linear(64, LEVELS)
    )
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=iterations)
    for rows in torch.randint(len(x), (iterations, 256)):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()

    def var(name, units):
        return fd.Var(name, mean[name].dims, mean=mean[name], std=std[name], units=units)

    inputs = fd.Concat(var("air_temperature", "K"), var("surface_temperature", "K"))
    return fd.Parameterization(net, inputs, var("heating", "K s-1"), name="longwave")


def offline_error(param, data):
    """The root-mean-square error of the heating at each level, in K a day."""
    data = data.chunk(lon=500)
    error = param(data).heating - data.heating
    return (86400 * np.sqrt((error**2).mean("lon"))).compute()


def stepped(component, days):
    """Air temperature over (day, mid_levels, lon), as the air relaxes over a fixed surface."""
    state, stepper, history = random_state(4, seed=2), sympl.AdamsBashforth(component), []
    times = np.arange(0, days, STEP / timedelta(days=1))
    for _ in times:
        history.append(xr.DataArray(state["air_temperature"].squeeze("lat")).copy())
        diagnostics, new_state = stepper(state, STEP)
        state = state | diagnostics | new_state | {"time": state["time"] + STEP}
    return xr.concat(history, "day").assign_coords(day=times)


def plot(error, scheme, emulator):
    pressure = random_state(1, seed=0)["air_pressure"].values.ravel() / 100
    figure, (offline, profiles, series) = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    offline.plot(error, pressure, color="black")
    offline.set(title="Offline error", xlabel="RMS error of heating (K/day)", xlim=0)
    offline.locator_params("x", nbins=4)
    for run, label, style in ((scheme, "climt", "C0-"), (emulator, "emulator", "C1--")):
        profiles.plot(run.isel(day=-1), pressure, style)
        series.plot(run.day, run.isel(mid_levels=0), style)[0].set_label(label)
    profiles.set(title="Coupled: four columns at the end", xlabel="Temperature (K)")
    series.set(title="Coupled: their lowest level", xlabel="Day", ylabel="Temperature (K)")
    series.legend()
    for axes in (offline, profiles):
        axes.set(ylabel="Pressure (hPa)", ylim=(1013, 0))
    figure.savefig("climt_emulator.png", dpi=120)
    plt.close(figure)


def main(iterations=3000, days=30):
    fit(examples(10_000, seed=0), iterations).save("longwave.fd.pt")

    param = fd.load("longwave.fd.pt")  # the one file serves offline and online
    error = offline_error(param, examples(2000, seed=1))
    print(f"Offline, the heating is off by {float(error.mean()):.3f} K/day (RMS).")

    scheme = stepped(SCHEME, days)
    emulator = stepped(TendencyComponent(param, tendencies={"heating": "air_temperature"}), days)
    change, drift = float(abs(scheme - scheme[0]).max()), float(abs(emulator - scheme).max())
    print(
        f"In {days} days the air changes by up to {change:.0f} K. The runs part by {drift:.2f} K."
    )
    plot(error, scheme, emulator)
    return change, drift


if __name__ == "__main__":
    torch.set_num_threads(1)  # the network is too small to gain from more
    main()
