"""Rollouts, against plain torch loops."""

import os
import subprocess
import sys
import weakref
from pathlib import Path

import dask
import dask.array as da
import dask.order
import numpy as np
import pytest
import sympl
import torch
import xarray as xr
from dask.core import convert_legacy_graph, flatten
from dask.task_spec import Task, TaskRef
from hypothesis import given, settings, strategies as st
from support import Lambda, chunkings, field, jit_load, mlp, plain
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Noise, Var
from ftorch_dask._workflows.rollout import stepping
from ftorch_dask._workflows.rollout.resuming import paced
from ftorch_dask.sympl import TendencyComponent

NET = mlp(6, 8, 5, activation=nn.Tanh)
INPUTS = Concat(Var("T", "lev", mean=280, std=10, units="K"), "sun", Var("h", "slot"))
OUTPUTS = Concat(Var("heating", "lev", units="K day-1"), Var("h_new", "slot"))
PARAM = fd.Parameterization(NET, INPUTS, OUTPUTS, sizes={"slot": 2}, state={"h_new": "h"})
DATA = xr.Dataset(
    {"T": (7 + 10 * field(lev=3, x=5)).assign_attrs(units="degC"), "sun": field(time=7, x=5)},
    {"time": xr.date_range("2000", periods=7, freq="6h"), "x": range(5)},
)
EULER = {"tendencies": {"heating": "T"}, "dt": 21600, "initial": {"h": 0}}


def loop(T, sun, h=0):
    """T is (x, lev) in Celsius, and sun is (time, x)."""
    h, rows = h + np.zeros((len(T), 2)), []
    for now in sun:
        y = plain(NET, np.column_stack([(T + 273.15 - 280) / 10, now, h]).astype("float32"))
        rows.append((T, y[:, :3], h := y[:, 3:]))
        T = T + y[:, :3] / 4
    return dict(zip(["T", "heating", "h_new"], map(np.array, zip(*rows, strict=True)), strict=True))


def assert_looped(out, expected, steps=slice(None)):
    assert set(out) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(out[name].transpose("time", "x", ...), values[steps], atol=2e-5)


@settings(max_examples=40)
@given(
    st.none() | chunkings(dict(DATA.sizes)),
    st.integers(1, 8),
    st.none() | st.integers(1, 7),
    st.booleans(),
)
def test_any_chunking(chunks, every, steps, optimize):
    data = DATA.chunk(chunks) if chunks else DATA
    out = PARAM.rollout(data, "time", every=every, steps=steps, optimize=optimize, **EULER)
    sizes = out["T"].chunksizes["time"]
    assert set(sizes[:-1]) <= {sizes[0]} and sizes[-1] <= sizes[0]  # as Zarr needs
    assert_looped(out.compute(), loop(DATA["T"].values.T, DATA.sun.values), slice(0, steps, every))
    assert out.time.equals(DATA.time[:steps:every])
    assert (out["T"].units, out.heating.units) == ("degC", "K day-1")


def test_many_starts_on_a_cluster(client):
    starts = xr.Dataset(
        {"T": DATA["T"] + xr.DataArray([0, 5], {"start": [10, 20]}), "h": field(start=2, slot=2)}
    )
    before = starts.copy(deep=True)
    options = EULER | {"initial": starts, "dt": np.timedelta64(6, "h")}
    out = PARAM.rollout(DATA[["sun"]].chunk(time=3, x=2), "time", **options).compute()
    for start in (10, 20):
        one = starts.sel(start=start)
        assert_looped(out.sel(start=start), loop(one["T"].values.T, DATA.sun.values, one.h.values))
    xr.testing.assert_identical(starts, before)


def test_starting_from_the_datas_first_step_and_with_no_forcing():
    data = DATA.assign(T=DATA["T"].expand_dims(time=DATA.time).where(lambda x: x.time == x.time[0]))
    assert_looped(PARAM.rollout(data, "time", **EULER), loop(DATA["T"].values.T, DATA.sun.values))
    out = PARAM.rollout(data.isel(time=0), "time", steps=9, every=4, **EULER)
    np.testing.assert_array_equal(out.time, xr.date_range("2000", periods=3))
    assert_looped(out, loop(DATA["T"].values.T, [DATA.sun.values[0]] * 9), slice(None, None, 4))


