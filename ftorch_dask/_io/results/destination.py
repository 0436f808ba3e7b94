"""Where one output goes, and how a run's work gets there without harming what is there already.

A run writes only to ``OUTPUT.partial``, and the holder of the lock publishes that once it is whole.

A task runs on after its client has died, so each run has a folder of its own, which the next run
takes away. On a disk a chunk is written there and then renamed into place, which fails once the
folder is gone. An object store has no rename, so there the chunks stay in that folder until they
are copied to the output.
"""

import contextlib
import ctypes
import hashlib
import itertools
import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from ftorch_dask._io.archives.files import ROOT_DOCUMENTS, UNFINISHED
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import lock

CONSOLIDATED = (".zmetadata", "zarr.json")
_RUNS = ".run"  # the folder in OUTPUT.partial with each run's own folder, and the latest's state
# A new store replaces the old one. New chunks are merged into a store, whose old metadata reads
# them rightly. Where it would not, since the times have new units, the store is restated.
Change = Literal["replace", "merge", "restate"]


class Destination:
    """One run's access to an output. Chunks go into `folder`, by way of the run's `own`."""

    def __init__(self, path: Location) -> None:
        self.path, self.partial = path, path.beside("partial")
        self._replaced, self._lock = path.beside("replaced"), path.beside("lock")
        self._state, self._run = self.partial / _RUNS / "state.json", uuid.uuid4().hex
        self.own, self.folder = self.partial / _RUNS / self._run, self._folder_of(self._run)
        self.confirm: Callable[[], None] = lambda: None

    def check(self, inputs: Sequence[Location]) -> None:
        """Refuse an output that would destroy an input, or a folder of other things."""
        path, ours = self.path, (self.path, self.partial, self._replaced, self._lock)
        for written, given in itertools.product(ours, inputs):
            if _overlap(written, given):
                raise ValueError(f"The output would be written over the input {given}.")
        signs = (path / name for name in (*ROOT_DOCUMENTS, UNFINISHED))
        if path.is_dir() and path.fs.ls(path.path) and not any(x.exists() for x in signs):
            raise FileExistsError(
                f"{path} is a folder that is not a Zarr store. Choose another output."
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs away from this output."""
        with lock.held(self._lock, self.path) as self.confirm:
            self._recover()
            try:
                yield
            except BaseException:
                with contextlib.suppress(OSError):
                    self.confirm()
                    self._recover()
                raise

    def unfinished(self) -> dict[str, Any]:
        """Give what the run that left ``OUTPUT.partial`` passed to `begin`."""
        if text := self._state.read():
            return json.loads(text)
        earlier = (self.partial / UNFINISHED).exists()  # as release 0.2 marked it
        return {"record": {}, "base": self.version()} if earlier else {}

    def root(self) -> dict[str, str]:
        """Read the output's consolidated metadata. It is empty unless that is a finished store."""
        found = {name: (self.path / name).read() for name in CONSOLIDATED}
        return {name: text.decode() for name, text in found.items() if text}

    def version(self) -> str | None:
        """Give a value that changes whenever the output does. It is None if there is no output."""
        text = json.dumps(self.root()).encode()
        return hashlib.sha256(text).hexdigest() if self.path.exists() else None

    def begin(self, *, adopt: bool = False, **state: Any) -> None:
        """Start to write, and cut off any earlier run. To `adopt` that is to keep its chunks."""
        if not adopt:
            self.discard()
        elif not self.path.is_local and (earlier := self.unfinished()):
            source = self._folder_of(earlier["run"])
            source.for_each(lambda name: (source / name).send(self.folder / name), source.files())
        self.own.make_folder()
        self._mark(state | {"run": self._run, "base": self.version()})
        self._end_runs(self._run)

    def discard(self) -> None:
        self.confirm()
        self._state.remove()  # first, so that what a kill leaves is not resumed
        self._end_runs()
        self.partial.remove()

    def publish(self, documents: Mapping[str, str], change: Change) -> None:
        """Make what was written, with these metadata `documents`, the output."""
        self.confirm()
        state = self.unfinished() | {"documents": documents, "change": change}
        self._mark(state)
        self._complete(state)

    def publish_file(self, file: str) -> None:
        """Make a file on this machine the output."""
        self.confirm()
        if self.path.is_local:
            self._swap(Path(file))
        else:
            self.path.fs.put_file(file, self.path.path)

    def _folder_of(self, run: str) -> Location:
        return self.partial if self.path.is_local else self.partial / _RUNS / run

    def _mark(self, state: Mapping[str, Any]) -> None:
        self._state.replace(json.dumps(state).encode())

    def _end_runs(self, but: str | None = None) -> None:
        runs = self.partial / _RUNS
        for path in runs.fs.ls(runs.path, detail=False) if runs.is_dir() else ():
            if (name := PurePosixPath(path).name) not in (but, self._state.name):
                if runs.is_local:  # at a stroke, since a task may be making a file in it
                    name = Path(path).rename((runs / uuid.uuid4().hex).path).name
                (runs / name).remove()

    def _recover(self) -> None:
        """Complete a publication that was cut short, if a reader could tell that it had begun."""
        path, state = self.path, self.unfinished()
        if "documents" in state:
            root = {key: x for key, x in state["documents"].items() if key in CONSOLIDATED}
            withdrawn = (path / UNFINISHED).read() == state["run"].encode()
            aside = self._replaced.exists() and not path.exists()
            if withdrawn or aside or (state["change"] == "merge" and self.root() == root):
                self._complete(state)
        if path.is_local and path.exists():
            (path / _RUNS).remove()
            self._replaced.remove()

    def _complete(self, state: dict[str, Any]) -> None:
        """Publish a run's work. Doing so again, from any point, gives the same store."""
        path, change, source = self.path, state["change"], self._folder_of(state["run"])
        documents = {key: text.encode() for key, text in state["documents"].items()}
        if path.is_local and change != "merge":
            if change == "restate" and path.exists():
                shutil.copytree(path.path, source.path, copy_function=_link, dirs_exist_ok=True)
            upload(source, documents)
            (source / UNFINISHED).remove()
            self._swap(Path(source.path))
            return self.discard()
        if change != "merge":
            # Nothing swaps many objects at once. No store at all is better than a mix of two.
            upload(path, {UNFINISHED: state["run"].encode()})
            for name in ROOT_DOCUMENTS:
                (path / name).remove()
            if change == "replace":
                old = path.files().keys() - {UNFINISHED}
                path.for_each(lambda name: path.fs.rm_file((path / name).path), old)
            self._mark(state | {"change": "merge"})
        chunks = [name for name in source.files() if not name.startswith(f"{_RUNS}/")]
        source.for_each(lambda name: (source / name).send(path / name), chunks)
        self.confirm()
        # Readers go by the root's documents. A store that they can open changes with its root, so
        # that comes first. One that they cannot open must not open until the rest is there.
        root = {key: documents.pop(key) for key in ROOT_DOCUMENTS if key in documents}
        steps = [{key: text} for key, text in root.items()]
        for files in [*steps, documents] if self.root() else [documents, *steps]:
            upload(path, files)
        (path / UNFINISHED).remove()
        return self.discard()

    def _swap(self, new: Path) -> None:
        """Give a local file or folder the output's name."""
        self.confirm()
        path = Path(self.path.path)
        if not path.exists() or (path.is_file() and new.is_file()):
            new.replace(path)
        elif not _exchanged(new, path):
            # A folder cannot be renamed over another, so the old one steps aside first.
            path.replace(self._replaced.path)
            new.replace(path)
        (self.path / _RUNS).remove()
        self._replaced.remove()


def upload(folder: Location, files: Mapping[str, bytes]) -> None:
    def write(name: str) -> None:
        (folder / name).parent.make_folder()
        (folder / name).replace(files[name])

    folder.for_each(write, files)


def _exchanged(a: Path, b: Path) -> bool:
    """Swap two names in one step. Linux can, on its own disks though not on NFS or Lustre."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return rename is not None and rename(here, bytes(a), here, bytes(b), exchange) == 0


def _link(source: str, target: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.link(source, target)


def _overlap(a: Location, b: Location) -> bool:
    """Tell whether one location is the other, a link to it, or inside it."""
    if a.is_local != b.is_local:
        return False
    linked = a.is_local and a.exists() and b.exists() and Path(a.path).samefile(b.path)
    here, there = PurePosixPath(a.path), PurePosixPath(b.path)
    return linked or here.is_relative_to(there) or there.is_relative_to(here)
