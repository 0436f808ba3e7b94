"""One batch through the model, forward or backward: physical variables in, and a batch out."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ftorch_dask._engine import packing, shapes
from ftorch_dask._engine.job import Derivative, Job, LevelSelection, Variable
from ftorch_dask._grids.geometry import Window, inner_cells
from ftorch_dask._models.compare import differing, repeats_itself
from ftorch_dask._models.loaded import Keys, LoadedModel
from ftorch_dask._spec.dtypes import storage_dtype, torch_dtype
from ftorch_dask._spec.errors import ModelError

Tensors = Sequence[torch.Tensor]
Call = Callable[[Tensors], tuple[list[torch.Tensor], Keys]]


def model_dtype(job: Job, model: LoadedModel | None, index: int) -> torch.dtype:
    """Choose an input tensor's dtype: the spec's, else the model's, else the data's."""
    layout = job.inputs[index]
    if layout.dtype is not None:
        dtype: torch.dtype | None = torch_dtype(layout.dtype)
    elif model:
        dtype = model.input_dtype(job.signature.places[index])
    else:  # with no model yet, use what a new module's weights will have
        dtype = torch.get_default_dtype()
    names = " or ".join(repr(x.name) for x in layout.reads)
    data = np.result_type(*[x.dtype for x in layout.reads] or [np.dtype("f4")])
    if (layout.scaled or layout.has_noise) and data.kind not in "fc":
        data = np.dtype("float32")
    dtype = dtype or torch_dtype(data)
    narrowed = layout.dtype is None and data == "float64" and dtype != torch.float64
    if narrowed and model and model.partly_double and not layout.scaled:
        raise TypeError(
            f"{names} is float64, and {job.name} has both float64 and {dtype} weights, "
            "so it may rely on that precision. Say which it takes, with dtype= in the Var."
        )
    if data.kind == "c" and not dtype.is_complex:
        raise TypeError(f"{names} is complex, but {job.name} takes {dtype}.")
    return dtype


class Packer:
    """Makes a model's tensors, of `model_dtypes`, from a batch of physical variables.

    The batch has a tensor for each of `job.reads`, of `dtypes` and on the device `home`.
    """

    def __init__(self, job: Job, model_dtypes: Sequence[torch.dtype], home: torch.device) -> None:
        self.job, self.model_dtypes, self.home = job, model_dtypes, home
        self.sizes = {str(dim): n for dim, n in job.core_sizes.items()}
        self.context = packing.PackingContext(len(job.halos), home, job.missing == "fill")
        self.dtypes = [
            self._read_as(variable, storage_dtype(dtype))
            for layout, dtype in zip(job.inputs, model_dtypes, strict=True)
            for variable in layout.reads
        ]
        extras = job.input_variables[len(self.dtypes) :]
        self.dtypes += [self._read_as(x, np.dtype("f8")) for x in extras]
        self.dtypes += [each.dtype for each in job.maps]

    @cached_property
    def pack(self) -> packing.Pack:
        return packing.Pack(self.job, self.model_dtypes, self.context)

    def packed(self, data: Tensors) -> tuple[list[torch.Tensor], ...]:
        """Give the model's tensors, the extras and the outputs' maps. Only scaling makes a copy."""
        count = len(self.job.input_variables)
        maps = list(data[count:])
        return *self.pack(list(data[:count]), maps, self.sizes), maps

    def _read_as(self, variable: Variable, model: np.dtype) -> np.dtype:
        """Choose a dtype that holds the data, a constant boundary and a gradient without loss."""
        stored = variable.dtype
        if vector := variable.component:  # which may be read from its other component
            others = (x.dtype for x in self.job.reads if x.array == vector.other)
            stored = np.result_type(stored, *others)
        if self.job.grid.has_constants or vector:
            exact = model.kind == stored.kind == "f" and not variable.offset
            return np.result_type(stored, model if exact else "f8")
        if model.kind != "f":
            return stored
        least = "float64" if stored.kind in "iub" else model if self.job.derivative else "float32"
        return np.result_type(stored, least)


class ForwardPass(Packer):
    """Turns a batch of `job.reads` into a tensor for each of the job's output variables.

    `call` runs the model on its packed arguments, and `where` names the data in an error.
    """

    def __init__(
        self, job: Job, model: LoadedModel, home: torch.device, where: object, call: Call
    ) -> None:
        super().__init__(job, [model_dtype(job, model, i) for i in range(len(job.inputs))], home)
        self.model, self._where, self._call = model, where, call

    def __call__(self, data: Tensors, windows: Sequence[Window] = (), mask: bool = True) -> Tensors:
        """Run the model on tiles with these `windows`. With `mask`, land is NaN in the results."""
        job, (tensors, extras, maps) = self.job, self.packed(data)
        tensors = [x.to(self.model.device) for x in tensors]
        try:
            found = self._call(tensors)
        except Exception as error:
            message = shapes.failure(job, [x.shape for x in tensors], error, str(self._where))
            raise ModelError(message) from error
        results = [y.to(self.home) for y in shapes.conformed(job, found, len(data[0]), windows)]
        pairs, inner = zip(job.extras, extras, strict=True), inner_cells(windows)
        extras = [y[inner] if windows and x.extent == "window" else y for x, y in pairs]

        def masked(output: Variable, y: torch.Tensor) -> torch.Tensor:
            masks = self.masks(data, windows, [output])
            return y.masked_fill(masks[0], math.nan) if masks else y

        results = self.unpack(results, extras, maps, self.sizes, masked)
        if mask and (masks := self.masks(data, windows)):
            return [y.masked_fill(m, math.nan) for y, m in zip(results, masks, strict=True)]
        return results

    def unmasked(self, data: Tensors, windows: Sequence[Window] = ()) -> Tensors:
        """Give the outputs with the model's own values on land, and never a gradient."""
        return ForwardPass.__call__(self, data, windows, mask=False)

    @cached_property
    def unpack(self) -> packing.Unpack:
        dtypes = [torch_dtype(each.dtype) for each in self.job.made]
        return packing.Unpack(self.job, dtypes, self.context)

    @cached_property
    def widening(self) -> list[torch.Tensor | None]:
        """For each read with selected levels, the index that widens it to the data's."""
        return [_widening_index(x.levels) if x.levels else None for x in self.job.reads]

    def prepare(self) -> tuple[object, ...]:
        """Make packing's constants now, and not on whichever CUDA stream needs them first."""
        return self.pack, self.unpack, self.widening

    def masks(
        self, data: Tensors, windows: Sequence[Window], outputs: Sequence[Variable] = ()
    ) -> list[torch.Tensor]:
        """For missing="fill", find where each of these outputs, or of all, is to be NaN."""
        if self.job.missing != "fill":
            return []
        reads, found, outputs = self.job.reads, {}, outputs or self.job.output_variables
        for output in outputs:
            if (key := (output.core_dims, output.masks, output.extent)) not in found:
                inner = [self._own_cells(data[i], reads[i], windows) for i in output.masks]
                mask = packing.output_mask(inner, self.job, output, self.widening.__getitem__)
                found[key] = packing.rescaled(mask, list(output.cells(windows)))
        return [found[x.core_dims, x.masks, x.extent] for x in outputs]

    def _own_cells(
        self, x: torch.Tensor, read: Variable, windows: Sequence[Window]
    ) -> torch.Tensor:
        """Cut the halo off a read, and keep a boundary of NaN from passing for land.

        On a staggered grid, a result may lie past the last point that a read has.
        """
        if read.extent != "window":
            return x
        x = x[inner_cells(windows)]
        triples = zip(self.job.halos, read.points, windows, strict=True)
        for axis, (halo, points, window) in enumerate(triples, -len(windows)):
            past = points.first - window.start, window.stop - points.first - points.length
            for end, (rule, count) in enumerate(zip(halo.rules, past, strict=True)):
                if isinstance(rule, float) and count > 0:
                    x = x.clone()
                    x.narrow(axis, -count if end else 0, count).zero_()
        return x


