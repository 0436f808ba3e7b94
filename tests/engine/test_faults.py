"""Faults on real worker processes. Each run must end, with the undisturbed run's numbers."""

import os
import subprocess
import sys
import time
import traceback
import uuid
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import dask
import numpy as np
import psutil
import pytest
import xarray as xr
from distributed import Client, futures_of, wait
from support import by_column, field, forked_cluster, jit_save, mlp, script
from torch import nn

import ftorch_dask as fd

pytestmark = pytest.mark.slow
PATIENCE = 120
U = field(t=24, lev=6, x=50)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "this would have been a hang"
        time.sleep(0.02)


def column_model(model):
    return fd.Parameterization(model, fd.Var("u", "lev"), fd.Concat(fd.Var("a", "lev"), "b"))


def undisturbed(param):
    return param(U.chunk(t=1)).compute(scheduler="synchronous")


class Gate:
    """Holds chunks back, through files, so that a fault comes at a known point of a run."""

    def __init__(self, folder, free=6, only=None):
        self.folder, self.free, self.only = folder, free, only

    def __call__(self, block):
        (self.folder / f"seen-{uuid.uuid4()}").touch()
        if len(list(self.folder.glob("seen-*"))) > self.free and self.only in (None, os.getpid()):
            (self.folder / f"held-{os.getpid()}").touch()
            until((self.folder / "open").exists)
        return block

    def data(self):
        lazy = U.chunk(t=1)
        return lazy.copy(data=lazy.data.map_blocks(self, meta=lazy.data._meta))

    def holding(self, count):
        """The ids of the processes that are held, once there are this many."""
        until(lambda: len(list(self.folder.glob("held-*"))) >= count)
        return [int(path.name.partition("-")[2]) for path in self.folder.glob("held-*")]

    def open(self):
        (self.folder / "open").touch()


@pytest.fixture(scope="module")
def fragile():
    with forked_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def connect(fragile, tmp_path):
    """Gives a client of this many workers, which a test may kill."""
    with Client(fragile) as client:

        def scaled(count):
            fragile.scale(count)
            until(lambda: len(client.nthreads()) == count)
            return client

        yield scaled
        Gate(tmp_path).open()


@pytest.fixture
def param():
    return column_model(mlp(6, 16, 7))


def test_one_worker_and_then_every_worker_is_killed(connect, param, tmp_path):
    client, gate = connect(2), Gate(tmp_path)
    running = client.compute(param(gate.data()))
    first = gate.holding(2)[0]
    psutil.Process(first).kill()
    for pid in set(gate.holding(3)) - {first}:
        psutil.Process(pid).kill()
    gate.open()
    xr.testing.assert_identical(running.result(PATIENCE), undisturbed(param))


def test_a_cancelled_compute_and_then_the_same_again(connect, param, tmp_path):
    client, gate = connect(2), Gate(tmp_path)
    out = param(gate.data())
    cancelled = client.compute(out)
    gate.holding(2)
    cancelled.cancel()
    with pytest.raises(CancelledError):
        cancelled.result(PATIENCE)
    again = client.compute(out)
    gate.open()
    xr.testing.assert_identical(again.result(PATIENCE), undisturbed(param))


def test_chunks_results_and_the_model_spilled_to_disk(connect, param):
    def set_room(dask_worker, room):
        found, dask_worker.data.n = dask_worker.data.n, room
        return found

    client = connect(2)
    room = max(client.run(set_room, room=1).values())
    try:
        data, model = U.chunk(t=1).persist(), param.model.persist()
        out = column_model(model)(data).persist()
        wait(out, PATIENCE)
        assert sum(client.run(lambda dask_worker: len(dask_worker.data.slow)).values()) > 3 * 24
        xr.testing.assert_identical(out.compute(), undisturbed(param))
    finally:
        client.run(set_room, room=room)


def test_an_adaptive_cluster_scales_down(connect, fragile, param, tmp_path):
    client, gate = connect(2), Gate(tmp_path, free=0)
    out = param(xr.concat([gate.data()[:1], U.chunk(t=1)[1:]], "t")).persist()
    gate.holding(1)
    until(lambda: any(future.done() for future in futures_of(out)))
    adaptive = fragile.adapt(minimum=1, interval="50ms", target_duration="1h", wait_count=1)
    try:
        until(lambda: len(client.nthreads()) == 1 == len(fragile.plan))
    finally:
        adaptive.stop()
    gate.open()
    xr.testing.assert_identical(client.compute(out).result(PATIENCE), undisturbed(param))


def test_the_client_restarts_the_cluster(connect, param, tmp_path):
    client, gate = connect(1), Gate(tmp_path)
    out = param(gate.data())
    lost = client.compute(out)
    (pid,) = gate.holding(1)
    with ThreadPoolExecutor(1) as pool:
        restarted = pool.submit(client.restart)
        until(lost.cancelled)
        gate.open()  # a closing worker waits for the tasks that it is running
        restarted.result()
    assert pid not in client.run(os.getpid).values()
    with pytest.raises(CancelledError):
        lost.result(PATIENCE)
    xr.testing.assert_identical(client.compute(out).result(PATIENCE), undisturbed(param))


def test_a_worker_joins_late(connect, param, tmp_path):
    client = connect(1)
    ((early, pid),) = client.run(os.getpid).items()
    gate = Gate(tmp_path, only=pid)
    running = client.compute(param(gate.data()))
    gate.holding(1)
    connect(2)
    until(lambda: fd.worker_table().drop(early).samples.sum() > 0)
    gate.open()
    xr.testing.assert_identical(running.result(PATIENCE), undisturbed(param))


