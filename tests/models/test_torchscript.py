"""A torch that has lost TorchScript altogether."""

import warnings

import numpy as np
import pytest
import torch
from support import export, field, jit_save, mlp, path, plain, run, script

import ftorch_dask as fd

X = field(n=9, lev=3)


@pytest.fixture
def file(tmp_path, monkeypatch):
    """A TorchScript file, after which the functions for it go."""
    jit_save(script(mlp(3, 2)), tmp_path / "old.pt")
    export(mlp(3, 2), torch.ones(2, 3))  # torch imports its compiler once, and that looks at them
    for name, home in {
        "load": "_serialization",
        "save": "_serialization",
        "script": "_script",
    }.items():
        monkeypatch.delattr(torch.jit, name, raising=False)
        monkeypatch.delattr(getattr(torch.jit, home), name)
    return tmp_path / "old.pt"


@pytest.mark.parametrize("form", [lambda net: net, lambda net: export(net, torch.ones(2, 3))])
def test_other_formats_run_save_and_load(file, form):
    net = mlp(3, 8, 2)
    source = form(net)
    with warnings.catch_warnings(action="error"):
        param = fd.Parameterization(source, fd.Var("x", "lev"), fd.Var("y", "k"))
        param.save(file)
        for each in (param, fd.load(file)):
            np.testing.assert_allclose(each(X).y, plain(net, X), atol=1e-6)
            assert path().startswith("tuned")
    with pytest.raises(RuntimeError, match="cannot script TorchScript"):
        param.to_torchscript(file)


def test_a_torchscript_file_gets_one_clear_error(file):
    with pytest.raises(
        RuntimeError, match=r"^old.pt is a TorchScript file, but torch \S+ cannot load"
    ):
        run(file, X)