def _widening_index(levels: LevelSelection) -> torch.Tensor:
    index = torch.full([levels.whole], len(levels.indices))
    index[list(levels.indices)] = torch.arange(len(levels.indices))
    return index


class GradientPass(ForwardPass):
    """A forward pass and the backward passes that `job.derivative` asks for."""

    checks_constants = True  # whether it tests each input that autograd finds no path to

    def __init__(
        self, job: Job, model: LoadedModel, home: torch.device, where: object, call: Call
    ) -> None:
        super().__init__(job, model, home, where, call)
        assert job.derivative is not None
        self._asked: Derivative = job.derivative
        wrt, self._forward_mode = job.derivative.wrt, False
        rows = sum(math.prod(job.output_variables[n].whole_shape) for n in job.derivative.of)
        self.passes = 1 if job.derivative.cotangents else rows
        self.varied = [i for i, x in enumerate(job.input_variables) if x.array in wrt]
        for layout, dtype in zip(job.inputs, self.model_dtypes, strict=True):
            if not dtype.is_floating_point and any(x.array in wrt for x in layout.reads):
                raise TypeError(f"{job.name} takes that input as integers, which have no gradient.")
        if job.derivative.cotangents:
            self.dtypes += [job.output_variables[n].dtype for n in job.derivative.of]

    def __call__(self, data: Tensors, windows: Sequence[Window] = (), mask: bool = True) -> Tensors:
        masks = self.masks(data, windows) if mask else []
        hooks = _HookWatcher()
        with hooks if self._forward_mode else nullcontext():
            tape = Tape(self, data, windows, self.varied)
        # Columns need a backward pass that is linear, and that autograd can follow in its turn.
        if self._forward_mode and not (hooks.seen or tape.has_custom_function()):
            return self._jacobians_by_column(tape, masks)
        if not self._asked.cotangents:
            return [block for n in self._asked.of for block in self._jacobians(tape, n, masks)]
        cotangents = dict(zip(self._asked.of, data[-len(self._asked.of) :], strict=True))
        if masks:
            cotangents = {n: x.masked_fill(masks[n], 0) for n, x in cotangents.items()}
        gradients = tape.backward(cotangents)
        return [
            self._for_source(gradients, n).to(torch_dtype(result.dtype))
            for n, result in zip(self._asked.wrt, self._asked.results, strict=True)
        ]

    def _jacobians(self, tape: "Tape", of: int, masks: Tensors) -> list[torch.Tensor]:
        """Differentiate the output numbered `of` by each input."""
        y, asked = tape.results[of].detach(), self._asked
        results = asked.results[asked.of.index(of) * len(asked.wrt) :][: len(asked.wrt)]
        blocks = [y.new_empty((len(y), *x.shape), dtype=torch_dtype(x.dtype)) for x in results]
        tables = [block.view(len(y), y[0].numel(), -1) for block in blocks]
        # Samples are independent, so one backward pass gives one row of every sample's Jacobians.
        for row, unit in enumerate(torch.eye(y[0].numel(), dtype=y.dtype, device=y.device)):
            gradients = tape.backward({of: unit.view(y.shape[1:]).expand_as(y)})
            for table, source in zip(tables, asked.wrt, strict=True):
                table[:, row] = self._for_source(gradients, source).reshape(len(y), -1)
        for table in tables if masks else ():
            table.masked_fill_(masks[of].expand_as(y).reshape(len(y), -1, 1), math.nan)
        return blocks

    def in_fewest_passes(self) -> "GradientPass":
        """Give a pass that finds a Jacobian by columns, if it has fewer of those than of rows."""
        other = copy.copy(self)
        other.passes = sum(x.size for x in self._asked.results) // self.passes
        other._forward_mode = True
        return other if other.passes < self.passes else self

    def _jacobians_by_column(self, tape: "Tape", masks: Tensors) -> list[torch.Tensor]:
        """Differentiate the backward pass by its cotangents, which gives a column at a time."""
        asked, blocks = self._asked, {}
        seeds = [torch.zeros_like(tape.results[n]).requires_grad_() for n in asked.of]
        with torch.enable_grad():
            gradients = tape.backward(dict(zip(asked.of, seeds, strict=True)))
            gradients = {n: self._for_source(gradients, n) for n in asked.wrt}
        for source, x in gradients.items():
            units = torch.eye(x[0].numel(), dtype=x.dtype).view(-1, *x.shape[1:])
            grad = partial(torch.autograd.grad, x, seeds, retain_graph=True, materialize_grads=True)
            for n, *columns in zip(asked.of, *(grad(u.expand_as(x)) for u in units), strict=True):
                block = torch.stack(columns, -1)
                blocks[n, source] = (
                    block.masked_fill(masks[n][..., None], math.nan) if masks else block
                )
        pairs = zip(itertools.product(asked.of, asked.wrt), asked.results, strict=True)
        return [blocks[key].view(-1, *x.shape).to(torch_dtype(x.dtype)) for key, x in pairs]

    def _for_source(self, gradients: dict[int, torch.Tensor], source: int) -> torch.Tensor:
        """Sum a variable's gradients over its listings, with its core dims in the data's order."""
        variables, core = self.job.input_variables, list(map(str, self.job.sources[source].dims))
        parts = []
        for i, x in gradients.items():
            if variables[i].array == source:
                dims, index = list(variables[i].core_dims), self.widening[i]
                x = x if index is None else packing.widen(x, index)
                parts.append(packing.align(x, dims, [dim for dim in core if dim in dims]))
        return sum(parts[1:], parts[0])


