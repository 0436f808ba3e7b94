"""Elementwise functions, under ATen's names and with its arguments in order.

They are built from exactly rounded steps alone, so their bits depend on no library and no vector
width. Each is within a few units in the last place, and treats NaN, infinity and -0 as torch does.
"""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ftorch_dask._models.backends.fused.ir import Local, Term, where

_LN2 = Fraction("0.69314718055994530941723212145817656807550013")
_LN10 = Fraction("2.30258509299404568401799145468436420760110149")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")
# A Chebyshev fit of (a + 3) exp(a^2) erfc(a) in (a - 3) / (a + 3), up to where erfc underflows.
_ERFC = {
    "float": """1.0740069 -0.8833945 0.5902284 -0.3104659 0.1195283 -0.026840724 -0.0012236998
        0.0030836966 -0.00048565774 -0.00032945175 -1.0881947e-06""",
    "double": """1.0740069070883398 -0.8833944531698837 0.5902283571041004 -0.3104672619005527
        0.11952776128738794 -0.026827234624950198 -0.0012124166297047625 0.003034062007973329
        -0.000548309659577885 -0.0002767778983471239 0.00010756124911146757 3.0398391001005668e-05
        -1.7469493531903413e-05 -4.74978324582527e-06 2.76233565354979e-06 9.995012088631186e-07
        -4.0247942021736004e-07 -2.3318719338409497e-07 4.009259410305053e-08
        4.8813017932609656e-08 2.4829562265305744e-09 -6.384304468234438e-09 -1.6131849e-09""",
}


def _pick(x: Term, single: Any, double: Any) -> Any:
    """Choose between two constants by the precision of `x`."""
    return single if x.kind == "float" else double


def _split(x: Term, exact: Fraction) -> tuple[float, float]:
    """Give a number rounded to the type of `x`, and what that leaves."""
    high = float(_pick(x, np.float32, np.float64)(float(exact)))
    return high, float(exact - Fraction(high))


def _bits(x: Term) -> Term:
    return x.convert("bitcast", _pick(x, "i32", "i64"))


def _magic(x: Term) -> Term:
    """Give the number whose addition rounds to an integer, and leaves that in the lowest bits."""
    return x.like(1.5 * 2.0 ** _pick(x, 23, 52))


def _two_to(k: Term, x: Term) -> Term:
    return ((k + _pick(x, 127, 1023)) << _pick(x, 23, 52)).convert("bitcast", x.kind)


def fma(a: Term, b: Any, c: Any) -> Term:
    return a.call("fma", b, c)


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    total = x.like(coefficients[-1])
    for each in coefficients[-2::-1]:
        total = fma(total, x, each)
    return total


def _abs(x: Term) -> Term:
    return x.call("fabs")


def _isnan(x: Any) -> Any:
    return x != x


def clamp(x: Term, low: Any = None, high: Any = None) -> Term:
    """Bound `x` by comparisons, since the processor's own minimum and maximum lose NaN."""
    if low is not None:
        x = where((x < low) | _isnan(x.like(low)), x.like(low), x)
    return x if high is None else where((x > high) | _isnan(x.like(high)), x.like(high), x)


def _reduced(x: Term, least: float) -> tuple[Term, Term, Term]:
    """Give k, as an integer and a float, and exactly what x exceeds k times the rounded ln 2 by."""
    x, magic = clamp(x, least, _pick(x, 89, 710)), _magic(x)
    shifted = fma(x, 1 / math.log(2), magic)
    n = shifted - magic
    return _bits(shifted) - _bits(magic), n, fma(n, -_split(x, _LN2)[0], x)


def _exp_series(r: Term, first: Any) -> Term:
    """Give `first` + exp(r) - 1 - r, for a reduced r."""
    terms = [1 / math.factorial(i) for i in range(2, _pick(r, 8, 14))]
    return fma(r * r, _polynomial(r, terms), first)


