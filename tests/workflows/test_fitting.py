"""`fit_scaling`, `out_of_range`, and `check` with a training range."""

import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings, strategies as st
from schemes import LEVELS, T, columns, dataset, ps, q
from support import chunkings, field, mlp

import ftorch_dask as fd
from ftorch_dask import Concat, Derived, Var

VALUES = columns(40)
VALUES["T"][3, 1] = np.nan
BARE = {"mean": None, "std": None}
CLIMSIM = ["state_t", "state_q0001", "state_ps", "pbuf_SOLIN", "cam_in_SNOWHICE"]


def spec():
    water = Derived("water", lambda q: q.sum(1), q())
    inputs = Concat(T(**BARE), q(transform=torch.log, levels=slice(1, 4)), water, ps(mean=0, std=1))
    outputs = Concat(Var("y", "lev", transform=torch.square, inverse=torch.sqrt), "absent")
    return fd.Parameterization(None, inputs, outputs, coords={"lev": LEVELS})


@settings(max_examples=15)
@given(
    st.none() | chunkings({"time": 2, "lev": 5, "x": 20}), st.sampled_from(["standard", "range"])
)
def test_against_numpy(chunks, method):
    data = dataset(VALUES).assign(y=lambda x: x.q.drop_attrs())
    fitted = spec().fit_scaling(data.chunk(chunks) if chunks else data, method)
    physical = [VALUES["T"], VALUES["q"][:, 1:4], VALUES["q"].sum(1), VALUES["ps"]]
    for var, x in zip(fitted.inputs.variables, physical, strict=True):
        np.testing.assert_allclose(var.training_range, [np.nanmin(x, 0), np.nanmax(x, 0)], 1e-12)
    *inputs, stated = fitted.inputs.variables
    seen = [physical[0], np.log(physical[1]), physical[2], np.sqrt(1e3 * VALUES["q"])]
    for var, x in zip([*inputs, fitted.outputs.variables[0]], seen, strict=True):
        spread = np.nanstd(x, 0) if method == "standard" else np.nanmax(x, 0) - np.nanmin(x, 0)
        np.testing.assert_allclose([var.mean, var.std], [np.nanmean(x, 0), spread], 1e-11)
    assert not (stated.scaled or fitted.outputs.variables[1].scaled)
    assert not fitted.out_of_range(data).to_dataarray().any()


def test_each_chunk_is_read_once_and_nothing_cancels():
    reads = []
    values = (1e5 + 0.01 * field(n=4000, lev=2)).astype("float32").values
    values[:, 1] = 0.1
    lazy = da.from_array(values, (500, 2)).map_blocks(
        lambda x: reads.append(1) or x, meta=values[:0]
    )
    inputs = Concat(Var("p", "z"), Var("p", "z", transform=torch.log), "i")
    data = xr.Dataset({"pressure": (("n", "lev"), lazy), "i": 3})
    fitted = fd.Parameterization(None, inputs, "y").fit_scaling(
        data, rename={"p": "pressure", "z": "lev"}
    )
    var = fitted.inputs.variables[0]
    assert (len(reads), var.name, var.dims, var.std[1]) == (8, "p", ("z",), 0)
    np.testing.assert_allclose(var.std[0], values[:, 0].astype("f8").std(), 1e-9)


def test_data_in_memory_is_taken_in_pieces(monkeypatch):
    monkeypatch.setattr("ftorch_dask._workflows.training.scaling._PIECE_BYTES", 200)
    x = field("float64", t=3, y=4, x=7)
    var = fd.Parameterization(None, "u", "out", halo={"y": 1, "x": 1}).fit_scaling(x).inputs
    np.testing.assert_allclose([var.mean, var.std], [x.mean(), x.std()])


def test_a_fit_is_saved_with_its_labels(tmp_path, client):
    data = dataset(VALUES)
    fitted = fd.Parameterization(mlp(5, 1), T(**BARE), "y").fit_scaling(data.chunk(x=7))
    fitted.save(tmp_path / "m.pt")
    loaded = fd.load(tmp_path / "m.pt")
    xr.testing.assert_identical(loaded(data), fitted(data))
    np.testing.assert_array_equal(loaded.inputs.training_range, fitted.inputs.training_range)
    with pytest.raises(ValueError, match="only the order differs"):
        loaded(data.isel(lev=slice(None, None, -1)))


