"""A model's files: in a folder, or on the Hugging Face Hub."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalm.errors import UserError

CONFIG = "config.json"
_BESIDE_WEIGHTS = [CONFIG, "params.json", "entropy_model/*"]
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
    "generation_config.json",
)
TOKENIZER_FILES = ["*tokenizer*", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json"]


def is_hub_name(path: Path) -> bool:
    """Not if its first part is a folder here: that is a mistyped path."""
    looks_like_one = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path.as_posix())
    return bool(looks_like_one) and not Path(path.parts[0]).exists()


def model_folder(path: Path) -> Path:
    """The path itself, or a copy of the hub's model of that name."""
    if not is_hub_name(path):
        return path
    folder = download(
        str(path), [*_BESIDE_WEIGHTS, *TOKENIZER_FILES, *PROMPTING_FILES, "model*.safetensors"]
    )
    if not any(folder.glob("model*.safetensors")):
        folder = download(str(path), ["pytorch_model*.bin", "consolidated.pth"])
    return folder


def config_file(path: Path) -> Path:
    """A copy at hand is used without asking the hub, as every rank reads it at every start."""
    if not is_hub_name(path):
        return path / CONFIG
    with suppress(UserError):
        if (copy := download(str(path), [CONFIG], offline=True) / CONFIG).exists():
            return copy
    return download(str(path), [CONFIG]) / CONFIG


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error}.") from None


def download(name: str, patterns: Sequence[str], offline: bool = False) -> Path:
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
