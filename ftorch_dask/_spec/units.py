"""Unit conversion, as a factor and an offset that fold into an input's scaling."""

import math
import re

import cf_units

# To UDUNITS all of these ratios are 1, but between two kinds lies a molar mass or a density.
_RATIOS = {
    "mass": r"(?<![a-z])([kmunµ]?g|[a-z]*grams?)(?![a-z])",
    "amount": r"mol|pp[mbt]v",
    "volume": r"m(\^|\*\*)?3|m³|lit(er|re)",
}


def conversion(name: str, given: object, wanted: str | None) -> tuple[float, float]:
    """`factor` and `offset` such that ``factor * x + offset`` is in the `wanted` units."""
    text = "" if given is None else str(given).strip()
    if not wanted or text in ("", wanted):
        return 1.0, 0.0
    try:
        with cf_units.suppress_errors():
            ours, theirs = _unit(text), _unit(wanted)
            unlike = ours.is_dimensionless() and _unlike_ratios(text, wanted)
            offset, one, far = (float(ours.convert(x, theirs)) for x in (0.0, 1.0, 2.0**20))
    except ValueError:
        unlike, offset, one, far = True, math.nan, math.nan, math.nan
    factor = (far - offset) / 2**20
    # UDUNITS also converts between reciprocal and logarithmic units, which is never what is meant.
    if unlike or not (math.isfinite(factor) and factor and math.isclose(one, factor + offset)):
        raise ValueError(
            f"{name!r} is in {text!r}, which cannot be converted to the model's {wanted!r}. If the "
            "label is wrong, correct the variable's 'units' attribute, or delete it."
        )
    return factor, offset


def _unit(text: str) -> cf_units.Unit:
    return cf_units.Unit("1" if text == "dimensionless" else text)  # pint's word, and climt's


def _unlike_ratios(*texts: str) -> bool:
    kinds = {kind for kind, pattern in _RATIOS.items() for t in texts if re.search(pattern, t)}
    return len(kinds) > 1
