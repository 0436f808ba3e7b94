"""A parameterization as plain TorchScript for FTorch, with a description of its arguments.

The file packs its arguments with the same code as a call does. It learns the lengths of core dims
when it is run, and so checks shapes itself. Only its `forward` is generated source.
"""

import io
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ftorch_dask._engine import shapes
from ftorch_dask._engine.job import Variable
from ftorch_dask._engine.packing import Pack, PackingContext, Split, Unpack, level_span
from ftorch_dask._engine.planning.variables import input_layouts, output_layouts
from ftorch_dask._io import storing
from ftorch_dask._io.export.wrapper import Arguments, Bounds, Results, Splitter
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.formats import dropout, exported, torchscript
from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._models.loaded import LoadedModel
from ftorch_dask._spec.arguments import Const, EntryList
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.spec import Spec

_INTERFACE_FILE = "ftorch_dask_interface.json"


def folded(archive: Archive, spec: Spec, packed: bool) -> bytes:
    """Give the bytes of one TorchScript module, with the spec folded in around the model."""
    if mapped := [var.name for var in spec.variables if var.maps]:
        raise ValueError(
            f"{mapped} are scaled by maps, and a file for Fortran cannot know which part of the "
            "grid it is given. Make each map an input, and scale with Derived."
        )
    spec = storing.with_stored_functions(spec, ("function", "transform"))
    model = LoadedModel(storing.storable_model(archive, spec), CPU, spec.keep_dropout)
    module = _Folded(spec, model, packed).eval()
    source = _forward_source(module, spec, model, packed)
    if spec.keep_dropout:
        dropout.in_layers(module)
    described = json.dumps(_interface(spec, module.arguments.sizes, packed), indent=1)
    try:
        return torchscript.write(torchscript.script(module, source), {_INTERFACE_FILE: described})
    except torchscript.UnavailableError:
        raise
    except Exception as error:
        message = f"{spec.name} and its spec do not compile to TorchScript: {error}"
        raise ValueError(message) from error


class _Folded(torch.nn.Module):
    """The model and the modules around it. Its `forward` is added when it is scripted."""

    def __init__(self, spec: Spec, model: LoadedModel, packed: bool) -> None:
        super().__init__()
        sizes = {dim: int(n) for dim, (n, _) in spec.declared_sizes().items()}
        trial, guessed = storing.trial_levels(spec)
        stored = {name: {"array": i} for i, name in enumerate(spec.inputs.names)}
        with storing.suggesting_sizes(guessed):
            entries = spec.inputs.unflattened(trial.sizes)
            inputs = input_layouts(entries, trial, stored, {name: {} for name in stored})
            outputs = output_layouts(spec.outputs.unflattened(trial.sizes), trial, {})
        fill = spec.missing in ("skip", "fill")
        context = PackingContext(len(spec.halo), CPU, fill, lambda frozen: frozen.function.module())
        pairs = zip(inputs, spec.inputs.signature.places, strict=True)
        taken = [
            model.input_dtype(at) if x.dtype is None else torch_dtype(x.dtype) for x, at in pairs
        ]
        made = [None if x.dtype is None else torch_dtype(x.dtype) for x in spec.outputs.variables]
        pack, unpack = Pack(inputs, taken, context), Unpack(outputs, made, context)
        levels = [level_span(x) for layout in inputs for x in layout.reads]
        self.model = exported.scriptable(model.exported) if model.exported else model.module
        self.arguments = Arguments(spec, pack, levels, sizes, _bounds(spec, model))
        self.results = Results(spec, list(outputs), unpack, self.arguments, packed)
        self.keys = list(spec.outputs.keys or [""])
        if packed:
            if not all(var.spatial for var in spec.variables) and spec.halo:
                raise ValueError("A variable that is not spatial has no place in a packed tensor.")
            if len(unknown := [dim for dim in spec.inputs.dims if dim not in sizes]) > 1:
                raise ValueError(
                    f"One packed tensor cannot tell the lengths of {unknown}: give sizes=."
                )
            whole = [Variable(name=x.name, core_dims=x.dims) for x in spec.inputs.listings.values()]
            self.splitter = Splitter(Split(whole, len(spec.halo)), sizes, unknown)


