"""The GPU's code, as far as a CPU can run it.

This shows that batches, buffers and results line up, and that the host waits for a stream before
it touches that stream's buffers. It shows nothing of CUDA, pinning or CuPy: see test_gpu.py.
"""

import functools
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from support import Lambda, by_column, field, mlp
from torch import nn

import ftorch_dask as fd
from ftorch_dask._engine.kernel import run, transfer
from ftorch_dask._models import loaded

SIZES = {"t": 3, "lev": 5, "y": 7, "x": 11}


def dataset(order=("t", "lev", "y", "x"), gaps=False):
    ds = xr.Dataset({"u": field(**SIZES), "v": field("float64", 1, **SIZES)})
    ds["ps"] = field(seed=2, y=7, x=11)
    ds = ds.transpose(*order).map(lambda x: x.copy(data=np.ascontiguousarray(x)))
    return ds.assign(u=ds.u.where(ds.ps < 0.8)) if gaps else ds


def packed(**options):
    scaled = fd.Var("u", "lev", mean=np.arange(5.0), std=2)
    outputs = fd.Concat(fd.Var("a", "lev", mean=3, std=0.5), "b")
    model = mlp(11, 16, 6, activation=nn.Tanh)
    return fd.Parameterization(
        model, fd.Concat(scaled, fd.Var("v", "lev"), "ps"), outputs, **options
    )


def stacked():
    torch.manual_seed(0)
    inputs = fd.Stack(fd.Var("u", "lev"), fd.Var("v", "lev"), "ps")
    return fd.Parameterization(
        nn.Conv1d(3, 2, 1), inputs, fd.Stack(fd.Var("a", "lev"), fd.Var("b", "lev"))
    )


def horizontal(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 1))
    return fd.Parameterization(
        model, fd.Concat("u", "v"), fd.Concat("a", "b"), halo={"y": 1, "x": 1}, **options
    )


def lone():
    return fd.Parameterization(mlp(5, 8, 5), fd.Var("u", "lev"), fd.Var("a", "lev"))


CUDNN = "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
COLUMNS = {"batch_size": 16}
TILES = {"boundary": {"y": 0.5, "x": "periodic"}, "tile_size": 4, "batch_size": 4}
CASES = {
    "lone": lambda ds: lone()(ds, **COLUMNS),
    "one batch": lambda ds: packed()(ds),
    "packed": lambda ds: packed()(ds, **COLUMNS),
    "stacked": lambda ds: stacked()(ds, **COLUMNS),
    "skip": lambda ds: packed(missing="skip")(ds, **COLUMNS),
    "fill": lambda ds: packed(missing="fill")(ds, **COLUMNS),
    "fixed batch": lambda ds: packed(fixed_batch=10)(ds),
    "tiles": lambda ds: horizontal()(ds, **TILES),
    "filled tiles": lambda ds: horizontal(missing="fill")(ds, **TILES),
    "folded tiles": lambda ds: horizontal(vectors=[("u", "v")])(
        ds, **TILES | {"boundary": {"y": (0, "fold-T")}}
    ),
    "seeded": lambda ds: lone().replace(
        model=mlp(6, 5), inputs=fd.Concat(fd.Var("u", "lev"), fd.Noise("z"))
    )(ds, seed=1, **COLUMNS),
    "jacobian": lambda ds: packed().jacobian(ds, "a", "u", **COLUMNS),
    "vjp": lambda ds: packed().vjp(ds, xr.Dataset({"a": ds.v}), ["u", "v"], **COLUMNS),
    "tiled vjp": lambda ds: horizontal().vjp(ds, xr.Dataset({"a": ds.v}), **TILES),
}


class LateLane(transfer._Lane):
    """A lane whose results land only when its stream is waited for, as a GPU's may."""

    def __init__(self, device):
        super().__init__(device)
        self.real, self.stream = self.stream, self
        self.landing, self.in_flight, self.batches = [], {}, 0

    def __enter__(self):
        self.real.__enter__()

    def __exit__(self, *error):
        self.real.__exit__(*error)

    def _on_stream(self, staged, batch, step):
        assert not self.in_flight, "a buffer was refilled while the device could be reading it"
        self.in_flight = {key: x.copy() for key, x in self._pinned._buffers.items() if key >= 0}
        self.batches += 1
        return super()._on_stream(staged, batch, step)

    def _fetch(self, job, index, result):
        buffer = super()._fetch(job, index, result)
        self.landing.append((buffer, buffer.copy()))
        buffer[...] = 12345
        return buffer

    def synchronize(self):
        self.real.synchronize()
        for key, values in self.in_flight.items():
            assert np.array_equal(self._pinned._buffers[key], values)
        for buffer, values in self.landing:
            buffer[...] = values
        self.landing, self.in_flight = [], {}


