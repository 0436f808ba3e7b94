"""How fast `batches` and `fit_scaling` take YOG's columns from memory.

python benchmarks/training.py
"""

import statistics
import time
import warnings

import torch
from workloads import WORKLOADS

ROUNDS = 5


def main():
    warnings.simplefilter("ignore")
    work = WORKLOADS["yog"]
    param, data = work.parameterization(work.network()), work.data(12).compute()
    data = data.merge(param(data))
    spec, columns, lazy = (
        param.replace(model=None),
        data.distance.size,
        data.chunk(time=1).persist(),
    )

    def epoch(source, **options):
        batches = spec.batches(source, 1024, seed=0, **options)
        return lambda: sum(len(x) for (x,), _ in batches)

    runs = {
        "batches, in order": epoch(data),
        "batches, shuffled": epoch(data, shuffle=True),
        "batches, shuffled, from Dask": epoch(lazy, shuffle=True),
        "fit_scaling of the inputs": lambda: spec.fit_scaling(lazy),
    }
    seconds = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    print(f"{columns:,} columns, {data.nbytes / 1e9:.1f} GB, {torch.get_num_threads()} threads")
    for name, each in seconds.items():
        print(f"{name}: {columns / statistics.median(each) / 1e6:.2f} million columns a second")


if __name__ == "__main__":
    main()
