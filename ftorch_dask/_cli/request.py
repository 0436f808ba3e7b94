"""The command's arguments, as a call or a rollout of a model on lazy data."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import warnings
from argparse import Namespace
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import dask.array as da
import xarray as xr

from ftorch_dask._checks import enforce
from ftorch_dask._engine.graph.chunks import choose_lengths
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.planning import inputs
from ftorch_dask._engine.planning.plan import MEMBER, Plan
from ftorch_dask._grids.boundaries import Boundary, Faces
from ftorch_dask._io.archives import opening, selecting
from ftorch_dask._io.archives.archive import combined, expand, open_all
from ftorch_dask._io.archives.joining import Files
from ftorch_dask._io.archives.lazy import chunked
from ftorch_dask._io.location import Location
from ftorch_dask._io.results.store import Blocks, Skeleton
from ftorch_dask._spec.arguments import EntryList
from ftorch_dask._spec.errors import OptionError, warn
from ftorch_dask._spec.options import Options
from ftorch_dask._workflows.rollout.graph import Unfinished, finished_chunks, run_rollout
from ftorch_dask._workflows.rollout.planning import Rollout, plan_rollout
from ftorch_dask.parameterization import load


def _requested_chunks(chunks: Mapping[str, Any], data: xr.Dataset) -> dict[Hashable, int]:
    """Check ``--chunks``, and give the lengths that it fixes."""
    for dim, n in chunks.items():
        if n not in ("auto", -1) and not (isinstance(n, int) and n > 0):
            raise ValueError(f"--chunks takes a whole number, -1 or auto, not {dim}={n}.")
    if unknown := [dim for dim in chunks if dim not in data.dims]:
        raise ValueError(f"--chunks has {unknown}, but the inputs' dims are {list(data.dims)}.")
    return {dim: data.sizes[dim] if n == -1 else n for dim, n in chunks.items() if n != "auto"}


class Request:
    """What `apply`, `check` and `bench` share. `options` are those of a call.

    `spec` has the inputs that are read from the files, and `results` names what is computed.
    """

    def __init__(self, args: Namespace) -> None:
        self.args, self.storage = args, dict(args.storage_options)
        self.locations = expand(args.inputs, self.storage)
        self.param = load(args.model, storage_options=self.storage if "://" in args.model else None)
        given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options)}
        self.run_options = {name: value for name, value in given.items() if value is not None}
        paired = self.param.halo
        self.rename = {
            key: tuple(x.split(":")) if key in paired and ":" in x else x for key, x in args.rename
        }
        self.boundary = _boundary(args)
        names = {"rename": self.rename, "boundary": self.boundary}
        self.options: dict[str, Any] = self.run_options | names
        self.spec = self.param._spec.renamed(self.rename)
        self.results = self.spec.outputs.names
        self.other_files: list[Location] = []  # that are read, and are not among the inputs
        # Cells beside a region must come from the data, and not from a boundary rule.
        self.grid_dims = {*self.spec.halo, *self.spec.staggered.values(), *dict(args.faces or ())}
        later = {*self.grid_dims, *self.spec.outputs.dims} - set(self.spec.inputs.dims)
        # One level is that of the result. The model needs its whole column.
        later |= {
            dim for dim, text in args.sel if ":" not in text and dim in self.spec.outputs.dims
        }
        if len(dict(args.sel)) < len(args.sel):
            raise ValueError("--sel names a dim twice. Give each one label, or one range.")
        self.of_result = {dim: text for dim, text in args.sel if dim in later}
        self._of_inputs = {dim: text for dim, text in args.sel if dim not in later}
        for dim in (self._of_inputs.keys() & self.spec.inputs.dims) - set(
            self.spec.declared_sizes()
        ):
            warn(f"--sel cuts the core dim {dim!r}, so the model sees only those points of it.")

    def files(self) -> Files:
        return open_all(self.locations, self.spec, self.args.group, dict(self.args.units))

    def data(self, files: Files, keep: list[str]) -> xr.Dataset:
        """Join and select, with no chunks yet."""
        data = combined(files, self.spec, keep, self.args.concat_dim)
        # A rollout with no forcing makes its dim itself.
        along = getattr(self.args, "along", None)
        made = (
            {along: [0]} if along and along not in data.variables and along not in data.dims else {}
        )
        _requested_chunks(dict(self.args.chunks), data.assign_coords(made))
        kept = [*self.spec.inputs.dims, *dict(self.args.chunks)]
        kept += [getattr(self.args, name, None) for name in ("append", "along")]
        return selecting.selected(data, self._of_inputs, kept)

    def outline(self, data: xr.Dataset) -> Plan:
        """Plan the call on `data` in one chunk, for its errors and its sizes."""
        with warnings.catch_warnings(action="ignore"):  # the call itself gives them
            return self.plan(chunked(data, {}))

    def plan(self, data: xr.Dataset) -> Plan:
        return enforce(self.param._plan(data, **self.options))

    def result(self, data: xr.Dataset) -> xr.Dataset:
        plan = self.plan(data)
        results = compute(plan.job, plan.archive, plan.arrays, plan.sizes)
        return plan.labelled(results, self.args.keep)

    def going_on(
        self, data: xr.Dataset, skeleton: Skeleton, folder: Location, missing: Blocks
    ) -> tuple[xr.Dataset | None, Blocks]:
        """Give the blocks that a resumed run must write, and any new result to take them from."""
        # Every variable of a chunk must come from one draw.
        return None, skeleton.with_siblings(missing) if self.outline(data).job.draw else missing

    def samples(self, outline: Plan) -> int:
        return math.prod(outline.sizes.values())

    def lengths(self, data: xr.Dataset, outline: Plan, threads: int) -> Mapping[Hashable, int]:
        """Choose the chunks' lengths, where ``--chunks`` does not."""
        # `data` has checked them. A rollout's outline lacks its dim.
        given = {dim: n for dim, n in self.args.chunks if dim in outline.data.dims}
        fixed = _requested_chunks(given, outline.data)
        fixed |= {MEMBER: self.args.members} if self.args.members else {}
        main = outline.data.variables[inputs.template(outline.spec, outline.data)[0]]
        lengths = fixed | choose_lengths(outline.job, outline.sizes, main, fixed, threads)
        split = (dim for dim in self.spec.staggered if lengths[dim] < outline.sizes[dim])
        padded = {
            x.dim: outline.data.sizes[x.dim] for x in outline.job.halos if lengths[x.dim] >= x.size
        }
        return lengths | padded | {self.spec.staggered[dim]: lengths[dim] for dim in split}

    def in_chunks(self, data: xr.Dataset, lengths: Mapping[Hashable, int]) -> xr.Dataset:
        return chunked(data, lengths)

    def chunked(self, threads: int) -> xr.Dataset:
        """Give all the data in chunks. If it does not fit the model, a call will say why."""
        data = self.data(self.files(), [])
        try:
            return chunked(data, self.lengths(data, self.outline(data), threads))
        except (ValueError, TypeError, RuntimeError):
            return chunked(data, _requested_chunks(dict(self.args.chunks), data))

    def settled(self) -> dict[str, Any]:
        """Give `apply`'s options with Dask's config filled in, since that can change too."""
        args = self.args
        pairs = {name: dict(getattr(args, name)) for name in ("chunks", "sel", "units")}
        plain = ("concat_dim", "group", "keep", "mean", "zarr_format")
        run = dataclasses.asdict(Options.read(**self.run_options))
        faces = {"boundary": vars(self.boundary)} if isinstance(self.boundary, Faces) else {}
        return self.options | faces | run | pairs | {name: getattr(args, name) for name in plain}


