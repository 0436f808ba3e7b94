"""What the kernel is asked to do: a spec, resolved against one dataset."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftorch_dask._runtime.config import Options
from ftorch_dask._step.halo import Halo


@dataclass(frozen=True)
class Operand:
    """An array that the job reads or writes. A skipped sample's result is `blank`."""

    name: str
    dims: tuple[Hashable, ...]
    dtype: np.dtype
    blank: float = math.nan


@dataclass(frozen=True)
class Field:
    """One variable's stretch of a tensor's features.

    `array` numbers its operand. `dims` are core dims, and a Stack's may be more than the
    operand has. The model's units are ``factor * data + offset``.
    """

    array: int
    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    start: int = 0
    factor: float = 1.0
    offset: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def features(self) -> slice:
        return slice(self.start, self.start + self.size)


@dataclass(frozen=True)
class Slot:
    """One tensor, (batch, *shape, *halo dims) before `permute`.

    `mean` and `std` lie over the flattened features in the model's order, where feature i is the
    data's feature ``order[i]``. A `dtype` of None is the model's.
    """

    fields: tuple[Field, ...]
    shape: tuple[int, ...]
    permute: tuple[int, ...] | None = None
    dtype: np.dtype | None = None
    mean: np.ndarray | None = None
    std: np.ndarray | None = None
    order: np.ndarray | None = None

    def part(self, batch: Any, field: Field) -> Any:
        """A field's view, (batch, *field.shape, *halo dims), of an array or tensor of this slot."""
        if self.shape == field.shape:
            return batch
        rows, halo = batch.shape[0], tuple(batch.shape[1 + len(self.shape) :])
        flat = (
            batch if len(self.shape) == 1 else batch.reshape((rows, math.prod(self.shape), *halo))
        )
        part = flat[:, field.features]
        return part if len(field.shape) == 1 else part.reshape((rows, *field.shape, *halo))

    def permuted(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in self.permute) if self.permute else shape


@dataclass(frozen=True)
class Derivative:
    """A Jacobian of the output `of`, or a product with `cotangents`, one for each of `paired`.

    `wrt` numbers sources, and `of` and `paired` number the model's output variables.
    """

    wrt: tuple[int, ...]
    writes: tuple[Slot, ...]
    results: tuple[Operand, ...]
    of: int | None = None
    cotangents: tuple[Slot, ...] = ()
    paired: tuple[int, ...] = ()


@dataclass(frozen=True)
class Job:
    """`inputs` are packed from `sources`, and `outputs` are unpacked to `produced`."""

    name: str
    batch: tuple[Hashable, ...]
    halos: tuple[Halo, ...]
    missing: str
    fixed_batch: int | None
    options: Options
    sources: tuple[Operand, ...]
    inputs: tuple[Slot, ...]
    input_keys: tuple[str, ...] | None
    produced: tuple[Operand, ...] = ()
    outputs: tuple[Slot, ...] = ()
    output_keys: tuple[str, ...] | None = None
    derivative: Derivative | None = None

    @property
    def reads(self) -> tuple[Slot, ...]:
        return self.inputs + (self.derivative.cotangents if self.derivative else ())

    @property
    def writes(self) -> tuple[Slot, ...]:
        return self.derivative.writes if self.derivative else self.outputs

    @property
    def results(self) -> tuple[Operand, ...]:
        return self.derivative.results if self.derivative else self.produced

    @property
    def halo_dims(self) -> tuple[str, ...]:
        return tuple(halo.dim for halo in self.halos)

    @property
    def core_sizes(self) -> dict[Hashable, int]:
        fields = (field for slot in self.reads + self.writes for field in slot.fields)
        return {dim: n for field in fields for dim, n in zip(field.dims, field.shape, strict=True)}

    def by_sample(self, slot: Slot, operands: tuple[Operand, ...]) -> bool:
        """Whether each sample's values lie together in a chunk, going by the order of its dims."""
        dims = operands[slot.fields[0].array].dims
        return bool(self.halos) or not dims or dims[-1] not in self.batch

    @property
    def spreads(self) -> bool:
        """Whether results lie over whole windows, and add up where those overlap."""
        return bool(self.derivative and self.halos)
