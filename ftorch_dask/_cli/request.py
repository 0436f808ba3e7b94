"""The command's arguments, as a call or a rollout of a model on lazy data."""

import contextlib
import json
import math
import warnings
from argparse import Namespace
from collections.abc import Hashable, Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import dask.array as da
import xarray as xr

from ftorch_dask._checks import enforce
from ftorch_dask._engine.graph.chunks import choose_lengths
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.planning import inputs
from ftorch_dask._engine.planning.ensembles import MEMBER
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.boundaries import Boundary, Faces
from ftorch_dask._io.archives import opening, selecting
from ftorch_dask._io.archives.joining import Files
from ftorch_dask._io.archives.lazy import chunked
from ftorch_dask._io.archives.opening import combined, expand, open_all
from ftorch_dask._io.location import Location
from ftorch_dask._io.results.store import Blocks, Skeleton
from ftorch_dask._spec.arguments import EntryList
from ftorch_dask._spec.errors import OptionError, warn
from ftorch_dask._spec.options import Options
from ftorch_dask._workflows.rollout.graph import Unfinished, finished_chunks, run_rollout
from ftorch_dask._workflows.rollout.planning import Rollout, plan_rollout
from ftorch_dask.parameterization import load

Lengths = Mapping[Hashable, int]
_ROLLOUT_OPTIONS = ("initial", "steps", "every", "tendencies", "dt")


