"""Operations that the recorder takes apart for the kernel, written in plainer ones.

Each function takes its operation's arguments by name, and gives as many results as are ever read.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _scores(query: Tensor, key: Tensor, is_causal: bool, attn_mask: Any, scale: float) -> Tensor:
    scores = query * scale @ key.mT
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).tril() == 0, -math.inf)
    return scores if attn_mask is None else scores + attn_mask


def _attention(query: Tensor, key: Tensor, value: Tensor, **args: Any) -> list[Tensor]:
    """Give the result, which is 0 where every key is masked, and the log of the softmax's sum."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if args["scale"] is None else args["scale"]
    scores = _scores(query, key, args["is_causal"], args["attn_mask"], scale)
    top = scores.amax(-1, keepdim=True)
    top = top.masked_fill(top == -math.inf, 0)
    powers = (scores - top).exp()
    total = powers.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    return [powers @ value * (1 / total), (top + total.log())[..., 0]]


def _attention_backward(grad_out: Tensor, query: Tensor, key: Tensor, **args: Any) -> list[Tensor]:
    sharing = query.shape[1] // key.shape[1]  # the heads that have one key and value
    key, value = (x.repeat_interleave(sharing, 1) for x in (key, args["value"]))
    scale = query.shape[-1] ** -0.5 if args["scale"] is None else args["scale"]
    scores = _scores(query, key, args["is_causal"], args["attn_mask"], scale)
    weights = (scores - args["logsumexp"][..., None]).exp()
    by_score = weights * (grad_out @ value.mT - (grad_out * args["out"]).sum(-1, True))
    by_head = by_score.mT @ query * scale, weights.mT @ grad_out
    return [by_score @ key * scale, *(x.unflatten(1, (-1, sharing)).sum(2) for x in by_head)]


def _elu_backward(grad_output: Tensor, self_or_result: Tensor, **args: Any) -> Tensor:
    x, inner, limit = self_or_result, args["input_scale"], args["alpha"] * args["scale"]
    below = x + limit if args["is_result"] else limit * (x * inner).exp()
    return grad_output * torch.where(x > 0, args["scale"], inner * below)


def _heads(query: Tensor, key: Tensor, value: Tensor, num_head: int, **args: Any) -> list[Tensor]:
    """Do what nn.MultiheadAttention does in evaluation mode, where any mask counts as boolean."""
    layers = zip((query, key, value), args["qkv_weight"].chunk(3), args["qkv_bias"].chunk(3))  # noqa: B905
    q, k, v = (F.linear(*each).unflatten(-1, (num_head, -1)).transpose(1, 2) for each in layers)
    scores, mask = q * q.shape[-1] ** -0.5 @ k.mT, args["mask"]
    if mask is not None:
        mask = mask[:, None, None] if args["mask_type"] == 1 else mask  # which pads the keys
        scores = scores.masked_fill(mask != 0, -math.inf)
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    share = 1 / powers.sum(-1, keepdim=True)
    joined, weights = (powers @ v * share).transpose(1, 2).flatten(2), powers * share
    weights = weights.mean(1) if args.get("average_attn_weights") else weights
    return [F.linear(joined, args["proj_weight"], args["proj_bias"]), weights]


def _encoder_layer(src: Tensor, **args: Any) -> list[Tensor]:
    def attend(x: Tensor) -> Tensor:
        return _heads(x, x, x, args["num_heads"], **args)[0]

    def feed_forward(x: Tensor) -> Tensor:
        x = F.linear(x, args["ffn_weight_1"], args["ffn_bias_1"])
        x = F.gelu(x) if args["use_gelu"] else x.relu()
        return F.linear(x, args["ffn_weight_2"], args["ffn_bias_2"])

    for n, layer in enumerate((attend, feed_forward), 1):
        norm = src.shape[-1:], args[f"norm_weight_{n}"], args[f"norm_bias_{n}"], args["eps"]
        if args["norm_first"]:
            src = src + layer(F.layer_norm(src, *norm))
        else:
            src = F.layer_norm(src + layer(src), *norm)
    return [src]


