"""Each thing that a spec can say, on each path, against NumPy."""

import json
import zipfile

import numpy as np
import pytest
import sympl
import torch
import xarray as xr
from schemes import as_columns, columns, dataset, schemes
from support import jit_load, path

import ftorch_dask as fd
from ftorch_dask._cli.arguments import main
from ftorch_dask.sympl import TendencyComponent

SCHEMES, VALUES = schemes(), columns()
DATA = dataset(VALUES)


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return SCHEMES[request.param]


def assert_right(got, scheme, values=VALUES):
    expected = scheme.expected(values)
    np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-11 * np.nanmax(abs(expected)))


def test_a_call(scheme):
    before = DATA.copy(deep=True)
    assert_right(as_columns(scheme.param()(DATA, optimize=False).y), scheme)
    assert_right(as_columns(scheme.param()(DATA).y), scheme)
    assert "fused kernel" in path()
    xr.testing.assert_identical(DATA, before)


@pytest.mark.slow
def test_a_cluster(scheme, client):
    assert_right(as_columns(scheme.param()(DATA.chunk(x=4, lev=2)).y.compute()), scheme)


def test_jacobians(scheme):
    names = scheme.param()._spec.inputs.names
    blocks = scheme.param().jacobian(DATA, ["y"], names)
    for name in names:
        step = {"T": 1e-4, "q": 1e-9, "ps": 1e-2}[name]
        for_data = {"T": 1, "q": 1e-3, "ps": 100}[name]
        slopes = []
        for move in step * np.eye(VALUES[name][0].size).squeeze().reshape(
            -1, *VALUES[name].shape[1:]
        ):
            up, down = (scheme.expected(VALUES | {name: VALUES[name] + x}) for x in (move, -move))
            slopes.append((up - down) / (2 * step) * for_data)
        expected, block = np.stack(slopes, -1).squeeze(), blocks[f"y_by_{name}"]
        assert block.units == f"(K s-1)/({DATA[name].units})"
        np.testing.assert_allclose(as_columns(block), expected, atol=1e-6 * abs(expected).max())
    gradient = scheme.param().vjp(DATA, xr.Dataset({"y": 1.0}))
    for name in names:
        total = blocks[f"y_by_{name}"].sum("lev")
        total = total.rename(lev_in="lev") if "lev_in" in total.dims else total
        np.testing.assert_allclose(
            as_columns(gradient[name]), as_columns(total), 1e-9, 1e-12 * float(abs(total).max())
        )


def test_check(scheme):
    report = scheme.param().check(DATA)
    assert [text for level, text in report.findings if level != "ok"] == []


@pytest.mark.slow
def test_the_model_file_and_the_command(scheme, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scheme.param().save("m.pt")
    with zipfile.ZipFile("m.pt") as file:
        (member,) = (name for name in file.namelist() if name.endswith("ftorch_dask.json"))
        assert json.loads(file.read(member))["version"] == 4
    loaded = fd.load("m.pt")
    assert repr(loaded.inputs) == repr(scheme.param().inputs)
    assert loaded(DATA).ftorch_spec_sha256 == scheme.param()(DATA).ftorch_spec_sha256
    loaded.save("again.pt")
    DATA.to_netcdf("in.nc")
    assert main("apply again.pt in.nc -o out.nc".split()) == 0
    assert "fused kernel" in path()
    assert_right(as_columns(xr.load_dataset("out.nc").y), scheme)
    assert main(["inspect", "m.pt"]) == 0
    assert repr(loaded) in capsys.readouterr().out


def test_sympl(scheme):
    state = {
        name: sympl.DataArray(
            x.stack(n=("time", "x"), create_index=False).variable,
            {"lev": DATA.lev} if x.ndim == 3 else None,
            attrs=x.attrs,
        )
        for name, x in DATA.items()
    }
    tendencies, _ = TendencyComponent(scheme.param(), {"y": "heat"})(state | {"time": None})
    assert_right(tendencies["heat"].transpose("n", "lev").values[:, ::-1], scheme)


@pytest.mark.slow
def test_fortran(scheme, tmp_path):
    param = scheme.param()
    given = [VALUES[name] for name in param._spec.inputs.names]
    param.to_torchscript(tmp_path / "f.pt")
    arrays = [np.array(x, order="F") for x in given]
    assert_right(jit_load(tmp_path / "f.pt")(*map(torch.from_numpy, arrays)).detach(), scheme)
    np.testing.assert_array_equal(np.column_stack(arrays), np.column_stack(given))
    param.to_torchscript(tmp_path / "f.pt", packed=True)
    assert_right(jit_load(tmp_path / "f.pt")(torch.tensor(np.column_stack(given))).detach(), scheme)


def test_batches(scheme):
    made = scheme.param()(DATA)
    ((inputs, (target,)),) = scheme.param().batches(DATA.merge(made), 100)
    expected = scheme.arguments(VALUES)
    assert [x for x in inputs if isinstance(x, str)] == [x for x in expected if isinstance(x, str)]
    numbers = [[x for x in each if not isinstance(x, str)] for each in (inputs, expected)]
    torch.testing.assert_close(*numbers, rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(scheme.result(target.numpy()), as_columns(made.y), 1e-9, 1e-18)


@pytest.mark.parametrize("missing", ["skip", "fill"])
@pytest.mark.slow
def test_gaps_are_alike_on_every_path(scheme, missing, tmp_path):
    values = {name: x.copy() for name, x in VALUES.items()}
    values["T"][1, 1] = values["T"][2, 4] = values["q"][3, 0] = values["q"][4, 3] = np.nan
    values["ps"][5] = values["T"][6] = np.nan
    param = scheme.param(missing=missing)
    fused, plain = (as_columns(param(dataset(values), optimize=x).y) for x in (True, False))
    param.to_torchscript(tmp_path / "f.pt")
    given = (torch.tensor(values[name]) for name in param._spec.inputs.names)
    for other in (fused, jit_load(tmp_path / "f.pt")(*given).detach()):
        np.testing.assert_allclose(other, plain, 1e-9, 1e-11 * np.nanmax(abs(plain)))
    assert_right(plain[7:], scheme, {name: x[7:] for name, x in values.items()})
    assert np.isnan(plain).any()
