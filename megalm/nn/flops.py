"""Floating-point operations of a forward and backward pass, counting only needed work."""

from collections.abc import Sequence

import numpy as np

from megalm.config import ModelConfig


def matrix_flops(weights: float, tokens: int) -> float:
    return 6.0 * weights * tokens


def stack_flops(
    config: ModelConfig,
    lengths: Sequence[int],
    *,
    causal: bool = False,
    window: int | None = None,
) -> float:
    matrices = matrix_flops(config.layers * config.layer_matrix_weights, sum(lengths))
    return matrices + attention_flops(config, lengths, causal=causal, window=window)


def attention_flops(
    config: ModelConfig, lengths: Sequence[int], *, causal: bool, window: int | None
) -> float:
    sizes = np.asarray(lengths, dtype=np.int64)
    if causal:
        reach = np.minimum(sizes, window) if window else sizes
        pairs = reach * (reach + 1) // 2 + (sizes - reach) * reach
    else:
        pairs = sizes**2
    return config.layers * matrix_flops(2 * config.hidden_size, int(pairs.sum()))
