"""What each subcommand does. Each returns the exit status."""

import contextlib
import logging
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
from ftorch_dask._cli.request import Request, compared, request_for, storage_for
from ftorch_dask._engine.worker import local_threads
from ftorch_dask._io import model_file
from ftorch_dask._io.archives.joining import Files
from ftorch_dask._io.location import Location
from ftorch_dask._io.report import assess
from ftorch_dask._io.results.destination import Destination
from ftorch_dask._io.results.record import digest
from ftorch_dask._io.results.writing import Output
from ftorch_dask._io.torchscript_export import describe_interface
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.formats.description import describe
from ftorch_dask._spec.errors import whole_number
from ftorch_dask._spec.spec import spec_as_text
from ftorch_dask.model import Model
from ftorch_dask.parameterization import Parameterization, load

_QUIET_CLUSTER: dict[str, Any] = {
    "dashboard_address": "127.0.0.1:0",  # None would still warn if port 8787 is taken
    "scheduler_kwargs": {"dashboard": False},
    "silence_logs": logging.CRITICAL,
}
# The options that appended steps must share. Stores hold their hash, so a new one may join them
# only where it is used.
_METHOD = ("boundary", "group", "keep", "mean", "members", "precision", "rename", "units")


def apply(args: Namespace) -> int:
    request, output = request_for(args), _output(args)
    if args.each:
        parts = _for_each(request, output)
    else:
        Destination(output).check(request.locations)  # before they are opened
        parts = [_Part(request, request.files(), output, args.output)]
    with _client(args) as client, dask.config.set(scheduler=client or "threads"):
        if args.each:
            output.make_folder()
        threads = _threads(client)
        for part in parts:
            print(part.write(threads), flush=True)
    return 0


def score(args: Namespace) -> int:
    names = [PurePosixPath(x).stem.removesuffix(".fd") for x in args.models]
    pairs = zip(names if len(set(names)) == len(names) else args.models, args.models, strict=True)
    used = {path: _names_in(args, path) for path in args.models if args.rename or args.mask}
    requests = {name: request_for(_for_model(args, path, used)) for name, path in pairs}
    path = args.output and _output(args)
    page = path if path and path.suffix == ".html" else None
    if path and path.suffix not in (".html", ".zarr", ".nc", ".nc4"):
        raise ValueError(f"The output must end in .html, .nc or .zarr, and {path.name} does not.")
    if output := path and not page and Output(path, args.overwrite, False, None, 2, False):
        output.check(xr.Dataset(), next(iter(requests.values())).locations)
    with _client(args) as client, dask.config.set(scheduler=client or "threads"):
        given = *compared(requests, _threads(client)), page, args.weights or None, args.over or None
        table, scores = assess(*given)
    print(table.to_string(float_format="{:.4g}".format), flush=True)
    if output:
        output.write(scores)
    return 0


def _names_in(args: Namespace, path: str) -> set[str]:
    spec = load(path, storage_options=storage_for(args, path))._spec
    return {*(var.name for var in spec.variables), *spec.core_dims, *spec.halo}


def _for_model(args: Namespace, path: str, used: dict[str, set[str]]) -> Namespace:
    """Give one of `score`'s models its options, without the names that only others have."""
    others = set().union(*used.values()) - used.get(path, set())
    theirs = others | {x for key, x in args.rename if key in others}
    theirs -= {x for key, x in args.rename if key not in others}
    own = {"rename": [x for x in args.rename if x[0] not in others], "model": path}
    return Namespace(**vars(args) | own | {"mask": [x for x in args.mask if x[0] not in theirs]})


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


def export(args: Namespace) -> int:
    param = load(args.model, storage_options=storage_for(args, args.model))
    param = param.replace(sizes=param.sizes | dict(args.sizes))
    how = {"dtype": args.dtype, "ccpp": args.ccpp, "draw_dims": tuple(args.draw_dims)}
    print(*param.to_fortran(args.output, args.name, **how), sep="\n")
    return 0


