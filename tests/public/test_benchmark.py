"""fd.benchmark. Timings are noisy, so these check what was run and the arithmetic."""

import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster, get_client
from support import field, mlp

import ftorch_dask as fd
from ftorch_dask import _benchmark

pytestmark = pytest.mark.slow
U = field(t=9, x=64, lev=5).chunk(t=1)


@pytest.fixture
def param():
    return fd.Parameterization(mlp(5, 8, 6), fd.Var("u", "lev"), fd.Concat(fd.Var("a", "lev"), "b"))


@pytest.fixture
def light():
    """Workers in this process, which start at once."""
    options = {"processes": False, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(n_workers=1, host="127.0.0.1", protocol="tcp", **options) as cluster:
        yield cluster


def test_strong_scaling_on_its_own_cluster_with_a_plot(param, tmp_path):
    result = fd.benchmark(param, U, workers=(2, 1), plot=tmp_path / "scaling.png")
    assert result.workers.values.tolist() == [1, 2]
    assert result.samples.values.tolist() == [9 * 64] * 2
    np.testing.assert_allclose(result.samples_per_second, 9 * 64 / result.seconds)
    np.testing.assert_allclose(result.efficiency, result.seconds[0] / result.seconds / [1, 2])
    assert (result.peak_memory > 50e6).all()
    assert result.attrs == {"model": "Sequential", "scaling": "strong"}
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="No global client"):
        get_client()


def test_weak_scaling_on_the_users_cluster_which_is_scaled_back(param, light):
    result = fd.benchmark(param, U, workers=(1, 2, 4), scaling="weak", cluster=light)
    assert result.samples.values.tolist() == [128, 256, 512]
    np.testing.assert_allclose(result.efficiency, result.seconds[0] / result.seconds)
    assert len(light.plan) == 1


def test_every_worker_is_warm_and_every_sample_is_run_once(param, light, monkeypatch):
    timed, seen = _benchmark._timed, []

    def watching(client, *args):
        before = fd.worker_table(client).samples
        result = timed(client, *args)
        seen.append((before.min() > 0, (fd.worker_table(client).samples - before).sum()))
        return result

    monkeypatch.setattr(_benchmark, "_timed", watching)
    with Client(light) as client:
        fd.benchmark(param, U.persist(), workers=(1, 3), cluster=light)
        assert get_client() is client
    assert seen == [(True, 9 * 64)] * 2


def test_call_options_reach_the_call(light):
    eddies = fd.Parameterization(
        torch.nn.Conv2d(1, 1, 3), fd.Concat("u"), fd.Concat("a"), halo={"y": 1, "x": 1}
    )
    data = field(t=4, lat=8, x=140).chunk(t=1, x=70).to_dataset(name="U")
    options = {"rename": {"u": "U", "y": "lat"}, "boundary": {"lat": 0.0, "x": "periodic"}}
    result = fd.benchmark(eddies, data, workers=[1], cluster=light, optimize=False, **options)
    assert result.samples.item() == 4


def test_workers_that_never_come_are_an_error_not_a_hang(param, light, monkeypatch):
    monkeypatch.setattr(light, "scale", lambda count: None)
    with pytest.raises(TimeoutError, match="has 1 workers, not 2"):
        fd.benchmark(param, U, workers=[2], cluster=light, timeout=0.2)


def test_a_run_whose_workers_changed_gives_no_figure(param, light):
    with Client(light) as client, pytest.raises(RuntimeError, match="came or went"):
        _benchmark._timed(client, [*client.nthreads(), "one that left"], param(U))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": []}, "needs a worker count"),
        ({"workers": [0]}, "whole number"),
        ({"scaling": "both"}, "scaling must be one of"),
        ({"scaling": "weak", "workers": [16]}, "needs 16 chunks"),
        ({"data": U.compute()}, "chunked data"),
        ({"batchsize": 3}, "not run options"),
        ({"plot": "no/such/folder.png"}, "does not exist"),
        ({"plot": "scaling.txt"}, "needs an ending"),
    ],
)
def test_mistakes_are_raised_before_any_cluster_starts(param, options, message, monkeypatch):
    monkeypatch.delattr(_benchmark, "_connected")
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        fd.benchmark(param, **{"data": U} | options)
