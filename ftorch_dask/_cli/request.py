"""The command's arguments, as a call or a rollout of a model on lazy data."""

import contextlib
import json
import math
import shlex
import warnings
from argparse import Namespace
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import xarray as xr

from ftorch_dask._checks import enforce
from ftorch_dask._engine.graph.chunks import choose_lengths, given_lengths
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.planning import inputs, masks, metadata
from ftorch_dask._engine.planning.ensembles import MEMBER
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.boundaries import Boundary, Faces
from ftorch_dask._grids.staggering import with_roms_dims
from ftorch_dask._grids.time_labels import is_dated, is_time
from ftorch_dask._io.archives import conventions, lazy, means, opening, selecting, times
from ftorch_dask._io.archives.files import expand
from ftorch_dask._io.archives.joining import Files
from ftorch_dask._io.location import Location
from ftorch_dask._spec.arguments import EntryList
from ftorch_dask._spec.errors import OptionError, warn
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.outputs import Outputs
from ftorch_dask._spec.spec import Spec
from ftorch_dask._workflows.rollout.graph import run_rollout
from ftorch_dask._workflows.rollout.planning import Rollout, plan_rollout
from ftorch_dask._workflows.rollout.stepping import ROUNDING
from ftorch_dask.parameterization import load

Lengths = Mapping[Hashable, int]
_ROLLOUT_OPTIONS = ("initial", "steps", "every", "tendencies", "dt")
_READING_OPTIONS = ("group", "concat_dim", "units", "isel", "sel", "drop")


