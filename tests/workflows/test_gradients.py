from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import torch
import xarray as xr
from support import Lambda, export, field, mlp, path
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


@pytest.mark.parametrize("missing", ["propagate", "skip", "fill"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.SiLU])
@pytest.mark.parametrize("of", [["rain"], ["heat", "flux", "rain"]], ids=["by rows", "by columns"])
def test_a_fused_jacobian_is_autograds_with_the_same_bits_in_any_chunks(of, activation, missing):
    param = parameterization(mlp(7, 16, 16, 6, activation=activation), missing=missing)
    data = DATA.assign(q=DATA.q * 1e-3 if missing == "propagate" else DATA.q.where(DATA.q < 1))
    expected = param.jacobian(data, of, ["q", "ps"], optimize=False).compute()
    got = param.jacobian(data, of, ["q", "ps"]).compute()
    assert "fused kernel" in path()
    for name, block in expected.items():
        xr.testing.assert_allclose(got[name], block, rtol=0, atol=1e-5 * float(abs(block).max()))
    xr.testing.assert_identical(
        param.jacobian(data.chunk(t=3, x=2), of, ["q", "ps"]).compute(), got
    )


def test_a_transformers_gradient_is_fused_though_it_is_noise_on_huge_values():
    torch.manual_seed(0)
    layers = nn.Linear(2, 32), nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    net = Lambda(lambda x, f, g: g(f(x.view(-1, 30, 2)))[..., 0], *layers)
    param, x = fd.Parameterization(net, Var("x", "lev"), Var("y", "k")), field(n=40, lev=60)
    got = param.vjp(x.rename("x"), xr.Dataset({"y": 1.0})).x
    assert "fused kernel" in path()
    net(leaf := torch.tensor(x.values, requires_grad=True)).sum().backward()
    np.testing.assert_allclose(got, leaf.grad, atol=1e-5)


def test_an_infinite_slope_spoils_only_its_own_column():
    net, x = Lambda(lambda x, f: f(x.sqrt()), mlp(2, 8, 5)), abs(field(n=50, lev=2)).rename("x")
    x[31, 0] = 0
    got = fd.Parameterization(net, Var("x", "lev"), Var("y", "k")).jacobian(x, "y", "x").compute()
    assert "fused kernel" in path()
    assert np.isfinite(got[31, :, 1]).all() and not np.isfinite(got[31, :, 0]).any()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-2, 2)


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-2, 2))
    return x


@pytest.mark.parametrize("clip", [Clipped.apply, hooked])
def test_a_jacobian_follows_a_backward_pass_that_is_not_linear(clip):
    net, x = Lambda(lambda x: torch.cat([clip(x) * (1 + 9.0 * (x == 7))] * 2, 1)), field(n=500, i=1)
    x[251] = 7
    got = fd.Parameterization(net, Var("x", "i"), Var("y", "k")).jacobian(x.rename("x"), "y", "x")
    np.testing.assert_array_equal(got[..., 0], np.tile(np.where(x == 7, 2, 1), 2))
    assert "fused kernel" in path()


@pytest.mark.parametrize(
    ("activation", "slope"), [(nn.ELU, np.nan), (nn.Hardswish, np.nan), (nn.ReLU6, 0)]
)
def test_the_slope_at_nan_is_torchs(activation, slope):
    param, x = fd.Parameterization(activation(), Var("x", "i"), Var("y", "i")), field(n=500, i=64)
    x[251, 5] = np.nan
    got = param.vjp(x.rename("x"), xr.Dataset({"y": 1.0})).x
    np.testing.assert_array_equal(got[251, 5], slope)
    assert "fused kernel" in path()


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
    assert not got.q.any() and "fused kernel" in path()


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


@pytest.mark.parametrize("how", [{"clip": (-1, 1)}, {"levels": slice(2, 6)}])
def test_a_tall_jacobian_is_fused_where_only_rows_spread_nan_as_torch_does(how):
    net, x = mlp(4, 8, 16, activation=torch.nn.Tanh), field(n=20, lev=4 + 2 * ("levels" in how))
    param = fd.Parameterization(net, fd.Var("u", "lev", **how), fd.Var("y", "k"))
    x[3] = np.nan
    expected = param.jacobian(x, of="y", wrt="u", optimize=False)
    xr.testing.assert_allclose(param.jacobian(x, of="y", wrt="u"), expected, atol=1e-6)
    assert fd.worker_table().path.item().startswith("tuned: fused")
