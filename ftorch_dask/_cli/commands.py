"""What each subcommand does. Each returns the exit status."""

import contextlib
import json
import logging
import math
import shlex
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import dask.config
import xarray as xr
from dask.system import CPU_COUNT
from dask.utils import format_bytes
from distributed import Client

from ftorch_dask._benchmark import benchmark
from ftorch_dask._cli.arguments import CAN_FORK
from ftorch_dask._cli.request import Request, request_for
from ftorch_dask._engine.planning import metadata
from ftorch_dask._engine.worker import local_threads
from ftorch_dask._io import model_file
from ftorch_dask._io.archives import opening, selecting
from ftorch_dask._io.archives.joining import Files
from ftorch_dask._io.archives.opening import split
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import destination, store
from ftorch_dask._io.results.destination import Destination
from ftorch_dask._io.results.encoding import encoded, require_plain_names, write_netcdf
from ftorch_dask._io.results.store import append, appendable, is_there
from ftorch_dask._io.torchscript_export import describe_interface
from ftorch_dask._models.devices import CPU
from ftorch_dask._models.formats import exported, torchscript
from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._models.loaded import load_model
from ftorch_dask._spec.errors import whole_number
from ftorch_dask.model import Model
from ftorch_dask.parameterization import Parameterization

_QUIET_CLUSTER: dict[str, Any] = {
    "dashboard_address": "127.0.0.1:0",  # None would still warn if port 8787 is taken
    "scheduler_kwargs": {"dashboard": False},
    "silence_logs": logging.CRITICAL,
}


def apply(args: Namespace) -> int:
    request = request_for(args)
    output = Location.of(args.output, request.storage)
    if output.is_local and not output.parent.is_dir():
        raise FileNotFoundError(f"There is no local folder {output.parent} to write in.")
    given = [Location.of(args.model, request.storage), *request.locations, *request.other_files]
    if args.each:
        tasks = _for_each(request, output, given)
    else:
        destination = _destination(args, output, given)
        tasks = [_OutputFile(request, args.output, request.files(), request.locations, destination)]
    if args.each and output.is_local:
        output.fs.makedirs(output.path, exist_ok=True)
    with _client(args) as client:
        for task in tasks:
            print(task.write(client), flush=True)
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
    archive = Archive.read(args.model, storage)
    if model_file.find_spec(archive):
        bare, arguments = model_file.read(archive)
        print(Parameterization(bare, **arguments))
    else:
        print(repr(Model(archive)))
        print(describe_interface(archive) or "No spec: this is a plain model file.")
    loaded = load_model(archive, CPU)
    count = sum(weight.numel() for weight in loaded.weights())
    format, opened = exported if loaded.exported else torchscript, loaded.exported or loaded.module
    print(f"Forward: {format.signature(opened)}\nWeights: {count:,} ({loaded.dtype or 'no dtype'})")
    return 0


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


