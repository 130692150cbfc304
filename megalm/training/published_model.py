"""Scoring the model in `train.init_from` with its own tokenizer, for a run that has another.

Such a run's step 0 is already worse than that model, as its new embeddings are untrained. So only
this score shows whether the run has helped.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from megalm.config import RunConfig
from megalm.evaluation.evaluator import ParallelEvaluator
from megalm.evaluation.tasks.scorer import TaskScorer
from megalm.evaluation.tasks.suite import TaskSuite
from megalm.family.base import Family, build_family, family_class
from megalm.inference.stages import load_stages
from megalm.nn import Batch
from megalm.pretrained.initial_weights import InitialModel
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.watchdog import Watchdog
from megalm.training.data.loader import Collate, Loader
from megalm.training.metrics.reporter import bits_per_byte_by_source
from megalm.training.metrics.sinks import Metrics
from megalm.training.prepare import Job

log = logging.getLogger(__name__)

# The model reads at most this many times the run's `data.seq_length` at once, which bounds memory.
_MAX_LENGTH_FACTOR = 4


def score_published_model(
    job: Job,
    groups: ProcessGroupCollection,
    suite: TaskSuite | None,
    coordinator: Coordinator,
    watchdog: Watchdog,
) -> Metrics:
    """Return the initial model's metrics on the tasks, and on the run's validation text.

    They are empty unless the job scores its start and changes the vocabulary of a causal model.
    The model is built in the run's layout, and freed before this returns. Collective.
    """
    initial = job.initial_model
    if not (job.scores_start and job.config.model.causal and initial and initial.tokenizer):
        return {}
    if initial.tokenizer.pieces == job.tokenizer.pieces:
        return {}
    family = build_family(_published_config(job, initial), initial.tokenizer)
    retokenize = family.retokenizer_from(job.family) if job.datasets.validation else None
    if retokenize is None and not job.config.eval.tasks:
        return {}

    log.info("Scoring %s with its own tokenizer", job.config.train.init_from)
    precision = "bf16" if job.config.train.precision == "fp8" else job.config.train.precision
    stages = load_stages(initial.weights, job.layout, groups, precision)
    watchdog.tick()
    evaluator = ParallelEvaluator(family, stages, job.layout, groups)
    metrics: Metrics = {}
    if retokenize and job.datasets.validation:
        validation = job.datasets.validation
        loader = Loader(job, groups.dp.rank(), _retokenizing_collate(family, retokenize))
        steps = watchdog.ticking(loader.evaluation_batches(validation))
        evaluation = evaluator.evaluate(steps, [source.name for source in validation.components])
        metrics["published_bits_per_byte"] = evaluation.scores.bits_per_byte
        metrics["published_bits_per_byte_by_source"] = bits_per_byte_by_source(evaluation)
    if job.config.eval.tasks:
        with watchdog.paused():
            scorer = TaskScorer(suite, family, coordinator, initial.weights.trained_positions)
        answers = scorer.answer(evaluator, watchdog.tick)
        with watchdog.paused():
            metrics["published_tasks"] = coordinator.run_on_rank0(lambda: scorer.scores(answers))

    del stages, evaluator
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    return metrics


def _published_config(job: Job, initial: InitialModel) -> RunConfig:
    """Return the initial model's own config, in the run's layout."""
    assert initial.tokenizer
    own = initial.weights.config
    run = job.config
    end_token = own.data.end_token
    if end_token is None:
        family = family_class(own.model)
        end_token = family.default_end_token(own.model, initial.tokenizer, [], None)
    length = min(own.data.seq_length, _MAX_LENGTH_FACTOR * run.data.seq_length)
    config = own.with_changes(
        data=own.data.with_changes(end_token=end_token, seq_length=length),
        parallel=run.parallel.with_changes(overlap=False),
    )
    return config.with_train(micro_batch_size=run.train.micro_batch_size)


def _retokenizing_collate(family: Family[Any, Any], retokenize: Callable[[Any], Any]) -> Collate:
    """Return a function that makes batches for `family` out of the run's samples."""

    def collate(micro_batches: Sequence[Sequence[Any]]) -> list[Batch]:
        retokenized = [list(map(retokenize, samples)) for samples in micro_batches]
        # The text may take many more tokens now, and a batch has room only for so many samples.
        most_tokens = max(sum(len(sample.ids) for sample in samples) for samples in retokenized)
        full_samples = most_tokens // family.config.data.seq_length + 1
        roomy_family = family.for_phase(family.config.with_train(micro_batch_size=full_samples))
        return roomy_family.collate(retokenized)

    return collate
