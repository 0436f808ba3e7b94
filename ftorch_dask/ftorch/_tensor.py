"""The handle to a tensor, its constructors, and FTorch's constants for its device and dtype."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import torch

from ftorch_dask._models import devices
from ftorch_dask._spec.errors import warn
from ftorch_dask.tensors import from_array, from_blob

torch_kCPU, torch_kCUDA, torch_kXPU, torch_kMPS = 0, 1, 12, 13
torch_kHIP = torch_kCUDA  # torch built for ROCm calls its GPUs "cuda"
torch_kInt8, torch_kInt16, torch_kInt32, torch_kInt64 = 1, 2, 3, 4
torch_kFloat32, torch_kFloat64 = 6, 7

_DEVICES = {torch_kCPU: "cpu", torch_kCUDA: "cuda", torch_kXPU: "xpu", torch_kMPS: "mps"}
_DTYPES = {
    torch_kInt8: torch.int8,
    torch_kInt16: torch.int16,
    torch_kInt32: torch.int32,
    torch_kInt64: torch.int64,
    torch_kFloat32: torch.float32,
    torch_kFloat64: torch.float64,
}


def torch_tensor_get_rank(tensor: torch_tensor) -> int:
    """Return the number of dims of a `torch_tensor`, which is 0 for a scalar."""
    return tensor.tensor.ndim


def torch_tensor_get_shape(tensor: torch_tensor) -> list[int]:
    """Return the length of each dim of a `torch_tensor`."""
    return list(tensor.tensor.shape)


def torch_tensor_get_stride(tensor: torch_tensor) -> list[int]:
    """Return the step along each dim of a `torch_tensor`, in items."""
    return list(tensor.tensor.stride())


def torch_tensor_get_dtype(tensor: torch_tensor) -> int:
    """Return the dtype of a `torch_tensor`, as a constant such as ``torch_kFloat32``."""
    return _to_constant(_DTYPES, tensor.tensor.dtype)


def torch_tensor_get_device_type(tensor: torch_tensor) -> int:
    """Return where a `torch_tensor` is, as a constant such as ``torch_kCPU``."""
    return _to_constant(_DEVICES, tensor.tensor.device.type)


def torch_tensor_get_device_index(tensor: torch_tensor) -> int:
    """Return the index of the device that a `torch_tensor` is on, which is -1 on the CPU."""
    return tensor.tensor.get_device()


def torch_tensor_requires_grad(tensor: torch_tensor) -> bool:
    """Return whether gradients are tracked through a `torch_tensor`, or one that it depends on."""
    return tensor.tensor.requires_grad


def torch_tensor_zero(tensor: torch_tensor) -> None:
    """Fill a `torch_tensor`, and the array behind it, with zeros."""
    tensor._drop_graph()
    tensor.tensor.detach().zero_()
    tensor._write_back()


def torch_tensor_zero_grad(tensor: torch_tensor) -> None:
    """Fill the gradient of a `torch_tensor` with zeros, if it has one yet."""
    held = tensor.tensor
    # torch warns if an intermediate result is asked for its gradient.
    if (held.is_leaf or held.retains_grad) and held.grad is not None:
        held.grad.detach().zero_()


def torch_tensor_print(tensor: torch_tensor) -> None:
    """Print the values of a `torch_tensor`, in torch's Python format."""
    print(tensor.tensor.detach())


class torch_tensor:
    """A handle to a tensor. ``torch_tensor()`` is one that is declared and not yet constructed.

    ``+``, ``-``, ``*`` and ``/`` take two handles, and ``**`` takes a handle and a number. They
    give a new handle, with its graph. The methods have the names of both FTorch 1 and FTorch 2,
    such as ``get_shape`` and ``shape``. Each is also a procedure, whose one argument is the handle.

    See Also
    --------
    torch_tensor_from_array : Construct one over an array.
    torch_tensor_assign : Fortran's ``=``, which fills the array behind a handle.

    Examples
    --------
    >>> x = ft.torch_tensor_ones(2, [1, 3], ft.torch_kFloat32, ft.torch_kCPU, requires_grad=True)
    >>> x.get_rank(), x.get_shape(), x.get_stride(), x.get_device_index(), x.requires_grad()
    (2, [1, 3], [3, 1], -1, True)
    >>> x.get_dtype() == ft.torch_kFloat32, ft.torch_tensor_get_device_type(x) == ft.torch_kCPU
    (True, True)
    >>> (x**2 + x).print()
    tensor([[2., 2., 2.]])
    >>> x.zero_grad()
    >>> x.zero()
    >>> x.print()
    tensor([[0., 0., 0.]])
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
    device_type, device_index, requires_grad
        As for `torch_tensor_from_array`.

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
    host = from_blob(data, shape, tensor_strides, _from_constant(_DTYPES, dtype, "dtype"))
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
        ndims, tensor_shape, dtype, device_type, device_index, requires_grad
            As for `torch_tensor_from_blob`.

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
        tensor = make(shape, dtype=_from_constant(_DTYPES, dtype, "dtype"), device=device)
        return torch_tensor()._point_at(tensor.requires_grad_(requires_grad))

    name = construct.__name__ = construct.__qualname__ = f"torch_tensor_{make.__name__}"
    construct.__doc__ = (construct.__doc__ or "").format(contents=contents, name=name)
    return construct


torch_tensor_empty = _constructor(torch.empty, "whose values are not set")
torch_tensor_zeros = _constructor(torch.zeros, "of zeros")
torch_tensor_ones = _constructor(torch.ones, "of ones")


def torch_tensor_delete(tensor: torch_tensor | Sequence[torch_tensor]) -> None:
    """Free one tensor or several, as `torch_delete` does."""
    for each in as_handles(tensor):
        each._point_at(None)._state = "has been deleted"


def _shape(ndims: int, tensor_shape: Sequence[int]) -> list[int]:
    if len(tensor_shape) != ndims:
        raise ValueError(f"ndims is {ndims}, but tensor_shape is {list(tensor_shape)}.")
    return list(tensor_shape)


def _linked(
    host: torch.Tensor, device_type: int, index: int | None, requires_grad: bool
) -> torch_tensor:
    """Make a handle on the device, which writes its results back to the `host` memory."""
    _to_constant(_DTYPES, host.dtype)  # This refuses a dtype that FTorch lacks.
    tensor = host.to(to_device(device_type, index)).detach().requires_grad_(requires_grad)
    return torch_tensor()._point_at(tensor, host)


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
    kind = _from_constant(_DEVICES, device_type, "device_type")
    if kind != "cpu" and index is not None and index < 0:
        raise ValueError(f"device_index must be 0 or more on a GPU, not {index}.")
    return devices.resolve(kind if kind == "cpu" else f"{kind}:{index or 0}")


def _from_constant(table: dict[int, Any], constant: int, role: str) -> Any:
    if constant not in table:
        raise ValueError(f"{role} must be one of FTorch's constants, {table}, not {constant!r}.")
    return table[constant]


def _to_constant(table: dict[int, Any], meaning: Any) -> int:
    for constant, each in table.items():
        if each == meaning:
            return constant
    raise TypeError(f"FTorch has no {meaning}. It has {', '.join(map(str, table.values()))}.")


if not TYPE_CHECKING:  # A type checker cannot read this list.
    __all__ = [name for name in dir() if name.startswith("torch_")]
