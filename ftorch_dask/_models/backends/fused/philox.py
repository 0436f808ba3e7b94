"""Random numbers as a function of their address: Philox4x32-10 (Salmon et al. 2011).

The key is the seed. The counter is a sample's 64-bit identity, the number of the draw, and which
four of its values are wanted. The rounds are written once, for NumPy's arrays and for LLVM's terms.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused import functions, ir

_WORD = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 4)


def philox(counter: Sequence[Any], key: Sequence[Any]) -> list[Any]:
    """Give four 32-bit words from four and two. Each is held in a signed 64-bit integer."""
    (a, b, c, d), (first, second) = counter, key
    for _ in range(10):
        p, q = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (
            ((q >> 32) ^ b ^ first) & _WORD,
            q & _WORD,
            ((p >> 32) ^ d ^ second) & _WORD,
            p & _WORD,
        )
        first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
    return [a, b, c, d]


def generate(seed: int, draw: int, identities: np.ndarray, count: int, normal: bool) -> np.ndarray:
    """Give `count` float32 values for each identity, as (count, identities).

    They are standard normal, or uniform in [0, 1).
    """
    blocks, samples = -(-count // 4), len(identities)
    try:
        target = ir.host()
        lanes = target.width // 4
        kernel = _SIGNATURE(ir.compiled(target, routine, lanes, normal))
    except (ImportError, UnsupportedError):
        return _in_numpy(seed, draw, identities, blocks, normal)[:count]
    padded = np.zeros(samples + -samples % lanes, "int64")
    padded[:samples] = identities
    values = np.empty((4 * blocks, len(padded)), "float32")
    kernel(padded.ctypes.data, values.ctypes.data, len(padded), blocks, seed, draw)
    return values[:count, :samples]


def _words(seed: Any, draw: Any, identity: Any, block: Any) -> list[Any]:
    counter = identity & _WORD, (identity >> 32) & _WORD, draw & _WORD, block & _WORD
    return philox(counter, (seed & _WORD, (seed >> 32) & _WORD))


def _values(words: list[Any], normal: bool, floats: Any, polar: Any) -> list[Any]:
    """Turn random words into floats. `floats` casts integers, and `polar` is Box-Muller."""
    uniform = [floats(word >> 8) * 2.0**-24 for word in words]
    if not normal:
        return uniform
    # With 31 bits and never 0, so that the tails reach 6.6.
    radial = [(floats(word >> 1) + 0.5) * 2.0**-31 for word in words[::2]]
    return [x for pair in zip(radial, uniform[1::2], strict=True) for x in polar(*pair)]


def _in_numpy(
    seed: int, draw: int, identities: np.ndarray, blocks: int, normal: bool
) -> np.ndarray:
    def polar(u: np.ndarray, turns: np.ndarray) -> list[np.ndarray]:
        radius, angle = np.sqrt(-2 * np.log(u)), 2 * np.pi * turns.astype("float64")
        return [radius * np.cos(angle), radius * np.sin(angle)]

    numbers = np.arange(blocks)[:, None]
    identity, block, draws = np.broadcast_arrays(identities, numbers, np.int64(draw))
    values = _values(_words(seed, draws, identity, block), normal, np.float32, polar)
    return np.stack(values, 1, dtype="float32").reshape(4 * blocks, len(identities))


def _polar(u: ir.Term, turns: ir.Term) -> list[ir.Term]:
    quarters = (4 * turns).call("roundeven")
    angle, radius = (4 * turns - quarters) * (math.pi / 2), (-2 * functions.log(u)).call("sqrt")
    cos, sin = functions.near_zero(angle, 12)
    odd = (quarters == 1) | (quarters == 3)
    radius = ir.where((quarters == 2) | (quarters == 3), -radius, radius)
    return [radius * ir.where(odd, -sin, cos), radius * ir.where(odd, cos, sin)]


def routine(lanes: int, normal: bool) -> ir.Routine:
    """Write the routine that fills rows of `samples` values, four rows for each of its `blocks`."""

    def floats(x: ir.Term) -> ir.Term:
        return x.convert("trunc", "i32").convert("sitofp", "float")

    code = ir.Routine("ptr", "ptr", *["i64"] * 4)
    identities, values, samples, blocks, seed, draw = code.arguments
    with code.loop(blocks) as block, code.loop(samples, lanes) as i:
        identity = identities.load("i64", i, lanes)
        words = _words(seed.splat(lanes), draw.splat(lanes), identity, block.splat(lanes))
        for row, x in enumerate(_values(words, normal, floats, _polar)):
            values.store(x, (4 * block + row) * samples + i)
    return code
