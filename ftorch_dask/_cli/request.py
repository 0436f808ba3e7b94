"""The command's arguments, as a model, its options and lazy data."""

from __future__ import annotations

import dataclasses
import json
import math
import warnings
from argparse import Namespace
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from ftorch_dask._cli import inputs
from ftorch_dask._cli.inputs import chunking, selecting
from ftorch_dask._cli.inputs.joining import Files
from ftorch_dask._plan import plan as plans
from ftorch_dask._plan.boundaries import Boundary
from ftorch_dask._plan.faces import Faces
from ftorch_dask._runtime.config import Options
from ftorch_dask._runtime.location import Location
from ftorch_dask._runtime.warning import warn
from ftorch_dask.parameterization import load

if TYPE_CHECKING:  # which imports Zarr
    from ftorch_dask._cli.outputs.chunks import Blocks, Skeleton


class Request:
    """What `apply`, `check` and `bench` share. `options` are those of a call.

    `spec` has the inputs that are read from the files, and `results` names what is computed.
    """

    def __init__(self, args: Namespace) -> None:
        self.args, self.storage = args, dict(args.storage_options)
        self.locations = inputs.expand(args.inputs, self.storage)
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
        return inputs.open_all(self.locations, self.spec, self.args.group, dict(self.args.units))

    def data(self, files: Files, keep: list[str]) -> xr.Dataset:
        """Join and select, with no chunks yet."""
        data = inputs.combined(files, self.spec, keep, self.args.concat_dim)
        # A rollout with no forcing makes its dim itself.
        along = getattr(self.args, "along", None)
        made = (
            {along: [0]} if along and along not in data.variables and along not in data.dims else {}
        )
        chunking.requested(dict(self.args.chunks), data.assign_coords(made))
        kept = [*self.spec.inputs.dims, *dict(self.args.chunks)]
        kept += [getattr(self.args, name, None) for name in ("append", "along")]
        return selecting.selected(data, self._of_inputs, kept)

    def outline(self, data: xr.Dataset) -> plans.Plan:
        """Plan the call on `data` in one chunk, for its errors and its sizes."""
        with warnings.catch_warnings(action="ignore"):  # the call itself gives them
            return self.plan(chunking.chunked(data, {}))

    def plan(self, data: xr.Dataset) -> plans.Plan:
        return self.param._plan(data, self.rename, self.boundary, self.run_options)

    def result(self, data: xr.Dataset) -> xr.Dataset:
        return self.param._labelled(self.plan(data), keep=self.args.keep)

    def going_on(
        self, data: xr.Dataset, skeleton: Skeleton, folder: Location, missing: Blocks
    ) -> tuple[xr.Dataset | None, Blocks]:
        """Give the blocks that a resumed run must write, and any new result to take them from."""
        # Every variable of a chunk must come from one draw.
        return None, skeleton.with_siblings(missing) if self.outline(data).job.draw else missing

    def samples(self, outline: plans.Plan) -> int:
        return math.prod(outline.sizes.values())

    def lengths(self, outline: plans.Plan, threads: int) -> Mapping[Hashable, int]:
        """Choose the chunks' lengths, where ``--chunks`` does not."""
        # `data` has checked them. A rollout's outline lacks its dim.
        given = {dim: n for dim, n in self.args.chunks if dim in outline.data.dims}
        fixed = chunking.requested(given, outline.data)
        fixed |= {plans.MEMBER: self.args.members} if self.args.members else {}
        lengths = fixed | chunking.choose(outline, fixed, threads)
        split = (dim for dim in self.spec.staggered if lengths[dim] < outline.sizes[dim])
        padded = {
            x.dim: outline.data.sizes[x.dim] for x in outline.job.halos if lengths[x.dim] >= x.size
        }
        return lengths | padded | {self.spec.staggered[dim]: lengths[dim] for dim in split}

    def in_chunks(self, data: xr.Dataset, lengths: Mapping[Hashable, int]) -> xr.Dataset:
        return chunking.chunked(data, lengths)

    def chunked(self, threads: int) -> xr.Dataset:
        """Give all the data in chunks. If it does not fit the model, a call will say why."""
        data = self.data(self.files(), [])
        try:
            return chunking.chunked(data, self.lengths(self.outline(data), threads))
        except (ValueError, TypeError, RuntimeError):
            return chunking.chunked(data, chunking.requested(dict(self.args.chunks), data))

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
