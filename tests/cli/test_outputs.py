"""What the command writes, and how a later run goes on with it."""

import json
import shutil
import threading
import time
from pathlib import Path

import dask
import netCDF4
import numpy as np
import pytest
import torch
import xarray as xr
from commands import CHUNKED, INPUTS, OUTPUTS, PARAM, assert_written
from support import Lambda, mlp

import ftorch_dask as fd
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import lock, store

BOTH = pytest.mark.parametrize("output", ["out.zarr", "out.nc"])


def complaints(path):
    """What a CF checker says of a file."""
    from compliance_checker.suite import CheckSuite

    suite = CheckSuite()
    suite.load_all_available_checkers()
    with netCDF4.Dataset(path) as file:
        groups, errors = suite.run_all(file, ["cf:1.8"], skip_checks=[])["cf:1.8"]

    def messages(results):
        failed = (x for x in results if x.value is False or np.ptp(np.int64(x.value)))
        return {text for x in failed for text in [*x.msgs, *messages(x.children or ())]}

    return messages(groups) | set(errors)


@pytest.mark.parametrize(
    ("file", "var", "carried"),
    [
        ("cam/scam_h1.nc", fd.Var("YOGDT", "lev"), {"time_bnds"}),
        ("orca2/ctorca.nc", fd.Var("sosstsst"), {"nav_lat", "nav_lon"}),
    ],
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_cf_checker_finds_nothing_new(run, published_data, file, var, carried):
    result = fd.Var("result", var.dims, units="1", attrs={"long_name": "a result"})
    fd.Parameterization(torch.nn.Tanh(), var, result).save("m.pt")
    shutil.copy(published_data / file, "real.nc")
    run("apply m.pt real.nc -o out.nc")
    assert complaints("out.nc") - complaints("real.nc") == set()
    assert complaints("real.nc")
    out, given = (xr.load_dataset(name, decode_cf=False) for name in ("out.nc", "real.nc"))
    assert out.encoding["unlimited_dims"] == given.encoding["unlimited_dims"]
    for name in carried:
        np.testing.assert_array_equal(out[name], given[name])


@BOTH
def test_the_output_keeps_its_place(run, placed, output):
    placed.to_netcdf("placed.nc")
    run(f"apply m.pt placed.nc -o {output} --chunks time=4")
    out = xr.load_dataset(output, decode_cf=False)
    given = xr.load_dataset("placed.nc", decode_cf=False)
    for name in set(given.variables) - {"T", "other", "band"}:
        xr.testing.assert_equal(out[name].variable, given[name].variable)
    assert "other" not in out
    assert out.lev.formula_terms == "ap: hyam b: hybm ps: ps"
    assert (out.time.bounds, out.lat.bounds) == ("time_bnds", "lat_bnds")
    assert (out.rain.grid_mapping, out.rain.coordinates) == ("pole", "lat lon")
    assert not {"tracking_id", "variable_id", "coordinates"} & set(out.attrs)


@BOTH
def test_keep(run, refused, placed, output, monkeypatch):
    monkeypatch.setattr("ftorch_dask._io.results.encoding._SMALL_BYTES", 100)
    placed["other"].encoding = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}
    placed.to_netcdf("placed.nc")
    run(f"apply m.pt placed.nc -o {output} --keep other,T --chunks time=4")
    out, given = xr.load_dataset(output), xr.load_dataset("placed.nc")
    for name in ("other", "T", "band"):
        xr.testing.assert_equal(out[name].variable, given[name].variable)
    refused("apply m.pt in.nc -o o.nc --keep area", "no input has")
    refused("apply m.pt in.nc -o o.nc --keep ps --rename rain=ps", "gives too")


@BOTH
def test_mean(run, refused, placed, output):
    placed.to_netcdf("placed.nc")
    run(f"apply m.pt placed.nc -o {output} --mean time --chunks time=4")
    out = xr.load_dataset(output)
    expected = np.nanmean(PARAM(placed).heating.values, 0, "float64")
    np.testing.assert_allclose(out.heating, expected, rtol=1e-6)
    assert (out.heating.dtype, out.heating.cell_methods) == ("float32", "time: mean")
    assert out[out.time.bounds].values.tolist() == placed.time_bnds.values[[0, -1], [0, 1]].tolist()
    run(f"apply m.pt placed.nc -o x{output} --mean time,x")
    assert xr.load_dataset(f"x{output}").rain.dims == ()
    refused("apply m.pt in.nc -o o.nc --mean lon", "the result's dims are")


