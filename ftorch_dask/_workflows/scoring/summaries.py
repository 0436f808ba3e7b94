"""What is kept of one chunk: its weighted moments over some dims, or histograms. Both can merge.

Each part of the data keeps its own means, and its squares about them. Parts then merge without the
cancellation that ruins a plain sum of squares for a field such as 1e5 +- 1.
"""

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Mapping
from ctypes import CFUNCTYPE, c_void_p
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.planning.ensembles import MEMBER
from ftorch_dask._engine.planning.fills import FLOAT_FILL
from ftorch_dask._models.backends.fused import ir
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._workflows.weights import BAD_WEIGHTS

METRICS = ["count", "bias", "mae", "rmse", "r2", "correlation", "crps", "spread"]
# The first axis of an array of moments has the truth's and the prediction's means (0 and 1), and
# then sums: of cells (2), of weights (3), of the two sides' squares and their products (4 to 6), of
# errors, absolute and squared errors (7 to 9), and of the CRPS and the members' variance.
_MOMENTS = 12
_AHEAD = 2048  # cells, which are fetched from memory while others are summed
_SHORT = 64  # cells in a run, below which its own cost shows
_BARS = 128


def summarize(wanted: Mapping, dims: Any, conversions: Any, *chunk: list[xr.Variable]) -> dict:
    """Take the summaries that are wanted of one chunk of a field, in the truth's units."""
    given, (truth,), factors, places = ([x.as_numpy() for x in each] for each in chunk)
    floats = (x if x.dtype == "float32" else x.astype(float, copy=False) for x in (truth, *given))
    (truth, *predicted), weights = floats, xr.Variable((), 1.0)
    truth = truth.set_dims({dim: given[0].sizes[dim] for dim in dims})
    for n, (factor, offset) in enumerate(conversions):
        if (factor, offset) != (1, 0):
            predicted[n] = (predicted[n].astype(float) - offset) / factor
    for x in factors:
        bad, weights = x.copy(data=~np.isfinite(x.data) | (x.data < 0)), weights * x.astype(float)
        if bad.data.any() and (bad & truth.notnull()).any():
            raise OptionError(BAD_WEIGHTS, "weights")
    return {key: each.of(predicted, truth, weights, places) for key, each in wanted.items()}


class Sums(NamedTuple):
    """Each model's moments `over` some dims, in the bins that have these `edges`."""

    over: Collection[Hashable]
    edges: Mapping[Hashable, np.ndarray] = {}

    def sizes(self, models: int) -> dict[Any, int]:
        """Give the dims that come before those of the field that are left."""
        bins = {f"{name}_bins": len(x) - 1 for name, x in self.edges.items()}
        return {"metric": _MOMENTS, "model": models} | bins

    @np.errstate(all="ignore")
    def merged(self, parts: Any) -> np.ndarray:
        """Merge some arrays of moments, about their common means."""
        if len(parts) == 1:
            return parts[0]
        parts = np.asarray(parts)
        whole, means, weights = parts.sum(0), parts[:, :2], parts[:, 3:4]
        # Distances from one of the means are exactly 0 if all are alike.
        origin = means.max(0, where=weights > 0, initial=-np.inf)
        shift = (weights * (means - origin)).sum(0) / whole[3]
        whole[:2] = np.where(whole[3] > 0, origin + shift, 0)
        apart = np.where(weights > 0, means - origin - shift, 0)
        whole[4:7] += (weights * apart[:, [0, 1, 0]] * apart[:, [0, 1, 1]]).sum(0)
        return whole

    def of(self, predicted: Any, truth: xr.Variable, weights: xr.Variable, places: Any) -> Any:
        sizes, found = truth.sizes, []
        # The last dims are summed where they lie, if they can be, and any others are merged after.
        last = list(itertools.takewhile(self.over.__contains__, truth.dims[::-1]))
        in_place = not self.edges and math.prod(sizes[dim] for dim in last) >= _SHORT
        inner = {dim: n for dim, n in sizes.items() if dim in (last if in_place else self.over)}
        outer, length = [dim for dim in sizes if dim not in inner], math.prod(inner.values())
        first, order, ends = [*self.sizes(len(predicted)).values()], None, np.array([0, length])
        if self.edges:  # each bin's cells are put together, as one run
            bins: Any = 0
            for x, edges in zip(places, self.edges.values(), strict=True):
                edges = edges.astype(x.dtype) if x.dtype == "f4" else edges  # so 0.1 is on 0.1
                own = pd.cut(np.ravel(x.set_dims(inner)), edges, labels=False, include_lowest=True)
                bins = bins * (len(edges) - 1) + own
            order = bins.argsort(kind="stable")
            ends = bins[order].searchsorted(np.arange(math.prod(first[2:]) + 1))

        def rows(x: xr.Variable) -> np.ndarray:
            values = x.set_dims({dim: x.sizes.get(dim, 1) for dim in outer} | inner).values
            values = values.reshape(*values.shape[: len(outer)], length)
            return np.ascontiguousarray(values if order is None else values.take(order, -1))

        both = rows(truth), rows(weights)
        starts = (np.arange(0, x.size, length).reshape(*x.shape[:-1], 1) + ends[:-1] for x in both)
        runs = np.ascontiguousarray(np.stack(np.broadcast_arrays(*starts, np.diff(ends)), -1))
        for x in predicted:
            if x.ndim > truth.ndim:
                members = np.stack([*map(rows, x.transpose(MEMBER, ...))], -1, dtype=float)
                found.append(_of_ensemble(members, *both, runs))
            else:
                found.append(_of_runs(rows(x), *both, runs))
        later = [i for i, dim in enumerate(outer, 2) if dim in self.over]
        parts = np.moveaxis(np.stack(found, 1), [*later, -1], [*range(len(later)), len(later) + 2])
        return self.merged(parts.reshape(-1, *first, *parts.shape[len(later) + 3 :]))


