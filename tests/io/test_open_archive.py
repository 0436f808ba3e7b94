"""Many files as one lazy Dataset, with exact dates and every step accounted for."""

import functools
import http.server
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import cftime
import dask
import netCDF4
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import HealthCheck, given, settings, strategies as st
from support import field

import ftorch_dask as fd
from ftorch_dask._io.archives import times
from ftorch_dask._io.archives.lazy import input_files

DAYS = "days since 2000-01-01"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def steps(numbers, offset=0, units=DAYS, **attrs):
    """`a` is each step's number."""
    values = np.add.outer(np.asarray(numbers, float) + offset, [0, 0.5])
    return xr.Dataset(
        {"a": (("time", "x"), values)}, {"time": ("time", numbers, {"units": units, **attrs})}
    )


def test_it_equals_xarray_on_one_file(placed):
    placed.to_netcdf("placed.nc")
    with fd.open_archive(Path("placed.nc")) as data:
        assert data["T"].chunks is not None
        xr.testing.assert_identical(data, xr.load_dataset("placed.nc"))
    with fd.open_archive("placed.nc", "T", chunks={"time": 4, "x": -1}) as data:
        assert data["T"].chunks == ((4, 2), (3,), (5,))
        assert {"area", "time_bnds", "lat"} <= set(data.variables)
        assert "other" not in data


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"paths": "absent*.nc"}, "No local file"),
        ({"paths": []}, "empty"),
        ({"variables": []}, "empty"),
        ({"variables": ["b"]}, "no input has"),
        ({"units": {"b": "K"}}, "no input has"),
        ({"chunks": {"tiem": 1}}, "tiem"),
        ({"chunks": {"time": 0}}, "whole number"),
    ],
)
def test_mistakes(arguments, words):
    steps([0]).to_netcdf("a.nc")
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        fd.open_archive(**{"paths": "a.nc"} | arguments)


def test_default_chunks_cut_time_and_keep_columns_whole():
    xr.Dataset({"a": field(time=4, lev=8, lat=16, lon=16)}).to_netcdf("a.nc")
    for size, chunk in {"64KiB": (2, 8, 16, 16), "8KiB": (1, 8, 4, 16)}.items():
        with dask.config.set({"array.chunk-size": size}):
            assert fd.open_archive("a.nc").a.data.chunksize == chunk


def test_unpacked_values_are_written_back_as_they_are():
    packed = {"a": {"dtype": "i2", "scale_factor": 0.5, "missing_value": -1}}
    steps([0, 1]).to_netcdf("a.nc", encoding=packed)
    fd.open_archive("a.nc").to_netcdf("b.nc")
    xr.testing.assert_equal(xr.load_dataset("b.nc"), xr.load_dataset("a.nc"))


@pytest.mark.parametrize("concat_dim", [None, "time"])
@pytest.mark.parametrize(
    "parts",
    [
        [[0, 1, 2], [2, 3]],
        [[0, 1, 2], [1, 2, 3]],
        [[0, 1, 2, 3], [1]],
        [[0, 1], [0, 1], [2, 3]],
        [[0, 1, 2, 1, 2, 3]],
    ],
)
def test_a_restart_is_kept_once_or_refused_by_name(parts, concat_dim):
    for number, part in enumerate(parts):
        steps(part).to_netcdf(f"r{number}.nc")
    with fd.open_archive("r*.nc", concat_dim=concat_dim) as data:
        xr.testing.assert_equal(data, xr.decode_cf(steps([0, 1, 2, 3])))
    changed = steps(parts[0])
    changed.a[2 if 2 in parts[0] and [1] not in parts else 1, 1] += 1e-9
    changed.to_netcdf("r0.nc")
    words = "r0.nc and r1.nc" if len(parts) > 1 else "r0.nc has two"
    with pytest.raises(ValueError, match=f"{words} .* for the same 'time'"):
        fd.open_archive("r*.nc", concat_dim=concat_dim)


