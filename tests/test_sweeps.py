"""The TorchScript loop must give the bits that a batch at a time gives."""

import itertools
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support import export, field, mlp, plain
from torch import Tensor, nn

import ftorch_dask as fd
from ftorch_dask import Concat, Stack, Var
from ftorch_dask._kernel import run, sweeps
from ftorch_dask._model import internals


@contextmanager
def watched():
    """Whether each sweep succeeded."""
    outcomes, sweep = [], sweeps._Sweep.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sweeps._Sweep,
            "__call__",
            lambda *args: (outcomes.append(done := sweep(*args)), done)[1],
        )
        yield outcomes


def swept(param, data, **options):
    """The result, once it is known to have come from sweeps and to equal the usual way's."""
    options = {"batch_size": 192, **options}
    with watched() as outcomes:
        result = param(data, **options)
    assert outcomes and all(outcomes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "can_sweep", lambda step: False)
        xr.testing.assert_identical(result, param(data, **options))
    return result


STORED = {
    "as it is": lambda x: x,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "every other": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "Fortran": np.asfortranarray,
}
MODELS = {"float32": mlp(7, 20, 6), "float64": mlp(7, 20, 6).double()}
LOADED = {dtype: fd.Model(net) for dtype, net in MODELS.items()}


@st.composite
def variables(draw, **sizes):
    x = field(seed=len(sizes), **sizes).transpose(*draw(st.permutations(list(sizes))))
    x = (3 * x).astype(draw(st.sampled_from(["f4", "f4", "f8", "f2", "i2"])), order="C")
    return x.copy(data=STORED[draw(st.sampled_from(list(STORED)))](x.values))


@given(st.data())
def test_any_layout_dtype_and_scaling(any_processor, data):
    draw = data.draw
    t, y, x = draw(st.sampled_from([(2, 5, 200), (1, 3, 1111), (3, 20, 17)]))
    given = xr.Dataset(
        {
            "T": draw(variables(t=t, lev=5, y=y, x=x)),
            "ps": draw(variables(t=t, y=y, x=x)),
            "f": draw(variables(y=y)),
        }
    )
    missing = draw(st.sampled_from(["propagate", "skip"]))
    if draw(st.booleans()):
        given["ps"] = given.ps.where(given.x % 7 > 1)
    mean, std = draw(st.sampled_from([(0, 1), (0.5, 2), (0.1, [1, 0, 3, 4, 5])]))
    out_mean, out_std = draw(st.sampled_from([(0, 1), (280, 0.1)]))
    dtype, stored = draw(st.sampled_from(list(MODELS))), draw(st.sampled_from([None, "f4", "f8"]))
    param = fd.Parameterization(
        LOADED[dtype],
        Concat(Var("T", "lev", mean=mean, std=std), Var("ps"), Var("f")),
        Concat(Var("dT", "lev", mean=out_mean, std=out_std, dtype=stored), Var("rain")),
        missing=missing,
    )
    result = swept(param, given, threads=draw(st.integers(1, 2)))

    wide = given.assign(f=given.f.broadcast_like(given.ps)).astype("f8")
    wide = wide.transpose("t", "y", "x", ...)
    scaled = (wide["T"].values - mean) / np.where(np.equal(std, 0), np.inf, std)
    packed = np.concatenate([scaled, np.stack([wide.ps, wide.f], -1)], -1)
    expected = plain(MODELS[dtype], packed.astype(dtype))
    got = result.transpose("t", "y", "x", ...)
    np.testing.assert_allclose(got.dT, expected[..., :5] * out_std + out_mean, 1e-6, 1e-5)
    np.testing.assert_allclose(got.rain, expected[..., 5], atol=1e-5)


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def both(self, a, b):
        return self.layer(a) - 2 * b, self.layer(b)


class GivesDict(Two):
    def forward(self, b, a):
        first, second = self.both(a, b)
        return {"second": second, "first": first}


class GivesList(Two):
    def forward(self, b, a, gain: float = 1.0, offset: Tensor | None = None):
        first, second = self.both(a, b)
        return [gain * first, second if offset is None else second + offset]


class GivesNested(Two):
    def forward(self, b, a):
        first, second = self.both(a, b)
        return first, (second.unsqueeze(1),)


class GivesNamed(Two):
    def forward(self, b, a):
        return Pair(*self.both(a, b))


