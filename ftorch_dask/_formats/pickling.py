"""A live module as a pickle, with each pickle's classes its own.

cloudpickle tags a notebook's class, and loading it again overwrites the methods of any class with
that tag. That would freeze the globals of the user's class, and change those of a loaded model.
"""

import io
import sys
from typing import Any

import cloudpickle
import torch

from ftorch_dask._formats.quiet import quietly


def read(data: bytes, device: torch.device) -> torch.nn.Module:
    with quietly():
        return torch.load(io.BytesIO(data), map_location=device, weights_only=False).eval()


def write(module: torch.nn.Module) -> bytes:
    buffer = io.BytesIO()
    torch.save(module, buffer, pickle_module=sys.modules[__name__])
    return buffer.getvalue()


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or not reduced[0].__name__.startswith("_make_skeleton_"):
            return reduced
        make, (*definition, _tag, extra), *rest = reduced
        return make, (*definition, None, extra), *rest
