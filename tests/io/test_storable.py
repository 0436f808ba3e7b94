"""Saving live modules."""

import numpy as np
import pytest
import torch
import xarray as xr
from support import (
    Lambda,
    field,
    jit_load,
    mlp,
    plain,
)
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Var

X = field(n=20, lev=6)


def tied(net, **spec):
    return fd.Parameterization(net, Var("x", "lev", std=2), Var("y", "k"), **spec)


@pytest.mark.parametrize("lengths", ["declared", "told by the weights", "any"])
def test_a_module_that_torchscript_cannot_compile_is_exported(lengths, tmp_path):
    net = (
        Lambda(lambda x: x.softmax(1))
        if lengths == "any"
        else Lambda(lambda x, f: f(x), mlp(6, 9, 2))
    )
    param = tied(net, sizes={"lev": 6} if lengths == "declared" else None)
    param.save(tmp_path / "m.pt2")
    loaded = fd.load(tmp_path / "m.pt2")
    assert (param.model.format, loaded.model.format) == ("pickle", "pt2")
    np.testing.assert_allclose(loaded(X).y, plain(net, X / 2), atol=1e-6)
    param.to_torchscript(tmp_path / "f.pt")
    np.testing.assert_allclose(plain(jit_load(tmp_path / "f.pt"), X), plain(net, X / 2), atol=1e-6)


def test_an_exported_horizontal_model_takes_any_tile(tmp_path):
    net = Lambda(lambda x, f: f(x), nn.Conv2d(6, 2, 3))
    param, x = tied(net, halo={"j": 1, "i": 1}), field(n=1, lev=6, j=50, i=7)
    param.save(tmp_path / "m.pt2")
    xr.testing.assert_allclose(
        *(each(x, boundary="edge") for each in (fd.load(tmp_path / "m.pt2"), param)), atol=1e-6
    )


def test_a_guessed_length_is_never_baked_in(tmp_path):
    param = tied(Lambda(lambda x: torch.stack([k * x[:, k] for k in range(x.shape[1])], 1)))
    with pytest.raises(ValueError, match="cannot be saved.*sizes="):
        param.save(tmp_path / "m.pt2")
    expected = param(X)
    param.replace(sizes={"lev": 6}).save(tmp_path / "m.pt2")
    xr.testing.assert_allclose(fd.load(tmp_path / "m.pt2")(X), expected)


class Squares(nn.Linear):
    def forward(self, x):
        y = x @ self.weight
        alias = y
        y **= 2
        return alias


@pytest.mark.parametrize("method", ["save", "to_torchscript"])
def test_a_module_that_compiles_to_something_else_is_not_saved(method, tmp_path):
    with pytest.raises(ValueError, match="other results once TorchScript"):
        getattr(tied(Squares(6, 6)), method)(tmp_path / "m.pt")
    assert not list(tmp_path.iterdir())
