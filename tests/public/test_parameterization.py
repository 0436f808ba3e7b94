import pickle
import traceback

import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, strategies as st
from support import (
    Lambda,
    by_column,
    chunkings,
    export,
    field,
    mlp,
    plain,
    script,
    trace,
)
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Stack, Var

NET = mlp(9, 16, 7)
MODEL = fd.Model(NET)
MEAN = np.array([1.0, -2, 3, 0.5])


def laid_out(draw, array):
    """The same values in any dim order, memory order, direction and byte order."""
    array = array.transpose(*draw(st.permutations(array.dims)))
    values = array.values.astype(
        draw(st.sampled_from(["<f4", ">f4", "<f8"])), order=draw(st.sampled_from("CF"))
    )
    return array.copy(data=np.flip(np.flip(values).copy()) if draw(st.booleans()) else values)


@given(st.data())
def test_any_layout_chunking_and_batch_size_gives_what_torch_gives(data):
    draw = data.draw
    batch = {dim: draw(st.integers(1, 9)) for dim in "abc"[: draw(st.integers(0, 3))]}
    some = {dim: n for dim, n in batch.items() if draw(st.booleans())}
    whole = xr.Dataset(
        {"T": field(**batch, lev=4), "q": field(seed=1, **some, lev=4), "ps": field(seed=2, **some)}
    )
    missing = draw(st.sampled_from(["propagate", "skip"]))
    whole["T"] = whole["T"].where(whole["T"] < 1.5)
    ds = xr.Dataset({name: laid_out(draw, each) for name, each in whole.items()})
    for name in ds:
        if draw(st.booleans()):
            ds[name] = ds[name].chunk(draw(chunkings(ds[name].sizes, empty=True)))
    param = fd.Parameterization(
        MODEL,
        Concat(Var("T", "lev", mean=MEAN, std=2), Var("q", "lev"), "ps"),
        Concat(Var("a_", "lev", std=MEAN), Var("b_", "new"), Var("c_", mean=5)),
        missing=missing,
    )
    size = draw(st.sampled_from(["auto", 1, 2, 7, 64]))
    out = param(ds, batch_size=size, optimize=draw(st.booleans())).compute(scheduler="sync")

    t, q, ps = (x.transpose(*batch, "lev").values for x in xr.broadcast(*whole.values()))
    y = plain(NET, np.concatenate([(t - MEAN) / 2, q, ps[..., :1]], -1).astype("float32"))
    for name, expected in {"a_": y[..., :4] * MEAN, "b_": y[..., 4:6], "c_": y[..., 6] + 5}.items():
        np.testing.assert_allclose(out[name].transpose(*batch, ...), expected, atol=2e-6)
    assert out.a_.dims == ds["T"].dims
    assert out.b_.dims == tuple("new" if dim == "lev" else dim for dim in ds["T"].dims)


LONE = mlp(4, 8, 4)
LONE_PARAM = fd.Parameterization(LONE, Var("u", "lev"), Var("y", "lev"))


@given(st.data())
def test_a_lone_variable_in_any_layout_gives_what_torch_gives(data):
    draw = data.draw
    u = field(
        t=draw(st.integers(1, 3)), lev=4, z=draw(st.integers(1, 40)), x=draw(st.integers(1, 40))
    )
    given = laid_out(draw, u)
    options = {
        "batch_size": draw(st.sampled_from(["auto", 3, 64, 128])),
        "optimize": draw(st.booleans()),
    }
    out = LONE_PARAM(given, **options).y
    xr.testing.assert_allclose(out.transpose(*u.dims), by_column(LONE, u), atol=2e-6)


def copies_made(param, data, **options):
    before = fd.worker_table().copies.item()
    param(data, **options).compute()
    return fd.worker_table().copies.item() - before


class Address(nn.Module):
    def forward(self, x):
        return x * 0 + x.stride(1)