def test_zarr_3_and_compression(run, refused, interrupted, data):
    interrupted(f"{CHUNKED} --zarr-format 3")
    refused(f"{CHUNKED} --resume", "the options changed")
    assert "Computed 6 of" not in run(f"{CHUNKED} --zarr-format 3 --resume")
    assert json.loads(Path("out.zarr/zarr.json").read_text())["zarr_format"] == 3
    assert_written("out.zarr", data)
    run("apply m.pt in.nc -o out.nc --compress")
    assert assert_written("out.nc", data).heating.encoding["zlib"]
    refused("apply m.pt in.nc -o o.nc --zarr-format 3", "for Zarr")


@BOTH
def test_a_name_that_would_be_a_group(refused, output):
    refused(f"apply m.pt in.nc -o {output} --rename heating=dT/dt", "that is --rename")


@pytest.mark.parametrize(("option", "suffix"), [("", "nc"), ("--zarr-format 2", "zarr")])
def test_each(run, refused, data, option, suffix, monkeypatch):
    monkeypatch.setattr("ftorch_dask._engine.graph.chunks._LEAST_BYTES", 1)
    Path("h").mkdir()
    for step in range(3):
        data[["T"]].isel(time=[step]).to_netcdf(f"h/run.h0.{step}.nc")
    data = data.assign(ps=data.ps.isel(time=0, drop=True))
    data[["ps"]].to_netcdf("h/grid.nc")
    line = f"apply m.pt h/*.nc -o out --each {option}"
    assert len(run(line).splitlines()) == 3
    refused(line, "--overwrite")
    Location.of(f"out/run.h0.1.{suffix}").remove()
    with dask.config.set(num_workers=1):  # which would choose other chunks
        computed = ["Computed 0 of" not in each for each in run(f"{line} --resume").splitlines()]
    assert computed == [False, True, False]
    for step in range(3):
        assert_written(f"out/run.h0.{step}.{suffix}", data.isel(time=[step]))
    fd.Parameterization(mlp(4, 8, 4, seed=1), INPUTS, OUTPUTS).save("m.pt")
    refused(f"{line} --resume", "the model changed")
    refused("apply m.pt h/*.nc -o h --each --overwrite", "over the input")
    data[["ps"]].expand_dims(time=data.time[3:4]).to_netcdf("h/run.h0.3.nc")
    refused(f"{line} --overwrite", "That is for run.h0.3.nc")


@pytest.mark.parametrize("format", [2, 3])
@pytest.mark.parametrize("cuts", [(1, 2, 6), (3, 5, 6), (4, 6)])
def test_append_equals_one_run(run, placed, cuts, format):
    for number, (start, stop) in enumerate(zip((0, *cuts), cuts, strict=False)):
        placed.isel(time=slice(start, stop)).to_netcdf(f"i{number}.nc")
        options = f"--append time --chunks time=2 --zarr-format {format}"
        run(f"apply m.pt i{number}.nc -o out.zarr {options}")
    line = "apply m.pt i[0-9].nc -o out.zarr --append time"
    assert "Computed 0 of" in run(line, warning="6 of these steps already")
    run("apply m.pt i[0-9].nc -o whole.zarr")
    xr.testing.assert_equal(xr.load_dataset("out.zarr"), xr.load_dataset("whole.zarr"))
    assert not list(Path("out.zarr").glob(".unfinished"))


def test_an_append_that_is_cut_short_leaves_the_old_steps(run, refused, interrupted, data):
    run(f"{CHUNKED} --sel time=:2000-01-01T07")
    line = f"{CHUNKED} --sel time=2000-01-01T14: --append time"
    interrupted(line)
    for consolidated in (True, False):
        old = xr.load_dataset("out.zarr", consolidated=consolidated)
        xr.testing.assert_equal(old, PARAM(data.isel(time=[0, 1])))
    refused(f"{line.removesuffix('--append time')} --resume", "--append DIM")
    assert "Computed 1 of 6" in run(f"{line} --resume")
    run(line, warning="4 of these steps already")
    xr.testing.assert_equal(xr.load_dataset("out.zarr"), PARAM(data))


