"""The methods of a torch_tensor, which FTorch also has as procedures."""

from ftorch_dask.ftorch._tensor import torch_tensor


def torch_tensor_get_rank(tensor: torch_tensor) -> int:
    """Return a tensor's number of dims.

    Parameters
    ----------
    tensor : torch_tensor

    Returns
    -------
    int
        0 for a scalar.

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_rank(x)
    2
    """
    return tensor.get_rank()


def torch_tensor_get_shape(tensor: torch_tensor) -> list[int]:
    """Return a tensor's shape.

    Parameters
    ----------
    tensor : torch_tensor

    Returns
    -------
    list of int
        The length of each dim.

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_shape(x)
    [2, 3]
    """
    return tensor.get_shape()


def torch_tensor_get_stride(tensor: torch_tensor) -> list[int]:
    """Return a tensor's strides.

    Parameters
    ----------
    tensor : torch_tensor

    Returns
    -------
    list of int
        The step along each dim, in items.

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_stride(x)
    [3, 1]
    """
    return tensor.get_stride()


def torch_tensor_get_dtype(tensor: torch_tensor) -> int:
    """Return a tensor's dtype.

    Parameters
    ----------
    tensor : torch_tensor

    Returns
    -------
    int
        A constant such as ``torch_kFloat32``.

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_dtype(x) == ft.torch_kFloat32
    True
    """
    return tensor.get_dtype()


def torch_tensor_get_device_type(tensor: torch_tensor) -> int:
    """Return the type of device that a tensor is on.

    Parameters
    ----------
    tensor : torch_tensor

    Returns
    -------
    int
        A constant such as ``torch_kCPU``.

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_device_type(x) == ft.torch_kCPU
    True
    """
    return tensor.get_device_type()


def torch_tensor_get_device_index(tensor: torch_tensor) -> int:
    """Return the index of the device that a tensor is on.

    Parameters
    ----------
    tensor : torch_tensor

    Returns
    -------
    int
        -1 on the CPU.

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_device_index(x)
    -1
    """
    return tensor.get_device_index()


def torch_tensor_requires_grad(tensor: torch_tensor) -> bool:
    """Return whether gradients are tracked through a tensor.

    Parameters
    ----------
    tensor : torch_tensor

    Returns
    -------
    bool
        True also for a result that depends on such a tensor.

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_requires_grad(x)
    False
    """
    return tensor.requires_grad()


def torch_tensor_zero(tensor: torch_tensor) -> None:
    """Fill a tensor, and the array behind it, with zeros.

    Parameters
    ----------
    tensor : torch_tensor

    Examples
    --------
    >>> import numpy as np
    >>> from ftorch_dask import ftorch as ft
    >>> array = np.ones(2)
    >>> ft.torch_tensor_zero(ft.torch_tensor_from_array(array, ft.torch_kCPU))
    >>> array
    array([0., 0.])
    """
    tensor.zero()


def torch_tensor_zero_grad(tensor: torch_tensor) -> None:
    """Fill a tensor's gradient with zeros, if it has one yet.

    Parameters
    ----------
    tensor : torch_tensor

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(1, [1], ft.torch_kFloat32, ft.torch_kCPU, requires_grad=True)
    >>> ft.torch_tensor_backward(x + x)
    >>> ft.torch_tensor_zero_grad(x)
    >>> ft.torch_tensor_get_gradient(x).print()
    tensor([0.])
    """
    tensor.zero_grad()


def torch_tensor_print(tensor: torch_tensor) -> None:
    """Print a tensor's values, in torch's Python format.

    Parameters
    ----------
    tensor : torch_tensor

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> ft.torch_tensor_print(ft.torch_tensor_ones(1, [2], ft.torch_kFloat32, ft.torch_kCPU))
    tensor([1., 1.])
    """
    tensor.print()
