"""Archives as they are: no file, step or cell is lost or made up in silence."""

import io
import os
from pathlib import Path

import dask
import netCDF4
import numpy as np
import pytest
import torch
import xarray as xr
from commands import PARAM, assert_written
from hypothesis import given, settings, strategies as st
from support import field

import ftorch_dask as fd
from ftorch_dask._cli.arguments import main
from ftorch_dask._io.archives import opening
from ftorch_dask._io.archives.joining import joined


class Sum(torch.nn.Module):
    def forward(self, x):
        return x.sum(1)


def steps(times, value, name="a", units="days since 2000-01-01", **coords):
    values = np.full((len(times), 2), value, "float32")
    time = ("time", times, {"units": units})
    return xr.Dataset({name: (("time", "lat"), values)}, {"time": time, "lat": [0.0, 1], **coords})


def written(path="out.nc"):
    return xr.load_dataset(path, decode_times=False)


@pytest.fixture(autouse=True)
def models(data):
    fd.Parameterization(Sum(), fd.Concat("a"), "y").save("a.pt")
    fd.Parameterization(Sum(), fd.Concat("a", "b"), "y").save("ab.pt")


@settings(max_examples=25)
@given(st.data())
def test_any_cutting_into_files_joins_to_the_whole(draw):
    whole = xr.Dataset({"a": field(time=7, y=5, x=2), "b": field(x=2, time=7), "c": field(y=5)})
    whole = whole.assign_coords(time=np.arange(7), y=-np.arange(5.0))
    files = []
    for name, variable in whole.items():
        parts = [variable]
        for dim in set(variable.dims) - {"x"}:
            cuts = sorted(draw.draw(st.sets(st.integers(1, whole.sizes[dim] - 1), max_size=3)))
            spans = [slice(*ends) for ends in zip([0, *cuts], [*cuts, None], strict=True)]
            parts = [part.isel({dim: span}) for part in parts for span in spans]
        files += [part.to_dataset(name=name) for part in parts]
    files = dict(enumerate(draw.draw(st.permutations(files))))
    got = joined({str(i): each for i, each in files.items()}, ["a", "b", "c"], None)
    picks = {"time": draw.draw(st.slices(7)), "y": draw.draw(st.sampled_from([2, [4, 0, 1]]))}
    xr.testing.assert_equal(got.isel(picks), whole.isel(picks))


def test_two_scenarios_are_refused_by_name(run, refused):
    steps([0, 1], 1).to_netcdf("i_hist.nc")
    steps([2, 3], 45).to_netcdf("i_rcp45.nc")
    steps([2, 3], 85).to_netcdf("i_rcp85.nc")
    refused("apply a.pt i_*.nc -o out.nc", "i_rcp45.nc and i_rcp85.nc each have their own 'a'")
    steps([2, 3, 4], 85).to_netcdf("i_rcp85.nc")
    for option in ("", "--concat-dim time"):
        refused(f"apply a.pt i_*.nc -o out.nc {option}", "for the same 'time', from 2000-01-03")
    steps([2.5, 3.5], 85).to_netcdf("i_rcp85.nc")
    refused("apply a.pt i_*.nc -o out.nc", "overlap along 'time', from 2000-01-03T12")
    steps([2, 3], 85).to_netcdf("i_rcp85.nc")
    run("apply a.pt i_rcp*.nc -o out.nc --concat-dim scenario")
    assert written().y[:, :, 0].values.tolist() == [[45, 45], [85, 85]]


@pytest.mark.parametrize("option", ["", "--concat-dim time"])
@pytest.mark.parametrize("names", ["aba", "aab", "baa"])
def test_a_file_that_lacks_the_input_is_named(refused, names, option):
    for time, name in enumerate(names):
        steps([time], time, name).to_netcdf(f"i{time}.nc")
    refused(f"apply a.pt i[0-9].nc -o out.nc {option}", f"i{names.index('b')}.nc lacks ['a']")


def test_a_file_of_another_variable_is_mentioned(run):
    steps([0, 1], 1).to_netcdf("i_a.nc")
    steps([0, 1], 2, "b").to_netcdf("i_b.nc")
    run("apply a.pt i_*.nc -o out.nc", warning="Nothing is read from i_b.nc")


