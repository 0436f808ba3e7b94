"""All our use of TorchScript: reading, writing and scripting.

torch 2.16 took these out of its public API, and kept them in private modules. Where those are gone
too, only this format is lost.
"""

import contextlib
import importlib
import io
import re
from collections.abc import Iterator
from typing import Any

import torch

from ftorch_dask._spec.errors import quietly

_PRIVATE_MODULES = {"load": "_serialization", "save": "_serialization", "script": "_script"}
CLASS = re.compile(r"(?m)^class (\w+).*\n(?: .*\n)*")  # in an archive's code, with its name


class UnavailableError(RuntimeError):
    """This torch has no TorchScript."""


def _function(name: str) -> Any:
    try:
        private = f"torch.jit.{_PRIVATE_MODULES[name]}"
        return getattr(torch.jit, name, None) or getattr(importlib.import_module(private), name)
    except (ImportError, AttributeError):
        raise UnavailableError(
            f"torch {torch.__version__} cannot {name} TorchScript. Use torch 2.11 to 2.16 for such "
            "files, or give the model as an nn.Module or a torch.export (.pt2) file."
        ) from None


def read(data: bytes, device: torch.device) -> Any:
    with quietly():
        module = _function("load")(io.BytesIO(data), map_location=device).eval()
    for compiled in (each._c for each in module.modules()):
        for name in compiled._method_names():
            _restore_numbers(compiled._get_method(name).graph)
    return module


def _restore_numbers(graph: Any) -> None:
    """Turn the numbers that tracing saved as 0-d tensors back into numbers.

    As a float64 tensor, the 0.5 in ``(x > 0) * 0.5`` would make the result float64. The profiling
    executor makes this same change, but we run without that.
    """
    for name in ("add", "sub", "mul", "div", "floor_divide"):
        for node in graph.findAllNodes(f"aten::{name}"):
            x = node.inputsAt(1).toIValue() if node.inputsSize() > 1 else None
            if isinstance(x, torch.Tensor) and not (x.ndim or x.is_meta) and x.dtype.itemsize == 8:
                number = graph.insertConstant(x.item())
                number.node().moveBefore(node)
                node.replaceInput(1, number)


def write(module: Any, extra_files: dict[str, str] | None = None) -> bytes:
    buffer = io.BytesIO()
    with quietly():
        _function("save")(module, buffer, extra_files)
    return buffer.getvalue()


def script(module: torch.nn.Module) -> Any:
    with quietly():
        return _function("script")(module)


def is_compiled(model: Any) -> bool:
    kinds = (getattr(torch.jit, name, ()) for name in ("ScriptModule", "ScriptFunction"))
    return isinstance(model, tuple(kinds))


def require_savable(compiled: Any, name: str) -> None:
    """Refuse TorchScript with Python around it, which saving would drop."""
    kinds = ("_forward_hooks", "_forward_pre_hooks")
    hooks = [hook for kind in kinds for hook in getattr(compiled, kind, {}).values()]
    if isinstance(compiled, torch.nn.Module) and (
        type(compiled).__call__ is not torch.nn.Module.__call__ or not all(map(is_compiled, hooks))
    ):
        raise ValueError(
            f"{name} has a Python hook or __call__ around its TorchScript, which would not run. "
            "Remove that, or trace the module again with it in place."
        )


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Run TorchScript without its profiling executor, which is slow to start and changes kernels.

    A signal that is handled while the interpreter calls Python comes out as a RuntimeError. It
    is raised again as itself, or we would take it for a backend's fault and carry on.
    """
    try:
        with getattr(torch.jit, "optimized_execution", contextlib.nullcontext)(False):
            yield
    except RuntimeError as error:
        if re.search(r"^RuntimeError: KeyboardInterrupt:", str(error), re.MULTILINE):
            raise KeyboardInterrupt from None
        if ended := re.search(r"^RuntimeError: SystemExit: (.*)", str(error), re.MULTILINE):
            raise SystemExit(int(ended[1]) if ended[1].isdigit() else ended[1]) from None
        raise


class Source:
    """Facts from a module's code, including branches that a recording would not take."""

    def __init__(self, module: Any) -> None:
        text = str(module.inlined_graph)
        self.autocast = ".autocast = prim::Enter(" in text
        self.operators = set(re.findall(r"aten::(\w+)", text))
        self.escapes = bool(re.search(r"prim::(tolist|fork)\b", text))
        self.assigned = set(re.findall(r'prim::SetAttr\[name="(\w+)"', text))
        writes = re.search(r"= aten::\w+_\(|\bout=", text + module.code)
        self.may_write_in_a_branch = bool(writes and re.search(r"prim::(If|Loop)\b", text))


def reads_training(module: Any) -> bool:
    """Whether any layer that is not one of torch's own looks at its `training` flag."""
    text = str(module.inlined_graph)
    owners = re.findall(r'GetAttr\[name="training"\]\((%[^)]+)\)', text)
    torchs = re.findall(r"(%\S+) : __torch__\.torch\.nn\.", text)
    return not set(owners) <= set(torchs)


def argument_types(module: Any) -> dict[int | str, str]:
    """Give the type of each argument of `forward`, by its position and by its name."""
    given = list(enumerate(module.forward.schema.arguments[1:]))
    return {key: str(each.type) for i, each in given for key in (i, each.name)}


def attributes(module: Any) -> dict[str, Any]:
    """Give a module's own attributes, which are not in its ``__dict__``."""
    return {name: getattr(module, name) for name in module._concrete_type.get_attributes()}


def constants(module: Any) -> list[torch.Tensor]:
    """List the tensors in a module's code, which is where freezing puts its weights."""
    graph = module.inlined_graph  # a copy, which must outlive its nodes
    values = (node.output() for node in graph.findAllNodes("prim::Constant"))
    return [value.toIValue() for value in values if value.type().kind() == "TensorType"]


def flat_results(module: Any, found: Any) -> list[Any] | str:
    """Index the nested tuples that a module `found`, or else give "ListType" or "DictType"."""

    def leaves(kind: Any, x: Any) -> list[Any]:
        if kind.kind() != "TupleType":
            return [x]
        return [leaf for i, each in enumerate(kind.elements()) for leaf in leaves(each, x[i])]

    kind = module.forward.schema.returns[0].type
    return kind.kind() if kind.kind() in ("ListType", "DictType") else leaves(kind, found)
