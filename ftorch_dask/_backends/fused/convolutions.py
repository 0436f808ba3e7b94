"""A stack of 2-D convolutions, with SIMD lanes along x, a band of rows at a time.

Each layer keeps the last rows that it read for the next band, so no row is computed twice and the
wide layers never exist for a whole tile. Rows go in pairs, through Winograd's F(2, 3) or F(2, 5).
Unlike its larger forms, these compute a row from that row's own three or five alone, so no value
reaches further than it does in the saved model.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ftorch_dask._backends.fused import ir, steps
from ftorch_dask._backends.fused.graph import Expression, Operand
from ftorch_dask._backends.fused.records import Column, Records, aligned
from ftorch_dask._program.program import Operation, Value

ACTIVATIONS = set("relu leaky_relu elu celu gelu silu mish tanh sigmoid hardtanh softplus".split())
# Where the polynomials are evaluated, besides infinity. These round least, of those tried.
_POINTS = {3: (0, 1, -1), 5: (0, 1, -1, 0.5, -2)}
_LEAST_DENSITY = 24  # products for each channel read or written, below which mixing costs too much
_LARGEST = 1e25  # past this, mixing could overflow, and it turns infinity into NaN
_BAND = 16  # rows, for each thread
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 6)


def fits(operation: Operation) -> bool:
    """Whether this convolution can be a layer. A narrow image would leave most lanes idle."""
    args, kernel = operation.args, operation.args["weight"].shape
    plain = {*args["stride"], args["groups"]} == {1} and max(args["padding"]) < max(
        kernel[2:]
    ) * max(args["dilation"])
    return plain and operation.results[0].shape[3] >= 30 and args["dilation"][-1] * kernel[3] <= 13


class Stack:
    """`operations` are convolutions, each followed by any activations and batch norms."""

    def __init__(
        self, operations: Sequence[Operation], real: Callable[[Value], np.ndarray]
    ) -> None:
        starts = [i for i, each in enumerate(operations) if each.name == "convolution"]
        self._groups = [operations[i:j] for i, j in zip(starts, [*starts[1:], None], strict=True)]
        self._real, self._layers = real, functools.cache(self._build)
        self._layers(True, 1)

    def _build(self, winograd: bool, threads: int) -> list[_Layer]:
        """Make the layers, last first, since each writes into the rows that the next one keeps."""
        rows, layers = threads * _BAND + 2, []
        rows += sum(2 * group[0].args["padding"][0] for group in self._groups) + len(self._groups)
        _, channels, _, width = self._groups[-1][0].results[0].shape
        shape = (channels, rows, _pitch(width))
        for group in reversed(self._groups):
            layers.append(_Layer(group, self._real, rows, shape, winograd))
            shape = layers[-1].shape
        return layers[::-1]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        threads, result = torch.get_num_threads(), torch.empty(self._groups[-1][0].results[0].shape)
        with ThreadPoolExecutor(threads) as pool:
            for image, out in zip(x.numpy(), result.numpy(), strict=True):
                layers = self._layers(not (abs(image) > _LARGEST).any(), threads)
                _run(layers, image, out, threads, pool.map if threads > 1 else map)
        return result


def _run(layers: list[_Layer], image: Any, out: Any, threads: int, each: Any) -> None:
    shapes = [layer.shape for layer in layers] + [layers[-1].target]
    kept = [aligned(4 * np.prod(shape)).view("f4").reshape(shape) for shape in shapes]
    cells = [aligned(max(layer.cell_bytes for layer in layers)) for _ in range(threads)]
    pads = [layer.padding for layer in layers] + [(0, 0)]
    counts, done = [rows for rows, _ in pads], 0
    for start in range(0, image.shape[1], threads * _BAND):
        band, left = image[:, start : start + threads * _BAND], pads[0][1]
        kept[0][:, counts[0] : counts[0] + band.shape[1], left : left + band.shape[2]] = band
        counts[0] += band.shape[1]
        for i, layer in enumerate(layers):
            ready = counts[i] - layer.span
            if start + band.shape[1] == image.shape[1]:
                kept[i][:, counts[i] :] = 0
                ready += pads[i][0]
            else:
                ready = max(ready - ready % 2, 0)
            target, share = (
                kept[i + 1][:, counts[i + 1] :, pads[i + 1][1] :],
                2 * -(-ready // (2 * threads)),
            )
            parts = [
                (
                    kept[i][:, n * share :],
                    target[:, n * share :],
                    cells[n],
                    min(share, ready - n * share),
                )
                for n in range(threads)
            ]
            list(each(layer.run, parts))
            target[:, : ready + 1, layer.width :] = 0  # the last tile runs over the padding
            counts[i], counts[i + 1] = counts[i] - ready, counts[i + 1] + ready
            kept[i][:, : counts[i]] = kept[i][:, ready : ready + counts[i]]
        out[:, done : done + counts[-1]] = kept[-1][:, : counts[-1], : out.shape[2]]
        done, counts[-1] = done + counts[-1], 0


def _pitch(width: int) -> int:
    """Give a row's length, with room for a tile and its shifts past the end."""
    return (width // 16 + 6) // 2 * 32 + 16  # an odd number of cache lines


class _Layer:
    """The steps for one tile of a pair of rows: mix those that they read, multiply, and unmix."""

    def __init__(
        self,
        group: Sequence[Operation],
        real: Callable[[Value], np.ndarray],
        rows: int,
        target: tuple[int, int, int],
        winograd: bool,
    ) -> None:
        args, host = group[0].args, ir.host()
        weights, lanes = real(args["weight"]), host.width // 4
        made, taken, height, breadth = weights.shape
        (tall, wide), tile = (args["dilation"][0], args["dilation"][-1]), steps.VECTORS * lanes
        self.padding, self.span = (args["padding"][0], args["padding"][-1]), tall * (height - 1)
        self.width, self.target = group[0].results[0].shape[3], target
        self.shape = (taken, rows + self.span, _pitch(self.width + wide * (breadth - 1)))
        dense = weights[:, :, 0].size >= _LEAST_DENSITY * (made + taken)
        mixed = winograd and dense and tall == 1 and height in _POINTS
        mixing, spread, unmixing = (
            _mixtures(height) if mixed else (np.eye(self.span + 2), None, np.eye(2))
        )

        # A cell is a tile and as many more lanes as the kernel is wide.
        more = -(-wide * (breadth - 1) // lanes) * lanes
        cells = 4 * (tile + more) * np.arange(len(mixing) * taken).reshape(-1, taken)
        sums = cells.size * 4 * (tile + more) + 4 * tile * np.arange(
            unmixing.shape[1] * made
        ).reshape(-1, made)
        self.cell_bytes, self._records = sums.max() + 4 * tile, Records(host, lanes)
        sources = 4 * np.arange(np.prod(self.shape), step=self.shape[2]).reshape(self.shape[:2]).T
        for factors, results in zip(mixing, cells, strict=True):
            terms, columns = _sum(factors, [("row", "float", x) for x in sources])
            self._records.map(terms, [*columns, ("cell", "float", results)], more // lanes)
        bias = np.zeros(made) if args["bias"] is None else real(args["bias"])
        operands = cells[:, :, None] + 4 * wide * np.arange(breadth)
        if spread is None:
            self._weights = [
                np.column_stack([bias, weights.swapaxes(1, 2).reshape(made, -1)]).astype("f4")
            ]
            pair = np.stack([operands[row : row + self.span + 1 : tall].ravel() for row in (0, 1)])
            self._records.product(self._weights[0], pair, sums)
        else:  # both rows take the product at the point 1 once, so that one has the bias
            each = np.einsum("ik,ockw->iocw", spread, weights).reshape(len(spread), made, -1)
            self._weights = [
                np.column_stack([bias * (i == 1), x]).astype("f4") for i, x in enumerate(each)
            ]
            for i, matrix in enumerate(self._weights):
                self._records.product(matrix, operands[i].reshape(1, -1), sums[i : i + 1])
        self._reads = len(mixing)
        for row, factors in enumerate(unmixing):
            terms, columns = _sum(factors, [("cell", "float", x) for x in sums])
            for operation in group[1:]:
                terms = _then(terms, operation, columns, real)
            targets = 4 * target[2] * (row + target[1] * np.arange(made))
            self._records.map(terms, [*columns, ("row", "float", targets)])
        self._table, self._code = (
            self._records.array(),
            _SIGNATURE(ir.compiled(host, _driver, tile)),
        )

    def run(self, part: tuple[np.ndarray, np.ndarray, np.ndarray, int]) -> None:
        source, target, cells, rows = part
        pointers = (each.ctypes.data for each in (self._table, cells, source, target))
        pitches = self.shape[2], self.target[2]
        self._code(
            *pointers, self._table.size, self._reads * steps.RECORD, rows, self.width, *pitches
        )


def _driver(tile: int) -> ir.Function:
    code = ir.Function(*["ptr"] * 4, *["i64"] * 6)
    table, cells, source, target, length, reads, rows, width, *pitches = code.arguments
    with (
        code.loop(width, tile) as x,
        code.loop(rows, 2) as y,
        code.loop(length, steps.RECORD) as at,
    ):
        block, pitch = (ir.where(at < reads, *pair) for pair in ((source, target), pitches))
        # The last three numbers of an elementwise record are 0, which makes an empty queue.
        code.call(
            table.load("ptr", at),
            table.at(at, "i64"),
            cells,
            block,
            y * pitch + x,
            table.at(3, "i64"),
        )
    return code


def _mixtures(height: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give how the image's rows and the kernel's are mixed for each product, and those unmixed."""
    points = _POINTS[height]
    others = [np.poly([q for q in points if q != p]) for p in points]
    mixing = [*(np.append(each[::-1], 0) for each in others), np.poly(points)[::-1]]
    spread = [
        p ** np.arange(height) / np.polyval(x, p) for p, x in zip(points, others, strict=True)
    ]
    return (
        np.array(mixing),
        np.array([*spread, np.eye(height)[-1]]),
        np.array([[*[1] * height, 0], [*points, 1]]),
    )


def _sum(factors: np.ndarray, columns: Sequence[Column]) -> tuple[Expression, list[Column]]:
    """Make a weighted sum. It leaves out the zeros, through which NaN would spread."""
    first, *others = used = np.flatnonzero(factors)
    total = Expression("mul", "float", "float", (Operand(0), float(factors[first])))
    for column, i in enumerate(others, 1):
        total = Expression("add", "float", "float", (total, Operand(column), float(factors[i])))
    return total, [columns[i] for i in used]


def _then(x: Expression, operation: Operation, columns: list[Column], real: Any) -> Expression:
    """Apply an activation, or a batch norm, whose constants join `columns`."""
    args = operation.args
    if operation.name in ACTIVATIONS:
        return Expression(operation.name, "float", "float", (x, *list(args.values())[1:]))
    found = {key: real(x) for key, x in args.items() if isinstance(x, Value)}
    factor = found.get("weight", 1) / np.sqrt(found["running_var"].astype("f8") + args["eps"])
    terms = ("sub", found["running_mean"]), ("mul", factor), ("add", found.get("bias", 0 * factor))
    for name, values in terms:
        x = Expression(name, "float", "float", (x, Operand(len(columns))))
        columns.append(("constant", "float", values))
    return x
