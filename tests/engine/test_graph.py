import subprocess
import sys
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.task_spec import Alias
from dask.utils import key_split
from support import field, mlp

import ftorch_dask as fd
from ftorch_dask import Concat, Var

MODEL = fd.Model(mlp(5, 16, 6))
INPUTS = Concat(Var("u", "lev"), "ps")
PARAM = fd.Parameterization(MODEL, INPUTS, Concat(Var("a", "lev"), "b", "c"), name="my-net2.pt")
DATA = xr.Dataset({"u": field(t=6, lev=4, x=10), "ps": field(seed=1, t=6, x=10)})


def lazy_ones(times):
    u, ps = da.ones((times, 4, 10), chunks=(1, 4, 10)), da.ones((times, 10), chunks=(1, 10))
    return xr.Dataset({"u": (("t", "lev", "x"), u), "ps": (("t", "x"), ps)})


def tasks(*arrays):
    merged = dask.highlevelgraph.HighLevelGraph.merge(*(array.dask for array in arrays))
    graph = da.optimize(merged, [array.__dask_keys__() for array in arrays])
    return [task for task in graph.values() if not isinstance(task, Alias)]


@pytest.mark.parametrize(
    "scheduler", ["sync", "threads", pytest.param("processes", marks=pytest.mark.slow)]
)
def test_local_schedulers_give_the_eager_bits(scheduler):
    out = PARAM(DATA.chunk(t=4, x=3)).compute(scheduler=scheduler, num_workers=2)
    xr.testing.assert_identical(out, PARAM(DATA))


def test_a_cluster_gives_the_eager_bits_with_one_load_a_worker(client):
    for _ in range(2):
        xr.testing.assert_identical(PARAM(DATA.chunk(t=1, x=2)).compute(), PARAM(DATA))
    assert [info.loads for info in client.run(fd.cache_info).values()] == [1, 1]


def test_keys_are_readable_and_follow_everything_that_changes_the_result(no_compute):
    data = DATA.chunk(t=2)
    out = PARAM(data)
    assert out.a.data.name == PARAM(DATA.copy(deep=True).chunk(t=2)).a.data.name
    names = Counter(map(key_split, out.a.data.dask))
    assert (names["ftorch_model"], names["ftorch_my_net2"], names["a"]) == (1, 3, 3)
    outputs = Concat(Var("a", "lev"), "b", "c")
    others = [
        PARAM(data + 1),
        PARAM(data, optimize=False),
        fd.Parameterization(mlp(5, 16, 6, seed=1), INPUTS, outputs, name=PARAM.name)(data),
        fd.Parameterization(MODEL, INPUTS, outputs, name=PARAM.name, missing="skip")(data),
        fd.Parameterization(MODEL, Concat(Var("u", "lev", std=2), "ps"), outputs, name=PARAM.name)(
            data
        ),
    ]
    assert len({each.a.data.name for each in [out, *others]}) == 6


@pytest.mark.slow
def test_keys_are_the_same_in_another_process(tmp_path):
    PARAM.save(tmp_path / "net.pt")
    DATA.to_netcdf(tmp_path / "data.nc")
    code = "print(fd.load(model)(xr.open_dataset(data, chunks={'t': 2})).a.data.name)"
    head = "import sys, ftorch_dask as fd, xarray as xr; model, data = sys.argv[1:]; "
    paths = [str(tmp_path / "net.pt"), str(tmp_path / "data.nc")]
    theirs = subprocess.check_output([sys.executable, "-c", head + code, *paths], text=True)
    with xr.open_dataset(paths[1], chunks={"t": 2}) as data:
        assert theirs.strip() == PARAM(data).a.data.name


@pytest.mark.parametrize("finish", ["compute", "to_zarr", "to_netcdf"])
def test_one_forward_pass_a_chunk_for_all_outputs(finish, tmp_path):
    before = fd.worker_table().samples.item()
    out = PARAM(DATA.chunk(t=2))
    getattr(out, finish)(*([] if finish == "compute" else [tmp_path / "out"]))
    assert fd.worker_table().samples.item() - before == 60


@pytest.mark.parametrize("output", [Var("y", "k"), Concat(Var("y", "lev"), "b", "c")])
def test_reads_forward_and_writes_fuse(output):
    y = fd.Parameterization(MODEL, INPUTS, output)(lazy_ones(7) * 2).y.data
    written = da.store(y + 1, np.empty(y.shape), compute=False, lock=False)
    assert len(tasks(y + 1)) == 7 + 1
    assert len(tasks(written)) <= 7 + 2


def test_a_slice_culls_the_rest():
    out = PARAM(lazy_ones(5000)).isel(t=slice(3, 5))
    assert len(tasks(out.a.data, out.b.data)) <= 1 + 2 * 5


def test_merging_a_core_dim_keeps_the_chunks_bytes():
    assert PARAM(DATA.chunk(t=4, lev=1)).a.chunks == ((1,) * 6, (4,), (10,))
    assert PARAM(DATA.chunk(t=1, lev=2)).a.chunks == ((1,) * 6, (4,), (5, 5))


def test_defaults_are_read_from_config_when_the_call_is_made():
    with dask.config.set({"ftorch.optimize": False}):
        out = PARAM(DATA.chunk())
    out.compute()
    assert fd.worker_table().path.item() == "plain: optimize=False"
