"""A parameterization as plain TorchScript for FTorch, with a description of its arguments.

The packing of a call is run once on `torch.fx` proxies, which leaves straight-line code to compile.
The file learns the lengths of core dims when it is run, and so checks shapes itself.
"""

import io
import json
import math
import re
import zipfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ftorch_dask._engine import packing, shapes
from ftorch_dask._engine.job import Job, Layout, Variable
from ftorch_dask._engine.packing import Pack, PackingContext, Unpack, one_step, require
from ftorch_dask._engine.planning.variables import input_layouts, output_layouts
from ftorch_dask._engine.trials import unobserved
from ftorch_dask._grids.geometry import Grid
from ftorch_dask._io import model_file
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.formats import dropout, exported, torchscript
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.loaded import LoadedModel
from ftorch_dask._spec.arguments import Const, EntryList
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.functions import within_bounds
from ftorch_dask._spec.horizontal import by_dim, ratio
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec

_INTERFACE_FILE = "ftorch_dask_interface.json"


def export_torchscript(archive: ModelArchive, spec: Spec, packed: bool) -> bytes:
    """Give the bytes of one TorchScript module, with the spec folded in around the model."""
    if mapped := [var.name for var in spec.variables if var.maps]:
        raise ValueError(
            f"{mapped} are scaled by maps, and a file for Fortran cannot know which part of the "
            "grid it is given. Make each map an input, and scale with Derived."
        )
    spec.inputs.require_units_for_a_host()
    spec = model_file.with_stored_functions(spec, ("function", "transform"))
    model = LoadedModel(model_file.storable_model(archive, spec), CPU, spec.keep_dropout)
    training = _in_training(spec, model)
    module = _Forward(spec, model).module(packed)
    described = json.dumps(_interface(spec, packed), indent=1)
    try:
        data = torchscript.write(torchscript.script(module), {_INTERFACE_FILE: described})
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
            plans = model_file.runnable_plans(spec, model)
        if not plans:
            raise ValueError(
                f"{spec.name} must run on dummy values for keep_dropout to reach all its dropout. "
                "Give the lengths of its core dims in sizes=, and see what check() says."
            )
    return dropout.in_training(model.module)


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Records calls on proxies. The tensors, text and modules that those need go in `root`."""

    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.root = torch.nn.Module()

    def create_arg(self, a: Any) -> Any:
        # TorchScript has no literal for NaN, and users' text must not become code.
        text = isinstance(a, str) and not (a.isascii() and a.isidentifier())
        if not (text or isinstance(a, Tensor) or (isinstance(a, float) and math.isnan(a))):
            return super().create_arg(a)
        setattr(self.root, name := f"constant{len(self.graph.nodes)}", a)
        return self.create_node("get_attr", name, (), {})

    def calling(self, module: torch.nn.Module) -> Callable[..., Any]:
        self.root.add_module(name := f"part{len(list(self.root.children()))}", module)
        return lambda *args, **kwargs: self.create_proxy("call_module", name, args, kwargs)


def _job(spec: Spec, tracer: _Tracer) -> Job:
    """Plan a call with no data, whose functions the `tracer` records."""
    names, (trial, guessed) = spec.inputs.names, model_file.trial_levels(spec)
    stored = {x: {"array": i} for i, x in enumerate(names)}
    every = range(len(spec.inputs.variables))
    made, fill = spec.outputs.all_variables, spec.missing == "fill"
    masks = [{"masks": spec.masking(var) if fill else every} for var in made]
    with model_file.suggesting_sizes(guessed):
        entries = spec.inputs.unflattened(trial.sizes)
        inputs = input_layouts(entries, trial, stored, {name: {} for name in names})
        outputs = output_layouts(spec.outputs, trial, masks)
    options = spec.missing, spec.fixed_batch, spec.keep_dropout, Options.read()
    job = Job(spec.name, (), Grid(), *options, spec.inputs.signature, *inputs, *outputs)

    def recorded(x: Any) -> Variable:
        return replace(x, function=x.function and tracer.calling(x.function.function.module()))

    return job.with_inputs(recorded).with_outputs(recorded)


class _Forward:
    """Records the file's `forward`. Its values are proxies, as are the `sizes` that it learns."""

    def __init__(self, spec: Spec, model: LoadedModel) -> None:
        self.spec, self.model, self.tracer, self.halo = spec, model, _Tracer(), len(spec.halo)
        self.declared = {dim: int(n) for dim, (n, _) in spec.declared_sizes().items()}
        self.job, self.sizes = _job(spec, self.tracer), dict[str, Any](self.declared)
        self.context = PackingContext(self.halo, CPU, spec.missing in ("skip", "fill"))

    def module(self, packed: bool) -> fx.GraphModule:
        spec, halo, variables = self.spec, self.halo, self.job.output_variables
        # Users' names are stripped of symbols, so that they cannot become code.
        names = [f"x{i}_{re.sub('[^A-Za-z0-9]', '_', x)}" for i, x in enumerate(spec.inputs.names)]
        names = ["features"] if packed else names
        given: Any = [self.tracer.create_proxy("placeholder", x, (), {}) for x in names]
        self.rows = int(spec.fixed_batch or 0) or given[0].size(0)
        self.data = self._read(self._split(given[0]) if packed else given)
        tensors, extras = self._packed()
        outputs = list(map(self._masked, variables, self._unpacked(self._found(tensors), extras)))
        pairs, axes = zip(outputs, variables, strict=True), list(range(-halo, 0))
        outputs = [y.squeeze(axes) if halo and x.extent == "point" else y for y, x in pairs]
        outputs = [packing.join_features(outputs, variables)] if packed else outputs
        returned = tuple(outputs) if len(outputs) > 1 else outputs[0]
        self.tracer.graph.output(self.tracer.create_arg(returned))
        return fx.GraphModule(self.tracer.root, self.tracer.graph, "Scheme").eval()

    def _split(self, x: Tensor) -> list[Tensor]:
        """Cut one tensor of features into whole variables. It can tell the length of one dim."""
        spec = self.spec
        if not all(var.spatial for var in spec.variables) and spec.halo:
            raise ValueError("A variable that is not spatial has no place in a packed tensor.")
        if len(unknown := [dim for dim in spec.inputs.dims if dim not in self.sizes]) > 1:
            raise ValueError(
                f"One packed tensor cannot tell the lengths of {unknown}: give sizes=."
            )
        whole = (Variable(name=x.name, core_dims=x.dims) for x in spec.inputs.listings.values())
        layout = Layout("concat", tuple(whole), ())
        misfit = "The tensor must be (batch, features), with the features that inspect lists"
        require(x.dim() == 2 + self.halo, misfit)
        for dim in unknown:
            self._learn(dim, layout, x.size(1))
            require(self.sizes[dim] > 0, misfit)
        require(x.size(1) == _features(layout, self.sizes), misfit)
        return packing.split(layout, x, self.sizes)

    def _learn(self, dim: str, layout: Layout, features: int) -> None:
        """Find the length of `dim` at which a tensor has this many features."""
        rest, one = (_features(layout, self.sizes | {dim: n}) for n in (0, 1))
        self.sizes[dim] = (features - rest) // (one - rest)

    def _read(self, given: list[Tensor]) -> list[Tensor]:
        """Check one tensor for each of the data's variables, and give one for each listing."""
        spec, sizes, cells, data = self.spec, self.sizes, list[int](), []
        listings, batch = list(spec.inputs.listings.values()), self.spec.fixed_batch
        for i, var in enumerate(listings):
            core = [f"{dim}={sizes[dim]}" if dim in self.declared else dim for dim in var.dims]
            axes = [f"batch={batch}" if batch else "batch", *core, *spec.halo_dims(var)]
            misfit = f"{var.name} must be ({', '.join(axes)}), with the others' lengths"
            if set(var.dims) - sizes.keys() or (self.halo and var.spatial and not cells):
                require(given[i].dim() == len(axes), misfit)
                sizes |= {d: given[i].size(n) for n, d in enumerate(var.dims, 1) if d not in sizes}
                cells = cells or packing.cells_of([given[i]], self.halo * var.spatial)
            shape = [self.rows, *(sizes[dim] for dim in var.dims)]
            require(given[i].size() == shape + cells * var.spatial, misfit)
            given[i] = given[i] if var.spatial else given[i].reshape(shape + [1] * self.halo)
        for read in self.job.reads:
            x = packing.align(given[read.array], listings[read.array].dims, read.core_dims)
            data.append(x := packing.on_levels(x, read))
            if spec.missing == "raise":
                require(x.isnan().any().logical_not().is_nonzero(), f"{read.name} has NaN")
        return data

    def _packed(self) -> tuple[list[Tensor], list[Tensor]]:
        """Give the model's tensors, and the extras."""
        job, model, layouts, dtypes = self.job, self.model, [], []
        for layout, place in zip(job.inputs, job.signature.places, strict=True):
            dtype = model.input_dtype(place) if layout.dtype is None else torch_dtype(layout.dtype)
            plain = not (self.context.fill or any(x.clip for x in layout.variables))
            plain &= bool(dtype and dtype.is_floating_point and layout.scaled)
            layouts.append(self._with_one_scale(layout) if plain else layout)
            dtypes.append(dtype)
        pack = Pack(replace(job, inputs=tuple(layouts)), dtypes, self.context)
        tensors, extras = pack(self.data.copy(), [], self.sizes)
        for i, place in enumerate(job.signature.places):
            # Fortran's arrays are column-major, and the model might write to them.
            x, fresh = tensors[i], job.inputs[i].scaled
            tensors[i] = x.contiguous() if fresh else x.clone(memory_format=torch.contiguous_format)
            if place in model.examples:  # an exported program loses its guards when scripted
                ends = [[*exported.bounds(model.exported, n)] for n in model.examples[place].shape]
                one_step(within_bounds)(x, ends, f"{job.name} was exported")
        return tensors, extras

    def _found(self, tensors: list[Tensor]) -> list[Tensor]:
        """Call the model, and give each of its results as (batch, *shape, *halo dims)."""
        spec, model, layouts, results = self.spec, self.model, self.job.outputs, []
        module = exported.portable(model.exported) if model.exported else model.module
        args, kwargs = _arguments(spec, model, tensors, self.tracer)
        found = _results(spec, model, self.tracer.calling(module)(*args, **kwargs))
        for layout, y in zip(layouts, found, strict=True):
            y = y.permute(shapes.inverse(layout.permute)) if layout.permute else y
            results.append(y if layout.spatial else y[(..., *[None] * self.halo)])
        for i, dim in spec.inference_order(self.sizes):
            self._learn(dim, layouts[i], _sample_size(results[i], self.rows, self.halo))
        for i, layout in enumerate(layouts):
            shape = packing.core_shape(layout.variables[0], self.sizes)
            shape = [len(layout.variables), *shape] if layout.kind == "stack" else shape
            shape = [_features(layout, self.sizes)] if layout.kind == "concat" else shape
            shape = [self.rows, *shape, *packing.cells_of([results[i]], self.halo)]
            names = ", ".join(x.name for x in layout.variables)
            misfit = f"{spec.name}'s result does not fit the dims of {names}"
            results[i] = _reshaped(results[i], shape, misfit)
        return results

    def _unpacked(self, results: list[Tensor], extras: list[Tensor]) -> list[Tensor]:
        layouts, made = [], self.spec.outputs.all_variables
        for layout in self.job.outputs:
            plain = layout.dtype is None and all(
                x.scale and not x.function for x in layout.variables
            )
            layouts.append(self._with_one_scale(layout) if plain else layout)
        if cells := packing.cells_of(results, self.halo):  # the model may have shrunk the field
            extras = [_trimmed(x, cells) for x in extras]
        dtypes = [None if var.dtype is None else torch_dtype(var.dtype) for var in made]
        unpack = Unpack(replace(self.job, outputs=tuple(layouts)), dtypes, self.context)
        return unpack(results, extras, [], self.sizes, self._masked)

    def _with_one_scale(self, layout: Layout) -> Layout:
        """Scale a Concat of columns as a whole, if its lengths are known.

        At the few columns that a host model passes, a call of torch costs more than its arithmetic.
        """
        dims = {dim for x in layout.variables for dim in x.core_dims}
        if layout.kind != "concat" or self.halo or dims - self.declared.keys():
            return layout
        scales = [(x.scale or (0, 1), x.shape) for x in layout.variables]
        parts = [[np.broadcast_to(x, shape).ravel() for x in scale] for scale, shape in scales]
        mean, std = np.concatenate(parts, 1, dtype=float)
        unscaled = tuple(replace(x, scale=None) for x in layout.variables)
        return replace(layout, variables=unscaled, whole=Variable(name="", scale=(mean, std)))

    def _masked(self, output: Variable, y: Tensor) -> Tensor:
        """Put NaN in an output wherever the inputs that it depends on are missing."""
        if not self.context.fill:
            return y

        def widening(number: int) -> Tensor:
            read: Any = self.job.reads[number]
            return packing.widening_index(self.sizes[read.core_dims[0]], list(read.levels.span))

        spec, cells = self.spec, packing.cells_of([y], self.halo)
        mask = packing.output_mask([self.data[i] for i in output.masks], self.job, output, widening)
        if cells and output.extent != "point":
            scales = zip(cells, (ratio(by_dim(spec.scale, dim)) for dim in spec.halo), strict=True)
            mask = _trimmed(mask, [n * x.denominator // x.numerator for n, x in scales])
        return _with_nan(y, packing.rescaled(mask, cells) if cells else mask)


def _features(layout: Layout, sizes: dict[str, Any]) -> int:
    return sum(math.prod(packing.core_shape(x, sizes)) for x in layout.variables)


def _arguments(spec: Spec, model: LoadedModel, tensors: list[Tensor], tracer: _Tracer) -> Any:
    """Give the model's positional and keyword arguments."""
    signature, values = spec.inputs.signature, {}
    types = {} if model.exported else torchscript.argument_types(model.module)
    for place, item in signature.items.items():
        x = tensors[item] if isinstance(item, int) else item.on(CPU)
        if isinstance(x, Tensor):  # a Const, which the model may write to
            x = tracer.create_proxy("call_method", "clone", (x,), {})
        # Python would pass an int as a float, and TorchScript does not.
        as_float = "float" in types.get(place[0] if isinstance(place, tuple) else place, "")
        values[place] = float(x) if as_float and isinstance(x, int) else x
    if model.exported:
        return [values[place] for place in _exported_places(spec, model)], {}
    if not all(key.isidentifier() for key in signature.keys or ()):
        raise ValueError(f"{signature.keys} are not the names of arguments.")
    constants = (values[place] for place, x in signature.items.items() if isinstance(x, Const))
    return signature.bound(tensors, lambda const: next(constants))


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


def _results(spec: Spec, model: LoadedModel, found: Any) -> list[Tensor]:
    """Pick the tensors out of what the model returned."""
    keys, count, names = spec.outputs.tensors.keys, len(spec.outputs.tensors.entries), None
    results: Any
    if model.exported:
        structure = model.exported.call_spec.out_spec
        results = [found[i] for i in range(structure.num_leaves)]
        names = tuple(places) if isinstance(places := structure.unflatten(results), dict) else None
    elif isinstance(results := torchscript.flat_results(model.module, found), str):
        if results == "DictType":
            if keys:
                return [found[key] for key in keys]
            if count > 1:
                raise ValueError(f"{spec.name} returns a dict, so make outputs a dict.")
            found = found.values()
        require(
            found.tracer.create_proxy("call_function", len, (found,), {}) == count,
            f"{spec.name} must return {count} tensors",
        )
        return [found[i] for i in range(count)]
    return shapes.in_order(spec.name, results, names, keys, count)


def _interface(spec: Spec, packed: bool) -> dict[str, Any]:
    def variables(side: EntryList) -> list[dict[str, Any]]:
        keys = ("name", "dims", "units", "at", "spatial")
        return [{key: getattr(var, key) for key in keys} for var in side.listings.values()]

    sizes = {dim: int(n) for dim, (n, _) in spec.declared_sizes().items()}
    return {
        "name": spec.name,
        "packed": packed,
        "arguments": variables(spec.inputs),
        "results": variables(spec.outputs),
        "sizes": sizes | ({"batch": int(spec.fixed_batch)} if spec.fixed_batch else {}),
        "coords": {dim: list(map(str, labels)) for dim, labels in spec.coords.items()},
        "halo": {dim: width and int(width) for dim, width in spec.halo.items()},
        "missing": spec.missing,
        "state": dict(spec.state),
    }


def describe_interface(archive: ModelArchive) -> str | None:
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


@one_step
def _sample_size(y: Tensor, rows: int, halo: int) -> int:
    """Count the values that a result has for one sample, or for one horizontal cell."""
    lengths, total = y.shape[: y.dim() - halo], 1
    for length in lengths if rows > 0 else lengths[1:]:  # one column may have lost its batch axis
        total *= length
    return total // max(rows, 1)


@one_step
def _reshaped(y: Tensor, shape: list[int], message: str) -> Tensor:
    """Let axes of length 1 come or go. A reshape alone would accept a transposed result."""
    if list(y.shape) == shape:
        return y
    assert y.squeeze().shape == y.new_empty([1]).expand(shape).squeeze().shape, message
    return y.reshape(shape)


@one_step
def _trimmed(x: Tensor, cells: list[int]) -> Tensor:
    """Cut the halo axes down to the `cells` in their middle."""
    for i, kept in enumerate(cells):
        axis = i - len(cells)
        x = x.narrow(axis, (x.size(axis) - kept) // 2, kept) if x.size(axis) > kept else x
    return x


@one_step
def _with_nan(y: Tensor, mask: Tensor) -> Tensor:
    y = y if y.is_floating_point() or y.is_complex() else y.double()
    return y.masked_fill(mask, float("nan"))
