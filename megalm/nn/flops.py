"""Floating-point operations of a forward and backward pass, counting only needed work."""

from collections.abc import Sequence

import numpy as np

from megalm.config import LayerConfig


def matrix_flops(weights: float, tokens: int) -> float:
    return 6.0 * weights * tokens


def stack_flops(stack: LayerConfig, lengths: Sequence[int]) -> float:
    matrices = matrix_flops(stack.layers * stack.layer_matrix_weights, sum(lengths))
    return matrices + attention_flops(stack, lengths)


def attention_flops(stack: LayerConfig, lengths: Sequence[int]) -> float:
    sizes = np.asarray(lengths, dtype=np.int64)
    reach = np.minimum(sizes, stack.window) if stack.window else sizes
    pairs = reach * (reach + 1) // 2 + (sizes - reach) * reach if stack.causal else sizes**2
    return stack.layers * matrix_flops(2 * stack.head_size * stack.heads, int(pairs.sum()))
