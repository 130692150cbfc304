"""The evaluator, which scores samples with a model in any layout.

`Evaluator` divides the samples between the replicas and adds up their results. Its two subclasses
say how a micro-batch goes through the model, and how the ranks add a tensor up.

Each micro-batch's fp32 sum is added in float64, where nothing is rounded that a figure would show.
So the results do not depend on which replica scored which micro-batch.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, Protocol, Self

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from megalm.config import Layout
from megalm.evaluation.results import Evaluation, SampleScores
from megalm.family.base import Family
from megalm.kernels.segments import upload
from megalm.nn import NO_TARGET, Batch, Model
from megalm.nn.loss import BatchStatistics, TargetScores
from megalm.parallel.groups import single_rank
from megalm.parallel.pipeline import run_schedule
from megalm.runtime.coordinator import Coordinator
from megalm.runtime.devices import current_device


class Samples(Protocol):
    """A list of a family's samples, or anything that makes them when it is sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: slice, /) -> Sequence[Any]: ...


@dataclass(frozen=True)
class RankRole:
    """A rank's role: which micro-batches it scores, and which figures it adds to the totals."""

    replica: int
    replicas: int
    micro_batches: int  # that go through the model together; a multiple of `pipeline`
    pipeline: int = 1
    context_rank: int = 0
    counts_tokens: bool = True  # all ranks of a replica have its batches, and one counts them


