"""Where pickles from ftorch_dask 0.1 look for our classes."""

import functools
import importlib
import sys
import types

_HOMES = {
    "_base": ("", ()),
    "_base.entries": ("_spec.entries", ("Var", "Concat", "Stack")),
    "_base.spec": ("_spec.spec", ("Spec", "Side")),
    "_front": ("", ()),
    "_front.checking": ("", ()),
    "_front.checking.report": ("_checks.report", ("Report", "Finding")),
    "_front.model": ("model", ("Model",)),
    "_front.parameterization": ("parameterization", ("Parameterization",)),
    "_model.archive": ("_formats.archive", ("Archive",)),
}


def _find(home: str, names: tuple[str, ...], name: str) -> type:
    if name not in names:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"ftorch_dask.{home}"), name)


for _old, _new in _HOMES.items():
    sys.modules[f"ftorch_dask.{_old}"] = _alias = types.ModuleType(f"ftorch_dask.{_old}")
    vars(_alias)["__getattr__"] = functools.partial(_find, *_new)
