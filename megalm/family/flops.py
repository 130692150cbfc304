"""Counts the floating-point operations of a forward and a backward pass.

Only the work that the result needs is counted: no padding, masked attention or recomputation.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from megalm.config import LayerConfig

# A multiplication and an addition, in one forward product and two backward products.
_FLOPS_PER_WEIGHT = 6.0
_FROZEN_SHARE = 2 / 3  # of those three products


def matrix_flops(weights: float, tokens: int) -> float:
    """Return the FLOPs of passing so many tokens through matrices of so many weights."""
    return _FLOPS_PER_WEIGHT * weights * tokens


def stack_flops(stack: LayerConfig, lengths: Sequence[int], is_frozen: bool = False) -> float:
    """Return the FLOPs of all layers of a stack, for segments of these lengths in tokens."""
    return stack_product_flops(stack, sum(lengths), is_frozen) + attention_flops(stack, lengths)


def stack_product_flops(stack: LayerConfig, tokens: int, is_frozen: bool) -> float:
    """Return the FLOPs of the matrix products in all layers. Frozen weights get no gradient."""
    flops = matrix_flops(stack.layers * stack.layer_matrix_weights, tokens)
    return _FROZEN_SHARE * flops if is_frozen else flops


def attention_flops(stack: LayerConfig, lengths: Sequence[int]) -> float:
    """Return the FLOPs of attention alone in all layers, for segments of these lengths."""
    length_array = np.asarray(lengths, dtype=np.int64)
    layers_by_window = Counter(stack.layer_window(layer) for layer in range(stack.layers))
    pairs = sum(
        layers * _attended_pairs(length_array, window, stack.causal)
        for window, layers in layers_by_window.items()
    )
    # A pair takes two products over each head's channels: one with the key, one with the value.
    return matrix_flops(2 * stack.head_size * stack.heads, pairs)


def _attended_pairs(lengths: np.ndarray, window: int | None, causal: bool) -> int:
    """Return the number of pairs of a query and a key that it sees, in one layer."""
    max_keys = np.minimum(lengths, window) if window else lengths
    # A segment's first queries see 1, 2, ... keys, and the rest see `max_keys` each.
    causal_pairs = max_keys * (max_keys + 1) // 2 + (lengths - max_keys) * max_keys
    if causal:
        return int(causal_pairs.sum())
    return int((2 * causal_pairs - lengths).sum())  # a token's pair with itself counts once
