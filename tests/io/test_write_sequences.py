"""Any order of write, append, overwrite and resume, with a failure or a kill at any write."""

import contextlib
import functools
import itertools
import os
import tempfile
import uuid

import numpy as np
import pytest
import xarray as xr
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from test_object_stores import bucket, fs, options, quiet  # noqa: F401 (fixtures)

import ftorch_dask as fd
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import destination

# In minutes. The store counts days, so the fifth step makes it take other units.
TIMES = np.datetime64("2000-01-01") + np.array([0, 1440, 2880, 4320, 4330, 5760, 7200], "m8[m]")
FAULTS = st.none() | st.tuples(st.integers(0, 45), st.booleans())


def result(factor, start, stop):
    steps = xr.DataArray(np.arange(7.0), {"time": TIMES.astype("M8[ns]")})[start:stop]
    out = xr.Dataset({"a": steps * xr.DataArray([1, factor], dims="x"), f"b{factor}": -steps})
    out.time.encoding = {"units": "days since 2000-01-01"}
    return out.chunk(time=2)


class Faults:
    """Makes one write fail. After a kill, so does every later one."""

    def __init__(self, patch, kind):
        self.plan, self.fired, self._count = None, False, itertools.count()
        if kind == "s3":
            import s3fs

            def writes(self, method, *args, **kwargs):
                return method.startswith(("put", "copy", "delete"))

            self._watch(patch, s3fs.S3FileSystem, "_call_s3", writes)
            return
        if kind == "no exchange":
            patch.setattr(destination, "_exchanged", lambda *paths: False)
        places = [(os, x) for x in ("replace", "rename", "unlink", "rmdir", "link", "mkdir")]
        places += [(destination, "_exchanged")]
        in_memory = [(MemoryFileSystem, name) for name in ("pipe_file", "rm_file", "rmdir")]
        for owner, name in in_memory if kind == "memory" else places:
            self._watch(patch, owner, name)

    def _watch(self, patch, owner, name, writes=lambda *args, **kwargs: True):
        original = getattr(owner, name)

        @functools.wraps(original)
        def watched(*args, **kwargs):
            if (plan := self.plan) and writes(*args, **kwargs):
                number, (at, kill) = next(self._count), plan
                if number == at or (kill and number > at):
                    self.fired = True
                    raise OSError("the injected fault")
            return original(*args, **kwargs)

        patch.setattr(owner, name, watched)

    @contextlib.contextmanager
    def during(self, plan):
        self.plan, self.fired, self._count = plan, False, itertools.count()
        try:
            yield
        finally:
            self.plan = None


