"""The training loop."""

import logging
from contextlib import closing

from megalm.backends.choice import why_not_engine
from megalm.checkpoint.folder import Progress
from megalm.config import Layout, RunConfig
from megalm.models.scores import Scores
from megalm.plan.schedule import misfits
from megalm.runtime import launch
from megalm.runtime.devices import device_name
from megalm.runtime.groups import process_groups, require_agreement
from megalm.training.datasets import log_datasets
from megalm.training.divergence import Divergence, lag
from megalm.training.loader import Loader
from megalm.training.prepare import Job, prepare
from megalm.training.reporter import Reporter
from megalm.training.saving import describe_run, save_checkpoint
from megalm.training.trainer import Trainer

log = logging.getLogger(__name__)


def run(config: RunConfig, layout: Layout) -> None:
    job = prepare(config, layout)
    train, start = job.config.train, job.resume_from.progress if job.resume_from else Progress()
    last, done = min(train.stop_after or train.most_steps, train.most_steps), start.step
    if done >= last or start.completes(train):
        state = "finished" if start.completes(train) else "at its train.stop_after"
        log.info("%s is already %s (step %d); nothing to do.", config.run_dir, state, done)
        return
    describe_run(job)
    with process_groups(layout) as groups:
        require_agreement(done, "the step to resume from")
        require_agreement(job.tokenizer.fingerprint, "the tokenizer")
        require_agreement(job.datasets.identity, "the training data")
        trainer = Trainer(job, groups)
        _introduce(job, trainer)
        with closing(Reporter(job.config, done)) as reporter:
            _train(job, trainer, Loader(job, groups.dp.rank()), reporter, last)
    if not trainer.progress.updates:
        log.warning(
            "Every update was skipped, as its gradient overflowed, so the weights are unchanged. "
            "Lower optimizer.initial_loss_scale, or use train.precision=bf16."
        )
    if trainer.progress.completes(train):
        log.info("Finished %d steps. The run is in %s", trainer.progress.step, config.run_dir)
    else:
        log.info("Stopped after step %d of %s, as train.stop_after asks.", last, train.steps or "?")


def _train(job: Job, trainer: Trainer, loader: Loader, reporter: Reporter, last: int) -> None:
    config, start = job.config, trainer.progress
    divergence = Divergence()
    for batches in loader.training(job.datasets.train, start.samples, last - start.step):
        result = trainer.step(batches)
        reporter.step(result)
        step, is_complete = result.progress.step, result.progress.completes(config.train)
        is_last = is_complete or step == last
        divergence.check(result, is_last)
        abort = None
        with reporter.clock_stopped():
            if step % config.eval.every == 0 or is_complete:
                scores = _evaluate(job, trainer, loader, reporter)
                divergence.check_evaluation(step, sum(part.loss for part in scores.values()))
                if "eval" in scores and not is_complete:
                    abort = lag(config.eval, result.progress, scores["eval"].loss)
            if result.loss_is_finite and (step % config.checkpoint.every == 0 or is_last or abort):
                save_checkpoint(job, trainer)
        if abort:
            raise abort
        if is_last:
            break


def _evaluate(job: Job, trainer: Trainer, loader: Loader, reporter: Reporter) -> dict[str, Scores]:
    step, parts = trainer.progress.step, {"eval": job.datasets.validation}
    if trainer.progress.completes(job.config.train):
        parts["test"] = job.datasets.test
    scores = {name: trainer.evaluate(loader.evaluation(d)) for name, d in parts.items() if d}
    if scores:
        reporter.evaluation(step, scores)
    return scores


def _introduce(job: Job, trainer: Trainer) -> None:
    train, start = job.config.train, trainer.progress
    kernels = job.kernels.describe()
    if train.kernels == "auto" and job.kernels.name != "te":
        kernels += f" (not Transformer Engine: {why_not_engine()})"
    log.info("Model: %s, %s parameters", job.config.model.family, f"{trainer.parameter_count():,}")
    log.info("Layout: %d x %s; %s", launch.world_size(), device_name(), job.layout)
    log.info("Kernels: %s; %s", kernels, train.precision)
    log.info("Optimizer: %s", trainer.optimizer.describe())
    log_datasets(job.datasets, job.config, start)
    for warning in misfits(job.config):
        log.warning("%s", warning)
    if job.resume_from:
        log.info("Resuming from %s", job.resume_from.folder)
    elif job.init_from:
        log.info("Starting from the weights of %s", job.init_from.folder)
