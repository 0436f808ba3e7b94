"""What a spec says of the horizontal grid: its axes, points, vectors and scale."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

# The axes along which each point of a C-grid lies half a cell past the centre.
POINTS = {"T": "", "U": "x", "V": "y", "F": "yx"}
_BY_UNITS = {"latitude": r"degrees?[_ ]?n(orth)?", "longitude": r"degrees?[_ ]?e(ast)?"}
_BY_NAME = {
    "latitude": r"^(geo|nav_|grid_|[tu])?lat(itude|t|g|_\w+)?$",
    "longitude": r"^(geo|nav_|grid_|[tu])?lon(gitude|t|g|_\w+)?$",
    "y": r"^n?y|^n?j$|^j_|lat|_yt?$",
    "x": r"^n?x|^n?i$|^i_|lon|_xt?$",
}
GEOGRAPHIC = ("latitude", "longitude")
_MAX_SCALE = 1 << 10

Vectors = tuple[tuple[str | None, str | None], ...]


def horizontal_axis(name: object = "", attrs: Mapping[Any, Any] | None = None) -> str | None:
    """Tell a "latitude" or a "longitude" by its CF attributes, or failing those by its name.

    Any other name that suggests a horizontal dim, such as "nj" or "xh", gives "y" or "x".
    """
    standard, units = (str((attrs or {}).get(key)) for key in ("standard_name", "units"))
    found = [standard] * (standard in GEOGRAPHIC)
    found += [axis for axis, words in _BY_UNITS.items() if re.fullmatch(words, units, re.I)]
    found += [axis for axis, words in _BY_NAME.items() if re.search(words, str(name), re.I)]
    return found[0] if found else None


def in_radians(attrs: Mapping[Any, Any]) -> bool:
    """Tell whether a latitude or longitude is in radians, as MPAS's and ICON's are."""
    return "rad" in str(attrs.get("units"))


def axes_of(dims: Iterable[str]) -> dict[str, str]:
    """Tell the halo's "y" and "x" by their names, or else take its last two dims in that order."""
    rest, found = list(dims), {}
    for axis, geographic in zip("yx", GEOGRAPHIC, strict=True):
        if len(named := [dim for dim in rest if horizontal_axis(dim) in (axis, geographic)]) == 1:
            found[axis] = rest.pop(rest.index(named[0]))
    for axis in "xy":
        if axis not in found and rest:
            found[axis] = rest.pop()
    return found


def by_dim(value: Any, dim: str) -> Any:
    """Give the `align` or `scale` along one dim."""
    return value.get(dim, 1) if isinstance(value, Mapping) else value


def ratio(scale: Any) -> Fraction:
    """Read a scale, which is a whole number or one over it."""
    if isinstance(scale, numbers.Real) and 1 / _MAX_SCALE <= float(scale) <= _MAX_SCALE:
        value = float(scale)
        found = Fraction(round(value)) if value >= 1 else Fraction(1, round(1 / value))
        if math.isclose(found, value, rel_tol=1e-6):
            return found
    raise ValueError(
        f"scale must be a whole number up to {_MAX_SCALE}, or one over it such as 1 / 3, not "
        f"{scale!r}."
    )


def vector_pairs(vectors: Any) -> Vectors | None:
    """Check that `vectors` lists pairs of names, and return them as tuples."""
    if vectors is None:
        return None
    given: Any = list(vectors) if isinstance(vectors, list | tuple) else [None]
    for pair in given:
        names = pair if isinstance(pair, list | tuple) else ()
        if len(names) != 2 or not all(isinstance(name, str | None) for name in names):
            raise TypeError(
                f"vectors lists pairs of x and y components, as in [('u', 'v')], not {vectors!r}. "
                "Use None for a component that the model does not take."
            )
    return tuple((x, y) for x, y in given)
