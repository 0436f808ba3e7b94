"""The record of a run, by which a later one tells whether it may go on with the output."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr
from dask.base import tokenize

from ftorch_dask._engine.job import Job
from ftorch_dask._io.archives.files import InputFile
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._workflows.rollout.graph import jobs_of

ATTRIBUTE = "ftorch_run"
VERSION = 3  # Releases 0.1 and 0.2 stated none. Seeds and means gave other numbers in those.
Record = dict[str, Any]
MODEL_ATTRIBUTES = ("ftorch_model_sha256", "ftorch_spec_sha256")
SEED = "ftorch_seed"


def describe(out: xr.Dataset, files: Sequence[InputFile], given: Mapping[str, Any]) -> Record:
    """Hash all that an encoded result depends on. What is `given` is known better by the caller.

    `settings` must match for a run to be resumed. Appended steps need only share the `calls` and
    the `models`, which the graph shows, since a DataArray has lost its result's attributes.
    """
    jobs = jobs_behind(out)
    calls = sorted({repr((x.options.precision, [halo.rules for halo in x.halos])) for x in jobs})
    stated: list[Any] = [dict(x.provenance) for x in jobs]
    models = sorted({repr([x.get(key) for key in (*MODEL_ATTRIBUTES, SEED)]) for x in stated})
    units = (json.loads(x.get("ftorch_input_units", "{}")) for x in [*stated, out.attrs])
    layout = [(n, x.dims, x.attrs, x.chunks or x.data) for n, x in out.variables.items()]
    # Dask names an array by how it is computed, and our readers' names follow the files.
    settings = given.get("settings") or [
        x.data.name for x in out.variables.values() if x.chunks is not None
    ]
    record = {
        "version": VERSION,
        "model": digest([out.attrs.get(name) for name in MODEL_ATTRIBUTES]),
        "inputs": digest(sorted(each.stamp for each in files)),
        "sources": dict(map(source, files)),
        "units": dict(pair for each in units for pair in each.items()),
        "levels": {d: x for job in jobs for d, x in job.level_hashes if d not in out.indexes},
    }
    record |= {"calls": digest(calls), "models": digest(models)} if jobs else {}
    meanings = dict(pair for job in jobs for pair in job.meanings) | given.get("meanings", {})
    own = {"settings": tokenize(settings, layout, out.attrs), "meanings": meanings}
    return record | dict(given) | own


def jobs_behind(out: xr.Dataset) -> list[Job]:
    return jobs_of(x.data for x in out.variables.values() if x.chunks is not None)


def source(file: InputFile) -> tuple[str, str]:
    """Give short hashes of a file's place and of its state, since a store may have thousands."""
    return digest(str(file.location))[:10], file.stamp[:10]


def stored(data: xr.Dataset) -> Record:
    return json.loads(data.attrs.get(ATTRIBUTE, "{}"))


def require_same(found: Record, record: Record, name: str) -> None:
    """Refuse to resume the output `name`, unless it was `found` with this run's record."""
    if found.get("version") != VERSION:
        cause = f"an earlier release started {name}, and its numbers may differ from this one's"
    elif "appended" in found:
        cause = f"steps have been appended to {name}, so it is no longer one run's result"
    elif part := next((x for x in ("model", "inputs") if found[x] != record[x]), None):
        cause = f"the {part} changed since {name} was started"
    elif any(found.get(x) != record.get(x) for x in ("settings", "zarr_format")):
        cause = f"the options changed since {name} was started"
        if "method" not in record:
            cause += (
                ", or the chunks or the computation did, or that cannot be told. It cannot for a "
                "random model with no seed, or for remote data that open_archive did not open"
            )
    else:
        return
    raise OptionError(f"Cannot resume: {cause}. To start again, pass overwrite=True.", "overwrite")


def digest(part: Any) -> str:
    return hashlib.sha256(json.dumps(part, sort_keys=True, default=str).encode()).hexdigest()[:16]
