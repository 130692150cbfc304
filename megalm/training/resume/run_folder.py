"""Writing the run folder's config, tokenizer, status and list of jobs, and locking the folder."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal, get_args

from megalm.checkpoint.manifest import FORMAT_VERSION
from megalm.config import RunConfig, dump_config
from megalm.config.paths import expand_path
from megalm.data.cache import digest
from megalm.errors import UserError
from megalm.files import PARTIAL, first_unused_path, write_atomically
from megalm.run_files import (
    CONFIG,
    CONFIG_HEADING,
    METRICS,
    PATCHER,
    STARTS,
    STATUS,
    is_resolved_config,
    last_overrides,
    read_status,
)
from megalm.runtime import launch, outputs
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.devices import device_name
from megalm.runtime.locks import locked
from megalm.training.prepare import Job

log = logging.getLogger(__name__)

# A run that ends early is "stopped" if `train.stop_after` or a user's script asked for that, and
# "interrupted" after a signal or at the time limit.
Status = Literal["started", "interrupted", "stopped", "finished"]
_TOKENIZER_FOLDER = "tokenizer"


@contextmanager
def claim_run_folder(run_dir: Path, coordinator: Coordinator) -> Iterator[None]:
    """Keep other jobs out of the run folder during the block, and check that all ranks see it.

    Raise `UserError` if another job holds the folder, or if some rank does not see the folder.
    """

    def take_locks() -> str:
        """Lock the folder, and return the relative path of this job's new scratch folder in it."""
        scratch = locks.enter_context(outputs.claim_folder(run_dir, "run.dir")).scratch
        try:
            # Jobs of earlier releases hold only this lock.
            locks.enter_context(locked(run_dir / ".lock", wait=False))
        except BlockingIOError:
            raise UserError(f"run.dir: Another job is writing {run_dir}. Stop it first.") from None
        return str(scratch.relative_to(run_dir.resolve()))

    def check_shared() -> None:
        """Raise `UserError` unless this rank sees the scratch folder that rank 0 has made."""
        if not (run_dir / scratch_name).is_dir():
            raise UserError(
                f"Rank {coordinator.rank} does not see rank 0's files in {run_dir}. All nodes must "
                "share run.dir."
            )

    # `closing` hides the block's exception from the locks, which would report an `OSError` from a
    # user's own training loop as a failed write to the run folder.
    with closing(ExitStack()) as locks:
        with reporting_write_errors(run_dir):
            scratch_name = coordinator.run_on_rank0(take_locks)
        coordinator.run_on_every_rank(check_shared)
        yield


def check_nothing_overwritten(config: RunConfig, resumes: bool) -> None:
    """Raise `UserError` if a new run would replace a user's files, or the records of another run.

    A run whose status is still "started" may have died before its first save, and can begin again.
    """
    if resumes:
        return
    run_dir = config.run_dir
    status = read_status(run_dir)
    if status == "started":
        return
    if status in get_args(Status):
        raise UserError(
            f"{run_dir} holds a run that is {status}, and its checkpoints are gone. Put one "
            f"back in {run_dir / 'checkpoints'} to go on, or give a new run another run.dir."
        )
    if is_resolved_config(run_dir / CONFIG):  # then the other files are megalm's own too
        return
    written_names = [STATUS, METRICS, STARTS, PATCHER]
    if not _is_tokenizer_in_run_folder(config):
        written_names.append(_TOKENIZER_FOLDER)
    existing = [name for name in written_names if (run_dir / name).exists()]
    if existing:
        raise UserError(
            f"run.dir: {run_dir} holds {', '.join(existing)}, which megalm did not write and would "
            "replace. Choose another folder."
        )


def write_config_and_tokenizer(job: Job) -> None:
    """Write the resolved config, the tokenizer and the family's files, such as BLT's patcher.

    In a resolved config, every derived setting has its value, and so has a micro-batch size of
    `auto`. `parallel.fsdp=auto` stays, so that a job on other GPUs decides it again.
    """
    run_dir = job.config.run_dir
    # Leave out the settings that are meant for one job, so that --config can resume from this file.
    # `configured_steps` is `train.steps` before `train.epochs` was converted to steps.
    config = job.config.without_anneal_phase().with_train(
        steps=job.configured_steps, stop_after=None, rewind_to=None, accept_changes=()
    )
    config = config.with_changes(parallel=config.parallel.with_changes(fsdp=job.configured_fsdp))
    with reporting_write_errors(run_dir):
        _write_config(config.without_secrets(), run_dir / CONFIG)
        if not _is_tokenizer_in_run_folder(config):
            _write_tokenizer(job)
        job.family.save_preparation(run_dir)


