"""FTorch's procedures under their own names, to try a Fortran call in Python first.

What Fortran returns through ``intent(out)`` is the return value, and dims count from 1.

>>> import numpy as np
>>> x = torch_tensor_from_array(np.zeros((10, 20, 30)), torch_kCPU, permute_dims=[2, 3, 1])
>>> x.get_shape(), x.get_device_index()
([20, 30, 10], -1)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ftorch_dask._formats.quiet import quietly
from ftorch_dask._model import cache
from ftorch_dask._model.calling import call, deliver
from ftorch_dask._runtime import devices
from ftorch_dask._runtime.precision import arithmetic
from ftorch_dask.model import Model
from ftorch_dask.tensors import from_array, from_blob

torch_kCPU, torch_kCUDA, torch_kXPU, torch_kMPS = 0, 1, 12, 13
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


class torch_tensor:
    """A handle to a tensor. ``torch_tensor()`` is one that is declared and not yet constructed."""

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

    def get_rank(self) -> int:
        return self.tensor.ndim

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def get_stride(self) -> list[int]:
        return list(self.tensor.stride())

    def get_dtype(self) -> int:
        return _constant(_DTYPES, self.tensor.dtype)

    def get_device_type(self) -> int:
        return _constant(_DEVICES, self.tensor.device.type)

    def get_device_index(self) -> int:
        return self.tensor.get_device()

    def requires_grad(self) -> bool:
        return self.tensor.requires_grad

    def zero(self) -> None:
        """Clear the tensor, and the array behind it."""
        self.tensor.detach().zero_()
        self._write_back()

    def zero_grad(self) -> None:
        """Zero the gradient in place, if there is one yet."""
        if self.tensor.grad is not None:
            self.tensor.grad.detach().zero_()

    def _point_at(
        self, tensor: torch.Tensor | None, array: torch.Tensor | None = None
    ) -> torch_tensor:
        self._tensor, self._array = tensor, array
        return self

    def _write_back(self) -> None:
        if self._array is not None and self._array.device != self.tensor.device:
            self._array.copy_(self.tensor.detach())

    def __repr__(self) -> str:
        return (
            f"<torch_tensor that {self._state}>"
            if self._tensor is None
            else f"<torch_tensor {self._tensor}>"
        )


class torch_model:
    """A handle to a model. Until it is used for training or gradients, it shares the cached one."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model, self._device = model, device
        self._own: Any = None

    @property
    def module(self) -> Any:
        """This handle's own module, whose weights gradients reach. It runs every later forward."""
        if self._own is None:
            opened = self._model._archive.open(self._device)
            with quietly():
                self._own = opened.module() if self._model.format == "pt2" else opened
        return self._own


def torch_tensor_from_array(
    data: np.ndarray,
    device_type: int,
    device_index: int | None = None,
    permute_dims: Sequence[int] | None = None,
    requires_grad: bool = False,
) -> torch_tensor:
    """A tensor over a contiguous array of rank 1 to 5. On the CPU, nothing is copied."""
    if not isinstance(data, np.ndarray):
        raise TypeError(f"data must be a NumPy array, not {type(data).__name__}.")
    if not 1 <= data.ndim <= 5:
        raise ValueError(f"FTorch takes arrays of rank 1 to 5, not {data.ndim}.")
    if not (data.flags.c_contiguous or data.flags.f_contiguous):
        raise ValueError(
            "FTorch takes contiguous arrays only. Copy this view with np.asfortranarray."
        )
    if permute_dims is not None and sorted(permute_dims) != list(range(1, data.ndim + 1)):
        raise ValueError(
            f"permute_dims {list(permute_dims)} must have each of 1 to {data.ndim} once."
        )
    axes = None if permute_dims is None else [axis - 1 for axis in permute_dims]
    return _handle(from_array(data, axes, copy=False), device_type, device_index, requires_grad)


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
    """A tensor over a buffer or an address, which stays the caller's. Strides count items."""
    if len(tensor_shape) != ndims:
        raise ValueError(f"ndims is {ndims}, but tensor_shape is {list(tensor_shape)}.")
    if not isinstance(data, int | np.integer) and memoryview(data).readonly:
        raise ValueError("This buffer is read-only, so a tensor cannot share it. Copy it first.")
    host = from_blob(data, tensor_shape, tensor_strides, _meaning(_DTYPES, dtype, "dtype"))
    return _handle(host, device_type, device_index, requires_grad)


