"""Random numbers that depend on the seed and on each element's place, and on nothing else."""

from datetime import datetime

import numpy as np
import pytest
import sympl
import torch
import torch.nn.functional as F
import xarray as xr
from hypothesis import given, settings, strategies as st
from scipy import stats
from support import Lambda, Layers, chunkings, export, field, jit_load, mlp, path, script, trace
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Derived, Noise, Var
from ftorch_dask._models.backends.fused import philox
from ftorch_dask._models.backends.fused.columns import Fused
from ftorch_dask.sympl import TendencyComponent

DATA = field(t=3, lev=4, x=7)
FORMS = [
    lambda x: x,
    lambda x: trace(x, torch.ones(3, 4)),
    lambda x: export(x, torch.ones(3, 4)),
    lambda x: Lambda(lambda x, net: net(x), x),
]
NOISE = fd.Parameterization(
    Lambda(lambda x, z, u: (z, u)),
    [Var("x_", "lev"), Noise("z", "lev"), Noise("u", "k", "uniform")],
    [Var("z", "lev"), Var("u", "k")],
    sizes={"k": 3},
)


def tied(model, **spec):
    return fd.Parameterization(model, Var("in", "lev"), Var("y", "k"), **spec)


def zeros(**sizes):
    return xr.zeros_like(field(**sizes))


@pytest.mark.parametrize(
    "words",  # from the known answers of Random123, for Philox4x32 with 10 rounds
    [
        "0 0 0 0 0 0 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff " * 6 + "408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    ],
)
def test_known_answers(words):
    words = np.array([[int(word, 16)] for word in words.split()])
    np.testing.assert_array_equal(philox.philox(words[:4], words[4:6]), words[6:])


@pytest.mark.parametrize("normal", [False, True])
def test_the_compiled_generator_is_numpys(normal):
    identities = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 1001)
    compiled = philox.generate(2**62 + 5, 3, identities, 8, normal)
    expected = philox._in_numpy(2**62 + 5, 3, identities, 2, normal)
    np.testing.assert_allclose(compiled, expected, rtol=0, atol=2e-6 * normal)


def test_distributions_and_independence():
    data = zeros(t=40, lev=5, y=30, x=20)
    out, neighbour = (NOISE(data, seed=seed, members=4) for seed in (0, 1))
    assert stats.kstest(out.z.values.ravel(), "norm").pvalue > 0.001
    assert stats.kstest(out.u.values.ravel(), "uniform").pvalue > 0.001
    pairs = [(x, x.roll({dim: by})) for x in out.values() for dim in x.dims for by in (1, 2)]
    pairs += [(out.z, neighbour.z), (out.z.isel(lev=0), out.u.isel(k=0))]
    for a, b in pairs:
        for power in (1, 2):
            assert abs(xr.corr(a**power, b**power)) < 4.5 / np.sqrt(a.size / 2)
    square = out.z.isel(t=slice(20))  # which equals its transpose on the diagonal alone
    assert float((square == square.rename(t="x", x="t")).mean()) == pytest.approx(1 / 20, abs=1e-4)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, 8, 4)

    def forward(self, x):
        hidden = self.net(x + torch.randn_like(x)) * torch.rand(x.size(0), 1)
        return F.dropout(hidden, 0.3, True) + torch.randn(2, x.size(0), 4).sum(0)


@pytest.fixture(scope="module")
def noisy():
    param = tied(script(Noisy()), keep_dropout=True)
    return param, param(DATA, seed=7, members=2, optimize=False).y


@settings(max_examples=30)
@given(
    st.none() | chunkings(dict(DATA.sizes)),
    st.permutations(DATA.dims),
    st.sampled_from(["auto", 1, 2, 5]),
    st.booleans(),
)
def test_how_the_work_is_split_changes_nothing(noisy, chunks, order, batch_size, optimize):
    data = DATA.transpose(*order)
    out = noisy[0](
        data.chunk(chunks) if chunks else data,
        seed=7,
        members=2,
        batch_size=batch_size,
        optimize=optimize,
    )
    assert out.y.dims[0] == "member"
    np.testing.assert_allclose(out.y.transpose(*noisy[1].dims), noisy[1], atol=1e-5)
    assert ("fused kernel" in path()) == optimize


