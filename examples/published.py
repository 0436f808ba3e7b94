"""Published parameterizations, rebuilt from their authors' weights.

Files are downloaded once, pinned by commit and hash. To use a folder that already has them, as
yog/..., cgdrag/... and so on, name it in the environment variable FTORCH_DASK_DATA.
"""

import itertools

import numpy as np
import pooch
import torch
import xarray as xr
from torch import nn

import ftorch_dask as fd

_YOG = "m2lines/convection-parameterization-in-CAM"
_ANN = (
    "m2lines/ANN-momentum-mesoscale/63152fc892c4f698365a43c033b70b8d9545b20e/CM26_ML_models/"
    "ocean3d/subfilter/FGR3/hidden-layer-{}/seed-default/model/Tall.nc"
)
_CLIMSIM = "leap-stc/ClimSim/32ece32db0a85deeafdab188fb27297c819cd70c"
_FILES = {
    "climsim/ClimSim_low-res_grid-info.nc": (
        f"{_CLIMSIM}/grid_info/ClimSim_low-res_grid-info.nc",
        "8a2e6eb80a1b003a9277e0986c5c48134747c2486ec72f27bec435f30b16d18f",
    ),
    "climsim-rnn/v4_rnn_wrapper_constrained_huber.pt": (
        "peterukk/ClimSim/80ebe19916ea125e639737ecf58c7dd896cafd92/rnn/"
        "v4_rnn_wrapper_constrained_huber.pt",
        "e0fa4fb0a4e5c7f12b51c2da01dd9b302a09dc883379777037cee1766257f289",
    ),
    "yog/NN_weights_YOG_convection.nc": (
        f"{_YOG}/a968db954169729cdb8cacd5333bb60dd7e737ac/YOG_convection/"
        "NN_weights_YOG_convection.nc",
        "3cd4174701a75ecb41873e6fa65c99216f5f668691177763b28d07be7f3101ba",
    ),
    "yog/NN_test_output.nc": (
        f"{_YOG}/ecd742551901b4f7479fe4672fb7432b9a301dc0/profile_test/NN_test_output.nc",
        "36316cce8bc7cf34fc9241d55301e3f925b5cd522baad5c9b2828e60911ea8ab",
    ),
    "cgdrag/network_wst.pkl": (
        "Cambridge-ICCS/FTorch-benchmarks/48fb76969a37333640516c85c59b35a84c07f53f/"
        "cgdrag_model/network_wst.pkl",
        "c7f19062dc8268fb8c6a32c9d290f2b726502625a3fefe01da9e8ba7f54fd069",
    ),
    "ann-momentum/Tall_20.nc": (
        _ANN.format("20"),
        "40252f3bccfd1c8a440fc45e3aa0df08709170dec706b5cf86f798f130c98da7",
    ),
    "ann-momentum/Tall_32_32.nc": (
        _ANN.format("32-32"),
        "2d2afcfe951a8e7991cd1d7df92217ac7eb4eb04b334ab47e10ec664cd37c2ba",
    ),
    "orca2/ctorca.nc": (
        "NCAR/geocat-datafiles/c06ec3ec6d1c38711c6d4ac6c327c680a0a8aced/netcdf_files/ctorca.nc",
        "339ec82bda1d4ad3b60a01deda7d4a55ff08f4f581ab2ff51719cb479a3d3f11",
    ),
    "pop/pop.nc": (
        "NCAR/geocat-datafiles/c06ec3ec6d1c38711c6d4ac6c327c680a0a8aced/netcdf_files/pop.nc",
        "59f84d0befc15adb03057a88cd8de12799fd81c5f872f6bdf20f7b28a8b107ae",
    ),
}


def open_file(name):
    return xr.load_dataset(fetch(name), decode_times=False)


def fetch(name):
    files = pooch.create(
        pooch.os_cache("ftorch_dask"),
        base_url="",
        env="FTORCH_DASK_DATA",
        registry={key: sha256 for key, (_, sha256) in _FILES.items()},
        urls={key: f"https://raw.githubusercontent.com/{at}" for key, (at, _) in _FILES.items()},
    )
    return files.fetch(name)


def perceptron(weights, biases):
    """Linear layers with ReLU between them. Weights are (out, in)."""
    layers = []
    for weight, bias in zip(weights, biases, strict=True):
        layer = nn.Linear(weight.shape[1], weight.shape[0])
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1]).eval()


def yog_network():
    file = open_file("yog/NN_weights_YOG_convection.nc")
    return perceptron(*([file[f"{kind}{i}"].values for i in range(1, 6)] for kind in "wb"))


def yog(network=None):
    """Deep convection, by Yuval, O'Gorman and Hill (doi:10.1029/2020GL091363). MIT licence."""
    file = open_file("yog/NN_weights_YOG_convection.nc")
    mean, std = file.fscale_mean.values, file.fscale_stnd.values
    inputs = fd.Concat(
        fd.Var("T", "lev", mean=mean[:30], std=std[:30], units="K"),
        fd.Var("q", "lev", mean=mean[30:60], std=std[30:60], units="kg kg-1"),
        fd.Var("distance", mean=mean[60], std=std[60], units="m"),
    )
    names = ["heating", "t_flux", "q_flux", "autoconversion", "sedimentation"]
    dims = ["lev", "face", "face", "lev", "lev"]
    groups = zip(names, dims, file.oscale_mean.values, file.oscale_stnd.values, strict=True)
    outputs = fd.Concat(*(fd.Var(name, dim, mean=m, std=s) for name, dim, m, s in groups))
    return fd.Parameterization(
        network or yog_network(), inputs, outputs, sizes={"face": 29}, name="yog"
    )


