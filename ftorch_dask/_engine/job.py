"""What the kernel is asked to do: a spec, resolved against one dataset."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from ftorch_dask._grids.geometry import Grid, Halo, Placement
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.loaded import LoadedModel, load_model
from ftorch_dask._spec.arguments import Signature
from ftorch_dask._spec.functions import FrozenFunction
from ftorch_dask._spec.options import Options


@dataclass(frozen=True)
class LevelSelection:
    """The levels that a model uses, of a dim that is `whole` long.

    `span` is their start, stop and step in the model's order. `indices` are their places in the
    data, sorted.
    """

    whole: int
    span: tuple[int, int, int]
    indices: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Variable(Placement):
    """A variable after planning: the array that holds it, and how it becomes part of a tensor.

    An input that the spec lists twice is two Variables of one array. In a batch, its values have
    the shape (sample, *core dims, *halo dims).
    """

    name: str
    # Its array's number among the job's sources or results. -1 if it has none.
    array: int = -1
    dtype: np.dtype = np.dtype("float64")  # noqa: RUF009 (a dtype is immutable)
    core_dims: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()  # the lengths of the core dims, as the model has them
    levels: LevelSelection | None = None
    # Pairs of an axis and an order, where the model's point i is the data's point order[i].
    orders: tuple[tuple[int, tuple[int, ...]], ...] = ()
    # The model's units are factor * data + offset. The mean and std in `scale` include that.
    factor: float = 1.0
    offset: float = 0.0
    scale: tuple[np.ndarray, np.ndarray] | None = None
    maps: "tuple[Variable, ...]" = ()  # a mean and std that are read as the data is
    clip: tuple[float, ...] = ()
    # A transform, or a Derived's function. It takes the variables that it is `of`, or else the
    # model's result.
    function: FrozenFunction | None = None
    of: "tuple[Variable, ...]" = ()
    output: int | None = None  # for an argument that is an output, its number in `Job.made`
    narrowed: bool = True  # whether the function gives only the selected levels
    argument_dtype: np.dtype | None = None  # in which a function takes it, if not float64
    distribution: str | None = None  # of a Noise
    masks: tuple[int, ...] = ()  # the numbers of the job's reads whose NaN masks this output
    blank: float = math.nan  # the result for a skipped sample

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The lengths of the core dims, as the data has them."""
        return (self.levels.whole,) if self.levels else self.shape

    @property
    def key(self) -> Hashable:
        """A value that is equal for variables that are packed alike."""
        scale = tuple((each.shape, each.tobytes()) for each in self.scale or ())
        steps = self.levels, self.orders, self.clip, self.function, self.narrowed, self.masks
        kind = self.core_dims, self.shape, self.extent, self.distribution, str(self.argument_dtype)
        return kind, steps, scale, self.output, *(each.key for each in self.of + self.maps)

    def walk(self) -> "Iterator[Variable]":
        """Yield the variables that this one is computed from, and then itself."""
        for each in self.of:
            yield from each.walk()
        yield self

    def mapped(self, change: "Callable[[Variable], Variable]") -> "Variable":
        """Apply `change` to this variable, and to those that it is computed from."""
        return change(replace(self, of=tuple(each.mapped(change) for each in self.of)))


@dataclass(frozen=True)
class Layout:
    """How variables make up one tensor, which is (sample, *shape, *halo dims) before `permute`.

    `kind` is "var", "concat" or "stack". A `dtype` of None stands for the model's. A Concat may be
    scaled as a `whole`, in place of its variables.
    """

    kind: str
    variables: tuple[Variable, ...]
    shape: tuple[int, ...]
    permute: tuple[int, ...] | None = None
    dtype: np.dtype | None = None
    whole: Variable | None = None

    @property
    def scaled(self) -> bool:
        return any(x.scale or x.function or x.clip or x.maps for x in self.variables)

    @property
    def spatial(self) -> bool:
        return any(x.extent != "point" for x in self.variables)

    @cached_property
    def reads(self) -> tuple[Variable, ...]:
        """The variables that come straight from the data."""
        return tuple(x for each in self.variables for x in each.walk() if x.array >= 0)

    @property
    def has_noise(self) -> bool:
        return any(x.distribution for each in self.variables for x in each.walk())

    def tensor_shape(self, rows: int, cells: Sequence[int]) -> tuple[int, ...]:
        """Give the tensor's shape, for a batch of tiles that have these `cells`."""
        return self.permuted((rows, *self.shape, *(cells if self.spatial else ())))

    def permuted(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in self.permute) if self.permute else shape

    def mapped(self, change: Callable[[Variable], Variable]) -> "Layout":
        return replace(self, variables=tuple(x.mapped(change) for x in self.variables))


@dataclass(frozen=True)
class Derivative:
    """Gradients of the outputs numbered in `of`, by the sources numbered in `wrt`.

    With `cotangents`, one for each of those outputs, the `results` are a vector-Jacobian product.
    Otherwise they are the Jacobian's blocks.
    """

    of: tuple[int, ...]
    wrt: tuple[int, ...]
    results: tuple[Variable, ...]
    cotangents: tuple[Variable, ...] = ()