@pytest.mark.parametrize("form", FORMS)
def test_every_format_draws_alike_on_a_cluster(noisy, form, client):
    param = tied(form(Noisy()), keep_dropout=True)
    before, out = torch.get_rng_state(), param(DATA.chunk(x=2), seed=7, members=2)
    np.testing.assert_allclose(out.y, noisy[1], atol=1e-5)
    np.testing.assert_allclose(param(DATA, seed=7).y, noisy[1][0], atol=1e-5)
    assert torch.equal(before, torch.get_rng_state())
    assert out.ftorch_seed == 7
    assert not np.allclose(param(DATA, seed=8).y, noisy[1][0])


LABELS = {
    "dates": xr.date_range("2001", periods=5, freq="7h"),
    "noleap": xr.date_range("0001", periods=5, calendar="noleap", use_cftime=True),
    "leads": np.arange(5).astype("m8[h]"),
    "floats": np.float32([-0.1, 0, 7, 1e30, 0.1]),
    "integers": [2**60, 2**60 + 1, 0, -3, 1],
    "text": ["b", "a", "", "ab", "B"],
}
PICKS = st.integers(0, 4) | st.slices(5) | st.lists(st.integers(0, 4), min_size=1, unique=True)


@given(
    st.fixed_dictionaries(dict.fromkeys("tx", st.sampled_from(list(LABELS)))),
    st.dictionaries(st.sampled_from("tx"), PICKS),
    st.none() | chunkings({"t": 5, "x": 5}),
    st.sampled_from([None, 2]),
)
def test_selecting_before_is_selecting_after(kinds, picks, chunks, members):
    data = zeros(t=5, lev=4, x=5).assign_coords({dim: LABELS[x] for dim, x in kinds.items()})
    whole = NOISE(data, seed=1, members=members)
    assert (
        len(np.unique(whole.z.transpose(..., "lev").values.reshape(-1, 4), axis=0))
        == whole.z.size / 4
    )
    part = NOISE((data.chunk(chunks) if chunks else data).isel(picks), seed=1, members=members)
    xr.testing.assert_equal(part, whole.isel(picks))


def test_equal_labels_draw_alike_in_any_form():
    def drawn(labels=None, **attrs):
        coords = {} if labels is None else {"t": ("t", labels, attrs)}
        return NOISE(DATA.assign_coords(coords), seed=1).z.values

    dates = xr.date_range("2001", periods=3, freq="h")
    units = {"units": "days since 1850-01-01"}
    for forms in (
        [drawn(), drawn([0, 1, 2]), drawn([0.0, 1, 2]), drawn([5, 5, 7])],
        [drawn(np.arange(3).astype("m8[h]")), drawn([0, 60, 120], units="minutes")],
        [
            drawn(dates),
            drawn(dates.as_unit("s")),
            drawn(xr.date_range("2001", periods=3, freq="h", use_cftime=True)),
            drawn(55152 + np.arange(3) / 24, **units),
        ],
    ):
        np.testing.assert_array_equal(forms, [forms[0]] * len(forms))
    assert (drawn(dates) != drawn()).all()


@pytest.mark.parametrize("dims", [["ncol"], ["nCells"], ["y", "x"], ["lat", "lon"]])
def test_a_selected_column_keeps_its_numbers(dims):
    data = zeros(lev=4, **dict.fromkeys(dims, 3)).assign_coords(dict.fromkeys(dims, range(1, 4)))
    place = 10.5 * sum(data[dim] for dim in dims).variable
    data = data.assign_coords({name: place for name in ("lat", "lon") if name not in dims})
    column = dict.fromkeys(dims, 2)
    xr.testing.assert_equal(NOISE(data.isel(column), seed=1), NOISE(data, seed=1).isel(column))


