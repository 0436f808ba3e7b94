"""Joining files, one variable at a time.

No data is dropped silently: each file's piece of a variable is used, or equals a piece that is.
"""

import contextlib
import itertools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.planning.metadata import conflict, meaning, projection, stale_ranges
from ftorch_dask._grids.time_labels import is_dated, is_time
from ftorch_dask._io.archives import lazy, times
from ftorch_dask._io.archives.files import natural_order
from ftorch_dask._spec.errors import OptionError, warn
from ftorch_dask._spec.horizontal import horizontal_axis
from ftorch_dask._spec.units import same_units

Files = dict[str, xr.Dataset]
Labels = dict[Hashable, xr.Variable]
_SET_ASIDE = "__given_labels__"  # holds a dim's labels while `_numbered` replaces them
_VERTICAL = re.compile("(?i)height|depth|lev|pres|alt|isobaric|surface|^z$")
_CONCAT_ADVICE = "To join them in the order given, pass concat_dim."
_MOST_TO_COMPARE = 1 << 26  # bytes that are read at once


class MisfitError(OptionError):
    def __str__(self) -> str:
        return f"The inputs do not fit together: {self.args[0]}"


class _ConflictError(MisfitError):
    """Two files have other values for the same labels."""


@dataclass(frozen=True)
class _Piece:
    """A part of a variable, with its labels and the name of the first file that it comes from."""

    file: str
    variable: xr.Variable
    labels: Labels


def joined(files: Files, required: Sequence[str], along: str | None) -> xr.Dataset:
    """Join files by their labels, or `along` a dim in the order given.

    The `required` variables and their coordinates must fit. Any other is dropped with a warning.
    """
    files = _numbered(files, required, along) if along else files
    used = {file: x for file, x in files.items() if any(name in x.variables for name in required)}
    # A coordinate is required too, if it belongs to a required variable in its own file.
    arrays = (data[name] for data in used.values() for name in required if name in data.variables)
    coords = dict.fromkeys(name for array in arrays for name in array.coords)
    result = _Joiner(required, along)
    for name in dict.fromkeys([*required, *coords, *[_SET_ASIDE] * bool(along)]):
        result.add(name, used)
    for file in (file for file in files if file not in used):
        _require_no_other_steps(file, files[file], result.labels, required)
    contributing = set(used)
    for name in dict.fromkeys(name for data in files.values() for name in data.variables):
        holders = {file: x for file, x in used.items() if name in x.variables}
        holders = holders or {file: x for file, x in files.items() if name in x.variables}
        if name not in result.variables and name not in coords and name not in result.labels:
            try:
                result.add(name, holders)
                contributing |= set(holders) if name in result.variables else set()
            except MisfitError as error:
                warn(f"{name!r} is left out. {error}")
    if unused := [file for file in files if file not in contributing]:
        warn(f"Nothing is read from {', '.join(unused)}, for lack of {list(required)}.")
    named = {*coords, *(name for data in used.values() for name in data.coords), _SET_ASIDE}
    data = xr.Dataset(result.variables, result.labels, _agreed([x.attrs for x in used.values()]))
    data = data.set_coords([name for name in named if name in data.variables])
    data = data.drop_vars(along or [])
    if _SET_ASIDE in data:
        data = data.assign_coords({along: data.variables[_SET_ASIDE]}).drop_vars(_SET_ASIDE)
    unlimited = {dim for x in used.values() for dim in x.encoding.get("unlimited_dims", ())}
    data.encoding = {"unlimited_dims": unlimited}
    return data


