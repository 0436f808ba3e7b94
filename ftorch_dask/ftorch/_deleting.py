"""Freeing handles."""

from collections.abc import Sequence

from ftorch_dask.ftorch._models import torch_model
from ftorch_dask.ftorch._tensor import as_handles, torch_tensor


def torch_tensor_delete(tensor: torch_tensor | Sequence[torch_tensor]) -> None:
    """Free one tensor or several, and never their arrays. Deleting twice is harmless.

    Parameters
    ----------
    tensor : torch_tensor or sequence of torch_tensor

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(2, [2, 3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_tensor_delete(x)
    >>> x
    <torch_tensor that has been deleted>
    """
    for each in as_handles(tensor):
        each._point_at(None)._state = "has been deleted"


def torch_model_delete(model: torch_model) -> None:
    """Free a model's handle, and never the cached model. Deleting twice is harmless.

    Parameters
    ----------
    model : torch_model

    Examples
    --------
    >>> import torch
    >>> from ftorch_dask import ftorch as ft
    >>> model = ft.torch_model_load(torch.nn.PReLU(), ft.torch_kCPU)
    >>> ft.torch_model_delete(model)
    >>> model.is_training()
    Traceback (most recent call last):
    RuntimeError: This torch_model has been deleted.
    """
    if not isinstance(model, torch_model):
        raise TypeError(f"Expected a torch_model, not {type(model).__name__}.")
    model._source = model._own = None


def torch_delete(handle: torch_model | torch_tensor | Sequence[torch_tensor]) -> None:
    """Free a model, a tensor or several tensors.

    Parameters
    ----------
    handle : torch_model, torch_tensor or sequence of torch_tensor

    Examples
    --------
    >>> from ftorch_dask import ftorch as ft
    >>> x = ft.torch_tensor_ones(1, [3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_delete(x)
    >>> x
    <torch_tensor that has been deleted>
    """
    if isinstance(handle, torch_model):
        torch_model_delete(handle)
    else:
        torch_tensor_delete(handle)
