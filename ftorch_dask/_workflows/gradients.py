"""Jacobians and vector-Jacobian products, as a call whose job has a Derivative."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._checks import enforce
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.job import Derivative, Job, Variable
from ftorch_dask._engine.planning import inputs, metadata
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._spec.dtypes import numpy_dtype

Names = str | Sequence[str]


def jacobian(plan: Plan, of: Names, wrt: Names) -> xr.Dataset | xr.DataArray:
    """Give a block for each output and input, with the inputs varying fastest."""
    job = plan.job
    if job.halos:
        raise ValueError(f"{job.name} has a halo, so its Jacobian spans cells. Use vjp instead.")
    if not (len(of) and len(wrt)):
        raise ValueError("A Jacobian needs at least one name in each of `of` and `wrt`.")
    outputs, sources = _numbers(of, job.output_variables, "of"), _numbers(wrt, job.sources, "wrt")
    blocks, attrs, input_dims = list[Variable](), [], dict[Hashable, None]()
    for i, j in itertools.product(outputs, sources):
        output, source = job.output_variables[i], job.sources[j]
        columns = _core_dims(job, source)
        new = [f"{dim}_in" for dim in columns]
        if taken := [dim for dim in new if dim in (*job.batch, *job.core_sizes)]:
            raise ValueError(f"The Jacobian needs the dims {taken}, but one is taken. Rename it.")
        block = Variable(
            name=f"{output.name}_by_{source.name}",
            array=len(blocks),
            dims=(*job.batch, *output.core_dims, *new),
            dtype=np.result_type(output.dtype, "float32"),
            core_dims=(*output.core_dims, *new),
            shape=(*output.whole_shape, *(job.core_sizes[dim] for dim in columns)),
        )
        blocks.append(block)
        input_dims |= dict.fromkeys(columns)
        top, given = plan.spec.outputs.variables[i].units, plan.data.variables[source.name].attrs
        bottom = given.get("units") or plan.spec.inputs.listings[source.name].units
        attrs.append({"units": f"({top})/({bottom})"} if top and bottom else {})
    if len(set(names := [x.name for x in blocks])) < len(blocks):
        raise ValueError(f"Two blocks would share a name, in {names}. Rename one.")
    job = replace(job, derivative=Derivative(outputs, sources, tuple(blocks)))
    enforce(replace(plan, job=job))
    values = compute(job, plan.archive, plan.arrays, plan.sizes)
    found = dict(zip(names, map(xr.Variable, (x.dims for x in blocks), values, attrs), strict=True))
    out = plan.dataset(found, "Jacobians of", [f"{dim}_in" for dim in input_dims])
    labelled = {dim: plan.data.variables[dim] for dim in input_dims if dim in plan.data.coords}
    labels = {f"{dim}_in": (f"{dim}_in", x.values, x.attrs) for dim, x in labelled.items()}
    out = metadata.without_absent(out.assign_coords(labels))
    lone = isinstance(of, str) and isinstance(wrt, str)
    return out[names[0]].rename(f"d{of}_d{wrt}") if lone else out


def vjp(plan: Plan, cotangents: xr.Dataset, wrt: Names | None) -> xr.Dataset:
    """Give the gradient of ``sum(cotangents * outputs)`` by each input."""
    job = plan.job
    if not isinstance(cotangents, xr.Dataset) or not cotangents.data_vars:
        raise TypeError(f"cotangents must be a Dataset of some of {plan.spec.outputs.names}.")
    if job.options.members:
        raise ValueError("vjp takes no members. Give it a seed, for the gradient of one draw.")
    given = job.sources[: len(plan.spec.inputs.names)]
    wrt = [x.name for x in given if x.dtype.kind == "f"] if wrt is None else wrt
    if not (asked := _numbers(wrt, given, "wrt")):
        raise TypeError(f"{job.name} has no floating-point input here to take a gradient for.")
    # Between faces, one component of a vector is read as the other, so both get a gradient.
    others = (v.other for n in asked if (v := given[n].component) and v.other is not None)
    sources = _numbers([given[n].name for n in (*asked, *others)], given, "wrt")
    outputs = _numbers(list(map(str, cotangents.data_vars)), job.output_variables, "cotangents")
    arrays, weights = list(plan.arrays), []
    for output in (job.output_variables[n] for n in outputs):
        x = _cotangent(plan, cotangents, output)
        weights.append(_whole(job, output, output.core_dims, len(arrays), x.dims, x.dtype))
        arrays.append(inputs.array_of(output.name, x))
    results = tuple(_gradient(plan, given[n], sources) for n in sources)
    job = replace(job, derivative=Derivative(outputs, sources, results, tuple(weights)))
    enforce(replace(plan, job=job))
    found, values = {}, compute(job, plan.archive, arrays, plan.sizes)
    for result, array in zip(results[: len(asked)], values, strict=False):
        own = plan.data.variables[result.name].dims
        gradient = plan.horizontal.to_data(result, array)
        # An input that was broadcast gets the sum over the dims that it lacks.
        lacking = [dim for dim in gradient.dims if dim not in own]
        gradient = gradient.sum(lacking, skipna=False) if lacking else gradient
        # A coordinate's gradient cannot take the name that its dim's labels have.
        found[f"{result.name}_gradient" if result.name in own else result.name] = gradient
    return plan.dataset(found, "gradients of")


def _numbers(wanted: Names, variables: Sequence[Variable], role: str) -> tuple[int, ...]:
    """Find the named variables among these, and refuse any that has no gradient."""
    names = [each.name for each in variables]
    wanted = [wanted] if isinstance(wanted, str) else list(dict.fromkeys(wanted))
    for name in wanted:
        if name not in names:
            raise ValueError(f"{role} has {name!r}, but must be among {names}.")
        if (dtype := variables[names.index(name)].dtype).kind != "f":
            raise TypeError(
                f"{name!r} has dtype {dtype}, and only real floating-point variables have "
                "gradients: an integer cannot change by a little. If it stands for a continuous "
                "quantity, use .astype(float)."
            )
    return tuple(map(names.index, wanted))


def _core_dims(job: Job, source: Variable) -> tuple[str, ...]:
    """Give an input's core dims in the order that the data has them."""
    return tuple(str(dim) for dim in source.dims if dim in job.core_sizes)