def test_a_restart_with_its_own_origin_bounds_and_clock():
    first = steps([0, 1], bounds="edges").assign(edges=(("time", "nb"), [[-1, 0], [0, 1]]))
    second = steps([0, 24], units="hours since 2000-01-02", bounds="edges")
    second = second.assign(a=steps([1, 2]).a.variable, edges=(("time", "nb"), [[0, 0], [0, 24]]))
    first.assign(written=("time", ["09:00", "09:01"])).to_netcdf("a.nc")
    second.assign(written=("time", ["17:00", "17:01"])).to_netcdf("b.nc")
    data = fd.open_archive("?.nc")
    assert data.edges.dt.day.values.tolist() == [[31, 1], [1, 2], [2, 3]]
    assert data.written.values.tolist() == ["09:00", "09:01", "17:01"]


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["standard", "proleptic_gregorian", "noleap", "360_day", "julian", None]),
    st.sampled_from(["days since 0001-01-01", "hours since 1850-01-01", "days since 2301-01-01"]),
    st.sampled_from([1, 600, 3600, 25200]),
    st.sampled_from([1900, 2000, 2400]),
)
def test_dates_are_exact_and_go_back_to_the_same_numbers(calendar, units, seconds, year):
    how = {"calendar": calendar or "standard", "use_cftime": True}
    dates = xr.date_range(f"{year}-01-01", periods=9, freq=f"{seconds}s", **how)
    numbers = cftime.date2num(dates.values, units, how["calendar"]).astype("float64")
    numbers[3] = np.nextafter(numbers[3], np.inf) if numbers[3] else 0  # as a running sum gives
    stored = steps(numbers, units=units, **{"calendar": calendar} if calendar else {})
    data = times.decoded(stored)
    assert list(data.time.dt.strftime("%F %T %f").values) == list(dates.strftime("%F %T %f"))
    xr.testing.assert_identical(times.as_numbers(data.isel(time=[3, 5])), stored.isel(time=[3, 5]))


def test_single_precision_hours_are_whole():
    steps(np.float32(54000 + np.arange(24) / 24), units="days since 1850-01-01").to_netcdf("a.nc")
    data = fd.open_archive("a.nc")
    assert (np.diff(data.time) == np.timedelta64(1, "h")).all()
    assert times.as_numbers(data).time.dtype == "float32"


@pytest.mark.parametrize("calendars", [("standard", "proleptic_gregorian"), (None, "gregorian")])
@pytest.mark.parametrize("order", [1, -1])
def test_gregorian_calendars_join_by_their_dates(calendars, order):
    """From year 1, the same number is two days later in the proleptic calendar."""
    units = "days since 0001-01-01"
    for day, name in enumerate(calendars[::order], 1):
        date = cftime.datetime(2000, 1, day, calendar=name or "standard")
        attrs = {"calendar": name} if name else {}
        steps([int(cftime.date2num(date, units))], units=units, **attrs).to_netcdf(f"{day}.nc")
    data = fd.open_archive("?.nc")
    np.testing.assert_array_equal(data.time, pd.date_range("2000", periods=2))
    assert times.as_numbers(data).time.attrs.get("calendar") == calendars[::order][0]
    data.to_netcdf("out.netcdf")
    np.testing.assert_array_equal(xr.load_dataset("out.netcdf").time, data.time)


def test_gregorian_calendars_do_not_join_before_the_reform():
    for day, name in enumerate(["standard", "proleptic_gregorian"]):
        steps([day], units="days since 1500-01-01", calendar=name).to_netcdf(f"{day}.nc")
    with pytest.raises(ValueError, match="'proleptic_gregorian' in 1.nc"):
        fd.open_archive("?.nc")


@pytest.mark.parametrize("calendar", [{}, {"calendar": "proleptic_gregorian"}])
def test_bounds_with_units_of_their_own_go_with_their_time(calendar):
    old = {"units": "hours since 1-1-1"}
    start = cftime.date2num(cftime.DatetimeGregorian(2000, 1, 1), old["units"])
    for name, ends, attrs in [("a", [start, start + 24], old), ("b", [1, 2], {"units": DAYS})]:
        own = calendar if name == "b" else {}
        edges = xr.Dataset({"edges": (("time", "nb"), [ends], attrs)})
        edges.merge(steps(ends[:1], bounds="edges", **attrs, **own)).to_netcdf(f"{name}.nc")
    assert fd.open_archive("?.nc").edges.dt.day.values.tolist() == [[1, 2], [2, 3]]


