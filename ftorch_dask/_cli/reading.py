"""Opening the command's inputs as one Dataset."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from ftorch_dask._spec.spec import Spec


def expand(patterns: Sequence[str]) -> list[Path]:
    """Absolute, since workers may have other working directories."""
    paths: list[Path] = []
    for pattern in patterns:
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if not found:
            raise FileNotFoundError(f"No local file or folder matches {pattern!r}.")
        paths += [Path(each).resolve() for each in found]
    return list(dict.fromkeys(paths))


def open_inputs(
    paths: Sequence[Path], spec: Spec, chunks: dict[str, Any], along: str | None
) -> xr.Dataset:
    _check_chunks(chunks)
    listings = [_listing(path) for path in paths]
    # With an input absent, keep every variable, so that the error can suggest a name.
    whole = {name for each in listings for name in each.variables} >= set(spec.inputs.names)
    parts = []
    for path, listing in zip(paths, listings, strict=True):
        unused = [name for name in listing.data_vars if whole and name not in spec.inputs.names]
        sizes = {dim: -1 if dim in spec.inputs.dims else "auto" for dim in listing.dims} | chunks
        parts.append(_open(path, chunks=sizes, drop_variables=unused))
    _check_units(paths, parts)
    data = _combined([part for part in parts if part.data_vars] or parts, along)
    if unknown := [dim for dim in chunks if dim not in data.dims]:
        raise ValueError(f"--chunks has {unknown}, but the inputs' dims are {list(data.dims)}.")
    # Opening chunks each file on its own, so a chunk that spans files is made here.
    return data.chunk(chunks) if len(parts) > 1 else data


def _check_chunks(chunks: dict[str, Any]) -> None:
    for dim, n in chunks.items():
        if n not in ("auto", -1) and not (isinstance(n, int) and n > 0):
            raise ValueError(f"--chunks takes a whole number, -1 or auto, not {dim}={n}.")


def _open(path: Path, **options: Any) -> xr.Dataset:
    options |= {"engine": "zarr", "consolidated": False} if path.is_dir() else {"engine": "netcdf4"}
    try:
        return xr.open_dataset(path, **options)
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"Cannot read {path} as NetCDF or Zarr: {error}") from error


def _listing(path: Path) -> xr.Dataset:
    """An input's names and dims, once it is known to be whole."""
    if path.suffix == ".partial":
        raise ValueError(f"{path} is the output of a run that did not finish.")
    with _open(path, mask_and_scale=False, decode_times=False, decode_timedelta=False) as listing:
        # The NetCDF library reads the missing end of a classic file as zeros.
        if _is_classic(path) and path.stat().st_size < _numeric_bytes(listing):
            raise ValueError(f"{path} is truncated: it is smaller than its variables.")
        return listing


def _numeric_bytes(data: xr.Dataset) -> int:
    return sum(each.nbytes for each in data.variables.values() if each.dtype.kind in "iuf")


def _is_classic(path: Path) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return file.read(3) == b"CDF"


def _check_units(paths: Sequence[Path], parts: Sequence[xr.Dataset]) -> None:
    """Joined data keeps the first file's label, whatever the others say."""
    seen: dict[Any, tuple[Any, Path]] = {}
    for path, part in zip(paths, parts, strict=True):
        for name, variable in part.variables.items():
            units = variable.attrs.get("units")
            first, where = seen.setdefault(name, (units, path))
            if units != first:
                raise ValueError(
                    f"{name!r} is in {first!r} in {where.name} but {units!r} in {path.name}. "
                    "Apply the model to each on its own."
                )


def _combined(parts: list[xr.Dataset], along: str | None) -> xr.Dataset:
    if len(parts) == 1 and not along:
        return parts[0]
    strict: dict[str, Any] = {
        "join": "exact",
        "compat": "equals",
        "combine_attrs": "drop_conflicts",
    }
    try:
        if along:
            if any(set(part.data_vars) != set(parts[0].data_vars) for part in parts):
                raise ValueError("--concat-dim needs the same variables in each")  # or NaN fills in
            stacked: Any = "minimal" if along in parts[0].dims else "all"
            return xr.concat(parts, along, data_vars=stacked, coords="different", **strict)
        joined: Any = xr.combine_by_coords(parts, data_vars="minimal", coords="different", **strict)
        return joined
    except ValueError as error:
        advice = "" if along else " To join them in the order given, pass --concat-dim."
        raise ValueError(
            f"The inputs do not fit together ({str(error).splitlines()[0]}).{advice}"
        ) from error
