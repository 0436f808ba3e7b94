"""Training data as the tensors that a model takes and should give."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import numpy as np
import torch
from dask.utils import parse_bytes

from ftorch_dask._checks import enforce
from ftorch_dask._checks.labels import check_half_levels
from ftorch_dask._engine.graph.chunks import common_chunks
from ftorch_dask._engine.job import Job, Layout
from ftorch_dask._engine.kernel.batches import Sizing, columns, tiles
from ftorch_dask._engine.kernel.chunk import Chunk, Place
from ftorch_dask._engine.kernel.run import keep_batch_memory
from ftorch_dask._engine.kernel.transfer import Batch, Scratch, tensors_of
from ftorch_dask._engine.passes import Packer, model_dtype
from ftorch_dask._engine.planning import features, inputs, make_plan
from ftorch_dask._engine.planning.masks import Mask, masked
from ftorch_dask._engine.planning.plan import plan_inputs
from ftorch_dask._engine.trials import inspect_here
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._grids.geometry import inner_cells
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.loaded import LoadedModel, load_model
from ftorch_dask._spec.arguments import EntryList, Signature
from ftorch_dask._spec.dtypes import torch_dtype
from ftorch_dask._spec.entries import mapped, members
from ftorch_dask._spec.errors import whole_number
from ftorch_dask._spec.horizontal import by_dim
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.outputs import Outputs
from ftorch_dask._spec.spec import Spec
from ftorch_dask._workflows.training.scaling import target

Rows = Sequence[torch.Tensor]
# The shuffling pool mixes at least this many pieces. A lazy piece costs a read of its whole chunk.
_PIECES_IN_A_POOL = {"lazy": 16, "in memory": 64}
_MOST_WORKERS = 1024
_PACKED_BYTES = 1 << 23  # packed at once: enough to hide Python's cost, and still near the cache


class Batches(torch.utils.data.IterableDataset):
    """What `Parameterization.batches` gives. Each pass over it is an epoch."""

    def __init__(
        self,
        spec: Spec,
        archive: ModelArchive | None,
        data: Any,
        boundary: Boundary,
        mask: Mask,
        *,
        size: int,
        shuffle: bool,
        seed: int | None,
        buffer: int | str,
    ) -> None:
        self._size, self._shuffle = whole_number(size, "batch_size"), shuffle
        self._seed = np.random.SeedSequence(seed).entropy
        data, spec = masked(spec, data, mask, targets=True), spec.without_derived_outputs()
        data = inputs.as_dataset(data, spec)
        if absent := [name for name in spec.outputs.names if name not in data.variables]:
            raise ValueError(f"Training needs the outputs in the data too, and it lacks {absent}.")
        if any(by_dim(spec.scale, dim) != 1 for dim in spec.halo):
            raise ValueError("batches takes inputs and targets on one grid, so it takes no scale.")
        targets = spec.outputs.mapped(target)
        # A tensor of several variables has the model's dtype.
        entries = (
            x if len(members(x)) == 1 else mapped(x, lambda y: y.changed(dtype=None))
            for x in targets.entries
        )
        both = EntryList((*spec.inputs.entries, *entries), inherited=spec.inputs.first_units)
        reading = replace(spec, inputs=both, outputs=Outputs(()), fixed_batch=None, state={})
        options = Options.read(**features.OPTIONS)
        plan = plan_inputs(reading, data, boundary, options)
        check_half_levels(plan)  # which a model's own plan would miss for a target
        if archive:
            call = enforce(make_plan(spec, archive, data, boundary, options)).job
            kept = inspect_here(call, archive).kept_dims(call)
            for x in (x for x in call.halos if x.dim in kept and x.rules[0] != "valid"):
                if short := -x.padding % x.stride:
                    raise ValueError(
                        f"Padding {x.dim!r} by {x.padding} would train the model on other pooled "
                        f"blocks than a call gives it. Use a halo of {x.padding + short}."
                    )
        else:
            enforce(replace(plan, spec=spec))
        for output in spec.outputs.members:
            for halo, points in zip(plan.job.halos, plan.horizontal.points(output), strict=True):
                if points.first + points.length < halo.size and "periodic" not in halo.rules:
                    raise ValueError(f"{output.name!r} lacks the last face along {halo.dim!r}.")
        self._arrays, self._job, self._sizes = plan.arrays, plan.job, plan.sizes
        self._signature = spec.inputs.signature
        self._samples = math.prod(plan.sizes[dim] for dim in plan.job.batch)
        model = load_model(archive, CPU) if archive else None
        self._rows = _RowMaker(plan.job, self._signature, model)
        self._pool_rows = max(1, parse_bytes(buffer) // self._rows.nbytes)
        # One count for each worker of a DataLoader, which iterates over a copy of this object.
        self._epochs = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()
        self._rank = (0, 1)

    def __getstate__(self) -> dict[str, Any]:
        """Tell a DataLoader's worker its parent's rank, since one that is spawned has no group."""
        return vars(self) | {"_rank": _current_rank() or self._rank}

    def __iter__(self) -> Iterator[tuple[tuple[Any, ...], tuple[torch.Tensor, ...]]]:
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        epoch = int(self._epochs[number % _MOST_WORKERS])
        self._epochs[number % _MOST_WORKERS] += 1
        room = max(1, self._pool_rows // workers)
        rank, ranks = _current_rank() or self._rank
        edges, random = self._piece_edges(room, workers * ranks), None
        sizes = np.ravel(math.prod(np.ix_(*map(np.diff, edges.values()))))
        pieces = np.arange(len(sizes))
        if self._shuffle:
            # Workers share the pieces out by the seed alone, so they need not agree on the epoch.
            # Ranks need not agree on the seed either.
            pieces = np.random.default_rng(self._seed if ranks == 1 else 0).permutation(pieces)
            seeds = np.random.SeedSequence(self._seed, spawn_key=(epoch, number + rank * workers))
            random = np.random.default_rng(seeds)
        pieces = pieces[number::workers]
        counted = ranks == 1 or self._job.missing != "skip"
        share = _Share(pieces, sizes[pieces] if counted else None, rank, ranks)
        order = random.permutation(share.pieces) if random else share.pieces
        stream = share.rows(order, lambda x: self._read(edges, x, bool(worker)), self._size)
        batches = _batched(stream, self._size, min(room, self._samples), random)
        return map(self._as_arguments, share.evened(batches) if ranks > 1 else batches)

    def _piece_edges(self, room: int, workers: int) -> dict[Hashable, list[int]]:
        """Cut the batch dims into pieces that each lie in one chunk, outer dims first."""
        chunks = common_chunks(self._job, self._arrays, self._sizes)
        lazy = any(isinstance(array, da.Array) for array in self._arrays)
        pieces = _PIECES_IN_A_POOL["lazy" if lazy else "in memory"] if self._shuffle else 2
        most, edges = max(1, room // pieces), {}
        if not lazy:
            most = max(1, min(most, self._samples // workers))
        batch = [dim for dim in self._job.batch if dim not in self._job.grid.dims]
        most = max(1, most // math.prod(self._sizes[x] for x in self._job.batch if x not in batch))
        for done, dim in enumerate(batch, 1):
            step = max(1, most // max(1, math.prod(max(chunks[x]) for x in batch[done:])))
            spans = itertools.pairwise(itertools.accumulate(chunks[dim], initial=0))
            parts = ((low, high - low, -((low - high) // step)) for low, high in spans)
            edges[dim] = [low + n * i // count for low, n, count in parts for i in range(count)]
            edges[dim].append(self._sizes[dim])
        return edges

    def _read(self, edges: dict[Hashable, list[int]], piece: int, forked: bool) -> Iterator[Rows]:
        job, place = self._job, {dim: range(n) for dim, n in self._sizes.items()}
        index = np.unravel_index(piece, [len(each) - 1 for each in edges.values()]) if edges else ()
        for (dim, x), i in zip(edges.items(), index, strict=True):
            place[dim] = range(x[i], x[i + 1])
        cells = {dim: slice(each.start, each.stop) for dim, each in place.items() if dim in edges}
        arrays = [
            array[(*(cells.get(dim, slice(None)) for dim in source.dims), ...)]
            for source, array in zip(job.sources, self._arrays, strict=True)
        ]
        if any(isinstance(array, da.Array) for array in arrays):
            # A DataLoader's worker has neither its parent's threads nor its cluster.
            arrays = list(dask.compute(*arrays, scheduler="synchronous" if forked else None))
        return self._rows(arrays, place)

    def _as_arguments(self, rows: list[torch.Tensor]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        pairs = zip(rows, self._job.inputs, strict=True)
        tensors = [x.permute(y.permute).contiguous() if y.permute else x for x, y in pairs]
        given = self._signature.filled(tensors, lambda const: const.on(CPU))
        return tuple(given), tuple(tensors[len(self._signature.places) :])


def _current_rank() -> tuple[int, int] | None:
    """Give this process's rank and the number of ranks, if it is in a process group."""
    group = torch.distributed
    joined = group.is_available() and group.is_initialized()
    return (group.get_rank(), group.get_world_size()) if joined else None


