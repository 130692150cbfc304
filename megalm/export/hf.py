"""A model as `transformers` loads it."""

import json
import logging
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megalm import hub
from megalm.checkpoint.weights import TensorFiles, Weights
from megalm.config import spec_of
from megalm.data.tokenizers.files import has_tokenizer
from megalm.export.bundle import Bundle, name_of
from megalm.family.hf_class import HfClass
from megalm.inference.model import LoadedModel

log = logging.getLogger(__name__)

_TOKENIZER_CODE = "tokenization_megalm.py"
_TEMPLATES = "additional_chat_templates"
_WITH_PLACES = ("tokenizer_config.json", hub.GENERATION_CONFIG)  # of whoever saved them


def bundle_of(loaded: LoadedModel, shard_bytes: float, dtype: torch.dtype) -> Bundle:
    weights, config, length = loaded.weights, loaded.config.model, loaded.config.data.seq_length
    hf_class, imported = _class_of(loaded), imported_settings(weights)
    ids = imported or {f"{role}_token_id": at for role, at in loaded.framing.special_ids().items()}
    hf_class = hf_class.with_token_ids(ids)
    if (wanted := getattr(config, "hf_class", None)) and wanted.lower() != hf_class.model_type:
        log.warning(
            "model.hf_class is %s, which does not suit this model or its tokenizer.", wanted
        )
    settings = {f"{role}_token_id": ids.get(f"{role}_token_id") for role in hf_class.token_roles}
    settings |= hf_class.write(config, length)
    settings |= {"architectures": [hf_class.architecture(config)], "dtype": name_of(dtype)}
    bundle = Bundle(settings, [(weights, hf_class.adapter(config))], shard_bytes, dtype)
    if not imported:
        bundle.differences.extend(loaded.framing.differences())
    elif (weights.folder / _TEMPLATES).is_dir():
        bundle.subfolders[_TEMPLATES] = partial(shutil.copytree, weights.folder / _TEMPLATES)
    hf_class.complete(bundle, loaded)
    return bundle


def _class_of(loaded: LoadedModel) -> HfClass[Any]:
    config, is_import = loaded.config, imported_settings(loaded.weights) is not None
    special = None if is_import else loaded.tokenizer.special
    return spec_of(config.model).hf_class(config.data.seq_length, special)


def _keep_tokenizer(folder: Path) -> None:
    """`AutoTokenizer` gives some classes of model their usual tokenizer's rules, whatever the files
    say, unless these have an `auto_map`. It runs that code only under `trust_remote_code`."""
    # A class of its own, as `transformers` marks whichever it loads this way as remote code.
    base = "PreTrainedTokenizerFast"
    code = f"from transformers import {base}\n\n\nclass Tokenizer({base}):\n    pass\n"
    (folder / _TOKENIZER_CODE).write_text(code)
    file, named = (
        folder / "tokenizer_config.json",
        f"{Path(_TOKENIZER_CODE).stem}.Tokenizer",
    )
    settings = hub.read_json(file) | {"auto_map": {"AutoTokenizer": [None, named]}}
    file.write_text(json.dumps(settings, indent=1))


def imported_settings(weights: Weights) -> dict[str, Any] | None:
    """Of a `transformers` model with a tokenizer, which passes through as it is."""
    if isinstance(weights, TensorFiles) and has_tokenizer(weights.folder):
        return weights.hf_settings
    return None


def save_tokenizer(loaded: LoadedModel, folder: Path) -> None:
    if imported_settings(weights := loaded.weights) is None:
        loaded.framing.save(folder)
        if _class_of(loaded).would_replace(hub.read_json(folder / "tokenizer.json")):
            _keep_tokenizer(folder)
        if loaded.config.model.causal and len(ends := loaded.tokenizer.end_ids()) > 1:
            ids = loaded.framing.special_ids() | {"eos": ends}
            settings = {f"{role}_token_id": ids[role] for role in ("bos", "eos", "pad")}
            (folder / "generation_config.json").write_text(json.dumps(settings, indent=1))
        return
    for name in {
        *hub.PROMPTING_FILES,
        _TOKENIZER_CODE,
        *(file.name for file in weights.folder.glob("*.model")),
    }:
        if (weights.folder / name).exists():
            shutil.copyfile(weights.folder / name, folder / name)
    for file in filter(Path.exists, (folder / name for name in _WITH_PLACES)):
        settings = hub.read_json(file)
        if places := [key for key in settings if key.endswith(("_file", "name_or_path"))]:
            file.write_text(json.dumps({k: v for k, v in settings.items() if k not in places}))
