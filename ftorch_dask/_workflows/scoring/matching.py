"""Matching predictions to the truth and its weights, by their labels. No field is computed."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ftorch_dask._engine.planning import inputs, metadata
from ftorch_dask._engine.planning.ensembles import MEMBER
from ftorch_dask._grids.labels import format_labels, order_of
from ftorch_dask._grids.time_labels import VALID_TIME, is_dated, is_time, read_times
from ftorch_dask._spec import units
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._workflows.weights import BAD_WEIGHTS, mean_weights

_STEPS = re.compile("(?i)(time_?)?steps?|lead(_?time)?|forecast_(period|hour)|fh(ou)?r|horizon")


class Field(NamedTuple):
    """One variable of some `models`, with its cells in the order of one, which it is `like`.

    `conversions` take the truth to each model's units. Cells are weighted by the product of the
    `factors`, binned by their `places`, and summed up as `wanted`. `source` is the truth as given.
    """

    like: xr.DataArray
    source: xr.Dataset
    units: str
    conversions: list[tuple[float, float]]
    models: dict[Hashable, xr.Variable]
    truth: xr.Variable
    factors: Sequence[xr.Variable] = ()
    places: Sequence[xr.Variable] = ()
    wanted: Mapping[str, Any] = {}

    def aligned(self, x: xr.Variable) -> xr.Variable:
        """Put a variable that lies as the truth does in the order of the predictions."""
        return _aligned(self.source.coords.to_dataset().assign(_=x)._, self.like, "the truth")

    def weighted(self, given: Any, over: Collection[Hashable]) -> "Field":
        """Add the weights. A DataArray is taken as it is, and names as --mean takes them."""
        like, true = self.like, self.source[self.like.name]
        if isinstance(given, str | list | tuple | None):
            names = [given] if isinstance(given, str) else list(given or ())
            for name in (name for name in names if name != "none"):
                if name not in self.source.variables:
                    raise OptionError(f"The truth has no {name!r} to weight by.", "weights")
                # A report pools the dims that are left, so named weights count along those too.
                over = [*over, *(d for d in self.source[name].dims if not is_time(d, None))]
            # Each forecast counts once, however far apart their starts or lead times are.
            valid = like.coords.get(VALID_TIME)
            if valid is not None and (valid.ndim > 1 or _clock(true, like)):
                dates = {
                    d
                    for d in true.dims
                    if d in like.dims and valid.variable.equals(like[d].variable)
                }
                over = [dim for dim in over if dim not in {*valid.dims} - dates]
            factors = self._named_weights(names, list(over))
        elif isinstance(given, xr.DataArray):
            factors = [_aligned(_labelled(given, true), _facing(given, like), "the weights")]
        else:
            raise TypeError(f"weights is a DataArray or a name, not {type(given).__name__}.")
        for x in (x.values for x in factors if x.chunks is None):
            # An ocean's own cell measures are NaN on land, which the pass itself allows.
            if (x < 0).any() or not (given is None or np.isfinite(x).all()):
                raise OptionError(BAD_WEIGHTS, "weights")
        return self._replace(factors=factors)

    def _named_weights(self, names: list[str], over: list[Hashable]) -> list[xr.Variable]:
        true = self.source[self.like.name]
        try:
            found = mean_weights(self.source, true.name, over, names)
        except OptionError:  # the truth may be uneven only in times that are not predicted
            timed = (d for d in true.indexes.keys() & self.like.indexes.keys() if is_time(d, None))
            cells = {d: _positions(self.like[d], true[d], "the truth") for d in timed if d in over}
            if all(np.array_equal(x, range(true.sizes[d])) for d, x in cells.items()):
                raise
            return self._replace(source=self.source.isel(cells))._named_weights(names, over)
        # A forecast looks up any that lie along the truth's time, which is not scored over.
        named = (self.source.variables[name] for name in names if name != "none")
        found += [x for x in named if {*x.dims} <= {*true.dims} - {*over}]
        return [*map(self.aligned, found)]


def matched(predicted: Any, truth: Any) -> list[Field]:
    """Pair each variable of one result, or of a dict of them, with the truth's of that name."""
    results = predicted if isinstance(predicted, dict) and predicted else {"predicted": predicted}
    if not all(isinstance(x, xr.Dataset | xr.DataArray) for x in (*results.values(), truth)):
        raise TypeError("Give a Dataset, a DataArray or a dict of them, and then the truth.")
    lone = None
    if isinstance(truth, xr.DataArray):
        lone = truth.name or getattr(predicted, "name", None) or "values"
        truth = truth.to_dataset(name=lone)
    keys = (*metadata.BOUNDS, "cell_measures", "grid_mapping")
    grid = set(metadata.named(truth.variables.values(), keys=keys))
    scored = [n for n, x in truth.items() if n not in grid and x.dtype.kind in "biuf"]
    found: dict[Hashable, dict[Hashable, xr.DataArray]] = {}
    for model, result in results.items():
        own = {lone or result.name: result} if isinstance(result, xr.DataArray) else result
        if not (common := [name for name in own if name in scored]):
            fault = f"{model!r} has {list(own)}, but the truth has none of those: it has {scored}."
            raise OptionError(f"{fault} Rename one side.", "rename")
        for name in common:
            found.setdefault(name, {})[model] = _labelled(own[name].rename(name), truth)
    return [_field(name, each, truth) for name, each in found.items()]


