"""Torch's thread count, for one thread at a time."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

_LOCK = threading.Lock()


def current_threads() -> int:
    """How many threads torch would use from this one."""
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
