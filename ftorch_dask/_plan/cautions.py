"""What a call can run, but should not run in silence."""

from __future__ import annotations

from collections.abc import Iterator

from ftorch_dask._plan.levels import Levels
from ftorch_dask._step.job import Job


def half_levels(job: Job, levels: Levels) -> Iterator[str]:
    """Warn of an unlabelled dim that lies between or around one that is being reordered."""
    fields = job.input_fields + job.output_fields  # a Derived's own dims stay inside the model
    shown = {dim: job.core_sizes[dim] for field in fields for dim in field.dims}
    for full in levels.orders:
        for dim, n in shown.items():
            if n > 1 and abs(n - levels.sizes[full]) == 1 and dim not in levels.stated:
                yield (
                    f"{full!r} is reordered for {job.name}, but {dim!r} stays in the model's "
                    "order. If those are its half levels, they run against it: give the model's "
                    f"labels for them too, in coords={{{dim!r}: ...}}."
                )
