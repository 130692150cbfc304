"""A checkpoint's folder: how it is named, found, completed and retired."""

import json
import math
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from megalm.checkpoint.tensors import load_weights
from megalm.config import RunConfig, parse_config
from megalm.config.run import TrainConfig
from megalm.data.patches.patcher import FOLDER, Patcher
from megalm.data.tokenizer import Tokenizer
from megalm.data.tokenizer_files import open_tokenizer
from megalm.errors import UserError
from megalm.models.family import Model

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Progress:
    step: int = 0
    updates: int = 0  # steps, less those skipped for a gradient that was not finite
    samples: int = 0  # the position in the data
    tokens: int = 0
    hours: float = field(default=0.0, compare=False)  # on the clock, over all starts

    def completes(self, train: TrainConfig) -> bool:
        return self.step >= train.most_steps or self.hours >= (train.hours or math.inf)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: RunConfig
    progress: Progress
    loss_scale: dict[str, float]
    data: list[dict[str, Any]]  # the share and size of each training source
    started_in: str  # the folder that the config's paths are relative to

    @property
    def tensors(self) -> Path:
        return self.folder / "tensors"

    def tokenizer(self) -> Tokenizer:
        return open_tokenizer(self.folder / "tokenizer", self.config.tokenizer.name)

    def patcher(self) -> Patcher | None:
        return Patcher.read(self.folder / FOLDER)

    def load_into(self, model: Model) -> None:
        load_weights(model, self.tensors)

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = folder / _MANIFEST
        try:
            manifest = json.loads(file.read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise UserError(f"{folder} was written by a newer megalm. Upgrade to read it.")
            return cls(
                folder,
                parse_config(manifest["config"], str(file)),
                Progress(**manifest["progress"]),
                manifest["loss_scale"],
                manifest["data"],
                manifest["started_in"],
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{file} is damaged ({error}). Move {folder.name} away to use the one before it."
            ) from None

    def write_description(self, tokenizer: Tokenizer) -> None:
        """With its tokenizer and config, a checkpoint can be loaded away from its run."""
        (self.folder / "tokenizer").mkdir()
        tokenizer.save(self.folder / "tokenizer")
        manifest = {
            "format_version": FORMAT_VERSION,
            "progress": asdict(self.progress),
            "loss_scale": self.loss_scale,
            "data": self.data,
            "started_in": self.started_in,
            "config": self.config.model_dump(mode="json"),
        }
        (self.folder / _MANIFEST).write_text(json.dumps(manifest, indent=1))


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:08d}"


def partial_folder(run: Path) -> Path:
    """Where a checkpoint is written. It takes its step's name only when it is complete."""
    return run / "checkpoints" / ".partial"


def latest(run: Path) -> Checkpoint | None:
    folders = _saved(run)
    return Checkpoint.read(folders[-1]) if folders else None


def look_for(path: Path) -> Checkpoint | None:
    """The checkpoint at `path`, or the latest of the run there."""
    return Checkpoint.read(path) if (path / _MANIFEST).exists() else latest(path)


def find(path: Path) -> Checkpoint:
    if (found := look_for(path)) is None:
        problem = "holds no megalm checkpoint" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {problem}. Name a run folder, or a step folder in its checkpoints."
        )
    return found


def keep_latest(run: Path, count: int | None) -> None:
    for folder in _saved(run)[:-count] if count else []:
        # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
        shutil.rmtree(folder.rename(partial_folder(run)))


def _saved(run: Path) -> list[Path]:
    folders = [f for f in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", f.name)]
    return sorted(folders, key=lambda folder: int(folder.name.removeprefix("step_")))
