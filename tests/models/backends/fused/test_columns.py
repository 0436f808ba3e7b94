"""The fused kernel between chunks and results: layouts, land, and the same bits."""

import itertools
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, strategies as st
from support import (
    FORMS,
    Lambda,
    chunkings,
    export,
    field,
    mlp,
    path,
    plain,
    run,
    spoiled,
)
from torch import Tensor, nn

import ftorch_dask as fd
from ftorch_dask import Concat, Stack, Var
from ftorch_dask._models.backends.fused import columns, driver, ir, steps
from ftorch_dask._models.backends.fused.graph import Expression, Operand


def fused(param, data, **options):
    result = param(data, **options)
    assert path().startswith("tuned: fused kernel")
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
def test_any_layout_dtype_and_scaling(data):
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
    result = param(
        given, threads=draw(st.integers(1, 2)), batch_size=draw(st.sampled_from(["auto", 7, 500]))
    )
    assert "fused kernel" in path()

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
    result = fused(fd.Parameterization(model, inputs, outputs), data)
    expected = net.both(*(torch.tensor(data[name].values.T) for name in "ab"))
    for got, want in zip((result["first"], result["second"]), expected, strict=True):
        np.testing.assert_allclose(got.T, want.detach(), atol=1e-5)


def test_stacks_and_a_fixed_batch():
    net = nn.Conv1d(2, 2, 3, padding=1).eval()
    data = xr.Dataset({"T": field(lev=5, n=103), "ps": field(n=103, seed=1)})
    inputs = Stack(Var("T", "lev", std=2), Var("ps", mean=1))
    outputs = Stack(Var("u", "lev"), Var("v", "lev", std=3))
    result = fused(fd.Parameterization(net, inputs, outputs, fixed_batch=4), data)
    stacked = np.stack(np.broadcast_arrays(data["T"].values.T / 2, data.ps.values[:, None] - 1), 1)
    np.testing.assert_allclose(result.v.T, 3 * plain(net, stacked)[:, 1], atol=1e-5)


def test_a_lone_scalar_is_scaled_in_its_own_dtype():
    net, x = mlp(6, 1), field(lev=6, n=1000)
    scaled, bare = (
        fd.Parameterization(net, Var("x", "lev"), Var("y", dtype="f8", **scale))
        for scale in ({"mean": 0.1, "std": 0.3}, {})
    )
    np.testing.assert_array_equal(fused(scaled, x).y, bare(x).y * 0.3 + 0.1)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True))
        self.trunk[1].running_mean.normal_()
        parts = (
            nn.Sequential(nn.Linear(16, 8, bias=i % 2 == 0), nn.LeakyReLU(0.3), nn.Linear(8, 2))
            for i in range(5)
        )
        self.branches = nn.ModuleList(parts)
        self.eval()

    def forward(self, x):
        hidden = self.trunk(x)
        y = torch.zeros(x.size(0), 10, dtype=x.dtype)
        for i, branch in enumerate(self.branches):
            y[:, 2 * i : 2 * i + 2] = branch(hidden)
        return y


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("make", [lambda: mlp(6, 70, 70, 3), Branches])
def test_values_nan_and_infinity_are_torchs(form, dtype, make):
    net = make().to(dtype)
    model = fd.Model(FORMS[form](net, torch.ones(4, 6, dtype=dtype)))
    x = spoiled(n=100, lev=6)
    expected = plain(net, torch.tensor(x.values).to(dtype).numpy())
    for data in (x, x.T):
        np.testing.assert_allclose(run(model, data), expected, atol=10 * torch.finfo(dtype).eps)
        assert "fused kernel" in path()


@given(
    st.integers(1, 1500),
    st.sampled_from([0, 0.02, 0.4, 0.98, 1]),
    st.sampled_from([1, 40, 700]),
    st.booleans(),
)
def test_any_land_is_skipped_and_the_sea_keeps_its_bits(count, share, patch, by_column):
    x = field(lev=7, n=count)
    random = np.random.default_rng(count)
    land = (random.random(count) < share).repeat(patch)[:count]
    gappy = x.copy()
    gappy.values[random.integers(7, size=count)[land], land] = np.nan
    gappy = gappy.T.copy(data=gappy.values.T.copy()) if by_column else gappy
    param = fd.Parameterization(LOADED["float32"], Var("x", "lev"), Var("y", "k"), missing="skip")
    expected = fused(param, x).y.where(xr.DataArray(~land, dims="n"))
    xr.testing.assert_identical(fused(param, gappy).y.transpose("k", "n"), expected)


def test_fill_is_fused_too():
    data = xr.Dataset({"T": field(lev=6, n=500), "ps": field(n=500, seed=1)})
    data = data.where(data < 1)
    entries = Concat(Var("T", "lev", mean=2, std=3), "ps"), Concat(Var("a", "lev"), "b")
    param = fd.Parameterization(mlp(7, 9, 7), *entries, missing="fill")
    xr.testing.assert_allclose(fused(param, data), param(data, optimize=False), atol=1e-6)


