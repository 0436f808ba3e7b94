"""A model, with the names and scaling that connect it to data."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch
import xarray as xr

from ftorch_dask import _checks
from ftorch_dask._checks.findings import Report
from ftorch_dask._engine.graph.layers import compute
from ftorch_dask._engine.planning import make_plan
from ftorch_dask._engine.planning.masks import Mask, masked
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._io import model_file
from ftorch_dask._io.fortran.source import export_fortran
from ftorch_dask._io.location import Location
from ftorch_dask._io.torchscript_export import export_torchscript
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec import horizontal
from ftorch_dask._spec.arguments import Entries, EntryList
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.outputs import Outputs, linked
from ftorch_dask._spec.spec import Spec, spec_as_html, spec_as_text
from ftorch_dask._workflows import gradients
from ftorch_dask._workflows.rollout.graph import run_rollout
from ftorch_dask._workflows.rollout.planning import plan_rollout
from ftorch_dask._workflows.training import scaling
from ftorch_dask._workflows.training.batches import Batches
from ftorch_dask._workflows.trees import map_nodes
from ftorch_dask.model import Model

Data = xr.Dataset | xr.DataArray
Names = Mapping[str, str | tuple[str, str]] | None
StorageOptions = Mapping[str, Any] | None


class Parameterization:
    """A trained model, ready to be applied to xarray data.

    You name the dims that the model sees (core dims). Every other is batch, and Dask spreads it.

    Parameters
    ----------
    model : Model, any source that Model takes, or None
        With None it is a spec to train with, and `replace` gives it its model later.
    inputs, outputs : Var, Concat, Stack or str, or a list or dict of them
        One entry for each argument of ``forward``, and one for each result. Dicts are for keyword
        arguments and dict results. An input may also be a Const, or a list of entries for an
        argument that is a list of tensors. A Derived among the outputs takes no result.
    sizes : dict, optional
        Lengths of core dims. One unknown length in each output tensor is inferred.
    coords : dict, optional
        Labels for a new dim, or those that the model expects on an input's or a halo's dim. Data in
        another order is reordered for the model, and comes back in its own order.
    missing : {"propagate", "skip", "fill", "raise"}
        What to do with NaN: pass it to the model, leave those samples out, give the model 0 and
        mask the result, or stop.
    halo : dict, optional
        How many neighbours the model reads on each side, by horizontal dim. None keeps the dim
        whole, and "auto" measures the model for this and for `align`. These dims are in no Var:
        they are the last axes of every tensor.
    align : int or dict, default 1
        For a model that pools: tiles start at multiples of this. A dict gives it by dim.
    allow_seams : bool, default False
        Accept a halo or `align` that is too small or cannot be measured, so that results may depend
        on the chunks and tiles. Their attrs say so.
    vectors : list of (str, str), optional
        The inputs that are x and y components along the grid's axes. A fold, a pole or `Faces`
        needs this, if only as ``[]``. None stands for a component that the model does not take.
    scale : float or dict, default 1
        How many times finer the outputs' grid is: a whole number, or one over it. The halo counts
        the inputs' cells.
    fixed_batch : int, optional
        For a model that takes exactly this many samples.
    state : dict, optional
        For a model with memory: from an output to the input that it is at the next step of a
        `rollout`.
    keep_dropout : bool, default False
        Switch dropout on, for Monte Carlo dropout. All else stays in evaluation mode. Without this,
        a model whose dropout is on is refused.
    name : str, optional
        For errors, task names and the result's attrs. By default, the model's.

    Notes
    -----
    It is immutable. Each argument can be read back, as the attribute of its name, and `replace`
    gives a copy with others.

    Examples
    --------
    >>> from ftorch_dask import Var
    >>> drag = Parameterization(torch.nn.Linear(3, 3), Var("u", "lev"), Var("drag", "lev"))
    >>> u = xr.DataArray(np.ones((2, 3, 5)), dims=("time", "lev", "x")).chunk(time=1)
    >>> drag(u).drag.chunks
    ((1, 1), (3,), (5,))
    """

    __slots__ = ("_given", "_model", "_spec")

    def __init__(
        self,
        model: Any,
        inputs: Entries,
        outputs: Entries,
        *,
        sizes: Mapping[str, int] | None = None,
        coords: Mapping[str, Any] | None = None,
        missing: str = "propagate",
        halo: Mapping[str, int | Literal["auto"] | None] | None = None,
        align: int | Mapping[str, int] = 1,
        allow_seams: bool = False,
        vectors: Sequence[tuple[str | None, str | None]] | None = None,
        scale: float | Mapping[str, float] = 1,
        fixed_batch: int | None = None,
        state: Mapping[str, str] | None = None,
        keep_dropout: bool = False,
        name: str | None = None,
    ) -> None:
        if not isinstance(halo, Mapping | None):
            raise TypeError(
                f"halo gives a width for each dim, as in {{'y': 1, 'x': 1}}, not {halo!r}."
            )
        model = None if model is None else Model(model)
        widths: dict[str, Any] = dict(halo or {})
        auto = [dim for dim, width in widths.items() if isinstance(width, str) and width == "auto"]
        if auto and not model:
            raise ValueError(
                "A halo of 'auto' needs a model to measure. It need not be trained yet."
            )
        self._given = {"name": name, "halo": widths, "align": copy.copy(align)}
        sides = linked(EntryList.parse(inputs, "inputs"), Outputs.parse(outputs, "outputs"))
        self._spec = Spec(
            name or (model.name if model else "parameterization"),
            *sides,
            sizes=dict(sizes or {}),
            coords={dim: np.array(labels) for dim, labels in dict(coords or {}).items()},
            missing=missing,
            halo=widths | dict.fromkeys(auto, 0),
            align=copy.copy(align),
            allow_seams=allow_seams,
            vectors=horizontal.vector_pairs(vectors),
            scale=copy.copy(scale),
            fixed_batch=fixed_batch,
            state=dict(state or {}),
            keep_dropout=keep_dropout,
        )
        signature = self._spec.inputs.signature
        self._model = model and Model(model_file.fitting_arguments(model._archive, signature))
        if auto:
            self._spec = model_file.with_measured_halo(self._spec, self._archive, auto)

    model = property(lambda self: self._model)
    name = property(lambda self: self._spec.name)
    inputs = property(lambda self: self._spec.inputs.given())
    outputs = property(lambda self: self._spec.outputs.given())
    sizes = property(lambda self: dict(self._spec.sizes))
    coords = property(lambda self: {dim: x.copy() for dim, x in self._spec.coords.items()})
    missing = property(lambda self: self._spec.missing)
    halo = property(lambda self: dict(self._spec.halo))
    align = property(lambda self: copy.copy(self._spec.align))
    allow_seams = property(lambda self: self._spec.allow_seams)
    vectors = property(lambda self: None if (x := self._spec.vectors) is None else list(x))
    scale = property(lambda self: copy.copy(self._spec.scale))
    fixed_batch = property(lambda self: self._spec.fixed_batch)
    state = property(lambda self: dict(self._spec.state))
    keep_dropout = property(lambda self: self._spec.keep_dropout)

    def replace(self, **arguments: Any) -> Parameterization:
        """Return a copy with other values for some of its arguments.

        Parameters
        ----------
        **arguments
            Any of those of `Parameterization`. A halo of "auto" is measured again for the copy.

        Returns
        -------
        Parameterization
            The copy. This one is unchanged.

        Examples
        --------
        >>> Parameterization(None, "u", "y").replace(model=torch.nn.Tanh(), missing="skip").name
        'Tanh'
        """
        own = {name: getattr(self, name) for name in inspect.signature(Parameterization).parameters}
        own["name"] = self._given["name"]
        # "auto" stays so in a copy that has a model, to be measured again. That is cached.
        if arguments.get("model", self.model) is not None and "halo" not in arguments:
            own |= self._given
        return Parameterization(**own | arguments)

    @overload
    def __call__(self, data: Data, **options: Any) -> xr.Dataset: ...
    @overload
    def __call__(self, data: xr.DataTree, **options: Any) -> xr.DataTree: ...

    def __call__(
        self,
        data: Data | xr.DataTree,
        *,
        rename: Names = None,
        boundary: Boundary = None,
        mask: Mask = None,
        **run_options: Any,
    ) -> xr.Dataset | xr.DataTree:
        """Apply the model. Dask in gives Dask out, with nothing computed.

        Compute or write the outputs together: each separate compute runs the model again.

        Parameters
        ----------
        data : Dataset, DataTree, or DataArray for a model of one variable
            A tree gives a tree, with a result at each node that has the inputs.
        rename : dict, optional
            From the spec's names, of inputs, outputs and dims, to those wanted here. On a staggered
            grid, a halo dim takes a pair: the data's dims for the cells' centres and faces.
        boundary : dict or Faces, optional
            For each halo dim, by the data's name for it: "periodic", "edge", "reflect",
            "symmetric", a number, "fold-T", "fold-F", "pole", "valid" or "none", or a pair of
            those for the low and high ends.
        mask : DataArray, str or dict, optional
            True or non-zero where there is data. Elsewhere an input counts as NaN. It may be the
            name of one of the data's variables, or a dict that gives each input its own.
        **run_options
            `device`, `batch_size`, `optimize`, `precision`, `threads` and `tile_size`. Their
            defaults are in Dask's config, under ``ftorch.``. For a random model, `seed` makes each
            random number depend only on the seed and on its element's label along each dim, and
            `members` runs so many draws, along a new first dim, "member".

        Returns
        -------
        Dataset or DataTree
            A variable for each output, with the data's coordinates. It is lazy if the data is.

        Examples
        --------
        >>> rectify = Parameterization(torch.nn.ReLU(), "u", "y")
        >>> data = xr.Dataset({"U": ("x", [-1.0, 2.0])})
        >>> rectify(data, rename={"u": "U"}).y.values
        array([0., 2.])
        """
        if isinstance(data, xr.DataTree):
            call = partial(self, rename=rename, boundary=boundary, mask=mask, **run_options)
            return map_nodes(data, self._spec.renamed(rename).inputs.names, call)
        plan = _checks.enforce(self._plan(data, rename, boundary, mask, **run_options))
        return plan.labelled(compute(plan.job, plan.archive, plan.arrays, plan.sizes))

    def rollout(
        self,
        data: Data,
        dim: str,
        *,
        initial: xr.Dataset | Mapping[str, Any] | None = None,
        steps: int | None = None,
        tendencies: Mapping[str, str] | None = None,
        dt: Any = None,
        every: int = 1,
        final: bool = False,
        rename: Names = None,
        boundary: Boundary = None,
        mask: Mask = None,
        **run_options: Any,
    ) -> Any:
        """Step the model along a dim, carrying its `state` and advancing inputs by its tendencies.

        Parameters
        ----------
        data : Dataset or DataArray
            Each step reads its own date, or else its index, from the inputs that have `dim`. The
            others are constant.
        dim : str
            The dim to step along, such as time.
        initial : Dataset or dict, optional
            Where each state or advanced input starts, if not from the data's first step. A dict
            may hold numbers. If it has a date, the run starts there. With dates along a dim of its
            own, each start reads its own forcing, and `dim` counts lead times.
        steps : int, optional
            How many to take. By default, as many as the data has.
        tendencies : dict, optional
            From an output to the input that it advances, by forward Euler and minding its units.
        dt : float or timedelta, optional
            The time step, in seconds. Where `dim` has dates or lead times, it comes from them.
        every : int, default 1
            Keep only steps 0, `every`, twice that and so on.
        final : bool, default False
            Also give the state after the last step, to be the `initial` of the next segment.
        rename, boundary, mask, **run_options
            As for a call, with `seed` and `members`. All other names are the data's.

        Returns
        -------
        Dataset, or a pair of them
            Always lazy. Along `dim` it has each step's outputs, and each advanced input as that
            step was given it. With `final` the pair is that result and the state.

        Examples
        --------
        >>> counter = Parameterization(torch.nn.Identity(), "x", "rate")
        >>> growth = {"tendencies": {"rate": "x"}, "dt": 1, "initial": {"x": 1}}
        >>> counter.rollout(xr.Dataset(), "time", steps=4, **growth).x.values
        array([1., 2., 4., 8.], dtype=float32)
        """
        call = self._spec.renamed(rename), self._archive, data, boundary
        stepping = {"initial": initial, "steps": steps, "tendencies": tendencies, "dt": dt}
        stepping |= {"mask": mask, "dim": dim, "every": every, "final": final}
        return run_rollout(plan_rollout(*call, Options.read(**run_options), **stepping))

    @overload
    def jacobian(self, data: Data, of: str, wrt: str, **options: Any) -> xr.DataArray: ...
    @overload
    def jacobian(
        self, data: Data, of: Sequence[str], wrt: Sequence[str], **options: Any
    ) -> xr.Dataset: ...

    def jacobian(
        self,
        data: Data,
        of: Sequence[str],
        wrt: Sequence[str],
        *,
        rename: Names = None,
        mask: Mask = None,
        **run_options: Any,
    ) -> Data:
        """Differentiate outputs by inputs, for each sample and in physical units.

        Parameters
        ----------
        data : Dataset or DataArray
            The inputs at which to differentiate.
        of, wrt : str or list of str
            The outputs and the inputs, by the data's names.
        rename, mask, **run_options
            As for a call.

        Returns
        -------
        DataArray or Dataset
            A block lies over the batch dims, the core dims of its output, and those of its input
            with the suffix ``_in``. Two names give that block. A list gives a Dataset of them, with
            names like ``heating_by_T``.

        Examples
        --------
        >>> scheme = Parameterization(torch.nn.Tanh(), "u", "y")
        >>> scheme.jacobian(xr.DataArray([0.0], dims="x"), of="y", wrt="u").values
        array([1.])
        >>> list(scheme.jacobian(xr.DataArray([0.0], dims="x"), of=["y"], wrt=["u"]))
        ['y_by_u']
        """
        return gradients.jacobian(self._plan(data, rename, None, mask, **run_options), of, wrt)

    def vjp(
        self,
        data: Data,
        cotangents: xr.Dataset,
        wrt: str | Sequence[str] | None = None,
        *,
        rename: Names = None,
        boundary: Boundary = None,
        mask: Mask = None,
        **run_options: Any,
    ) -> xr.Dataset:
        """Differentiate ``sum(cotangents * outputs)`` by each input, in physical units.

        Parameters
        ----------
        data : Dataset or DataArray
            The inputs at which to differentiate.
        cotangents : Dataset
            Weights for some of the outputs, by the data's names. They are broadcast.
        wrt : str or list of str, optional
            The inputs to differentiate by. By default, every floating-point one.
        rename, boundary, mask, **run_options
            As for a call.

        Returns
        -------
        Dataset
            A gradient for each of `wrt`, with that input's name and dims.

        Examples
        --------
        >>> scheme = Parameterization(torch.nn.Tanh(), "u", "y")
        >>> scheme.vjp(xr.DataArray([0.0], dims="x"), xr.Dataset({"y": 3.0})).u.values
        array([3.])
        """
        plan = self._plan(data, rename, boundary, mask, **run_options)
        return gradients.vjp(plan, cotangents, wrt)

    def check(
        self,
        data: Data,
        *,
        rename: Names = None,
        boundary: Boundary = None,
        mask: Mask = None,
        **run_options: Any,
    ) -> Report:
        """Try a small sample of the data before a big job.

        Parameters
        ----------
        data, rename, boundary, mask, **run_options
            As for a call.

        Returns
        -------
        Report
            Print it to read its `findings`. It is `ok` unless one of those is a problem.

        Examples
        --------
        >>> Parameterization(torch.nn.Tanh(), "u", "y").check(xr.DataArray([0.0], dims="x")).ok
        True
        """
        spec, options = self._spec.renamed(rename), Options.read(**run_options)
        return _checks.report(spec, self._archive, data, boundary, mask, options)

    def out_of_range(self, data: Data, *, rename: Names = None, mask: Mask = None) -> xr.Dataset:
        """Flag the values that lie outside their input's `training_range`. The model is not run.

        Parameters
        ----------
        data, rename, mask
            As for a call.

        Returns
        -------
        Dataset
            Booleans for each input with a range, over the batch dims and its core dims, and lazy
            if the data is. NaN, and levels that the model does not see, are False.

        Examples
        --------
        >>> from ftorch_dask import Var
        >>> spec = Parameterization(None, Var("T", training_range=(180, 320)), "y")
        >>> spec.out_of_range(xr.DataArray([15.0, 288.0], dims="x"))["T"].values
        array([ True, False])
        """
        spec, archive = self._spec.renamed(rename), self.model and self._archive
        return scaling.out_of_range(spec, archive, masked(spec, data, mask))

    def fit_scaling(
        self, data: Data, method: str = "standard", *, rename: Names = None, mask: Mask = None
    ) -> Parameterization:
        """Fit scaling and training ranges, level by level, in one pass over the data.

        It works in float64, and skips NaN.

        Parameters
        ----------
        data : Dataset or DataArray
            The inputs, and any outputs that are to be fitted.
        method : {"standard", "range"}
            Whether `std` is the standard deviation, with ``ddof=0``, or the maximum less the
            minimum.
        rename, mask
            As for a call.

        Returns
        -------
        Parameterization
            Each variable that had neither `mean` nor `std` has both, of its values after any
            transform, unless its `dtype` is an integer. Each input has a `training_range`.

        Examples
        --------
        >>> Parameterization(None, "T", "y").fit_scaling(xr.DataArray([280, 290], dims="x")).inputs
        Var('T', mean=285.0, std=5.0, training_range=(280.0, 290.0))
        """
        spec = scaling.fitted(self._spec, rename, data, method, mask)
        return self.replace(inputs=spec.inputs.given(), outputs=spec.outputs.given())

    def batches(
        self,
        data: xr.Dataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        buffer: int | str = "256 MiB",
        rename: Names = None,
        boundary: Boundary = None,
        mask: Mask = None,
    ) -> torch.utils.data.IterableDataset:
        """Give training data as the tensors that the model takes, and those that it should return.

        Parameters
        ----------
        data : Dataset
            With the model's own inputs and outputs. It may be larger than memory.
        batch_size : int
            Samples in a batch. The last, of each DataLoader worker, may have fewer.
        shuffle : bool, default False
            Give each epoch another order.
        seed : int, optional
            Makes the orders repeat from run to run.
        buffer : int or str, default "256 MiB"
            The memory in which samples are mixed, for all of a DataLoader's workers together.
        rename, boundary, mask
            As for a call.

        Returns
        -------
        IterableDataset
            Of ``(inputs, targets)``, two tuples. Each pass over it has every sample once, or in a
            process group this rank's share. Give a DataLoader ``batch_size=None``.

        Examples
        --------
        >>> data = xr.Dataset({"u": ("x", [1.0, 2, 3]), "y": ("x", [4.0, 5, 6])})
        >>> list(Parameterization(None, "u", "y").batches(data, 2))[0]
        ((tensor([1., 2.]),), (tensor([4., 5.]),))
        """
        call = self._spec.renamed(rename), self.model and self._archive, data, boundary, mask
        return Batches(*call, size=batch_size, shuffle=shuffle, seed=seed, buffer=buffer)

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write the model's own archive, with the spec among its extra files, for `load`.

        torch and FTorch still open the file, and run it *without* the spec's scaling. A module that
        TorchScript cannot compile is exported, and so is each of the spec's functions.

        Parameters
        ----------
        path : str or path
            A local path or an fsspec URL.
        storage_options : dict, optional
            For the URL's filesystem.

        Examples
        --------
        >>> Parameterization(torch.nn.Tanh(), "u", "y").save("memory://scheme.fd.pt")
        """
        Location.of(path, storage_options).replace(model_file.write(self._archive, self._spec))

    def to_fortran(
        self,
        folder: str | os.PathLike[str],
        name: str | None = None,
        *,
        dtype: str = "float64",
        ccpp: bool = False,
        draw_dims: tuple[str, str] = ("time", "ncol"),
    ) -> list[Path]:
        """Write a column model as source for a Fortran host, which then needs no libtorch.

        The module has ``<name>_run`` and ``<name>_self_test``, and its first comment lists the
        arguments. A column gets the same bits as in a call on data of this `dtype`.

        Parameters
        ----------
        folder : str or path
            Where to write ``<name>.f90``, ``<name>_kernel.c`` and ``<name>_kernel.h``.
        name : str, optional
            The module's name. By default it is made from the Parameterization's.
        dtype : {"float64", "float32"}
            Of the host's arrays. The model keeps its own.
        ccpp : bool, default False
            Also write ``<name>.meta``. Each variable then needs `units`, and a "standard_name" in
            its `attrs`.
        draw_dims : (str, str), default ("time", "ncol")
            For a model that draws: the offline data's dims that `step` and `column` are labels of.

        Returns
        -------
        list of Path
            The files.

        See Also
        --------
        to_torchscript : For a model that has a halo, or is not fused.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     files = Parameterization(torch.nn.Tanh(), "u", "y").to_fortran(folder, "drag")
        >>> [file.name for file in files]
        ['drag.f90', 'drag_kernel.h', 'drag_kernel.c']
        """
        return export_fortran(self._archive, self._spec, folder, name, dtype, ccpp, draw_dims)

    def to_torchscript(
        self,
        path: str | os.PathLike[str],
        *,
        packed: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write plain TorchScript, for FTorch, with all of the spec folded in.

        It takes each of the data's variables once, in the order first named, and gives each output.
        They are (batch, *core dims, *halo dims), whole and in the spec's units. ``ftorch-dask
        inspect`` lists them.

        Parameters
        ----------
        path : str or path
            A local path or an fsspec URL.
        packed : bool, default False
            Take one (batch, features) tensor and give one, with those variables flattened and
            joined.
        storage_options : dict, optional
            For the URL's filesystem.

        Examples
        --------
        >>> from ftorch_dask import Var
        >>> scheme = Parameterization(torch.nn.ReLU(), Var("T", mean=250, std=20), "y")
        >>> scheme.to_torchscript("memory://scheme.ftorch.pt")
        >>> Model("memory://scheme.ftorch.pt").forward([torch.tensor([290.0])])[0].tolist()
        [2.0]
        """
        data = export_torchscript(self._archive, self._spec, packed)
        Location.of(path, storage_options).replace(data)

    @property
    def _archive(self) -> ModelArchive:
        if self.model is None:
            raise ValueError(
                "This Parameterization has no model. Give it one with .replace(model=...)."
            )
        return self.model._archive

    def _plan(
        self,
        data: Data,
        rename: Names = None,
        boundary: Boundary = None,
        mask: Mask = None,
        **run_options: Any,
    ) -> Plan:
        spec, options = self._spec.renamed(rename), Options.read(**run_options)
        return make_plan(spec, self._archive, masked(spec, data, mask), boundary, options)

    def __repr__(self) -> str:
        return spec_as_text(self._spec, repr(self.model))

    def _repr_html_(self) -> str:
        return spec_as_html(self._spec, repr(self.model))


def load(
    path: str | os.PathLike[str], *, storage_options: StorageOptions = None
) -> Parameterization:
    """Read a file that `Parameterization.save` wrote.

    A model is a program, so load only those that you trust.

    Parameters
    ----------
    path : str or path
        A local path or an fsspec URL.
    storage_options : dict, optional
        For the URL's filesystem.

    Returns
    -------
    Parameterization
        With the spec and the weights that were saved.

    See Also
    --------
    Model : For a plain TorchScript or ``.pt2`` file, which has no spec.

    Examples
    --------
    >>> Parameterization(torch.nn.Tanh(), "u", "y", name="drag").save("memory://drag.fd.pt")
    >>> load("memory://drag.fd.pt").name
    'drag'
    """
    archive, arguments = model_file.read(ModelArchive.read(path, storage_options))
    return Parameterization(archive, **arguments)
