"""Weights to start from or to run: a checkpoint's, or those in plain tensor files."""

import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from megalm.checkpoint import folder as checkpoints
from megalm.config import BltConfig, RunConfig, parse_config
from megalm.data.patches.patcher import MODEL_FOLDER, Patcher
from megalm.data.tokenizer import ByteTokenizer, Tokenizer
from megalm.dialects.blt_model import config_of_weights
from megalm.errors import UserError
from megalm.models.blt.meta_names import recipes
from megalm.models.family import Model
from megalm.models.weights import fill
from megalm.runtime.team import ALONE, Team

FORMAT_VERSION = 1
_CONFIG_FILES = ("params.json", "config.json")
_TENSOR_FILES = ("model.safetensors", "model-*.safetensors", "consolidated.pth", "*.safetensors")


class Weights(Protocol):
    @property
    def folder(self) -> Path: ...

    @property
    def config(self) -> RunConfig: ...

    def tokenizer(self) -> Tokenizer: ...

    def patcher(self) -> Patcher | None: ...

    def load_into(self, model: Model) -> None: ...


@dataclass(frozen=True)
class TensorFiles:
    """A byte model in memory-mapped files, of which each rank reads its own pieces."""

    folder: Path
    config: RunConfig
    whole: Callable[[str], Tensor]  # by our checkpoint key

    def tokenizer(self) -> Tokenizer:
        return ByteTokenizer()

    def patcher(self) -> Patcher | None:
        if not isinstance(self.config.model, BltConfig):
            return None
        model = self.folder / MODEL_FOLDER
        return Patcher(self.config.model.patching, model_folder=model if model.is_dir() else None)

    def load_into(self, model: Model) -> None:
        fill(model, lambda piece, start, end: self.whole(piece.key)[start:end])


def find_weights(path: Path, team: Team = ALONE) -> Weights:
    """In a run, a checkpoint, or a folder of tensor files beside their config."""
    if path.is_file() and path.suffix in (".json", ".safetensors", ".pth"):
        path = path.parent
    configs = [path / name for name in _CONFIG_FILES if (path / name).exists()]
    if checkpoint := checkpoints.look_for(path, team):
        return checkpoint
    if not configs:
        return checkpoints.find(path)
    try:
        raw = json.loads(configs[0].read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {configs[0]}: {error}.") from None
    if isinstance(raw, dict) and "megalm" in raw:
        return _own_files(path, raw, configs[0])
    if isinstance(raw, dict) and "model_type" in raw and "args" not in raw:
        raise UserError(
            f"{path} holds a {raw['model_type']} model in the format of `transformers`, which this "
            "version of megalm cannot read. It reads its own runs, and Meta's BLT files."
        )
    return _metas_files(path, config_of_weights(raw, str(configs[0])))


def save_tensor_files(config: RunConfig, tensors: dict[str, Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Not `save_file`, whose output only its owner can read.
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors))
    record = {"format_version": FORMAT_VERSION, "megalm": config.model_dump(mode="json")}
    (folder / "config.json").write_text(json.dumps(record, indent=1))


def _own_files(folder: Path, raw: dict[str, Any], file: Path) -> TensorFiles:
    if raw.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer megalm. Upgrade to read it.")
    return TensorFiles(folder, parse_config(raw["megalm"], str(file)), _read(folder).__getitem__)


def _metas_files(folder: Path, config: RunConfig) -> TensorFiles:
    theirs, table = _read(folder), recipes(config.model)
    if getattr(config.model, "tie_embeddings", False):
        theirs.pop("output.weight", None)
    expected = {name: size for recipe in table.values() for name, size in recipe.shapes.items()}
    problems = [f"{name} is missing" for name in expected if name not in theirs]
    problems += [f"{name} has no place in the model" for name in theirs if name not in expected]
    problems += [
        f"{name} is {list(theirs[name].shape)} and should be {list(size)}"
        for name, size in expected.items()
        if name in theirs and theirs[name].shape != size
    ]
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(
            f"The weights in {folder} do not fit their config: {'; '.join(problems[:3])}{more}."
        )
    return TensorFiles(folder, config, lambda key: table[key].make(theirs))


def _read(folder: Path) -> dict[str, Tensor]:
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _TENSOR_FILES)), None)
    if files is None:
        raise UserError(f"{folder} has a config, but no .safetensors and no consolidated.pth.")
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                tensors |= safetensors.torch.load_file(file)
            else:
                saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
                tensors |= saved.get("model", saved)
        except pickle.UnpicklingError:
            raise UserError(
                f"{file} holds more than tensors, and loading the rest would run its code. "
                "Save the weights alone, as safetensors."
            ) from None
        except (OSError, RuntimeError, AttributeError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read the weights in {file}: {error}") from None
    return tensors
