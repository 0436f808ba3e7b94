"""The handle to a model, its procedures, and the warnings of what would go wrong in Fortran.

A call here gives the model row-major copies, and takes its results in any container. FTorch gives
it the caller's own memory, and takes only a tensor or a tuple of them.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ftorch_dask._io.location import Location
from ftorch_dask._models.formats import torchscript
from ftorch_dask._models.loaded import LoadedModel, call_module, load_model, without_gradients
from ftorch_dask._models.program import Program
from ftorch_dask._models.recorder import record
from ftorch_dask._spec.errors import quietly, warn
from ftorch_dask.ftorch._tensor import as_handles, to_device, torch_tensor, torch_tensor_delete
from ftorch_dask.model import Model


def torch_model_is_training(model: torch_model) -> bool:
    """Return whether a `torch_model` is in training mode. A frozen or exported one never is."""
    module = model._own and model._own.module
    return model._model.format != "pt2" and bool(getattr(module, "training", False))


def torch_model_print_parameters(model: torch_model) -> None:
    """Print the name and values of each parameter of a `torch_model`, in torch's Python format."""
    for name, weight in model._loaded().module.named_parameters():
        print(f"{name}:\n{weight.detach()}")


class torch_model:
    """A handle to a model, as `torch_model_load` returns.

    Until it is used for training or gradients, it shares the model in this process's cache. Each
    method is also a procedure, whose one argument is the handle.

    Parameters
    ----------
    model : ftorch_dask.Model
    device : torch.device

    Examples
    --------
    >>> model = ft.torch_model_load(torch.nn.PReLU(), ft.torch_kCPU)
    >>> model.is_training()
    False
    >>> ft.torch_model_print_parameters(model)
    weight:
    tensor([0.2500])
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        self._source: Model | None = model
        self._device = device
        self._own: LoadedModel | None = None

    @property
    def module(self) -> Any:
        """This handle's own module, whose weights gradients reach. It runs every later forward."""
        return self._loaded(own=True).module

    is_training = torch_model_is_training
    print_parameters = torch_model_print_parameters

    @property
    def _model(self) -> Model:
        if self._source is None:
            raise RuntimeError("This torch_model has been deleted.")
        return self._source

    def _loaded(self, own: bool = False) -> LoadedModel:
        """Give the model that a forward runs. Once that is the handle's `own` copy, it stays so."""
        if own and not self._own:
            self._own = LoadedModel(self._model._archive, self._device)
        return self._own or load_model(self._model._archive, self._device)

    def _faults(self, inputs: Sequence[torch.Tensor]) -> list[str]:
        """Describe what would go wrong in Fortran, from one trial for each layout of inputs."""
        loaded = self._loaded()

        def find() -> list[str]:
            # A trial of the handle's own module would move its running statistics.
            spare = LoadedModel(self._model._archive, self._device) if self._own else loaded
            module = spare.module.train() if self.is_training() else spare.module
            return _fortran_faults(module, inputs)

        # The order of the strides decides whether a view is possible, so batch sizes share a trial.
        layouts = ((tuple(np.argsort(x.stride())), tuple(n > 1 for n in x.shape)) for x in inputs)
        return loaded.remember(("fortran", *layouts), find)


def torch_model_load(
    filename: Any,
    device_type: int,
    device_index: int | None = None,
    requires_grad: bool = False,
    is_training: bool = False,
) -> torch_model:
    """Load a model. One for training or gradients is the handle's own copy.

    Parameters
    ----------
    filename : str, path or any other source of a ftorch_dask.Model
        Fortran reads only a TorchScript file.
    device_type, device_index
        As for `torch_tensor_from_array`.
    requires_grad : bool, default False
        Track gradients for every real parameter, even one that was saved as frozen.
    is_training : bool, default False
        Run layers such as dropout and batch norm in training mode.

    Returns
    -------
    torch_model

    Examples
    --------
    >>> ft.torch_model_load(torch.nn.Dropout(), ft.torch_kCPU, is_training=True).is_training()
    True
    """
    model = torch_model(Model(filename), to_device(device_type, device_index))
    if is_training and model._model.format == "pt2":
        raise ValueError("An exported program keeps the mode that it was exported in.")
    if is_training:
        model.module.train()
    if requires_grad:
        for weight in model.module.parameters():
            weight.requires_grad_(weight.is_floating_point())
    model._loaded()  # so that a bad model fails here
    return model


