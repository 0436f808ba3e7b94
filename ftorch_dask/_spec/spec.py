"""Everything about a parameterization except its weights."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ftorch_dask._runtime.config import one_of, whole_number
from ftorch_dask._spec.entries import Entry, Group, Stack, Var, members, permutation, tensor_dims

Entries = Entry | str | Sequence[Entry | str] | Mapping[str, Entry | str]
MISSING = ("propagate", "skip", "fill", "raise")


@dataclass(frozen=True)
class Side:
    """A model's arguments, or its results. `keys` is None where they go by position."""

    entries: tuple[Entry, ...]
    keys: tuple[str, ...] | None = None

    @classmethod
    def parse(cls, given: Entries, role: str) -> Side:
        keys = tuple(given) if isinstance(given, Mapping) else None
        items: Any = list(given.values()) if isinstance(given, Mapping) else given
        items = items if isinstance(items, list | tuple) else [items]
        if not items or not all(isinstance(item, str | Entry) for item in items):
            raise TypeError(
                f"{role} takes a Var, Concat, Stack or name for each tensor, not {given!r}."
            )
        return cls(tuple(Var(item) if isinstance(item, str) else item for item in items), keys)

    @property
    def places(self) -> Sequence[int | str]:
        """Each tensor's key, or its position."""
        return self.keys or list(range(len(self.entries)))

    @property
    def variables(self) -> list[Var]:
        return [variable for entry in self.entries for variable in members(entry)]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(variable.name for variable in self.variables))

    @property
    def dims(self) -> list[str]:
        return list(dict.fromkeys(dim for variable in self.variables for dim in variable.dims))

    def renamed(self, names: Mapping[str, str]) -> Side:
        return replace(self, entries=tuple(_renamed(entry, names) for entry in self.entries))


@dataclass(frozen=True)
class Spec:
    """The arguments of a Parameterization, checked as far as they can be without data."""

    name: str
    inputs: Side
    outputs: Side
    sizes: Mapping[str, int]
    coords: Mapping[str, np.ndarray]
    missing: str
    halo: Mapping[str, int | None]
    align: int
    fixed_batch: int | None

    def __post_init__(self) -> None:
        _check_numbers(self)
        _check_dims(self)
        _check_inputs(self)
        _check_outputs(self)
        self.declared_sizes()

    @property
    def variables(self) -> list[Var]:
        return self.inputs.variables + self.outputs.variables

    def declared_sizes(self) -> dict[str, tuple[int, str]]:
        """The lengths of core dims that the spec fixes, each with what fixes it."""
        claims = [(dim, n, "sizes") for dim, n in self.sizes.items()]
        claims += [(dim, len(labels), "coords") for dim, labels in self.coords.items()]
        for variable in self.variables:
            for role, scale in (("mean", variable.mean), ("std", variable.std)):
                lengths = zip(variable.dims, scale.shape, strict=False)
                origin = f"the {role} of {variable.name!r}"
                claims += [(dim, n, origin) for dim, n in lengths if n > 1]
        sizes: dict[str, tuple[int, str]] = {}
        for dim, n, origin in claims:
            first, other = sizes.setdefault(dim, (n, origin))
            if first != n:
                raise ValueError(f"{dim!r} has length {first} in {other} but {n} in {origin}.")
        return sizes

    def inference_order(self, known: Iterable[str]) -> list[tuple[int, str]]:
        """Pair each new dim of unknown length with the output tensor that tells it.

        A tensor can tell one length, which may let another tensor tell the next.
        """
        done, order = set(known), []
        while unknown := [dim for dim in self.outputs.dims if dim not in done]:
            for number, entry in enumerate(self.outputs.entries):
                if len(lacking := {dim for var in members(entry) for dim in var.dims} - done) == 1:
                    order.append((number, min(lacking)))
                    done |= lacking
                    break
            else:
                raise ValueError(
                    f"The lengths of the new dims {unknown} cannot all be inferred from one "
                    f"tensor. Give those that cannot be inferred in sizes=."
                )
        return order

    def renamed(self, names: Mapping[str, str]) -> Spec:
        """Return a copy with these names replaced."""
        dims = [*dict.fromkeys(self.inputs.dims + self.outputs.dims), *self.halo]
        known = {*self.inputs.names, *self.outputs.names, *dims}
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"rename has {unknown}, which {self.name} does not use. Its keys are the spec's "
                f"names, {sorted(known)}, and its values are the data's."
            )
        if merged := _repeated(names.get(dim, dim) for dim in dims):
            raise ValueError(f"rename gives several dims the name {merged[0]!r}.")
        return replace(
            self,
            inputs=self.inputs.renamed(names),
            outputs=self.outputs.renamed(names),
            sizes=_rekeyed(self.sizes, names),
            coords=_rekeyed(self.coords, names),
            halo=_rekeyed(self.halo, names),
        )