def test_a_range_of_each_files_own_times_is_dropped():
    for month in (1, 2):
        ranges = {"valid_max": 31, "actual_range": [0, 30]}
        steps([0], units=f"days since 2000-0{month}-01", **ranges).to_netcdf(f"{month}.nc")
    assert "actual_range" not in fd.open_archive("?.nc").time.attrs
    assert "valid_max" not in fd.open_archive("?.nc").time.attrs


@pytest.mark.parametrize("letters", [False, True])
def test_dates_in_text_label_the_steps(letters):
    for name, hours in {"a": [6, 9], "b": [0, 3, 6]}.items():
        text = np.array([f"2005-08-28_{hour:02}:00:00" for hour in hours], "S")
        text = (("Time", "n"), text.view("S1").reshape(-1, 19)) if letters else ("Time", text)
        xr.Dataset({"Times": text, "a": ("Time", hours)}).to_netcdf(f"{name}.nc")
    data = fd.open_archive("?.nc")
    assert data.Time.dt.hour.values.tolist() == data.a.values.tolist() == [0, 3, 6, 9]


def test_labels_in_other_units_are_not_joined():
    steps([0, 1], units="hours").to_netcdf("a.nc")
    steps([120, 180], units="minutes").to_netcdf("b.nc")
    for concat_dim in (None, "time"):
        with pytest.raises(ValueError, match="'hours' in a.nc but 'minutes' in b.nc"):
            fd.open_archive("?.nc", concat_dim=concat_dim)


def test_a_wrong_label_can_be_corrected():
    for day, units in enumerate(["K", "kelvins?"]):
        steps([day]).assign(a=lambda x, units=units: x.a.assign_attrs(units=units)).to_netcdf(
            f"{day}.nc"
        )
    with pytest.raises(ValueError, match="units=") as caught:
        fd.open_archive("?.nc")
    assert caught.value.option == "units"
    assert fd.open_archive("?.nc", units={"a": "K"}).a.units == "K"


@pytest.mark.parametrize("dtype", ["i2", "i8", "u2", "u4", "u8"])
def test_integers_that_were_never_written_are_refused(dtype):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 2)
        file.createVariable("a", dtype, ("x",))[0] = 1
    data = fd.open_archive("a.nc", chunks={"x": 1})
    assert data.a[0].values == 1
    with pytest.raises(ValueError, match="never written"):
        data.load()


@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_a_time_that_was_never_written_gets_no_date(dtype):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("a", "f4", ("time",))[:2] = 1
        file.createVariable("time", dtype, ("time",)).setncatts(
            {"units": DAYS, "calendar": "noleap"}
        )
        file["time"][0] = 5
    with pytest.warns(UserWarning, match="never written"):
        np.testing.assert_array_equal(fd.open_archive("a.nc").time, [5, np.nan])


def test_numbered_files_with_no_labels_keep_their_order():
    for step in (1, 2, 10):
        xr.Dataset({"a": ("x", [float(step)])}).to_netcdf(f"step{step}.nc")
    assert fd.open_archive("step*.nc", concat_dim="time").a.values.ravel().tolist() == [1, 2, 10]
    with pytest.raises(ValueError, match="step10.nc comes before step2.nc"):
        fd.open_archive(sorted(Path().glob("step*.nc")), concat_dim="time")


def test_the_files_behind_a_result_are_known():
    steps([0, 1]).to_netcdf("a.nc")
    steps([2]).to_zarr("b.zarr", zarr_format=2)
    xr.Dataset({"depth": ("x", [1.0, 2])}).to_netcdf("grid.nc")
    data = fd.open_archive(["a.nc", "b.zarr", "grid.nc"])
    out = fd.Parameterization(torch.nn.Tanh(), "a", "y")(data).mean("x")
    first, second, grid = input_files(pickle.loads(pickle.dumps(out)))
    np.testing.assert_array_equal(first.labels("time"), data.time[:2])
    assert grid.labels("time") is None
    assert not any(each.changed() for each in (first, second, grid))
    os.utime("b.zarr/a/0.0", ns=(0, 0))
    Path("grid.nc").unlink()
    assert [each.changed() for each in (first, second, grid)] == [False, True, True]
    assert input_files(steps([0]).chunk()) == input_files(steps([0])) == []


def test_names_follow_the_files():
    steps([0, 1]).to_netcdf("a.nc")
    name = fd.open_archive("a.nc").a.data.name
    assert fd.open_archive("a.nc").a.data.name == name
    assert fd.open_archive("a.nc", chunks={"time": 1}).a.data.name != name
    os.utime("a.nc", ns=(0, 0))
    assert fd.open_archive("a.nc").a.data.name != name


