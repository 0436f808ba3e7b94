"""A spec's functions as torch programs, for a file."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from ftorch_dask._formats import exported
from ftorch_dask._formats.quiet import quietly
from ftorch_dask._plan import levels
from ftorch_dask._plan.slots import arguments, with_derived
from ftorch_dask._spec import spec_json
from ftorch_dask._spec.functions import name_of
from ftorch_dask._spec.side import dims_of
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.stored import Stored
from ftorch_dask._spec.variables import Derived, Var
from ftorch_dask._trials import dummy
from ftorch_dask._trials.compare import agree, attempt
from ftorch_dask._trials.functions import Arguments, examples, tried

_ANY_LENGTH = 16
_NEEDS_SIZES = "Give the lengths of {} in sizes=, or call it on data first."


def shortest_length(spec: Spec) -> int:
    """Give a short length of dim that has some of every variable's levels."""
    spans = [var.levels for var in spec.variables if var.levels]
    return 1 + max((abs(x.start or 0) + abs(min(x.stop or 0, 0)) for x in spans), default=0)


def trial_levels(spec: Spec, seen: Mapping[str, int]) -> tuple[levels.Levels, list[str]]:
    """Choose a length for every core dim, and list the dims for which it is only a guess."""
    matched = levels.match(spec, None, {})  # type: ignore[arg-type]
    known = {dim: n for dim, n in seen.items() if dim in spec.core_dims} | matched.sizes
    guessed = [dim for dim in spec.inputs.dims if dim not in known]
    guess = shortest_length(spec) + _ANY_LENGTH
    try:
        matched = with_derived(
            replace(matched, sizes=dict.fromkeys(guessed, guess) | known), spec.inputs
        )
    except ValueError as error:
        raise hinted(error, guessed) from error.__cause__
    new = [dim for dim in spec.outputs.dims if dim not in matched.sizes]
    return replace(matched, sizes=dict.fromkeys(new, guess) | matched.sizes), guessed + new


def hinted(error: Exception, guessed: Collection[str]) -> Exception:
    return ValueError(f"{error} {_NEEDS_SIZES.format(list(guessed))}") if guessed else error


def with_stored_functions(spec: Spec, seen: Mapping[str, int], roles: Collection[str]) -> Spec:
    """Return a spec whose functions in these `roles` are stored, or name one that cannot be."""
    if not any(_live(var, roles) for var in spec.variables):
        return spec
    matched, guessed = trial_levels(spec, seen)

    def changed(var: Var) -> Var:
        found = {}
        for role, function in _live(var, roles).items():
            given = (
                var.of
                if isinstance(var, Derived) and role == "function"
                else (var.changed(dtype=None),)
            )
            shapes = arguments(given, matched.sizes)
            free = [dim for dim in dims_of(given) if dim in guessed]
            try:
                found[role] = _stored(function, f"The {role} of {var.name!r}", shapes, bool(free))
            except ValueError as error:
                raise hinted(error, free) from error.__cause__
        return var.changed(**found)

    inputs, outputs = (side.mapped(changed, deep=True) for side in (spec.inputs, spec.outputs))
    return replace(spec, inputs=inputs, outputs=outputs)


def _live(var: Var, roles: Collection[str]) -> dict[str, Any]:
    functions = {role: getattr(var, role, None) for role in roles}
    return {role: x for role, x in functions.items() if not isinstance(x, Stored | None)}


class _Wrapper(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.function(*tensors)


def _stored(function: Any, title: str, shapes: Arguments, guessed: bool) -> Stored:
    """If some lengths are `guessed`, the stored function may not depend on them."""
    tried(function, title, shapes)
    given, name = tuple(next(examples(shapes, 5))), name_of(function)
    axes = (
        {0: torch.export.Dim.DYNAMIC} | dict.fromkeys(range(1, x.ndim), torch.export.Dim.AUTO)
        for x in given
    )
    refusal = f"{title}, {name}, cannot be saved"
    try:
        with dummy.unobserved(), quietly():
            program = torch.export.export(_Wrapper(function), given, dynamic_shapes=(tuple(axes),))
            taken = exported.examples(program).values()
            bounds = [[exported.bounds(program, n) for n in x.shape] for x in taken]
            module = exported.scriptable(program)
            stored = Stored.of(module, bounds, name, spec_json.identity(function))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:160]
        raise ValueError(
            f"{refusal}: torch.export cannot follow it ({cause}). Write it in torch alone, without "
            "NumPy, and with torch.where for a branch on its data."
        ) from error
    if not _alike(function, stored, shapes):
        raise ValueError(f"{refusal}: its exported program gives other results.")
    # Export follows one side of a branch on a length, and may not say so.
    longer = [(tuple(n + 1 for n in shape), dtype) for shape, dtype in shapes]
    if not _alike(function, stored, longer):
        if guessed:
            raise ValueError(f"{refusal} for every length of its dims.")
        exact = [
            [ends[0], *((n, n) for n in x)] for ends, (x, _) in zip(bounds, shapes, strict=True)
        ]
        return Stored.of(module, exact, name, stored.record["id"])
    return stored


def _alike(function: Any, stored: Stored, shapes: Arguments) -> bool:
    """Whether the two agree, on those dummy values that the function takes."""
    ours, theirs = (functools.partial(_listed, each) for each in (function, stored))
    with dummy.unobserved():
        return all(
            not attempt(ours, given, draws=False)
            or agree(ours, theirs, given, draws=False, share=1e-9)
            for rows in (1, 9)
            for given in examples(shapes, rows)
        )


def _listed(function: Any, tensors: Any) -> list[torch.Tensor]:
    return [function(*tensors)]