@pytest.mark.parametrize(
    "dims", [("t", "lev", "y", "x"), ("t", "y", "x", "lev"), ("lev", "x", "t", "y")]
)
def test_a_lone_variable_reaches_the_model_as_a_view(dims):
    u = field(**{dim: {"t": 3, "lev": 4, "y": 21, "x": 25}[dim] for dim in dims})
    u.values.flags.writeable = False
    seen = fd.Parameterization(Address(), Var("u", "lev"), Var("y_", "lev"))(u).y_
    assert (seen == u.values.strides[dims.index("lev")] // 4).all()
    param = fd.Parameterization(LONE, Var("u", "lev"), Var("y_", "lev"))
    assert (
        copies_made(param, u)
        == copies_made(param, u.transpose())
        == copies_made(param, u.chunk({dims[0]: -1}))
        == 0
    )
    assert copies_made(param, u.astype(float)) > 0


def test_unaligned_memory():
    u = field(n=300, lev=4)
    shifted = np.frombuffer(b"x" + u.values.tobytes(), "float32", offset=1).reshape(u.shape)
    xr.testing.assert_identical(LONE_PARAM(u.copy(data=shifted)), LONE_PARAM(u))


class Viewer(nn.Module):
    def forward(self, x):
        return x.view(-1).view(x.shape) * 2


def test_a_model_that_calls_view_gets_contiguous_memory():
    u = field(lev=4, n=300)
    out = fd.Parameterization(Viewer(), Var("u", "lev"), Var("y", "lev"))(u, optimize=False)
    np.testing.assert_array_equal(out.y, 2 * u)


class Weighted(nn.Module):
    def forward(self, x):  # (lev, batch, variable)
        return torch.stack([x[..., 0] + 10 * x[..., 1], x[..., 0].cumsum(0)], dim=2)


def test_stack_broadcasts_and_permutes():
    ds = xr.Dataset({"T": field(t=5, lev=3), "ps": field(seed=1, t=5)})
    param = fd.Parameterization(
        Weighted(),
        Stack(Var("T", "lev"), Var("ps", std=2), permute_dims=(2, 0, 1)),
        Stack(Var("a", "lev"), Var("b", "lev"), permute_dims=(2, 0, 1)),
    )
    out = param(ds.chunk(t=2))
    xr.testing.assert_allclose(out.a, ds["T"] + 5 * ds.ps, atol=1e-6)
    xr.testing.assert_allclose(out.b, ds["T"].cumsum("lev"), atol=1e-6)


def test_several_core_dims_flatten_in_the_order_given():
    x = field(a=2, n=5, b=3)
    mean = field("float64", seed=1, a=2, b=3)
    out = fd.Parameterization(
        nn.Identity(), Concat(Var("x", ("b", "a"), mean=mean)), Var("y", "k")
    )(x)
    assert out.y.dims == ("k", "n")
    np.testing.assert_allclose(
        out.y, (x - mean).transpose("b", "a", "n").values.reshape(6, 5), atol=1e-6
    )


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 1)

    def forward(self, u, Kind):
        return {"total": u.sum(1) + self.table(Kind)[:, 0], "twice": 2 * u}


@pytest.mark.parametrize("exported", [False, True])
def test_keywords_dict_results_and_integer_inputs(exported):
    net = Named()
    source = (
        export(net, u=torch.ones(4, 3), Kind=torch.zeros(4, dtype=torch.int64)) if exported else net
    )
    inputs = {"Kind": Var("soil", dtype=None if exported else "int64"), "u": Var("u", "lev")}
    param = fd.Parameterization(source, inputs, {"twice": Var("b", "lev"), "total": "a"})
    ds = xr.Dataset({"u": field(n=4, lev=3), "soil": ("n", [2.0, 0, 1, 2])})
    out = param(ds)
    np.testing.assert_allclose(
        out.a, ds.u.sum("lev") + plain(net.table, [2, 0, 1, 2])[:, 0], atol=1e-6
    )
    np.testing.assert_array_equal(out.b, 2 * ds.u)
    with pytest.raises(ValueError, match="'soil' has NaN, fractions"):
        param(ds.assign(soil=ds.soil.where(ds.soil > 0)))


