"""A model, with the names and scaling that tie it to data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
import xarray as xr

from ftorch_dask import _checks
from ftorch_dask._dask.layers import compute
from ftorch_dask._formats import model_file
from ftorch_dask._formats.archive import Archive
from ftorch_dask._plan import derivatives
from ftorch_dask._plan.boundaries import Boundary
from ftorch_dask._plan.outputs import declared
from ftorch_dask._plan.plan import Plan, make_plan
from ftorch_dask._plan.trees import map_nodes
from ftorch_dask._runtime.config import Options
from ftorch_dask._runtime.location import Location
from ftorch_dask._runtime.version import __version__
from ftorch_dask._saving.fortran import folded
from ftorch_dask._saving.storable import Seen, storable
from ftorch_dask._spec import spec_json
from ftorch_dask._spec.entries import Entry, members, permutation, tensor_dims
from ftorch_dask._spec.spec import Entries, Side, Spec
from ftorch_dask._trials.probe import try_gradient
from ftorch_dask.model import Model

Data = xr.Dataset | xr.DataArray
Names = Mapping[str, str] | None
StorageOptions = Mapping[str, Any] | None


class Parameterization:
    """A trained model, ready to be applied to xarray data.

    You name the dims that the model sees (core dims). Every other is batch, and Dask spreads it.

    Parameters
    ----------
    model : Model, or any source that Model takes
    inputs, outputs : Var, Concat, Stack or str, or a list or dict of them
        One entry for each argument of ``forward``, and one for each result. Dicts are for keyword
        arguments and dict results.
    sizes : dict, optional
        Lengths of core dims. One unknown length in each output tensor is inferred.
    coords : dict, optional
        Labels for a new dim, or those that the model expects on an input's dim. Data in another
        order is reordered for the model, and comes back in its own order.
    missing : {"propagate", "skip", "fill", "raise"}
        What to do with NaN: pass it to the model, leave those samples out, give the model 0 and
        mask the result, or stop.
    halo : dict, optional
        How many neighbours the model reads on each side, by horizontal dim. None for the whole dim.
        These dims are in no Var: they are the last axes of every tensor.
    align : int, default 1
        For a model that pools: tiles start at multiples of this.
    fixed_batch : int, optional
        For a model that takes exactly this many samples.
    name : str, optional
        For errors, task names and the result's attrs. By default, the model's.

    Examples
    --------
    >>> import torch
    >>> from ftorch_dask import Var
    >>> drag = Parameterization(torch.nn.Linear(3, 3), Var("u", "lev"), Var("drag", "lev"))
    >>> u = xr.DataArray(np.ones((2, 3, 5)), dims=("time", "lev", "x")).chunk(time=1)
    >>> drag(u).drag.chunks
    ((1, 1), (3,), (5,))
    """

    _seen: Seen = ({}, {})  # for exporting a module whose spec leaves some lengths open

    def __init__(
        self,
        model: Any,
        inputs: Entries,
        outputs: Entries,
        *,
        sizes: Mapping[str, int] | None = None,
        coords: Mapping[str, Any] | None = None,
        missing: str = "propagate",
        halo: Mapping[str, int | None] | None = None,
        align: int = 1,
        fixed_batch: int | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(halo, Mapping | None):
            raise TypeError(
                f"halo gives a width for each dim, as in {{'y': 1, 'x': 1}}, not {halo!r}."
            )
        self.model = Model(model)
        self._spec = Spec(
            name=name or self.model.name,
            inputs=Side.parse(inputs, "inputs"),
            outputs=Side.parse(outputs, "outputs"),
            sizes=dict(sizes or {}),
            coords={dim: np.array(labels) for dim, labels in dict(coords or {}).items()},
            missing=missing,
            halo=dict(halo or {}),
            align=align,
            fixed_batch=fixed_batch,
        )

    @property
    def name(self) -> str:
        return self._spec.name

    @overload
    def __call__(
        self, data: Data, *, rename: Names = None, boundary: Boundary = None, **run_options: Any
    ) -> xr.Dataset: ...

    @overload
    def __call__(
        self,
        data: xr.DataTree,
        *,
        rename: Names = None,
        boundary: Boundary = None,
        **run_options: Any,
    ) -> xr.DataTree: ...

    def __call__(
        self,
        data: Data | xr.DataTree,
        *,
        rename: Names = None,
        boundary: Boundary = None,
        **run_options: Any,
    ) -> xr.Dataset | xr.DataTree:
        """Apply the model. Dask in gives Dask out, with nothing computed.

        Compute or write the outputs together: each separate compute runs the model again.

        Parameters
        ----------
        data : Dataset, DataTree, or DataArray for a model of one variable
            A tree gives a tree, with a result at each node that has the inputs.
        rename : dict, optional
            From the spec's names, of inputs, outputs and dims, to those wanted here.
        boundary : dict, optional
            For each halo dim, by the data's name for it: "periodic", "edge", "reflect",
            "symmetric", a number, or "none".
        **run_options
            `device`, `batch_size`, `optimize`, `precision`, `threads` and `tile_size`. Their
            defaults are in Dask's config, under ``ftorch.``.
        """

        def call(node: Data) -> xr.Dataset:
            return self._labelled(self._plan(node, rename, boundary, run_options))

        if isinstance(data, xr.DataTree):
            return map_nodes(data, self._spec.renamed(rename or {}).inputs.names, call)
        return call(data)

    def jacobian(
        self, data: Data, of: str, wrt: str, *, rename: Names = None, **run_options: Any
    ) -> xr.DataArray:
        """Differentiate one output by one input, for each sample and in physical units.

        Parameters
        ----------
        data : Dataset or DataArray
        of, wrt : str
            The output and the input, by the data's names.
        rename, **run_options
            As for a call.

        Returns
        -------
        DataArray
            Over the batch dims, the core dims of `of`, and those of `wrt` with the suffix ``_in``.

        Examples
        --------
        >>> import torch
        >>> scheme = Parameterization(torch.nn.Tanh(), "u", "y")
        >>> scheme.jacobian(xr.DataArray([0.0], dims="x"), of="y", wrt="u").values
        array([1.])
        """
        plan = derivatives.plan_jacobian(self._plan(data, rename, None, run_options), of, wrt)
        return derivatives.label_jacobian(plan, self._differentiate(plan)[0], of, wrt)

    def vjp(
        self,
        data: Data,
        cotangents: xr.Dataset,
        wrt: str | Sequence[str] | None = None,
        *,
        rename: Names = None,
        boundary: Boundary = None,
        **run_options: Any,
    ) -> xr.Dataset:
        """The gradient of ``sum(cotangents * outputs)`` by each input, in physical units.

        `cotangents` holds some of the outputs, and is broadcast. `wrt` defaults to every
        floating-point input. Each gradient has its input's name and dims.
        """
        plan = derivatives.plan_vjp(
            self._plan(data, rename, boundary, run_options), cotangents, wrt
        )
        return derivatives.label_vjp(
            plan, self._differentiate(plan), self._provenance("gradients of")
        )

    def check(
        self, data: Data, *, rename: Names = None, boundary: Boundary = None, **run_options: Any
    ) -> _checks.Report:
        """Try a small sample of the data before a big job.

        Parameters
        ----------
        data, rename, boundary, **run_options
            As for a call.

        Returns
        -------
        Report
            Print it to read its `findings`. It is `ok` unless one of those is a problem.

        Examples
        --------
        >>> import torch
        >>> Parameterization(torch.nn.Tanh(), "u", "y").check(xr.DataArray([0.0], dims="x")).ok
        True
        """
        spec, options = self._spec.renamed(rename or {}), Options.read(**run_options)
        return _checks.check(spec, self.model._archive, data, boundary, options)

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write the model's own archive, with the spec among its extra files, for `load`.

        torch and FTorch still open the file, and run it *without* the spec's scaling. A module that
        TorchScript cannot compile is exported.

        Parameters
        ----------
        path : str or path
            A local path or an fsspec URL.
        storage_options : dict, optional
            For the URL's filesystem.
        """
        archive = storable(self.model._archive, self._spec, self._seen)
        Location.of(path, storage_options).replace(model_file.with_spec(archive, self._spec))

    def to_torchscript(
        self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None
    ) -> None:
        """Write plain TorchScript, for FTorch, with packing and scaling folded in.

        It takes and gives one tensor for each variable, (batch, *core dims, *halo dims), in the
        spec's order and in physical units.
        """
        archive = storable(self.model._archive, self._spec, self._seen)
        Location.of(path, storage_options).replace(folded(archive, self._spec))

    def _plan(self, data: Data, rename: Names, boundary: Boundary, options: dict[str, Any]) -> Plan:
        spec = self._spec.renamed(rename) if rename else self._spec
        plan = make_plan(spec, self.model._archive, data, boundary, Options.read(**options))
        own, lengths = self._spec, plan.sizes | plan.job.core_sizes
        dims = zip([*own.inputs.dims, *own.halo], [*spec.inputs.dims, *spec.halo], strict=True)
        dtypes = zip(own.inputs.variables, plan.job.input_fields, strict=True)
        self._seen = (
            {dim: lengths[theirs] for dim, theirs in dims},
            {var.name: plan.job.sources[field.array].dtype for var, field in dtypes},
        )
        return plan

    def _labelled(self, plan: Plan, keep: Sequence[str] | None = None) -> xr.Dataset:
        return plan.labelled(self._compute(plan), self._provenance("results of"), keep)

    def _provenance(self, what: str) -> dict[str, str]:
        # With no date, so that two calls give identical results.
        return {
            "ftorch_model": self.name,
            "ftorch_model_sha256": self.model.sha256,
            "ftorch_spec_sha256": spec_json.sha256(self._spec),
            "history": f"ftorch_dask {__version__}: {what} {self.name}",
        }

    def _compute(self, plan: Plan) -> list[Any]:
        return compute(
            plan.job, self.model._archive, self.model._on_cluster(), plan.arrays, plan.sizes
        )

    def _differentiate(self, plan: Plan) -> list[Any]:
        if not declared(plan.spec, plan.levels):
            try_gradient(plan.job, self.model._archive)
        return self._compute(plan)

    def __repr__(self) -> str:
        spec = self._spec
        lines = [f"<Parameterization {spec.name!r}>", f"Model:   {self.model!r}"]
        for title, side in (("Inputs:", spec.inputs), ("Outputs:", spec.outputs)):
            lines.append(title)
            for key, entry in zip(side.places, side.entries, strict=True):
                lines += _described(key, entry, spec)
        sizes = {dim: n for dim, (n, _) in spec.declared_sizes().items()}
        settings: dict[str, Any] = {
            "Sizes": sizes,
            "Coords": list(spec.coords),
            "Missing": spec.missing,
        }
        settings |= {
            "Halo": spec.halo,
            "Align": spec.align * (spec.align > 1),
            "Fixed batch": spec.fixed_batch,
        }
        return "\n".join(
            lines + [f"{key + ':':8} {value}" for key, value in settings.items() if value]
        )


def _described(key: object, entry: Entry, spec: Spec) -> list[str]:
    axes = ["batch", *tensor_dims(entry), *spec.halo]
    axes = [axes[axis] for axis in permutation(entry) or range(len(axes))]
    return [f"    {key}: ({', '.join(axes)})", *(f"        {var!r}" for var in members(entry))]


def load(
    path: str | os.PathLike[str], *, storage_options: StorageOptions = None
) -> Parameterization:
    """Read a file that `Parameterization.save` wrote. Loading any model can run code.

    Parameters
    ----------
    path : str or path
        A local path or an fsspec URL.
    storage_options : dict, optional
        For the URL's filesystem.

    Returns
    -------
    Parameterization
    """
    archive, arguments = model_file.read(Archive.read(path, storage_options))
    return Parameterization(archive, **arguments)
