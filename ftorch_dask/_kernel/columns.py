"""Cutting a chunk into batches of columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ftorch_dask._kernel.chunk import Chunk
from ftorch_dask._kernel.samples import Selection
from ftorch_dask._kernel.sizing import Sizing
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Field
from ftorch_dask.tensors import why_not_viewable

_SHORTEST_VIEW = 256  # below this many samples a call, copying into full batches is faster
_PASSES_IN_A_RUN = 4  # and below this many, it is for data that is to be scaled or joined anyway
_SEARCHED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Columns:
    """Some samples of a chunk, padded to `rows`."""

    chunk: Chunk
    samples: Selection
    rows: int
    windows: tuple[Window, ...] = ()
    face: int = 0

    def view(self, field: Field) -> Any:
        """Give a variable's samples where they lie, if torch can read them there."""
        source, samples = self.chunk.source(field), self.samples
        if not (isinstance(samples, range) and len(samples) == self.rows):
            return None
        whole = source.array.shape[source.axes :] == field.shape  # a cotangent may be broadcast
        viewable = (
            whole
            and source.in_one_run(samples)
            and not why_not_viewable(source.array, reading=True)
        )
        return source.view(samples) if viewable else None

    def read(self, field: Field, out: Any) -> None:
        self.chunk.source(field).read(self.samples, out)

    def write(self, field: Field, values: Any) -> None:
        self.chunk.result(field).write(self.samples, values)


def columns(chunk: Chunk, sizing: Sizing, viewable: list[Field]) -> Iterator[Columns]:
    """Cut the chunk's batches. The model could take the `viewable` variables as they are."""
    runs = [chunk.source(x).run for x in viewable if not why_copied(chunk, x, sizing)]
    widest = chunk.source(max(chunk.job.reads, key=lambda field: field.size)).run
    run = min(runs, default=widest if widest >= _PASSES_IN_A_RUN * sizing.rows else chunk.count)
    even = (x for whole in cuts(range(chunk.count), run) for x in cuts(whole, sizing.rows))
    for samples in _present(chunk, sizing.rows) if chunk.job.missing == "skip" else even:
        yield Columns(chunk, samples, sizing.padded(len(samples)))


def why_copied(chunk: Chunk, field: Field, sizing: Sizing) -> str | None:
    """Say why this chunk's memory rules out views of a variable, if it does."""
    samples = chunk.source(field)
    if samples.run < min(sizing.rows, chunk.count, _SHORTEST_VIEW):
        return f"only {samples.run} samples in a row lie evenly spaced in memory"
    return why_not_viewable(samples.array, reading=True)


def cuts(samples: range, step: int) -> Iterator[range]:
    return (samples[first : first + step] for first in range(0, len(samples), step))


def _present(chunk: Chunk, rows: int) -> Iterator[Selection]:
    """Cut full batches of the samples that have no NaN."""
    xp, sources = chunk.xp, [chunk.source(field) for field in chunk.job.input_fields]
    waiting = xp.empty(0, "intp")
    for span in cuts(range(chunk.count), _SEARCHED_AT_ONCE):
        missing = xp.zeros(len(span), bool)
        for source in sources:
            if source.array.dtype.kind in "fc":
                missing |= source.missing(span)
        waiting = xp.concatenate([waiting, span.start + xp.flatnonzero(~missing)])
        while len(waiting) >= (1 if span.stop == chunk.count else rows):
            numbers, waiting = waiting[:rows], waiting[rows:]
            first, last = int(numbers[0]), int(numbers[-1])
            yield range(first, last + 1) if last - first < len(numbers) else numbers
