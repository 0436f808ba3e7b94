"""What a model does besides computing its result, read from its graph."""

from __future__ import annotations

from dataclasses import dataclass

from ftorch_dask._model.internals import Graph, Op, Value, producer

# Operations whose bits do not depend on how many rows there are or how they lie in memory.
_EXACT = frozenset(
    """
    add sub rsub mul div neg abs relu clamp where isnan gt ge lt le eq ne to clone contiguous
    cat stack slice select narrow reshape flatten unflatten squeeze unsqueeze permute transpose
    t expand expand_as size stride storage_offset is_contiguous dim len __getitem__ Int Float
    zeros ones full zeros_like ones_like full_like
    """.split()
)
_NEED_CONTIGUOUS = ("aten::view", "aten::view_as", "aten::as_strided")
_MAY_KEEP_STATISTICS = ("aten::batch_norm", "aten::instance_norm")
_OPAQUE = ("prim::CallMethod", "prim::PythonOp", "prim::fork")


@dataclass(frozen=True)
class Conduct:
    """The defaults assume the worst, for a model that cannot be inspected."""

    writes_input: bool = True
    needs_contiguous: bool = True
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
    arithmetic = (op.kind[6:] for op in ops if op.kind.startswith("aten::"))
    return Conduct(
        writes_input=graph.may_write(graph.inputs()),
        needs_contiguous=bool(graph.ops(*_NEED_CONTIGUOUS)),
        may_change_state=training or unfrozen or graph.may_write(graph.constants()),
        changed_attribute=next(filter(None, map(_changed_attribute, ops)), None),
        random=any(op.random for op in ops),
        exact=all(name in _EXACT for name in arithmetic),
    )


def _changed_attribute(op: Op) -> str | None:
    if op.kind == "prim::SetAttr":
        return op.attribute
    owners = (_owner(value) for value in op.written())
    return next((owner.attribute for owner in owners if owner.kind == "prim::GetAttr"), None)


def _owner(value: Value) -> Op:
    """The operation that made the memory behind a value."""
    op = producer(value)
    while (base := op.viewed()) is not None:
        op = producer(base)
    return op
