"""A stack of 2-D convolutions, with SIMD lanes along x, a band of rows at a time.

Each layer keeps the last rows that it read for the next band, so no row is computed twice and the
wide layers never exist for a whole tile. Rows go in pairs, as `winograd` needs them.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused import ir, steps, winograd
from ftorch_dask._models.backends.fused.graph import Expression, Operand
from ftorch_dask._models.backends.fused.steps import Call, Column, Tile, aligned
from ftorch_dask._models.program import Operation, Value

ACTIVATIONS = set("relu leaky_relu elu celu gelu silu mish tanh sigmoid hardtanh softplus".split())
_LEAST_WEIGHTS = 8192  # in the average layer
_LARGEST = 1e25  # past this, mixing could overflow, and it turns infinity into NaN
_BAND = 12  # rows, for each thread
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 6)
_Group = Sequence[Operation]
_Lookup = Callable[[Value], np.ndarray]  # looks up a constant
_Shape = tuple[int, int, int]


class ConvolutionStack:
    """Runs convolutions in a row, each followed by any activations and batch norms."""

    def __init__(self, operations: _Group, real: _Lookup) -> None:
        starts = [i for i, each in enumerate(operations) if each.name == "convolution"]
        self._groups = [operations[i:j] for i, j in zip(starts, [*starts[1:], None], strict=True)]
        self._real, self._shape = real, operations[-1].results[0].shape
        self._layers = functools.cache(self._build)

    def _build(self, finite: bool, threads: int) -> list["_Layer"]:
        """Make the layers, last first, since each writes into the rows that the next one keeps."""
        # At the image's end, each layer adds its padding and the row that had no pair to a band.
        extra = np.cumsum([2 * group[0].args["padding"][0] + 1 for group in self._groups]).tolist()
        band, layers = min(threads * _BAND, self._groups[0][0].reads[0].shape[2]) + 2, []
        shape = (self._shape[1], band + extra[-1], _pitch(self._shape[3]))
        for group, more in zip(self._groups[::-1], extra[::-1], strict=True):
            layers.append(_Layer(group, self._real, band + more, shape, finite))
            shape = layers[-1].shape
            if max(np.prod(shape), np.prod(layers[-1].target)) >= 1 << 29:
                raise UnsupportedError("a band is too large for the tables' offsets")
        return layers[::-1]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        threads, result = torch.get_num_threads(), torch.empty(self._shape, dtype=x.dtype)
        with ThreadPoolExecutor(threads) as pool:
            for image, out in zip(x.numpy(), result.numpy(), strict=True):
                layers = self._layers(not (abs(image) > _LARGEST).any(), threads)
                _run(layers, image, out, threads, pool.map if threads > 1 else map)
        return result


def fits(operation: Operation) -> bool:
    """Whether this convolution can be a layer. A narrow image would leave most lanes idle."""
    args, kernel = operation.args, operation.args["weight"].shape
    plain = {*args["stride"], args["groups"]} == {1}
    plain &= max(args["padding"]) < max(kernel[2:]) * max(args["dilation"])
    return plain and operation.results[0].shape[3] >= 30 and args["dilation"][-1] * kernel[3] <= 13


def pays(operations: _Group) -> bool:
    """Whether a stack has enough work in each band to outweigh the cost of Python."""
    weights = [x.args["weight"].nbytes // 4 for x in operations if x.name == "convolution"]
    images, _, height, width = operations[-1].results[0].shape
    return sum(weights) >= _LEAST_WEIGHTS * len(weights) and (images < 4 or height * width > 4096)


def _run(layers: list["_Layer"], image: Any, out: Any, threads: int, each: Any) -> None:
    """Take one image through the layers. Layer i has `counts[i]` rows waiting in `kept[i]`."""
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
            source, ready = kept[i], max(counts[i] - layer.span, 0) // 2 * 2
            if start + band.shape[1] == image.shape[1]:
                source[:, counts[i] :], ready = 0, counts[i] + pads[i][0] - layer.span
            target = kept[i + 1][:, counts[i + 1] :, pads[i + 1][1] :]
            share = max(2 * -(-ready // (2 * threads)), 2)
            firsts = range(0, ready, share)
            views = ([x[:, first:] for first in firsts] for x in (source, target))
            list(each(layer.run, *views, cells, [min(share, ready - first) for first in firsts]))
            if pads[i + 1][1]:  # the last vector has overwritten the padding
                target[:, :ready, layer.width :] = 0
            counts[i], counts[i + 1] = max(counts[i] - ready, 0), counts[i + 1] + ready
            source[:, : counts[i]] = source[:, ready : ready + counts[i]]
        out[:, done : done + counts[-1]] = kept[-1][:, : counts[-1], : out.shape[2]]
        done, counts[-1] = done + counts[-1], 0


def _pitch(width: int) -> int:
    """Give a row's length, with room for a vector and its shifts past the end."""
    return int(width // 32 + 2) * 32 + 16  # an odd number of cache lines


class _Layer:
    """One convolution, for a pair of rows: transform (mix) the rows read, multiply, and unmix.

    It reads from rows of this `shape`, (channel, row, x), and writes into those of `target`.
    """

    def __init__(
        self, group: _Group, real: _Lookup, rows: int, target: _Shape, finite: bool
    ) -> None:
        args, self._group, self._real = group[0].args, group, real
        weights, self._lanes = real(args["weight"]), ir.host().width // 4
        n_out, n_in, height, breadth = weights.shape
        self._row_step = args["dilation"][0]
        self._shifts = args["dilation"][-1] * np.arange(breadth)
        self.padding = args["padding"][0], args["padding"][-1]
        self.span = self._row_step * (height - 1)
        self.width, self.target = group[0].results[0].shape[3], target
        self.shape = (n_in, rows + self.span, _pitch(self.width + self._shifts[-1]))
        if finite and self._row_step == 1 and winograd.suit(weights):
            self._mixing, spread, self._unmixing = winograd.matrices(height)
            matrices = np.einsum("ik,ockw->iocw", spread, weights)
        else:
            self._mixing, self._unmixing = np.eye(self.span + 2), np.eye(2)
            matrices = np.stack([weights.swapaxes(1, 2)] * 2)
        bias = np.zeros(n_out) if args["bias"] is None else real(args["bias"])
        biases = [bias * (i == 1 or len(matrices) == 2) for i in range(len(matrices))]
        pairs = zip(biases, matrices, strict=True)
        self._weights = [np.column_stack([b, x.reshape(n_out, -1)]).astype("f4") for b, x in pairs]
        self._calls, self._panels, self.cell_bytes = list[Call](), dict[Any, np.ndarray](), 0
        whole, rest = divmod(self.width, steps.VECTORS * self._lanes)
        strips = (steps.VECTORS, 0, whole), (-(-rest // self._lanes), self.width - rest, rest > 0)
        self._strips = [(self._steps(vectors), x, n) for vectors, x, n in strips if n]
        self._code = _SIGNATURE(ir.compiled(ir.host(), _driver, steps.VECTORS * self._lanes))

    def _steps(self, vectors: int) -> np.ndarray:
        calls, n_in, n_out = list[Call](), self.shape[0], self.target[0]
        # A cell is a tile, and as many more vectors as the kernel's shifts need.
        wider = vectors + -(-self._shifts[-1] // self._lanes)
        tile, wide = (Tile(self._lanes, int(n), ir.host().registers) for n in (vectors, wider))
        count = len(self._mixing) * n_in
        offsets = 4 * self._lanes * wider * np.arange(count + len(self._weights) * n_out + 1)
        cells, sums = offsets[:count].reshape(-1, n_in), offsets[count:-1].reshape(-1, n_out)
        self.cell_bytes = max(self.cell_bytes, offsets[-1])
        sources = 4 * np.arange(np.prod(self.shape), step=self.shape[2]).reshape(self.shape[:2]).T
        for factors, results in zip(self._mixing, cells, strict=True):
            terms, columns = _sum(factors, [("row", "float", x) for x in sources])
            calls.append(steps.map_call(terms, [*columns, ("cell", "float", results)], wide))
        shifted = cells[:, :, None] + 4 * self._shifts
        for i, weights in enumerate(self._weights):
            rows = slice(i, i + self.span + 1, self._row_step)
            operands = shifted[rows if len(sums) == 2 else i]
            given = weights, operands.reshape(1, -1), sums[i : i + 1]
            calls += steps.product_calls("float", *given, tile, None, self._panels)
        for row, factors in enumerate(self._unmixing):
            terms, columns = _sum(factors, [("cell", "float", x) for x in sums])
            for operation in self._group[1:]:
                terms = _applied(terms, operation, columns, self._real)
            targets = 4 * self.target[2] * (row + self.target[1] * np.arange(n_out))
            calls.append(steps.map_call(terms, [*columns, ("row", "float", targets)], tile))
        self._calls += calls
        return steps.linked(calls, ir.host())

    def run(self, source: np.ndarray, target: np.ndarray, cells: np.ndarray, rows: int) -> None:
        for table, x, count in self._strips:
            pointers = (a.ctypes.data for a in (table, cells, source[..., x:], target[..., x:]))
            sizes = table.size, len(self._mixing) * steps.RECORD, rows, count
            self._code(*pointers, *sizes, self.shape[2], self.target[2])


def _driver(tile: int) -> ir.Routine:
    """Go down each strip of tiles. The first records read the source, and the rest the target."""
    code = ir.Routine(*["ptr"] * 4, *["i64"] * 6)
    table, cells, source, target, length, reads, rows, strips, *pitches = code.arguments
    queue = table.at(3, "i64")  # an elementwise record ends in zeros, which make an empty one
    with (
        code.loop(strips * tile, tile) as x,
        code.loop(rows, 2) as y,
        code.loop(length, steps.RECORD) as at,
    ):
        block, pitch = (ir.where(at < reads, *pair) for pair in ((source, target), pitches))
        code.call(table.load("ptr", at), table.at(at, "i64"), cells, block, y * pitch + x, queue)
    return code


def _sum(factors: np.ndarray, columns: Sequence[Column]) -> tuple[Expression, list[Column]]:
    """Make a weighted sum. It leaves out the zeros, through which NaN would spread."""
    first, *others = used = np.flatnonzero(factors).tolist()
    total = Expression("mul", "float", "float", (Operand(0), float(factors[first])))
    for column, i in enumerate(others, 1):
        total = Expression("add", "float", "float", (total, Operand(column), float(factors[i])))
    return total, [columns[i] for i in used]


def _applied(x: Expression, operation: Operation, columns: list[Column], real: Any) -> Expression:
    """Apply an activation, or a batch norm, whose constants join `columns`."""
    args = operation.args
    if operation.name in ACTIVATIONS:
        return Expression(operation.name, "float", "float", (x, *list(args.values())[1:]))
    found = {key: real(x) for key, x in args.items() if isinstance(x, Value) and key != "input"}
    factor = found.get("weight", 1) / np.sqrt(found["running_var"].astype("f8") + args["eps"])
    terms = ("sub", found["running_mean"]), ("mul", factor), ("add", found.get("bias", 0 * factor))
    for name, values in terms:
        x = Expression(name, "float", "float", (x, Operand(len(columns))))
        columns.append(("constant", "float", values))
    return x
