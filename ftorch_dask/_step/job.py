"""What the kernel is asked to do: a spec, resolved against one dataset."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ftorch_dask._runtime.config import Options
from ftorch_dask._spec.functions import Frozen
from ftorch_dask._spec.signature import Signature
from ftorch_dask._step.grid import Grid
from ftorch_dask._step.halo import Halo, Points, Window

# What a tile has of an array: its whole window, its own results' cells, or one value for them all.
Extent = Literal["window", "own", "point"]


class Component(NamedTuple):
    """An array is a vector's component along a halo `axis`. `other` numbers its partner's source.

    A spread, such as a std, is swapped as a component is, but is not `signed`.
    """

    axis: int
    other: int | None
    signed: bool = True


@dataclass(frozen=True)
class Operand:
    """An array that the job reads or writes. A skipped sample's result is `blank`.

    Its `dims` have the centres' name for each halo dim, and `points` say where it lies along them.
    One that `is_map` goes on as its edge where the data's boundary is a constant.
    """

    name: str
    dims: tuple[Hashable, ...]
    dtype: np.dtype
    blank: float = math.nan
    points: tuple[Points, ...] = ()
    extent: Extent = "window"
    component: Component | None = None
    is_map: bool = False

    def indices(self, grid: Grid, place: Mapping[Hashable, range]) -> dict[Hashable, range]:
        """Give those that the chunk at `place` has, along each batch and halo dim of the array."""
        found = {dim: place[dim] for dim in self.dims if dim in place}
        pairs = zip(grid.halos, self.points, strict=False)
        return found | {h.dim: h.stored(x, place[h.dim]) for h, x in pairs if h.dim in found}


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

    `maps` are a mean and std that are read as the data is. An output's `masks` number the job's
    reads whose NaN masks it.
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
    extent: Extent = "window"
    maps: tuple[Field, ...] = ()
    masks: tuple[int, ...] = ()

    def cells(self, windows: Sequence[Window]) -> tuple[int, ...]:
        """Give the lengths of its halo axes in a tile."""
        return tuple({"window": x.size, "own": x.cells, "point": 1}[self.extent] for x in windows)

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
            self.extent,
            self.masks,
        )
        parts = (each.key for each in self.of + self.maps)
        return self.dims, self.shape, scale, self.orders, *steps, *parts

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
        return any(x.scale or x.function or x.clip or x.maps for x in self.fields)

    @property
    def spatial(self) -> bool:
        return any(field.extent != "point" for field in self.fields)

    def over(self, rows: int, cells: Sequence[int]) -> tuple[int, ...]:
        """Give the tensor's shape, for a batch of tiles that have these `cells`."""
        return self.permuted((rows, *self.shape, *(cells if self.spatial else ())))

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
    grid: Grid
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
    def halos(self) -> tuple[Halo, ...]:
        return self.grid.halos

    @property
    def input_fields(self) -> tuple[Field, ...]:
        return tuple(field for slot in self.inputs for field in slot.reads)

    @property
    def output_fields(self) -> tuple[Field, ...]:
        return tuple(field for slot in self.outputs for field in slot.fields)

    @property
    def reads(self) -> tuple[Field, ...]:
        """What a batch takes from `sources`."""
        cotangents = self.derivative.cotangents if self.derivative else ()
        return self.input_fields + self.maps + cotangents

    @property
    def maps(self) -> tuple[Field, ...]:
        """Those of the inputs, and then those of the outputs."""
        fields = (field for slot in self.inputs + self.outputs for field in slot.fields)
        return tuple(each for field in fields for each in field.maps)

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