class Evaluator(ABC):
    """Scores samples without gradients or dropout.

    The public methods are collective: every rank calls them, and every rank gets the whole result.
    """

    def __init__(self, family: Family[Any, Any], role: RankRole) -> None:
        self._family = family
        self._terms = family.terms
        self._role = role

    def for_family(self, family: Family[Any, Any]) -> Self:
        """Return an evaluator of the same model, whose micro-batches `family` sizes and packs."""
        evaluator = copy(self)
        evaluator._family = family
        return evaluator

    def evaluate(self, steps: Iterable[list[Batch]], sources: Sequence[str] = ()) -> Evaluation:
        """Return the losses and accuracies over the micro-batches of all replicas.

        Each item of `steps` has micro-batches of this rank's replica that were collated together.
        If `sources` are named, each batch's `source_number` is an index into them, and the result
        also has the figures of each source that had any tokens.
        """
        totals = self._sum_over_ranks(lambda: self._total_by_source(steps, max(len(sources), 1)))
        by_source = {}
        for name, source_totals in zip(sources, totals, strict=False):
            evaluation = self._evaluation_from(source_totals)
            if evaluation.scores.tokens:
                by_source[name] = evaluation
        return replace(self._evaluation_from(totals.sum(dim=0)), by_source=by_source)

    def evaluate_samples(self, sources: Mapping[str, Samples]) -> Evaluation:
        """Return the losses and accuracies over every sample of each named source."""

        def steps() -> Iterator[list[Batch]]:
            for number, samples in enumerate(sources.values()):
                for slices in self._step_slices(len(samples)):
                    batches = self._family.collate([samples[indices] for indices in slices])
                    yield [replace(batch, source_number=number) for batch in batches]

        return self.evaluate(steps(), list(sources))

    def score_samples(
        self, samples: Samples, tick: Callable[[], None] = lambda: None
    ) -> SampleScores:
        """Return each sample's log-probability, and whether its targets are all top predictions.

        Every rank passes the same samples. They are of the family's own class, such as `GptSample`,
        and no longer than `data.seq_length` allows, but the caller may have made them. A position
        whose entry in the sample's `targets` is `NO_TARGET` is not scored. Nor is one that the
        family leaves out in training too, as under GPT's `model.rows.score_end=false`. `tick`
        is called before each step of micro-batches, for a watchdog.
        """
        totals = self._sum_over_ranks(lambda: self._total_by_sample(samples, tick))
        losses, targets, hits = totals.numpy()
        return SampleScores(-losses, is_greedy=hits == targets, targets=targets.astype(np.int64))

    @abstractmethod
    def _forward[T](self, batches: list[Batch], score: Callable[[Model, Batch], T]) -> list[T]:
        """Run the batches through the model, with `score` in place of the last stage's `forward`.

        Return what `score` gave for each batch. The list is empty on a rank that has no last
        stage, or whose results another rank has too.
        """

    @abstractmethod
    def _sum_over_ranks(self, compute: Callable[[], Tensor]) -> Tensor:
        """Call `compute` on every rank, and return the sum of its results on the host."""

    def _step_slices(self, sample_count: int) -> Iterator[list[slice]]:
        """Yield, for each step, which samples are in each micro-batch of this rank's replica.

        The micro-batches are those that one process would make, dealt out to the replicas in turn.
        Empty ones fill the last step: replicas that share experts must run equally many, and the
        interleaved schedule takes only a multiple of the pipeline's size.
        """
        role = self._role
        size = self._family.config.train.micro_batch_size
        round_samples = size * role.replicas * role.pipeline
        padded_count = math.ceil(sample_count / round_samples) * round_samples
        first_samples = range(size * role.replica, padded_count, size * role.replicas)
        for step in batched(first_samples, role.micro_batches):
            yield [slice(first, first + size) for first in step]

    @torch.no_grad()
    def _total_by_source(self, steps: Iterable[list[Batch]], source_count: int) -> Tensor:
        """Return this rank's share of the totals, with a row for each source.

        A row has each term's summed loss, then each term's hits, then `BatchStatistics.values`.
        All stays on the device, so the host makes each batch while the one before is scored.
        """
        no_counts = BatchStatistics.from_batches([], self._terms).values
        counts = no_counts.repeat(source_count, 1)
        loss_sums = counts.new_zeros(source_count, len(self._terms))
        hit_sums = torch.zeros_like(loss_sums)
        for batches in steps:
            if self._role.counts_tokens:
                for batch in batches:
                    statistics = BatchStatistics.from_batches([batch], self._terms)
                    counts[batch.source_number] += statistics.values
            results = self._forward(batches, lambda stage, batch: stage.losses_and_hits(batch))
            for batch, (losses, hits) in zip(batches, results, strict=False):
                for column, term in enumerate(self._terms):
                    loss_sums[batch.source_number, column] += losses[term.name]
                    if term.name in hits:
                        hit_sums[batch.source_number, column] += hits[term.name]
        return torch.cat([loss_sums, hit_sums, counts], dim=1)

    def _evaluation_from(self, totals: Tensor) -> Evaluation:
        """Return the means that follow from one row of `_total_by_source`."""
        term_count = len(self._terms)
        loss_sums = totals[:term_count]
        hit_sums = totals[term_count : 2 * term_count].tolist()
        statistics = BatchStatistics(self._terms, totals[2 * term_count :])
        target_counts = statistics.counts.tolist()
        accuracies = {}
        for term, hits, targets in zip(self._terms, hit_sums, target_counts, strict=True):
            if term.accuracy and targets:
                accuracies[term.accuracy] = hits / targets
        return Evaluation(statistics.scores(loss_sums), accuracies, int(target_counts[0]))

    @torch.no_grad()
    def _total_by_sample(self, samples: Samples, tick: Callable[[], None]) -> Tensor:
        """Return this rank's share of each sample's loss, targets and hits, as [3, samples]."""
        totals = np.zeros((3, len(samples)))
        for slices in self._step_slices(len(samples)):
            tick()
            micro_batches = [samples[indices] for indices in slices]
            batches = self._family.collate(micro_batches)
            results = self._forward(batches, lambda stage, batch: stage.score_targets(batch))
            for number, scores in enumerate(results):
                sums = self._sum_by_sample(micro_batches[number], batches[number], scores)
                totals[:, slices[number]] = sums
        return upload(torch.from_numpy(totals), current_device())

    def _sum_by_sample(
        self, samples: Sequence[Any], batch: Batch, scores: TargetScores
    ) -> np.ndarray:
        """Return the loss, targets and hits of one micro-batch's samples, as [3, samples].

        The batch's `targets` array has the samples' targets end to end, and then padding. `scores`
        covers this context rank's share of that array.
        """
        is_target = batch.arrays["targets"] != NO_TARGET
        share_size = len(scores.losses)
        share_begin = self._role.context_rank * share_size
        share = slice(share_begin, share_begin + share_size)
        by_entry = np.zeros((3, len(is_target)))
        by_entry[0, share] = scores.losses.cpu().numpy()
        by_entry[1, share] = is_target[share]
        by_entry[2, share] = scores.is_hit.cpu().numpy()

        sums = np.zeros((3, len(samples)))
        begin = 0
        for number, sample in enumerate(samples):
            end = begin + len(sample.targets)
            sums[:, number] = by_entry[:, begin:end].sum(axis=1)
            begin = end
        return sums


