"""Checks that need only the spec, the run options and the data's labels."""

from collections.abc import Iterator

from ftorch_dask._checks.findings import Finding
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.trials import function_examples, unobserved
from ftorch_dask._models.compare import attempt, differing
from ftorch_dask._spec.errors import OptionError


def check_clashes(plan: Plan) -> None:
    spec, batch_size = plan.spec, plan.job.options.batch_size
    dims = {*plan.sizes, *spec.outputs.dims, *spec.staggered.values()}
    if clash := [name for name in spec.outputs.names if name in dims]:
        raise OptionError(
            f"The output {clash[0]!r} has the name of a dim. Use rename to change it.", "rename"
        )
    if spec.fixed_batch and batch_size not in (None, spec.fixed_batch):
        raise ValueError(
            f"batch_size is {batch_size}, but {spec.name} has fixed_batch={spec.fixed_batch}. "
            "Leave batch_size as 'auto'."
        )


def check_state_dims(plan: Plan) -> None:
    """Refuse a state that lacks a batch dim, which usually means that a rollout was intended."""
    spec, job = plan.spec, plan.job
    batch = [dim for dim in job.batch[len(job.members) :] if plan.sizes[dim] > 1]
    for source in (x for x in job.sources if x.name in spec.state.values()):
        if lacking := [dim for dim in batch if dim not in source.dims]:
            raise OptionError(
                f"{source.name!r} is the state of {spec.name}, but lacks {lacking}, so every step "
                "would start from the same one. To carry it along a dim, use rollout(). For one "
                "step from each sample, broadcast it first.",
                "rollout",
            )


def check_half_levels(plan: Plan) -> Iterator[Finding]:
    """Warn of an unlabelled dim that lies between or around one that is being reordered."""
    job, levels = plan.job, plan.levels
    variables = job.input_variables + job.output_variables  # a Derived's own dims stay inside
    shown = {dim: job.core_sizes[dim] for each in variables for dim in each.core_dims}
    for full in levels.orders:
        for dim, n in shown.items():
            if n > 1 and abs(n - levels.sizes[full]) == 1 and dim not in levels.stated:
                yield Finding(
                    "warning",
                    f"{full!r} is reordered for {job.name}, but {dim!r} stays in the model's "
                    "order. If those are its half levels, they run against it: give the model's "
                    f"labels for them too, in coords={{{dim!r}: ...}}.",
                )


def check_inverses(plan: Plan) -> None:
    """Refuse an `inverse` that undoes its transform on neither ordinary nor tiny dummy values."""
    sizes = plan.levels.sizes | {str(dim): n for dim, n in plan.job.core_sizes.items()}
    for var in plan.spec.outputs.members:
        if not (var.transform and var.inverse and sizes.keys() >= set(var.dims)):
            continue
        undone = []
        with unobserved():
            for given in function_examples([(var.shape(sizes), None)], 5):
                back = attempt(lambda xs, v=var: [v.transform(v.inverse(*xs))], given, draws=False)  # type: ignore[misc]
                for x in back or ():
                    if x.shape == given[0].shape and (finite := x.isfinite()).any():
                        undone.append(not differing(given[0], x.double(), 1e-4)[finite].all())
        # On large values an error of 1, as log for log1p gives, would pass for rounding.
        if undone and not (undone[0] or undone[-1]):
            raise ValueError(f"The inverse of {var.name!r} does not undo its transform.")
