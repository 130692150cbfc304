"""The probe tells an attention that rounds its dropout rate from one that keeps it."""

import pytest
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType

from megalm.kernels.attention import Attention
from megalm.kernels.attention_probe import AttentionProbe


@pytest.mark.parametrize("actual_rate", [0.1, 0.125, 0.0625, 0.0])
@pytest.mark.parametrize(
    ("mask_type", "length", "changes"),
    [
        (AttnMaskType.no_mask, 100, {}),
        (AttnMaskType.causal, 12, {"num_query_groups": 1}),  # shorter than a head is wide
        (AttnMaskType.causal, 64, {"window_size": (9, 0)}),
    ],
)
def test_only_the_configs_dropout_rate_passes(mask_type, length, changes, actual_rate):
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=1, hidden_size=64, num_attention_heads=4, attention_dropout=0.1, **changes
    )
    attention = Attention(config, mask_type)
    attention.dropout = actual_rate

    probe = AttentionProbe(attention, config, mask_type, length)
    assert probe.drops_at_its_rate() == (actual_rate == 0.1)
    assert attention.training
