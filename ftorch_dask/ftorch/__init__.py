"""FTorch's procedures under their own names, to try a Fortran call in Python first.

This is the part of FTorch for inference and gradients. Its optimisers and losses are left to
``torch.optim`` and ``torch.nn.functional``.

What Fortran returns through ``intent(out)`` is the return value, and dims count from 1. A call that
works here and would go wrong in Fortran gives a ``UserWarning`` that says so.

The constants for devices and dtypes, such as ``torch_kCPU`` and ``torch_kFloat32``, have FTorch's
names and values.

Examples
--------
Every example in this module assumes these three imports.

>>> import numpy as np
>>> import torch
>>> from ftorch_dask import ftorch as ft
>>> x = ft.torch_tensor_from_array(np.zeros((10, 20, 30)), ft.torch_kCPU, permute_dims=[2, 3, 1])
>>> x.get_shape(), x.get_device_index()
([20, 30, 10], -1)
"""

import typing

from ftorch_dask.ftorch._models import *  # noqa: F403
from ftorch_dask.ftorch._operations import *  # noqa: F403
from ftorch_dask.ftorch._tensor import *  # noqa: F403

if not typing.TYPE_CHECKING:  # A type checker cannot read this list, and follows the imports.
    __all__ = [name for name in dir() if name.startswith("torch_")]
