import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from torch import nn

import ftorch_dask as fd

IDENTITY = fd.Model(nn.Identity())


def seen(value, given, wanted, **scaling):
    """What the model is given."""
    data = xr.DataArray([float(value)], dims="x", attrs={} if given is None else {"units": given})
    param = fd.Parameterization(IDENTITY, fd.Var("u", units=wanted, **scaling), "out")
    return param(data).out.item()


@pytest.mark.parametrize(
    ("given", "wanted", "expected"),
    [
        ("centimeter/s", "m s-1", 0.5),
        ("m s**-1", "m s-1", 50),
        ("m s^-1", "cm/s", 5000),
        ("kg/kg", "g kg-1", 50_000),
        ("kg kg**-1", "kg/kg", 50),
        ("g/kg", "1", 0.05),
        ("dimensionless", "1", 50),
        ("%", "1", 0.5),
        ("ppmv", "mol mol-1", 5e-5),
        ("degC", "K", 323.15),
        ("degK", "degC", -223.15),
        ("degF", "degC", 10),
        ("degC day-1", "K s-1", 50 / 86400),
        ("g m-3", "kg m-3", 0.05),
        ("hPa", "Pa", 5000),
        ("degrees_north", "radian", np.deg2rad(50)),
        ("psu", "psu", 50),
        (None, "K", 50),
        (" ", "K", 50),
        ("furlongs per blue moon", None, 50),
    ],
)
def test_conversions(given, wanted, expected):
    assert seen(50, given, wanted) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("m", "K"),
        ("C", "K"),  # coulombs
        ("mb", "Pa"),  # millibarns
        ("psu", "g/kg"),
        ("K", "warmth"),
        ("unknown", "1"),
        ("s", "s-1"),
        ("lg(re 1 mW)", "W"),
        ("mol mol-1", "kg kg-1"),
        ("ppmv", "g/kg"),
        ("m3 m-3", "kg/kg"),
    ],
)
def test_refusals_give_both_spellings(given, wanted, capfd):
    with pytest.raises(ValueError, match="cannot be converted") as caught:
        seen(1, given, wanted)
    assert all(repr(text) in str(caught.value) for text in ("u", given, wanted))
    assert not capfd.readouterr().err


def test_scaling_is_in_the_models_units():
    assert seen(26.85, "degC", "K", mean=280, std=10) == pytest.approx(2)


def test_the_data_is_left_alone_and_the_output_has_its_own_label():
    data = xr.DataArray([1.0], dims="x", attrs={"units": "km"})
    out = fd.Parameterization(IDENTITY, fd.Var("z", units="m"), fd.Var("out", units="s"))(data)
    assert (out.out.item(), out.out.attrs) == (1000, {"units": "s"})
    assert (data.item(), data.attrs) == (1, {"units": "km"})


def test_another_spelling_is_still_zero_copy():
    data = xr.DataArray(np.ones(256), dims="x", attrs={"units": "m/s"})
    report = fd.Parameterization(IDENTITY, fd.Var("u", units="m s-1"), "out").check(data)
    assert "zero-copy" in repr(report)
    assert "converted" not in repr(report)


def test_pop_velocities_reach_the_model_in_si():
    if "FTORCH_DASK_DATA" not in os.environ:
        pytest.skip("FTORCH_DASK_DATA does not name a folder with pop/pop.nc")
    inputs = fd.Concat(*(fd.Var(name, units="m s-1") for name in ("urot", "vrot")))
    param = fd.Parameterization(IDENTITY, inputs, fd.Concat("u", "v"), missing="skip")
    path = Path(os.environ["FTORCH_DASK_DATA"]) / "pop" / "pop.nc"
    with xr.open_dataset(path, chunks={"nlat": 100}) as pop:
        assert pop.urot.units == "centimeter/s"
        out = param(pop).compute()
        np.testing.assert_allclose(out.u, pop.urot / 100, rtol=1e-6)
        np.testing.assert_allclose(out.v, pop.vrot / 100, rtol=1e-6)
        assert param.check(pop).ok
