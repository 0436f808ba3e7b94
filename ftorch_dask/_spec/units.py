"""Unit conversion, as a factor and an offset that fold into an input's scaling.

UDUNITS does the arithmetic. What it allows is not always what was meant, so labels are first read
as real files spell them, and a pair that could mean two things is refused.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from ftorch_dask._spec.errors import OptionError

_DEGREES = r"(?<![a-z])(?:deg(?:ree)?s?|°)[ _.]*"
# To UDUNITS a space is a product and a degree is an angle, so "degrees K" would be 0.017 K.
_SPELLINGS = {
    rf"(?i){_DEGREES}(k|kelvins?)(?![a-z])": "K",
    rf"(?i){_DEGREES}(c|celsius|centigrade)(?![a-z])": "degC",
    rf"(?i){_DEGREES}(f|fahrenheit)(?![a-z])": "degF",
    rf"(?i){_DEGREES}(n|north|e|east)(?![a-z])|(?<![a-z])deg(?![a-z_])": "degree",
    r"(?i)\(0 ?- ?1\)|^(0-1|~)$|\b(frac(tion)?|non-?dim(ensional)?|unitless|dimensionless)\b": "1",
    r"(?i)\b(psu|pss(-78)?)\b": "psu",
    r"(?i)\bgpm\b": "m",
    r"(?i) of water equivalent\b": "",
    r"(?<![A-Za-z])k(?![A-Za-z])": "K",
}
# To UDUNITS all of these ratios are 1, but between two kinds lies a molar mass or a density.
_RATIOS = {
    "mass": r"(?<![a-z])(?:[kmunµ]?g|[a-z]*grams?)(?![a-z])",
    "mole": r"mol",
    "volume": r"(?<![a-z])[cdm]?m(?:\^|\*\*)?-?3|m³|lit(?:er|re)",
}


def conversion(name: str, attrs: Mapping[Any, Any], wanted: str | None) -> tuple[float, float]:
    """Give the `factor` and `offset` such that ``factor * x + offset`` is in the `wanted` units."""
    label = "" if attrs.get("units") is None else str(attrs["units"]).strip()
    if not wanted or label in ("", wanted):
        return 1.0, 0.0
    standard_name = str(attrs.get("standard_name"))
    try:
        factor, offset = _convert(_respelled(label), _respelled(wanted), standard_name)
    except ValueError as error:
        raise OptionError(
            f"{name!r} is in {label!r}, which cannot be converted to the model's "
            f"{wanted!r}{error}. If the label is wrong, correct the 'units' attribute or "
            "delete it.",
            "units",
        ) from None
    return factor, 0.0 if "temperature: difference" in str(attrs.get("units_metadata")) else offset


def same_units(a: Any, b: Any) -> bool:
    """Tell whether two labels spell one unit, as m/s and m s-1 do, or are both absent."""
    try:
        return bool(a) == bool(b) and conversion("", {"units": a}, b) == (1, 0)
    except ValueError:
        return False


def _respelled(label: str) -> str:
    for pattern, meant in _SPELLINGS.items():
        label = re.sub(pattern, meant, label)
    return label.strip()


def _convert(given: str, wanted: str, standard_name: str) -> tuple[float, float]:
    """Find the factor and offset, or raise a ValueError with the end of `conversion`'s message."""
    if given == wanted:
        return 1.0, 0.0
    given, wanted = _as_salinity(given, wanted, standard_name)
    ours, theirs = _ratios(given, standard_name), _ratios(wanted, "")
    if ours and theirs and ours != theirs:
        raise ValueError(f": a {min(ours)} fraction is not a {min(theirs)} fraction")
    try:
        import cf_units
    except ImportError:
        raise ValueError(
            " without cf-units, which has no wheel for this platform. Install it with conda, or "
            "convert the data yourself"
        ) from None
    try:
        with cf_units.suppress_errors():
            units = cf_units.Unit(given), cf_units.Unit(wanted)
            offset, one, far = (float(units[0].convert(x, units[1])) for x in (0.0, 1.0, 2.0**20))
    except ValueError:
        raise ValueError("") from None
    factor = (far - offset) / 2**20
    # UDUNITS also converts between reciprocal and logarithmic units, which is never what is meant.
    if not (math.isfinite(factor) and factor and math.isclose(one, factor + offset)):
        raise ValueError("")
    # To it a radian is 1, so a plain number would pass for any other angle, in radians.
    angles = {tuple(re.findall(r"rad-?\d*", each.definition)) for each in units}
    if len(angles) > 1 and re.search(r"(?i)degree|°|arc|cycle|turn|rev|rot|rpm", given + wanted):
        raise ValueError(": only one of them has an angle")
    return factor, offset


def _as_salinity(given: str, wanted: str, standard_name: str) -> tuple[str, str]:
    """Respell "psu" and "ppt" as thousandths, where that is certain."""
    both, salinity = f"{given} {wanted}", "salinity" in standard_name
    if "practical_salinity" in standard_name or "psu" in both:
        if "practical_salinity" in standard_name and given == "1":  # CF's label for psu
            given = "1e-3"
        elif "1" in (given, wanted) or ("psu" in both and _ratios(re.sub("ppt", "", both), "")):
            raise ValueError(": practical salinity is about 35, and not a fraction of the mass")
    elif re.search(r"\bppt\b", both) and not salinity:
        others = (re.sub(r"\bppt\b", "", each) for each in (given, wanted))
        if all("ppt" in each for each in (given, wanted)) or any(
            "mole" in _ratios(x, standard_name) for x in others
        ):
            return given, wanted
        raise ValueError(": 'ppt' is parts per thousand to some, and per trillion to others")
    return re.sub(r"\b(psu|ppt)\b", "(1e-3)", given), re.sub(r"\b(psu|ppt)\b", "(1e-3)", wanted)


def _ratios(label: str, standard_name: str) -> set[str]:
    """Tell whether a unit is a ratio of mass, moles or volume. ppm is of moles by default."""
    kinds = {kind for kind, pattern in _RATIOS.items() if len(re.findall(pattern, label)) > 1}
    if kinds or re.search(r"pp[mbt]v", label):
        return kinds or {"mole"}
    if re.search(r"^mass_fraction|specific_humidity|humidity_mixing_ratio", standard_name):
        return {"mass"}
    small = re.search(r"\bpp[mbt]\b|^1(\.0*)?e-0*(6|9|12)\b", label)
    return {"mole"} if small or standard_name.startswith("mole_fraction") else set()
