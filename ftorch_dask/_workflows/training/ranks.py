"""Sharing an epoch among the ranks of a process group, which never talk to each other about it.

Each sample goes to one rank, and all ranks get as many batches. DistributedDataParallel would hang
if one ran out before the others.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

Rows = Sequence[torch.Tensor]


def current_rank() -> tuple[int, int] | None:
    """Give this process's rank and the number of ranks, if it is in a process group."""
    group = torch.distributed
    joined = group.is_available() and group.is_initialized()
    return (group.get_rank(), group.get_world_size()) if joined else None


class Share:
    """One rank's share of some `pieces` of the data, which every rank must list in one order.

    Pieces with equal numbers of samples are dealt out whole. Every rank reads those that are left
    over, and takes its share of their rows. So it does with all, if the `sizes` are not known.
    """

    def __init__(self, pieces: np.ndarray, sizes: np.ndarray | None, rank: int, ranks: int) -> None:
        self._rank, self._ranks, self._common = rank, ranks, set(pieces.tolist())
        own = []
        for size in () if sizes is None else np.unique(sizes):
            alike = pieces[sizes == size].tolist()
            dealt = alike[: len(alike) - len(alike) % ranks]
            own += dealt[rank::ranks]
            self._common -= set(dealt)
        self.pieces = pieces[np.isin(pieces, [*own, *self._common])]
        self._lacks_a_batch = False

    def rows(self, order: Iterable[int], read: Callable, batch_size: int) -> Iterator[Rows]:
        """Yield this rank's rows of its pieces, which it may `read` in any `order`."""
        rank, ranks, count, odd = self._rank, self._ranks, 0, {}
        for piece in order:
            for block, rows in enumerate(read(piece)):
                if piece in self._common:
                    even = len(rows[0]) - len(rows[0]) % ranks
                    odd[piece, block] = [x[even:].clone() for x in rows]
                    rows = [x[rank:even:ranks] for x in rows]
                count += len(rows[0])
                yield rows
        if not (rest := [torch.cat(x) for x in zip(*map(odd.get, sorted(odd)), strict=True)]):
            return
        yield [x[rank::ranks] for x in rest]
        count += len(rest[0]) // ranks
        # Ranks that have one more sample then need one more batch for it.
        if 0 < len(rest[0]) % ranks <= rank and count % batch_size == 0:
            self._lacks_a_batch = count > 0 and batch_size > 1
            if not self._lacks_a_batch:  # there is no batch to split, so a sample must repeat
                yield [x[-1:] for x in rest]

    def evened(self, batches: Iterator[list[torch.Tensor]]) -> Iterator[list[torch.Tensor]]:
        """Yield the batches of `rows`, with the last in two if other ranks have one more."""
        if (last := next(batches, None)) is None:
            return
        for batch in batches:
            yield last
            last = batch
        parts = zip(*(x.tensor_split(1 + self._lacks_a_batch) for x in last), strict=True)
        yield from map(list, parts)