class ParallelEvaluator(Evaluator):
    """The evaluator of a model that lies on Megatron's process groups, as a run's does.

    `stages` are this rank's model chunks. `stream` gives a context for the passes, for a run whose
    CUDA graphs keep them on a stream of their own.
    """

    def __init__(
        self,
        family: Family[Any, Any],
        stages: Sequence[Model],
        layout: Layout,
        groups: ProcessGroupCollection,
        stream: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        role = RankRole(
            replica=groups.dp.rank(),
            replicas=layout.data,
            micro_batches=math.ceil(layout.micro_batches / layout.pipeline) * layout.pipeline,
            pipeline=layout.pipeline,
            context_rank=groups.cp.rank(),
            counts_tokens=groups.tp.rank() == groups.cp.rank() == groups.pp.rank() == 0,
        )
        super().__init__(family, role)
        self._stages = stages
        self._stream_context = stream
        self._is_first_tensor_rank = groups.tp.rank() == 0

    def _forward[T](self, batches: list[Batch], score: Callable[[Model, Batch], T]) -> list[T]:
        """Run the batches through Megatron's pipeline schedule, with `score` as the last stage.

        Return what `score` gave for each batch on the last stage's first tensor rank, and an empty
        list on every other rank.
        """
        for stage in self._stages:
            stage.expect_new_weights()  # a run has updated them since its fp8 layers last ran
            if stage.training:
                stage.eval()

        def forward_step(micro_batches: Iterator[Batch], stage: Model) -> tuple[Any, Any]:
            batch = next(micro_batches)
            if stage.post_process:
                return score(stage, batch), _keep_result
            return stage(batch), None

        with self._stream_context():
            results = run_schedule(
                forward_step, self._stages, self._stages, batches, forward_only=True
            )
        return results if self._is_first_tensor_rank else []  # all tensor ranks have the same

    def _sum_over_ranks(self, compute: Callable[[], Tensor]) -> Tensor:
        """Call `compute`, all-reduce its result over all ranks, and return the sum on the host."""
        totals = compute()
        dist.all_reduce(totals)
        return totals.cpu()


def _keep_result[T](result: T) -> tuple[Tensor, T]:
    """Act as the loss function of Megatron's schedule, which collects the second value."""
    unused_loss = torch.zeros((), device=current_device())
    return unused_loss, result


class WholeModelEvaluator(Evaluator):
    """The evaluator for one or more processes that each hold the whole model.

    They share no process group, and exchange their totals through the coordinator.
    """

    def __init__(self, family: Family[Any, Any], model: Model, coordinator: Coordinator) -> None:
        role = RankRole(replica=coordinator.rank, replicas=coordinator.size, micro_batches=1)
        super().__init__(family, role)
        self._model = model
        self._coordinator = coordinator

    def _forward[T](self, batches: list[Batch], score: Callable[[Model, Batch], T]) -> list[T]:
        """Return what `score` gives for each batch on this process's whole model."""
        return [score(self._model, batch) for batch in batches]

    def _sum_over_ranks(self, compute: Callable[[], Tensor]) -> Tensor:
        """Call `compute` in every process, and return the sum of their results on the host."""
        with single_rank():
            by_rank = self._coordinator.run_on_every_rank(lambda: compute().cpu().numpy())
        return torch.from_numpy(np.sum(by_rank, axis=0))
