"""Every operation in the kernel's tables, on rows that no trial sees."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from support import Lambda, path, plain, run
from torch import nn

from ftorch_dask._models.backends.fused import indexing, layers, lowering
from ftorch_dask._models.backends.fused.columns import Fused
from ftorch_dask._models.backends.fused.composites import COMPOSITES
from ftorch_dask._models.backends.fused.functions import FUNCTIONS
from ftorch_dask._models.recorder import record

aten, LEVELS = torch.ops.aten, 12
VALUES = [0.0, 0.1, 1, 3, -7, 231.18315, 296.2499, 95631.92, -3e-9, 1e-25, 1e-36, 1e15, -1e25, 1e36]


def hard_rows(dtype):
    random, kind = np.random.default_rng(0), np.dtype(dtype).type
    beyond_float32 = [1e-100, 1e100, 1 / 3] * (dtype == "f8")
    values = np.array([*VALUES, *beyond_float32], dtype)[:, None]
    constant = values + np.zeros(LEVELS, dtype)
    one_off = np.where(np.arange(LEVELS) == 5, np.nextafter(values, kind(np.inf)), values)
    nearly = constant * (1 + 8 * np.finfo(dtype).eps * random.normal(size=constant.shape))
    scaled = values * random.normal(size=constant.shape)
    exponents = np.arange(-24.0, 24).reshape(-1, LEVELS)
    tens = np.vectorize(lambda n: float(f"1e{n:.0f}"))(exponents)
    powers = [tens, 2**exponents, 2 ** (5 * exponents), exponents, exponents / 2, exponents**2]
    lone = [value * np.eye(LEVELS)[[0, 7]] for value in (1, 1e15, 1e-15)]
    return np.concatenate([constant, one_off, nearly, scaled, *powers, *lone], dtype=dtype)


def constant(x, *shape):
    """Make positive weights, which are the same in both precisions."""
    return (torch.arange(np.prod(shape)) * 7 % 5 + 1).reshape(shape).to(x.dtype) / 8


def grouped(x):
    return x.view(-1, 4, 3)


def binary(name, *args, **kwargs):
    return lambda x: getattr(aten, name)(x, x.roll(1, 1), *args, **kwargs)


def on_masks(name):
    return lambda x: getattr(aten, name)(x > 0, x < 1)


def lstm(x):
    """Run the layer that is oneDNN's in float32, and products and gates in float64."""
    zeros, sizes = x.new_zeros(1, len(x), 2), [(8, 3), (8, 2), (8,), (8,)]
    weights = [constant(x, *each) for each in sizes]
    return torch.lstm(grouped(x), (zeros, zeros), weights, True, 1, 0, False, False, True)[0]


def batch_norm(x):
    return grouped(x), constant(x, 4), constant(x, 4), constant(x, 4), constant(x, 4), 0.1, 1e-5


def backward(function):
    """Give the gradient of a weighted sum of a function's results."""

    def gradient(x):
        y = function(x.requires_grad_())
        return torch.autograd.grad(y, x, constant(x, *y.shape[1:]).expand_as(y))[0]

    return gradient


def order(x):
    """Give indices that depend on the data, and repeat."""
    return grouped(x).argmax(2) + 3 * (x[:, :4] > 0)


def tame(x):
    """Keep the rows' ties and near ties, at a size where an exponent's rounding stays small."""
    return x.clamp(-2, 2)


def attention(repeats=1, **options):
    def function(x):
        q, k, v = (tame(x).roll(n, 1).view(-1, 2, 3, 2) for n in range(3))
        return F.scaled_dot_product_attention(q.repeat(1, repeats, 1, 1), k, v, **options)

    return function


def heads(x):
    return constant(x, 12, 4) / 4, constant(x, 12), constant(x, 4, 4) / 4, constant(x, 4)


def multi_head(mask=lambda x: None, kind=None, result=0):
    def function(x):
        x = tame(x).view(-1, 3, 4)
        return aten._native_multi_head_attention(
            x, x, x, 4, 2, *heads(x), mask(x), True, True, kind
        )[result]

    return function


def encoder(gelu, norm_first):
    def function(x):
        norms, layer = [constant(x, 4)] * 4, [constant(x, 4, 4) - 0.4, constant(x, 4)]
        given = *heads(x), gelu, norm_first, 1.0, *norms, *layer, *layer
        return aten._transformer_encoder_layer_fwd(tame(x).view(-1, 3, 4), 4, 2, *given)

    return function


