"""One job of a run, from joining the other ranks to its last message.

`open_job` does all that surrounds the loop: it claims the run folder, prepares the job, builds the
`Trainer`, and records how the job ended.
"""

import gc
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

import torch

from megalm.checkpoint.copies import RemoteCopies
from megalm.config import Layout, RunConfig
from megalm.config.progress import Progress
from megalm.config.timeline import unreached_phase_warnings
from megalm.errors import TrainingError
from megalm.evaluation.tables import before_and_after
from megalm.evaluation.tasks.scorer import TaskScorer, load_suite
from megalm.evaluation.tasks.suite import TaskSuite
from megalm.kernels.choice import why_no_graphs
from megalm.optim.lr_schedule import short_run_warnings
from megalm.parallel.groups import process_groups, require_agreement
from megalm.plan.memory import memory_remedies
from megalm.run_files import read_metrics, read_starts, read_status
from megalm.runtime import launch
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.devices import device_name
from megalm.runtime.watchdog import Watchdog
from megalm.training.checkpointer import CheckpointCopier, Checkpointer
from megalm.training.data.datasets import log_datasets
from megalm.training.export_at_end import check_export, export_last_step
from megalm.training.faults.divergence import RunAborted, abort_error, check_run_learnt
from megalm.training.faults.stopper import TIME_LIMIT, Stopper
from megalm.training.kernel_selection.selection import with_checked_kernels
from megalm.training.metrics.profiler import Profiler
from megalm.training.metrics.reporter import Reporter
from megalm.training.metrics.sinks import Sink, WeightsAndBiases
from megalm.training.prepare import Job, prepare
from megalm.training.published_model import score_published_model
from megalm.training.resume import run_folder
from megalm.training.resume.compatibility import check_finished_run_matches, describe_changes
from megalm.training.resume.resume_point import choose_resume_point, set_aside_later_checkpoints
from megalm.training.resume.run_folder import set_status
from megalm.training.train_module import TrainModule
from megalm.training.trainer import STOPPED_BY_SCRIPT, Trainer
from megalm.training.user_step import Step

log = logging.getLogger(__name__)


class _JobServices(NamedTuple):
    """The helpers that exist for the whole job, also before there is any process group."""

    coordinator: Coordinator
    stopper: Stopper
    watchdog: Watchdog
    copier: CheckpointCopier
    suite: TaskSuite | None  # on rank 0 of a run with `eval.tasks`


@contextmanager
def open_job(config: RunConfig, layout: Layout, yields_steps: bool) -> Iterator[Iterator[Step]]:
    """Begin or resume a run, and yield an iterator over the job's steps. Collective.

    Without `yields_steps` the iterator is not meant to be used, and the whole job runs as the block
    ends. With `yields_steps`, a script takes the steps, and the job ends after the last step that
    the script took.

    The iterator is empty for a run that has no step left. After the block, a finished run is
    exported if `export.at_end` is set, and a job that a signal stopped raises `SystemExit(0)`.
    """
    minutes = config.run.timeout_minutes
    stopper = Stopper(config.run)
    coordinator = Coordinator.for_all_ranks(minutes)
    watchdog = Watchdog(coordinator, minutes)
    copy_url = config.checkpoint.copy_to
    copies = RemoteCopies(copy_url, minutes) if copy_url else None
    with (
        closing(coordinator),
        watchdog.watching(),
        _explaining_out_of_memory(config, layout),
        run_folder.claim_run_folder(config.run_dir, coordinator),
        _copying_checkpoints(copies, watchdog) as copier,
    ):
        with watchdog.paused():
            resume_point = choose_resume_point(config, copies, coordinator)
            checkpoint = resume_point.checkpoint
            resumes = bool(checkpoint) and not resume_point.is_of_another_run
            coordinator.run_on_rank0(lambda: run_folder.check_nothing_overwritten(config, resumes))
            suite = load_suite(config, coordinator) if config.eval.tasks else None
            job = prepare(config, layout, checkpoint, coordinator, resume_point.is_of_another_run)
            _check_ranks_agree(job, coordinator)
            coordinator.run_on_rank0(lambda: check_export(job))

        def take_over_run_folder() -> None:
            """Make the first changes to the run folder, once nothing can refuse the job."""
            with watchdog.paused():
                coordinator.run_on_rank0(
                    lambda: set_aside_later_checkpoints(config, resume_point, copies)
                )
            if job.checkpoint_of_this_run:  # the last job may have ended before it copied this one
                copier.add(job.checkpoint_of_this_run.folder)

        stop_reason = None
        if job.resume_from is None or _has_steps_left(job.resume_from.progress, job.config):
            _check_not_aborted(job, copier)
            services = _JobServices(coordinator, stopper, watchdog, copier, suite)
            with (
                _open_trainer(job, services, take_over_run_folder, yields_steps) as trainer,
                trainer.open_loop() as steps,
            ):
                yield steps
            stop_reason = trainer.stop_reason
        else:
            check_finished_run_matches(job.resume_from, job.config, job.datasets)
            check_run_learnt(job.resume_from.progress, job.config)
            take_over_run_folder()
            _conclude_without_steps(job.resume_from.progress, job.config)
            yield iter(())

    if config.export.at_end and launch.rank() == 0 and read_status(config.run_dir) == "finished":
        export_last_step(config)
    if stop_reason not in (None, TIME_LIMIT, STOPPED_BY_SCRIPT):
        raise SystemExit(0)  # it was a signal, which is meant for the whole program


