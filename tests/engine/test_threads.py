import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
import torch
from dask.system import CPU_COUNT
from support import field
from torch import nn

import ftorch_dask as fd


class ThreadCount(nn.Module):
    def forward(self, x):
        return x * 0 + torch.get_num_threads()


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("halo", [None, {"x": None}])
def test_threads_fit_the_cores_and_the_callers_setting_is_left_as_found(halo):
    found = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        param = fd.Parameterization(ThreadCount(), "u", "n", halo=halo)
        u = field(t=4 * CPU_COUNT, x=20_000)
        with dask.config.set(scheduler="threads"):
            assert (param(u.chunk(t=1)).n == 1).all()
        assert (param(u).n == (min(3, CPU_COUNT) if halo else 1)).all()
        assert torch.get_num_threads() == on_new_thread(torch.get_num_threads) == 3
    finally:
        torch.set_num_threads(found)


FAULTS = """
import resource, dask, numpy as np, torch, xarray as xr, ftorch_dask as fd
net = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
param = fd.Parameterization(net, fd.Var("u", "lev"), "y")
u = xr.DataArray(np.ones((50_000, 4), "float32"), dims=("n", "lev"))
for tuned in (False, True):
    with dask.config.set({"ftorch.tune_malloc": tuned}):
        totals = []
        for _ in range(7):
            param(u, threads=1, optimize=False)
            totals.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(np.diff(totals).min())  # a storm is in every call, and the heap grows only in some
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this is about glibc's allocator")
@pytest.mark.slow
def test_no_page_fault_storm_under_the_nannys_malloc_setting():
    environment = {**os.environ, "MALLOC_TRIM_THRESHOLD_": "65536"}
    counts = subprocess.check_output([sys.executable, "-c", FAULTS], env=environment)
    untuned, tuned = map(int, counts.split())
    assert tuned < untuned / 10
