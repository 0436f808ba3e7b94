"""What scoring adds to YOG's own time, and the same metrics from the `scores` package.

python benchmarks/scoring.py [--quick]

Inputs and truth are Dask's chunks in memory. Each contender builds its graph and computes it, with
the model inside, and they take turns. Scores are by level, over time and a weighted grid.
"""

import statistics
import sys
import time
import warnings

import dask
import numpy as np
import scores
import xarray as xr
from contender import seconds
from workloads import WORKLOADS

import ftorch_dask as fd

OVER = ["time", "lat", "lon"]


def with_scores(predicted, truth, weights):
    """It has no count and no R2, and its correlation takes no weights, so xarray adds those."""
    found, how = {}, {"reduce_dims": OVER, "weights": weights}
    for name, y in predicted.items():
        x = truth[name]
        square = scores.continuous.mse(y, x, **how)
        found[name] = [
            x.count(OVER),
            scores.continuous.additive_bias(y, x, **how),
            scores.continuous.mae(y, x, **how),
            square**0.5,
            1 - square / x.weighted(weights).var(OVER),
            xr.corr(y, x, OVER, weights),
        ]
    return xr.Dataset({k: xr.concat(x, "metric") for k, x in dask.compute(found)[0].items()})


def unweighted_scores(predicted, truth):
    """Only what the package has itself, with no weights: the least work that it could be asked."""
    own = scores.continuous
    metrics = own.additive_bias, own.mae, own.rmse, own.correlation.pearsonr
    return dask.compute(
        [f(y, truth[k], reduce_dims=OVER) for k, y in predicted.items() for f in metrics]
    )


def main(rounds, steps):
    warnings.simplefilter("ignore")
    work = WORKLOADS["yog"]
    param, data = work.parameterization(work.network()), work.data(steps)
    data = data.assign_coords(lat=np.linspace(-89, 89, data.sizes["lat"])).persist()
    truth, weights = param(0.9 * data).persist(), np.cos(np.radians(data.lat))
    runs = {
        "YOG alone": lambda: seconds(param(data)),
        "fd.score": lambda: fd.score(param(data), truth, OVER, weights=weights).compute(),
        "scores, the same metrics": lambda: with_scores(param(data), truth, weights),
        "scores, its own four, unweighted": lambda: unweighted_scores(param(data), truth),
    }
    times, results = {name: [] for name in runs}, {}
    for name in list(runs)[:2]:  # which compile their kernels
        runs[name]()
    for number in range(5 * rounds):
        for name in list(runs)[: 2 if number % 5 else 4]:
            start, results[name] = time.perf_counter(), runs[name]()
            times[name].append(time.perf_counter() - start)
    theirs = results["scores, the same metrics"]
    xr.testing.assert_allclose(results["fd.score"].drop_vars("metric"), theirs, 1e-3, 1e-6)
    print(f"{data.distance.size:,} columns, {truth.nbytes / 1e9:.2f} GB of truth")
    alone, ours = (statistics.median(times[name]) for name in list(runs)[:2])
    for name, each in times.items():
        taken = statistics.median(each)
        print(f"{name}: {taken:.2f} s, {taken / alone:.2f} of YOG's, {taken / ours:.2f} of ours")


if __name__ == "__main__":
    main(*((1, 6) if "--quick" in sys.argv else (3, 12)))
