"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.errors import UserError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_ADAPTER = "adapter_config.json"
_SETTINGS = (CONFIG, _ADAPTER, "params.json")
CHAT_TEMPLATES = "additional_chat_templates/*"
_SUBFOLDERS = ("entropy_model/*", CHAT_TEMPLATES)  # downloaded with the settings
_WEIGHTS = (  # the first that is there counts
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "consolidated.pth",
)
# The globs to try, in this order, in a folder that has none of `_WEIGHTS`.
_UNLISTED_WEIGHTS = ("model-*.safetensors", "*.safetensors", "pytorch_model-*.bin")
# A `config.json` with any of these keys is one of `transformers`, even without a `model_type`.
_TRANSFORMERS_KEYS = {"architectures", "num_hidden_layers", "n_embd"}
# What `transformers` reads for a tokenizer and for generating, by exact names.
PROMPTING_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "byte_tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    GENERATION_CONFIG,
)
TOKENIZER_FILES = ["*tokenizer*", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json"]
_TOKENIZER_CODE = "tokenization_*.py"  # copied into an export, and never run


def is_hub_name(path: Path) -> bool:
    """Return whether `path` has the form of a model's name on the Hub, as `org/model` has.

    If the path's first component exists here, the path is taken as a local one, even if mistyped.
    """
    looks_like_one = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path.as_posix())
    return bool(looks_like_one) and not Path(path.parts[0]).exists()


def model_folder(path: Path) -> Path:
    """Download the model if `path` is a Hub name and return its folder, or else return `path`."""
    if not is_hub_name(path):
        return path
    folder = download_without_weights(str(path))
    for name in _weight_file_names(folder):
        download_folder = download(str(path), [name])  # fetches nothing if there is no such file
        if (download_folder / name).is_file():
            return download(str(path), _shard_names(folder, name))
    return download(str(path), ["model*.safetensors", "pytorch_model*.bin"])


def download_without_weights(name: str) -> Path:
    """Download a model's settings and tokenizer, and return their folder in the Hub's cache."""
    tokenizer_files = [*TOKENIZER_FILES, *PROMPTING_FILES, _TOKENIZER_CODE]
    return download(name, [*_SETTINGS, *_SUBFOLDERS, *tokenizer_files])


def copy_tokenizer_code(source: Path, folder: Path) -> None:
    """Copy the Python files that the tokenizer's `auto_map` names, as `module.Class`."""
    config_file = source / "tokenizer_config.json"
    auto_map = read_json(config_file).get("auto_map") if config_file.is_file() else None
    # An older file has only the list of the tokenizer's classes.
    class_references = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    for class_reference in class_references or ():
        if not class_reference:  # the slow or the fast class may be absent
            continue
        module_name = Path(class_reference).name.partition(".")[0]
        module_file = source / f"{module_name}.py"
        if module_file.is_file():
            shutil.copyfile(module_file, folder / module_file.name)


def containing_folder(path: Path) -> Path:
    """Return the model's folder, where `path` names that or its config or weights file."""
    is_model_file = path.is_file() and path.suffix in (".json", ".safetensors", ".pth", ".bin")
    return path.parent if is_model_file else path


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files that `transformers` would load, or else any that look like such."""
    for name in _weight_file_names(folder):
        is_named_by_config = name not in _WEIGHTS
        if is_named_by_config or (folder / name).is_file():
            return [folder / file for file in _shard_names(folder, name)]
    for pattern in _UNLISTED_WEIGHTS:
        files = sorted(folder.glob(pattern))
        if files:
            return files
    return []


def check_model_format(path: Path) -> None:
    """Raise `UserError` for a PEFT adapter, a GGUF model or a config without a `model_type`."""
    if (path / _ADAPTER).exists():
        raise UserError(
            f"{path} holds a PEFT adapter ({_ADAPTER}), which megalm does not apply. Merge it into "
            "its model with `merge_and_unload()`, and save that in a folder of its own."
        )
    if path.suffix == ".gguf" or (any(path.glob("*.gguf")) and not (path / CONFIG).exists()):
        raise UserError(
            f"{path} is a model in GGUF, which megalm does not read. Name the folder that it was "
            "converted from."
        )
    config = _read_config(path)
    if "model_type" not in config and _TRANSFORMERS_KEYS & config.keys():
        raise UserError(f"{path / CONFIG} does not say which model it is of. Add its model_type.")


def config_file(path: Path) -> Path:
    """Return the path of a model's `config.json`, downloading it if `path` is a Hub name.

    The file need not exist. A cached copy is used without asking the Hub, since every rank of every
    job reads the config.
    """
    if not is_hub_name(path):
        return path / CONFIG
    with suppress(UserError):
        cached = download(str(path), [CONFIG], offline=True) / CONFIG
        if cached.exists():
            return cached
    return download(str(path), [CONFIG, _ADAPTER]) / CONFIG


def read_json(file: Path) -> Any:
    """Return a JSON file's content, or raise `UserError`."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}.") from None


def download(name: str, patterns: Sequence[str], offline: bool = False) -> Path:
    """Download a model's files that match `patterns`, and return their folder in the cache.

    Raise `UserError` if the Hub does not provide the model. With `offline`, only the cache is
    searched. A pattern that matches no file is no error.
    """
    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=[*patterns], local_files_only=offline))
    except Exception as error:  # the hub client passes on its HTTP library's errors
        if offline:
            raise UserError(f"{name} is not on this machine yet.") from None
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} does not exist here, and the Hugging Face Hub did not provide it ({reason}). "
            "Without a network, give the path of a copy."
        ) from None


def _read_config(folder: Path) -> dict[str, Any]:
    """Return the content of the folder's `config.json`, or {} if it is missing or no object."""
    if not (folder / CONFIG).is_file():
        return {}
    config = read_json(folder / CONFIG)
    return config if isinstance(config, dict) else {}


def _weight_file_names(folder: Path) -> Sequence[str]:
    """Return the names under which to look for the weights. `config.json` may dictate one."""
    name = _read_config(folder).get("transformers_weights")
    return [str(name)] if name else _WEIGHTS


def _shard_names(folder: Path, name: str) -> list[str]:
    """Return the files that an index of shards lists, or just `name` if it is no index."""
    if not name.endswith(".index.json"):
        return [name]
    index = read_json(folder / name)
    shard_by_tensor = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_by_tensor, dict):
        raise UserError(f"{folder / name} has no weight_map, and so names no weights.")
    return sorted({str(shard) for shard in shard_by_tensor.values()})