@pytest.mark.parametrize("missing", ["skip", "fill"])
def test_land_stays_land(missing):
    data = DATA.assign(T=DATA["T"].where(DATA.x != 2))
    out = PARAM.replace(missing=missing).rollout(data.chunk(time=2), "time", **EULER)
    assert_looped(out, loop(data["T"].values.T, DATA.sun.values))


@settings(max_examples=10)
@given(chunkings({"time": 5, "y": 6, "x": 8}))
def test_an_emulator_with_a_halo(chunks):
    torch.manual_seed(0)
    net, data = nn.Conv2d(2, 1, 3), xr.Dataset({"u": field(y=6, x=8), "f": field(time=5, y=6, x=8)})
    param = fd.Parameterization(net, Concat("u", "f"), "u", halo={"y": 1, "x": 1}, state={"u": "u"})
    u, expected = data.u.values, []
    for f in data.f.values:
        expected.append(u := plain(net, np.pad([u, f], [(0, 0), (1, 1), (1, 1)], "wrap"))[0])
    out = param.rollout(data.chunk(chunks), "time", boundary="periodic")
    np.testing.assert_allclose(out.u, expected, atol=1e-5)


WALK = fd.Parameterization(
    Lambda(lambda x, z: x + z), ["x_", Noise("z")], "next", state={"next": "x_"}
)


def test_a_seeded_step_draws_what_a_call_does_at_that_index():
    zeros = xr.zeros_like(field(time=6, n=4))
    steps = WALK(zeros, seed=2, members=3).next
    out = WALK.rollout(zeros.chunk(n=3), "time", seed=2, members=3).next
    assert out.dims == ("member", "time", "n")
    np.testing.assert_allclose(out, steps.cumsum("time"), atol=1e-6)
    first, second = (WALK.rollout(zeros, "time").next for _ in range(2))
    assert (first != second).all()


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
@pytest.mark.parametrize("chunks", [1, 2])
def test_memory_does_not_grow_with_steps(scheduler, chunks, monkeypatch):
    """Dask neither reads the forcing far ahead, nor lets results pile up."""
    alive, counts, run_steps = set(), [], stepping.Stepper.__call__

    def watched(x):
        alive.add(id(x))
        weakref.finalize(x, alive.discard, id(x))
        counts.append(len(alive))
        return x

    def running(*args):
        watched((outcome := run_steps(*args))[0])
        return outcome

    monkeypatch.setattr(stepping.Stepper, "__call__", running)
    forcing = da.zeros((200, 8), chunks=(2, 8 // chunks)).map_blocks(
        lambda x: watched(x + 1), dtype=float
    )
    param = fd.Parameterization(Lambda(torch.add), ["u", "f"], "next", state={"next": "u"})
    out = param.rollout(xr.DataArray(forcing, dims=("time", "n")), "time", initial={"u": 0}).next
    assert out.mean().compute(scheduler=scheduler, num_workers=2) == 100.5
    assert max(counts) < 20 < len(counts)


def most_at_once(graph, made, used):
    """Count the most results that wait to be used, in an order that puts off using any."""
    graph, done, count, most = dict(graph), set(), 0, 0
    while ready := [k for k, x in graph.items() if k not in done and x.dependencies <= done]:
        done.add(key := min(ready, key=lambda key: (used(key), not made(key))))
        most = max(most, count := count + made(key) - used(key))
    assert len(done) == len(graph)
    return most


def test_memory_is_bounded_in_any_order():
    """Two starts share their forcing, whose reads wait for both, and steps wait for writes."""
    param = fd.Parameterization(Lambda(torch.add), ["u", "f"], "next", state={"next": "u"})
    dates = xr.date_range("2000", periods=30)
    forcing = xr.DataArray(da.ones(30, chunks=1) + 1, {"time": dates})
    out = param.rollout(
        forcing, "time", initial={"u": xr.DataArray([0.0, 0], {"start": dates[:2]})}
    )
    (array,) = paced([out.next.data], lambda array, block: ("write", *block))
    xs = list(flatten(array.__dask_keys__()))
    graph = da.optimize(array.dask, xs) | {
        ("write", *x[1:]): Task(None, id, TaskRef(x)) for x in xs
    }

    def named(name, *first):
        return lambda key: dask.utils.key_split(key) == name and key[2 : 2 + len(first)] == first

    assert most_at_once(graph, named("ftorch_Lambda"), named("write")) == 4
    assert most_at_once(graph, named("ftorch_forcing"), named("ftorch_Lambda", 0)) in (3, 4)


@pytest.mark.parametrize("fusing", [None, False])
def test_steps_wait_for_their_writes(fusing, tmp_path):
    def scheduler(graph, keys):
        steps, writes = (lambda k, n=n: dask.utils.key_split(k) == n for n in names)
        counts.append(most_at_once(convert_legacy_graph(dict(graph)), steps, writes))
        return dask.get(graph, keys)

    names, counts = ("ftorch_Sequential", "ftorch_write"), []
    out = PARAM.rollout(DATA.chunk(time=1), "time", **EULER)
    with dask.config.set({"optimization.fuse.active": fusing}, scheduler=scheduler):
        fd.write(out, tmp_path / "out.zarr")
    assert counts == [2]
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "out.zarr"), out)


