"""What a call refuses of a model, and what its errors lead with."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from support import Lambda, export, field, mlp, run, trace
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Var

X, FIELD = field(n=8, lev=3), field(n=1, lev=1, y=64, x=64)
HALO = {"y": 1, "x": 1}


def tied(model, **spec):
    return fd.Parameterization(model, Var("in", "lev"), Var("out", "k"), **spec)


@pytest.mark.parametrize("form", [trace, export])
@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.AlphaDropout(0.5), nn.Dropout1d(0.5)])
def test_dropout_that_was_left_on(form, layer):
    model = form(layer, torch.ones(2, 3))
    with pytest.raises(ValueError, match="dropout switched on.*keep_dropout=True"):
        run(model, X)
    if isinstance(layer, nn.Dropout):
        assert (tied(model, keep_dropout=True)(X).out == 0).any()


def test_dropout_in_a_model_that_takes_only_physical_values():
    def warm_only(x):
        assert (x > 100).all()
        return F.dropout(x)

    param = fd.Parameterization(Lambda(warm_only), "T", Var("out", dtype="float32"))
    with pytest.raises(ValueError, match="dropout switched on"):
        param(X + 280)


def test_mixing_that_shows_only_on_large_values():
    with pytest.raises(ValueError, match="mixes the samples"):
        run(Lambda(lambda x: x / x.max().clamp(min=1000)), X)
    assert run(Lambda(lambda x: (x - x.max()).softmax(1)), X).shape == X.shape


@pytest.mark.parametrize(
    "spec",
    [
        {"fixed_batch": 2**24},
        {"halo": {"x": 1}, "align": 2**23},
        {"halo": {"x": 1}, "fixed_batch": 2**16},
        {"halo": {"x": 2**14}},
        {"halo": {"z": 99, "y": 99, "x": 99}},
    ],
)
def test_sizes_past_any_real_use(spec, tmp_path):
    param = tied(nn.Identity(), **spec)
    with pytest.raises(ValueError, match="the limit is"):
        param(X)
    with pytest.raises(ValueError, match="the limit is"):
        param.save(tmp_path / "m.pt")


@pytest.mark.parametrize(
    "layer",
    [
        nn.InstanceNorm2d(2),
        nn.GroupNorm(1, 2),
        Lambda(lambda x: x - x.mean((2, 3), keepdim=True)),
        nn.Conv2d(2, 2, 3, padding=1),
    ],
)
def test_a_model_that_reads_past_its_halo(layer):
    net = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), layer)
    with pytest.raises(ValueError, match="Along 'y' the model reads"):
        run(net, FIELD.chunk(), HALO, boundary="edge")


@pytest.mark.filterwarnings("error")
def test_healthy_models_get_no_warning():
    noisy = Lambda(lambda x, f: (y := f(x)) + torch.randn_like(y), nn.Conv2d(1, 2, 3, padding=1))
    assert run(noisy, FIELD, HALO, boundary="edge").shape == (1, 2, 64, 64)
    assert run(nn.InstanceNorm2d(1), FIELD, dict.fromkeys(HALO)).shape == FIELD.shape
    for net in (
        mlp(3, 30, 30, 3),
        mlp(3, 9, 3, activation=nn.Tanh),
        Lambda(lambda x: x * (x > 0.5)),
        Lambda(lambda x: x * torch.rand_like(x)),
    ):
        assert tied(net).jacobian(X, "out", "in").shape == (8, 3, 3)


def without_gradients(x, layer):
    with torch.no_grad():
        return layer(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, f: without_gradients(x, f) + 0 * x,
        lambda x, f: x * x.detach(),
        lambda x, f: f((without_gradients(x, lambda x: (x - 270) / 5)).tanh()) + 1e-9 * x,
    ],
)
def test_a_gradient_that_misses_part_of_the_model(function):
    param = tied(Lambda(function, nn.Linear(3, 3)))
    with pytest.raises(ValueError, match="gradient of 'out' differs from a finite difference"):
        param.jacobian(X, "out", "in")
    with pytest.raises(ValueError, match="gradient of 'out' differs"):
        param.vjp(X, xr.Dataset({"out": 1.0}))


def test_half_levels_beside_levels_that_are_reordered():
    net = Lambda(lambda p: torch.cat([p, p[:, -1:] - 100], 1) + 50)
    coords, p = {"lev": [900, 500, 100]}, xr.DataArray([100.0, 500, 900], {"lev": [100, 500, 900]})
    with pytest.raises(ValueError, match="half levels"):
        tied(net, coords=coords)(p)
    labelled = tied(net, coords=coords | {"k": [950, 550, 150, 50]})
    assert labelled(p).out.values.tolist() == [950, 550, 150, 50]


class TakesList(nn.Module):
    def forward(self, xs: list[torch.Tensor]):
        return xs[0]


class UNet(nn.Module):
    def forward(self, x):
        return torch.cat([x, F.interpolate(F.avg_pool2d(x, 4), scale_factor=4.0)], 1)


def loops(x):
    return torch.stack([2 * x[i] for i in range(len(x))])


@pytest.mark.parametrize(
    ("make", "halo", "remedy"),
    [
        (TakesList, None, "List.Tensor.*a list inside inputs"),
        (UNet, HALO, "must match.*set align"),
        (lambda: trace(loops, torch.ones(4, 3)), None, "out of range.*fixed_batch"),
        (lambda: nn.Upsample(scale_factor=4), HALO, "seems to need scale="),
        (lambda: nn.Embedding(3, 3), None, "indices.*needs dtype="),
        (lambda: mlp(5, 2), None, "take 5 features"),
    ],
)
def test_an_error_has_its_cause_and_one_remedy(make, halo, remedy):
    with pytest.raises(ValueError, match=remedy) as caught:
        run(make(), FIELD if halo else X, halo, boundary=halo and "edge")
    text = str(caught.value)
    assert len(text) < 500 and "\n" not in text
    assert sum(word in text for word in ("align", "fixed_batch", "dtype=", "declare", "wrap")) <= 1


def test_a_poisson_draw_is_not_taken_for_mixing():
    data = xr.Dataset({"a": (("s", "lev"), np.full((2000, 3), 0.5, "f4"))})
    counts = fd.Parameterization(
        Lambda(lambda x: torch.poisson(8 * x)), Var("a", "lev"), Var("n", "lev")
    )
    assert float(counts(data).n.mean()) == pytest.approx(4, abs=0.3)
    with pytest.raises(ValueError, match="mixes"):
        counts.replace(model=Lambda(lambda x: torch.poisson(8 * x.cumsum(0))))(data)
