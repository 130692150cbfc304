"""`Family`: how a model family turns text into samples and batches, and builds its model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np

from megalm.config import ModelConfig, RunConfig
from megalm.data.indexed.corpus import Corpus
from megalm.data.indexed.spans import Spans
from megalm.data.preprocessing.document_encoder import IndexOptions
from megalm.data.sampling.mixture import SampleSet
from megalm.data.sources import AfterIndexing
from megalm.data.tokenizer_match import TokenizedSources
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.family.spec import get_spec
from megalm.nn import Batch, LossTerm, Model, StageContext
from megalm.nn.fsdp import shard_stage
from megalm.runtime.devices import DTYPES, current_device


class WeightLoader(Protocol):
    """An object that copies a new run's initial weights into its model."""

    @property
    def missing_keys(self) -> Sequence[str]:
        """The keys of the tensors that `load_into` leaves to be drawn at random."""

    def load_into(self, model: Model) -> None: ...


class TextSampler[Sample](NamedTuple):
    """A function that turns token ids, such as a task's prompt, into a sample; with its limit."""

    max_length: int  # the most tokens that the model reads at once
    # Takes the ids and their targets. It returns None if they are too much for one sample.
    make_sample: Callable[[np.ndarray, np.ndarray], Sample | None]


class Family[C: ModelConfig, Sample](ABC):
    """The code of a model family that training needs: its samples, batches, loss terms and model.

    A job first calls the static methods that complete its config. It then builds the family from
    the resolved config and the tokenizer, before any process group exists, and calls
    `load_preparation`, `prepare_corpora` and `samples`, in that order.

    A parameter named `weights` is a `Weights` of the `pretrained` package. That package is above
    this one, so only the subclasses can name its type.
    """

    terms: Sequence[LossTerm]  # the first is the one over the vocabulary
    index_options = IndexOptions()  # how raw text is indexed
    after_indexing: AfterIndexing | None = None  # further work on each newly indexed source

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        self.config = config
        self.model_config = cast(C, config.model)
        self.tokenizer = tokenizer

    @staticmethod
    def config_for_new_run(
        config: C,
        tokenizer: Tokenizer,
        sources: TokenizedSources,
        initial_model_config: ModelConfig | None,
    ) -> C:
        """Return the `model` section with the keys that the data or the initial weights decide.

        `initial_model_config` is the `model` section of the initial weights, if the run has any.
        """
        return config

    @staticmethod
    def config_for_resumed_run(config: C, checkpoint: Path) -> C:
        """Return the `model` section with what the run decided when it began.

        That is read from the files that `save_preparation` stored in the checkpoint.
        """
        return config

    @staticmethod
    def model_config_as_trained(config: RunConfig, tokenizer: Tokenizer) -> ModelConfig:
        """Return a checkpoint's `model` section as an export should state it.

        Keys that an older checkpoint lacks are filled in, where its data still shows their values.
        """
        return config.model

    @staticmethod
    def default_end_token(
        config: C, tokenizer: Tokenizer, indexed: Sequence[Corpus], learnt: str | None
    ) -> str | None:
        """Return the default of `data.end_token`, or None if the family has no use for one.

        `indexed` are the preprocessed sources, and `learnt` is the initial weights' end token.
        """
        return None

    @staticmethod  # noqa: B027
    def check_end_token(config: RunConfig, tokenizer: Tokenizer, indexed: Sequence[Corpus]) -> None:
        """Raise `UserError` if preprocessed sources do not fit the end token of a resumed run."""

    @staticmethod
    def initial_weights_from_layers(config: RunConfig, weights: Any) -> WeightLoader:
        """Return a loader that copies the layers of another family's model into this family's.

        The other family is in the spec's `accepts_layers_from`, and its layers are known to fit.
        """
        raise NotImplementedError

    def for_phase(self, config: RunConfig) -> Self:
        """Return a copy with a phase's config, which shares all that this family has prepared."""
        family = copy(self)
        family.config = config
        family.model_config = cast(C, config.model)
        return family

    def load_preparation(self, weights: Any, resumes: bool) -> None:  # noqa: B027
        """Read what `save_preparation` stored beside the weights that this job begins with.

        `resumes` is true if they are the run's own checkpoint, and false for initial weights.
        """

    def prepare_corpora(self, corpora: Sequence[Corpus]) -> dict[str, Any]:
        """Prepare all sources for `samples`, as BLT does by patching them.

        Return the facts about the preparation that must be unchanged when the run resumes.
        """
        return {}

    def export_obstacle(self) -> str | None:
        """Return a reason to refuse an export that only the prepared corpora show, or None."""
        return None

    def save_preparation(self, folder: Path) -> None:  # noqa: B027
        """Store in `folder` what it takes, beside the tokenizer, to prepare more text likewise."""

    @abstractmethod
    def samples(self, corpus: Corpus, documents: Spans, training: bool) -> SampleSet[Sample]:
        """Return the samples of these documents of a corpus, for training or for evaluation."""

    def check_coverage(self, samples: SampleSet[Sample]) -> None:  # noqa: B027
        """Raise `UserError` if a new run's training samples leave out most of their source."""

    def text_sampler(self, loaded: Any) -> TextSampler[Sample]:
        """Return a `TextSampler` for this model. Raise `UserError` if the family cannot.

        `loaded` is the `LoadedModel` that will score them, or None for the model of a run.
        """
        raise UserError(f"A {self.model_config.family} model cannot score a continuation.")

    def retokenizer_from(self, other: Self) -> Callable[[Sample], Sample] | None:
        """Return a function that writes a sample of `other` in the tokens of this family.

        `other` has another tokenizer. Return None if their scores could not be compared.
        """
        return None

    def sample_token_ids(self, sample: Sample) -> list[int]:
        """Return the ids of a sample's text, for `megalm data show`."""
        return cast(Any, sample).ids.tolist()

    def sample_loss_mask(self, sample: Sample) -> list[bool] | None:
        """Return whether each of those ids is scored, or None unless they are of conversations."""
        return None

    @abstractmethod
    def collate(self, micro_batches: Sequence[Sequence[Sample]]) -> list[Batch]:
        """Pack the samples of each of a step's micro-batches into a `Batch`.

        In a pipeline, the batches must all be padded to one size. A micro-batch may be empty at
        the end of an evaluation.
        """

    @staticmethod
    @abstractmethod
    def build_model(config: C, seq_length: int, context: StageContext) -> Model:
        """Return the modules of the pipeline stage that `context` describes."""


def family_class(config: ModelConfig) -> type[Family[Any, Any]]:
    """Import and return the `Family` subclass for this `model` section."""
    return resolve_name(get_spec(config).family)


def build_family(config: RunConfig, tokenizer: Tokenizer) -> Family[Any, Any]:
    """Return the family of a resolved config."""
    return family_class(config.model)(config, tokenizer)


def build_stage(config: RunConfig, context: StageContext) -> Model:
    """Build one pipeline stage on this rank's device, with all parameters at zero.

    Initializing or loading the weights then fills all but the vocabulary's padding. Under FSDP the
    stage is sharded, which is collective.
    """
    context = replace(
        context, z_loss=config.train.z_loss, checkpointed_layers=config.train.recompute_layers
    )
    model = family_class(config.model).build_model(config.model, config.data.seq_length, context)
    model.to(current_device(), DTYPES[context.precision])
    for parameter in model.parameters():
        parameter.data.zero_()
    if context.layout.fsdp > 1:
        shard_stage(model, context)
    return model
