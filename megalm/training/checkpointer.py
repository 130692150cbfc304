"""Saving checkpoints, and copying them to `checkpoint.copy_to`, while training goes on."""

import logging
import shutil
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch.distributed as dist

from megalm.checkpoint import checksums
from megalm.checkpoint.copies import RemoteCopies
from megalm.checkpoint.folder import Checkpoint, new_partial_folder, publish
from megalm.checkpoint.manifest import step_folder
from megalm.checkpoint.retention import delete_old_checkpoints
from megalm.checkpoint.tensors import Snapshot, take_snapshot, write_snapshot
from megalm.errors import TrainingError, UserError
from megalm.parallel.groups import host_group
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.locks import check_leases
from megalm.runtime.watchdog import Watchdog
from megalm.training.prepare import Job
from megalm.training.train_module import TrainModule

log = logging.getLogger(__name__)

_MAX_FAILED_SAVES = 3  # so many in a row end the job


class CheckpointCopier:
    """A thread that uploads finished checkpoints, so that neither steps nor saves wait for it.

    Every rank must create one and call `finish` or `close`. All ranks share the work of an upload,
    and rank 0's queue decides what they upload. Without `copies`, it does nothing.
    """

    def __init__(self, copies: RemoteCopies | None) -> None:
        # The first folder is being uploaded. None tells the thread to end.
        self._queue: list[Path | None] = []
        self._queue_changed = threading.Condition()
        self._last_failure: str | None = None  # the message, if the latest upload failed
        self.longest_seconds = 0.0  # that an upload has taken
        self._thread: threading.Thread | None = None
        if copies:
            self._coordinator = Coordinator.for_all_ranks()
            self._thread = threading.Thread(target=self._upload_all, args=(copies,), daemon=True)
            self._thread.start()

    def add(self, folder: Path) -> None:
        """Queue a finished checkpoint for upload."""
        self._enqueue(folder)

    def release(self, folder: Path) -> bool:
        """Return whether a checkpoint may be deleted, which it may unless it is being uploaded.

        A checkpoint that still waits for its turn is dropped from the queue, and so is never
        uploaded.
        """
        with self._queue_changed:
            if folder in self._queue[1:]:
                log.warning("%s is not copied, as copying is slower than saving.", folder.name)
                self._queue.remove(folder)
            return folder not in self._queue

    def finish(self) -> None:
        """Wait for all uploads, and raise `TrainingError` if the last one failed.

        An earlier failure is no error, since a later upload has made up for it.
        """
        self.close()
        if self._thread:
            self._thread.join()
        if self._last_failure:
            raise TrainingError(f"{self._last_failure}. It is saved; the same command tries again.")

    def close(self) -> None:
        """Let the thread end once its queue is empty, without waiting for that."""
        self._enqueue(None)

    def _enqueue(self, item: Path | None) -> None:
        """Append a folder to rank 0's queue, or None to end the thread. Other ranks do nothing."""
        if self._thread and self._coordinator.rank == 0:
            with self._queue_changed:
                self._queue.append(item)
                self._queue_changed.notify()

    def _upload_all(self, copies: RemoteCopies) -> None:
        """Upload each folder that rank 0 queues. This is the body of the thread, on every rank."""
        with suppress(RuntimeError):  # the watchdog reports a lost rank
            while folder := self._coordinator.run_on_rank0(self._wait_for_next):
                self._upload(folder, copies)
                with self._queue_changed:
                    del self._queue[:1]  # the other ranks' queues are empty

    def _upload(self, folder: Path, copies: RemoteCopies) -> None:
        """Upload one checkpoint. A failure is logged, and kept for `finish`."""
        start_time = time.monotonic()
        self._last_failure = None
        try:
            if copies.upload(folder, self._coordinator):
                log.info("Copied %s to %s", folder.name, copies.url)
                self.longest_seconds = max(self.longest_seconds, time.monotonic() - start_time)
        except (OSError, UserError) as error:
            cause = str(error).rstrip(".")
            self._last_failure = f"Could not copy {folder} to {copies.url}: {cause}"
            log.warning("%s", self._last_failure)

    def _wait_for_next(self) -> Path | None:
        """Wait until the queue has an item, and return it without removing it."""
        with self._queue_changed:
            self._queue_changed.wait_for(lambda: self._queue)
            return self._queue[0]