class Request:
    """What the subcommands that run a model share. `options` are those of a call.

    `spec` has the inputs that are read from the files, and `results` names what is computed.
    `samples` counts those of the last result that was `finished`.
    """

    def __init__(self, args: Namespace) -> None:
        self.args, self.storage = args, dict(args.storage_options)
        self.locations = expand(args.inputs, self.storage)
        self.param = load(args.model, storage_options=storage_for(args, args.model))
        for flag in ("sel", "isel", "mask", "boundary"):
            if len(dict(pairs := getattr(args, flag))) < len(pairs):
                raise ValueError(f"--{flag} names the same thing twice. Give each one value.")
        if args.weights and not args.mean and args.command == "apply":
            raise ValueError("--weights is for a mean. Name its dims, with --mean.")
        given = {field.name: getattr(args, field.name) for field in fields(Options)}
        self.run_options = {name: value for name, value in given.items() if value is not None}
        halo = self.param.halo
        rename = {k: tuple(x.split(":")) if k in halo and ":" in x else x for k, x in args.rename}
        self.spec = self.param._spec.renamed(rename)
        self.boundary = _boundary(args, self.spec)
        self.mask = _for_each(dict(args.mask), self.spec.inputs.names)
        self.options: Any = self.run_options | {"rename": rename, "boundary": self.boundary}
        self.options |= {"mask": self.mask}
        self.results, self.steps, self.samples = self.spec.outputs.names, 1, 0
        self.averaged: dict[str, str] = {}  # what the last result's mean was over, for appends
        self.other_files: list[Location] = []  # files that are read besides the inputs
        self.optional: list[str] = []  # variables that are opened too, if the files have them
        self._weights = [name for name in args.weights if args.weights != ["none"]]
        self._kept = [*args.keep, *self._weights]
        self._grid_variables = [*(name for _, name in args.mask), *self._weights]
        self._started: set[Hashable] = set()  # the inputs that --initial gives
        self._start_dims: set[Hashable] = set()  # the dims of its files
        # --sel waits for the result along the grid's dims, so that halos come from real cells.
        self.grid_dims = {*self.spec.halo, *self.spec.staggered.values(), *dict(args.faces or ())}
        core, made = set(self.spec.inputs.dims), self.spec.outputs.dims
        later = {*self.grid_dims, *made, *[MEMBER] * bool(args.members)} - core
        # So does a single level, since the model needs its whole column.
        later |= {dim for dim, text in args.sel if ":" not in text and dim in made}
        self.result_sel = {dim: text for dim, text in args.sel if dim in later}
        self._input_sel = {dim: text for dim, text in args.sel if dim not in later}
        self._whole_dims = [*core, *self.spec.halo, *dict(args.chunks), args.along, args.append]
        for dim in (self._input_sel.keys() & core) - set(self.spec.declared_sizes()):
            warn(f"--sel cuts the core dim {dim!r}, so the model sees only those points of it.")

    def files(self) -> Files:
        """Open the inputs, with one name for each of their dims."""
        args, spec = self.args, self.spec
        names = list(dict.fromkeys([*spec.inputs.names, *self._kept, *self._grid_variables]))
        files = opening.open_all(
            self.locations, names + self.optional, args.group, dict(args.units)
        )
        opening.require_variables(files, spec.inputs.names, spec.name)
        labelled = [name for name, _ in args.units if name not in self._started]
        opening.require_variables(files, [*names, *labelled])
        for name in conventions.TEXT_DATES:  # which stand for the dim that they label
            if any(name in x.data_vars and "Time" in x.indexes for x in files.values()):
                given = self._input_sel.items()
                self._input_sel = {"Time" if key == name else key: x for key, x in given}
                args.append = "Time" if args.append == name else args.append
        files = self._with_nemo_names(files, names + self.optional)
        return conventions.on_the_inputs_grid(files, spec.inputs.names, self._grid_variables)

    def _with_nemo_names(self, files: Files, names: list[str]) -> Files:
        args, spec = self.args, self.spec
        flagged = [*dict(args.sel + args.isel + args.chunks), *args.mean]
        named = [*spec.halo, *spec.inputs.dims, *spec.staggered.values()]
        points = {} if spec.staggered else {var.name: var.at for var in spec.inputs.variables}
        return conventions.with_nemo_names(files, names, [*named, *flagged], points)

    def each(self) -> dict[Location, Files]:
        """Give the files behind each output of ``--each``, but for those with none of ``--sel``."""
        parts, errors = {}, []
        for file, files in opening.split(self.files(), self.spec).items():
            try:
                with warnings.catch_warnings(action="ignore"):  # the run itself gives them
                    data = self.data(files, self.args.keep)
            except (ValueError, TypeError) as error:
                error.add_note(f"That is for {file}.")
                if not isinstance(error, selecting.NothingSelectedError):
                    raise
                errors.append(error)
                continue
            # Seeded draws follow only the labels of dims, and scalar coordinates.
            labels = ((n, x) for n, x in data.coords.variables.items() if x.dims in ((), (n,)))
            if self.args.seed is not None and not any(is_time(*pair) for pair in labels):
                raise ValueError(
                    f"{file} has no labelled time, so with --seed and --each every file would get "
                    "the same random numbers. Apply the model to all of them at once."
                )
            parts[opening.input_file(files[file]).location] = files
        if not parts:
            raise errors[0]
        return parts

    def data(self, files: Files, keep: list[str]) -> xr.Dataset:
        """Join, decode and select, with no chunks yet."""
        names = [*self.spec.inputs.names, *keep, *self._grid_variables]
        names += _roundings(self.spec.inputs.names, files) if self.args.along else []
        opening.require_variables(files, self.spec.inputs.names, self.spec.name)
        data = opening.combined(files, names, self.args.concat_dim)
        if unknown := [name for name in self.args.drop if name not in data.variables]:
            raise ValueError(f"--drop has {unknown}, but what is read is {list(data.variables)}.")
        timed = [*self._input_sel, *(self.args.mean if self.args.weights != ["none"] else ())]
        for name in (x for x in timed if x in data.variables and is_dated(data.variables[x])):
            given = (times.bounds(x, name) for x in files.values() if name in x.variables)
            if any(given) and not times.bounds(data, name):
                raise ValueError(
                    f"--sel and --mean go by the bounds of {name!r}, which the inputs do not all "
                    "have alike. Give them all the same bounds variable, or use --each or --isel."
                )
        for name in self.spec.inputs.names:
            if is_dated(data.variables[name]):
                raise TypeError(f"{name!r} holds dates. Convert it to plain numbers.")
        return with_roms_dims(self.spec, self._selected(data, self._start_dims - set(data.dims)))

    def _selected(self, data: xr.Dataset, passed_over: set[Any]) -> xr.Dataset:
        """Apply ``--isel``, ``--sel`` and ``--drop``, but select along no dim `passed_over`."""
        cells = {dim: text for dim, text in self.args.isel if dim not in passed_over}
        labels = {dim: text for dim, text in self._input_sel.items() if dim not in passed_over}
        data = times.decoded(selecting.by_position(data, cells, self._whole_dims))
        # Only the model's inputs say whether a step is a mean, or --keep would change the steps.
        leading = data.copy()
        for name in data.data_vars.keys() - set(self.spec.inputs.names):
            leading.variables[name].attrs.pop("cell_methods", None)
        data = selecting.taken(data, selecting.positions(leading, labels, self._whole_dims))
        return data.drop_vars(self.args.drop, errors="ignore")

    def _chunked(self, data: xr.Dataset, lengths: Lengths) -> xr.Dataset:
        options = [getattr(self.args, name) for name in _READING_OPTIONS]
        return lazy.chunked(data, lengths, [options, self.result_sel])

    def finished(self, files: Files, threads: int) -> xr.Dataset:
        """Give the lazy result for these files: with what is kept, selected, and averaged."""
        args = self.args
        if clash := [name for name in self._kept if name in self.results]:
            raise ValueError(f"{clash} are to be kept, but the model gives too. Use --rename.")
        data = self.data(files, args.keep)
        outline = self.outline(data)
        plan, out = self._computed(data, self.lengths(data, outline, threads))
        self.samples = math.prod(outline.sizes.values()) * self.steps
        picks = selecting.positions(out, self.result_sel, [args.append])
        masked = {x: means.masked_cells(plan, out, x) for x in self.results if args.mean}
        masked = {name: x.isel(picks, missing_dims="ignore") for name, x in masked.items()}
        out = selecting.with_rising_longitudes(selecting.taken(out, picks), dict(args.sel))
        if args.mean:
            named = metadata.named(out.variables.values(), keys=["cell_measures"])
            measures = sorted({str(name) for name in named if name in out.variables})
            self.averaged = {f"the length of {x!r}": str(out.sizes.get(x)) for x in args.mean}
            self.averaged["the weighting"] = str(args.weights or measures)
            out = means.mean(out, args.mean, masked, args.weights)
        return out.assign_attrs(history=self._history(out.attrs))

    def _history(self, attrs: Mapping[Any, Any]) -> Any:
        """Add to a result's history the flags that change what its numbers mean."""
        pairs = {name: getattr(self.args, name) for name in ("units", "isel", "sel", "mask")}
        flags = {name: ["=".join(filter(None, x)) for x in each] for name, each in pairs.items()}
        flags |= {name: getattr(self.args, name) for name in ("drop", "mean", "weights")}
        words = [x for key, each in flags.items() if each for x in (f"--{key}", ",".join(each))]
        line = f"ftorch-dask: {shlex.join(words)}"
        return metadata.with_line(attrs, line) if words else attrs["history"]

    def draws_nothing(self, data: xr.Dataset) -> bool:
        """Tell whether the model is refused for having members that would all be the same."""
        try:
            self.outline(data)
        except OptionError as error:
            return error.option == "members"
        return False

    def outline(self, data: xr.Dataset) -> Plan:
        """Plan the call on `data` in one chunk, for its errors and its sizes."""
        with warnings.catch_warnings(action="ignore"):  # the call itself gives them
            return self._plan(data, {})

    def _plan(self, data: xr.Dataset, lengths: Lengths) -> Plan:
        return enforce(self.param._plan(self._chunked(data, lengths), **self.options))

    def _computed(self, data: xr.Dataset, lengths: Lengths) -> tuple[Plan, xr.Dataset]:
        plan = self._plan(data, lengths)
        results = compute(plan.job, plan.archive, plan.arrays, plan.sizes)
        return plan, plan.labelled(results, self._kept)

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
        """Give the lengths in ``--chunks``. A dim of cell faces is cut where its centres are."""
        given = dict(self.args.chunks)
        for centre, face in self.spec.staggered.items():
            if (n := given.get(face, "auto")) != "auto":
                if given.get(centre, "auto") not in ("auto", n):
                    raise ValueError(f"--chunks must be the same for {centre!r} and for {face!r}.")
                given[centre] = n
        made = {self.args.along: self.steps} if self.args.along else {}  # by a rollout itself
        return given_lengths(given, {**data.sizes, **made})

    def chunked(self, threads: int) -> xr.Dataset:
        """Give all the data in chunks. If it does not fit the model, a call will say why."""
        data = self.data(self.files(), [])
        given = self._given_lengths(data)
        try:
            return self._chunked(data, self.lengths(data, self.outline(data), threads))
        except (ValueError, TypeError, RuntimeError):
            return self._chunked(data, given)

    def recorded_options(self) -> dict[str, Any]:
        """Give `apply`'s options with Dask's config filled in, since that can change too."""
        args = self.args
        pairs: Any = {x: dict(getattr(args, x)) for x in ("chunks", "sel", "isel", "units")}
        plain = ("concat_dim", "drop", "group", "keep", "mean", "weights", "zarr_format")
        run = asdict(Options.read(**self.run_options))
        faces = {"boundary": vars(self.boundary)} if isinstance(self.boundary, Faces) else {}
        pairs |= {"order": [*map(str, self.locations)]} if args.concat_dim else {}
        return self.options | faces | run | pairs | {name: getattr(args, name) for name in plain}