def test_stacking_and_valid_times_move_no_numbers():
    data = DATA.assign_coords(t=LABELS["dates"][:3], x=np.arange(7).astype("m8[h]"))
    data = data.assign_coords(valid_time=data.t + data.x)
    whole = NOISE(data, seed=1)
    xr.testing.assert_equal(NOISE(data.isel(t=1, x=2), seed=1), whole.isel(t=1, x=2))
    stacked = NOISE(data.stack(n=["x", "t"]), seed=1).z.unstack("n")
    np.testing.assert_array_equal(stacked.transpose(*whole.z.dims), whole.z)


def test_sympls_draws_follow_the_states_time():
    inputs = [Var("T", units="K"), Noise("z")]
    param = fd.Parameterization(Lambda(torch.add), inputs, Var("y", units="K"))

    def run(*days):
        component, T = (
            TendencyComponent(param, seed=0),
            sympl.DataArray([0.0], dims="x", attrs={"units": "K"}),
        )
        return [component({"time": datetime(2001, 1, n), "T": T})[1]["y"].item() for n in days]

    unbroken = run(1, 1, 2, 2)
    assert len(set(unbroken)) == 4
    assert run(2, 2) == unbroken[2:]


def test_gaps_move_no_other_samples_numbers(noisy):
    gappy = DATA.where(DATA.x % 3 > 0)
    for optimize in (True, False):
        out = noisy[0].replace(missing="skip")(gappy, seed=7, members=2, optimize=optimize).y
        np.testing.assert_allclose(out, noisy[1].where(DATA.x % 3 > 0), atol=1e-5)


@pytest.mark.parametrize(
    ("draw", "mean", "std"),
    [
        (lambda x: torch.normal(x + 3, 2.0), 3, 2),
        (lambda x: torch.normal(1.0, x + 2), 1, 2),
        (lambda x: torch.empty_like(x).normal_(-1, 0.5), -1, 0.5),
        (lambda x: x.clone().uniform_(2, 5), 3.5, 0.75**0.5),
        (lambda x: torch.bernoulli(x + 0.2), 0.2, 0.4),
        (lambda x: torch.native_dropout(x + 1, 0.2, True)[0], 1, 0.5),
        (lambda x: x.clone().exponential_(2), 0.5, 0.5),
        (lambda x: torch.randint(1, 4, x.shape).float(), 2, (2 / 3) ** 0.5),
        (
            lambda x: torch.multinomial(x.exp() * torch.tensor([1, 0, 3, 0]), 1).float(),
            1.5,
            0.75**0.5,
        ),
        (lambda x: torch.distributions.Normal(x, 2.0, validate_args=False).rsample(), 0, 2),
        (lambda x: torch.randn(4 * len(x)).view(-1, 4).double(), 0, 1),
    ],
)
def test_each_kind_of_draw(draw, mean, std):
    data = zeros(n=4000, lev=4)
    param = tied(Lambda(draw), keep_dropout="native_dropout" in draw.__code__.co_names)
    y = param(data, seed=0).y
    np.testing.assert_allclose([y.mean(), y.std()], [mean, std], atol=0.05 * std)
    np.testing.assert_allclose(param(data.chunk(n=1500), seed=0, optimize=False).y, y, atol=1e-6)


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda x: x + torch.randn(4), "is not one for each"),
        (lambda x: x + torch.randn(4 * len(x)).view(4, -1).t(), "out of order"),
        (lambda x: torch.poisson(x.abs()), "aten.poisson has no seeded form"),
        (lambda x: x + torch.tensor(np.random.default_rng().random(x.shape)), "outside torch"),
    ],
)
def test_a_draw_that_cannot_be_tied_is_refused(draw, words, no_compute):
    with pytest.raises(ValueError, match=f"cannot take a seed: .*{words}"):
        tied(Lambda(draw))(DATA.chunk(), seed=0)