@pytest.fixture
def through_lanes(monkeypatch):
    """Call this to send every later chunk down the GPU's path. It gives the lanes that are made."""
    made = []

    def lane(device):
        made.append(new := LateLane(device))
        return new

    def switch():
        monkeypatch.setattr(transfer, "_pool", functools.cache(transfer._pool.__wrapped__))
        monkeypatch.setattr(transfer, "_Lane", lane)
        monkeypatch.setattr(run, "_has_streams", lambda device: True)
        monkeypatch.setattr("ftorch_dask._engine.backend.Backend._tune", lambda path: "as on a GPU")
        fd.clear_cache()
        return made

    return switch


@pytest.mark.parametrize("order", [("t", "lev", "y", "x"), ("y", "x", "t", "lev")], ids="-".join)
@pytest.mark.parametrize("case", CASES)
def test_lanes_give_what_the_host_path_gives(case, order, through_lanes):
    ds = dataset(order, gaps="fill" in case or case == "skip")
    expected = CASES[case](ds)
    lanes = through_lanes()
    xr.testing.assert_allclose(CASES[case](ds), expected, atol=1e-5)
    assert lanes
    xr.testing.assert_allclose(CASES[case](ds.chunk(t=2, x=6)).compute(), expected, atol=1e-5)
    assert not any(lane.in_flight for lane in lanes)


def test_one_task_keeps_every_lane_busy_and_lanes_keep_their_buffers(through_lanes, monkeypatch):
    together, wait = threading.Barrier(transfer.LANES, timeout=60), LateLane.synchronize
    monkeypatch.setattr(LateLane, "synchronize", lambda lane: (together.wait(), wait(lane)))
    lanes, param, u = through_lanes(), lone(), field(x=64, lev=5)
    param(u, batch_size=16)
    buffers = [dict(lane._pinned._buffers) for lane in lanes]
    param(u, batch_size=16)
    assert [lane.batches for lane in lanes] == [2] * 4
    for lane, before in zip(lanes, buffers, strict=True):
        assert all(lane._pinned._buffers[key] is buffer for key, buffer in before.items())


def test_many_threads_share_a_few_lanes(through_lanes):
    lanes, param = through_lanes(), lone()
    fields = [field(seed=seed, x=100, lev=5) for seed in range(32)]
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda u: param(u, batch_size=16).a, fields))
    for u, result in zip(fields, results, strict=True):
        np.testing.assert_allclose(result, by_column(mlp(5, 8, 5), u), atol=1e-6)
    assert len(lanes) <= transfer.LANES


def test_a_lane_has_the_calls_precision(through_lanes):
    param, u = lone(), field(x=64, lev=5)
    expected = param(u, precision="bfloat16")
    through_lanes()
    xr.testing.assert_equal(param(u, precision="bfloat16"), expected)


def test_a_fault_at_a_streams_wait_is_the_models(through_lanes, monkeypatch):
    def fail(lane):
        raise RuntimeError("CUDA error: device-side assert triggered\nFor debugging consider")

    monkeypatch.setattr(LateLane, "synchronize", fail)
    through_lanes()
    with pytest.raises(
        fd.ModelError, match=r"device-side assert triggered, on the chunk at \[x=0:9"
    ):
        lone()(field(x=9, lev=5))


def test_a_fault_on_the_first_real_rows_is_the_models(monkeypatch):
    def fail(*args):
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr("ftorch_dask._engine.backend.Backend.verify", fail)
    with pytest.raises(fd.ModelError, match="restart it"):
        lone()(field(x=9, lev=5))


def hungry(most, error=torch.OutOfMemoryError, text="CUDA out of memory."):
    class Hungry(nn.Module):
        def forward(self, *tensors):  # not scriptable, so that the error keeps its type
            if tensors[0].numel() > most:
                raise error(text)
            return tensors[0] * 2

    return Hungry()


class ScriptedHungry(nn.Module):
    def forward(self, x):
        if x.numel() > 500:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return x * 2


def doubling(model, **options):
    outputs = fd.Var("a", "lev", dtype="float32")
    return fd.Parameterization(model, fd.Var("u", "lev"), outputs, sizes={"lev": 5}, **options)


