"""How long a classic NetCDF file must be. The library reads a missing end as zeros."""

from __future__ import annotations

import math
from typing import BinaryIO

_TYPE_BYTES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)


def needed_bytes(file: BinaryIO) -> int:
    """Read the header, and give the offset at which the last value ends. 0 for other formats."""
    magic = file.read(4)
    if magic not in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
        return 0
    width = 8 if magic[3] == 5 else 4

    def number(size: int = width) -> int:
        if len(data := file.read(size)) < size:
            raise ValueError("it is truncated inside its header")
        return int.from_bytes(data, "big")

    def items() -> range:
        number(4)  # the list's tag
        return range(number())

    def skip(itemsize: int = 1) -> None:
        file.seek(_padded(itemsize * number()), 1)

    def skip_attributes() -> None:
        for _ in items():
            skip()
            skip(_TYPE_BYTES[number(4)])

    records, lengths = number(), []
    for _ in items():
        skip()
        lengths.append(number())  # 0 for the unlimited dim
    skip_attributes()
    fixed: list[tuple[int, int]] = []
    repeated: list[tuple[int, int]] = []
    for _ in items():
        skip()
        shape = [lengths[number()] for _ in range(number())]
        skip_attributes()
        size = _TYPE_BYTES[number(4)] * math.prod(n for n in shape if n)
        number()  # the same size, unless it overflowed
        (repeated if 0 in shape else fixed).append((number(4 if magic[3] == 1 else 8), size))
    # The only record variable is not padded.
    stride = sum(_padded(size) if len(repeated) > 1 else size for _, size in repeated)
    if 0 < records < 256**width - 1:  # which stands for a count that was never filled in
        fixed += [(start + (records - 1) * stride, size) for start, size in repeated]
    return max((start + size for start, size in fixed), default=0)


def _padded(size: int) -> int:
    return size + -size % 4
