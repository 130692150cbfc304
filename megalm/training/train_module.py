"""One rank's share of the model and the optimizer, and one training step with them."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from megalm.checkpoint.tensors import load_state
from megalm.config import RunConfig
from megalm.config.progress import Progress
from megalm.evaluation.evaluator import ParallelEvaluator
from megalm.family.base import build_stage
from megalm.kernels.segments import upload
from megalm.nn import Batch, Model
from megalm.nn.init import initialize_weights
from megalm.nn.loss import BatchStatistics, Scores, weighted_loss
from megalm.nn.router import LoadBalancer, expert_load_metrics
from megalm.optim.full_sharding import FullSharding
from megalm.optim.lr_schedule import (
    next_step_embedding_lr,
    next_step_head_lr,
    next_step_lr,
    next_step_release_factor,
)
from megalm.optim.optimizer import Optimizer
from megalm.optim.zero1 import Zero1
from megalm.parallel.groups import seed_dropout
from megalm.parallel.pipeline import run_schedule
from megalm.parallel.shards import unique_shards
from megalm.runtime.devices import current_device
from megalm.training.cuda_graphs import CudaGraphs
from megalm.training.metrics.layer_norms import LayerGradNorms
from megalm.training.metrics.stragglers import StragglerTimer
from megalm.training.prepare import Job

_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class StepResult:
    """The outcome of one training step, which is the same on all ranks."""

    progress: Progress  # after the step
    scores: Scores  # the losses and token counts of the global batch
    lr: float
    grad_norm: float | None  # None if the update was skipped, as the gradient was not finite
    loss_scale: float | None  # None unless the run is in fp16
    rank_seconds: Tensor  # each rank's own work in the step before; zeros in a job's first step
    layer_grad_norms: dict[str, float]  # empty without `log.layer_grad_norms`
    expert_load: dict[str, dict[str, float]]  # by metric and layer; empty without experts


@dataclass(frozen=True)
class _Measurements:
    """The figures that the host reads from the device between the backward pass and the update."""

    scores: Scores
    grad_norm: float  # of the whole unscaled gradient; not finite after an overflow
    loss_scale: float
    elapsed_hours: float
    rank_seconds: Tensor
    layer_grad_norms: dict[str, float]
    expert_load: dict[str, dict[str, float]]


class TrainModule:
    """One rank's pipeline stages, with their data parallelism, the optimizer and an evaluator.

    `step` takes one training step in any layout. `Trainer` decides when to call it, and what
    happens between the steps. Building one, and each public method, is collective.
    """

    def __init__(self, job: Job, groups: ProcessGroupCollection) -> None:
        self._config = job.config
        self._layout = job.layout
        self._groups = groups
        self._terms = job.family.terms
        self.progress = Progress()

        # Transformer Engine's layers look up the dropout generator as they are built.
        seed_dropout(groups, job.config.run.seed, step=0)
        job.kernels.open()
        # Without interleaving a rank has one stage, whose `vp_stage` in Megatron is None.
        chunks: Iterable[int | None] = range(job.layout.chunks) if job.layout.chunks else [None]
        self.models = [self._build_stage(job, chunk) for chunk in chunks]
        self._load_balancer = LoadBalancer(self.models, job.config.model)

        self.graphs = CudaGraphs(self.models[0], self._terms) if job.kernel_choice.graphs else None
        # With CUDA graphs, DDP is built and every pass is run on the stream that they record.
        self._stream_context = self.graphs.capture_stream if self.graphs else nullcontext
        # The main weights begin as the stages' weights, so those are set before this.
        sharding_class = FullSharding if job.layout.fsdp > 1 else Zero1
        with self._stream_context():
            self._sharding = sharding_class(self.models, job.config)
            self.optimizer = Optimizer(self._sharding, job.config)
        checkpoint = job.resume_from
        if checkpoint:
            load_state(self.models, self.optimizer.slices(), checkpoint.tensors)
            self.optimizer.resume(checkpoint.progress, checkpoint.loss_scale)
            self.progress = checkpoint.progress

        self.evaluator = ParallelEvaluator(
            job.family, self.models, job.layout, groups, self._stream_context
        )
        self._layer_grad_norms = None
        if job.config.log.layer_grad_norms:
            self._layer_grad_norms = LayerGradNorms(self.models, self.optimizer.slices())
        self.straggler_timer = StragglerTimer()
        # Stop the timer before the gradients are reduced. Megatron's schedules take that function
        # from the config of the rank's first stage.
        megatron_config = self.models[0].config
        reduce_grads = megatron_config.finalize_model_grads_func
        megatron_config.finalize_model_grads_func = self.straggler_timer.stop_before(reduce_grads)
        # The clock's reading when the run would have begun, had it never been interrupted.
        self._clock_origin = time.monotonic() - _SECONDS_PER_HOUR * self.progress.hours

    def step(self, batches: list[Batch], next_batches: list[Batch] | None = None) -> StepResult:
        """Run this replica's micro-batches forward and backward, and update the weights.

        The host waits for the device only once, in `_measure`, except that a job's first update is
        checked. `next_batches` are those of the next step, if they are known. BLT then prepares the
        exchange of their n-gram rows ahead of time.
        """
        seed_dropout(self._groups, self._config.run.seed, self.progress.step + 1)

        # Each loss term is a mean over the global batch. So its targets are counted first, and each
        # micro-batch's summed loss is divided by that count. `scale` undoes the means that
        # Megatron takes: over the micro-batches in its schedule, and over the replicas in its DDP.
        statistics = BatchStatistics.from_batches(batches, self._terms)
        dist.all_reduce(statistics.values, group=self._groups.dp)
        term_weights = statistics.term_weights(scale=len(batches) * self._layout.data)

        self.optimizer.zero_grad()
        self._load_balancer.begin_step(statistics.tokens)
        micro_batch_losses = self._forward_backward(batches, term_weights)
        if next_batches:
            for model in self.models:
                model.look_ahead(next_batches)

        measured = self._measure(micro_batch_losses, statistics)

        # The optimizer unscales and clips the gradient, and skips the update if it is not finite.
        lr = next_step_lr(self._config, self.progress)
        embedding_lr = next_step_embedding_lr(self._config, self.progress)
        head_lr = next_step_head_lr(self._config, self.progress)
        release_factor = next_step_release_factor(self._config, self.progress)
        is_updated = self.optimizer.update(
            lr, measured.grad_norm, measured.loss_scale, embedding_lr, head_lr, release_factor
        )

        self.progress = self._progress_after(measured, is_updated)
        return StepResult(
            progress=self.progress,
            scores=measured.scores,
            lr=lr,
            grad_norm=measured.grad_norm if is_updated else None,
            loss_scale=measured.loss_scale if self._config.train.precision == "fp16" else None,
            rank_seconds=measured.rank_seconds,
            layer_grad_norms=measured.layer_grad_norms,
            expert_load=measured.expert_load,
        )

    def _forward_backward(self, batches: list[Batch], term_weights: Tensor) -> list[Tensor]:
        """Run Megatron's schedule, which leaves the gradients reduced over the replicas.

        What is differentiated is each loss term's sum times its entry of `term_weights`. The last
        pipeline rank returns a [terms] tensor of those sums for each batch, and other ranks none.
        """
        for model in self.models:
            model.expect_new_weights()
            if not model.training:  # after an evaluation
                model.train()

        def forward_step(
            micro_batches: Iterator[Batch], stage: Any
        ) -> tuple[Any, Callable[..., Any]]:
            """Return a stage's output, and the function that makes a loss of the last stage's."""
            batch = next(micro_batches)
            if self.graphs is None:
                return stage(batch), partial(weighted_loss, self._terms, term_weights)
            # A graph holds the backward pass too. So it gets `term_weights` as the schedule would
            # have scaled them, and the schedule gets a stand-in loss that has no gradient.
            scaled_weights = stage.config.grad_scale_func(term_weights / len(batches))
            loss_sums = self.graphs.run(batch, scaled_weights, is_first=batch is batches[0])
            return loss_sums, lambda loss_sums: (loss_sums.sum(), loss_sums)

        # The backward pass stays in this thread, so that the watchdog sees when it is compiling.
        with self._stream_context(), torch.autograd.set_multithreading_enabled(False):
            return run_schedule(
                forward_step,
                self.models,
                self._sharding.wrapped,
                batches,
                forward_only=False,
                on_start=self.straggler_timer.start,
            )

    def _measure(
        self, micro_batch_losses: list[Tensor], statistics: BatchStatistics
    ) -> _Measurements:
        """Sum the step's figures over the ranks, and copy them all to the host in one transfer.

        Taking the gradient's norm also hands the gradients to the optimizer's main weights.
        """
        zero_losses = torch.zeros(len(self._terms), dtype=torch.float64, device=current_device())
        loss_sums = sum(micro_batch_losses, zero_losses)
        norm_and_scale = self.optimizer.grad_norm_and_loss_scale()
        layers = self._layer_grad_norms
        layer_squares = layers.squared_norms() if layers else zero_losses.new_empty(0)
        loss_sums, layer_squares, rank_seconds = _sum_over_ranks(
            loss_sums, layer_squares, self.straggler_timer.last_step_seconds()
        )
        on_host = _copy_to_host(
            loss_sums=loss_sums,
            layer_squares=layer_squares,
            rank_seconds=rank_seconds,
            statistics=statistics.values,
            elapsed_hours=self._elapsed_hours(),
            norm_and_scale=norm_and_scale,
            expert_load=self._load_balancer.end_step(),
        )
        self.straggler_timer.finish_step()

        # Every tensor rank of the last stage has added the same losses.
        loss_sums = on_host["loss_sums"] / self._layout.tensor
        grad_norm, loss_scale = on_host["norm_and_scale"].tolist()
        layer_grad_norms = {}
        if layers:
            unscaled_norms = on_host["layer_squares"].sqrt() / loss_scale
            layer_grad_norms = dict(zip(layers.names, unscaled_norms.tolist(), strict=True))
        return _Measurements(
            scores=BatchStatistics(self._terms, on_host["statistics"]).scores(loss_sums),
            grad_norm=grad_norm,
            loss_scale=loss_scale,
            elapsed_hours=float(on_host["elapsed_hours"]),
            rank_seconds=on_host["rank_seconds"],
            layer_grad_norms=layer_grad_norms,
            expert_load=expert_load_metrics(on_host["expert_load"]),
        )

    def _elapsed_hours(self) -> Tensor:
        """Return rank 0's training time, as a tensor of one value on the device.

        All ranks use it, so that they agree on a schedule or a run length that follows the clock.
        """
        hours = (time.monotonic() - self._clock_origin) / _SECONDS_PER_HOUR
        on_device = upload(torch.tensor([hours], dtype=torch.float64), current_device())
        dist.broadcast(on_device, src=0)
        return on_device

    def _progress_after(self, measured: _Measurements, is_updated: bool) -> Progress:
        """Return the run's progress with the step that was just taken."""
        before = self.progress
        scores = measured.scores
        earlier_flops = before.flops
        if not earlier_flops:  # an older checkpoint records none, so its tokens give an estimate
            earlier_flops = scores.flops * before.tokens / max(scores.tokens, 1)
        is_frozen_update = is_updated and self._config.train.only is not None
        return Progress(
            step=before.step + 1,
            updates=before.updates + 1 if is_updated else before.updates,
            samples=before.samples + self._config.train.global_batch_size,
            tokens=before.tokens + scores.tokens,
            hours=measured.elapsed_hours,
            flops=earlier_flops + scores.flops,
            frozen_updates=before.frozen_updates + is_frozen_update,
        )

    def enter_phase(self, config: RunConfig) -> None:
        """Take the following steps with the settings of a phase, such as its RoPE base."""
        old = self._config
        self._config = config
        if old.model.options() != config.model.options():
            for model in self.models:
                model.use_rope(config.model)
        with self._stream_context():
            self.optimizer.set_frozen(config.train.only is not None)
        graphs_still_fit = (
            old.model == config.model
            and old.train.only == config.train.only
            and old.train.micro_batch_size == config.train.micro_batch_size
            and old.data.seq_length == config.data.seq_length
        )
        if self.graphs and not graphs_still_fit:
            self.graphs.reset()

    def expose_weights(self) -> None:
        """Make the parameters of `models` show the updated weights now, for a user's script."""
        with self._stream_context():
            self._sharding.expose_weights()

    def parameter_count(self) -> int:
        """Return the number of parameters of the whole model, counting tied ones once."""
        count_here = sum(
            shard.data.numel() for model in self.models for shard in unique_shards(model)
        )
        count = torch.tensor(count_here, device=current_device())
        dist.all_reduce(count)
        return int(count)

    def _build_stage(self, job: Job, chunk: int | None) -> Model:
        """Build one stage with its initial weights. A resumed run's are loaded afterwards."""
        config = job.config.with_seq_length(job.config.longest_sequence)
        model = build_stage(config, job.stage_context(self._groups, chunk))
        if job.initial_weights:
            job.initial_weights.load_into(model)
            missing_keys = job.initial_weights.missing_keys
            initialize_weights(model, job.config.run.seed, lambda key: key in missing_keys)
        elif not job.resume_from:
            initialize_weights(model, job.config.run.seed)
        return model


def _sum_over_ranks(*vectors: Tensor) -> tuple[Tensor, ...]:
    """Return each vector's sum over all ranks, by a single collective."""
    joined = torch.cat(vectors)
    dist.all_reduce(joined)
    return joined.split([len(vector) for vector in vectors])


def _copy_to_host(**vectors: Tensor) -> dict[str, Tensor]:
    """Return the vectors on the host, by their names, after a single wait for the device."""
    joined = torch.cat(list(vectors.values())).cpu()
    lengths = [len(vector) for vector in vectors.values()]
    return dict(zip(vectors, joined.split(lengths), strict=True))