@pytest.mark.parametrize(
    ("inputs", "output", "words"),
    [
        (Var("a", transform=torch.log), "y", "'a' gives NaN or infinity once transformed"),
        (Var("a", transform=lambda x: (x - 1).sqrt()), "y", "once transformed"),
        ("gap", "y", "NaN everywhere"),
        ("a", Var("a", transform=torch.exp), "needs its inverse"),
        ("a", Var("a", transform=torch.exp, inverse=torch.sqrt), "does not undo"),
        ("a", Var("a", transform=torch.exp, inverse=torch.log1p), "does not undo"),
    ],
)
def test_what_cannot_be_fitted(inputs, output, words):
    data = xr.Dataset({"a": ("x", [0.0, 1, 2]), "gap": ("x", [np.nan] * 3)})
    with pytest.raises(ValueError, match=words):
        fd.Parameterization(None, inputs, output).fit_scaling(data)


def test_out_of_range(no_compute):
    data = dataset(VALUES).assign_coords(x=np.arange(20.0))
    water = Derived("water", lambda q: q.sum(1), q(), training_range=(None, 5e-3))
    ranged = T(levels=slice(3), training_range=([275, 265, 255], 283))
    inputs = Concat(ranged, water, Var("x", training_range=(0, 9)), ps())
    param = fd.Parameterization(None, inputs, "y", coords={"lev": LEVELS})
    flags = param.out_of_range(data.chunk(x=7)).compute(scheduler="threads")
    expected = np.zeros((40, 5), bool)
    expected[:, :3] = (VALUES["T"][:, :3] < [275, 265, 255]) | (VALUES["T"][:, :3] > 283)
    assert (flags["T"].dims, flags["T"].dtype) == (data["T"].dims, bool)
    np.testing.assert_array_equal(
        flags["T"].sel(lev=LEVELS).transpose(..., "lev").values.reshape(40, 5), expected
    )
    np.testing.assert_array_equal(flags.water.values.ravel(), VALUES["q"].sum(1) > 5e-3)
    assert (flags.x_out_of_range == (data.x > 9)).all()
    assert list(flags) == ["T", "water", "x_out_of_range"]
    alone = param.replace(inputs=Concat(T(), Var("x", training_range=(0, 9))))
    assert alone.out_of_range(data).x_out_of_range.sum() == 20
    with pytest.raises(ValueError, match="fit_scaling"):
        spec().out_of_range(data)


@pytest.mark.parametrize("fitted", [False, True])
def test_check_on_climsim(published_data, fitted):
    folder = published_data / "climsim"
    first, data = map(xr.load_dataset, sorted(folder.glob("E3SM*")))
    mean, low, high = (xr.load_dataset(folder / f"input_{x}.nc") for x in ("mean", "min", "max"))
    ranges = {name: None if fitted else (low[name], high[name]) for name in CLIMSIM}
    variables = (Var(x, mean[x].dims, training_range=ranges[x]) for x in CLIMSIM)
    param = fd.Parameterization(mlp(123, 1), Concat(*variables, mean=mean, std=high - low), "y")
    param = param.fit_scaling(first) if fitted else param

    def problems(**changes):
        report = param.check(data.assign(changes))
        return " ".join(text for level, text in report.findings if level == "problem")

    assert data.cam_in_SNOWHICE.max() > 1e29
    assert not problems()
    assert "'state_t' is outside its training range" in problems(state_t=data.state_t + 100)
    assert "'state_t' is outside its training range" in problems(state_t=data.state_t - 273.15)
    assert "'state_ps' is outside its training range" in problems(state_ps=data.state_ps / 100)
    assert "'state_q0001'" in problems(state_q0001=data.state_q0001 * 1e3)
    assert "reversed along 'lev'" in problems(state_t=data.state_t[::-1])


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (Var("q", transform=torch.log), "transform of 'q' gives NaN or infinity"),
        (Derived("ratio", torch.reciprocal, "q"), "function of 'ratio' gives NaN or infinity"),
        (Var("q", transform=torch.log, clip=(-20, None)), None),
        (Var("q", transform=torch.exp, mean=1e3, std=2), "far outside its scaling"),
    ],
)
def test_check_sees_through_functions(inputs, words):
    data = xr.DataArray([0, 1, np.nan, 2], dims="x")
    report = fd.Parameterization(torch.nn.Tanh(), inputs, "y", missing="skip").check(data)
    assert report.ok == (words is None)
    assert words is None or words in repr(report)


