"""Cutting a chunk into batches of columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ftorch_dask._kernel.chunk import Chunk
from ftorch_dask._kernel.samples import Samples, Scattered, Selection
from ftorch_dask._kernel.sizing import Sizing
from ftorch_dask._step.halo import Window
from ftorch_dask._step.job import Slot
from ftorch_dask.tensors import why_not_viewable

_SHORTEST_VIEW = 256  # below this many samples a call, copying into full batches is faster
_PASSES_IN_A_RUN = 4  # and below this many, copying is faster than ending each run's batch early
_SEARCHED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Columns:
    """Some samples of a chunk, padded to `rows`. The `viewed` inputs need no copy."""

    chunk: Chunk
    samples: Selection
    rows: int
    viewed: frozenset[int] = frozenset()
    windows: tuple[Window, ...] = ()

    def view(self, index: int) -> Any:
        if index not in self.viewed or not isinstance(self.samples, range):
            return None
        slot = self.chunk.job.inputs[index]
        return (
            self.chunk.source(slot.fields[0]).view(self.samples).reshape((self.rows, *slot.shape))
        )

    def split(self, rows: int) -> Iterator[Columns]:
        """As batches of at most `rows`. One that is longer is a whole number of those."""
        if self.rows <= rows:
            yield self
            return
        samples = self.samples
        numbers = samples if isinstance(samples, range) else samples.numbers
        for first in range(0, self.rows, rows):
            yield replace(self, samples=_selection(numbers[first : first + rows]), rows=rows)

    def read(self, slot: Slot, out: Any) -> None:
        for field in slot.fields:
            self.chunk.source(field).read(self.samples, slot.part(out, field))

    def write(self, slot: Slot, values: Any) -> None:
        for field in slot.fields:
            self.chunk.result(field).write(self.samples, slot.part(values, field))


def columns(chunk: Chunk, sizing: Sizing, viewable: Sequence[int]) -> Iterator[Columns]:
    """The chunk's batches. `viewable` numbers the inputs that the model could take as they are."""
    viewed = frozenset(i for i in viewable if not why_copied(chunk, chunk.job.inputs[i], sizing))
    if chunk.job.missing == "skip":
        selections: Iterator[Selection] = _present(chunk, sizing)
    elif viewed:
        run = min(chunk.source(chunk.job.inputs[i].fields[0]).run for i in viewed)
        selections = _within_runs(chunk.count, run, sizing)
    elif sizing.passes > 1 and (run := _widest(chunk).run) >= _PASSES_IN_A_RUN * sizing.rows:
        selections = _within_runs(chunk.count, run, sizing)
    else:
        selections = _cuts(range(chunk.count), sizing)
    for samples in selections:
        yield Columns(chunk, samples, sizing.padded(len(samples)), viewed)


def why_copied(chunk: Chunk, slot: Slot, sizing: Sizing) -> str | None:
    """Why this chunk's memory rules out views for a tensor, if it does."""
    samples = chunk.source(slot.fields[0])
    if samples.array.dtype != chunk.job.sources[slot.fields[0].array].dtype:
        return "its dtype or byte order is not the model's"
    if samples.run < sizing.padded(1):
        return f"fewer than {sizing.padded(1)} samples lie evenly spaced, and batches are padded"
    if samples.run < min(sizing.rows, chunk.count, _SHORTEST_VIEW):
        return f"only {samples.run} samples in a row lie evenly spaced in memory"
    return why_not_viewable(samples.array, reading=True)


def _ranges(start: int, stop: int, step: int) -> Iterator[range]:
    return (range(first, min(first + step, stop)) for first in range(start, stop, step))


def _cuts(samples: range, sizing: Sizing) -> Iterator[range]:
    while samples:
        count = sizing.taken(len(samples))
        yield samples[:count]
        samples = samples[count:]


def _widest(chunk: Chunk) -> Samples:
    fields = (field for slot in chunk.job.inputs for field in slot.fields)
    return chunk.source(max(fields, key=lambda field: field.size))


def _within_runs(count: int, run: int, sizing: Sizing) -> Iterator[range]:
    """Batches that need no padding: a short one reaches back over samples that are done."""
    for whole in _ranges(0, count, run):
        for part in _cuts(whole, sizing):
            first = part.stop - sizing.padded(len(part))
            if first >= whole.start:
                yield range(first, part.stop)
            else:
                yield range(part.start, part.stop - len(part) % sizing.multiple)
                yield range(part.stop - sizing.multiple, part.stop)


def _present(chunk: Chunk, sizing: Sizing) -> Iterator[Selection]:
    """Full batches of the samples that have no NaN."""
    xp = chunk.xp
    fields = [field for slot in chunk.job.inputs for field in slot.fields]
    sources: list[Samples] = [chunk.source(field) for field in fields]
    waiting = xp.empty(0, "intp")
    for span in _ranges(0, chunk.count, _SEARCHED_AT_ONCE):
        missing = xp.zeros(len(span), bool)
        for source in sources:
            if source.array.dtype.kind in "fc":
                missing |= source.missing(span)
        waiting = xp.concatenate([waiting, span.start + xp.flatnonzero(~missing)])
        while len(waiting) >= (1 if span.stop == chunk.count else sizing.rows * sizing.passes):
            count = sizing.taken(len(waiting))
            yield _selection(waiting[:count])
            waiting = waiting[count:]


def _selection(numbers: Any) -> Selection:
    first, last = int(numbers[0]), int(numbers[-1])
    return range(first, last + 1) if last - first < len(numbers) else Scattered(numbers)
