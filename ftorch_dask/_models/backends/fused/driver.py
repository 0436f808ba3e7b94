"""The loop around the steps: it reads samples from arrays of any layout, and writes the results.

It works on a block of a few tiles at a time, so that each array is read in long runs. A block is a
list of sample numbers, so it can leave out land. Its last tile is filled with its last sample.
"""

import math

from ftorch_dask._models.backends.fused.ir import BYTES, Local, Routine, Term, where
from ftorch_dask._models.backends.fused.steps import RECORD, Tile

# An array's record has these fields, then a length and stride for each batch axis, fastest first.
_MOVE, _MOVE_MISSING, _NEXT, _ADDRESS, _FIRST_SAMPLE, _ROWS, _FEATURES, _OFFSETS, _AXES = range(9)
_MAGIC = 1.5 * 2.0**52  # adding this leaves a whole number in a double's lowest bits


def driver(shape: Tile) -> Routine:
    """Write the routine that runs the samples from `start` to `stop`.

    `inputs` and `outputs` are linked lists of arrays. `size` is the samples in a block.
    """
    code = Routine(*["ptr"] * 6, *["i64"] * 5)
    inputs, outputs, steps, cells, rows, lists, step_count, size, start, stop, skip = code.arguments
    numbers, land, places, flags, queue = (lists.at(size * i, "i64") for i in (0, 3, 4, 6, 7))
    lanes, tile, zero = shape.lanes, shape.samples, code.literal("i64", 0)

    def move(arrays: Term, which: int, samples: Term, count: Term, block: Term) -> None:
        array, top = Local(arrays), code.label()
        with code.when(array.get() != "null", top):
            each = array.get()
            code.call(each.load("ptr", which), each, samples, count, block, size, places, queue)
            array.set(each.load("ptr", _NEXT))

    def pad(samples: Term, count: Term) -> Term:
        """Repeat the last sample to the end of its tile, and give the new count."""
        padded = (count + (tile - 1)) / tile * tile
        with code.loop(padded - count) as i:
            samples.store(samples.load("double", count - 1), count + i)
        return padded

    def clear_queue() -> None:
        queue.store(code.literal("i64", 2, 2))

    clear_queue()
    following, waiting = Local(start), Local(zero)
    top = code.label()
    with code.when((following.get() < stop) | (waiting.get() > 0), top):
        refill = code.label()
        with code.when((following.get() < stop) & (waiting.get() < size), refill):
            first, fresh = following.get(), numbers.at(waiting.get(), "double")
            count = where(stop - first < size, stop - first, size)
            with code.loop(count, lanes) as i:
                number = (first + i).convert("sitofp", "double")
                fresh.store(_iota(code, "double", lanes) + number, i)
                flags.store(code.literal("i8", 0, lanes), i)
            kept = Local(count)
            with code.when(skip != 0):
                move(inputs, _MOVE_MISSING, fresh, pad(fresh, count), flags)
                kept.set(zero)
                with code.loop(count) as i:
                    number = fresh.load("double", i)
                    fresh.store(number, kept.get())
                    land.store(number, i - kept.get())
                    kept.set(kept.get() + (flags.load("i8", i) ^ 1).convert("zext", "i64"))
                move(outputs, _MOVE_MISSING, land, pad(land, count - kept.get()), rows)
            waiting.set(waiting.get() + kept.get())
            following.set(first + count)
        count = where(waiting.get() < size, waiting.get(), size)
        move(inputs, _MOVE, numbers, padded := pad(numbers, count), rows)
        with code.loop(padded, tile) as first, code.loop(step_count * RECORD, RECORD) as at:
            code.call(steps.load("ptr", at), steps.at(at, "i64"), cells, rows, first, queue)
        clear_queue()
        move(outputs, _MOVE, numbers, padded, rows)
        waiting.set(waiting.get() - count)
        with code.loop(waiting.get()) as i:
            numbers.store(numbers.load("double", size + i), i)
    return code


