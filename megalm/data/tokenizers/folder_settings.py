"""Reading the settings that lie beside a tokenizer's vocabulary in a Hugging Face folder.

They are the roles of special tokens, the chat template and the settings for generating.
"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megalm import hub
from megalm.data.tokenizers.base import MASK_TOKEN_COUNT_KEY, ROLES, Tokenizer
from megalm.data.tokenizers.fast import FastTokenizer
from megalm.data.tokenizers.generation_config import read_generation_config
from megalm.data.tokenizers.sentence_piece import SentencePieceTokenizer

# Where both of these files have a setting, the second one counts.
SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")

# These settings and files are saved with the tokenizer, and so reach a run's export.
PRESERVED_SETTINGS = (
    "chat_template",
    "padding_side",
    "truncation_side",
    "split_special_tokens",
    MASK_TOKEN_COUNT_KEY,
)
SENTENCEPIECE_FILES = ("tokenizer.model", "sentencepiece.bpe.model", "spiece.model")
_TOKEN_LIST_SETTINGS = ("additional_special_tokens", "extra_special_tokens")

# With only these settings, tokenizer.json can be read without `transformers`.
_SETTINGS_THAT_KEEP_IDS = {
    *PRESERVED_SETTINGS,
    *(f"{role}_token" for role in ROLES),
    "tokenizer_class",
    "model_input_names",
    "model_max_length",
    "clean_up_tokenization_spaces",
    "add_prefix_space",  # only transformers 4.57 follows it
}


def read_settings_file(file: Path) -> dict[str, Any]:
    """Return the content of a JSON file, or an empty dict if there is no such file."""
    if not file.exists():
        return {}
    return json.loads(file.read_text(encoding="utf-8-sig"))


def read_declared_roles(folder: Path) -> dict[str, str]:
    """Return the piece that the folder's settings name for each role, such as `eos`."""
    roles = {}
    for name in SETTINGS_FILES:
        settings = read_settings_file(folder / name)
        for role in ROLES:
            token = settings.get(f"{role}_token")
            if token:
                roles[role] = _token_text(token)
    return roles


def settings_may_change_ids(folder: Path) -> bool:
    """Return whether the folder has settings outside tokenizer.json that could change the ids."""
    other_settings = _merged_settings(folder).keys() - _SETTINGS_THAT_KEEP_IDS
    return bool(other_settings) or (folder / "added_tokens.json").exists()


def apply_folder_settings(folder: Path, tokenizer: Tokenizer) -> None:
    """Copy the folder's chat template, generation settings and SentencePiece model to `tokenizer`.

    They are saved with the tokenizer, and so reach a run's export.
    """
    tokenizer.update_settings(_preserved_settings(folder, tokenizer))
    tokenizer.generation_eos_ids = _generation_eos_ids(folder)
    tokenizer.generation_config = read_generation_config(folder)
    if isinstance(tokenizer, FastTokenizer):
        files = [folder / name for name in SENTENCEPIECE_FILES]
        contents = {file.name: file.read_bytes() for file in files if file.is_file()}
        tokenizer.find_sentencepiece_files = partial(_matching_models, contents, tokenizer.pieces)


def list_special_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> None:
    """Name the tokens in the settings, so that `transformers` has them in `all_special_tokens`."""
    if tokens:
        listed = tokenizer.settings.get("additional_special_tokens", [])
        all_tokens = list(dict.fromkeys([*listed, *tokens]))
        tokenizer.update_settings({"additional_special_tokens": all_tokens})


def _merged_settings(folder: Path) -> dict[str, Any]:
    """Return the entries of both `SETTINGS_FILES`."""
    settings: dict[str, Any] = {}
    for name in SETTINGS_FILES:
        settings |= read_settings_file(folder / name)
    return settings


def _token_text(token: Any) -> str:
    """Return the text of a token, which the settings give as a string or as an `AddedToken`."""
    return token["content"] if isinstance(token, dict) else token


def _preserved_settings(folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the folder's settings that are to be saved with the tokenizer.

    The lists of further special tokens lose any that the tokenizer does not have as added tokens.
    """
    settings = _merged_settings(folder)
    preserved = {key: settings[key] for key in PRESERVED_SETTINGS if settings.get(key)}

    added_pieces = set(tokenizer.added_tokens().values())
    for key in _TOKEN_LIST_SETTINGS:
        tokens = settings.get(key)
        if isinstance(tokens, dict):
            pieces = {name: _token_text(token) for name, token in tokens.items()}
            preserved[key] = {name: text for name, text in pieces.items() if text in added_pieces}
        elif tokens:
            preserved[key] = [text for text in map(_token_text, tokens) if text in added_pieces]

    chat_template = _read_jinja_templates(folder)
    if chat_template is not None:
        preserved["chat_template"] = chat_template
    return preserved


def _read_jinja_templates(folder: Path) -> str | list[dict[str, str]] | None:
    """Return the folder's .jinja files as a `chat_template` setting, or None if it has none.

    The setting is the text of the default template if that is the only one, and else a list.
    """
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    default_file = folder / "chat_template.jinja"
    if default_file.exists():
        files["default"] = default_file
    if not files:
        return None
    if list(files) == ["default"]:
        return files["default"].read_text("utf-8")
    return [{"name": name, "template": file.read_text("utf-8")} for name, file in files.items()]


def _generation_eos_ids(folder: Path) -> list[int]:
    """Return the `eos_token_id` of generation_config.json, or without that file config.json's."""
    settings = read_settings_file(folder / "generation_config.json")
    if not settings:
        settings = read_settings_file(folder / hub.CONFIG)
    eos_ids = settings.get("eos_token_id")
    if isinstance(eos_ids, int):
        return [eos_ids]
    return list(eos_ids) if eos_ids else []


def _matching_models(contents: dict[str, bytes], pieces: list[str]) -> dict[str, bytes]:
    """Return the files, by name, that are SentencePiece models of this vocabulary."""
    return {
        name: content
        for name, content in contents.items()
        if _is_matching_model(name, content, pieces)
    }


def _is_matching_model(name: str, content: bytes, pieces: list[str]) -> bool:
    """Return whether this is a SentencePiece model whose ordinary pieces are all in `pieces`."""
    try:
        model = SentencePieceTokenizer(name, content, {})
    except RuntimeError:  # Llama 3's tokenizer.model is in tiktoken's format
        return False
    ordinary_pieces = set(model.pieces) - set(model.added_tokens().values())
    return ordinary_pieces <= set(pieces)
