"""A Zarr store, written so that a run that was cut short can go on.

Its metadata goes in last, so no reader can open it before it is whole, even where nothing can be
renamed. Until then the file `UNFINISHED` holds the run's record.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import xarray as xr

from ftorch_dask._cli.inputs.opening import UNFINISHED
from ftorch_dask._cli.outputs import record as records
from ftorch_dask._cli.outputs.chunks import Blocks, Skeleton
from ftorch_dask._cli.outputs.destination import ROOT_DOCUMENTS, Destination
from ftorch_dask._cli.outputs.record import Record
from ftorch_dask._cli.running import Run
from ftorch_dask._runtime.location import Location


@dataclass(frozen=True)
class Earlier:
    """A store that a run left."""

    folder: Location
    record: Record
    finished: bool


def read(folder: Location) -> xr.Dataset:
    """Open a finished store lazily, with its times as numbers."""
    store = folder.store(read_only=True)
    by_dtype = xr.coders.CFTimedeltaCoder(decode_via_units=False)
    return xr.open_zarr(store, consolidated=True, decode_times=False, decode_timedelta=by_dtype)


def marker(folder: Location) -> dict[str, Any] | None:
    text = (folder / UNFINISHED).read() if folder.is_dir() else None
    return json.loads(text) if text else None


def earlier(folder: Location) -> Earlier | None:
    if found := marker(folder):
        return Earlier(folder, found["record"], False)
    whole = folder.is_dir() and any((folder / name).exists() for name in ROOT_DOCUMENTS[:2])
    try:
        record = whole and records.stored(read(folder))
    except (ValueError, KeyError):  # some other store, or one whose start was cut short
        return None
    return Earlier(folder, record, folder.suffix != ".partial") if record else None


def resumable(destination: Destination, record: Record) -> Earlier | None:
    """Find the store to go on with, if there is one."""
    path = destination.path
    found = earlier(destination.partial) or earlier(path)
    # Finishing replaces the output, which only a run that began with --overwrite may do.
    if path.exists() and not (found and (found.folder == path or found.record.get("overwrite"))):
        raise FileExistsError(
            f"{path} was not written by this run. Move it away, or pass --overwrite to replace it."
        )
    if found and (changed := records.changes(found.record, record)):
        raise ValueError(
            f"Cannot resume: the {changed} changed since {found.folder.name} was started. Run it "
            "as it was, or pass --overwrite to start again."
        )
    return found


def count_first_release(found: Earlier, options: dict[str, Any], results: list[str]) -> int:
    """Count the chunks of a whole store from release 0.1, and refuse to go on with any other."""
    old = read(found.folder)
    skeleton = Skeleton(old[list(old.data_vars)].reset_coords(drop=True).drop_encoding(), 2)
    if not found.finished or skeleton.missing(found.folder, skeleton.blocks(), read=False):
        raise ValueError(
            f"Cannot resume: {found.folder.name} was started by an earlier release, whose results "
            "may differ. Finish it with that release, or pass --overwrite to start again."
        )
    if not records.has_first_options(found.record, options, [old[x].chunks for x in results]):
        raise ValueError(
            f"{found.folder.name} is whole, but may be from other options. Pass --overwrite to "
            "start again."
        )
    return len(skeleton.places(skeleton.blocks()))


def write(
    out: xr.Dataset,
    destination: Destination,
    record: Record,
    found: Earlier | None,
    run: Run,
    going_on: Callable[[Skeleton, Location, Blocks], tuple[xr.Dataset | None, Blocks]],
) -> tuple[int, int]:
    """Write a new store, or what `found` lacks. Returns the chunks computed, and their total.

    `going_on` says which blocks a resumed run must write, and may give another result for them.
    """
    path, partial = destination.path, destination.partial
    record = record | {"overwrite": found.record["overwrite"] if found else destination.overwrite}
    skeleton = skeleton_of(out, record)
    missing = every = skeleton.blocks()
    if found:
        folder, missing = found.folder, skeleton.missing(found.folder, every, read=True)
    else:
        destination.discard_partial()
        folder = partial if path.is_local or path.exists() else path
    if missing or not (found and found.finished):
        if folder == path and path.is_local:
            path.fs.mv(path.path, partial.path)
            folder = partial
        _withdraw(folder, record)
        if found and missing:
            resumed, missing = going_on(skeleton, folder, missing)
            skeleton = skeleton if resumed is None else skeleton_of(resumed, record)
        fill(skeleton, folder, missing, run)
        destination.confirm()
        if folder == partial and not path.is_local:
            _copy_over(partial, path, record)
            folder = path
        publish(folder, skeleton.documents)
        if folder == partial:
            destination.rename_partial()
    destination.discard_partial()
    return len(skeleton.places(missing)), len(skeleton.places(every))


def skeleton_of(out: xr.Dataset, record: Record) -> Skeleton:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        attrs = {records.ATTRIBUTE: json.dumps(record)}
        return Skeleton(out.assign_attrs(attrs), record["zarr_format"])


def mark(folder: Location, **content: Any) -> None:
    _upload(folder, {UNFINISHED: json.dumps(content).encode()})


def fill(skeleton: Skeleton, folder: Location, blocks: Blocks, run: Run) -> None:
    try:
        _upload(folder, skeleton.small)
        skeleton.fill(folder, blocks, run)
    except OSError as error:
        error.add_note(f"What was written is kept in {folder.name}: pass --resume to go on.")
        raise
    for name in folder.files() if folder.is_local else ():
        if name.endswith(".partial"):  # of a write that a kill cut short
            (folder / name).remove()


def publish(folder: Location, documents: dict[str, str]) -> None:
    """Write the metadata, ending with what readers open first."""
    inner = {key: text.encode() for key, text in documents.items() if key not in ROOT_DOCUMENTS}
    _upload(folder, inner)
    for key in (key for key in ROOT_DOCUMENTS[::-1] if key in documents):
        (folder / key).replace(documents[key].encode())
    (folder / UNFINISHED).remove()


def _withdraw(folder: Location, record: Record) -> None:
    """Mark a store as unfinished, and make it unreadable."""
    mark(folder, record=record)
    for name in ROOT_DOCUMENTS:
        (folder / name).remove()


def _upload(folder: Location, files: dict[str, bytes]) -> None:
    for name in files if folder.is_local else ():
        folder.fs.makedirs((folder / name).parent.path, exist_ok=True)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda name: (folder / name).replace(files[name]), files))


def _copy_over(partial: Location, path: Location, record: Record) -> None:
    """Replace a store by copying on the server. After a kill, `partial` is still whole."""
    _withdraw(path, record)
    old, new = ([name for name in x.files() if name != UNFINISHED] for x in (path, partial))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda name: path.fs.rm_file((path / name).path), old))
        list(pool.map(lambda name: path.fs.cp_file((partial / name).path, (path / name).path), new))
