"""A chunk's samples, by number, without flattening the chunk."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Selection = range | Any  # or a sorted array of sample numbers


def namespace(array: Any) -> Any:
    """The library that an array belongs to: CuPy for one on a GPU, else NumPy."""
    if hasattr(array, "__cuda_array_interface__"):
        import cupy

        return cupy
    return np


def host(array: Any) -> np.ndarray:
    """Give an array in NumPy, from a GPU if it lies on one."""
    return np.asarray(array) if namespace(array) is np else array.get()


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

    @property
    def axes(self) -> int:
        """How many of the array's axes the samples count through."""
        return len(self._lead)

    @property
    def run(self) -> int:
        """How many samples in a row lie one stride apart."""
        return self._lead[-1]

    def in_one_run(self, samples: range) -> bool:
        return samples.start // self.run == samples[-1] // self.run

    def view(self, samples: range) -> Any:
        """Samples that lie within one run."""
        ((block, _),) = self.blocks(samples)
        return block.reshape((len(samples), *self.array.shape[len(self._lead) :]))

    def blocks(self, samples: range) -> Iterator[tuple[Any, slice]]:
        """Views that cover `samples`, each with its rows among them."""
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
        xp, rest = namespace(self.array), tuple(range(len(self._lead) - self.array.ndim, 0))
        # A maximum carries NaN through, with no mask as large as the data.
        peaks = [block.max(rest) if rest else block for block, _ in self.blocks(samples)]
        return xp.concatenate([xp.isnan(peak).ravel() for peak in peaks])

    def _index(self, numbers: Any) -> Any:
        return namespace(self.array).unravel_index(numbers, self._lead)


def _split_rows(rows: Any, block: Any) -> Any:
    return rows.reshape(block.shape[: block.ndim - rows.ndim + 1] + rows.shape[1:])


def _merged(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """`shape`, with neighbouring axes joined wherever one stride can walk both."""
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
    """Basic indices that cover the flat range [start, stop) in order, each with its count."""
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