def test_scaling_comes_before_the_cast_and_zero_std_gives_zero():
    x = xr.DataArray([[1e8 + 0.25, np.inf, 3e-60]], dims=("n", "lev"))
    scaled = Var("x", "lev", mean=[1e8, 5, 0], std=[0.5, 0, 1e-60], dtype="float32")
    out = fd.Parameterization(nn.Identity(), scaled, Var("y", "lev", std=1e-50, dtype="float64"))(x)
    np.testing.assert_allclose(out.y, [[0.5e-50, 0, 3e-50]])


def test_levels_in_another_order_are_reordered_and_come_back_as_given():
    labels = np.array([1000.1, 850.2, 500.3, 200.4])
    u = field(n=5, lev=4).assign_coords(lev=labels.astype("float32"))
    mean = xr.DataArray(MEAN, {"lev": labels}).isel(lev=[1, 0, 3, 2])
    param = fd.Parameterization(
        LONE, Var("u", "lev", mean=mean), Var("y", "lev", std=MEAN), coords={"lev": labels}
    )
    expected = by_column(LONE, (u - MEAN).astype("float32")) * MEAN
    for order in ([0, 1, 2, 3], [3, 2, 1, 0], [1, 2, 3, 0]):
        out = param(u.isel(lev=order).chunk(lev=2)).y
        np.testing.assert_allclose(out, expected.isel(lev=order), atol=1e-6)
        np.testing.assert_array_equal(out.lev, u.lev[order])
    np.testing.assert_allclose(param(u.drop_vars("lev")).y, expected, atol=1e-6)


def test_labels_attrs_and_renaming():
    ds = xr.Dataset(
        {"wind": field(t=2, z=4).assign_attrs(long_name="wind"), "other": ("face", [1, 2])},
        {
            "t": [5, 6],
            "z": range(4),
            "day": ("t", [1, 1]),
            "run": 3,
            "face": [7, 8],
            "dz": ("z", [1] * 4),
        },
        {"title": "test"},
    )
    output = Var("y", "face", units="K", attrs={"long_name": "why"})
    param = fd.Parameterization(
        LONE, Var("u", "lev"), output, coords={"face": list("abcd")}, name="lone"
    )
    out = ds.ftorch.apply(
        pickle.loads(pickle.dumps(param)), rename={"u": "wind", "lev": "z", "y": "flux"}
    )
    assert set(out.variables) == {"flux", "t", "day", "run", "face"}
    assert list(out.face.values) == list("abcd") and isinstance(out.flux.data, np.ndarray)
    assert out.flux.attrs == {"long_name": "why", "units": "K"}
    assert len(out.attrs.pop("ftorch_spec_sha256")) == 64
    assert out.attrs == {
        "title": "test",
        "history": f"ftorch_dask {fd.__version__}: results of lone",
        "ftorch_model": "lone",
        "ftorch_model_sha256": param.model.sha256,
    }
    assert ds.attrs == {"title": "test"}
    assert "0: (batch, lev)\n        Var('u', ('lev',))" in repr(param)


def test_a_coordinate_can_be_an_input():
    u = field(lat=3, lon=2).assign_coords(lat=[10.0, 20, 30])
    out = fd.Parameterization(nn.Identity(), Concat("u", "lat"), Concat("a", "b"))(u)
    xr.testing.assert_equal(out.b, u.lat.broadcast_like(u))


class ThreeRows(nn.Module):
    def forward(self, x):
        return torch.stack([2 * x[i] for i in range(len(x))])


@pytest.mark.parametrize("rows", [1, 3, 7, 300])
def test_fixed_batch_pads_and_trims(rows):
    u = field(n=rows, lev=4)
    for fixed in (
        trace(ThreeRows(), torch.ones(3, 4)),
        torch.export.export(ThreeRows(), (torch.ones(3, 4),)),
    ):
        out = fd.Parameterization(fixed, Var("u", "lev"), Var("y", "lev"), fixed_batch=3)(u)
        np.testing.assert_array_equal(out.y, 2 * u)
        with pytest.raises(ValueError, match="fixed_batch"):
            fd.Parameterization(fixed, Var("u", "lev"), Var("y", "lev"))(u)


