"""A parameterization as plain TorchScript for FTorch, with a description of its arguments.

The file packs its arguments with the same code as a call does. It learns the lengths of core dims
when it is run, and so checks shapes itself. Only its `forward` is generated source.

TorchScript compiles them, so they keep to its subset of Python, and their errors are assertions.
"""

import io
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ftorch_dask._engine import packing, shapes
from ftorch_dask._engine.job import Layout, Variable
from ftorch_dask._engine.packing import (
    Pack,
    PackingContext,
    Split,
    Unpack,
    core_shapes,
    level_span,
    product,
    shape_of,
)
from ftorch_dask._engine.planning.variables import input_layouts, output_layouts
from ftorch_dask._engine.trials import unobserved
from ftorch_dask._io.model_file import (
    runnable_plans,
    storable_model,
    suggesting_sizes,
    trial_levels,
    with_stored_functions,
)
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.formats import dropout, exported, torchscript
from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._models.loaded import LoadedModel
from ftorch_dask._spec.arguments import Const, EntryList, dims_of
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.entries import members
from ftorch_dask._spec.horizontal import by_dim, ratio
from ftorch_dask._spec.spec import Spec

_INTERFACE_FILE = "ftorch_dask_interface.json"
# A tensor's number, the least and greatest length of each axis, and the message if it has others.
Bounds = list[tuple[int, list[tuple[int, int]], str]]


def export_torchscript(archive: Archive, spec: Spec, packed: bool) -> bytes:
    """Give the bytes of one TorchScript module, with the spec folded in around the model."""
    if mapped := [var.name for var in spec.variables if var.maps]:
        raise ValueError(
            f"{mapped} are scaled by maps, and a file for Fortran cannot know which part of the "
            "grid it is given. Make each map an input, and scale with Derived."
        )
    spec = with_stored_functions(spec, ("function", "transform"))
    model = LoadedModel(storable_model(archive, spec), CPU, spec.keep_dropout)
    training = _in_training(spec, model)
    module = _Folded(spec, model, packed).eval()
    source = _forward_source(module, spec, model, packed)
    described = json.dumps(_interface(spec, module.arguments.sizes, packed), indent=1)
    try:
        data = torchscript.write(torchscript.script(module, source), {_INTERFACE_FILE: described})
    except torchscript.UnavailableError:
        raise
    except Exception as error:
        message = f"{spec.name} and its spec do not compile to TorchScript: {error}"
        raise ValueError(message) from error
    return dropout.despite_eval(data, training) if training else data


def _in_training(spec: Spec, model: LoadedModel) -> set[str]:
    """Name the classes that keep_dropout puts in training mode, which only a trial can tell."""
    if model.module not in dropout.UNTRIED:
        return set()
    if torchscript.reads_training(model.module):
        with unobserved():
            plans = runnable_plans(spec, model)
        if not plans:
            raise ValueError(
                f"{spec.name} must run on dummy values for keep_dropout to reach all its dropout. "
                "Give the lengths of its core dims in sizes=, and see what check() says."
            )
    return dropout.in_training(model.module)


class _Folded(torch.nn.Module):
    """The model and the modules around it. Its `forward` is added when it is scripted."""

    def __init__(self, spec: Spec, model: LoadedModel, packed: bool) -> None:
        super().__init__()
        sizes = {dim: int(n) for dim, (n, _) in spec.declared_sizes().items()}
        trial, guessed = trial_levels(spec)
        stored = {name: {"array": i} for i, name in enumerate(spec.inputs.names)}
        with suggesting_sizes(guessed):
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
        self.model = exported.portable(model.exported) if model.exported else model.module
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


