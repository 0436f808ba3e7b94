import threading
import warnings
import weakref
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scores as peer
import xarray as xr
from hypothesis import given, strategies as st
from support import FEWER, chunkings, field, mlp

import ftorch_dask as fd

SIZES = {"time": 5, "lev": 3, "y": 7, "x": 11}
LAT = np.linspace(-75, 75, 6)


def expected(predicted, truth, over, weights=None):
    """The metrics by the `scores` package, and by xarray for the two that it lacks."""
    predicted, truth = predicted.astype(float).compute(), truth.astype(float).compute()
    how, more = {"reduce_dims": list(over), "weights": weights}, {}
    if "member" in predicted.dims:
        variance = predicted.var("member", ddof=1).where(truth.notnull())
        more["crps"] = peer.probability.crps_for_ensemble(
            predicted, truth, "member", method="fair", **how
        )
        more["spread"] = peer.continuous.additive_bias(variance, 0 * truth, **how) ** 0.5
        predicted = predicted.mean("member")
    own = peer.continuous
    every = xr.ones_like(truth) if weights is None else weights
    square = own.mse(predicted, truth, **how)
    found = {
        "count": (truth.notnull() & (every > 0)).sum(over),
        "bias": own.additive_bias(predicted, truth, **how),
        "mae": own.mae(predicted, truth, **how),
        "rmse": own.rmse(predicted, truth, **how),
        "r2": 1 - square / truth.weighted(every).var(over),
        "correlation": xr.corr(predicted, truth, over, weights),
    }
    if weights is None:
        found["correlation"] = own.correlation.pearsonr(predicted, truth, reduce_dims=list(over))
    return xr.concat([*(found | more).values()], xr.Variable("metric", [*found, *more]))


def assert_scores(found, wanted, rtol=1e-9):
    found = found.compute().reset_coords(drop=True)
    wanted = wanted.reset_coords(drop=True).transpose(*found.dims)
    xr.testing.assert_allclose(found, wanted, rtol=rtol, atol=1e-12)


def pair(**sizes):
    truth = field(**sizes).rename("a")
    return (truth + 0.2 + 0.5 * field(seed=1, **sizes)).rename("a"), truth


@pytest.fixture
def world():
    """A prediction and its truth, on a regular grid with dates."""
    coords = {"time": xr.date_range("2000", periods=6), "lev": [850.1, 500, 200], "lat": LAT}
    both = pair(time=6, lev=3, lat=6, lon=8)
    return [x.assign_coords(coords | {"lon": 45 * np.arange(8)}).to_dataset() for x in both]


@given(
    chunkings(SIZES, empty=True),
    st.none() | chunkings(SIZES),
    st.lists(st.sampled_from(list(SIZES)), min_size=1, unique=True),
    st.none() | st.lists(st.sampled_from(list(SIZES)), min_size=1, unique=True),
    st.permutations(list(SIZES)),
    st.booleans(),
    st.sampled_from([0, 4]),
)
def test_metrics_are_those_of_scores(ours, theirs, over, along, order, land, members):
    predicted, truth = pair(**SIZES)
    if land and {"y", "x"} & set(over):
        truth = truth.where(np.arange(77).reshape(7, 11) % 6 > 0)
    if members:
        predicted = (predicted + field(seed=2, member=members, **SIZES)).chunk(member=3)
    weights = along and 0.1 + abs(field("float64", 3, **{dim: SIZES[dim] for dim in along}))
    given_truth = truth.transpose(*order).chunk(theirs) if theirs else truth.transpose(*order)
    how = {"weights": "none" if along is None else weights}
    found = fd.score(predicted.chunk(ours), given_truth, over, **how).a
    assert_scores(found, expected(predicted, truth, over, weights))


def test_r2_is_the_efficiency_of_scores():
    predicted, truth = (x.astype(float) for x in pair(**SIZES))
    r2 = fd.score(predicted, truth, ["time", "x"]).a.sel(metric="r2", drop=True)
    assert_scores(r2, peer.continuous.nse(predicted, truth, reduce_dims=["time", "x"]))


@pytest.mark.parametrize("chunks", [-1, 1, 7])
def test_a_large_mean_loses_no_digits(chunks):
    predicted, truth = (1e5 + x for x in pair(time=30, x=999))
    assert truth.dtype == "float32"
    found = fd.score(predicted.chunk(time=chunks), truth).a
    assert_scores(found, expected(predicted - 1e5, truth - 1e5, truth.dims))


