"""Where one output goes, and whether it may."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from ftorch_dask._cli.inputs.opening import UNFINISHED
from ftorch_dask._cli.outputs import lease
from ftorch_dask._runtime.location import Location

ROOT_DOCUMENTS = (".zmetadata", "zarr.json", ".zgroup")


class Destination:
    """An output is written to `partial`, and takes its own name once whole.

    An object store has no rename, so there a store that replaces nothing is written in place.
    """

    def __init__(self, path: Location, overwrite: bool, resume: bool, append: bool) -> None:
        self.path, self.is_zarr = path, path.suffix == ".zarr"
        self.partial, self.staging, self._replaced, self._lock = (
            path.beside(suffix) for suffix in ("partial", "chunks.partial", "replaced", "lock")
        )
        self.overwrite, self.resume, self.append = overwrite, resume, append
        self.confirm: Callable[[], None] = lambda: None

    def check(self, inputs: Sequence[Location]) -> None:
        """Refuse an output that would destroy anything, or that cannot be written."""
        for ours in (self.path, self.partial, self.staging, self._replaced, self._lock):
            require_apart(ours, inputs)
        if self.path.suffix not in (".zarr", ".nc", ".nc4"):
            raise ValueError(
                f"The output's name must end in .zarr or .nc, and {self.path.name} does not."
            )
        self._check_free()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs away from this output."""
        with lease.held(self._lock, self.path) as self.confirm:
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
        if path.is_dir() and path.fs.ls(path.path) and not _is_store(path):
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


def require_apart(ours: Location, inputs: Sequence[Location]) -> None:
    here, exists = PurePosixPath(ours.path), ours.is_local and ours.exists()
    for given in (each for each in inputs if each.is_local == ours.is_local):
        there = PurePosixPath(given.path)
        linked = exists and given.exists() and Path(ours.path).samefile(given.path)
        if linked or here.is_relative_to(there) or there.is_relative_to(here):
            raise ValueError(f"The output would be written over the input {given}.")


def _is_store(path: Location) -> bool:
    return any((path / name).exists() for name in (*ROOT_DOCUMENTS, UNFINISHED))
