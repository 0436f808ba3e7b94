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
    """
    return tensor.requires_grad()


def torch_tensor_zero(tensor: torch_tensor) -> None:
    """Fill a tensor, and the array behind it, with zeros.

    Parameters
    ----------
    tensor : torch_tensor
    """
    tensor.zero()


def torch_tensor_zero_grad(tensor: torch_tensor) -> None:
    """Fill a tensor's gradient with zeros, if it has one yet.

    Parameters
    ----------
    tensor : torch_tensor
    """
    tensor.zero_grad()


def torch_tensor_print(tensor: torch_tensor) -> None:
    """Print a tensor's values, in torch's Python format.

    Parameters
    ----------
    tensor : torch_tensor
    """
    tensor.print()
