"""Which backend runs, and the ways back to the model as saved."""

import sys

import numpy as np
import pytest
import torch
from support import (
    FORMS,
    Lambda,
    export,
    field,
    jit_load,
    mlp,
    path,
    plain,
    run,
    script,
    spoiled,
)
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Var
from ftorch_dask._models.backends import torch_ops
from ftorch_dask._models.backends.fused import functions, ir


class Chooses(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        hidden = self.usual(x)
        if x.max() > 50:
            for _ in range(int(x.max()) // 50):
                hidden = hidden.sigmoid() + self.rare(x[0] * 0 + 1)
        return hidden.relu() + hidden


def test_control_flow_survives():
    net = Chooses()
    for offset in (0, 120):
        x = field(lev=6, n=64) + offset
        y = run(net, x)
        assert path() == "plain: it branches on its data"
        np.testing.assert_allclose(y, plain(net, x.T), atol=1e-5)


class WritesBetweenBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branches = (
            nn.Linear(6, 6),
            nn.ModuleList(nn.Linear(6, 1) for _ in range(3)),
        )

    def forward(self, x):
        hidden, results = self.trunk(x), []
        for branch in self.branches:
            results.append(branch(hidden))
            hidden.reshape(-1).add_((hidden.reshape(-1) > 5).float())  # on no probe's values
        return torch.cat(results, 1)


def test_rules_respect_writes_in_place():
    net, x = WritesBetweenBranches(), 20 * field(lev=6, n=64)
    np.testing.assert_allclose(run(net, x), plain(net, x.T.values.copy()), atol=1e-4)


def broken(*args, **kwargs):
    raise AttributeError("gone in this torch")


def test_without_llvmlite_torch_runs(monkeypatch):
    monkeypatch.setattr(ir, "host", ir.host.__wrapped__)
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    net, x = mlp(6, 8, 3), spoiled(n=100, lev=6)
    np.testing.assert_allclose(run(net, x), plain(net, x), atol=1e-6)
    assert "not fused (ModuleNotFoundError" in path()
    net, x = nn.Conv2d(99, 99, 1), spoiled(n=2, lev=99, y=9, x=40)
    np.testing.assert_allclose(run(net, x, {"y": 0, "x": 0}), plain(net, x), atol=1e-5)
    assert path() == "tuned: torch operations, channels-last convolutions (1)"


@pytest.mark.parametrize(
    ("owner", "name", "reason"),
    [
        (torch._C, "_push_on_torch_dispatch_stack", "cannot be recorded"),
        (torch.ops.mkldnn, "_reorder_convolution_weight", "differed from the saved one"),
        (torch_ops, "_stacks", "AttributeError: gone"),
    ],
)
def test_when_private_api_is_gone(monkeypatch, owner, name, reason):
    monkeypatch.setattr(owner, name, broken)
    net, x = nn.Conv2d(6, 3, 1), spoiled(n=2, lev=6, y=9, x=9)
    np.testing.assert_allclose(run(net, x, dict.fromkeys("yx")), plain(net, x), atol=1e-6)
    assert path().startswith("plain") and reason in path()


@pytest.fixture
def spoil_tanh(monkeypatch):
    def spoil(function):
        monkeypatch.setitem(functions.FUNCTIONS, "tanh", function)
        monkeypatch.setattr(ir, "compiled", ir.compiled.__wrapped__)

    return spoil


@pytest.mark.parametrize(
    ("wrong", "where"),
    [
        (lambda x: x != x, "NaN and infinity"),
        (lambda x: (x > 150) & (x < 400), "values from 200 to 320"),
        (lambda x: (x > 0) & (x < 1e-8), "values from 0 to 2e-09"),
        (lambda x: (x > 1e3) & (x < 2e3), "real rows"),
    ],
)
def test_a_kernel_that_is_wrong_anywhere_is_dropped(spoil_tanh, wrong, where):
    spoil_tanh(lambda x: ir.where(wrong(x), 0.5, functions.tanh(x)))
    x = 1500 + field(n=999, lev=6)
    x[:400] = np.nan
    np.testing.assert_array_equal(run(nn.Tanh(), x), plain(nn.Tanh(), x))
    assert path() == f"plain: the tuned model differed from the saved one on {where}"


def test_a_first_chunk_of_land_verifies_nothing_and_check_always_verifies(spoil_tanh):
    spoil_tanh(lambda x: ir.where((x > 1e3) & (x < 2e3), 0.5, functions.tanh(x)))
    param, x = fd.Parameterization(nn.Tanh(), Var("x", "lev"), Var("y", "lev")), field(n=50, lev=6)
    param(x * np.nan)
    assert (param(x + 1500).y == 1).all()
    fd.clear_cache()
    param(x)
    assert path().startswith("tuned")
    assert any(
        level == "warning" and "real rows" in text for level, text in param.check(x + 1500).findings
    )


def test_rounding_that_the_model_magnifies_is_no_disagreement():
    net = Lambda(lambda x, a, b: 1e4 * (a(x) - b(x * (1 + 1e-6))), *[nn.Linear(40, 9)] * 2)
    run(net, 1e5 + field(n=50, lev=40))
    assert path().startswith("tuned: fused kernel")


def test_a_shape_that_cannot_be_replayed_runs_plain_and_says_so():
    def function(x, layer):
        return layer(x) * (float(x.max() > -1e30) if x.size(3) > 80 else 1.0)

    net, x = Lambda(function, nn.Conv2d(2, 2, 1)), field(n=1, lev=2, y=9, x=90)
    np.testing.assert_allclose(run(net, x, {"y": 0, "x": 0}), plain(net, x), atol=1e-6)
    assert path().endswith("but plain for batches where that raised UnsupportedError")


class Guarded(nn.Linear):
    def forward(self, x):
        torch._assert_async(~((x > 330) & (x < 1e3)).any(), "too hot")
        return x @ self.weight


def test_a_models_own_assertion_is_kept(tmp_path):
    param = fd.Parameterization(
        export(Guarded(4, 4), torch.ones(3, 4)), Var("x", "lev"), Var("y", "lev")
    )
    x = field(n=5000, lev=4)
    param(x)
    x[4321, 1] = 400
    with pytest.raises(fd.ModelError, match="too hot"):
        param(x)
    param.to_torchscript(tmp_path / "m.pt")
    with pytest.raises(torch.jit.Error, match="too hot"):
        jit_load(tmp_path / "m.pt")(torch.tensor(x.values))


class Misbehaves(nn.Linear):
    def forward(self, x):
        y = nn.functional.linear(x, self.weight, self.bias)
        if 50 < x.max() < 200:
            return y.t()
        if 200 < x.max() < 400:
            raise ValueError("too warm")
        return y


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [(100, ValueError, "returned shape"), (300, fd.ModelError, "too warm")],
)
def test_a_fault_in_one_pass_is_raised_as_usual(value, error, message):
    x = field(lev=6, n=1000)
    x[0, 500] = value
    param = fd.Parameterization(Misbehaves(6, 3), Var("x", "lev"), Var("y", "k"))
    with pytest.raises(error, match=message):
        param(x, batch_size=192, threads=1)


def test_a_tuned_export_still_refuses_shapes_outside_its_range():
    shapes = ({0: torch.export.Dim("batch", max=100)},)
    program = torch.export.export(mlp(6, 8, 3), (torch.ones(3, 6),), dynamic_shapes=shapes)
    with pytest.raises(fd.ModelError, match="exported for other shapes"):
        run(program, field(n=128, lev=6), batch_size=128)


def test_tiles_keep_within_an_exports_bounds():
    Dim, net = torch.export.Dim, nn.Conv2d(1, 1, 3)
    shapes = {0: Dim("b"), 2: Dim("h", min=4, max=128), 3: Dim("w", min=4, max=128)}
    program = torch.export.export(net, (torch.ones(2, 1, 40, 40),), dynamic_shapes=(shapes,))
    x = field(n=2, lev=1, y=200, x=200)
    expected = plain(net, np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge"))
    np.testing.assert_allclose(
        run(program, x, {"y": 1, "x": 1}, boundary="edge"), expected, atol=1e-5
    )


def limit_result(module, given: tuple[torch.Tensor], result: torch.Tensor):
    return result.clamp(-5, 5)  # which no probe reaches


def limit_argument(module, given: tuple[torch.Tensor]) -> torch.Tensor:
    return torch.where(given[0].isfinite() & (given[0] > 5), 5, given[0])


class LimitsWhenCalled(nn.Linear):
    def __call__(self, x):
        return super().__call__(x).clamp(-5, 5)


def hooked(kind, hook):
    net = mlp(6, 16, 16, 3)
    getattr(net, f"register_{kind}")(hook)
    return net


@pytest.mark.parametrize("form", [*FORMS, "scripted"])
@pytest.mark.parametrize("nested", [False, True], ids=["outermost", "nested"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: hooked("forward_hook", limit_result),
        lambda: hooked("forward_pre_hook", limit_argument),
        lambda: LimitsWhenCalled(6, 3),
    ],
    ids=["hook", "pre-hook", "__call__"],
)
def test_what_a_call_does_besides_forward_is_kept(make, nested, form):
    net = (nn.Sequential(make()) if nested else make()).eval()
    model = script(net) if form == "scripted" else FORMS[form](net, torch.ones(4, 6))
    x = 1000 * field(n=100, lev=6)
    reference = model.module() if form == "exported" else model
    np.testing.assert_allclose(run(model, x), plain(reference, x), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("last", [nn.GELU(), nn.GELU("tanh"), nn.Softplus(), nn.Sigmoid()])
def test_an_activations_tail_is_no_disagreement(last):
    run(nn.Sequential(mlp(6, 40, 40), last), field(n=50, lev=6))
    assert path().startswith("tuned: fused kernel")


def test_a_branch_on_the_batch_size_is_not_frozen():
    net = Lambda(lambda x, f: f(x).tanh() if len(x) > 100 else f(x), nn.Linear(6, 6))
    np.testing.assert_allclose(run(net, x := field(n=301, lev=6)), plain(net, x), atol=1e-6)
    assert "not fused (its operations change with the batch size)" in path()
