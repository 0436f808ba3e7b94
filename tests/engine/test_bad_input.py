"""Each mistake gets an error that names it, before anything is computed."""

import numpy as np
import pytest
import torch
import xarray as xr
from support import field, mlp
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Stack, Var

pytestmark = pytest.mark.usefixtures("no_compute")
MODEL = fd.Model(mlp(7, 4))
T, Q, Y = Var("T", "lev"), Var("q", "lev"), Var("y", "k")
DATA = xr.Dataset(
    {"T": field(t=2, lev=3), "q": field(t=2, lev=3), "ps": field(t=2)}, {"lev": [1, 2, 3]}
).chunk()


def call(data=DATA, model=MODEL, inputs=None, outputs=Y, options=None, **spec):
    return fd.Parameterization(model, inputs or Concat(T, Q, "ps"), outputs, **spec)(
        data, **(options or {})
    )


class FirstRows(nn.Module):
    def forward(self, x):
        return x[:3]


class Anomaly(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Two(nn.Module):
    def forward(self, x):
        return {"a": x, "b": x}


class Counted(nn.Module):
    def forward(self, x):
        return x, len(x)


class OnGpu(nn.Module):
    def forward(self, x):
        return x + torch.ones(1, device="cuda:99")


REVERSED = xr.DataArray([1.0, 2, 4], {"lev": [3, 2, 1]})
CASES = {
    "needs 'ps'.*rename={'ps': 'psl'}": {"data": DATA.rename(ps="psl")},
    "'T' to have the dim 'lev'.*'z'": {"data": DATA.rename(lev="z")},
    "'T': 2 along 'lev'.*take 7 features where these give 5": {"data": DATA.isel(lev=[0, 1])},
    "'T' has 3 points along 'lev'.*takes 30": {"sizes": {"lev": 30}},
    "3 points along 'lev'.*2 .from the mean of 'T'": {"inputs": Var("T", "lev", mean=[1, 2])},
    r"labelled \[1, 2, 3\].*expects \[1, 2, 4\]": {"coords": {"lev": [1, 2, 4]}},
    r"mean of 'T' has 'lev' as \[3, 2, 1\]": {"inputs": Var("T", "lev", mean=REVERSED)},
    "'T' has .'t',., 'q' has .'tq',.*staggered": {"data": DATA.assign(q=DATA.q.rename(t="tq"))},
    "'lev' is a core dim of 'T' but would be batch in 'q'": {"inputs": Concat(T, "q")},
    "'t' is a core dim of 'y'": {"outputs": Var("y", "t")},
    "'q' is not decoded.*scale_factor": {
        "data": DATA.assign(q=DATA.q.assign_attrs(scale_factor=2))
    },
    "'q' is not decoded.*_FillValue": {"data": DATA.assign(q=DATA.q.assign_attrs(_FillValue=1e20))},
    "'ps' has dtype <U1": {"data": DATA.assign(ps=("t", ["a", "b"]))},
    "'ps' has dtype datetime64": {"data": DATA.assign(ps=("t", np.array([1, 2], "M8[D]")))},
    "is complex": {"data": DATA.assign(ps=DATA.ps * 1j)},
    "needs a Dataset": {"data": DATA.q},
    "not ndarray": {"data": np.ones((2, 7))},
    r"shape \(3, 7\) for a batch of 5": {"model": FirstRows()},
    "mixes the samples": {"model": Anomaly()},
    "returns 1 tensors, but outputs has 2": {"outputs": [Y, "z"]},
    r"returned shape \(5, 4\).*'y': 3 along 'lev'": {"outputs": Var("y", "lev")},
    "no length of 'k' fits": {"outputs": Concat(Y, Var("z", "k"), "s")},
    "cannot all be inferred": {"outputs": Concat(Y, Var("z", "j"))},
    "make outputs a dict": {"model": Two(), "outputs": [Y, Var("z", "k")]},
    "keys .'a', 'c'.*keys .'a', 'b'": {"model": Two(), "outputs": {"a": Y, "c": Var("z", "k")}},
    "returned int where a tensor": {"model": Counted()},
    "baked into it|invalid device": {"model": OnGpu()},
    "A model is a path": {"model": {"weight": torch.ones(1)}},
    "rename has .'tt'": {"options": {"rename": {"tt": "T"}}},
    "several dims the name 'lev'": {"options": {"rename": {"k": "lev"}}},
    "name of a dim": {"outputs": Var("t", "k")},
    "'y'. are repeated": {"outputs": Concat(Y, "y")},
    "'batchsize'. are not run options": {"options": {"batchsize": 3}},
    "batch_size.*not 0": {"options": {"batch_size": 0}},
    "device must be": {"options": {"device": "gpu"}},
    "precision must be": {"options": {"precision": "half"}},
    "batch_size is 2.*fixed_batch=4": {"fixed_batch": 4, "options": {"batch_size": 2}},
    "takes no boundary": {"options": {"boundary": {"t": 0}}},
    "fixed_batch is 1,000,000,000, and the limit": {"fixed_batch": 10**9},
    "width in halo is 1,000,000, and the limit": {"halo": {"t": 10**6}},
    "cells that halo and align span": {"halo": {"t": 999, "y": 999, "x": 999}},
    "missing must be": {"missing": "drop"},
    "sizes has .'face'": {"sizes": {"face": 3}},
    "length 4 in sizes but 2 in coords": {"sizes": {"k": 4}, "coords": {"k": [1, 2]}},
    "does not fit a tensor": {"inputs": Concat(T, permute_dims=(2, 0, 1))},
    "one dtype": {"inputs": Concat(Var("T", "lev", dtype="f4"), Var("ps", dtype="f8"))},
    "cannot hold the NaN": {"outputs": Var("y", "k", dtype=int), "missing": "skip"},
}


@pytest.mark.parametrize("message", CASES)
def test_call(message):
    with pytest.raises((ValueError, TypeError), match=f"(?s){message}"):
        call(**CASES[message])


def test_the_unspoiled_call_is_fine():
    assert call().y.shape == (2, 4)


ENTRIES = {
    "NaN or infinity": lambda: Var("T", "lev", std=[1, np.nan]),
    "one axis for each": lambda: Var("T", ("a", "b"), mean=[1, 2]),
    "not among its core dims": lambda: Var("T", mean=REVERSED),
    "repeats a dim": lambda: Var("T", ("a", "a")),
    "same core dims": lambda: Stack(T, Var("q", "z")),
    "each of 0 to 1 once": lambda: Concat(T, permute_dims=(1, 2)),
    r"Write Concat\(a, b": lambda: Concat([T, Q]),
}


@pytest.mark.parametrize("message", ENTRIES)
def test_entry(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ENTRIES[message]()


def test_a_forgotten_core_dim_or_a_model_of_one_size_gets_its_own_remedy():
    with pytest.raises(ValueError, match="Name the dims that it sees"):
        fd.Parameterization(nn.Linear(3, 3), "T", "y")(field(x=7, lev=3))
    patches = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Unflatten(1, (8, 8)))
    with pytest.raises(ValueError, match="halo of None"):
        fd.Parameterization(patches, "T", "out", halo={"y": 1, "x": 1})(field(y=8, x=8), boundary=0)


def test_a_saved_spec_is_not_dropped_in_silence(tmp_path):
    fd.Parameterization(nn.Tanh(), Var("T", mean=280), "y").save(tmp_path / "m.pt")
    with pytest.raises(ValueError, match="Open it with fd.load"):
        fd.Parameterization(tmp_path / "m.pt", "T", "y")