class Request:
    """What `apply`, `check` and `bench` share. `options` are those of a call.

    `spec` has the inputs that are read from the files, and `results` names what is computed.
    """

    def __init__(self, args: Namespace) -> None:
        self.args, self.storage = args, dict(args.storage_options)
        self.locations = expand(args.inputs, self.storage)
        self.param = load(args.model, storage_options=self.storage if "://" in args.model else None)
        given = {field.name: getattr(args, field.name) for field in fields(Options)}
        self.run_options = {name: value for name, value in given.items() if value is not None}
        halo, self.boundary = self.param.halo, _boundary(args)
        rename = {k: tuple(x.split(":")) if k in halo and ":" in x else x for k, x in args.rename}
        self.options: Any = self.run_options | {"rename": rename, "boundary": self.boundary}
        self.spec = self.param._spec.renamed(rename)
        self.results, self.steps = self.spec.outputs.names, 1
        self.other_files: list[Location] = []  # files that are read besides the inputs
        # --sel waits for the result along the grid's dims, so that halos come from real cells.
        self.grid_dims = {*self.spec.halo, *self.spec.staggered.values(), *dict(args.faces or ())}
        core, made = set(self.spec.inputs.dims), self.spec.outputs.dims
        later = {*self.grid_dims, *made} - core
        # So does a single level, since the model needs its whole column.
        later |= {dim for dim, text in args.sel if ":" not in text and dim in made}
        if len(dict(args.sel)) < len(args.sel):
            raise ValueError("--sel names a dim twice. Give each one label, or one range.")
        self.result_sel = {dim: text for dim, text in args.sel if dim in later}
        self._input_sel = {dim: text for dim, text in args.sel if dim not in later}
        for dim in (self._input_sel.keys() & core) - set(self.spec.declared_sizes()):
            warn(f"--sel cuts the core dim {dim!r}, so the model sees only those points of it.")

    def files(self) -> Files:
        return open_all(self.locations, self.spec, self.args.group, dict(self.args.units))

    def data(self, files: Files, keep: list[str]) -> xr.Dataset:
        """Join and select, with no chunks yet."""
        data = combined(files, self.spec, keep, self.args.concat_dim)
        along, append = (getattr(self.args, name, None) for name in ("along", "append"))
        chunks = dict(self.args.chunks)
        for dim, n in chunks.items():
            if n not in ("auto", -1) and not (isinstance(n, int) and n > 0):
                raise ValueError(f"--chunks takes a whole number, -1 or auto, not {dim}={n}.")
        # A rollout with no forcing makes its dim itself.
        if unknown := [dim for dim in chunks if dim not in data.dims and dim != along]:
            raise ValueError(f"--chunks has {unknown}, but the inputs' dims are {list(data.dims)}.")
        kept = [*self.spec.inputs.dims, *chunks, along, append]
        return selecting.selected(data, self._input_sel, kept)

    def outline(self, data: xr.Dataset) -> Plan:
        """Plan the call on `data` in one chunk, for its errors and its sizes."""
        with warnings.catch_warnings(action="ignore"):  # the call itself gives them
            return self._plan(data, {})

    def _plan(self, data: xr.Dataset, lengths: Lengths) -> Plan:
        return enforce(self.param._plan(chunked(data, lengths), **self.options))

    def result(self, data: xr.Dataset, lengths: Lengths) -> xr.Dataset:
        plan = self._plan(data, lengths)
        results = compute(plan.job, plan.archive, plan.arrays, plan.sizes)
        return plan.labelled(results, self.args.keep)

    def resumed(
        self, data: xr.Dataset, lengths: Lengths, store: Skeleton, folder: Location, missing: Blocks
    ) -> tuple[xr.Dataset | None, Blocks]:
        """Give the blocks that a resumed run must write, and any new result to take them from."""
        # Every variable of a chunk must come from one draw.
        return None, store.with_siblings(missing) if self.outline(data).job.call_id else missing

    def lengths(self, data: xr.Dataset, outline: Plan, threads: int) -> Lengths:
        """Choose the chunks' lengths, where ``--chunks`` does not."""
        fixed = self._given_lengths(outline.data)
        fixed |= {MEMBER: self.args.members} if self.args.members else {}
        main = outline.data.variables[inputs.template(outline.spec, outline.data)[0]]
        lengths = fixed | choose_lengths(outline.job, outline.sizes, main, fixed, threads)
        split = (dim for dim in self.spec.staggered if lengths[dim] < outline.sizes[dim])
        whole = (x.dim for x in outline.job.halos if lengths[x.dim] >= x.size)
        padded = {dim: outline.data.sizes[dim] for dim in whole}
        return lengths | padded | {self.spec.staggered[dim]: lengths[dim] for dim in split}

    def _given_lengths(self, data: xr.Dataset) -> dict[Hashable, int]:
        given = {dim: n for dim, n in dict(self.args.chunks).items() if n != "auto"}
        return {d: data.sizes[d] if n == -1 else n for d, n in given.items() if d in data.dims}

    def chunked(self, threads: int) -> xr.Dataset:
        """Give all the data in chunks. If it does not fit the model, a call will say why."""
        data = self.data(self.files(), [])
        try:
            return chunked(data, self.lengths(data, self.outline(data), threads))
        except (ValueError, TypeError, RuntimeError):
            return chunked(data, self._given_lengths(data))

    def recorded_options(self) -> dict[str, Any]:
        """Give `apply`'s options with Dask's config filled in, since that can change too."""
        args = self.args
        pairs = {name: dict(getattr(args, name)) for name in ("chunks", "sel", "units")}
        plain = ("concat_dim", "group", "keep", "mean", "zarr_format")
        run = asdict(Options.read(**self.run_options))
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


def request_for(args: Namespace) -> Request:
    if args.along:
        return RolloutRequest(args)
    if given := [f"--{name}" for name in _ROLLOUT_OPTIONS if getattr(args, name) not in (None, [])]:
        raise ValueError(f"{given[0]} is for a rollout. Name its dim, with --along.")
    return Request(args)