def test_a_cluster_is_told_to_take_results_as_they_come():
    """It goes by Dask's static order, even where one last task waits for every write."""
    param = fd.Parameterization(Lambda(torch.add), ["u", "f"], "next", state={"next": "u"})
    forcing = field(time=30, n=4).chunk(time=1, n=1)
    out = param.rollout(forcing, "time", initial={"u": 0}).next.data
    graph = dict(out.dask)
    writes = [Task(("write", *key[1:]), id, TaskRef(key)) for key in flatten(out.__dask_keys__())]
    graph |= {x.key: x for x in writes} | {"end": Task("end", max, *(x.ref() for x in writes))}
    places = dask.order.order(graph)
    names = [dask.utils.key_split(key) for key in sorted(graph, key=places.get)]
    most = np.cumsum([(name == "ftorch_Lambda") - (name == "write") for name in names]).max()
    assert 0 < most < 10


def test_forcing_that_a_cluster_rechunks(client):
    with dask.config.set({"array.rechunk.method": "p2p"}):
        data = DATA.chunk(time=1).chunk(time=-1, x=2)
    assert any("p2p" in name for name in data.sun.data.dask.layers)
    out = PARAM.rollout(data, "time", **EULER).compute()
    assert_looped(out, loop(DATA["T"].values.T, DATA.sun.values))


KEYS = """
import sys, dask.array as da, numpy as np, xarray as xr, ftorch_dask as fd
from dask.base import tokenize
sun = da.arange(48, chunks=4).rechunk(6)[:, None] * da.ones(5, chunks=2)
data = xr.Dataset({"sun": (("time", "x"), sun), "T": (("lev", "x"), np.ones((3, 5)))})
out = fd.load(sys.argv[1]).rollout(data, "time", initial={"h": 0}).heating.data
ours = {key: task for key, task in dict(out.dask).items() if str(key[0]).startswith("ftorch")}
needs = sorted(f"{key} {sorted(map(str, x.dependencies))}" for key, x in ours.items())
print(out.name, tokenize(needs))
"""


@pytest.mark.slow
def test_a_key_names_one_task_in_every_process(tmp_path):
    PARAM.save(tmp_path / "m.pt")
    line = [sys.executable, "-c", KEYS, tmp_path / "m.pt"]
    one, other = (
        subprocess.check_output(line, env=os.environ | {"PYTHONHASHSEED": n}) for n in "12"
    )
    assert one == other


def test_other_layers_stay_as_they_are():
    data = DATA.chunk(time=2).chunk(time=3)
    graph = PARAM.rollout(data, "time", **EULER).heating.data.dask
    theirs = data.sun.data.dask
    assert all(graph.layers[name] is layer for name, layer in theirs.layers.items())
    ours = (layer for name, layer in graph.layers.items() if name not in theirs.layers)
    assert theirs.keys().isdisjoint(key for layer in ours for key in layer)


def test_tasks_do_not_grow_with_steps():
    param = fd.Parameterization(nn.Tanh(), "u", "next", state={"next": "u"})
    assert len(param.rollout(field(n=100), "time", steps=10**6, every=10**5).next.data.dask) < 10


@pytest.mark.filterwarnings("error")
def test_a_state_may_blow_up():
    param = fd.Parameterization(Lambda(lambda x: x * x), "u", "rate")
    out = param.rollout(
        xr.DataArray(np.float32([0, 2]), dims="n"), "time", steps=12, tendencies={"rate": "u"}, dt=1
    )
    bad = ~np.isfinite(out.u)
    np.testing.assert_array_equal(bad.idxmax("time").where(bad.any("time")), [np.nan, 7])


