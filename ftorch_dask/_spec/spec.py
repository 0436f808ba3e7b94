"""Everything about a parameterization except its weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ftorch_dask._runtime.config import one_of, whole_number
from ftorch_dask._spec.entries import Entry, Group, Stack, fitting_lengths, members, tensor_dims
from ftorch_dask._spec.side import Side, dims_of
from ftorch_dask._spec.variables import Derived, Noise, Var

MISSING = ("propagate", "skip", "fill", "raise")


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
    keep_dropout: bool = False
    state: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_numbers(self)
        _check_dims(self)
        _check_inputs(self)
        self.declared_sizes()
        _check_outputs(self)
        _check_state(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update({"state": {}} | stored)  # a pickle from release 0.1 has none

    @property
    def variables(self) -> list[Var]:
        """Every variable of the inputs and outputs, derived or not."""
        return self.inputs.everything + self.outputs.everything

    @property
    def core_dims(self) -> list[str]:
        return dims_of(self.variables)

    def declared_sizes(self) -> dict[str, tuple[int, str]]:
        """Give the lengths of core dims that the spec fixes, each with what fixes it."""
        claims = [(dim, n, "sizes") for dim, n in self.sizes.items()]
        claims += [(dim, len(labels), "coords") for dim, labels in self.coords.items()]
        # These count features, and tell a length only where nothing else does.
        counts: list[tuple[Entry, int, str]] = []
        for var in self.variables:
            for role, profile in var.profiles().items():
                if var.levels and profile.ndim:
                    counts.append((var, profile.size, var.describe(role)))
                else:
                    lengths = zip(var.dims, profile.shape, strict=False)
                    claims += [(dim, n, var.describe(role)) for dim, n in lengths if n > 1]
        for entry in self.inputs.entries + self.outputs.entries:
            for role, flat in entry.flat.items() if isinstance(entry, Group) else ():
                counts.append((entry, flat.size, f"the {role} of its {type(entry).__name__}"))
        sizes: dict[str, tuple[int, str]] = {}
        for dim, n, origin in claims:
            first, other = sizes.setdefault(dim, (n, origin))
            if first != n:
                raise ValueError(f"{dim!r} has length {first} in {other} but {n} in {origin}.")
        for entry, count, origin in counts:
            if len(unknown := [x for x in dims_of(members(entry)) if x not in sizes]) == 1:
                known = {dim: n for dim, (n, _) in sizes.items()}
                if len(fits := fitting_lengths(entry, unknown[0], known, count)) == 1:
                    sizes[unknown[0]] = fits[0], origin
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
        dims = [*self.core_dims, *self.halo]
        known = {*(var.name for var in self.variables), *dims}
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"rename has {unknown}, which {self.name} does not use. Its keys are the spec's "
                f"names, {sorted(known)}, and its values are the data's."
            )
        if merged := _repeated(names.get(dim, dim) for dim in dims):
            raise ValueError(f"rename gives several dims the name {merged[0]!r}.")
        return replace(
            self,
            inputs=self.inputs.mapped(lambda var: _renamed(var, names), deep=True),
            outputs=self.outputs.mapped(lambda var: _renamed(var, names)),
            sizes=_rekeyed(self.sizes, names),
            coords=_rekeyed(self.coords, names),
            halo=_rekeyed(self.halo, names),
            state={names.get(new, new): names.get(old, old) for new, old in self.state.items()},
        )


def _rekeyed(mapping: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in mapping.items()}


def _renamed(var: Var, names: Mapping[str, str]) -> Var:
    return var.changed(
        name=names.get(var.name, var.name),
        dims=tuple(names.get(dim, dim) for dim in var.dims),
        labels={role: _rekeyed(labels, names) for role, labels in var.labels.items()},
    )


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _check_numbers(spec: Spec) -> None:
    one_of(spec.missing, MISSING, "missing")
    one_of(spec.keep_dropout, (True, False), "keep_dropout")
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
    core = spec.core_dims
    if both := [dim for dim in spec.halo if dim in core]:
        raise ValueError(f"{both} are halo dims, which every tensor has. List them in no Var.")
    for role, given in (("sizes", spec.sizes), ("coords", spec.coords)):
        if unknown := [dim for dim in given if dim not in core]:
            raise ValueError(f"{role} has {unknown}, but the core dims are {core}.")
    for dim, labels in spec.coords.items():
        if labels.ndim != 1 or len(np.unique(labels)) < len(labels):
            raise ValueError(f"coords[{dim!r}] must be one-dimensional, with no label repeated.")
    for entry in spec.inputs.entries + spec.outputs.entries:
        axes, order = ("batch", *tensor_dims(entry), *spec.halo), entry.permute_dims
        if order is not None and len(order) != len(axes):
            raise ValueError(f"permute_dims {order} does not fit a tensor of {axes}.")


def _check_inputs(spec: Spec) -> None:
    if not spec.inputs.names:
        raise ValueError("At least one input must come from the data, to say what the samples are.")
    noise = [var.name for var in spec.inputs.everything if isinstance(var, Noise)]
    if repeated := _repeated(noise):
        raise ValueError(
            f"The Noise {repeated} is listed twice, which would be two draws. Name each."
        )
    for entry in spec.inputs.entries:
        if len({str(each.dtype) for each in members(entry) if each.dtype is not None}) > 1:
            raise ValueError(f"One tensor has one dtype, but {entry} asks for several.")


def _check_outputs(spec: Spec) -> None:
    sized = {*dims_of(spec.inputs.everything), *spec.declared_sizes()}
    for var in spec.outputs.members:
        if isinstance(var, Derived | Noise) or var.training_range:
            what = "has a training_range" if var.training_range else f"is {type(var).__name__}"
            raise ValueError(f"The output {var.name!r} {what}, which is for inputs.")
        if var.levels and var.dims[0] not in sized:
            raise ValueError(
                f"{var.name!r} has levels along the new dim {var.dims[0]!r}, so give that dim's "
                "whole length in sizes=."
            )
    if repeated := _repeated(variable.name for variable in spec.outputs.variables):
        raise ValueError(f"Outputs need names of their own, but {repeated} are repeated.")
    for entry in spec.outputs.entries:
        if isinstance(entry, Stack) and any(each.dims != entry.dims for each in entry.variables):
            raise ValueError(f"Every output in {entry} needs the core dims {entry.dims}.")


def _check_state(spec: Spec) -> None:
    outputs = {var.name: var for var in spec.outputs.variables}
    if repeated := _repeated(spec.state.values()):
        raise ValueError(f"state gives the input {repeated[0]!r} several outputs.")
    for new, old in spec.state.items():
        if new not in outputs or old not in spec.inputs.names:
            raise ValueError(
                f"state has {new!r}: {old!r}. Each key must be one of the outputs {list(outputs)}, "
                f"and its value the input that it becomes, among {spec.inputs.names}."
            )
        listings = [var for var in spec.inputs.variables if var.name == old]
        if (levels := outputs[new].levels) and any(var.levels != levels for var in listings):
            raise ValueError(
                f"The state {new!r} is 0 outside its levels, and {old!r} would read that. Give it "
                "the same levels, or advance it by a tendency."
            )
        dims = listings[0].dims
        if set(outputs[new].dims) != set(dims):
            raise ValueError(
                f"The state {new!r} has the core dims {outputs[new].dims}, but it becomes {old!r}, "
                f"which has {dims}. Give them the same dims, and so the same shape."
            )