def _labelled(x: xr.DataArray, truth: xr.Dataset | xr.DataArray) -> xr.DataArray:
    """Give the truth's labels to dims that have none, or they would take another model's order."""
    bare = (d for d in x.dims if d not in x.coords and x.sizes[d] == truth.sizes.get(d))
    return x.assign_coords({dim: truth[dim].variable for dim in bare if dim in truth.indexes})


def _field(name: Any, results: dict[Hashable, xr.DataArray], truth: xr.Dataset) -> Field:
    true = inputs.find_input(truth, name, "score")
    if np.dtype(true.encoding.get("dtype", "f8")).kind != "f":  # the pass knows only floats' fill
        truth = truth.assign({name: true.copy(data=inputs.array_of(name, true))})
    members = {} if MEMBER in true.dims else {MEMBER: 0}  # a truth's own members are plain cells
    shapes = [x.isel(members, drop=True, missing_dims="ignore") for x in results.values()]
    # The fullest labels lead. A persistence forecast has valid times too, but only its starts'.
    like = max(shapes, key=lambda x: (getattr(x.coords.get(VALID_TIME), "ndim", -1), len(x.coords)))
    like, models = like.drop_vars(["model", "metric"], errors="ignore"), {}
    if not like.size or {"model", "metric"} & {name, *like.dims}:
        raise ValueError(f"{name!r} is empty, or uses the name 'model' or 'metric': {like.sizes}.")
    for (model, x), shape in zip(results.items(), shapes, strict=True):
        if shape.sizes != like.sizes:
            raise ValueError(
                f"{model!r} has {name!r} as {dict(shape.sizes)}, but another model has "
                f"{dict(like.sizes)}. Select the same cells of each, or broadcast a climatology."
            )
        if x.attrs.get(metadata.NEXT_VALUE) == name != true.attrs.get(metadata.NEXT_VALUE):
            raise ValueError(
                f"{name!r} is the state that each step makes, so it is valid one step after its "
                "label. Shift the truth back by a step, and give both another name."
            )
        if inputs.find_input(x.to_dataset(), name, "score").dtype.kind == "c":
            raise TypeError(f"{model!r} has a complex {name!r}. Score its two parts on their own.")
        models[model] = _aligned(x, _facing(x, like), repr(model), members)
    _require_whole_truth(like, truth[name])
    stated = [str(x.attrs.get("units") or "").strip() for x in (truth[name], *results.values())]
    if not (stated[0] or all(units.same_units(x, max(stated)) for x in stated if x)):
        raise ValueError(f"The models have {name!r} in {stated[1:]}. Give the truth its units.")
    like.attrs |= true.attrs | {"units": (common := next(filter(None, stated), ""))}
    conversions = [units.conversion(name, like.attrs, each) for each in stated[1:]]
    # The truth may hold its latitudes as data variables, which a call gives a suffix.
    sources = {x: str(x).removesuffix("_coord") for x in like.coords if x not in truth.coords}
    places = {x: truth.variables[own] for x, own in sources.items() if own in truth.variables}
    fitting = {each: x for each, x in places.items() if {*x.dims} <= {*true.dims}}
    placed = truth[name].assign_coords(fitting)
    return Field(like, truth, common, conversions, models, _aligned(placed, like, "the truth"))


def _require_whole_truth(like: xr.DataArray, true: xr.DataArray) -> None:
    """Refuse to repeat one level of the truth for all, or its start date for each lead time."""
    valid, clock = like.coords.get(VALID_TIME), _dates(true)
    if valid is not None and not clock and not {*valid.dims} & {*true.dims}:
        dates = (read_times(x) for x in true.coords.variables.values() if not x.ndim)
        ticks, wanted = [x.ticks for x in dates if x and x.calendar], read_times(valid.variable)
        if ticks and wanted and not any((wanted.ticks == x).all() for x in ticks):
            raise ValueError(f"The truth is of one date, which is not each {VALID_TIME!r}.")
    varying = {*true.coords, *true.dims} - {clock} | {*getattr(valid, "dims", ())}
    for name, x in ((name, like[name].variable) for name in (*like.coords, *like.dims)):
        unmatched = name not in varying and (name in like.dims or (valid is None and not x.ndim))
        times, counts = read_times(x), name in like.dims and _STEPS.fullmatch(str(name))
        lead = clock and unmatched and (not times.calendar if times else counts)
        if lead or (name in like.dims and name in true.coords and not true[name].ndim):
            raise ValueError(
                f"The truth would be the same at any {name!r}. Select the same cells of both, give "
                f"a forecast its {VALID_TIME!r}, or broadcast the truth if that is meant."
            )


def _facing(given: xr.DataArray, like: xr.DataArray) -> xr.DataArray:
    """Hide a forecast's valid times from weights or a baseline that lie along its own starts."""
    dates = _dates(given)
    along = dates in like.dims and _dates(like[dates].reset_coords(drop=True))
    return like.drop_vars(VALID_TIME, errors="ignore") if along and dates != VALID_TIME else like


