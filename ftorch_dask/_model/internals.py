"""All our use of torch's private API: the TorchScript graph and oneDNN's operators.

Callers treat any exception from here as "cannot tell" or "cannot tune", and take the plain path.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Value = Any  # an edge of the graph, whose content is not known until the model runs

_TENSOR: Any = torch.TensorType.get()
_CHANNELS_LAST = 2  # as TorchScript numbers memory formats


class Op:
    """One operation. Its `args` are Python objects where they are constant, else Values."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.kind: str = node.kind()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self.node == other.node

    @property
    def args(self) -> list[Any]:
        constant = "prim::Constant"
        return [v.toIValue() if v.node().kind() == constant else v for v in self.node.inputs()]

    @property
    def result(self) -> Value:
        return self.node.outputsAt(0)

    @property
    def users(self) -> list[Op]:
        return [Op(use.user) for use in self.result.uses()]

    @property
    def attribute(self) -> str:
        return self.node.s("name")

    @property
    def random(self) -> bool:
        return self.node.isNondeterministic()

    def has_constants(self) -> bool:
        """Whether the first argument is all that is not known until the model runs."""
        first, *rest = self.args
        return is_value(first) and not any(map(is_value, rest))

    def written(self) -> list[Value]:
        """The arguments that this operation changes in place."""
        pairs = zip(_aliases(self.node.schema()), self.node.inputs(), strict=False)
        return [value for alias, value in pairs if alias and alias.is_write]

    def viewed(self) -> Value | None:
        """The argument that the result is, or is a view of."""
        return self.node.inputsAt(0) if any(_aliases(self.node.schema())[:1]) else None

    def beside(self, other: Op) -> bool:
        """Whether both run under the same conditions and loops."""
        return self.node.owningBlock().returnNode() == other.node.owningBlock().returnNode()


@functools.cache
def _aliases(schema: str) -> list[Any]:
    known = schema != "(no schema)"
    return [each.alias_info for each in torch._C.parse_schema(schema).arguments] if known else []


def is_value(arg: Any) -> bool:
    return isinstance(arg, torch._C.Value)


def producer(value: Value) -> Op:
    return Op(value.node())


