"""What the trainer needs from a model family. It never asks which one it has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from megalm.backends.kernels import Kernels
from megalm.backends.segments import upload
from megalm.config import Layout
from megalm.config.run import Precision
from megalm.data.corpus import Corpus
from megalm.data.indexing import IndexOptions
from megalm.data.mixture import Samples
from megalm.data.spans import Spans
from megalm.runtime.devices import DTYPES, current_device

NO_TARGET = -1


@dataclass(frozen=True)
class Batch:
    """One micro-batch, on the host. Every stage has it, and uploads only the arrays it uses."""

    arrays: dict[str, np.ndarray]
    size: int  # rows of the [size, 1, hidden] tensor that one pipeline stage sends the next
    counts: dict[str, int]  # targets of each loss term
    tokens: int  # real ones, without filler
    flops: float  # of the forward and backward pass

    def tensor(self, name: str) -> Tensor:
        return upload(torch.from_numpy(self.arrays[name]), current_device()).long()


@dataclass(frozen=True)
class Site:
    """Where and how one stage of a model is built."""

    groups: ProcessGroupCollection
    layout: Layout
    kernels: Kernels
    precision: Precision
    chunk: int | None = None  # which of this rank's interleaved stages
    recompute: str = "none"
    overlap: bool = False

    @property
    def stage(self) -> int:
        return (self.chunk or 0) * self.layout.pipeline + self.groups.pp.rank()

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == len(self.layout.stage_layers) - 1


class Model(LanguageModule):
    """One stage of a model. Its `sharded_state_dict` names tensors alike for both kernel sets."""

    vocab_size: int  # rows beyond it are padding, and are neither scored nor stored

    @abstractmethod
    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Megatron's schedules hand over what the stage before sent."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor | dict[str, Tensor]:
        """What the next stage needs; on the last, the summed loss of each term."""

    @abstractmethod
    def logits(self, ids: Tensor, real: Tensor, token_types: Tensor | None) -> Tensor:
        """For a whole model: [real tokens, vocabulary] from padded [batch, length] inputs."""

    @abstractmethod
    def initial_std(self, key: str) -> float:
        """The standard deviation of a matrix at the start."""


class Family[Row](ABC):
    """Built from a resolved config and its tokenizer, before any process group exists."""

    terms: Sequence[str]  # the loss is the sum of these terms' means over the global batch
    index_options: IndexOptions  # how raw text is indexed

    @abstractmethod
    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> Samples[Row]:
        """The rows of one part of a corpus."""

    @abstractmethod
    def collate(self, micro_batches: Sequence[Sequence[Row]]) -> list[Batch]:
        """Batches of one size. A micro-batch may have no rows, at the end of an evaluation."""

    @abstractmethod
    def build_model(self, site: Site) -> Model: ...

    def build(self, site: Site) -> Model:
        """The stage on this rank's device. It is all zeros, which vocabulary padding stays."""
        model = self.build_model(site).to(current_device(), DTYPES[site.precision])
        for parameter in model.parameters():
            parameter.data.zero_()
        return model
