"""Model.persist: a large model crosses to the cluster once."""

import gc
import os
import pickle
import time
import warnings

import numpy as np
import psutil
import pytest
import xarray as xr
from distributed import Client
from support import by_column, field, forked_cluster, mlp

import ftorch_dask as fd
from ftorch_dask._engine.graph import layers

U = field(t=4, x=3, lev=4)
WIDTHS = (4, 1700, 1700, 4)  # 11.6 MB, past Dask's limit for a quiet graph


@pytest.fixture(scope="module")
def large():
    return fd.Model(mlp(*WIDTHS))


@pytest.fixture
def sent(monkeypatch):
    """The size of each graph that any client sends."""
    sizes, send = [], Client._send_to_scheduler

    def counting(self, message):
        if message["op"] == "update-graph":
            sizes.append(sum(memoryview(frame).nbytes for frame in message["expr_ser"].frames))
        return send(self, message)

    monkeypatch.setattr(Client, "_send_to_scheduler", counting)
    monkeypatch.setattr(layers, "_HINTED", set())
    return sizes


def count_large(sent):
    return sum(size > 10**6 for size in sent)


def lazy(model, data=U):
    return fd.Parameterization(model, fd.Var("u", "lev"), fd.Var("y", "lev"))(data.chunk(t=1)).y


def assert_right(result, data=U):
    np.testing.assert_allclose(result, by_column(mlp(*WIDTHS), data), atol=1e-5)


def held(client):
    keys = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
    return any("ftorch_model" in str(key) for key in keys)


def test_it_is_sent_once_with_no_warning(client, large, sent):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = large.persist()
        for shift in range(3):
            assert_right(lazy(model, U + shift).compute(), U + shift)
        assert_right(lazy(model.persist()).compute())
        blocks = fd.map_blocks(model, U.chunk(t=1).data[:, 0]).compute()
    assert not [each for each in caught if each.category is UserWarning]
    assert_right(blocks, U[:, 0])
    assert count_large(sent) == 1 < len(sent)
    assert all(info.loads <= 1 for info in client.run(fd.cache_info).values())


def test_a_plain_large_model_gets_one_hint_at_the_users_line(client, large, sent):
    with warnings.catch_warnings(record=True, action="always") as caught:
        lazy(large), lazy(large, U + 1), lazy(mlp(4, 4))
    (hint,) = [each for each in caught if "persist()" in str(each.message)]
    assert hint.filename == __file__


def test_with_no_cluster_there_is_no_hint_and_nothing_to_send(large, sent):
    with warnings.catch_warnings(action="error", category=UserWarning):
        lazy(large)
        assert large.persist() == large
        assert_right(lazy(large.persist()).compute())


def test_the_cluster_keeps_it_only_while_it_is_wanted(client, large):
    out = lazy(large.persist())
    gc.collect()
    assert_right(out.compute())
    assert held(client)
    del out
    while held(client):
        gc.collect()
        time.sleep(0.05)


def test_a_persisted_model_is_still_a_value(client):
    model = fd.Model(mlp(4, 4))
    persisted = model.persist()
    assert pickle.loads(pickle.dumps(persisted)) == persisted == model
    assert lazy(persisted).data.name == lazy(model).data.name
    both = xr.Dataset({"a": lazy(persisted), "b": lazy(model, U + 1)}).compute()
    np.testing.assert_allclose(both.b, by_column(mlp(4, 4), U + 1), atol=1e-6)


def test_it_outlives_its_client(cluster):
    with Client(cluster):
        model = fd.Model(mlp(4, 4)).persist()
        out = lazy(model)
    expected = by_column(mlp(4, 4), U)
    np.testing.assert_allclose(out.compute(), expected, atol=1e-6)
    with Client(cluster):
        np.testing.assert_allclose(out.compute(), expected, atol=1e-6)
        np.testing.assert_allclose(lazy(model.persist()).compute(), expected, atol=1e-6)


def test_it_survives_the_death_of_its_holder_and_a_restart(large, sent):
    with forked_cluster(1) as cluster, Client(cluster) as client:
        model = large.persist()
        out = lazy(model)
        next(iter(model._archive.persisted.values())).result(120)
        psutil.Process(*client.run(os.getpid).values()).kill()
        assert_right(client.compute(out).result(120))
        assert count_large(sent) == 1

        client.restart()
        assert_right(client.compute(out).result(120))
        assert_right(client.compute(lazy(model, U + 1)).result(120), U + 1)
        assert count_large(sent) == 2
