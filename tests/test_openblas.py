"""float64 layers in blocks, and the processors on which they are used."""

import io
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import field, mlp, plain
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Var
from ftorch_dask._model import openblas


@pytest.fixture
def in_blocks(monkeypatch):
    monkeypatch.setattr(openblas, "pays", lambda graph: True)


def run(net, x, dims=("lev",), **options):
    made = [*dims[:-1], "k"]
    y = fd.Parameterization(net, Var("in", dims), Var("out", made))(x, **options).out
    return y.transpose("n", *made).values, fd.worker_table().path.item()


@settings(max_examples=20)
@given(st.data())
def test_any_width_rank_and_batch(in_blocks, data):
    fd.clear_cache()
    widths = st.sampled_from([1, 2, 7, 32, 33, 70])
    taken, made, bias = data.draw(widths), data.draw(widths), data.draw(st.booleans())
    sizes = data.draw(st.sampled_from([{}, {"group": 1}, {"group": 5}])) | {"lev": taken}
    net, x = nn.Linear(taken, made, bias).double(), field(n=101, **sizes).astype("f8")
    x.values.flat[[1, 50, 99]] = np.nan, np.inf, -np.inf
    y, path = run(net, x, list(sizes), batch_size=data.draw(st.sampled_from(["auto", 7, 48])))
    assert path == "tuned: frozen, OpenBLAS linear layers (1)"
    np.testing.assert_allclose(y, plain(net, x.values), atol=1e-14)


def test_a_layer_too_deep_for_small_blocks_stays_in_torch(in_blocks):
    net, x = mlp(4, 1400, 3).double(), field(n=30, lev=4).astype("f8")
    y, path = run(net, x)
    assert "OpenBLAS linear layers (1)" in path
    np.testing.assert_allclose(y, plain(net, x.values), atol=1e-14)


@pytest.mark.parametrize(("width", "wide"), [(32, False), (128, True)])
def test_a_narrow_network_stays_in_torch(monkeypatch, width, wide):
    monkeypatch.setattr(openblas, "beats_mkl", lambda: True)
    _, path = run(mlp(27, width, width, 3).double(), field(n=30, lev=27))
    assert ("OpenBLAS linear layers (3)" in path) == wide


def test_overflow_is_infinity_whatever_numpy_is_told(in_blocks):
    net, x = nn.Linear(2, 3).double(), field(n=30, lev=2).astype("f8")
    nn.init.constant_(net.weight, 1e300)
    x[4] = 1e300
    with np.errstate(all="raise"):
        y, path = run(net, x)
    assert path == "tuned: frozen, OpenBLAS linear layers (1)"
    assert np.isposinf(y[4]).all() and np.isfinite(y[5:]).all()


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), SystemExit(143)], ids=repr)
@pytest.mark.parametrize("calls", [0, 8, 11], ids=["tuning", "first", "later"])
@pytest.mark.parametrize("batch_size", [192, 1920], ids=["swept", "whole"])
def test_an_interrupt_in_a_product_stops_the_call(in_blocks, monkeypatch, stop, calls, batch_size):
    matmul, count = np.matmul, itertools.count()

    def interrupted(*args, **kwargs):
        if next(count) == calls:
            raise stop
        return matmul(*args, **kwargs)

    monkeypatch.setattr(np, "matmul", interrupted)
    x = field(lev=4, n=10_000 if batch_size == 192 else 3000).astype("f8")
    with pytest.raises(type(stop)) as raised:
        run(mlp(4, 8, 3).double(), x, batch_size=batch_size, threads=1)
    assert raised.value.args == stop.args


@pytest.mark.parametrize(
    ("change", "chosen"),
    [
        ({}, True),
        ({"version": "0.4.0.dev"}, True),
        ({"version": "0.3.27"}, False),
        ({"name": "blas", "version": "unknown"}, False),
        ({"vendor": "GenuineIntel"}, False),
        ({"vectors": "AVX2"}, False),
        ({"platform": "win32"}, False),
        ({"environ": {"OPENBLAS_CORETYPE": "Haswell"}}, False),
    ],
)
def test_it_is_chosen_only_where_it_was_measured_to_win(change, chosen):
    blas = {"name": "scipy-openblas", "version": "0.3.31.188.0"} | change
    cpuinfo = f"processor\t: 0\nvendor_id\t: {change.get('vendor', 'AuthenticAMD')}\n"
    vectors = change.get("vectors", "AVX512")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "show_config", lambda mode: {"Build Dependencies": {"blas": blas}})
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
        patch.setattr(Path, "open", lambda path: io.StringIO(cpuinfo))
        patch.setattr(openblas, "environ", change.get("environ", {}))
        patch.setattr("sys.platform", change.get("platform", "linux"))
        found = openblas.beats_mkl()
    assert found == chosen
