"""What is chosen for a GPU, as far as a CPU can show it. test_gpu.py has the real thing."""

import types

import dask
import numpy as np
import pytest
import torch
import xarray as xr
from support import FORMS, Lambda, export, field, mlp, plain
from torch import nn

import ftorch_dask as fd
from ftorch_dask import ftorch as ft
from ftorch_dask._engine.backend import backend_for
from ftorch_dask._engine.kernel import batches, run
from ftorch_dask._engine.trials import unobserved
from ftorch_dask._models import devices, dispatch, loaded
from ftorch_dask._models.devices import CPU


class OverLevels(nn.Module):
    def __init__(self, layer, width=64):
        super().__init__()
        self.first, self.layer = nn.Linear(1, width), layer

    def forward(self, x):
        y = self.layer(self.first(x.unsqueeze(2)))
        return (y[0] if isinstance(y, tuple) else y).mean(2)


def lstm():
    return OverLevels(nn.LSTM(64, 128, batch_first=True, bidirectional=True)).eval()


def transformer(width=64, heads=4, hidden=2048):
    return OverLevels(
        nn.TransformerEncoderLayer(width, heads, hidden, batch_first=True), width
    ).eval()


def columns(model):
    return fd.Parameterization(model, fd.Var("u", "lev"), fd.Var("y", "lev"))


class Watcher(dispatch.Interceptor):
    """Notes the switches that each convolution and recurrent layer meets."""

    def __init__(self):
        super().__init__()
        self.tf32, self.cudnn = set(), set()

    def run(self, operator, args):
        if "conv" in str(operator):
            self.tf32.add(args.get("allow_tf32", "global"))
        if "conv" in str(operator) or "rnn" in str(operator):
            self.cudnn.add(torch.backends.cudnn.enabled)
        return operator(**args)


@pytest.fixture
def with_cudnn(monkeypatch):
    monkeypatch.setattr(loaded, "_has_cudnn", lambda device: True)


def watched(lazy):
    lazy.compute(scheduler="sync")  # with its trials
    with Watcher() as watcher:
        return lazy.compute(scheduler="sync"), watcher


@pytest.mark.parametrize("form", [*FORMS, "live"])
@pytest.mark.parametrize("precision", ["native", "tf32"])
def test_every_convolution_is_told_the_precision(form, precision, with_cudnn):
    net, u = (
        nn.Sequential(nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 1, 3, padding=1), nn.Flatten()),
        field(x=5, lev=8),
    )
    model = FORMS[form](net, torch.ones(4, 8)) if form in FORMS else Lambda(lambda x, f: f(x), net)
    out, watcher = watched(
        columns(model)(u.chunk(), precision=precision, optimize=False, threads=1)
    )
    assert (watcher.tf32, watcher.cudnn) == ({precision == "tf32"}, {True})
    np.testing.assert_allclose(out.y, plain(net, u), atol=1e-6 if precision == "native" else 1e-2)


def test_with_no_dispatch_stack_convolutions_leave_cudnn_or_are_refused(with_cudnn, monkeypatch):
    net, x = nn.Conv1d(1, 1, 3), torch.ones(2, 1, 8)
    monkeypatch.setattr(loaded, "can_intercept", lambda: False)
    with Watcher() as watcher:
        fd.Model(net).forward([x])
    assert watcher.cudnn == {False}
    with pytest.raises(RuntimeError, match="Tracing baked TF32"):
        fd.Model(FORMS["traced"](net, x)).forward([x])


def test_recurrent_layers_leave_cudnn_for_gradients_and_for_exact_arithmetic(with_cudnn):
    param, u, options = (
        columns(lstm()),
        field(x=5, lev=8).chunk(),
        {"optimize": False, "threads": 1},
    )
    assert watched(param(u, **options))[1].cudnn == {False}
    assert watched(param(u, precision="tf32", **options))[1].cudnn == {True}
    with loaded.load_model(param._archive, CPU).kernels("bfloat16", gradients=False):
        assert not torch.backends.cudnn.enabled
    gradient = param.vjp(u, xr.Dataset({"y": 1.0}), precision="tf32", **options)
    assert watched(gradient)[1].cudnn == {False}
    assert torch.backends.cudnn.enabled


def test_the_twins_own_copy_has_no_tf32_forward_or_backward(with_cudnn):
    traced = FORMS["traced"](nn.Conv1d(1, 1, 3), torch.ones(2, 1, 8))
    model = ft.torch_model_load(traced, ft.torch_kCPU, requires_grad=True)
    x, y, seed = (
        ft.torch_tensor_ones(3, [2, 1, n], ft.torch_kFloat32, ft.torch_kCPU) for n in (8, 6, 6)
    )
    ft.torch_model_forward(model, [x], [y])  # with its trial
    with Watcher() as forward:
        ft.torch_model_forward(model, [x], [y], requires_grad=True)
    with Watcher() as backward:
        ft.torch_tensor_backward(y, seed)
    assert (forward.tf32, forward.cudnn, backward.cudnn) == ({False}, {False}, {False})


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(1, 1, 3, padding=1)
        self.register_buffer("switch", torch.tensor(True))

    def forward(self, x):
        return torch.cond(self.switch, self.layer, torch.neg, (x[:, None],))[:, 0]


