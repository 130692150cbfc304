"""What a model is given: a micro-batch of a run, or a caller's padded sequences."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from megalm.kernels.segments import Segments, upload
from megalm.runtime.devices import current_device

NO_TARGET = -1


@dataclass(frozen=True)
class Batch:
    """One micro-batch, on the host. Every stage has it, and uploads only the arrays it uses."""

    arrays: dict[str, np.ndarray]
    size: int  # rows of the [size, 1, hidden] tensor that one pipeline stage sends the next
    counts: dict[str, int]  # targets of each loss term
    tokens: int  # real ones, without padding
    flops: float  # of the forward and backward pass
    target_bytes: int = 0  # the text that the targets stand for, if the model predicts all of it
    dropped_tokens: int = 0  # read for these samples, and left out of them
    inner_size: int = 0  # rows of a stack that are not the tokens, such as patches
    longest: int = 0  # a bound on its sequences, where the model's own is looser
    source_number: int = 0  # in an evaluation, of the one source of its samples
    staged: dict[str, Tensor] = field(default_factory=dict)  # the arrays, pinned or on the device

    @property
    def shape(self) -> tuple[object, ...]:
        """Batches of one shape take the same kernels, on tensors of the same sizes."""
        return self.inner_size, self.longest, *(array.shape for array in self.arrays.values())

    @property
    def bulk(self) -> tuple[int, int]:
        """Orders shapes by the memory that a pass takes."""
        return self.inner_size, sum(array.size for array in self.arrays.values())

    def tensor(self, name: str) -> Tensor:
        return upload(self.source(name), current_device()).long()

    def source(self, name: str) -> Tensor:
        return self.staged[name] if self.staged else torch.from_numpy(self.arrays[name])

    def segments(self, name: str, longest: int) -> Segments:
        return Segments.uploaded(self.arrays[name].tolist(), self.tensor(name), longest)

    def pin_memory(self) -> Self:
        """torch's loader calls this in a thread of its own, ahead of the step."""
        pinned = {name: torch.from_numpy(x).pin_memory() for name, x in self.arrays.items()}
        return replace(self, staged=pinned)


@dataclass(frozen=True)
class PaddedInputs:
    """A caller's padded sequences. Each tensor is [batch, length]."""

    ids: Tensor
    real: Tensor
    token_types: Tensor | None = None
    patch_ends: Tensor | None = None  # whether a token is the last of its patch