def test_batches_stay_within_the_range_that_a_model_was_exported_for():
    shapes = ({0: torch.export.Dim("batch", max=100)},)
    program = torch.export.export(LONE, (torch.ones(3, 4),), dynamic_shapes=shapes)
    u = field(n=500, lev=4)
    out = fd.Parameterization(program, Var("u", "lev"), Var("y", "lev"))(u)
    xr.testing.assert_allclose(out.y, by_column(LONE, u), atol=1e-6)


class Squeezes(nn.Module):
    def forward(self, x):
        assert len(x) > 0
        return x.sum(1, keepdim=True).squeeze()


@pytest.mark.parametrize("rows", [0, 1, 65])
@pytest.mark.parametrize("size", ["auto", 1, 8])
def test_one_sample_and_none(rows, size):
    u = field(n=rows, lev=4)
    out = fd.Parameterization(Squeezes(), Var("u", "lev"), "y")(u.chunk(), batch_size=size)
    xr.testing.assert_allclose(out.y, u.sum("lev"), atol=1e-6)


class Profile(nn.Module):
    def forward(self, u, ps):
        assert not u.isnan().any()
        return u + u.sum(1, keepdim=True) + ps[:, None], u.sum(1)


def gappy(missing):
    ds = xr.Dataset(
        {
            "u": (("n", "lev"), [[3, 4], [np.nan, 4], [np.nan] * 2, [3, 4]]),
            "ps": ("n", [1, 1, 1, np.nan]),
        }
    )
    param = fd.Parameterization(
        Profile(), [Var("u", "lev", mean=2), "ps"], [Var("y", "lev"), "s"], missing=missing
    )
    return param(ds.chunk(n=2))


def test_skip_leaves_out_whole_samples():
    out = gappy("skip")
    np.testing.assert_array_equal(out.y, [[5, 6], *[[np.nan] * 2] * 3])
    np.testing.assert_array_equal(out.s, [3, np.nan, np.nan, np.nan])


def test_fill_gives_the_mean_and_masks_cells():
    out = gappy("fill")
    np.testing.assert_array_equal(out.y, [[5, 6], [np.nan, 5], [np.nan] * 2, [np.nan] * 2])
    np.testing.assert_array_equal(out.s, [3, 2, np.nan, np.nan])


def test_raise_names_the_variable_and_the_place():
    with pytest.raises(ValueError, match="'u' is NaN at index n=2, lev=0"):
        gappy("raise").isel(n=3).compute()


def test_masked_chunks_count_as_missing():
    masked = da.ma.masked_greater(da.from_array(field(n=9, lev=4).values, (3, 4)), 1)
    out = LONE_PARAM(xr.DataArray(masked, dims=("n", "lev")))
    np.testing.assert_array_equal(out.y.isnull().all("lev"), masked.compute().mask.any(1))


class Class(nn.Module):
    def forward(self, x):
        return x.argmax(1) * 100


def test_integer_outputs():
    u = xr.DataArray([[0, 0, 1.0], [np.nan, 0, 0]], dims=("n", "lev"))
    assert fd.Parameterization(Class(), Var("u", "lev"), "k")(u).k.dtype == "int64"
    skipped = fd.Parameterization(Class(), Var("u", "lev"), "k", missing="skip")(u)
    np.testing.assert_array_equal(skipped.k, [200, np.nan])
    with pytest.raises(ValueError, match="int8 cannot hold"):
        fd.Parameterization(Class(), Var("u", "lev"), Var("k", dtype="int8"))(u)


def test_it_is_immutable():
    param = fd.Parameterization(LONE, Var("u", "lev"), Var("y", "k"), sizes={"k": 4})
    for name in ("model", "halo", "name", "other"):
        with pytest.raises(AttributeError):
            setattr(param, name, None)
    param.sizes["k"] = 5
    assert param.sizes == {"k": 4}


