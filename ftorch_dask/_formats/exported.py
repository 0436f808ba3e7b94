"""An exported program as TorchScript, so that one inspection and one set of rules serve both."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ftorch_dask._model import internals

_ONLY_CHECKS = ("_assert", "sym_constrain")


def scripted(program: torch.export.ExportedProgram) -> torch.jit.ScriptModule:
    """The program's arithmetic, taking and giving flat tuples of tensors, without its guards."""
    module = program.module()
    graph = fx.Graph()
    graph.output(tuple(graph.graph_copy(module.graph, {})))  # type: ignore[arg-type]
    for node in reversed(graph.nodes):
        if node.op == "call_module" or _name(node).startswith(_ONLY_CHECKS):
            graph.erase_node(node)
        elif node.op == "call_function":
            _respell(node)
        node.type = None
    return torch.jit.script(fx.GraphModule(module, graph).eval())


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _respell(node: fx.Node) -> None:
    # TorchScript picks overloads itself, has plain integers for sizes, and reads devices as text.
    target: Any = getattr(node.target, "overloadpacket", node.target)
    node.target = torch.ops.aten.size if target is torch.ops.aten.sym_size else target
    arguments: Any = fx.node.map_aggregate((node.args, node.kwargs), _plain)
    node.args, node.kwargs = arguments


def _plain(argument: Any) -> Any:
    return str(argument) if isinstance(argument, torch.device) else argument


def keywords(program: Any) -> list[str]:
    """The keyword arguments, in the order that the scripted program takes them."""
    return list(program.example_inputs[1])


def wrapped(flat: Callable[..., Any], program: Any, module: Any) -> Callable[..., Any]:
    """`flat` with the program's own signature and shape checks."""
    guard = internals.shape_guard(module)
    names = keywords(program)
    rebuild = program.call_spec.out_spec.unflatten

    def call(*args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        tensors = [*args, *(kwargs[key] for key in names)]
        guard(*tensors)
        return rebuild(flat(*tensors))

    return call


def _examples(program: torch.export.ExportedProgram) -> list[Any]:
    inputs = program.graph_signature.user_inputs
    return [node.meta["val"] for node in program.graph.nodes if node.name in inputs]


def signature(program: torch.export.ExportedProgram) -> str:
    pairs = zip(program.graph_signature.user_inputs, _examples(program), strict=False)
    shown = [
        f"{name}: {x.dtype} {list(x.shape)}" for name, x in pairs if isinstance(x, torch.Tensor)
    ]
    return f"({', '.join(shown)}) -> {len(program.graph_signature.user_outputs)} tensors"


def input_dtypes(program: torch.export.ExportedProgram) -> dict[int | str, torch.dtype]:
    """The dtype of each argument, by position and by name."""
    dtypes = [getattr(example, "dtype", None) for example in _examples(program)]
    # The graph's own names for keywords are in lower case, so ask the call's structure.
    positional, named = program.call_spec.in_spec.unflatten(dtypes)
    found = dict(enumerate(positional)) | named
    return {key: dtype for key, dtype in found.items() if isinstance(dtype, torch.dtype)}


def most_rows(program: torch.export.ExportedProgram) -> int:
    """A batch size that the program was exported for, whichever of its free axes is the batch."""
    ranges = {str(symbol): bounds for symbol, bounds in program.range_constraints.items()}
    axes = [str(n) for each in _examples(program) for n in getattr(each, "shape", ())]
    uppers = [float(ranges[axis].upper) for axis in axes if axis in ranges]
    return int(min([sys.maxsize, *uppers]))
