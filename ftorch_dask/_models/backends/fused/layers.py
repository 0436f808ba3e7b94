"""Products, reductions, norms and recurrent layers, in terms of a Graph's two kinds of step.

Each rule takes an operation's arguments by name, and gives the ids of its results.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused.graph import Ids

_Args = dict[str, Any]


class Arithmetic:
    """Adds steps in floats of one `kind`. A call applies an elementwise function by its name."""

    def __init__(self, lowering: Any, kind: str) -> None:
        self.ids, self.real, self.is_real = lowering.ids, lowering.real, lowering.is_real
        self.graph, self.kind = lowering.graph, kind

    def __call__(self, name: str, *args: Any) -> Ids:
        return self.graph.map(name, self.kind, *args)

    def in_double(self) -> "Arithmetic":
        wide = copy.copy(self)
        wide.kind = "double"
        return wide

    def product(self, x: Ids, weights: np.ndarray, bias: np.ndarray | None = None) -> Ids:
        return self.graph.product(self.kind, x, weights, bias)

    def reduce(self, name: str, x: Ids, dims: Any) -> Ids:
        """Combine pairwise along `dims`, or all if there are none, and keep them at length 1."""
        dims = _axes(x, dims)
        shape = np.sum(x, tuple(dims), keepdims=True).shape
        x = np.moveaxis(x, dims, range(len(dims))).reshape(-1, *shape)
        x = self("identity", x)  # in this kind
        while half := len(x) // 2:
            x = np.concatenate([self(name, x[:half], x[half : 2 * half]), x[2 * half :]])
        return x[0]

    def average(self, x: Ids, dims: Any, correction: float = 0) -> Ids:
        total = self.reduce("add", x, dims)
        return self("div", total, self.ids(max(x.size // total.size - correction, 0)))

    def mean(self, x: Ids, dims: Any) -> Ids:
        """Average, and add what rounding lost, so that the mean of equal values is that value."""
        rough = self.average(x, dims)
        lost = self.average(self("sub", x, rough), dims)
        return self("add", rough, self("nan_to_num", lost, 0, 0, 0))

    def deviations(self, x: Ids, dims: Any) -> Ids:
        """Subtract the mean, after one of the values, so that equal values leave exactly 0.

        A norm would magnify the rounding of a large mean into a result of order one.
        """
        first = functools.reduce(lambda x, dim: x.take([0], dim), _axes(x, dims), x)
        x = self("sub", x, first)
        return self("sub", x, self.average(x, dims))

    def standardize(self, x: Ids, dims: Any, eps: float) -> Ids:
        # In float32, the squares of a huge row would overflow, and its result would be all 0.
        x, wide = self.deviations(x, dims), self.in_double()
        variance = wide.average(wide("pow", x, 2), dims)
        return self("mul", x, self("identity", wide("rsqrt", wide("add", variance, eps))))

    def affine(self, x: Ids, args: _Args, shape: Any) -> Ids:
        for name, key in (("mul", "weight"), ("add", "bias")):
            x = x if args[key] is None else self(name, x, self.ids(args[key]).reshape(shape))
        return x


def _axes(x: Ids, dims: Any) -> Any:
    return [dims] if isinstance(dims, int) else dims or range(x.ndim)


def _matmul(do: Arithmetic, args: _Args) -> Ids:
    """Lower mm, bmm, mv and their forms with a bias, where one side is constant."""
    keys = ("self", "mat1", "mat2", "vec", "batch1", "batch2")
    *bias, left, right = (args[key] for key in keys if key in args)
    if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
        raise UnsupportedError("its factors have no fused form")
    flip = not do.is_real(right)
    x, weights = (do.ids(right), do.real(left)) if flip else (do.ids(left), do.real(right))
    if "vec" in args:
        x, weights = (x[:, None], weights) if flip else (x, weights[:, None])
    x, weights = (x.mT, weights) if flip else (x, weights.mT)
    inside = bias and not flip and weights.ndim == 2 and bias[0].shape == weights.shape[:1]
    offset = do.real(bias.pop()) if inside and do.is_real(bias[0]) else None
    if weights.ndim == 3 and (weights != weights[0]).any():
        y = np.stack([do.product(*pair) for pair in zip(x, weights, strict=True)])
    else:
        y = do.product(x, weights[0] if weights.ndim == 3 else weights, offset)
    y = y.mT if flip else y
    return do("add", y, do.ids(bias[0])) if bias else y


def _convolution(do: Arithmetic, args: _Args) -> Ids:
    weights, bias, groups = do.real(args["weight"]), do.real(args["bias"]), args["groups"]
    if weights.ndim != 3:
        raise UnsupportedError("only those in one dim are fused")
    (stride,), (padding,), (dilation,) = args["stride"], args["padding"], args["dilation"]
    x, span = do.ids(args["input"]), dilation * (weights.shape[2] - 1)
    if args["transposed"]:  # which is a plain one over the input spread out with zeros
        spread = np.zeros((*x.shape[:2], (x.shape[2] - 1) * stride + 1), "i8")
        spread[:, :, ::stride], stride = x, 1
        x = np.pad(spread, [(0, 0), (0, 0), (span, span + args["output_padding"][0])])
        x = x[:, :, padding : x.shape[2] - padding]
        weights = np.concatenate([w.swapaxes(0, 1)[:, :, ::-1] for w in np.split(weights, groups)])
    else:
        x = np.pad(x, [(0, 0), (0, 0), (padding, padding)])  # the id of 0 is 0
    x = sliding_window_view(x, span + 1, 2)[:, :, ::stride, ::dilation]
    biases = [None] * groups if bias is None else np.split(bias, groups)
    parts = []
    for part, w, b in zip(np.split(x, groups, 1), np.split(weights, groups), biases, strict=True):
        windows = part.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)
        parts.append(do.product(windows, w.reshape(len(w), -1), b))
    return np.concatenate(parts, 2).swapaxes(1, 2)


def _pool(do: Arithmetic, args: _Args) -> Ids:
    """Lower the average or the maximum over whole windows. Torch's 1-D pools are 2-D ones."""
    plain = not (args["ceil_mode"] or any(args["padding"]) or args.get("divisor_override"))
    if not plain or max(args.get("dilation", [1])) > 1:
        raise UnsupportedError("only pools over whole windows are fused")
    kernel, stride = args["kernel_size"], args["stride"] or args["kernel_size"]
    x = sliding_window_view(do.ids(args["self"]), (kernel[0], kernel[-1]), (-2, -1))
    x = x[..., :: stride[0], :: stride[-1], :, :]
    return do.reduce("maximum", x, [-2, -1]) if "dilation" in args else do.average(x, [-2, -1])


