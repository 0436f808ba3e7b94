"""The procedures on tensors: copies, reductions and gradients."""

from typing import TYPE_CHECKING

import torch

from ftorch_dask._models.devices import arithmetic, without_cudnn
from ftorch_dask._spec.errors import warn
from ftorch_dask.ftorch._tensor import require_one_device_type, torch_tensor


def torch_tensor_assign(output: torch_tensor, input: torch_tensor) -> None:
    """Do what ``output = input`` does in Fortran: copy the values, with their graph.

    Python's own ``=`` only moves a name, and fills no array.

    Parameters
    ----------
    output : torch_tensor
        It keeps its array, shape and dtype, and takes the input's ``requires_grad``, so plain
        values freeze a model's weight. One that is not yet constructed becomes a copy of the input.
    input : torch_tensor
        On the same type of device.

    Examples
    --------
    >>> array = np.zeros(2)
    >>> x = ft.torch_tensor_ones(1, [2], ft.torch_kFloat64, ft.torch_kCPU)
    >>> ft.torch_tensor_assign(ft.torch_tensor_from_array(array, ft.torch_kCPU), x + x)
    >>> array
    array([2., 2.])
    """
    if output._tensor is None:
        output._point_at(input.tensor.clone(memory_format=torch.contiguous_format))
        return
    require_one_device_type(output, input)
    if output.tensor.is_leaf and not input.requires_grad():
        output.tensor.requires_grad_(False)
    output._fill(input.tensor)


def torch_tensor_to(
    source_tensor: torch_tensor, target_tensor: torch_tensor, non_blocking: bool = False
) -> None:
    """Copy a tensor into another, which may have another device and dtype.

    Parameters
    ----------
    source_tensor : torch_tensor
    target_tensor : torch_tensor
        Of the same shape. It keeps its array, and takes the source's graph.
    non_blocking : bool, default False
        Let a copy between devices go on after this returns, as in ``torch.Tensor.copy_``.

    Examples
    --------
    >>> array = np.zeros(2, "int32")
    >>> x = ft.torch_tensor_ones(1, [2], ft.torch_kFloat64, ft.torch_kCPU)
    >>> ft.torch_tensor_to(x, ft.torch_tensor_from_array(array, ft.torch_kCPU))
    >>> array
    array([1, 1], dtype=int32)
    """
    _require_shape(target_tensor, source_tensor.get_shape(), "target_tensor")
    target_tensor._fill(source_tensor.tensor, non_blocking)


def torch_tensor_sum(output: torch_tensor, tensor: torch_tensor) -> None:
    """Write the sum of all of a tensor's values into another, with its graph.

    Parameters
    ----------
    output : torch_tensor
        Of shape [1]. For Fortran, construct it again for each backward pass.
    tensor : torch_tensor

    Examples
    --------
    >>> total = np.zeros(1)
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat64, ft.torch_kCPU)
    >>> ft.torch_tensor_sum(ft.torch_tensor_from_array(total, ft.torch_kCPU), x)
    >>> total
    array([6.])
    >>> ft.torch_tensor_mean(ft.torch_tensor_from_array(total, ft.torch_kCPU), x)
    >>> total
    array([1.])
    """
    _require_shape(output, [1], "output")
    output._fill(tensor.tensor.sum())


def torch_tensor_mean(output: torch_tensor, tensor: torch_tensor) -> None:
    """Write the mean of a real tensor into another, as `torch_tensor_sum` does the sum."""
    _require_shape(output, [1], "output")
    output._fill(tensor.tensor.mean())


def torch_tensor_backward(
    tensor: torch_tensor,
    external_gradient: torch_tensor | bool | None = None,
    retain_graph: bool = False,
) -> None:
    """Back-propagate from a tensor, adding to the gradients of those that it depends on.

    Parameters
    ----------
    tensor : torch_tensor
    external_gradient : torch_tensor, optional
        The seed, of the same shape. The default is ones. As in Fortran, a bool in this place is
        `retain_graph`.
    retain_graph : bool, default False
        Keep the graph for another backward pass.

    Warns
    -----
    UserWarning
        If there is no seed and the shape is neither [] nor [1], which Fortran refuses.

    Examples
    --------
    >>> x = ft.torch_tensor_from_array(np.array([1.0, 2.0]), ft.torch_kCPU, requires_grad=True)
    >>> seed = ft.torch_tensor_ones(1, [2], ft.torch_kFloat64, ft.torch_kCPU)
    >>> ft.torch_tensor_backward(x**3, seed)
    >>> ft.torch_tensor_get_gradient(x).tensor.tolist()
    [3.0, 12.0]
    """
    if isinstance(external_gradient, bool):
        retain_graph, external_gradient = external_gradient, None
    y = tensor.tensor
    if not y.requires_grad:
        raise RuntimeError(
            "This tensor has no graph. Construct a tensor that it depends on with "
            "requires_grad=True, or call torch_model_forward with requires_grad=True."
        )
    seed = torch.ones_like(y) if external_gradient is None else external_gradient.tensor
    # cuDNN is left even for a CPU tensor, whose graph may lead to convolutions on a GPU.
    with arithmetic("native", y.device), without_cudnn():
        y.backward(seed.to(y.device), retain_graph=retain_graph)
    if external_gradient is None and tensor.get_shape() not in ([], [1]):
        warn(
            f"This tensor has shape {tensor.get_shape()}, so in Fortran torch_tensor_backward "
            "stops without an external_gradient (from FTorch 1.2). Ones are used here. Pass a "
            "seed from torch_tensor_ones, or reduce the tensor with torch_tensor_sum."
        )


def torch_tensor_get_gradient(
    gradient: torch_tensor | None = None, tensor: torch_tensor | None = None
) -> torch_tensor:
    """Get a tensor's gradient, as ``(gradient, tensor)`` like Fortran, or as ``(tensor)``.

    Parameters
    ----------
    gradient : torch_tensor, optional
        A tensor of the same shape to copy it into, so that the array behind that fills.
    tensor : torch_tensor
        A model's parameter, or a tensor that was constructed with ``requires_grad=True``.

    Returns
    -------
    torch_tensor
        `gradient` if it was given, and else a handle that shares the gradient's own memory.

    Examples
    --------
    >>> x = ft.torch_tensor_ones(1, [1], ft.torch_kFloat32, ft.torch_kCPU, requires_grad=True)
    >>> ft.torch_tensor_backward(x**3)
    >>> array = np.zeros(1)
    >>> _ = ft.torch_tensor_get_gradient(ft.torch_tensor_from_array(array, ft.torch_kCPU), x)
    >>> array, ft.torch_tensor_get_gradient(x).tensor
    (array([3.]), tensor([3.]))
    """
    if tensor is None:
        gradient, tensor = None, gradient
    if tensor is None:
        raise TypeError("torch_tensor_get_gradient needs a tensor.")
    if not tensor.tensor.is_leaf or tensor.tensor.grad is None:
        raise RuntimeError(
            "This tensor has no gradient. Construct it with requires_grad=True, and call "
            "torch_tensor_backward on a result that depends on it."
        )
    if gradient is None:
        return torch_tensor()._point_at(tensor.tensor.grad)
    _require_shape(gradient, tensor.get_shape(), "gradient")
    gradient._fill(tensor.tensor.grad)
    return gradient


def _require_shape(tensor: torch_tensor, shape: list[int], role: str) -> None:
    if tensor.get_shape() != shape:
        raise ValueError(f"{role} must have shape {shape}, not {tensor.get_shape()}.")


if not TYPE_CHECKING:  # A type checker cannot read this list.
    __all__ = [name for name in dir() if name.startswith("torch_")]
