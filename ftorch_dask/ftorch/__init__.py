"""FTorch's procedures under their own names, to try a Fortran call in Python first.

This is the part of FTorch for inference and gradients. Its optimisers and losses are left to
``torch.optim`` and ``torch.nn.functional``.

What Fortran returns through ``intent(out)`` is the return value, and dims count from 1. A call that
works here and would go wrong in Fortran gives a ``UserWarning`` that says so.

The constants have FTorch's values:

- device types: ``torch_kCPU``, ``torch_kCUDA``, ``torch_kHIP``, ``torch_kXPU`` and ``torch_kMPS``;
- integer dtypes: ``torch_kInt8``, ``torch_kInt16``, ``torch_kInt32`` and ``torch_kInt64``;
- real dtypes: ``torch_kFloat32`` and ``torch_kFloat64``.

Examples
--------
>>> import numpy as np
>>> x = torch_tensor_from_array(np.zeros((10, 20, 30)), torch_kCPU, permute_dims=[2, 3, 1])
>>> x.get_shape(), x.get_device_index()
([20, 30, 10], -1)
"""

from ftorch_dask.ftorch._constants import (
    torch_kCPU,
    torch_kCUDA,
    torch_kFloat32,
    torch_kFloat64,
    torch_kHIP,
    torch_kInt8,
    torch_kInt16,
    torch_kInt32,
    torch_kInt64,
    torch_kMPS,
    torch_kXPU,
)
from ftorch_dask.ftorch._constructors import (
    torch_tensor_empty,
    torch_tensor_from_array,
    torch_tensor_from_blob,
    torch_tensor_ones,
    torch_tensor_zeros,
)
from ftorch_dask.ftorch._deleting import torch_delete, torch_model_delete, torch_tensor_delete
from ftorch_dask.ftorch._methods import (
    torch_tensor_get_device_index,
    torch_tensor_get_device_type,
    torch_tensor_get_dtype,
    torch_tensor_get_rank,
    torch_tensor_get_shape,
    torch_tensor_get_stride,
    torch_tensor_print,
    torch_tensor_requires_grad,
    torch_tensor_zero,
    torch_tensor_zero_grad,
)
from ftorch_dask.ftorch._models import (
    torch_model,
    torch_model_forward,
    torch_model_is_training,
    torch_model_load,
    torch_model_parameters,
    torch_model_print_parameters,
    torch_model_save,
)
from ftorch_dask.ftorch._operations import (
    torch_tensor_assign,
    torch_tensor_backward,
    torch_tensor_get_gradient,
    torch_tensor_mean,
    torch_tensor_sum,
    torch_tensor_to,
)
from ftorch_dask.ftorch._tensor import torch_tensor

__all__ = [
    "torch_delete",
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
    "torch_model",
    "torch_model_delete",
    "torch_model_forward",
    "torch_model_is_training",
    "torch_model_load",
    "torch_model_parameters",
    "torch_model_print_parameters",
    "torch_model_save",
    "torch_tensor",
    "torch_tensor_assign",
    "torch_tensor_backward",
    "torch_tensor_delete",
    "torch_tensor_empty",
    "torch_tensor_from_array",
    "torch_tensor_from_blob",
    "torch_tensor_get_device_index",
    "torch_tensor_get_device_type",
    "torch_tensor_get_dtype",
    "torch_tensor_get_gradient",
    "torch_tensor_get_rank",
    "torch_tensor_get_shape",
    "torch_tensor_get_stride",
    "torch_tensor_mean",
    "torch_tensor_ones",
    "torch_tensor_print",
    "torch_tensor_requires_grad",
    "torch_tensor_sum",
    "torch_tensor_to",
    "torch_tensor_zero",
    "torch_tensor_zero_grad",
    "torch_tensor_zeros",
]
