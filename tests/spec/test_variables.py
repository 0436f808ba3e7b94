"""Transforms, derived inputs, levels and constants: their edges, and what is refused."""

import html
import importlib
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, strategies as st
from schemes import Stepped, as_columns, columns, dataset
from support import chunkings, export, field, jit_load, path, trace
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Const, Derived, Stack, Var
from ftorch_dask._cli.arguments import main
from ftorch_dask._spec.functions import FrozenFunction

POSITIVE = xr.Dataset({"q": 1 + field("float64", x=6, lev=4) ** 2, "ps": field("float64", x=6)})


def seen(inputs, output=None, **spec):
    """A scheme whose result is what its model sees."""
    return fd.Parameterization(nn.Identity(), inputs, output or Var("y", "k"), **spec)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Var("q", "lev", levels=[1, 2]), "a slice of positions"),
        (lambda: Var("q", "lev", levels=slice(100.0, 500.0)), "a slice of positions"),
        (lambda: Var("q", "lev", levels=slice(None, None, -1)), "coords"),
        (lambda: Var("q", levels=slice(2)), "one core dim"),
        (lambda: Var("q", clip=(1, 0)), "must be .low, high"),
        (lambda: Var("q", clip=0), "a pair"),
        (lambda: Var("q", transform="log"), "must be a function"),
        (lambda: Var("q", inverse=torch.exp), "no transform"),
        (lambda: Var("q", training_range=(2, 1)), "low above its high"),
        (lambda: Concat(Var("q", "lev", permute_dims=(1, 0))), "to the Concat"),
        (lambda: Concat(Var("q", std=2), "ps", mean=[1, 2]), "Give it once"),
        (lambda: Concat("q", "ps", mean=xr.Dataset({"q": 1})), r"lacks \['ps'\]"),
        (lambda: Const([1, 2]), "A Const is"),
        (lambda: Derived("r", "q", torch.log), "Write Derived"),
        (lambda: seen("q", fd.Noise("y")), "for inputs"),
        (lambda: seen("q", Const(1)), "outputs takes"),
        (lambda: seen([Const(1)]), "inputs takes"),
        (lambda: seen("q", Var("y", "k", levels=slice(2))), "sizes="),
        (lambda: fd.Parameterization(None, "ps", "y")(POSITIVE), "replace"),
        (lambda: fd.Parameterization(None, "ps", "y").save("never.pt"), "no model"),
    ],
)
def test_a_bad_spec_is_refused(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (Var("q", "lev", transform=lambda x: x - x.mean()), "transform of 'q' mixes"),
        (Var("q", "lev", transform=lambda x: x / x.max()), "mixes"),
        (Var("q", "lev", transform=lambda x: x.cumsum(0)), "mixes"),
        (Var("q", "lev", transform=lambda x: x.where(x == x, x.nanmean())), "mixes"),
        (Var("q", "lev", transform=lambda x: x + torch.rand_like(x)), "other values each time"),
        (Var("q", "lev", transform=lambda x: x[:, 1:]), r"gives \(3,\) for each sample"),
        (Var("q", "lev", transform=lambda x: x.numpy()), "one real tensor"),
        (Derived("r", torch.mul, [Var("q", "lev"), "ps"], "lev"), r"\[:, None\]"),
        (Derived("r", lambda ps: ps[:, None] * ps, "ps"), "number of samples"),
        (Derived("r", torch.sum, "ps"), "one row for each"),
        (Derived("r", torch.neg, "absent"), "needs 'absent'"),
        (Var("q", "lev", levels=slice(500, 850)), "positions, and not labels"),
        (Concat(Var("q", "lev"), "ps", mean=np.zeros(4)), "takes 3 .from the mean of its Concat"),
        (Var("q", "lev", levels=slice(2), mean=np.zeros(4)), "for those alone"),
        (Stack(Var("q", "lev", levels=slice(2)), Var("q", "lev")), "as many levels"),
        (Stack(Var("q", "lev"), "ps", mean=np.arange(8)), "'ps' varies along"),
    ],
)
def test_bad_input_is_refused_before_any_compute(inputs, words, no_compute):
    with pytest.raises((ValueError, TypeError), match=words):
        seen(inputs)(POSITIVE.chunk(x=2))


@given(st.permutations(range(6)), st.slices(6), chunkings({"x": 4, "lev": 6}), st.booleans())
def test_levels_in_any_order(order, span, chunks, optimize):
    span = slice(span.start, span.stop, abs(span.step or 1))
    if not (picked := list(range(6))[span]):
        return
    x = field(x=4, lev=6).assign_coords(lev=range(6))
    x = x.where(x.lev.isin(picked))  # NaN that the model does not see is no gap
    scale = 1.0 + np.arange(len(picked))
    inputs, output = Var("q", "lev", levels=span, std=scale), Var("y", "lev", levels=span)
    param = fd.Parameterization(nn.Tanh(), inputs, output, coords={"lev": range(6)}, missing="skip")
    expected = np.zeros((4, 6))
    expected[:, span] = np.tanh(x.values[:, span] / scale)
    data = x.isel(lev=list(order)).chunk(chunks)
    np.testing.assert_allclose(param(data, optimize=optimize).y, expected[:, order], atol=1e-6)


