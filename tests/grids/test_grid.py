"""Folds, poles, faces and staggering, against fields that are known in closed form."""

import dask
import dask.array as da
import geometry
import numpy as np
import pytest
import torch
import xarray as xr
from geometry import FV3, OFFSETS, cube, ocean, stencil, values
from hypothesis import given, strategies as st
from support import FEWER, Lambda, chunkings, field, jit_load
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Var

PAIRS = {"x": ("xh", "xq"), "y": ("yh", "yq")}
MOM6 = {"rename": PAIRS, "boundary": {"xh": "periodic", "yh": (0.0, "fold-F")}}
POINTS = {"u": "U", "v": "V", "sst": "T", "f": "F"}
STARTS = {"east": (0, 0), "symmetric": (-1, 0), "west": (-1, -1)}  # less the first and last


def staggered(height=1, width=1, **more):
    inputs = Concat(*(Var(name, at=at) for name, at in POINTS.items()))
    outputs = Concat(*(Var(f"s{name}", at=at) for name, at in POINTS.items()))
    model, halo = stencil(4, 4, height, width)[1], {"y": height, "x": width}
    return fd.Parameterization(model, inputs, outputs, halo=halo, vectors=[("u", "v")], **more)


@st.composite
def spheres(draw):
    """Give a model, chunked data, the call's options, and the results that geometry gives."""
    kind = draw(st.sampled_from(["fold-F", "fold-T", "pole"]))
    rows, columns = draw(st.integers(6, 9)), 2 * draw(st.integers(2, 5))
    height, width = draw(st.integers(1, 3)), draw(st.integers(0, 5))
    layout = {"x": draw(st.sampled_from(list(STARTS)))}
    layout["y"] = "symmetric" if kind == "pole" else draw(st.sampled_from(["east", "symmetric"]))
    place = (
        geometry.globe(rows, columns, False)
        if kind == "pole"
        else geometry.tripolar(kind, rows, columns)
    )

    def stored(axis, n, offset):
        first, last = STARTS[layout[axis]] if offset else (0, 0)
        return np.arange(first, n + last)

    j, i = np.arange(-height - 1, rows + height), np.arange(-width - 1, columns + width)
    data, padded, cells = xr.Dataset(), [], {}
    for name, at in POINTS.items():
        (sy, sx), dims = OFFSETS[at], (PAIRS["y"][at in "VF"], PAIRS["x"][at in "UF"])
        cells[name] = dims, stored("y", rows, sy), stored("x", columns, sx)
        data[name] = dims, values(place, name, at, *cells[name][1:])
        data.coords[dims[0]] = geometry.latitudes(rows, False, cells[name][1] + sy)
        data.coords[dims[1]] = (cells[name][2] + sx) * 360 / columns
        wall = (j < cells[name][1][0])[:, None] & (kind != "pole")
        padded.append(np.where(wall, 2.5, values(place, name, at, j, i)))
    whole = stencil(4, 4, height, width)[0](torch.tensor(np.array(padded))).numpy()
    expected = {
        f"s{name}": (dims, y[np.ix_(j + 1, i + 1)])
        for y, (name, (dims, j, i)) in zip(whole, cells.items(), strict=True)
    }
    for name in POINTS:
        data[name] = data[name].transpose(*draw(st.permutations(data[name].dims)))
        if draw(st.booleans()):
            data[name] = data[name].chunk(draw(chunkings(data[name].sizes)))
    boundary = {"xh": "periodic", "yh": "pole" if kind == "pole" else (2.5, kind)}
    options = {
        "rename": PAIRS,
        "boundary": boundary,
        "tile_size": draw(st.sampled_from(["auto", 3])),
    }
    return staggered(height, width), data, options, xr.Dataset(expected, data.coords)


@FEWER
@given(spheres())
def test_halos_across_folds_and_poles_hold_what_lies_there(case):
    param, data, options, expected = case
    out = param(data, **options).compute(scheduler="sync")
    xr.testing.assert_allclose(out, expected, atol=1e-8, check_dim_order=False)