@contextmanager
def _copying_checkpoints(
    copies: RemoteCopies | None, watchdog: Watchdog
) -> Iterator[CheckpointCopier]:
    """Yield the job's copier, and wait for its uploads if all ranks leave the block together.

    After any other error, the wait could hang on a rank that is stuck or gone.
    """
    with closing(CheckpointCopier(copies)) as copier:
        try:
            yield copier
        except RunAborted:
            # A failed upload has been logged, and must not hide why the run has ended.
            with watchdog.paused(), suppress(TrainingError):
                copier.finish()
            raise
        with watchdog.paused():
            copier.finish()


@contextmanager
def _open_trainer(
    job: Job, services: _JobServices, take_over_run_folder: Callable[[], None], yields_steps: bool
) -> Iterator[Trainer]:
    """Form the process groups, build the model and yield the loop. Then record how it ended."""
    coordinator, stopper, watchdog, copier, suite = services
    with (
        stopper.listening(),
        process_groups(job.layout, job.config.run.timeout_minutes) as groups,
        ExitStack() as cleanup,
    ):
        job = with_checked_kernels(job, groups, coordinator, watchdog.tick)
        cleanup.callback(job.kernels.close)
        if torch.cuda.is_available():
            cleanup.callback(gc.unfreeze)  # undoes the `gc.freeze` after the first step
        watchdog.tick()
        task_scorer = None
        if job.config.eval.tasks:
            with watchdog.paused():
                # This is what the finished model's export will have.
                positions = max(job.initial_trained_positions, job.config.longest_sequence)
                has_fixed_size = job.kernels.overlaps_tp_comm
                task_scorer = TaskScorer(
                    suite, job.family, coordinator, positions, has_fixed_size=has_fixed_size
                )
        # This comes first, so that the device never holds both models.
        published_metrics = score_published_model(job, groups, suite, coordinator, watchdog)
        train_module = TrainModule(job, groups)
        watchdog.tick()

        # W&B may refuse the job, so it is opened before anything in the run folder changes.
        remote_sinks: list[Sink] = []

        def open_remote_sinks() -> None:
            if job.config.log.wandb_project:
                remote_sinks.append(cleanup.enter_context(closing(WeightsAndBiases(job.config))))

        with watchdog.paused():
            coordinator.run_on_rank0(open_remote_sinks)
        take_over_run_folder()
        with watchdog.paused():
            coordinator.run_on_rank0(lambda: run_folder.write_config_and_tokenizer(job))
        set_status(job.config.run_dir, "started")
        _log_introduction(job, train_module)
        run_folder.record_job(job, train_module.progress.step)

        # A run that begins again without a checkpoint keeps no metrics, not even of its start.
        last_kept_step = train_module.progress.step if job.checkpoint_of_this_run else -1
        with (
            closing(Reporter(job.config, last_kept_step, remote_sinks)) as reporter,
            Checkpointer(job, coordinator, watchdog, copier) as checkpointer,
            closing(Profiler(job.config)) as profiler,
            stopper.voting(),
        ):
            trainer = Trainer(
                job,
                train_module,
                data_rank=groups.dp.rank(),
                reporter=reporter,
                checkpointer=checkpointer,
                stopper=stopper,
                watchdog=watchdog,
                profiler=profiler,
                yields_steps=yields_steps,
                published_metrics=published_metrics,
                task_scorer=task_scorer,
            )
            yield trainer
        _log_before_and_after(job.config)
        _conclude(job.config, train_module.progress, trainer.stop_reason)


def _check_ranks_agree(job: Job, coordinator: Coordinator) -> None:
    """Raise `UserError` unless all ranks have the same tokenizer, data and kernel sets."""
    require_agreement(coordinator, job.tokenizer.fingerprint, "the tokenizer")
    require_agreement(coordinator, job.datasets.identity, "the training data")
    require_agreement(coordinator, job.datasets.held_out_identity, "the held-out data")
    kernel_labels = [[kernels.label for kernels in tier] for tier in job.kernel_candidates]
    require_agreement(coordinator, kernel_labels, "their kernels")


def _check_not_aborted(job: Job, copier: CheckpointCopier) -> None:
    """Raise `RunAborted` if the job resumes a checkpoint at which `eval.abort_above` ends the run.

    A requeued job would otherwise train on to the next evaluation, again and again.
    """
    checkpoint = job.checkpoint_of_this_run
    if checkpoint is None or checkpoint.validation_loss is None:
        return
    error = abort_error(job.config.eval, checkpoint.progress, checkpoint.validation_loss)
    if error:
        copier.add(checkpoint.folder)  # the last job may have failed to copy it
        raise error


