"""Where the output goes. It is written beside its place, and takes that name only once whole."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock


class Destination:
    def __init__(self, path: Path, inputs: Sequence[Path], overwrite: bool, resume: bool) -> None:
        self.path = path.resolve()
        self.partial, self.staging, self._replaced, self._lock = (
            self.path.with_name(f"{self.path.name}.{suffix}")
            for suffix in ("partial", "chunks.partial", "replaced", "lock")
        )
        self.is_zarr, self.resume, self.overwrite = path.suffix == ".zarr", resume, overwrite
        self._check_inputs_safe([each.resolve() for each in inputs])
        if path.suffix not in (".zarr", ".nc", ".nc4"):
            raise ValueError(
                f"The output's name must end in .zarr or .nc, and {path.name} does not."
            )
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"There is no local folder {self.path.parent} to write in.")
        if resume and not self.is_zarr:
            raise ValueError("--resume is for Zarr outputs. A NetCDF file must be written again.")
        self._check_free()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs away from this output."""
        lock = filelock.FileLock(self._lock)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise RuntimeError(f"Another run is writing {self.path}.") from None
        try:
            self._check_free()
            yield
        finally:
            lock.release()
            self._lock.unlink(missing_ok=True)

    def discard_partial(self) -> None:
        _remove(self.partial)
        _remove(self.staging)

    def finish(self) -> None:
        # A folder cannot be renamed over another, so the old one steps aside first.
        if self.path.is_dir() or (self.is_zarr and self.path.exists()):
            _remove(self._replaced)
            self.path.rename(self._replaced)
        self.partial.replace(self.path)
        _remove(self._replaced)
        _remove(self.staging)

    def _check_inputs_safe(self, inputs: Sequence[Path]) -> None:
        for ours in (self.path, self.partial, self.staging, self._replaced, self._lock):
            for given in inputs:
                same = ours.exists() and given.exists() and ours.samefile(given)
                if same or ours.is_relative_to(given) or given.is_relative_to(ours):
                    raise ValueError(f"The output would be written over the input {given}.")

    def _check_free(self) -> None:
        if self.path.is_dir() and any(self.path.iterdir()) and not _is_store(self.path):
            raise FileExistsError(
                f"{self.path} is a folder that is not a Zarr store. Choose another output."
            )
        if self.overwrite or self.resume:
            return
        if self.path.exists():
            raise FileExistsError(f"{self.path} exists. Pass --overwrite to replace it.")
        if self.partial.exists():
            choices = "--resume to go on, or --overwrite" if self.is_zarr else "--overwrite"
            raise FileExistsError(
                f"{self.partial} is an unfinished run. Pass {choices} to start again."
            )


def _is_store(path: Path) -> bool:
    return (path / "zarr.json").exists() or (path / ".zgroup").exists()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
