"""Reading and writing by indices that are data, and adding values up by their indices.

An index is a whole number in a double. One that is out of range flags its sample, and is then moved
into range, so that the kernel reads only its own memory.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused.graph import Ids
from ftorch_dask._models.backends.fused.layers import Args, Arithmetic, equal_items, kind_of
from ftorch_dask._models.program import Value

_MOST_CHOICES = 1 << 23  # that lowering lists for one operation on data


class _Places(NamedTuple):
    """Flat places in a tensor: each of `firsts`, plus the one of `offsets` that `choice` names."""

    firsts: Any
    offsets: np.ndarray
    choice: Ids


def _positions(value: Value) -> torch.Tensor:
    return torch.arange(math.prod(value.shape)).view(value.shape)


def _places(do: Arithmetic, x: Value, args: Args, along: bool) -> _Places:
    """Find the places that an operation's indices name. They run `along` a dim in a gather.

    Torch's own read finds the first of each, with the indices that vary at 0.
    """
    positions, do = _positions(x), do.in_double()
    indices = args.get("indices") or [*[None] * (args["dim"] % len(x.shape)), args["index"]]
    index, offsets, fixed = do.ids(0), np.zeros(1, int), list[Any]()
    for axis, each in enumerate(indices):
        if not each or do.is_real(each):
            fixed.append(each and torch.tensor(do.real(each)))
        elif any(i and i.dtype.itemsize == 1 for i in indices):
            raise UnsupportedError("a mask beside other indices has no fused form")
        else:
            i, size = do.ids(each), x.shape[axis]
            do.require(i, -size if "indices" in args else 0, size - 1)
            i = do("clamp", do("where", do("lt", i, 0), do("add", i, size), i), 0, size - 1)
            index = do("add", do("nan_to_num", i, 0, 0, 0), index, size)  # as from 0 // 0
            offsets = (offsets[:, None] + positions.stride(axis) * np.arange(size)).ravel()
            fixed.append(torch.zeros(each.shape, dtype=torch.int64))
    if along:
        return _Places(positions.gather(args["dim"], fixed[-1]).numpy(), offsets, index)
    # The indices' axes take the place of the indexed ones, or come first if those lie apart.
    firsts, axes = torch.ops.aten.index(positions, fixed), [n for n, i in enumerate(indices) if i]
    shape = torch.broadcast_shapes(*(i.shape for i in fixed if i is not None and index.any()))
    after = firsts.ndim - len(shape) - (axes[0] if axes[-1] - axes[0] < len(axes) else 0)
    return _Places(firsts.numpy(), offsets, index.reshape(index.shape + (1,) * after))


def _look_up(do: Arithmetic, source: Value, places: _Places) -> Ids:
    (firsts, index), offsets = np.broadcast_arrays(places.firsts, places.choice), places.offsets
    kind = kind_of(source.dtype)
    if not do.is_real(source):
        if firsts.size * len(offsets) > _MOST_CHOICES:
            raise UnsupportedError("one sample is too large")
        choices = do.ids(source).ravel()[firsts.reshape(-1, 1, 1) + offsets]
        return do.graph.contract(kind, index.reshape(-1, 1, 1), choices, True).reshape(index.shape)
    values = do.real(source).ravel().astype("f4" if kind == "float" else "f8")
    distinct, result = np.unique(firsts), np.empty(index.shape, "i8")
    for alike in equal_items(values[first + offsets] for first in distinct):
        own = np.isin(firsts, distinct[alike])
        result[own] = do.graph.look_up(kind, index[own], values[distinct[alike[0]] + offsets])
    return result


def _read(do: Arithmetic, args: Args, along: bool = False) -> Ids:
    return _look_up(do, args["self"], _places(do, args["self"], args, along))


def _embedding(do: Arithmetic, args: Args) -> Ids:
    return _read(do, {"self": args["weight"], "dim": 0, "index": args["indices"]})


def _write(do: Arithmetic, args: Args, along: bool = False, adds: bool = False) -> Ids:
    """Put or add values in their order. A varying index is compared with each place it may name."""
    if args.get("reduce"):
        raise UnsupportedError("its reduction has no fused form")
    y, (firsts, offsets, index) = (
        do.ids(args["self"]).ravel(),
        _places(do, args["self"], args, along),
    )
    values = do.ids(next(args[key] for key in ("values", "src", "source", "value") if key in args))
    values = values[tuple(map(slice, firsts.shape))] if along and values.ndim else values
    left = np.stack(np.broadcast_arrays(firsts, index, values), -1).reshape(-1, 3)
    while len(left):
        now = np.unique(left[:, 0], return_index=True)[1]
        (first, i, x), left = left[now].T[..., None], np.delete(left, now, 0)
        if adds or args.get("accumulate"):
            x = do("add", y[first + offsets], x, args.get("alpha", 1))
        here = do.in_double()("eq", i, do.ids(np.arange(len(offsets))))
        y[first + offsets] = do("where", here, x, y[first + offsets])
    return y


def _search(do: Arithmetic, args: Args) -> Ids:
    """Lower searchsorted or bucketize by torch's own bisection, so that NaN goes the same way."""
    edges, x, do = args.get("boundaries") or args["sorted_sequence"], args["self"], do.in_double()
    if args.get("sorter") or not isinstance(x, Value):
        raise UnsupportedError("a sorter or a plain number has no fused form")
    count, above = edges.shape[-1], "gt" if args["right"] or args.get("side") == "right" else "ge"
    firsts = _positions(edges)[..., :1].numpy() if edges.shape[1:] else 0
    low, high = do.ids(np.zeros(x.shape)), do.ids(count)
    for _ in range(count.bit_length()):
        middle = do("clamp", do("floor", do("mul", do("add", low, high), 0.5)), None, count - 1)
        past = do(above, _look_up(do, edges, _Places(firsts, np.arange(count), middle)), do.ids(x))
        stays = do("logical_or", past, do("ge", low, high))
        low, high = do("where", stays, low, do("add", middle, 1)), do("where", past, middle, high)
    return low


# For an operation that torch cannot run on ids alone.
LOOKUPS: dict[str, Callable[[Arithmetic, Args], Ids]] = {
    **dict.fromkeys(["searchsorted", "bucketize"], _search),
    **dict.fromkeys(["index", "index_select"], _read),
    "embedding": _embedding,
    "gather": partial(_read, along=True),
    "index_put": _write,
    "index_add": partial(_write, adds=True),
    "scatter": partial(_write, along=True),
    "scatter_add": partial(_write, along=True, adds=True),
}
