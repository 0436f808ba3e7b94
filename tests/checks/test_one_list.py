"""Every way of running a model refuses the same faults, whatever the spec declares."""

import numpy as np
import pytest
import torch
import xarray as xr
from support import Lambda, field, script, trace
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Var
from ftorch_dask._cli.arguments import main
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec.errors import LoadError
from ftorch_dask.sympl import TendencyComponent

DATA = xr.Dataset(
    {
        "u": abs(field(time=4, y=20, x=20)).assign_attrs(units="K"),
        "rate": abs(field(seed=1, time=4, y=20, x=20)).assign_attrs(units="K s-1"),
    }
)


class Centres(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Smooths(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool2d(x, 5, 1, 2)


FAULTS = {
    "mixes the samples": (Centres(), {}, {}),
    "halo of 1 is too short": (Smooths(), {"halo": {"y": 1, "x": 1}}, {}),
    "finds no dropout": (nn.Tanh(), {"keep_dropout": True}, {}),
    "does not undo": (nn.Tanh(), {}, {"transform": torch.expm1, "inverse": torch.log}),
}


def in_sympl(param, boundary):
    component = TendencyComponent(param, {"rate": "u"}, boundary=boundary)
    component.array_call({"u": DATA.u.values if param.halo else DATA.u.values.ravel()})


WAYS = {
    "call": lambda param, boundary: param(DATA.chunk(), boundary=boundary),
    "rollout": lambda param, boundary: param.rollout(
        DATA.isel(time=slice(3)).rename(time="n"),
        "time",
        steps=2,
        tendencies={"rate": "u"},
        dt=1,
        boundary=boundary,
    ),
    "vjp": lambda param, boundary: param.vjp(DATA.chunk(), DATA[["rate"]], boundary=boundary),
    "batches": lambda param, boundary: param.batches(DATA, 2, boundary=boundary),
    "sympl": in_sympl,
}


def faulty(fault, dtype):
    model, spec, output = FAULTS[fault]
    rate = Var("rate", units="K s-1", dtype=dtype, **output)
    param = fd.Parameterization(script(model), Var("u", units="K"), rate, **spec)
    return param, "edge" if param.halo else None


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("fault", FAULTS)
class TestEachFault:
    @pytest.mark.parametrize("way", WAYS)
    def test_is_refused_before_any_compute(self, fault, dtype, way, no_compute):
        with pytest.raises(ValueError, match=fault):
            WAYS[way](*faulty(fault, dtype))

    def test_is_reported_by_check(self, fault, dtype):
        param, boundary = faulty(fault, dtype)
        report = param.check(DATA, boundary=boundary)
        assert any(fault in text for level, text in report.findings if level == "problem")

    def test_is_refused_by_the_command(self, fault, dtype, tmp_path, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        param, boundary = faulty(fault, dtype)
        param.save("m.pt")
        DATA.to_netcdf("in.nc")
        flags = ["--boundary", "y=edge,x=edge"] if boundary else []
        assert main(["apply", "m.pt", "in.nc", "-o", "out.zarr", *flags]) == 1
        assert fault in capsys.readouterr().err


def test_checks_that_cannot_run_say_so():
    def warm_only(x):
        assert (x > 100).all()
        return x / 2

    param = fd.Parameterization(Lambda(warm_only), "T", Var("half", dtype="float32"))
    data = 280 + field(x=9)
    with pytest.warns(UserWarning, match="not checked for mixing of samples.*AssertionError"):
        np.testing.assert_array_equal(param(data).half, data / 2)
    assert "not checked for mixing of samples" in repr(param.check(data))


def test_a_model_that_only_the_workers_can_load(monkeypatch):
    def refuse(*args):
        raise LoadError("It has CUDA weights.")

    model, data = fd.Model(trace(nn.Tanh(), torch.ones(3))), field(x=9)
    with monkeypatch.context() as patch:
        patch.setattr(ModelArchive, "open", refuse)
        with pytest.raises(RuntimeError, match="CUDA weights"):
            fd.Parameterization(model, "u", "y")(data.chunk())
        with pytest.warns(UserWarning, match="not checked.*CUDA weights"):
            lazy = fd.Parameterization(model, "u", Var("y", dtype="float32"))(data.chunk())
    np.testing.assert_allclose(lazy.y, np.tanh(data), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_workers_refuse_dropout_in_a_model_that_takes_no_dummy_values():
    def salty_only(x):
        assert ((x - 34.7).abs() < 0.01).all()
        return nn.functional.dropout(x)

    param = fd.Parameterization(Lambda(salty_only), "S", Var("y", dtype="float32"))
    data = (34.7 + 0 * field(x=99)).chunk(x=33)
    lazy = param(data)
    with pytest.raises(ValueError, match="dropout switched on"):
        lazy.compute()
    kept = param.replace(keep_dropout=True)(data).y
    np.testing.assert_allclose(np.unique(kept), [0, 69.4], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_workers_refuse_dropout_in_a_model_that_only_they_can_load(monkeypatch):
    def refuse(*args):
        raise LoadError("It has CUDA weights.")

    model = fd.Model(trace(nn.Dropout(0.25), torch.ones(3)))
    with monkeypatch.context() as patch:
        patch.setattr(ModelArchive, "open", refuse)
        lazy = fd.Parameterization(model, "u", Var("y", dtype="float32"))(field(x=9).chunk())
    with pytest.raises(ValueError, match="dropout switched on"):
        lazy.compute()


def test_a_report_goes_on_past_a_problem():
    param, boundary = faulty("halo of 1 is too short", None)
    report = repr(param.replace(keep_dropout=True).check(DATA, boundary=boundary))
    assert "too short" in report and "finds no dropout" in report
