"""`score`: the metrics of some results against the truth, and the one pass that they come from."""

import bisect
import functools
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.utils import cached_cumsum
from tlz import get_in, partition_all

from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.horizontal import horizontal_axis, in_radians
from ftorch_dask._workflows.rollout.graph import Block, Reads, jobs_of
from ftorch_dask._workflows.rollout.resuming import paced, unchanged_rollout
from ftorch_dask._workflows.scoring.matching import Field, matched
from ftorch_dask._workflows.scoring.summaries import METRICS, Sums, metrics, summarize

Result = xr.Dataset | xr.DataArray
Weights = xr.DataArray | str | Sequence[str] | None
_Place = dict[Hashable, int]  # a chunk's number along each dim


def score(
    predicted: Result | dict[Any, Result],
    truth: Result,
    over: str | Iterable[Hashable] | None = None,
    *,
    weights: Weights = None,
    by: Mapping[Hashable, Any] | None = None,
) -> xr.Dataset:
    """Score predictions against the truth, in one pass in float64, without storing them.

    Cells where the truth is NaN are left out. A NaN prediction at any other makes the score NaN.

    Parameters
    ----------
    predicted : xarray.Dataset or xarray.DataArray, or a dict of those by model
        A result with a ``valid_time`` is compared with the truth at those dates.
    truth : xarray.Dataset or xarray.DataArray
        It has the same labels, in any order, and may have more times. Scores are in its units.
    over : str or list of str, optional
        The dims to score over. By default, all.
    weights : xarray.DataArray, str or list of str, optional
        The weights themselves, or the cells' sizes by their names in `truth`, or "none". By default
        they come from its bounds, cell measures and latitudes.
    by : dict, optional
        Score within the bins of a variable that have these edges, as in ``{"lat": [-90, 0, 90]}``.

    Returns
    -------
    xarray.Dataset
        Lazy, with each variable that both have. Its dims are ``model`` for a dict, ``metric``, any
        such as ``lat_bins``, and those not in `over`. The metrics are count, bias, mae, rmse, r2
        and correlation. With a ``member`` dim they are the mean's, beside crps and spread.

    See Also
    --------
    report

    Examples
    --------
    >>> import xarray as xr
    >>> truth = xr.Dataset({"rain": ("day", [0.0, 2.0, 4.0])})
    >>> scores = score({"wet": truth + 1, "dry": truth * 0}, truth, over="day")
    >>> scores.rain.sel(metric="bias").values
    array([ 1., -2.])
    """
    if not isinstance(by, Mapping | None):
        raise TypeError(f"by gives each name its edges, as in {{'lat': [-90, 0, 90]}}, not {by!r}.")
    fields, edges = matched(predicted, truth), {k: np.asarray(x) for k, x in (by or {}).items()}
    dims = scored_dims(fields, over)
    for n, field in enumerate(fields):
        places = [_binned_by(field, name, x) for name, x in edges.items()]
        own = [*dims, *(dim for x in places for dim in x.dims)]
        wanted = {"scores": Sums(own, edges)}
        fields[n] = field.weighted(weights, own)._replace(places=places, wanted=wanted)
    found = as_scores(fields, [x["scores"] for x in ScoringPass(fields).results()])
    for (name, x), place in zip(edges.items(), places, strict=True):
        dim, attrs = f"{name}_bins", {"units": place.attrs.get("units", ""), "bin_edges": x}
        attrs = {} if x.dtype.kind in "Mm" else attrs  # which NetCDF could not store for times
        found.coords[dim] = dim, pd.IntervalIndex.from_breaks(x).mid, attrs
    return found if isinstance(predicted, dict) else found.squeeze("model", drop=True)


def _binned_by(field: Field, name: Hashable, edges: np.ndarray) -> xr.Variable:
    """Find the variable to bin by, with any longitudes in the convention of the edges."""
    ours, theirs = field.like.coords.variables, field.source.variables
    if name not in ours and name not in theirs:
        raise ValueError(f"The truth has no {name!r}, but only {list(theirs)}.")
    if name not in ours and not {*theirs[name].dims} <= {*theirs[field.like.name].dims}:
        fault = f"{field.like.name!r} lacks the dims of {name!r}, and so cannot be binned by it."
        raise OptionError(f"{fault} Score it on its own.", "by")
    x = ours[name] if name in ours else field.aligned(theirs[name])
    kinds = {edges.dtype.kind, x.dtype.kind}
    comparable = kinds <= set("biuf") or kinds in ({"M"}, {"m"})
    if not (comparable and edges.ndim == 1 and len(edges) > 1 and (edges[1:] > edges[:-1]).all()):
        fault = f"by takes two or more rising edges for {name!r}, as numbers or NumPy's times"
        raise OptionError(f"{fault} like its own ({x.dtype}), and not {edges}.", "by")
    if horizontal_axis(name, x.attrs) == "longitude":
        turn = 2 * np.pi if in_radians(x.attrs) else 360.0
        x = x.where(x >= edges[0].item(), x + turn).where(x <= edges[-1].item(), x - turn)
    return x


