"""Replayed operations, and the stacks of convolutions among them."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from support import (
    FORMS,
    Lambda,
    field,
    path,
    plain,
    run,
    spoiled,
)
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Stack, Var
from ftorch_dask._models.backends.fused import convolutions

WHOLE = {"y": None, "x": None}


@pytest.fixture(autouse=True)
def stack_small_layers_too(monkeypatch):
    monkeypatch.setattr(convolutions, "_LEAST_WEIGHTS", 0)


def assert_as_in_float64(y, net, x, share=3e-6):
    expected = plain(copy.deepcopy(net).double(), x.astype("float64"))
    np.testing.assert_allclose(
        y, expected, atol=share * abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
    )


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
    y = run(FORMS[form](net, torch.ones(2, 2, 12, 11)), x, {"y": None, "x": None})
    assert "channels-last convolutions (2)" in path()
    np.testing.assert_allclose(y, plain(net, x), atol=1e-6)


def wide_convolution(height):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(32, 32, (height, 3), padding=(height // 2, 1)), nn.ReLU()).eval()


@pytest.mark.parametrize("height", [3, 5])
def test_stacks_keep_nan_and_infinity_in_their_cells(height):
    net, x = wide_convolution(height), field(n=4, lev=32, y=31, x=70)
    x[0, 3, 14, 0], x[1, 5, 15, 9], x[2, 0, 30, 69] = np.nan, np.inf, -np.inf
    y = run(net, x, WHOLE)
    assert "fused convolutions (1)" in path()
    assert np.isnan(y).sum() == 32 * 2 * height and np.isinf(y).any()
    assert_as_in_float64(y, net, x)


def test_a_huge_value_spoils_only_the_cells_that_read_it():
    net, x = wide_convolution(5), field(n=2, lev=32, y=30, x=70)
    clean = run(net, x, WHOLE)
    x[0, :, 14, 14] = x[1, :, 15, 14] = 1e20
    changed = (run(net, x, WHOLE) != clean).any(axis=(1, 3))
    assert [np.flatnonzero(rows).tolist() for rows in changed] == [
        [*range(12, 17)],
        [*range(13, 18)],
    ]


@st.composite
def stacks(draw):
    """Convolutions, and the halo that they take off."""
    torch.manual_seed(0)
    layers, reach, padded = [], 0, draw(st.booleans())
    for taken, made in [(2, 20), (20, 19), (19, 3)]:
        size, dilation = draw(st.sampled_from([(1, 1), (3, 1), (5, 1), (3, 2)]))
        reach += (half := size // 2 * dilation)
        how = {"padding": half * padded, "dilation": dilation, "bias": draw(st.booleans())}
        layers.append(nn.Conv2d(taken, made, size, **how))
        norm = nn.BatchNorm2d(made)
        norm.running_mean.normal_()
        layers += draw(st.sampled_from([[], [nn.ReLU(inplace=True)], [nn.ELU(), norm]]))
    return nn.Sequential(*layers).eval(), reach * (not padded)


@settings(max_examples=12)
@given(
    stacks(),
    st.integers(1, 45),
    st.sampled_from([33, 48, 113]),
    st.sampled_from([1, 2]),
    st.sampled_from([(0, 1), (280, 20), (0, 1e-9)]),
)
def test_a_stack_in_bands_is_the_whole_stack(stack, height, width, threads, size):
    (net, halo), x = stack, size[0] + size[1] * field(n=2, lev=2, y=height, x=width)
    x[1, 0, height // 2, 5] = np.nan
    y = run(net, x, dict.fromkeys("yx", halo or None), boundary="edge", threads=threads)
    assert path() == "tuned: torch operations, fused convolutions (3)"
    assert_as_in_float64(
        y, net, np.pad(x, [(0, 0), (0, 0), (halo, halo), (halo, halo)], "edge"), 1e-5
    )


def in_place_beside_a_skip(x, first, second):
    hidden = first(x)
    before = hidden[:, :2] * 2
    return second(hidden.relu_()) + hidden[:, 2:4] + before


BETWEEN = {
    "skip": lambda x, first, second: second(hidden := first(x).relu()) + hidden[:, :2],
    "skip of the layer": lambda x, first, second: second((y := first(x)).relu()) + y[:, :2],
    "in place": in_place_beside_a_skip,
    "softmax": lambda x, first, second: second(first(x).softmax(2)),
    "pooling": lambda x, first, second: F.interpolate(
        second(F.max_pool2d(first(x), 2)), scale_factor=2.0
    ),
    "group norm": lambda x, first, second: second(F.group_norm(first(x), 16).relu()),
    "twice": lambda x, first, second: second(first(second(first(x)))),
    "by the size": lambda x, first, second: second(first(x)) * (x.size(2) // 40),
}


@pytest.mark.parametrize("case", BETWEEN)
def test_other_operations_between_convolutions(case):
    first = nn.Conv2d(2, 16, 3, padding=1, padding_mode="circular")
    net, x = (
        Lambda(BETWEEN[case], first, nn.Conv2d(16, 2, 3, padding=1)),
        288 + field(n=2, lev=2, y=50, x=36),
    )
    assert_as_in_float64(run(net, x, WHOLE), net, x, 1e-4)
    assert path().startswith("tuned") and "but" not in path()


def test_a_write_through_a_reshape_keeps_the_saved_layout():
    def function(x, layer):
        (y := layer(x)).reshape(len(x), -1).add_((x.flatten(1) > 1e9).float() + 1)
        return y

    net, x = Lambda(function, nn.Conv2d(2, 2, 1)), field(n=2, lev=2, y=9, x=9)
    np.testing.assert_allclose(run(net, x, WHOLE), plain(net, x), atol=1e-6)
    assert "writes through views" in path()


def test_large_core_dims_are_not_padded_or_tried_in_bulk():
    net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GELU(), nn.Conv2d(4, 1, 3, padding=1))
    param = fd.Parameterization(net, Stack(Var("a", ("y", "x"))), Var("o", ("y", "x")))
    a = field(time=4, y=180, x=360)
    with torch.profiler.profile(record_shapes=True) as profile:
        out = param(a, threads=1)
    shapes = (shape for event in profile.events() for shape in event.input_shapes)
    assert max(shape[0] for shape in shapes if shape[1:] == [4, 180, 360]) <= 4
    np.testing.assert_allclose(out.o, plain(net, a.values[:, None])[:, 0], atol=1e-5)


@pytest.mark.parametrize("gate", [-1.0, 1.0])
def test_a_recording_of_a_tile_still_works_out_its_constants(gate):
    def function(x, layer):
        return layer(x) * float(F.softplus(torch.full((1, 1, 1, 1), gate)))

    net, x = Lambda(function, nn.Conv2d(2, 2, 1)), field(n=1, lev=2, y=50, x=70)
    np.testing.assert_allclose(
        run(net, x, {"y": 0, "x": 0}, tile_size=24), plain(net, x), atol=1e-6
    )
    assert path().startswith("tuned") and "but" not in path()
