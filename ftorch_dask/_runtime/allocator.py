"""Keep glibc from handing each batch's memory back to the system."""

import ctypes
import functools
import platform

from ftorch_dask._runtime.config import setting

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
REUSED_BYTES = 32 << 20  # the largest block that glibc will keep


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
