"""Calls into torch's compilers and loaders."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Hide torch's warnings about calls that the user did not make, one thread at a time.

    Neither the warning filters nor ``torch.export.load`` are thread-safe.
    """
    with _LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
