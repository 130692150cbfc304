"""Turning a new run's `train.init_from` into the weights that its model loads.

`megalm train` and `megalm check` both call `open_initial_model`, and then the methods of its result
in the order in which they stand here. The package's docstring shows the steps before and after.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from megalm.checkpoint.folder import Checkpoint
from megalm.config import ModelConfig, RunConfig
from megalm.config.paths import expand_path
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.load import prefer_explicit_casing
from megalm.errors import UserError
from megalm.family.base import WeightLoader, family_class
from megalm.family.spec import get_spec
from megalm.pretrained import resize, validate
from megalm.pretrained.detect import is_megatron_or_nemo
from megalm.pretrained.inherit import model_settings_only, weights_settings
from megalm.pretrained.load import open_weights
from megalm.pretrained.weights import NoTokenizer, Weights
from megalm.runtime.coordinator import SINGLE_RANK, Coordinator


@dataclass(frozen=True)
class InitialModel:
    """The opened model that a new run starts from."""

    weights: Weights
    # Whether the run takes only this model's layers, as a BLT does from a GPT for its global stack.
    gives_only_layers: bool
    tokenizer: Tokenizer | None  # None if it has none, or if it gives only its layers

    def apply_defaults(
        self, config: RunConfig, tokenizer: Tokenizer
    ) -> tuple[RunConfig, Tokenizer]:
        """Return the run's config and tokenizer, with two defaults taken from this model.

        The defaults are the size of the vocabulary, and whether a bare `vocab.txt` lower-cases
        text.
        """
        config = resize.with_vocabulary_size(config, self.weights, tokenizer)
        if self.tokenizer is not None:
            tokenizer = prefer_explicit_casing(tokenizer, self.tokenizer)
        return config, tokenizer

    def model_config_for_samples(self) -> ModelConfig | None:
        """Return the `model` section that says how this model's samples were made.

        Return None for a checkpoint of Megatron-LM or NeMo. Those trainers read documents as they
        were stored, so only the data can say how they began.
        """
        if is_megatron_or_nemo(self.weights.folder):
            return None
        return self.weights.config.model

    def resolve_config(self, config: RunConfig, tokenizer: Tokenizer) -> RunConfig:
        """Return the run's resolved config. Raise `UserError` if the weights do not fit it."""
        config = config.resolve_defaults(len(tokenizer), self.weights.config.model)
        if self.gives_only_layers:
            validate.check_same_layers(self.weights, config)
        else:
            validate.check_same_model(self.weights, config, tokenizer)
        return config

    def fit_to_run(self, config: RunConfig, tokenizer: Tokenizer) -> tuple[WeightLoader, list[str]]:
        """Return the weights for the run's model to load, and notes on what changes in them."""
        if self.gives_only_layers:
            note = (
                f"The {config.model.layers} layers of {config.train.init_from} start the main "
                "stack. Its embeddings, final norm and output layer are not used, and all else "
                "starts at random."
            )
            loader = family_class(config.model).initial_weights_from_layers(config, self.weights)
            return loader, [note]
        rope_changes = validate.rope_changes(self.weights.config.model, config.model)
        resized = resize.resize_for_run(self.weights, config, tokenizer)
        return resized, [f"RoPE: {change}." for change in rope_changes] + resized.notes


def open_initial_model(
    config: RunConfig, coordinator: Coordinator = SINGLE_RANK, *, download_tensors: bool = True
) -> InitialModel | None:
    """Open the model that `train.init_from` names. Return None if the key is not set.

    Without `download_tensors`, only the config and the tokenizer of a Hub model are downloaded.
    """
    if config.train.init_from is None:
        return None
    weights = open_weights(
        expand_path(config.train.init_from, "train.init_from"),
        coordinator,
        new_model=config.model,
        description=config,
        download_tensors=download_tensors,
    )
    coordinator.run_on_every_rank(partial(_check_unchanged_since_config_was_read, weights, config))
    gives_only_layers = weights.config.model.family in get_spec(config.model).accepts_layers_from
    tokenizer = None
    if not gives_only_layers:
        with suppress(NoTokenizer):
            tokenizer = weights.tokenizer()
    return InitialModel(weights, gives_only_layers, tokenizer)


def _check_unchanged_since_config_was_read(weights: Weights, config: RunConfig) -> None:
    """Raise `UserError` if the run in `train.init_from` has since saved a different model."""
    initial_model_settings = config.origin.initial_model_settings
    if not initial_model_settings or not isinstance(weights, Checkpoint):
        return
    if model_settings_only(weights_settings(weights.config)) != initial_model_settings:
        raise UserError(
            f"train.init_from: since this config was read, {config.train.init_from} has saved "
            f"{weights.folder}, which has other model settings. Start again, or name a step's "
            "own folder."
        )
