"""Taking one chunk through a run of steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ftorch_dask._formats.archive import Archive
from ftorch_dask._kernel.chunk import Place
from ftorch_dask._kernel.run import Outcome, Runner, modes
from ftorch_dask._kernel.samples import namespace
from ftorch_dask._step.job import Job, Operand
from ftorch_dask._step.stepping import Carried, Stepping
from ftorch_dask.tensors import unmask

_LEAST_COLUMNS = 512  # for a thread of its own, below which Python's lock would be the limit


def run_steps(
    stepping: Stepping,
    steps: range,
    job: Job,
    archive: Archive,
    arrays: Sequence[Any],
    place: Place,
    device: torch.device,
    threads: int,
) -> Outcome:
    """Give the kept steps of each result and advanced source, and then the list of next states.

    `arrays` has the forcing for `steps`, the state before them, and the constants.
    """
    xp = next((xp for array in arrays if (xp := namespace(array)) is not np), np)
    arrays = [xp.asarray(unmask(array)) for array in arrays]
    sizes = job.core_sizes | {dim: len(cells) for dim, cells in place.items()}
    shown = [*job.produced, *(job.sources[number] for number in stepping.advanced)]
    kept = len(stepping.kept(steps))

    def shape(operand: Operand) -> list[int]:
        own = operand.indices(job.grid, place)
        return [len(own[dim]) if dim in own else sizes[dim] for dim in operand.dims]

    stored = [xp.empty([kept, *shape(x)], x.dtype) for x in shown]
    for number in (each.source for each in stepping.carried):
        start, source = arrays[number], job.sources[number]
        arrays[number] = xp.empty(shape(source), source.dtype)
        arrays[number][...] = start
    # Columns never meet, so each thread takes its own through all the steps.
    dim = max(job.batch, key=sizes.__getitem__, default=None)
    fitting = min(sizes[dim], math.prod(map(len, place.values())) // _LEAST_COLUMNS) if dim else 1
    lanes = 1 if job.halos or device.type != "cpu" else max(1, min(threads, fitting))

    def lane(number: int) -> Outcome:
        own = {dim: slice(*(sizes[dim] * i // lanes for i in (number, number + 1)))} if dim else {}

        def part(x: Any, operand: Operand) -> Any:
            return x[(..., *(own.get(each, slice(None)) for each in operand.dims))]

        cells = {each: x[own.get(each, slice(None))] for each, x in place.items()}
        given, rows = list(map(part, arrays, job.sources)), list(map(part, stored, shown))
        now = [
            xp.empty(x.shape[1:], job.sources[n].dtype) if n in stepping.forced else x
            for n, x in enumerate(given)
        ]
        runner = Runner(job, archive, now, cells, device, threads // lanes)
        with modes(job, device):
            _step(runner, stepping, steps, given, now, rows)
        return runner.finish([])

    with ThreadPoolExecutor(lanes, "ftorch") as pool:
        others = pool.map(lane, range(1, lanes))
        outcome = lane(0)
        for other in others:
            outcome.tally.add(other.tally)
    return replace(outcome, results=[*stored, [arrays[each.source] for each in stepping.carried]])


def _step(
    runner: Runner,
    stepping: Stepping,
    steps: range,
    given: Sequence[Any],
    now: Sequence[Any],
    stored: Sequence[Any],
) -> None:
    """Take the steps. The runner reads the arrays in `now`, which change in place."""
    chunk, results, kept = runner.chunk, runner.chunk.results(), stepping.kept(steps)
    shown = [*results, *(now[number] for number in stepping.advanced)]
    for i, step in enumerate(steps):
        for number in stepping.forced:
            now[number][...] = given[number][i]
        chunk.refresh()
        chunk.at[stepping.dim] = step
        runner.run()
        for rows, x in zip(stored, shown, strict=True) if step in kept else ():
            rows[kept.index(step)] = x
        for each in stepping.carried:
            renew(chunk.job, each, now[each.source], results)


def renew(job: Job, carried: Carried, state: Any, results: Sequence[Any]) -> None:
    """Take a state on to the next step, in place. That it overflows is no error."""
    with np.errstate(over="ignore", invalid="ignore"):
        for number, factor, offset in carried.terms:
            x = _as(results[number], job.produced[number], job.sources[carried.source])
            if (factor, offset) != (1, 0):
                x = x * state.dtype.type(factor)
                x = x + offset if offset else x
            if carried.advanced:
                state += x
            else:
                state[...] = x


def _as(x: Any, own: Operand, other: Operand) -> Any:
    return x if own.dims == other.dims else x.transpose([own.dims.index(dim) for dim in other.dims])