class Checkpointer:
    """A context manager that writes a run's checkpoints in a background thread.

    `start_save` copies the state to host memory and begins to write it. Whether those weights are
    good shows only in the next step's loss, so the checkpoint gets its final name only after
    `commit_or_discard`. All ranks must make the same calls. One save runs at a time, on a gloo
    group of its own.
    """

    def __init__(
        self, job: Job, coordinator: Coordinator, watchdog: Watchdog, copier: CheckpointCopier
    ) -> None:
        self._job = job
        self._coordinator = coordinator
        self._watchdog = watchdog
        self._copier = copier
        self._group = host_group()
        resume_point = job.checkpoint_of_this_run
        self._run_id = resume_point.run_id if resume_point else uuid.uuid4().hex
        self._thread: threading.Thread | None = None
        self._should_commit: Future[bool] = Future()  # the saving thread waits for this
        self._failures: list[str] = []  # the messages of the saves since the last good one
        self._longest_save_seconds = 0.0

    @property
    def longest_seconds(self) -> float:
        """The longest time that a save has taken, plus the longest that an upload has taken."""
        return self._longest_save_seconds + self._copier.longest_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Discard a save that has had no `commit_or_discard` yet.

        If the job is failing, wait for its last save to end only where that cannot hang on another
        rank: if this is the only rank, or if a `TrainingError` came after `commit_or_discard`.
        """
        is_decided = self._should_commit.done() and isinstance(error, TrainingError)
        is_only_rank = self._coordinator.size == 1 and isinstance(error, Exception)
        self.commit_or_discard(is_good=False)
        if self._thread and (is_decided or is_only_rank):
            self._thread.join()
        if self._group is not None and error is None:
            dist.destroy_process_group(self._group)

    def start_save(
        self, train_module: TrainModule, phase: Job, validation_loss: float | None
    ) -> None:
        """Begin a save, and return once the weights and the optimizer's state are in host memory.

        `phase` is the `Job` of the current training phase, which may have another blend, batch size
        or sequence length than the run began with. Any earlier save is waited for first, and
        `TrainingError` is raised if the last `_MAX_FAILED_SAVES` saves have all failed.
        `LockLost` is raised if another job has taken over the run folder.
        """
        self._wait_for_save(max_failures=_MAX_FAILED_SAVES)
        self._coordinator.run_on_rank0(check_leases)
        job = self._job
        progress = train_module.progress
        folder = self._coordinator.run_on_rank0(lambda: new_partial_folder(job.config.run_dir))
        checkpoint = Checkpoint(
            folder=folder,
            run_id=self._run_id,
            config=phase.config,
            progress=progress,
            loss_scale=train_module.optimizer.loss_scaler_state(),
            data=job.datasets.identity,
            started_in=str(Path.cwd()),
            validation_loss=validation_loss,
            held_out=job.datasets.held_out_identity,
            earlier_sources=job.datasets.earlier_sources,
            data_state=phase.datasets.train.data_state(progress.samples),
            names=job.datasets.source_names,
            phased_config=job.config if job.config.has_phases else None,
            recorded_positions=job.trained_positions(phase, progress),
        )
        self._should_commit = Future()
        snapshot = take_snapshot(train_module.models, train_module.optimizer.slices())
        self._thread = threading.Thread(target=self._save, args=(checkpoint, snapshot), daemon=True)
        self._thread.start()

    def commit_or_discard(self, is_good: bool) -> bool:
        """Let the pending save complete if `is_good`, and else discard it.

        `is_good` says that the saved weights gave no loss spike. Return whether a save was
        discarded. Without an undecided save, nothing happens.
        """
        if self._thread is None or self._should_commit.done():
            return False
        self._should_commit.set_result(is_good)
        return not is_good

    def finish(self) -> None:
        """Wait for the last save, and raise `TrainingError` if it failed."""
        self._wait_for_save(max_failures=1)

    def _wait_for_save(self, max_failures: int) -> None:
        """Wait for the running save. Raise `TrainingError` after `max_failures` in a row."""
        if self._thread:
            self._watchdog.join(self._thread)
        if len(self._failures) >= max_failures:
            raise TrainingError(self._failures[-1])

    def _save(self, checkpoint: Checkpoint, snapshot: Snapshot) -> None:
        """Write a checkpoint, queue its upload and delete old ones. This is the thread's body.

        A failure is logged and kept for `_wait_for_save`. The folder of a save that failed or was
        discarded is removed.
        """
        final_folder = step_folder(self._job.config.run_dir, checkpoint.progress.step)
        start_time = time.monotonic()
        try:
            is_saved = self._write_and_commit(checkpoint, snapshot, final_folder)
        except Exception as error:  # nothing above this thread would report it
            is_saved = False
            message = f"Could not save {final_folder}; earlier ones are intact. {error}"
            self._failures.append(message)
            log.warning("%s", message)
        if is_saved:
            self._failures.clear()
            log.info("Saved %s", final_folder)
            self._copier.add(final_folder)
            self._delete_old_checkpoints()
            seconds = time.monotonic() - start_time
            self._longest_save_seconds = max(self._longest_save_seconds, seconds)
        elif self._coordinator.rank == 0:
            shutil.rmtree(checkpoint.folder, ignore_errors=True)

    def _write_and_commit(
        self, checkpoint: Checkpoint, snapshot: Snapshot, final_folder: Path
    ) -> bool:
        """Write all files, and give their folder its final name if all ranks commit the save.

        This waits for `commit_or_discard`. Return whether the save was committed.
        """
        coordinator = self._coordinator
        coordinator.run_on_rank0(lambda: self._write_metadata(checkpoint))
        write_snapshot(snapshot, checkpoint.tensors, coordinator, self._group)
        snapshot.clear()
        checksums.seal(checkpoint.folder, coordinator)  # flushes the files and writes SHA256SUMS
        is_committed = all(coordinator.gather(self._should_commit.result()))
        if is_committed:
            coordinator.run_on_rank0(lambda: publish(checkpoint.folder, final_folder))
        return is_committed

    def _write_metadata(self, checkpoint: Checkpoint) -> None:
        """Write all but the tensors: the manifest, the tokenizer and the records of the data."""
        check_leases()  # raises if another job has taken over the run folder
        checkpoint.tensors.mkdir(parents=True)
        try:
            self._job.family.save_preparation(checkpoint.folder)  # such as BLT's entropy model
            self._job.datasets.duplicates.write(checkpoint.folder)
            checkpoint.write_tokenizer_and_manifest(self._job.tokenizer)
        except Exception as error:  # `tokenizers` reports a full disk as a plain `Exception`
            raise OSError(str(error)) from None

    def _delete_old_checkpoints(self) -> None:
        """Delete the checkpoints that need not be kept, except one that is being uploaded."""
        run_dir = self._job.config.run_dir
        try:
            delete_old_checkpoints(run_dir, self._coordinator, self._copier.release)
        except OSError as error:
            log.warning("Could not delete an old checkpoint: %s", error)