def torch_tensor_delete(tensor: torch_tensor | Sequence[torch_tensor]) -> None:
    """Free one handle or several, and never their arrays. Deleting twice is harmless."""
    for each in _several(tensor):
        each._point_at(None)._state = "has been deleted"


def torch_tensor_backward(
    tensor: torch_tensor, external_gradient: torch_tensor | None = None
) -> None:
    """Back-propagate from `tensor`, with a seed of ones by default."""
    y = tensor.tensor
    if not y.requires_grad:
        raise RuntimeError(
            "This tensor has no graph. Call torch_model_forward with requires_grad=True."
        )
    with arithmetic("native", y.device):
        y.backward(
            torch.ones_like(y)
            if external_gradient is None
            else external_gradient.tensor.to(y.device)
        )


def torch_tensor_get_gradient(tensor: torch_tensor) -> torch_tensor:
    """A handle that shares the memory of `tensor`'s gradient."""
    if not tensor.tensor.is_leaf or tensor.tensor.grad is None:
        raise RuntimeError(
            "This tensor has no gradient. Construct it with requires_grad=True, and call "
            "torch_tensor_backward on a result that depends on it."
        )
    return torch_tensor()._point_at(tensor.tensor.grad)


def torch_model_load(
    filename: Any,
    device_type: int,
    device_index: int | None = None,
    requires_grad: bool = False,
    is_training: bool = False,
) -> torch_model:
    """Load a model. One for training or gradients is the handle's own."""
    model = torch_model(Model(filename), _device(device_type, device_index))
    if is_training and model._model.format == "pt2":
        raise ValueError("An exported program keeps the mode that it was exported in.")
    if is_training:
        model.module.train()
    if requires_grad:
        for weight in model.module.parameters():
            weight.requires_grad_(weight.is_floating_point())
    if model._own is None:
        cache.load(model._model._archive, model._device)
    return model


def torch_model_forward(
    model: torch_model,
    input_tensors: Sequence[torch_tensor],
    output_tensors: Sequence[torch_tensor],
    requires_grad: bool = False,
) -> None:
    """Run the model, and write its results into the output tensors' arrays.

    With `requires_grad`, the output handles point at the results instead, with their graph, and
    are no longer linked to their arrays.
    """
    handles = _several(output_tensors)
    inputs, outputs = [x.tensor for x in _several(input_tensors)], [y.tensor for y in handles]
    if elsewhere := [x.device for x in inputs if x.device != model._device]:
        raise ValueError(f"The model is on {model._device}, but an input is on {elsewhere[0]}.")
    if requires_grad or model._own is not None:
        with torch.set_grad_enabled(requires_grad), arithmetic("native", model._device):
            found, _ = call(
                model.module, [x.clone(memory_format=torch.contiguous_format) for x in inputs]
            )
        results = deliver(model._model.name, found, outputs, requires_grad)
    else:
        results = model._model.forward(inputs, outputs)
    for handle, result in zip(handles, results, strict=True):
        handle._point_at(result, None if requires_grad else handle._array)._write_back()


def _several(given: torch_tensor | Sequence[torch_tensor]) -> list[torch_tensor]:
    handles = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, torch_tensor) for each in handles):
        raise TypeError("Expected torch_tensor handles, as torch_tensor_from_array makes.")
    return handles  # type: ignore[return-value]


def _handle(
    host: torch.Tensor, device_type: int, index: int | None, requires_grad: bool
) -> torch_tensor:
    _constant(_DTYPES, host.dtype)
    tensor = host.to(_device(device_type, index)).detach().requires_grad_(requires_grad)
    return torch_tensor()._point_at(tensor, host)


def _device(device_type: int, index: int | None) -> torch.device:
    kind = _meaning(_DEVICES, device_type, "device_type")
    if kind != "cpu" and index is not None and index < 0:
        raise ValueError(f"device_index must be 0 or more on a GPU, not {index}.")
    return devices.resolve(kind if kind == "cpu" else f"{kind}:{index or 0}")


def _meaning(table: dict[int, Any], constant: int, role: str) -> Any:
    if constant not in table:
        raise ValueError(f"{role} must be one of FTorch's constants, {table}, not {constant!r}.")
    return table[constant]


def _constant(table: dict[int, Any], meaning: Any) -> int:
    for constant, each in table.items():
        if each == meaning:
            return constant
    raise TypeError(f"FTorch has no {meaning}. It has {', '.join(map(str, table.values()))}.")
