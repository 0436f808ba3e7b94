"""What the kernel is asked to do: a spec, resolved against one dataset."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from ftorch_dask._runtime.config import Options
from ftorch_dask._spec.functions import Frozen
from ftorch_dask._spec.signature import Signature
from ftorch_dask._step.halo import Halo


@dataclass(frozen=True)
class Operand:
    """An array that the job reads or writes. A skipped sample's result is `blank`."""

    name: str
    dims: tuple[Hashable, ...]
    dtype: np.dtype
    blank: float = math.nan


@dataclass(frozen=True)
class Chosen:
    """The levels that a model has, of a dim that is `whole` long.

    `span` is their start, stop and step in its order, and `cells` their places in the data, sorted.
    """

    whole: int
    span: tuple[int, int, int]
    cells: tuple[int, ...]


@dataclass(frozen=True)
class Field:
    """One listing of a variable, (batch, *dims, *halo dims). `array` numbers its operand.

    The model's units are ``factor * data + offset``, and `scale` is a mean and std that take this
    in. They are in the model's order, where point i of an axis is the data's ``orders[axis][i]``.
    An input is read on its `levels` alone, so its orders count only those.

    An input with a `function` has no operand: it is worked out from the fields it is `of`, and is
    `narrowed` if those leave only its levels. An output's function is its transform.
    """

    array: int
    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    factor: float = 1.0
    offset: float = 0.0
    scale: tuple[np.ndarray, np.ndarray] | None = None
    orders: tuple[tuple[int, tuple[int, ...]], ...] = ()
    name: str = ""
    levels: Chosen | None = None
    clip: tuple[float, ...] = ()
    function: Frozen | None = None
    of: tuple[Field, ...] = ()
    narrowed: bool = True
    distribution: str | None = None  # of noise, which has no operand either
    dtype: np.dtype | None = None  # as a function's argument, if it is not float64

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> tuple[int, ...]:
        return (self.levels.whole,) if self.levels else self.shape

    @property
    def key(self) -> Hashable:
        """Equal for fields that are packed alike."""
        scale = tuple((each.shape, each.tobytes()) for each in self.scale or ())
        steps = (
            self.levels,
            self.clip,
            self.function,
            self.narrowed,
            str(self.dtype),
            self.distribution,
        )
        return self.dims, self.shape, scale, self.orders, *steps, *(each.key for each in self.of)

    def walk(self) -> Iterator[Field]:
        for each in self.of:
            yield from each.walk()
        yield self


@dataclass(frozen=True)
class Slot:
    """One tensor, (batch, *shape, *halo dims) before `permute`. A `dtype` of None is the model's.

    `kind` is "var", "concat" or "stack", and `dims` are the core dims that a stack shares.
    """

    kind: str
    fields: tuple[Field, ...]
    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    permute: tuple[int, ...] | None = None
    dtype: np.dtype | None = None

    @property
    def scaled(self) -> bool:
        return any(field.scale or field.function or field.clip for field in self.fields)

    @property
    def reads(self) -> tuple[Field, ...]:
        """The fields that come straight from the data."""
        return tuple(each for field in self.fields for each in field.walk() if each.array >= 0)

    @property
    def noise(self) -> tuple[Field, ...]:
        return tuple(each for field in self.fields for each in field.walk() if each.distribution)

    def permuted(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in self.permute) if self.permute else shape


@dataclass(frozen=True)
class Derivative:
    """Jacobians of the outputs `of`, or a product with `cotangents`, one for each of `paired`.

    `wrt` numbers sources, and `of` and `paired` number the model's output variables.
    """

    wrt: tuple[int, ...]
    writes: tuple[Field, ...]
    results: tuple[Operand, ...]
    of: tuple[int, ...] = ()
    cotangents: tuple[Field, ...] = ()
    paired: tuple[int, ...] = ()


@dataclass(frozen=True)
class Job:
    """`inputs` are packed from `sources`, and `outputs` are unpacked to `produced`.

    `draw` tells two calls of a random model apart, which Dask would otherwise compute as one.
    With a seed, draws are those `at` these indices of dims that the data lacks, such as a step's.
    """

    name: str
    batch: tuple[Hashable, ...]
    halos: tuple[Halo, ...]
    missing: str
    fixed_batch: int | None
    options: Options
    sources: tuple[Operand, ...]
    inputs: tuple[Slot, ...]
    signature: Signature
    produced: tuple[Operand, ...] = ()
    outputs: tuple[Slot, ...] = ()
    output_keys: tuple[str, ...] | None = None
    derivative: Derivative | None = None
    draw: str | None = None
    keep_dropout: bool = False
    at: tuple[tuple[str, int], ...] = ()

    @property
    def input_fields(self) -> tuple[Field, ...]:
        return tuple(field for slot in self.inputs for field in slot.reads)

    @property
    def output_fields(self) -> tuple[Field, ...]:
        return tuple(field for slot in self.outputs for field in slot.fields)

    @property
    def reads(self) -> tuple[Field, ...]:
        """What a batch takes from `sources`."""
        return self.input_fields + (self.derivative.cotangents if self.derivative else ())

    @property
    def writes(self) -> tuple[Field, ...]:
        """What a batch gives to `results`."""
        return self.derivative.writes if self.derivative else self.output_fields

    @property
    def results(self) -> tuple[Operand, ...]:
        return self.derivative.results if self.derivative else self.produced

    @property
    def has_functions(self) -> bool:
        return any(field.function for slot in self.inputs + self.outputs for field in slot.fields)

    @property
    def has_noise(self) -> bool:
        return any(slot.noise for slot in self.inputs)

    @property
    def halo_dims(self) -> tuple[str, ...]:
        return tuple(halo.dim for halo in self.halos)

    @property
    def core_sizes(self) -> dict[Hashable, int]:
        fields = [each for slot in self.inputs for field in slot.fields for each in field.walk()]
        fields += self.reads + self.output_fields + self.writes
        return {dim: n for field in fields for dim, n in zip(field.dims, field.whole, strict=True)}

    def by_sample(self, field: Field, operands: tuple[Operand, ...]) -> bool:
        """Whether each sample's values lie together in a chunk, going by the order of its dims."""
        dims = operands[field.array].dims
        return bool(self.halos) or not dims or dims[-1] not in self.batch

    @property
    def spreads(self) -> bool:
        """Whether results lie over whole windows, and add up where those overlap."""
        return bool(self.derivative and self.halos)
