"""Staggered and reordered horizontal dims: from the data's form to the model's, and back."""

import difflib
import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import xarray as xr

from ftorch_dask._grids.boundaries import Boundary, make_grid
from ftorch_dask._grids.geometry import MIRRORS, Component, Grid, Placement, Points
from ftorch_dask._grids.labels import lat_lon_names, on_sphere, required_order
from ftorch_dask._spec import units
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.horizontal import POINTS
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

# Which face has its cell's index: the west or south one (-1), or the east or north one (0).
_NUMBERING = {r"grid_[xy]|[ij]_g|.*_stag": -1, r"[xy]q|xi_u|eta_v|[xy]_grid_[UVF]": 0}
# The same, for models that store one face for each cell. A cut of any other may start at either.
_ONE_FACE_A_CELL = {r"[ij]_g|[XY]G": -1, r"[xy]_grid_[UVF]": 0}
# ROMS has names of its own for these dims at each point.
_ROMS_TWINS = {"eta_u": "eta_rho", "xi_v": "xi_rho", "xi_psi": "xi_u", "eta_psi": "eta_v"}
# Attributes and scalars that say where a grid starts and ends, and how large its cells are.
_EXTENT = (
    r"(geo_?|affine_)?transform|geospatial_(lat|lon|bounds).*|.*_(grid_dimension|patch_.*)"
    r"|domain_(size|position).*|grib_(n[xyij]|numberofpoints|.*gridpoint.*)|(west|east|south|north)"
    r"ernmost_.*"
)
_SPACING = (
    r"r?d[xy]|res|(?!t).*resolution|(grid_?|cell_?|pixel_?)(spacing|size)"
    r"|grib_(d[xy]|.*increment).*"
)
# Known models' names for the dims of centres and of faces.
_LAYOUTS = {
    "MOM6": {"x": ("xh", "xq"), "y": ("yh", "yq")},
    "MITgcm": {"x": ("XC", "XG"), "y": ("YC", "YG")},
    "MITgcm, by index": {"x": ("i", "i_g"), "y": ("j", "j_g")},
    "FV3": {"x": ("grid_xt", "grid_x"), "y": ("grid_yt", "grid_y")},
    "ROMS": {"x": ("xi_rho", "xi_u"), "y": ("eta_rho", "eta_v")},
    "WRF": {"x": ("west_east", "west_east_stag"), "y": ("south_north", "south_north_stag")},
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
        staggers = {dim: locate_faces(data, dim, face) for dim, face in spec.staggered.items()}
        orders = {dim: _model_order(spec, data, dim) for dim in spec.halo if dim in spec.coords}
        orders = {dim: order for dim, order in orders.items() if order is not None}
        between = {dim for var in spec.outputs.variables for dim in spec.between(var.at)}
        leads = [dim for dim, (first, _) in staggers.items() if first and dim in between]
        grid = make_grid(spec, boundary, data, orders, leads)
        for halo in (halo for halo in grid.halos if "periodic" in halo.rules):
            if halo.dim in staggers and staggers[halo.dim][1] < halo.size:
                raise ValueError(
                    f"{spec.staggered[halo.dim]!r} lacks the face where the ends of {halo.dim!r} "
                    f"meet. ROMS has a ghost cell at each end: drop those, with isel({halo.dim}="
                    "slice(1, -1))."
                )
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
        return variable.isel(self.orders, missing_dims="ignore") if self.orders else variable

    def to_data(
        self, placement: Placement, values: Any, attrs: Any = None, *first: str
    ) -> xr.Variable:
        """Undo `to_model` for a result, whose `values` may have extra dims that come `first`."""
        variable = xr.Variable((*first, *self.dims(placement)), values, attrs)
        back = {dim: x if isinstance(x, slice) else x.argsort() for dim, x in self.orders.items()}
        return variable.isel(back, missing_dims="ignore") if back else variable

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
                data = _without(data, _EXTENT)
            if halo.scale != 1:
                data = self._regridded(data, dims, halo.scale) if dims else data
                data = _without(data, f"{_EXTENT}|{_SPACING}")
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


def _without(data: xr.Dataset, pattern: str) -> xr.Dataset:
    """Drop the attributes and scalars of these names, which would describe the inputs' grid."""
    stale = re.compile(pattern, re.IGNORECASE).fullmatch
    scalars = [name for name, x in data.coords.items() if not x.ndim and stale(str(name))]
    data = data.drop_vars(scalars).copy()
    for each in list[Any]([data, *data.variables.values()]):
        each.attrs = {key: value for key, value in each.attrs.items() if not stale(str(key))}
    return data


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
                "start east or north of the first cell, and reach the last, for 'valid' or 'none'."
            )
            raise ValueError(
                f"{name!r} lacks cells along {halo.dim!r} that the boundary {halo.rules} "
                f"needs. {cause if staggered else 'The halo is wider than the grid.'}"
            )


