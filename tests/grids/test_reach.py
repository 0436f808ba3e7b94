"""A model with a halo gives the result of one pass over the whole field, or is refused."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from hypothesis import Phase, given, settings, strategies as st
from support import FEWER, Lambda, chunkings, field, plain, quiet, script, trace
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Var
from ftorch_dask._engine import reach

AUTO = {"y": "auto", "x": "auto"}
U = field(y=48, x=40)


def tied(net, halo=AUTO, dtype=None, **spec):
    halo = dict.fromkeys("yx", halo) if isinstance(halo, int) else halo
    return fd.Parameterization(net, Concat("u"), Concat(Var("v", dtype=dtype)), halo=halo, **spec)


def assert_whole(param, net, u=U, boundary="none", chunks=None, **options):
    got = param(u.chunk(chunks or {"y": 13, "x": 9}), boundary=boundary, **options).v
    expected = plain(net, u.values[None, None])[0, 0]
    np.testing.assert_allclose(got.compute(scheduler="sync"), expected, atol=1e-5)


def upsample(kind, factor):
    return {
        "nearest": lambda: nn.Upsample(scale_factor=factor),
        "bilinear": lambda: nn.Upsample(scale_factor=factor, mode="bilinear"),
        "bicubic": lambda: nn.Upsample(scale_factor=factor, mode="bicubic"),
        "corners": lambda: nn.Upsample(scale_factor=factor, mode="bilinear", align_corners=True),
        "transposed": lambda: nn.ConvTranspose2d(2, 2, factor + 2, factor, 1),
        "shuffle": lambda: nn.Sequential(nn.Conv2d(2, 2 * factor**2, 1), nn.PixelShuffle(factor)),
    }[kind]()


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Joined(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


POINTWISE = {
    "relu": lambda: nn.ReLU(inplace=True),
    "threshold": lambda: nn.Threshold(2.5, 0.0),
    "clip": lambda: nn.Hardtanh(),
    "batch norm": lambda: nn.BatchNorm2d(2),
    "channel norm": lambda: Lambda(
        lambda x: F.layer_norm(x.movedim(1, -1), [2], eps=1).movedim(-1, 1)
    ),
    "group norm": lambda: nn.GroupNorm(1, 2),
    "instance norm": lambda: nn.InstanceNorm2d(2),
}
NOT_LOCAL = {"corners", "group norm", "instance norm"}


@st.composite
def networks(draw):
    """Give a network, a linear twin with its shape, its block, its padding, and if it is local."""
    padding = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    torch.manual_seed(draw(st.integers(0, 9)))
    kinds, factors = [], draw(st.sampled_from([[], [2], [3], [4], [2, 2], [2, 3]]))

    def convolution(channels):
        size, dilation = draw(st.sampled_from([(1, 1), (3, 1), (3, 2), ((3, 5), 1), (2, 2)]))
        return nn.Conv2d(channels, 2, size, 1, "same", dilation, padding_mode=padding)

    def level(factors):
        kinds.append(draw(st.sampled_from([*POINTWISE, "relu", "threshold", "clip"])))
        layers = [convolution(2), POINTWISE[kinds[-1]]()]
        twins = layers[:1]
        if factors:
            n = factors[0]
            pools = [
                nn.MaxPool2d(n),
                nn.AvgPool2d(n),
                nn.Conv2d(2, 2, 3, n, 1, padding_mode=padding),
            ]
            down, inner = draw(st.sampled_from(pools)), level(factors[1:])
            ups = ["nearest", "shuffle"]
            # The others meet an edge in their own way, which is not periodic.
            ups += ["bilinear", "bicubic", "transposed", "corners"] * (padding != "circular")
            kinds.append(draw(st.sampled_from(ups)))
            up, skip = upsample(kinds[-1], n), draw(st.sampled_from([Skip, Joined, nn.Sequential]))
            last = convolution(4 if skip is Joined else 2)
            layers += [skip(down, inner[0], up), last]
            twins += [skip(pools[1] if down is pools[0] else down, inner[1], up), last]
        return nn.Sequential(*layers), nn.Sequential(*twins)

    first, last = nn.Conv2d(1, 2, 1), nn.Conv2d(2, 1, 1)
    net, twin = (nn.Sequential(first, x, last).eval() for x in level(factors))
    return net, twin, math.prod(factors), padding, NOT_LOCAL.isdisjoint(kinds)


def reach_by_nan(twin, block, axis):
    """Follow a NaN from each cell of a block, in plain torch."""
    x, furthest = torch.zeros(block, 1, 240, 48), 0
    for cell in range(block):
        x[cell, :, 120 + cell] = torch.nan
    with torch.no_grad():
        y = twin(x.transpose(2, axis)).transpose(2, axis)
    for cell, found in y.isnan().any(3)[:, 0].nonzero().tolist():
        furthest = max(furthest, abs(found - 120 - cell))
    return furthest


@settings(FEWER, phases=[Phase.generate])
@given(
    networks(), chunkings({"y": 60, "x": 48}), st.integers(-2, 3), st.sampled_from([1, 2, 4, 12])
)
def test_any_network_halo_and_chunking(network, chunks, extra, align):
    net, twin, block, padding, local = network
    model, u = fd.Model(net), 3 * field(y=60, x=48)
    options = {"boundary": "periodic" if padding == "circular" else "none", "optimize": False}
    if not local:
        with pytest.raises(ValueError, match="None"):
            tied(model)
        with pytest.raises(ValueError, match="None|align"):
            tied(model, 20 + extra, align=12)(u, **options)
        return
    auto = tied(model)
    assert auto.halo == {"y": reach_by_nan(twin, block, 2), "x": reach_by_nan(twin, block, 3)}
    assert auto.align == block
    assert_whole(auto, net, u, chunks=chunks, **options)
    other = tied(model, {dim: max(n + extra, 0) for dim, n in auto.halo.items()}, align=align)
    if align % block or any(other.halo[dim] < n for dim, n in auto.halo.items()):
        with pytest.raises(ValueError, match=f"align={block}" if align % block else "too short"):
            other(u, **options)
    else:
        assert_whole(other, net, u, chunks=chunks, **options)


class UNet(nn.Module):
    """It pools twice, and reads 13 cells from the worst place in a block."""

    def __init__(self, padding="zeros"):
        super().__init__()
        self.a, self.b, self.c, self.d, self.e = (
            nn.Conv2d(m, n, 3, padding=1, padding_mode=padding)
            for m, n in [(1, 4), (4, 4), (4, 4), (8, 4), (8, 1)]
        )

    def forward(self, x):
        a = self.a(x).relu()
        b = self.b(F.max_pool2d(a, 2)).relu()
        c = F.interpolate(self.c(F.max_pool2d(b, 2)).relu(), scale_factor=2.0)
        d = F.interpolate(self.d(torch.cat([b, c], 1)).relu(), scale_factor=2.0)
        return self.e(torch.cat([a, d], 1))


def exported(net, x):
    shapes = ({0: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},)
    return quiet(torch.export.export, net, (x,), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    "form", [lambda net, x: script(net), trace, pytest.param(exported, marks=pytest.mark.slow)]
)
def test_a_u_net_with_no_weights_at_all(form):
    net = UNet()
    for weight in net.parameters():
        nn.init.zeros_(weight)
    param = tied(form(net, torch.ones(2, 1, 32, 32)))
    assert (param.halo, param.align) == ({"y": 13, "x": 13}, 4)


@pytest.mark.parametrize("halo", [13, 14, 16])
def test_a_wider_halo_never_changes_the_result(halo):
    net = UNet("circular")
    param = tied(net, halo, align=4)
    assert_whole(param, net, boundary="periodic")
    assert_whole(param, net, boundary="periodic", chunks={"y": -1}, tile_size=7)
    x = torch.tensor(U.values[None, None], requires_grad=True)
    net(x).sum().backward()
    gradient = param.vjp(U.chunk(y=25), xr.Dataset({"v": 1.0}), boundary="periodic")
    np.testing.assert_allclose(gradient.u, x.grad[0, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("halo", "align", "message"),
    [(12, 4, "It needs 13"), (13, 1, "align=4"), (16, 1, "align=4"), (16, 2, "align=4")],
)
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_the_error_gives_the_right_number(halo, align, message, dtype, no_compute):
    with pytest.raises(ValueError, match=message):
        tied(UNet(), halo, dtype, align=align)(U.chunk(), boundary="edge")


def west(x, by):
    return F.pad(x, (by, 0))[..., :-by]


def assigned(x):
    y = x.clone()
    y[west(x, 6) > 50] = 0
    return y


def on_some_cells(x):
    y, chosen = torch.zeros_like(x), x > 50
    y[chosen] = west(x, 4)[chosen].tanh()
    return y


def in_place(x):
    y = torch.empty_like(x).fill_(1)
    y[..., 3:] += x[..., :-3]
    return y.mul_(x)


def unpooled(x):
    y, where = F.max_pool2d(x, (1, 4), return_indices=True)
    return F.max_unpool2d(y, where, (1, 4))


def checks_its_input(x):
    assert (x > 100).all()
    assert float(x.max()) < 400
    return x + west(x, 5)


def neighbours(x):
    return F.pad(x, (2, 2)).unfold(3, 5, 1)


def with_walls(x):
    y = x.clone()
    y[..., :2] = 0
    return y


TABLE = torch.arange(4.0)
LOCAL = {
    "behind a threshold": (lambda x: torch.where(west(x, 9) > 1e6, 1.0, x), 9),
    "cleaned of NaN": (lambda x: x + 1e-30 * west(x.nan_to_num(), 7).clamp(-1, 1), 7),
    "as integers": (lambda x: x + (west(x, 3) > 50).long(), 3),
    "far away": (lambda x: x + west(x, 300), 300),
    "diagonal": (lambda x: x + F.pad(x, (40, 0, 40, 0))[..., :-40, :-40], 40),
    "a mask": (assigned, 6),
    "some cells": (on_some_cells, 4),
    "in place": (in_place, 3),
    "unpooled": (unpooled, 3),
    "a median": (lambda x: neighbours(x).sort(-1).values[..., 2], 2),
    "an argmax": (lambda x: neighbours(x).argmax(-1).float(), 2),
    "a table": (lambda x: TABLE[(west(x, 2) > 9).long()], 2),
    "one hot": (lambda x: F.one_hot((west(x, 2) > 9).long(), 3).float().mean(-1), 2),
    "walls": (with_walls, 2),
    "an assertion": (checks_its_input, 5),
    "torch's noise": (lambda x: west(x, 2) + torch.randn_like(x), 2),
    "NumPy's noise": (
        lambda x: west(x, 2) + torch.from_numpy(np.random.default_rng().random(x.shape)),
        2,
    ),
}


@pytest.mark.filterwarnings("ignore:.*not checked")
@pytest.mark.parametrize("name", LOCAL)
def test_no_value_hides_a_neighbour(name):
    function, width = LOCAL[name]
    param = tied(Lambda(function), dtype="float32")
    assert param.halo["x"] == width
    short = param.replace(halo=param.halo | {"x": width - 1})
    with pytest.raises(ValueError, match=f"It needs {width}"):
        short(U + 280, boundary="edge")
    if "noise" not in name:
        assert_whole(param, function, 280 + field(y=48, x=320), chunks={"x": 100})


def warped(x):
    grid = torch.stack([x[:, 0], x[:, 0]], -1)
    return F.grid_sample(x, grid, align_corners=False)


GLOBAL = {
    "a mean behind a threshold": lambda x: torch.where(x > 1e6, x.mean(3, keepdim=True), x),
    "an FFT": lambda x: torch.fft.irfft(torch.fft.rfft(x)[..., :4], x.shape[3]),
    "a running sum": lambda x: x.cumsum(3),
    "a flip": lambda x: x.flip(3),
    "its first cell": lambda x: x - x[..., :1],
    "coordinates": lambda x: torch.where(x > 1e6, torch.linspace(0, 1, x.shape[3]), x),
    "its size": lambda x: x / x.shape[3],
    "adaptive pooling": lambda x: F.interpolate(F.adaptive_avg_pool2d(x, (None, 8)), x.shape[2:]),
    "a warp": warped,
    "a branch": lambda x: x - 273 if x.max() > 100 else x,
    "a number": lambda x: x / x.max().item(),
    "NumPy": lambda x: torch.from_numpy(np.cumsum(x.numpy(), 3)),
}


@pytest.mark.parametrize("name", GLOBAL)
def test_a_model_that_needs_the_whole_dim(name):
    net = Lambda(GLOBAL[name])
    for halo in (8, "auto"):
        with pytest.raises(ValueError, match="halo={'x': None}"):
            tied(net, {"y": None, "x": halo}, fixed_batch=1)(U, boundary="periodic")
    assert_whole(tied(net, {"y": None, "x": None}, fixed_batch=1), net)


def test_one_dim_may_be_whole_and_the_other_measured():
    net = Lambda(lambda x, f: f(x - x.mean(3, keepdim=True)), nn.Conv2d(1, 1, 5, padding=2))
    param = tied(net, {"y": "auto", "x": None})
    assert param.halo == {"y": 2, "x": None}
    assert_whole(param, net)


@pytest.mark.parametrize("boundary", ["none", "edge", 0.0])
def test_circular_padding_needs_a_periodic_boundary(boundary):
    param = tied(nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular"), 1)
    with pytest.raises(ValueError, match="Along 'y' the model wraps.*None"):
        param(U, boundary={"y": boundary, "x": "periodic"})


def test_a_stencil_of_rolls_takes_any_padding():
    param = tied(Lambda(lambda x: x.roll(1, 3)), 1)
    xr.testing.assert_equal(param(U.chunk(x=9), boundary=7).v, U.shift(x=1, fill_value=7))
    with pytest.raises(ValueError, match="Along 'x' the model wraps"):
        param(U, boundary="none")


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_a_model_that_takes_no_dummy_values_is_refused():
    def picky(x):
        assert ((x > 700) & (x < 800)).all()
        return x / 2

    param = tied(Lambda(picky), 1, "float32")
    with pytest.raises(ValueError, match="could not be measured.*allow_seams"):
        param(U + 750, boundary="edge")
    assert_whole(param.replace(allow_seams=True), picky, U + 750)


@pytest.mark.parametrize(
    ("net", "scale", "halo", "shrink"),
    [
        (nn.Conv2d(1, 1, 5), 1, 2, 2),
        (nn.Sequential(nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 5, padding=2)), 1, 3, 1),
        (nn.Conv2d(1, 1, 6, stride=4), 0.25, 1, 1),
        (nn.Conv2d(1, 1, 3, stride=2, padding=1), 0.5, 2, 0),
        (nn.Upsample(scale_factor=2, mode="bilinear"), 2, 1, 0),
    ],
)
def test_auto_for_a_model_that_changes_the_size(net, scale, halo, shrink):
    param = tied(net, scale=scale)
    assert (param.halo, param.align) == ({"y": halo, "x": halo}, 1)
    expected = plain(net, np.pad(U, halo, "wrap")[None, None])[0, 0]
    crop = int((halo - shrink) * scale)
    got = param(U.chunk(y=12, x=8), boundary="periodic").v
    np.testing.assert_allclose(got, expected[(slice(crop, -crop or None),) * 2], atol=1e-5)


@pytest.mark.parametrize("most", [20, 40])
def test_a_model_that_takes_only_small_tiles(most):
    def small_only(x, layer):
        assert max(x.shape) <= most
        return layer(x)

    assert tied(Lambda(small_only, nn.Conv2d(1, 1, (3, 5), padding="same"))).halo == {
        "y": 1,
        "x": 2,
    }


def test_auto_finds_the_levels_and_the_axes():
    first, second = nn.Conv2d(7, 4, (3, 7), padding="same"), nn.Linear(4, 2)
    net = Lambda(lambda x, f, g: g(f(x.movedim(3, 1)).movedim(1, 3)), first, second)
    last = {"permute_dims": (0, 2, 3, 1)}
    inputs, outputs = Concat(Var("T", "lev"), "ps", **last), Concat("a", "b", **last)
    assert fd.Parameterization(net, inputs, outputs, halo=AUTO).halo == {"y": 1, "x": 3}


def test_auto_is_measured_once_and_saved_as_numbers(tmp_path, monkeypatch):
    measured, measure = [], reach._measure
    monkeypatch.setattr(reach, "_measure", lambda *x: measured.append(1) or measure(*x))
    param = tied(UNet())
    for data in (U, U[:24].astype("float64")):
        param.replace(missing="fill")(data, boundary="edge")
    assert len(measured) == 1
    param.save(tmp_path / "m.pt")
    loaded = fd.load(tmp_path / "m.pt")
    assert (loaded.halo, loaded.align) == ({"y": 13, "x": 13}, 4)
    other = param.replace(model=nn.Conv2d(1, 1, 3))
    assert (other.halo, other.align) == ({"y": 1, "x": 1}, 1)
    assert param.replace(model=None).halo == loaded.halo
    with pytest.raises(ValueError, match="needs a model"):
        tied(None)


def test_seams_can_be_asked_for(tmp_path):
    net = nn.Conv2d(1, 1, 7, padding=3)
    tied(net, 1, allow_seams=True).save(tmp_path / "m.pt")
    param = fd.load(tmp_path / "m.pt")
    assert param.allow_seams and param.check(U, boundary="none").ok
    assert param(U, boundary="none").attrs["ftorch_allow_seams"] == "true"
    assert_whole(param, net, chunks={"y": -1})


def cropping(x, a, b, up, c):
    """Run a U-Net that pads nothing, as the first one did. It takes 4 cells off each end."""
    fine = a(x)
    return c(torch.cat([fine[..., 2:-2, 2:-2], up(b(F.max_pool2d(fine, 2)))], 1))


@pytest.mark.parametrize("halo", [AUTO, 4])
def test_a_u_net_that_crops_needs_only_what_it_takes_off(halo):
    up, convolutions = nn.ConvTranspose2d(2, 2, 2, 2), [nn.Conv2d(n, 2, 3) for n in (1, 2)]
    net = Lambda(cropping, *convolutions, up, nn.Conv2d(4, 1, 3))
    param = tied(net, halo, align=2)
    assert param.halo == {"y": 4, "x": 4}
    expected = plain(net, np.pad(U, 4, "edge")[None, None])[0, 0]
    np.testing.assert_allclose(param(U.chunk(y=13, x=9), boundary="edge").v, expected, atol=1e-5)


def test_a_u_net_that_crops_needs_more_where_upsampling_spoils_its_ends():
    up = nn.Upsample(scale_factor=2, mode="bilinear")
    net = Lambda(cropping, nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3), up, nn.Conv2d(4, 1, 3))
    param = tied(net)
    assert param.halo == {"y": 5, "x": 5}
    expected = plain(net, np.pad(U, 5, "edge")[None, None])[0, 0, 1:-1, 1:-1]
    np.testing.assert_allclose(param(U.chunk(y=13, x=9), boundary="edge").v, expected, atol=1e-5)


def test_batches_refuses_to_shift_the_blocks():
    data = xr.Dataset({"u": U, "v": U})
    with pytest.raises(ValueError, match="Use a halo of 16"):
        tied(UNet()).batches(data, 1, boundary="edge")
    param = tied(net := UNet(), 16, align=4)
    (((x,), _),) = param.batches(data, 1, boundary="edge")
    called = param(U, boundary="edge").v
    np.testing.assert_allclose(net(x).detach()[0, 0, 16:-16, 16:-16], called, atol=1e-5)


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: x + torch.randn(len(x))[:, None, None, None],
        lambda x: F.avg_pool2d(torch.randn_like(x), 3, 1, 1),
    ],
)
def test_tiles_share_their_draws_with_no_seed(noisy):
    def draw(chunks):
        return tied(Lambda(noisy), 1)(U.chunk(chunks), boundary="periodic").compute()

    torch.manual_seed(0)
    whole = draw(-1)
    torch.manual_seed(0)
    xr.testing.assert_allclose(draw(9), whole, atol=1e-6)
    assert not whole.equals(draw(-1)) and "ftorch_seed" not in whole.attrs


def test_draws_that_take_no_seed_must_stay_in_their_cells():
    def gamma(x):
        return torch.distributions.Gamma(x.exp(), 1.0, validate_args=False).sample()

    assert (tied(Lambda(gamma), 1)(U.chunk(9), boundary="edge").v > 0).all()
    param = tied(Lambda(lambda x: F.avg_pool2d(gamma(x), 3, 1, 1)), 1)
    with pytest.raises(ValueError, match="cannot share.*allow_seams"):
        param(U, boundary="edge")
    assert (param.replace(allow_seams=True)(U, boundary="edge").v > 0).all()
