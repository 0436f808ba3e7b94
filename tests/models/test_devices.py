"""Which device each worker takes. The GPUs are pretended; the processes and locks are real."""

import io
import os
import shutil
import subprocess
import sys
import time
import uuid
import zipfile

import dask
import numpy as np
import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from support import by_column, field, forked_cluster, mlp
from torch import nn

import ftorch_dask as fd
from ftorch_dask._engine import worker
from ftorch_dask._engine.kernel.run import Runner
from ftorch_dask._models import devices


@pytest.fixture
def choose(monkeypatch):
    """Resolve a request on a worker that sees `gpus`. With no `slot`, it must not ask for one."""

    def chosen(asked, gpus, slot=None, override=None, dask_cuda=False):
        pretend(gpus, monkeypatch.setattr)
        monkeypatch.setattr(devices, "_slot", slot and (lambda worker: slot))
        with dask.config.set({"ftorch.gpu": override}):
            return str(devices.resolve(asked, "a worker", dask_cuda=dask_cuda))

    return chosen


@pytest.mark.parametrize(
    ("asked", "gpus", "given", "expected"),
    [
        ("auto", 0, {}, "cpu"),
        ("auto", 0, {"override": 3, "dask_cuda": True}, "cpu"),
        ("auto", 1, {}, "cuda:0"),
        ("auto", 4, {"slot": 6}, "cuda:2"),
        ("cuda", 8, {"slot": 6}, "cuda:6"),
        ("cuda", 8, {"dask_cuda": True}, "cuda:0"),
        ("auto", 4, {"override": 0}, "cuda:0"),
        ("cuda", 4, {"override": 3, "dask_cuda": True}, "cuda:3"),
        ("cuda:1", 4, {"override": 3}, "cuda:1"),
    ],
)
def test_the_rule(choose, asked, gpus, given, expected):
    assert choose(asked, gpus, **given) == expected


@pytest.mark.parametrize(
    ("asked", "gpus", "override"),
    [("cuda", 0, None), ("cuda:0", 0, None), ("cuda:4", 4, None), ("auto", 4, 4)],
)
def test_a_gpu_that_is_not_there_is_an_error(choose, asked, gpus, override):
    with pytest.raises(RuntimeError, match=f"sees {gpus} CUDA GPUs"):
        choose(asked, gpus, override=override)


@pytest.mark.parametrize("name", ["mps", "xpu"])
def test_another_accelerator_that_is_not_there_is_an_error(name):
    if torch.get_device_module(name).is_available():
        pytest.skip(f"there is a real {name} device")
    with pytest.raises(RuntimeError, match="torch finds none"):
        devices.resolve(name)


def pretend(gpus, setattr=setattr):
    """Make this process see `gpus` GPUs. Whichever it chooses, it then computes on the CPU."""

    setattr(torch.cuda, "is_available", lambda: gpus > 0)
    setattr(torch.cuda, "device_count", lambda: gpus)

    class OnTheCpu(Runner):
        def run(self):
            chosen, self.device = self.device, torch.device("cpu")
            super().run()
            self.device = chosen

    setattr(worker, "Runner", OnTheCpu)


def relu():
    return fd.Parameterization(nn.ReLU(), "u", "y")


def taken(client, device="auto", addresses=None):
    """The device that each worker reports, after one chunk each."""
    addresses = addresses or list(client.nthreads())
    fields = {address: field(seed=uuid.uuid4().int, x=4) for address in addresses}
    futures = [
        client.compute(relu()(u.chunk(), device=device).y, workers=[address])
        for address, u in fields.items()
    ]
    for future, u in zip(futures, fields.values(), strict=True):
        np.testing.assert_array_equal(future.result(120), u.clip(0))
    return fd.worker_table(client).device[addresses].to_dict()


