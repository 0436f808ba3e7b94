"""Labels on a halo dim, variables that are not spatial, maps, and other output grids."""

from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from geometry import FV3, cube, ocean, stencil
from hypothesis import given, strategies as st
from support import FEWER, Lambda, chunkings, field, jit_load, plain
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Var

HALO = {"y": 1, "x": 1}
LABELS = {"y": np.linspace(-55, 55, 12), "x": np.arange(16) * 22.5}
U = (280 + 5 * field("f8", time=2, y=12, x=16)).assign_coords(LABELS).rename("u")


def test_a_model_trained_north_to_south_gets_the_data_that_way_round():
    param = fd.Parameterization(
        stencil(1, 1, 1, 1)[1], Concat("u"), "v", halo=HALO, state={"v": "u"}
    )
    flip, flipped = {"y": slice(None, None, -1)}, param.replace(coords={"y": LABELS["y"][::-1]})
    ours, theirs = ({"boundary": {"x": "periodic", "y": x}} for x in ((0, "edge"), ("edge", 0)))
    expected = param(U.isel(flip), **theirs)
    xr.testing.assert_allclose(flipped(U.chunk(y=5), **ours), expected.isel(flip))
    xr.testing.assert_allclose(flipped(U.isel(flip), **theirs), expected)
    gradient = param.vjp(U.isel(flip), expected, **theirs).isel(flip)
    xr.testing.assert_allclose(flipped.vjp(U.chunk(y=5), expected.isel(flip), **ours), gradient)
    stepped = param.rollout(U.isel(flip), "time", **theirs).isel(flip)
    xr.testing.assert_allclose(flipped.rollout(U, "time", **ours), stepped)
    assert flipped.check(U, **ours).ok
    with pytest.raises(ValueError, match="expects"):
        flipped(U.assign_coords(y=U.y + 1), **ours)


class Seasonal(nn.Module):
    def forward(self, x, day):
        return x[:, 1:-1, 1:-1] * day[:, :1, None] + x[:, 2:, 2:] * day[:, 1:, None]


def test_an_input_with_no_halo_axes(tmp_path):
    data = U.to_dataset().assign(day=("time", [10.0, np.nan]), year=2.0)
    inputs = ["u", Concat(Var("day", spatial=False, std=2), Var("year", spatial=False))]
    param = fd.Parameterization(Seasonal(), inputs, "v", halo=HALO, missing="fill")
    expected = U * data.day / 2 + 2 * U.shift(y=-1, x=-1, fill_value=7)
    xr.testing.assert_allclose(param(data.chunk(y=5, x=6), boundary=7, tile_size=3).v, expected)
    gradient = param.vjp(data.chunk(y=5, x=6), xr.Dataset({"v": 1.0}), boundary=7, tile_size=3)
    np.testing.assert_allclose(gradient.day, [U[0].sum() / 2, 0])
    param.save(tmp_path / "m.pt")
    fd.load(tmp_path / "m.pt").to_torchscript(tmp_path / "f.pt")
    found = jit_load(tmp_path / "f.pt")(
        *map(torch.tensor, (U.values, data.day.values, np.full(2, 2.0)))
    )
    np.testing.assert_allclose(found, expected[:, 1:-1, 1:-1])
    assert param.check(data, boundary=7).ok
    with pytest.raises(ValueError, match="spatial=False, but lies along"):
        param(data.assign(day=U), boundary=7)


def test_beside_fields_it_is_broadcast_and_takes_no_boundary():
    data, day = U.to_dataset().assign(day=("time", [10.0, 20])), Var("day", spatial=False)
    inputs = Concat(day, fd.Derived("product", torch.mul, of=["u", day]))
    param = fd.Parameterization(
        Lambda(lambda x: x[..., 2:, 2:]), inputs, Concat("a", "b"), halo=HALO
    )
    out = param(data, boundary=3)
    xr.testing.assert_equal(out.a, data.day.broadcast_like(U))
    xr.testing.assert_allclose(out.b, U.shift(y=-1, x=-1, fill_value=3) * data.day)


