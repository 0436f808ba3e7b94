"""The comparison's table, JSON and plot."""

import json
import statistics
from importlib.metadata import version
from pathlib import Path

import numpy as np
from dask.system import CPU_COUNT
from matplotlib.figure import Figure

LABELS = {
    "apply_ufunc": ("apply_ufunc", "#b0b0b0"),
    "xbatcher": ("xbatcher loop", "#c9b38c"),
    "batched": ("apply_ufunc, best batch", "#8fb4d9"),
    "onnx": ("the same with ONNX Runtime", "#3b76af"),
    "ftorch_dask": ("ftorch_dask", "#d95f02"),
}


def show(workload, races):
    for scheduler, race in races.items():
        print(f"\n{workload} on {scheduler}; dense product {race['dense_gflops']:.0f} GFLOP/s")
        print(
            "  contender     size  median s (range)      our speed  of dense  peak MB  scratch MB"
        )
        ours = race["contenders"]["ftorch_dask"]["median"]
        for name, row in race["contenders"].items():
            scratch = f"{row['scratch_bytes'] / 1e6:11.1f}" if "scratch_bytes" in row else ""
            print(
                f"  {name:12}{row['size'] or '':>6}{row['median']:8.2f} "
                f"({min(row['seconds']):5.2f} to {max(row['seconds']):5.2f})"
                f"{row['median'] / ours:9.2f}x{row['share_of_dense']:10.0%}"
                f"{row['peak_bytes'] / 1e6:9.0f} {scratch}",
                flush=True,
            )


def show_gpu(workload, race):
    limits, ours = race["limits"], race["contenders"]["ftorch_dask"]["median"]
    print(
        f"\n{workload} on {limits['card']}: {limits['to_device'] / 1e9:.1f} GB/s in, "
        f"{limits['to_host'] / 1e9:.1f} out, {limits['dense'] / 1e12:.2f} TFLOP/s dense; bound by "
        f"{race['bound']}\n  contender     size  median s  our speed  of bound"
    )
    for name, row in race["contenders"].items():
        print(
            f"  {name:12}{row['size'] or '':>6}{row['median']:10.3f}{row['median'] / ours:10.2f}x"
            f"{row['share_of_bound']:10.0%}",
            flush=True,
        )


def finish(results, output):
    schedulers = list(next(iter(results.values())))
    for scheduler in schedulers:
        tables = [races[scheduler]["contenders"] for races in results.values()]
        for peer in (name for name in list(LABELS)[:-1] if name in tables[0]):
            ratios = [table[peer]["median"] / table["ftorch_dask"]["median"] for table in tables]
            print(
                f"{scheduler}: {statistics.geometric_mean(ratios):.2f}x {peer} "
                f"in geometric mean, least {min(ratios):.2f}x"
            )
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    machine = {
        "processor": next(
            (line.split(": ")[1] for line in lines if line.startswith("model name")), ""
        ),
        "cores": CPU_COUNT,
        **{package: version(package) for package in ("torch", "dask", "xarray", "onnxruntime")},
    }
    output.with_suffix(".json").write_text(
        json.dumps({"machine": machine, "results": results}, indent=1)
    )
    plot(results, schedulers, machine).savefig(output.with_suffix(".png"), dpi=110)


def plot(results, schedulers, machine):
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    axes = figure.subplots(1, len(schedulers), sharey=True, squeeze=False)[0]
    for ax, scheduler in zip(axes, schedulers, strict=True):
        tables = [races[scheduler]["contenders"] for races in results.values()]
        names = [name for name in LABELS if name in tables[0]]
        for place, name in enumerate(names):
            label, colour = LABELS[name]
            times = [
                (t[name]["median"], max(t[name]["seconds"]), min(t[name]["seconds"]))
                for t in tables
            ]
            middle, low, high = np.array([t[names[0]]["median"] for t in tables]) / np.transpose(
                times
            )
            x = np.arange(len(tables)) + (place - (len(names) - 1) / 2) * 0.17
            ax.bar(
                x,
                middle,
                0.17,
                yerr=[middle - low, high - middle],
                color=colour,
                label=label,
                error_kw={"lw": 0.7},
            )
        ax.set_xticks(range(len(tables)), list(results))
        ax.set_title({"threads": "Threads", "cluster": "LocalCluster"}[scheduler])
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel(f"speed, with {names[0]} as 1")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.suptitle(
        f"Median and range, on {machine['cores']} cores of {machine['processor']}", size=10
    )
    return figure
