"""Matching the data's core dims to the lengths and labels that the model expects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var


@dataclass(frozen=True)
class Levels:
    """Along `dim`, the model's point i is the data's point ``orders[dim][i]``, where they differ.

    `labels` are in the model's order: the spec's, else the data's, else those of a scale.
    """

    sizes: dict[str, int]
    orders: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]
    stated: frozenset[str]

    def scale(self, var: Var, role: str) -> np.ndarray:
        """A variable's profile of this role, in the model's order."""
        values = var.profiles()[role]
        return values if var.maps and role in ("mean", "std") else self.ordered(var, role, values)

    def ordered(self, var: Var, role: str, values: np.ndarray) -> np.ndarray:
        """Put a profile or a map in the model's order along its core dims."""
        title, fitting = f"T{var.describe(role)[1:]}", (var.size(self.sizes), int(role in var.maps))
        if var.levels and values.ndim and len(values) not in fitting:
            raise ValueError(
                f"{title} has {len(values)} values, but its levels are {var.size(self.sizes)} of "
                f"the {self.sizes[var.dims[0]]} along {var.dims[0]!r}. Give it for those alone."
            )
        for dim, own in var.labels[role].items():
            if dim not in var.dims or dim not in self.labels or not (values.ndim or var.levels):
                continue
            labels = self.labels[dim][var.levels or slice(None)]
            order = order_of(labels, own)
            same = order is not None and (order == np.arange(len(order))).all()
            if order is None or not (same or dim in self.stated):
                raise ValueError(
                    f"{title} has {dim!r} as {_brief(own)}, but elsewhere it is "
                    f"{_brief(labels)}. If only the order differs, give the model's in "
                    f"coords={{{dim!r}: ...}}. To match by position, pass its .values."
                )
            values = values.take(order, var.dims.index(dim)) if values.ndim else values
        return values


def match(spec: Spec, data: xr.Dataset, variables: Mapping[str, xr.Variable]) -> Levels:
    """Match a spec to its input `variables`. With none, give what the spec alone says."""
    declared = spec.declared_sizes()
    sizes = {dim: n for dim, (n, _) in declared.items()}
    orders: dict[str, np.ndarray] = {}
    labels = dict(spec.coords)
    for dim in spec.inputs.dims if variables else ():
        name = next(var.name for var in spec.inputs.variables if dim in var.dims)
        n = variables[name].sizes[dim]
        if not n or sizes.setdefault(dim, n) != n:
            wanted = "{} (from {})".format(*declared[dim]) if dim in declared else "at least one"
            raise ValueError(
                f"{name!r} has {n} points along {dim!r}, but {spec.name} takes {wanted}. Select "
                "or interpolate to the levels that the model was trained on."
            )
        if dim in data.coords and data.variables[dim].dims == (dim,):
            found = data.variables[dim].values
            order = required(spec, name, dim, found) if dim in labels else np.arange(n)
            labels.setdefault(dim, found)
            orders |= {dim: order} if (order != np.arange(n)).any() else {}
    for scale in (each for var in spec.variables if not var.levels for each in var.labels.values()):
        labels = scale | labels
    return Levels(sizes, orders, labels, frozenset(spec.coords))


def required(spec: Spec, name: str, dim: str, found: np.ndarray) -> np.ndarray:
    order = order_of(spec.coords[dim], found)
    if order is None:
        raise ValueError(
            f"{name!r} has {dim!r} labelled {_brief(found)}, but {spec.name} expects "
            f"{_brief(spec.coords[dim])}, in any order. Interpolate to those, or relabel the "
            "data if only its units differ."
        )
    return order


def order_of(wanted: np.ndarray, found: np.ndarray) -> np.ndarray | None:
    """Where each wanted label is among those found, if the two are the same labels."""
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
    kind = labels.dtype.kind
    common = {"S": "U", "M": "M8[ns]", "m": "m8[ns]"}.get(kind)
    return (labels.astype(common) if common else labels).tolist()


def _brief(labels: np.ndarray) -> str:
    return np.array2string(labels, separator=", ", threshold=8, max_line_width=200)
