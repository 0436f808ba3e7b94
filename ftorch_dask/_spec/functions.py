"""A user's torch function: pickled for the workers, or stored as operators in a model file."""

import functools
import hashlib
import itertools
import operator
import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import cloudpickle
import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from ftorch_dask._spec.json_values import decode_value, encode_value

_Bounds = Sequence[Sequence[int]]  # the shortest and longest length of each axis
_ARITHMETIC = ("getitem", "add", "sub", "mul", "truediv", "floordiv", "mod", "neg")
_SIZE_OPERATORS = {name: getattr(operator, name) for name in _ARITHMETIC}
_ON_FILES = ("aten.save", "aten.from_file")  # these operators read or write any path
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def name_of(function: Any) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


@dataclass(frozen=True)
class FrozenFunction:
    """A function as it was when a call was made. It takes a list of tensors."""

    token: str
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, function: Callable[..., Any], evidence: bytes = b"") -> "FrozenFunction":
        """Pickle a function, and give it a token that changes when the function is edited.

        A function in a module pickles as its name alone, so its code and `evidence` are hashed too.
        """
        data, code = cloudpickle.dumps(function), getattr(function, "__code__", None)
        numbers = [x for x in code.co_consts if isinstance(x, int | float)] if code else []
        marks = (data, code.co_code if code else b"", repr(numbers).encode(), evidence)
        return cls(hashlib.sha256(b"".join(marks)).hexdigest(), data)

    @property
    def function(self) -> Any:
        return _unpickled(self)

    def __call__(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        upstream: list[torch.Tensor] = []  # the latest gradient of the result
        for x in (x for x in tensors if x.requires_grad):
            x.register_hook(functools.partial(_zero_unused_nan, upstream))
        if (device := tensors[0].device).type == "cpu":
            y = self.function(*tensors)
        else:
            with device, _OnDevice(device):
                y = self.function(*tensors)
        if y.requires_grad:
            y = y.clone()
            y.register_hook(lambda gradient: upstream.__setitem__(slice(None), [gradient]))
        return y

    def __dask_tokenize__(self) -> str:
        return self.token


@functools.lru_cache(256)
def _unpickled(frozen: FrozenFunction) -> Callable[..., torch.Tensor]:
    return pickle.loads(frozen.data)


def _zero_unused_nan(upstream: list[torch.Tensor], gradient: torch.Tensor) -> torch.Tensor:
    """Replace the NaN from 0 times an infinite slope by 0, as where a clip bounds log(0)."""
    if not upstream or upstream[0].shape != gradient.shape:
        return gradient
    return gradient.masked_fill(gradient.isnan() & (upstream[0] == 0), 0)


class _OnDevice(TorchFunctionMode):
    """A mode that moves a function's own tensors, such as a profile, to its data's device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._move(args), **{k: self._move(x) for k, x in (kwargs or {}).items()})

    def _move(self, arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(map(self._move, arg))
        return arg.to(self._device) if isinstance(arg, torch.Tensor) else arg


class StoredFunction:
    """A transform, or a Derived's function, from a model file. Call it on float64 tensors."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.record, self.__name__ = record, str(record["name"])
        _graph(record)  # This refuses a damaged record.

    @classmethod
    def of(cls, module: fx.GraphModule, bounds: Sequence[_Bounds], name: str, id: str) -> Self:
        """Store a flat module of ATen operations, which takes tensors within these `bounds`."""
        numbers: dict[fx.Node, int] = {}
        steps, shapes = list[dict[str, Any]](), iter(bounds)

        def encoded(arg: Any) -> Any:
            if isinstance(arg, fx.Node):
                return {"step": numbers[arg]}
            if isinstance(arg, list | tuple):
                return list(map(encoded, arg))
            if isinstance(arg, _TORCH_CONSTANTS):
                return {"torch": str(arg).removeprefix("torch.")}
            return {"device": None} if arg == "cpu" else encode_value(arg)

        for node in module.graph.nodes:
            numbers[node] = len(steps)
            if node.op == "placeholder":
                steps.append({"argument": [list(each) for each in next(shapes)]})
            elif node.op == "get_attr":
                constant = operator.attrgetter(node.target)(module)
                steps.append({"constant": encode_value(constant.detach().numpy())})
            elif node.op == "output":
                (result,) = node.args[0]
            else:
                kwargs = {key: encoded(arg) for key, arg in node.kwargs.items()}
                prefix = "" if node.target in _SIZE_OPERATORS.values() else "aten."
                called = prefix + node.target.__name__
                if _operator(called) != node.target:
                    raise ValueError(f"{node.target} is not one of torch's own operators")
                steps.append({"operator": called, "args": encoded(node.args), "kwargs": kwargs})
        return cls({"name": name, "id": id, "steps": steps, "result": numbers[result]})

    def module(self) -> fx.GraphModule:
        """Build a module that takes a list of tensors, and that TorchScript can compile."""
        return fx.GraphModule(*_graph(self.record))

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._forward(list(tensors))

    @functools.cached_property
    def _forward(self) -> Any:
        return self.module().forward

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredFunction, (self.record,)

    def __repr__(self) -> str:
        return f"<stored function {self.__name__!r}>"


def _operator(name: str) -> Any:
    """Look up an ATen operator or arithmetic on sizes. A file may name nothing else."""
    if re.fullmatch(r"aten\.\w+", name, re.ASCII) and name not in _ON_FILES:
        found = getattr(torch.ops.aten, name.removeprefix("aten."))
        if hasattr(found, "overloads"):
            return found
    return _SIZE_OPERATORS[name]


def _graph(record: dict[str, Any]) -> tuple[torch.nn.Module, fx.Graph]:
    """Rebuild a stored function's graph, and a module that owns its constants."""
    owner, graph, nodes = torch.nn.Module(), fx.Graph(), list[fx.Node]()
    given = graph.placeholder("given", list[torch.Tensor])
    device, taken = graph.call_function(_device, (given,)), itertools.count()

    def decoded(arg: Any) -> Any:
        match arg:
            case list():
                return list(map(decoded, arg))
            case {"step": int(number)}:
                return nodes[number]
            case {"torch": str(name)} if isinstance(getattr(torch, name), _TORCH_CONSTANTS):
                return getattr(torch, name)
            case {"device": None}:
                return device
            case {"float": "nan"}:  # which TorchScript has no literal for
                return graph.call_function(_nan)
            case {"float": str()} | bool() | int() | float() | str() | None:
                return decode_value(arg)
        raise ValueError(f"{arg!r:.40} is no argument of an operator")

    for number, step in enumerate(record["steps"]):
        if "argument" in step:
            bounds = [[int(low), int(high)] for low, high in step["argument"]]
            x = graph.call_function(operator.getitem, (given, next(taken)))
            nodes.append(graph.call_function(within_bounds, (x, bounds, "the function was saved")))
        elif "constant" in step:
            owner.register_buffer(f"constant{number}", torch.tensor(decode_value(step["constant"])))
            nodes.append(graph.call_method("to", (graph.get_attr(f"constant{number}"), device)))
        else:
            kwargs = {key: decoded(arg) for key, arg in step["kwargs"].items()}
            if not all(key.isidentifier() for key in kwargs):
                raise ValueError(f"{list(kwargs)} are not the names of arguments")
            args = tuple(decoded(step["args"]))
            nodes.append(graph.call_function(_operator(step["operator"]), args, kwargs))
    graph.output(decoded({"step": record["result"]}))
    return owner, graph


def _device(given: list[torch.Tensor]) -> torch.device:
    return given[0].device


def _nan() -> float:
    return float("nan")


def within_bounds(x: torch.Tensor, bounds: list[list[int]], made: str) -> torch.Tensor:
    """Give a tensor, if it has a shape for which an exported program is right."""
    fits = x.dim() == len(bounds)
    for axis, ends in enumerate(bounds):
        fits = fits and ends[0] <= x.size(axis) and x.size(axis) <= ends[1]
    if not fits:
        raise ValueError(f"{made} for axes whose lengths lie within {bounds}")
    return x
