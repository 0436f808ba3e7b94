"""Source that splits the results ``y0...`` into variables, in physical units."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from ftorch_dask._saving.scope import Lines, Scope, listed, require, require_fit
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.entries import Concat, Entry, Stack, Var, members, permutation


def lines(scope: Scope) -> Lines:
    results = {f"y{number}": entry for number, entry in enumerate(scope.spec.outputs.entries)}
    for y, entry in results.items():
        yield from _flattened(scope, y, entry)
    yield from _new_lengths(scope, results)
    for y, entry in results.items():
        yield _check_layout(scope, y, entry)
        yield from _split(scope, y, entry)
    for var in scope.spec.outputs.variables:
        yield from _finished(scope, scope.outputs[var.name], var)


def _flattened(scope: Scope, y: str, entry: Entry) -> Lines:
    """``{y}_flat`` is (batch, features, *halo dims)."""
    if order := permutation(entry):
        yield f"{y} = {y}.permute({listed(np.argsort(order))})"
    message = f"{scope.spec.name} must return a row for each sample"
    yield require(f"rows == 1 or {y}.size(0) == rows", message)
    yield f"{y}_flat = {y}.reshape({scope.shape([-1], y)})"


def _features(scope: Scope, variables: Iterable[Var], known: Collection[str]) -> str:
    """How many features these variables have, leaving out the dims of unknown length."""
    counts = (" * ".join(scope.core(d for d in var.dims if d in known)) or "1" for var in variables)
    return f"({' + '.join(counts) or 0})"


def _new_lengths(scope: Scope, results: dict[str, Entry]) -> Lines:
    """Each tensor can tell one length, which may let another tensor tell the next."""
    known = {*scope.spec.inputs.dims, *scope.spec.declared_sizes()}
    while unknown := [dim for dim in scope.spec.outputs.dims if dim not in known]:
        for y, entry in results.items():
            lacking = {dim for var in members(entry) for dim in var.dims} - known
            if len(lacking) == 1:
                yield _solved(scope, y, entry, min(lacking), known)
                known |= lacking
                break
        else:
            raise ValueError(f"The lengths of {unknown} cannot be inferred. Give them in sizes.")


def _solved(scope: Scope, y: str, entry: Entry, dim: str, known: set[str]) -> str:
    rest = _features(scope, (var for var in members(entry) if dim not in var.dims), known)
    each = _features(scope, (var for var in members(entry) if dim in var.dims), known)
    return f"{scope.lengths[dim]} = ({y}_flat.size(1) - {rest}) // {each}"


def _check_layout(scope: Scope, y: str, entry: Entry) -> str:
    """A reshape alone would accept a transposed result. Axes of length 1 may come or go."""
    if isinstance(entry, Concat):
        middle = [_features(scope, entry.variables, scope.lengths)]
    else:
        stacked = [str(len(entry.variables))] if isinstance(entry, Stack) else []
        middle = stacked + scope.core(entry.dims)
    expected = f"{y}.new_empty([1]).expand({scope.shape(middle, y)})"
    names = ", ".join(var.name for var in members(entry))
    message = f"{scope.spec.name} returned a shape that does not fit the dims of {names}"
    return require(f"{y}.squeeze().size() == {expected}.squeeze().size()", message)


def _split(scope: Scope, y: str, entry: Entry) -> Lines:
    counts = [_features(scope, [var], scope.lengths) for var in members(entry)]
    yield f"parts = {y}_flat.split({listed(counts)}, 1)"
    for index, var in enumerate(members(entry)):
        shape = scope.shape(scope.core(var.dims), y)
        yield f"{scope.outputs[var.name]} = parts[{index}].reshape({shape})"


def _finished(scope: Scope, out: str, var: Var) -> Lines:
    """Unscale, mask and cast."""
    if var.scaled or scope.masked:
        yield f"inexact = {out}.is_floating_point() or {out}.is_complex()"
        yield f"{out} = {out} if inexact else {out}.double()"
    yield f"native = {out}.dtype"
    if var.scaled:
        mean, std = (scope.constant(each, var, "float64") for each in scope.scales(var))
        yield f"{out} = {out} * {std} + {mean}"
    for name in scope.inputs if scope.masked else ():
        yield f"{out} = {out}.masked_fill({_gaps(scope, name, out, var)}, float('nan'))"
    dtype = None if var.dtype is None else torch_dtype(var.dtype)
    if dtype and not (dtype.is_floating_point or dtype.is_complex):
        yield f"whole = {out}.trunc() if {out}.is_floating_point() else {out}"
        yield from require_fit("whole", dtype, var.name)
    yield f"{out} = {out}.to({dtype or 'native'})"


def _gaps(scope: Scope, name: str, out: str, var: Var) -> str:
    """Where the NaN of the input `name` makes an output NaN."""
    x, dims, fill = scope.inputs[name], scope.dims(name), scope.spec.missing == "fill"
    kept = [dim for dim in dims if fill and dim in var.dims]
    gaps = f"{x}.isnan()"
    for axis in reversed([axis for axis, dim in enumerate(dims, 1) if dim not in kept]):
        gaps += f".all({axis})" if fill else f".any({axis})"
    for axis in scope.halo_axes:  # the model may have shrunk the field
        length = f"{out}.size({axis})"
        gaps += f".narrow({axis}, ({x}.size({axis}) - {length}) // 2, {length})"
    return scope.aligned(gaps, kept, var.dims)
