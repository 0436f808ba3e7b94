"""Tests on a real CUDA GPU: ``pytest -m gpu``. Those for CuPy and dask-cuda need them installed."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import torch
import xarray as xr
from distributed import Client, LocalCluster
from support import FORMS, by_column, export, field, jit_save, mlp, plain, quiet, script, trace
from test_gpu_choices import lstm, transformer
from test_streams import CASES, dataset
from torch import nn

import ftorch_dask as fd

pytestmark = pytest.mark.gpu
GPU = "cuda:0"


def column_model(model):
    return fd.Parameterization(model, fd.Var("u", "lev"), fd.Var("y", "lev"))


def on(device, case, ds):
    with dask.config.set({"ftorch.device": device}):
        return xr.merge([CASES[case](ds)])


@pytest.mark.parametrize("order", [("t", "lev", "y", "x"), ("y", "x", "t", "lev")], ids="-".join)
@pytest.mark.parametrize("case", CASES)
def test_the_gpu_gives_what_the_cpu_gives(case, order):
    ds = dataset(order, gaps="fill" in case or case == "skip")
    expected = on("cpu", case, ds)
    for data in (ds, ds.chunk(t=2, x=6)):
        xr.testing.assert_allclose(on("cuda", case, data).compute(), expected, atol=1e-5)
    assert fd.worker_table().device.item().startswith("cuda")


@pytest.mark.parametrize("case", CASES)
def test_cupy_in_gives_cupy_out(case):
    cupy = pytest.importorskip("cupy")
    ds = dataset(gaps="fill" in case or case == "skip")
    expected = on("cpu", case, ds)
    moved = ds.map(lambda x: x.copy(data=cupy.asarray(x.values)))
    for data in (moved, moved.chunk(t=2, x=6)):
        for name, result in on("cuda", case, data).compute().items():
            assert isinstance(result.data, cupy.ndarray)
            np.testing.assert_allclose(result.data.get(), expected[name], atol=1e-5)


@pytest.mark.parametrize("precision", ["native", "bfloat16"])
def test_threads_share_a_busy_gpu(precision):
    param, u = column_model(mlp(64, 2048, 2048, 64)), field(t=16, lev=64, x=16384)
    options = {"device": "cuda", "batch_size": 4096, "precision": precision}
    alone = param(u.chunk(t=1), **options).compute(scheduler="synchronous")
    for _ in range(3):
        together = param(u.chunk(t=1), **options).compute(scheduler="threads", num_workers=8)
        xr.testing.assert_allclose(together, alone, atol=1e-5)
    last = by_column(mlp(64, 2048, 2048, 64), u[-1, :, -64:])
    np.testing.assert_allclose(
        alone.y[-1, :, -64:], last, atol=1e-5 if precision == "native" else 0.02
    )


def test_native_is_not_tf32_whatever_the_process_says():
    param, u = column_model(mlp(1024, 1024)), field(x=1024, lev=1024)
    exact = by_column(mlp(1024, 1024).double(), u.astype("float64"))
    torch.set_float32_matmul_precision("high")
    try:
        native, tf32 = (param(u, device="cuda", precision=each).y for each in ("native", "tf32"))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert abs(native - exact).max() < 2e-5
    if torch.cuda.get_device_capability() >= (8, 0):
        assert 5e-5 < abs(tf32 - exact).max() < 1e-2


@pytest.mark.parametrize("form", FORMS)
def test_a_native_convolution_and_its_gradient_are_not_tf32(form):
    net = nn.Sequential(nn.Unflatten(1, (64, 8, 8)), nn.Conv2d(64, 64, 3, padding=1), nn.Flatten())
    param, u = column_model(FORMS[form](net, torch.ones(4, 4096))), field(x=256, lev=4096)
    assert abs(param(u, device="cuda").y - plain(net, u)).max() < 2e-5
    ours, exact = (param.vjp(u, xr.Dataset({"y": u}), device=x).u for x in ("cuda", "cpu"))
    assert abs(ours - exact).max() < 2e-5


@pytest.mark.parametrize("model", [lstm, transformer])
def test_sequence_models_fit_and_have_gradients(model):
    param, u = column_model(model()), field(x=140_000, lev=60)
    torch.cuda.reset_peak_memory_stats()
    y = param(u, device="cuda").y
    assert torch.cuda.max_memory_allocated() < 1 << 32
    np.testing.assert_allclose(y[-8:], param(u[-8:], device="cpu").y, atol=1e-5)
    gradients = [param.vjp(u[:8], xr.Dataset({"y": u[:8]}), device=x) for x in ("cuda", "cpu")]
    xr.testing.assert_allclose(*gradients, atol=1e-5)


def test_export_goes_on_beside_a_task():
    param, u = column_model(lstm()), field(t=64, x=1024, lev=60).chunk(t=1)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(param(u, device="cuda", precision="tf32").compute)
        assert export(mlp(2, 2), torch.ones(4, 2)).graph
        assert running.result().y.notnull().all()


def test_dummy_indices_do_not_end_the_gpu_and_real_ones_are_a_model_error():
    """In a process of its own, whose GPU the last call ends."""
    script = """
