import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from commands import CHUNKED, INPUTS, OUTPUTS, PARAM, STALLING, assert_written, chunk_files
from support import export, jit_save, mlp, quiet, script

import ftorch_dask as fd
from ftorch_dask._cli.arguments import main
from ftorch_dask._engine import worker
from ftorch_dask._engine.graph import layers
from ftorch_dask._io.results import store
from ftorch_dask._spec.errors import OptionError


@pytest.mark.parametrize("output", ["out.zarr", "out.nc"])
@pytest.mark.parametrize("source", ["NETCDF4", "NETCDF3_CLASSIC", 2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_formats(run, data, source, output):
    if source in (2, 3):
        data.chunk(time=4).to_zarr("source", zarr_format=source)
    else:
        data.to_netcdf("source", format=source)
    summary = run(f"apply m.pt source -o {output} --chunks time=4")
    assert summary.startswith(f"{output}: heating, rain; 480 B. Computed 2 of 2 chunks in")
    assert "samples/s" in summary
    assert_written(output, data)


@pytest.mark.parametrize("output", ["out.zarr", "out.nc"])
def test_uneven_packed_files_with_a_model_calendar(run, data, output):
    data["time"] = xr.date_range("0001-02-28", periods=6, freq="12h", calendar="noleap")
    data["time_bnds"] = (("time", "side"), np.stack([data.time, data.time], 1))
    data.time.attrs["bounds"] = "time_bnds"
    data["ps"] = data.ps.fillna(0)
    for name, steps in {"c": [0], "a": [1, 2, 3], "b": [4, 5]}.items():
        packed = {"dtype": "i2", "scale_factor": 0.01 * len(steps), "_FillValue": -1, "zlib": True}
        when = {"units": "days since 0001-01-01", "dtype": "i4" if name == "c" else "f8"}
        data.isel(time=steps).to_netcdf(f"part_{name}.nc", encoding={"T": packed, "time": when})
    run(f"apply m.pt part_*.nc -o {output}")
    joined = xr.concat([xr.load_dataset(f"part_{name}.nc") for name in "cab"], "time")
    written = xr.load_dataset(output)
    xr.testing.assert_equal(written, PARAM(joined).assign(time_bnds=joined.time_bnds))
    assert written.time.encoding["calendar"] == "noleap"
    assert written.heating.encoding["dtype"] == "float32"
    assert not {"scale_factor", "add_offset"} & set(written.heating.encoding)


@pytest.mark.parametrize("output", ["out.zarr", "out.nc"])
def test_awkward_coordinates_and_integer_results(run, data, output):
    data = data.fillna(0).assign_coords(
        lat=(("time", "x"), np.ones((6, 5))),
        site=("x", list("abcde")),
        lev=[0, 1, 2],
        lead=("time", np.arange(6).astype("m8[h]").astype("m8[ns]")),
        member=0,
    )
    data.chunk(x=2).to_zarr("in.zarr", zarr_format=2)
    outputs = fd.Concat(fd.Var("n", "lev", dtype="int16"), fd.Var("flag", std=0, dtype="bool"))
    param = fd.Parameterization(PARAM.model, INPUTS, outputs)
    param.save("m.pt")
    run(f"apply m.pt in.zarr -o {output} --chunks x=4")
    assert assert_written(output, data, param).n.dtype == "int16"


def test_zarr_attributes_that_netcdf_cannot_hold(run, data):
    data.assign_attrs(done=True, config={"a": None}).to_zarr("in.zarr", zarr_format=2)
    run("apply m.pt in.zarr -o out.nc")
    assert json.loads(xr.load_dataset("out.nc").config) == {"a": None}


def test_a_file_for_each_variable(run, data):
    for number, name in enumerate(data):
        data[[name]].assign(unrelated=number).to_netcdf(f"var_{name}.nc")
    run("apply m.pt var_T.nc var_ps.nc -o out.nc")
    assert_written("out.nc", data)


def test_files_with_no_coordinates(run, refused, data):
    data = data.drop_vars(["time", "x"])
    for step in range(6):
        data.isel(time=step).to_netcdf(f"step{step}.nc")
    refused("apply m.pt step?.nc -o out.zarr", "--concat-dim")
    run("apply m.pt step?.nc -o out.zarr --concat-dim time --chunks time=4")
    assert_written("out.zarr", data)


def test_files_that_do_not_belong_together(refused, data):
    first, second = data.isel(time=slice(3)), data.isel(time=slice(3, 6))
    first.to_netcdf("a.nc")
    for other, option, words in [
        (second.assign(T=second["T"].assign_attrs(units="degC")), "", "'degC' in b.nc"),
        (second.assign_coords(x=second.x + 0.5), "--concat-dim time", "do not fit"),
        (second.assign_coords(x=second.x + 0.5), "", "do not fit"),
        (second[["T"]], "", "do not fit"),
        (second[["T"]], "--concat-dim time", "same variables"),
    ]:
        other.to_netcdf("b.nc")
        refused(f"apply m.pt a.nc b.nc -o out.nc {option}", words)


def test_renames_boundaries_and_run_options(run, data):
    param = fd.Parameterization(
        torch.nn.Conv2d(1, 1, 3), fd.Concat("u"), fd.Concat("w"), halo={"j": 1, "x": 1}
    )
    param.save("cnn.pt")
    summary = run(
        "apply cnn.pt in.nc -o out.zarr --rename u=T,j=lev --rename w=drag --chunks x=2"
        " --boundary x=periodic,lev=-1.5 --device cpu --batch-size 2 --no-optimize --threads 1"
    )
    names = {"u": "T", "j": "lev", "w": "drag"}
    expected = param(data, rename=names, boundary={"x": "periodic", "lev": -1.5})
    xr.testing.assert_allclose(xr.load_dataset("out.zarr"), expected, atol=1e-4)
    assert "cells/s" in summary


@pytest.mark.parametrize("output", ["out.zarr", "out.nc"])
def test_on_a_cluster(run, data, client, output):
    Path("scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    by_address = f"--scheduler {client.scheduler.address}"
    where = by_address if output == "out.nc" else "--scheduler-file scheduler.json"
    run(f"apply m.pt in.nc -o {output} --chunks time=1 {where}")
    assert_written(output, data)
    assert sum(info.loads for info in client.run(fd.cache_info).values())


def test_workers_that_write_to_another_disk(refused, monkeypatch):
    monkeypatch.setattr(store, "_put", lambda *args: None)
    refused(CHUNKED, "Every worker must see that folder")
    assert not Path("out.zarr").exists()


@pytest.mark.parametrize("distributed", [False, True])
def test_a_progress_bar_on_a_terminal(monkeypatch, request, distributed):
    where = request.getfixturevalue("cluster").scheduler_address if distributed else None
    screen, terminal = os.openpty()
    with os.fdopen(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        assert main(CHUNKED.split() + (["--scheduler", where] if where else [])) == 0
        stderr.flush()
        os.set_blocking(screen, False)
        shown = b""
        while b"100% Completed" not in shown:
            shown += os.read(screen, 65536)
    os.close(screen)


@pytest.mark.parametrize("output", ["out.zarr", "out.nc"])
def test_it_overwrites_only_when_told(run, refused, data, output):
    Path(output).write_text("precious")
    refused(f"apply m.pt in.nc -o {output}", "--overwrite")
    refused(f"apply m.pt in.nc -o {output} --resume", "ftorch-dask: error")
    assert Path(output).read_text() == "precious"
    for _ in range(2):
        run(f"apply m.pt in.nc -o {output} --overwrite")
        assert_written(output, data)


def test_it_never_writes_over_an_input(refused, data):
    data.to_zarr("in.zarr", zarr_format=2)
    Path("link.nc").symlink_to("in.nc")
    Path("hard.nc").hardlink_to("in.nc")
    before = {file: file.stat().st_mtime_ns for file in Path().rglob("*")}
    for files in [
        "in.nc -o in.nc",
        "in.nc -o link.nc",
        "in.nc -o hard.nc",
        "in.nc -o m.pt",
        "*.nc -o in.nc",
        "in.zarr -o in.zarr/",
        "in.zarr -o in.zarr/T/out.zarr",
    ]:
        refused(f"apply m.pt {files} --overwrite", "over the input")
    assert before == {file: file.stat().st_mtime_ns for file in Path().rglob("*")}


def test_it_never_deletes_a_folder_that_is_not_a_store(refused):
    Path("out.zarr/thesis").mkdir(parents=True)
    refused(f"{CHUNKED} --overwrite", "not a Zarr store")


def test_a_full_disk(run, refused, interrupted, data):
    interrupted()
    assert not Path("out.zarr").exists()
    refused(CHUNKED, "unfinished run")
    refused("check m.pt out.zarr.partial", "did not finish")
    run(f"{CHUNKED} --resume")
    assert_written("out.zarr", data)


def test_a_failed_netcdf_leaves_the_old_output_and_nothing_else(run, refused, data):
    run("apply m.pt in.nc -o out.nc")
    fd.Parameterization(PARAM.model, INPUTS, OUTPUTS, missing="raise").save("m.pt")
    refused("apply m.pt in.nc -o out.nc --overwrite --chunks time=1", "NaN")
    assert_written("out.nc", data)


def test_the_old_store_stays_until_the_new_one_is_whole(run, interrupted, data):
    run("apply m.pt in.nc -o out.zarr")
    before = chunk_files("out.zarr")
    interrupted(f"{CHUNKED} --overwrite")
    assert chunk_files("out.zarr") == before
    run(f"{CHUNKED} --resume")
    assert assert_written("out.zarr", data).rain.encoding["chunks"] == (1, 5)


def test_resume_does_not_replace_what_appeared_since(refused, interrupted, data):
    interrupted()
    data.to_zarr("out.zarr", zarr_format=2)
    refused(f"{CHUNKED} --resume", "not written by this run")


def test_resume_of_nothing_of_a_whole_store_and_of_lost_chunks(run, data):
    assert "Computed 6 of 6" in run(f"{CHUNKED} --resume")
    assert "Computed 0 of 6" in run(f"{CHUNKED} --resume")
    Path("out.zarr/rain/1.0").unlink()
    Path("out.zarr/rain/3.0").write_bytes(b"")
    assert "Computed 2 of 6" in run(f"{CHUNKED} --resume")
    assert_written("out.zarr", data)


@pytest.mark.parametrize("change", ["weights", "scaling", "data", "chunks", "precision"])
def test_resume_refuses_a_different_run(refused, interrupted, data, change):
    interrupted()
    if change == "weights":
        fd.Parameterization(mlp(4, 8, 4, seed=1), INPUTS, OUTPUTS).save("m.pt")
    elif change == "scaling":
        fd.Parameterization(PARAM.model, fd.Concat(fd.Var("T", "lev"), "ps"), OUTPUTS).save("m.pt")
    elif change == "data":
        data.assign(ps=-data.ps).to_netcdf("new.nc")
        Path("new.nc").replace("in.nc")
    option = {"chunks": "--chunks x=2", "precision": "--precision bfloat16"}.get(change, "")
    what = "options" if option else "inputs" if change == "data" else "model"
    refused(f"{CHUNKED} --resume {option}", f"the {what} changed")


@pytest.mark.slow
def test_resume_after_sigkill_computes_only_what_is_missing(run, refused, data, monkeypatch):
    with subprocess.Popen([sys.executable, "-c", STALLING, *CHUNKED.split()]) as process:
        try:
            while not Path("stalled").exists():
                assert process.poll() is None
                time.sleep(0.05)
            refused(f"{CHUNKED} --resume", "Another run is writing")
        finally:
            process.send_signal(signal.SIGKILL)
    assert not Path("out.zarr").exists()
    kept = chunk_files("out.zarr.partial")
    assert len(kept) == 5
    whole = sum(f"heating/{t}.0.0" in kept and f"rain/{t}.0" in kept for t in range(6))

    passes, execute = [], worker.run_chunk
    with monkeypatch.context() as patch:
        patch.setattr(layers, "run_chunk", lambda *args: passes.append(1) or execute(*args))
        assert f"Computed {6 - whole} of 6" in run(f"{CHUNKED} --resume")
    assert len(passes) == 6 - whole < 6
    assert len(kept.items() & chunk_files("out.zarr").items()) == 2 * whole
    assert_written("out.zarr", data)
    assert zarr.open_consolidated("out.zarr")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "required"),
        ("apply m.pt in.nc", "--output"),
        ("apply m.pt in.nc -o out.csv", "must end in"),
        ("apply m.pt in.nc -o absent/out.nc", "no local folder"),
        ("apply m.pt in.nc -o out.nc --resume", "for Zarr"),
        ("apply m.pt absent*.nc -o out.nc", "No local file"),
        ("apply absent.pt in.nc -o out.nc", "absent.pt"),
        ("apply in.nc m.pt -o out.nc", "not a TorchScript"),
        ("apply m.pt m.pt -o out.nc", "Cannot read"),
        ("apply m.pt in.nc -o out.nc --chunks time", "NAME=VALUE"),
        ("apply m.pt in.nc -o out.nc --chunks time=0", "whole number"),
        ("apply m.pt in.nc -o out.nc --chunks tiem=1", "tiem"),
        ("apply m.pt in.nc -o out.nc --rename T=ta", "--rename SPEC=DATA"),
        ("apply m.pt in.nc -o out.nc --rename ta=T", "does not use"),
        ("apply m.pt in.nc -o out.nc --boundary x=edge", "no halo"),
        ("apply m.pt in.nc -o out.nc --batch-size many", "batch_size"),
        ("apply m.pt in.nc -o out.nc --device abacus", "device must be"),
        ("apply m.pt in.nc -o out.nc --workers 0", "--workers"),
        ("apply m.pt in.nc -o out.nc --scheduler-file absent.json", "no scheduler file"),
        ("bench m.pt in.nc --workers two", "invalid counts"),
        ("inspect in.nc", "not a TorchScript"),
    ],
)
def test_a_mistake_is_one_line(refused, line, words):
    refused(line, words)
    assert sorted(map(str, Path().iterdir())) == ["in.nc", "m.pt"]


def test_an_option_that_would_help_is_spelled_as_its_flag(refused, data):
    def spelled(flag, more=""):
        refused(f"apply m.pt in.nc -o out.nc {more}", f"Here, that is {flag}")

    spelled("--rename SPEC=DATA", "--rename T=ta")
    spelled("--units NAME=UNITS", "--units T=kg")
    fd.Parameterization(torch.nn.Conv1d(1, 1, 3), fd.Concat("ps"), "y", halo={"x": 1}).save("m.pt")
    spelled("--boundary DIM=RULE")
    stepping = fd.Parameterization(mlp(2, 1), fd.Concat("ps", "h"), "new", state={"new": "h"})
    stepping.save("m.pt")
    data.assign(h=data["ps"].isel(time=0, drop=True)).to_netcdf("in.nc")
    spelled("--along DIM")


@pytest.mark.parametrize("option", ["rename", "boundary", "units", "initial", "rollout"])
def test_each_spelled_flag_is_one_that_the_command_has(refused, monkeypatch, capsys, option):
    def fail(args):
        raise OptionError("Something is lacking.", option)

    with pytest.raises(SystemExit):
        main(["apply", "--help"])
    flag = "--along" if option == "rollout" else f"--{option}"
    assert f"[{flag} " in capsys.readouterr().out
    monkeypatch.setattr("ftorch_dask._cli.commands.apply", fail)
    refused(CHUNKED, f"Something is lacking. Here, that is {flag} ")


def test_a_truncated_classic_file_is_not_read_as_zeros(refused, data):
    data.isel(x=[0] * 500).to_netcdf("cut.nc", format="NETCDF3_CLASSIC")
    os.truncate("cut.nc", 30_000)
    refused("apply m.pt cut.nc -o out.nc", "truncated")


def test_a_failing_model_is_one_line_unless_asked(refused):
    fd.Parameterization(mlp(9, 4), INPUTS, OUTPUTS).save("m.pt")
    refused(CHUNKED, "take 9 features")
    with pytest.raises(ValueError, match="take 9 features"):
        main([*CHUNKED.split(), "--traceback"])


def test_check(run, data):
    assert "Check of Sequential: ok" in run("check m.pt in.nc")
    data.fillna(-999).to_netcdf("filled.nc")
    assert "undeclared fill value" in run("check m.pt filled.nc", status=1)


def test_inspect(run):
    assert "Var('T', ('lev',), mean=250.0" in run("inspect m.pt")
    jit_save(script(mlp(4, 2)), "plain.pt")
    quiet(torch.export.save, export(mlp(4, 2), torch.ones(3, 4)), "plain.pt2")
    for name in ("plain.pt", "plain.pt2"):
        text = run(f"inspect {name}")
        assert "No spec" in text
        assert "Weights: 10 (torch.float32)" in text


def test_inspect_runs_nothing_from_the_file(run, monkeypatch):
    inputs = fd.Concat(fd.Var("u", transform=torch.log, inverse=torch.exp))
    param = fd.Parameterization(
        torch.nn.Conv1d(1, 1, 3), inputs, fd.Concat("y"), halo={"x": "auto"}
    )
    param.save("cnn.pt")
    fd.clear_cache()
    monkeypatch.setattr("ftorch_dask._models.formats.archive.ModelArchive.open", None)
    monkeypatch.setattr("ftorch_dask._spec.functions.StoredFunction.__call__", None)
    text = run("inspect cnn.pt")
    assert "transform=" in text
    assert "Weights: 4" in text


@pytest.mark.filterwarnings("ignore:Port 8787")
@pytest.mark.slow
def test_bench(run):
    header, row = run("bench m.pt in.nc --workers 1 --chunks time=3 --plot b.png").splitlines()
    assert {"workers", "seconds", "peak_memory"} <= set(header.split())
    assert row.split()[0] == "1"
    assert Path("b.png").exists()


def test_help_does_not_import_torch():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from ftorch_dask._cli.arguments import main; main(['apply', '--help'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0
    assert "--resume" in done.stdout
