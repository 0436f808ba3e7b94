"""`mask=`, and values that stand for missing data."""

import dask.array as da
import netCDF4
import numpy as np
import pytest
import torch
import xarray as xr
from geometry import ocean, stencil
from support import field, mlp

import ftorch_dask as fd
from ftorch_dask import Concat, Var

COLUMN = fd.Parameterization(
    mlp(5, 3), Concat(Var("T", "lev"), "ssh", "co2"), Var("y", "lev"), missing="fill"
)
WET = (field(seed=3, lev=3, x=9) > -0.4).assign_coords(lev=[5.0, 15, 30], x=np.arange(9) / 10)
DATA = xr.Dataset(
    {
        "T": (10 + field(time=2, lev=3, x=9)).assign_attrs(units="degC"),
        "ssh": field(seed=1, x=9, time=2),
        "co2": field(seed=2, time=2),
    },
    WET.coords,
)
LAND = DATA.assign(T=DATA["T"].where(WET), ssh=DATA.ssh.where(WET.any("lev")))
ZEROS = LAND.fillna(0).assign(wet=WET.astype("int8"))
MASKS = {
    "array": WET,
    "name": "wet",
    "dict": {"T": "wet", "ssh": WET.any("lev"), "y": WET},
    "fractions and NaN": (0.3 * WET).where(WET | (WET.x > 0.4)).transpose(),
    "unlabelled": WET.drop_vars(WET.coords),
    "float32 labels": WET.assign_coords(x=WET.x.astype("float32")),
    "one step": WET.expand_dims(time=[0.0]),
    "lazy": WET.chunk(x=2),
}


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("lazy", [False, True])
def test_masked_cells_count_as_nan(form, lazy, no_compute):
    out = COLUMN(ZEROS.chunk(x=4) if lazy else ZEROS, mask=MASKS[form])
    assert not lazy or out.chunksizes["x"] == (4, 4, 1)
    xr.testing.assert_identical(out.compute(scheduler="sync"), COLUMN(LAND))


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        ("tmask", "has only"),
        ({"t": WET}, r"keys \['t'\]"),
        ({"co2": WET}, "'co2' has .* but its mask"),
        (WET.rename(x="cell"), "no input has that dim"),
        (WET.expand_dims(member=2), "no input has that dim"),
        (WET.isel(x=slice(8)), "the data has 9"),
        (WET.isel(lev=[0]), "the data has 3"),
        (WET.isel(lev=slice(None, None, -1)), "are labelled"),
        (WET.assign_coords(x=WET.x + 0.01), "are labelled"),
        (WET.expand_dims(time=xr.date_range("2000", periods=1)), "the data has 2"),
        (WET.astype(int).assign_attrs(_FillValue=-1), "not decoded"),
        (WET.values, "not a ndarray"),
    ],
)
def test_a_mask_that_does_not_fit(mask, words, no_compute):
    with pytest.raises((ValueError, TypeError), match=words):
        COLUMN(ZEROS.chunk(), mask=mask)
    assert not COLUMN.check(ZEROS, mask=mask).ok


@pytest.mark.parametrize("dtype", ["bool", "int16", "int64", ">f4"])
def test_any_dtype_keeps_its_units_and_its_labels(dtype):
    length = xr.DataArray(np.ones(3, dtype), {"sea": ("x", [1, 0, 1])}, "x", attrs={"units": "km"})
    param = fd.Parameterization(torch.nn.Identity(), Var("h", units="m"), "y", missing="skip")
    out = param(length, mask="sea")
    np.testing.assert_allclose(out.y, [1000, np.nan, 1000], rtol=1e-6)
    assert out.sea.values.tolist() == [1, 0, 1]


def test_a_variable_may_be_its_own_mask():
    param = fd.Parameterization(torch.nn.Identity(), "s", "y")
    out = param(xr.Dataset({"s": ("x", [35.0, 0])}), mask="s")
    np.testing.assert_array_equal(out.y, [35, np.nan])


