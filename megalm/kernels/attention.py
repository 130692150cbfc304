"""Attention over packed sequences, and the choice of a kernel for each micro-batch.

The four kernels that train share one signature. `q` is [tokens, heads, channels], as is the
result. `k` and `v` may have fewer heads, for grouped-query attention. `segments` divides the tokens
into ranges, such as documents, and attention stays within each. "The full length" is the run's
bound on a segment's length, `segments.max_seqlen_q`.

    triton_attention     megalm's own kernel, for short sequences and narrow windows
    batched_attention    torch's SDPA, if all segments have the full length and there is no window
    flash_attention      FlashAttention for variable lengths
    bucketed_attention   the fallback for any device and precision
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megalm.config.model import MAX_FLASH_CHANNELS, MAX_TRITON_KEYS_ON_HOPPER
from megalm.kernels.band import max_visible_keys
from megalm.kernels.segments import Segments
from megalm.kernels.triton import attention as banded

# MATH is left out, because on CUDA it would hold the whole score matrix.
_BACKENDS_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_CHANNEL_MULTIPLE = 8  # the fused kernels need a head size that is a multiple of this
_WINDOW_BLOCK_SIZE = 256  # the queries that `_windowed_attention` handles at a time
DROPOUT_RATE_RESOLUTION = 1 / 256  # FlashAttention compares a random byte with the rate

# Our Triton kernel is chosen if a typical query sees at most this many keys.
_TRITON_MAX_KEYS = 160
# On Hopper, `MAX_TRITON_KEYS_ON_HOPPER` replaces that limit for heads up to this size. No larger
# head was timed there.
_HOPPER_MAX_CHANNELS = 64
# With dropout, the Triton kernel stores a bit for each key that a query may see. It is not chosen
# if any query may see more keys than this.
_TRITON_MAX_DROPOUT_KEYS = 1024
# The most empty segments that `packing.padded_segment_lengths` appends, if there are no more than a
# few hundred real ones.
_MAX_EMPTY_SEGMENTS = 15


class AttentionOptions(NamedTuple):
    """The settings of one attention call."""

    causal: bool
    window: int | None  # a query sees the keys that are fewer than this many positions away
    dropout: float
    scale: float  # the factor on the scores before the softmax


class Attention(torch.nn.Module):
    """A `core_attention` for Megatron's `SelfAttention` that chooses its kernel at each call."""

    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        softmax_scale: float | None = None,
        uses_triton: bool = False,
        **_: Any,
    ) -> None:
        super().__init__()
        self.uses_triton = uses_triton
        self.scale = config.kv_channels**-0.5 if softmax_scale is None else softmax_scale
        self.causal = attn_mask_type == AttnMaskType.causal
        # Megatron's `window_size` counts the keys on each side, without the query's own position.
        self.window = config.window_size[0] + 1 if config.window_size else None
        self.dropout = config.attention_dropout
        # Tensor ranks hold different heads, so their dropout must come from Megatron's per-rank
        # generator. Under sequence parallelism the whole block already draws from that generator.
        self._forks_rng = config.tensor_model_parallel_size > 1 and not config.sequence_parallel

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: None,
        packed_seq_params: Segments,
        **_: Any,
    ) -> Tensor:
        """Attend within each segment. Megatron passes `attention_mask`, which is not used.

        In generation the segments carry a cache, to which `k` and `v` are appended. The prompt
        takes the usual kernels, and each later token attends to the cache.
        """
        segments = packed_seq_params
        if segments.cache is not None:
            cached_keys, cached_values = segments.cache.append(self, k, v, self.window)
            if segments.first_position > 0:
                return decoding_attention(q, cached_keys, cached_values, self.scale)

        dropout = self.dropout if self.training else 0.0
        options = AttentionOptions(self.causal, self.window, dropout, self.scale)
        channels = q.shape[-1]
        padding = -channels % _CHANNEL_MULTIPLE
        if padding:  # channels of zeros add nothing to the scores
            q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
        kernel = self._choose_kernel(q, segments, options)
        with get_cuda_rng_tracker().fork() if dropout and self._forks_rng else nullcontext():
            output = kernel(q, k, v, segments, options)
        return output[..., :channels] if padding else output

    def _choose_kernel(
        self, q: Tensor, segments: Segments, options: AttentionOptions
    ) -> Callable[..., Tensor]:
        """Return the fastest kernel for this micro-batch.

        The choice depends on the numbers of tokens and segments, but not on each segment's length,
        because a CUDA graph replays it for other micro-batches of the same shape.
        """
        tokens, _, channels = q.shape
        are_segments_full = len(segments.lengths) * segments.max_seqlen_q == tokens
        can_batch = are_segments_full and options.window is None
        if self.uses_triton and banded_supports(q.dtype, channels):
            can_use_cudnn = can_batch and _should_use_cudnn(q, segments, options)
            max_keys = _TRITON_MAX_KEYS
            if _is_on_hopper(q) and channels <= _HOPPER_MAX_CHANNELS and not can_use_cudnn:
                max_keys = MAX_TRITON_KEYS_ON_HOPPER
            if _suits_triton(tokens, segments, options, max_keys):
                return triton_attention
        if can_batch:
            return batched_attention
        if flash_supports(q.dtype, channels):
            return flash_attention
        return bucketed_attention


