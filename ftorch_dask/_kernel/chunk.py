"""One task's arrays, lined up for reading and writing by sample."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ftorch_dask._kernel.samples import Samples, Selection, host, namespace
from ftorch_dask._program.draws import Supply
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Chosen, Field, Job, Operand
from ftorch_dask._step.patches import Reading, reading
from ftorch_dask._trials.seeding import Seeded, identities
from ftorch_dask.tensors import unmask

Place = Mapping[Hashable, range]


class Chunk:
    """The data for the cells at `place`, and new arrays for their results.

    A source that spans chunks of the grid comes as a list, with an array for each of its reading's
    pieces. Results that spread go out the same way. A sample has all of the chunk's `faces`.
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
        self.xp = next((xp for each in given if (xp := namespace(each[0])) is not np), np)
        self._sources = [list(map(self._adopt, each)) for each in given]
        order = job.batch if as_named else self._batch_order()
        self._batch = {dim: len(place[dim]) for dim in order if dim not in job.grid.dims}
        self.count = math.prod(self._batch.values())
        self._results = [self._allocate(result) for result in job.results]
        self._lined_up: dict[Any, Samples] = {}
        self.seeded: Seeded | None = None
        self.at = dict(job.at)

    def reading(self, operand: Operand) -> Reading:
        if id(operand) not in self._readings:
            self._readings[id(operand)] = reading(self.job.grid, operand, self.place)
        return self._readings[id(operand)]

    def source(self, field: Field, piece: int = 0, array: int | None = None) -> Samples:
        """Line a piece up for a field. It may be of another `array`, for a vector that turns."""
        array = field.array if array is None else array
        operand = self.job.sources[array]
        return self._samples(self._sources[array][piece], operand, field, field.levels)

    def result(self, field: Field, piece: int = 0, array: int | None = None) -> Samples:
        array = field.array if array is None else array
        return self._samples(self._results[array][piece], self.job.results[array], field)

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
        for dim in self._batch:
            cells = self.place[dim]
            found = found[..., None] + identities(dim, np.arange(cells.start, cells.stop))
        return found.ravel()

    def results(self) -> list[Any]:
        return [each if self.job.spreads else each[0] for each in self._results]

    def refresh(self) -> None:
        """Drop any copies of chosen levels, since the sources may have changed."""
        self._lined_up = {key: x for key, x in self._lined_up.items() if not key[-1]}

    def clear(self) -> None:
        """Fill the results that batches add to, or leave gaps in."""
        if self.job.spreads or self.job.missing == "skip":
            for result, arrays in zip(self.job.results, self._results, strict=True):
                for array in arrays:
                    array.fill(0 if self.job.spreads else result.blank)

    def refuse_nan(self) -> None:
        for field in {(x.array, x.levels): x for x in self.job.input_fields}.values():
            source = self.job.sources[field.array]
            for piece, whole in enumerate(self._sources[field.array]):
                array = _on_levels(whole, source, field, field.levels)
                if array.dtype.kind in "fc" and array.size and self.xp.isnan(array.max()):
                    raise ValueError(
                        f"{source.name!r} is NaN{self._first_nan(field, piece, array)}, and "
                        f"{self.job.name} has missing='raise'. Use 'skip' or 'fill' to go on."
                    )

    def __str__(self) -> str:
        spans = (f"{dim}={cells.start}:{cells.stop}" for dim, cells in self.place.items())
        return f"the chunk at [{', '.join(spans)}]"

    def _first_nan(self, field: Field, piece: int, array: Any) -> str:
        source = self.job.sources[field.array]
        ranges: dict[Hashable, Any] = self._ranges(source, piece)
        ranges |= {field.dims[0]: field.levels.cells} if field.levels else {}
        index = np.unravel_index(int(array.argmax()), array.shape)
        cells = [
            (d, ranges[d][i] if d in ranges else i) for d, i in zip(source.dims, index, strict=True)
        ]
        cells = [*self.at.items(), *cells]
        return " at index " + ", ".join(f"{dim}={i}" for dim, i in cells) if cells else ""

    def _adopt(self, array: Any) -> Any:
        return self.xp.asarray(unmask(array))

    def _ranges(self, operand: Operand, piece: int) -> dict[Hashable, range]:
        if not self.job.halos:
            return dict(self.place)
        box = self.reading(operand).pieces[piece]
        return {**self.place, **dict(zip(self.job.grid.dims, box, strict=True))}

    def _batch_order(self) -> list[Hashable]:
        """The batch dims as the largest full source has them in memory, slowest first."""
        given = zip(self.job.sources, self._sources, strict=True)
        every = [(source.dims, arrays[0]) for source, arrays in given]
        dims, array = max(every, key=lambda x: (len(set(self.job.batch) & set(x[0])), x[1].size))
        # No large source has an ensemble's dim, which stays where it is.
        moving = [dim for dim in self.job.batch if len(self.place[dim]) > 1 and dim in dims]
        moving.sort(key=lambda dim: -abs(array.strides[dims.index(dim)]) or -math.inf)
        slots = iter(moving)
        return [next(slots) if dim in moving else dim for dim in self.job.batch]

    def _allocate(self, result: Operand) -> list[Any]:
        order = iter(self._batch)
        memory = [next(order) if dim in self._batch else dim for dim in result.dims]
        arrays = []
        for piece in range(len(self.reading(result).pieces) if self.job.spreads else 1):
            ranges = self._ranges(result, piece)
            sizes = self.job.core_sizes | {dim: len(cells) for dim, cells in ranges.items()}
            array = self.xp.empty([sizes[dim] for dim in memory], result.dtype)
            arrays.append(array.transpose([memory.index(dim) for dim in result.dims]))
        return arrays

    def _samples(
        self, array: Any, operand: Operand, field: Field, levels: Chosen | None = None
    ) -> Samples:
        key = (id(array), operand.dims, field.dims, levels)
        if key not in self._lined_up:
            rest, part = (
                (*field.dims, *self.job.grid.dims),
                _on_levels(array, operand, field, levels),
            )
            self._lined_up[key] = Samples(part, operand.dims, self._batch, rest)
        return self._lined_up[key]


def _on_levels(array: Any, operand: Operand, field: Field, levels: Chosen | None) -> Any:
    """Give a view of the chosen levels, or a copy if the data has them unevenly spaced."""
    if levels is None or field.dims[0] not in operand.dims:  # as a map may not
        return array
    cells, axis = levels.cells, operand.dims.index(field.dims[0])
    even = slice(cells[0], cells[-1] + 1, cells[1] - cells[0] if len(cells) > 1 else 1)
    if tuple(range(levels.whole)[even]) == cells:
        return array[(slice(None),) * axis + (even,)]
    return array.take(list(cells), axis)