class _Joiner:
    """The variables that are joined so far, and the labels that they share."""

    def __init__(self, required: Sequence[str], along: str | None) -> None:
        self._required, self._along = required, along
        self.variables: dict[Hashable, xr.Variable] = {}
        self.labels: Labels = {}
        self._first_with_dim: dict[Hashable, tuple[Hashable, _Piece]] = {}

    def add(self, name: Hashable, files: Files) -> None:
        """Join one variable from the files that have it."""
        pieces = [
            _Piece(file, data.variables[name], {d: data.variables[d] for d in data.indexes})
            for file, data in files.items()
            if name in data.variables and name not in data.indexes
        ]
        if not pieces:
            file = next((file for file, data in files.items() if name in data.indexes), None)
            if file and name not in self.labels:  # the labels of a dim that no variable has
                labels = files[file].variables[name]
                self._share_dims(name, _Piece(file, labels, {name: labels}))
            return
        _require_one_unit(name, pieces)
        mapping = projection(pieces[0].variable)
        if other := next((x for x in pieces if projection(x.variable) != mapping), None):
            fault = f"{name!r} is another grid mapping in {other.file} than in {pieces[0].file}."
            raise ValueError(f"{fault} Apply the model to each on its own.")
        for i, dim in [(i, dim) for i, piece in enumerate(pieces) for dim in self._times(piece)]:
            (pieces[i],) = self._without_repeats(name, [pieces[i]], dim)
        try:
            piece = self._join_pieces(name, pieces, files)
        except _ConflictError:
            if name not in self._required and _is_scalar_level(name, pieces[0].variable):
                return  # such as the heights of a temperature at 2 m and a wind at 10 m
            raise
        self._share_dims(name, piece)
        self.variables[name] = piece.variable.copy(deep=False)
        self.variables[name].attrs = _agreed([each.variable.attrs for each in pieces])

    def _join_pieces(self, name: Hashable, pieces: list[_Piece], files: Files) -> _Piece:
        dims = pieces[0].variable.dims
        joinable = [dim for dim in dims if self._along in (None, dim)]
        if name in self._required:
            # One that lacks some dim, as orography lacks time, may be repeated in every file.
            every = {d for x in files.values() for n in self._required if n in x for d in x[n].dims}
            return self._join(name, pieces, joinable, repeats=set(dims) < every)
        with contextlib.suppress(_ConflictError):
            return self._join(name, pieces, joinable, repeats=True)
        # It differs between files, as the date of a forecast does, and so gains their dim.
        gained = [dim for dim in _differing_dims(pieces, pieces[0].labels) if dim not in dims][:1]
        for dim in gained:
            spread = (lazy.repeated(x.variable, dim, x.labels[dim].size) for x in pieces)
            pieces = [replace(x, variable=y) for x, y in zip(pieces, spread, strict=True)]
        piece = self._join(name, pieces, [*gained, *dims], repeats=True)
        if horizontal_axis(attrs=piece.variable.attrs) and dims:
            warn(f"{name!r} differs between the inputs, so it now varies along {gained[0]!r}.")
        return piece

    def _join(
        self, name: Hashable, pieces: list[_Piece], dims: list[Hashable], repeats: bool
    ) -> _Piece:
        """Join along each of `dims` whose labels differ.

        Equal pieces count as one if they have labelled times, or with `repeats`.
        """
        if not (differing := _differing_dims(pieces, dims)):
            first = pieces[0]
            for other in pieces[1:]:
                for dim in self._times(first):  # equal numbers in other units are other times
                    _require_alike(dim, first, other)
                if not ((repeats or self._times(first)) and _same(first, other)):
                    raise self._conflict(name, first, other)
            return first
        dim = min(differing, key=lambda dim: not is_time(dim, pieces[0].labels[dim]))
        _require_one_unit(dim, [replace(piece, variable=piece.labels[dim]) for piece in pieces])
        groups: dict[Any, list[_Piece]] = {}
        for piece in (piece for piece in pieces if piece.labels[dim].size):
            groups.setdefault(tuple(piece.labels[dim].values.tolist()), []).append(piece)
        parts = [self._join(name, each, dims, repeats) for each in groups.values()]
        parts = parts if dim == self._along else _sorted(parts, dim)
        for part in parts[1:]:
            _require_same_grid(name, parts[0], part, dim)
        if dim in self._times(parts[0]):
            parts = self._without_repeats(name, parts, dim)
        if dim != self._along:
            _require_no_overlap(parts, dim)
        given = [part.labels[dim] for part in parts]
        values = np.concatenate([each.values for each in given])
        labels = xr.Variable((dim,), values, _agreed([x.attrs for x in given]), given[0].encoding)
        variable = lazy.concatenated([part.variable for part in parts], dim)
        return _Piece(parts[0].file, variable, parts[0].labels | {dim: labels})

    def _times(self, piece: _Piece) -> list[Hashable]:
        """Name the dims along which a piece's labels are times, and not just its steps' numbers."""
        labels = {dim: piece.labels[dim] for dim in piece.variable.dims if dim in piece.labels}
        return [d for d, x in labels.items() if is_dated(x) or (is_time(d, x) and d != self._along)]

    def _without_repeats(self, name: Hashable, parts: list[_Piece], dim: Hashable) -> list[_Piece]:
        """Keep the first of each time that a restart repeats. A required variable must agree."""
        index = pd.Index(np.concatenate([part.labels[dim].values for part in parts]))
        if not (repeated := index.duplicated() & index.notna()).any():
            return parts
        steps = [(part, i) for part in parts for i in range(part.labels[dim].size)]
        for later in np.flatnonzero(repeated) if name in self._required else ():
            both = steps[np.argmax(index == index[later])], steps[later]
            a, b = (_cut(part, dim, [i]) for part, i in both)
            if not _same(a, b):
                raise self._conflict(name, a, b)
        kept = np.split(~repeated, np.cumsum([part.labels[dim].size for part in parts]))[:-1]
        pairs = zip(parts, map(np.flatnonzero, kept), strict=True)
        return [_cut(part, dim, cells) for part, cells in pairs if len(cells)]

    def _conflict(self, name: Hashable, first: _Piece, other: _Piece) -> _ConflictError:
        text = f"{first.file} and {other.file} each have their own {name!r}"
        if (dims := self._times(first)) and (time := first.labels[dims[0]]).size:
            text = f"{first.file} has two of {name!r}" if first.file == other.file else text
            text += f" for the same {dims[0]!r}, from {times.label(time, time.values[0])}."
            if is_dated(time):
                advice = "Leave one out, or for scenarios pass a new dim's name as concat_dim."
                return _ConflictError(f"{text} {advice}", "concat_dim")
        else:
            text += " with no label to tell them apart."
        return _ConflictError(f"{text} {_CONCAT_ADVICE}", "concat_dim")

    def _share_dims(self, name: Hashable, piece: _Piece) -> None:
        """Check a variable's dims against the variables before it, and record any that are new."""
        for dim in piece.variable.dims:
            other, first = self._first_with_dim.get(dim, (name, piece))
            first = replace(first, labels=self.labels)
            _require_alike(dim, first, piece, (f"{other!r} in ", f"{name!r} in "))
        for dim in piece.variable.dims:
            self._first_with_dim.setdefault(dim, (name, piece))
            if dim in piece.labels:
                self.labels.setdefault(dim, piece.labels[dim])


