"""Joining new steps to those in a store, and refusing any that do not belong there."""

import contextlib
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.planning import metadata
from ftorch_dask._grids.time_labels import is_dated
from ftorch_dask._io.archives import times
from ftorch_dask._io.archives.files import InputFile
from ftorch_dask._io.results import record as records
from ftorch_dask._io.results.encoding import in_seconds, with_bounds
from ftorch_dask._io.results.record import Record
from ftorch_dask._spec.errors import OptionError, warn
from ftorch_dask._spec.units import conversion

_AGAIN = "Write the store again, with overwrite=True."


def joint_record(old: xr.Dataset, out: xr.Dataset, record: Record, name: str) -> Record:
    """Check that `out` was computed as the store's steps were, and give a record of them all."""
    if not (found := records.stored(old)):
        raise FileExistsError(f"{name} was not written by ftorch_dask, so it cannot add to it.")
    if "options" in found and "method" not in found:
        cause = f"release 0.1 wrote {name}, and did not record how its steps were computed"
    elif "ftorch_seed" in old.attrs and "version" not in found:
        cause = f"an earlier release wrote {name}, and a seed gave other numbers in that"
    elif any(old.attrs.get(x) != out.attrs.get(x) for x in records.MODEL_ATTRIBUTES):
        cause = f"the model changed since {name} was written"
    elif old.attrs.get("ftorch_seed") != out.attrs.get("ftorch_seed"):
        cause = f"the seed changed since {name} was written"
    elif any(found[x] != record[x] for x in found.keys() & record.keys() & {"method", "calls"}):
        cause = f"the options changed since {name} was written"
    else:
        units = found.get("units", {})
        for each in units.keys() & record["units"].keys():
            _require_units(f"the input {each!r}", record["units"][each], units[each], name)
        both = {key: found.get(key, {}) | record[key] for key in ("sources", "units")}
        return found | record | both | {"appended": True}
    raise OptionError(f"Cannot append: {cause}. {_AGAIN}", "overwrite")


def _require_units(what: str, given: Any, stored: Any, name: str) -> None:
    try:
        same = bool(given) == bool(stored) and conversion(what, {"units": given}, stored) == (1, 0)
    except ValueError:
        same = False
    if not same:
        raise ValueError(
            f"Cannot append: {what} has other units in {name}: {stored!r}, and now {given!r}."
        )


def comparable(old: xr.Dataset, out: xr.Dataset, name: str) -> tuple[xr.Dataset, xr.Dataset]:
    """Put the store's times and the new ones in the same units, which hold them all exactly."""
    shared = [each for each in out.variables if each in old.variables]
    dated = [x for x in shared if is_dated(out.variables[x]) and is_dated(old.variables[x])]
    timed = {each for x in dated for each in with_bounds(out, x)}
    for each in (each for each in shared if each not in timed):
        given, stored = (x.variables[each].attrs.get("units") for x in (out, old))
        _require_units(repr(each), given, stored, name)
    first, second = times.in_common_units({name: old, "the new steps": out}).values()
    for each in dated:
        # No float is exactly ten minutes in days, so such steps need finer units.
        if _exact(out, each) and not _exact(second, each):
            first = first.assign(_in_seconds(old, each, old.variables[each]))
            second = second.assign(_in_seconds(out, each, old.variables[each]))
    return first, second


def _exact(data: xr.Dataset, name: Hashable) -> bool:
    """Tell whether xarray reads a time and its bounds as the very dates that they stand for."""
    group = xr.Dataset(with_bounds(data, name))
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        return times.decoded(group).equals(xr.decode_cf(group.copy()))
    return False


def _in_seconds(data: xr.Dataset, name: Hashable, like: xr.Variable) -> dict[Hashable, xr.Variable]:
    data = times.with_units(data, name, in_seconds(like.attrs["units"]), like=like)
    group = with_bounds(data, name).items()
    return {n: x if (x.values % 1).any() else x.astype("int64") for n, x in group}


