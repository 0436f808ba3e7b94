"""Jacobians and vector-Jacobian products of one batch, through packing and scaling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from ftorch_dask._engine import packing
from ftorch_dask._engine.forward import Call, ForwardPass, Tensors
from ftorch_dask._engine.job import Derivative, Job
from ftorch_dask._grids.geometry import Window
from ftorch_dask._models.compare import differing, repeats_itself
from ftorch_dask._models.loaded import LoadedModel
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.errors import ModelError


class GradientPass(ForwardPass):
    """A forward pass and the backward passes that `job.derivative` asks for."""

    def __init__(
        self, job: Job, model: LoadedModel, home: torch.device, where: object, call: Call
    ) -> None:
        super().__init__(job, model, home, where, call)
        assert job.derivative is not None
        self._asked: Derivative = job.derivative
        wrt = job.derivative.wrt
        self.varied = [i for i, x in enumerate(job.input_variables) if x.array in wrt]
        for layout, dtype in zip(job.inputs, self.model_dtypes, strict=True):
            if not dtype.is_floating_point and any(x.array in wrt for x in layout.reads):
                raise TypeError(f"{job.name} takes that input as integers, which have no gradient.")
        if job.derivative.cotangents:
            self.dtypes += [job.output_variables[n].dtype for n in job.derivative.of]

    def __call__(self, data: Tensors, windows: Sequence[Window] = (), mask: bool = True) -> Tensors:
        masks = self.masks(data, windows) if mask else []
        tape = Tape(self, data, windows, self.varied)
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

    def _jacobians(self, tape: Tape, of: int, masks: Tensors) -> list[torch.Tensor]:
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
            return torch.autograd.grad(outputs, leaves, given, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            name = self._forward.job.name
            raise ModelError(f"{name} cannot be differentiated: {error}") from error

    def _require_constant(
        self, outputs: list[int], inputs: list[int], move: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Check that moving these inputs leaves these outputs alone, as autograd says it does."""
        forward, job = self._forward, self._forward.job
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