@pytest.mark.parametrize("keyed", [False, True], ids=["positional", "keyed"])
@pytest.mark.parametrize(
    ("kind", "exported"),
    # torch cannot save a program that returns a named tuple.
    [*itertools.product([GivesDict, GivesList, GivesNested], [False, True]), (GivesNamed, False)],
)
def test_arguments_and_results_keep_their_places(kind, keyed, exported):
    net, examples = kind().eval(), {"b": torch.ones(3, 4), "a": torch.ones(3, 4)}
    model = net
    if exported:
        model = export(net, **examples) if keyed else export(net, *examples.values())
    data = xr.Dataset({"a": field(lev=4, n=900), "b": field(lev=4, n=900, seed=1)})
    a, b, first, second = (Var(name, "lev") for name in ("a", "b", "first", "second"))
    inputs = {"a": a, "b": b} if keyed else [b, a]
    outputs = {"first": first, "second": second} if kind is GivesDict else [first, second]
    result = swept(fd.Parameterization(model, inputs, outputs), data)
    expected = net.both(*(torch.tensor(data[name].values.T) for name in "ab"))
    for got, want in zip((result["first"], result["second"]), expected, strict=True):
        np.testing.assert_allclose(got.T, want.detach(), atol=1e-5)


def test_stacks_and_a_fixed_batch():
    net = nn.Conv1d(2, 2, 3, padding=1).eval()
    data = xr.Dataset({"T": field(lev=5, n=103), "ps": field(n=103, seed=1)})
    inputs = Stack(Var("T", "lev", std=2), Var("ps", mean=1))
    outputs = Stack(Var("u", "lev"), Var("v", "lev", std=3))
    result = swept(
        fd.Parameterization(net, inputs, outputs, fixed_batch=4), data, batch_size="auto"
    )
    stacked = np.stack(np.broadcast_arrays(data["T"].values.T / 2, data.ps.values[:, None] - 1), 1)
    np.testing.assert_allclose(result.v.T, 3 * plain(net, stacked)[:, 1], atol=1e-5)


def test_a_lone_scalar_is_scaled_in_its_own_dtype():
    net, x = mlp(6, 1), field(lev=6, n=1000)
    scaled, bare = (
        fd.Parameterization(net, Var("x", "lev"), Var("y", dtype="f8", **scale))
        for scale in ({"mean": 0.1, "std": 0.3}, {})
    )
    np.testing.assert_array_equal(swept(scaled, x).y, bare(x).y * 0.3 + 0.1)


def test_copies_are_counted_by_pass():
    param = fd.Parameterization(mlp(6, 8, 3), Var("x", "lev", std=2), Var("y", "k"))
    before = fd.worker_table().copies.item()
    param(field(lev=6, n=5 * 192 + 1), batch_size=192)
    assert fd.worker_table().copies.item() - before == 6


class Misbehaves(nn.Linear):
    def forward(self, x):
        y = nn.functional.linear(x, self.weight, self.bias)
        if 50 < x.max() < 200:
            return y.t()
        if 200 < x.max() < 400:
            raise ValueError("too warm")
        return y


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [(100, ValueError, "returned shape"), (300, fd.ModelError, "too warm")],
)
def test_a_fault_in_one_pass_is_raised_as_usual(value, error, message):
    x = field(lev=6, n=1000)
    x[0, 500] = value
    param = fd.Parameterization(Misbehaves(6, 3), Var("x", "lev"), Var("y", "k"))
    with watched() as outcomes, pytest.raises(error, match=message):
        param(x, batch_size=192, threads=1)
    assert outcomes == [False]


def broken(*args):
    raise AttributeError("gone in this torch")


def swaps_arguments(graph, function, places, names, inside=internals.Graph.inside):
    return inside(graph, function, places[::-1], names)


@pytest.mark.parametrize("replacement", [broken, swaps_arguments])
def test_the_way_back_to_a_batch_at_a_time(monkeypatch, replacement):
    monkeypatch.setattr(internals.Graph, "inside", replacement)
    net, data = (
        GivesList().eval(),
        xr.Dataset({"a": field(lev=4, n=900), "b": field(lev=4, n=900, seed=1)}),
    )
    a, b, first, second = (Var(name, "lev") for name in ("a", "b", "first", "second"))
    with watched() as outcomes:
        result = fd.Parameterization(net, [b, a], [first, second])(data, batch_size=192)
    assert not outcomes and "but a batch at a time" in fd.worker_table().path.item()
    np.testing.assert_allclose(result["second"].T, plain(net.layer, data.b.T), atol=1e-5)