class _HookWatcher(TorchFunctionMode):
    """Notices whether any tensor is given a hook on its gradient."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func is torch.Tensor.register_hook
        return func(*args, **(kwargs or {}))


class Tape:
    """A recorded forward pass, to go back through any number of times."""

    def __init__(
        self, forward: GradientPass, data: Tensors, windows: Sequence[Window], varied: Sequence[int]
    ) -> None:
        self._forward, self._data, self._windows = forward, data, windows
        self._leaves = {index: data[index].detach().requires_grad_() for index in varied}
        self._independent: set[int] = set()
        with torch.enable_grad():
            # Copies, since a model that writes to its input may not write to a leaf.
            copies = [self._leaves.get(index, x).clone() for index, x in enumerate(data)]
            self.results = forward.unmasked(copies, windows)

    def has_custom_function(self) -> bool:
        """Whether the backward pass goes through a torch.autograd.Function."""
        nodes, last = set[Any](), {y.grad_fn for y in self.results}
        while last := last - nodes - {None}:
            nodes |= last
            last = {before for node in last if node for before, _ in node.next_functions}
        return any(isinstance(node, torch.autograd.function.FunctionCtx) for node in nodes)

    def backward(self, cotangents: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Give the gradient of each varied input, from those of some output variables."""
        live = [number for number in cotangents if self.results[number].requires_grad]
        for number in set(cotangents) - set(live):
            self._require_constant([number], list(self._leaves), lambda x: x * 1.5 + 1)
        totals: dict[int, torch.Tensor | None] = dict.fromkeys(self._leaves)
        if live:
            totals |= zip(self._leaves, self._grad(live, cotangents), strict=True)
            for index in {i for i, x in totals.items() if x is None} - self._independent:
                # Only a nudge: a land mask that meets a threshold has a gradient, of zero.
                self._require_constant(live, [index], lambda x: x * 1.01)
                self._independent.add(index)
        if self._forward.job.missing == "fill":  # a function's own slope at NaN is NaN
            found = ((i, x) for i, x in totals.items() if x is not None)
            totals |= {i: x.masked_fill(self._data[i].isnan(), 0) for i, x in found}
        return {i: torch.zeros_like(self._data[i]) if x is None else x for i, x in totals.items()}

    def _grad(self, live: list[int], cotangents: dict[int, torch.Tensor]) -> Tensors:
        outputs, leaves = [self.results[n] for n in live], list(self._leaves.values())
        given = [cotangents[n] for n in live]
        try:
            again = given[0].requires_grad  # if the gradients are to be differentiated in turn
            return torch.autograd.grad(outputs, leaves, given, True, again, allow_unused=True)
        except RuntimeError as error:
            name = self._forward.job.name
            raise ModelError(f"{name} cannot be differentiated: {error}") from error

    def _require_constant(
        self, outputs: list[int], inputs: list[int], move: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Check that moving these inputs leaves these outputs alone, as autograd says it does."""
        forward, job = self._forward, self._forward.job
        if not forward.checks_constants:
            return
        moved = [move(x) if index in inputs else x.clone() for index, x in enumerate(self._data)]
        after = forward.unmasked(moved, self._windows)
        if not repeats_itself(partial(forward.unmasked, windows=self._windows), self._data):
            return  # an unseeded draw changes the outputs anyway
        for number in outputs:
            before = self.results[number].detach()
            changed = differing(before, after[number], 1e-6)
            cells = math.prod(changed.shape[changed.ndim - len(self._windows) :])
            if changed.reshape(len(before), -1, cells).any(1).float().mean() > 0.5:
                raise ModelError(
                    f"{job.name} cannot be differentiated: {job.output_variables[number].name!r} "
                    "depends on the input, but by no path that autograd can follow. The model "
                    "detaches it, turns gradients off, or goes through integers or NumPy."
                )
