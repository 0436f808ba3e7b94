"""How variables make up a model's tensors."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from ftorch_dask._spec.variables import Derived, Immutable, Noise, Var, as_floats, permutation


class Group(Immutable):
    """Several variables in one tensor.

    A flat `mean` or `std` stays here until the lengths of the dims are known. Any other goes to
    the variables at once.
    """

    kind: ClassVar[str]
    variables: tuple[Var, ...]
    permute_dims: tuple[int, ...] | None
    mean: np.ndarray | None = None
    std: np.ndarray | None = None

    def __init__(
        self,
        *variables: Var | str,
        mean: Any = None,
        std: Any = None,
        permute_dims: Sequence[int] | None = None,
    ) -> None:
        title = type(self).__name__
        if not variables or not all(isinstance(each, Var | str) for each in variables):
            raise TypeError(f"Write {title}(a, b, ...) with a Var or a name for each variable.")
        self._set(variables=tuple(Var(x) if isinstance(x, str) else x for x in variables))
        self._set(permute_dims=None if permute_dims is None else permutation(permute_dims))
        scaled = mean is not None or std is not None
        for var in self.variables:
            if var.permute_dims:
                raise ValueError(f"Give permute_dims to the {title}, and not to {var.name!r}.")
            if scaled and var.has_scaling and not isinstance(var, Noise):
                raise ValueError(f"{var.name!r} has scaling, and so has its {title}. Give it once.")
        if scaled:
            means, stds = self._split_scaling(mean, "mean"), self._split_scaling(std, "std")
            self._set(variables=tuple(map(Var.with_scaling, self.variables, means, stds)))
        self._check_dims()

    def _check_dims(self) -> None:
        """Refuse variables whose core dims cannot share this kind of tensor."""

    def _split_scaling(self, value: Any, role: str) -> list[Any]:
        """Give each variable's part of a mean or std, and keep a flat one for later."""
        names, title = [var.name for var in self.variables], type(self).__name__
        for dim, labels in getattr(value, "indexes", {}).items():  # as from to_dataarray()
            value = value.to_dataset(dim) if labels.isin(names).any() else value
            if isinstance(value, Mapping):
                break
        if isinstance(value, pd.Series) and value.index.isin(names).any():
            value = value.to_dict()
        core = {dim for var in self.variables for dim in var.dims}
        dims = getattr(value, "dims", ())
        if not isinstance(value, Mapping) and (core.intersection(dims) or len(dims) > 1):
            return [value] * len(names)  # one profile or map for them all
        if isinstance(value, Mapping):
            value = {x.name: None for x in self.variables if isinstance(x, Noise)} | dict(value)
            if absent := [name for name in names if name not in value]:
                raise ValueError(f"The {role} of a {title} is matched by name, and lacks {absent}.")
            return [value[name] for name in names]
        if value is None or (array := as_floats(value)).size == 1:
            return [value if value is None else array] * len(names)
        if not np.isfinite(array).all():
            raise ValueError(f"The {role} of {title}{tuple(names)} has NaN or infinity in it.")
        if array.size != max(array.shape):
            raise ValueError(
                f"The {role} of a {title} has shape {array.shape}. Give one flat vector over its "
                "features, or a Dataset."
            )
        if isinstance(self, Stack) and array.size == len(names):
            return list(array.ravel())
        self._set(**{role: array.ravel()})
        return [float(role == "std")] * len(names)

    @property
    def flat(self) -> dict[str, np.ndarray]:
        return {x: getattr(self, x) for x in ("mean", "std") if getattr(self, x) is not None}

    def __repr__(self) -> str:
        parts = [repr(variable) for variable in self.variables]
        parts += [f"{role}=<{values.size} values>" for role, values in self.flat.items()]
        parts += [f"permute_dims={self.permute_dims}"] if self.permute_dims else []
        return f"{type(self).__name__}({', '.join(parts)})"


class Concat(Group):
    """The tensor (batch, features): each variable's core dims flattened, then joined.

    Parameters
    ----------
    *variables : Var or str
        A name is a variable with no core dims, which counts as one feature.
    mean, std : array or Dataset, optional
        Scaling for them all: one flat vector over the features, or a Dataset matched by name.
    permute_dims : sequence of int, optional
        The model's tensor is (batch, features, *halo dims) permuted by this.

    Examples
    --------
    >>> Concat(Var("T", "lev"), "ps", mean=[250, 280, 1e5])
    Concat(Var('T', ('lev',)), Var('ps'), mean=<3 values>)
    """

    kind = "concat"


