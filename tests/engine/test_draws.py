"""Two calls of a random model are two draws, and so are two workers."""

import numpy as np
import pytest
import torch
import xarray as xr
from support import Lambda, export, mlp, script
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Var

ZEROS = xr.DataArray(np.zeros((200, 3), "float32"), dims=("n", "lev"))


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def from_numpy():
    return Lambda(lambda x: x + torch.tensor(np.random.normal(size=x.shape)).float())  # noqa: NPY002


def tied(model, dtype=None):
    return fd.Parameterization(model, Var("x", "lev"), Var("y", "lev", dtype=dtype))


@pytest.mark.parametrize("declared", [None, "float32"])
@pytest.mark.parametrize(
    "make", [Noisy, lambda: script(Noisy()), lambda: export(Noisy(), torch.ones(2, 3)), from_numpy]
)
def test_lazy_calls_have_a_spread(make, declared):
    param = tied(make(), declared)
    members = xr.concat([param(ZEROS.chunk(n=100)).y for _ in range(8)], "member")
    assert 0.8 < members.std("member", ddof=1).mean() < 1.1


@pytest.mark.parametrize("declared", [None, "float32"])
def test_a_deterministic_model_keeps_its_keys(declared):
    param = tied(script(nn.Sequential(mlp(3, 3), nn.LayerNorm(3))), declared)
    assert param(ZEROS.chunk()).y.data.name == param(ZEROS.chunk()).y.data.name


@pytest.mark.parametrize("make", [Noisy, from_numpy])
def test_workers_that_were_given_one_seed(client, make):
    param, draws = tied(make()), []
    for _ in range(2):
        client.run(lambda: torch.manual_seed(0).initial_seed())
        client.run(np.random.seed, 0)
        for worker in client.nthreads():
            draws.append(client.compute(param(ZEROS.chunk()).y, workers=[worker]).result().values)
    assert len({each.tobytes() for each in draws}) == 4


def test_a_seed_repeats_an_eager_call_whether_or_not_it_is_the_first():
    param = tied(Noisy())
    first, second = ((torch.manual_seed(3), param(ZEROS, threads=1))[1] for _ in range(2))
    xr.testing.assert_identical(first, second)
