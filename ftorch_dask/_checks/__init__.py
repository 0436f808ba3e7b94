"""Trying a parameterization on a small sample of the data, before a big job."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ftorch_dask._checks import behaviour, boundaries, joins, resources, values
from ftorch_dask._checks.report import Finding, Report
from ftorch_dask._formats.archive import Archive
from ftorch_dask._plan.boundaries import Boundary
from ftorch_dask._plan.cautions import half_levels
from ftorch_dask._plan.plan import plan_inputs, plan_outputs
from ftorch_dask._plan.sample import sample, sample_boundary
from ftorch_dask._runtime.config import Options
from ftorch_dask._spec.spec import Spec

__all__ = ["Report", "check"]


def check(spec: Spec, archive: Archive, data: Any, boundary: Boundary, options: Options) -> Report:
    findings: list[Finding] = []
    # On the CPU, since the caller may be a login node that must leave its GPUs alone.
    here = replace(options, device="cpu", members=None)
    try:
        for finding in _findings(spec, archive, data, boundary, here):
            findings.append(finding)
    except (ValueError, TypeError, RuntimeError) as error:
        findings.append(Finding("problem", str(error)))
    return Report(spec.name, tuple(findings))


def _findings(
    spec: Spec, archive: Archive, data: Any, boundary: Boundary, options: Options
) -> Iterator[Finding]:
    archive = archive.with_dropout() if spec.keep_dropout else archive
    plan = plan_inputs(spec, data, boundary, options)
    if empty := [dim for dim, n in plan.sizes.items() if not n]:
        raise ValueError(f"The data has no points along {empty}, so there is nothing to check.")
    few = plan_inputs(spec, sample(plan), sample_boundary(plan, boundary), options)
    yield from values.of_inputs(plan, few)
    plan, few = plan_outputs(plan, archive), plan_outputs(few, archive)
    yield from boundaries.of_boundaries(plan)
    yield from joins.of_joins(plan)
    yield from (Finding("warning", text) for text in half_levels(plan.job, plan.levels))
    yield from behaviour.of_model(plan.job, few, archive)
    yield from values.of_outputs(plan, few, archive)
    yield from resources.copies(plan, archive)
    yield from resources.memory(plan, archive)