def torch_model_forward(
    model: torch_model,
    input_tensors: Sequence[torch_tensor],
    output_tensors: Sequence[torch_tensor],
    requires_grad: bool = False,
) -> None:
    """Run a model, and write its results into the output tensors' arrays.

    The first call with each layout of inputs also runs the model as Fortran would, on copies.

    Parameters
    ----------
    model : torch_model
    input_tensors : sequence of torch_tensor
        One for each argument, on the model's device. They are never written to.
    output_tensors : sequence of torch_tensor
        One for each result, of the same shape.
    requires_grad : bool, default False
        Point the output handles at the results instead, with their graph. They are then no longer
        linked to their arrays.

    Warns
    -----
    UserWarning
        Where Fortran would go wrong: the model returns a list, a dict or nested tuples, fails on
        these strides, or writes to its input; or an output's array is behind a GPU tensor.

    Examples
    --------
    >>> x, y = np.array([-1.0, 2.0]), np.empty(2)
    >>> inputs, outputs = ([ft.torch_tensor_from_array(a, ft.torch_kCPU)] for a in (x, y))
    >>> model = ft.torch_model_load(torch.nn.ReLU(), ft.torch_kCPU)
    >>> ft.torch_model_forward(model, inputs, outputs)
    >>> y
    array([0., 2.])
    """
    handles = as_handles(output_tensors)
    inputs, outputs = [x.tensor for x in as_handles(input_tensors)], [y.tensor for y in handles]
    if elsewhere := [x.device for x in inputs if x.device != model._device]:
        raise ValueError(f"The model is on {model._device}, but an input is on {elsewhere[0]}.")
    loaded = model._loaded(own=requires_grad)
    results = loaded.forward(inputs, outputs, requires_grad, shared=not model._own)
    for handle, result in zip(handles, results, strict=True):
        if requires_grad:
            handle._point_at(result)
        else:
            handle._drop_graph()
            handle._write_back()
    for fault in model._faults(inputs):
        warn(f"{model._model.name} {fault}")


def torch_model_parameters(
    model: torch_model, output_tensors: Sequence[torch_tensor] | None = None
) -> list[torch_tensor]:
    """Get handles to a model's parameters. The model becomes the handle's own copy.

    Parameters
    ----------
    model : torch_model
    output_tensors : sequence of torch_tensor, optional
        Handles to point at them, one for each parameter. They must not be constructed yet.

    Returns
    -------
    list of torch_tensor
        The model's own weights, not copies, in the order of ``Module.parameters``.

    Examples
    --------
    >>> model = ft.torch_model_load(torch.nn.Linear(3, 2), ft.torch_kCPU)
    >>> [each.get_shape() for each in ft.torch_model_parameters(model)]
    [[2, 3], [2]]
    """
    weights = list(model.module.parameters())
    given = [torch_tensor() for _ in weights] if output_tensors is None else output_tensors
    handles = as_handles(given)
    if len(handles) != len(weights):
        raise ValueError(
            f"{model._model.name} has {len(weights)} parameters, but {len(handles)} "
            "output_tensors were given."
        )
    if any(each._tensor is not None for each in handles):
        raise ValueError("output_tensors must not be constructed. Pass new or deleted handles.")
    return [handle._point_at(weight) for handle, weight in zip(handles, weights, strict=True)]


