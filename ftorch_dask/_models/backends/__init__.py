"""Faster ways to run a Program. The model as saved is always there behind them."""

from collections.abc import Sequence
from typing import Protocol

import torch

from ftorch_dask._models.program import Program
from ftorch_dask._models.recorder import Function


class UnsupportedError(Exception):
    """A backend cannot run this Program. The message says which operation is why."""


class ProgramRunner(Protocol):
    """Gives what `function` gives, for any batch size, or raises UnsupportedError when it is made.

    `program` is a recording of `function` with no obstacle, and `summary` says what is tuned.
    """

    summary: str

    def __init__(self, program: Program, function: Function) -> None: ...

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]: ...
