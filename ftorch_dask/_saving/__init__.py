"""A parameterization as plain TorchScript, for FTorch.

The wrapper is generated source, since it learns the lengths of core dims only when it is called.
Its `forward` has one section from each of `arguments`, `packing`, `calling` and `unpacking`.
"""

from __future__ import annotations

import textwrap

import torch

from ftorch_dask._formats import exported
from ftorch_dask._formats.archive import Archive, saved
from ftorch_dask._formats.model_file import require_compiled
from ftorch_dask._formats.quiet import quietly
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._saving import arguments, calling, packing, unpacking
from ftorch_dask._saving.scope import Scope
from ftorch_dask._spec.spec import Spec


class Folded(torch.nn.Module):
    """Holds the model and its scales. Its `forward` is defined once it has been scripted."""

    def __init__(self, model: Loaded, constants: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.model = exported.scripted(model.program) if model.program else model.module
        for name, values in constants.items():
            self.register_buffer(name, values)


def folded(archive: Archive, spec: Spec) -> bytes:
    require_compiled(archive)
    model, scope = Loaded(archive, torch.device("cpu")), Scope(spec)
    source = _forward(scope, model)
    try:
        with quietly():
            module = torch.jit.script(Folded(model, scope.constants).eval())
            module.define(source)
            return saved(torch.jit.save, module)
    except Exception as error:
        raise ValueError(
            f"{spec.name} and its spec do not compile to TorchScript: {error}"
        ) from error


def _forward(scope: Scope, model: Loaded) -> str:
    body = [
        *arguments.lines(scope),
        *packing.lines(scope, model),
        *calling.lines(scope, model),
        *unpacking.lines(scope),
        f"return {', '.join(scope.outputs.values())}",
    ]
    signature = f"def forward(self, {', '.join(scope.inputs.values())}):\n"
    return signature + textwrap.indent("\n".join(body), "    ") + "\n"