def _rekeyed(mapping: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in mapping.items()}


def _renamed(entry: Entry, names: Mapping[str, str]) -> Entry:
    if isinstance(entry, Group):
        variables: Any = [_renamed(variable, names) for variable in entry.variables]
        return type(entry)(*variables, permute_dims=entry.permute_dims)
    new = copy.copy(entry)
    new.name = names.get(entry.name, entry.name)
    new.dims = tuple(names.get(dim, dim) for dim in entry.dims)
    new.labels = {role: _rekeyed(labels, names) for role, labels in entry.labels.items()}
    return new


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _check_numbers(spec: Spec) -> None:
    one_of(spec.missing, MISSING, "missing")
    whole_number(spec.align, "align")
    if spec.fixed_batch is not None:
        whole_number(spec.fixed_batch, "fixed_batch")
    for dim, size in spec.sizes.items():
        whole_number(size, f"sizes[{dim!r}]")
    for dim, width in spec.halo.items():
        whole_number(0 if width is None else width, f"halo[{dim!r}]", least=0)
    # Far above any real use. Past them, even a trial on dummy values would take gigabytes.
    window = math.prod(2 * int(x) + int(spec.align) for x in spec.halo.values() if x is not None)
    for role, value, most in (
        ("fixed_batch", spec.fixed_batch or 0, 1 << 24),
        ("A width in halo", max((x or 0 for x in spec.halo.values()), default=0), 1 << 14),
        ("The number of cells that halo and align span", max(window, spec.align), 1 << 24),
    ):
        if value > most:
            raise ValueError(f"{role} is {value:,}, and the limit is {most:,}.")
    if spec.halo and spec.missing == "skip":
        raise ValueError(
            "missing='skip' drops whole samples, and with a halo a sample is a whole field. "
            "Use missing='fill'."
        )
    if spec.align > 1 and not spec.halo:
        raise ValueError("align places tiles along the halo's dims, so it needs a halo.")


def _check_dims(spec: Spec) -> None:
    core = list(dict.fromkeys(spec.inputs.dims + spec.outputs.dims))
    if both := [dim for dim in spec.halo if dim in core]:
        raise ValueError(f"{both} are halo dims, which every tensor has. List them in no Var.")
    for role, given in (("sizes", spec.sizes), ("coords", spec.coords)):
        if unknown := [dim for dim in given if dim not in core]:
            raise ValueError(f"{role} has {unknown}, but the core dims are {core}.")
    for dim, labels in spec.coords.items():
        if labels.ndim != 1 or len(np.unique(labels)) < len(labels):
            raise ValueError(f"coords[{dim!r}] must be one-dimensional, with no label repeated.")
    for entry in spec.inputs.entries + spec.outputs.entries:
        axes, order = ("batch", *tensor_dims(entry), *spec.halo), permutation(entry)
        if order is not None and len(order) != len(axes):
            raise ValueError(f"permute_dims {order} does not fit a tensor of {axes}.")


def _check_inputs(spec: Spec) -> None:
    for entry in spec.inputs.entries:
        if len({str(each.dtype) for each in members(entry) if each.dtype is not None}) > 1:
            raise ValueError(f"One tensor has one dtype, but {entry} asks for several.")


def _check_outputs(spec: Spec) -> None:
    if repeated := _repeated(variable.name for variable in spec.outputs.variables):
        raise ValueError(f"Outputs need names of their own, but {repeated} are repeated.")
    for entry in spec.outputs.entries:
        if isinstance(entry, Stack) and any(each.dims != entry.dims for each in entry.variables):
            raise ValueError(f"Every output in {entry} needs the core dims {entry.dims}.")