def storage_for(args: Namespace, model: str) -> dict[str, Any] | None:
    """Give the options for reading a model, which may be a local file beside remote data."""
    return dict(args.storage_options) if "://" in model else None


def compared(requests: Mapping[str, Request], threads: int) -> tuple[dict[str, Any], xr.Dataset]:
    """Give each model's lazy result and the truth, which share one read of each chunk."""
    # A model with a halo needs the cells beyond --sel, so its choice of what to read serves all.
    first = max(requests.values(), key=lambda x: (len(x.spec.halo), len(x.result_sel)))
    first.optional = [n for x in requests.values() for n in (*x.spec.inputs.names, *x.results)]
    first._grid_variables = [*{n: None for x in requests.values() for n in x._grid_variables}]
    files, predicted = first.files(), {}
    data = first.data(files, [n for n in first.optional if any(n in x for x in files.values())])
    for request in requests.values():
        request.result_sel = first.result_sel
        if first.spec.halo and not request.spec.halo:  # --boundary is for the others
            request.boundary = request.options["boundary"] = None
    steady = [x for x in requests.values() if first.args.members and x.draws_nothing(data)]
    for request in steady if len(steady) < len(requests) else ():  # --members is for the others
        del request.run_options["members"], request.options["members"]
    lengths = first.lengths(data, first.outline(data), threads)
    truth = first._chunked(data, lengths)
    for model, request in requests.items():
        plan, out = request._computed(data, lengths)
        if not first.args.along and (same := {*request.results} & {*request.spec.inputs.names}):
            warn(f"{min(same)!r} is also an input of {model}, which is scored against that input.")
        for name in (x for x in request.results if request.mask and x in truth):
            # Only the mask may leave cells out, or one model's missing input would hide its NaN.
            whole = plan.data.fillna(dict.fromkeys({*plan.spec.inputs.names} & {*plan.data}, 0))
            land = replace(plan, data=masks.masked(plan.spec, whole, request.mask))
            gaps = means.masked_cells(land, out, name)
            truth[name] = truth[name].where(~gaps.any([*{*gaps.dims} - {*truth[name].dims}]))
        predicted[model] = out.isel(selecting.positions(out, first.result_sel, []))[request.results]
    own = {d: x for d, x in first.result_sel.items() if d in truth.dims and d != first.args.along}
    return predicted, truth.isel(selecting.positions(truth, own, []))