def test_what_cannot_be_appended(run, refused, data):
    data.isel(time=[1, 2]).to_netcdf("first.nc")
    run("apply m.pt first.nc -o out.zarr")
    before, later = xr.load_dataset("out.zarr"), data.isel(time=[3])
    line = "apply m.pt next.nc -o out.zarr --append time"
    for other, option, words in [
        (data.isel(time=[0]), "", "lacks the earlier 2000-01-01T00"),
        (later.assign_coords(x=data.x + 1), "", "'x' differs"),
        (later.drop_vars("time"), "", "needs labels"),
        (later, "--precision bfloat16", "the options changed"),
        (later, "--overwrite", "neither append"),
    ]:
        other.to_netcdf("next.nc")
        refused(f"{line} {option}", words)
    refused("apply m.pt next.nc -o out.nc --append time", "for Zarr")
    data.to_zarr("theirs.zarr", zarr_format=2)
    refused("apply m.pt next.nc -o theirs.zarr --append time", "not written by ftorch_dask")
    xr.testing.assert_identical(xr.load_dataset("out.zarr"), before)
    data.isel(time=[5]).to_netcdf("next.nc")
    run(line, warning="has a gap")


def test_an_unfinished_store_does_not_open(interrupted):
    interrupted()
    with pytest.raises(FileNotFoundError):
        xr.open_zarr("out.zarr.partial")


@pytest.mark.parametrize(("format", "chunk"), [(2, "heating/1.0.0"), (3, "heating/c/1/0/0")])
@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x[:9], lambda x: bytes(len(x))])
def test_resume_redoes_a_damaged_chunk(run, data, format, chunk, damage):
    line, file = f"{CHUNKED} --zarr-format {format} --resume", Path("out.zarr", chunk)
    run(line)
    file.write_bytes(damage(file.read_bytes()))
    assert "Computed 1 of 6" in run(line)
    assert_written("out.zarr", data)


def test_resume_keeps_the_first_runs_chunks(run, interrupted, data, monkeypatch):
    monkeypatch.setattr("ftorch_dask._engine.graph.chunks._LEAST_BYTES", 1)
    with dask.config.set(num_workers=3):
        interrupted("apply m.pt in.nc -o out.zarr")
    with dask.config.set(num_workers=1):
        run("apply m.pt in.nc -o out.zarr --resume")
        run("apply m.pt in.nc -o fresh.zarr")
    chunks = assert_written("out.zarr", data).rain.encoding["chunks"]
    assert chunks < xr.open_zarr("fresh.zarr").rain.encoding["chunks"]


def test_resume_gives_a_chunks_variables_from_one_draw(run):
    twins = Lambda(lambda x: torch.rand_like(x[:, :1]).expand(-1, 4) + 0)
    fd.Parameterization(twins, INPUTS, fd.Concat(fd.Var("heating", "lev"), "rain")).save("in.pt")
    line = "apply in.pt in.nc -o out.zarr --chunks time=1 --resume"
    run(line)
    Path("out.zarr/rain/1.0").unlink()
    assert "Computed 1 of 6" in run(line)
    out = xr.load_dataset("out.zarr")
    assert (out.heating == out.rain).all()


def test_a_store_from_the_first_release_opens_and_is_left_as_it_is(run, refused):
    shutil.unpack_archive(Path(__file__).parents[1] / "data/version_1_store.zip")
    before = xr.load_dataset("out.zarr")
    run("apply m.pt in.nc -o again.zarr")
    xr.testing.assert_allclose(before, xr.load_dataset("again.zarr"), atol=1e-6)
    refused(f"{CHUNKED} --resume", "--overwrite")
    refused(f"{CHUNKED} --append time", "release 0.1 wrote out.zarr")
    xr.testing.assert_identical(xr.load_dataset("out.zarr"), before)


def test_a_store_from_the_second_release_takes_appends(run, refused):
    shutil.unpack_archive(Path(__file__).parents[1] / "data/version_2_store.zip")
    refused("apply m.pt first.nc -o out.zarr --resume", "an earlier release")
    line = "apply m.pt first.nc second.nc -o out.zarr --append time"
    refused(f"{line} --precision bfloat16", "the options changed")
    run(line, warning="2 of these steps already")
    run("apply m.pt first.nc second.nc -o whole.zarr")
    xr.testing.assert_equal(xr.load_dataset("out.zarr"), xr.load_dataset("whole.zarr"))
    refused("apply m.pt second.nc -o seeded.zarr --append time --seed 1", "other numbers")


def test_a_seed_gives_the_same_numbers_in_parts(run, data):
    noisy = fd.Parameterization(mlp(2, 1), fd.Concat("ps", fd.Noise("z")), "y")
    noisy.save("noisy.pt")
    for number in range(2):
        data.isel(time=slice(3 * number, 3 * number + 3)).to_netcdf(f"i{number}.nc")
        run(f"apply noisy.pt i{number}.nc -o out.zarr --append time --seed 5")
    run("apply noisy.pt i[01].nc -o out --each --seed 5")
    parts = xr.concat([xr.load_dataset(f"out/i{number}.nc") for number in range(2)], "time")
    for found in (parts, xr.load_dataset("out.zarr")):
        xr.testing.assert_equal(found, noisy(data, seed=5))
    assert (
        len(run("apply noisy.pt i[01].nc -o some --each --sel time=2000-01-02").splitlines()) == 1
    )


