"""Exporting for `transformers`: the bundle of config and tensors, and the tokenizer's files.

A model is "imported" here if it came as a `transformers` folder with a tokenizer. Its tokenizer and
special ids pass through as they are. For any other model they follow from its `framing`: the
special tokens, such as BOS or [CLS], that training put around each text.
"""

import json
import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megalm import hub
from megalm.data.tokenizers.generation_config import read_generation_config
from megalm.data.tokenizers.load import has_tokenizer
from megalm.export.bundle import Bundle, dtype_name
from megalm.export.transformers4 import store_tokenization_rules
from megalm.family.adapter import POSITION_EMBEDDINGS, StateDictAdapter
from megalm.family.hf_class import HfClass
from megalm.family.spec import get_spec
from megalm.inference.model import LoadedModel
from megalm.pretrained.weights import TensorFiles, Weights

log = logging.getLogger(__name__)

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_MODULE = "tokenization_megalm"
# A subclass, because `transformers` marks whichever class it loads this way as remote code.
_TOKENIZER_MODULE_SOURCE = """\
from transformers import PreTrainedTokenizerFast


class Tokenizer(PreTrainedTokenizerFast):
    pass
"""
_CHAT_TEMPLATES_FOLDER = "additional_chat_templates"
_GENERATION_KEYS_IN_CONFIG = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")


def build_bundle(loaded: LoadedModel, shard_bytes: float, dtype: torch.dtype) -> Bundle:
    """Return the model's config and tensors under the `transformers` class that suits it.

    `loaded.config` may have fewer positions than the weights, and then only those are exported.
    """
    weights = loaded.weights
    model_config = loaded.config.model
    imported_config = imported_hf_config(weights)
    if imported_config:
        token_ids = imported_config  # of which only keys such as `bos_token_id` are read
    else:
        special_ids = loaded.framing.special_ids()
        token_ids = {f"{role}_token_id": token_id for role, token_id in special_ids.items()}
    hf_class = _choose_hf_class(loaded).with_token_ids(token_ids)
    requested_class = getattr(model_config, "hf_class", None)
    if requested_class and requested_class.lower() != hf_class.model_type:
        log.warning(
            "model.hf_class is %s, which does not suit this model or its tokenizer.",
            requested_class,
        )

    token_keys = [f"{role}_token_id" for role in hf_class.token_roles]
    settings = {key: token_ids.get(key) for key in token_keys}
    settings |= hf_class.write(model_config, loaded.config.data.seq_length)
    settings |= {"architectures": [hf_class.architecture(model_config)], "dtype": dtype_name(dtype)}
    adapter = _truncate_positions(hf_class.adapter(model_config), model_config.max_seq_length())
    bundle = Bundle(settings, [(weights, adapter)], shard_bytes, dtype)
    bundle.misreadings.extend(hf_class.misreadings(model_config))
    templates = weights.folder / _CHAT_TEMPLATES_FOLDER
    if not imported_config:
        bundle.differences.extend(loaded.framing.differences())
    elif templates.is_dir():
        bundle.subfolders[_CHAT_TEMPLATES_FOLDER] = partial(shutil.copytree, templates)
    hf_class.complete_bundle(bundle, loaded)  # adds whatever only this class needs
    return bundle


def save_tokenizer(loaded: LoadedModel, folder: Path) -> None:
    """Write the tokenizer's files and any `generation_config.json`, beside `config.json`."""
    is_imported = imported_hf_config(loaded.weights) is not None
    if is_imported:
        _copy_tokenizer_files(loaded.weights.folder, folder)
        is_byte_model = loaded.config.model.required_tokenizer is not None
        if not is_byte_model:  # BLT reads bytes, so it has no tokenization rules
            store_tokenization_rules(folder)
        _remove_saved_paths(folder)
    else:
        loaded.framing.save(folder)
        definition = hub.read_json(folder / "tokenizer.json")
        if _choose_hf_class(loaded).would_replace_tokenizer(definition):
            _pin_tokenizer_with_auto_map(folder)
    has_copied_generation_config = is_imported and (folder / hub.GENERATION_CONFIG).exists()
    if loaded.config.model.causal and not has_copied_generation_config:
        _save_generation_config(loaded, folder, is_imported=is_imported)


