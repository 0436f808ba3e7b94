"""Where one output goes, the lock that keeps other runs from it, and the record of its run.

Lustre, NFS and object stores may have no locks, and a lock file that a killed job left on another
node looks like a live one. So the holder keeps rewriting its file, and one that stops changing is
free. No two clocks are compared.
"""

import _thread
import contextlib
import hashlib
import itertools
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import psutil
import xarray as xr

from ftorch_dask._io.archives.opening import UNFINISHED
from ftorch_dask._io.location import Location
from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._spec import spec_json
from ftorch_dask._spec.errors import warn
from ftorch_dask._spec.spec import Spec

ROOT_DOCUMENTS = (".zmetadata", "zarr.json", ".zgroup")
BEAT, PATIENCE = 2.0, 30.0  # seconds between rewrites of a lock, and until a silent one is free
RECORD_ATTRIBUTE = "ftorch_run"
Record = dict[str, Any]
_METHOD_OPTIONS = ("boundary", "group", "keep", "mean", "members", "precision", "rename", "units")
_WORDS = {"model": "model", "inputs": "inputs", "method": "options", "settings": "options"}


class Destination:
    """An output is written to `partial`, and takes its own name once whole.

    An object store has no rename, so there a store that replaces nothing is written in place.
    """

    def __init__(self, path: Location, overwrite: bool, resume: bool, append: bool) -> None:
        self.path, self.is_zarr = path, path.suffix == ".zarr"
        self.partial, self.staging = path.beside("partial"), path.beside("chunks.partial")
        self._replaced, self._lock = path.beside("replaced"), path.beside("lock")
        self.overwrite, self.resume, self.append = overwrite, resume, append
        self.confirm: Callable[[], None] = lambda: None

    def check(self, inputs: Sequence[Location]) -> None:
        """Refuse an output that would destroy anything, or that cannot be written."""
        ours = (self.path, self.partial, self.staging, self._replaced, self._lock)
        for written, given in itertools.product(ours, inputs):
            if _overlap(written, given):
                raise ValueError(f"The output would be written over the input {given}.")
        if self.path.suffix not in (".zarr", ".nc", ".nc4"):
            raise ValueError(
                f"The output's name must end in .zarr or .nc, and {self.path.name} does not."
            )
        self._check_free()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs away from this output."""
        with _lock_held(self._lock, self.path) as self.confirm:
            self._check_free()
            yield

    def discard_partial(self) -> None:
        if self.partial.is_dir():  # first, so that what a kill leaves is not resumed
            (self.partial / UNFINISHED).remove()
        self.partial.remove()
        self.staging.remove()

    def rename_partial(self) -> None:
        """Give a local output its name."""
        self.confirm()
        path = Path(self.path.path)
        # A folder cannot be renamed over another, so the old one steps aside first.
        if path.is_dir() or (self.is_zarr and path.exists()):
            self._replaced.remove()
            path.rename(self._replaced.path)
        Path(self.partial.path).replace(path)
        self._replaced.remove()

    def _check_free(self) -> None:
        path = self.path
        signs = (path / name for name in (*ROOT_DOCUMENTS, UNFINISHED))
        if path.is_dir() and path.fs.ls(path.path) and not any(x.exists() for x in signs):
            raise FileExistsError(
                f"{path} is a folder that is not a Zarr store. Choose another output."
            )
        if self.overwrite or self.resume or self.append:
            return
        unfinished = path if (path / UNFINISHED).exists() else self.partial
        if path.exists() and unfinished != path:
            raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")
        if unfinished.exists():
            choices = "--resume to go on, or --overwrite" if self.is_zarr else "--overwrite"
            raise FileExistsError(
                f"{unfinished} is an unfinished run. Pass {choices} to start again."
            )


def _overlap(a: Location, b: Location) -> bool:
    """Tell whether one location is the other, a link to it, or inside it."""
    if a.is_local != b.is_local:
        return False
    linked = a.is_local and a.exists() and b.exists() and Path(a.path).samefile(b.path)
    here, there = PurePosixPath(a.path), PurePosixPath(b.path)
    return linked or here.is_relative_to(there) or there.is_relative_to(here)


@contextlib.contextmanager
def _lock_held(file: Location, what: object) -> Iterator[Callable[[], None]]:
    """Hold `file` for the output `what`. Gives a function that raises if it has been taken over."""
    holder = {"run": uuid.uuid4().hex, "host": _host(), "process": _process_identity(os.getpid())}
    taken = RuntimeError(f"Another run took over {what}, while this one was stalled.")
    done, lost = threading.Event(), threading.Event()

    def ours() -> bool:
        return _parsed(file.read()).get("run") == holder["run"]

    def beat() -> None:
        for count in itertools.count():
            if done.wait(BEAT):
                return
            with contextlib.suppress(OSError):  # a full disk or a lost link shows elsewhere
                if not ours():
                    lost.set()
                    _thread.interrupt_main()
                    return
                file.replace(json.dumps(holder | {"beat": count}).encode())

    def confirm() -> None:
        if not ours():
            raise taken

    _acquire(file, json.dumps(holder).encode(), what)
    thread = threading.Thread(target=beat, name="ftorch-lease", daemon=True)
    thread.start()
    try:
        yield confirm
    except KeyboardInterrupt:
        if lost.is_set():
            raise taken from None
        raise
    finally:
        done.set()
        thread.join()
        if ours():
            file.fs.rm_file(file.path)


def _acquire(file: Location, content: bytes, what: object) -> None:
    busy = RuntimeError(f"Another run is writing {what}.")
    if (found := file.read()) is None:
        try:
            file.fs.pipe_file(file.path, content, mode="create")
        except FileExistsError:
            raise busy from None
        return
    if _is_live(file, found):
        raise busy
    file.replace(content)
    time.sleep(BEAT / 2)  # for another that found it free at the same moment
    if file.read() != content:
        raise busy


def _is_live(file: Location, found: bytes) -> bool:
    holder = _parsed(found)
    if holder.get("host") == _host():
        return _process_identity(holder["process"][0]) == holder["process"]
    warn(f"{file.name} is from a run elsewhere. Waiting {PATIENCE:g} s for a sign that it lives.")
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        time.sleep(BEAT / 4)
        if file.read() not in (found, None):
            return True
    return False


def _parsed(content: bytes | None) -> dict:
    try:
        return dict(json.loads(content or ""))
    except (ValueError, TypeError):
        return {}


def _host() -> str:
    """Name the set of processes that this one can see. Containers share a host's name."""
    space = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {space.readlink() if space.exists() else ''}"