def attends(x, embed, layer, head):
    """Attend over 90 tokens, which are enough for the kernel to take a short tile in pieces."""
    return head(layer(embed(x).view(len(x), 90, 16)))[:, ::30, 0]


@pytest.mark.parametrize(
    ("make", "vectors"),
    [
        (lambda: Lambda(attends, nn.Linear(6, 1440), encoder_layer(16), nn.Linear(16, 1)), 1),
        (lambda: mlp(6, 1500, 1500, 3), 12),
    ],
)
def test_other_tiles_give_torchs_values_and_the_same_bits(make, vectors, monkeypatch):
    net, x = make(), 280 + 20 * field(n=211, lev=6)
    monkeypatch.setattr(columns, "_CACHED_CELL_BYTES", ir.host().width << 14)  # on any processor
    expected, got = plain(net, x), run(net, x)
    assert f"on {vectors * ir.host().width // 4} samples" in path()
    np.testing.assert_allclose(got, expected, atol=1e-4 * abs(expected).max())
    np.testing.assert_array_equal(run(net, x.T.chunk(n=37)), got)
    for limit in ("_CACHED_CELL_BYTES", "_CACHED_WEIGHT_BYTES"):
        monkeypatch.setattr(columns, limit, 1 << 40)
    fd.clear_cache()
    np.testing.assert_array_equal(run(net, x), got)
    assert f"on {3 * ir.host().width // 4} samples" in path()


def encoder_layer(width):
    return nn.TransformerEncoderLayer(width, 2, 8, batch_first=True, norm_first=True)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 5, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x.unsqueeze(2))[0].flatten(1)


def indexes(x, embed, layer):
    tokens = layer(embed(x).view(-1, 6, 4))
    return tokens[torch.arange(len(x)), x.argmax(1)]


STEADY = [
    fd.Model(net)
    for net in (
        mlp(6, 130, 130, 1),
        mlp(6, 33, 5, activation=nn.Sigmoid).double(),
        nn.Sequential(mlp(6, 7, 7, activation=nn.GELU), nn.LayerNorm(7), nn.Softmax(1)),
        Branches().double(),
        Recurrent(),
        Lambda(indexes, nn.Linear(6, 24), encoder_layer(4)),
    )
]


@given(st.data())
def test_the_same_bits_for_every_chunking_order_batch_and_thread_count(data):
    draw = data.draw
    first = x = field(t=3, lev=6, n=71)
    x = x.transpose(*draw(st.permutations(x.dims))).astype(
        draw(st.sampled_from(["f4", "f8"])), order="C"
    )
    scaled = Var("in", "lev", mean=draw(st.sampled_from([0, 0.1])))
    param = fd.Parameterization(
        draw(st.sampled_from(STEADY)), scaled, Var("out", "k", std=3, mean=1)
    )
    options = {
        "batch_size": draw(st.sampled_from(["auto", 1, 37, 384])),
        "threads": draw(st.integers(1, 3)),
    }
    chunked = param(x.chunk(draw(chunkings(x.sizes))), **options)
    xr.testing.assert_identical(
        chunked.compute(scheduler=draw(st.sampled_from(["sync", "threads"]))),
        param(first.astype(x.dtype)).transpose(*chunked.out.dims),
    )


def test_the_same_bits_for_every_vector_width(monkeypatch):
    host, x, results = ir.host(), 3 * field(n=211, lev=6), []
    for width, registers in [(16, 32), (32, 16), (64, 32)]:
        monkeypatch.setattr(
            ir, "host", lambda shape=(width, registers): ir.Target(*host[:3], *shape)
        )
        fd.clear_cache()
        results.append([run(model, x) for model in STEADY[1:]])
        assert f"on {3 * width // 4} samples" in path()
    for first, *others in zip(*results, strict=True):
        np.testing.assert_array_equal(others, [first] * 2)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (ir.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", 64, 32), r"vfmadd\w+ps.*zmm"),
        (ir.Target("x86_64-unknown-linux-gnu", "znver3", "", 32, 16), r"vfmadd\w+ps.*ymm"),
        (ir.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32), r"fmla.*\.4s"),
    ],
    ids=lambda each: getattr(each, "cpu", ""),
)
def test_it_compiles_for_other_processors_and_calls_no_library(target, instruction):
    def assembly(function):
        module, machine = ir.optimized(str(function), target)
        return machine.emit_assembly(module)

    lanes, cells = target.width // 4, (("cell", "float"),) * 2
    tile = steps.Tile(lanes, 3, target.registers)
    for of_cells in (False, True):
        product = steps.product("float", target.registers // 4, 1, None, tile, False, of_cells)
        assert re.search(instruction, assembly(product))
    for name, *more in [("gelu", "none"), ("pow", 1.7), ("mish",), ("round",)]:
        expression = Expression(name, "double", "float", (Operand(0), *more))
        assert not re.search(
            r"\t(callq?|blr?)\t", assembly(steps.elementwise(expression, cells, tile))
        )
    for action in ("read", "write", "scan", "blank"):
        assert "kernel" in assembly(driver.mover(action, "float", lanes))
    assert "kernel" in assembly(driver.driver(tile))
