"""Rollouts that follow their labels: dated starts, hindcasts, segments and resumed runs."""

import collections
import datetime

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import Lambda, chunkings, field, mlp
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Noise, Var
from ftorch_dask._workflows.rollout import stepping
from ftorch_dask._workflows.rollout.resuming import continued

BUCKET = fd.Parameterization(Lambda(torch.add), ["h", "f"], "total", state={"total": "h"})
HEATER = fd.Parameterization(Lambda(lambda T, f: 0 * T + f), ["T", "f"], "rate")
EULER = {"tendencies": {"rate": "T"}}
CALENDARS = ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]
KINDS = ["numpy", "seconds", *CALENDARS, "leads", "numbers", "noleap numbers", "hours"]


def times(kind, steps):
    """Label these steps of 6 hours, which pass the end of February."""
    hours = 6 * np.array(steps)
    if kind.endswith("numbers"):
        calendar = {"calendar": "noleap"} if "noleap" in kind else {}
        return xr.Variable("time", 57 + hours / 24, {"units": "days since 2000-01-01"} | calendar)
    if kind in CALENDARS:
        (start,) = xr.date_range("1500-02-27", periods=1, calendar=kind, use_cftime=True)
        return xr.Variable("time", [start + datetime.timedelta(hours=int(n)) for n in hours])
    spans, start = hours.astype("m8[h]"), np.datetime64("2000-02-27", "ns")
    values = {"numpy": start + spans, "seconds": (start + spans).astype("M8[s]"), "leads": spans}
    return xr.Variable(
        "time", values.get(kind, hours), {"units": "hours"} if kind == "hours" else {}
    )


def forcing(labels):
    """f is the step's index, in two columns."""
    return xr.Dataset(
        {"f": (("time", "x"), np.arange(len(labels))[:, None] + [0.0, 0])}, {"time": labels}
    )


def zeros(**coords):
    sizes = {dim: n for x in coords.values() for dim, n in x.sizes.items()} | {"x": 2}
    return xr.Dataset({"h": (list(sizes), np.zeros(list(sizes.values())))}, coords)


@pytest.mark.parametrize("kind", KINDS)
def test_a_dated_start_and_dt_from_the_labels(kind, no_compute):
    data, start = forcing(times(kind, range(12))).chunk(time=5), times(kind, [9])
    for label in (start, start[0]):
        initial = zeros(time=label).rename(h="T")
        out = HEATER.rollout(data, "time", initial=initial, **EULER).compute(scheduler="sync")
        assert_array_equal(out["T"][:, 0], 21600 * np.array([0, 9, 19]))
        assert out.time.equals(data.time[9:])


