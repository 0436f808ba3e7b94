"""What each subcommand does. Each returns the exit status."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import shlex
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import dask.config
import dask.threaded
import distributed
import torch
import xarray as xr
from dask.system import CPU_COUNT
from dask.utils import format_bytes

from ftorch_dask._benchmark import benchmark
from ftorch_dask._cli.arguments import CAN_FORK
from ftorch_dask._cli.request import Request, request_for
from ftorch_dask._engine.planning import metadata
from ftorch_dask._engine.worker import local_threads
from ftorch_dask._io import model_file
from ftorch_dask._io.archives import opening, selecting
from ftorch_dask._io.archives.archive import split
from ftorch_dask._io.archives.joining import Files
from ftorch_dask._io.archives.selecting import mean
from ftorch_dask._io.export.torchscript import describe_interface
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import appending, layout, netcdf, store
from ftorch_dask._io.results.destination import (
    RECORD_ATTRIBUTE,
    Destination,
    changed_parts,
    run_record,
    stored_record,
)
from ftorch_dask._io.results.store import Blocks, Run, run_here
from ftorch_dask._models import cache
from ftorch_dask._models.formats import exported, torchscript
from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._spec.errors import whole_number
from ftorch_dask.model import Model
from ftorch_dask.parameterization import Parameterization


def apply(args: Namespace) -> int:
    _apply(request_for(args))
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
            describe_interface(model._archive) or "No spec: this is a plain model file.",
            sep="\n",
        )
    loaded = cache.load(model._archive, torch.device("cpu"))
    count = sum(weight.numel() for weight in loaded.weights())
    format, opened = (
        (exported, loaded.exported) if loaded.exported else (torchscript, loaded.module)
    )
    print(f"Forward: {format.signature(opened)}\nWeights: {count:,} ({loaded.dtype or 'no dtype'})")
    return 0


def _apply(request: Request) -> None:
    args = request.args
    output = Location.of(args.output, request.storage)
    if output.is_local and not output.parent.is_dir():
        raise FileNotFoundError(f"There is no local folder {output.parent} to write in.")
    given = [Location.of(args.model, request.storage), *request.locations, *request.other_files]
    if args.each:
        tasks = _for_each(request, output, given)
    else:
        destination = _destination(args, output, given)
        tasks = [_Output(request, args.output, request.files(), request.locations, destination)]
    if args.each and output.is_local:
        output.fs.makedirs(output.path, exist_ok=True)
    with _scheduler(args) as running:
        for task in tasks:
            print(task.write(running), flush=True)


def _destination(args: Namespace, path: Location, given: list[Location]) -> Destination:
    destination = Destination(path, args.overwrite, args.resume, bool(args.append))
    destination.check(given)
    if args.append and (args.overwrite or args.each):
        raise ValueError("--append adds to one store, so it takes neither --overwrite nor --each.")
    if args.seed is not None and (args.append or args.each):
        raise ValueError(
            "--seed counts steps from the first that it is given, so with --append or --each every "
            "part would get the same random numbers. Apply it to all the inputs at once."
        )
    asked = {"--resume": args.resume and not args.each, "--append": args.append}
    for option, value in (asked | {"--zarr-format": args.zarr_format}).items():
        if value and not destination.is_zarr:
            raise ValueError(f"{option} is for Zarr outputs. A NetCDF file is written whole.")
    return destination


def _for_each(request: Request, folder: Location, given: list[Location]) -> list[_Output]:
    """Plan every output before any is computed."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"With --each the output is a folder, and {folder} is a file.")
    files, args = request.files(), request.args
    locations = dict(zip(files, request.locations, strict=True))
    tasks: dict[str, _Output] = {}
    for file, own in split(files, request.spec).items():
        name = PurePosixPath(locations[file].name)
        stem = name.stem if name.suffix in (".zarr", ".nc", ".nc4", ".cdf") else name.name
        new = f"{stem}.zarr" if args.zarr_format or locations[file].is_dir() else f"{stem}.nc"
        if new in tasks:
            raise ValueError(f"Two inputs would be written to {new}. Apply each folder on its own.")
        destination = _destination(args, folder / new, given)
        try:
            shown = f"{args.output.rstrip('/')}/{new}"
            tasks[new] = _Output(request, shown, own, [locations[x] for x in own], destination)
        except (ValueError, TypeError) as error:
            error.add_note(f"That is for {file}.")
            raise
    return list(tasks.values())


