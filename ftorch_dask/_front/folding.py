"""A parameterization as plain TorchScript, for FTorch.

The wrapper is generated source, since it learns the lengths of core dims only when it is called.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ftorch_dask._base.dtypes import storable, torch_dtype
from ftorch_dask._base.entries import Concat, Entry, Stack, Var, members, permutation
from ftorch_dask._base.spec import Spec
from ftorch_dask._front.model_file import require_compiled
from ftorch_dask._kernel.packing import scaling_dtype
from ftorch_dask._model import exported
from ftorch_dask._model.archive import Archive, saved
from ftorch_dask._model.loaded import Loaded
from ftorch_dask._model.quiet import quietly
from ftorch_dask._plan.levels import Levels

Lines = Iterator[str]


def folded(archive: Archive, spec: Spec) -> bytes:
    require_compiled(archive)
    model = Loaded(archive, torch.device("cpu"))
    writer = _Writer(spec, model)
    source = writer.source()
    try:
        with quietly():
            writer.holder.model = (
                exported.scripted(model.program) if model.program else model.module
            )
            module = torch.jit.script(writer.holder.eval())
            module.define(source)
            return saved(torch.jit.save, module)
    except Exception as error:
        raise ValueError(
            f"{spec.name} and its spec do not compile to TorchScript: {error}"
        ) from error


class Folded(torch.nn.Module):
    """Holds the model and its scales. Its `forward` is defined once it has been scripted."""


def _list(items: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _require(condition: str, message: str) -> str:
    return f"assert {condition}, {json.dumps(message.encode('ascii', 'replace').decode())}"


class _Writer:
    """Users' names reach the source only as quoted text, or with every symbol removed."""

    def __init__(self, spec: Spec, model: Loaded) -> None:
        self.spec, self.model, self.holder = spec, model, Folded()
        # A variable that is listed twice is one argument, in the dim order of its first listing.
        self.arguments = {var.name: var for var in reversed(spec.inputs.variables)}
        self.x = {
            n: f"x{i}_{re.sub(r'[^A-Za-z0-9]', '_', n)}" for i, n in enumerate(spec.inputs.names)
        }
        self.n = {
            dim: f"n{i}"
            for i, dim in enumerate(dict.fromkeys(spec.inputs.dims + spec.outputs.dims))
        }
        self.halo = range(-len(spec.halo), 0)

    def source(self) -> str:
        spec = self.spec
        body = [*self._sizes()]
        for number, entry in enumerate(spec.inputs.entries):
            body.append(f"t{number} = {self._packed(number, entry)}")
        body += [*self._call(), *self._inferred()]
        for number, entry in enumerate(spec.outputs.entries):
            body += self._unpacked(number, entry)
        body.append("return " + ", ".join(f"out{i}" for i in range(len(spec.outputs.names))))
        return f"def forward(self, {', '.join(self.x.values())}):\n" + "".join(
            f"    {line}\n" for line in body
        )

    def _sizes(self) -> Lines:
        spec, known = self.spec, {dim: n for dim, (n, _) in self.spec.declared_sizes().items()}
        first = next(iter(self.x.values()))
        yield f"rows = {spec.fixed_batch or first + '.size(0)'}"
        yield from (f"{self.n[dim]} = {int(n)}" for dim, n in known.items())
        for name, x in self.x.items():
            dims = self.arguments[name].dims
            axes = ", ".join(
                [
                    f"batch={spec.fixed_batch}" if spec.fixed_batch else "batch",
                    *(f"{d}={known[d]}" if d in known else d for d in dims),
                    *spec.halo,
                ]
            )
            message = f"{name} must be ({axes}), with the same lengths as the other inputs"
            yield _require(f"{x}.dim() == {1 + len(dims) + len(self.halo)}", message)
            seen = {
                dim
                for n in list(self.x)[: list(self.x).index(name)]
                for dim in self.arguments[n].dims
            }
            for axis, dim in enumerate(dims, 1):
                if dim not in known and dim not in seen:
                    yield f"{self.n[dim]} = {x}.size({axis})"
            yield _require(f"{x}.size() == {self._shape(dims, first)}", message)
            if spec.missing == "raise":
                yield _require(f"not bool({x}.isnan().any())", f"{name} has NaN")

    def _shape(self, dims: Iterable[str], like: str, lead: str = "rows") -> str:
        return _list(
            [lead, *(self.n.get(d, d) for d in dims), *(f"{like}.size({a})" for a in self.halo)]
        )

    def _onto(self, x: str, have: Iterable[str], wanted: Iterable[str]) -> str:
        """`x` with its core dims in the `wanted` order, and length 1 along those that it lacks."""
        have, wanted = list(have), list(wanted)
        x += (
            f".permute({_list([0, *(1 + have.index(d) for d in wanted if d in have), *self.halo])})"
        )
        return x + "".join(f".unsqueeze({i})" for i, d in enumerate(wanted, 1) if d not in have)

    def _constant(self, values: np.ndarray, var: Var, dtype: np.dtype) -> str:
        # Of full rank, since torch does not promote a tensor's dtype to a 0-d tensor's.
        shape = (1, *(values.shape or (1,) * len(var.dims)), *(1 for _ in self.halo))
        name = f"scale{len(list(self.holder.buffers()))}"
        self.holder.register_buffer(name, torch.tensor(values.reshape(shape).astype(dtype)))
        return f"self.{name}"

    def _scales(self, var: Var) -> tuple[np.ndarray, np.ndarray]:
        levels = Levels({}, {}, dict(self.spec.coords), frozenset(self.spec.coords))
        return levels.scale(var, "mean"), levels.scale(var, "std")

    def _packed(self, number: int, entry: Entry) -> str:
        declared = next((var.dtype for var in members(entry) if var.dtype is not None), None)
        keys = self.spec.inputs.keys
        dtype = (
            self.model.input_dtype(keys[number] if keys else number)
            if declared is None
            else torch_dtype(declared)
        )
        parts = [self._scaled(var, dtype) for var in members(entry)]
        like = next(iter(self.x.values()))
        if isinstance(entry, Concat):
            flat = (f"{part}.reshape({self._shape(['-1'], like)})" for part in parts)
            parts = [f"torch.cat({_list(flat)}, 1)"]
        elif isinstance(entry, Stack):
            full = (
                f"{self._onto(part, var.dims, entry.dims)}.expand({self._shape(entry.dims, like)})"
                for part, var in zip(parts, entry.variables, strict=True)
            )
            parts = [f"torch.stack({_list(full)}, 1)"]
        order = permutation(entry)
        tensor = f"{parts[0]}.permute({_list(order)})" if order else parts[0]
        # Fortran's arrays arrive column-major, and they are the caller's.
        copy = ".clone()" if self.model.conduct.writes_input else ""
        return f"{tensor}.contiguous(){copy}"

    def _scaled(self, var: Var, dtype: torch.dtype | None) -> str:
        x = raw = self._onto(self.x[var.name], self.arguments[var.name].dims, var.dims)
        if var.scaled:
            mean, std = self._scales(var)
            working = np.result_type(scaling_dtype(mean, std), storable(dtype or torch.float32))
            x = f"(({x} - {self._constant(mean, var, working)}) / {self._constant(std + (std == 0), var, working)})"
            if not std.all():
                x += f".masked_fill({self._constant(std == 0, var, np.dtype(bool))}, 0)"
        if self.spec.missing in ("skip", "fill"):
            x += f".masked_fill({raw}.isnan(), 0)"
        return f"{x}.to({dtype})" if dtype else x

    def _call(self) -> Lines:
        spec, program = self.spec, self.model.program
        tensors = [f"t{number}" for number in range(len(spec.inputs.entries))]
        if spec.inputs.keys and not all(key.isidentifier() for key in spec.inputs.keys):
            raise ValueError(f"{spec.inputs.keys} are not the names of arguments.")
        named = dict(zip(spec.inputs.keys or (), tensors, strict=False))
        if program and named:
            tensors = [named[key] for key in program.example_inputs[1]]
        elif named:
            tensors = [f"{key}={tensor}" for key, tensor in named.items()]
        yield f"results = self.model({', '.join(tensors)})"
        keys, count = spec.outputs.keys, len(spec.outputs.entries)
        picks: list[Any] = [json.dumps(key) for key in keys] if keys else list(range(count))
        if program and keys:
            layout = program.call_spec.out_spec
            picks = [layout.unflatten(range(layout.num_leaves))[key] for key in keys]
        if count == 1 and not (program or keys):
            yield "if isinstance(results, Tensor):\n        results_ = [results]"
            yield "elif isinstance(results, dict):\n        results_ = results.values()"
            yield "else:\n        results_ = results"
        else:
            yield "results_ = results"
        yield _require(f"len(results_) == {count}", f"{spec.name} must return {count} tensors")
        for number, (pick, entry) in enumerate(zip(picks, spec.outputs.entries, strict=True)):
            order = permutation(entry)
            yield f"y{number} = results_[{pick}]" + (
                f".permute({_list(np.argsort(order))})" if order else ""
            )
            yield _require(
                f"rows == 1 or y{number}.size(0) == rows",
                f"{spec.name} must return a row for each sample",
            )
            yield f"y{number} = y{number}.reshape({self._shape(['-1'], f'y{number}')})"

    def _count(self, var: Var, known: set[str]) -> str:
        return " * ".join(["1", *(self.n[dim] for dim in var.dims if dim in known)])

    def _inferred(self) -> Lines:
        entries = self.spec.outputs.entries
        known = {*self.spec.inputs.dims, *self.spec.declared_sizes()}
        for number, entry in list(enumerate(entries)) * len(entries):
            lacking = {dim for var in members(entry) for dim in var.dims} - known
            if len(lacking) == 1:
                (dim,) = lacking
                rest = " + ".join(
                    ["0", *(self._count(v, known) for v in members(entry) if dim not in v.dims)]
                )
                each = " + ".join(self._count(v, known) for v in members(entry) if dim in v.dims)
                yield f"{self.n[dim]} = (y{number}.size(1) - ({rest})) // ({each})"
                known.add(dim)
        if unknown := [dim for dim in self.spec.outputs.dims if dim not in known]:
            raise ValueError(f"The lengths of {unknown} cannot be inferred. Give them in sizes.")

    def _unpacked(self, number: int, entry: Entry) -> Lines:
        counts = _list(self._count(var, set(self.n)) for var in members(entry))
        yield f"parts{number} = y{number}.split({counts}, 1)"
        for index, var in enumerate(members(entry)):
            out = f"out{self.spec.outputs.names.index(var.name)}"
            yield f"{out} = parts{number}[{index}].reshape({self._shape(var.dims, f'y{number}')})"
            if var.scaled or self.spec.missing in ("skip", "fill"):
                yield f"{out} = {out} if {out}.is_floating_point() else {out}.double()"
            yield (
                f"kind{out} = {out}.dtype"
                if var.dtype is None
                else f"kind{out} = {torch_dtype(var.dtype)}"
            )
            if var.scaled:
                mean, std = (
                    self._constant(scale, var, np.dtype("float64")) for scale in self._scales(var)
                )
                yield f"{out} = {out} * {std} + {mean}"
            yield from self._masked(out, var)
            yield f"{out} = {out}.to(kind{out})"

    def _masked(self, out: str, var: Var) -> Lines:
        if self.spec.missing not in ("skip", "fill"):
            return
        for name, x in self.x.items():
            dims = self.arguments[name].dims
            kept = [dim for dim in dims if dim in var.dims and self.spec.missing == "fill"]
            test = "all" if self.spec.missing == "fill" else "any"
            gap = f"{x}.isnan()" + "".join(
                f".{test}({1 + dims.index(d)})" for d in dims[::-1] if d not in kept
            )
            for axis in self.halo:
                gap += f".narrow({axis}, ({x}.size({axis}) - {out}.size({axis})) // 2, {out}.size({axis}))"
            yield f"{out} = {out}.masked_fill({self._onto(gap, kept, var.dims)}, float('nan'))"
