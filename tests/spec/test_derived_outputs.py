"""Outputs that are worked out from the model's, on each path, against NumPy."""

import numpy as np
import pytest
import sympl
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from schemes import LEVELS, T, as_columns, columns, dataset, q
from support import field, jit_load, mlp, path, plain
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Derived, Noise, Parameterization, Var
from ftorch_dask.sympl import TendencyComponent

VALUES, DT, G = columns(), 1800, 9.80616
DP = np.array([1e4, 2e4, 2.5e4, 2e4, 1.5e4])
DATA = dataset(VALUES).assign(dp=("lev", DP[::-1] / 100, {"units": "hPa"}))
NET = mlp(10, 8, 10, activation=nn.Tanh).double()
TENSOR = Concat(Var("dT", "lev", units="K s-1"), Var("dq", "lev", std=3e-6, units="kg/kg s-1"))
LIMITED = Derived("dq", lambda dq, q: torch.maximum(dq, -q / DT), ["dq", "q"], "lev")
RAIN = Derived("rain", lambda dq, dp: -(dq * dp).sum(1) / G, ["dq", Var("dp", "lev", units="Pa")])


def scheme(*derived, **more):
    outputs = [TENSOR, *(derived or (LIMITED, RAIN))]
    inputs = Concat(T(), q(std=1e-3))
    return Parameterization(NET, inputs, outputs, coords={"lev": LEVELS}, **more)


def expected(T, q, **others):
    dT, raw = np.split(plain(NET, np.column_stack([(T - 260) / 20, q * 1e3])), 2, 1)
    dq = np.maximum(raw * 3e-6, -q / DT)
    assert (dq != raw * 3e-6).any()
    return {"dT": dT, "dq": dq, "rain": -(dq * DP).sum(1) / G}


def assert_right(out):
    assert list(out) == ["dT", "dq", "rain"]
    for name, x in expected(**VALUES).items():
        got = as_columns(out[name]) if isinstance(out, xr.Dataset) else out[name]
        assert_allclose(got, x, rtol=1e-9)


def in_fortran(param, file, *arrays, packed=False):
    param.to_torchscript(file, packed=packed)
    with torch.no_grad():
        return jit_load(file)(*(torch.tensor(np.array(x, order="F")) for x in arrays))


def test_a_call_in_other_units_and_order():
    assert_right(scheme()(DATA.chunk(x=4), optimize=False))
    assert_right(out := scheme()(DATA))
    assert "fused kernel" in path()
    assert out.dq.attrs == {"units": "kg/kg s-1"}


def test_one_model_with_other_derived_outputs_gets_its_own_kernel():
    for factor in (2, 3):
        out = scheme(Derived("more", lambda x, k=factor: k * x, "dT", "lev"))(DATA)
        assert_allclose(out.more, factor * out.dT)
    for name in ("dT", "dq"):
        out = scheme(Derived("copy", torch.clone, name, "lev"))(DATA)
        assert_array_equal(out["copy"], out[name])


def test_rename():
    names = {"q": "hus", "dp": "thick", "lev": "plev", "dq": "dhus", "rain": "pr"}
    out = scheme()(DATA.rename(q="hus", dp="thick", lev="plev"), rename=names)
    assert_right(out.rename(dhus="dq", pr="rain", plev="lev"))
    assert_right(scheme()(DATA, rename={"dq": "q"}).rename(q="dq"))
    with pytest.raises(ValueError, match="names of their own"):
        scheme()(DATA, rename={"rain": "dT"})


