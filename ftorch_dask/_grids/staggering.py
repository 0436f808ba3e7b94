"""Staggered and reordered horizontal dims: from the data's form to the model's, and back."""

import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._grids.boundaries import Boundary, make_grid
from ftorch_dask._grids.geometry import MIRRORS, Component, Grid, Placement, Points
from ftorch_dask._grids.labels import required_order
from ftorch_dask._spec import units
from ftorch_dask._spec.horizontal import POINTS
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

# FV3 and MITgcm give a cell's number to its west and south faces.
_NUMBERED_FROM_THE_WEST = ("grid_x", "grid_y", "i_g", "j_g")
# Known models' names for the dims of centres and of faces.
_LAYOUTS = {
    "MOM6": {"x": ("xh", "xq"), "y": ("yh", "yq")},
    "MITgcm": {"x": ("XC", "XG"), "y": ("YC", "YG")},
    "MITgcm, by index": {"x": ("i", "i_g"), "y": ("j", "j_g")},
    "FV3": {"x": ("grid_xt", "grid_x"), "y": ("grid_yt", "grid_y")},
}


@dataclass(frozen=True)
class HorizontalDims:
    """Translates between the data's horizontal dims and the model's axes.

    Data on a C-grid has two dims for each axis, one of cell centres and one of faces. The model has
    one, named as the centres are. For each such axis, `staggers` has the first face's position (-1
    or 0) and the number of faces. `orders` has an index for each dim that the model takes in
    another order, and `sizes` are the data's.
    """

    spec: Spec
    grid: Grid
    staggers: Mapping[str, tuple[int, int]]
    orders: Mapping[str, Any]
    sizes: Mapping[Hashable, int]

    @classmethod
    def of(cls, spec: Spec, data: xr.Dataset, boundary: Boundary) -> "HorizontalDims":
        staggers = {dim: _locate_faces(data, dim, face) for dim, face in spec.staggered.items()}
        orders = {dim: _model_order(spec, data, dim) for dim in spec.halo if dim in spec.coords}
        orders = {dim: order for dim, order in orders.items() if order is not None}
        between = {dim for var in spec.outputs.variables for dim in spec.between(var.at)}
        leads = [dim for dim, (first, _) in staggers.items() if first and dim in between]
        grid = make_grid(spec, boundary, data, orders, leads)
        return cls(spec, grid, staggers, orders, data.sizes)

    def points(self, var: Var, *, output: bool = False) -> tuple[Points, ...]:
        """Say where an input's or an output's points lie along each halo dim."""
        found = []
        for halo in self.grid.halos:
            between, stored = halo.dim in self.spec.between(var.at), self.sizes[halo.dim]
            first, length = self.staggers.get(halo.dim, (0, stored)) if between else (0, stored)
            if output:
                length = int((length - stored + halo.size) * halo.scale)
                found.append(Points(first, length, between, halo.scale))
            else:
                padding = (halo.width or 0) * (halo.rules[0] == "valid")
                found.append(Points(first - padding, length, between))
        return tuple(found)

    def placements(self, variables: Mapping[str, xr.Variable]) -> dict[str, Placement]:
        """Place on the grid each input that `to_model` has prepared."""
        listings, found = self.spec.inputs.listings, {}
        for name, variable in variables.items():
            found[name] = Placement(
                dims=variable.dims,
                points=self.points(listings[name]),
                extent="window" if listings[name].spatial else "point",
                component=self._component(name, variables),
            )
            _require_cells(self.grid, name, found[name])
        return found

    def to_model(self, variable: xr.Variable) -> xr.Variable:
        """Rename a variable's dims of faces, and put its halo dims in the model's order."""
        variable = centred(self.spec, variable)
        picks = {dim: order for dim, order in self.orders.items() if dim in variable.dims}
        return variable.isel(picks) if picks else variable

    def to_data(
        self, placement: Placement, values: Any, attrs: Any = None, *first: str
    ) -> xr.Variable:
        """Undo `to_model` for a result, whose `values` may have extra dims that come `first`."""
        variable = xr.Variable((*first, *self.dims(placement)), values, attrs)
        back = {dim: x if isinstance(x, slice) else x.argsort() for dim, x in self.orders.items()}
        picks = {dim: order for dim, order in back.items() if dim in variable.dims}
        return variable.isel(picks) if picks else variable

    def dims(self, placement: Placement) -> tuple[Hashable, ...]:
        """Give the data's names for an array's dims."""
        pairs = zip(self.grid.halos, placement.points, strict=False)
        between = {halo.dim for halo, points in pairs if points.between}
        faces: dict[Any, str] = {k: v for k, v in self.spec.staggered.items() if k in between}
        return tuple(faces.get(dim, dim) for dim in placement.dims)

    def for_outputs(self, data: xr.Dataset) -> xr.Dataset:
        """Take the data's labels to the outputs' grid, where that is smaller, finer or coarser."""
        for halo in self.grid.halos:
            rules = halo.rules[:: -1 if halo.dim in self.orders else 1]
            low, high = ((halo.width or 0) * (rule == "valid") for rule in rules)
            dims = [x for x in (halo.dim, self.spec.staggered.get(halo.dim)) if x in data.dims]
            if low or high:
                data = data.isel(dict.fromkeys(dims, slice(low, -high or None)))
            if halo.scale != 1 and dims:
                data = self._regridded(data, dims, halo.scale)
        return data

    def _regridded(self, data: xr.Dataset, dims: list[Any], scale: Fraction | int) -> xr.Dataset:
        """Drop the variables along these dims, and label the new cells if that can be done."""
        labels = (
            _rescaled_labels(data.variables[dims[0]], scale) if dims[0] in data.indexes else None
        )
        # Keep one cell of each input, since its attributes name the grid mapping and measures.
        given = data[[name for name in self.spec.inputs.names if name in data.data_vars]]
        cell = given.isel(dict.fromkeys(dims, 0), missing_dims="ignore")
        data = data.drop_dims(dims).assign({name: x.variable for name, x in cell.items()})
        return data if labels is None else data.assign_coords({dims[0]: labels})

    def _component(self, name: str, variables: Mapping[str, xr.Variable]) -> Component | None:
        """Describe an input as a vector's component, if it is one and the grid turns vectors."""
        pair = next((pair for pair in self.spec.vectors or () if name in pair), None)
        if pair is None or not self.grid.turns_vectors:
            return None
        axis, other = self.grid.plane[1 - pair.index(name)], pair[1 - pair.index(name)]
        if not self.grid.faces:
            return Component(axis, None)
        own = variables[name]
        if other is None or set(variables[other].dims) != set(own.dims):
            raise ValueError(
                f"Across a face's edge {name!r} turns into its other component, so both must be "
                "inputs, with the same dims."
            )
        if units.conversion(name, own.attrs, variables[other].attrs.get("units")) != (1, 0):
            raise ValueError(f"{name!r} turns into {other!r} between faces: give them one unit.")
        return Component(axis, list(variables).index(other))


