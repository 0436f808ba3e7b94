"""Products, reductions, norms and recurrent layers, in terms of a Graph's steps.

Each rule takes an operation's arguments by name, and gives the ids of its results.
"""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused import winograd
from ftorch_dask._models.backends.fused.graph import Ids

Args = dict[str, Any]
_KINDS = {torch.float32: "float", torch.float64: "double", torch.bool: "float"}
_KINDS |= dict.fromkeys([torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8], "double")
_MOST_PROBED = 2048  # elements in a channel, for each of which a linear operation is tried


def kind_of(dtype: torch.dtype) -> str:
    """Name the float that holds a dtype. Integers are whole numbers in a double."""
    if dtype not in _KINDS:
        raise UnsupportedError(f"the data becomes {dtype}")
    return _KINDS[dtype]


class Arithmetic:
    """Adds steps in floats of one `kind`. A call applies an elementwise function by its name."""

    def __init__(self, lowering: Any, kind: str) -> None:
        self.ids, self.real, self.is_real = lowering.ids, lowering.real, lowering.is_real
        self.graph, self.kind, self.require = lowering.graph, kind, lowering.require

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

    def deviations(self, x: Ids, dims: Any) -> tuple[Ids, Ids]:
        """Give `x` less its mean, and the mean. Equal values leave exactly 0.

        One of the values is subtracted first, since a norm would magnify the rounding of a large
        mean into a result of order one.
        """
        first = functools.reduce(lambda x, dim: x.take([0], dim), _axes(x, dims), x)
        rest = self.average(x := self("sub", x, first), dims)
        return self("sub", x, rest), self("add", first, rest)

    def standardize(self, x: Ids, dims: Any, eps: float) -> tuple[Ids, Ids, Ids]:
        """Give the result, and the mean and the factor, which a backward pass reads."""
        # In float32, the squares of a huge row would overflow, and its result would be all 0.
        (x, mean), wide = self.deviations(x, dims), self.in_double()
        variance = wide.average(wide("pow", x, 2), dims)
        factor = self("identity", wide("rsqrt", wide("add", variance, eps)))
        return self("mul", x, factor), mean, factor

    def find(self, x: Ids, extreme: Ids, dims: Any, labels: np.ndarray) -> Ids:
        """Give the least of the `labels` at which `x` has its `extreme` along `dims`, or is NaN."""
        wide = self.in_double()
        hits = wide("logical_or", wide("eq", x, extreme), wide("isnan", x))
        return wide.reduce(
            "minimum", wide("where", hits, self.ids(labels), int(labels.max())), dims
        )

    def affine(self, x: Ids, args: Args, shape: Any) -> Ids:
        for name, key in (("mul", "weight"), ("add", "bias")):
            x = x if args[key] is None else self(name, x, self.ids(args[key]).reshape(shape))
        return x


def _axes(x: Ids, dims: Any) -> Any:
    return [dims] if isinstance(dims, int) else dims or range(x.ndim)


def equal_items(arrays: Iterable[np.ndarray]) -> Iterable[list[int]]:
    """Group the numbers of equal arrays. Constants that samples share must make a single step."""
    groups = defaultdict(list)
    for number, array in enumerate(arrays):
        groups[array.tobytes()].append(number)
    return groups.values()


def _matmul(do: Arithmetic, args: Args) -> Ids:
    """Lower mm, bmm, mv and their forms with a bias."""
    keys = ("self", "mat1", "mat2", "vec", "batch1", "batch2")
    *bias, left, right = (args[key] for key in keys if key in args)
    alpha, beta = args.get("alpha", 1), args.get("beta", 1)
    if not (do.is_real(left) or do.is_real(right)):
        x, other = do.ids(left), do.ids(right).reshape(*left.shape[:-2], left.shape[-1], -1)
        y = do.graph.contract(do.kind, *(z.reshape(-1, *z.shape[-2:]) for z in (x, other.mT)))
        return _biased(do, y.reshape(*x.shape[:-1], -1), bias, alpha, beta)
    flip = not do.is_real(right)
    x, weights = (do.ids(right), do.real(left)) if flip else (do.ids(left), do.real(right))
    if "vec" in args:
        x, weights = (x[:, None], weights) if flip else (x, weights[:, None])
    x, weights = (x.mT, weights) if flip else (x, weights.mT)
    inside = bias and not flip and weights.ndim == 2 and bias[0].shape == weights.shape[:1]
    offset = do.real(bias.pop()) if inside and alpha == beta == 1 and do.is_real(bias[0]) else None
    if weights.ndim == 3:
        y = np.empty((*x.shape[:2], weights.shape[1]), "i8")
        for alike in equal_items(weights):
            y[alike] = do.product(x[alike], weights[alike[0]])
    else:
        y = do.product(x, weights, offset)
    return _biased(do, y.mT if flip else y, bias, alpha, beta)


