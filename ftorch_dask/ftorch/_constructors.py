"""Constructing tensors, over the caller's memory or in their own, and deleting them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ftorch_dask.ftorch import _tensor
from ftorch_dask.ftorch._tensor import DTYPES, from_constant, to_device, torch_tensor
from ftorch_dask.tensors import from_array, from_blob

__all__ = [
    "torch_tensor_delete",
    "torch_tensor_empty",
    "torch_tensor_from_array",
    "torch_tensor_from_blob",
    "torch_tensor_ones",
    "torch_tensor_zeros",
]


def torch_tensor_from_array(
    data: np.ndarray,
    device_type: int,
    device_index: int | None = None,
    permute_dims: Sequence[int] | None = None,
    requires_grad: bool = False,
) -> torch_tensor:
    """Construct a tensor over an array. On the CPU, nothing is copied.

    Parameters
    ----------
    data : numpy.ndarray
        Of rank 1 to 5, writeable and contiguous. With ``order="F"`` it has Fortran's strides.
    device_type : int
        A constant such as ``torch_kCPU``.
    device_index : int, optional
        Which GPU. The default is 0.
    permute_dims : sequence of int, optional
        As in ``torch.permute``, but counting from 1.
    requires_grad : bool, default False
        Track gradients with respect to this tensor.

    Returns
    -------
    torch_tensor

    Examples
    --------
    >>> array = np.zeros((2, 3), order="F")
    >>> x = ft.torch_tensor_from_array(array, ft.torch_kCPU, permute_dims=[2, 1])
    >>> x.get_shape(), x.get_stride()
    ([3, 2], [2, 1])
    """
    if not isinstance(data, np.ndarray):
        raise TypeError(f"data must be a NumPy array, not {type(data).__name__}.")
    if not 1 <= data.ndim <= 5:
        raise ValueError(f"FTorch takes arrays of rank 1 to 5, not {data.ndim}.")
    if not (data.flags.c_contiguous or data.flags.f_contiguous):
        raise ValueError(
            "FTorch takes contiguous arrays only. Copy this view with np.asfortranarray."
        )
    dims = list(range(1, data.ndim + 1) if permute_dims is None else permute_dims)
    if sorted(dims) != list(range(1, data.ndim + 1)):
        raise ValueError(f"permute_dims {dims} must have each of 1 to {data.ndim} once.")
    axes = [dim - 1 for dim in dims]
    return _linked(from_array(data, axes, copy=False), device_type, device_index, requires_grad)


def torch_tensor_from_blob(
    data: Any,
    ndims: int,
    tensor_shape: Sequence[int],
    tensor_strides: Sequence[int],
    dtype: int,
    device_type: int,
    device_index: int | None = None,
    requires_grad: bool = False,
) -> torch_tensor:
    """Construct a tensor over raw host memory, which stays the caller's.

    Parameters
    ----------
    data : buffer or int
        A writeable buffer, or an address that the caller keeps alive.
    ndims : int
        The length of `tensor_shape`.
    tensor_shape, tensor_strides : sequence of int
        Strides count items. FTorch 1.1 takes a ``layout`` in their place.
    dtype : int
        A constant such as ``torch_kFloat32``.
    device_type : int
        A constant such as ``torch_kCPU``.
    device_index : int, optional
        Which GPU. The default is 0.
    requires_grad : bool, default False
        Track gradients with respect to this tensor.

    Returns
    -------
    torch_tensor

    Examples
    --------
    >>> data = np.arange(6.0)
    >>> x = ft.torch_tensor_from_blob(data, 2, [2, 3], [1, 2], ft.torch_kFloat64, ft.torch_kCPU)
    >>> x.tensor.tolist()
    [[0.0, 2.0, 4.0], [1.0, 3.0, 5.0]]
    """
    shape = _shape(ndims, tensor_shape)
    if not isinstance(data, int | np.integer) and memoryview(data).readonly:
        raise ValueError("This buffer is read-only, so a tensor cannot share it. Copy it first.")
    host = from_blob(data, shape, tensor_strides, from_constant(DTYPES, dtype, "dtype"))
    return _linked(host, device_type, device_index, requires_grad)


def _constructor(make: Callable[..., torch.Tensor], contents: str) -> Callable[..., torch_tensor]:
    """Give FTorch's procedure for one of torch's constructors, which all take one form."""

    def construct(
        ndims: int,
        tensor_shape: Sequence[int],
        dtype: int,
        device_type: int,
        device_index: int | None = None,
        requires_grad: bool = False,
    ) -> torch_tensor:
        """Construct a tensor {contents}.

        Parameters
        ----------
        ndims : int
            The length of `tensor_shape`.
        tensor_shape : sequence of int
        dtype : int
            A constant such as ``torch_kFloat32``.
        device_type : int
            A constant such as ``torch_kCPU``.
        device_index : int, optional
            Which GPU. The default is 0.
        requires_grad : bool, default False
            Track gradients with respect to this tensor.

        Returns
        -------
        torch_tensor
            It is row-major, and has no array behind it.

        Examples
        --------
        >>> ft.{name}(2, [1, 3], ft.torch_kFloat32, ft.torch_kCPU).get_shape()
        [1, 3]
        """
        shape, device = _shape(ndims, tensor_shape), to_device(device_type, device_index)
        tensor = make(shape, dtype=from_constant(DTYPES, dtype, "dtype"), device=device)
        return torch_tensor()._point_at(tensor.requires_grad_(requires_grad))

    name = construct.__name__ = construct.__qualname__ = f"torch_tensor_{make.__name__}"
    construct.__doc__ = (construct.__doc__ or "").format(contents=contents, name=name)
    return construct


torch_tensor_empty = _constructor(torch.empty, "whose values are not set")
torch_tensor_zeros = _constructor(torch.zeros, "of zeros")
torch_tensor_ones = _constructor(torch.ones, "of ones")


def torch_tensor_delete(tensor: torch_tensor | Sequence[torch_tensor]) -> None:
    """Free one tensor or several, and never their arrays. Deleting twice is harmless.

    Parameters
    ----------
    tensor : torch_tensor or sequence of torch_tensor

    Examples
    --------
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_delete(x)
    >>> x
    <torch_tensor that has been deleted>
    """
    for each in _tensor.as_handles(tensor):
        each._point_at(None)._state = "has been deleted"


def _shape(ndims: int, tensor_shape: Sequence[int]) -> list[int]:
    if len(tensor_shape) != ndims:
        raise ValueError(f"ndims is {ndims}, but tensor_shape is {list(tensor_shape)}.")
    return list(tensor_shape)


def _linked(
    host: torch.Tensor, device_type: int, index: int | None, requires_grad: bool
) -> torch_tensor:
    """Make a handle on the device, which writes its results back to the `host` memory."""
    _tensor.to_constant(DTYPES, host.dtype)  # This refuses a dtype that FTorch lacks.
    tensor = host.to(to_device(device_type, index)).detach().requires_grad_(requires_grad)
    return torch_tensor()._point_at(tensor, host)