def test_members():
    reads = []
    lazy = DATA.chunk(t=1)
    lazy = lazy.copy(data=lazy.data.map_blocks(lambda x: reads.append(1) or x, meta=DATA.data))
    out = NOISE(lazy, members=5).compute()
    assert (len(reads), out.member.values.tolist()) == (3, [0, 1, 2, 3, 4])
    assert out.z.std("member").min() > 0
    with pytest.raises(ValueError, match="would all be the same"):
        tied(mlp(4, 4))(DATA, members=2)
    with pytest.raises(ValueError, match="name is taken"):
        NOISE(DATA.rename(t="member"), members=2)
    for bad in (-1, 0.5, 2**63):
        with pytest.raises(ValueError, match="seed must be"):
            NOISE(DATA, seed=bad)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_members_share_the_steps_that_depend_on_no_draw(dtype, monkeypatch):
    def forward(x, first, last):
        hidden = first(x).relu()
        return torch.cat([last(hidden + torch.randn_like(hidden)) + x, hidden.tanh()], 1)

    param, runs, run = tied(Lambda(forward, mlp(4, 64, 64, 3), mlp(3, 4))), [], Fused.run
    data = field(dtype, t=2, lev=4, x=300).assign_coords(x=np.arange(300) / 2)
    options = {"seed": 1, "batch_size": 250}
    alone = param(data.expand_dims(member=3), **options).y
    monkeypatch.setattr(
        Fused, "run", lambda *x: runs.append((bool(x[0].draws), len(x[3]))) or run(*x)
    )
    np.testing.assert_array_equal(param(data, members=3, **options).y, alone)
    assert [sum(n for draws, n in runs if draws == x and n >= 100) for x in (0, 1)] == [600, 1800]
    assert param(data, members=3).y.std("member").max("k").min() > 0


