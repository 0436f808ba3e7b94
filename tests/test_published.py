"""Published models, against their authors' numbers."""

import numpy as np
import ocean_eddies
import published
import pytest
import torch
import xarray as xr
from support import Lambda, jit_load, jit_save, mlp, path, plain, script
from torch.utils._python_dispatch import TorchDispatchMode

import ftorch_dask as fd
from ftorch_dask import Concat, Var

pytestmark = pytest.mark.usefixtures("published_data")


def assert_near(got, expected, share):
    np.testing.assert_allclose(got, expected, rtol=0, atol=share * np.nanmax(np.abs(expected)))


def test_yog_from_its_torchscript_file_matches_the_fortran(client, tmp_path):
    profiles, fortran = published.yog_profiles()
    jit_save(script(published.yog_network()), tmp_path / "yog.pt")
    out = published.yog(tmp_path / "yog.pt")(profiles.chunk(time=5)).compute()
    for name, expected in fortran.items():
        assert_near(out[name], expected, 1e-5)
    table = fd.worker_table()
    assert list(table.models_loaded) == [1, 1] and table.path.str.startswith("tuned").all()


def test_yog_gives_the_published_output_for_ones(published_data):
    ones = xr.DataArray(np.ones(30), dims="lev")
    y = np.concatenate(
        list(published.yog()(xr.Dataset({"T": ones, "q": ones, "distance": 1.0})).values())
    )
    assert_near(y, np.loadtxt(published_data / "yog/nn_ones.txt"), 1e-5)


def test_cgdrag_matches_its_reference(client, published_data):
    reference = xr.load_dataset(published_data / "cgdrag/reference.nc")
    assert_near(published.cgdrag()(reference.chunk(ncol=12)).drag, reference.drag, 1e-12)
    table = fd.worker_table()
    assert list(table.models_loaded) == [1, 1] and table.path.str.startswith("tuned").all()


def test_the_climsim_baseline_layout(client, published_data):
    folder = published_data / "climsim"
    mean, low, high, scale = (
        xr.load_dataset(folder / f"{name}.nc")
        for name in ("input_mean", "input_min", "input_max", "output_scale")
    )
    names = ["state_t", "state_q0001", "state_ps", "pbuf_SOLIN", "pbuf_LHFLX", "pbuf_SHFLX"]
    results = ["ptend_t", "ptend_q0001", *(name for name in scale if name.startswith("cam_out"))]
    net = mlp(124, 768, 128)
    param = fd.Parameterization(
        net,
        Concat(*(Var(n, mean[n].dims, mean=mean[n], std=high[n] - low[n]) for n in names)),
        Concat(*(Var(n, scale[n].dims, std=1 / scale[n]) for n in results)),
    )
    files = sorted(folder.glob("E3SM-MMF.mli.*.nc"))
    with xr.open_mfdataset(files, combine="nested", concat_dim="time", data_vars="all") as data:
        out, scaled = param(data).compute(), ((data[names] - mean) / (high - low)).compute()

    def features(ds, names):
        return np.dstack([ds[name].transpose("time", "ncol", ...) for name in names])

    expected = plain(net, features(scaled, names).astype("float32"))
    assert expected.shape == (2, 384, 128) and out.ptend_t.dims == ("time", "lev", "ncol")
    assert_near(features(out * scale, results), expected, 1e-5)


@pytest.mark.parametrize("hidden", ["20", "32_32"])
def test_the_momentum_network_matches_its_test_pair(hidden):
    file = published.open_file(f"ann-momentum/Tall_{hidden}.nc")
    param = fd.Parameterization(
        published.momentum_network(hidden), Var("x_test", "ncol0"), Var("y", "k")
    )
    np.testing.assert_allclose(param(file).y, file.y_test, rtol=0, atol=1e-6)


def test_eddy_stress_on_pop_has_no_seams(client):
    ocean = published.pop()
    out = published.eddy_stress()(ocean.chunk(nlat=100, nlon=70), **ocean_eddies.CALL).compute()
    fields = np.stack([ocean.urot / 100, ocean.vrot / 100, ocean.dx, ocean.dy])
    padded = np.pad(
        np.pad(np.nan_to_num(fields), [(0, 0), (2, 2), (0, 0)], "edge"),
        [(0, 0), (0, 0), (2, 2)],
        "wrap",
    )
    expected = plain(
        published.EddyStress(published.momentum_network()), padded[None].astype("float32")
    )[0]
    assert_near(out.to_dataarray(), np.where(np.isnan(fields).any(0), np.nan, expected), 1e-5)
    xr.testing.assert_equal(out.lat2d, ocean.lat2d)


def climsim_arguments(folder, profiles):
    """The first 48 columns of a ClimSim step, as Peter Ukkonen's recurrent models take them."""
    data = xr.load_dataset(folder / "E3SM-MMF.mli.0008-01-11-01200.nc").isel(ncol=slice(48))
    zero = 0 * data.state_t
    levels = [data.state_t, zero + 0.5, *(data[f"state_{x}"] for x in ("q0002", "q0003", "u", "v"))]
    levels += [zero] * 6 + [data[f"pbuf_{x}"] for x in ("ozone", "CH4", "N2O")] + [zero] * 5
    scalars = ["state_ps", *(f"pbuf_{x}" for x in "SOLIN LHFLX SHFLX TAUX TAUY COSZRS".split())]
    surface = "ALDIF ALDIR ASDIF ASDIR LWUP ICEFRAC LANDFRAC OCNFRAC SNOWHICE SNOWHLAND"
    scalars = [data[name] for name in scalars + [f"cam_in_{x}" for x in surface.split()]]
    scalars += [0 * data.state_ps + 0.8, 0 * data.state_ps + 0.6]
    x = xr.concat(levels[:profiles], "profile").transpose("ncol", "lev", "profile")
    return xr.Dataset({"x": x, "surface": xr.concat(scalars, "scalar").T}).astype("float32")