class Stack(Group):
    """The tensor (batch, variable, *core dims).

    Parameters
    ----------
    *variables : Var or str
        With the same core dims. An input that lacks some of them is broadcast.
    mean, std : array or Dataset, optional
        Scaling for them all: a number for each variable, one flat vector over (variable, *core
        dims), or a Dataset matched by name.
    permute_dims : sequence of int, optional
        The model's tensor is (batch, variable, *core dims, *halo dims) permuted by this.

    Examples
    --------
    >>> Stack(Var("T", "lev"), "ps").dims
    ('lev',)
    """

    kind = "stack"

    def _check_dims(self) -> None:
        for variable in self.variables:
            if variable.dims != tuple(dim for dim in self.dims if dim in variable.dims):
                raise ValueError(
                    f"A Stack needs the same core dims in the same order, but {variable.name!r} "
                    f"has {variable.dims} beside {self.dims}. Use Concat to join unlike variables."
                )

    @property
    def dims(self) -> tuple[str, ...]:
        return widest(self).dims


Entry = Var | Concat | Stack


def members(entry: Entry | Group) -> tuple[Var, ...]:
    """List the variables in an entry."""
    return (entry,) if isinstance(entry, Var) else entry.variables


def widest(entry: Entry) -> Var:
    """Find the variable with the most core dims."""
    return max(members(entry), key=lambda var: len(var.dims))


def is_spatial(entry: Entry) -> bool:
    """Whether an entry's tensor has the halo's axes."""
    return any(var.spatial for var in members(entry))


def tensor_axes(entry: Entry, halo: Iterable[str]) -> tuple[str, ...]:
    """Name the axes of an entry's tensor, before any `permute_dims`."""
    core = ("features",) if isinstance(entry, Concat) else entry.dims
    stacked = ("variable",) if isinstance(entry, Stack) else ()
    return ("batch", *stacked, *core, *(halo if is_spatial(entry) else ()))


def tensor_shape(entry: Entry, sizes: Mapping[str, int]) -> tuple[int, ...]:
    if isinstance(entry, Concat):
        return (sum(var.size(sizes) for var in entry.variables),)
    shape = widest(entry).shape(sizes)
    return (len(entry.variables), *shape) if isinstance(entry, Stack) else shape


def fitting_lengths(entry: Entry, dim: str, sizes: Mapping[str, int], features: int) -> range:
    """Find the lengths of `dim` at which an entry's tensor has this many values in a sample."""

    def count(n: int) -> int:
        return math.prod(tensor_shape(entry, {**sizes, dim: n}))

    lengths = range(1, 1 << 31)
    first = bisect.bisect_left(lengths, features, key=count)
    found = lengths[first : bisect.bisect_right(lengths, features, key=count)]
    # With levels counted from the end, a longer dim can have fewer.
    return found if found and count(found[0]) == features else range(0)


def mapped(entry: Any, change: Callable[[Var], Var], *, deep: bool = False) -> Any:
    """Return an entry with each variable changed. With `deep`, so are those behind a Derived."""
    each = functools.partial(mapped, change=change, deep=deep)
    if isinstance(entry, Group):
        return entry.changed(variables=tuple(map(each, entry.variables)))
    inner = deep and isinstance(entry, Derived)
    return change(entry.changed(of=tuple(map(each, entry.of))) if inner else entry)


def unflattened(entry: Entry, sizes: Mapping[str, int]) -> Entry:
    """Return an entry with any flat scaling shared out among its variables."""
    if isinstance(entry, Var) or not entry.flat:
        return entry
    variables, features = list(entry.variables), math.prod(tensor_shape(entry, sizes))
    for role, values in entry.flat.items():
        if values.size != features:
            listed = ", ".join(f"{var.name}: {var.size(sizes)}" for var in variables)
            raise ValueError(
                f"The {role} of a {type(entry).__name__} has {values.size} values, but it has "
                f"{features} features ({listed})."
            )
        for i, part in enumerate(_split_flat(entry, role, sizes)):
            part = part if part.size > 1 else part.reshape(())
            variables[i] = variables[i].changed(**{role: part})
    return type(entry)(*variables, permute_dims=entry.permute_dims)


def _split_flat(entry: Concat | Stack, role: str, sizes: Mapping[str, int]) -> list[np.ndarray]:
    """Cut a flat mean or std into an array for each variable."""
    values = entry.flat[role]
    if isinstance(entry, Concat):
        parts = np.split(values, np.cumsum([var.size(sizes) for var in entry.variables])[:-1])
        return [x.reshape(var.shape(sizes)) for x, var in zip(parts, entry.variables, strict=True)]
    parts = []
    for var, x in zip(entry.variables, values.reshape(tensor_shape(entry, sizes)), strict=True):
        first = x[tuple(slice(None if dim in var.dims else 1) for dim in entry.dims)]
        if (x != first).any():
            raise ValueError(
                f"The {role} of {var.name!r} varies along a dim of the Stack that it lacks. "
                "Broadcast the data, and list that dim in its Var."
            )
        parts.append(np.reshape(first, var.shape(sizes)))
    return parts
