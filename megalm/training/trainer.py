"""The training loop: step, report, evaluate and save, until there is a reason to end."""

import gc
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, pairwise
from typing import Any

import torch
import torch.distributed as dist

from megalm.config.progress import Progress
from megalm.config.timeline import progress_through_skipped_steps
from megalm.data.sampling.mixture import Mixture
from megalm.errors import TrainingError
from megalm.evaluation.results import Evaluation
from megalm.evaluation.tasks.scorer import TaskScorer
from megalm.nn import Batch
from megalm.runtime.watchdog import Watchdog
from megalm.training.checkpointer import Checkpointer
from megalm.training.data.data_order import record_data_order
from megalm.training.data.datasets import log_training_data
from megalm.training.data.loader import Loader
from megalm.training.faults.divergence import DivergenceMonitor, abort_error, check_run_learnt
from megalm.training.faults.stopper import TIME_LIMIT, Stopper
from megalm.training.metrics.profiler import Profiler
from megalm.training.metrics.reporter import Reporter
from megalm.training.metrics.sinks import Metrics
from megalm.training.prepare import Job
from megalm.training.resume.compatibility import changes_between
from megalm.training.train_module import StepResult, TrainModule
from megalm.training.user_step import Step, gather_requests

log = logging.getLogger(__name__)

STOPPED_BY_SCRIPT = "the script"  # as a value of `Trainer.stop_reason`