def test_gaps_on_chosen_levels():
    data = POSITIVE.copy(deep=True)
    data.q[0, 0] = data.q[1, 2] = np.nan
    inputs, output = Var("q", "lev", levels=slice(1, None)), Var("y", "lev", levels=slice(1, None))
    filled = seen(inputs, output, missing="fill")(data).y
    assert np.argwhere(filled.isnull().values).tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="x=1, lev=2"):
        seen(inputs, output, missing="raise")(data)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "inputs",
    [Var("q", "lev", transform=torch.log), Derived("r", torch.log, Var("q", "lev"), "lev")],
)
def test_filling_hides_only_gaps(inputs, optimize):
    data = xr.DataArray([[np.nan, -1, np.e]] * 2, dims=("x", "lev"))
    param = seen(inputs, missing="fill")
    np.testing.assert_allclose(param(data, optimize=optimize).y[0], [0, np.nan, 1])
    gradient = param.vjp(abs(data), xr.Dataset({"y": 1.0}))
    np.testing.assert_allclose(gradient.q[0], [0, 1, 1 / np.e])


def test_clip_keeps_nan():
    data = xr.DataArray([-5, np.nan, 5], dims="x")
    for param in (seen(Var("q", clip=(-1, 1)), "y"), seen("q", Var("y", clip=(-1, 1)))):
        np.testing.assert_array_equal(param(data).y, [-1, np.nan, 1])


def test_a_function_sees_cells_as_samples(tmp_path):
    data = xr.Dataset({"u": field(t=2, lev=3, y=3, x=3), "v": field(seed=1, y=3, x=3)})
    weights, conv = torch.tensor([1.0, 2, 3]), nn.Conv2d(3, 1, 3)
    speed = Derived(
        "s", lambda u, v: weights * torch.hypot(u, v[:, None]), [Var("u", "lev"), "v"], "lev"
    )
    param = fd.Parameterization(conv, speed, "out", halo={"y": 1, "x": 1})
    padded = data.pad(y=1, x=1, mode="wrap").broadcast_like(data.u.pad(y=1, x=1))
    u, v = (torch.tensor(x.values) for x in padded.values())
    expected = conv(weights[:, None, None] * torch.hypot(u, v))[:, 0].detach()
    np.testing.assert_allclose(param(data.chunk(x=2), boundary="periodic").out, expected, atol=1e-5)
    param.replace(sizes={"lev": 3}).to_torchscript(tmp_path / "f.pt")
    torch.testing.assert_close(jit_load(tmp_path / "f.pt")(u, v[:, 0]), expected)


def test_a_lazy_result_keeps_its_function_and_a_new_call_sees_an_edit(tmp_path, monkeypatch):
    factor = [2]
    param = seen(Var("ps", transform=lambda x: factor[0] * x), "y")
    first = param(POSITIVE.chunk())
    factor[0] = 3
    both = xr.Dataset({"first": first.y, "second": param(POSITIVE.chunk()).y}).compute()
    np.testing.assert_allclose([both["first"], both.second], [2 * POSITIVE.ps, 3 * POSITIVE.ps])

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "physics.py").write_text("FACTOR = 2\ndef scale(x): return FACTOR * x")
    physics = importlib.import_module("physics")
    for physics.FACTOR in (2, 5):
        got = seen(Var("ps", transform=physics.scale), "y")(POSITIVE).y
        np.testing.assert_allclose(got, physics.FACTOR * POSITIVE.ps)


def test_a_functions_own_tensors_follow_its_data():
    profile = torch.ones(3)
    function = FrozenFunction.of(lambda x: torch.cat([x * profile, torch.zeros(2, 1)], 1))
    assert function([torch.empty(2, 3, device="meta")]).device.type == "meta"


def branching(x):
    return x.abs() if (x < 0).any() else x