def scored_dims(fields: Sequence[Field], over: Any) -> list[Hashable]:
    """Check the dims to score over. None is all of them."""
    present = list(dict.fromkeys(dim for field in fields for dim in field.like.dims))
    dims: Any = present if over is None else [over] if isinstance(over, str) else list(over)
    if unknown := [dim for dim in dims if dim not in present]:
        raise OptionError(f"over has {unknown}, but the cells' dims are {present}.", "over")
    return dims


def as_scores(fields: Sequence[Field], sums: Sequence[xr.DataArray]) -> xr.Dataset:
    """Give the metrics that follow from each field's lazy moments."""
    members = any(x.ndim > field.like.ndim for field in fields for x in field.models.values())
    count, found = 8 if members else 6, []
    for field, x in zip(fields, sums, strict=True):
        chunks, attrs = (count, *x.data.chunks[1:]), {"error_units": field.units}
        values = x.data.map_blocks(metrics, count, chunks=chunks, meta=x.data._meta)
        found.append(xr.DataArray(values, x.coords, x.dims, field.like.name, attrs))
    whole = xr.merge(found, join="outer", compat="override").drop_attrs(deep=False)
    order = dict.fromkeys(model for field in fields for model in field.models)
    whole = whole.isel(model=[[*whole.indexes["model"]].index(model) for model in order])
    return whole.assign_coords(metric=METRICS[:count]).transpose("model", ...)


def pooled(sums: xr.DataArray, *kept: Hashable) -> xr.Dataset:
    """Give the metrics and the two means along these dims. Cells keep their own level's mean."""
    sums = sums.reset_coords(drop=True).copy(data=np.concatenate([sums[:2] * sums[3], sums[2:]]))
    total = sums.sum([dim for dim in sums.dims[2:] if dim not in kept], skipna=False)
    values = [*(total[:2] / total[3]).values, *metrics(total.values)]
    coords = {**total.coords, "metric": ["truth", "mean", *METRICS]}
    return xr.DataArray(values, coords, total.dims).to_dataset("metric")


