"""Matching labelled data to a spec, which gives a job and the labels of its result."""

from typing import Any

from ftorch_dask._engine.planning.ensembles import plan_draws
from ftorch_dask._engine.planning.plan import Plan, plan_inputs, plan_outputs
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._models.formats.archive import Archive
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec


def make_plan(
    spec: Spec, archive: Archive, data: Any, boundary: Boundary, options: Options
) -> Plan:
    """Plan a call. Pass the result to `_checks.enforce` before running it."""
    return plan_draws(plan_outputs(plan_inputs(spec, data, boundary, options), archive))
