"""A tuned or a plain model, ready to call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ftorch_dask._model.calling import Keys, call


@dataclass(frozen=True)
class Runner:
    """One way to run a loaded model. `why` says what was tuned, or why nothing was."""

    module: Callable[..., Any]
    why: str
    fallback: Callable[..., Any] | None = None
    by_feature: bool = False  # whether it takes matrices with their samples innermost
    banded: bool = False  # whether its layers hold only a band of a tile at a time
    setbacks: set[str] = field(default_factory=set)  # what has had to run a slower way

    def __call__(
        self, tensors: Sequence[torch.Tensor], keys: Keys = None
    ) -> tuple[list[torch.Tensor], Keys]:
        try:
            return call(self.module, tensors, keys)
        except Exception as error:
            if self.fallback is None:
                raise
            fault = type(error).__name__
        # Either a branch that no probe took cannot be tuned, or the user needs the real traceback.
        found = call(self.fallback, [x.contiguous() for x in tensors], keys)
        self.setbacks.add(f"plain for batches where that raised {fault}")
        return found

    @property
    def tuned(self) -> bool:
        return self.fallback is not None

    def __str__(self) -> str:
        text = f"{'tuned' if self.tuned else 'plain'}: {self.why}"
        return "; but ".join([text, *sorted(self.setbacks)])
