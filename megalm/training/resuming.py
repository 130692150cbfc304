"""Which checkpoint a job starts from, and what makes way for it."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from megalm.checkpoint.copies import Copies
from megalm.checkpoint.folder import Checkpoint, newest_good, saved_folders, step_of
from megalm.checkpoint.retention import aside, set_aside
from megalm.config import RunConfig
from megalm.config.run import TrainConfig
from megalm.errors import UserError
from megalm.runtime.team import Team

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None
    rewinds: bool = False


def choose_start(config: RunConfig, team: Team) -> Start:
    """It moves no checkpoint: the config may yet be refused."""
    run, train = config.run_dir, config.train
    copies = Copies(config.checkpoint.copy_to) if config.checkpoint.copy_to else None
    if copies and not team.lead(lambda: saved_folders(run)):
        copies.restore(run, team, None)
    folders = team.lead(lambda: saved_folders(run))
    latest = newest_good(folders, team)
    if train.rewind_to is None:
        return Start(latest)
    # A checkpoint's config shows it too, where the run was fetched from its copies.
    is_after = latest and _rewind_name(latest.config.train) == _rewind_name(train)
    if team.lead(aside(run, _rewind_name(train)).exists) or is_after:
        log.info("The run has already gone back for train.rewind_to=%d", train.rewind_to)
        return Start(latest)
    if copies and not any(step_of(folder) <= train.rewind_to for folder in folders):
        copies.restore(run, team, train.rewind_to)
        folders = team.lead(lambda: saved_folders(run))
    if not (earlier := [folder for folder in folders if step_of(folder) <= train.rewind_to]):
        steps = ", ".join(str(step_of(folder)) for folder in folders) or "none"
        raise UserError(
            f"train.rewind_to: {run} has no checkpoint at or before step {train.rewind_to}. "
            f"Its steps: {steps}."
        )
    return Start(newest_good(earlier, team), rewinds=True)


def make_way(config: RunConfig, start: Start) -> None:
    """Set aside the checkpoints after the start, and delete what killed saves have left."""
    run, step = config.run_dir, start.checkpoint.progress.step if start.checkpoint else 0
    for partial in run.glob("checkpoints/.partial*"):
        shutil.rmtree(partial, ignore_errors=True)
    later = [folder for folder in saved_folders(run) if step_of(folder) > step]
    if start.rewinds:
        _rewind(run, later, aside(run, _rewind_name(config.train)))
    else:
        for folder in later:
            set_aside(folder, aside(run, "damaged"))


def _rewind(run: Path, later: list[Path], place: Path) -> None:
    """The place takes its name last, as that records that the rewind is done."""
    unfinished = place.with_name(f"{place.name}.unfinished")
    unfinished.mkdir(parents=True, exist_ok=True)
    if (metrics := run / "metrics.jsonl").exists():
        shutil.copy(metrics, unfinished)
    for folder in later:
        shutil.move(folder, unfinished)
    unfinished.rename(place)
    log.info("Going back. %d later checkpoint(s) and the metrics are in %s", len(later), place)


def _rewind_name(train: TrainConfig) -> str:
    skip = "_skip_{}-{}".format(*train.skip_steps) if train.skip_steps else ""
    return f"rewind_to_{train.rewind_to}{skip}"
