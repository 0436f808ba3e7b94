"""The values that packing makes of variables, with no model: for statistics, ranges and checks.

They come from an ordinary job whose model is the identity, so they match what a model is given.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.planning import inputs
from ftorch_dask._engine.planning.plan import Plan, plan_inputs, plan_outputs
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec.arguments import EntryList, dims_of
from ftorch_dask._spec.entries import Concat
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.outputs import Outputs
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

_FEATURE = "(feature)"
OPTIONS = {"device": "cpu", "batch_size": "auto", "precision": "native", "optimize": False}


def by_cell(spec: Spec, variables: Sequence[Var], data: Any) -> Plan:
    """Plan to read these variables and the spec's extras in float64, with each cell a sample.

    On a staggered grid, a halo of width 0 lines their points up.
    """

    def placed(var: Var) -> Var:
        var = var.with_scaling(None, None) if var.maps else var
        return var if spec.staggered else var.changed(at="T")

    every = (*variables, *map(physical, spec.inputs.extras))
    entry = Concat(*(x.changed(dtype=np.dtype("f8"), permute_dims=None, mask=None) for x in every))
    side = EntryList((entry,), inherited=spec.inputs.first_units).mapped(placed, deep=True)
    dims, sizes = dims_of(side.all_variables), spec.declared_sizes()
    alone = Spec(
        name=spec.name,
        inputs=side,
        outputs=Outputs(()),
        sizes={dim: n for dim, (n, _) in sizes.items() if dim in dims},
        coords={dim: labels for dim, labels in spec.coords.items() if dim in dims},
        missing="propagate",
        halo=dict.fromkeys(spec.halo if spec.staggered else (), 0),
        align=1,
        fixed_batch=None,
        staggered=spec.staggered,
        original=spec.original or spec,
        renamed_axes=spec.axes if spec.staggered else None,
    )
    return _planned(alone, data)


def _planned(spec: Spec, data: Any) -> Plan:
    return plan_inputs(spec, data, "edge" if spec.halo else None, Options.read(**OPTIONS))


def physical(var: Var) -> Var:
    """Return an input that is only converted and cut to its levels."""
    return unscaled(var).changed(transform=None, inverse=None)


def unscaled(var: Var) -> Var:
    """Return an input that is transformed, but neither scaled nor clipped."""
    return var.with_scaling(None, None).changed(clip=None)


def passed_through(
    plan: Plan, variables: Sequence[Var], outputs: Sequence[Var]
) -> tuple[Plan, list[Any]]:
    """Pack `variables` and unpack them as `outputs`. Give the plan for that, and its results."""
    leaves, sizes = {var.name: var for var in plan.spec.inputs.variables}, dict(plan.levels.sizes)
    sizes[_FEATURE] = sum(var.size(sizes) for var in variables)
    main = leaves[inputs.template(plan.spec, plan.data)[0]]
    # A plan needs an input with every batch dim, so add one if these variables lack it.
    spare = [] if main.name in EntryList(tuple(variables)).names else [physical(main)]
    reading = by_cell(plan.spec, [*variables, *spare], plan.data)
    made = [*outputs, *(Var("(spare)", x.dims, levels=x.levels, dtype="f8") for x in spare)]
    sizes = {dim: sizes[dim] for dim in dims_of([*reading.spec.variables, *made])}
    made = made if plan.spec.halo else [var.changed(at="T") for var in made]
    spec = replace(reading.spec, outputs=Outputs((Concat(*made),)), sizes=sizes)
    levels = replace(reading.levels, sizes=sizes)
    reading = _planned(spec, plan.data) if spec.halo else replace(reading, spec=spec)
    whole = plan_outputs(replace(reading, levels=levels), _identity())
    results = compute(whole.job, _identity(), whole.arrays, whole.sizes)
    return whole, results[: len(outputs)]


def features(plan: Plan, variables: Sequence[Var]) -> tuple[xr.Variable, list[slice]]:
    """Pack variables along one last dim, and give each one's slice of it.

    On a staggered grid, all are taken at the first variable's points.
    """
    every = Var("(all)", _FEATURE, dtype="f8", at=variables[0].at)
    whole, (values,) = passed_through(plan, variables, [every])
    flat = xr.Variable(whole.job.output_variables[0].dims, values).transpose(..., _FEATURE)
    edges = itertools.accumulate((var.size(plan.levels.sizes) for var in variables), initial=0)
    return flat, [slice(*each) for each in itertools.pairwise(edges)]


@functools.cache
def _identity() -> ModelArchive:
    return replace(ModelArchive.read(torch.nn.Identity()), original=None)
