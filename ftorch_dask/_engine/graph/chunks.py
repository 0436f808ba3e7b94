"""How large a chunk is: for a call, for the steps of a rollout, and for files that are read."""

import itertools
import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import dask.config
import xarray as xr
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from ftorch_dask._engine.job import Job, Variable
from ftorch_dask._grids.time_labels import is_time
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.horizontal import horizontal_axis

_FOR_EACH_THREAD = 4  # chunks, so that all finish at about the same time
_LEAST_BYTES = 1 << 22  # below which a task's own cost shows

Chunks = dict[Hashable, tuple[int, ...]]


def common_chunks(job: Job, arrays: Sequence[Any], sizes: Mapping[Hashable, int]) -> Chunks:
    """Choose chunks for the batch and halo dims: the largest lazy input's, split as needed."""
    lazy = [pair for pair in zip(job.sources, arrays, strict=True) if isinstance(pair[1], da.Array)]
    chunks: Chunks = {dim: (size,) for dim, size in sizes.items()}
    # The largest input comes last and so wins, as does the first among equals.
    for source, array in reversed(sorted(lazy, key=lambda pair: -pair[1].size)):  # noqa: C413
        chunks |= {d: c for d, c in zip(source.dims, array.chunks, strict=True) if d in sizes}
    for halo in job.halos:
        # An input may be longer than the result, and a coarse cell lies in one chunk.
        step = halo.scale.denominator
        split = () if halo.width is None else chunks[halo.dim]
        ends = itertools.accumulate(n + -n % step for n in split)
        edges = {min(n, halo.size) for n in ends} | {0, halo.size}
        chunks[halo.dim] = tuple(high - low for low, high in itertools.pairwise(sorted(edges)))
    if faces := job.grid.faces:
        chunks[faces.dim] = tuple(filter(None, chunks[faces.dim]))
    given = max([1, *(math.prod(array.chunksize) * array.itemsize for _, array in lazy)])
    growth = max([0, *(chunk_bytes(job, [source], chunks) for source, _ in lazy)]) / given
    finer = any(halo.scale > 1 for halo in job.halos)
    if job.derivative or job.members or finer:  # the result is many times the size of the input
        growth = max(growth, math.ceil(chunk_bytes(job, job.results, chunks) / chunk_limit(1)))
    # Members stay together, so that they share one read.
    longest = {dim: max(each) for dim, each in chunks.items()}
    lengths = shortened(longest, job.batch[len(job.members) :], growth)
    return {d: x if lengths[d] == longest[d] else _split(x, lengths[d]) for d, x in chunks.items()}


def chunk_limit(share: float = 0.5) -> float:
    """Give the bytes that a chunk's inputs and results may take, as a share of Dask's setting.

    By default that is half, since reading and compressing each hold a copy beside the chunk.
    """
    return share * parse_bytes(dask.config.get("array.chunk-size"))


