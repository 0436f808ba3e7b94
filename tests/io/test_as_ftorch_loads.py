"""Files for Fortran, loaded straight to a device and put in evaluation mode, as FTorch does."""

import torch
from support import export, jit_load, mlp
from torch import nn

import ftorch_dask as fd


class Levels(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(1, 8, batch_first=True)  # which makes its own first state

    def forward(self, x):
        return self.rnn(x[:, :, None])[0].sum(2) + torch.arange(4, device=x.device)


def test_an_exported_model_makes_its_tensors_on_that_device(tmp_path):
    net, x, variables = Levels(), torch.rand(5, 4), (fd.Var("u", "lev"), fd.Var("y", "lev"))
    param = fd.Parameterization(export(net, x), *variables, sizes={"lev": 4})
    param.to_torchscript(tmp_path / "f.pt")
    with torch.no_grad():
        torch.testing.assert_close(jit_load(tmp_path / "f.pt").eval()(x), net(x))
        assert jit_load(tmp_path / "f.pt", map_location="meta").eval()(x.to("meta")).is_meta


def test_a_rank_with_no_columns(tmp_path):
    inputs = fd.Concat(fd.Var("T", "lev", mean=1, std=2), "ps")
    param = fd.Parameterization(mlp(7, 4), inputs, fd.Concat(fd.Var("dT", "k"), "rain"))
    param.to_torchscript(tmp_path / "f.pt")
    results = jit_load(tmp_path / "f.pt").eval()(torch.ones(0, 6), torch.ones(0))
    assert [x.shape for x in results] == [(0, 3), (0,)]
