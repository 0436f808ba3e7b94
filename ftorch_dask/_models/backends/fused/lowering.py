"""Turning a Program's ATen operations into the steps of a Graph."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused import layers
from ftorch_dask._models.backends.fused.functions import FUNCTIONS
from ftorch_dask._models.backends.fused.graph import Graph, Ids, Step
from ftorch_dask._models.program import Operation, Program, Value, flattened, replaced

_KINDS = {torch.float32: "float", torch.float64: "double", torch.bool: "float"}
# These only move elements about, so torch itself runs them, on the ids.
_MOVES = set(
    "clone copy cat stack flip roll repeat index index_select gather index_put fill zero tril triu "
    "slice_scatter select_scatter constant_pad_nd reflection_pad1d replication_pad1d "
    "upsample_nearest1d".split()
)
_MOVED = ("self", "src", "tensors", "values", "value", "out")  # their arguments that hold data
_NORMAL, _UNIFORM = ("normal", {"mean": 0, "std": 1}), ("uniform", {"from": 0, "to": 1})
_DRAWS: dict[str, tuple[str, dict[str, Any]]] = {"bernoulli": ("bernoulli", {"p": 0.5})}
_DRAWS |= {"randn": _NORMAL, "normal": _NORMAL, "rand": _UNIFORM, "uniform": _UNIFORM}


class Draw(NamedTuple):
    """A `value` of random numbers, with its samples along `axis`, from a distribution."""

    value: Value
    axis: int
    distribution: str
    parameters: dict[str, Any]


class Lowering:
    """Builds the `graph`, with `inputs` for the Program's inputs and `draws`, and its `outputs`.

    A storage is a real tensor until it depends on the data, and from then on a tensor of ids.
    """

    def __init__(self, program: Program) -> None:
        self._program, self.graph = program, Graph(program.inputs[0].shape[0])
        self._real = {value.storage: x for value, x in program.constants.items()}
        self._ids: dict[int, torch.Tensor] = {}
        self._lengths: dict[int, int] = defaultdict(int)
        for x in (*program.inputs, *(x for each in program.operations for x in each.results)):
            end = x.offset + 1 + sum((n - 1) * s for n, s in zip(x.shape, x.strides, strict=True))
            self._lengths[x.storage] = max(self._lengths[x.storage], end)
        self.inputs: list[Step] = []
        self.draws: list[Draw] = []
        for value in program.inputs:
            self._read(value, 0)
        for operation in program.operations:
            try:
                self._lower(operation)
            except UnsupportedError as error:
                raise UnsupportedError(f"aten.{operation.name}: {error}") from None
        if any(x.dtype == torch.bool for x in program.outputs):
            raise UnsupportedError("a result is boolean")
        self.outputs = [self.graph.output(self.ids(x), _kind(x.dtype)) for x in program.outputs]

    def ids(self, value: Any) -> Ids:
        """Give the ids of a Value or a number."""
        if isinstance(value, Value) and value.storage in self._ids:
            return value.view(self._ids[value.storage]).numpy().astype("i8")
        return self.graph.constant(self.real(value) if isinstance(value, Value) else value)

    def real(self, value: Value | None) -> Any:
        """Give the values of a constant, such as a layer's weights."""
        if value is not None and value.storage not in self._real:
            raise UnsupportedError("it needs a constant where it has data, or reads an index")
        return value and value.view(self._real[value.storage]).numpy()

    def is_real(self, value: Value) -> bool:
        return value.storage in self._real

    def _store(self, value: Value, ids: Ids) -> None:
        _kind(value.dtype)
        value.view(self._storage(value)).copy_(torch.tensor(ids).reshape(value.shape))

    def _storage(self, value: Value) -> torch.Tensor:
        if value.storage not in self._ids:
            # In float64, for which torch has every operation, and which holds any id.
            ids = self._ids[value.storage] = torch.zeros(self._lengths[value.storage]).double()
            if (real := self._real.pop(value.storage, None)) is not None:
                whole = real.as_strided([real.untyped_storage().nbytes() // real.itemsize], [1], 0)
                ids[: len(whole)] = torch.tensor(self.graph.constant(whole.numpy()))
        return self._ids[value.storage]

    def _read(self, value: Value, axis: int) -> None:
        shape = (value.shape[axis], *value.shape[:axis], *value.shape[axis + 1 :])
        step, ids = self.graph.input(shape, _kind(value.dtype))
        self.inputs.append(step)
        self._store(value, np.moveaxis(ids, 0, axis))

    def _lower(self, operation: Operation) -> None:
        name, args, results = operation.name, operation.args, operation.results
        if operation.draws:
            self._draw(operation)
        elif operation.is_view:
            if results[0].dtype != operation.reads[0].dtype:
                raise UnsupportedError("it reads bits as another dtype")
        elif all(map(self.is_real, operation.reads)) and operation.operator.namespace == "aten":
            found = operation.operator(**replaced(args, Value, self._stand_in))
            tensors = flattened([found], torch.Tensor)
            self._real |= zip((x.storage for x in results), tensors, strict=True)
        elif not results or operation.operator.namespace != "aten":
            raise UnsupportedError("it has no fused form")
        elif not math.prod(results[0].shape):
            self._storage(results[0])
        elif name == "index_put" and not all(map(self.is_real, flattened(args["indices"], Value))):
            self._store(results[0], self._masked_write(args))
        elif name in _MOVES and not args.get("accumulate"):
            self._move(operation)
        elif name == "_to_copy":
            self._store(results[0], self._cast(args["self"], results[0].dtype))
        elif name in FUNCTIONS:
            self._store(results[0], self._elementwise(operation))
        elif name in layers.RULES:
            found = layers.RULES[name](layers.Arithmetic(self, _kind(results[0].dtype)), args)
            made = found if isinstance(found, tuple) else [found]
            for value, ids in zip(results, made, strict=False):
                self._store(value, ids)
        else:
            raise UnsupportedError("it has no fused form")

    def _stand_in(self, value: Value) -> torch.Tensor:
        """Give a real tensor, or for the template of ``zeros_like`` one of the right shape."""
        if self.is_real(value):
            return value.view(self._real[value.storage])
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype)

    def _draw(self, operation: Operation) -> None:
        """Make random numbers one more input."""
        value, args = operation.results[0], operation.args
        axes = self._program.batch_axes.get(value, ())
        method, defaults = _DRAWS.get(operation.name.removesuffix("_like"), ("", {}))
        numbers = {key: args.get(key, default) for key, default in defaults.items()}
        plain = operation.reads == operation.writes and not args.get("generator")
        if not (method and plain and value.dtype.is_floating_point):
            raise UnsupportedError("this draw has no fused form")
        if len(axes) != 1 or value.shape[axes[0]] != self._program.inputs[0].shape[0]:
            raise UnsupportedError("this draw is not one for each sample")
        self.draws.append(Draw(value, axes[0], method, numbers))
        self._read(value, axes[0])

    def _cast(self, value: Any, dtype: torch.dtype) -> Ids:
        if not isinstance(value, Value) or self.is_real(value):
            real = self.real(value) if isinstance(value, Value) else np.array(value)
            return self.graph.constant(torch.tensor(real).to(dtype).numpy())
        if value.dtype == dtype or not math.prod(value.shape):
            return self.ids(value)
        if dtype == torch.bool:
            return self.graph.map("ne", _kind(value.dtype), self.ids(value), 0, result="float")
        return self.graph.map("identity", _kind(dtype), self.ids(value))

    def _move(self, operation: Operation) -> None:
        (result,), args = operation.results, {}
        for key, arg in operation.args.items():
            if arg in operation.writes and key in ("self", "out"):
                args[key] = (result if key == "out" else arg).view(self._storage(arg))
            elif key not in _MOVED:
                args[key] = replaced(arg, Value, lambda x: torch.tensor(self.real(x)))
            elif isinstance(arg, Value | list):
                args[key] = replaced(
                    arg, Value, lambda x: torch.tensor(self._cast(x, result.dtype)).double()
                )
            else:
                args[key] = int(self._cast(arg, result.dtype))
        self._store(result, operation.operator(**args).numpy())

    def _masked_write(self, args: dict[str, Any]) -> Ids:
        """Lower ``x[mask] = number``."""
        x, (index, *others), number = args["self"], args["indices"], args["values"]
        one_mask = not others and index.dtype == torch.bool
        if not one_mask or args["accumulate"] or math.prod(number.shape) != 1:
            raise UnsupportedError("it has no fused form")
        mask = self.ids(index).reshape(*index.shape, *(1,) * (len(x.shape) - len(index.shape)))
        filling = self.ids(number).reshape(())
        return self.graph.map("where", _kind(x.dtype), mask, filling, self.ids(x))

    def _elementwise(self, operation: Operation) -> Ids:
        args, result = dict(operation.args), operation.results[0]
        if args.pop("rounding_mode", None) or args.pop("decimals", 0):
            raise UnsupportedError("its rounding has no fused form")
        args.pop("out", None)
        # As in torch, a number or a 0-d tensor widens no tensor that has axes.
        floats = [x for x in flattened(args.values(), Value) if x.dtype.is_floating_point]
        dtypes = [x.dtype for x in floats if x.shape] or [x.dtype for x in floats] or [result.dtype]
        terms = [
            self.ids(x) if isinstance(x, Value) or key in ("self", "other") else x
            for key, x in args.items()
        ]
        kind = _kind(max(dtypes, key=lambda dtype: dtype.itemsize))
        if result.dtype == torch.bool and operation.name in ("add", "sub"):
            raise UnsupportedError("it adds booleans")
        return self.graph.map(operation.name, kind, *terms, result=_kind(result.dtype))


def _kind(dtype: torch.dtype) -> str:
    if dtype not in _KINDS:
        raise UnsupportedError(f"the data becomes {dtype}")
    return _KINDS[dtype]