def test_levels_clips_and_new_dims(tmp_path):
    dT, upper = Var("dT", "lev", levels=slice(1, 4)), q(levels=slice(1, 4))
    outputs = [
        Derived("flux", lambda x: nn.functional.pad(x.cumsum(1), (1, 0)), "dT", "k"),
        dT,
        Derived("narrow", torch.mul, [dT, upper], "lev", levels=slice(1, 4)),
        Derived("cut", torch.add, ["dT", "T"], "lev", levels=slice(2), clip=(None, 275)),
        Derived(
            "warm", lambda x: x.sum(1) > 0, Derived("anomaly", torch.sin, T(), "lev"), dtype=bool
        ),
    ]
    coords = {"lev": LEVELS, "k": range(6)}
    param = Parameterization(net := mlp(5, 3).double(), T(), outputs, coords=coords)
    y = np.pad(plain(net, (VALUES["T"] - 260) / 20), [(0, 0), (1, 1)])
    cut = (y + VALUES["T"]).clip(None, 275) * [1, 1, 0, 0, 0]
    flux, warm = np.pad(y.cumsum(1), [(0, 0), (1, 0)]), np.sin(VALUES["T"]).sum(1) > 0
    param.save(tmp_path / "m.pt")
    online = in_fortran(param, tmp_path / "f.pt", VALUES["T"], VALUES["q"])
    for out in (param(DATA), fd.load(tmp_path / "m.pt")(DATA)):
        for *got, right in zip(
            out.values(), online, [flux, y, y * VALUES["q"], cut, warm], strict=True
        ):
            assert_allclose(as_columns(got[0]), right, rtol=1e-9)
            assert_allclose(got[1], right, rtol=1e-9)


def test_a_function_takes_an_output_as_the_result_has_it():
    outputs = [Var("a", "lev", std=1 / 3, clip=(0, None)), Derived("b", torch.neg, "a", "lev")]
    outputs.append(Derived("c", torch.neg, "a", "lev", dtype="float64"))
    out = Parameterization(mlp(5, 5), T(), outputs)(DATA)
    assert [x.dtype for x in out.values()] == ["float32", "float32", "float64"]
    assert_array_equal(out.c, -out.a.astype(float))


def test_a_residual_and_a_name_that_is_both_an_input_and_an_output():
    outputs = {"y": Var("T", "lev"), "sum": Derived("T", torch.add, ["T", Var("T", "lev")], "lev")}

    class Keyed(nn.Module):
        def forward(self, x):
            return {"y": 2 * x}

    out = Parameterization(Keyed(), Var("T", "lev"), outputs)(DATA)
    assert_allclose(out["T"], 3 * DATA["T"])


def test_other_units_are_not_inherited():
    daily = Derived("dT", lambda x: x * 86400, "dT", "lev", attrs={"units": "K day-1"})
    assert scheme(daily)(DATA).dT.attrs == {"units": "K day-1"}


@pytest.mark.parametrize("missing", ["propagate", "skip", "fill"])
def test_gaps(missing, tmp_path):
    total = Derived("total", lambda dq: dq.nansum(1), "dq")
    param = scheme(LIMITED, RAIN, total, missing=missing)
    values = {name: x.copy() for name, x in VALUES.items()}
    values["T"][1, 0] = values["T"][2] = np.nan
    data = dataset(values).assign(dp=DATA.dp)
    out, fused = (param(data, optimize=x) for x in (False, True))
    assert "fused kernel" in path()
    online = in_fortran(param, tmp_path / "f.pt", values["T"], values["q"], np.tile(DP, (12, 1)))
    for name, y in zip(out, online, strict=True):
        assert_allclose(as_columns(fused[name]), as_columns(out[name]), rtol=1e-9)
        assert_allclose(y, as_columns(out[name]), rtol=1e-9)
    # What the model makes up for a gap is in no sum.
    assert np.isnan(as_columns(out.rain)).nonzero()[0].tolist() == [1, 2]
    gaps = {"propagate": [], "skip": [1, 2], "fill": [2]}[missing]
    assert np.isnan(as_columns(out.total)).nonzero()[0].tolist() == gaps
    assert_allclose(out.total.fillna(0), out.dq.sum("lev"), rtol=1e-9)