def test_a_global_mean_as_an_output(tmp_path):
    mean, outputs = Lambda(lambda x: (x.mean((1, 2)), -x)), [Var("mean", spatial=False), "v"]
    param = fd.Parameterization(mean, "u", outputs, halo={"y": None, "x": None}, missing="fill")
    u = U.where((U.time == 0) & (U.x > 0))
    xr.testing.assert_allclose(param(u.chunk(time=1))["mean"], u.sum(["y", "x"], min_count=1) / 192)
    np.testing.assert_allclose(param.vjp(U.chunk(), xr.Dataset({"mean": 192.0})).u, 1)
    param.to_torchscript(tmp_path / "f.pt")
    np.testing.assert_allclose(
        jit_load(tmp_path / "f.pt")(torch.tensor(u.values))[0], param(u)["mean"]
    )
    with pytest.raises(ValueError, match="must see the whole field"):
        param.replace(halo=HALO)


@pytest.mark.parametrize("form", ["labelled", "reversed", "plain", "zonal"])
def test_maps_scale_as_xarray_does(form, tmp_path):
    mean, std = U.mean("time"), U.std("time").mean("x") if form == "zonal" else U.std("time")
    change = {"reversed": lambda x: x[::-1].T, "plain": np.asarray}.get(form, lambda x: x)
    bare = fd.Parameterization(stencil(1, 1, 1, 1)[1], Concat("u"), "v", halo=HALO)
    scaling = {"mean": change(mean), "std": change(std)}
    bare.replace(inputs=Concat(Var("u", **scaling)), outputs=Var("v", **scaling)).save(
        tmp_path / "m.pt"
    )
    param, options = fd.load(tmp_path / "m.pt"), {"boundary": {"x": "periodic", "y": "reflect"}}
    out = param(U.chunk(y=5, x=7), tile_size=4, **options).v
    xr.testing.assert_allclose(out, bare((U - mean) / std, **options).v * std + mean)
    expected = bare.vjp(U, xr.Dataset({"v": std}), **options) / std
    xr.testing.assert_allclose(param.vjp(U.chunk(y=5), xr.Dataset({"v": 1.0}), **options), expected)
    assert param.check(U, **options).ok
    with pytest.raises(ValueError, match="a map of it lies over"):
        param(U.isel(y=slice(5)), **options)
    with pytest.raises(ValueError, match="scaled by maps"):
        param.to_torchscript(tmp_path / "f.pt")


def test_a_map_with_levels_land_and_a_constant_cell():
    u = field("f8", time=3, lev=4, y=3, x=5).assign_coords(lev=[1, 2, 3, 4])
    mean, std = (x.sel(lev=[3, 2]) for x in (u.mean("time"), u.std("time")))
    mean[0, 0, 0], std[1, 1, 1] = np.nan, 0
    var = Var("u", "lev", levels=slice(1, 3), mean=mean, std=std)
    more = {"halo": {"y": 0, "x": 0}, "coords": {"lev": [4, 3, 2, 1]}, "missing": "fill"}
    out = fd.Parameterization(nn.Identity(), var, Var("v", "lev", levels=slice(1, 3)), **more)(
        u.chunk(x=2)
    )
    xr.testing.assert_allclose(
        out.v.sel(lev=[3, 2]), ((u.sel(lev=[3, 2]) - mean) / std).where(std != 0, 0)
    )


