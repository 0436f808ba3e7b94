"""One task's arrays, lined up for reading and writing by sample."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from ftorch_dask._engine.job import Job, Variable
from ftorch_dask._engine.seeds import SeededDraws, identities
from ftorch_dask._grids.geometry import Window
from ftorch_dask._grids.patches import Reading, reading
from ftorch_dask._models.dispatch import Supply

Place = Mapping[Hashable, range]  # a chunk's indices along each batch and halo dim
Selection = range | Any  # or a sorted array of sample numbers


class Chunk:
    """The data for the cells at `place`, and new arrays for their results.

    A source whose halo lies in other chunks comes as a list: its own array, then strips of its
    neighbours. Gradients with a halo go out the same way. A sample has all of the chunk's `faces`.
    Samples are counted as they lie in memory, or else with the batch dims `as_named` in the job.
    """

    def __init__(
        self, job: Job, arrays: Sequence[Any], place: Place, *, as_named: bool = False
    ) -> None:
        self.job, self.place = job, place
        faces = job.grid.faces
        self.faces = place[faces.dim] if faces else range(1)
        self._readings: dict[Hashable, Reading] = {}
        given = [each if isinstance(each, list) else [each] for each in arrays]
        self.xp = namespace(*(each[0] for each in given))
        self._sources = [[self.xp.asarray(unmask(x)) for x in each] for each in given]
        order = job.batch if as_named else self._batch_order()
        self._batch = {dim: len(place[dim]) for dim in order if dim not in job.grid.dims}
        self.count = math.prod(self._batch.values())
        self._results = [self._allocate(result) for result in job.results]
        self._lined_up: dict[Any, Samples] = {}
        self.seeded: SeededDraws | None = None
        self.at = dict(job.at)  # the numbers of labels along dims that the data lacks, for draws
        self.step: dict[str, int] = {}  # a rollout's place along its dim, for messages

    def reading(self, variable: Variable) -> Reading:
        if id(variable) not in self._readings:
            self._readings[id(variable)] = reading(self.job.grid, variable, self.place)
        return self._readings[id(variable)]

    def source(self, variable: Variable, piece: int = 0, array: int | None = None) -> "Samples":
        """Line up a piece of a variable's array, or of the `array` of its other component."""
        array = variable.array if array is None else array
        return self._line_up(self._sources[array][piece], self.job.sources[array].dims, variable)

    def result(self, variable: Variable, piece: int = 0, array: int | None = None) -> "Samples":
        array = variable.array if array is None else array
        dims = self.job.results[array].dims
        return self._line_up(self._results[array][piece], dims, variable, whole=True)

    def supply(
        self, samples: Selection, rows: int, windows: Sequence[Window] = (), face: int = 0
    ) -> AbstractContextManager[Supply | None]:
        """Give the random numbers for some samples, padded to `rows`, if there is a seed."""
        if self.seeded is None:
            return nullcontext()
        picks = slice(samples.start, samples.stop) if isinstance(samples, range) else host(samples)
        found = self._identities[picks]
        found = np.pad(found, (0, rows - len(found)), "edge") if rows > len(found) else found
        for dim, index in self.at.items():
            found = found + identities(dim, np.array([index]))
        return self.seeded.supply(found, windows, face, once=not self.job.derivative)

    @functools.cached_property
    def _identities(self) -> np.ndarray:
        found = np.zeros((), "int64")
        labelled = {x.dims[0]: host(self._sources[x.array][0]) for x in self.job.labels}
        for dim in self._batch:
            indices = np.arange(self.place[dim].start, self.place[dim].stop)
            found = found[..., None] + (
                labelled[dim] if dim in labelled else identities(dim, indices)
            )
        return found.ravel()

    def results(self) -> list[Any]:
        return [each if self.job.adds_overlaps else each[0] for each in self._results]

    def refresh(self) -> None:
        """Drop any copies of selected levels, since the sources may have changed."""
        self._lined_up = {key: x for key, x in self._lined_up.items() if not key[-1]}

    def clear(self) -> None:
        """Fill the results that batches add to, or leave gaps in."""
        if self.job.adds_overlaps or self.job.missing == "skip":
            for result, arrays in zip(self.job.results, self._results, strict=True):
                for array in arrays:
                    array.fill(0 if self.job.adds_overlaps else result.blank)

    def refuse_nan(self) -> None:
        for variable in {(x.array, x.levels): x for x in self.job.input_variables}.values():
            for piece, whole in enumerate(self._sources[variable.array]):
                array = _on_levels(whole, variable.dims, variable)
                if array.dtype.kind in "fc" and array.size and self.xp.isnan(array.max()):
                    raise ValueError(
                        f"{variable.name!r} is NaN{self._first_nan(variable, piece, array)}, and "
                        f"{self.job.name} has missing='raise'. Use 'skip' or 'fill' to go on."
                    )

    def __str__(self) -> str:
        spans = (f"{dim}={cells.start}:{cells.stop}" for dim, cells in self.place.items())
        return f"the chunk at [{', '.join(spans)}]"

    def _first_nan(self, variable: Variable, piece: int, array: Any) -> str:
        ranges: dict[Hashable, Any] = self._ranges(variable, piece)
        ranges |= {variable.core_dims[0]: variable.levels.indices} if variable.levels else {}
        index = np.unravel_index(int(array.argmax()), array.shape)
        pairs = zip(variable.dims, index, strict=True)
        cells = [*self.step.items(), *((d, ranges[d][i] if d in ranges else i) for d, i in pairs)]
        return " at index " + ", ".join(f"{dim}={i}" for dim, i in cells) if cells else ""

    def _ranges(self, variable: Variable, piece: int) -> dict[Hashable, range]:
        """Give the indices that a piece of a variable covers, along the batch and halo dims."""
        if not self.job.halos:
            return dict(self.place)
        box = self.reading(variable).pieces[piece]
        return {**self.place, **dict(zip(self.job.grid.dims, box, strict=True))}

    def _batch_order(self) -> list[Hashable]:
        """Order the batch dims as the largest full source has them in memory, slowest first."""
        given = zip(self.job.sources, self._sources, strict=True)
        every = [(source.dims, arrays[0]) for source, arrays in given]
        dims, array = max(every, key=lambda x: (len(set(self.job.batch) & set(x[0])), x[1].size))
        # No large source has an ensemble's dim, which stays where it is.
        moving = [dim for dim in self.job.batch if len(self.place[dim]) > 1 and dim in dims]
        moving.sort(key=lambda dim: -abs(array.strides[dims.index(dim)]) or -math.inf)
        by_stride = iter(moving)
        return [next(by_stride) if dim in moving else dim for dim in self.job.batch]

    def _allocate(self, result: Variable) -> list[Any]:
        """Make a result's arrays, with samples in the order in which they are read."""
        order = iter(self._batch)
        memory = [next(order) if dim in self._batch else dim for dim in result.dims]
        arrays = []
        for piece in range(len(self.reading(result).pieces) if self.job.adds_overlaps else 1):
            ranges = self._ranges(result, piece)
            sizes = self.job.core_sizes | {dim: len(cells) for dim, cells in ranges.items()}
            array = self.xp.empty([sizes[dim] for dim in memory], result.dtype)
            arrays.append(array.transpose([memory.index(dim) for dim in result.dims]))
        return arrays

    def _line_up(
        self, array: Any, dims: Sequence[Hashable], variable: Variable, whole: bool = False
    ) -> "Samples":
        """Line up an array that has these `dims`: `whole`, or else on the variable's levels."""
        key = (id(array), dims, variable.core_dims, None if whole else variable.levels)
        if key not in self._lined_up:
            part = array if whole else _on_levels(array, dims, variable)
            rest = (*variable.core_dims, *self.job.grid.dims)
            self._lined_up[key] = Samples(part, dims, self._batch, rest)
        return self._lined_up[key]