class Arguments(torch.nn.Module):
    """Check one tensor for each variable, learn the lengths of dims from them, and pack them.

    A spec may list a variable more than once. Each listing has its own `levels`.
    """

    dims: list[list[str]]
    listed_dims: list[list[str]]
    levels: list[list[int]]
    sizes: dict[str, int]
    bounds: Bounds

    def __init__(
        self, spec: Spec, pack: Pack, levels: list[list[int]], sizes: dict[str, int], bounds: Bounds
    ) -> None:
        super().__init__()
        first = spec.inputs.listings
        self.pack, self.levels, self.sizes, self.bounds = pack, levels, sizes, bounds
        self.names = spec.inputs.names
        self.dims = [list(first[name].dims) for name in self.names]
        self.spatial = [first[name].spatial for name in self.names]
        self.sources = [self.names.index(var.name) for var in spec.inputs.variables]
        self.listed_dims = [list(var.dims) for var in spec.inputs.variables]
        self.rows, self.halo = int(spec.fixed_batch or 0), len(spec.halo)
        self.refuses_nan = spec.missing == "raise"
        self.misfits, batch = [], f"batch={self.rows}" if self.rows else "batch"
        for name, dims in zip(self.names, self.dims, strict=True):
            core = [f"{dim}={self.sizes[dim]}" if dim in self.sizes else dim for dim in dims]
            axes = ", ".join([batch, *core, *spec.halo_dims(first[name])])
            self.misfits.append(f"{name} must be ({axes}), with the others' lengths")

    def forward(self, given: list[Tensor]) -> tuple[list[Tensor], list[Tensor], dict[str, int]]:
        sizes, rows = self.sizes.copy(), self.rows if self.rows > 0 else given[0].size(0)
        given, fields = given.copy(), given[:0]  # TorchScript knows the type of an empty slice
        for i, spatial in enumerate(self.spatial):
            ndim = 1 + len(self.dims[i]) + (self.halo if spatial else 0)
            assert given[i].dim() == ndim, self.misfits[i]
            if spatial:
                fields.append(given[i])
        for i, spatial in enumerate(self.spatial):
            x = given[i] if spatial else given[i].reshape(list(given[i].shape) + [1] * self.halo)
            core = [sizes.setdefault(dim, x.size(1 + j)) for j, dim in enumerate(self.dims[i])]
            shape = shape_of(rows, core, fields[0] if spatial else x, self.halo)
            assert list(x.shape) == shape, self.misfits[i]
            given[i] = x
        variables: list[Tensor] = []
        for i, source in enumerate(self.sources):
            x = packing.align(given[source], self.dims[source], self.listed_dims[i])
            x = packing.on_levels(x, self.levels[i])
            assert not (self.refuses_nan and bool(x.isnan().any())), f"{self.names[source]} has NaN"
            variables.append(x)
        packed = self.pack(variables.copy(), variables[:0], sizes)
        # Copy, since Fortran's arrays are column-major, and the model might write to them.
        tensors = [x.clone(memory_format=torch.contiguous_format) for x in packed]
        for number, bounds, message in self.bounds:
            shape = tensors[number].shape
            assert len(shape) == len(bounds), message
            for axis, (least, most) in enumerate(bounds):
                assert least <= shape[axis] and shape[axis] <= most, message
        return tensors, variables, sizes