def _boundary(args: Namespace) -> Boundary:
    """With ``--faces``, ``--boundary outside=RULE`` is for the edges that meet no face."""
    rules = dict(args.boundary)
    if not args.faces:
        return rules or None
    if len(args.faces) > 1 or rules.keys() - {"outside"}:
        raise ValueError("--faces takes one dim, and then --boundary takes only outside=RULE.")
    dim, links = args.faces[0]
    return Faces(dim, links if links == "fv3" else json.loads(Path(links).read_bytes()), **rules)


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
        self._stepping: dict[str, Any] = {
            "initial": initial,
            "steps": args.steps,
            "tendencies": tendencies,
        }
        self._stepping |= {"dim": args.along, "dt": args.dt, "every": every}
        self.results = [*self.results, *dict.fromkeys(tendencies.values())]
        self._reading([name for name in self._carried if name not in initial])
        self._length: int | None = None

    def _initial(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for text in self.args.initial:
            with contextlib.suppress(ValueError):
                found |= {name: float(x) for name, x in (y.split("=") for y in text.split(","))}
                continue
            (file,) = expand([text], self.storage)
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
            inputs=EntryList(tuple(entries)),
            outputs=EntryList(()),
            state={},
            vectors=None,
            sizes={},
            coords={},
        )

    def files(self) -> Files:
        try:
            return super().files()
        except OptionError as error:
            if error.variable in self._carried:
                error.add_note("To start it from a file or from a number, pass --initial.")
            raise

    def plan(self, data: xr.Dataset) -> Plan:
        return self._rollout(data).step

    def result(self, data: xr.Dataset, earlier: Unfinished | None = None) -> xr.Dataset:
        return run_rollout(self._rollout(data), self.args.keep, earlier)

    def samples(self, outline: Plan) -> int:
        return math.prod(outline.sizes.values()) * self._steps

    def lengths(self, data: xr.Dataset, outline: Plan, threads: int) -> Mapping[Hashable, int]:
        lengths = dict(super().lengths(data, outline, threads))
        lengths |= {dim: outline.data.sizes[dim] for dim in self.grid_dims & set(outline.data.dims)}
        with warnings.catch_warnings(action="ignore"):
            fitting = len(self._rollout(self.in_chunks(data, lengths)).runs[0])
        given = dict(self.args.chunks).get(self.args.along, "auto")
        length = {"auto": fitting, -1: self._steps}.get(given, given)
        return lengths | {self.args.along: min(length, self._steps)}

    def in_chunks(self, data: xr.Dataset, lengths: Mapping[Hashable, int]) -> xr.Dataset:
        self._length = lengths.get(self.args.along)
        return chunked(data, lengths)

    def going_on(
        self, data: xr.Dataset, skeleton: Skeleton, folder: Location, missing: Blocks
    ) -> tuple[xr.Dataset | None, Blocks]:
        """Go on from each chunk's last stored step, and write all that follows it."""
        with warnings.catch_warnings(action="ignore"):
            rollout, every = self._rollout(data), skeleton.blocks()
            if self.args.mean or self.of_result:  # the state was not stored
                return None, every if rollout.step.job.draw else missing
            orders, stored, absent = {}, [], []
            for x in rollout.stepper.variables:
                frame, along = rollout.step.horizontal, self.args.along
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
            done, later = finished_chunks(rollout, earlier), {}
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

    def _rollout(self, data: xr.Dataset) -> Rollout:
        call = (
            self._whole,
            self.param._archive,
            data,
            self.boundary,
            Options.read(**self.run_options),
        )
        rollout = plan_rollout(*call, **self._stepping)
        self._steps = rollout.steps
        return replace(rollout, length=self._length)
