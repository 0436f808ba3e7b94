"""FTorch's numbers for devices and dtypes, and what they are in torch."""

from typing import Any

import torch

from ftorch_dask._models import devices

torch_kCPU, torch_kCUDA, torch_kXPU, torch_kMPS = 0, 1, 12, 13
torch_kHIP = torch_kCUDA  # torch built for ROCm calls its GPUs "cuda"
torch_kInt8, torch_kInt16, torch_kInt32, torch_kInt64 = 1, 2, 3, 4
torch_kFloat32, torch_kFloat64 = 6, 7

DEVICES = {torch_kCPU: "cpu", torch_kCUDA: "cuda", torch_kXPU: "xpu", torch_kMPS: "mps"}
DTYPES = {
    torch_kInt8: torch.int8,
    torch_kInt16: torch.int16,
    torch_kInt32: torch.int32,
    torch_kInt64: torch.int64,
    torch_kFloat32: torch.float32,
    torch_kFloat64: torch.float64,
}


def to_device(device_type: int, index: int | None) -> torch.device:
    kind = from_constant(DEVICES, device_type, "device_type")
    if kind != "cpu" and index is not None and index < 0:
        raise ValueError(f"device_index must be 0 or more on a GPU, not {index}.")
    return devices.resolve(kind if kind == "cpu" else f"{kind}:{index or 0}")


def from_constant(table: dict[int, Any], constant: int, role: str) -> Any:
    if constant not in table:
        raise ValueError(f"{role} must be one of FTorch's constants, {table}, not {constant!r}.")
    return table[constant]


def to_constant(table: dict[int, Any], meaning: Any) -> int:
    for constant, each in table.items():
        if each == meaning:
            return constant
    raise TypeError(f"FTorch has no {meaning}. It has {', '.join(map(str, table.values()))}.")