@pytest.mark.parametrize("function", [np.log, branching])
@pytest.mark.filterwarnings("ignore")
def test_a_function_that_cannot_be_stored_runs_but_is_not_saved(function, tmp_path):
    param = seen(Var("q", "lev", transform=function))
    np.testing.assert_allclose(param(POSITIVE).y, function(torch.tensor(POSITIVE.q.values)))
    assert "not fused" in path()
    for write in (param.save, param.to_torchscript):
        with pytest.raises(ValueError, match=f"transform of 'q', {function.__name__}, cannot be"):
            write(tmp_path / "m.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[1] + torch.tensor(0.5),
        lambda x: torch.where(x > 2, x.clamp(max=float("inf")) ** 0.25, -torch.log1p(x)),
        lambda x: torch.cat([torch.zeros(x.shape[0], 1), x.flip(1).cumsum(1)[:, :-1]], 1),
        lambda x: x.float().reshape(x.shape[0], -1).to(torch.float64) * torch.arange(x.shape[1]),
        lambda x: x - x.max(1, keepdim=True).values,
        lambda x: torch.where(x > 2, x, float("nan")),
        nn.Softplus(),
    ],
)
def test_a_stored_function_takes_any_length(function, tmp_path):
    param = seen(Var("q", "lev", transform=function), Var("y", "lev"))
    param.save(tmp_path / "m.pt")
    param.to_torchscript(tmp_path / "f.pt")
    x, loaded = (
        torch.tensor(POSITIVE.q.values),
        pickle.loads(pickle.dumps(fd.load(tmp_path / "m.pt"))),
    )
    np.testing.assert_allclose(loaded(POSITIVE).y, function(x), rtol=1e-12)
    np.testing.assert_allclose(jit_load(tmp_path / "f.pt")(x), function(x), rtol=1e-12)


def test_a_function_of_one_length_is_held_to_it(tmp_path):
    looping = Derived("r", lambda q: sum(q[:, k] * k for k in range(q.shape[1])), Var("q", "lev"))
    param = seen(looping, "y")
    with pytest.raises(ValueError, match=r"\['lev'\] in sizes="):
        param.save(tmp_path / "m.pt")
    expected = param(POSITIVE).y
    param.replace(sizes={"lev": POSITIVE.sizes["lev"]}).save(tmp_path / "m.pt")
    np.testing.assert_allclose(fd.load(tmp_path / "m.pt")(POSITIVE).y, expected)
    with pytest.raises(ValueError, match="was saved for"):
        fd.load(tmp_path / "m.pt").replace(sizes=None)(POSITIVE.pad(lev=(0, 1), mode="edge"))


