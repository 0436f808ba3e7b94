import os
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from torch import nn

import ftorch_dask as fd

IDENTITY = fd.Model(nn.Identity())


def seen(value, given, wanted, attrs=None, **scaling):
    """What the model is given."""
    data = xr.DataArray([float(value)], dims="x", attrs={"units": given, **(attrs or {})})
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
        ("Degrees K", "K", 50),
        ("degrees Kelvin", "deg C", -223.15),
        ("K", "° C", -223.15),
        ("deg. F", "degrees_Celsius", 10),
        ("degrees C/day", "k/s", 50 / 86400),
        ("m degree K s-1", "K cm/s", 5000),
        ("degrees N", "rad", np.deg2rad(50)),
        ("deg", "degrees_east", 50),
        ("rad/s", "s-1", 50),
        *((label, "%", 5000) for label in ("fraction", "(0 - 1)", "~", "nondim", "unitless")),
        ("%", "fraction", 0.5),
        ("gpm", "km", 0.05),
        ("m of water equivalent", "mm", 50_000),
        ("PSU", "psu", 50),
        ("psu", "1e-3", 50),
        ("ppt", "psu", 50),
        ("0.001 m/s", "PSU cm/s", 5000),
        ("ppt", "ppb", 0.05),
        ("ppm", "mol/mol", 5e-5),
        ("1e-06", "ppb", 50_000),
        ("km s-1", "m/s", 50_000),
        ("degK", "kelvin", 50),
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
        ("ppm", "kg/kg"),
        ("g/kg", "ppb"),
        ("1e-06", "kg kg-1"),
        ("mol/mol/s", "kg kg-1 s-1"),
        ("ppm/day", "kg/kg/s"),
        ("ppt", "g/kg"),
        ("1e-3", "ppt"),
        ("psu", "1"),
        ("degrees", "1"),
        ("s-1", "degrees/s"),
        ("cycles/day", "s-1"),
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


@pytest.mark.parametrize(
    ("given", "attribute", "wanted", "expected"),
    [
        ("degF", "temperature: difference", "K", 20),
        ("degC", "temperature: on_scale", "K", 309.15),
        ("1", "sea_water_practical_salinity", "1e-3", 36),
        ("1", "sea_water_practical_salinity", "psu", 36),
        ("1e-3", "sea_water_practical_salinity", "g/kg", 36),
        ("1e-3", "sea_water_practical_salinity", "1", None),
        ("ppt", "sea_water_salinity", "kg/kg", 0.036),
        ("ppm", "mass_fraction_of_ozone_in_air", "g/kg", 0.036),
        ("1", "mole_fraction_of_ozone_in_air", "kg/kg", None),
        ("1", "specific_humidity", "mol/mol", None),
    ],
)
def test_other_attributes_say_what_a_label_means(given, attribute, wanted, expected):
    attrs = {"units_metadata" if ":" in attribute else "standard_name": attribute}
    if expected is None:
        with pytest.raises(ValueError, match="fraction"):
            seen(36, given, wanted, attrs)
    else:
        assert seen(36, given, wanted, attrs) == pytest.approx(expected, rel=1e-9)


def test_check_gives_the_factor_and_the_offset():
    data = xr.DataArray([50.0], dims="x", attrs={"units": "degF"})
    report = fd.Parameterization(IDENTITY, fd.Var("u", units="K"), "out").check(data)
    assert "converted to 'K' as 0.555555556 * x +255.372222" in repr(report)


def test_without_cf_units_equal_labels_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "cf_units", None)
    assert seen(3, "m s-1", "m s-1") == seen(3, "degrees K", "K") == 3
    with pytest.raises(ValueError, match="'hPa'.*'Pa' without cf-units"):
        seen(3, "hPa", "Pa")
