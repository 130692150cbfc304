"""A model as `transformers` loads it."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from megalm import hub
from megalm.checkpoint.hf_tensors import naming_of
from megalm.checkpoint.weights import TensorFiles, Weights
from megalm.config import BltConfig, GptConfig
from megalm.data.tokenizers.files import has_tokenizer
from megalm.data.tokenizers.portable import save_portable, special_ids
from megalm.dialects import hf_writing
from megalm.export.bundle import Bundle
from megalm.models.blt.hf import patcher_adapter
from megalm.models.blt.patching.online import OnlinePatcher
from megalm.models.blt.patching.patcher import MODEL_FOLDER
from megalm.models.gpt.framing import start_ids

_TEMPLATES = "additional_chat_templates"
_WITH_PLACES = ("tokenizer_config.json", hub.GENERATION_CONFIG)  # of whoever saved them
_PASS_LENGTHS = (
    "Pass `patch_lengths` to it: without them, as in `generate` and the pipelines, it makes each "
    "byte a patch, and the results are poor."
)


def bundle_of(weights: Weights, cutter: OnlinePatcher | None, shard_bytes: float) -> Bundle:
    config, length = weights.config.model, weights.config.data.seq_length
    hf_writing.check_expressible(config, length)
    settings = hf_writing.settings_of(config, length)
    if (source := imported_settings(weights)) is None:
        source = {
            f"{role}_token_id": at for role, at in special_ids(weights.tokenizer(), config).items()
        }
    settings |= {key: source.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    bundle = Bundle(settings, [(weights, naming_of(config))], shard_bytes)
    if imported_settings(weights) is not None and (weights.folder / _TEMPLATES).is_dir():
        bundle.subfolders[_TEMPLATES] = partial(shutil.copytree, weights.folder / _TEMPLATES)
    if isinstance(config, BltConfig):
        assert cutter is not None
        return _with_patching(bundle, config, cutter)
    if isinstance(config, GptConfig) and not imported_settings(weights):
        before, after = (tokenizer := weights.tokenizer()).template()
        if before and not start_ids(tokenizer, config):
            bundle.differences.append(
                "The tokenizer adds no start token to a text, as training did not. The one that it "
                "was made from does."
            )
        if after:
            bundle.differences.append(
                "The tokenizer adds no end token to a text, so that the model can continue it. The "
                "one that it was made from does."
            )
    if isinstance(config, GptConfig) and config.isolate_documents:
        bundle.differences.append(
            "In training, attention and positions began anew with each document. `transformers` "
            "attends across an end token, so give it one document at a time."
        )
    return bundle


def imported_settings(weights: Weights) -> dict[str, Any] | None:
    """Of a `transformers` model with a tokenizer, which passes through as it is."""
    if isinstance(weights, TensorFiles) and has_tokenizer(weights.folder):
        return weights.hf_settings
    return None


def save_tokenizer(weights: Weights, folder: Path) -> None:
    if imported_settings(weights) is None:
        tokenizer, config = weights.tokenizer(), weights.config.model
        save_portable(tokenizer, config, folder)
        if isinstance(config, GptConfig) and len(ends := tokenizer.end_ids()) > 1:
            ids = special_ids(tokenizer, config) | {"eos": ends}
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


def _with_patching(bundle: Bundle, config: BltConfig, cutter: OnlinePatcher) -> Bundle:
    rule, differences = cutter.patcher.rule, bundle.differences
    bundle.settings.update(hf_writing.patching_settings(rule))
    differences.append(
        "`transformers`' Blt attends across an end token, so give it one document at a time."
    )
    if window := config.local.window:
        differences.append(
            f"The local layers attend to a window of {window} bytes. `transformers`' Blt has no "
            "window, except in releases that read `local_attention_window_len`, such as 5.27. In "
            "the others, the logits of a longer text differ."
        )
    if rule.mode != "entropy":
        differences.append(
            f"`transformers`' Blt cannot patch by this rule ({rule}). {_PASS_LENGTHS}"
        )
    elif cutter.patcher.model_folder is None:
        differences.append(f"The entropy model is not included. {_PASS_LENGTHS}")
    else:
        judge = cutter.entropy_model
        assert judge is not None
        own = judge.weights.config.model
        assert isinstance(own, GptConfig)
        is_plain = not rule.monotonic and rule.min_rise is None
        if is_plain and not hf_writing.unlike_metas_entropy_model(own):
            bundle.settings.update(hf_writing.patcher_settings(own, judge.context))
            bundle.contents.append((judge.weights, patcher_adapter(own)))
            differences.append(
                f"The entropy model is included. In training it read {judge.context:,} bytes at a "
                "time; `transformers` gives it the whole text, and may lack its window too."
            )
        else:
            bundle.subfolders[MODEL_FOLDER] = judge.save
            differences.append(
                f"`transformers`' Blt cannot run this entropy model and rule ({rule}); megalm can, "
                f"from `{MODEL_FOLDER}/`. {_PASS_LENGTHS}"
            )
    return bundle