def test_a_mask_and_nan_in_what_only_a_function_reads():
    wet = xr.DataArray([1, 0, 1, 1, 1, 1], dims="x")
    out = scheme(missing="fill")(DATA, mask=wet)
    xr.testing.assert_allclose(out, scheme()(DATA).where(wet))
    with pytest.raises(ValueError, match="'dp'"):
        scheme(missing="raise")(DATA.assign(dp=DATA.dp.where(DATA.lev > 300)))


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("missing", ["propagate", "fill"])
def test_a_halo(padding, missing, tmp_path):
    data = xr.Dataset({"u": field(t=2, lev=3, y=8, x=9), "h": field(seed=1, t=2, y=8, x=9)})
    data["day"] = "t", [2.0, 3]
    if missing == "fill":
        data.u[:, :, 2:4, 3] = np.nan
    net, options = (
        nn.Conv2d(3, 3, 3, padding=padding),
        {"halo": {"y": 1, "x": 1}, "missing": missing},
    )
    of = ["a", "h", Var("day", spatial=False)]
    outputs = [Var("a", "lev"), Derived("b", lambda a, h, day: a.sum(1) * h * day, of)]
    alone = Parameterization(net, Var("u", "lev"), outputs[0], **options)
    param = alone.replace(outputs=outputs)
    right = alone(data, boundary="periodic").a.sum("lev", skipna=False) * data.h * data.day
    out = param(data.chunk(y=4), boundary="periodic", tile_size=3)
    assert_allclose(out.b, right, atol=1e-5)
    padded = data.pad(y=1, x=1, mode="wrap")
    _, b = in_fortran(param, tmp_path / "f.pt", padded.u, padded.h, padded.day)
    assert_allclose(b[:, 1:-1, 1:-1] if padding else b, right, atol=1e-5)
    gradient = param.vjp(data.chunk(y=4), xr.Dataset({"b": 1.0}), "h", boundary="periodic")
    wet = right.notnull()
    assert_allclose(gradient.h.where(wet), right / data.h, atol=1e-4)


def test_noise_and_members():
    noisy = Derived("dT", lambda dT, z: dT * (1 + z[:, None]), ["dT", Noise("z")], "lev")
    param = scheme(noisy, Derived("sum", lambda dT: dT.sum(1), "dT"))
    out = param(DATA, seed=1, members=3)
    z = out.dT / scheme()(DATA).dT - 1
    assert z.std("lev").max() < 1e-9 < 0.7 < z.std()
    assert_allclose(out["sum"], out.dT.sum("lev"))
    xr.testing.assert_allclose(param(DATA.chunk(x=2), seed=1, members=3, optimize=False), out)


@pytest.mark.parametrize("optimize", [True, False])
def test_derived_outputs_share_a_draw_with_the_model(optimize, tmp_path):
    made = [Derived("draw", lambda z: z + 0, "z"), Derived("twice", lambda z: 2 * z, Noise("z"))]
    noisy = Derived("noisy", torch.add, ["x", Noise("z")])
    Parameterization(nn.Tanh(), noisy, ["y", *made]).save(tmp_path / "m.pt")
    x = field("float64", n=200).rename("x")
    out = fd.load(tmp_path / "m.pt")(x.chunk(n=70), seed=0, members=2, optimize=optimize).compute()
    assert 0.8 < out.draw.std() < 1.2
    assert_allclose(out.twice, 2 * out.draw)
    assert_allclose(out.y, np.tanh(out.draw + x), atol=1e-6)
    with pytest.raises(ValueError, match="listed twice"):
        Parameterization(nn.Tanh(), noisy, ["y", Derived("u", abs, Noise("z", (), "uniform"))])


def test_a_rollout_never_dries_below_zero_and_conserves_water():
    start = DATA.isel(time=0)
    run = scheme().rollout(start, "step", steps=30, dt=DT, tendencies={"dq": "q"}).compute()
    assert -1e-15 < run.q.min() < 1e-15
    water = (run.q / 1e3 * DATA.dp * 100).sum("lev") / G
    assert_allclose(water.diff("step"), -DT * run.rain[:-1], atol=1e-13)


def test_a_rollout_steps_by_units_that_are_only_in_attrs():
    daily = Derived("dT", lambda x: x * 86400, "dT", attrs={"units": "K day-1"})
    outputs = [Var("dT", units="K s-1"), daily]
    param = Parameterization(nn.Identity(), Var("T", units="K"), outputs)
    start = xr.Dataset({"T": ("x", [1.0])})
    assert_allclose(param.rollout(start, "step", steps=2, dt=1, tendencies={"dT": "T"})["T"][1], 2)


