"""Models as scientists write them: each runs right, or is refused for a stated reason."""

import functools
import linecache
import pickle
import sys
import types
import uuid

import numpy as np
import pytest
import torch
import xarray as xr
from support import by_column, field, mlp, plain, quiet, trace
from torch import nn
from torch.nn.utils import prune

import ftorch_dask as fd
from ftorch_dask import Concat, Stack, Var

IN, OUT = Var("u", "lev"), Var("out", "lev")
U = field(x=20, lev=4)


def assert_runs(net, u=U, inputs=IN):
    got = fd.Parameterization(net.eval(), inputs, OUT)(u).out
    np.testing.assert_allclose(got, by_column(net, u), atol=1e-5)


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, batch_first=True):
        super().__init__()
        self.rnn, self.head = kind(1, 8, batch_first=batch_first), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.rnn(x.unsqueeze(-1))[0]).squeeze(-1)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv1d(1, 8, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        hidden = self.embed(x[:, None]).transpose(1, 2)
        hidden += self.layer(hidden)
        return hidden.mean(2)


class Stabilised(nn.Module):
    def forward(self, x):
        weights = (x - x.max()).exp()  # the batch's maximum cancels
        return weights / weights.sum(1, keepdim=True)


@pytest.mark.parametrize("make", [Recurrent, lambda: Recurrent(nn.GRU), Attends, Stabilised])
def test_recurrent_and_attention_models(make):
    assert_runs(make(), U.T)


def test_the_jacobian_of_a_recurrent_model():
    net = Recurrent()
    whole = torch.autograd.functional.jacobian(net, torch.tensor(U.values))
    got = fd.Parameterization(net, IN, OUT).jacobian(U, "out", "u")
    np.testing.assert_allclose(got, torch.einsum("bibj->bij", whole), atol=1e-6)


class SumsUpwards(nn.Module):
    def forward(self, x):
        return x.flip(0).cumsum(0).flip(0)


class SmallBesideLarge(nn.Module):
    def forward(self, x):
        return torch.cat([1e-5 * (x - x.mean(0))[:, 1:], 300 + x[:, :1]], 1)


class ScalesInside(nn.Module):
    def forward(self, pressure):
        z = (pressure - 1e5) / 1e3
        return z + z.mean(0)


@pytest.mark.parametrize("declared", [None, "float32"])
@pytest.mark.parametrize(
    "make", [lambda: Recurrent(batch_first=False), SumsUpwards, SmallBesideLarge, ScalesInside]
)
def test_mixing_samples_is_refused_with_or_without_a_trial(make, declared):
    with pytest.raises(ValueError, match="mixes the samples"):
        fd.Parameterization(make(), IN, Var("out", "lev", dtype=declared))(U.chunk(x=5)).compute()


def test_scales_on_other_levels_are_refused():
    mean = xr.DataArray([4.0, 3, 2, 1], {"lev": [1000, 850, 500, 200]})
    with pytest.raises(ValueError, match="mean of 'u' has 'lev' as .1000"):
        assert_runs(
            nn.Tanh(), U.assign_coords(lev=[2e4, 5e4, 8.5e4, 1e5]), Var("u", "lev", mean=mean)
        )
    with pytest.raises(ValueError, match="std of 'u' has 'lev' as . 200"):
        assert_runs(nn.Tanh(), U, Var("u", "lev", mean=mean, std=mean[::-1]))


class ScalesInDouble(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.full((4,), 1027.0, dtype=torch.float64))
        self.layer = nn.Linear(4, 4)

    def forward(self, density):
        return self.layer(((density - self.mean) * 1000).float())


def test_float64_data_is_not_rounded_before_a_models_own_float64_scaling():
    density = 1027 + U.astype(float) / 1000
    with pytest.raises(TypeError, match="both float64 and torch.float32"):
        assert_runs(ScalesInDouble(), density)
    assert_runs(ScalesInDouble(), density, Var("u", "lev", dtype="float64"))


def limiter(x):
    return x.clamp(min=0.0)


class UsesHelper(nn.Module):
    def forward(self, x):
        return limiter(x)


def test_a_helper_that_a_notebook_redefines(monkeypatch):
    assert_runs(UsesHelper())
    monkeypatch.setattr(sys.modules[__name__], "limiter", lambda x: x.clamp(max=0.0))
    assert_runs(UsesHelper())


def in_a_notebook(source, **variables):
    """The namespace of a cell that has run, whose source TorchScript can read."""
    name = f"<cell {uuid.uuid4()}>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    namespace = {"__name__": "__main__", "torch": torch, "nn": nn, **variables}
    exec(compile(source, name, "exec"), namespace)
    return namespace


def cell(result):
    return f"class Net(nn.Linear):\n    def forward(self, x):\n        return {result}\n"


def test_an_activation_that_a_notebook_rebinds():
    notebook = in_a_notebook(cell("act(x @ self.weight)"), act=torch.tanh)
    assert fd.Model(notebook["Net"](4, 4)).format == "torchscript"
    notebook["act"] = torch.relu
    assert_runs(notebook["Net"](4, 4))


def test_a_helper_of_a_method_that_only_another_module_calls():
    source = cell("self.inner.encode(x)") + (
        "class Inner(nn.Module):\n    def encode(self, x):\n        return act(x)\n"
        "    def forward(self, x):\n        return x\n"
    )
    notebook = in_a_notebook(source)
    for notebook["act"], format in ((torch.tanh, "torchscript"), (torch.relu, "pickle")):
        net = notebook["Net"](4, 4)
        net.inner = notebook["Inner"]()
        assert fd.Model(net).format == format
        assert_runs(net)


def test_a_setting_that_a_notebook_changes():
    settings = types.ModuleType("settings")
    notebook = in_a_notebook(cell("settings.GAIN * (x @ self.weight)"), settings=settings)
    for settings.GAIN in (2.0, 5.0):
        assert_runs(notebook["Net"](4, 4))


def test_a_global_that_only_builds_the_layers_may_change():
    source = cell("x @ self.weight") + "    def __init__(self):\n        super().__init__(N, N)\n"
    notebook = in_a_notebook(source)
    for notebook["N"] in (3, 4):
        assert fd.Model(notebook["Net"]()).format == "torchscript"


def test_each_pickle_keeps_its_own_globals_and_leaves_the_callers():
    notebook = in_a_notebook(cell("GAIN * x"), GAIN=2.0)
    net, x = notebook["Net"](4, 4), torch.ones(1)
    first = fd.Model(net)
    assert first.format == "pickle" and first.forward([x])[0] == 2
    notebook["GAIN"] = 5.0
    assert net(x) == 5 and fd.Model(net).forward([x])[0] == 5 and first.forward([x])[0] == 2


def test_a_forward_that_is_replaced_on_one_layer():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    net[1].forward = types.MethodType(lambda self, x: x @ self.weight, net[1])
    assert_runs(net)


class KnowsItIsScripted(nn.Linear):
    def forward(self, x):
        return x @ self.weight * (2 if torch.jit.is_scripting() else 1)


class SquaresInPlace(nn.Linear):
    def forward(self, x):
        y = x @ self.weight
        alias = y
        y **= 2
        return alias


def doubled(forward):
    return functools.wraps(forward)(lambda self, x: 2 * forward(self, x))


class Decorated(nn.Linear):
    @doubled
    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("declared", [None, "float32"])
@pytest.mark.parametrize("kind", [KnowsItIsScripted, SquaresInPlace, Decorated])
def test_a_module_that_compiles_to_something_else_is_refused(kind, declared):
    net = kind(4, 4)
    with pytest.raises(ValueError, match="other results once TorchScript has compiled it"):
        fd.Parameterization(net, IN, Var("out", "lev", dtype=declared))(U.chunk(x=5))
    traced = trace(net, torch.ones(2, 4))
    torch.testing.assert_close(fd.Model(traced).forward([torch.eye(4)])[0], net(torch.eye(4)))


class IndexesByAList(nn.Linear):
    def forward(self, x):
        on, y = torch.where(x[:, 0] > 0), torch.zeros_like(x)
        y[on] = x[on] @ self.weight
        return y


def test_a_module_that_fails_only_once_it_is_compiled_runs_in_python(tmp_path):
    param = fd.Parameterization(net := IndexesByAList(4, 4), IN, Var("out", "lev"))
    x = U.transpose(..., "lev")
    expected = net(torch.tensor(x.values.reshape(-1, 4), dtype=torch.float32)).detach()
    param.save(tmp_path / "saved.pt")
    for each in (param, fd.load(tmp_path / "saved.pt")):
        np.testing.assert_allclose(
            each(x.chunk(x=5)).out.values.reshape(-1, 4), expected, atol=1e-6
        )


def test_the_original_stays_in_this_process():
    model = fd.Model(nn.Linear(200, 200))
    assert len(pickle.dumps(model)) < 1.2 * 200 * 200 * 4


def test_a_python_hook_on_a_traced_module_is_refused():
    traced = trace(nn.Linear(4, 4), torch.ones(2, 4))
    traced.register_forward_hook(lambda module, given, result: result.clamp(max=50))
    with pytest.raises(ValueError, match="Python hook"):
        fd.Model(traced)


def test_pruned_weights():
    assert_runs(nn.Sequential(prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)))


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize(
    "home", [nn.utils, nn.utils.parametrizations], ids=["hook", "parametrized"]
)
def test_normalised_weights_after_a_training_step(home, name):
    net = nn.Sequential(quiet(getattr(home, name), nn.Linear(4, 4)))
    net(torch.ones(2, 4)).sum().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    assert_runs(net)