class _OutputFile:
    """One output. Making it raises every error that can be found without computing it."""

    def __init__(
        self, request: Request, shown: str, files: Files, read: list[Location], to: Destination
    ) -> None:
        self._request, self._shown, self._destination = request, shown, to
        args, self._results = request.args, request.results
        if clash := [name for name in args.keep if name in self._results]:
            raise ValueError(f"--keep has {clash}, which the model gives too. Use --rename.")
        self._data = request.data(files, args.keep)
        self._outline = request.outline(self._data)
        param, options = request.param, request.recorded_options()
        read = [*read, *request.other_files]
        self._record = destination.run_record(param._archive, param._spec, read, options)
        self._record["zarr_format"] = args.zarr_format or 2
        with warnings.catch_warnings(action="ignore"):  # the run itself gives them
            out = self._finished(request.result(self._data, {}))
        self._bytes = sum(out[name].nbytes for name in self._results)
        require_plain_names(out)
        if args.append and args.append not in out.indexes:
            raise ValueError(
                f"--append needs labels along {args.append!r}, and the result has them only along "
                f"{list(out.indexes)}."
            )

    def write(self, client: Client | None) -> str:
        """Write the output, and give a line that sums up the work."""
        with self._destination.claimed():
            start = time.perf_counter()
            written, total = self._write(client)
            seconds = time.perf_counter() - start
        pace = written / max(total, 1) / seconds
        samples = math.prod(self._outline.sizes.values()) * self._request.steps * pace
        rate = int(self._bytes * pace)
        return (
            f"{self._shown}: {', '.join(self._results)}; {format_bytes(self._bytes)}. Computed "
            f"{written:,} of {total:,} chunks in {seconds:.1f} s: {samples:,.0f} "
            f"{'cells' if self._request.spec.halo else 'samples'}/s, {format_bytes(rate)}/s."
        )

    def _write(self, client: Client | None) -> tuple[int, int]:
        request, args, to = self._request, self._request.args, self._destination
        adding, found = args.append and is_there(to), None
        if to.is_zarr and (args.resume or args.append) and not adding:
            found = store.resumable(to, self._record)
        # A resumed run keeps its chunks, since another count of workers would choose others.
        if not (lengths := found.record.get("chunks") if found else None):
            threads = (sum(client.nthreads().values()) if client else 0) or local_threads()
            lengths = request.lengths(self._data, self._outline, threads)
        record = self._record | {"chunks": lengths}
        out = self._stored(request.result(self._data, lengths))

        def resumed(*state: Any) -> tuple[xr.Dataset | None, store.Blocks]:
            rest, blocks = request.resumed(self._data, lengths, *state)
            return None if rest is None else appendable(self._stored(rest)), blocks

        if adding:
            random = bool(self._outline.job.call_id)
            return append(out, self._results, args.append, to, record, client, random)
        if to.is_zarr:
            return store.write(appendable(out), to, record, found, client, resumed)
        total = out[self._results[0]].data.npartitions
        return (total if self._write_netcdf(out, client) else 0), total

    def _write_netcdf(self, out: xr.Dataset, client: Client | None) -> bool:
        """Write the file, or give False if an earlier run of ``--each`` has written it."""
        args, path = self._request.args, self._destination.path
        if args.resume and path.exists():
            with opening.raw(path, None) as old:
                found = destination.stored_record(old)
            if changed := destination.changed_parts(found, self._record) if found else "command":
                raise ValueError(
                    f"Cannot resume: the {changed} changed since {path.name} was written. Delete "
                    "it, or pass --overwrite to start again."
                )
            return False
        if args.each:
            out = out.assign_attrs({destination.RECORD_ATTRIBUTE: json.dumps(self._record)})
        write_netcdf(out, self._destination, client, args.compress)
        return True

    def _stored(self, out: xr.Dataset) -> xr.Dataset:
        return encoded(self._finished(out), self._results)

    def _finished(self, out: xr.Dataset) -> xr.Dataset:
        """Select from a result and average it, as the options say."""
        request, args = self._request, self._request.args
        out = selecting.selected(out, request.result_sel, [args.append])
        if args.mean:
            out = selecting.mean(out, args.mean, self._results)
        pairs = {"--units": args.units, "--sel": args.sel}
        given = {option: ["=".join(pair) for pair in each] for option, each in pairs.items()}
        given["--mean"] = args.mean
        if words := [x for key, each in given.items() if each for x in (key, ",".join(each))]:
            line = f"ftorch-dask: {shlex.join(words)}"
            out.attrs["history"] = metadata.with_line(out.attrs, line)
        return out


def _for_each(request: Request, folder: Location, given: list[Location]) -> list[_OutputFile]:
    """Plan every output before any is computed."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"With --each the output is a folder, and {folder} is a file.")
    files, args = request.files(), request.args
    locations = dict(zip(files, request.locations, strict=True))
    tasks: dict[str, _OutputFile] = {}
    for file, own in split(files, request.spec).items():
        name = PurePosixPath(locations[file].name)
        stem = name.stem if name.suffix in (".zarr", ".nc", ".nc4", ".cdf") else name.name
        new = f"{stem}.zarr" if args.zarr_format or locations[file].is_dir() else f"{stem}.nc"
        if new in tasks:
            raise ValueError(f"Two inputs would be written to {new}. Apply each folder on its own.")
        destination = _destination(args, folder / new, given)
        try:
            shown = f"{args.output.rstrip('/')}/{new}"
            tasks[new] = _OutputFile(request, shown, own, [locations[x] for x in own], destination)
        except (ValueError, TypeError) as error:
            error.add_note(f"That is for {file}.")
            raise
    return list(tasks.values())


@contextlib.contextmanager
def _client(args: Namespace) -> Iterator[Client | None]:
    """Start or join the cluster that the arguments ask for. Give None to run on threads here."""
    if args.workers is not None:
        count = whole_number(args.workers, "--workers")
        forked = {"distributed.worker.multiprocessing-method": "forkserver"} if CAN_FORK else {}
        size = {"n_workers": count, "threads_per_worker": max(1, CPU_COUNT // count)}
        with dask.config.set(forked), Client(**size, **_QUIET_CLUSTER) as client:
            yield client
    elif args.scheduler or args.scheduler_file:
        if args.scheduler_file and not Path(args.scheduler_file).is_file():
            raise FileNotFoundError(f"There is no scheduler file {args.scheduler_file}.")
        with Client(args.scheduler, scheduler_file=args.scheduler_file) as client:
            yield client
    else:
        yield None
