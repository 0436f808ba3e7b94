"""Selections, masks and weighted means."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from geometry import ocean
from numpy.testing import assert_allclose, assert_array_equal
from support import field

import ftorch_dask as fd

EAST, NORTH = {"units": "degrees_east"}, {"units": "degrees_north"}
MONTHS = np.array([31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31] * 2)


class Root(torch.nn.Module):
    def forward(self, x):
        return x.sqrt()


class Same(torch.nn.Module):
    def forward(self, x):
        return x + 0


@pytest.fixture
def applied(run):
    """Run a model that gives its input back, or `model`, over a dataset."""
    fd.Parameterization(Same(), "a", "y").save("same.pt")

    def applied(data, options, model="same.pt", **expected):
        data.to_netcdf("f.nc")
        run(f"apply {model} f.nc -o o.nc --overwrite {options}", **expected)
        return xr.load_dataset("o.nc") if Path("o.nc").exists() else None

    return applied


def monthly(stamp, calendar="noleap"):
    edges = np.r_[0.0, MONTHS.cumsum()]
    attrs = {"units": "days since 2001-01-01", "calendar": calendar, "bounds": "edges"}
    time = ("time", edges[:-1] + stamp * MONTHS, attrs)
    bounds = ("time", "nb"), np.c_[edges[:-1], edges[1:]]
    return xr.Dataset({"a": ("time", np.arange(24.0)), "edges": bounds}, {"time": time})


@pytest.mark.parametrize(
    ("labels", "text", "expected"),
    [
        (np.arange(0, 360, 30.0), "-30:30", [-30, 0, 30]),
        (np.arange(0, 360, 30), "330:30", [-30, 0, 30]),
        (np.arange(0, 361, 30.0), "-30:30", [-30, 0, 30]),
        (np.arange(0, 360, 30.0), "-90:-60", [270, 300]),
        (np.arange(0, 360, 90.0), "-180:180", [-180, -90, 0, 90]),
        (np.arange(-180, 180, 30.0), "150:210", [150, 180, 210]),
        (np.arange(-180, 180, 30.0), "150:-150", [150, 180, 210]),
        (np.arange(330, -1, -30.0), "30:60", [60, 30]),
        (np.arange(330, -1, -30.0), "-30:30", [-30, 0, 30]),
        (np.float32([0.1, 359.9]), "-0.1", 359.9),
    ],
)
def test_longitudes_run_east(applied, labels, text, expected):
    lon = ("lon", labels, EAST | {"bounds": "edges"})
    edges = ("lon", "nb"), np.add.outer(labels, [-1, 1])
    data = xr.Dataset({"a": ("lon", labels % 360.0), "edges": edges}, {"lon": lon})
    out = applied(data, f"--sel lon={text}")
    assert_allclose(out.lon, expected, rtol=1e-6)
    assert_allclose(out.y, np.mod(expected, 360), rtol=1e-6)
    assert_allclose(out.edges.mean("nb"), expected, rtol=1e-6)


def test_longitudes_across_the_seam_have_real_neighbours(applied):
    param = fd.Parameterization(torch.nn.Conv1d(1, 1, 3), fd.Concat("a"), "y", halo={"lon": 1})
    param.save("cnn.pt")
    data = xr.Dataset({"a": field(lon=12)}, {"lon": np.arange(0, 360, 30.0)})
    out = applied(data, "--sel lon=-30:30 --boundary periodic --chunks lon=5", "cnn.pt")
    assert_allclose(out.y, param(data, boundary="periodic").y[[11, 0, 1]], rtol=1e-5)


@pytest.mark.parametrize("calendar", ["noleap", "standard"])
@pytest.mark.parametrize("stamp", [0, 0.5, 1])
def test_periods_are_chosen_by_their_bounds(applied, stamp, calendar):
    cases = {"2002": range(12, 24), "2001-02:2001-03": [1, 2], "2001-03-01": [2], ":2001-01": [0]}
    for text, months in cases.items():
        assert_array_equal(applied(monthly(stamp, calendar), f"--sel time={text}").y, months)


def test_snapshots_are_chosen_by_their_labels(applied):
    data = monthly(1)
    data.a.attrs["cell_methods"] = "time: point"
    assert_array_equal(applied(data, "--sel time=2001-02").y, [0])


@pytest.mark.parametrize("numbers", [False, True])
def test_lead_times(applied, refused, numbers):
    hours = np.array([0, 6, 12, 24, 48.0])
    step = ("step", hours, {"units": "hours"}) if numbers else pd.to_timedelta(hours, "h")
    data = xr.Dataset({"a": ("step", hours)}, {"step": step})
    for text, expected in {"6h:1d": [6, 12, 24], "720min:": [12, 24, 48], "2D": 48}.items():
        assert_array_equal(applied(data, f"--sel step={text}").y, expected)
    if not numbers:
        refused("apply same.pt f.nc -o p.nc --sel step=6:24", "has a unit")


def test_isel(applied, refused):
    data = xr.Dataset({"a": field(time=3, j=4, i=5)}, attrs={"geospatial_lat_max": 90})
    out = applied(data, "--isel j=0:-1,i=1::2 --isel time=-1")
    assert_array_equal(out.y, data.a[-1, :-1, 1::2])
    assert "geospatial_lat_max" not in out.attrs
    for text, words in {"k=0": "dims are", "i=9": "none of its 5", "i=a:b": "START:STOP"}.items():
        refused(f"apply same.pt f.nc -o p.nc --isel {text}", words)


def test_each_skips_a_file_with_none_of_the_selection(run, refused, applied):
    for year in (0, 1):
        monthly(1).isel(time=slice(12 * year, 12 * year + 12)).to_netcdf(f"y{year}.nc")
    run("apply same.pt y?.nc -o out --each --sel time=2002")
    assert [file.name for file in Path("out").iterdir()] == ["y1.nc"]
    refused("apply same.pt y?.nc -o none --each --sel time=1999", "selects nothing")


def test_one_boundary_for_all_dims(applied):
    param = fd.Parameterization(
        torch.nn.Conv2d(1, 1, 3), fd.Concat("a"), "y", halo={"j": 1, "i": 1}
    )
    param.save("cnn.pt")
    data = xr.Dataset({"a": field(j=4, i=5)})
    cases = {
        "edge": "edge",
        "0:edge": (0, "edge"),
        "edge,i=periodic": {"j": "edge", "i": "periodic"},
    }
    for text, boundary in cases.items():
        out = applied(data, f"--boundary {text}", "cnn.pt")
        assert_allclose(out.y, param(data, boundary=boundary).y, atol=1e-6)


@pytest.mark.parametrize("time", [None, [0], pd.to_datetime(["1979"])])
def test_a_mask_from_a_grid_file_with_dims_of_its_own(run, refused, applied, time):
    data = xr.Dataset({"a": field(time=2, y=4, x=4)}, {"time": pd.date_range("2000", periods=2)})
    data.rename(y="lat", x="lon").to_netcdf("f.nc")
    wet = (field(seed=1, ni=4, nj=4) > 0).astype("int8")
    grid = xr.Dataset({"wet": wet})
    (grid if time is None else grid.expand_dims(time=time)).to_netcdf("grid.nc")
    run("apply same.pt f.nc grid.nc -o o.nc --mask wet --isel lon=1: --rename y=out")
    assert_array_equal(xr.load_dataset("o.nc").out, data.a.where(wet.values.T)[..., 1:])
    run("apply same.pt f.nc grid.nc -o m.nc --mask a=wet --mean lat,lon --weights none")
    assert_allclose(xr.load_dataset("m.nc").y, data.a.where(wet.values.T).mean(["y", "x"]), 1e-5)
    refused("apply same.pt f.nc -o p.nc --mask wet", "no input has")


@pytest.mark.parametrize("calendar", ["noleap", "standard"])
def test_a_mean_over_time_follows_its_bounds(applied, refused, calendar):
    out = applied(monthly(1, calendar), "--mean time --chunks time=5")
    assert_allclose(out.y, np.average(np.arange(24), weights=MONTHS))
    stored = xr.load_dataset("o.nc", decode_times=False)
    assert (stored.time_span.values.tolist(), stored.time.calendar) == ([0, 730], calendar)
    assert applied(monthly(1).drop_vars("edges"), "--mean time --weights none").y == 11.5
    refused("apply same.pt f.nc -o p.nc --mean time", "uneven")


@pytest.mark.parametrize(
    "lat",
    [np.linspace(90, -90, 37), np.rad2deg(np.arcsin(np.polynomial.legendre.leggauss(48)[0]))],
)
def test_a_mean_over_the_globe(applied, lat):
    values = ("lat", "lon"), np.sin(np.deg2rad(lat))[:, None] ** 2 * np.ones(4)
    data = xr.Dataset({"a": values}, {"lat": ("lat", lat, NORTH), "lon": [0.0, 90, 180, 270]})
    assert_allclose(applied(data, "--mean lat,lon --chunks lat=10").y, 1 / 3, rtol=2e-3)


def test_a_mean_by_the_bounds_of_latitudes_and_levels(applied):
    labels = {
        "lat": ("lat", [15.0, 60], {"bounds": "rows"}),
        "z": ("z", [1, 6], {"bounds": "cells"}),
    }
    bounds = {
        "rows": (("lat", "nb"), [[0, 30], [30, 90]]),
        "cells": (("z", "nb"), [[0, 2], [2, 10]]),
    }
    data = xr.Dataset({"a": (("z", "lat"), [[1.0, 3], [11, 13]]), **bounds}, labels)
    assert_allclose(applied(data, "--mean z,lat").y, 10)


def test_a_negative_weight_is_refused_unless_it_is_on_land(applied, refused):
    data = xr.Dataset({"a": ("ncol", [1, 3, np.nan]), "area": ("ncol", [1.0, 3, -9999])})
    assert applied(data, "--mean ncol --weights area").y == 2.5
    data.fillna(5).to_netcdf("sea.nc")
    refused("apply same.pt sea.nc -o p.nc --mean ncol --weights area", "not negative")


@pytest.mark.parametrize("sizes", [{"j": 3, "i": 4}, {"ncol": 5}])
def test_other_grids_need_their_areas(applied, refused, sizes):
    area, a = abs(field(seed=1, **sizes)), field(time=2, **sizes)
    a[(0,) * a.ndim] = area[(-1,) * area.ndim] = np.nan
    dims, data = ",".join(sizes), xr.Dataset({"a": a, "area": area})
    expected = a.weighted(area.fillna(0)).mean(list(sizes))
    for given in (data, data.assign_coords(lat=area.assign_attrs(NORTH), lon=area)):
        assert_allclose(applied(given, f"--mean {dims} --weights area").y, expected, rtol=1e-5)
        refused(f"apply same.pt f.nc -o p.nc --mean {dims}", "--weights NAME, or --weights none")
    plain = applied(data, f"--mean {dims} --weights none")
    assert_allclose(plain.y, a.mean(list(sizes)), rtol=1e-5)
    data.a.attrs["cell_measures"] = "area: area"
    out = applied(data, f"--mean {dims}")
    assert_allclose(out.y, expected, rtol=1e-5)
    assert (out.y.attrs, list(out.data_vars)) == ({"cell_methods": "area: mean"}, ["y"])


def test_land_is_left_out_and_the_models_own_nan_stays(applied):
    fd.Parameterization(Root(), "a", "y").save("root.pt")
    data = xr.Dataset({"a": (("time", "x"), [[4, np.nan, -1, np.nan], [16, 9, 1, np.nan]])})
    assert_array_equal(applied(data, "--mean time", "root.pt").y, [3, 3, np.nan, np.nan])


def test_a_rollout_that_blows_up_has_no_mean(applied):
    fd.Parameterization(Root(), "a", "y", state={"y": "a"}).save("root.pt")
    data = xr.Dataset({"a": (("case", "x"), [[1, np.nan], [1, -1]])})
    out = applied(data, "--along time --steps 3 --mean time,x", "root.pt")
    assert_array_equal(out.y, [1, np.nan])


def test_land_is_left_out_on_a_staggered_grid(applied):
    net = torch.nn.Conv2d(1, 1, 3)
    inputs = fd.Concat(fd.Var("u", at="U"))
    param = fd.Parameterization(net, inputs, "s", halo={"y": 1, "x": 1}, missing="fill")
    param.save("cnn.pt")
    data = ocean().reset_coords(drop=True)
    data = data.assign_coords(xh=np.arange(16) + 0.5, xq=np.arange(17.0))
    data.u[..., 3:5, 4:7] = np.nan
    line = "--rename x=xh:xq,y=yh --boundary edge --weights none --mean yh,xh"
    expected = param(data, rename={"x": ("xh", "xq"), "y": "yh"}, boundary="edge").s
    assert expected.isnull().any()
    assert_allclose(applied(data, line, "cnn.pt").s, expected.mean(["yh", "xh"]), rtol=1e-4)


@pytest.mark.parametrize("other", [None, "ends"])
def test_bounds_that_only_some_files_have(run, applied, other):
    first, second = (monthly(1).isel(time=x) for x in (slice(12), slice(12, None)))
    first.to_netcdf("1.nc")
    second = second.rename(edges=other) if other else second.drop_vars("edges")
    second.assign_coords(time=second.time.assign_attrs(bounds=other or "")).to_netcdf("2.nc")
    for options in ("--sel time=2001", "--mean time"):
        run(f"apply same.pt ?.nc -o o.zarr {options}", 1, "go by the bounds of 'time'")
    run("apply same.pt ?.nc -o o.zarr", warning="left out")


@pytest.mark.parametrize(("unit", "labels"), [("days", [0, 31]), ("months", [0, 1, 2])])
def test_months_are_uneven_even_where_their_labels_are_not(applied, unit, labels):
    time = ("time", labels, {"units": f"{unit} since 2001-01-01"})
    data = xr.Dataset({"a": ("time", np.float32(labels))}, {"time": time})
    applied(data, "--mean time", status=1, warning="uneven")
    data.time.attrs["calendar"] = "360_day"
    assert applied(data, "--mean time").y == np.mean(labels)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--isel x=0:2", "--isel x=2:4"),
        ("--isel x=0", "--isel x=1"),
        ("--mask all", "--mask most"),
        ("--mean x --weights all", "--mean x --weights most"),
    ],
)
def test_appended_steps_share_their_cells_and_weights(run, refused, applied, first, second):
    grid = {"all": ("x", np.ones(4)), "most": ("x", np.arange(4.0))}
    xr.Dataset({"a": field(time=3, x=4)} | grid, {"time": [0, 1, 2]}).to_netcdf("f.nc")
    line = "apply same.pt f.nc -o o.zarr --append time --isel time="
    run(f"{line}0 {first}")
    refused(f"{line}1 {second}", "the options changed")
    run(f"{line}1:3 {first}")
    assert_array_equal(xr.load_dataset("o.zarr").time, [0, 1, 2])


def test_appended_steps_share_their_levels(run):
    fd.Parameterization(torch.nn.Linear(2, 1), fd.Var("a", "lev"), "y").save("m.pt")
    xr.Dataset({"a": field(time=2, lev=3)}, {"time": [0, 1], "lev": [1, 2, 3]}).to_netcdf("f.nc")
    line = "apply m.pt f.nc -o o.zarr --append time --sel"
    run(f"{line} time=0,lev=1:2", warning="core dim")
    run(f"{line} time=1,lev=2:3", 1, "the options changed")


def test_appended_single_precision_hours_stay_whole(run, applied):
    ends = np.float32(np.arange(25) / 24)
    for day in (1, 2):
        time = ("time", ends[1:], {"units": f"days since 2000-01-0{day}", "bounds": "edges"})
        edges = ("time", "nb"), np.c_[ends[:-1], ends[1:]]
        xr.Dataset({"a": field(time=24), "edges": edges}, {"time": time}).to_netcdf(f"{day}.nc")
        run(f"apply same.pt {day}.nc -o o.zarr --append time")
    out, hours = xr.load_dataset("o.zarr"), pd.date_range("2000", periods=49, freq="h")
    assert_array_equal(out.time, hours[1:])
    assert_array_equal(out.edges[:, 0], hours[:-1])


def test_positions_that_every_step_repeats_stay_in_a_mean(applied):
    dims, lat = ("Time", "y", "x"), np.tile(np.float32([[10.1, 10.2, 10.3]]), (2, 1, 1))
    lon = lat + 50
    lon[1, 0, 2] += 1
    places = {"XLAT": (dims, lat, NORTH), "XLONG": (dims, lon, EAST)}
    fd.Parameterization(Same(), "a", "out").save("m.pt")
    out = applied(xr.Dataset({"a": field(Time=2, y=1, x=3)}, places), "--mean Time", "m.pt")
    assert_array_equal(out.out.XLAT, lat[0])
    assert_array_equal(out.out.XLONG, [[*lon[0, 0, :2], np.nan]])
    assert out.XLAT.units == "degrees_north"


def test_a_kept_mean_does_not_move_the_selected_snapshots(applied):
    data = monthly(1).assign_attrs(source="CAM")
    data["rain"] = data.a.assign_attrs(cell_methods="time: mean")
    assert applied(data, "--sel time=2001-03 --keep rain").y.values.tolist() == [1]


def test_an_early_year_is_not_taken_for_a_number_of_days(applied):
    data = monthly(0.5)
    data.time.attrs["units"] = "days since 0050-01-01"
    applied(data, "--sel time=50:51", status=1, warning="four digits")
    assert applied(data, "--sel time=0051").sizes["time"] == 12


def test_corrected_bounds_are_not_appended_over(run, refused, applied):
    data, line = monthly(1), "apply same.pt f.nc -o out.zarr --append time"
    data.to_netcdf("f.nc")
    run(line)
    data.assign(edges=data.edges + 1).to_netcdf("f.nc")
    refused(line, "with other values")


def test_a_mean_by_the_bounds_of_dates_that_are_no_index(applied):
    data = monthly(0.5).swap_dims(time="time_counter")
    assert_allclose(applied(data, "--mean time_counter").y, np.average(range(24), weights=MONTHS))


def test_a_volume_does_not_weight_a_mean_over_time_alone(applied):
    data = monthly(0.5).assign(volume=field(time=24, x=1) ** 2)
    data["a"] = data.a.expand_dims("x", 1).assign_attrs(cell_measures="volume: volume")
    assert_allclose(applied(data, "--mean time").y, np.average(range(24), weights=MONTHS))


def test_a_repeated_meridian_counts_once(applied):
    lon = np.arange(0, 361, 30.0)
    data = xr.Dataset({"a": ("lon", 1 + np.cos(np.radians(lon)))}, {"lon": ("lon", lon, EAST)})
    assert_allclose(applied(data, "--mean lon").y, 1)


def test_degrees_that_may_be_latitudes_get_no_plain_mean(applied):
    data = xr.Dataset({"a": field(yt=3)}, {"yt": ("yt", [0, 30, 60], {"units": "degrees"})})
    applied(data, "--mean yt", status=1, warning="neither latitudes nor cell_measures")


@pytest.mark.parametrize(
    ("method", "source", "first"), [("mean", "CAM", 12), (None, "CAM", 11), ("point", "other", 11)]
)
def test_a_result_is_selected_as_its_inputs_are(applied, method, source, first):
    data = stamped_at_their_ends().assign_attrs(source=source)
    data.a.attrs |= {"cell_methods": f"time: {method}"} if method else {}
    for each in (data, applied(data, "").rename(y="a")):
        assert_array_equal(applied(each, "--sel time=2001").y, first + np.arange(12))


def test_the_span_of_longitudes_whose_bounds_wrap(applied):
    lon = np.arange(0, 360, 45.0)
    variables = {"a": ("lon", lon), "ends": (("lon", "two"), np.c_[lon - 22.5, lon + 22.5] % 360)}
    data = xr.Dataset(variables, {"lon": ("lon", lon, EAST | {"bounds": "ends"})})
    assert_array_equal(applied(data, "--sel lon=-50:50 --mean lon").lon_span, [-67.5, 67.5])
    assert_array_equal(applied(data, "--mean lon").lon_span, [-22.5, 337.5])


@pytest.mark.parametrize(
    "labels",
    [
        xr.Variable("x", [1, 0.975, 0.2], {"standard_name": "atmosphere_sigma_coordinate"}),
        xr.Variable("time", pd.to_datetime(["2001-02-01", "2001-03-01"])),
        xr.Variable("time", [20010201.0, 20010301, 20010401], {"units": "day as %Y%m%d.%f"}),
    ],
)
def test_cells_of_unknown_sizes_get_no_plain_mean(applied, refused, labels):
    (dim,) = labels.dims
    xr.Dataset({"a": (dim, np.ones(labels.size))}, {dim: labels}).to_netcdf("f.nc")
    refused(f"apply same.pt f.nc -o o.nc --mean {dim}", "uneven")


def test_a_level_that_is_dropped_stays_the_same_in_appends(applied, run, refused):
    labels = {"time": pd.date_range("2000", periods=2), "lev": [500, 850]}
    xr.Dataset({"a": field(time=2, lev=2)}, labels).to_netcdf("f.nc")
    start = "apply same.pt f.nc -o o.zarr --append time --drop lev --sel time=2000-01-0"
    run(f"{start}1,lev=500")
    refused(f"{start}2,lev=850", "options changed")
    run(f"{start}2,lev=500")


def stamped_at_their_ends(**attrs):
    ends = np.r_[0.0, MONTHS.cumsum()]
    clock = {"units": "days since 2000-01-01", "calendar": "noleap", "bounds": "ends"}
    bounds = ("time", "two"), np.c_[ends[:-1], ends[1:]], attrs
    variables = {"a": ("time", np.arange(24.0)), "ends": bounds}
    return xr.Dataset(variables, {"time": ("time", ends[1:], clock)})


def test_bounds_in_plain_days_count_from_their_times_origin(applied):
    found = applied(stamped_at_their_ends(units="days"), "--sel time=2001")
    assert_array_equal(found.y, 12 + np.arange(12))


def test_times_that_cannot_show_a_year_are_not_selected_by_one(applied, refused):
    data, line = stamped_at_their_ends(), "apply same.pt f.nc -o o.nc --sel time=2001"
    data.transpose("two", "time").to_netcdf("f.nc")
    refused(line, "not two dates for each step")
    data.isel(time=[]).to_netcdf("f.nc")
    refused(line, "selects nothing")
    months = ("time", [1999, 2001], {"units": "months since 1850-01-01"})
    xr.Dataset({"a": ("time", [0.0, 1])}, {"time": months}).to_netcdf("f.nc")
    refused(line, "cannot be decoded")


def test_appended_means_are_over_as_many_cells(applied, run, refused):
    for day, members in enumerate([3, 2]):
        xr.Dataset({"a": field(time=1, member=members)}, {"time": [day]}).to_netcdf(f"{day}.nc")
    run("apply same.pt 0.nc -o o.zarr --append time --mean member")
    refused("apply same.pt 1.nc -o o.zarr --append time --mean member", "length of 'member'")