@pytest.fixture(scope="module", autouse=True)
def own_slots():
    """Keep these workers from competing with any others on this host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_STEP_GPUS", str(uuid.uuid4()))
        yield
        shutil.rmtree(devices._slot_folder())


@pytest.mark.slow
class TestWorkerProcesses:
    @pytest.fixture(scope="class")
    @classmethod
    def four(cls):
        scope = {"SLURM_STEP_GPUS": os.environ["SLURM_STEP_GPUS"]}
        with forked_cluster(4, env=scope) as cluster, Client(cluster) as client:
            yield client

    @pytest.mark.parametrize(
        ("gpus", "indices"), [(1, "0000"), (2, "0011"), (4, "0123"), (8, "0123")]
    )
    def test_workers_spread_evenly(self, four, gpus, indices):
        four.run(pretend, gpus)
        found = taken(four)
        assert sorted(found.values()) == [f"cuda:{index}" for index in indices]
        assert taken(four, "cuda") == found

    def test_no_gpu(self, four):
        four.run(pretend, 0)
        assert set(taken(four).values()) == {"cpu"}
        with pytest.raises(RuntimeError, match="'cuda' was asked for.*sees 0 CUDA GPUs"):
            taken(four, "cuda")

    def test_a_mixed_cluster_uses_what_each_worker_has(self, four):
        addresses = list(four.nthreads())
        four.run(pretend, 0)
        four.run(pretend, 1, workers=addresses[:2])
        assert list(taken(four, "auto", addresses).values()) == ["cuda:0", "cuda:0", "cpu", "cpu"]

    def test_a_named_device_and_a_workers_override(self, four):
        def override(index):
            dask.config.set({"ftorch.gpu": index})

        four.run(pretend, 8)
        before = taken(four)
        one = next(iter(before))
        four.run(override, 7, workers=[one])
        try:
            assert taken(four) == before | {one: "cuda:7"}
            assert set(taken(four, "cuda:5").values()) == {"cuda:5"}
            assert set(taken(four, "cpu").values()) == {"cpu"}
        finally:
            four.run(override, None)

    def test_a_killed_workers_replacement_takes_its_gpu(self, four):
        four.run(pretend, 8)
        before = taken(four)
        victim = next(address for address, device in before.items() if device == "cuda:1")
        psutil.Process(four.run(os.getpid)[victim]).kill()
        while not set(four.nthreads()) - set(before):
            time.sleep(0.05)
        four.run(pretend, 8)
        after = taken(four)
        assert after.pop(*(set(after) - set(before))) == before.pop(victim)
        assert after == before


def in_one_process(**options):
    options |= {"processes": False, "threads_per_worker": 1, "dashboard_address": None}
    return LocalCluster(host="127.0.0.1", protocol="tcp", **options)


def test_workers_in_one_process_spread_and_give_their_gpus_back(monkeypatch):
    pretend(4, monkeypatch.setattr)
    for _ in range(2):
        with in_one_process(n_workers=3) as cluster, Client(cluster) as client:
            assert sorted(taken(client).values()) == ["cuda:0", "cuda:1", "cuda:2"]


def test_under_dask_cuda_every_worker_owns_index_0(monkeypatch, tmp_path):
    (tmp_path / "dask_cuda").mkdir()
    for name in ("__init__.py", "initialize.py"):
        (tmp_path / "dask_cuda" / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    pretend(8, monkeypatch.setattr)
    cluster = in_one_process(n_workers=3, preload=["dask_cuda.initialize"])
    with cluster, Client(cluster) as client:
        assert list(taken(client).values()) == ["cuda:0"] * 3
    for name in ("dask_cuda", "dask_cuda.initialize"):
        sys.modules.pop(name)


def test_jobs_that_see_other_cards_do_not_compete(monkeypatch):
    ours = devices._slot_folder()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    theirs = devices._slot_folder()
    theirs.rmdir()
    assert theirs != ours


@pytest.mark.parametrize("value", [-1, "first", 1.5])
def test_a_bad_override_is_named(value):
    with dask.config.set({"ftorch.gpu": value}), pytest.raises(ValueError, match="ftorch.gpu"):
        devices.resolve("auto")


UNTOUCHED = """
import numpy as np, torch, xarray as xr

def refuse(*args, **kwargs):
    raise SystemExit("CUDA was touched")

for name in "is_available device_count current_device init _lazy_init set_device".split():
    setattr(torch.cuda, name, refuse)

import ftorch_dask as fd
import ftorch_dask.ftorch

[getattr(fd, name) for name in fd.__all__]
param = fd.Parameterization(torch.nn.Linear(3, 3), fd.Var("u", "lev"), fd.Var("y", "lev"))
u = xr.DataArray(np.ones((4, 3), "float32"), dims=("x", "lev")).chunk(x=2)
for device in ("auto", "cuda", "cuda:1"):
    param(u, device=device, precision="bfloat16")
    param.jacobian(u, "y", "u", device=device)
    fd.map_blocks(param.model.persist(), u.data, device=device)
fd.worker_table()

torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 4
from ftorch_dask._models.devices import resolve
print(resolve("auto"))
"""


@pytest.mark.slow
def test_import_and_graph_building_leave_cuda_alone_and_the_environment_overrides():
    environment = os.environ | {"DASK_FTORCH__GPU": "2"}
    done = subprocess.run(
        [sys.executable, "-c", UNTOUCHED], env=environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == "cuda:2", done.stderr


def test_weights_that_were_saved_on_a_gpu_run_on_the_cpu():
    module, u, copy = mlp(3, 5, 3), field(x=9, lev=3), io.BytesIO()
    saved = io.BytesIO(fd.Model(module)._archive.data)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(copy, "w") as new:
        for name in old.namelist():  # a tensor's device is only a string in the pickle
            new.writestr(name, old.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0"))
    assert b"cuda:0" in copy.getvalue()
    param = fd.Parameterization(copy.getvalue(), fd.Var("u", "lev"), fd.Var("y", "lev"))
    np.testing.assert_allclose(param(u, device="cpu").y, by_column(module, u), atol=1e-6)


class Baked(nn.Module):
    def forward(self, x):
        return x + torch.ones(1, device="cuda:0")


def test_a_baked_in_device_is_explained():
    with pytest.raises((fd.ModelError, ValueError), match="device seems to be baked"):
        fd.Parameterization(Baked(), "u", "y")(field(x=4), device="cpu")