def _roundings(names: Sequence[str], files: Files) -> list[str]:
    """Name the variables that hold the last digits of a rollout's final state, if any are there."""
    return [x + ROUNDING for x in names if any(x + ROUNDING in data for data in files.values())]


def _for_each(given: dict[str, Any], names: Any) -> Any:
    """Give an option as a call takes it, where the value under "" is for all other names."""
    if "" not in given or len(given) == 1:
        return given.get("", given or None)
    return dict.fromkeys(names, given[""]) | {name: x for name, x in given.items() if name}


def _boundary(args: Namespace, spec: Spec) -> Boundary:
    """With ``--faces``, ``--boundary outside=RULE`` is for the edges that meet no face."""
    if not args.faces:
        return _for_each(dict(args.boundary), spec.halo)
    rules = {dim or "outside": rule for dim, rule in args.boundary}
    if len(args.faces) > 1 or rules.keys() - {"outside"}:
        raise ValueError("--faces takes one dim, and then --boundary takes only outside=RULE.")
    dim, links = args.faces[0]
    try:
        return Faces(
            dim, links if links == "fv3" else json.loads(Path(links).read_bytes()), **rules
        )
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"--faces cannot read {links} as JSON: {error}.") from error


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
        self._starts: list[dict[str, float] | xr.Dataset] = list(map(self._start, args.initial))
        every = 1 if args.every is None else args.every
        self._stepping: Any = {"tendencies": tendencies, "every": every, "mask": self.mask}
        self._stepping |= {"dim": args.along, "steps": args.steps, "dt": args.dt}
        # From here on, `spec` only says what to read: the inputs that --initial does not start.
        self._started = {name for start in self._starts for name in start if name in self._carried}
        listed = self.spec.inputs.variables
        read = tuple(x.changed(permute_dims=None) for x in listed if x.name not in self._started)
        if not read and args.command == "score":  # whose files have them too, as the truth
            read = tuple(x.changed(permute_dims=None) for x in listed)
        if not read:
            raise ValueError("--initial gives every input. Give that file as INPUT instead.")
        blank: Any = {"state": {}, "vectors": None, "sizes": {}, "coords": {}}
        self.spec = replace(self.spec, inputs=EntryList(read), outputs=Outputs(()), **blank)

    def _start(self, text: str) -> dict[str, float] | xr.Dataset:
        """Read one ``--initial``: numbers by name, or files that are selected as the inputs are."""
        with contextlib.suppress(ValueError):
            return {name: float(x) for name, x in (pair.split("=") for pair in text.split(","))}
        locations = expand([text], self.storage)
        files = opening.open_all(locations, self._carried, None, dict(self.args.units))
        held = {name for data in files.values() for name in data.variables}
        if not (names := [name for name in self._carried if name in held]):
            raise ValueError(f"--initial {text} has none of {self._carried}.")
        names += _roundings(names, files)
        data = opening.combined(self._with_nemo_names(files, names), names, None)
        self.other_files += locations
        others = dict(self.args.isel).keys() - set(data.dims)
        others |= dict(self.args.sel).keys() - set(data.indexes)
        # A range of the forcing's times must not cut away the one date that a start is at.
        others |= {self.args.along} if data.sizes.get(self.args.along) == 1 else set()
        self._start_dims |= set(data.dims) - others
        return self._selected(data, others)

    def _initial(self, lengths: Lengths) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for start in self._starts:
            if isinstance(start, xr.Dataset):
                data = self._chunked(start, lengths)
                names = [name for name in self._carried if name in data]
                found |= {name: data[name] for name in [*names, *_roundings(names, {"": data})]}
            else:
                found |= start
        return found

    def files(self) -> Files:
        try:
            files = super().files()
        except OptionError as error:
            if error.variable in self._carried:
                error.add_note("To start it from a file or from a number, pass --initial.")
            raise
        dim = self.args.along
        dated = any(dim in x.variables and is_dated(x.variables[dim]) for x in files.values())
        if dated and selecting.LEAD_TIME.search(self._input_sel.get(dim, "")):
            self.result_sel[dim] = self._input_sel.pop(dim)  # only a hindcast's result has leads
        return files

    def _plan(self, data: xr.Dataset, lengths: Lengths) -> Plan:
        return self._rollout(data, lengths).step

    def _computed(self, data: xr.Dataset, lengths: Lengths) -> tuple[Plan, xr.Dataset]:
        rollout = self._rollout(data, lengths)
        return rollout.step, run_rollout(rollout, self._kept)

    def lengths(self, data: xr.Dataset, outline: Plan, threads: int) -> Lengths:
        lengths = dict(super().lengths(data, outline, threads))
        whole = {dim: outline.data.sizes[dim] for dim in self.grid_dims & set(outline.data.dims)}
        fixed, faces = self._given_lengths(outline.data), whole.keys() - set(self.spec.halo)
        if cut := [dim for dim in faces if fixed.get(dim, whole[dim]) < whole[dim]]:
            raise ValueError(f"--chunks cuts {cut[0]!r}, but a rollout takes the whole grid.")
        lengths |= whole
        with warnings.catch_warnings(action="ignore"):
            fitting = len(self._rollout(data, lengths).runs[0])
        given = dict(self.args.chunks).get(self.args.along, "auto")
        length = {"auto": fitting, -1: self.steps}.get(given, given)
        return lengths | {self.args.along: min(length, self.steps)}

    def recorded_options(self) -> dict[str, Any]:
        own = {name: getattr(self.args, name) for name in ("along", *_ROLLOUT_OPTIONS)}
        return super().recorded_options() | own

    def _rollout(self, data: xr.Dataset, lengths: Lengths) -> Rollout:
        options = Options.read(**self.run_options)
        call = (self._whole, self.param._archive, self._chunked(data, lengths), self.boundary)
        rollout = plan_rollout(*call, options, initial=self._initial(lengths), **self._stepping)
        self.steps = rollout.steps
        return replace(rollout, length=lengths.get(self.args.along))