@contextmanager
def dask_command(folder, *arguments):
    folder.mkdir()
    command = [sys.executable, "-m", "dask", *map(str, arguments), "--host", "127.0.0.1"]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield
        finally:
            process.kill()


def test_the_dask_commands_cluster_needs_no_model_file_and_its_threads_load_once(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    jit_save(script(mlp(6, 16, 7)), "net.pt")
    param, file = column_model("net.pt"), ("--scheduler-file", tmp_path / "scheduler.json")
    (tmp_path / "net.pt").unlink()
    with ExitStack() as stack:
        stack.enter_context(dask_command(tmp_path / "a", "scheduler", "--port", 0, *file))
        many_threads = ("--nthreads", 12, "--no-nanny")
        stack.enter_context(dask_command(tmp_path / "b", "worker", *many_threads, *file))
        until(lambda: file[1].exists() and file[1].read_text().endswith("}"))
        client = stack.enter_context(Client(scheduler_file=str(file[1]), timeout=PATIENCE))
        result = client.compute(param(U.chunk(t=1))).result(PATIENCE)
        assert list(client.run(os.getcwd).values()) == [str(tmp_path / "b")]
        assert [info.loads for info in client.run(fd.cache_info).values()] == [1]
    xr.testing.assert_identical(result, undisturbed(param))


def test_more_models_than_the_cache_holds(client):
    params = [column_model(mlp(6, 7, seed=seed)) for seed in range(10)]
    for _ in range(2):
        results = dask.compute(*(param(U.chunk(t=4)) for param in params))
        for seed, result in enumerate(results):
            expected = by_column(mlp(6, 7, seed=seed), U).isel(lev=slice(6))
            np.testing.assert_allclose(result.a, expected, atol=1e-5)
    infos = client.run(fd.cache_info).values()
    assert max(info.size for info in infos) == 8 < max(info.loads for info in infos)


def test_two_clients_with_different_models_under_one_file_name(client, cluster, tmp_path):
    params = []
    for seed in (1, 2):
        jit_save(script(mlp(6, 7, seed=seed)), tmp_path / "net.pt")
        params.append(column_model(tmp_path / "net.pt"))
    with Client(cluster, set_as_default=False) as other:
        pairs = zip((client, other), params, strict=True)
        futures = [each.compute(param(U.chunk(t=1))) for each, param in pairs]
        results = [future.result(PATIENCE) for future in futures]
    assert not results[0].equals(results[1])
    for result, param in zip(results, params, strict=True):
        xr.testing.assert_identical(result, undisturbed(param))


class Picky(nn.Module):
    def forward(self, x):
        if bool((x > 1000).any()):
            raise ValueError("too warm")
        return x


def unscriptable_picky():
    class Picky(nn.Module):
        def forward(self, *tensors):
            if (tensors[0] > 1000).any():
                raise ValueError("too warm")
            return tensors[0]

    return Picky()


@pytest.mark.parametrize("make", [Picky, unscriptable_picky])
def test_a_model_that_raises_on_one_chunk(client, make):
    param = fd.Parameterization(make(), fd.Var("u", "lev"), fd.Var("a", "lev"), name="thermo")
    u = U.copy()
    u[17, 2, 30] = 2000
    with pytest.raises(fd.ModelError) as caught:
        param(u.chunk(t=4, x=25), optimize=False).compute()
    for part in ("thermo", "[t=16:20, x=25:50]", "(100, 6)", "too warm"):
        assert part in str(caught.value)
    assert "in forward" in "".join(traceback.format_exception(caught.value))
    np.testing.assert_array_equal(param(U.chunk(t=4)).a, U)


def test_a_worker_whose_torch_cannot_load_the_file_says_so(client):
    archive = fd.Model(script(mlp(6, 6)))._archive
    # As for a file from a newer torch. Declaring the output keeps the client from loading it.
    foreign = replace(archive, data=archive.data[:-40], sha256="f" * 64, name="new.pt")
    output = fd.Var("a", "lev", dtype="float32")
    out = fd.Parameterization(foreign, fd.Var("u", "lev"), output)(U.chunk(t=4))
    with pytest.raises(
        RuntimeError, match=r"torch \S+ cannot load new.pt on (.|\n)*at least as new"
    ):
        out.compute()


@pytest.mark.parametrize("rolling", [False, True])
def test_a_killed_worker_changes_no_member(connect, tmp_path, rolling):
    inputs = fd.Concat(fd.Var("u", "lev"), fd.Noise("z"), *["h"] * rolling)
    outputs = fd.Concat(fd.Var("a", "lev"), "b")
    param = fd.Parameterization(
        mlp(7 + rolling, 8, 7), inputs, outputs, state={"b": "h"} if rolling else None
    )

    def ensemble(data):
        if rolling:
            return param.rollout(data, "t", initial={"h": 0}, seed=1, members=3)
        return param(data, seed=1, members=3)

    client, gate = connect(2), Gate(tmp_path)
    running = client.compute(ensemble(gate.data()))
    psutil.Process(gate.holding(1)[0]).kill()
    gate.open()
    got = running.result(PATIENCE)
    xr.testing.assert_identical(got, ensemble(U).compute(scheduler="synchronous"))
