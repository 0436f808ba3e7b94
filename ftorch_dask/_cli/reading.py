"""Opening the command's inputs as one Dataset."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from ftorch_dask._base.spec import Spec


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
    parts = [_open(path, spec, chunks) for path in paths]
    _check_units(paths, parts)
    data = _combined([part for part in parts if part.data_vars] or parts[:1], along)
    if unknown := [dim for dim in chunks if dim not in data.dims]:
        raise ValueError(f"--chunks has {unknown}, but the inputs' dims are {list(data.dims)}.")
    # Opening chunks each file on its own, so a chunk that spans files is made here.
    return data.chunk(chunks) if len(parts) > 1 else data


def _open(path: Path, spec: Spec, chunks: dict[str, Any]) -> xr.Dataset:
    """One input, with no variable that the model does not take."""
    how: dict[str, Any] = (
        {"engine": "zarr", "consolidated": False} if path.is_dir() else {"engine": "netcdf4"}
    )
    try:
        with xr.open_dataset(path, **how) as peek:
            names, dims = set(peek.variables), list(peek.dims)
            unused = [name for name in peek.data_vars if name not in spec.inputs.names]
    except (OSError, ValueError, KeyError) as error:
        raise ValueError(f"Cannot read {path} as NetCDF or Zarr: {error}") from error
    if bad := {
        dim: n
        for dim, n in chunks.items()
        if n != "auto" and not (isinstance(n, int) and (n > 0 or n == -1))
    }:
        raise ValueError(f"--chunks takes a whole number, -1 or auto for each dim, not {bad}.")
    sizes = {dim: chunks.get(str(dim), -1 if dim in spec.inputs.dims else "auto") for dim in dims}
    data = xr.open_dataset(path, chunks=sizes, **how)
    # With an input absent, keep them all, so that the error can suggest a name.
    return data.drop_vars(unused) if names >= set(spec.inputs.names) else data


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
            stacked: Any = "minimal" if along in parts[0].dims else "all"
            return xr.concat(parts, along, data_vars=stacked, coords="different", **strict)
        joined: Any = xr.combine_by_coords(parts, data_vars="minimal", coords="different", **strict)
        return joined
    except ValueError as error:
        advice = "" if along else " To join them in the order given, pass --concat-dim."
        raise ValueError(
            f"The inputs do not fit together ({str(error).splitlines()[0]}).{advice}"
        ) from error
