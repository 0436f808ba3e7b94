import copy

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from support import chunkings, export, field, mlp, plain, quiet
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Var
from ftorch_dask._model import bands, internals, processor, rewrites, winograd

FORMS = {
    "module": lambda net, x: net,
    "traced": lambda net, x: quiet(torch.jit.trace, net, x),
    "exported": export,
}


def run(model, x, halo=None, falls_back=False, **options):
    """The result, as (sample, feature, ...), and the path that gave it."""
    y = fd.Parameterization(model, Var("in", "lev"), Var("out", "k"), halo=halo)(x, **options).out
    path = fd.worker_table().path.item()
    assert ("but plain" in path) == falls_back
    return y.transpose("n", "k", ...).values, path


def spoiled(**sizes):
    x = field(**sizes)
    x.values.flat[[1, 50, 99]] = np.nan, np.inf, -np.inf
    return x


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
@pytest.mark.parametrize(
    ("make", "rule"),
    [(lambda: mlp(6, 70, 70, 3), "activations in place (2)"), (Branches, "branches merged (5)")],
)
def test_tuned_columns_keep_values_nan_and_infinity(any_processor, form, dtype, make, rule):
    net = make().to(dtype)
    model = fd.Model(FORMS[form](net, torch.ones(4, 6, dtype=dtype)))
    x = spoiled(n=100, lev=6)
    expected = plain(net, torch.tensor(x.values).to(dtype).numpy())
    for data in (x, x.T):
        y, path = run(model, data)
        assert path.startswith("tuned") and rule in path
        np.testing.assert_allclose(y, expected, atol=10 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dims", [("n", "lev"), ("lev", "n")], ids="-".join)
def test_each_processor_and_layout_gets_its_kernel(any_processor, dims):
    x = field(**{dim: {"n": 200, "lev": 6}[dim] for dim in dims})
    param = fd.Parameterization(mlp(6, 70, 3), Var("in", "lev"), Var("out", "k"))
    param(x)
    with torch.profiler.profile() as profile:
        param(x, threads=1)
    products = {"aten::mm", "aten::addmm", "mkldnn::_linear_pointwise"}
    in_onednn = {"AVX2": False, processor.AMD: True, processor.INTEL: dims[0] == "n"}
    in_mkl = "aten::addmm" if dims[0] == "n" else "aten::mm"
    assert {event.name for event in profile.events()} & products == {
        "mkldnn::_linear_pointwise" if in_onednn[any_processor] else in_mkl
    }


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.second = nn.Conv2d(8, 4, 3, padding=2, dilation=2, groups=2, bias=False)
        self.eval()

    def forward(self, x):
        y = self.second(self.first(x))
        return y.view(y.size(0), -1).tanh().view(y.size())


@pytest.mark.parametrize("form", FORMS)
def test_tuned_convolutions_keep_nan_and_infinity(form):
    net, x = Convolutions(), spoiled(n=2, lev=2, y=12, x=11)
    y, path = run(FORMS[form](net, torch.ones(2, 2, 12, 11)), x, {"y": None, "x": None})
    assert "channels-last convolutions (2)" in path
    np.testing.assert_allclose(y, plain(net, x), atol=1e-6)


def wide_convolution(width=5, **how):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(96, 96, (5, width), **how), nn.ReLU()).eval()


def assert_as_in_float64(y, net, x):
    expected = plain(copy.deepcopy(net).double(), x.astype("float64"))
    np.testing.assert_allclose(
        y, expected, atol=3e-6 * abs(np.nan_to_num(expected, posinf=0)).max()
    )


@pytest.mark.parametrize("form", FORMS)
def test_wide_convolutions_keep_nan_and_infinity_in_their_cells(form):
    net, x = wide_convolution(padding=2), field(n=4, lev=96, y=31, x=25)
    x[0, 3, 0, 0], x[1, 5, 15, 9], x[2, 0, 30, 24] = np.nan, np.inf, -np.inf
    model = FORMS[form](net, torch.ones(2, 96, 31, 25)) if form != "exported" else export_any(net)
    y, path = run(model, x, {"y": None, "x": None})
    assert "Winograd convolutions (1)" in path
    assert np.isnan(y).sum() == 96 * 9 and np.isinf(y).any()
    assert_as_in_float64(y, net, x)


