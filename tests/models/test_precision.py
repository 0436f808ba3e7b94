"""`precision=`, and the process's own settings."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import by_column, export, field, mlp
from torch import backends, nn

import ftorch_dask as fd
from ftorch_dask._models.devices import arithmetic

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
SWITCHES = {
    "cuda": [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn],
    "cpu": [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn],
}
pytestmark = pytest.mark.filterwarnings("ignore:.*(TF32 acceleration|CUDA is not available)")


def switches(device=None):
    ours = {"cuda": SWITCHES["cuda"][:1], "cpu": SWITCHES["cpu"]}
    chosen = ours[device.type] if device else [backends, *SWITCHES["cuda"], *SWITCHES["cpu"]]
    return [switch.fp32_precision for switch in chosen]


@pytest.fixture(autouse=True)
def put_back():
    found = switches()
    yield
    torch.set_float32_matmul_precision("highest")
    for switch, value in zip([backends, *SWITCHES["cuda"], *SWITCHES["cpu"]], found, strict=True):
        switch.fp32_precision = value


def column_model(model):
    return fd.Parameterization(model, fd.Var("u", "lev"), fd.Var("y", "lev"))


def unscriptable(module):
    class Wrapper(nn.Module):
        def forward(self, *args):
            return self.inner(*args)

    wrapper = Wrapper()
    wrapper.inner = module
    return wrapper


FORMATS = {
    "torchscript": lambda module: module,
    "pt2": lambda module: export(module, torch.ones(4, 16)),
    "pickle": unscriptable,
}


@pytest.mark.parametrize("format", FORMATS)
def test_half_precisions_are_torchs_autocast_and_keep_the_dtype(format):
    module, u = mlp(16, 64, 16), field(x=256, lev=16)
    param, exact = column_model(FORMATS[format](module)), by_column(module, u)
    assert param.model.format == format
    for precision, rounding in (("bfloat16", 2**-8), ("float16", 2**-11)):
        y = param(u.chunk(x=128), precision=precision).y
        assert y.dtype == y.compute().dtype == np.float32
        assert rounding / 30 < abs(y - exact).max() < rounding * 4
    np.testing.assert_allclose(param(u).y, exact, atol=1e-6)


def test_scaling_is_not_done_in_half_precision():
    module, u = mlp(4, 4), field(x=64, lev=4)
    inputs, outputs = fd.Var("u", "lev", mean=4096), fd.Var("y", "lev", mean=1024)
    y = fd.Parameterization(module, inputs, outputs)(u + 4096, precision="bfloat16").y
    np.testing.assert_allclose(y - 1024, by_column(module, u), atol=0.03)


def test_a_float64_model_stays_float64():
    param, u = column_model(mlp(4, 8, 4).double()), field("float64", x=64, lev=4)
    np.testing.assert_allclose(param(u, precision="bfloat16").y, param(u).y, atol=1e-14)


def test_gradients_in_half_precision():
    param, u = column_model(mlp(4, 8, 4, activation=nn.Tanh)), field(x=64, lev=4)
    half = param.jacobian(u, "y", "u", precision="bfloat16")
    np.testing.assert_allclose(half, param.jacobian(u, "y", "u"), atol=0.01)


def test_native_ignores_the_callers_autocast_and_matmul_precision():
    param, u = column_model(mlp(64, 256, 64)), field(x=256, lev=64)
    expected = param(u, optimize=False).y
    torch.set_float32_matmul_precision("medium")
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(param(u, optimize=False).y, expected)
        assert param.model.forward([torch.ones(2, 64)])[0].dtype == torch.float32
        assert torch.is_autocast_enabled("cpu")
    assert torch.get_float32_matmul_precision() == "medium"


SETUPS = {
    "untouched": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "all tf32": lambda: setattr(backends, "fp32_precision", "tf32"),
    "all ieee": lambda: setattr(backends, "fp32_precision", "ieee"),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("device", [CPU, CUDA], ids=str)
@pytest.mark.parametrize("precision", ["native", "tf32"])
def test_switches_are_set_and_then_left_as_found(setup, device, precision):
    SETUPS[setup]()
    found = switches()
    with pytest.raises(ZeroDivisionError), arithmetic(precision, device):
        assert set(switches(device)) <= ({"tf32"} if precision == "tf32" else {"ieee", "none"})
        raise ZeroDivisionError
    assert switches() == found


def test_a_switch_that_inherited_goes_on_inheriting():
    backends.fp32_precision = "tf32"
    with arithmetic("native", CPU):
        pass
    backends.fp32_precision = "ieee"
    assert set(switches(CPU)) == {"ieee"}


@pytest.mark.parametrize("setup", ["untouched", "high", "medium"])
@pytest.mark.parametrize("device", [CPU, CUDA], ids=str)
@pytest.mark.parametrize("precision", ["native", "tf32"])
def test_other_threads_can_read_torchs_older_flags_meanwhile(setup, device, precision):
    def read():
        return (
            backends.cudnn.allow_tf32,
            backends.cuda.matmul.allow_tf32,
            torch.get_float32_matmul_precision(),
        )

    SETUPS[setup]()
    found = read()
    with arithmetic(precision, device), ThreadPoolExecutor(1) as pool:
        assert pool.submit(read).result()[0] == found[0]
    assert read() == found


@pytest.mark.slow
def test_cudnn_is_left_exactly_as_it_starts_and_export_goes_on():
    """A new process, since no setter brings back the switch's first state, in which it inherits."""
    script = """
import torch
from ftorch_dask._models.devices import arithmetic, without_cudnn
for precision in ("native", "tf32"):
    with arithmetic(precision, torch.device("cuda")), without_cudnn():
        pass
assert torch.backends.cudnn.enabled and torch.backends.cudnn.conv.fp32_precision == "tf32"
torch.backends.fp32_precision = "ieee"
assert torch.backends.cudnn.conv.fp32_precision == "ieee"
assert torch.backends.cuda.matmul.fp32_precision == "ieee"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    for precision in ("native", "tf32"):
        with arithmetic(precision, CUDA), ThreadPoolExecutor(1) as pool:
            assert pool.submit(export, mlp(2, 2), torch.ones(4, 2)).result().graph


def test_a_seed_in_tf32():
    param = fd.Parameterization(mlp(2, 1), fd.Concat("u", fd.Noise("z")), "y")
    lazy = param(field(x=8).chunk(), seed=0, precision="tf32").y
    fd.clear_cache()  # as on a worker
    np.testing.assert_allclose(lazy, param(field(x=8), seed=0).y, atol=1e-2)


def test_a_call_leaves_the_process_as_found():
    def settings():
        return switches(), torch.get_num_threads(), torch.is_grad_enabled()

    param, u, found = column_model(mlp(4, 8, 4)), field(x=64, lev=4), settings()
    for precision in ("native", "tf32", "bfloat16", "float16"):
        param(u, precision=precision)
        param(u.chunk(x=8), precision=precision).compute()
        assert settings() == found
        assert not torch.is_autocast_enabled("cpu")


def test_threads_that_disagree_each_see_their_own_precision():
    def look(precision):
        with arithmetic(precision, CUDA):
            before = switches(CUDA)
            torch.ones(64, 64) @ torch.ones(64, 64)  # lets go of the GIL
            return {value.replace("none", "ieee") for value in before + switches(CUDA)}

    found = switches()
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(look, ["native", "tf32"] * 200)) == [{"ieee"}, {"tf32"}] * 200
    assert switches() == found


def test_threads_that_agree_run_together():
    together = threading.Barrier(3, timeout=60)

    def meet(precision):
        with arithmetic(precision, CPU):
            together.wait()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(meet, ["native", "bfloat16", "native"]))


def test_a_nested_disagreement_is_an_error_not_a_hang():
    with arithmetic("tf32", CPU), pytest.raises(RuntimeError, match="agree with it on TF32"):
        fd.Model(nn.ReLU()).forward([torch.ones(2)])


def test_no_cast_weights_are_cached_for_another_stream_to_read():
    with arithmetic("bfloat16", CPU):
        assert not torch.is_autocast_cache_enabled()
    assert torch.is_autocast_cache_enabled()


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="precision must be one of 'native', 'tf32'"):
        column_model(mlp(4, 4))(field(x=2, lev=4), precision="half")
