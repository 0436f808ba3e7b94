from datetime import datetime, timedelta

import numpy as np
import pytest
import torch
import xarray as xr
from support import field, mlp

import ftorch_dask as fd
from ftorch_dask import Concat, Var
from ftorch_dask._engine.kernel.run import torch_threads
from ftorch_dask.sympl import TendencyComponent

sympl = pytest.importorskip("sympl")

NAMES = {"T": "air_temperature", "ps": "surface_air_pressure", "lev": "mid_levels"}
HEATING = {"heating": "air_temperature"}
INPUTS = Concat(
    Var("T", "lev", mean=250, std=20, units="K"), Var("ps", mean=1000, std=20, units="hPa")
)
OUTPUTS = Concat(
    Var("heating", "lev", units="K day-1"), Var("rain", units="kg m-2 s-1"), Var("flux", "face")
)
PARAM = fd.Parameterization(mlp(5, 8, 10), INPUTS, OUTPUTS)


def quantity(values, units):
    return sympl.DataArray(values.values, dims=values.dims, attrs={"units": units})


@pytest.fixture
def state():
    return {
        "time": datetime(2000, 1, 1),
        "air_temperature": quantity(250 + 20 * field("f8", mid_levels=4, lat=2, lon=3), "degK"),
        "surface_air_pressure": quantity(1e5 + 2e3 * field("f8", lon=3, lat=2), "Pa"),
    }


def offline(state):
    return PARAM(xr.Dataset({k: v for k, v in state.items() if k != "time"}), rename=NAMES)


def assert_close(got, expected):
    np.testing.assert_allclose(got.transpose(*expected.dims), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("celsius", [False, True])
def test_online_equals_offline(state, celsius):
    if celsius:
        state["air_temperature"] = quantity(state["air_temperature"] - 273.15, "degC")
    component, expected = TendencyComponent(PARAM, HEATING, NAMES), offline(state)
    tendencies, diagnostics = component(state)
    assert (list(tendencies), list(diagnostics)) == (["air_temperature"], ["rain", "flux"])
    assert_close(tendencies["air_temperature"], expected.heating)
    assert_close(diagnostics["rain"], expected.rain)
    assert_close(diagnostics["flux"], expected.flux)
    assert diagnostics["rain"].units == "kg m^-2 s^-1"
    xr.testing.assert_identical(offline(state), expected)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_step_is_in_the_states_units(state, copies):
    components = [TendencyComponent(PARAM, HEATING, NAMES)]
    if copies == 2:
        second = fd.Parameterization(
            PARAM.model, INPUTS, Concat(Var("h", "lev", std=1 / 86400, units="K/s"), Var("z", "k"))
        )
        components.append(TendencyComponent(second, {"h": "air_temperature"}, NAMES))
    expected = copies * offline(state).heating / 4
    _, new = sympl.AdamsBashforth(*components)(state, timedelta(hours=6))
    assert_close(new["air_temperature"] - state["air_temperature"], expected)


def test_the_model_loads_once_and_the_grid_may_change(state):
    component = TendencyComponent(PARAM, HEATING, NAMES)
    for lon in ([0, 1, 2], [2, 0, 1], [1]):
        part = {k: v if k == "time" else v.isel(lon=lon) for k, v in state.items()}
        assert_close(component(part)[1]["rain"], offline(part).rain)
    assert fd.cache_info().loads == 1


def test_a_horizontal_model(state):
    param = fd.Parameterization(
        torch.nn.Conv2d(1, 1, 3),
        Concat(Var("air_temperature", mean=250, units="K")),
        Concat(Var("mixing", units="K s-1")),
        halo={"lat": 1, "lon": 1},
    )
    boundary = {"lat": "edge", "lon": "periodic"}
    tendencies, _ = TendencyComponent(param, {"mixing": "air_temperature"}, boundary=boundary)(
        state
    )
    expected = param(state["air_temperature"], boundary=boundary).mixing
    assert_close(tendencies["air_temperature"], expected)


def test_labelled_levels_are_matched_as_they_are_offline(state):
    coords = {"lev": [1, 2, 3, 4], "face": np.arange(5) + 0.5}
    param = fd.Parameterization(PARAM.model, INPUTS, OUTPUTS, coords=coords)
    component = TendencyComponent(param, HEATING, NAMES)
    plain = component(state)[0]["air_temperature"]
    temperature = state["air_temperature"]
    state["air_temperature"] = temperature.assign_coords(mid_levels=[1, 2, 3, 4])[::-1]
    assert_close(component(state)[0]["air_temperature"], plain.isel(mid_levels=[3, 2, 1, 0]))
    state["air_temperature"] = temperature.assign_coords(mid_levels=[5, 6, 7, 8])
    with pytest.raises(ValueError, match="expects"):
        component(state)


def test_mistakes(state):
    with pytest.raises(ValueError, match="outputs are"):
        TendencyComponent(PARAM, {"cooling": "air_temperature"})
    with pytest.raises(ValueError, match="several outputs"):
        TendencyComponent(PARAM, {"heating": "T", "rain": "T"})
    with pytest.raises(ValueError, match="units of 'flux'"):
        TendencyComponent(PARAM, {"flux": "T"})
    with pytest.raises(TypeError, match="not run options"):
        TendencyComponent(PARAM, HEATING, batch=3)
    state["air_temperature"] = state["air_temperature"][:3]
    with pytest.raises(ValueError, match="features"):
        TendencyComponent(PARAM, HEATING, NAMES)(state)


@pytest.mark.slow
def test_the_example_steps_an_emulator_inside_climt(tmp_path, monkeypatch):
    pytest.importorskip("climt")
    import climt_emulator

    monkeypatch.chdir(tmp_path)
    with torch_threads(1):
        change, drift = climt_emulator.main(iterations=400, days=5)
    assert drift < change / 10
    assert {file.name for file in tmp_path.iterdir()} == {"longwave.fd.pt", "climt_emulator.png"}