WITH_MEMORY = [
    "v4_rnn-memory_wrapper_constrained_huber",
    pytest.param("physrnn_8701", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("name", ["v4_rnn_wrapper_constrained_huber", *WITH_MEMORY])
def test_climsims_recurrent_models_match_torch_with_the_same_draws(name, published_data):
    file, physical = published_data / f"climsim-rnn/{name}.pt", name.startswith("phys")
    data = climsim_arguments(published_data / "climsim", 20 if physical else 15)
    inputs, outputs = [Var("x", ("lev", "profile")), Var("surface", "scalar")], [Var("y", "k")]
    tensors = [torch.tensor(each.values) for each in data.values()]
    if physical:  # its memory has the batch second, so each of its levels is a variable
        data["h"] = ("ncol", "slot"), np.zeros((48, 16), "float32")
        turned, memory = {"permute_dims": (1, 0, 2)}, [Var(f"h{i}", "slot") for i in range(50)]
        inputs.append(fd.Stack(*[Var("h", "slot")] * 50, **turned))
        outputs = [Var("y", ("lev", "k")), Var("fluxes", "flux"), fd.Stack(*memory, **turned)]
        tensors.append(torch.zeros(50, 48, 16))
    elif "memory" in name:
        data["h"] = ("ncol", "lev", "slot"), np.zeros((48, 60, 16), "float32")
        inputs.append(Var("h", ("lev", "slot")))
        tensors.append(torch.zeros(48, 60, 16))
    param, module = fd.Parameterization(file, inputs, outputs), jit_load(file)
    torch.manual_seed(1)
    got = param(data, batch_size=48, threads=1).y.values  # one batch, so one order of draws
    assert "fused kernel" in path()
    torch.manual_seed(1)
    with torch.no_grad():
        expected = (module(*tensors)[0] if physical else module(*tensors)).numpy()
    assert np.isfinite(expected).all()
    assert (abs(got - expected) <= 2e-3 * abs(expected).max(0) + 1e-7 * abs(expected).max()).all()


class GivenDraws(TorchDispatchMode):
    """Gives torch.randn these tensors in turn, and notes the shapes that it was asked for."""

    def __init__(self, tensors=()):
        super().__init__()
        self.tensors, self.shapes = list(tensors), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket.__name__ in ("randn", "randn_like"):
            self.shapes.append(tuple(result.shape))
            return result.copy_(self.tensors.pop(0)) if self.tensors else result
        return result


@pytest.mark.parametrize("name", WITH_MEMORY)
def test_climsims_memory_matches_a_torch_loop_with_the_same_draws(name, published_data):
    file, physical = published_data / f"climsim-rnn/{name}.pt", name.startswith("phys")
    data = climsim_arguments(published_data / "climsim", 20 if physical else 15).isel(ncol=slice(7))
    data["surface"] = data.surface.expand_dims(time=4)
    memory = {
        "dims": ("layer" if physical else "lev", "slot"),
        "permute_dims": (1, 0, 2) if physical else None,
    }
    inputs = [Var("x", ("lev", "profile")), Var("surface", "scalar"), Var("h", **memory)]
    outputs = fd.Concat(Var("y", "k"), Var("h_new", ("lev", "slot")))
    if physical:
        outputs = [Var("y", ("lev", "k")), Var("fluxes", "flux"), Var("h_new", **memory)]
    sizes = {"slot": 16, memory["dims"][0]: 50 if physical else 60}
    param = fd.Parameterization(file, inputs, outputs, sizes=sizes, state={"h_new": "h"})
    lazy, start = data.chunk(time=3, ncol=4), {"initial": {"h": 0}}
    got, other = (param.rollout(lazy, "time", seed=n, **start).y.compute() for n in (5, 6))

    module, x = jit_load(file), torch.tensor(data.x.values)
    h = torch.zeros(50, 7, 16) if physical else torch.zeros(7, 60, 16)
    with torch.no_grad(), torch.jit.optimized_execution(False), GivenDraws() as seen:
        module(x, torch.tensor(data.surface.values[0]), h)
    # Another model that makes the same draws, and gives them back.
    axes = [shape.index(7) for shape in seen.shapes]
    drawing = Lambda(
        lambda x: [
            torch.randn([len(x) if n == 7 else n for n in shape]).movedim(axis, 0).flatten(1)
            for shape, axis in zip(seen.shapes, axes, strict=True)
        ]
    )
    named = [Var(f"draw{i}", f"k{i}") for i in range(len(axes))]
    draws = fd.Parameterization(drawing, Var("surface", "scalar"), named)(data, seed=5)
    for step, surface in enumerate(data.surface.values):
        given = [
            torch.tensor(z.values[step]).reshape(7, *np.delete(shape, axis)).movedim(0, axis)
            for z, shape, axis in zip(draws.values(), seen.shapes, axes, strict=True)
        ]
        with torch.no_grad(), torch.jit.optimized_execution(False), GivenDraws(given):
            out = module(x, torch.tensor(surface), h)
        y, h = (out[0], out[2]) if physical else (out[:, :368], out[:, 368:].reshape(7, 60, 16))
        tolerance = (1e-2 if physical else 1e-4) * abs(y.numpy()).max(0) + 1e-7 * abs(
            y.numpy()
        ).max()
        errors = (
            abs(each[step].transpose("ncol", ...).values - y.numpy()) for each in (got, other)
        )
        same, another = ((error <= tolerance).all() for error in errors)
        assert same
        assert step or not another  # which shows that the draws matter