@pytest.mark.parametrize(("kind", "count"), [(nn.GRU, 2), (nn.LSTM, 3)])
def test_a_bare_recurrent_layer_with_its_state(kind, count):
    net, x = kind(2, 3, batch_first=True), torch.rand(4, 5, 2)
    results = fd.Model(net).forward([x])
    assert len(results) == count
    torch.testing.assert_close(results[0], net(x)[0].detach())


class Seasonal(nn.Module):
    def __init__(self):
        super().__init__()
        self.months = nn.Embedding(12, 4)

    def forward(self, x, month):
        return x + self.months(month - 1)


def test_an_index_that_counts_from_one():
    net, ds = Seasonal(), xr.Dataset({"u": U, "month": ("x", np.arange(20) % 12 + 1)})
    out = fd.Parameterization(net, [IN, Var("month", dtype="int64")], OUT)(ds).out
    np.testing.assert_allclose(out, plain(net, ds.u, ds.month))
    with pytest.raises(ValueError, match="needs dtype="):
        fd.Parameterization(net, [IN, "month"], OUT)(ds)


class LooksUp(nn.Module):
    def forward(self, kelvin):
        return torch.linspace(0, 1, 140)[(kelvin - 200).long()]


def test_a_model_that_runs_only_on_real_data():
    with pytest.raises(ValueError, match="declare every output"):
        assert_runs(LooksUp(), U + 270)
    out = fd.Parameterization(LooksUp(), IN, Var("out", "lev", dtype="float32"))(U + 270).out
    np.testing.assert_allclose(out, plain(LooksUp(), U + 270))


