"""`check` reads the grid."""

import geometry
import numpy as np
import pytest
import xarray as xr
from geometry import FV3, cube, ocean, stencil
from support import field

import ftorch_dask as fd
from ftorch_dask import Concat, Var

PAIRS = {"x": ("xh", "xq"), "y": ("yh", "yq")}


def said(data, boundary, inputs=("sst",), vectors=(), **options):
    """Give what `check` objects to."""
    model = stencil(len(inputs), 1, 1, 1)[1]
    param = fd.Parameterization(
        model, Concat(*inputs), "out", halo={"y": 1, "x": 1}, vectors=vectors, missing="fill"
    )
    report = param.check(data, boundary=boundary, **options)
    return "\n".join(f"{level}: {text}" for level, text in report.findings if level != "ok")


def ending(rule):
    return {"x": "periodic", "y": ("edge", rule)}


@pytest.mark.parametrize("positions", [True, False])
@pytest.mark.parametrize(("pivot", "other"), [("fold-T", "fold-F"), ("fold-F", "fold-T")])
def test_it_names_the_pivot(pivot, other, positions):
    data = ocean(pivot, 30, 48, "NEMO")
    data = data if positions else data.drop_vars(["geolat", "geolon"])
    assert said(data, ending(pivot)) == ""
    for wrong in (other, "edge", np.nan):
        assert f"problem: {'geolat' if positions else 'sst'!r} shows a tripolar fold" in (
            text := said(data, ending(wrong))
        )
        assert f"boundary is {pivot!r}" in text


@pytest.mark.parametrize("pivot", ["fold-T", "fold-F"])
@pytest.mark.parametrize("columns", [0, 1])
def test_ghost_cells_that_were_left_in(pivot, columns):
    sst = geometry.values(
        geometry.tripolar(pivot, 30, 48), "sst", "T", range(31), range(-columns, 48 + columns)
    )
    cut = "isel(y=slice(None, -1)" + ", x=slice(1, -1)" * columns
    assert f"{cut}), and end 'y' with {pivot!r}" in said(
        xr.DataArray(sst, dims=("y", "x")), ending(pivot)
    )


def test_orca2(published_data):
    stored = __import__("published").open_file("orca2/ctorca.nc").rename(sosstsst="sst")
    for data in (stored, stored[["sst"]]):
        for advice in ("isel(y=slice(None, -1)", "x=slice(1, -1))", "end 'y' with 'fold-T'"):
            assert advice in said(data, ending("edge"))
        inner = data.isel(y=slice(-1), x=slice(1, -1))
        assert "boundary is 'fold-T'" in said(inner, ending("fold-F"))
        assert said(inner, ending("fold-T")) == ""


def test_a_grid_with_no_fold():
    data = ocean("fold-F", 30, 48, "NEMO").isel(y=slice(15))
    assert said(data, ending("edge")) == ""
    assert "shows no fold" in said(data, ending("fold-F"))
    assert "does not meet itself" in said(data.drop_vars(["geolat", "geolon"]), ending("fold-F"))
    assert said(field(y=30, x=48), ending("edge")) == ""
    waves = np.cos(np.arange(48) * np.pi / 24) * (2 + np.arange(30))[:, None]
    assert said(xr.DataArray(waves, dims=("y", "x")), ending("edge")) == ""


def test_vectors_and_points_are_held_against_the_fold():
    data, wind = ocean("fold-F", 30, 48), (Var("u", at="U"), Var("v", at="V"), "sst")
    options = {"boundary": {"yh": ("edge", "fold-F")}, "rename": PAIRS, "inputs": wind}
    assert said(data, vectors=[("u", "v")], **options) == ""
    assert "'v' changes sign" in said(data, **options)
    assert "'sst' keeps its sign" in said(data, vectors=[("u", "v"), ("sst", None)], **options)
    nemo = ocean("fold-T", 30, 48, "NEMO")
    assert "'v' seems to be at V, not T" in said(nemo, ending("fold-T"), ("u", "v"), [("u", "v")])


@pytest.mark.parametrize("on_poles", [True, False])
def test_poles(on_poles):
    place = geometry.globe(30, 48, on_poles)
    data = xr.Dataset(
        {"sst": (("y", "x"), geometry.values(place, "sst", "T", range(30), range(48)))}
    )
    labelled = data.assign_coords(
        y=("y", geometry.latitudes(30, on_poles, np.arange(30)), {"units": "degrees_north"})
    )
    assert said(labelled, {"y": "pole"}) == ""
    for each in (labelled, geometry.with_positions(data, place)):
        assert said(each, ending("edge")).count("at a pole, whose boundary is 'pole'") == 2
    assert said(labelled.isel(y=slice(5, -5)), ending("edge")) == ""


def test_faces():
    data = xr.Dataset(
        {
            name: (("tile", "y", "x"), cube(FV3, 24)[:, k])
            for k, name in enumerate(["sst", "u", "v"])
        }
    )
    options = {"boundary": fd.Faces("tile", "fv3"), "inputs": list(data)}
    assert said(data, vectors=[("u", "v")], **options) == ""
    assert "'u' jumps" in said(data, **options)
    assert "'sst' jumps" in said(
        data.isel(tile=[1, 0, 2, 3, 4, 5]), vectors=[("u", "v")], **options
    )


def test_orca2_with_land_as_zero_or_its_columns_cut_unevenly(published_data):
    stored = __import__("published").open_file("orca2/ctorca.nc").rename(sosstsst="sst")
    zeros = stored[["sst"]].fillna(0).isel(y=slice(-1), x=slice(1, -1))
    assert "boundary is 'fold-T'" in said(zeros, ending("edge"))
    for pivot in ("fold-T", "fold-F"):
        assert "problem: 'nav_lat' shows no fold" in said(
            stored.isel(y=slice(-1), x=slice(2, None)), ending(pivot)
        )


def test_a_symmetric_field_has_no_ghosts_and_no_fold():
    y, x = np.meshgrid(np.linspace(-1, 1, 30), (np.arange(48) - 23.5) / 24, indexing="ij")
    for values in (np.exp(-x * x - y * y), np.cos(np.pi * x) * np.cos(y)):
        assert said(xr.DataArray(values, dims=("y", "x")), ending("edge")) == ""


def test_signs_across_a_pole():
    place = geometry.globe(90, 48, False)
    data = xr.Dataset(
        {
            k: (("y", "x"), geometry.values(place, k, "T", range(90), range(48)))
            for k in ("u", "sst")
        }
    )
    data = data.assign_coords(y=geometry.latitudes(90, False, np.arange(90)))
    options = {"boundary": {"y": "pole"}, "inputs": list(data)}
    assert said(data, vectors=[("u", None)], **options) == ""
    wrong = said(data, vectors=[("sst", None)], **options)
    assert "'u' changes sign" in wrong
    assert "'sst' keeps its sign" in wrong
