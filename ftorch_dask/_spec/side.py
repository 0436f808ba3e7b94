"""A model's inputs, or its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ftorch_dask._spec.entries import Entry, mapped, members, unflattened
from ftorch_dask._spec.signature import Argument, Const, Signature
from ftorch_dask._spec.variables import Derived, Noise, Var

Item = Entry | Const | str
Entries = Item | Sequence[Item | Sequence[Item]] | Mapping[str, Item | Sequence[Item]]


@dataclass(frozen=True)
class Side:
    """`entries` has one for each tensor. `keys` is None where arguments go by position.

    `arguments` is None unless one is a Const or a list, and a `lone` entry was given in no list.
    """

    entries: tuple[Entry, ...]
    keys: tuple[str, ...] | None = None
    arguments: tuple[Argument, ...] | None = None
    lone: bool = False

    @classmethod
    def parse(cls, given: Entries, role: str) -> Side:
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
        """Undo `parse`."""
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
    def everything(self) -> list[Var]:
        """The members, each after any variables that it is derived from."""
        return [each for variable in self.members for each in variable.walk()]

    @property
    def variables(self) -> list[Var]:
        """Each listing of one of the data's variables."""
        return [each for each in self.everything if not isinstance(each, Derived | Noise)]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(variable.name for variable in self.variables))

    @property
    def dims(self) -> list[str]:
        return dims_of(self.variables)

    def mapped(self, change: Callable[[Var], Var], *, deep: bool = False) -> Side:
        return replace(self, entries=tuple(mapped(x, change, deep=deep) for x in self.entries))

    def unflattened(self, sizes: Mapping[str, int]) -> Side:
        return replace(self, entries=tuple(unflattened(entry, sizes) for entry in self.entries))


def dims_of(variables: Iterable[Var]) -> list[str]:
    return list(dict.fromkeys(dim for variable in variables for dim in variable.dims))
