"""The imports that the examples in ftorch_dask.ftorch assume."""

import pytest


@pytest.fixture(autouse=True)
def assumed_imports(doctest_namespace):
    import numpy as np
    import torch

    from ftorch_dask import ftorch

    doctest_namespace.update(np=np, torch=torch, ft=ftorch)