def yog_profiles():
    """150 CAM profiles, and what the authors' Fortran gave for them."""
    file = open_file("yog/NN_test_output.nc").rename(n_sam_lev="lev")
    profiles = xr.Dataset({"T": file.TABS_SAM_IN, "q": file.Q_SAM_IN, "distance": 0.0})
    fluxes = xr.Dataset({"t_flux": file.T_FLX_ADV, "q_flux": file.Q_FLX_ADV})
    fortran = fluxes.isel(lev=slice(1, None)).rename(lev="face")
    return profiles, fortran.assign(autoconversion=file.Q_TEND_AUTO, sedimentation=file.Q_FLX_SED)


class GravityWaveDrag(nn.Module):
    """A shared trunk, then a small branch for each of 40 levels."""

    def __init__(self):
        super().__init__()
        widths = itertools.pairwise([42, 256, 256, 256, 256, 256, 64])
        trunk = [part for a, b in widths for part in (nn.Linear(a, b), nn.ReLU())]
        self.shared = nn.Sequential(nn.BatchNorm1d(42), *trunk)
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in range(40)
        )

    def forward(self, wind, pressure, latitude):
        hidden = self.shared(torch.cat([wind, pressure, latitude], dim=1))
        return torch.cat([branch(hidden) for branch in self.branches], dim=1)


def cgdrag():
    """Gravity-wave drag, by Espinosa et al. (2022), as in FTorch's benchmarks. MIT licence."""
    saved = torch.load(fetch("cgdrag/network_wst.pkl"), weights_only=True)
    network = GravityWaveDrag().double()
    network.load_state_dict(saved["weights"])
    inputs = [
        fd.Var("u", "lev", units="m s-1"),
        fd.Concat(fd.Var("ps", units="Pa")),
        fd.Concat(fd.Var("lat", units="radian")),
    ]
    drag = fd.Var("drag", "lev", mean=saved["means"], std=saved["stds"], units="m s-2")
    return fd.Parameterization(network, inputs, drag, name="cgdrag")


def momentum_network(hidden="32_32"):
    file = open_file(f"ann-momentum/Tall_{hidden}.nc")
    layers = range(file.sizes["nlayers"] - 1)
    return perceptron(
        [file[f"A{i}"].values.T for i in layers], [file[f"b{i}"].values for i in layers]
    )


class EddyStress(nn.Module):
    """The stencil round the network: (u, v, dx, dy) in, (Txy, Txx, Tyy) out, 2 cells smaller."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, fields):
        u, v = fields[:, 0], fields[:, 1]
        dx, dy = fields[:, 2, 1:-1, 1:-1], fields[:, 3, 1:-1, 1:-1]
        ux, vx = [(f[:, 1:-1, 2:] - f[:, 1:-1, :-2]) / (2 * dx) for f in [u, v]]
        uy, vy = [(f[:, 2:, 1:-1] - f[:, :-2, 1:-1]) / (2 * dy) for f in [u, v]]
        gradients = torch.stack([vx + uy, ux - vy, vx - uy], dim=1)
        patches = gradients.unfold(2, 3, 1).unfold(3, 3, 1).permute(0, 2, 3, 1, 4, 5).flatten(3)
        norm = patches.double().square().sum(dim=3, keepdim=True).sqrt() + 1e-30
        shape = self.network((patches / norm).float())
        area = (dx * dy)[:, 1:-1, 1:-1, None]
        return (-shape * norm.square() * area).float().permute(0, 3, 1, 2)


def eddy_stress():
    """Ocean eddies, by Perezhogin, Zanna and Adcroft (doi:10.1029/2025GL117046). Apache-2.0."""
    velocities = [fd.Var(name, units="m s-1") for name in "uv"]
    return fd.Parameterization(
        EddyStress(momentum_network()),
        fd.Concat(*velocities, "dx", "dy"),
        fd.Concat(*(fd.Var(name, units="m2 s-2") for name in ("Txy", "Txx", "Tyy"))),
        halo={"y": 2, "x": 2},
        missing="fill",
        name="eddy_stress",
    )


def pop():
    """POP's surface velocities from NCAR's GeoCAT data files (Apache-2.0), with grid spacing."""
    data = open_file("pop/pop.nc")
    lat, lon = np.radians(data.lat2d.astype(float)), np.radians(data.lon2d.astype(float))
    axes = [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]
    point = 6.371e6 * xr.concat(axes, "axis").drop_attrs()
    across = (point.roll(nlon=-1) - point.roll(nlon=1)) / 2
    along = point.copy(data=np.gradient(point, axis=point.get_axis_num("nlat")))
    return data.assign(dx=np.sqrt((across**2).sum("axis")), dy=np.sqrt((along**2).sum("axis")))
