"""Where the rows of an unpadded batch begin and end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from megatron.core.packed_seq_params import PackedSeqParams


@dataclass
class Segments(PackedSeqParams):
    """Attention stays inside each segment. The host keeps the lengths, to spare a device sync."""

    lengths: Sequence[int] = ()

    @classmethod
    def of(cls, lengths: Sequence[int], longest: int, device: torch.device) -> Self:
        """`longest` is a bound that holds for the whole run, so that kernels are planned once."""
        ends = upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
        return cls(
            qkv_format="thd",
            cu_seqlens_q=ends,
            cu_seqlens_kv=ends,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
            pad_between_seqs=False,
            lengths=lengths,
        )


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for its queue to drain."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
