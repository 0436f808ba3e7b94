"""Finding what in a forward pass would go wrong in Fortran.

A call here gives the model row-major copies, and takes its results in any container. FTorch gives
it the caller's own memory, and takes only a tensor or a tuple of them.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from ftorch_dask._models.loaded import call_module, without_gradients
from ftorch_dask._models.program import Program
from ftorch_dask._models.recorder import record
from ftorch_dask._spec.errors import quietly


def layout_key(inputs: Sequence[torch.Tensor]) -> Hashable:
    """Summarize what decides whether a view is possible, so that batch sizes share one trial."""
    return "fortran", *(
        (tuple(np.argsort(x.stride()).tolist()), tuple(n > 1 for n in x.shape)) for x in inputs
    )


def faults(module: Any, inputs: Sequence[torch.Tensor]) -> list[str]:
    """Record a module on copies that keep the inputs' strides, and describe each fault.

    The module must already have run on row-major copies. Recording leaves the random state alone.
    """
    found = []
    program, container, error = _trial(module, inputs)
    if error and not all(x.is_contiguous() for x in inputs):
        program, container, _ = _trial(module, [x.contiguous() for x in inputs])
        if program:  # or else it is the recording that fails, in any layout
            found.append(
                f"fails on inputs with strides {[list(x.stride()) for x in inputs]}, so Fortran "
                "would stop. Here it is given row-major copies. In the model, use .reshape in "
                f"place of .view, or call .contiguous() first. The error is: {error}"
            )
    if container:
        found.append(
            f"returns {container}, on which Fortran stops. Return a tensor, or one flat tuple of "
            "tensors."
        )
    if program and program.writes_input:
        found.append(
            "writes to its input. Here it is given a copy, but in Fortran it would change the "
            "caller's tensor, and on the CPU the array too. In the model, clone the input first."
        )
    return found


def _trial(
    module: Any, inputs: Sequence[torch.Tensor]
) -> tuple[Program | None, str | None, str | None]:
    """Return the recording, the result's container if FTorch refuses it, and any error."""
    container = None

    def forward(*tensors: torch.Tensor) -> Any:
        nonlocal container
        result = module(*tensors)
        container = _refused_container(result)
        return result

    try:
        with without_gradients(), quietly():
            program, _ = record(lambda tensors: call_module(forward, tensors)[0], inputs)
    except Exception as error:  # a trial must never fail a call that has worked
        # TorchScript puts its own traceback before the message.
        return None, container, str(error).strip().rpartition("\n")[2] or repr(error)
    return program, container, None


def _refused_container(result: Any) -> str | None:
    if isinstance(result, torch.Tensor):
        return None
    if not isinstance(result, tuple):
        return "a list" if isinstance(result, list) else "a dict"
    inner = next((each for each in result if not isinstance(each, torch.Tensor)), None)
    if inner is None:
        return None
    return f"a {'list' if isinstance(inner, list) else 'tuple'} inside a tuple"
