"""What a run was given, so that a later one can tell whether it may go on with its output."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from ftorch_dask._runtime.location import Location
from ftorch_dask._spec import spec_json
from ftorch_dask.parameterization import Parameterization

ATTRIBUTE = "ftorch_run"
Record = dict[str, Any]
_FIRST_OPTIONS = "batch_size boundary concat_dim device optimize precision rename threads tile_size"
_OF_VALUES = ("boundary", "group", "keep", "mean", "members", "precision", "rename", "units")
_WORDS = {"model": "model", "inputs": "inputs", "method": "options", "settings": "options"}


def make(param: Parameterization, inputs: Sequence[Location], options: Mapping[str, Any]) -> Record:
    """`method` covers the options that steps added later must share, and `settings` them all."""
    return {
        "model": _digest([param._archive.sha256, spec_json.encode(param._spec)]),
        "inputs": _digest([stamp for each in inputs for stamp in _stamps(each)]),
        "method": _digest({name: options[name] for name in _OF_VALUES}),
        "settings": _digest(options),
    }


def stored(data: xr.Dataset) -> Record | None:
    return json.loads(data.attrs[ATTRIBUTE]) if ATTRIBUTE in data.attrs else None


def changes(found: Record, record: Record, parts: Sequence[str] = tuple(_WORDS)) -> str:
    """Say which of these parts differ. Release 0.1 recorded only the model and the inputs so."""
    words = (_WORDS[part] for part in parts if found.get(part, record[part]) != record[part])
    return " and ".join(dict.fromkeys(words))


def has_first_options(found: Record, options: Mapping[str, Any], chunks: Sequence[Any]) -> bool:
    """Whether a record from release 0.1 is of these options, with results in these `chunks`."""
    first = {name: options[name] for name in _FIRST_OPTIONS.split()}
    later = (value for name, value in options.items() if name not in (*first, "chunks"))
    return not any(later) and found["options"] == _digest([first, chunks])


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
