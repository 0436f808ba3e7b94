"""Telling whether a dim is time, from its labels or its name."""

import re
from collections.abc import Hashable

import numpy as np
import xarray as xr


def is_dated(variable: xr.Variable) -> bool:
    """Tell whether a variable holds numbers that count from a date, as times in a file do."""
    return variable.dtype.kind in "iuf" and " since " in str(variable.attrs.get("units"))


def holds_dates(variable: xr.Variable) -> bool:
    """Tell whether a variable holds NumPy's or cftime's dates."""
    if variable.dtype.kind == "O" and variable.size and variable.chunks is None:
        return hasattr(np.ravel(variable.values)[0], "calendar")
    return variable.dtype.kind == "M"


def is_time(name: Hashable, labels: xr.Variable | None) -> bool:
    if re.match("(?i)time", str(name)):
        return True
    if labels is None:
        return False
    return is_dated(labels) or holds_dates(labels) or labels.attrs.get("axis") == "T"