import numpy as np, pytest, torch, xarray as xr, ftorch_dask as fd
table = torch.nn.Embedding(1, 2)  # which the dummy index 1 is past
sides = fd.Var("i", dtype="int64"), fd.Var("y", "k", dtype="f4")
param = fd.Parameterization(table, *sides, sizes={"k": 2})
assert param(xr.DataArray([0, 0], dims="x"), device="cuda").y.notnull().all()
with pytest.raises(fd.ModelError, match="restart it"):
    param(xr.DataArray([0, 9], dims="x"), device="cuda")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Wide(nn.Module):
    def forward(self, x):
        return x.unsqueeze(2).repeat(1, 1, 16384).mean(2)


def test_real_out_of_memory_halves_the_batch():
    u = field(x=1 << 15, lev=8)  # 16 GiB in one batch
    torch.cuda.empty_cache()
    # With room for the workspaces that cuBLAS keeps.
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info(0)[1], 0)
    try:
        y = column_model(Wide())(u, device=GPU, batch_size=1 << 15).y
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 0)
    np.testing.assert_allclose(y, u, atol=1e-4)


@pytest.mark.parametrize(("saved_on", "run_on"), [(GPU, "cpu"), ("cpu", GPU), (GPU, GPU)])
@pytest.mark.parametrize("format", ["torchscript", "pt2"])
def test_a_model_moves_between_devices(format, saved_on, run_on):
    module, u, file = mlp(4, 8, 4).to(saved_on), field(x=100, lev=4), io.BytesIO()
    if format == "pt2":
        quiet(torch.export.save, export(module, torch.ones(4, 4, device=saved_on)), file)
    else:
        jit_save(script(module), file)
    y = column_model(file.getvalue())(u, device=run_on).y
    np.testing.assert_allclose(y, by_column(mlp(4, 8, 4), u), atol=1e-5)


def test_a_device_baked_in_by_tracing_is_explained():
    traced = trace(lambda x: x + torch.ones(4, device=x.device), torch.ones(2, 4))
    with pytest.raises(fd.ModelError, match="device seems to be baked"):
        column_model(traced)(field(x=8, lev=4), device="cuda")


def devices_used(cluster):
    """Each worker's device, and that GPU's identity, after one chunk each."""
    with cluster, Client(cluster) as client:
        for seed, address in enumerate(client.nthreads()):
            u = field(seed=seed, x=100, lev=4)
            y = client.compute(column_model(mlp(4, 4))(u.chunk()).y, workers=[address]).result()
            np.testing.assert_allclose(y, by_column(mlp(4, 4), u), atol=1e-5)

        def identity(device):
            return str(torch.cuda.get_device_properties(device).uuid)

        used = fd.worker_table().device.items()
        return [client.run(identity, device, workers=[a])[a] for a, device in used]


def test_a_plain_cluster_has_a_worker_on_each_gpu():
    count = torch.cuda.device_count()
    cluster = LocalCluster(n_workers=count, threads_per_worker=2, dashboard_address=None)
    assert len(set(devices_used(cluster))) == count


def test_dask_cuda_has_a_worker_on_each_gpu():
    cluster = pytest.importorskip("dask_cuda").LocalCUDACluster(dashboard_address=None)
    assert len(set(devices_used(cluster))) == torch.cuda.device_count()
