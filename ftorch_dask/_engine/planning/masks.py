"""Land masks, for data that stores land as a number."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ftorch_dask._engine.kernel.chunk import namespace, unmask
from ftorch_dask._engine.planning.fills import FLOAT_FILL
from ftorch_dask._engine.planning.inputs import as_dataset, find_input
from ftorch_dask._grids.labels import format_labels, order_of
from ftorch_dask._grids.staggering import locate_faces, with_roms_dims
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

Mask = xr.DataArray | str | Mapping[str, xr.DataArray | str] | None


def masked(spec: Spec, data: Any, mask: Mask, *, targets: bool = False) -> Any:
    """Make the spec's inputs NaN where their mask is False, 0 or NaN. With `targets`, its outputs.

    Inputs that the data lacks are passed over, and coordinates stay as they are.
    """
    if mask is None:
        return data
    read = spec.without_derived_outputs() if targets else spec
    given, known = as_dataset(data, read), [*spec.inputs.names, *spec.outputs.names]
    listed = {var.name: var for var in read.outputs.variables if targets} | read.inputs.listings
    fields = {name: var for name, var in listed.items() if name in given.data_vars}
    by_input = isinstance(mask, Mapping)
    masks: Mapping[Any, Any] = mask if isinstance(mask, Mapping) else dict.fromkeys(fields, mask)
    if unknown := [name for name in masks if name not in known or name in given.coords]:
        raise OptionError(
            f"mask has the keys {unknown}, but must have the data's names for some of "
            f"{[name for name in known if name not in given.coords]}.",
            "mask",
        )
    dims = [*spec.core_dims, *spec.halo, *spec.staggered.values()]
    dims += [str(dim) for name in fields for dim in given.variables[name].dims]
    points, changed = {var.at for var in fields.values() if var.spatial}, {}
    for name in (name for name in fields if name in masks):
        var, values = fields[name], find_input(given, name, spec.name)
        found = _find_mask(spec, given, masks[name])
        at = var.at if by_input else _point_of(found.name, points)
        if (wet := _laid_over(spec, given, var, found, at, dims)) is not None:
            changed[name] = values.copy(deep=False, data=_with_land(values, wet))
        elif by_input:
            raise OptionError(f"{name!r} has {values.dims}, but its mask {found.dims}.", "mask")
    if isinstance(data, xr.DataArray):
        return data.copy(deep=False, data=changed.popitem()[1].data) if changed else data
    return given.assign(changed)


def _find_mask(spec: Spec, data: xr.Dataset, mask: Any) -> xr.DataArray:
    if isinstance(mask, str) and mask not in data.variables:
        names = list(map(str, data.variables))
        raise OptionError(f"mask names {mask!r}, but the data has only {names}.", "mask", mask)
    if not isinstance(mask, str | xr.DataArray):
        raise TypeError(
            "A mask is a DataArray, the name of one of the data's variables, or a dict of those by "
            f"input, and not a {type(mask).__name__}."
        )
    found = data[mask] if isinstance(mask, str) else mask
    alone = with_roms_dims(spec, found.reset_coords(drop=True).to_dataset(name="(mask)"))
    find_input(alone, "(mask)", spec.name)
    return alone["(mask)"].rename(found.name)


def _point_of(name: Hashable, points: Collection[str]) -> str:
    """Tell the grid point of a mask by its name, or else by the `points` that the inputs have."""
    if found := re.search(r"(?i)^([tuvf])_?mask|_([tuvf])$", str(name)):
        return (found[1] or found[2]).upper()
    return min(points) if len(points) == 1 else "T"


def _laid_over(
    spec: Spec, data: xr.Dataset, var: Var, mask: xr.DataArray, at: str, known: Collection[str]
) -> xr.Variable | None:
    """Give where an input has data, over some of its dims, or None if the mask is not about it.

    The mask lies `at` that grid point, unless its dims tell. It may have any of the `known` dims.
    """
    values = data.variables[var.name]
    on_faces = {dim for dim in spec.between(at) if dim not in spec.staggered.keys() & mask.dims}
    on_faces |= {dim for dim, face in spec.staggered.items() if face in mask.dims}
    faces = {spec.staggered.get(d, d): d for d in spec.between(var.at) if d not in on_faces}
    wanted = [faces.get(str(dim), dim) for dim in values.dims]
    wet = _matched(data, mask, {_nemo_index(dim): dim for dim in (*known, *wanted)})
    if wrong := [dim for dim in on_faces - set(spec.between(var.at)) if dim in wanted]:
        raise OptionError(
            f"The mask lies on the faces of {wrong[0]!r}, and {var.name!r} does not. Give the mask "
            "of the cells' centres, or a dict with a mask for each input.",
            "mask",
        )
    # A global mean or a 1-D latitude has no land, though the cells beside it may.
    outer = set(wet.dims) - set(spec.core_dims) or set(wet.dims)
    lacking = [dim for dim in wet.dims if dim not in wanted]
    if (outer and outer <= set(lacking)) or {*spec.halo, *spec.staggered.values()} & {*lacking}:
        return None
    wet = inside = wet.any(lacking) if lacking else wet
    for face, dim in ((face, dim) for face, dim in faces.items() if dim in wet.dims):
        n = data.sizes[dim]
        first, length = locate_faces(data, dim, face) if face != dim else (0, n)
        cells = np.arange(first, first + length + 1)
        wet = _both_sides(wet, dim, face, cells % n)
        inside = _both_sides(inside, dim, face, cells.clip(0, n - 1))
    if inside is wet:
        return wet
    # A face at an end has only one cell beside it. The boundary may join it to the other end's, or
    # to a fold, so unless the other end has data too, the face is land if it is stored as 0.
    return wet | (inside & (values != 0))


def _both_sides(wet: xr.Variable, dim: str, face: str, cells: np.ndarray) -> xr.Variable:
    """Mark each face between two of these `cells` that both have data."""
    both = wet.isel({dim: cells[:-1]}) & wet.isel({dim: cells[1:]})
    return xr.Variable([face if each == dim else each for each in both.dims], both.data)


def _nemo_index(dim: Hashable) -> str:
    """Give one name to the dims that NEMO's output and its mesh_mask.nc have for the same index."""
    return re.sub(r"^(depth[tuv]|nav_lev)$", "z", re.sub(r"^([xy])_grid_[TUVF]$", r"\1", str(dim)))


