"""Jacobians and vector-Jacobian products of one batch, through packing and scaling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from ftorch_dask._model.loaded import Loaded
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._step.forward import Forward, ModelError, Tensors
from ftorch_dask._step.halo import Window, inner_cells
from ftorch_dask._step.job import Derivative, Field, Job


class Gradient(Forward):
    """A forward pass and the backward passes that `job.derivative` asks for."""

    def __init__(self, job: Job, model: Loaded, home: torch.device, where: object) -> None:
        super().__init__(job, model, home, where)
        assert job.derivative is not None
        self._asked: Derivative = job.derivative
        self._varied = [
            index
            for index, slot in enumerate(job.inputs)
            if any(field.array in self._asked.wrt for field in slot.fields)
        ]
        if any(not self.packers[index].dtype.is_floating_point for index in self._varied):
            raise TypeError(f"{job.name} takes that input as integers, which have no gradient.")
        self.dtypes += [job.produced[output].dtype for output in self._asked.paired]

    def __call__(self, data: Tensors, windows: Sequence[Window]) -> Tensors:
        masks = self.masks(data, windows)
        with torch.enable_grad():
            leaves = {index: data[index].clone().requires_grad_() for index in self._varied}
            # Copies, since a model that writes to its input may not write to a leaf.
            copies = [leaves.get(index, x).clone() for index, x in enumerate(data)]
            results = self.unmasked(copies, windows)
            tape = _Tape(self, data, windows, leaves, results)
            if self._asked.of is None:
                return self._product(tape, data[len(self.job.inputs) :], masks, windows)
            return [self._jacobian(tape, self._asked.of, masks)]

    def output(self, tensors: Tensors, number: int) -> torch.Tensor:
        """One output variable's part of the model's results."""
        pairs = zip(self.job.outputs, tensors, strict=True)
        return next(s.part(y, f) for s, y in pairs for f in s.fields if f.array == number)

    def _product(
        self, tape: _Tape, cotangents: Tensors, masks: Tensors, windows: Sequence[Window]
    ) -> Tensors:
        inner = inner_cells(windows)
        seeds = {n: seed[inner] for n, seed in zip(self._asked.paired, cotangents, strict=True)}
        if masks:
            seeds = {n: seed.masked_fill(self.output(masks, n), 0) for n, seed in seeds.items()}
        gradients = tape.backward(seeds)
        return [
            self._for_source(gradients, n).to(torch_dtype(result.dtype))
            for n, result in zip(self._asked.wrt, self._asked.results, strict=True)
        ]

    def _jacobian(self, tape: _Tape, of: int, masks: Tensors) -> torch.Tensor:
        y = self.output(tape.results, of)
        shape = (len(y), *self._asked.writes[0].shape)
        jacobian = y.new_empty(shape, dtype=torch_dtype(self._asked.results[0].dtype))
        rows = jacobian.view(len(y), y[0].numel(), -1)
        # Samples are independent, so one backward pass gives one row of every sample's Jacobian.
        for row, seed in enumerate(torch.eye(y[0].numel(), dtype=y.dtype, device=y.device)):
            gradients = tape.backward({of: seed.view(y.shape[1:]).expand_as(y)})
            rows[:, row] = self._for_source(gradients, self._asked.wrt[0]).reshape(len(y), -1)
        if masks:
            rows.masked_fill_(self.output(masks, of).reshape(len(y), -1, 1), math.nan)
        return jacobian

    def _for_source(self, gradients: dict[int, torch.Tensor], source: int) -> torch.Tensor:
        """A variable's gradient over its own core dims, summed over everywhere that it is used."""
        core = [dim for dim in self.job.sources[source].dims if dim in self.job.core_sizes]
        parts = [
            _over(self.job.inputs[index].part(gradient, field), field, core)
            for index, gradient in gradients.items()
            for field in self.job.inputs[index].fields
            if field.array == source
        ]
        return sum(parts[1:], parts[0])


def _over(part: torch.Tensor, field: Field, core: list) -> torch.Tensor:
    broadcast = [1 + axis for axis, dim in enumerate(field.dims) if dim not in core]
    part = part.sum(broadcast) if broadcast else part
    kept = [dim for dim in field.dims if dim in core]
    return part.permute(0, *(1 + kept.index(dim) for dim in core), *range(1 + len(core), part.ndim))


class _Tape:
    """A recorded forward pass, to go back through any number of times."""

    def __init__(
        self,
        step: Gradient,
        data: Tensors,
        windows: Sequence[Window],
        leaves: dict[int, torch.Tensor],
        results: Tensors,
    ) -> None:
        self._step, self._data, self._windows = step, data, windows
        self._leaves, self.results = leaves, results
        self._independent: set[int] = set()

    def backward(self, seeds: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """The gradient of each varied input tensor, given those of some output variables."""
        totals = {index: torch.zeros_like(leaf) for index, leaf in self._leaves.items()}
        outputs = {number: self._step.output(self.results, number) for number in seeds}
        live = [number for number, y in outputs.items() if y.requires_grad]
        for number in set(seeds) - set(live):
            self._require_constant([number], list(self._leaves), lambda x: x * 1.5 + 1)
        found = self._grad([outputs[n] for n in live], [seeds[n] for n in live]) if live else ()
        for index, gradient in zip(self._leaves, found, strict=False):
            if gradient is not None:
                totals[index] = gradient
            elif index not in self._independent:
                # Only a nudge: a land mask that meets a threshold has a gradient, of zero.
                self._require_constant(live, [index], lambda x: x * 1.01)
                self._independent.add(index)
        return totals

    def _grad(self, outputs: Tensors, seeds: Tensors) -> Sequence[torch.Tensor | None]:
        leaves = list(self._leaves.values())
        try:
            return torch.autograd.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            raise ModelError(f"{self._step.job.name} cannot be differentiated: {error}") from error

    def _require_constant(
        self, outputs: list[int], inputs: list[int], move: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Autograd sees no path between these. That must be because there is none."""
        step = self._step
        moved = [move(x) if index in inputs else x.clone() for index, x in enumerate(self._data)]
        with torch.no_grad():
            after = step.unmasked(moved, self._windows)
        for number in outputs:
            a, b = step.output(self.results, number).detach(), step.output(after, number)
            changed = ~torch.isclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
            cells = math.prod(changed.shape[changed.ndim - len(self._windows) :])
            if changed.reshape(len(a), -1, cells).any(1).float().mean() > 0.5:
                raise ModelError(
                    f"{step.job.name} cannot be differentiated: {step.job.produced[number].name!r} "
                    "depends on the input, but by no path that autograd can follow. The model "
                    "detaches it, turns gradients off, or goes through integers or NumPy."
                )