def inspect(args: Namespace) -> int:
    archive = ModelArchive.read(args.model, storage_for(args, args.model))
    if model_file.find_spec(archive):
        bare, arguments = model_file.read(archive)
        # With no model, so that nothing in the spec can have it loaded.
        print(spec_as_text(Parameterization(None, **arguments)._spec, repr(Model(bare))))
    else:
        print(repr(Model(archive)))
        print(describe_interface(archive) or "No spec: this is a plain model file.")
    print(describe(archive))
    return 0


class _Part:
    """One output of `apply`. Making it raises the errors that can be found without computing."""

    def __init__(self, request: Request, files: Files, path: Location, shown: str) -> None:
        self._request, self._files, self._shown, args = request, files, shown, request.args
        how = args.overwrite, args.resume, args.append, args.zarr_format or 2, args.compress
        self._output = Output(path, *how, one_of_many=args.each)
        self._result, self._samples = request.finished(files, local_threads()), request.samples
        self._averaged, model = request.averaged, Location.of(args.model, request.storage)
        self._output.check(self._result, [model, *request.locations, *request.other_files])

    def write(self, threads: int) -> str:
        """Write the output, and give a line that sums up the work."""
        request, start, result = self._request, time.perf_counter(), self._result
        # A resumed run keeps its chunks, which another count of threads would change.
        if (threads := self._output.earlier().get("threads", threads)) != local_threads():
            with warnings.catch_warnings(action="ignore"):  # they have been given
                result = request.finished(self._files, threads)
        written, total = self._output.write(result, self._record() | {"threads": threads})
        seconds = time.perf_counter() - start
        size = sum(result[name].nbytes for name in request.results)
        pace = written / max(total, 1) / seconds
        return (
            f"{self._shown}: {', '.join(request.results)}; {format_bytes(size)}. Computed "
            f"{written:,} of {total:,} chunks in {seconds:.1f} s: {self._samples * pace:,.0f} "
            f"{'cells' if request.spec.halo else 'samples'}/s, {format_bytes(int(size * pace))}/s."
        )

    def _record(self) -> dict[str, Any]:
        """Say what the result is by the options, which hold even for a model with no seed."""
        args, options = self._request.args, self._request.recorded_options()
        method = {name: options[name] for name in _METHOD}
        # No label in the store need show which cells these chose, or which levels the model saw.
        levels = [x for x in args.sel if x[0] in self._request.spec.inputs.dims and ":" in x[1]]
        dropped = {dim for data in self._files.values() for dim in data.dims if dim in args.drop}
        levels += [x for x in args.sel if x[0] in dropped and x not in levels]
        cuts = sorted(x for x in args.isel + levels if x[0] != args.append)
        used = {"mask": args.mask, "cuts": cuts, "drop": args.drop}
        method |= {key: x for key, x in used.items() if x}
        method |= {"weights": args.weights} if args.mean and args.weights != ["none"] else {}
        return {"method": digest(method), "settings": digest(options), "meanings": self._averaged}


def _for_each(request: Request, folder: Location) -> list[_Part]:
    """Plan every output before any is computed."""
    args, parts = request.args, dict[str, _Part]()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"With --each the output is a folder, and {folder} is a file.")
    if args.append:
        raise ValueError("--append adds to one store, so it does not go with --each.")
    for file, files in request.each().items():
        name = PurePosixPath(file.name)
        stem = name.stem if name.suffix in (".zarr", ".nc", ".nc4", ".cdf") else name.name
        new = f"{stem}.zarr" if args.zarr_format or file.is_dir() else f"{stem}.nc"
        if new in parts:
            raise ValueError(f"Two inputs would be written to {new}. Apply each folder on its own.")
        try:
            parts[new] = _Part(request, files, folder / new, f"{args.output.rstrip('/')}/{new}")
        except (ValueError, TypeError) as error:
            error.add_note(f"That is for {file.name}.")
            raise
    return list(parts.values())


def _output(args: Namespace) -> Location:
    output = Location.of(args.output, dict(args.storage_options))
    if output.is_local and not output.parent.is_dir():
        raise FileNotFoundError(f"There is no local folder {output.parent} to write in.")
    return output


def _threads(client: Client | None) -> int:
    return (sum(client.nthreads().values()) if client else 0) or local_threads()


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
