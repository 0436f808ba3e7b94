"""From ClimSim's raw files to a trained, saved and scored network, with one spec throughout.

The targets are the published LSTM's results, and not ClimSim's own. So the scores say how well a
small network copies that LSTM on the last time step, which it was not trained on.
"""

import climsim
import torch
from climsim import profile
from torch import nn

import ftorch_dask as fd

BELOW_THE_TOP = slice(12, None)  # ClimSim's moisture does not change above these levels


def untrained():
    def cloud(name):
        return profile(
            name, levels=BELOW_THE_TOP, transform=lambda q: 1 - torch.exp(-1e5 * q), clip=(-1, 1)
        )

    fluxes = [f"pbuf_{name}" for name in ("SOLIN", "LHFLX", "SHFLX", "COSZRS")]
    state = [
        profile("state_t", units="K"),
        climsim.humidity(clip=(-1, 1)),
        *map(cloud, ["state_q0002", "state_q0003"]),
    ]
    outputs = [
        profile("ptend_t", units="K s-1"),
        profile("ptend_q0001", units="kg kg-1 s-1", levels=BELOW_THE_TOP),
        fd.Var("cam_out_NETSW", units="W m-2", clip=(0, None)),
        fd.Var("cam_out_FLWDS", units="W m-2"),
        fd.Var("cam_out_PRECC", units="m s-1"),
    ]
    inputs = fd.Concat(*state, "state_ps", "cam_in_LWUP", "cam_in_ASDIR", *fluxes)
    return fd.Parameterization(None, inputs, fd.Concat(*outputs), name="climsim_mlp")


def trained(batches, epochs=150):
    (x,), (y,) = next(iter(batches))
    net = nn.Sequential(nn.Linear(x.shape[1], 256), nn.SiLU(), nn.Linear(256, y.shape[1]))
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for inputs, (target,) in batches:
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(net(*inputs), target).backward()
            optimizer.step()
        schedule.step()
    return net


def main():
    torch.manual_seed(0)
    data = climsim.open_steps().load()
    data = data.merge(climsim.lstm()(data), compat="override")
    train, test = data.isel(time=slice(-1)), data.isel(time=[-1])

    spec = untrained().fit_scaling(train, method="range")
    spec.replace(model=trained(spec.batches(train, 64, shuffle=True, seed=0))).save(
        "climsim_mlp.fd.pt"
    )
    predicted = fd.load("climsim_mlp.fd.pt")(test)

    table = fd.report({"mlp": predicted}, test, "climsim_training.html", weights="area")
    print("Against the published LSTM, weighted by area:")
    print(table.to_string(float_format="{:.3g}".format))
    outside = spec.out_of_range(test).state_t.mean()
    print(f"{float(outside):.2%} of its temperatures are outside the training range.")
    print("Saved climsim_training.html")


if __name__ == "__main__":
    main()
