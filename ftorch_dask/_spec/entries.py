"""How variables make up a model's tensors."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ftorch_dask._spec.dtypes import numpy_dtype


class Var:
    """A variable, and on its own the tensor (batch, *dims).

    Parameters
    ----------
    name : str
    dims : str or sequence of str, optional
        The core dims, in the model's order. Every other dim of the data is batch.
    mean, std : float, array or DataArray
        The model sees ``(x - mean) / std``, and 0 where `std` is 0. An output is
        ``y * std + mean``. Arrays lie over the core dims; DataArrays match them by name.
    units : str, optional
        On an input, what the model expects: data in other units is converted. On an output, its
        label.
    attrs : dict, optional
        An output's attributes.
    dtype : dtype, optional
        The tensor's on an input, the result's on an output. By default, the model's.

    Examples
    --------
    >>> Var("T", "lev", mean=250, std=20, units="K")
    Var('T', ('lev',), mean=250.0, std=20.0, units='K')
    """

    def __init__(
        self,
        name: str,
        dims: str | Iterable[str] = (),
        *,
        mean: Any = 0,
        std: Any = 1,
        units: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        dtype: Any = None,
    ) -> None:
        self.name = name
        self.dims = (dims,) if isinstance(dims, str) else tuple(dims)
        if not all(isinstance(text, str) for text in (name, *self.dims)):
            raise TypeError(f"A Var takes names, as in Var('T', 'lev'), not {name!r}, {dims!r}.")
        if len(set(self.dims)) < len(self.dims):
            raise ValueError(f"{name!r} repeats a dim in {self.dims}.")
        # The labels that came with a DataArray, by dim, for each of "mean" and "std".
        self.labels = {"mean": _labels(mean), "std": _labels(std)}
        self.mean = self._scale(mean, "mean")
        self.std = self._scale(std, "std")
        self.units = units
        self.attrs = dict(attrs or {})
        self.dtype = None if dtype is None else numpy_dtype(dtype)

    @property
    def scaled(self) -> bool:
        return bool(self.mean.any() or (self.std != 1).any())

    def _scale(self, value: Any, role: str) -> np.ndarray:
        if hasattr(value, "dims"):
            value = self._by_name(value, role)
        value = value.detach().cpu().numpy() if hasattr(value, "detach") else value
        array = np.ma.filled(np.ma.array(value, dtype=np.float64, copy=True), np.nan)
        if not np.isfinite(array).all():
            raise ValueError(f"The {role} of {self.name!r} has NaN or infinity in it.")
        if array.size == 1:
            return array.reshape(())
        if array.ndim != len(self.dims):
            raise ValueError(
                f"The {role} of {self.name!r} has shape {array.shape}, but the core dims are "
                f"{self.dims}. Give a number, or an array with one axis for each of them."
            )
        return array

    def _by_name(self, value: Any, role: str) -> Any:
        if extra := [dim for dim in value.dims if dim not in self.dims]:
            raise ValueError(
                f"The {role} of {self.name!r} has dims {extra} that are not among its core dims "
                f"{self.dims}. Scaling that varies over the batch belongs in the data."
            )
        absent = [dim for dim in self.dims if dim not in value.dims]
        return value.expand_dims(absent).transpose(*self.dims).values

    def __repr__(self) -> str:
        parts = [repr(self.name), *([repr(self.dims)] if self.dims else [])]
        for role, value, neutral in (("mean", self.mean, 0), ("std", self.std, 1)):
            if (value != neutral).any():
                parts.append(f"{role}=<{value.size} values>" if value.ndim else f"{role}={value}")
        parts += [f"units={self.units!r}"] if self.units else []
        parts += [f"dtype='{self.dtype}'"] if self.dtype else []
        return f"Var({', '.join(parts)})"


def _labels(value: Any) -> dict[str, np.ndarray]:
    return {dim: np.array(index) for dim, index in getattr(value, "indexes", {}).items()}


class Group:
    """Several variables in one tensor."""

    kind: ClassVar[str]

    def __init__(self, *variables: Var | str, permute_dims: Sequence[int] | None = None) -> None:
        title = type(self).__name__
        if not variables or not all(isinstance(each, Var | str) for each in variables):
            raise TypeError(f"Write {title}(a, b, ...) with a Var or a name for each variable.")
        self.variables = tuple(Var(each) if isinstance(each, str) else each for each in variables)
        self.permute_dims = None if permute_dims is None else _permutation(permute_dims)

    def __repr__(self) -> str:
        parts = [repr(variable) for variable in self.variables]
        parts += [f"permute_dims={self.permute_dims}"] if self.permute_dims else []
        return f"{type(self).__name__}({', '.join(parts)})"


def _permutation(axes: Sequence[int]) -> tuple[int, ...]:
    given = tuple(map(operator.index, axes))
    positive = tuple(axis + len(given) if axis < 0 else axis for axis in given)
    if sorted(positive) != list(range(len(given))):
        raise ValueError(f"permute_dims {given} must have each of 0 to {len(given) - 1} once.")
    return positive


class Concat(Group):
    """The tensor (batch, features): each variable's core dims flattened, then joined.

    Parameters
    ----------
    *variables : Var or str
        A name is a variable with no core dims, which counts as one feature.
    permute_dims : sequence of int, optional
        The model's tensor is (batch, features, *halo dims) permuted by this.

    Examples
    --------
    >>> Concat(Var("T", "lev"), "ps")
    Concat(Var('T', ('lev',)), Var('ps'))
    """

    kind = "concat"


class Stack(Group):
    """The tensor (batch, variable, *core dims).

    Parameters
    ----------
    *variables : Var or str
        With the same core dims. An input that lacks some of them is broadcast.
    permute_dims : sequence of int, optional
        The model's tensor is (batch, variable, *core dims, *halo dims) permuted by this.

    Examples
    --------
    >>> Stack(Var("T", "lev"), "ps").dims
    ('lev',)
    """

    kind = "stack"

    def __init__(self, *variables: Var | str, permute_dims: Sequence[int] | None = None) -> None:
        super().__init__(*variables, permute_dims=permute_dims)
        self.dims = max((variable.dims for variable in self.variables), key=len)
        for variable in self.variables:
            if variable.dims != tuple(dim for dim in self.dims if dim in variable.dims):
                raise ValueError(
                    f"A Stack needs the same core dims in the same order, but {variable.name!r} "
                    f"has {variable.dims} beside {self.dims}. Use Concat to join unlike variables."
                )


Entry = Var | Concat | Stack


def members(entry: Entry) -> tuple[Var, ...]:
    """The variables in an entry."""
    return (entry,) if isinstance(entry, Var) else entry.variables


def permutation(entry: Entry) -> tuple[int, ...] | None:
    """The entry's `permute_dims`."""
    return None if isinstance(entry, Var) else entry.permute_dims


def tensor_dims(entry: Entry) -> tuple[str, ...]:
    """Names for the axes of an entry's tensor that lie between batch and halo."""
    if isinstance(entry, Concat):
        return ("features",)
    return ("variable", *entry.dims) if isinstance(entry, Stack) else entry.dims
