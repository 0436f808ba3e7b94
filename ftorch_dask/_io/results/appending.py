"""Joining new steps to those in a store, and refusing any that do not belong there."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.graph.layers import source_of
from ftorch_dask._engine.planning import metadata
from ftorch_dask._grids.time_labels import holds_dates, is_dated, is_time
from ftorch_dask._io.archives import times
from ftorch_dask._io.archives.files import InputFile
from ftorch_dask._io.archives.times import with_bounds
from ftorch_dask._io.results import record as records
from ftorch_dask._io.results.record import Record
from ftorch_dask._spec.errors import OptionError, warn
from ftorch_dask._spec.units import same_units

_OF_THE_STORE = re.compile("ftorch_|time_coverage_start")  # attributes that new steps do not change
_AGAIN = "Write the store again, with overwrite=True."


def require_steps(out: xr.Dataset, dim: str) -> None:
    """Check that a result has steps along `dim` which others can follow."""
    if dim not in out.indexes.keys() & out.dims:
        raise ValueError(
            f"append needs labels along {dim!r}, and the result has them only along "
            f"{list(out.indexes)}."
        )
    labels = out.variables[dim]
    ordered = labels.dtype.kind in "iufmM" or holds_dates(labels)
    if not out.indexes[dim].is_unique or (ordered and not out.indexes[dim].is_monotonic_increasing):
        raise ValueError(f"Cannot append: the new steps are not in rising order along {dim!r}.")
    if any(dim in job.grid.dims for job in records.jobs_behind(out)):
        raise ValueError(
            f"The model reads neighbours along {dim!r}, so parts that are appended along it would "
            "have seams. Apply it to the whole grid at once."
        )


def joint_record(old: xr.Dataset, out: xr.Dataset, record: Record, dim: str, name: str) -> Record:
    """Check that `out` was computed as the store's steps were, and give a record of them all."""
    if not (found := records.stored(old)):
        raise FileExistsError(
            f"{name} was not written by ftorch_dask, or has lost its {records.ATTRIBUTE!r} "
            "attribute since, as it does to xarray's to_zarr(mode='a'). So it cannot be added to."
        )
    levels = found.get("levels", {})
    # A dim that no model has seen may be one of models or seeds.
    seen = any(dim in job.batch for job in records.jobs_behind(out))
    labels_models = not (seen or is_time(dim, out.variables[dim]))
    changed = {key for key in found.keys() & record.keys() if found[key] != record[key]}
    if "options" in found and "method" not in found:
        cause = f"release 0.1 wrote {name}, and did not record how its steps were computed"
    elif records.SEED in old.attrs and "version" not in found:
        cause = f"an earlier release wrote {name}, and a seed gave other numbers in that"
    elif any(old.attrs.get(x) != out.attrs.get(x) for x in records.MODEL_ATTRIBUTES):
        cause = f"the model changed since {name} was written"
    elif old.attrs.get(records.SEED) != out.attrs.get(records.SEED):
        cause = f"the seed changed since {name} was written"
    elif "models" in changed and not labels_models:
        cause = f"a model or a seed changed since {name} was written"
    elif changed & {"method", "calls"}:
        cause = f"the options changed since {name} was written"
    elif dims := [dim for dim, x in record["levels"].items() if levels.get(dim, x) != x]:
        cause = f"the inputs' {dims[0]!r} has other labels, or another order, than for {name}"
    elif key := metadata.conflict([found.get("meanings", {}), record["meanings"]]):
        cause = f"{key} changed since {name} was written"
    else:
        units = found.get("units", {})
        for each in units.keys() & record["units"].keys():
            _require_units(f"the input {each!r}", record["units"][each], units[each], name)
        parts = ("sources", "units", "levels", "meanings")
        both = {key: found.get(key, {}) | record[key] for key in parts}
        return found | record | both | {"appended": True}
    raise OptionError(f"Cannot append: {cause}. {_AGAIN}", "overwrite")


def _require_units(what: str, given: Any, stored: Any, name: str) -> None:
    if not same_units(given, stored):
        raise ValueError(
            f"Cannot append: {what} has other units in {name}: {stored!r}, and now {given!r}."
        )