def test_a_gap_is_named(run):
    steps([0, 1, 2], 1).to_netcdf("i0.nc")
    steps([6, 7], 2).to_netcdf("i1.nc")
    run("apply a.pt i[0-9].nc -o gap.nc", warning="gap between 2000-01-03T00:00:00 and 2000-01-07")
    steps([0, 31, 59, 90, 120], 1).to_netcdf("months.nc")
    run("apply a.pt months.nc -o months.zarr")


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [("f4", {}), ("f8", {"missing_value": -1.0}), ("i2", {"scale_factor": 0.5}), ("i4", {})],
)
def test_cells_that_were_never_written(run, refused, format, dtype, attrs):
    with netCDF4.Dataset("i.nc", "w", format=format) as file:
        file.createDimension("x", 4)
        file.createVariable("a", dtype, ("x",)).setncatts(attrs)
        file["a"][:2] = 3
    if dtype == "i4":
        refused("apply a.pt i.nc -o out.nc", "never written")
    else:
        run("apply a.pt i.nc -o out.nc")
        np.testing.assert_array_equal(written().y, [3, 3, np.nan, np.nan])


@pytest.mark.parametrize("format", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
@pytest.mark.parametrize("records", [(), ("i2",), ("i2", "f8")])
def test_the_length_of_a_classic_file_is_known_to_the_byte(refused, format, records):
    with netCDF4.Dataset("i.nc", "w", format=f"NETCDF3_{format}") as file:
        file.setncatts({"history": "x" * 1001, "numbers": np.arange(3, dtype="i2")})
        file.createDimension("time", None)
        file.createDimension("x", 3)
        file.createVariable("a", "f4", ("x",))[:] = 1
        for number, dtype in enumerate(records):
            file.createVariable(f"v{number}", dtype, ("time", "x"))[:4] = np.ones((4, 3))
    content = Path("i.nc").read_bytes()
    assert opening.classic_bytes_needed(io.BytesIO(content)) == len(content)
    for size in (len(content) - 1, 500):
        os.truncate("i.nc", size)
        refused("apply a.pt i.nc -o out.nc", "truncated")


def test_check_reports_values_outside_each_files_valid_range(run):
    for name, scale, values in (("i0", 0.5, [100, 250]), ("i1", 0.5, [100, 254])):
        attrs = {"valid_range": np.array([0, 250], "u1"), "scale_factor": scale}
        xr.Dataset({"a": ("x", np.array(values, "u1"), attrs)}).to_netcdf(f"{name}.nc")
    assert "valid" not in run("check a.pt i0.nc")
    assert "valid range of 0 to 125, such as 127" in run("check a.pt i1.nc")
    findings = fd.load("a.pt").check(xr.load_dataset("i1.nc")).findings
    assert [level for level, text in findings if "valid range" in text] == ["warning"]


@pytest.mark.parametrize("output", ["out.nc", "out.zarr"])
@pytest.mark.parametrize(
    "units", ["months since 1958-1-1", "days since 0000-00-00", "day as %Y%m%d"]
)
def test_times_that_cannot_be_decoded_pass_through(run, units, output):
    steps([0.5], 1, units=units).to_netcdf("i0.nc")
    steps([1.5], 2, units=units).to_netcdf("i1.nc")
    run(f"apply a.pt i[0-9].nc -o {output}")
    time = written(output).time
    assert (time.values.tolist(), time.attrs) == ([0.5, 1.5], {"units": units})


@pytest.mark.parametrize("option", ["", "--concat-dim time"])
@pytest.mark.parametrize(
    ("origins", "calendar"),
    [
        (["2261-01-01", "2263-01-01"], "proleptic_gregorian"),
        (["2000-01-01", "2000-01-01 07:00:00"], "standard"),
        (["0001-01-01", "0001-02-30"], "360_day"),
    ],
)
def test_files_that_count_from_their_own_dates(run, origins, calendar, option):
    for number, origin in enumerate(origins):
        part = steps([0], number, units=f"days since {origin}")
        part.time.attrs |= {"calendar": calendar, "bounds": "edges"}
        part.assign(edges=(("time", "nb"), [[0, 0.25]])).to_netcdf(f"i{number}.nc")
    run(f"apply a.pt i[0-9].nc -o out.nc {option}")
    coder = xr.coders.CFDatetimeCoder(use_cftime=True)
    out, *parts = (xr.load_dataset(x, decode_times=coder) for x in ("out.nc", "i0.nc", "i1.nc"))
    xr.testing.assert_equal(out.edges, xr.concat([part.edges for part in parts], "time"))


def test_calendars_and_dates_that_do_not_fit(refused):
    steps([0], 1, units="months since 1958-1-1").to_netcdf("i0.nc")
    steps([0], 1, units="months since 1959-1-1").to_netcdf("i1.nc")
    refused("apply a.pt i[0-9].nc -o out.nc", "cannot be read as dates")
    other = steps([1], 1, units="months since 1958-1-1")
    other.time.attrs["calendar"] = "noleap"
    other.to_netcdf("i1.nc")
    refused("apply a.pt i[0-9].nc -o out.nc", "'noleap' in i1.nc")


def test_scalar_coordinates_that_differ(run, refused):
    for time in (0, 1):
        steps([time], 1, "a", height=2.0, start=time).to_netcdf(f"tas{time}.nc")
        steps([time], 2, "b", height=10.0, start=time).to_netcdf(f"uas{time}.nc")
    run("apply ab.pt ?as?.nc -o out.nc")
    assert (written().y == 3).all()
    assert "height" not in written().variables
    assert written().start.values.tolist() == [0, 1]
    steps([0], 1, "a", member=1).to_netcdf("a.nc")
    steps([0], 2, "b", member=2).to_netcdf("b.nc")
    refused("apply ab.pt a.nc b.nc -o other.nc", "their own 'member'")


@pytest.mark.parametrize("option", ["", "--concat-dim time"])
def test_a_refusal_names_the_coordinate_that_differs(refused, option):
    steps([0], 1).to_netcdf("i0.nc")
    steps([1], 2, lat=[0, 1 + 1e-7]).to_netcdf("i1.nc")
    refused(
        f"apply a.pt i[0-9].nc -o out.nc {option}", "'lat' has 1.0 for i0.nc where it has 1.0000001"
    )


@pytest.mark.parametrize("source", ["grouped.nc", "grouped.zarr"])
def test_groups(run, refused, data, source):
    tree = xr.DataTree.from_dict({"Grid/atm": data})
    tree.to_netcdf(source) if source.endswith("nc") else tree.to_zarr(source, zarr_format=2)
    refused(f"apply m.pt {source} -o out.nc", "atm']: choose one. Here, that is --group")
    refused(f"apply m.pt {source} -o out.nc --group ocean", "has no group 'ocean'")
    run(f"apply m.pt {source} -o out.nc --group Grid/atm")
    assert_written("out.nc", data)


@pytest.mark.parametrize("option", ["", "--concat-dim time"])
def test_a_grid_file_beside_the_history(run, option):
    for time in (0, 1):
        part = steps([time], time)
        part.a.attrs["cell_measures"] = "area: areacella"
        part.to_netcdf(f"i{time}.nc")
    grid = {"b": ("lat", [10.0, 20]), "areacella": ("lat", [3.0, 4]), "depth": ("lat", [5.0, 6])}
    xr.Dataset(grid, {"lat": [0.0, 1], "time": [-9]}).to_netcdf("grid.nc")
    run(f"apply ab.pt i0.nc grid.nc i1.nc -o out.nc --keep depth {option}")
    out = written()
    assert out.y.values.tolist() == [[10, 20], [11, 21]]
    assert (out.y.cell_measures, out.areacella[1], out.depth[1]) == ("area: areacella", 4, 6)


def test_units_correct_a_wrong_label(run, refused, data):
    data.assign(T=(data["T"] - 273.15).assign_attrs(units="C")).to_netcdf("coulombs.nc")
    refused("apply m.pt coulombs.nc -o out.nc", "--units NAME=UNITS")
    refused("apply m.pt coulombs.nc -o out.nc --units t=degC", "no input has")
    run("apply m.pt coulombs.nc -o out.nc --units T=degC")
    out = xr.load_dataset("out.nc")
    xr.testing.assert_allclose(out, PARAM(data), atol=1e-5)
    assert out.history.endswith("ftorch-dask: --units T=degC")


@pytest.mark.parametrize(
    ("text", "picks"),
    [
        ("time=2000-01-02", {"time": slice(4, 6)}),
        ("time=2000-01-01T07:00:2000-01-01T21:00:00", {"time": slice(1, 4)}),
        ("time=:2000-01-01,x=1:3", {"time": slice(4), "x": slice(1, 4)}),
        ("time=2000-01-02T11", {"time": [5]}),
        ("x=2", {"x": 2}),
        ("x=2.5:", {"x": slice(3, None)}),
    ],
)
def test_sel(run, data, text, picks):
    run(f"apply m.pt in.nc -o out.zarr --sel {text}")
    xr.testing.assert_equal(xr.load_dataset("out.zarr"), PARAM(data.isel(picks)))


def test_sel_on_falling_labels_model_calendars_and_halos(run, refused, data):
    data["time"] = xr.date_range("0001-02-29", periods=6, calendar="360_day")
    data.assign_coords(x=np.float32([0.4, 0.3, 0.2, 0.1, 0])).to_netcdf("i.nc")
    param = fd.Parameterization(torch.nn.Conv1d(3, 1, 3), fd.Var("T", "lev"), "w", halo={"x": 1})
    param.save("cnn.pt")
    run("apply cnn.pt i.nc -o out.nc --boundary x=periodic --sel time=0001-03,x=0.1:0.3")
    expected = param(data, boundary={"x": "periodic"}).w[2:, 1:4]
    np.testing.assert_allclose(xr.load_dataset("out.nc").w, expected, rtol=1e-5)
    refused("apply m.pt in.nc -o o.nc --sel time=1999", "runs from 2000-01-01")
    refused("apply m.pt in.nc -o o.nc --sel x=3:1", "does not wrap")
    refused("apply m.pt in.nc -o o.nc --sel lev=1", "labelled dims")


@pytest.mark.parametrize("stored", [None, (1, 3, 64, 128), (16, 3, 256, 128), (16, 3, 8, 8)])
def test_default_chunks_follow_the_result_and_the_file(stored):
    """The result is thirty times the input."""
    wide = fd.Parameterization(torch.nn.Linear(3, 90), fd.Var("a", "lev"), fd.Var("y", "k"))
    wide.save("wide.pt")
    given = xr.Dataset({"a": (("time", "lev", "y_", "x"), np.ones((16, 3, 256, 128), "f4"))})
    given.to_netcdf("i.nc", encoding={"a": {"chunksizes": stored, "zlib": bool(stored)}})
    with dask.config.set(num_workers=2):
        assert main("apply wide.pt i.nc -o out.zarr".split()) == 0
    y = xr.open_zarr("out.zarr").y
    assert 6 <= y.data.npartitions <= 16
    for ours, theirs in zip(y.data.chunksize, stored or (1, 3, 1, 1), strict=True):
        assert ours % theirs == 0 or theirs % ours == 0


def test_unlabelled_steps_that_lack_the_input_are_not_passed_over(refused):
    for time, name in enumerate("aba"):
        steps([time], time, name).drop_vars("time").to_netcdf(f"i{time}.nc")
    refused("apply a.pt i[0-9].nc -o out.nc --concat-dim time", "i1.nc lacks ['a']")


def test_steps_with_no_dim_beside_a_grid_file_that_has_one(run, refused, data):
    data = data.drop_vars("time").assign(ps=data.ps.isel(time=0, drop=True))
    for step in range(2):
        data[["T"]].isel(time=step).to_netcdf(f"i{step}.nc")
    data[["ps"]].assign(lat=data["T"][:1, 0].assign_attrs(units="degrees_north")).to_netcdf(
        "grid.nc"
    )
    run("apply m.pt i[0-9].nc grid.nc -o out.nc --concat-dim time")
    xr.testing.assert_equal(xr.load_dataset("out.nc"), PARAM(data.isel(time=[0, 1])))
    data[["T"]].isel(time=0).rename(T="other").to_netcdf("i2.nc")
    refused("apply m.pt i[0-9].nc grid.nc -o o.nc --concat-dim time", "i2.nc lacks ['T']")