def test_a_derived_output_as_state():
    total = Derived("total", lambda rain, before: before + DT * rain, ["rain", "before"])
    param = scheme(LIMITED, RAIN, total, state={"total": "before"})
    run = param.rollout(DATA, "time", initial={"before": 0})
    assert_allclose(run.total, DT * scheme()(DATA).rain.cumsum("time"))


def test_a_residual_scheme_steps_and_is_saved(tmp_path):
    outputs = [Var("dT", "lev"), Derived("T", torch.add, ["T", "dT"], "lev")]
    Parameterization(nn.Tanh(), Var("T", "lev"), outputs, state={"T": "T"}).save(tmp_path / "m.pt")
    x = field("float64", x=4, lev=3)
    run = fd.load(tmp_path / "m.pt").rollout(x, "step", steps=2)
    assert_allclose(run["T"][1], (once := x + np.tanh(x)) + np.tanh(once))


def test_a_rollout_advances_an_input_that_only_a_function_takes():
    param = Parameterization(nn.Tanh(), "u", ["a", Derived("dw", torch.sub, ["a", "w"])])
    data = xr.Dataset({"u": ("x", [1.0, 2]), "w": ("x", [1.0, 1])})
    run = param.rollout(data, "step", steps=2, dt=0.5, tendencies={"dw": "w"})
    assert_allclose(run.w[1], 1 + (np.tanh(data.u) - 1) / 2)


@pytest.mark.parametrize("side", ["input", "output"])
def test_an_index_as_an_argument(side):
    table, kind = torch.tensor([1.0, 2, 3]), Var("kind", dtype="int64")
    scaled = Derived("b", lambda x, kind: x * table[kind], ["u" if side == "input" else "a", kind])
    spec = (scaled, "b") if side == "input" else ("u", ["a", scaled])
    param = Parameterization(nn.Identity(), *spec)
    data = xr.Dataset({"u": ("x", [1.0, 2, 3]), "kind": ("x", [2, 0, 1])})
    assert_allclose(param(data).b, [3, 2, 6])
    assert_allclose(param.jacobian(data, "b", "u"), [3, 1, 2])


def test_cell_faces():
    u, w = field(y=4, xq=7), field(seed=1, y=4, xq=7)
    data = xr.Dataset({"u": u, "w": w}, {"xq": np.arange(7.0), "xh": np.arange(6) + 0.5})
    outputs = [Var("a", at="U"), Derived("b", torch.mul, ["a", Var("w", at="U")], at="U")]
    param = Parameterization(nn.Tanh(), Var("u", at="U"), outputs, halo={"y": 1, "x": 1})
    out = param(data.chunk(y=2, xq=3), rename={"x": ("xh", "xq")}, boundary="edge")
    assert_allclose(out.b, np.tanh(u) * w, rtol=1e-5)


def test_a_finer_grid_and_a_map():
    u, mean = field(t=2, y=4, x=6), field(y=8, x=12)
    outputs = [Concat(Var("a", mean=mean)), Derived("a", torch.abs, "a")]
    grid = {"halo": {"y": 0, "x": 0}, "scale": 2, "missing": "fill"}
    param = Parameterization(nn.Upsample(scale_factor=2), Concat("u"), outputs, **grid)
    fine = u.values.repeat(2, 1).repeat(2, 2)
    assert_allclose(param(u.chunk(y=2), boundary="edge").a, abs(fine + mean.values), atol=1e-6)


def test_gradients():
    blocks = scheme().jacobian(DATA, ["rain"], ["q", "dp"])
    moved = [[expected(VALUES["T"], VALUES["q"] + x) for x in (dx, -dx)] for dx in 1e-9 * np.eye(5)]
    slopes = np.stack([(up["rain"] - down["rain"]) / 2e-9 for up, down in moved], 1)
    assert_allclose(as_columns(blocks.rain_by_q), slopes / 1e3, rtol=1e-5)
    assert_allclose(as_columns(blocks.rain_by_dp), -100 * expected(**VALUES)["dq"] / G)
    gradient = scheme().vjp(DATA, xr.Dataset({"rain": 1.0}))
    assert_allclose(as_columns(gradient.q), as_columns(blocks.rain_by_q))
    assert_allclose(gradient.dp, blocks.rain_by_dp.sum(["time", "x"]))


