import dask
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, strategies as st
from support import chunkings, field, plain
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Stack, Var

BOUNDARIES = ["periodic", "edge", "reflect", "symmetric", 0.0, 2.5, float("nan")]


class Pooling(nn.Module):
    """A small U-Net: it keeps its size, reads 3 neighbours, and needs align=2."""

    def __init__(self):
        super().__init__()
        self.coarse, self.fine = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 3, 3, padding=1)

    def forward(self, x):
        coarse = self.coarse(nn.functional.avg_pool2d(x, 2)).tanh()
        return self.fine(x) + nn.functional.interpolate(coarse, scale_factor=2.0)[:, :3]


def convolution(halo, keeps):
    torch.manual_seed(0)
    kind = [nn.Conv1d, nn.Conv2d, nn.Conv3d][len(halo) - 1]
    first = kind(4, 5, [2 * n + 1 for n in halo.values()], padding="same" if keeps else 0)
    return nn.Sequential(first, nn.ReLU(), kind(5, 3, 1))


torch.manual_seed(0)
MODELS = [
    (net, fd.Model(net), halo, align)
    for net, halo, align in [
        (convolution({"x": 3}, False), {"x": 3}, 1),
        (convolution({"y": 1, "x": 2}, False), {"y": 1, "x": 2}, 1),
        (convolution({"x": 2, "y": 0}, False), {"x": 2, "y": 0}, 1),
        (convolution({"y": 2, "x": 1}, True), {"y": 2, "x": 1}, 1),
        (convolution({"y": 1, "x": 1}, True), {"y": None, "x": 2}, 1),
        (convolution({"z": 1, "y": 1, "x": 2}, False), {"z": 1, "y": 1, "x": 2}, 1),
        (Pooling(), {"y": 3, "x": 4}, 2),
    ]
]


def pad(x, halo, boundary, align):
    """numpy.pad, dim by dim and to whole blocks. It pads indices, so that gradients flow."""
    for axis, (dim, width) in enumerate(halo.items(), x.ndim - len(halo)):
        rule, n = boundary.get(dim, "none"), x.shape[axis]
        if rule != "none":
            widths = (width, width + -(n + 2 * width) % align)
            how = (
                {"mode": rule.replace("periodic", "wrap")}
                if isinstance(rule, str)
                else {"constant_values": n}
            )
            beyond = torch.full_like(x.narrow(axis, 0, 1), 0.0 if isinstance(rule, str) else rule)
            x = torch.cat([x, beyond], axis).index_select(
                axis, torch.tensor(np.pad(range(n), widths, **how))
            )
    return x


def whole_field(net, x, halo, boundary, align, fill):
    """One forward pass over (t, 4 channels, *halo dims). The first two channels are scaled."""
    halo = {dim: width and width + -width % align for dim, width in halo.items()}
    padded = pad(x, halo, boundary, align)
    scaled = torch.cat([(padded[:, :2] - 1) / 2, padded[:, 2:]], 1)
    y = net(scaled.masked_fill(scaled.isnan(), 0) if fill else scaled)
    for axis, (dim, width) in enumerate(halo.items(), 2):
        kept = y.shape[axis] == padded.shape[axis] and boundary.get(dim, "none") != "none"
        y = y.narrow(axis, width if kept else 0, x.shape[axis])
    land = x.isnan()
    land = torch.cat([land[:, :2], land[:, :2].all(1, keepdim=True)], 1) | land[:, 2:].any(
        1, keepdim=True
    )
    return y.masked_fill(land, torch.nan) if fill else y


@st.composite
def cases(draw, boundaries=BOUNDARIES):
    net, model, halo, align = draw(st.sampled_from(MODELS))
    sizes = {dim: draw(st.integers(1, 9)) for dim in halo}
    keeps = isinstance(net, nn.Sequential) and net[0].padding == "same"
    boundary = {
        dim: draw(st.sampled_from(boundaries + ["none"] * keeps))
        for dim in halo
        if halo[dim] is not None
    }
    missing = draw(st.sampled_from(["propagate", "fill"]))
    ds = xr.Dataset(
        {
            "u": field(t=2, lev=2, **sizes),
            "mask": field(seed=1, **sizes),
            "lon": field(seed=2, x=sizes["x"]),
        }
    )
    if missing == "fill":
        ds = ds.assign(
            u=ds.u.where(ds.u < 0.8), mask=ds.mask.where(ds.mask < draw(st.sampled_from([0, 1, 9])))
        )
    u, mask, lon = (each.transpose("t", "lev", *halo).values for each in xr.broadcast(*ds.values()))
    x = torch.tensor(np.concatenate([u, mask[:, :1], lon[:, :1]], 1))
    for name in ds:
        ds[name] = ds[name].transpose(*draw(st.permutations(ds[name].dims)))
        if draw(st.booleans()) or name == "u":
            ds[name] = ds[name].chunk(draw(chunkings(ds[name].sizes, empty=True)))
    ds = ds.compute() if draw(st.integers(0, 5)) == 0 else ds
    param = fd.Parameterization(
        model,
        Concat(Var("u", "lev", mean=1, std=2), "mask", "lon"),
        Concat(Var("a", "lev"), "b"),
        halo=halo,
        align=align,
        missing=missing,
    )
    options = {
        "boundary": boundary,
        "tile_size": draw(st.sampled_from(["auto", 2, 5])),
        "batch_size": draw(st.sampled_from(["auto", 1])),
    }
    return (
        param,
        ds,
        options,
        x,
        lambda x: whole_field(net, x, halo, boundary, align, missing == "fill"),
        list(halo),
    )


