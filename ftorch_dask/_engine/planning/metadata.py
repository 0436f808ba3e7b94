"""CF metadata: what places a result on Earth and in time, and says where it came from."""

import hashlib
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.highlevelgraph import HighLevelGraph

from ftorch_dask._grids.time_labels import is_time
from ftorch_dask._spec.horizontal import horizontal_axis

# Attributes that name other variables. xarray keeps them in `attrs` or, once decoded, `encoding`.
_OF_THE_GRID = ("grid_mapping", "cell_measures")
NEXT_VALUE = "ftorch_next_value_of"  # on a state output, which is valid a step after its label
BOUNDS = ("bounds", "climatology")
_REFERENCES = (*_OF_THE_GRID, *BOUNDS, "formula_terms", "ancillary_variables", "edges")
RANGES = ("actual_range", "valid_range", "valid_min", "valid_max")
_CAM = re.compile(r"CAM|EAM|E3SM Atmosphere")
_OF_THE_INPUT_ALONE = (
    "branded_variable branding_suffix cmor_version coordinates creation_date date_created "
    "date_issued date_modified external_variables file_name filename ftorch_run ftorch_seed "
    "ftorch_input_units id table_id TimeStamp timeStamp tracking_id uuid variable_id"
).split()


def result_attrs(given: Mapping[Any, Any], provenance: Mapping[str, str]) -> dict[Any, Any]:
    """Give the input's global attributes that still hold, with `provenance` and its history."""
    kept = {key: value for key, value in given.items() if key not in _OF_THE_INPUT_ALONE}
    return kept | dict(provenance) | {"history": with_line(kept, provenance["history"])}


def with_line(attrs: Mapping[Any, Any], line: str) -> Any:
    """Give the history in `attrs`, with one more line."""
    history = attrs.get("history", "")
    if isinstance(history, list):
        return [*history, line]
    return f"{str(history).rstrip()}\n{line}".lstrip()


