"""The training loop: steps, evaluations and saves, until there is a reason to end."""

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

from megalm.family.base import Batch
from megalm.runtime.watchdog import Watchdog
from megalm.training.faults.divergence import Divergence, check_updated, lag
from megalm.training.faults.stopping import Stopper
from megalm.training.loader import Loader
from megalm.training.metrics.profiling import Profiler
from megalm.training.metrics.reporter import Reporter
from megalm.training.prepare import Job
from megalm.training.resume.saving import Saver
from megalm.training.trainer import Trainer


@dataclass(frozen=True)
class Loop:
    job: Job
    trainer: Trainer
    loader: Loader
    reporter: Reporter
    saver: Saver
    stopper: Stopper
    watchdog: Watchdog
    profiler: Profiler

    def train(self, last: int) -> str | None:
        """Up to that step. Returns what interrupted it, if anything did."""
        config, start, saver = self.job.config, self.trainer.progress, self.saver
        divergence, is_due = Divergence(config.model.vocab_size or 1), False
        sound_batches = None
        steps = self.loader.training(
            self.job.datasets.train, start.samples, last - start.step, start.step
        )
        for batches, upcoming in pairwise(chain(self._watched(self.reporter.timed(steps)), [None])):
            assert batches is not None
            self.profiler.before(self.trainer.progress.step + 1)
            result = self.trainer.step(batches, upcoming)
            if result.progress.step == start.step + 1:
                gc.freeze()  # else collections walk the compiler's objects, and all ranks wait
            step, is_complete = result.progress.step, result.progress.completes(config.train)
            # A step's loss is of the weights before its update, which a save may be holding.
            is_sound = divergence.is_sound(result.scores.loss)
            sound_batches = batches if is_sound else sound_batches
            is_due |= saver.judge(is_sound) or step % config.checkpoint.every == 0
            self.reporter.step(result)
            divergence.check(result)
            check_updated(result.progress, config)
            if self.profiler.ends_at(step):
                with self.reporter.clock_stopped():
                    self.profiler.close()
            loss = abort = None
            if step % config.eval.every == 0 or is_complete:
                with self.reporter.clock_stopped():
                    loss = self._evaluate(divergence)
            if loss is not None and not is_complete:
                abort = lag(config.eval, result.progress, loss)
            self.watchdog.tick()
            interruption = self.stopper.reason(saver.longest_seconds)
            if is_complete or step == last or abort or interruption:
                divergence.check_last(step, self.trainer.evaluate([sound_batches or batches]).loss)
                break
            if is_due and is_sound and result.grad_norm is not None:
                with self.reporter.clock_stopped():
                    saver.start(self.trainer, loss)
                is_due = False
        interruption = self.stopper.last_reason()
        saver.start(self.trainer, loss)
        saver.judge(is_sound=True)
        self.watchdog.tick()
        saver.finish()
        if abort:
            raise abort
        return interruption

    def _evaluate(self, divergence: Divergence) -> float | None:
        """Report each part's scores, and return the validation loss."""
        progress, parts = self.trainer.progress, {"eval": self.job.datasets.validation}
        if progress.completes(self.job.config.train):
            parts["test"] = self.job.datasets.test
        scores = {
            name: self.trainer.evaluate(self._watched(self.loader.evaluation(data)))
            for name, data in parts.items()
            if data
        }
        if scores:
            self.reporter.evaluation(progress.step, scores)
        divergence.check_evaluation(progress.step, sum(part.loss for part in scores.values()))
        return scores["eval"].loss if "eval" in scores else None

    def _watched(self, steps: Iterable[list[Batch]]) -> Iterator[list[Batch]]:
        for batches in steps:
            self.watchdog.tick()
            yield batches