def test_training_masks_the_targets_too():
    zeros, land = (x.assign(y=2 * x["T"]) for x in (ZEROS, LAND))
    spec = COLUMN.replace(model=None)
    fitted, expected = spec.fit_scaling(zeros, mask="wet"), spec.fit_scaling(land)
    np.testing.assert_array_equal(fitted.outputs.mean, expected.outputs.mean)
    (found,), (wanted,) = fitted.batches(zeros, 18, mask="wet"), fitted.batches(land, 18)
    torch.testing.assert_close(found, wanted, equal_nan=True)
    assert found[1][0].isnan().any()


def eddies(*names):
    inputs = Concat(Var(names[0], at="U"), Var(names[1], at="V"), names[2])
    outputs = Concat(Var("su", at="U"), Var("sv", at="V"), "st")
    more = {"halo": {"y": 1, "x": 1}, "vectors": [names[:2]], "missing": "fill"}
    return fd.Parameterization(stencil(3, 3, 1, 1)[1], inputs, outputs, **more)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_face_has_data_where_the_cells_on_both_sides_have(lazy):
    data, wet = ocean(), field(yh=12, xh=16) > -1
    wide = np.pad(np.vstack([wet[:1], wet, wet[-1:, ::-1]]), [(0, 0), (1, 1)], "wrap")
    masks = {
        "u": xr.DataArray(wide[1:-1, 1:] & wide[1:-1, :-1], dims=("yh", "xq")),
        "v": xr.DataArray(wide[1:, 1:-1] & wide[:-1, 1:-1], dims=("yq", "xh")),
        "sst": wet,
    }
    land = data.assign({name: data[name].where(x) for name, x in masks.items()})
    options = {"rename": {"x": ("xh", "xq"), "y": ("yh", "yq")}, "boundary": {"yh": (0, "fold-F")}}
    param, zeros = eddies("u", "v", "sst"), land.fillna(0)
    zeros = zeros.chunk(xh=5, yq=4) if lazy else zeros
    expected = param(land, **options)
    xr.testing.assert_allclose(param(zeros, mask=masks, **options), expected)
    # The last row of v lies on the fold, where the first row of cells has no say.
    found = param(zeros, mask=wet & (wet.yh > 0), **options).isel(
        yh=slice(3, None), yq=slice(4, None)
    )
    xr.testing.assert_allclose(found, expected.isel(yh=slice(3, None), yq=slice(4, None)))
    with pytest.raises(ValueError, match="lies on the faces of 'xh', and 'v' does not"):
        param(zeros, mask=masks["u"], **options)


@pytest.mark.parametrize("tile_size", ["auto", 1])
@pytest.mark.parametrize(
    ("at", "faces", "cells"), [("T", 6, 5), ("T", 5, 5), ("U", 5, 5), ("U", 4, 5)]
)
def test_a_boundary_of_nan_is_not_land(at, faces, cells, tile_size):
    data = xr.Dataset({"T": field("f8", y=3, x=cells), "U": field("f8", y=3, XG=faces)})
    data[at][1, 2] = np.nan
    output = Var("out", at="U" if at == "T" else "T")
    param = fd.Parameterization(
        stencil(1, 1, 1, 1)[1],
        Concat(Var(at, at=at)),
        output,
        halo={"y": 1, "x": 1},
        missing="fill",
    )
    data = data if faces >= cells else data.rename(XG="xi_u")
    options = {"rename": {"x": ("x", data.U.dims[1])}, "tile_size": tile_size}
    out = param(data, boundary=np.nan, **options)
    xr.testing.assert_equal(out, param(data, boundary=0, **options))
    assert out.out.isnull().sum() == 1