class Trainer:
    """The loop of one job. Every rank runs it, and all ranks take the same decisions.

    `steps` is the loop, and `TrainModule.step` is the work of one step. With `yields_steps`, a
    user's script gets each finished step, as in `megalm.open_run`.
    """

    def __init__(
        self,
        job: Job,
        train_module: TrainModule,
        *,
        data_rank: int,
        reporter: Reporter,
        checkpointer: Checkpointer,
        stopper: Stopper,
        watchdog: Watchdog,
        profiler: Profiler,
        yields_steps: bool,
        published_metrics: Metrics,
        task_scorer: TaskScorer | None,
    ) -> None:
        """`published_metrics` are from `score_published_model`, and are logged with step 0."""
        self._published_metrics = published_metrics
        self._task_scorer = task_scorer
        self._job = job
        self._config = job.config
        self._train_module = train_module
        self._data_rank = data_rank
        self._reporter = reporter
        self._checkpointer = checkpointer
        self._stopper = stopper
        self._watchdog = watchdog
        self._profiler = profiler
        self._yields_steps = yields_steps

        self._first_step = train_module.progress.step + 1  # of this job
        # A copy of `job` with the config, layout and data of the current phase.
        self._job_in_phase = job.in_phase(train_module.progress)
        self._divergence = DivergenceMonitor(job.config.model.vocabulary)
        self._last_good_batches: list[Batch] | None = None  # of the last step without a spike
        self._validation_loss: float | None = None  # if the current step was evaluated
        self._is_save_due = False
        self._hours_at_last_save = train_module.progress.hours

        self.stop_reason: str | None = None  # a signal's name, `TIME_LIMIT` or `STOPPED_BY_SCRIPT`
        self._abort_error: TrainingError | None = None  # raised once the last step is saved
        self._has_script_left = False  # whether this rank's script has left its `with` block
        self._has_finished = False  # whether the loop has ended well, with its last step saved

    def steps(self) -> Iterator[Step]:
        """Train until the job ends. This yields each step only if a script asked for them."""
        if self._job.scores_start:
            self._evaluate_start()
        for batches, next_batches in self._training_batches():
            result = self._train_step(batches, next_batches)
            metrics = self._reporter.report_step(result, needs_metrics=self._yields_steps)
            self._divergence.check_step(result)
            check_run_learnt(result.progress, self._config)
            metrics |= self._evaluate_if_due(result.progress)
            if self._yields_steps:
                yield from self._yield_to_script(result.progress.step, metrics)
            if self._should_end(result.progress):
                self._check_last_weights(result.progress, batches)
                break
            self._save_if_due(result, batches)
        self._save_last_step()

    @contextmanager
    def open_loop(self) -> Iterator[Iterator[Step]]:
        """Yield an iterator over `steps`, and run what is left of the loop when the block ends.

        For `megalm.train`, whose block is empty, that is the whole loop. If a script has left its
        own loop early, the step that it was at becomes the job's last, and is saved. Raise
        `TrainingError` if the script caught an error of the loop and went on.
        """
        steps: Any = self.steps()
        try:
            # A script's own generator that is closed inside the block acts as a `break`.
            with suppress(GeneratorExit):
                yield chain(steps)  # `chain` has no `close`, so the script cannot end the loop
        except (Exception, SystemExit):
            # If the loop is paused at its `yield`, it is the script that failed. An earlier step's
            # save may then still be under way.
            if steps.gi_suspended:
                self._checkpointer.finish()
            raise
        self._has_script_left = True
        for _ in steps:  # runs the rest of the loop
            pass
        if not self._has_finished:
            raise TrainingError("The script went on after the loop had failed.")

    # One step

    def _train_step(self, batches: list[Batch], next_batches: list[Batch] | None) -> StepResult:
        """Take one step, under the profiler if it is one of `log.profile_steps`."""
        step = self._train_module.progress.step + 1
        self._profiler.before_step(step)
        result = self._train_module.step(batches, next_batches)
        if step == self._first_step and torch.cuda.is_available():
            # Otherwise each garbage collection walks the compiler's objects, while all ranks wait.
            gc.freeze()
        self._settle_pending_save(result, batches)
        if self._profiler.is_last_step(step):
            with self._reporter.clock_stopped():
                self._profiler.close()
        return result

    def _yield_to_script(self, step_number: int, metrics: Metrics) -> Iterator[Step]:
        """Yield a finished step to the user's script, and then do what any rank's script asked."""
        self._train_module.expose_weights()
        stages = self._train_module.models
        model = stages[0] if len(stages) == 1 else torch.nn.ModuleList(stages)
        step = Step(step_number, metrics, model)
        with self._reporter.clock_stopped():
            self._watchdog.tick()
            yield step
            if self._has_script_left:
                step.stop()
            requests = gather_requests(step, self._stopper.vote_group)
        if requests.values_to_log:
            self._reporter.write(step_number, requests.values_to_log)
        if requests.should_save:
            self._is_save_due = True
        if requests.should_stop:
            self.stop_reason = STOPPED_BY_SCRIPT

    # Evaluating

    def _evaluate_start(self) -> None:
        """Score and log the initial weights. No decision of the run depends on the result."""
        validation = self._job.datasets.validation
        with self._reporter.clock_stopped():
            evaluations = {"eval": self._evaluate(validation)} if validation else {}
            other_metrics = self._published_metrics | self._score_tasks()
            progress = self._train_module.progress
            self._reporter.report_evaluations(progress, evaluations, other_metrics)

    def _evaluate_if_due(self, progress: Progress) -> Metrics:
        """Score the validation data and tasks every `eval.every` steps, and test data at the end.

        Return the metrics that were logged, which are empty if nothing was scored. Raise
        `TrainingError` if a loss is not finite. A validation loss above `eval.abort_above` sets
        `_abort_error`, which makes this step the job's last.
        """
        self._validation_loss = None
        is_complete = progress.has_reached_end(self._config.train)
        if not is_complete and progress.step % self._config.eval.every != 0:
            return {}

        datasets = self._job.datasets
        evaluations = {}  # by the prefix of their metrics
        with self._reporter.clock_stopped():
            if datasets.validation:
                evaluations["eval"] = self._evaluate(datasets.validation)
            if datasets.test and is_complete:
                evaluations["test"] = self._evaluate(datasets.test)
            metrics = self._reporter.report_evaluations(progress, evaluations, self._score_tasks())

        for evaluation in evaluations.values():
            self._divergence.check_evaluation(progress.step, evaluation.loss)
        if "eval" in evaluations:
            self._validation_loss = evaluations["eval"].loss
            if not is_complete:
                self._abort_error = abort_error(self._config.eval, progress, self._validation_loss)
        return metrics

    def _evaluate(self, held_out: Mixture[Any]) -> Evaluation:
        """Score held-out data, always at the first phase's length, batch size and masking rate."""
        steps = Loader(self._job, self._data_rank).evaluation_batches(held_out)
        sources = [component.name for component in held_out.components]
        return self._train_module.evaluator.evaluate(self._watchdog.ticking(steps), sources)

    def _score_tasks(self) -> Metrics:
        """Return the metrics of `eval.tasks`, on all ranks."""
        if self._task_scorer is None:
            return {}
        answers = self._task_scorer.answer(self._train_module.evaluator, self._watchdog.tick)
        with self._watchdog.paused():  # lm-eval's metrics may take any time, on rank 0
            scores = [self._task_scorer.scores(answers)]
            if self._stopper.vote_group is not None:  # a save may be using the coordinator
                dist.broadcast_object_list(scores, src=0, group=self._stopper.vote_group)
        return {"tasks": scores[0]} if scores[0] else {}

    # Saving

    def _settle_pending_save(self, result: StepResult, batches: list[Batch]) -> None:
        """Commit or discard the checkpoint that is being written, and note if another is due.

        A step's loss is that of the weights before its update, which are those that the step before
        saved. So a checkpoint is committed only once the next step has shown no loss spike.
        """
        is_spike = self._divergence.is_spike(result.scores.loss)
        if not is_spike:
            self._last_good_batches = batches
        was_discarded = self._checkpointer.commit_or_discard(is_good=not is_spike)
        if was_discarded or self._is_time_to_save(result.progress):
            self._is_save_due = True

    def _is_time_to_save(self, progress: Progress) -> bool:
        """Return whether `checkpoint.every` or `checkpoint.every_minutes` asks for a save."""
        settings = self._config.checkpoint
        if progress.step % settings.every == 0:
            return True
        minutes = 60 * (progress.hours - self._hours_at_last_save)  # rank 0's, so all ranks agree
        return settings.every_minutes is not None and minutes >= settings.every_minutes

    def _save_if_due(self, result: StepResult, batches: list[Batch]) -> None:
        """Begin a save in the background, if one is due.

        If this step had a loss spike or an overflow, nothing is saved, and the save stays due.
        """
        had_overflow = result.grad_norm is None
        # Without a spike, `_settle_pending_save` has just made these the last good batches.
        had_spike = batches is not self._last_good_batches
        if not self._is_save_due or had_overflow or had_spike:
            return
        with self._reporter.clock_stopped():
            self._checkpointer.start_save(
                self._train_module, self._job_in_phase, self._validation_loss
            )
        self._is_save_due = False
        self._hours_at_last_save = result.progress.hours

    # Ending

    def _should_end(self, progress: Progress) -> bool:
        """Return whether this is the job's last step: the run is done, or something stops it."""
        self._watchdog.tick()
        # The ranks vote on signals and the time limit in every step, so this call comes first.
        if self._stopper.should_stop(self._checkpointer.longest_seconds):
            return True
        train = self._config.train
        if progress.has_reached_end(train) or progress.step == train.last_step:
            return True
        return self.stop_reason is not None or self._abort_error is not None

    def _check_last_weights(self, progress: Progress, batches: list[Batch]) -> None:
        """Raise `TrainingError` if the last update ruined the weights, before they are saved.

        No further step will show their loss, so they are scored on batches that gave no spike.
        """
        known_batches = self._last_good_batches or batches
        evaluation = self._train_module.evaluator.evaluate([known_batches])
        self._divergence.check_last_weights(progress.step, evaluation.loss)

    def _save_last_step(self) -> None:
        """Note why the job ends, save its last step, and wait until that checkpoint is complete.

        Then raise `TrainingError` if the save failed, or if `eval.abort_above` has ended the job.
        """
        reason = self._stopper.final_reason()
        # A signal outranks the script's own stop, but the time limit does not.
        if reason and not (reason == TIME_LIMIT and self.stop_reason):
            self.stop_reason = reason
        self._checkpointer.start_save(self._train_module, self._job_in_phase, self._validation_loss)
        self._checkpointer.commit_or_discard(is_good=True)
        self._watchdog.tick()
        self._checkpointer.finish()
        if self._abort_error:
            raise self._abort_error
        self._has_finished = True

    # Batches and phases

    def _training_batches(self) -> Iterator[tuple[list[Batch], list[Batch] | None]]:
        """Yield each step's micro-batches, paired with those that the loader gives next.

        One loader serves until the phase or the batch size changes, or `train.skip_steps` begins.
        The second item is None if the loader has no more. It only lets work begin early, and is
        dropped if the loader is replaced.
        """
        record_data_order(self._job, self._job_in_phase, self._train_module.progress)
        while True:
            self._skip_steps_if_due()
            self._train_module.enter_phase(self._job_in_phase.config)
            loader_progress = self._train_module.progress
            yield from self._batches_until_settings_change(loader_progress)
            self._change_phase(loader_progress)

    def _skip_steps_if_due(self) -> None:
        """Pass over the samples of `train.skip_steps`, through each phase that those steps span."""
        for progress in progress_through_skipped_steps(self._config, self._train_module.progress):
            self._job_in_phase = self._job.in_phase(progress, self._job_in_phase)
            self._train_module.progress = progress

    def _batches_until_settings_change(
        self, first: Progress
    ) -> Iterator[tuple[list[Batch], list[Batch] | None]]:
        """Yield the pairs of `_training_batches` from one new loader, which begins after `first`.

        Stop when the phase or the batch size differs from that at `first`, or when
        `train.skip_steps` begins.
        """
        loader = Loader(self._job_in_phase, self._data_rank)
        steps_left = self._config.train.last_step - first.step
        loaded = loader.training_batches(
            self._job_in_phase.datasets.train, first.samples, steps_left
        )
        steps = self._watchdog.ticking(self._timing_waits(loaded))
        for batches, next_batches in pairwise(chain(steps, [None])):
            assert batches is not None  # the None at the end is only ever `next_batches`
            yield batches, next_batches
            progress = self._train_module.progress
            if self._phase_and_ramp(progress) != self._phase_and_ramp(first):
                return
            if progress_through_skipped_steps(self._config, progress):
                return

    def _phase_and_ramp(self, progress: Progress) -> tuple[int, int | None]:
        """Return the next step's phase number, and its batch size if that is still ramping up."""
        return self._config.phase_number(progress), self._config.ramp_batch_size(progress.samples)

    def _change_phase(self, earlier: Progress) -> None:
        """Take up the next step's settings and data, and log how they differ from `earlier`'s.

        This runs whenever a loader is replaced, so the phase may be the same as at `earlier`. If it
        is a new one, its data is recorded, and the detection of loss spikes begins afresh.
        """
        progress = self._train_module.progress
        old_job = self._job_in_phase
        self._job_in_phase = self._job.in_phase(progress, old_job)
        changes = changes_between(old_job.config, self._job_in_phase.config)
        if changes:
            log.info("From step %d on: %s", progress.step + 1, "; ".join(changes))
        if self._config.phase_number(progress) != self._config.phase_number(earlier):
            record_data_order(self._job, self._job_in_phase, progress)
            log_training_data(self._job_in_phase.datasets.train, self._config, progress)
            # Other data may well have a higher loss, which is then no spike.
            self._divergence = DivergenceMonitor(self._config.model.vocabulary)
            self._last_good_batches = None

    def _timing_waits(self, steps: Iterable[list[Batch]]) -> Iterator[list[Batch]]:
        """Yield the loader's batches, and record how long each was waited for."""
        asked_time = time.perf_counter()
        for batches in steps:
            seconds = time.perf_counter() - asked_time
            self._reporter.add_data_wait(seconds)
            self._train_module.straggler_timer.add_data_wait(seconds)
            yield batches
            asked_time = time.perf_counter()
