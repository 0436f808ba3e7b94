"""keep_dropout, where the model's own code asks whether it is training."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from support import Lambda, Layers, jit_load, script, trace
from torch import nn

import ftorch_dask as fd

ZEROS = xr.DataArray(np.zeros((400, 4), "f4"), dims=["n", "lev"])


class Guarded(nn.Module):
    """Gives 1 in evaluation mode. Its norm would give 0 in training mode."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(4, eps=1e-12), nn.Dropout(0.5)

    def forward(self, x):
        x = self.norm(x + 1)
        if self.training:
            x = self.dropout(x)
        return F.dropout(x, 0.5, self.training)


class Rate(nn.Module):
    def forward(self, x):
        return F.dropout(F.dropout(x + 1, 0.5 if self.training else 0.0), 0.5, self.training)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.noisy, self.inner = Noisy(), Guarded()

    def forward(self, x):
        if not self.training:
            return x + 1
        return self.inner(self.noisy(x))


class Entangled(Guarded):
    def forward(self, x):
        if self.training:
            x = self.dropout(x) + 100
        return F.dropout(x, 0.5, self.training)


def dropping(net):
    variables = fd.Var("x", "lev"), fd.Var("y", "lev")
    return fd.Parameterization(net, *variables, keep_dropout=True, sizes={"lev": 4})


FORMS = {"live": lambda x: x, "scripted": script, "pickled": lambda x: Lambda(lambda x, f: f(x), x)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [Guarded, Rate, Nested])
def test_both_dropouts_run_and_nothing_else_trains(kind, form):
    param = dropping(FORMS[form](kind().eval()))
    y = param(ZEROS, seed=0).y
    assert set(np.unique(y)) == {0, 4} and y.mean() == pytest.approx(1, abs=0.15)
    np.testing.assert_array_equal(param(ZEROS.chunk(n=150), seed=0).y, y)
    assert (param.replace(keep_dropout=False)(ZEROS).y == 1).all()


@pytest.mark.parametrize("form", FORMS)
def test_a_branch_that_does_more_than_drop_is_refused(form):
    with pytest.raises(ValueError, match="changes more than dropout"):
        dropping(FORMS[form](Entangled()))(ZEROS)


def test_a_layer_that_tracing_left_out_is_refused():
    with pytest.raises(ValueError, match="not called when the model was traced"):
        dropping(trace(Guarded().eval(), torch.ones(3, 4)))(ZEROS)


def test_files_keep_it_after_the_eval_that_ftorch_calls(tmp_path):
    param = dropping(Nested())
    param.save(tmp_path / "m.pt")
    xr.testing.assert_equal(fd.load(tmp_path / "m.pt")(ZEROS, seed=0), param(ZEROS, seed=0))
    param.to_torchscript(tmp_path / "f.pt")
    assert jit_load(tmp_path / "f.pt").eval()(torch.zeros(400, 4)).unique().tolist() == [0, 4]


@pytest.mark.parametrize("attention", [False, True])
def test_dropout_inside_a_layer_survives_that_eval(attention, tmp_path):
    dropping(Layers(attention)).to_torchscript(tmp_path / "f.pt")
    model, x = jit_load(tmp_path / "f.pt").eval(), torch.rand(50, 4)
    with torch.no_grad():
        assert not torch.equal(model(x), model(x))
