"""Source that learns the lengths of dims from the arguments, and checks every argument."""

from __future__ import annotations

from ftorch_dask._saving.scope import Lines, Scope, require
from ftorch_dask._spec.spec import Spec


def lines(scope: Scope) -> Lines:
    spec = scope.spec
    declared = {dim: int(n) for dim, (n, _) in spec.declared_sizes().items()}
    first = next(iter(scope.inputs.values()))
    yield f"rows = {spec.fixed_batch or f'{first}.size(0)'}"
    yield from (f"{scope.lengths[dim]} = {n}" for dim, n in declared.items())
    known = set(declared)
    for name, x in scope.inputs.items():
        dims = scope.dims(name)
        message = _expectation(spec, name, dims, declared)
        yield require(f"{x}.dim() == {1 + len(dims) + len(spec.halo)}", message)
        for axis, dim in enumerate(dims, 1):
            if dim not in known:
                yield f"{scope.lengths[dim]} = {x}.size({axis})"
        known.update(dims)
        yield require(f"{x}.size() == {scope.shape(scope.core(dims))}", message)
        if spec.missing == "raise":
            yield require(f"not bool({x}.isnan().any())", f"{name} has NaN")


def _expectation(spec: Spec, name: str, dims: tuple[str, ...], declared: dict[str, int]) -> str:
    batch = f"batch={spec.fixed_batch}" if spec.fixed_batch else "batch"
    core = [f"{dim}={declared[dim]}" if dim in declared else dim for dim in dims]
    axes = ", ".join([batch, *core, *spec.halo])
    return f"{name} must be ({axes}), with the same lengths as the other inputs"
