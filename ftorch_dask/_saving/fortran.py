"""A parameterization as plain TorchScript, for FTorch.

The packing is that of a call, compiled. The file learns the lengths of core dims when it is run, so
it checks shapes itself, and only its signature and its call of the model are generated source.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ftorch_dask._formats import dropout, exported, torchscript
from ftorch_dask._formats.archive import Archive
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._plan.slots import input_slots, output_slots
from ftorch_dask._saving import functions, interface
from ftorch_dask._saving.wrapper import Arguments, Bounds, Joiner, Results, Splitter
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.packing import Layout
from ftorch_dask._spec.side import Side
from ftorch_dask._spec.signature import Const
from ftorch_dask._spec.spec import Spec
from ftorch_dask._step import shapes
from ftorch_dask._step.job import Field, Slot
from ftorch_dask._step.layouts import Builder

CPU = torch.device("cpu")


class Folded(torch.nn.Module):
    """Its `forward` is defined once it has been scripted."""

    def __init__(self, spec: Spec, model: Loaded, seen: Mapping[str, int], packed: bool) -> None:
        super().__init__()
        inputs, outputs, sizes = _slots(spec, seen)
        builder = Builder(len(spec.halo), CPU, lambda frozen: frozen.function.module())
        pairs = zip(inputs, spec.inputs.signature.places, strict=True)
        taken = [
            model.input_dtype(at) if x.dtype is None else torch_dtype(x.dtype) for x, at in pairs
        ]
        made = [None if x.dtype is None else torch_dtype(x.dtype) for x in spec.outputs.variables]
        pack = builder.pack(inputs, taken, spec.missing in ("skip", "fill"))
        levels = [list(x.levels.span if x.levels else ()) for slot in inputs for x in slot.reads]
        self.model = exported.scriptable(model.exported) if model.exported else model.module
        self.arguments = Arguments(spec, pack, levels, sizes, _bounds(spec, model))
        self.results = Results(spec, builder.unpack(outputs, made), self.arguments)
        self.keys = list(spec.outputs.keys or [""])
        self.call = _arguments(self, spec, model)
        if packed:
            if not all(var.spatial for var in spec.variables) and spec.halo:
                raise ValueError("A variable that is not spatial has no place in a packed tensor.")
            if len(unknown := [dim for dim in spec.inputs.dims if dim not in sizes]) > 1:
                raise ValueError(
                    f"One packed tensor cannot tell the lengths of {unknown}: give sizes=."
                )
            self.splitter = Splitter(_whole(spec.inputs, builder), sizes, unknown, len(spec.halo))
            self.joiner = Joiner(_whole(spec.outputs, builder), len(spec.halo))


def folded(archive: Archive, spec: Spec, seen: Mapping[str, int], packed: bool) -> bytes:
    """`seen` has the lengths of core dims in the latest call, at which functions can be tried."""
    if mapped := [var.name for var in spec.variables if var.maps]:
        raise ValueError(
            f"{mapped} are scaled by maps, and a file for Fortran cannot know which part of the "
            "grid it is given. Make each map an input, and scale with Derived."
        )
    spec = functions.with_stored_functions(spec, seen, ("function", "transform"))
    model = Loaded(archive.with_dropout() if spec.keep_dropout else archive, CPU)
    module = Folded(spec, model, seen, packed).eval()
    if spec.keep_dropout:
        dropout.in_layers(module)
    source = _forward(spec, model, module.call, packed)
    described = json.dumps(interface.describe(spec, module.arguments.sizes, packed), indent=1)
    try:
        return torchscript.write(torchscript.script(module, source), {interface.FILE: described})
    except torchscript.UnavailableError:
        raise
    except Exception as error:
        message = f"{spec.name} and its spec do not compile to TorchScript: {error}"
        raise ValueError(message) from error


def _slots(
    spec: Spec, seen: Mapping[str, int]
) -> tuple[Sequence[Slot], Sequence[Slot], dict[str, int]]:
    """Lay the spec out at trial lengths, and give the lengths that the file must insist on."""
    matched, guessed = functions.trial_levels(spec, seen)
    # A variable that is listed twice comes in the first units that it was given.
    attrs = {name: {"units": var.units} for name, var in interface.listings(spec.inputs).items()}
    try:
        inputs = input_slots(spec.inputs.unflattened(matched.sizes), matched, attrs)
        outputs = output_slots(spec.outputs.unflattened(matched.sizes), matched)
    except ValueError as error:
        raise functions.hinted(error, guessed) from error.__cause__
    return inputs, outputs, {dim: int(n) for dim, (n, _) in spec.declared_sizes().items()}


def _whole(side: Side, builder: Builder) -> Layout:
    """Lay out each of a side's variables once, whole and as it is."""
    fields = (Field(0, var.dims, ()) for var in interface.listings(side).values())
    return Layout("concat", [builder.variable(field, 0, None) for field in fields], [], [], True)


