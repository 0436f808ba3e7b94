"""What attention and recurrent layers need that no tensor of a Program shows."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ftorch_dask._program.program import Operation, Program

_FUSED = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")


def widest_inside(program: Program) -> int:
    """Give the bytes of the largest tensor that one operation makes for itself."""
    sizes = (n * x.results[0].dtype.itemsize for x in program.operations for n in _inside(x))
    return max(sizes, default=0)


def attention_rows(program: Program) -> int:
    """Give the most sequences that any attention takes, each head counted as one."""
    return max(
        (math.prod(shape[:2]) for x in program.operations if (shape := _scores(x))), default=0
    )


def _inside(operation: Operation) -> Iterator[int]:
    if scores := _scores(operation):
        yield math.prod(scores)
    if operation.name == _FUSED[0]:
        yield scores[0] * scores[2] * operation.args["ffn_weight_1"].shape[0]
    if operation.name == "mkldnn_rnn_layer":  # four gates, of two directions at once
        yield 8 * math.prod(operation.results[0].shape)


def _scores(operation: Operation) -> tuple[int, ...]:
    """Give the shape of an attention's weights: batch, heads, queries and keys."""
    args = operation.args
    if "scaled_dot_product" in operation.name:
        return (*args["query"].shape[:-1], args["key"].shape[-2])
    if operation.name in _FUSED:
        x, heads = (
            args.get("src", args.get("query")),
            args.get("num_heads", args.get("num_head", 1)),
        )
        return x.shape[0], heads, x.shape[1], x.shape[1]  # type: ignore[union-attr]
    return ()
