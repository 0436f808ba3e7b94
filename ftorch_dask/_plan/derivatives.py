"""Plans for Jacobians and vector-Jacobian products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._plan import inputs, metadata
from ftorch_dask._plan.plan import Plan
from ftorch_dask._spec.dtypes import numpy_dtype
from ftorch_dask._step.job import Derivative, Field, Job, Operand


def plan_jacobian(plan: Plan, of: Sequence[str], wrt: Sequence[str]) -> Plan:
    """Plan a block for each output and input, with the inputs varying fastest."""
    job = plan.job
    if job.halos:
        raise ValueError(f"{job.name} has a halo, so its Jacobian spans cells. Use vjp instead.")
    if not (of and wrt):
        raise ValueError("A Jacobian needs at least one name in each of `of` and `wrt`.")
    outputs = tuple(_number(name, job.produced, "of") for name in dict.fromkeys(of))
    sources = tuple(_number(name, job.sources, "wrt") for name in dict.fromkeys(wrt))
    writes, results = list[Field](), []
    for output, source in itertools.product(outputs, sources):
        rows, columns = job.output_fields[output].dims, _core(job, job.sources[source])
        sizes = job.core_sizes | {f"{dim}_in": job.core_sizes[dim] for dim in columns}
        core = (*rows, *(f"{dim}_in" for dim in columns))
        if taken := [dim for dim in core[len(rows) :] if dim in (*job.batch, *job.core_sizes)]:
            raise ValueError(f"The Jacobian needs the dims {taken}, but one is taken. Rename it.")
        name = f"{job.produced[output].name}_by_{job.sources[source].name}"
        results.append(Operand(name, (*job.batch, *core), _floating(job.produced[output])))
        writes.append(_field(len(writes), core, sizes))
    if len({result.name for result in results}) < len(results):
        raise ValueError(
            f"Two blocks would share a name, in {[x.name for x in results]}. Rename one."
        )
    derivative = Derivative(sources, tuple(writes), tuple(results), of=outputs)
    return replace(plan, job=replace(job, derivative=derivative))


def label_jacobian(plan: Plan, blocks: Sequence[Any], provenance: Mapping[str, str]) -> xr.Dataset:
    job, variables, columns = plan.job, {}, dict[Hashable, None]()
    assert job.derivative
    pairs = itertools.product(job.derivative.of, job.derivative.wrt)
    for (output, source), result, values in zip(pairs, job.results, blocks, strict=True):
        top, bottom = (
            plan.spec.outputs.variables[output].units,
            _units(plan, job.sources[source].name),
        )
        attrs = {"units": f"({top})/({bottom})"} if top and bottom else {}
        variables[result.name] = xr.Variable(result.dims, values, attrs)
        columns |= dict.fromkeys(_core(job, job.sources[source]))
    out = plan.dataset(variables, provenance, [f"{dim}_in" for dim in columns])
    labelled = {dim: plan.data.variables[dim] for dim in columns if dim in plan.data.coords}
    labels = {f"{dim}_in": (f"{dim}_in", x.values, x.attrs) for dim, x in labelled.items()}
    return metadata.without_absent(out.assign_coords(labels))


def plan_vjp(plan: Plan, cotangents: xr.Dataset, wrt: str | Sequence[str] | None) -> Plan:
    job = plan.job
    if not isinstance(cotangents, xr.Dataset) or not cotangents.data_vars:
        raise TypeError(f"cotangents must be a Dataset of some of {plan.spec.outputs.names}.")
    if job.options.members:
        raise ValueError("vjp takes no members. Give it a seed, for the gradient of one draw.")
    given = job.sources[: len(plan.spec.inputs.names)]
    floating = [source.name for source in given if source.dtype.kind == "f"]
    names = floating if wrt is None else [wrt] if isinstance(wrt, str) else dict.fromkeys(wrt)
    if not names:
        raise TypeError(f"{job.name} has no floating-point input here to take a gradient for.")
    asked = [_number(name, given, "wrt") for name in names]
    # Between faces, one component is read as the other.
    others = (x.other for n in asked if (x := given[n].component) and x.other is not None)
    sources = tuple(
        dict.fromkeys([*asked, *(_number(given[n].name, given, "wrt") for n in others)])
    )
    paired = tuple(_number(str(name), job.produced, "cotangents") for name in cotangents.data_vars)
    seeds = {job.produced[n].name: _seed(plan, cotangents, job.produced[n]) for n in paired}
    derivative = Derivative(
        wrt=sources,
        writes=tuple(
            _field(i, _core(job, job.sources[n]), job.core_sizes) for i, n in enumerate(sources)
        ),
        results=tuple(_gradient(plan, job.sources[n], sources) for n in sources),
        cotangents=tuple(
            replace(_field(len(job.sources) + i, x.dims, job.core_sizes), extent=x.extent)
            for i, x in enumerate(job.output_fields[n] for n in paired)
        ),
        paired=paired,
    )
    pairs = zip(paired, seeds.values(), strict=True)
    operands = job.sources + tuple(
        replace(job.produced[n], dims=x.dims, dtype=numpy_dtype(x.dtype)) for n, x in pairs
    )
    arrays = [*plan.arrays, *(inputs.array(*item) for item in seeds.items())]
    return replace(plan, job=replace(job, sources=operands, derivative=derivative), arrays=arrays)


def label_vjp(
    plan: Plan, results: Sequence[Any], wrt: Any, provenance: Mapping[str, str]
) -> xr.Dataset:
    """An input that was broadcast gets the sum over the dims that it lacks."""
    variables = {}
    for result, values in zip(plan.job.results, results, strict=True):
        if wrt is not None and result.name not in ([wrt] if isinstance(wrt, str) else wrt):
            continue
        own, gradient = plan.data.variables[result.name].dims, plan.frame.to_data(result, values)
        lacking = [dim for dim in gradient.dims if dim not in own]
        gradient = gradient.sum(lacking, skipna=False) if lacking else gradient
        # A coordinate's gradient cannot take the name that its dim's labels have.
        variables[f"{result.name}_gradient" if result.name in own else result.name] = gradient
    return plan.dataset(variables, provenance)


def _field(array: int, dims: Sequence[Hashable], sizes: Mapping[Hashable, int]) -> Field:
    return Field(array, tuple(dims), tuple(sizes[dim] for dim in dims))


def _number(name: str, operands: Sequence[Operand], role: str) -> int:
    names = [operand.name for operand in operands]
    if name not in names:
        raise ValueError(f"{role} has {name!r}, but must be among {names}.")
    _floating(operands[names.index(name)])
    return names.index(name)


def _floating(operand: Operand) -> np.dtype:
    if operand.dtype.kind != "f":
        raise TypeError(
            f"{operand.name!r} has dtype {operand.dtype}, and only real floating-point variables "
            "have gradients: an integer cannot change by a little. If it stands for a continuous "
            "quantity, use .astype(float)."
        )
    return np.result_type(operand.dtype, "float32")


def _core(job: Job, operand: Operand) -> tuple[Hashable, ...]:
    return tuple(dim for dim in operand.dims if dim in job.core_sizes)


def _gradient(plan: Plan, source: Operand, wrt: Sequence[int]) -> Operand:
    lacking, vector = [dim for dim in plan.sizes if dim not in source.dims], source.component
    if vector and vector.other is not None:
        vector = vector._replace(other=wrt.index(vector.other))
    # A skipped sample adds nothing to a sum over samples.
    blank = 0 if lacking else math.nan
    dims = (*lacking, *source.dims)
    return replace(source, dims=dims, dtype=_floating(source), blank=blank, component=vector)


def _seed(plan: Plan, cotangents: xr.Dataset, output: Operand) -> xr.Variable:
    seed = inputs.find(cotangents, output.name, plan.job.name)
    sizes = plan.sizes_of(output)
    coords = plan.for_outputs().coords(list(sizes))
    for dim, n in seed.sizes.items():
        if n != sizes.get(dim):
            raise ValueError(
                f"The cotangent of {output.name!r} has {n} points along {dim!r}, but the output "
                f"has {sizes}."
            )
        both = dim in coords.xindexes and dim in cotangents.xindexes
        if both and not coords.xindexes[dim].equals(cotangents.xindexes[dim]):
            raise ValueError(
                f"The cotangent of {output.name!r} is labelled otherwise than the output along "
                f"{dim!r}. Reindex it to match."
            )
    return plan.frame.to_model(seed)


def _units(plan: Plan, name: str) -> str | None:
    stated = next(var.units for var in plan.spec.inputs.variables if var.name == name)
    return plan.data.variables[name].attrs.get("units") or stated