def _on_levels(array: Any, dims: Sequence[Hashable], variable: Variable) -> Any:
    """Give a view of a variable's levels, or a copy if the data has them unevenly spaced."""
    if variable.levels is None or variable.core_dims[0] not in dims:  # as a map may not
        return array
    indices, axis = variable.levels.indices, dims.index(variable.core_dims[0])
    even = slice(indices[0], indices[-1] + 1, indices[1] - indices[0] if len(indices) > 1 else 1)
    if tuple(range(variable.levels.whole)[even]) == indices:
        return array[(slice(None),) * axis + (even,)]
    return array.take(list(indices), axis)


class Samples:
    """An array as (sample, *rest). Samples count through `batch` in C order.

    The array is broadcast along the batch dims that it lacks, and has length 1 along the others.
    """

    def __init__(
        self,
        array: Any,
        dims: Sequence[Hashable],
        batch: Mapping[Hashable, int],
        rest: Sequence[Hashable],
    ) -> None:
        wanted = [*batch, *rest]
        array = array.transpose([dims.index(dim) for dim in wanted if dim in dims])
        array = array[(*(slice(None) if dim in dims else None for dim in wanted), ...)]
        shape = (*batch.values(), *array.shape[len(batch) :])
        array = array if array.shape == shape else namespace(array).broadcast_to(array, shape)
        self._lead = _merged(shape[: len(batch)], array.strides)
        self.array = array.reshape(self._lead + shape[len(batch) :])
        # Samples count through the first `axes`, and `run` of them in a row lie one stride apart.
        self.axes, self.run = len(self._lead), self._lead[-1]

    def in_one_run(self, samples: range) -> bool:
        return samples.start // self.run == samples[-1] // self.run

    def view(self, samples: range) -> Any:
        """View samples that lie within one run."""
        ((block, _),) = self.blocks(samples)
        return block.reshape((len(samples), *self.array.shape[self.axes :]))

    def blocks(self, samples: range) -> Iterator[tuple[Any, slice]]:
        """Yield views that cover `samples`, each with its rows among them."""
        done = 0
        for index, count in _boxes(self._lead, samples.start, samples.stop):
            yield self.array[index], slice(done, done + count)
            done += count

    def read(self, samples: Selection, out: Any, cells: tuple[slice, ...] = ()) -> None:
        """Copy into the first rows of `out`. `cells` slices the last axes."""
        if not isinstance(samples, range):
            out[: len(samples)] = self.array[self._index(samples)]
            return
        for block, rows in self.blocks(samples):
            _split_rows(out[rows], block)[...] = block[(..., *cells)]

    def write(
        self, samples: Selection, values: Any, cells: tuple[slice, ...] = (), add: bool = False
    ) -> None:
        """Store the first rows of `values`, or `add` them."""
        if not isinstance(samples, range):
            self.array[self._index(samples)] = values[: len(samples)]
            return
        for block, rows in self.blocks(samples):
            target, source = block[(..., *cells)], _split_rows(values[rows], block)
            target[...] = target + source if add else source

    def missing(self, samples: range) -> Any:
        """Whether each sample has a NaN."""
        xp, rest = namespace(self.array), tuple(range(self.axes - self.array.ndim, 0))
        # A maximum carries NaN through, with no mask as large as the data.
        peaks = [block.max(rest) if rest else block for block, _ in self.blocks(samples)]
        return xp.concatenate([xp.isnan(peak).ravel() for peak in peaks])

    def _index(self, numbers: Any) -> Any:
        return namespace(self.array).unravel_index(numbers, self._lead)


