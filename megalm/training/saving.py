"""Writing the run folder."""

import logging
import shutil
from pathlib import Path

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from megalm.checkpoint import folder
from megalm.checkpoint.folder import FORMAT_VERSION, Checkpoint
from megalm.checkpoint.tensors import save_state
from megalm.config import RunConfig, dump_config
from megalm.errors import TrainingError, UserError
from megalm.runtime import launch
from megalm.training.prepare import Job
from megalm.training.trainer import Trainer

log = logging.getLogger(__name__)
_HEADING = "# Written by megalm"


def describe_run(job: Job) -> None:
    """Rank 0 writes the resolved config and the tokenizer."""
    run = job.config.run_dir
    if launch.rank() != 0:
        return
    try:
        # This file can be given to --config to go on with the run, also for more epochs.
        config = job.config.with_train(stop_after=None, steps=job.given_steps)
        _write_config(config, run / "config.yaml")
        (run / "tokenizer").mkdir(exist_ok=True)
        job.tokenizer.save(run / "tokenizer")
        job.family.save_preparation(run)
    except OSError as error:
        raise UserError(f"run.dir: cannot write to {run}: {error.strerror}.") from None


def _write_config(config: RunConfig, file: Path) -> None:
    if file.exists() and not file.read_bytes().startswith(_HEADING.encode()):
        kept = shutil.copy(file, file.with_name("config.original.yaml"))
        log.info("%s is now the resolved config; yours is kept as %s", file, kept)
    text = dump_config(config)
    file.write_text(f"{_HEADING} (run folder format {FORMAT_VERSION})\n{text}", encoding="utf-8")


def save_checkpoint(job: Job, trainer: Trainer) -> None:
    """Collective."""
    run, optimizer, leads = job.config.run_dir, trainer.optimizer, launch.rank() == 0
    final = folder.step_folder(run, trainer.progress.step)
    partial = Checkpoint(
        folder.partial_folder(run),
        job.config,
        trainer.progress,
        optimizer.loss_scale(),
        job.datasets.identity,
        str(Path.cwd()),
    )
    try:
        if leads:
            shutil.rmtree(partial.folder, ignore_errors=True)
            partial.tensors.mkdir(parents=True)
        dist.barrier()
        save_state(trainer.models, optimizer.slices(), partial.tensors)
        if leads:
            job.family.save_preparation(partial.folder)
            partial.write_description(job.tokenizer)
            partial.folder.rename(final)
            folder.keep_latest(run, job.config.checkpoint.keep)
        dist.barrier()
    except (OSError, CheckpointException) as error:
        raise TrainingError(f"Could not save {final}; earlier ones are intact. {error}") from None
    log.info("Saved %s", final)
