"""A few real rows of the first data that a process meets, on which to verify its path."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from ftorch_dask._kernel.chunk import Chunk
from ftorch_dask._kernel.columns import Columns
from ftorch_dask._kernel.engines import Batch, Scratch, tensors_of
from ftorch_dask._kernel.sizing import Sizing
from ftorch_dask._kernel.tiles import tiles
from ftorch_dask._step.forward import Forward
from ftorch_dask._trials.path import Path

_CANDIDATES = 8  # for each row that is wanted, since some will be land


def verify(chunk: Chunk, path: Path, step: Forward, *, again: bool = False) -> None:
    """Verify `path` on this chunk, unless it has passed on as many rows as this could give."""
    wanted = min(path.rows, chunk.count, 16)
    if path.rows_verified >= wanted and not again:
        return
    least = 1 if chunk.job.halos else 2  # as in any batch, for a model that squeezes
    with step.model.lock:
        for batch in _batches(chunk, path) if path.rows_verified < wanted or again else ():
            data, _ = tensors_of(batch, step, Scratch(chunk.xp))
            finite = torch.cat([x.isfinite().reshape(len(x), -1).cpu() for x in data], 1)
            partly = chunk.job.halos or chunk.job.missing == "fill"
            if usable := (finite.any(1) if partly else finite.all(1)).nonzero()[:, 0].tolist():
                count = chunk.job.fixed_batch or min(path.rows, max(len(usable), least))
                picks = [usable[i * len(usable) // count] for i in range(count)]
                path.verify([x[picks].to(step.home) for x in data], batch.windows)
                path.rows_verified = wanted if len(usable) > 1 else max(path.rows_verified, 1)
                return


def _batches(chunk: Chunk, path: Path) -> Iterator[Batch]:
    job = chunk.job
    if job.halos:
        windows = path.inspection.trials[-1].windows if path.inspection.trials else ()
        sides = [w.stop - w.start for w in windows] or [32] * len(job.halos)
        sides = [h.size if h.width is None else n for h, n in zip(job.halos, sides, strict=True)]
        yield from itertools.islice(tiles(chunk, Sizing(path.rows, 1, tuple(sides))), 64)
    else:
        count = min(chunk.count, _CANDIDATES * path.rows if path.rows > 2 else 4)
        numbers = np.linspace(0, chunk.count - 1, count).astype("intp")
        yield Columns(chunk, chunk.xp.asarray(numbers), count)