def torch_model_save(model: torch_model, filename: str | os.PathLike[str]) -> None:
    """Write a model as a TorchScript file, with its weights as they are now.

    Parameters
    ----------
    model : torch_model
        Loaded from TorchScript, or from an ``nn.Module`` that TorchScript compiles.
    filename : str or path
        The file gets the model alone, without the spec of a Parameterization.

    Examples
    --------
    >>> import tempfile
    >>> model = ft.torch_model_load(torch.nn.PReLU(), ft.torch_kCPU)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ft.torch_model_save(model, f"{folder}/prelu.pt")
    ...     ft.torch_model_load(f"{folder}/prelu.pt", ft.torch_kCPU).print_parameters()
    weight:
    tensor([0.2500])
    """
    if model._model.format != "torchscript":
        raise ValueError(
            f"FTorch saves TorchScript, but {model._model.name} has the format "
            f"{model._model.format!r}. Load a scripted or traced model, or save the weights with "
            "torch.save(model.module.state_dict(), filename)."
        )
    Location.of(filename).replace(torchscript.write(model._loaded().module))


def torch_model_delete(model: torch_model) -> None:
    """Free a model's handle, as `torch_delete` does."""
    if not isinstance(model, torch_model):
        raise TypeError(f"Expected a torch_model, not {type(model).__name__}.")
    model._source = model._own = None


def torch_delete(handle: torch_model | torch_tensor | Sequence[torch_tensor]) -> None:
    """Free the handle of a model, a tensor or several tensors. Deleting twice is harmless.

    It never frees a tensor's array, nor the model in this process's cache.

    Parameters
    ----------
    handle : torch_model, torch_tensor or sequence of torch_tensor

    Examples
    --------
    >>> x = ft.torch_tensor_ones(1, [3], ft.torch_kFloat32, ft.torch_kCPU)
    >>> ft.torch_delete(x)
    >>> ft.torch_tensor_delete(x)
    >>> x
    <torch_tensor that has been deleted>
    >>> ft.torch_model_delete(ft.torch_model_load(torch.nn.PReLU(), ft.torch_kCPU))
    """
    if isinstance(handle, torch_model):
        torch_model_delete(handle)
    else:
        torch_tensor_delete(handle)


def _fortran_faults(module: Any, inputs: Sequence[torch.Tensor]) -> list[str]:
    """Record a module on copies that keep the inputs' strides, and describe each fault.

    The module must already have run on row-major copies. Recording leaves the random state alone.
    """
    found = []
    program, container, error = _trial(module, inputs)
    if error and not all(x.is_contiguous() for x in inputs):
        program, container, _ = _trial(module, [x.contiguous() for x in inputs])
        if program:  # Otherwise recording fails in any layout, and the strides are not at fault.
            found.append(
                f"fails on inputs with strides {[list(x.stride()) for x in inputs]}, so Fortran "
                "would stop. Here it is given row-major copies. In the model, use .reshape in "
                f"place of .view, or call .contiguous() first. The error is: {error}"
            )
    if container:
        found.append(
            f"returns {container}, on which Fortran stops. Return a tensor, or one flat tuple of "
            "tensors."
        )
    if program and program.writes_input:
        found.append(
            "writes to its input. Here it is given a copy, but in Fortran it would change the "
            "caller's tensor, and on the CPU the array too. In the model, clone the input first."
        )
    return found


def _trial(module: Any, inputs: Sequence[torch.Tensor]) -> tuple[Program | None, str, str]:
    """Return the recording, the result's container if FTorch refuses it, and any error."""
    container = ""

    def forward(*tensors: torch.Tensor) -> Any:
        nonlocal container
        result = module(*tensors)
        container = _refused_container(result)
        return result

    try:
        with without_gradients(), quietly():
            program, _ = record(lambda tensors: call_module(forward, tensors)[0], inputs)
    except Exception as error:  # a trial must never fail a call that has worked
        # TorchScript puts its own traceback before the message.
        return None, container, str(error).strip().rpartition("\n")[2] or repr(error)
    return program, container, ""


def _refused_container(result: Any) -> str:
    """Name the container of a model's result if FTorch refuses it, or else give an empty string."""
    if isinstance(result, tuple):
        inner = [each for each in result if not torch.is_tensor(each)]
        kind = "list" if inner and isinstance(inner[0], list) else "tuple"
        return f"a {kind} inside a tuple" if inner else ""
    return "" if torch.is_tensor(result) else "a list" if isinstance(result, list) else "a dict"


if not TYPE_CHECKING:  # A type checker cannot read this list.
    __all__ = [name for name in dir() if name.startswith("torch_")]