def _matched(data: xr.Dataset, mask: xr.DataArray, names: Mapping[str, Hashable]) -> xr.Variable:
    """Give a mask as booleans along the data's dims, whose `names` go by `_nemo_index`."""
    wet, dims = mask.variable.to_base_variable(), []
    for own, n in mask.sizes.items():
        dim, labels = names.get(_nemo_index(own)), mask.indexes.get(own)
        # A grid file has a time axis of one step, which stands for no date.
        dated = labels is not None and labels.dtype.kind not in "iuf"
        dated = dated or "since" in str(mask[own].attrs.get("units"))
        if n == 1 and (dim is None or (str(own).lower().startswith("time") and not dated)):
            wet = wet.isel({own: 0})
            continue
        fault = None
        if dim is None:
            fault = f"no input has that dim, only {list(names.values())}. Rename it, or select"
        elif n != data.sizes.get(dim, n):
            fault = f"the data has {data.sizes[dim]}. Cut both alike, or select"
        elif labels is not None and dim in data.indexes and not labels.equals(data.indexes[dim]):
            ours, theirs = np.asarray(labels), np.asarray(data.indexes[dim])
            if not np.array_equal(order_of(ours, theirs), np.arange(n)):  # type: ignore[arg-type]
                fault = (
                    f"they are labelled {format_labels(ours)}, and the data's "
                    f"{format_labels(theirs)}. Give it the data's, as with reindex_like, or select"
                )
        if fault:
            raise OptionError(f"The mask has {n} points along {own!r}, but {fault} one.", "mask")
        dims.append(dim)
    return xr.Variable(dims, ((wet != 0) & (wet < np.float64(FLOAT_FILL))).data)  # False for NaN


def _with_land(values: xr.Variable, wet: xr.Variable) -> Any:
    """Give a variable's array with NaN where it is not `wet`, in the chunks that it had."""
    array = values.data
    dtype = array.dtype if array.dtype.kind in "fc" else np.result_type(array.dtype, "float32")
    if values.chunks is None and wet.chunks is None:
        return _where(array, wet.set_dims(values.dims).data, dtype)
    array = da.asarray(array)
    chunks = dict(zip(values.dims, array.chunks, strict=True))
    blocks = wet.chunk({dim: chunks[dim] for dim in wet.dims}).set_dims(values.dims).data
    meta = da.utils.meta_from_array(array, dtype=dtype)
    return da.map_blocks(_where, array, blocks, dtype, meta=meta, token="masked")


def _where(values: Any, wet: Any, dtype: np.dtype) -> Any:
    xp = namespace(values)
    return xp.where(xp.asarray(wet), unmask(values), dtype.type("nan")).astype(dtype, copy=False)
