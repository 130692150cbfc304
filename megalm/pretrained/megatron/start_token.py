"""Choosing the start token with which a GPT of Megatron-LM or NeMo is scored or exported.

Those trainers read documents as they were stored, so their checkpoints do not record one.
"""

import logging
from contextlib import suppress
from pathlib import Path

from megalm.config import ModelConfig, RunConfig
from megalm.data.paths import named_sources
from megalm.data.readers.input_files import is_url
from megalm.data.tokenizer_match import TokenizedSources
from megalm.data.tokenizers.base import Tokenizer
from megalm.errors import UserError
from megalm.family.base import family_class

log = logging.getLogger(__name__)


def with_start_token(description: RunConfig, tokenizer: Tokenizer, path: Path) -> RunConfig:
    """Return `description` with the `model.rows.start` that a new run of it would have.

    If it names no data, or data that is not on this machine, the default is `none`. That gets a
    warning if the tokenizer has a start token. `path` is the checkpoint, for that warning.
    """
    if not description.model.causal:
        return description
    names = [name for name, _ in named_sources(description)]
    if names and not any(is_url(name) for name in names):
        with suppress(OSError, UserError):
            return description.with_changes(model=_model_of_new_run(description, tokenizer))

    no_data = description.data.with_changes(blend=None, validation=None, test=None)
    model = _model_of_new_run(description.with_changes(data=no_data, phases=()), tokenizer)
    took_default = model != description.model
    template_before, _ = tokenizer.template_ids()
    if took_default and template_before:
        log.warning(
            "Texts get no start token, as the training data of %s is not at hand to show one. If "
            "its documents began with %s, set model.rows.start to tokenizer in a --config.",
            path,
            tokenizer.pieces[template_before[0]],
        )
    return description.with_changes(model=model)


def _model_of_new_run(config: RunConfig, tokenizer: Tokenizer) -> ModelConfig:
    """Return the `model` section with the keys that the config's data decides."""
    family = family_class(config.model)
    return family.config_for_new_run(config.model, tokenizer, TokenizedSources(config), None)
