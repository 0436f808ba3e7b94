"""``--append``: later steps, added to a finished store in place.

Chunks past a store's end are invisible, so readers see the old steps until the metadata changes.
"""

from collections.abc import Collection, Hashable
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client

from ftorch_dask._engine.planning import metadata
from ftorch_dask._io.archives import times
from ftorch_dask._io.results import store
from ftorch_dask._io.results.destination import Destination, Record, changed_parts, stored_record
from ftorch_dask._spec.errors import warn


def appendable(out: xr.Dataset) -> xr.Dataset:
    """Store times so that later steps fit: in a long chunk, and as doubles if they count days."""
    for dim in out.indexes:
        labels = out.variables[dim]
        coarse = str(labels.attrs.get("units")).startswith(("day", "hour", "minute"))
        inexact = labels.dtype == "float32" or (labels.dtype.kind != "f" and coarse)
        if times.is_dated(labels) and inexact:
            out = times.with_units(out, dim, labels.attrs["units"])
            out.variables[dim].encoding["_FillValue"] = None
        if times.is_time(dim, labels) and labels.dtype.kind in "iuf":
            out.variables[dim].encoding["chunks"] = (max(labels.size, 4096),)
    return out


def is_there(destination: Destination) -> bool:
    """Whether there is a finished store to add to. An append that was all but done is completed."""
    path = destination.path
    if documents := (store.marker(path) or {}).get("documents"):
        store.publish(path, documents)
    found = store.marker(path)
    return path.exists() and (not found or "append" in found)


def append(
    out: xr.Dataset,
    results: Collection[Hashable],
    dim: str,
    destination: Destination,
    record: Record,
    client: Client | None,
    random: bool,
) -> tuple[int, int]:
    """Add the steps that the store lacks. Give the count of chunks computed, and the total."""
    path = destination.path
    old = store.read(path) if store.has_metadata(path) else None
    if old is None or not (found := stored_record(old)):
        raise FileExistsError(f"{path} was not written by this command, so it cannot add to it.")
    if changed := changed_parts(found, record, ("model", "method")):
        raise ValueError(f"Cannot append: the {changed} changed since {path.name} was written.")
    new = _later_steps(out, old, dim, path.name)
    zarr_format = 3 if (path / "zarr.json").exists() else 2
    record = record | {"overwrite": False, "zarr_format": zarr_format}
    skeleton = store.Skeleton(_extended(old, new, results, dim), record)
    total = len(skeleton.places(every := skeleton.blocks()))
    if not new.sizes[dim]:
        return 0, total
    past, shared = {}, {}
    for name in (name for name in every if dim in old.variables[name].dims):
        axis = old.variables[name].get_axis_num(dim)
        first, filled = divmod(old.sizes[dim], skeleton.arrays[name].chunksize[axis])
        # The last chunk may hold old steps too. It is always written again, with them.
        shared[name] = [b for b in every[name] if b[axis] == first and filled]
        past[name] = [b for b in every[name] if b[axis] >= first + bool(filled)]
    if destination.resume and (store.marker(path) or {}).get("record") == record:
        past = skeleton.missing(path, past, read=True)
        past = skeleton.with_siblings(past) if random else past
    else:
        skeleton.remove(path, past)  # any that another attempt left
    blocks = {name: shared[name] + past.get(name, []) for name in shared}
    store.mark(path, record=record, append=dim)
    store.fill(skeleton, path, blocks, client)
    destination.confirm()
    store.mark(path, record=record, append=dim, documents=skeleton.documents)
    store.publish(path, skeleton.documents)
    return len(skeleton.places(blocks)), total