def room(block: int, lanes: int, features: int) -> int:
    """Give the bytes that the driver needs: its lists of samples, and then the prefetch queue."""
    return 8 * (7 * block + 2 + features * block // lanes)


def _iota(code: Routine, kind: str, lanes: int, step: int = 1) -> Term:
    items = ", ".join(str(code.literal(kind, i * step)) for i in range(lanes))
    return Term(code, kind, lanes, f"<{items}>")


def _all(condition: Term) -> Term:
    kind = f"i{condition.lanes}"
    return condition.code.emit(kind, 0, f"bitcast {condition} to {kind}") == -1


def _locate(array: Term, numbers: Term) -> Term:
    """Give the byte offsets of these samples. Doubles divide in vectors, as integers do not."""
    code = array.code

    def read(index: Term | int) -> Term:
        return numbers.like(array.load("i64", index).convert("sitofp", "double"))

    left, offsets = Local(numbers - read(_FIRST_SAMPLE)), Local(numbers.like(_MAGIC))
    last = 2 * array.load("i64", _AXES) - 2
    with code.loop(last, 2) as axis:
        length = read(axis + _AXES + 1)
        outer = ((left.get() + 0.5) / length).call("floor")
        offsets.set(offsets.get() + (left.get() - outer * length) * read(axis + _AXES + 2))
        left.set(outer)
    total = (offsets.get() + left.get() * read(last + _AXES + 2)).convert("bitcast", "i64")
    return total - numbers.like(_MAGIC).convert("bitcast", "i64")


def mover(action: str, kind: str, lanes: int) -> Routine:
    """Write the routine that will "read", "write", "scan" for NaN, "blank" or "zero" some samples.

    It takes an array's record, the samples' numbers and count, the block's rows or a scan's flags,
    the length of a row, room for the offsets, and the prefetch queue. The queue is a head, a tail
    and addresses. A read or a write adds the addresses that the next block is likely to use.
    """
    code = Routine("ptr", "ptr", "i64", "ptr", "i64", "ptr", "ptr")
    array, numbers, count, block, pitch, places, queue = code.arguments
    with code.loop(count, lanes) as i:
        places.store(offsets := _locate(array, numbers.load("double", i, lanes)), i)
        even = offsets - _iota(code, "i64", lanes, BYTES[kind]) == places.load("i64", i)
        places.store(_all(even).convert("zext", "i64"), pitch + i)

    def move(base: Term, row: Term, i: Term, width: int) -> None:
        """Move `width` samples that lie side by side, or for 0 just one."""
        there = base.at(places.load("i64", i))
        if action == "read":
            row.store(there.load(kind, 0, width), i)
        elif action == "scan":
            x = there.load(kind, 0, width)
            block.store(block.load("i8", i, width) | (x != x).convert("zext", "i8"), i)
        else:
            fill = code.literal(kind, math.nan if action == "blank" else 0, width)
            there.store(row.load(kind, i, width) if action == "write" else fill)

    with code.when(count > 0):
        span = (places.load("i64", count - 1) - places.load("i64")) * count / (count - 1)
        address, rows = array.load("ptr", _ADDRESS), block.at(array.load("i64", _ROWS))
        tail = Local(queue.load("i64", 1))
        with code.loop(features := array.load("i64", _FEATURES)) as feature:
            base = address.at(array.load("ptr", _OFFSETS).load("i64", feature))
            row, lane = rows.at(feature * pitch, kind), feature * lanes / features
            with code.loop(count, lanes) as i:
                if action in ("read", "write"):
                    queue.store(base.at(span + places.load("i64", i + lane)), tail.get())
                    tail.set(tail.get() + 1)
                # Land is usually NaN at every level, and need be read at only one.
                land = _all(block.load("i8", i, lanes) != 0) if action == "scan" else count < 0
                with code.when(land == 0):
                    even = places.load("i64", pitch + i)
                    with code.when(even != 0):
                        move(base, row, i, lanes)
                    with code.when(even == 0):  # faster than the processor's own gather
                        for each in range(lanes):
                            move(base, row, i + each, 0)
        queue.store(tail.get(), 1)
    return code