def _bounds(spec: Spec, model: Loaded) -> Bounds:
    """As TorchScript, an exported program has lost its guards on shapes."""
    found = []
    for number, key in enumerate(spec.inputs.signature.places):
        if key in model.examples:
            bounds = [exported.bounds(model.exported, n) for n in model.examples[key].shape]
            message = f"{spec.name} was exported for axes whose lengths lie within {bounds}"
            found.append((number, bounds, message))
    return found


def _forward(spec: Spec, model: Loaded, call: str, packed: bool) -> str:
    """Users' names reach this source only with every symbol removed."""
    names = [f"x{i}_{re.sub('[^A-Za-z0-9]', '_', x)}" for i, x in enumerate(spec.inputs.names)]
    signature, given = ", ".join(names), f"[{', '.join(names)}]"
    returned = ", ".join(f"outputs[{i}]" for i in range(len(spec.outputs.names)))
    if packed:
        signature, given, returned = "features", "self.splitter(features)", "self.joiner(outputs)"
    return (
        f"def forward(self, {signature}):\n"
        f"    tensors, variables, sizes = self.arguments({given})\n"
        f"    found = self.model({call})\n"
        f"    outputs = self.results({_results(spec, model)}, variables, sizes)\n"
        f"    return {returned}\n"
    )


def _arguments(owner: torch.nn.Module, spec: Spec, model: Loaded) -> str:
    """Spell the model's arguments. Each Const becomes an attribute of the `owner`."""
    signature, spelled = spec.inputs.signature, {}
    types = {} if model.exported else torchscript.argument_types(model.module)
    for place, item in signature.items.items():
        spelled[place] = f"tensors[{item}]"
        if isinstance(item, Const):
            name, value = f"constant{len(spelled)}", item.on(CPU)
            if isinstance(value, torch.Tensor):
                owner.register_buffer(name, value)
            else:  # Python would pass an int as a float, and TorchScript does not
                key = place[0] if isinstance(place, tuple) else place
                setattr(owner, name, float(value) if "float" in types.get(key, "") else value)
            spelled[place] = f"self.{name}" + ".clone()" * isinstance(value, torch.Tensor)
    if model.exported:
        return ", ".join(spelled[place] for place in _exported_places(spec, model))
    if not all(key.isidentifier() for key in signature.keys or ()):
        raise ValueError(f"{signature.keys} are not the names of arguments.")
    texts = iter(spelled.values())
    values = [
        f"[{', '.join(next(texts) for _ in x)}]" if isinstance(x, tuple) else next(texts)
        for x in signature.arguments
    ]
    return ", ".join(
        map("=".join, zip(signature.keys, values, strict=True)) if signature.keys else values
    )


def _exported_places(spec: Spec, model: Loaded) -> list[Any]:
    """List the tensors that an exported program takes. Any other argument is baked into it."""
    items, taken = spec.inputs.signature.items, exported.by_argument(model.exported)
    if items.keys() != taken.keys():
        raise ValueError(
            f"inputs has the arguments {list(items)}, but {spec.name} has {list(taken)}."
        )
    for place, example in taken.items():
        item = items[place]
        value = item.value if isinstance(item, Const) else None
        if not isinstance(example, torch.Tensor) and (hasattr(value, "shape") or value != example):
            raise ValueError(
                f"{spec.name} was exported with {example!r} as its argument {place!r}."
            )
    return list(model.examples)


def _results(spec: Spec, model: Loaded) -> str:
    """Spell a list of the model's results, in the spec's order."""
    keys, count, names = spec.outputs.keys, len(spec.outputs.entries), None
    paths: Sequence[str]
    if model.exported:
        structure = model.exported.call_spec.out_spec
        paths = [f"[{i}]" for i in range(structure.num_leaves)]
        names = tuple(places) if isinstance(places := structure.unflatten(paths), dict) else None
    elif (paths := torchscript.result_paths(model.module)) == "DictType":
        if not keys and count > 1:
            raise ValueError(f"{spec.name} returns a dict, so make outputs a dict.")
        return "[found[key] for key in self.keys]" if keys else "found.values()"
    elif paths == "ListType":
        return "found"
    picks = shapes.in_order(spec.name, list(paths), names, keys, count)
    return f"[{', '.join(f'found{path}' for path in picks)}]"
