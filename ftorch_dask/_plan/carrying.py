"""What passes from one step of a rollout to the next, and in which units."""

from __future__ import annotations

import datetime
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._spec import units
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "h": 3600, "hr": 3600, "hour": 3600}
_SECONDS |= {"d": 86400, "day": 86400}


def seconds(spec: Spec, tendencies: Mapping[str, str], dt: Any) -> float:
    """Check a rollout's tendencies against the spec, and give its time step."""
    outputs = {var.name: var for var in spec.outputs.variables}
    for rate, name in tendencies.items():
        if rate not in outputs or name not in spec.inputs.names:
            raise ValueError(
                f"tendencies has {rate!r}: {name!r}. Each key must be one of the outputs "
                f"{list(outputs)}, and its value the input that it advances, among "
                f"{spec.inputs.names}."
            )
        if name in spec.state.values() or name in outputs:
            raise ValueError(f"{name!r} cannot be advanced: it is a state or an output already.")
        if set(outputs[rate].dims) != set(dims := listing(spec, name).dims):
            raise ValueError(
                f"{rate!r} has the core dims {outputs[rate].dims}, but {name!r} has {dims}."
            )
        if (
            spec.halo_dims(outputs[rate]) != spec.halo_dims(given := listing(spec, name))
            or outputs[rate].at != given.at
        ):
            raise ValueError(f"{rate!r} advances {name!r}: give them one at= and spatial=.")
    if bool(tendencies) != (dt is not None):
        raise ValueError("tendencies and dt, the time step in seconds, must be given together.")
    if isinstance(dt, datetime.timedelta | np.timedelta64):
        dt = pd.Timedelta(dt).total_seconds()
    if tendencies and not (isinstance(dt, numbers.Real) and math.isfinite(dt)):
        raise TypeError(f"dt must be a number of seconds, or a timedelta, not {dt!r}.")
    return float(dt or 0)


def listing(spec: Spec, name: str) -> Var:
    """Give an input's first listing that has units, or else its first."""
    return min(
        (var for var in spec.inputs.variables if var.name == name), key=lambda x: not x.units
    )


def as_state(output: Var, old: Var, start: xr.Variable) -> tuple[float, float]:
    """Give the factor and offset that take an output to the units that its input started in."""
    # Forwards and then inverted, since the data's attributes say what its label means.
    factor, offset = units.conversion(old.name, _labelled(old, start), output.units or old.units)
    return 1 / factor, -offset / factor


def per_second(rate: Var, old: Var, start: xr.Variable) -> float:
    """Give the factor that takes a tendency to its input's units in each second."""
    attrs = _labelled(old, start)
    quantity, period = _split(rate.units) if rate.units else (old.units, 1)
    if not (period or attrs["units"]):
        raise ValueError(
            f"The tendency {rate.name!r} is in {rate.units!r}. Give {old.name!r} units too."
        )
    try:
        if period:
            return 1 / (units.conversion(old.name, attrs, quantity)[0] * period)
        held = old.units or attrs["units"]
        factor = units.conversion(rate.name, {"units": rate.units}, f"({held})/s")[0]
        return factor / units.conversion(old.name, attrs, held)[0]
    except ValueError as error:
        raise ValueError(
            f"The tendency {rate.name!r} is in {rate.units!r}, which is no rate of {old.name!r} in "
            f"{attrs['units']!r}."
        ) from error


def _labelled(old: Var, start: xr.Variable) -> dict[Any, Any]:
    return start.attrs | {"units": start.attrs.get("units") or old.units}


def _split(label: str) -> tuple[str | None, int | None]:
    """Read a rate's label as a quantity, and the seconds in the unit of time that it ends in."""
    time, power = "|".join(_SECONDS), r"(?:\^|\*\*)?"
    if found := re.fullmatch(
        rf"(.*?) ?(?:/ ?({time})|(?:^|[ .*])({time}){power}-1)", label.strip()
    ):
        return found[1] or "1", _SECONDS[found[2] or found[3]]
    found = re.fullmatch(rf"(.+?)(?:[ .*]s{power}-2|/s{power}2)", label.strip())
    return (f"{found[1]} s-1", 1) if found else (None, None)