@pytest.mark.parametrize("path", ["host", "lanes"])
class TestOutOfMemory:
    @pytest.fixture(autouse=True)
    def choose(self, path, through_lanes):
        if path == "lanes":
            through_lanes()

    @pytest.mark.parametrize("batch_size", ["auto", 1000])
    @pytest.mark.parametrize(
        "model",
        [hungry(500), hungry(500, MemoryError), hungry(500, RuntimeError, CUDNN), ScriptedHungry()],
    )
    def test_the_batch_is_halved(self, model, batch_size):
        u = field(x=3000, lev=5)
        for data in (u.chunk(x=700), u):
            np.testing.assert_array_equal(doubling(model)(data, batch_size=batch_size).a, u * 2)

    def test_a_failed_batch_is_freed_before_the_next_try(self, monkeypatch):
        made, held = [], []

        def double(x):
            if len(x) == 500:
                held.extend(rows for rows, alive in made if rows == 4000 and alive() is not None)
            made.append((len(x), weakref.ref(y := 2 * x)))
            if len(x) > 500:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return y

        call = loaded.LoadedModel.__call__
        monkeypatch.setattr(
            loaded.LoadedModel, "__call__", lambda model, xs, *_: call(model, [double(xs[0])])
        )
        u = field(x=4000, lev=5)
        out = doubling(nn.Identity())(u, batch_size=4000, optimize=False, threads=1)
        np.testing.assert_array_equal(out.a, 2 * u)
        assert held == []

    def test_gradients_go_on_too(self):
        u = field(x=700, lev=5)
        np.testing.assert_array_equal(doubling(hungry(500)).vjp(u, xr.Dataset({"a": u})).u, u * 2)

    def test_tiles_shrink(self):
        u, halo = field(t=4, lev=5, y=24, x=24), {"y": 1, "x": 1}
        param = doubling(hungry(1000), halo=halo)
        np.testing.assert_array_equal(param(u, boundary=dict.fromkeys(halo, "edge")).a, u * 2)
        gradient = param.vjp(u, xr.Dataset({"a": u}), boundary=dict.fromkeys(halo, "edge"))
        np.testing.assert_array_equal(gradient.u, u * 2)

    @pytest.mark.parametrize("options", [{}, {"fixed_batch": 64}])
    def test_it_is_an_error_when_nothing_fits(self, options):
        with pytest.raises(fd.ModelError, match="out of memory"):
            doubling(hungry(0), **options)(field(x=100, lev=5))


def test_a_failure_waits_for_every_stream_and_leaves_nothing_behind(through_lanes):
    class Picky(nn.Module):
        def forward(self, x):
            if bool((x > 100).any()):
                raise ValueError("too warm")
            return x * 2

    lanes, param, u = through_lanes(), doubling(Picky()), field(x=64, lev=5)
    with pytest.raises(fd.ModelError, match="too warm"):
        param(u.where(xr.DataArray(range(64), dims="x") != 40, 200), batch_size=16)
    assert not any(lane.in_flight for lane in lanes)
    np.testing.assert_array_equal(param(u, batch_size=16).a, u * 2)


def _bare(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_bare, value))
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("a host array met a device array")
    return value.host if isinstance(value, DeviceArray) else value


