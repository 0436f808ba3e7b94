"""What a coordinate's labels say: their order, and whether they go round or reach a pole."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._spec.horizontal import GEOGRAPHIC, horizontal_axis, in_radians
from ftorch_dask._spec.spec import Spec


def goes_round(labels: np.ndarray) -> bool:
    """Tell whether longitudes go once round in even steps. Mere indices are taken to do so."""
    kind = labels.dtype.kind
    if kind not in "iuf" or (kind != "f" and (np.diff(labels) == 1).all()):
        return True
    steps = (np.diff(labels.astype(float)) + 180) % 360 - 180
    return bool(np.allclose(abs(steps), 360 / len(labels), rtol=0.3 / len(labels), atol=1e-4))


def pole_at(latitudes: np.ndarray, end: int) -> str | None:
    """Give the rule for an end of some latitudes, if they reach a pole there."""
    if latitudes.dtype.kind not in "iuf" or len(latitudes) < 2:
        return None
    last, before = latitudes[[-1, -2] if end else [0, 1]].astype(float)
    with np.errstate(all="ignore"):
        rows = (np.copysign(90, last - before) - last) / (last - before)
    # A Gaussian grid stops 0.77 of a row short.
    return "row on the pole" if abs(rows) < 0.02 else "pole" if 0.3 < rows < 0.85 else None


def lat_lon_names(data: xr.Dataset, lazy: bool = True) -> list[tuple[Hashable, Hashable]]:
    """Pair the names of latitudes and longitudes that lie over the same two or more dims.

    Those that Dask would have to compute are left out, unless they may be `lazy`.
    """
    found: dict[frozenset[Hashable], dict[str | None, list[Hashable]]] = {}
    for name, x in sorted(data.variables.items(), key=lambda pair: str(pair[0])):
        if x.ndim > 1 and x.size and x.dtype.kind == "f" and (lazy or x.chunks is None):
            axes = found.setdefault(frozenset(x.dims), {axis: [] for axis in GEOGRAPHIC})
            axes.get(horizontal_axis(name, x.attrs), []).append(name)
    return [pair for axes in found.values() for pair in zip(*axes.values(), strict=False)]


def on_sphere(lat: np.ndarray, lon: np.ndarray, attrs: Mapping[Any, Any]) -> np.ndarray:
    """Give unit vectors along the last axis. Unlike longitudes, they do not jump at a date line."""
    angles = np.nan_to_num(np.array([lat, lon], float))
    # Where land is left out, both are NaN, 0 or -1. Elsewhere a 0 is the equator or Greenwich.
    angles = np.where((angles == 0).all(0) | (angles == -1).all(0), np.nan, angles)
    lat, lon = angles if in_radians(attrs) else np.radians(angles)
    return np.concatenate([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)


def required_order(spec: Spec, name: str, dim: str, found: np.ndarray) -> np.ndarray:
    order = order_of(spec.coords[dim], found)
    if order is None:
        raise ValueError(
            f"{name!r} has {dim!r} labelled {format_labels(found)}, but {spec.name} expects "
            f"{format_labels(spec.coords[dim])}, in any order. Interpolate to those, or relabel "
            "the data if only its units differ."
        )
    return order


def order_of(wanted: np.ndarray, found: np.ndarray) -> np.ndarray | None:
    """Give each wanted label's index among those found, or None if they are other labels."""
    kinds = {wanted.dtype.kind, found.dtype.kind}
    if wanted.shape != found.shape:
        return None
    if "f" in kinds and kinds <= set("iuf"):
        order = found.argsort()[wanted.argsort().argsort()]
        close = np.isclose(found[order], wanted, rtol=2 * np.finfo("float32").eps, atol=0)
        return order if close.all() else None
    places = {label: i for i, label in enumerate(_comparable(found))}
    order = np.array([places.get(label, -1) for label in _comparable(wanted)])
    return order if order.min() >= 0 else None


def _comparable(labels: np.ndarray) -> list[object]:
    common = {"S": "U", "M": "M8[ns]", "m": "m8[ns]"}.get(labels.dtype.kind)
    return (labels.astype(common) if common else labels).tolist()


def format_labels(labels: np.ndarray) -> str:
    return np.array2string(labels, separator=", ", threshold=8, max_line_width=200)
