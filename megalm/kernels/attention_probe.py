"""A trial of a `core_attention` module on synthetic sequences, made while the model is built."""

import math

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from megalm.kernels.attention import DROPOUT_RATE_RESOLUTION
from megalm.kernels.segments import Segments
from megalm.runtime.devices import current_device

# The least number of tokens in a trial, and the greatest length of its sequences. cuDNN has the
# same kernels for any longer sequence.
_TOKENS = 8192


class AttentionProbe:
    """Calls an attention module on inputs whose output shows which attention weights it kept.

    The queries and keys are zero, so all visible keys have the same weight. A sequence's first
    values are one-hot and its others zero, so each channel of the output is one key's weight.
    """

    def __init__(
        self,
        attention: torch.nn.Module,
        config: TransformerConfig,
        mask_type: AttnMaskType,
        max_length: int,
    ) -> None:
        self._attention = attention
        self._mask_type = mask_type
        self._dropout = config.attention_dropout
        length = min(max_length, _TOKENS)
        lengths = [length] * math.ceil(_TOKENS / length)
        self._segments = Segments.of(lengths, length, current_device())
        self._qkv = _probe_inputs(config, self._segments)

    def attend(self) -> Tensor:
        """Return the module's output."""
        return self._attention(
            *self._qkv, None, attn_mask_type=self._mask_type, packed_seq_params=self._segments
        )

    def drops_at_its_rate(self) -> bool:
        """Return whether the module drops the share of weights that its config asks for."""
        kept_weights = self.attend().count_nonzero()
        self._attention.eval()
        all_weights = self.attend().count_nonzero()
        self._attention.train()
        measured_rate = float(1 - kept_weights / all_weights)
        return abs(measured_rate - self._dropout) <= DROPOUT_RATE_RESOLUTION


def _probe_inputs(config: TransformerConfig, segments: Segments) -> tuple[Tensor, ...]:
    """Return queries, keys and values that lie in memory as Megatron's projection gives them."""
    channels = config.kv_channels
    queries_per_group = config.num_attention_heads // config.num_query_groups
    widths = [queries_per_group * channels, channels, channels]
    local_groups = config.num_query_groups // config.tensor_model_parallel_size

    positions = segments.positions()[:, None, None]  # [tokens, 1, 1]
    one_hot = positions == torch.arange(channels, device=positions.device)
    values = one_hot.to(config.params_dtype).expand(-1, local_groups, -1)
    qkv = F.pad(values, (sum(widths) - channels, 0))  # the zeros are the queries and keys
    qkv = qkv.contiguous().requires_grad_()
    return tuple(x.reshape(len(qkv), -1, channels) for x in qkv.split(widths, dim=-1))
