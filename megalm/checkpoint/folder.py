"""`Checkpoint`: one saved step of a run, with its weights and its tokenizer."""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import chdir, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from megalm.checkpoint.checksums import MANIFEST
from megalm.checkpoint.duplicates import DUPLICATES_FILE
from megalm.checkpoint.lineage import SplitSettings, TrainedSources, location_digest, merge_by_split
from megalm.checkpoint.manifest import (
    FORMAT_VERSION,
    Manifest,
    candidate_folders,
    newest_intact_folder,
    reporting_damage,
)
from megalm.checkpoint.tensors import load_weights, read_weights
from megalm.config import RunConfig
from megalm.config.data import parse_blend
from megalm.config.progress import Progress
from megalm.data.sampling.data_state import DataState
from megalm.data.tokenizers.base import Tokenizer
from megalm.data.tokenizers.load import open_tokenizer
from megalm.errors import UserError
from megalm.files import fsync
from megalm.nn import Model
from megalm.runtime.coordinator import SINGLE_RANK, Coordinator


@dataclass(frozen=True)
class Checkpoint:
    """One saved step of a run: all that its manifest records, and access to its other files."""

    folder: Path
    run_id: str  # drawn at random by the run's first job
    config: RunConfig  # the settings of the phase that the last step was in
    progress: Progress
    loss_scale: dict[str, float]  # the state of fp16's loss scaler
    data: list[dict[str, Any]]  # the share, size and fingerprint of each training source
    started_in: str  # the job's working directory, which the config's paths are relative to
    validation_loss: float | None = None  # None unless this step was evaluated
    # The sources of the "validation" and "test" splits. Older checkpoints do not record them.
    held_out: dict[str, list[dict[str, Any]]] | None = None
    earlier_sources: Sequence[TrainedSources] = ()  # what the weights saw before those in `data`
    data_state: DataState | None = None  # older checkpoints have only `progress.samples`
    names: Sequence[str] = ()  # of the sources in `data`; empty in older checkpoints
    phased_config: RunConfig | None = None  # the config with all its phases; None if it has none
    recorded_positions: int | None = None  # `trained_positions` as saved; None in older checkpoints
    averaged_steps: Sequence[int] = ()  # for a mean of checkpoints, which has no optimizer state
    # Unlike another trainer's weights, a checkpoint has every tensor of its model.
    missing_keys: ClassVar[tuple[str, ...]] = ()

    @property
    def tensors(self) -> Path:
        """The folder of the weights and the optimizer's state."""
        return self.folder / "tensors"

    @property
    def whole_config(self) -> RunConfig:
        """The run's config, with its phases if it has any."""
        return self.phased_config or self.config

    @property
    def trained_positions(self) -> int:
        """The longest `data.seq_length` that the weights were trained on, in any run."""
        if self.recorded_positions:
            return self.recorded_positions
        length = self.config.data.seq_length
        if self.config.train.init_from:
            # Nothing was recorded about the training of the initial weights, so they are assumed
            # to have been trained at the model's full length.
            return self.config.model.max_seq_length() or length
        earlier_lengths = ended_phase_lengths(self.whole_config, Progress(), self.progress)
        return max([length, *earlier_lengths])

    @property
    def sources(self) -> list[str]:
        """The name of each source in `data`. An older checkpoint has them only in its config."""
        if self.names:
            return list(self.names)
        return [source.name for source in parse_blend(self.config.data.blend)]

    def launch_folders(self) -> list[Path]:
        """Return the existing folders from which the config's relative paths may lead, best first.

        They are `started_in`, the folder that a relative `run.dir` implies if the whole project has
        moved, and the current folder.
        """
        folders = [Path(self.started_in)]
        run_folder = self.folder.resolve().parent.parent
        run_dir_names = Path(self.config.run.dir).parts
        for parent in run_folder.parents:
            if run_folder.relative_to(parent).parts == run_dir_names:
                folders.append(parent)
        folders.append(Path.cwd())
        return [folder for folder in dict.fromkeys(folders) if os.access(folder, os.X_OK)]

    def cache_dirs(self) -> list[Path]:
        """Return the folders that may be the run's data cache, even if the run has moved."""
        folders = []
        for launch_folder in self.launch_folders():
            with suppress(OSError, UserError), chdir(launch_folder):
                folders.append(self.config.cache_dir.absolute())
        moved_run = self.config.run.with_changes(dir=str(self.folder.resolve().parent.parent))
        with suppress(OSError, UserError):
            folders.append(self.config.with_changes(run=moved_run).cache_dir.absolute())
        return [folder for folder in dict.fromkeys(folders) if os.access(folder, os.X_OK)]

    def trained_sources(self) -> TrainedSources:
        """Return the sources that the run was training on, and how it split them."""
        sources = []
        for name, record in zip(self.sources, self.data, strict=False):
            origin = {"name": name, "tokenizer": self._tokenizer_fingerprint}
            sources.append((location_digest(name, self.started_in), record | origin))
        by_content = (self.folder / DUPLICATES_FILE).exists()
        split = SplitSettings.from_config(self.config, by_content)
        return TrainedSources(split=split, sources=sources)

    def lineage(self) -> list[TrainedSources]:
        """Return all sources that the weights were ever trained on, grouped by their split."""
        return merge_by_split([*self.earlier_sources, self.trained_sources()])

    def named_lineage(self) -> list[tuple[str, dict[str, Any]]]:
        """Return the name and record of each source of `lineage` that had this run's tokenizer.

        An older checkpoint has no names for the sources that had left its blend.
        """
        return [
            (record["name"], record)
            for trained in self.lineage()
            for _, record in trained.sources
            if "name" in record and record["tokenizer"] == self._tokenizer_fingerprint
        ]

    def tokenizer(self) -> Tokenizer:
        """Open the checkpoint's copy of the run's tokenizer."""
        return open_tokenizer(self.folder / "tokenizer", self.config.tokenizer.name)

    @cached_property
    def _tokenizer_fingerprint(self) -> str:
        return self.tokenizer().fingerprint

    def load_into(self, model: Model, is_wanted: Callable[[str], bool] | None = None) -> None:
        """Load this rank's shards of the weights. `is_wanted` selects tensors by their keys."""
        load_weights(model, self.tensors, is_wanted)

    def whole_tensors(self, keys: Iterable[str]) -> Iterator[Tensor]:
        """Yield the unsharded fp32 weight of each key."""
        return read_weights(keys, self.tensors)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the checkpoint in a step folder, without verifying its checksums."""
        manifest = Manifest.read(folder)
        entries = manifest.entries
        with reporting_damage(folder):
            data_state = entries.get("bookmark")
            return cls(
                folder=folder,
                run_id=manifest.run_id,
                config=manifest.config,
                progress=manifest.progress,
                loss_scale=entries["loss_scale"],
                data=entries["data"],
                started_in=entries["started_in"],
                validation_loss=manifest.validation_loss,
                held_out=manifest.held_out,
                earlier_sources=[TrainedSources(**entry) for entry in entries.get("earlier", ())],
                data_state=DataState(**data_state) if data_state else None,
                names=entries.get("names", ()),
                phased_config=manifest.phased_config,
                recorded_positions=entries.get("recorded_positions"),
                averaged_steps=manifest.averaged_steps,
            )

    def write_tokenizer_and_manifest(self, tokenizer: Tokenizer) -> None:
        """Write the tokenizer and the manifest, so that the checkpoint loads without its run."""
        (self.folder / "tokenizer").mkdir()
        tokenizer.save(self.folder / "tokenizer")
        # These keys are the file format. `earlier`, `bookmark` and `phased` hold the fields
        # `earlier_sources`, `data_state` and `phased_config`.
        entries = {
            "format_version": FORMAT_VERSION,
            "progress": asdict(self.progress),
            "run_id": self.run_id,
            "loss_scale": self.loss_scale,
            "data": self.data,
            "started_in": self.started_in,
            "validation_loss": self.validation_loss,
            "held_out": self.held_out,
            "names": self.names,
            "recorded_positions": self.recorded_positions,
            "averaged_steps": self.averaged_steps,
            "earlier": [sources.model_dump(mode="json") for sources in self.earlier_sources],
            "bookmark": self.data_state.model_dump(mode="json") if self.data_state else None,
            "phased": _config_to_json(self.phased_config) if self.phased_config else None,
            "config": _config_to_json(self.config),
        }
        (self.folder / MANIFEST).write_text(json.dumps(entries, indent=1))


def _config_to_json(config: RunConfig) -> dict[str, Any]:
    """Return the config as a manifest stores it, without the credentials in its URLs."""
    return config.without_secrets().model_dump(mode="json")


def ended_phase_lengths(config: RunConfig, first: Progress, last: Progress) -> list[int]:
    """Return the `data.seq_length` of each phase that ended between two points of a run.

    A phase whose last step is that of `last` counts as ended.
    """
    phases = config.phase_configs()[config.phase_number(first) : config.phase_number(last)]
    return [phase.data.seq_length for phase in phases]


def new_partial_folder(run: Path) -> Path:
    """Return an unused path at which to write a checkpoint until it is complete.

    The name is random, so the surviving ranks of a killed job cannot be writing there.
    """
    return run / "checkpoints" / f".partial-{uuid.uuid4().hex}"


def publish(sealed: Path, final: Path) -> None:
    """Rename a partial folder to its step's name, and flush that rename to the disk.

    The folder must be sealed: its files are flushed, and its checksums are written.
    """
    sealed.rename(final)
    fsync(final.parent)


def newest_intact_checkpoint(
    folders: list[Path], coordinator: Coordinator = SINGLE_RANK
) -> Checkpoint | None:
    """Return the last checkpoint whose files match their checksums.

    Return None if `folders` is empty, and raise `NoGoodCheckpoint` if all are damaged.
    """
    folder = newest_intact_folder(folders, coordinator)
    return Checkpoint.read(folder) if folder else None


def find_checkpoint(path: Path, coordinator: Coordinator = SINGLE_RANK) -> Checkpoint:
    """Return the checkpoint in a step folder, or the newest intact one of a run folder."""
    checkpoint = newest_intact_checkpoint(candidate_folders(path), coordinator)
    if checkpoint is None:
        problem = "holds no megalm checkpoint" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {problem}. Name a run folder, or a step folder in its checkpoints."
        )
    return checkpoint


def readable_checkpoints(folders: list[Path]) -> list[Checkpoint]:
    """Return the checkpoints whose manifests can be parsed, without verifying their checksums."""
    checkpoints = []
    for folder in folders:
        with suppress(UserError):
            checkpoints.append(Checkpoint.read(folder))
    return checkpoints
