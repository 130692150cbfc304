"""Where the rows of an unpadded batch begin and end, and what came before them."""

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
    cache: "KeyValueCache | None" = None  # only the `torch` kernels read it
    first_position: int = 0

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


class KeyValueCache:
    """For one text that grows: first by a whole prompt, then by one token at a time."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[torch.nn.Module, list[torch.Tensor]] = {}

    def clear(self) -> None:
        self.length, self._layers = 0, {}

    def next(self, tokens: int, device: torch.device) -> Segments:
        assert tokens == 1 or not self.length
        segments = Segments.of([tokens], tokens, device)
        segments.cache, segments.first_position = self, self.length
        self.length += tokens
        return segments

    def add(
        self, layer: torch.nn.Module, keys: torch.Tensor, values: torch.Tensor, window: int | None
    ) -> list[torch.Tensor]:
        """The keys and values that the newest token sees."""
        seen = [keys, values]
        if layer in self._layers:
            seen = [torch.cat(pair) for pair in zip(self._layers[layer], seen, strict=True)]
        self._layers[layer] = [part[-window:] for part in seen] if window else seen
        return self._layers[layer]


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without waiting for its queue to drain."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