class Cells(nn.Module):
    """Draws on the whole window, on a smaller one, on a coarser one, and for each sample."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 3, 3), nn.Conv2d(3, 1, 3)

    def forward(self, x):
        x = F.dropout2d(self.first(x), 0.3, True)
        x = x + F.interpolate(torch.randn_like(F.avg_pool2d(x, 2)), scale_factor=2.0)
        return self.second(x + torch.rand_like(x))


@settings(max_examples=8)
@given(chunkings({"y": 10, "x": 12}), st.sampled_from(["auto", 4]), st.sampled_from(["edge", 0.0]))
def test_tiles_agree(chunks, tile_size, rule):
    torch.manual_seed(0)
    param = fd.Parameterization(
        Cells(), Concat("u", Noise("z")), "out", halo={"y": 2, "x": 2}, align=2, keep_dropout=True
    )
    data, options = field(t=2, y=10, x=12), {"boundary": {"y": rule, "x": "periodic"}, "seed": 1}
    fd.clear_cache()  # so that each shape of tile is new
    whole = param(data, optimize=False, **options).out
    tiled = param(data.chunk(chunks), tile_size=tile_size, **options).out
    np.testing.assert_allclose(tiled, whole, atol=1e-5)


def test_noise_wraps_round_and_check_measures_the_halo():
    model = Lambda(
        lambda x: (lambda z: torch.cat([z[..., 1:-1], z[..., 2:]], 1))(
            x[:, 1:] + torch.randn_like(x[:, :1])
        )
    )
    param = fd.Parameterization(
        model, Concat("u", Noise("z")), Concat("here", "east"), halo={"x": 1}
    )
    data, options = zeros(t=2, x=9), {"boundary": "periodic", "seed": 0}
    out = param(data.chunk(x=4), **options)
    np.testing.assert_array_equal(out.east, out.here.roll(x=-1))
    report = param.check(data, **options)
    assert report.ok
    assert all(
        words in repr(report) for words in ("2 draws", "reads 1 neigh", "whole and in tiles")
    )


def test_gradients_are_those_of_one_draw():
    param = tied(Lambda(lambda x: x * torch.randn_like(x))).replace(outputs=Var("y", "lev"))
    data = DATA.assign_coords(t=[7, 5, 9])
    slope = param(data, seed=3).y / data
    gradient = param.vjp(data.chunk(x=3), xr.Dataset({"y": 1.0}), seed=3)
    np.testing.assert_allclose(gradient["in"], slope, rtol=1e-5)
    jacobian = param.jacobian(data, "y", "in", seed=3).sum("lev_in")
    np.testing.assert_allclose(jacobian.transpose(*DATA.dims), slope, rtol=1e-5)


def test_noise_in_a_function_a_file_and_fortran(tmp_path):
    perturbed = Derived(
        "p", lambda x, z: x * (1 + z[:, None]), [Var("in", "lev"), Noise("z", (), "uniform")], "lev"
    )
    param = fd.Parameterization(nn.Identity(), perturbed, Var("y", "lev"))
    param.save(tmp_path / "m.pt")
    xr.testing.assert_allclose(fd.load(tmp_path / "m.pt")(DATA, seed=1), param(DATA, seed=1))
    param.to_torchscript(tmp_path / "f.pt")
    factors = jit_load(tmp_path / "f.pt")(torch.ones(500, 4))
    assert 1 <= factors.min() < 1.05 < 1.95 < factors.max() <= 2


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(4, eps=1e-12), nn.Dropout(0.5)

    def forward(self, x):
        x = self.dropout(self.norm(x + 1) + (100 if self.training else 0))
        return F.dropout(x, 0.5, self.training)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_keep_dropout(form, tmp_path):
    plain, data = tied(form(Dropping().eval())), zeros(n=500, lev=4)
    param = plain.replace(keep_dropout=True)
    y = param(data.chunk(n=200), seed=0, members=2).y.values
    assert set(np.unique(y)) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.1)
    assert (plain(data).y == 1).all()
    param.save(tmp_path / "m.pt")
    np.testing.assert_array_equal(fd.load(tmp_path / "m.pt")(data, seed=0, members=2).y, y)
    param.to_torchscript(tmp_path / "f.pt")
    assert set(jit_load(tmp_path / "f.pt")(torch.zeros(500, 4)).unique().tolist()) == {0, 4}


@pytest.mark.parametrize("kind", ["attention", "lstm", "traced lstm"])
def test_keep_dropout_inside_a_layer(kind):
    net = Layers(kind == "attention").eval()
    param = tied(trace(net, torch.ones(3, 4)) if "traced" in kind else net, keep_dropout=True)
    y = param(DATA, seed=0, members=3).y
    assert y.std("member").mean() > 1e-3
    np.testing.assert_allclose(param(DATA.chunk(x=2), seed=0, members=3).y, y, atol=1e-4)
    with pytest.raises(ValueError, match="finds no dropout"):
        tied(mlp(4, 4), keep_dropout=True)(DATA)


@pytest.mark.parametrize("always", [0, 1])
def test_a_draw_for_only_some_data_is_refused(always):
    def forward(x):
        y = x + torch.randn_like(x) if always else x
        return y + torch.randn_like(x) if x.max() > 100 else y

    with pytest.raises(ValueError, match="depends on its data"):
        tied(Lambda(forward))(DATA + 300, seed=0)


@pytest.mark.parametrize("coarse", [lambda n: 4, lambda n: n // 4])
def test_noise_that_moves_with_the_tiles_is_refused(coarse):
    model = Lambda(
        lambda x: x + F.interpolate(torch.randn(len(x), 1, coarse(x.shape[2])), x.shape[2])
    )
    param = fd.Parameterization(model, Concat("u"), Concat("y"), halo={"x": 0})
    with pytest.raises(ValueError, match="cannot take a seed"):
        param(zeros(t=2, x=32), seed=0)
