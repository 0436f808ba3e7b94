"""The comparison's table, JSON and plot."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
from dask.system import CPU_COUNT
from matplotlib.figure import Figure

LABELS = {
    "apply_ufunc": ("apply_ufunc", "#b0b0b0"),
    "xbatcher": ("xbatcher loop", "#c9b38c"),
    "batched": ("apply_ufunc, best batch", "#8fb4d9"),
    "onnx": ("ONNX Runtime", "#3b76af"),
    "openvino": ("OpenVINO", "#1b9e77"),
    "inductor": ("AOTInductor", "#7570b3"),
    "jacrev": ("jacrev", "#666666"),
    "jacfwd": ("jacfwd", "#222222"),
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


def lead(table):
    """Name the fastest peer, and give our speed as a multiple of its."""
    peer = min(set(table) - {"ftorch_dask"}, key=lambda name: table[name]["median"])
    return peer, table[peer]["median"] / table["ftorch_dask"]["median"]


def finish(results, output):
    schedulers = list(next(iter(results.values())))
    for scheduler in schedulers:
        for workload, races in results.items():
            peer, ratio = lead(races[scheduler]["contenders"])
            print(f"{workload} on {scheduler}: {ratio:.2f}x the fastest peer, {peer}")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    machine = {
        "processor": next(
            (line.split(": ")[1] for line in lines if line.startswith("model name")), ""
        ),
        "cores": CPU_COUNT,
        **{
            package: version(package)
            for package in "torch dask xarray onnxruntime openvino".split()
        },
    }
    output.with_suffix(".json").write_text(
        json.dumps({"machine": machine, "results": results}, indent=1)
    )
    plot(results, schedulers, machine).savefig(output.with_suffix(".png"), dpi=110)


def plot(results, schedulers, machine):
    figure = Figure(figsize=(12, 1 + 2.8 * len(schedulers)), layout="constrained")
    axes, bars = figure.subplots(len(schedulers), sharex=True, squeeze=False)[:, 0], {}
    for ax, scheduler in zip(axes, schedulers, strict=True):
        for place, races in enumerate(results.values()):
            table = races[scheduler]["contenders"]
            names, best = [x for x in LABELS if x in table], table[lead(table)[0]]["median"]
            for number, name in enumerate(names):
                (label, colour), times = LABELS[name], table[name]["seconds"]
                middle, low, high = best / np.array([table[name]["median"], max(times), min(times)])
                x, error = (
                    place + (number - (len(names) - 1) / 2) * 0.12,
                    [[middle - low], [high - middle]],
                )
                bars[label] = ax.bar(
                    x, middle, 0.12, yerr=error, color=colour, error_kw={"lw": 0.7}
                )
        ax.axhline(1, color="k", lw=0.5)
        ax.set_xticks(range(len(results)), list(results))
        ax.set_title({"threads": "Threads", "cluster": "LocalCluster"}[scheduler])
        ax.set_ylabel("speed, with the fastest peer as 1")
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    figure.suptitle(
        f"Median and range, on {machine['cores']} cores of {machine['processor']}", size=10
    )
    return figure