def _suits_triton(
    tokens: int, segments: Segments, options: AttentionOptions, max_keys: int
) -> bool:
    """Return whether a query in a segment of the mean length sees at most `max_keys` keys.

    It is false also if the Triton kernel's dropout mask would be too large.
    """
    if options.dropout:
        most_visible = max_visible_keys(segments.max_seqlen_q, options.causal, options.window)
        if most_visible > _TRITON_MAX_DROPOUT_KEYS:
            return False
    # The batch's shape does not tell how many segments are empty, so assume the most there can be.
    nonempty_segments = max(len(segments.lengths) - _MAX_EMPTY_SEGMENTS, 1)
    mean_length = min(tokens // nonempty_segments, segments.max_seqlen_q)
    return max_visible_keys(mean_length, options.causal, options.window) <= max_keys


def _is_on_hopper(q: Tensor) -> bool:
    return q.is_cuda and torch.cuda.get_device_capability()[0] == 9


def _should_use_cudnn(q: Tensor, segments: Segments, options: AttentionOptions) -> bool:
    """Return whether `batched_attention` goes to cuDNN.

    cuDNN plans a kernel for each shape, which pays only if the shape recurs. GPUs older than
    Hopper use FlashAttention instead, as it was written for them.
    """
    is_hopper_or_later = q.is_cuda and torch.cuda.get_device_capability() >= (9, 0)
    return is_hopper_or_later and segments.shape_recurs and cudnn_supports_dropout(options.dropout)


def banded_supports(dtype: torch.dtype, channels: int) -> bool:
    """Return whether our Triton attention runs on this device, in this dtype and head size.

    It is called "banded" because each query sees one contiguous range of keys.
    """
    return flash_supports(dtype, channels) and channels in banded.HEAD_SIZES


def cudnn_supports_dropout(rate: float) -> bool:
    """Return whether every kernel of cuDNN drops at exactly this rate.

    Some of its kernels silently round it to a multiple of 1/16 (pytorch pull request 174245).
    """
    return (16 * rate).is_integer()


def flash_supports(dtype: torch.dtype, channels: int) -> bool:
    """Return whether FlashAttention runs on this device, in this dtype and head size."""
    return (
        torch.cuda.is_available()
        and dtype in (torch.float16, torch.bfloat16)
        and channels <= MAX_FLASH_CHANNELS
        and torch.cuda.get_device_capability() >= (8, 0)
    )


def triton_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Attend with our Triton kernel, which is made for short sequences and narrow windows."""
    band = segments.band(options.causal, options.window)
    return banded.banded_attention(q, k, v, band, options.scale, options.dropout)


def decoding_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attend from one newly generated token to all of its cached keys.

    It avoids cuDNN, which would build a plan for each new number of keys.
    """
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, channels]
    with sdpa_kernel([*_BACKENDS_WITHOUT_CUDNN, SDPBackend.MATH]):
        output = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


