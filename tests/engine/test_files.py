"""Data as users have it on disk."""

import numpy as np
import pytest
import xarray as xr
from support import field, mlp, plain

import ftorch_dask as fd
from ftorch_dask import Concat, Var

NET = mlp(5, 16, 4)
PARAM = fd.Parameterization(
    NET,
    Concat(Var("T", "lev", mean=250, std=20), "ps"),
    Var("T", "lev", std=1e-5),
    coords={"lev": [1000, 850, 500, 200]},
    missing="skip",
)
FORMATS = {"NETCDF3_64BIT": "a.nc", "NETCDF4": "a.nc", "zarr": "a.zarr"}


def write(data, path, format):
    if format == "zarr":
        data.to_zarr(path, consolidated=False)
    else:
        data.to_netcdf(path, format=format)
    return {"engine": "zarr", "consolidated": False} if format == "zarr" else {}


@pytest.mark.parametrize("format", FORMATS)
def test_packed_gappy_descending_cftime_data(tmp_path, client, format):
    time = xr.date_range("0001-02-28", periods=4, calendar="360_day", use_cftime=True)
    t = 250 + 20 * field(time=4, lev=4, lat=6)
    ds = xr.Dataset(
        {
            "T": t.where(t < 280),
            "ps": field(lat=6, time=4),
            "time_bnds": (("time", "nv"), np.c_[time, time]),
        },
        {"time": time, "lev": [200, 500, 850, 1000], "lat": np.linspace(50, -50, 6)},
    )
    ds["T"].encoding = {
        "dtype": "int16",
        "scale_factor": 0.01,
        "add_offset": 250,
        "_FillValue": -32767,
    }
    path = tmp_path / FORMATS[format]
    how = write(ds, path, format)
    with xr.open_dataset(path, chunks={}, **how) as stored:
        data = stored.assign(T=stored["T"].chunk(time=2, lev=3), ps=stored.ps.chunk(lat=(4, 0, 2)))
        out = PARAM(data.isel(lat=slice(None, None, -1)))
        columns = stored["T"].values.transpose(0, 2, 1)[..., ::-1]
        x = np.concatenate([(columns - 250) / 20, stored.ps.values.T[..., None]], -1)
        result = tmp_path / f"out{path.suffix}"
        write(out, result, format)
    saved = xr.load_dataset(result, **how)
    expected = 1e-5 * plain(NET, x.astype("float32"))[:, ::-1, ::-1].transpose(0, 2, 1)
    assert np.isnan(expected).any() and np.isfinite(expected).any()
    np.testing.assert_allclose(saved["T"], expected, atol=1e-11)
    assert (saved.time.values == time.values).all()
    with (
        xr.open_dataset(path, mask_and_scale=False, **how) as raw,
        pytest.raises(ValueError, match="not decoded"),
    ):
        PARAM(raw)
