import io
import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import fsspec
import numpy as np
import pytest
import torch
from support import export, field, jit_save, mlp, plain, quiet, script, trace
from torch import nn

import ftorch_dask as fd

X = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")


class Unscriptable(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def script_bytes(module):
    buffer = io.BytesIO()
    jit_save(script(module), buffer)
    return buffer.getvalue()


FORMS = {
    "module": lambda net: net,
    "scripted": lambda net: script(net),
    "traced": lambda net: trace(net, torch.ones(4, 3)),
    "exported": lambda net: export(net, torch.ones(4, 3)),
    "pickled": Unscriptable,
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def apply(model, data, **options):
    return fd.Parameterization(model, fd.Var("x", "lev"), fd.Var("y", "out"))(data, **options).y


@every_form
def test_every_source_matches_torch_without_warnings(form):
    net = mlp(3, 8, 2)
    source = form(net)
    with warnings.catch_warnings(action="error"):
        model = pickle.loads(pickle.dumps(fd.Model(source)))
        (y,) = model.forward([torch.tensor(X)])
        lazy = apply(model, field(n=5, lev=3).chunk(n=2)).values
    np.testing.assert_allclose(y, plain(net, X), atol=1e-6)
    np.testing.assert_allclose(lazy, plain(net, X), atol=1e-6)
    assert model == fd.Model(source) and len({model, fd.Model(source)}) == 1


def test_files_are_told_apart_by_content(tmp_path):
    net = mlp(3, 2)
    (tmp_path / "script[1].pt2").write_bytes(script_bytes(net))
    with (tmp_path / "export.pt").open("wb") as file:
        quiet(torch.export.save, export(net, torch.ones(4, 3)), file)
    fsspec.filesystem("memory").pipe("net.bin", script_bytes(net))
    sources = [
        tmp_path / "script[1].pt2",
        str(tmp_path / "export.pt"),
        "memory://net.bin",
        script_bytes(net),
    ]
    models = [fd.Model(source) for source in sources]
    assert [model.format for model in models] == [
        "torchscript",
        "pt2",
        "torchscript",
        "torchscript",
    ]
    for model in models:
        np.testing.assert_allclose(model.forward([torch.tensor(X)])[0], plain(net, X), atol=1e-6)


def test_a_frozen_module_shows_its_dtype():
    net = mlp(3, 2).double()
    y = apply(quiet(torch.jit._freeze.freeze, script(net)), field(n=5, lev=3))
    assert y.dtype == "float64"
    np.testing.assert_allclose(y, plain(net, X.astype(float)), atol=1e-14)


def test_retraining_into_the_same_file_gives_the_new_model(tmp_path):
    path, data = tmp_path / "net.pt", field(n=5, lev=3).chunk(n=2)
    results = []
    for seed in (1, 2):
        path.write_bytes(script_bytes(mlp(3, 2, seed=seed)))
        os.utime(path, (0, 0))
        results.append(apply(path, data))
    for seed, y in zip((1, 2), dask.compute(*results), strict=True):
        np.testing.assert_allclose(y, plain(mlp(3, 2, seed=seed), X), atol=1e-6)


def checkpoint(**options):
    buffer = io.BytesIO()
    torch.save(mlp(3, 2).state_dict(), buffer, **options)
    return buffer.getvalue()


def flipped_weight():
    net = mlp(3, 2)
    data = script_bytes(net)
    weights = net[0].weight.detach().numpy().tobytes()
    return data.replace(weights, weights[::-1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (checkpoint, "checkpoint"),
        (lambda: checkpoint(_use_new_zipfile_serialization=False), "checkpoint"),
        (lambda: script_bytes(mlp(3, 2))[:-200], "truncated"),
        (flipped_weight, "checksum"),
        (lambda: b"", "empty"),
        (lambda: b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (lambda: b"CDF\x01", "not a TorchScript"),
    ],
)
def test_files_that_are_not_models(tmp_path, content, message):
    (tmp_path / "bad.pt").write_bytes(content())
    with pytest.raises(ValueError, match=f"bad.pt .*{message}"):
        fd.Model(tmp_path / "bad.pt")


@pytest.mark.parametrize("form", ["module", "scripted", "pickled"])
def test_the_callers_module_is_left_alone_and_runs_in_evaluation_mode(form):
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(3, 2)).train()
    source = FORMS[form](net)
    y = apply(source, field(n=5, lev=3))
    assert source.training and net[1].training and not net[0].running_mean.any()
    assert all(weight.requires_grad and weight.grad is None for weight in net.parameters())
    np.testing.assert_allclose(y, plain(net.eval(), X), atol=1e-6)


class AsTuple(nn.Module):
    def forward(self, a, b):
        return b, a


class AsList(nn.Module):
    def forward(self, a, b):
        return [b, a]


class AsDict(nn.Module):
    def forward(self, a, b):
        return {"first": b, "second": a}


@pytest.mark.parametrize("module", [AsTuple, AsList, AsDict])
def test_forward_fills_the_callers_arrays_even_where_they_are_its_inputs(module):
    a, b = np.asfortranarray(X), 2 * X
    tensors = [fd.from_array(a), fd.from_array(b)]
    results = fd.Model(module()).forward(tensors, tensors)
    assert results[0] is tensors[0]
    np.testing.assert_array_equal([a, b], [2 * X, X])


def test_forward_refuses_outputs_that_do_not_fit_before_it_writes_any():
    model, x, kept = fd.Model(AsTuple()), torch.ones(1, 3), torch.zeros(1, 3)
    for outputs in (
        [kept],
        [kept, torch.zeros(5, 3)],
        [kept, torch.zeros(1, 3, dtype=torch.int64)],
    ):
        with pytest.raises(ValueError, match="output"):
            model.forward([x, x], outputs)
    assert not kept.any()


def test_gradients_then_inference_on_one_cached_model():
    net = mlp(3, 2)
    model, out = fd.Model(net), np.zeros((5, 2), "float32")
    x = fd.from_array(X.copy(), requires_grad=True)
    for _ in range(3):
        (y,) = model.forward([x], [fd.from_array(out)], requires_grad=True)
    y.sum().backward()
    assert not out.any()
    torch.testing.assert_close(x.grad[0], net[0].weight.sum(0))
    with torch.inference_mode():
        np.testing.assert_allclose(apply(model, field(n=5, lev=3)), plain(net, X), atol=1e-6)
    assert not model.forward([x])[0].requires_grad


class Subtracts(nn.Module):
    def forward(self, x):
        x -= 1
        return x * 2


class ThroughData(nn.Module):
    def forward(self, x):
        x.data.add_(-1)
        return x * 2


class ThroughView(nn.Module):
    def forward(self, x):
        for column in x.t().unbind(0):
            column.sub_(1)
        return x * 2


class ThroughCast(nn.Module):
    def forward(self, x):
        return 2 * x.type_as(x).sub_(1)  # the same tensor, though its schema does not say so


class InBranch(nn.Module):
    def forward(self, x):
        if x.min() < -1:  # which no probe takes
            x.sub_(1)
            return x * 2
        return (x - 1) * 2


@pytest.mark.parametrize(
    ("module", "form"),
    [
        *((module, form) for module in (Subtracts, ThroughView) for form in FORMS),
        *(
            (module, form)
            for module in (ThroughData, ThroughCast, InBranch)
            for form in ("module", "pickled")
        ),
    ],
)
def test_a_model_that_writes_to_its_input_gets_a_copy(module, form):
    data = field(n=256, lev=3)
    before, lazy = data.values.copy(), data.chunk(n=128).persist()
    model = fd.Model(FORMS[form](module()))
    for given in (data, lazy):
        for optimize in (True, False):
            np.testing.assert_allclose(apply(model, given, optimize=optimize), 2 * (before - 1))
        np.testing.assert_array_equal(given, before)
    model.forward([fd.from_array(data)])
    np.testing.assert_array_equal(data, before)


class Accumulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total[:2].add_(x[0, :2])
        return x + self.total


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = 0

    def forward(self, x):
        self.total += 1
        return x * self.total


class Scratchpad(Accumulates):
    def forward(self, x):
        self.total.add_(1)
        y = x + self.total
        self.total.zero_()
        return y


@pytest.mark.parametrize(
    ("module", "form"),
    [
        *((m, form) for m in (Accumulates, Scratchpad) for form in FORMS),
        (Counts, "module"),
        (Counts, "pickled"),
    ],
)
def test_a_stateful_model_is_refused(module, form, no_compute):
    with pytest.raises(ValueError, match="changes its own state.*total"):
        apply(FORMS[form](module()), field(n=5, lev=3).chunk())


def test_declaring_the_outputs_does_not_hide_state():
    y = fd.Var("y", "lev", dtype="float32")
    param = fd.Parameterization(Unscriptable(Counts()), fd.Var("x", "lev"), y)
    with pytest.raises(ValueError, match="changes its own state"):
        param(field(n=5, lev=3).chunk())


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_batch_norm_frozen_in_training_mode_is_refused(form):
    with pytest.raises(ValueError, match="training mode"):
        apply(FORMS[form](nn.BatchNorm1d(3).train()), field(n=5, lev=3))


class ReturnsWeights(Accumulates):
    def forward(self, x):
        return self.total.expand_as(x)


def test_results_alias_neither_input_nor_weights():
    data = field(n=128, lev=3)
    assert not np.shares_memory(apply(nn.Identity(), data).values, data.values)
    model = fd.Model(ReturnsWeights())
    model.forward([torch.ones(1, 3)])[0].add_(1)
    assert not model.forward([torch.ones(1, 3)])[0].any()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_a_random_model_differs_between_computes_and_planning_draws_nothing():
    state = torch.get_rng_state()
    y = apply(Noisy(), field(n=8, lev=3).chunk(n=4))
    assert torch.equal(state, torch.get_rng_state())
    assert (y.values != y.values).all()


@pytest.mark.parametrize("form", ["module", "exported"])
def test_many_threads_load_once(form):
    model = fd.Model(FORMS[form](mlp(3, 2)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: model.forward([torch.tensor(X)]), range(8)))
    assert fd.cache_info() == (1, 7, 1)


def test_the_cache_drops_the_least_recently_used():
    models = [fd.Model(mlp(3, 2, seed=seed)) for seed in range(3)]
    with dask.config.set({"ftorch.cache_size": 2}):
        for number in (0, 1, 0, 2, 0, 1):
            (y,) = models[number].forward([torch.tensor(X)])
            np.testing.assert_allclose(y, plain(mlp(3, 2, seed=number), X), atol=1e-6)
    assert fd.cache_info() == (4, 2, 2)
