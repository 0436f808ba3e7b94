"""Shuffling a stream of samples in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from ftorch_dask._training.rows import Rows


def batched(
    stream: Iterable[Rows], size: int, capacity: int, random: np.random.Generator | None
) -> Iterator[list[torch.Tensor]]:
    """Regroup tensors' rows into batches of `size`, in order unless there is a `random`.

    Up to `capacity` rows are gathered in a pool, and leave it in a random order.
    """
    capacity = -(-capacity // size) * size if random else size
    pool, filled = list[torch.Tensor](), 0

    def emptied() -> Iterator[list[torch.Tensor]]:
        order = torch.from_numpy(random.permutation(filled)) if random else torch.arange(filled)
        return ([x.index_select(0, each) for x in pool] for each in order.split(size) if filled)

    for rows in stream:
        pool = pool or [_empty(capacity, x) for x in rows]
        while count := min(len(rows[0]), capacity - filled):
            for kept, x in zip(pool, rows, strict=True):
                kept[filled : filled + count] = x[:count]
            rows, filled = [x[count:] for x in rows], filled + count
            if filled == capacity:
                yield from emptied()
                filled = 0
    yield from emptied()


def _empty(rows: int, like: torch.Tensor) -> torch.Tensor:
    """Allocate through NumPy, which asks for huge pages. Rows are picked from all over it."""
    memory = torch.from_numpy(np.empty(rows * like[0].numel() * like.itemsize, "uint8"))
    return memory.view(like.dtype).view(rows, *like.shape[1:])