def export_any(net):
    free = dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)
    return quiet(torch.export.export, net, (torch.ones(2, 96, 31, 25),), dynamic_shapes=(free,))


@settings(max_examples=10)
@given(st.integers(8, 40), st.sampled_from([3, 4, 5]), st.booleans(), st.integers(17, 23))
def test_wide_convolutions_for_any_height_and_band(monkeypatch, height, width, bias, band):
    monkeypatch.setattr(winograd, "_BAND_BYTES", 1 << band)
    fd.clear_cache()
    net = wide_convolution(width, padding=(2, width // 2), bias=bias)
    net.append(nn.ZeroPad2d((0, width % 2 - 1, 0, 0)))
    x = field(n=2, lev=96, y=height, x=72)
    y, path = run(net, x, {"y": None, "x": None})
    assert "Winograd convolutions (1)" in path
    assert_as_in_float64(y, net, x)


def test_a_huge_value_spoils_only_the_cells_that_read_it():
    net, x = wide_convolution(padding=2), field(n=2, lev=96, y=30, x=30)
    clean, _ = run(net, x, {"y": None, "x": None})
    x[0, :, 14, 14] = x[1, :, 15, 14] = 1e20
    changed = (run(net, x, {"y": None, "x": None})[0] != clean).any(axis=(1, 3))
    assert [np.flatnonzero(rows).tolist() for rows in changed] == [
        [*range(12, 17)],
        [*range(13, 18)],
    ]


@st.composite
def stacks(draw):
    """Convolutions, narrow at both ends, and how far they reach."""
    torch.manual_seed(0)
    layers, reach, padded = [], 0, draw(st.booleans())
    for taken, made in [(2, 16), (16, 8), (8, 3)]:
        size, dilation = draw(st.sampled_from([(1, 1), (3, 1), (5, 1), (3, 2)]))
        reach += (half := size // 2 * dilation)
        layers.append(nn.Conv2d(taken, made, size, padding=half * padded, dilation=dilation))
        layers += draw(st.sampled_from([[], [nn.ReLU()], [nn.ELU(), nn.BatchNorm2d(made)]]))
    return nn.Sequential(*layers).eval(), reach * (not padded)


@settings(max_examples=25)
@given(
    stacks(), st.integers(3, 45), st.sampled_from([2, 6, 16]), st.sampled_from(["module", "traced"])
)
def test_a_stack_in_bands_is_the_whole_stack(monkeypatch, stack, height, rows, form):
    monkeypatch.setattr(bands, "_BAND_BYTES", 0)
    monkeypatch.setattr(bands, "_FEWEST_ROWS", rows)
    fd.clear_cache()
    (net, halo), x = stack, spoiled(n=2, lev=2, y=height, x=21)
    model = FORMS[form](net, torch.ones(2, 2, 20, 20))
    y, path = run(
        model, x, dict.fromkeys("yx", halo or None), **({"boundary": "edge"} if halo else {})
    )
    assert "convolutions in bands (3)" in path
    padded = np.pad(x, [(0, 0), (0, 0), (halo, halo), (halo, halo)], "edge")
    np.testing.assert_allclose(y, plain(net, padded), atol=1e-5)


class Between(nn.Module):
    def __init__(self, what):
        super().__init__()
        self.first, self.second, self.what = (
            nn.Conv2d(2, 16, 3, padding=1),
            nn.Conv2d(16, 2, 3, padding=1),
            what,
        )

    def forward(self, x):
        hidden = self.first(x)
        if self.what == "skip":
            return self.second(hidden) + hidden[:, :2]
        return self.second(hidden.softmax(2) if self.what == "softmax" else hidden.flip(2))


@pytest.mark.parametrize("what", ["skip", "softmax", "flip"])
def test_only_a_plain_stack_runs_in_bands(what):
    net, x = Between(what).eval(), field(n=2, lev=2, y=50, x=9)
    y, path = run(net, x, {"y": None, "x": None})
    assert "channels-last" in path and "bands" not in path
    np.testing.assert_allclose(y, plain(net, x), atol=1e-5)


class Chooses(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        hidden = self.usual(x)
        if x.max() > 50:
            for _ in range(int(x.max()) // 50):
                hidden = hidden.sigmoid() + self.rare(x[0] * 0 + 1)
        return hidden.relu() + hidden


def test_control_flow_survives(any_processor):
    net = Chooses()
    for offset in (0, 120):
        x = field(lev=6, n=64) + offset
        y, path = run(net, x)
        assert path.startswith("tuned")
        np.testing.assert_allclose(y, plain(net, x.T), atol=1e-5)


class WritesBetweenBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branches = (
            nn.Linear(6, 6),
            nn.ModuleList(nn.Linear(6, 1) for _ in range(3)),
        )

    def forward(self, x):
        hidden, results = self.trunk(x), []
        for branch in self.branches:
            results.append(branch(hidden))
            hidden.reshape(-1).add_((hidden.reshape(-1) > 5).float())  # on no probe's values
        return torch.cat(results, 1)


def test_rules_respect_writes_in_place():
    net, x = WritesBetweenBranches(), 20 * field(lev=6, n=64)
    np.testing.assert_allclose(run(net, x)[0], plain(net, x.T.values.copy()), atol=1e-4)


def loses_nan(graph):
    for op in graph.ops("aten::relu"):
        graph.replace(op, graph.emit(op, "aten::fmax", op.args[0], torch.zeros(1)))
    return 1


def broken(*args):
    raise AttributeError("gone in this torch")


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (rewrites, "activations_in_place", loses_nan, "differed from the saved one on NaN"),
        (internals.Graph, "emit", broken, "tuning failed (AttributeError: gone"),
        (internals.Graph, "ops", broken, "graph cannot be read"),
    ],
)
def test_the_way_back_to_the_plain_path(monkeypatch, owner, name, replacement, reason):
    monkeypatch.setattr(owner, name, replacement)
    net, x = mlp(6, 8, 3), spoiled(n=100, lev=6)
    y, path = run(net, x)
    assert path.startswith("plain") and reason in path
    np.testing.assert_allclose(y, plain(net, x), atol=1e-6)


class LimitsLargeValues(nn.Linear):
    def forward(self, x):
        if 50 < x.max() < 200:
            return nn.functional.linear(x, self.weight, self.bias).tanh()
        return nn.functional.linear(x, self.weight, self.bias)


def test_a_branch_that_fails_when_tuned_runs_plain_and_says_so(monkeypatch):
    def breaks_tanh(graph):
        for op in graph.ops("aten::tanh"):
            graph.replace(op, graph.emit(op, "aten::reshape", op.args[0], [7]))
        return 1

    monkeypatch.setattr(rewrites, "activations_in_place", breaks_tanh)
    net, x = LimitsLargeValues(6, 3), field(lev=6, n=1000)
    x[0, 500] = 100
    y, path = run(net, x, falls_back=True, batch_size=192)
    assert path.endswith("but plain for batches where that raised RuntimeError")
    batches = [plain(net, x.T[start : start + 192]) for start in range(0, 1000, 192)]
    np.testing.assert_allclose(y, np.concatenate(batches), atol=1e-5)


def test_a_tuned_export_still_refuses_shapes_outside_its_range():
    shapes = ({0: torch.export.Dim("batch", max=100)},)
    program = torch.export.export(mlp(6, 8, 3), (torch.ones(3, 6),), dynamic_shapes=shapes)
    with pytest.raises(fd.ModelError, match="exported for other shapes"):
        run(program, field(n=128, lev=6), batch_size=128)


STEADY = [
    fd.Model(net)
    for net in (
        mlp(6, 130, 130, 1),
        mlp(6, 33, 5, activation=nn.Sigmoid).double(),
        nn.Sequential(mlp(6, 7, 7, activation=nn.GELU), nn.LayerNorm(7), nn.Softmax(1)),
        Branches().double(),
        mlp(6, 27, 61, 3),
    )
]


@given(st.data())
def test_the_same_bits_for_every_chunking_and_thread_count(any_processor, data):
    draw = data.draw
    x = field(t=3, lev=6, n=701)
    x = x.transpose(*draw(st.permutations(x.dims))).astype(
        draw(st.sampled_from(["f4", "f8"])), order="C"
    )
    scaled = Var("in", "lev", mean=draw(st.sampled_from([0, 0.1])))
    param = fd.Parameterization(
        draw(st.sampled_from(STEADY)), scaled, Var("out", "k", std=3, mean=1)
    )
    options = {
        "batch_size": draw(st.sampled_from(["auto", 192, 384])),
        "threads": draw(st.integers(1, 3)),
    }
    chunked = param(x.chunk(draw(chunkings(x.sizes))), **options)
    xr.testing.assert_identical(
        chunked.compute(scheduler=draw(st.sampled_from(["sync", "threads"]))), param(x)
    )


class Heads(nn.Module):
    def __init__(self, count, *widths):
        super().__init__()
        self.heads = nn.ModuleList(mlp(*widths, activation=nn.Tanh) for _ in range(count))
        for each in self.parameters():  # or freezing would find the heads to be one
            nn.init.uniform_(each, -0.3, 0.3)

    def forward(self, x):
        return torch.cat([head(x) for head in self.heads], 1)


@settings(max_examples=15)
@given(st.data())
def test_merged_branches_of_any_width_keep_values_and_bits(any_processor, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    fd.clear_cache()
    net = Heads(choose(3, 8), 6, choose(5, 6, 16, 32), *choose([], [1], [3], [7, 2])).eval()
    dtype = choose("float32", "float64")
    param = fd.Parameterization(net.to(getattr(torch, dtype)), Var("in", "lev"), Var("out", "k"))
    x = field(lev=6, n=2000).transpose(*choose(["lev", "n"], ["n", "lev"])).astype(dtype, order="C")
    whole = param(x)
    assert "branches merged" in fd.worker_table().path.item()
    np.testing.assert_allclose(
        whole.out.transpose("n", "k"), plain(net, x.transpose("n", "lev")), atol=1e-6
    )
    xr.testing.assert_identical(param(x.chunk(n=choose(101, 777))).compute(), whole)


def limit_result(module, given: tuple[torch.Tensor], result: torch.Tensor):
    return result.clamp(-5, 5)  # which no probe reaches


def limit_argument(module, given: tuple[torch.Tensor]) -> torch.Tensor:
    return torch.where(given[0].isfinite() & (given[0] > 5), 5, given[0])


class LimitsWhenCalled(nn.Linear):
    def __call__(self, x):
        return super().__call__(x).clamp(-5, 5)


def hooked(kind, hook):
    net = mlp(6, 16, 16, 3)
    getattr(net, f"register_{kind}")(hook)
    return net


@pytest.mark.parametrize("form", [*FORMS, "scripted"])
@pytest.mark.parametrize("nested", [False, True], ids=["outermost", "nested"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: hooked("forward_hook", limit_result),
        lambda: hooked("forward_pre_hook", limit_argument),
        lambda: LimitsWhenCalled(6, 3),
    ],
    ids=["hook", "pre-hook", "__call__"],
)
def test_what_a_call_does_besides_forward_is_kept(make, nested, form):
    net = (nn.Sequential(make()) if nested else make()).eval()
    if form == "scripted":
        model = quiet(torch.jit.script, net)
    else:
        model = FORMS[form](net, torch.ones(4, 6))
    x = 1000 * field(n=100, lev=6)
    reference = model.module() if form == "exported" else model
    np.testing.assert_allclose(run(model, x)[0], plain(reference, x), rtol=1e-5, atol=1e-3)
