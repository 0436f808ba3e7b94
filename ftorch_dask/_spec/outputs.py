"""A spec's outputs: those that the model gives, and those that are derived from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ftorch_dask._spec.arguments import EntryList, dims_of
from ftorch_dask._spec.variables import Derived, Noise, OutputArgument, Var


@dataclass(frozen=True)
class Outputs(EntryList):
    """The outputs as they were listed. An entry that is a Derived has no tensor in the model."""

    @cached_property
    def tensors(self) -> EntryList:
        """The entries for the model's results."""
        kept = [i for i, entry in enumerate(self.entries) if not isinstance(entry, Derived)]
        keys = self.keys and tuple(self.keys[i] for i in kept)
        return EntryList(tuple(self.entries[i] for i in kept), keys)

    @property
    def derived(self) -> list[Derived]:
        return [entry for entry in self.entries if isinstance(entry, Derived)]

    @property
    def all_variables(self) -> list[Var]:
        """The model's variables and then the derived ones, which is the order they are made in."""
        return [*self.tensors.members, *self.derived]

    @property
    def variables(self) -> list[Var]:
        """The variables of a result. One that replaces another takes its place, and its attrs.

        Units that are only in `attrs` label the result too, so a rollout must step by them.
        """
        found: dict[str, Any] = dict.fromkeys(var.name for var in self.members)
        for var in self.all_variables:
            if not var.units and isinstance(label := var.attrs.get("units"), str):
                var = var.changed(units=label)
            old = found[var.name]
            if old and var.units in (None, old.units):
                var = var.changed(units=old.units, attrs=old.attrs | var.attrs)
            found[var.name] = var
        return list(found.values())

    @property
    def dims(self) -> list[str]:
        return dims_of(self.all_variables)


def linked(inputs: EntryList, outputs: Outputs) -> tuple[EntryList, Outputs]:
    """Settle whether each argument of a derived output is an output or an input.

    Those that are inputs become the inputs' `extras`, so that they are read as any other is.
    """
    given = {var.name: var for var in reversed(inputs.all_variables)}
    made, extras, changed = outputs.tensors.members, [], {}

    def argument(var: Var, owner: Derived) -> Var:
        number = {x.name: i for i, x in enumerate(made)}.get(var.name)
        if number is not None and (var.by_name or var in outputs.members or var.name not in given):
            if var in inputs.all_variables:
                raise ValueError(
                    f"{owner.name!r} is of {var.name!r}, which is both an input and an output. "
                    "Give its bare name for the output, or a Var of its own for the input."
                )
            return _output_argument(var, made[number], owner).changed(number=number)
        if isinstance(var, OutputArgument):
            raise ValueError(
                f"{owner.name!r} is of the output {var.name!r}, so list that before it."
            )
        if var.by_name and (listed := given.get(var.name)):
            plain = Var(var.name, listed.dims, at=listed.at, spatial=listed.spatial)
            var = listed if isinstance(listed, Derived | Noise) else plain
            var = var.changed(by_name=True, dtype=None)
        others = {x.name for x in outputs.members if x is not owner}
        for x in (x for x in var.walk() if x.name in others):
            meant = x.by_name or x in outputs.members
            if x.name not in given or (x is not var and meant and var.name not in given):
                raise ValueError(
                    f"{owner.name!r} would read {x.name!r} from the data, but that names an "
                    "output. List each Derived that is of outputs among the outputs, after them."
                )
        extras.append(var)
        return var

    for var in outputs.derived:
        changed[var] = var.changed(of=tuple(argument(x, var) for x in var.of))
        taken = [
            (x.number, str(x.levels)) for x in changed[var].of if isinstance(x, OutputArgument)
        ]
        if len(set(taken)) < len(taken):
            raise ValueError(
                f"{var.name!r} is of one output twice. To read a variable that has an output's "
                "name from the data, give it another name, and use rename."
            )
        made.append(var)
    outputs = outputs.mapped(lambda var: changed.get(var, var))  # type: ignore[call-overload]
    return replace(inputs, extras=tuple(extras)), outputs


def _output_argument(var: Var, output: Var, owner: Derived) -> Var:
    """Describe an output as a function takes it, where `var` is what stood for it in `of`."""
    alike = var.dims == output.dims and var.units in (None, output.units)
    if not (var.by_name or alike):
        raise ValueError(
            f"{owner.name!r} is of {var!r}, but that output is {output!r}. An output comes as it "
            "is, so give its bare name."
        )
    place = {"at": output.at, "spatial": output.spatial}
    return OutputArgument(var.name, output.dims, levels=var.levels).changed(**place)
