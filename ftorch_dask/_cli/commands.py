"""What each subcommand does. Each returns the exit status."""

from __future__ import annotations

import dataclasses
import math
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from dask.utils import format_bytes

from ftorch_dask._benchmark.timing import benchmark
from ftorch_dask._cli import reading, writing
from ftorch_dask._cli.destination import Destination
from ftorch_dask._cli.running import scheduler
from ftorch_dask._formats import exported, model_file, torchscript
from ftorch_dask._model import cache
from ftorch_dask._runtime.config import Options
from ftorch_dask.model import Model
from ftorch_dask.parameterization import Parameterization, load


def apply(args: Namespace) -> int:
    paths = reading.expand(args.inputs)
    destination = Destination(
        Path(args.output), [Path(args.model), *paths], args.overwrite, args.resume
    )
    param, data, options = _prepared(args, paths)
    out = param(data, **options)
    record = writing.provenance(
        param, paths, out, {"concat_dim": args.concat_dim, **_settled(options)}
    )
    with destination.claimed(), scheduler(args) as run:
        start = time.perf_counter()
        written, total = writing.write(out, destination, record, run)
        seconds = time.perf_counter() - start
    spec = param._spec.renamed(options["rename"])
    samples = math.prod(n for dim, n in out.sizes.items() if dim not in spec.outputs.dims)
    share, size = written / max(total, 1), sum(each.nbytes for each in out.data_vars.values())
    print(
        f"{args.output}: {', '.join(map(str, out.data_vars))}; {format_bytes(size)}. Computed "
        f"{written:,} of {total:,} chunks in {seconds:.1f} s: {share * samples / seconds:,.0f} "
        f"{'cells' if spec.halo else 'samples'}/s, {format_bytes(int(share * size / seconds))}/s."
    )
    return 0


def check(args: Namespace) -> int:
    param, data, options = _prepared(args, reading.expand(args.inputs))
    report = param.check(data, **options)
    print(report)
    return 0 if report.ok else 1


def bench(args: Namespace) -> int:
    param, data, options = _prepared(args, reading.expand(args.inputs))
    result = benchmark(
        param, data, workers=args.workers, scaling=args.scaling, plot=args.plot, **options
    )
    table = result.to_dataframe()
    table["peak_memory"] = table["peak_memory"].map(format_bytes)
    print(table.reset_index().to_string(index=False, float_format="{:,.2f}".format))
    return 0


def inspect(args: Namespace) -> int:
    model = Model(args.model)
    has_spec = model_file.find_spec(model._archive)
    print(load(args.model) if has_spec else f"{model!r}\nNo spec: this is a plain model file.")
    loaded = cache.load(model._archive, torch.device("cpu"))
    count = sum(weight.numel() for weight in loaded.weights())
    format, opened = (
        (exported, loaded.exported) if loaded.exported else (torchscript, loaded.module)
    )
    print(f"Forward: {format.signature(opened)}\nWeights: {count:,} ({loaded.dtype or 'no dtype'})")
    return 0


def _prepared(
    args: Namespace, paths: list[Path]
) -> tuple[Parameterization, xr.Dataset, dict[str, Any]]:
    param = load(args.model)
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options)}
    options = {name: value for name, value in options.items() if value is not None}
    options |= {"rename": dict(args.rename), "boundary": dict(args.boundary) or None}
    data = reading.open_inputs(
        paths, param._spec.renamed(options["rename"]), dict(args.chunks), args.concat_dim
    )
    return param, data, options


def _settled(options: dict[str, Any]) -> dict[str, Any]:
    """The options with Dask's config filled in, since that can change between runs too."""
    run = {name: value for name, value in options.items() if name not in ("rename", "boundary")}
    return options | dataclasses.asdict(Options.read(**run))
