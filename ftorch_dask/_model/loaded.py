"""A model in memory, on one device."""

from __future__ import annotations

import functools
import re
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ftorch_dask._formats import exported
from ftorch_dask._formats.archive import Archive
from ftorch_dask._formats.quiet import quietly
from ftorch_dask._model import tuning
from ftorch_dask._model.calling import Keys
from ftorch_dask._model.inspection import Conduct, inspect, refuse_autocast
from ftorch_dask._model.internals import Graph, hooks
from ftorch_dask._model.rewrites import EITHER_LAYOUT, IN_BANDS
from ftorch_dask._model.runner import Runner
from ftorch_dask._model.state import fingerprint

T = TypeVar("T")


class StatefulModelError(ValueError):
    """The model's result depends on the calls before it."""

    @classmethod
    def of(cls, model: str, attribute: str) -> StatefulModelError:
        return cls(
            f"{model} changes its own state ({attribute!r}) when it runs, so its results would "
            "depend on the order of chunks. Pass that state in and out as a variable. If the "
            "model was traced or exported in training mode, call .eval() first."
        )


class Loaded:
    """Shared by every thread of a process, so nothing here may change the model."""

    def __init__(self, archive: Archive, device: torch.device) -> None:
        self.name, self.device = archive.name, device
        opened = archive.open(device)
        self.program = opened if archive.format == "pt2" else None
        refuse_autocast(opened, self.name)
        with quietly():
            self.module = opened.module() if self.program else opened
            self._graph, self.conduct, self._obstacle = self._inspect()
        if self.conduct.changed_attribute:
            raise StatefulModelError.of(self.name, self.conduct.changed_attribute)
        self._state = fingerprint(self.module) if self.conduct.may_change_state else None
        weights = self.weights()
        self.weight_shapes = {tuple(weight.shape) for weight in weights}
        self.dtype = next((each.dtype for each in weights if each.is_floating_point()), None)
        scales = (each for each in [*weights, *self.module.buffers()] if each.ndim)
        self.partly_double = not self.program and any(x.dtype == torch.float64 for x in scales)
        self._dtypes = exported.input_dtypes(opened) if self.program else {}
        self.most_rows = exported.most_rows(opened) if self.program else sys.maxsize
        self.halvings: dict[Hashable, int] = {}  # of the batch, after running out of memory
        self._known: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def input_dtype(self, argument: int | str) -> torch.dtype | None:
        """The dtype that an argument should have, if the model has a say."""
        return self._dtypes.get(argument, self.dtype)

    def signature(self) -> str:
        """The arguments and results of ``forward``, as the file states them."""
        if self.program:
            return exported.signature(self.program)
        return re.sub(r"^forward\(\S+ \w+(, )?", "(", str(self.module.forward.schema))

    def plain(self, why: str) -> Runner:
        return Runner(self.module, why)

    def tuned(
        self,
        signature: Hashable,
        probe: Callable[[], Sequence[torch.Tensor]],
        keys: Keys,
        by_feature: bool,
    ) -> Runner:
        """The fastest runner that agrees with the saved model on inputs of this signature."""
        with self._lock:
            return self.remember(
                (signature, by_feature), lambda: self._verified(probe, keys, by_feature)
            )

    def inside(
        self, function: Callable[..., T], keys: Keys, count: int, names: Keys
    ) -> Callable[..., T]:
        """`function` as TorchScript, with the tuned model in place of its one call to Python.

        That call takes a list of `count` tensors, for these `keys` if any, and gives a list of the
        results as `call` does, with these `names`. An exported program's guards are left out.
        """
        assert self._graph
        places: Sequence[int | str] = keys or range(count)
        if self.program and keys:
            places = [exported.keywords(self.program).index(key) for key in keys]
        with quietly():
            return self._graph.inside(function, places, names or ())

    def remember(self, key: Hashable, find: Callable[[], T]) -> T:
        """Something found by running this model, kept for as long as it stays loaded."""
        if key not in self._known:
            self._known[key] = find()
        return self._known[key]

    def check_state(self) -> None:
        """Raise if running the model has changed it."""
        if self._state is not None:
            for name, summary in fingerprint(self.module).items():
                if summary != self._state.get(name):
                    raise StatefulModelError.of(self.name, name)

    def _inspect(self) -> tuple[Graph | None, Conduct, str | None]:
        if not (self.program or isinstance(self.module, torch.jit.ScriptModule)):
            return None, Conduct(), "TorchScript cannot compile this module"
        try:
            if not self.program and hooks(self.module):
                return None, Conduct(), "it has hooks, which its graph leaves out"
            graph = Graph(exported.scripted(self.program) if self.program else self.module)
            conduct = inspect(graph)
        except Exception as error:  # private API, or an operator that TorchScript lacks
            return None, Conduct(), f"its graph cannot be read ({_gist(error)})"
        return graph, conduct, _obstacle(conduct, self.device)

    def weights(self) -> list[torch.Tensor]:
        # A frozen module has neither parameters nor buffers, only constants.
        constants = self._graph.tensors() if self._graph else []
        constants = [each for each in constants if each.ndim]
        found = list(self.module.parameters()) or constants or list(self.module.buffers())
        return sorted(found, key=lambda each: each.ndim < 2)  # layers before scales

    @functools.cached_property
    def _candidate(self) -> Runner:
        if self._obstacle or self._graph is None:
            return self.plain(str(self._obstacle))
        try:
            with quietly():
                module, counts = tuning.tune(self._graph, self.conduct)
            if self.program:
                module = exported.wrapped(module, self.program, self.module)
        except Exception as error:  # private API
            return self.plain(f"tuning failed ({_gist(error)})")
        done = ", ".join(["frozen", *(f"{rule} ({count})" for rule, count in counts.items())])
        return Runner(module, done, self.module, EITHER_LAYOUT in counts, IN_BANDS in counts)

    def _verified(
        self, probe: Callable[[], Sequence[torch.Tensor]], keys: Keys, by_feature: bool
    ) -> Runner:
        runner = self._candidate
        runner = replace(runner, by_feature=by_feature and runner.by_feature, setbacks=set())
        fault = runner.tuned and tuning.disagreement(
            self.module, runner.module, probe(), keys, runner.by_feature
        )
        return self.plain(fault) if fault else runner


def _obstacle(conduct: Conduct, device: torch.device) -> str | None:
    reasons = {
        "the tuned kernels are for the CPU": device.type != "cpu",
        "the model is random, so tuning cannot be checked": conduct.random,
        "the model writes to its input": conduct.writes_input,
        "the model may write to its weights": conduct.may_change_state,
        "the model has nothing to tune": conduct.exact,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _gist(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