def _convolution_backward(grad_output: Tensor, input: Tensor, **args: Any) -> list[Tensor]:
    weight, groups = args["weight"], args["groups"]
    stride, padding, dilation = (args[key][0] for key in ("stride", "padding", "dilation"))
    if args["transposed"]:
        found = F.conv1d(grad_output, weight, None, stride, padding, dilation, groups)
        return [found[..., : input.shape[2]]]
    unread = (input.shape[2] + 2 * padding - dilation * (weight.shape[2] - 1) - 1) % stride
    return [
        F.conv_transpose1d(grad_output, weight, None, stride, padding, unread, groups, dilation)
    ]


def _lstm_backward(input: Tensor, output: Tensor, hx_: Tensor, **args: Any) -> list[Tensor | None]:
    """Give the gradients of the input and the first state. The gates are worked out again."""
    levels, cells = range(len(input))[:: -1 if args["reverse"] else 1], [args["cx_tmp"]]
    before = torch.cat([output[1:], hx_[None]] if args["reverse"] else [hx_[None], output[:-1]])
    weights = torch.cat([args["weight1"], args["weight2"]], 1)
    bias = args["weight3"] + args["weight4"] if args["has_biases"] else None
    i, f, g, o = F.linear(torch.cat([input, before], 2), weights, bias).chunk(4, 2)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    for t in levels:
        cells.append(f[t] * cells[-1] + i[t] * g[t])
    given = (args["grad_output"], output), (args["grad_hy"], hx_), (args["grad_cy"], hx_)
    by_output, by_hidden, by_cell = (torch.zeros_like(x) if dx is None else dx for dx, x in given)
    by_input = {}
    for t in reversed(levels):
        by_hidden, squashed = by_hidden + by_output[t], cells.pop().tanh()
        by_cell = by_cell + by_hidden * o[t] * (1 - squashed**2)
        by_gates = [by_cell * g[t], by_cell * cells[-1], by_cell * i[t], by_hidden * squashed]
        slopes = [i[t] * (1 - i[t]), f[t] * (1 - f[t]), 1 - g[t] ** 2, o[t] * (1 - o[t])]
        by_both = torch.cat(by_gates, 1) * torch.cat(slopes, 1) @ weights
        by_input[t], by_hidden = by_both.tensor_split([input.shape[2]], 1)
        by_cell = by_cell * f[t]
    return [torch.stack([by_input[t] for t in sorted(levels)]), *[None] * 4, by_hidden, by_cell]


# None stands for torch's own decomposition.
COMPOSITES: dict[str, Callable[..., Any] | None] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "_native_multi_head_attention": _heads,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "convolution_backward": _convolution_backward,
    "mkldnn_rnn_layer_backward": _lstm_backward,
    "log_sigmoid_backward": lambda grad_output, self, buffer: grad_output * (-self).sigmoid(),
    # Torch's decompositions of these three give NaN a slope that its own kernels do not.
    "elu_backward": _elu_backward,
    "hardtanh_backward": lambda grad_output, self, min_val, max_val: grad_output.where(
        (self > min_val) & (self < max_val), 0
    ),
    "hardswish_backward": lambda grad_output, self: grad_output.where(
        self >= 3, (grad_output * (self / 3 + 0.5)).masked_fill(self <= -3, 0)
    ),
    "var_mean": lambda self, dim, **args: [self.var(dim, **args), self.mean(dim, args["keepdim"])],
    **dict.fromkeys(["nansum", "logsumexp"]),
    **dict.fromkeys("_safe_softmax _softmax_backward_data _log_softmax_backward_data".split()),
    **dict.fromkeys(
        f"{name}_backward"
        for name in """tanh sigmoid gelu silu leaky_relu softplus mish glu _prelu_kernel
        native_layer_norm native_batch_norm native_group_norm slice select""".split()
    ),
}
