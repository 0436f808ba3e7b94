"""A file or folder, on a disk or in an object store."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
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
        # Other processes write there too, so a cached listing would go stale. An object store is
        # copied by its keywords. Others, such as SFTP, pass theirs on to a library that refuses it.
        kind = fsspec.get_filesystem_class(re.split("::|://", str(url))[0])
        fresh = {"use_listings_cache": False} if kind.async_impl else {}
        fs, path = fsspec.url_to_fs(str(url), **fresh | dict(options or {}))
        fs.dircache.use_listings_cache = False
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

    def make_folder(self) -> None:
        """Make this folder, except in an object store, which has none."""
        if not self.fs.async_impl:
            self.fs.makedirs(self.path, exist_ok=True)

    def create(self, data: bytes) -> bool:
        """Write the file unless it exists, and tell whether this call made it."""
        try:
            if not self.is_local:
                self.fs.pipe_file(self.path, data, mode="create")
                return True
            file = Path(self.path).open("xb")  # noqa: SIM115 (fsspec would look, and then open)
        except FileExistsError:
            return False
        try:
            with file:
                file.write(data)
        except OSError:
            self.remove()
            raise
        return True

    def replace(self, data: Any, by_way_of: "Location | None" = None) -> None:
        """Write the file atomically, so that a failure leaves what was there before.

        On a disk it is first written in a folder that must exist: its own, or `by_way_of`. The
        latter is for chunks, which are too many to wait for the disk.
        """
        if not self.is_local:
            self.parent.make_folder()
            self.fs.pipe_file(self.path, bytes(data))  # an upload is atomic by itself
            return
        temporary = (folder := by_way_of or self.parent) / f".{uuid.uuid4().hex}.partial"
        if not folder.is_dir():
            hint = " Every worker must see that folder at that path." * bool(by_way_of)
            raise FileNotFoundError(f"Cannot write {self}: there is no folder {folder}.{hint}")
        try:
            with Path(temporary.path).open("xb") as file:
                file.write(data)
                if not by_way_of:
                    file.flush()
                    os.fsync(file.fileno())
            temporary.send(self)
        except BaseException:
            temporary.remove()
            raise

    def send(self, target: "Location") -> None:
        """Put this file in another place: by moving it on a disk, and elsewhere by copying it."""
        target.parent.make_folder()
        if self.is_local:
            Path(self.path).replace(target.path)
        elif self.fs.async_impl:
            self.fs.cp_file(self.path, target.path)
        else:
            target.replace(self.fs.cat_file(self.path))

    def remove(self) -> None:
        """Delete this file, or this folder and all in it, if it is there."""
        if self.is_local and self.is_dir() and not Path(self.path).is_symlink():
            shutil.rmtree(self.path)
        elif self.is_local:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                Path(self.path).unlink()
        elif self.exists():
            # One by one, since `rm` would read a * or [ in the name as a pattern.
            found = self.fs.find(self.path, withdirs=not self.fs.async_impl, detail=True)
            folders = [path for path, info in found.items() if info["type"] == "directory"]
            self.for_each(self.fs.rm_file, found.keys() - set(folders))
            for path in sorted(folders, reverse=True):
                with contextlib.suppress(FileNotFoundError):
                    self.fs.rmdir(path)

    def for_each(self, action: Callable[[str], Any], names: Iterable[str]) -> None:
        """Act on files of this file system: many at a time in an object store, where each waits."""
        pool = ThreadPoolExecutor(32 if self.fs.async_impl else 1)
        try:
            list(pool.map(action, names))
        finally:
            pool.shutdown(cancel_futures=True)

    def store(self, *, read_only: bool = False) -> Any:
        """Open this folder as a Zarr store that can be sent to workers."""
        from zarr.storage import FsspecStore, LocalStore

        if self.is_local:
            return LocalStore(self.path, read_only=read_only)
        return FsspecStore.from_mapper(self.fs.get_mapper(self.path), read_only=read_only)