class Store(RuleBasedStateMachine):
    """`stored` is the factor and the steps that the store has, or None if there is no store."""

    def __init__(self, folder, faults, atomic, storage, zarr_format):
        super().__init__()
        self.url = f"{folder}/{uuid.uuid4().hex}.zarr"
        self.faults, self.atomic, self.stored, self.failed = faults, atomic, None, None
        self.options = {"storage_options": storage, "zarr_format": zarr_format}

    def seen(self):
        store = Location.of(self.url, self.options["storage_options"]).store(read_only=True)
        try:
            found = xr.open_zarr(store, consolidated=True, chunks=None).load()
        except (FileNotFoundError, ValueError):
            return None
        factor = 2 if "b2" in found else 3
        start = TIMES.tolist().index(found.time.values[0].astype("M8[m]").item())
        state = factor, start, start + found.sizes["time"]
        xr.testing.assert_equal(found, result(*state))
        return state

    def attempt(self, given, wanted, fault, due=False, **how):
        """Write the `given` steps. That gives the `wanted` store, and must if it is `due` to."""
        error = None
        with self.faults.during(fault):
            try:
                fd.write(result(*given), self.url, **how, **self.options)
            except (OSError, ValueError, RuntimeError) as raised:
                error = raised
        seen = self.seen()
        if error is None:
            assert seen == wanted
            self.failed = None if seen != self.stored or "overwrite" in how else self.failed
        elif not self.faults.fired:
            assert not due, error
            assert seen == self.stored
        else:
            if seen is None and fault[1] and not self.atomic:
                # Where there is no swap, a kill may leave no store until the next run of any kind.
                with destination.Destination(self.place).claimed():
                    seen = self.seen()
            assert seen in (self.stored, wanted)
            self.failed = (given, wanted, how) if due else None
        self.stored = seen

    @property
    def place(self):
        return Location.of(self.url, self.options["storage_options"])

    @rule(factor=st.sampled_from([2, 3]), stop=st.integers(1, 5), fault=FAULTS)
    def write(self, factor, stop, fault):
        given = factor, 0, stop
        due = not self.stored and not self.place.beside("partial").exists()
        self.attempt(given, self.stored or given, fault, due)

    @rule(factor=st.sampled_from([2, 3]), stop=st.integers(1, 5), fault=FAULTS)
    def overwrite(self, factor, stop, fault):
        self.attempt((factor, 0, stop), (factor, 0, stop), fault, True, overwrite=True)

    @precondition(lambda self: self.stored and self.stored[2] < 7)
    @rule(again=st.integers(0, 1), count=st.integers(1, 3), fault=FAULTS)
    def append(self, again, count, fault):
        factor, start, end = self.stored
        stop = min(7, end + count)
        self.attempt((factor, end - again, stop), (factor, start, stop), fault, True, append="time")

    @precondition(lambda self: self.failed)
    @rule(fault=FAULTS, forgetful=st.booleans())
    def resume(self, fault, forgetful):
        (given, wanted, how), failed = self.failed, self.failed
        if forgetful and "append" in how:  # this must not take the new steps for the whole store
            self.attempt(given, self.stored, None, resume=True)
        else:
            # An overwrite that failed before it had recorded anything cannot be resumed.
            due = "overwrite" not in how
            self.attempt(given, wanted, fault, due, resume=True, append=how.get("append"))
        self.failed = self.failed and failed


def run_sequences(monkeypatch, kind, folder, zarr_format, examples, storage=None):
    faults = Faults(monkeypatch, kind)
    machine = functools.partial(Store, folder, faults, kind == "disk", storage, zarr_format)
    limits = settings(max_examples=examples, stateful_step_count=8)
    run_state_machine_as_test(lambda: machine(), settings=limits)


pytestmark = pytest.mark.filterwarnings("ignore")
LONG = [
    pytest.param(kind, zarr_format, 25, marks=pytest.mark.slow)
    for kind in ("disk", "no exchange", "memory")
    for zarr_format in (2, 3)
]


@pytest.mark.parametrize(
    ("kind", "zarr_format", "examples"), [("disk", 2, 4), ("memory", 3, 4), *LONG]
)
def test_a_reader_sees_the_old_store_or_the_new(monkeypatch, kind, zarr_format, examples):
    with tempfile.TemporaryDirectory() as folder:
        place = f"memory://{folder}" if kind == "memory" else folder
        run_sequences(monkeypatch, kind, place, zarr_format, examples)


@pytest.mark.slow
def test_so_does_a_reader_of_an_object_store(monkeypatch, bucket, options):  # noqa: F811
    run_sequences(monkeypatch, "s3", bucket, 2, 4, options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["disk", "no exchange", "memory"])
@pytest.mark.parametrize("change", ["overwrite", "append", "restate"])
def test_a_kill_at_each_write_in_turn(monkeypatch, tmp_path, kind, change):
    faults = Faults(monkeypatch, kind)
    for at in itertools.count():
        folder = f"memory://{tmp_path}" if kind == "memory" else tmp_path
        store = Store(folder, faults, kind == "disk", None, 2)
        store.write(2, 3 if change == "restate" else 1, None)
        if change == "overwrite":
            store.overwrite(3, 3, (at, True))
        else:
            store.append(0, 2, (at, True))
        if not faults.fired:
            break
        if store.failed:
            store.resume(None, False)
    assert at > 10
