"""Fit an emulator of grey radiation, then run it over chunked data on a local cluster."""

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import torch
import xarray as xr
from distributed import Client, progress
from torch import nn

import ftorch_dask as fd

EDGES = np.linspace(1000, 50, 21)  # hPa, from the surface up
LEVELS = (EDGES[:-1] + EDGES[1:]) / 2


def grey_heating(temperature):
    """The scheme: two-stream longwave heating in K a day, for profiles along the last axis."""
    emitted = 5.67e-8 * temperature**4
    passing = np.exp(np.diff(4 * (EDGES / 1000) ** 2))
    absorbed = -2 * emitted * (1 - passing)
    for beam, levels in ((emitted[..., 0], range(20)), (0, range(19, -1, -1))):
        for k in levels:
            absorbed[..., k] += beam * (1 - passing[k])
            beam = beam * passing[k] + emitted[..., k] * (1 - passing[k])
    return absorbed * 9.81 / (1004 * 100 * -np.diff(EDGES)) * 86400


def atmosphere(times, seed):
    """Lazy temperatures: warm tropics, a lapse rate, a stratosphere, and noise."""
    coords = {"lev": LEVELS, "lat": np.linspace(-89, 89, 90), "lon": np.arange(0, 360, 2.0)}
    noise = da.random.default_rng(seed).normal(size=(times, 20, 90, 180), chunks=(2, -1, -1, -1))
    noise = xr.DataArray(noise, coords, ("time", "lev", "lat", "lon"))
    surface = 255 + 45 * np.cos(np.radians(noise.lat)) ** 2
    temperature = 2 * noise + np.maximum(surface * (noise.lev / 1000) ** 0.19, 205)
    return xr.Dataset({"T": temperature.astype("float32").assign_attrs(units="K")})


def fit():
    """Train a small network on the scheme, and describe its variables."""
    x = atmosphere(1, seed=0)["T"].transpose(..., "lev").values.reshape(-1, 20)
    y = grey_heating(x.astype(float))
    inputs, targets = (torch.tensor((a - a.mean(0)) / a.std(0)).float() for a in (x, y))
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(20, 128), nn.SiLU(), nn.Linear(128, 20))
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=1500)
    for batch in torch.randint(len(x), (1500, 128)):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        schedule.step()
    return fd.Parameterization(
        network,
        fd.Var("T", "lev", mean=x.mean(0), std=x.std(0), units="K"),
        fd.Var("heating", "lev", mean=y.mean(0), std=y.std(0), units="K day-1"),
        coords={"lev": LEVELS},
        name="grey_radiation",
    )


def plot(means, path):
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.5), sharey=True, layout="constrained")
    limit = float(abs(means.scheme).max())
    for ax, name in zip(axes, means, strict=True):
        style = {"cmap": "Greys"} if name == "error" else {"vmax": limit, "center": 0}
        means[name].plot(ax=ax, yincrease=False, cbar_kwargs={"label": "K a day"}, **style)
        ax.set(title=name, xlabel="latitude", ylabel="")
    axes[0].set_ylabel("pressure (hPa)")
    axes[2].set_title("root-mean-square error")
    figure.savefig(path)


def main():
    emulator = fit()
    emulator.save("grey_radiation.fd.pt")
    print(emulator)
    data = atmosphere(48, seed=1)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        heating = emulator(data).heating
        by_column = {"input_core_dims": [["lev"]], "output_core_dims": [["lev"]]}
        scheme = xr.apply_ufunc(
            grey_heating,
            data["T"].astype(float),
            dask="parallelized",
            output_dtypes=[float],
            **by_column,
        )
        fields = {"scheme": scheme, "emulator": heating, "error": (heating - scheme) ** 2}
        means = xr.Dataset(fields).mean(("time", "lon")).transpose("lev", "lat").persist()
        progress(means)
        means = means.compute()
    error, signal = np.sqrt(float(means.error.mean())), float(abs(means.scheme).mean())
    print(
        f"\n{heating.size // 20:,} columns. Error {error:.3f} K a day, on a mean of {signal:.2f}."
    )
    plot(means.assign(error=np.sqrt(means.error)), "quickstart.png")
    print("Saved grey_radiation.fd.pt and quickstart.png")


if __name__ == "__main__":
    main()