@pytest.mark.parametrize("kind", KINDS)
def test_labels_that_do_not_fit_are_refused(kind, no_compute):
    def run(labels, initial=None, **options):
        data = forcing(times(kind, labels)).chunk()
        return HEATER.rollout(data, "time", initial=initial or {"T": 0}, **EULER | options)

    for words, call in {
        "dt is 3,600 s.* 21,600 s": lambda: run(range(4), dt=3600),
        "dt is 21,601 s": lambda: run(range(4), dt=21601, steps=1),
        "has a gap": lambda: run([0, 1, 2, 4]),
        "a gap or": lambda: run([0, 2, 3, 4], steps=2),
        "repeats a label": lambda: run([0, 1, 1, 2]),
        "steps backwards": lambda: run([2, 1, 0], dt=21600),
        "no one such step": lambda: run([0, 1], zeros(time=times(kind, [2])).rename(h="T")),
        "Give dt": lambda: run([0]),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
    assert run([0, 1, 2, 9], steps=3).sizes["time"] == 3  # that gap is never reached


def test_a_start_is_matched_across_forms_but_not_across_calendars():
    data = forcing(times("numbers", range(4)))
    out = BUCKET.rollout(data, "time", initial=zeros(time=times("numpy", [2])))
    assert_array_equal(out.total[:, 0], [2, 5])
    for kind in ("noleap numbers", "leads"):
        with pytest.raises(ValueError, match="initial is labelled with"):
            BUCKET.rollout(data, "time", initial=zeros(time=times(kind, [2])))
    with pytest.raises(ValueError, match="Give them one start"):
        starts = {"T": zeros(time=data.time[0]).h, "h": zeros(time=data.time[1]).h}
        SCHEME.rollout(data, "time", initial=starts, **EULER)


@pytest.mark.parametrize("kind", KINDS)
def test_steps_past_the_data_get_their_labels(kind):
    growth = fd.Parameterization(nn.Identity(), "f", "rate")
    data, options = forcing(times(kind, range(3))), {"steps": 9, "tendencies": {"rate": "f"}}
    data = data.assign_coords(valid_time=times("numpy", range(4, 7)))
    for start, dt in ((data, None), (data.isel(time=0), 21600)):
        out = growth.rollout(start, "time", every=2, dt=dt, **options)
        assert_array_equal(out.time, times(kind, range(0, 9, 2)))
        assert_array_equal(out.valid_time, times("numpy", range(4, 13, 2)))


def test_dates_in_another_coordinate():
    data = forcing(times("numbers", range(5))).rename_vars(time="XTIME").drop_indexes("XTIME")
    initial = zeros(XTIME=data.XTIME.variable[3]).rename(h="T")
    out = HEATER.rollout(data, "time", initial=initial, **EULER)
    assert_array_equal(out["T"][:, 0], [0, 3 * 21600])
    with pytest.raises(ValueError, match="has a gap"):
        BUCKET.rollout(data.isel(time=[0, 1, 2, 4]), "time", initial={"h": 0})


@pytest.mark.parametrize("kind", KINDS)
def test_a_start_that_is_only_near_a_step_is_refused(kind):
    data, start = forcing(times(kind, range(0, 800, 100))), times(kind, [301])
    with pytest.raises(ValueError, match="no one such step"):
        BUCKET.rollout(data, "time", initial=zeros(time=start[0]))


@pytest.mark.parametrize(
    "labels",
    [
        *(pd.period_range("2001", periods=6, freq=x) for x in "hDM"),
        pd.date_range("2001", periods=6).date,
        pd.to_datetime(["2001-01-16", "2001-02-15", *(f"2001-0{n}-16" for n in range(3, 7))]),
    ],
)
def test_periods_plain_dates_and_rough_months(labels):
    data = forcing(labels)
    with pytest.raises(ValueError, match="gap"):
        BUCKET.rollout(data.drop_isel(time=2), "time", initial={"h": 0})
    _, state = BUCKET.rollout(data, "time", initial={"h": 0}, steps=3, final=True)
    assert_array_equal(BUCKET.rollout(data, "time", initial=state).total[:, 0], [6, 10, 15])


def test_a_start_whose_lead_time_would_be_ignored_is_refused():
    dates, leads = times("numpy", range(4)), times("leads", range(4))
    forecast = forcing(leads).assign_coords(init=dates[0])
    several = forcing(leads).expand_dims(init=dates.values[:2])
    several = several.assign_coords(valid_time=several.init + several.time)
    for words, data, labels in [
        (
            "date 'time' and the lead time 'step'",
            forcing(dates),
            {"time": dates[0], "step": leads[2]},
        ),
        ("several 'time'", forcing(leads), {"time": xr.Variable("run", leads.values)}),
        ("another 'valid_time'", forecast, {"valid_time": dates[2]}),
        ("another 'valid_time'", several, {"valid_time": xr.Variable("init", dates.values[2:])}),
    ]:
        with pytest.raises(ValueError, match=words):
            BUCKET.rollout(data, "time", initial=zeros(**labels))
    out = BUCKET.rollout(forecast, "time", initial=zeros(valid_time=dates[2], time=leads[2]))
    assert_array_equal(out.total[:, 0], [2, 5])


@pytest.mark.parametrize("picked", [2, [2, 0]])
def test_starts_may_come_from_data_whose_dates_no_input_reads(picked):
    archive = zeros(time=times("numpy", range(4))).assign(f=("x", [1.0, 2]))
    out = BUCKET.rollout(archive, "lead", initial=archive.isel(time=picked), steps=2, dt=21600)
    assert_array_equal(out.total, np.broadcast_to([[1, 2], [2, 4]], out.total.shape))
    assert_array_equal(out.valid_time.isel(lead=1), archive.time.values[np.add(picked, 1)])


def test_a_short_run_is_not_taken_for_even_by_chance():
    days = (500 + np.arange(60) / 24).astype("float32")
    data = forcing(xr.Variable("time", days, {"units": "days since 2000-01-01"}))
    months = forcing(pd.date_range("2001-07", periods=6, freq="MS"))
    with pytest.raises(ValueError, match="counts months"):
        HEATER.rollout(months, "time", initial={"T": 0}, steps=3, **EULER)
    for first in range(8):
        options = {"initial": zeros(time=data.time[first].variable).rename(h="T"), "steps": 3}
        with pytest.raises(ValueError, match="give the true dt"):
            HEATER.rollout(data, "time", **options, **EULER)
        out = HEATER.rollout(data, "time", dt=3600, **options, **EULER)
        assert_array_equal(out["T"][1], 3600 * first)


def test_a_step_of_no_whole_milliseconds_needs_dt():
    data = forcing(pd.to_timedelta(np.arange(10) / 3, "s"))
    with pytest.raises(ValueError, match="give the true dt"):
        HEATER.rollout(data, "time", initial={"T": 0}, **EULER)
    assert_allclose(HEATER.rollout(data, "time", initial={"T": 0}, dt=1 / 3, **EULER)["T"][-1], 12)


def test_labels_that_a_file_has_rounded():
    days = (8000 + np.arange(30) / 24).astype("float32")
    data = forcing(xr.Variable("time", days, {"units": "days since 2000-01-01"}))
    with pytest.raises(ValueError, match="give the true dt"):
        HEATER.rollout(data, "time", initial={"T": 0}, **EULER)
    assert HEATER.rollout(data, "time", initial={"T": 0}, dt=3600, **EULER)["T"][2, 0] == 3600


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_months(calendar, share):
    edges = xr.date_range("2003-11", periods=9, freq="MS", calendar=calendar).values
    labels = edges[:-1] + share * (edges[1:] - edges[:-1])
    data = forcing(labels)
    _, state = BUCKET.rollout(data.isel(time=slice(4)), "time", initial={"h": 0}, final=True)
    assert state.time == labels[4]
    assert_array_equal(BUCKET.rollout(data, "time", initial=state).total[:, 0], [10, 15, 21, 28])
    unforced = BUCKET.rollout(data.isel(time=0, drop=True), "time", initial=state, steps=4)
    assert_array_equal(unforced.time, labels[4:])
    with pytest.raises(ValueError, match="has a gap"):
        BUCKET.rollout(data.drop_isel(time=3), "time", initial={"h": 0})
    with pytest.raises(ValueError, match="differ in length"):
        HEATER.rollout(data, "time", initial={"T": 0}, dt=30 * 86400, **EULER)


@pytest.mark.parametrize("kind", ["numpy", "360_day", "noleap numbers"])
@pytest.mark.parametrize("chunks", [None, 1, 4])
def test_each_start_reads_its_own_forcing(kind, chunks):
    data, firsts = forcing(times(kind, range(12))), np.array([5, 0, 6])
    data = data.chunk(time=chunks) if chunks else data
    labels = xr.Variable("start", data.time.values[firsts], data.time.attrs)
    index = firsts[:, None] + np.arange(6)
    # Dates along a dim may be its labels, or have been selected from the data.
    for initial in (zeros(start=labels), zeros(time=labels), zeros(start=labels).chunk(start=2)):
        out = BUCKET.rollout(data, "time", initial=initial)
        assert (out.total.dims, out.valid_time.dims) == (("start", "time", "x"), ("start", "time"))
        assert_array_equal(out.total[..., 0], index.cumsum(1))
        assert_array_equal(out.valid_time, data.time.values[index])
        assert_array_equal(out.time, times("leads", range(6)))
        assert_array_equal(out.start, labels)
    one = BUCKET.rollout(data, "time", initial=initial.isel(start=2), steps=6)
    xr.testing.assert_equal(one, out.isel(start=2))
    with pytest.raises(ValueError, match="only 6 from the last start"):
        BUCKET.rollout(data, "time", initial=initial, steps=7)


def test_forcing_by_lead_time_gives_valid_times():
    starts = xr.Variable("start", times("numpy", [0, 8]).values)
    data = forcing(times("leads", range(3))).expand_dims(start=starts.values)
    out = BUCKET.rollout(data, "time", initial=zeros(start=starts))
    assert_array_equal(out.valid_time, [times("numpy", range(n, n + 3)) for n in (0, 8)])


def test_a_hindcast_reads_each_chunk_once_and_spreads_out():
    reads = collections.Counter()

    def read(x, block_id):
        reads[block_id] += 1
        return x

    data = forcing(times("numpy", range(70))).chunk(time=5)
    data["f"].data = data.f.data.map_blocks(read, meta=data.f.data._meta)
    initial = zeros(start=xr.Variable("start", data.time.values[:50]))
    noisy = fd.Parameterization(
        Lambda(lambda h, f, z: h + f + z), ["h", "f", Noise("z")], "total", state={"total": "h"}
    )
    out = noisy.rollout(data, "time", initial=initial, steps=20, seed=0, members=8).total
    assert out.dims == ("member", "start", "time", "x")
    assert out.chunksizes["start"] == (1,) * 50
    noise = out.compute().diff("time") - (np.arange(50)[:, None] + np.arange(1, 20))[..., None]
    assert set(reads.values()) == {1}
    assert_allclose([noise.mean(), noise.std(), noise.std("start").mean()], [0, 1, 1], atol=0.03)


def test_small_increments_add_up():
    data = xr.Dataset({"T": ("x", np.float32([35])), "f": ("x", np.float32([1e-9]))})
    out = HEATER.rollout(data, "time", steps=1001, every=1000, dt=900, **EULER)
    assert out["T"].dtype == "float32"
    assert out["T"][1] == np.float32(35 + 1000 * 900 * float(np.float32(1e-9)))


def scheme(*noise):
    inputs = Concat(Var("T", "lev", mean=280, std=10), "f", Var("h", "slot"), *noise)
    outputs = Concat(Var("rate", "lev", std=1e-5, mean=0), Var("h_new", "slot"))
    net = mlp(6 + len(noise), 8, 5, activation=nn.Tanh)
    return fd.Parameterization(net, inputs, outputs, sizes={"slot": 2}, state={"h_new": "h"})


SCHEME, NOISY = scheme(), scheme(Noise("z"))
START = xr.Dataset({"T": 280 + field(lev=3, x=4), "h": field(x=4, slot=2)}, {"x": [3, 1, 4, 9]})


@settings(max_examples=40, phases=["generate"])
@given(
    kind=st.sampled_from([*KINDS, "unlabelled", "plain", "hindcast"]),
    cuts=st.lists(st.integers(1, 7), min_size=1, max_size=2, unique=True).map(sorted),
    chunks=st.none() | chunkings({"time": 11, "x": 4}),
    draws=st.sampled_from([{}, {"seed": 5}, {"seed": 5, "members": 2}]),
    every=st.sampled_from([1, 1, 3]),
    whole_data=st.booleans(),
)
def test_segments_have_the_bits_of_one_run(kind, cuts, chunks, draws, every, whole_data):
    labels = {"time": times("numpy" if kind == "hindcast" else kind, range(11))}
    data = xr.Dataset({"f": field(time=11, x=4)}, {} if kind == "unlabelled" else labels)
    data, state, parts = data.chunk(chunks) if chunks else data, START, []
    if kind == "hindcast":
        state = state.expand_dims(start=data.time.values[[3, 0]])
    whole_data = kind == "hindcast" or (whole_data and kind != "unlabelled")

    def run(data, initial, steps):
        options = {"dt": 21600, "every": every, "final": True, **EULER, **draws}
        return (NOISY if draws else SCHEME).rollout(
            data, "time", initial=initial, steps=steps, **options
        )

    expected = dask.compute(*run(data, state, 8))
    for low, high in zip([0, *cuts], [*cuts, 8], strict=True):
        part, state = run(
            data if whole_data else data.isel(time=slice(low, high)), state, high - low
        )
        parts.append(part)
    *parts, state = dask.compute(*parts, state)
    joined = xr.concat(parts, "time", coords="minimal", compat="equals")
    xr.testing.assert_equal(joined, expected[0])
    xr.testing.assert_equal(
        state.drop_vars("time", errors="ignore"), expected[1].drop_vars("time", errors="ignore")
    )
    assert joined["T"].dtype == state["T"].dtype == "float32"


def test_a_state_in_a_file_and_one_that_is_changed(tmp_path):
    data = xr.Dataset({"f": field(time=6, x=4)}, {"time": times("noleap", range(6))})
    options = {"seed": 0, **EULER}
    _, state = NOISY.rollout(data, "time", initial=START, steps=5, final=True, **options)
    state.to_netcdf(tmp_path / "state.nc")
    state, rest = xr.load_dataset(tmp_path / "state.nc"), data.isel(time=[5])
    whole = NOISY.rollout(data, "time", initial=START, **options)
    xr.testing.assert_equal(
        NOISY.rollout(rest, "time", initial=state, **options), whole.isel(time=[5])
    )
    reset = state.assign(T=0 * state["T"])
    assert not NOISY.rollout(rest, "time", initial=reset, **options)["T"].any()


def test_unlabelled_data_cannot_say_where_to_go_on():
    data = forcing(range(6)).drop_vars("time")
    _, state = BUCKET.rollout(data, "time", initial={"h": 0}, steps=2, final=True)
    with pytest.raises(ValueError, match="no labels to say where"):
        BUCKET.rollout(data, "time", initial=state)


@pytest.mark.parametrize("labels", [list("abcde"), [0, 10, 20, 35, 40]])
def test_going_on_along_labels_that_are_no_times(labels):
    data = forcing(labels)
    for seen in (data, data.isel(time=slice(2))):
        _, state = BUCKET.rollout(seen, "time", initial={"h": 0}, steps=2, final=True)
        for rest in (data, data.isel(time=slice(2, None))):
            assert_array_equal(BUCKET.rollout(rest, "time", initial=state).total[:, 0], [3, 6, 10])


def test_gaps_in_months_as_numbers_and_in_a_time_zone():
    months = xr.Variable("time", range(5), {"units": "months since 2000-01-01"})
    for labels in (months, xr.date_range("2000", periods=5, tz="UTC")):
        data = forcing(labels)
        _, state = BUCKET.rollout(data, "time", initial={"h": 0}, steps=3, final=True)
        assert_array_equal(BUCKET.rollout(data, "time", initial=state).total[:, 0], [6, 10])
        with pytest.raises(ValueError, match="has a gap"):
            BUCKET.rollout(data.isel(time=[0, 1, 2, 4]), "time", initial={"h": 0})


def test_the_labels_may_be_forcing_or_be_stacked():
    clock = fd.Parameterization(Lambda(torch.add), ["h", "time"], "total", state={"total": "h"})
    data = forcing(times("hours", range(4)))
    out = clock.rollout(data, "time", initial=zeros(time=data.time.variable[1]))
    assert_array_equal(out.total[:, 0], [6, 18, 36])
    stacked = xr.Dataset({"f": field(year=2, day=3, x=2)}).stack(time=["year", "day"])
    out = BUCKET.rollout(stacked, "time", initial={"h": 0})
    assert_allclose(out.total, stacked.f.cumsum("time").T, atol=1e-6)
    assert_array_equal(out.day, stacked.day)


def test_runs_from_two_dates_draw_other_numbers():
    walk = fd.Parameterization(Lambda(torch.add), ["h", Noise("z")], "next", state={"next": "h"})
    for name in ("time", "valid_time", "start"):
        starts = (zeros(**{name: times("numpy", [n])[0]}) for n in (0, 1))
        one, other = (
            walk.rollout(xr.Dataset(), "time", initial=x, steps=3, seed=0) for x in starts
        )
        assert (one.next.values != other.next.values).all()


@pytest.mark.parametrize("initial", [{"h": 0}, zeros()])
def test_a_mask_reaches_the_start(initial):
    data = forcing(times("numpy", range(3))).assign(wet=("x", [1, 0]))
    for mask in ("wet", {"h": "wet"}, {"h": data.wet.expand_dims(time=data.time)}):
        out = BUCKET.rollout(data, "time", initial=initial, mask=mask)
        assert_array_equal(out.total[-1], [3, np.nan])


@pytest.mark.parametrize(
    ("dtype", "every", "seed", "first"),
    [("f4", 1, 0, 8), ("f8", 2, 0, 7), ("f4", 2, 0, 0), ("f4", 2, None, 7)],
)
def test_going_on_from_stored_steps(dtype, every, seed, first, monkeypatch):
    """It takes as few steps as give the bits of the unbroken run."""
    data = xr.Dataset({"f": field(time=15, x=4)}, {"time": times("numpy", range(15))})
    options = {"every": every, "seed": seed, "members": 2, **EULER}
    out = NOISY.rollout(
        data.chunk(time=4, x=2), "time", initial=START.assign(T=START["T"].astype(dtype)), **options
    )
    whole, steps, take_steps = out.compute(), [], stepping.Stepper.__call__
    monkeypatch.setattr(
        stepping.Stepper, "__call__", lambda *a: steps.extend(a[3]) or take_steps(*a)
    )
    lost = {"time": slice(8 // every, None), "x": slice(2, None)}
    stored = whole.copy(deep=True)
    stored.rate[lost] = np.nan
    missing = {
        "rate": [tuple({"time": row, "x": 1}.get(d, 0) for d in out.rate.dims) for row in (2, 3)]
    }
    rest, blocks = continued(out, stored.chunk(), missing)
    rest = rest.compute()
    assert sorted(steps) == list(range(first, 15))
    assert set(blocks) == ({"rate"} if seed is not None else set(out))
    for part in [{}] if seed is not None else [{"x": slice(2)}, {"time": slice(8 // every)}]:
        xr.testing.assert_identical(rest.isel(part), whole.isel(part))
    assert rest.rate.notnull().all()
    for changed in (out[["rate"]], out.assign(twice=2 * out.rate), out.isel(x=[1, 0]), whole):
        assert continued(changed, stored.chunk(), missing) is None


def test_forcing_from_a_random_model_is_drawn_once():
    noise = fd.Parameterization(Lambda(torch.add), ["a", Noise("z")], "f")
    data = noise(xr.DataArray(da.zeros((6, 2), chunks=2), dims=("time", "x")))
    out, data = dask.compute(BUCKET.rollout(data, "time", initial={"h": 0}), data)
    assert_allclose(out.total, data.f.cumsum("time"))


def test_a_hindcast_that_fails_goes_on_from_its_store(tmp_path, monkeypatch):
    archive = xr.Dataset({"f": field(time=15, x=4)}, {"time": times("noleap", range(15))})
    archive.to_netcdf(tmp_path / "f.nc")
    taken, take_steps = [], stepping.Stepper.__call__

    def hindcast():
        data = fd.open_archive(tmp_path / "f.nc", chunks={"time": 2})
        initial = START.expand_dims(start=data.time.values[:3])
        return NOISY.rollout(data, "time", initial=initial, steps=12, seed=0, members=2, **EULER)

    def failing_once(*args):
        taken.append(args[3])
        if len(taken) == 16:
            raise MemoryError
        return take_steps(*args)

    whole = hindcast().compute()
    monkeypatch.setattr(stepping.Stepper, "__call__", failing_once)
    with dask.config.set(scheduler="sync"):
        with pytest.raises(MemoryError):
            fd.write(hindcast(), tmp_path / "out.zarr")
        fd.write(hindcast(), tmp_path / "out.zarr", resume=True)
    assert len(taken) < 16 + 3 * 6 - 8  # most of the steps that were taken are not taken again
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "out.zarr"), whole)


def test_a_start_whose_valid_time_is_a_data_variable():
    dates = xr.date_range("2001-01-01", periods=5)
    data = xr.Dataset({"f": ("time", np.arange(5, dtype="float32"))}, {"time": dates})
    total = fd.Parameterization(Lambda(torch.add), ["h", "f"], "next", state={"next": "h"})
    out = total.rollout(data, "time", initial=xr.Dataset({"h": 0.0, "valid_time": dates[2]}))
    np.testing.assert_array_equal(out.time, dates[2:])
    np.testing.assert_array_equal(out.next, [2, 5, 9])


@pytest.mark.parametrize("labels", [times("numpy", range(4)), xr.Variable("time", range(4))])
def test_a_start_at_one_label_of_a_dim_that_is_not_stepped_along(labels):
    data, start = forcing(labels), zeros(time=labels[2])
    with pytest.raises(ValueError, match="initial is at one 'time'.* along 'time' and not 'step'"):
        BUCKET.rollout(data, "step", initial=start, steps=3)
    each = BUCKET.rollout(data, "step", initial=start.drop_vars("time"), steps=3)
    assert_array_equal(each.total.isel(step=-1, x=0), [0, 3, 6, 9])
    # Only a variable that the model does not read is left along time.
    constant = data.rename(f="other").assign(f=data.f.isel(time=2, drop=True))
    one = BUCKET.rollout(constant, "step", initial=start, steps=3)
    assert_array_equal(one.total.isel(x=0), [2, 4, 6])
