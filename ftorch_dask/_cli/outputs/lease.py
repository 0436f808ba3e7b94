"""Keeping two runs from one output, with no help from the filesystem.

Lustre, NFS and object stores may have no locks, and a mark that a killed job left on another node
cannot be told from a live one by looking. So the holder keeps rewriting its file, and a file that
stands still is free. No two clocks are compared.
"""

from __future__ import annotations

import _thread
import contextlib
import itertools
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from ftorch_dask._runtime.location import Location
from ftorch_dask._runtime.warning import warn

BEAT, PATIENCE = 2.0, 30.0  # seconds


@contextlib.contextmanager
def held(file: Location, what: object) -> Iterator[Callable[[], None]]:
    """Hold `file` for the output `what`. Gives a function that raises if it has been taken over."""
    holder = {"run": uuid.uuid4().hex, "host": _host(), "process": _identity(os.getpid())}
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
        return _identity(holder["process"][0]) == holder["process"]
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


def _identity(pid: int) -> list[float] | None:
    """Tell a live process from a later one with its number."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return [pid, round(process.create_time() - psutil.boot_time())]
    return None