class RolloutRequest(Request):
    """A request with ``--along``. Its outline is the plan for one step."""

    def __init__(self, args: Namespace) -> None:
        super().__init__(args)
        if args.append:
            raise ValueError("--append would start the rollout again. Run it whole, with --resume.")
        tendencies, self._whole = dict(args.tendencies), self.spec
        self._carried = list(dict.fromkeys([*self.spec.state.values(), *tendencies.values()]))
        self.results = [*self.results, *dict.fromkeys(tendencies.values())]
        initial, every = self._initial(), 1 if args.every is None else args.every
        self._stepping: Any = {"initial": initial, "tendencies": tendencies, "every": every}
        self._stepping |= {"dim": args.along, "steps": args.steps, "dt": args.dt}
        # From here on, `spec` only says what to read: the inputs that --initial does not start.
        started, listed = initial.keys() & self._carried, self.spec.inputs.variables
        read = tuple(x.changed(permute_dims=None) for x in listed if x.name not in started)
        if not read:
            raise ValueError("--initial gives every input. Give that file as INPUT instead.")
        blank: Any = {"state": {}, "vectors": None, "sizes": {}, "coords": {}}
        self.spec = replace(self.spec, inputs=EntryList(read), outputs=EntryList(()), **blank)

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

    def files(self) -> Files:
        try:
            return super().files()
        except OptionError as error:
            if error.variable in self._carried:
                error.add_note("To start it from a file or from a number, pass --initial.")
            raise

    def _plan(self, data: xr.Dataset, lengths: Lengths) -> Plan:
        return self._rollout(data, lengths).step

    def result(self, data: xr.Dataset, lengths: Lengths) -> xr.Dataset:
        return run_rollout(self._rollout(data, lengths), self.args.keep, None)

    def lengths(self, data: xr.Dataset, outline: Plan, threads: int) -> Lengths:
        lengths = dict(super().lengths(data, outline, threads))
        lengths |= {dim: outline.data.sizes[dim] for dim in self.grid_dims & set(outline.data.dims)}
        with warnings.catch_warnings(action="ignore"):
            fitting = len(self._rollout(data, lengths).runs[0])
        given = dict(self.args.chunks).get(self.args.along, "auto")
        length = {"auto": fitting, -1: self.steps}.get(given, given)
        return lengths | {self.args.along: min(length, self.steps)}

    def resumed(
        self, data: xr.Dataset, lengths: Lengths, store: Skeleton, folder: Location, missing: Blocks
    ) -> tuple[xr.Dataset | None, Blocks]:
        """Go on from each chunk's last stored step, and write all that follows it."""
        with warnings.catch_warnings(action="ignore"):
            rollout, every = self._rollout(data, lengths), store.blocks()
            if self.args.mean or self.result_sel:  # the state was not stored
                return None, every if rollout.step.job.call_id else missing
            frame, along = rollout.step.horizontal, self.args.along
            orders, stored, absent = {}, [], []
            for x in rollout.stepper.variables:
                dims, chunks = store.dims[x.name], store.arrays[x.name].chunks
                order = [dims.index(dim) for dim in (along, *frame.dims(x))]
                array = da.from_array(store.target(folder, x.name), chunks, name=False)
                variable = frame.to_model(xr.Variable(dims, array))
                stored.append(variable.transpose(along, *x.dims).data)
                absent.append([tuple(block[i] for i in order) for block in missing.get(x.name, ())])
                axes = dict(zip(x.dims, order[1:], strict=True))
                orders[x.name] = order[0], [axes.get(dim) for dim in rollout.chunks]
            earlier = Unfinished(stored, absent)
            done = finished_chunks(rollout, earlier)
            later: Blocks = {name: [] for name in orders}
            for name, (step_axis, across) in orders.items():
                for block in every[name]:
                    place = tuple(0 if i is None else block[i] for i in across)
                    if block[step_axis] >= done.get(place, math.inf):
                        later[name].append(block)
            store.remove(folder, later)  # which may have followed another draw
            return run_rollout(rollout, self.args.keep, earlier), missing | later

    def recorded_options(self) -> dict[str, Any]:
        own = {name: getattr(self.args, name) for name in ("along", *_ROLLOUT_OPTIONS)}
        return super().recorded_options() | own

    def _rollout(self, data: xr.Dataset, lengths: Lengths) -> Rollout:
        options = Options.read(**self.run_options)
        call = (self._whole, self.param._archive, chunked(data, lengths), self.boundary, options)
        rollout = plan_rollout(*call, **self._stepping)
        self.steps = rollout.steps
        return replace(rollout, length=lengths.get(self.args.along))
