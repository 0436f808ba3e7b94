"""Unit conversion, as a factor and an offset that fold into an input's scaling."""

import math

import cf_units


def conversion(name: str, given: object, wanted: str | None) -> tuple[float, float]:
    """`factor` and `offset` such that ``factor * x + offset`` is in the `wanted` units."""
    text = "" if given is None else str(given).strip()
    if not wanted or text in ("", wanted):
        return 1.0, 0.0
    try:
        with cf_units.suppress_errors():
            ours, theirs = cf_units.Unit(text), cf_units.Unit(wanted)
            offset, one, far = (float(ours.convert(x, theirs)) for x in (0.0, 1.0, 2.0**20))
    except ValueError:
        offset = one = far = math.nan
    factor = (far - offset) / 2**20
    # UDUNITS also converts between reciprocal and logarithmic units, which is never what is meant.
    if not (math.isfinite(factor) and factor and math.isclose(one, factor + offset)):
        raise ValueError(
            f"{name!r} is in {text!r}, which cannot be converted to the model's {wanted!r}. If the "
            "label is wrong, correct the variable's 'units' attribute, or delete it."
        )
    return factor, offset
