"""Planning for a random model: an ensemble's members, and what its draws depend on."""

import re
import uuid
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.job import Variable
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.seeds import hashed, identities
from ftorch_dask._engine.trials import inspect_here
from ftorch_dask._grids.time_labels import VALID_TIME, read_times
from ftorch_dask._spec.horizontal import GEOGRAPHIC, horizontal_axis

MEMBER = "member"
_COLUMNS = re.compile(r"(?i)n?(col(umn)?|(grid)?cell|station|site|point|location)s?")


def plan_draws(plan: Plan) -> Plan:
    """Add any members, and for a random model the labels that its seeded draws follow."""
    plan = plan_members(plan)
    assert plan.archive
    if inspect_here(plan.job, plan.archive).random == "no":
        return plan
    if plan.job.options.seed is None:  # each call is a draw of its own
        return replace(plan, job=replace(plan.job, call_id=uuid.uuid4().hex))
    job, arrays, coords = plan.job, list(plan.arrays), plan.labels.variables
    for dim in (dim for dim in job.batch if dim not in job.grid.dims and dim in coords):
        if coords[dim].dims != (dim,) or (terms := _terms(plan.labels, dim)) is None:
            continue
        # They come in chunks as the data does, since the job goes whole with every task.
        labels = Variable(name=f"labels of {dim}", dims=(dim,), dtype=terms.dtype, extent="point")
        job = replace(job, labels=(*job.labels, replace(labels, array=len(arrays))))
        arrays.append(terms)
    return replace(plan, job=replace(job, at=_scalar_labels(plan.labels)), arrays=arrays)


def label_numbers(labels: xr.Variable) -> np.ndarray:
    """Give the integer that stands for each label in a draw. Equal labels give equal ones.

    A whole number stands for itself, so labels that count from 0 draw as indices do.
    """
    values = times.ticks if (times := read_times(labels)) else np.asarray(labels.values)
    if values.dtype.kind in "iub":
        return values.astype("int64")
    if values.dtype.kind != "f":
        texts = (x.decode("latin-1") if isinstance(x, bytes) else str(x) for x in values.flat)
        return np.array(list(map(hashed, texts)), "uint64").view("int64").reshape(values.shape)
    values = np.asarray(values, "float64")
    whole = (values == values.round()) & (abs(values) < 2**63)
    return np.where(whole, np.where(whole, values, 0).astype("int64"), values.view("int64"))


def _terms(coords: xr.Coordinates, dim: Hashable) -> np.ndarray | None:
    """Give what each label adds to a sample's identity, or None where indices must serve."""
    index = coords.indexes.get(dim)
    # A stacked dim draws as the dims that it was made from.
    names = index.names if isinstance(index, pd.MultiIndex) else [dim]
    terms = np.sum([identities(x, label_numbers(coords.variables[x])) for x in names], axis=0)
    return terms if pd.Index(terms).is_unique else None


def _scalar_labels(coords: xr.Coordinates) -> tuple[tuple[str, int], ...]:
    """Number the scalar coordinates, which is what selecting one label leaves of a dim."""
    scalars = {str(name): x for name, x in coords.variables.items() if not x.ndim}
    # Of a stacked dim it leaves a tuple, beside the labels that make that up.
    scalars = {name: x for name, x in scalars.items() if not isinstance(x.values.item(), tuple)}
    # A column's number, or its y and x, leaves a latitude and longitude that were no labels.
    axes = {name: horizontal_axis(name, x.attrs) for name, x in scalars.items()}
    if any(map(_COLUMNS.fullmatch, scalars)) or {"y", "x"} <= set(axes.values()):
        scalars = {name: x for name, x in scalars.items() if axes[name] not in GEOGRAPHIC}
    if valid := read_times(scalars.get(VALID_TIME)):  # which may only repeat other labels
        others = [x for name in scalars if name != VALID_TIME and (x := read_times(scalars[name]))]
        leads = [0, *(x.ticks for x in others if not x.calendar)]
        if any(x.ticks + lead == valid.ticks for x in others if x.calendar for lead in leads):
            del scalars[VALID_TIME]
    return tuple(sorted((name, label_numbers(x).item()) for name, x in scalars.items()))


def plan_members(plan: Plan) -> Plan:
    """Add any ensemble's members as a first batch dim, which only an array of its own has."""
    if not (count := plan.job.options.members):
        return plan
    job, numbers = plan.job, np.arange(count)
    if MEMBER in {*plan.sizes, *plan.spec.core_dims, *plan.spec.outputs.names}:
        raise ValueError(f"members adds the dim {MEMBER!r}, and that name is taken. Rename it.")
    member = Variable(
        name=MEMBER, array=len(job.sources), dims=(MEMBER,), dtype=numbers.dtype, extent="point"
    )
    job = job.with_outputs(lambda x: replace(x, dims=(MEMBER, *x.dims)))
    job = replace(job, batch=(MEMBER, *job.batch), members=(member,))
    labels = plan.labels.to_dataset()
    labels = labels.drop_dims(MEMBER, errors="ignore").drop_vars(MEMBER, errors="ignore")
    labels = labels.assign_coords({MEMBER: (MEMBER, numbers, {"standard_name": "realization"})})
    sizes = {MEMBER: count, **plan.sizes}
    return replace(plan, job=job, arrays=[*plan.arrays, numbers], sizes=sizes, labels=labels.coords)
