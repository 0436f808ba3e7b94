"""The command's ensembles and rollouts."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import INPUTS, STALLING
from support import field, mlp

import ftorch_dask as fd
from ftorch_dask._workflows.rollout import stepping

MEMORY = fd.Parameterization(
    mlp(7, 8, 5),
    fd.Concat(*INPUTS.variables, fd.Var("h", "slot"), fd.Noise("z")),
    fd.Concat(fd.Var("heating", "lev", units="K day-1"), fd.Var("h_new", "slot")),
    sizes={"slot": 2},
    state={"h_new": "h"},
)
LINE = "apply memory.pt in.nc --along time --initial h=0 --tendencies heating=T --dt 25200"
OPTIONS = {"initial": {"h": 0}, "tendencies": {"heating": "T"}, "dt": 25200}


@pytest.fixture
def data(data):
    MEMORY.save("memory.pt")
    data = data.fillna(0)
    data.to_netcdf("in.nc")
    return data


@pytest.mark.parametrize("output", ["out.zarr", "out.nc"])
def test_a_rollout(run, data, output):
    run(
        f"{LINE} -o {output} --seed 4 --members 2 --every 2 --steps 5 --chunks time=3,x=2 --keep ps"
    )
    out, expected = (
        xr.load_dataset(output),
        MEMORY.rollout(data, "time", seed=4, members=2, every=2, steps=5, **OPTIONS),
    )
    xr.testing.assert_equal(out.drop_vars("ps"), expected)
    xr.testing.assert_equal(out.ps, data.ps[::2])
    assert out.ftorch_seed == 4


def test_a_start_from_a_file(run, refused, data):
    start = xr.Dataset({"h": field(x=5, slot=2)})
    start.to_netcdf("start.nc")
    run("apply memory.pt in.nc -o out.nc --along time --initial start.nc --seed 0")
    xr.testing.assert_equal(
        xr.load_dataset("out.nc"), MEMORY.rollout(data, "time", initial=start, seed=0)
    )
    refused(
        "apply memory.pt in.nc -o start.nc --along time --initial start.nc --overwrite",
        "over the input",
    )
    refused("apply memory.pt in.nc -o o.nc --along time", "--initial")
    refused("apply m.pt in.nc -o o.nc --every 2", "--along")
    data.drop_vars("time").to_netcdf("in.nc")
    refused(f"{LINE} -o o --each --seed 1", "same random numbers")


def test_selections_and_chunks_reach_the_start(run, data):
    start = xr.Dataset({"h": field(x=5, slot=2)}, {"x": data.x})
    start.to_netcdf("start.nc")
    line = "apply memory.pt in.nc -o out.zarr --along time --initial start.nc --seed 0"
    run(f"{line} --isel x=1: --sel x=:3 --chunks x=2 --tendencies heating=T")
    whole = MEMORY.rollout(data, "time", initial=start, seed=0, tendencies={"heating": "T"})
    out = xr.open_zarr("out.zarr")
    xr.testing.assert_equal(out, whole.isel(x=[1, 2, 3]))
    assert out.h_new.chunksizes["x"] == (2, 1)


def test_a_final_state_goes_on_bit_for_bit(run, data):
    options = {"seed": 0, "tendencies": {"heating": "T"}}
    _, state = MEMORY.rollout(data, "time", initial={"h": 0}, steps=2, final=True, **options)
    state.to_netcdf("state.nc")
    line = "apply memory.pt in.nc -o out.nc --along time --initial state.nc"
    run(f"{line} --tendencies heating=T --seed 0")
    whole = MEMORY.rollout(data, "time", initial={"h": 0}, **options)
    xr.testing.assert_equal(xr.load_dataset("out.nc"), whole.isel(time=slice(2, None)))


def test_dated_steps_in_the_wrong_order_are_refused(refused, data):
    for step in range(3):
        data.isel(time=step).to_netcdf(f"hour{7 * step}.nc")
    files = "hour0.nc hour14.nc hour7.nc --concat-dim time"
    refused(f"apply memory.pt {files} -o out.nc --along time --initial h=0", "back")


def test_a_hindcast_runs_and_resumes(run, data):
    starts = xr.Dataset({"h": field(start=4, x=5, slot=2)}, {"start": data.time.values[:4]})
    starts.to_netcdf("starts.nc")
    line = "apply memory.pt in.nc -o out.zarr --along time --initial starts.nc --steps 3 --seed 1"
    line += " --members 2 --sel start=2000-01-01T07: --chunks start=1,time=1 --resume"
    expected = MEMORY.rollout(data, "time", initial=starts, steps=3, seed=1, members=2)
    expected = expected.isel(start=slice(1, None))
    assert "Computed 9 of 9" in run(line)
    xr.testing.assert_equal(xr.load_dataset("out.zarr"), expected)
    index = ".".join(str(int(dim in ("time", "start"))) for dim in expected.h_new.dims)
    Path(f"out.zarr/h_new/{index}").unlink()
    assert "Computed 1 of 9" in run(line)
    xr.testing.assert_equal(xr.load_dataset("out.zarr"), expected)
    run(f"{line} --sel time=7h: -o late.zarr")
    xr.testing.assert_equal(xr.load_dataset("late.zarr"), expected.isel(time=[1, 2]))


@pytest.mark.parametrize("text", ["time=2000-01-02", "x=3", "x=1:2"])
def test_a_seeded_selection_is_that_part_of_the_whole(run, data, text):
    fd.Parameterization(mlp(2, 1), fd.Concat("ps", fd.Noise("z")), "y").save("noisy.pt")
    run("apply noisy.pt in.nc -o all.nc --seed 1")
    run(f"apply noisy.pt in.nc -o part.nc --seed 1 --sel {text}")
    part = xr.load_dataset("part.nc")
    xr.testing.assert_equal(part, xr.load_dataset("all.nc").sel(time=part.time, x=part.x))


def test_an_ensemble(run, data):
    noisy = fd.Parameterization(mlp(2, 1), fd.Concat("ps", fd.Noise("z")), "y")
    noisy.save("noisy.pt")
    run("apply noisy.pt in.nc -o out.zarr --seed 1 --members 3 --chunks time=2")
    xr.testing.assert_equal(xr.load_dataset("out.zarr"), noisy(data, seed=1, members=3))
    assert "follow the seed" in run("check noisy.pt in.nc --seed 1")


@pytest.mark.parametrize(("every", "length", "chunk"), [(1, 2, 2), (2, 4, 1), (4, 1, 1)])
@pytest.mark.parametrize("seed", ["--seed 3", ""])
def test_resume_goes_on_from_the_last_stored_state(
    run, data, monkeypatch, every, length, chunk, seed
):
    line = (
        f"{LINE} -o out.zarr {seed} --members 2 --every {every} --chunks time={length},x=3 --resume"
    )
    run(line)
    whole, steps, run_steps = xr.load_dataset("out.zarr"), [], stepping.Stepper.__call__
    index = ".".join(str({"time": chunk, "x": 1}.get(dim, 0)) for dim in whole.heating.dims)
    Path(f"out.zarr/heating/{index}").unlink()
    monkeypatch.setattr(
        stepping.Stepper,
        "__call__",
        lambda *a: steps.extend(a[3]) or run_steps(*a),
    )
    run(line)
    rows = chunk * max(1, length // every)
    # The float64 sum behind a float32 T cannot be had back from every few steps.
    first = 0 if seed and every > 1 else (rows - 1) * every + 1
    assert steps == list(range(first, 5 // every * every + 1))
    again = xr.load_dataset("out.zarr")
    for part in [{}] if seed else [{"x": slice(3)}, {"time": slice(rows)}]:
        xr.testing.assert_equal(again.isel(part), whole.isel(part))
    if every == 1:  # even with other draws, it is one unbroken run
        np.testing.assert_allclose(
            again["T"].diff("time", label="lower"), again.heating[:, :-1] * 7 / 24, atol=1e-4
        )


@pytest.mark.slow
def test_a_kill_changes_no_number(run, data):
    line = f"{LINE} -o out.zarr --seed 3 --chunks time=1"
    with subprocess.Popen([sys.executable, "-c", STALLING, *line.split()]) as process:
        try:
            while not Path("stalled").exists():
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
    run(f"{line} --resume")
    xr.testing.assert_equal(
        xr.load_dataset("out.zarr"), MEMORY.rollout(data, "time", seed=3, **OPTIONS)
    )


def test_no_forcing(run, data):
    data.isel(time=0, drop=True).to_netcdf("in.nc")
    assert "of 4 chunks" in run(f"{LINE} -o out.zarr --steps 20 --chunks time=5 --seed 0")
    expected = MEMORY.rollout(data.isel(time=0, drop=True), "time", steps=20, seed=0, **OPTIONS)
    xr.testing.assert_equal(xr.load_dataset("out.zarr"), expected)


def test_each_refuses_a_seed_where_draws_cannot_follow_the_dates(refused, data):
    data.drop_vars("time").assign_coords(
        time_centered=data.time.variable.to_base_variable()
    ).to_netcdf("in.nc")
    refused(f"{LINE} -o o --each --seed 1", "same random numbers")
    refused("apply m.pt in.nc -o o.zarr --append time --seed 1", "needs labels")


def test_a_start_with_no_labels_is_taken_as_selected_already(run, data):
    start = xr.Dataset({"h": field(x=3, slot=2)})
    start.to_netcdf("start.nc")
    run("apply memory.pt in.nc -o out.nc --along time --initial start.nc --seed 0 --sel x=0:2")
    expected = MEMORY.rollout(data.sel(x=slice(0, 2)), "time", initial=start, seed=0)
    xr.testing.assert_equal(xr.load_dataset("out.nc"), expected)