@pytest.mark.parametrize("copied", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_its_inputs_and_outputs_are_immutable(copied):
    profile = xr.DataArray([1.0, 2.0], {"lev": [10, 20]})
    attrs = {"flags": [1], "valid_range": np.array([0, 1])}
    inputs = [
        fd.Var("u", "lev", mean=profile, std=2, training_range=(0, profile)),
        fd.Concat(fd.Var("v", "lev"), fd.Noise("z"), mean=[1, 2, 3]),
        fd.Stack(fd.Derived("w", torch.exp, of="p"), "q", std=[2, 3]),
        fd.Const(np.ones(2)),
    ]
    param = copied(fd.Parameterization(None, inputs, fd.Var("y", attrs=attrs)))
    var, concat, stack, const = param.inputs
    for each in (*param.inputs, *concat.variables, *stack.variables, param.outputs):
        for name in ("mean", "variables", "value", "attrs", "other"):
            with pytest.raises(AttributeError, match="immutable"):
                setattr(each, name, None)
            with pytest.raises(AttributeError, match="immutable"):
                delattr(each, name)
    arrays = [var.mean, var.std, *var.training_range, var.labels["mean"]["lev"], concat.mean]
    for array in (*arrays, stack.variables[0].std, const.value, param.outputs.attrs["valid_range"]):
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
    for changed in (attrs, param.outputs.attrs):
        changed["flags"].append(2)
        changed["units"] = "K"
    attrs["valid_range"][1] = 5
    np.testing.assert_equal(param.outputs.attrs, {"flags": [1], "valid_range": [0, 1]})
    var.labels["mean"].clear()
    assert list(var.labels["mean"]) == ["lev"]


def test_a_call_does_not_change_what_is_saved(tmp_path):
    weighted = Var("u", "lev", transform=lambda u: u.cumsum(1))
    param = fd.Parameterization(script(LONE), weighted, Var("y", "k"))
    param.save(tmp_path / "before.pt")
    param(field("float64", n=5, lev=4))
    param.save(tmp_path / "after.pt")
    assert (tmp_path / "before.pt").read_bytes() == (tmp_path / "after.pt").read_bytes()


def test_a_call_is_few_frames_from_the_model():
    def count(x):
        frames = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
        return x * 0 + sum(name.startswith("ftorch_dask") for name in frames)

    depth = fd.Parameterization(Lambda(count), "u", "y")(field(n=5), optimize=False).y
    assert 0 < depth.max() <= 9


class Pair(nn.Module):
    def forward(self, a, b):
        return a.transpose(1, 2), a.sum([1, 2]) + b


def test_map_blocks():
    a, b = field(n=7, i=2, j=3).values, np.arange(7)
    swapped, total = fd.map_blocks(Pair(), da.from_array(a, (3, 1, 2)), da.from_array(b, 4))
    np.testing.assert_array_equal(swapped, a.transpose(0, 2, 1))
    np.testing.assert_allclose(total, a.sum((1, 2)) + b, atol=1e-6)
    lone = fd.map_blocks(mlp(3, 5), da.from_array(a, (3, 2, 3)), batch_size=2)
    assert lone.chunks == ((3, 3, 1), (2,), (5,))
    np.testing.assert_allclose(lone, plain(mlp(3, 5), a), atol=1e-6)
    with pytest.raises(ValueError, match="one length"):
        fd.map_blocks(Pair(), da.ones((3, 2, 2)), da.ones(4))


def test_fill_grows_linearly_with_the_variables():
    def operations(n):
        inputs, outputs = (Concat(*(f"{side}{i}" for i in range(n))) for side in "vo")
        param = fd.Parameterization(nn.Linear(n, n), inputs, outputs, missing="fill")
        data = xr.Dataset({f"v{i}": field(s=5) for i in range(n)})
        param(data, optimize=False)
        with torch.profiler.profile() as profile:
            param(data, optimize=False)
        return len(profile.events())

    assert operations(40) < 4.5 * operations(10)
