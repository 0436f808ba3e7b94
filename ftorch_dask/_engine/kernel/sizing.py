"""How much goes into one forward pass. Sizes follow from shapes alone, never from a timing."""

import math
from dataclasses import dataclass

from ftorch_dask._engine.backend import Backend
from ftorch_dask._engine.inspection import longest
from ftorch_dask._engine.job import Job
from ftorch_dask._engine.kernel.chunk import Place
from ftorch_dask._engine.kernel.threads import REUSED_BYTES
from ftorch_dask._models.loaded import LoadedModel

# Bytes in a batch's widest layer: a core's share of the last-level cache, or enough to fill a GPU.
_CPU_BYTES, _GPU_BYTES, _TILE_BYTES = 1 << 21, 1 << 27, 1 << 22
# The fewest rows for which a matrix product is efficient, and the most that still gain speed.
_CPU_ROWS, _GPU_ROWS = (768, 15360), (1, 65535)
# A chunk makes this many batches, so that copies overlap compute, if each moves enough both ways.
_GPU_BATCHES, _LEAST_MOVED_BYTES, _MOST_MOVED_BYTES = 8, 1 << 21, 1 << 25
# The least side of a tile, in halo widths, by the number of tiled dims. Halos are computed twice.
_SIDE_IN_HALOS = {1: 64, 2: 24}


@dataclass(frozen=True)
class Sizing:
    """A batch has at most `rows` samples, and is padded to `least`. Tiles are within `sides`."""

    rows: int
    least: int = 1
    sides: tuple[int, ...] = ()

    def padded(self, count: int) -> int:
        return max(count, self.least)


def size(job: Job, model: LoadedModel, backend: Backend, place: Place, halvings: int = 0) -> Sizing:
    """Size the batches of the chunk at `place`. `halvings` counts the times memory has run out."""
    on_cpu, sides = model.device.type == "cpu", tuple[int, ...]()
    cost = max(backend.cell_bytes, *(4 * variable.size for variable in job.reads + job.results))
    cost, window = cost if on_cpu else max(cost, backend.inspection.inner_bytes), 1
    if job.halos:
        room = _TILE_BYTES if on_cpu else _GPU_BYTES * 4
        most = REUSED_BYTES / cost if on_cpu else math.inf
        sides = _sides(job, model, place, room // cost, most, halvings)
        window = math.prod(n + 2 * h.padding for n, h in zip(sides, job.halos, strict=True))
        auto = room // cost // window
    else:
        room, (fewest, most) = (_CPU_BYTES, _CPU_ROWS) if on_cpu else (_GPU_BYTES, _GPU_ROWS)
        auto = min(max(room // cost, min(fewest, REUSED_BYTES // 2 // cost)), int(most))
        auto -= auto % 64 if auto > 64 else 0
    auto = auto if on_cpu else min(auto, _most_on_gpu(job, backend, place, window))
    if job.fixed_batch:
        return Sizing(job.fixed_batch, job.fixed_batch, sides)
    # A bare squeeze() inside a model would drop the batch axis of a single column.
    least = 1 if job.halos else 2
    auto = min(max(auto, least), longest(job, model, 0))
    rows = max(1, (job.options.batch_size or auto) >> halvings)
    return Sizing(rows, min(least, rows), sides)


def _most_on_gpu(job: Job, backend: Backend, place: Place, window: int) -> int:
    """Limit a batch to what attention and a lane's buffers can take, and to a lane's share."""
    moved = 4 * window * sum(variable.size for variable in job.reads + job.results)
    count = math.prod(len(place[dim]) for dim in job.batch if dim not in job.grid.dims)
    share = max(math.ceil(count / _GPU_BATCHES), _LEAST_MOVED_BYTES // moved)
    sequences = max(1, math.ceil(backend.inspection.sequences * window))
    return min(share, _MOST_MOVED_BYTES // moved, _GPU_ROWS[1] // sequences)


def _sides(
    job: Job, model: LoadedModel, place: Place, cells: int, most: float, halvings: int
) -> tuple[int, ...]:
    """Choose tiles of about `cells`.

    A wide halo makes them larger, though windows stay within `most` cells where they can.
    """
    sides = {halo.dim: len(place[halo.dim]) for halo in job.halos}
    tiled = sorted((h for h in job.halos if h.width is not None), key=lambda h: sides[h.dim])
    taken = math.prod(halo.size for halo in job.halos if halo.width is None)
    for done, halo in enumerate(tiled):
        reach, left = max(halo.width or 0, halo.stride), len(tiled) - done
        side = max((cells / taken) ** (1 / left), _SIDE_IN_HALOS.get(len(tiled), 8) * reach)
        if left == 1:
            side = min(side, max(most / taken - 2 * reach, 8 * reach))
        exported = longest(job, model, job.halos.index(halo) - len(job.halos))
        side = min(side, exported - 2 * (halo.width or 0) - 3 * (halo.stride - 1) - halo.lead)
        side = min(job.options.tile_size or side, sides[halo.dim]) / 2 ** (halvings / len(tiled))
        sides[halo.dim] = max(1, int(side))
        taken *= sides[halo.dim] + 2 * halo.padding
    return tuple(sides.values())
