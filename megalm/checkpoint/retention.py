"""Deleting old checkpoints, and setting aside those that must not be deleted."""

import itertools
import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from megalm.checkpoint import checksums
from megalm.checkpoint.folder import best_of, partial_folder, saved_folders, step_of
from megalm.config.run import CheckpointConfig
from megalm.runtime.team import Team

log = logging.getLogger(__name__)


def retire(
    run: Path, settings: CheckpointConfig, team: Team, is_free: Callable[[Path], bool]
) -> None:
    for folder in team.lead(lambda: list(filter(is_free, _unwanted(saved_folders(run), settings)))):
        if problem := checksums.damage(folder, team):
            log.warning("%s is damaged: %s.", folder, problem)
            team.lead(partial(set_aside, folder, aside(run, "damaged")))
        else:
            team.lead(partial(_delete, folder, run))


def aside(run: Path, reason: str) -> Path:
    return run / "set_aside" / reason


def set_aside(folder: Path, place: Path) -> None:
    place.mkdir(parents=True, exist_ok=True)
    names = (place / (f"{folder.name}.{n}" if n else folder.name) for n in itertools.count())
    log.info(
        "Moved %s to %s", folder, shutil.move(folder, next(n for n in names if not n.exists()))
    )


def _unwanted(folders: list[Path], settings: CheckpointConfig) -> list[Path]:
    old = folders[: -settings.keep] if settings.keep else []
    if old and settings.keep_best:
        best = best_of(folders)
        old = [folder for folder in old if folder != best]
    if every := settings.keep_every:  # a skipped update puts a save off to a later step
        firsts = {step_of(f) // every: f for f in reversed(folders) if step_of(f) >= every}
        old = [folder for folder in old if folder not in firsts.values()]
    return old


def _delete(folder: Path, run: Path) -> None:
    # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
    shutil.rmtree(folder.rename(partial_folder(run)))
