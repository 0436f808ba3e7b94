"""A file or folder, on a disk or in an object store."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem


@dataclass(frozen=True)
class Location:
    """A path in a file system.

    A local path is absolute and has no links, since workers have other working directories.
    """

    fs: fsspec.AbstractFileSystem = field(compare=False, repr=False)
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Self:
        if "://" not in str(url):
            return cls(LocalFileSystem(), Path(url).expanduser().resolve().as_posix())
        # Other processes write there too, so a cached listing would go stale.
        fs, path = fsspec.url_to_fs(str(url), **{"use_listings_cache": False, **(options or {})})
        return cls.of(path) if isinstance(fs, LocalFileSystem) else cls(fs, path.rstrip("/"))

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path).suffix

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    def beside(self, suffix: str) -> Self:
        return replace(self, path=f"{self.path}.{suffix}")

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def is_dir(self) -> bool:
        return Path(self.path).is_dir() if self.is_local else self.fs.isdir(self.path)

    def files(self) -> dict[str, dict[str, Any]]:
        """Give fsspec's details of every file below this folder, by its relative path."""
        found = self.fs.find(self.path, detail=True).items()
        return {x[len(self.path) + 1 :]: info for x, info in found if x.startswith(f"{self.path}/")}

    def read(self) -> bytes | None:
        """Give the file's content, or None if there is no such file."""
        try:
            return self.fs.cat_file(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def replace(self, data: bytes) -> None:
        """Write the file atomically, so that a failure leaves what was there before."""
        if not self.is_local:
            self.fs.pipe_file(self.path, data)  # an upload is atomic by itself
            return
        target = Path(self.path)
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {target}: there is no folder {target.parent}.")
        temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete this file, or this folder and all in it, if it is there."""
        if self.is_local and self.is_dir() and not Path(self.path).is_symlink():
            shutil.rmtree(self.path)
        elif self.is_local:
            Path(self.path).unlink(missing_ok=True)
        else:
            # One by one, since `rm` would read a * or [ in the name as a pattern.
            for path in self.fs.find(self.path):
                with contextlib.suppress(FileNotFoundError):
                    self.fs.rm_file(path)

    def store(self, *, read_only: bool = False) -> Any:
        """Open this folder as a Zarr store that can be sent to workers."""
        from zarr.storage import FsspecStore, LocalStore

        if self.is_local:
            return LocalStore(self.path, read_only=read_only)
        return FsspecStore.from_mapper(self.fs.get_mapper(self.path), read_only=read_only)
