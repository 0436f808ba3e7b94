"""A private, ready-to-run copy of a caller's nn.Module."""

from __future__ import annotations

import contextlib
import copy
import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

_FIRST_SEEN: weakref.WeakKeyDictionary[type, set[Any]] = weakref.WeakKeyDictionary()


def settled(module: nn.Module) -> nn.Module:
    """A copy in evaluation mode, with weight norms and the like worked out once."""
    attributes = (value for each in module.modules() for value in vars(each).values())
    derived = (x for x in attributes if isinstance(x, torch.Tensor) and not x.is_leaf)
    result = copy.deepcopy(module, {id(x): x.detach().clone() for x in derived}).eval()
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


def scripted(module: nn.Module) -> torch.jit.ScriptModule | None:
    """The module as TorchScript, unless that fails or might compute something else."""
    kinds = {type(each) for each in module.modules()}
    if any(kind.__call__ is not nn.Module.__call__ for kind in kinds):  # TorchScript ignores it
        return None
    if not all(map(_as_first_seen, kinds)):
        return None
    try:
        result: Any = torch.jit.script(module)
        return result if result.forward.schema else None  # a bare RNN scripts with no forward
    except Exception:  # TorchScript covers a subset of Python, and rejects the rest in many ways
        return None


def _as_first_seen(kind: type) -> bool:
    """TorchScript compiles a class once, so it would miss a helper that a notebook redefines."""
    functions: set[Any] = set()
    _collect((each for base in kind.__mro__ for each in vars(base).values()), functions)
    return _FIRST_SEEN.setdefault(kind, functions) == functions


def _collect(candidates: Iterable[Any], found: set[Any]) -> None:
    """Add the code of the user's functions among `candidates`, and of those that they name."""
    for each in filter(inspect.isfunction, candidates):
        if each.__code__ not in found and (each.__module__ or "").partition(".")[0] != "torch":
            found.add(each.__code__)
            _collect((each.__globals__.get(name) for name in each.__code__.co_names), found)
