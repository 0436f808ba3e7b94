from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import torch
import xarray as xr
from support import export, field, mlp
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Stack, Var

NET = mlp(7, 16, 6, activation=nn.Tanh).double()
STD = np.array([2.0, 0, 0.5])
DATA = xr.Dataset(
    {
        "T": field("float64", t=4, lev=3, x=5),
        "q": field("float64", seed=1, x=5, t=4, lev=3).assign_attrs(units="g/kg"),
        "ps": field("float64", seed=2, x=5),
    },
    {"lev": [3, 1, 2], "x": range(5)},
)


def parameterization(model=NET, **spec):
    inputs = Concat(
        Var("T", "lev", mean=1, std=STD), Var("q", "lev", units="kg/kg", std=1e-3), "ps"
    )
    outputs = Concat(
        Var("heat", "lev", std=[1, 10, 100], units="K s-1"), Var("flux", "face"), "rain"
    )
    return fd.Parameterization(model, inputs, outputs, coords={"lev": [1, 2, 3]}, **spec)


def differences(param, data, of, wrt):
    def slope(step):
        up, down = (
            param(data.assign({wrt: data[wrt].copy(data=data[wrt] + s)}))[of] for s in (step, -step)
        )
        return (up - down) / 2e-6

    if "lev" not in data[wrt].dims:
        return slope(1e-6)
    slopes = [slope(1e-6 * (data.lev == lev)) for lev in data.lev.values]
    return xr.concat(slopes, "lev_in").assign_coords(lev_in=data.lev.values)


@pytest.mark.parametrize(
    ("of", "wrt"), [("heat", "T"), ("flux", "q"), ("rain", "T"), ("heat", "ps")]
)
@pytest.mark.parametrize("missing", ["propagate", "skip", "fill"])
def test_jacobian_matches_finite_differences(client, of, wrt, missing):
    data = DATA if missing == "propagate" else DATA.assign(T=DATA["T"].where(DATA["T"] < 1))
    param = parameterization(missing=missing)
    got = param.jacobian(data.chunk(t=2, lev=2), of=of, wrt=wrt, batch_size=3)
    assert got.dims[:2] == ("t", "x") and got.chunks
    xr.testing.assert_allclose(
        got, differences(param, data, of, wrt).transpose(*got.dims), atol=1e-7
    )


@pytest.mark.parametrize("exported", [False, True])
def test_both_match_autograd(client, exported):
    param = parameterization(export(NET, torch.ones(2, 7).double()) if exported else NET)
    data = DATA.sortby("lev").transpose("t", "x", "lev")

    def heat(t, q, ps):
        t = torch.where(torch.tensor(STD) == 0, 0, (t - 1) / torch.tensor(STD + (STD == 0)))
        return NET(torch.cat([t, q, ps[:, None].expand(4, 5, 1)], -1))[..., :3] * torch.tensor(
            [1, 10, 100]
        )

    tensors = tuple(torch.tensor(each.values) for each in data.values())
    seed = field("float64", seed=5, t=4, x=5, lev=3)
    options = {"scheduler": "sync"} if exported else {}  # workers are slow to import torch.export
    got = param.vjp(data.chunk(x=2), xr.Dataset({"heat": seed.chunk(t=3)})).compute(**options)
    _, expected = torch.autograd.functional.vjp(heat, tensors, torch.tensor(seed.values))
    for name, gradient in zip(data, expected, strict=True):
        assert got[name].dims == data[name].dims
        np.testing.assert_allclose(got[name], gradient, atol=1e-11)
    jacobian = param.jacobian(data.chunk(x=2), "heat", "q").compute(**options)
    assert jacobian.dims == ("t", "x", "lev", "lev_in") and jacobian.units == "(K s-1)/(g/kg)"
    full = torch.autograd.functional.jacobian(heat, tensors)[1]
    np.testing.assert_allclose(jacobian, torch.einsum("txitxj->txij", full), atol=1e-11)


@pytest.mark.parametrize("missing", ["skip", "fill"])
def test_vjp_is_the_jacobian_contracted_even_with_gaps(missing):
    param, data = parameterization(missing=missing), DATA.assign(T=DATA["T"].where(DATA["T"] < 1))
    seed = param(data)[["heat"]]  # NaN wherever the output is
    got = param.vjp(data, seed)
    by_q = (differences(param, data, "heat", "q") * seed.heat).sum(
        "lev", min_count=missing == "skip"
    )
    xr.testing.assert_allclose(got.q, by_q.rename(lev_in="lev").transpose(*got.q.dims), atol=1e-5)
    by_ps = (differences(param, data, "heat", "ps") * seed.heat).sum(("t", "lev"))
    xr.testing.assert_allclose(got.ps, by_ps, atol=1e-5)


class Product(nn.Module):
    def forward(self, both, again, unused):
        again *= 3
        return both.prod(1) + again


def test_broadcast_repeated_unused_and_overwritten_inputs():
    inputs = [Stack(Var("T", "lev"), "ps"), Var("T", "lev"), Var("q", "lev")]
    param = fd.Parameterization(Product(), inputs, Var("y", "lev"))
    got = param.vjp(DATA, xr.Dataset({"y": 1.0}))
    xr.testing.assert_allclose(got["T"], 0 * DATA["T"] + DATA.ps + 3)
    xr.testing.assert_allclose(got.ps, DATA["T"].sum(("t", "lev")))
    assert not got.q.any()


def test_a_jacobians_chunks_stay_within_dasks_chunk_size(no_compute):
    with dask.config.set({"array.chunk-size": "400B"}):
        jacobian = parameterization().jacobian(DATA.chunk(), "heat", "T")
    assert np.prod(jacobian.data.chunksize) * 8 <= 400


def test_gradient_and_plain_calls_mix_across_threads():
    param = parameterization()
    calls = [lambda: param.jacobian(DATA, "heat", "T"), lambda: param(DATA).heat] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call(), calls))
    with torch.inference_mode():
        for result, call in zip(results, calls, strict=True):
            xr.testing.assert_identical(result, call())
    assert fd.cache_info().loads == 1


class Detaches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return self.layer(x.detach())


class Rounds(nn.Module):
    def forward(self, x):
        return (x * 10).long().double()


class NoDerivative(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x + 2, x + 1)


@pytest.mark.parametrize("module", [Detaches, Rounds, NoDerivative])
def test_a_model_that_cannot_be_differentiated(module, no_compute):
    param = fd.Parameterization(module(), Var("T", "lev"), Var("y", "lev"))
    with pytest.raises(fd.ModelError, match="cannot be differentiated"):
        param.jacobian(DATA.chunk(), "y", "T")


def test_mistakes(no_compute):
    param, data = parameterization(), DATA.chunk()
    with pytest.raises(TypeError, match="'ps' has dtype int64"):
        param.jacobian(data.assign(ps=data.ps.astype(int)), "heat", "ps")
    with pytest.raises(ValueError, match="of has 'T'"):
        param.jacobian(data, "T", "heat")
    with pytest.raises(ValueError, match="labelled otherwise.*'lev'"):
        param.vjp(data, xr.Dataset({"heat": data["T"].sortby("lev")}))
    with pytest.raises(ValueError, match="2 points along 't'"):
        param.vjp(data, xr.Dataset({"heat": data["T"][:2]}))
    horizontal = fd.Parameterization(nn.Identity(), "ps", "y", halo={"x": None})
    with pytest.raises(ValueError, match="Use vjp"):
        horizontal.jacobian(data, "y", "ps")
