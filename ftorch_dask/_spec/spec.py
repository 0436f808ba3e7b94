"""Everything about a parameterization except its weights."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ftorch_dask._spec.entries import (
    Entry,
    Group,
    fitting_lengths,
    members,
)
from ftorch_dask._spec.horizontal import POINTS, Vectors, axes_of
from ftorch_dask._spec.side import Side, dims_of
from ftorch_dask._spec.validation import repeats, validate
from ftorch_dask._spec.variables import Var


@dataclass(frozen=True)
class Spec:
    """The arguments of a Parameterization, checked as far as they can be without data.

    Renaming adds the last two fields: the data's dim for the cell faces along each halo dim that
    has one, and which halo dims were "y" and "x".
    """

    name: str
    inputs: Side
    outputs: Side
    sizes: Mapping[str, int]
    coords: Mapping[str, np.ndarray]
    missing: str
    halo: Mapping[str, int | None]
    align: int | Mapping[str, int]
    fixed_batch: int | None
    keep_dropout: bool = False
    state: Mapping[str, str] = field(default_factory=dict)
    vectors: Vectors | None = None
    scale: float | Mapping[str, float] = 1
    staggered: Mapping[str, str] = field(default_factory=dict)
    renamed_axes: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        validate(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update({"state": {}, "staggered": {}} | stored)  # as release 0.1 lacks

    @property
    def variables(self) -> list[Var]:
        """Every variable of the inputs and outputs, derived or not."""
        return self.inputs.everything + self.outputs.everything

    @property
    def core_dims(self) -> list[str]:
        return dims_of(self.variables)

    @property
    def axes(self) -> Mapping[str, str]:
        """Give the halo's dims for "y" and "x"."""
        return self.renamed_axes or axes_of(self.halo)

    def between(self, at: str) -> list[str]:
        """List the halo dims along which a point lies between the cells' centres."""
        return [self.axes[axis] for axis in POINTS[at] if axis in self.axes]

    def halo_dims(self, var: Var) -> list[str]:
        """Name the data's dims for the halo axes of a variable."""
        faces = {dim: self.staggered.get(dim, dim) for dim in self.between(var.at)}
        return [faces.get(dim, dim) for dim in self.halo if var.spatial]

    def masking(self, output: Var, partial: Collection[str] = ()) -> list[int]:
        """Number those of the inputs' variables whose NaN masks an output.

        A `partial` one, such as a 1-D latitude, lacks some of the halo's dims, and so has no land.
        """
        given = self.inputs.variables
        if output.mask:
            return [i for i, var in enumerate(given) if var.name == output.mask]
        fields = (var for var in given if var.spatial and var.name not in partial)
        there = output.spatial and any(var.at == output.at for var in fields)
        return [i for i, x in enumerate(given) if x.at == output.at or not (x.spatial and there)]

    def declared_sizes(self) -> dict[str, tuple[int, str]]:
        """Give the lengths of core dims that the spec fixes, each with what fixes it."""
        claims = [(dim, n, "sizes") for dim, n in self.sizes.items()]
        claims += [
            (dim, len(labels), "coords")
            for dim, labels in self.coords.items()
            if dim not in self.halo
        ]
        # These count features, and tell a length only where nothing else does.
        counts: list[tuple[Entry, int, str]] = []
        for var in self.variables:
            for role, profile in (var.profiles() | {"mean": var.mean, "std": var.std}).items():
                if var.levels and profile.ndim:
                    counts += [(var, len(profile), var.describe(role))] * (len(profile) > 1)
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

    def renamed(self, given: Mapping[str, Any]) -> Spec:
        """Return a copy with these names replaced. A halo dim may get a pair: centres and faces."""
        paired = {key: x for key, x in given.items() if isinstance(x, tuple | list)}
        for key, pair in paired.items():
            if key not in self.axes.values() or len(pair) != 2:
                raise ValueError(
                    f"rename has {key!r}: {pair!r}. A pair is the data's dims for cell centres and "
                    f"faces, along one of the horizontal dims {list(self.axes.values())}."
                )
        names = {key: x[0] if key in paired else x for key, x in given.items()}
        staggered = {centre: face for centre, face in paired.values() if face != centre}
        dims = [*self.core_dims, *self.halo]
        known = {*(var.name for var in self.variables), *dims}
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"rename has {unknown}, which {self.name} does not use. Its keys are the spec's "
                f"names, {sorted(known)}, and its values are the data's."
            )
        if merged := repeats([*(names.get(dim, dim) for dim in dims), *staggered.values()]):
            raise ValueError(f"rename gives several dims the name {merged[0]!r}.")
        return replace(
            self,
            inputs=self.inputs.mapped(lambda var: _renamed(var, names), deep=True),
            outputs=self.outputs.mapped(lambda var: _renamed(var, names)),
            sizes=_rekeyed(self.sizes, names),
            coords=_rekeyed(self.coords, names),
            halo=_rekeyed(self.halo, names),
            state={names.get(new, new): names.get(old, old) for new, old in self.state.items()},
            align=_rekeyed(self.align, names),
            scale=_rekeyed(self.scale, names),
            vectors=self.vectors and tuple(_names(pair, names) for pair in self.vectors),
            staggered=staggered,
            renamed_axes={axis: names.get(dim, dim) for axis, dim in self.axes.items()},
        )


def _rekeyed(value: Any, names: Mapping[str, str]) -> Any:
    return {names.get(k, k): x for k, x in value.items()} if isinstance(value, Mapping) else value


def _names(given: Iterable[Any], names: Mapping[str, str]) -> Any:
    return tuple(names.get(each, each) for each in given)


def _renamed(var: Var, names: Mapping[str, str]) -> Var:
    return var.changed(
        name=names.get(var.name, var.name),
        dims=_names(var.dims, names),
        mask=var.mask and names.get(var.mask, var.mask),
        maps={role: _names(dims, names) for role, dims in var.maps.items()},
        labels={role: _rekeyed(labels, names) for role, labels in var.labels.items()},
    )