class Graph:
    """A frozen copy of a ScriptModule, which shares its weights and can be rewritten."""

    def __init__(self, module: torch.jit.ScriptModule) -> None:
        self.module = torch.jit.freeze(module)
        self._graph = self.module.graph
        torch._C._jit_pass_inline(self._graph)

    def ops(self, *kinds: str) -> list[Op]:
        """The operations of these kinds, or all, in order and at any depth."""
        return [Op(node) for node in _nodes(self._graph) if not kinds or node.kind() in kinds]

    def constants(self) -> list[Value]:
        values = (op.result for op in self.ops("prim::Constant"))
        return [value for value in values if isinstance(value.type(), torch._C.TensorType)]

    def tensors(self) -> list[torch.Tensor]:
        return [value.toIValue() for value in self.constants()]

    def inputs(self) -> list[Value]:
        return list(self._graph.inputs())[1:]

    def may_alias(self, values: Sequence[Value], targets: Sequence[Value]) -> bool:
        """Whether any of `values` might share memory with one of `targets`."""
        aliases = self._graph.alias_db() if values else None
        return any(aliases and aliases.may_contain_alias(a, b) for a in values for b in targets)

    def emit(self, before: Op, kind: str, *args: Any) -> Value:
        """Add an operation that returns a tensor."""
        with self._graph.insert_point_guard(before.node):
            node = self._graph.create(kind, [self._value(arg) for arg in args], 1)
            return self._graph.insertNode(node).output()

    def inline(self, before: Op, function: Callable[..., torch.Tensor], *args: Any) -> Value:
        """Add the body of a scriptable function."""
        body = _scripted(function).inlined_graph
        with self._graph.insert_point_guard(before.node):
            return self._graph.insertGraph(body, [self._value(arg) for arg in args])[0]

    def _value(self, arg: Any) -> Value:
        if isinstance(arg, list) and not arg:  # no element says that it is a list of scalars
            empty = self._graph.insertNode(self._graph.create("prim::ListConstruct", [], 1))
            scalar = torch._C.OptionalType(torch._C.NumberType.get())
            return empty.output().setType(torch._C.ListType(scalar))
        if isinstance(arg, torch.Tensor):  # insertConstant refuses oneDNN's, which have no storage
            constant = self._graph.create("prim::Constant", [], 1).t_("value", arg)
            return self._graph.insertNode(constant).output()
        arg = _CHANNELS_LAST if arg is torch.channels_last else arg
        return arg if is_value(arg) else self._graph.insertConstant(arg)

    def replace(self, op: Op, value: Value) -> None:
        op.result.replaceAllUsesWith(value)
        op.node.destroy()

    def finish(self) -> Callable[..., Any]:
        torch._C._jit_pass_constant_propagation_immutable_types(self._graph)  # type: ignore[attr-defined]
        torch._C._jit_pass_dce(self._graph)
        self._graph.lint()
        return self.module

    def inside(
        self, function: Callable[..., Any], places: Sequence[int | str], names: Sequence[str]
    ) -> Callable[..., Any]:
        """A scriptable function, with this graph in place of its one call to Python.

        That call's list has a tensor for each of `places`, the arguments' positions or names.
        It gives a flat list, where a dict's values are in the order of `names`.
        """
        outer = _scripted(function).inlined_graph.copy()
        (call,) = (node for node in _nodes(outer) if node.kind() == "prim::PythonOp")
        with outer.insert_point_guard(call):
            tensors = _insert(outer, "prim::ListUnpack", [call.input()], [_TENSOR] * len(places))
            given = dict(zip(places, tensors, strict=True))
            arguments = [
                given.get(i) or given.get(each.name) or outer.insertConstant(each.default_value)
                for i, each in enumerate(self.module.forward.schema.arguments, -1)
            ]
            (result,) = outer.insertGraph(self._graph, arguments)
            if result.type().kind() != "ListType":
                flat = _flattened(outer, result, names)
                (result,) = _insert(outer, "prim::ListConstruct", flat, [call.output().type()])
        call.output().replaceAllUsesWith(result)
        call.destroy()
        outer.lint()
        return torch._C._create_function_from_graph(function.__name__, outer)

    def onednn_linear(self, before: Op, x: Value, weight: torch.Tensor, bias: Any) -> Value:
        # No fused activation: oneDNN's ReLU turns NaN into 0.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)
        return self.emit(before, "mkldnn::_linear_pointwise", x, packed, bias, "none", [], "")

    def onednn_conv(
        self, before: Op, x: Value, weight: torch.Tensor, bias: Any, *how: Any
    ) -> Value:
        """`how` is padding, stride, dilation and groups."""
        size = [1, weight.shape[1] * how[-1], *[128] * (weight.ndim - 2)]
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *how, size)
        kind = "mkldnn::_convolution_pointwise"
        return self.emit(before, kind, x, packed, bias, *how, "none", [], "")


_scripted: Any = functools.cache(torch.jit.script)


def _insert(graph: Any, kind: str, inputs: Sequence[Value], types: Sequence[Any]) -> list[Value]:
    node = graph.insertNode(graph.create(kind, inputs, len(types)))
    return [value.setType(each) for value, each in zip(node.outputs(), types, strict=True)]


def _flattened(graph: Any, value: Value, names: Sequence[str]) -> list[Value]:
    kind = value.type().kind()
    if kind == "TupleType":
        parts = _insert(graph, "prim::TupleUnpack", [value], value.type().elements())
        return [each for part in parts for each in _flattened(graph, part, names)]
    if kind == "DictType":
        keys = map(graph.insertConstant, names)
        return [_insert(graph, "aten::__getitem__", [value, key], [_TENSOR])[0] for key in keys]
    if kind != "TensorType":
        raise TypeError(f"A result is a {value.type()}.")
    return [value]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def hooks(module: torch.nn.Module) -> list[Any]:
    """What calling it runs besides `forward`. Its submodules' hooks are part of `forward`."""
    kinds = ("_forward_hooks", "_forward_pre_hooks")
    return [hook for kind in kinds for hook in getattr(module, kind, {}).values()]


def shape_guard(exported: Any) -> Callable[..., None]:
    """What an exported module calls to refuse shapes that it was not exported for."""
    return exported._guards_fn


def version(tensor: torch.Tensor) -> int:
    """How often a tensor has been written in place, or 0 if torch will not say."""
    return getattr(tensor, "_version", 0)
