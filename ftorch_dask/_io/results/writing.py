"""`write`: a new output, the rest of one that was cut short, or more steps for a store."""

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.config
import xarray as xr
from xarray.backends.common import ArrayWriter

from ftorch_dask._io.archives import opening
from ftorch_dask._io.archives.files import UNFINISHED, InputFile
from ftorch_dask._io.archives.lazy import input_files
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import appending, encoding, record as records, store, tasks
from ftorch_dask._io.results.destination import Change, Destination, upload
from ftorch_dask._io.results.record import Record
from ftorch_dask._io.results.store import Skeleton
from ftorch_dask._io.results.tasks import Chunk
from ftorch_dask._spec.errors import OptionError, one_of, warn


def write(
    result: xr.Dataset | xr.DataArray,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    resume: bool = False,
    append: str | None = None,
    zarr_format: int = 2,
    compress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Compute a lazy Dataset into a Zarr store or a NetCDF file, on the current scheduler.

    A model runs once for all its outputs, in one task a chunk. The output takes its name only when
    it is whole, and only if no input file has changed meanwhile.

    Parameters
    ----------
    result : xarray.Dataset, or a DataArray with a name
        What to write. Values keep their dtype, whatever packing their encoding has.
    path : path or URL
        It ends in ``.zarr`` or ``.nc``. Every worker must be able to write there.
    overwrite : bool
        Replace an output that is there. It stays until the new one is whole.
    resume : bool
        Compute only the chunks that an earlier call, in any process, did not finish. This is
        refused unless the result is known to be the same. It is for Zarr.
    append : str, optional
        Add the steps along this dim that the store lacks, or start the store if there is none.
    zarr_format : {2, 3}
        The format of a new store.
    compress : bool
        Compress a NetCDF file. A store always is.
    storage_options : dict, optional
        Options for fsspec, for a URL.

    See Also
    --------
    open_archive

    Examples
    --------
    >>> import tempfile, xarray as xr
    >>> folder = tempfile.TemporaryDirectory()
    >>> for day in (1, 2):
    ...     rain = xr.Dataset({"rain": ("day", [day / 10])}, {"day": [day]}).chunk()
    ...     write(rain, f"{folder.name}/rain.zarr", append="day")
    >>> xr.open_zarr(f"{folder.name}/rain.zarr").rain.values
    array([0.1, 0.2])
    >>> folder.cleanup()
    """
    if isinstance(result, xr.DataArray):
        result = result.to_dataset()
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"write takes a Dataset or a named DataArray, not {type(result).__name__}.")
    place = Location.of(path, storage_options)
    Output(place, overwrite, resume, append, zarr_format, compress).write(result)


class OutputExistsError(OptionError, FileExistsError):
    """An output is in the way, and `overwrite` would replace it."""


@dataclass
class Output:
    """One output, and how to write it. Making it raises the errors that need no result.

    A NetCDF file that is `one_of_many` keeps its record, so that a resumed run can pass over it.
    """

    path: Location
    overwrite: bool
    resume: bool
    append: str | None
    zarr_format: int
    compress: bool
    one_of_many: bool = False

    def __post_init__(self) -> None:
        self._to, self._is_zarr = Destination(self.path), self.path.suffix == ".zarr"
        self._files: list[InputFile] = []
        if self.overwrite and (self.append or self.resume):
            raise ValueError("overwrite starts again, so it goes with neither append nor resume.")
        asked = {"resume": self.resume and not self.one_of_many, "append": self.append}
        asked["Zarr format 3"] = one_of(self.zarr_format, (2, 3), "zarr_format") == 3
        if not self._is_zarr and (option := next(filter(asked.get, asked), None)):
            raise ValueError(f"{option} is for Zarr outputs. A NetCDF file is written whole.")

    def check(self, result: xr.Dataset, inputs: Sequence[Location]) -> None:
        """Raise the errors that can be found without taking the output's lock."""
        self._to.check(inputs)
        if not (name := self.path.name).endswith((".zarr", ".nc", ".nc4")):
            raise ValueError(f"The output's name must end in .zarr or .nc, and {name} does not.")
        self._require_free()
        encoding.require_storable(result)
        if self.append is not None:
            appending.require_steps(result, self.append)

    def earlier(self) -> Record:
        """Give the record of the run that this one would go on with. It is empty for none."""
        if not (self.resume or (self.append and not self._to.root())):
            return {}
        state = self._to.unfinished()
        if state.get("adding") in (None, self.append) and "record" in state:
            return state["record"]
        return {} if self.append else self._finished_record()

    def write(self, result: xr.Dataset, known: Mapping[str, Any] = {}) -> tuple[int, int]:
        """Write a result. Give the number of chunks that were computed, and their total.

        What the caller has `known` of its record takes the place of what the result shows.
        """
        if self.path.is_local and not self.path.parent.is_dir():
            raise FileNotFoundError(f"There is no local folder {self.path.parent} to write in.")
        encoding.require_storable(result)
        self._files = list(filter(None, found := input_files(result)))
        self.check(result, [file.location for file in self._files])
        self._require_unchanged()
        out = encoding.with_attributes(encoding.encoded(result), self._is_zarr)
        out.attrs.pop(records.ATTRIBUTE, None)
        given = {"settings": uuid.uuid4().hex} if None in found else {}  # which no run can match
        record = records.describe(
            out, self._files, {"zarr_format": self.zarr_format, **known, **given}
        )
        with self._to.claimed():
            self._require_free()
            if self.append and self._to.root():
                return self._add(out, record, self.append)
            if self._is_zarr or self.one_of_many:
                out.attrs[records.ATTRIBUTE] = json.dumps(record)
            return (self._write_store if self._is_zarr else self._write_file)(out, record)

    def _require_free(self) -> None:
        path, partial = self.path, self._to.partial
        if self.overwrite or self.resume or self.append:
            return
        if path.exists() and not (path / UNFINISHED).exists():
            message = f"{path} exists. To replace it, pass overwrite=True."
            raise OutputExistsError(message, "overwrite")
        if path.exists() or partial.exists():
            go_on = "Resume it, or to" if self._is_zarr else "To"
            message = f"{path} has an unfinished run. {go_on} start again pass overwrite=True."
            raise OutputExistsError(message, "overwrite")

    def _require_unchanged(self) -> None:
        if changed := next((file for file in self._files if file.changed()), None):
            raise RuntimeError(
                f"{changed.location} has changed since it was opened, so the result could mix its "
                f"old and new values. {self.path.name} is left as it was."
            )

    def _require_ours(self, ours: Any) -> Any:
        if not ours:
            raise OutputExistsError(
                f"{self.path} was not written by this run. Move it away, or pass overwrite=True.",
                "overwrite",
            )
        return ours

    def _finished_record(self) -> Record:
        if not (self._to.root() if self._is_zarr else self.path.exists()):
            return {}
        with store.read(self.path) if self._is_zarr else opening.raw(self.path, None) as old:
            return records.stored(old)

    def _write_file(self, out: xr.Dataset, record: Record) -> tuple[int, int]:
        """Write a NetCDF file beside its place, and then put it there."""
        to, unlimited = self._to, set(out.encoding.get("unlimited_dims", ())) & set(out.dims)
        lazy = {n: (x.dims, x.data) for n, x in out.variables.items() if x.chunks is not None}
        total = max((array.npartitions for _, array in lazy.values()), default=1)
        if self.resume and self.path.exists():
            found = self._require_ours(self._finished_record())
            records.require_same(found, record, self.path.name)
            return 0, total
        out = encoding.for_netcdf(out, unlimited, self.compress)
        with contextlib.ExitStack() as stack:
            stack.callback(to.discard)
            to.begin()
            if not tasks.runs_here():
                # xarray's lock between workers fails now and then, so they write a store first.
                skeleton = Skeleton(xr.Dataset(lazy), 2)
                skeleton.fill(to, skeleton.every)
                out = skeleton.stored(out, to.folder)
                stack.enter_context(dask.config.set(scheduler="threads"))
            temporary = tempfile.TemporaryDirectory(dir=to.own.path if to.path.is_local else None)
            _write_netcdf(out, file := f"{stack.enter_context(temporary)}/result.nc", unlimited)
            self._require_unchanged()
            to.publish_file(file)
        return total, total

    def _write_store(self, out: xr.Dataset, record: Record) -> tuple[int, int]:
        to, going_on = self._to, self.resume or self.append
        skeleton, state = Skeleton(encoding.appendable(out), self.zarr_format), to.unfinished()
        if adopt := bool(going_on and "record" in state and not state.get("adding")):
            self._require_ours(state["base"] == to.version())  # or it would replace something else
            records.require_same(state["record"], record, to.partial.name)
        elif going_on and self.path.exists():
            return self._repair(skeleton, record, state.get("adding"))
        to.begin(adopt=adopt, record=record)
        return self._complete(skeleton, skeleton.every, skeleton.documents, "replace", adopt)

    def _repair(self, skeleton: Skeleton, record: Record, adding: str | None) -> tuple[int, int]:
        """Compute any chunks that this run's finished store has lost."""
        path, found = self.path, self._require_ours(self._finished_record())
        if adding and found != record:
            message = f"The unfinished run was adding to {path.name}. Pass append={adding!r} too."
            raise OptionError(message, "append")
        records.require_same(found, record, path.name)
        if not (missing := skeleton.unwritten(path, skeleton.every)):
            return 0, len(skeleton.every)
        self._require_ours(not skeleton.differs(store.documents(path), shapes=True))
        self._to.begin()
        return self._complete(skeleton, missing, self._to.root(), "merge", adopted=False)

    def _add(self, out: xr.Dataset, record: Record, dim: str) -> tuple[int, int]:
        """Add the steps that the store lacks. Its chunks past the end are invisible until then."""
        # Someone may have added steps, and left the consolidated metadata as it was.
        to, name, old = self._to, self.path.name, store.read(self.path, consolidated=False)
        joint = appending.joint_record(old, out, record, dim, name)
        joint["zarr_format"] = 3 if "zarr.json" in to.root() else 2
        before, out = appending.comparable(old, out, name)
        new, unchecked = appending.later_steps(before, out, dim, self._files, name)
        joint["sources"] |= dict.fromkeys(unchecked)
        whole = appending.extended(old, before, new, dim)
        whole.attrs[records.ATTRIBUTE] = json.dumps(joint)
        skeleton = Skeleton(whole, joint["zarr_format"], kept := store.documents(self.path))
        if not new.sizes[dim]:
            return 0, len(skeleton.every)
        state, mine = to.unfinished(), {"record": record, "adding": dim, "base": to.version()}
        if "record" in state and not state.get("adding"):
            warn(f"An unfinished run that was to replace {name} is given up, to append to it.")
        adopt = self.resume and all(state.get(key) == x for key, x in mine.items())
        to.begin(adopt=adopt, **mine)
        changed = {key: x for key, x in skeleton.documents.items() if kept.get(key) != x}
        change: Change = "restate" if skeleton.differs(kept) else "merge"
        chunks = skeleton.chunks_after(dim, old.sizes[dim])
        return self._complete(skeleton, chunks, changed, change, adopt)

    def _complete(
        self, skeleton: Skeleton, chunks: set[Chunk], documents: dict, change: Change, adopted: bool
    ) -> tuple[int, int]:
        """Write the chunks, but for those that an `adopted` run finished, and publish them."""
        to = self._to
        if adopted:
            skeleton.remove(to.folder, chunks := skeleton.unwritten(to.folder, chunks))
        try:
            skeleton.fill(to, chunks)
            to.confirm()
            upload(to.folder, skeleton.small)
        except OSError as error:
            error.add_note(
                f"What was written is kept in {to.partial.name}. To go on, run the same again with "
                "resume=True, or --resume."
            )
            raise
        try:
            self._require_unchanged()
        except RuntimeError:
            to.discard()
            raise
        to.publish(documents, change)
        return len(chunks), len(skeleton.every)


def _write_netcdf(out: xr.Dataset, path: str, unlimited: set[Any]) -> None:
    with xr.backends.NetCDF4DataStore.open(path, "w") as file:
        file.ds.set_fill_off()  # or the library would first write every cell as missing
        out.dump_to_store(file, writer=(lazy := ArrayWriter()), unlimited_dims=unlimited)
        arrays = [(x, y.__setitem__) for x, y in zip(lazy.sources, lazy.targets, strict=True)]
        tasks.write(arrays, {chunk for x in lazy.sources for chunk in tasks.blocks(x)})
