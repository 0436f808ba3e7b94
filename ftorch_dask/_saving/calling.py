"""Source that calls the model on ``t0...``, and names its results ``y0...`` in the spec's order."""

from __future__ import annotations

import json
import math
from typing import Any

from ftorch_dask._formats import exported
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._saving.scope import Lines, Scope, require
from ftorch_dask._spec.spec import Spec


def lines(scope: Scope, model: Loaded) -> Lines:
    spec = scope.spec
    if model.program:
        yield from _call_program(spec, model.program)
    else:
        yield from _call_script(spec, model.module)
    count = len(spec.outputs.entries)
    yield require(f"len(results) == {count}", f"{spec.name} must return {count} tensors")
    for number, pick in enumerate(_picks(spec, model.program)):
        yield f"y{number} = results[{pick}]"


def _tensors(spec: Spec) -> list[str]:
    return [f"t{number}" for number in range(len(spec.inputs.entries))]


def _call_script(spec: Spec, module: Any) -> Lines:
    tensors, keys = _tensors(spec), spec.inputs.keys
    if keys:
        if not all(key.isidentifier() for key in keys):
            raise ValueError(f"{keys} are not the names of arguments.")
        tensors = [f"{key}={tensor}" for key, tensor in zip(keys, tensors, strict=True)]
    call = f"self.model({', '.join(tensors)})"
    kind = module.forward.schema.returns[0].type.kind()
    if kind == "DictType" and not spec.outputs.keys and len(spec.outputs.entries) == 1:
        call += ".values()"
    yield f"results = [{call}]" if kind == "TensorType" else f"results = {call}"


def _call_program(spec: Spec, program: Any) -> Lines:
    """As TorchScript, an exported program takes and gives flat tuples, and has lost its guards."""
    tensors, names = _tensors(spec), exported.keywords(program)
    if keys := spec.inputs.keys:
        if set(keys) != set(names):
            raise ValueError(f"inputs has the keys {list(keys)}, but {spec.name} has {names}.")
        tensors = [tensors[keys.index(name)] for name in names]
    given = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in given]
    for tensor, example in zip(tensors, examples, strict=False):
        yield from _guards(spec, program, tensor, example.shape)
    yield f"results = self.model({', '.join(tensors)})"


def _guards(spec: Spec, program: Any, tensor: str, shape: Any) -> Lines:
    """Export bakes fixed lengths into the arithmetic, and follows one branch for a range."""
    ranges = {str(symbol): bounds for symbol, bounds in program.range_constraints.items()}
    message = f"{spec.name} was exported for a tensor of shape {list(shape)}"
    yield require(f"{tensor}.dim() == {len(shape)}", message)
    for axis, length in enumerate(shape):
        size = f"{tensor}.size({axis})"
        if isinstance(length, int):
            yield require(f"{size} == {length}", message)
        elif (bounds := ranges.get(str(length))) is not None:
            least, most = float(bounds.lower), float(bounds.upper)
            if least > 2:  # export says 2 for any length
                yield require(f"{size} >= {least:.0f}", f"{message}, {length} >= {least:.0f}")
            if math.isfinite(most):
                yield require(f"{size} <= {most:.0f}", f"{message}, {length} <= {most:.0f}")


def _picks(spec: Spec, program: Any) -> list[Any]:
    """Where each of the spec's outputs is in ``results``."""
    keys, count = spec.outputs.keys, len(spec.outputs.entries)
    if not program:
        return [json.dumps(key) for key in keys] if keys else list(range(count))
    layout = program.call_spec.out_spec
    places = layout.unflatten(range(layout.num_leaves))
    names = list(places) if isinstance(places, dict) else []
    if set(keys or ()) != set(names) and (keys or count > 1):
        raise ValueError(
            f"outputs has the keys {list(keys or ())}, but {spec.name} returns the keys {names}."
        )
    return [places[key] for key in keys] if keys else list(range(count))
