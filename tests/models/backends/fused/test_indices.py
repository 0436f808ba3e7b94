"""Integers in the fused kernel: as inputs, as results, and out of range."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from support import Lambda, field, path, plain, run
from torch import nn

import ftorch_dask as fd


def by_surface():
    torch.manual_seed(0)
    net = Lambda(lambda x, kind, f, g: f(x) + g(kind), nn.Linear(6, 4), nn.Embedding(20, 4))
    inputs = [fd.Var("x", "lev"), fd.Var("kind", dtype="int64")]
    return net, fd.Parameterization(net, inputs, fd.Var("y", "k"))


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "f4"])
def test_an_integer_input_picks_its_embedding(dtype):
    (net, param), kinds = by_surface(), (np.arange(500) % 20).astype(dtype)
    data = xr.Dataset({"x": field(n=500, lev=6), "kind": ("n", kinds)})
    expected = plain(net, data.x, kinds.astype("i8"))
    np.testing.assert_allclose(param(data).y, expected, atol=1e-6)
    assert "fused kernel" in path()


@pytest.mark.parametrize("bad", [20, -1, 2**40, -(2**62)])
def test_an_index_out_of_range_is_the_models_own_error(bad):
    (_, param), kinds = by_surface(), np.ones(500, "i8")
    data = xr.Dataset({"x": field(n=500, lev=6), "kind": ("n", kinds)})
    before = param(data)
    kinds[251] = bad
    with pytest.raises(fd.ModelError, match="index out of range"):
        param(data)
    kinds[251] = 1
    xr.testing.assert_identical(param(data), before)
    assert "fused kernel" in path()


def test_a_fraction_is_refused_as_an_index():
    data = xr.Dataset({"x": field(n=500, lev=6), "kind": ("n", np.ones(500))})
    data.kind[251] = 1.5
    with pytest.raises(ValueError, match="'kind' has NaN, fractions"):
        by_surface()[1](data)


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda n: (n.long() * 3**20 + 1) % 7, 2.0**25),
        (lambda n: n.int() * 1000, 3e6),
        (lambda n: n.long() % 7, 3e18),
        (lambda n: (n.long() + 3).cumprod(1) % 7, 3e15),
        (lambda n: (n.long() + 3).prod(1, True) % 7, 3e15),
        (lambda n: n.long().to(torch.int8), 200),
    ],
)
def test_integers_that_overflow_are_torchs(function, value):
    net = Lambda(
        lambda x: (
            function(x.nan_to_num(0, 0, 0).clamp(0) * (x > 2e5) + (x == 200) * 200) * 0.5 + x.tanh()
        )
    )
    x = field(n=500, lev=3)
    x[251, 1] = value
    np.testing.assert_allclose(run(net, x), plain(net, x), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(run(net, x[:200]), plain(net, x[:200]), atol=1e-6)


@pytest.mark.parametrize("missing", ["propagate", "skip"])
def test_integer_and_boolean_results(missing):
    torch.manual_seed(0)
    net = Lambda(lambda x, f: (f(x).argmax(1), f(x) > 0), nn.Linear(6, 4))
    param = fd.Parameterization(
        net, fd.Var("x", "lev"), ["regime", fd.Var("on", "k")], missing=missing
    )
    x = field(t=3, lev=6, n=200)
    x[1, 2, 7] = np.nan
    xr.testing.assert_identical(param(x, optimize=False), result := param(x))
    assert "fused kernel" in path() and len(np.unique(result.regime)) >= 4


def test_an_index_that_only_unselected_rows_have_is_no_error():
    def function(x, table):
        y, on = torch.zeros_like(x), x[:, 0] > 0.3
        y[on] = table(x[on][:, 0].clamp(max=9).long())
        return y

    net, x = Lambda(function, nn.Embedding(10, 3)), 3 * field(n=99, lev=3)
    np.testing.assert_array_equal(run(net, x), plain(net, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.where(x > 9e9, 2**60 + 1, x.argmax(1, True)),
        lambda x: x.argmax(1, True).expand_as(x).masked_fill(x > 9e9, 2**63 - 1),
        lambda x: torch.tensor([3, -(2**60) - 1])[(x > 9e9).long()],
    ],
)
def test_a_constant_that_no_double_holds_is_exact(function):
    net, x = Lambda(function), field(n=500, lev=3)
    x[251, 1] = 1e10
    np.testing.assert_array_equal(run(net, x), plain(net, x))


def test_a_table_that_nan_overflows_is_fused_for_other_data():
    table = torch.arange(9.0)
    net, x = Lambda(lambda x: table[(x.long() + 4).clamp(0, 8)]), 3 * field(n=500, lev=3)
    np.testing.assert_array_equal(run(net, x), plain(net, x))
    assert "fused kernel" in path() and "plain" not in path()
    x[251, 1] = np.nan
    np.testing.assert_array_equal(run(net, x), plain(net, x))
    assert "plain for chunks with an integer out of range" in path()


def test_one_hot_classes():
    net, x = Lambda(lambda x: F.one_hot(x[:, 0].abs().long(), 6)), field(n=500, lev=3)
    np.testing.assert_array_equal(run(net, x), plain(net, x))
    assert "fused kernel" in path()
    x[251, 0] = 6
    with pytest.raises(fd.ModelError, match="num_classes"):
        run(net, x)


def test_a_branch_on_the_number_of_selected_rows_is_not_taken_for_granted():
    net = Lambda(lambda x: (x.clamp(9e-9, 9e9) if len(x[x < -9e9]) else x).sqrt())
    x = abs(field(n=500, lev=3))
    x[251, 1] = 1e12
    np.testing.assert_allclose(run(net, x), plain(net, x), rtol=1e-6)
    assert "number of rows that a mask selects" in path()


@pytest.mark.parametrize("on_selected", [False, True])
def test_a_trigger_is_fused_with_draws_for_every_row(on_selected):
    def function(x):
        on, y = x[:, 0] > 0.5, x.tanh()
        y[on] = x[on] + (torch.randn(len(x[on]), 3) if on_selected else torch.randn_like(x)[on])
        return y

    x = field(n=40, lev=3)
    torch.manual_seed(5)
    found = run(net := Lambda(function), x)
    torch.manual_seed(5)
    np.testing.assert_allclose(found, plain(net, x), atol=1e-6)
    assert ("fused kernel" in path()) != on_selected


@pytest.mark.parametrize(
    "function",
    [
        lambda rare: rare.long().masked_fill(rare, torch.tensor(2.5)),
        lambda rare: rare.long().scatter(1, rare.int().argmax(1, True), 2.5) * rare,
        lambda rare: rare.masked_fill(rare, 2),
        lambda rare: (1.5 * rare).cumsum(1, dtype=torch.int64),
        lambda rare: rare.sum(1, True, dtype=torch.bool),
    ],
)
def test_an_operation_that_casts_its_argument(function):
    net, x = Lambda(lambda x: function(x == 7).float().sqrt()), field(n=500, lev=3)
    x[251, 1:] = 7
    np.testing.assert_allclose(run(net, x), plain(net, x), rtol=1e-6)


def test_a_mask_of_the_levels_in_a_row_is_fused():
    net, x = Lambda(lambda x: x.tanh() * (x > -1).cumprod(1)), field(n=50, lev=6)
    np.testing.assert_allclose(run(net, x), plain(net, x), atol=1e-6)
    assert "fused kernel" in path()