@np.errstate(all="ignore")
def _of_ensemble(members: np.ndarray, truth: np.ndarray, *weighted: np.ndarray) -> np.ndarray:
    """Give the moments of the members' mean, with their fair CRPS and their variance."""
    n, mean = members.shape[-1], members.mean(-1)
    variance = np.square(members - mean[..., None]).sum(-1) / (n - 1)
    # In sorted members, the sum of all distances between two is a sum by rank.
    errors, ranks = np.sort(members) - truth[..., None], np.arange(1 - n, n, 2) / (n * (n - 1))
    crps = abs(errors).mean(-1) - errors @ ranks
    each = (np.ascontiguousarray(x) for x in (mean, crps, variance))
    moments, *others = (_of_runs(x, truth, *weighted) for x in each)
    return np.stack([*moments[:-2], *(x[1] * x[3] for x in others)])  # a mean times its weight


def _of_runs(predicted: Any, truth: Any, weights: Any, runs: np.ndarray) -> np.ndarray:
    """Give the moments of each run of cells in these contiguous arrays of floats.

    The last axis of `runs` has a run's start in the data, its start in the weights, and its length.
    A cell counts if it has truth and weight. The CRPS is that of a single member.
    """
    moments = np.zeros((_MOMENTS, *runs.shape[:-1]))
    kinds = ({4: "float", 8: "double"}[x.itemsize] for x in (predicted, truth))
    addresses = (x.ctypes.data for x in (predicted, truth, weights, runs, moments))
    _compiled(*kinds)(*addresses, moments[0].size)
    return moments


@functools.cache
def _compiled(predicted: str, truth: str) -> Any:
    cpu = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = ir.Target(llvm.get_process_triple(), *cpu, 0, 0)
    return CFUNCTYPE(None, *[c_void_p] * 6)(ir.compiled(target, _summing, predicted, truth))


