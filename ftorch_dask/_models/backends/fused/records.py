"""A list of steps, as the records and tables that their machine code reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ftorch_dask._models.backends.fused import ir, steps
from ftorch_dask._models.backends.fused.graph import Expression

Column = tuple[str, str, np.ndarray]  # a place, a kind, and byte offsets or constants


class Records:
    """A tile is some `vectors` of `lanes`. The tables live as long as this does."""

    def __init__(self, target: ir.Target, lanes: int) -> None:
        self._target, self._lanes = target, lanes
        self._kept: dict[Any, np.ndarray] = {}
        self._records: list[list[int]] = []

    def take(self) -> np.ndarray:
        """Give the records that were added since the last call."""
        records, self._records = self._records, []
        return np.array(records, "i8")

    def map(self, expression: Expression, columns: Sequence[Column], vectors: int) -> None:
        """Add an elementwise step. The last column is its result."""
        kinds = tuple(column[:2] for column in columns)
        how = expression, kinds, self._lanes, vectors
        code = ir.compiled(self._target, steps.elementwise, *how)
        table = np.rec.fromarrays(
            [
                x.ravel().astype(f"f{ir.BYTES[kind]}" if place == "constant" else "i4")
                for place, kind, x in columns
            ]
        )
        self._records.append([code, self._keep(table), len(table), 0, 0, 0])

    def product(
        self,
        weights: np.ndarray,
        operands: np.ndarray,
        results: np.ndarray,
        vectors: int,
        then: Expression | None = None,
    ) -> None:
        """Add a product, as whole panels of weights and then the shorter one that is left."""
        most, (made, width) = self._target.registers // 4, weights.shape
        kind = "float" if weights.dtype == "f4" else "double"
        for start, stop in ((0, made - made % most), (made - made % most, made)):
            if height := min(most, stop - start):
                key = (id(weights), start)  # a recurrent layer's steps share their panels
                panels = self._kept.get(key, weights[start:stop].reshape(-1, height, width).mT)
                table = self._keep(np.hstack([operands, results[:, start:stop]]).astype("i4"))
                how = kind, height, then, self._lanes, vectors
                code = ir.compiled(self._target, steps.product, *how)
                sizes = len(operands), width - 1, len(panels)
                self._records.append([code, table, *sizes, self._keep(panels, key)])

    def _keep(self, array: np.ndarray, key: Any = None) -> int:
        kept = self._kept.setdefault(key or len(self._kept), np.ascontiguousarray(array))
        return kept.ctypes.data


def aligned(size: int) -> np.ndarray:
    """Allocate zeros, as bytes that start on a cache line."""
    spare = np.zeros(size + 64, "u1")
    return spare[-spare.ctypes.data % 64 :][:size]