def test_nemos_own_mesh_mask(published_data):
    folder, data = published_data / "nemo5", xr.Dataset()
    mesh = xr.load_dataset(folder / "mesh_mask.nc")
    for name, at in (("uoce", "U"), ("voce", "V"), ("toce", "T")):
        own = xr.load_dataset(next(folder.glob(f"*grid_{at}.nc")))[name].reset_coords(drop=True)
        data[name] = own.rename(dict(zip(own.dims[1:], ["deptht", "y", "x"], strict=True)))
    masks = {name: mesh[f"{name[0]}mask"] for name in data}
    land = data.assign({name: data[name].where(x.values) for name, x in masks.items()})
    param = eddies(*data)
    for mask in (masks, mesh.tmask):
        xr.testing.assert_equal(param(data, mask=mask, boundary=0), param(land, boundary=0))
    column = fd.Parameterization(torch.nn.Tanh(), Var("toce", "deptht"), Var("y", "deptht"))
    np.testing.assert_array_equal(column(own, mask=mesh.tmask).y.isnull(), mesh.tmask == 0)
    report = repr(param.check(data, boundary=0))
    assert report.count("with mask='NAME', or --mask NAME") == 3
    assert "--mask" not in repr(param.check(data, boundary=0, mask=mesh.tmask))


@pytest.mark.parametrize(
    ("change", "land"),
    [
        (lambda x: (35 + x).where(x.x > 40, 0), True),
        (lambda x: x.where(x.x > 40, 0), True),
        (lambda x: x.clip(0), False),
        (lambda x: x.where(x.lev > 0, 0), False),
        (lambda x: 1.0 * (x > 0), False),
    ],
)
def test_check_finds_land_that_is_stored_as_zeros(change, land):
    data = xr.Dataset({"a": change(field(x=300, lev=3)), "tmask": ("x", np.ones(300))})
    report = fd.Parameterization(torch.nn.Tanh(), Var("a", "lev"), Var("y", "lev")).check(data)
    assert ("mask='tmask', or --mask tmask" in repr(report)) == land


def half_written(path, dtype, **attrs):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("x", 4)
        file.createVariable("a", dtype, "x").setncatts(attrs)
        file["a"][:3] = [250, 260, 270]
    return path


@pytest.mark.parametrize("chunks", [None, {"x": 2}])
@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("f4", {}),
        ("f8", {"missing_value": -999.0}),
        ("f4", {"scale_factor": np.float32(0.5)}),
        ("i2", {"scale_factor": np.float32(0.01), "add_offset": np.float32(260.1)}),
        ("i4", {"missing_value": -999}),
    ],
)
def test_cells_that_were_never_written_are_missing(dtype, attrs, chunks, tmp_path):
    param = fd.Parameterization(torch.nn.Identity(), "a", "y", missing="skip")
    with xr.open_dataset(half_written(tmp_path / "a.nc", dtype, **attrs), chunks=chunks) as data:
        np.testing.assert_allclose(param(data).y, [250, 260, 270, np.nan], rtol=1e-6)
        assert param.fit_scaling(data).inputs.mean == pytest.approx(260)
        assert np.isfinite(data.a).all()


def test_the_default_fill_of_floats_needs_no_file_and_that_of_integers_does(tmp_path):
    param = fd.Parameterization(torch.nn.Identity(), "a", "y")
    for values in (
        np.float32([1, np.nan, 9.96921e36]),
        da.from_array([1, 2, 9.969209968386869e36]),
    ):
        assert np.isnan(param(xr.DataArray(values, dims="x")).y[-1])
    assert param(xr.DataArray(np.int16([-32767]), dims="x")).y == -32767
    with pytest.raises(ValueError, match="never written"):
        param(data := xr.load_dataset(half_written(tmp_path / "a.nc", "i2")))
    np.testing.assert_array_equal(param(data, mask=data.a > 0).y, [250, 260, 270, np.nan])


def test_a_cell_of_the_mask_that_was_never_written_is_land():
    wet = np.array([1, 0, np.nan, 9.969209968386869e36], "f4")
    data = xr.Dataset({"a": ("cell", np.ones(4)), "wet": ("cell", wet)})
    out = fd.Parameterization(torch.nn.Identity(), "a", "y", missing="skip")(data, mask="wet")
    np.testing.assert_array_equal(out.y, [1, np.nan, np.nan, np.nan])