def test_convolutions_inside_a_cond_leave_cudnn(with_cudnn, monkeypatch):
    net, x, seen, without = Branching(), torch.rand(4, 8), [], devices.without_cudnn
    monkeypatch.setattr(dispatch, "without_cudnn", lambda: seen.append(True) or without())
    (y,) = fd.Model(export(net, x)).forward([x])
    torch.testing.assert_close(y, net.layer(x[:, None])[:, 0])
    assert seen


class Greedy(nn.Module):
    """Asks an operator for more memory than there is, above 100 samples."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(1, 1, 1)

    def forward(self, x):
        if x.size(0) > 100:
            x = x + x.repeat(1 << 40, 1)[0]
        return self.layer(x[:, None, :4])[:, 0]


@pytest.mark.parametrize("intercepted", ["convolutions", "draws"])
def test_an_operators_error_keeps_its_text_through_an_interceptor(intercepted, monkeypatch):
    monkeypatch.setattr(loaded, "_has_cudnn", lambda device: intercepted == "convolutions")
    net, u = Greedy(), field(x=400, lev=4)
    param = columns(net).replace(inputs=fd.Concat(fd.Var("u", "lev"), fd.Noise("z")))
    out = param(u, seed=1 if intercepted == "draws" else None, optimize=False, threads=1)
    np.testing.assert_allclose(out.y, plain(net.layer, u.values[:, None])[:, 0], atol=1e-6)


def test_a_model_and_its_copy_for_trials_count_as_one():
    param = columns(mlp(4, 4))
    plan = param._plan(field(x=9, lev=4), optimize=False)
    fd.clear_cache()
    with dask.config.set({"ftorch.cache_size": 1}):
        for _ in range(3):
            run.Runner(
                plan.job, plan.archive, plan.arrays, plan.place, torch.device("cpu:0"), 1
            ).run()
    assert fd.cache_info().loads == 2


def test_only_real_rows_reach_the_device(monkeypatch):
    """The device "cpu:0" stands for a GPU: it is not the trials' own."""
    device, seen, call = torch.device("cpu:0"), [], loaded.LoadedModel.__call__

    def watching(model, tensors, signature=None):
        seen.extend(tensors[0][:, :3].flatten().tolist() if model.device == device else ())
        return call(model, tensors, signature)

    param = columns(mlp(4, 3)).replace(inputs=fd.Concat(fd.Var("u", "lev"), fd.Noise("z")))
    plan = param._plan(xr.full_like(field(x=9, lev=3), 7), seed=0, optimize=False)
    fd.clear_cache()
    monkeypatch.setattr(loaded.LoadedModel, "__call__", watching)
    run.Runner(plan.job, plan.archive, plan.arrays, plan.place, device, 1).run()
    assert set(seen) == {7}


def rows_on_a_gpu(param, levels, count):
    job = param._plan(field(x=2, lev=levels)).job
    with unobserved():
        path = backend_for(job, model := loaded.load_model(param._archive, CPU))
    gpu = types.SimpleNamespace(**vars(model) | {"device": torch.device("cuda")})
    return batches.batch_sizing(job, gpu, path, {"x": range(count)}).rows


def test_batches_are_sized_by_what_layers_hold_inside():
    for model, floats in ((lstm(), 60 * 2 * 4 * 128), (transformer(), 60 * 2048)):
        assert 1 << 26 < 4 * floats * rows_on_a_gpu(columns(model), 60, 10**7) <= 1 << 27


def test_attention_gets_no_more_sequences_than_its_kernels_take():
    assert 30_000 < 4 * rows_on_a_gpu(columns(transformer(8, 4, 8)), 2, 10**7) <= 65_535


def test_a_one_degree_step_makes_several_batches_and_a_small_chunk_one():
    param = columns(mlp(61, 128, 61))
    assert rows_on_a_gpu(param, 61, 180 * 360) == 180 * 360 / 8
    assert rows_on_a_gpu(param, 61, 1000) >= 1000


def test_running_out_while_loading_is_not_the_files_fault(monkeypatch):
    def read(data, device):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model = fd.Model(mlp(2, 2))
    monkeypatch.setattr("ftorch_dask._models.formats.torchscript.read", read)
    with pytest.raises(RuntimeError, match="ran out of memory while loading.*fewer workers"):
        model.forward([torch.ones(2, 2)])