def _wrapped(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_wrapped, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _on_device(function):
    return lambda *args, **kwargs: _wrapped(function(*_bare(args), **kwargs))


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Like CuPy's array: no ndarray, no implicit trip to the host, and no mixing with host data."""

    __cuda_array_interface__ = None
    _VALUES = ("shape", "ndim", "size", "dtype", "strides", "itemsize", "nbytes")
    _METHODS = ("transpose", "reshape", "view", "copy", "fill", "ravel", "astype", "take")
    _REDUCTIONS = ("max", "argmax", "sum", "all", "any")

    def __init__(self, host):
        self.host = host

    def __getattr__(self, name):
        if name == "T":
            return self.transpose()
        if name in self._VALUES:
            return getattr(self.host, name)
        if name in self._METHODS + self._REDUCTIONS:
            return _on_device(getattr(self.host, name))
        raise AttributeError(name)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if "out" in kwargs:
            kwargs["out"] = _bare(kwargs["out"])
        return _on_device(getattr(ufunc, method))(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return _on_device(function)(*args, **kwargs)

    def __getitem__(self, index):
        return _wrapped(self.host[_bare(index)])

    def __setitem__(self, index, values):
        self.host[_bare(index)] = _bare(values)

    def __dlpack__(self, **options):
        return self.host.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.host.__dlpack_device__()

    def __len__(self):
        return len(self.host)

    def __bool__(self):
        return bool(self.host)

    def __int__(self):
        return int(self.host)


@pytest.fixture
def cupy(monkeypatch):
    module = types.ModuleType("cupy")
    for name in "empty zeros isnan concatenate flatnonzero broadcast_to unravel_index".split():
        setattr(module, name, _on_device(getattr(np, name)))
    module.ndarray = DeviceArray
    module.asarray = lambda x: x if isinstance(x, DeviceArray) else DeviceArray(np.array(x))
    module.from_dlpack = lambda tensor: DeviceArray(np.from_dlpack(tensor))
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


def moved(variable, chunks):
    if not chunks:
        return variable.copy(data=DeviceArray(variable.values))
    lazy = variable.chunk({dim: n for dim, n in chunks.items() if dim in variable.dims}).data
    meta = DeviceArray(np.empty((0,) * lazy.ndim, lazy.dtype))
    return variable.copy(data=lazy.map_blocks(DeviceArray, meta=meta))


def fetched(data):
    """The host's copy of an array, each block of which must be on the device."""
    if not isinstance(data, da.Array):
        return data.host
    assert isinstance(da.utils.meta_from_array(data), DeviceArray)
    meta = np.empty((0,) * data.ndim, data.dtype)
    return data.map_blocks(lambda block: block.host, meta=meta).compute()


@pytest.mark.parametrize("chunks", [None, {"t": 2, "x": 6}], ids=["eager", "lazy"])
@pytest.mark.parametrize("case", CASES)
def test_device_arrays_go_in_and_come_out_with_no_trip_to_the_host(case, chunks, cupy):
    ds = dataset(gaps="fill" in case or case == "skip")
    on_device = ds.assign({name: moved(ds[name], chunks) for name in ("u", "v")})  # ps stays
    result, expected = (xr.merge([CASES[case](data)]) for data in (on_device, ds))
    for name in expected:
        np.testing.assert_allclose(fetched(result[name].data), expected[name], atol=1e-5)


def test_a_nan_in_a_device_array_is_located(cupy):
    u = field(x=9, lev=5)
    u[7, 2] = np.nan
    with pytest.raises(ValueError, match="x=7, lev=2"):
        doubling(ScriptedHungry(), missing="raise")(moved(u, None))


def test_batches_recover_once_memory_is_free_again(tmp_path):
    def function(x):
        if len(x) > 1 and (tmp_path / "full").exists():
            raise MemoryError
        return x * 0 + len(x)

    param, u = doubling(Lambda(function)), field(x=64, lev=5)
    (tmp_path / "full").touch()
    assert (param(u).a == 1).all()
    (tmp_path / "full").unlink()
    assert (param(u).a == 64).all()


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("invalid configuration argument", "smaller batch_size"),
        ("no kernel image is available for execution on the device", "does not support this GPU"),
        ("invalid argument", "or one beside it.$"),
    ],
)
def test_a_fault_that_leaves_the_gpu_usable_is_not_blamed_on_an_index(fault, advice, monkeypatch):
    def fail(*args):
        raise RuntimeError(
            f"CUDA error: {fault}\nCompile with DSA to enable device-side assertions."
        )

    monkeypatch.setattr("ftorch_dask._engine.backend.Backend.verify", fail)
    with pytest.raises(fd.ModelError, match=advice) as raised:
        lone()(field(x=9, lev=5))
    assert "index" not in str(raised.value) and "restart" not in str(raised.value)


@pytest.mark.parametrize("text", ["DefaultCPUAllocator: not enough memory", "std::bad_alloc"])
def test_batches_shrink_when_the_host_has_not_enough_memory(text):
    u = field(x=400, lev=5)
    np.testing.assert_array_equal(doubling(hungry(500, RuntimeError, text))(u).a, 2 * u)


def test_the_state_check_leaves_weights_on_their_device(monkeypatch):
    """Tensors on the CPU stand in for a GPU's, and each way to read them is watched."""
    monkeypatch.setattr("ftorch_dask._models.loaded._on_host", lambda x: False)
    model, read = loaded.load_model(fd.Model(nn.Linear(50, 40))._archive, torch.device("cpu")), []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("numpy", "cpu", "to", "tolist", "item", "equal", "__bool__"):
                read.append(args[0].numel())
            return func(*args, **(kwargs or {}))

    with Watcher():
        model.check_state()
    assert read == [2]  # one transfer, of a flag for each tensor
    model.module.bias.data[3] += 1  # which the tensor's version does not count
    with pytest.raises(ValueError, match=r"changes its own state \('bias'\)"):
        model.check_state()
