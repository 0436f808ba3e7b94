"""The model file: a model's own archive, with the spec as one more extra file."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from typing import Any

from ftorch_dask._io import storing
from ftorch_dask._models.formats.archive import SPEC_MEMBER, Archive
from ftorch_dask._spec import spec_json
from ftorch_dask._spec.spec import Spec

VERSION = 2
_END, _END_BYTES = b"PK\x05\x06", 22  # the record that ends a zip file


def write(archive: Archive, spec: Spec) -> bytes:
    """Make a model file."""
    archive = storing.storable_model(archive, spec)
    spec = storing.with_stored_functions(spec, ("function", "transform", "inverse"))
    model = {"name": archive.name, "sha256": archive.sha256}
    record = {"version": VERSION, "model": model, "spec": spec_json.encode(spec)}
    buffer = io.BytesIO(archive.data)
    with zipfile.ZipFile(buffer, "a") as file:
        root = file.namelist()[0].partition("/")[0]
        file.filelist = [info for info in file.filelist if not _is_spec(info)]
        file.NameToInfo.pop(f"{root}/{SPEC_MEMBER}", None)
        # Append after the old directory, not over it: the model's bytes, and so its hash, survive.
        file.start_dir = len(archive.data)
        file.writestr(zipfile.ZipInfo(f"{root}/{SPEC_MEMBER}"), spec_json.dumps(record))
    return buffer.getvalue()


def read(whole: Archive) -> tuple[Archive, dict[str, Any]]:
    """The model, and the other arguments of its Parameterization."""
    found = find_spec(whole)
    if found is None:
        raise ValueError(
            f"{whole.name} is a plain model with no spec in it. Describe its variables with "
            "ftorch_dask.Parameterization(...), and write that with .save()."
        )
    text, offset = found
    try:
        record = json.loads(text)
        if record["version"] <= VERSION:
            return _model(whole, offset, **record["model"]), spec_json.decode(
                record["spec"], len(text)
            )
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise ValueError(
            f"The spec in {whole.name} is damaged ({error!r}). Save it again."
        ) from error
    raise ValueError(
        f"{whole.name} has format version {record['version']}, which is newer than this "
        f"ftorch_dask reads ({VERSION}). Upgrade ftorch_dask."
    )


def find_spec(archive: Archive) -> tuple[bytes, int] | None:
    """The spec's text, and where in the archive it starts."""
    with zipfile.ZipFile(io.BytesIO(archive.data)) as file:
        # Cut short, a file would still open at the older directory, and with any older spec.
        if not archive.data[-_END_BYTES - len(file.comment) :].startswith(_END):
            raise ValueError(f"{archive.name} is truncated or damaged. Copy or save it again.")
        info = next(filter(_is_spec, file.infolist()), None)
        return (file.read(info), info.header_offset) if info else None


def has_spec(archive: Archive) -> bool:
    if archive.format == "pickle":
        return False
    with zipfile.ZipFile(io.BytesIO(archive.data)) as file:
        return any(map(_is_spec, file.infolist()))


def _is_spec(info: zipfile.ZipInfo) -> bool:
    return info.filename.partition("/")[2] == SPEC_MEMBER


def _model(whole: Archive, offset: int, name: str, sha256: str) -> Archive:
    original = whole.data[:offset]
    if hashlib.sha256(original).hexdigest() == sha256:
        return Archive(sha256, original, whole.format, name)
    return whole  # zipped again by another tool; its checksums have passed