def _process_identity(pid: int) -> list[float] | None:
    """Tell a live process from a later one with its number."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return [pid, round(process.create_time() - psutil.boot_time())]
    return None


def run_record(
    archive: Archive, spec: Spec, inputs: Sequence[Location], options: Mapping[str, Any]
) -> Record:
    """Hash what a result depends on, to tell later whether another run would give the same.

    `method` covers the options that appended steps must share, and `settings` covers them all.
    """
    return {
        "model": _digest([archive.sha256, spec_json.encode(spec)]),
        "inputs": _digest([stamp for each in inputs for stamp in _stamps(each)]),
        "method": _digest({name: options[name] for name in _METHOD_OPTIONS}),
        "settings": _digest(options),
    }


def stored_record(data: xr.Dataset) -> Record | None:
    return json.loads(data.attrs[RECORD_ATTRIBUTE]) if RECORD_ATTRIBUTE in data.attrs else None


def changed_parts(found: Record, record: Record, parts: Sequence[str] = tuple(_WORDS)) -> str:
    """Say which of these parts of two records differ."""
    words = (_WORDS[part] for part in parts if found.get(part) != record[part])
    return " and ".join(dict.fromkeys(words))


def _stamps(location: Location) -> list[list[Any]]:
    """List each file's path, size, and modification time or tag."""
    if location.is_local:
        path = Path(location.path)
        files = filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path])
        return [[str(file), file.stat().st_size, file.stat().st_mtime_ns] for file in files]
    fs = location.fs
    infos = location.files().values() if location.is_dir() else [fs.info(location.path)]
    marks = ("name", "size", "ETag", "etag", "mtime")
    return sorted([str(info.get(mark)) for mark in marks] for info in infos)


def _digest(part: Any) -> str:
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:16]