def hashes(data: xr.Dataset, dims: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """Hash the labels of these dims, in the same way for any precision. Times are left out."""
    found = []
    for dim in dims:
        if dim in data.indexes and not is_time(dim, labels := data.variables[dim]):
            values = labels.values.astype("float32" if labels.dtype.kind in "iuf" else str)
            found.append((dim, hashlib.sha256(str(values.tolist()).encode()).hexdigest()[:10]))
    return tuple(found)


def projection(variable: xr.Variable) -> dict[Any, Any]:
    """Give the numbers that define a grid mapping, such as its pole. Other variables have none."""
    attrs = variable.attrs.items() if "grid_mapping_name" in variable.attrs else ()
    given = ((key, np.ravel(x)) for key, x in attrs if key != "_FillValue")
    return {key: x.astype("float32").tolist() for key, x in given if x.dtype.kind in "iuf"}


def references(variable: xr.Variable, keys: Sequence[str] = _REFERENCES) -> dict[str, list[str]]:
    """List the variables that each of these attributes names."""
    both = variable.encoding | variable.attrs
    texts = {key: both[key] for key in keys if isinstance(both.get(key), str)}
    # In "a: hyam b: hybm" the keys are roles. In a grid mapping they are variables too.
    return {
        key: re.sub(":" if key == "grid_mapping" else r"\S+\s*:", " ", text).split()
        for key, text in texts.items()
    }


def valid_range(variable: xr.Variable) -> tuple[float, float] | None:
    """Give the range that a decoded variable's attributes allow, in its decoded values."""
    attrs, encoding = variable.attrs, variable.encoding
    given = np.ravel(attrs.get("valid_range", ()))
    ends = given if len(given) == 2 else [attrs.get("valid_min"), attrs.get("valid_max")]
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    limits = [-np.inf, np.inf]
    for side, end in enumerate(np.ravel(np.asarray(each)) for each in ends):
        if end.size == 1 and end.dtype.kind in "iuf":
            if end.dtype.kind == "i" and str(encoding.get("_Unsigned")).lower() == "true":
                end = end.astype(stored).view(f"u{stored.itemsize}")
            # A float beside packed integers is unpacked already.
            packed = end.dtype.kind != "f" or stored.kind == "f"
            value = float(end[0]) * float(scale) + float(offset) if packed else float(end[0])
            limits[1 - side if packed and scale < 0 else side] = value
    return (limits[0], limits[1]) if np.isfinite(limits).any() else None


def unpack_range(variable: xr.Variable) -> None:
    """Restate a decoded variable's valid range in its decoded values, in place."""
    packed = {"scale_factor", "add_offset", "_Unsigned"} & set(variable.encoding)
    limits = valid_range(variable)
    if limits and (packed or variable.encoding.get("dtype", variable.dtype) != variable.dtype):
        variable.attrs = {key: x for key, x in variable.attrs.items() if key not in RANGES[1:]}
        ends = zip(("valid_min", "valid_max"), limits, strict=True)
        variable.attrs |= {key: variable.dtype.type(x) for key, x in ends if np.isfinite(x)}


def stale_ranges(parts: Iterable[Mapping[Any, Any]]) -> set[str]:
    """Name the ranges that need not hold for joined parts. Readers mask values by them."""
    first, *rest = parts
    valid = ((key, first.get(key), x.get(key)) for key in RANGES[1:] for x in rest)
    return {"actual_range", *(key for key, a, b in valid if not np.array_equal(a, b))}  # type: ignore[arg-type]


def _time_methods(variable: xr.Variable) -> list[str]:
    return re.findall(r"(?i)\btime\w*:(?: *\w+:)* *(\w+)", str(variable.attrs.get("cell_methods")))


def are_snapshots(data: xr.Dataset, names: Iterable[Hashable]) -> bool:
    """Tell whether these variables hold at their times' labels, whatever bounds those have."""
    if methods := {x for name in names for x in _time_methods(data.variables[name])}:
        return methods == {"point"}
    # CAM gives its snapshots bounds too, and tells them from means only by their lack of a method.
    return bool(_CAM.match(str(data.attrs.get("source"))))


def meaning(variable: xr.Variable) -> dict[str, str]:
    """Give the attributes besides units that say what a variable's numbers mean, if it has them."""
    stated = {key: str(variable.attrs.get(key, "")) for key in ("positive", "units_metadata")}
    stated["cell_methods"] = " ".join(_time_methods(variable))
    return {key: x.lower() for key, x in stated.items() if x}


def conflict(meanings: Iterable[Mapping[str, str]]) -> str | None:
    """Name an attribute by which the same number would mean something else in two parts."""
    keys = [key for key, _ in {pair for each in meanings for pair in each.items()}]
    return min((key for key in keys if keys.count(key) > 1), default=None)


def with_grid_variables(
    out: xr.Dataset,
    data: xr.Dataset,
    inputs: Sequence[str],
    shared: Collection[Hashable],
    keep: Sequence[str] | None,
) -> xr.Dataset:
    """Add the variables of `data` that locate a result, such as bounds and a grid mapping.

    The `shared` dims are those that the result has from `data`. A file gets all such variables, and
    those to `keep`. For a call, `keep` is None, and only those that can be coordinates are added.
    One that is a data variable in `data` then takes a suffix, or ``data["y"] = out.y`` would fail.
    """
    out, results, own = out.copy(), set(out.data_vars), set(out.dims) - set(shared)

    def within(name: Hashable) -> bool:
        return name in data.variables and set(data.variables[name].dims) <= set(shared)

    def fits(name: Hashable) -> bool:
        if keep is None:
            return within(name)
        return name in data.variables and not own & set(data.variables[name].dims)

    def alias(name: Hashable) -> str:
        taken = name in results or (keep is None and name in data.data_vars)
        return f"{name}_coord" if taken else str(name)

    if clash := [name for name in keep or () if not fits(name)]:
        raise ValueError(f"{clash} cannot be kept: the result has its own {own}. Rename that.")
    _inherit_grid(out, data, inputs, within)
    waiting = [*_unnamed_positions(out, data, within), *(keep or ())]
    waiting += named(out.variables.values(), fits)
    added: dict[str, xr.Variable] = {}
    for name in waiting:
        if alias(name) not in out.variables and alias(name) not in added:
            added[alias(name)] = variable = data.variables[name].copy(deep=False)
            waiting += [*named([variable], fits), *(d for d in variable.dims if d in data.indexes)]
    out = out.assign_coords(added)
    # dask.compute fuses a layer that only the model needs, even if it is a coordinate to return.
    for x in (x for x in out.coords.variables.values() if x.chunks):
        graph = HighLevelGraph.from_collections(f"unfused_{x.data.name}", {}, [x.data])
        x.data = da.Array(graph, x.data.name, x.chunks, meta=x.data)
    _repoint(out, {str(name): alias(name) for name in data.variables if fits(name)}, results)
    if keep is not None:  # CF has what an attribute names as a plain variable
        plain = {*named(out.variables.values()), *keep} & set(out.coords) - set(out.indexes)
        plain -= {n for n in plain if within(n) and horizontal_axis(attrs=out.variables[n].attrs)}
        out = out.reset_coords([name for name in out.coords if name in plain])
    unlimited = set(data.encoding.get("unlimited_dims") or ()) & set(shared)
    out.encoding = {"unlimited_dims": unlimited} if unlimited else {}
    return out


def grid_variables(data: xr.Dataset, inputs: Sequence[str]) -> set[Hashable]:
    """Name the variables that could place a result of these `inputs`."""
    given = [data.variables[name] for name in inputs if name in data.variables]
    names = {name for name, x in data.variables.items() if horizontal_axis(attrs=x.attrs)}
    names |= {*data.coords, *named(given, keys=_OF_THE_GRID)}
    while more := set(named([data.variables[n] for n in names if n in data.variables])) - names:
        names |= more
    return names


def without_absent(out: xr.Dataset) -> xr.Dataset:
    """Drop each attribute that names a variable which is not there."""
    out = out.copy()
    _repoint(out, {str(name): str(name) for name in out.variables}, set(out.data_vars))
    return out


def _inherit_grid(out: xr.Dataset, data: xr.Dataset, inputs: Sequence[str], fits: Any) -> None:
    """Give each result the grid mapping and cell measures of the first input that has them.

    Where only the inputs' attributes tell a mean from a snapshot, a result says which it is too.
    """
    bounded = (n for n, x in out.coords.variables.items() if references(x, ["bounds"]))
    points, assumed = are_snapshots(data, inputs), are_snapshots(data, ())
    clocks = [n for n in bounded if points != assumed and is_time(n, out.variables[n])]
    for variable in (out.variables[name] for name in out.data_vars):
        if clock := next((name for name in clocks if name in variable.dims), None):
            method = "point" if points else "mean (computed from means)"
            variable.attrs.setdefault("cell_methods", f"{clock}: {method}")
        dims = set(variable.dims)
        for given in (data.variables[name] for name in inputs):
            for key, names in references(given, _OF_THE_GRID).items():
                usable = all(fits(n) and set(data.variables[n].dims) <= dims for n in names)
                if usable and key not in references(variable):
                    place = "attrs" if key in given.attrs else "encoding"
                    getattr(variable, place)[key] = getattr(given, place)[key]


def _unnamed_positions(out: xr.Dataset, data: xr.Dataset, fits: Any) -> list[Hashable]:
    """Find latitudes and longitudes among the data variables, unless the result has its own."""
    known = {None, *(horizontal_axis(attrs=out.variables[name].attrs) for name in out.coords)}
    names = filter(fits, data.data_vars)
    return [n for n in names if horizontal_axis(attrs=data.variables[n].attrs) not in known]


def named(variables: Any, usable: Any = bool, keys: Any = _REFERENCES) -> Iterator[Hashable]:
    """Yield what these variables' attributes name, where all that one names is `usable`."""
    for variable in variables:
        for names in references(variable, keys).values():
            yield from names if all(map(usable, names)) else ()


def _repoint(out: xr.Dataset, aliases: Mapping[str, str], results: set[Hashable]) -> None:
    """Rewrite references with these `aliases`, in place, and drop those that lead nowhere."""
    # A result's own attrs may name another result.
    with_results = dict(aliases) | {str(name): str(name) for name in results}
    for name, variable in out.variables.items():
        if name not in out.indexes:  # xarray writes it anew
            variable.encoding.pop("coordinates", None)
        for key, names in references(variable, (*_REFERENCES, "coordinates")).items():
            known = with_results if name in results else aliases
            whole = all(known.get(each) in out.variables for each in names)
            word = r"[^\s:]+" if key == "grid_mapping" else r"[^\s:]++(?!\s*:)"
            for place in (each for each in (variable.attrs, variable.encoding) if key in each):
                if whole:
                    place[key] = re.sub(word, lambda x, known=known: known[x[0]], place[key])  # type: ignore[misc]
                else:
                    del place[key]
            # CF lets a coordinate have the name of a formula only beside that formula's terms.
            if key == "formula_terms" and not whole and "standard_name" in variable.attrs:
                variable.attrs.setdefault("long_name", variable.attrs.pop("standard_name"))