def _summing(predicted_kind: str, truth_kind: str) -> ir.Routine:
    """Write the loop behind `_of_runs`. NumPy would take a dozen passes over the data for it.

    It sums about a run's first cell that counts, so a constant has no variance at all.
    """
    code = ir.Routine(*["ptr"] * 5, "i64")
    predicted, truth, weights, runs, moments, count = code.arguments
    with code.loop(count) as run:
        start, weights_start, length = (runs.load("i64", 3 * run + i) for i in range(3))

        def cell(i: ir.Term, lanes: int = 0) -> tuple[ir.Term, ...]:
            x = truth.load(truth_kind, start + i, lanes).to("double")
            y = predicted.load(predicted_kind, start + i, lanes).to("double")
            w = weights.load("double", weights_start + i, lanes)
            return x, y, w, ((x < FLOAT_FILL) | (x > FLOAT_FILL)) & (w != 0)  # so not NaN either

        with code.when(length > 0):
            position, search = ir.Local(code.literal("i64", 0)), code.label()
            with code.when(((first := position.get()) + 1 < length) & (cell(first)[3] ^ 1), search):
                position.set(first + 1)
            (x0, y0, *_), rest = cell(first), (length - first) & 7
            sums = [code.literal("double", 0)] * 10
            for lanes, begin, end in ((8, first, length - rest), (1, length - rest, length)):
                totals = [ir.Local(code.literal("double", 0, lanes)) for _ in sums]
                with code.loop(end - begin, lanes) as i:
                    truth.at(start + begin + i + _AHEAD, truth_kind).prefetch(2)
                    predicted.at(start + begin + i + _AHEAD, predicted_kind).prefetch(2)
                    x, y, w, ok = cell(begin + i, lanes)
                    given = w.like(1), w, x - x0, y - y0, y - x
                    n, w, a, b, e = (ir.where(ok, each, 0) for each in given)
                    factors = n, w, w, w, w * a, w * b, w * a, w, w, w * e
                    terms = 1, 1, a, b, a, b, b, e, e.call("fabs"), e
                    for total, factor, term in zip(totals, factors, terms, strict=True):
                        total.set(factor.call("fmuladd", term, total.get()))
                pairs = zip(sums, totals, strict=True)
                sums = [code.call("@llvm.vector.reduce.fadd", s, t.get(), like=s) for s, t in pairs]
            cells, w, a, b, aa, bb, ab, *errors = sums
            with code.when(w != 0):
                squares = aa - a / w * a, bb - b / w * b, ab - a / w * b
                found = x0 + a / w, y0 + b / w, cells, w, *squares, *errors, errors[1]
                for k, x in enumerate(found):
                    moments.store(x, k * count + run)
    return code


@np.errstate(all="ignore")
def metrics(moments: np.ndarray, count: int = len(METRICS)) -> np.ndarray:
    """Give so many of the METRICS along the first axis, in place of the moments."""
    cells, weight, truth_squares, predicted_squares, products = moments[2:7]
    bias, mae, square, crps, variance = moments[7:] / weight
    r2 = 1 - square * weight / np.where(truth_squares > 0, truth_squares, np.nan)
    correlation = (products / truth_squares**0.5 / predicted_squares**0.5).clip(-1, 1)
    return np.stack([cells, bias, mae, square**0.5, r2, correlation, crps, variance**0.5][:count])


class Histograms(NamedTuple):
    """The left edges and the weights of some bars: of each model's members, and then of the truth.

    No range is known beforehand, so a bar's width is a power of two, and bars can be joined.
    """

    over: Collection[Hashable]

    def sizes(self, models: int) -> dict[Any, int]:
        return {"series": models + 1, "metric": 2, "bar": _BARS}

    def merged(self, parts: Any) -> np.ndarray:
        return np.stack([bars(x, w, (x[1] - x[0]).max()) for x, w in np.stack(parts, -1)])

    def of(self, predicted: Any, truth: xr.Variable, weights: xr.Variable, places: Any) -> Any:
        weights = weights.where(truth.notnull() & (truth != FLOAT_FILL), 0)
        return np.stack([bars(x.data, weights.set_dims(x.sizes).data) for x in (*predicted, truth)])


def bars(values: np.ndarray, weights: np.ndarray, least: float = 1e-300) -> np.ndarray:
    """Give the edges and weights of the narrowest bars that cover these values."""
    present = (weights > 0) & (abs(values) < np.float64(1e300))
    values, weights = values[present].astype(float), weights[present]
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    width = 2 ** np.ceil(np.log2(max((high - low) / (_BARS - 2), abs(high) * 1e-12, least)))
    first = np.floor(low / width)
    totals = np.bincount((np.floor(values / width) - first).astype(int), weights, _BARS)
    return np.stack([width * (first + np.arange(_BARS)), totals])
