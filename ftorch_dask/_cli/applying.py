"""``apply``: from the inputs to one output, or to one for each."""

from __future__ import annotations

import json
import shlex
import time
import warnings
from argparse import Namespace
from pathlib import PurePosixPath
from typing import Any

import xarray as xr
from dask.utils import format_bytes

from ftorch_dask._cli import inputs
from ftorch_dask._cli.inputs import opening, selecting
from ftorch_dask._cli.inputs.joining import Files
from ftorch_dask._cli.outputs import appending, layout, means, netcdf, store
from ftorch_dask._cli.outputs import record as records
from ftorch_dask._cli.outputs.chunks import Blocks
from ftorch_dask._cli.outputs.destination import Destination
from ftorch_dask._cli.request import Request
from ftorch_dask._cli.running import Scheduler, scheduler
from ftorch_dask._plan import metadata
from ftorch_dask._runtime.location import Location


def apply(request: Request) -> None:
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
    with scheduler(args) as running:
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
    for file, own in inputs.split(files, request.spec).items():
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
        self._record = records.make(
            request.param, [*locations, *request.other_files], self._options
        )
        self._record["zarr_format"] = args.zarr_format or 2
        with warnings.catch_warnings(action="ignore"):  # the real one gives them
            out = self._finished(request.result(request.in_chunks(self._data, {})))
        layout.require_plain_names(out)
        if args.append and args.append not in out.indexes:
            raise ValueError(
                f"--append needs labels along {args.append!r}, and the result has them only along "
                f"{list(out.indexes)}."
            )

    def write(self, running: Scheduler) -> str:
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

    def _write(self, running: Scheduler) -> tuple[xr.Dataset, tuple[int, int]]:
        args, destination, random = self._request.args, self._destination, self._outline.job.draw
        adding = args.append and appending.is_there(destination)
        found = None
        if destination.is_zarr and (args.resume or args.append) and not adding:
            found = store.resumable(destination, self._record)
        # Another count of workers would choose other chunks.
        lengths = found and found.record.get("chunks")
        lengths = lengths or self._request.lengths(self._outline, running.threads())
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
        elif found and "method" not in found.record:
            counts = 0, store.count_first_release(found, self._options, self._results)
        elif destination.is_zarr:
            out = appending.appendable(out)
            counts = store.write(out, destination, record, found, running.run, going_on)
        else:
            total = out[self._results[0]].data.npartitions
            counts = (total if self._write_netcdf(out, running) else 0), total
        return out, counts

    def _write_netcdf(self, out: xr.Dataset, running: Scheduler) -> bool:
        """False if an earlier run of ``--each`` has written it."""
        args, path = self._request.args, self._destination.path
        if args.resume and path.exists():
            with opening.raw(path, None) as old:
                found = records.stored(old)
            if changed := records.changes(found, self._record) if found else "command":
                raise ValueError(
                    f"Cannot resume: the {changed} changed since {path.name} was written. Delete "
                    "it, or pass --overwrite to start again."
                )
            return False
        out = out.assign_attrs({records.ATTRIBUTE: json.dumps(self._record)} if args.each else {})
        netcdf.write(out, self._destination, running.run, compress=args.compress)
        return True

    def _stored(self, out: xr.Dataset) -> xr.Dataset:
        return layout.stored(self._finished(out), self._results)

    def _finished(self, out: xr.Dataset) -> xr.Dataset:
        """Select from a result and average it, as the options say."""
        request, args = self._request, self._request.args
        out = selecting.selected(out, request.of_result, [args.append])
        if args.mean:
            out = means.mean(out, args.mean, self._results)
        pairs = {"--units": args.units, "--sel": args.sel}
        given = {option: ["=".join(pair) for pair in each] for option, each in pairs.items()}
        given["--mean"] = args.mean
        if words := [x for key, each in given.items() if each for x in (key, ",".join(each))]:
            out.attrs["history"] = metadata.with_line(
                out.attrs, f"ftorch-dask: {shlex.join(words)}"
            )
        return out
