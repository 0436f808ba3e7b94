"""Tensors that share an array's memory."""

import ctypes
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from ftorch_dask._engine.kernel.chunk import unmask, view, why_not_viewable
from ftorch_dask._spec.dtypes import numpy_dtype


def from_array(
    array: Any,
    permute_dims: Sequence[Hashable] | None = None,
    *,
    device: str | torch.device | None = None,
    requires_grad: bool = False,
    copy: bool | None = None,
) -> torch.Tensor:
    """Make a tensor that shares an array's memory and keeps it alive.

    Parameters
    ----------
    array : numpy.ndarray, xarray.DataArray or an array with DLPack
        Of any rank and memory order. A DataArray must be in memory.
    permute_dims : sequence of int or str, optional
        As in ``torch.permute``, counting from 0, or a DataArray's dimension names.
    device : str or torch.device, optional
        Where the tensor will live. By default, where the data is.
    requires_grad : bool, default False
        Whether autograd follows the tensor.
    copy : bool, optional
        None copies only where torch cannot safely view the memory, False raises there and says
        why, and True always copies. The masked cells of a masked array become NaN.

    Returns
    -------
    torch.Tensor
        Writing to it writes to the array, unless a copy was made.

    See Also
    --------
    from_blob, Model.forward

    Examples
    --------
    >>> array = np.zeros((10, 20, 30))
    >>> tensor = from_array(array, (1, 2, 0))
    >>> tensor[2, 3, 1] = 7
    >>> tuple(tensor.shape), float(array[1, 2, 3])
    ((20, 30, 10), 7.0)
    """
    names = tuple(array.dims) if hasattr(array, "dims") and hasattr(array, "data") else ()
    data = array.data if hasattr(array, "dims") else array
    if hasattr(data, "__dask_graph__"):
        raise TypeError("This array is lazy, so it has no memory to share. Call .compute() first.")
    if not hasattr(data, "__dlpack__"):
        raise TypeError(f"Expected an array or a DataArray, not {type(array).__name__}.")
    if isinstance(data, np.ndarray):
        numpy_dtype(data.dtype)  # This refuses a dtype that torch lacks.
    axes = None if permute_dims is None else _axes(permute_dims, names, data.ndim)
    if obstacle := why_not_viewable(data):
        _allow_copy(copy, obstacle)
        if isinstance(data, np.ndarray):
            plain = unmask(data)
            data = np.array(plain, dtype=numpy_dtype(plain.dtype), order="K")
        else:
            data = data.copy()
    tensor = view(data)
    moved = tensor if device is None else tensor.to(device)
    if moved.device != tensor.device:
        _allow_copy(copy, f"it is on {tensor.device}, not {moved.device}")
    elif copy and not obstacle:
        moved = moved.clone()
    return (moved if axes is None else moved.permute(axes)).requires_grad_(requires_grad)


def from_blob(
    data: Any,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: Any,
    *,
    device: str | torch.device | None = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """Make a tensor over raw host memory, without taking ownership of it.

    Parameters
    ----------
    data : buffer or int
        A buffer is bounds-checked and kept alive; a read-only one is copied. The memory at a bare
        address is the caller's to keep alive.
    shape, strides : sequence of int
        Strides count items, not bytes.
    dtype : numpy.dtype or torch.dtype
        The type of each item.
    device : str or torch.device, optional
        Where the tensor will live. Any device but the CPU gets a copy.
    requires_grad : bool, default False
        Whether autograd follows the tensor.

    Returns
    -------
    torch.Tensor
        A view of that memory.

    See Also
    --------
    from_array

    Examples
    --------
    >>> from_blob(np.arange(6.0), (2, 3), (1, 2), "float64").tolist()
    [[0.0, 2.0, 4.0], [1.0, 3.0, 5.0]]
    """
    shape, strides = tuple(map(operator.index, shape)), tuple(map(operator.index, strides))
    if len(shape) != len(strides) or min(shape + strides, default=0) < 0:
        raise ValueError(f"shape {shape} and strides {strides} must be as long and not negative.")
    item = numpy_dtype(dtype) if isinstance(dtype, torch.dtype) else np.dtype(dtype)
    count = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    needed = count * item.itemsize if all(shape) else 0
    memory = _bytes_of(data, needed, item)
    if memory.size < needed:
        raise ValueError(
            f"shape {shape} with strides {strides} spans {needed} bytes of {item}, but the buffer "
            f"has {memory.size}. Strides count items, not bytes."
        )
    array = np.ndarray(shape, item, memory, strides=[step * item.itemsize for step in strides])
    return from_array(array, device=device, requires_grad=requires_grad)


def _axes(wanted: Sequence[Any], names: tuple[Hashable, ...], rank: int) -> tuple[int, ...]:
    known: dict[Any, int] = {axis: axis % rank for axis in range(-rank, rank)}
    known |= {name: axis for axis, name in enumerate(names)}
    axes = tuple(known.get(dim, -1) for dim in wanted)
    if sorted(axes) != list(range(rank)):
        choices = names or tuple(range(rank))
        raise ValueError(f"permute_dims {tuple(wanted)} must have each of {choices} once.")
    return axes


def _allow_copy(copy: bool | None, reason: str) -> None:
    if copy is False:
        raise ValueError(f"The tensor cannot share this array's memory: {reason}. Use copy=None.")


def _bytes_of(data: Any, needed: int, item: np.dtype) -> np.ndarray:
    """View a buffer, or the `needed` bytes at an address, as an array of bytes."""
    if isinstance(data, ctypes.c_void_p):
        data = data.value or 0
    if isinstance(data, int | np.integer):
        if data <= 0:
            raise ValueError(f"{data} is not an address.")
        data = (ctypes.c_byte * needed).from_address(int(data))
    if isinstance(data, np.ndarray):
        if isinstance(data, np.ma.MaskedArray) or (item.isnative and not data.dtype.isnative):
            raise ValueError(f"The bytes of this array would be misread: {why_not_viewable(data)}.")
        data = data.T if data.flags.f_contiguous else data
    if not memoryview(data).c_contiguous:
        raise ValueError("A blob is one contiguous piece of memory. Use from_array for a view.")
    return np.frombuffer(data, np.uint8)
