"""Finding the files that are read, and telling later whether one has changed."""

import hashlib
import json
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from ftorch_dask._io.archives import times
from ftorch_dask._io.location import Location

ROOT_DOCUMENTS = (".zmetadata", "zarr.json", ".zgroup")
UNFINISHED = ".unfinished"  # the file that marks a store which is still being written
# What file systems say of a file's content or of when it was written.
_MARKS = ("size", "ETag", "etag", "mtime", "Last-Modified", "created")


@dataclass(frozen=True)
class InputFile:
    """A file or a store, with a `stamp` of its sizes and times or tags from before it was opened.

    In an object store, where listing is slow, the stamp covers only the `folders` that are given.
    `steps` has its labels along time, and along any other dim that joins it to other files.
    """

    location: Location
    stamp: str
    folders: tuple[str, ...] | None = field(default=None, compare=False)
    steps: Mapping[Hashable, xr.Variable] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, location: Location, folders: tuple[str, ...] | None = None) -> Self:
        details = json.dumps(sorted(_details(location, folders)))
        return cls(location, hashlib.sha256(details.encode()).hexdigest()[:32], folders)

    def changed(self) -> bool:
        """Tell whether the file has been written or removed since it was opened."""
        try:
            return self.of(self.location, self.folders).stamp != self.stamp
        except FileNotFoundError:
            return True

    def labels(self, dim: Hashable) -> np.ndarray | None:
        """Give the labels that the file has along `dim`, decoded, or None if it serves them all."""
        if dim not in self.steps:
            return None
        return np.atleast_1d(times.decoded(xr.Dataset({dim: self.steps[dim]}))[dim].values)


def _details(location: Location, folders: tuple[str, ...] | None) -> list[list[Any]]:
    if location.is_local:
        path = Path(location.path)
        files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
        return [[str(file), (found := file.stat()).st_size, found.st_mtime_ns] for file in files]
    roots = _root_documents(location) if is_store(location) else []
    infos = {each.path: location.fs.info(each.path) for each in roots or [location]}
    if roots and can_list(location):
        for folder in [location] if folders is None else (location / name for name in folders):
            infos |= {(folder / name).path: info for name, info in folder.files().items()}
    return [[path, *(str(info.get(mark)) for mark in _MARKS)] for path, info in infos.items()]


def is_store(location: Location) -> bool:
    """Tell a Zarr store from a file. A web server need not show that a folder is there."""
    return location.is_dir() if can_list(location) else bool(_root_documents(location))


def can_list(location: Location) -> bool:
    return not location.path.startswith(("http://", "https://"))


def _root_documents(location: Location) -> list[Location]:
    return [location / name for name in ROOT_DOCUMENTS if (location / name).exists()]


def expand(
    patterns: Iterable[str | os.PathLike[str]], options: Mapping[str, Any] | None
) -> list[Location]:
    """List the files that these paths, URLs and globs name, each once."""
    found: list[Location] = []
    for pattern in patterns:
        given = Location.of(pattern, options)
        named = given.exists() or is_store(given)
        paths = [given.path] if named else sorted(given.fs.glob(given.path), key=natural_order)
        if not paths:
            kind = "local file" if given.is_local else "file"
            raise FileNotFoundError(f"No {kind} or folder matches {str(pattern)!r}.")
        found += [Location.of(x) if given.is_local else replace(given, path=x) for x in paths]
    if not found:
        raise ValueError("The list of files is empty.")
    return list(dict.fromkeys(found))


def natural_order(name: str) -> list[Any]:
    """Give a key that sorts the numbers in names as numbers, so that step2 precedes step10."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]+)", name))]