def locate_faces(data: xr.Dataset, centre: str, face: str) -> tuple[int, int]:
    """Give the first face's position, -1 if before the first centre or else 0, and the count.

    The dim's length, attributes, labels and name are all evidence, and must agree.
    """
    n = data.sizes[centre]
    length, title = data.sizes.get(face, n), f"{face!r}, the faces of {centre!r},"
    if abs(length - n) > 1:
        raise ValueError(
            f"{title} has {length} points for {n}. It must have as many, one more as symmetric "
            "MOM6 does, or one fewer as ROMS does. Were both cut alike?"
        )
    evidence = {"its length": -1 if length > n else 0} if length != n else {}
    shift = data.variables[face].attrs.get("c_grid_axis_shift") if face in data.variables else None
    if shift and length == n:
        evidence["c_grid_axis_shift"] = -1 if float(shift) < 0 else 0
    if cells := _offset(data, centre, face):
        evidence["its labels"] = -1 if cells < 0 else 0
        if abs(cells) > 1.01:
            raise ValueError(
                f"{title} is labelled {cells:.3g} cells away from them. Cut both dims alike, "
                "or drop labels that are in other units."
            )
    # Equal labels are indices, and models differ on which face has its cell's index.
    for names, first in (_NUMBERING if cells == 0 else _ONE_FACE_A_CELL).items():
        if re.fullmatch(names, face) and not cells and not shift and length <= n:
            evidence["its name"] = first
    if len(set(evidence.values())) > 1:
        sides = (f"{'before' if first else 'after'} by {why}" for why, first in evidence.items())
        raise ValueError(f"{title} starts {' the first centre, but '.join(sides)}. Correct that.")
    # A dim that the data lacks, or along which a number is merely broadcast, is ours to place.
    arrays = ((x.get_axis_num(face), x) for x in data.variables.values() if face in x.dims)
    if not evidence and any(x.chunks or x.data.strides[i] for i, x in arrays):
        raise ValueError(
            f"{title} has as many points, and nothing says on which side of them it lies. Label "
            f"both dims, or give {face!r} a coordinate with the attribute c_grid_axis_shift: -0.5 "
            "for west or south, or 0.5 for east or north."
        )
    return next(iter(evidence.values()), 0), length


def _offset(data: xr.Dataset, centre: str, face: str) -> float | None:
    """Measure by how many cells each face lies past the centre of its index, if labels tell."""
    lines = []
    if {centre, face} <= data.indexes.keys():
        lines = [data.variables[dim].values[:, None] for dim in (centre, face)]
        lines = [x.astype(float) for x in lines if x.dtype.kind in "iuf"]
    if len(lines) < 2:  # so take the middle row of any latitudes and longitudes
        lines, pairs = [], lat_lon_names(data, lazy=False)
        for dim, other in ((centre, face), (face, centre)):
            found = ([data.variables[name] for name in pair] for pair in pairs)
            for pair in [x for x in found if dim in x[0].dims and other not in x[0].dims][:1]:
                middle = {each: n // 2 for each, n in pair[0].sizes.items() if each != dim}
                lat, lon = (x.isel(middle).values[:, None] for x in pair)
                lines.append(on_sphere(lat, lon, pair[0].attrs))
    if len(lines) < 2 or (n := min(len(lines[0]) - 1, len(lines[1]))) < 1:
        return None
    steps, offsets = np.diff(lines[0], axis=0)[:n], lines[1][:n] - lines[0][:n]
    cells = np.ma.masked_invalid((offsets * steps).sum(1)) / (steps * steps).sum(1)
    return round(float(np.ma.median(cells)), 2) if cells.count() else None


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
    return _with_dims(variable, {face: centre for centre, face in spec.staggered.items()})


def _with_dims(variable: xr.Variable, names: Mapping[Any, str]) -> xr.Variable:
    if names.keys().isdisjoint(variable.dims):
        return variable
    variable = variable.to_base_variable()
    variable.dims = tuple(names.get(dim, dim) for dim in variable.dims)
    return variable


def with_roms_dims(spec: Spec, data: xr.Dataset) -> xr.Dataset:
    """Give ROMS's dims for one index one name, where the spec uses that name."""
    used = {*spec.halo, *spec.staggered.values()}
    known = _ROMS_TWINS.items()
    twins = {old: new for old, new in known if old in data.dims and {old, new} & used == {new}}
    if not twins:
        return data
    for old, new in twins.items():
        if {old, new} <= data.indexes.keys() and not data.indexes[old].equals(data.indexes[new]):
            raise ValueError(f"{old!r} and {new!r} are one index, so cut both dims alike.")
    data = data.drop_vars(twins, errors="ignore")
    moved = {
        key: _with_dims(x, twins) for key, x in data.variables.items() if twins.keys() & x.dims
    }
    return data.drop_vars(moved).assign(moved).set_coords([x for x in moved if x in data.coords])


def require_face_dims(spec: Spec, data: xr.Dataset) -> None:
    """Refuse a dim of faces that the data lacks, where it seems to have them by another name."""
    layouts = [pair for pairs in _LAYOUTS.values() for pair in pairs.values()]
    for centre, face in spec.staggered.items():
        spare = data.sizes.keys() - {*spec.halo, *spec.staggered.values(), *spec.core_dims}
        alike = [str(d) for d in spare if abs(data.sizes[d] - data.sizes.get(centre, -1)) <= 1]
        usual = [d for d in alike if (centre, d) in layouts]
        meant = usual or difflib.get_close_matches(face, alike)
        if face not in data.dims and meant:
            raise OptionError(
                f"rename has {face!r} for the faces of {centre!r}, but the data has no such dim. "
                f"Did you mean {meant[0]!r}?",
                "rename",
            )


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
