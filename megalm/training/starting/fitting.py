"""Whether the weights of `train.init_from` fit the model of a new run."""

import logging
import shlex
from typing import Any

from pydantic_core import to_json

from megalm.checkpoint.weights import NoTokenizer, Weights
from megalm.config import LayerConfig, RunConfig, spec_of
from megalm.config.section import ARCHITECTURE, Effect
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.training.resume.compatibility import _changes, _tokenizer_change

log = logging.getLogger(__name__)


def gives_only_layers(saved: Weights, config: RunConfig) -> bool:
    return saved.config.model.family in spec_of(config.model).takes_layers_of


def only_layers_note(config: RunConfig) -> str:
    return (
        f"The {config.model.layers} layers of {config.train.init_from} start the main stack. Its "
        "embeddings, final norm and output layer are not used, and all else starts at random."
    )


def check_weights(saved: Weights, config: RunConfig, tokenizer: Tokenizer) -> None:
    if gives_only_layers(saved, config):
        return _check_layers(saved, config)
    if (theirs := saved.config.model.family) != config.model.family:
        fitting = " or ".join([config.model.family, *spec_of(config.model).takes_layers_of])
        raise UserError(
            f"train.init_from: {config.train.init_from} is a {theirs} model, and model.family is "
            f"{config.model.family}. Name a {fitting} model."
        )
    unused = "model.rope_base" if config.model.positions == "learned" else "model.max_positions"
    changes = [c for c in _changes(saved, config, ARCHITECTURE) if not c.startswith(unused)]
    try:
        changes += _tokenizer_change(saved, tokenizer)
    except NoTokenizer:
        log.warning("%s holds no tokenizer to compare %s with.", saved.folder, tokenizer.name)
    if changes:
        raise UserError(
            f"train.init_from: {config.train.init_from} holds another model: {'; '.join(changes)}. "
            "Give this run the same settings. From a Hugging Face model, it takes those that are "
            "left out or null."
        )


def _check_layers(saved: Weights, config: RunConfig) -> None:
    theirs, ours = _layer_settings(saved.config.model), _layer_settings(config.model)
    differing = [key for key in theirs if theirs[key] != ours[key]]

    def listed(keys: list[str]) -> str:
        pairs = ((key, _as_typed(theirs[key]), _as_typed(ours[key])) for key in keys)
        return "; ".join(
            f"model.{key} is {there} there and {here} here" for key, there, here in pairs
        )

    subject = f"train.init_from: the layers of {config.train.init_from}"
    if fixed := [key for key in differing if key not in type(config.model).model_fields]:
        raise UserError(
            f"{subject} have options that a {config.model.family} model does not offer: "
            f"{listed(fixed)}. Start from a model without them, such as a Llama."
        )
    if differing:
        overrides = shlex.join(f"model.{key}={_as_typed(theirs[key])}" for key in differing)
        raise UserError(f"{subject} differ: {listed(differing)}. Add to the command: {overrides}")


def _layer_settings(stack: LayerConfig) -> dict[str, Any]:
    """Those that decide what a layer's weights compute, with the sizes that may be left out."""
    sizes = {"kv_heads": stack.key_value_heads, "ffn_size": stack.ffn_width}
    values = stack.options() | sizes | {"head_dim": stack.head_size}
    return {
        key: values.get(key, getattr(stack, key))
        for key, field in LayerConfig.model_fields.items()
        if all(mark is ARCHITECTURE for mark in field.metadata if isinstance(mark, Effect))
    }


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()