def assert_transposed(param, data, options, wrt=None):
    """For a model that is linear, <a, J d> is <J^T a, d>."""
    zero = param(xr.zeros_like(data), **options).compute(scheduler="sync")
    rng = np.random.default_rng(0)
    seeds, change = (
        x.compute().map(lambda y: y.copy(data=rng.normal(size=y.shape))) for x in (zero, data)
    )
    change = change.assign({name: 0 * change[name] for name in change if wrt and name != wrt})
    gradient = param.vjp(data, seeds, wrt, **options).compute(scheduler="sync")
    assert set(gradient) == ({wrt} if wrt else set(data))
    forward = ((param(change, **options) - zero) * seeds).sum().to_dataarray().sum()
    backward = (gradient * change).sum().to_dataarray().sum()
    assert float(forward) == pytest.approx(float(backward), abs=1e-9)


@FEWER
@given(spheres())
def test_vjp_is_the_transpose_across_folds_and_poles(case):
    assert_transposed(*case[:3])


@pytest.mark.parametrize("on_poles", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_the_labels_say_whether_a_row_lies_on_the_pole(on_poles, order):
    place, j = geometry.globe(7, 8, on_poles), np.arange(-2, 9)[::order]
    padded = np.array([values(place, name, "T", j, range(-1, 9)) for name in ("u", "v", "sst")])
    labels = {"lat": geometry.latitudes(7, on_poles, j[2:-2]), "lon": np.arange(8) * 45.0}
    data = xr.DataArray(padded[:, 2:-2, 1:-1], {"name": ["u", "v", "sst"], **labels}).to_dataset(
        "name"
    )
    net, model = stencil(3, 1, 2, 1)
    param = fd.Parameterization(
        model, Concat(*data), "out", halo={"lat": 2, "lon": 1}, vectors=[("u", "v")]
    )
    out = param(data.chunk(lat=1, lon=3), boundary={"lat": "pole"}).out
    np.testing.assert_allclose(out, net(torch.tensor(padded))[0], atol=1e-8)


def test_a_fold_gives_the_ghost_cells_that_orca2_stores(published_data):
    stored = __import__("published").open_file("orca2/ctorca.nc")[["sosstsst", "nav_lat"]]
    north_east = Lambda(lambda x: x[..., 2:, 2:])
    param = fd.Parameterization(
        north_east, fd.Stack(*stored), fd.Stack("a", "b"), halo={"y": 1, "x": 1}, vectors=[]
    )
    inner = stored.isel(y=slice(-1), x=slice(1, -1)).chunk(y=50, x=70)
    out = param(inner, boundary={"x": "periodic", "y": (np.nan, "fold-T")})
    np.testing.assert_array_equal(out.a, stored.sosstsst[:, 1:, 2:])
    np.testing.assert_allclose(out.b[0, -1], stored.nav_lat[-1, 2:], atol=1e-4)


@st.composite
def cubes(draw):
    """FV3's tiles, or faces that lie any way round, of which one may be absent as in LLC."""
    frames, n = list(FV3), draw(st.integers(3, 5))
    widths = draw(st.integers(0, 3)), draw(st.integers(1, 3))
    faces = fd.Faces("tile", "fv3", outside=0.0)
    if draw(st.booleans()):
        for face, turns in enumerate(
            draw(st.lists(st.sampled_from([0, 2]), min_size=6, max_size=6))
        ):
            normal, ex, ey = frames[face]
            frames[face] = normal, ex * (1 - turns), ey * (1 - turns)
        table = geometry.connections(frames)
        # xgcm takes like ends of one axis for mirror images, which no cube has.
        mirrored = (
            x[1] == axis and x[2]
            for axes in table.values()
            for axis, ends in axes.items()
            for x in ends
        )
        frames = list(FV3) if any(mirrored) else frames
        frames = frames[: draw(st.sampled_from([5, 6]))]
        faces = fd.Faces("tile", {"tile": geometry.connections(frames)}, outside=0.0)
    padded = np.nan_to_num(cube(frames, n, 3))
    for face, axes in geometry.connections(frames).items():
        for axis, end in np.ndindex(2, 2):
            if axes["YX"[axis]][end] is None:
                padded[face].swapaxes(0, 1 + axis)[slice(-3, None) if end else slice(3)] = 0
    net, model = stencil(3, 2, *widths, corners=False)
    expected = net(
        torch.tensor(
            padded[..., 3 - widths[0] : 3 + n + widths[0], 3 - widths[1] : 3 + n + widths[1]]
        )
    )
    data = xr.Dataset(
        {name: (("tile", "y", "x"), cube(frames, n)[:, k]) for k, name in enumerate("Tuv")}
    )
    for name in data:
        data[name] = data[name].transpose(*draw(st.permutations(data[name].dims)))
        if draw(st.booleans()):
            data[name] = data[name].chunk(draw(chunkings(data[name].sizes)))
    halo, permute = dict(zip("yx", widths, strict=True)), None
    if draw(st.booleans()):
        halo, permute = dict(reversed(halo.items())), (0, 1, 3, 2)
    sides = Concat(*"Tuv", permute_dims=permute), Concat("a", "b", permute_dims=permute)
    param = fd.Parameterization(model, *sides, halo=halo, vectors=[("u", "v")])
    return (
        param,
        data,
        {"boundary": faces, "tile_size": draw(st.sampled_from(["auto", 2]))},
        expected,
    )


@FEWER
@given(cubes())
def test_halos_across_faces_hold_what_lies_there(case):
    param, data, options, expected = case
    out = param(data, **options).compute(scheduler="sync").to_dataarray()
    np.testing.assert_allclose(out.transpose("tile", "variable", "y", "x"), expected, atol=1e-9)


@FEWER
@given(cubes(), st.sampled_from([None, "u"]))
def test_vjp_is_the_transpose_across_faces(case, wrt):
    assert_transposed(*case[:3], wrt)


def north_east(data, faces):
    param = fd.Parameterization(
        Lambda(lambda x: x[:, 2:, 2:]), "T", "out", halo={"y": 1, "x": 1}, vectors=[]
    )
    return param(data, boundary=faces).out


def test_a_corner_is_the_diagonal_neighbour_or_on_a_cube_the_third_face():
    plane = field(y=4, x=4)
    quarters = xr.concat([plane[j : j + 2, i : i + 2] for j in (0, 2) for i in (0, 2)], "face")
    links = {f: {"X": [(f ^ 1, "X", False)] * 2, "Y": [(f ^ 2, "Y", False)] * 2} for f in range(4)}
    np.testing.assert_array_equal(north_east(quarters, fd.Faces("face", links))[0], plane[1:3, 1:3])
    tiles = field(tile=6, y=3, x=3)
    assert north_east(tiles, fd.Faces("tile", "fv3"))[0, -1, -1] == tiles[2, 0, 0]


def test_a_reversed_edge_of_one_axis_is_a_mirror_as_in_xgcm():
    data = xr.Dataset({"u": field(face=2, y=3, x=4), "v": field(seed=1, face=2, y=3, x=4)})
    faces = fd.Faces("face", {f: {"X": (None, (1 - f, "X", True))} for f in (0, 1)})
    east = Lambda(lambda x: x[..., 2:])
    param = fd.Parameterization(
        east, Concat("u", "v"), Concat("a", "b"), halo={"y": 0, "x": 1}, vectors=[("u", "v")]
    )
    out = param(data, boundary=faces).isel(face=0, x=-1)
    np.testing.assert_array_equal([out.a, out.b], [-data.u[1, :, -1], data.v[1, :, -1]])


def tasks(out):
    return len(dask.optimize(*(x.data for x in out.values()))[0].dask)


def test_tasks_for_each_chunk():
    data = ocean().drop_vars(["geolat", "geolon"])
    lazy = data.map(lambda x: x.copy(data=da.ones(x.shape, chunks=(1, -1, -1))))
    inputs = Concat(Var("u", at="U"), Var("v", at="V"), "sst")
    param = fd.Parameterization(
        stencil(3, 1, 1, 1)[1],
        inputs,
        Var("su", at="U"),
        halo={"y": 1, "x": 1},
        vectors=[("u", "v")],
    )
    assert tasks(param(lazy, **MOM6)) == 2 + 1  # and the model
    ones = ("time", "tile", "y", "x"), da.ones((8, 6, 12, 12), chunks=(1, 1, -1, -1))
    faces = xr.Dataset({name: (ones[0], ones[1] + k) for k, name in enumerate("Tuv")})
    param = param.replace(
        model=stencil(3, 2, 1, 1)[1], inputs=Concat(*"Tuv"), outputs=Concat("a", "b")
    )
    assert tasks(param(faces, boundary=fd.Faces("tile", "fv3"))) < 20 * 48


def eddies(outputs=None, **more):
    inputs = Concat(Var("u", at="U"), Var("v", at="V"), "sst")
    outputs = outputs or Concat(Var("su", at="U"), Var("sv", at="V"))
    more = {"halo": {"y": 1, "x": 1}, "vectors": [("u", "v")]} | more
    return fd.Parameterization(stencil(3, 2, 1, 1)[1], inputs, outputs, **more)


@pytest.mark.parametrize("tile_size", ["auto", 2])
def test_each_output_is_masked_at_its_own_point(tile_size):
    data = ocean()
    data.sst[:, 3:7, 4:9] = data.u[:, 3:7, 4:10] = data.v[:, 3:8, 4:9] = np.nan
    out = eddies(missing="fill")(data.chunk(xh=5, xq=5), **MOM6, tile_size=tile_size)
    assert out.su.chunksizes["xq"] == (5, 5, 5, 2)
    xr.testing.assert_equal(out.su.isnull(), data.u.isnull())
    xr.testing.assert_equal(out.sv.isnull(), data.v.isnull())
    others = Concat(Var("corner", at="F"), Var("named", mask="u"))
    out = eddies(others, missing="fill")(data, **MOM6, tile_size=tile_size).isnull()
    u, v = data.u[..., 1:].isnull().values, data.v[:, 1:].isnull().values
    np.testing.assert_array_equal(out.corner[:, 1:, 1:], u | v)
    np.testing.assert_array_equal(out.named, u)


def test_nemo_and_mitgcm_are_the_same_model_on_other_dims():
    param, ends = eddies(), ("reflect", "edge")
    nemo = ocean(layout="NEMO")
    expected = param(nemo, boundary="periodic")
    mitgcm = xr.Dataset(
        {
            "sst": nemo.sst.variable,
            "u": (("time", "y", "x_g"), nemo.u.roll(x=1).data),
            "v": (("time", "y_g", "x"), nemo.v.roll(y=1).data),
        }
    )
    for dim in "xy":
        mitgcm.coords[f"{dim}_g"] = f"{dim}_g", range(nemo.sizes[dim]), {"c_grid_axis_shift": -0.5}
    rename = {"x": ("x", "x_g"), "y": ("y", "y_g")}
    out = param(mitgcm, rename=rename, boundary="periodic")
    np.testing.assert_allclose(out.su, expected.su.roll(x=1))
    np.testing.assert_allclose(out.sv, expected.sv.roll(y=1))
    walled = param(mitgcm, rename=rename, boundary=ends)
    np.testing.assert_allclose(walled.su[:, 1:-2, 2:-1], out.su[:, 1:-2, 2:-1])


@pytest.mark.parametrize("low", ["reflect", 1.5, "valid", "none"])
@pytest.mark.parametrize("high", ["symmetric", -2.0, "valid", "none"])
def test_a_rule_for_each_end(low, high):
    torch.manual_seed(0)
    net, u = (
        nn.Conv1d(1, 1, 5, padding="same").double(),
        field("f8", x=11).assign_coords(x=range(11)),
    )
    x, own = u.values, slice(2 * (low == "valid"), 11 - 2 * (high == "valid"))
    before = {"reflect": x[[2, 1]], 1.5: [1.5] * 2}.get(low, [])
    padded = np.r_[before, x, {"symmetric": x[[-1, -2]], -2.0: [-2.0] * 2}.get(high, [])]
    param, options = (
        fd.Parameterization(net, Concat("u"), "v", halo={"x": 2}),
        {"boundary": (low, high)},
    )
    out = param(u.chunk(x=3), **options).v
    np.testing.assert_allclose(out, net(torch.tensor(padded)[None])[0].detach()[len(before) :][own])
    np.testing.assert_array_equal(out.x, u.x[own])
    assert_transposed(param, u.to_dataset(name="u").chunk(x=3), options)


@pytest.mark.parametrize("grid", ["fold", "faces"])
def test_noise_is_that_of_the_real_cell(grid):
    model = Lambda(lambda x, z: torch.stack([z[:, 1:-1, 1:-1], z[:, 2:, 1:-1]], 1))
    param = fd.Parameterization(
        model, ["T", fd.Noise("z")], Concat("here", "north"), halo={"y": 1, "x": 1}, vectors=[]
    )
    data, boundary = (
        field(tile=6, y=4, x=4),
        fd.Faces("tile", "fv3") if grid == "faces" else {"y": (0, "fold-F")},
    )
    out = param(data.chunk(x=3, y=2, tile=4), boundary=boundary, seed=1).compute()
    xr.testing.assert_equal(out, param(data, boundary=boundary, seed=1, tile_size=3))
    assert len(np.unique(out.here)) == data.size
    beyond = out.here[2, ::-1, 0] if grid == "faces" else out.here[0, -1, ::-1]
    np.testing.assert_array_equal(out.north[0, -1], beyond)


def test_a_rollout_on_a_symmetric_tripolar_grid():
    param, data = eddies(state={"su": "u", "sv": "v"}), ocean()
    out = param.rollout(data.chunk(time=1, xh=5), "time", **MOM6).compute()
    first = param(data.isel(time=0), **MOM6)
    second = param(data.isel(time=1).assign(u=first.su, v=first.sv), **MOM6)
    xr.testing.assert_allclose(out, xr.concat([first, second], "time").assign_coords(time=[0, 1]))
    zero = param.rollout(data[["sst"]], "time", initial={"u": 0, "v": 0}, **MOM6)
    assert zero.su.sizes == {"time": 2, "yh": 12, "xq": 16}


def test_a_rollout_on_a_cube():
    data = xr.Dataset(
        {name: (("tile", "y", "x"), cube(FV3, 4)[:, k]) for k, name in enumerate("Tuv")}
    )
    param = eddies().replace(
        inputs=Concat(*"Tuv"), outputs=Concat("a", "b"), state={"a": "u", "b": "v"}
    )
    options = {"boundary": fd.Faces("tile", "fv3")}
    out, first = (
        param.rollout(data.chunk(tile=1), "time", steps=2, **options),
        param(data, **options),
    )
    np.testing.assert_allclose(out.a[1], param(data.assign(u=first.a, v=first.b), **options).a)


def test_training_on_a_staggered_grid():
    data = ocean()
    data = data.assign(su=2 * data.u, sv=3 * data.v)
    param = eddies().fit_scaling(data, rename=PAIRS)
    assert param.inputs.variables[0].mean == pytest.approx(data.u.mean())
    assert param.outputs.variables[1].std == pytest.approx(data.sv.std())
    flags = param.out_of_range(data.assign(u=data.u + 1e3 * (data.xq == 0)), rename=PAIRS)
    xr.testing.assert_equal(flags.u.any(["time", "yh"]), data.xq == 0)
    ((x,), (y,)) = next(iter(param.batches(data, 2, **MOM6)))
    su = param.outputs.variables[0]
    np.testing.assert_allclose(y[:, 0].numpy() * su.std + su.mean, data.su[..., 1:], atol=1e-12)
    out = stencil(3, 2, 1, 1)[0](x)[:, 0].numpy() * su.std + su.mean
    np.testing.assert_allclose(out, param(data, **MOM6).su[..., 1:])


def test_the_model_file_and_fortran(tmp_path):
    data, param = (
        ocean(layout="NEMO"),
        eddies(Concat(Var("su", at="U"), Var("t", mask="v")), missing="fill", align={"x": 1}),
    )
    data.u[:, 3, 4] = data.v[:, 6, 7] = data.sst[:, 8, 9] = np.nan
    param.save(tmp_path / "m.pt")
    loaded = fd.load(tmp_path / "m.pt")
    assert (loaded.vectors, loaded.align, repr(loaded.outputs)) == (
        [("u", "v")],
        {"x": 1},
        repr(param.outputs),
    )
    loaded.to_torchscript(tmp_path / "f.pt")
    found = jit_load(tmp_path / "f.pt")(*(torch.tensor(x.values) for x in data.values()))
    for y, expected in zip(found, param(data, boundary="valid").values(), strict=True):
        np.testing.assert_allclose(y.detach(), expected)


def depths():
    data = ocean(layout="NEMO")
    return data.assign({x: data[x].rename(time=f"depth{x[-1]}") for x in data})


TILES = xr.Dataset({name: field("f8", tile=6, y=4, x=4) for name in ("u", "v", "sst")})
CENTRED = {"inputs": Concat("u", "v", "sst"), "outputs": Concat("a", "b")}
GLOBE = TILES.assign_coords(y=[-67.5, -22.5, 22.5, 67.5], x=[0, 90, 180.0, 270])
ON_FACES = {"boundary": fd.Faces("tile", "fv3")}
MISTAKES = {
    r"C-grid of MOM6.*\('xh', 'xq'\)": ({}, ocean(), {"rename": {"x": "xh", "y": "yh"}}),
    "C-grid of MOM6": ({}, ocean(), {}),
    "deptht, depthu and depthv": ({}, depths(), {"boundary": 0}),
    "seems to need at='U'": (CENTRED, ocean(), MOM6),
    "is \\(centres, faces": ({}, ocean(), {"rename": PAIRS | {"x": ("xq", "xh")}}),
    "has 14 points for 16": ({}, ocean().isel(xq=slice(14)), MOM6),
    "by its length.*by its labels": (
        {},
        ocean().assign_coords(xh=range(16), xq=np.arange(17) + 0.5),
        MOM6,
    ),
    "labelled 3.5 cells away": (
        {},
        ocean().assign_coords(xh=range(16), xq=np.arange(17) + 3.5),
        MOM6,
    ),
    "last row on a fold": (
        {},
        ocean().isel(yq=slice(-1)).assign_coords(yh=range(12), yq=np.arange(12) - 0.5),
        MOM6,
    ),
    r"vectors=\[\] for none": ({"vectors": None}, ocean(), MOM6),
    "low end a rule of its own": ({}, TILES, {"boundary": {"y": "fold-T"}}),
    "'x' must be 'periodic'": ({}, TILES, {"boundary": {"y": (0, "fold-T"), "x": "edge"}}),
    "ends the y of two": ({}, TILES, {"boundary": {"x": (0, "fold-T")}}),
    "at both ends, or neither": ({}, TILES, {"boundary": ("periodic", 0)}),
    "wider than the grid": (CENTRED, TILES.isel(y=[0]), {"boundary": {"y": (0, "fold-T")}}),
    "labelled with latitudes": (CENTRED, TILES, {"boundary": {"y": "pole"}}),
    "last row lies on a pole": (CENTRED, GLOBE.isel(y=slice(3)), {"boundary": {"y": "pole"}}),
    "even number": (CENTRED, GLOBE.isel(x=slice(3)), {"boundary": {"y": "pole"}}),
    "once round": (
        CENTRED,
        GLOBE.assign_coords(x=[0, 120.0, 240, 360]),
        {"boundary": {"y": "pole"}},
    ),
    "both rows on the poles": ({}, GLOBE, {"boundary": {"y": "pole"}}),
    "drop that point": ({"halo": {"y": 1, "x": None}}, ocean(), MOM6),
    "east or north of the first cell": ({}, ocean(), MOM6 | {"boundary": "valid"}),
    "staggered, which Faces": ({}, TILES, ON_FACES),
    "joins 6 faces": (CENTRED, TILES.isel(tile=slice(5)), ON_FACES),
    "must be square": (CENTRED, TILES.isel(x=slice(3)), ON_FACES),
    "sort the data": (CENTRED, TILES.assign_coords(tile=[2, 1, 3, 4, 5, 6]), ON_FACES),
    "both must be inputs": (CENTRED | {"vectors": [("u", None)]}, TILES, ON_FACES),
    "one unit": (
        CENTRED,
        TILES.assign(u=TILES.u.assign_attrs(units="m/s"), v=TILES.v.assign_attrs(units="cm/s")),
        ON_FACES,
    ),
    "vectors has 'w'": ({"vectors": [("u", "w")]}, TILES, {}),
    "needs a halo": ({"halo": {}, "vectors": None}, TILES, {}),
    "with missing='fill'": ({"outputs": Concat(Var("a", mask="u"), "b")}, TILES, {}),
    "one at=": ({"state": {"su": "v"}}, TILES, {}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message, no_compute):
    changes, data, options = MISTAKES[message]
    with pytest.raises(ValueError, match=message):
        eddies().replace(**changes)(data.chunk(), **options)


def test_faces_must_meet_each_other():
    with pytest.raises(ValueError, match="face 0 meets face 1, which does not"):
        fd.Faces("face", {0: {"X": (None, (1, "X", False))}, 1: {"X": (None, None)}})