def later_steps(
    old: xr.Dataset, out: xr.Dataset, dim: str, files: Sequence[InputFile], name: str
) -> xr.Dataset:
    """Select the steps that the store lacks, and check that it has the others as they are now."""
    if dim not in old.indexes:
        raise ValueError(f"{name} has no labels along {dim!r}, to tell which steps are new.")
    have, labels = (times.decoded(x[[dim]]).variables[dim].values for x in (old, out))
    numbers, ordered = out.variables[dim], old.variables[dim].dtype.kind in "iufm"
    if not out.indexes[dim].is_unique or (ordered and not out.indexes[dim].is_monotonic_increasing):
        raise ValueError(f"Cannot append: the new steps are not in rising order along {dim!r}.")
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
    known = (records.stored(old) or {}).get("sources", {})
    trusted, doubted, timeless = np.zeros_like(fresh), np.zeros_like(fresh), []
    for file in files:
        (place, state), own = records.source(file), file.labels(dim)
        steps = np.ones_like(fresh) if own is None else pd.Index(labels).isin(pd.Index(own))
        if known.get(place) != state:
            doubted |= steps
            timeless += [file.location.name] * (own is None and place in known)
        elif own is not None:
            trusted |= steps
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
    return out.isel({dim: slice((~fresh).sum(), None) if ordered else fresh})


def _require_same_values(old: xr.Dataset, new: xr.Dataset, dim: str, name: str) -> None:
    differences = []
    for each, given in new.data_vars.variables.items():
        if dim in given.dims and each not in with_bounds(new, dim):
            stored = _counterpart(old, each, given, dim).chunk(given.chunksizes or -1)
            same = (stored == given) | (stored.isnull() & given.isnull())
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
    variables: dict[Hashable, xr.Variable] = {}
    for name, added in new.variables.items():
        if name in new.data_vars or dim in added.dims:
            _counterpart(given, name, added, dim)
        if (
            dim not in added.dims
            and name in old.variables
            and not added.equals(given[name].variable)
        ):
            raise ValueError(f"Cannot append: {name!r} differs from that in the store.")
    timed = {
        x for name in old.variables if is_dated(old.variables[name]) for x in with_bounds(old, name)
    }
    restated = {
        each
        for name in timed
        if given.variables[name].attrs.get("units") != old.variables[name].attrs.get("units")
        for each in with_bounds(old, name)
    }
    for name, stored in old.variables.items():
        before = given.variables[name]
        if dim not in stored.dims and name not in restated:
            continue
        data: Any
        parts = [before, _counterpart(new, name, stored, dim)][: 1 + (dim in stored.dims)]
        encoding, axis = dict(stored.encoding), (*stored.dims, dim).index(dim)
        if name in timed or name == dim or stored.dtype.kind not in "biufc":
            data = np.concatenate([x.values for x in parts], axis) if parts[1:] else before.values
            kept = name not in restated
            if kept and (narrow := data.astype(stored.dtype)).tolist() == data.tolist():
                data = narrow
            else:  # the store's dtype cannot hold the new values
                encoding = {"chunks": encoding["chunks"], "_FillValue": None}
        elif parts[1].dtype != stored.dtype:
            raise ValueError(f"Cannot append: {name!r} is {stored.dtype} in the store.")
        else:
            lengths = dict(zip(stored.dims, encoding["chunks"], strict=True))
            arrays = [before.chunk(lengths).data, parts[1].chunk().data]
            data = da.concatenate(arrays, axis).rechunk(encoding["chunks"])
        attrs = {key: x for key, x in before.attrs.items() if key != "actual_range"}
        variables[name] = xr.Variable(stored.dims, data, attrs, encoding)
    attrs = old.attrs | {key: new.attrs[key] for key in {"time_coverage_end"} & new.attrs.keys()}
    attrs["history"] = metadata.with_line(old.attrs, f"ftorch_dask: appended along {dim}")
    return xr.Dataset(variables, attrs=attrs)
