"""Each kind of operation, alone and in random networks, against float64 torch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from support import (
    Lambda,
    field,
    mlp,
    path,
    plain,
    run,
    script,
)
from torch import nn

import ftorch_dask as fd


def assert_fused(net, x):
    expected = plain(copy.deepcopy(net).double(), x.astype("f8"))
    rounding = abs(plain(net, x) - expected).max() + 1e-6 * abs(expected).max()
    np.testing.assert_allclose(run(net, x), expected, rtol=0, atol=10 * rounding)
    assert path().startswith("tuned: fused kernel")


def assign(x):
    y = x.new_zeros(len(x), 4, 5)
    y[:, 1:, ::2] = x[:, :9].view(-1, 3, 3).exp()
    row = y[:, 2]
    row *= 3
    y[:, 0, 0] = 7
    y[y > 5] = -1.0
    y[:, [3, 0], 1] = x[:, :2]
    return y


def overwrite(x):
    raw = torch.empty(0, dtype=x.dtype)
    clipped = F.hardtanh(torch.add(x, x.tanh(), alpha=2, out=raw))
    x.data.mul_(2)
    return raw - clipped + x


def batch_inside(x, layer):
    """The batch is folded into another axis, and is not its first."""
    y = layer(x.view(-1, 4, 3).permute(1, 0, 2).reshape(-1, 3))
    return y.view(4, len(x), -1).transpose(0, 1)


def norm(kind, *args, **options):
    layer = kind(*args, **options)
    for name, each in layer.state_dict().items():
        each.uniform_(0.5, 2) if "tracked" not in name else None
    return layer


def on_levels(*layers):
    return lambda x, *layers: nn.Sequential(*layers)(x.view(-1, 4, 3)), *layers


def recurrent(kind, **options):
    def function(x, rnn):
        y, state = rnn(x.view(-1, 4, 3).transpose(0, 1))
        return torch.cat(
            [y, *(state if isinstance(state, tuple) else [state])] if not rnn.bidirectional else [y]
        ).transpose(0, 1)

    return function, kind(3, 5, **options)


def masked_attention(x, layer):
    x, above = x.view(-1, 4, 3), torch.ones(4, 4).triu(1) > 0
    underground = (x[..., 0] > 0.6) & above[0]
    return layer(x, x.flip(1), x, underground, attn_mask=above)[0]


def regimes(x, router, experts, embedding):
    chosen = router(x).argmax(1)
    return experts(x).view(-1, 3, 2)[torch.arange(len(x)), chosen] + embedding(chosen)


def lookup_table(x, layer):
    knots, y = torch.linspace(-3, 3, 40, dtype=x.dtype), layer(x)
    right = torch.searchsorted(knots, y).clamp(1, 39)
    values = knots.sin()
    return values[right - 1] + (y - knots[right - 1]) * (values[right] - values[right - 1]) * 6.5


def trigger(x, net, by_level):
    y, on, levels = x.new_zeros(len(x), 5), x.sum(1) > 1, x.view(-1, 4, 3).clone()
    y[on] = net(x[on]).tanh()
    levels[levels[..., 0] > 0.5] = by_level(levels[levels[..., 0] > 0.5])
    return torch.cat([y, levels.flatten(1)], 1)


torch.manual_seed(0)
CASES = {
    "assignment": (assign,),
    "out and data": (overwrite,),
    "batch inside": (batch_inside, nn.Linear(3, 2)),
    "weights on the left": (
        lambda x, f: (f.weight @ x.T).T + f.weight[0] @ x[0].new_ones(12),
        nn.Linear(12, 5),
    ),
    "matrix by vector": (lambda x, f: (x @ f.weight[0])[:, None], nn.Linear(12, 5)),
    "shared matrix": (lambda x, f: f.weight @ x.view(-1, 4, 3), nn.Linear(4, 5)),
    "weights by level": (
        lambda x, f: torch.einsum("bli,lio->blo", x.view(-1, 4, 3), f.weight.view(4, 3, 5)),
        nn.Linear(12, 5),
    ),
    "moves": (
        lambda x: torch.stack([x.flip(1), x.roll(2, 1), x[:, [3] * 12]], 2).repeat(1, 2, 1).tanh(),
    ),
    "padding": (
        lambda x: (
            sum(F.pad(x[:, None].exp(), (2, 1), m) for m in ("reflect", "replicate", "circular"))
            + F.pad(x, (2, 1), value=3.0).relu()[:, None]
        ),
    ),
    "reductions": (
        lambda x: torch.stack(
            [
                x.sum(1),
                x.mean(1),
                x.amax(1),
                x.min(1).values,
                x.std(1),
                x.var(1, correction=0),
                x.norm(dim=1),
                x.norm(1, 1),
                x.prod(1),
                1.0 * (x > 2).any(1),
                1.0 * (x > -2).all(1),
            ],
            1,
        ),
    ),
    "running": (lambda x: x.cumsum(1) + x.view(-1, 4, 3).cumprod(1).flatten(1),),
    "softmax": (lambda x: x.softmax(1) + x.view(-1, 4, 3).log_softmax(1).flatten(1),),
    "both precisions": (lambda x: ((x.double() - 1e-9).exp() * x).to(x.dtype),),
    "gates": on_levels(nn.PReLU(4), nn.GLU(1), nn.Softsign(), nn.Upsample(scale_factor=2)),
    "convolution": on_levels(
        nn.Conv1d(4, 6, 3, padding=2, dilation=2, groups=2),
        nn.ReLU(),
        nn.Conv1d(6, 3, 2, 2, 1, bias=False),
    ),
    "wide convolutions": on_levels(
        *(nn.Conv1d(4, 48, 1), nn.Tanh(), nn.Conv1d(48, 48, 3, padding=2)),
        *(nn.Tanh(), nn.ConvTranspose1d(48, 48, 3, padding=1, bias=False), nn.Conv1d(48, 2, 1)),
    ),
    "transposed convolution": on_levels(nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2, dilation=2)),
    "pools": on_levels(nn.Upsample(scale_factor=3), nn.Tanh(), nn.MaxPool1d(2), nn.AvgPool1d(2, 1)),
    "index by row": (
        lambda x: x.exp()[torch.arange(len(x)), 3, None].addcdiv(x[:, :1], x[:, 1:2].exp()),
    ),
    "batch norm": on_levels(norm(nn.BatchNorm1d, 4)),
    "layer norm": on_levels(norm(nn.LayerNorm, (4, 3)), norm(nn.RMSNorm, 3, 1e-5)),
    "group norm": on_levels(norm(nn.GroupNorm, 2, 4), norm(nn.InstanceNorm1d, 4, affine=True)),
    "lstm": recurrent(nn.LSTM, num_layers=2),
    "two-way lstm": recurrent(nn.LSTM, bidirectional=True, bias=False),
    "gru": recurrent(nn.GRU, bidirectional=True),
    "rnn": recurrent(nn.RNN),
    "depthwise": on_levels(
        nn.Conv1d(4, 8, 3, padding=1, groups=4), nn.ConvTranspose1d(8, 8, 2, 2, groups=8)
    ),
    "interpolation": on_levels(nn.Upsample(7, mode="linear"), nn.Tanh(), nn.AdaptiveAvgPool1d(3)),
    "outer product": (lambda x, f: torch.einsum("bi,bj->bij", x, f(x)), nn.Linear(12, 5)),
    "bilinear": (
        lambda x, f: torch.einsum("bi,ij,bj->b", x, f.weight, x)[:, None],
        nn.Linear(12, 12),
    ),
    "transformer": on_levels(
        nn.Linear(3, 8), nn.TransformerEncoderLayer(8, 2, 5, activation="gelu", batch_first=True)
    ),
    "masked attention": (masked_attention, nn.MultiheadAttention(3, 3, batch_first=True)),
    "regimes": (regimes, nn.Linear(12, 3), nn.Linear(12, 6), nn.Embedding(3, 2)),
    "lookup table": (lookup_table, nn.Linear(12, 5)),
    "trigger": (trigger, nn.Linear(12, 5), nn.Linear(3, 3)),
    "trigger with a norm": (
        trigger,
        nn.Sequential(
            nn.Unflatten(1, (2, 6)), nn.GroupNorm(1, 2), nn.Conv1d(2, 5, 6), nn.Flatten()
        ),
        nn.Linear(3, 3),
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_operation(case, dtype):
    function, *layers = CASES[case]
    net = Lambda(
        lambda x, *layers: function(x, *layers).flatten(1).to(x.dtype), *copy.deepcopy(layers)
    )
    assert_fused(net.to(getattr(torch, dtype)), field(dtype, n=70, lev=12))


@pytest.mark.parametrize("case", sorted(set(CASES) - {"out and data", "reductions", "running"}))
def test_the_gradients_of_each_kind(case):
    function, *layers = CASES[case]
    net = Lambda(lambda x, *layers: function(x, *layers).flatten(1), *copy.deepcopy(layers))
    param, x = fd.Parameterization(net, fd.Var("x", "lev"), fd.Var("y", "k")), field(n=50, lev=12)
    y = net(leaf := torch.tensor(x.values, requires_grad=True))
    weights = field(n=50, k=y.shape[1], seed=1)
    (expected,) = torch.autograd.grad(y, leaf, torch.tensor(weights.values))
    got = param.vjp(x.rename("x"), weights.to_dataset(name="y")).x
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * expected.abs().max())
    assert path().startswith("tuned: fused kernel")


def wide_convolution(taps, padding=0):
    """A layer that is wide enough to take two levels at a time, behind one that is not."""
    torch.manual_seed(0)
    wide = nn.Conv1d(64, 48, taps, padding=padding)
    return nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 64, 1), wide, nn.Flatten()).eval()


@pytest.mark.parametrize(("levels", "padding"), [(3, 0), (6, 0), (9, 2), (12, 1)])
def test_wide_convolutions_on_physical_values(levels, padding):
    net, x = wide_convolution(3, padding), field(n=20, lev=levels)
    for mean, spread in (280, 10), (1e5, 1e3), (0, 1e-9), (0, np.logspace(0, 7, levels)):
        assert_fused(net, (mean + spread * x).astype("f4"))
    x[np.arange(levels)] = np.where(np.eye(levels), np.nan, x[:levels])
    np.testing.assert_allclose(run(net, x), plain(net, x), rtol=0, atol=2e-5)


@pytest.mark.parametrize("taps", [3, 5])
def test_a_wide_convolution_gives_equal_levels_the_same_bits(taps):
    y = run(wide_convolution(taps), field(n=20).expand_dims(lev=11, axis=1)).reshape(20, 48, -1)
    assert (y == y[..., :1]).all()


@pytest.mark.parametrize("channels", [1, 64])
def test_a_causal_convolution_feels_nothing_of_the_next_level(channels):
    net, x = wide_convolution(3, 1), field(n=20, lev=8)
    net[1].weight.data[channels:] = net[2].weight.data[:, :channels, 2] = 0
    spiked = x.copy()
    spiked[:, 5] = 1e9
    before, after = (run(net, each).reshape(20, 48, 8)[..., :5] for each in (x, spiked))
    np.testing.assert_array_equal(before, after)
    assert path().startswith("tuned: fused kernel")


@pytest.mark.parametrize("first", [True, False])
def test_an_infinity_saturates_what_follows_a_wide_convolution(first):
    net, x = wide_convolution(3, 1).append(nn.Tanh()), field(n=20, lev=64 * 6 if first else 6)
    if first:
        net[0], net[1] = nn.Unflatten(1, (64, -1)), nn.Identity()
    else:  # with weights of one sign, the infinities of all channels agree
        net[1].weight.data.abs_(), net[2].weight.data.abs_()
    x[3, 2], x[4, 3] = np.inf, -np.inf
    np.testing.assert_allclose(run(net, x), plain(net, x), rtol=0, atol=1e-4, equal_nan=False)
    assert not first or path().startswith("tuned: fused kernel")


def test_a_wide_first_layer_is_fused_behind_another_branch():
    layers = nn.Conv1d(48, 48, 1), nn.Conv1d(48, 48, 3, padding=1)
    block = Lambda(lambda x, skip, wide: (skip(x) + wide(x)).relu(), *layers)
    assert_fused(nn.Sequential(nn.Unflatten(1, (48, 4)), block, nn.Flatten()), field(n=9, lev=192))


@pytest.mark.parametrize("widths", [(8, 16, 16, 20), (20, 16, 16, 8)])
def test_the_jacobian_of_an_elu_network(widths):
    net, x = mlp(*widths, activation=nn.ELU), field(n=30, lev=widths[0])
    param = fd.Parameterization(net, fd.Var("x", "lev"), fd.Var("y", "k"))
    (got,) = param.jacobian(x.rename("x"), ["y"], ["x"]).values()
    expected = torch.func.vmap(torch.func.jacrev(net))(torch.tensor(x.values))
    np.testing.assert_allclose(got, expected.detach(), rtol=0, atol=1e-6)
    assert path().startswith("tuned: fused kernel")


class Biased(nn.Module):
    """An encoder layer with an additive mask."""

    def __init__(self, bias):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        self.register_buffer("bias", bias * (torch.arange(3.0)[:, None] - torch.arange(3)).abs())

    def forward(self, x):
        return self.layer(x.view(-1, 3, 4), src_mask=self.bias).flatten(1)


@pytest.mark.parametrize("form", [lambda x: x, script, lambda x: Lambda(lambda y, f: f(y), x)])
def test_an_additive_mask_gives_what_training_did_or_an_error(form):
    net, masked, x = Biased(-0.3).eval(), Biased(-1e30).eval(), field(n=30, lev=12)
    with pytest.raises(ValueError, match="activation_relu_or_gelu = 0"):
        run(form(net), x)
    net.layer.activation_relu_or_gelu = 0
    for each in (net, masked):
        with_gradients = each(torch.tensor(x.values)).detach()
        np.testing.assert_allclose(run(form(each), x), with_gradients, rtol=0, atol=1e-5)
        assert path().startswith("tuned: fused kernel")


STEPS = {
    "linear": lambda a, b, layer: layer(a),
    "residual": lambda a, b, layer: a + layer(b).relu(),
    "in place": lambda a, b, layer: a.add_(b.tanh()),
    "relu in place": lambda a, b, layer: a.relu_(),
    "alias": lambda a, b, layer: a.view(-1, 2, 3).flatten(1),
    "assign": lambda a, b, layer: (a[:, 1:4].copy_(b[:, :3] * 0.5), b)[1],
    "through a view": lambda a, b, layer: (a.t()[::2].mul_(-0.5), b)[1],
    "out": lambda a, b, layer: torch.mul(layer(b), 0.5, out=a),
    "join": lambda a, b, layer: torch.cat([a[:, 4:], b[:, :4]], 1),
    "gate": lambda a, b, layer: a * layer(b).sigmoid(),
    "gelu": lambda a, b, layer: F.gelu(a),
    "norm": lambda a, b, layer: F.layer_norm(layer(a), [6]),
    "clip": lambda a, b, layer: torch.maximum(a, b).clamp(max=290),
}


def network(steps):
    def function(x, *layers):
        values = [x, layers[0](x)]
        for (name, a, b), layer in zip(steps, layers[1:], strict=True):
            values.append(STEPS[name](values[a % len(values)], values[b % len(values)], layer))
        return torch.cat(values[1::2] + values[-1:], 1)

    torch.manual_seed(0)
    return Lambda(function, *(nn.Linear(6, 6) for _ in range(len(steps) + 1)))


@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(-3, 3), st.integers(-3, 3)), max_size=8
    ),
    st.sampled_from([(0, 1), (280, 20), (1e5, 1e3), (0, 1e-9)]),
)
def test_random_networks_with_aliases_at_physical_sizes(steps, size):
    assert_fused(network(steps), size[0] + size[1] * field(n=50, lev=6))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda y: y.sort(1).values, "aten.sort"),
        (lambda y: (y.argmax(1, keepdim=True) & 1) * y, "aten.bitwise_and"),
        (lambda y: y[y > 0].sum() * 0 + y, "reads across samples"),
        (lambda y: y - y.max() + y.max(), "aten.max: maximum reads across samples"),
        (lambda y: torch.stack([2 * each for each in y]), "change with the batch size"),
        (
            lambda y: y + 0 * (y @ y.T).diagonal()[:, None],
            "aten.mm: a product reads across samples",
        ),
    ],
)
def test_the_path_names_what_cannot_be_fused(function, reason):
    net, x = Lambda(lambda x, layer: function(layer(x)), nn.Linear(6, 6)), field(n=99, lev=6)
    np.testing.assert_allclose(run(net, x), plain(net, x), atol=1e-5)
    assert "fused kernel" not in path() and reason in path()


def dropping(y):
    return F.dropout(y, 0.3, True)


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        lambda y: torch.rand(6, len(y)).T,
        dropping,
        lambda y: torch.empty_like(y).normal_(3, 2),
    ],
)
def test_draws_are_torchs_own_and_trials_take_none(draw):
    net, x = Lambda(lambda x, f: f(x) + draw(f(x)), nn.Linear(6, 6)), field(n=40, lev=6)
    variables = fd.Var("x", "lev"), fd.Var("y", "lev")
    param = fd.Parameterization(net, *variables, keep_dropout=draw is dropping)
    torch.manual_seed(5)
    ours = param(x).y
    torch.manual_seed(5)
    np.testing.assert_allclose(ours, plain(net, x), atol=1e-5)
    assert "fused kernel" in path()


def test_a_batch_norm_over_levels_that_only_warm_values_reach():
    net = Lambda(
        lambda x, f, g: g(f(x[..., None])).sum(2) * (x > 273.15),
        nn.Linear(1, 4),
        norm(nn.BatchNorm1d, 4),
    )
    assert_fused(net, 280 + 20 * field(n=10, lev=4))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mask_check", [True, False])
def test_an_encoder_gives_zero_for_padding_that_few_columns_have(mask_check):
    def function(x, encoder):
        x = x.view(-1, 3, 4)
        return encoder(x, src_key_padding_mask=x[..., 0] == -999).flatten(1)

    layer, x = nn.TransformerEncoderLayer(4, 2, 5, batch_first=True), field(n=500, lev=12)
    net, x[251, 8] = Lambda(function, nn.TransformerEncoder(layer, 1, mask_check=mask_check)), -999
    np.testing.assert_allclose(run(net, x), plain(net, x), atol=1e-5)