def _bounds(spec: Spec, model: LoadedModel) -> Bounds:
    """List the lengths that an exported program allows, since it loses its guards when scripted."""
    found = []
    for number, key in enumerate(spec.inputs.signature.places):
        if key in model.examples:
            bounds = [exported.bounds(model.exported, n) for n in model.examples[key].shape]
            message = f"{spec.name} was exported for axes whose lengths lie within {bounds}"
            found.append((number, bounds, message))
    return found


def _forward_source(module: _Folded, spec: Spec, model: LoadedModel, packed: bool) -> str:
    """Write `forward`. Users' names are stripped of symbols, so that they cannot become code."""
    names = [f"x{i}_{re.sub('[^A-Za-z0-9]', '_', x)}" for i, x in enumerate(spec.inputs.names)]
    signature, given = ", ".join(names), f"[{', '.join(names)}]"
    returned = ", ".join(f"outputs[{i}]" for i in range(len(spec.outputs.names)))
    if packed:
        signature, given, returned = "features", "self.splitter(features)", "outputs[0]"
    return (
        f"def forward(self, {signature}):\n"
        f"    tensors, variables, sizes = self.arguments({given})\n"
        f"    found = self.model({_arguments_source(module, spec, model)})\n"
        f"    outputs = self.results({_results_source(spec, model)}, variables, sizes)\n"
        f"    return {returned}\n"
    )


def _arguments_source(owner: _Folded, spec: Spec, model: LoadedModel) -> str:
    """Write the model's argument list. Each Const becomes an attribute of the `owner`."""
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
    if signature.keys:
        values = [f"{key}={value}" for key, value in zip(signature.keys, values, strict=True)]
    return ", ".join(values)


def _exported_places(spec: Spec, model: LoadedModel) -> list[Any]:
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


def _results_source(spec: Spec, model: LoadedModel) -> str:
    """Write an expression that lists the model's results, in the spec's order."""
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


def _interface(spec: Spec, sizes: Mapping[str, int], packed: bool) -> dict[str, Any]:
    def variables(side: EntryList) -> list[dict[str, Any]]:
        keys = ("name", "dims", "units", "at", "spatial")
        return [{key: getattr(var, key) for key in keys} for var in side.listings.values()]

    return {
        "name": spec.name,
        "packed": packed,
        "arguments": variables(spec.inputs),
        "results": variables(spec.outputs),
        "sizes": dict(sizes) | ({"batch": int(spec.fixed_batch)} if spec.fixed_batch else {}),
        "coords": {dim: list(map(str, labels)) for dim, labels in spec.coords.items()},
        "halo": {dim: width and int(width) for dim, width in spec.halo.items()},
        "missing": spec.missing,
        "state": dict(spec.state),
    }


def describe_interface(archive: Archive) -> str | None:
    """Describe the arguments and results of a file for Fortran. Give None for any other file."""
    with zipfile.ZipFile(io.BytesIO(archive.data)) as file:
        names = [x for x in file.namelist() if x.partition("/")[2] == f"extra/{_INTERFACE_FILE}"]
        if not names:
            return None
        record = json.loads(file.read(names[0]))
    packing = ", flattened and joined as (batch, features)" if record["packed"] else ""
    sizes, lines = record["sizes"], [f"{record['name']!r} for Fortran, in physical units"]
    for side in ("arguments", "results"):
        lines.append(f"{side.title()}{packing}:")
        for number, var in enumerate(record[side], 1):
            dims = ["batch", *var["dims"], *(record["halo"] if var.get("spatial", True) else ())]
            axes = ", ".join(f"{dim}={sizes[dim]}" if dim in sizes else dim for dim in dims)
            units = f" in {var['units']!r}" if var["units"] else ""
            point = f", at {var['at']}" if var.get("at", "T") != "T" else ""
            lines.append(f"    {number}: {var['name']!r} ({axes}){units}{point}")
    lines += [f"Order of {dim!r}: {x[0]} to {x[-1]}" for dim, x in record["coords"].items()]
    lines += [f"Pass {new!r} back as {old!r}" for new, old in record["state"].items()]
    lines += [f"Halo: {record['halo']}"] * bool(record["halo"])
    return "\n".join([*lines, f"Missing: {record['missing']}"])
