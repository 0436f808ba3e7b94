"""Ordinary torch code that is easy to mistake for something else."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Lambda, field, jit_load, jit_save, mlp, plain, run, trace
from torch import nn

import ftorch_dask as fd


def triggered(then):
    def function(x, net):
        on, y = x[:, 0] > 0, x.new_zeros(len(x), 300)
        y[on] = then(net(x[on]))
        return y

    return function


def one_row_on(seed):
    """Of the rows that a trial takes from these five, only the middle one sets the trigger off."""
    x = field(n=5, lev=200, seed=seed)
    x[:, 0] = [-1, -1, 1, -1, -1]
    return x


@pytest.mark.parametrize("seed", range(3))
def test_a_trigger_is_not_taken_for_mixing(seed):
    net, x = mlp(200, 256, 300, seed=seed), one_row_on(seed)
    net[-1].bias.data -= torch.tensor(plain(net, x[2:3])[0])  # so that its result is all rounding
    model = Lambda(triggered(lambda y: y), net)
    np.testing.assert_allclose(run(model, x), plain(model, x), atol=1e-5)


def test_nor_is_one_that_draws():
    net, x = mlp(200, 300), one_row_on(0)
    y = run(Lambda(triggered(lambda y: y * torch.randn_like(y)), net), x)
    assert y[2].all() and not y[[0, 1, 3, 4]].any()


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: y - y.mean(0),
        lambda y: y + 0.01 * y.roll(1, 0),
        lambda y: F.batch_norm(y + 280, None, None, training=True),
        lambda y: torch.cat([1e5 * y[:, 1:], 1e-9 * y[:, :1].cumsum(0)], 1),
        lambda y: y - y.mean(0) + torch.randn_like(y),
    ],
)
def test_mixing_behind_a_trigger_is_refused(mix):
    with pytest.raises(ValueError, match="mixes the samples"):
        run(Lambda(triggered(mix), mlp(200, 300)), field(n=30, lev=200))


class Masked(nn.Linear):
    def __init__(self, function):
        super().__init__(3, 3)
        self.function = function

    def forward(self, x):
        return super().forward(self.function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + (x > 0) * 0.5,
        lambda x: 1.5 - (x > 0).long(),
        lambda x: (x > 0).int() / 3.0 + 0.1,
        lambda x: x * ((x > 0) + 0.1),
    ],
)
@pytest.mark.parametrize("optimize", [True, False])
def test_a_traced_mask_times_a_number_is_float32(function, optimize, tmp_path):
    net, x = Masked(function), field(n=9, lev=3)
    jit_save(trace(net, torch.ones(2, 3)), tmp_path / "m.pt")
    np.testing.assert_allclose(
        run(tmp_path / "m.pt", x, optimize=optimize), plain(net, x), atol=1e-6
    )


def number_first(x):
    n = x.abs().long() % 4
    reflected = [7 // x, 7.5 // x, 7 % x, 7 / x, 7 - x, 7 + x, 7 * x, 7**x, 7 // (n + 1), 1 << n]
    reflected += [64 >> n, 6 & n, 6 | n, 6 ^ n, True & (x > 0), x.shape[1] // x]
    called = [f(7, x) for f in (torch.add, torch.sub, torch.mul, torch.div, torch.true_divide)]
    return sum([*reflected, *called, torch.div(7, x, rounding_mode="trunc")])


def test_a_transform_with_a_number_first_can_be_saved(tmp_path):
    x = field("f8", n=9, lev=3)
    inputs = fd.Var("x", "lev", transform=number_first)
    param = fd.Parameterization(nn.Identity(), inputs, fd.Var("y", "lev"))
    param.save(tmp_path / "m.pt")
    param.to_torchscript(tmp_path / "f.pt")
    expected = plain(number_first, x)
    np.testing.assert_allclose(fd.load(tmp_path / "m.pt")(x).y, expected, rtol=1e-14)
    np.testing.assert_allclose(plain(jit_load(tmp_path / "f.pt"), x), expected, rtol=1e-14)
