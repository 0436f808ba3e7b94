"""`write`: a new output, the rest of one that was cut short, or more steps for a store."""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from ftorch_dask._engine.graph.layers import source_of
from ftorch_dask._io.archives import opening
from ftorch_dask._io.archives.files import InputFile
from ftorch_dask._io.archives.lazy import input_files
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import appending, encoding, netcdf, record as records, store
from ftorch_dask._io.results.destination import Change, Destination, upload
from ftorch_dask._io.results.record import Record
from ftorch_dask._io.results.store import Skeleton
from ftorch_dask._io.results.tasks import Chunk
from ftorch_dask._spec.errors import OptionError, one_of, warn
from ftorch_dask._workflows.rollout.resuming import continued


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


class Output:
    """One output, and how to write it. Making it raises the errors that need no result.

    A NetCDF file that is `one_of_many` keeps its record, so that a resumed run can pass over it.
    """

    def __init__(
        self,
        path: Location,
        overwrite: bool,
        resume: bool,
        append: str | None,
        zarr_format: int = 2,
        compress: bool = False,
        one_of_many: bool = False,
    ) -> None:
        self.path, self._to, self._is_zarr = path, Destination(path), path.suffix == ".zarr"
        self._overwrite, self._resume, self._append = overwrite, resume, append
        self._format, self._compress = one_of(zarr_format, (2, 3), "zarr_format"), compress
        self._recorded, self._files = self._is_zarr or one_of_many, list[InputFile]()
        if overwrite and (append or resume):
            raise ValueError("overwrite starts again, so it goes with neither append nor resume.")
        asked = {"resume": resume and not one_of_many, "append": append}
        for option, value in (asked | {"Zarr format 3": zarr_format == 3}).items():
            if value and not self._is_zarr:
                raise ValueError(f"{option} is for Zarr outputs. A NetCDF file is written whole.")

    def check(self, result: xr.Dataset, inputs: Sequence[Location]) -> None:
        """Raise the errors that can be found without taking the output's lock."""
        self._to.check(inputs)
        if not (name := self.path.name).endswith((".zarr", ".nc", ".nc4")):
            raise ValueError(f"The output's name must end in .zarr or .nc, and {name} does not.")
        self._require_free()
        encoding.require_plain_names(result)
        if self._append is not None and self._append not in result.indexes.keys() & result.dims:
            raise ValueError(
                f"append needs labels along {self._append!r}, and the result has them only along "
                f"{list(result.indexes)}."
            )
        jobs = records.jobs_of(x.data for x in result.variables.values() if x.chunks)
        if any(self._append in job.grid.dims for job in jobs):
            raise ValueError(
                f"The model reads neighbours along {self._append!r}, so parts that are appended "
                "along it would have seams. Apply it to the whole grid at once."
            )

    def earlier(self) -> Record:
        """Give the record of the run that this one would go on with. It is empty for none."""
        if not (self._resume or self._append):
            return {}
        state = self._to.unfinished() if self._resume or not self._to.root() else None
        if state and state.get("adding") in (None, self._append) and "record" in state:
            return state["record"]
        return {} if self._append else self._finished_record()

    def _finished_record(self) -> Record:
        if not (self._to.root() if self._is_zarr else self.path.exists()):
            return {}
        with store.read(self.path) if self._is_zarr else opening.raw(self.path, None) as old:
            return records.stored(old) or {}

    def write(self, result: xr.Dataset, known: Mapping[str, Any] = {}) -> tuple[int, int]:
        """Write a result. Give the number of chunks that were computed, and their total.

        What the caller has `known` of its record takes the place of what the result shows.
        """
        if self.path.is_local and not self.path.parent.is_dir():
            raise FileNotFoundError(f"There is no local folder {self.path.parent} to write in.")
        others = list(records.opened_by_xarray(result))
        self._files = list(dict.fromkeys([*input_files(result), *filter(None, others)]))
        self.check(result, [file.location for file in self._files])
        self._require_unchanged()
        out = encoding.with_attributes(encoding.encoded(result), self._is_zarr)
        out.attrs.pop(records.ATTRIBUTE, None)
        unknown = {"settings": uuid.uuid4().hex} if None in others else {}
        record = records.describe(
            out, self._files, {"zarr_format": self._format, **known, **unknown}
        )
        with self._to.claimed():
            self._require_free()
            if self._append and self._to.root():
                return self._add(out, record, self._append)
            out.attrs |= {records.ATTRIBUTE: json.dumps(record)} if self._recorded else {}
            return (self._write_store if self._is_zarr else self._write_file)(out, record)

    def _require_free(self) -> None:
        path, partial = self.path, self._to.partial
        if self._overwrite or self._resume or self._append:
            return
        if path.exists() and not (path / opening.UNFINISHED).exists():
            raise OutputExistsError(
                f"{path} exists. To replace it, pass overwrite=True.", "overwrite"
            )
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

    def _not_ours(self) -> OutputExistsError:
        return OutputExistsError(
            f"{self.path} was not written by this run. Move it away, or pass overwrite=True.",
            "overwrite",
        )

    def _write_file(self, out: xr.Dataset, record: Record) -> tuple[int, int]:
        lazy = [x.data.npartitions for x in out.variables.values() if x.chunks is not None]
        total = max(lazy, default=1)
        if self._resume and self.path.exists():
            if not (found := self._finished_record()):
                raise self._not_ours()
            records.require_same(found, record, self.path.name)
            return 0, total
        netcdf.write(out, self._to, self._compress, self._require_unchanged)
        return total, total

    def _write_store(self, out: xr.Dataset, record: Record) -> tuple[int, int]:
        to, path, out = self._to, self.path, encoding.appendable(out)
        skeleton, state = Skeleton(out, self._format), to.unfinished() or {}
        going_on, missing = self._resume or self._append, skeleton.every
        if going_on and "record" in state and not state.get("adding"):
            if state["base"] != to.version():  # finishing would replace something else
                raise self._not_ours()
            records.require_same(state["record"], record, to.partial.name)
            to.begin(adopt=True, record=record)
            skeleton, missing = _rest(skeleton, out, to.folder, missing)
            skeleton.remove(to.folder, missing)
        elif going_on and (earlier := self._left_by_earlier_release()):
            records.require_same({}, record, earlier.name)
        elif going_on and path.exists():
            return self._repair(skeleton, out, record, state.get("adding"))
        else:
            to.begin(record=record)
        self._complete(skeleton, missing, skeleton.documents, "replace")
        return len(missing), len(skeleton.every)

    def _left_by_earlier_release(self) -> Location | None:
        folders = [self._to.partial] if self._to.root() else [self._to.partial, self.path]
        return next((x for x in folders if (x / opening.UNFINISHED).exists()), None)

    def _repair(
        self, skeleton: Skeleton, out: xr.Dataset, record: Record, adding: str | None
    ) -> tuple[int, int]:
        """Compute any chunks that this run's finished store has lost."""
        path = self.path
        if not (found := self._finished_record()):
            raise self._not_ours()
        if adding and found != record:
            message = f"The unfinished run was adding to {path.name}. Pass append={adding!r} too."
            raise OptionError(message, "append")
        records.require_same(found, record, path.name)
        skeleton, missing = _rest(skeleton, out, path, skeleton.every)
        if missing:
            if skeleton.differs(store.documents(path), shapes=True):
                raise self._not_ours()
            self._to.begin()
            self._complete(skeleton, missing, self._to.root(), "merge")
        return len(missing), len(skeleton.every)

    def _add(self, out: xr.Dataset, record: Record, dim: str) -> tuple[int, int]:
        """Add the steps that the store lacks. Its chunks past the end are invisible until then."""
        to, name, old = self._to, self.path.name, store.read(self.path)
        joint = appending.joint_record(old, out, record, name)
        joint["zarr_format"] = 3 if "zarr.json" in to.root() else 2
        before, out = appending.comparable(old, out, name)
        new = appending.later_steps(before, out, dim, self._files, name)
        whole = appending.extended(old, before, new, dim)
        whole.attrs[records.ATTRIBUTE] = json.dumps(joint)
        skeleton = Skeleton(whole, joint["zarr_format"], kept := store.documents(self.path))
        if not new.sizes[dim]:
            return 0, len(skeleton.every)
        past = {}
        for each, blocks in skeleton.blocks_of(skeleton.every).items():
            # The first of these chunks may hold old steps too, and is written again with them.
            axis = whole.variables[each].get_axis_num(dim)
            first = old.sizes[dim] // skeleton.arrays[each].chunksize[axis]
            past[each] = [block for block in blocks if block[axis] >= first]
        missing, state = skeleton.chunks_of(past), to.unfinished() or {}
        mine: Record = {"record": record, "adding": dim, "base": to.version()}
        if adopt := self._resume and all(state.get(key) == x for key, x in mine.items()):
            to.begin(adopt=adopt, **mine)
            skeleton, missing = _rest(skeleton, whole, to.folder, missing)
            skeleton.remove(to.folder, missing)
        else:
            if "record" in state and not state.get("adding"):
                warn(f"An unfinished run that was to replace {name} is given up, to append to it.")
            to.begin(**mine)
        changed = {key: x for key, x in skeleton.documents.items() if kept.get(key) != x}
        self._complete(skeleton, missing, changed, "restate" if skeleton.differs(kept) else "merge")
        return len(missing), len(skeleton.every)

    def _complete(
        self, skeleton: Skeleton, missing: set[Chunk], documents: dict[str, str], change: Change
    ) -> None:
        to = self._to
        try:
            skeleton.fill(to, missing)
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


def _rest(
    skeleton: Skeleton, out: xr.Dataset, folder: Location, among: set[Chunk]
) -> tuple[Skeleton, set[Chunk]]:
    """Find the chunks that a resumed run must write, and the arrays to take them from."""
    if not (missing := skeleton.missing(folder, among, read=True)) or missing == among:
        return skeleton, missing
    if found := continued(out, skeleton.stored(out, folder), skeleton.blocks_of(missing)):
        return skeleton.with_arrays(found[0]), missing | skeleton.chunks_of(found[1])
    # With no seed, a chunk that is computed again is another draw. That would not fit the stored
    # chunks, unless each is the model's own and so stands alone.
    derived = [x for x in skeleton.arrays.values() if source_of(x)[1] is None]
    return skeleton, among if any(job.call_id for job in records.jobs_of(derived)) else missing
