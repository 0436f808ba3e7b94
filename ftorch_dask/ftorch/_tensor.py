"""The handle to a tensor, and FTorch's constants for its device and dtype."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch

from ftorch_dask._models import devices
from ftorch_dask._spec.errors import warn

__all__ = [
    "torch_kCPU",
    "torch_kCUDA",
    "torch_kFloat32",
    "torch_kFloat64",
    "torch_kHIP",
    "torch_kInt8",
    "torch_kInt16",
    "torch_kInt32",
    "torch_kInt64",
    "torch_kMPS",
    "torch_kXPU",
    "torch_tensor",
    "torch_tensor_get_device_index",
    "torch_tensor_get_device_type",
    "torch_tensor_get_dtype",
    "torch_tensor_get_rank",
    "torch_tensor_get_shape",
    "torch_tensor_get_stride",
    "torch_tensor_print",
    "torch_tensor_requires_grad",
    "torch_tensor_zero",
    "torch_tensor_zero_grad",
]

torch_kCPU, torch_kCUDA, torch_kXPU, torch_kMPS = 0, 1, 12, 13
torch_kHIP = torch_kCUDA  # torch built for ROCm calls its GPUs "cuda"
torch_kInt8, torch_kInt16, torch_kInt32, torch_kInt64 = 1, 2, 3, 4
torch_kFloat32, torch_kFloat64 = 6, 7

_DEVICES = {torch_kCPU: "cpu", torch_kCUDA: "cuda", torch_kXPU: "xpu", torch_kMPS: "mps"}
DTYPES = {
    torch_kInt8: torch.int8,
    torch_kInt16: torch.int16,
    torch_kInt32: torch.int32,
    torch_kInt64: torch.int64,
    torch_kFloat32: torch.float32,
    torch_kFloat64: torch.float64,
}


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
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_rank(x)
    2
    """
    return tensor.tensor.ndim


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
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_shape(x)
    [2, 3]
    """
    return list(tensor.tensor.shape)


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
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_stride(x)
    [3, 1]
    """
    return list(tensor.tensor.stride())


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
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_dtype(x) == ft.torch_kFloat32
    True
    """
    return to_constant(DTYPES, tensor.tensor.dtype)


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
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_device_type(x) == ft.torch_kCPU
    True
    """
    return to_constant(_DEVICES, tensor.tensor.device.type)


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
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_get_device_index(x)
    -1
    """
    return tensor.tensor.get_device()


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
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_requires_grad(x)
    False
    """
    return tensor.tensor.requires_grad


def torch_tensor_zero(tensor: torch_tensor) -> None:
    """Fill a tensor, and the array behind it, with zeros.

    Parameters
    ----------
    tensor : torch_tensor

    Examples
    --------
    >>> array = np.ones(2)
    >>> ft.torch_tensor_zero(ft.torch_tensor_from_array(array, ft.torch_kCPU))
    >>> array
    array([0., 0.])
    """
    tensor._drop_graph()
    tensor.tensor.detach().zero_()
    tensor._write_back()


def torch_tensor_zero_grad(tensor: torch_tensor) -> None:
    """Fill a tensor's gradient with zeros, if it has one yet.

    Parameters
    ----------
    tensor : torch_tensor

    Examples
    --------
    >>> x = ft.torch_tensor_ones(1, [1], ft.torch_kFloat32, ft.torch_kCPU, requires_grad=True)
    >>> ft.torch_tensor_backward(x + x)
    >>> ft.torch_tensor_zero_grad(x)
    >>> ft.torch_tensor_get_gradient(x).print()
    tensor([0.])
    """
    held = tensor.tensor
    # torch warns if an intermediate result is asked for its gradient.
    if (held.is_leaf or held.retains_grad) and held.grad is not None:
        held.grad.detach().zero_()


def torch_tensor_print(tensor: torch_tensor) -> None:
    """Print a tensor's values, in torch's Python format.

    Parameters
    ----------
    tensor : torch_tensor

    Examples
    --------
    >>> ft.torch_tensor_print(ft.torch_tensor_ones(1, [2], ft.torch_kFloat32, ft.torch_kCPU))
    tensor([1., 1.])
    """
    print(tensor.tensor.detach())


