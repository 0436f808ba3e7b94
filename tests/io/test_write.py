"""`write`, from Python."""

import contextlib
import datetime
import json
import os
import pickletools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from support import field, mlp

import ftorch_dask as fd
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import lock, store, tasks

PARAM = fd.Parameterization(
    mlp(4, 8, 5), fd.Concat(fd.Var("u", "lev"), "ps"), fd.Concat(fd.Var("a", "lev"), "b", "c")
)
DATA = xr.Dataset(
    {"u": field(time=6, lev=3, x=4), "ps": field(seed=1, time=6, x=4)},
    {"time": xr.date_range("2000", periods=6, freq="6h")},
)
BOTH = pytest.mark.parametrize("path", ["out.zarr", "out.nc"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_netcdf("in.nc")


def assert_stored(path, expected):
    xr.testing.assert_equal(xr.load_dataset(path), expected)
    assert not list(Path().glob(f"{path}.*"))


def interrupt(monkeypatch, result, at=3, **how):
    """Write the steps before the one `at`, and then fail."""
    put = store._put

    def until_full(block, cells, target):
        if cells[0].start < at:
            put(block, cells, target)
        elif block.ndim == 3:
            raise OSError("No space left on device")

    def in_order(graph, keys):
        for key in sorted(graph[keys[0]].dependencies):
            dask.get(graph, key)

    with monkeypatch.context() as patch, dask.config.set(scheduler="sync"):
        patch.setattr(store, "_put", until_full)
        patch.setattr(tasks, "run", in_order)
        with pytest.raises(OSError, match="No space"):
            fd.write(result, "out.zarr", **how)


def samples():
    return fd.worker_table().samples.item()


@BOTH
@pytest.mark.parametrize(
    "scheduler", ["sync", "threads", pytest.param("processes", marks=pytest.mark.slow)]
)
def test_any_lazy_dataset(path, scheduler):
    out = PARAM(DATA.chunk(time=(1, 3, 2)))
    out = out.assign(wet=out.b > 0, total=out.a.sum(), peak=out.c.idxmax("time"), turned=out.a.T)
    out = out.assign(
        name=("x", list("abcd")), lead=out.time - out.time[0], none=out.b[:, :0].rename(x="k")
    )
    out["a"].encoding = {"dtype": "i1", "scale_factor": 10.0, "chunks": (5, 1, 1)}
    with dask.config.set(scheduler=scheduler):
        fd.write(out, path)
    assert_stored(path, out.compute())


@BOTH
def test_on_a_cluster(client, path):
    param = PARAM.replace(model=PARAM.model.persist())
    fd.write(param(DATA.chunk(time=1).persist()), path)
    assert_stored(path, PARAM(DATA))
    assert sum(info.loads for info in client.run(fd.cache_info).values())


def graph_of(result):
    graphs = []
    with dask.config.set(
        scheduler=lambda graph, keys, **_: graphs.append(graph) or dask.get(graph, keys)
    ):
        fd.write(result, "out.zarr", overwrite=True)
    found = [x for x in graphs[-1].values() if isinstance(x, dask.task_spec.Task)]
    return found[:-1]  # the last one only waits for the others


@pytest.mark.parametrize("after", [lambda x: x, lambda x: 2 * x.isel(x=slice(1, 3))])
def test_one_task_a_chunk_from_read_to_write(after):
    out = after(PARAM(fd.open_archive("in.nc", chunks={"time": 1}).isel(time=slice(1, 6))))
    before = samples()
    assert len(graph_of(out)) == 5
    assert samples() - before == 20
    assert_stored("out.zarr", out.compute())


def test_a_task_is_no_more_work_to_unpickle_with_more_outputs():
    def objects(count):
        param = fd.Parameterization(
            mlp(1, count), fd.Concat("ps"), fd.Concat(*(f"y{i}" for i in range(count)))
        )
        task = graph_of(param(DATA.chunk(time=3)))[0]
        return len(list(pickletools.genops(cloudpickle.dumps(task))))

    assert objects(20) <= objects(2) + 10


@pytest.mark.parametrize(("chunks", "contiguous"), [({"time": 1}, True), ({"x": 5000}, False)])
def test_a_netcdf_file_has_chunks_only_where_tasks_write_short_runs(chunks, contiguous):
    data = xr.Dataset({"y": field(time=2, x=20000)})
    fd.write(data.chunk(chunks), "out.nc")
    assert_stored("out.nc", data)
    assert xr.load_dataset("out.nc").y.encoding["contiguous"] == contiguous


def test_a_reduction_stays_in_parallel():
    assert len(graph_of(PARAM(DATA.chunk(time=1))[["b"]].mean("time"))) > 6


def test_fusion_can_be_switched_off():
    with dask.config.set({"optimization.fuse.active": False}):
        fd.write(PARAM(DATA.chunk(time=2)), "out.zarr")
    assert_stored("out.zarr", PARAM(DATA))


def test_bad_arguments_leave_nothing(no_compute):
    out = PARAM(DATA.chunk())
    for path, how, words in [
        ("out.csv", {}, "must end in"),
        ("out.nc", {"append": "time"}, "for Zarr"),
        ("out.nc", {"resume": True}, "for Zarr"),
        ("out.zarr", {"zarr_format": 4}, "zarr_format"),
        ("out.zarr", {"append": "x"}, "needs labels"),
        ("out.zarr", {"resume": True, "overwrite": True}, "neither"),
    ]:
        with pytest.raises(ValueError, match=words):
            fd.write(out, path, **how)
    with pytest.raises(TypeError, match="Dataset"):
        fd.write(out.a.data, "out.zarr")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        fd.write(out, "in.nc")
    assert list(Path().iterdir()) == [Path("in.nc")]


@pytest.mark.parametrize("reader", [fd.open_archive, xr.open_dataset])
def test_an_input_is_never_written_over(reader):
    with (
        reader("in.nc", chunks={"time": 1}) as data,
        pytest.raises(ValueError, match="over the input"),
    ):
        fd.write(PARAM(data), "in.nc", overwrite=True)


def rewrite(path):
    (DATA + 1).to_zarr(path, mode="r+", consolidated=False)


@BOTH
@pytest.mark.parametrize("reader", [fd.open_archive, xr.open_zarr])
def test_an_input_that_changes_during_a_run(monkeypatch, path, reader):
    DATA.to_zarr("in.zarr", zarr_format=2)
    fd.write(DATA, path)
    run = tasks.run
    monkeypatch.setattr(tasks, "run", lambda *args: [run(*args), rewrite("in.zarr")])
    with pytest.raises(RuntimeError, match=r"in.zarr has changed"):
        fd.write(PARAM(reader("in.zarr")), path, overwrite=True)
    assert_stored(path, DATA)


@pytest.mark.parametrize("reader", [fd.open_archive, xr.open_zarr])
def test_resume_needs_the_same_result(monkeypatch, reader):
    DATA.chunk(time=1).to_zarr("in.zarr", zarr_format=2)

    def result():
        return PARAM(reader("in.zarr", chunks={"time": 1}))

    interrupt(monkeypatch, result())
    for other in (2 * result(), result().assign_coords(time=DATA.time + np.timedelta64(1, "D"))):
        with pytest.raises(ValueError, match="Cannot resume"):
            fd.write(other, "out.zarr", resume=True)
    out, before = result(), samples()
    fd.write(out, "out.zarr", resume=True)
    assert samples() - before == 12
    assert_stored("out.zarr", PARAM(DATA))
    rewrite("in.zarr")
    with pytest.raises(ValueError, match="the inputs changed"):
        fd.write(result(), "out.zarr", resume=True)


def test_resume_refuses_what_it_cannot_tell(monkeypatch):
    noisy = PARAM.replace(inputs=fd.Concat(fd.Var("u", "lev"), fd.Noise("z")))
    interrupt(monkeypatch, noisy(DATA.chunk(time=1)))
    with pytest.raises(ValueError, match="no seed"):
        fd.write(noisy(DATA.chunk(time=1)), "out.zarr", resume=True)
    DATA.chunk(time=1).to_zarr(url := f"memory://{Path.cwd()}/in.zarr", zarr_format=2)
    interrupt(monkeypatch, out := PARAM(xr.open_zarr(url)), overwrite=True)
    with pytest.raises(ValueError, match="cannot be told"):
        fd.write(out, "out.zarr", resume=True)


@pytest.mark.slow
def test_resume_in_another_process(monkeypatch):
    PARAM.save("m.pt")
    code = "fd.load('m.pt')(fd.open_archive('in.nc', chunks={'time': 1})) * 2"
    interrupt(monkeypatch, eval(code))
    code = f"import ftorch_dask as fd; out = {code}; before = fd.worker_table().samples.item(); "
    code += (
        "fd.write(out, 'out.zarr', resume=True); print(fd.worker_table().samples.item() - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "12"
    assert_stored("out.zarr", 2 * PARAM(DATA))


def test_a_failed_append_is_not_resumed_as_a_whole_store(monkeypatch):
    first, second = (PARAM(DATA.isel(time=x).chunk(time=1)) for x in (slice(2), slice(2, 6)))
    fd.write(first, "out.zarr")
    interrupt(monkeypatch, second, at=4, append="time")
    with pytest.raises(ValueError, match="append='time'"):
        fd.write(second, "out.zarr", resume=True)
    xr.testing.assert_equal(xr.load_dataset("out.zarr"), first)
    before = samples()
    fd.write(second, "out.zarr", resume=True, append="time")
    assert samples() - before == 8
    with pytest.raises(ValueError, match="have been appended"):
        fd.write(second, "out.zarr", resume=True)
    assert_stored("out.zarr", PARAM(DATA))


@pytest.mark.parametrize("where", ["", "memory://"])
@pytest.mark.parametrize("how", [{"overwrite": True}, {"resume": True}])
def test_a_dead_runs_task_reaches_no_later_store(monkeypatch, where, how):
    """It lands just after the live run's own write of that chunk, and again after the end."""
    path, late, put = f"{where}{Path.cwd()}/out.zarr", [], store._put
    out = DATA[["ps"]].chunk()

    def land():
        with contextlib.suppress(FileNotFoundError):
            put(late[0][0] + 1, *late[0][1:])

    monkeypatch.setattr(store, "_put", lambda *args: late.append(args) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fd.write(out, path)
    monkeypatch.setattr(store, "_put", lambda *args: [put(*args), land()])
    fd.write(out, path, **how)
    land()
    xr.testing.assert_equal(xr.open_zarr(path), out)


def test_a_stored_step_is_checked_against_an_input_that_changed():
    def append(data=None):
        if data is not None:
            data.to_netcdf("new.nc")
            Path("new.nc").replace("run.nc")
        with fd.open_archive("run.nc") as opened:
            out, before = PARAM(opened), samples()
            fd.write(out, "out.zarr", append="time")
        return samples() - before

    append(DATA.isel(time=slice(2)))
    with pytest.warns(match="2 of these steps already"):
        assert append() == 0
    with pytest.warns(match="2 of these steps already"):
        append(DATA.isel(time=slice(4)))  # a file that the run has added to
    with pytest.raises(ValueError, match=r"step 2000-01-01T06.* other values"):
        append(DATA.where(DATA.time != DATA.time[1], 7))
    assert_stored("out.zarr", PARAM(DATA.isel(time=slice(4))))


def test_a_grid_file_that_changed_between_appends():
    for step in range(2):
        DATA[["u"]].isel(time=[step]).to_netcdf(f"u{step}.nc")
    for step in range(2):
        DATA[["ps"]].isel(time=step, drop=True).to_netcdf("grid.nc")
        with fd.open_archive([f"u{step}.nc", "grid.nc"]) as data:
            if not step:
                fd.write(PARAM(data), "out.zarr", append="time")
                continue
            with pytest.raises(ValueError, match=r"grid.nc has changed"):
                fd.write(PARAM(data), "out.zarr", append="time")


def test_appended_steps_are_computed_alike():
    fd.write(PARAM(DATA.isel(time=[0]).chunk()), "out.zarr")
    later = DATA.isel(time=[1]).chunk()
    for other, words in [
        (PARAM.replace(model=mlp(4, 8, 5, seed=1))(later), "model changed"),
        (PARAM(later, precision="bfloat16"), "options changed"),
        (PARAM(later, seed=1), "seed changed"),
        (PARAM(later).drop_vars("c"), "'c' alike"),
        (PARAM(later).assign(d=later.ps), "'d' alike"),
        (PARAM(later).astype("float64"), "in the store"),
        (xr.concat([PARAM(later)] * 2, "time"), "rising order"),
    ]:
        with pytest.raises(ValueError, match=words):
            fd.write(other, "out.zarr", append="time")
    assert_stored("out.zarr", PARAM(DATA.isel(time=[0])))


def steps(numbers, units, **attrs):
    numbers = np.asarray(numbers)
    time = ("time", numbers, {"units": units, "bounds": "ends", **attrs})
    ends = ("time", "side"), np.stack([numbers, numbers + 1], 1)
    return xr.Dataset({"y": ("time", np.ones(len(numbers))), "ends": ends}, {"time": time})


@pytest.mark.parametrize("decoded", [False, True])
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "parts",
    [
        [
            steps([0], "days since 2001-01-01"),
            steps(range(10, 400, 10), "minutes since 2001-01-01"),
        ],
        [steps([55151.5], "days since 1850-01-01"), steps([7.0, 17.0], "seconds since 2001-01-01")],
        [
            steps(np.int16([1]), "seconds since 2001-01-01"),
            steps([10**5], "seconds since 2001-01-01"),
        ],
        [
            steps([17522904.0], "hours since 1-1-1 00:00:0.0"),
            steps([1753176.0], "hours since 1800-01-01"),
        ],
        [
            steps([17522904.0], "hours since 1-1-1"),
            steps([1], "days since 2000-01-01", calendar="proleptic_gregorian"),
        ],
        [
            steps([0], "days since 0001-01-01", calendar="noleap"),
            steps([1], "hours since 0002-01-01", calendar="365_day"),
        ],
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_appended_times_are_exact(parts, zarr_format, decoded):
    for part in parts:
        part = xr.decode_cf(part.copy()) if decoded else part
        fd.write(part.chunk(), "out.zarr", append="time", zarr_format=zarr_format)
    assert_stored("out.zarr", xr.concat([xr.decode_cf(x.copy()) for x in parts], "time"))


def test_appended_bounds_with_units_of_their_own():
    first = steps([17522904.0], "hours since 1-1-1")
    second = steps([1], "days since 2000-01-01", calendar="proleptic_gregorian")
    for part in (first, second):
        part.ends.attrs = {key: x for key, x in part.time.attrs.items() if key != "bounds"}
        fd.write(part.chunk(), "out.zarr", append="time")
    assert xr.load_dataset("out.zarr").ends.dt.day.values.tolist() == [[1, 1], [2, 3]]


def test_another_calendar_is_not_appended():
    fd.write(steps([0], "days since 2001-01-01"), "out.zarr")
    with pytest.raises(ValueError, match="calendar"):
        fd.write(steps([1], "days since 2001-01-01", calendar="noleap"), "out.zarr", append="time")


@pytest.mark.parametrize("labels", [["a", "longer"], np.array([60, 90], "m8[m]").astype("m8[ns]")])
def test_appended_labels_that_are_not_dates(labels):
    whole = xr.Dataset({"y": ("k", [1.0, 2.0])}, {"k": labels})
    for i, label in enumerate(labels):
        fd.write(whole.isel(k=[i]).assign_coords(k=[label]).chunk(), "out.zarr", append="k")
    assert_stored("out.zarr", whole)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore")
def test_append_keeps_what_others_added(zarr_format):
    fd.write(DATA.isel(time=[0]).chunk(), "out.zarr", zarr_format=zarr_format)
    grid = xr.Dataset({"area": ("x", np.arange(4.0))}, attrs={"by": "hand"})
    grid.to_zarr("out.zarr", group="grid/inner", mode="a", zarr_format=zarr_format)
    grid.to_zarr("out.zarr", mode="a", zarr_format=zarr_format)
    # xarray replaces a group's attributes, so the record is put back.
    zarr.open_group("out.zarr").attrs["ftorch_run"] = json.dumps({"version": 3})
    zarr.consolidate_metadata("out.zarr")
    fd.write(DATA.isel(time=[1]).chunk(), "out.zarr", append="time")
    for consolidated in (True, False):
        tree = xr.open_datatree("out.zarr", engine="zarr", consolidated=consolidated)
        xr.testing.assert_identical(tree["grid/inner"].to_dataset(inherit=False), grid)
        xr.testing.assert_equal(tree.to_dataset(), DATA.isel(time=[0, 1]).merge(grid))


@BOTH
def test_attributes_of_any_kind(path):
    as_json = [
        [{"a": 1}],
        [[1, 2], [3]],
        [True, False],
        [1, None],
        [1, "a"],
        [],
        {"a": None},
        2**70,
    ]
    others = [
        np.eye(2),
        np.True_,
        datetime.date(2000, 1, 2),
        b"text",
        ["a", "b"],
        np.float32([1, 2]),
    ]
    attrs = {f"n{i}": x for i, x in enumerate(as_json + others)}
    fd.write(xr.Dataset({"y": ("x", [1.0], attrs)}, attrs=attrs).chunk(), path)
    stored = xr.load_dataset(path)
    for found in (list(stored.attrs.values()), list(stored.y.attrs.values())):
        plain = [json.loads(x) if path == "out.nc" else x for x in found[:10]]
        assert plain == [*as_json, [[1, 0], [0, 1]], True]
        assert [*found[10:13], list(found[13])] == ["2000-01-02", "text", ["a", "b"], [1, 2]]


def test_packed_values_are_stored_as_they_read():
    packed = xr.Dataset(
        {"y": ("x", da.from_array(np.int16([1, -1])), {"scale_factor": 0.5, "_FillValue": -1})}
    )
    fd.write(packed, "out.zarr")
    np.testing.assert_array_equal(xr.load_dataset("out.zarr").y, [0.5, np.nan])


def test_an_unfinished_store_of_an_earlier_release_is_never_resumed():
    Path("out.zarr.partial").mkdir()
    Path("out.zarr.partial/.unfinished").write_text('{"record": {}}')
    for how in ({"resume": True}, {"append": "time"}):
        with pytest.raises(ValueError, match="an earlier release"):
            fd.write(DATA, "out.zarr", **how)
    fd.write(DATA, "out.zarr", overwrite=True)
    assert_stored("out.zarr", DATA)


@pytest.mark.parametrize("stale", [False, True])
def test_only_one_of_many_takes_the_lock(stale):
    file, count = Location.of("out.zarr.lock"), 8
    together = threading.Barrier(count)

    def take(_):
        together.wait()
        try:
            with lock.held(file, "out.zarr"):
                together.wait()
                return 1
        except RuntimeError:
            together.wait()
            return 0

    for _ in range(20):
        if stale:
            file.replace(json.dumps({"host": lock._host(), "process": [os.getpid(), 0]}).encode())
        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(count) as pool:
            patch.setattr(lock, "BEAT", 0.01)
            patch.setattr(lock, "PATIENCE", 0.5)
            patch.setattr(lock, "warn", lambda text: None)
            assert sum(pool.map(take, range(count))) == 1


class Strict(MemoryFileSystem):
    """Like SFTP, it passes its keywords to a function that takes only its own."""

    protocol = "strict"

    def __init__(self, password=None):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).replace("strict://", "memory://"))


def test_a_file_system_gets_no_keyword_that_it_cannot_take():
    fsspec.register_implementation("strict", Strict, clobber=True)
    url, how = f"strict://{Path.cwd()}/out.zarr", {"storage_options": {"password": "x"}}
    for step in range(2):
        fd.write(DATA.isel(time=[step]).chunk(), url, append="time", **how)
    xr.testing.assert_equal(fd.open_archive(url, **how), DATA.isel(time=[0, 1]))


def test_a_rollout_is_written_as_it_goes(monkeypatch):
    """Or all its steps would be held in memory."""
    inputs, outputs = fd.Concat("h", "f"), fd.Concat("new", "y")
    param = fd.Parameterization(mlp(2, 2), inputs, outputs, state={"new": "h"})
    data = xr.Dataset({"f": field(step=40, x=1)}).chunk(step=1)
    out, put, ahead = param.rollout(data, "step", initial={"h": 0}), store._put, []
    before = samples()

    def noting(block, cells, target):
        ahead.append(samples() - before - cells[0].start)
        put(block, cells, target)

    monkeypatch.setattr(store, "_put", noting)
    with dask.config.set(scheduler="sync"):
        fd.write(out, "out.zarr")
    assert len(ahead) == 80
    assert 1 <= max(ahead) <= 4
    assert_stored("out.zarr", out.compute())


def test_an_input_that_is_not_converted_keeps_its_units_in_appends():
    def step(number, units):
        part = DATA.isel(time=[number])
        return PARAM(part.assign(ps=part.ps.assign_attrs(units=units)))

    fd.write(step(0, "Pa"), "out.zarr")
    with pytest.raises(ValueError, match="'ps' has other units"):
        fd.write(step(1, "hPa"), "out.zarr", append="time")


def test_appending_along_a_halos_dim_is_refused():
    param = fd.Parameterization(torch.nn.AvgPool1d(3, 1), "u", "y", halo={"x": 1})
    data = xr.Dataset({"u": field(n=2, x=8)}, {"x": range(8)}).chunk()
    with pytest.raises(ValueError, match="would have seams"):
        fd.write(param(data, boundary="edge"), "out.zarr", append="x")
    assert not Path("out.zarr").exists()


DAYS = xr.date_range("2000", periods=3).to_numpy()
GAPS = np.where([False, True, False], np.datetime64("NaT"), DAYS)


@pytest.mark.parametrize(
    ("values", "encoding"),
    [
        (GAPS, {}),
        (GAPS, {"units": "days since 1999-01-01", "dtype": "int32"}),
        (GAPS + np.timedelta64(10, "m"), {"units": "days since 1850-01-01", "dtype": "float64"}),
        (DAYS + np.timedelta64(1, "ns"), {"units": "days since 1850-01-01", "dtype": "float64"}),
        (np.array(["a", "bb", ""], object), {}),
        (np.arange(3, dtype=">f4"), {}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_appended_values_of_any_kind_are_exact(values, encoding):
    whole = xr.Dataset({"y": ("time", values, {}, encoding)}, {"time": DAYS})
    for part in ([0], [1], [2], [0, 1, 2]):
        fd.write(whole.isel(time=part).chunk(), "out.zarr", append="time")
    assert_stored("out.zarr", whole)


@BOTH
@pytest.mark.parametrize(
    ("dates", "encoding"),
    [
        (DAYS + np.timedelta64(1, "us"), {"dtype": "float64"}),
        (DAYS, {"calendar": "noleap"}),
        (xr.date_range("2000-02-27", periods=3, calendar="noleap"), {"calendar": "360_day"}),
    ],
)
def test_an_encoding_that_does_not_suit_the_dates_changes_none(path, dates, encoding):
    out = xr.Dataset({"y": ("time", np.ones(3))}, {"time": dates})
    out.time.encoding = {"units": "days since 1850-01-01", **encoding}
    fd.write(out, path)
    assert_stored(path, out)


def test_a_store_with_no_steps_takes_some():
    for stop in (0, 6):
        fd.write(DATA.isel(time=slice(stop)).chunk(), "out.zarr", append="time")
    assert_stored("out.zarr", DATA)


def test_a_coordinate_with_an_undecoded_fill_value_is_appended():
    whole = DATA.assign_coords(lat=("x", [1.0, 2, 3, -999], {"_FillValue": -999.0}))
    for step in range(2):
        fd.write(whole.isel(time=[step]).chunk(), "out.zarr", append="time")
    np.testing.assert_array_equal(xr.load_dataset("out.zarr").lat, [1, 2, 3, np.nan])


@pytest.mark.parametrize("order", [1, -1])
def test_appended_steps_have_the_labels_that_the_store_has(order):
    first, second = [DATA, DATA.assign_coords(x=range(4))][::order]
    fd.write(first.isel(time=[0]), "out.zarr")
    with pytest.raises(ValueError, match="'x' differs"):
        fd.write(second.isel(time=[1]), "out.zarr", append="time")


def test_what_a_new_store_cannot_take_is_refused_before_any_compute(no_compute):
    with pytest.raises(ValueError, match="rising order"):
        fd.write(DATA.isel(time=[1, 0]).chunk(), "out.zarr", append="time")
    with pytest.raises(ValueError, match="under 2 GiB"):
        fd.write(xr.Dataset({"y": ("x", da.zeros(2**28, chunks=-1))}), "out.zarr")
    assert list(Path().iterdir()) == [Path("in.nc")]


def test_an_input_that_is_chunked_after_it_is_opened_is_watched(monkeypatch):
    def result():
        return PARAM(xr.open_dataset("in.zarr").chunk(time=1))

    DATA.to_zarr("in.zarr", zarr_format=2)
    interrupt(monkeypatch, result())
    rewrite("in.zarr")
    with pytest.raises(ValueError, match="the inputs changed"):
        fd.write(result(), "out.zarr", resume=True)
    with pytest.raises(ValueError, match="over the input"):
        fd.write(xr.open_dataset("in.zarr"), "in.zarr", overwrite=True)


@pytest.mark.parametrize("how", [{"engine": "scipy"}, {"inline_array": True}])
def test_an_input_is_found_however_xarray_opened_it(how):
    DATA.to_netcdf("classic.nc", format="NETCDF3_64BIT")
    data = xr.open_dataset("classic.nc", chunks={}, **how)
    with data, pytest.raises(ValueError, match="over the input"):
        fd.write(2 * data, "classic.nc", overwrite=True)


@pytest.mark.parametrize("stated", [False, True])
def test_appended_steps_share_the_levels_that_their_result_lacks(stated):
    param = PARAM.replace(coords={"lev": [200, 500, 850]} if stated else None)
    param = param.replace(outputs=fd.Var("y", "k"))
    data = DATA.assign_coords(lev=[200.0, 500, 850]).chunk()
    first, later = data.isel(time=slice(3)), data.isel(time=slice(3, 6))
    fd.write(param(first), "out.zarr")
    if stated:  # so the model is given them in its own order
        later = later.isel(lev=[2, 1, 0])
    else:
        with pytest.raises(ValueError, match="'lev' has other labels"):
            fd.write(param(later.isel(lev=[2, 1, 0])), "out.zarr", append="time")
    fd.write(param(later.assign_coords(lev=later.lev.astype("f4"))), "out.zarr", append="time")
    assert_stored("out.zarr", param(data))


@pytest.mark.parametrize("format", [2, 3])
def test_an_append_keeps_steps_that_the_consolidated_metadata_lacks(format):
    data = DATA.assign_coords(time=np.arange(6))
    fd.write(data.isel(time=slice(2)), "out.zarr", zarr_format=format)
    more = data.isel(time=slice(2, 4)).assign_attrs(xr.open_zarr("out.zarr").attrs)
    more.to_zarr("out.zarr", append_dim="time", consolidated=False)
    fd.write(data.isel(time=slice(4, 6)), "out.zarr", append="time")
    assert_stored("out.zarr", data)


def test_the_new_steps_of_a_corrected_file_do_not_vouch_for_its_old_ones():
    (DATA.isel(time=slice(3)) + 1000).to_netcdf("growing.nc")
    with fd.open_archive("growing.nc") as data:
        fd.write(data, "out.zarr")
    DATA.to_netcdf("growing.nc")
    with fd.open_archive("growing.nc") as data:
        fd.write(data.isel(time=[3, 4]), "out.zarr", append="time")
        with pytest.raises(ValueError, match="with other values"):
            fd.write(data, "out.zarr", append="time")


def test_an_append_leaves_no_stale_coverage():
    covered = {f"time_coverage_{x}": "given" for x in ("start", "end", "duration")}
    fd.write(DATA.isel(time=slice(3)).assign_attrs(covered), "out.zarr")
    fd.write(DATA.isel(time=slice(3, 6)), "out.zarr", append="time")
    assert covered.keys() & xr.open_zarr("out.zarr").attrs.keys() == {"time_coverage_start"}


def _noisy(data, seed):
    inputs = fd.Concat(fd.Var("u", "lev"), fd.Noise("z"))
    return fd.Parameterization(mlp(4, 1), inputs, "b")(data, seed=seed).b


OTHER = PARAM.replace(model=mlp(4, 9, 5))


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (lambda x: PARAM(x).b, lambda x: OTHER(x).b, "a model or a seed"),
        (lambda x: _noisy(x, 0), lambda x: _noisy(x, 1), "a model or a seed"),
        (
            lambda x: PARAM.jacobian(x, of="b", wrt="u"),
            lambda x: OTHER.jacobian(x, of="b", wrt="u"),
            "a model or a seed",
        ),
        (
            lambda x: PARAM(x).assign(z=PARAM(x).b),
            lambda x: PARAM(x).assign(z=OTHER(x).b),
            "a model or a seed",
        ),
        (
            lambda x: PARAM(x.assign(ps=x.ps.assign_attrs(units="Pa"))).b,
            lambda x: PARAM(x.assign(ps=x.ps.assign_attrs(units="hPa"))).b,
            "other units",
        ),
        (
            lambda x: PARAM(x.assign(ps=x.ps.assign_attrs(positive="up"))),
            lambda x: PARAM(x.assign(ps=x.ps.assign_attrs(positive="down"))),
            "'positive' of the input 'ps'",
        ),
        (
            lambda x: x.u.isel(lev=0).assign_coords(lev=500),
            lambda x: x.u.sum("lev"),
            "'lev' differs",
        ),
        *(
            (
                lambda x, attrs={key: ours}: x.ps.assign_attrs(attrs),
                lambda x, attrs={key: theirs}: x.ps.assign_attrs(attrs),
                f"another '{key}'",
            )
            for key, ours, theirs in [
                ("positive", "up", "down"),
                ("cell_methods", "time: mean", "time: maximum"),
                ("units_metadata", "temperature: on_scale", "temperature: difference"),
            ]
        ),
    ],
)
def test_variables_that_are_taken_from_results_are_appended_only_if_alike(first, second, words):
    early, late = (DATA.isel(time=part).chunk() for part in (slice(3), slice(3, 6)))
    fd.write(first(early), "out.zarr", append="time")
    with pytest.raises(ValueError, match=words):
        fd.write(second(late), "out.zarr", append="time")
    fd.write(first(late), "out.zarr", append="time")
    assert xr.open_zarr("out.zarr").sizes["time"] == 6


@pytest.mark.parametrize("labels", [["one", "two"], [10, 20]])
def test_several_models_are_appended_along_a_dim_of_their_own(labels):
    pairs = zip(labels, (PARAM, OTHER), strict=True)
    parts = [param(DATA.chunk()).b.expand_dims(model=[label]) for label, param in pairs]
    for part in parts:
        fd.write(part, "out.zarr", append="model")
    assert_stored("out.zarr", xr.concat(parts, "model").to_dataset())


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_no_range_is_left_that_would_mask_good_values(zarr_format):
    packing = {"scale_factor": 0.5, "add_offset": 1000.0, "valid_range": np.array([0, 10], "i2")}
    xr.Dataset({"a": ("time", np.array([2, 4], "i2"), packing)}, {"time": [0, 1]}).to_netcdf("a.nc")
    xr.Dataset({"a": ("time", [1.0, 2], {"valid_min": 0.0})}, {"time": [2, 3]}).to_netcdf("b.nc")
    how = {"append": "time", "zarr_format": zarr_format}
    fd.write(xr.open_dataset("a.nc", chunks={}), "out.zarr", **how)
    assert xr.open_zarr("out.zarr").a.attrs == {"valid_min": 1000, "valid_max": 1005}
    fd.write(xr.open_dataset("b.nc", chunks={}), "out.zarr", **how)
    for found in (xr.open_zarr("out.zarr").a, fd.open_archive("[ab].nc").a):
        assert found.attrs == {} and found.values.tolist() == [1001, 1002, 1, 2]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.stack(cell=("lev", "x")), "reset_index"),
        (lambda x: x.assign_coords(time=x.indexes["time"].tz_localize("UTC")), "no time zone"),
        (lambda x: x.assign_coords(x=range(4)).groupby_bins("x", [-1, 1, 5]).mean(), "'x_bins'"),
    ],
)
def test_labels_that_no_file_can_hold_are_named(change, words):
    with pytest.raises(TypeError, match=words):
        fd.write(change(DATA.chunk()), "out.zarr")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.resample(time="1D").mean(),
        lambda x: x.rolling(time=3, center=True, min_periods=1).mean(),
    ],
)
def test_a_mean_that_the_stores_end_cut_short_is_not_kept(change):
    DATA.isel(time=slice(3)).to_netcdf("a.nc")
    DATA.isel(time=slice(3, 6)).to_netcdf("b.nc")
    fd.write(change(PARAM(fd.open_archive("a.nc"))), "out.zarr", append="time")
    with pytest.raises(ValueError, match="with other values"):
        fd.write(change(PARAM(fd.open_archive("[ab].nc"))), "out.zarr", append="time")


