"""Planning for a random model: an ensemble's members, and what its draws depend on."""

import uuid
from dataclasses import replace

import numpy as np

from ftorch_dask._engine.job import Variable
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.trials import inspect_here

MEMBER = "member"


def plan_draws(plan: Plan) -> Plan:
    """Add any members, and tell a call with no seed from every other call of a random model."""
    plan = plan_members(plan)
    assert plan.archive
    if plan.job.options.seed is None and inspect_here(plan.job, plan.archive).random != "no":
        plan = replace(plan, job=replace(plan.job, call_id=uuid.uuid4().hex))
    return plan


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
    outputs = [x.mapped(lambda y: replace(y, dims=(MEMBER, *y.dims))) for x in job.outputs]
    job = replace(job, batch=(MEMBER, *job.batch), members=(member,), outputs=tuple(outputs))
    labels = plan.labels.to_dataset()
    labels = labels.drop_dims(MEMBER, errors="ignore").drop_vars(MEMBER, errors="ignore")
    labels = labels.assign_coords({MEMBER: (MEMBER, numbers, {"standard_name": "realization"})})
    sizes = {MEMBER: count, **plan.sizes}
    return replace(plan, job=job, arrays=[*plan.arrays, numbers], sizes=sizes, labels=labels.coords)
