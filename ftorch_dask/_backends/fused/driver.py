"""The machine code that takes samples from arrays of any layout, through the steps, into others.

It works on a block of a few tiles at a time, so that each array is read in long runs. A block is a
list of sample numbers, which is all that it takes to leave out land or to end raggedly. Its last
tile repeats the last sample.

An array's record has these numbers, and then a length and a stride for each axis that samples
count through, fastest first.
"""

from __future__ import annotations

import math

from ftorch_dask._backends.fused.ir import BYTES, Function, Term, Variable, where
from ftorch_dask._backends.fused.steps import RECORD, VECTORS

MOVE, MOVE_MISSING, NEXT, ADDRESS, FIRST_SAMPLE, ROWS, FEATURES, OFFSETS, AXES = range(9)
BOOKKEEPING = 7  # numbers of 8 bytes that the driver needs for each sample of a block
_MAGIC = 1.5 * 2.0**52  # adding this leaves a whole number in a double's lowest bits


def _iota(code: Function, kind: str, lanes: int, step: int = 1) -> Term:
    items = ", ".join(str(code.literal(kind, i * step)) for i in range(lanes))
    return Term(code, kind, lanes, f"<{items}>")


def _all(condition: Term) -> Term:
    mask = condition.code.emit(
        f"i{condition.lanes}", 0, f"bitcast {condition} to i{condition.lanes}"
    )
    return mask == -1


def _locate(array: Term, numbers: Term) -> Term:
    """Give the byte offsets of these samples. Doubles divide in vectors, as integers do not."""
    code = array.code

    def read(index: Term | int) -> Term:
        return numbers.like(array.load("i64", index).convert("sitofp", "double"))

    left, offsets = Variable(numbers - read(FIRST_SAMPLE)), Variable(numbers.like(_MAGIC))
    last = 2 * array.load("i64", AXES) - 2
    with code.loop(last, 2) as axis:
        length = read(axis + AXES + 1)
        outer = ((left.get() + 0.5) / length).call("floor")
        offsets.set(offsets.get() + (left.get() - outer * length) * read(axis + AXES + 2))
        left.set(outer)
    total = (offsets.get() + left.get() * read(last + AXES + 2)).convert("bitcast", "i64")
    return total - numbers.like(_MAGIC).convert("bitcast", "i64")


def mover(action: str, kind: str, lanes: int) -> Function:
    """Make the function that will "read", "write", "scan" for NaN or "blank" some samples.

    It takes an array's record, the samples' numbers and count, the block's rows or a scan's flags,
    the length of a row, and room for the offsets.
    """
    code = Function("ptr", "ptr", "i64", "ptr", "i64", "ptr")
    array, numbers, count, block, pitch, places = code.arguments
    with code.loop(count, lanes) as i:
        places.store(offsets := _locate(array, numbers.load("double", i, lanes)), i)
        even = offsets - _iota(code, "i64", lanes, BYTES[kind]) == places.load("i64", i)
        places.store(_all(even).convert("zext", "i64"), pitch + i)
    address, features = array.load("ptr", ADDRESS), array.load("ptr", OFFSETS)
    rows, every = block.at(array.load("i64", ROWS)), code.literal("i1", "true", lanes)
    value = Variable(nan := code.literal(kind, math.nan, lanes))
    with code.loop(array.load("i64", FEATURES)) as feature:
        base, row = address.at(features.load("i64", feature)), rows.at(feature * pitch, kind)
        with code.loop(count, lanes) as i:
            if action == "write":
                value.set(row.load(kind, i, lanes))
            # Land is usually NaN at every level, and need be read at only one.
            unknown = (
                _all(block.load("i8", i, lanes) != 0) == 0
                if action == "scan"
                else code.literal("i1", "true")
            )
            with code.when(unknown):
                even = places.load("i64", pitch + i)
                with code.when(even != 0):
                    first = base.at(places.load("i64", i))
                    if action in ("read", "scan"):
                        value.set(first.load(kind, 0, lanes))
                    else:
                        first.store(value.get())
                with code.when(even == 0):
                    each, align = base.at(places.load("i64", i, lanes)), code.literal("i32", 1)
                    if action in ("read", "scan"):
                        value.set(
                            code.call("@llvm.masked.gather", each, align, every, nan, like=nan)
                        )
                    else:
                        code.call("@llvm.masked.scatter", value.get(), each, align, every)
                if action == "read":
                    row.store(value.get(), i)
                elif action == "scan":
                    found = (value.get() != value.get()).convert("zext", "i8")
                    block.store(block.load("i8", i, lanes) | found, i)
    return code


def driver(lanes: int) -> Function:
    """Make the function that runs the samples from `start` to `stop`.

    `inputs` and `outputs` are linked lists of arrays. `size` is the samples in a block.
    """
    code = Function(*["ptr"] * 6, *["i64"] * 5)
    inputs, outputs, steps, cells, rows, room, step_count, size, start, stop, skip = code.arguments
    numbers, land, places, flags = (room.at(size * i, "i64") for i in (0, 3, 4, 6))
    tile, zero = VECTORS * lanes, code.literal("i64", 0)

    def move(arrays: Term, which: int, samples: Term, count: Term, block: Term) -> None:
        array, top = Variable(arrays), code.label()
        with code.when(array.get() != "null", top):
            each = array.get()
            code.call(each.load("ptr", which), each, samples, count, block, size, places)
            array.set(each.load("ptr", NEXT))

    def pad(samples: Term, count: Term) -> Term:
        """Repeat the last sample to the end of its tile, and give the new count."""
        padded = code.emit("i64", 0, f"udiv {count + (tile - 1)}, {tile}") * tile
        with code.loop(padded - count) as i:
            samples.store(samples.load("double", count - 1), count + i)
        return padded

    following, waiting = Variable(start), Variable(zero)
    top = code.label()
    with code.when((following.get() < stop) | (waiting.get() > 0), top):
        refill = code.label()
        with code.when((following.get() < stop) & (waiting.get() < size), refill):
            first, fresh = following.get(), numbers.at(waiting.get(), "double")
            count = where(stop - first < size, stop - first, size)
            with code.loop(count, lanes) as i:
                fresh.store(
                    _iota(code, "double", lanes) + (first + i).convert("sitofp", "double"), i
                )
                flags.store(code.literal("i8", 0, lanes), i)
            kept = Variable(count)
            with code.when(skip != 0):
                pad(fresh, count)
                move(inputs, MOVE_MISSING, fresh, count, flags)
                kept.set(zero)
                with code.loop(count) as i:
                    number = fresh.load("double", i)
                    fresh.store(number, kept.get())
                    land.store(number, i - kept.get())
                    kept.set(kept.get() + (flags.load("i8", i) ^ 1).convert("zext", "i64"))
                move(outputs, MOVE_MISSING, land, pad(land, count - kept.get()), rows)
            waiting.set(waiting.get() + kept.get())
            following.set(first + count)
        count = where(waiting.get() < size, waiting.get(), size)
        move(inputs, MOVE, numbers, padded := pad(numbers, count), rows)
        with code.loop(padded, tile) as first, code.loop(step_count * RECORD, RECORD) as at:
            code.call(steps.load("ptr", at), steps.at(at, "i64"), cells, rows, first)
        move(outputs, MOVE, numbers, padded, rows)
        waiting.set(waiting.get() - count)
        with code.loop(waiting.get()) as i:
            numbers.store(numbers.load("double", size + i), i)
    return code
