"""Turning a Program's ATen operations into the steps of a Graph."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused.functions import FUNCTIONS
from ftorch_dask._models.backends.fused.graph import Graph, Ids, Step
from ftorch_dask._models.backends.fused.indexing import LOOKUPS
from ftorch_dask._models.backends.fused.layers import RULES, Args, Arithmetic, kind_of
from ftorch_dask._models.program import Operation, Program, Value, flattened, replaced

# These only move elements about, so torch itself runs them, on the ids.
_MOVES = set(
    "clone copy cat stack flip roll repeat index index_select gather index_put fill zero tril triu "
    "slice_scatter select_scatter constant_pad_nd reflection_pad1d replication_pad1d "
    "upsample_nearest1d _upsample_nearest_exact1d scatter embedding".split()
)
# Integers are right in these, and in those that may overflow as long as their results are in range.
_ON_INTEGERS = set(
    "where masked_fill clamp clamp_min clamp_max maximum minimum relu sign max min amax amin "
    "argmax argmin".split()
)
_MAY_OVERFLOW = set("add sub rsub mul neg abs sum cumsum prod cumprod".split())
_CASTING = set("masked_fill scatter sum prod cumsum cumprod".split())  # to their result's dtype
_EXACT = 2**52  # the largest integer that a double can hold and divide
_MOVED = "self src tensors values value weight out".split()  # the arguments of moves that hold data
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

    A storage is a real tensor until it depends on the data, and from then on a tensor of ids. If it
    `flags` samples, one more output is 1 for those whose result only torch can give: an index is
    out of range, an integer overflows, or a check fails.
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
        self._flags: list[Ids] = []
        # The masks that chose a storage's rows, as in x[mask], with the outermost first.
        self._selected: dict[int, tuple[bytes, ...]] = {}
        for value in program.inputs:
            self._read(value, 0)
        for operation in program.operations:
            flags = len(self._flags)
            try:
                self._lower(operation)
                self._follow_selection(operation, flags)
            except UnsupportedError as error:
                raise UnsupportedError(f"aten.{operation.name}: {error}") from None
        if any(x.storage in self._selected for x in program.outputs):
            raise UnsupportedError("it returns rows that a mask selects")
        self.outputs = [self.graph.output(self.ids(x), kind_of(x.dtype)) for x in program.outputs]
        self.flags = bool(self._flags)
        if self.flags:
            flagged = self.graph.in_every_sample(np.concatenate(self._flags, None))
            flagged = Arithmetic(self, "float").reduce("logical_or", flagged, 1)
            self.outputs.append(self.graph.output(flagged, "float"))

    def require(self, x: Ids, least: float, most: float) -> None:
        """Flag each sample that has a value outside these bounds."""
        within = self.graph.map("clamp", "double", x, least, most)
        self._flags.append(self.graph.map("ne", "double", x, within, result="float"))

    def ids(self, value: Any) -> Ids:
        """Give the ids of a Value or a number."""
        if isinstance(value, Value) and value.storage in self._ids:
            return value.view(self._ids[value.storage]).numpy().astype("i8")
        return self.graph.constant(self.real(value) if isinstance(value, Value) else value)

    def real(self, value: Value | None) -> Any:
        """Give the values of a constant, such as a layer's weights."""
        if value is not None and value.storage not in self._real:
            raise UnsupportedError("it needs a constant where it has data")
        return value and value.view(self._real[value.storage]).numpy()

    def is_real(self, value: Value) -> bool:
        return value.storage in self._real

    def _store(self, value: Value, ids: Ids) -> None:
        kind_of(value.dtype)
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
        step, ids = self.graph.input(shape, kind_of(value.dtype))
        self.inputs.append(step)
        if value.dtype == torch.int64:
            self.require(ids, -_EXACT, _EXACT)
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
        elif name == "equal":
            self.require(self.graph.map("ne", "double", *map(self.ids, operation.reads)), 0, 0)
        elif not results or operation.operator.namespace != "aten":
            raise UnsupportedError("it has no fused form")
        elif any(map(self._is_huge, flattened((args | {"end": 0}).values(), int | Value))):
            raise UnsupportedError("it has an integer that a double cannot hold")
        elif not math.prod(results[0].shape):
            self._storage(results[0])
        elif name in _MOVES and not (args.get("accumulate") or self._varying_indices(args)):
            self._move(operation)
        else:
            found = self._computed(operation)
            for value, ids in zip(results, found if isinstance(found, tuple) else [found]):  # noqa: B905
                self._store(value, ids)

    def _computed(self, operation: Operation) -> Any:
        """Give the ids of the results of an operation that does arithmetic."""
        name, args, dtype = operation.name, operation.args, operation.results[0].dtype
        do = Arithmetic(self, kind_of(dtype))
        if name == "_to_copy":
            return self._cast(args["self"], dtype)
        if name in _CASTING and not all(_holds(dtype, args.get(x, 0)) for x in ("self", "value")):
            raise UnsupportedError(f"it casts an argument to {dtype}")
        if mask := self._mask(operation):
            return self.ids(args["self"]) if name == "index" else self._masked_write(do, mask, args)
        adds = name.endswith(("add", "sub", "sum")) or args.get("accumulate")
        if adds and dtype == torch.bool:
            raise UnsupportedError("it adds booleans")
        if name in LOOKUPS:
            found = LOOKUPS[name](do, args)
            return self._checked(found, dtype) if adds else found
        if _is_integer(dtype) and (
            name in ("floor_divide", "remainder") or args.get("rounding_mode")
        ):
            return self._checked(self._divided(do, name, args), dtype)
        if name not in FUNCTIONS and name not in RULES:
            raise UnsupportedError("it has no fused form")
        if _is_integer(dtype) and name not in _ON_INTEGERS | _MAY_OVERFLOW:
            raise UnsupportedError("it has no fused form for integers")
        found = RULES[name](do, args) if name in RULES else self._elementwise(operation)
        return self._checked(found, dtype) if name in _MAY_OVERFLOW else found

    def _is_huge(self, x: Any) -> bool:
        """Whether it is an integer constant that a double may round. A slice's end is not data."""
        if isinstance(x, Value):
            x = self.real(x) if x.dtype == torch.int64 and self.is_real(x) else 0
        return bool(np.any((x > _EXACT) | (x < -_EXACT)))

    def _varying_indices(self, args: Args) -> list[Value]:
        indices = flattened([args.get("index"), args.get("indices")], Value)
        return [each for each in indices if not self.is_real(each)]

    def _checked(self, x: Ids, dtype: torch.dtype) -> Ids:
        """Flag the integers that their dtype or a double would not hold, and turn -0 into 0."""
        if not _is_integer(dtype):
            return x
        info = torch.iinfo(dtype)
        self.require(x, max(info.min, -_EXACT), min(info.max, _EXACT))
        return self.graph.map("add", "double", x, 0)

    def _divided(self, do: Arithmetic, name: str, args: Args) -> Ids:
        a, b = (self._checked(self.ids(args[key]), torch.int64) for key in ("self", "other"))
        quotient = do("trunc" if args.get("rounding_mode") == "trunc" else "floor", do("div", a, b))
        return do("sub", a, do("mul", quotient, b)) if name == "remainder" else quotient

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
            return self.graph.map("ne", kind_of(value.dtype), self.ids(value), 0, result="float")
        do = Arithmetic(self, kind_of(dtype))
        x = do("identity", self.ids(value))
        if value.dtype.is_floating_point and dtype in (torch.int32, torch.int64):
            least = torch.iinfo(dtype).min  # which x86 gives for NaN, and for what does not fit
            return do("where", do("lt", do("abs", x), -least), do("add", do("trunc", x), 0), least)
        return self._checked(do("trunc", x), dtype) if _is_integer(dtype) else x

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

    def _mask(self, operation: Operation) -> Value | None:
        """Give the mask of ``x[mask]`` or ``x[mask] = y``, if it depends on the data."""
        if operation.name not in ("index", "index_put"):
            return None
        *before, last = operation.args["indices"]
        alone = last and not any(before) and last.dtype == torch.bool
        return last if alone and not self.is_real(last) else None

    def _masked_write(self, do: Arithmetic, mask: Value, args: Args) -> Ids:
        x, before = self.ids(args["self"]), len(args["indices"]) - 1
        after = x.shape[before + len(mask.shape) :]
        selection = (*x.shape[:before], math.prod(mask.shape), *after)
        values = np.broadcast_to(self._cast(args["values"], args["self"].dtype), selection)
        values = do("add", x, values.reshape(x.shape)) if args["accumulate"] else values
        chosen = self.ids(mask).reshape(*mask.shape, *[1] * len(after))
        return do("where", chosen, values.reshape(x.shape), x)

    def _follow_selection(self, operation: Operation, flags: int) -> None:
        """Check that what a mask has selected goes back only through the same mask.

        The kernel computes every row of ``y[on] = net(x[on])``, and then keeps those that are on.
        """
        mask = self._mask(operation)
        given = operation.args.get("values") if mask else None
        found = {self._selected.get(x.storage, ()) for x in operation.reads if x != given} - {()}
        if len(found) > 1 or (found and len(self._flags) > flags):
            raise UnsupportedError("it has no fused form for rows that a mask selects")
        masks = min(found, default=())
        inner = (*masks, self.ids(mask).tobytes()) if mask else masks
        if given and not self.is_real(given) and self._selected.get(given.storage) != inner:
            raise UnsupportedError("its rows are not those that its mask selects")
        if masks := masks if given else inner:
            self._selected |= {x.storage: masks for x in operation.results}

    def _elementwise(self, operation: Operation) -> Ids:
        args, result = dict(operation.args), operation.results[0]
        if args.pop("rounding_mode", None) or args.pop("decimals", 0):
            raise UnsupportedError("its rounding has no fused form")
        args.pop("out", None)
        # As in torch, a number or a 0-d tensor widens no tensor that has axes.
        floats = [x for x in flattened(args.values(), Value) if x.dtype.is_floating_point]
        dtypes = [x.dtype for x in floats if x.shape] or [x.dtype for x in floats] or [result.dtype]
        if not (floats or result.dtype.is_floating_point):
            fractions = any(isinstance(x, float) for x in args.values())
            if fractions and result.dtype != torch.bool:
                raise UnsupportedError("it gives a float to integers")
            dtypes = [torch.float32] if fractions else [x.dtype for x in operation.reads]
        terms = [
            self.ids(x) if isinstance(x, Value) or key in ("self", "other") else x
            for key, x in args.items()
        ]
        kind = "double" if "double" in map(kind_of, dtypes) else "float"
        return self.graph.map(operation.name, kind, *terms, result=kind_of(result.dtype))


def _holds(dtype: torch.dtype, x: Value | float) -> bool:
    """Whether a cast to `dtype` does no more to `x` than round a float."""
    if isinstance(x, Value):
        return torch.can_cast(x.dtype, dtype)
    return dtype.is_floating_point or torch.tensor(x).to(dtype).item() == x


def _is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool
