"""Checking that the weights of `train.init_from` fit the model of a new run."""

import logging
import shlex
from typing import Any

from pydantic_core import to_json

from megalm.config import LayerConfig, ModelConfig, RunConfig, StackConfig
from megalm.config.parse import flatten_settings
from megalm.config.section import ARCHITECTURE, Effect
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.family.spec import get_spec
from megalm.pretrained.weights import NoTokenizer, Weights

log = logging.getLogger(__name__)

_ROPE_KEYS = {"rope_base", "local_rope_base", "rope_scaling"}


def check_same_model(weights: Weights, config: RunConfig, tokenizer: Tokenizer) -> None:
    """Raise `UserError` unless the run's model can take all of the weights.

    The run's model may differ in its vocabulary and in RoPE's base and scaling. It may have more
    positions, or with RoPE any number of them.
    """
    name = config.train.init_from
    old = weights.config.model
    new = config.model
    if old.family != new.family:
        accepted = " or ".join([new.family, *get_spec(new).accepts_layers_from])
        raise UserError(
            f"train.init_from: {name} is a {old.family} model, and model.family is "
            f"{new.family}. Name a {accepted} model."
        )

    free_keys = set(_ROPE_KEYS)
    if isinstance(new, StackConfig):
        free_keys.add("vocab_size")
    has_enough_positions = (new.max_seq_length() or 0) >= (old.max_seq_length() or 0)
    if new.positions == "rope" or has_enough_positions:
        free_keys.add("max_positions")
    changes = [text for key, text in _architecture_changes(old, new) if key not in free_keys]
    if changes:
        raise UserError(
            f"train.init_from: {name} holds another model: {'; '.join(changes)}. "
            "A run takes the settings that are left out or null from its initial weights. It may "
            "change the tokenizer and RoPE's base and scaling, and have more positions."
        )
    _check_tokenization_rules(weights, config, tokenizer)


def check_same_layers(weights: Weights, config: RunConfig) -> None:
    """Raise `UserError` unless the run's layers compute what the weights' layers do.

    This is for a BLT that takes only the layers of a GPT, for its global transformer.
    """
    old = _layer_settings(weights.config.model)
    new = _layer_settings(config.model)
    differing = [key for key in old if old[key] != new[key]]

    def describe(keys: list[str]) -> str:
        return "; ".join(
            f"model.{key} is {_as_override(old[key])} there and {_as_override(new[key])} here"
            for key in keys
        )

    subject = f"train.init_from: the layers of {config.train.init_from}"
    not_offered = [key for key in differing if key not in type(config.model).model_fields]
    if not_offered:
        raise UserError(
            f"{subject} have options that a {config.model.family} model does not offer: "
            f"{describe(not_offered)}. Start from a model without them, such as a Llama."
        )
    if differing:
        overrides = shlex.join(f"model.{key}={_as_override(old[key])}" for key in differing)
        raise UserError(f"{subject} differ: {describe(differing)}. Add to the command: {overrides}")


def rope_changes(old: ModelConfig, new: ModelConfig) -> list[str]:
    """Return a description of each RoPE setting in which the two models differ.

    All of `rope_scaling` is one setting.
    """
    if new.positions != "rope":
        return []

    def describe(model: ModelConfig, key: str) -> str:
        return _as_override(model.model_dump(mode="json", exclude_none=True).get(key))

    changed_keys = {key for key, _ in _architecture_changes(old, new)} & _ROPE_KEYS
    return [
        f"model.{key} was {describe(old, key)} and is now {describe(new, key)}"
        for key in sorted(changed_keys)
    ]


def _architecture_changes(old: ModelConfig, new: ModelConfig) -> list[tuple[str, str]]:
    """Return the key and a description of each architecture setting that differs.

    The key of a nested setting, such as `rope_scaling.factor`, is that of its section.
    """
    effects = dict(old.key_effects(section_effect=ARCHITECTURE))
    effects.update(new.key_effects(section_effect=ARCHITECTURE))
    old_values = dict(flatten_settings(old.model_dump(mode="json")))
    new_values = dict(flatten_settings(new.model_dump(mode="json")))
    changes = []
    for key, effect in effects.items():
        if effect is ARCHITECTURE and old_values.get(key) != new_values.get(key):
            text = f"model.{key} was {old_values.get(key)} and is now {new_values.get(key)}"
            changes.append((key.partition(".")[0], text))
    return changes


def _check_tokenization_rules(weights: Weights, config: RunConfig, tokenizer: Tokenizer) -> None:
    """Raise `UserError` if the tokenizer has the weights' vocabulary, but other rules.

    Such a difference, as in lower-casing, is a mistake that no log would show. If the weights have
    no tokenizer, only a warning is logged.
    """
    try:
        old = weights.tokenizer()
    except NoTokenizer:
        log.warning("%s holds no tokenizer to compare %s with.", weights.folder, tokenizer.name)
        return
    if (
        tokenizer.fingerprint == old.fingerprint
        and tokenizer.rules_fingerprint != old.rules_fingerprint
    ):
        raise UserError(
            f"train.init_from: the tokenizer of {config.train.init_from} has the vocabulary of "
            f"{tokenizer.name}, which tokenizes differently. "
            "Set tokenizer.name=null to use its own."
        )


def _layer_settings(stack: LayerConfig) -> dict[str, Any]:
    """Return the settings that decide what a layer computes, with derived sizes filled in."""
    values = stack.options() | {
        "kv_heads": stack.key_value_heads,
        "ffn_size": stack.ffn_width,
        "head_dim": stack.head_size,
    }
    settings = {}
    for key, field in LayerConfig.model_fields.items():
        effects = [annotation for annotation in field.metadata if isinstance(annotation, Effect)]
        # A field without an annotation is part of the architecture too.
        if all(effect is ARCHITECTURE for effect in effects):
            settings[key] = values.get(key, getattr(stack, key))
    return settings


def _as_override(value: Any) -> str:
    """Return a value as a user would type it after `key=`."""
    return value if isinstance(value, str) else to_json(value).decode()