@given(cases())
def test_any_chunking_equals_one_pass_over_the_padded_field(case):
    param, ds, options, x, reference, dims = case
    out = param(ds, **options).compute(scheduler="sync")
    expected = reference(x).detach()
    np.testing.assert_allclose(out.a.transpose("t", "lev", *dims), expected[:, :2], atol=2e-6)
    np.testing.assert_allclose(out.b.transpose("t", *dims), expected[:, 2], atol=2e-6)
    assert out.a.dims == ds.u.dims


@given(cases(BOUNDARIES[:-1]))
def test_vjp_equals_autograd_on_the_whole_field(case):
    param, ds, options, x, reference, dims = case
    seed = field(seed=3, t=2, lev=2, **{dim: ds.sizes[dim] for dim in dims})
    got = param.vjp(ds, xr.Dataset({"a": seed, "b": 2.0}), **options).compute(scheduler="sync")
    y = reference(x.requires_grad_())
    ((y[:, :2] * torch.tensor(seed.values)).nansum() + 2 * y[:, 2].nansum()).backward()
    expected = xr.DataArray(x.grad, dims=("t", "lev", *dims))
    xr.testing.assert_allclose(got.u, expected[:, :2].transpose(*ds.u.dims), atol=2e-5)
    xr.testing.assert_allclose(
        got.mask, expected[:, 2].sum("t").transpose(*ds.mask.dims), atol=2e-5
    )
    xr.testing.assert_allclose(
        got.lon, expected[:, 3].sum(set(expected.dims) - {"x", "lev"}), atol=2e-4
    )


class Differences(nn.Module):
    def forward(self, last, first):  # (batch, x, y, channel) and (batch, y, x)
        across = last[:, 2:, 1:-1] - last[:, :-2, 1:-1]
        return across, first.roll(1, 1)


def test_channels_last_several_tensors_and_curvilinear_coordinates(client):
    ds = xr.Dataset(
        {"u": field(t=2, y=6, x=7), "v": field(seed=1, t=2, y=6, x=7)}, {"lat": field(y=6, x=7)}
    )
    turned = {"permute_dims": (0, 3, 2, 1)}
    param = fd.Parameterization(
        Differences(),
        [Stack("u", "v", **turned), "lat"],
        [Stack("du", "dv", **turned), "south"],
        halo={"y": 1, "x": 1},
    )
    out = param(ds.chunk(x=3, y=2), boundary="periodic")
    assert out.dv.chunksizes["x"] == (3, 3, 1)
    xr.testing.assert_allclose(out.dv, ds.v.roll(x=-1) - ds.v.roll(x=1))
    np.testing.assert_array_equal(out.south[1], ds.lat.roll(y=1))


SMOOTH = fd.Model(nn.AvgPool2d(5, 1))
U = field(t=3, y=12, x=16)


def smooth(data, model=SMOOTH, halo=None, options=None, **spec):
    param = fd.Parameterization(model, Concat("u"), "v", halo=halo or {"y": 2, "x": 2}, **spec)
    return param(data, **{"boundary": "edge", **(options or {})}).v


class RefusesLand(nn.Module):
    def forward(self, x):
        assert x[:, :, 2:-2, 2:-2].flatten(1).any(1).all()
        return x


def test_tiles_that_are_all_land_are_not_computed():
    u = U.where(xr.DataArray(np.arange(16) >= 8, dims="x"))
    for data, size in ((u.chunk(x=4), "auto"), (u, 4)):
        out = smooth(data, RefusesLand(), missing="fill", options={"tile_size": size})
        xr.testing.assert_equal(out, u)


def test_whole_horizontal_chunks_make_one_task_each():
    out = smooth(xr.DataArray(da.ones((3, 12, 16), chunks=(1, -1, -1)), dims=U.dims))
    assert len(dask.optimize(out.data)[0].dask) == 3 + 1


def test_a_slice_reads_only_its_neighbours():
    def source(block_id=None):
        assert abs(block_id[1] - 50) <= 1
        return np.full((4, 4), block_id[1], "float32")

    u = da.map_blocks(source, chunks=((4,), (4,) * 100), meta=np.empty((0, 0), "float32"))
    out = smooth(xr.DataArray(u, dims=("y", "x"))).isel(x=slice(200, 204))
    np.testing.assert_allclose(out[0], [49.6, 49.8, 50.2, 50.4], rtol=1e-6)


def test_raise_gives_the_place_in_the_whole_field():
    u = U.copy()
    u[1, 7, 9] = np.nan
    with pytest.raises(ValueError, match="'u' is NaN at index t=1, y=7, x=9"):
        smooth(u.chunk(t=1, y=4, x=4), missing="raise").compute()


def test_a_whole_field_model_of_fixed_size():
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, 192), nn.Unflatten(1, (12, 16)))
    out = smooth(U.chunk(x=5), net, {"y": None, "x": None}, {"boundary": None})
    np.testing.assert_allclose(out, plain(net, U), atol=1e-5)


MISTAKES = {
    "what lies past its ends.*'y'": {"options": {"boundary": {"x": 0}}},
    "'x' is 'wrap'": {"options": {"boundary": {"y": 0, "x": "wrap"}}},
    "boundary has .'lon'": {"options": {"boundary": {"lon": 0}}},
    "shrinks cannot have the boundary 'none'": {"options": {"boundary": "none"}},
    "missing='skip'": {"missing": "skip"},
    "seems to have a halo of 2, not 1": {"halo": {"y": 2, "x": 1}},
    "seems to have a halo of 2, not 3": {"halo": {"y": 3, "x": 2}},
    "halo is along .'lon'": {"halo": {"lon": 2}},
    "whole number, 0 or more": {"halo": {"x": -1}},
    "not a multiple of align=8": {"align": 8, "options": {"boundary": "none"}},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message, no_compute):
    with pytest.raises(ValueError, match=message):
        smooth(U.chunk(), **MISTAKES[message])
