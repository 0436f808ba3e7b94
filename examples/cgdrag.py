"""Gravity-wave drag, a float64 model of three arguments, on an idealised pair of jets."""

import numpy as np
import published
import xarray as xr
from distributed import Client


def jets():
    """Latitude is a coordinate in degrees: it is broadcast, and converted to radians."""
    lat = xr.DataArray(np.linspace(-88, 88, 64), dims="lat", attrs={"units": "degrees_north"})
    height = xr.DataArray(np.linspace(1, 0, 40), dims="lev")
    wave = xr.DataArray(np.sin(np.linspace(0, 6 * np.pi, 128)), dims="lon")
    u = 50 * height * np.sin(np.radians(2 * lat)) ** 2 + 5 * wave
    ps = 1000 + 10 * wave
    variables = {"u": u.assign_attrs(units="m s-1"), "ps": ps.assign_attrs(units="hPa")}
    return xr.Dataset(variables, {"lat": lat})


def main():
    drag = published.cgdrag()
    print(drag)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        print(drag(jets().chunk(lat=16)).drag.mean("lon").compute())


if __name__ == "__main__":
    main()