def test_training_is_about_the_model_alone():
    truth = dataset(VALUES).merge(scheme()(DATA)[["dT", "dq"]])
    param = scheme()
    ((_, (target,)),) = param.batches(truth, 100, mask={"dp": truth["T"] > 0})
    assert_allclose(target[:, 5:], expected(**VALUES)["dq"] / 3e-6)
    fitted = param.fit_scaling(truth.assign(rain=1.0))
    assert fitted.outputs[0].variables[0].scaled
    assert repr(fitted.outputs[1:]) == repr(param.outputs[1:])
    assert_allclose(fitted(DATA).rain, param(DATA).rain)


def test_sympl():
    state = {"time": None}
    for name, x in DATA.isel(time=0).broadcast_like(DATA.q[0]).items():
        state[name] = sympl.DataArray(x.variable, {"lev": DATA.lev}, attrs=DATA[name].attrs)
    tendencies, diagnostics = TendencyComponent(scheme(), {"dq": "q"})(state)
    assert_allclose(tendencies["q"].transpose("lev", "x"), scheme()(DATA).dq[0])
    assert_allclose(diagnostics["rain"], scheme()(DATA).rain[0])


def test_check_and_ranges():
    report = scheme().check(DATA)
    assert report.ok
    assert str(report).count("Input 'q'") == str(report).count("converted to 'kg/kg'")
    assert "Input 'dp'" in str(report) and "Output 'rain'" in str(report)
    assert "'root' has NaN" in str(scheme(Derived("root", torch.sqrt, "dT", "lev")).check(DATA))
    ranged = Derived("x", torch.mul, ["dT", Var("dp", "lev", training_range=(0, 180))], "lev")
    assert_array_equal(scheme(ranged).out_of_range(DATA).dp[0, :, 0], DATA.dp > 180)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("units", [None, "Pa"])
@pytest.mark.parametrize("ranged", ["p", "copy"])
def test_a_range_is_in_the_units_that_its_function_gets(ranged, units, labelled):
    limits = {ranged: (0, 6e4 if units else 600)}
    argument = Var("p", units=units, training_range=limits.get("p"))
    copy = Derived("copy", torch.clone, argument, training_range=limits.get("copy"))
    param = Parameterization(mlp(3, 1), Concat("u", Var("p", units="hPa"), copy), "y")
    p = ("x", [50.0, 70], {"units": "kPa"}) if labelled else ("x", [500.0, 700])
    data = xr.Dataset({"u": ("x", [1.0, 2]), "p": p})
    assert param.out_of_range(data)[ranged].values.tolist() == [False, True]
    assert f"50.00% of the sample of {ranged!r} is outside" in str(param.check(data))


@pytest.mark.parametrize(
    ("outputs", "right"),
    [
        (["y", Derived("z", torch.mul, ["y", Var("p", units="Pa")])], [500, 700]),
        (Var("p", units="Pa"), [5, 7]),
    ],
)
def test_a_function_gets_the_same_units_in_training_as_in_a_call(outputs, right):
    param = Parameterization(nn.Identity(), Derived("copy", torch.clone, "p"), outputs)
    data = xr.Dataset({"p": ("x", [5.0, 7], {"units": "hPa"}), "y": ("x", [0.0, 1])})
    assert_allclose(param(data).to_dataarray()[0], right)
    (((given,), _),) = param.batches(data, 2)
    assert_allclose(given.sort().values, right)
    assert_allclose(param.fit_scaling(data).inputs.mean, np.mean(right))


def test_the_files(tmp_path):
    scheme().save(tmp_path / "m.pt")
    loaded = fd.load(tmp_path / "m.pt")
    assert_right(out := loaded(DATA))
    assert out.ftorch_spec_sha256 == scheme()(DATA).ftorch_spec_sha256
    assert "also read:" in repr(loaded) and f"derived:\n        {LIMITED}" in repr(loaded)
    assert "rain" in loaded._repr_html_()
    given = VALUES["T"], VALUES["q"], np.tile(DP, (12, 1))
    assert_right(dict(zip(out, in_fortran(loaded, tmp_path / "f.pt", *given), strict=True)))
    y = in_fortran(loaded, tmp_path / "f.pt", np.column_stack(given), packed=True)
    assert_allclose(y, np.column_stack(list(expected(**VALUES).values())), rtol=1e-9)


