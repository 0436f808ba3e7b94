"""Matching labelled data to a spec, which gives a job and the labels of its result."""

from dataclasses import replace
from typing import Any

import torch

from ftorch_dask._engine.planning.ensembles import plan_draws
from ftorch_dask._engine.planning.plan import Plan, plan_inputs, plan_outputs
from ftorch_dask._engine.trials import inspect_here
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec


def make_plan(
    spec: Spec, archive: ModelArchive, data: Any, boundary: Boundary, options: Options
) -> Plan:
    """Plan a call. Pass the result to `_checks.enforce` before running it."""
    plan = plan_draws(plan_outputs(plan_inputs(spec, data, boundary, options), archive))
    job = replace(plan.job, provenance=tuple(plan.provenance().items()))
    archive = plan.archive or archive
    if job.call_id and not spec.allow_seams and inspect_here(job, archive).shares_draws(job):
        # Without a seed, each tile would draw numbers of its own and leave seams.
        options = replace(job.options, seed=int(torch.randint(1 << 62, (), device="cpu")))
        job = replace(job, options=options)
    return replace(plan, job=job)
