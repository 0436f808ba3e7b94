import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from support import field, mlp
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Var

MEAN, STD = np.linspace(290, 210, 6), np.linspace(12, 4, 6)
T = Var("T", "lev", mean=MEAN, std=STD, units="K")
OUT = Var("out", "lev")
NET = fd.Model(mlp(6, 8, 6))


@pytest.fixture
def data():
    noise = field(time=3, lev=6, x=400)
    values = noise * xr.DataArray(STD, dims="lev") + xr.DataArray(MEAN, dims="lev")
    return xr.Dataset({"T": values.astype("float32").assign_attrs(units="K")})


def check(data, model=NET, inputs=T, **settings):
    return fd.Parameterization(model, inputs, OUT, **settings).check(data)


def said(report, *levels):
    return "\n".join(text for level, text in report.findings if level in levels)


def assert_quiet(report):
    assert report.ok
    assert not said(report, "warning", "problem")


@pytest.mark.parametrize("chunks", [None, {"time": 1}, {"x": (0, 1, 399)}])
def test_healthy_data(data, chunks):
    report = check(data.chunk(chunks) if chunks else data)
    assert_quiet(report)
    assert "Input 'T' is float32 (time: 3, lev: 6, x: 400) in 'K'." in repr(report)
    assert "Output 'out' is float32 (time: 3, lev: 6, x: 400)" in repr(report)


def test_no_false_alarms(data):
    assert_quiet(check(data.isel(time=0, x=0)))
    assert_quiet(check(data.assign(T=data["T"].copy(data=data["T"].values + 8))))
    assert_quiet(check(data, inputs=Var("T", "lev", mean=250, std=30)))
    assert_quiet(check(data, inputs=Var("T", "lev", mean=MEAN)))
    assert_quiet(check(data, inputs=Var("T", "lev", mean=MEAN, std=STD * [1, 1, 1, 1, 1, 0])))
    pressure = (99999 + 300 * field(lev=6, x=500)).round()
    pressure[0, 0] = 99999
    assert_quiet(check(pressure, inputs=Var("p", "lev")))
    assert_quiet(check(1e22 * abs(field(lev=6, x=50)), inputs=Var("n", "lev", std=1e22)))
    cloud = field(lev=6, x=4000).clip(1.5) - 1.5
    assert_quiet(check(cloud, inputs=Var("c", "lev", mean=cloud.mean("x"), std=cloud.std("x"))))


def test_it_reads_a_few_chunks_of_huge_data():
    reads = []

    def read(block):
        reads.append(block.shape)
        return block

    zeros = da.zeros((5000, 6, 90, 180), chunks=(1, 6, 45, 180), dtype="float32")
    huge = xr.DataArray(zeros.map_blocks(read, meta=zeros._meta), dims=("time", "lev", "y", "x"))
    report = check(huge, inputs=Var("u", "lev"))
    assert 1 <= len(reads) <= 4
    assert "10,000 chunks. Each thread needs memory for 189.84 kiB of input" in repr(report)


def test_what_a_call_would_refuse_is_a_problem(data):
    for report, words in [
        (check(data.rename(T="temp")), "needs 'T'"),
        (check(data.isel(lev=slice(4))), "4 points along 'lev'"),
        (check(data.isel(x=slice(0))), "no points along ['x']"),
        (check(data, mlp(5, 6)), "take 5 features"),
        (check(data.assign(T=data["T"].assign_attrs(units="m"))), "cannot be converted"),
    ]:
        assert not report
        assert words in said(report, "problem")
        assert "PROBLEMS FOUND" in repr(report)


def test_units(data):
    celsius = (data["T"] - 273.15).assign_attrs(units="degC")
    assert_quiet(check(celsius))
    assert "in 'degC', converted to 'K'" in repr(check(celsius))
    assert "has no units" in said(check(data.drop_attrs()), "warning")
    assert "far outside its scaling" in said(check(celsius.assign_attrs(units="K")), "problem")


def test_reversed_levels(data):
    upside_down = data.assign_coords(lev=np.arange(6)).isel(lev=slice(None, None, -1))
    assert "reversed along 'lev'" in said(check(upside_down), "problem")
    assert_quiet(check(upside_down, coords={"lev": np.arange(6)}))


