"""Reading the few rows at the ends of a grid, and comparing them."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._kernel.samples import host
from ftorch_dask._plan.metadata import horizontal_axis
from ftorch_dask._plan.plan import Plan
from ftorch_dask._spec.variables import Var

MOST_GHOSTS = 4
_LEVELS = 4


def read(
    plan: Plan, x: xr.Variable, dims: Sequence[Hashable], picks: Mapping[Any, Any]
) -> np.ndarray:
    """Give these `picks` of one sample as (*dims, level), with a few levels. Land, or 0, is NaN."""
    others = {dim: n for dim, n in x.sizes.items() if dim not in dims}
    few = {
        dim: slice(None, None, -(-n // _LEVELS)) if dim in plan.spec.inputs.dims else 0
        for dim, n in others.items()
    }
    values = host(x.isel(few | dict(picks)).transpose(*dims, ...).compute().data).real
    values = values.reshape(*values.shape[: len(dims)], -1).astype(float)
    return np.where(np.isfinite(values) & (values != 0), values, np.nan)


def fields(plan: Plan) -> Iterator[tuple[Var, xr.Variable]]:
    """Yield each input that is a field. A coordinate, such as a longitude, need not meet itself."""
    for var in {x.name: x for x in plan.spec.inputs.variables if x.spatial}.values():
        if var.name in plan.data.data_vars and not axis_of(var.name, plan.data.variables[var.name]):
            yield var, plan.data.variables[var.name]


def positions(plan: Plan, dims: Sequence[Hashable]) -> list[tuple[Hashable, Hashable]]:
    """Name each latitude over these dims, with its longitude."""
    found: dict[str | None, list[Hashable]] = {"latitude": [], "longitude": [], None: []}
    for name, x in sorted(plan.data.variables.items(), key=lambda pair: str(pair[0])):
        found[
            axis_of(name, x) if set(x.dims) == set(dims) and x.dtype.kind == "f" else None
        ].append(name)
    return list(zip(found["latitude"], found["longitude"], strict=False))


def on_sphere(
    plan: Plan, names: Sequence[Hashable], dims: Sequence[Hashable], picks: Mapping[Any, Any]
) -> np.ndarray:
    """Read a latitude and longitude as unit vectors, which have no jump at the date line."""
    given = [plan.data.variables[name] for name in names]
    angles = np.array([read(plan, x, dims, picks) for x in given])
    # Where land is left out, both are NaN or 0. Elsewhere a 0 is the equator or Greenwich.
    angles = np.where(np.isnan(angles).all(0), np.nan, np.nan_to_num(angles))
    lat, lon = angles if "rad" in str(given[0].attrs.get("units")) else np.radians(angles)
    return np.concatenate([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)


def axis_of(name: Hashable, x: xr.Variable) -> str | None:
    named = re.fullmatch(
        r"(?i)(?:geo|nav_|grid_|[tu])?(lat|lon)(?:g|itude|gitude|t|_\w+)?", str(name)
    )
    return horizontal_axis(x) or (
        named and {"lat": "latitude", "lon": "longitude"}[named[1].lower()]
    )


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """Give the typical difference between two rows. It is NaN if they have little in common."""
    gaps = np.ma.masked_invalid(abs(a - b)).mean(-1).compressed()
    return float(np.median(gaps)) if gaps.size >= 4 else np.nan


def ghosts(x: np.ndarray) -> int:
    """Count the cells with which the first axis ends as it began."""
    if not distance(x[0], x[1]) > 0 < distance(x[-1], x[-2]):
        return 0
    if distance(x[1], x[-2]) < 1e-4 * distance(x[0], x[1]):  # it is only symmetric
        return 0
    for k in range(1, MOST_GHOSTS + 1):
        gaps = abs(x[:k] - x[-k:])
        if np.isfinite(gaps).any() and np.nanmax(gaps) <= 1e-4 * distance(x[0], x[1]):
            return k
    return 0
