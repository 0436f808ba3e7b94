"""What labels say of a grid, which every call holds against the spec and the boundary."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from geometry import FV3, ocean, stencil
from hypothesis import given, strategies as st
from support import FEWER, Lambda, chunkings, field

import ftorch_dask as fd
from ftorch_dask import Concat, Var

EAST = fd.Parameterization(Lambda(lambda x: x[..., 2:]), "a", "east", halo={"lon": 1})
SMOOTH = fd.Parameterization(
    stencil(1, 1, 1, 1)[1], Concat("sst"), "out", halo={"y": 1, "x": 1}, vectors=[]
)
DIVERGENCE = fd.Parameterization(
    Lambda(lambda u: u[:, 1:-1] - u[:, :-2]), Var("u", at="U"), "div", halo={"x": 1}
)
DAYS = pd.date_range("2000", periods=9)


def along(labels):
    return xr.DataArray(np.arange(1.0 * len(labels)), {"lon": labels})


@pytest.mark.parametrize(
    ("labels", "boundary", "words"),
    [
        (np.arange(-180, 181, 10.0), "periodic", r"first 1 cells.*slice\(0, -1\)"),
        (np.arange(361), "periodic", "first 1 cells"),
        (np.arange(-10, 361, 10) % 360, "periodic", r"first 2 cells.*slice\(1, -1\)"),
        (np.linspace(0, 2 * np.pi, 20), "periodic", "first 1 cells"),
        ([0, 10, 20, 30, 330, 340, 350], "edge", "after index 3"),
        ([0, 10, 20, 30, 330, 340, 350], "periodic", None),
        ([-180, -170, -160, 150, 160, 170], 0, "after index 2"),
        ([0, 1, 2, 4, 5, 6], "edge", "after index 2"),
        ([0, 1, 2, 3, 5], "edge", "after index 3"),
        ([0, 1, 2, 2, 3, 4], "edge", "after index 2"),
        ([3, 4, 5, 0, 1, 2], "edge", "after index 2"),
        ([3, 4, 5, 0, 1, 2], "periodic", None),
        (DAYS.delete(4), "edge", "after index 3"),
        (xr.date_range("2000", periods=14, freq="MS", calendar="noleap"), "edge", None),
        ([340, 350, 0, 10, 20], "edge", None),
        ([50, 40, 30, 25, 20, 15, 10, 0, -10], "edge", None),
        (np.arange(0, 60, 5.0), "periodic", None),
        (list("badc"), "periodic", None),
    ],
)
def test_cells_that_follow_each_other_must_be_neighbours(labels, boundary, words, no_compute):
    data = along(labels).chunk()
    if words:
        with pytest.raises(ValueError, match=words):
            EAST(data, boundary=boundary)
    out = EAST(data.drop_vars("lon") if words else data, boundary=boundary)
    assert out.east.compute(scheduler="sync")[:-1].values.tolist() == list(range(1, len(labels)))


def test_longitudes_count_where_they_are_not_the_index():
    data = field(y=3, x=37).assign_coords(lon=("x", np.linspace(0, 360, 37)))
    with pytest.raises(ValueError, match="'lon' ends with its first 1 cells along 'x'"):
        SMOOTH(data, boundary={"y": 0, "x": "periodic"})


@pytest.mark.parametrize(("pivot", "other"), [("fold-T", "fold-F"), ("fold-F", "fold-T")])
def test_a_call_holds_positions_against_the_boundary(pivot, other, no_compute):
    data = ocean(pivot, 30, 48, "NEMO")
    data["sst"], right = data.sst.chunk(), {"x": "periodic", "y": ("edge", pivot)}
    for changed, boundary, words in [
        (data, right | {"y": ("edge", other)}, f"boundary is {pivot!r}"),
        (data, right | {"y": "edge"}, f"boundary is {pivot!r}"),
        (data.isel(y=slice(15)), right, "shows no fold"),
        (data.isel(x=np.arange(-1, 49) % 48), right, r"x=slice\(1, -1\)"),
        (data.isel(y=slice(15), x=np.arange(49) % 48), right | {"y": 0}, "first 1 cells"),
        (data.isel(y=slice(15), x=np.r_[:10, 38:48]), "edge", "after index 9 of 'x'"),
        (data.isel(y=np.r_[:5, 6:15]), "edge", "after index 4 of 'y'"),
    ]:
        with pytest.raises(ValueError, match=words):
            SMOOTH(changed, boundary=boundary)
        assert SMOOTH(changed.chunk(), boundary=boundary).out.chunks  # which computes no position
    assert SMOOTH(data, boundary=right).out.chunks
    assert SMOOTH(
        data.assign_coords(geolat=data.geolat * 0, geolon=data.geolon * 0), boundary=right
    )


def test_a_call_holds_positions_against_the_faces():
    b, a = np.meshgrid(*[(2 * np.arange(8) + 1) / 8 - 1] * 2, indexing="ij")
    x, y, z = np.einsum("fkc,kji->cfji", FV3, [np.ones_like(a), a, b])
    angles = {"lat": np.arctan2(z, np.hypot(x, y)), "lon": np.arctan2(y, x)}
    data = field("f8", tile=6, y=8, x=8)
    data = data.assign_coords({k: (data.dims, np.degrees(v)) for k, v in angles.items()})
    assert SMOOTH(data, boundary=fd.Faces("tile", "fv3")).out.notnull().all()
    with pytest.raises(ValueError, match="'lat' jumps across the edges"):
        SMOOTH(data.isel(tile=[1, 0, 2, 3, 4, 5]), boundary=fd.Faces("tile", "fv3"))


def test_real_grids_pass(published_data):
    orca = xr.load_dataset(published_data / "orca2/ctorca.nc", decode_times=False)
    orca, ends = orca.rename(sosstsst="sst"), {"x": "periodic", "y": (np.nan, "fold-T")}
    with pytest.raises(ValueError, match="ghost cells"):
        SMOOTH(orca, boundary=ends)
    assert SMOOTH(orca.isel(y=slice(-1), x=slice(1, -1)), boundary=ends).out.notnull().any()
    pop = xr.load_dataset(published_data / "pop/pop.nc").rename(urot="sst", nlat="y", nlon="x")
    assert SMOOTH(pop, boundary=ends | {"y": "edge"}).out.notnull().any()


def test_wrfs_positions_say_where_its_faces_lie(published_data):
    data = xr.load_dataset(published_data / "wrf/ci_test_file.nc").isel(bottom_top=0)
    names = {"rename": {"u": "U", "x": ("west_east", "west_east_stag")}, "boundary": "edge"}
    expected = DIVERGENCE(data, **names).div.isel(west_east=slice(3, 7))
    for first in (2, 3):
        part = data.isel(west_east=slice(2, 8), west_east_stag=slice(first, first + 6))
        xr.testing.assert_equal(DIVERGENCE(part, **names).div[..., 1:-1], expected)
        assert DIVERGENCE.check(part, **names).ok
    with pytest.raises(ValueError, match="cells away"):
        DIVERGENCE(data.isel(west_east=slice(2, 8), west_east_stag=slice(7)), **names)


@pytest.mark.parametrize(
    ("face", "indices", "first"),
    [
        ("west_east_stag", False, None),
        ("xq", False, None),
        ("grid_x", False, None),
        ("edge", True, None),
        ("XG", False, -1),
        ("i_g", False, -1),
        ("west_east_stag", True, -1),
        ("xq", True, 0),
        ("x_grid_U", False, 0),
    ],
)
def test_the_side_of_as_many_faces_is_told_or_refused(face, indices, first):
    data = xr.Dataset({"u": (face, np.arange(5.0) ** 2), "s": ("x", np.ones(5))})
    data = data.assign_coords({dim: range(5) for dim in data.dims if indices})
    options = {"rename": {"x": ("x", face)}, "boundary": np.nan}
    if first is None:
        with pytest.raises(ValueError, match="on which side"):
            DIVERGENCE(data, **options)
        data, first = data.assign_coords({face: (face, range(5), {"c_grid_axis_shift": -0.5})}), -1
    expected = np.roll([np.nan, 1, 3, 5, 7], first)
    np.testing.assert_array_equal(DIVERGENCE(data, **options).div, expected)


@pytest.mark.parametrize("at", ["T", "U"])
def test_a_mistyped_face_dim(at):
    param = SMOOTH.replace(inputs=Concat(Var("u" if at == "U" else "sst", at=at)))
    with pytest.raises(ValueError, match="Did you mean 'xq'"):
        param.replace(outputs=Var("su", at="U"))(ocean(), rename={"x": ("xh", "xu"), "y": "yh"})


ROMS = xr.Dataset(
    {
        "u": field("f8", eta_u=5, xi_u=6),
        "v": field("f8", seed=1, eta_v=4, xi_v=7),
        "f": field("f8", seed=2, eta_psi=4, xi_psi=6),
        "t": field("f8", seed=3, eta_rho=5, xi_rho=7),
    }
)


@FEWER
@given(st.none() | chunkings(ROMS.sizes), st.sampled_from(["auto", 1, 2]))
def test_roms_has_one_face_fewer_than_cells(chunks, tile_size):
    net, model = stencil(4, 4, 1, 2)
    inputs, outputs = (Concat(*(Var(s + x, at=x.upper()) for x in ROMS)) for s in ("", "s"))
    param = fd.Parameterization(model, inputs, outputs, halo={"y": 1, "x": 2})
    options = {"rename": {"x": ("xi_rho", "xi_u"), "y": ("eta_rho", "eta_v")}, "boundary": "edge"}
    data = ROMS.chunk(chunks) if chunks else ROMS
    out = param(data, tile_size=tile_size, **options).compute(scheduler="sync")
    padded = [np.pad(x, [(1, 6 - len(x)), (2, 9 - len(x.T))], "edge") for x in ROMS.values()]
    for y, name in zip(net(torch.tensor(np.array(padded))), ROMS, strict=True):
        rows, columns = ROMS[name].shape
        np.testing.assert_allclose(out[f"s{name}"], y[:rows, :columns], atol=1e-12)
    assert out.su.dims == ("eta_rho", "xi_u")
    gradient = param.vjp(data, out, "u", **options).compute(scheduler="sync")
    change = param(ROMS.assign(u=2 * ROMS.u), **options) - out
    expected = (change * out).sum().to_dataarray().sum()
    assert (gradient.u * ROMS.u.values).sum() == pytest.approx(float(expected))


def test_roms_is_periodic_once_its_ghost_cells_are_gone():
    data = xr.Dataset({"u": ("xi_u", [9.0, 1, 4, 9]), "s": ("xi_rho", np.ones(5))})
    options = {"rename": {"x": ("xi_rho", "xi_u")}, "boundary": "periodic"}
    with pytest.raises(ValueError, match=r"isel\(xi_rho=slice\(1, -1\)\)"):
        DIVERGENCE(data, **options)
    assert DIVERGENCE(data.isel(xi_rho=slice(1, -1)), **options).div.values.tolist() == [-8, 3, 5]


@pytest.mark.parametrize(("scale", "boundary"), [(2, "edge"), (1, "valid"), (1, "edge")])
def test_attributes_of_another_grid_are_dropped(scale, boundary):
    crs = {"grid_mapping_name": "mercator", "GeoTransform": "0 10 0 80 0 -10"}
    u = field(y=8, x=8).assign_attrs(grid_mapping="crs", res=(10, 10))
    attrs = {"DX": 10, "geospatial_lat_min": 0, "title": "a run"}
    data = xr.Dataset({"u": u}, {"crs": ((), 0, crs), "dx": 10.0}, attrs)
    net = torch.nn.Upsample(scale_factor=float(scale))
    param = fd.Parameterization(net, Concat("u"), "v", halo={"y": 1, "x": 1}, scale=scale)
    out, same = param(data, boundary=boundary), (scale, boundary) == (1, "edge")
    assert ("GeoTransform" in out.crs.attrs) == ("geospatial_lat_min" in out.attrs) == same
    assert ("DX" in out.attrs) == ("dx" in out.coords) == (scale == 1)
    assert (out.title, out.crs.grid_mapping_name, out.v.grid_mapping) == (
        "a run",
        "mercator",
        "crs",
    )
    assert data.crs.attrs == crs


@pytest.mark.parametrize(("dim", "count"), [("k", 4), ("k", 2), ("depthw", 3)])
def test_half_levels_that_would_run_against_their_levels_are_refused(dim, count):
    data = xr.Dataset({"T": field(n=2, lev=3), "w": field(n=2, **{dim: count})}, {"lev": [1, 2, 3]})
    turned = {"lev": [3, 2, 1]}
    both, given = turned | {dim: range(count)[::-1]}, Concat(Var("T", "lev"), Var("w", dim))
    last = Lambda(lambda x: x[:, -1])
    flux = fd.Parameterization(torch.nn.Linear(3, count), Var("T", "lev"), Var("w", dim))
    for call in (
        flux.replace(coords=turned),
        flux.replace(coords=turned).fit_scaling,
        lambda x: flux.replace(coords=both).batches(x, 2),
        fd.Parameterization(last, given, "y", coords=both),
    ):
        with pytest.raises(ValueError, match="half levels"):
            call(data)
    assert flux.replace(coords=both)(data)[dim].values.tolist() == list(both[dim])
    out = fd.Parameterization(last, given, "y", coords=both)(data.assign({dim: range(count)}))
    np.testing.assert_array_equal(out.y, data.w[:, 0])


@pytest.mark.parametrize(
    ("metres", "boundary"),
    [
        (np.arange(37) * 10.0, "periodic"),
        (np.roll(np.arange(32) * 10.0, 5), "periodic"),
        (np.cumsum([100, 100, 100, 100, 100, 150, 220, 330, 330]), "edge"),
    ],
)
def test_lengths_are_not_taken_for_angles(metres, boundary):
    a = xr.DataArray(np.arange(1.0 * len(metres)), {"x": ("x", metres, {"units": "m"})}, "x")
    east = EAST(a, rename={"lon": "x"}, boundary=boundary).east
    np.testing.assert_array_equal(east[:-1], a[1:])
