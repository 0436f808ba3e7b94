"""The model file: a model's own archive, with the spec as one more extra file."""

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
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def write(archive: Archive, spec: Spec) -> bytes:
    """Give the bytes of a model file that holds this model and its spec."""
    archive = storing.storable_model(archive, spec)
    spec = storing.with_stored_functions(spec, ("function", "transform", "inverse"))
    model = {"name": archive.name, "sha256": archive.sha256}
    record = {"version": VERSION, "model": model, "spec": spec_json.encode(spec)}
    buffer = io.BytesIO(archive.data)
    with zipfile.ZipFile(buffer, "a") as file:
        root = file.namelist()[0].partition("/")[0]
        file.filelist = [info for info in file.filelist if not _is_spec(info)]
        file.NameToInfo.pop(f"{root}/{SPEC_MEMBER}", None)
        # Write after the old zip directory, and not over it, so that the model's bytes survive.
        file.start_dir = len(archive.data)
        file.writestr(zipfile.ZipInfo(f"{root}/{SPEC_MEMBER}"), spec_json.dumps(record))
    return buffer.getvalue()


def read(whole: Archive) -> tuple[Archive, dict[str, Any]]:
    """Split a model file into the model and the other arguments of its Parameterization."""
    if (found := find_spec(whole)) is None:
        raise ValueError(
            f"{whole.name} is a plain model with no spec in it. Describe its variables with "
            "ftorch_dask.Parameterization(...), and write that with .save()."
        )
    text, offset = found
    try:
        record = json.loads(text)
        if record["version"] <= VERSION:
            model = _bare_model(whole, offset, **record["model"])
            return model, spec_json.decode(record["spec"], len(text))
    except _PARSE_ERRORS as error:
        message = f"The spec in {whole.name} is damaged ({error!r}). Save it again."
        raise ValueError(message) from error
    raise ValueError(
        f"{whole.name} has format version {record['version']}, which is newer than this "
        f"ftorch_dask reads ({VERSION}). Upgrade ftorch_dask."
    )


def find_spec(archive: Archive) -> tuple[bytes, int] | None:
    """Give the spec's text and its offset in the archive, or None for a plain model."""
    with zipfile.ZipFile(io.BytesIO(archive.data)) as file:
        # A truncated file still opens, at the model's own zip directory, with any older spec.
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


def _bare_model(whole: Archive, offset: int, name: str, sha256: str) -> Archive:
    """Recover the model as it was before `write`, so that it keeps its hash."""
    original = whole.data[:offset]
    if hashlib.sha256(original).hexdigest() == sha256:
        return Archive(sha256, original, whole.format, name)
    return whole  # Another tool has zipped it again. Its checksums have passed.
