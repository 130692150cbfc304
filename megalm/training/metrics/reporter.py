"""Turning the results of steps and evaluations into metrics, log lines and the progress display."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from megalm.config import RunConfig
from megalm.config.progress import Progress
from megalm.config.timeline import planned_steps
from megalm.evaluation.results import Evaluation
from megalm.optim.lr_schedule import expected_steps
from megalm.progress import ProgressDisplay
from megalm.runtime import launch
from megalm.runtime.devices import device_name, peak_tflops, wait_for_device
from megalm.training.data.loader import worker_count
from megalm.training.metrics.sinks import Metrics, Sink, open_local_sinks
from megalm.training.metrics.stragglers import find_straggler
from megalm.training.train_module import StepResult

log = logging.getLogger(__name__)


def bits_per_byte_by_source(evaluation: Evaluation) -> dict[str, float]:
    """Return the bits per byte of each of an evaluation's sources that has any."""
    return {
        name: source.scores.bits_per_byte
        for name, source in evaluation.by_source.items()
        if source.scores.bits_per_byte is not None
    }


class Reporter:
    """Works out a run's metrics on every rank, and on rank 0 writes and shows them.

    Speeds are means over an interval: the steps since `report_step` last wrote its metrics. Writing
    an evaluation's metrics does not end an interval. The loss, the learning rate and the gradient
    norm are those of the interval's last step alone.
    """

    def __init__(
        self, config: RunConfig, resumed_step: int, remote_sinks: Sequence[Sink] = ()
    ) -> None:
        """Metrics up to `resumed_step` are kept. The caller closes `remote_sinks`."""
        self._config = config
        device_tflops = config.log.peak_tflops or peak_tflops(device_name())
        self._peak_flops_per_s = None  # of all devices together
        if device_tflops:
            self._peak_flops_per_s = device_tflops * 1e12 * launch.world_size()
        self._has_loader_processes = worker_count(config.data) > 0
        is_rank0 = launch.rank() == 0
        self._local_sinks = open_local_sinks(config, resumed_step) if is_rank0 else []
        self._remote_sinks = remote_sinks
        self._display = ProgressDisplay(planned_steps(config), is_rank0)
        self._begin_interval(time.perf_counter())

    def add_data_wait(self, seconds: float) -> None:
        """Record time that the loop spent waiting for a step's batches."""
        self._data_wait_seconds += seconds

    def report_step(self, result: StepResult, needs_metrics: bool) -> Metrics:
        """Write and show a step's metrics if they are due, and return them.

        They are due every `log.every` steps, and at the run's first and last. For any other step
        the result is empty, unless the caller `needs_metrics` or a live display shows them.
        """
        progress = result.progress
        self._interval.append(result)
        is_due = (
            progress.step == 1
            or progress.step % self._config.log.every == 0
            or progress.has_reached_end(self._config.train)
        )
        is_shown = is_due or self._display.is_live
        if not (is_shown or needs_metrics):
            return {}
        now = time.perf_counter()
        interval_seconds = now - self._interval_began
        metrics = self._step_metrics(result, interval_seconds)
        if is_shown:
            seconds_left = self._seconds_left(progress, interval_seconds)
            self._display.show(progress.step, self._step_line(result, metrics), seconds_left)
        if is_due:
            self.write(progress.step, metrics)
            self._begin_interval(now)
        return metrics

    def report_evaluations(
        self, progress: Progress, evaluations: dict[str, Evaluation], other_metrics: Metrics
    ) -> Metrics:
        """Write, log and return the metrics of some evaluations, in a line with `other_metrics`.

        The keys of `evaluations` are "eval" or "test", and become the prefixes of the metrics'
        names.
        """
        metrics: Metrics = {}
        summaries = []
        details = []
        for prefix, evaluation in evaluations.items():
            for name, value in evaluation.metrics().items():
                metrics[f"{prefix}_{name}"] = value
            metrics[f"{prefix}_loss_by_source"] = {
                name: source.loss for name, source in evaluation.by_source.items()
            }
            if evaluation.scores.bits_per_byte is not None:
                metrics[f"{prefix}_bits_per_byte_by_source"] = bits_per_byte_by_source(evaluation)
            summaries.append(f"{prefix} {evaluation}")
            if len(evaluation.by_source) > 1:
                for name, source in evaluation.by_source.items():
                    details.append(f"{name}: {prefix} {source}")
        metrics |= other_metrics
        for name, bits in metrics.get("published_bits_per_byte_by_source", {}).items():
            details.append(f"{name}: {bits:.3f} bits per byte with the model's own tokenizer")
        for task, scores in metrics.get("tasks", {}).items():
            figures = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
            details.append(f"{task}: {figures}")
        if not metrics:
            return {}
        self.write(progress.step, metrics)
        log.info("%s", " | ".join([self._step_of_total(progress), *summaries]))
        for line in details:
            log.info("  %s", line)
        return metrics

    def write(self, step: int, metrics: Metrics) -> None:
        """Write one line of metrics to every sink."""
        for sink in (*self._local_sinks, *self._remote_sinks):
            sink.write(step, metrics)

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Leave the block's time out of the training speed: an evaluation, a save or user code."""
        wait_for_device()  # the step's update still counts
        stopped_time = time.perf_counter()
        yield
        self._interval_began += time.perf_counter() - stopped_time

    def close(self) -> None:
        self._display.close()
        for sink in self._local_sinks:
            sink.close()

    def _begin_interval(self, now: float) -> None:
        self._interval: list[StepResult] = []
        self._interval_began = now
        self._data_wait_seconds = 0.0

    def _step_metrics(self, result: StepResult, interval_seconds: float) -> Metrics:
        """Return the fields of a step's line in `metrics.jsonl`, which the manual describes."""
        progress = result.progress
        tokens = sum(step.scores.tokens for step in self._interval)
        metrics: Metrics = {
            **result.scores.metrics(),
            "lr": result.lr,
            "grad_norm": result.grad_norm,
            "tokens_per_s": tokens / interval_seconds,
            "samples": progress.samples,
            "tokens": progress.tokens,
            "flops": progress.flops,
            "skipped_updates": progress.step - progress.updates,
            **result.expert_load,
        }
        dropped_tokens = sum(step.scores.dropped_tokens for step in self._interval)
        if dropped_tokens:
            metrics["dropped_share"] = dropped_tokens / (dropped_tokens + tokens)
        if result.loss_scale is not None:
            metrics["loss_scale"] = result.loss_scale
        if result.layer_grad_norms:
            metrics["grad_norm_by_layer"] = result.layer_grad_norms
        rank_seconds = [step.rank_seconds for step in self._interval]
        straggler = find_straggler(rank_seconds, self._config.parallel.pipeline)
        if straggler:
            metrics["slowest_rank"] = straggler.rank
            metrics["slowest_lag_s"] = straggler.lag_seconds
        if self._peak_flops_per_s:
            flops = sum(step.scores.flops for step in self._interval)
            metrics["mfu"] = flops / interval_seconds / self._peak_flops_per_s
        if self._has_loader_processes:
            metrics["data_wait_share"] = self._data_wait_seconds / interval_seconds
        if torch.cuda.is_available():
            metrics["peak_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return metrics

    def _seconds_left(self, progress: Progress, interval_seconds: float) -> float:
        """Return how much longer the run will take, at the speed of this interval."""
        steps_left = max(expected_steps(self._config, progress) - progress.step, 0)
        seconds = steps_left * interval_seconds / len(self._interval)
        if self._config.train.hours:
            hours_left = max(self._config.train.hours - progress.hours, 0)
            seconds = min(seconds, 3600 * hours_left)
        return seconds

    def _step_line(self, result: StepResult, metrics: Metrics) -> str:
        """Return the line that is shown for a step. A live display has room for fewer fields."""
        has_room = not self._display.is_live
        fields = [self._step_of_total(result.progress), str(result.scores)]
        if has_room:
            fields.append(f"lr {result.lr:.2e}")
            if result.grad_norm is None:
                fields.append("update skipped")
            else:
                fields.append(f"grad norm {result.grad_norm:.3g}")
        fields.append(f"{metrics['tokens_per_s']:,.0f} tokens/s")
        fields.append(f"MFU {metrics['mfu']:.1%}" if "mfu" in metrics else "MFU n/a")
        if has_room and "slowest_rank" in metrics:
            fields.append(f"rank {metrics['slowest_rank']} lags {metrics['slowest_lag_s']:.3f} s")
        return " | ".join(fields)

    def _step_of_total(self, progress: Progress) -> str:
        """Return `step 40/100`, or `step 40/?` for a run whose length is only in hours."""
        train = self._config.train
        if not (train.steps or train.tokens):
            return f"step {progress.step}/?"
        return f"step {progress.step}/{math.ceil(expected_steps(self._config, progress))}"