def test_an_input_that_the_model_does_not_convert_keeps_its_units(run, refused, data):
    def step(number, temperature, pressure):
        part = data.isel(time=[number]).copy(deep=True)
        part["T"].attrs["units"], part["ps"].attrs["units"] = temperature, pressure
        part.to_netcdf(f"i{number}.nc")
        return f"apply m.pt i{number}.nc -o out.zarr --append time"

    run(step(0, "K", "Pa"))
    run(step(1, "degC", "pascal"))
    refused(step(2, "K", "hPa"), "'ps' has other units")


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(lock, "BEAT", 0.05)
    monkeypatch.setattr(lock, "PATIENCE", 1.0)


@pytest.mark.parametrize("left", [b"", b'{"host": "node7", "process": [1, 0], "run": "x"}'])
def test_a_lock_from_a_killed_run_elsewhere_is_taken(run, data, hasty, left, monkeypatch):
    monkeypatch.setattr("fcntl.flock", None)
    Path("out.zarr.lock").write_bytes(left)
    run(f"{CHUNKED} --resume", warning="from a run elsewhere")
    assert_written("out.zarr", data)


def test_a_live_run_elsewhere_keeps_its_output(hasty, monkeypatch):
    file = Location.of("out.zarr.lock")
    with lock.held(file, "out.zarr") as confirm:
        monkeypatch.setattr(lock, "_host", lambda: "another node")
        with (
            pytest.warns(match="elsewhere"),
            pytest.raises(RuntimeError, match="Another run is writing"),
            lock.held(file, "out.zarr"),
        ):
            pass
        confirm()
    assert not file.exists()


def test_a_run_that_was_taken_over_stops(refused, hasty, monkeypatch):
    put, taken = store._put, threading.Event()

    def stalled(*args):
        while not taken.is_set():
            Location.of("out.zarr.lock").replace(b'{"run": "another"}')
            time.sleep(0.2)
            if b"another" in Path("out.zarr.lock").read_bytes():
                taken.set()
        put(*args)

    monkeypatch.setattr(store, "_put", stalled)
    refused(CHUNKED, "Another run took over")
    assert not Path("out.zarr").exists()
    assert b"another" in Path("out.zarr.lock").read_bytes()


@pytest.mark.slow
def test_local_workers(run, data):
    run("apply m.pt in.nc -o out.zarr --workers 2 --chunks time=2")
    assert_written("out.zarr", data)


def test_append_keeps_times_and_units_right(run, refused, data):
    def step(name, times, dtype, units="Pa"):
        time = ("time", np.array(times, dtype), {"units": "days since 1850-01-01"})
        part = data.isel(time=slice(len(times))).assign_coords(time=time)
        part.assign(PS=part.ps.assign_attrs(units=units)).to_netcdf(name)
        return f"apply m.pt {name} -o out.zarr --append time --keep PS"

    run(step("a.nc", [54000], "float32"))
    run(step("b.nc", [54000.001], "float64"))
    assert xr.load_dataset("out.zarr", decode_times=False).time.values.tolist() == [
        54000,
        54000.001,
    ]
    refused(step("c.nc", [54000.002], "float64", "hPa"), "'PS' has other units")
    refused(step("d.nc", [54000.003, 54000.002], "float64"), "rising order")


def test_one_level_is_selected_from_the_result(run, refused, data):
    data.assign_coords(lev=[200, 500, 850]).to_netcdf("levels.nc")
    run("apply m.pt levels.nc -o out.nc --sel lev=500")
    np.testing.assert_array_equal(
        xr.load_dataset("out.nc").heating, PARAM(data).heating.isel(lev=1)
    )
    refused("apply m.pt in.nc -o o.nc --sel x=1,x=2", "twice")


def test_resume_refuses_unlabelled_files_in_another_order(refused, interrupted, data):
    for name, steps in {"a.nc": slice(3), "b.nc": slice(3, 6)}.items():
        data.isel(time=steps).drop_vars("time").to_netcdf(name)
    line = "apply m.pt {} -o out.zarr --chunks time=1 --concat-dim time --resume"
    interrupted(line.format("a.nc b.nc"))
    refused(line.format("b.nc a.nc"), "the options changed")