@pytest.mark.parametrize("fill", [-999, -999.9, -32767, 1e20, np.inf])
def test_undeclared_fill_values(data, fill):
    data["T"][:, 0, :40] = fill
    assert "undeclared fill value" in said(check(data, inputs=Var("T", "lev")), "problem")


def test_a_rare_outlier_is_only_a_warning(data):
    data["T"][0, 0, :20] = 800
    assert check(data).ok
    assert "800 is 42.5 std" in said(check(data), "warning")


@pytest.mark.parametrize(
    ("missing", "level"),
    [("propagate", "warning"), ("skip", "ok"), ("fill", "ok"), ("raise", "problem")],
)
def test_nan(data, missing, level):
    data["T"][..., :100] = np.nan
    report = check(data, missing=missing)
    assert "25.00% of the sample of 'T' is NaN" in said(report, level)
    assert report.ok == (missing != "raise")


def test_a_sample_of_nothing_but_nan(data):
    assert "not checked" in said(check(data["T"].where(False), missing="skip"), "warning")


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("missing", ["propagate", "skip", "fill"])
def test_a_model_that_makes_nan(data, missing):
    if missing != "propagate":
        data["T"][..., :100] = np.nan
    assert "though no input does" in said(check(data, Root(), missing=missing), "problem")


def test_a_random_model(data):
    model = fd.Model(Noisy())
    state = torch.get_rng_state()
    assert "The model is random" in said(check(data, model), "warning")
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_that_writes_to_its_input(data):
    before = data.copy(deep=True)
    report = check(data, nn.ReLU(inplace=True), Var("T", "lev"))
    assert "writes to its input" in said(report, "warning")
    xr.testing.assert_identical(data, before)


def test_a_model_that_mixes_samples_though_its_outputs_are_declared(data):
    param = fd.Parameterization(Centred(), T, Var("out", "lev", dtype="float32"))
    assert "mixes the samples" in said(param.check(data), "problem")


def horizontal(model, halo, size=48, **settings):
    param = fd.Parameterization(model, Concat("u"), Concat("out"), halo=halo, **settings)
    return param.check(field(time=2, y=size, x=size).chunk(x=20), boundary="periodic")


def convolutions(padding="same"):
    first, second = nn.Conv2d(1, 4, (3, 5), padding=padding), nn.Conv2d(4, 1, 3, 1, padding, 2)
    return nn.Sequential(first, nn.ReLU(), second)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("size", [5, 300])
def test_a_halo_that_is_enough(padding, size):
    report = horizontal(convolutions(padding), {"y": 3, "x": 4}, size)
    assert_quiet(report)
    assert "Along 'x' the model reads 4 neighbours" in repr(report)


def test_a_halo_that_is_too_short():
    problems = said(horizontal(convolutions(), {"y": 3, "x": 2}), "problem")
    assert problems == (
        "Along 'x' the model reads 4 neighbours, so the halo of 2 is too short. It needs 4."
    )
    shrinking = horizontal(convolutions("valid"), {"y": 3, "x": 2})
    assert "halo of 4, not 2" in said(shrinking, "problem")


def test_a_model_that_reads_the_whole_field():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.InstanceNorm2d(1))
    assert "needs halo={'x': None}" in said(horizontal(model, {"y": None, "x": 3}), "problem")
    assert horizontal(model, {"y": None, "x": None}).ok


class Pooling(nn.Module):
    def forward(self, x):
        coarse = nn.functional.avg_pool2d(x, 2, ceil_mode=True)
        fine = coarse.repeat_interleave(2, 2).repeat_interleave(2, 3)
        return fine[:, :, : x.size(2), : x.size(3)]


@pytest.mark.parametrize("size", [48, 200])
def test_pooling_needs_align(size):
    assert "set align" in said(horizontal(Pooling(), {"y": 2, "x": 2}, size), "problem")
    assert_quiet(horizontal(Pooling(), {"y": 2, "x": 2}, size, align=2))


def test_copies_and_their_reasons(data):
    lone = Var("T", "lev")
    columns = data.transpose("time", "x", "lev").copy(deep=True).chunk(time=1)
    for report, words in [
        (check(columns, inputs=lone), "'T' is zero-copy"),
        (check(columns), "scaled or converted"),
        (check(columns.astype("float64"), inputs=lone), "it is float64"),
        (check(columns, inputs=lone, missing="skip"), "takes out its NaN"),
        (check(columns, mlp(12, 6), Concat(lone, lone)), "packed from several"),
        (check(data.chunk(x=10), inputs=lone), "evenly spaced"),
    ]:
        assert words in said(report, "ok")


