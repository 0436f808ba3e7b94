"""The threads that a chunk runs on, and the memory that they reuse."""

import ctypes
import functools
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from ftorch_dask._spec.options import setting

T = TypeVar("T")
REUSED_BYTES = 32 << 20  # the largest block that glibc will keep
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # the numbers of mallopt's parameters
_LOCK = threading.Lock()


def on_threads(function: Callable[[int], T], count: int) -> list[T]:
    """Call `function` with each number up to `count` at once. This thread takes number 0."""
    if count < 2:
        return [function(0)]
    with ThreadPoolExecutor(count - 1, "ftorch") as pool:
        others = pool.map(function, range(1, count))
        return [function(0), *others]


def current_threads() -> int:
    """Count the threads that torch would use from this one."""
    with _LOCK:
        return torch.get_num_threads()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Let torch use `count` threads from this one, and leave every other thread as it is."""
    found = current_threads()
    if found == count:  # setting it would also empty oneDNN's cache
        yield
        return
    _set_here(count)
    try:
        yield
    finally:
        _set_here(found)


def _set_here(count: int) -> None:
    # torch.set_num_threads also sets the default that new threads adopt. Only a new thread can
    # read that default, and only another thread can put it back without undoing ours.
    with _LOCK:
        default = _on_new_thread(torch.get_num_threads)
        torch.set_num_threads(count)
        if default != count:
            _on_new_thread(torch.set_num_threads, default)


def _on_new_thread(function: Callable[..., Any], *args: Any) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def keep_batch_memory() -> None:
    """Let freed activations be reused, where the next batch would fault their pages in again.

    Dask's Nanny sets MALLOC_TRIM_THRESHOLD_ to 64 kB, under which a batched network spends most of
    its time in page faults. Blocks above 32 MiB, such as large chunks, still go back at once.
    """
    if setting("tune_malloc"):
        _raise_thresholds()


@functools.cache
def _raise_thresholds() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