def _biased(do: Arithmetic, y: Ids, bias: list[Any], alpha: float, beta: float) -> Ids:
    y = y if alpha == 1 else do("mul", y, alpha)
    return do("add", y, do.ids(bias[0]), beta) if bias and beta else y


def _convolution(do: Arithmetic, args: Args) -> Ids:
    weights, bias, groups = do.real(args["weight"]), do.real(args["bias"]), args["groups"]
    if weights.ndim != 3:
        raise UnsupportedError("only those in one dim are fused")
    (stride,), (padding,), (dilation,) = args["stride"], args["padding"], args["dilation"]
    x, span = do.ids(args["input"]), dilation * (weights.shape[2] - 1)
    phases = stride if args["transposed"] else 1
    if args["transposed"]:  # which is a plain one over the input spread out with zeros
        spread = np.zeros((*x.shape[:2], (x.shape[2] - 1) * stride + 1), "i8")
        spread[:, :, ::stride], stride = x, 1
        x = np.pad(spread, [(0, 0), (0, 0), (span, span + args["output_padding"][0])])
        x = x[:, :, padding : x.shape[2] - padding]
        weights = np.concatenate([w.swapaxes(0, 1)[:, :, ::-1] for w in np.split(weights, groups)])
    else:
        x = np.pad(x, [(0, 0), (0, 0), (padding, padding)])  # the id of 0 is 0
    x = sliding_window_view(x, span + 1, 2)[:, :, ::stride, ::dilation]
    if weights.shape[1] == 1 and groups > 1:  # a product for each channel would hop about in memory
        x, y = x.repeat(len(weights) // groups, 1), do.ids(0 if bias is None else bias[:, None])
        for tap in range(weights.shape[2]):
            y = do("addcmul", y, x[..., tap], do.ids(weights[:, :, tap]), 1)
        return y
    plain = stride == phases == groups == dilation == 1 and span == 2
    # Pairs could turn an infinite input into NaN. Past a first layer, torch's own sums do that.
    if plain and winograd.suit(weights) and do.graph.follow_products(x):
        return _in_pairs(do, x, weights, bias)
    biases = [None] * groups if bias is None else np.split(bias, groups)
    y = np.empty((len(x), x.shape[2], groups, len(weights) // groups), "i8")
    for phase in range(min(phases, x.shape[2])):
        taps = np.flatnonzero(x[:, :, phase::phases].any((0, 1, 2))).tolist() or [0]
        # A level's channels lie side by side in memory, so they vary fastest.
        windows = np.split(x[:, :, phase::phases][..., taps].transpose(0, 2, 3, 1), groups, 3)
        for group, w in enumerate(np.split(weights[..., taps].mT, groups)):
            rows = windows[group].reshape(*windows[group].shape[:2], -1)
            y[:, phase::phases, group] = do.product(rows, w.reshape(len(w), -1), biases[group])
    return y.reshape(*y.shape[:2], -1).mT


def _in_pairs(do: Arithmetic, windows: Ids, weights: np.ndarray, bias: np.ndarray | None) -> Ids:
    """Convolve two levels at a time, by F(2, 3). The `windows` are (sample, channel, level, tap).

    F(2, 5) would give equal levels other bits, and so break the ties of a pool by its rounding.
    """
    count, (a, b, c) = windows.shape[2], windows[:, :, ::2].transpose(3, 0, 2, 1)
    d = np.pad(windows[:, :, 1::2, 2].mT, [(0, 0), (0, count % 2), (0, 0)])
    mixed = do("sub", c, a), do("add", b, c), do("sub", c, b), do("sub", d, b)
    kernels = np.inner(winograd.matrices(3)[1], weights).astype(weights.dtype)
    p, q, r, s = map(do.product, mixed, kernels, [None, bias, None, None])
    y = np.stack([do("add", do("add", q, r), p), do("add", do("sub", q, r), s)], 2)
    return y.reshape(len(y), -1, len(weights))[:, :count].mT


def _windows(x: np.ndarray, args: Args, padding: Any) -> np.ndarray:
    """View the windows of a pool, along two new axes. Torch's 1-D pools are 2-D ones."""
    kernel = args["kernel_size"]
    sizes = kernel, args["stride"] or kernel, args["padding"], args.get("dilation", [1])
    for axis, end in ((x.ndim - 2, 0), (x.ndim - 1, -1)):
        (size, stride, pad, dilation), x = (each[end] for each in sizes), np.moveaxis(x, axis, -1)
        pads = [*[(0, 0)] * (x.ndim - 1), (pad, pad + (stride - 1) * args["ceil_mode"])]
        padded = np.pad(x, pads, constant_values=padding)
        windows = sliding_window_view(padded, dilation * (size - 1) + 1, -1)
        x = np.moveaxis(windows[..., : pad + x.shape[-1] : stride, ::dilation], -2, axis)
    return x


def _places(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _pooled_places(args: Args) -> np.ndarray:
    """Give the flat places in each window of a pool. Padding is the place after the last."""
    places = _places(args["self"].shape[-2:])
    return _windows(places, args, places.size)


def _average_pool(do: Arithmetic, args: Args) -> Ids:
    if args["ceil_mode"] or any(args["padding"]) or args["divisor_override"]:
        return _linear("avg_pool2d", do, args)
    return do.average(_windows(do.ids(args["self"]), args, 0), [-2, -1])


def _max_pool(do: Arithmetic, args: Args) -> tuple[Ids, Ids]:
    x, places = _windows(do.ids(args["self"]), args, do.ids(-math.inf)), _pooled_places(args)
    top, wide = do.reduce("maximum", x, [-2, -1]), do.in_double()
    # Unlike argmax, a pool names the last NaN.
    last = wide.reduce("maximum", wide("where", wide("isnan", x), do.ids(places), 0), [-2, -1])
    return top, wide("where", wide("isnan", top), last, do.find(x, top, [-2, -1], places))


def _max_pool_backward(do: Arithmetic, args: Args) -> Ids:
    places, (*leading, height, width) = _pooled_places(args), args["self"].shape
    flat = np.zeros((*leading, height * width + 1), "i8")
    for place in np.moveaxis(places.reshape(*places.shape[:2], -1), 2, 0):
        chosen = do.in_double()("eq", do.ids(args["indices"]), do.ids(place))
        share = do("where", chosen, do.ids(args["grad_output"]), 0)
        flat[..., place] = do("add", flat[..., place], share)
    return flat[..., :-1]


def _linear(name: str, do: Arithmetic, args: Args) -> Ids:
    """Lower an operation that is linear in each channel of its first argument, as interpolation is.

    Torch gives its coefficients from a 1 at each place in turn. A NaN there shows which results
    read that place, also with a coefficient of 0.
    """
    (key, value), *rest = args.items()
    shape = value.shape[-2:] if "2d" in name else value.shape[-1:]
    if (count := math.prod(shape)) > _MOST_PROBED:
        raise UnsupportedError("one sample is too large")
    others = dict(rest)
    if "self" in others:  # of which a backward pass reads only the shape
        others["self"] = torch.zeros(1, count, *others["self"].shape[-len(shape) :]).to(value.dtype)
    if "input_size" in others:
        others["input_size"] = [1, count, *others["input_size"][2:]]
    probes = (torch.full([count], x, dtype=value.dtype).diag() for x in (1, math.nan))
    operator = getattr(torch.ops.aten, name).default
    found = (operator(**{key: x.view(1, count, *shape)}, **others) for x in probes)
    weights, read = (x.reshape(count, -1).T.numpy() for x in found)
    places = np.argsort(~np.isnan(read), 1, kind="stable")[:, : np.isnan(read).sum(1).max()]
    weights, read = (np.take_along_axis(x, places, 1) for x in (weights, np.isnan(read)))
    x = np.where(read, do.ids(value).reshape(-1, count)[:, places], 0)
    return do.reduce("add", do("mul", x, do.ids(weights)), -1)


def _lstm(do: Arithmetic, args: Args) -> tuple[Ids, Ids, Ids]:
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


def _batch_norm(do: Arithmetic, args: Args) -> Any:
    x = do.ids(args["input"])
    shape = (-1, *(1,) * (x.ndim - 2))
    if args.get("training"):  # an instance norm
        x, *statistics = do.standardize(x, [0, *range(2, x.ndim)], args["eps"])
        return do.affine(x, args, shape), *statistics
    factor = 1 / np.sqrt(do.real(args["running_var"]).astype("f8") + args["eps"])
    x = do("sub", x, do.ids(args["running_mean"]).reshape(shape))
    return do.affine(do("mul", x, do.ids(factor).reshape(shape)), args, shape)


def _layer_norm(do: Arithmetic, args: Args) -> tuple[Ids, ...]:
    shape = args["normalized_shape"]
    x, *statistics = do.standardize(do.ids(args["input"]), range(-len(shape), 0), args["eps"])
    return do.affine(x, args, shape), *statistics


def _group_norm(do: Arithmetic, args: Args) -> tuple[Ids, ...]:
    groups = do.ids(args["input"]).reshape(args["N"], args["group"], -1)
    x, *statistics = do.standardize(groups, 2, args["eps"])
    return do.affine(x.reshape(args["N"], args["C"], -1), args, (-1, 1)), *statistics


def _softmax(do: Arithmetic, args: Args, log: bool = False) -> Ids:
    x = do.ids(args["self"])
    x = do("sub", x, do.reduce("maximum", x, args["dim"]))
    total = do.reduce("add", powers := do("exp", x), args["dim"])
    return do("sub", x, do("log", total)) if log else do("div", powers, total)


def _variance(do: Arithmetic, args: Args, then: str = "identity") -> Ids:
    """Lower var or std in float64, as torch does, where a trace gas's squares do not underflow."""
    x, dims, correction = do.ids(args["self"]), args.get("dim"), args.get("correction")
    wide, correction = do.in_double(), args.get("unbiased", 1) if correction is None else correction
    variance = wide.average(wide("pow", wide.deviations(x, dims)[0], 2), dims, correction)
    return do("identity", wide(then, variance))


def _norm(do: Arithmetic, args: Args) -> Ids:
    x, order = do("abs", do.ids(args["self"])), args.get("ord", args.get("p"))
    if order is None or not 0 < order < math.inf:
        raise UnsupportedError("this order has no fused form")
    if order == 1:
        return do.reduce("add", x, args.get("dim"))
    return do("pow", do.reduce("add", do("pow", x, order), args.get("dim")), 1 / order)


def _reduction(name: str) -> Callable[[Arithmetic, Args], Ids]:
    def rule(do: Arithmetic, args: Args) -> Ids:
        x = do.ids(args["self"])
        if name.startswith("logical") and args["self"].dtype != torch.bool:
            x = do.graph.map("ne", "double", x, 0, result="float")
        total = do.reduce(name, x, args.get("dim"))
        return do("add", total, 0) if name == "add" else total  # torch's sum is never -0

    return rule


def _extreme(name: str, do: Arithmetic, args: Args) -> tuple[Ids, Ids]:
    """Give the maximum or minimum, and the first index that has it."""
    x, dim = do.ids(args["self"]), args.get("dim")
    x, dim = (x.ravel(), 0) if dim is None else (x, dim % x.ndim)
    extreme = do.reduce(name, x, dim)
    return extreme, do.find(x, extreme, dim, _places((x.shape[dim], *[1] * (x.ndim - dim - 1))))


def _cumulative(name: str, do: Arithmetic, args: Args) -> Ids:
    """Lower cumsum or cumprod, which torch accumulates in float64."""
    x = np.moveaxis(do.ids(args["self"]), args["dim"], 0).copy()
    total = do.ids(float(name == "mul"))
    for level, each in enumerate(x):
        total = x[level] = do.in_double()(name, total, each)
    return np.moveaxis(do("identity", x), 0, args["dim"])


def _glu(do: Arithmetic, args: Args) -> Ids:
    x, gate = np.split(do.ids(args["self"]), 2, args["dim"])
    return do("mul", x, do("sigmoid", gate))


RULES: dict[str, Callable[[Arithmetic, Args], Any]] = {
    **dict.fromkeys("mm addmm bmm baddbmm mv".split(), _matmul),
    **dict.fromkeys(["native_batch_norm", "_native_batch_norm_legit_no_training"], _batch_norm),
    **{
        name: functools.partial(_linear, name)
        for name in """upsample_linear1d upsample_linear1d_backward upsample_nearest1d_backward
        _adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d_backward
        reflection_pad1d_backward replication_pad1d_backward
        _upsample_nearest_exact1d_backward""".split()
    },
    "amax": _reduction("maximum"),
    "amin": _reduction("minimum"),
    "max": functools.partial(_extreme, "maximum"),
    "min": functools.partial(_extreme, "minimum"),
    "argmax": lambda do, args: _extreme("maximum", do, args)[1],
    "argmin": lambda do, args: _extreme("minimum", do, args)[1],
    "avg_pool2d": _average_pool,
    "max_pool2d_with_indices": _max_pool,
    "max_pool2d_with_indices_backward": _max_pool_backward,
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
    **dict.fromkeys(["norm", "linalg_vector_norm"], _norm),
    "cumsum": functools.partial(_cumulative, "add"),
    "cumprod": functools.partial(_cumulative, "mul"),
    "glu": _glu,
}