def test_rechunking(data):
    report = check(data.chunk(lev=2))
    assert report.ok
    assert "rechunked from (3, 2, 400) to (1, 6, 400)" in said(report, "warning")


def test_rename_and_run_options(data):
    param = fd.Parameterization(NET, T, OUT)
    renamed = data.rename(T="ta", lev="k")
    report = param.check(renamed, rename={"T": "ta", "lev": "k"}, batch_size=7, device="cuda")
    assert_quiet(report)
    assert "one batch of 7" in repr(report)


def on_a_grid(values, boundary, **scaling):
    param = fd.Parameterization(
        nn.Conv2d(1, 1, 3), Concat(Var("u", **scaling)), "out", halo={"y": 1, "x": 1}
    )
    return param.check(xr.DataArray(values, dims=("y", "x")).chunk(x=100), boundary=boundary)


def test_a_constant_boundary_far_outside_the_scaling():
    salinity = 35 + 0.1 * field(y=40, x=40).values
    assert "boundary of 0 along 'x' is 350 std" in said(
        on_a_grid(salinity, 0.0, mean=35, std=0.1), "warning"
    )
    assert_quiet(on_a_grid(salinity, 35.0, mean=35, std=0.1))


def test_a_periodic_dim_must_meet_and_have_no_ghost_cells():
    lon, boundary = np.radians(np.arange(360.0)), {"y": "edge", "x": "periodic"}
    wave = np.sin(lon + np.linspace(0, 1, 20)[:, None])
    wave[:5, -9:] = np.nan
    assert "do not meet" not in repr(report := on_a_grid(wave, boundary)) and report.ok
    assert "ends of 'u' along 'x' do not meet" in said(on_a_grid(wave[:, :90], boundary), "warning")
    for widths in ((0, 1), (1, 1), (2, 2)):
        report = on_a_grid(np.pad(wave, [(0, 0), widths], "wrap"), boundary)
        assert f"its first {sum(widths)} cells along 'x' again" in said(report, "problem")


def test_orca2s_own_ghost_columns(published_data):
    data = xr.load_dataset(published_data / "orca2/ctorca.nc", decode_times=False)
    sst = max(data.data_vars.values(), key=lambda x: (x.ndim, x.size)).values
    sst = sst[(0,) * (sst.ndim - 2)]
    boundary = {"y": "edge", "x": "periodic"}
    assert "its first 2 cells" in said(on_a_grid(sst, boundary), "problem")
    assert "along 'x'" not in said(on_a_grid(sst[:, 1:-1], boundary), "problem", "warning")


def test_a_random_models_halo_is_measured():
    model = nn.Sequential(convolutions(), Noisy())
    assert "It needs 4" in said(horizontal(model, {"y": 3, "x": 2}), "problem")


@pytest.mark.filterwarnings("error")
def test_fill_values_are_found_in_complex_data(data):
    class Size(nn.Module):
        def forward(self, x):
            return x.abs()

    data["T"][:, 0, :40] = -999
    report = check(data.astype("complex64"), Size(), Var("T", "lev", dtype="complex64"))
    assert "has the value -999" in said(report, "problem")


@pytest.mark.parametrize("rename", [None, {"x": ("x", "xq")}])
def test_fill_values_are_found_in_inputs_that_lack_dims(rename):
    u = field(time=2, y=9, x=9).rename(x="xq").pad(xq=(1, 0), mode="edge") if rename else None
    data = xr.Dataset({"h": field(time=2, y=9, x=9), "co2": ("time", [-999.0, 4])}, {"y": range(9)})
    data["u"] = u if rename else data.h
    inputs = Concat("h", Var("u", at="U"), Var("co2", spatial=False), "y")
    param = fd.Parameterization(nn.Conv2d(4, 1, 1), inputs, Concat("out"), halo={"y": 0, "x": 0})
    problems = said(param.check(data, rename=rename, boundary="edge"), "problem")
    assert problems.startswith("'co2' has the value -999")
    assert "\n" not in problems
