"""A parameterization as plain TorchScript, for FTorch.

The packing is that of a call, compiled. The file learns the lengths of core dims when it is run, so
it checks shapes itself, and only its signature and its call of the model are generated source.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

from ftorch_dask._formats import exported, torchscript
from ftorch_dask._formats.archive import Archive
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._plan import levels
from ftorch_dask._plan.slots import slot
from ftorch_dask._saving.wrapper import Arguments, Results
from ftorch_dask._spec import units
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.entries import members
from ftorch_dask._spec.packing import Layout
from ftorch_dask._spec.spec import Spec
from ftorch_dask._step import shapes
from ftorch_dask._step.layouts import layout

CPU = torch.device("cpu")


class Folded(torch.nn.Module):
    """Its `forward` is defined once it has been scripted."""

    def __init__(self, spec: Spec, model: Loaded) -> None:
        super().__init__()
        inputs, outputs = _layouts(spec, model)
        self.model = exported.scriptable(model.exported) if model.exported else model.module
        self.arguments = Arguments(spec, inputs, _bounds(spec, model))
        self.results = Results(spec, outputs)
        self.keys = list(spec.outputs.keys or [""])


def folded(archive: Archive, spec: Spec) -> bytes:
    model = Loaded(archive, CPU)
    module, source = Folded(spec, model).eval(), _forward(spec, model)
    try:
        return torchscript.write(torchscript.script(module, source))
    except torchscript.UnavailableError:
        raise
    except Exception as error:
        message = f"{spec.name} and its spec do not compile to TorchScript: {error}"
        raise ValueError(message) from error


def _layouts(spec: Spec, model: Loaded) -> tuple[list[Layout], list[Layout]]:
    # A variable that is listed twice comes in the first units that it was given.
    given = {var.name: var.units for var in spec.inputs.variables[::-1] if var.units}
    conversions = {
        var: units.conversion(var.name, {"units": given.get(var.name)}, var.units)
        for var in spec.inputs.variables
    }
    matched, found = levels.match(spec, None, {}), []  # type: ignore[arg-type]
    for side in (spec.inputs, spec.outputs):
        output, layouts = side is spec.outputs, []
        for key, entry in zip(side.places, side.entries, strict=True):
            each = slot(entry, side.names, matched, None if output else conversions)
            dtypes: list[Any] = [var.dtype if output else each.dtype for var in members(entry)]
            default = None if output else model.input_dtype(key)
            dtypes = [default if dtype is None else torch_dtype(dtype) for dtype in dtypes]
            layouts.append(layout(each, side.names, dtypes, len(spec.halo), CPU, output=output))
        found.append(layouts)
    return found[0], found[1]


def _bounds(spec: Spec, model: Loaded) -> list[tuple[int, list[tuple[int, int]], str]]:
    """As TorchScript, an exported program has lost its guards on shapes."""
    found = []
    for number, key in enumerate(spec.inputs.places):
        if key in model.examples:
            bounds = [exported.bounds(model.exported, n) for n in model.examples[key].shape]
            message = f"{spec.name} was exported for axes whose lengths lie within {bounds}"
            found.append((number, bounds, message))
    return found


def _forward(spec: Spec, model: Loaded) -> str:
    """Users' names reach this source only with every symbol removed."""
    names = [f"x{i}_{re.sub('[^A-Za-z0-9]', '_', x)}" for i, x in enumerate(spec.inputs.names)]
    outputs = (f"outputs[{i}]" for i in range(len(spec.outputs.names)))
    return (
        f"def forward(self, {', '.join(names)}):\n"
        f"    tensors, variables, sizes = self.arguments([{', '.join(names)}])\n"
        f"    found = self.model({', '.join(_arguments(spec, model))})\n"
        f"    outputs = self.results({_results(spec, model)}, variables, sizes)\n"
        f"    return {', '.join(outputs)}\n"
    )


def _arguments(spec: Spec, model: Loaded) -> list[str]:
    keys, tensors = spec.inputs.keys, [f"tensors[{i}]" for i in range(len(spec.inputs.entries))]
    if not keys:
        return tensors
    if not model.exported:
        if not all(key.isidentifier() for key in keys):
            raise ValueError(f"{keys} are not the names of arguments.")
        return [f"{key}={tensor}" for key, tensor in zip(keys, tensors, strict=True)]
    if set(keys) != set(names := list(model.exported.call_spec.in_spec.child(1).context)):
        raise ValueError(f"inputs has the keys {list(keys)}, but {spec.name} has {names}.")
    return [tensors[keys.index(name)] for name in names]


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
