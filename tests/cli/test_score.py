import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from commands import INPUTS, OUTPUTS, PARAM
from support import field, mlp

import ftorch_dask as fd
from ftorch_dask._io.archives import lazy

OTHER = fd.Parameterization(mlp(4, 8, 4, seed=1), INPUTS, OUTPUTS)


@pytest.fixture
def both(data):
    """all.nc has the inputs and the truth, whose heating is in other units."""
    data = data.fillna(1)
    true = 0.9 * PARAM(data)
    true["heating"] = (86400 * true.heating).assign_attrs(units="K day-1")
    data = data.assign(true.data_vars).assign(area=1 + abs(field(x=5)))
    data.to_netcdf("all.nc")
    OTHER.save("other.fd.pt")
    return data


def assert_numbers(predicted, truth, over, **options):
    xr.testing.assert_allclose(
        xr.load_dataset("scores.nc"), fd.score(predicted, truth, over, **options), rtol=1e-9
    )


def test_models_share_one_read_and_the_table_is_printed(run, both, monkeypatch):
    reads, read = Counter(), lazy._Reader.__getitem__

    def counted(self, key):
        reads[id(self.variable._data), str(key)] += 1
        return read(self, key)

    monkeypatch.setattr(lazy._Reader, "__getitem__", counted)
    table = run("score m.pt other.fd.pt --data all.nc -o scores.nc --weights area --chunks time=2")
    assert sorted(reads.values()) == [1] * (4 * 3 + 1)
    predicted = {"m": PARAM(both), "other": OTHER(both)}
    assert_numbers(predicted, both, ["time", "x"], weights="area")
    rain = xr.load_dataset("scores.nc").rain.sel(model="other").values
    assert table.splitlines()[-1].split() == ["other", *(f"{x:.4g}" for x in rain)]


def test_the_report_and_its_progress(run, both, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "K day-1" in run("score m.pt --data all.nc -o report.html", warning="100% Completed")
    assert Path("report.html").read_text().count("<img") == 3


def test_the_truth_in_other_files_and_by_another_name(run, both):
    both[["rain"]].rename(rain="PRECC").to_zarr("truth.zarr", zarr_format=2)
    both[["T", "ps"]].to_netcdf("inputs.nc")
    line = "score m.pt --data inputs.nc truth.zarr -o scores.nc --rename rain=PRECC --over time"
    run(f"{line} --sel x=1:3")
    some = both.sel(x=slice(1, 3))
    assert_numbers(
        {"m": PARAM(some).rename(rain="PRECC")}, some.rename(rain="PRECC")[["PRECC"]], "time"
    )


def test_masked_cells_are_left_out_of_the_truth(run, both):
    wet = both.x != 2
    both.assign(wet=wet.astype("int8")).to_netcdf("masked.nc")
    run("score m.pt --data masked.nc -o scores.nc --mask wet")
    assert_numbers({"m": PARAM(both)}, both.where(wet), ["time", "x"])


def test_a_stencil_beside_a_column_model(run, both):
    stencil = fd.Parameterization(
        torch.nn.Conv1d(1, 1, 3), fd.Concat("ps"), fd.Concat("rain"), halo={"x": 1}
    )
    stencil.save("stencil.pt")
    run("score m.pt stencil.pt --data all.nc -o scores.nc --boundary edge --sel x=1:3")
    predicted = {"m": PARAM(both), "stencil": stencil(both, boundary="edge")}
    predicted = {name: x.sel(x=slice(1, 3)) for name, x in predicted.items()}
    assert_numbers(predicted, both.sel(x=slice(1, 3)), ["time", "x"])


def test_a_hindcast(run, both):
    starts = both[["T"]].isel(time=[0, 2]).rename(time="start")
    starts.to_netcdf("starts.nc")
    how = "--along time --initial starts.nc --tendencies heating=T --steps 4 --sel time=7h:21h"
    run(f"score m.pt --data all.nc -o scores.nc {how}")
    out = PARAM.rollout(both, "time", initial=starts, tendencies={"heating": "T"}, steps=4)
    assert_numbers({"m": out.isel(time=slice(1, None))}, both, ["start", "x"])
    assert np.isfinite(xr.load_dataset("scores.nc")["T"]).all()


def test_mistakes_are_refused_before_the_pass(refused, both, monkeypatch):
    monkeypatch.setattr("ftorch_dask._io.report.ScoringPass", None)
    refused("score m.pt --data in.nc", "the truth has none of those")
    refused("score m.pt --data all.nc -o in.nc", "--overwrite")
    refused("score m.pt --data all.nc -o all.nc --overwrite", "input")
    refused("score m.pt --data all.nc -o scores.txt", "must end in")
    refused("score m.pt --data all.nc -o absent/scores.nc", "folder")
    refused("score m.pt --data all.nc -o absent/report.html", "folder")
    refused("score m.pt --data all.nc --over ncol", "--over DIM")
    refused("score m.pt --data all.nc --weights size", "size")


@pytest.mark.slow
def test_on_workers(run, both):
    run("score m.pt --data all.nc -o scores.nc --workers 1 --chunks time=2")
    assert_numbers({"m": PARAM(both)}, both, ["time", "x"])


def test_a_mask_does_not_hide_the_nan_of_a_missing_input(run, both):
    both.assign(wet=xr.ones_like(both.x), ps=both.ps.where(both.x != 2)).to_netcdf("masked.nc")
    run("score m.pt --data masked.nc -o scores.nc --mask wet")
    rain = xr.load_dataset("scores.nc").rain.sel(model="m")
    assert rain.sel(metric="count") == 30
    assert rain.sel(metric="rmse").isnull()


def test_a_hindcast_with_no_forcing(run, both):
    param = fd.Parameterization(mlp(1, 1), fd.Concat("ps"), fd.Concat("rate"))
    param.save("free.pt")
    starts = both[["ps"]].isel(time=[0, 2]).rename(time="start")
    starts.to_netcdf("starts.nc")
    flags = "--along time --tendencies rate=ps --initial starts.nc --steps 3"
    run(f"score free.pt --data all.nc -o scores.nc {flags}")
    hindcast = param.rollout(both, "time", initial=starts, steps=3, tendencies={"rate": "ps"})
    assert_numbers({"free": hindcast}, both, ["start", "x"])


def test_each_option_goes_to_the_models_that_can_use_it(run, refused, both):
    inputs = fd.Concat(fd.Var("T", "lev", mean=250, std=10), "size", fd.Noise("z"))
    noisy = fd.Parameterization(mlp(5, 8, 4), inputs, OUTPUTS)
    noisy.save("noisy.pt")
    how = "--data all.nc -o scores.nc --members 3 --seed 1"
    run(f"score m.pt noisy.pt {how} --rename size=area")
    members = noisy(both, rename={"size": "area"}, members=3, seed=1)
    assert_numbers({"m": PARAM(both), "noisy": members}, both, ["time", "x"])
    refused(f"score m.pt other.fd.pt {how} --overwrite", "draws no random numbers")
    refused(f"score m.pt noisy.pt {how} --overwrite --rename sise=area", "'sise'")


def test_a_truth_that_is_the_models_own_input_is_pointed_out(run, both):
    fd.Parameterization(torch.nn.Tanh(), "ps", "ps").save("same.pt")
    run("score same.pt --data all.nc", warning="'ps' is also an input")
