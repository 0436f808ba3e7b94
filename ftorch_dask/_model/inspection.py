"""What a model does besides computing its result, read from its graph."""

from __future__ import annotations

from dataclasses import dataclass

from ftorch_dask._model.internals import Graph, Op, Value, producer


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# Operations whose bits do not depend on how many rows there are or how they lie in memory.
_EXACT = _aten(
    """
    add sub rsub mul div neg abs relu clamp where isnan gt ge lt le eq ne to clone contiguous
    cat stack slice select narrow reshape flatten unflatten squeeze unsqueeze permute transpose
    t expand expand_as size stride storage_offset is_contiguous dim len __getitem__ Int Float
    zeros ones full zeros_like ones_like full_like
    """
)
ACTIVATIONS = _aten("relu leaky_relu elu selu celu gelu silu mish tanh sigmoid hardtanh")
NEW_MEMORY = _aten(
    "linear conv1d conv2d conv3d _convolution batch_norm layer_norm group_norm matmul addmm "
    "add sub mul div cat stack clone empty zeros ones full empty_like zeros_like new_zeros"
)
# These may return their argument, or a view of it, and their schemas do not say so.
_UNDECLARED_VIEWS = _aten(
    "dropout alpha_dropout feature_dropout feature_alpha_dropout type_as einsum atleast_1d "
    "atleast_2d atleast_3d broadcast_tensors meshgrid sum_to_size to_dense cartesian_prod "
    "unsafe_chunk unsafe_split unsafe_split_with_sizes _unsafe_view conj_physical set_"
)
_CONTAINER_WRITES = _aten("append extend insert pop _set_item")
_VIEW_OR_COPY = _aten("view reshape flatten ravel contiguous")
_MAY_KEEP_STATISTICS = ("aten::batch_norm", "aten::instance_norm")
_OPAQUE = ("prim::CallMethod", "prim::PythonOp", "prim::fork")


@dataclass(frozen=True)
class Conduct:
    """The defaults assume the worst, for a model that cannot be inspected."""

    writes_input: bool = True
    needs_contiguous: bool = True
    sees_layout: bool = True
    may_change_state: bool = True
    changed_attribute: str | None = None  # certainly written, so the model is refused
    random: bool = False
    exact: bool = False


def inspect(graph: Graph) -> Conduct:
    ops = graph.ops()
    if graph.ops(*_OPAQUE):
        return Conduct()
    # Freezing leaves an attribute in the graph only if something might write to it. A norm that
    # was traced in training mode writes its statistics without its schema saying so.
    training = any(op.args[5] is not False for op in graph.ops(*_MAY_KEEP_STATISTICS))
    unfrozen = bool(graph.ops("prim::GetAttr"))
    written = [value for value in tensor_writes(ops) if owner(value).kind not in NEW_MEMORY]
    hidden = bool(written and graph.ops(*_UNDECLARED_VIEWS))
    arithmetic = (op.kind for op in ops if op.kind.startswith("aten::"))
    return Conduct(
        writes_input=hidden or graph.may_alias(written, graph.inputs()),
        needs_contiguous=bool(graph.ops("aten::view", "aten::view_as")) or _sees_layout(graph),
        sees_layout=_sees_layout(graph),
        may_change_state=training
        or unfrozen
        or hidden
        or graph.may_alias(written, graph.constants()),
        changed_attribute=next(filter(None, map(_changed_attribute, ops)), None),
        random=any(op.random for op in ops),
        exact=all(name in _EXACT for name in arithmetic),
    )


def refuse_autocast(module: object, name: str) -> None:
    """TorchScript heeds an autocast block only in its profiling executor, which we do not use."""
    if ".autocast = prim::Enter(" in str(getattr(module, "inlined_graph", "")):
        raise ValueError(
            f"{name} has a torch.autocast block, which its TorchScript would ignore here. Pass the "
            "result of torch.export.export, or remove the block and use the precision option."
        )


def tensor_writes(ops: list[Op]) -> list[Value]:
    """The tensors that these operations change in place."""
    return [value for op in ops if op.kind not in _CONTAINER_WRITES for value in op.written()]


def _sees_layout(graph: Graph) -> bool:
    """Whether the result could depend on how a tensor lies in memory.

    It can with a write through ``reshape``, which reaches the original only if no copy was needed.
    """
    makers = map(producer, tensor_writes(graph.ops()))
    only_when_new = all(op.kind in NEW_MEMORY and len(op.users) == 1 for op in makers)
    return bool(graph.ops("aten::as_strided") or (graph.ops(*_VIEW_OR_COPY) and not only_when_new))


def _changed_attribute(op: Op) -> str | None:
    if op.kind == "prim::SetAttr":
        # An object that the call itself makes from constants, such as no_grad(), holds no state.
        target, value = op.args
        own = producer(target).kind == "prim::CreateObject"
        return None if own and isinstance(value, int | float | str | None) else op.attribute
    makers = (owner(value) for value in op.written())
    return next((maker.attribute for maker in makers if maker.kind == "prim::GetAttr"), None)


def owner(value: Value) -> Op:
    """The operation that made the memory behind a value."""
    op = producer(value)
    while (base := op.viewed()) is not None:
        op = producer(base)
    return op