def _split_rows(rows: Any, block: Any) -> Any:
    """Reshape the first axis of `rows` to the sample axes that a block has."""
    return rows.reshape(block.shape[: block.ndim - rows.ndim + 1] + rows.shape[1:])


def _merged(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Join neighbouring axes of `shape` wherever one stride can walk both."""
    merged: list[int] = []
    outer = None
    for size, stride in zip(shape, strides, strict=False):
        if size == 1:
            continue
        if outer == size * stride:
            merged[-1] *= size
        else:
            merged.append(size)
        outer = stride
    return tuple(merged) or (1,)


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[Any, ...], int]]:
    """Yield slices that cover the flat range [start, stop) in order, each with its count."""
    inner = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, inner)
        whole = 0 if offset else (stop - start) // inner
        if whole:
            yield (slice(row, row + whole),), whole * inner
            start += whole * inner
        else:
            end = min(inner, offset + stop - start)
            yield from (((row, *box), count) for box, count in _boxes(shape[1:], offset, end))
            start += end - offset


def namespace(*arrays: Any) -> Any:
    """Give CuPy if any of these arrays lies on a GPU, and otherwise NumPy."""
    if any(hasattr(array, "__cuda_array_interface__") for array in arrays):
        import cupy

        return cupy
    return np


def host(array: Any) -> np.ndarray:
    """Give an array in NumPy, from a GPU if it lies on one."""
    return np.asarray(array) if namespace(array) is np else array.get()


def why_not_viewable(array: Any, *, reading: bool = False) -> str | None:
    """Say why torch cannot share this memory, if so. `reading` promises never to write to it."""
    # Strides, not flags: NumPy calls a reversed axis of length 1 contiguous, and torch does not.
    strides = getattr(array, "strides", None) or ()
    if any(stride < 0 for stride in strides):
        return "it has negative strides"
    if not isinstance(array, np.ndarray):
        return None
    if isinstance(array, np.ma.MaskedArray):
        return "it is a masked array, and a tensor has no mask"
    if not array.dtype.isnative:
        return "its byte order is not this machine's"
    if any(stride % array.itemsize for stride in strides):
        return "its strides are not whole items"
    if not (reading or array.flags.writeable):
        return "it is read-only, and torch would write to it regardless"
    return None


def view(array: Any) -> torch.Tensor:
    """Make a tensor over an array that `why_not_viewable` has passed."""
    if isinstance(array, torch.Tensor):
        return array.detach()
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    # DLPack takes read-only memory without torch's warning about it.
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)


def unmask(array: Any) -> Any:
    """Copy a masked array, with NaN in its masked cells. Give any other array as it is."""
    if not isinstance(array, np.ma.MaskedArray):
        return array
    holds_nan = array.dtype.kind in "fc" or not np.ma.is_masked(array)
    plain = np.array(array.data, dtype=array.dtype if holds_nan else np.float64)
    if np.ma.is_masked(array):
        plain[array.mask] = np.nan
    return plain