def _numbered(files: Files, required: Sequence[str], along: str) -> Files:
    """Label the files' steps by their dates, or else 0, 1, 2 and so on, in the order given."""
    steps, start = _files_with_steps(files, required, along), 0
    given = [data.variables.get(along) for data in steps.values()]
    dated = all(x is not None and is_dated(x) and x.dims in ((), (along,)) for x in given)
    if any(x is None for x in given):
        _require_natural_order(list(steps))
    # A grid file may have this dim too, but it adds no step.
    others = {file: x.drop_dims(along, errors="ignore") for file, x in files.items()}
    held = {name for data in steps.values() for name in required if name in data.variables}
    for file, data in steps.items():
        if absent := sorted((held or set(required)) - set(data.variables)):
            raise MisfitError(
                f"to join along {along!r} all need the same variables, and {file} lacks {absent}."
            )
        count, new = data.sizes.get(along, 1), along not in data.dims
        stacked = {n: data.variables[n] for n in held - {along} if new and n in data.data_vars}
        numbers = xr.Variable(along, start + np.arange(count))
        if along in data.variables:
            labels = data.variables[along].to_base_variable()
            numbers = xr.Variable(along, np.ravel(labels), labels.attrs) if dated else numbers
            data = data.assign({_SET_ASIDE: labels}).drop_vars(along)
            stacked |= {_SET_ASIDE: data.variables[_SET_ASIDE]} if new else {}
        data = data.assign({name: lazy.repeated(x, along, 1) for name, x in stacked.items()})
        steps[file], start = data.assign_coords({along: numbers}), start + count
    return others | steps