class _Output:
    """One output, with every error raised that can be before it is computed."""

    def __init__(
        self,
        request: Request,
        shown: str,
        files: Files,
        locations: list[Location],
        destination: Destination,
    ) -> None:
        self._request, self._shown, self._destination = request, shown, destination
        args, self._results = request.args, request.results
        if clash := [name for name in args.keep if name in self._results]:
            raise ValueError(f"--keep has {clash}, which the model gives too. Use --rename.")
        self._data = request.data(files, args.keep)
        self._outline = request.outline(self._data)
        self._options = request.settled()
        param, read = request.param, [*locations, *request.other_files]
        self._record = run_record(param._archive, param._spec, read, self._options)
        self._record["zarr_format"] = args.zarr_format or 2
        with warnings.catch_warnings(action="ignore"):  # the real one gives them
            out = self._finished(request.result(request.in_chunks(self._data, {})))
        layout.require_plain_names(out)
        if args.append and args.append not in out.indexes:
            raise ValueError(
                f"--append needs labels along {args.append!r}, and the result has them only along "
                f"{list(out.indexes)}."
            )

    def write(self, running: _Scheduler) -> str:
        """Give a summary."""
        with self._destination.claimed():
            start = time.perf_counter()
            out, (written, total) = self._write(running)
            seconds = time.perf_counter() - start
        samples = self._request.samples(self._outline) * written / max(total, 1)
        size = sum(out[name].nbytes for name in self._results)
        rate = format_bytes(int(size * written / max(total, 1) / seconds))
        return (
            f"{self._shown}: {', '.join(self._results)}; {format_bytes(size)}. Computed "
            f"{written:,} of {total:,} chunks in {seconds:.1f} s: {samples / seconds:,.0f} "
            f"{'cells' if self._request.spec.halo else 'samples'}/s, {rate}/s."
        )

    def _write(self, running: _Scheduler) -> tuple[xr.Dataset, tuple[int, int]]:
        args, destination, random = self._request.args, self._destination, self._outline.job.draw
        adding = args.append and appending.is_there(destination)
        found = None
        if destination.is_zarr and (args.resume or args.append) and not adding:
            found = store.resumable(destination, self._record)
        # Another count of workers would choose other chunks.
        lengths = found and found.record.get("chunks")
        lengths = lengths or self._request.lengths(self._data, self._outline, running.threads())
        record, data = (
            self._record | {"chunks": lengths},
            self._request.in_chunks(self._data, lengths),
        )
        out = self._stored(self._request.result(data))

        def going_on(*state: Any) -> tuple[xr.Dataset | None, Blocks]:
            resumed, blocks = self._request.going_on(data, *state)
            return None if resumed is None else appending.appendable(self._stored(resumed)), blocks

        if adding:
            counts = appending.append(
                out,
                self._results,
                args.append,
                destination,
                record,
                running.run,
                random=bool(random),
            )
        elif destination.is_zarr:
            out = appending.appendable(out)
            counts = store.write(out, destination, record, found, running.run, going_on)
        else:
            total = out[self._results[0]].data.npartitions
            counts = (total if self._write_netcdf(out, running) else 0), total
        return out, counts

    def _write_netcdf(self, out: xr.Dataset, running: _Scheduler) -> bool:
        """False if an earlier run of ``--each`` has written it."""
        args, path = self._request.args, self._destination.path
        if args.resume and path.exists():
            with opening.raw(path, None) as old:
                found = stored_record(old)
            if changed := changed_parts(found, self._record) if found else "command":
                raise ValueError(
                    f"Cannot resume: the {changed} changed since {path.name} was written. Delete "
                    "it, or pass --overwrite to start again."
                )
            return False
        out = out.assign_attrs({RECORD_ATTRIBUTE: json.dumps(self._record)} if args.each else {})
        netcdf.write(out, self._destination, running.run, compress=args.compress)
        return True

    def _stored(self, out: xr.Dataset) -> xr.Dataset:
        return layout.stored(self._finished(out), self._results)

    def _finished(self, out: xr.Dataset) -> xr.Dataset:
        """Select from a result and average it, as the options say."""
        request, args = self._request, self._request.args
        out = selecting.selected(out, request.of_result, [args.append])
        if args.mean:
            out = mean(out, args.mean, self._results)
        pairs = {"--units": args.units, "--sel": args.sel}
        given = {option: ["=".join(pair) for pair in each] for option, each in pairs.items()}
        given["--mean"] = args.mean
        if words := [x for key, each in given.items() if each for x in (key, ",".join(each))]:
            out.attrs["history"] = metadata.with_line(
                out.attrs, f"ftorch-dask: {shlex.join(words)}"
            )
        return out


@dataclass(frozen=True)
class _Scheduler:
    """`run` computes the given keys of a graph, and `threads` counts those that share the work."""

    run: Run
    threads: Callable[[], int]


@contextlib.contextmanager
def _scheduler(args: Namespace) -> Iterator[_Scheduler]:
    if not (args.scheduler or args.scheduler_file or args.workers is not None):
        yield _Scheduler(run_here, local_threads)
        return
    forked = {"distributed.worker.multiprocessing-method": "forkserver"}
    with dask.config.set(forked if args.workers and CAN_FORK else {}), _client(args) as client:
        run = functools.partial(_on_cluster, client)
        yield _Scheduler(run, lambda: sum(client.nthreads().values()) or local_threads())


def _client(args: Namespace) -> distributed.Client:
    if args.workers is not None:
        count = whole_number(args.workers, "--workers")
        threads = max(1, CPU_COUNT // count)
        return distributed.Client(
            n_workers=count,
            threads_per_worker=threads,
            dashboard_address="127.0.0.1:0",  # None would still warn if port 8787 is taken
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )
    if args.scheduler_file and not Path(args.scheduler_file).is_file():
        raise FileNotFoundError(f"There is no scheduler file {args.scheduler_file}.")
    return distributed.Client(args.scheduler, scheduler_file=args.scheduler_file)


def _on_cluster(client: distributed.Client, graph: Any, keys: list[Any]) -> None:
    futures = client.get(graph, keys, sync=False)
    if sys.stderr.isatty():
        with contextlib.redirect_stdout(sys.stderr):
            distributed.progress(futures, notebook=False)
        print(file=sys.stderr)
    client.gather(futures)
