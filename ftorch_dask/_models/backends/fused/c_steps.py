"""A Program's steps as C: their routines in every form, their tables, and two lists of records.

One list is the fused kernel's own, for a tile of samples. The other is for a lone sample, which
would leave all lanes but one idle. There a product has its lanes along the layer's outputs.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ftorch_dask._models.backends.fused import c_printer, steps
from ftorch_dask._models.backends.fused.functions import fma
from ftorch_dask._models.backends.fused.graph import Expression, Operand, simplify
from ftorch_dask._models.backends.fused.ir import BYTES, Local, Routine, where
from ftorch_dask._models.backends.fused.lowering import Lowering
from ftorch_dask._models.backends.fused.schedule import Schedule, in_pieces
from ftorch_dask._models.backends.fused.steps import Call, Tile
from ftorch_dask._models.program import Program

# CAM passes 16 columns at a time. Every form reads the same tables, so a product must fit in AVX2's
# registers, which hold 12 sums.
TILE = Tile(lanes=16, vectors=1, registers=16, height=12)
_CACHED_BYTES = 1 << 20  # in a tile's cells, past which a few levels are run at a time
_SUMS = 64  # the byte after the prefetch queue at which a lone sample's product leaves its sums


class StepsInC:
    """Lays out a Program for a tile. `inputs` and `outputs` have each tensor's byte in the rows."""

    def __init__(self, program: Program) -> None:
        lowered = Lowering(program)
        graph, ends = lowered.graph, lowered.inputs + lowered.outputs
        schedule = Schedule(graph, work := simplify(graph, lowered.outputs), ends, TILE, TILE.lanes)
        if schedule.cell_bytes > _CACHED_BYTES:
            work = in_pieces(graph, work, lowered.outputs)
            schedule = Schedule(graph, work, ends, TILE, TILE.lanes)
        self.inputs = schedule.rows[: len(program.inputs)]
        self.outputs = schedule.rows[len(lowered.inputs) : -1]
        self._starts, self._data = dict[bytes, int](), bytearray()
        self._routines: dict[tuple[Callable[..., Routine], tuple[Any, ...]], int] = {}
        calls = list(schedule.calls())
        lone = list(_for_one_sample(calls))
        self._records = {"tile": [*map(self._record, calls)], "lone": [*map(self._record, lone)]}
        sums = [x.sizes[0] * x.sizes[2] * TILE.lanes * 8 for x in lone if x.write is _spread]
        self._bytes = {"CELL_BYTES": schedule.cell_bytes, "ROW_BYTES": schedule.rows[-1]}
        self._bytes["QUEUE_BYTES"] = _SUMS + max(sums, default=0)

    def table(self, array: np.ndarray) -> str:
        """Store an array's bytes, and give their address. Equal arrays are stored once."""
        if (data := array.tobytes()) not in self._starts:
            self._starts[data] = len(self._data) // 8
            self._data += data + bytes(-len(data) % 8)
        return f"tables + {self._starts[data]}"

    def text(self, draws: Sequence[Routine]) -> str:
        """Give the definitions that kernel.c needs, with these routines for its `draws`."""
        lines: list[str] = []
        for form in c_printer.FORMS:
            codes = [x(*how, form.width) if x is _sums else x(*how) for x, how in self._routines]
            lines += _in_form(form, {"step": codes, "draw": draws})
        # A routine with no vectors reads every lane, so all of them must have been computed.
        fewest = 1 if all(map(c_printer.has_vectors, codes)) else TILE.lanes
        sizes = self._bytes | {"TILE": TILE.lanes, "FEWEST_LANES": fewest, "RECORD": steps.RECORD}
        lines += [f"#define {name} {value}" for name, value in sizes.items()]
        # Whole numbers compile many times faster than floats. The zeros are for `_sums` to overrun.
        words = list(map(hex, np.frombuffer(self._data + bytes(8 * TILE.lanes), "u8").tolist()))
        lines.append("/* The weights, and the addresses that each step reads and writes. */")
        lines.append("static const uint64_t tables[] = {")
        lines += [",".join(words[i : i + 6]) + "," for i in range(0, len(words), 6)] + ["};"]
        for name, records in self._records.items():
            lines += [f"static const union field {name}_records[][RECORD + 1] = {{", *records, "};"]
        return "\n".join(lines)

    def _record(self, call: Call) -> str:
        number = self._routines.setdefault((call.write, call.how), len(self._routines))
        table, weights = (f".address = {self.table(x)}" for x in (call.table, call.weights))
        fields = number, table, *call.sizes, weights, int(call.write is _sums)
        return "  {{" + "}, {".join(map(str, fields)) + "}},"