def _require_natural_order(names: list[str]) -> None:
    """Refuse numbered files in the order that a shell gives them, where no label would show it."""
    if len({re.sub("[0-9]+", "", name) for name in names}) == 1 and names == sorted(names):
        for first, second in itertools.pairwise(names):
            if natural_order(first) > natural_order(second):
                raise MisfitError(
                    f"{first} comes before {second}, as they sort as text, and they have no "
                    "labels. List them in order, or put the glob in quotes."
                )


def _files_with_steps(files: Files, required: Sequence[str], along: str) -> Files:
    """Select the files that have steps `along` a dim, and not those, such as a grid, with none."""
    given = [(name, x[name]) for x in files.values() for name in required if name in x.variables]
    if any(along in x.dims or along in x.coords for _, x in given):
        return {file: x for file, x in files.items() if along in x.dims or along in x.variables}
    main, _ = max(given, key=lambda pair: pair[1].ndim)
    held = {name for x in files.values() if main in x for name in required if name in x.data_vars}
    static = [f for f, x in files.items() if x.data_vars and held.isdisjoint(x.data_vars)]
    return {file: x for file, x in files.items() if main in x or file not in static}


def _differing_dims(pieces: Sequence[_Piece], dims: Iterable[Hashable]) -> list[Hashable]:
    labelled = (dim for dim in dims if all(dim in piece.labels for piece in pieces))
    first = pieces[0].labels
    return [dim for dim in labelled if not all(x.labels[dim].equals(first[dim]) for x in pieces)]


def _cut(piece: _Piece, dim: Hashable, cells: Any) -> _Piece:
    key = {dim: lazy.as_slice(np.asarray(cells))}
    return _Piece(piece.file, piece.variable[key], piece.labels | {dim: piece.labels[dim][key]})


def _same(first: _Piece, other: _Piece) -> bool:
    a, b = first.variable, other.variable
    labelled = [dim for dim in a.dims if dim in first.labels and dim in other.labels]
    if a.sizes != b.sizes or _differing_dims([first, other], labelled):
        return False
    large = a.nbytes > _MOST_TO_COMPARE
    keys = [{a.dims[0]: i} for i in range(a.shape[0])] if large else [{}]
    # Indexing gives copies, so the variables do not keep in memory all that is read.
    return all(a.isel(key).broadcast_equals(b.isel(key)) for key in keys)


def _falls(parts: list[_Piece], dim: Hashable) -> bool:
    return not all(pd.Index(part.labels[dim].values).is_monotonic_increasing for part in parts)


def _sorted(parts: list[_Piece], dim: Hashable) -> list[_Piece]:
    falling = _falls(parts, dim)
    for part in parts if falling else ():
        if not pd.Index(part.labels[dim].values).is_monotonic_decreasing:
            fault = f"{dim!r} is out of order in {part.file}, or runs the other way elsewhere."
            raise MisfitError(f"{fault} {_CONCAT_ADVICE}", "concat_dim")
    return sorted(parts, key=lambda x: tuple(x.labels[dim].values[[0, -1]]), reverse=falling)


def _require_no_overlap(parts: list[_Piece], dim: Hashable) -> None:
    """Check that sorted parts follow each other. One may start where the last ended."""
    falling = _falls(parts, dim)
    for first, second in itertools.pairwise(parts):
        end, start = first.labels[dim].values[-1], second.labels[dim].values[0]
        if start > end if falling else start < end:
            where = f"along {dim!r}, from {times.label(second.labels[dim], start)}"
            fault = f"{first.file} and {second.file} overlap {where}. Give one of them."
            raise MisfitError(f"{fault} {_CONCAT_ADVICE}", "concat_dim")