def _scaled(x: Term, k: Term) -> Term:
    return x * _two_to(k >> 1, x) * _two_to(k - (k >> 1), x)  # 2^k itself may not fit


def exp(x: Term, extra: Term | None = None) -> Term:
    k, n, r = _reduced(x, _pick(x, -104.5, -746))
    r = fma(n, -_split(x, _LN2)[1], r)
    r = r if extra is None else r + extra
    return _scaled(_exp_series(r, r) + 1, k)


def _long_exp(x: Term, extra: Term) -> Term:
    """Give exp(x + extra) with one rounding that matters, so that 10 ** 3 is exactly 1000."""
    k, n, r = _reduced(x, _pick(x, -104.5, -746))
    extra, head = fma(n, -_split(x, _LN2)[1], extra), r + 1
    tail = _exp_series(r, 1 - head + r)
    return _scaled(head + fma(head + tail, extra, tail), k)


def expm1(x: Term) -> Term:
    k, n, r = _reduced(x, -40)
    r = fma(n, -_split(x, _LN2)[1], r)
    half, p = _two_to(k - 1, x), _exp_series(r, r)
    return where(_abs(x) < 1e-18, x, 2 * fma(half, p, half - 0.5))


def _quick_exp(x: Term, extra: Term | None = None) -> tuple[Term, Term]:
    """Give s and p such that exp(x + extra) is s (1 + p), in a third fewer steps than `exp`.

    Within a factor of 2 of underflow s is 0, and as near to overflow it is infinite.
    """
    x, (high, low) = clamp(x, _pick(x, -88, -709), _pick(x, 89, 710)), _split(x, _LN2)
    magic = _pick(x, 1.5 * 2.0**23 + 127, 1.5 * 2.0**52 + 1023)  # with the exponent's bias
    shifted = fma(x, 1 / math.log(2), magic)
    r = fma(n := shifted - magic, -low, fma(n, -high, x))
    r = r if extra is None else r + extra
    return (_bits(shifted) << _pick(x, 23, 52)).convert("bitcast", x.kind), _exp_series(r, r)


def _normalized(x: Term) -> tuple[Term, Term]:
    """Give k and f such that x is 2^k (1 + f), with 1 + f within a factor of sqrt(2) of 1."""
    tiny, places, magic = x < 2.0 ** _pick(x, -126, -1022), _pick(x, 23, 52), _magic(x)
    bits = _bits(where(tiny, x * 2.0**64, x))
    k = (bits - _bits(x.like(math.sqrt(0.5)))) >> places
    whole = (k + _bits(magic)).convert("bitcast", x.kind) - magic
    return where(tiny, whole - 64, whole), (bits - (k << places)).convert("bitcast", x.kind) - 1


def _log_limits(x: Term, y: Term) -> Term:
    return where(x == 0, -math.inf, where(x < 0, math.nan, where(x < math.inf, y, x)))


def log(x: Term) -> Term:
    (k, f), (high, low) = _normalized(x), _split(x, _LN2)
    s = f / (f + 2)  # log(1 + f) is 2 atanh(s)
    rest = s * s * _polynomial(s * s, [2 / i for i in range(3, _pick(x, 11, 23), 2)])
    return _log_limits(x, fma(k, high, fma(k, low, fma(s, rest - f, f))))


