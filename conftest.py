"""The imports that the examples in docstrings assume."""

import pytest


@pytest.fixture(autouse=True)
def assumed_imports(doctest_namespace):
    import numpy as np
    import torch
    import xarray as xr

    import ftorch_dask as fd

    doctest_namespace.update({name: getattr(fd, name) for name in fd.__all__})
    doctest_namespace.update(np=np, torch=torch, xr=xr, ft=fd.ftorch)