def _require_cells(grid: Grid, name: str, source: Placement) -> None:
    """Refuse an array that lacks cells which the model would read."""
    for halo, points in zip(grid.halos, source.points, strict=True):
        if points.between and "row on the pole" in halo.rules:
            raise ValueError(
                f"{name!r} lies between rows that end on a pole, which is not supported."
            )
    for axis, halo in enumerate(grid.halos):
        if source.extent != "window" or {*MIRRORS, "valid", "none"}.isdisjoint(halo.rules):
            continue
        low, high = (0 if rule == "none" else halo.width or 0 for rule in halo.rules)
        spans = [range(1)] * len(grid.halos)
        spans[axis] = range(-halo.lead - low, halo.size + high)
        regions = grid.regions(source.points, 0, spans)
        if halo.dim in source.dims and any(x.lacking for x in regions):
            staggered = source.points[axis].between or halo.lead
            cause = (
                "Staggered points need their last row on a fold, both rows on the poles, and to "
                "start east or north of the first cell for 'valid' or 'none'."
            )
            raise ValueError(
                f"{name!r} lacks cells along {halo.dim!r} that the boundary {halo.rules} "
                f"needs. {cause if staggered else 'The halo is wider than the grid.'}"
            )


def _locate_faces(data: xr.Dataset, centre: str, face: str) -> tuple[int, int]:
    """Give the first face's position, -1 if before the first centre or else 0, and the count.

    The dim's length, attributes, labels and name are all evidence, and must agree.
    """
    n = data.sizes[centre]
    length, title = data.sizes.get(face, n), f"{face!r}, the faces of {centre!r},"
    if length not in (n, n + 1):
        likely = "Put the centres first in rename." if length == n - 1 else "Were both cut alike?"
        raise ValueError(
            f"{title} has {length} points for {n}. It must have as many, or one more as symmetric "
            f"MOM6 does. {likely}"
        )
    evidence = {"its length": -1} if length > n else {}
    shift = data.variables[face].attrs.get("c_grid_axis_shift") if face in data.variables else None
    evidence |= (
        {"c_grid_axis_shift": -1 if float(shift) < 0 else 0} if shift and length == n else {}
    )
    if {centre, face} <= data.indexes.keys() and n > 1:
        x, edges = (data.variables[dim].values[:n] for dim in (centre, face))
        if {x.dtype.kind, edges.dtype.kind} <= set("iuf"):
            x, edges = x.astype(float), edges.astype(float)
            cells = np.median((edges - x)[:-1] / np.diff(x))
            # Equal labels are indices, and models differ on which face has its cell's index.
            evidence |= {"its labels": -1 if cells < 0 else 0} if cells else {}
            evidence |= {"its name": -1} if not cells and face in _NUMBERED_FROM_THE_WEST else {}
            if abs(cells) > 1.01:
                raise ValueError(
                    f"{title} is labelled {cells:.3g} cells away from them. Cut both dims alike, "
                    "or drop labels that are in other units."
                )
    if len(set(evidence.values())) > 1:
        sides = (f"{'before' if first else 'after'} by {why}" for why, first in evidence.items())
        raise ValueError(f"{title} starts {' the first centre, but '.join(sides)}. Correct that.")
    return next(iter(evidence.values()), 0), length


