"""Switching a model's dropout on, while all else stays in evaluation mode."""

import contextlib
import copy
import io
import re
import threading
import weakref
import zipfile
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ftorch_dask._models.compare import close
from ftorch_dask._models.dispatch import AverageDropout, can_intercept
from ftorch_dask._models.formats.torchscript import CLASS

# These layers have dropout built in, and use their `training` flag for nothing else.
_LAYERS = set("RNN LSTM GRU MultiheadAttention TransformerEncoder TransformerEncoderLayer".split())
# Matches a call of dropout or of a traced recurrent layer, up to its `training` argument.
_CALL = re.compile(
    r"(torch\.(?:feature_)?(?:alpha_)?dropout_?\(.*?), (?:False|training\w*)(?=\))"
    r"|(torch\.(?:lstm|gru|rnn_tanh|rnn_relu)\(.*, (?:True|False), \d+, [\d.e+-]+), False"
)
_Run = Callable[[Any], list[torch.Tensor]]  # runs a module on some inputs
UNTRIED: weakref.WeakSet[Any] = weakref.WeakSet()  # the modules that `in_branches` has yet to run
_LOCK = threading.Lock()


class MissedDropoutError(ValueError):
    """Some of a model's dropout cannot be switched on by itself."""


def in_torchscript(data: bytes) -> bytes:
    """Edit the code in an archive, since tracing leaves no flag to set."""
    return _edited(data, lambda code: _CALL.sub(r"\1\2, True", code))


def require_traced(module: Any) -> None:
    """Refuse a TorchScript module that ran without one of its Dropout layers, and so lost it."""
    for name, layer in module.named_children():
        if hasattr(layer, "forward") or _kind(layer) in ("ModuleList", "ModuleDict"):
            require_traced(layer)
        elif "Dropout" in _kind(layer):
            raise MissedDropoutError(
                f"keep_dropout cannot reach the layer {name!r}, which was not called when the "
                "model was traced. Pass the nn.Module itself, or script it."
            )


def despite_eval(data: bytes, kinds: Collection[str]) -> bytes:
    """Fix these classes of an archive in training mode, since FTorch calls eval() on any file."""

    def fixed(found: re.Match[str]) -> str:
        return re.sub(r"\bself\.training\b", "True", found[0]) if found[1] in kinds else found[0]

    return _edited(data, lambda code: CLASS.sub(fixed, code))


def _edited(data: bytes, edit: Callable[[str], str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in (name for name in old.namelist() if not name.endswith(".debug_pkl")):
            content = old.read(name)
            new.writestr(name, edit(content.decode()) if name.endswith(".py") else content)
    return buffer.getvalue()


def in_layers(module: Any) -> Any:
    """Switch on the dropout inside recurrent and attention layers."""
    for each in module.modules():
        if {_kind(each), *(x.__name__ for x in type(each).__mro__)} & _LAYERS:
            each.training = True
    return module


def in_training(module: Any) -> set[str]:
    """Name the classes of the layers that are in training mode."""
    return {_kind(each) for each in module.modules() if getattr(each, "training", False)}


def in_branches(module: Any, run: _Run) -> None:
    """Switch on dropout that is behind ``if self.training:``, if the module is UNTRIED.

    Only running it can show what its flags do, so this waits for the module's first inputs.
    """
    if module in UNTRIED and can_intercept():
        # A new thread is outside any recording or seeding that the caller is in.
        with _LOCK, ThreadPoolExecutor(1) as pool:
            kinds = pool.submit(_guards, module, run).result() if module in UNTRIED else None
            if kinds is not None:
                _train(module, kinds)
                UNTRIED.discard(module)


def _guards(module: Any, run: _Run) -> set[str] | None:
    """Find the classes whose training mode adds dropout. Give None if the module does not run."""

    def tried(kinds: set[str]) -> tuple[float, list[torch.Tensor]]:
        spare, results = _train(copy.deepcopy(module), kinds), []  # training may change its state
        with contextlib.suppress(Exception), torch.no_grad(), AverageDropout() as average:
            results = run(spare)
        return average.dropped, results

    kinds = {_kind(each) for each in module.modules() if not hasattr(each, "running_mean")}
    (least, expected), (most, _) = tried(set()), tried(kinds)
    if most <= least or not expected:
        return set() if expected else None
    for kind in sorted(kinds):
        kinds -= {kind} if tried(kinds - {kind})[0] >= most else set()
    got = tried(kinds)[1]
    if len(got) != len(expected) or not all(map(close, expected, got, [1e-4] * len(got))):
        raise MissedDropoutError(
            f"keep_dropout cannot reach the dropout behind `self.training` in {sorted(kinds)}, "
            "which changes more than dropout. Call F.dropout(x, p, self.training) outside the `if`."
        )
    return kinds


def _train(module: Any, kinds: set[str]) -> Any:
    for each in (each for each in module.modules() if _kind(each) in kinds):
        each.training = True  # for this layer alone, where train() would reach its norms too
    return module


def _kind(layer: Any) -> str:
    return getattr(layer, "original_name", type(layer).__name__)


def in_export(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            name = getattr(node.target, "__name__", "").partition(".")[0]
            if re.fullmatch(r"(feature_)?(alpha_)?dropout_?", name):
                node.update_arg(2, True)
            elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
                node.update_arg(6, True)
        module.recompile()
    return program


class InPython(torch.nn.Module):
    """A live module, whose calls of dropout are in training mode."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module, self.training = in_layers(module), False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Dropping():
            return self.module(*args, **kwargs)


class _Dropping(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if re.fullmatch(r"(feature_)?(alpha_)?dropout(\dd|_)?", getattr(func, "__name__", "")):
            kwargs = kwargs | {key: True for key in ("train", "training") if key in kwargs}
            args = (*args[:2], True, *args[3:]) if len(args) > 2 else args
        return func(*args, **kwargs)