def shortened(
    lengths: Mapping[Hashable, int], dims: Sequence[Hashable], factor: float
) -> dict[Hashable, int]:
    """Make a chunk about `factor` times smaller, by shortening these dims in turn.

    Up to half as large again is better than cutting a chunk in two, and a length that divides the
    old one is better than one that does not.
    """
    lengths = dict(lengths)
    for dim in dims:
        if factor > 1.5 and (whole := lengths[dim]) > 1:
            most = max(1, round(whole / factor))
            lengths[dim] = next((n for n in range(most, most // 2, -1) if whole % n == 0), most)
            factor *= lengths[dim] / whole
    return lengths


def in_chunks(job: Job, chunks: Chunks) -> Job:
    """Return a job whose grid knows where these chunks meet."""
    grid, faces = job.grid, job.grid.faces
    edges = {dim: (0, *itertools.accumulate(chunks[dim])) for dim in grid.dims}
    halos = tuple(replace(halo, edges=edges[halo.dim]) for halo in grid.halos)
    faces = faces and faces._replace(edges=edges[faces.dim])
    return replace(job, grid=replace(grid, halos=halos, faces=faces))


def chunks_of(job: Job, variable: Variable, chunks: Chunks) -> Chunks:
    """Give an array's own chunks along the batch and halo dims, where its points differ."""
    own = {dim: chunks[dim] for dim in variable.dims if dim in chunks}
    for halo, points in zip(job.halos, variable.points, strict=False):
        if halo.dim in own:
            spans = itertools.pairwise(itertools.accumulate(own[halo.dim], initial=0))
            own[halo.dim] = tuple(len(halo.stored(points, range(*span))) for span in spans)
    return own


def rechunked(
    job: Job, source: Variable, array: Any, chunks: Chunks, *, hashed: bool = True
) -> da.Array:
    """Give `array` in these chunks, and whole along every other dim.

    One in memory is named by its content if it is `hashed`, which takes a pass over it.
    """
    own = chunks_of(job, source, chunks)
    wanted = tuple(own.get(dim, (n,)) for dim, n in zip(source.dims, array.shape, strict=True))
    if isinstance(array, da.Array):
        return array.rechunk(wanted)
    return da.from_array(array, wanted, name=None if hashed else False)


def chunk_bytes(job: Job, variables: Sequence[Variable], chunks: Chunks) -> int:
    """Give the bytes that these variables take in the largest chunk."""
    largest = job.core_sizes | {dim: max(sizes) for dim, sizes in chunks.items()}
    total: Any = 0
    for x in variables:
        lengths = [*(largest[dim] for dim in x.dims), *(each.scale for each in x.points)]
        total += math.prod(lengths) * x.dtype.itemsize
    return math.ceil(total)


def _split(sizes: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Cut chunks down to `size`. Regular ones stay regular, since Zarr stores no others."""
    regular = len(set(sizes[:-1])) <= 1 and sizes[-1] <= sizes[0]
    spans = [sum(sizes)] if regular else [n for n in sizes if n]
    return tuple(n for span in spans for n in normalize_chunks(size, (span,))[0])


def choose_lengths(
    job: Job,
    sizes: Mapping[Hashable, int],
    template: xr.Variable,
    fixed: Mapping[Hashable, int],
    threads: int,
) -> dict[Hashable, int]:
    """Give a length for each batch and halo dim: a divisor or multiple of the files' own chunks.

    Outer dims are cut first, and halo dims last, so that a chunk lies together in its file.
    """
    sizes, stored = {dim: max(n, 1) for dim, n in sizes.items()}, stored_chunks(template)
    cell = chunk_bytes(job, job.sources + job.output_variables, dict.fromkeys(sizes, (1,)))
    share = cell * math.prod(sizes.values()) / (_FOR_EACH_THREAD * threads)
    cells = max(1, int(min(chunk_limit(), max(share, _LEAST_BYTES)) / cell))
    chunk = {dim: min(n, fixed.get(dim) or stored.get(dim, n)) for dim, n in sizes.items()}
    chunk |= {dim: sizes[dim] for dim in job.halo_dims if dim not in fixed}
    whole = [halo.dim for halo in job.halos if halo.width is None]
    free = [dim for dim in (*job.batch, *job.halo_dims) if dim not in fixed and dim not in whole]
    return _resized(chunk, sizes, free, cells)


def given_lengths(chunks: Mapping[str, Any], sizes: Mapping[Hashable, int]) -> dict[Hashable, int]:
    """Check the chunks that a user asks for, and give the lengths of those that are not "auto"."""
    if unknown := [dim for dim in chunks if dim not in sizes]:
        raise OptionError(f"chunks has {unknown}, but the dims are {list(sizes)}.", "chunks")
    for dim, n in chunks.items():
        if n not in ("auto", -1) and not (isinstance(n, numbers.Integral) and int(n) > 0):
            raise OptionError(f"A chunk is a whole number, -1 or 'auto', not {dim}={n}.", "chunks")
    return {dim: sizes[dim] if n == -1 else int(n) for dim, n in chunks.items() if n != "auto"}


def reading_lengths(data: xr.Dataset, fixed: Mapping[Hashable, int]) -> dict[Hashable, int]:
    """Give a length for each dim of data that is read with no model in view.

    Time is cut first, and then the horizontal dims, since most models take a whole column.
    """
    largest = max(data.variables.values(), key=lambda x: x.nbytes)
    sizes, stored = {d: max(n, 1) for d, n in largest.sizes.items()}, stored_chunks(largest)
    steps = [dim for dim in sizes if is_time(dim, data.variables.get(dim))]
    free = dict.fromkeys([*steps, *filter(horizontal_axis, sizes), *sizes])
    chunk = {dim: min(n, fixed.get(dim) or stored.get(dim, n)) for dim, n in sizes.items()}
    cells = max(1, int(chunk_limit(0.25) / largest.dtype.itemsize))  # leaves room for the others
    return _resized(chunk, sizes, [dim for dim in free if dim not in fixed], cells) | dict(fixed)


def _resized(
    chunk: Mapping[Hashable, int], sizes: Mapping[Hashable, int], free: list[Hashable], cells: int
) -> dict[Hashable, int]:
    """Divide or multiply a chunk's lengths along the `free` dims, until it has about `cells`."""
    chunk = shortened(chunk, free, math.prod(chunk.values()) / cells)
    for dim in reversed(free):
        times = cells // math.prod(chunk.values())
        chunk[dim] = min(sizes[dim], chunk[dim] * max(times, 1))
    return chunk


def stored_chunks(variable: xr.Variable) -> dict[Hashable, int]:
    """Give the lengths of the chunks that a variable has in its file."""
    found = variable.encoding.get("preferred_chunks", {})
    return {dim: n for dim, n in found.items() if dim in variable.dims}
