"""A published model's settings for prompting and sampling, which a run passes on to its export."""

import logging
from pathlib import Path
from typing import Any

from megalm import hub
from megalm.data.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

# An export writes these anew, or they describe the file and not how to generate.
_DROPPED_KEYS = {
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "use_cache",
    "transformers_version",
}
# Before there was a generation_config.json, a model's config.json had these.
_KEYS_IN_OLDER_CONFIGS = {
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
    "num_beams",
    "max_length",
    "min_length",
    "repetition_penalty",
    "length_penalty",
    "no_repeat_ngram_size",
    "bad_words_ids",
}
# The values of these are token ids, or nested lists of them.
_KEYS_WITH_IDS = {
    "bad_words_ids",
    "force_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "decoder_start_token_id",
}


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Return the settings for generating in generation_config.json, or else in config.json.

    Null values are left out, and so are the keys that an export should not have.
    """
    settings = {}
    if (folder / hub.GENERATION_CONFIG).exists():
        settings = hub.read_json(folder / hub.GENERATION_CONFIG)
    elif (folder / hub.CONFIG).exists():
        config = hub.read_json(folder / hub.CONFIG)
        settings = {key: value for key, value in config.items() if key in _KEYS_IN_OLDER_CONFIGS}
    return {
        key: value for key, value in settings.items() if value is not None and _is_passed_on(key)
    }


def _is_passed_on(key: str) -> bool:
    """Return whether an export should have this key of the generation config."""
    is_private = key.startswith("_")
    names_a_path = key.endswith(("_file", "name_or_path"))
    return not (key in _DROPPED_KEYS or is_private or names_a_path)


def inherit_generation_settings(tokenizer: Tokenizer, initial_tokenizer: Tokenizer) -> None:
    """Copy the generation config, stop tokens and chat template to a run's tokenizer.

    They come from `initial_tokenizer`, which is that of the run's initial weights. It may have
    another vocabulary, so ids are renumbered, and a stop token or a setting is left out with a
    warning if `tokenizer` lacks its tokens. If `tokenizer` has a chat template, that one stays.
    """
    ids = {piece: token for token, piece in enumerate(tokenizer.pieces)}
    new_id_by_old_id = {
        old_id: ids[piece] for old_id, piece in enumerate(initial_tokenizer.pieces) if piece in ids
    }
    tokenizer.generation_config = _with_new_ids(
        initial_tokenizer.generation_config, new_id_by_old_id
    )
    inherited_eos_ids = [
        new_id_by_old_id[old_id]
        for old_id in initial_tokenizer.generation_eos_ids
        if old_id in new_id_by_old_id
    ]
    tokenizer.generation_eos_ids = [*tokenizer.generation_eos_ids, *inherited_eos_ids]
    lost_stop_tokens = [
        piece
        for old_id, piece in enumerate(initial_tokenizer.pieces)
        if old_id in initial_tokenizer.generation_eos_ids and piece not in ids
    ]
    if lost_stop_tokens:
        log.warning(
            "Generation no longer stops at %s of the initial weights, which %s lacks.",
            ", ".join(lost_stop_tokens),
            tokenizer.name,
        )

    template = initial_tokenizer.settings.get("chat_template")
    if not template or tokenizer.settings.get("chat_template"):
        return
    tokenizer.update_settings({"chat_template": template})
    added_pieces = initial_tokenizer.added_tokens().values()
    missing = [piece for piece in added_pieces if piece in str(template) and piece not in ids]
    if missing:
        log.warning(
            "The chat template of the initial weights writes %s, which %s reads as ordinary text.",
            ", ".join(missing),
            tokenizer.name,
        )


def _with_new_ids(settings: dict[str, Any], new_id_by_old_id: dict[int, int]) -> dict[str, Any]:
    """Return the settings in the new vocabulary's ids, without those that name a token it lacks."""

    def renumber(value: Any) -> Any:
        if isinstance(value, list):
            return [renumber(item) for item in value]
        return new_id_by_old_id[value]

    converted = {}
    for key, value in settings.items():
        try:
            if key == "sequence_bias":
                converted[key] = [[renumber(tokens), bias] for tokens, bias in value]
            elif key in _KEYS_WITH_IDS:
                converted[key] = renumber(value)
            else:
                converted[key] = value
        except (KeyError, TypeError, ValueError):
            log.warning(
                "The %s of the initial weights is left out, as this vocabulary lacks its tokens.",
                key,
            )
    return converted
