"""Each elementwise function, over its whole range, against higher precision."""

import itertools

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from support import (
    plain,
)

from ftorch_dask._models.backends.fused.columns import Fused
from ftorch_dask._models.recorder import record

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-40, 1e30, -1e30]
mp = mpmath.mp.clone()
mp.prec = 120
# Torch's function, and one that is exact where torch's own formula cancels or is rounded too.
FUNCTIONS = {
    "exp": (torch.exp, mp.exp),
    "expm1": (torch.expm1, mp.expm1),
    "log": (torch.log, mp.log),
    "log1p": (torch.log1p, mp.log1p),
    "log10": (torch.log10, mp.log10),
    "sqrt": (torch.sqrt, mp.sqrt),
    "rsqrt": (torch.rsqrt, lambda x: 1 / mp.sqrt(x)),
    "sin": (torch.sin, mp.sin),
    "cos": (torch.cos, mp.cos),
    "tanh": (torch.tanh, mp.tanh),
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + mp.exp(-x))),
    "erf": (torch.erf, mp.erf),
    "erfc": (torch.erfc, mp.erfc),
    "gelu": (F.gelu, lambda x: x * mp.erfc(-x / mp.sqrt(2)) / 2),
    "silu": (F.silu, lambda x: x / (1 + mp.exp(-x))),
    "elu": (F.elu, lambda x: x if x > 0 else mp.expm1(x)),
    "mish": (F.mish, lambda x: x * mp.tanh(mp.log1p(mp.exp(x)))),
    "softplus": (F.softplus, lambda x: x if x > 20 else mp.log1p(mp.exp(x))),
    "logsigmoid": (F.logsigmoid, lambda x: -mp.log1p(mp.exp(-x))),
    "fourth root": (lambda x: x**0.25, lambda x: x**0.25),
    "power": (lambda x: x**-101.5, lambda x: x**-101.5),
    "exponential": (lambda x: 1.375**x, lambda x: mp.mpf(1.375) ** x),
}
EXACT = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh,
    "hardswish": F.hardswish,
    "clamp": lambda x: x.clamp(-1, 0.5),
    "maximum": lambda x: torch.maximum(x, 1 - x),
    "minimum": lambda x: torch.minimum(1 - x, x),
    "sign": torch.sign,
    "degrees": lambda x: torch.deg2rad(x) + torch.rad2deg(x),
    "round": lambda x: x.round() + x.floor() * x.ceil() - x.trunc(),
    "nan_to_num": torch.nan_to_num,
    "threshold": lambda x: F.threshold(x, 0.5, -2),
    "where": lambda x: torch.where((x > 0) & ~x.isinf() | x.isnan(), 1 / x, -x),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "selu": F.selu,
    "celu": lambda x: F.celu(x, 0.5),
    "odd power": lambda x: x**-5,
}


def through_kernel(function, *arrays):
    program, _ = record(lambda xs: [function(*xs)], [torch.tensor(x[:3]) for x in arrays])
    return Fused(program)([torch.tensor(x) for x in arrays])[0].numpy()


def assert_limits_and_signs(got, expected):
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=1e-30)
    known = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[known]), np.signbit(expected[known]))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", [*FUNCTIONS, *EXACT])
def test_nan_infinity_and_signs_are_torchs(name, dtype):
    function, x = EXACT.get(name) or FUNCTIONS[name][0], np.array(SPECIAL, dtype)
    with np.errstate(over="ignore"):
        expected = function(torch.tensor(x).double()).numpy().astype(dtype)
    if name in ("nan_to_num", "round"):
        expected = function(torch.tensor(x)).numpy()
    assert_limits_and_signs(through_kernel(function, x), expected)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_power_of_two_tensors_has_cs_special_cases(dtype):
    x, y = np.array(list(itertools.product(SPECIAL, repeat=2)), dtype).T.copy()
    assert_limits_and_signs(through_kernel(torch.pow, x, y), plain(torch.pow, x, y))


@settings(max_examples=2)
@given(seed=st.integers(0, 2**32))
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_is_within_a_few_units_in_the_last_place(name, dtype, seed):
    random, info, (function, exact) = np.random.default_rng(seed), np.finfo(dtype), FUNCTIONS[name]
    anywhere = np.frombuffer(random.bytes(40 * info.bits // 8), dtype)
    near = [random.uniform(-reach, reach, 40) for reach in (1, 4, 30, np.log(info.max))]
    x = np.concatenate([anywhere, *near, random.uniform(0.5, 2, 40)], dtype=dtype)
    rough = function(torch.tensor(x).double()).numpy()
    # Next to underflow, a sigmoid's exp overflows first, here as in torch.
    x = x[np.isfinite(x) & (abs(rough) < info.max) & (abs(rough) > 1e4 * info.tiny)]
    errors = [
        abs(mp.mpf(float(y)) - (true := exact(mp.mpf(float(each)))))
        / float(np.spacing(abs(info.dtype.type(true))))
        for each, y in zip(x, through_kernel(function, x), strict=True)
    ]
    assert len(errors) > 30 and max(errors) < 6