def triggered(x):
    y, on = x.flip(1), x[:, 0] > 0.5
    y[on] = x[on] * 3
    y[x < 0] -= x[x < 0].abs()
    rows = y[on]
    rows[rows > 2] = rows[rows > 2] / 4
    rows[rows == 0.75] = 5
    y[on] = rows
    return y


NO_KEYS = torch.tensor([[False] * 3, [True, False, True], [True] * 3])
# A name that is not here is called with one tensor, so a new operation is tested or fails.
CASES = {
    **{name: binary(name) for name in "mul div lt le gt ge eq ne maximum minimum".split()},
    **{name: binary(name) for name in "logical_and logical_or logical_xor".split()},
    **{name: on_masks(name) for name in "bitwise_and bitwise_or bitwise_xor".split()},
    **{name: [binary(name), binary(name, alpha=2)] for name in "add sub rsub".split()},
    "bitwise_not": lambda x: ~(x > 1),
    "identity": lambda x: x.float().double().to(x.dtype),
    "addcmul": lambda x: x.addcmul(x.flip(1), x, value=0.5),
    "addcdiv": lambda x: x.addcdiv(x.flip(1), x, value=0.5),
    "lerp": [lambda x: x.lerp(2 * x, 0.75), lambda x: x.lerp(2 * x, constant(x, LEVELS))],
    "clamp": [lambda x: x.clamp(1e-25, 3), lambda x: x.clamp(x.flip(1), x.roll(1, 1))],
    "clamp_min": lambda x: x.clamp_min(0.1),
    "clamp_max": lambda x: x.clamp_max(0.1),
    "pow": [
        *(lambda x, y=y: x**y for y in (2, 3, 0.5, -0.5, -1, -2, 0, 1, 4, 5, -3, 0.25, 1.5)),
        *(lambda x, base=base: base**x for base in (2, 3, 10, 0.5)),
        binary("pow"),
    ],
    "gelu": [F.gelu, lambda x: F.gelu(x, approximate="tanh")],
    "_prelu_kernel": lambda x: F.prelu(x, constant(x, LEVELS)),
    "where": lambda x: torch.where(x > 0.1, x, -x.flip(1)),
    "masked_fill": lambda x: x.masked_fill(x == 0.1, 1e-25),
    "threshold": lambda x: F.threshold(x, 0.1, -2),
    "log_sigmoid_forward": F.logsigmoid,
    # Rules
    "mm": lambda x: x @ constant(x, LEVELS, 5),
    "mv": lambda x: x @ constant(x, LEVELS),
    "addmm": lambda x: F.linear(x, constant(x, 5, LEVELS), constant(x, 5)),
    "bmm": [
        lambda x: grouped(x).transpose(0, 1).bmm(constant(x, 4, 3, 2)).transpose(0, 1),
        lambda x: grouped(x.clamp(-1e15, 1e15)) @ x.clamp(-1e15, 1e15).view(-1, 3, 4),
        lambda x: x[:, :, None] @ x[:, None],
        lambda x: torch.einsum("bli,bli->bl", grouped(x), grouped(x.flip(1).clamp(-2, 2))),
    ],
    "baddbmm": lambda x: x[:, None, :2].baddbmm(
        x[:, None], constant(x, 1, LEVELS, 2).expand(len(x), -1, -1)
    ),
    "convolution": [
        lambda x: F.conv1d(grouped(x), constant(x, 2, 4, 3), padding=1),
        lambda x: F.conv1d(x.view(-1, 2, 6), constant(x, 2, 1, 5), padding=2, groups=2),
        lambda x: F.conv_transpose1d(grouped(x), constant(x, 4, 2, 3), stride=2),
        lambda x: F.conv_transpose1d(grouped(x), constant(x, 4, 2, 2), stride=3),
    ],
    "upsample_linear1d": [
        lambda x: F.interpolate(grouped(x), scale_factor=2, mode="linear"),
        lambda x: F.interpolate(grouped(x), 5, mode="linear", align_corners=True),
    ],
    "_adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool1d(x[:, None], 5),
    "mkldnn_rnn_layer": lstm,
    "avg_pool2d": [
        lambda x: F.avg_pool1d(x[:, None], 3),
        lambda x: F.avg_pool1d(x[:, None], 3, 2, 1, ceil_mode=True, count_include_pad=False),
    ],
    "max_pool2d_with_indices": [
        lambda x: F.max_pool2d(x[:, None, None], (1, 3)),
        lambda x: F.max_pool2d(grouped(x)[:, None], 2, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x[:, None, None], (1, 3), (1, 2), (0, 1), (1, 2), ceil_mode=True),
    ],
    "native_batch_norm": lambda x: F.instance_norm(x.view(-1, 2, 6)),
    "_native_batch_norm_legit_no_training": lambda x: aten._native_batch_norm_legit_no_training(
        *batch_norm(x)
    )[0],
    "native_layer_norm": [
        lambda x: F.layer_norm(x, [LEVELS]),
        lambda x: F.layer_norm(grouped(x), [4, 3], eps=1e-12),
    ],
    "native_group_norm": lambda x: F.group_norm(grouped(x), 2),
    "_softmax": lambda x: x.softmax(1),
    "_log_softmax": lambda x: x.log_softmax(1),
    "linalg_vector_norm": [lambda x, p=p: x.norm(p, 1) for p in (1, 2, 3)],
    "norm": lambda x: torch.ops.aten.norm(x, 2, [1]),
    "max": [lambda x: x.max(1).values, lambda x: grouped(x).max(-2).indices],
    "min": [lambda x: x.min(1).values, lambda x: x.min(1).indices],
    "argmax": [
        lambda x: x.argmax(1),
        lambda x: x.where(x >= 0, torch.nan).argmax(1),
        lambda x: (x > 1).int().argmax(1),
    ],
    "argmin": lambda x: grouped(x).argmin(1) // 2 - 7 % (1 + grouped(x).argmin(1)),
    "nansum": lambda x: x.sqrt().nansum(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "var_mean": lambda x: torch.stack(torch.var_mean(tame(x), 1), 1),
    "prod": lambda x: grouped(x).prod(2),
    **{
        name: lambda x, name=name: getattr(torch, name)(x, 1)
        for name in "amax amin sum mean any all var std cumsum cumprod".split()
    },
    # Moves
    "slice": lambda x: x[:, 1::3],
    "select": lambda x: x[:, 5],
    "copy": lambda x: torch.zeros_like(x).copy_(x),
    "cat": lambda x: torch.cat([x, constant(x, 1, 2).expand(len(x), 2)], 1),
    "stack": lambda x: torch.stack([x, -x], 1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(5, 1),
    "repeat": lambda x: x.repeat(1, 2),
    "index": [
        lambda x: x[:, [5, 0, 5]],
        lambda x: x[torch.arange(len(x))[:, None], -order(x)],
        lambda x: grouped(x)[torch.arange(len(x)), :, grouped(x)[:, 0].argmin(1)],
        lambda x: constant(x, 6, 2, 12)[order(x), :, x.argmax(1, keepdim=True)],
        lambda x: constant(x, 2, 12, 3)[:, x.argmax(1)].transpose(0, 1),
    ],
    "index_select": [
        lambda x: x.index_select(1, torch.tensor([5, 0])),
        lambda x: constant(x, 2, 12).index_select(-1, x.argmin(1)).T,
    ],
    "gather": [
        lambda x: x.gather(1, torch.tensor([[5, 0]]).expand(len(x), 2)),
        lambda x: x.gather(1, order(x)),
        lambda x: constant(x, 6).expand(len(x), 6).gather(1, order(x)),
    ],
    "embedding": lambda x: F.embedding(order(x), constant(x, 6, 5)),
    "searchsorted": [
        lambda x: torch.searchsorted(x.abs().cumsum(1), x[:, :5].contiguous()),
        lambda x: torch.searchsorted(x, x.sqrt(), side="right"),
    ],
    "bucketize": [
        lambda x, right=right: torch.bucketize(x, torch.tensor([-7, 0, 0, 1, 3.0]), right=right)
        for right in (False, True)
    ],
    "scatter": [
        lambda x: x.scatter(1, order(x), 2.5),
        lambda x: x.scatter(1, x.argmax(1, keepdim=True), -x),
        lambda x: x.scatter(1, torch.tensor([[5, 0]]).expand(len(x), 2), -x),
    ],
    "scatter_add": [
        lambda x: x.scatter_add(1, order(x), x.abs()),
        backward(lambda x: x.gather(1, torch.tensor([[5, 0, 5]]).expand(len(x), 3))),
    ],
    "index_put": [
        lambda x: aten.index_put(x, [None, torch.tensor([1, 2])], x[:, 4:6]),
        backward(lambda x: x[:, [5, 0, 5]] + x.index_select(1, torch.tensor([1, 1, 5]))),
        triggered,
        lambda x: x.index_put((torch.arange(len(x))[:, None], -order(x)), -x[:, :4]),
    ],
    "index_add": lambda x: x.index_add(1, torch.tensor([1, 1, 5]), x[:, :3].abs(), alpha=2),
    "fill": lambda x: (x[:, 1].fill_(0.1), x)[1],
    "zero": lambda x: (x[:, 1].zero_(), x)[1],
    "tril": lambda x: grouped(x).tril(),
    "triu": lambda x: grouped(x).triu(),
    "slice_scatter": lambda x: x.slice_scatter(x[:, 4:6], 1, 0, 2),
    "select_scatter": lambda x: x.select_scatter(x[:, 5], 1, 0),
    "constant_pad_nd": lambda x: F.pad(x, (1, 2), value=0.1),
    "reflection_pad1d": lambda x: F.pad(grouped(x), (1, 2), "reflect"),
    "replication_pad1d": lambda x: F.pad(grouped(x), (1, 2), "replicate"),
    "upsample_nearest1d": lambda x: F.interpolate(grouped(x), scale_factor=2),
    "_upsample_nearest_exact1d": lambda x: F.interpolate(grouped(x), 5, mode="nearest-exact"),
    # Composites
    "_scaled_dot_product_flash_attention_for_cpu": [
        attention(),
        attention(is_causal=True, scale=0.25),
        attention(attn_mask=NO_KEYS),
        attention(repeats=2, scale=0.25, enable_gqa=True),
    ],
    "_safe_softmax": lambda x: aten._safe_softmax(tame(x).masked_fill(x < 1, -np.inf), 1),
    "_native_multi_head_attention": [
        multi_head(),
        multi_head(result=1),
        multi_head(lambda x: torch.eye(3) > 0, 0),
        multi_head(lambda x: (x[..., 0] > 1) & NO_KEYS[1], 1),
    ],
    "_transformer_encoder_layer_fwd": [encoder(True, False), encoder(False, True)],
}
FORWARD = {
    "threshold_backward": "relu",
    "log_sigmoid_backward": "log_sigmoid_forward",
}


def cases_of(name):
    """List an operation's cases. Those of a backward pass are the gradients of the forward's."""
    if (forward := name.removesuffix("_data").removesuffix("_backward")) != name:
        cases = cases_of(FORWARD.get(name, forward))
        # A norm's gradient on equal values magnifies torch's own rounding without limit.
        ramp = torch.arange(LEVELS) * (forward in NORMS)
        return [backward(lambda x, each=each: each(tame(x) + ramp)) for each in cases]
    cases = CASES.get(name) or getattr(aten, name)
    return cases if isinstance(cases, list) else [cases]


RECORDED_AS = {"identity": "_to_copy"}
# Torch's rounding in a sum follows its terms. In these it follows 1, or the argument.
SUMS = set("mm mv addmm bmm baddbmm convolution avg_pool2d sum mean".split())
SUMS |= {"addcmul", "addcdiv", "linalg_vector_norm", "_native_batch_norm_legit_no_training"}
SUMS |= {"upsample_linear1d", "_adaptive_avg_pool2d", "norm"}
OF_ORDER_ONE = {"mkldnn_rnn_layer", "_log_softmax", "gelu", *COMPOSITES}
# These ignore an offset, so torch gives their true value once the offset is taken away.
NORMS = {"native_layer_norm", "native_group_norm", "native_batch_norm"}
CENTRED = {*NORMS, "var", "std"}


def wrong_elements(name, function, rows):
    """List each result that is neither torch's nor as near the truth as rounding allows."""

    def flat(x):
        return function(x.clone()).detach().to(x.dtype).reshape(len(x), -1)

    x, info = torch.tensor(rows), np.finfo(rows.dtype)
    program, _ = record(lambda xs: [flat(*xs)], [x[:3]], composites=COMPOSITES)
    recorded = {each.name for each in record(lambda xs: [flat(*xs)], [x[:3]])[0].operations}
    assert RECORDED_AS.get(name, name) in recorded or ("mkldnn" in name and info.bits == 64)
    assert not program.obstacle
    (got,), torchs, wide = Fused(program)([x]), flat(x), x.double()
    true = flat(wide - wide[:, :1] if name in CENTRED else wide)
    size = flat(wide.abs()).abs() if name in SUMS else true.abs() + (name in OF_ORDER_ONE | NORMS)
    allowed = 8 * float(info.eps) * size.nan_to_num(0, 0, 0)
    # A whole number is what floor, a cast or a test for 0 would turn a rounding into an error.
    whole = (true == true.round()) & (true.abs() < 2**24) & (torchs == true)
    if name not in SUMS | OF_ORDER_ONE:
        allowed[whole & ((true != 0) | (name not in NORMS) | (true == 0).all(1, keepdim=True))] = 0
    allowed += float(info.tiny)
    near = ((got - true).abs() <= allowed) | ((got - torchs).abs() <= allowed)
    same = (got == torchs) | (got == true.to(x.dtype)) | (got.isnan() & torchs.isnan())
    wrong = (~(near | same)).nonzero().tolist()
    return [(rows[i].tolist(), j, got[i, j], torchs[i, j]) for i, j in wrong]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "name", sorted({*FUNCTIONS, *layers.RULES, *lowering._MOVES, *indexing.LOOKUPS, *COMPOSITES})
)
def test_each_operation_equals_torch(name, dtype):
    for function in cases_of(name):
        assert not wrong_elements(name, function, hard_rows(dtype))


def fused(function, x):
    found = run(Lambda(function), xr.DataArray(x, dims=["n", "lev"]))
    assert path().startswith("tuned: fused kernel")
    return found


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_constant_column_is_its_mean_and_has_no_spread(dtype):
    def function(x):
        norm = F.layer_norm(x, [60], eps=1e-12)[:, 0]
        return torch.stack([x.mean(1), x.std(1), x.var(1), norm], 1)

    random = np.random.default_rng(0)
    x, values = random.uniform(200, 300, (3000, 60)).astype(dtype), 10 ** random.uniform(-9, 9, 20)
    x[2001:2021] = values[:, None]
    found = fused(function, x)[2001:2021]
    np.testing.assert_array_equal(found[:, 0], values.astype(dtype))
    np.testing.assert_array_equal(found[:, 1:], 0)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_power_that_a_float_holds_is_exact(dtype):
    def through_kernel(function, *arrays):
        tensors = [torch.tensor(np.array(x, dtype)) for x in arrays]
        program, _ = record(lambda xs: [function(*xs)], [x[:3] for x in tensors])
        return Fused(program)(tensors)[0].tolist()

    info = np.finfo(dtype)
    pairs = [(x, y) for x in range(2, 3000) for y in range(1, 54) if x**y < 2 ** (info.nmant + 1)]
    bases, exponents, powers = np.array([(x, y, x**y) for x, y in pairs]).T
    assert through_kernel(torch.pow, bases, exponents) == powers.tolist()
    squares = exponents % 2 == 0
    assert through_kernel(torch.pow, bases[squares] ** 2, exponents[squares] / 2) == [
        *powers[squares]
    ]
    twos = range(info.minexp - info.nmant, info.maxexp)
    assert through_kernel(torch.log2, [2.0**n for n in twos]) == [*twos]
    assert through_kernel(lambda x: 2**x, twos) == [2.0**n for n in twos]
    tens = range(int(np.log10(info.tiny)), int(np.log10(info.max)))
    assert through_kernel(torch.log10, [float(f"1e{n}") for n in tens]) == [*tens]


@pytest.mark.parametrize("value", [296.2499, 1e-30, 1e20, 1e30])
@pytest.mark.parametrize("spread", [0, 1e-6])
def test_stacked_convolutions_on_a_field_that_hardly_varies(value, spread):
    net = nn.Sequential(
        nn.Conv2d(32, 48, 3, padding=1, bias=False),
        nn.ReLU(),
        nn.Conv2d(48, 32, 5, 1, 2, bias=False),
    )
    x = (value * (1 + spread * np.random.default_rng(0).normal(size=(1, 32, 12, 40)))).astype("f4")
    got = run(net, xr.DataArray(x, dims=["n", "lev", "y", "x"]), {"y": None, "x": None})
    assert "fused convolutions" in path()
    expected = plain(net.double(), x.astype("f8"))
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max())
