"""`batches`: every sample once, in bounded memory, and well mixed."""

import contextlib
import copy
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, strategies as st
from support import chunkings, field
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader

import ftorch_dask as fd
from ftorch_dask import Concat, Stack, Var

SPEC = fd.Parameterization(None, Concat("n", Var("T", "lev")), Var("y", mean=1, std=2))


def numbered(times=3, points=7):
    n = xr.DataArray(np.arange(1.0 * times * points).reshape(times, points), dims=("t", "x"))
    return xr.Dataset(
        {
            "n": n,
            "T": (n + xr.DataArray([0.25, 0.5], dims="lev")).transpose("t", "lev", "x"),
            "y": 2 * n + 1,
        }
    )


def numbers(batches):
    """The samples in an epoch, once each is seen to be whole."""
    found = []
    for (x,), (y,) in batches:
        assert x.dtype == y.dtype == torch.float32
        assert torch.equal(x, y[:, None] + torch.tensor([0, 0.25, 0.5]))
        found.append(y.long().tolist())
    return found


@given(
    st.none() | chunkings({"t": 3, "lev": 2, "x": 7}, empty=True),
    st.integers(1, 25),
    st.integers(1, 500),
    st.booleans(),
)
def test_every_sample_comes_once(chunks, size, buffer, shuffle):
    data = numbered().chunk(chunks) if chunks else numbered()
    found = numbers(SPEC.batches(data, size, shuffle=shuffle, buffer=buffer))
    order = [n for batch in found for n in batch]
    assert (sorted(order) if shuffle or chunks else order) == list(range(21))
    assert {len(batch) for batch in found[:-1]} <= {size}


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_epochs_differ_and_seeds_repeat(workers, persistent, lazy):
    data = numbered(8, 50).chunk(t=1) if lazy else numbered(8, 50)

    def epochs(seed):
        batches = SPEC.batches(data, 16, shuffle=True, seed=seed)
        loader = DataLoader(batches, None, num_workers=workers, persistent_workers=persistent)
        return [[n for batch in numbers(loader) for n in batch] for _ in range(2)]

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == list(range(400))
    assert first != second
    assert epochs(0) == [first, second] != epochs(1)


@pytest.mark.parametrize("lazy", [False, True])
def test_batches_mix_chunks_from_all_over_the_data(lazy):
    data = numbered(100, 500).chunk(t=1) if lazy else numbered(100, 500)
    found = numbers(SPEC.batches(data, 250, shuffle=True, seed=0, buffer=16 * 10000))
    steps = np.array(found) // 500
    assert min(len(set(batch)) for batch in steps) >= 9
    assert steps.std(1).mean() > 0.85 * steps.std()


def test_memory_is_bounded():
    x = da.random.default_rng(0).random((60, 50, 1000), "float32", chunks=(1, 50, 1000))
    data = xr.Dataset({"T": (("t", "lev", "x"), x), "y": (("t", "x"), x[:, 0])})
    spec, peaks = fd.Parameterization(None, Var("T", "lev"), "y"), []
    for _ in range(2):  # tracemalloc also counts whatever the process sets up once
        batches = spec.batches(data, 1000, shuffle=True, buffer="4 MB")
        tracemalloc.start()  # which sees NumPy's chunks
        assert sum(len(y) for _, (y,) in batches) == 60_000
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < x.nbytes / 2


def test_missing():
    data = xr.Dataset({"a": ("x", [np.nan, 2, 3]), "y": ("x", [1, np.nan, 3])})

    def only(missing):
        (((a,), (y,)),) = fd.Parameterization(None, "a", "y", missing=missing).batches(data, 9)
        return torch.stack([a, y])

    np.testing.assert_array_equal(only("skip"), [[3], [3]])
    np.testing.assert_array_equal(only("fill"), [[0, 2, 3], data.y])
    np.testing.assert_array_equal(only("propagate"), [data.a, data.y])
    with pytest.raises(ValueError, match="'a' is NaN"):
        only("raise")
    with pytest.raises(ValueError, match=r"lacks \['y'\]"):
        SPEC.batches(numbered().drop_vars("y"), 2)