def _model_order(spec: Spec, data: xr.Dataset, dim: str) -> Any:
    """Give the index that puts a halo dim in the model's order, if it is not."""
    if (n := data.sizes[dim]) != len(spec.coords[dim]):
        raise ValueError(
            f"The data has {n} points along {dim!r}, but {spec.name} takes the "
            f"{len(spec.coords[dim])} in its coords."
        )
    if dim not in data.coords or data.variables[dim].dims != (dim,):
        return None
    order = required_order(spec, spec.inputs.names[0], dim, data.variables[dim].values)
    steps = set(np.diff(order).tolist())
    return None if steps <= {1} else slice(None, None, -1) if steps == {-1} else order


def _rescaled_labels(labels: xr.Variable, scale: Fraction | int) -> xr.Variable | None:
    """Give the centres of the new cells, if the old ones are evenly spaced."""
    x = labels.values
    if x.dtype.kind not in "iufMm" or len(x) < 2:
        return None
    x = x.astype(float if x.dtype.kind in "iuf" else f"{x.dtype.kind}8[ns]")
    step = (x[-1] - x[0]) / (len(x) - 1)
    if not step or not np.allclose((x - x[0]) / step, np.arange(len(x)), rtol=0, atol=0.01):
        return None
    centres = x[0] + step * ((np.arange(int(len(x) * scale)) + 0.5) / float(scale) - 0.5)
    attrs = {key: value for key, value in labels.attrs.items() if key != "actual_range"}
    return xr.Variable(labels.dims, centres, attrs)


def centred(spec: Spec, variable: xr.Variable) -> xr.Variable:
    """Give any dim of cell faces the name of its centres."""
    names: dict[Hashable, str] = {face: centre for centre, face in spec.staggered.items()}
    if names.keys().isdisjoint(variable.dims):
        return variable
    variable = variable.to_base_variable()
    variable.dims = tuple(names.get(dim, dim) for dim in variable.dims)
    return variable


def layout_advice(spec: Spec, dims: Collection[Hashable]) -> str | None:
    """Give advice for an error message, if these dims are those of a known model's grid."""
    if depths := sorted(str(dim) for dim in dims if dim in ("depthu", "depthv")):
        return (
            f"NEMO names the same levels deptht, depthu and depthv. Give them one name before "
            f"merging its files, as with .rename({depths[0]}='deptht')."
        )
    if any(re.fullmatch("[xy]_grid_[TUVF]", str(dim)) for dim in dims):
        return (
            "NEMO's x_grid_U, x_grid_V and so on are one index. Rename them all to x, and so for y."
        )
    for model, pairs in _LAYOUTS.items():
        if any(set(pair) <= set(dims) for pair in pairs.values()) and spec.halo:
            names = {axis: pairs[axis] for axis in "xy" if axis in spec.axes}
            return (
                f"That looks like the C-grid of {model}. Give each Var its point, as in at='U', "
                f"and pass rename={names}, with the spec's own names as the keys."
            )
    return None


def require_grid_point(spec: Spec, var: Var, variable: xr.Variable) -> None:
    """Refuse a variable whose horizontal dims are not those of its grid point."""
    horizontal = [dim for dim in variable.dims if dim in (*spec.halo, *spec.staggered.values())]
    if not (wrong := [dim for dim in horizontal if dim not in spec.halo_dims(var)]):
        return
    if not var.spatial:
        raise ValueError(f"{var.name!r} has spatial=False, but lies along {wrong}.")
    fitting = (at for at in POINTS if set(horizontal) <= set(spec.halo_dims(var.changed(at=at))))
    advice = f"It seems to need at={at!r}." if (at := next(fitting, None)) else ""
    raise ValueError(
        f"{var.name!r} is at {var.at}, whose dims are {spec.halo_dims(var)}, but it has "
        f"{horizontal}. {advice} A pair in rename is (centres, faces)."
    )