@pytest.mark.parametrize(
    ("held", "wanted", "rate", "change"),
    [
        ("g/kg", "kg/kg", "kg kg-1 s-1", 6e4),
        ("g/kg", "kg/kg", None, 6e4),
        (None, "m s-1", "m s-2", 60),
        (None, None, "K h-1", 1 / 60),
        (None, None, "m/s2", 60),
        ("psu", None, "psu/day", 1 / 1440),
        ("g m-2", None, "kg s-1 m-2", 6e4),
        ("%", "1", "s-1", 6e3),
    ],
)
def test_a_tendencys_units(held, wanted, rate, change):
    param = fd.Parameterization(
        Lambda(torch.ones_like), Var("q", units=wanted), Var("rate", units=rate)
    )
    start = xr.DataArray([0.0], dims="n", attrs={"units": held} if held else {})
    out = param.rollout(start, "time", steps=2, tendencies={"rate": "q"}, dt=60)
    np.testing.assert_allclose(out.q[1], change)


@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        ({}, {"initial": None}, "'h' has no start"),
        ({}, {"initial": {"h": 0, "hh": 0}}, "only .* are carried"),
        ({}, {"initial": {"h": field(slot=3)}}, "3 points along 'slot'"),
        ({}, {"initial": {"h": field(x=5)}}, "lacks its core dims"),
        ({}, {"initial": {"h": field(time=7, slot=2)}}, "Select one step"),
        ({}, {"initial": {"h": field(x=5, slot=2).assign_coords(x=range(1, 6))}}, "data's grid"),
        ({}, {"initial": {"h": field(column=5, slot=2), "T": field(lev=3)}}, "'column' where"),
        (
            {"outputs": Concat(Var("heating", "lev"), Var("h_new", "slot", levels=slice(1)))},
            {},
            "0 outside",
        ),
        ({}, {"steps": 8}, "has only 7"),
        ({}, {"dt": 60}, "has a step of 21,600 s"),
        ({}, {"every": 0}, "every must be"),
        ({}, {"tendencies": {"heating": "sun"}}, "core dims"),
        ({}, {"tendencies": {"T": "heating"}}, "Each key must be"),
        ({"sizes": {}}, {}, "sizes="),
        ({"state": {}}, {"tendencies": {}, "dt": None}, "Nothing passes"),
        ({"state": {"heating": "h"}}, {}, "same shape"),
        (
            {"outputs": Concat(Var("heating", "lev", units="W m-2"), Var("h_new", "slot"))},
            {},
            "no rate of",
        ),
        (
            {"outputs": Concat(Var("heating", "lev"), Var("h_new", "slot", dtype="int8"))},
            {},
            "one dtype",
        ),
    ],
)
def test_errors_come_at_the_call(spec, options, words, no_compute):
    with pytest.raises((ValueError, TypeError), match=words):
        PARAM.replace(**spec).rollout(DATA.chunk(), "time", **EULER | options)


def test_a_plain_call_is_one_step():
    with pytest.raises(ValueError, match=r"lacks \['time'\].*rollout"):
        PARAM(DATA.assign(h=field(x=5, slot=2), T=DATA["T"] + 0 * DATA.sun))
    out = PARAM(DATA.isel(time=0).assign(h=xr.zeros_like(field(x=5, slot=2))))
    np.testing.assert_allclose(
        out.h_new.transpose("x", ...),
        loop(DATA["T"].values.T, DATA.sun.values)["h_new"][0],
        atol=1e-5,
    )


def test_sympl_and_fortran_carry_the_state(tmp_path):
    inputs = Concat(INPUTS.variables[0], Var("sun", units="1"), Var("h", "slot"))
    PARAM.replace(inputs=inputs).save(tmp_path / "m.pt")
    param, expected = fd.load(tmp_path / "m.pt"), loop(DATA["T"].values.T, DATA.sun.values)
    param.to_torchscript(tmp_path / "f.pt")
    component, h = TendencyComponent(param, {"heating": "T"}, initial={"h": 0}), torch.zeros(5, 2)
    for T, sun, heating in zip(
        expected["T"] + 273.15, DATA.sun.values, expected["heating"], strict=True
    ):
        state = {"T": sympl.DataArray(T, dims=("x", "lev"), attrs={"units": "K"}), "time": None}
        state["sun"] = sympl.DataArray(sun, dims="x", attrs={"units": "dimensionless"})
        np.testing.assert_allclose(component(state)[0]["T"].transpose("x", ...), heating, atol=2e-5)
        got, h = jit_load(tmp_path / "f.pt")(torch.tensor(T), torch.tensor(sun), h)
        np.testing.assert_allclose(got.detach(), heating, atol=2e-5)
    with pytest.raises(ValueError, match="Give each its start"):
        TendencyComponent(param, {"heating": "T"})