@pytest.mark.parametrize("constant", [0.0, 0.1, 1e5 / 3])
def test_a_constant_has_no_r2_and_no_correlation(constant):
    varied, weights = field("float64", time=9, x=101), 0.1 + abs(field(x=101))
    same = xr.full_like(varied, constant).where(varied > -1)
    with warnings.catch_warnings(action="error"):
        found = fd.score(varied.chunk(time=2, x=40), same, weights=weights)["values"].compute()
        flat = fd.score(same.fillna(constant).chunk(time=2), varied)["values"].compute()
    assert found.isnull().values.tolist() == [False] * 4 + [True] * 2
    assert flat.isnull().values.tolist() == [False] * 5 + [True]


def test_a_perfect_model():
    truth = 1e5 + field(time=4, x=100).rename("a")
    found = fd.score(truth.chunk(time=1), truth).a.values
    np.testing.assert_allclose(found, [400, 0, 0, 0, 1, 1], rtol=1e-15)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("members", [{}, {"member": 3}])
def test_a_model_that_blew_up_gets_no_score(bad, members):
    predicted, truth = pair(time=4, lev=2, x=70)
    predicted = predicted.expand_dims(members).copy()
    predicted[{"time": 2, "x": 5}], truth[2, 0, 5] = bad, np.nan
    with warnings.catch_warnings(action="error"):
        found = fd.score(predicted.chunk(time=1), truth, ["time", "x"]).a.compute()
    assert found[0].values.tolist() == [279, 280]
    assert np.isfinite(found[:, 0]).all()
    assert not np.isfinite(found[1:, 1]).any()


