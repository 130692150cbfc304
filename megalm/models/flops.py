"""Floating-point operations of a forward and backward pass, counting only needed work."""

from collections.abc import Sequence

import numpy as np

from megalm.config import TransformerShape


def matrix_flops(weights: int, tokens: int) -> float:
    return 6.0 * weights * tokens


def stack_flops(
    shape: TransformerShape,
    lengths: Sequence[int],
    *,
    kv_heads: int | None = None,
    gated: bool = False,
    causal: bool = False,
    window: int | None = None,
) -> float:
    hidden, sizes = shape.hidden_size, np.asarray(lengths, dtype=np.int64)
    attention = 2 * hidden * (hidden + shape.head_size * (kv_heads or shape.heads))
    mlp = (3 if gated else 2) * hidden * shape.ffn_width
    if causal:
        reach = np.minimum(sizes, window) if window else sizes
        pairs = reach * (reach + 1) // 2 + (sizes - reach) * reach
    else:
        pairs = sizes**2
    layer = matrix_flops(attention + mlp, int(sizes.sum()))
    return shape.layers * (layer + matrix_flops(2 * hidden, int(pairs.sum())))
