"""Adding a tendency to a sum in double precision, and rounding that, in one pass over memory."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused import ir

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_double)


def adder(total: Any, rounded: Any, rate: Any, factor: float) -> Callable[[], None]:
    """Return a function that adds ``factor * rate`` to `total`, and copies that to `rounded`.

    NumPy takes three passes for this, which cost a third as much as a small network does. The
    compiled loop gives the same bits. Keep the arrays alive while it is in use.
    """
    arrays = total, rounded, rate
    plain = all(isinstance(x, np.ndarray) and x.flags.c_contiguous for x in arrays)
    if plain and [x.dtype for x in arrays] == ["f8", "f4", "f4"] and rate.shape == total.shape:
        try:
            kernel = _SIGNATURE(ir.compiled(ir.host(), _kernel, ir.host().width // 8))
            return functools.partial(kernel, *(x.ctypes.data for x in arrays), total.size, factor)
        except (ImportError, UnsupportedError):
            pass

    def add() -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # a run that blows up is a result
            total[...] += rate * total.dtype.type(factor)
            rounded[...] = total

    return add


def _kernel(lanes: int) -> ir.Routine:
    code = ir.Routine("ptr", "ptr", "ptr", "i64", "double")
    total, rounded, rate, count, factor = code.arguments

    def add(i: ir.Term, width: int) -> None:
        x = total.load("double", i, width) + rate.load("float", i, width).to("double") * factor
        total.store(x, i)
        rounded.store(x.to("float"), i)

    with code.loop(whole := count / lanes * lanes, lanes) as i:
        add(i, lanes)
    with code.loop(count - whole) as i:
        add(whole + i, 0)
    return code
