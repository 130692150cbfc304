"""Where the sequences of an unpadded batch begin and end, and what came before them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megalm.kernels.band import Band


@dataclass
class Segments(PackedSeqParams):
    """Attention stays inside each segment. The host keeps the lengths, to spare a device sync."""

    lengths: Sequence[int] = ()
    cache: "KeyValueCache | None" = None  # only the `torch` kernels read it
    first_position: int = 0
    shape_recurs: bool = True  # not so for a caller's texts, which have a new length each time
    real_tokens: int | None = None  # before the padding, if there is any
    rotations: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)  # RoPE's, by kind
    bands: dict[tuple[bool, int | None], Band] = field(default_factory=dict)
    # The only tokens whose final states the caller reads. A fused last layer returns just those.
    wanted_tokens: Tensor | None = None

    @classmethod
    def of(cls, lengths: Sequence[int], longest: int, device: torch.device) -> Self:
        return cls.uploaded(lengths, upload(torch.tensor(lengths), device), longest)

    @classmethod
    def uploaded(cls, lengths: Sequence[int], on_device: Tensor, longest: int) -> Self:
        """`longest` is a bound that holds for the whole run, so that kernels are planned once."""
        ends = F.pad(on_device, (1, 0)).cumsum(0, dtype=torch.int32)
        return cls(
            qkv_format="thd",
            cu_seqlens_q=ends,
            cu_seqlens_kv=ends,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
            pad_between_seqs=False,
            lengths=lengths,
        )

    def positions(self) -> Tensor:
        """Of each token, within its segment."""
        ends, tokens = self.cu_seqlens_q, sum(self.lengths)
        starts = ends[:-1].repeat_interleave(ends.diff().long(), output_size=tokens)
        return torch.arange(tokens, device=ends.device) - starts

    def band(self, causal: bool, window: int | None) -> Band:
        """Return the keys that each token sees. Layers that attend alike share the result."""
        if (causal, window) not in self.bands:
            sizes = sum(self.lengths), self.max_seqlen_q
            self.bands[causal, window] = Band.of_segments(self.cu_seqlens_q, *sizes, causal, window)
        return self.bands[causal, window]


class KeyValueCache:
    """For one text that grows: first by a whole prompt, then by one token at a time."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[torch.nn.Module, list[Tensor]] = {}

    def clear(self) -> None:
        self.length, self._layers = 0, {}

    def next(self, tokens: int, device: torch.device) -> Segments:
        assert tokens == 1 or not self.length
        segments = Segments.of([tokens], tokens, device)
        segments.cache, segments.first_position = self, self.length
        segments.shape_recurs = False
        self.length += tokens
        return segments

    def add(
        self, layer: torch.nn.Module, keys: Tensor, values: Tensor, window: int | None
    ) -> list[Tensor]:
        """The keys and values that the newest token sees."""
        seen = [keys, values]
        if layer in self._layers:
            seen = [torch.cat(pair) for pair in zip(self._layers[layer], seen, strict=True)]
        self._layers[layer] = [part[-window:] for part in seen] if window else seen
        return self._layers[layer]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for its queue to drain."""
    if device.type == "cpu" or tensor.is_cuda:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
