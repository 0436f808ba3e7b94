"""Computing tasks here or on a cluster, with a progress bar on a terminal."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config
import dask.threaded
import distributed
from dask.diagnostics import ProgressBar
from dask.system import CPU_COUNT

from ftorch_dask._cli.arguments import CAN_FORK
from ftorch_dask._runtime.config import whole_number

Run = Callable[[Any, list[Any]], None]


@dataclass(frozen=True)
class Scheduler:
    """`run` computes the given keys of a graph, and `threads` counts those that share the work."""

    run: Run
    threads: Callable[[], int]


@contextlib.contextmanager
def scheduler(args: Namespace) -> Iterator[Scheduler]:
    if not (args.scheduler or args.scheduler_file or args.workers is not None):
        yield Scheduler(on_threads, _local_threads)
        return
    forked = {"distributed.worker.multiprocessing-method": "forkserver"}
    with dask.config.set(forked if args.workers and CAN_FORK else {}), _client(args) as client:
        run = functools.partial(_on_cluster, client)
        yield Scheduler(run, lambda: sum(client.nthreads().values()) or _local_threads())


def _local_threads() -> int:
    return dask.config.get("num_workers", None) or CPU_COUNT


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


def on_threads(graph: Any, keys: list[Any]) -> None:
    bar = ProgressBar(out=sys.stderr) if sys.stderr.isatty() else contextlib.nullcontext()
    # A pool of our own, so that no task is still writing once an error has been reported.
    with ThreadPoolExecutor(_local_threads()) as pool, bar:
        dask.threaded.get(graph, keys, pool=pool)


def _on_cluster(client: distributed.Client, graph: Any, keys: list[Any]) -> None:
    futures = client.get(graph, keys, sync=False)
    if sys.stderr.isatty():
        with contextlib.redirect_stdout(sys.stderr):
            distributed.progress(futures, notebook=False)
        print(file=sys.stderr)
    client.gather(futures)
