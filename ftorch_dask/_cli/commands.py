"""What each subcommand does. Each returns the exit status."""

from __future__ import annotations

from argparse import Namespace

import torch
from dask.system import CPU_COUNT
from dask.utils import format_bytes

from ftorch_dask._benchmark.timing import benchmark
from ftorch_dask._cli.request import Request
from ftorch_dask._formats import exported, model_file, torchscript
from ftorch_dask._formats.archive import Archive
from ftorch_dask._model import cache
from ftorch_dask._saving import interface
from ftorch_dask.model import Model
from ftorch_dask.parameterization import Parameterization


def apply(args: Namespace) -> int:
    from ftorch_dask._cli import applying, stepping  # which import Zarr

    applying.apply(stepping.request_for(args))
    return 0


def check(args: Namespace) -> int:
    request = Request(args)
    report = request.param.check(request.chunked(CPU_COUNT), **request.options)
    print(report)
    return 0 if report.ok else 1


def bench(args: Namespace) -> int:
    request = Request(args)
    how = {"workers": args.workers, "scaling": args.scaling, "plot": args.plot}
    result = benchmark(request.param, request.chunked(max(args.workers)), **how, **request.options)
    table = result.to_dataframe()
    table["peak_memory"] = table["peak_memory"].map(format_bytes)
    print(table.reset_index().to_string(index=False, float_format="{:,.2f}".format))
    return 0


def inspect(args: Namespace) -> int:
    storage = dict(args.storage_options) if "://" in args.model else None
    model = Model(Archive.read(args.model, storage))
    if model_file.find_spec(model._archive):
        archive, arguments = model_file.read(model._archive)
        print(Parameterization(archive, **arguments))
    else:
        print(
            repr(model),
            interface.text(model._archive) or "No spec: this is a plain model file.",
            sep="\n",
        )
    loaded = cache.load(model._archive, torch.device("cpu"))
    count = sum(weight.numel() for weight in loaded.weights())
    format, opened = (
        (exported, loaded.exported) if loaded.exported else (torchscript, loaded.module)
    )
    print(f"Forward: {format.signature(opened)}\nWeights: {count:,} ({loaded.dtype or 'no dtype'})")
    return 0
