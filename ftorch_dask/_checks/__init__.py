"""The one list of checks.

Every way of running a model passes its plan to `enforce`, which runs the checks that need no values
of the data, and raises the first problem. `report` runs them all, and lists what they find.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from ftorch_dask._checks import grids, labels, models, values
from ftorch_dask._checks.findings import CannotCheckError, Finding, Report
from ftorch_dask._engine.planning.ensembles import plan_members
from ftorch_dask._engine.planning.masks import Mask, masked
from ftorch_dask._engine.planning.plan import Plan, plan_inputs, plan_outputs
from ftorch_dask._engine.trials import unobserved
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec.errors import warn
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.spec import Spec


class _Check(NamedTuple):
    """What a check `finds`, and which of the "spec", "labels", "model" and "values" it `needs`.

    `run` takes a plan, and with "values" also a plan for a small sample of the data. It yields
    findings, or raises an error that is a problem.
    """

    finds: str
    needs: str
    run: Callable[..., Iterable[Finding] | None]


_CHECKS = (
    _Check("names and options that clash", "spec labels", labels.check_clashes),
    _Check("a state that every step would share", "spec labels", labels.check_state_dims),
    _Check("half levels that run the other way", "spec labels", labels.check_half_levels),
    _Check("an inverse that is wrong", "spec", labels.check_inverses),
    _Check("a jump in labels, or a repeated end", "labels", labels.check_spacing),
    _Check("positions that contradict the boundary", "labels", grids.check_positions),
    _Check("a constant boundary far from the mean", "spec", grids.check_constants),
    _Check("unlikely inputs", "values", values.check_inputs),
    _Check("ghost cells, and periodic ends that do not meet", "values", grids.check_periodic),
    _Check("a wrong fold, pole or face", "values", grids.check_joins),
    _Check("a module that compiles to something else", "model", models.check_compiled),
    _Check("mixing of samples", "model", models.check_mixing),
    _Check("dropout that is wrongly on or off", "model", models.check_dropout),
    _Check("draws that do not suit the seed or members", "model", models.check_draws),
    _Check("gradients that are incomplete", "model", models.check_gradients),
    _Check("a halo that is too short", "model", models.check_reach),
    _Check("faults on real rows", "model values", models.check_real_rows),
    _Check("seams between tiles", "model values", models.check_seams),
    _Check("outputs that are not finite", "model values", values.check_outputs),
    _Check("copies", "model values", models.check_copies),
    _Check("rechunking and memory", "model values", models.check_memory),
)


def enforce(plan: Plan) -> Plan:
    """Run the checks that need no values of the data. Raise the first problem, or return `plan`."""
    for finding in _findings(plan, None, ()):
        if finding.level == "problem":
            raise ValueError(finding.text)
        if finding.level == "warning":
            warn(finding.text)
    return plan


def report(
    spec: Spec, archive: ModelArchive, data: Any, boundary: Boundary, mask: Mask, options: Options
) -> Report:
    """Run every check on a small sample of the data."""
    # On the CPU, since the caller may be a login node that must leave its GPUs alone.
    options, errors = replace(options, device="cpu"), (ValueError, TypeError, RuntimeError)
    try:
        plan = plan_inputs(spec, masked(spec, data, mask), boundary, options)
        sample = plan_inputs(spec, *values.read_sample(plan, boundary), options)
    except errors as error:
        return Report(spec.name, (Finding("problem", str(error)),))
    failure = []
    try:
        plan, sample = plan_outputs(plan, archive), plan_outputs(sample, archive)
        plan_members(plan)
    except errors as error:  # the inputs can still be checked
        failure = [Finding("problem", str(error))]
    return Report(spec.name, tuple(dict.fromkeys([*_findings(plan, sample, errors), *failure])))


def _findings(
    plan: Plan, sample: Plan | None, reported: tuple[type[Exception], ...]
) -> Iterator[Finding]:
    """Run the checks that have what they need. Errors of the `reported` types become problems."""
    left_out: dict[str, list[str]] = {}
    for check in _CHECKS:
        given = (plan, sample) if "values" in check.needs else (plan,)
        try:
            if "model" in check.needs and not plan.archive:
                if sample:  # only `report` has one; for `enforce`, the model is yet to be trained
                    raise CannotCheckError("The model does not fit the spec.")
            elif all(given):
                with unobserved() if "model" in check.needs else nullcontext():
                    found = list(check.run(*given) or ())
                yield from found
        except CannotCheckError as error:
            left_out.setdefault(str(error), []).append(check.finds)
        except reported as error:
            yield Finding("problem", str(error))
    for reason, names in left_out.items():
        skipped = "; ".join(names)
        yield Finding("warning", f"{plan.spec.name} was not checked for {skipped}. {reason}")
