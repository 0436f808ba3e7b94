"""A model as bytes: where they come from, what format they are in, and loading them."""

import hashlib
import io
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, Literal

import fsspec
import torch

from ftorch_dask._models.devices import out_of_memory
from ftorch_dask._models.formats import dropout, exported, live, torchscript
from ftorch_dask._models.formats.screening import UnsafeError
from ftorch_dask._spec.errors import LoadError, quietly

Format = Literal["torchscript", "pt2", "pickle"]
SPEC_MEMBER = "extra/ftorch_dask.json"
# The spec and the whole file may unzip to this many bytes more than 20 times the file's size.
_MOST_SPEC_BYTES, _MOST_BYTES = 1 << 22, 1 << 28
_TOO_OLD = (
    "Every process that runs the model needs a torch at least as new as the one that saved it, and "
    "any library whose operators or classes it uses."
)
_ON_GPU = "A device is baked into this file: it was exported on a GPU. Export it on the CPU."
_NOT_A_MODEL = "is not a TorchScript or torch.export (.pt2) file."
_CHECKPOINT = (
    "is a checkpoint from torch.save, not a TorchScript or .pt2 file. Load it into your "
    "nn.Module, and pass that."
)


@dataclass(frozen=True)
class ModelArchive:
    """A model's bytes. Two archives are equal when their bytes are.

    `original` is a pickle of the live module that it was compiled from, and `persisted` is its key
    on a cluster. Neither is sent to other processes.
    """

    sha256: str
    data: bytes = field(repr=False, compare=False)
    format: Format = field(compare=False)
    name: str = field(compare=False)
    original: "ModelArchive | None" = field(default=None, repr=False, compare=False)
    persisted: Any = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, data: bytes, name: str, format: Format | None = None) -> "ModelArchive":
        return cls(hashlib.sha256(data).hexdigest(), data, format or _identify(data, name), name)

    @classmethod
    def read(cls, source: Any, storage_options: Mapping[str, Any] | None = None) -> "ModelArchive":
        """Take a copy of a model, so that later changes to its source do not reach it."""
        if isinstance(source, str | os.PathLike):
            with fsspec.open(str(source), "rb", expand=False, **(storage_options or {})) as file:
                return cls.of(file.read(), PurePath(str(source).split("?")[0]).name)
        if isinstance(source, bytes | bytearray | memoryview):
            return cls.of(bytes(source), "model")
        if torchscript.is_compiled(source):
            name = getattr(source, "original_name", "model")
            torchscript.require_savable(source, name)
            return cls.of(torchscript.write(source), name, "torchscript")
        if isinstance(source, torch.nn.Module):
            with quietly():
                return _from_module(source)
        if isinstance(source, torch.export.ExportedProgram):
            return cls.of(exported.write(source), "model", "pt2")
        hint = " Load a state_dict into your nn.Module, and pass that." * isinstance(source, dict)
        raise TypeError(
            "A model is a path, a URL, bytes, a ScriptModule, an nn.Module or an ExportedProgram, "
            f"not {type(source).__name__}.{hint}"
        )

    def open(self, device: torch.device, keep_dropout: bool = False) -> Any:
        """Load a new ScriptModule, ExportedProgram or nn.Module on `device`."""
        reader = {"torchscript": torchscript, "pt2": exported, "pickle": live}[self.format]
        try:
            if not keep_dropout:
                return reader.read(self.data, device)
            if self.format == "torchscript":
                module = dropout.in_layers(reader.read(dropout.in_torchscript(self.data), device))
                dropout.require_traced(module)
            elif self.format == "pickle":
                module = dropout.InPython(reader.read(self.data, device))
            else:
                return dropout.in_export(reader.read(self.data, device))
            dropout.UNTRIED.add(module)
            return module
        except dropout.MissedDropoutError:
            raise
        except UnsafeError as error:
            raise ValueError(
                f"{self.name} is not loaded, since that could run Python from the file: {error}. "
                "Export the model again, with plain tensors as its weights, arguments and results."
            ) from None
        except torchscript.UnavailableError as error:
            raise LoadError(f"{self.name} is a TorchScript file, but {error}") from None
        except Exception as error:
            if out_of_memory(error):
                raise LoadError(
                    f"{device} ran out of memory while loading {self.name}, of "
                    f"{len(self.data):,} bytes. Run fewer workers on it, or lower "
                    "ftorch.cache_size."
                ) from error
            raise LoadError(
                f"torch {torch.__version__} cannot load {self.name} on {device}: {error}\n"
                + (_ON_GPU if self.format == "pt2" and "CUDA" in str(error) else _TOO_OLD)
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelArchive, (self.sha256, self.data, self.format, self.name)

    def __dask_tokenize__(self) -> str:
        return self.sha256


def _from_module(module: torch.nn.Module) -> ModelArchive:
    name, module = type(module).__name__, live.frozen_copy(module)
    if (data := live.as_torchscript(module)) is None:
        return ModelArchive.of(live.write(module), name, "pickle")
    compiled = ModelArchive.of(data, name, "torchscript")
    try:
        return replace(compiled, original=ModelArchive.of(live.write(module), name, "pickle"))
    except Exception:  # it holds something that only TorchScript can save, or that it leaves out
        return compiled


def _identify(data: bytes, name: str) -> Format:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for ending, most in ((SPEC_MEMBER, _MOST_SPEC_BYTES), ("", _MOST_BYTES)):
                total = sum(x.file_size for x in archive.infolist() if x.filename.endswith(ending))
                if total > most + 20 * len(data):
                    raise ValueError(f"it inflates to {total:,}, past the limit for its size")
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            inside = {path.partition("/")[2] for path in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} {_diagnosis(data, error)}") from None
    if "archive_format" in inside:
        return "pt2"
    if "constants.pkl" in inside:
        return "torchscript"
    raise ValueError(f"{name} {_CHECKPOINT if 'data.pkl' in inside else _NOT_A_MODEL}")


def _diagnosis(data: bytes, error: Exception) -> str:
    if data.startswith(b"PK"):
        return f"is truncated or damaged ({len(data):,} bytes; {error}). Copy or save it again."
    if data.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`."
    if not data:
        return "is empty. Copy or save it again."
    return _CHECKPOINT if data.startswith(b"\x80") else _NOT_A_MODEL
