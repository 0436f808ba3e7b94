import os
from pathlib import Path

import dask
import pytest
import torch
from distributed import Client, LocalCluster
from hypothesis import HealthCheck, settings

import ftorch_dask as fd

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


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
