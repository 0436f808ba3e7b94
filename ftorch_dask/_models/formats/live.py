"""A caller's nn.Module: a private copy of it, compiled or else pickled.

cloudpickle tags a notebook's class, and loading it again overwrites the methods of any class with
that tag. That would freeze the globals of the user's class, and change those of a loaded model.
"""

from __future__ import annotations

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
    for each in list(result.modules()):
        _fix_weights(each)
    return result


def _fix_weights(module: Any) -> None:
    if parametrize.is_parametrized(module):
        # Removing one edits the module's class, which the copy still shares with the caller's.
        shared = type(module)
        module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        for name in list(module.parametrizations):
            parametrize.remove_parametrizations(module, name)
    for remove in (nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm):
        with contextlib.suppress(ValueError):  # it has none
            remove(module)
    for name, _ in list(module.named_buffers(recurse=False)):
        with contextlib.suppress(ValueError):  # it is not a pruning's mask
            prune.remove(module, name.removesuffix("_mask"))


def as_torchscript(module: nn.Module) -> bytes | None:
    """Compile and write a module, unless that fails or might compute something else."""
    if any(map(_called_otherwise, module.modules())):
        return None
    if not _as_first_seen({type(each) for each in module.modules()}):
        return None
    try:
        result = torchscript.script(module)
        # A bare RNN scripts with no forward.
        return torchscript.write(result) if result.forward.schema else None
    except Exception:  # TorchScript covers a subset of Python, and rejects the rest in many ways
        return None


def _called_otherwise(module: nn.Module) -> bool:
    """Whether a call runs something other than its class's `forward`, all that is compiled."""
    replaced = "forward" in vars(module) and not torchscript.is_compiled(module)
    return replaced or type(module).__call__ is not nn.Module.__call__


def _as_first_seen(kinds: set[type]) -> bool:
    """TorchScript compiles a class once, so it would miss a helper that a notebook redefines."""
    members = (each for kind in kinds for base in kind.__mro__ for each in vars(base).values())
    codes = (each.__code__ for each in members if _is_users(each))
    called = {"forward"}.union(*map(_names, codes)) - {"__init__"}
    same = True
    for kind, name in itertools.product(kinds, called):
        used: set[Any] = set()
        _collect([getattr(kind, name, None)], kind, used)
        same &= _FIRST_SEEN.setdefault(kind, {}).setdefault(name, used) == used
    return same


def _is_users(value: Any) -> bool:
    return inspect.isfunction(value) and (value.__module__ or "").partition(".")[0] != "torch"


def _collect(candidates: Iterable[Any], kind: type, found: set[Any]) -> None:
    """Add the code of the user's functions among `candidates`, and what those name in turn."""
    for each in filter(_is_users, candidates):
        if each.__code__ not in found:
            named = _named(each, kind)
            found.add(each.__code__)
            found.update((each.__code__, name, _identity(value)) for name, value in named.items())
            _collect(named.values(), kind, found)


def _named(function: Any, kind: type) -> dict[str, Any]:
    """What a function may read of its globals, of the modules among them, and of `kind`."""
    names = _names(function.__code__)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    scopes = [(name, vars(each)) for name, each in found.items() if inspect.ismodule(each)]
    found |= {f"{m}.{name}": has[name] for m, has in scopes for name in names if name in has}
    return found | {f"self.{name}": getattr(kind, name, None) for name in names}


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*map(_names, filter(inspect.iscode, code.co_consts)))


def _identity(value: Any) -> Any:
    """What TorchScript would bake in: a constant, or which function it is."""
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
    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or not reduced[0].__name__.startswith("_make_skeleton_"):
            return reduced
        make, (*definition, _tag, extra), *rest = reduced
        return make, (*definition, None, extra), *rest
