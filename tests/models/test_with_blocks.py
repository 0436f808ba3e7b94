"""Models whose forward has a `with` block."""

from typing import Any

import numpy as np
import pytest
import torch
from support import by_column, export, field, mlp, quiet, script
from torch import nn

import ftorch_dask as fd

X = field(lev=4, n=40_000)
either_form = pytest.mark.parametrize("form", [lambda net: net, script])


def parameterization(model):
    return fd.Parameterization(model, fd.Var("x", "lev"), fd.Var("y", "lev"))


def path():
    return fd.worker_table().path.iloc[0]


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, 32, 4)
        self.calls = torch.zeros(1)


class NoGrad(Around):
    def forward(self, x):
        with torch.no_grad():
            return self.net(x)


class Decorated(Around):
    @torch.no_grad()
    def forward(self, x):
        return self.net(x)


class PartlyNoGrad(Around):
    def forward(self, x):
        with torch.no_grad():
            factor = self.net(x)
        return factor * x


class Autocast(Around):
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = self.net(x)
        return y.float()


class Counts(Around):
    def forward(self, x):
        with torch.no_grad():
            self.calls += 1
            return self.net(x) * self.calls


class Adds:
    def __init__(self, tensor: torch.Tensor):
        self.tensor = tensor

    def __enter__(self):
        self.tensor.add_(1)

    def __exit__(self, kind: Any, error: Any, trace: Any):
        pass


class BlockCounts(Around):
    def forward(self, x):
        with Adds(self.calls):
            return self.net(x) * self.calls


@either_form
@pytest.mark.parametrize("module", [NoGrad, Decorated])
def test_no_grad_is_not_state_and_the_model_is_tuned(form, module):
    y = parameterization(quiet(form, module()))(X).y
    np.testing.assert_allclose(y, by_column(module(), X), atol=1e-6)
    assert path().startswith("tuned") and "but" not in path()


@either_form
def test_gradients_that_no_grad_would_cut_are_refused(form):
    x = X.isel(n=slice(9)).to_dataset(name="x")
    ones = x.rename(x="y") * 0 + 1
    with pytest.raises(ValueError, match="finite difference"):
        parameterization(quiet(form, PartlyNoGrad())).vjp(x, ones)
    with pytest.raises(fd.ModelError, match="turns gradients off"):
        parameterization(quiet(form, NoGrad())).vjp(x, ones)


@pytest.mark.parametrize("module", [NoGrad, Decorated])
def test_an_exported_no_grad_runs(module):
    y = parameterization(export(module(), torch.ones(3, 4)))(X).y
    np.testing.assert_allclose(y, by_column(module(), X), atol=1e-6)


def test_an_exported_module_keeps_its_autocast():
    x = X.isel(n=slice(192))
    y = parameterization(export(Autocast(), torch.ones(3, 4)))(x).y
    np.testing.assert_array_equal(y, by_column(Autocast(), x))
    assert abs(y - by_column(Around().net, x)).max() > 1e-3


@either_form
@pytest.mark.parametrize("wrap", [lambda net: net, nn.Sequential])
def test_compiled_autocast_is_refused(form, wrap):
    with pytest.raises(ValueError, match=r"torch\.autocast block.*precision"):
        parameterization(quiet(form, wrap(Autocast())))(X)


@pytest.mark.parametrize("module", [Counts, BlockCounts])
def test_state_that_a_block_changes_is_refused(module):
    with pytest.raises(ValueError, match="own state"):
        parameterization(script(module()))(X)
