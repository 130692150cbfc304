"""Choosing among a run's checkpoints and reading their manifests, without torch.

Everything that needs a checkpoint's settings or progress gets them here: the reader of a config,
`megalm check`, and `folder.Checkpoint`, which adds the weights. A checkpoint is *intact* if its
files match their checksums.
"""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from megalm.checkpoint import checksums
from megalm.checkpoint.checksums import MANIFEST, ONE_PROCESS, FileCoordinator
from megalm.config import RunConfig
from megalm.config.parse import parse_stored_config
from megalm.config.progress import Progress
from megalm.errors import UserError
from megalm.files import sha256_of

log = logging.getLogger(__name__)

# Raise it whenever an older release could misread a checkpoint, as when the config gains a key.
FORMAT_VERSION = 2
# The files that a new run's config takes settings from, by the beginning of their names.
_SETTINGS_FILES = (MANIFEST, "tokenizer/")


class NoGoodCheckpoint(UserError):
    """The error for a run that has checkpoints, all of which are damaged."""


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's `manifest.json`, which describes the run that saved it."""

    folder: Path  # the checkpoint's step folder
    run_id: str  # drawn at random by the run's first job
    config: RunConfig  # the settings of the phase that the last step was in
    phased_config: RunConfig | None  # the config with all its phases; None if it has none
    progress: Progress
    validation_loss: float | None  # None unless this step was evaluated
    # The sources of the "validation" and "test" splits. Older checkpoints do not record them.
    held_out: dict[str, list[dict[str, Any]]] | None
    entries: dict[str, Any]  # the whole file, as parsed from JSON

    @property
    def whole_config(self) -> RunConfig:
        """The run's config, with its phases if it has any."""
        return self.phased_config or self.config

    @property
    def averaged_steps(self) -> Sequence[int]:
        """The steps of the checkpoints that this one is the mean of, if `average` wrote it."""
        return self.entries.get("averaged_steps", ())

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the manifest of a step folder, without verifying its checksum."""
        file = folder / MANIFEST
        with reporting_damage(folder):
            entries = json.loads(file.read_bytes())
            config = parse_stored_config(entries["config"], str(file))
            phased_config = None
            if entries.get("phased"):
                phased_config = parse_stored_config(entries["phased"], str(file))
            return cls(
                folder=folder,
                config=config,
                phased_config=phased_config,
                progress=Progress(**entries["progress"]),
                run_id=entries["run_id"],
                validation_loss=entries["validation_loss"],
                held_out=entries.get("held_out"),
                entries=entries,
            )


class RunIdentity(NamedTuple):
    """The entries of a manifest that tell which run saved it."""

    run_id: str
    init_from: str | None  # the run's `train.init_from`
    anneal_checkpoint: str | None  # the run's `anneal.checkpoint`

    @classmethod
    def parse(cls, manifest: bytes) -> Self:
        """Read the identity from the content of a manifest, such as a remote copy's."""
        entries = json.loads(manifest)
        config = entries["config"]
        anneal = config.get("anneal", {})
        return cls(entries["run_id"], config["train"]["init_from"], anneal.get("checkpoint"))


