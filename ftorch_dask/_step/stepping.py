"""What a rollout does with a job, which is that of one step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Term(NamedTuple):
    """One of the job's results, as ``factor * result + offset``."""

    result: int
    factor: float = 1.0
    offset: float = 0.0


class Carried(NamedTuple):
    """A source that each step renews: it is its one term, or is `advanced` by the sum of them."""

    source: int
    terms: tuple[Term, ...]
    advanced: bool


@dataclass(frozen=True)
class Stepping:
    """`forced` numbers the sources that have `dim` as well, as their first axis.

    A step gives the job's results and then each advanced source. Only `every` so many are kept.
    """

    dim: str
    every: int
    forced: tuple[int, ...]
    carried: tuple[Carried, ...]

    @property
    def advanced(self) -> list[int]:
        return [each.source for each in self.carried if each.advanced]

    def kept(self, steps: range) -> range:
        return steps[-steps.start % self.every :: self.every]