class torch_tensor:
    """A handle to a tensor. ``torch_tensor()`` is one that is declared and not yet constructed.

    ``+``, ``-``, ``*`` and ``/`` take two handles, and ``**`` takes a handle and a number. They
    give a new handle, with its graph. The methods have the names of both FTorch 1 and FTorch 2,
    such as ``get_shape`` and ``shape``.

    See Also
    --------
    torch_tensor_from_array : Construct one over an array.
    torch_tensor_assign : Fortran's ``=``, which fills the array behind a handle.

    Examples
    --------
    >>> x = ft.torch_tensor_from_array(np.array([1.0, 2.0]), ft.torch_kCPU)
    >>> (x**2 - x).print()
    tensor([0., 2.], dtype=torch.float64)
    """

    __array_ufunc__ = None  # or NumPy would apply an operator to each item and the handle

    def __init__(self) -> None:
        self._tensor: torch.Tensor | None = None
        self._array: torch.Tensor | None = None  # the caller's memory, while it is linked
        self._state = "has not been constructed"

    @property
    def tensor(self) -> torch.Tensor:
        """The plain ``torch.Tensor``."""
        if self._tensor is None:
            raise RuntimeError(f"This torch_tensor {self._state}.")
        return self._tensor

    # As in Fortran, these procedures are also bound to the type.
    get_rank = rank = torch_tensor_get_rank
    get_shape = shape = torch_tensor_get_shape
    get_stride = stride = torch_tensor_get_stride
    get_dtype = dtype = torch_tensor_get_dtype
    get_device_type = device_type = torch_tensor_get_device_type
    get_device_index = device_index = torch_tensor_get_device_index
    requires_grad = torch_tensor_requires_grad
    zero = torch_tensor_zero
    zero_grad = torch_tensor_zero_grad
    print = torch_tensor_print

    def __add__(self, other: torch_tensor) -> torch_tensor:
        return self._combine(operator.add, other)

    def __sub__(self, other: torch_tensor) -> torch_tensor:
        return self._combine(operator.sub, other)

    def __mul__(self, other: torch_tensor) -> torch_tensor:
        return self._combine(operator.mul, other)

    def __truediv__(self, other: torch_tensor) -> torch_tensor:
        return self._combine(operator.truediv, other)

    def __neg__(self) -> torch_tensor:
        return torch_tensor()._point_at(-self.tensor)

    def __pow__(self, power: float) -> torch_tensor:
        if not isinstance(power, numbers.Real):
            raise TypeError(f"In FTorch an exponent is a number, not {type(power).__name__}.")
        return torch_tensor()._point_at(self.tensor**power)

    def _combine(self, function: Callable[..., torch.Tensor], other: Any) -> torch_tensor:
        if not isinstance(other, torch_tensor):
            self._refuse_operand(other)
        require_one_device_type(self, other)
        return torch_tensor()._point_at(function(self.tensor, other.tensor))

    def _refuse_operand(self, other: Any) -> NoReturn:
        raise TypeError(
            f"FTorch's operators take two torch_tensors, not one and {type(other).__name__}. For a "
            "scalar, pass an array of one item to torch_tensor_from_array."
        )

    def _refuse_in_place(self, other: Any) -> NoReturn:
        raise TypeError("Fortran has no t += a. Write torch_tensor_assign(t, t + a), and so on.")

    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse_operand
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse_in_place

    def _point_at(self, tensor: torch.Tensor | None, array: torch.Tensor | None = None) -> Self:
        self._tensor, self._array = tensor, array
        return self

    def _fill(self, values: torch.Tensor, non_blocking: bool = False) -> None:
        """Copy values in, with their graph."""
        if values.requires_grad and not self.tensor.is_leaf:
            warn(
                "This tensor has a graph already. It is replaced here, but Fortran keeps it, so a "
                "backward pass there can fail or give NaN. Construct the tensor again first."
            )
        self._drop_graph()
        # The values are cloned, since torch cannot tell when two handles lie over one array.
        self.tensor.copy_(values.clone(), non_blocking)
        self._write_back()

    def _drop_graph(self) -> None:
        """Detach a result before it is overwritten. A leaf, such as a weight, has no graph."""
        if not self.tensor.is_leaf:
            self._tensor = self.tensor.detach()

    def _write_back(self) -> None:
        """Copy a GPU tensor to the array that it was made from."""
        if self._array is not None and self._array.device != self.tensor.device:
            self._array.copy_(self.tensor.detach())
            warn(
                f"This tensor is on {self.tensor.device}. Its array is updated here, but Fortran "
                "leaves the array stale. Construct output tensors with torch_kCPU, or copy to one "
                "with torch_tensor_to."
            )

    def __repr__(self) -> str:
        shown = f"that {self._state}" if self._tensor is None else f"{self._tensor}"
        return f"<torch_tensor {shown}>"


def as_handles(given: torch_tensor | Sequence[torch_tensor]) -> list[torch_tensor]:
    """Return one handle or several as a list."""
    handles = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, torch_tensor) for each in handles):
        raise TypeError("Expected torch_tensor handles, as torch_tensor_from_array makes.")
    return handles  # type: ignore[return-value]


def require_one_device_type(first: torch_tensor, second: torch_tensor) -> None:
    a, b = first.tensor.device, second.tensor.device
    if a.type != b.type:
        raise ValueError(f"These tensors are on {a} and {b}. Move one with torch_tensor_to.")


def to_device(device_type: int, index: int | None) -> torch.device:
    kind = from_constant(_DEVICES, device_type, "device_type")
    if kind != "cpu" and index is not None and index < 0:
        raise ValueError(f"device_index must be 0 or more on a GPU, not {index}.")
    return devices.resolve(kind if kind == "cpu" else f"{kind}:{index or 0}")


def from_constant(table: dict[int, Any], constant: int, role: str) -> Any:
    if constant not in table:
        raise ValueError(f"{role} must be one of FTorch's constants, {table}, not {constant!r}.")
    return table[constant]


def to_constant(table: dict[int, Any], meaning: Any) -> int:
    for constant, each in table.items():
        if each == meaning:
            return constant
    raise TypeError(f"FTorch has no {meaning}. It has {', '.join(map(str, table.values()))}.")