def test_a_fit_remembers_units_one_level_and_what_it_never_saw():
    data = xr.DataArray(
        [[np.nan, 9e4], [np.nan, 11e4]], {"lev": [1, 2]}, ("x", "lev"), attrs={"units": "Pa"}
    )
    whole, lowest = (
        fd.Parameterization(
            torch.nn.Identity(), Var("p", "lev", levels=span), Var("y", "k")
        ).fit_scaling(data)
        for span in (None, slice(-1, None))
    )
    np.testing.assert_allclose(lowest((data / 100).assign_attrs(units="hPa")).y, [[-1], [1]])
    with pytest.raises(ValueError, match="'lev' as"):
        lowest(data[:, ::-1])
    assert whole.out_of_range(data.fillna(5)).p.values.tolist() == [[True, False]] * 2
    assert "outside its training range" in repr(whole.check(data.fillna(5)))


@pytest.mark.parametrize(("size", "units"), [(1, "K"), (1, "degC"), (1e-50, "K")])
@pytest.mark.parametrize("excess", [0, 1e-5])
def test_check_and_out_of_range_agree_on_a_float32_copy(size, units, excess):
    data = (size * (273.15 + 0.1 * field("float64", x=20, lev=30))).assign_attrs(units="K")
    bare = fd.Parameterization(torch.nn.Identity(), Var("T", "lev", units=units), Var("y", "lev"))
    fitted = bare.fit_scaling(data)
    copy = data.copy(data=data.values + 273 * excess).astype("float32")
    assert bool(fitted.out_of_range(copy)["T"].any()) == bool(excess)
    assert ("within its training range" in repr(fitted.check(copy))) == (not excess)


def fitted_to(values, method="standard", **keywords):
    var = Var("a", "lev", **keywords)
    spec = fd.Parameterization(torch.nn.Identity(), var, Var("y", "lev"))
    return spec.fit_scaling(xr.DataArray(values, dims=("x", "lev")), method)


@pytest.mark.parametrize("method", ["standard", "range"])
def test_neither_a_trace_nor_rounding_becomes_a_huge_input(method):
    random = np.random.default_rng(0).random((500, 1))
    cloud = random * [1e-50, 1e-15, 1e-9, 1e-4]
    fitted = fitted_to(cloud, method)
    assert (fitted.inputs.std > 0).tolist() == [False, False, True, True]
    assert abs(fitted(xr.DataArray(cloud + 1e-12, dims=("x", "lev"))).y).max() < 2
    assert fitted_to(cloud[:, :1], method).inputs.std == 0
    flickers = np.float32(4e-4), 4e-4
    gases = np.hstack([np.where(random < 0.01, np.nextafter(x, x + 1), x) for x in flickers])
    assert not fitted_to(gases, method).inputs.std.any()
    fine = xr.DataArray(0.1 + 1e-13 * random, dims=("x", "lev"))
    assert 0 < abs(fitted_to(fine, method)(fine.astype("float32")).y).max() < 30
    assert fitted_to(random * [1e3, 1e-8], method).inputs.std.all()  # features in other units


def test_climsims_clouds_hold_only_a_trace_at_the_top(published_data):
    first, second = map(xr.load_dataset, sorted((published_data / "climsim").glob("E3SM*")))
    for name in ("state_q0001", "state_q0002", "state_q0003", "pbuf_ozone", "pbuf_CH4"):
        fitted = fitted_to(first[name].values.T)
        seen, nudged = (fitted(x.rename(ncol="x")).y for x in (second[name], second[name] + 1e-12))
        assert abs(nudged - seen).max() < 2
        assert abs(seen).max() < 100


@pytest.mark.parametrize("fill", [-9999, -999.9, 32767, 1e20, -1e34])
@pytest.mark.parametrize("lazy", [False, True])
def test_an_undeclared_fill_value_is_refused(fill, lazy):
    a = (15 + 5 * field(x=400)).assign_attrs(units="degC")
    data = xr.Dataset({"good": a, "bad": a.where(a.x % 50 > 0, fill)})
    data = data.chunk(x=90) if lazy else data
    for inputs, outputs in [
        (Var("bad", units="K"), "y"),
        (Var("bad", mean=15, std=0.5), "y"),
        (Derived("d", torch.tanh, "bad"), "y"),
        ("good", "bad"),
    ]:
        with pytest.raises(ValueError, match="'bad' has the value .* undeclared fill value"):
            fd.Parameterization(None, inputs, outputs).fit_scaling(data)
    meant = Var("bad", training_range=(min(fill, -99), max(fill, 99)))
    assert fd.Parameterization(None, meant, "y").fit_scaling(data).inputs.std > 100


def test_real_values_are_not_taken_for_fill_values():
    for values in (np.arange(10000.0), 1e22 * abs(field("f8", x=50).values)):
        assert fitted_to(values[:, None]).inputs.mean == pytest.approx(values.mean())