def log1p(x: Term) -> Term:
    u = x + 1
    lost = where((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0)
    return where(u == 1, x, log(u) + lost)


def _long_log(x: Term) -> tuple[Term, Term]:
    """Give log(x) as the sum of two floats, since a power multiplies its error by up to 700."""
    (k, f), ln2, third = _normalized(x), _split(x, _LN2), _split(x, Fraction(2, 3))

    def times(a: Term, a_low: Any, b: Any, b_low: Any) -> tuple[Term, Term]:
        return (high := a * b), fma(a, b, -high) + a * b_low + a.like(b) * a_low

    def plus(a: Term, a_low: Any, b: Term, b_low: Any) -> tuple[Term, Term]:
        return (high := a + b), a - high + b + a_low + b_low  # a is 0, or the larger

    d, d_low = plus(f.like(2), 0, f, 0)
    s = f / d
    s_low = (fma(-s, d, f) - s * d_low) / d
    square = times(s, s_low, s, s_low)
    rest = square[0] * _polynomial(square[0], [2 / i for i in range(5, _pick(x, 15, 27), 2)])
    tail = times(*times(*square, s, s_low), *plus(x.like(third[0]), third[1], rest, 0))
    high, low = plus(*plus(*times(k, 0, *ln2), 2 * s, 2 * s_low), *tail)
    return _log_limits(x, high), low


def _log_to_base(x: Term, log_of_base: Fraction) -> Term:
    """Give a logarithm that is a whole number at each power of its base, as floor needs."""
    (high, low), (factor, rest) = _long_log(x), _split(x, 1 / log_of_base)
    return _log_limits(x, fma(high, factor, fma(high, rest, low * factor)))


def power(x: Term, y: Any) -> Term:
    simple = {
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: x.call("sqrt"),
        -0.5: lambda: 1 / x.call("sqrt"),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    if not isinstance(y, Term) and y in simple:
        return simple[y]()
    y, (high, low) = x.like(y), _long_log(_abs(x))
    product = y * high
    size = _long_exp(product, where(_abs(product) < 1000, fma(y, low, fma(y, high, -product)), 0))
    size, whole = where(_abs(x) == 1, 1, size), y.call("trunc") == y
    signed = where(whole & ((y * 0.5).call("trunc") * 2 != y), size.call("copysign", x), size)
    real = whole | (x >= 0) | (x == -math.inf)
    return where(y == 0, 1, where(real, signed, math.nan))


def tanh(x: Term) -> Term:
    scale, p = _quick_exp(2 * clamp(_abs(x), None, 20))
    e = fma(scale, p, scale - 1)
    return (e / (e + 2)).call("copysign", x)


def sigmoid(x: Term, times: Any = 1) -> Term:
    scale, p = _quick_exp(-x)
    return times / fma(scale, p + 1, 1)


def _erfc(x: Term, factor: float, quick: bool = True) -> Term:
    """Give erfc(sqrt(factor) |x|), for a power of two, without rounding the exponent."""
    x = clamp(_abs(x), None, _pick(x, 10.5, 28) / math.sqrt(factor))
    r, exponent = 1 / fma(x, math.sqrt(factor), 3), x * -factor * x
    fitted = _polynomial(fma(x, math.sqrt(factor), -3) * r, [*map(float, _ERFC[x.kind].split())])
    rest = fma(x * -factor, x, -exponent)
    scale, p = _quick_exp(exponent, rest)
    return r * fitted * (fma(scale, p, scale) if quick else exp(exponent, rest))


def erf(x: Term) -> Term:
    terms = [(-1) ** n / (math.factorial(n) * (n + 0.5)) for n in range(_pick(x, 10, 17))]
    small = x * _polynomial(x * x, [each / math.sqrt(math.pi) for each in terms])
    return where(_abs(x) < 0.8, small, (1 - _erfc(x, 1)).call("copysign", x))


def gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return sigmoid(math.sqrt(8 / math.pi) * x * fma(x * x, 0.044715, 1), x)
    tail = 0.5 * _erfc(x, 0.5)
    return x * where(x < 0, tail, 1 - tail)


def near_zero(r: Term, powers: int) -> tuple[Term, Term]:
    """Give the cosine and sine of an angle of up to pi / 4, from so many `powers` of it."""
    terms = [(-1) ** (i // 2) / math.factorial(i) for i in range(2, powers)]
    even, odd = (_polynomial(r * r, terms[first::2]) for first in (0, 1))
    return fma(r * r, even, 1), fma(r * r * r, odd, r)


def _sine(x: Term, quarters: int) -> Term:
    """Give sin(x + quarters pi / 2), worked out in double precision."""
    wide, rest = x.to("double"), _HALF_PI
    shifted = fma(wide, 2 / math.pi, magic := _magic(wide))
    r, n, turn = wide, shifted - magic, _bits(shifted) + quarters
    for _ in range(3):
        high = float(rest)
        r, rest = fma(n, -high, r), rest - Fraction(high)
    cos, sin = near_zero(r, _pick(x, 12, 20))
    y = where((turn & 1) == 0, sin, cos)
    y = where((turn & 2) == 0, y, -y)
    result = Local(y if quarters else where(wide == 0, wide, y))
    # Only the system's library has enough digits of pi to reduce so large an angle.
    far = _abs(wide) > 2.0**40
    with x.code.when(x.code.call("@llvm.vector.reduce.or", far, like=x.code.literal("i1", 0))):
        result.set(where(far, wide.call("cos" if quarters else "sin"), result.get()))
    return result.get().to(x.kind)


def _elu(x: Term, alpha: float, scale: float, inner: float) -> Term:
    return where(x > 0, x * scale, expm1(x * inner) * (alpha * scale))


def _lerp(a: Term, b: Term, weight: Any) -> Term:
    """Start from the nearer end, as torch does, so that a weight of 0 or 1 gives that end."""
    near = _abs(weight := a.like(weight)) < 0.5
    return fma(where(near, weight, weight - 1), b - a, where(near, a, b))


def _nan_to_num(x: Term, nan: Any, high: Any, low: Any) -> Term:
    most = float(np.finfo(_pick(x, "f4", "f8")).max)
    bounded = where(x == -math.inf, -most if low is None else low, x)
    return where(x != x, nan or 0, where(x == math.inf, most if high is None else high, bounded))


FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{name: getattr(operator, name) for name in "mul neg lt le gt ge eq ne".split()},
    **{name: operator.methodcaller("call", name) for name in "sqrt floor ceil trunc".split()},
    **{each.__name__: each for each in (exp, expm1, log, log1p, tanh, sigmoid, erf, gelu, clamp)},
    **dict.fromkeys(["hardtanh", "clamp_min", "maximum"], clamp),
    **dict.fromkeys(["clamp_max", "minimum"], lambda x, high: clamp(x, None, high)),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda a, b: (a != 0) & (b != 0)),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda a, b: (a != 0) | (b != 0)),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], lambda a, b: (a != 0) ^ (b != 0)),
    **dict.fromkeys(["logical_not", "bitwise_not"], lambda x: x == 0),
    **dict.fromkeys(["sign", "sgn"], lambda x: (x > 0).to(x.kind) - (x < 0).to(x.kind)),
    **dict.fromkeys(["leaky_relu", "_prelu_kernel"], lambda x, slope: where(x > 0, x, x * slope)),
    "identity": lambda x: x,
    "add": lambda a, b, alpha=1: a + b if alpha == 1 else fma(b, alpha, a),
    "sub": lambda a, b, alpha=1: a - b if alpha == 1 else fma(b, -alpha, a),
    "rsub": lambda a, b, alpha: fma(a, -alpha, b),
    "div": operator.truediv,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "lerp": _lerp,
    "abs": _abs,
    "round": lambda x: x.call("roundeven"),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "pow": power,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "log2": lambda x: _log_to_base(x, _LN2),
    "log10": lambda x: _log_to_base(x, _LN10),
    "erfc": lambda x: where(x < 0, 2 - (tail := _erfc(x, 1, quick=False)), tail),
    "isnan": _isnan,
    "isinf": lambda x: _abs(x) == math.inf,
    "where": lambda condition, a, b: where(condition != 0, a, b),
    "masked_fill": lambda x, mask, value: where(mask != 0, value, x),
    "nan_to_num": _nan_to_num,
    "relu": lambda x: where(x < 0, 0, x),
    "threshold_backward": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "silu": lambda x: sigmoid(x, x),
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, log1p(exp(x * beta)) / beta),
    "log_sigmoid_forward": lambda x: clamp(x, None, 0) - log1p(exp(-_abs(x))),
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
}
