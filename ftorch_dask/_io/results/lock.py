"""The lock that keeps other runs away from an output.

Lustre, NFS and object stores may have no locks, and a lock file that a killed job left on another
node looks like a live one. So the holder keeps rewriting its file, and one that stops changing is
free. No two clocks are compared.
"""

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

from ftorch_dask._io.location import Location
from ftorch_dask._spec.errors import warn

BEAT, PATIENCE = 2.0, 30.0  # seconds between rewrites of a lock, and until a silent one is free
_LIVE_RUNS: set[str] = set()  # in this process, which may outlive a run that left its lock behind


@contextlib.contextmanager
def held(file: Location, what: object) -> Iterator[Callable[[], None]]:
    """Hold `file` for the output `what`. Gives a function that raises if it has been taken over."""
    run, done = uuid.uuid4().hex, threading.Event()
    holder = {"run": run, "host": _host(), "process": _process_identity(os.getpid())}

    def ours() -> bool:
        return _parsed(file.read()).get("run") == run

    def beat() -> None:
        for count in itertools.count():
            if done.wait(BEAT):
                return
            with contextlib.suppress(OSError):  # a full disk or a lost link shows elsewhere
                if ours():
                    file.replace(json.dumps(holder | {"beat": count}).encode())

    def confirm() -> None:
        if not ours():
            raise RuntimeError(f"Another run took over {what}, while this one was stalled.")

    with contextlib.ExitStack() as stack:
        _LIVE_RUNS.add(run)
        stack.callback(_LIVE_RUNS.discard, run)
        _acquire(file, json.dumps(holder).encode(), what)
        thread = threading.Thread(target=beat, name="ftorch-lease", daemon=True)
        thread.start()
        try:
            yield confirm
        finally:
            done.set()
            thread.join()
            with contextlib.suppress(OSError):  # which would hide the run's own error
                if ours():
                    file.remove()


def _acquire(file: Location, content: bytes, what: object) -> None:
    busy = RuntimeError(f"Another run is writing {what}.")
    if file.create(content):
        return
    if (found := file.read()) is None or _is_live(file, found):
        raise busy
    # Several runs may find it free at once. A second lock lets only one of them replace it.
    _acquire(claim := file.beside("claim"), content, what)
    try:
        if file.read() != found:
            raise busy
        file.replace(content)
    finally:
        claim.remove()


def _is_live(file: Location, found: bytes) -> bool:
    holder = _parsed(found)
    if holder.get("host") == _host():
        pid = holder["process"][0]
        running = _process_identity(pid) == holder["process"]
        return running and (pid != os.getpid() or holder["run"] in _LIVE_RUNS)
    warn(f"{file.name} is from a run elsewhere. Waiting {PATIENCE:g} s for a sign that it lives.")
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        time.sleep(BEAT / 4)
        if file.read() != found:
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