class ScoringPass:
    """One task a chunk sums up every model and variable that is cut alike, and trees merge those.

    With a task for each variable, Dask would finish one first, and meanwhile keep every chunk of
    the models' other results. A rollout's steps wait for these tasks, and so do the reads of its
    truth. Otherwise Dask would take all the steps, or read all the truth, before it compared any.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self._name, self._fields = f"ftorch_score-{uuid.uuid4().hex}", fields
        self._cuts = [*map(_cuts, fields)]
        self._along: Hashable = None  # the dim of a rollout's steps
        variables = [[f.models.values(), [f.truth], f.factors, f.places] for f in fields]
        lazy = [(n, x) for n, each in enumerate(variables) for xs in each for x in xs if x.chunks]
        waiting, self._arrays, below = self._paced(lazy), {}, []
        for n, x in lazy:
            chunks = tuple(self._cuts[n].get(dim, -1) for dim in x.dims)
            self._arrays[n, id(x)] = array = waiting.get(x.data.name, x.data).rechunk(chunks)
            below.append(x.data if x.data.name in waiting else array)
        # With no seed, a second pass of a random model would not give the numbers that others see.
        read = (x for x in below if waiting and x.name not in waiting)
        reads = [x for x in read if not any(job.call_id for job in jobs_of([x]))]
        self._reads, parts = Reads(reads, f"truth_{self._name}"), defaultdict(list)
        chains = defaultdict[Any, dict](dict)  # the keys of each chunk's steps, in order
        for n, field in enumerate(fields):
            summing = functools.partial(summarize, field.wanted, field.like.dims, field.conversions)
            for place in self._places(n):
                blocks = (List(*(self._block(n, x, place) for x in xs)) for xs in variables[n])
                parts[key := self._key(n, place)].append(List(n, Task(None, summing, *blocks)))
                chains[self._key(n, place | {self._along: 0})][key] = None
        tasks = {key: Task(key, dict, List(*each)) for key, each in parts.items()}
        tasks |= {x.key: x for x in self._reads.tasks({k: [*x] for k, x in chains.items()})}
        # Two layers may not need each other, so the steps that wait for our tasks join their layer.
        known = {name for x in below for name in x.dask.layers}
        layers = {name: y for x in self._arrays.values() for name, y in x.dask.layers.items()}
        tasks |= {key: x for name in layers.keys() - known for key, x in layers[name].items()}
        self._graph = HighLevelGraph.from_collections(self._name, tasks, below)

    def results(self) -> list[dict[str, xr.DataArray]]:
        """Give each field's summaries of all the data, as lazy arrays."""
        return [{key: self._merged(n, key) for key in x.wanted} for n, x in enumerate(self._fields)]

    def _merged(self, n: int, key: str) -> xr.DataArray:
        field, name = self._fields[n], f"{key}_{n}_{self._name}"
        summary, models = field.wanted[key], pd.Index([*field.models], tupleize_cols=False)
        kept = {dim: size for dim, size in field.like.sizes.items() if dim not in summary.over}
        sizes, picks = summary.sizes(len(models)) | kept, defaultdict(list)
        tasks: dict[Any, Any] = {}
        for place in self._places(n):
            pick = Task(None, get_in, (n, key), TaskRef(self._key(n, place)))
            picks[name, *(place.get(dim, 0) for dim in sizes)].append(pick)
        for block, parts in picks.items():
            while len(parts) > 4:
                groups = enumerate(partition_all(4, parts), len(tasks))
                level = [Task((f"part_{name}", i), summary.merged, List(*x)) for i, x in groups]
                tasks |= {x.key: x for x in level}
                parts = [x.ref() for x in level]
            tasks[block] = Task(block, summary.merged, List(*parts))
        needs = {**self._graph.dependencies, name: {self._name}}
        graph = HighLevelGraph({**self._graph.layers, name: tasks}, needs)
        chunks = tuple(self._cuts[n].get(dim, (size,)) for dim, size in sizes.items())
        coords = {c: x.variable for c, x in field.like.coords.items() if {*x.dims} <= {*kept}}
        coords |= {"model": models} if "model" in sizes else {}
        return xr.DataArray(da.Array(graph, name, chunks, dtype=float), coords, list(sizes))

    def _places(self, n: int) -> Iterator[_Place]:
        cuts = self._cuts[n]
        return (dict(zip(cuts, x, strict=True)) for x in np.ndindex(*map(len, cuts.values())))

    def _key(self, n: int, place: _Place) -> Any:
        return self._name, self._cuts.index(self._cuts[n]), *(place[dim] for dim in self._cuts[n])

    def _paced(self, lazy: list[tuple[int, xr.Variable]]) -> dict[str, da.Array]:
        """Give rollouts that wait for our tasks, by the names of the arrays that they replace."""
        owners, rollouts = {x.data.name: (n, x.dims) for n, x in lazy}, defaultdict(list)

        def scorer(array: da.Array, block: Block) -> Any:
            n, dims = owners[array.name]
            places = zip(dims, array.chunks, block, strict=True)
            starts = {dim: cached_cumsum(chunks, True)[i] for dim, chunks, i in places}
            ends = {dim: cached_cumsum(x) for dim, x in self._cuts[n].items()}
            return self._key(n, {d: bisect.bisect(x, starts.get(d, 0)) for d, x in ends.items()})

        for _, x in lazy:
            if layer := unchanged_rollout([x.data]):
                rollouts[id(layer)].append(x.data)
                self._along = layer.rollout.stepper.dim
        pairs = (zip(each, paced(each, scorer), strict=True) for each in rollouts.values())
        return {old.name: new for each in pairs for old, new in each}

    def _block(self, n: int, x: xr.Variable, place: _Place) -> Any:
        if not x.chunks:  # a view, which is not yet read if it is in a file
            ends = {d: cached_cumsum(self._cuts[n][d], True)[i : i + 2] for d, i in place.items()}
            return x.to_base_variable().isel({d: slice(*ends[d]) for d in x.dims if d in ends})
        key = self._arrays[n, id(x)].name, *(place.get(dim, 0) for dim in x.dims)
        chain, run = self._key(n, place | {self._along: 0}), place.get(self._along, 0)
        return Task(None, xr.Variable, x.dims, self._reads.block(key, chain, run))


def _cuts(field: Field) -> dict[Hashable, tuple[int, ...]]:
    """Give the chunks of each dim that has several. No prediction's chunks are ever joined."""
    dims, lazy = field.like.dims, [x.chunksizes for x in field.models.values() if x.chunks]
    auto = da.core.normalize_chunks("auto", field.like.shape, dtype=float)
    lazy = lazy or [field.truth.chunksizes or dict(zip(dims, auto, strict=True))]
    ends = {d: sorted({0, *(n for x in lazy for n in cached_cumsum(x.get(d, ())))}) for d in dims}
    return {dim: tuple(np.diff(x).tolist()) for dim, x in ends.items() if len(x) > 2}