@dataclass(frozen=True)
class Job:
    """A small picklable value with all that a worker needs, apart from the model and the data."""

    name: str
    batch: tuple[Hashable, ...]
    grid: Grid
    missing: str
    fixed_batch: int | None
    keep_dropout: bool
    options: Options
    signature: Signature
    inputs: tuple[Layout, ...]
    extras: tuple[Variable, ...] = ()  # the inputs that derived outputs take
    outputs: tuple[Layout, ...] = ()
    derived: tuple[Variable, ...] = ()
    output_keys: tuple[str, ...] | None = None
    derivative: Derivative | None = None
    members: tuple[Variable, ...] = ()  # an array that gives an ensemble its dim, if there is one
    # For seeded draws: an array for each labelled batch dim, of what its labels add to a sample's
    # identity, and the numbers of the labels that all samples share.
    labels: tuple[Variable, ...] = ()
    at: tuple[tuple[str, int], ...] = ()
    # Tells two calls of a random model apart, which Dask would otherwise compute as one.
    call_id: str | None = None
    # Of the core dims' labels that the spec does not state. Appended steps must have the same.
    level_hashes: tuple[tuple[str, str], ...] = ()
    meanings: tuple[tuple[str, str], ...] = ()  # and the same of these, such as an input's sign
    # The attributes that say how a result was made, which a variable that is taken from it lacks.
    provenance: tuple[tuple[str, str | int], ...] = ()

    def load(self, archive: ModelArchive, device: torch.device = CPU) -> LoadedModel:
        """Give the model as this job runs it."""
        return load_model(archive, device, self.keep_dropout)

    @property
    def halos(self) -> tuple[Halo, ...]:
        return self.grid.halos

    @property
    def halo_dims(self) -> tuple[str, ...]:
        return tuple(halo.dim for halo in self.halos)

    @cached_property
    def input_variables(self) -> tuple[Variable, ...]:
        return tuple(x for x in self.all_inputs if x.array >= 0)

    @cached_property
    def all_inputs(self) -> tuple[Variable, ...]:
        """The variables of the model's tensors and the extras, with all that they are made from."""
        given = (*(x for layout in self.inputs for x in layout.variables), *self.extras)
        return tuple(each for x in given for each in x.walk())

    @cached_property
    def made(self) -> tuple[Variable, ...]:
        """The model's outputs and then the derived ones. One that is replaced has no array."""
        return (*(x for layout in self.outputs for x in layout.variables), *self.derived)

    @cached_property
    def output_variables(self) -> tuple[Variable, ...]:
        return tuple(sorted((x for x in self.made if x.array >= 0), key=lambda x: x.array))

    @cached_property
    def maps(self) -> tuple[Variable, ...]:
        """The means and stds that vary over the grid: the inputs', and then the outputs'."""
        variables = (x for layout in self.inputs + self.outputs for x in layout.variables)
        return tuple(each for x in variables for each in x.maps)

    @cached_property
    def reads(self) -> tuple[Variable, ...]:
        """The variables that each batch reads."""
        cotangents = self.derivative.cotangents if self.derivative else ()
        return self.input_variables + self.maps + cotangents

    @cached_property
    def sources(self) -> tuple[Variable, ...]:
        """A variable for each of the arrays that the job is given, in their order."""
        by_array = {x.array: x for x in self.reads + self.members + self.labels}
        return tuple(by_array[number] for number in sorted(by_array))

    @property
    def results(self) -> tuple[Variable, ...]:
        """The variables that each batch writes. Each has an array of its own."""
        return self.derivative.results if self.derivative else self.output_variables

    @property
    def has_functions(self) -> bool:
        return any(x.function for x in self.all_inputs + self.made)

    @property
    def has_noise(self) -> bool:
        return any(x.distribution for x in self.all_inputs)

    @cached_property
    def core_sizes(self) -> dict[Hashable, int]:
        every = (*self.all_inputs, *self.reads, *self.made, *self.results)
        return {dim: n for x in every for dim, n in zip(x.core_dims, x.whole_shape, strict=True)}

    @property
    def packing_key(self) -> Hashable:
        """A value that is equal for jobs that are packed alike."""
        layouts = [(x.kind, x.permute, len(x.variables)) for x in self.inputs + self.outputs]
        results = [(x.key, x.array, str(x.dtype)) for x in self.made]
        return *layouts, *(x.key for x in self.all_inputs), *results

    def with_inputs(self, change: Callable[[Variable], Variable]) -> "Job":
        extras = tuple(x.mapped(change) for x in self.extras)
        return replace(self, inputs=tuple(x.mapped(change) for x in self.inputs), extras=extras)

    def with_outputs(self, change: Callable[[Variable], Variable]) -> "Job":
        derived = tuple(map(change, self.derived))
        return replace(self, outputs=tuple(x.mapped(change) for x in self.outputs), derived=derived)

    @property
    def adds_overlaps(self) -> bool:
        """Whether results are gradients over padded windows, which add up where those overlap."""
        return bool(self.derivative and self.halos)

    def stored_by_sample(self, variable: Variable) -> bool:
        """Whether each sample's values lie together in a chunk, going by the order of its dims."""
        return bool(self.halos) or not variable.dims or variable.dims[-1] not in self.batch