def test_a_corrected_file_is_noticed_under_labels_that_were_shifted():
    def append():
        out = PARAM(fd.open_archive("step?.nc"))
        fd.write(out.assign_coords(time=out.time - np.timedelta64(6, "h")), "o.zarr", append="time")

    for n in range(4):
        DATA.isel(time=[n]).to_netcdf(f"step{n}.nc")
    append()
    (DATA + 1).isel(time=[1]).to_netcdf("step1.nc")
    with pytest.raises(ValueError, match="with other values"):
        append()


def test_an_append_drops_the_attributes_that_new_steps_contradict():
    for n, experiment in enumerate(["historical", "ssp585"]):
        part = DATA.isel(time=[n]).assign_attrs(experiment_id=experiment, source_id="one")
        fd.write(PARAM(part.chunk()), "out.zarr", append="time")
    attrs = xr.open_zarr("out.zarr").attrs
    assert "experiment_id" not in attrs and attrs["source_id"] == "one"


@pytest.mark.filterwarnings("ignore:.*of these steps already")
def test_a_growing_archive_is_appended_in_other_units():
    for n in range(3):
        DATA.isel(time=slice(2 * n, 2 * n + 2)).to_netcdf(f"part{n}.nc")
        out = PARAM(fd.open_archive("part?.nc"), optimize=False)
        fd.write(86400 * out.drop_attrs(), "out.zarr", append="time")
    xr.testing.assert_allclose(xr.load_dataset("out.zarr"), 86400 * PARAM(DATA), atol=0.1)