BOTH = Var("T", "lev")


@pytest.mark.parametrize(
    ("outputs", "options", "words"),
    [
        ([Concat("a", Derived("b", abs, "a"))], {}, "on its own"),
        ([Derived("b", abs, "T")], {}, "the model's results"),
        (["a", Derived("b", abs, "a", std=2)], {}, "no mean, std"),
        (["a", Derived("b", abs, "c"), Derived("c", abs, "a")], {}, "'c' from the data"),
        (["a", Derived("b", abs, Derived("c", abs, "a"))], {}, "'a' from the data"),
        (["a", Derived("b", abs, Var("a", "lev"))], {}, "bare name"),
        (["a", Derived("b", abs, Var("a", units="K"))], {}, "bare name"),
        (["a", Derived("b", torch.sub, ["a", Var("a")])], {}, "twice"),
        ([BOTH, Derived("b", abs, BOTH)], {}, "both an input and an output"),
        ([Var("a", at="U"), Derived("a", torch.add, ["a", "h"])], {"halo": {"x": 1}}, "same at="),
        (
            ["a", Derived("b", torch.add, ["a", "h"])],
            {"halo": {"x": 1}, "scale": 2},
            "another grid",
        ),
        (["a", Derived("b", lambda a: a / a.max(), "a")], {}, "mixes the samples"),
        (["a", Derived("b", torch.neg, "a", "lev")], {}, r"need \(5,\)"),
        (["a", Derived("b", torch.add, ["a", "h"])], {}, "needs 'h'"),
    ],
)
def test_refusals(outputs, options, words):
    with pytest.raises(ValueError, match=words):
        Parameterization(mlp(5, 1), BOTH, outputs, **options)(DATA)


def test_an_outputs_own_var_is_never_read_from_the_data():
    made = Var("T")
    nested = Derived("z", torch.neg, [Derived("w", torch.neg, [made])])
    with pytest.raises(ValueError, match="would read 'T' from the data"):
        Parameterization(nn.Linear(1, 1), Concat("T"), [Concat(made), nested])


def test_one_that_is_moved_to_other_outputs_reads_none_in_anothers_place():
    *_, rain = scheme().outputs
    with pytest.raises(ValueError, match="is of the output 'dq'"):
        scheme().replace(outputs=[Concat(Var("a", "lev"), Var("b", "lev")), rain])


@pytest.mark.parametrize("last", ["sum", "limited"])
def test_a_state_that_would_lose_small_changes_is_refused(last):
    def stepped(start, dtype):
        summed = Derived("sum", torch.add, ["dT", "T"], dtype=dtype)
        outputs = [Concat("dT"), summed, Derived("limited", torch.relu, ["sum"])]
        param = Parameterization(net, Concat("T"), outputs, state={last: "T"})
        return param.rollout(xr.Dataset({"T": ("x", [start])}), "time", steps=100)[last][-1]

    net = nn.Linear(1, 1)
    nn.init.zeros_(net.weight), nn.init.constant_(net.bias, 1e-5)
    with pytest.raises(ValueError, match=r"'sum' is float32.*dtype='float64'"):
        stepped(280.0, None)
    assert_allclose(stepped(280.0, "float64"), 280.001, rtol=1e-10)
    assert_allclose(stepped(np.float32(0), None), 0.001, rtol=1e-5)


def test_a_model_of_noise_alone_is_saved(tmp_path):
    outputs = [Concat("a"), Derived("y", torch.mul, ["a", "T"])]
    param = Parameterization(nn.Linear(1, 1), Concat(Noise("z")), outputs)
    param.save(tmp_path / "noise.pt")
    data = xr.Dataset({"T": field(x=3)})
    xr.testing.assert_equal(fd.load(tmp_path / "noise.pt")(data, seed=0), param(data, seed=0))
