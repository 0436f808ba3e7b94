"""How much goes into one forward pass. Sizes follow from shapes alone, never from a timing."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ftorch_dask._kernel.chunk import Place
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._runtime.allocator import REUSED_BYTES
from ftorch_dask._step.job import Job

# Bytes in a batch's widest layer: a core's share of the last-level cache, or enough to fill a GPU.
_CPU_BYTES, _GPU_BYTES = 1 << 21, 1 << 27
_CPU_ROWS, _GPU_ROWS = (768, 15360), (3840, 1 << 20)
# Where Python's cost does not call for more: about a core's own cache.
_SWEPT_BYTES = 1 << 20
# A sweep may have to buffer its data, and cannot be interrupted.
_SWEEP_BYTES, _SWEEP_PASSES = 1 << 23, 32
_TILE_BYTES = 1 << 22
# The least side of a tile, in halo widths, by the number of tiled dims. Halos are computed twice.
_SIDE_IN_HALOS = {1: 64, 2: 24}
# Matrix products and vector loops treat a ragged end with other instructions, and round otherwise.
# Their blocks are a power of two, or three times one.
_STEADY_ROWS = 192


@dataclass(frozen=True)
class Sizing:
    """At most `rows` samples a pass, padded to a `multiple`, in tiles of at most these `sides`.

    A batch is one pass, or up to `passes` full ones.
    """

    rows: int
    multiple: int = 1
    least: int = 1
    sides: tuple[int, ...] = ()
    passes: int = 1

    def taken(self, count: int) -> int:
        """How many of `count` waiting samples the next batch takes."""
        return min(count // self.rows, self.passes) * self.rows or count

    def padded(self, count: int) -> int:
        return max(count + -count % self.multiple, self.least)


def steady(job: Job, model: Loaded) -> bool:
    """Whether to give the model batches of one layout and whole vectors, for the same bits."""
    return job.options.optimize and not job.halos and not model.conduct.exact


def size(
    job: Job, model: Loaded, place: Place, halvings: int, *, swept: bool, banded: bool
) -> Sizing:
    """`halvings` counts the times that memory has run out.

    A `swept` pass costs no Python, and a `banded` model's layers never hold a whole tile.
    """
    if job.halos:
        sides, auto = _tiles(job, model, place, halvings, banded)
    else:
        sides, auto = (), _rows(job, model, swept)
    if job.fixed_batch:
        return Sizing(job.fixed_batch, job.fixed_batch, sides=sides)
    auto = min(auto, model.most_rows // _STEADY_ROWS * _STEADY_ROWS or model.most_rows)
    rows = max(1, (job.options.batch_size or auto) >> halvings)
    multiple = math.gcd(rows, _STEADY_ROWS) if steady(job, model) else 1
    # A bare squeeze() inside a model would drop the batch axis of a single column.
    return Sizing(rows, multiple, 1 if job.halos else min(2, rows), sides)


def in_sweeps(job: Job, sizing: Sizing, count: int, threads: int) -> Sizing:
    """`sizing` with many passes a batch, but several batches of `count` for each thread."""
    operands = (job.sources, job.inputs), (job.results, job.outputs)
    width = sum(
        field.size * max(4, arrays[field.array].dtype.itemsize)
        for arrays, slots in operands
        for slot in slots
        for field in slot.fields
    )
    samples = min(_SWEEP_BYTES // width, count // (4 * threads) if threads > 1 else count)
    return replace(sizing, passes=min(max(1, samples // sizing.rows), _SWEEP_PASSES))


def _rows(job: Job, model: Loaded, swept: bool) -> int:
    on_cpu = model.device.type == "cpu"
    fewest, most = _CPU_ROWS if on_cpu else _GPU_ROWS
    room = _SWEPT_BYTES if swept else _CPU_BYTES if on_cpu else _GPU_BYTES
    fitting = min(max(room // _bytes_a_cell(job, model, model.weight_shapes), fewest), most)
    return round(fitting / _STEADY_ROWS) * _STEADY_ROWS


def _tiles(
    job: Job, model: Loaded, place: Place, halvings: int, banded: bool
) -> tuple[tuple[int, ...], int]:
    """A tile's sides, and how many samples it takes."""
    on_cpu, cost = model.device.type == "cpu", _bytes_a_cell(job, model, model.weight_shapes)
    room = _TILE_BYTES if on_cpu else _GPU_BYTES * 4
    held = _bytes_a_cell(job, model, set()) if banded else cost
    sides = _sides(job, place, room // held, REUSED_BYTES / held if on_cpu else math.inf, halvings)
    window = math.prod(n + 2 * h.padding for n, h in zip(sides, job.halos, strict=True))
    return sides, max(1, room // cost // window)


def _bytes_a_cell(job: Job, model: Loaded, weights: set[tuple[int, ...]]) -> int:
    """A guess at the widest layer, for one sample or one horizontal cell."""
    levels = max(job.core_sizes.values(), default=1)
    widths = [math.prod(slot.shape) for slot in job.reads + job.writes]
    for shape in weights:
        along_levels = len(shape) > 2 + len(job.halos)  # a convolution over a core dim
        widths.append(max(shape[:2], default=1) * (levels if along_levels else 1))
    return max(1, *widths) * (model.dtype.itemsize if model.dtype else 4)


def _sides(job: Job, place: Place, cells: int, most: float, halvings: int) -> tuple[int, ...]:
    """Tiles of about `cells`; larger for a wide halo, but rather not windows of over `most`."""
    sides = {halo.dim: len(place[halo.dim]) for halo in job.halos}
    tiled = sorted((h for h in job.halos if h.width is not None), key=lambda h: sides[h.dim])
    taken = math.prod(halo.size for halo in job.halos if halo.width is None)
    for done, halo in enumerate(tiled):
        reach, left = max(halo.width or 0, halo.align), len(tiled) - done
        side = max((cells / taken) ** (1 / left), _SIDE_IN_HALOS.get(len(tiled), 8) * reach)
        if left == 1:
            side = min(side, max(most / taken - 2 * reach, 8 * reach))
        side = min(job.options.tile_size or side, sides[halo.dim]) / 2 ** (halvings / len(tiled))
        sides[halo.dim] = max(1, int(side))
        taken *= sides[halo.dim] + 2 * halo.padding
    return tuple(sides.values())