class LandOrSea(nn.Module):
    def forward(self, x, land):
        return torch.where(land[:, None] > 0.5, 2 * x, 3 * x)


def test_a_threshold_has_a_gradient_of_zero():
    ds = xr.Dataset({"u": U, "land": ("x", np.linspace(0, 1, 20))})
    gradient = fd.Parameterization(LandOrSea(), [IN, "land"], OUT).vjp(ds, xr.Dataset({"out": 1.0}))
    np.testing.assert_array_equal(gradient.u[:, 0], [3] * 10 + [2] * 10)
    assert not gradient.land.any()


def test_an_exports_limit_on_a_batch_axis_that_is_not_first():
    net, shapes = mlp(1, 4, 1), ({1: torch.export.Dim("batch", max=256)},)
    program = torch.export.export(net, (torch.rand(4, 8, 1),), dynamic_shapes=shapes)
    turned, u = {"permute_dims": (2, 0, 1)}, field(x=2000, lev=4)
    out = fd.Parameterization(program, Stack(IN, **turned), Stack(OUT, **turned))(u).out
    np.testing.assert_allclose(out, plain(net, u.values[..., None])[..., 0], atol=1e-6)


@pytest.mark.parametrize("name", ["x", "height"])
def test_a_dataarray_keeps_a_coordinate_that_is_named_like_its_var(name):
    u = U.assign_coords(x=np.arange(20) + 100, height=2.0)
    out = fd.Parameterization(nn.Tanh(), Concat(Var(name, "lev")), OUT)(u).out
    xr.testing.assert_allclose(out, np.tanh(u))
