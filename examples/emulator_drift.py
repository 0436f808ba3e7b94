"""How an emulator drifts: a CNN learns one step of Lorenz's 1996 model, and then runs alone."""

import matplotlib.pyplot as plt
import numpy as np
import torch
import xarray as xr
from torch import nn

import ftorch_dask as fd

DT, STEPS = 0.01, 1500  # in the model's units, of which one is about five days


class Lorenz96(nn.Module):
    def forward(self, u):
        return (u[..., 3:-1] - u[..., :-4]) * u[..., 1:-3] - u[..., 2:-2] + 8


def run(param, start, **options):
    euler = {"tendencies": {"rate": "u"}, "dt": DT, "boundary": "periodic"}
    return param.rollout(start, "step", steps=STEPS, **euler, **options).compute()


def main():
    torch.manual_seed(0)
    exact = fd.Parameterization(Lorenz96(), fd.Concat("u"), fd.Concat("rate"), halo={"x": 2})
    noise = np.random.default_rng(0).normal(2, 3, (32, 40)).astype("float32")
    train = run(exact, xr.DataArray(noise, dims=("start", "x")), every=20)

    spec = exact.replace(model=None).fit_scaling(train)
    net = nn.Sequential(nn.Conv1d(1, 32, 5), nn.SiLU(), nn.Conv1d(32, 1, 1))
    optimizer, batches = (
        torch.optim.Adam(net.parameters(), 1e-2),
        spec.batches(train, 32, shuffle=True, seed=0, boundary="periodic"),
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    for _ in range(20):
        for inputs, (target,) in batches:
            optimizer.zero_grad()
            nn.functional.mse_loss(net(*inputs), target).backward()
            optimizer.step()
        schedule.step()

    start = train.u.isel(step=-1, drop=True)
    truth, emulated = (run(param, start, every=5).u for param in (exact, spec.replace(model=net)))
    error = np.sqrt(((emulated - truth) ** 2).mean(("start", "x")))
    print(
        f"The error is {float(error[1]):.3f} after 5 steps, and {float(error[-1]):.1f} at the end."
    )
    print(f"The climate's spread is {float(emulated.std()):.2f}, against {float(truth.std()):.2f}.")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    (emulated - truth).isel(start=0).plot(ax=left, x="step", cbar_kwargs={"label": "error"})
    left.set(title="The emulator less the truth, from one start")
    error[1:].plot(ax=right, yscale="log", label="emulator")
    right.axhline(
        2**0.5 * float(truth.std()), color="grey", linestyle="--", label="two unrelated states"
    )
    right.set(title="Over 32 starts", ylabel="root mean square error")
    right.legend()
    figure.savefig("emulator_drift.png")
    print("Saved emulator_drift.png")


if __name__ == "__main__":
    main()