def _later_steps(out: xr.Dataset, old: xr.Dataset, dim: str, name: str) -> xr.Dataset:
    """Select the steps that the store lacks, with their times in its units."""
    if dim not in old.indexes:
        raise ValueError(f"{name} has no labels along {dim!r}, to tell which steps are new.")
    for each in [each for each in out.variables if each in old.variables]:
        given, stored = out.variables[each], old.variables[each]
        if times.is_dated(given) and times.is_dated(stored):
            if times.calendar(given) != times.calendar(stored):
                raise ValueError(f"Cannot append: {each!r} has another calendar in {name}.")
            if given.attrs["units"] != stored.attrs["units"]:
                out = times.with_units(out, each, stored.attrs["units"])
        elif given.attrs.get("units") != stored.attrs.get("units"):
            raise ValueError(f"Cannot append: {each!r} has other units in {name}.")
    labels, have = out.variables[dim], old.variables[dim].values
    values = labels.values.astype(have.dtype) if have.dtype.kind == "f" else labels.values
    if have.dtype.kind == "f" and not np.array_equal(values, labels.values, equal_nan=True):
        raise ValueError(
            f"Cannot append: {dim!r} is {have.dtype} in {name}, too coarse for the new steps."
        )
    if have.dtype.kind in "iuf" and (np.diff(values) < 0).any():
        raise ValueError(f"Cannot append: the new steps are not in rising order along {dim!r}.")
    out = out.isel({dim: np.flatnonzero(fresh := ~np.isin(values, have))})
    if have.dtype.kind in "iuf" and len(early := values[fresh & ~(values > have.max())]):
        raise ValueError(
            f"Cannot append: {name} ends at {times.label(labels, have.max())}, and lacks the "
            f"earlier {times.label(labels, early[0])}. Write it again, with --overwrite."
        )
    if not fresh.all():
        count = (~fresh).sum()
        warn(f"{name} has {count:,} of these steps already, and they are left as they are.")
    joined = xr.Variable(dim, np.concatenate([have[-3:], values[fresh]]), labels.attrs)
    for text in times.irregularities(dim, joined) if fresh.any() else ():
        warn(text)
    return out


def _extended(
    old: xr.Dataset, new: xr.Dataset, results: Collection[Hashable], dim: str
) -> xr.Dataset:
    """Join old and new lazily, in the store's own chunks and encoding."""
    variables: dict[Hashable, xr.Variable] = {}
    if extra := [name for name in results if name not in old.variables]:
        raise ValueError(f"Cannot append: the store has no {extra}.")
    for name, stored in old.variables.items():
        given = new.variables.get(name)
        if dim not in stored.dims:
            if given is not None and not given.equals(stored.compute()):
                raise ValueError(f"Cannot append: {name!r} differs from that in the store.")
            variables[name] = stored.compute()
            continue
        others = {d: n for d, n in stored.sizes.items() if d != dim}
        if given is None or dict(given.sizes) != others | {dim: new.sizes[dim]}:
            raise ValueError(f"Cannot append: the new steps lack a {name!r} like the store's.")
        given, axis = given.transpose(*stored.dims), stored.get_axis_num(dim)
        data: Any
        if name in results or given.chunks:
            if given.dtype != stored.dtype:
                raise ValueError(f"Cannot append: {name!r} is {stored.dtype} in the store.")
            parts = [stored.chunk().data, given.chunk().data]
            data = da.concatenate(parts, axis).rechunk(stored.encoding["chunks"])
        else:
            data = np.concatenate([stored.values, given.values], axis)
            if stored.dtype.kind in "iuSU" and (data.astype(stored.dtype) != data).any():
                raise ValueError(
                    f"Cannot append: the store's {name!r} is {stored.dtype}, which cannot hold "
                    "the new values."
                )
            data = data.astype(stored.dtype)
        variables[name] = xr.Variable(stored.dims, data, stored.attrs, stored.encoding)
    for variable in variables.values():
        variable.encoding.setdefault("_FillValue", None)
    attrs = old.attrs | {"history": metadata.with_line(old.attrs, f"ftorch-dask: --append {dim}")}
    return xr.Dataset(variables, attrs=attrs).set_coords(list(old.coords))
