"""What is read from a recording, for every format."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from support import (
    FORMS,
    Lambda,
    field,
    mlp,
    path,
    plain,
    quiet,
    run,
    script,
    trace,
)
from torch import nn

from ftorch_dask._models.program import across_samples
from ftorch_dask._models.recorder import record, with_batch_axes

X = 280 + 20 * field(n=60, lev=4)


def recorded(module):
    with torch.no_grad():
        return with_batch_axes(
            *(record(lambda xs: [module(*xs)], [torch.rand(n, 4)])[0] for n in (3, 5))
        )


@pytest.mark.parametrize("form", ["module", "traced", "exported"])
def test_every_format_gives_the_same_program(form):
    model = FORMS[form](mlp(4, 7, 2), torch.ones(2, 4))
    program = recorded(model.module() if form == "exported" else model)
    work = program.computing()
    assert [each.name for each in work] == ["addmm", "relu", "addmm"]
    assert [each.results[0].shape for each in work] == [(3, 7), (3, 7), (3, 2)]
    assert {program.batch_axes[each.results[0]] for each in work} == {(0,)}
    assert not (program.obstacle or program.writes_input or program.draws)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.T.softmax(0).T.cumsum(1), None),
        (lambda x: x - x.mean(0), "mean"),
        (lambda x: x.T.cumsum(1).T, "cumsum"),
        (lambda x: (x @ x.T) @ x, "mm"),
    ],
)
def test_mixing_is_found_along_any_axis(function, name):
    assert getattr(across_samples(recorded(function)), "name", None) == name


class Listed(nn.Linear):
    def forward(self, x):
        values: list[list[float]] = x.tolist()
        return torch.tensor(values) @ self.weight


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Lambda(lambda x: x.exp() if x.max() < 9 else x), "branches on its data"),
        (lambda: Lambda(lambda x: torch.tensor(np.sin(x.numpy()))), "with numpy"),
        (lambda: Lambda(lambda x: x.tanh() + 0 * x[x > 0].sum()), "reads across samples"),
        (lambda: Lambda(lambda x: x.tanh() * len(x) / len(x)), "another number"),
        (lambda: Listed(4, 4), "takes values out of torch"),
    ],
)
def test_what_cannot_be_recorded_runs_as_saved_and_says_why(make, reason):
    net = make()
    np.testing.assert_allclose(run(net, X), plain(net, X), rtol=1e-5)
    assert path().startswith("plain") and reason in path()


class Literal(nn.Module):
    def forward(self, x):
        weights = torch.tensor([1.0, 2.0, 0.0, 4.0])
        weights *= 2
        return (x * weights).sqrt()


@pytest.mark.parametrize("form", [lambda net: net, Lambda], ids=["scripted", "live"])
def test_a_literal_that_each_call_makes_anew_is_no_state(form):
    np.testing.assert_allclose(run(form(Literal()), X), plain(Literal(), X), rtol=1e-6)
    assert path().startswith("tuned")


def test_a_literal_that_tracing_keeps_is_state():
    with pytest.raises(ValueError, match="changes its own state"):
        run(trace(Literal(), torch.ones(2, 4)), X)


class KeepsItsLastLayer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.hidden = torch.zeros(1)

    def forward(self, x):
        self.hidden = x @ self.weight
        return (self.hidden / 300).tanh()


class Remembers(KeepsItsLastLayer):
    def forward(self, x):
        if self.hidden.size(0) != x.size(0):
            self.hidden = torch.zeros_like(x)
        self.hidden = self.hidden + x
        return self.hidden


@pytest.mark.parametrize(
    "form", [lambda net: net, lambda net: Lambda(lambda x, f: f(x), net)], ids=["scripted", "live"]
)
def test_an_attribute_is_state_only_if_the_next_call_reads_it(form):
    net, x = KeepsItsLastLayer(), 280 + 20 * field(n=6000, lev=4)
    for optimize in (True, False):
        y = run(form(net), x.chunk(n=50), optimize=optimize)
        np.testing.assert_allclose(y, plain(copy.deepcopy(net), x), atol=1e-6)
    with pytest.raises(ValueError, match="changes its own state.*hidden"):
        run(form(Remembers()), X)


class Counter:
    def __init__(self):
        self.count = 0

    def step(self) -> int:
        self.count += 1
        return self.count


class HasCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.counter = Counter()

    def forward(self, x):
        return x * self.counter.step()


def test_state_in_a_torchscript_object_is_refused():
    script(Counter)
    with pytest.raises(ValueError, match="changes its own state.*counter"):
        run(script(HasCounter()), X)


class WritesInLargeBatches(nn.Module):
    def forward(self, x):
        return x.neg_() if x.size(0) > 50 else -x


def test_a_write_that_no_recording_shows_still_gets_a_copy():
    x = X.copy()
    np.testing.assert_array_equal(run(WritesInLargeBatches(), x), -X)
    xr.testing.assert_identical(x, X)


def forgets_batch_first(kind):
    return Lambda(lambda x, rnn: rnn(((x - 280) / 20)[..., None])[0].sum(2), kind(1, 16))


def test_an_lstm_along_the_batch_is_refused_before_any_compute(no_compute):
    with pytest.raises(ValueError, match="mixes the samples in a batch, in aten.mkldnn_rnn_layer"):
        run(forgets_batch_first(nn.LSTM), X.chunk())


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: forgets_batch_first(nn.GRU),
        lambda: Lambda(lambda x: torch.where(x > 273, x - x.roll(1, 0), x)),
        lambda: Lambda(lambda x: torch.where(x > 273, x.mean(0), x) + torch.randn_like(x)),
    ],
)
def test_mixing_that_only_real_values_show_is_refused(make, optimize):
    with pytest.raises(ValueError, match="mixes the samples"):
        run(make(), X, optimize=optimize)


def test_layers_that_could_drop_out_are_not_random():
    layers = (
        nn.GRU(2, 4, 2, dropout=0.5, batch_first=True),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    )
    assert not recorded(Lambda(lambda x, a, b: b(a(x.view(-1, 2, 2))[0]), *layers)).draws
    assert recorded(lambda x: F.dropout(x, 0.5)).draws


def test_a_sparse_buffer():
    net = Lambda(lambda x, f: torch.sparse.mm(f.matrix, x.T).T, nn.Identity())
    net.layers[0].register_buffer("matrix", quiet((2 * torch.eye(4)).to_sparse_csr))
    np.testing.assert_array_equal(run(net, X), 2 * X)


def test_a_traced_edit_that_changes_nothing_is_no_state():
    def function(x):
        keep = torch.tensor([1.0] * 4)
        keep[:2] = 0
        return x.sqrt() * keep

    np.testing.assert_allclose(run(trace(function, torch.ones(2, 4)), X), plain(function, X), 1e-6)


@pytest.mark.parametrize("channels", range(1, 7))
def test_the_batchs_extreme_is_mixing_whichever_row_holds_it(channels):
    net = Lambda(lambda x, f: f(x / x.max()), nn.Conv2d(channels, 1, 1))
    with pytest.raises(ValueError, match="mixes the samples in a batch, in aten.max"):
        run(net, field(n=1, lev=channels, y=9, x=9), {"y": None, "x": None})