def _in_form(form: c_printer.Form, routines: dict[str, Sequence[Routine]]) -> Iterator[str]:
    """Define each group of routines and a list of it, for a compiler that has this form."""
    yield f"#ifdef HAS_{form.name.upper()}"
    for group, codes in routines.items():
        names = [f"{form.name}_{group}{i}" for i in range(len(codes))]
        yield from (c_printer.printed(*each, form) for each in zip(codes, names, strict=True))
        listed = ",\n  ".join([*names, "NULL"])
        yield f"static {group}_code *const {form.name}_{group}s[] = {{\n  {listed}}};"
    lists = ", ".join(f"{form.name}_{group}s" for group in routines)
    yield f"static const struct form {form.name} = {{{max(form.width // 4, 1)}, {lists}}};\n#endif"


def _for_one_sample(calls: list[Call]) -> Iterator[Call]:
    """Replace each product by `_sums` and `_spread`, where its weights lie as those need them.

    A layer's last few outputs come as a product of their own, whose one sum would wait on each
    addition. They become one more panel of the product before, which changes its call in `calls`.
    """
    joined = -1
    for number, call in enumerate(calls):
        if number == joined:
            continue
        if not _has_plain_panels(call) or call.how[1] < 3:
            yield call
            continue
        (kind, height, _, activation, *_), (rows, depth, panels) = call.how, call.sizes
        rest, table = calls[min(number + 1, len(calls) - 1)], call.table.reshape(rows, -1)
        alike = _has_plain_panels(rest) and rest.sizes == (rows, depth, 1) and rest.how[1] < height
        more = rest.table.reshape(rows, -1) if alike and rest.how[3] == activation else table[:, :0]
        if np.array_equal(more[:, :depth], table[:, :depth]):
            joined, panels, repeats = number + 1, panels + 1, (0, height - rest.how[1])
            last = np.pad(rest.weights, [(0, 0), (0, 0), repeats], "edge")
            table = np.hstack([table, np.pad(more[:, depth:], [(0, 0), repeats], "edge")])
            # Both lists take the longer weights, so that those are stored once.
            call = calls[number] = call._replace(weights=np.concatenate([call.weights, last]))
        call = call._replace(table=table, sizes=(rows, depth, panels))
        yield call._replace(write=_sums, how=(kind, height, panels, activation))
        yield call._replace(write=_spread, how=(kind, height))


def _has_plain_panels(call: Call) -> bool:
    """Whether it multiplies one row of operands at a time by constants, starting from the bias."""
    return call.write is steps.product and call.how[2] == 1 and not any(call.how[5:])


def _sums(kind: str, height: int, panels: int, then: Expression | None, width: int) -> Routine:
    """Write a product for one sample, with vectors of `width` bytes along several panels at once.

    It takes the record of `steps.product`, and each sum has the same order. A panel's last vector
    may reach past its rows, and the sums in those lanes are never read.
    """
    code, lanes = Routine(*steps.ARGUMENTS), width // BYTES[kind] or 1
    record, cells, _, _, queue = code.arguments
    count, depth = (record.load("i64", i) for i in (2, 3))
    table, weights = record.load("ptr", 1), record.load("ptr", 5)
    firsts = range(0, height, lanes)
    at_once = math.ceil(panels / math.ceil(panels / (TILE.height // len(firsts))))
    with code.loop(count) as row, code.loop(panels, at_once) as first:
        entries = table.at(row * (depth + panels * height), "i32")
        taken = [where(first + i < panels, first + i, first) for i in range(at_once)]
        parts = list(itertools.product(taken, firsts))
        biases = [weights.at(panel * (depth + 1) * height + i, kind) for panel, i in parts]
        sums = [Local(bias.load(kind, 0, lanes)) for bias in biases]
        with code.loop(depth) as k:
            x, at = cells.at(entries.load("i32", k)).load(kind).splat(lanes), (k + 1) * height
            for bias, total in zip(biases, sums, strict=True):
                total.set(fma(bias.load(kind, at, lanes), x, total.get()))
        for (panel, i), total in zip(parts, sums, strict=True):
            y = steps.evaluate(then or Operand(0), [total.get()])
            queue.at(_SUMS).store(y, (row * panels + panel) * TILE.lanes + i)
    return code


def _spread(kind: str, height: int) -> Routine:
    """Write the routine that copies each of the results of `_sums` to the lanes of its cell."""
    code = Routine(*steps.ARGUMENTS)
    record, cells, _, _, queue = code.arguments
    count, depth, panels = (record.load("i64", i) for i in (2, 3, 4))
    with code.loop(count) as row, code.loop(panels) as panel:
        entries = record.load("ptr", 1).at(row * (depth + panels * height), "i32")
        made = entries.at(depth + panel * height, "i32")
        sums = queue.at((row * panels + panel) * TILE.lanes * BYTES[kind] + _SUMS)
        for n in range(height):
            cells.at(made.load("i32", n)).store(sums.load(kind, n).splat(TILE.lanes))
    return code