@pytest.mark.slow
def test_names_are_the_same_in_another_process():
    steps([0, 1]).to_netcdf("a.nc")
    script = "import ftorch_dask as fd; print(fd.open_archive('a.nc').a.data.name)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == fd.open_archive("a.nc").a.data.name


@pytest.fixture
def server(tmp_path):
    """A web server on loopback that serves files, and lists no folder."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if Path(self.translate_path(self.path)).is_dir():
                return self.send_error(403)
            return super().send_head()

        def log_message(self, *args):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as found:
        threading.Thread(target=found.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{found.server_port}"
        found.shutdown()


@pytest.mark.parametrize("format", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_consolidated_store_over_http(server, format):
    steps([0, 1, 2]).chunk(time=2).to_zarr("a.zarr", zarr_format=format, consolidated=True)
    data = fd.open_archive(f"{server}/a.zarr")
    xr.testing.assert_equal(data, xr.decode_cf(steps([0, 1, 2])))
    (file,) = input_files(data)
    assert not file.changed()
    steps([3]).to_zarr("a.zarr", append_dim="time", consolidated=True)
    for document in [*Path("a.zarr").glob(".z*"), *Path("a.zarr").glob("*.json")]:
        os.utime(document, (0, 0))  # a server's times are only to the second
    assert file.changed()
    with pytest.raises(FileNotFoundError):
        fd.open_archive(f"{server}/absent.zarr")


def test_a_store_that_cannot_be_listed_needs_consolidated_metadata(server):
    steps([0]).to_zarr("a.zarr", zarr_format=2, consolidated=False)
    with pytest.raises(ValueError, match="onsolidated"):
        fd.open_archive(f"{server}/a.zarr")


def test_stale_consolidated_metadata_hides_no_step():
    steps([0]).to_zarr("a.zarr", zarr_format=2, consolidated=True)
    stale = Path("a.zarr/.zmetadata").read_bytes()
    xr.decode_cf(steps([1])).to_zarr("a.zarr", append_dim="time")
    Path("a.zarr/.zmetadata").write_bytes(stale)
    assert fd.open_archive("a.zarr").sizes["time"] == 2


@pytest.mark.parametrize(("dtype", "day"), [("f4", 2), ("f8", 2), ("f8", 1)])
def test_single_precision_hours_stay_whole_beside_other_files(dtype, day):
    hours = np.arange(24) / 24
    steps(hours.astype("f4")).to_netcdf("a.nc")
    steps((hours + 2 - day).astype(dtype), units=f"days since 2000-01-0{day}").to_netcdf("b.nc")
    assert (fd.open_archive("?.nc").time == pd.date_range("2000", periods=48, freq="h")).all()


def test_files_whose_times_differ_only_by_rounding_are_joined():
    steps(np.cumsum(np.full(5, 1 / 144))).to_netcdf("a.nc")
    steps(np.arange(10, 60, 10), units="minutes since 2000-01-01").rename(a="b").to_netcdf("b.nc")
    assert list(fd.open_archive("?.nc").time.dt.minute) == [10, 20, 30, 40, 50]


@pytest.mark.parametrize("units", ["months since 2000-01-01", "days", "Days Since 2000-01-03"])
def test_equal_numbers_in_other_units_are_no_restart(units):
    steps([0, 1], units="Days Since 2000-01-01").to_netcdf("a.nc")
    steps([0, 1], units=units).to_netcdf("b.nc")
    with pytest.raises(ValueError, match="'time' is in"):
        fd.open_archive("?.nc")


def test_a_grid_is_loaded_and_its_fields_are_not():
    grid = {name: (("j", "i"), np.ones((2, 3))) for name in ("lat", "lon")}
    xr.Dataset({"a": field(j=2, i=3)}, grid).to_netcdf("a.nc")
    data = fd.open_archive("a.nc")
    data.close()
    Path("a.nc").unlink()
    assert data.a.chunks
    assert data.lat.values.sum() == 6


def test_a_restart_repeats_a_time_whose_float_differs_in_the_last_bit():
    first = steps(np.arange(6) * (1 / 24))
    second = steps(np.arange(5, 8) / 24)
    assert first.time[-1] != second.time[0]
    first.to_netcdf("a.nc")
    (second + 99).to_netcdf("b.nc")
    with pytest.raises(ValueError, match=r"a\.nc and b\.nc each have their own 'a'"):
        fd.open_archive(["a.nc", "b.nc"])
    second.a[0] = first.a[-1]
    second.to_netcdf("c.nc")
    assert fd.open_archive(["a.nc", "c.nc"]).time.dt.hour.values.tolist() == list(range(8))


def test_half_hours_that_a_late_float32_holds_exactly():
    numbers = np.float32(730000 + (1.5 + 3 * np.arange(8)) / 24)
    steps(numbers, units="days since 0001-01-01", calendar="noleap").to_netcdf("a.nc")
    fd.write(data := fd.open_archive("a.nc"), "a.zarr")
    for each in (data, xr.open_zarr("a.zarr")):
        np.testing.assert_array_equal(each.time, xr.load_dataset("a.nc").time)


def test_bounds_that_leave_their_time_keep_its_units():
    given = steps([1.0, 2.0], bounds="edges", calendar="noleap")
    given.assign(edges=(("time", "ends"), [[0.0, 1], [1, 2]])).to_netcdf("a.nc")
    data = fd.open_archive("a.nc")
    fd.write(data := data.assign_coords(time=data.edges[:, 0].variable), "b.nc")
    xr.testing.assert_equal(xr.load_dataset("b.nc"), data)


def test_dates_that_the_first_archives_whole_days_cannot_hold():
    steps([730000, 730001], units="days since 0001-01-01", calendar="noleap").to_netcdf("a.nc")
    steps([10, 20, 30], units="minutes since 2001-01-05", calendar="noleap").to_netcdf("b.nc")
    fd.write(both := xr.concat(map(fd.open_archive, ["a.nc", "b.nc"]), "time"), "both.nc")
    xr.testing.assert_equal(xr.load_dataset("both.nc"), both)


def test_two_spellings_of_a_unit_join():
    for day, units in enumerate(["m/s", "m s-1"]):
        (data := steps([day])).a.attrs["units"] = units
        data.to_netcdf(f"{day}.nc")
    assert fd.open_archive("?.nc").a.attrs["units"] == "m/s"


def test_a_field_that_lacks_the_dim_of_its_one_date():
    for day in range(2):
        (data := steps([day])).assign(a=data.a.variable[0]).to_netcdf(f"{day}.nc")
    xr.testing.assert_equal(fd.open_archive("?.nc", concat_dim="time"), xr.decode_cf(steps([0, 1])))


def test_grids_with_other_poles_neither_join_nor_append():
    for day, pole in enumerate([39.25, 40.0]):
        attrs = {"grid_mapping_name": "rotated", "grid_north_pole_latitude": pole}
        steps([day]).assign(pole=((), 0, attrs)).to_netcdf(f"{day}.nc")
    with pytest.raises(ValueError, match="another grid mapping in 1"):
        fd.open_archive("?.nc")
    fd.write(fd.open_archive("0.nc"), "out.zarr")
    with pytest.raises(ValueError, match="'pole' differs"):
        fd.write(fd.open_archive("1.nc"), "out.zarr", append="time")


def test_mpas_dates_are_in_its_own_calendar():
    texts = [b"2004-02-28_00:00:00", b"2004-03-01_00:00:00"]
    data = xr.Dataset({"a": ("Time", [0.0, 1]), "xtime": ("Time", texts)})
    data.assign_attrs(config_calendar_type="noleap").to_netcdf("mpas.nc")
    expected = xr.date_range("2004-02-28", periods=2, calendar="noleap")
    assert fd.open_archive("mpas.nc").indexes["Time"].equals(expected)


def test_files_join_only_if_their_numbers_mean_the_same():
    for n, method in enumerate(["mean", "mean (interval: 30 minutes)", "maximum"]):
        values = "time", [1.0], {"cell_methods": f"time: {method}"}
        xr.Dataset({"a": values}, {"time": [n]}).to_netcdf(f"{n}.nc")
    assert fd.open_archive("[01].nc").a.cell_methods == "time: mean"
    with pytest.raises(ValueError, match=r"'time: mean' in .*0.nc but 'time: maximum' in"):
        fd.open_archive("[02].nc", ["a"])