def comparable(old: xr.Dataset, out: xr.Dataset, name: str) -> list[xr.Dataset]:
    """Put the store's times and the new ones in the same units, which hold them all exactly."""
    shared = [each for each in out.variables if each in old.variables]
    dated = [x for x in shared if is_dated(out.variables[x]) and is_dated(old.variables[x])]
    timed = {each for x in dated for each in with_bounds(out, x)}
    for each in (each for each in shared if each not in timed):
        given, stored = (x.variables[each].attrs.get("units") for x in (out, old))
        _require_units(repr(each), given, stored, name)
        if key := metadata.conflict(metadata.meaning(x.variables[each]) for x in (out, old)):
            raise ValueError(f"Cannot append: {each!r} has another {key!r} in {name}.")
    return list(times.in_common_units({name: old, "the new steps": out}).values())


def later_steps(
    old: xr.Dataset, out: xr.Dataset, dim: str, files: Sequence[InputFile], name: str
) -> tuple[xr.Dataset, list[str]]:
    """Select the steps that the store lacks, and check that it has the others as they are now.

    It also gives the places of files that have further steps in the store, which stay in doubt.
    """
    if dim not in old.indexes:
        raise ValueError(f"{name} has no labels along {dim!r}, to tell which steps are new.")
    have, labels = (times.decoded(x[[dim]]).variables[dim].values for x in (old, out))
    numbers, ordered = out.variables[dim], old.variables[dim].dtype.kind in "iufm"
    places = {label: i for i, label in enumerate(pd.Index(have))}
    found = np.array([places.get(label, -1) for label in pd.Index(labels)], int)
    fresh, stored = found < 0, old.variables[dim].values
    if ordered and len(stored) and len(early := numbers[fresh & ~(numbers > stored.max()).values]):
        last, first = (times.label(numbers, x) for x in (stored.max(), early.values[0]))
        raise OptionError(
            f"Cannot append: {name} ends at {last}, and lacks the earlier {first}. {_AGAIN}",
            "overwrite",
        )
    # A step from a file that the store knows needs no second look. Any other is computed again.
    known = records.stored(old).get("sources", {})
    trusted, doubted, timeless = np.zeros_like(fresh), np.zeros_like(fresh), []
    unchecked, others = [], pd.Index(have).difference(pd.Index(labels), sort=False)
    changed, given = False, []
    for file in files:
        (place, state), own = records.source(file), file.labels(dim)
        given += [] if own is None else [own]
        steps = np.ones_like(fresh) if own is None else pd.Index(labels).isin(pd.Index(own))
        if known.get(place) != state:
            changed, doubted = True, doubted | steps
            unchecked += [place] * bool(own is not None and others.isin(pd.Index(own)).any())
            timeless += [file.location.name] * (own is None and place in known)
        elif own is not None:
            trusted |= steps
    if changed and "method" not in records.stored(old):  # the command's steps are the files' own
        relabelled = bool(given) and not pd.Index(labels).isin(np.concatenate(given)).all()
        suspect = _made_from_others(out, relabelled, np.flatnonzero(~fresh & trusted & ~doubted))
        if len(suspect):
            pair = old.isel({dim: found[suspect]}), out.isel({dim: suspect})
            _require_same_values(*pair, dim, name, slack=1e-4)  # other chunks round differently
    if len(again := np.flatnonzero(~fresh & (doubted | ~trusted))):
        _require_same_values(old.isel({dim: found[again]}), out.isel({dim: again}), dim, name)
    elif timeless and any(dim in file.steps for file in files):
        raise ValueError(
            f"Cannot append: {timeless[0]} has changed since the steps in {name} were computed "
            "from it. If its values have not, give one of those steps again, to have that checked."
        )
    if not fresh.all():
        warn(
            f"{name} has {(~fresh).sum():,} of these steps already, and they are left as they are."
        )
    if fresh.any():
        joined = xr.Variable(
            dim, np.concatenate([stored[-3:], numbers.values[fresh]]), numbers.attrs
        )
        for text in times.irregularities(dim, joined):
            warn(text)
    return out.isel({dim: slice((~fresh).sum(), None) if ordered else fresh}), unchecked


def _made_from_others(out: xr.Dataset, relabelled: bool, steps: np.ndarray) -> np.ndarray:
    """Pick the stored `steps` that may depend on more than the file which has their label.

    All may if the labels were changed. The last may be a mean that the store's end cut short.
    """
    if any(job.call_id for job in records.jobs_behind(out)):  # it would draw other numbers
        return steps[:0]
    if relabelled:
        return steps
    arrays = (x.data for x in out.data_vars.values() if x.chunks)
    return steps[-1:] if any(source_of(x)[1] is None for x in arrays) else steps[:0]


