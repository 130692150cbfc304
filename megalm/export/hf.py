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
from megalm.inference.model import LoadedModel

log = logging.getLogger(__name__)

_TEMPLATES = "additional_chat_templates"
_WITH_PLACES = ("tokenizer_config.json", hub.GENERATION_CONFIG)  # of whoever saved them


def bundle_of(loaded: LoadedModel, shard_bytes: float, dtype: torch.dtype) -> Bundle:
    weights, config, length = loaded.weights, loaded.config.model, loaded.config.data.seq_length
    hf_class, imported = spec_of(config).hf_class(length), imported_settings(weights)
    ids = imported or {f"{role}_token_id": at for role, at in loaded.framing.special_ids().items()}
    hf_class = hf_class.with_token_ids(ids)
    if (wanted := getattr(config, "hf_class", None)) and wanted.lower() != hf_class.model_type:
        log.warning("model.hf_class is %s, which cannot express this model.", wanted)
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


def imported_settings(weights: Weights) -> dict[str, Any] | None:
    """Of a `transformers` model with a tokenizer, which passes through as it is."""
    if isinstance(weights, TensorFiles) and has_tokenizer(weights.folder):
        return weights.hf_settings
    return None


def save_tokenizer(loaded: LoadedModel, folder: Path) -> None:
    if imported_settings(weights := loaded.weights) is None:
        loaded.framing.save(folder)
        if loaded.config.model.causal and len(ends := loaded.tokenizer.end_ids()) > 1:
            ids = loaded.framing.special_ids() | {"eos": ends}
            settings = {f"{role}_token_id": ids[role] for role in ("bos", "eos", "pad")}
            (folder / "generation_config.json").write_text(json.dumps(settings, indent=1))
        return
    for name in {*hub.PROMPTING_FILES, *(file.name for file in weights.folder.glob("*.model"))}:
        if (weights.folder / name).exists():
            shutil.copyfile(weights.folder / name, folder / name)
    for file in filter(Path.exists, (folder / name for name in _WITH_PLACES)):
        settings = hub.read_json(file)
        if places := [key for key in settings if key.endswith(("_file", "name_or_path"))]:
            file.write_text(json.dumps({k: v for k, v in settings.items() if k not in places}))