def _lstm(do: Arithmetic, args: _Args) -> tuple[Ids, Ids, Ids]:
    """Lower oneDNN's layer. Other recurrent layers are recorded as products and gates."""
    x, hidden, cell = (do.ids(args[key]) for key in ("input", "hx_", "cx_"))
    weights = np.hstack([do.real(args["weight0"]), do.real(args["weight1"])])
    bias = do.real(args["weight2"]) + do.real(args["weight3"]) if args["has_biases"] else None
    y = np.empty((len(x), *hidden.shape), "i8")
    for level in range(len(x))[:: -1 if args["reverse"] else 1]:
        gates = do.product(np.hstack([x[level], hidden]), weights, bias)
        input_gate, forget_gate, candidate, output_gate = np.split(gates, 4, 1)
        added = do("mul", do("sigmoid", input_gate), do("tanh", candidate))
        cell = do("addcmul", added, do("sigmoid", forget_gate), cell, 1)
        hidden = y[level] = do("mul", do("sigmoid", output_gate), do("tanh", cell))
    return y, hidden, cell


def _batch_norm(do: Arithmetic, args: _Args) -> Ids:
    x = do.ids(args["input"])
    shape = (-1, *(1,) * (x.ndim - 2))
    if args.get("training"):  # an instance norm
        return do.affine(do.standardize(x, [0, *range(2, x.ndim)], args["eps"]), args, shape)
    factor = 1 / np.sqrt(do.real(args["running_var"]).astype("f8") + args["eps"])
    x = do("sub", x, do.ids(args["running_mean"]).reshape(shape))
    return do.affine(do("mul", x, do.ids(factor).reshape(shape)), args, shape)