def _require_same_values(
    old: xr.Dataset, new: xr.Dataset, dim: str, name: str, slack: float = 0
) -> None:
    differences, old, new = [], times.decoded(old), times.decoded(new)
    for each, given in new.data_vars.variables.items():
        if dim in given.dims:
            stored = _counterpart(old, each, given, dim).chunk(given.chunksizes or -1)
            same = (stored == given) | (stored.isnull() & given.isnull())
            if slack and given.dtype.kind == "f":
                same = same | (abs(stored - given) <= slack * abs(given).max())
            differences.append(~same.all([other for other in given.dims if other != dim]).data)
    if (differs := np.any(dask.compute(*differences), axis=0)).any():
        step = times.label(new.variables[dim], new.variables[dim].values[differs][0])
        raise OptionError(
            f"Cannot append: {name} already has the step {step}, with other values. An input has "
            f"changed since it was written, or the model draws without a seed. {_AGAIN}",
            "overwrite",
        )


def _counterpart(data: xr.Dataset, name: Hashable, like: xr.Variable, dim: str) -> xr.Variable:
    found = data.variables.get(name)
    if found is None or dict(found.sizes) | {dim: 0} != dict(like.sizes) | {dim: 0}:
        raise ValueError(f"Cannot append: the store and the new steps do not have {name!r} alike.")
    return found.transpose(*like.dims)


def extended(old: xr.Dataset, given: xr.Dataset, new: xr.Dataset, dim: str) -> xr.Dataset:
    """Join the variables along `dim`, in the chunks and encoding that they have in `old`.

    `given` is `old` with its times in the units of `new`.
    """
    given_too = (old.variables[name] for name in new.data_vars if name in old.variables)
    named = {x for each in given_too for x in str(each.attrs.get("coordinates", "")).split()}
    labels = [name for name in old.variables if name in named]
    for name in dict.fromkeys(
        [*new.variables, *labels, *(x for x in new.dims if x in old.indexes)]
    ):
        ours, stored = new.variables.get(name), given.variables.get(name)
        if ours is not None and (name in new.data_vars or dim in ours.dims):
            _counterpart(given, name, ours, dim)
        if (
            ours is None
            or stored is None
            or not (dim in ours.dims or ours.equals(stored))
            or metadata.projection(ours) != metadata.projection(stored)
        ):
            raise ValueError(f"Cannot append: {name!r} differs from that in the store.")
    timed = {n for x in old.variables if is_dated(old.variables[x]) for n in with_bounds(old, x)}
    moved = (x for x in timed if given[x].attrs.get("units") != old[x].attrs.get("units"))
    restated, variables = {each for x in moved for each in with_bounds(old, x)}, {}
    for name, stored in old.variables.items():
        if dim not in stored.dims and name not in restated:
            continue
        data: Any
        before = given.variables[name]
        parts = [before, _counterpart(new, name, stored, dim)] if dim in stored.dims else [before]
        encoding, axis = dict(stored.encoding), (*stored.dims, dim).index(dim)
        if name in timed or name == dim or stored.dtype.kind not in "biufc":
            data = np.concatenate([x.values for x in parts], axis) if parts[1:] else before.values
            with np.errstate(invalid="ignore"):
                narrow = data.astype(stored.dtype)
            fits = data.dtype.kind not in "OT" and narrow.tolist() == data.tolist()
            if fits and name not in restated:
                data = narrow
            else:  # the store's dtype cannot hold the new values
                encoding = {"chunks": encoding["chunks"], "_FillValue": None}
        elif not np.can_cast(parts[1].dtype, stored.dtype, "equiv"):
            raise ValueError(f"Cannot append: {name!r} is {stored.dtype} in the store.")
        else:
            lengths = dict(zip(stored.dims, encoding["chunks"], strict=True))
            arrays = [before.chunk(lengths).data, parts[1].chunk().data]
            data = da.concatenate(arrays, axis).rechunk(encoding["chunks"])
        variables[name] = xr.Variable(stored.dims, data, before.attrs, encoding)
        for key in metadata.stale_ranges(x.attrs for x in parts):
            variables[name].attrs.pop(key, None)
    stale = {"time_coverage_end", "time_coverage_duration"}
    texts = (key for key, x in old.attrs.items() if isinstance(x, str) and key in new.attrs)
    stale |= {k for k in texts if old.attrs[k] != str(new.attrs[k]) and not _OF_THE_STORE.match(k)}
    attrs = {key: x for key, x in old.attrs.items() if key not in stale}
    attrs |= {key: new.attrs[key] for key in {"time_coverage_end"} & new.attrs.keys()}
    attrs["history"] = metadata.with_line(old.attrs, f"ftorch_dask: appended along {dim}")
    return xr.Dataset(variables, attrs=attrs)