@contextmanager
def reporting_damage(folder: Path) -> Iterator[None]:
    """Turn the errors of reading the folder's manifest into a `UserError` that names the file."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder / MANIFEST} is damaged ({error}). Move {folder.name} away to use the one "
            "before it."
        ) from None


def step_folder(run: Path, step: int) -> Path:
    """Return the folder in which a run keeps the checkpoint of a step."""
    return run / "checkpoints" / f"step_{step:08d}"


def step_number(folder: Path) -> int:
    """Return the step that a step folder is named after."""
    return int(folder.name.removeprefix("step_"))


def checkpoint_folders(run: Path) -> list[Path]:
    """Return a run's step folders, the oldest first. Raise `UserError` if listing them fails."""
    try:
        paths = list((run / "checkpoints").iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from None
    folders = [path for path in paths if re.fullmatch(r"step_\d+", path.name)]
    return sorted(folders, key=step_number)


def candidate_folders(path: Path) -> list[Path]:
    """Return the checkpoints that a user's path may mean: a step folder itself, or a run's."""
    is_step_folder = (path / MANIFEST).exists() or (path / "tensors").exists()
    return [path] if is_step_folder else checkpoint_folders(path)


def newest_intact_folder(
    folders: list[Path], coordinator: FileCoordinator = ONE_PROCESS
) -> Path | None:
    """Return the last of the folders that is intact, and warn of each later one.

    Return None if `folders` is empty, and raise `NoGoodCheckpoint` if all are damaged.
    """
    folder, problems = _find_newest_intact(folders, coordinator, name_prefixes=None)
    for problem in problems:
        log.warning("%s Passing over it.", problem)
    return folder


def newest_intact_manifest(folders: list[Path]) -> Manifest | None:
    """Return the manifest of the last folder whose manifest and tokenizer match their checksums.

    Every rank reads the config by itself, and cannot afford to verify all tensors. So the weights
    beside this manifest may still be damaged. Return None if `folders` is empty, and raise
    `NoGoodCheckpoint` if no folder passes.
    """
    folder, _ = _find_newest_intact(folders, ONE_PROCESS, name_prefixes=_SETTINGS_FILES)
    return Manifest.read(folder) if folder else None


def readable_manifests(folders: list[Path]) -> list[Manifest]:
    """Return the manifests that can be parsed, without verifying their checksums."""
    manifests = []
    for folder in folders:
        with suppress(UserError):
            manifests.append(Manifest.read(folder))
    return manifests


def folder_for_step(run: Path, step: int | str) -> Path:
    """Return the checkpoint that `--step` names: a step's number, or "best".

    "best" means the lowest validation loss. Raise `UserError` if the run has no such checkpoint.
    """
    folders = checkpoint_folders(run)
    if not folders:
        raise UserError(f"--step chooses among a run's checkpoints, and {run} has none.")
    if step == "best":
        best = best_folder(readable_manifests(folders))
        if best is None:
            raise UserError(
                f"No checkpoint of {run} was saved at an evaluation, so none is the best. "
                "Name a step."
            )
        return best
    wanted = step_folder(run, int(step))
    if wanted not in folders:
        steps = ", ".join(str(step_number(folder)) for folder in folders)
        raise UserError(f"{run} has no checkpoint of step {step}. It has {steps}.")
    return wanted


def best_folder(manifests: list[Manifest]) -> Path | None:
    """Return the checkpoint with the lowest validation loss, or None if none was evaluated.

    `manifests` has the oldest first. Only the checkpoints that were scored on the same text as the
    last evaluated one are compared, and the later one wins a tie.
    """
    evaluated = [manifest for manifest in manifests if manifest.validation_loss is not None]
    if not evaluated:
        return None
    last = evaluated[-1]
    comparable = [manifest for manifest in evaluated if _has_same_validation_data(manifest, last)]
    best = min(reversed(comparable), key=lambda manifest: manifest.validation_loss or 0)
    return best.folder


def _has_same_validation_data(first: Manifest, second: Manifest) -> bool:
    """Return whether both have the same validation sources, or one does not record them."""
    if not first.held_out or not second.held_out:
        return True
    first_sources = sorted(map(str, first.held_out["validation"]))
    second_sources = sorted(map(str, second.held_out["validation"]))
    return first_sources == second_sources


def _find_newest_intact(
    folders: list[Path], coordinator: FileCoordinator, name_prefixes: tuple[str, ...] | None
) -> tuple[Path | None, list[str]]:
    """Return the last intact folder, and what is wrong with each later one.

    With `name_prefixes`, only the files whose names begin with one of them are verified. The folder
    is None if `folders` is empty. Raise `NoGoodCheckpoint` if all are damaged, and `UserError` on
    reaching one that a later release wrote.
    """
    problems: list[str] = []
    for folder in reversed(folders):
        coordinator.run_on_rank0(partial(_check_format_version, folder))
        problem = checksums.find_damage(folder, coordinator, name_prefixes)
        if problem is None:
            return folder, problems
        problems.append(f"{folder} is damaged: {problem}.")
    if problems:
        problems.append("There is no good checkpoint, and none was touched.")
        raise NoGoodCheckpoint(" ".join(problems))
    return None, []


def _check_format_version(folder: Path) -> None:
    """Raise `UserError` if a later release wrote the checkpoint.

    This comes before verifying the folder, since a later format may store its checksums in another
    way, and would then be taken for damage.
    """
    with suppress(OSError):
        if checksums.read_sums(folder)[MANIFEST] != sha256_of(folder / MANIFEST):
            return  # the version number itself may be what is damaged
    with suppress(OSError, ValueError, KeyError, TypeError):  # verifying the folder reports these
        version = json.loads((folder / MANIFEST).read_bytes())["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer megalm. Upgrade to read it.")