@pytest.mark.parametrize("operator", ["builtins.print", "aten.__class__", "aten.log; 1", "exec"])
def test_a_file_names_only_torchs_operators(operator, tmp_path):
    seen(Var("ps", transform=torch.exp), "y").save(tmp_path / "m.pt")
    with (
        zipfile.ZipFile(tmp_path / "m.pt") as old,
        zipfile.ZipFile(tmp_path / "new.pt", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"aten.exp"', json.dumps(operator).encode()))
    with pytest.raises(ValueError, match="damaged"):
        fd.load(tmp_path / "new.pt")


def test_version_2_still_opens():
    param, values = fd.load(Path(__file__).parents[1] / "data/version_2.pt"), columns()
    T, q = values["T"], values["q"]
    x = np.column_stack([(T[:, 1:] - 260) / 20, np.log(q * values["ps"][:, None]).clip(None, 5)])
    expected = np.zeros_like(T)
    expected[:, :3] = np.exp(0.5 * x[:, [0, 4, 8]] * [1, 2, 3])
    np.testing.assert_allclose(as_columns(param(dataset(values)).y), expected)
    assert param.out_of_range(dataset(values))["T"].sum() == (T[:, 1:] > 270).sum()
    assert param.outputs.inverse(torch.ones(1, 3).double()).sum() == 0


def test_a_constant_that_is_baked_into_an_export(tmp_path):
    x, mixing = torch.zeros(4, 5), torch.eye(5)
    shapes = ({0: torch.export.Dim.DYNAMIC}, None, None, None, None)
    program = torch.export.export(Stepped(), (x, 2.0, True, "up", mixing), dynamic_shapes=shapes)
    data = field(x=3, lev=5)
    right, wrong = (
        fd.Parameterization(
            program,
            [Var("T", "lev"), Const(dt), Const(True), Const("up"), Const(mixing)],
            Var("y", "lev"),
        )
        for dt in (2.0, 3.0)
    )
    expected = Stepped()(torch.tensor(data.values), 2.0, True, "up", mixing).detach()
    right.to_torchscript(tmp_path / "f.pt")
    torch.testing.assert_close(jit_load(tmp_path / "f.pt")(torch.tensor(data.values)), expected)
    np.testing.assert_allclose(right(data).y, expected, atol=1e-6)
    with pytest.raises(ValueError):
        wrong(data)
    with pytest.raises(ValueError, match="exported with 2.0"):
        wrong.to_torchscript(tmp_path / "f.pt")


class Gathering(nn.Module):
    def forward(self, x, edges, dt):
        edges += 1  # which must not reach the next batch
        return x[:, edges] * dt


def test_constants_tell_calls_apart():
    model = trace(Gathering(), torch.zeros(2, 4), torch.tensor([0, 1]), torch.tensor(1.0))
    edges = torch.tensor([2, 0])
    results = {
        dt: fd.Parameterization(
            model, [Var("q", "lev"), Const(edges), Const(torch.tensor(dt))], Var("y", "k")
        )(POSITIVE.chunk(x=2)).y
        for dt in (1.0, 2.0)
    }
    for dt, y in xr.Dataset(results).compute().items():
        np.testing.assert_allclose(y, dt * POSITIVE.q[:, [3, 1]])
    with pytest.raises(ValueError, match="as a tensor"):
        fd.Parameterization(model, [Var("q", "lev"), Const(edges), Const(1.0)], "y")(POSITIVE)


def test_the_fortran_file_describes_itself(tmp_path, capsys):
    rh = Derived(
        "rh", lambda ps, q: q * ps[:, None], [Var("ps", units="Pa"), Var("q", "lev")], "lev"
    )
    model = export(nn.Tanh(), torch.zeros(2, 7).double())
    param = fd.Parameterization(
        model,
        Concat(rh, Var("q", "lev", units="1", levels=slice(1, None))),
        Concat(Var("y", "lev"), Var("z", "k")),
    )
    param.to_torchscript(tmp_path / "f.pt", packed=True)
    assert main(["inspect", str(tmp_path / "f.pt")]) == 0
    assert (
        "    1: 'ps' (batch) in 'Pa'\n    2: 'q' (batch, lev) in '1'\n" in capsys.readouterr().out
    )
    packed = jit_load(tmp_path / "f.pt")(torch.tensor(np.column_stack([POSITIVE.ps, POSITIVE.q])))
    np.testing.assert_allclose(packed, np.column_stack(list(param(POSITIVE).values())))


def test_replace_and_reading_back():
    given = {"sizes": {"k": 2}, "missing": "fill", "halo": {"x": 1}, "align": 2, "fixed_batch": 3}
    inputs, output = {"a": [Var("q"), Const(1)], "b": Concat("ps")}, Var("y", "k")
    spec = fd.Parameterization(None, inputs, output, coords={"k": [1, 2]}, **given)
    param = spec.replace(model=nn.Tanh())
    assert (spec.model, param.name, param.inputs, param.outputs) == (None, "Tanh", inputs, output)
    assert {key: getattr(param, key) for key in given} == given
    assert param.coords["k"].tolist() == [1, 2]
    assert param.replace(name="mine").replace(model=nn.ReLU()).name == "mine"
    with pytest.raises(TypeError, match="modle"):
        spec.replace(modle=nn.Tanh())


def test_users_text_stays_text_in_html():
    text = "<img src=x onerror='a&b'>"
    inputs = {text: Derived(text, torch.neg, Var(text, text), text, units=text), "c": Const(text)}
    page = fd.Parameterization(None, inputs, "y", sizes={text: 2}, name=text)._repr_html_()
    assert "<img" not in page
    assert html.unescape(page).count(text) == 9


def test_a_name_that_is_listed_twice_has_one_set_of_units(tmp_path):
    inputs = Concat(Var("p", units="Pa"), Derived("d", torch.clone, "p"), Var("p", units="hPa"))
    param = seen(inputs)
    param.to_torchscript(tmp_path / "f.pt")
    labelled = xr.DataArray([1e3, 1e3], dims="x", attrs={"units": "hPa"})
    for y in (
        param(labelled).y,
        param(100 * labelled.drop_attrs()).y,
        jit_load(tmp_path / "f.pt")(torch.full([2], 1e5)),
    ):
        np.testing.assert_allclose(y[0], [1e5, 1e5, 1e3])


def test_a_groups_labelled_scaling_is_matched_by_label():
    data = xr.Dataset({"a": ("x", [1.0, 3]), "b": ("x", [10.0, 30])})
    means = data[["b", "a"]].mean().to_dataarray()
    for mean in (means, means.to_series()):
        np.testing.assert_array_equal(
            seen(Concat("a", "b", mean=mean))(data).y, [[-1, -10], [1, 10]]
        )
    profile = xr.DataArray([1.0, 2], {"lev": [500, 850]})
    both = seen(
        Stack(Var("T", "lev"), Var("T", "lev"), mean=profile[::-1]),
        Var("y", ("k", "lev")),
        coords={"lev": [500, 850]},
    )
    assert not both(profile.expand_dims(x=2)).y.any()


def test_a_clipped_log_of_zero_is_flat():
    param = seen(Var("q", transform=torch.log, clip=(-5, 5)), "y")
    np.testing.assert_array_equal(
        param.jacobian(xr.DataArray([0, 2.0], dims="x"), "y", "q"), [0, 0.5]
    )