def _has_steps_left(progress: Progress, config: RunConfig) -> bool:
    return progress.step < config.train.last_step and not progress.has_reached_end(config.train)


def _log_introduction(job: Job, train_module: TrainModule) -> None:
    """Log the model, layout, kernels, optimizer and data, and where the weights come from."""
    config = job.config
    parameters = train_module.parameter_count()
    log.info("Model: %s, %s parameters", config.model.family, f"{parameters:,}")
    log.info("Layout: %d x %s; %s", launch.world_size(), device_name(), job.layout)
    kernels = job.kernels.describe()
    log.info("Kernels: %s (%s); %s", kernels, job.kernel_choice.reason, config.train.precision)
    _log_cuda_graphs(job)
    _warn_of_one_cuda_queue(job.layout)
    log.info("Optimizer: %s", train_module.optimizer.describe())
    log_datasets(job.datasets, config, train_module.progress)
    for warning in short_run_warnings(config) + unreached_phase_warnings(config):
        log.warning("%s", warning)
    _log_origin_of_weights(job)


def _log_cuda_graphs(job: Job) -> None:
    """Log whether the run has CUDA graphs. Their lack is a warning if the config asks for them."""
    obstacle = why_no_graphs(job.config, job.layout, job.kernels) or "they failed their check"
    if job.kernel_choice.graphs:
        log.info("CUDA graphs: one for each shape of micro-batch")
    elif job.config.train.cuda_graphs:
        log.warning("There are no CUDA graphs in this run: %s.", obstacle)
    elif torch.cuda.is_available():
        log.info("CUDA graphs: none, as %s", obstacle)


def _warn_of_one_cuda_queue(layout: Layout) -> None:
    """Warn if the environment keeps FSDP from overlapping, as Megatron's launch scripts do."""
    if layout.fsdp > 1 and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        log.warning(
            "CUDA_DEVICE_MAX_CONNECTIONS is 1, so FSDP's exchanges may hold up the computation. "
            "Unset it for this run."
        )


def _log_origin_of_weights(job: Job) -> None:
    if job.resume_from:
        verb = "Annealing" if job.begins_anneal else "Resuming"
        log.info("%s from %s", verb, job.resume_from.folder)
        for change in describe_changes(job.resume_from, job.config):
            log.info("  %s", change)
    elif job.initial_weights:
        log.info("Starting from the weights of %s", job.config.train.init_from)
        missing_keys = job.initial_weights.missing_keys
        if missing_keys:
            log.info("  It lacks these, which start at random: %s", ", ".join(missing_keys))


def _log_before_and_after(config: RunConfig) -> None:
    """Log each source's score at the run's start and now, if its start was scored by any job."""
    if launch.rank() != 0:
        return
    start_step = config.anneal.after_step or 0
    first_line = next(read_metrics(config.run_dir), None)
    if first_line is None or first_line["step"] != start_step:
        return
    jobs = list(read_starts(config.run_dir))
    table = before_and_after(read_metrics(config.run_dir), jobs, start_step)
    for line in table.lines() if table else ():
        log.info("%s", line)


def _conclude(config: RunConfig, progress: Progress, stop_reason: str | None) -> None:
    """Write the run's status, and log why the job has ended."""
    last_step = f"step {progress.step} of {config.train.steps or '?'}"
    if not progress.updates:
        log.warning("Every update so far was skipped, as its gradient overflowed.")
    if progress.has_reached_end(config.train):
        set_status(config.run_dir, "finished")
        log.info("Finished %d steps. The run is in %s", progress.step, config.run_dir)
    elif progress.step == config.train.stop_after:
        set_status(config.run_dir, "stopped")
        log.info("Stopped after %s, as train.stop_after asks.", last_step)
    else:
        set_status(config.run_dir, "stopped" if stop_reason == STOPPED_BY_SCRIPT else "interrupted")
        log.info("Stopped by %s after %s. The same command goes on.", stop_reason, last_step)


def _conclude_without_steps(progress: Progress, config: RunConfig) -> None:
    """Write the status of a run that had no step left to take, and log that."""
    is_complete = progress.has_reached_end(config.train)
    set_status(config.run_dir, "finished" if is_complete else "stopped")
    state = "finished" if is_complete else "at its train.stop_after"
    log.info("%s is already %s (step %d); nothing to do.", config.run_dir, state, progress.step)


@contextmanager
def _explaining_out_of_memory(config: RunConfig, layout: Layout) -> Iterator[None]:
    """Turn a lack of host or GPU memory in the block into a `TrainingError` that gives advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise TrainingError(
                f"Rank {launch.rank()} ran out of host memory. `megalm check` shows what the "
                f"model, the length and the batch need. {error}"
            ) from None
        # NCCL, cuBLAS and Transformer Engine allocate for themselves, and raise plain errors.
        is_from_library = re.search("out of memory|ALLOC_FAILED", str(error))
        if not (is_from_library or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise TrainingError(
            f"Rank {launch.rank()} ran out of GPU memory. Try, in this order: "
            f"{'; '.join(memory_remedies(config, layout))}. "
            f"`megalm check` gives each layout's needs. torch says: {error}"
        ) from None
