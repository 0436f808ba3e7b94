"""What the file for Fortran takes and gives, as JSON among its extra files."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

from ftorch_dask._formats.archive import Archive
from ftorch_dask._spec.side import Side
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.variables import Var

FILE = "ftorch_dask_interface.json"


def listings(side: Side) -> dict[str, Var]:
    """Give each of the data's variables once, with the first dims and units that it was given."""
    found: dict[str, Var] = {}
    for var in side.variables:
        first = found.setdefault(var.name, var)
        found[var.name] = first.changed(units=first.units or var.units)
    return found


def describe(spec: Spec, sizes: Mapping[str, int], packed: bool) -> dict[str, Any]:
    def variables(side: Side) -> list[dict[str, Any]]:
        given = listings(side).values()
        keys = ("name", "dims", "units", "at", "spatial")
        return [{key: getattr(var, key) for key in keys} for var in given]

    return {
        "name": spec.name,
        "packed": packed,
        "arguments": variables(spec.inputs),
        "results": variables(spec.outputs),
        "sizes": dict(sizes) | ({"batch": int(spec.fixed_batch)} if spec.fixed_batch else {}),
        "coords": {dim: list(map(str, labels)) for dim, labels in spec.coords.items()},
        "halo": {dim: width and int(width) for dim, width in spec.halo.items()},
        "missing": spec.missing,
        "state": dict(spec.state),
    }


def text(archive: Archive) -> str | None:
    """Spell out the description in a file, if it has one."""
    with zipfile.ZipFile(io.BytesIO(archive.data)) as file:
        if not (names := [x for x in file.namelist() if x.partition("/")[2] == f"extra/{FILE}"]):
            return None
        record = json.loads(file.read(names[0]))
    sizes, lines = record["sizes"], [f"{record['name']!r} for Fortran, in physical units"]
    for side in ("arguments", "results"):
        lines.append(
            side.title() + ", flattened and joined as (batch, features)" * record["packed"] + ":"
        )
        for number, var in enumerate(record[side], 1):
            dims = ["batch", *var["dims"], *(record["halo"] if var.get("spatial", True) else ())]
            axes = ", ".join(f"{dim}={sizes[dim]}" if dim in sizes else dim for dim in dims)
            units = f" in {var['units']!r}" if var["units"] else ""
            point = f", at {var['at']}" if var.get("at", "T") != "T" else ""
            lines.append(f"    {number}: {var['name']!r} ({axes}){units}{point}")
    lines += [f"Order of {dim!r}: {x[0]} to {x[-1]}" for dim, x in record["coords"].items()]
    lines += [f"Pass {new!r} back as {old!r}" for new, old in record["state"].items()]
    lines += [f"Halo: {record['halo']}"] * bool(record["halo"])
    return "\n".join([*lines, f"Missing: {record['missing']}"])