class _Share:
    """One rank's share of some `pieces` of the data, which every rank must list in one order.

    Ranks never talk to each other about it. Each sample goes to one rank, and all ranks get as many
    batches, since DistributedDataParallel would hang if one ran out before the others.

    Pieces with equal numbers of samples are dealt out whole. Every rank reads those that are left
    over, and takes its share of their rows. So it does with all, if the `sizes` are not known.
    """

    def __init__(self, pieces: np.ndarray, sizes: np.ndarray | None, rank: int, ranks: int) -> None:
        self._rank, self._ranks, self._common = rank, ranks, set(pieces.tolist())
        own = []
        for size in () if sizes is None else np.unique(sizes):
            alike = pieces[sizes == size].tolist()
            dealt = alike[: len(alike) - len(alike) % ranks]
            own += dealt[rank::ranks]
            self._common -= set(dealt)
        self.pieces = pieces[np.isin(pieces, [*own, *self._common])]
        self._lacks_a_batch = False

    def rows(self, order: Iterable[int], read: Callable, batch_size: int) -> Iterator[Rows]:
        """Yield this rank's rows of its pieces, which it may `read` in any `order`."""
        rank, ranks, count, odd = self._rank, self._ranks, 0, {}
        for piece in order:
            for block, rows in enumerate(read(piece)):
                if piece in self._common:
                    even = len(rows[0]) - len(rows[0]) % ranks
                    odd[piece, block] = [x[even:].clone() for x in rows]
                    rows = [x[rank:even:ranks] for x in rows]
                count += len(rows[0])
                yield rows
        if not (rest := [torch.cat(x) for x in zip(*map(odd.get, sorted(odd)), strict=True)]):
            return
        yield [x[rank::ranks] for x in rest]
        count += len(rest[0]) // ranks
        # Ranks that have one more sample then need one more batch for it.
        if 0 < len(rest[0]) % ranks <= rank and count % batch_size == 0:
            self._lacks_a_batch = count > 0 and batch_size > 1
            if not self._lacks_a_batch:  # there is no batch to split, so a sample must repeat
                yield [x[-1:] for x in rest]

    def evened(self, batches: Iterator[list[torch.Tensor]]) -> Iterator[list[torch.Tensor]]:
        """Yield the batches of `rows`, with the last in two if other ranks have one more."""
        if (last := next(batches, None)) is None:
            return
        for batch in batches:
            yield last
            last = batch
        parts = zip(*(x.tensor_split(1 + self._lacks_a_batch) for x in last), strict=True)
        yield from map(list, parts)


