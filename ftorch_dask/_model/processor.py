"""What the choice of kernels needs to know about the processor."""

import sys
from pathlib import Path

import torch

AMD, INTEL = "AuthenticAMD", "GenuineIntel"


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def made_by(vendor: str) -> bool:
    """False where the system does not say."""
    if sys.platform != "linux":
        return False
    with Path("/proc/cpuinfo").open() as info:
        return vendor in info.read(100)
