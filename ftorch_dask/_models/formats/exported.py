"""torch.export's programs: making them, and reading what they state."""

import io
import sys
from typing import Any

import torch
from torch import fx

from ftorch_dask._models.dispatch import arguments
from ftorch_dask._models.formats.screening import screened
from ftorch_dask._spec.errors import quietly

_SHAPE_CHECKS = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def read(data: bytes, device: torch.device) -> torch.export.ExportedProgram:
    from torch.export.passes import move_to_device_pass  # slow to import

    with quietly():
        return move_to_device_pass(torch.export.load(io.BytesIO(screened(data))), device)


def write(program: torch.export.ExportedProgram) -> bytes:
    buffer = io.BytesIO()
    with quietly():
        torch.export.save(program, buffer)
    return buffer.getvalue()


def scriptable(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """Rewrite a program to take and give flat tuples of tensors, without its guards on shapes."""
    module, graph = program.module(), fx.Graph()
    graph.output(tuple(_copy(module, module.graph, graph, {})))
    node: Any
    for node in reversed(graph.nodes):
        if node.op == "call_module" or _name(node).startswith(_SHAPE_CHECKS):
            graph.erase_node(node)
        elif node.op == "call_function":
            _number_as_tensor(node)
            # TorchScript picks overloads itself, has integers for sizes, and reads devices as text.
            target = getattr(node.target, "overloadpacket", node.target)
            node.target = torch.ops.aten.size if target is torch.ops.aten.sym_size else target
            if target is torch.ops.aten._assert_async:  # which TorchScript would drop
                node.target = _require
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda x: str(x) if isinstance(x, torch.device) else x
            )
        node.type = None
    inputs = zip(graph.find_nodes(op="placeholder"), examples(program).values(), strict=True)
    for node in (node for node, x in inputs if not isinstance(x, torch.Tensor)):
        graph.erase_node(node)  # a constant, which is baked in
    return fx.GraphModule(module, graph).eval()


def portable(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """Make a program scriptable, with its own tensors made on the device of its first input."""
    module = scriptable(program)
    inputs = module.graph.find_nodes(op="placeholder")
    with module.graph.inserting_after(inputs[-1]):
        device = module.graph.call_function(getattr, (inputs[0], "device"))
    for node in module.graph.nodes:
        given: Any = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: device if x == "cpu" else x
        )
        node.args, node.kwargs = given
    module.recompile()
    return module


def _number_as_tensor(node: Any) -> None:
    """Make a tensor of the 7 in ``7 // x``, since only Python lets a number stand for the first."""
    if hasattr(node.target, "overloadpacket") and node.args:
        first, *rest = node.args
        is_number = isinstance(getattr(first, "meta", {}).get("val", first), _NUMBERS)
        if is_number and str(arguments(node.target)[0].type) == "Tensor":
            with node.graph.inserting_before(node):
                dtype = {"dtype": node.meta["val"].dtype}
                made = node.graph.call_function(torch.ops.aten.scalar_tensor, (first,), dtype)
            node.args = made, *rest


def _copy(owner: Any, source: fx.Graph, graph: fx.Graph, found: dict[Any, Any]) -> Any:
    """Copy `source` into `graph`, with the body of each no_grad block in that block's place."""
    for node in source.nodes:
        args: Any = fx.map_arg(node.args, found.__getitem__)
        if node.op == "output":
            break
        if node.op == "get_attr" and isinstance(getattr(owner, node.target, None), fx.GraphModule):
            found[node] = getattr(owner, node.target)
        elif _name(node) == "wrap_with_set_grad_enabled":
            _, body, *given = args
            inputs = zip(body.graph.find_nodes(op="placeholder"), given, strict=True)
            found[node] = _copy(body, body.graph, graph, dict(inputs))
        elif _name(node) == "getitem" and isinstance(args[0], tuple | list):
            found[node] = args[0][args[1]]
        elif node not in found:
            found[node] = graph.node_copy(node, found.__getitem__)
    return args[0]


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def operators(program: torch.export.ExportedProgram) -> set[str]:
    graphs = (module.graph for module in program.graph_module.modules())
    return {_name(node).partition(".")[0] for graph in graphs for node in graph.nodes}


def _require(condition: torch.Tensor, message: str = "An assertion failed.") -> None:
    assert bool(condition), message


def examples(program: torch.export.ExportedProgram) -> dict[str, Any]:
    """Give each argument's dtype and shape as a fake tensor, or the constant that it was."""
    specs = program.graph_signature.input_specs
    nodes = zip(specs, program.graph.find_nodes(op="placeholder"), strict=True)
    given = ((spec.arg, node) for spec, node in nodes if spec.kind.name == "USER_INPUT")
    return {node.name: getattr(arg, "value", node.meta.get("val")) for arg, node in given}


def bounds(program: torch.export.ExportedProgram, length: Any) -> tuple[int, int]:
    """Give the shortest and longest length that an axis was exported for."""
    if str(length).isdigit():  # a symbol may have turned out to be a constant
        return int(length), int(length)
    ranges = {str(symbol): each for symbol, each in program.range_constraints.items()}
    if (found := ranges.get(str(length))) is None:
        return 0, sys.maxsize
    least = int(found.lower)  # export says 2 for any length
    return least * (least > 2), int(min(sys.maxsize, float(found.upper)))


def by_argument(program: torch.export.ExportedProgram) -> dict[Any, Any]:
    """Give each argument's example, in order, by its position or name and its index in a list."""
    # The graph's own names for keywords are in lower case, so ask the call's structure.
    positional, named = program.call_spec.in_spec.unflatten(list(examples(program).values()))
    found: dict[Any, Any] = {}
    for key, x in (dict(enumerate(positional)) | named).items():
        listed = isinstance(x, list | tuple)
        found |= {(key, i): item for i, item in enumerate(x)} if listed else {key: x}
    return found