def _layer_norm(do: Arithmetic, args: _Args) -> Ids:
    shape = args["normalized_shape"]
    x = do.standardize(do.ids(args["input"]), range(-len(shape), 0), args["eps"])
    return do.affine(x, args, shape)


def _group_norm(do: Arithmetic, args: _Args) -> Ids:
    x = do.standardize(do.ids(args["input"]).reshape(args["N"], args["group"], -1), 2, args["eps"])
    return do.affine(x.reshape(args["N"], args["C"], -1), args, (-1, 1))


def _softmax(do: Arithmetic, args: _Args, log: bool = False) -> Ids:
    x = do.ids(args["self"])
    x = do("sub", x, do.reduce("maximum", x, args["dim"]))
    total = do.reduce("add", powers := do("exp", x), args["dim"])
    return do("sub", x, do("log", total)) if log else do("div", powers, total)


def _variance(do: Arithmetic, args: _Args, then: str = "identity") -> Ids:
    """Lower var or std in float64, as torch does, where a trace gas's squares do not underflow."""
    x, dims, correction = do.ids(args["self"]), args.get("dim"), args.get("correction")
    wide, correction = do.in_double(), args.get("unbiased", 1) if correction is None else correction
    variance = wide.average(wide("pow", wide.deviations(x, dims), 2), dims, correction)
    return do("identity", wide(then, variance))


def _norm(do: Arithmetic, args: _Args) -> Ids:
    x, order = do("abs", do.ids(args["self"])), args["ord"]
    if not 0 < order < math.inf:
        raise UnsupportedError("this order has no fused form")
    if order == 1:
        return do.reduce("add", x, args["dim"])
    return do("pow", do.reduce("add", do("pow", x, order), args["dim"]), 1 / order)


def _reduction(name: str) -> Callable[[Arithmetic, _Args], Ids]:
    def rule(do: Arithmetic, args: _Args) -> Ids:
        x = do.ids(args["self"])
        if name.startswith("logical") and args["self"].dtype.is_floating_point:
            x = do.graph.map("ne", "double", x, 0, result="float")
        total = do.reduce(name, x, args.get("dim"))
        return do("add", total, 0) if name == "add" else total  # torch's sum is never -0

    return rule


def _cumulative(name: str, do: Arithmetic, args: _Args) -> Ids:
    """Lower cumsum or cumprod, which torch accumulates in float64."""
    x = np.moveaxis(do.ids(args["self"]), args["dim"], 0).copy()
    total = do.ids(float(name == "mul"))
    for level, each in enumerate(x):
        total = x[level] = do.in_double()(name, total, each)
    return np.moveaxis(do("identity", x), 0, args["dim"])


def _glu(do: Arithmetic, args: _Args) -> Ids:
    x, gate = np.split(do.ids(args["self"]), 2, args["dim"])
    return do("mul", x, do("sigmoid", gate))


RULES: dict[str, Callable[[Arithmetic, _Args], Any]] = {
    **dict.fromkeys("mm addmm bmm baddbmm mv".split(), _matmul),
    **dict.fromkeys(["native_batch_norm", "_native_batch_norm_legit_no_training"], _batch_norm),
    **dict.fromkeys(["amax", "max"], _reduction("maximum")),
    **dict.fromkeys(["amin", "min"], _reduction("minimum")),
    **dict.fromkeys(["avg_pool2d", "max_pool2d_with_indices"], _pool),
    "convolution": _convolution,
    "mkldnn_rnn_layer": _lstm,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_softmax": _softmax,
    "_log_softmax": functools.partial(_softmax, log=True),
    "sum": _reduction("add"),
    "prod": _reduction("mul"),
    "any": _reduction("logical_or"),
    "all": _reduction("logical_and"),
    "mean": lambda do, args: do.mean(do.ids(args["self"]), args.get("dim")),
    "var": _variance,
    "std": functools.partial(_variance, then="sqrt"),
    "linalg_vector_norm": _norm,
    "cumsum": functools.partial(_cumulative, "add"),
    "cumprod": functools.partial(_cumulative, "mul"),
    "glu": _glu,
}
