"""A caller's nn.Module: a private copy of it, compiled or else pickled.

cloudpickle tags a notebook's class, and loading it again overwrites the methods of any class with
that tag. That would freeze the globals of the user's class, and change those of a loaded model.
"""

import contextlib
import copy
import inspect
import io
import itertools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from ftorch_dask._models.formats import torchscript
from ftorch_dask._spec.errors import quietly

_FIRST_SEEN: weakref.WeakKeyDictionary[type, dict[str, set[Any]]] = weakref.WeakKeyDictionary()


def frozen_copy(module: nn.Module) -> nn.Module:
    """Copy a module in evaluation mode, with weight norms and the like worked out once."""
    attributes = [value for each in module.modules() for value in vars(each).values()]
    tensors = (x for x in (*attributes, *module.buffers()) if isinstance(x, torch.Tensor))
    # deepcopy refuses tensors that have a history, and compressed sparse ones.
    awkward = (x for x in tensors if not x.is_leaf or x.layout != torch.strided)
    result = copy.deepcopy(module, {id(x): x.detach().clone() for x in awkward}).eval()
    layer: Any
    for layer in list(result.modules()):
        if parametrize.is_parametrized(layer):
            # Removing one edits the layer's class, which the copy still shares with the caller's.
            shared = type(layer)
            layer.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
            for name in list(layer.parametrizations):
                parametrize.remove_parametrizations(layer, name)
        for remove in (nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm):
            with contextlib.suppress(ValueError):  # it has none
                remove(layer)
        for name, _ in list(layer.named_buffers(recurse=False)):
            with contextlib.suppress(ValueError):  # it is not a pruning's mask
                prune.remove(layer, name.removesuffix("_mask"))
    return result


def as_torchscript(module: nn.Module) -> bytes | None:
    """Compile and write a module, unless that fails or might compute something else."""
    for each in module.modules():  # only the `forward` of each one's class would be compiled
        replaced = "forward" in vars(each) and not torchscript.is_compiled(each)
        if replaced or type(each).__call__ is not nn.Module.__call__:
            return None
    if not _code_is_unchanged({type(each) for each in module.modules()}):
        return None
    try:
        result = torchscript.script(module)
        # A bare RNN scripts with no forward.
        return torchscript.write(result) if result.forward.schema else None
    except Exception:  # TorchScript covers a subset of Python, and rejects the rest in many ways
        return None


def _code_is_unchanged(classes: set[type]) -> bool:
    """Whether these classes, and all that they use, are as they were when we first saw them.

    TorchScript compiles a class only once, so it would miss a function that a notebook redefines.
    """
    members = (each for cls in classes for base in cls.__mro__ for each in vars(base).values())
    codes = (each.__code__ for each in members if _is_user_function(each))
    called = {"forward"}.union(*map(_names, codes)) - {"__init__"}
    same = True
    for cls, name in itertools.product(classes, called):
        used: set[Any] = set()
        _collect([getattr(cls, name, None)], cls, used)
        same &= _FIRST_SEEN.setdefault(cls, {}).setdefault(name, used) == used
    return same


def _is_user_function(value: Any) -> bool:
    return inspect.isfunction(value) and (value.__module__ or "").partition(".")[0] != "torch"


def _collect(candidates: Iterable[Any], cls: type, found: set[Any]) -> None:
    """Add the code of the user's functions among `candidates`, and what those name in turn."""
    for each in filter(_is_user_function, candidates):
        if each.__code__ not in found:
            named = _referenced(each, cls)
            found.add(each.__code__)
            found.update((each.__code__, name, _identity(value)) for name, value in named.items())
            _collect(named.values(), cls, found)


def _referenced(function: Any, cls: type) -> dict[str, Any]:
    """Collect what a function may read from its globals, the modules among them, and `cls`."""
    names = _names(function.__code__)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    scopes = [(name, vars(each)) for name, each in found.items() if inspect.ismodule(each)]
    found |= {f"{m}.{name}": has[name] for m, has in scopes for name in names if name in has}
    return found | {f"self.{name}": getattr(cls, name, None) for name in names}


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*map(_names, filter(inspect.iscode, code.co_consts)))


def _identity(value: Any) -> Any:
    """Return what TorchScript would compile in: a constant's value, or a function's code."""
    if isinstance(value, int | float | str | tuple | list):
        return repr(value)
    return getattr(value, "__code__", value) if inspect.isroutine(value) else None


def read(data: bytes, device: torch.device) -> torch.nn.Module:
    with quietly():
        return torch.load(io.BytesIO(data), map_location=device, weights_only=False).eval()


def write(module: torch.nn.Module) -> bytes:
    buffer = io.BytesIO()
    torch.save(module, buffer, pickle_module=sys.modules[__name__])
    return buffer.getvalue()


class Pickler(cloudpickle.Pickler):
    """Pickles classes without cloudpickle's tag. `torch.save` looks for it by this name."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or not reduced[0].__name__.startswith("_make_skeleton_"):
            return reduced
        make, (*definition, _tag, extra), *rest = reduced
        return make, (*definition, None, extra), *rest
