"""A benchmark's result as a picture."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr


def plotter(path: str | os.PathLike[str]) -> Callable[[xr.Dataset], None]:
    """A function that saves a result's plot. A bad path is raised now, before any timing."""
    from matplotlib.figure import Figure

    figure, file = Figure(figsize=(8, 3.2), layout="constrained"), Path(path)
    if not file.parent.is_dir():
        raise FileNotFoundError(f"The plot's folder, {str(file.parent)!r}, does not exist.")
    if file.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"The plot's name, {file.name!r}, needs an ending such as .png or .pdf.")
    return lambda result: _draw(result, figure).savefig(file)


def _draw(result: xr.Dataset, figure: Any) -> Any:
    speed, efficiency = figure.subplots(1, 2)
    counts, ideal = result.workers.values, result.samples_per_second / result.efficiency
    speed.plot(counts, ideal, "--", color="grey", label="ideal")
    speed.plot(counts, result.samples_per_second, "o-", label="measured")
    speed.set(xlabel="workers", ylabel="samples a second", xticks=counts, ylim=(0, None))
    speed.legend()
    efficiency.axhline(1, linestyle="--", color="grey")
    efficiency.plot(counts, result.efficiency, "o-")
    top = 1.1 * float(result.efficiency.max())
    efficiency.set(xlabel="workers", ylabel="parallel efficiency", xticks=counts, ylim=(0, top))
    figure.suptitle(f"{result.attrs['model']}: {result.attrs['scaling']} scaling", parse_math=False)
    return figure