def test_threads_share_out_the_columns(monkeypatch):
    monkeypatch.setattr("ftorch_dask._workflows.rollout.stepping._LEAST_COLUMNS", 1)
    out = PARAM.rollout(DATA, "time", threads=3, **EULER)
    assert_looped(out.compute(), loop(DATA["T"].values.T, DATA.sun.values))
    zeros = xr.zeros_like(field(time=3, n=5))
    one, two = (WALK.rollout(zeros, "time", seed=0, members=2, threads=n) for n in (1, 2))
    xr.testing.assert_identical(one, two)


def test_forcing_on_unevenly_spaced_levels():
    forcing = field(time=3, n=2, lev=4).assign_coords(lev=[0, 1, 3, 2])
    inputs = ["u", Var("f", "lev", levels=slice(3))]
    param = fd.Parameterization(
        Lambda(lambda u, f: u + f.sum(1)),
        inputs,
        "next",
        coords={"lev": range(4)},
        state={"next": "u"},
    )
    out = param.rollout(forcing, "time", initial={"u": 0})
    np.testing.assert_allclose(
        out.next, forcing.sel(lev=[0, 1, 2]).sum("lev").cumsum("time"), atol=1e-6
    )


def test_the_datas_attributes_say_what_its_units_mean():
    def start(value, **attrs):
        return xr.DataArray([value], dims="n", attrs=attrs)

    salt = start(35.0, units="1", standard_name="sea_water_practical_salinity")
    anomaly = start(1.5, units="degC", units_metadata="temperature: difference")
    for data, units in ((salt, "1e-3"), (salt, "psu"), (anomaly, "K")):
        steady = fd.Parameterization(
            nn.Identity(), Var("u", units=units), Var("v", units=units), state={"v": "u"}
        )
        np.testing.assert_allclose(steady.rollout(data, "time", steps=3).v, [data] * 3)
    euler = {"steps": 3, "tendencies": {"rate": "u"}, "dt": 86400}
    rising = fd.Parameterization(
        Lambda(torch.ones_like), Var("u", units="psu"), Var("rate", units="psu/day")
    )
    np.testing.assert_allclose(rising.rollout(salt, "time", **euler).u[:, 0], [35, 36, 37])
    with pytest.raises(ValueError, match="no rate of"):
        rising.replace(inputs="u", outputs=Var("rate", units="kg/kg/day")).rollout(
            start(1.0, units="1e-6"), "time", **euler
        )


def test_a_start_on_other_columns_is_refused():
    data = DATA.assign_coords(lat=("x", range(5)))
    start = field(x=5, slot=2).assign_coords(lat=("x", range(5, 0, -1)))
    with pytest.raises(ValueError, match="'lat' differs"):
        PARAM.rollout(data, "time", **EULER | {"initial": {"h": start}})


def test_a_version_2_file_with_state_noise_and_dropout_still_opens():
    param = fd.load(Path(__file__).parents[1] / "data/version_2_random.pt")
    zeros = xr.zeros_like(field(time=20, n=50))
    walk = param.rollout(zeros, "time", seed=0).next
    uniform = fd.Parameterization(Lambda(torch.add), ["h", Noise("z", (), "uniform")], "z")
    dropped = np.diff(walk, axis=0) - uniform(zeros, seed=0).z.values[1:]
    assert set(np.unique(dropped.round(3))) == {0, 2}
    # These are the numbers of the release that wrote the file, which unlabelled data still gets.
    ends = param.rollout(zeros, "time", seed=0, members=2).next[:, -1, [0, 49]]
    np.testing.assert_allclose(ends, [[29.821325, 32.172409], [34.454964, 18.781479]], rtol=1e-6)
