"""Our errors and warnings, and the checks of plain arguments that raise them."""

import inspect
import numbers
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_WARNINGS_LOCK = threading.RLock()


class OptionError(ValueError):
    """Bad input that one of the caller's options would put right.

    `option` is that option's name in Python, so that the command can spell it as a flag.
    `variable` names the input that the data lacks, if that is the fault.
    """

    def __init__(self, message: str, option: str | None = None, variable: str | None = None):
        super().__init__(message)
        self.option, self.variable = option, variable


class ModelError(RuntimeError):
    """The model itself raised an error, during a compute.

    The message gives the inputs' shapes and the chunk's place, and ``__cause__`` has the model's
    own traceback. Bad input is a ValueError or a TypeError instead.

    Examples
    --------
    >>> import torch, xarray as xr
    >>> from ftorch_dask import Parameterization, Var
    >>> table = Parameterization(torch.nn.Embedding(3, 1), Var("kind", dtype="int64"), "y")
    >>> try:
    ...     table(xr.DataArray([0, 7], dims="x"))
    ... except ModelError as error:
    ...     print("out of range" in str(error))
    True
    """


class LoadError(RuntimeError):
    """A model cannot be loaded in this process."""


class StatefulModelError(ValueError):
    """A model's result depends on the calls before it."""


class UnseedableError(ValueError):
    """One of a model's random draws cannot be made to follow a seed."""


def first_line(error: BaseException) -> str:
    """Give the first line of an error's message, without its full stop."""
    return str(error).strip().partition("\n")[0].rstrip(". ")


def warn(message: str) -> None:
    """Issue a warning that points at the user's own line."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("ftorch_dask."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide torch's warnings about calls that the user did not make, one thread at a time.

    Neither the warning filters nor ``torch.export.load`` are thread-safe.
    """
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
        yield


def whole_number(value: Any, role: str, least: int = 1) -> int:
    """Return `value` as an int, or raise an error that names its `role`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{role} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def one_of(value: Any, choices: Sequence[Any], role: str) -> Any:
    """Return `value`, or raise an error that lists the `choices`."""
    if value not in choices:
        raise ValueError(f"{role} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