def test_cells_with_no_weight_or_no_truth_do_not_count():
    predicted, truth = pair(lev=2, x=20)
    weights = xr.DataArray(np.arange(20) // 5, dims="x")
    predicted[:, 0], truth[0, 9], truth[1] = np.nan, 9.969209968386869e36, np.nan
    with warnings.catch_warnings(action="error"):
        found = fd.score(predicted, truth.chunk(x=4), "x", weights=weights).a.compute()
    cells = [5, 6, 7, 8, *range(10, 20)]
    assert_scores(
        found[:, 0], expected(predicted[0, cells], truth[0, cells], ["x"], weights[cells])
    )
    np.testing.assert_equal(found[:, 1].values, [0] + [np.nan] * 5)


def test_integers_and_booleans():
    predicted, truth = pair(x=50)
    predicted, truth = (9 * predicted).astype("int8"), truth > 0
    assert_scores(fd.score(predicted, truth).a, expected(predicted, truth, ["x"]))


def test_several_models(world, no_compute):
    predicted, truth = world
    truth = truth.assign(b=truth.a.isel(lev=0, drop=True), unused=truth.a)
    ensemble = predicted + field(member=3)
    models = {"one": predicted.assign(b=truth.b, other=1).chunk(time=2), "three": ensemble.chunk()}
    lazy = fd.score(models, truth, ["time", "lat", "lon"], weights="none")
    assert {name: x.dims for name, x in lazy.items()} == {
        "a": ("model", "metric", "lev"),
        "b": ("model", "metric"),
    }
    found = lazy.compute(scheduler="sync")
    one, three = (found.sel(model=name) for name in models)
    with dask.config.set(scheduler="sync"):
        assert_scores(three.a, expected(ensemble.a, truth.a, ["time", "lat", "lon"]))
    np.testing.assert_array_equal(one.a.sel(metric="crps"), one.a.sel(metric="mae"))
    assert not one.a.sel(metric="spread").any()
    assert three.b.isnull().all()


def test_the_truths_own_members_are_plain_cells():
    predicted, truth = pair(member=3, x=9)
    found = fd.score(predicted, truth, "x").a
    assert found.sizes == {"metric": 6, "member": 3}
    np.testing.assert_allclose(found.sel(metric="bias"), (predicted - truth).mean("x"), atol=1e-6)


def test_default_weights_are_those_of_a_mean(world):
    predicted, truth = world
    days = xr.DataArray([1, 2, 1, 3, 1, 1], dims="time")
    ends = truth.time + xr.concat([0 * days, days], "nb") * np.timedelta64(1, "D")
    truth = truth.assign(time_bnds=ends.transpose("time", "nb"))
    truth.time.attrs["bounds"] = "time_bnds"
    over, cosine = ["time", "lat", "lon"], np.cos(np.radians(truth.lat))
    assert_scores(
        fd.score(predicted, truth, over).a, expected(predicted.a, truth.a, over, days * cosine)
    )

    truth["area"] = 1 + abs(field("float64", lat=6, lon=8))
    wanted = expected(predicted.a, truth.a, over, days * truth.area)
    assert_scores(fd.score(predicted, truth, over, weights="area").a, wanted)
    truth.a.attrs["cell_measures"] = "area: area"
    found = fd.score(predicted.assign(area=truth.area), truth.chunk(lat=2), over)
    assert list(found) == ["a"]
    assert_scores(found.a, wanted)
    # A DataArray is all of the weights, as it is to xarray.
    found = fd.score(predicted, truth, over, weights=cosine[::-1])
    assert_scores(found.a, expected(predicted.a, truth.a, over, cosine))


def test_an_oceans_areas_may_be_nan_on_land_alone():
    predicted, truth = pair(time=2, ncol=30)
    area = abs(field("float64", 4, ncol=30)).where(np.arange(30) > 4)
    data = xr.Dataset({"a": truth.where(area > 0).assign_attrs(cell_measures="area: s"), "s": area})
    wanted = expected(predicted, data.a, truth.dims, area.fillna(0))
    assert_scores(fd.score(predicted, data).a, wanted)
    for weights in (area, -area.fillna(0)):
        with pytest.raises(ValueError, match="weights must be finite"):
            fd.score(predicted, truth, weights=weights.chunk()).compute()


@given(chunkings({"time": 4, "ncol": 60}), st.booleans())
@FEWER
def test_bins_on_any_grid(chunks, lazy):
    predicted, truth = pair(time=4, lev=2, ncol=60)
    lat, area = 30 * field(seed=5, ncol=60).clip(-2, 2).round(), 1 + abs(field(seed=6, ncol=60))
    data = xr.Dataset({"a": truth, "lat": lat.assign_attrs(units="degrees_north"), "area": area})
    by = {"lat": [-60, -30, -20, 30]}
    found = fd.score(
        predicted.chunk(chunks), data.chunk() if lazy else data, "time", weights="area", by=by
    ).a.compute()
    assert found.dims == ("metric", "lat_bins", "lev")
    assert found.lat_bins.values.tolist() == [-45, -25, 5]
    for n, inside in {0: lat <= -30, 2: (lat >= 0) & (lat <= 30)}.items():
        a, b, weights = (x.isel(ncol=inside) for x in (predicted, truth, area.astype(float)))
        assert_scores(found[:, n], expected(a, b, ["time", "ncol"], weights))
    np.testing.assert_equal(found[:, 1, 0].values, [0] + [np.nan] * 5)


def test_bins_of_two_coordinates_can_be_written(world, tmp_path):
    predicted, truth = world
    by = {"lat": [-90, 0, 90], "lon": [0, 100, 200, 360]}
    fd.write(fd.score(predicted.chunk(lon=3), truth, "time", by=by), tmp_path / "scores.nc")
    a, b = (x.a.sel(lat=slice(0, 90), lon=slice(100, 200)) for x in world)
    wanted = expected(a, b, ["time", "lat", "lon"], np.cos(np.radians(b.lat)))
    assert_scores(xr.load_dataset(tmp_path / "scores.nc").a.sel(lat_bins=45, lon_bins=150), wanted)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize("lazy", [False, True])
def test_the_truth_is_matched_by_its_labels(world, calendar, lazy):
    dates = xr.date_range("2000", periods=6, calendar=calendar, use_cftime=True)
    predicted, truth = (x.assign_coords(time=dates) for x in world)
    some = predicted.isel(time=[4, 0, 1])
    wanted = expected(some.a, truth.a.isel(time=[4, 0, 1]), ["time", "lon"])
    other = (
        truth.assign_coords(lev=truth.lev.astype("float32"))
        .sortby("lev")
        .isel(lat=[1, 0, 2, 3, 5, 4])
    )
    if calendar == "standard":
        other = other.convert_calendar("standard", use_cftime=False)
    assert_scores(fd.score(some, other.chunk(time=2) if lazy else other, ["time", "lon"]).a, wanted)


def test_what_has_no_labels_lies_as_the_truth_does(world):
    predicted, truth = (x.a for x in world)
    turned, bare = predicted.isel(lat=slice(None, None, -1)), predicted.drop_vars("lat")
    weights = xr.DataArray(np.arange(6.0), dims="lat")
    wanted = expected(predicted, truth, ["time", "lat"], weights)
    for models in ({0: bare, 1: turned}, {0: turned, 1: bare}):
        found = fd.score(models, truth, ["time", "lat"], weights=weights).a
        for model in models:
            assert_scores(found.sel(model=model), wanted)
    found = fd.score(bare, truth, ["time", "lat"], weights=weights.assign_coords(lat=LAT)[::-1])
    assert_scores(found.a, wanted)


def test_lazy_latitudes_are_compared():
    lat = field("float64", 2, ncol=9).chunk()
    predicted, truth = (x.assign_coords(lat=lat) for x in pair(ncol=9))
    found = fd.score(predicted, truth.assign_coords(lat=lat.astype("f4")), weights="none")
    assert_scores(found.a, expected(predicted, truth, ["ncol"]))
    with pytest.raises(ValueError, match="another 'lat'"):
        fd.score({"bare": predicted.drop_vars("lat"), "b": predicted}, truth[::-1], weights="none")


def test_dask_computes_a_lazy_latitude_that_the_model_takes_too(tmp_path):
    given = xr.Dataset({x: field(time=2, n=7, seed=ord(x)) for x in "ab"}, {"lat": field(n=7)})
    given.to_netcdf(tmp_path / "in.nc")
    param = fd.Parameterization(mlp(2, 1), fd.Concat("a", "lat"), fd.Concat("b"))
    with xr.open_dataset(tmp_path / "in.nc", chunks={}) as data:
        for lazy in (param(data), param(data).b, fd.score(param(data), data, "time")):
            xr.testing.assert_identical(*dask.compute(lazy), lazy.compute())
        xr.testing.assert_equal(*dask.compute(param(data)), param(given))


def test_bins_of_float32_labels_of_longitudes_and_of_dates(world, tmp_path):
    def counts(data, **by):
        fd.score(data, data, weights="none", by=by).to_netcdf(tmp_path / "scores.nc")
        return xr.load_dataset(tmp_path / "scores.nc").a.sel(metric="count").values.tolist()

    cells = field(n=4).assign_coords(sigma=("n", np.float32([-0.1, 0.1, 0.2, 0.3]))).rename("a")
    assert counts(cells, sigma=[-0.1, 0.1, 0.3]) == [2, 2]
    ring = world[1].isel(time=0, lev=0, lat=0)  # from 0 to 315 degrees east
    assert counts(ring, lon=[-180, -60, 60, 180]) == [2, 3, 3]
    assert counts(ring.assign_coords(lon=ring.lon - 180), lon=[100, 200, 300]) == [2, 2]
    days = world[1].isel(lev=0, lat=0, lon=0)
    assert counts(days, time=days.time[[0, 2, 5]]) == [3, 3]


def test_models_must_share_units_that_the_truth_leaves_blank():
    predicted, truth = (x.astype(float) for x in pair(x=20))
    models = {
        "m": predicted.assign_attrs(units="m"),
        "mm": (1e3 * predicted).assign_attrs(units="mm"),
    }
    with pytest.raises(ValueError, match="Give the truth its units"):
        fd.score(models, truth.assign_attrs(units=""))
    found = fd.score(models | {"mm": predicted}, truth.assign_attrs(units="")).a
    assert_scores(found.sel(model="mm"), expected(predicted, truth, ["x"]))
    assert found.error_units == "m"
    assert fd.score(truth.assign_attrs(units=1), truth.assign_attrs(units="%")).a.error_units == "%"


def test_a_truth_in_a_file_is_read_by_the_chunk(world, tmp_path):
    predicted, truth = world
    truth.to_netcdf(tmp_path / "truth.nc")
    with xr.open_dataset(tmp_path / "truth.nc") as stored:
        found = fd.score(predicted.chunk(time=2), stored, "time").a
        assert_scores(found, expected(predicted.a, truth.a, ["time"]))
        assert not stored.a.variable._in_memory


@pytest.mark.parametrize(("units", "factor", "offset"), [("mK", 1e3, 0), ("degC", 1, -273.15)])
def test_scores_are_in_the_truths_units(units, factor, offset):
    predicted, truth = (280 + x.astype(float) for x in pair(x=20))
    converted = (factor * predicted + offset).assign_attrs(units=units)
    found = fd.score(converted, truth.assign_attrs(units="K")).a
    assert found.attrs == {"error_units": "K"}
    assert_scores(found, expected(predicted, truth, ["x"]))


REFUSED = {
    "has none of those": lambda p, t: (p.rename(a="b"), t, {}),
    "cannot be converted": lambda p, t: (
        p.a.assign_attrs(units="m"),
        t.a.assign_attrs(units="K"),
        {},
    ),
    "'lev' has .* in the prediction": lambda p, t: (p, t.assign_coords(lev=100 * t.lev), {}),
    "'lat' has .* in the prediction": lambda p, t: (p.isel(lat=slice(3)), t, {}),
    "'time' has ..2000-01-01": lambda p, t: (p, t.isel(time=slice(1, None)), {}),
    "another calendar": lambda p, t: (p, t.convert_calendar("noleap"), {}),
    "repeats a label": lambda p, t: (p, t.isel(time=[0, *range(6)]), {}),
    "along 'level'": lambda p, t: (p, t.rename(lev="level"), {}),
    "along 'lon'": lambda p, t: (p, t.drop_vars("lon").isel(lon=slice(3)), {}),
    "another 'lev'": lambda p, t: (p.isel(lev=0), t.isel(lev=1), {}),
    "another 'z'": lambda p, t: (
        p.assign_coords(z=("lat", LAT)),
        t.assign_coords(z=("lat", -LAT)),
        {},
    ),
    "same at any 'lev'": lambda p, t: (p, t.isel(lev=1), {}),
    "same at any 'step'": lambda p, t: (p.expand_dims(step=pd.to_timedelta([0, 1], "D")), t, {}),
    "same at any 'lead'": lambda p, t: (p.assign_coords(lead=((), 24, {"units": "hours"})), t, {}),
    "have a gap": lambda p, t: (
        *(x.isel(lat=[0, 1, 4, 5]) for x in (p, t)),
        {"over": "lat"},
    ),
    "NumPy's times": lambda p, t: (p, t, {"by": {"time": ["2000-01-01", "2000-01-03"]}}),
    "the same cells": lambda p, t: ({"a": p.isel(time=[0]), "b": p}, t, {}),
    "not decoded": lambda p, t: (p, t.a.assign_attrs(scale_factor=2), {}),
    "is empty": lambda p, t: (p.isel(time=[]), t, {}),
    "must be finite": lambda p, t: (p, t, {"weights": t.lat}),
    "be finite, and": lambda p, t: (p, t, {"weights": t.lat.where(t.lat > 0)}),
    "not negative": lambda p, t: (p, t, {"weights": "lat"}),
    "in the weights": lambda p, t: (p, t, {"weights": abs(t.lat[:3])}),
    "no 'area'": lambda p, t: (p, t, {"weights": "area"}),
    "needs the cells' sizes": lambda p, t: (p, t, {"over": "lev"}),
    "over has": lambda p, t: (p, t, {"over": "ncol"}),
    "rising edges": lambda p, t: (p, t, {"by": {"lat": [90, 0]}}),
    "no 'height'": lambda p, t: (p, t, {"by": {"height": [0, 1]}}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refused_before_any_compute(world, words, no_compute):
    for x in world:
        x.lev.attrs["units"] = "hPa"
    predicted, truth, how = REFUSED[words](*(x.chunk(time=2) for x in world))
    with pytest.raises(ValueError, match=words):
        fd.score(predicted, truth, **{"over": ["time", "lat"][: 1 + ("weights" in how)]} | how)


def test_other_types_are_refused(world):
    for predicted, weights in [([world[0]], None), ({}, None), (world[0], np.ones(6))]:
        with pytest.raises(TypeError, match="DataArray"):
            fd.score(predicted, world[1], weights=weights)
    with pytest.raises(TypeError, match="complex"):
        fd.score(1j * world[0], world[1])
    with pytest.raises(TypeError, match="its edges"):
        fd.score(*world, by="lat")


def test_any_key_names_a_model(world):
    models = {("mlp", 2): world[0], 3: world[1]}
    assert list(fd.score(models, world[1], "time").model.values) == list(models)


class Archive:
    """Lazy variables that count their reads, and the most chunks that were in memory at once."""

    def __init__(self):
        self.reads, self.alive, self.most, self.lock = Counter(), 0, 0, threading.RLock()

    def watched(self, block):
        with self.lock:
            self.alive += 1
            self.most = max(self.most, self.alive)
        weakref.finalize(block, self.freed)
        return block

    def freed(self):
        with self.lock:
            self.alive -= 1

    def __dask_tokenize__(self):
        return id(self)

    def read(self, name, shape, block_id=None):
        self.reads[name, block_id] += 1
        return self.watched(np.random.default_rng(block_id).random(shape, "float32"))

    def open(self, names, steps, length=1):
        chunks, meta = ((length,) * (steps // length), (3,), (40,)), np.empty((0,) * 3, "float32")
        lazy = (
            da.map_blocks(self.read, x, (length, 3, 40), chunks=chunks, meta=meta) for x in names
        )
        variables = {name: (("time", "lev", "x"), x) for name, x in zip(names, lazy, strict=True)}
        return xr.Dataset(variables, {"time": xr.date_range("2000", periods=steps, freq="h")})


def column_model(seed, **more):
    outputs = fd.Concat(fd.Var("a", "lev", std=1e-6), fd.Var("b", "lev"))
    return fd.Parameterization(mlp(3, 8, 6, seed=seed), fd.Var("T", "lev"), outputs, **more)


@pytest.mark.parametrize("page", [False, True])
def test_three_models_take_one_pass(page, tmp_path):
    archive = Archive()
    data = archive.open(["T", "a", "b"], 6)
    predicted = {seed: column_model(seed)(data) for seed in range(3)}
    before = fd.worker_table().samples.item()
    if page:
        fd.report(predicted, data, tmp_path / "report.html")
    else:
        fd.score(predicted, data, ["time", "x"]).compute()
    assert list(archive.reads.values()) == [1] * 18
    assert fd.worker_table().samples.item() - before == 3 * 6 * 40


@pytest.fixture
def archive(monkeypatch):
    """It also watches each chunk that a model or a rollout makes."""
    from ftorch_dask._engine.graph import layers
    from ftorch_dask._workflows.rollout.stepping import Stepper

    archive = Archive()

    def watch(owner, name):
        own = getattr(owner, name)

        def run(*args, **kwargs):
            archive.watched((results := own(*args, **kwargs))[0])
            return results

        monkeypatch.setattr(owner, name, run)

    watch(layers, "run_chunk")
    watch(Stepper, "__call__")
    with dask.config.set(num_workers=3):
        yield archive


def test_memory_is_flat(archive):
    data = archive.open(["T", "a", "b"], 150)
    fd.score({x: column_model(x)(data) for x in range(3)}, data, ["time", "x"]).compute()
    assert 0 < archive.most <= 30


@pytest.mark.parametrize(("over", "length"), [(["x"], 2), (["time", "x"], 5)])
def test_memory_is_flat_in_long_rollouts(archive, over, length):
    truth, forcing = archive.open(["T", "b"], 200, length), archive.open(["f"], 200, 2)
    inputs = fd.Concat(fd.Var("T", "lev"), fd.Var("f", "lev"))
    how = {"initial": {"T": 0}, "tendencies": {"a": "T"}}
    models = {x: column_model(0).replace(model=mlp(6, 6, seed=x), inputs=inputs) for x in range(2)}
    runs = {x: model.rollout(forcing, "time", **how) for x, model in models.items()}
    found = fd.score(runs, truth, over).compute()
    assert 0 < archive.most <= 30
    assert {n for (name, _), n in archive.reads.items() if name != "f"} == {1}
    assert_scores(found.b.sel(model=1), expected(runs[1].b, truth.b, over))


def hindcast(truth, **options):
    starts = truth[["T"]].isel(time=[0, 3, 4]).rename(time="start")
    inputs = fd.Concat(fd.Var("T", "lev"), fd.Var("f", "lev"), fd.Noise("z"))
    param = fd.Parameterization(mlp(7, 3), inputs, fd.Var("rate", "lev", std=1e-5))
    how = {"steps": 8, "every": 2, "tendencies": {"rate": "T"}, "seed": 0}
    return param.rollout(truth, "time", initial=starts, **how | options)


@pytest.mark.parametrize(("calendar", "lazy"), [("standard", False), ("360_day", True)])
def test_a_hindcast_is_scored_by_lead_time(calendar, lazy):
    data = Archive().open(["T", "f"], 12, 2)
    data["time"] = xr.date_range("2000", periods=12, freq="6h", calendar=calendar)
    out, truth = hindcast(data, members=3), data if lazy else data.compute()
    found = fd.score(out, truth, ["start", "x"])["T"]
    assert list(found.indexes["time"]) == list(pd.to_timedelta([0, 12, 24, 36], "h"))
    then = data["T"].compute().rename(time="date").sel(date=out.valid_time)
    wanted = expected(out["T"], then, ["start", "x"])
    assert_scores(found, wanted)
    assert not found.sel(metric="rmse")[0].any()
    assert_scores(fd.score(out, then, ["start", "x"])["T"], wanted)
    assert_scores(fd.score(out.isel(time=2), truth, ["start", "x"])["T"], wanted.isel(time=2))
    assert_scores(fd.score(out, truth, ["start", "x"])["T"].isel(time=3), wanted.isel(time=3))
    # As GRIB files have it: the starts are the time, so their labels alone would match.
    grib = out.rename(time="step").rename(start="time")
    assert_scores(fd.score(grib, truth, ["time", "x"])["T"].rename(step="time"), wanted)
    # Neither the start dates of a baseline nor those of the weights are valid times.
    models = {"run": out, "persistence": then.isel(time=0, drop=True).broadcast_like(then)}
    weights = out.start.copy(data=[1, 2, 3])
    still = fd.score(models, truth, ["start", "x"], weights=weights)["T"].sel(model="persistence")
    assert_scores(still[:6], expected(models["persistence"], then, ["start", "x"], weights))
    one = fd.score(out.isel(start=1), truth, "x")["T"]
    assert_scores(one, expected(out["T"].isel(start=1), then.isel(start=1), ["x"]))
    with pytest.raises(ValueError, match="'valid_time' has .* in the prediction"):
        fd.score(out, truth.isel(time=slice(10)), "start")


def test_a_baseline_may_come_before_the_forecast():
    data = Archive().open(["T", "f"], 12, 2)
    out = hindcast(data)["T"]
    still = out.isel(time=0, drop=True).broadcast_like(out)  # whose valid times are its starts
    models = {"zero": 0 * out.drop_vars("valid_time"), "still": still, "run": out}
    found = fd.score(models, data, ["start", "x"])["T"]
    then = data["T"].compute().rename(time="date").sel(date=out.valid_time)
    for name, x in models.items():
        assert_scores(found.sel(model=name)[:4], expected(x, then, ["start", "x"])[:4])
    with pytest.raises(ValueError, match="same at any 'time'"):
        fd.score(still, data, ["start", "x"])


@pytest.mark.parametrize("new", ["T", "T_new"])
def test_a_state_that_is_labelled_a_step_early_is_refused(new, tmp_path):
    data, net = Archive().open(["T"], 4), mlp(3, 3)
    param = fd.Parameterization(net, fd.Var("T", "lev"), fd.Var(new, "lev"), state={new: "T"})
    out = param.rollout(data, "time")
    fd.write(out, tmp_path / "run.nc")
    for result in (out, xr.load_dataset(tmp_path / "run.nc"), out.isel(time=[1]), param(data)):
        with pytest.raises(ValueError, match="one step after its label"):
            fd.score(result.rename({new: "T"}), data, "x")
    # The remedy. Two runs need none, since they are labelled alike.
    found = fd.score(out[new], data["T"].shift(time=-1).rename("next"), "x").next
    ahead = data["T"][1:].assign_coords(time=data.time[:-1])
    assert_scores(found[:, :-1], expected(out[new][:-1], ahead, ["x"]))
    assert not fd.score(out.compute(), out.compute())[new].sel(metric="rmse")


@pytest.mark.slow
def test_on_a_cluster(client, tmp_path):
    dates = {"time": xr.date_range("2000", periods=12)}
    data = xr.Dataset({x: field(time=12, lev=3, x=5, seed=ord(x)) for x in "Tf"}, dates)
    out = hindcast(data.chunk(time=2))
    then = data["T"].rename(time="date").sel(date=out.valid_time)
    for truth in (data, data.chunk(time=5)):
        found = fd.score(out, truth, ["start", "x"])["T"]
        assert_scores(found, expected(out["T"], then, ["start", "x"]))
    table = fd.report(out, truth, tmp_path / "report.html")
    assert table.mae.item() == pytest.approx(float(abs(out["T"] - then).mean()))


def test_climsims_table(published_data, tmp_path):
    """The recipe, on the real inputs and made-up outputs, against the method in plain NumPy."""
    import climsim
    import climsim_scores

    data, rng = climsim.open_steps(), np.random.default_rng(0)
    after = xr.Dataset({f"state_{x}": data[f"state_{x}"] for x in ("t", "q0001")}).compute()
    after = after.assign(dict.fromkeys(climsim.SCALARS, data.pbuf_SHFLX.compute()))
    after = after.map(lambda x: x * rng.normal(1, 0.01, x.shape)).drop_vars(after.coords)
    files = [tmp_path / f"{n}.nc" for n in range(data.sizes["time"])]
    for n, file in enumerate(files):
        after.isel(time=n).to_netcdf(file)
    truth = climsim_scores.targets(files, data)
    predicted = truth.compute().map(lambda x: x * rng.normal(0.9, 0.1, x.shape))
    table = climsim_scores.table(predicted.chunk(time=1), truth, data)
    assert len(table) == 10

    a, b, ps, area = (data[x].values for x in ("hyai", "hybi", "state_ps", "area"))
    mass = np.diff(1e5 * a[:, None] + b[:, None] * ps[:, None], axis=1) / 9.80616
    cases = {
        "ptend_t": ((after.state_t.values - data.state_t.values) / 1200, 1004.64 * mass),
        "ptend_q0001": (
            (after.state_q0001.values - data.state_q0001.values) / 1200,
            2.501e6 * mass,
        ),
        "cam_out_PRECC": (after.cam_out_PRECC.values, 2.501e9),
        "cam_out_NETSW": (after.cam_out_NETSW.values, 1),
    }
    for name, (true, factor) in cases.items():
        x, y = (each * factor * area / area.mean() for each in (true, predicted[name].values))
        r2 = 1 - ((y - x) ** 2).sum(0) / ((x - x.mean(0)) ** 2).sum(0)
        wanted = abs(y - x), ((y - x) ** 2).mean(0) ** 0.5, r2, y - x
        np.testing.assert_allclose(table.loc[name], [each.mean() for each in wanted], 1e-8)


def days(count=8):
    time = xr.date_range("2001", periods=count)
    return field(time=count, x=4).to_dataset(name="a").assign_coords(time=time)


@pytest.mark.parametrize("named", [True, False])
def test_a_hindcast_takes_weights_at_its_valid_times(named):
    truth = days().assign(ok=("time", [1, 1, 0, 0, 1, 1, 1, 1]))
    param = fd.Parameterization(mlp(1, 1), fd.Concat("a"), fd.Concat("rate"))
    starts = truth[["a"]].isel(time=[0, 1, 4]).rename(time="start")
    run = param.rollout(truth, "time", initial=starts, steps=3, tendencies={"rate": "a"})
    found = fd.score(run, truth, ["start", "x"], weights="ok" if named else truth.ok)
    assert found.a.sel(metric="count").values.tolist() == [12, 8, 4]
    found = fd.score({"run": run.isel(time=1), "persistence": starts}, truth)
    error = starts.a.values - truth.a.values[[1, 2, 5]]
    assert found.a.sel(model="persistence", metric="bias") == pytest.approx(error.mean())


def test_equal_numbers_in_other_units_are_other_labels():
    def labelled(dim, **attrs):
        return field(**{dim: 4}).assign_coords({dim: (dim, np.arange(4.0), attrs)})

    truth = labelled("time", units="days since 2001-01-01")
    for other in (
        {"units": "days since 2001-01-03"},
        {"units": "days since 2001-01-01", "calendar": "360_day"},
    ):
        with pytest.raises(ValueError, match="in the truth"):
            fd.score(labelled("time", **other), truth)
    with pytest.raises(ValueError, match="other units"):
        fd.score(labelled("lev", units="m"), labelled("lev", units="hPa"))
    fd.score(labelled("lev", units="mbar"), labelled("lev", units="hPa"))


def test_a_truth_of_one_date_serves_only_that_date():
    truth = days(3)
    forecast = truth.rename(time="valid_time").swap_dims(valid_time="step")
    for wrong in (forecast, forecast.isel(step=2)):
        with pytest.raises(ValueError, match="of one date"):
            fd.score(wrong, truth.isel(time=0))
    assert fd.score(forecast.isel(step=0), truth.isel(time=0)).a.sel(metric="rmse") == 0


@pytest.mark.parametrize("name", ["lat", "lat_coord"])
def test_columns_in_another_order_than_the_truths_data_variables(name):
    truth = xr.Dataset({"a": field(n=4), "lat": ("n", [30.0, 10, 20, 0])})
    predicted = truth.rename(lat=name).set_coords(name)
    assert fd.score(predicted, truth, weights="none").a.sel(metric="rmse") == 0
    with pytest.raises(ValueError, match=f"another '{name}'"):
        fd.score(predicted.sortby(name), truth, weights="none")


def test_bins_of_longitudes_in_radians():
    lon = "n", np.linspace(0.1, 6.2, 10), {"units": "radians", "standard_name": "longitude"}
    truth = field(n=10).rename("a").assign_coords(lon=lon)
    found = fd.score(truth, truth, weights="none", by={"lon": [-np.pi, 0, np.pi]})
    assert found.a.sel(metric="count").values.tolist() == [5, 5]


@pytest.mark.parametrize("steps", [[0, 1, 2, 3, 6, 7], [1, 0, 2, 3]])
def test_the_truth_may_be_uneven_where_nothing_is_predicted(steps):
    predicted, truth = days().isel(time=[0, 1, 2]) + 1, days().isel(time=steps)
    assert fd.score(predicted, truth).a.sel(metric="bias") == pytest.approx(1)


@pytest.mark.parametrize("steps", [{"step": [0, 1]}, {"lead_time": 2}])
def test_steps_that_are_only_counted_are_not_scored_against_their_start(steps):
    truth = xr.Dataset({"u": field(time=3)}, {"time": xr.date_range("2001", periods=3)})
    with pytest.raises(ValueError, match="valid_time"):
        fd.score(truth.expand_dims(steps), truth)


def test_a_valid_time_that_repeats_the_labels_leaves_the_months_their_lengths():
    ends = xr.date_range("2001", periods=4, freq="MS")
    variables = {"u": ("time", [0, 1, 0.0]), "ends": (("time", "two"), np.c_[ends[:-1], ends[1:]])}
    truth = xr.Dataset(variables, {"time": ("time", ends[:-1], {"bounds": "ends"})})
    found = fd.score((0 * truth.u).assign_coords(valid_time=truth.time), truth)
    assert float(found.u.sel(metric="bias")) == pytest.approx(-28 / 90)


@pytest.mark.parametrize("names", [["z", "y"], [True, False]])
def test_models_keep_their_order_where_one_lacks_a_variable(names):
    truth = xr.Dataset({"a": field(n=3), "b": field(n=3)})
    found = fd.score(dict(zip(names, [truth + 1, truth[["a"]]], strict=True)), truth)
    assert found.model.values.tolist() == names
    np.testing.assert_allclose(found.a.sel(metric="bias"), [1, 0], atol=1e-6)
