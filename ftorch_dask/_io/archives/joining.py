"""Joining files a variable at a time. Every piece is used, or is the same as one that is."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._io.archives import lazy, times
from ftorch_dask._spec.errors import warn
from ftorch_dask._spec.horizontal import horizontal_axis

Files = dict[str, xr.Dataset]
Labels = dict[Hashable, xr.Variable]
_GIVEN = "__given_labels__"  # with --concat-dim, the dim's own labels, while ranks order the files
_VERTICAL = re.compile("(?i)height|depth|lev|pres|alt|isobaric|surface|^z$")


class MisfitError(ValueError):
    def __str__(self) -> str:
        return f"The inputs do not fit together: {self.args[0]}"


class _RepeatedError(MisfitError):
    """Two files have other values for the same labels."""


@dataclass(frozen=True)
class _Piece:
    """Some of a variable, with the labels of the file that it starts in."""

    file: str
    variable: xr.Variable
    labels: Labels


def joined(files: Files, required: Sequence[str], along: str | None) -> xr.Dataset:
    """Join files by their labels, or `along` a dim in the order given.

    The `required` variables and their coordinates must fit. Any other is dropped with a warning.
    """
    files = _ranked(files, required, along) if along else files
    used = {file: x for file, x in files.items() if any(name in x.variables for name in required)}
    # A coordinate counts where it lies along a required variable of its own file.
    coords = {
        name: None
        for data in used.values()
        for each in required
        for name in (data[each].coords if each in data.variables else ())
    }
    result = _Result(along)
    for name in dict.fromkeys([*required, *coords, *[_GIVEN] * bool(along)]):
        result.add(name, used, required)
    for file in (file for file in files if file not in used):
        _require_no_other_steps(file, files[file], result.labels, required)
    contributing = set(used)
    for name in dict.fromkeys(name for data in files.values() for name in data.variables):
        holders = {file: x for file, x in used.items() if name in x.variables}
        holders = holders or {file: x for file, x in files.items() if name in x.variables}
        if name not in result.variables and name not in coords and name not in result.labels:
            try:
                result.add(name, holders, required)
                contributing |= set(holders) if name in result.variables else set()
            except MisfitError as error:
                warn(f"{name!r} is left out. {error}")
    if unused := [file for file in files if file not in contributing]:
        warn(f"Nothing is read from {', '.join(unused)}, for lack of {list(required)}.")
    named = {*coords, *(name for data in used.values() for name in data.coords), _GIVEN}
    data = xr.Dataset(result.variables, result.labels, _agreed([x.attrs for x in used.values()]))
    data = data.set_coords([name for name in named if name in data.variables])
    if along:
        data = data.drop_vars(along)
        data = data.assign_coords({along: data.variables[_GIVEN]}) if _GIVEN in data else data
    unlimited = {dim for x in used.values() for dim in x.encoding.get("unlimited_dims", ())}
    data = data.drop_vars(_GIVEN, errors="ignore")
    data.encoding = {"unlimited_dims": unlimited}
    return data


class _Result:
    """The variables that are joined so far, and the labels that they share."""

    def __init__(self, along: str | None) -> None:
        self._along = along
        self.variables: dict[Hashable, xr.Variable] = {}
        self.labels: Labels = {}
        self._first: dict[Hashable, tuple[Hashable, _Piece]] = {}

    def add(self, name: Hashable, files: Files, required: Sequence[str]) -> None:
        pieces = [
            _Piece(file, data.variables[name], {d: data.variables[d] for d in data.indexes})
            for file, data in files.items()
            if name in data.variables and name not in data.indexes
        ]
        if not pieces:
            for file, data in files.items() if name not in self.labels else ():
                if name in data.indexes:  # a dim that no other variable has
                    self._fit(
                        name, _Piece(file, data.variables[name], {name: data.variables[name]})
                    )
                    return
            return
        _require_one_unit(name, pieces)
        try:
            piece = self._joined(name, pieces, files, required)
        except _RepeatedError:
            if name not in required and _is_a_level(name, pieces[0].variable):
                return  # as for a temperature at 2 m and a wind at 10 m
            raise
        self._fit(name, piece)
        self.variables[name] = piece.variable.copy(deep=False)
        self.variables[name].attrs = _agreed([each.variable.attrs for each in pieces])

    def _joined(
        self, name: Hashable, pieces: list[_Piece], files: Files, required: Sequence[str]
    ) -> _Piece:
        dims, along = pieces[0].variable.dims, self._along
        if name not in required:
            with contextlib.suppress(_RepeatedError):
                return _join(name, pieces, [d for d in dims if along in (None, d)], True)
            # It differs between files, as the date of a forecast does, and so gains their dim.
            others = [dim for dim in _differing(pieces, pieces[0].labels) if dim not in dims]
            spread = [_along(piece, dim) for piece in pieces for dim in others[:1]] or pieces
            piece = _join(name, spread, [*others[:1], *dims], True)
            if horizontal_axis(attrs=piece.variable.attrs) and dims:
                warn(f"{name!r} differs between the inputs, so it now varies along {others[0]!r}.")
            return piece
        every = {d for x in files.values() for n in required if n in x for d in x[n].dims}
        return _join(name, pieces, [d for d in dims if along in (None, d)], set(dims) < every)

    def _fit(self, name: Hashable, piece: _Piece) -> None:
        own = {dim: piece.labels[dim] for dim in piece.variable.dims if dim in piece.labels}
        for dim in piece.variable.dims:
            other, first = self._first.get(dim, (name, piece))
            first = replace(first, labels=self.labels)
            _require_alike(dim, first, piece, (f"{other!r} in", f"{name!r} in"), both=False)
        self._first = dict.fromkeys(piece.variable.dims, (name, piece)) | self._first
        self.labels |= {dim: x for dim, x in own.items() if dim not in self.labels}


def _ranked(files: Files, required: Sequence[str], along: str) -> Files:
    """Label the steps of each file by their place in the order given."""
    steps, start = _with_steps(files, required, along), 0
    # A grid file may have a step of its own, which is none of these.
    others = {file: x.drop_dims(along, errors="ignore") for file, x in files.items()}
    held = {name for data in steps.values() for name in required if name in data.variables}
    for file, data in steps.items():
        if absent := sorted((held or set(required)) - set(data.variables)):
            raise MisfitError(
                f"--concat-dim needs the same variables in each, and {file} lacks {absent}."
            )
        count, new = data.sizes.get(along, 1), along not in data.dims
        stacked = {n: data.variables[n] for n in held - {along} if new and n in data.data_vars}
        if along in data.variables:
            data = data.assign({_GIVEN: data.variables[along].to_base_variable()}).drop_vars(along)
            stacked |= {_GIVEN: data.variables[_GIVEN]} if new else {}
        data = data.assign({name: lazy.repeated(x, along, 1) for name, x in stacked.items()})
        steps[file], start = data.assign_coords({along: start + np.arange(count)}), start + count
    return others | steps


def _with_steps(files: Files, required: Sequence[str], along: str) -> Files:
    """Tell the files that are steps `along` a dim from those, such as a grid, that hold for all."""
    given = [(name, x[name]) for x in files.values() for name in required if name in x.variables]
    if any(along in x.dims or along in x.coords for _, x in given):
        return {file: x for file, x in files.items() if along in x.dims or along in x.variables}
    main, _ = max(given, key=lambda pair: pair[1].ndim)
    held = {name for x in files.values() if main in x for name in required if name in x.data_vars}
    static = [f for f, x in files.items() if x.data_vars and held.isdisjoint(x.data_vars)]
    return {file: x for file, x in files.items() if main in x or file not in static}


def _along(piece: _Piece, dim: Hashable) -> _Piece:
    count = piece.labels[dim].size
    return replace(piece, variable=lazy.repeated(piece.variable, dim, count))


def _differing(pieces: Sequence[_Piece], dims: Any) -> list[Hashable]:
    labelled = (dim for dim in dims if all(dim in piece.labels for piece in pieces))
    first = pieces[0].labels
    return [dim for dim in labelled if not all(x.labels[dim].equals(first[dim]) for x in pieces)]


def _join(name: Hashable, pieces: list[_Piece], dims: list[Hashable], repeats: bool) -> _Piece:
    """Join along each of `dims` whose labels differ. With `repeats`, equal pieces count as one."""
    differing = _differing(pieces, dims)
    if not differing:
        first = pieces[0]
        for other in pieces[1:]:
            if not (repeats and _same(first, other)):
                raise _RepeatedError(_repeat(name, first, other))
        return first
    dim = min(differing, key=lambda dim: not times.is_time(dim, pieces[0].labels[dim]))
    groups: dict[Any, list[_Piece]] = {}
    for piece in (piece for piece in pieces if piece.labels[dim].size):
        groups.setdefault(tuple(piece.labels[dim].values.tolist()), []).append(piece)
    parts = _in_order([_join(name, each, dims, repeats) for each in groups.values()], dim)
    for part in parts[1:]:
        if set(part.variable.dims) != set(parts[0].variable.dims):
            raise MisfitError(
                f"{name!r} has the dims {parts[0].variable.dims} in {parts[0].file} but "
                f"{part.variable.dims} in {part.file}."
            )
        for across in (each for each in part.variable.dims if each != dim):
            _require_alike(across, parts[0], part, ("", ""), both=True)
    given = [part.labels[dim] for part in parts]
    values = np.concatenate([each.values for each in given])
    labels = xr.Variable((dim,), values, _agreed([x.attrs for x in given]), given[0].encoding)
    variable = lazy.concatenated([part.variable for part in parts], dim)
    return _Piece(parts[0].file, variable, parts[0].labels | {dim: labels})


def _same(first: _Piece, other: _Piece) -> bool:
    dims = first.variable.dims
    labelled = [dim for dim in dims if dim in first.labels and dim in other.labels]
    # Copies, since a comparison keeps what it reads.
    a, b = (piece.variable.copy(deep=False) for piece in (first, other))
    return not _differing([first, other], labelled) and a.equals(b)


def _repeat(name: Hashable, first: _Piece, other: _Piece) -> str:
    dims = [dim for dim in first.variable.dims if times.is_time(dim, first.labels.get(dim))]
    if dims and dims[0] in first.labels and first.labels[dims[0]].size:
        start = times.label(first.labels[dims[0]], first.labels[dims[0]].values[0])
        same = f"for the same {dims[0]!r}, from {start}. Give one of them, or use --each. To"
    else:
        same = "with no label to tell them apart. To"
    return (
        f"{first.file} and {other.file} each have their own {name!r} {same} join them in the "
        "order given, pass --concat-dim."
    )


def _in_order(parts: list[_Piece], dim: Hashable) -> list[_Piece]:
    """Sort by their labels. One may start where the last ended, as after a restart."""
    indexes = [pd.Index(part.labels[dim].values) for part in parts]
    falling = not all(each.is_monotonic_increasing for each in indexes)
    for part, index in zip(parts, indexes, strict=True):
        if not (index.is_monotonic_decreasing if falling else index.is_monotonic_increasing):
            raise MisfitError(
                f"{dim!r} is out of order in {part.file}, or runs the other way elsewhere. To join "
                "them in the order given, pass --concat-dim."
            )
    pairs = sorted(
        zip(indexes, parts, strict=True), key=lambda x: (x[0][0], x[0][-1]), reverse=falling
    )
    for (before, first), (after, second) in itertools.pairwise(pairs):
        if after[0] > before[-1] if falling else after[0] < before[-1]:
            raise MisfitError(
                f"{first.file} and {second.file} overlap along {dim!r}, from "
                f"{times.label(second.labels[dim], after[0])}. Give one of them, or use --each. To "
                "join them in the order given, pass --concat-dim."
            )
    return [part for _, part in pairs]


def _require_alike(
    dim: Hashable, first: _Piece, other: _Piece, names: tuple[str, str], *, both: bool
) -> None:
    """Pieces side by side must match along `dim`. With `both`, both have labels or neither."""
    a, b = first.labels.get(dim), other.labels.get(dim)
    here, there = (
        f"{name} {x.file}".strip() for name, x in zip(names, (first, other), strict=True)
    )
    if (n := first.variable.sizes[dim]) != (m := other.variable.sizes[dim]):
        raise MisfitError(f"{dim!r} has {n} points for {here} but {m} for {there}.")
    if a is None or b is None:
        if both and a is not b:
            raise MisfitError(f"{dim!r} has labels in only one of {here} and {there}.")
    elif not a.equals(b):
        i = np.flatnonzero(a.values != b.values)[0]
        raise MisfitError(
            f"{dim!r} has {times.label(a, a.values[i])} for {here} where it has "
            f"{times.label(b, b.values[i])} for {there}. Put them on one grid, or use --each."
        )
    elif (
        a.attrs.get("units", "") != b.attrs.get("units", "") and "units" in a.attrs.keys() & b.attrs
    ):
        _require_one_unit(dim, [replace(first, variable=a), replace(other, variable=b)])


def _require_one_unit(name: Hashable, pieces: Sequence[_Piece]) -> None:
    """Joined data has one label, whatever each file said."""
    for key, piece in itertools.product(("units", "units_metadata"), pieces):
        first, units = pieces[0].variable.attrs.get(key), piece.variable.attrs.get(key)
        if units != first:
            raise MisfitError(
                f"{name!r} is in {first!r} in {pieces[0].file} but {units!r} in {piece.file}. "
                "Correct a wrong label with --units, or use --each."
            )


def _require_no_other_steps(
    file: str, data: xr.Dataset, labels: Labels, required: Sequence[str]
) -> None:
    """A file with none of the variables is harmless, unless it stands for steps of its own."""
    for dim in (dim for dim in data.indexes if dim in labels):
        own = data.variables[dim]
        lost = own.values[~np.isin(own.values, labels[dim].values)]
        if len(lost) and times.is_time(dim, own):
            raise MisfitError(
                f"{file} lacks {list(required)}, and no other file has its {dim!r} of "
                f"{times.label(own, lost[0])}. Leave it out, if those steps are not wanted."
            )


def _is_a_level(name: Hashable, variable: xr.Variable) -> bool:
    attrs = variable.attrs
    named = _VERTICAL.search(str(name)) or _VERTICAL.search(str(attrs.get("standard_name")))
    return not variable.dims and bool(named or attrs.get("axis") == "Z" or "positive" in attrs)


def _agreed(attrs: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Merge attributes, dropping those that conflict."""
    return xr.merge([xr.Dataset(attrs=x) for x in attrs], combine_attrs="drop_conflicts").attrs