@pytest.mark.parametrize("grid", ["fold", "faces"])
def test_a_vectors_climatology_crosses_a_join_as_the_vector_does(grid):
    data, points = ocean().drop_vars(["sst", "geolat", "geolon"]), "UV"
    options = {
        "rename": {"x": ("xh", "xq"), "y": ("yh", "yq")},
        "boundary": {"yh": ("edge", "fold-F")},
    }
    if grid == "faces":
        wind = cube(FV3, 4)[:, 1:]
        data = xr.DataArray(
            [wind, wind**2], dims=("time", "tile", "name", "y", "x"), coords={"name": ["u", "v"]}
        )
        data, points, options = data.to_dataset("name"), "TT", {"boundary": fd.Faces("tile", "fv3")}
    mean, std, variables = (
        data.mean("time"),
        1 + data.std("time"),
        [Var(x, at=at) for x, at in zip("uv", points, strict=True)],
    )
    bare = fd.Parameterization(
        stencil(2, 1, 1, 1)[1], Concat(*variables), "out", halo=HALO, vectors=[("u", "v")]
    )
    out = bare.replace(inputs=Concat(*variables, mean=mean, std=std))(data.chunk(2), **options)
    xr.testing.assert_allclose(out, bare((data - mean) / std, **options))


class Finer(nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 9, 3, padding=padding), nn.Tanh(), nn.PixelShuffle(3)
        )

    def forward(self, x):
        return self.layers(x)


torch.manual_seed(0)
SCALED = [
    (net.double(), fd.Model(net.double()), scale, width, crop)
    for net, scale, width, crop in [
        (Finer(0), 3, 1, 0),
        (Finer(1), 3, 1, 3),
        (nn.Conv2d(1, 1, 4, stride=2), 0.5, 1, 0),
        (nn.Conv2d(1, 1, 6, stride=4), 0.25, 1, 0),
        (nn.Conv2d(1, 1, 4, stride=2, padding=1), 0.5, 2, 1),
    ]
]


@FEWER
@given(st.sampled_from(SCALED), chunkings({"y": 12, "x": 16}), st.sampled_from(["auto", 3]))
def test_a_finer_or_coarser_grid_for_any_chunking(case, chunks, tile_size):
    net, model, scale, width, crop = case
    param = fd.Parameterization(
        model, Concat(Var("u", mean=280)), "v", halo=dict.fromkeys("yx", width), scale=scale
    )
    options = {"boundary": "periodic", "tile_size": tile_size}
    x = torch.tensor(U.values[:, None], requires_grad=True)
    y = net(nn.functional.pad(x - 280, [width] * 4, "circular"))[:, 0]
    y = y[:, crop:-crop, crop:-crop] if crop else y
    out = param(U.chunk(chunks), **options).compute(scheduler="sync")
    np.testing.assert_allclose(out.v, y.detach(), atol=1e-10)
    (y * y.detach()).sum().backward()
    gradient = param.vjp(U.chunk(chunks), out, **options).compute(scheduler="sync")
    np.testing.assert_allclose(gradient.u, x.grad[:, 0], atol=1e-10)


def test_labels_and_masks_follow_the_scale(tmp_path):
    u = U.where((U.x > 50) | (U.y > -40)).assign_coords(area=U[0].variable)
    finer, coarser = (
        fd.Parameterization(model, Concat("u"), "v", halo=HALO, scale=scale, missing="fill")
        for _, model, scale, *_ in (SCALED[0], SCALED[2])
    )
    fine, coarse = (param(u.chunk(x=5), boundary="edge").v for param in (finer, coarser))
    np.testing.assert_allclose(fine.x, np.arange(-1, 47) * 7.5, atol=1e-12)
    np.testing.assert_allclose(coarse.y, U.y.coarsen(y=2).mean())
    np.testing.assert_array_equal(fine.isnull(), u.isnull().values.repeat(3, 1).repeat(3, 2))
    np.testing.assert_array_equal(coarse.isnull(), u.isnull().coarsen(y=2, x=2).all())
    assert set(finer(u.assign_coords(y=U.y**3), boundary="edge").coords) == {"x"}
    for param in (finer, coarser):
        assert param.check(u, boundary="edge").ok
        param.save(tmp_path / "m.pt")
        fd.load(tmp_path / "m.pt").to_torchscript(tmp_path / "f.pt")
        np.testing.assert_allclose(
            plain(jit_load(tmp_path / "f.pt"), u), param(u, boundary="valid").v
        )
    with pytest.raises(ValueError, match="seems to need scale=3"):
        finer.replace(scale=1)(u, boundary="edge")
    with pytest.raises(ValueError, match="does not divide"):
        coarser(u[:, 1:], boundary="edge")


