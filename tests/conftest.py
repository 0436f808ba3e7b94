import gc
import os
from pathlib import Path

# Two test processes share the cores, and torch's idle threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import dask
import numpy as np
import pytest
import torch
import xarray as xr
from distributed import Client, LocalCluster
from hypothesis import HealthCheck, settings

import ftorch_dask as fd

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

from support import field  # noqa: E402 (it reads those settings)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the tests imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU here")


@pytest.fixture(autouse=True)
def fresh_state():
    fd.clear_cache()
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes, shared by every test that leaves them alive."""
    with LocalCluster(n_workers=2, threads_per_worker=2, dashboard_address=None) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.run(fd.clear_cache)
        yield client


@pytest.fixture
def no_compute():
    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=refuse):
        yield


@pytest.fixture(scope="session")
def published_data():
    if "FTORCH_DASK_DATA" not in os.environ:
        pytest.skip("FTORCH_DASK_DATA does not name a folder of the published weights and data")
    return Path(os.environ["FTORCH_DASK_DATA"])


@pytest.fixture
def placed():
    """T and ps, with every kind of CF metadata that places them, as plain variables."""
    time = xr.date_range("2000", periods=6, freq="7h")
    grid = {"grid_mapping": "pole", "cell_measures": "area: area"}
    variables = {
        "T": (250 + 10 * field(time=6, lev=3, x=5)).assign_attrs(units="K", **grid),
        "ps": field(time=6, x=5).where(lambda x: x < 1).assign_attrs(grid),
        "other": field(time=6, band=2, x=5),
        "pole": ((), np.int32(0), {"grid_mapping_name": "rotated_latitude_longitude"}),
        "area": ("x", np.arange(5.0), {"units": "m2"}),
        "lat": ("x", np.arange(5.0), {"units": "degrees_north", "bounds": "lat_bnds"}),
        "lon": ("x", np.arange(5.0), {"standard_name": "longitude"}),
        "lat_bnds": (("x", "corner"), np.ones((5, 4))),
        "time_bnds": (("time", "nb"), np.stack([time, time + np.timedelta64(7, "h")], 1)),
        "hyam": ("lev", [2e4, 1e4, 0]),
        "hybm": ("lev", [0, 0.5, 1]),
    }
    coords = {
        "time": ("time", time, {"bounds": "time_bnds"}),
        "band": [1, 2],
        "lev": ("lev", [0.2, 0.6, 1], {"formula_terms": "ap: hyam b: hybm ps: ps"}),
    }
    attrs = {"history": "made", "tracking_id": "hdl:1", "variable_id": "ta", "source": "a model"}
    data = xr.Dataset(variables, coords, attrs)
    data.time.encoding["units"] = "hours since 2000-01-01"
    data.encoding["unlimited_dims"] = {"time"}
    return data
