"""Recognising a tripolar fold, and ghost cells, in the rows at the ends of a grid."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ftorch_dask._grids.geometry import FOLDS, MIRRORS
from ftorch_dask._spec.horizontal import POINTS

MOST_GHOSTS = 4


def typical_difference(a: np.ndarray, b: np.ndarray) -> float:
    """Give the typical difference between two rows. It is NaN if they have little in common."""
    gaps = np.ma.masked_invalid(abs(a - b)).mean(-1).compressed()
    return float(np.median(gaps)) if gaps.size >= 4 else np.nan


def count_ghost_cells(x: np.ndarray) -> int:
    """Count the cells with which the first axis ends as it began."""
    if not typical_difference(x[0], x[1]) > 0 < typical_difference(x[-1], x[-2]):
        return 0
    if typical_difference(x[1], x[-2]) < 1e-4 * typical_difference(
        x[0], x[1]
    ):  # it is only symmetric
        return 0
    for k in range(1, MOST_GHOSTS + 1):
        gaps = abs(x[:k] - x[-k:])
        if np.isfinite(gaps).any() and np.nanmax(gaps) <= 1e-4 * typical_difference(x[0], x[1]):
            return k
    return 0


class Fold(NamedTuple):
    """A fold as some values show it, if they lie `at` this point, and its ghost cells."""

    pivot: str
    at: str
    sign: int
    rows: int
    columns: int


def without_ghost_cells(ghosts: int) -> slice:
    return slice(ghosts // 2, -(ghosts - ghosts // 2) or None)


def opposite_row(row: np.ndarray, pivot: str, at: str, by: int = 0) -> np.ndarray:
    return row[(MIRRORS[pivot][0] - 1 - ("x" in POINTS[at]) + by - np.arange(len(row))) % len(row)]


def find_fold(given: np.ndarray, points: Sequence[str], signs: Sequence[int]) -> Fold | None:
    """Find the fold that some last rows show. A row that is stored twice is the best evidence."""
    columns = count_ghost_cells(given.swapaxes(0, 1))
    rows, near = given[:, without_ghost_cells(columns)], None
    step = typical_difference(rows[-1], rows[-2]) or typical_difference(rows[-1], rows[-3])
    for at, sign, pivot, extra in itertools.product(dict.fromkeys(points), signs, FOLDS, range(3)):
        twin = 2 * extra + MIRRORS[pivot][1] + ("y" in POINTS[at])
        others = (
            opposite_row(rows[-max(twin, 1)], pivot, at, by) for by in (0, -1, 1, len(rows[0]) // 4)
        )
        beyond, left, right, far = (sign * row for row in others)
        gap = typical_difference(rows[-1], beyond)
        below = typical_difference(rows[0], sign * opposite_row(rows[0], pivot, at))
        if below < 0.1 * step:  # the whole field is symmetric
            continue
        # A row on a pole is the same all round.
        if twin and gap < 1e-3 * min(step, below) < typical_difference(rows[-1, 1:], rows[-1, :-1]):
            return Fold(pivot, at, sign, extra, columns)
        # Otherwise the last row faces itself across the fold, where its slope leads.
        close = gap < min(1.6 * step, below / 3, typical_difference(rows[-1], far) / 2.5)
        misses = [typical_difference(2 * rows[-1] - rows[-2], row) for row in (beyond, left, right)]
        if not twin and close and misses[0] < 1.1 * min(misses[1:]):
            near = near or Fold(pivot, at, sign, extra, columns)
    return near
