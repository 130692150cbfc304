"""The work that a typical sample's forward and backward pass asks of a GPU.

There are three kinds: matrix products, attention, and memory traffic. `speed.py` turns them into
time. The counts follow the compiled `torch` kernels.
"""

from dataclasses import dataclass
from typing import NamedTuple

from megalm.config import LayerConfig, RunConfig
from megalm.family.flops import attention_flops, matrix_flops, stack_flops, stack_product_flops
from megalm.family.spec import get_spec


class _AttentionSpeed(NamedTuple):
    """An attention kernel's speed, as a share of the GPU's 16-bit peak."""

    small_heads: float  # of up to `_MAX_SMALL_HEAD_SIZE` channels
    large_heads: float


_MAX_SMALL_HEAD_SIZE = 64
_CUDNN_SPEED = _AttentionSpeed(0.375, 0.47)  # for full sequences without a window or dropout
_FLASH_ATTENTION_SPEED = _AttentionSpeed(0.27, 0.30)  # for everything else
_WASTED_KEYS = 300  # what a query costs beyond the keys that it sees, as kernels work in tiles
_DROPOUT_SLOWDOWN = 1.3

# How often each value is read or written outside products and attention, over both passes.
_RESIDUAL_ACCESSES = 18  # of the residual stream, by a layer's two norms and two sums
_MLP_ACCESSES = 3  # of the activation's input and output
_ROPE_ACCESSES = 4  # of the queries, keys and values
_END_ACCESSES = 4  # of the outputs of products outside the layers, such as the logits


@dataclass(frozen=True)
class Work:
    """The work of some modules on one sample."""

    flops: float = 0  # all that the result needs, as the training log counts them
    product_flops: float = 0  # those in matrix products
    # Attention's time, expressed as the FLOPs that the GPU would do in it at its 16-bit peak.
    attention_flops: float = 0
    values_moved: float = 0  # read or written by the kernels that memory bandwidth limits

    def __add__(self, other: "Work") -> "Work":
        return Work(
            flops=self.flops + other.flops,
            product_flops=self.product_flops + other.product_flops,
            attention_flops=self.attention_flops + other.attention_flops,
            values_moved=self.values_moved + other.values_moved,
        )


class SampleWork(NamedTuple):
    """The work of the whole model on one sample, by where in the pipeline it is done."""

    first: Work  # on the first stage, beside its layers
    layers: Work  # in all layers of the main stack
    last: Work  # on the last stage, beside its layers

    @classmethod
    def from_config(cls, phase: RunConfig) -> "SampleWork":
        """Return the work on a typical sample, given a phase's resolved config."""
        model = phase.model
        seq_length = phase.data.seq_length
        spec = get_spec(model)
        first_flops, last_flops = spec.end_flops(seq_length)
        first_stack, last_stack = spec.end_stacks()
        layers = _stack_work(
            model,
            seq_length,
            has_full_sequences=model.has_full_sequences,
            is_frozen=bool(phase.train.only),
        )
        return cls(
            first=_end_work(phase, first_flops, first_stack),
            layers=layers,
            last=_end_work(phase, last_flops, last_stack),
        )

    @property
    def flops(self) -> float:
        return self.first.flops + self.layers.flops + self.last.flops


def _end_work(phase: RunConfig, flops: float, stack: LayerConfig | None) -> Work:
    """Return the work of the first or the last stage beside its layers, given its total `flops`.

    That total includes the FLOPs of `stack`, BLT's local encoder or decoder, if there is one. The
    rest are taken to be in matrix products on the hidden states.
    """
    stack_work = Work()
    width = phase.model.hidden_size
    if stack:
        tokens = phase.model.typical_sample_tokens(phase.data.seq_length)
        stack_work = _stack_work(stack, tokens, has_full_sequences=False)
        width = stack.hidden_size
    other_flops = flops - stack_work.flops
    # Each value that those products put out takes `width` weights.
    output_values = other_flops / matrix_flops(width, tokens=1)
    other_work = Work(
        flops=other_flops, product_flops=other_flops, values_moved=_END_ACCESSES * output_values
    )
    return stack_work + other_work


def _stack_work(
    stack: LayerConfig, tokens: int, *, has_full_sequences: bool, is_frozen: bool = False
) -> Work:
    """Return the work of all layers of a stack on one sample of so many tokens."""
    return Work(
        flops=stack_flops(stack, [tokens], is_frozen),
        product_flops=stack_product_flops(stack, tokens, is_frozen),
        attention_flops=_attention_time_in_flops(stack, tokens, has_full_sequences),
        values_moved=tokens * _values_moved_per_token(stack),
    )


def _attention_time_in_flops(stack: LayerConfig, tokens: int, has_full_sequences: bool) -> float:
    """Return the FLOPs that the GPU would do at its peak in the time that attention takes."""
    wasted_pairs = stack.layers * tokens * _WASTED_KEYS
    flops = attention_flops(stack, [tokens])
    # A pair of a query and a key takes two products: one with the key, one with the value.
    flops += matrix_flops(2 * stack.heads * stack.head_size, wasted_pairs)
    if stack.attention_dropout:
        flops *= _DROPOUT_SLOWDOWN
    uses_cudnn = has_full_sequences and not stack.window and not stack.attention_dropout
    speed = _CUDNN_SPEED if uses_cudnn else _FLASH_ATTENTION_SPEED
    if stack.head_size <= _MAX_SMALL_HEAD_SIZE:
        return flops / speed.small_heads
    return flops / speed.large_heads


def _values_moved_per_token(stack: LayerConfig) -> float:
    """Return the values that all layers read and write outside products and attention."""
    mlps = stack.experts.active if stack.experts else 1
    mlp_values = mlps * (stack.fc1_width + stack.ffn_width)
    values = _RESIDUAL_ACCESSES * stack.hidden_size + _MLP_ACCESSES * mlp_values
    if stack.positions == "rope":
        values += _ROPE_ACCESSES * (stack.heads + 2 * stack.key_value_heads) * stack.head_size
    return stack.layers * values
