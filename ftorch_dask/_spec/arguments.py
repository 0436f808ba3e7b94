"""How a spec's entries and constants make up a model's arguments and results."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from ftorch_dask._spec.dtypes import numpy_dtype
from ftorch_dask._spec.entries import Entry, mapped, members, unflattened
from ftorch_dask._spec.variables import Derived, Immutable, Noise, Var

# An argument's position or keyword, with an index if the argument is a list.
Position = int | str | tuple[int | str, int]


class Const(Immutable):
    """An argument that is the same for every sample, and has no batch axis.

    Parameters
    ----------
    value : number, bool, str, tensor or array
        It is copied. An array reaches the model as a tensor of its own dtype.

    Examples
    --------
    >>> Const(1800.0)
    Const(1800.0)
    >>> Const(torch.zeros(2, 5, dtype=torch.int64))
    Const(<int64 tensor of shape (2, 5)>)
    """

    value: Any
    _token: str

    def __init__(self, value: Any) -> None:
        self._set(value=value.item() if isinstance(value, np.generic) else value)
        if not isinstance(self.value, bool | int | float | str):
            array = np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
            if array.dtype.kind not in "biuf" or not hasattr(value, "dtype"):
                raise TypeError(
                    "A Const is a number, a bool, a string, or a tensor or array of real numbers, "
                    f"not {value!r:.60}."
                )
            self._set(value=np.array(array, numpy_dtype(array.dtype), order="C"))
        content = self.value.tobytes() if isinstance(self.value, np.ndarray) else b""
        self._set(_token=hashlib.sha256(repr(self).encode() + content).hexdigest())

    def on(self, device: torch.device) -> Any:
        """Give the argument. A tensor is new each time, since a model may write to it."""
        value = self.value
        return torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._token == other._token

    def __hash__(self) -> int:
        return hash(self._token)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __repr__(self) -> str:
        if isinstance(self.value, np.ndarray):
            return f"Const(<{self.value.dtype} tensor of shape {self.value.shape}>)"
        return f"Const({self.value!r})"


_Argument = int | Const | tuple[int | Const, ...]


@dataclass(frozen=True)
class Signature:
    """The arguments of a model's ``forward``, and their keywords if they go by keyword.

    Each argument is the number of a tensor, a Const, or a list of those.
    """

    arguments: tuple[_Argument, ...]
    keys: tuple[str, ...] | None = None

    @property
    def items(self) -> dict[Position, int | Const]:
        """Give each tensor's number and each Const, by its place."""
        found: dict[Position, int | Const] = {}
        places: Sequence[int | str] = self.keys or range(len(self.arguments))
        for key, each in zip(places, self.arguments, strict=True):
            if isinstance(each, tuple):
                found |= {(key, i): item for i, item in enumerate(each)}
            else:
                found[key] = each
        return found

    @property
    def places(self) -> list[Position]:
        return [place for place, each in self.items.items() if isinstance(each, int)]

    def filled(self, tensors: Sequence[Any], constant: Callable[[Const], Any]) -> list[Any]:
        """List the arguments, from an item for each tensor and what `constant` gives."""

        def fill(each: _Argument) -> Any:
            if isinstance(each, tuple):
                return list(map(fill, each))
            return tensors[each] if isinstance(each, int) else constant(each)

        return list(map(fill, self.arguments))

    def bound(
        self, tensors: Sequence[torch.Tensor], constant: Callable[[Const], Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Give the positional and the keyword arguments of a call."""
        values = self.filled(tensors, constant or (lambda const: const.on(tensors[0].device)))
        return ((), dict(zip(self.keys, values, strict=True))) if self.keys else (tuple(values), {})


_Item = Entry | Const | str
Entries = _Item | Sequence[_Item | Sequence[_Item]] | Mapping[str, _Item | Sequence[_Item]]


@dataclass(frozen=True)
class EntryList:
    """A spec's inputs or its outputs, with a Var, Concat or Stack in `entries` for each tensor.

    `keys` and `arguments` are as in Signature, but `arguments` is None if all are plain tensors.
    `lone` says that the user gave one entry, not in a list. `extras` are the inputs that derived
    outputs take, which are in no tensor. A list that is made from a spec's inputs has their
    `first_units` as `inherited`, so that adding or leaving out a Var changes no other's units.
    """

    entries: tuple[Entry, ...]
    keys: tuple[str, ...] | None = None
    arguments: tuple[_Argument, ...] | None = None
    lone: bool = False
    extras: tuple[Var, ...] = ()
    inherited: Mapping[str, str | None] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Entries, role: str) -> Self:
        keys = tuple(given) if isinstance(given, Mapping) else None
        items: Any = list(given.values()) if isinstance(given, Mapping) else given
        lone, entries = not isinstance(items, list | tuple), []
        more = " Other arguments are a Const, or a list of those." * (role == "inputs")
        error = f"{role} takes a Var, Concat, Stack or name for each tensor, not {given!r}.{more}"

        def argument(item: Any, outer: bool = True) -> Any:
            if isinstance(item, str | Entry):
                entries.append(Var(item) if isinstance(item, str) else item)
                return len(entries) - 1
            if role == "inputs" and isinstance(item, Const):
                return item
            if role == "inputs" and outer and isinstance(item, list | tuple) and item:
                return tuple(argument(each, False) for each in item)
            raise TypeError(error)

        arguments = tuple(map(argument, [items] if lone else items))
        if not entries:
            raise TypeError(error)
        plain = all(isinstance(each, int) for each in arguments)
        return cls(tuple(entries), keys, None if plain else arguments, lone)

    def given(self) -> Entries:
        """Give the entries back in the form that the user gave them."""
        items = self.signature.filled(self.entries, lambda const: const)
        if self.keys:
            return dict(zip(self.keys, items, strict=True))
        return items[0] if self.lone else items

    @property
    def signature(self) -> Signature:
        return Signature(self.arguments or tuple(range(len(self.entries))), self.keys)

    @property
    def members(self) -> list[Var]:
        """The variables that the model's tensors hold."""
        return [variable for entry in self.entries for variable in members(entry)]

    @property
    def all_variables(self) -> list[Var]:
        """The members and extras, each after any variables that it is derived from."""
        return [each for variable in (*self.members, *self.extras) for each in variable.walk()]

    @property
    def variables(self) -> list[Var]:
        """The variables that are read from the data, once for each time that they are listed."""
        return [each for each in self.all_variables if not isinstance(each, Derived | Noise)]

    @cached_property
    def first_units(self) -> dict[str, str | None]:
        """The units that are first stated for each of the data's variables, if any are."""
        stated = {var.name: var.units for var in reversed(self.variables) if var.units}
        return {var.name: stated.get(var.name) for var in self.variables} | dict(self.inherited)

    @cached_property
    def listings(self) -> dict[str, Var]:
        """The data's variables by name, as first listed but with the first units and attrs."""
        found: dict[str, Var] = {}
        for var in self.variables:
            first, units = found.get(var.name, var), self.first_units[var.name]
            found[var.name] = first.changed(units=units, attrs=var.attrs | first.attrs)
        return found

    def require_units_for_a_host(self) -> None:
        """Refuse to tell a host the units of an input which a call would not convert to them."""
        for var in (x for x in self.members if not isinstance(x, Derived | Noise)):
            if not var.units and (stated := self.listings[var.name].result_attrs.get("units")):
                raise ValueError(
                    f"A host would pass {var.name!r} in {stated!r}, but the Var that the model "
                    "takes has no units. Give it units=, with those that it was trained in."
                )

    def with_units(self, var: Var) -> Var:
        """Give a function's argument that has no units those that are first stated for it."""
        if var.units or var in self.members or isinstance(var, Derived | Noise):
            return var
        return var.changed(units=self.first_units[var.name])

    @property
    def ranged(self) -> list[Var]:
        """The variables that have a training range, with the units that it is in."""
        return [self.with_units(var) for var in self.all_variables if var.training_range]

    @property
    def names(self) -> list[str]:
        return list(self.listings)

    @property
    def dims(self) -> list[str]:
        return dims_of(self.variables)

    def mapped(self, change: Callable[[Var], Var], *, deep: bool = False) -> Self:
        """Change each member. With `deep`, change the extras and all that is behind a Derived."""
        extras = tuple(mapped(x, change, deep=True) for x in self.extras) if deep else self.extras
        entries = tuple(mapped(x, change, deep=deep) for x in self.entries)
        return replace(self, entries=entries, extras=extras)

    def unflattened(self, sizes: Mapping[str, int]) -> Self:
        return replace(self, entries=tuple(unflattened(entry, sizes) for entry in self.entries))


def dims_of(variables: Iterable[Var]) -> list[str]:
    return list(dict.fromkeys(dim for variable in variables for dim in variable.dims))