def test_fine_noise_follows_the_seed():
    model = Lambda(lambda x: torch.randn_like(x.repeat_interleave(2, 1).repeat_interleave(2, 2)))
    param = fd.Parameterization(model, "u", "v", halo=HALO, scale=2)
    whole = param(U, boundary="periodic", seed=0).v
    xr.testing.assert_equal(param(U.chunk(x=5, y=7), boundary="periodic", seed=0).v, whole)
    assert len(np.unique(whole)) > 0.99 * whole.size


def test_align_by_dim():
    pool = nn.Sequential(nn.AvgPool2d((2, 4)), nn.Upsample(scale_factor=(2.0, 4.0)))
    param = fd.Parameterization(
        pool, Concat("u"), "v", halo={"y": 2, "x": 4}, align={"y": 2, "x": 4}
    )
    out = param(U.rename(x="lon").chunk(y=5, lon=3), rename={"x": "lon"}, boundary="edge").v
    np.testing.assert_allclose(out, plain(pool, U.values[:, None])[:, 0])


def test_a_map_of_a_function_of_a_vector_is_refused_at_a_fold():
    mean = U.mean("time")
    for var in (
        Var("u", transform=torch.abs, mean=mean),
        fd.Derived("d", torch.neg, "u", mean=mean),
    ):
        param = fd.Parameterization(nn.Identity(), var, "v", halo=HALO, vectors=[("u", None)])
        with pytest.raises(ValueError, match="function of a vector"):
            param(U, boundary={"y": (0, "fold-F")})


def test_a_labelled_map_follows_coords_where_the_data_has_no_labels():
    mean, flipped = U.mean("time"), U[:, ::-1]
    param = fd.Parameterization(
        nn.Identity(), Var("u", mean=mean), "v", halo=HALO, coords={"y": flipped.y}
    )
    np.testing.assert_allclose(param(flipped.drop_vars("y"), boundary=0).v, flipped - mean[::-1])


def test_a_latitude_is_no_land_mask():
    param = fd.Parameterization(
        Lambda(lambda x: x[:, 0]), Concat(Var("u", at="U"), "y"), "v", halo=HALO, missing="fill"
    )
    xr.testing.assert_equal(param(U.where(U > 280), boundary=0).v.isnull(), U <= 280)


def test_fv3_numbers_a_cells_west_face_as_the_cell():
    data = xr.Dataset(
        {"u": ("grid_x", np.arange(7.0) ** 2)}, {"grid_x": range(1, 8), "grid_xt": range(1, 7)}
    )
    param = fd.Parameterization(
        Lambda(lambda u: u[:, 1:-1] - u[:, :-2]), Var("u", at="U"), "div", halo={"x": 1}
    )
    part = data.sel(grid_x=slice(2, 5), grid_xt=slice(2, 5))
    out = param(part, rename={"x": ("grid_xt", "grid_x")}, boundary=np.nan)
    np.testing.assert_array_equal(out.div, [3, 5, 7, np.nan])


def test_coarse_chunks_stay_regular():
    param = fd.Parameterization(SCALED[2][1], Concat("u"), "v", halo=HALO, scale=0.5)
    assert param(U.chunk(x=5), boundary=0).chunksizes["x"] == (3, 3, 2)


def test_a_version_2_file_with_a_grid_still_opens():
    param = fd.load(Path(__file__).parents[1] / "data/version_2_grid.pt")
    assert (param.vectors, param.scale, param.align) == ([("u", None)], {"x": 2}, {"y": 1})
    data = xr.Dataset(
        {"u": (("y", "x"), [[10, np.nan, 30], [40, 50, 60]]), "day": 0.5}, {"y": [0, 1]}
    )
    out = param(data, boundary="edge")
    np.testing.assert_allclose(out.v, 0.5 * (data.u.values - [[3, 4, 5], [0, 1, 2]]).repeat(2, 1))