def record_job(job: Job, step: int) -> None:
    """Append, on rank 0, a line to `starts.jsonl` for a job that trains on from `step`."""
    if launch.rank() != 0:
        return
    run_dir = job.config.run_dir
    overridden_keys = job.config.origin.overridden
    if job.config.origin.is_config_of(run_dir):  # that file holds the earlier overrides' values
        overridden_keys |= last_overrides(run_dir)
    line = {
        "step": step,
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "layout": str(job.layout),
        "device": device_name(),
        "kernels": job.kernels.name,
        "compiled": job.kernels.compiles,
        "overrides": sorted(overridden_keys),
        "triton": job.kernels.uses_triton,
        "tp_comm_overlap": job.kernels.overlaps_tp_comm,
        "cuda_graphs": job.kernel_choice.graphs,
        "held_out": job.datasets.held_out_text,  # a digest of each held-out split
        "validation_samples": _validation_samples_digest(job),
    }
    with reporting_write_errors(run_dir), (run_dir / STARTS).open("a") as file:
        file.write(json.dumps(line) + "\n")


def _validation_samples_digest(job: Job) -> str | None:
    """Return a digest of what decides which validation samples the job's evaluations score."""
    validation = job.datasets.validation
    if not validation:
        return None
    config = job.config
    counts = validation.distinct_counts(config.eval_samples)
    text = job.datasets.held_out_text["validation"]
    return digest([text, list(map(int, counts)), config.data.seq_length, config.run.seed])


def set_status(run_dir: Path, status: Status) -> None:
    """Write the run's status file, on rank 0."""
    if launch.rank() == 0:
        with reporting_write_errors(run_dir):
            write_atomically(run_dir / STATUS, f"{status}\n")


def reporting_write_errors(run_dir: Path) -> AbstractContextManager[None]:
    """Return a context that turns a failed write in the run folder into a `UserError`."""
    return outputs.explain_write_errors(run_dir, "run.dir")


def _write_tokenizer(job: Job) -> None:
    """Replace the files of the run's tokenizer, once all the new ones are written."""
    folder = job.config.run_dir / _TOKENIZER_FOLDER
    partial = folder / PARTIAL
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        job.tokenizer.save(partial)
        for file in list(partial.iterdir()):
            if file.is_dir():
                shutil.rmtree(folder / file.name, ignore_errors=True)
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_tokenizer_in_run_folder(config: RunConfig) -> bool:
    """Return whether `tokenizer.name` points into the folder where the run's copy would go."""
    tokenizer_path = expand_path(config.tokenizer.name, "tokenizer.name").resolve()
    return tokenizer_path.is_relative_to((config.run_dir / _TOKENIZER_FOLDER).resolve())


def _write_config(config: RunConfig, file: Path) -> None:
    """Write the resolved config. An existing file that a user wrote or edited is backed up first.

    The first line has a checksum of the others, by which a later job recognises an edit.
    """
    if file.exists() and not _is_unedited(file):
        backup = first_unused_path(
            lambda number: file.with_name(f"config.original{number or ''}.yaml")
        )
        shutil.copy(file, backup)
        log.info("%s is now the resolved config; yours is kept as %s", file, backup)
    body = dump_config(config)
    checksum = _checksum(body.encode())
    heading = f"{CONFIG_HEADING} (run folder format {FORMAT_VERSION}, sum {checksum})"
    write_atomically(file, f"{heading}\n{body}")


def _is_unedited(config_file: Path) -> bool:
    """Return whether the file is just as `_write_config` wrote it."""
    heading, _, body = config_file.read_bytes().partition(b"\n")
    has_its_checksum = heading.endswith(f"sum {_checksum(body)})".encode())
    return is_resolved_config(config_file) and has_its_checksum


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
