"""Seeing what the workers do, and what a graph asks of the scheduler."""

import socket
import time

import dask.array as da
import dask.blockwise
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from support import field, mlp

import ftorch_dask as fd

COLUMNS = "host device threads models_loaded samples copies"
COLUMNS = [*COLUMNS.split(), "load_seconds", "transfer_seconds", "forward_seconds", "path"]
U = field(t=16, x=1536, lev=5)


def column_model(outputs=None, **scaling):
    outputs = outputs or fd.Var("y", "lev")
    return fd.Parameterization(mlp(5, 8, 5), fd.Var("u", "lev", **scaling), outputs)


def work_of(param):
    counts = ["samples", "copies", "forward_seconds"]
    before = fd.worker_table()[counts]
    param(U.chunk(t=1), device="cpu", batch_size=1536).compute()
    return (fd.worker_table()[counts] - before).sum()


def test_a_row_for_each_worker(client):
    work = work_of(column_model())
    assert (work.samples, work.copies) == (16 * 1536, 0)
    assert work.forward_seconds > 0
    table = fd.worker_table(client)
    assert list(table.columns) == COLUMNS
    assert list(table.index) == sorted(client.nthreads())
    assert (set(table.host), set(table.threads)) == ({socket.gethostname()}, {2})
    busy = table[table.models_loaded > 0]
    assert (set(busy.device), set(busy.models_loaded)) == ({"cpu"}, {1})
    assert busy.path.str.match("tuned: |plain: ").all()


def test_copies_are_counted(client):
    assert work_of(column_model(mean=1)).copies == 16


def test_with_no_cluster_the_row_is_this_process():
    assert work_of(column_model()).samples == 16 * 1536
    assert list(fd.worker_table().index) == ["local"]


def test_a_cluster_with_no_workers_has_the_columns():
    with LocalCluster(n_workers=0, dashboard_address=None) as cluster, Client(cluster):
        table = fd.worker_table()
    assert table.empty
    assert list(table.columns) == COLUMNS


def test_times_appear_in_the_fine_performance_metrics(client):
    def ours(dask_scheduler):
        metrics = dask_scheduler.cumulative_worker_metrics.items()
        return {key[-2:] for key, value in metrics if "metered" in str(key) and value > 0}

    column_model(fd.Var("metered", "lev"))(U.chunk(t=1)).compute()
    wanted = {(f"ftorch-{activity}", "seconds") for activity in ("load", "transfer", "forward")}
    while not wanted <= client.run_on_scheduler(ours):  # they travel with the heartbeats
        time.sleep(0.1)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("stored", [False, True], ids=["lazy", "zarr"])
@pytest.mark.parametrize("outputs", [None, fd.Concat(*"abcde")], ids=["one", "five"])
def test_a_slice_does_not_build_the_other_chunks(stored, outputs, tmp_path, monkeypatch):
    built, build = [], dask.blockwise._make_blockwise_graph

    def counting(*args, **kwargs):
        built.append(len(tasks := build(*args, **kwargs)))
        return tasks

    data = xr.Dataset({"u": (("t", "lev"), da.ones((40_000, 5), chunks=(2, 5)))})
    if stored:
        data.to_zarr(tmp_path / "in.zarr", compute=False)
        data = xr.open_zarr(tmp_path / "in.zarr")
    monkeypatch.setattr(dask.blockwise, "_make_blockwise_graph", counting)
    column_model(outputs)(data).isel(t=slice(4)).compute()
    assert 0 < sum(built) < 50
