"""What the trainer needs from a model family. It never asks which one it has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from megalm.config import Layout, RunConfig
from megalm.config.run import Precision
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.preprocessing.encoding import IndexOptions
from megalm.data.sampling.mixture import SampleSet
from megalm.data.tokenizers.base import Tokenizer
from megalm.kernels.base import Kernels
from megalm.kernels.segments import Segments, upload
from megalm.nn.fused_layer import FusedLayer
from megalm.runtime.devices import DTYPES, current_device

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
    dropped_tokens: int = 0  # read for these rows, and left out of them
    inner_size: int = 0  # rows of a stack that are not the tokens, such as patches
    staged: dict[str, Tensor] = field(default_factory=dict)  # the arrays, pinned or on the device

    @property
    def shape(self) -> tuple[object, ...]:
        """Batches of one shape take the same kernels, on tensors of the same sizes."""
        return self.inner_size, *(array.shape for array in self.arrays.values())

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
    """A caller's padded rows. Each tensor is [batch, length]."""

    ids: Tensor
    real: Tensor
    token_types: Tensor | None = None
    patch_ends: Tensor | None = None  # whether a token is the last of its patch


@dataclass(frozen=True)
class Shard:
    """Rows of a parameter, as a rectangle of a whole tensor."""

    key: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]  # in the whole tensor
    parameter: torch.nn.Parameter
    rows: slice  # of the parameter
    is_copy: bool  # another tensor or pipeline rank holds the original

    @property
    def data(self) -> Tensor:
        return self.parameter.data[self.rows]


@dataclass(frozen=True)
class StageContext:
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
        pipeline = self.layout.pipeline
        return (self.chunk or 0) * pipeline + self.groups.pp.rank() if pipeline > 1 else 0

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == len(self.layout.stage_layers) - 1

    def without_pipeline(self, layers: int) -> Self:
        """For a stack that lies whole on this stage."""
        layout = replace(self.layout, stage_layers=(layers,), pipeline=1)
        return replace(self, layout=layout, chunk=None)


class Model(LanguageModule):
    """One stage of a model. Its `sharded_state_dict` names tensors alike for both kernel sets."""

    vocab_size: int  # rows beyond it are padding, and are neither scored nor stored
    initial_cutoff: float | None = None  # of the initial normal draws, in standard deviations

    @abstractmethod
    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Megatron's schedules hand over what the stage before sent."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor | dict[str, Tensor]:
        """What the next stage needs; on the last, the summed loss of each term.

        CUDA graphs replay it, so on the host it may depend only on the shapes of the arrays.
        """

    def assess(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """For a whole model: the summed losses, and of some terms the targets that were hit."""
        return self(batch), {}

    @abstractmethod
    def logits(self, inputs: PaddedInputs) -> Tensor:
        """For a whole model: [real tokens, vocabulary]."""

    @abstractmethod
    def initial_std(self, shard: Shard) -> float:
        """The standard deviation of a matrix at the start."""

    def initial_bound(self, shard: Shard) -> float | None:
        """For a matrix or bias that starts uniform instead, its largest size."""
        return None

    def unreplicated_shards(self) -> Sequence[Shard]:
        """Weights that no other rank holds. They are fp32, and no parameters of this module."""
        return ()

    def during_step(self, batches: Sequence[Batch]) -> AbstractContextManager[None]:
        """Entered on every rank around a step's passes, to give those weights their gradients."""
        return nullcontext()

    def look_ahead(self, batches: Sequence[Batch]) -> None:
        """Called on every rank with the next step's batches, before this step waits for the device.
        What it has the device work out is then on the host in time."""

    @cached_property
    def fp8_layers(self) -> list[FusedLayer]:
        return [layer for layer in self.modules() if isinstance(layer, FusedLayer) and layer.in_fp8]

    def expect_new_weights(self, are_new: bool = True) -> None:
        """Whether those layers convert their weights in their next forward pass."""
        for layer in self.fp8_layers:
            layer.has_new_weights = are_new


class Family[Sample](ABC):
    """Built from a resolved config and its tokenizer, before any process group exists."""

    terms: Sequence[str]  # the loss is the sum of these terms' means over the global batch
    index_options: IndexOptions  # how raw text is indexed

    @abstractmethod
    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None: ...

    def accept(self, corpora: Sequence[Corpus]) -> dict[str, Any]:
        """Prepare all sources for `samples`. Returns what a resumed run must find the same."""
        return {}

    def save_preparation(self, folder: Path) -> None:  # noqa: B027
        """Store what it takes, beside the tokenizer, to prepare more text as the sources were."""

    @abstractmethod
    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> SampleSet[Sample]:
        """The rows of one part of a corpus."""

    def check_coverage(self, samples: SampleSet[Sample]) -> None:  # noqa: B027
        """Refuse a new run's training samples if they leave out most of their source."""

    @abstractmethod
    def collate(self, micro_batches: Sequence[Sequence[Sample]]) -> list[Batch]:
        """In a pipeline, of one size. A micro-batch may have no rows, at an evaluation's end."""

    @staticmethod
    @abstractmethod
    def build_model(config: RunConfig, context: StageContext) -> Model: ...

    @classmethod
    def build(cls, config: RunConfig, context: StageContext) -> Model:
        """The stage on this rank's device. It is all zeros, which vocabulary padding stays."""
        model = cls.build_model(config, context).to(current_device(), DTYPES[context.precision])
        for parameter in model.parameters():
            parameter.data.zero_()
        return model