def test_fields_come_padded():
    data = xr.Dataset({"u": field(t=3, y=4, x=5), "v": field(y=4, x=5), "s": field(t=3, x=5, y=4)})
    inputs = Stack("u", "v", permute_dims=(0, 2, 3, 1))
    spec = fd.Parameterization(None, inputs, Concat("s"), halo={"y": 1, "x": 2})
    (((x,), (s,)),) = spec.batches(data.chunk(x=2), 3, boundary={"y": 7, "x": "periodic"})
    padded = data[["u", "v"]].pad(y=1, constant_values=7).pad(x=2, mode="wrap").to_dataarray()
    np.testing.assert_array_equal(x, padded.transpose("t", "y", "x", "variable"))
    np.testing.assert_array_equal(s[:, 0], data.s.transpose("t", "y", "x"))


def test_a_network_that_is_trained_on_batches_predicts_the_data():
    data = xr.Dataset({"T": 280 + 10 * field(n=400, lev=3)})
    data["rain"] = np.exp(data["T"].isel(lev=0) / 10 - 40)
    rain = Var("rain", transform=torch.exp, inverse=torch.log)
    spec = fd.Parameterization(None, Var("T", "lev"), Concat(rain)).fit_scaling(data)
    net = torch.nn.Linear(3, 1)
    optimizer, batches = (
        torch.optim.SGD(net.parameters(), 0.2),
        spec.batches(data, 50, shuffle=True),
    )
    for _ in range(6):
        for inputs, (target,) in batches:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(net(*inputs), target).backward()
            optimizer.step()
    np.testing.assert_allclose(spec.replace(model=net)(data).rain, data.rain, rtol=1e-3)


def test_targets():
    data = xr.Dataset(
        {
            "a": ("x", [0.0, 1]),
            "y": ("x", [np.nan, 86400], {"units": "K/day"}),
            "kind": ("x", [2, 0]),
        }
    )
    outputs = [Var("y", std=0), Var("y2", attrs={"units": "K/s"}), Var("kind", dtype="int64")]
    ((_, (constant, rate, kind)),) = fd.Parameterization(None, "a", outputs).batches(
        data.assign(y2=data.y), 2
    )
    np.testing.assert_allclose([constant.numpy(), rate.numpy()], [[np.nan, 0], [np.nan, 1]])
    assert kind.dtype == torch.int64
    with pytest.raises(ValueError, match="'a' gives NaN or infinity"):
        list(fd.Parameterization(None, Var("a", transform=torch.log), "y").batches(data, 2))


@contextlib.contextmanager
def as_rank(rank, ranks):
    """Join a process group that opens no socket."""
    torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@given(
    st.none() | chunkings({"t": 3, "x": 7}),
    st.integers(1, 8),
    st.integers(2, 5),
    st.booleans(),
    st.none() | st.sets(st.integers(0, 20)),
)
def test_ranks_share_an_epoch_in_equal_numbers_of_batches(chunks, size, ranks, shuffle, gaps):
    data = numbered().where(lambda x: ~x.n.isin(list(gaps or ())))
    spec = SPEC if gaps is None else SPEC.replace(missing="skip")
    epochs, wanted = [], set(range(21)) - (gaps or set())
    for rank in range(ranks):
        batches = spec.batches(data.chunk(chunks) if chunks else data, size, shuffle=shuffle)
        with as_rank(rank, ranks):
            epochs.append(numbers(batches))
    seen = [n for epoch in epochs for batch in epoch for n in batch]
    assert len({len(epoch) for epoch in epochs}) == 1
    assert all(0 < len(batch) <= size for epoch in epochs for batch in epoch)
    assert set(seen) == wanted
    assert len(seen) == len(wanted) or size == 1 or len(wanted) < ranks


def test_a_rank_reads_only_its_own_chunks_also_in_a_worker_with_no_group():
    reads, data = [], numbered(8, 50).chunk(t=1)
    data["n"].data = data.n.data.map_blocks(lambda x: reads.append(1) or x, meta=data.n.data._meta)
    seen = []
    for rank in range(2):
        with as_rank(rank, 2):
            sent = copy.copy(SPEC.batches(data, 16, shuffle=True, seed=rank))
        seen += [n for batch in numbers(sent) for n in batch]
    assert (sorted(seen), len(reads)) == (list(range(400)), 8)