def _clock(given: xr.DataArray, like: xr.DataArray) -> Hashable:
    """Name the dates in which to look up a forecast's valid times, unless both are forecasts."""
    valid, own = like.coords.get(VALID_TIME), given.coords.get(VALID_TIME)
    if valid is None or VALID_TIME in like.dims or (own is not None and own.sizes == valid.sizes):
        return None
    return None if valid.ndim > 1 and {*valid.dims} <= {*given.dims} else _dates(given)


def _dates(given: xr.DataArray) -> Hashable:
    names = (x for x in (VALID_TIME, *given.dims, *given.coords) if x in given.coords)
    times = ((x, read_times(given[x].variable)) for x in names if given[x].ndim == 1)
    return next((name for name, x in times if x and x.calendar), None)


def _aligned(given: xr.DataArray, like: xr.DataArray, role: str, own: Any = ()) -> xr.Variable:
    """Take the cells of `like` from an array, in that order, and leave its `own` dims alone."""
    dated = given[clock].dims if (clock := _clock(given, like)) else ()
    for dim in (dim for dim in given.dims if dim not in (*dated, *own)):
        if dim in given.indexes and dim in like.indexes and dim in like.dims:
            same = given.indexes[dim].equals(like.indexes[dim])
            if not (same and _one_scale(like[dim], given[dim])):
                given = given.isel({dim: _positions(like[dim], given[dim], role)})
        elif given.sizes[dim] != like.sizes.get(dim):
            raise ValueError(
                f"{like.name!r} is predicted as {dict(like.sizes)}, which does not fit "
                f"{dict(given.sizes)} in {role}. Rename, select or broadcast along {dim!r}."
            )
    # Columns often have no labels but their latitudes, and a selected level leaves only a scalar.
    for name in given.coords.keys() & like.coords.keys() - {MEMBER, *given.indexes}:
        ours, theirs = like[name].variable, given[name].variable
        alike = ours.sizes == theirs.sizes and not {*dated} & {*theirs.dims}
        if alike and not _same(ours, theirs.set_dims(ours.dims)):
            raise ValueError(f"There is another {name!r} in {role}. If that is meant, drop it.")
    if not clock:
        return given.variable
    index = _positions(like[VALID_TIME], given[clock], role)
    x = given.variable.to_base_variable()
    if index.ndim < 2:
        return x.isel({dated[0]: index})
    # A start at a time, since Dask would put all the points of a 2-D index in a few huge chunks.
    x = x if x.chunks else x.chunk({dim: "auto" if dim in dated else -1 for dim in x.dims})
    return xr.Variable.concat([x.isel({dated[0]: row}) for row in index], index.dims[0])


def _one_scale(*labels: Any) -> bool:
    """Tell whether equal numbers mean the same in two coordinates. One may state no units."""
    (a, first), (b, second) = ((x.attrs.get("units"), x.attrs.get("calendar")) for x in labels)
    if all(map(is_dated, labels)):
        return a == b and first == second
    return not (a and b) or units.same_units(a, b)


def _same(ours: xr.Variable, theirs: xr.Variable) -> bool:
    comparable = _one_scale(ours, theirs)
    if comparable and ours.equals(theirs):  # which reads nothing if they are one lazy array
        return True
    if (a := read_times(ours)) and (b := read_times(theirs)):
        return a.comparable(b) and np.array_equal(a.ticks, b.ticks, equal_nan=True)
    floats = ours.dtype.kind == theirs.dtype.kind == "f"  # one may have been stored as float32
    return bool(comparable and floats and np.allclose(ours.data, theirs.data, 2.4e-7, 0, True))


def _positions(wanted: xr.DataArray, found: xr.DataArray, role: str) -> xr.Variable:
    """Find each wanted label. Only along time may there be others beside them."""
    ours, theirs = read_times(wanted.variable), read_times(found.variable)
    if ours and theirs and not ours.comparable(theirs):
        raise ValueError(f"{found.name!r} has another calendar in {role}, or only one has dates.")
    if not ((ours and theirs) or _one_scale(wanted, found)):
        raise ValueError(f"{found.name!r} has other units in {role}. Convert or relabel one.")
    a, b = (ours.ticks, theirs.ticks) if ours and theirs else (wanted.values, found.values)
    if not pd.Index(b).is_unique:
        raise ValueError(f"{found.name!r} repeats a label in {role}. Use drop_duplicates.")
    timed = theirs or is_time(found.name, found.variable)
    index = pd.Index(b).get_indexer(np.ravel(a)) if timed else order_of(a, b)
    if index is None or (index < 0).any():
        absent = wanted.values if index is None else np.unique(wanted.values.ravel()[index < 0])
        raise ValueError(
            f"{wanted.name!r} has {format_labels(absent)} in the prediction, but "
            f"{format_labels(found.values)} in {role}. Select, interpolate or relabel one of them."
        )
    return xr.Variable(wanted.dims, index.reshape(wanted.shape))