def imported_hf_config(weights: Weights) -> dict[str, Any] | None:
    """Return the `config.json` of an imported model, or None for any other model."""
    if isinstance(weights, TensorFiles) and has_tokenizer(weights.folder):
        return weights.hf_settings
    return None


def _choose_hf_class(loaded: LoadedModel) -> HfClass[Any]:
    """Return the `transformers` class for the model.

    The choice goes by all of the model's positions, and not only the trained ones, so that every
    checkpoint of a run gets the same class.
    """
    config = loaded.weights.config
    is_imported = imported_hf_config(loaded.weights) is not None
    special_tokens = None if is_imported else loaded.tokenizer.special
    return get_spec(config.model).choose_hf_class(config.data.seq_length, special_tokens)


def _truncate_positions(adapter: StateDictAdapter, positions: int | None) -> StateDictAdapter:
    """Return an adapter that writes only the first `positions` learned position embeddings."""
    mapping = adapter.mappings.get(POSITION_EMBEDDINGS)
    if mapping is None:
        return adapter
    truncating = replace(mapping, split=lambda table: mapping.split(table[:positions]))
    return replace(adapter, mappings=adapter.mappings | {POSITION_EMBEDDINGS: truncating})


def _pin_tokenizer_with_auto_map(folder: Path) -> None:
    """Make `AutoTokenizer` use the rules in the exported `tokenizer.json`.

    For some model classes, `AutoTokenizer` takes the rules of the class's usual tokenizer, whatever
    the files say, unless they have an `auto_map`. So one is added, with a stub module for it to
    name. `transformers` runs that module only under `trust_remote_code`.
    """
    (folder / f"{_TOKENIZER_MODULE}.py").write_text(_TOKENIZER_MODULE_SOURCE)
    config_file = folder / _TOKENIZER_CONFIG
    settings = hub.read_json(config_file)
    settings["auto_map"] = {"AutoTokenizer": [None, f"{_TOKENIZER_MODULE}.Tokenizer"]}
    config_file.write_text(json.dumps(settings, indent=1))


def _save_generation_config(loaded: LoadedModel, folder: Path, *, is_imported: bool) -> None:
    """Write `generation_config.json` if there are settings that `config.json` cannot hold.

    The file also repeats the generation settings that `config.json` has.
    """
    if is_imported:
        extra_settings = read_generation_config(loaded.weights.folder)
    else:
        extra_settings = dict(loaded.tokenizer.generation_config)
        stop_ids = loaded.tokenizer.stop_ids()
        if len(stop_ids) > 1:
            extra_settings["eos_token_id"] = stop_ids
    if not extra_settings:
        return
    config = hub.read_json(folder / hub.CONFIG)
    settings = {key: config[key] for key in _GENERATION_KEYS_IN_CONFIG if key in config}
    (folder / hub.GENERATION_CONFIG).write_text(json.dumps(settings | extra_settings, indent=1))


def _copy_tokenizer_files(source: Path, folder: Path) -> None:
    """Copy an imported model's tokenizer, chat template and generation config."""
    names = set(hub.PROMPTING_FILES)
    names.update(file.name for file in source.glob("*.model"))  # SentencePiece's
    for name in names:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    hub.copy_tokenizer_code(source, folder)


def _remove_saved_paths(folder: Path) -> None:
    """Remove from the copied files the keys that hold paths on the machine that saved them."""
    for name in (_TOKENIZER_CONFIG, hub.GENERATION_CONFIG):
        file = folder / name
        if not file.exists():
            continue
        settings = hub.read_json(file)
        without_paths = {
            key: value
            for key, value in settings.items()
            if not key.endswith(("_file", "name_or_path"))
        }
        if len(without_paths) < len(settings):
            file.write_text(json.dumps(without_paths))
