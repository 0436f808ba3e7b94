"""ClimSim's raw files (Yu et al. 2023, CC BY 4.0), and a spec for an LSTM that was trained on them.

The LSTM is Peter Ukkonen's (Apache-2.0). The order of its inputs is our reading of his code.
"""

import os
from pathlib import Path

import published
import torch
import xarray as xr

import ftorch_dask as fd

PROFILES = {
    "ptend_t": "K s-1",
    **dict.fromkeys(["ptend_q0001", "ptend_q0002", "ptend_q0003"], "kg kg-1 s-1"),
    **dict.fromkeys(["ptend_u", "ptend_v"], "m s-2"),
}
SCALARS = {
    f"cam_out_{name}": "m s-1" if name.startswith("PREC") else "W m-2"
    for name in "NETSW FLWDS PRECSC PRECC SOLS SOLL SOLSD SOLLD".split()
}


def raw_files():
    """Find ClimSim's low-resolution input files, one for each time step."""
    folder = Path(os.environ.get("FTORCH_DASK_DATA", "."), "climsim")
    if len(files := sorted(folder.glob("E3SM-MMF.mli.*.nc"))) < 2:
        raise SystemExit(f"Put two or more of ClimSim's E3SM-MMF.mli.*.nc files in {folder}.")
    return files


def grid_file():
    return published.fetch("climsim/ClimSim_low-res_grid-info.nc")


def open_steps():
    grid = xr.load_dataset(grid_file()).drop_vars("PS")
    steps = xr.open_mfdataset(raw_files(), combine="nested", concat_dim="time", data_vars="all")
    return steps.merge(grid).set_coords(["lat", "lon"])


def relative_humidity(T, q, p):
    """Over water above freezing, over ice below -20 C, and a blend between (Buck's formulae)."""
    celsius = T - 273.15
    water = 611.21 * torch.exp(17.502 * celsius / (celsius + 240.97))
    ice = 611.15 * torch.exp(22.452 * celsius / (celsius + 272.55))
    liquid = (celsius / 20 + 1).clamp(0, 1)
    return q * p / (0.622 * (liquid * water + (1 - liquid) * ice))


def profile(name, **keywords):
    return fd.Var(name, "lev", **keywords)


def humidity(**keywords):
    of = [profile("state_t", units="K"), profile("state_q0001"), profile("state_pmid", units="Pa")]
    return fd.Derived("rh", relative_humidity, of, "lev", **keywords)


def lstm():
    T, latitude = profile("state_t", units="K"), fd.Var("lat", units="radian")
    state = [profile(f"state_{name}") for name in ("q0002", "q0003", "u", "v")]
    # The raw files have none of the six dynamical tendencies that it takes.
    dynamics = [fd.Derived("no_dynamics", torch.zeros_like, T, "lev")] * 6
    gases = [profile(f"pbuf_{name}") for name in ("ozone", "CH4", "N2O")]
    fluxes = [f"pbuf_{name}" for name in "SOLIN LHFLX SHFLX TAUX TAUY COSZRS".split()]
    surface = "ALDIF ALDIR ASDIF ASDIR LWUP ICEFRAC LANDFRAC OCNFRAC SNOWHICE SNOWHLAND".split()
    place = [fd.Derived("cos_lat", torch.cos, latitude), fd.Derived("sin_lat", torch.sin, latitude)]
    return fd.Parameterization(
        published.fetch("climsim-rnn/v4_rnn_wrapper_constrained_huber.pt"),
        inputs=[
            fd.Stack(T, humidity(clip=(0, 1.2)), *state, *dynamics, *gases, permute_dims=(0, 2, 1)),
            fd.Concat("state_ps", *fluxes, *(f"cam_in_{name}" for name in surface), *place),
        ],
        outputs=fd.Concat(
            *(profile(name, units=units) for name, units in PROFILES.items()),
            *(fd.Var(name, units=units) for name, units in SCALARS.items()),
        ),
        sizes={"lev": 60},
        name="climsim_lstm",
    )


def zonal_mean(x, data):
    """Average over time and over bands of 10 degrees, by area."""
    bands = (10 * (data.lat // 10) + 5).rename("latitude").compute()
    area = data.area.compute()
    return (x * area).mean("time").groupby(bands).sum() / area.groupby(bands).sum()