class _RowMaker:
    """Packs a piece of the data into rows of the model's tensors and the targets, `nbytes` each.

    The inputs of `job` are the model's tensors, as many as `signature` has, and then the targets.
    """

    def __init__(self, job: Job, signature: Signature, model: LoadedModel | None) -> None:
        count, layouts = len(signature.places), [replace(x, permute=None) for x in job.inputs]
        given = replace(job, inputs=tuple(layouts[:count]), signature=signature)
        taken = [model_dtype(given, model, index) for index in range(count)]
        floats = (x for x in (model and model.dtype, *taken) if x and x.is_floating_point)
        usual = next(floats, torch.get_default_dtype())
        made = [usual if x.dtype is None else torch_dtype(x.dtype) for x in layouts[count:]]
        # Targets keep their NaN, so that the loss can mask it.
        wanted = replace(job, inputs=tuple(map(_keeping_nan, layouts[count:])), missing="propagate")
        self._packers = Packer(given, taken, CPU), Packer(wanted, made, CPU)
        # With "fill", the kernel would skip tiles that are all land, and training needs them too.
        self._job = replace(job, missing="propagate") if job.missing == "fill" else job
        self._kinds = [(x.shape, dtype) for x, dtype in zip(layouts, taken + made, strict=True)]
        cells = math.prod(halo.window(0, halo.size).size for halo in job.halos)
        self.nbytes = cells * sum(math.prod(x) * dtype.itemsize for x, dtype in self._kinds)

    def __call__(self, arrays: Sequence[Any], place: Place) -> Iterator[Rows]:
        chunk = Chunk(self._job, arrays, place, as_named=True)
        if self._job.missing == "raise":
            chunk.refuse_nan()
        keep_batch_memory()
        sides = tuple(halo.size for halo in self._job.halos)
        sizing = Sizing(max(1, _PACKED_BYTES // self.nbytes), 1, sides)
        batches: Iterator[Batch] = tiles(chunk, sizing) if sides else columns(chunk, sizing, [])
        scratch = Scratch(chunk.xp), Scratch(chunk.xp)
        for batch in batches:
            with torch.no_grad():
                pairs = zip(self._packers, scratch, strict=True)
                given, wanted = (_packed(x, tensors_of(batch, x, memory)[0]) for x, memory in pairs)
            targets = zip(wanted, self._packers[1].job.inputs, strict=True)
            own = inner_cells(batch.windows)
            inner = (y[own] if layout.spatial else y for y, layout in targets)
            yield [x.cpu() for x in (*given, *inner)]


def _keeping_nan(layout: Layout) -> Layout:
    """Make a std of 0 infinite, which gives 0 too but leaves NaN as it is."""
    variables = (
        replace(x, scale=(x.scale[0], np.where(x.scale[1], x.scale[1], np.inf))) if x.scale else x
        for x in layout.variables
    )
    return replace(layout, variables=tuple(variables))


def _packed(packer: Packer, data: Rows) -> Rows:
    """Pack, and refuse NaN or infinity that a function makes of a sample that had none."""
    tensors = packer.packed(data)[0]
    for layout, y in zip(packer.job.inputs, tensors, strict=True):
        if (names := [x.name for x in layout.variables if x.function]) and not y.isfinite().all():
            whole = torch.stack([x.isfinite().reshape(len(x), -1).all(1) for x in data]).all(0)
            if not y[whole].isfinite().all():
                raise ValueError(
                    f"The function of {' or '.join(map(repr, names))} gives NaN or infinity on "
                    "finite data, as the log of 0 does."
                )
    return tensors


def _batched(
    stream: Iterable[Rows], size: int, capacity: int, random: np.random.Generator | None
) -> Iterator[list[torch.Tensor]]:
    """Regroup rows into batches of `size`, in order unless a `random` generator is given.

    To shuffle, up to `capacity` rows are gathered in a pool, and leave it in a random order.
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
    """Allocate through NumPy, whose huge pages make it quicker to pick rows at random."""
    memory = torch.from_numpy(np.empty(rows * like.shape[1:].numel() * like.itemsize, "uint8"))
    return memory.view(like.dtype).view(rows, *like.shape[1:])