def _whole(
    job: Job, like: Variable, core: tuple[str, ...], array: int, dims: tuple[Any, ...], dtype: Any
) -> Variable:
    """Describe an array that lies on the grid as `like` does, on all levels and with no scaling."""
    shape = tuple(job.core_sizes[dim] for dim in core)
    plain = Variable(name=like.name, points=like.points, extent=like.extent, core_dims=core)
    return replace(plain, array=array, dims=dims, dtype=numpy_dtype(dtype), shape=shape)


def _gradient(plan: Plan, source: Variable, wrt: Sequence[int]) -> Variable:
    """Describe an input's gradient, which has every batch dim until it is summed."""
    lacking, vector = [dim for dim in plan.sizes if dim not in source.dims], source.component
    if vector and vector.other is not None:
        vector = vector._replace(other=wrt.index(vector.other))
    core, dtype = _core_dims(plan.job, source), np.result_type(source.dtype, "float32")
    whole = _whole(plan.job, source, core, wrt.index(source.array), (*lacking, *source.dims), dtype)
    # A skipped sample adds nothing to a sum over samples.
    return replace(whole, component=vector, blank=0 if lacking else math.nan)


def _cotangent(plan: Plan, cotangents: xr.Dataset, output: Variable) -> xr.Variable:
    """Find an output's cotangent, and check that it lies where the output does."""
    found, sizes = inputs.find_input(cotangents, output.name, plan.job.name), plan.sizes_of(output)
    coords = plan.for_outputs().coords(list(sizes))
    for dim, n in found.sizes.items():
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
    return plan.horizontal.to_model(found)
