"""Switching a model's dropout on, while all else stays in evaluation mode."""

import io
import re
import zipfile
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# These layers have dropout built in, and use their `training` flag for nothing else.
_LAYERS = set("RNN LSTM GRU MultiheadAttention TransformerEncoder TransformerEncoderLayer".split())
# Matches a call of dropout or of a traced recurrent layer, up to its `training` argument.
_CALL = re.compile(
    rb"(torch\.(?:feature_)?(?:alpha_)?dropout_?\(.*?), (?:False|training\w*)(?=\))"
    rb"|(torch\.(?:lstm|gru|rnn_tanh|rnn_relu)\(.*, (?:True|False), \d+, [\d.e+-]+), False"
)


def in_torchscript(data: bytes) -> bytes:
    """Edit the code in an archive, since tracing leaves no flag to set."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in (name for name in old.namelist() if not name.endswith(".debug_pkl")):
            content, is_code = old.read(name), name.endswith(".py")
            new.writestr(name, _CALL.sub(rb"\1\2, True", content) if is_code else content)
    return buffer.getvalue()


def in_layers(module: Any) -> Any:
    """Switch on the dropout inside recurrent and attention layers."""
    for each in module.modules():
        kinds = {getattr(each, "original_name", ""), *(x.__name__ for x in type(each).__mro__)}
        if kinds & _LAYERS:
            each.training = True
    return module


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
        self.module = in_layers(module)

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
