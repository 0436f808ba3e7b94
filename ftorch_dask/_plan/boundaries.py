"""The model's halo, joined with the data's boundary."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping

from ftorch_dask._spec.spec import Spec
from ftorch_dask._step.halo import PAD_MODES, Halo

Boundary = Mapping[str, str | float] | str | float | None
_CHOICES = f"{', '.join(map(repr, PAD_MODES))}, a number, or 'none'"


def halos(spec: Spec, boundary: Boundary, sizes: Mapping[Hashable, int]) -> tuple[Halo, ...]:
    if boundary is not None and not spec.halo:
        raise ValueError(f"{spec.name} has no halo, so it takes no boundary.")
    given = boundary if isinstance(boundary, Mapping) else dict.fromkeys(spec.halo, boundary)
    if unknown := [dim for dim in given if dim not in spec.halo]:
        raise ValueError(f"boundary has {unknown}, but the halo's dims here are {list(spec.halo)}.")
    return tuple(_halo(spec, dim, given.get(dim), sizes[dim]) for dim in spec.halo)


def _halo(spec: Spec, dim: str, boundary: object, size: int) -> Halo:
    width = spec.halo[dim]
    if not size:
        raise ValueError(f"The data has no points along {dim!r}, so there is nothing to pad.")
    if boundary is None and width:
        raise ValueError(
            f"{spec.name} reads {width} neighbours along {dim!r}, so say what lies past its ends: "
            f"boundary={{{dim!r}: ...}} with {_CHOICES}."
        )
    rule = _rule(dim, "none" if boundary is None else boundary)
    if rule == "none" and width is not None and size % spec.align:
        raise ValueError(
            f"{dim!r} has {size} points, which is not a multiple of align={spec.align}, and the "
            "boundary 'none' cannot pad it. Give another boundary."
        )
    return Halo(dim, width, rule, spec.align, (0, size))


def _rule(dim: str, boundary: object) -> str | float:
    if isinstance(boundary, numbers.Real) and not isinstance(boundary, bool):
        return float(boundary)
    if isinstance(boundary, str) and boundary in (*PAD_MODES, "none"):
        return boundary
    raise ValueError(f"The boundary along {dim!r} is {boundary!r}. Use {_CHOICES}.")