def _require_same_grid(name: Hashable, first: _Piece, other: _Piece, along: Hashable) -> None:
    if set(other.variable.dims) != set(first.variable.dims):
        raise MisfitError(
            f"{name!r} has the dims {first.variable.dims} in {first.file} but "
            f"{other.variable.dims} in {other.file}."
        )
    for dim in (each for each in other.variable.dims if each != along):
        _require_alike(dim, first, other)
        if (dim in first.labels) != (dim in other.labels):
            raise MisfitError(f"{dim!r} has labels in only one of {first.file} and {other.file}.")


def _require_alike(
    dim: Hashable, first: _Piece, other: _Piece, prefixes: tuple[str, str] = ("", "")
) -> None:
    """Check that two pieces have the same length along `dim`, and the same labels if any."""
    here, there = prefixes[0] + first.file, prefixes[1] + other.file
    if (n := first.variable.sizes[dim]) != (m := other.variable.sizes[dim]):
        raise MisfitError(f"{dim!r} has {n} points for {here} but {m} for {there}.")
    a, b = first.labels.get(dim), other.labels.get(dim)
    if a is None or b is None:
        return
    if not a.equals(b):
        i = np.flatnonzero(a.values != b.values)[0]
        ours, theirs = (times.label(x, x.values[i]) for x in (a, b))
        if ours == theirs:
            ours, theirs = f"{ours} as {a.dtype}", f"{theirs} as {b.dtype}"
        fault = f"{dim!r} has {ours} for {here} where it has {theirs} for {there}."
        raise MisfitError(f"{fault} Put them on one grid.")
    if "units" in a.attrs and "units" in b.attrs and a.attrs["units"] != b.attrs["units"]:
        _require_one_unit(dim, [replace(first, variable=a), replace(other, variable=b)])


def _require_one_unit(name: Hashable, pieces: Sequence[_Piece]) -> None:
    """Check that all pieces have the same units, since the joined variable states only one."""
    for key, piece in itertools.product(("units", "units_metadata"), pieces):
        first, units = pieces[0].variable.attrs.get(key), piece.variable.attrs.get(key)
        if units != first and (is_dated(piece.variable) or not same_units(units, first)):
            raise MisfitError(
                f"{name!r} is in {first!r} in {pieces[0].file} but {units!r} in {piece.file}. "
                "Convert one of them, or correct a label that is wrong with units=.",
                "units",
            )
    if differing := conflict(meaning(piece.variable) for piece in pieces):
        files = {piece.variable.attrs.get(differing): piece.file for piece in pieces}
        found = " but ".join(f"{x!r} in {file}" for x, file in files.items() if x)
        raise MisfitError(f"the {differing!r} of {name!r} is {found}. Give files of one kind.")


def _require_no_other_steps(
    file: str, data: xr.Dataset, labels: Labels, required: Sequence[str]
) -> None:
    """Refuse a file with none of the required variables, if its time steps would be lost."""
    for dim in (dim for dim in data.indexes if dim in labels):
        own = data.variables[dim]
        lost = own.values[~np.isin(own.values, labels[dim].values)]
        if len(lost) and is_time(dim, own):
            raise MisfitError(
                f"{file} lacks {list(required)}, and no other file has its {dim!r} of "
                f"{times.label(own, lost[0])}. Leave it out, if those steps are not wanted."
            )


def _is_scalar_level(name: Hashable, variable: xr.Variable) -> bool:
    attrs = variable.attrs
    named = _VERTICAL.search(str(name)) or _VERTICAL.search(str(attrs.get("standard_name")))
    return not variable.dims and bool(named or attrs.get("axis") == "Z" or "positive" in attrs)


def _agreed(attrs: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Merge attributes, dropping those that conflict. Units and methods may differ in wording."""
    merged = xr.merge([xr.Dataset(attrs=x) for x in attrs], combine_attrs="drop_conflicts").attrs
    methods = {re.sub(r" *\(.*?\)", "", str(x.get("cell_methods"))) for x in attrs}
    kept = ["units", *["cell_methods"] * (len(methods) == 1)]
    merged |= {key: x for key, x in attrs[0].items() if key in kept}
    stale = stale_ranges(attrs) if attrs[1:] else ()
    return {key: x for key, x in merged.items() if key not in stale}
