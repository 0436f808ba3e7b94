"""``--along``: the command's arguments as a rollout."""

from __future__ import annotations

import contextlib
import math
import warnings
from argparse import Namespace
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import dask.array as da
import dask.config
import xarray as xr
from dask.utils import parse_bytes

from ftorch_dask._cli import inputs
from ftorch_dask._cli.inputs import chunking, opening
from ftorch_dask._cli.inputs.joining import Files
from ftorch_dask._cli.outputs.chunks import Blocks, Skeleton
from ftorch_dask._cli.request import Request
from ftorch_dask._dask.chunks import chunk_bytes
from ftorch_dask._dask.rollout import Unfinished
from ftorch_dask._plan.plan import Plan
from ftorch_dask._plan.rollout import Course, RolloutPlan
from ftorch_dask._runtime.location import Location
from ftorch_dask._spec.side import Side

_ITS_OWN = ("initial", "steps", "every", "tendencies", "dt")


def request_for(args: Namespace) -> Request:
    if args.along:
        return RolloutRequest(args)
    if given := [f"--{name}" for name in _ITS_OWN if getattr(args, name) not in (None, [])]:
        raise ValueError(f"{given[0]} is for a rollout. Name its dim, with --along.")
    return Request(args)


class RolloutRequest(Request):
    """Its outline is the plan for one step."""

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        if args.append:
            raise ValueError("--append would start the rollout again. Run it whole, with --resume.")
        tendencies, self._whole = dict(args.tendencies), self.spec
        self._carried = list(dict.fromkeys([*self.spec.state.values(), *tendencies.values()]))
        initial = self._initial()
        every = 1 if args.every is None else args.every
        self._course = Course(args.along, initial, args.steps, tendencies, args.dt, every)
        self.results = [*self.results, *dict.fromkeys(tendencies.values())]
        self._reading([name for name in self._carried if name not in initial])
        self._length: int | None = None

    def _initial(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for text in self.args.initial:
            with contextlib.suppress(ValueError):
                found |= {name: float(x) for name, x in (y.split("=") for y in text.split(","))}
                continue
            (file,) = inputs.expand([text], self.storage)
            data = opening.decoded(file, None, self._whole, dict(self.args.units))
            if not (names := [name for name in self._carried if name in data.variables]):
                raise ValueError(f"--initial {file.name} has none of {self._carried}.")
            found |= {name: data[name].load() for name in names}
            self.other_files.append(file)
        return found

    def _reading(self, starts: list[str]) -> None:
        """Read these `starts` from the inputs, and whatever is not carried along."""
        listed = self._whole.inputs.variables
        read = [x for x in listed if x.name in starts or x.name not in self._carried]
        if not read:
            raise ValueError("--initial gives every input. Give that file as INPUT instead.")
        entries = (var.changed(permute_dims=None) for var in read)
        self.spec = replace(
            self._whole,
            inputs=Side(tuple(entries)),
            outputs=Side(()),
            state={},
            vectors=None,
            sizes={},
            coords={},
        )

    def files(self) -> Files:
        try:
            return super().files()
        except ValueError as error:
            if any(f"needs {name!r}" in str(error) for name in self._carried):
                error.add_note("To start it from a file or from a number, pass --initial.")
            raise

    def plan(self, data: xr.Dataset) -> Plan:
        return self._rollout(data).step

    def result(self, data: xr.Dataset, earlier: Unfinished | None = None) -> xr.Dataset:
        return self.param._rolled_out(self._rollout(data), self.args.keep, earlier)

    def samples(self, outline: Plan) -> int:
        return math.prod(outline.sizes.values()) * self._steps

    def lengths(self, outline: Plan, threads: int) -> Mapping[Hashable, int]:
        job, lengths = outline.job, dict(super().lengths(outline, threads))
        lengths |= {dim: outline.data.sizes[dim] for dim in self.grid_dims & set(outline.data.dims)}
        step = chunk_bytes(job, job.sources + job.produced, {d: (n,) for d, n in lengths.items()})
        fitting = max(1, parse_bytes(dask.config.get("array.chunk-size")) // 2 // step)
        given = dict(self.args.chunks).get(self.args.along, "auto")
        length = {"auto": fitting, -1: self._steps}.get(given, given)
        return lengths | {self.args.along: min(length, self._steps)}

    def in_chunks(self, data: xr.Dataset, lengths: Mapping[Hashable, int]) -> xr.Dataset:
        self._length = lengths.get(self.args.along)
        return chunking.chunked(data, lengths)

    def going_on(
        self, data: xr.Dataset, skeleton: Skeleton, folder: Location, missing: Blocks
    ) -> tuple[xr.Dataset | None, Blocks]:
        """Go on from each chunk's last stored step, and write all that follows it."""
        with warnings.catch_warnings(action="ignore"):
            plan = self._rollout(data)
            rollout, every = plan.rollout, skeleton.blocks()
            if self.args.mean or self.of_result:  # the state was not stored
                return None, every if rollout.job.draw else missing
            orders, stored, absent = {}, [], []
            for x in rollout.operands:
                frame, along = plan.step.frame, self.args.along
                order = [skeleton.dims[x.name].index(dim) for dim in (along, *frame.dims(x))]
                array = da.from_array(
                    skeleton.target(folder, x.name), skeleton.arrays[x.name].chunks, name=False
                )
                variable = frame.to_model(xr.Variable(skeleton.dims[x.name], array))
                stored.append(variable.transpose(along, *x.dims).data)
                absent.append([tuple(block[i] for i in order) for block in missing.get(x.name, ())])
                axes = dict(zip(x.dims, order[1:], strict=True))
                orders[x.name] = order[0], [axes.get(dim) for dim in rollout.chunks]
            earlier = Unfinished(stored, absent)
            done, later = rollout.done(earlier), {}
            for name, (along, across) in orders.items():
                later[name] = [
                    block
                    for block in every[name]
                    if block[along]
                    >= done.get(tuple(0 if i is None else block[i] for i in across), math.inf)
                ]
            skeleton.remove(folder, later)  # which may have followed another draw
            return self.result(data, earlier), missing | later

    def settled(self) -> dict[str, Any]:
        return super().settled() | {name: getattr(self.args, name) for name in ("along", *_ITS_OWN)}

    def _rollout(self, data: xr.Dataset) -> RolloutPlan:
        plan = self.param._plan_rollout(
            data, self._course, self.rename, self.boundary, self.run_options
        )
        self._steps = plan.rollout.steps
        return replace(plan, rollout=replace(plan.rollout, length=self._length))