class Results(torch.nn.Module):
    """Learn the lengths of new dims from the model's results, check those, and unpack them."""

    permutes: list[list[int]]
    entry_dims: list[list[list[str]]]
    entry_levels: list[list[list[int]]]
    dims: list[list[str]]
    levels: list[list[int]]
    output_dims: list[list[str]]
    masked_by: list[list[int]]
    scales: list[tuple[int, int]]
    unknowns: list[tuple[int, str]]

    def __init__(
        self, spec: Spec, layouts: list[Layout], unpack: Unpack, arguments: Arguments, packed: bool
    ) -> None:
        super().__init__()
        self.unpack, self.packed, self.kinds = unpack, packed, [x.kind for x in layouts]
        self.entry_dims = [[list(x.core_dims) for x in each.variables] for each in layouts]
        self.entry_levels = [list(map(packing.level_span, each.variables)) for each in layouts]
        self.permutes = [list(x.permute or ()) for x in layouts]
        self.has_halo = [x.spatial for x in layouts]
        self.halo, self.missing = len(spec.halo), spec.missing
        self.dims, self.levels = arguments.listed_dims, arguments.levels
        self.output_dims = [list(var.dims) for var in spec.outputs.variables]
        self.masked_by = [
            spec.masking(var) if spec.missing == "fill" else list(range(len(self.dims)))
            for var in spec.outputs.variables
        ]
        self.spatial = [var.spatial for var in spec.outputs.variables]
        self.scales = [ratio(by_dim(spec.scale, dim)).as_integer_ratio() for dim in spec.halo]
        self.unknowns = spec.inference_order(
            {*dims_of(spec.inputs.all_variables), *arguments.sizes}
        )
        self.miscount = f"{spec.name} must return {len(self.kinds)} tensors"
        names = (", ".join(var.name for var in members(x)) for x in spec.outputs.entries)
        self.misfits = [f"{spec.name}'s result does not fit the dims of {each}" for each in names]

    def forward(
        self, found: list[Tensor], given: list[Tensor], sizes: dict[str, int]
    ) -> list[Tensor]:
        assert len(found) == len(self.kinds), self.miscount
        rows, results = given[0].size(0), found.copy()
        for i, permute in enumerate(self.permutes):
            if len(permute) > 0:
                results[i] = results[i].permute([permute.index(x) for x in range(len(permute))])
            if not self.has_halo[i]:
                results[i] = results[i].reshape(list(results[i].shape) + [1] * self.halo)
        for number, dim in self.unknowns:
            y = results[number]  # with no columns, a reshape cannot count the features
            features = -1 if rows > 0 else product(list(y.shape[1 : y.dim() - self.halo]))
            y = y.reshape(shape_of(rows, [features], y, self.halo))
            dims, levels = self.entry_dims[number], self.entry_levels[number]
            sizes[dim] = _length(dim, dims, levels, sizes, y.size(1))
        for i, kind in enumerate(self.kinds):
            y, shapes = results[i], core_shapes(self.entry_dims[i], self.entry_levels[i], sizes)
            shape = [len(shapes)] + shapes[0]
            if kind == "concat":
                shape = [sum([product(each) for each in shapes])]
            shape = shape_of(rows, shape, y, self.halo)
            # A reshape alone would accept a transposed result. Axes of length 1 may come or go.
            wanted = y.new_empty([1]).expand(shape).squeeze().shape
            assert y.squeeze().shape == wanted, self.misfits[i]
            results[i] = y.reshape(shape)
        outputs = self.unpack(results, results[:0], sizes)
        for i, spatial in enumerate(self.spatial):
            y = outputs[i]
            y = self._masked(y, i, given, sizes) if self.missing in ["skip", "fill"] else y
            outputs[i] = y if spatial else y.reshape(y.shape[: y.dim() - self.halo])
        return [packing.join_features(outputs, self.halo)] if self.packed else outputs

    def _masked(self, y: Tensor, number: int, given: list[Tensor], sizes: dict[str, int]) -> Tensor:
        """Put NaN in an output wherever the inputs that it depends on are missing."""
        inputs, fill = self.masked_by[number], self.missing == "fill"
        indices: list[Tensor | None] = []
        for i in inputs:
            if len(self.levels[i]) > 0:
                indices.append(packing.widening_index(self.levels[i], sizes[self.dims[i][0]]))
            else:
                indices.append(None)
        values, dims = [given[i] for i in inputs], [self.dims[i] for i in inputs]
        mask = packing.output_mask(values, dims, indices, self.output_dims[number], fill)
        for i, (up, down) in enumerate(self.scales):  # the model may have shrunk the field
            axis = i - self.halo
            kept = y.size(axis) * down // up
            if self.spatial[number] and mask.size(axis) > 1:
                mask = mask.narrow(axis, (mask.size(axis) - kept) // 2, kept)
        mask = packing.rescaled(mask, packing.cells_of([y], self.halo))
        y = y if y.is_floating_point() or y.is_complex() else y.double()
        return y.masked_fill(mask, float("nan"))


class Splitter(torch.nn.Module):
    """Cut one tensor of features into whole variables. It can learn the length of one dim."""

    sizes: dict[str, int]
    unknown: list[str]

    def __init__(self, split: Split, sizes: dict[str, int], unknown: list[str]) -> None:
        super().__init__()
        self.split, self.sizes, self.unknown = split, sizes, unknown
        self.misfit = "The tensor must be (batch, features), with the features that inspect lists"

    def forward(self, x: Tensor) -> list[Tensor]:
        assert x.dim() == 2 + self.split.halo, self.misfit
        sizes, dims, levels = self.sizes.copy(), self.split.dims, self.split.levels
        for dim in self.unknown:
            sizes[dim] = max(1, _length(dim, dims, levels, sizes, x.size(1)))
        features = sum([product(shape) for shape in core_shapes(dims, levels, sizes)])
        assert x.size(1) == features, self.misfit
        return self.split(x, sizes)


def _length(
    dim: str, dims: list[list[str]], levels: list[list[int]], sizes: dict[str, int], total: int
) -> int:
    """Give the length of `dim` at which these variables have `total` features between them."""
    rest, each = 0, 0
    for i, shape in enumerate(core_shapes(dims, levels, sizes)):
        rest += 0 if dim in dims[i] else product(shape)
        each += product(shape) if dim in dims[i] else 0
    return (total - rest) // each