def batched_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Attend within segments that all have the full length, as one ordinary batch.

    A batch can go to cuDNN, whose kernels are written for Hopper. Those of torch's FlashAttention
    are not.
    """
    assert options.window is None
    if not flash_supports(q.dtype, q.shape[2]):
        k, v = _repeat_key_value_heads(q, k, v)
    has_grouped_queries = k.shape[1] < q.shape[1]
    # [segments, heads, length, channels]
    q, k, v = (x.unflatten(0, (-1, segments.max_seqlen_q)).transpose(1, 2) for x in (q, k, v))
    backends = _BACKENDS_WITHOUT_CUDNN
    if _should_use_cudnn(q, segments, options):
        backends = [SDPBackend.CUDNN_ATTENTION, *backends]
    with sdpa_kernel(backends, set_priority=True) if q.is_cuda else nullcontext():
        output = F.scaled_dot_product_attention(
            q,
            k,
            v,
            dropout_p=options.dropout,
            is_causal=options.causal,
            scale=options.scale,
            enable_gqa=has_grouped_queries,
        )
    return output.transpose(1, 2).flatten(0, 1)


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Attend with FlashAttention's kernel for variable lengths.

    It calls the operator directly, because torch 2.11's `varlen_attn` offers no dropout.
    """
    window_sides = {}
    if options.window is not None:
        window_sides["window_size_left"] = options.window - 1
        window_sides["window_size_right"] = 0 if options.causal else options.window - 1
    outputs = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        cum_seq_q=segments.cu_seqlens_q,
        cum_seq_k=segments.cu_seqlens_q,
        max_q=segments.max_seqlen_q,
        max_k=segments.max_seqlen_q,
        dropout_p=options.dropout,
        is_causal=options.causal,
        return_debug_mask=False,
        scale=options.scale,
        **window_sides,
    )
    return outputs[0]


def bucketed_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Attend on any device and in any precision, with one batched call for each segment length."""
    k, v = _repeat_key_value_heads(q, k, v)
    lengths = [length for length in segments.lengths if length > 0]
    buckets = defaultdict(list)  # the indices of the segments of each length
    for segment, length in enumerate(lengths):
        buckets[length].append(segment)
    qkv_by_segment = [x.split(lengths) for x in (q, k, v)]

    outputs: dict[int, Tensor] = {}
    with sdpa_kernel(_BACKENDS_WITHOUT_CUDNN) if q.is_cuda else nullcontext():
        for length, bucket in buckets.items():
            q, k, v = (_stack_segments(by_segment, bucket) for by_segment in qkv_by_segment)
            if options.window is not None and options.window < length:
                output = _windowed_attention(q, k, v, options.window, options)
            else:
                output = F.scaled_dot_product_attention(
                    q,
                    k,
                    v,
                    dropout_p=options.dropout,
                    is_causal=options.causal,
                    scale=options.scale,
                )
            outputs.update(zip(bucket, output.transpose(1, 2).unbind(), strict=True))
    return torch.cat([outputs[segment] for segment in range(len(lengths))])


def _stack_segments(by_segment: list[Tensor], indices: list[int]) -> Tensor:
    """Stack the [length, heads, channels] segments as [segments, heads, length, channels]."""
    return torch.stack([by_segment[index] for index in indices]).transpose(1, 2)


def _repeat_key_value_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return `k` and `v` with one head for each query head.

    SDPA's `enable_gqa` would spare the copy, but in fp32 it falls back to the MATH backend.
    """
    copies = q.shape[1] // k.shape[1]
    if copies == 1:
        return k, v
    return k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)


def _windowed_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int, options: AttentionOptions
) -> Tensor:
    """Attend within a sliding window over [segments, heads, length, channels].

    Each block of queries meets only the blocks of keys that it can reach, so no mask of
    length x length is built.
    """
    block_size = _WINDOW_BLOCK_SIZE
    keys_ahead = 0 if options.causal else window - 1
    blocks_ahead = math.ceil(keys_ahead / block_size)
    query_blocks, key_blocks, value_blocks = (x.split(block_size, dim=2) for x in (q, k, v))
    outputs = []
    for block, queries in enumerate(query_blocks):
        first_block = max(0, (block * block_size - window + 1) // block_size)
        end_block = block + 1 + blocks_ahead
        keys = torch.cat(key_blocks[first_block:end_block], dim=2)
        values = torch.cat(value_blocks[first_block:end_block], dim=2)
        # The index in `keys` of the position of the block's first query.
        diagonal = (block - first_block) * block_size
        mask = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool, device=q.device)
        mask = mask.tril(diagonal + keys_ahead).triu(diagonal - window + 1)
        output = F.scaled_dot_product_attention(
            queries, keys, values, attn_mask=mask, dropout_p=options.dropout, scale=options.scale
        )
        outputs.append(output)
    return torch.cat(outputs, dim=2)
